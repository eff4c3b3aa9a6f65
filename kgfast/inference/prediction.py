"""Answers resolved queries in batches: top-k heads, relations or tails, and triple scores."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgfast.data.graph import RELATION
from kgfast.data.names import to_string_array
from kgfast.data.rows import AnswerIndex, Ids, build_answer_index
from kgfast.errors import KgfastError
from kgfast.evaluation.calibration import compute_answer_contexts
from kgfast.evaluation.calibration_model import CONTEXT_SIZE, Calibration, compute_contexts
from kgfast.evaluation.scorers import create_scorer
from kgfast.inference.cache import SIDE_COLUMNS, InferenceCache
from kgfast.inference.explanation import Explainer
from kgfast.inference.queries import OPEN, create_triple_table, resolve_relation
from kgfast.text.bag_of_words import create_word_bags, extract_content_words

log = logging.getLogger("kgfast")

_BATCH_ROW_COUNT = 2**18


class Predictions(list[dict[str, Any]]):
    """The rows that `predict` returns.

    Attributes:
        skipped: a record of each query in `queries` that could not be answered: its index from 0 as
            `query`, its `head`, `relation` and `tail` as written, and the `error`.
    """

    def __init__(
        self, rows: Iterable[dict[str, Any]] = (), skipped: Iterable[dict[str, Any]] = ()
    ) -> None:
        super().__init__(rows)
        self.skipped = list(skipped)


class _Rows(NamedTuple):
    """Result rows as ids."""

    query_indices: Ids
    triples: Ids
    oriented: Ids  # each triple as its query's entity, its relation or inverse, and the answer
    values: dict[str, np.ndarray]  # NaN where a row has none


def convert_to_records(tables: Iterable[pa.Table]) -> list[dict[str, Any]]:
    """Returns a dict for each row. Only the rows of whole triples keep `SIDE_COLUMNS`."""
    table = pa.concat_tables(tables)
    records: list[dict[str, Any]] = table.to_pylist()
    if side_keys := [key for key in SIDE_COLUMNS if key in table.column_names]:
        for index in np.flatnonzero(table["head_score"].is_null()).tolist():
            for key in side_keys:
                del records[index][key]
    return records


class BatchPredictor:
    """Answers queries in batches of bounded size.

    Args:
        ids: [queries, 3], with at most one `OPEN` part each.
        top: The number of answers to each query.
        include_known: Whether known triples may be answers.
    """

    def __init__(
        self, cache: InferenceCache, ids: Ids, top: int, include_known: bool = False
    ) -> None:
        graph = cache.graph
        self._cache, self._ids, self._top, self._include_known = cache, ids, top, include_known
        self._known_answers: dict[int, AnswerIndex] = {}
        self._has_whole_triples = bool((ids != OPEN).all(axis=1).any())
        self._fits = np.ones(len(ids), bool)
        if graph.candidates is not None:
            rows = graph.with_inverses(ids)
            is_checked = (rows[:, 0] != OPEN) & np.tile(ids[:, RELATION] != OPEN, 2)
            fits = np.ones(len(rows), bool)
            fits[is_checked] = cache.domains.is_valid_query(rows[is_checked])
            self._fits &= fits.reshape(2, -1).all(0)
        if count := int((~self._fits).sum()):
            log.warning("%d of the queries name an entity that does not fit its position.", count)

    def iterate_tables(
        self, explainer: Explainer | None = None, base_rate: float | None = None
    ) -> Iterator[pa.Table]:
        """Yields at least one table of result rows. All have the same columns.

        Args:
            explainer: Adds each row's reason.
            base_rate: Replaces the calibration's own.
        """
        model, calibration = self._cache.model, self._cache.model.calibration
        if base_rate is not None:
            calibration = model.get_calibration().with_base_rate(base_rate)
        if calibration is not None:
            log.info("%s", calibration.describe_base_rate())
        keys = ["score", "probability", *(SIDE_COLUMNS if self._has_whole_triples else ())]
        keys = [key for key in keys if calibration is not None or key.endswith("score")]
        rows_per_query = max(min(self._top, len(model.graph.entities)), CONTEXT_SIZE)
        batch_size = max(1, _BATCH_ROW_COUNT // rows_per_query)
        for start in range(0, max(1, len(self._ids)), batch_size):
            indices = np.arange(start, min(start + batch_size, len(self._ids)))
            rows = _merge_rows(self._answer_batch(indices, calibration), keys)
            columns = {key: pa.array(rows.values[key], from_pandas=True) for key in keys}
            if explainer is not None:
                columns |= explainer.find_reasons(rows.oriented)
            yield create_triple_table(model.graph, rows.triples, **columns)

    def _answer_batch(self, indices: Ids, calibration: Calibration | None) -> Iterator[_Rows]:
        is_open = self._ids[indices] == OPEN
        if len(whole := indices[~is_open.any(axis=1)]):
            triples = self._ids[whole]
            values = self._cache.score_triples(triples, calibration)
            yield _Rows(whole, triples, triples, values)
        for part in np.flatnonzero(is_open.any(axis=0)).tolist():
            yield self._rank_part(indices[is_open[:, part]], part, calibration)

    def _rank_part(self, indices: Ids, part: int, calibration: Calibration | None) -> _Rows:
        graph, top = self._cache.graph, self._top
        scorer = self._cache.relation_scorer if part == RELATION else self._cache.scorer
        assert scorer is not None  # query resolution skips the queries that the model cannot answer
        allowed = (
            graph.get_trained_relation_mask()
            if part == RELATION
            else graph.get_trained_entity_mask()
        )
        pairs = graph.create_queries(part, self._ids[indices])[:, :2]
        known = None if self._include_known else self._get_known_answers(part).get_answers(pairs)
        top_scores, answers = scorer.select_top_k(pairs, max(top, CONTEXT_SIZE), known, allowed)
        rows, ranks = np.nonzero(answers[:, :top] >= 0)
        triples, scores = self._ids[indices[rows]], top_scores[rows, ranks]
        triples[:, part] = answers[rows, ranks]
        oriented = triples if part == RELATION else graph.create_queries(part, triples)
        values = {"score": scores}
        if calibration is not None and part != RELATION:
            if self._include_known:
                known_answers = self._get_known_answers(part)
                contexts = compute_answer_contexts(scorer, oriented, scores, known_answers, allowed)
            else:
                is_listed = ranks < CONTEXT_SIZE
                contexts = compute_contexts(top_scores[:, :CONTEXT_SIZE], rows, scores, is_listed)
            probabilities = calibration.compute_probabilities(oriented[:, 1], scores, contexts)
            values["probability"] = np.where(self._fits[indices[rows]], probabilities, np.nan)
        return _Rows(indices[rows], triples, oriented, values)

    def _get_known_answers(self, part: int) -> AnswerIndex:
        """Returns the known answers to the queries for `part`, indexed once for all batches."""
        if part not in self._known_answers:
            graph, entities = self._cache.graph, self._ids[:, ::2]
            triples = self._cache.find_known_triples(entities[entities != OPEN])
            queries, known = (graph.create_queries(part, rows) for rows in (self._ids, triples))
            self._known_answers[part] = build_answer_index(queries, known)
        return self._known_answers[part]


def _merge_rows(groups: Iterable[_Rows], keys: list[str]) -> _Rows:
    """Concatenates the groups in the order of their queries, with a column for each of `keys`."""
    no_triples = np.empty((0, 3), np.int64)
    groups = list(groups) or [_Rows(no_triples[:, 0], no_triples, no_triples, {})]
    query_indices = np.concatenate([group.query_indices for group in groups])
    order = np.argsort(query_indices, kind="stable")
    values = {}
    for key in keys:
        dtype = np.float32 if key.endswith("score") else np.float64
        columns = [g.values.get(key, np.full(len(g.triples), np.nan, dtype)) for g in groups]
        values[key] = np.concatenate(columns)[order]
    triples = np.concatenate([group.triples for group in groups])
    oriented = np.concatenate([group.oriented for group in groups])
    return _Rows(query_indices[order], triples[order], oriented[order], values)


def predict_from_text(
    cache: InferenceCache, text: str, relation: str, is_head: bool, top: int
) -> pa.Table:
    """Ranks the entities that a new entity links to.

    Args:
        text: The new entity's description.
        relation: An id or display name.
        is_head: Whether the new entity is the head, so that tails are ranked.
        top: The number of answers.

    Returns:
        Rows of head, relation, tail and score, best first, with `text` as the new entity's name.
    """
    graph, vocabulary = cache.graph, cache.model.get_vocabulary()
    bags = create_word_bags(extract_content_words(to_string_array([text])), 1, vocabulary)
    if not bags.neighbours.any():
        raise KgfastError(
            "No word of this text is in any description that the model was trained on."
        )
    relation_id = resolve_relation(cache, relation)
    pair = np.array([[0, relation_id + (not is_head) * len(graph.relations)]])
    scorer = create_scorer(
        cache.model.network.eval().create_text_score_function(bags), graph.candidates
    )
    scores, ids = scorer.select_top_k(pair, top, None, graph.get_trained_entity_mask())
    scores, ids = scores[ids >= 0], ids[ids >= 0]
    texts = {"head" if is_head else "tail": to_string_array([text] * len(ids))}
    relations = graph.relations.get_arrow_columns("relation", np.full(len(ids), relation_id))
    answers = graph.entities.get_arrow_columns("tail" if is_head else "head", ids)
    heads, tails = (texts, answers) if is_head else (answers, texts)
    return pa.table(heads | relations | tails | {"score": scores})
