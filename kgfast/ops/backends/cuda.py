"""The CUDA back end: torch's products, a block of rows at a time, with kernels between them."""

import importlib.resources
import importlib.util
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kgfast.errors import KgfastError
from kgfast.ops.backends.base import Backend, create_fault_error
from kgfast.ops.backends.cuda_rwr import RwrSolver
from kgfast.ops.backends.kernels import (
    CudaKernels,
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
from kgfast.ops.backends.self_test import run_self_test

_EMPTY_KEY = -(2**63)  # the sort key of a missing candidate
# The maximum number of scores in memory at once.
MAX_SCORE_COUNT = 2**26
# A split product emulates float32 with six bfloat16 terms, and copies the candidates at three times
# their size.
MIN_QUERIES_FOR_SPLIT_PRODUCT, _MAX_SPLIT_SIZE = 256, 2**26
# Up to this many queries, one kernel finishes in less time than a cuBLAS call's overhead.
_MAX_DOT_QUERIES = 4
# Top-k splits candidates into chunks of at least this size, until it has this many thread blocks.
MIN_CHUNK_SIZE, _TARGET_BLOCK_COUNT = 1024, 1024
# Below these sizes, of a weight and of a product, the extra calls would cost more than they save.
MIN_SIZE_TO_REUSE, MIN_WORK_TO_ALIGN = 2**22, 2**33
# Compute capabilities with bfloat16 products over 12 times as fast as float32's: these split.
_SPLIT_PRODUCT_CAPABILITIES = ((8, 0), (9, 0), (10, 0))


@cache
def get_cuda_unavailable_reason() -> str | None:
    """Returns why the CUDA kernels cannot run, or None if they can."""
    if importlib.util.find_spec("_kgfast.cuda") is None:
        return (importlib.resources.files("_kgfast") / "no_cuda.txt").read_text()
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if reason := importlib.import_module("_kgfast.cuda").why_no_device():
        return f'no usable GPU and driver were found (CUDA says "{reason}")'
    return None if torch.cuda.is_available() else "torch finds no usable GPU"


_precision_lock = threading.Lock()


@contextmanager
def _use_matmul_precision(fast: bool) -> Iterator[None]:
    """Selects TF32 if `fast`, and otherwise float32. torch's setting is global to all threads."""
    matmul = torch.backends.cuda.matmul
    with _precision_lock:
        previous = matmul.fp32_precision
        if (previous == "tf32") == fast:
            yield
            return
        matmul.fp32_precision = "tf32" if fast else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = "none"  # restores an inherited setting
            if matmul.fp32_precision != previous:
                matmul.fp32_precision = previous


def _pad_size(count: int) -> int:
    """Rounds up to 8 elements: cuBLAS's fastest kernels need dimensions aligned to 16 bytes."""
    return -(-count // 8) * 8


def _get_block_height(column_count: int) -> int:
    """Returns the number of score rows in memory at once."""
    return max(32, MAX_SCORE_COUNT // _pad_size(column_count) // 32 * 32)


def _count_chunks(query_count: int, candidate_count: int, k: int) -> int:
    """Returns the number of candidate chunks per query that keeps the GPU occupied in top-k."""
    max_chunk_count = candidate_count // max(MIN_CHUNK_SIZE, 2 * k)
    return max(1, min(_TARGET_BLOCK_COUNT // query_count, max_chunk_count))


# A view costs about as much as a kernel launch, so these two make none that would change nothing.


def _slice_rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows.start == 0 and rows.stop >= tensor.shape[0] else tensor[rows]


def _slice_columns(matrix: Tensor, column_count: int) -> Tensor:
    return matrix if matrix.shape[1] == column_count else matrix.narrow(1, 0, column_count)


def _slice_targets(targets: Targets, rows: slice) -> Targets:
    ids, weight = _slice_rows(targets.ids, rows), _slice_rows(targets.weight, rows)
    return Targets(ids, targets.ignore_index, weight, targets.smoothing)


def _mask_non_members(scores: Tensor, targets: Targets, members: Tensor) -> None:
    # Ignored and invalid ids map to an extra column past the end.
    count = scores.shape[1]
    ids = targets.ids.masked_fill((targets.ids < 0) | (targets.ids > count), count)
    is_member = torch.nn.functional.pad(members, (0, 1)).scatter_(1, ids, True)
    scores.masked_fill_(~is_member[:, :count], -torch.inf)


class CudaBackend(Backend):
    """The back end of one GPU. Creating it runs the self-test."""

    kernels: CudaKernels

    def __init__(self, device: int) -> None:
        if reason := get_cuda_unavailable_reason():
            raise KgfastError(f"kgfast cannot take CUDA tensors: {reason}.")
        module = importlib.import_module("_kgfast.cuda")
        self.kernels, self._device = bind_kernels(module, self._launch_kernel), device
        try:
            with torch.cuda.device(device):
                self._fault_address = module.fault_address(device)
        except RuntimeError as error:
            raise KgfastError(f"kgfast's kernels do not load on cuda:{device}. {error}") from error
        capability = torch.cuda.get_device_capability(device)
        self._has_bfloat16 = capability >= (8, 0)
        self._uses_split_product = capability in _SPLIT_PRODUCT_CAPABILITIES
        run_self_test(self, torch.device("cuda", device), MIN_QUERIES_FOR_SPLIT_PRODUCT)
        _active_backends.append(self)

    def _launch_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        # torch.cuda's own functions for the device and the stream take longer than the launch.
        if torch._C._cuda_getDevice() != self._device:
            with torch.cuda.device(self._device):  # restores the caller's current device
                return self._launch_kernel(kernel, *arguments)
        launch = (
            self._fault_address,
            0,
            self._device,
            torch._C._cuda_getCurrentRawStream(self._device),
        )
        return kernel(launch, *arguments)

    def check_faults(self) -> None:
        if (faults := self.kernels.take_faults())[0]:
            raise create_fault_error(*faults)

    def matmul(
        self, left: Tensor, right: Tensor, out: Tensor, accumulate: bool, fast: bool
    ) -> None:
        with _use_matmul_precision(fast):
            out.addmm_(left, right, beta=int(accumulate))  # beta 0 ignores even NaN in `out`

    def _to_bfloat16(self, x: Tensor, term_count: int = 1, is_right: bool = False) -> Tensor:
        rows = _pad_size(x.shape[0]) if is_right else x.shape[0]
        out = x.new_empty((rows, term_count * _pad_size(x.shape[1])), dtype=torch.bfloat16)
        self.kernels.to_bfloat16(x, term_count, is_right, out)
        return out

    def _multiply(self, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        """Multiplies two float32 or two bfloat16 operands into `out`, accumulating in float32."""
        if left.dtype is torch.float32:
            self.matmul(left, right, out, False, False)
        elif out.dtype is torch.float32:
            torch.mm(left, right, out_dtype=torch.float32, out=out)
        else:
            torch.mm(left, right, out=out)
        return out

    def _iterate_blocks(self, like: Tensor, count: int) -> Iterator[tuple[slice, Tensor]]:
        """Yields row ranges of `like`, each with a padded score buffer in the same dtype."""
        row_count, height = like.shape[0], _get_block_height(count)
        block = like.new_empty((min(height, row_count), _pad_size(count)))
        for first in range(0, row_count, height):
            yield slice(first, first + height), _slice_rows(block, slice(0, row_count - first))

    def _iterate_scores(
        self, query: Tensor, candidates: Tensor | None, manhattan: bool
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields each block's first query and its float32 scores, which kernels may overwrite."""
        count, split_terms = query.shape[1] if candidates is None else len(candidates), None
        if candidates is not None and manhattan:
            candidates = candidates.T.contiguous()
        elif candidates is not None and self._uses_split_product:
            has_many_queries = len(query) >= MIN_QUERIES_FOR_SPLIT_PRODUCT
            if has_many_queries and candidates.numel() <= _MAX_SPLIT_SIZE:
                split_terms = self._to_bfloat16(candidates, 6, is_right=True)
        for rows, block in self._iterate_blocks(query, count):
            scores = block[:, :count]
            if candidates is None:
                scores.copy_(query[rows])
            elif manhattan:
                self.kernels.manhattan_scores(query[rows], candidates, scores)
            elif split_terms is None:
                self._multiply(query[rows], candidates.T, scores)
            else:
                self._multiply(self._to_bfloat16(query[rows], 6), split_terms.T, block)
            yield rows.start, scores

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
        """Never samples: dense products on tensor cores cost less than scattered updates.

        Accumulation into the gradients is atomic, so other streams may add to them concurrently.
        """
        (row_count, width), class_count = query.shape, weight.shape[0]
        if fast and self._has_bfloat16:
            query, weight = (
                self._to_bfloat16(query),
                self._convert_weight(weight, row_count, gradients),
            )
        needs_gradient = any(gradient is not None for gradient in gradients[:3])
        if gradients.bias is not None and not gradients.accumulate:
            gradients.bias.zero_()
        jobs, kernels = list(dependent_jobs), self.kernels
        softmax = (
            kernels.softmax_float32 if query.dtype is torch.float32 else kernels.softmax_bfloat16
        )
        for rows, block in self._iterate_blocks(query, class_count):
            block_query, block_targets = _slice_rows(query, rows), _slice_targets(targets, rows)
            padded = self._multiply(block_query, weight.T, _slice_columns(block, weight.shape[0]))
            scores = _slice_columns(padded, class_count)
            if targets.sets is not None and targets.members is not None:
                # In torch's indexing, an invalid id would be a device-side assertion failure.
                sets = targets.sets.new_empty(scores.shape[0])
                kernels.sanitize_ids(
                    _slice_rows(targets.sets, rows), targets.members.shape[1], sets
                )
                _mask_non_members(scores, block_targets, targets.members.T[sets])
            target_gradients = None
            if needs_gradient:  # one extra column, since a kernel reads an empty tensor as None
                shape = (scores.shape[0], targets.ids.shape[1] + 1)
                target_gradients = losses.loss.new_empty(shape)
            block_losses = RowLosses(
                _slice_rows(losses.loss, rows), _slice_rows(losses.log_sum_exp, rows)
            )
            softmax(scores, bias, block_targets, block_losses, target_gradients)
            if gradients.query is not None:
                self._multiply(
                    padded, _slice_columns(weight, width), _slice_rows(gradients.query, rows)
                )
            accumulate = gradients.accumulate or rows.start > 0
            add_gradients = partial(
                self._add_class_gradients,
                scores,
                padded,
                _slice_columns(block_query, width),
                gradients,
                accumulate,
            )
            if jobs and needs_gradient and rows.stop >= row_count:
                jobs.append(add_gradients)
            else:  # before the next block overwrites these scores
                add_gradients()
        for job in jobs:
            job()

    def _convert_weight(self, weight: Tensor, row_count: int, gradients: Gradients) -> Tensor:
        """Returns a padded bfloat16 copy of `weight`. For one block of scores it is stored in the
        weight's gradient, which is written only after the copy's last use."""
        shape = (_pad_size(weight.shape[0]), _pad_size(weight.shape[1]))
        size, storage = shape[0] * shape[1], gradients.weight
        is_one_block = 0 < row_count <= _get_block_height(weight.shape[0])
        is_large = MIN_SIZE_TO_REUSE <= size <= 2 * weight.numel()
        if storage is None or gradients.accumulate or not (is_one_block and is_large):
            return self._to_bfloat16(weight, is_right=True)
        rounded = storage.view(-1).view(torch.bfloat16)[:size].view(shape)
        self.kernels.to_bfloat16(weight, 1, True, rounded)
        return rounded

    def _add_class_gradients(
        self,
        d_scores: Tensor,
        padded: Tensor,
        query: Tensor,
        gradients: Gradients,
        accumulate: bool,
    ) -> None:
        """Computes the bias and weight gradients. `padded` is `d_scores` with its padding."""
        if gradients.bias is not None and d_scores.dtype is torch.float32:
            self.kernels.column_sums_float32(d_scores, gradients.bias)
        elif gradients.bias is not None:
            self.kernels.column_sums_bfloat16(d_scores, gradients.bias)
        if (d_weight := gradients.weight) is None:
            return
        # cuBLAS takes twice as long for a result whose row count is not a multiple of 8.
        class_count, width = d_weight.shape
        aligned_count = class_count // 8 * 8
        if accumulate:
            product = self._multiply(padded.T, query, d_weight.new_empty((padded.shape[1], width)))
            self.kernels.add_atomically(product[:class_count], d_weight)
        elif aligned_count < class_count and d_scores.numel() * width >= MIN_WORK_TO_ALIGN:
            for classes in (slice(aligned_count), slice(aligned_count, None)):
                self._multiply(d_scores[:, classes].T, query, d_weight[classes])
        else:
            self._multiply(d_scores.T, query, d_weight)

    def compute_ranks(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        targets: Ragged,
        ranks: Tensor,
    ) -> None:
        for first, block in self._iterate_scores(query, candidates, manhattan):
            self.kernels.rank_scores(block, first, filter, targets, ranks)

    def select_top_k(
        self, query: Tensor, candidates: Tensor | None, manhattan: bool, filter: Filter, k: int
    ) -> tuple[Tensor, Tensor]:
        query_count = query.shape[0]
        if candidates is None or manhattan or not 0 < query_count <= _MAX_DOT_QUERIES or k == 0:
            return super().select_top_k(query, candidates, manhattan, filter, k)
        candidate_count = candidates.shape[0]
        chunk_count = _count_chunks(query_count, candidate_count, k)
        # An even number of words keeps the rows of scores aligned.
        word_count = _pad_size(chunk_count * k + (candidate_count + 1) // 2)
        workspace = query.new_empty((query_count, word_count), dtype=torch.int64)
        best = query.new_empty((query_count, k)), workspace.new_empty((query_count, k))
        self.kernels.top_k_by_dots(query, candidates, filter, chunk_count, workspace, *best)
        return best

    def select_keys(
        self,
        query: Tensor,
        candidates: Tensor | None,
        manhattan: bool,
        filter: Filter,
        keys: Tensor,
    ) -> None:
        for first, block in self._iterate_scores(query, candidates, manhattan):
            self._select_block_keys(block, first, filter, keys)

    def _select_block_keys(
        self, scores: Tensor, first_query: int, filter: Filter, keys: Tensor
    ) -> None:
        """Fills the rows of `keys` from `first_query` on."""
        (query_count, candidate_count), k = scores.shape, keys.shape[1]
        chunk_count = _count_chunks(query_count, candidate_count, k)
        is_split = chunk_count > 1 and k > 0
        chunk_keys = keys.new_empty((query_count, chunk_count * k)) if is_split else None
        self.kernels.best_scores(scores, first_query, filter, chunk_keys, keys)

    def split_sender_edges(self, offsets: Tensor, senders: Tensor) -> tuple[Tensor, int]:
        nodes = offsets.new_empty(len(senders))
        self.kernels.sanitize_ids(senders.long(), len(offsets) - 1, nodes)
        ends = offsets[(nodes + 1).clamp_(max=len(offsets) - 1)]
        degrees = (ends - offsets[nodes]).clamp_(0, 2**31)
        edge_offsets = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
        return edge_offsets, int(edge_offsets[-1])

    def solve_rwr(self, graph: TransposedGraph, seeds: Seeds, outputs: RwrOutputs) -> None:
        node_count, solver = len(graph.node_rows), RwrSolver(self.kernels, graph, seeds)
        batch_size = max(1, 2 * MAX_SCORE_COUNT // node_count)
        for first in range(0, len(outputs.errors), batch_size):
            sets = slice(first, first + batch_size)
            errors = outputs.errors[sets]
            if outputs.scores is not None:
                solver.solve(first, outputs.scores[sets], errors)
            elif (keys := outputs.keys) is not None:
                scores = errors.new_empty((len(errors), node_count))
                solver.solve(first, scores, errors)
                self._select_block_keys(scores, first, (None, outputs.allowed, Ragged()), keys)
                keys[sets].masked_fill_(keys[sets] >> 32 == 0, _EMPTY_KEY)  # scores of 0


get_cuda_backend = cache(CudaBackend)
_active_backends: list[CudaBackend] = []


def check_indices() -> None:
    """Waits for the current streams, and raises if a GPU kernel has recorded an invalid index.

    The public ops do this themselves, except while a CUDA graph is being captured or replayed.

    Raises:
        IndexError: with the first invalid index and its range. The record is then cleared.
    """
    for backend in _active_backends:
        backend.check_faults()
