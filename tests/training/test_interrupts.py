"""Signals keep the best model, and the identical resuming command always continues."""

import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial

import pytest

import kgfast
from kgfast import KgfastError
from kgfast.storage import atomic
from kgfast.training.gradient.step_runners import StepRunner

RING = [(f"n{i}", f"plus{step}", f"n{(i + step) % 20}") for i in range(20) for step in (1, 2, 3)]
train = partial(kgfast.train, RING, dim=4, epochs=6, progress=False)


@pytest.fixture(autouse=True)
def _default_handlers(tmp_path, monkeypatch):
    """The test run itself may have been started with some signals ignored."""
    monkeypatch.chdir(tmp_path)
    defaults = dict.fromkeys((signal.SIGTERM, signal.SIGHUP), signal.SIG_DFL)
    defaults[signal.SIGINT] = signal.default_int_handler
    previous = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.fixture
def signal_at_call(monkeypatch):
    """Makes this process signal itself at the given call of a function."""

    def signal_at_call(owner, name, call_number, signal_number):
        original, calls = getattr(owner, name), []

        def wrapper(*arguments, **keywords):
            calls.append(None)
            if len(calls) == call_number:
                assert signal.getsignal(signal_number) != signal.SIG_DFL
                signal.raise_signal(signal_number)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    return signal_at_call


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_termination_saves_the_best_model_and_exits(signal_at_call, number, status):
    signal_at_call(StepRunner, "run_epoch", 3, number)
    signal_at_call(atomic, "compute_checksum", 1, number)  # a repeated signal, during the save
    with pytest.raises(SystemExit) as exit:
        train(out="model")
    training = kgfast.load("model").training
    assert exit.value.code == status and training["interrupted"] and len(training["history"]) == 2
    assert signal.getsignal(number) == signal.SIG_DFL


def test_an_ignored_sighup_stays_ignored(signal_at_call):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_at_call(StepRunner, "run_epoch", 3, signal.SIGHUP)
    result = train()
    assert not result.interrupted and len(result.model.training["history"]) == 6


def test_a_signal_during_the_save_takes_effect_after_it(signal_at_call):
    signal_at_call(atomic, "compute_checksum", 1, signal.SIGINT)
    result = train(out="model")
    assert result.interrupted and len(kgfast.load(result.out).training["history"]) == 6


def test_sigterm_keeps_the_best_recipe(signal_at_call, tmp_path):
    pytest.importorskip("optuna")
    signal_at_call(StepRunner, "run_epoch", 3, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        kgfast.tune(RING, epochs=2, dim=4, out="recipe.toml")
    assert "best of 1" in (tmp_path / "recipe.toml").read_text()


@pytest.mark.parametrize(
    ("model", "owner", "name"),
    [("deepwalk", kgfast.ops, "skipgram"), ("ssme", StepRunner, "run_epoch")],
)
def test_sigterm_keeps_the_embeddings_so_far(signal_at_call, model, owner, name):
    signal_at_call(owner, name, 3, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        kgfast.embed(RING, model, dim=4, epochs=5, out="vectors", progress=False)
    saved = kgfast.load_vectors("vectors")
    assert saved.training["interrupted"] and saved.vectors.norm(dim=1).min() > 0


def test_the_command_saves_a_model_when_its_terminal_closes(tmp_path, pytestconfig):
    controller, terminal = pty.openpty()
    options = ["--epochs=1000000", "--dim=8", "--out", tmp_path / "model"]
    command = [sys.executable, "-m", "kgfast", "train", "demo", *options]
    with subprocess.Popen(
        command,
        stdout=terminal,
        stderr=terminal,
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "200"},
    ) as process:
        os.close(terminal)
        try:
            output = b""
            while b"valid MRR" not in output:
                output += os.read(controller, 4096)
        finally:
            os.close(controller)
            process.send_signal(signal.SIGHUP)
    assert process.returncode == 129 and kgfast.load("model").training["interrupted"]


def test_the_identical_command_replaces_its_own_model(signal_at_call, tmp_path):
    run = partial(train, out="model", checkpoint="state", resume=True)
    for _ in range(2):
        signal_at_call(StepRunner, "run_epoch", 2, signal.SIGINT)
        assert run().interrupted and kgfast.load("model").training["interrupted"]
    for _ in range(2):  # the second run has no epoch left to train
        assert not run().interrupted
    assert kgfast.load("model").training["history"] == train().model.training["history"]
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("other_checkpoint", [None, "other"])
def test_resuming_never_replaces_another_runs_model(other_checkpoint):
    train(checkpoint="state", stop_after=1)
    train(out="model", checkpoint=other_checkpoint)
    for checkpoint in ("state", "new"):
        with pytest.raises(KgfastError, match="already holds a model"):
            train(out="model", checkpoint=checkpoint, resume=True)


@pytest.mark.parametrize("directory", ["state", "model"])
def test_resuming_removes_what_a_killed_save_left(directory, tmp_path, monkeypatch):
    run = partial(train, out="model", checkpoint="state", resume=True)
    fsync = os.fsync

    def exit_before_commit(descriptor):
        target = tmp_path / directory
        if target.exists() and os.path.samestat(os.fstat(descriptor), target.stat()):
            raise SystemExit
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fsync", exit_before_commit)
        patch.setattr(atomic, "_remove_staging", lambda _: None)  # a kill runs no cleanup
        run()
    assert any((tmp_path / directory).glob("*.safetensors"))
    run()
    manifest = json.loads((tmp_path / directory / "model.json").read_text())
    assert len(list((tmp_path / directory).iterdir())) == len(manifest["checksums"]) + 1
