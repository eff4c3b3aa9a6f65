"""Reads JSON Lines: one object or one array on each line."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from kgfast.data.readers.adapters.frames import create_raw_table
from kgfast.data.readers.streams import read_lines
from kgfast.data.readers.tables.table import RawTable
from kgfast.errors import KgfastError

SUFFIXES = (".jsonl", ".ndjson")


def read_json_lines(path: Path, encoding: str) -> RawTable:
    """An object's keys are the titles, and a missing key is a blank cell."""
    columns: dict[str | int, list[Any]] = {}
    for row, record in enumerate(_parse_records(path, encoding)):
        for key, value in record.items() if isinstance(record, dict) else enumerate(record):
            cells = columns.setdefault(key, [])
            if len(cells) < row:
                cells.extend(itertools.repeat(None, row - len(cells)))
            cells.append(value)
    row_count = max(map(len, columns.values()), default=0)
    arrays = [_to_array(cells + [None] * (row_count - len(cells))) for cells in columns.values()]
    return create_raw_table(str(path), arrays, [key for key in columns if isinstance(key, str)])


def _parse_records(path: Path, encoding: str) -> Iterator[dict[str, Any] | list[Any]]:
    # Numbers stay as written. pyarrow's reader would also rewrite strings that look like dates.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    record_type = None
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            raise KgfastError(f"{path}, line {number}: not a JSON value: {reason}.") from error
        record_type = record_type or (list if isinstance(record, list) else dict)
        if not isinstance(record, record_type):
            raise KgfastError(f"{path}, line {number}: expected only objects, or only arrays.")
        yield record


def _to_array(cells: list[Any]) -> pa.Array:
    """A column with nested values gets a type that is refused only if the column is selected."""
    if any(isinstance(cell, list | dict) for cell in cells):
        return pa.nulls(len(cells), pa.list_(pa.string()))
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.large_string())
