"""Writes named vectors in other programs' formats, and reads them back."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgfast.data.names import Names, to_string_array
from kgfast.data.writers import escape_formulas
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.vectors import Vectors, get_entity_vectors

# Writes names and their vectors, [len(names), dim], to a path.
VectorWriter = Callable[[Names, np.ndarray, Path], None]

_BLOCK_SIZE = 4096
_PROJECTOR_CONFIG = (
    'embeddings { tensor_name: "entities"'
    ' tensor_path: "vectors.tsv" metadata_path: "metadata.tsv" }'
)


def read_vectors(source: Any) -> tuple[pa.Array, Any] | None:
    """Returns the names and rows of `source`, or None if it is None.

    Args:
        source: `Vectors`, a saved model's directory, a .npz or .parquet file as `export` writes
            it, a mapping from names to rows, or a pair of names and rows.
    """
    if source is None:
        return None
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source).expanduser()).is_dir():
            return _read_vector_file(path)
        source = get_entity_vectors(path)
    if isinstance(source, Vectors):
        return source.nodes.ids, source.vectors.numpy(force=True)
    names, rows = (source.keys(), list(source.values())) if isinstance(source, Mapping) else source
    return to_string_array(list(map(str, names))), rows


def _read_vector_file(path: Path) -> tuple[pa.Array, np.ndarray]:
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return pa.array(arrays["names"]).cast(pa.large_string()), arrays["vectors"]
        table = pq.ParquetFile(path).read()
        names, rows = (table[name].combine_chunks() for name in ("id", "vector"))
        return names.cast(pa.large_string()), np.stack(rows.to_numpy(zero_copy_only=False))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, pa.ArrowException) as error:
        raise KgfastError(
            f"Cannot read {path} as a .npz file of names and vectors, or as a Parquet file with "
            f"the columns id and vector: {error}"
        ) from error


def check_names(nodes: Names, pattern: str, problem: str) -> None:
    """Raises a `KgfastError` that states `problem` if an id matches the regular expression."""
    for name in filter(re.compile(pattern).search, nodes.ids.to_pylist()):
        raise KgfastError(f"{problem} in {name!r}. Export to .parquet.")


def _write_parquet(nodes: Names, vectors: np.ndarray, path: Path) -> None:
    rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    table = pa.table(nodes.get_storage_columns() | {"vector": rows})
    pq.write_table(table, path, use_dictionary=False)


def _write_npz(nodes: Names, vectors: np.ndarray, path: Path) -> None:
    # Without pickle, NumPy pads every name to the longest.
    if pc.max(pc.utf8_length(nodes.ids)).as_py() * len(nodes) > max(2**26, 8 * vectors.size):
        raise KgfastError("A few names are too long for a .npz file. Export to .parquet.")
    with path.open("wb") as file:
        np.savez(file, names=np.array(nodes.ids.to_pylist()), vectors=vectors)


def _write_word2vec(nodes: Names, vectors: np.ndarray, path: Path) -> None:
    check_names(nodes, r"\s", "word2vec text cannot hold the space")
    rows = map("{} {}".format, nodes.ids.to_pylist(), _format_rows(vectors, " "))
    _write_lines(chain(["{} {}".format(*vectors.shape)], rows), path)


def _write_projector_metadata(nodes: Names, vectors: np.ndarray, path: Path) -> None:
    """Always writes two columns, since the projector expects a header only then."""
    display_names = nodes.ids if nodes.display is None else pc.coalesce(nodes.display, nodes.ids)
    columns = (
        escape_formulas(pc.replace_substring_regex(column, r"\s", " ")).to_pylist()
        for column in (display_names, nodes.ids)
    )
    _write_lines(chain(["name\tid"], map("{}\t{}".format, *columns)), path)


def _format_rows(vectors: np.ndarray, separator: str) -> Iterator[str]:
    for block in np.split(vectors, range(_BLOCK_SIZE, len(vectors), _BLOCK_SIZE)):
        numbers = pa.array(block.ravel()).cast(pa.string())
        rows = pa.ListArray.from_arrays(np.arange(len(block) + 1) * block.shape[1], numbers)
        yield from pc.binary_join(rows, separator).to_pylist()


def _write_lines(lines: Iterable[str], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


WRITERS_BY_SUFFIX: dict[str, VectorWriter] = {
    ".parquet": _write_parquet,
    ".npz": _write_npz,
    ".txt": _write_word2vec,
    ".vec": _write_word2vec,
}
# The files of a directory for the TensorBoard projector.
PROJECTOR_WRITERS: dict[str, VectorWriter] = {
    "vectors.tsv": lambda _, vectors, path: _write_lines(_format_rows(vectors, "\t"), path),
    "metadata.tsv": _write_projector_metadata,
    "projector_config.pbtxt": lambda _, __, path: _write_lines([_PROJECTOR_CONFIG], path),
}
