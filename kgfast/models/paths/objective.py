"""PRA's losses over example rows, and their minimization by L-BFGS."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from kgfast.data.rows import Ids
from kgfast.models.lbfgs import Objective, minimize_lbfgs

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class RowLoss:
    """The sum over queries of a loss of their rows' scores.

    Args:
        kind: "logistic" is the paper's loss: the mean over a query's answers plus the mean over its
            negatives. "softmax" contrasts each answer with all the negatives.
        offsets: [queries + 1], the first row of each query.
        counts: [rows], the number of negatives that each row represents, or 0 for an answer.
    """

    def __init__(self, kind: str, offsets: Ids, counts: np.ndarray) -> None:
        self._kind, self._starts, self._sizes = kind, offsets[:-1], np.diff(offsets)
        self._counts, self.is_answer = counts, counts == 0
        answer_counts = np.add.reduceat(self.is_answer, self._starts, dtype=np.int64)
        self._answer_queries = np.repeat(np.arange(len(answer_counts)), answer_counts)
        negative_counts = np.repeat(self._sizes - answer_counts, self._sizes).clip(min=1)
        self.row_weights = 1 / np.where(
            self.is_answer, np.repeat(answer_counts, self._sizes), negative_counts
        )

    def __call__(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the loss of `scores` [rows], and its gradient [rows]."""
        from scipy.special import expit

        scores = scores.astype(np.float64)
        if self._kind == "logistic":
            signs = 1 - 2.0 * self.is_answer
            loss = (self.row_weights * np.logaddexp(0, signs * scores)).sum()
            return loss, self.row_weights * signs * expit(signs * scores)
        scores -= np.repeat(np.maximum.reduceat(scores, self._starts), self._sizes)
        exponentials = self._counts * np.exp(scores)
        totals = np.add.reduceat(exponentials, self._starts) + 1e-300
        log_odds = np.log(totals)[self._answer_queries] - scores[self.is_answer]
        row_weights = self.row_weights[self.is_answer]
        answer_gradient = row_weights * expit(log_odds)
        gradient = exponentials * np.repeat(
            np.bincount(self._answer_queries, answer_gradient) / totals, self._sizes
        )
        gradient[self.is_answer] = -answer_gradient
        return (row_weights * np.logaddexp(0, log_odds)).sum(), gradient


def create_linear_objective(loss: RowLoss, blocks: Sequence["csr_array | np.ndarray"]) -> Objective:
    """Returns `loss` as a function of the column weights of `blocks`, each [rows, columns]."""
    split_points = np.cumsum([block.shape[1] for block in blocks])[:-1]
    transposed = [block.T for block in blocks]

    def compute_linear_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        block_weights = np.split(weights.astype(np.float32), split_points)
        value, gradient = loss(reduce(np.add, map(operator.matmul, blocks, block_weights)))
        gradient = gradient.astype(np.float32)
        return value, np.concatenate([block @ gradient for block in transposed])

    return compute_linear_loss


def create_relation_objective(objective: Objective, relation_counts: np.ndarray) -> Objective:
    """Reparameterizes `objective` from path weights to relation log weights, for trained RWR.

    Args:
        relation_counts: [paths, relations], how often each path has each relation.
    """

    def compute_relation_loss(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = compute_path_weights(log_weights, relation_counts)
        value, gradient = objective(weights)
        return value, (gradient * weights) @ relation_counts

    return compute_relation_loss


def compute_path_weights(log_weights: np.ndarray, relation_counts: np.ndarray) -> np.ndarray:
    """Returns [paths]: the product of the weights of each path's relations."""
    return np.exp((relation_counts @ log_weights).clip(max=30))


def minimize_regularized(
    objective: Objective, initial: np.ndarray, l2: float, curvatures: np.ndarray, iterations: int
) -> np.ndarray:
    """Minimizes `objective` plus an L2 penalty of weight `l2`, by at most `iterations` of L-BFGS.

    Args:
        initial: [weights], the starting point.
        curvatures: [weights], estimates of the Hessian's diagonal. They precondition the search,
            since the features' scales differ by factors of thousands.

    Returns:
        [weights]
    """
    scales = (curvatures + l2 + 1e-12) ** -0.5

    def compute_regularized_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled * scales
        value, gradient = objective(weights)
        return value + l2 / 2 * np.square(weights).sum(), (gradient + l2 * weights) * scales

    if len(initial) == 0:
        return initial
    return (
        minimize_lbfgs(compute_regularized_loss, initial / scales, maxiter=iterations, ftol=1e-5)
        * scales
    )
