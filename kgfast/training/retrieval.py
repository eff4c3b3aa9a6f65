"""Fits a `Retriever` to example queries, and evaluates it on held-out ones."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from kgfast.data.example_queries import ExampleQueries
from kgfast.data.rows import RaggedArray, isin_rows, unique_rows
from kgfast.errors import KgfastError
from kgfast.evaluation.retrieval_metrics import compute_query_metrics
from kgfast.inference.artifacts.retriever import Retriever
from kgfast.models import GraphContext
from kgfast.models.paths.features import PathQueryBatch
from kgfast.models.paths.fitting import DesignMatrix, Examples, choose_paths, fit_ranker
from kgfast.models.paths.ranker import PathRanker, PathSettings

log = logging.getLogger("kgfast")

_HELD_OUT_FRACTION, _MAX_VALIDATION_QUERIES = 0.2, 1000
_L2_FACTORS = (1, 0.1, 10)
_RECENT_POOL_FACTOR = 4
_MIN_STANDARD_ERRORS = 2


def split_queries(queries: ExampleQueries, seed: int) -> tuple[ExampleQueries, ExampleQueries]:
    """Returns the training queries and a held-out fifth, each in the random order of `seed`.

    With times, the held-out queries are those of the latest periods.
    """
    order = np.random.default_rng(seed).permutation(queries.size)
    is_held_out = np.arange(queries.size) < int(_HELD_OUT_FRACTION * queries.size)
    if queries.times is not None and len(periods := np.unique(queries.times)) > 1:
        first = np.quantile(queries.times, 1 - _HELD_OUT_FRACTION, method="higher")
        is_held_out = queries.times[order] >= max(first, periods[1])
    return queries.take(order[~is_held_out]), queries.take(order[is_held_out])


def hide_answers(model: Retriever, queries: ExampleQueries) -> Retriever:
    """Returns a copy of `model` whose graph lacks the triples that answer `queries`.

    They are removed together. Hidden for one query at a time, an answer would be the only missing
    triple of its kind, and could be identified by that.
    """
    context, hidden = model.context, _create_path_queries(model.context, queries).hidden
    if hidden is None:
        return model
    triples = context.triples[~isin_rows(context.triples, hidden.ids)]
    return replace(model, context=GraphContext(replace(context.graph, train=triples)))


def _create_path_queries(context: GraphContext, queries: ExampleQueries) -> PathQueryBatch:
    """Without times, the triples between a query's subjects and its answers are hidden from it."""
    if queries.times is not None:
        return PathQueryBatch(queries.given, queries.given, None, queries.times)
    query_ids = queries.subjects.get_row_ids()
    answers = queries.answers.take(query_ids)
    triples = context.find_triples_between(
        np.column_stack([queries.subjects.ids[answers.get_row_ids()], answers.ids])
    )
    query_ids = query_ids[answers.get_row_ids()][triples.get_row_ids()]
    # Two entities may each be both a subject and an answer, and a triple is hidden once.
    rows = unique_rows(np.column_stack([query_ids, context.to_forward_triples(triples.ids)]))
    return PathQueryBatch(
        queries.given,
        queries.given,
        RaggedArray.from_row_ids(rows[:, 0], rows[:, 1:], queries.size),
    )


def fit_type_ranker(
    model: Retriever, queries: ExampleQueries, paths: Tensor | None, seed: int
) -> PathRanker:
    """Fits the ranker for one type of answer. A validation split chooses `l2` and the experts.

    Args:
        model: gives the graph and the settings. The choice is appended to its `training` record.
        queries: examples that all have that type.
        paths: [paths, length] to weigh, or None to search for them.
    """
    settings, (train, valid) = model.settings, split_queries(queries, seed)
    best = settings
    if settings.weighting != "uniform" and valid.size >= 10:
        validation_model = hide_answers(model, valid)
        design, valid = (
            _create_design_matrix(validation_model, train, paths, seed),
            valid.take(np.arange(valid.size)[:_MAX_VALIDATION_QUERIES]),
        )
        candidates = _list_candidates(settings)
        precisions = np.stack(
            [
                _compute_metrics(validation_model, fit_ranker(design, x), valid)[0]
                for x in candidates
            ]
        )
        index = _choose_candidate(precisions)
        best = candidates[index]
        record = {
            "weighting": best.weighting,
            "l2": best.l2,
            "experts": bool(best.independent or best.popular),
        }
        model.training.setdefault("chosen", []).append(
            record | {"valid_map": float(precisions[index].mean())}
        )
    shuffled = queries.take(np.random.default_rng(seed).permutation(queries.size))
    ranker = fit_ranker(_create_design_matrix(model, shuffled, paths, seed), best)
    if len(ranker.paths) == 0:
        log.warning(
            "No path of up to %d steps leads from the examples to their answers.", settings.length
        )
    return ranker


def _list_candidates(settings: PathSettings) -> list[PathSettings]:
    """Returns the settings that validation chooses among. Under the softmax, the first is RWR's."""
    candidates = [replace(settings, l2=factor * settings.l2) for factor in _L2_FACTORS]
    if settings.objective != "softmax":
        return candidates
    # Popularity may drift, so validation may also reject the experts.
    plain = [replace(x, independent=False, popular=0) for x in candidates[::2]]
    return list(dict.fromkeys([replace(plain[0], weighting="uniform"), *candidates, *plain]))


def _choose_candidate(precisions: np.ndarray) -> int:
    """Returns the best row of [candidates, queries], or 0 unless it beats row 0 significantly."""
    best = int(precisions.mean(1).argmax())
    gains = precisions[best] - precisions[0]
    return best if gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5 else 0


def _create_design_matrix(
    model: Retriever, queries: ExampleQueries, paths: Tensor | None, seed: int
) -> DesignMatrix:
    context, settings, allowed = (
        model.context,
        model.settings,
        model.create_type_mask(int(queries.types[0])),
    )
    if queries.times is not None and context.times is not None:
        # An answer with no earlier triple is unreachable, and so is no useful example.
        first_times = np.full(context.entity_count, np.inf)
        np.minimum.at(first_times, context.triples[:, ::2].ravel(), context.times.repeat(2))
        exists = first_times[queries.answers.ids] < queries.times[queries.answers.get_row_ids()]
        queries = queries._replace(answers=queries.answers.filter(exists)).drop_incomplete()
        if queries.size == 0 or queries.times is None:
            raise KgfastError(
                "No example's answer has a triple older than its query. Check the times."
            )
        # The latest queries resemble new ones most. But those of one period would teach its own
        # popularity, so the sample comes from several.
        latest = np.argsort(-queries.times, kind="stable")[: _RECENT_POOL_FACTOR * settings.queries]
        queries = queries.take(np.random.default_rng(seed).permutation(latest))
    queries = queries.take(np.arange(queries.size)[: settings.queries])
    examples = Examples(
        _create_path_queries(context, queries), queries.answers, queries.given, allowed
    )
    return DesignMatrix(
        context,
        examples,
        choose_paths(context, examples, settings) if paths is None else paths,
        settings,
        seed,
    )


def _compute_metrics(model: Retriever, ranker: PathRanker, queries: ExampleQueries) -> np.ndarray:
    score_chunks = model.iterate_scores(ranker, _create_path_queries(model.context, queries))
    return compute_query_metrics(score_chunks, queries, model.create_type_mask(queries.types[0]))


def evaluate_retriever(model: Retriever, queries: ExampleQueries) -> dict[str, Any]:
    """Returns "map", "mrr" and "queries". A query for a type that has no ranker scores 0."""
    metrics = np.zeros((2, queries.size))
    for type_id, ranker in model.rankers.items():
        if len(indices := np.flatnonzero(queries.types == type_id)):
            metrics[:, indices] = _compute_metrics(model, ranker, queries.take(indices))
    mean_precision, mrr = metrics.mean(1).tolist()
    return {"map": mean_precision, "mrr": mrr, "queries": queries.size}
