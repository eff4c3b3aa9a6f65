"""Reads OpenKE's files. Each starts with its row count, and triples are ids of head, tail and
relation."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from kgfast.data.names import to_string_array
from kgfast.data.readers.edge_list import EdgeList, create_column
from kgfast.data.readers.streams import read_lines
from kgfast.errors import KgfastError


def read_openke(path: Path, encoding: str) -> EdgeList:
    """`path` is one split, such as train2id.txt. The two files of names are in its directory."""
    entities = _read_names(path.with_name("entity2id.txt"), encoding)
    relations = _read_names(path.with_name("relation2id.txt"), encoding)
    rows = _read_rows(path, encoding)
    try:
        ids = np.loadtxt(rows, np.int64, ndmin=2) if rows else np.empty((0, 3), np.int64)
        heads, tails, relation_ids = ids.T
    except ValueError as error:
        raise KgfastError(f"{path}: expected three ids on each row: {error}") from error
    is_valid = (ids >= 0) & (ids < [len(entities), len(entities), len(relations)])
    for row in np.flatnonzero(~is_valid.all(axis=1))[:1].tolist():
        raise KgfastError(
            f"{path}, triple {row + 1}: {rows[row]!r} is out of range for {len(entities)} "
            f"entities and {len(relations)} relations."
        )
    relation_column = create_column(relation_ids, relations)
    return EdgeList.from_indices(str(path), entities, heads, tails, relations=relation_column)


def _read_rows(path: Path, encoding: str) -> list[str]:
    if not path.is_file():
        raise KgfastError(f"{path} is missing, and OpenKE's format needs it.")
    count, *rows = list(filter(None, map(str.strip, read_lines(path, encoding)))) or [""]
    if count != str(len(rows)):
        raise KgfastError(f"{path}, line 1: expected the row count {len(rows)}, not {count!r}.")
    return rows


def _read_names(path: Path, encoding: str) -> pa.Array:
    """Returns the names in the order of their ids."""
    pairs = [row.rsplit(maxsplit=1) for row in _read_rows(path, encoding)]
    names_by_id = {pair[-1]: pair[0] for pair in pairs if len(pair) == 2}
    names = to_string_array([names_by_id.get(str(number)) for number in range(len(pairs))])
    if names.null_count or len(names.unique()) < len(names):
        raise KgfastError(f"{path}: expected one distinct name for each id below {len(pairs)}.")
    return names
