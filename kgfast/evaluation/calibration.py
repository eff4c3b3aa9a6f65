"""Fits a `Calibration` on validation triples, and evaluates it on test triples."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kgfast.data.dataset import Dataset
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import (
    AnswerIndex,
    Ids,
    Mask,
    build_answer_index,
    compute_pair_keys,
    isin_rows,
    unique_rows,
)
from kgfast.errors import KgfastError
from kgfast.evaluation.calibration_model import (
    CONTEXT_SIZE,
    Calibration,
    compute_contexts,
    fit_triple_weights,
)
from kgfast.evaluation.classification_metrics import compute_f1
from kgfast.evaluation.scorers import Scorer

log = logging.getLogger("kgfast")

_MIN_QUERY_COUNT, _MAX_QUERY_COUNT, _MAX_SCORE_COUNT = 500, 4000, 4e9
_MIN_TRUE_COUNT = 10
_BIN_COUNT = 10
_EVALUATED_ANSWER_COUNT = 10


class ScoredAnswers(NamedTuple):
    """The features of n answers.

    Attributes:
        rows: [n, 3], the query's entity, its relation or inverse, and the answer.
        scores, contexts: [n].
    """

    rows: Ids
    scores: np.ndarray
    contexts: np.ndarray

    def compute_logits(self, calibration: Calibration) -> np.ndarray:
        """Returns the answers' [n] log-odds."""
        return calibration.compute_logits(self.rows[:, 1], self.scores, self.contexts)


def compute_answer_contexts(
    scorer: Scorer, rows: Ids, scores: np.ndarray, known: AnswerIndex, allowed: Mask
) -> np.ndarray:
    """Returns the [n] contexts of `rows`, [n, 3], given their [n] `scores`.

    A context ranges over the query's `allowed` answers that are not in `known`.
    """
    _, first_rows, query_ids = np.unique(
        compute_pair_keys(rows), return_index=True, return_inverse=True
    )
    pairs = rows[first_rows, :2]
    top_scores, answers = scorer.select_top_k(
        pairs, CONTEXT_SIZE, known.get_answers(pairs), allowed
    )
    is_listed = (answers[query_ids] == rows[:, 2:]).any(1)
    return compute_contexts(top_scores, query_ids, scores, is_listed)


def score_answers(graph: KnowledgeGraph, scorer: Scorer, rows: Ids, *known: Ids) -> ScoredAnswers:
    """Scores `rows`, [n, 3]. The `known` triples are filtered out of their contexts."""
    scores = scorer.score_triples(rows)
    known_answers = build_answer_index(
        rows, graph.with_inverses(graph.get_incident_triples(rows[:, 0], *known))
    )
    contexts = compute_answer_contexts(
        scorer, rows, scores, known_answers, graph.get_trained_entity_mask()
    )
    return ScoredAnswers(rows, scores, contexts)


def read_negatives(dataset: Dataset[KnowledgeGraph], split: str) -> Ids | None:
    """Returns the split's false triples that the model can score and was not trained on."""
    graph, ids = dataset.graph, dataset.get_negatives(split)
    if ids is None:
        return None
    usable = ids[(ids >= 0).all(1)]
    usable = usable[graph.is_seen(usable) & ~isin_rows(usable, graph.train)]
    if len(usable) == 0:
        raise KgfastError(f"No {split} negative is a new triple of trained names.")
    if dropped_count := len(ids) - len(usable):
        log.warning(
            "Left out %d %s negative(s): trained on, or with unseen names.", dropped_count, split
        )
    return unique_rows(usable)


def _get_query_limit(graph: KnowledgeGraph) -> int:
    return int(np.clip(_MAX_SCORE_COUNT / len(graph.entities), _MIN_QUERY_COUNT, _MAX_QUERY_COUNT))


def _find_top_answers(
    graph: KnowledgeGraph, scorer: Scorer, held_out: Ids, known: Ids, top: int
) -> tuple[ScoredAnswers, Mask, float]:
    """Ranks a sample of the queries that the `held_out` triples answer.

    Returns each query's `top` answers outside `known`, which of them are held out, and the fraction
    of all those queries' candidates that is held out.
    """
    allowed = graph.get_trained_entity_mask()
    true_rows = graph.with_inverses(held_out[graph.is_seen(held_out)])
    true_answers = AnswerIndex(true_rows)
    sample = np.random.default_rng(0).permutation(len(true_answers.pairs))
    sample = sample[: _get_query_limit(graph)]
    pairs = true_answers.pairs[sample]
    filtered = build_answer_index(
        pairs, graph.with_inverses(graph.get_incident_triples(pairs[:, 0], known))
    ).get_answers(pairs)
    top_scores, answers = scorer.select_top_k(pairs, CONTEXT_SIZE, filtered, allowed)
    query_ids, ranks = np.nonzero(answers[:, :top] >= 0)
    scores = top_scores[query_ids, ranks]
    rows = np.column_stack([pairs[query_ids], answers[query_ids, ranks]])
    sizes = np.full(len(pairs), allowed.sum())
    if graph.candidates is not None:
        sizes = graph.candidates.count_members(pairs[:, 1], allowed)
    true_count = int(true_answers.counts[sample].sum())
    base_rate = true_count / max(int(sizes.sum()) - len(filtered.ids), true_count + 1)
    contexts = compute_contexts(top_scores, query_ids, scores, np.ones(len(rows), bool))
    return ScoredAnswers(rows, scores, contexts), isin_rows(rows, true_rows), base_rate


def _subsample_classes(labels: Mask, class_limit: int) -> tuple[Ids, np.ndarray]:
    """At most `class_limit` indices of each class, and weights that restore the classes' sizes."""
    rng = np.random.default_rng(0)
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:class_limit] for label in (False, True)]
    )
    class_weights = np.maximum(np.bincount(labels) / class_limit, 1)
    return indices, class_weights[labels[indices].astype(int)]


def _fit_on_top_answers(
    graph: KnowledgeGraph,
    scorer: Scorer,
    calibration: Calibration,
    answers: ScoredAnswers,
    labels: Mask,
) -> list[float]:
    """Fits the triple weights on answers that one side has scored. The other side costs a query
    for each answer, so only a sample is used."""
    indices, sample_weights = _subsample_classes(labels, _get_query_limit(graph) // 4)
    relation_count = len(graph.relations)
    opposite_rows = answers.rows[indices, ::-1].copy()
    opposite_rows[:, 1] = (opposite_rows[:, 1] + relation_count) % (2 * relation_count)
    opposite = score_answers(graph, scorer, opposite_rows, graph.train)
    logits = np.stack(
        [answers.compute_logits(calibration)[indices], opposite.compute_logits(calibration)]
    )
    is_tail_query = answers.rows[indices, 1] < relation_count
    side_logits = np.where(is_tail_query, logits, logits[::-1])
    return fit_triple_weights(side_logits, labels[indices], sample_weights)


def fit_calibration(
    graph: KnowledgeGraph, scorer: Scorer, negatives: Ids | None
) -> Calibration | None:
    """Fits a calibration on `graph.valid`.

    Args:
        negatives: [n, 3] false triples. With None, the negatives are the other top answers to the
            validation queries.

    Returns:
        The calibration, or None if there are too few true or false triples.
    """
    valid = graph.valid[graph.is_seen(graph.valid)]
    if len(valid) < _MIN_TRUE_COUNT:
        return None
    if negatives is None:
        answers, labels, base_rate = _find_top_answers(
            graph, scorer, valid, graph.train, CONTEXT_SIZE
        )
    else:
        triples = np.concatenate([valid, negatives])
        known = np.concatenate([graph.train, valid])
        answers = score_answers(graph, scorer, graph.with_inverses(triples), known)
        is_valid = np.arange(len(triples)) < len(valid)
        labels, base_rate = np.tile(is_valid, 2), float(is_valid.mean())
    if not _MIN_TRUE_COUNT <= labels.sum() < len(labels):
        return None
    fitted = Calibration.fit(answers.rows[:, 1], len(graph.relations), *answers[1:], labels)
    calibration = Calibration(*fitted, base_rate, negatives is not None)
    if negatives is None:
        triple_weights = _fit_on_top_answers(graph, scorer, calibration, answers, labels)
    else:
        side_logits = answers.compute_logits(calibration).reshape(2, -1)
        triple_weights = fit_triple_weights(side_logits, is_valid, np.ones(len(is_valid)))
    return replace(calibration, triple_weights=triple_weights)


def compute_triple_probabilities(
    graph: KnowledgeGraph, scorer: Scorer, calibration: Calibration, triples: Ids, *known: Ids
) -> np.ndarray:
    """Computes each triple's probability from its tail side and its head side.

    Args:
        triples: [n, 3] ids of trained entities and relations.
        known: The triples to filter out of each query's context. By default, all of the graph's.

    Returns:
        [n] probabilities.
    """
    answers = score_answers(graph, scorer, graph.with_inverses(triples), *known)
    return calibration.combine_sides(answers.compute_logits(calibration).reshape(2, -1))


def summarize_calibration(
    probabilities: np.ndarray, labels: Mask, base_rate: float, on_negatives: bool
) -> dict[str, Any]:
    """Compares [n] `probabilities` with [n] `labels`.

    Returns:
        The expected calibration `error` over ten equal-width `bins`, and the assumed `base_rate`.
        With `on_negatives`, also the `accuracy` and `f1` of triple classification at 0.5.
    """
    bins = (probabilities * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1)
    counts, predicted, observed = (
        np.bincount(bins, weights, _BIN_COUNT) for weights in (None, probabilities, labels)
    )
    report: dict[str, Any] = {
        "base_rate": base_rate,
        "error": float(np.abs(predicted - observed).sum() / max(1, len(labels))),
        "bins": [
            {"predicted": p / n, "observed": o / n, "count": n}
            for n, p, o in zip(counts.tolist(), predicted.tolist(), observed.tolist(), strict=True)
            if n
        ],
    }
    if on_negatives:
        is_positive = probabilities >= 0.5
        report["accuracy"] = float((is_positive == labels).mean())
        report["f1"] = float(
            compute_f1((is_positive & labels).sum(), is_positive.sum(), labels.sum())
        )
    return report


def compute_calibration_metrics(
    graph: KnowledgeGraph,
    scorer: Scorer,
    calibration: Calibration,
    test: Ids,
    negatives: Ids | None,
    *extra_known: Ids,
) -> dict[str, Any]:
    """Evaluates a calibration.

    Args:
        test: [n, 3] true triples.
        negatives: [m, 3] false triples. With None, each test query's top ten answers are evaluated.
        extra_known: Triples to filter out besides the graph's. Their ids may be past its names.

    Returns:
        The result of `summarize_calibration`.
    """
    test = test[graph.is_seen(test)]
    triples = test if negatives is None else np.concatenate([test, negatives])
    known = graph.get_incident_triples(triples[:, ::2], *graph.splits.values(), *extra_known)
    known = known[(known < [len(names) for names in graph.get_column_names()]).all(1)]
    if negatives is None:
        answers, labels, _ = _find_top_answers(
            graph, scorer, test, known[~isin_rows(known, test)], _EVALUATED_ANSWER_COUNT
        )
        probabilities = calibration.compute_probabilities(answers.rows[:, 1], *answers[1:])
    else:
        labels = np.arange(len(triples)) < len(test)
        calibration = calibration.with_base_rate(float(labels.mean()))
        probabilities = compute_triple_probabilities(graph, scorer, calibration, triples, known)
    return summarize_calibration(
        probabilities, labels, calibration.base_rate, on_negatives=negatives is not None
    )
