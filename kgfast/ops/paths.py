"""Path-constrained random walks: h_PR(e) = the sum of h_P(e') / |R(e')| over edges R(e', e).

These run only on the CPU: a query's walk is a sequence of small, irregular steps.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgfast.ops.backends.kernels import PathEdges, PathSeeds, Ragged
from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_op, get_host_backend
from kgfast.ops.graph import Graph, compute_group_offsets, compute_offsets

PATH_END = -1
MAX_PATH_LENGTH = 16


class PathGraph(NamedTuple):
    """Triples and their inverses, sorted by node and relation. A run is one such pair's edges.

    Attributes:
        node_offsets: [nodes + 1], each node's runs.
        run_relations: [runs]. The inverse of relation r is r + `relations`.
        run_offsets: [runs + 1], each run's edges.
        neighbours: [edges]
        times: [edges], float64, ascending within each run.
        relations: the number of relations, inverses not counted.
    """

    node_offsets: Tensor
    run_relations: Tensor
    run_offsets: Tensor
    neighbours: Tensor
    times: Tensor | None
    relations: int

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return len(self.node_offsets) - 1


class PathQueries(NamedTuple):
    """The start of each walk, and the edges that it must not use.

    Attributes:
        seeds: [queries], entity ids; or [seeds] with `seed_offsets`.
        seed_offsets: [queries + 1], each query's seeds.
        hidden: [queries, 3], triples that a query cannot follow in either direction; or
            [triples, 3] with `hidden_offsets`.
        hidden_offsets: [queries + 1], each query's hidden triples.
        before: [queries]; a query follows only edges whose time is less than this.
    """

    seeds: Tensor
    seed_offsets: Tensor | None = None
    hidden: Tensor | None = None
    hidden_offsets: Tensor | None = None
    before: Tensor | None = None


class PathWalks(NamedTuple):
    """A CSR matrix with a row for each (query, path) pair that reaches an entity.

    Attributes:
        queries: [rows], query indices.
        paths: [rows], path indices.
        offsets: [rows + 1], each row's entries, which are unordered.
        entities: [entries]
        probabilities: [entries]
    """

    queries: Tensor
    paths: Tensor
    offsets: Tensor
    entities: Tensor
    probabilities: Tensor


def path_graph(facts: Tensor, nodes: int, relations: int, times: Tensor | None = None) -> PathGraph:
    """Indexes triples for the path ops.

    Args:
        facts: [triples, 3] of head, relation and tail ids.
        nodes: the number of entities.
        relations: the number of relations.
        times: [triples], timestamps for `PathQueries.before`.

    Returns:
        The graph with inverse edges added, on the CPU.
    """
    checks.check_shape("facts", facts, facts, (None, 3))
    checks.require(
        0 < nodes <= checks.MAX_NODE_COUNT and 0 < relations < 2**30,
        "nodes must lie in [1, 2^31), and relations in [1, 2^30)",
    )
    checks.check_range("facts", facts[:, ::2], nodes)
    checks.check_range("facts", facts[:, 1], relations)
    heads, relation_ids, tails = facts.cpu().long().T
    keys = torch.cat(
        [heads * 2 * relations + relation_ids, (2 * tails + 1) * relations + relation_ids]
    )
    if times is None:
        order = keys.argsort(stable=True)
    else:
        checks.check_shape("times", times, facts, (len(facts),))
        checks.require(not times.isnan().any(), "times must not hold NaN")
        times = times.cpu().double().repeat(2)
        order = torch.from_numpy(np.lexsort((times.numpy(), keys.numpy())))
        times = times[order]
    runs, sizes = keys[order].unique_consecutive(return_counts=True)
    return PathGraph(
        compute_group_offsets(runs // (2 * relations), nodes),
        (runs % (2 * relations)).int(),
        compute_offsets(sizes),
        torch.cat([tails, heads])[order].int(),
        times,
        relations,
    )


def path_walk(graph: PathGraph, queries: PathQueries, paths: Tensor, budget: int = 0) -> PathWalks:
    """Computes where each query's walk along each path ends, from a uniform start on its seeds.

    Args:
        graph: from `path_graph`.
        queries: the seeds, with optional hidden triples and time limits.
        paths: [paths, max length] of relation ids, padded with -1.
        budget: 0 is exact. Otherwise a step over more edges than this samples the lightest, so
            that it visits at most `budget` + 1 of them. Each probability h stays unbiased, with a
            standard deviation of about sqrt(n h / budget) after n steps.

    Returns:
        The nonzero probabilities.
    """
    return PathWalks(*torch.ops.kgfast.path_walk(*graph, *queries, paths, budget))


def add_path_scores_(
    scores: Tensor,
    graph: PathGraph,
    queries: PathQueries,
    paths: Tensor,
    weights: Tensor,
    budget: int = 0,
    roots: int = 0,
) -> Tensor:
    """Adds each path's weight times its feature to `scores`, without storing the features.

    Args:
        scores: [queries, nodes], contiguous float32; updated in place.
        graph, queries, paths, budget: as in `path_walk`.
        weights: [paths]
        roots: a feature is the walk's probability after this many square roots.

    Returns:
        `scores`.
    """
    torch.ops.kgfast.add_path_scores_(*graph, *queries, paths, budget, weights, roots, scores)
    return scores


def to_ragged(
    name: str, ids: Tensor, offsets: Tensor | None, like: Tensor, count: int | None, *row_shape: int
) -> Ragged:
    """Validates `count` lists of ids. Without `offsets`, each list is one row of `ids`."""
    offsets = torch.arange(len(ids) + 1) if offsets is None else offsets
    offsets = checks.to_int64(
        f"{name} offsets", offsets, like, None if count is None else count + 1
    )
    checks.require(len(offsets) > 0, f"{name} offsets must have queries + 1 entries")
    row_count = None if len(offsets) > 1 else 0
    return Ragged(offsets, checks.to_int64(name, ids, like, row_count, *row_shape).view(-1))


def check_queries(graph: PathGraph, queries: PathQueries) -> tuple[PathEdges, PathSeeds, int]:
    """Returns the graph and the queries as the kernels read them, and the number of queries."""
    like = graph.node_offsets
    checks.require(like.is_cpu, "the path ops take only CPU tensors")
    checks.require(0 < graph.relations < 2**30, "relations must lie in [1, 2^30)")
    runs = Graph(like, graph.run_relations).validate(limit=2 * graph.relations)
    checks.check_shape("run_offsets", graph.run_offsets, like, (len(runs.neighbours) + 1,))
    edges = Graph(graph.run_offsets, graph.neighbours).validate(limit=max(1, graph.nodes))
    seeds = to_ragged("seeds", queries.seeds, queries.seed_offsets, like, None)
    count = len(queries.seeds if queries.seed_offsets is None else queries.seed_offsets[1:])
    hidden, times, before = Ragged(), None, None
    if queries.hidden is not None:
        hidden = to_ragged("hidden", queries.hidden, queries.hidden_offsets, like, count, 3)
    if queries.before is not None:
        if graph.times is None:
            raise ValueError("before needs a graph with times")
        checks.check_shape("times", graph.times, like, (len(edges.neighbours),))
        checks.check_shape("before", queries.before, like, (count,))
        checks.require(not queries.before.isnan().any(), "before must not hold NaN")
        times, before = graph.times.double().contiguous(), queries.before.double().contiguous()
    return (runs, edges, times, graph.relations), (seeds, hidden, before), count


def check_paths(graph: PathGraph, paths: Tensor, budget: int) -> tuple[Tensor, int]:
    """Returns `paths` and `budget` as the kernels read them."""
    paths = checks.to_int64("paths", paths, graph.node_offsets, None, None)
    checks.require(paths.shape[1] <= MAX_PATH_LENGTH, f"a path has at most {MAX_PATH_LENGTH} steps")
    checks.require(0 <= budget < 2**31, "budget must lie in [0, 2^31)")
    return paths, budget


def check_path_weights(paths: Tensor, weights: Tensor, roots: int) -> tuple[Tensor, int]:
    """Returns `weights` and `roots` as the kernels read them."""
    checks.require(0 <= roots <= 8, "roots must lie in [0, 8]")
    return checks.to_float32("weights", weights, paths, len(paths)), roots


def allocate_dynamic(like: Tensor, *dtypes: torch.dtype) -> tuple[Tensor, ...]:
    """Returns a fake vector of data-dependent size for each dtype."""
    context = torch.library.get_ctx()
    return tuple(like.new_empty(context.new_dynamic_size(), dtype=dtype) for dtype in dtypes)


def _path_walk(
    graph: PathGraph, queries: PathQueries, paths: Tensor, budget: int
) -> tuple[Tensor, ...]:
    edges, seeds, _ = check_queries(graph, queries)
    arrays = get_host_backend().kernels.path_walk(edges, seeds, check_paths(graph, paths, budget))
    rows, entities, probabilities = map(torch.from_numpy, arrays)
    query_ids, path_ids, sizes = (column.clone() for column in rows.view(-1, 3).T.contiguous())
    return query_ids, path_ids, compute_offsets(sizes), entities, probabilities


def _add_path_scores(
    graph: PathGraph,
    queries: PathQueries,
    paths: Tensor,
    budget: int,
    weights: Tensor,
    roots: int,
    scores: Tensor,
) -> None:
    edges, seeds, query_count = check_queries(graph, queries)
    checks.check_writable("scores", scores, graph.node_offsets, query_count, graph.nodes)
    torch.autograd.graph.increment_version(scores)
    get_host_backend().kernels.path_scores(
        edges,
        seeds,
        check_paths(graph, paths, budget),
        check_path_weights(paths, weights, roots),
        scores,
    )


QUERY_SCHEMA = (
    "Tensor node_offsets, Tensor run_relations, Tensor run_offsets, Tensor neighbours,"
    " Tensor? times, int relations, Tensor seeds, Tensor? seed_offsets, Tensor? hidden,"
    " Tensor? hidden_offsets, Tensor? before"
)
SCORING_SCHEMA = f"{QUERY_SCHEMA}, Tensor paths, int budget, Tensor weights, int roots"
define_op(
    f"path_walk({QUERY_SCHEMA}, Tensor paths, int budget)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _path_walk,
    lambda graph, *_: allocate_dynamic(
        graph.node_offsets, *[torch.int64] * 3, torch.int32, torch.float32
    ),
    groups=(PathGraph, PathQueries),
)
define_op(
    f"add_path_scores_({SCORING_SCHEMA}, Tensor(a!) scores) -> ()",
    _add_path_scores,
    lambda *_: None,
    groups=(PathGraph, PathQueries),
)
