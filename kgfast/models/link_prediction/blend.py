"""An ensemble of embeddings, paths and optionally text, with weights for each relation and side."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast.config import BaseSettings, GradientSettings, define_setting
from kgfast.data.rows import Ids
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError, create_choice_error
from kgfast.models.base import EmbeddingModel, Predictor
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction.complex import ComplEx
from kgfast.models.link_prediction.query_model import QuerySettings
from kgfast.models.link_prediction.text_similarity import TextSimilarity
from kgfast.models.paths.pra import PRA, PRASettings
from kgfast.models.score_functions import DenseScoreFunction

# The member that each feature of `compute_features` comes from.
FEATURE_SOURCES = ("vectors", "paths", "vectors", "paths", "both", "text", "text", "text")
# A log-probability above this threshold gets a second, softplus feature.
_CONFIDENCE_THRESHOLD = -4.0


def get_member_class(name: str) -> type[EmbeddingModel]:
    """Returns the class of the embedding model `name`, or raises KgfastError if none can blend."""
    from kgfast.models.registry import get_model_specs  # the registry imports this module

    specs = get_model_specs()
    members = [key for key, spec in specs.items() if "ensemble_member" in spec.capabilities]
    if name not in members:
        raise create_choice_error("model for `vectors`", name, members)
    return specs[name].model_class


@dataclass(frozen=True)
class BlendSettings(BaseSettings):
    """Whether to use text, the embedding model's name, and the settings of both members."""

    text: bool = define_setting(True)
    vectors: str = "complex"
    of_vectors: GradientSettings = field(default_factory=QuerySettings)
    of_paths: PRASettings = field(default_factory=PRASettings)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        expected_types = {"text": bool, "vectors": str, "of_vectors": dict, "of_paths": dict}
        for name in expected_types | dict(values):
            if not isinstance(values.get(name), expected_types.get(name, ())):
                raise KgfastError(f"The blend setting {name} is missing, unknown or mistyped.")
        return cls(
            values["text"],
            values["vectors"],
            get_member_class(values["vectors"]).settings_class.from_dict(values["of_vectors"]),
            PRASettings.from_dict(values["of_paths"]),
        )

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy in which each override went to the member that has that setting."""
        owners = {"text": "text"} | {
            item.name: member
            for member in ("of_vectors", "of_paths")
            for item in fields(getattr(self, member))
        }
        for name in overrides.keys() - owners:
            raise create_choice_error("setting", name, owners)

        def select_overrides(owner: str) -> dict[str, Any]:
            return {name: value for name, value in overrides.items() if owners[name] == owner}

        return replace(
            super().apply_overrides(select_overrides("text")),
            of_vectors=self.of_vectors.apply_overrides(select_overrides("of_vectors")),
            of_paths=self.of_paths.apply_overrides(select_overrides("of_paths")),
        )


class Blend(Predictor):
    """Scores by a linear function of its members' features.

    Attributes:
        weights: [2 * relations, features], zeros until the ensemble trainer fits them.
    """

    settings_class = BlendSettings
    trainer_key = "ensemble"
    capabilities = frozenset({"embeddings", "pretrained_member"})

    def __init__(
        self,
        settings: BlendSettings,
        vectors: EmbeddingModel,
        paths: PRA,
        text: TextSimilarity | None,
    ) -> None:
        super().__init__(paths.entity_count, paths.relation_count, settings)
        self.vectors, self.paths, self.text = vectors, paths, text
        feature_count = len(FEATURE_SOURCES) if text else FEATURE_SOURCES.index("text")
        self.weights = nn.Buffer(torch.zeros(2 * self.relation_count, feature_count))

    @classmethod
    def create_empty(
        cls, entities: int, relations: int, settings: Any, weights: dict[str, Tensor]
    ) -> Self:
        def select_weights(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}

        member_class, sizes = get_member_class(settings.vectors), (entities, relations)
        return cls(
            settings,
            member_class.create_empty(*sizes, settings.of_vectors, select_weights("vectors.")),
            PRA.create_empty(*sizes, settings.of_paths, select_weights("paths.")),
            TextSimilarity(select_weights("text.")) if select_weights("text.") else None,
        )

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, BlendSettings]:
        paths, vectors = PRA.get_recipes(statistics), ComplEx.get_recipes(statistics)
        return {
            name: BlendSettings(of_vectors=vectors[name], of_paths=paths[name])
            for name in ("default", "large")
        }

    @classmethod
    def uses_descriptions(cls, settings: BlendSettings) -> bool:
        return settings.text

    def get_gradient_model(self) -> EmbeddingModel:
        return self.vectors

    def get_path_model(self) -> PRA:
        return self.paths

    @torch.no_grad()
    def compute_log_probabilities(
        self, context: GraphContext, entities: Ids, relation: int
    ) -> Tensor:
        """Normalizes both members' scores over the answers that `context` does not yet have.

        Returns:
            [2, len(entities), entity_count] on the CPU: by the embeddings, and by the paths.
        """
        decoder = self.vectors.entity_decoder()
        entity_ids = torch.tensor(entities, device=decoder.vectors.device)
        query = self.vectors.entity_query(entity_ids, torch.full_like(entity_ids, relation))
        path_scores = self.paths.compute_scores(context, entities, relation)
        scores = torch.stack([decoder.compute_scores(query).cpu(), path_scores])
        pairs = np.column_stack([entities, np.full_like(entities, relation)])
        known = context.tail_index.get_answers(pairs)
        known_indices = (slice(None), known.get_row_ids(), known.ids)
        known_scores, scores[known_indices] = scores[known_indices], -1e30
        normalizers = scores.logsumexp(2, keepdim=True)
        scores[known_indices] = known_scores
        return scores.sub_(normalizers).clamp_(-60, 60)

    def compute_similarities(self, entities: Ids) -> list[Tensor]:
        """Returns the text features, each [len(entities), entity_count]; none without text."""
        return self.text.compute_scores(entities) if self.text else []

    def _compute_features(
        self, context: GraphContext, entities: Ids, relation: int
    ) -> list[Tensor]:
        log_probabilities = self.compute_log_probabilities(context, entities, relation)
        return compute_features(log_probabilities, self.compute_similarities(entities))

    def create_score_function(self, context: GraphContext) -> DenseScoreFunction:
        def compute_scores(entities: Tensor, relation: int) -> Tensor:
            features = self._compute_features(context, entities.cpu().numpy(), relation)
            scores = torch.zeros(len(entities), self.entity_count)
            for feature, weight in zip(features, self.weights[relation].tolist(), strict=True):
                scores.add_(feature, alpha=weight)
            return scores.to(entities.device)

        return DenseScoreFunction(compute_scores, self.entity_count, self.weights.device)

    def decompose_score(
        self, context: GraphContext, entity: int, relation: int, answer: int, score: float
    ) -> dict[str, float]:
        features = self._compute_features(context, np.array([entity]), relation)
        terms: dict[str, float] = {}
        weights = self.weights[relation].tolist()
        for source, feature, weight in zip(FEATURE_SOURCES, features, weights, strict=False):
            terms[source] = terms.get(source, 0.0) + weight * float(feature[0, answer])
        return terms


def compute_features(log_probabilities: Tensor, similarities: list[Tensor]) -> list[Tensor]:
    """Computes the features that a blend weighs, in the order of `FEATURE_SOURCES`.

    Summing the two log-probabilities gives a product of experts, and the feature "both" a mixture.

    Args:
        log_probabilities: [2, rows, candidates]
        similarities: each [rows, candidates]

    Returns:
        Each [rows, candidates].
    """
    confidences = F.softplus(log_probabilities - _CONFIDENCE_THRESHOLD)
    return [*log_probabilities, *confidences, torch.logaddexp(*log_probabilities), *similarities]
