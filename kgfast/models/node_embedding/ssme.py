"""Node embeddings taken from an SSME link predictor that is trained on every edge."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.data.rows import unique_rows
from kgfast.data.statistics import compute_statistics
from kgfast.errors import KgfastError
from kgfast.models.link_prediction.ssme import SSME, SSMESettings
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_model import NodeEmbedder


class SSMEEmbedder(NodeEmbedder):
    """Holds the entity embeddings of a `link_model_class` trained on `get_training_graph`."""

    supports_edge_weights = False
    link_model_class = SSME

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, SSMESettings]:
        return SSME.get_node_embedding_recipes(compute_statistics(cls.get_training_graph(context)))

    @classmethod
    def finalize_settings(
        cls, settings: SSMESettings, overrides: Mapping[str, Any], context: NetworkContext
    ) -> SSMESettings:
        """Disables the relation loss on a graph without relations."""
        return settings if context.network.relations else replace(settings, relation_weight=0.0)

    @staticmethod
    def get_training_graph(context: NetworkContext) -> KnowledgeGraph:
        """Returns the edges of `context` as training triples, cached."""
        return context.get_cached("training_graph", lambda: _convert_to_graph(context))


def _convert_to_graph(context: NetworkContext) -> KnowledgeGraph:
    # Relations keep their direction, because SSME learns each inverse separately.
    network = context.network
    is_directed = context.directed or network.relations is not None
    edges = NetworkContext(network, torch.device("cpu"), is_directed).build_adjacency()
    if edges.weights is not None:
        raise KgfastError("ssme cannot use this graph's weights. Pass `weighted=False`.")
    relation_ids = 0 * edges.neighbours if edges.relations is None else edges.relations
    triples = unique_rows(np.column_stack([edges.get_sources(), relation_ids, edges.neighbours]))
    relations = network.relations or Names.from_range("relation", 1)
    return KnowledgeGraph(network.nodes, relations, triples)
