"""R-GCN layers that store only the weights that training can reach.

Each layer is pruned to the receptive field of the labelled nodes, and a weight row exists only if
an edge there uses it. Memory is proportional to those edges, and untrained rows add no noise.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import define_setting
from kgfast.errors import KgfastError
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification.full_batch import FullBatchSettings
from kgfast.ops.graph import compute_group_offsets
from kgfast.ops.relational_plan import (
    RelationalPlan,
    WeightedEdges,
    create_dense_plan,
    create_identity_plan,
    create_sparse_plan,
    expand_ragged_rows,
    find_sorted_indices,
    group_edges,
    normalize_edge_weights,
)

_AGGREGATIONS = ("mean", "sqrt", "sum")


@dataclass(frozen=True)
class GCNSettings(FullBatchSettings):
    """Adds R-GCN's and DR-GCN's hyperparameters, described in docs/classification.md."""

    bases: int = define_setting(0, lt=4096)
    aggr: str = define_setting("mean", choices=_AGGREGATIONS)
    text_aggr: str = define_setting("sum", choices=_AGGREGATIONS)
    text_scale: float = define_setting(1.0, ge=1e-6)
    max_neighbours: int = define_setting(0)


def count_edge_types(context: NetworkContext) -> int:
    """Returns the number of relations and their inverses, plus one for the self-loop."""
    relations = context.network.relations
    return 2 if relations is None else 2 * len(relations) + 1


def get_incoming_graph(context: NetworkContext) -> ops.Graph:
    """Returns the cached CSR graph of each node's incoming edges.

    A node receives relation r from the tails of its triples, and the inverse of r from the heads.
    """
    has_relations = context.network.relations is not None
    graph = context.get_cached("incoming", lambda: context.build_adjacency(inverses=has_relations))
    if graph.weights is not None:
        raise KgfastError("R-GCN cannot use this graph's weights. Pass `weighted=False`.")
    return graph


def get_incoming_edges(context: NetworkContext, node_ids: Tensor) -> WeightedEdges:
    """Returns the edges into `node_ids`, [n], and their self-loops. Rows index `node_ids`."""
    offsets, sources, _, relations = get_incoming_graph(context)
    rows, edge_ids = expand_ragged_rows(offsets, node_ids)
    edge_types = torch.zeros_like(edge_ids) if relations is None else relations[edge_ids]
    return WeightedEdges(
        torch.cat([sources[edge_ids], node_ids]),
        torch.cat([edge_types, torch.full_like(node_ids, count_edge_types(context) - 1)]),
        torch.cat([rows, torch.arange(len(node_ids), device=node_ids.device)]),
        torch.ones(len(rows) + len(node_ids), device=node_ids.device),
    )


def sample_neighbours(context: NetworkContext, limit: int) -> NetworkContext:
    """Returns a context in which a node has about `limit` neighbours per relation at most.

    The sample depends only on the node ids, so it is the same in training and in prediction. A
    `limit` of 0 keeps them all.
    """

    def create_cache() -> dict[Hashable, Any]:
        graph = get_incoming_graph(context)
        _, neighbours, _, relations = graph
        targets, types = graph.get_sources(), 0 * neighbours if relations is None else relations
        groups = group_edges(types, targets, count_edge_types(context), graph.nodes).of_edges
        hashes = (neighbours.long() + targets * 0x85EBCA6B) * 0x9E3779B1 % 2**32
        is_kept = hashes * groups.bincount()[groups] < limit * 2**32
        offsets = compute_group_offsets(targets[is_kept], graph.nodes)
        kept_relations = None if relations is None else relations[is_kept]
        sampled = replace(context, cache={})
        sampled.get_cached(
            "incoming", lambda: ops.Graph(offsets, neighbours[is_kept], None, kept_relations)
        )
        return sampled.cache

    return (
        replace(context, cache=context.get_cached(f"sample {limit}", create_cache))
        if limit
        else context
    )


class Aggregation(nn.Module):
    """One sum over a layer's edges: of one-hot node features, hidden features, or text features.

    Args:
        keys: for one-hot and sparse features, the plan key of each row of `weight`; with a basis
            decomposition, its source node. Empty for dense features.
        weight: [key_count, out], [key_count, bases, out], or [bases or edge types, in, out].
        used: whether each edge type occurred in training.
        coefficients: the basis coefficients, [edge types, bases].
    """

    def __init__(
        self, keys: Tensor, weight: Tensor, used: Tensor, coefficients: Tensor | None = None
    ) -> None:
        super().__init__()
        self.keys, self.used = nn.Buffer(keys), nn.Buffer(used)
        self.weight = nn.Parameter(weight)
        self.coefficients = None if coefficients is None else nn.Parameter(coefficients)

    def aggregate_edges(self, edges: WeightedEdges, row_count: int, x: Tensor | None) -> Tensor:
        """Returns [row_count, out], skipping `edges` that have no trained weights.

        `x` holds the sources' features, or is None for one-hot features.
        """
        type_count, edges = len(self.used), edges.select(self.used[edges.relations])
        if x is not None and x.is_sparse_csr:
            plan = create_sparse_plan(edges, row_count, type_count, x, self.keys)
        elif x is not None:
            plan = create_dense_plan(edges, row_count, type_count, len(x))
        elif self.coefficients is None:
            plan = create_identity_plan(edges, row_count, type_count, 0, self.keys)
        else:
            edges = edges._replace(sources=find_sorted_indices(self.keys, edges.sources))
            edges = edges.select(edges.sources >= 0)
            plan = create_identity_plan(edges, row_count, type_count, len(self.keys))
        return self(plan, x)

    def forward(self, plan: RelationalPlan, x: Tensor | None) -> Tensor:
        """Runs `plan`. A plan for sparse features already holds their values."""
        weight: Tensor = self.weight
        if self.coefficients is not None and x is None:
            weight = weight.transpose(0, 1)  # stored source-major, for locality
        dense_features = None if x is None or x.is_sparse_csr else x
        return ops.relational_aggregate(plan, dense_features, weight, self.coefficients)


class Activations(NamedTuple):
    """A layer's output for `node_ids`. `has_evidence` marks nodes that a trained row reaches."""

    node_ids: Tensor
    values: Tensor
    has_evidence: Tensor


class Layer(nn.Module):
    """The sum of a node aggregation, an optional text aggregation, and a bias."""

    def __init__(self, nodes: Aggregation, text: Aggregation | None, bias: Tensor) -> None:
        super().__init__()
        self.nodes, self.text, self.bias = nodes, text, nn.Parameter(bias)

    def forward(
        self,
        context: NetworkContext,
        node_ids: Tensor,
        previous: Activations | None,
        settings: GCNSettings,
    ) -> Activations:
        """Returns the pre-activations of `node_ids`. `previous` is None in the first layer."""
        row_count, incoming = len(node_ids), get_incoming_edges(context, node_ids)
        edges = normalize_edge_weights(
            incoming, row_count, count_edge_types(context), settings.aggr
        )
        if previous is None:
            output = self.nodes.aggregate_edges(edges, row_count, None)
            has_evidence = output.any(1)
        else:
            edges = edges._replace(sources=find_sorted_indices(previous.node_ids, edges.sources))
            output = self.nodes.aggregate_edges(edges, row_count, previous.values)
            is_informative = previous.has_evidence[edges.sources] & self.nodes.used[edges.relations]
            has_evidence = edges.rows[is_informative].bincount(minlength=row_count) > 0
        if self.text is not None:
            edges = normalize_edge_weights(
                incoming, row_count, count_edge_types(context), settings.text_aggr
            )
            text_output = self.text.aggregate_edges(edges, row_count, context.features)
            output = output + settings.text_scale * text_output
            has_evidence |= text_output.any(1)
        return Activations(node_ids, output + self.bias, has_evidence)
