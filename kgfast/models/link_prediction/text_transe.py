"""TransE with descriptions (Pan and Meng), with the word weights of Veira et al. 2019:

f(h, r, t) = alpha |h + r - t| + (1 - alpha) |text(h, r) + r - text(t, r)|
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import PROBABILITY_RANGE, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.models.base import get_or_create_gradient
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction.query_model import PendingGradients
from kgfast.models.link_prediction.transe import TransE, TransESettings
from kgfast.models.score_functions import Decoder, FactorizedScoreFunction
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.description_pool import WEIGHTINGS, DescriptionPool
from kgfast.ops.relational_plan import expand_ragged_rows


@dataclass(frozen=True)
class TextTransESettings(TransESettings):
    """docs/models.md describes each one."""

    alpha: float = define_setting(0.85, lt=1, search=PROBABILITY_RANGE)
    weighting: str = define_setting("factored", choices=WEIGHTINGS)
    word_init: float = define_setting(0.1, ge=1e-12)
    frozen_share: float = define_setting(0.25, lt=1.000001)


class _ScaledConcatenation(torch.autograd.Function):
    """Scales and concatenates two tables in one pass. A fused step scales gradients in place."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, *options: Any) -> Tensor:
        *ctx.scales, ctx.in_place = options
        output = allocate_huge_pages((len(left), 2 * left.shape[1]), left.dtype, left.device)
        for table, scale, half in zip((left, right), ctx.scales, output.chunk(2, 1), strict=True):
            torch.mul(table, scale, out=half)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        multiply = Tensor.mul_ if ctx.in_place else Tensor.mul
        return *map(multiply, d_output.chunk(2, 1), ctx.scales), None, None, None


class TextTransE(TransE):
    """Adds a translation distance between pooled descriptions to that of TransE.

    Under the softmax loss, distances are squared, and candidates take the unweighted mean of their
    words, so that one candidate matrix serves all relations.

    Args:
        entities, relations: their counts, without inverse relations.
        descriptions: a row per entity, whose neighbours are word ids and whose weights are counts.
        word_vectors: [words, dim], the initial word embeddings.
    """

    settings_class = TextTransESettings
    capabilities = frozenset({"embeddings", "sampled_softmax", "descriptions"})
    parameter_roles = {  # noqa: RUF012
        **TransE.parameter_roles,
        "words": "word",
        "importance": "relation",
        "offsets": "data",
        "word_ids": "data",
        "counts": "data",
    }
    fused_step_count = 1

    def __init__(
        self,
        entities: int,
        relations: int,
        settings: TextTransESettings,
        descriptions: ops.Graph,
        word_vectors: Tensor,
    ) -> None:
        super().__init__(entities, relations, settings)
        assert descriptions.weights is not None
        self.offsets, self.word_ids = (
            nn.Buffer(descriptions.offsets),
            nn.Buffer(descriptions.neighbours),
        )
        self.counts, self.words = nn.Buffer(descriptions.weights), nn.Parameter(word_vectors)
        width = word_vectors.shape[settings.weighting == "factored"]
        self.importance = (
            None if settings.weighting == "mean" else nn.Parameter(torch.zeros(relations, width))
        )

    @classmethod
    def create_empty(
        cls, entities: int, relations: int, settings: Any, weights: dict[str, Tensor]
    ) -> Self:
        descriptions = ops.Graph(weights["offsets"], weights["word_ids"], weights["counts"])
        return cls(entities, relations, settings, descriptions, weights["words"])

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, TransESettings]:
        recipes = super().get_recipes(statistics)
        return recipes | {"default": recipes["default"].apply_overrides({"alpha": 0.5})}

    def align_word_columns(self, source: dict[str, Tensor], word_indices: Any) -> None:
        if self.settings.weighting == "table":
            importance = source["importance"]
            source["importance"] = importance.new_zeros(len(importance), len(self.words))
            source["importance"][:, word_indices[0]] = importance[:, word_indices[1]]

    def get_frozen_fraction(self, parameter: str) -> float:
        return self.settings.frozen_share if parameter == "importance" else 0.0

    @property
    def decodes_by_relation(self) -> bool:
        return self.settings.loss == "margin" and self.importance is not None

    def pool_descriptions(
        self, entities: Tensor, relations: Tensor | None, bags: ops.Graph | None = None
    ) -> Tensor:
        """Computes text(e, r), the weighted mean of the embeddings of each entity's words.

        Args:
            entities: [rows]
            relations: [rows], or None to weigh words by their counts alone.
            bags: word counts to use in place of the model's descriptions.

        Returns:
            [rows, dim]
        """
        words = (self.offsets, self.word_ids, self.counts) if bags is None else bags[:3]
        weights: tuple[Any, ...] = (None, None, "mean")
        if relations is not None and self.importance is not None:
            weights = (relations % self.relation_count, self.importance, self.settings.weighting)
        if self.global_entity_ids is not None:
            entities = self.global_entity_ids[entities]
        if self._is_in_fused_step:
            for table in (self.words, self.importance):
                if table is not None:
                    get_or_create_gradient(table)  # the pooling kernel adds to it in place
        return DescriptionPool.apply(*words, self.words, entities, *weights, self._is_in_fused_step)

    def _concatenate(self, structure: Tensor, text: Tensor) -> Tensor:
        power = 0.5 if self.settings.loss == "softmax" else 1
        alpha = self.settings.alpha
        return _ScaledConcatenation.apply(
            structure, text, alpha**power, (1 - alpha) ** power, self._is_in_fused_step
        )

    def _encode_text_query(
        self, entity: Tensor, relation: Tensor, bags: ops.Graph | None = None
    ) -> Tensor:
        return self._translate(self.pool_descriptions(entity, relation, bags), relation)

    def _create_text_decoder(self, relation: int | None = None) -> Decoder:
        entity_ids = torch.arange(len(self.entities), device=self.entities.device)
        relations = (
            torch.full_like(entity_ids, relation)
            if relation is not None and self.decodes_by_relation
            else None
        )
        return Decoder(
            self.pool_descriptions(entity_ids, relations), metric=f"l{self.settings.norm}"
        )

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self._concatenate(
            super().entity_query(entity, relation), self._encode_text_query(entity, relation)
        )

    def entity_decoder(self, relation: int | None = None) -> Decoder:
        structure, text = super().entity_decoder(), self._create_text_decoder(relation)
        in_halves = self.settings.loss == "margin" and structure.metric == "l2"
        return Decoder(
            self._concatenate(structure.vectors, text.vectors),
            metric="l2+l2" if in_halves else structure.metric,
        )

    def create_text_score_function(self, bags: ops.Graph) -> FactorizedScoreFunction:
        encode = partial(self._encode_text_query, bags=bags.to(self.words.device))
        return FactorizedScoreFunction(encode, self._create_text_decoder)

    @torch.no_grad()
    def compute_word_importance(
        self, relation: int, entities: Tensor
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        if self.importance is None:
            return None
        indices = expand_ragged_rows(self.offsets, entities.to(self.offsets.device))[1]
        ids, counts = self.word_ids[indices].unique(return_counts=True)
        importance = self.importance[relation]
        is_weighted = (ids > 0) & importance.any()  # word 0 stands for an empty description
        ids, counts = ids[is_weighted], counts[is_weighted]
        is_factored = self.settings.weighting == "factored"
        return ids, counts, self.words[ids] @ importance if is_factored else importance[ids]

    def _pool_corruptions(self, corruptions: ops.Corruptions) -> Tensor:
        relations = corruptions.relations.repeat_interleave(corruptions.ids.shape[1])
        return self.pool_descriptions(corruptions.ids.view(-1), relations)

    def _compute_distances(
        self, corruptions: ops.Corruptions, embeddings: Tensor | None = None
    ) -> Tensor:
        text = super()._compute_distances(corruptions, self._pool_corruptions(corruptions))
        return text.lerp(super()._compute_distances(corruptions, embeddings), self.settings.alpha)

    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Runs either loss's kernel, and autograd from there to the words. Returns the loss."""
        return super(TransE, self).accumulate_gradients(batch, context)

    def _run_loss_kernels(self, batch: Batch) -> tuple[Tensor, PendingGradients]:
        if self.settings.loss == "softmax":
            return super()._run_loss_kernels(batch)
        corruptions = self.sample_corruptions(batch)
        text = self._pool_corruptions(corruptions)
        loss, d_text = self._run_margin_kernel(corruptions, text.detach(), self.settings.alpha)
        return loss, [(text, d_text)]
