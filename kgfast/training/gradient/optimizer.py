"""The optimizer and its learning rate schedule.

All state that changes between steps is on the device, so a CUDA graph can replay a step.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from kgfast import ops
from kgfast.distributed import view_as_matrix
from kgfast.models import GradientModel
from kgfast.models.base import get_or_create_gradient
from kgfast.ops.backends.streams import run_concurrently
from kgfast.ops.optimizer import (
    OPTIMIZER_STATE_COUNTS,
    prepare_optimizer_step,
    supports_sparse_update,
)

# By state dict name, the indices of some of a tensor's rows, or None for the whole tensor.
RowSelection = Mapping[str, Tensor | None]


class Optimizer:
    """Updates a network's trainable parameters by the algorithm that its settings name.

    Args:
        sampled_tables: the entity tables of a sampled softmax, which take row-wise AdaGrad.
        frozen_rows: what must stay constant. Sampled tables skip the updates of these rows. Other
            tensors are restored after each step, which also undoes weight decay, momentum and
            batch norm statistics.

    Attributes:
        states: by parameter name, the algorithm's accumulators.
        step_index: [1], the number of completed steps.
    """

    def __init__(
        self, network: GradientModel, sampled_tables: Collection[str], frozen_rows: RowSelection
    ) -> None:
        self._network, self.sampled_tables = network, sampled_tables
        settings, tensors = network.settings, network.state_dict()
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        # On a GPU, a small update that starts after a large one would wait for it.
        self._parameters_by_size = sorted(self.parameters.items(), key=lambda item: item[1].numel())
        self.is_sparse = supports_sparse_update(settings.optimizer, settings.weight_decay)
        state_count = OPTIMIZER_STATE_COUNTS[settings.optimizer]
        self.states = {
            name: [parameter.new_zeros(len(parameter), 1)]
            if name in sampled_tables
            else [torch.zeros_like(parameter) for _ in range(state_count)]
            for name, parameter in self.parameters.items()
        }
        self._frozen_masks, self._frozen_values = {}, []
        for name, rows in frozen_rows.items():
            tensor = tensors[name]
            if name in sampled_tables and rows is not None:
                mask = tensor.new_zeros(len(tensor), dtype=torch.bool)
                self._frozen_masks[name] = mask.index_fill_(0, rows, True)
            else:
                values = tensor.clone() if rows is None else tensor[rows]
                self._frozen_values.append((tensor, rows, values))
        self._rates = next(network.parameters()).new_empty(len(self.parameters))
        self._rate_by_name = dict(zip(self.parameters, self._rates.split(1), strict=True))
        self.step_index = self._rates.new_zeros(1, dtype=torch.int64)
        self._prepared_steps: dict[str, tuple[tuple[int, int], Callable[[], None]]] = {}

    def step(self, rates: Tensor) -> None:
        """Applies and clears the gradients. `rates` has a learning rate for each parameter."""
        self._rates.copy_(rates)
        self.step_index += 1
        updates = [partial(self._update_parameter, *item) for item in self._parameters_by_size]
        run_concurrently(self.step_index.device, updates)
        for tensor, rows, values in self._frozen_values:
            tensor.copy_(values) if rows is None else tensor.index_copy_(0, rows, values)

    def _update_parameter(self, name: str, parameter: Tensor) -> None:
        settings, sparse = self._network.settings, self._network.row_gradients.pop(name, None)
        state = (self.states[name], self._rate_by_name[name], self.step_index)
        if sparse is not None and (name in self.sampled_tables or self.is_sparse):
            algorithm = "adagrad" if name in self.sampled_tables else settings.optimizer
            ids, mask = sparse.ids, self._frozen_masks.get(name)
            return ops.optimizer_step_(
                algorithm,
                view_as_matrix(parameter),
                sparse.rows,
                *state,
                rows=ids if mask is None else ids.masked_fill(mask[ids], ops.NO_TARGET),
            )
        gradient = get_or_create_gradient(parameter)
        if sparse is not None:
            sparse.add_to(gradient)
        addresses = parameter.data_ptr(), gradient.data_ptr()  # a user's model may replace either
        if name not in self._prepared_steps or self._prepared_steps[name][0] != addresses:
            step = prepare_optimizer_step(
                settings.optimizer, parameter, gradient, *state, settings.weight_decay
            )
            self._prepared_steps[name] = (addresses, step)
        self._prepared_steps[name][1]()


class LearningRateSchedule:
    """The learning rate of each of an optimizer's parameters over `total_step_count` steps."""

    def __init__(self, network: GradientModel, optimizer: Optimizer, total_step_count: int) -> None:
        settings, names = network.settings, optimizer.parameters
        self._total_step_count, self._is_linear = total_step_count, settings.schedule == "linear"
        to_tensor = next(network.parameters()).new_tensor
        rates = [settings.row_lr if n in optimizer.sampled_tables else settings.lr for n in names]
        self._initial_rates = to_tensor(rates) * to_tensor(list(map(network.get_lr_factor, names)))
        fractions = list(map(network.get_frozen_fraction, names))
        self._frozen_fractions = to_tensor(fractions) if any(fractions) else None

    def compute_rates(self, step_indices: Tensor) -> Tensor:
        """Returns [steps, parameters] learning rates for `step_indices`, counted from 0."""
        progress = step_indices[:, None] / self._total_step_count
        rates = self._initial_rates * (1 - progress * self._is_linear)
        if self._frozen_fractions is None:
            return rates
        return rates * (progress >= self._frozen_fractions)
