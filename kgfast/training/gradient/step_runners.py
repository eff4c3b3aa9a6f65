"""Step runners: eager, replayed from a CUDA graph, or fused into one kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from kgfast import ops
from kgfast.distributed import ProcessGroup
from kgfast.models import Batch, GradientModel, GraphContext
from kgfast.training.gradient.cuda_graph import CudaGraphCache
from kgfast.training.gradient.optimizer import LearningRateSchedule, Optimizer, RowSelection
from kgfast.training.gradient.sampled_softmax import SampledSoftmaxStep
from kgfast.training.gradient.samplers import BatchSampler, SharedNegativeSampler

# One call of `run_steps` prepares about this many rows on the CPU, and this many steps on a GPU.
_CPU_ROWS_PER_CALL, _GPU_STEPS_PER_CALL = 4096, 8


@dataclass
class StepRunner(ABC):
    """Runs optimizer steps on a network.

    Attributes:
        accumulate_gradients: adds a batch's gradients to the network's, and returns its loss.
        loss_sum: a scalar on the device, the summed loss of the current epoch's steps.
    """

    network: GradientModel
    context: GraphContext
    sampler: BatchSampler
    optimizer: Optimizer
    schedule: LearningRateSchedule
    accumulate_gradients: Callable[[Batch, GraphContext], Tensor]
    group: ProcessGroup
    loss_sum: Tensor

    @abstractmethod
    def run_steps(self, step_count: int = 1) -> None:
        """Runs the next `step_count` optimizer steps, without synchronizing with the device."""

    def run_epoch(self, report_batches: Callable[[int], None] = lambda _: None) -> float:
        """Trains for one epoch and returns its mean loss. Only its end synchronizes.

        Args:
            report_batches: receives the number of batches completed since its previous call.
        """
        # Once glibc has freed a block this large, it keeps a step's temporaries for the next step.
        torch.empty(2**25 - 2**16, dtype=torch.uint8)
        self.network.train()
        self.sampler.shuffle()
        self.loss_sum.zero_()
        for step_count in self._split_epoch():
            self.run_steps(step_count)
            report_batches(step_count * self.sampler.batches_per_step)
        ops.check_indices()
        self.network.after_epoch(self.context)
        for buffer in self.network.buffers() if self.group.size > 1 else ():
            if buffer.is_floating_point():  # such as batch norm's, which differ between processes
                self.group.all_reduce_(buffer).div_(self.group.size)
        return self.loss_sum.item() / self.sampler.step_count

    def _split_epoch(self) -> list[int]:
        """Returns the `step_count` of each call of `run_steps` in an epoch."""
        total = self.sampler.step_count
        if not self.loss_sum.is_cpu:  # only two counts, since each needs its own CUDA graph
            call_count, remainder = divmod(total, _GPU_STEPS_PER_CALL)
            return [1] * remainder + [_GPU_STEPS_PER_CALL] * call_count
        size = self._get_cpu_steps_per_call()
        return [min(size, total - first) for first in range(0, total, size)]

    def _get_cpu_steps_per_call(self) -> int:
        return max(1, _CPU_ROWS_PER_CALL // self.network.settings.batch_size)

    def _get_next_indices(self, step_count: int) -> Tensor:
        step_index = self.optimizer.step_index
        return torch.arange(step_count, device=step_index.device).add_(step_index)


class EagerStepRunner(StepRunner):
    """Launches each operation of each step from Python. It serves every model and device."""

    @torch.no_grad()
    def run_steps(self, step_count: int = 1) -> None:
        """Creates the steps' batches and learning rates together, and runs each step."""
        step_indices = self._get_next_indices(step_count)
        batches = self.sampler.iterate_batches(step_indices)
        for batch, rates in zip(batches, self.schedule.compute_rates(step_indices), strict=True):
            self.loss_sum += self.accumulate_gradients(batch, self.context)
            self.network.before_step()
            self.optimizer.step(rates)


class CudaGraphStepRunner(EagerStepRunner):
    """Captures the eager steps as one CUDA graph for each `step_count`, and replays it."""

    @cached_property
    def _graphs(self) -> CudaGraphCache:
        return CudaGraphCache(self.loss_sum.device)

    @torch.no_grad()
    def run_steps(self, step_count: int = 1) -> None:
        """Runs the steps eagerly during the warm-up, and afterwards by replaying a graph."""
        self._graphs.run_steps(step_count, partial(super().run_steps, step_count))


class FusedStepRunner(StepRunner):
    """Runs many steps in one CPU kernel, for a model whose step is shorter than a Python call."""

    @torch.no_grad()
    def run_steps(self, step_count: int = 1) -> None:
        """Runs the steps in one call of the model's `run_fused_steps_`."""
        step_indices = self._get_next_indices(step_count)
        rates = self.schedule.compute_rates(step_indices)[:, 0].contiguous()
        batches = self.sampler.get_batch(step_indices)
        self.loss_sum += self.network.run_fused_steps_(batches, self.optimizer.states, rates)
        self.optimizer.step_index += step_count

    def _get_cpu_steps_per_call(self) -> int:
        return self.network.fused_step_count


def create_step_runner(
    network: GradientModel,
    sampler: BatchSampler,
    context: GraphContext,
    group: ProcessGroup = ProcessGroup(),  # noqa: B008
    frozen_rows: RowSelection | None = None,
    runner_class: type[StepRunner] | None = None,
) -> StepRunner:
    """Creates a step runner with a new optimizer state.

    Args:
        network: the model to train or, if `group` has several processes, this process's shard.
        frozen_rows: the rows that must stay constant.
        runner_class: by default, the fastest that supports the model and its device.
    """
    network.zero_grad(set_to_none=True)
    source: GradientModel | SampledSoftmaxStep = network
    sampled_tables = []
    if isinstance(sampler, SharedNegativeSampler):
        source = SampledSoftmaxStep(network, sampler, group)
        sampled_tables = source.table_names
    optimizer = Optimizer(network, sampled_tables, frozen_rows or {})
    loss_sum = next(network.parameters()).new_zeros(())
    fastest_class: type[StepRunner] = EagerStepRunner
    if loss_sum.is_cuda and group.size == 1 and network.supports_cuda_graph:
        fastest_class = CudaGraphStepRunner
    elif loss_sum.is_cpu and network.fused_step_count > 1 and optimizer.is_sparse:
        fastest_class = EagerStepRunner if frozen_rows else FusedStepRunner
    total_step_count = network.settings.epochs * sampler.step_count
    schedule = LearningRateSchedule(network, optimizer, total_step_count)
    return (runner_class or fastest_class)(
        network, context, sampler, optimizer, schedule, source.accumulate_gradients, group, loss_sum
    )
