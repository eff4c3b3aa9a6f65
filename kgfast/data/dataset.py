"""`Dataset`: a graph with its side data. No other module looks beside the data for files."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.attributes.descriptions import extract_literal_descriptions, read_descriptions
from kgfast.data.attributes.labels import Labels, get_label_schema, read_labels
from kgfast.data.attributes.times import read_times
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.leakage import extract_rdf_types
from kgfast.data.names import Names, to_string_array
from kgfast.data.network import Network
from kgfast.data.rdf import RDFS_LABEL, find_relation_labels
from kgfast.data.readers.discovery import check_single_file
from kgfast.data.readers.dispatch import read_splits
from kgfast.data.readers.edge_list import EdgeList
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables import schemas
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.data.readers.tables.reading import read_raw_table, read_table
from kgfast.data.rows import Ids
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

Graph = TypeVar("Graph", KnowledgeGraph, Network)

# Where a file has longer descriptions of relations, a name is the text before the first comma.
_MAX_RELATION_NAME_LENGTH = 60


@dataclass(frozen=True)
class Dataset(Generic[Graph]):
    """Everything that is read for a job. Splits, weights and display names are in `graph`.

    Side data is read when it is first needed, and a file beside the data is read only once. The
    getters return ids of `graph`, so `replace(dataset, graph=...)` follows a new split.

    Attributes:
        overrides: the user's sources by role, which take precedence over `graph.metadata`. None
            is no override, and False disables the role.
        read: the options for side files. By default, those that the graph was read with.
    """

    graph: Graph
    overrides: Mapping[str, Any] = field(default_factory=dict)
    read: ReadOptions | None = None

    @property
    def entities(self) -> Names:
        """The graph's entities, or a network's nodes."""
        return self.graph.nodes if isinstance(self.graph, Network) else self.graph.entities

    @property
    def options(self) -> ReadOptions:
        """The options for reading side files."""
        return self.read or self.graph.metadata.options

    def has_override(self, role: str) -> bool:
        """Returns whether the user gave a source for `role`, or disabled it."""
        return self.overrides.get(role) is not None

    def has_source(self, role: str) -> bool:
        """Whether a file or table holds this role's data, as opposed to the graph's triples."""
        return self._find_source(role) is not None

    def get_types(self, triples: Ids | None = None) -> Labels | None:
        """Without a source, types are the rdf:type among `triples`, which default to all."""
        if (source := self._read_source("types", [schemas.TYPES])) is not None:
            return read_labels(source, self.entities, self.options, "type")
        if self.graph.relations is None:
            return None
        return extract_rdf_types(self._get_triples(triples), self.entities, self.graph.relations)

    def get_descriptions(self, triples: Ids | None = None) -> pa.Array | None:
        """Returns one text per entity. Without a source, from the RDF literals in `triples`."""
        if self.overrides.get("descriptions") is False:
            return None
        if (source := self._read_source("descriptions", [schemas.DESCRIPTIONS])) is None:
            return extract_literal_descriptions(self.entities, self._get_triples(triples))
        return read_descriptions(source, self.entities, self.options)

    def get_labels(self, column: str | int | None = None) -> tuple[Labels | None, Labels | None]:
        """Returns the training labels, and the test labels if there is a given split."""
        train = self._read_labels("labels", column)
        may_have_test = self.has_override("test_labels") or not self.has_override("labels")
        if may_have_test and (test := self.get_test_labels(column)) is not None:
            return train, test
        masks = self.graph.metadata.side_tables.get("node_masks")
        if train is None or masks is None:
            return train, None
        log.info("Training on the nodes of train_mask, and testing on those of test_mask.")
        train_nodes, test_nodes = np.flatnonzero(masks["train"]), np.flatnonzero(masks["test"])
        return train.select_entities(train_nodes), train.select_entities(test_nodes)

    def get_test_labels(self, column: str | int | None = None) -> Labels | None:
        """Returns the test labels of a given split, or None."""
        return self._read_labels("test_labels", column)

    def get_times(self: "Dataset[KnowledgeGraph]") -> np.ndarray | None:
        """Returns the time of each triple in `graph.train`."""
        source = self._find_source("times")
        return None if source is None else read_times(source, self.graph, self.options)

    def get_negatives(self: "Dataset[KnowledgeGraph]", split: str) -> Ids | None:
        """Returns the false triples of "valid" or "test" as [n, 3], with -1 for unknown names."""
        if (source := self._find_source(f"{split}_negatives")) is None:
            return None
        if not (isinstance(source, list) and source and isinstance(source[0], EdgeList)):
            request = EdgeRequest(self.options, False, has_relations=True, is_held_out=True)
            source = [part for parts in read_splits(source, request)[0].values() for part in parts]
        blocks = []
        for edges in source:
            heads, tails = map(self.entities.encode, (edges.heads, edges.tails))
            has_relations = edges.relations is not None
            relations = self.graph.relations.encode(edges.relations) if has_relations else 0 * heads
            blocks.append(np.column_stack([heads, relations, tails]))
        return np.concatenate(blocks)

    def with_display_names(self) -> "Dataset[Graph]":
        """Adds display names to the graph's entities and relations."""
        if self.overrides.get("names") is False:
            return self
        display = self._read_names("names", schemas.DISPLAY_NAMES, self.entities)
        key = "nodes" if isinstance(self.graph, Network) else "entities"
        return self._with_display(key, display).with_relation_display_names()

    def with_relation_display_names(self) -> "Dataset[Graph]":
        """Adds display names to the graph's relations alone."""
        if (relations := self.graph.relations) is None or relations.display is not None:
            return self
        display = self._find_relation_names(relations)
        is_empty = display is None or display.null_count == len(display)
        return self if is_empty else self._with_display("relations", display)

    def _with_display(self, key: str, display: pa.Array | None) -> "Dataset[Graph]":
        if display is None:
            return self
        changes: Any = {key: replace(getattr(self.graph, key), display=display)}
        return replace(self, graph=replace(self.graph, **changes))

    def _find_relation_names(self, relations: Names) -> pa.Array | None:
        if (names := self._read_names("relation_names", schemas.RELATION_NAMES, relations)) is None:
            names = self._read_names("relation_descriptions", schemas.RELATION_NAMES, relations)
            if names and (pc.max(pc.utf8_length(names)).as_py() or 0) > _MAX_RELATION_NAME_LENGTH:
                return pc.replace_substring_regex(names, "(?s), .*", "")
        if names is not None or (relation := self._find_relation(RDFS_LABEL)) < 0:
            return names
        triples = self._get_triples(None)
        return find_relation_labels(self.entities, relations, triples[triples[:, 1] == relation])

    def _read_names(self, role: str, schema: schemas.Schema, names: Names) -> pa.Array | None:
        """Returns a display name or null for each of `names`."""
        if names.display is not None and not self.has_override(role):
            return None
        try:
            if (source := self._read_source(role, [schema])) is None:
                return None
            table = read_table(source, schema, ReadOptions(encoding=self.options.encoding))
        except KgfastError as error:
            if self.has_override(role):
                raise
            log.warning("Not using display names. %s", error)  # the file may be unrelated
            return None
        ids, display = (column.dictionary_decode() for column in table.columns)
        rows = Names(names.kind, ids).get_indices(names.ids)
        if (rows < 0).any():
            count = (rows >= 0).sum()
            log.info("Found display names for %d of %d %s ids.", count, len(rows), names.kind)
        return display.take(pa.array(rows, mask=rows < 0))

    def _read_labels(self, role: str, column: str | int | None) -> Labels | None:
        source = self._read_source(role, [get_label_schema("label", column)], column)
        if source is None:
            return None
        return read_labels(source, self.entities, self.options, column=column)

    def _find_source(self, role: str) -> Any:
        metadata = self.graph.metadata
        if self.has_override(role):
            return None if self.overrides[role] is False else self.overrides[role]
        if role == "labels" and "groups" in metadata.side_tables:
            return metadata.side_tables["groups"]
        if files := metadata.side_files.get(role):
            check_single_file(role, files)
            return files[0]
        return metadata.side_tables.get(role)

    def _read_source(
        self, role: str, header_schemas: Sequence[schemas.Schema], column: str | int | None = None
    ) -> Any:
        """Returns a file as a raw table, and any other source as it is."""
        source = self._find_source(role)
        if not isinstance(source, str | os.PathLike):
            return source
        options = ReadOptions(encoding=self.options.encoding)
        if self.has_override(role):
            return read_raw_table(source, header_schemas, options)
        cache, key = self.graph.metadata.table_cache, (Path(source), column, options.encoding)
        if key not in cache:
            cache[key] = read_raw_table(source, header_schemas, options)
        return cache[key]

    def _find_relation(self, name: str) -> int:
        relations = self.graph.relations
        return -1 if relations is None else int(relations.get_indices(to_string_array([name]))[0])

    def _get_triples(self, triples: Ids | None) -> Ids:
        return self.graph.get_all_triples() if triples is None else triples
