"""The CPU back end, at the highest instruction set level that this machine supports."""

import ctypes
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgfast.errors import KgfastError, create_choice_error
from kgfast.ops.backends.base import Backend, create_fault_error
from kgfast.ops.backends.kernels import (
    CpuKernels,
    Filter,
    Gradients,
    Ragged,
    RowLosses,
    RwrOutputs,
    Sampling,
    Seeds,
    Targets,
    TransposedGraph,
    bind_kernels,
)

ISA_LEVELS = ("baseline", "avx2", "avx512", "amx")


@cache
def get_available_isa_levels() -> tuple[str, ...]:
    """Returns the levels that were built and that this processor supports, slowest first."""
    can_run = importlib.import_module("_kgfast.baseline").can_run
    return tuple(
        level
        for level in ISA_LEVELS
        if importlib.util.find_spec(f"_kgfast.{level}") and can_run(level)
    )


def select_isa_level() -> str:
    """Returns the level that `KGFAST_ISA` names, or by default the fastest available one."""
    level = os.environ.get("KGFAST_ISA", "").lower() or get_available_isa_levels()[-1]
    if level not in ISA_LEVELS:
        raise create_choice_error("KGFAST_ISA", level, ISA_LEVELS)
    if level not in get_available_isa_levels():
        levels = ", ".join(get_available_isa_levels())
        raise KgfastError(f"KGFAST_ISA={level} cannot run here. This machine runs: {levels}.")
    return level


def _launch_kernel(kernel: Callable[..., Any], *arguments: Any) -> Any:
    faults = (ctypes.c_int64 * 3)()
    result = kernel((ctypes.addressof(faults), torch.get_num_threads(), 0, 0), *arguments)
    if faults[0]:
        raise create_fault_error(*faults)
    return result


def _to_operand(matrix: Tensor) -> tuple[Tensor, bool]:
    return (matrix, False) if matrix.stride(1) == 1 else (matrix.T, True)


class CpuBackend(Backend):
    """Each operation is one fused kernel."""

    kernels: CpuKernels

    def __init__(self, level: str) -> None:
        self.kernels = bind_kernels(importlib.import_module(f"_kgfast.{level}"), _launch_kernel)
        # OpenMP's threads do not survive a fork, and a child that waited for them would deadlock.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

    def check_faults(self) -> None:
        """Does nothing: a CPU kernel raises as soon as it returns."""

    def matmul(
        self, left: Tensor, right: Tensor, out: Tensor, accumulate: bool, fast: bool
    ) -> None:
        self.kernels.matmul(_to_operand(left), _to_operand(right), out, accumulate, fast)

    def compute_softmax_loss(
        self,
        query: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        losses: RowLosses,
        gradients: Gradients,
        sampling: Sampling,
        fast: bool,
        dependent_jobs: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.kernels.softmax_loss(query, weight, bias, targets, losses, gradients, sampling, fast)
        for job in dependent_jobs:
            job()

    def compute_ranks(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        targets: Ragged,
        ranks: Tensor,
    ) -> None:
        self.kernels.filtered_rank(query, candidates, manhattan, filter, targets, ranks)

    def select_keys(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        keys: Tensor,
    ) -> None:
        self.kernels.top_k(query, candidates, manhattan, filter, keys)

    def solve_rwr(self, graph: TransposedGraph, seeds: Seeds, outputs: RwrOutputs) -> None:
        self.kernels.rwr_sweep(graph, seeds, outputs)

    def compress_rows(
        self, rows: Tensor, columns: Tensor, values: Tensor, row_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns, values = rows.long(), columns.long(), values.float()
        offsets, sorted_values = rows.new_empty(row_count + 1), values.new_empty(len(rows))
        result = offsets, rows.new_empty(len(rows), dtype=torch.int32), sorted_values
        self.kernels.compress_rows(
            rows.contiguous(), columns.contiguous(), values.contiguous(), *result
        )
        return result

    def number_pairs(
        self, major: Tensor, minor: Tensor, major_count: int, minor_count: int
    ) -> tuple[Tensor, Tensor]:
        major, minor = major.long().contiguous(), minor.long().contiguous()
        keys, pair_ids = torch.empty_like(major), torch.empty_like(major)
        count = self.kernels.number_pairs(major, minor, major_count, minor_count, keys, pair_ids)
        return keys[:count], pair_ids

    def split_sender_edges(self, offsets: Tensor, senders: Tensor) -> tuple[None, int]:
        return None, 0  # threads split the queries and the columns


get_cpu_backend = cache(CpuBackend)
