"""Resuming from checkpoints."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.data.builtin.demo import generate_demo_triples
from tests.training import legacy_runs

SMALL = {"dim": 8, "progress": False}
FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


def assert_same_weights(model_a, model_b):
    model_a, model_b = (model.network.state_dict() for model in (model_a, model_b))
    assert model_a.keys() == model_b.keys() and all(
        torch.equal(model_a[name], model_b[name]) for name in model_a
    )


def test_resuming_in_another_process(tmp_path):
    command = [
        sys.executable,
        "-m",
        "kgfast",
        "train",
        "demo",
        "--epochs=6",
        "--dim=8",
        "--threads=1",
    ]
    subprocess.run(
        [*command, "--checkpoint", tmp_path / "c", "--stop-after=3", "--out", tmp_path / "m"],
        check=True,
    )
    options = {"epochs": 6, "threads": 1, **SMALL}
    resumed = kgfast.train("demo", checkpoint=tmp_path / "c", resume=True, **options).model
    uninterrupted = kgfast.train("demo", **options).model
    assert len(kgfast.load(tmp_path / "m").training["history"]) == 3
    assert resumed.training["history"] == uninterrupted.training["history"]
    assert_same_weights(resumed, uninterrupted)
    for overrides, message in (
        ({"data": generate_demo_triples()[1:], "resume": True}, "made with other data"),
        ({"data": "demo", "resume": True, "lr": 0.2}, "lr 0.3, not 0.2"),
        ({"data": "demo"}, "Pass `resume=True`"),
    ):
        with pytest.raises(KgfastError, match=message):
            kgfast.train(checkpoint=tmp_path / "c", **options, **overrides)
    with pytest.raises(KgfastError, match="was made by `train`"):
        kgfast.train("demo", checkpoint=tmp_path / "m", resume=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "conve"},
        {"model": "transe", "recipe": "paper", "validate_every": 1, "lr": 3.0},
        {"shared_negatives": 8, "batch_size": 512},
    ],
)
def test_every_kind_of_state_resumes(options, tmp_path):
    options = {"epochs": 3, **SMALL, **options}
    for stop in (1, 2, None):
        resumed = kgfast.train("demo", checkpoint=tmp_path, resume=True, stop_after=stop, **options)
    assert_same_weights(resumed.model, kgfast.train("demo", **options).model)


def test_training_continues_if_the_checkpoint_cannot_be_written(tmp_path, monkeypatch, caplog):
    def raise_disk_full(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(
        "kgfast.training.checkpoint.create_tensor_writer", lambda _: raise_disk_full
    )
    result = kgfast.train("demo", epochs=2, checkpoint=tmp_path, **SMALL)
    assert_same_weights(result.model, kgfast.train("demo", epochs=2, **SMALL).model)
    assert "without a new checkpoint. No space" in caplog.text and not any(tmp_path.iterdir())


def test_a_checkpoint_cannot_be_inside_the_output_directory(tmp_path):
    with pytest.raises(KgfastError, match="outside `out`"):
        kgfast.train("demo", out=tmp_path / "run", checkpoint=tmp_path / "run/state")


def test_a_checkpoint_that_lists_fewer_settings_resumes(tmp_path, caplog):
    options = {"checkpoint": tmp_path, "resume": True, "epochs": 2, **SMALL}
    kgfast.train("demo", stop_after=1, **options)
    manifest = json.loads((tmp_path / "model.json").read_text())
    del manifest["run"]["batches_per_step"]
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    caplog.set_level("INFO", "kgfast")
    assert len(kgfast.train("demo", **options).model.training["history"]) == 2
    assert "Resuming after epoch 1" in caplog.text


@pytest.mark.parametrize("run", legacy_runs.RUNS)
def test_a_checkpoint_of_the_first_release_resumes(run, tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / run.__name__, tmp_path / "state")
    (first_epoch,) = json.loads((directory / "model.json").read_text())["progress"]["history"]
    for epoch_count in (2, 3):  # the second resumption reads a rewritten checkpoint
        model = run(checkpoint=directory, resume=True, stop_after=epoch_count).model
        history = model.training["history"]
        assert len(history) == epoch_count and history[0] == first_epoch
