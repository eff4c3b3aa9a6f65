"""A path GNN's message passing, over the nodes that each query has reached."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgfast.ops.backends import kernels
from kgfast.ops.core import checks
from kgfast.ops.core.autograd import reject_double_backward
from kgfast.ops.core.registry import define_differentiable, define_op, get_backend
from kgfast.ops.graph import Graph, compute_group_offsets, compute_offsets

# The values of `Reduction` in csrc/common/propagation_kernels.h.
_SUM, _MAX, _COUNT_TIES = range(3)
_NO_LIMIT = 2**32 - 1


class Frontier(NamedTuple):
    """The nodes that each query has reached. Each (query, node) is one row of a state tensor.

    Attributes:
        offsets: [queries + 1]; query i has the rows from `offsets[i]` up to `offsets[i + 1]`.
        nodes: [rows], distinct within a query.
    """

    offsets: Tensor
    nodes: Tensor

    @classmethod
    def from_sources(cls, sources: Tensor) -> "Frontier":
        """Returns the frontier in which query i has only `sources[i]`."""
        return cls(torch.arange(len(sources) + 1, device=sources.device), sources)

    @classmethod
    def from_all_nodes(cls, query_count: int, plan: Graph) -> "Frontier":
        """Returns the frontier in which each query has every node of `plan`, in order."""
        nodes = torch.arange(plan.nodes, dtype=torch.int32, device=plan.offsets.device)
        offsets = torch.arange(query_count + 1, device=nodes.device) * plan.nodes
        return cls(offsets, nodes.repeat(query_count))

    def get_queries(self) -> Tensor:
        """Returns each row's query, [rows]."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.nodes))

    def select_rows(self, rows: Tensor) -> "Frontier":
        """Returns the frontier of the ascending `rows`, [n]."""
        return Frontier(torch.searchsorted(rows, self.offsets), self.nodes.index_select(0, rows))

    def validate(self, plan: Graph) -> "Frontier":
        """Validates the shapes, and returns the frontier in the dtypes that kernels read."""
        offsets = checks.to_int64("frontier.offsets", self.offsets, plan.offsets, None)
        checks.require(len(offsets) > 0, "frontier.offsets must have queries + 1 entries")
        row_count = None if len(offsets) > 1 else 0
        nodes = checks.to_node_ids("frontier.nodes", self.nodes, offsets, plan.nodes, row_count)
        return Frontier(offsets, nodes)


class Messages(NamedTuple):
    """The result of `relational_propagate`.

    Attributes:
        frontier: the earlier nodes and all that received a message, ascending for each query.
        values: [rows, width], each row's reduced messages, or zeros if it received none.
        previous_rows: [rows], each row's index in the earlier frontier, or -1 for a new node.
    """

    frontier: Frontier
    values: Tensor
    previous_rows: Tensor


def propagation_plan(
    triples: Tensor, nodes: int, relations: int, weights: Tensor | None = None
) -> Graph:
    """Prepares a graph for any number of calls of `relational_propagate`.

    Args:
        triples: [triples, 3] of head, relation and tail.
        nodes, relations: their counts. The inverse of relation r gets the id r + `relations`.
        weights: [triples], a factor on each triple's messages.

    Returns:
        The triples and their inverses, sorted by source and relation, on the device of `triples`.
    """
    checks.require(0 < 2 * relations <= checks.MAX_NODE_COUNT, "relations must lie in [1, 2^30)")
    checks.require(0 <= nodes <= checks.MAX_NODE_COUNT, f"a graph cannot have {nodes} nodes")
    heads, types, tails = checks.to_int64("triples", triples, triples, None, 3).T
    sources = checks.check_range("triples", torch.cat([heads, tails]), nodes)
    types = torch.cat([checks.check_range("triples", types, relations), types + relations])
    order = (sources * (2 * relations) + types).argsort(stable=True)
    if weights is not None:
        weights = checks.to_weights("weights", weights, triples, len(triples)).repeat(2)[order]
    targets = torch.cat([tails, heads]).int()[order]
    return Graph(compute_group_offsets(sources, nodes), targets, weights, types.int()[order])


def select_senders(
    plan: Graph, frontier: Frontier, priorities: Tensor, max_nodes: int = 0, max_edges: int = 0
) -> Tensor:
    """Selects each query's nodes of highest priority, as many as fit both limits.

    Nodes that tie are selected together or not at all, so the result does not depend on their ids.

    Args:
        plan: from `propagation_plan`.
        frontier: the nodes to select from.
        priorities: [rows]
        max_nodes: the limit on each query's senders; 0 for none.
        max_edges: the limit on their edges; 0 for none. A node with over half as many never sends.

    Returns:
        [senders], ascending rows of `frontier`.
    """
    mask = torch.ops.kgfast.select_senders(*plan[:2], *frontier, priorities, max_nodes, max_edges)
    return mask.nonzero()[:, 0]


def relational_propagate(
    plan: Graph,
    frontier: Frontier,
    x: Tensor,
    relations: Tensor,
    *,
    senders: Tensor | None = None,
    hidden: Tensor | None = None,
    aggr: str = "sum",
) -> Messages:
    """Sends `weight * x[sender] * relations[relation]` along each edge out of a query's senders.

    No message is stored. Time follows the senders' edges, and one bit per query and node.

    Args:
        plan: from `propagation_plan`. Its `weights` may require a gradient.
        frontier: the nodes that each query has reached.
        x: [senders, width]
        relations: [2 * relations, width], or [queries, 2 * relations, width].
        senders: ascending rows of `frontier`, as from `select_senders`. By default, all.
        hidden: [queries, 3] or [queries, n, 3]: triples that a query must not use, in either
            direction. A negative relation hides every edge between the two nodes.
        aggr: "sum" or "max".

    Returns:
        `Messages`, whose `values` have first derivatives for `x`, `relations` and the weights.
    """
    sending = frontier if senders is None else frontier.select_rows(senders)
    values, offsets, nodes, previous_rows = torch.ops.kgfast.relational_propagate(
        *plan, *sending, hidden, x, relations, aggr, *frontier
    )
    return Messages(Frontier(offsets, nodes), values, previous_rows)


def _select_senders(
    graph_offsets: Tensor,
    neighbours: Tensor,
    offsets: Tensor,
    nodes: Tensor,
    priorities: Tensor,
    max_nodes: int,
    max_edges: int,
) -> Tensor:
    checks.require(min(max_nodes, max_edges) >= 0, "max_nodes and max_edges must not be negative")
    graph = Graph(graph_offsets, neighbours).validate()
    frontier = Frontier(offsets, nodes).validate(graph)
    priorities = checks.to_float32("priorities", priorities, nodes, len(nodes))
    is_sender, backend = torch.zeros_like(priorities, dtype=torch.bool), get_backend(nodes)
    limits = max_nodes or _NO_LIMIT, max_edges or _NO_LIMIT
    scratch = frontier.nodes.new_empty(2, len(nodes))
    backend.kernels.select_senders(graph, frontier, priorities, *limits, scratch, is_sender)
    backend.check_faults()
    return is_sender


class _Layer(NamedTuple):
    """The leading arguments of the propagation ops."""

    offsets: Tensor
    neighbours: Tensor
    weights: Tensor | None
    edge_relations: Tensor
    sender_offsets: Tensor
    sender_nodes: Tensor
    hidden: Tensor | None
    x: Tensor
    relations: Tensor
    aggr: str

    def validate(self) -> tuple[kernels.Traversal, tuple[Tensor, Tensor]]:
        """Returns the kernels' `Traversal` and `MessageFactors`."""
        checks.require(self.aggr in ("sum", "max"), f"aggr must be sum or max, not {self.aggr!r}")
        graph = Graph(*self[:4]).validate()
        senders = Frontier(self.sender_offsets, self.sender_nodes).validate(graph)
        like, query_count, hidden = graph.offsets, len(senders.offsets) - 1, self.hidden
        x = checks.to_float32("x", self.x, like, len(senders.nodes), None)
        leading_sizes = (query_count, None)[self.relations.dim() != 3 :]
        relations = checks.to_float32("relations", self.relations, like, *leading_sizes, x.shape[1])
        relation_count = relations.shape[-2]
        checks.require(relation_count % 2 == 0, "relations needs a row for each inverse too")
        checks.require(relation_count * x.shape[1] > 0, "relations must not be empty")
        if hidden is not None:
            hidden = hidden[:, None] if hidden.dim() == 2 else hidden
            hidden = checks.to_int64("hidden", hidden, like, query_count, None, 3).flatten(1)
        edge_ranges = get_backend(x).split_sender_edges(graph.offsets, senders.nodes)
        traversal = (graph, relation_count, senders, *edge_ranges, hidden)
        return traversal, (x, relations.flatten(0, -2))


def _propagate_messages(layer: _Layer, offsets: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
    traversal, factors = layer.validate()
    graph, backend = Graph._make(traversal[0]), get_backend(layer.x)
    frontier = Frontier(offsets, nodes).validate(graph)
    checks.check_shape("frontier.offsets", offsets, graph.offsets, layer.sender_offsets.shape)
    words = frontier.nodes.new_zeros(len(offsets) - 1, graph.nodes // 32 + 1)
    backend.kernels.mark_receivers(traversal, frontier, words)
    counts = frontier.offsets.new_empty(words.numel())
    backend.kernels.count_bits(words.view(-1), counts)
    first_rows = compute_offsets(counts)
    index, row_count = (words, first_rows[:-1].view_as(words)), int(first_rows[-1])
    new_nodes, previous_rows = words.new_empty(row_count), counts.new_empty(row_count)
    backend.kernels.list_nodes(index, frontier, new_nodes, previous_rows)
    is_max = layer.aggr == "max"
    values = factors[0].new_full((row_count, layer.x.shape[1]), -torch.inf if is_max else 0)
    backend.kernels.propagate(traversal, index, factors, _MAX if is_max else _SUM, None, values)
    backend.check_faults()
    values = values.masked_fill_(values == -torch.inf, 0) if is_max else values
    new_offsets = first_rows[:: words.shape[1]].clone()
    return values, new_offsets, new_nodes, previous_rows, words, first_rows


def _allocate_messages(layer: _Layer, offsets: Tensor, nodes: Tensor) -> tuple[Tensor, ...]:
    row_count, like = torch.library.get_ctx().new_dynamic_size(), layer.offsets
    shape = offsets.shape[0] - 1, (like.shape[0] - 1) // 32 + 1
    return (
        like.new_empty((row_count, layer.x.shape[1]), dtype=torch.float32),
        like.new_empty(offsets.shape, dtype=torch.int64),
        like.new_empty(row_count, dtype=torch.int32),
        like.new_empty(row_count, dtype=torch.int64),
        like.new_empty(shape, dtype=torch.int32),
        like.new_empty(shape[0] * shape[1] + 1, dtype=torch.int64),
    )


def _allocate_gradients(layer: _Layer, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The last of `arguments` is whether the weights need a gradient."""
    x, query_count = layer.x, layer.sender_offsets.shape[0] - 1
    shapes = x.shape, (query_count, *layer.relations.shape[-2:])
    d_x, d_relations = (x.new_zeros(shape, dtype=torch.float32) for shape in shapes)
    return d_x, d_relations, d_x.new_zeros(layer.neighbours.shape if arguments[-1] else 0)


def _propagate_gradients(
    layer: _Layer,
    words: Tensor,
    first_rows: Tensor,
    maxima: Tensor | None,
    upstream: Tensor,
    needs_weight_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (traversal, factors), backend = layer.validate(), get_backend(layer.x)
    shape = len(layer.sender_offsets) - 1, (len(layer.offsets) - 1) // 32 + 1
    checks.check_shape("words", words, layer.x, shape)
    first_rows = checks.to_int64("first_rows", first_rows, words, words.numel() + 1)
    index = words, first_rows[:-1].view(shape)
    upstream = checks.to_float32("upstream", upstream, words, None, layer.x.shape[1])
    if maxima is not None:  # messages that tie share the gradient, as in torch's amax
        maxima = checks.to_float32("maxima", maxima, words, *upstream.shape)
        tie_counts = upstream.new_zeros(upstream.shape)
        backend.kernels.propagate(traversal, index, factors, _COUNT_TIES, maxima, tie_counts)
        upstream = upstream / tie_counts.clamp_(min=1)
    d_x, d_relations, d_weights = _allocate_gradients(layer, needs_weight_gradient)
    gradients = d_x, d_relations.flatten(0, 1), d_weights if needs_weight_gradient else None
    backend.kernels.propagate_backward(traversal, index, factors, maxima, upstream, gradients)
    backend.check_faults()
    return d_x, d_relations, d_weights


class _Propagation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        layer = _Layer(*arguments[:-2])
        *results, words, first_rows = torch.ops.kgfast.propagate_messages(*arguments)
        values, offsets, nodes, previous_rows = results
        maxima, ctx.aggr = values if layer.aggr == "max" else None, layer.aggr
        ctx.save_for_backward(*layer[:-1], words, first_rows, maxima)
        ctx.mark_non_differentiable(offsets, nodes, previous_rows)
        ctx.set_materialize_grads(False)
        return values, offsets, nodes, previous_rows

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("relational_propagate")
        *tensors, words, first_rows, maxima = ctx.saved_tensors
        layer = _Layer._make([*tensors, ctx.aggr])
        needs_weight_gradient = ctx.needs_input_grad[_Layer._fields.index("weights")]
        d_x, d_relations, d_weights = torch.ops.kgfast.propagate_gradients(
            *layer, words, first_rows, maxima, upstream[0], needs_weight_gradient
        )
        gradients = {
            "x": d_x,
            "relations": d_relations if layer.relations.dim() == 3 else d_relations.sum(0),
            "weights": d_weights if needs_weight_gradient else None,
        }
        return *map(gradients.get, _Layer._fields), None, None


_LAYER_SCHEMA = (
    "Tensor offsets, Tensor neighbours, Tensor? weights, Tensor edge_relations,"
    " Tensor sender_offsets, Tensor sender_nodes, Tensor? hidden, Tensor x, Tensor relations,"
    " str aggr"
)
_FRONTIER_SCHEMA = "Tensor frontier_offsets, Tensor frontier_nodes"
define_differentiable(
    f"relational_propagate({_LAYER_SCHEMA}, {_FRONTIER_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _Propagation.apply,
)
define_op(
    f"propagate_messages({_LAYER_SCHEMA}, {_FRONTIER_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _propagate_messages,
    _allocate_messages,
    [_Layer],
)
define_op(
    f"propagate_gradients({_LAYER_SCHEMA}, Tensor words, Tensor first_rows, Tensor? maxima,"
    " Tensor upstream, bool needs_weight_gradient) -> (Tensor, Tensor, Tensor)",
    _propagate_gradients,
    _allocate_gradients,
    [_Layer],
)
define_op(
    f"select_senders(Tensor offsets, Tensor neighbours, {_FRONTIER_SCHEMA}, Tensor priorities,"
    " int max_nodes, int max_edges) -> Tensor",
    _select_senders,
    lambda offsets, neighbours, frontier_offsets, nodes, *_: nodes.new_empty(
        nodes.shape, dtype=torch.bool
    ),
)
