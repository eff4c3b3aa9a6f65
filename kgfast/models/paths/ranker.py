"""The weighted paths and experts (Lao and Cohen 2010) for one relation or type of answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.config import BaseSettings, SearchRange, define_setting
from kgfast.data.rows import Ids
from kgfast.models.context import GraphContext
from kgfast.models.paths.features import (
    ANY_QUERY,
    PathQueryBatch,
    SparseFeatures,
    compute_hidden_corrections,
    compute_pair_features,
    get_independent_features,
)
from kgfast.ops.graph import compute_offsets
from kgfast.ops.paths import MAX_PATH_LENGTH

# The score of an entity that no path reaches.
NO_EVIDENCE = -1e9
# The retrieval baselines walk the same paths as PRA, with restricted weights and no experts.
_BASELINE = {"roots": 0, "objective": "logistic", "independent": False, "popular": 0, "l2": 0.001}
RWR_OVERRIDES = _BASELINE | {"weighting": "uniform"}
TRAINED_RWR_OVERRIDES = _BASELINE | {"weighting": "relations"}


@dataclass(frozen=True)
class PathSettings(BaseSettings):
    """docs/paths.md describes each one. These defaults are the paper's."""

    length: int = define_setting(3, ge=1, lt=MAX_PATH_LENGTH + 1)
    paths: int = define_setting(1000, ge=1, search=SearchRange("factor", 3))
    support: float = define_setting(0.01, lt=1.000001)
    queries: int = define_setting(2000, ge=1, search=SearchRange("factor", 2))
    budget: int = define_setting(0, lt=2**31)
    roots: int = define_setting(0, lt=9)
    weighting: str = define_setting("paths", choices=("paths", "relations", "uniform"))
    objective: str = define_setting("logistic", choices=("logistic", "softmax"))
    l2: float = define_setting(0.001, search=SearchRange("factor", 10))
    iterations: int = define_setting(100, ge=1)
    independent: bool = define_setting(False)
    popular: int = define_setting(0)
    rounds: int = define_setting(20, ge=1)


def create_retrieval_recipes(
    triple_count: int, overrides: Mapping[str, Any]
) -> dict[str, PathSettings]:
    """Returns `retrieve`'s settings by recipe name, with the `overrides` of a model's spec."""
    default = PathSettings(
        length=4 if triple_count < 10**6 else 3, paths=100, support=0.005, budget=10_000, roots=2,
        objective="softmax", l2=1.0, iterations=60, independent=True, popular=1000, rounds=1,
    )  # fmt: skip
    recipes = {"default": default, "paper": PathSettings(budget=10**6)}
    return {name: settings.apply_overrides(overrides) for name, settings in recipes.items()}


class PathRanker(NamedTuple):
    """A linear model of path features and expert features.

    Attributes:
        paths: [paths, length], relation ids padded with `PATH_END`.
        independent: columns of the `IndependentFeatures`.
        pairs: [pairs, 2], sorted: the context and the answer of each popular-entity bias.
        weights, independent_weights, pair_weights: a weight for each row of those three.
    """

    paths: Tensor
    weights: Tensor
    independent: Tensor
    independent_weights: Tensor
    pairs: Tensor
    pair_weights: Tensor

    def compute_scores(
        self, context: GraphContext, queries: PathQueryBatch, settings: PathSettings
    ) -> Tensor:
        """Returns the scores [queries, entities], on the CPU."""
        scores = self.compute_expert_scores(context, queries, settings.roots)
        walk_arguments = (
            context.get_path_graph(),
            queries.to_tensors(),
            self.paths,
            self.weights,
            settings.budget,
        )
        if settings.objective == "softmax":
            return ops.add_path_scores_(scores, *walk_arguments, settings.roots)
        # The logistic loss trains only on entities that paths reach, so no others are ranked.
        path_scores = ops.add_path_scores_(
            torch.zeros_like(scores), *walk_arguments, settings.roots
        )
        return scores.add_(path_scores).masked_fill_(path_scores == 0, NO_EVIDENCE)

    def renumber_entities(self, entity_ids: Ids) -> "PathRanker":
        """Returns the ranker for a graph in which entity i is `entity_ids[i]` (-1 if absent)."""
        old_pairs = self.pairs.numpy()
        pairs, is_any = entity_ids[old_pairs], old_pairs == ANY_QUERY
        rows = np.flatnonzero(((pairs >= 0) | is_any).all(1))
        pairs[is_any] = ANY_QUERY
        rows = rows[np.lexsort(pairs[rows].T[::-1])]
        return self._replace(
            pairs=torch.from_numpy(pairs[rows]), pair_weights=self.pair_weights[rows]
        )

    def compute_expert_scores(
        self, context: GraphContext, queries: PathQueryBatch, roots: int
    ) -> Tensor:
        """Returns the experts' part of the scores, [queries, entities]."""
        scores = torch.zeros(queries.size, context.entity_count)

        def add_features(features: SparseFeatures | None, weights: np.ndarray) -> None:
            if features is not None:
                terms = features.values * weights[features.columns]
                np.add.at(scores.numpy(), (features.queries, features.entities), terms)

        if len(self.independent):
            independent = get_independent_features(context)
            weights = np.zeros(independent.column_count, np.float32)
            weights[self.independent.numpy()] = self.independent_weights.numpy()
            for rows, matrix in independent.group_by_period(queries, roots):
                scores[rows] = torch.from_numpy(matrix @ weights)
            add_features(compute_hidden_corrections(context, queries, roots), weights)
        if len(self.pairs):
            add_features(
                compute_pair_features(queries, self.pairs.numpy()), self.pair_weights.numpy()
            )
        return scores


def stack_rankers(rankers: Sequence[PathRanker]) -> dict[str, Tensor]:
    """Returns a state dict with each field of `rankers` concatenated, and its offsets."""
    tensors = {}
    for name, values in zip(PathRanker._fields, zip(*rankers, strict=True), strict=True):
        tensors[name] = torch.cat(values)
        tensors[f"{name}_offsets"] = compute_offsets(torch.tensor(list(map(len, values))))
    return tensors


def unstack_ranker(tensors: Mapping[str, Tensor], index: int) -> PathRanker:
    """Returns the ranker at `index` in the result of `stack_rankers`, on the CPU."""
    return PathRanker._make(
        tensors[name][slice(*tensors[f"{name}_offsets"][index : index + 2].tolist())].cpu()
        for name in PathRanker._fields
    )
