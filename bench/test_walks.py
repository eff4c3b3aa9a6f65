"""Seconds for ten million steps, in walks of 80 nodes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

from bench.graphs import convert_to_graph
from bench.peers.graphs import create_parallel_sampler
from kgfast import ops

LENGTH, STEPS = 80, 10**7


def create_threaded_sampler(network, starts, p, q):
    """One call from Python for each walk, in the threads that its Node2Vec class would use."""
    graph = object.__new__(pytest.importorskip("fastnode2vec").Graph)
    graph.indptr, graph.indices, graph.weighted = network.indptr, network.indices, False
    graph.node_names = np.arange(network.shape[0])

    def walk_from(part):
        return [graph.generate_random_walk(LENGTH, p, q, start) for start in part]

    def walks():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(walk_from, np.array_split(starts, len(starts) // 125)))

    return walks


@pytest.mark.parametrize(
    "implementation", ["kgfast", "fastnode2vec", "its bare sampler", "PecanPy"]
)
@pytest.mark.parametrize(("p", "q"), [(1.0, 1.0), (0.25, 0.25), (0.25, 4.0), (4.0, 0.25)])
def test_walks(request, measure, report, tmp_path, network, device, p, q, implementation):
    starts = np.random.default_rng(0).integers(network.shape[0], size=STEPS // (LENGTH - 1))
    if implementation == "kgfast":
        graph, starts = convert_to_graph(network, device), torch.from_numpy(starts).to(device)
        tables = ops.walk_tables(graph, biased=(p, q) != (1, 1))
        measure(lambda: ops.random_walk(graph, starts, LENGTH, p=p, q=q, tables=tables), rounds=5)
    elif implementation != "PecanPy":  # on a fifth of the walks
        pytest.importorskip("fastnode2vec")
        peer = (
            create_threaded_sampler if implementation == "fastnode2vec" else create_parallel_sampler
        )
        measure(peer(network, starts[: len(starts) // 5], p, q), rounds=3, times=5)
    else:  # in an environment of its own, since it needs NumPy 1
        if not (python := request.config.getoption("pecanpy")) or q > p or p > q:
            pytest.skip("needs --pecanpy; its biased step costs the same at any p and q")
        scipy.sparse.save_npz(tmp_path / "graph.npz", network, compressed=False)
        script = Path(__file__).with_name("pecanpy_walks.py")
        arguments = (tmp_path / "graph.npz", p, q, torch.get_num_threads())
        report(STEPS * float(subprocess.check_output([python, script, *map(str, arguments)])), "s")
