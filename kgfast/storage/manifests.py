"""Validates `model.json`, so that an edited field gives one message that names it.

The schemas use pydantic-core, pydantic's validation engine, directly. Importing pydantic's model
layer takes about 0.1 s more, which every single-query `predict` would pay. Keys that are not listed
here are allowed, except in the calibration. A model's settings class validates "settings".
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import safetensors
from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as schema
from torch import Tensor, nn

from kgfast.errors import KgfastError

Manifest = dict[str, Any]
PathResolver = Callable[[str], Path]

# The kinds of artifact, as "made_by" names them.
LINK_PREDICTOR, CLASSIFIER, EMBEDDINGS, RETRIEVER = "train", "classify", "embed", "retrieve"
CHECKPOINT = "train --checkpoint"
# The settings that decide the shapes of a link predictor's weights.
_SHAPE_SETTINGS = ("dim", "hidden", "tied", "channels", "weighting")


def _define_object(
    required: Mapping[str, CoreSchema],
    optional: Mapping[str, CoreSchema],
    extra: schema.ExtraBehavior = "allow",
) -> CoreSchema:
    fields = {
        name: schema.typed_dict_field(field, required=name in required)
        for name, field in {**required, **optional}.items()
    }
    return schema.typed_dict_schema(fields, extra_behavior=extra)


def _define_artifact(
    required: Mapping[str, CoreSchema], optional: Mapping[str, CoreSchema]
) -> CoreSchema:
    common = {"model": _TEXT, "settings": schema.dict_schema()}
    return _define_object({**common, **required}, {**_CHECKSUMS, **optional})


_TEXT, _FLAG, _COUNT = schema.str_schema(), schema.bool_schema(), schema.int_schema(ge=0, lt=2**63)
_NUMBER, _TEXTS = schema.float_schema(allow_inf_nan=False), schema.list_schema(_TEXT)
_CHECKSUMS = {"checksums": schema.dict_schema(_TEXT, _COUNT)}
_ORIGIN = {"recipe": _TEXT, "seed": _COUNT}
_EPOCH = _define_object({"epoch": _COUNT, "loss": _NUMBER}, {"valid_mrr": _NUMBER})
_PROGRESS = {"history": schema.list_schema(_EPOCH), "kept_epoch": _COUNT}
_LINK_TRAINING = _define_object(
    {"seed": _COUNT},
    {
        **_ORIGIN,
        **_PROGRESS,
        **dict.fromkeys(("warm", "interrupted", "refit"), _FLAG),
        "run_id": _TEXT,
        "generated_splits": schema.list_schema(schema.literal_schema(["valid", "test"])),
        "candidate_rule": schema.nullable_schema(_TEXT),
        "initial_rates": schema.dict_schema(
            schema.literal_schema(["lr", "row_lr"]), schema.float_schema(gt=0, lt=1e15)
        ),
        "test": schema.nullable_schema(schema.dict_schema()),
    },
)
_CALIBRATION = _define_object(
    {
        "weights": schema.list_schema(_NUMBER, min_length=3, max_length=3),
        "intercepts": schema.list_schema(_NUMBER),
        "contexts": schema.list_schema(_NUMBER, min_length=2, max_length=2),
        "base_rate": schema.float_schema(gt=0, lt=1, allow_inf_nan=False),
        "on_negatives": _FLAG,
    },
    {"triple_weights": schema.list_schema(_NUMBER, min_length=3, max_length=3)},
    extra="forbid",
)
_BIN = _define_object({"predicted": _NUMBER, "observed": _NUMBER, "count": _COUNT}, {})
_CALIBRATION_METRICS = _define_object(
    {"base_rate": _NUMBER, "error": _NUMBER, "bins": schema.list_schema(_BIN)}, {}
)
_SCHEMAS = {
    LINK_PREDICTOR: _define_artifact(
        {"training": _LINK_TRAINING},
        {
            "graph": _TEXTS,
            "calibration": _CALIBRATION,
            "results": _define_object(
                {"calibration": schema.nullable_schema(_CALIBRATION_METRICS)}, {}
            ),
        },
    ),
    CLASSIFIER: _define_artifact(
        {
            "files": _TEXTS,
            "training": _define_object(
                {"removed": _TEXTS, "text_model": schema.nullable_schema(_TEXT)},
                {**_ORIGIN, "giveaways": schema.list_schema()},
            ),
        },
        {},
    ),
    EMBEDDINGS: _define_artifact(
        {"training": _define_object({}, {**_ORIGIN, "directed": _FLAG, "interrupted": _FLAG})}, {}
    ),
    RETRIEVER: _define_artifact(
        {
            "types": schema.list_schema(schema.int_schema(ge=-1), min_length=1),  # -1: untyped
            "training": _define_object({}, _ORIGIN),
        },
        {},
    ),
    CHECKPOINT: _define_object(
        {
            "run": _define_object(
                {"model": _TEXT, "data": _TEXT, "seed": _COUNT}, {"freeze": _FLAG}
            ),
            "progress": _define_object({**_PROGRESS, "misses": _COUNT}, {}),
            "shards": schema.int_schema(ge=1),
        },
        {**_CHECKSUMS, "run_id": _TEXT},
    ),
}


class ManifestError(KgfastError):
    """A field of `model.json` is invalid. `location` is its path of keys and list indices."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(f'field "{location}" of model.json is invalid: {problem}')


def validate_schema(manifest: Manifest, kind: str) -> None:
    """Raises a `ManifestError` for the first field whose type or range is invalid for `kind`."""
    try:
        SchemaValidator(_SCHEMAS[kind]).validate_python(manifest, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        actual = "" if first["type"] == "missing" else f", not {json.dumps(first['input'])[:40]}"
        problem = f"{first['msg'][0].lower()}{first['msg'][1:]}{actual}."
        raise ManifestError(".".join(map(str, first["loc"])), problem) from None


def check_weight_shapes(network: nn.Module, weights: dict[str, Tensor], manifest: Manifest) -> None:
    """Raises unless `network`, which was built from the manifest, fits the saved weights."""
    expected, saved = (
        {name: list(tensor.shape) for name, tensor in tensors.items()}
        for tensors in (network.state_dict(), weights)
    )
    for name in (name for name in expected | saved if expected.get(name) != saved.get(name)):
        settings = manifest["settings"].get("of_vectors", manifest["settings"])
        sizes = [f"{key}={settings[key]}" for key in _SHAPE_SETTINGS if key in settings]
        raise KgfastError(
            f'fields "model" ({manifest["model"]}) and "settings" ({", ".join(sizes)}) of '
            f"model.json give {name!r} the shape {expected.get(name)}, but the saved weights "
            f"have {saved.get(name)}."
        )


def _check_equal(location: str, description: str, actual: Any, expected: Any) -> None:
    if actual != expected:
        raise ManifestError(
            location, f"{description} is {actual}, but the saved files need {expected}."
        )


def _read_shapes(path: Path) -> dict[str, list[int]]:
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _check_kept_epoch(location: str, progress: dict[str, Any], minimum: int) -> None:
    epoch_count = len(progress.get("history", ()))
    if not minimum <= progress.get("kept_epoch", 0) <= epoch_count:
        problem = f'it must be from {minimum} to the length of "history", {epoch_count}.'
        raise ManifestError(f"{location}.kept_epoch", problem)


def _check_checkpoint(manifest: Manifest, get_path: PathResolver) -> None:
    _check_kept_epoch("progress", manifest["progress"], 1)
    pattern = get_path("shard*.safetensors")
    _check_equal("shards", "it", manifest["shards"], len(list(pattern.parent.glob(pattern.name))))


def _check_link_predictor(manifest: Manifest, get_path: PathResolver) -> None:
    _check_kept_epoch("training", manifest["training"], 0)
    if "calibration" in manifest:
        length = len(manifest["calibration"]["intercepts"])
        relation_count = pq.read_metadata(get_path("relations.parquet")).num_rows
        _check_equal("calibration.intercepts", "its length", length, 2 * relation_count)
    has_results = get_path("results.safetensors").exists()
    _check_equal("results", "whether it is present", "results" in manifest, has_results)
    path = get_path("graph.safetensors")
    saved = sorted(_read_shapes(path)) if path.exists() else None
    _check_equal("graph", "it", sorted(manifest["graph"]) if "graph" in manifest else None, saved)


def _check_embeddings(manifest: Manifest, get_path: PathResolver) -> None:
    dim = _read_shapes(get_path("vectors.safetensors"))["vectors"][-1]
    _check_equal("settings.dim", "it", manifest["settings"].get("dim"), dim)


def _check_classifier(manifest: Manifest, get_path: PathResolver) -> None:
    for name in ("relations.parquet", "weights.safetensors"):
        is_listed = name in manifest["files"]
        _check_equal("files", f"whether it lists {name}", is_listed, get_path(name).exists())


def _check_retriever(manifest: Manifest, get_path: PathResolver) -> None:
    types, path = manifest["types"], get_path("types.parquet")
    ranker_count = _read_shapes(get_path("weights.safetensors"))["weights_offsets"][0] - 1
    _check_equal("types", "its length", len(types), ranker_count)
    type_count = pq.read_metadata(path).num_rows if path.exists() else 0
    if max(types) >= type_count or len(set(types)) < len(types):
        raise ManifestError("types", f"its values must be distinct and below {type_count}.")


# Each checks a valid manifest's fields against each other and against the data files' headers.
CONSISTENCY_CHECKS = {
    CHECKPOINT: _check_checkpoint,
    LINK_PREDICTOR: _check_link_predictor,
    EMBEDDINGS: _check_embeddings,
    CLASSIFIER: _check_classifier,
    RETRIEVER: _check_retriever,
}
