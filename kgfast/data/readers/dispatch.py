"""Selects the reader or adapter for each input, and reads the edge lists of every split."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgfast.data.graph import SPLITS
from kgfast.data.readers import matrices
from kgfast.data.readers.adapters.networkx import convert_networkx, is_networkx
from kgfast.data.readers.adapters.pyg import convert_pyg, is_pyg
from kgfast.data.readers.adapters.pykeen import convert_pykeen, is_pykeen
from kgfast.data.readers.discovery import find_input_files, is_path_input
from kgfast.data.readers.edge_list import EdgeList, Splits
from kgfast.data.readers.format_registry import Format, detect_format
from kgfast.data.readers.konect import read_konect
from kgfast.data.readers.openke import read_openke
from kgfast.data.readers.rdf import read_rdf
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.data.readers.tables.edge_table import EDGE_SCHEMAS, convert_table
from kgfast.data.readers.tables.reading import (
    read_raw_table,
    read_table_file,
    translate_read_errors,
)
from kgfast.errors import KgfastError, create_choice_error


def read_splits(data: Any, request: EdgeRequest) -> tuple[Splits, dict[str, list[Path]]]:
    """Returns the edge lists of each split, and the side files of each role."""
    if is_path_input(data):
        sources, side_files = find_input_files(data, request.options)
        return _read_sources(sources, request), side_files
    if hasattr(data, "columns"):  # a data frame has an attribute for each column
        return _read_sources({"train": [data]}, request), {}
    if is_pykeen(data):
        return convert_pykeen(data), {}
    if is_pyg(data):
        return convert_pyg({"train": data}, request), {}
    if isinstance(data, tuple | list) and len(data) == len(SPLITS) and all(map(is_pyg, data)):
        data = dict(zip(SPLITS, data, strict=True))
    if not isinstance(data, Mapping) or hasattr(data, "tocoo"):
        return _read_sources({"train": [data]}, request), {}
    for split in (split for split in data if split not in SPLITS):
        raise create_choice_error("split", split, SPLITS)
    if "train" not in data:
        raise KgfastError("A mapping of splits needs 'train'.")
    parts = {split: data[split] for split in SPLITS if split in data}
    if all(map(is_pyg, parts.values())):
        return convert_pyg(parts, request), {}
    sources = {split: _list_sources(part, request) for split, part in parts.items()}
    return _read_sources(sources, request), {}


def _list_sources(part: Any, request: EdgeRequest) -> list[Any]:
    if not is_path_input(part):
        return [part]
    splits = find_input_files(part, request.options).splits
    return [source for sources in splits.values() for source in sources]


def _read_sources(sources: Mapping[str, list[Any]], request: EdgeRequest) -> Splits:
    """The first source decides whether the graph has relations."""
    splits: Splits = {}
    for split, split_sources in sources.items():
        for source in split_sources:
            edges = read_edges(source, replace(request, is_held_out=split != "train"))
            has_relations = edges.relations is not None
            if request.has_relations not in (None, has_relations):
                expected = "head, relation, tail" if request.has_relations else "source, target"
                raise KgfastError(f"{edges.name}: expected {expected}, as in the first input.")
            request = replace(request, has_relations=has_relations)
            splits.setdefault(split, []).append(edges)
    return splits


def read_edges(source: Any, request: EdgeRequest) -> EdgeList:
    """Reads one file, table or graph object that has no splits of its own."""
    use_weights = request.weighted is not False
    if isinstance(source, Path):
        with translate_read_errors(source):
            return _read_file(source, request)
    if hasattr(source, "columns"):
        return convert_table(read_raw_table(source, EDGE_SCHEMAS, request.options), request)
    if is_networkx(source):
        return convert_networkx(source, request)
    if is_pykeen(source):
        return convert_pykeen(source)["train"][0]
    if hasattr(source, "tocoo"):
        return matrices.convert_matrix(source, use_weights)
    has_triple_shape = tuple(getattr(source, "shape", ()))[1:] in ((3,), (4,))
    if not request.has_relations and not (request.expects_triples and has_triple_shape):
        if matrices.is_edge_index(source):
            return matrices.convert_edge_index(source, use_weights)
        if matrices.is_numeric_array(source) and source.shape == (len(source), len(source)):
            raise KgfastError(
                "A square array could be a matrix or rows of triples. Pass "
                "scipy.sparse.csr_array(x) for a matrix, or x.tolist() for rows."
            )
    return convert_table(read_raw_table(source, EDGE_SCHEMAS, request.options), request)


def _read_file(path: Path, request: EdgeRequest) -> EdgeList:
    options, use_weights = request.options, request.weighted is not False
    match file_format := detect_format(path, options):
        case Format.DELIMITED | Format.PARQUET | Format.JSON_LINES:
            return convert_table(read_table_file(path, file_format, EDGE_SCHEMAS, options), request)
        case Format.RDF:
            subjects, predicates, objects = read_rdf(path).columns
            return EdgeList(str(path), subjects, objects, predicates, is_rdf=True)
        case Format.MATLAB:
            return matrices.read_matlab(path, use_weights)
        case Format.MATRIX_MARKET:
            return matrices.read_matrix_market(path, use_weights)
        case Format.KONECT:
            return read_konect(path, request)
        case Format.OPENKE:
            return read_openke(path, options.encoding)
    from kgfast.data.readers import graph_files

    if file_format is Format.NETWORKX_EDGES:
        return graph_files.read_networkx_edges(path, request)
    return graph_files.read_graph_file(path, file_format, request)
