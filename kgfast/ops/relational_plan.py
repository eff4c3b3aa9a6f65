"""Converts typed edges to the sparse matrices that precede and follow a layer's weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.registry import get_backend
from kgfast.ops.graph import compute_group_offsets
from kgfast.ops.sparse import Sparse

# The power of |N(i, r)| that divides a relation's sum.
AGGREGATIONS = {"mean": 1.0, "sum": 0.0, "add": 0.0, "sqrt": 0.5, "max": 0.0}


class RelationalPlan(NamedTuple):
    """A layer computes scatter @ messages.

    For dense inputs, messages are gather @ x, times the matrix of each one's relation. Relation r
    has those from `bounds[r]` up to `bounds[r + 1]`.

    Otherwise they come from the rows of weights that are in use: the rows themselves for identity
    inputs, and gather @ rows for sparse ones. `keys` lists those rows in order, each as
    column * relations + relation, and `bounds` has each column's offset in `keys`.
    """

    scatter: Sparse
    gather: Sparse | None
    bounds: Tensor
    keys: Tensor | None
    relations: int

    def tensors(self) -> list[Tensor | None]:
        """Returns the tensors as the flat list that the op takes."""
        return [*self.scatter, *(self.gather or [None] * 6), self.bounds, self.keys]


class WeightedEdges(NamedTuple):
    """Edges with their aggregation weights `factors`, and their targets as output `rows`."""

    sources: Tensor
    relations: Tensor
    rows: Tensor
    factors: Tensor

    def select(self, mask: Tensor) -> "WeightedEdges":
        """Returns the edges where `mask` [edges] is true."""
        indices = mask.nonzero()[:, 0]
        return WeightedEdges(*(field[indices] for field in self))


def relational_plan(
    edge_index: Tensor,
    edge_type: Tensor,
    nodes: int | tuple[int, int],
    relations: int,
    inputs: str | Tensor = "dense",
    *,
    aggr: str = "mean",
    wanted: Tensor | None = None,
) -> RelationalPlan:
    """Prepares a graph for any number of calls of `relational_aggregate`.

    Args:
        edge_index: [2, edges] of sources and targets.
        edge_type: [edges], relation ids.
        nodes: the number of nodes, or the numbers of sources and of targets.
        relations: the number of relations.
        inputs: "dense", "identity", or the sparse tensor [sources, width] that is the input.
        aggr: "mean", "sum" or "max" within each relation; "sqrt" divides the sum by the root of
            the count.
        wanted: [outputs], distinct targets. The result has a row for each, and edges into other
            targets are dropped.

    Returns:
        The plan, on the device of `edge_index`.
    """
    sources, targets = (nodes, nodes) if isinstance(nodes, int) else nodes
    checks.require(0 < relations <= checks.MAX_NODE_COUNT, "relations must lie in [1, 2^31)")
    checks.require(max(sources, targets) <= checks.MAX_NODE_COUNT, "nodes must be below 2^31")
    edge_index = checks.to_int64("edge_index", edge_index, edge_index, 2, None)
    edge_type = checks.to_int64("edge_type", edge_type, edge_index, edge_index.shape[1])
    edges = WeightedEdges(
        checks.check_range("edge_index", edge_index[0], sources),
        checks.check_range("edge_type", edge_type, relations),
        checks.check_range("edge_index", edge_index[1], targets),
        torch.ones_like(edge_type, dtype=torch.float32),
    )
    if wanted is not None:
        wanted = checks.check_range(
            "wanted", checks.to_int64("wanted", wanted, edge_index, None), targets
        )
        rows = wanted.new_full((targets,), -1)
        rows[wanted] = torch.arange(targets := len(wanted), device=wanted.device)
        checks.require(int((rows >= 0).sum()) == targets, "wanted holds a node twice")
        edges = edges._replace(rows=rows[edges.rows])
        edges = edges.select(edges.rows >= 0)
    edges = normalize_edge_weights(edges, targets, relations, aggr)
    if isinstance(inputs, Tensor):
        checks.check_shape("inputs", inputs, edge_index, (sources, None))
        checks.require(aggr != "max", 'aggr="max" needs dense or identity inputs')
        return create_sparse_plan(edges, targets, relations, inputs.to_sparse_csr())
    checks.require(inputs in ("dense", "identity"), f"inputs cannot be {inputs!r}")
    if aggr == "max":
        return _create_max_plan(edges, targets, relations, sources, inputs == "dense")
    return (create_dense_plan if inputs == "dense" else create_identity_plan)(
        edges, targets, relations, sources
    )


def normalize_edge_weights(
    edges: WeightedEdges, targets: int, relations: int, aggr: str
) -> WeightedEdges:
    """Sets the `factors` that implement `aggr` over each (target, relation) group."""
    checks.require(aggr in AGGREGATIONS, f"aggr must be in {list(AGGREGATIONS)}, not {aggr!r}")
    if AGGREGATIONS[aggr] == 0:
        return edges
    groups = group_edges(edges.relations, edges.rows, relations, targets).of_edges
    factors = groups.bincount().float().pow(-AGGREGATIONS[aggr])
    return edges._replace(factors=factors.index_select(0, groups))


class MessageGroups(NamedTuple):
    """The distinct (relation, node) pairs at one end of the edges, sorted by relation.

    Attributes:
        bounds: [relations + 1], each relation's first pair.
        nodes: [pairs]
        of_edges: [edges], each edge's pair.
    """

    bounds: Tensor
    nodes: Tensor
    of_edges: Tensor


def group_edges(
    relations: Tensor, nodes: Tensor, relation_count: int, node_count: int
) -> MessageGroups:
    """Groups edges by their `relations` and their `nodes` at one end, both [edges]."""
    stride = max(1, node_count)
    keys, pair_ids = get_backend(nodes).number_pairs(relations, nodes, relation_count, stride)
    first_keys = torch.arange(relation_count + 1, device=keys.device) * stride
    pair_nodes = torch.empty_like(keys).scatter_(0, pair_ids, nodes.long())
    return MessageGroups(torch.searchsorted(keys, first_keys), pair_nodes, pair_ids)


def _create_max_plan(
    edges: WeightedEdges, targets: int, relations: int, sources: int, is_dense: bool
) -> RelationalPlan:
    """`gather` takes the maximum within each (target, relation) group, and `scatter` sums them."""
    bounds, rows, groups = group_edges(edges.relations, edges.rows, relations, targets)
    columns, keys = edges.sources, None
    if not is_dense:
        keys, columns = (edges.sources * relations + edges.relations).unique(return_inverse=True)
        bounds, sources = compute_group_offsets(keys // relations, sources), len(keys)
    gather = Sparse.from_coo(groups, columns, edges.factors, (len(rows), sources))
    group_ids, ones = torch.arange(len(rows), device=rows.device), edges.factors[: len(rows)]
    scatter = Sparse.from_coo(rows, group_ids, ones, (targets, len(rows)))
    return RelationalPlan(scatter, gather._replace(row_values=None), bounds, keys, relations)


def create_dense_plan(
    edges: WeightedEdges, targets: int, relations: int, sources: int
) -> RelationalPlan:
    """Builds the plan for dense inputs, from the numbers of `targets`, `relations` and `sources`.

    Each relation multiplies once per source, or sums first and multiplies once per target:
    whichever it has fewer of.
    """
    by_source = group_edges(edges.relations, edges.sources, relations, sources)
    by_target = group_edges(edges.relations, edges.rows, relations, targets)
    sums_first = by_target.bounds.diff() < by_source.bounds.diff()
    is_presummed = sums_first.index_select(0, edges.relations)
    endpoints = torch.where(is_presummed, edges.rows, edges.sources)
    bounds, nodes, messages = group_edges(
        edges.relations, endpoints, relations, max(sources, targets)
    )
    is_sum = sums_first.repeat_interleave(bounds.diff(), output_size=len(nodes))

    def build_entries(
        edge_mask: Tensor, endpoints: Tensor, identity_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns COO entries: the edges in `edge_mask`, and a 1 per message in `identity_mask`."""
        edge_ids, message_ids = edge_mask.nonzero()[:, 0], identity_mask.nonzero()[:, 0]
        return (
            torch.cat([messages.index_select(0, edge_ids), message_ids]),
            torch.cat([endpoints.index_select(0, edge_ids), nodes.index_select(0, message_ids)]),
            F.pad(edges.factors.index_select(0, edge_ids), (0, len(message_ids)), value=1.0),
        )

    gather = Sparse.from_coo(
        *build_entries(is_presummed, edges.sources, ~is_sum), (len(nodes), sources)
    )
    columns, rows, factors = build_entries(~is_presummed, edges.rows, is_sum)
    scatter = Sparse.from_coo(rows, columns, factors, (targets, len(nodes)))
    return RelationalPlan(scatter, gather, bounds, None, relations)


def create_identity_plan(
    edges: WeightedEdges, targets: int, relations: int, sources: int, known: Tensor | None = None
) -> RelationalPlan:
    """Builds the plan for one-hot inputs. `targets`, `relations` and `sources` are counts.

    Given the sorted `known` keys, the plan has those weight rows, and drops edges that need others.
    """
    keys, scatter = _build_key_matrix(
        edges.rows, edges.sources * relations + edges.relations, edges.factors, targets, known
    )
    return RelationalPlan(
        scatter, None, compute_group_offsets(keys // relations, sources), keys, relations
    )


def create_sparse_plan(
    edges: WeightedEdges, targets: int, relations: int, inputs: Tensor, known: Tensor | None = None
) -> RelationalPlan:
    """Like `create_identity_plan`, for the CSR tensor `inputs` [sources, width]."""
    starts = inputs.crow_indices().long()
    edges = edges.select(starts.diff()[edges.sources] > 0)
    pairs = create_identity_plan(edges, targets, relations, len(inputs))
    assert pairs.keys is not None
    pair, entries = expand_ragged_rows(starts, pairs.keys // relations)
    words = checks.check_range("inputs", inputs.col_indices()[entries], inputs.shape[1]).long()
    word_keys = words * relations + (pairs.keys % relations)[pair]
    values = inputs.values().detach()[entries].float()
    keys, gather = _build_key_matrix(pair, word_keys, values, len(pairs.keys), known)
    bounds = compute_group_offsets(keys // relations, inputs.shape[1])
    return RelationalPlan(pairs.scatter, gather, bounds, keys, relations)


def expand_ragged_rows(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Lists the entries of some rows of a ragged array.

    Args:
        offsets: [all rows + 1]
        rows: [selected], row indices.

    Returns:
        Each entry's index in `rows`, and its index in the array; both [entries].
    """
    counts = offsets[rows + 1] - offsets[rows]
    row_indices = torch.repeat_interleave(counts)
    shifts = offsets[rows] - (counts.cumsum(0) - counts)
    return row_indices, shifts[row_indices].add_(torch.arange(len(row_indices), device=rows.device))


def find_sorted_indices(known: Tensor, keys: Tensor) -> Tensor:
    """Returns the index of each of `keys` in the sorted `known`, or -1 if it is absent."""
    if len(known) == 0:
        return torch.full_like(keys, -1)
    indices = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
    return indices.masked_fill_(known[indices] != keys, -1)


def _build_key_matrix(
    rows: Tensor, keys: Tensor, values: Tensor, row_count: int, known: Tensor | None
) -> tuple[Tensor, Sparse]:
    """Returns the sorted keys, and a matrix with a column for each."""
    if known is None:
        known, columns = keys.unique(return_inverse=True)
    else:
        columns = find_sorted_indices(known, keys)
        rows, columns, values = (field[columns >= 0] for field in (rows, columns, values))
    return known, Sparse.from_coo(rows, columns, values, (row_count, len(known)))
