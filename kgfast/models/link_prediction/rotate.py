"""RotatE (Sun, Deng, Nie and Tang 2019): a relation rotates each complex coordinate of its head.

The distance is Euclidean, which the fused softmax can train, where the paper sums the coordinates'
moduli. An embedding holds real parts, and then imaginary parts.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from kgfast.config import PROBABILITY_RANGE, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.link_prediction import defaults
from kgfast.models.link_prediction.query_model import QueryModel, QuerySettings
from kgfast.models.score_functions import Decoder
from kgfast.ops.internal.complex_product import multiply_complex
from kgfast.ops.internal.dropout import dropout

# Phases range over radians, and so need larger steps than coordinates do.
_PHASE_LR_FACTOR = 5.0
_INITIAL_CENTER_MODULUS = 0.35


@dataclass(frozen=True)
class RotatESettings(QuerySettings):
    """Adds the dropout probability of the rotated head."""

    dropout: float = define_setting(0.0, lt=1, search=PROBABILITY_RANGE)


class RotatE(QueryModel):
    """Scores a triple by -|h * exp(i * phase_r) - t|. An inverse relation has its own phases.

    An entity's embedding is `center` plus its row of `entities`. N3 and dropout shrink only the
    latter, since a large common mean is how a rotation expresses a relation's usual tails.
    """

    settings_class = RotatESettings
    parameter_roles = {"entities": "entity", "phases": "relation", "center": "shared"}  # noqa: RUF012

    def __init__(self, entities: int, relations: int, settings: RotatESettings) -> None:
        if settings.dim % 2:
            raise KgfastError(
                f"dim must be even, not {settings.dim}: vectors hold complex numbers."
            )
        super().__init__(entities, relations, settings)
        self.entities = self.vectors(entities)
        self.center = nn.Parameter(torch.zeros(settings.dim))
        nn.init.constant_(self.center[: settings.dim // 2], _INITIAL_CENTER_MODULUS)
        phases = torch.empty(2 * relations, settings.dim // 2)
        self.phases = nn.Parameter(phases.uniform_(-math.pi, math.pi))

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, RotatESettings]:
        # Dropout needs several triples per entity. With fewer, a higher lr and N3 do better.
        if statistics.triple_count >= 8 * statistics.entity_count:
            default = RotatESettings(dim=256, lr=0.1, init=0.01, n3=0.05, dropout=0.25)
        else:
            default = RotatESettings(dim=400, lr=0.6, init=0.01, n3=0.3)
        return {"default": default.apply_overrides(defaults.choose_common_settings(statistics))}

    def get_lr_factor(self, parameter: str) -> float:
        return _PHASE_LR_FACTOR if parameter == "phases" else 1.0

    def get_entity_embeddings(self) -> Tensor:
        return self.entities + self.center

    def get_relation_embeddings(self) -> Tensor:
        return torch.cat([self.phases.cos(), self.phases.sin()], 1)

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        rotations = self.get_relation_embeddings().index_select(0, relation)
        rotated = multiply_complex(self.rows(self.entities, entity) + self.center, rotations)
        query, probability = rotated - self.center, self.settings.dropout
        return dropout(query, probability) if self.training and probability else query

    def entity_decoder(self) -> Decoder:
        return Decoder(self.entities, metric="l2")

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        # A rotation keeps the norm, so distances rank relations as Re(t * conj(h) * conj(r)) does.
        heads, tails = (self.rows(self.entities, ids) + self.center for ids in (head, tail))
        return multiply_complex(tails, heads, conjugate=True)

    def relation_decoder(self) -> Decoder:
        return Decoder(self.get_relation_embeddings()[: self.relation_count])

    def get_n3_tables(self) -> tuple[Tensor, None, bool]:
        return self.entities, None, True
