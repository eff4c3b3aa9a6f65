"""Random walk with restart on a GPU: the host side of csrc/cuda/rwr_sweep.cu."""

import itertools

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import CudaKernels, Seeds, TransposedGraph

# A row with more edges than this is summed by several threads.
MAX_EDGES_PER_THREAD = 64
_PARTIAL_TOTAL_COUNT = 64
_FLOAT32_ROUNDING = 1e-7


class RwrSolver:
    """Solves batches of seed sets on one graph, with the bounds of csrc/cpu/rwr_sweep.cpp."""

    def __init__(self, kernels: CudaKernels, graph: TransposedGraph, seeds: Seeds) -> None:
        self._kernels, self._graph, self._seeds = kernels, graph, seeds
        offsets, sources, weights, _ = graph.edges
        # The plan sorts rows by descending in-degree, so the hubs come first.
        self._hub_count = int((offsets.diff() > MAX_EDGES_PER_THREAD).sum())
        edge_count = int(offsets[self._hub_count])
        hub_weights = None if weights is None else weights[:edge_count]
        self._hub_edges = (offsets[: self._hub_count + 1], sources[:edge_count], hub_weights, None)

    def solve(self, first_set: int, scores: Tensor, errors: Tensor) -> None:
        """Fills `scores` [sets, nodes] and `errors` [sets] for the sets from `first_set` on."""
        kernels, graph, seeds = self._kernels, self._graph, self._seeds
        set_count, node_count = scores.shape
        width = 1 if set_count == 1 else -(-set_count // 4) * 4  # a thread takes four sets
        start, messages = scores.new_zeros((2, node_count, width))
        hub_sums, totals, partial_totals = scores.new_zeros(
            (self._hub_count + 3 + 3 * _PARTIAL_TOTAL_COUNT, width), dtype=torch.float64
        ).split([self._hub_count, 3, 3 * _PARTIAL_TOTAL_COUNT])
        totals[0] = 1
        state = (start, messages, hub_sums, totals, partial_totals.view(-1, 3 * width))
        kernels.scatter_seeds(
            seeds.sets, seeds.weights, first_set, set_count, graph.node_rows, start
        )

        # Reading the change means waiting for the GPU, which costs more than a small sweep.
        sweeps_per_check = 4 if len(graph.edges[1]) * width < 2**28 else 1
        threshold = max(_FLOAT32_ROUNDING, seeds.restart * seeds.tolerance)
        for sweep_count in itertools.count(sweeps_per_check, sweeps_per_check):
            kernels.run_sweeps(
                graph.edges, self._hub_edges, graph.divisors, seeds.restart, state, sweeps_per_check
            )
            _, masses, changes = totals.cpu().numpy()[:, :set_count]
            relative_changes = changes / masses.clip(min=1e-300)
            # This bound ends the loop where rounding keeps the change above the threshold.
            error_bound = 2 * (1 - seeds.restart) ** (sweep_count - 1)
            if not min(error_bound, relative_changes.max()) > threshold:
                break
        kernels.gather_scores(graph.divisors, graph.node_rows, state, scores)
        errors.copy_(torch.from_numpy(relative_changes.clip(min=_FLOAT32_ROUNDING) / seeds.restart))
