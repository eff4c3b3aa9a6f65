"""A graph as a batch of queries sees it, without each query's hidden triples."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import ops
from kgfast.ops.core import checks
from kgfast.ops.relational_plan import expand_ragged_rows


class HiddenEdges(NamedTuple):
    """Query `queries[i]` lacks an edge of the relation `relations[i]` out of `nodes[i]`."""

    queries: Tensor
    nodes: Tensor
    relations: Tensor


class QueryGraph:
    """The input of `NBFNetConv`.

    Args:
        plan: from `ops.propagation_plan`.
        relation_count: the number of relations, without their inverses.
        sources: [queries], the node that each query starts from.
        hidden: [queries, 3], a triple that each query must not use, as in
            `ops.relational_propagate`. Degrees are those of the graph without it, or they would
            reveal the answer.

    Attributes:
        hidden_edges: the edges that `hidden` removes, in both directions.
    """

    def __init__(
        self, plan: ops.Graph, relation_count: int, sources: Tensor, hidden: Tensor | None = None
    ) -> None:
        self.plan, self.relation_count, self.hidden = plan, relation_count, hidden
        sources = checks.to_int64("sources", sources, plan.offsets, None)
        self.sources = checks.check_range("sources", sources, plan.nodes)
        self.hidden_edges = HiddenEdges(*[sources[:0]] * 3)
        if hidden is not None:
            hidden = checks.to_int64("hidden", hidden, sources, len(sources), 3)
            checks.check_range("hidden", hidden[:, ::2], plan.nodes)
            self.hidden_edges = self._find_hidden_edges(hidden)

    def find_outgoing_edges(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns, for each edge out of `nodes` [n], its index in `nodes`, relation and target."""
        indices, edges = expand_ragged_rows(self.plan.offsets, nodes)
        assert self.plan.relations is not None
        return indices, self.plan.relations[edges].long(), self.plan.neighbours[edges].long()

    def _find_hidden_edges(self, hidden: Tensor) -> HiddenEdges:
        queries, relations, targets = self.find_outgoing_edges(hidden[:, 0])
        heads, hidden_relations, tails = hidden[queries].T
        # A self-loop's inverse leaves the same node, and is added with the other inverses below.
        is_between = (hidden_relations < 0) & ((heads != tails) | (relations < self.relation_count))
        is_hidden = (targets == tails) & (is_between | (relations == hidden_relations))
        edges = is_hidden.nonzero()[:, 0]
        inverses = (relations[edges] + self.relation_count) % (2 * self.relation_count)
        return HiddenEdges(
            queries[edges].repeat(2),
            torch.cat([heads[edges], tails[edges]]),
            torch.cat([relations[edges], inverses]),
        )


class FrontierIndex:
    """Finds the rows of a frontier whose nodes ascend within each query.

    Attributes:
        queries, nodes: [rows], int64.
        keys: [rows], each row's index in a flat [queries, nodes] matrix.
    """

    def __init__(self, graph: QueryGraph, frontier: ops.Frontier) -> None:
        self._graph, self.queries, self.nodes = graph, frontier.get_queries(), frontier.nodes.long()
        self.keys = self.nodes.add(self.queries, alpha=graph.plan.nodes)

    def find_rows(self, nodes: Tensor, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the indices of the reached `nodes` [n], and their rows.

        `queries` [n] gives each node's query. By default, node i belongs to query i.
        """
        queries = torch.arange(len(nodes), device=nodes.device) if queries is None else queries
        keys = nodes.add(queries, alpha=self._graph.plan.nodes)
        rows = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        indices = (self.keys[rows] == keys).nonzero()[:, 0]
        return indices, rows[indices]

    def compute_degrees(self) -> Tensor:
        """Returns each row's float32 degree, without its query's hidden edges."""
        offsets, hidden = self._graph.plan.offsets, self._graph.hidden_edges
        starts, ends = (x.index_select(0, self.nodes) for x in (offsets, offsets[1:]))
        degrees = ends.sub_(starts).float()
        if len(hidden.nodes) == 0:
            return degrees
        rows = self.find_rows(hidden.nodes, hidden.queries)[1]
        return degrees.index_add_(0, rows, degrees.new_ones(len(rows)), alpha=-1)
