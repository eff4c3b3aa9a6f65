"""Node classification by logistic regression on RDF2Vec embeddings."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast.data.names import Names
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification.logistic_regression import fit_logistic_regression
from kgfast.models.node_embedding.skipgram import RDF2Vec, WalkSettings
from kgfast.models.node_model import NodeClassifier


class RDF2VecClassifier(NodeClassifier):
    """A node has evidence if it has an embedding and is connected to a labelled node."""

    reports_progress = True

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, WalkSettings]:
        return RDF2Vec.get_recipes(context)

    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        if not hasattr(self, "embeddings"):  # they do not depend on labels, so a refit keeps them
            self.embeddings = nn.Buffer(self._train_embeddings(context, seed, progress))
        weights, bias = fit_logistic_regression(self.embeddings[node_ids], targets > 0)
        self.weights, self.bias = nn.Buffer(weights), nn.Buffer(bias)
        component_ids = context.get_cached("components", context.network.compute_components)
        components = torch.from_numpy(component_ids).to(context.device)
        self.is_connected = nn.Buffer(torch.isin(components, components[node_ids]))

    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        embeddings = self.embeddings[node_ids]
        scores = torch.addmm(self.bias, embeddings, self.weights).sigmoid_()
        return F.normalize(scores, p=1, eps=1e-38), embeddings.any(1) & self.is_connected[node_ids]

    def _train_embeddings(self, context: NetworkContext, seed: int, progress: bool) -> Tensor:
        network, embedder = context.network, RDF2Vec(self.settings)
        if network.relations is None:
            relations, relation_ids = Names.from_range("relation", 1), 0 * network.sources
            network = replace(network, relations=relations, edge_relations=relation_ids)
        corpus = embedder.create_corpus(NetworkContext(network, context.device), seed)
        if not embedder.fit(corpus, progress):
            raise KeyboardInterrupt
        return embedder.embeddings
