"""Applies a trained node classifier to a graph other than its training graph."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from kgfast.data.dataset import Dataset
from kgfast.data.names import Names, to_string_array
from kgfast.data.network import Network
from kgfast.data.rdf import are_literals
from kgfast.data.rows import Ids
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.classifier import Classifier, ClassPredictions
from kgfast.inference.vector_formats import read_vectors
from kgfast.models.network_context import NetworkContext
from kgfast.text.features import TextSource


def apply_classifier(
    model: Classifier,
    dataset: Dataset[Network],
    text_model: str | None,
    text_vectors: Any,
    device: torch.device,
) -> Classifier:
    """Returns a copy of `model` with the entities of `dataset`, and its predictions for them.

    `text_model` and `text_vectors` are as `classify` takes them, and must match training.
    """
    if model.network is None:
        raise KgfastError(f"{model.kind} predicts only on its own graph. Train it on the new one.")
    network, ids = _align_entities(_align_relations(dataset.graph, model), model.entities)
    features = None
    if (expected_width := model.network.feature_width) is not None:
        dataset_text = replace(dataset, graph=network)
        text = TextSource.from_dataset(dataset_text, text_model, read_vectors(text_vectors))
        features = text.compute_features(device, False, model.vocabulary)[0]
        width = None if features is None else 0 if features.is_sparse_csr else features.shape[1]
        if (width, text.model_name) != (expected_width, name := model.training["text_model"]):
            expected = f"`text_vectors` of {expected_width} numbers"
            if name or model.vocabulary:
                expected = f"`text_model={name!r}`" if name else "descriptions"
            raise KgfastError(f"This classifier was trained with {expected}, and needs the same.")
    probabilities, has_evidence = model.network.to(device).predict_probabilities(
        NetworkContext(network, device, features=features), torch.from_numpy(ids).to(device)
    )
    # Every new entity maps to the appended True.
    was_listed = np.append(model.predictions.is_listed.numpy(), True).take(ids, mode="clip")
    is_listed = torch.from_numpy(was_listed & ~are_literals(dataset.entities.ids))
    predictions = ClassPredictions(probabilities.cpu(), has_evidence.cpu(), is_listed)
    return replace(model, entities=dataset.entities, predictions=predictions)


def _align_relations(network: Network, model: Classifier) -> Network:
    """Renumbers relations as in training. Drops unknown ones, and those that training removed."""
    if (network.relations is None) != (model.relations is None):
        raise KgfastError("Either this graph or the training graph has relations, but not both.")
    if network.relations is not None and model.relations is not None:
        ids = model.relations.get_indices(network.relations.ids)
        is_removed = pc.is_in(network.relations.ids, to_string_array(model.training["removed"]))
        ids[np.asarray(is_removed)] = -1
        network = network.drop_relations(np.flatnonzero(ids < 0).tolist())
        network = replace(
            network, relations=model.relations, edge_relations=ids[network.edge_relations]
        )
    if len(network.sources) == 0:
        raise KgfastError("This graph has no triple of a relation that the classifier knows.")
    return network


def _align_entities(network: Network, trained: Names) -> tuple[Network, Ids]:
    """Renumbers entities as in training, with new ones last. Also returns each node's new id."""
    names = network.nodes.ids
    ids = trained.get_indices(names)
    if not names.equals(trained.ids):  # blank node labels are local to a file
        ids[np.asarray(pc.starts_with(names, "_:"))] = -1
    new_nodes = np.flatnonzero(ids < 0)
    ids[new_nodes] = len(trained) + np.arange(len(new_nodes))
    old_ids = np.full(len(trained) + len(new_nodes), -1)
    old_ids[ids] = np.arange(len(names))
    indices = pa.array(old_ids, mask=old_ids < 0)
    display = None if network.nodes.display is None else network.nodes.display.take(indices)
    nodes = Names("entity", names.take(indices).fill_null(""), display)
    sources, targets = ids[network.sources], ids[network.targets]
    return replace(network, nodes=nodes, sources=sources, targets=targets), ids
