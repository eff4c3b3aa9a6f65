"""Assembles readers' edge lists into a `KnowledgeGraph` or a `Network` with integer ids."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.attributes.weights import Weights
from kgfast.data.graph import KnowledgeGraph, TripleWeights
from kgfast.data.names import Names, to_string_array
from kgfast.data.network import Network
from kgfast.data.rdf import rename_blank_nodes
from kgfast.data.readers.edge_list import EdgeList, Splits
from kgfast.data.readers.tables.table import with_dictionary
from kgfast.data.rows import unique_rows

log = logging.getLogger("kgfast")

# The one relation of a graph whose edges have no types.
DEFAULT_RELATION = "edge"


def assemble_graph(splits: Splits) -> KnowledgeGraph:
    """Returns the graph of `splits`. An undirected edge becomes a triple in each direction."""
    parts = _separate_local_names([edges for lists in splits.values() for edges in lists])
    entities, endpoint_ids = _encode_endpoints(parts)
    relations, relation_ids = _encode_relations(parts)
    has_weights = any(edges.weights is not None for edges in splits["train"])
    triples: dict[str, Any] = {}
    weights = []
    for split, lists in splits.items():
        blocks = []
        for edges in lists:
            # Column-major, which is how `unique_rows` reads fastest.
            blocks.append(np.stack([next(endpoint_ids), next(relation_ids), next(endpoint_ids)]))
            if has_weights:
                weights.append(_get_weights(edges))
            if edges.directed is False:
                is_not_loop = blocks[-1][0] != blocks[-1][2]
                blocks.append(blocks[-1][::-1, is_not_loop])
                if has_weights:
                    weights.append(weights[-1][is_not_loop])
        triples[split] = _concatenate(blocks).T
    del blocks
    triple_weights = None
    if has_weights:
        all_triples = np.concatenate(list(triples.values()), dtype=np.int64)
        triple_weights = TripleWeights.from_occurrences(all_triples, np.concatenate(weights))
    row_count = sum(map(len, triples.values()))
    distinct: dict[str, Any] = {split: unique_rows(triples.pop(split)) for split in splits}
    repeated_rows = row_count - sum(map(len, distinct.values()))
    return KnowledgeGraph(
        entities, relations, **distinct, repeated_rows=repeated_rows, weights=triple_weights
    )


def assemble_network(splits: Splits) -> Network:
    """Returns the edges of all `splits` in their order, with any duplicates."""
    parts = _separate_local_names([edges for lists in splits.values() for edges in lists])
    nodes, endpoint_ids = _encode_endpoints(parts)
    columns = list(endpoint_ids)
    network = Network(nodes, _concatenate(columns[::2]), _concatenate(columns[1::2]))
    if any(edges.weights is not None for edges in parts):
        network = replace(network, weights=_concatenate(list(map(_get_weights, parts))))
    if parts[0].relations is None:
        return network
    relations, relation_ids = _encode_relations(parts)
    return replace(network, relations=relations, edge_relations=_concatenate(list(relation_ids)))


def convert_to_network(graph: KnowledgeGraph) -> Network:
    """Returns the triples of all splits as edges."""
    triples, weights = graph.get_all_triples(), None
    if graph.weights is not None:
        triples = unique_rows(triples)  # a weight is already the sum over the splits
        weights = graph.weights.get_values(triples).astype(np.float32)
    heads, relation_ids, tails = triples.T
    network = Network(graph.entities, heads, tails, weights, metadata=graph.metadata)
    if not graph.metadata.has_relations:
        return network
    return replace(network, relations=graph.relations, edge_relations=relation_ids)


def convert_to_graph(network: Network) -> KnowledgeGraph:
    """A network has no splits, so every triple is in `train`."""
    ids = network.get_all_triples().T
    relations = network.relations or Names("relation", to_string_array([DEFAULT_RELATION]))
    edges = EdgeList.from_indices(
        "The graph",
        network.nodes.ids,
        ids[0],
        ids[2],
        relations=pa.DictionaryArray.from_arrays(ids[1], relations.ids),
        weights=network.weights,
        directed=network.metadata.directed,
    )
    graph = assemble_graph({"train": [edges]})
    return replace(graph, entities=network.nodes, relations=relations, metadata=network.metadata)


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins along the last axis, without copying a single array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)


def _get_weights(edges: EdgeList) -> Weights:
    return np.ones(len(edges), np.float32) if edges.weights is None else edges.weights


def _encode_endpoints(parts: list[EdgeList]) -> tuple[Names, Iterator[np.ndarray]]:
    """Returns the entities, and the head ids and then the tail ids of each part.

    An input's own node order is kept. Other names are sorted, so that row order has no effect.
    """
    columns = [column for edges in parts for column in (edges.heads, edges.tails)]
    nodes = columns[0].dictionary
    if all(edges.has_node_order for edges in parts) and all(
        edges.heads.dictionary.equals(nodes) for edges in parts[1:]
    ):
        return Names("entity", nodes), (np.asarray(column.indices) for column in columns)
    entities, ids = Names.from_columns("entity", columns, np.int32)
    entities.warn_about_similar_names()
    return entities, ids


def _encode_relations(parts: list[EdgeList]) -> tuple[Names, Iterator[np.ndarray]]:
    if parts[0].relations is None:
        ids = (np.zeros(len(edges), np.int32) for edges in parts)
        return Names("relation", to_string_array([DEFAULT_RELATION])), ids
    return Names.from_columns("relation", [edges.relations for edges in parts], np.int32)


def _separate_local_names(parts: list[EdgeList]) -> list[EdgeList]:
    """Renames nodes whose names are unique only within an RDF file or a Neo4j ID space."""
    if sum(edges.is_rdf for edges in parts) > 1:
        parts, used_names = list(parts), to_string_array([])
        for index, edges in enumerate(parts):
            if edges.is_rdf:
                head_count = len(edges.heads.dictionary)
                names = pa.concat_arrays([edges.heads.dictionary, edges.tails.dictionary])
                names = rename_blank_nodes(names, used_names)
                parts[index] = replace(
                    edges,
                    heads=with_dictionary(edges.heads, names[:head_count]),
                    tails=with_dictionary(edges.tails, names[head_count:]),
                )
                blank_nodes = names.filter(pc.starts_with(names, "_:"))
                used_names = pa.concat_arrays([used_names, blank_nodes])
    if not _has_id_space_collision(parts):
        return parts
    log.info("Two ID spaces share an id, so nodes are named as SPACE:id.")
    return [edges.with_prefixes(*edges.id_spaces) for edges in parts]


def _has_id_space_collision(parts: list[EdgeList]) -> bool:
    names_by_space: dict[str, list[pa.Array]] = {}
    for edges in parts:
        for space, column in zip(edges.id_spaces, (edges.heads, edges.tails), strict=True):
            names_by_space.setdefault(space, []).append(column.dictionary)
    if len(names_by_space) == 1:
        return False
    names = pa.concat_arrays([pa.concat_arrays(x).unique() for x in names_by_space.values()])
    return len(names.unique()) < len(names)
