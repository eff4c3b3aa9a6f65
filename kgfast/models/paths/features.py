"""PRA's queries, and the features of its query-independent and popular-entity experts."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from kgfast import ops
from kgfast.data.rows import Ids, RaggedArray, compute_pair_keys, find_sorted_indices
from kgfast.models.context import GraphContext

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The context of a popular-entity bias that applies to every query.
ANY_QUERY = -1
# With times, query-independent paths have two steps, unless that makes more paths than this.
_MAX_INDEPENDENT_PATHS = 1024
_MAX_PERIOD_COUNT = 64
# Two, since some events recur only in every other period.
_RECENT_PERIOD_COUNT = 2
# Without roots, a few entities' shares are so large that the fit gives them all the weight.
_RECENCY_ROOTS = 2


class PathQueryBatch(NamedTuple):
    """Queries for a path ranker, with a row of each array per query.

    Attributes:
        seeds: the entities that walks start from.
        contexts: the entities that popular answers are paired with.
        hidden: the triples that a query's walks must not use.
        before: the time before which a triple must be dated to be used.
    """

    seeds: RaggedArray
    contexts: RaggedArray
    hidden: RaggedArray | None = None
    before: np.ndarray | None = None

    @property
    def size(self) -> int:
        """The number of queries."""
        return len(self.seeds.offsets) - 1

    def take(self, rows: Ids) -> "PathQueryBatch":
        """Returns the queries at the indices `rows`."""
        hidden = None if self.hidden is None else self.hidden.take(rows)
        before = None if self.before is None else self.before[rows]
        return PathQueryBatch(self.seeds.take(rows), self.contexts.take(rows), hidden, before)

    def to_tensors(self) -> ops.PathQueries:
        """Returns the queries as the path ops take them, without copying."""
        arrays = (*self.seeds, *(self.hidden or (None, None)), self.before)
        return ops.PathQueries._make(None if x is None else torch.from_numpy(x) for x in arrays)


class SparseFeatures(NamedTuple):
    """Feature `columns[i]` of the entity `entities[i]` in query `queries[i]` is `values[i]`."""

    queries: Ids
    entities: Ids
    columns: Ids
    values: np.ndarray

    def to_matrix(self, rows: Ids, column_count: int) -> "csr_array":
        """Returns [len(rows), column_count]: the features of each (query, entity) in `rows`."""
        from scipy.sparse import csr_array

        keys = compute_pair_keys(rows)
        order = np.argsort(keys)
        indices = find_sorted_indices(keys[order], self.queries << 32 | self.entities)
        is_found = indices >= 0
        coordinates = order[indices[is_found]], self.columns[is_found]
        return csr_array(
            (self.values[is_found], coordinates), (len(rows), column_count), np.float32
        )


class IndependentFeatures:
    """The query-independent features of a graph: walks that start from all entities at once.

    Attributes:
        paths: [paths, steps]. Hidden triples can be subtracted only from one-step features, so
            two-step paths need times.
        column_count: a column for each path and, with times, for each relation's popularity in
            each of the latest periods.
        get_matrix: maps (time limit or None, roots) to the cached features [entities, columns].
    """

    def __init__(self, context: GraphContext) -> None:
        self._graph, self._entity_count = context.get_path_graph(), context.entity_count
        self._times, self._triples = context.times, context.triples
        self._relation_count = context.relation_count
        steps = torch.arange(2 * context.relation_count)
        self.paths = steps[:, None]
        if context.times is not None and len(steps) ** 2 <= _MAX_INDEPENDENT_PATHS:
            self.paths = torch.cartesian_prod(torch.cat([torch.tensor([-1]), steps]), steps).flip(1)
        recent_count = 0 if context.times is None else _RECENT_PERIOD_COUNT * len(steps)
        self.column_count = len(self.paths) + recent_count
        self.get_matrix = lru_cache(maxsize=_MAX_PERIOD_COUNT + 3)(self._compute_matrix)

    def _compute_matrix(self, before: float | None, roots: int) -> "csr_array":
        from scipy.sparse import csr_array

        all_entities = ops.PathQueries(
            torch.arange(self._entity_count),
            torch.tensor([0, self._entity_count]),
            before=None if before is None else torch.tensor([before], dtype=torch.float64),
        )
        walks = ops.path_walk(self._graph, all_entities, self.paths)
        columns = walks.paths.repeat_interleave(walks.offsets.diff()).numpy()
        values = apply_roots(walks.probabilities.numpy() * self._entity_count, roots)
        shape = (self._entity_count, self.column_count)
        matrix = csr_array((values, (walks.entities.numpy(), columns)), shape)
        return matrix if self._times is None else matrix + self._compute_recency(before)

    def _compute_recency(self, before: float | None) -> "csr_array":
        """Each entity's share of a relation's edges, in each period that precedes `before`."""
        from scipy.sparse import csr_array

        assert self._times is not None
        starts, step_count = self._period_starts, 2 * self._relation_count
        current = np.searchsorted(starts, np.inf if before is None else before, "right")
        lags = current - 1 - np.searchsorted(starts, self._times, "right")
        is_recent = (lags >= 0) & (lags < _RECENT_PERIOD_COUNT)
        heads, relations, tails = self._triples[is_recent].T
        columns = len(self.paths) + lags[is_recent] * step_count + relations
        columns = np.concatenate([columns, columns + self._relation_count])
        shares = self._entity_count / np.bincount(columns)[columns]
        shape = (self._entity_count, self.column_count)
        matrix = csr_array((shares, (np.concatenate([tails, heads]), columns)), shape)
        matrix.data = apply_roots(matrix.data, _RECENCY_ROOTS)
        return matrix

    def group_by_period(self, queries: PathQueryBatch, roots: int) -> list[tuple[Ids, "csr_array"]]:
        """Returns the indices of queries that see the same triples, with their feature matrix."""
        if queries.before is None:
            return [(np.arange(queries.size), self.get_matrix(None, roots))]
        starts = self._period_starts
        query_starts = starts[np.searchsorted(starts, queries.before, "right") - 1]
        return [
            (np.flatnonzero(query_starts == start), self.get_matrix(start, roots))
            for start in np.unique(query_starts)
        ]

    @cached_property
    def _period_starts(self) -> np.ndarray:
        """A query gets the features of its period's start, since each time needs a full walk."""
        assert self._times is not None
        times = np.unique(self._times[np.isfinite(self._times)])
        end = np.nextafter(times[-1:], np.inf)
        return np.concatenate([[-np.inf], times[:: 1 + len(times) // _MAX_PERIOD_COUNT], end])


def get_independent_features(context: GraphContext) -> IndependentFeatures:
    """Returns the query-independent features that `context` caches."""
    return context.get_cached(IndependentFeatures, lambda: IndependentFeatures(context))


def compute_hidden_corrections(
    context: GraphContext, queries: PathQueryBatch, roots: int
) -> SparseFeatures | None:
    """Returns what to add to the query-independent features so that they leak no hidden triple."""
    if queries.hidden is None or len(queries.hidden.ids) == 0:
        return None
    triples = context.with_inverses(queries.hidden.ids)
    query_ids = np.tile(queries.hidden.get_row_ids(), 2)
    probabilities = 1 / context.tail_index.count_answers(triples[:, :2])
    coordinates, inverse_indices = np.unique(
        np.column_stack([query_ids, triples[:, 2], triples[:, 1]]), axis=0, return_inverse=True
    )
    matrix = get_independent_features(context).get_matrix(None, 0)
    totals = matrix[coordinates[:, 1], coordinates[:, 2]]
    remainders = totals - np.bincount(inverse_indices, probabilities)
    remainders[remainders < 1e-5 * totals] = 0  # rounding error, which a root would amplify
    values = apply_roots(remainders, roots) - apply_roots(totals, roots)
    return SparseFeatures._make([*coordinates.T, values])


def apply_roots(values: np.ndarray, roots: int) -> np.ndarray:
    """Returns `values` in float32, after taking the square root `roots` times."""
    return values.astype(np.float32) ** np.float32(0.5**roots)


def compute_pair_features(queries: PathQueryBatch, pairs: Ids) -> SparseFeatures:
    """Returns an indicator feature for each of `pairs` [n, 2], the sorted (context, entity) rows.

    A pair applies to the queries that have its context, or to all if that is `ANY_QUERY`.
    """
    query_ids = np.append(queries.contexts.get_row_ids(), np.arange(queries.size))
    contexts = np.append(queries.contexts.ids, np.full(queries.size, ANY_QUERY))
    starts, ends = (np.searchsorted(pairs[:, 0], contexts, side) for side in ("left", "right"))
    columns = RaggedArray.from_ranges(starts, ends - starts)
    ones = np.ones(len(columns.ids), np.float32)
    return SparseFeatures(
        query_ids[columns.get_row_ids()], pairs[columns.ids, 1], columns.ids, ones
    )
