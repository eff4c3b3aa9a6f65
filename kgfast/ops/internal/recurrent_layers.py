"""Recurrent layers over sequences of two steps, with their backward passes, on either device.

Both steps share the input matrix, so their rows are stacked: [2 * rows, width], the first step's
and then the second's.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.backends.base import Backend
from kgfast.ops.backends.kernels import NO_DROPOUT, Dropout

# The number of blocks of rows in a layer's weights, in torch's order.
GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}


class RecurrentWeights(NamedTuple):
    """A layer with k units and g gates, as in torch's layers without their second bias."""

    input: Tensor  # [g * k, input width]
    recurrent: Tensor  # [g * k, k]
    bias: Tensor  # [g * k]


class RecurrentLayer(ABC):
    """Runs one forward pass, and keeps what its backward pass needs.

    Args:
        x: [2 * rows, input width]
        dropout: applies to the second step's state.
        fast: allows 16-bit products.

    Attributes:
        states: [2 * rows, k]
    """

    def __init__(
        self, backend: Backend, weights: RecurrentWeights, x: Tensor, dropout: Dropout, fast: bool
    ) -> None:
        self._backend, self._weights, self._x = backend, weights, x
        self._dropout, self._fast = dropout, fast
        self._gates = backend.multiply(x, weights.input.T, fast)
        self.states = self._run_steps()

    @abstractmethod
    def _run_steps(self) -> Tensor:
        """Returns the states, given the input's products in `_gates`."""

    @abstractmethod
    def _run_steps_backward(self, d_states: Tensor, d_recurrent: Tensor) -> Tensor:
        """Returns the gradient of the input's products, and adds to `d_recurrent`."""

    def backward(self, d_states: Tensor, d_weights: RecurrentWeights) -> Tensor:
        """Adds to `d_weights`, and returns the gradient of `x`. It overwrites `d_states`."""
        d_gates = self._run_steps_backward(d_states, d_weights.recurrent)
        d_weights.bias.add_(d_gates.sum(0))
        self._add_product(d_gates.T, self._x, d_weights.input)
        return self._backend.multiply(d_gates, self._weights.input, self._fast)

    def _add_product(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        self._backend.matmul(left, right, out, True, self._fast)

    def _add_recurrent_gradients(self, d_gates: Tensor, d_recurrent: Tensor, d_s1: Tensor) -> None:
        self._add_product(d_gates.T, self.states[: len(d_s1)], d_recurrent)
        self._add_product(d_gates, self._weights.recurrent, d_s1)

    def _allocate_states(self) -> Tensor:
        return self._x.new_empty(self._x.shape[0], self._weights.recurrent.shape[1])


class _ReLULayer(RecurrentLayer):
    def _run_steps(self) -> Tensor:
        kernels, weights = self._backend.kernels, self._weights
        s1, s2 = self._gates.tensor_split(2)
        kernels.activate(s1, weights.bias, NO_DROPOUT)
        self._add_product(s1, weights.recurrent.T, s2)
        kernels.activate(s2, weights.bias, self._dropout)
        return self._gates

    def _run_steps_backward(self, d_states: Tensor, d_recurrent: Tensor) -> Tensor:
        (s1, s2), (d_s1, d_s2) = self.states.tensor_split(2), d_states.tensor_split(2)
        self._backend.kernels.activate_backward(d_s2, s2, self._dropout.rate)
        self._add_recurrent_gradients(d_s2, d_recurrent, d_s1)
        self._backend.kernels.activate_backward(d_s1, s1, 0.0)
        return d_states


class _GRULayer(RecurrentLayer):
    def _run_steps(self) -> Tensor:
        kernels, weights, states = self._backend.kernels, self._weights, self._allocate_states()
        (gates1, gates2), (s1, s2) = self._gates.tensor_split(2), states.tensor_split(2)
        zeros = torch.zeros_like(gates1)
        self._first = (gates1, zeros[:, : s1.shape[1]], NO_DROPOUT), zeros
        kernels.gru_cell(*self._first, weights.bias, s1)
        products = self._backend.multiply(s1, weights.recurrent.T, self._fast)
        self._second = (gates2, s1, self._dropout), products
        kernels.gru_cell(*self._second, weights.bias, s2)
        return states

    def _run_steps_backward(self, d_states: Tensor, d_recurrent: Tensor) -> Tensor:
        d_s1, d_s2 = d_states.tensor_split(2)
        self._backend.kernels.gru_cell_backward(*self._second, d_s2)
        self._add_recurrent_gradients(self._second[1], d_recurrent, d_s1.add_(d_s2))
        self._backend.kernels.gru_cell_backward(*self._first, d_s1)
        return self._gates


class _LSTMLayer(RecurrentLayer):
    def _run_steps(self) -> Tensor:
        kernels, weights, states = self._backend.kernels, self._weights, self._allocate_states()
        (gates1, gates2), (s1, s2) = self._gates.tensor_split(2), states.tensor_split(2)
        self._cells = torch.empty_like(states).tensor_split(2)
        self._first = gates1, torch.zeros_like(s1), NO_DROPOUT
        self._second = gates2, self._cells[0], self._dropout
        kernels.lstm_cell(self._first, weights.bias, self._cells[0], s1)
        self._add_product(s1, weights.recurrent.T, gates2)
        kernels.lstm_cell(self._second, weights.bias, self._cells[1], s2)
        return states

    def _run_steps_backward(self, d_states: Tensor, d_recurrent: Tensor) -> Tensor:
        kernels, (d_s1, d_s2) = self._backend.kernels, d_states.tensor_split(2)
        d_cell = torch.zeros_like(d_s2)
        kernels.lstm_cell_backward(self._second, self._cells[1], d_s2, d_cell)
        self._add_recurrent_gradients(self._second[0], d_recurrent, d_s1)
        kernels.lstm_cell_backward(self._first, self._cells[0], d_s1, d_cell)
        return self._gates


_LAYER_CLASSES: dict[int, type[RecurrentLayer]] = {1: _ReLULayer, 3: _GRULayer, 4: _LSTMLayer}


def run_recurrent_layer(
    backend: Backend, weights: RecurrentWeights, x: Tensor, dropout: Dropout, fast: bool
) -> RecurrentLayer:
    """Runs the cell that has as many gates as `weights`. The arguments are `RecurrentLayer`'s."""
    gate_rows, unit_count = weights.recurrent.shape
    return _LAYER_CLASSES[gate_rows // unit_count](backend, weights, x, dropout, fast)
