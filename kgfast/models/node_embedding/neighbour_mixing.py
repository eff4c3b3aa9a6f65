"""Denoises node embeddings by mixing each with the mean of its neighbours' embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast import ops

# Logistic regression with C = 1 is most accurate on embeddings of about this norm.
_OUTPUT_NORM = 4.0
_CHUNK_SIZE = 1024


def mix_neighbours_(
    embeddings: Tensor, workspace: Tensor, graph: ops.Graph, is_trained: Tensor, weight: float
) -> None:
    """Concatenates each embedding with its neighbours' mean, and keeps `dim` principal components.

    A sum of the two would cancel on heterophilous graphs, such as word co-occurrence graphs.

    Args:
        embeddings: [node_count, dim], modified in place.
        workspace: the same shape, overwritten. No other allocation grows with the graph.
        graph: the neighbours, with optional edge weights.
        is_trained: boolean, [node_count]. Other rows become zero.
        weight: the norm of the neighbours' mean, relative to the embedding's.
    """
    chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, graph.nodes, _CHUNK_SIZE)]
    _standardize_rows_(embeddings, is_trained, 1.0)
    for rows in chunks:
        offsets = graph.offsets[rows.start : rows.stop + 1]
        edges = slice(int(offsets[0]), int(offsets[-1]))
        weights = None if graph.weights is None else graph.weights[edges]
        sums = F.embedding_bag(
            graph.neighbours[edges], embeddings, (offsets - offsets[0]).int(),
            mode="sum", per_sample_weights=weights, include_last_offset=True,
        )  # fmt: skip
        counts = offsets.diff()
        totals = counts if weights is None else torch.segment_reduce(weights, "sum", lengths=counts)
        workspace[rows] = sums / totals.clamp(min=1e-35)[:, None]
    _standardize_rows_(workspace, is_trained, weight)

    def concatenate_rows(rows: slice) -> Tensor:
        return torch.cat([embeddings[rows], workspace[rows]], 1)

    dim = embeddings.shape[1]
    gram = embeddings.new_zeros(2 * dim, 2 * dim, dtype=torch.float64)
    for chunk in map(concatenate_rows, chunks):
        gram += chunk.T @ chunk
    components = torch.linalg.eigh(gram).eigenvectors[:, dim:].flip(1).float()
    for rows in chunks:
        embeddings[rows] = concatenate_rows(rows) @ components
    _standardize_rows_(embeddings, is_trained, _OUTPUT_NORM)


def _standardize_rows_(matrix: Tensor, row_mask: Tensor, norm: float) -> None:
    """Centres the rows in `row_mask` and scales them to `norm`. Other rows become zero."""
    mask = row_mask[:, None].float()
    matrix.mul_(mask)
    matrix.addmm_(mask, matrix.sum(0, keepdim=True) / mask.sum(), alpha=-1)
    matrix.mul_(norm / matrix.norm(dim=1, keepdim=True).clamp_(min=1e-12))
