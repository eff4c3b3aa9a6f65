import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kgfast.ops import filtered_rank, top_k
from tests.ops import references
from tests.ops.references import BAD_IDS

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 300))


def to_ragged(mask):
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    return *mask.nonzero().T, offsets


def create_inputs(device, queries, width, count, spread):
    """Integers, so that float32 scores are exact and full of ties and near ties.

    The shared offset makes the gaps between scores far smaller than 16-bit rounding.
    """
    with torch.device(device):
        query = torch.randint(-60, 61, (queries, width)).float()
        candidates = (
            torch.randint(-spread, spread + 1, (count, width)) + torch.randint(2001, (width,))
        ).float()
        bias = torch.randint(-3, 4, (count,)).float()
        known, allowed = torch.rand(queries, count) < 0.2, torch.rand(count) < 0.9
    _, ids, offsets = to_ragged(known)
    options = {"known": ids, "known_offsets": offsets, "allowed": allowed}
    return (query, candidates, bias, known, allowed), options


@given(shape=SHAPES, spread=st.sampled_from([0, 1, 500]), thread_count=st.integers(1, 3))
@example(shape=(70, 65, 2100), spread=1, thread_count=2)
def test_ranks_are_exact(backend, threads, shape, spread, thread_count):
    threads(thread_count)
    inputs, options = create_inputs(backend, *shape, spread)
    rows, target, offsets = to_ragged(torch.rand(inputs[3].shape, device=backend) < 2 / shape[2])
    ranks = filtered_rank(*inputs[:2], target, inputs[2], target_offsets=offsets, **options)
    assert torch.equal(ranks, references.filtered_rank(*inputs, rows, target))


@given(shape=SHAPES, spread=st.sampled_from([0, 1, 500]), k=st.integers(0, 40))
@example(shape=(70, 65, 2100), spread=1, k=10)
def test_top_k_is_exact(backend, shape, spread, k):
    inputs, options = create_inputs(backend, *shape, spread)
    actual = top_k(*inputs[:2], k, inputs[2], **options)
    assert all(map(torch.equal, actual, references.top_k(*inputs, k)))


@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**40])
def test_any_scale(backend, scale):
    (query, candidates, *_), _ = create_inputs(backend, 9, 20, 100, 1)
    expected = top_k(query, candidates, 100)[1]
    assert torch.equal(top_k(query * scale, candidates * 2**-20, 100)[1], expected)


def test_many_targets_for_one_query(backend):
    inputs, options = create_inputs(backend, 2, 5, 40, 500)
    rows, target, offsets = to_ragged(torch.ones_like(inputs[3]))
    ranks = filtered_rank(*inputs[:2], target, inputs[2], target_offsets=offsets, **options)
    assert torch.equal(ranks, references.filtered_rank(*inputs, rows, target))


def test_known_ids_may_repeat_in_any_order(backend):
    with torch.device(backend):
        query, candidates = torch.ones(1, 1), torch.arange(7.0)[:, None]
        options = {"known": torch.tensor([6, 0, 3, 6]), "known_offsets": torch.tensor([0, 4])}
        assert filtered_rank(query, candidates, torch.tensor([0]), **options).tolist() == [5]
    assert top_k(query, candidates, 5, **options)[1].tolist() == [[5, 4, 2, 1, -1]]


@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("fill", [torch.randn, torch.zeros])
def test_ties_take_the_mean_rank(backend, rows, fill):
    query, candidates = (
        torch.randn(rows, 50, device=backend),
        fill(50, device=backend).expand(5, 50),
    )
    target = torch.arange(rows, device=backend) % 5
    assert filtered_rank(query, candidates, target).tolist() == [3] * rows


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("rows", [1, 9])
def test_scores_must_be_finite(backend, value, position, rows):
    query, candidates, bias, *_ = tensors = create_inputs(backend, rows, 4, 7, 1)[0]
    tensors[position].view(-1)[2] = value
    with pytest.raises(FloatingPointError, match="NaN"):
        filtered_rank(query, candidates, torch.zeros(rows, device=backend).long(), bias)
    with pytest.raises(FloatingPointError, match="NaN"):
        top_k(query, candidates, 2, bias)


@pytest.mark.parametrize("bad", BAD_IDS)
def test_bad_ids(backend, bad):
    with torch.device(backend):
        vectors = torch.randn(1, 4), torch.randn(7, 4)
        valid_ids, ids, offsets = torch.tensor([1]), torch.tensor([bad]), torch.tensor([0, 1])
    for call in (
        lambda: filtered_rank(*vectors, ids),
        lambda: filtered_rank(*vectors, valid_ids, known=ids, known_offsets=offsets),
        lambda: top_k(*vectors, 2, known=ids, known_offsets=offsets),
    ):
        with pytest.raises(IndexError, match=rf"{bad} .* \[0, 7\)"):
            call()


@pytest.mark.parametrize("offsets", [[0, 3, 2], [1, 1, 2], [0, 1, 1], [0, -1, 2], [0, 1, 9]])
def test_bad_offsets(backend, offsets):
    with torch.device(backend), pytest.raises(IndexError, match="rise from 0 to 2"):
        vectors = torch.randn(2, 4), torch.randn(7, 4)
        filtered_rank(*vectors, torch.tensor([1, 2]), target_offsets=torch.tensor(offsets))


def test_no_queries(backend):
    with torch.device(backend):
        vectors = torch.randn(0, 4), torch.randn(7, 4, requires_grad=True)
        assert filtered_rank(*vectors, torch.zeros(0).long()).shape == (0,)
    scores, ids = top_k(*vectors, 3)
    assert ids.shape == (0, 3) and not scores.requires_grad


@given(shape=SHAPES, thread_count=st.integers(1, 3))
@example(shape=(5, 1, 70_000), thread_count=2)
def test_ready_scores_with_many_ties(backend, threads, shape, thread_count):
    threads(thread_count)
    (query, candidates, *rest), options = create_inputs(backend, *shape, 1)
    scores, target = query @ candidates.T, torch.randint(shape[2], shape[:1], device=backend)
    rows = torch.arange(len(query), device=backend)
    ranks = filtered_rank(scores, None, target, rest[0], **options)
    assert torch.equal(ranks, references.filtered_rank(query, candidates, *rest, rows, target))
    best = top_k(scores, None, 7, rest[0], **options)
    assert all(map(torch.equal, best, references.top_k(query, candidates, *rest, 7)))
