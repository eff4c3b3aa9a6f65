"""Node classification by R-GCN. Given text features, each layer also aggregates those."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification.full_batch import FullBatchClassifier
from kgfast.models.node_classification.gcn_layers import (
    Activations,
    Aggregation,
    GCNSettings,
    Layer,
    get_incoming_edges,
    get_incoming_graph,
    sample_neighbours,
)
from kgfast.models.node_classification.gcn_network import PrunedGCN
from kgfast.storage.manifests import ManifestError

# Prediction plans about this many edges, plus the words on them, at a time.
_CHUNK_SIZE = 2**21
_REDUCED_TEXT_SCALE = 0.2


class RGCN(FullBatchClassifier):
    """A relational graph convolutional network over one-hot node features."""

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, GCNSettings]:
        paper, class_count = GCNSettings(), len(context.labels.names) if context.labels else 0
        dim = 16 if class_count <= 16 else 32 if class_count <= 64 else 64
        return {
            "default": replace(
                paper, dim=dim, aggr="sqrt", text_aggr="mean", max_neighbours=128, tune=True
            ),
            "paper": paper,
            "aifb": paper,
            "mutag": replace(paper, bases=30, first_l2=5e-4),
            "bgs": replace(paper, bases=40, first_l2=5e-4),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], settings: GCNSettings) -> Self:
        def create_aggregation(prefix: str) -> Aggregation:
            names = (name for name in state if name.startswith(prefix))
            return Aggregation(**{name.removeprefix(prefix): state[name] for name in names})

        if (layer_count := sum(name.endswith(".bias") for name in state)) != settings.layers:
            raise ManifestError("settings.layers", f"the saved weights have {layer_count} layers.")
        classifier = cls(settings)
        classifier.layers = nn.ModuleList(
            Layer(
                create_aggregation(f"{prefix}.nodes."),
                create_aggregation(f"{prefix}.text.") if "layers.0.text.keys" in state else None,
                state[f"{prefix}.bias"],
            )
            for prefix in (f"layers.{index}" for index in range(settings.layers))
        )
        classifier.logit_scale = state.get("logit_scale", classifier.logit_scale)
        return classifier

    @property
    def feature_width(self) -> int | None:
        weight = self.state_dict().get("layers.0.text.weight")
        return None if weight is None else weight.shape[1] * (weight.dim() == 3)

    def _create_network(
        self, context: NetworkContext, node_ids: Tensor, class_count: int
    ) -> PrunedGCN:
        context = sample_neighbours(context, self.settings.max_neighbours)
        return PrunedGCN(context, node_ids, class_count, self.settings)

    def _propose_variants(
        self, settings: GCNSettings, context: NetworkContext
    ) -> list[GCNSettings]:
        if context.features is None:
            return []
        return [replace(settings, text_scale=_REDUCED_TEXT_SCALE * settings.text_scale)]

    @torch.no_grad()
    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        context = sample_neighbours(context, self.settings.max_neighbours)
        layer_node_ids, activations = [node_ids], None
        for _ in range(1, len(self.layers)):
            layer_node_ids.insert(0, _find_source_nodes(context, layer_node_ids[0]))
        for layer, target_ids in zip(self.layers, layer_node_ids, strict=True):
            if activations is not None:
                activations.values.relu_()
            chunks = _split_nodes(context, target_ids)
            outputs = [layer(context, chunk, activations, self.settings) for chunk in chunks]
            activations = Activations(*map(torch.cat, zip(*outputs, strict=True)))
        assert activations is not None
        return (activations.values * self.logit_scale).softmax(1), activations.has_evidence


def _split_nodes(context: NetworkContext, node_ids: Tensor) -> tuple[Tensor, ...]:
    """Splits `node_ids` into consecutive chunks of about `_CHUNK_SIZE` plan entries."""
    features, words_per_node = context.features, 0.0
    if features is not None and features.is_sparse_csr:
        words_per_node = len(features.values()) / len(features)
    degrees = get_incoming_graph(context).offsets.diff()[node_ids] + 1
    chunk_ids = degrees.cumsum(0) * (1 + words_per_node) // _CHUNK_SIZE
    return node_ids.split(chunk_ids.unique_consecutive(return_counts=True)[1].tolist())


def _find_source_nodes(context: NetworkContext, node_ids: Tensor) -> Tensor:
    """Returns the sorted union of `node_ids` and their neighbours."""
    is_source = node_ids.new_zeros(len(context.network.nodes), dtype=torch.bool)
    for chunk in _split_nodes(context, node_ids):
        is_source[get_incoming_edges(context, chunk).sources] = True
    return is_source.nonzero()[:, 0]
