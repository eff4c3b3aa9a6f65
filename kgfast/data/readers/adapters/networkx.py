"""Converts a NetworkX graph, with its direction, weights, isolated nodes and node order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kgfast.data.attributes.weights import Weights, parse_weights
from kgfast.data.names import to_string_array
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.edge_list import EdgeList
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.errors import KgfastError

_RELATION_KEYS = ("relation", "predicate", "edge_type")
# These are the relation only if every edge has them: drawing tools set them on some edges.
_GENERIC_RELATION_KEYS = ("label", "type", "kind")
_WEIGHT_KEYS = ("weight", "edge_weight", "Weight")


def is_networkx(data: Any) -> bool:
    """Returns whether `data` is a NetworkX graph."""
    return hasattr(data, "is_multigraph")


def convert_networkx(
    graph: Any, request: EdgeRequest, name: str = "The graph", keys_may_be_ids: bool = False
) -> EdgeList:
    """The relation is an edge attribute, or else a multigraph's string key.

    With `keys_may_be_ids`, as for a file's edge ids, keys are relations only if they repeat.
    """
    nodes = to_string_array([to_name(node) for node in graph])
    if len(nodes.unique()) < len(nodes):
        raise KgfastError("Two nodes of this graph have the same name as text, such as 1 and '1'.")
    keywords = {"keys": True} if graph.is_multigraph() else {}
    edges = list(graph.edges(data=True, **keywords))
    node_ids = {node: index for index, node in enumerate(graph)}
    heads, tails = (np.array([node_ids[edge[end]] for edge in edges], np.int32) for end in (0, 1))
    relations, weights = convert_attributes(
        [edge[-1] for edge in edges], request, lambda row: f"{name}, edge {edges[row][:2]!r}"
    )
    if relations is None and keywords and all(isinstance(edge[2], str) for edge in edges):
        keys = to_string_array([to_name(edge[2]) for edge in edges]).dictionary_encode()
        relations = None if keys_may_be_ids and len(keys.dictionary) == len(edges) else keys
    return EdgeList.from_indices(
        name,
        nodes,
        heads,
        tails,
        relations=relations,
        weights=weights,
        directed=graph.is_directed(),
    )


def convert_attributes(
    attributes: Sequence[Mapping[str, Any]], request: EdgeRequest, locate: Callable[[int], str]
) -> tuple[pa.DictionaryArray | None, Weights | None]:
    """Returns each edge's relation and weight. As in NetworkX, a missing weight is 1."""
    present_keys = {key for edge in attributes for key in edge}
    relation_keys = [key for key in _RELATION_KEYS if key in present_keys] + [
        key
        for key in _GENERIC_RELATION_KEYS
        if key in present_keys and all(edge.get(key) not in (None, "") for edge in attributes)
    ]
    relations = weights = None
    for key in relation_keys[:1]:
        for row in (row for row, edge in enumerate(attributes) if edge.get(key) in (None, "")):
            raise KgfastError(f"{locate(row)}: the attribute {key!r} is missing.")
        relations = to_string_array([to_name(edge[key]) for edge in attributes]).dictionary_encode()
    requested_key = request.options.weight_column
    if requested_key is not None and requested_key not in present_keys:
        raise KgfastError(f"No edge has the attribute {requested_key!r} of `weight_column`.")
    weight_keys = [str(key) for key in (requested_key, *_WEIGHT_KEYS) if key in present_keys]
    if weight_keys and request.weighted is not False:
        values = to_string_array(
            [_format_weight(edge.get(weight_keys[0], 1)) for edge in attributes]
        )
        weights = parse_weights(values.dictionary_encode(), locate)
    return relations, weights


def _format_weight(weight: Any) -> str:
    return str(float(weight)) if hasattr(weight, "__float__") else str(weight).strip()
