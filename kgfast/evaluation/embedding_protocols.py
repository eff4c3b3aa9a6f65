"""Evaluates node embeddings by multi-label classification on random splits.

The classifiers run on the embeddings' device. On the CPU, scikit-learn's take 4 (logistic
regression) to 11 (perceptron) times as long on PPI.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgfast.data.attributes.labels import Labels
from kgfast.errors import KgfastError
from kgfast.evaluation.classification_metrics import compute_multilabel_f1
from kgfast.models.node_classification.logistic_regression import fit_logistic_regression

# Maps training embeddings, their labels and test embeddings to scores, [test_count, label_count].
LabelScorer = Callable[[Tensor, Tensor, Tensor, torch.Generator], Tensor]

# The perceptron's width and learning rate are those of the SSME paper.
_HIDDEN_SIZE, _LEARNING_RATE = 128, 0.1
_BATCH_SIZE, _MAX_EPOCHS, _EARLY_STOPPING_EPOCHS = 128, 300, 20


def _score_with_logistic_regression(
    train: Tensor, labels: Tensor, test: Tensor, generator: torch.Generator
) -> Tensor:
    weights, bias = fit_logistic_regression(train, labels)
    return torch.addmm(bias, test, weights)


def _score_with_perceptron(
    train: Tensor, labels: Tensor, test: Tensor, generator: torch.Generator
) -> Tensor:
    """One hidden layer and SGD, with early stopping on the Macro-F1 of a tenth of `train`."""
    mean, std = train.mean(0), train.std(correction=0).clamp(min=1e-12)
    train, test = (train - mean) / std, (test - mean) / std
    valid_count = math.ceil(len(train) / 10)
    inputs, targets = train[valid_count:], labels[valid_count:].float()
    hidden_weight, output_weight = (
        torch.randn(fan_in, fan_out, generator=generator).to(train.device) / fan_in**0.5
        for fan_in, fan_out in ((train.shape[1], _HIDDEN_SIZE), (_HIDDEN_SIZE, labels.shape[1]))
    )
    hidden_bias, output_bias = train.new_zeros(_HIDDEN_SIZE), targets.mean(0).logit(1e-4)
    parameters = [hidden_weight, hidden_bias, output_weight, output_bias]

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch.addmm(hidden_bias, x, hidden_weight).relu_()
        return hidden, torch.addmm(output_bias, hidden, output_weight)

    best_parameters, best_f1, best_epoch = parameters, -1.0, 0
    for epoch in range(_MAX_EPOCHS):
        order = torch.randperm(len(inputs), generator=generator).to(train.device)
        for rows in order.split(_BATCH_SIZE):
            hidden, logits = forward(batch := inputs[rows])
            output_step = logits.sigmoid_().sub_(targets[rows]).mul_(-_LEARNING_RATE / len(rows))
            hidden_step = (output_step @ output_weight.T).mul_(hidden > 0)
            output_weight.addmm_(hidden.T, output_step)
            hidden_weight.addmm_(batch.T, hidden_step)
            output_bias += output_step.sum(0)
            hidden_bias += hidden_step.sum(0)
        f1 = float(compute_multilabel_f1(forward(train[:valid_count])[1], labels[:valid_count])[1])
        if f1 > best_f1:
            best_parameters, best_f1, best_epoch = list(map(torch.clone, parameters)), f1, epoch
        elif epoch - best_epoch >= _EARLY_STOPPING_EPOCHS:
            break
    hidden_weight, hidden_bias, output_weight, output_bias = best_parameters
    return forward(test)[1]


# Each protocol's classifier, and the fractions of nodes that it trains on.
PROTOCOLS: dict[str, tuple[LabelScorer, Sequence[float]]] = {
    "logistic": (_score_with_logistic_regression, [0.5]),
    "perceptron": (_score_with_perceptron, [tenth / 10 for tenth in range(1, 10)]),
}


def check_labels(labels: Labels) -> None:
    """Raises a `KgfastError` for labels that `evaluate_embeddings` cannot use."""
    node_count, label_count = len(labels.get_entities()), len(labels.names)
    if node_count < 4 or label_count < 2:
        raise KgfastError(
            f"Scoring needs 4 labelled nodes and 2 labels, not {node_count} and {label_count}."
        )
    check_label_matrix_size(node_count, label_count)


def check_label_matrix_size(node_count: int, label_count: int, limit: int = 2**29) -> None:
    """Raises a `KgfastError` above `limit` values. By default, several copies fit in memory."""
    if node_count * label_count > limit:
        raise KgfastError(
            f"{node_count:,} nodes by {label_count:,} labels is over {limit:,} values."
        )


def evaluate_embeddings(
    embeddings: Tensor, labels: Labels, protocol: str, repeats: int, seed: int
) -> dict[str, Any]:
    """Measures how well `embeddings` predict `labels`.

    Args:
        embeddings: [node_count, dim].
        labels: the labels of some or all nodes.
        protocol: a key of `PROTOCOLS`.
        repeats: the number of random splits.
        seed: decides the splits and the perceptron's training.

    Returns:
        The mean and standard deviation of Micro-F1 and Macro-F1 with 50% of the nodes labelled,
        and the same for each of the protocol's fractions under "labelled".
    """
    score_labels, fractions = PROTOCOLS[protocol]
    arrays = labels.to_indicator_matrix()
    node_ids, indicators = (torch.from_numpy(array).to(embeddings.device) for array in arrays)
    embeddings, generator = embeddings[node_ids], torch.Generator().manual_seed(seed)
    orders = [torch.randperm(len(node_ids), generator=generator) for _ in range(repeats)]
    metrics, keys = {}, ("micro_f1", "macro_f1", "micro_f1_sd", "macro_f1_sd")
    for fraction in fractions:
        train_count, runs = min(max(2, round(fraction * len(node_ids))), len(node_ids) - 1), []
        for train, test in (order.tensor_split([train_count]) for order in orders):
            scores = score_labels(embeddings[train], indicators[train], embeddings[test], generator)
            runs.append(compute_multilabel_f1(scores, indicators[test]))
        std, mean = torch.std_mean(torch.stack(runs), 0, correction=0)
        metrics[f"{fraction:.0%}"] = dict(zip(keys, mean.tolist() + std.tolist(), strict=True))
    return {**metrics["50%"], "protocol": protocol, "nodes": len(node_ids), "labelled": metrics}
