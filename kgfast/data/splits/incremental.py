"""Splits for a warm start, whose held-out triples must be new to the starting model."""

import logging
from dataclasses import replace

import numpy as np

from kgfast.data.graph import KnowledgeGraph, renumber_triples
from kgfast.data.rows import Ids, compute_unordered_pair_keys, isin_keys, isin_rows, unique_rows
from kgfast.data.splits.holdout import (
    HELD_OUT_FRACTION,
    MAX_HELD_OUT_COUNT,
    SplitRequest,
    split_by_pair,
)

log = logging.getLogger("kgfast")

# The number of new triples from which each split is made. A validation split needs more, because
# it replaces the calibration and blend weights of the starting model.
_MIN_NEW_TRIPLE_COUNTS = {"test": 100, "valid": 1000}


def translate_triples(triples: Ids, source: KnowledgeGraph, target: KnowledgeGraph) -> Ids:
    """`triples` of `source` in the ids of `target`, without those that use a name that it lacks."""
    entity_ids = target.entities.get_indices(source.entities.ids)
    relation_ids = target.relations.get_indices(source.relations.ids)
    rows = renumber_triples(triples, entity_ids, relation_ids)
    return rows[(rows >= 0).all(1)]


def inherit_splits(old: KnowledgeGraph, graph: KnowledgeGraph, learned: Ids) -> KnowledgeGraph:
    """A `graph` without splits takes those of `old`, and its other triples train.

    Held-out triples that are in `learned`, which has the ids of `graph`, are dropped. Test triples
    that `old` validated on move to the validation split.
    """
    old_valid, old_test = (translate_triples(rows, old, graph) for rows in (old.valid, old.test))
    train, valid, test = graph.train, graph.valid, graph.test
    if len(valid) + len(test) == 0:
        is_unlearned = ~isin_rows(train, learned)
        is_valid, is_test = (
            isin_rows(train, rows) & is_unlearned for rows in (old_valid, old_test)
        )
        train, valid, test = train[~(is_valid | is_test)], train[is_valid], train[is_test]
    elif learned_count := int(isin_rows(np.concatenate([valid, test]), learned).sum()):
        log.warning("Left out %d held-out triples that the starting model learned.", learned_count)
        valid, test = (rows[~isin_rows(rows, learned)] for rows in (valid, test))
    was_valid = isin_rows(test, old_valid)
    valid = unique_rows(np.concatenate([valid, test[was_valid]]))
    return replace(graph, train=train, valid=valid, test=test[~was_valid])


def hold_out_new_triples(graph: KnowledgeGraph, old_triples: Ids, seed: int) -> KnowledgeGraph:
    """Like `hold_out_triples`, among the triples between entities that no `old_triples` connect."""
    if len(graph.valid):
        return graph
    is_new = ~isin_keys(
        compute_unordered_pair_keys(graph.train), compute_unordered_pair_keys(old_triples)
    )
    new_count = int(is_new.sum())
    split_names = [
        name
        for name, min_count in _MIN_NEW_TRIPLE_COUNTS.items()
        if new_count >= min_count and len(graph.splits[name]) == 0
    ]
    if not split_names:
        return graph
    fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / new_count)
    splits = split_by_pair(graph, SplitRequest(dict.fromkeys(split_names, fraction)), seed, is_new)
    counts = " and ".join(f"{len(splits[name]):,} ({name})" for name in split_names)
    log.info("Held out %s of %s new triples until the refit.", counts, f"{new_count:,}")
    return replace(graph, **splits)  # type: ignore[arg-type]
