"""Reads tables in memory: pandas, Polars and Arrow tables, and sequences of rows."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from kgfast.data.readers.tables.table import RawTable
from kgfast.errors import KgfastError


def read_frame(source: Any, name: str = "the table") -> RawTable:
    """Converts a data frame, an Arrow table or a sequence of rows. `name` is for messages."""
    if hasattr(source, "columns"):
        keys = list(getattr(source, "column_names", source.columns))
        if len(set(keys)) < len(keys):
            raise KgfastError(f"{name} has two columns with one title: {keys}.")
        # pandas numbers the columns of a frame that was made without titles.
        titles = [] if keys == list(range(len(keys))) else [str(key) for key in keys]
        return create_raw_table(name, [source[key] for key in keys], titles)
    try:
        rows = source.tolist() if hasattr(source, "tolist") else list(source)
    except TypeError:
        raise KgfastError(f"Cannot read an object of type {type(source).__name__}.") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, tuple | list) or len(row) != len(rows[0]):
            raise KgfastError(f"{name}, row {number}: expected rows of one length, not {row!r}.")
    return create_raw_table(name, list(zip(*rows, strict=True)), [])


def create_raw_table(name: str, columns: Sequence[Any], titles: Sequence[str]) -> RawTable:
    """Converts `columns` to Arrow arrays. `titles` is empty if there is no header."""
    if not columns:
        raise KgfastError(f"{name} is empty.")
    return RawTable(name, [_to_arrow(column) for column in columns], titles, name)


def _to_arrow(cells: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # such as numbers among strings
        return pa.array([None if _is_null(cell) else str(cell) for cell in cells])


def _is_null(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell)


def to_name(node: object) -> str:
    """Returns the name of a Python object that identifies a node, such as a NetworkX tuple."""
    return str(node).strip()
