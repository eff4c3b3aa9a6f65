"""The CSR graph type that the kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.core import checks

# The fields of a Graph in an op's schema.
GRAPH_SCHEMA = "Tensor offsets, Tensor neighbours, Tensor? weights, Tensor? relations"


class Graph(NamedTuple):
    """Node i's edges lead to `neighbours[offsets[i]:offsets[i + 1]]`, as in a CSR matrix.

    Attributes:
        offsets: [nodes + 1]
        neighbours: [edges]; other integer dtypes than int32 are converted on each call.
        weights: [edges], finite and not negative.
        relations: [edges], relation ids.
    """

    offsets: Tensor
    neighbours: Tensor
    weights: Tensor | None = None
    relations: Tensor | None = None

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return self.offsets.shape[0] - 1

    @classmethod
    def from_edges(
        cls,
        edge_index: Tensor,
        nodes: int,
        weights: Tensor | None = None,
        relations: Tensor | None = None,
    ) -> "Graph":
        """Builds a graph with each node's neighbours in ascending order.

        Args:
            edge_index: [2, edges] of sources and targets. List an undirected edge both ways.
            nodes: the number of nodes.
            weights: [edges]
            relations: [edges]

        Returns:
            The graph, on the device of `edge_index`.
        """
        checks.check_shape("edge_index", edge_index, edge_index, (2, None))
        checks.require(0 <= nodes <= checks.MAX_NODE_COUNT, f"a graph cannot have {nodes} nodes")
        sources, targets = checks.check_range("edge_index", edge_index, nodes).long()
        for name, values in (("weights", weights), ("relations", relations)):
            if values is not None:
                checks.check_shape(name, values, edge_index, (len(sources),))
        order = (sources * nodes + targets).argsort(stable=True)
        weights, relations = (None if x is None else x[order] for x in (weights, relations))
        return cls(compute_group_offsets(sources, nodes), targets[order].int(), weights, relations)

    def to(self, device: torch.device | str) -> "Graph":
        """Returns the graph with its tensors on `device`."""
        return Graph._make(None if tensor is None else tensor.to(device) for tensor in self)

    def validate(self, limit: int | None = None) -> "Graph":
        """Validates the shapes, and returns the graph in the dtypes that kernels read.

        Args:
            limit: the exclusive upper bound of `neighbours`; by default the number of nodes.
        """
        like = self.offsets
        offsets = checks.to_int64("offsets", like, like, None)
        checks.require(
            1 <= len(offsets) <= checks.MAX_NODE_COUNT, "offsets must have nodes + 1 entries"
        )
        edge_count = None if self.nodes else 0
        neighbours = checks.to_node_ids(
            "neighbours", self.neighbours, like, limit or self.nodes, edge_count
        )
        weights, relations = self[2:]
        if weights is not None:
            weights = checks.to_float32("weights", weights, like, len(neighbours))
        if relations is not None:
            relations = checks.to_node_ids(
                "relations", relations, like, checks.MAX_NODE_COUNT, len(neighbours)
            )
        return Graph(offsets, neighbours, weights, relations)

    def get_sources(self) -> Tensor:
        """Returns each edge's source node, [edges]. Raises IndexError for invalid offsets."""
        starts, ends = self.offsets[:-1], self.offsets[1:]
        if (
            self.offsets[0] != 0
            or self.offsets[-1] != len(self.neighbours)
            or (ends < starts).any()
        ):
            raise IndexError(f"offsets must rise from 0 to {len(self.neighbours)}")
        return torch.repeat_interleave(ends - starts, output_size=len(self.neighbours))


def compute_offsets(sizes: Tensor) -> Tensor:
    """Returns the [lists + 1] CSR offsets of lists with these `sizes` [lists]."""
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def compute_group_offsets(ids: Tensor, size: int) -> Tensor:
    """Returns the [size + 1] CSR offsets of `ids`, each in [0, size), once sorted."""
    return compute_offsets(torch.bincount(ids, minlength=size))
