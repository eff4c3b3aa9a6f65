"""Evaluates a trained `Model`, reusing the results that it stored before a refit."""

import logging
import time
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from kgfast.data.dataset import Dataset
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.metadata import GraphMetadata
from kgfast.data.readers.options import ReadOptions
from kgfast.data.rows import Ids, find_row_indices, isin_rows, unique_rows
from kgfast.errors import KgfastError
from kgfast.evaluation.calibration import (
    compute_calibration_metrics,
    compute_triple_probabilities,
    read_negatives,
    summarize_calibration,
)
from kgfast.evaluation.ranking_metrics import TripleRanks, compute_triple_ranks, summarize_ranks
from kgfast.evaluation.scorers import create_relation_scorer
from kgfast.evaluation.stored_results import StoredResults
from kgfast.inference.artifacts.link_predictor import Model

log = logging.getLogger("kgfast")


@dataclass
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        test: The metrics, as docs/prediction.md describes them.
        seconds: The duration of the ranking, under "evaluate".
        stored: The number of test triples whose results were stored before the model's refit.
    """

    test: dict[str, Any]
    seconds: dict[str, float]
    stored: int = 0


def evaluate_model(
    model: Model,
    data: KnowledgeGraph | None = None,
    raw: bool = False,
    calibration: bool = False,
    negatives: Any = None,
    read: ReadOptions | None = None,
) -> Evaluation:
    """Implements `kgfast.evaluate`, for a loaded model and graph."""
    graph, stored = model.graph, model.stored_results
    relations, splits, metadata = graph.relations.ids, graph.splits, GraphMetadata()
    if data is not None:
        (relations, splits), metadata = graph.align_graph(data), data.metadata
    elif stored is not None:
        splits = splits | {"test": stored.triples}
    data_triples, has_test_split = np.concatenate(list(splits.values())), len(splits["test"]) > 0
    if model.training.get("test") and np.array_equal(
        unique_rows(data_triples), unique_rows(graph.train)
    ):
        return _get_stored_metrics(model, raw, calibration, negatives)
    if data is None and not has_test_split:
        raise KgfastError("This model has no test triples of its own. Pass `data`.")
    triples = splits["test"] if has_test_split else unique_rows(data_triples)
    triples = _select_untrained(model, triples, has_test_split)
    dataset = Dataset(replace(graph, metadata=metadata), {"test_negatives": negatives}, read)
    negative_triples = read_negatives(dataset, "test")
    if calibration and negative_triples is None and model.get_calibration().on_negatives:
        raise KgfastError("These probabilities were fitted against negatives. Pass `negatives`.")

    stored_indices = find_row_indices(triples, triples[:0] if stored is None else stored.triples)
    is_stored = stored_indices >= 0
    triples = np.concatenate([triples[is_stored], triples[~is_stored]])
    stored_count = int(is_stored.sum())
    known = graph.get_incident_triples(
        triples[:, ::2], *graph.splits.values(), model.inherited, data_triples
    )
    start, parts = time.perf_counter(), []
    if stored is not None and stored_count:
        log.info(
            "The refit trained on %s of these %s test triples, so their results are the ones "
            "stored before it.",
            f"{stored_count:,}",
            f"{len(triples):,}",
        )
        parts.append((stored.raw if raw else stored.filtered).select(stored_indices[is_stored]))
    if len(new_triples := triples[stored_count:]):
        scorers = model.create_scorer(), create_relation_scorer(model.network)
        parts.append(compute_triple_ranks(graph, *scorers, new_triples, None if raw else known))
    ranks = reduce(TripleRanks.concatenate, parts)
    if not ranks.is_seen.any():
        raise KgfastError(
            "Every one of these triples has a name that the model was not trained on."
        )
    test = summarize_ranks(graph, triples, ranks, relations)
    seconds = {"evaluate": time.perf_counter() - start}
    has_negatives = negative_triples is not None
    if calibration or (has_negatives and (model.calibration or negatives is not None)):
        test["calibration"] = (
            _compute_stored_calibration(model, stored, triples[ranks.is_seen], negative_triples)
            if stored is not None and stored_count
            else compute_calibration_metrics(
                graph, scorers[0], model.get_calibration(), triples, negative_triples, data_triples
            )
        )
    return Evaluation(test, seconds, stored_count)


def _get_stored_metrics(model: Model, raw: bool, calibration: bool, negatives: Any) -> Evaluation:
    """For a refitted model that was saved with its test report and without `stored_results`."""
    test = model.training["test"]
    if raw or negatives is not None or (calibration and "calibration" not in test):
        raise KgfastError(
            "This model has learned its test triples and stores only their filtered metrics. "
            "Pass `data` with other triples, or train it again."
        )
    log.info("The refit trained on every triple, so these metrics are the ones stored before it.")
    return Evaluation(test, {"evaluate": 0.0}, test["triples"])


def _select_untrained(model: Model, triples: Ids, is_test_split: bool) -> Ids:
    """Drops the triples that the model has learned, unless it has stored results for them.

    Data that has such triples and no test split is the training data, so its validation triples are
    dropped too.
    """
    graph = model.graph
    is_used = isin_rows(
        triples, graph.get_incident_triples(triples[:, 0], graph.train, model.inherited)
    )
    if model.stored_results is not None:
        is_used &= ~isin_rows(triples, model.stored_results.triples)
    is_validated = isin_rows(triples, graph.valid)
    if is_used.any() and not is_test_split:
        is_used |= is_validated
    if is_used.all():
        raise KgfastError(
            f"The model has seen all {len(triples):,} of these triples in training or validation, "
            "so there is none to test it on."
        )
    if is_used.any():
        level = logging.WARNING if is_test_split else logging.INFO
        count = f"{is_used.sum():,}"
        log.log(level, "Leaving out the %s triples used in training and validation.", count)
    if validated_count := int((is_validated & ~is_used).sum()):
        log.warning(
            "The model was validated on %d of these %d triples.", validated_count, (~is_used).sum()
        )
    return triples[~is_used]


def _compute_stored_calibration(
    model: Model, stored: StoredResults, triples: Ids, negatives: Ids | None
) -> dict[str, Any] | None:
    """Like `compute_calibration_metrics`, with each triple's stored probability if it has one."""
    model.get_calibration()  # raises if there is none
    if negatives is None:
        if stored.filtered.is_seen.sum() != len(triples):
            log.info(
                "The calibration is that of the model's own %d test triples.", len(stored.triples)
            )
        return stored.calibration
    rows = np.concatenate([triples, negatives])
    indices = find_row_indices(rows, stored.scored_triples)
    probabilities = stored.probabilities[indices]
    if (is_missing := indices < 0).any():
        log.info("%d triples have no stored probability, so the refit's is used.", is_missing.sum())
        probabilities[is_missing] = _estimate_earlier_probabilities(model, stored, rows[is_missing])
    labels = np.arange(len(rows)) < len(triples)
    base_rate = float(labels.mean())
    true_mass, false_mass = probabilities * base_rate, (1 - probabilities) * (1 - base_rate)
    return summarize_calibration(
        true_mass / (true_mass + false_mass), labels, base_rate, on_negatives=True
    )


def _estimate_earlier_probabilities(
    model: Model, stored: StoredResults, triples: Ids
) -> np.ndarray:
    """Scores `triples` by the refitted weights, on the scale of the stored probabilities.

    A refit shifts all probabilities, which alone would separate new triples from stored ones. So
    the quantiles of the stored false triples are matched between the two sets of weights.
    """
    is_false = ~isin_rows(stored.scored_triples, stored.triples) & np.isfinite(stored.probabilities)
    rows = np.concatenate([triples, stored.scored_triples[is_false]])
    calibration = model.get_calibration().with_base_rate(0.5)
    probabilities = compute_triple_probabilities(
        model.graph, model.create_scorer(), calibration, rows
    )
    refitted = np.sort(probabilities[len(triples) :])
    earlier = np.sort(stored.probabilities[is_false])
    return np.interp(probabilities[: len(triples)], [0, *refitted, 1], [0, *earlier, 1])
