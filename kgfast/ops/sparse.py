"""A fixed sparse matrix times a dense one, with a gradient for the dense one."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.core.registry import define_op, get_backend
from kgfast.ops.graph import Graph


class Sparse(NamedTuple):
    """A matrix in both CSR and CSC form, so that both passes are sums over rows.

    Without `row_values`, `multiply` takes each row's maximum in place of its weighted sum.
    """

    row_offsets: Tensor
    columns: Tensor
    row_values: Tensor | None
    column_offsets: Tensor
    rows: Tensor
    column_values: Tensor

    @classmethod
    def from_coo(
        cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> "Sparse":
        """Builds the matrix of this `shape` from its entries, each argument [entries]."""
        compress = get_backend(rows).compress_rows
        by_row = compress(rows, columns, values, shape[0])
        return cls(*by_row, *compress(columns, rows, values, shape[1]))

    def multiply(self, x: Tensor) -> Tensor:
        """Returns `self @ x`, [rows, width], for `x` [columns, width]."""
        count = self.column_offsets.shape[0] - 1
        checks.require(x.shape[0] == count, f"the plan needs {count} rows, not {x.shape[0]}")
        if self.row_values is None:
            offsets = self.row_offsets.int()
            return F.embedding_bag(self.columns, x, offsets, mode="max", include_last_offset=True)
        return _SparseProduct.apply(x, *self)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *matrix: Tensor) -> Tensor:
        ctx.save_for_backward(*matrix[3:], *matrix[:3])  # the transpose
        return torch.ops.kgfast.sum_neighbours(*matrix[:3], x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _SparseProduct.apply(upstream, *ctx.saved_tensors), *[None] * 6


def _sum_neighbours(offsets: Tensor, neighbours: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    x = checks.to_float32("x", x, offsets, None, None)
    edges = Graph(offsets, neighbours, weights).validate(limit=len(x))
    out = allocate_huge_pages((edges.nodes, x.shape[1]), torch.float32, x.device)
    backend = get_backend(x)
    backend.kernels.sum_neighbours(edges, x, out)
    backend.check_faults()
    return out


define_op(
    "sum_neighbours(Tensor offsets, Tensor neighbours, Tensor weights, Tensor x) -> Tensor",
    _sum_neighbours,
    lambda offsets, neighbours, weights, x: x.new_empty(
        (offsets.shape[0] - 1, x.shape[1]), dtype=torch.float32
    ),
)
