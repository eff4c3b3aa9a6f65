"""The folds on which classifiers choose their hyperparameters and calibrate their probabilities."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.models.lbfgs import minimize_lbfgs

_FOLD_COUNT = 5
# Cross-validation uses only as many folds as it needs to hold out this many nodes.
_MIN_VALIDATION_SIZE = 200


def create_folds(targets: Tensor, seed: int) -> list[Tensor]:
    """Returns stratified, disjoint fifths of the rows of `targets` [n, class_count].

    There are none with fewer than about one node per class in each.
    """
    if len(targets) < _FOLD_COUNT * targets.shape[1]:
        return []
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    order = order.to(targets.device)
    order = order[targets.argmax(1)[order].argsort(stable=True)]
    fold_count = min(_FOLD_COUNT, math.ceil(_MIN_VALIDATION_SIZE * _FOLD_COUNT / len(order)))
    return [order[fold::_FOLD_COUNT] for fold in range(fold_count)]


def compute_brier_score(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the mean squared error of the softmax of `logits` [..., n, class_count]."""
    return (logits.softmax(-1) - targets).square().sum(-1).mean(-1)


def fit_logit_weights(member_logits: Tensor, targets: Tensor) -> Tensor:
    """Fits softmax(sum of weight * logits) to held-out nodes. One member gives temperature scaling.

    Args:
        member_logits: [members, n, class_count]
        targets: [n, class_count]. As in Platt scaling, they are smoothed by about one node, which
            keeps the weights finite if every prediction is right.

    Returns:
        [members], not negative.
    """
    logits, targets = member_logits.double().cpu(), targets.double().cpu()
    targets = targets.lerp(torch.full_like(targets, 1 / targets.shape[1]), 2 / (len(targets) + 2))

    def compute_loss(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(log_weights).clamp(-12, 12).exp()
        combined = torch.tensordot(weights, logits, 1)
        gradient = (logits * (combined.softmax(1) - targets)).sum((1, 2)) * weights
        return float(F.cross_entropy(combined, targets, reduction="sum")), gradient.numpy()

    initial = np.full(len(logits), -math.log(len(logits)))
    log_weights = minimize_lbfgs(compute_loss, initial, maxiter=50)
    return torch.from_numpy(log_weights).clamp(-12, 12).exp().to(member_logits)
