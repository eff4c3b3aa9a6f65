"""Sharded training, restarts and signals under torchrun. All traffic is on the loopback device."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import kgfast
from kgfast import distributed
from tests.ops.references import assert_near
from tests.training.launching import LOOPBACK, create_torchrun_command, find_free_port

SETTINGS = {
    "epochs": 3,
    "dim": 8,
    "shared_negatives": 32,
    "batch_size": 511,
    "hidden_dropout": 0,
    "samples": 0,
    "fast_products": False,
}


def create_arguments(directory, **overrides):
    flags = [f"--set={key}={value}" for key, value in (SETTINGS | overrides).items()]
    paths = ["--checkpoint", directory / "state", "--out", directory / "model", "--overwrite"]
    command = ["-m", "kgfast", "train", "demo", "--candidates=seen", "--resume", "--json"]
    return [*command, *flags, *paths]


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    command = [*create_torchrun_command(), "-m", "tests.training.distributed_worker", directory]
    process = subprocess.run(command, capture_output=True, text=True, env=LOOPBACK, timeout=300)
    assert process.returncode == 0, process.stderr
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


def test_every_rank_reports_a_mismatch_at_the_start(observations):
    for observed in observations:
        assert "same data, but rank 0 has 48 training triples" in observed["data"]
        assert "same setting lr, but rank 0 has 1.0 and rank 1 has 2.0" in observed["settings"]
        assert "do not share the `checkpoint` directory" in observed["checkpoint"]
        assert observed["agreement"] is None


def test_each_rank_takes_its_fraction_of_the_cores(observations):
    assert [observed["threads"] for observed in observations] == [2, 2]


def test_each_rank_and_epoch_has_its_own_dropout_stream(observations):
    assert len({draw for observed in observations for draw in observed["draws"]}) == 4


def test_ranks_agree_on_a_new_key_prefix_in_a_used_store():
    store, prefixes = dist.HashStore(), []
    store.set("kgfast/request/2", "token of a worker that died while it was joining")
    with ThreadPoolExecutor(3) as executor:
        for _ in range(2):
            prefixes += executor.map(
                distributed._agree_on_key_prefix, [store] * 3, range(3), [3] * 3
            )
    assert prefixes == [prefixes[0]] * 3 + [prefixes[3]] * 3 and prefixes[0] != prefixes[3]


def read_history(checkpoint):
    path = checkpoint / "model.json"
    return json.loads(path.read_text())["progress"]["history"] if path.exists() else []


def wait_until(condition, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def test_a_job_survives_a_killed_worker_and_sigterm_keeps_its_model(tmp_path):
    checkpoint, log_path = tmp_path / "state", tmp_path / "log"
    command = [
        *create_torchrun_command(),
        "--max-restarts=1",
        *create_arguments(tmp_path, epochs=10**5),
    ]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=LOOPBACK) as launcher,
    ):
        try:
            wait_until(lambda: read_history(checkpoint), launcher)
            psutil.Process(launcher.pid).children()[-1].kill()
            wait_until(lambda: "Resuming after epoch" in log_path.read_text(), launcher)
            history = read_history(checkpoint)
            wait_until(lambda: len(read_history(checkpoint)) > len(history), launcher)
        finally:
            launcher.send_signal(signal.SIGTERM)
    model = kgfast.load(tmp_path / "model")
    assert model.training["interrupted"] and model.training["history"][: len(history)] == history
    assert len(model.network.entities) == len(model.graph.entities)


@pytest.mark.parametrize("batches_per_step", [1, 4], ids=["half a batch each", "two batches each"])
def test_two_processes_match_one(tmp_path, batches_per_step):
    """One process starts, two resume and one ends, so that all use the same weights and batches."""
    options = {
        "candidates": "seen",
        "progress": False,
        "batches_per_step": batches_per_step,
        **SETTINGS,
    }
    resume_options = {"checkpoint": tmp_path / "state", "resume": True}
    kgfast.train("demo", stop_after=1, **resume_options, **options)
    process = subprocess.run(
        [
            *create_torchrun_command(),
            *create_arguments(tmp_path, batches_per_step=batches_per_step),
            "--stop-after=2",
        ],
        capture_output=True,
        text=True,
        env=LOOPBACK,
    )
    assert process.returncode == 0, process.stderr
    assert len(list((tmp_path / "state").glob("shard*.safetensors"))) == 2
    sharded, single = (
        kgfast.load(tmp_path / "model"),
        kgfast.train("demo", stop_after=2, **options).model,
    )
    assert sharded.training["history"] == [
        pytest.approx(row, rel=1e-3) for row in single.training["history"]
    ]
    assert_near(list(sharded.network.parameters()), list(single.network.parameters()), 2e-3)
    assert json.loads(process.stdout)["test"] == kgfast.evaluate(sharded).test
    assert sharded.calibration.weights == pytest.approx(single.calibration.weights, abs=0.05)
    resumed, uninterrupted = (
        kgfast.train("demo", **options, **extra).model.network for extra in (resume_options, {})
    )
    assert_near(list(resumed.parameters()), list(uninterrupted.parameters()), 2e-3)


def test_shards_differ_only_in_their_initial_entity_embeddings(tmp_path):
    zero_rates = {"epochs": 1, "lr": 1e-12, "row_lr": 1e-12}
    command = [*create_torchrun_command(), *create_arguments(tmp_path, **zero_rates)]
    process = subprocess.run(command, check=True, capture_output=True, env=LOOPBACK)
    model = kgfast.load(tmp_path / "model")
    embeddings = model.network.entities.detach()
    assert torch.pdist(embeddings).min() > 1e-3 * embeddings.std()
    # Each shard ranked its entities by its own copy of the other weights.
    assert json.loads(process.stdout)["test"] == kgfast.evaluate(model).test


def test_rows_may_be_sent_as_bfloat16(tmp_path):
    overrides = {"batches_per_step": 2, "fast_products": True}
    options = {"candidates": "seen", "progress": False, **SETTINGS, **overrides}
    kgfast.train("demo", stop_after=1, checkpoint=tmp_path / "state", **options)
    command = [*create_torchrun_command(), *create_arguments(tmp_path, **overrides)]
    subprocess.run(command, check=True, capture_output=True, env=LOOPBACK)
    single = kgfast.train("demo", **options).model
    losses = [
        [row["loss"] for row in m.training["history"]]
        for m in (kgfast.load(tmp_path / "model"), single)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


def test_a_dead_worker_ends_the_job_and_leaves_a_checkpoint(tmp_path):
    group = LOOPBACK | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, *create_arguments(tmp_path, epochs=10**5)]
    first, second = (
        subprocess.Popen(command, env=group | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    )
    try:
        while not (tmp_path / "state/model.json").exists() and first.poll() is None:
            time.sleep(0.1)
        second.kill()
        errors = first.communicate(timeout=60)[1]
    finally:
        first.kill(), second.kill(), second.communicate()
    assert first.returncode == 1 and "with --resume to" in errors and "Traceback" not in errors
    saved = json.loads((tmp_path / "state/model.json").read_text())["progress"]["history"]
    options = SETTINGS | {"epochs": 10**5, "stop_after": len(saved) + 1, "candidates": "seen"}
    resumed = kgfast.train("demo", checkpoint=tmp_path / "state", resume=True, **options)
    assert resumed.model.training["history"][:-1] == saved
