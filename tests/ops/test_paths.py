from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from kgfast import ops
from kgfast.ops.backends.cpu import ISA_LEVELS
from kgfast.ops.backends.kernels import Ragged

pytestmark = pytest.mark.parametrize("backend", ISA_LEVELS, indirect=True)


def create_random_triples(nodes, relations, count, seed=0):
    triples = np.random.default_rng(seed).integers([nodes, relations, nodes], size=(count, 3))
    return torch.from_numpy(np.unique(triples, axis=0))


def enumerate_paths(relations, length):
    steps = (product(range(2 * relations), repeat=n) for n in range(length + 1))
    return torch.tensor(
        [
            [*path, *[-1] * (length - len(path))]
            for paths_of_length in steps
            for path in paths_of_length
        ]
    )


def compute_reference(triples, nodes, relations, seeds, paths):
    """[paths, nodes], by SciPy."""
    steps = []
    for relation in range(2 * relations):
        ends = triples[triples[:, 1] == relation % relations][:, ::2].numpy().T
        ends = ends[::-1] if relation >= relations else ends
        edges = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes))
        steps.append(sparse.diags_array(1 / edges.sum(1).clip(min=1)) @ edges)
    rows = []
    for path in paths.tolist():
        row = np.bincount(seeds, minlength=nodes) / max(1, len(seeds))
        for step in path:
            row = row @ steps[step] if step >= 0 else row
        rows.append(row)
    return torch.tensor(np.array(rows)).float()


def to_dense_features(walks, queries, paths, nodes):
    actual, sizes = torch.zeros(queries, paths, nodes), walks.offsets.diff()
    rows = (ids.repeat_interleave(sizes) for ids in walks[:2])
    return actual.index_put((*rows, walks.entities), walks.probabilities, accumulate=True)


@given(st.integers(1, 12), st.integers(0, 40), st.booleans(), st.booleans(), st.integers(1, 3))
def test_features_equal_sparse_products(
    backend, threads, nodes, count, has_hidden, has_times, thread_count
):
    threads(thread_count)
    triples, paths = create_random_triples(nodes, 2, count), enumerate_paths(2, 3)
    times, before = torch.arange(len(triples)).flip(0) % 5, torch.tensor([3, 9, 0, 2])
    seeds, offsets = torch.tensor([0, 5, 5, 7, 2]) % nodes, torch.tensor([0, 1, 4, 4, 5])
    hidden_offsets = torch.tensor([0, 3, 4, 4, 9]).clamp(max=len(triples))
    hidden = (triples[: hidden_offsets[-1]], hidden_offsets) if has_hidden else (None, None)
    graph = ops.path_graph(triples, nodes, 2, times)
    queries = ops.PathQueries(seeds, offsets, *hidden, before if has_times else None)
    expected = []
    for i in range(4):
        is_visible = (times < before[i]) | (not has_times)
        is_visible[hidden_offsets[i] : hidden_offsets[i + 1]] &= not has_hidden
        expected.append(
            compute_reference(
                triples[is_visible], nodes, 2, seeds[offsets[i] : offsets[i + 1]], paths
            )
        )
    expected, weights = torch.stack(expected), torch.randn(len(paths))
    actual = to_dense_features(ops.path_walk(graph, queries, paths), 4, len(paths), nodes)
    torch.testing.assert_close(actual, expected)
    scores = ops.add_path_scores_(torch.ones(4, nodes), graph, queries, paths, weights, roots=1)
    torch.testing.assert_close(scores, 1 + weights @ expected.sqrt(), atol=1e-4, rtol=1e-4)


def test_a_query_does_not_see_its_answer(backend):
    p1, p2, c, k, born, within, nat = *range(4), *range(3)
    triples = [[p1, born, c], [p2, born, c], [c, within, k], [p1, nat, k], [p2, nat, k]]
    paths = torch.tensor([[nat, -1, -1], [born, within, -1], [born, born + 3, nat]])
    query = ops.PathQueries(torch.tensor([p1]), hidden=torch.tensor([[p1, nat, k]]))
    walks = ops.path_walk(ops.path_graph(torch.tensor(triples), 4, 3), query, paths)
    assert to_dense_features(walks, 1, 3, 4)[0, :, k].tolist() == [0, 1, 0.5]


def test_a_budget_bounds_the_work_and_adds_no_bias(backend):
    # Each of 400 entities leads to one hub, and that to 3,000 others in 10 classes.
    members = torch.arange(500, 3500)
    triples = [[i, 0, 400] for i in range(400)] + [[400, 1, i] for i in members.tolist()]
    triples += [[i, 2, 410 + int(i**0.5) % 10] for i in members.tolist()]
    graph, paths = (
        ops.path_graph(torch.tensor(triples), 3500, 3),
        torch.tensor([[0, 1, -1], [0, 1, 2]]),
    )
    queries = ops.PathQueries(torch.arange(400))
    walks = ops.path_walk(graph, queries, paths, budget=50)
    assert walks.offsets.diff().max() <= 51
    sampled, exact = (
        to_dense_features(w, 400, 2, 3500)[:, 1, 410:420]
        for w in (walks, ops.path_walk(graph, queries, paths))
    )
    torch.testing.assert_close(sampled.mean(0), exact[0], atol=0.005, rtol=0)
    assert (sampled.std(0) > 0).all() and (sampled.std(0) < (3 * exact[0] / 50).sqrt()).all()
    alone = ops.path_walk(graph, ops.PathQueries(torch.tensor([7])), paths[1:], budget=50)
    assert torch.equal(to_dense_features(alone, 1, 1, 3500)[0, 0, 410:420], sampled[7])


@given(st.integers(1, 4), st.integers(0, 5))
def test_found_paths_are_those_that_reach_an_answer(backend, length, seed):
    triples = create_random_triples(9, 2, 16, seed)
    edges = triples.tolist() + [[t, r + 2, h] for h, r, t in triples.tolist()]
    pairs, supports = [(0, 1), (2, 5), (3, 3), (8, 4)], {}
    for start, answer in pairs:
        walks, reaching = [([start], ())], set()
        for _ in range(length):
            walks = [
                ([*visited, t], (*path, r))
                for visited, path in walks
                for h, r, t in edges
                if h == visited[-1] and [t] != visited[-2:-1]
            ]
            reaching |= {path for visited, path in walks if visited[-1] == answer}
        supports |= {path: supports.get(path, 0) + 1 for path in reaching}
    starts, answers = torch.tensor(pairs).T
    graph = ops.path_graph(triples, 9, 2)
    actual = ops.find_paths(graph, ops.PathQueries(starts), Ragged(None, answers), length)
    paths = [tuple(step for step in path if step >= 0) for path in actual.paths.tolist()]
    assert dict(zip(paths, actual.supports.tolist(), strict=True)) == supports


def test_negatives_are_at_the_papers_positions(backend):
    triples, paths = create_random_triples(150, 2, 900), enumerate_paths(2, 2)[1:]
    weights, allowed = torch.rand(len(paths)), torch.arange(150) != 9
    features = compute_reference(triples, 150, 2, [0], paths)
    scores = weights @ features
    ranked = [
        e for e in scores.argsort(descending=True).tolist() if scores[e] > 0 and e not in (3, 4, 9)
    ]
    actual = ops.path_examples(
        ops.path_graph(triples, 150, 2), ops.PathQueries(torch.tensor([0])), paths, weights,
        Ragged(None, torch.tensor([3])), known=Ragged(None, torch.tensor([4])), allowed=allowed,
        unreached=60,
    )  # fmt: skip
    expected = [3, *(ranked[i * (i + 1) // 2] for i in range(20) if i * (i + 1) // 2 < len(ranked))]
    assert len(expected) > 6 and scores[actual.entities[: len(expected)]].allclose(scores[expected])
    assert actual.counts[0] == 0 and actual.counts.sum().item() == pytest.approx(147)
    rows = sparse.csr_array(
        (actual.features, actual.paths, actual.offsets), (len(actual.entities), len(paths))
    )
    torch.testing.assert_close(torch.from_numpy(rows.toarray()), features.T[actual.entities])


@pytest.mark.parametrize("bad", [-2, 4, 2**32 + 1])
def test_bad_ids_are_named(backend, bad):
    graph, valid_ids, invalid_ids = (
        ops.path_graph(create_random_triples(4, 2, 9), 4, 2),
        torch.tensor([0]),
        torch.tensor([bad]),
    )
    for call in (
        lambda: ops.path_graph(torch.tensor([[0, 0, bad]]), 4, 2),
        lambda: ops.path_walk(graph, ops.PathQueries(invalid_ids), valid_ids[None]),
        lambda: ops.path_walk(graph, ops.PathQueries(valid_ids), invalid_ids[None]),
        lambda: ops.path_walk(
            graph, ops.PathQueries(valid_ids, hidden=invalid_ids.repeat(1, 3)), valid_ids[None]
        ),
        lambda: ops.find_paths(graph, ops.PathQueries(valid_ids), Ragged(None, invalid_ids), 2),
        lambda: ops.path_examples(
            graph,
            ops.PathQueries(valid_ids),
            valid_ids[None],
            torch.ones(1),
            Ragged(None, invalid_ids),
        ),
    ):
        with pytest.raises(IndexError, match=rf"{bad} is outside the range \[0, 4\)"):
            call()
