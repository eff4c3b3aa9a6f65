"""TransE's margin ranking loss: the mean of max(0, margin + f(answer) - f(negative)), where
f(x) = |anchor + relation - x|. On a GPU an invalid index is raised by the next `check_indices`."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.backends.kernels import MarginBatch, MarginOptions
from kgfast.ops.core import checks
from kgfast.ops.core.registry import allocate_scalar, define_op, get_backend
from kgfast.ops.optimizer import create_sparse_table


class Corruptions(NamedTuple):
    """A batch of triples with their negative samples.

    Attributes:
        ids: [triples, 2 + negatives]: each triple's anchor entity, its answer, and negatives.
        relations: [triples], relation ids.
        backward: [triples], bool; true where the anchor is the tail, so the relation is subtracted.
    """

    ids: Tensor
    relations: Tensor
    backward: Tensor


class MarginRules(NamedTuple):
    """The hyperparameters of the margin loss.

    Attributes:
        margin: the required gap between a negative's distance and the answer's.
        norm: 1 or 2, for the L1 or L2 distance.
        unit_length: whether entity embeddings are first scaled to an L2 norm of 1.
        alpha: with text, f is alpha times the entities' distance plus 1 - alpha times the text's.
    """

    margin: float = 1.0
    norm: int = 1
    unit_length: bool = False
    alpha: float = 1.0


class MarginGradients(NamedTuple):
    """The loss and its sparse gradients. A row with no gradient is zero, with the id NO_TARGET.

    Attributes:
        loss: a scalar.
        rows: [triples * (2 + negatives), width], gradients of the entities in `ids`.
        relations: [triples, width], gradients of the relations in `relation_ids`.
        text: the gradient of `text`; [0, width] without text.
        ids: [triples * (2 + negatives)]
        relation_ids: [triples]
    """

    loss: Tensor
    rows: Tensor
    relations: Tensor
    text: Tensor
    ids: Tensor
    relation_ids: Tensor


def margin_gradients(
    entities: Tensor,
    relations: Tensor,
    facts: Corruptions,
    rules: MarginRules,
    text: Tensor | None = None,
) -> MarginGradients:
    """Computes the margin loss of a batch, and a gradient row for each id in it.

    Args:
        entities: [entities, width], embeddings.
        relations: [relations, width], embeddings.
        facts: the triples and their negatives.
        rules: the loss's hyperparameters.
        text: [facts.ids.numel(), width], the description embedding of each id.

    Returns:
        The mean loss over (answer, negative) pairs, and its gradients.
    """
    return MarginGradients(
        *torch.ops.kgfast.margin_gradients(entities, relations, *facts, *rules, text)
    )


def margin_steps_(
    entities: Tensor,
    entity_state: list[Tensor],
    relations: Tensor,
    relation_state: list[Tensor],
    facts: Corruptions,
    rules: MarginRules,
    rates: Tensor,
) -> Tensor:
    """Runs one training step per learning rate, updating the embeddings as `optimizer_step_` does.

    Args:
        entities: [entities, width], contiguous float32; updated in place.
        entity_state: [] for SGD, or AdaGrad's sums of squares, [entities, width] or [entities, 1].
        relations: [relations, width], likewise.
        relation_state: like `entity_state`.
        facts: the triples, which are split into `len(rates)` batches of equal size.
        rules: the loss's hyperparameters.
        rates: [steps], learning rates.

    Returns:
        The sum of the batches' losses, a scalar.
    """
    tables = (entities, entity_state, relations, relation_state)
    return torch.ops.kgfast.margin_steps_(*tables, *facts, *rules, rates)


def _check_batch(
    entities: Tensor,
    relations: Tensor,
    triples: Corruptions,
    rules: MarginRules,
    text: Tensor | None,
    step_count: int,
) -> tuple[MarginBatch, MarginOptions, Tensor]:
    """Returns the kernels' batch and options, and an uninitialized loss for each triple."""
    entities = checks.to_float32("entities", entities, entities, None, None)
    ids, width = checks.to_int64("ids", triples.ids, entities, None, None), entities.shape[1]
    count, slot_count = ids.shape
    checks.require(slot_count > 2 and count * width > 0, "ids need a triple and a negative")
    checks.require(
        step_count > 0 and count % step_count == 0, "len(rates) must divide the number of triples"
    )
    checks.require(rules.norm in (1, 2), f"norm must be 1 or 2, not {rules.norm}")
    batch = (
        entities,
        checks.to_float32("relations", relations, entities, None, width),
        ids,
        checks.to_int64("relation_ids", triples.relations, entities, count),
        checks.to_mask("backward", triples.backward, entities, count),
        None
        if text is None
        else checks.to_float32("text", text, entities, count * slot_count, width),
    )
    scale = step_count / (count * (slot_count - 2))
    return (
        batch,
        (rules.margin, rules.norm, rules.alpha, rules.unit_length, scale),
        entities.new_empty(count),
    )


def _allocate_gradients(entities: Tensor, ids: Tensor, text: Tensor | None) -> tuple[Tensor, ...]:
    row_counts, width = (ids.numel(), ids.shape[0]), entities.shape[1]
    return (
        *(entities.new_zeros((count, width), dtype=torch.float32) for count in row_counts),
        entities.new_empty((0 if text is None else ids.numel(), width), dtype=torch.float32),
        *(ids.new_empty(count, dtype=torch.int64) for count in row_counts),
    )


def _margin_gradients(
    entities: Tensor,
    relations: Tensor,
    ids: Tensor,
    relation_ids: Tensor,
    backward: Tensor,
    margin: float,
    norm: int,
    unit_length: bool,
    alpha: float,
    text: Tensor | None,
) -> tuple[Tensor, ...]:
    triples, rules = (
        Corruptions(ids, relation_ids, backward),
        MarginRules(margin, norm, unit_length, alpha),
    )
    batch, options, losses = _check_batch(entities, relations, triples, rules, text, 1)
    gradients = _allocate_gradients(entities, ids, text)
    get_backend(entities).kernels.margin_loss(batch, options, losses, gradients)
    return losses.sum(), *gradients


def _margin_steps(
    entities: Tensor,
    entity_state: list[Tensor],
    relations: Tensor,
    relation_state: list[Tensor],
    ids: Tensor,
    relation_ids: Tensor,
    backward: Tensor,
    margin: float,
    norm: int,
    unit_length: bool,
    alpha: float,
    rates: Tensor,
) -> Tensor:
    rates = checks.to_float32("rates", rates, entities, None)
    triples, rules = (
        Corruptions(ids, relation_ids, backward),
        MarginRules(margin, norm, unit_length, alpha),
    )
    batch, options, losses = _check_batch(entities, relations, triples, rules, None, len(rates))
    scratch = _allocate_gradients(entities, ids[: len(losses) // len(rates)], None)
    tables = (
        create_sparse_table(entities, entity_state),
        create_sparse_table(relations, relation_state),
    )
    torch.autograd.graph.increment_version([entities, relations, *entity_state, *relation_state])
    get_backend(entities).kernels.margin_steps(batch, options, losses, scratch, *tables, rates)
    return losses.sum()


def _fake_margin_gradients(
    entities: Tensor,
    relations: Tensor,
    ids: Tensor,
    relation_ids: Tensor,
    backward: Tensor,
    margin: float,
    norm: int,
    unit_length: bool,
    alpha: float,
    text: Tensor | None,
) -> tuple[Tensor, ...]:
    return allocate_scalar(entities), *_allocate_gradients(entities, ids, text)


_BATCH_SCHEMA = (
    "Tensor ids, Tensor relation_ids, Tensor backward, float margin, int norm, bool unit_length,"
    " float alpha"
)
define_op(
    f"margin_gradients(Tensor entities, Tensor relations, {_BATCH_SCHEMA}, Tensor? text)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _margin_gradients,
    _fake_margin_gradients,
)
define_op(
    "margin_steps_(Tensor(a!) entities, Tensor(b!)[] entity_state, Tensor(c!) relations,"
    f" Tensor(d!)[] relation_state, {_BATCH_SCHEMA}, Tensor rates) -> Tensor",
    _margin_steps,
    allocate_scalar,
)
