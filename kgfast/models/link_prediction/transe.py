"""TransE (Bordes et al. 2013): a relation is a translation from head to tail."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast import ops
from kgfast.config import PROBABILITY_RANGE, SearchRange, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.base import RowGradient
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction.defaults import choose_common_settings
from kgfast.models.link_prediction.query_model import QueryModel, QuerySettings
from kgfast.models.score_functions import Decoder
from kgfast.ops.internal.dropout import dropout

_IDS_PER_FUSED_CALL = 2**17
_UNUSED_SETTINGS = {
    "softmax": ("margin", "negatives", "norm"),
    "margin": ("relation_weight", "relation_share", "dropout", "label_smoothing", "n3"),
}


@dataclass(frozen=True)
class TransESettings(QuerySettings):
    """docs/models.md describes each one."""

    relation_weight: float = define_setting(0.0, search=SearchRange("factor", 4))
    loss: str = define_setting("softmax", choices=("softmax", "margin"))
    norm: int = define_setting(2, ge=1, lt=3)
    margin: float = define_setting(1.0, search=SearchRange("factor", 4))
    negatives: int = define_setting(1, ge=1, lt=4096)
    unit_length: bool = define_setting(False)
    dropout: float = define_setting(0.0, lt=1, search=PROBABILITY_RANGE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss == "softmax" and self.norm == 1:
            raise KgfastError("The softmax loss uses L2. For norm 1, set loss=margin.")
        for name in _UNUSED_SETTINGS[self.loss]:
            if getattr(self, name) != (default := getattr(TransESettings, name)):
                raise KgfastError(
                    f"The {self.loss} loss has no use for {name}. Set it to {default}."
                )

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy with `overrides`. A new `loss` resets the settings that it ignores."""
        unused = _UNUSED_SETTINGS.get(str(overrides.get("loss")).strip().lower(), ())
        return super().apply_overrides(
            {name: getattr(TransESettings, name) for name in unused} | dict(overrides)
        )

    @property
    def scores_all_entities(self) -> bool:
        return self.loss == "softmax"

    @property
    def unused_names(self) -> tuple[str, ...]:
        return super().unused_names + _UNUSED_SETTINGS[self.loss]


# The settings of Pan and Meng's comparison.
MARGIN_RECIPE = {
    "loss": "margin",
    "norm": 1,
    "dim": 100,
    "epochs": 200,
    "batch_size": 1024,
    "optimizer": "adagrad",
    "lr": 0.01,
    "unit_length": True,
    "init": 0.01,
    "relation_weight": 0.0,
    "validate_every": 20,
    "shared_negatives": 0,
}


class TransE(QueryModel):
    """Scores a triple by -|h + r - t|.

    Under the softmax loss an inverse relation has its own embedding. Otherwise it is -r.
    """

    settings_class = TransESettings
    parameter_roles = {"entities": "entity", "relations": "relation"}  # noqa: RUF012

    def __init__(self, entities: int, relations: int, settings: TransESettings) -> None:
        super().__init__(entities, relations, settings)
        self.entities = self.vectors(entities)
        self.relations = self.vectors(relations * (2 if settings.loss == "softmax" else 1))

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, TransESettings]:
        default = cls.settings_class(**choose_common_settings(statistics))
        # Dropout needs several triples per entity. With fewer, a higher lr and N3 do better.
        is_dense = statistics.triple_count >= 8 * statistics.entity_count
        tuned = {"lr": 0.3, "dropout": 0.3} if is_dense else {"lr": 1.0, "n3": 0.002}
        return {
            "default": default.apply_overrides(tuned),
            "paper": default.apply_overrides(MARGIN_RECIPE | {"schedule": "constant"}),
        }

    @property
    def learns_directions(self) -> bool:
        return self.settings.loss == "softmax"

    def get_relation_embeddings(self) -> Tensor:
        return (
            self.relations
            if self.settings.loss == "softmax"
            else torch.cat([self.relations, -self.relations])
        )

    def _normalize(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors) if self.settings.unit_length else vectors

    def _translate(self, vectors: Tensor, relation: Tensor) -> Tensor:
        translated = vectors + self.rows(self.get_relation_embeddings(), relation)
        probability = self.settings.dropout
        return dropout(translated, probability) if self.training and probability else translated

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self._translate(self._normalize(self.rows(self.entities, entity)), relation)

    def entity_decoder(self) -> Decoder:
        return Decoder(self._normalize(self.entities), metric=f"l{self.settings.norm}")

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        heads, tails = (self._normalize(self.rows(self.entities, end)) for end in (head, tail))
        return tails - heads

    def relation_decoder(self) -> Decoder:
        return Decoder(self.relations[: self.relation_count], metric="l2")

    def get_n3_tables(self) -> tuple[Tensor, Tensor, bool]:
        return self.entities, self.relations, False

    def sample_corruptions(self, batch: Batch) -> ops.Corruptions:
        """Draws, for each of `batch.triples`, the side to predict and `negatives` entities."""
        (heads, relations, tails), negatives = batch.triples, batch.negative_samples
        shape = (len(heads), 2 + self.settings.negatives)
        draws = torch.randint(2 * len(self.entities), shape, device=heads.device)
        is_inverse, ids = (draws[:, 0] & 1).bool(), draws >> 1
        if negatives.pool is not None and negatives.sets is not None:
            offsets, members = negatives.pool
            sets = negatives.sets[relations + is_inverse * self.relation_count, None]
            fractions = torch.rand(shape, device=heads.device, dtype=torch.float64)
            ids = members[offsets[sets] + (fractions * (offsets[sets + 1] - offsets[sets])).long()]
        torch.where(is_inverse, tails, heads, out=ids[:, 0])
        torch.where(is_inverse, heads, tails, out=ids[:, 1])
        return ops.Corruptions(ids, relations, is_inverse)

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns the softmax loss, or the mean margin loss of sampled corruptions."""
        if self.settings.loss == "softmax":
            return super().compute_loss(batch, context)
        distances = self._compute_distances(self.sample_corruptions(batch))
        return (self.settings.margin + distances[:, :1] - distances[:, 1:]).relu().mean()

    def _compute_distances(
        self, corruptions: ops.Corruptions, embeddings: Tensor | None = None
    ) -> Tensor:
        """[triples, 1 + negatives]. `embeddings` [ids.numel(), dim] replaces the entities' own."""
        ids, relations, is_inverse = corruptions
        if embeddings is None:
            embeddings = self._normalize(self.entities[ids.flatten()])
        embeddings = embeddings.unflatten(0, ids.shape)
        translations = self.relations[relations] * (1 - 2 * is_inverse[:, None])
        residuals = embeddings[:, :1] + translations[:, None] - embeddings[:, 1:]
        return residuals.norm(self.settings.norm, dim=2)

    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Runs the fused softmax, or the margin kernel, which sets `row_gradients`."""
        if self.settings.loss == "softmax":
            return super().accumulate_gradients(batch, context)
        return self._run_margin_kernel(self.sample_corruptions(batch))[0]

    def _run_margin_kernel(
        self, corruptions: ops.Corruptions, text: Tensor | None = None, alpha: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Sets `row_gradients`. Returns the loss and the gradient of `text`."""
        options = self._get_margin_options(alpha)
        result = ops.margin_gradients(self.entities, self.relations, corruptions, options, text)
        self.row_gradients["entities"] = RowGradient(result.ids, result.rows)
        self.row_gradients["relations"] = RowGradient(result.relation_ids, result.relations)
        return result.loss, result.text

    def _get_margin_options(self, alpha: float = 1.0) -> ops.MarginRules:
        settings = self.settings
        return ops.MarginRules(settings.margin, settings.norm, settings.unit_length, alpha)

    @property
    def fused_step_count(self) -> int:
        settings = self.settings
        if settings.loss == "softmax" or settings.shared_negatives:
            return 1
        return max(1, _IDS_PER_FUSED_CALL // (settings.batch_size * (2 + settings.negatives)))

    def run_fused_steps_(
        self, batches: Batch, states: dict[str, list[Tensor]], learning_rates: Tensor
    ) -> Tensor:
        tables = (self.entities, states["entities"], self.relations, states["relations"])
        corruptions, options = self.sample_corruptions(batches), self._get_margin_options()
        return ops.margin_steps_(*tables, corruptions, options, learning_rates)
