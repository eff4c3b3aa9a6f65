"""DR-GCN for link prediction: a graph encoder whose output is the entity table of ComplEx."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction import defaults
from kgfast.models.link_prediction.complex import ComplEx
from kgfast.models.link_prediction.query_model import QuerySettings
from kgfast.ops.relational_plan import group_edges
from kgfast.ops.sparse import Sparse
from kgfast.text.tf_idf import compute_tf_idf

# Words share this many embeddings by their hashes, so the model needs no vocabulary.
_WORD_BUCKET_COUNT = 2**13
# Each of these weights moves many entities at once.
_SHARED_LR_FACTOR = 0.1


@dataclass(frozen=True)
class DRGCNSettings(QuerySettings):
    """Adds the encoder's depth, and whether it reads descriptions."""

    layers: int = define_setting(1, ge=1, lt=9)
    text: bool = define_setting(True)


class _EncoderGraph(NamedTuple):
    """A plan whose weights average each relation's messages, its sorted edge keys, and TF-IDF."""

    plan: ops.Graph
    edge_keys: Tensor
    text: Sparse | None


class DRGCNPredictor(ComplEx):
    """Each layer adds each relation's mean neighbour, times a diagonal matrix, to an entity.

    An entity's input is its own embedding plus those of its words, so the messages carry text too.

    Attributes:
        entities: [entities, dim], the encoder's output at the end of the last epoch.
    """

    settings_class = DRGCNSettings
    capabilities = frozenset({"embeddings"})
    supports_cuda_graph = False  # propagation reads the size of its result

    def __init__(self, entities: int, relations: int, settings: DRGCNSettings) -> None:
        super().__init__(entities, relations, settings)
        self.inputs, self.words = self.vectors(entities), self.vectors(_WORD_BUCKET_COUNT)
        self.diagonals = nn.Parameter(torch.zeros(2 * relations, settings.layers, settings.dim))
        del self.entities
        self.entities = nn.Buffer(self.inputs.detach().clone())  # type: ignore[assignment]
        self.has_text = nn.Buffer(torch.zeros(1, dtype=torch.bool))
        self.parameter_roles = dict.fromkeys(("inputs", "entities"), "entity")
        self.parameter_roles |= {
            "relations": "relation",
            "diagonals": "relation",
            "words": "shared",
        }

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, Any]:
        overrides = defaults.choose_common_settings(statistics, can_sample=False)
        overrides["batch_size"] *= 2  # each step encodes the whole graph
        # The encoder fits the training triples sooner than plain embeddings do.
        overrides["epochs"] = round(0.4 * overrides["epochs"])
        n3 = round(1.5 * defaults.choose_n3_weight(statistics), 3)
        default = DRGCNSettings(dim=208, lr=0.3, init=0.01, n3=n3)
        relation_weight = min(1.0, defaults.choose_relation_weight(statistics))
        return {
            "default": default.apply_overrides(overrides | {"relation_weight": relation_weight})
        }

    @classmethod
    def uses_descriptions(cls, settings: DRGCNSettings) -> bool:
        return settings.text

    def get_lr_factor(self, parameter: str) -> float:
        return _SHARED_LR_FACTOR if parameter in ("words", "diagonals") else 1.0

    def _create_graph(self, context: GraphContext) -> _EncoderGraph:
        if self.has_text and context.descriptions is None:
            raise KgfastError("This model reads text. Pass `descriptions`, of old entities too.")
        plan = context.get_propagation_plan(self.inputs.device)
        assert plan.relations is not None
        groups = group_edges(plan.relations, plan.neighbours, 2 * self.relation_count, plan.nodes)
        group_sizes, relation_counts = groups.of_edges.bincount(), groups.nodes.bincount()
        weights = 1 / (group_sizes[groups.of_edges] * relation_counts[plan.neighbours].sqrt())
        weights = weights if plan.weights is None else weights * plan.weights
        keys = self._compute_keys(plan.get_sources(), plan.relations, plan.neighbours)
        text = None if context.descriptions is None else _hash_words(context, self.inputs.device)
        self.has_text.fill_(text is not None)
        return _EncoderGraph(plan._replace(weights=weights), keys, text)

    def _compute_keys(self, sources: Tensor, relations: Tensor, targets: Tensor) -> Tensor:
        return (sources * (2 * self.relation_count) + relations) * self.entity_count + targets

    def _encode_entities(self, context: GraphContext, batch: Batch | None) -> Tensor:
        """Returns [entities, dim]. The triples of `batch` carry no messages, or they would leak."""
        key = _EncoderGraph, self.inputs.device
        plan, edge_keys, text = context.get_cached(key, lambda: self._create_graph(context))
        if batch is not None and plan.weights is not None:
            rows, columns = (batch.answers >= 0).nonzero().T
            triples = torch.stack(
                [batch.entity[rows], batch.relation[rows], batch.answers[rows, columns]]
            )
            heads, relations, tails = torch.cat([triples, batch.triples], 1)
            inverses = (relations + self.relation_count) % (2 * self.relation_count)
            keys = (
                self._compute_keys(heads, relations, tails),
                self._compute_keys(tails, inverses, heads),
            )
            edges = torch.searchsorted(edge_keys, torch.cat(keys))
            plan = plan._replace(weights=plan.weights.index_fill(0, edges, 0))
        x = self.inputs if text is None else self.inputs + text.multiply(self.words)
        frontier = ops.Frontier.from_all_nodes(1, plan)
        for index, diagonals in enumerate(self.diagonals.unbind(1)):
            inputs = x.relu() if index else x
            x = x + ops.relational_propagate(plan, frontier, inputs, diagonals).values
        return x

    @contextmanager
    def _use_entities(self, table: Tensor) -> Iterator[None]:
        stored, self._buffers["entities"] = self.entities, table
        try:
            yield
        finally:
            self._buffers["entities"] = stored

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns ComplEx's loss on the encoded entities."""
        with self._use_entities(self._encode_entities(context, batch)):
            return super().compute_loss(batch, context)

    @torch.enable_grad()
    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Runs the fused softmax on the encoded entities, and autograd through the encoder."""
        encoded = self._encode_entities(context, batch)
        table = encoded.detach().requires_grad_()
        with self._use_entities(table), torch.no_grad():
            loss = super().accumulate_gradients(batch, context)
        encoded.backward(table.grad)
        return loss

    @torch.no_grad()
    def after_epoch(self, context: GraphContext) -> None:
        self.entities.copy_(self._encode_entities(context, None))


def _hash_words(context: GraphContext, device: torch.device) -> Sparse:
    """Returns the descriptions' TF-IDF, [entities, buckets]."""
    features, vocabulary = compute_tf_idf(context.descriptions)
    hashes = [zlib.crc32(word.encode()) for word in vocabulary.words.ids.to_pylist()]
    buckets = torch.tensor(hashes, dtype=torch.int64) % _WORD_BUCKET_COUNT
    rows = torch.repeat_interleave(features.crow_indices().diff())
    columns, values = buckets[features.col_indices()].to(device), features.values().to(device)
    return Sparse.from_coo(rows.to(device), columns, values, (len(features), _WORD_BUCKET_COUNT))
