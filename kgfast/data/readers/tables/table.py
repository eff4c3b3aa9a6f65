"""Tables as readers return them, and the selection of their columns as trimmed strings."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.readers.options import ReadOptions, to_column_key
from kgfast.data.readers.tables.schemas import AMBIGUOUS, Schema, match_header
from kgfast.data.rows import Mask
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

STRING_DICTIONARY = pa.dictionary(pa.int32(), pa.large_string())
_MIN_PARALLEL_ROW_COUNT = 50_000

RowLocator = Callable[[int], str]


@dataclass(frozen=True)
class Table:
    """The columns of a schema's roles, in its order. `locate(row)` names a row's file and line.
    `titles` are those of all the input's columns, and are empty without a header."""

    columns: list[pa.DictionaryArray]
    locate: RowLocator
    schema: Schema
    titles: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.columns[0])

    def filter_rows(self, mask: Mask) -> "Table":
        """Keeps the rows where `mask` is true. `locate` still names their original lines."""
        if mask.all():
            return self
        columns = [filter_column(column, mask) for column in self.columns]
        return replace(
            self, columns=columns, locate=lambda row: self.locate(int(np.flatnonzero(mask)[row]))
        )


@dataclass(frozen=True)
class RawTable:
    """All the columns of an input, before they have roles.

    Attributes:
        name: the file's path or "the table", for messages.
        titles: empty if there is no header.
        location: where the header or the first row is, for messages about the columns.
        locate_line: for delimited text, names the line of the n-th row that is not blank.
        comments: the comment lines above the first row.
    """

    name: str
    columns: list[pa.Array | pa.ChunkedArray] = field(repr=False)
    titles: Sequence[str]
    location: str
    locate_line: RowLocator | None = field(default=None, repr=False, compare=False)
    comments: Sequence[str] = ()
    _strings: dict[int, pa.DictionaryArray] = field(default_factory=dict, repr=False, compare=False)

    def get_strings(self, index: int) -> pa.DictionaryArray:
        """Returns a column as trimmed strings. Nulls become empty strings."""
        if index not in self._strings:
            self._strings[index] = self.columns[index] = to_strings(self.columns[index], self.name)
        return self._strings[index]

    def find_column(self, column: str | int, keyword: str) -> int:
        """Returns the index of a column that the option `keyword` gives by title or number."""
        key, keys = to_column_key(column), list(map(to_column_key, self.titles))
        if key.isdecimal():
            if not 1 <= int(key) <= len(self.columns):
                raise KgfastError(
                    f"{self.location}: `{keyword}` takes numbers from 1 to {len(self.columns)}."
                )
            return int(key) - 1
        if key not in keys:
            raise KgfastError(f"{self.location}: no header has the column {key!r} of `{keyword}`.")
        return keys.index(key)

    def with_first_row_as_header(self) -> "RawTable":
        """The row stays in the columns. `select_columns` drops it as a repeat of the header."""
        first_row = int(self._find_filled_rows(range(len(self.columns))).argmax())
        titles = [self.get_strings(i)[first_row].as_py() for i in range(len(self.columns))]
        return replace(self, titles=titles)

    def select_columns(self, indices: Sequence[int], schema: Schema) -> Table:
        """Drops blank rows and repeats of the header, and refuses missing values."""
        is_text = self.locate_line is not None
        is_filled = self._find_filled_rows(range(len(self.columns)) if is_text else indices)
        columns, is_kept = [self.get_strings(index) for index in indices], is_filled
        if is_text and self.titles:
            is_title = [find_equal(self.get_strings(i), self.titles[i]) for i in indices]
            is_kept = is_filled & ~np.all(is_title, axis=0)
        name, locate_line = self.name, self.locate_line

        def locate_row(row: int) -> str:
            if locate_line is None:
                return f"{name}, row {row + 1}"
            return locate_line(int(is_filled[:row].sum()))

        for role, column in zip(schema.roles, columns, strict=True):
            if schema.allows_blanks or role == "negation":
                continue
            if (is_missing := find_equal(column, "") & is_kept).any():
                raise KgfastError(f"{locate_row(int(is_missing.argmax()))}: the {role} is missing.")
        return Table(columns, locate_row, schema, self.titles).filter_rows(is_kept)

    def _find_filled_rows(self, indices: Sequence[int]) -> Mask:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            map_columns = pool.map if len(self.columns[0]) > _MIN_PARALLEL_ROW_COUNT else map
            columns = list(map_columns(self.get_strings, indices))
        return np.asarray(~np.all([find_equal(column, "") for column in columns], axis=0))

    def log_roles(self, indices: Sequence[int], schema: Schema) -> None:
        """Reports which column has which role, unless the titles are exactly the roles."""
        titles = tuple(title.lower() for title in self.titles)
        if titles and (titles != schema.roles or list(indices) != sorted(indices)):
            pairs = zip(schema.roles, indices, strict=True)
            roles = ", ".join(f"{role} = {self.titles[index]!r}" for role, index in pairs)
            log.info("%s: reading the columns as %s.", self.name, roles)


def find_role_columns(raw: RawTable, schema: Schema, options: ReadOptions) -> list[int]:
    """Returns the index of each role's column: by `options.columns`, title or position."""
    if options.column_keys:
        return [raw.find_column(key, "columns") for key in options.column_keys]
    column_count = len(raw.columns)
    has_choice = schema.roles[0] == "head" and len(schema) <= column_count
    advice = " Choose with `columns`, by name or number." if has_choice else ""
    if schema.roles[-1] == "label":
        advice = " Choose with `label_column`."
    if indices := match_header(raw.titles, schema):
        if AMBIGUOUS in indices:
            role = schema.roles[indices.index(AMBIGUOUS)]
            raise KgfastError(
                f"{raw.location}: no one column of {', '.join(raw.titles)} is the {role}.{advice}"
            )
        return indices
    if schema.uses_outer_columns and column_count > 1:
        if column_count > 2:
            log.info("%s: using the first and the last of its %d columns.", raw.name, column_count)
        return [0, column_count - 1]
    if column_count != len(schema):
        raise KgfastError(
            f"{raw.location}: found {column_count} column(s), expected {len(schema)} ({schema})."
            + (advice if has_choice else "")
        )
    return list(range(column_count))


def to_strings(column: pa.Array | pa.ChunkedArray, source_name: str) -> pa.DictionaryArray:
    """Dictionary encoding makes string operations scale with distinct values, not with rows."""
    if column.type != STRING_DICTIONARY or column.null_count:
        try:
            if pa.types.is_floating(column.type) and _has_only_integers(column):
                column = column.cast(pa.int64())  # as text, large whole floats get exponents
            column = column.cast(pa.large_string()).fill_null("").dictionary_encode()
        except pa.ArrowException as error:
            message = f"{source_name}: a column of {column.type} cannot hold names."
            raise KgfastError(message) from error
    if isinstance(column, pa.ChunkedArray):
        column = concatenate_chunks(column.chunks)
    trimmed = pc.utf8_trim_whitespace(pc.utf8_ltrim(column.dictionary, "\ufeff"))
    return with_dictionary(column, trimmed)


def concatenate_chunks(chunks: list[pa.DictionaryArray]) -> pa.DictionaryArray:
    """Like `combine_chunks`, which up to pyarrow 24 fails for a dictionary without chunks."""
    return pa.concat_arrays(chunks or [pa.array([], pa.large_string()).dictionary_encode()])


def _has_only_integers(column: pa.Array | pa.ChunkedArray) -> bool:
    is_integer = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**63))
    return bool(pc.all(is_integer).as_py())


def with_dictionary(column: pa.DictionaryArray, dictionary: pa.Array) -> pa.DictionaryArray:
    """Returns the indices of `column` with another `dictionary` of the same length."""
    return pa.DictionaryArray.from_arrays(column.indices, dictionary, safe=False)


def filter_column(column: pa.DictionaryArray, mask: Mask) -> pa.DictionaryArray:
    """Also drops the dictionary's values that no remaining row has."""
    indices = column.indices.filter(mask).dictionary_encode()
    return with_dictionary(indices, column.dictionary.take(indices.dictionary))


def find_equal(column: pa.DictionaryArray, text: str) -> Mask:
    """Returns [rows], true where `column` equals `text`."""
    is_equal = np.asarray(pc.equal(column.dictionary, text), dtype=bool)
    return is_equal[np.asarray(column.indices)] if is_equal.any() else np.zeros(len(column), bool)


def find_matching(column: pa.DictionaryArray, pattern: str) -> Mask:
    """Returns [rows], true where `column` contains a match of the RE2 `pattern`."""
    is_match = np.asarray(pc.match_substring_regex(column.dictionary, pattern), dtype=bool)
    return is_match[np.asarray(column.indices)]
