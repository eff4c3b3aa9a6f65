"""text(e, r) = sum_w n(e, w) I(r, w) W_w / sum_w n(e, w) I(r, w), without a row per word."""

from typing import Any

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import Pooling
from kgfast.ops.core import checks
from kgfast.ops.core.autograd import reject_double_backward
from kgfast.ops.core.memory import allocate_zero_gradient
from kgfast.ops.core.registry import define_differentiable, define_op, get_backend
from kgfast.ops.graph import Graph

WEIGHTINGS = ("mean", "table", "factored")


def description_pool(
    descriptions: Graph,
    word_vectors: Tensor,
    entities: Tensor,
    relations: Tensor | None = None,
    importance: Tensor | None = None,
    weighting: str = "mean",
) -> Tensor:
    """Computes the weighted mean of the word embeddings in each entity's description.

    Args:
        descriptions: each entity's word ids as its `neighbours`, and their counts as `weights`.
        word_vectors: [words, width]
        entities: [rows], entity ids.
        relations: [rows], relation ids; required with `importance`.
        importance: for "table", [relations, words] of log I(r, w). For "factored",
            [relations, width] of P_r, where I(r, w) = exp(P_r . W_w).
        weighting: "mean", "table" or "factored".

    Returns:
        [rows, width], float32, with first derivatives for `word_vectors` and `importance`. An
        entity without words gives zeros.
    """
    return torch.ops.kgfast.description_pool(
        *descriptions[:3], word_vectors, entities, relations, importance, weighting
    )


def _check_pooling(
    offsets: Tensor,
    words: Tensor,
    counts: Tensor | None,
    word_vectors: Tensor,
    entities: Tensor,
    relations: Tensor | None,
    importance: Tensor | None,
    weighting: str,
) -> Pooling:
    checks.require(weighting in WEIGHTINGS, f"weighting must be in {WEIGHTINGS}, not {weighting!r}")
    vectors = checks.to_float32("word_vectors", word_vectors, offsets, None, None)
    checks.require(vectors.numel() > 0, "word_vectors is empty")
    entities = checks.to_int64("entities", entities, offsets, None)
    checks.require(
        (importance is None) == (weighting == "mean"),
        'importance is required unless weighting is "mean", which takes none',
    )
    if importance is not None:
        if relations is None or importance.numel() == 0:
            raise ValueError("importance must not be empty, and needs relations")
        relations = checks.to_int64("relations", relations, offsets, len(entities))
        width = vectors.shape[weighting == "factored"]
        importance = checks.to_float32("importance", importance, offsets, None, width)
    return (
        Graph(offsets, words, counts).validate(limit=len(vectors)),
        vectors,
        entities,
        None if importance is None else relations,
        importance,
        weighting == "factored",
    )


def _allocate_outputs(
    offsets: Tensor,
    words: Tensor,
    counts: Tensor | None,
    word_vectors: Tensor,
    entities: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor]:
    out = word_vectors.new_empty((entities.shape[0], word_vectors.shape[1]), dtype=torch.float32)
    return out, out.new_empty(entities.shape[0])


def _pool_words(
    offsets: Tensor,
    words: Tensor,
    counts: Tensor | None,
    word_vectors: Tensor,
    entities: Tensor,
    relations: Tensor | None,
    importance: Tensor | None,
    weighting: str,
) -> tuple[Tensor, Tensor]:
    pooling = _check_pooling(
        offsets, words, counts, word_vectors, entities, relations, importance, weighting
    )
    out, log_totals = _allocate_outputs(offsets, words, counts, word_vectors, entities)
    (backend := get_backend(out)).kernels.description_pool(pooling, out, log_totals)
    backend.check_faults()
    return out, log_totals


def _pool_words_backward(
    offsets: Tensor,
    words: Tensor,
    counts: Tensor | None,
    word_vectors: Tensor,
    entities: Tensor,
    relations: Tensor | None,
    importance: Tensor | None,
    weighting: str,
    out: Tensor,
    log_totals: Tensor,
    upstream: Tensor,
    d_vectors: Tensor,
    d_importance: Tensor | None,
) -> None:
    pooling = _check_pooling(
        offsets, words, counts, word_vectors, entities, relations, importance, weighting
    )
    out = checks.to_float32("out", out, offsets, len(entities), word_vectors.shape[1])
    upstream = checks.to_float32("upstream", upstream, offsets, *out.shape)
    log_totals = checks.to_float32("log_totals", log_totals, offsets, len(entities))
    checks.check_writable("d_vectors", d_vectors, word_vectors)
    checks.require((importance is None) == (d_importance is None), "importance needs d_importance")
    if importance is not None and d_importance is not None:
        checks.check_writable("d_importance", d_importance, importance)
    get_backend(out).kernels.description_pool_backward(
        pooling, out, log_totals, upstream, d_vectors, d_importance
    )


class DescriptionPool(torch.autograd.Function):
    """The autograd formula of `description_pool`.

    With `in_place`, the backward pass adds directly to the existing `.grad` of `word_vectors` and
    `importance`, which saves the trainer a zeroed table on every step.
    """

    @staticmethod
    def forward(
        ctx: Any,
        offsets: Tensor,
        words: Tensor,
        counts: Tensor | None,
        word_vectors: Tensor,
        entities: Tensor,
        relations: Tensor | None,
        importance: Tensor | None,
        weighting: str,
        in_place: bool,
    ) -> Tensor:
        tensors = (offsets, words, counts, word_vectors, entities, relations, importance)
        out, log_totals = torch.ops.kgfast.pooled_words(*tensors, weighting)
        ctx.save_for_backward(*tensors, out, log_totals)
        ctx.weighting, ctx.parameters = weighting, (word_vectors, importance) if in_place else None
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        reject_double_backward("description_pool")
        *descriptions, word_vectors, entities, relations, importance, out, log_totals = (
            ctx.saved_tensors
        )
        gradients = [
            None
            if table is None
            else table.grad
            if ctx.parameters
            else allocate_zero_gradient(table.shape, out)
            for table in ctx.parameters or (word_vectors, importance)
        ]
        torch.ops.kgfast.pooled_words_backward_(
            *descriptions,
            word_vectors,
            entities,
            relations,
            importance,
            ctx.weighting,
            out,
            log_totals,
            upstream,
            *gradients,
        )
        d_vectors, d_importance = (None, None) if ctx.parameters else gradients
        return None, None, None, d_vectors, None, None, d_importance, None, None


_POOLING_SCHEMA = (
    "Tensor offsets, Tensor words, Tensor? counts, Tensor word_vectors, Tensor entities,"
    " Tensor? relations, Tensor? importance, str weighting"
)
define_differentiable(
    f"description_pool({_POOLING_SCHEMA}) -> Tensor",
    lambda *arguments: DescriptionPool.apply(*arguments, False),
)
define_op(f"pooled_words({_POOLING_SCHEMA}) -> (Tensor, Tensor)", _pool_words, _allocate_outputs)
define_op(
    f"pooled_words_backward_({_POOLING_SCHEMA}, Tensor out, Tensor log_totals, Tensor upstream,"
    " Tensor(a!) d_vectors, Tensor(b!)? d_importance) -> ()",
    _pool_words_backward,
    lambda *_: None,
)
