"""The base classes of link predictors.

`Predictor` is what evaluation, inference and storage need. `GradientModel` adds a loss for the
gradient trainer, and `EmbeddingModel` adds factorized scores.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import BaseSettings, GradientSettings
from kgfast.data.rows import Ids
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction.defaults import choose_common_settings
from kgfast.models.roles import Role, resolve_roles
from kgfast.models.score_functions import Decoder, FactorizedScoreFunction, ScoreFunction
from kgfast.ops.core.memory import allocate_huge_pages

if TYPE_CHECKING:
    from kgfast.models.paths.pra import PRA

Capability = Literal[
    "embeddings",  # `get_embedding_model` returns a model
    "sampled_softmax",  # trains with `shared_negatives`
    "sharding",  # trains under torchrun, with its entity tables split among the processes
    "descriptions",  # is built from entity descriptions and word embeddings, and needs them
    "ensemble_member",  # can be a blend's embedding model
    "inductive",  # can `transfer` to another graph that has its relations
    "walks",  # explains a score by `find_walks`
    "pretrained_member",  # is an ensemble that accepts a trained embedding model
]


class RowGradient(NamedTuple):
    """A sparse gradient: `rows[i]` is the gradient of `table[ids[i]]`.

    Attributes:
        ids: [n]. An id may repeat, or be `ops.NO_TARGET` for a row of zeros.
        rows: [n, width]
    """

    ids: Tensor
    rows: Tensor

    def add_to(self, gradient: Tensor) -> Tensor:
        """Adds the rows to the dense `gradient` [table rows, ...] in place, and returns it."""
        gradient.view(len(gradient), -1).index_add_(0, self.ids.clamp(min=0), self.rows)
        return gradient


class Walk(NamedTuple):
    """A chain of triples from a query's entity to an answer.

    Attributes:
        steps: [length, 3], each an entity, a relation or inverse, and the next entity.
        importance: the walk's share of the answer's score, to first order.
    """

    steps: Ids
    importance: float


def get_or_create_gradient(parameter: Tensor) -> Tensor:
    """Returns `parameter.grad`, after setting it to zeros if it is None."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def create_embedding_table(row_count: int, dim: int, std: float) -> nn.Parameter:
    """Returns a parameter [row_count, dim], drawn from a normal distribution with mean 0."""
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    table = allocate_huge_pages((row_count, dim), dtype, device)
    # Loading builds on the meta device, where normal_ spends a second importing dynamo.
    return nn.Parameter(table if table.is_meta else table.normal_(std=std))


class Predictor(nn.Module, ABC):
    """A link predictor's weights. The graph is no part of them: it comes in a `GraphContext`.

    Args:
        entities, relations: their counts, without inverse relations.
        settings: an instance of `settings_class`.

    Attributes:
        trainer_key, capabilities: copied to the model's `ModelSpec`.
    """

    settings_class: ClassVar[type[BaseSettings]]
    trainer_key: ClassVar[str]
    capabilities: ClassVar[frozenset[Capability]] = frozenset()

    def __init__(self, entities: int, relations: int, settings: Any) -> None:
        super().__init__()
        self.entity_count, self.relation_count = entities, relations
        self.settings = settings

    @classmethod
    def create_empty(
        cls, entities: int, relations: int, settings: Any, weights: dict[str, Tensor]
    ) -> Self:
        """Returns a model into which the state dict `weights` can be loaded."""
        return cls(entities, relations, settings)

    @classmethod
    @abstractmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, Any]:
        """Returns settings by recipe name, "default" among them, for such a graph."""

    @classmethod
    def uses_descriptions(cls, settings: Any) -> bool:
        """Returns whether training with `settings` reads `GraphContext.descriptions`."""
        return "descriptions" in cls.capabilities

    @abstractmethod
    def create_score_function(self, context: GraphContext) -> ScoreFunction:
        """Returns the function that scores entities as answers to (entity, relation) queries.

        Call it and its result in evaluation mode, under `torch.no_grad`. The result works on the
        model's device, and is valid until the weights change.
        """

    @property
    def predicts_relations(self) -> bool:
        """Whether `create_relation_score_function` returns a function."""
        return False

    def create_relation_score_function(self) -> FactorizedScoreFunction | None:
        """Returns the function that scores relations for (head, tail) queries, if there is one."""
        return None

    def create_text_score_function(self, bags: ops.Graph) -> FactorizedScoreFunction:
        """Returns a function whose query entities are rows of `bags`, the word counts of new texts.

        It needs the capability "descriptions".
        """
        raise NotImplementedError

    def compute_word_importance(
        self, relation: int, entities: Tensor
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """Weighs the words in the descriptions of `entities` [n] for `relation`.

        Returns:
            Each [words]: their ids, how many of `entities` have them, and their log weights. These
            are empty if the relation has learned no weights. None if the model weighs no words.
        """
        return None

    def decompose_score(
        self, context: GraphContext, entity: int, relation: int, answer: int, score: float
    ) -> dict[str, float]:
        """Returns named terms that sum to `score`, the triple's score, or {} if it has none."""
        return {}

    def find_walks(
        self, context: GraphContext, query: Ids, count: int, is_hidden: bool
    ) -> list[Walk]:
        """Returns the `count` walks that made a score. It needs the capability "walks".

        Args:
            query: [3], an entity, a relation or inverse, and the answer.
            is_hidden: whether the query must not use that triple itself.
        """
        raise NotImplementedError

    def transfer(self, entity_ids: Ids, entity_count: int) -> Self:
        """Returns an "inductive" model's copy for a graph of `entity_count` entities.

        Args:
            entity_ids: [entities], each one's id in that graph, or -1 if it is not there.
        """
        raise NotImplementedError

    def get_gradient_model(self) -> "GradientModel | None":
        """Returns this model or its member that the gradient trainer trains, if any."""
        return None

    def get_embedding_model(self) -> "EmbeddingModel | None":
        """Returns this model or its member that has embeddings, if any."""
        model = self.get_gradient_model()
        return model if isinstance(model, EmbeddingModel) else None

    def get_path_model(self) -> "PRA | None":
        """Returns this model or its member that scores by relation paths, if any."""
        return None


class GradientModel(Predictor):
    """A predictor that gradient steps train. Implement `compute_loss` and `create_score_function`.

    Attributes:
        parameter_roles: the `Role` of state dict entries, by name or by top-level submodule.
            `resolve_roles` gives the default for the rest.
        row_gradients: by parameter name, sparse gradients that `accumulate_gradients` gave in
            place of `grad`.
        supports_cuda_graph: whether every step launches the same kernels, without synchronizing.
        global_entity_ids: in a sampled softmax, the entity that each row of the tables now holds.
    """

    settings_class: ClassVar[type[GradientSettings]] = GradientSettings
    trainer_key = "gradient"
    parameter_roles: Mapping[str, Role] = {}
    supports_cuda_graph: ClassVar[bool] = True
    global_entity_ids: Tensor | None = None

    def __init__(self, entities: int, relations: int, settings: Any) -> None:
        super().__init__(entities, relations, settings)
        if settings.shared_negatives and "sampled_softmax" not in self.capabilities:
            raise KgfastError("This model has no sampled softmax, so shared_negatives must be 0.")
        self.row_gradients: dict[str, RowGradient] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Drops inherited fused paths from a class that overrides the loss that they compute."""
        super().__init_subclass__(**options)
        loss_owner = next(base for base in cls.__mro__ if "compute_loss" in vars(base))
        newer_classes = cls.__mro__[: cls.__mro__.index(loss_owner) + 1]
        for name in ("accumulate_gradients", "fused_step_count"):
            if not any(name in vars(base) for base in newer_classes):
                setattr(cls, name, vars(GradientModel)[name])

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, Any]:
        """Returns a "default" recipe whose epochs and batch size follow the graph's size."""
        can_sample = "sampled_softmax" in cls.capabilities
        return {"default": cls.settings_class(**choose_common_settings(statistics, can_sample))}

    def get_gradient_model(self) -> Self:
        """Returns this model."""
        return self

    def get_parameter_names(self, role: Role) -> list[str]:
        """Returns the names of the state dict entries that have `role`."""
        sizes = self.entity_count, self.relation_count, self.settings.dim
        roles = resolve_roles(self, self.parameter_roles, *sizes)
        return [name for name in roles if roles[name] == role]

    def align_word_columns(self, source: dict[str, Tensor], word_indices: Any) -> None:
        """Prepares a warm start: reorders the columns of `source` that are indexed by word.

        Args:
            source: the state dict of the model to start from. Its entries are replaced.
            word_indices: [2, shared words], each one's id in this model and in `source`.
        """

    def get_frozen_fraction(self, parameter: str) -> float:
        """Returns the fraction of training during which the named parameter is frozen."""
        return 0.0

    def get_lr_factor(self, parameter: str) -> float:
        """Returns the named parameter's learning rate, as a multiple of `lr`."""
        return 1.0

    @abstractmethod
    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns the batch's scalar loss, under plain autograd.

        On a GPU the step is captured as a CUDA graph, so it must not read tensor values in Python.
        """

    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Adds the gradient of `compute_loss` to each parameter's `grad`, and returns the loss.

        A model may override this with a fused fast path, which may also set `row_gradients`.
        """
        with torch.enable_grad():
            loss = self.compute_loss(batch, context)
            loss.backward()
        return loss.detach()

    def before_step(self) -> None:
        """May modify the gradients, once they are summed over a step's batches and processes."""

    def after_epoch(self, context: GraphContext) -> None:
        """May update buffers that depend on the weights, before validation and checkpoints."""

    @property
    def fused_step_count(self) -> int:
        """The number of steps per call of `run_fused_steps_`, or 1 if the model lacks that."""
        return 1

    def run_fused_steps_(
        self, batches: Batch, states: dict[str, list[Tensor]], learning_rates: Tensor
    ) -> Tensor:
        """Runs several SGD or AdaGrad steps in one kernel call.

        Args:
            batches: equal batches, concatenated.
            states: the optimizer state by parameter name, which is updated in place.
            learning_rates: [steps]

        Returns:
            The sum of the steps' losses.
        """
        raise NotImplementedError


class EmbeddingModel(GradientModel):
    """A model with factorized scores. Implement `entity_query` and `entity_decoder`.

    The relation loss, and with it relation prediction, needs `relation_query` and
    `relation_decoder`.
    """

    capabilities = frozenset({"embeddings", "sampled_softmax", "sharding", "ensemble_member"})

    @property
    def decodes_by_relation(self) -> bool:
        """Whether `entity_decoder` takes the query's relation id as its argument."""
        return False

    @property
    def learns_directions(self) -> bool:
        """Whether only a symmetric relation's embedding is similar to that of its inverse."""
        return True

    @property
    def predicts_relations(self) -> bool:
        """Whether the relation loss is on."""
        return self.settings.relation_weight > 0

    @abstractmethod
    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Returns the query embeddings [rows, width] of `entity` [rows] and `relation` [rows]."""

    @abstractmethod
    def entity_decoder(self) -> Decoder:
        """Returns one candidate per entity, for `entity_query`."""

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        """Returns the query embeddings [rows, width] of `head` [rows] and `tail` [rows]."""
        raise NotImplementedError

    def relation_decoder(self) -> Decoder:
        """Returns one candidate per relation, without the inverses, for `relation_query`."""
        raise NotImplementedError

    def get_entity_embeddings(self) -> Tensor:
        """Returns [entities, width]: the parameter `entities`, or else the decoder's candidates."""
        table = getattr(self, "entities", None)
        return table if isinstance(table, Tensor) else self.entity_decoder().vectors

    def get_relation_embeddings(self) -> Tensor:
        """Returns [2 * relations, width]: the relations, and then their inverses."""
        if not isinstance(relations := getattr(self, "relations", None), Tensor):
            raise KgfastError("This model has no table of relation vectors.")
        return relations

    def create_score_function(self, context: GraphContext) -> FactorizedScoreFunction:
        """Returns `entity_query` with `entity_decoder`."""
        decode: Any = self.entity_decoder
        decoder = decode if self.decodes_by_relation else decode()
        return FactorizedScoreFunction(self.entity_query, decoder)

    def create_relation_score_function(self) -> FactorizedScoreFunction | None:
        """Returns `relation_query` with `relation_decoder`, if the relation loss trained them."""
        if not self.predicts_relations:
            return None
        return FactorizedScoreFunction(self.relation_query, self.relation_decoder())

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns the entities' softmax loss, plus `relation_weight` times the relations'."""
        query = self.entity_query(batch.entity, batch.relation)
        logits = _compute_logits(query, self.entity_decoder())
        loss = batch.compute_cross_entropy(logits, self.settings.label_smoothing)
        if not self.settings.relation_weight:
            return loss
        heads, relations, tails = batch.triples
        logits = _compute_logits(self.relation_query(heads, tails), self.relation_decoder())
        return loss + self.settings.relation_weight * nn.functional.cross_entropy(logits, relations)


def check_softmax_metric(decoder: Decoder) -> None:
    """Raises KgfastError unless the decoder's scores are dot products plus a bias."""
    if decoder.metric not in ("dot", "l2"):
        raise KgfastError(f"A softmax needs the metric dot or l2, not {decoder.metric}.")


def _compute_logits(query: Tensor, decoder: Decoder) -> Tensor:
    """For "l2", minus half the squared distance, without the term that is constant in each row."""
    check_softmax_metric(decoder)
    bias = decoder.bias if decoder.metric == "dot" else -0.5 * decoder.vectors.square().sum(1)
    return nn.functional.linear(query, decoder.vectors, bias)
