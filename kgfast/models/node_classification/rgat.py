"""Node classification by a relational graph attention network (Busbridge et al. 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from kgfast.config import define_setting
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification.full_batch import FullBatchClassifier, FullBatchSettings
from kgfast.models.node_classification.gcn_layers import count_edge_types, get_incoming_edges
from kgfast.nn import RGATConv
from kgfast.ops.relational_plan import find_sorted_indices

_EMBEDDING_BOUND = 0.03


@dataclass(frozen=True)
class RGATSettings(FullBatchSettings):
    """Adds the attention's hyperparameters, described in docs/classification.md."""

    heads: int = define_setting(1, ge=1, lt=65)
    attention: str = define_setting("additive", choices=("additive", "multiplicative"))
    softmax: str = define_setting("within", choices=("within", "across"))


class _Block(NamedTuple):
    """One layer's edges. Its targets are the first `target_count` of its source nodes."""

    edge_index: Tensor
    edge_type: Tensor
    target_count: int


def _create_blocks(
    context: NetworkContext, node_ids: Tensor, layer_count: int
) -> tuple[Tensor, list[_Block]]:
    """Returns the receptive field of the distinct `node_ids`, and each layer's edges within it."""
    blocks: list[_Block] = []
    for _ in range(layer_count):
        edges, target_count = get_incoming_edges(context, node_ids), len(node_ids)
        is_new = node_ids.new_zeros(len(context.network.nodes), dtype=torch.bool)
        is_new[edges.sources], is_new[node_ids] = True, False
        node_ids = torch.cat([node_ids, is_new.nonzero()[:, 0]])
        positions = node_ids.new_empty(len(is_new))
        positions[node_ids] = torch.arange(len(node_ids), device=node_ids.device)
        edge_index = torch.stack([positions[edges.sources], edges.rows])
        blocks.insert(0, _Block(edge_index, edges.relations, target_count))
    return node_ids, blocks


class _NodeEmbeddings(nn.Module):
    """A row of `weight` for each of the sorted node ids `keys`."""

    def __init__(self, keys: Tensor, dim: int) -> None:
        super().__init__()
        self.keys, self.weight = nn.Buffer(keys), nn.Parameter(torch.empty(len(keys), dim))


def _create_layers(
    keys: Tensor, used: list[Tensor], class_count: int, settings: RGATSettings
) -> nn.ModuleList:
    """Returns the embeddings and the layers. `used` marks each layer's trained edge types."""
    layers = nn.ModuleList([_NodeEmbeddings(keys, settings.dim)])
    for is_used in used:
        layer = RGATConv(
            settings.dim,
            class_count if len(layers) == len(used) else settings.dim,
            len(is_used),
            attention_mechanism=f"{settings.softmax}-relation",
            attention_mode=f"{settings.attention}-self-attention",
            heads=settings.heads,
            concat=False,
        )
        layer.register_buffer("used", is_used)
        layers.append(layer)
    return layers.to(keys.device)


def _run_layers(layers: nn.ModuleList, x: Tensor, blocks: list[_Block]) -> Tensor:
    for index, block in enumerate(blocks):
        size = len(x), block.target_count
        x = layers[index + 1](x.relu() if index else x, *block[:2], size=size)
    return x


class _PrunedRGAT:
    """The `PrunedNetwork` of R-GAT."""

    def __init__(
        self, context: NetworkContext, node_ids: Tensor, class_count: int, settings: RGATSettings
    ) -> None:
        nodes, self._blocks = _create_blocks(context, node_ids, settings.layers)
        keys, self._rows = nodes.unique(return_inverse=True)
        type_count = count_edge_types(context)
        used = [block.edge_type.bincount(minlength=type_count) > 0 for block in self._blocks]
        self.layers = _create_layers(keys, used, class_count, settings)
        self._embeddings = self.layers.get_parameter("0.weight")
        self.keyed_weights: set[Tensor] = {self._embeddings}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        values = torch.empty(self._embeddings.shape).uniform_(-_EMBEDDING_BOUND, _EMBEDDING_BOUND)
        self._embeddings.copy_(values)
        for layer in self.layers:
            if isinstance(layer, RGATConv):
                layer.reset_parameters()

    def compute_logits(self, settings: RGATSettings) -> Tensor:
        return _run_layers(self.layers, self._embeddings.index_select(0, self._rows), self._blocks)


class RGAT(FullBatchClassifier):
    """Attention layers over an embedding for each node that training can reach."""

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, RGATSettings]:
        return {"default": replace(RGATSettings(), tune=True), "paper": RGATSettings()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], settings: RGATSettings) -> Self:
        used = [state[f"layers.{index + 1}.used"] for index in range(settings.layers)]
        class_count = len(state[f"layers.{settings.layers}.bias"])
        classifier = cls(settings)
        with torch.device("meta"):
            classifier.layers = _create_layers(
                state["layers.0.keys"].to("meta"), used, class_count, settings
            )
        classifier.load_state_dict(state, assign=True)
        return classifier

    def _create_network(
        self, context: NetworkContext, node_ids: Tensor, class_count: int
    ) -> _PrunedRGAT:
        return _PrunedRGAT(context, node_ids, class_count, self.settings)

    @torch.no_grad()
    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        distinct_ids, order = node_ids.unique(return_inverse=True)
        nodes, blocks = _create_blocks(context, distinct_ids, self.settings.layers)
        rows = find_sorted_indices(self.layers.get_buffer("0.keys"), nodes)
        has_evidence = rows >= 0
        x = self.layers.get_parameter("0.weight")[rows] * has_evidence[:, None]
        for index, (edge_index, edge_type, target_count) in enumerate(blocks):
            is_used = self.layers.get_buffer(f"{index + 1}.used")[edge_type]
            blocks[index] = _Block(edge_index[:, is_used], edge_type[is_used], target_count)
            sources, targets = blocks[index].edge_index
            has_evidence = targets[has_evidence[sources]].bincount(minlength=target_count) > 0
        logits = _run_layers(self.layers, x, blocks) * self.logit_scale
        return logits.softmax(1)[order], has_evidence[order]
