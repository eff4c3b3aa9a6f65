"""A linear layer and its softmax cross-entropy, without the score matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import Gradients, RowLosses, Sampling, Targets
from kgfast.ops.core import checks
from kgfast.ops.core.autograd import attach_gradients
from kgfast.ops.core.registry import allocate_scalar, define_differentiable, define_op, get_backend


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Computes `F.cross_entropy(F.linear(input, weight, bias), target, ...)` in bounded memory.

    Args:
        input: [..., width]
        weight: [classes, width]
        target: [...], class indices.
        bias: [classes]
        label_smoothing: the fraction of each target's probability that is spread over all classes.
        reduction: "mean", "sum" or "none".
        ignore_index: a target value that contributes neither loss nor gradient.

    Returns:
        A scalar, or [...] for "none"; float32 under autocast, and otherwise in the dtype of
        `input`. It has first derivatives for `input`, `weight` and `bias`.
    """
    return torch.ops.kgfast.linear_cross_entropy(
        input,
        weight,
        target,
        bias,
        label_smoothing=label_smoothing,
        reduction=reduction,
        ignore_index=ignore_index,
    )


def _linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if input.dim() == 0 or target.shape != input.shape[:-1]:
        shapes = f"{list(target.shape)} and {list(input.shape)}"
        raise ValueError(f"target needs one class index per vector of input; shapes are {shapes}")
    fast = checks.allows_low_precision(input, weight)
    dtype = torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype

    def compute_loss(
        inputs: Sequence[Tensor], needs_gradient: list[bool], upstream: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        rows, weight, bias, ids = inputs
        options = (label_smoothing, ignore_index, fast, needs_gradient[:3])
        if reduction != "none":
            loss, *gradients = torch.ops.kgfast.reduced_softmax_loss.default(
                rows, weight, bias, ids, reduction == "mean", *options
            )
            return loss, gradients
        row_weight = rows.new_ones(1, dtype=torch.float32) if upstream is None else upstream
        losses, _, *gradients = torch.ops.kgfast.softmax_loss(
            rows, weight, bias, ids[:, None], row_weight.expand(ids.shape[0]), *options
        )
        return losses, gradients

    if input.dim() != 2:
        input = input.reshape(target.numel(), input.shape[-1])
    inputs = (input, weight, bias, target if target.dim() == 1 else target.reshape(-1))
    loss = attach_gradients(compute_loss, inputs, is_scalar=reduction != "none").to(dtype)
    return loss.view(target.shape) if reduction == "none" else loss


def _allocate_gradients(input: Tensor, weight: Tensor, needs_gradient: list[bool]) -> list[Tensor]:
    """Allocates the gradients of input, weight and bias. One that is not requested is empty."""
    shapes = zip((input.shape, weight.shape, weight.shape[:1]), needs_gradient, strict=True)
    return [
        input.new_empty(shape if is_needed else (0,), dtype=torch.float32)
        for shape, is_needed in shapes
    ]


def _select_gradients(
    results: list[Tensor], needs_gradient: list[bool], row_count: int
) -> Gradients:
    """Returns the requested gradients. With no rows no kernel writes them, so they are zeroed."""
    d_input, d_weight, d_bias = (
        (gradient if row_count else gradient.zero_()) if is_needed else None
        for gradient, is_needed in zip(results, needs_gradient, strict=True)
    )
    return Gradients(d_input, d_weight, d_bias)


def _check_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, label_smoothing: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.require(0 <= label_smoothing <= 1, "label_smoothing must lie in [0, 1]")
    return checks.to_linear_operands(input, weight, bias, ("input", "weight"))


def _softmax_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    label_smoothing: float,
    ignore_index: int,
    fast: bool,
    needs_gradient: list[bool],
) -> tuple[Tensor, ...]:
    input, weight, bias = _check_layer(input, weight, bias, label_smoothing)
    row_count, backend = input.shape[0], get_backend(input)
    target = checks.to_int64("target", target, input, row_count, None)
    row_weight = checks.to_float32("row_weight", row_weight, input, row_count)
    losses = RowLosses(input.new_empty(row_count), input.new_empty(row_count))
    results = _allocate_gradients(input, weight, needs_gradient)
    targets = Targets(target, ignore_index, row_weight, label_smoothing)
    gradients = _select_gradients(results, needs_gradient, row_count)
    backend.compute_softmax_loss(input, weight, bias, targets, losses, gradients, Sampling(), fast)
    backend.check_faults()
    return *losses, *results


def _reduced_softmax_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    is_mean: bool,
    label_smoothing: float,
    ignore_index: int,
    fast: bool,
    needs_gradient: list[bool],
) -> tuple[Tensor, ...]:
    input, weight, bias = _check_layer(input, weight, bias, label_smoothing)
    row_count, backend = input.shape[0], get_backend(input)
    target = checks.to_int64("target", target, input, row_count)
    row_weight, row_losses, log_sum_exp = input.new_empty((3, row_count)).unbind()
    backend.kernels.prepare_row_weights(target, ignore_index, weight.shape[0], is_mean, row_weight)
    backend.check_faults()  # now, so that the host need not wait for a GPU's products
    results, loss = _allocate_gradients(input, weight, needs_gradient), input.new_empty(())
    targets = Targets(target.unsqueeze(1), ignore_index, row_weight, label_smoothing)
    losses = RowLosses(row_losses, log_sum_exp)
    gradients = _select_gradients(results, needs_gradient, row_count)
    backend.compute_softmax_loss(input, weight, bias, targets, losses, gradients, Sampling(), fast)
    backend.kernels.reduce_losses(row_losses, target, ignore_index, is_mean, loss.view(1))
    return loss, *results


def _fake_softmax_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weight: Tensor,
    label_smoothing: float,
    ignore_index: int,
    fast: bool,
    needs_gradient: list[bool],
) -> tuple[Tensor, ...]:
    losses = (input.new_empty(input.shape[0], dtype=torch.float32) for _ in RowLosses._fields)
    return *losses, *_allocate_gradients(input, weight, needs_gradient)


def _fake_reduced_softmax_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    is_mean: bool,
    label_smoothing: float,
    ignore_index: int,
    fast: bool,
    needs_gradient: list[bool],
) -> tuple[Tensor, ...]:
    return allocate_scalar(input), *_allocate_gradients(input, weight, needs_gradient)


define_differentiable(
    "linear_cross_entropy(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, *,"
    " float label_smoothing=0.0, str reduction='mean', int ignore_index=-100) -> Tensor",
    _linear_cross_entropy,
)
# Returns each row's loss and log-sum-exp, then the gradients of input, weight and bias.
define_op(
    "softmax_loss(Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor row_weight,"
    " float label_smoothing, int ignore_index, bool fast, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _softmax_loss,
    _fake_softmax_loss,
)
# Returns the mean or the sum of the rows' losses, then its gradients.
define_op(
    "reduced_softmax_loss(Tensor input, Tensor weight, Tensor? bias, Tensor target, bool is_mean,"
    " float label_smoothing, int ignore_index, bool fast, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _reduced_softmax_loss,
    _fake_reduced_softmax_loss,
)
