"""One-vs-rest logistic regression, fitted for all labels at once."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.models.lbfgs import minimize_lbfgs


def fit_logistic_regression(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Minimizes the objective of scikit-learn's `LogisticRegression(C=1)` for each label.

    scikit-learn fits one label at a time, on the CPU. Here an L-BFGS step is two matrix products
    for all labels, on the device of `features`.

    Args:
        features: [n, dim].
        labels: boolean, [n, label_count].

    Returns:
        The weights, [dim, label_count], and the biases, [label_count].
    """
    features, labels = features.double(), labels.double()
    mean, base_rates = features.mean(0), labels.mean(0).clamp(1e-4, 1 - 1e-4)
    # Preconditioning: in these coordinates, every label's initial Hessian is the identity.
    centred = features - mean
    eigenvalues, eigenvectors = torch.linalg.eigh(centred.T @ centred)
    design = F.pad(centred @ eigenvectors, (0, 1), value=1.0)
    penalty = F.pad(torch.ones_like(eigenvalues), (0, 1))[:, None]
    eigenvalues = F.pad(eigenvalues.clamp(min=0), (0, 1), value=len(features))
    scale = (eigenvalues[:, None] * base_rates * (1 - base_rates) + penalty).rsqrt()
    design, targets = design.float(), labels.float()

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(parameters).to(scale.device).view_as(scale) * scale
        scores = design @ weights.float()
        losses = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        loss = losses.sum(dtype=torch.float64) + (penalty * weights.square()).sum() / 2
        gradient = design.T @ scores.sigmoid_().sub_(targets) + penalty * weights
        return float(loss), (gradient * scale).cpu().numpy().ravel()

    initial = torch.zeros_like(scale)
    initial[-1] = base_rates.logit() / scale[-1]
    optimum = minimize_lbfgs(
        compute_loss_and_gradient, initial.cpu().numpy().ravel(), maxiter=500, ftol=1e-8, gtol=2e-3
    )
    solution = torch.from_numpy(optimum).to(scale.device).view_as(scale) * scale
    weights = eigenvectors @ solution[:-1]
    return weights.float(), (solution[-1] - mean @ weights).float()
