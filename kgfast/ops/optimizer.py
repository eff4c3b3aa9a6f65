"""The fused optimizer step: one pass over a weight that also clears its gradient."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import SparseTable
from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_op, get_backend

# The number of state tensors that each optimizer keeps per weight.
OPTIMIZER_STATE_COUNTS = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2}


def supports_sparse_update(name: str, weight_decay: float) -> bool:
    """Returns whether the optimizer `name` leaves rows with a zero gradient unchanged."""
    return OPTIMIZER_STATE_COUNTS[name] < 2 and not weight_decay


def optimizer_step_(
    name: str,
    weight: Tensor,
    gradient: Tensor,
    state: list[Tensor],
    rate: Tensor,
    step: Tensor,
    weight_decay: float = 0.0,
    rows: Tensor | None = None,
) -> None:
    """Updates `weight` and `state` as `torch.optim` does by default, and zeroes `gradient`.

    Args:
        name: "sgd", "adagrad", "adam" or "adamw".
        weight: contiguous float32, of any shape; [table rows, width] with `rows`.
        gradient: shaped like `weight`; [len(rows), width] with `rows`.
        state: tensors shaped like `weight`: none for SGD, the sum of squares for AdaGrad, and the
            two moments for Adam. With `rows`, AdaGrad's may have one column, shared by a whole row.
        rate: [1], the learning rate. It is a tensor so that a CUDA graph can vary it.
        step: [1], the step number, counted from 1.
        weight_decay: as in `torch.optim`.
        rows: makes the update sparse: row i of `gradient` belongs to `weight[rows[i]]`, or is
            skipped if `rows[i]` is NO_TARGET. `gradient` is then overwritten, not zeroed.
    """
    torch.ops.kgfast.optimizer_step_(name, weight, gradient, state, rate, step, weight_decay, rows)


def prepare_optimizer_step(
    name: str,
    weight: Tensor,
    gradient: Tensor,
    state: list[Tensor],
    rate: Tensor,
    step: Tensor,
    weight_decay: float,
    rows: Tensor | None = None,
) -> Callable[[], None]:
    """Validates the arguments of `optimizer_step_` once, and returns a function that runs the step.

    For a small weight, validation takes several times as long as the step.
    """
    checks.require(
        OPTIMIZER_STATE_COUNTS.get(name) == len(state),
        f"optimizer {name!r} is unknown, or does not take {len(state)} state tensors",
    )
    modified, kernels = [weight, gradient, *state], get_backend(weight).kernels
    rate = checks.to_float32("rate", rate, weight, 1)
    if rows is not None:
        checks.require(
            supports_sparse_update(name, weight_decay),
            "rows needs sgd or adagrad, without weight_decay",
        )
        rows = checks.to_int64("rows", rows, weight, None)
        checks.check_writable("gradient", gradient, weight, len(rows), weight.shape[-1])
        launch = partial(kernels.row_step, create_sparse_table(weight, state), gradient, rows, rate)
    else:
        weight, gradient, *state = (
            checks.check_writable(
                "each of weight, gradient and state", tensor.detach(), weight
            ).view(-1)
            for tensor in modified
        )
        if name == "sgd":
            launch = partial(kernels.sgd_step, weight, gradient, rate, weight_decay)
        elif name == "adagrad":
            launch = partial(kernels.adagrad_step, weight, gradient, state[0], rate, weight_decay)
        else:
            step = checks.to_int64("step", step, weight, 1)
            decay, l2 = (weight_decay, 0.0) if name == "adamw" else (0.0, weight_decay)
            launch = partial(
                kernels.adam_step, weight, gradient, state[0], state[1], rate, step, decay, l2
            )

    def run_step() -> None:
        torch.autograd.graph.increment_version(modified)
        launch()

    return run_step


def create_sparse_table(weight: Tensor, state: list[Tensor]) -> SparseTable:
    """Validates a table and its optimizer state for sparse updates, and adds the scratch memory."""
    checks.require(len(state) < 2, "only sgd and adagrad support sparse updates")
    checks.check_writable("weight", weight, weight, None, None)
    for tensor in state:
        checks.check_writable(
            "state", tensor, weight[:, :1] if tensor.shape[1:] == (1,) else weight
        )
    # A CUDA graph records addresses, so it must own its scratch; and the CUDA allocator is fast.
    row_slots = (
        _get_row_slots(len(weight), threading.get_ident())
        if weight.is_cpu
        else weight.new_empty(len(weight), dtype=torch.int32)
    )
    return weight, state[0] if state else None, row_slots


@lru_cache(maxsize=8)
def _get_row_slots(row_count: int, thread_id: int) -> Tensor:
    """Cached, since new memory for a large table costs a page fault for every row updated."""
    return torch.empty(row_count, dtype=torch.int32)


define_op(
    "optimizer_step_(str name, Tensor(a!) weight, Tensor(b!) gradient, Tensor(c!)[] state,"
    " Tensor rate, Tensor step, float weight_decay, Tensor? rows=None) -> ()",
    lambda *arguments: prepare_optimizer_step(*arguments)(),
    lambda *_: None,
)
