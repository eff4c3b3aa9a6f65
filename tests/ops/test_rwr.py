import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast import ops
from tests.ops.graphs import create_random_graph, parse_graph, to_dense_matrix


def solve_directly(graph, starts, restart, relation_weights=None):
    """Rows of `starts` are seed distributions."""
    weights = to_dense_matrix(graph, relation_weights)
    transitions = weights / weights.sum(1, keepdim=True).clamp(min=1e-300)
    system = torch.eye(graph.nodes) - (1 - restart) * transitions.T
    scores = torch.linalg.solve(system, starts.T.double()).T
    return scores / scores.sum(
        1, keepdim=True
    )  # which sends a dangling node's mass back to the seeds


@given(
    nodes=st.integers(1, 60),
    edges=st.integers(0, 200),
    sets=st.sampled_from([1, 2, 3, 16, 35]),
    restart=st.sampled_from([0.15, 0.5, 1.0]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_matches_a_direct_solution(backend, nodes, edges, sets, restart, flags):
    weighted, by_relation, local = flags
    torch.manual_seed(0)
    graph = create_random_graph(backend, nodes, edges, weighted)
    seeds, weights = torch.randint(nodes, (sets, 3)), torch.rand(sets, 3)
    factors = torch.tensor([2.0, 0.0, 0.5], device=backend) if by_relation else None
    exact = solve_directly(
        graph, torch.zeros(sets, nodes).scatter_add(1, seeds, weights), restart, factors
    )
    actual = ops.rwr(
        graph, seeds.view(-1).to(backend), torch.arange(0, 3 * sets + 1, 3, device=backend),
        seed_weights=weights.view(-1).to(backend), relation_weights=factors, restart=restart,
        local=local, tolerance=1e-9 if local else 1e-6,
    )  # fmt: skip
    assert (actual.scores.cpu() - exact).abs().sum(1).max() < 2e-6


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("tolerance", [1e-1, 1e-3])
def test_the_reported_error_is_a_bound(backend, local, tolerance):
    graph = create_random_graph(backend, 80, 200)
    actual = ops.rwr(graph, torch.arange(20, device=backend), tolerance=tolerance, local=local)
    errors = (actual.scores.cpu() - solve_directly(graph, torch.eye(80)[:20], 0.15)).abs().sum(1)
    assert errors.max() > 1e-7 and (errors <= actual.errors.cpu() + 1e-6).all()
    assert local or actual.errors.max() <= tolerance


@pytest.mark.parametrize("local", [False, True])
def test_dangling_nodes_return_to_the_seeds(backend, local):
    graph, _ = parse_graph(backend, "ab bc da")
    seed = torch.tensor([0], device=backend)
    scores = ops.rwr(graph, seed, restart=0.5, local=local).scores
    torch.testing.assert_close(scores.cpu(), torch.tensor([[4, 2, 1, 0]]) / 7, rtol=0, atol=1e-6)
    best = ops.rwr(graph, seed, restart=0.5, local=local, top=5)
    assert best.ids.tolist() == [[0, 1, 2, -1, -1]] and best.scores[0, 3:].tolist() == [0, 0]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("isolated", [0, 2_000_000])
def test_tolerance_does_not_grow_with_the_graph(device, isolated, local):
    ring = torch.stack([torch.arange(10), (torch.arange(10) + 1) % 10])
    graph = ops.Graph.from_edges(ring, 10 + isolated).to(device)
    best = ops.rwr(graph, torch.tensor([0], device=device), top=1, local=local)
    assert best.scores.item() == pytest.approx(0.15 / (1 - 0.85**10), abs=5e-7)


@pytest.mark.parametrize("sets", [1, 3])
def test_a_hub_keeps_its_precision(device, threads, sets):
    threads(2)
    leaves = torch.arange(1, 300_001, device=device)
    spokes = torch.stack([leaves * 0, leaves])
    graph = ops.Graph.from_edges(torch.cat([spokes, spokes.flip(0)], 1), 300_001)
    best = ops.rwr(graph, leaves[:sets] * 0, top=1)
    assert best.scores[:, 0].tolist() == pytest.approx([1 / 1.85] * sets, abs=3e-6)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("sets", [1, 40])
def test_top_lists_the_best_allowed_nodes(backend, sets, local):
    graph = create_random_graph(backend, 50, 300)
    seeds, allowed = torch.arange(sets, device=backend), (torch.arange(50) % 3 > 0).to(backend)
    scores = ops.rwr(graph, seeds, local=local).scores * allowed
    best = ops.rwr(graph, seeds, local=local, top=7, allowed=allowed, plan=ops.rwr_plan(graph))
    torch.testing.assert_close(best.scores, scores.topk(7).values)
    torch.testing.assert_close(best.scores, scores.gather(1, best.ids.clamp(min=0)))


@pytest.mark.parametrize("sets", [1, 70])
def test_threads_agree(threads, sets):
    graph, results = create_random_graph("cpu", 5000, 400_000, weighted=True), []
    for count in (1, 3):
        threads(count)
        results.append(ops.rwr(graph, torch.arange(sets)).scores)
    assert (results[0] - results[1]).abs().sum(1).max() < 1e-6


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_bad_ids_are_named(backend, bad, local):
    graph, _ = parse_graph(backend, "ab bc ca")
    ids, message = (
        torch.tensor([1, bad, 0], device=backend),
        rf"{bad} is outside the range \[0, 3\)",
    )
    with pytest.raises(IndexError, match=message):
        ops.rwr(graph, ids, local=local)
    with pytest.raises(IndexError, match=message):
        ops.rwr(graph._replace(neighbours=ids), ids[:1], local=local)
    with pytest.raises(IndexError, match=f"{bad} is outside the range"):
        ops.rwr(
            graph._replace(relations=ids), ids[:1], relation_weights=ids.abs().float(), local=local
        )


def test_bad_arguments_are_refused(backend):
    graph, _ = parse_graph(backend, "ab bc ca")
    seeds = torch.tensor([0, 1], device=backend)
    for local in (False, True):
        with pytest.raises(ValueError, match="finite and not negative"):
            ops.rwr(graph._replace(weights=-torch.ones(3, device=backend)), seeds, local=local)
    with pytest.raises(ValueError, match="every set needs a seed"):
        ops.rwr(graph, seeds, torch.tensor([0, 2, 2], device=backend))
    with pytest.raises(IndexError, match="offsets"):
        ops.rwr(graph, seeds, torch.tensor([0, 2**63 - 1, -2, 2], device=backend))
    typed, factors = (
        create_random_graph(backend, 3, 9, weighted=True),
        torch.ones(3, device=backend),
    )
    for plan in (ops.rwr_plan(typed), ops.rwr_plan(typed, 2 * factors)):
        with pytest.raises(ValueError, match="other relation weights"):
            ops.rwr(typed, seeds, relation_weights=factors, plan=plan)
    with pytest.raises(ValueError, match="another graph"):
        ops.rwr(graph, seeds, plan=ops.rwr_plan(create_random_graph(backend, 3, 9)))
    with pytest.raises(ValueError, match="restart"):
        ops.rwr(graph, seeds, restart=0.0)
