import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast import ops
from kgfast.ops.internal import relation_weights
from tests.ops.references import assert_near, compute_gradients


def compute_reference(index, types, x, weight, coefficients, aggr):
    """A matrix for every edge."""
    if coefficients is not None:
        weight = torch.einsum("rb,bio->rio", coefficients, weight)
    group_sizes = ((index[1, :, None] == index[1]) & (types[:, None] == types)).sum(1, keepdim=True)
    messages = torch.einsum("ei,eio->eo", x[index[0]], weight[types])
    messages = messages / group_sizes ** {"mean": 1, "sqrt": 0.5, "sum": 0}[aggr]
    return messages.new_zeros(len(x), weight.shape[2]).index_add(0, index[1], messages)


def create_parameter(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


def create_inputs(device, nodes, edges, relations):
    index = (torch.rand(2, edges) ** torch.tensor([[1], [3]]) * nodes).long()
    types = torch.randint(relations, (edges,))
    return torch.where(types % 2 == 0, index, index.flip(0)).to(device), types.to(device)


@pytest.mark.parametrize("kind", ["dense", "identity", "sparse"])
@given(
    sizes=st.tuples(*(st.integers(1, maximum) for maximum in (20, 5, 40, 75))),
    edges=st.sampled_from([0, 1, 30, 400]),
    bases=st.integers(0, 3),
    aggr=st.sampled_from(["mean", "sqrt", "sum"]),
    prunes=st.booleans(),
)
def test_values_and_gradients(backend, monkeypatch, kind, sizes, edges, bases, aggr, prunes):
    torch.manual_seed(0)
    monkeypatch.setattr(relation_weights, "MAX_WORKSPACE_SIZE", 500)
    nodes, relations, width, out = sizes
    index, types = create_inputs(backend, nodes, edges, relations)
    x = create_parameter(backend, nodes, width)
    if kind != "dense":
        x = torch.eye(nodes, device=backend) if kind == "identity" else x.detach().sub(0.5).relu()
    weight = create_parameter(backend, bases or relations, x.shape[1], out)
    if prunes:  # the layout that the classifier uses
        weight = weight.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    coefficients = create_parameter(backend, relations, bases) if bases else None
    wanted = torch.randperm(nodes)[: nodes // 2 + 1].to(backend) if prunes else None
    inputs = x.to_sparse() if kind == "sparse" else kind
    plan = ops.relational_plan(index, types, nodes, relations, inputs, aggr=aggr, wanted=wanted)
    actual = ops.relational_aggregate(plan, x if kind == "dense" else None, weight, coefficients)
    expected = compute_reference(index, types, x, weight, coefficients, aggr)[
        wanted if prunes else slice(None)
    ]
    leaves = [leaf for leaf in (x, weight, coefficients) if leaf is not None and leaf.requires_grad]
    upstream = torch.randn_like(actual)
    assert_near([actual], [expected])
    assert_near(
        *(compute_gradients((result * upstream).sum(), leaves) for result in (actual, expected)),
        1e-4,
    )


@pytest.mark.parametrize("kind", ["dense", "identity"])
def test_threads_agree(threads, kind):
    index, types = create_inputs("cpu", 3000, 40000, 5)
    types[:30000] = 2  # one relation with most of the edges
    plan, results = ops.relational_plan(index, types, 3000, 5, kind), []
    x = create_parameter("cpu", 3000, 40) if kind == "dense" else None
    leaves = [
        create_parameter("cpu", 3, 3000 if x is None else 40, 24),
        create_parameter("cpu", 5, 3),
    ]
    for count in (1, 3):
        threads(count)
        out = ops.relational_aggregate(plan, x, *leaves)
        results.append(
            [out, *compute_gradients(out.square().sum(), leaves + [x] * (x is not None))]
        )
    assert_near(*results)


def test_the_description_term_may_lie_outside_the_mean(backend):
    index, types = create_inputs(backend, 9, 60, 2)
    x, weight, text, projection = (
        create_parameter(backend, *s) for s in ((9, 3), (2, 3, 4), (9, 5), (2, 5, 4))
    )
    plan, summed = (ops.relational_plan(index, types, 9, 2, aggr=aggr) for aggr in ("mean", "sum"))
    actual = ops.relational_aggregate(
        plan, x, weight, text_plan=summed, text=text, text_weight=projection
    )
    text_term = compute_reference(index, types, text, projection, None, "sum")
    assert_near([actual], [compute_reference(index, types, x, weight, None, "mean") + text_term])


def test_each_relation_combines_its_own_bases(backend):
    first = torch.tensor([[1.0, 2], [3, 4]], device=backend)
    coefficients = torch.tensor([[1.0, 0], [0, 1], [1, 1]], device=backend)
    index = torch.tensor([[0, 0, 0], [0, 1, 2]], device=backend)
    plan = ops.relational_plan(index, index[1], (1, 3), 3)
    out = ops.relational_aggregate(
        plan, first.new_ones(1, 2), torch.stack([first, 10 * first]), coefficients
    )
    assert out.tolist() == [[4, 6], [40, 60], [44, 66]]


def test_the_first_layer_reads_the_source(backend):
    index, types = torch.tensor([[0, 1, 3], [2, 2, 2]]), torch.tensor([0, 0, 1])
    weight = torch.full((2, 4, 1), 1000.0)
    weight[0, 0], weight[0, 1], weight[1, 3] = 2, 4, 10
    plan = ops.relational_plan(index.to(backend), types.to(backend), 4, 2, "identity")
    assert ops.relational_aggregate(plan, None, weight.to(backend))[:, 0].tolist() == [0, 0, 13, 0]
    assert plan.keys.tolist() == [0, 2, 7]
    rows = torch.tensor([[2.0], [4], [10]], device=backend)
    assert ops.relational_aggregate(plan, None, rows)[2].item() == 13


@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1])
def test_bad_ids_are_named(backend, bad):
    valid_ids, invalid_ids = (torch.tensor([0, last], device=backend) for last in (1, bad))
    message = rf"{bad} is outside the range \[0, 3\)"
    for *index, types, wanted in torch.where(
        torch.eye(4, device=backend)[:, :, None] > 0, invalid_ids, valid_ids
    ):
        with pytest.raises(IndexError, match=message):
            ops.relational_plan(torch.stack(index), types, 3, 3, wanted=wanted)
    offsets, x = torch.tensor([0, 2], device=backend), torch.ones(3, 2, device=backend)
    with pytest.raises(IndexError, match=message):
        torch.ops.kgfast.sum_neighbours(offsets, invalid_ids, x[0], x)
    with pytest.raises(IndexError, match=message):
        torch.ops.kgfast.basis_rows(offsets, invalid_ids, x[:2, None], x)
    with pytest.raises(IndexError, match="offset"):
        torch.ops.kgfast.relation_product(invalid_ids * 2, x, x[None, :2], None)


def test_mismatches_are_refused(backend):
    index, types = create_inputs(backend, 4, 9, 2)
    plan, x = ops.relational_plan(index, types, 4, 2), torch.ones(4, 3, device=backend)
    weight = torch.ones(2, 3, 5, device=backend)
    for *arguments, message in (
        (None, weight, "x is required for a dense plan"),
        (x[:3], weight, "needs 4 rows, not 3"),
        (x, weight[:1], r"weight must have shape \[2, 3, \*\], not \[1, 3, 5\]"),
        (x, weight[:, :2], r"weight must have shape \[2, 3, \*\], not \[2, 2, 5\]"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.relational_aggregate(plan, *arguments)
    with pytest.raises(ValueError, match="description term"):
        one = ops.relational_plan(index, types, 4, 2, wanted=types[:1])
        ops.relational_aggregate(plan, x, weight, text_plan=one, text=x, text_weight=weight)
    with pytest.raises(ValueError, match="a basis"):
        identities = ops.relational_plan(index, types, 4, 2, "identity")
        ops.relational_aggregate(identities, None, x.new_ones(0, 4, 5), x.new_ones(2, 0))
    with pytest.raises(ValueError, match="twice"):
        ops.relational_plan(index, types, 4, 2, wanted=types * 0)
