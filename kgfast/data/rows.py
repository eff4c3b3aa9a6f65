"""Set operations on rows of integer ids, and the package's ragged array type."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Above this many keys, a binary search misses the cache so often that sorting the keys is faster.
_MAX_CACHED_KEY_COUNT = 2**15


def _get_bit_widths(rows: Ids) -> list[int]:
    return [int(column.max(initial=0)).bit_length() for column in rows.T]


def _pack_rows(rows: Ids, bit_widths: list[int]) -> Ids:
    keys, used_bits = np.zeros(len(rows), np.int64), 0
    for column, width in zip(rows.T, bit_widths, strict=True):
        if used_bits + width > 62:
            keys, used_bits = np.unique(keys, return_inverse=True)[1], len(rows).bit_length()
        keys <<= width
        keys += column
        used_bits += width
    return keys


def compute_row_keys(rows: Ids) -> Ids:
    """Packs [n, columns] into [n] keys that sort as the rows do.

    Keys from different calls are not comparable.
    """
    return _pack_rows(rows, _get_bit_widths(rows))


def compute_pair_keys(rows: Ids) -> Ids:
    """Packs the first two columns, of ids below 2^31, into [n] keys that compare across calls."""
    return rows[:, 0] << 32 | rows[:, 1]


def compute_unordered_pair_keys(triples: Ids) -> Ids:
    """Returns [n] keys of each triple's two entities, which are equal for (a, b) and (b, a)."""
    heads, tails = triples[:, 0], triples[:, 2]
    return np.minimum(heads, tails) << 32 | np.maximum(heads, tails)


def find_run_starts(keys: Ids) -> Ids:
    """Returns the index at which each run of equal, non-negative keys begins."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def unique_keys(keys: Ids) -> Ids:
    """Returns the distinct keys in ascending order. Sorts `keys` in place."""
    keys.sort()
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return keys[is_first]


def unique_rows(rows: Ids) -> Ids:
    """Returns the distinct rows in lexicographic order, as `np.unique(rows, axis=0)` does."""
    keys = _pack_rows(rows, bit_widths := _get_bit_widths(rows))
    if (keys[1:] > keys[:-1]).all():
        return rows.astype(np.int64, order="C")
    if sum(bit_widths) > 62 or rows.min() < 0:
        order = np.argsort(keys)
        return rows[order[find_run_starts(keys[order])]].astype(np.int64, copy=False)
    # Sorting and unpacking the keys is several times faster than an argsort and a gather.
    keys = unique_keys(keys)
    distinct = np.empty((len(keys), len(bit_widths)), np.int64)
    for column, width in reversed(list(enumerate(bit_widths))):
        np.bitwise_and(keys, (1 << width) - 1, out=distinct[:, column])
        keys >>= width
    return distinct


def find_sorted_indices(sorted_keys: Ids, keys: Ids) -> Ids:
    """Returns the index of each of `keys` in `sorted_keys`, or -1. It has the shape of `keys`."""
    if len(sorted_keys) == 0:
        return np.full(len(keys), -1)
    is_large = keys.ndim == 1 and min(len(keys), len(sorted_keys)) > _MAX_CACHED_KEY_COUNT
    if is_large and (keys[1:] < keys[:-1]).any():
        order, indices = np.argsort(keys), np.empty(len(keys), np.int64)
        indices[order] = find_sorted_indices(sorted_keys, keys[order])
        return indices
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)


def find_row_indices(rows: Ids, table: Ids) -> Ids:
    """Returns the index of each of `rows` in `table`, or -1. Both are [*, columns]."""
    keys, table_keys = np.split(compute_row_keys(np.concatenate([rows, table])), [len(rows)])
    order = np.argsort(table_keys)
    return np.append(order, -1)[find_sorted_indices(table_keys[order], keys)]


def isin_keys(keys: Ids, others: Ids) -> Mask:
    """Returns whether each of `keys` is in `others`."""
    return find_sorted_indices(np.sort(others), keys) >= 0


def isin_rows(rows: Ids, others: Ids) -> Mask:
    """Returns whether each of `rows` is a row of `others`. Both are [*, columns]."""
    return isin_keys(*np.split(compute_row_keys(np.concatenate([rows, others])), [len(rows)]))


def concatenate_ranges(starts: Ids, counts: Ids) -> tuple[Ids, Ids]:
    """Returns the ranges [start, start + count) concatenated, and their [n + 1] offsets."""
    offsets = np.concatenate([[0], np.cumsum(counts)])
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts), offsets


class RaggedArray(NamedTuple):
    """Rows of different lengths. Row i is `ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        ids: [values], the rows concatenated.
        offsets: [rows + 1].
    """

    ids: Ids
    offsets: Ids

    @classmethod
    def from_scalars(cls, ids: Ids) -> "RaggedArray":
        """Makes a row of length 1 from each of `ids`."""
        return cls(np.ascontiguousarray(ids), np.arange(len(ids) + 1))

    @classmethod
    def from_ranges(cls, starts: Ids, counts: Ids) -> "RaggedArray":
        """Makes row i the range [starts[i], starts[i] + counts[i])."""
        return cls(*concatenate_ranges(starts, counts))

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> "RaggedArray":
        """Makes a row from each of one or more arrays."""
        return cls(np.concatenate(arrays), np.append(0, np.cumsum(list(map(len, arrays)))))

    @classmethod
    def from_row_ids(cls, row_ids: Ids, ids: Ids, row_count: int) -> "RaggedArray":
        """Groups `ids` by `row_ids`, keeping their order within each row."""
        offsets = np.append(0, np.bincount(row_ids, minlength=row_count).cumsum())
        return cls(ids[np.argsort(row_ids, kind="stable")], offsets)

    def to_arrays(self) -> list[Ids]:
        """Returns a view of each row."""
        return np.split(self.ids, self.offsets[1:])[:-1]

    def get_row_ids(self) -> Ids:
        """Returns [values], the row of each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def get_value_indices(self, rows: Ids) -> tuple[Ids, Ids]:
        """Returns the indices into `ids` of the values of `rows`, and their offsets."""
        return concatenate_ranges(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])

    def take(self, rows: Ids) -> "RaggedArray":
        """Returns a copy of `rows`, in that order."""
        if len(rows) > 1 and (np.diff(rows) == 1).all():  # a slice is far faster than a gather
            offsets = self.offsets[rows[0] : rows[-1] + 2]
            return RaggedArray(self.ids[offsets[0] : offsets[-1]].copy(), offsets - offsets[0])
        indices, offsets = self.get_value_indices(rows)
        return RaggedArray(self.ids[indices], offsets)

    def filter(self, mask: Mask) -> "RaggedArray":
        """Keeps the values where `mask`, of shape [values], is true. Every row remains."""
        return RaggedArray(self.ids[mask], np.append(0, mask.cumsum())[self.offsets])


class AnswerIndex:
    """Maps a query, which is a pair of ids, to its distinct answers in ascending order.

    Args:
        rows: [n, 3], a query's two ids and an answer.

    Attributes:
        pairs: [queries, 2], the distinct queries in ascending order.
        answers: the answers of all queries, concatenated.
        starts, counts: [queries], each query's range in `answers`.
    """

    def __init__(self, rows: Ids) -> None:
        rows = unique_rows(rows)
        keys = compute_pair_keys(rows)
        self.starts = find_run_starts(keys)
        self.counts = np.diff(self.starts, append=len(rows))
        self.pairs = rows[self.starts, :2]
        self.answers = np.ascontiguousarray(rows[:, 2])
        self._keys = keys[self.starts]

    def _find_ranges(self, pairs: Ids) -> tuple[Ids, Ids]:
        groups = find_sorted_indices(self._keys, compute_pair_keys(pairs))
        is_found = groups >= 0
        starts, counts = np.zeros((2, len(pairs)), np.int64)
        starts[is_found] = self.starts[groups[is_found]]
        counts[is_found] = self.counts[groups[is_found]]
        return starts, counts

    def get_answers(self, pairs: Ids) -> RaggedArray:
        """Returns a row of answers for each of `pairs`, [n, 2]. An unknown query has none."""
        indices, offsets = concatenate_ranges(*self._find_ranges(pairs))
        return RaggedArray(self.answers[indices], offsets)

    def get_pair_answers(self, first: int, second: int) -> Ids:
        """Returns the answers of one query, which must be in the index."""
        group = self._keys.searchsorted(first << 32 | second)
        return self.answers[self.starts[group] :][: self.counts[group]]

    def count_answers(self, pairs: Ids) -> Ids:
        """Returns [n], the number of answers of each of `pairs`."""
        return self._find_ranges(pairs)[1]


def build_answer_index(pairs: Ids, rows: Ids) -> AnswerIndex:
    """Indexes only those `rows` whose query is in `pairs`, which avoids sorting the others."""
    return AnswerIndex(rows[isin_keys(compute_pair_keys(rows), compute_pair_keys(pairs))])
