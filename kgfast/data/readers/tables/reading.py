"""Reads a table of any schema from a file of any tabular format, or from memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from kgfast.data.readers.adapters.frames import read_frame
from kgfast.data.readers.delimited import DelimitedFile
from kgfast.data.readers.format_registry import Format, detect_format
from kgfast.data.readers.json_lines import read_json_lines
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.parquet import read_parquet
from kgfast.data.readers.rdf import read_rdf
from kgfast.data.readers.tables.schemas import TRIPLES, Schema, select_schema
from kgfast.data.readers.tables.table import RawTable, Table, find_role_columns
from kgfast.errors import KgfastError


def read_table(source: Any, schema: Schema | Sequence[Schema], options: ReadOptions) -> Table:
    """Reads a path, a data frame, an Arrow table or a sequence of rows, by the schema that fits."""
    schemas = [schema] if isinstance(schema, Schema) else list(schema)
    if keys := options.column_keys:
        expected = " or ".join(f"{len(s)} different names or numbers ({s})" for s in schemas)
        if not (schemas := [s for s in schemas if len(s) == len(keys) == len(set(keys))]):
            raise KgfastError(f"`columns` needs {expected}.")
    raw = read_raw_table(source, schemas, options)
    schema = select_schema(raw.titles, len(raw.columns), schemas)
    indices = find_role_columns(raw, schema, options)
    raw.log_roles(indices, schema)
    return raw.select_columns(indices, schema)


def read_raw_table(source: Any, schemas: Sequence[Schema], options: ReadOptions) -> RawTable:
    """`schemas` are those whose titles identify a header in delimited text."""
    if isinstance(source, RawTable):
        return source
    if not isinstance(source, str | os.PathLike):
        return read_frame(source)
    path = Path(source).expanduser()
    if not path.exists() or (path.is_dir() and not path.suffix):
        raise KgfastError(f"{path} is not a file.")
    with translate_read_errors(path):
        return read_table_file(path, detect_format(path, options), schemas, options)


def read_table_file(
    path: Path, file_format: Format, schemas: Sequence[Schema], options: ReadOptions
) -> RawTable:
    """Reads `path` as `file_format`, which must be a tabular format."""
    if file_format is Format.DELIMITED:
        return DelimitedFile(path, schemas, options).read_table()
    if file_format is Format.PARQUET:
        return read_parquet(path)
    if file_format is Format.JSON_LINES:
        return read_json_lines(path, options.encoding)
    if file_format is Format.RDF and any(schema.roles == TRIPLES.roles for schema in schemas):
        return read_rdf(path)
    raise KgfastError(f"{path} is {file_format.value}, and not a table of {schemas[0]}.")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Converts I/O, decoding and Arrow errors to a `KgfastError` that names `path`."""
    try:
        yield
    except (OSError, LookupError, UnicodeError, pa.ArrowException) as error:
        raise KgfastError(f"Cannot read {path}: {error}") from error
