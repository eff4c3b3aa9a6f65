"""Accuracy, precision, recall and F1 of node classification."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgfast.data.attributes.labels import Labels


def compute_f1(true_positives: Any, predicted_counts: Any, true_counts: Any) -> Any:
    """Returns elementwise F1 from arrays or tensors of counts, and 0 where all three are 0.

    scikit-learn's metrics take longer to import than `classify` takes to run on a small graph.
    """
    return 2 * true_positives / (predicted_counts + true_counts).clip(min=1)


def compute_multilabel_f1(scores: Tensor, labels: Tensor) -> Tensor:
    """Predicts for each node as many top-scoring labels as it has, and evaluates them.

    Args:
        scores: [n, label_count].
        labels: boolean, [n, label_count].

    Returns:
        Micro-F1 and Macro-F1, [2].
    """
    label_counts = labels.sum(1, keepdim=True)
    top_labels = scores.topk(int(label_counts.max())).indices
    is_selected = torch.arange(top_labels.shape[1], device=scores.device) < label_counts
    predicted = torch.zeros_like(labels).scatter_(1, top_labels, is_selected)
    counts = torch.stack([(predicted & labels).sum(0), predicted.sum(0), labels.sum(0)])
    return torch.stack([compute_f1(*counts.sum(1)), compute_f1(*counts).mean()])


def compute_classification_metrics(predictions: np.ndarray, labels: Labels) -> dict[str, Any]:
    """Evaluates one predicted class per node. Any of a node's labels is a correct prediction.

    Args:
        predictions: class ids, [run_count, n], in the order of `labels.get_entities()`. The
            value -1 means no evidence, and is incorrect.
        labels: the true labels.

    Returns:
        The "test" report of `classify`. Per-class metrics pool the runs.
    """
    indicators = labels.to_indicator_matrix()[1]
    is_correct = indicators[np.arange(len(indicators)), predictions] & (predictions >= 0)
    true_positives, predicted_counts = (
        np.bincount(predictions[mask], minlength=len(labels.names))
        for mask in (is_correct, predictions >= 0)
    )
    accuracies, supports = is_correct.mean(1), indicators.sum(0)
    true_counts = supports * len(predictions)
    columns = {
        "precision": true_positives / predicted_counts.clip(min=1),
        "recall": true_positives / true_counts.clip(min=1),
        "f1": compute_f1(true_positives, predicted_counts, true_counts),
        "entities": supports,
    }
    present_classes = np.flatnonzero(supports + predicted_counts)
    return {
        "accuracy": float(accuracies.mean()),
        "accuracy_sd": float(accuracies.std()),
        "macro_f1": float(columns["f1"][present_classes].mean()),
        "entities": len(indicators),
        "no_evidence": int((predictions[0] < 0).sum()),
        "runs": accuracies.tolist(),
        "classes": {
            labels.names.ids[index].as_py(): {key: x[index].item() for key, x in columns.items()}
            for index in present_classes
        },
    }
