"""The interface that ops use on any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import (
    Filter,
    Gradients,
    Kernels,
    Ragged,
    RowLosses,
    RwrOutputs,
    Sampling,
    Seeds,
    Targets,
    TransposedGraph,
)

# The kinds of invalid input that kernels record (csrc/common/launch.h).
BAD_INDEX, BAD_OFFSET, NOT_FINITE, BAD_WEIGHT, UNSORTED = range(1, 6)


def create_fault_error(kind: int, value: int, limit: int) -> Exception:
    """Returns the exception for the three words of a kernel's fault record."""
    return {
        BAD_INDEX: IndexError(f"index {value} is outside the range [0, {limit})"),
        BAD_OFFSET: IndexError(f"offset {value} is invalid: offsets must rise from 0 to {limit}"),
        NOT_FINITE: FloatingPointError(
            "cannot rank: a vector or bias holds NaN, infinity or a value that would overflow"
        ),
        BAD_WEIGHT: ValueError("weights must be finite and not negative"),
        UNSORTED: ValueError(
            f"p and q need neighbours in ascending order, and node {value}'s are not"
        ),
    }[kind]


class Backend(ABC):
    """One device's kernels, and the operations that each device composes in its own way.

    The ranking methods score `query` [queries, width] against `candidates` [candidates, width] by
    dot product, or with `manhattan` by negative L1 distance. If `candidates` is None, `query` holds
    precomputed scores.
    """

    kernels: Kernels

    @abstractmethod
    def check_faults(self) -> None:
        """Raises the exception for any invalid input that a kernel has recorded."""

    @abstractmethod
    def matmul(
        self, left: Tensor, right: Tensor, out: Tensor, accumulate: bool, fast: bool
    ) -> None:
        """Sets `out` to `left @ right`, or adds to it. `fast` allows 16-bit or TF32 operands."""

    def multiply(self, left: Tensor, right: Tensor, fast: bool) -> Tensor:
        """Returns `left @ right` in a new tensor. `fast` is as in `matmul`."""
        out = left.new_empty(left.shape[0], right.shape[1])
        self.matmul(left, right, out, False, fast)
        return out

    @abstractmethod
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
        """Fills `losses` and `gradients` for the scores `query @ weight.T + bias`.

        `dependent_jobs` run once `gradients.query` is ready. They may run concurrently with each
        other and with the other gradients, so they may change shared tensors only atomically.
        """

    @abstractmethod
    def compute_ranks(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        targets: Ragged,
        ranks: Tensor,
    ) -> None:
        """Fills `ranks` [targets]."""

    @abstractmethod
    def select_keys(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        keys: Tensor,
    ) -> None:
        """Fills `keys` [queries, k] with the largest sort keys (csrc/common/sort_key.h)."""

    def select_top_k(
        self, query: Tensor, candidates: Tensor | None, manhattan: bool, filter: Filter, k: int
    ) -> tuple[Tensor, Tensor]:
        """Returns each query's highest scores and their ids, both [queries, k]."""
        keys = query.new_empty((query.shape[0], k), dtype=torch.int64)
        self.select_keys(query, candidates, manhattan, filter, keys)
        return self.split_keys(keys, missing_score=-torch.inf)

    def split_keys(self, keys: Tensor, missing_score: float) -> tuple[Tensor, Tensor]:
        """Returns the scores and ids of sort keys. The ids overwrite `keys`."""
        scores = torch.empty_like(keys, dtype=torch.float32)
        self.kernels.split_keys(keys.view(-1), missing_score, scores.view(-1))
        return scores, keys

    @abstractmethod
    def solve_rwr(self, graph: TransposedGraph, seeds: Seeds, outputs: RwrOutputs) -> None:
        """Fills `outputs` with each seed set's personalized PageRank."""

    def compress_rows(
        self, rows: Tensor, columns: Tensor, values: Tensor, row_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the CSR offsets, int32 columns and values of COO entries, each [entries]."""
        sorted_rows, order = rows.int().sort(stable=True)
        offsets = torch.searchsorted(sorted_rows, torch.arange(row_count + 1).to(sorted_rows))
        return offsets, columns.int()[order], values[order]

    def number_pairs(
        self, major: Tensor, minor: Tensor, major_count: int, minor_count: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the sorted distinct `major * minor_count + minor`, and each entry's index."""
        return (major.long() * minor_count + minor).unique(return_inverse=True)

    @abstractmethod
    def split_sender_edges(self, offsets: Tensor, senders: Tensor) -> tuple[Tensor | None, int]:
        """Returns the `edge_offsets` and `edge_count` of a `Traversal` of the graph `offsets`."""
