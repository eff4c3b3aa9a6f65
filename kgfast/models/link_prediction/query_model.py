"""The base class for embedding models that train by the fused softmax kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kgfast.config import GradientSettings, SearchRange, define_setting
from kgfast.errors import KgfastError
from kgfast.models.base import (
    EmbeddingModel,
    check_softmax_metric,
    create_embedding_table,
    get_or_create_gradient,
)
from kgfast.models.batch import Batch, NegativeSamples
from kgfast.models.context import GraphContext
from kgfast.models.score_functions import Decoder
from kgfast.ops.core.memory import allocate_zero_gradient
from kgfast.ops.internal.training_losses import add_rows_

# Non-leaf tensors with their gradients, which autograd has yet to propagate.
PendingGradients = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class QuerySettings(GradientSettings):
    """Adds the initial standard deviation of embeddings, and the weight of the N3 penalty."""

    init: float = define_setting(0.1, ge=1e-12)
    n3: float = define_setting(0.0, search=SearchRange("factor", 4))


class QueryModel(EmbeddingModel):
    """Subclass this with `entity_query` and `entity_decoder`. It trains by the fused softmax.

    A subclass that overrides `compute_loss` trains by plain autograd instead.

    Args:
        entities, relations: their counts, without inverse relations.
        settings: an instance of `settings_class`.
    """

    settings_class = QuerySettings
    _is_in_fused_step = False

    def __init__(self, entities: int, relations: int, settings: Any) -> None:
        super().__init__(entities, relations, settings)
        self._lookups: list[tuple[Tensor, Tensor, Tensor]] = []
        if settings.relation_weight and type(self).relation_query is QueryModel.relation_query:
            raise KgfastError("This model has no relation loss, so relation_weight must be 0.")
        if getattr(settings, "n3", 0) and type(self).get_n3_tables is QueryModel.get_n3_tables:
            raise KgfastError("This model has no N3 penalty, so n3 must be 0.")

    def vectors(self, count: int) -> nn.Parameter:
        """Returns an embedding table [count, dim], normal with the standard deviation `init`."""
        return create_embedding_table(count, self.settings.dim, self.settings.init)

    def rows(self, table: Tensor, ids: Tensor) -> Tensor:
        """Returns `table[ids]`, with a faster backward pass if `table` is a large parameter."""
        is_parameter = table.is_leaf and table.requires_grad and table.dim() == 2
        if not (self._is_in_fused_step and is_parameter):
            return table[ids]
        # Autograd stops at these rows, or it would allocate a dense table for their gradient.
        embeddings = table.detach().index_select(0, ids).requires_grad_()
        self._lookups.append((table, ids, embeddings))
        return embeddings

    def get_n3_tables(self) -> tuple[Tensor, Tensor | None, bool]:
        """Returns what the N3 penalty applies to.

        Returns:
            The entity parameter, the relation parameter or None, and whether their rows hold real
            parts followed by imaginary parts.
        """
        raise NotImplementedError

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns the softmax losses plus `n3` times the triples' mean N3 penalty."""
        loss = super().compute_loss(batch, context)
        if n3_weight := getattr(self.settings, "n3", 0):
            return loss + n3_weight * batch.compute_n3_penalty(*self.get_n3_tables())
        return loss

    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Runs the loss kernels, and autograd through the queries. Returns the loss."""
        self._is_in_fused_step = True
        try:
            with torch.enable_grad():
                loss, pending = self._run_loss_kernels(batch)
                pending = [pair for pair in pending if pair[0].requires_grad]
                torch.autograd.backward([x for x, _ in pending], [d_x for _, d_x in pending])
            for table, ids, embeddings in self._lookups:
                if embeddings.grad is not None:
                    add_rows_(get_or_create_gradient(table), ids, embeddings.grad)
        finally:
            self._is_in_fused_step = False
            self._lookups.clear()
        return loss

    def _run_loss_kernels(self, batch: Batch) -> tuple[Tensor, PendingGradients]:
        settings, pending = self.settings, PendingGradients()
        query = self.entity_query(batch.entity, batch.relation)
        options = (settings.label_smoothing, 1.0, settings.samples, settings.fast_products)
        loss = _run_softmax_kernel(query, self.entity_decoder(), batch, options, pending)
        if settings.relation_weight:
            heads, relations, tails = batch.triples
            query = self.relation_query(heads, tails)
            targets = batch._replace(answers=relations[:, None], negative_samples=NegativeSamples())
            options = (0.0, settings.relation_weight, 0.0, settings.fast_products)
            loss += _run_softmax_kernel(query, self.relation_decoder(), targets, options, pending)
        if n3_weight := getattr(settings, "n3", 0):
            entities, relation_table, is_complex = self.get_n3_tables()
            if relation_table is None:
                relation_table = entities.new_zeros(2 * self.relation_count, 2)
            if not (entities.is_leaf and relation_table.is_leaf):
                raise KgfastError("get_n3_tables must return whole parameters.")
            gradients = map(get_or_create_gradient, (entities, relation_table))
            loss += torch.ops.kgfast.n3_backward_(
                entities, relation_table, *gradients, *batch[:3], n3_weight, is_complex
            )
        return loss, pending


def _run_softmax_kernel(
    query: Tensor,
    decoder: Decoder,
    batch: Batch,
    options: tuple[float, float, float, bool],
    pending: PendingGradients,
) -> Tensor:
    """Returns the loss. Gradients go to a parameter's `grad` where possible, or else to `pending`.

    `options` are the label smoothing, the loss weight, `samples` and `fast_products`.
    """
    check_softmax_metric(decoder)
    negatives = batch.negative_samples
    vectors, bias, d_bias = decoder.vectors.detach(), decoder.compute_dot_bias(), None
    if bias is not None:
        is_learned = decoder.metric == "dot"
        d_bias = _get_gradient_buffer(bias, pending) if is_learned else torch.zeros_like(bias)
        bias = bias.detach()
    d_vectors = _get_gradient_buffer(decoder.vectors, pending)
    loss, d_query = torch.ops.kgfast.softmax_backward_(
        query.detach(),
        negatives.select_rows(vectors),
        negatives.correct_bias(bias),
        batch.answers,
        negatives.select_rows(d_vectors),
        None if d_bias is None else negatives.select_rows(d_bias),
        batch.seed,
        *options,
        *negatives.get_candidate_sets(batch.relation),
    )
    if decoder.metric == "l2" and d_bias is not None:  # the bias is -|vectors|^2 / 2
        d_vectors.addcmul_(vectors, d_bias[:, None], value=-1)
    pending.append((query, d_query))
    return loss


def _get_gradient_buffer(tensor: Tensor, pending: PendingGradients) -> Tensor:
    """The `grad` of a parameter or of its first rows, or else new zeros that join `pending`."""
    if tensor.is_leaf and tensor.requires_grad and tensor.is_contiguous():
        return get_or_create_gradient(tensor)
    table = tensor._base
    if (
        isinstance(table, nn.Parameter)
        and tensor.requires_grad
        and table.is_contiguous()
        and tensor.data_ptr() == table.data_ptr()
        and (tensor.shape[1:], tensor.stride()) == (table.shape[1:], table.stride())
    ):
        return get_or_create_gradient(table)[: len(tensor)]
    pending.append((tensor, allocate_zero_gradient(tensor.shape, tensor)))
    return pending[-1][1]
