"""Autograd formulas that several ops share: fused losses, and multilinear ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgfast.ops.core.registry import get_backend


def reject_double_backward(op_name: str) -> None:
    """Raises RuntimeError under `create_graph=True`, for a non-differentiable backward pass.

    torch's `once_differentiable` raises only if the upstream gradient requires a gradient, and
    otherwise drops the term silently.
    """
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op_name} has no second derivative: drop create_graph=True")


def attach_gradients(
    compute_loss: Callable[..., tuple[Tensor, Sequence[Tensor]]],
    inputs: Sequence[Tensor | None],
    is_scalar: bool,
) -> Tensor:
    """Runs a loss whose kernel also computes its gradients, and connects it to autograd.

    Args:
        compute_loss: `compute_loss(inputs, needs_gradient, upstream)` returns the loss and one
            gradient per input, up to the last differentiable one. `upstream` is None for a scalar
            loss, and otherwise the gradient of each of the loss's elements.
        inputs: the loss's tensor arguments.
        is_scalar: whether the loss is reduced, so that the forward pass can compute its gradients.
    """
    grad_mode = torch.is_grad_enabled()
    needs_gradient = [
        grad_mode and tensor is not None and tensor.requires_grad for tensor in inputs
    ]
    return _FusedLoss.apply(compute_loss, needs_gradient, is_scalar, *inputs)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        compute_loss: Callable[..., Any],
        needs_gradient: list[bool],
        is_scalar: bool,
        *inputs: Tensor | None,
    ) -> Tensor:
        loss, gradients = compute_loss(
            inputs, [is_needed and is_scalar for is_needed in needs_gradient], None
        )
        ctx.save_for_backward(*inputs)
        ctx.compute_loss, ctx.needs_gradient, ctx.is_scalar = (
            compute_loss,
            needs_gradient,
            is_scalar,
        )
        ctx.gradients = gradients if is_scalar else None
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("A fused kgfast loss")
        inputs = ctx.saved_tensors
        # Returning the stored gradients saves a copy. A second backward pass recomputes them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            _, gradients = ctx.compute_loss(
                inputs, ctx.needs_gradient, None if ctx.is_scalar else upstream
            )
        results: list[Tensor | None] = [None] * len(inputs)
        for index, gradient in enumerate(gradients):
            if ctx.needs_gradient[index]:
                results[index] = _scale_gradient(gradient, upstream) if ctx.is_scalar else gradient
        return None, None, None, *results


def _scale_gradient(gradient: Tensor, factor: Tensor) -> Tensor:
    """Scales in place. `factor` is usually 1, which a kernel can test without synchronization."""
    if type(factor) is not Tensor or type(gradient) is not Tensor:  # being traced
        return gradient.mul_(factor)
    get_backend(gradient).kernels.scale_unless_one(gradient.view(-1), factor.view(1))
    return gradient


class MultilinearOp(NamedTuple):
    """An op that is linear in each tensor argument, with derivatives of every order.

    Attributes:
        forward: `forward(*factors)` gives the result.
        backward: `backward(factors, upstream, needs_gradient)` gives a tensor for each factor: its
            gradient wherever `needs_gradient` is true.
    """

    forward: Callable[..., Tensor]
    backward: Callable[[Sequence[Tensor], Tensor, Sequence[bool]], Sequence[Tensor]]

    def apply(self, *factors: Tensor) -> Tensor:
        """Runs `forward`, connected to autograd."""
        return _Product.apply(self, *factors)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: MultilinearOp, *factors: Tensor) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(*factors)
        return op.forward(*factors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs_gradient = ctx.needs_input_grad[1:]
        return None, *_Gradients.apply(ctx.op, needs_gradient, upstream, *ctx.saved_tensors)


class _Gradients(torch.autograd.Function):
    """The gradient of factor i, dotted with a tensor t, equals `upstream` dotted with the product
    that has t in place of factor i. So its derivatives are products and gradients again."""

    @staticmethod
    def forward(
        ctx: Any, op: MultilinearOp, needs_gradient: Sequence[bool], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.op, ctx.needs_gradient = op, needs_gradient
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        gradients = op.backward(inputs[1:], inputs[0], needs_gradient)
        pairs = zip(gradients, needs_gradient, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream, *factors = ctx.saved_tensors
        totals: list[Tensor | None] = [None] * (1 + len(factors))
        for index, tangent in enumerate(tangents):
            if tangent is None:
                continue
            replaced = [*factors[:index], tangent, *factors[index + 1 :]]
            needs_gradient = [*ctx.needs_gradient]
            needs_gradient[index] = False
            terms = (
                _Product.apply(ctx.op, *replaced),
                *_Gradients.apply(ctx.op, needs_gradient, upstream, *replaced),
            )
            for position, (total, term) in enumerate(zip(totals, terms, strict=True)):
                if term is not None:
                    totals[position] = term if total is None else total + term
        return None, None, *totals
