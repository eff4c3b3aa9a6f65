"""The layer of a path GNN: NBFNet's (Zhu et al. 2021), with A*Net's pruning (Zhu et al. 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.nn.query_graph import FrontierIndex, QueryGraph
from kgfast.ops.core.checks import require
from kgfast.ops.internal.node_update import NodeUpdate, compute_plain_update, update_nodes

# PNA has four aggregators and three degree scalers.
_MESSAGE_BLOCK_COUNTS = {"sum": 1, "pna": 12}


class PathStates(NamedTuple):
    """The state `values[i]`, [rows, channels], of each row i of `frontier`."""

    frontier: ops.Frontier
    values: Tensor


class NBFNetConv(nn.Module):
    """Sends messages one step further from each query's source, and updates the reached nodes.

    A message is the sender's state times its relation's vector. A node's new state is
    h + relu(layer_norm(W [h, a] + c)), where a aggregates its messages. The source also receives
    the query.

    Args:
        channels: the width of states and queries.
        num_relations: the number of relations, without their inverses.
        query_rank: relation vectors are an embedding plus a linear map of this many of the query's
            channels. It is 0 or `channels` in the paper.
        aggr: "sum", which divides by the root of the degree plus 1, or "pna". With "pna" every node
            has a state from the start, as in the paper.
        max_nodes, max_edges: limits on each query's senders, as in `ops.select_senders`. With
            either, a learned priority selects the senders and gates their messages.
    """

    def __init__(
        self,
        channels: int,
        num_relations: int,
        query_rank: int = 0,
        aggr: str = "sum",
        max_nodes: int = 0,
        max_edges: int = 0,
    ) -> None:
        super().__init__()
        require(aggr in _MESSAGE_BLOCK_COUNTS, f"aggr must be sum or pna, not {aggr!r}")
        require(0 <= query_rank <= channels, f"query_rank must lie in [0, {channels}]")
        self.aggr, self.query_rank, self.limits = aggr, query_rank, (max_nodes, max_edges)
        input_width = channels * (1 + _MESSAGE_BLOCK_COUNTS[aggr])
        # The embedding, and then the map of each of the query's channels.
        self.relations = _create_uniform_parameter(
            0.3 / (1 + query_rank) ** 0.5, 2 * num_relations, 1 + query_rank, channels
        )
        # Vectors near 1 pass states on unchanged, so a relation is useful before it is learned.
        self.relations.data[:, 0] += 1
        self.weight = _create_uniform_parameter(input_width**-0.5, input_width, channels)
        self.affine = nn.Parameter(torch.tensor([[0.0], [1.0], [0.0]]).repeat(1, channels))
        self.priority = (
            _create_uniform_parameter(0.3 / channels**0.5, channels) if any(self.limits) else None
        )

    def forward(
        self,
        graph: QueryGraph,
        queries: Tensor,
        states: PathStates | None = None,
        edge_weights: Tensor | None = None,
        detaches_scale: bool = False,
    ) -> PathStates:
        """Applies the layer.

        Args:
            graph: the graph, with each query's source and hidden triple.
            queries: [queries, channels]
            states: the previous layer's result. By default only the sources have a state, which is
                their query.
            edge_weights: [edges], in place of the plan's weights.
            detaches_scale: for attribution, holds the layer norm's deviation constant. The true
                gradient gives a node's only message no credit, since the norm undoes its scale.

        Returns:
            The states of all nodes that the queries have reached so far.
        """
        states = states or self._create_boundary(graph, queries)
        plan = graph.plan if edge_weights is None else graph.plan._replace(weights=edge_weights)
        relations = self._compute_relations(queries)
        senders, x = self._select_senders(plan, states)

        def propagate(x: Tensor, relations: Tensor, aggr: str = "sum") -> ops.Messages:
            return ops.relational_propagate(
                plan, states.frontier, x, relations, senders=senders, hidden=graph.hidden, aggr=aggr
            )

        frontier, messages, previous_rows = propagate(x, relations)
        index = FrontierIndex(graph, frontier)
        source_rows, degrees = index.find_rows(graph.sources)[1], index.compute_degrees().add_(1)
        if self.aggr == "pna":
            boundary = torch.zeros_like(messages).index_copy(0, source_rows, queries)
            messages = _aggregate_neighbourhoods(
                messages + boundary,
                propagate(x.square(), relations.square()).values + boundary.square(),
                propagate(x, relations, "max").values.maximum(boundary),
                propagate(-x, relations, "max").values.neg().minimum(boundary),
                degrees[:, None],
                plan.offsets.diff().log1p().mean(),
            )
        else:
            messages = messages.index_add_(0, source_rows, queries)
        scales = degrees.rsqrt_() if self.aggr == "sum" else None
        update = NodeUpdate(
            states.values, previous_rows, messages, scales, self.weight, self.affine
        )
        values = compute_plain_update(update, True) if detaches_scale else update_nodes(update)
        return PathStates(frontier, values)

    def _create_boundary(self, graph: QueryGraph, queries: Tensor) -> PathStates:
        if self.aggr == "sum":
            return PathStates(ops.Frontier.from_sources(graph.sources), queries)
        frontier = ops.Frontier.from_all_nodes(len(queries), graph.plan)
        values = queries.new_zeros(len(frontier.nodes), queries.shape[1])
        return PathStates(
            frontier, values.index_copy(0, frontier.offsets[:-1] + graph.sources, queries)
        )

    def _compute_relations(self, queries: Tensor) -> Tensor:
        if self.query_rank == 0:
            return self.relations[:, 0]
        factors = nn.functional.pad(queries[:, : self.query_rank], (1, 0), value=1.0)
        products = factors @ self.relations.transpose(0, 1).flatten(1)
        return products.view(len(queries), -1, queries.shape[1])

    def _select_senders(self, plan: ops.Graph, states: PathStates) -> tuple[Tensor | None, Tensor]:
        """Returns the senders' rows, or None for all, and their gated states."""
        frontier, values = states
        if self.priority is None:
            return None, values
        priorities = values.detach() @ self.priority.detach()
        senders = ops.select_senders(plan, frontier, priorities, *self.limits)
        x = values.index_select(0, senders)
        return senders, x * (x @ self.priority).sigmoid()[:, None]


def _create_uniform_parameter(deviation: float, *shape: int) -> nn.Parameter:
    bound = 3**0.5 * deviation
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def _aggregate_neighbourhoods(
    sums: Tensor,
    squared_sums: Tensor,
    maxima: Tensor,
    minima: Tensor,
    degrees: Tensor,
    mean_log_degree: Tensor,
) -> Tensor:
    """Principal neighbourhood aggregation (Corso et al. 2020). Returns [rows, 12 * channels]."""
    means = sums / degrees
    deviations = (squared_sums / degrees - means.square()).clamp(min=1e-6).sqrt()
    features = torch.cat([means, maxima, minima, deviations], 1)
    scales = degrees.log() / mean_log_degree
    return torch.cat([features, features * scales, features / scales.clamp(min=0.01)], 1)
