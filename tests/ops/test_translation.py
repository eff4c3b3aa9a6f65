"""The ops under TransE and its descriptions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kgfast import ops
from kgfast.ops.internal.dropout import dropout
from tests.ops.references import assert_near, compute_gradients
from tests.ops.test_relational import create_parameter


def create_descriptions(device, entities, words):
    """Counts [entities, words], and the same as a Graph. Entity 0 has no words."""
    counts = torch.randint(-3, 3, (entities, words)).relu().float()
    counts[0] = 0
    offsets = F.pad(counts.count_nonzero(1).cumsum(0), (1, 0))
    return counts.to(device), ops.Graph(offsets, counts.nonzero()[:, 1], counts[counts > 0]).to(
        device
    )


@pytest.mark.parametrize("weighting", ["mean", "table", "factored"])
@given(
    st.integers(1, 40), st.integers(1, 12), st.sampled_from([0, 1, 9]), st.sampled_from([1.0, 40.0])
)
def test_pooling(backend, weighting, width, words, rows, sharpness):
    torch.manual_seed(0)
    counts, descriptions = create_descriptions(backend, 5, words)
    entities, relations = (
        torch.randint(5, (rows,), device=backend),
        torch.randint(3, (rows,), device=backend),
    )
    vectors, importance, logs = create_parameter(backend, words, width), None, 0
    if weighting != "mean":
        importance = (
            (sharpness * create_parameter(backend, 3, words if weighting == "table" else width))
            .detach()
            .requires_grad_()
        )
        logs = (importance if weighting == "table" else importance.double() @ vectors.double().T)[
            relations
        ]
    weights = (counts[entities].double().log().clamp(min=-1e9) + logs).softmax(1)
    expected = (weights * counts[entities].any(1, keepdim=True)) @ vectors.double()
    actual = ops.description_pool(descriptions, vectors, entities, relations, importance, weighting)
    leaves, upstream = [vectors] + [importance] * (importance is not None), torch.randn_like(actual)
    assert_near([actual], [expected], 1e-4)
    for a, b in zip(
        *(compute_gradients((x * upstream).sum(), leaves) for x in (actual, expected)), strict=True
    ):
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-4 * sharpness * width)


def test_pooled_gradients_repeat_at_any_thread_count(threads):
    _, descriptions = create_descriptions("cpu", 50, 40)
    leaves, results = [create_parameter("cpu", 40, 33), create_parameter("cpu", 7, 33)], []
    entities, relations = torch.randint(50, (900,)), torch.randint(7, (900,))
    for count in (1, 3):
        threads(count)
        out = ops.description_pool(
            descriptions, leaves[0], entities, relations, leaves[1], "factored"
        )
        results.append(compute_gradients(out.square().sum(), leaves))
    assert all(map(torch.equal, *results))


@given(st.integers(2, 40), st.integers(1, 4), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_margin_loss(backend, width, negatives, norm, has_text, unit_length):
    torch.manual_seed(0)
    ids = torch.randint(6, (7, 2 + negatives), device=backend)
    entities, relations, text = (
        create_parameter(backend, rows, width) for rows in (6, 3, ids.numel())
    )
    relation_ids, backward = torch.randint(3, (7,), device=backend), ids[:, 2] > 2
    shifts = relations[relation_ids] * (1 - 2 * backward[:, None])

    def compute_distances(rows):
        return (rows[:, :1] + shifts[:, None] - rows[:, 1:]).norm(norm, dim=2)

    alpha = 0.7 if has_text else 1
    f = alpha * compute_distances((F.normalize(entities) if unit_length else entities)[ids])
    f = f + (1 - alpha) * compute_distances(text.view(*ids.shape, width))
    expected = (0.5 + f[:, :1] - f[:, 1:]).relu().mean()
    triples, rules = (
        ops.Corruptions(ids, relation_ids, backward),
        ops.MarginRules(0.5, norm, unit_length, 0.7),
    )
    actual = ops.margin_gradients(entities, relations, triples, rules, text if has_text else None)
    gradients = [
        torch.zeros_like(entities).index_add(0, actual.ids.clamp(min=0), actual.rows),
        torch.zeros_like(relations).index_add(
            0, actual.relation_ids.clamp(min=0), actual.relations
        ),
        actual.text,
    ][: 2 + has_text]
    assert_near([actual.loss], [expected])
    assert_near(
        gradients, compute_gradients(expected, [entities, relations, text][: 2 + has_text]), 1e-3
    )


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_a_sparse_step_equals_a_dense_step(backend, name):
    rows, results = torch.tensor([4, 1, 4, 7, 4], device=backend), []
    for sparse_rows in (None, rows):
        torch.manual_seed(0)
        weight, gradient, square = (torch.rand(n, 21).to(backend) for n in (9, 5, 9))
        if sparse_rows is None:
            gradient = torch.zeros_like(weight).index_add(0, rows, gradient)
        state = [square] * (name == "adagrad")
        ops.optimizer_step_(
            name, weight, gradient, state, weight.new_ones(1), rows[:1], rows=sparse_rows
        )
        results.append([weight, square])
    assert_near(*results)


@pytest.mark.parametrize("metric", ["l1", "precomputed"])
@given(
    st.sampled_from([1, 7, 30]),
    st.integers(1, 70),
    st.sampled_from([1, 33, 1100]),
    st.sampled_from([0, 1000]),
)
def test_ranks_by_distance_and_by_precomputed_scores(backend, metric, queries, width, count, shift):
    """Integers make ties, and sums that are exact. The shift tests the screening's bound."""
    torch.manual_seed(0)
    query, candidates = (
        torch.randint(-3, 4, (n, width)).float().to(backend) + shift for n in (queries, count)
    )
    bias, target = (
        torch.randint(3, (count,), device=backend).float(),
        torch.randint(count, (queries,), device=backend),
    )
    allowed, precomputed = (
        torch.arange(count, device=backend) % 5 < 4,
        -torch.cdist(query, candidates, 1),
    )
    operands, options = (
        ((query, candidates), {"metric": "l1"}) if metric == "l1" else ((precomputed, None), {})
    )
    scores = precomputed + bias
    target_scores, competitors = (
        scores.gather(1, target[:, None]),
        allowed & ~F.one_hot(target, count).bool(),
    )
    expected = (
        1
        + ((scores > target_scores) & competitors).sum(1)
        + ((scores == target_scores) & competitors).sum(1) / 2
    )
    assert (
        ops.filtered_rank(*operands, target, bias, allowed=allowed, **options).tolist()
        == expected.tolist()
    )
    best = scores.masked_fill(~allowed, -torch.inf).sort(dim=1, descending=True, stable=True)
    top_scores, ids = ops.top_k(*operands, min(3, count), bias, allowed=allowed, **options)
    assert torch.equal(top_scores, best.values[:, :3]) and torch.equal(ids, best.indices[:, :3])


@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_bad_ids_are_named(backend, bad):
    invalid_ids, valid_ids = (torch.tensor([0, 1, last], device=backend) for last in (bad, 2))
    table, message = torch.ones(3, 3, device=backend), rf"{bad} is outside the range \[0, 3\)"
    offsets = torch.arange(4, device=backend)
    for words, entities, relations in (
        (invalid_ids, valid_ids, valid_ids),
        (valid_ids, invalid_ids, valid_ids),
        (valid_ids, valid_ids, invalid_ids),
    ):
        with pytest.raises(IndexError, match=message):
            ops.description_pool(
                ops.Graph(offsets, words), table, entities, relations, table, "table"
            )
    with pytest.raises(IndexError, match=message):
        ops.margin_gradients(
            table, table, (invalid_ids[None], valid_ids[:1], valid_ids[:1] > 0), ops.MarginRules()
        )
        ops.top_k(table, table, 1)  # a GPU reports it here
    with pytest.raises(FloatingPointError):
        ops.top_k(table * torch.nan, None, 1)


@pytest.mark.parametrize("rate", [0.0, 0.3, 0.9])
def test_dropout_passes_the_gradient_through_its_own_mask(backend, rate):
    torch.manual_seed(0)
    rows = torch.rand(203, 301, device=backend).add(1).T.requires_grad_()
    upstream = torch.randn(203, device=backend).expand_as(rows)
    out = dropout(rows, rate)
    factors = (out != 0) / (1 - rate)
    assert_near(out, rows * factors)
    assert_near(torch.autograd.grad(out, rows, upstream)[0], upstream * factors)
    assert factors.mean().item() == pytest.approx(1, abs=0.04)
    assert dropout(rows, rate).equal(out) == (rate == 0)
