"""The sampled softmax on a power-law graph of 5 million entities and 20 million triples, at dim
128."""

import json
import os
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from bench.graphs import generate_power_law_triples
from bench.processes import KGFAST, run

ENTITIES, TRIPLE_COUNT = 5_000_000, 20_000_000


@pytest.fixture(scope="module")
def triples(tmp_path_factory):
    table, path = (
        generate_power_law_triples(ENTITIES, 100, TRIPLE_COUNT),
        tmp_path_factory.mktemp("large") / "f.parquet",
    )
    heads = table["head"].to_numpy().copy()
    heads[:ENTITIES] = np.arange(ENTITIES)  # so that every entity has a fact
    pq.write_table(table.set_column(0, "head", [heads]), path)
    return path


def measure_steps(triples, implementation, *launcher, **variables):
    done = run(
        sys.executable,
        *launcher,
        "-m",
        "bench.scale",
        triples,
        implementation,
        env=os.environ | variables,
    )
    return json.loads(done.lines[-1]) | {"peak": done.peak}


@pytest.mark.parametrize("implementation", ["kgfast", "plain PyTorch", "PyTorch-BigGraph"])
def test_sampled_steps(report, triples, implementation):
    """A triple is two rows, one for each side."""
    if implementation == "PyTorch-BigGraph":
        pytest.importorskip("torchbiggraph")
        lines = run(
            sys.executable,
            "-m",
            "bench.biggraph",
            triples,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        ).lines
        edges, seconds = re.search(r"Processed (\d+) edges in ([\d.]+) s", "".join(lines)).groups()
        report(1e6 * float(seconds) / (2 * int(edges)), "s per million rows")
        return
    report(1e6 / measure_steps(triples, implementation)["rows"], "s per million rows")


@pytest.mark.parametrize("implementation", ["kgfast", "one process"])
def test_two_processes_of_one_thread(report, triples, implementation):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result = measure_steps(
        triples,
        "kgfast",
        *torchrun * (implementation == "kgfast"),
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    report(1e6 / result["rows"], "s per million rows")
    for key, unit in (
        ("table", "MB of tables"),
        ("peak", "MB at the peak"),
        ("sent", "MB sent a step"),
    ):
        report(result[key] / 1e6, f"{unit}, each")


@pytest.mark.parametrize("implementation", ["kgfast", "tables, state and triples"])
def test_an_epoch_by_the_command(report, triples, tmp_path, implementation):
    if implementation != "kgfast":
        report((4 * 131 * ENTITIES + 24 * TRIPLE_COUNT) / 1e6, "MB")
        return
    done = run(KGFAST, "train", triples, "--epochs=1", "--out", tmp_path)
    report(done.peak / 1e6, "MB")
    report(done.seconds, "s")
    report(run(KGFAST, "predict", tmp_path, "--head=7", "--relation=0").seconds, "s to predict")
