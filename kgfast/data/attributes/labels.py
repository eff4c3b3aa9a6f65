"""Entities' labels or types, read from a table, a mapping or an array."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.matrices import is_numeric_array, to_numpy
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables import schemas
from kgfast.data.readers.tables.reading import read_raw_table
from kgfast.data.readers.tables.table import (
    RawTable,
    Table,
    filter_column,
    find_equal,
    find_role_columns,
)
from kgfast.data.rows import Ids, Mask, unique_rows
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")


@dataclass(frozen=True)
class Labels:
    """The labels or types of entities. An entity may have several, or none.

    Attributes:
        names: the vocabulary of labels.
        pairs: [n, 2], an entity and one of its labels, sorted and distinct.
    """

    names: Names
    pairs: Ids

    def create_mask(self, label: str, entity_count: int) -> Mask:
        """Returns [entity_count], true for the entities that have the label named `label`."""
        mask = np.zeros(entity_count, bool)
        mask[self.pairs[self.pairs[:, 1] == self.names.resolve_suffix(label), 0]] = True
        return mask

    def get_entities(self) -> Ids:
        """Returns the labelled entities in ascending order."""
        return np.unique(self.pairs[:, 0])

    def select_entities(self, entities: Ids) -> "Labels":
        """Returns the labels of `entities` alone, with the same vocabulary."""
        return Labels(self.names, self.pairs[np.isin(self.pairs[:, 0], entities)])

    def renumber_labels(self, names: Names) -> Ids:
        """Returns `pairs` with each label as its index in `names`, or -1."""
        entities, labels = self.pairs.T
        return np.column_stack([entities, names.get_indices(self.names.ids)[labels]])

    def to_indicator_matrix(self) -> tuple[Ids, Mask]:
        """Returns the labelled entities, [n], and their labels as an [n, labels] mask."""
        entities, rows = np.unique(self.pairs[:, 0], return_inverse=True)
        matrix = np.zeros((len(entities), len(self.names)), bool)
        matrix[rows, self.pairs[:, 1]] = True
        return entities, matrix


def get_label_schema(kind: str, column: str | int | None) -> schemas.Schema:
    """Returns the schema of a table of `kind`, whose labels are in `column` if that is a title."""
    if column is None or str(column).isdecimal():
        return schemas.TYPES if kind == "type" else schemas.LABELS
    return schemas.create_label_schema(str(column))


def read_labels(
    source: Any,
    entities: Names,
    options: ReadOptions | None = None,
    kind: str = "label",
    column: str | int | None = None,
) -> Labels:
    """Reads labels. Rows with a blank label are skipped, and unknown entities are logged.

    Args:
        source: a file, a table, pairs, a mapping from entities to a label or a list of labels, or a
            numeric array with one row per node.
        entities: the vocabulary that the result's entity ids refer to.
        kind: "label" or "type", which selects the header titles and appears in messages.
        column: the label column's title, or its number from 1.
    """
    is_mapping = hasattr(source, "items") and not hasattr(source, "tocoo")
    if is_numeric_array(source) and not is_mapping:
        if not entities.ids.equals(Names.from_range("entity", len(entities)).ids):
            raise KgfastError(f"This graph's nodes have names, so give {kind}s by name as well.")
        return convert_label_array(source, entities)
    if is_mapping and not hasattr(source, "columns"):
        source = [
            (to_name(entity), label)
            for entity, labels in source.items()
            for label in (labels if isinstance(labels, list | tuple | set) else [labels])
        ]
    schema = get_label_schema(kind, column)
    raw = read_raw_table(
        source, [schema], ReadOptions(encoding=(options or ReadOptions()).encoding)
    )
    indices = _find_columns(raw, schema, column, entities)
    raw.log_roles(indices, schema)
    return _convert_table(raw, raw.select_columns(indices, schema), entities, kind)


def _find_columns(
    raw: RawTable, schema: schemas.Schema, column: str | int | None, entities: Names
) -> list[int]:
    """Returns the indices of the entity column and of the label column."""
    titles = [schemas.normalize_title(title) for title in raw.titles]
    if column is not None and str(column).isdecimal():
        if int(column) < 2:
            raise KgfastError("`label_column` must be 2 or more: the first column is the entity.")
        entity_index, label_index = 0, raw.find_column(column, "label_column")
    elif column is not None and schemas.normalize_title(str(column)) not in titles:
        raise KgfastError(f"{raw.name} has no column with the title {column!r}.")
    else:
        entity_index, label_index = find_role_columns(raw, schema, ReadOptions())
    if len(titles) < 3 or titles[entity_index] in schemas.ENTITY_TITLES:
        return [entity_index, label_index]

    def count_known_names(index: int) -> int:
        try:
            return int((entities.encode(raw.get_strings(index)) >= 0).sum())
        except KgfastError:  # a column of nested values
            return 0

    # No title says which column is the entity. BGS's files have a row number before it.
    others = [index for index, title in enumerate(titles) if title and index != label_index]
    if count_known_names(entity_index) == 0:
        entity_index = max([entity_index, *others], key=count_known_names)
    return [entity_index, label_index]


def _convert_table(raw: RawTable, table: Table, entities: Names, kind: str) -> Labels:
    names, labels = table.columns
    ids, is_used = entities.encode(names), ~find_equal(labels, "")
    if not raw.titles and _starts_with_header(table, ids):
        if not names[0].as_py():
            raise KgfastError(
                f"{table.locate(0)}: the first column has no title, so it may be row numbers. "
                f"Give the columns that matter the titles entity and {kind}."
            )
        is_used[0] = False
    if not is_used.any():
        raise KgfastError(f"There is no {kind} in {raw.name}.")
    if len(unknown_rows := np.flatnonzero(is_used & (ids < 0))):
        first = int(unknown_rows[0])
        reason = f"{table.locate(first)}: {entities.describe_missing_name(names[first].as_py())}"
        if len(unknown_rows) == is_used.sum():
            raise KgfastError(f"No entity with a {kind} is in the graph. {reason}")
        log.warning(
            "Left out %d %s row(s) whose entity is not in the graph. %s",
            *(len(unknown_rows), kind, reason),
        )
        is_used[unknown_rows] = False
    label_names, (label_ids,) = Names.from_columns(kind, [filter_column(labels, is_used)])
    label_names.warn_about_similar_names()
    return Labels(label_names, unique_rows(np.column_stack([ids[is_used], label_ids])))


def _starts_with_header(table: Table, ids: Ids) -> bool:
    """A header with unusual titles: its entity is unknown, and its label is on no other row."""
    labels = np.asarray(table.columns[1].indices)
    return len(ids) > 1 and ids[0] < 0 and labels[0] not in labels[1:]


def convert_label_array(labels: Any, nodes: Names) -> Labels:
    """Converts a [nodes, labels] indicator matrix, or [nodes] classes with -1 for none."""
    labels = labels if hasattr(labels, "tocoo") else to_numpy(labels)
    if labels.shape[1:] == (1,) and not hasattr(labels, "tocoo"):
        labels = labels[:, 0]
    if labels.ndim not in (1, 2) or labels.shape[0] != len(nodes):
        raise KgfastError(f"Labels need a row for each of {len(nodes)} nodes, not {labels.shape}.")
    if labels.ndim == 1:
        rows = np.flatnonzero(labels >= 0)
        classes, columns = np.unique(labels[rows], return_inverse=True)
        names = Names("label", to_string_array(list(map(str, classes))))
    else:
        (rows, columns), names = labels.nonzero(), Names.from_range("label", labels.shape[1])
    return Labels(names, unique_rows(np.column_stack([rows, columns]).astype(np.int64)))
