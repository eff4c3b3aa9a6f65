"""Attention over typed edges, with one message per (source, relation) pair and not per edge."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.autograd import MultilinearOp
from kgfast.ops.core.registry import define_op, get_backend
from kgfast.ops.graph import Graph, compute_group_offsets


class EdgePattern(NamedTuple):
    """The sparsity pattern of a matrix with an entry per edge, in CSR and CSC form.

    Attributes:
        row_order, column_order: [edges], the edge of each CSR entry and of each CSC entry.
        positions: [edges], each edge's CSR entry.
    """

    row_offsets: Tensor
    columns: Tensor
    row_order: Tensor
    column_offsets: Tensor
    rows: Tensor
    column_order: Tensor
    positions: Tensor

    @classmethod
    def from_edges(cls, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> "EdgePattern":
        """Builds the pattern of this `shape` from each edge's row and column, both [edges]."""
        parts = []
        for major, minor, size in ((rows, columns, shape[0]), (columns, rows, shape[1])):
            order = major.int().argsort(stable=True)
            parts += [compute_group_offsets(major, size), minor.int()[order], order]
        return cls._make([*parts, parts[2].argsort()])

    def multiply(self, values: Tensor, x: Tensor) -> Tensor:
        """Returns [rows, width]: the matrix with `values` [edges], times `x` [columns, width].

        It has derivatives of every order for both.
        """
        return MultilinearOp(self._compute_product, self._compute_gradients).apply(values, x)

    def _compute_product(self, values: Tensor, x: Tensor) -> Tensor:
        entries = values.index_select(0, self.row_order)
        return torch.ops.kgfast.sum_neighbours(self.row_offsets, self.columns, entries, x)

    def _compute_gradients(
        self, factors: Sequence[Tensor], upstream: Tensor, _: Sequence[bool]
    ) -> Sequence[Tensor]:
        values, x = factors
        d_entries = torch.ops.kgfast.edge_dots(self.row_offsets, self.columns, upstream, x)
        entries = values.index_select(0, self.column_order)
        d_x = torch.ops.kgfast.sum_neighbours(self.column_offsets, self.rows, entries, upstream)
        return d_entries.index_select(0, self.positions), d_x


def compute_group_softmax(logits: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Returns the softmax of `logits` [edges] among edges with the same entry of `groups`."""
    maxima = logits.new_full((group_count,), -torch.inf)
    maxima.scatter_reduce_(0, groups, logits.detach(), "amax")
    exponentials = (logits - maxima.index_select(0, groups)).exp()
    totals = logits.new_zeros(group_count).index_add(0, groups, exponentials)
    return exponentials / totals.index_select(0, groups)


def _edge_dots(offsets: Tensor, neighbours: Tensor, left: Tensor, right: Tensor) -> Tensor:
    right = checks.to_float32("right", right, offsets, None, None)
    edges = Graph(offsets, neighbours).validate(limit=len(right))
    left = checks.to_float32("left", left, offsets, edges.nodes, right.shape[1])
    out, backend = right.new_empty(len(neighbours)), get_backend(right)
    backend.kernels.edge_dots(edges, left, right, out)
    backend.check_faults()
    return out


define_op(
    "edge_dots(Tensor offsets, Tensor neighbours, Tensor left, Tensor right) -> Tensor",
    _edge_dots,
    lambda offsets, neighbours, left, right: left.new_empty(neighbours.shape, dtype=torch.float32),
)
