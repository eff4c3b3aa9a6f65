"""Dropout that stores a seed instead of a mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.ops.backends.kernels import Dropout
from kgfast.ops.core import checks
from kgfast.ops.core.registry import get_host_backend


class _SeededDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, options: Dropout) -> Tensor:
        ctx.options = options
        out = checks.to_float32("rows", rows, rows, None, None).clone()
        get_host_backend().kernels.drop(out, options)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _SeededDropout.apply(upstream, ctx.options), None


def dropout(rows: Tensor, rate: float) -> Tensor:
    """Equals `F.dropout` of a matrix, with another mask: torch's CPU mask is single-threaded."""
    if not rows.is_cpu:
        return F.dropout(rows, rate)
    return _SeededDropout.apply(rows, Dropout(rate, torch.randint(2**62, (1,)), 0))
