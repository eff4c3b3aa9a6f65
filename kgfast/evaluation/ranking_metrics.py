"""The ranking protocol for link prediction: filtered ranks, and the metrics computed from them."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.graph import RELATION, KnowledgeGraph
from kgfast.data.rows import (
    AnswerIndex,
    Ids,
    Mask,
    RaggedArray,
    build_answer_index,
    compute_pair_keys,
    compute_row_keys,
    isin_keys,
)
from kgfast.data.statistics import RELATION_CLASSES, classify_relations
from kgfast.evaluation.scorers import Scorer

# The number of known triples that are copied at once.
_CHUNK_SIZE = 2**19


class TripleRanks(NamedTuple):
    """The ranks of n test triples. The field names are keys of a saved model's results file.

    Attributes:
        entities: [2, n], the ranks of the tails and then of the heads.
        relations: [1, n], or [0, n] if the model does not predict relations.
        is_seen: [n], whether the head, relation and tail all occur in training.
        is_outside: [2, n], whether the tail or the head is outside its candidate set.
    """

    entities: np.ndarray
    relations: np.ndarray
    is_seen: Mask
    is_outside: Mask

    def select(self, indices: Ids) -> "TripleRanks":
        """Returns the ranks of the triples at `indices`."""
        return TripleRanks._make(field.take(indices, -1) for field in self)

    def concatenate(self, other: "TripleRanks") -> "TripleRanks":
        """Returns these ranks followed by those of `other`."""
        return TripleRanks._make(np.concatenate(pair, -1) for pair in zip(self, other, strict=True))


class RankingEvaluator:
    """Prepares the queries and filters of some triples once, to rank them with many scorers.

    A triple with an entity or relation that is not in training gets the rank that it would have if
    all candidates tied.

    Args:
        graph: The graph that the model is trained on.
        triples: [n, 3]. Ids past the end of the graph's names stand for names that it lacks.
        known: The triples to filter out, including `triples`. None gives raw ranks.
        ranks_relations: Whether to rank the relations instead of the tails and heads.

    Attributes:
        is_outside: For each query, whether its answer is outside its candidate set.
    """

    def __init__(
        self, graph: KnowledgeGraph, triples: Ids, known: Ids | None, ranks_relations: bool = False
    ) -> None:
        answer_count = len(graph.relations if ranks_relations else graph.entities)

        def create_queries(triples: Ids) -> Ids:
            if ranks_relations:
                return graph.create_queries(RELATION, triples)
            # New relations move past the inverses' ids, in blocks that leave room for their own.
            triples, relation_count = triples.copy(), len(graph.relations)
            triples[:, 1] += triples[:, 1] // relation_count * relation_count
            return graph.with_inverses(triples)

        queries = create_queries(triples)
        self._is_seen = np.tile(graph.is_seen(triples), 1 if ranks_relations else 2)
        seen_queries = queries[self._is_seen]
        targets = AnswerIndex(seen_queries)  # each distinct pair is scored once
        self._pairs, self._targets = targets.pairs, targets.get_answers(targets.pairs)
        self._target_indices = np.unique(compute_row_keys(seen_queries), return_inverse=True)[1]
        self._known, candidates = None, None if ranks_relations else graph.candidates
        if known is not None:
            chunks = np.split(known, range(_CHUNK_SIZE, len(known), _CHUNK_SIZE))
            keys = compute_pair_keys(queries)
            known = np.concatenate(
                [
                    chunk[isin_keys(compute_pair_keys(chunk), keys) & (chunk[:, 2] < answer_count)]
                    for chunk in map(create_queries, chunks)
                ]
            )
            self._known = AnswerIndex(known).get_answers(self._pairs)
        self.is_outside = np.zeros(len(queries), bool)
        if candidates is not None:
            self.is_outside[self._is_seen] = ~candidates.contains(*seen_queries.T[1:])
        self._is_tied = ~self._is_seen | self.is_outside
        self._ties = _compute_tied_ranks(queries[self._is_tied], known, candidates, answer_count)
        self._shape = (-1, len(triples))

    def compute_ranks(self, scorer: Scorer) -> np.ndarray:
        """Returns [2, n] ranks, of the tails and then of the heads, or [1, n] of the relations."""
        target_ranks = scorer.compute_ranks(self._pairs, self._targets, self._known)
        ranks = np.empty(len(self._is_seen))
        ranks[self._is_seen], ranks[self._is_tied] = target_ranks[self._target_indices], self._ties
        return ranks.reshape(self._shape)


def _compute_tied_ranks(
    queries: Ids, known: Ids | None, candidates: CandidateSets | None, answer_count: int
) -> np.ndarray:
    """Returns the ranks of the queries' answers if all candidates tied.

    An answer outside its candidate set ties with the other entities, after the candidates.
    """
    filtered = (
        RaggedArray(queries[:0, 0], np.zeros(len(queries) + 1, np.int64))
        if known is None
        else build_answer_index(queries, known).get_answers(queries)
    )
    answers = queries[:, 2]
    ties = answer_count - (answers < answer_count if known is None else np.diff(filtered.offsets))
    if candidates is None:
        return 1 + ties / 2
    relations, rows = queries[:, 1].clip(max=len(candidates.sets) - 1), filtered.get_row_ids()
    is_new = (queries[:, 1] != relations) | (answers >= answer_count)
    is_inside = candidates.contains(relations, answers.clip(max=answer_count - 1))
    excluded = np.bincount(rows, candidates.contains(relations[rows], filtered.ids), len(queries))
    inside = candidates.count_members(relations) - (is_inside if known is None else excluded)
    return 1 + np.where(is_new, ties, np.where(is_inside, inside, inside + ties)) / 2


def compute_triple_ranks(
    graph: KnowledgeGraph,
    scorer: Scorer,
    relation_scorer: Scorer | None,
    triples: Ids,
    known: Ids | None,
) -> TripleRanks:
    """Ranks the tail, the head and, with a `relation_scorer`, the relation of each triple.

    `graph`, `triples` and `known` are as `RankingEvaluator` takes them.
    """
    evaluator, relation_ranks = RankingEvaluator(graph, triples, known), np.empty((0, len(triples)))
    entity_ranks, is_outside = evaluator.compute_ranks(scorer), evaluator.is_outside.reshape(2, -1)
    if relation_scorer is not None:
        evaluator = RankingEvaluator(graph, triples, known, ranks_relations=True)
        relation_ranks = evaluator.compute_ranks(relation_scorer)
    return TripleRanks(entity_ranks, relation_ranks, graph.is_seen(triples), is_outside)


def compute_rank_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Returns MRR, mean rank, Hits@k and the triple count of [n] or [sides, n] `ranks`."""
    return {
        "mrr": float(np.mean(1 / ranks)),
        "mean_rank": float(np.mean(ranks)),
        **{f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)},
        "triples": ranks.shape[-1],
    }


def summarize_ranks(
    graph: KnowledgeGraph, triples: Ids, ranks: TripleRanks, relation_ids: pa.Array
) -> dict[str, Any]:
    """Computes the metrics overall, and by side, relation and relation class.

    Args:
        triples: [n, 3], the triples that `ranks` belongs to.
        relation_ids: The ids of the graph's relations, and then of any that it lacks.

    Returns:
        The report that docs/prediction.md describes.
    """

    def summarize_sides(selection: slice | Ids | Mask) -> dict[str, Any]:
        tail_ranks, head_ranks = both = ranks.entities[:, selection]
        sides = {"head": compute_rank_metrics(head_ranks), "tail": compute_rank_metrics(tail_ranks)}
        return compute_rank_metrics(both) | {"sides": sides}

    relations = triples[:, 1]
    classes = classify_relations(len(relation_ids), *graph.splits.values(), triples)[relations]
    order = np.argsort(relations)
    tested, starts = np.unique(relations[order], return_index=True)
    rows = list(map(summarize_sides, np.split(order, starts[1:])))
    if (display := graph.relations.display) is not None:
        names = display.take(pa.array(tested, mask=tested >= len(display))).to_pylist()
        rows = [row | {"relation_name": name} for row, name in zip(rows, names, strict=True)]
    report = summarize_sides(slice(None)) | {
        "unseen": int((~ranks.is_seen).sum()),
        "relation_classes": {
            name: summarize_sides(classes == index)
            for index, name in enumerate(RELATION_CLASSES)
            if index in classes
        },
        "relations": dict(zip(relation_ids.take(tested).to_pylist(), rows, strict=True)),
    }
    if graph.candidates is not None:
        report["outside"] = int(ranks.is_outside.sum())
    if len(ranks.relations):
        report["relation_prediction"] = compute_rank_metrics(ranks.relations)
    return report
