"""Prepares the inputs of node models: settings, edge weights, label splits and leakage checks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgfast.data.attributes.labels import Labels
from kgfast.data.dataset import Dataset
from kgfast.data.leakage import extract_labels, find_inverse_relations, find_leaking_relations
from kgfast.data.network import Network
from kgfast.data.rdf import are_literals
from kgfast.data.rows import Mask, unique_rows
from kgfast.errors import KgfastError
from kgfast.evaluation.embedding_protocols import check_label_matrix_size
from kgfast.models.network_context import NetworkContext
from kgfast.models.registry import ModelSpec
from kgfast.storage.artifacts import StrPath
from kgfast.training.recipes import resolve_settings

log = logging.getLogger("kgfast")

_TEST_FRACTION = 0.2
# A classifier stores and saves one probability per entity and class.
_MAX_PROBABILITY_COUNT = 2**31


def resolve_node_settings(
    spec: ModelSpec, context: NetworkContext, recipe: StrPath, overrides: Mapping[str, Any]
) -> Any:
    """Returns the settings of `recipe`, a name or a TOML file, with `overrides` applied."""
    settings = resolve_settings(spec.model_class.get_recipes(context), recipe, dict(overrides))
    return spec.model_class.finalize_settings(settings, overrides, context)


def drop_unsupported_weights(network: Network, weighted: bool | None, spec: ModelSpec) -> Network:
    """Returns `network` without weights and zero-weight edges, if the model supports no weights.

    With `weighted=True` the weights are kept, so that the model raises an error.
    """
    if network.weights is None or weighted or spec.model_class.supports_edge_weights:
        return network
    if np.ptp(network.weights) > 0:
        log.info("%s cannot use weights, so every edge counts once.", spec.name)
    is_edge, relation_ids = network.weights > 0, network.edge_relations
    return replace(
        network,
        sources=network.sources[is_edge],
        targets=network.targets[is_edge],
        weights=None,
        edge_relations=None if relation_ids is None else relation_ids[is_edge],
    )


@dataclass(frozen=True)
class LabelledGraph:
    """Labels, and a graph from which the relations that state them have been removed.

    Attributes:
        test: None unless the input has a test split. It shares its class names with `train`.
        removed_relations: the names of the removed relations.
        leaking_relations: the names of remaining relations that determine the label.
    """

    network: Network
    train: Labels
    test: Labels | None
    removed_relations: list[str]
    leaking_relations: list[str]


def create_labelled_graph(
    dataset: Dataset[Network],
    label_column: str | int | None,
    label_relation: str | None,
    drop: Sequence[str],
) -> LabelledGraph:
    """Reads and validates the labels of `dataset`. The other arguments are those of `classify`."""
    network, relations = dataset.graph, dataset.graph.relations
    if relations is None and (label_relation or drop):
        raise KgfastError("This graph has no relations to take labels from, or to drop.")
    removed_ids = [] if relations is None else [relations.resolve_suffix(name) for name in drop]
    if label_relation is not None and relations is not None:
        if dataset.has_override("labels"):
            raise KgfastError("Give either `labels` or `label_relation`, not both.")
        relation_id, triples = relations.resolve_suffix(label_relation), network.get_all_triples()
        train: Labels | None = extract_labels(relation_id, triples, network.nodes)
        has_test = dataset.has_override("test_labels")
        test = dataset.get_test_labels(label_column) if has_test else None
        removed_ids += [relation_id, *find_inverse_relations(relation_id, triples)]
    else:
        train, test = dataset.get_labels(label_column)
    if train is None:
        raise KgfastError("Give labels: a file with `labels`, or `label_relation`.")
    if test is not None:
        train, test = _make_disjoint(train, test, expects_overlap=label_relation is not None)
    _check_training_labels(train, len(network.nodes))
    network, removed, leaking = network.drop_relations(removed_ids), [], []
    if len(network.sources) == 0:
        raise KgfastError("No triple is left once those relations are removed.")
    if relations is not None:
        if removed := relations.ids.take(np.unique(np.array(removed_ids, np.int64))).to_pylist():
            log.info("Removed these relations: %s.", ", ".join(removed))
        leak_counts = find_leaking_relations(unique_rows(network.get_all_triples()), train)
        for relation_id, count in leak_counts.items():
            leaking.append(relations.ids[relation_id].as_py())
            log.warning(
                "The relation %s leaks the label of %d of %d labelled entities. If new entities "
                "will not have it, remove it with `drop`.",
                relations.format_name(relation_id),
                count,
                len(train.get_entities()),
            )
    return LabelledGraph(network, train, test, removed, leaking)


def _make_disjoint(train: Labels, test: Labels, expects_overlap: bool) -> tuple[Labels, Labels]:
    """Removes test entities from `train`, and gives both splits the same class names."""
    disjoint = train.select_entities(np.setdiff1d(train.get_entities(), test.get_entities()))
    overlap = len(train.get_entities()) - len(disjoint.get_entities())
    if overlap and not expects_overlap:
        log.warning("%d test entities also have training labels, which are not used.", overlap)
    names = train.names.union(test.names)
    if unseen := test.names.ids.filter(train.names.get_indices(test.names.ids) < 0).to_pylist():
        examples = ", ".join(map(repr, unseen[:10]))
        log.warning("No training entity has these test labels: %s.", examples)
    train, test = (Labels(names, unique_rows(x.renumber_labels(names))) for x in (disjoint, test))
    return train, test


def _check_training_labels(labels: Labels, node_count: int) -> None:
    entity_count, class_count = len(labels.get_entities()), len(np.unique(labels.pairs[:, 1]))
    if class_count < 2:
        raise KgfastError(f"Training needs labels of at least two classes, and has {class_count}.")
    if class_count == len(labels.pairs) > 20:
        raise KgfastError("No two entities share a label. Choose its column with `label_column`.")
    check_label_matrix_size(entity_count, class_count)
    check_label_matrix_size(node_count, len(labels.names), _MAX_PROBABILITY_COUNT)
    if extra := len(labels.pairs) - entity_count:
        log.info("Some entities have several labels (%d extra). Any of them is correct.", extra)


def hold_out_labels(labels: Labels, seed: int) -> tuple[Labels, Labels | None]:
    """Returns a stratified split that tests a fifth of each class, rounded down.

    If that is empty, returns `labels` itself and None.
    """
    entities, first_rows = np.unique(labels.pairs[:, 0], return_index=True)
    shuffled = np.random.default_rng(seed).permutation(len(entities))
    order = shuffled[np.argsort(labels.pairs[first_rows[shuffled], 1], kind="stable")]
    entities, class_ids = entities[order], labels.pairs[first_rows[order], 1]
    rank_in_class = np.arange(len(order)) - np.searchsorted(class_ids, class_ids)
    is_test = rank_in_class < (np.bincount(class_ids)[class_ids] * _TEST_FRACTION).astype(int)
    if not is_test.any():
        log.warning("No class has five labelled entities, so there will be no test metrics.")
        return labels, None
    log.info(
        "Testing on %d of %d labelled entities, with seed %d.", is_test.sum(), len(order), seed
    )
    return labels.select_entities(entities[~is_test]), labels.select_entities(entities[is_test])


def find_unlabelled_entities(dataset: Dataset[Network], graph: LabelledGraph) -> Mask:
    """Returns a mask of the unlabelled entities that are neither literals nor classes.

    If every labelled entity has a type, the mask covers only entities of those types.
    """
    nodes = dataset.entities
    labelled = np.union1d(graph.train.get_entities(), (graph.test or graph.train).get_entities())
    mask = ~are_literals(nodes.ids) & (graph.train.names.get_indices(nodes.ids) < 0)
    mask[labelled] = False
    try:
        types = dataset.get_types()
    except KgfastError as error:  # the file may be unrelated
        log.warning("Not using types. %s", error)
        return mask
    entity_ids, type_ids = np.empty((2, 0), np.int64) if types is None else types.pairs.T
    if np.isin(labelled, entity_ids).all():
        # Ignore near-universal types, such as owl:Thing, if specific ones cover the labelled.
        selected = np.unique(type_ids[np.isin(entity_ids, labelled)])
        specific = selected[np.bincount(type_ids)[selected] < 0.9 * len(np.unique(entity_ids))]
        if np.isin(labelled, entity_ids[np.isin(type_ids, specific)]).all():
            selected = specific
        mask &= np.bincount(entity_ids[np.isin(type_ids, selected)], minlength=len(nodes)) > 0
    return mask
