"""ConvE (Dettmers, Minervini, Stenetorp and Riedel 2018), trained by a softmax."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from kgfast.config import PROBABILITY_RANGE, SearchRange, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.link_prediction.defaults import choose_common_settings
from kgfast.models.link_prediction.query_model import QueryModel, QuerySettings
from kgfast.models.score_functions import Decoder
from kgfast.nn.conve import create_conve_layers, run_conve_encoder

_INFERENCE_CHUNK_ROWS = 512  # few enough for their channels to stay in the CPU cache


@dataclass(frozen=True)
class ConvESettings(QuerySettings):
    """docs/models.md describes each one."""

    # Batch normalization needs several rows.
    batch_size: int = define_setting(128, ge=4, search=SearchRange("factor", 2))
    channels: int = define_setting(32, ge=1, lt=4096)
    input_dropout: float = define_setting(0.2, lt=1, search=PROBABILITY_RANGE)
    channel_dropout: float = define_setting(0.2, lt=1, search=PROBABILITY_RANGE)
    hidden_dropout: float = define_setting(0.3, lt=1, search=PROBABILITY_RANGE)


class ConvE(QueryModel):
    """Scores a triple by a convolutional encoding of (h, r), times t, plus a bias for t."""

    settings_class = ConvESettings
    parameter_roles = {  # noqa: RUF012
        "entities": "entity",
        "bias": "entity",
        "relations": "relation",
        "encoder": "shared",
    }

    def __init__(self, entities: int, relations: int, settings: ConvESettings) -> None:
        super().__init__(entities, relations, settings)
        height = max(h for h in range(1, math.isqrt(settings.dim) + 1) if settings.dim % h == 0)
        if height < 2 or settings.dim < 6:
            raise KgfastError(
                f"dim must be a composite number of at least 6, not {settings.dim}: conve reshapes "
                "each embedding into an image."
            )
        self._image_shape = (1, 2 * height, settings.dim // height)
        self.entities, self.relations = self.vectors(entities), self.vectors(2 * relations)
        self.bias = nn.Parameter(torch.zeros(entities))
        dropouts = (settings.input_dropout, settings.channel_dropout, settings.hidden_dropout)
        self.encoder = create_conve_layers(
            self._image_shape[1:], settings.channels, settings.dim, dropouts
        )

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, ConvESettings]:
        adam = {"optimizer": "adam", "lr": 0.003, "label_smoothing": 0.1, "init": 0.02}
        paper = ConvESettings(
            epochs=200, batch_size=128, relation_weight=0.0, samples=16.0, patience=10
        )
        default = ConvESettings().apply_overrides(
            choose_common_settings(statistics) | adam | {"channels": 8}
        )
        large = replace(
            default, dim=400, epochs=30, validate_every=5, optimizer="adamw", weight_decay=0.1,
            input_dropout=0.3, channel_dropout=0.3, hidden_dropout=0.5,
        )  # fmt: skip
        return {"default": default, "large": large, "paper": paper.apply_overrides(adam)}

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        embeddings = torch.cat(
            [self.rows(self.entities, entity), self.rows(self.relations, relation)], 1
        )
        images = embeddings.unflatten(1, self._image_shape)
        if not images.is_cpu:
            return self.encoder(images)
        if self.training:
            return run_conve_encoder(self.encoder, images, self.settings.fast_products)
        chunks = images.split(_INFERENCE_CHUNK_ROWS)
        return torch.cat([run_conve_encoder(self.encoder, chunk, fast=False) for chunk in chunks])

    def entity_decoder(self) -> Decoder:
        return Decoder(self.entities, self.bias)
