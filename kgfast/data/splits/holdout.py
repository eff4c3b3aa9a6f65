"""Holds out validation and test triples that training does not contain in another form."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import Ids, Mask, compute_unordered_pair_keys

log = logging.getLogger("kgfast")

HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.1, 10_000


class SplitRequest(NamedTuple):
    """What to hold out.

    Attributes:
        fractions: each split's fraction of the eligible triples, with "test" first.
        relations: the relations whose triples are eligible; empty for all.
    """

    fractions: dict[str, float]
    relations: Sequence[int] = ()

    def select_eligible(self, triples: Ids) -> Mask:
        """Returns [n], true for the `triples` that may be held out."""
        return np.isin(triples[:, 1], self.relations) | (not self.relations)


def hold_out_triples(graph: KnowledgeGraph, seed: int) -> KnowledgeGraph:
    """Returns `graph` with a validation split, and then a test split, if it has none."""
    if len(graph.valid):
        if len(graph.test) == 0:
            log.info("There is a validation set and no test set, so there will be no test metrics.")
        return graph
    split_names, count = ["valid"] if len(graph.test) else ["valid", "test"], len(graph.train)
    fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / count)
    splits = split_by_pair(
        graph, SplitRequest(dict.fromkeys(reversed(split_names), fraction)), seed
    )
    if len(splits["train"]) == count:
        log.warning(
            "Nothing can be held out: each triple is needed to keep one of its entities or its "
            "relation in the training set. Training on all %d, without %s metrics.",
            count,
            " or ".join(split_names),
        )
        return graph
    counts = " and ".join(f"{len(splits[split]):,} ({split})" for split in split_names)
    log.info("Held out %s of %s triples, with seed %d.", counts, f"{count:,}", seed)
    return replace(graph, **splits, is_own_split=True)  # type: ignore[arg-type]


def drop_trained_triples(graph: KnowledgeGraph) -> KnowledgeGraph:
    """Removes the training triples from the validation and test splits."""
    valid, test = (rows[~graph.is_trained_on(rows)] for rows in (graph.valid, graph.test))
    duplicate_count = len(graph.valid) + len(graph.test) - len(valid) - len(test)
    if duplicate_count == 0:
        return graph
    log.warning("Left out %d held-out triples that are also training triples.", duplicate_count)
    return replace(graph, valid=valid, test=test)


def split_by_pair(
    graph: KnowledgeGraph, request: SplitRequest, seed: int, is_eligible: Mask | None = None
) -> dict[str, Ids]:
    """Splits `graph.train` at random, keeping all triples between two entities in one split.

    Every entity and relation keeps a training triple.

    Args:
        is_eligible: the rows of `graph.train` that may be held out; by default as `request` says.

    Returns:
        The triples of "train" and of each split in `request`.
    """
    triples = graph.train
    is_selected = request.select_eligible(triples) if is_eligible is None else is_eligible
    pair_ids, free_pairs = _shuffle_pairs(graph, is_selected, seed)
    sizes = np.bincount(pair_ids, is_selected)
    pair_splits = np.full(len(sizes), -1, np.int8)
    split_names = [split for split, fraction in request.fractions.items() if fraction]
    # Shuffled pairs are assigned round-robin until each split has its fraction.
    for index, split in enumerate(split_names):
        quota = max(1, round(request.fractions[split] * is_selected.sum()))
        assigned = free_pairs[index :: len(split_names)]
        pair_splits[assigned[: np.searchsorted(np.cumsum(sizes[assigned]), quota) + 1]] = index
    triple_splits = pair_splits[pair_ids]
    splits = {split: triples[triple_splits == index] for index, split in enumerate(split_names)}
    return {name: splits.get(name, triples[:0]) for name in request.fractions} | {
        "train": triples[triple_splits < 0]
    }


def _shuffle_pairs(graph: KnowledgeGraph, is_selected: Mask, seed: int) -> tuple[Ids, Ids]:
    """Returns a random id for each triple's entity pair, and the ids that may be held out."""
    heads, relations, tails = graph.train.T
    pair_keys, pair_ids = np.unique(compute_unordered_pair_keys(graph.train), return_inverse=True)
    pair_ids = np.random.default_rng(seed).permutation(len(pair_keys))[pair_ids]
    is_free = np.zeros(len(pair_keys), bool)
    is_free[pair_ids[is_selected]] = True
    # Each entity and relation pins the last pair that uses it. Ineligible pairs sort last.
    pins = np.full(len(graph.entities) + len(graph.relations), -1)
    order = np.where(is_free[pair_ids], pair_ids, len(pair_keys))
    for ids in (heads, tails, relations + len(graph.entities)):
        np.maximum.at(pins, ids, order)
    is_free[pins[(pins >= 0) & (pins < len(pair_keys))]] = False
    return pair_ids, np.flatnonzero(is_free)


def split_by_time(
    graph: KnowledgeGraph, request: SplitRequest, times: np.ndarray
) -> dict[str, Ids]:
    """Holds out the latest triples of `graph.train`, in whole periods.

    Training ends where validation begins, so later triples that are not eligible are dropped.

    Args:
        times: [triples], the time of each row of `graph.train`.

    Returns:
        The triples of "train" and of each split in `request`.
    """
    triples, is_selected, end = graph.train, request.select_eligible(graph.train), np.inf
    sorted_times, splits = np.sort(times[is_selected & np.isfinite(times)]), {}
    total_count = len(sorted_times)
    for split, fraction in request.fractions.items():
        later = sorted_times[sorted_times > times.min()]
        start = (
            later[-max(1, round(fraction * total_count)) :][0] if fraction and len(later) else end
        )
        splits[split] = triples[is_selected & (times >= start) & (times < end)]
        sorted_times, end = sorted_times[sorted_times < start], start
    if dropped_count := int((~is_selected & (times >= end)).sum()):
        log.warning(
            "Left out %d triples of other relations that are later than training.", dropped_count
        )
    return splits | {"train": triples[times < end]}
