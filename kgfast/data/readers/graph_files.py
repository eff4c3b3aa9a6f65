"""Reads the file formats of NetworkX: GraphML, GEXF, GML, Pajek, adjacency lists and edge lists."""

import ast
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow.compute as pc

from kgfast.data.names import to_string_array
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.adapters.networkx import convert_attributes, convert_networkx
from kgfast.data.readers.edge_list import EdgeList
from kgfast.data.readers.format_registry import Format
from kgfast.data.readers.streams import read_bytes, read_lines
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.data.readers.tables.table import to_strings
from kgfast.errors import KgfastError


def read_graph_file(path: Path, file_format: Format, request: EdgeRequest) -> EdgeList:
    """Reads GraphML, GEXF, GML, Pajek or an adjacency list. Node labels become display names."""
    import networkx as nx

    # The parsers report malformed input with whichever exception their code runs into.
    parse_errors = (ParseError, ValueError, TypeError, LookupError, AttributeError, StopIteration)
    try:
        graph = _parse_graph(path, file_format, request.options.encoding)
    except KgfastError:
        raise
    except (nx.NetworkXException, RecursionError, *parse_errors) as error:
        raise KgfastError(f"Cannot read {path} as {file_format.value}: {error}") from error
    edges = convert_networkx(graph, request, str(path), keys_may_be_ids=True)
    if file_format is Format.ADJACENCY_LIST:
        return replace(edges, directed=None)
    labels = {to_name(node): node_data.get("label") for node, node_data in graph.nodes(data=True)}
    names = [(node, str(label)) for node, label in labels.items() if label and str(label) != node]
    return replace(edges, side_tables={"names": names} if names else {})


def _parse_graph(path: Path, file_format: Format, encoding: str) -> Any:
    import networkx as nx

    if file_format in (Format.GRAPHML, Format.GEXF):
        document = io.BytesIO(read_bytes(path).strip())
        return (nx.read_graphml if file_format is Format.GRAPHML else nx.read_gexf)(document)
    lines = [line.strip() for line in read_lines(path, encoding)]
    if file_format is Format.GML:
        graph = nx.parse_gml(lines, label=None)
        labels = {node: data["label"] for node, data in graph.nodes(data=True) if "label" in data}
        # NetworkX writes a node's name as its label, beside a serial id.
        are_names = len(set(labels.values())) == len(graph)
        return nx.relabel_nodes(graph, labels) if are_names else graph
    comment_prefix = "%" if file_format is Format.PAJEK else "#"
    lines = [line for line in lines if line and not line.startswith(comment_prefix)]
    if file_format is Format.PAJEK:
        return _parse_pajek(lines)
    return nx.parse_adjlist(lines, comments="\0", create_using=nx.DiGraph)


def _parse_pajek(lines: list[str]) -> Any:
    """NetworkX reads one section of edges, and would skip or misread any other."""
    import networkx as nx

    starts = [index for index, line in enumerate(lines) if line.startswith("*")]
    sections = [lines[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    kept_lines, edge_section_count = [], 0
    for heading, *rows in sections:
        keyword = heading.split()[0].lower()
        if keyword == "*vertices":
            # A vertex without a row is named by its number.
            listed = {row.split()[0]: row for row in rows}
            vertex_count = int(heading.split()[1])
            if vertex_count > 10 * len(lines) + 10**6:
                raise ValueError(f"it declares {vertex_count:,} vertices in {len(lines):,} lines")
            numbers = map(str, range(1, vertex_count + 1))
            kept_lines += [
                heading,
                *(listed.get(number, f"{number} {number}") for number in numbers),
            ]
        elif rows:
            edge_section_count += 1
            if keyword not in ("*edges", "*arcs", "*matrix") or edge_section_count > 1:
                raise ValueError(f"expected one *Edges, *Arcs or *Matrix section, not {heading}")
            kept_lines += [heading, *rows]
    return nx.parse_pajek(kept_lines)


def read_networkx_edges(path: Path, request: EdgeRequest) -> EdgeList:
    """Reads lines such as `a b {'weight': 9}`, as `networkx.write_edgelist` writes them.

    Each distinct dictionary is parsed once, where `networkx.read_edgelist` parses every line's.
    """
    lines = pc.utf8_trim_whitespace(
        to_string_array(list(read_lines(path, request.options.encoding)))
    )
    rows = np.flatnonzero(np.asarray(pc.match_substring_regex(lines, "^[^#]")))
    lines = lines.take(rows)
    first_line = lines[0].as_py()
    separator = first_line[first_line.index("{") - 1]
    name, gap = f"[^{separator}]+", f"{separator}+"
    pattern = rf"^(?P<source>{name}){gap}(?P<target>{name}){gap}(?P<data>\{{.*\}})$"
    fields = pc.extract_regex(lines, pattern)
    for row in pc.indices_nonzero(fields.is_null())[:1].to_pylist():
        raise KgfastError(
            f"{path}, line {rows[row] + 1}: expected two nodes and a dictionary of attributes. If "
            'these are triples, pass `columns="1,2,3"`.'
        )
    sources, targets, data = (to_strings(column, str(path)) for column in fields.flatten())
    first_rows = rows[np.unique(np.asarray(data.indices), return_index=True)[1]]
    locations = [f"{path}, line {row + 1}" for row in first_rows.tolist()]
    attributes = list(map(_parse_attributes, data.dictionary.to_pylist(), locations))
    relations, weights = convert_attributes(attributes, request, locations.__getitem__)
    return EdgeList(
        str(path),
        sources,
        targets,
        None if relations is None else relations.take(data.indices),
        None if weights is None else weights[np.asarray(data.indices)],
    )


def _parse_attributes(text: str, location: str) -> dict[str, Any]:
    try:
        # NumPy 2 prints a scalar as np.float64(0.5).
        return dict(ast.literal_eval(re.sub(r"(?<=: )np\.\w+\((.*?)\)", r"\1", text)))
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise KgfastError(f"{location}: {text!r:.200} is not a dictionary of literals.") from error
