"""`evaluate`: a link predictor's metrics on triples that it was not trained on."""

from typing import Any

import torch

from kgfast.data.loading import load_graph
from kgfast.data.readers.options import ReadOptions
from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.inference.inductive_prediction import apply_to_graph
from kgfast.inference.model_evaluation import Evaluation, evaluate_model
from kgfast.runtime import use_threads


def evaluate(
    model: ModelSource,
    data: Any = None,
    *,
    graph: Any = None,
    raw: bool = False,
    calibration: bool = False,
    negatives: Any = None,
    read: ReadOptions | None = None,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> Evaluation:
    """Ranks the test split of `data`, or by default the model's own.

    Triples that the model has learned are left out, except its own test triples, whose results it
    stored before the refit. So the file that a model was trained from gives that run's metrics.

    Args:
        model: A saved model's directory, or a `Model`.
        data: As `load_graph` takes it. If it has no test split, all its triples are tested.
        graph: Another graph for an nbfnet or pra model to read in place of its own, as
            `load_graph` takes it. Its entities may be new. `data` then defaults to its test split.
        raw: Does not filter other known answers out of the rankings.
        calibration: Also evaluates the probabilities.
        negatives: False triples for triple classification. Default: test_negatives beside `data`.
        read: How to parse `data`, `graph` and `negatives`.
        threads, device: As `predict` takes them.

    Returns:
        An `Evaluation`, whose `test` has the metrics.
    """
    model = load_model(model, device)
    if graph is not None:
        model = apply_to_graph(model, graph, read)
    test_graph = None if data is None else load_graph(data, read, names=False, weighted=False)
    with use_threads(threads):
        return evaluate_model(model, test_graph, raw, calibration, negatives, read)
