import pytest
import torch

import kgfast
from kgfast.training.resources import device_selection

SMALL = {"epochs": 2, "dim": 8, "progress": False}


def get_device_type(run):
    return next(run.model.network.parameters()).device.type


@pytest.mark.parametrize(
    ("triple_count", "needed", "free", "expected"),
    [
        (10**6, 10**9, 10**10, "cuda"),
        (10**3, 10**9, 10**10, "cpu"),
        (10**6, 10**10, 10**10, "cpu"),
        (10**6, 10**9, RuntimeError("CUDA error: out of memory"), "cpu"),
    ],
)
def test_a_gpu_is_selected_for_a_large_job_that_fits(
    monkeypatch, triple_count, needed, free, expected
):
    def get_free_bytes(device):
        if isinstance(free, Exception):
            raise free
        return free

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device_selection, "resolve_device", torch.device)
    monkeypatch.setattr(device_selection, "get_free_bytes", get_free_bytes)
    assert device_selection.select_device(triple_count, lambda: needed).type == expected


@pytest.fixture
def auto_device(device, monkeypatch):
    """The device that "auto" is to take for the demo."""
    monkeypatch.setattr(device_selection, "MIN_TRIPLE_COUNT_FOR_GPU", 1)
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return device


@pytest.mark.parametrize("model", ["ssme", "blend"])
def test_auto_trains_and_updates(auto_device, model, tmp_path):
    run = kgfast.train("demo", model, device="auto", refit=True, out=tmp_path / "m", **SMALL)
    assert auto_device in {weight.device.type for weight in run.model.network.parameters()}
    assert run.test["mrr"] > 0.1
    triples = [("newcomer", "speaks", "French")]
    updated = kgfast.update(tmp_path / "m", triples, device="auto", epochs=1, progress=False)
    assert auto_device in {weight.device.type for weight in updated.model.network.parameters()}
    query = {"head": "newcomer", "relation": "speaks", "include_known": True}
    assert "French" in [row["tail"] for row in kgfast.predict(updated.model, top=999, **query)]


def test_auto_resumes_where_the_checkpoint_was_made(device, monkeypatch, tmp_path):
    monkeypatch.setattr(
        device_selection, "MIN_TRIPLE_COUNT_FOR_GPU", 1 if device == "cpu" else 10**9
    )
    kgfast.train("demo", device=device, checkpoint=tmp_path, stop_after=1, **SMALL)
    run = kgfast.train("demo", device="auto", checkpoint=tmp_path, resume=True, **SMALL)
    assert get_device_type(run) == device and len(run.model.training["history"]) == 2
