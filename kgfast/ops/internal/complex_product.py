"""Products of complex vectors, each of which holds its real parts and then its imaginary parts."""

from typing import Any

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.registry import get_backend


def _compute_product(a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    a = checks.to_float32("a", a, a, None, None)
    b = checks.to_float32("b", b, a, *a.shape)
    checks.require(a.shape[1] % 2 == 0, "complex vectors have an even size")
    out = a.new_empty(a.shape)
    get_backend(a).kernels.complex_product(a, b, conjugate, False, out)
    return out


class _ComplexProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.conjugate = conjugate
        return _compute_product(a, b, conjugate)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        product = multiply_complex if torch.is_grad_enabled() else _compute_product
        d_b = product(a, upstream, True) if ctx.conjugate else product(upstream, a, True)
        return product(upstream, b, not ctx.conjugate), d_b, None


def multiply_complex(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """Returns `a * b` or `a * conj(b)`, all [rows, 2 * size], with derivatives of every order."""
    return _ComplexProduct.apply(a, b, conjugate)
