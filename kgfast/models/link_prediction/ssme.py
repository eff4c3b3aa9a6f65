"""SSME (Yang, Wan, Zhang, Zeng and Liu 2018): a two-step RNN and a softmax decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import PROBABILITY_RANGE, GradientSettings, SearchRange, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError
from kgfast.models.base import EmbeddingModel, create_embedding_table, get_or_create_gradient
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction import defaults
from kgfast.models.score_functions import Decoder
from kgfast.ops.backends.streams import run_concurrently
from kgfast.ops.internal.recurrent_layers import GATE_COUNTS


@dataclass(frozen=True)
class SSMESettings(GradientSettings):
    """docs/ssme.md describes each one."""

    encoder: str = define_setting("rnn", choices=tuple(GATE_COUNTS))
    layers: int = define_setting(1, ge=1, lt=17)
    hidden: int = define_setting(512, ge=1, lt=65536)
    tied: bool = define_setting(False)
    input_dropout: float = define_setting(0.0, lt=1, search=PROBABILITY_RANGE)
    hidden_dropout: float = define_setting(0.2, lt=1, search=PROBABILITY_RANGE)
    n3: float = define_setting(0.0, search=SearchRange("factor", 4))
    init: float = define_setting(0.1, ge=1e-12)
    clip: float = define_setting(0.0)
    rnn_lr_factor: float = define_setting(1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tied and self.dim % 2:
            raise KgfastError(f"dim must be even, not {self.dim}: vectors hold complex numbers.")

    @property
    def unused_names(self) -> tuple[str, ...]:
        return super().unused_names + (() if self.tied else ("n3",))


class LayerParameters(nn.Module):
    """The weights of one recurrent layer, whose inputs have `input_width` columns."""

    def __init__(self, input_width: int, settings: SSMESettings) -> None:
        super().__init__()
        gate_rows = GATE_COUNTS[settings.encoder] * settings.hidden
        self.input = _create_uniform_weight(gate_rows, input_width)
        self.recurrent = _create_uniform_weight(gate_rows, settings.hidden)
        self.bias = nn.Parameter(torch.zeros(gate_rows))

    def get_weights(self, select: Callable[[Tensor], Tensor]) -> ops.RecurrentWeights:
        """Returns `select` of each of the layer's own parameters."""
        return ops.RecurrentWeights(select(self.input), select(self.recurrent), select(self.bias))


class RecurrentModule(LayerParameters):
    """The entity module's or the relation module's weights: the first layer, and all above it.

    A tied module has a projection in place of a decoder.
    """

    def __init__(self, class_count: int, settings: SSMESettings) -> None:
        super().__init__(settings.dim, settings)
        output_count = settings.dim if settings.tied else class_count
        self.output = _create_uniform_weight(output_count, settings.hidden)
        self.decoder_bias = nn.Parameter(torch.zeros(class_count))
        self.upper_layers: Any = nn.ModuleList(
            LayerParameters(settings.hidden, settings) for _ in range(1, settings.layers)
        )


def _create_uniform_weight(output_count: int, input_count: int) -> nn.Parameter:
    return nn.Parameter(
        torch.empty(output_count, input_count).uniform_(-(input_count**-0.5), input_count**-0.5)
    )


def _get_parameter(parameter: Tensor) -> Tensor:
    return parameter


class SSME(EmbeddingModel):
    """Predicts entities and relations with two RNN modules that share their embeddings."""

    settings: SSMESettings
    settings_class = SSMESettings

    def __init__(self, entities: int, relations: int, settings: SSMESettings) -> None:
        super().__init__(entities, relations, settings)
        self.entities = create_embedding_table(entities, settings.dim, settings.init)
        self.relations = create_embedding_table(2 * relations, settings.dim, settings.init)
        if settings.tied:
            self.gates = create_embedding_table(2 * relations, settings.dim, settings.init)
        self.entity_module = RecurrentModule(entities, settings)
        self.relation_module = RecurrentModule(relations, settings)
        self.parameter_roles = {
            "entities": "entity",
            "relations": "relation",
            "gates": "relation",
            "entity_module": "shared",
            "entity_module.output": "shared" if settings.tied else "entity",
            "entity_module.decoder_bias": "entity",
            "relation_module": "shared",
            "relation_module.output": "shared" if settings.tied else "relation",
            "relation_module.decoder_bias": "relation",
        }

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, SSMESettings]:
        """Returns "paper", and a "default" that was chosen on validation data (docs/ssme.md)."""
        default = SSMESettings(tied=True, hidden=64, init=0.01, lr=0.3, rnn_lr_factor=0.01)
        overrides = defaults.choose_common_settings(statistics) | {
            "n3": defaults.choose_n3_weight(statistics),
            "relation_weight": defaults.choose_relation_weight(statistics),
        }
        overrides |= defaults.choose_memorization_settings(statistics)
        paper = SSMESettings(lr=5.0, schedule="linear", clip=0.25, input_dropout=0.2, samples=16.0)
        return {"default": default.apply_overrides(overrides), "paper": paper}

    @classmethod
    def get_node_embedding_recipes(cls, statistics: GraphStatistics) -> dict[str, SSMESettings]:
        """Returns the recipes for `embed`, where the embeddings serve as node features."""
        recipes = cls.get_recipes(statistics)
        # In a graph with one relation, a higher mean degree needs less regularization.
        by_degree = round(min(0.1, 2 * statistics.entity_count / statistics.triple_count), 3)
        n3 = by_degree if statistics.relation_count == 1 else recipes["default"].n3
        return recipes | {"default": replace(recipes["default"], dim=128, n3=n3, tails_per_row=64)}

    def get_lr_factor(self, parameter: str) -> float:
        return self.settings.rnn_lr_factor if "_module." in parameter else 1.0

    def _get_entity_weights(
        self, select: Callable[[Tensor], Tensor] = _get_parameter
    ) -> ops.SSMEWeights:
        entities = select(self.entities)
        tied = (entities, select(self.gates)) if self.settings.tied else None
        return _collect_weights(entities, select(self.relations), self.entity_module, tied, select)

    def _get_relation_weights(
        self, select: Callable[[Tensor], Tensor] = _get_parameter
    ) -> ops.SSMEWeights:
        entities = select(self.entities)
        # head * conj(tail) against a relation's gate is the entity module's own gated score.
        tied = (select(self.gates)[: self.relation_count], entities) if self.settings.tied else None
        return _collect_weights(entities, entities, self.relation_module, tied, select)

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns both modules' loss in plain PyTorch. Its dropout masks are not the kernels'."""
        settings, (heads, relations, tails) = self.settings, batch.triples
        logits = self._compute_logits(self._get_entity_weights(), batch.entity, batch.relation)
        loss = batch.compute_cross_entropy(logits, settings.label_smoothing)
        if settings.tied:
            loss = loss + settings.n3 * batch.compute_n3_penalty(self.entities, self.gates, True)
        logits = self._compute_logits(self._get_relation_weights(), heads, tails)
        return loss + settings.relation_weight * F.cross_entropy(logits, relations)

    def _compute_logits(self, weights: ops.SSMEWeights, first: Tensor, second: Tensor) -> Tensor:
        x1 = F.dropout(weights.first[first], self.settings.input_dropout, self.training)
        x2 = F.dropout(weights.second[second], self.settings.input_dropout, self.training)
        states = x1, x2
        for layer in weights.get_layers():
            states = _run_plain_layer(self.settings.encoder, layer, *states)
        query = F.dropout(states[1], self.settings.hidden_dropout, self.training)
        if weights.projection is not None and weights.gate is not None:
            gate = torch.complex(*weights.gate[second].chunk(2, 1))
            gated = torch.complex(*x1.chunk(2, 1)) * gate.conj()
            query = F.linear(query, weights.projection) + torch.cat([gated.real, gated.imag], 1)
        return F.linear(query, weights.decoder, weights.decoder_bias)

    @torch.no_grad()
    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Runs each module's fused forward and backward pass. Returns the loss."""
        settings, negatives = self.settings, batch.negative_samples
        relation_options = ops.Regularisation(settings.input_dropout, settings.hidden_dropout)
        entity_options = relation_options._replace(
            label_smoothing=settings.label_smoothing, n3=settings.n3 if settings.tied else 0.0
        )
        weights = self._get_entity_weights()
        bias = negatives.correct_bias(weights.decoder_bias)
        assert bias is not None
        weights = weights._replace(
            decoder=negatives.select_rows(weights.decoder), decoder_bias=bias
        )
        gradients = self._get_entity_weights(get_or_create_gradient)
        gradients = gradients._replace(
            decoder=negatives.select_rows(gradients.decoder),
            decoder_bias=negatives.select_rows(gradients.decoder_bias),
        )
        sets, members = negatives.get_candidate_sets(batch.relation)
        run_entity_module = partial(
            ops.ssme_backward_, weights, gradients, *batch[:3], batch.seed, entity_options,
            samples=settings.samples, fast=settings.fast_products, sets=sets, members=members,
        )  # fmt: skip
        if not settings.relation_weight:
            return run_entity_module()
        heads, relations, tails = batch.triples
        run_relation_module = partial(
            ops.ssme_backward_, self._get_relation_weights(),
            self._get_relation_weights(get_or_create_gradient),
            heads, tails, relations, ~batch.seed, relation_options,
            scale=settings.relation_weight, fast=settings.fast_products,
        )  # fmt: skip
        # The modules share only embedding tables, to whose gradients a GPU adds atomically.
        return torch.add(*run_concurrently(heads.device, [run_entity_module, run_relation_module]))

    def before_step(self) -> None:
        if self.settings.clip:
            # Tables with a row per entity are left out: few rows change, and a full pass is slow.
            module = self.entity_module
            shared = [
                *module.get_weights(_get_parameter),
                *module.upper_layers.parameters(),
                *self.relation_module.parameters(),
            ]
            nn.utils.clip_grad_norm_(shared, self.settings.clip, foreach=True)

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        return ops.ssme_query(self._get_entity_weights(), entity, relation)

    def entity_decoder(self) -> Decoder:
        weights = self._get_entity_weights()
        return Decoder(weights.decoder, weights.decoder_bias)

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return ops.ssme_query(self._get_relation_weights(), head, tail)

    def relation_decoder(self) -> Decoder:
        weights = self._get_relation_weights()
        return Decoder(weights.decoder, weights.decoder_bias)

    def get_relation_embeddings(self) -> Tensor:
        return self.gates if self.settings.tied else self.relations


def _collect_weights(
    first: Tensor,
    second: Tensor,
    module: RecurrentModule,
    tied: tuple[Tensor, Tensor] | None,
    select: Callable[[Tensor], Tensor],
) -> ops.SSMEWeights:
    """`tied` holds a tied module's decoder and gate. `select` gives a parameter or its gradient."""
    rnn = (first, second, *module.get_weights(select))
    output, decoder_bias = select(module.output), select(module.decoder_bias)
    upper_layers = [layer.get_weights(select) for layer in module.upper_layers]
    if tied is None:
        return ops.SSMEWeights(*rnn, output, decoder_bias, upper_layers=upper_layers)
    return ops.SSMEWeights(*rnn, tied[0], decoder_bias, output, tied[1], upper_layers)


def _run_plain_layer(
    encoder: str, weights: ops.RecurrentWeights, x1: Tensor, x2: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns both steps' states, from torch's own cells."""
    parameters = (*weights, torch.zeros_like(weights.bias))
    zeros = x1.new_zeros(len(x1), weights.recurrent.shape[1])
    if encoder == "lstm":
        first = torch.lstm_cell(x1, (zeros, zeros), *parameters)
        return first[0], torch.lstm_cell(x2, first, *parameters)[0]
    cell = torch.gru_cell if encoder == "gru" else torch.rnn_relu_cell
    state = cell(x1, zeros, *parameters)
    return state, cell(x2, state, *parameters)
