"""The SSME ops: the differentiable loss, the trainer's in-place form of it, and the encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.autograd import attach_gradients
from kgfast.ops.core.memory import allocate_zero_gradient
from kgfast.ops.core.registry import allocate_scalar, define_differentiable, define_op
from kgfast.ops.ssme_network import ForwardPass, Regularisation, SSMEWeights, check_weights


def ssme_loss(
    weights: SSMEWeights,
    first: Tensor,
    second: Tensor,
    target: Tensor,
    *,
    input_dropout: float = 0.0,
    hidden_dropout: float = 0.0,
    label_smoothing: float = 0.0,
    n3: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Computes one SSME module's cross-entropy, averaged over all targets.

    Args:
        weights: the module's parameters.
        first, second: [rows], the ids of each row's input pair.
        target: [rows] or [rows, max targets], class ids, padded with NO_TARGET.
        input_dropout: the dropout rate of x1 and x2.
        hidden_dropout: the dropout rate of s2.
        label_smoothing: as in `F.cross_entropy`.
        n3: the weight of the N3 penalty on x1, the gate and the target's decoder row.
        seed: [1], int64; determines the dropout masks. By default torch's generator draws it.

    Returns:
        A float32 scalar, with first derivatives for `weights`.
    """
    seed = torch.randint(2**62, (1,), device=first.device) if seed is None else seed
    rules = (input_dropout, hidden_dropout, label_smoothing, n3)
    return torch.ops.kgfast.ssme_loss(weights.as_list(), first, second, target, seed, *rules)


def ssme_query(weights: SSMEWeights, first: Tensor, second: Tensor) -> Tensor:
    """Computes each pair's query vector, without dropout or a gradient.

    Args:
        weights: the module's parameters.
        first, second: [rows], the ids of each row's input pair.

    Returns:
        Float32 [rows, weights.decoder.shape[1]].
    """
    return torch.ops.kgfast.ssme_query(weights.as_list(), first, second)


def ssme_backward_(
    weights: SSMEWeights,
    gradients: SSMEWeights,
    first: Tensor,
    second: Tensor,
    target: Tensor,
    seed: Tensor,
    rules: Regularisation,
    *,
    scale: float = 1.0,
    samples: float = 0.0,
    fast: bool = False,
    sets: Tensor | None = None,
    members: Tensor | None = None,
) -> Tensor:
    """Computes `scale * ssme_loss(...)`, and adds its gradients to `gradients`.

    On a GPU it never synchronizes, so an invalid index is raised by the next `check_indices`.

    Args:
        weights, first, second, target, seed: as in `ssme_loss`.
        gradients: contiguous float32 tensors shaped like `weights`; updated in place.
        rules: the dropout rates, label smoothing and N3 weight.
        scale: a factor on the loss and its gradients.
        samples: if above 0, the CPU keeps an unbiased sample of about this many entries of the
            softmax gradient per target.
        fast: allows 16-bit products.
        sets: [rows]. Row i's only classes are its targets and those true in `members[:, sets[i]]`.
        members: [classes, candidate sets], bool.

    Returns:
        The scaled loss, a float32 scalar.
    """
    return torch.ops.kgfast.ssme_backward_(
        weights.as_list(),
        gradients.as_list(),
        first,
        second,
        target,
        seed,
        rules,
        scale,
        samples,
        fast,
        sets,
        members,
    )


def _ssme_loss(
    weights: list[Tensor],
    first: Tensor,
    second: Tensor,
    target: Tensor,
    seed: Tensor,
    input_dropout: float = 0.0,
    hidden_dropout: float = 0.0,
    label_smoothing: float = 0.0,
    n3: float = 0.0,
) -> Tensor:
    rules = Regularisation(input_dropout, hidden_dropout, label_smoothing, n3)
    fast = checks.allows_low_precision(*weights)

    def compute_loss(
        inputs: Sequence[Tensor], needs_gradient: list[bool], upstream: None
    ) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = torch.ops.kgfast.ssme_gradients(
            inputs[4:], *inputs[:4], rules, fast, any(needs_gradient)
        )
        return loss, [loss.new_empty(0)] * 4 + gradients

    return attach_gradients(compute_loss, (first, second, target, seed, *weights), is_scalar=True)


def _allocate_gradients(weights: Sequence[Tensor], needs_gradient: bool) -> list[Tensor]:
    return [
        allocate_zero_gradient(weight.shape if needs_gradient else (0,), weight.detach())
        for weight in weights
    ]


def _ssme_gradients(
    weights: list[Tensor],
    first: Tensor,
    second: Tensor,
    target: Tensor,
    seed: Tensor,
    rules: list[float],
    fast: bool,
    needs_gradient: bool,
) -> tuple[Tensor, list[Tensor]]:
    forward = ForwardPass(check_weights(weights), first, second, seed, Regularisation(*rules), fast)
    gradients = _allocate_gradients(weights, needs_gradient)
    loss = forward.compute_loss(
        target, SSMEWeights.from_list(gradients) if needs_gradient else None
    )
    forward.backend.check_faults()
    return loss, gradients


def _ssme_backward(
    weights: list[Tensor],
    gradients: list[Tensor],
    first: Tensor,
    second: Tensor,
    target: Tensor,
    seed: Tensor,
    rules: list[float],
    scale: float,
    samples: float,
    fast: bool,
    sets: Tensor | None = None,
    members: Tensor | None = None,
) -> Tensor:
    forward = ForwardPass(check_weights(weights), first, second, seed, Regularisation(*rules), fast)
    for weight, gradient in zip(weights, gradients, strict=True):
        checks.check_writable("each of gradients", gradient, weight)
    return forward.compute_loss(
        target, SSMEWeights.from_list(gradients), scale, samples, sets, members
    )


def _ssme_query(weights: list[Tensor], first: Tensor, second: Tensor) -> Tensor:
    seed = first.new_zeros(1)
    forward = ForwardPass(check_weights(weights), first, second, seed, Regularisation(), fast=False)
    forward.backend.check_faults()
    return forward.query.clone()  # s2 is a view, which an op may not return


_BATCH_SCHEMA = "Tensor first, Tensor second, Tensor target, Tensor seed"
define_differentiable(
    f"ssme_loss(Tensor[] weights, {_BATCH_SCHEMA}, float input_dropout=0.0,"
    " float hidden_dropout=0.0, float label_smoothing=0.0, float n3=0.0) -> Tensor",
    _ssme_loss,
)
define_op(
    f"ssme_gradients(Tensor[] weights, {_BATCH_SCHEMA}, float[] rules, bool fast, bool wanted)"
    " -> (Tensor, Tensor[])",
    _ssme_gradients,
    lambda weights, first, second, target, seed, rules, fast, needs_gradient: (
        allocate_scalar(weights[0]),
        _allocate_gradients(weights, needs_gradient),
    ),
)
define_op(
    f"ssme_backward_(Tensor[] weights, Tensor(a!)[] gradients, {_BATCH_SCHEMA}, float[] rules,"
    " float scale, float samples, bool fast, Tensor? sets=None, Tensor? members=None) -> Tensor",
    _ssme_backward,
    lambda weights, *_: allocate_scalar(weights[0]),
)
define_op(
    "ssme_query(Tensor[] weights, Tensor first, Tensor second) -> Tensor",
    _ssme_query,
    lambda weights, first, second: first.new_empty(
        (first.shape[0], SSMEWeights.from_list(weights).decoder.shape[1]), dtype=torch.float32
    ),
)
