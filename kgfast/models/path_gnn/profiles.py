"""Relation profiles: how many edges of each relation a node has, as its features.

A profile shows a node's type and popularity without naming it, so it carries over to new entities.
"""

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.nn.query_graph import HiddenEdges
from kgfast.ops.graph import compute_group_offsets
from kgfast.ops.relational_plan import expand_ragged_rows
from kgfast.ops.sparse import Sparse


class RelationProfiles:
    """The distinct profiles of a graph with `relation_count` relations, inverses included.

    Args:
        dropout: the fraction of nodes that lose what hiding a random triple or pair would remove.
        seed: decides the dropout.

    Attributes:
        matrix: [profiles, relation_count], the logarithm of 1 plus each count.
        node_rows: [nodes], each node's row of `matrix`.
    """

    def __init__(
        self, plan: ops.Graph, relation_count: int, dropout: float = 0.0, seed: int = 0
    ) -> None:
        assert plan.relations is not None
        sources, relations = plan.get_sources(), plan.relations
        if dropout:
            is_kept = _sample_kept_edges(plan, dropout, seed)
            sources, relations = sources[is_kept], relations[is_kept]
        self._relation_count, keys = relation_count, sources * relation_count + relations
        self._keys, self._counts = keys.unique_consecutive(return_counts=True)
        # Equal profiles have equal sums of random 64-bit codes.
        codes = torch.randint(2**62, (relation_count,), generator=torch.Generator().manual_seed(0))
        hashes = keys.new_zeros(plan.nodes).index_add_(0, sources, codes.to(keys)[relations])
        distinct, self.node_rows = hashes.unique(return_inverse=True)
        nodes, columns = self._keys // relation_count, self._keys % relation_count
        counts, all_nodes = self._counts.float(), torch.arange(plan.nodes).to(keys)
        last_nodes = torch.zeros_like(distinct).scatter_reduce_(
            0, self.node_rows, all_nodes, "amax"
        )
        rows = self.node_rows[nodes]
        is_last = last_nodes[rows] == nodes  # one node supplies each distinct profile
        values, shape = counts[is_last].log1p(), (len(distinct), relation_count)
        self.matrix = Sparse.from_coo(rows[is_last], columns[is_last], values, shape)
        order = columns.argsort(stable=True)
        self._relation_offsets = compute_group_offsets(columns, relation_count)
        self._relation_nodes, self._relation_counts = nodes[order], counts[order]

    def count_edges(self, relations: Tensor, hidden: HiddenEdges) -> Tensor:
        """Returns [queries, nodes]: each node's visible edges of query i's `relations[i]`."""
        queries, entries = expand_ragged_rows(self._relation_offsets, relations)
        counts = self._relation_counts.new_zeros(len(relations), len(self.node_rows))
        counts[queries, self._relation_nodes[entries]] = self._relation_counts[entries]
        changes = -(hidden.relations == relations[hidden.queries]).float()
        return counts.index_put_((hidden.queries, hidden.nodes), changes, accumulate=True)

    def compute_changes(self, hidden: HiddenEdges) -> Tensor:
        """Returns how each hidden edge changes its entry of its node's profile."""
        keys = hidden.nodes * self._relation_count + hidden.relations
        counts = self._counts[torch.searchsorted(self._keys, keys)].float()
        return counts.log() - counts.log1p()


def _sample_kept_edges(plan: ops.Graph, dropout: float, seed: int) -> Tensor:
    """Returns a mask, [edges]. A node loses one edge, or as often all edges to one neighbour."""
    generator, sources = torch.Generator().manual_seed(seed), plan.get_sources()
    draws, fractions = torch.rand(2, plan.nodes, generator=generator).to(sources.device)
    starts, degrees = plan.offsets[:-1], plan.offsets.diff()
    chosen_edges = (starts + (fractions * degrees).long().minimum(degrees - 1))[sources]
    is_chosen = chosen_edges == torch.arange(len(sources), device=sources.device)
    is_parallel = plan.neighbours == plan.neighbours[chosen_edges]
    return ~(is_chosen & (draws < dropout)[sources] | is_parallel & (draws < dropout / 2)[sources])


class ProfileEncoder(nn.Module):
    """A two-layer perceptron from a profile to `dim` features."""

    def __init__(self, relation_count: int, dim: int) -> None:
        super().__init__()
        self.relations = nn.Parameter(torch.empty(relation_count, 2 * dim).uniform_(-0.3, 0.3))
        self.bias, self.output = nn.Parameter(torch.zeros(2 * dim)), nn.Linear(2 * dim, dim)

    def project_profiles(self, profiles: RelationProfiles) -> Tensor:
        """Returns the first layer's sums, [profiles, 2 * dim]."""
        return profiles.matrix.multiply(self.relations)

    def project_nodes(
        self, profiles: RelationProfiles, sums: Tensor, nodes: Tensor, hidden: HiddenEdges
    ) -> Tensor:
        """Returns the sums of query i's node `nodes[i]`, without that query's hidden edges."""
        changes = profiles.compute_changes(hidden) * (hidden.nodes == nodes[hidden.queries])
        terms = changes[:, None] * self.relations.index_select(0, hidden.relations)
        return sums.index_select(0, profiles.node_rows[nodes]).index_add(0, hidden.queries, terms)

    def forward(self, sums: Tensor) -> Tensor:
        """Returns the features [n, dim] of first-layer `sums`."""
        return self.output((sums + self.bias).relu_())
