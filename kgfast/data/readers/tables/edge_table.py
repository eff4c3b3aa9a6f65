"""Converts a table of triples or edges to an edge list."""

import logging
import re

import pyarrow as pa

from kgfast.data.attributes.weights import parse_weights
from kgfast.data.readers.edge_list import EdgeList
from kgfast.data.readers.tables.edge_columns import (
    EdgeRequest,
    Roles,
    assign_roles,
    find_stated_direction,
)
from kgfast.data.readers.tables.layout_checks import check_column_order, detect_unknown_header
from kgfast.data.readers.tables.schemas import EDGES, TIMED_TRIPLES, TRIPLES, Schema, match_header
from kgfast.data.readers.tables.table import RawTable, Table, find_equal, find_matching
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

EDGE_SCHEMAS = (TRIPLES, EDGES)


def convert_table(raw: RawTable, request: EdgeRequest) -> EdgeList:
    """Finds the header and the role of each column of `raw`, and returns its edges."""
    options, is_text = request.options, raw.locate_line is not None
    may_have_header = is_text and not raw.titles and options.header is None
    if may_have_header and detect_unknown_header(raw, not request.is_held_out):
        raw = raw.with_first_row_as_header()
    roles = assign_roles(raw, request)
    role_names = tuple(roles)
    if "relation" not in roles:
        role_names = (*EDGES.roles, *role_names[2:])
    schema = Schema(role_names)
    raw.log_roles(list(roles.values()), schema)
    table = raw.select_columns(list(roles.values()), schema)
    if "negation" in roles:
        table = _drop_negated_rows(table, raw.name)
    columns = dict(zip(roles, table.columns, strict=True))
    is_positional = not options.columns and not match_header(raw.titles, TRIPLES)
    if "relation" not in roles:
        for row in find_equal(columns["head"], "#").nonzero()[0][:1].tolist():
            raise KgfastError(f"{table.locate(row)}: only lines at the top can be comments.")
    elif is_text and is_positional and not request.is_held_out:
        check_column_order(raw.name, *table.columns[:3])
    side_tables = {}
    if "time" in roles and "relation" in roles:
        side_tables["times"] = pa.table({role: columns[role] for role in TIMED_TRIPLES.roles})
    return EdgeList(
        raw.name,
        columns["head"],
        columns["tail"],
        columns.get("relation"),
        parse_weights(columns["weight"], table.locate) if "weight" in roles else None,
        directed=find_stated_direction(raw),
        is_table=True,
        id_spaces=_find_id_spaces(raw, roles),
        side_tables=side_tables,
    )


def _drop_negated_rows(table: Table, source_name: str) -> Table:
    """KGX's `negated` is True, and SSSOM's `predicate_modifier` is Not, where a row is false."""
    flags = table.columns[-1]
    is_negated = find_matching(flags, r"(?i)^(true|t|yes|y|1(\.0)?|not)$")
    is_asserted = find_matching(flags, r"(?i)^(false|f|no|n|0(\.0)?|na|nan|none|null|)$")
    for row in (~is_negated & ~is_asserted).nonzero()[0][:1].tolist():
        raise KgfastError(
            f"{table.locate(row)}: the negation {flags[row].as_py()!r} is neither true nor false."
        )
    if is_negated.any():
        log.info("%s: left out %d negated row(s).", source_name, is_negated.sum())
    return table.filter_rows(is_asserted)


def _find_id_spaces(raw: RawTable, roles: Roles) -> tuple[str, str]:
    """Neo4j's header names each endpoint's ID space, as in :START_ID(Person)."""
    titles = [raw.titles[roles[end]] if raw.titles else "" for end in ("head", "tail")]
    head, tail = (re.search(r":(?:START|END)_ID\((.*)\)$", title) for title in titles)
    return head[1] if head else "", tail[1] if tail else ""
