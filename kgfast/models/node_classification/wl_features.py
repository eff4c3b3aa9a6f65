"""Weisfeiler-Lehman subtree counts for RDF graphs (de Vries 2013), as sparse matrices.

Subtree codes are 64-bit hashes, computed once for the whole graph. A root's features count the
codes in its neighbourhood: a node k steps away adds its subtrees of at most `depth` - k steps.
"""

import copy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kgfast.data.network import Adjacency
from kgfast.data.rows import Ids, find_sorted_indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Beyond the root, a neighbourhood skips a node's edges in a relation that it has more of than this.
_MAX_FAN_OUT = 32


class _Edges(NamedTuple):
    sources: Ids
    relations: Ids
    targets: Ids


class _Level(NamedTuple):
    """The codes of the subtrees that have one height, each with the node at its top."""

    nodes: Ids
    codes: Ids
    is_inner: np.ndarray


def _hash_pairs(first: np.ndarray, second: np.ndarray | int) -> Ids:
    """The finalizer of SplitMix64, on a combination of two int64 arrays."""
    x = (first * -0x61C8864680B583EB + second).view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return (x ^ x >> np.uint64(31)).view(np.int64)


class Neighbourhoods:
    """The neighbourhoods of up to `depth` steps in `adjacency`. At first the depth is 1.

    Args:
        relation_limit: only edges whose relation id is below this are followed.
    """

    def __init__(self, adjacency: Adjacency, relation_limit: int) -> None:
        self.node_count, self.depth = len(adjacency.offsets) - 1, 1
        sources = np.repeat(np.arange(self.node_count), np.diff(adjacency.offsets))
        relations = np.zeros_like(sources) if adjacency.relations is None else adjacency.relations
        columns = sources, relations, adjacency.neighbours
        self.edges = _Edges(*(x[relations < relation_limit].astype(np.int64) for x in columns))
        groups = self.edges.sources * relation_limit + self.edges.relations
        _, group_ids, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self.is_inner = group_sizes[group_ids] <= _MAX_FAN_OUT
        self._steps = [self._create_step_matrix(x) for x in (slice(None), self.is_inner)]

    def with_depth(self, depth: int) -> "Neighbourhoods":
        """Returns a copy that shares this one's edges."""
        other = copy.copy(self)
        other.depth = depth
        return other

    def estimate_size(self, sample: Ids) -> float:
        """Returns the mean number of nodes in the neighbourhoods of `sample`."""
        return self.find_members(sample)[-1].nnz / len(sample)

    def _create_step_matrix(self, selection: slice | np.ndarray) -> "csr_array":
        from scipy.sparse import csr_array

        coordinates = self.edges.sources[selection], self.edges.targets[selection]
        return csr_array((np.ones(len(coordinates[0]), bool), coordinates), (self.node_count,) * 2)

    def find_members(self, roots: Ids) -> list["csr_array"]:
        """Returns [roots, nodes] for each k from 1 to `depth`: the other nodes within k steps."""
        from scipy.sparse import csr_array

        first_step = self._steps[0][roots]
        is_root = csr_array(
            (np.ones(len(roots), bool), roots, np.arange(len(roots) + 1)), first_step.shape
        )
        members = [first_step > is_root]
        while len(members) < self.depth:
            members.append((members[-1] + members[-1] @ self._steps[1]) > is_root)
        return members

    def find_shared_nodes(self, roots: Ids) -> Ids:
        """Returns the nodes that are in the neighbourhoods of at least two of `roots`."""
        return np.flatnonzero(np.bincount(self.find_members(roots)[-1].indices) > 1)


class SubtreeCounter:
    """Counts subtree codes in `neighbourhoods`.

    Args:
        named_nodes: the nodes whose first label is their id. All others share a blank label, as
            does each root, since a label that only one entity sees could only be memorized.
    """

    def __init__(self, neighbourhoods: Neighbourhoods, named_nodes: Ids) -> None:
        self._neighbourhoods, count = neighbourhoods, neighbourhoods.node_count
        (sources, relations, targets), is_inner = neighbourhoods.edges, neighbourhoods.is_inner
        labels = np.zeros(count, np.int64)
        labels[named_nodes] = _hash_pairs(named_nodes, 1)
        self._levels = [_Level(named_nodes, labels[named_nodes], np.ones(len(named_nodes), bool))]
        grows = np.ones(len(sources), bool)
        for height in range(1, neighbourhoods.depth + 1):
            edge_codes, sums = (
                _hash_pairs(relations + 1, labels[targets]),
                np.zeros(count, np.int64),
            )
            np.add.at(sums, sources, edge_codes)  # a sum does not depend on the edges' order
            has_grown = np.bincount(sources[grows], minlength=count) > 0
            nodes = np.flatnonzero(has_grown)
            subtrees = _hash_pairs(sums[nodes], height)
            parts = [
                _Level(nodes, subtrees, np.ones(len(nodes), bool)),
                _Level(sources[grows], edge_codes[grows], is_inner[grows]),
                *[_Level(sources, _hash_pairs(relations, -1), is_inner)] * (height == 1),
            ]
            self._levels.append(_Level(*map(np.concatenate, zip(*parts, strict=True))))
            labels[nodes], grows = _hash_pairs(subtrees, labels[nodes]), has_grown[targets]

    def find_codes(self, roots: Ids) -> Ids:
        """Returns the sorted codes that occur in the neighbourhoods of `roots`."""
        members, codes = self._neighbourhoods.find_members(roots), []
        for height, level in enumerate(self._levels):
            is_member = np.zeros(self._neighbourhoods.node_count, bool)
            is_member[roots] = True
            if height < len(members):
                is_member[members[-1 - height].indices] = True
            codes.append(level.codes[is_member[level.nodes]])
        return np.unique(np.concatenate(codes))

    def find_named_codes(self, codes: Ids) -> np.ndarray:
        """Returns whether each of `codes` is a named node's own label."""
        return np.isin(codes, self._levels[0].codes)

    def create_code_matrices(self, codes: Ids) -> list["csr_array"]:
        """Returns [nodes, codes] counts: of a root's own subtrees, and then of each height's."""
        from scipy.sparse import csr_array

        shape, entries = (self._neighbourhoods.node_count, len(codes)), []
        for nodes, level_codes, is_inner in self._levels:
            columns = find_sorted_indices(codes, level_codes)
            entries.append([x[columns >= 0] for x in (nodes, columns, is_inner)])

        def create_matrix(nodes: Ids, columns: Ids) -> "csr_array":
            return csr_array((np.ones(len(nodes), np.float32), (nodes, columns)), shape)

        own = create_matrix(*[*map(np.concatenate, zip(*entries[1:], strict=True))][:2])
        return [own, *(create_matrix(nodes[x], columns[x]) for nodes, columns, x in entries[:-1])]

    def count_codes(self, roots: Ids, code_matrices: list["csr_array"]) -> "csr_array":
        """Returns [roots, codes], for the matrices of `create_code_matrices`."""
        own, *by_height = code_matrices
        members = self._neighbourhoods.find_members(roots)[::-1]
        products = (x.astype(np.float32) @ y for x, y in zip(members, by_height, strict=True))
        return sum(products, own[roots])
