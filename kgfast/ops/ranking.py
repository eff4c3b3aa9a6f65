"""Exact ranks and top-k by the scores query @ candidates.T + bias, in bounded memory."""

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import Filter, Ragged
from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_op, get_backend


def filtered_rank(
    query: Tensor,
    candidates: Tensor | None,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    target_offsets: Tensor | None = None,
    known: Tensor | None = None,
    known_offsets: Tensor | None = None,
    allowed: Tensor | None = None,
    metric: str = "dot",
) -> Tensor:
    """Ranks each target among the candidates that the filter leaves.

    Args:
        query: [queries, width]
        candidates: [candidates, width]; or None, if `query` is [queries, candidates] of scores.
        target: [queries], candidate ids; or [targets] with `target_offsets`.
        bias: [candidates], added to the scores.
        target_offsets: [queries + 1]. Query i has the targets from `target_offsets[i]` up to
            `target_offsets[i + 1]`, and is scored only once.
        known: the ids of candidates to exclude, query by query.
        known_offsets: [queries + 1], the offsets of `known`.
        allowed: [candidates], bool; the others are excluded for every query.
        metric: "dot", or "l1" for the negative L1 distance in place of the product.

    Returns:
        Float64 ranks from 1, shaped like `target`. Ties take the mean rank.

    Raises:
        IndexError: if an id or offset is out of range.
        FloatingPointError: if an input is NaN, infinite, or large enough to overflow.
    """
    return torch.ops.kgfast.filtered_rank(
        query, candidates, target, bias, target_offsets, known, known_offsets, allowed, metric
    )


def top_k(
    query: Tensor,
    candidates: Tensor | None,
    k: int,
    bias: Tensor | None = None,
    *,
    known: Tensor | None = None,
    known_offsets: Tensor | None = None,
    allowed: Tensor | None = None,
    metric: str = "dot",
) -> tuple[Tensor, Tensor]:
    """Selects each query's highest-scoring candidates.

    Args:
        query: [queries, width]
        candidates: [candidates, width]; or None, if `query` is [queries, candidates] of scores.
        k: the number of results per query.
        bias, known, known_offsets, allowed, metric: as in `filtered_rank`.

    Returns:
        Float32 scores and int64 ids, both [queries, k], in descending order of score; lower ids
        come first among ties. A row with fewer than k candidates ends in scores of -inf and ids
        of -1.
    """
    return torch.ops.kgfast.top_k(query, candidates, k, bias, known, known_offsets, allowed, metric)


def _check_operands(
    query: Tensor,
    candidates: Tensor | None,
    bias: Tensor | None,
    known: Tensor | None,
    known_offsets: Tensor | None,
    allowed: Tensor | None,
    metric: str,
) -> tuple[Tensor, Tensor | None, Filter]:
    checks.require(metric in ("dot", "l1"), f'metric must be "dot" or "l1", not {metric!r}')
    if candidates is None:
        query = checks.to_float32("query", query, query, None, None)
        checks.require((count := query.shape[1]) > 0, "there must be at least one candidate")
        bias = None if bias is None else checks.to_float32("bias", bias, query, count)
    else:
        query, candidates, bias = checks.to_linear_operands(
            query, candidates, bias, ("query", "candidates")
        )
        count = candidates.shape[0]
    checks.require(count < 2**32 - 1, "there must be fewer than 2^32 - 1 candidates")
    checks.require((known is None) == (known_offsets is None), "known needs known_offsets")
    if allowed is not None:
        allowed = checks.to_mask("allowed", allowed, query, count)
    ragged = Ragged() if known is None else _to_ragged("known", known, known_offsets, query)
    return query, candidates, (bias, allowed, ragged)


def _to_ragged(name: str, ids: Tensor, offsets: Tensor | None, query: Tensor) -> Ragged:
    if offsets is None:
        unit_offsets = torch.arange(len(query) + 1, device=query.device)
        return Ragged(unit_offsets, checks.to_int64(name, ids, query, len(query)))
    offsets = checks.to_int64(f"{name}_offsets", offsets, query, len(query) + 1)
    return Ragged(offsets, checks.to_int64(name, ids, query, None if len(query) else 0))


def _filtered_rank(
    query: Tensor,
    candidates: Tensor | None,
    target: Tensor,
    bias: Tensor | None = None,
    target_offsets: Tensor | None = None,
    known: Tensor | None = None,
    known_offsets: Tensor | None = None,
    allowed: Tensor | None = None,
    metric: str = "dot",
) -> Tensor:
    query, candidates, filter = _check_operands(
        query, candidates, bias, known, known_offsets, allowed, metric
    )
    targets = _to_ragged("target", target, target_offsets, query)
    ranks = _allocate_ranks(query, candidates, target)
    backend = get_backend(query)
    backend.compute_ranks(query, candidates, metric == "l1", filter, targets, ranks)
    backend.check_faults()
    return ranks


def _top_k(
    query: Tensor,
    candidates: Tensor | None,
    k: int,
    bias: Tensor | None = None,
    known: Tensor | None = None,
    known_offsets: Tensor | None = None,
    allowed: Tensor | None = None,
    metric: str = "dot",
) -> tuple[Tensor, Tensor]:
    query, candidates, filter = _check_operands(
        query, candidates, bias, known, known_offsets, allowed, metric
    )
    checks.require(k >= 0, f"k must not be negative, and is {k}")
    backend = get_backend(query)
    result = backend.select_top_k(query, candidates, metric == "l1", filter, k)
    backend.check_faults()
    return result


def _allocate_ranks(query: Tensor, candidates: Tensor | None, target: Tensor, *_: object) -> Tensor:
    return query.new_empty(target.shape, dtype=torch.float64)


def _fake_top_k(
    query: Tensor, candidates: Tensor | None, k: int, *_: object
) -> tuple[Tensor, Tensor]:
    shape = (query.shape[0], k)
    return query.new_empty(shape, dtype=torch.float32), query.new_empty(shape, dtype=torch.int64)


_FILTER_SCHEMA = (
    "Tensor? known=None, Tensor? known_offsets=None, Tensor? allowed=None, str metric='dot'"
)
define_op(
    "filtered_rank(Tensor query, Tensor? candidates, Tensor target, Tensor? bias=None,"
    f" Tensor? target_offsets=None, {_FILTER_SCHEMA}) -> Tensor",
    _filtered_rank,
    _allocate_ranks,
)
define_op(
    f"top_k(Tensor query, Tensor? candidates, int k, Tensor? bias=None, {_FILTER_SCHEMA})"
    " -> (Tensor, Tensor)",
    _top_k,
    _fake_top_k,
)
