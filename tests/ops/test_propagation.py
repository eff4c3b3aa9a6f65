import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from kgfast import ops
from kgfast.ops.internal.node_update import NodeUpdate, compute_plain_update, update_nodes
from tests.ops.references import BAD_IDS, assert_near, compute_gradients

RELATION_COUNT = 3


def create_inputs(device, node_count=7, triple_count=20, query_count=2, width=4):
    """Node 0 is a hub. The frontier holds about half of the nodes."""
    heads, tails = torch.randint(node_count, (2, triple_count))
    heads[::3] = 0
    triples = torch.stack([heads, torch.randint(RELATION_COUNT, (triple_count,)), tails], 1)
    triples = triples.to(device)
    plan = ops.propagation_plan(
        triples, node_count, RELATION_COUNT, torch.rand(triple_count, device=device) + 0.5
    )
    is_reached = torch.rand(query_count, node_count, device=device) < 0.5
    is_reached[:, 0] = True
    offsets = F.pad(is_reached.sum(1).cumsum(0), (1, 0))
    frontier = ops.Frontier(offsets, is_reached.nonzero()[:, 1])
    x = torch.randn(len(frontier.nodes), width, device=device)
    relations = torch.randn(query_count, 2 * RELATION_COUNT, width, device=device)
    return triples, plan, frontier, x, relations


def propagate_densely(plan, frontier, x, relations, senders, hidden, aggr):
    """Returns [queries, nodes, width] reductions, and which nodes are reached."""
    query_count, sources = len(frontier.offsets) - 1, plan.get_sources()
    targets, types = plan.neighbours.long(), plan.relations.long()
    coordinates = frontier.get_queries(), frontier.nodes
    sender_coordinates = tuple(part[senders] for part in coordinates)
    states = x.new_zeros(query_count, plan.nodes, x.shape[1]).index_put(sender_coordinates, x)
    is_sender, is_reached = torch.zeros(2, *states.shape[:2], dtype=torch.bool, device=x.device)
    is_sender[sender_coordinates] = is_reached[coordinates] = True
    head, relation, tail = hidden.T[:, :, None]
    is_hidden = (sources == head) & (targets == tail) & ((types == relation) | (relation < 0))
    is_inverse = (types == relation + RELATION_COUNT) | (relation < 0)
    is_hidden |= (sources == tail) & (targets == head) & is_inverse
    queries, edges = (is_sender[:, sources] & ~is_hidden).nonzero().T
    relations = relations.expand(query_count, -1, -1)
    messages = states[queries, sources[edges]] * relations[queries, types[edges]]
    messages = messages * plan.weights[edges, None]
    rows = (queries * plan.nodes + targets[edges])[:, None].expand_as(messages)
    reduction = {"sum": "sum", "max": "amax"}[aggr]
    out = torch.zeros_like(states).flatten(0, 1)
    out = out.scatter_reduce(0, rows, messages, reduction, include_self=False)
    is_reached[queries, targets[edges]] = True
    return out.view_as(states), is_reached


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 150), st.integers(1, 4), st.integers(1, 40)),
    aggr=st.sampled_from(["sum", "max"]),
    is_shared=st.booleans(),
    thread_count=st.integers(1, 3),
)
@example(shape=(40, 100, 1, 85), aggr="sum", is_shared=True, thread_count=2)
@example(shape=(4, 100, 3, 32), aggr="max", is_shared=False, thread_count=2)
def test_matches_plain_pytorch(backend, threads, shape, aggr, is_shared, thread_count):
    threads(thread_count)
    triples, plan, frontier, x, relations = create_inputs(backend, *shape)
    if aggr == "max":  # so that repeated triples tie
        plan.weights.fill_(2)
    senders = (torch.rand(len(x), device=backend) < 0.8).nonzero()[:, 0]
    hidden = triples[torch.randint(len(triples), (len(relations),))]
    hidden[1::2, 1] = -1
    leaves = x[senders], relations[0] if is_shared else relations, plan.weights
    x, relations, _ = (leaf.requires_grad_() for leaf in leaves)
    result = ops.relational_propagate(
        plan, frontier, x, relations, senders=senders, hidden=hidden, aggr=aggr
    )
    dense, is_reached = propagate_densely(plan, frontier, x, relations, senders, hidden, aggr)
    coordinates = torch.stack([result.frontier.get_queries(), result.frontier.nodes], 1)
    assert coordinates.equal(is_reached.nonzero())
    rows = torch.full_like(is_reached, -1, dtype=torch.int64)
    rows[frontier.get_queries(), frontier.nodes] = torch.arange(len(frontier.nodes), device=backend)
    assert result.previous_rows.equal(rows[is_reached])
    outputs = result.values, dense[is_reached]
    upstream = torch.randn_like(result.values) * (torch.rand_like(result.values[:, :1]) < 0.7)
    assert_near(*([out, *compute_gradients((out * upstream).sum(), leaves)] for out in outputs))


def test_the_plan_has_each_triple_and_its_inverse(device):
    triples = torch.tensor([[2, 1, 0], [2, 0, 1]], device=device)
    plan = ops.propagation_plan(triples, 4, 2, torch.tensor([5.0, 7.0], device=device))
    expected = [[0, 1, 2, 4, 4], [2, 2, 1, 0], [5, 7, 7, 5], [3, 2, 0, 1]]
    assert [part.tolist() for part in plan] == expected


@given(
    max_nodes=st.integers(0, 30), max_edges=st.integers(0, 200), tie_step=st.sampled_from([0, 1])
)
def test_selection_matches_a_sort(backend, max_nodes, max_edges, tie_step):
    _, plan, frontier, x, _ = create_inputs(backend, 60, 150, 3)
    priorities = (3 * x[:, 0]).round() if tie_step else x[:, 0]
    degrees, queries = plan.offsets.diff()[frontier.nodes], frontier.get_queries()
    is_eligible = 2 * degrees <= (max_edges or torch.inf)
    is_ahead = (queries[:, None] == queries) & (priorities[:, None] <= priorities) & is_eligible
    fits = is_ahead.sum(1) <= (max_nodes or torch.inf)
    fits &= (is_ahead * degrees).sum(1) <= (max_edges or torch.inf)
    senders = ops.select_senders(plan, frontier, priorities, max_nodes, max_edges)
    assert senders.equal((fits & is_eligible).nonzero()[:, 0])


def test_no_queries_and_no_edges(backend):
    _, plan, _, x, relations = create_inputs(backend)
    none = torch.zeros(0, dtype=torch.int64, device=backend)
    result = ops.relational_propagate(plan, ops.Frontier.from_sources(none), x[:0], relations[0])
    assert result.values.shape == (0, 4) and result.frontier.offsets.tolist() == [0]
    plan = ops.propagation_plan(none.view(0, 3), 7, RELATION_COUNT)
    frontier = ops.Frontier.from_sources(none.new_tensor([5]))
    result = ops.relational_propagate(plan, frontier, x[:1], relations[0], aggr="max")
    assert result.values.tolist() == [[0] * 4] and result.frontier.nodes.tolist() == [5]


@pytest.mark.parametrize("bad", BAD_IDS)
@pytest.mark.parametrize("part", ["frontier", "neighbours", "relations"])
def test_bad_ids(backend, bad, part):
    _, plan, frontier, x, relations = create_inputs(backend)
    plan = plan._replace(neighbours=plan.neighbours.long(), relations=plan.relations.long())
    (frontier.nodes if part == "frontier" else getattr(plan, part))[0] = bad
    with pytest.raises(IndexError, match=f"index {bad} "):
        ops.relational_propagate(plan, frontier, x, relations)


def test_bad_offsets(backend):
    _, plan, frontier, x, relations = create_inputs(backend)
    frontier.offsets[1] = 99
    with pytest.raises(IndexError, match="offset 99"):
        ops.relational_propagate(plan, frontier, x, relations)
    with pytest.raises(IndexError, match="offset 99"):
        ops.select_senders(plan, frontier, x[:, 0], 2)


@given(
    width=st.sampled_from([1, 5, 16, 32, 41]),
    message_width=st.integers(1, 70),
    row_count=st.integers(1, 700),
    thread_count=st.integers(1, 3),
    gradient_density=st.sampled_from([0.1, 1]),
)
def test_node_update_matches_torchs_layers(
    backend, threads, width, message_width, row_count, thread_count, gradient_density
):
    threads(thread_count)
    state_count = row_count // 2
    new_rows = torch.full((row_count - state_count,), -1)
    rows = torch.cat([torch.arange(state_count), new_rows])[torch.randperm(row_count)].to(backend)
    shapes = (state_count, width), (row_count, message_width)
    shapes += (width + message_width, width), (3, width)
    leaves = [torch.randn(shape, device=backend, requires_grad=True) for shape in shapes]
    states, messages, weight, (bias, gain, shift) = leaves
    scales = torch.rand(row_count, device=backend)
    update = NodeUpdate(states, rows, messages, scales, *leaves[2:])
    h = torch.cat([states, states.new_zeros(1, width)])[rows]
    sums = torch.cat([h, scales[:, None] * messages], 1) @ weight + bias
    expected = h + F.layer_norm(sums.double(), (width,), gain.double(), shift.double()).relu()
    upstream = torch.randn_like(h) * (torch.rand_like(scales) < gradient_density)[:, None]
    actual_fused, actual_plain, reference = (
        [out, *compute_gradients((out * upstream).sum(), leaves)]
        for out in (update_nodes(update), compute_plain_update(update), expected)
    )
    assert_near(actual_fused, reference, 1e-3)
    assert_near(actual_plain, reference, 1e-3)
