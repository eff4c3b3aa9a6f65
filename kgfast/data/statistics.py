"""Graph statistics: sizes, relation cardinalities and overlaps, and leakage between splits."""

import logging
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import (
    Ids,
    Mask,
    compute_pair_keys,
    compute_unordered_pair_keys,
    find_run_starts,
    isin_keys,
    isin_rows,
    unique_rows,
)

if TYPE_CHECKING:
    from scipy.sparse import csr_array

log = logging.getLogger("kgfast")

RELATION_CLASSES = ("1:1", "1:n", "n:1", "n:n")
# From this mean number of tails per head, or heads per tail, a relation's side is "n".
_MIN_MANY_RATIO = 1.5
_MAX_SAMPLE_SIZE = 2**21
_MAX_PRODUCT_ENTRIES = 2**22


class GraphStatistics(NamedTuple):
    """What a default recipe may depend on.

    Attributes:
        triple_count: the number of training triples.
        linked_fraction: the fraction of validation triples between two entities that training
            connects, in either direction. It is 0 without validation triples.
        has_only_new_valid_pairs: there are validation triples, and `linked_fraction` is 0.
        is_own_split: kgfast made the split, so `has_only_new_valid_pairs` holds by construction.
    """

    entity_count: int
    relation_count: int
    triple_count: int
    linked_fraction: float
    has_only_new_valid_pairs: bool = False
    is_own_split: bool = False


def compute_statistics(graph: KnowledgeGraph) -> GraphStatistics:
    """Returns the statistics of `graph`."""
    valid_edges = np.concatenate([graph.valid, graph.valid[:, ::-1]])
    is_linked = np.logical_or(*_has_reverse_edge(valid_edges, graph.train).reshape(2, -1))
    linked_fraction = float(is_linked.sum() / max(1, len(is_linked)))
    has_only_new_pairs = len(is_linked) > 0 and linked_fraction == 0
    sizes = len(graph.entities), len(graph.relations), len(graph.train)
    return GraphStatistics(*sizes, linked_fraction, has_only_new_pairs, graph.is_own_split)


def _has_reverse_edge(triples: Ids, others: Ids) -> Mask:
    """Returns whether each (h, r, t) of `triples` has some (t, *, h) in `others`."""
    return isin_keys(compute_pair_keys(triples[:, ::-2]), compute_pair_keys(others[:, ::2]))


def classify_relations(relation_count: int, *triples: Ids) -> Ids:
    """Returns [relations], each one's index in RELATION_CLASSES, from arrays of [n, 3] triples."""
    # A large graph is classified by a sample of each side's entities, with all their triples.
    stride = 1 + sum(map(len, triples)) // _MAX_SAMPLE_SIZE

    def count_side(side: int) -> tuple[Ids, Ids]:
        sample = [x[x[:, side] % stride == 0] for x in triples] if stride > 1 else triples
        return count_relation_sides(np.concatenate(sample), side, relation_count)

    return classify_side_counts(count_side(0), count_side(2))


def count_relation_sides(triples: Ids, side: int, relation_count: int) -> tuple[Ids, Ids]:
    """Returns two [relations] counts: distinct triples, and distinct entities in column `side`."""
    rows = unique_rows(triples[:, [1, side, 2 - side]])
    first_rows = rows[find_run_starts(compute_pair_keys(rows))]
    return (
        np.bincount(rows[:, 0], minlength=relation_count),
        np.bincount(first_rows[:, 0], minlength=relation_count),
    )


def classify_side_counts(*sides: tuple[Ids, Ids]) -> Ids:
    """Returns indices in RELATION_CLASSES, from `count_relation_sides` of heads and of tails."""
    per_head, per_tail = (
        triples >= _MIN_MANY_RATIO * distinct.clip(min=1) for triples, distinct in sides
    )
    return per_head + 2 * per_tail.astype(np.int64)


def compute_relation_overlaps(
    triples: Ids, relation_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compares the (head, tail) pairs of each relation with those of every relation.

    Returns:
        [relations], the fraction of its pairs that a relation also has in reverse.
        [2, relations], the other relation with most of its pairs: reversed, and not reversed.
        [2, relations], the fraction of its pairs that those relations have.
    """
    from scipy.sparse import csr_array

    sizes = np.bincount(triples[:, 1], minlength=relation_count).clip(min=1)
    # Most triples are the only one between their two entities, and cannot overlap.
    keys = compute_unordered_pair_keys(triples)
    sorted_keys = np.sort(keys)
    shared_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    triples = triples[
        np.asarray(pc.is_in(keys, pa.array(shared_keys))) | (triples[:, 0] == triples[:, 2])
    ]
    keys = np.concatenate([compute_pair_keys(triples[:, ::2]), compute_pair_keys(triples[:, ::-2])])
    pairs, pair_ids = np.unique(keys, return_inverse=True)
    forward, backward = (
        csr_array((np.ones(len(triples)), (triples[:, 1], ids)), (relation_count, len(pairs)))
        for ids in np.split(pair_ids, 2)
    )
    mirrored = (forward * backward).sum(1) / sizes
    kept_rows, representatives = _find_representative_rows(forward)
    others, fractions = [], []
    for table in (backward, forward):
        best_rows, counts = _find_largest_overlaps(forward[kept_rows], table[kept_rows])
        others.append(kept_rows[best_rows][representatives])
        fractions.append(counts[representatives] / sizes)
    return mirrored, np.array(others), np.array(fractions)


def _find_representative_rows(matrix: "csr_array") -> tuple[Ids, Ids]:
    """Keeps the first two of each group of equal rows, which are compared by a 64-bit hash.

    Returns the kept row indices in order, and each row's representative as an index into those.
    The second row of a group represents the later ones: it too has an equal row before it.
    """
    column_hashes = np.random.default_rng(0).integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    hashes = matrix.astype(np.uint64) @ column_hashes
    order = np.argsort(hashes, kind="stable")
    group_starts = np.searchsorted(hashes[order], hashes[order])
    representatives = np.empty_like(order)
    representatives[order] = order[np.minimum(np.arange(len(order)), group_starts + 1)]
    return np.unique(representatives, return_inverse=True)


def _find_largest_overlaps(left: "csr_array", right: "csr_array") -> tuple[Ids, np.ndarray]:
    """The argmax and max of each row of `left @ right.T` without its diagonal, block by block."""
    transposed = right.T.tocsr()
    row_entry_bounds = np.minimum(left @ np.diff(transposed.indptr), right.shape[0])
    block_ids = (row_entry_bounds.cumsum() // _MAX_PRODUCT_ENTRIES).astype(np.int64)
    best_rows, counts = [], []
    for start, stop in pairwise([*find_run_starts(block_ids), len(block_ids)]):
        block = (left[start:stop] @ transposed).tocoo()
        block.data[block.row + start == block.col] = 0
        block = block.tocsr()
        best_rows.append(block.argmax(1).ravel())
        counts.append(block.max(1).toarray().ravel())
    return np.concatenate(best_rows), np.concatenate(counts)


def count_leaks(graph: KnowledgeGraph, held_out: Ids) -> dict[str, int]:
    """Counts the `held_out` triples that `graph.train` leaks, by kind, and then the unseen ones."""
    train = graph.get_incident_triples(held_out[:, 0], graph.train)
    duplicate = isin_rows(held_out, train)
    mirror = ~duplicate & isin_rows(held_out[:, ::-1], train)
    reverse = ~duplicate & ~mirror & _has_reverse_edge(held_out, train)
    return {
        "duplicate_in_train": int(duplicate.sum()),
        "mirror_in_train": int(mirror.sum()),
        "reverse_in_train": int(reverse.sum()),
        "unseen": int((~graph.is_seen(held_out)).sum()),
    }


def warn_about_leaks(graph: KnowledgeGraph) -> None:
    """Logs a warning for each held-out split that the training triples leak."""
    for split in ("valid", "test"):
        rows = graph.splits[split]
        *leak_counts, _ = count_leaks(graph, rows).values()
        if any(leak_counts):
            log.warning(
                "Leak: of %d %s triples, %d are also in train, %d have their mirror there, and %d "
                "are reversed there under another relation.",
                *(len(rows), split, *leak_counts),
            )
