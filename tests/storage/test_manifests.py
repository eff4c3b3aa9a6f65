"""An edited model.json gives one message that names the field."""

import json
import operator
import shutil
from copy import deepcopy
from functools import partial, reduce
from pathlib import Path

import pytest
import torch

import kgfast
from kgfast import KgfastError

FIXTURES = Path(__file__).parent / "format-1"
LOADERS = {
    "vectors": kgfast.load_vectors,
    "classifier": kgfast.load_classifier,
    "retriever": kgfast.load_retriever,
}
RING = [(f"n{i}", f"plus{step}", f"n{(i + step) % 9}") for i in range(9) for step in (1, 2, 3)]
DELETE = object()


class EditableArtifact:
    """A private copy of a fixture, or a new checkpoint or refitted model."""

    def __init__(self, name, directory):
        if name == "checkpoint":
            options = {"dim": 4, "epochs": 2, "progress": False, "resume": True}
            self.load = partial(kgfast.train, RING, checkpoint=directory, **options)
            self.load()
        elif name == "refitted":
            kgfast.train("demo", dim=8, epochs=2, out=directory, progress=False)
            self.load = partial(kgfast.load, directory)
        else:
            shutil.copytree(FIXTURES / name, directory)
            self.load = partial(LOADERS.get(name, kgfast.load), directory)
        self.path = directory / "model.json"
        self.manifest = json.loads(self.path.read_text())

    def edit_field(self, keys, value):
        manifest = deepcopy(self.manifest)
        parent = reduce(operator.getitem, keys[:-1], manifest)
        if value is DELETE:
            del parent[keys[-1]]
        else:
            parent[keys[-1]] = value
        self.path.write_text(json.dumps(manifest))


def list_fields(value, keys=()):
    """The path of every field, following only the first item of each list."""
    items = enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in value.items() if isinstance(value, dict) else items:
        yield (*keys, key)
        yield from list_fields(item, (*keys, key))


@pytest.mark.parametrize("name", ["pra", "blend", "candidates", "refitted", "checkpoint", *LOADERS])
def test_any_edited_field_is_named_or_harmless(name, tmp_path):
    artifact = EditableArtifact(name, tmp_path / name)
    for keys in list_fields(artifact.manifest):
        field_name = next(key for key in reversed(keys) if isinstance(key, str))
        original = reduce(operator.getitem, keys, artifact.manifest)
        wrong_type = 7 if isinstance(original, list) else [[]]
        for value in (wrong_type, "x", -2, 10**18, float("nan")):
            artifact.edit_field(keys, value)
            try:
                artifact.load()
            except KgfastError as error:
                assert "\n" not in str(error)
                is_named = field_name.partition(".")[0] in str(error).replace(str(tmp_path), "")
                assert is_named, (keys, value, error)
            else:
                assert value is not wrong_type, keys


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("pra", "calibration.intercepts", [0.0]),
        ("pra", "calibration.weights", [1.0]),
        ("pra", "calibration.base_rate", 0),
        ("pra", "settings", DELETE),
        ("default", "training.seed", DELETE),
        ("default", "training.kept_epoch", 4),
        ("candidates", "graph", DELETE),
        ("vectors", "settings.dim", 5),
        ("classifier", "settings.layers", 1),
        ("classifier", "files", []),
        ("retriever", "types", [5]),
        ("retriever", "types", [0, -1]),
        ("checkpoint", "shards", 2),
        ("checkpoint", "progress.kept_epoch", 3),
    ],
)
def test_a_field_that_contradicts_the_artifact_is_named(name, field, value, tmp_path):
    artifact = EditableArtifact(name, tmp_path / name)
    artifact.edit_field(field.split("."), value)
    with pytest.raises(KgfastError, match=f'field "{field}" of model.json'):
        artifact.load()


@pytest.mark.parametrize(
    ("name", "field", "value", "expected"),
    [
        ("default", "settings.hidden", 60_000, "hidden=60000"),
        ("conve", "settings.channels", 4000, "channels=4000"),
        ("text-transe", "settings.dim", 8, "dim=8"),
        ("blend", "settings.of_vectors.dim", 8, "dim=8"),
    ],
)
def test_a_size_that_contradicts_the_weights_is_named(name, field, value, expected, tmp_path):
    artifact = EditableArtifact(name, tmp_path / name)
    artifact.edit_field(field.split("."), value)
    with pytest.raises(KgfastError, match=f"{expected}.* of model.json"):
        artifact.load()


def test_a_blend_without_a_members_settings_is_refused(tmp_path):
    artifact = EditableArtifact("blend", tmp_path / "blend")
    artifact.edit_field(["settings", "of_paths"], DELETE)
    with pytest.raises(KgfastError, match=r'field "settings" of model\.json.* of_paths is missing'):
        artifact.load()


def test_an_edited_size_allocates_nothing_for_a_users_class(tmp_path):
    devices = []

    class RecordingModel(kgfast.models.DistMult):
        def __init__(self, *arguments):
            devices.append(torch.get_default_device().type)
            super().__init__(*arguments)

    kgfast.train(RING, RecordingModel, dim=4, epochs=1, out=tmp_path, progress=False)
    path = tmp_path / "model.json"
    path.write_text(path.read_text().replace('"dim": 4', '"dim": 60000'))
    devices.clear()
    with pytest.raises(KgfastError, match="dim=60000"):
        kgfast.load(tmp_path, own_class=RecordingModel)
    assert devices == ["meta"]


@pytest.mark.parametrize("text", ["", "[]", "null", "[" * 10**5], ids=len)
def test_a_manifest_that_is_no_json_object_is_refused(text, tmp_path):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(KgfastError, match="damaged"):
        kgfast.load(tmp_path)
