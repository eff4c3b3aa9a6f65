"""The fused softmax loss and N3 penalty, which accumulate into existing gradient tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import NO_DROPOUT, Gradients, RowLosses, Sampling, Targets
from kgfast.ops.core import checks
from kgfast.ops.core.registry import allocate_scalar, define_op, get_backend

NO_TARGET = -100


def compute_mean_softmax_loss(
    query: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    gradients: Gradients,
    smoothing: float,
    scale: float,
    sampling: Sampling,
    fast: bool,
    sets: Tensor | None = None,
    members: Tensor | None = None,
    dependent_jobs: Sequence[Callable[[], None]] = (),
) -> Tensor:
    """Returns `scale` times the mean loss over all targets, of which a row may have several.

    With `sets`, row i's only classes are its targets and those true in `members[:, sets[i]]`.
    `dependent_jobs` are as in `Backend.compute_softmax_loss`.
    """
    if sets is not None:
        if members is None or members.numel() == 0 or smoothing != 0:
            raise ValueError("sets needs a non-empty members, and a label_smoothing of 0")
        sets = checks.to_int64("sets", sets, query, len(query))
        members = checks.to_mask("members", members, query, len(weight), None)
    backend, (weights, *losses) = get_backend(query), query.new_empty(3, query.shape[0]).unbind()
    backend.kernels.target_weights(target, scale, weights, None, None)
    targets = Targets(target, NO_TARGET, weights, smoothing, sets, members)
    backend.compute_softmax_loss(
        query, weight, bias, targets, RowLosses(*losses), gradients, sampling, fast, dependent_jobs
    )
    return weights.dot(losses[0])


def compute_n3_penalty(
    tables: Sequence[Tensor],
    gradients: Sequence[Tensor],
    first: Tensor,
    second: Tensor,
    target: Tensor,
    strength: float,
    is_complex: bool,
) -> Tensor:
    """Computes the N3 penalty of a batch, from arguments that are already validated.

    Args:
        tables: the three embedding tables that `first`, `second` and `target` index.
        gradients: a tensor to add to for each table, or empty.
        first, second: [rows]
        target: [rows, max targets], padded with NO_TARGET.
        strength: the penalty's weight.
        is_complex: whether a row holds real parts and then imaginary parts.

    Returns:
        `strength` times the mean over triples of their three embeddings' cubed moduli.
    """
    backend, row_count, slot_count = get_backend(tables[0]), first.shape[0], target.numel()
    scratch = tables[0].new_empty(3 * row_count + 2 * slot_count)
    per_row, per_target, terms = scratch.split_with_sizes(
        [row_count, slot_count, 2 * row_count + slot_count]
    )
    backend.kernels.target_weights(target, strength, None, per_row, per_target)
    for table, ids, weights, penalties, gradient in zip(
        tables,
        (first, second, target.view(-1)),
        (per_row, per_row, per_target),
        terms.split_with_sizes([row_count, row_count, slot_count]),
        gradients or (None,) * 3,
        strict=True,
    ):
        backend.kernels.cubic_penalty(table, ids, weights, is_complex, penalties, gradient)
    return terms.sum()


def _n3_backward(
    entities: Tensor,
    relations: Tensor,
    d_entities: Tensor,
    d_relations: Tensor,
    entity: Tensor,
    relation: Tensor,
    target: Tensor,
    strength: float,
    is_complex: bool,
) -> Tensor:
    entities = checks.to_float32("entities", entities, entities, None, None)
    relations = checks.to_float32("relations", relations, entities, None, None)
    is_even = entities.shape[1] % 2 == relations.shape[1] % 2 == 0
    checks.require(is_even or not is_complex, "complex vectors have an even size")
    checks.check_writable("d_entities", d_entities, entities)
    checks.check_writable("d_relations", d_relations, relations)
    entity = checks.to_int64("entity", entity, entities, None)
    relation = checks.to_int64("relation", relation, entities, entity.shape[0])
    target = checks.to_int64("target", target, entities, entity.shape[0], None)
    return compute_n3_penalty(
        (entities, relations, entities), (d_entities, d_relations, d_entities),
        entity, relation, target, strength, is_complex,
    )  # fmt: skip


def add_rows_(table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Equals `table.index_add_(0, ids, rows)`, and is several times as fast."""
    rows = checks.to_float32("rows", rows, table, ids.shape[0], table.shape[1])
    ids = checks.to_int64("ids", ids, table, None)
    checks.check_writable("table", table, table)
    get_backend(table).kernels.look_up_backward(rows, ids, NO_DROPOUT, table)


def _softmax_backward(
    query: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    d_weight: Tensor,
    d_bias: Tensor | None,
    seed: Tensor,
    smoothing: float,
    scale: float,
    samples: float,
    fast: bool,
    sets: Tensor | None = None,
    members: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    query, weight, bias = checks.to_linear_operands(query, weight, bias, ("query", "candidates"))
    target = checks.to_int64("target", target, query, query.shape[0], None)
    sampling = Sampling(samples, checks.to_int64("seed", seed, query, 1))
    checks.check_writable("d_weight", d_weight, weight)
    if d_bias is not None:
        checks.check_writable("d_bias", d_bias, weight[:, 0] if bias is None else bias)
    d_query = query.new_empty(query.shape)
    gradients = Gradients(d_query, d_weight, d_bias, True)
    return compute_mean_softmax_loss(
        query, weight, bias, target, gradients, smoothing, scale, sampling, fast, sets, members
    ), d_query


# Returns the loss and the query's gradient.
define_op(
    "softmax_backward_(Tensor query, Tensor weight, Tensor? bias, Tensor target,"
    " Tensor(a!) d_weight, Tensor(b!)? d_bias, Tensor seed, float label_smoothing, float scale,"
    " float samples, bool fast, Tensor? sets=None, Tensor? members=None) -> (Tensor, Tensor)",
    _softmax_backward,
    lambda query, *_: (allocate_scalar(query), query.new_empty(query.shape, dtype=torch.float32)),
)
define_op(
    "n3_backward_(Tensor entities, Tensor relations, Tensor(a!) d_entities,"
    " Tensor(b!) d_relations, Tensor entity, Tensor relation, Tensor target, float strength,"
    " bool is_complex) -> Tensor",
    _n3_backward,
    allocate_scalar,
)
