"""The typed interface of the compiled kernels that csrc/common/module.cpp exports.

Each method is a kernel without its first argument, `Launch`, which the back end supplies. Each
tuple is a struct. csrc/common/*kernels.h documents both. Kernels check indices but not shapes.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

from numpy import ndarray
from torch import Tensor


class Dropout(NamedTuple):
    rate: float
    seed: Tensor | None
    stream: int


NO_DROPOUT = Dropout(0.0, None, 0)


class Targets(NamedTuple):
    ids: Tensor
    ignore_index: int
    weight: Tensor
    smoothing: float
    sets: Tensor | None = None
    members: Tensor | None = None


class RowLosses(NamedTuple):
    loss: Tensor
    log_sum_exp: Tensor


class Gradients(NamedTuple):
    query: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    accumulate: bool = False


class Sampling(NamedTuple):
    per_target: float = 0.0
    seed: Tensor | None = None
    stream: int = 0


class Ragged(NamedTuple):
    """List i is `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: Tensor | None = None
    ids: Tensor | None = None


# offsets, neighbours, weights, relations; a validated `Graph` is one.
Edges = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# bias, allowed, known
Filter = tuple[Tensor | None, Tensor | None, Ragged]
# weight, squared_sum, row_slots
SparseTable = tuple[Tensor, Tensor | None, Tensor]
# entities, relations, ids, relation_ids, backward, text
MarginBatch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]
# margin, norm, alpha, unit_length, scale
MarginOptions = tuple[float, int, float, bool, float]
# vectors, coefficients, is_column_major
Bases = tuple[Tensor, Tensor, bool]
# words, vectors, entities, relations, importance, is_factored
Pooling = tuple[Edges, Tensor, Tensor, Tensor | None, Tensor | None, bool]
# input, weight, bias, mean, variance, is_training, epsilon, has_relu, channel_dropout
BatchNorm = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, bool, float, bool, Dropout]
# gates, previous, dropout
CellStep = tuple[Tensor, Tensor, Dropout]
# offsets, nodes; a validated `Frontier` is one.
Frontier = tuple[Tensor, Tensor]
# graph, relation_count, senders, edge_offsets, edge_count, hidden
Traversal = tuple[Edges, int, Frontier, Tensor | None, int, Tensor | None]
# words, first_rows
RowIndex = tuple[Tensor, Tensor]
# states, previous_rows, messages, scales, weight, affine
NodeUpdate = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor]
# runs, edges, times, relation_count
PathEdges = tuple[Edges, Edges, Tensor | None, int]
# seeds, hidden, before
PathSeeds = tuple[Ragged, Ragged, Tensor | None]


class TransposedGraph(NamedTuple):
    edges: tuple[Tensor, Tensor, Tensor | None, None]
    divisors: Tensor
    row_nodes: Tensor
    node_rows: Tensor


class Seeds(NamedTuple):
    sets: Ragged
    weights: Tensor
    restart: float
    tolerance: float


class RwrOutputs(NamedTuple):
    scores: Tensor | None
    keys: Tensor | None
    allowed: Tensor | None
    errors: Tensor


# fmt: off
class Kernels(Protocol):
    """The kernels that every back end has."""

    def look_up(self, table: Tensor, ids: Tensor, dropout: Dropout, out: Tensor, /) -> None: ...
    def look_up_backward(self, d_out: Tensor, ids: Tensor, dropout: Dropout,
                         d_table: Tensor | None, /) -> None: ...
    def activate(self, x: Tensor, bias: Tensor, dropout: Dropout, /) -> None: ...
    def activate_backward(self, gradient: Tensor, y: Tensor, dropout_rate: float, /) -> None: ...
    def gru_cell(self, step: CellStep, recurrent: Tensor, bias: Tensor,
                 state: Tensor, /) -> None: ...
    def gru_cell_backward(self, step: CellStep, recurrent: Tensor, d_state: Tensor, /) -> None: ...
    def lstm_cell(self, step: CellStep, bias: Tensor, cell: Tensor, state: Tensor, /) -> None: ...
    def lstm_cell_backward(self, step: CellStep, cell: Tensor, d_state: Tensor,
                           d_cell: Tensor, /) -> None: ...
    def complex_product(self, a: Tensor, b: Tensor, conjugate: bool, accumulate: bool,
                        out: Tensor, /) -> None: ...
    def cubic_penalty(self, table: Tensor, ids: Tensor, weight: Tensor, is_complex: bool,
                      penalty: Tensor, d_table: Tensor | None, /) -> None: ...
    def target_weights(self, targets: Tensor, scale: float, unit_weights: Tensor | None,
                       row_totals: Tensor | None, slot_weights: Tensor | None, /) -> None: ...
    def prepare_row_weights(self, targets: Tensor, ignore_index: int, class_count: int,
                            is_mean: bool, row_weights: Tensor, /) -> None: ...
    def reduce_losses(self, losses: Tensor, targets: Tensor, ignore_index: int, is_mean: bool,
                      result: Tensor, /) -> None: ...
    def scale_unless_one(self, values: Tensor, factor: Tensor, /) -> None: ...
    def split_keys(self, keys: Tensor, missing_score: float, scores: Tensor, /) -> None: ...

    def sgd_step(self, weight: Tensor, gradient: Tensor, rate: Tensor, decay: float, /) -> None: ...
    def adagrad_step(self, weight: Tensor, gradient: Tensor, squared_sum: Tensor, rate: Tensor,
                     decay: float, /) -> None: ...
    def adam_step(self, weight: Tensor, gradient: Tensor, mean: Tensor, mean_square: Tensor,
                  rate: Tensor, step: Tensor, decay: float, l2: float, /) -> None: ...
    def row_step(self, table: SparseTable, gradient: Tensor, ids: Tensor,
                 rate: Tensor, /) -> None: ...
    def margin_loss(self, batch: MarginBatch, options: MarginOptions, losses: Tensor,
                    gradients: tuple[Tensor, ...], /) -> None: ...
    def margin_steps(self, batch: MarginBatch, options: MarginOptions, losses: Tensor,
                     gradients: tuple[Tensor, ...], entities: SparseTable, relations: SparseTable,
                     rates: Tensor, /) -> None: ...

    def fill_aliases(self, edges: Edges, aliases: Tensor, /) -> None: ...
    def fill_bias_tables(self, edges: Edges, bloom_words: Tensor,
                         weight_totals: Tensor, /) -> None: ...
    def random_walk(self, edges: Edges, tables: tuple[Tensor | None, ...],
                    options: tuple[float, float, Tensor | None, bool, int, int], starts: Tensor,
                    walks: Tensor, /) -> None: ...
    def skipgram(self, sentences: Tensor,
                 options: tuple[int, int, int, Tensor, float, float, int, int], inputs: Tensor,
                 outputs: Tensor, /) -> None: ...

    def sum_neighbours(self, edges: Edges, x: Tensor, out: Tensor, /) -> None: ...
    def edge_dots(self, edges: Edges, left: Tensor, right: Tensor, out: Tensor, /) -> None: ...
    def grouped_matmul(self, bounds: Tensor, x: Tensor, weights: Tensor, transposed: bool,
                       out: Tensor, /) -> None: ...
    def grouped_outer(self, bounds: Tensor, x: Tensor, d_out: Tensor,
                      d_weights: Tensor, /) -> None: ...
    def mix_bases(self, pairs: Edges, bases: Bases, out: Tensor, /) -> None: ...
    def mix_bases_backward(self, pairs: Edges, bases: Bases, d_out: Tensor, d_vectors: Tensor,
                           d_coefficients: Tensor, /) -> None: ...
    def description_pool(self, pooling: Pooling, out: Tensor, log_totals: Tensor, /) -> None: ...
    def description_pool_backward(self, pooling: Pooling, out: Tensor, log_totals: Tensor,
                                  d_out: Tensor, d_vectors: Tensor,
                                  d_importance: Tensor | None, /) -> None: ...

    def select_senders(self, graph: Edges, frontier: Frontier, priorities: Tensor,
                       max_nodes: int, max_edges: int, scratch: Tensor,
                       is_sender: Tensor, /) -> None: ...
    def mark_receivers(self, traversal: Traversal, frontier: Frontier,
                       words: Tensor, /) -> None: ...
    def count_bits(self, words: Tensor, counts: Tensor, /) -> None: ...
    def list_nodes(self, index: RowIndex, previous: Frontier, nodes: Tensor,
                   previous_rows: Tensor, /) -> None: ...
    def propagate(self, traversal: Traversal, index: RowIndex, factors: tuple[Tensor, Tensor],
                  reduction: int, maxima: Tensor | None, out: Tensor, /) -> None: ...
    def propagate_backward(self, traversal: Traversal, index: RowIndex,
                           factors: tuple[Tensor, Tensor], maxima: Tensor | None, d_out: Tensor,
                           gradients: tuple[Tensor, Tensor, Tensor | None], /) -> None: ...


class CpuKernels(Kernels, Protocol):
    """The kernels of csrc/cpu. A matmul operand is a stored matrix and whether to transpose it."""

    def matmul(self, left: tuple[Tensor, bool], right: tuple[Tensor, bool], out: Tensor,
               accumulate: bool, fast: bool, /) -> None: ...
    def softmax_loss(self, query: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets,
                     losses: RowLosses, gradients: Gradients, sampling: Sampling,
                     fast: bool, /) -> None: ...
    def filtered_rank(self, query: Tensor, candidates: Tensor | None, manhattan: bool,
                      filter: Filter, targets: Ragged, ranks: Tensor, /) -> None: ...
    def top_k(self, query: Tensor, candidates: Tensor | None, manhattan: bool, filter: Filter,
              keys: Tensor, /) -> None: ...

    def drop(self, x: Tensor, dropout: Dropout, /) -> None: ...
    def convolve(self, layer: tuple[Tensor, int, Tensor], bias: Tensor, out: Tensor, /) -> None: ...
    def convolve_backward(self, layer: tuple[Tensor, int, Tensor], d_out: Tensor, d_images: Tensor,
                          d_filters: Tensor, d_bias: Tensor, /) -> None: ...
    def batch_norm(self, layer: BatchNorm, out: Tensor, /) -> None: ...
    def batch_norm_backward(self, layer: BatchNorm, out: Tensor, gradient: Tensor,
                            d_weight: Tensor, d_bias: Tensor, /) -> None: ...

    def compress_rows(self, rows: Tensor, columns: Tensor, values: Tensor, offsets: Tensor,
                      sorted_columns: Tensor, sorted_values: Tensor, /) -> None: ...
    def number_pairs(self, major: Tensor, minor: Tensor, major_count: int, minor_count: int,
                     keys: Tensor, pair_ids: Tensor, /) -> int: ...
    def update_nodes(self, update: NodeUpdate, normalized: Tensor | None,
                     inverse_deviations: Tensor | None, out: Tensor, /) -> None: ...
    def update_nodes_backward(self, update: NodeUpdate, normalized: Tensor,
                              inverse_deviations: Tensor, d_out: Tensor,
                              gradients: tuple[Tensor, ...], /) -> None: ...

    def reverse_edges(self, edges: Edges, offsets: Tensor | None, sources: Tensor | None,
                      weights: Tensor | None, divisors: Tensor | None, row_nodes: Tensor | None,
                      node_rows: Tensor | None, /) -> None: ...
    def rwr_sweep(self, graph: TransposedGraph, seeds: Seeds, outputs: RwrOutputs, /) -> None: ...
    def rwr_push(self, edges: Edges, relation_weights: Tensor | None, seeds: Seeds,
                 outputs: RwrOutputs, /) -> None: ...

    def path_walk(self, graph: PathEdges, queries: PathSeeds,
                  options: tuple[Tensor, int], /) -> tuple[ndarray, ...]: ...
    def path_scores(self, graph: PathEdges, queries: PathSeeds, options: tuple[Tensor, int],
                    weights: tuple[Tensor, int], scores: Tensor, /) -> None: ...
    def path_examples(self, graph: PathEdges, queries: PathSeeds, options: tuple[Tensor, int],
                      weights: tuple[Tensor, int],
                      negatives: tuple[Ragged, Ragged, Tensor | None, Tensor | None, int, int],
                      /) -> tuple[ndarray, ...]: ...
    def find_paths(self, graph: PathEdges, queries: PathSeeds, answers: Ragged, length: int,
                   budget: int, min_support: int, /) -> tuple[ndarray, ...]: ...


class CudaKernels(Kernels, Protocol):
    """The kernels of csrc/cuda, which run between cuBLAS's products."""

    def to_bfloat16(self, x: Tensor, term_count: int, is_right: bool, out: Tensor, /) -> None: ...
    def sanitize_ids(self, ids: Tensor, limit: int, out: Tensor, /) -> None: ...
    def add_atomically(self, x: Tensor, out: Tensor, /) -> None: ...
    def column_sums_float32(self, x: Tensor, sums: Tensor, /) -> None: ...
    def column_sums_bfloat16(self, x: Tensor, sums: Tensor, /) -> None: ...
    def softmax_float32(self, scores: Tensor, bias: Tensor | None, targets: Targets,
                        losses: RowLosses, target_gradients: Tensor | None, /) -> None: ...
    def softmax_bfloat16(self, scores: Tensor, bias: Tensor | None, targets: Targets,
                         losses: RowLosses, target_gradients: Tensor | None, /) -> None: ...

    def manhattan_scores(self, query: Tensor, transposed_candidates: Tensor,
                         scores: Tensor, /) -> None: ...
    def rank_scores(self, scores: Tensor, first_query: int, filter: Filter, targets: Ragged,
                    ranks: Tensor, /) -> None: ...
    def best_scores(self, scores: Tensor, first_query: int, filter: Filter,
                    chunk_keys: Tensor | None, keys: Tensor, /) -> None: ...
    def top_k_by_dots(self, query: Tensor, candidates: Tensor, filter: Filter, chunk_count: int,
                      workspace: Tensor, best_scores: Tensor, best_ids: Tensor, /) -> None: ...

    def scatter_seeds(self, seeds: Ragged, weights: Tensor, first_set: int, set_count: int,
                      node_rows: Tensor, start: Tensor, /) -> None: ...
    def run_sweeps(self, edges: Edges, hub_edges: Edges, divisors: Tensor, restart: float,
                   state: tuple[Tensor, ...], sweep_count: int, /) -> None: ...
    def gather_scores(self, divisors: Tensor, node_rows: Tensor, state: tuple[Tensor, ...],
                      scores: Tensor, /) -> None: ...

    def take_faults(self, /) -> tuple[int, int, int]: ...
# fmt: on


def bind_kernels(module: ModuleType, launch: Callable[..., Any]) -> Any:
    """Implements the protocols above: each method calls `launch(kernel, *arguments)`.

    Args:
        module: a compiled module of the package `_kgfast`.
        launch: calls a kernel with its `Launch` argument and then `arguments`.
    """
    kernels = (item for item in vars(module).items() if callable(item[1]))
    return SimpleNamespace(**{name: partial(launch, kernel) for name, kernel in kernels})
