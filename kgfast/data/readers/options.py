"""The options that override what a reader would infer from a file."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """What to assume of a file instead of inferring it. A column is a title or a number from 1.

    Attributes:
        columns: the head, relation and tail columns, or the source and target columns.
        header: whether the file has a header row.
        separator: one character, "tab" or "space".
        encoding: a Python codec's name.
        weight_column: the column, or a graph object's edge attribute, that holds weights.
        time_column: the column that holds each triple's time.
    """

    columns: Sequence[str | int] | str | None = None
    header: bool | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    weight_column: str | int | None = None
    time_column: str | int | None = None

    @property
    def column_keys(self) -> list[str]:
        """`columns` as lower-case strings."""
        columns = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        return [to_column_key(column) for column in columns or ()]

    @property
    def requested_titles(self) -> list[str]:
        """The columns that are selected by title. A row that has them is the header."""
        attributes = [self.weight_column, self.time_column]
        keys = self.column_keys or [to_column_key(key) for key in attributes if key is not None]
        return [key for key in keys if not key.isdecimal()]


def to_column_key(column: str | int) -> str:
    """Returns a column's title or number in the form in which titles are compared."""
    return str(column).strip().lower()
