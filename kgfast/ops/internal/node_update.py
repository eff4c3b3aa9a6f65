"""A path GNN's node update: linear map, layer norm, ReLU and residual, fused on the CPU."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.autograd import reject_double_backward
from kgfast.ops.core.registry import get_host_backend


class NodeUpdate(NamedTuple):
    """out = h + relu(layer_norm([h, scales * messages] @ weight + bias) * gain + shift)

    Attributes:
        states: [earlier rows, width]. Each is the h of exactly one row.
        previous_rows: [rows], each row's index in `states`, or -1 where its h is zero.
        messages: [rows, message width]
        scales: [rows], without a gradient.
        weight: [width + message width, width]
        affine: [3, width]: the bias, the gain and the shift.
    """

    states: Tensor
    previous_rows: Tensor
    messages: Tensor
    scales: Tensor | None
    weight: Tensor
    affine: Tensor


def update_nodes(update: NodeUpdate) -> Tensor:
    """Returns the new states, [rows, width]."""
    if update.states.is_cpu:
        return _FusedUpdate.apply(torch.is_grad_enabled(), *update)
    return compute_plain_update(update)


def compute_plain_update(update: NodeUpdate, detaches_scale: bool = False) -> Tensor:
    """`update_nodes` in torch's own kernels, for the GPU.

    With `detaches_scale`, the gradient treats the layer norm's deviation as a constant.
    """
    states, previous_rows, messages, scales, weight, (bias, gain, shift) = update
    h = F.pad(states, (0, 0, 1, 0)).index_select(0, previous_rows + 1)
    inputs = torch.cat([h, messages if scales is None else messages * scales[:, None]], 1)
    sums = torch.addmm(bias, inputs, weight)
    # torch's layer norm gives a thread block to each row, which is slow for rows this short.
    centred = sums - sums.mean(1, keepdim=True)
    scale = centred.square().mean(1, keepdim=True).add(1e-5).rsqrt()
    normalized = centred * (scale.detach() if detaches_scale else scale)
    return h + F.relu(torch.addcmul(shift, normalized, gain))


def _validate_update(update: NodeUpdate) -> NodeUpdate:
    states = checks.to_float32("states", update.states, update.states, None, None)
    messages = checks.to_float32("messages", update.messages, states, None, None)
    (row_count, message_width), width, scales = messages.shape, states.shape[1], update.scales
    return NodeUpdate(
        states,
        checks.to_int64("previous_rows", update.previous_rows, states, row_count),
        messages,
        None if scales is None else checks.to_float32("scales", scales, states, row_count),
        checks.to_float32("weight", update.weight, states, width + message_width, width),
        checks.to_float32("affine", update.affine, states, 3, width),
    )


class _FusedUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, is_grad_enabled: bool, *tensors: Any) -> Tensor:
        update = _validate_update(NodeUpdate(*tensors))
        out = update.states.new_empty(len(update.messages), update.states.shape[1])
        normalized = torch.empty_like(out) if is_grad_enabled else None
        inverse_deviations = out.new_empty(len(out)) if is_grad_enabled else None
        get_host_backend().kernels.update_nodes(update, normalized, inverse_deviations, out)
        ctx.save_for_backward(*update, normalized, inverse_deviations)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("A path GNN's node update")
        *tensors, normalized, inverse_deviations = ctx.saved_tensors
        update = NodeUpdate(*tensors)
        upstream = checks.to_float32("upstream", upstream, normalized, *normalized.shape)
        d_states, d_messages = (x.new_empty(x.shape) for x in (update.states, update.messages))
        d_weights, d_affines = (
            x.new_zeros(torch.get_num_threads(), *x.shape) for x in (update.weight, update.affine)
        )
        gradients = d_states, d_messages, d_weights.flatten(0, 1), d_affines.flatten(0, 1)
        get_host_backend().kernels.update_nodes_backward(
            update, normalized, inverse_deviations, upstream, gradients
        )
        return None, d_states, None, d_messages, None, d_weights.sum(0), d_affines.sum(0)
