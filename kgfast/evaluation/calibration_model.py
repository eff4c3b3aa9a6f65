"""Probability calibration: logistic regression on a score and its query's best scores."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.data.rows import Ids, Mask
from kgfast.errors import KgfastError

# The number of top new answers whose log-sum-exp is a query's context.
CONTEXT_SIZE = 16
# The precision of the normal prior on each relation's intercept.
_INTERCEPT_PRECISION = 2.0
_MAX_FEATURE = 1e3
_L2_PENALTY = 0.01  # keeps the weights finite on separable data


def compute_contexts(
    top_scores: np.ndarray, rows: Ids, scores: np.ndarray, is_listed: Mask
) -> np.ndarray:
    """Computes each answer's context: the log-sum-exp of its query's top scores and its own.

    Args:
        top_scores: [queries, CONTEXT_SIZE].
        rows: [n], each answer's row of `top_scores`.
        scores: [n], the answers' scores.
        is_listed: [n], whether that row already contains the answer's score.

    Returns:
        [n] contexts.
    """
    contexts = np.logaddexp.reduce(top_scores, axis=1)[rows]
    return np.where(is_listed, contexts, np.logaddexp(contexts, scores))


def _build_features(scores: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Clipped, because a score that means "no evidence" is far below all others."""
    features = np.column_stack([scores - contexts, contexts, np.ones(len(scores))])
    return features.clip(-_MAX_FEATURE, _MAX_FEATURE)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Returns the logistic function of `logits`."""
    return torch.from_numpy(logits).sigmoid().numpy()


def _fit_logistic(
    features: np.ndarray,
    group_ids: Ids,
    group_count: int,
    labels: Mask,
    sample_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Fits a logistic regression by Newton's method. The last feature must be the constant 1.

    Returns the features' weights, then an intercept for each group. The intercepts' block of the
    Hessian is diagonal, so a step costs no more with thousands of relations.
    """
    design, groups = torch.from_numpy(features).double(), torch.from_numpy(group_ids)
    targets, width = torch.from_numpy(labels).double(), features.shape[1]
    counts = torch.from_numpy(np.ones(len(labels)) if sample_weights is None else sample_weights)
    penalties = design.new_full((width + group_count,), _L2_PENALTY)
    penalties[width:] += _INTERCEPT_PRECISION

    def compute_loss(parameters: Tensor) -> tuple[Tensor, Tensor]:
        logits = design @ parameters[:width] + parameters[width:][groups]
        loss = F.binary_cross_entropy_with_logits(logits, targets, counts, reduction="sum")
        return loss + penalties @ parameters.square() / 2, logits.sigmoid()

    parameters = torch.zeros_like(penalties)
    parameters[width - 1] = (targets @ counts / counts.sum()).logit(1e-6)
    loss, predicted = compute_loss(parameters)
    for _ in range(100):
        errors, variances = counts * (predicted - targets), counts * predicted * (1 - predicted)
        gradient = torch.cat([errors @ design, groups.bincount(errors, group_count)])
        gradient += penalties * parameters
        weighted = design.T * variances
        diagonal = groups.bincount(variances, group_count) + penalties[width:]
        cross = torch.stack([groups.bincount(row, group_count) for row in weighted])
        schur = weighted @ design + penalties[:width].diag() - (cross / diagonal) @ cross.T
        feature_step = torch.linalg.solve(
            schur, gradient[:width] - cross @ (gradient[width:] / diagonal)
        )
        step = torch.cat([feature_step, (gradient[width:] - feature_step @ cross) / diagonal])
        while (
            gradient @ step > 1e-6 * loss and (trial := compute_loss(parameters - step))[0] > loss
        ):
            step /= 2
        if not gradient @ step > 1e-6 * loss:
            break
        parameters, (loss, predicted) = parameters - step, trial
    return parameters.numpy()


def fit_triple_weights(
    side_logits: np.ndarray, labels: Mask, sample_weights: np.ndarray
) -> list[float]:
    """Fits `Calibration.triple_weights` to `side_logits`, [2, triples]: tail side, then head side.

    A side with a negative weight is dropped, so a higher logit never lowers the probability.
    """
    features = np.column_stack([*side_logits, np.ones(len(labels))])
    while True:
        parameters = _fit_logistic(
            features, np.zeros(len(labels), np.int64), 1, labels, sample_weights
        )
        if parameters[:2].min() >= 0:
            return [*parameters[:2].tolist(), float(parameters[2:].sum())]
        features[:, parameters[:2].argmin()] = 0


@dataclass(frozen=True)
class Calibration:
    """Maps scores to probabilities. The attribute names are keys of a saved model's manifest.

    Attributes:
        weights: of the score minus its context, of the context, and a bias.
        intercepts: one for each relation, then one for each inverse.
        contexts: the range of contexts in the fit. Others are clipped to it.
        base_rate: the fraction of true triples among all that might be queried.
        on_negatives: whether the fit used given negative triples.
        triple_weights: of the tail side's logit, of the head side's, and a bias. They give a whole
            triple's logit. A model that was saved without them takes the mean of the two sides.
    """

    weights: list[float]
    intercepts: list[float]
    contexts: list[float]
    base_rate: float
    on_negatives: bool
    triple_weights: list[float] = field(default_factory=lambda: [0.5, 0.5, 0.0])

    @classmethod
    def fit(
        cls,
        relations: Ids,
        relation_count: int,
        scores: np.ndarray,
        contexts: np.ndarray,
        labels: Mask,
    ) -> tuple[list[float], list[float], list[float]]:
        """Returns `weights`, `intercepts` and `contexts`. `relations` may include inverses."""
        features = _build_features(scores, contexts)
        center = np.append(features[:, :2].mean(0), 0)
        features -= center

        parameters = _fit_logistic(features, relations, 2 * relation_count, labels)
        if parameters[0] < 0:  # a better score is never less likely
            features[:, 0] = 0
            parameters = _fit_logistic(features, relations, 2 * relation_count, labels)
        parameters[2] -= parameters[:3] @ center
        return (
            parameters[:3].tolist(),
            parameters[3:].tolist(),
            np.quantile(contexts, [0.01, 0.99]).tolist(),
        )

    def compute_logits(
        self, relations: Ids, scores: np.ndarray, contexts: np.ndarray
    ) -> np.ndarray:
        """Returns the log-odds of n answers from [n] arrays. A head query has an inverse id."""
        with np.errstate(invalid="ignore"):
            features = _build_features(scores, contexts)
            bounds = np.clip(self.contexts, -_MAX_FEATURE, _MAX_FEATURE)
            features[:, 1] = features[:, 1].clip(*bounds)
            return (features * self.weights).sum(1) + np.take(self.intercepts, relations)

    def compute_probabilities(
        self, relations: Ids, scores: np.ndarray, contexts: np.ndarray
    ) -> np.ndarray:
        """Returns the sigmoid of `compute_logits`."""
        return sigmoid(self.compute_logits(relations, scores, contexts))

    def combine_sides(self, side_logits: np.ndarray) -> np.ndarray:
        """Returns n triples' probabilities from [2, n] logits: tail side, then head side."""
        tail_weight, head_weight, bias = self.triple_weights
        return sigmoid(tail_weight * side_logits[0] + head_weight * side_logits[1] + bias)

    def with_base_rate(self, base_rate: float) -> Self:
        """Multiplies all odds by the ratio of the new base rate's odds to the present one's."""
        if not 0 < base_rate < 1:
            raise KgfastError(f"`base_rate` must lie between 0 and 1, not {base_rate}.")
        shift = math.log(base_rate / (1 - base_rate) * (1 - self.base_rate) / self.base_rate)
        tail_weight, head_weight, bias = self.triple_weights
        bias += shift * (1 - tail_weight - head_weight)  # the sides' logits supply the rest
        return replace(
            self,
            weights=[*self.weights[:2], self.weights[2] + shift],
            base_rate=base_rate,
            triple_weights=[tail_weight, head_weight, bias],
        )

    def select_relations(self, indices: Ids) -> Self:
        """Returns this calibration for a graph whose relations have these `indices` here.

        A new relation has the index -1, and gets an intercept of 0.
        """
        intercepts = np.reshape(self.intercepts, (2, -1))[:, indices] * (indices >= 0)
        return replace(self, intercepts=intercepts.ravel().tolist())

    def describe_base_rate(self) -> str:
        """Returns a sentence that states the assumed base rate."""
        population = (
            "triples like the validation negatives" if self.on_negatives else "a query's candidates"
        )
        return f"Probabilities assume that 1 in {1 / self.base_rate:,.0f} of {population} is true."
