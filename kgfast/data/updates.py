"""Adds new triples to the graph of a trained model."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.dataset import Dataset
from kgfast.data.graph import KnowledgeGraph, TripleWeights
from kgfast.data.names import Names
from kgfast.data.rdf import rename_blank_nodes
from kgfast.data.readers.options import ReadOptions
from kgfast.data.rows import Ids, isin_rows, unique_rows

log = logging.getLogger("kgfast")


def add_triples(
    old: KnowledgeGraph, new: KnowledgeGraph, names: Any, read: ReadOptions | None
) -> KnowledgeGraph:
    """Returns `old` with all triples of `new` in its training split.

    Args:
        names, read: a source of display names, and the options for reading it.
    """
    new = _resolve_names(new.with_merged_splits(), old)
    graph = replace(_merge_graphs(old, new), metadata=new.metadata)
    graph = _update_display_names(graph, names, read)
    log.info(
        "Adding %d triples.%s%s",
        len(graph.get_all_triples()) - len(old.get_all_triples()),
        _describe_new_names(old.entities, new.entities),
        _describe_new_names(old.relations, new.relations),
    )
    # Descriptions and negatives beside the new triples would not cover the old ones.
    return replace(graph, metadata=new.metadata.select_roles("types"))


def _resolve_names(new: KnowledgeGraph, old: KnowledgeGraph) -> KnowledgeGraph:
    """Replaces display names by their ids, and keeps an RDF file's blank nodes new."""

    def resolve_ids(ids: pa.Array, known: Names) -> Names:
        indices = known.find_indices(ids)
        known_ids = known.ids.take(pa.array(indices, mask=indices < 0))
        return Names(known.kind, pc.coalesce(known_ids, ids))

    entity_ids = new.entities.ids
    if new.metadata.is_rdf:
        entity_ids = rename_blank_nodes(entity_ids, old.entities.ids)
    entities = resolve_ids(entity_ids, old.entities)
    return replace(new, entities=entities, relations=resolve_ids(new.relations.ids, old.relations))


def _update_display_names(
    graph: KnowledgeGraph, names: Any, read: ReadOptions | None
) -> KnowledgeGraph:
    """Display names that come with the new triples take precedence over the model's."""

    def merge_names(new: Names, old: Names) -> Names:
        if new.display is None or old.display is None:
            return old if new.display is None else new
        return replace(new, display=pc.coalesce(new.display, old.display))

    entities, relations = graph.entities, graph.relations
    unnamed = replace(
        graph, entities=replace(entities, display=None), relations=replace(relations, display=None)
    )
    named = Dataset(unnamed, {"names": names}, read).with_display_names().graph
    return replace(
        graph,
        entities=merge_names(named.entities, entities),
        relations=merge_names(named.relations, relations),
    )


def _describe_new_names(old: Names, new: Names) -> str:
    """Lists a few, so that the user notices a misspelt name."""
    names = new.ids.filter(old.get_indices(new.ids) < 0)
    examples = ", ".join(map(repr, names[:3].to_pylist())) + ", ..." * (len(names) > 3)
    return f" {len(names)} new {old.kind} name(s): {examples}." if len(names) else ""


def _merge_graphs(old: KnowledgeGraph, new: KnowledgeGraph) -> KnowledgeGraph:
    """A new triple that was held out moves to `train`. Its weight replaces the old one."""
    graph = KnowledgeGraph(
        old.entities.union(new.entities), old.relations.union(new.relations), old.train[:0]
    )
    splits, added = graph.align_graph(old)[1], graph.align_graph(new)[1]["train"]
    new_splits: dict[str, Any] = {
        name: rows[~isin_rows(rows, added)] for name, rows in splits.items()
    }
    weights = None
    if old.weights is not None or new.weights is not None:
        old_triples = np.concatenate(list(splits.values()))
        is_kept = ~isin_rows(old_triples, added)
        values = np.append(
            _get_weights(old, old.get_all_triples())[is_kept], _get_weights(new, new.train)
        )
        weights = TripleWeights.from_occurrences(
            np.concatenate([old_triples[is_kept], added]), values
        )
    new_splits["train"] = unique_rows(np.concatenate([new_splits["train"], added]))
    return replace(graph, **new_splits, weights=weights)


def _get_weights(graph: KnowledgeGraph, triples: Ids) -> np.ndarray:
    return np.ones(len(triples)) if graph.weights is None else graph.weights.get_values(triples)
