"""Average precision and reciprocal rank of retrieval queries."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.example_queries import ExampleQueries
from kgfast.data.rows import Ids, Mask, RaggedArray


def compute_query_metrics(
    score_chunks: Iterable[tuple[Ids, Tensor]], queries: ExampleQueries, allowed: Mask
) -> np.ndarray:
    """Ranks each query's answers among the `allowed` entities that the query was not given.

    Args:
        score_chunks: query indices [n], with their scores [n, entities].
        allowed: [entities]

    Returns:
        [2, queries]: the results of `compute_average_precisions`.
    """
    metrics = np.empty((2, queries.size))
    for indices, scores in score_chunks:
        answers = queries.answers.take(indices)
        targets, target_offsets = map(torch.from_numpy, answers)
        known, known_offsets = map(torch.from_numpy, queries.given.take(indices))
        ranks = ops.filtered_rank(
            scores, None, targets, target_offsets=target_offsets, known=known,
            known_offsets=known_offsets, allowed=torch.from_numpy(allowed),
        )  # fmt: skip
        metrics[:, indices] = compute_average_precisions(ranks.numpy(), answers)
    return metrics


def compute_average_precisions(
    ranks: np.ndarray, answers: RaggedArray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's average precision and the reciprocal rank of its best answer.

    Args:
        ranks: the rank of each of `answers.ids`.
        answers: a non-empty row per query.
    """
    query_ids = answers.get_row_ids()
    ranks = ranks[np.lexsort((ranks, query_ids))]
    hit_counts = np.arange(len(ranks)) - answers.offsets[query_ids] + 1
    precisions = np.bincount(query_ids, hit_counts / ranks) / np.diff(answers.offsets)
    return precisions.clip(max=1), 1 / ranks[answers.offsets[:-1]]
