import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, precision_recall_fscore_support

from kgfast.data.attributes.labels import Labels
from kgfast.data.names import Names
from kgfast.evaluation.classification_metrics import (
    compute_classification_metrics,
    compute_multilabel_f1,
)


def test_per_class_metrics_match_scikit_learn():
    # Class 3 is only predicted, class 4 never occurs, and -1 is a node without evidence.
    rng = np.random.default_rng(0)
    true_classes, predictions = rng.integers(3, size=50), rng.integers(-1, 4, size=(2, 50))
    labels = Labels(Names.from_range("label", 5), np.column_stack([np.arange(50), true_classes]))
    metrics = compute_classification_metrics(predictions, labels)
    *expected, support = precision_recall_fscore_support(
        np.tile(true_classes, 2), predictions.ravel(), labels=range(4), zero_division=0
    )
    actual = [list(row.values()) for row in metrics["classes"].values()]
    np.testing.assert_allclose(actual, np.column_stack([*expected, support / 2]))
    assert metrics["macro_f1"] == pytest.approx(expected[2].mean())
    assert metrics["runs"] == (predictions == true_classes).mean(1).tolist()
    assert metrics["no_evidence"] == (predictions[0] < 0).sum()


def test_multilabel_f1_matches_scikit_learn():
    scores, labels = torch.randn(200, 6), torch.rand(200, 6) < torch.linspace(0, 0.5, 6)
    predicted = scores.argsort(1, descending=True).argsort(1) < labels.sum(1, keepdim=True)
    expected = [f1_score(labels, predicted, average=average) for average in ("micro", "macro")]
    assert compute_multilabel_f1(scores, labels).tolist() == pytest.approx(expected)
