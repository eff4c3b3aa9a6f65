"""Applies a trained link predictor to another graph, without training."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from kgfast.data.attributes.labels import Labels
from kgfast.data.candidates.incremental import extend_candidates
from kgfast.data.graph import KnowledgeGraph, TripleWeights
from kgfast.data.loading import load_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.data.rows import Ids, isin_rows, unique_rows
from kgfast.data.splits.incremental import translate_triples
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import get_model_specs

log = logging.getLogger("kgfast")


def apply_to_graph(model: Model, data: Any, read: ReadOptions | None) -> Model:
    """Returns a copy of `model` that reads the training triples of `data` in place of its own.

    Relations are matched by name, and triples of unknown relations are left out with a warning.
    """
    _check_inductive(model, "`graph`")
    dataset = load_dataset(data, read, None if model.graph.weights else False)
    graph, unknown_relations = _align_relations(dataset.graph, model.graph)
    if len(graph.train) == 0:
        raise KgfastError(f"{unknown_relations} That leaves no triple of `graph`.")
    if unknown_relations:
        count = len(dataset.graph.train) - len(graph.train)
        log.warning("%s Their %d triples are left out.", unknown_relations, count)
    has_types = model.graph.types is not None and dataset.has_source("types")
    moved = _move_model(model, graph, dataset.get_types() if has_types else None)
    moved.training["generated_splits"] = []
    return moved


def add_without_training(model: Model, graph: KnowledgeGraph, types: Labels | None) -> Model:
    """Returns a copy of `model` that reads `graph`, which extends its own, with further `types`."""
    _check_inductive(model, "`epochs=0`")
    aligned, unknown_relations = _align_relations(graph, model.graph)
    if len(aligned.train) < len(graph.train):
        raise KgfastError(f"{unknown_relations} Leave out `epochs=0` to learn them.")
    return _move_model(model, aligned, types)


def _check_inductive(model: Model, option: str) -> None:
    if "inductive" not in model.network.capabilities:
        names = [name for name, x in get_model_specs().items() if "inductive" in x.capabilities]
        raise KgfastError(
            f"{option} needs a model without entity embeddings, and this {model.kind} model has "
            f"them. Train {' or '.join(names)}, or continue training with `update`."
        )


def _align_relations(graph: KnowledgeGraph, trained: KnowledgeGraph) -> tuple[KnowledgeGraph, str]:
    """Returns `graph` in the relation ids of `trained`, and a sentence on any that it dropped."""
    ids, is_trained = (
        trained.relations.find_indices(graph.relations.ids),
        trained.get_trained_relation_mask(),
    )
    ids = np.where(is_trained[ids], ids, -1)

    def translate(triples: Ids) -> Ids:
        triples = np.column_stack([triples[:, 0], ids[triples[:, 1]], triples[:, 2]])
        return triples[triples[:, 1] >= 0]

    weights = graph.weights
    if weights is not None:
        values = weights.values[ids[weights.triples[:, 1]] >= 0]
        weights = TripleWeights.from_occurrences(translate(weights.triples), values)
    splits: Any = {name: unique_rows(translate(triples)) for name, triples in graph.splits.items()}
    aligned = replace(
        graph, relations=trained.relations, weights=weights, known_relations=is_trained, **splits
    )
    names = graph.relations.ids.filter((ids < 0) & graph.get_trained_relation_mask())
    examples = ", ".join(map(repr, names[:5].to_pylist())) + ", ..." * (len(names) > 5)
    sentence = f"The model was not trained on {len(names)} relation(s): {examples}."
    return aligned, sentence if len(names) else ""


def _move_model(model: Model, graph: KnowledgeGraph, types: Labels | None) -> Model:
    """The stored test results are dropped, since they describe the earlier graph."""
    old = model.graph
    learned = translate_triples(np.concatenate([old.train, model.inherited]), old, graph)
    new_triples = graph.train[~isin_rows(graph.train, learned)]
    graph = extend_candidates(old, graph, model.training.get("candidate_rule"), new_triples, types)
    entity_ids = graph.entities.get_indices(old.entities.ids)
    return replace(
        model,
        network=model.network.transfer(entity_ids, len(graph.entities)),
        graph=graph,
        training={key: value for key, value in model.training.items() if key != "test"},
        stored_results=None,
        inherited=unique_rows(learned[~isin_rows(learned, graph.train)]),
    )
