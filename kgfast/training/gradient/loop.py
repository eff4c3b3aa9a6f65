"""The epoch loop: validation, early stopping, checkpoints and interrupts."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor

from kgfast.errors import KgfastError
from kgfast.runtime import create_progress_bar, use_seed
from kgfast.signals import defer_interrupts, handle_interrupts
from kgfast.training.gradient.step_runners import StepRunner
from kgfast.training.resources.snapshots import create_snapshot
from kgfast.training.trainer import RunOptions, TrainingRecord

log = logging.getLogger("kgfast")

# The processes of a group exchange their pending signals once in this many progress updates.
_SIGNAL_POLL_INTERVAL = 4


def check_finite(runner: StepRunner, loss: float) -> None:
    """Raises FloatingPointError on every process if any has a non-finite loss or parameter."""
    total = loss + sum(parameter.detach().sum().item() for parameter in runner.network.parameters())
    if not all(map(math.isfinite, runner.group.all_gather(total))):
        raise FloatingPointError("training diverged")


class TrainingLoop:
    """Trains a runner's network for the epochs that its settings and `options` allow.

    Args:
        validate: returns the network's current validation MRR. None disables early stopping.
    """

    def __init__(
        self, runner: StepRunner, validate: Callable[[], float] | None, options: RunOptions
    ) -> None:
        self._runner, self._validate, self._options = runner, validate, options
        self._network, self._settings = runner.network, runner.network.settings
        self._record, self._best_mrr, self._stale_count = TrainingRecord(), -math.inf, 0
        self._best_weights: dict[str, Tensor] = {}
        self._last_epoch = min(self._settings.epochs, options.stop_after or math.inf)

    @property
    def _is_finished(self) -> bool:
        has_plateaued = 0 < self._settings.patience <= self._stale_count
        return len(self._record.history) >= self._last_epoch or has_plateaued

    def run_epochs(self) -> TrainingRecord:
        """Leaves the network with its best validated weights, or else those of its last epoch."""
        try:
            # The processes of a group must stop at the same step, which `_poll_signals` picks.
            with defer_interrupts() if self._options.group.size > 1 else nullcontext():
                self._run_until_finished()
                self._poll_signals()
        except KeyboardInterrupt:
            if not self._best_weights:
                log.warning("Interrupted in the first epoch, so there is no model to keep.")
                raise
            self._record.interrupted = True
        except FloatingPointError as error:
            epoch = len(self._record.history) + 1
            if self._best_mrr == -math.inf:
                raise KgfastError(f"Training diverged in epoch {epoch}. Try a lower lr.") from error
            log.warning("Training diverged in epoch %d. A lower lr may do better.", epoch)
        self._network.load_state_dict(self._best_weights)
        self._network.eval().zero_grad(set_to_none=True)
        return self._record

    def _run_until_finished(self) -> None:
        options, history = self._options, self._record.history
        bar, batch_count = create_progress_bar(options.progress), self._runner.sampler.batch_count
        task = bar.add_task(
            "training", total=self._last_epoch * batch_count, completed=len(history) * batch_count
        )
        call_numbers, last_print_time = count(1), -math.inf

        def report_batches(completed_count: int) -> None:
            bar.advance(task, completed_count)
            if time.monotonic() > options.deadline:
                raise TimeoutError
            if next(call_numbers) % _SIGNAL_POLL_INTERVAL == 0:
                self._poll_signals()

        with bar:
            while not self._is_finished:
                self._poll_signals()
                metrics = self._run_epoch(report_batches)
                # An interrupt here would leave a model whose run has no checkpoint.
                with defer_interrupts():
                    self._record_epoch(metrics)
                    if options.checkpoint and (
                        self._is_finished or options.group.all_gather(options.checkpoint.is_due)[0]
                    ):
                        options.checkpoint.save_state(*self._get_state())
                text = f"epoch {len(history)}/{self._settings.epochs}  loss {metrics['loss']:.3f}"
                text += f"  valid MRR {metrics['valid_mrr']:.4f}" if "valid_mrr" in metrics else ""
                bar.update(task, description=text)
                if options.progress and bar.disable and time.monotonic() - last_print_time > 1:
                    bar.console.print(text, highlight=False)
                    last_print_time = time.monotonic()
        if len(history) < self._last_epoch:
            log.info("Stopped early: %d validations did not improve the MRR.", self._stale_count)

    def _poll_signals(self) -> None:
        """Raises KeyboardInterrupt on every process of a group if any has received a signal."""
        if self._options.group.size == 1:
            return
        with handle_interrupts() as state:
            pending = state.signal_number if state.is_pending else 0
            if signal_number := max(self._options.group.all_gather(pending)):
                state.receive_signal(signal_number)
                raise KeyboardInterrupt

    def _seed_dropout(self) -> AbstractContextManager[None]:
        """Gives each process of a group its own random stream for one epoch.

        The generator outside stays equal on all of them, so a checkpoint needs only one copy of it.
        """
        group, device = self._options.group, self._options.device
        if group.size == 1:
            return nullcontext()
        return use_seed(int(torch.randint(2**62, (), device=device)) + group.rank, device)

    def _run_epoch(self, report_batches: Callable[[int], None]) -> dict[str, float]:
        """Trains and validates, and returns the epoch's entry of the history."""
        epoch, settings = len(self._record.history) + 1, self._settings
        with self._seed_dropout():
            metrics = {"epoch": epoch, "loss": self._runner.run_epoch(report_batches)}
        check_finite(self._runner, metrics["loss"])
        if self._validate and (epoch % settings.validate_every == 0 or epoch == settings.epochs):
            metrics["valid_mrr"] = self._validate()
        return metrics

    def _record_epoch(self, metrics: dict[str, float]) -> None:
        self._record.history.append(metrics)
        self._stale_count += "valid_mrr" in metrics
        # Until the first validation, each epoch replaces the previous one.
        if (mrr := metrics.get("valid_mrr", -math.inf)) >= self._best_mrr:
            self._best_mrr, self._stale_count = mrr, 0
            weights = self._network.state_dict()
            # After the last epoch the weights no longer change, so they need no copy.
            self._best_weights = weights if self._is_finished else create_snapshot(weights)
            self._record.kept_epoch = len(self._record.history)

    # The keys below, such as "chance0-cpu", "done" and "misses", are those of format 1.

    def _get_generators(self) -> dict[str, torch.Generator]:
        device, default = self._options.device, torch.default_generator
        if device.type == "cuda":
            default = torch.cuda.default_generators[device.index]
        generators = [self._runner.sampler.generator, default]
        return {f"chance{i}-{device.type}": generator for i, generator in enumerate(generators)}

    def _get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns all that the next epoch depends on. A key ends in its tensor's name, if any."""
        record, optimizer = self._record, self._runner.optimizer
        tensors = {f"weights/{name}": x for name, x in self._network.state_dict().items()}
        for name, states in optimizer.states.items():
            tensors |= {f"state{i}/{name}": state for i, state in enumerate(states)}
        tensors |= {key: generator.get_state() for key, generator in self._get_generators().items()}
        if record.kept_epoch < len(record.history):
            tensors |= {f"best/{name}": x for name, x in self._best_weights.items()}
        progress = {
            "history": record.history,
            "kept_epoch": record.kept_epoch,
            "misses": self._stale_count,
        }
        return progress, tensors | {"done": optimizer.step_index}

    def restore_state(
        self, progress: dict[str, Any], read_into: Callable[[str, Tensor], Tensor]
    ) -> None:
        """Continues from a checkpoint. `read_into(key, tensor)` fills a tensor with a saved one."""
        tensors = {key: read_into(key, tensor) for key, tensor in self._get_state()[1].items()}
        for key, generator in self._get_generators().items():
            generator.set_state(tensors[key])
        history, kept_epoch = progress["history"], progress["kept_epoch"]
        self._record, self._stale_count = TrainingRecord(history, kept_epoch), progress["misses"]
        self._best_mrr = history[kept_epoch - 1].get("valid_mrr", -math.inf)
        self._best_weights = create_snapshot(self._network.state_dict())
        for name, tensor in self._best_weights.items() if kept_epoch < len(history) else ():
            read_into(f"best/{name}", tensor)
        log.info("Resuming after epoch %d.", len(history))
