import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast import ops
from kgfast.ops.backends.cpu import CpuBackend
from kgfast.ops.core import registry
from tests.ops.graphs import create_random_graph, parse_graph, to_dense_matrix


def sample_walks(graph, starts, length, **options):
    starts = torch.as_tensor(starts, device=graph.offsets.device)
    return ops.random_walk(graph, starts, length, **options).cpu().long()


def assert_drawn_from(counts, probabilities):
    """Each row of counts is within five standard deviations of its expected value."""
    totals = counts.sum(-1, keepdim=True)
    probabilities = probabilities / probabilities.sum(-1, keepdim=True).clamp(min=1e-300)
    assert counts[probabilities == 0].sum() == 0
    assert (
        (counts - totals * probabilities).abs()
        <= 5 * (totals * probabilities * (1 - probabilities)).sqrt() + 3
    ).all()


def count_transitions(nodes, *columns):
    columns = [column[columns[-1] >= 0] for column in columns]
    counts = torch.zeros([nodes] * len(columns), dtype=torch.float64)
    return counts.index_put_(columns, counts.new_ones(()), accumulate=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("metapath", [(), (0, 2)])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (3, 0.5), (0.01, 1), (1e4, 1e4)])
def test_steps_have_their_exact_probabilities(backend, weighted, metapath, p, q):
    graph = create_random_graph(backend, 7, 45, weighted)
    walks = sample_walks(graph, torch.arange(7).repeat(1500), 6, p=p, q=q, metapath=metapath)
    adjoins = to_dense_matrix(graph._replace(weights=None)) > 0
    bias = torch.where(torch.eye(7, dtype=torch.bool), 1 / p, torch.where(adjoins, 1, 1 / q))
    for step in range(5):
        edges = to_dense_matrix(graph, torch.eye(3)[metapath[step % 2]] if metapath else None)
        current, following = walks[:, step], walks[:, step + 1]
        assert torch.equal(following < 0, (current < 0) | (edges.sum(1) == 0)[current])
        if step == 0:
            assert_drawn_from(count_transitions(7, current, following), edges)
        else:
            assert_drawn_from(
                count_transitions(7, walks[:, step - 1], current, following), edges * bias[:, None]
            )


@pytest.mark.parametrize(
    ("edges", "is_undirected", "p", "q", "probabilities"),
    [
        ("st tv tx vx vy", True, 2, 0.5, {"t": 1 / 7, "x": 2 / 7, "y": 4 / 7}),
        ("tv vx vy tx yt", False, 1, 0.25, {"x": 0.2, "y": 0.8}),
    ],
)
def test_known_biases(backend, edges, is_undirected, p, q, probabilities):
    graph, letters = parse_graph(backend, edges, is_undirected)
    walks = sample_walks(graph, [letters.index("t")] * 30000, 3, p=p, q=q)
    after = walks[walks[:, 1] == letters.index("v"), 2]
    assert_drawn_from(
        count_transitions(len(letters), after),
        torch.tensor([probabilities.get(x, 0.0) for x in letters]),
    )


def test_a_dangling_node_ends_the_walk(backend):
    graph = ops.Graph.from_edges(torch.tensor([[1, 2], [2, 3]]), 5).to(backend)
    assert sample_walks(graph, [1, 4], 5).tolist() == [[1, 2, 3, -1, -1], [4, -1, -1, -1, -1]]
    assert sample_walks(graph, [1], 1).tolist() == [[1]]
    edgeless = ops.Graph.from_edges(torch.zeros(2, 0, dtype=torch.int64), 2, torch.ones(0)).to(
        backend
    )
    assert sample_walks(edgeless, [1], 2, q=2).tolist() == [[1, -1]]
    assert sample_walks(graph, torch.zeros(0, dtype=torch.int64), 3).shape == (0, 3)


@given(
    st.lists(st.sampled_from([0, 1e-40, 1e-30, 1e-3, 1, 1, 2, 3.3, 1e30]), min_size=1, max_size=40)
)
def test_alias_tables_keep_the_weights(backend, weights):
    weights = torch.tensor(weights, dtype=torch.float32)
    table = ops.alias_table(weights.to(backend)).cpu()
    weights[weights < 1e-38] = 0
    if weights.sum() == 0:
        assert (table >> 32 == -1).all()
        return
    keep_probabilities = (table & 2**32 - 1).double() / 2**32
    probabilities = keep_probabilities.index_add(0, table >> 32, 1 - keep_probabilities) / len(
        weights
    )
    torch.testing.assert_close(
        probabilities, weights.double() / weights.double().sum(), rtol=0, atol=1e-8
    )
    assert probabilities[weights == 0].sum() == 0


@pytest.mark.parametrize("options", [{}, {"p": 0.2, "q": 3}, {"q": 0.3, "metapath": [1, 0]}])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_seed_gives_the_same_walks_everywhere(backend, threads, monkeypatch, weighted, options):
    starts = torch.arange(3000) % 50
    threads(3)
    graph = create_random_graph(backend, 50, 900, weighted)
    walks = sample_walks(graph, starts, 40, seed=7, **options)
    assert torch.equal(
        walks[1000:1100], sample_walks(graph, starts[1000:1100], 40, seed=7, first=1000, **options)
    )
    assert not torch.equal(walks[:100], sample_walks(graph, starts[:100], 40, seed=8, **options))
    threads(1)
    monkeypatch.undo()
    monkeypatch.setenv("KGFAST_ISA", "baseline")
    assert isinstance(registry.get_backend(starts), CpuBackend)
    assert torch.equal(walks, sample_walks(graph.to("cpu"), starts, 40, seed=7, **options))


@pytest.mark.parametrize("options", [{}, {"p": 0.1}, {"metapath": [2, 1]}])
def test_relations_lie_between_the_nodes(backend, options):
    graph = create_random_graph(backend, 12, 50)
    walks = sample_walks(graph, torch.arange(12).repeat(50), 4, with_relations=True, **options)
    steps = torch.cat([walks[:, i : i + 3] for i in (0, 2, 4)])
    assert torch.equal(steps[:, 1] < 0, steps[:, 2] < 0)
    edges = torch.stack([graph.get_sources(), graph.relations + 12, graph.neighbours], 1).tolist()
    taken = {tuple(step) for step in steps.tolist() if step[2] >= 0}
    assert len(taken) > 10 and taken <= set(map(tuple, edges))


@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
@pytest.mark.parametrize("q", [1, 2])
def test_bad_ids_are_named(backend, bad, q):
    graph, _ = parse_graph(backend, "ab bc ca")
    message = rf"{bad} is outside the range \[0, 3\)"
    with pytest.raises(IndexError, match=message):
        sample_walks(graph, [0, bad], 3, q=q)
    with pytest.raises(IndexError, match=message):
        sample_walks(
            graph._replace(neighbours=torch.tensor([1, bad, 0], device=backend)), [0], 4, q=q
        )
    with pytest.raises(IndexError, match=message):
        ops.Graph.from_edges(torch.tensor([[0], [bad]]), 3)


def test_bad_graphs_and_tables_are_refused(backend):
    graph, _ = parse_graph(backend, "ab ac bc ca")
    for weight in (-1.0, torch.nan, torch.inf):
        with pytest.raises(ValueError, match="finite and not negative"):
            sample_walks(graph._replace(weights=torch.full((4,), weight, device=backend)), [0], 2)
    with pytest.raises(IndexError, match="offset 9"):
        sample_walks(graph._replace(offsets=torch.tensor([0, 9, 3, 4], device=backend)), [0], 2)
    with pytest.raises(ValueError, match="ascending"):
        sample_walks(graph._replace(neighbours=graph.neighbours[[1, 0, 2, 3]]), [0], 3, q=2)
    with pytest.raises(ValueError, match="another graph or kind"):
        sample_walks(graph, [0], 3, q=2, tables=ops.walk_tables(graph))
    with pytest.raises(ValueError, match="relations"):
        sample_walks(graph, [0], 3, metapath=[0])
    with pytest.raises(ValueError, match="p and q"):
        sample_walks(graph, [0], 3, p=0)
