"""One SSME module's forward and backward passes, as kernel launches on either device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import NO_DROPOUT, Dropout, Gradients, Sampling
from kgfast.ops.core import checks
from kgfast.ops.core.registry import get_backend
from kgfast.ops.internal.recurrent_layers import (
    GATE_COUNTS,
    RecurrentLayer,
    RecurrentWeights,
    run_recurrent_layer,
)
from kgfast.ops.internal.training_losses import compute_mean_softmax_loss, compute_n3_penalty

# Each use of random numbers in a pass has its own stream.
_FIRST_STREAM, _SECOND_STREAM, _HIDDEN_STREAM, _SAMPLING_STREAM = range(4)


class SSMEWeights(NamedTuple):
    """With x1 = first[i] and x2 = second[j], a module scores its classes by

    s1 = relu(input @ x1 + bias)
    s2 = relu(input @ x2 + recurrent @ s1 + bias)
    query = s2, or projection @ s2, or projection @ s2 + x1 * conj(gate[j])
    scores = decoder @ query + decoder_bias

    With 3k rows in `input`, `recurrent` and `bias` the cell is a GRU, and with 4k an LSTM. Each of
    `upper_layers` reads the states of the layer below it, and s2 is the last layer's.
    """

    first: Tensor  # [*, d]
    second: Tensor  # [*, d]
    input: Tensor  # [k, d]
    recurrent: Tensor  # [k, k]
    bias: Tensor  # [k]
    decoder: Tensor  # [classes, k], or [classes, d] after a projection
    decoder_bias: Tensor  # [classes]
    projection: Tensor | None = None  # [d, k]
    gate: Tensor | None = None  # shaped like `second`: real parts, then imaginary parts
    upper_layers: Sequence[RecurrentWeights] | None = None

    def as_list(self) -> list[Tensor]:
        """Returns the tensors that are present, as the ops take them."""
        checks.require(self.gate is None or self.projection is not None, "gate needs a projection")
        upper = [tensor for layer in self.upper_layers or () for tensor in layer]
        return [tensor for tensor in self[:-1] if tensor is not None] + upper

    @classmethod
    def from_list(cls, tensors: Sequence[Tensor]) -> Self:
        """The inverse of `as_list`. There are at most two optional tensors, and three per layer."""
        checks.require(len(tensors) >= 7, "weights must list at least 7 tensors; see SSMEWeights")
        count = 7 + (len(tensors) - 7) % 3
        upper = [RecurrentWeights(*tensors[i : i + 3]) for i in range(count, len(tensors), 3)]
        return cls._make([*tensors[:count], *[None] * (9 - count), upper or None])

    def get_layers(self) -> list[RecurrentWeights]:
        """Returns the weights of every recurrent layer, the lowest first."""
        return [RecurrentWeights(self.input, self.recurrent, self.bias), *(self.upper_layers or ())]


class Regularisation(NamedTuple):
    """The regularization hyperparameters of `ssme_loss`, for `ssme_backward_`."""

    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    label_smoothing: float = 0.0
    n3: float = 0.0


def check_weights(tensors: Sequence[Tensor]) -> SSMEWeights:
    """Validates an op's flat list of weights, and returns them as float32."""
    weights, like = SSMEWeights.from_list(tensors), tensors[0]
    gate_rows, d = checks.to_float32("input", weights.input, like, None, None).shape
    k, class_count = weights.recurrent.shape[-1], weights.decoder_bias.numel()
    checks.require(min(gate_rows, k, d, class_count) > 0, "weights must not be empty")
    checks.require(
        gate_rows in [count * k for count in GATE_COUNTS.values()],
        "recurrent must have shape [k, k], [3 * k, k] or [4 * k, k], and as many rows as input",
    )
    checks.require(weights.gate is None or d % 2 == 0, "a gate needs vectors of even size")
    shapes: list[tuple[str, tuple[int | None, ...]]] = [
        ("first", (None, d)),
        ("second", (None, d)),
        ("input", (gate_rows, d)),
        ("recurrent", (gate_rows, k)),
        ("bias", (gate_rows,)),
        ("decoder", (class_count, k if weights.projection is None else d)),
        ("decoder_bias", (class_count,)),
        *[("projection", (d, k))] * (weights.projection is not None),
        *[("gate", (len(weights.second), d))] * (weights.gate is not None),
    ]
    for _ in weights.upper_layers or ():
        shapes += [("upper_layers", x) for x in ((gate_rows, k), (gate_rows, k), (gate_rows,))]
    pairs = zip(tensors, shapes, strict=True)
    return SSMEWeights.from_list(
        [checks.to_float32(name, tensor, like, *shape) for tensor, (name, shape) in pairs]
    )


def _get_penalized_tables(weights: SSMEWeights) -> list[Tensor]:
    return [table for table in (weights.first, weights.gate, weights.decoder) if table is not None]


class ForwardPass:
    """Encodes a batch of pairs into `query`, and keeps what the backward pass needs."""

    def __init__(
        self,
        weights: SSMEWeights,
        first: Tensor,
        second: Tensor,
        seed: Tensor,
        rules: Regularisation,
        fast: bool,
    ) -> None:
        checks.require(all(0 <= rate < 1 for rate in rules[:2]), "dropout must lie in [0, 1)")
        checks.require(0 <= rules.label_smoothing <= 1, "label_smoothing must lie in [0, 1]")
        checks.require(rules.n3 == 0 or weights.gate is not None, "n3 needs a gate")
        like = weights.first
        self.first = checks.to_int64("first", first, like, None)
        self.second = checks.to_int64("second", second, like, len(first))
        self.seed = checks.to_int64("seed", seed, like, 1)
        self.weights, self.rules, self.fast = weights, rules, fast
        self.backend = get_backend(like)
        self.query = self._encode()

    def _add_product(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        self.backend.matmul(left, right, out, True, self.fast)

    def _get_input_dropout(self, stream: int) -> Dropout:
        return Dropout(self.rules.input_dropout, self.seed, stream)

    def _encode(self) -> Tensor:
        weights, kernels, row_count = self.weights, self.backend.kernels, self.first.shape[0]
        x = weights.first.new_empty(2 * row_count, weights.first.shape[1])
        self.x1, x2 = x.tensor_split(2)
        kernels.look_up(weights.first, self.first, self._get_input_dropout(_FIRST_STREAM), self.x1)
        kernels.look_up(weights.second, self.second, self._get_input_dropout(_SECOND_STREAM), x2)
        self.layers: list[RecurrentLayer] = []
        all_layers = weights.get_layers()
        top_dropout = Dropout(self.rules.hidden_dropout, self.seed, _HIDDEN_STREAM)
        for layer in all_layers:
            dropout = top_dropout if len(self.layers) == len(all_layers) - 1 else NO_DROPOUT
            self.layers.append(run_recurrent_layer(self.backend, layer, x, dropout, self.fast))
            x = self.layers[-1].states
        self.s2 = x[row_count:]
        if weights.projection is None:
            return self.s2
        query = self.backend.multiply(self.s2, weights.projection.T, self.fast)
        if weights.gate is not None:
            self.gates = torch.empty_like(query)
            kernels.look_up(weights.gate, self.second, NO_DROPOUT, self.gates)
            kernels.complex_product(self.x1, self.gates, True, True, query)
        return query

    def compute_loss(
        self,
        target: Tensor,
        d_weights: SSMEWeights | None,
        scale: float = 1.0,
        samples: float = 0.0,
        sets: Tensor | None = None,
        members: Tensor | None = None,
    ) -> Tensor:
        """Returns `scale` times the mean loss over targets. Adds its gradients to `d_weights`."""
        weights, row_count = self.weights, self.first.shape[0]
        target = target[:, None] if target.dim() == 1 else target
        target = checks.to_int64("target", target, weights.first, row_count, None)
        d_query = torch.empty_like(self.query)
        gradients = (
            Gradients(d_query, d_weights.decoder, d_weights.decoder_bias, True)
            if d_weights
            else Gradients()
        )
        penalties: list[Tensor] = []

        def add_penalty() -> None:
            penalty = compute_n3_penalty(
                _get_penalized_tables(weights),
                _get_penalized_tables(d_weights) if d_weights else (),
                self.first,
                self.second,
                target,
                self.rules.n3 * scale,
                is_complex=True,
            )
            penalties.append(penalty)

        jobs: list[Callable[[], None]] = [add_penalty] if self.rules.n3 else []
        if d_weights:
            jobs.append(partial(self._backward, d_query, d_weights))
        loss = compute_mean_softmax_loss(
            self.query,
            weights.decoder,
            weights.decoder_bias,
            target,
            gradients,
            self.rules.label_smoothing,
            scale,
            Sampling(samples, self.seed, _SAMPLING_STREAM),
            self.fast,
            sets,
            members,
            jobs,
        )
        return sum(penalties, loss)

    def _backward(self, d_query: Tensor, d_weights: SSMEWeights) -> None:
        weights, kernels, row_count = self.weights, self.backend.kernels, self.first.shape[0]
        d_states = d_query.new_zeros(2 * row_count, self.s2.shape[1])
        d_s2 = d_states[row_count:]
        if weights.projection is None or d_weights.projection is None:
            d_s2.copy_(d_query)
        else:
            self._add_product(d_query.T, self.s2, d_weights.projection)
            self.backend.matmul(d_query, weights.projection, d_s2, False, self.fast)
        for layer, d_layer in zip(self.layers[::-1], d_weights.get_layers()[::-1], strict=True):
            d_states = layer.backward(d_states, d_layer)
        d_x1, d_x2 = d_states.tensor_split(2)
        if weights.gate is not None:
            kernels.complex_product(d_query, self.gates, False, True, d_x1)
            d_gates = torch.empty_like(self.gates)
            kernels.complex_product(self.x1, d_query, True, False, d_gates)
            kernels.look_up_backward(d_gates, self.second, NO_DROPOUT, d_weights.gate)
        kernels.look_up_backward(
            d_x1, self.first, self._get_input_dropout(_FIRST_STREAM), d_weights.first
        )
        kernels.look_up_backward(
            d_x2, self.second, self._get_input_dropout(_SECOND_STREAM), d_weights.second
        )
