"""The trainer of node classifiers, and repeated runs for test metrics."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kgfast.data.attributes.labels import Labels
from kgfast.evaluation.classification_metrics import compute_classification_metrics
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_model import NodeClassifier
from kgfast.models.registry import ModelSpec
from kgfast.runtime import create_progress_bar
from kgfast.training.trainer import FitResult, RunOptions, TrainingRecord, get_trainer


class NodeClassificationTrainer:
    """The `Trainer` of a `NodeClassifier`. It learns from `context.labels`."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: Any,
        context: NetworkContext,
        validator: None,
        options: RunOptions,
    ) -> FitResult:
        """Creates a classifier and trains it. Any validation is the classifier's own."""
        classifier = spec.model_class(config)
        fit_classifier(classifier, context, options)
        return FitResult(classifier, TrainingRecord())


def fit_classifier(
    classifier: NodeClassifier, context: NetworkContext, options: RunOptions
) -> None:
    """Fits or refits `classifier` on `context.labels`. A node's labels are equally probable."""
    assert context.labels is not None
    arrays = context.labels.to_indicator_matrix()
    node_ids, indicators = (torch.from_numpy(array).to(context.device) for array in arrays)
    targets = indicators / indicators.sum(1, keepdim=True)
    classifier.fit(context, node_ids, targets, options.seed, options.progress)


def fit_and_test(
    spec: ModelSpec,
    config: Any,
    context: NetworkContext,
    options: RunOptions,
    test_labels: Labels | None,
    run_count: int,
) -> tuple[NodeClassifier, dict[str, Any] | None, float]:
    """Trains `run_count` classifiers with consecutive seeds, and tests each on `test_labels`.

    Returns:
        The first classifier, the test metrics (None without `test_labels`), and the seconds that
        the first classifier took to train.
    """
    trainer, predictions = get_trainer(spec.trainer), []
    with create_progress_bar(options.progress and not spec.model_class.reports_progress) as bar:
        for run in bar.track(range(run_count if test_labels else 1), description="training"):
            start_time = time.perf_counter()
            run_options = replace(options, seed=(options.seed + run) % 2**63)
            classifier = trainer.fit_model(spec, config, context, None, run_options).network
            if run == 0:
                first_classifier, seconds = classifier, time.perf_counter() - start_time
            if test_labels is not None:
                node_ids = torch.from_numpy(test_labels.get_entities()).to(context.device)
                probabilities, has_evidence = classifier.predict_probabilities(context, node_ids)
                predictions.append(probabilities.argmax(1).masked_fill_(~has_evidence, -1).cpu())
    metrics = (
        compute_classification_metrics(np.stack(predictions), test_labels) if test_labels else None
    )
    return first_classifier, metrics, seconds
