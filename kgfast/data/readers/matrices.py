"""Reads graphs whose nodes are numbered: Matrix Market and MATLAB files, SciPy matrices and
`edge_index` arrays."""

import io
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgfast.data.attributes.weights import Weights, validate_weights
from kgfast.data.readers.edge_list import EdgeList, add_prefix, create_type_table
from kgfast.data.readers.streams import UTF8_BOM, read_bytes
from kgfast.errors import KgfastError

# Isolated nodes take no space in a file, so a few bytes could otherwise request all of memory.
MAX_NUMBERED_NODE_COUNT = 500_000_000


def to_numpy(values: Any) -> np.ndarray:
    """Converts a tensor on any device, or an array-like, to a NumPy array."""
    return values.numpy(force=True) if hasattr(values, "detach") else np.asarray(values)


def is_numeric_array(array: Any) -> bool:
    """Returns whether `array` has an integer, floating-point or boolean dtype."""
    return any(word in str(getattr(array, "dtype", "")) for word in ("int", "float", "bool"))


def is_edge_index(data: Any) -> bool:
    """An integer array of shape [2, edges], or a tuple of one and its weights."""
    if isinstance(data, tuple) and len(data) == 2:
        data = data[0]
    has_two_rows = tuple(getattr(data, "shape", ()))[:-1] == (2,)
    return has_two_rows and "int" in str(getattr(data, "dtype", ""))


def create_numbered_names(count: int, source_name: str, start: int = 0) -> pa.Array:
    """Returns the names `start` to `start + count - 1`. `source_name` is for the error."""
    if count > MAX_NUMBERED_NODE_COUNT:
        raise KgfastError(
            f"{source_name} numbers {count:,} nodes, and the limit is "
            f"{MAX_NUMBERED_NODE_COUNT:,}. Give ids that are not row numbers as a table of edges."
        )
    return pa.array(np.arange(start, start + count)).cast(pa.large_string())


def convert_edge_weights(weights: Any, edge_count: int) -> Weights:
    """Validates `weights` of shape [edges] or [edges, 1], and returns [edges]."""
    weights = to_numpy(weights)
    if weights.shape not in ((edge_count,), (edge_count, 1)):
        raise KgfastError(f"There are {edge_count} edges, and weights of {weights.shape}.")
    return validate_weights(weights.ravel(), "edge {}".format)


def convert_edge_index(data: Any, use_weights: bool) -> EdgeList:
    """Converts a [2, edges] array, or a tuple of one and its [edges] weights."""
    edge_index, weights = data if isinstance(data, tuple) else (data, None)
    edge_index = to_numpy(edge_index)
    if edge_index.min(initial=0) < 0:
        raise KgfastError(f"edge_index holds the negative id {edge_index.min()}.")
    nodes = create_numbered_names(int(edge_index.max(initial=0)) + 1, "edge_index")
    edges = EdgeList.from_indices("The graph", nodes, *edge_index)
    if weights is None or not use_weights:
        return edges
    return replace(edges, weights=convert_edge_weights(weights, len(edges)))


def convert_matrix(matrix: Any, use_weights: bool, name: str = "the matrix") -> EdgeList:
    """Converts a square SciPy sparse matrix, whose entry (i, j) is an edge from i to j."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise KgfastError(f"A graph's matrix must be square, and {name} is {matrix.shape}.")
    nodes = create_numbered_names(matrix.shape[0], name)
    rows, columns, weights = _extract_entries(matrix, use_weights, name, 0)
    return EdgeList.from_indices(name, nodes, rows, columns, weights=weights)


def _extract_entries(
    matrix: Any, use_weights: bool, name: str, start: int
) -> tuple[np.ndarray, np.ndarray, Weights | None]:
    """Returns rows, columns and weights. Messages count rows and columns from `start`."""
    entries = matrix.tocoo(copy=False)
    rows, columns, values = entries.row, entries.col, entries.data
    if use_weights and not (values == 1).all():

        def locate_entry(index: int) -> str:
            return f"{name}, row {rows[index] + start}, column {columns[index] + start}"

        return rows, columns, validate_weights(values, locate_entry)
    nonzero = slice(None) if values.all() else values != 0
    return rows[nonzero], columns[nonzero], None


def read_matrix_market(path: Path, use_weights: bool) -> EdgeList:
    """Nodes count from 1, as in the file. A rectangular matrix is a bipartite graph."""
    import scipy.io
    import scipy.sparse

    content = read_bytes(path).removeprefix(UTF8_BOM).strip() + b"\n"
    try:
        entry_count = scipy.io.mminfo(io.BytesIO(content))[2]
        if entry_count > len(content):
            raise ValueError(f"it declares {entry_count:,} entries, more than it has")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(content), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise KgfastError(f"Cannot read {path} as Matrix Market: {error}") from error
    name, (row_count, column_count) = str(path), matrix.shape
    rows, columns, weights = _extract_entries(matrix, use_weights, name, 1)
    if row_count == column_count:
        nodes = create_numbered_names(row_count, name, 1)
        return EdgeList.from_indices(name, nodes, rows, columns, weights=weights)
    sides = {
        side: add_prefix(side, create_numbered_names(count, name, 1))
        for side, count in (("row", row_count), ("column", column_count))
    }
    nodes, side_tables = pa.concat_arrays(list(sides.values())), {"types": create_type_table(sides)}
    return EdgeList.from_indices(
        name, nodes, rows, columns + row_count, weights=weights, side_tables=side_tables
    )


def read_matlab(path: Path, use_weights: bool) -> EdgeList:
    """The variable `network` is [nodes, nodes], and the optional `group` is [nodes, labels]."""
    import scipy.io
    import scipy.sparse

    read_errors = (OSError, ValueError, TypeError, IndexError, zlib.error)
    try:
        variables = scipy.io.loadmat(path, variable_names=["network", "group"])
        matrices = {
            name: scipy.sparse.csc_array(variables[name])
            for name in ("network", "group")
            if name in variables
        }
        for matrix in matrices.values():
            matrix.check_format(full_check=True)
    except NotImplementedError as error:
        raise KgfastError(f"{path} is a version 7.3 file. Save it with -v7.") from error
    except (*read_errors, scipy.io.matlab.MatReadError) as error:
        raise KgfastError(f"Cannot read {path} as a MATLAB file: {error}") from error
    if "network" not in matrices:
        raise KgfastError(f"{path} has no variable named network.")
    edges = convert_matrix(matrices["network"], use_weights, str(path))
    return replace(edges, side_tables={"groups": matrices["group"]} if "group" in matrices else {})
