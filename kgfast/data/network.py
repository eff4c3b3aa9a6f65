"""`Network`: a graph without splits, whose edges may have relations and weights."""

import logging
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgfast.data.attributes.labels import Labels
from kgfast.data.attributes.weights import Weights
from kgfast.data.metadata import GraphMetadata
from kgfast.data.names import Names
from kgfast.data.rows import Ids, unique_keys

if TYPE_CHECKING:
    from scipy.sparse import csr_array

log = logging.getLogger("kgfast")

Nodes = NDArray[np.int32]


class Adjacency(NamedTuple):
    """A graph in CSR form, and the arrays of an `ops.Graph`.

    Attributes:
        offsets: [nodes + 1], the range of each node's edges.
        neighbours: [edges], ascending for each node.
        weights: [edges], or None if all are equal.
        relations: [edges], or None if the edges have no types.
    """

    offsets: Ids
    neighbours: Nodes
    weights: Weights | None
    relations: Nodes | None


@dataclass(frozen=True, eq=False)
class Network:
    """A graph as an edge list in the input's order, with any duplicate edges.

    Attributes:
        nodes, relations: the vocabularies. `relations` is None if the edges have no types.
        sources, targets: [edges], indices into `nodes`.
        weights: [edges], or None.
        edge_relations: [edges], indices into `relations`, or None.
        labels: the node labels that a .mat file holds.
    """

    nodes: Names
    sources: np.ndarray = field(repr=False)
    targets: np.ndarray = field(repr=False)
    weights: Weights | None = field(default=None, repr=False)
    relations: Names | None = None
    edge_relations: np.ndarray | None = field(default=None, repr=False)
    labels: Labels | None = field(default=None, repr=False)
    metadata: GraphMetadata = field(default_factory=GraphMetadata, repr=False, compare=False)

    def get_all_triples(self) -> Ids:
        """Returns [edges, 3] triples. In a graph without relations, every relation id is 0."""
        types = np.zeros_like(self.sources) if self.edge_relations is None else self.edge_relations
        return np.stack([self.sources, types, self.targets], axis=1, dtype=np.int64)

    def is_directed(self, requested: bool | None) -> bool:
        """Returns `requested` if it is not None, or else what the input states, or else False."""
        return bool(self.metadata.directed if requested is None else requested)

    def drop_relations(self, relations: list[int]) -> "Network":
        """Returns the graph without the edges of `relations`. The vocabularies do not change."""
        if self.edge_relations is None or not relations:
            return self
        is_kept = ~np.isin(self.edge_relations, relations)
        return replace(
            self,
            sources=self.sources[is_kept],
            targets=self.targets[is_kept],
            weights=None if self.weights is None else self.weights[is_kept],
            edge_relations=self.edge_relations[is_kept],
        )

    def compute_components(self) -> Nodes:
        """Returns [nodes], the id of each node's weakly connected component."""
        from scipy.sparse.csgraph import connected_components

        untyped = Network(self.nodes, self.sources, self.targets)
        matrix = untyped._build_matrix(self.sources, self.targets, 1, 0)
        return connected_components(matrix, directed=False)[1]

    def build_adjacency(self, directed: bool, inverses: bool = False) -> Adjacency:
        """Converts the edges to CSR form, with one edge per (source, relation, target).

        The weights of duplicate edges are summed.

        Args:
            directed: if False, each edge is added in reverse too.
            inverses: gives a reversed edge the relation r + len(relations). Otherwise it keeps r,
                and an edge that is listed in both directions takes the larger weight.
        """
        relation_count = 1 if self.relations is None else len(self.relations)
        inverse_offset = relation_count if inverses and not directed else 0
        type_count = relation_count + inverse_offset
        if self.weights is None and len(self.nodes) ** 2 * type_count < 2**59:
            return self._build_unweighted_adjacency(directed, type_count, inverse_offset)
        matrix = self._build_matrix(self.sources, self.targets, type_count, 0)
        if self.weights is not None and (repeats := len(self.sources) - matrix.nnz):
            log.info("%d row(s) repeat an edge. Their weights are added up.", repeats)
        if not directed:
            reverse = self._build_matrix(self.targets, self.sources, type_count, inverse_offset)
            fields = "indptr", "indices", "data"
            if not all(np.array_equal(getattr(matrix, x), getattr(reverse, x)) for x in fields):
                matrix = matrix.maximum(reverse)
            del reverse
        matrix.eliminate_zeros()
        columns = matrix.indices
        is_weighted = matrix.nnz and matrix.data.min() < matrix.data.max()
        return Adjacency(
            matrix.indptr.astype(np.int64),
            (columns // type_count).astype(np.int32, copy=False),
            matrix.data.astype(np.float32) if is_weighted else None,
            None if self.relations is None else (columns % type_count).astype(np.int32, copy=False),
        )

    def _build_unweighted_adjacency(
        self, directed: bool, type_count: int, inverse_offset: int
    ) -> Adjacency:
        """Packs each edge into one integer, which sorts three times as fast as a sparse matrix."""
        node_count = len(self.nodes)
        node_bits, type_bits = (node_count - 1).bit_length(), (type_count - 1).bit_length()
        directions = [(self.sources, self.targets, 0), (self.targets, self.sources, inverse_offset)]
        dtype: Any = np.int32 if 2 * node_bits + type_bits < 31 else np.int64
        keys: Any = np.empty((1 if directed else 2, len(self.sources)), dtype)
        for key, (source, target, type_offset) in zip(keys, directions, strict=False):
            np.left_shift(source, node_bits, out=key, dtype=dtype)
            np.add(key, target, out=key, dtype=dtype)
            if self.edge_relations is not None:
                key <<= type_bits
                key += self.edge_relations + type_offset
        edges, relations = unique_keys(keys.ravel()), None
        del keys, key
        if self.edge_relations is not None:
            relations = _extract_low_bits(edges, type_bits)
            edges >>= type_bits
        offsets = edges.searchsorted(np.arange(node_count + 1, dtype=dtype) << node_bits)
        return Adjacency(offsets, _extract_low_bits(edges, node_bits), None, relations)

    def _build_matrix(
        self, rows: np.ndarray, columns: np.ndarray, type_count: int, inverse_offset: int
    ) -> "csr_array":
        """Returns [nodes, nodes * type_count], with a column for each (neighbour, relation)."""
        from scipy.sparse import csr_array

        node_count = len(self.nodes)
        index_type = np.int32 if node_count * type_count < 2**31 else np.int64
        columns = columns.astype(index_type, copy=False)
        if self.edge_relations is not None:
            columns = columns * type_count + self.edge_relations.astype(index_type) + inverse_offset
        values = np.ones(len(rows), bool) if self.weights is None else self.weights
        return csr_array(
            (values, (rows.astype(index_type, copy=False), columns)),
            (node_count, node_count * type_count),
        )


def _extract_low_bits(keys: Ids, bit_count: int) -> Nodes:
    low = keys.astype(np.int32)
    low &= (1 << bit_count) - 1
    return low
