"""Reads a KONECT network: a banner, then rows of source, target, and optional weight and time."""

from dataclasses import replace
from pathlib import Path

from kgfast.data.readers.delimited import DelimitedFile
from kgfast.data.readers.edge_list import EdgeList, create_type_table
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.data.readers.tables.edge_table import convert_table
from kgfast.data.readers.tables.schemas import EDGES


def read_konect(path: Path, request: EdgeRequest) -> EdgeList:
    """The two sides of a bipartite network each count from 1, and become left:N and right:N."""
    options = replace(request.options, header=False)
    raw = DelimitedFile(path, [EDGES], options).read_table()
    has_weights = len(raw.columns) > 2 and request.weighted is not False
    options = replace(options, columns=[1, 2], weight_column=3 if has_weights else None)
    edges = convert_table(raw, EdgeRequest(options))
    structure = "".join(raw.comments).lstrip("% ")
    edges = replace(edges, directed=structure.startswith("asym"), is_table=False)
    if not structure.startswith("bip"):
        return edges
    edges = edges.with_prefixes("left", "right")
    types = create_type_table({"left": edges.heads.dictionary, "right": edges.tails.dictionary})
    return replace(edges, side_tables={"types": types})
