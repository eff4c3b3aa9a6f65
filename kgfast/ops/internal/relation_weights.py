"""Per-relation weight matrices, full or basis-decomposed, without materializing all of them."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import Bases
from kgfast.ops.core import checks
from kgfast.ops.core.autograd import MultilinearOp
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.core.registry import define_op, get_backend
from kgfast.ops.graph import Graph

# The maximum number of floats of basis-decomposed matrices that are materialized at once.
MAX_WORKSPACE_SIZE = 2**20


def multiply_by_relation(
    bounds: Tensor, x: Tensor, weight: Tensor, coefficients: Tensor | None
) -> Tensor:
    """Multiplies rows `bounds[r]:bounds[r + 1]` of `x` by relation r's matrix, differentiably.

    Args:
        bounds: [relations + 1]
        x: [rows, width]
        weight: [relations, width, out], or [bases, width, out] with `coefficients`.
        coefficients: [relations, bases]

    Returns:
        [rows, out]
    """

    def forward(x: Tensor, weight: Tensor, coefficients: Tensor | None = None) -> Tensor:
        return torch.ops.kgfast.relation_product(bounds, x, weight, coefficients)

    def backward(
        factors: Sequence[Tensor], upstream: Tensor, needs_gradient: Sequence[bool]
    ) -> Sequence[Tensor]:
        operands = (*factors, None)[:3]  # the coefficients may be absent
        return torch.ops.kgfast.relation_product_backward(
            bounds, *operands, upstream, needs_gradient[0]
        )[: len(factors)]

    factors = (x, weight) if coefficients is None else (x, weight, coefficients)
    return MultilinearOp(forward, backward).apply(*factors)


def mix_basis_rows(
    bounds: Tensor, relations: Tensor, bases: Tensor, coefficients: Tensor
) -> Tensor:
    """Computes one row of basis-decomposed weights per (column, relation) pair, differentiably.

    Args:
        bounds: [columns + 1], each input column's pairs.
        relations: [pairs]
        bases: [bases, columns, out]
        coefficients: [relations, bases]

    Returns:
        [pairs, out]
    """

    def backward(factors: Sequence[Tensor], upstream: Tensor, _: object) -> Sequence[Tensor]:
        return torch.ops.kgfast.basis_rows_backward(bounds, relations, *factors, upstream)

    forward = partial(torch.ops.kgfast.basis_rows, bounds, relations)
    return MultilinearOp(forward, backward).apply(bases, coefficients)


def _check_product_operands(
    bounds: Tensor, x: Tensor, weight: Tensor, coefficients: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x, bounds = checks.to_float32("x", x, x, None, None), checks.to_int64("bounds", bounds, x, None)
    relations = len(bounds) - 1
    count = relations if coefficients is None else None
    weight = checks.to_float32("weight", weight, x, count, x.shape[1], None).contiguous()
    checks.require(relations > 0 and weight.numel() > 0, "weight is empty")
    if coefficients is not None:
        coefficients = checks.to_float32("coefficients", coefficients, x, relations, len(weight))
    return bounds, x, weight, coefficients


def _iterate_chunks(
    bounds: Tensor, row_count: int, weight: Tensor, coefficients: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yields chunks: a slice of relations, their rows of x, local bounds and stacked matrices."""
    if coefficients is None:
        yield slice(None), slice(None), bounds, weight.flatten(0, 1)
        return
    chunk_size, starts = max(1, MAX_WORKSPACE_SIZE // weight[0].numel()), bounds.tolist()
    checks.require(
        starts == sorted(starts) and (starts[0], starts[-1]) == (0, row_count),
        f"bounds must rise from 0 to {row_count}",
    )
    for first in range(0, len(coefficients), chunk_size):
        chunk, local_bounds = (
            slice(first, first + chunk_size),
            bounds[first : first + chunk_size + 1],
        )
        matrices = (coefficients[chunk] @ weight.flatten(1)).view(-1, weight.shape[2])
        yield (
            chunk,
            slice(starts[first], starts[first + len(local_bounds) - 1]),
            local_bounds - local_bounds[0],
            matrices,
        )


def _relation_product(
    bounds: Tensor, x: Tensor, weight: Tensor, coefficients: Tensor | None
) -> Tensor:
    bounds, x, weight, coefficients = _check_product_operands(bounds, x, weight, coefficients)
    out, backend = (
        allocate_huge_pages((len(x), weight.shape[2]), torch.float32, x.device),
        get_backend(x),
    )
    for _, rows, local_bounds, matrices in _iterate_chunks(bounds, len(x), weight, coefficients):
        backend.kernels.grouped_matmul(local_bounds, x[rows], matrices, False, out[rows])
    backend.check_faults()
    return out


def _relation_product_backward(
    bounds: Tensor,
    x: Tensor,
    weight: Tensor,
    coefficients: Tensor | None,
    upstream: Tensor,
    needs_x_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    bounds, x, weight, coefficients = _check_product_operands(bounds, x, weight, coefficients)
    upstream = checks.to_float32("upstream", upstream, x, len(x), weight.shape[2])
    shapes = (x.shape if needs_x_gradient else (0,), weight.shape)
    d_x, d_weight = (allocate_huge_pages(shape, torch.float32, x.device) for shape in shapes)
    d_coefficients = x.new_empty(0 if coefficients is None else coefficients.shape)
    backend = get_backend(x)
    for chunk, rows, local_bounds, matrices in _iterate_chunks(
        bounds, len(x), weight, coefficients
    ):
        if needs_x_gradient:
            backend.kernels.grouped_matmul(local_bounds, upstream[rows], matrices, True, d_x[rows])
        d_matrices = d_weight.flatten(0, 1) if coefficients is None else matrices
        backend.kernels.grouped_outer(local_bounds, x[rows], upstream[rows], d_matrices)
        if coefficients is not None:
            flat = d_matrices.view(len(local_bounds) - 1, -1)
            d_coefficients[chunk] = flat @ weight.flatten(1).T
            d_weight.flatten(1).addmm_(coefficients[chunk].T, flat, beta=int(chunk.start > 0))
    backend.check_faults()
    return d_x, d_weight, d_coefficients


def _is_column_major(bases: Tensor) -> bool:
    """Returns whether each column's bases are contiguous, which makes them faster to read."""
    return bases.transpose(0, 1).is_contiguous() and not bases.is_contiguous()


def _check_bases(
    bounds: Tensor, relations: Tensor, bases: Tensor, coefficients: Tensor
) -> tuple[Graph, Bases]:
    coefficients = checks.to_float32("coefficients", coefficients, bounds, None, None)
    checks.require(coefficients.numel() > 0, "coefficients must have a relation and a basis")
    pairs = Graph(bounds, relations).validate(limit=len(coefficients))
    is_column_major = _is_column_major(bases)
    bases = checks.to_float32("weight", bases, bounds, coefficients.shape[1], pairs.nodes, None)
    vectors = (bases.transpose(0, 1) if is_column_major else bases).contiguous().flatten(0, 1)
    return pairs, (vectors, coefficients, is_column_major)


def _basis_rows(bounds: Tensor, relations: Tensor, bases: Tensor, coefficients: Tensor) -> Tensor:
    pairs, (vectors, coefficients, is_column_major) = _check_bases(
        bounds, relations, bases, coefficients
    )
    shape = (len(pairs.neighbours), vectors.shape[1])
    out, backend = allocate_huge_pages(shape, torch.float32, vectors.device), get_backend(vectors)
    backend.kernels.mix_bases(pairs, (vectors, coefficients, is_column_major), out)
    backend.check_faults()
    return out


def _view_like_bases(bases: Tensor, vectors: Tensor) -> Tensor:
    count, columns, width = bases.shape
    if _is_column_major(bases):
        return vectors.view(columns, count, width).transpose(0, 1)
    return vectors.view(count, columns, width)


def _basis_rows_backward(
    bounds: Tensor, relations: Tensor, bases: Tensor, coefficients: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    pairs, (vectors, coefficients, is_column_major) = _check_bases(
        bounds, relations, bases, coefficients
    )
    shape = (len(pairs.neighbours), vectors.shape[1])
    upstream = checks.to_float32("upstream", upstream, vectors, *shape)
    d_vectors = allocate_huge_pages(vectors.shape, torch.float32, vectors.device)
    d_coefficients, backend = coefficients.new_zeros(coefficients.shape), get_backend(vectors)
    backend.kernels.mix_bases_backward(
        pairs, (vectors, coefficients, is_column_major), upstream, d_vectors, d_coefficients
    )
    backend.check_faults()
    return _view_like_bases(bases, d_vectors), d_coefficients


def _allocate_float32(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.float32)


_PRODUCT_SCHEMA = "Tensor bounds, Tensor x, Tensor weight, Tensor? coefficients"
_ROWS_SCHEMA = "Tensor bounds, Tensor relations, Tensor bases, Tensor coefficients"
define_op(
    f"relation_product({_PRODUCT_SCHEMA}) -> Tensor",
    _relation_product,
    lambda bounds, x, weight, coefficients: _allocate_float32(x, x.shape[0], weight.shape[2]),
)
define_op(
    f"relation_product_backward({_PRODUCT_SCHEMA}, Tensor upstream, bool wants_x)"
    " -> (Tensor, Tensor, Tensor)",
    _relation_product_backward,
    lambda bounds, x, weight, coefficients, upstream, needs_x_gradient: (
        _allocate_float32(x, *(x.shape if needs_x_gradient else [0])),
        _allocate_float32(x, *weight.shape),
        _allocate_float32(x, *([0] if coefficients is None else coefficients.shape)),
    ),
)
define_op(
    f"basis_rows({_ROWS_SCHEMA}) -> Tensor",
    _basis_rows,
    lambda bounds, relations, bases, coefficients: _allocate_float32(
        bases, relations.shape[0], bases.shape[2]
    ),
)
define_op(
    f"basis_rows_backward({_ROWS_SCHEMA}, Tensor upstream) -> (Tensor, Tensor)",
    _basis_rows_backward,
    lambda bounds, relations, bases, coefficients, upstream: (
        _view_like_bases(bases, _allocate_float32(coefficients, bases.numel())),
        _allocate_float32(coefficients, *coefficients.shape),
    ),
)
