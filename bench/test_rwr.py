"""Seconds per source at restart 0.15, for all the scores and an L1 error of at most 1e-5.

Each side's matrix or plan is made beforehand, and each stops at the loosest of its own tolerances
that meets that error against a float64 solution. igraph has no tolerance to set.
"""

import numpy as np
import pytest
import scipy.sparse
import torch

from bench.graphs import convert_to_graph
from bench.peers.graphs import RESTART, create_power_solver, create_transition_matrix
from kgfast import ops

ERROR = 1e-5


@pytest.fixture(scope="module")
def transitions(network):
    return create_transition_matrix(network, np.float64)


def create_solver(implementation, network, transitions, seeds, device):
    if implementation == "kgfast":
        graph, seeds = convert_to_graph(network, device), torch.from_numpy(seeds).to(device)
        plan = ops.rwr_plan(graph)
        return lambda tolerance: ops.rwr(graph, seeds, tolerance=tolerance, plan=plan).scores
    return create_power_solver(implementation, transitions, seeds, device)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("implementation", ["kgfast", "torch CSR", "SciPy", "igraph"])
@pytest.mark.parametrize("sources", ["one", "many"])
def test_rwr(measure, network, transitions, device, sources, implementation):
    is_small = network.shape[0] < 10**5
    batch_size = 64 if device.type == "cuda" else 256 if is_small else 32
    count = 1 if sources == "one" else batch_size
    if device.type == "cuda" and implementation in ("SciPy", "igraph"):
        pytest.skip("it has no GPU code")
    seeds = np.random.default_rng(0).integers(network.shape[0], size=count)
    if implementation == "igraph":
        if count > 1:
            pytest.skip("it solves one source at a time")
        edges = np.column_stack(scipy.sparse.triu(network).nonzero())
        graph = pytest.importorskip("igraph").Graph(network.shape[0], edges)
        options = {"damping": 1 - RESTART, "reset_vertices": seeds.tolist()}
        measure(lambda: graph.personalized_pagerank(**options), 5 if is_small else 1, warm_up=0)
        return
    exact = create_solver("torch CSR", network, transitions, seeds[:2], device)(1e-8).cpu()
    transitions = transitions.astype(np.float32)
    trial = create_solver(
        "kgfast" if implementation == "kgfast" else "torch CSR",
        network,
        transitions,
        seeds[:2],
        device,
    )
    tolerances = (
        [1e-3 / 2**i for i in range(14)]
        if implementation == "kgfast"
        else [4e-5 / 2**i for i in range(9)]
    )
    tolerance = next(t for t in tolerances if (trial(t).cpu() - exact).abs().sum(1).max() <= ERROR)
    solve = create_solver(implementation, network, transitions, seeds, device)
    rounds = (50 if count == 1 else 5) if is_small else (3 if count == 1 else 1)
    warm_up = int(is_small or device.type == "cuda")
    measure(lambda: solve(tolerance), rounds, times=1 / count, warm_up=warm_up)


@pytest.mark.parametrize("implementation", ["kgfast", "exact"])
def test_local_rwr(measure, network, implementation):
    graph, seed = convert_to_graph(network), torch.tensor([77])
    plan = ops.rwr_plan(graph)
    local, exact = (ops.rwr(graph, seed, top=10, local=x, plan=plan) for x in (True, False))
    shared = len(set(local.ids[0].tolist()) & set(exact.ids[0].tolist()))
    print(f"\nlocal: {shared} of the top 10, and {local.errors.item():.2f} of the mass missing")
    measure(
        lambda: ops.rwr(graph, seed, top=10, local=implementation == "kgfast", plan=plan), rounds=5
    )
