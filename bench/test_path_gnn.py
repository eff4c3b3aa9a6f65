"""A path GNN's layer beside PyTorch Geometric's message passing, and the latency of one query."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import kgfast
from bench.graphs import generate_power_law_triples
from kgfast import ops
from kgfast.nn import NBFNetConv, PathStates, QueryGraph

QUERY_COUNT, CHANNELS = 8, 32
IMPLEMENTATIONS = ["kgfast", "PyG", "PyG compiled"]


def create_layer_step(
    graph: kgfast.KnowledgeGraph, implementation: str, device: str
) -> Callable[[], torch.Tensor]:
    """Returns a forward and backward pass in which every node sends, which is our worst case."""
    torch.manual_seed(0)
    node_count, relation_count = len(graph.entities), len(graph.relations)
    triples = torch.tensor(graph.train, device=device)
    plan = ops.propagation_plan(triples, node_count, relation_count)
    layer = NBFNetConv(CHANNELS, relation_count).to(device)
    sources = torch.arange(QUERY_COUNT, device=device)
    queries = torch.randn(QUERY_COUNT, CHANNELS, device=device)
    h = torch.randn(QUERY_COUNT, node_count, CHANNELS, device=device)
    if implementation == "kgfast":
        h = h.flatten(0, 1).requires_grad_()
        states = PathStates(ops.Frontier.from_all_nodes(QUERY_COUNT, plan), h)
        module, inputs = layer, (QueryGraph(plan, relation_count, sources), queries, states)
    else:
        from bench.peers.propagation import PyGNBFNetConv

        h = h.transpose(0, 1).contiguous().requires_grad_()
        boundary = torch.zeros_like(h).index_put_((sources, sources), queries)
        edges = torch.stack([plan.get_sources(), plan.neighbours.long()]), plan.relations.long()
        module, inputs = PyGNBFNetConv(layer), (h, boundary, *edges)
        inputs += (plan.offsets.diff()[:, None, None] + 1.0,)
        if implementation == "PyG compiled":
            module = torch.compile(module)

    def run_step() -> torch.Tensor:
        out = module(*inputs)
        values = out.values if isinstance(out, PathStates) else out
        torch.autograd.grad(values, [h, *layer.parameters()], values.detach())
        return values.detach()

    return run_step


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_layer(measure, graph, device, implementation):
    step = create_layer_step(graph, implementation, device)
    if implementation != "kgfast":
        expected = create_layer_step(graph, "kgfast", device)().view(QUERY_COUNT, -1, CHANNELS)
        torch.testing.assert_close(step().transpose(0, 1), expected, atol=1e-3, rtol=1e-3)
    measure(step, rounds=15 if implementation == "kgfast" else 3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_layer_memory(report, graph, implementation):
    """The peak of torch's allocations in a step. Resident memory would also count the compiler."""
    step = create_layer_step(graph, implementation, "cpu")
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    report(max(accumulate(changes)) / 2**20, "MiB")


@pytest.mark.parametrize("implementation", ["kgfast"])
@pytest.mark.parametrize("size", ["fb15k-237", "five million"])
def test_one_query(report, graph, size, implementation):
    """The median over 200 queries, by a briefly trained model of the default shape."""
    if size == "five million":
        triples = generate_power_law_triples(5_000_000, 50, 10_000_000)
        heads = triples["head"].to_numpy().copy()
        heads[:5_000_000] = range(5_000_000)  # so that every node is in the graph
        graph = kgfast.load_graph(triples.set_column(0, "head", [heads]))
    graph = replace(graph, valid=graph.valid[:20], test=graph.test[:0])
    model = kgfast.train(graph, "nbfnet", epochs=1, queries=100, refit=False, progress=False).model
    session, times = kgfast.InferenceSession(model), []
    for head, relation, _ in graph.train[:: len(graph.train) // 200]:
        names = graph.entities.ids[head].as_py(), graph.relations.ids[relation].as_py()
        start_time = time.perf_counter()
        session.predict(head=names[0], relation=names[1])
        times.append(time.perf_counter() - start_time)
    report(1000 * statistics.median(times), "ms")
