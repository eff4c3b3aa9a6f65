"""Writes tables as Parquet, CSV or TSV."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kgfast.errors import create_choice_error

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_table_suffix(path: Path) -> None:
    """Raises `KgfastError` unless `path` ends in .csv, .tsv or .parquet."""
    if path.suffix.lower() not in (suffixes := [*_SEPARATORS, ".parquet"]):
        raise create_choice_error("file ending", path.suffix, suffixes)


def write_tables(tables: Iterable[pa.Table], path: Path) -> None:
    """Streams one or more tables with the same schema to `path`, whose suffix is the format."""
    check_table_suffix(path)
    separator = _SEPARATORS.get(path.suffix.lower())
    remaining = iter(tables) if separator is None else map(_escape_table, tables)
    first = next(remaining)
    with (
        pq.ParquetWriter(path, first.schema)
        if separator is None
        else pyarrow.csv.CSVWriter(
            path, first.schema, write_options=pyarrow.csv.WriteOptions(delimiter=separator)
        )
    ) as writer:
        for table in chain([first], remaining):
            writer.write_table(table)


def is_plain_text(names: pa.Array) -> bool:
    """Whether tab-separated text without quotes holds these names, safely and unchanged."""
    needs_quotes = pc.any(pc.match_substring_regex(names, '["\t\r\n]')).as_py()
    return not needs_quotes and escape_formulas(names).equals(names)


def write_plain_tsv(table: pa.Table, path: Path) -> None:
    """Writes `table` with a header and without quotes. Its strings must pass `is_plain_text`."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        file.write("\t".join(table.column_names).encode() + b"\n")
        pyarrow.csv.write_csv(table, file, options)


def _escape_table(table: pa.Table) -> pa.Table:
    columns = [escape_formulas(c) if pa.types.is_large_string(c.type) else c for c in table.columns]
    return pa.table(columns, escape_formulas(pa.array(table.column_names)).to_pylist())


def escape_formulas(cells: pa.Array) -> pa.Array:
    """Prefixes an apostrophe to each cell that a spreadsheet would run as a formula.

    A cell that already looks escaped gets another apostrophe, so the escaping is reversible.
    """
    if not pc.any(
        pc.is_in(pc.utf8_slice_codeunits(cells, 0, 1), pa.array(list("'=+-@\t\r")))
    ).as_py():
        return cells
    escaped = pc.replace_substring_regex(cells, r"^'*[=+\-@\t\r]", r"'\0")
    return pc.if_else(pc.match_substring_regex(cells, r"^[+-]?\d+(\.\d+)?$"), cells, escaped)
