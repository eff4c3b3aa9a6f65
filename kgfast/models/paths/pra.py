"""Link prediction by the Path Ranking Algorithm, with a ranker for each relation and inverse."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from kgfast.config import define_setting
from kgfast.data.rows import Ids, RaggedArray, compute_pair_keys
from kgfast.data.statistics import GraphStatistics
from kgfast.models.base import Predictor
from kgfast.models.context import GraphContext
from kgfast.models.paths.features import PathQueryBatch
from kgfast.models.paths.fitting import DesignMatrix, Examples, choose_paths, fit_ranker
from kgfast.models.paths.ranker import PathRanker, PathSettings, stack_rankers, unstack_ranker
from kgfast.models.score_functions import DenseScoreFunction
from kgfast.ops.path_learning import get_max_search_length

# Each of a hub's many neighbours is uninformative, and their pairs would outnumber all others.
_MAX_CONTEXT_COUNT = 64


@dataclass(frozen=True)
class PRASettings(PathSettings):
    """Adds which triples a training query cannot see. docs/paths.md describes the choices."""

    hide: str = define_setting("fact", choices=("fact", "pair", "either"))


class PRA(Predictor):
    """Scores an answer by the weighted probabilities that walks along relation paths reach it.

    Args:
        entities, relations: their counts, without inverse relations.
        rankers: the result of `stack_rankers`, for each relation and then each inverse.
    """

    settings_class = PRASettings
    trainer_key = "path"
    capabilities = frozenset({"inductive"})

    def __init__(
        self, entities: int, relations: int, settings: PRASettings, rankers: dict[str, Tensor]
    ) -> None:
        super().__init__(entities, relations, settings)
        for name, tensor in rankers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def create_empty(
        cls, entities: int, relations: int, settings: Any, weights: dict[str, Tensor]
    ) -> Self:
        return cls(entities, relations, settings, weights)

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, PRASettings]:
        # The length at which an entity of mean degree has about 40,000 walks.
        degree = max(2.0, 2 * statistics.triple_count / statistics.entity_count)
        length = max(3, round(math.log(40_000, degree)))
        length = min(length, 6, get_max_search_length(statistics.relation_count))
        hide = "pair" if statistics.has_only_new_valid_pairs else "fact"
        default = PRASettings(
            length=length, paths=2000 if length > 5 else 400, support=0.0,
            queries=min(max(1000, 50_000 // statistics.relation_count), 4000), budget=1000,
            roots=2, objective="softmax", l2=1.0, iterations=40, independent=True, popular=2000,
            rounds=1, hide="either" if statistics.is_own_split else hide,
        )  # fmt: skip
        return {
            "default": default,
            "large": replace(default, paths=max(1200, default.paths), queries=4000, popular=8000),
            "paper": PRASettings(queries=1000, budget=10_000),
        }

    def get_path_model(self) -> Self:
        return self

    def transfer(self, entity_ids: Ids, entity_count: int) -> Self:
        """Paths name no entities. A popular-entity bias is dropped if its entities are absent."""
        rankers = [self.get_ranker(index) for index in range(2 * self.relation_count)]
        tensors = stack_rankers([ranker.renumber_entities(entity_ids) for ranker in rankers])
        model = type(self)(entity_count, self.relation_count, self.settings, tensors)
        return model.to(self.get_buffer("weights").device).eval()

    def get_ranker(self, relation: int) -> PathRanker:
        """Returns the ranker of a relation or an inverse relation, on the CPU."""
        return unstack_ranker(dict(self.named_buffers()), relation)

    def compute_scores(self, context: GraphContext, entities: Ids, relation: int) -> Tensor:
        """Returns the scores [len(entities), entity count] on the CPU, where the path ops run."""
        queries = create_queries(context, entities, self.settings)
        return self.get_ranker(relation).compute_scores(context, queries, self.settings)

    def create_score_function(self, context: GraphContext) -> DenseScoreFunction:
        def compute_scores(entities: Tensor, relation: int) -> Tensor:
            scores = self.compute_scores(context, entities.cpu().numpy(), relation)
            return scores.to(entities.device)

        device = self.get_buffer("weights").device
        return DenseScoreFunction(compute_scores, context.entity_count, device)

    def decompose_score(
        self, context: GraphContext, entity: int, relation: int, answer: int, score: float
    ) -> dict[str, float]:
        queries = create_queries(context, np.array([entity]), self.settings)
        scores = self.get_ranker(relation).compute_expert_scores(
            context, queries, self.settings.roots
        )
        return {"paths": score - float(scores[0, answer]), "experts": float(scores[0, answer])}


def create_queries(
    context: GraphContext, entities: Ids, settings: PathSettings, hidden: RaggedArray | None = None
) -> PathQueryBatch:
    """Returns a query for each of `entities`, which cannot use its row of the triples `hidden`.

    An entity's contexts are its neighbours, so a popular pair is a rule with two constants.
    """
    neighbours = RaggedArray.from_ranges(entities, np.zeros_like(entities))
    if settings.popular:
        pairs = context.relation_index.pairs
        starts, ends = (np.searchsorted(pairs[:, 0], entities, side) for side in ("left", "right"))
        indices = RaggedArray.from_ranges(starts, (ends - starts).clip(max=_MAX_CONTEXT_COUNT))
        neighbours = RaggedArray(pairs[indices.ids, 1], indices.offsets)
    return PathQueryBatch(RaggedArray.from_scalars(entities), neighbours, hidden)


def create_examples(context: GraphContext, triples: Ids, settings: PRASettings) -> Examples:
    """Returns a training query for the tail of each of `triples` [n, 3].

    `settings.hide` decides whether it cannot see that triple, or any between its head and tail.
    """
    if settings.hide == "fact":
        hidden = RaggedArray.from_scalars(triples)
    else:
        hidden = context.find_triples_between(triples[:, ::2])
    if settings.hide == "either":  # queries alternate between "pair" and "fact"
        row_ids = hidden.get_row_ids()
        hidden = hidden.filter((row_ids % 2 == 0) | (hidden.ids[:, 1] == triples[row_ids, 1]))
    queries = create_queries(context, triples[:, 0], settings, hidden)
    is_other_entity = queries.contexts.ids != triples[queries.contexts.get_row_ids(), 2]
    # Queries with the same head share one list of known tails, which for a hub is long.
    _, first_rows, known_indices = np.unique(
        compute_pair_keys(triples), return_index=True, return_inverse=True
    )
    return Examples(
        queries._replace(contexts=queries.contexts.filter(is_other_entity)),
        RaggedArray.from_scalars(triples[:, 2]),
        context.tail_index.get_answers(triples[first_rows, :2]),
        known_indices=known_indices,
    )


def fit_relation(
    context: GraphContext,
    settings: PRASettings,
    seed: int,
    triples: Ids,
    check_cancelled: Callable[[], None] = lambda: None,
) -> PathRanker:
    """Fits the ranker of one relation or inverse relation.

    Args:
        context: the graph to walk. Its candidate sets, if any, restrict the negatives.
        triples: [n, 3], the relation's training triples, of which `settings.queries` are sampled.
        check_cancelled: called between the stages of the fit; it raises to abort.
    """
    sample = np.random.default_rng(seed).permutation(len(triples))[: settings.queries]
    examples = create_examples(context, triples[sample], settings)
    if (candidates := context.graph.candidates) is not None and len(triples):
        examples = examples._replace(allowed=candidates.create_relation_mask(triples[0, 1]))
    paths = choose_paths(context, examples, settings)
    check_cancelled()
    design = DesignMatrix(context, examples, paths, settings, seed)
    check_cancelled()
    return fit_ranker(design, settings)
