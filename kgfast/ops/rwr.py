"""Random walk with restart, or personalized PageRank.

It solves r = c u + (1 - c) P' r, where a dangling node returns its mass to the seeds u.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.backends.cpu import CpuBackend
from kgfast.ops.backends.kernels import Ragged, RwrOutputs, Seeds, TransposedGraph
from kgfast.ops.core import checks
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.core.registry import allocate_layout, define_op, get_backend, get_host_backend
from kgfast.ops.graph import GRAPH_SCHEMA, Graph

MIN_RESTART = 0.001


class Related(NamedTuple):
    """The result of `rwr`.

    Attributes:
        scores: [sets, nodes]; with `top`, [sets, top] in descending order.
        ids: with `top`, [sets, top], the nodes of those scores. Unreachable nodes are omitted, and
            a row with too few nodes ends in ids of -1 and scores of 0.
        errors: [sets], a bound on the L1 error of each set's scores over all the nodes.
    """

    scores: Tensor
    ids: Tensor
    errors: Tensor


def rwr_plan(graph: Graph, relation_weights: Tensor | None = None) -> tuple[Tensor, ...]:
    """Transposes a graph and sorts it by in-degree, once for many calls of `rwr`.

    Args:
        graph: the graph.
        relation_weights: [relations], factors on the edges' weights.

    Returns:
        Tensors to pass as `plan`, with the same `graph` and `relation_weights`.
    """
    return torch.ops.kgfast.rwr_plan(*graph, relation_weights)


def rwr(
    graph: Graph,
    seeds: Tensor,
    seed_offsets: Tensor | None = None,
    *,
    seed_weights: Tensor | None = None,
    relation_weights: Tensor | None = None,
    restart: float = 0.15,
    tolerance: float = 1e-6,
    top: int | None = None,
    allowed: Tensor | None = None,
    local: bool = False,
    plan: Sequence[Tensor] = (),
) -> Related:
    """Computes personalized PageRank for each set of seed nodes.

    Args:
        graph: the graph, with optional edge weights and relations.
        seeds: [sets], one node for each set; or [seeds] with `seed_offsets`. One set of all the
            nodes gives PageRank.
        seed_offsets: [sets + 1]. Set i is `seeds[seed_offsets[i]:seed_offsets[i + 1]]`.
        seed_weights: shaped like `seeds`. By default a set's seeds have equal weights.
        relation_weights: [relations], factors on the edges' weights.
        restart: the restart probability at each step, in [0.001, 1].
        tolerance: the maximum L1 error of a set's scores, whatever the size of the graph.
        top: returns only this many of each set's highest scores.
        allowed: [nodes], bool; with `top`, the nodes that may be listed.
        local: uses forward push, which visits only nodes near the seeds, and stops once no node's
            residual exceeds `tolerance` per edge. `errors` reports the missing mass.
        plan: the result of `rwr_plan` for this graph and these relation weights.

    Returns:
        The scores, their node ids with `top`, and a bound on each set's error.
    """
    checks.require(top is None or top >= 1, f"top must be at least 1, not {top}")
    return Related(
        *torch.ops.kgfast.rwr(
            *graph, relation_weights, seeds, seed_offsets, seed_weights,
            restart, tolerance, top or 0, allowed, local, list(plan),
        )
    )  # fmt: skip


def _check_relation_weights(graph: Graph, relation_weights: Tensor | None) -> Tensor | None:
    if relation_weights is None:
        return None
    checks.require(graph.relations is not None, "relation_weights need the graph's relations")
    factors = checks.to_weights("relation_weights", relation_weights, graph.offsets, None)
    checks.require(len(factors) > 0, "relation_weights is empty")
    return factors


def _get_plan_layout(graph: Graph, factors: Tensor | None) -> list[tuple[tuple[int], torch.dtype]]:
    edge_count = graph.neighbours.shape[0]
    is_weighted = graph.weights is not None or factors is not None
    return [
        ((graph.nodes + 1,), torch.int64),  # offsets
        ((edge_count,), torch.int32),  # sources
        ((edge_count if is_weighted else 0,), torch.float32),  # transition weights
        ((graph.nodes,), torch.float32),  # divisors
        ((graph.nodes,), torch.int32),  # row_nodes
        ((graph.nodes,), torch.int32),  # node_rows
        ((0 if factors is None else factors.shape[0],), torch.float32),  # relation weights
    ]


def _create_plan(graph: Graph, factors: Tensor | None) -> list[Tensor]:
    """Runs on the CPU for either device, since it is a counting sort that happens once."""
    if factors is not None and graph.relations is not None:
        # Scaled to at most 1, so that no product overflows.
        scaled = factors / factors.max().clamp(min=torch.finfo(torch.float32).tiny)
        weights = scaled[checks.check_range("relations", graph.relations, len(factors))]
        graph = graph._replace(weights=weights * (1 if graph.weights is None else graph.weights))
    plan = [
        allocate_huge_pages(*part, torch.device("cpu")) for part in _get_plan_layout(graph, factors)
    ]
    kernel_outputs = (part if len(part) else None for part in plan[:-1])
    if factors is not None:
        plan[-1].copy_(factors)  # identifies the weights that the plan was made for
    get_host_backend().kernels.reverse_edges(
        graph._replace(relations=None).to("cpu"), *kernel_outputs
    )
    return [part.to(graph.offsets.device) for part in plan]


def _rwr_plan(graph: Graph, relation_weights: Tensor | None) -> tuple[Tensor, ...]:
    graph = graph.validate()
    return tuple(_create_plan(graph, _check_relation_weights(graph, relation_weights)))


def _load_plan(graph: Graph, factors: Tensor | None, plan: Sequence[Tensor]) -> TransposedGraph:
    plan = [part.contiguous() for part in plan] or _create_plan(graph, factors)
    actual = [(part.shape, part.dtype, part.device) for part in plan]
    expected = [(*part, graph.offsets.device) for part in _get_plan_layout(graph, factors)]
    matches = actual == expected and (factors is None or factors.equal(plan[-1]))
    checks.require(matches, "the plan was made for another graph, or other relation weights")
    offsets, sources, weights, *rest = plan[:-1]
    return TransposedGraph((offsets, sources, weights if len(weights) else None, None), *rest)


def _normalize_seeds(
    graph: Graph, seeds: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> tuple[Ragged, Tensor]:
    like = graph.offsets
    seeds = checks.to_int64("seeds", seeds, like, None)
    if weights is not None:
        weights = checks.to_weights("seed_weights", weights, like, len(seeds)).double()
    if offsets is None:
        offsets = torch.arange(len(seeds) + 1, device=like.device)
        if weights is None:
            return Ragged(offsets, seeds), torch.ones_like(seeds, dtype=torch.float32)
    offsets = checks.to_int64("seed_offsets", offsets, like, None)
    checks.require(len(offsets) > 0, "seed_offsets must have sets + 1 entries")
    set_indices = Graph(offsets, seeds).get_sources()
    weights = torch.ones_like(seeds, dtype=torch.float64) if weights is None else weights
    totals = weights.new_zeros(len(offsets) - 1).index_add_(0, set_indices, weights)
    checks.require(bool((totals > 0).all()), "every set needs a seed with a weight above 0")
    return Ragged(offsets, seeds), (weights / totals[set_indices]).float()


def _rwr(
    graph: Graph,
    relation_weights: Tensor | None,
    seeds: Tensor,
    seed_offsets: Tensor | None,
    seed_weights: Tensor | None,
    restart: float,
    tolerance: float,
    top: int,
    allowed: Tensor | None,
    local: bool,
    plan: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    graph = graph.validate()
    factors = _check_relation_weights(graph, relation_weights)
    checks.require(graph.nodes > 0, "the graph has no nodes")
    checks.require(MIN_RESTART <= restart <= 1, f"restart must lie in [{MIN_RESTART}, 1]")
    checks.require(1e-12 <= tolerance <= 1, "tolerance must lie in [1e-12, 1]")
    checks.require(top > 0 or (top == 0 and allowed is None), "allowed needs top, of at least 1")
    if allowed is not None:
        allowed = checks.to_mask("allowed", allowed, graph.offsets, graph.nodes)
    seed_sets = Seeds(
        *_normalize_seeds(graph, seeds, seed_offsets, seed_weights), restart, tolerance
    )
    scores, keys, errors = _allocate_outputs(graph, seeds, seed_offsets, top)
    outputs = RwrOutputs(None if top else scores, keys if top else None, allowed, errors)
    backend = get_backend(graph.offsets)
    if len(errors) == 0:
        return scores, keys, errors
    # Forward push is sequential, so a GPU solves the whole graph instead.
    if local and isinstance(backend, CpuBackend):
        scores.zero_()
        backend.kernels.rwr_push(graph, factors, seed_sets, outputs)
    else:
        backend.solve_rwr(_load_plan(graph, factors, plan), seed_sets, outputs)
    backend.check_faults()
    return (*backend.split_keys(keys, missing_score=0), errors) if top else (scores, keys, errors)


def _allocate_outputs(
    graph: Graph, seeds: Tensor, seed_offsets: Tensor | None, top: int
) -> tuple[Tensor, Tensor, Tensor]:
    set_count = seeds.shape[0] if seed_offsets is None else seed_offsets.shape[0] - 1
    return (
        graph.offsets.new_empty((set_count, top or graph.nodes), dtype=torch.float32),
        graph.offsets.new_empty((set_count, top), dtype=torch.int64),
        graph.offsets.new_empty(set_count, dtype=torch.float32),
    )


define_op(
    f"rwr_plan({GRAPH_SCHEMA}, Tensor? relation_weights) -> ({', '.join(['Tensor'] * 7)})",
    _rwr_plan,
    lambda graph, relation_weights: allocate_layout(
        graph.offsets, _get_plan_layout(graph, relation_weights)
    ),
    groups=(Graph,),
)
define_op(
    f"rwr({GRAPH_SCHEMA}, Tensor? relation_weights, Tensor seeds, Tensor? seed_offsets,"
    " Tensor? seed_weights, float restart, float tolerance, int top, Tensor? allowed, bool local,"
    " Tensor[] plan) -> (Tensor, Tensor, Tensor)",
    _rwr,
    lambda graph, relation_weights, seeds, seed_offsets, weights, restart, tolerance, top, *_: (
        _allocate_outputs(graph, seeds, seed_offsets, top)
    ),
    groups=(Graph,),
)
