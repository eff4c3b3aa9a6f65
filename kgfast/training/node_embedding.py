"""The trainers of node embedding models."""

from typing import Any

import torch

from kgfast.models import GraphContext, ModelSpec, get_model_spec
from kgfast.models.network_context import NetworkContext
from kgfast.training.trainer import FitResult, RunOptions, TrainingRecord, get_trainer


class SkipGramTrainer:
    """The `Trainer` of a `SkipGramEmbedder`."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: Any,
        context: NetworkContext,
        validator: None,
        options: RunOptions,
    ) -> FitResult:
        """Deletes `context.network`, whose edge list is larger than the CSR graph of the walks."""
        embedder = spec.model_class(config)
        corpus = embedder.create_corpus(context, options.seed)
        del context.network
        is_finished = embedder.fit(corpus, options.progress)
        return FitResult(embedder, TrainingRecord(interrupted=not is_finished))


class LinkEmbeddingTrainer:
    """The `Trainer` of an embedder that holds a link predictor's entity embeddings."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: Any,
        context: NetworkContext,
        validator: None,
        options: RunOptions,
    ) -> FitResult:
        """Trains the link predictor on every edge, with no early stopping."""
        embedder = spec.model_class(config)
        graph = embedder.get_training_graph(context)
        link_spec = get_model_spec(embedder.link_model_class)
        predictor, record, _ = get_trainer(link_spec.trainer).fit_model(
            link_spec, config, GraphContext(graph), None, options
        )
        is_trained = torch.from_numpy(graph.get_trained_entity_mask()).to(options.device)
        embedder.set_embeddings(predictor.get_entity_embeddings().detach(), is_trained)
        return FitResult(embedder, record)
