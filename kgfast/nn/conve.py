"""ConvE's encoder: torch layers, and fused CPU kernels that use those layers' state."""

from typing import Any

import torch
from torch import Tensor, nn

from kgfast.ops.backends.kernels import NO_DROPOUT, BatchNorm, Dropout
from kgfast.ops.core import checks
from kgfast.ops.core.autograd import reject_double_backward
from kgfast.ops.core.registry import get_host_backend

# Each use of random numbers in a pass has its own stream.
_INPUT, _CHANNELS, _HIDDEN = range(3)


def _update_running_statistics(
    layer: Any, mean: Tensor, variance: Tensor, value_count: int
) -> None:
    checks.require(value_count > 1, "batch norm needs more than one value per channel")
    layer.running_mean.lerp_(mean, layer.momentum)
    layer.running_var.lerp_(variance * (value_count / (value_count - 1)), layer.momentum)
    layer.num_batches_tracked.add_(1)


class FewChannelNorm(nn.BatchNorm2d):
    """Batch norm by tensor reductions in training, since cuDNN uses one GPU block per channel."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        variance, mean = torch.var_mean(input, (0, 2, 3), correction=0)
        _update_running_statistics(
            self, mean.detach(), variance.detach(), input.numel() // len(mean)
        )
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[:, None, None], input, scale[:, None, None])


def create_conve_layers(
    image_shape: tuple[int, int], channels: int, dim: int, dropouts: tuple[float, float, float]
) -> nn.Sequential:
    """Builds the encoder, which maps [rows, 1, *image_shape] to [rows, dim].

    Args:
        image_shape: the height and width of the stacked entity and relation embeddings.
        channels: the number of 3 by 3 filters.
        dim: the output width.
        dropouts: the rates for the input, the channels and the hidden layer.
    """
    return nn.Sequential(
        FewChannelNorm(1),
        nn.Dropout(dropouts[_INPUT]),
        nn.Conv2d(1, channels, 3),
        FewChannelNorm(channels),
        nn.ReLU(inplace=True),
        nn.Dropout2d(dropouts[_CHANNELS]),
        nn.Flatten(),
        nn.Linear(channels * (image_shape[0] - 2) * (image_shape[1] - 2), dim),
        nn.Dropout(dropouts[_HIDDEN]),
        nn.BatchNorm1d(dim),
        nn.ReLU(),
    )


def run_conve_encoder(layers: nn.Sequential, images: Tensor, fast: bool) -> Tensor:
    """Computes `layers(images)` by fused CPU kernels, with different dropout masks.

    Args:
        layers: from `create_conve_layers`.
        images: [rows, 1, height, width]
        fast: allows 16-bit products.

    Returns:
        [rows, dim], with first derivatives.
    """
    input_norm, _, convolution, channel_norm, _, _, _, linear, _, hidden_norm, _ = layers
    weighted = (input_norm, convolution, channel_norm, linear, hidden_norm)
    weights = [tensor for layer in weighted for tensor in (layer.weight, layer.bias)]
    return _Encoder.apply(layers, fast, images, *weights)


class _BatchNormPass:
    """One batch norm's forward pass, which keeps what the backward pass needs."""

    def __init__(self, layer: Any, x: Tensor, relu: bool, channels: Dropout = NO_DROPOUT) -> None:
        count, running = layer.num_features, (layer.running_mean, layer.running_var)
        checks.require(
            x.shape[1] % count == 0, "a batch norm's channel count must divide its input width"
        )
        weight, bias, *moments = (
            checks.to_float32("a batch norm's tensor", tensor, x, count)
            for tensor in (layer.weight, layer.bias, *running)
        )
        moments = list(map(torch.empty_like, moments)) if layer.training else moments
        self._layer: BatchNorm = (
            x,
            weight,
            bias,
            moments[0],
            moments[1],
            layer.training,
            layer.eps,
            relu,
            channels,
        )
        self.out = torch.empty_like(x)
        get_host_backend().kernels.batch_norm(self._layer, self.out)
        if layer.training:
            _update_running_statistics(layer, moments[0], moments[1], x.numel() // count)

    def backward_(self, gradient: Tensor) -> list[Tensor]:
        """Overwrites `gradient` with the input's, and returns those of weight and bias."""
        gradients = [torch.empty_like(weight) for weight in self._layer[1:3]]
        get_host_backend().kernels.batch_norm_backward(self._layer, self.out, gradient, *gradients)
        return gradients


class _Encoder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Any, fast: bool, images: Tensor, *weights: Tensor) -> Tensor:
        (
            input_norm,
            inputs,
            convolution,
            channel_norm,
            _,
            channels,
            _,
            linear,
            hidden,
            hidden_norm,
            _,
        ) = layers
        images = checks.to_float32("images", images, images, None, 1, None, None).contiguous()
        backend, row_count, (height, width) = (
            get_host_backend(),
            images.shape[0],
            images.shape[2:],
        )
        checks.require(min(height, width) > 2, "an image must be at least 3 by 3")
        seed = torch.randint(2**62, (1,)) if layers.training else None
        ctx.dropouts = [
            Dropout(layer.p * layer.training, seed, stream)
            for stream, layer in enumerate((inputs, channels, hidden))
        ]
        filters = checks.to_float32("filters", convolution.weight.flatten(1), images, None, 9)
        feature_maps = images.new_empty(row_count, len(filters) * (height - 2) * (width - 2))
        ctx.linear = checks.to_float32("linear", linear.weight, images, None, feature_maps.shape[1])
        ctx.fast, ctx.shapes = fast, (images.shape, convolution.weight.shape)

        ctx.input_norm = _BatchNormPass(input_norm, images.flatten(1), relu=False)
        backend.kernels.drop(ctx.input_norm.out, ctx.dropouts[_INPUT])
        ctx.convolution = (ctx.input_norm.out, width, filters)
        backend.kernels.convolve(
            ctx.convolution,
            checks.to_float32("bias", convolution.bias, feature_maps, len(filters)),
            feature_maps,
        )
        ctx.channel_norm = _BatchNormPass(channel_norm, feature_maps, True, ctx.dropouts[_CHANNELS])
        sums = backend.multiply(ctx.channel_norm.out, ctx.linear.T, fast).add_(linear.bias)
        backend.kernels.drop(sums, ctx.dropouts[_HIDDEN])
        ctx.hidden_norm = _BatchNormPass(hidden_norm, sums, relu=True)
        return ctx.hidden_norm.out.clone()  # an output that ctx held would keep both alive

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("ConvE's encoder")
        backend, (images, _, filters) = get_host_backend(), ctx.convolution
        d_sums = upstream.clone(memory_format=torch.contiguous_format)
        d_hidden_norm = ctx.hidden_norm.backward_(d_sums)
        backend.kernels.drop(d_sums, ctx.dropouts[_HIDDEN])
        d_linear = backend.multiply(d_sums.T, ctx.channel_norm.out, ctx.fast), d_sums.sum(0)
        d_feature_maps = backend.multiply(d_sums, ctx.linear, ctx.fast)
        d_channel_norm = ctx.channel_norm.backward_(d_feature_maps)
        d_images, d_filters = torch.empty_like(images), torch.empty_like(filters)
        d_bias = filters.new_empty(len(filters))
        backend.kernels.convolve_backward(
            ctx.convolution, d_feature_maps, d_images, d_filters, d_bias
        )
        backend.kernels.drop(d_images, ctx.dropouts[_INPUT])
        d_input_norm = ctx.input_norm.backward_(d_images)
        d_images, d_filters = map(Tensor.view, (d_images, d_filters), ctx.shapes)
        return (
            None,
            None,
            d_images,
            *d_input_norm,
            d_filters,
            d_bias,
            *d_channel_norm,
            *d_linear,
            *d_hidden_norm,
        )
