"""Path search and training examples for the path ranking algorithm."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import Ragged
from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_op, get_host_backend
from kgfast.ops.graph import compute_offsets
from kgfast.ops.paths import (
    MAX_PATH_LENGTH,
    QUERY_SCHEMA,
    SCORING_SCHEMA,
    PathGraph,
    PathQueries,
    allocate_dynamic,
    check_path_weights,
    check_paths,
    check_queries,
    to_ragged,
)


class FoundPaths(NamedTuple):
    """The result of `find_paths`.

    Attributes:
        paths: [paths, length] of relation ids, padded with -1.
        supports: [paths], the number of queries for which each path reaches an answer.
        merits: [paths], the sum over those queries of the fourth root of that probability.
    """

    paths: Tensor
    supports: Tensor
    merits: Tensor


class PathExamples(NamedTuple):
    """Candidate rows, by query and with the answers first, and a CSR matrix of their features.

    Attributes:
        query_offsets: [queries + 1], each query's rows.
        entities: [rows]
        counts: [rows], the number of negatives that a row represents; 0 for an answer.
        offsets: [rows + 1], each row's entries.
        paths: [entries], path indices.
        features: [entries]
    """

    query_offsets: Tensor
    entities: Tensor
    counts: Tensor
    offsets: Tensor
    paths: Tensor
    features: Tensor


def get_max_search_length(relations: int) -> int:
    """Returns the longest path that `find_paths` can encode as the digits of a 64-bit integer."""
    return max(n for n in range(MAX_PATH_LENGTH + 1) if (2 * relations + 1) ** n < 2**64)


def find_paths(
    graph: PathGraph,
    queries: PathQueries,
    answers: Ragged,
    length: int,
    least: int = 1,
    budget: int = 2**14,
) -> FoundPaths:
    """Finds the relation paths that lead from queries to their answers, without backtracking.

    Args:
        graph: from `path_graph`.
        queries: the seeds, with optional hidden triples and time limits.
        answers: (offsets [queries + 1], entity ids). With offsets of None, each query has one.
        length: the maximum number of steps.
        least: the minimum number of queries for which a path must reach an answer.
        budget: beyond this many walks per query and step, walks are sampled.

    Returns:
        The paths with their statistics.
    """
    paths, supports, merits = torch.ops.kgfast.find_paths(
        *graph, *queries, *answers, length, budget, least
    )
    return FoundPaths(paths.view(-1, length), supports, merits)


def path_examples(
    graph: PathGraph,
    queries: PathQueries,
    walked: Tensor,
    weights: Tensor,
    answers: Ragged,
    *,
    known: Ragged = Ragged(),  # noqa: B008
    prior: Tensor | None = None,
    allowed: Tensor | None = None,
    budget: int = 0,
    roots: int = 0,
    unreached: int = 0,
    seed: int = 0,
) -> PathExamples:
    """Builds training rows: each query's answers, and its negatives ranked 0, 1, 3, 6, ...

    Args:
        graph, queries, budget: as in `path_walk`.
        walked: [paths, max length] of relation ids, padded with -1.
        weights: [paths], the current weights, which rank the negatives.
        answers: (offsets [queries + 1], entity ids). With offsets of None, each query has one.
        known: further answers, laid out like `answers`, which give no row.
        prior: [nodes], added to the scores. Entities above 0 are ranked even if no path gets there.
        allowed: [nodes], bool: the entities that may be negatives.
        roots: a feature is the walk's probability after this many square roots.
        unreached: the number of further negatives to sample from the unranked entities. If it is
            above 0, a ranking of up to 64 entities is taken whole.
        seed: the seed of that sample.

    Returns:
        The rows and their features.
    """
    scoring = (*graph, *queries, walked, budget, weights, roots)
    return PathExamples(
        *torch.ops.kgfast.path_examples(*scoring, *answers, *known, prior, allowed, unreached, seed)
    )


def _find_paths(
    graph: PathGraph,
    queries: PathQueries,
    answer_offsets: Tensor | None,
    answer_ids: Tensor,
    length: int,
    budget: int,
    min_support: int,
) -> tuple[Tensor, ...]:
    edges, seeds, query_count = check_queries(graph, queries)
    limit = get_max_search_length(graph.relations)
    checks.require(1 <= length <= limit, f"length must lie in [1, {limit}] for this many relations")
    checks.require(budget > 0, "budget must be at least 1")
    answers = to_ragged("answers", answer_ids, answer_offsets, graph.node_offsets, query_count)
    arrays = get_host_backend().kernels.find_paths(
        edges, seeds, answers, length, budget, min_support
    )
    return tuple(map(torch.from_numpy, arrays))


def _path_examples(
    graph: PathGraph,
    queries: PathQueries,
    paths: Tensor,
    budget: int,
    weights: Tensor,
    roots: int,
    answer_offsets: Tensor | None,
    answer_ids: Tensor,
    known_offsets: Tensor | None,
    known: Tensor | None,
    prior: Tensor | None,
    allowed: Tensor | None,
    unreached: int,
    seed: int,
) -> tuple[Tensor, ...]:
    (edges, seeds, query_count), like = check_queries(graph, queries), graph.node_offsets
    negatives = (
        to_ragged("answers", answer_ids, answer_offsets, like, query_count),
        Ragged() if known is None else to_ragged("known", known, known_offsets, like, query_count),
        None if prior is None else checks.to_float32("prior", prior, like, graph.nodes),
        None if allowed is None else checks.to_mask("allowed", allowed, like, graph.nodes),
        unreached,
        seed,
    )
    arrays = get_host_backend().kernels.path_examples(
        edges,
        seeds,
        check_paths(graph, paths, budget),
        check_path_weights(paths, weights, roots),
        negatives,
    )
    row_counts, entities, counts, entry_counts, *entries = map(torch.from_numpy, arrays)
    return compute_offsets(row_counts), entities, counts, compute_offsets(entry_counts), *entries


_ANSWER_SCHEMA = "Tensor? answer_offsets, Tensor answers"
define_op(
    f"find_paths({QUERY_SCHEMA}, {_ANSWER_SCHEMA}, int length, int budget, int least)"
    " -> (Tensor, Tensor, Tensor)",
    _find_paths,
    lambda graph, *_: allocate_dynamic(graph.node_offsets, torch.int64, torch.int64, torch.float32),
    groups=(PathGraph, PathQueries),
)
define_op(
    f"path_examples({SCORING_SCHEMA}, {_ANSWER_SCHEMA}, Tensor? known_offsets, Tensor? known,"
    " Tensor? prior, Tensor? allowed, int unreached, int seed)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _path_examples,
    lambda graph, *_: allocate_dynamic(
        graph.node_offsets, *[torch.int64, torch.int32, torch.float32] * 2
    ),
    groups=(PathGraph, PathQueries),
)
