"""Loads any supported input as a `KnowledgeGraph`, a `Network` or a `Dataset`."""

import logging
from dataclasses import replace
from typing import Any

import pyarrow as pa

from kgfast.data import assembly
from kgfast.data.attributes.labels import convert_label_array
from kgfast.data.dataset import Dataset
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.metadata import GraphMetadata
from kgfast.data.network import Network
from kgfast.data.readers.dispatch import read_splits
from kgfast.data.readers.edge_list import Splits
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")


def load_graph(
    data: Any, options: ReadOptions | None = None, names: Any = None, weighted: bool | None = None
) -> KnowledgeGraph:
    """Reads a graph. Triples that come without splits are all in `train`.

    The result carries the side files, so a call on it equals the call on `data`.

    Args:
        data: "demo", a public data set's name, a directory, a file, a glob, a list of files, a
            table, a sequence of triples, a NetworkX, PyG or PyKEEN graph, or a mapping of "train",
            "valid" and "test".
        options: overrides what a reader would infer from a file, such as its columns.
        names: a file or table of (entity, display name). By default, a `names` file beside `data`;
            False for none.
        weighted: True requires a column of weights, and False ignores any. By default, weights
            are used if the input states them.

    Returns:
        The graph, whose splits are [triples, 3] arrays of head, relation and tail ids.
    """
    return load_dataset(data, options, weighted, names=names).graph


def load_network(
    graph: Any,
    *,
    weighted: bool | None = None,
    read: ReadOptions | None = None,
    names: Any = None,
) -> Network:
    """Reads a graph for `embed`, `rwr` and `classify`. The triples of all splits are edges.

    Args:
        graph: anything that `load_graph` takes, an edge list, a SciPy sparse matrix, an
            `edge_index` of shape [2, edges], or a tuple of that and its weights.
        weighted, names: as `load_graph` takes them.
        read: the `options` of `load_graph`.

    Returns:
        The edge list and its vocabularies, which several calls can share.
    """
    return load_network_dataset(graph, read, weighted, names=names).graph


def load_dataset(
    data: Any,
    read: ReadOptions | None = None,
    weighted: bool | None = None,
    *,
    allows_edge_list: bool = False,
    **overrides: Any,
) -> Dataset[KnowledgeGraph]:
    """Like `load_graph`. `overrides` are the user's side data by role, such as `types=path`.

    A table without a relation column is refused, unless `allows_edge_list`.
    """
    if isinstance(data, KnowledgeGraph | Network):
        graph = assembly.convert_to_graph(data) if isinstance(data, Network) else data
        graph = replace(graph, weights=None) if weighted is False else graph
        return _add_requested_names(Dataset(graph, overrides, read))
    splits, metadata = _read_input(data, read, weighted, expects_triples=True)
    first = splits["train"][0]
    if not any(map(len, splits["train"])):
        raise KgfastError(f"{first.name} holds no triples.")
    if first.is_table and first.relations is None and not allows_edge_list:
        raise KgfastError(
            f"{first.name} has no column that is the relation. It is an edge list, which `embed`, "
            "`rwr`, `classify` and `inspect` read. For triples, choose head, relation and tail "
            'with `columns`, such as `columns="1,2,3"`.'
        )
    graph = replace(assembly.assemble_graph(splits), metadata=metadata)
    graph.relations.warn_about_similar_names()
    if graph.weights is not None and not allows_edge_list:
        log.info("Triples count by their weights. `weighted=False` ignores them.")
    del splits, first
    pa.default_memory_pool().release_unused()  # or Arrow would hold it throughout training
    return Dataset(graph, overrides, read).with_display_names()


def load_network_dataset(
    data: Any, read: ReadOptions | None = None, weighted: bool | None = None, **overrides: Any
) -> Dataset[Network]:
    """Like `load_network`, with `overrides` as `load_dataset` takes them."""
    if isinstance(data, KnowledgeGraph | Network):
        if isinstance(network := data, KnowledgeGraph):
            network = _add_matrix_labels(assembly.convert_to_network(network))
        if weighted is False and network.weights is not None:
            network = replace(network, weights=None)
        return _add_requested_names(Dataset(network, overrides, read))
    splits, metadata = _read_input(data, read, weighted, expects_triples=False)
    network = replace(assembly.assemble_network(splits), metadata=metadata)
    if len(network.sources) == 0:
        raise KgfastError(f"{splits['train'][0].name} holds no edges.")
    return Dataset(_add_matrix_labels(network), overrides, read).with_display_names()


def _add_matrix_labels(network: Network) -> Network:
    """Sets `labels` to the variable `group` of a MATLAB file."""
    if (groups := network.metadata.side_tables.get("groups")) is None:
        return network
    return replace(network, labels=convert_label_array(groups, network.nodes))


def _add_requested_names(dataset: Dataset[Any]) -> Dataset[Any]:
    """A loaded graph already has the display names that came with it."""
    return dataset.with_display_names() if dataset.has_override("names") else dataset


def _read_input(
    data: Any, read: ReadOptions | None, weighted: bool | None, expects_triples: bool
) -> tuple[Splits, GraphMetadata]:
    options = read or ReadOptions()
    splits, side_files = read_splits(data, EdgeRequest(options, weighted, expects_triples))
    parts = [edges for lists in splits.values() for edges in lists]
    directions = {edges.directed for edges in parts} - {None}
    if len(directions) > 1:
        raise KgfastError("Some inputs are directed and some undirected, which is unsupported.")
    if directions == {True} and any(edges.directed is None for edges in parts):
        log.info("One input states that it is directed, so all are read as directed.")
    side_tables: dict[str, Any] = {}
    for edges in parts:
        for role, table in edges.side_tables.items():
            if isinstance(earlier := side_tables.get(role), pa.Table):
                table = pa.concat_tables([earlier, table])
            side_tables[role] = table
    return splits, GraphMetadata(
        options,
        directed=directions.pop() if directions else None,
        has_relations=parts[0].relations is not None,
        is_rdf=any(edges.is_rdf for edges in parts),
        side_files=side_files,
        side_tables=side_tables,
    )
