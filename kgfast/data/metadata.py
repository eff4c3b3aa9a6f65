"""The metadata of a loaded graph, so that a call on it equals the call on its path."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kgfast.data.readers.options import ReadOptions


@dataclass(frozen=True)
class GraphMetadata:
    """Side data refers to entities by name, so it stays valid when a graph is renumbered.

    Attributes:
        options: how the graph was read.
        directed: None if the input does not state it.
        has_relations: False if the input's edges have no types.
        is_rdf: blank nodes are local to the input.
        side_files: the files beside the data, by role. Each is read when it is first needed.
        side_tables: side data that the input itself holds, by role.
        table_cache: the side files that have been read.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    directed: bool | None = None
    has_relations: bool = True
    is_rdf: bool = False
    side_files: Mapping[str, list[Path]] = field(default_factory=dict)
    side_tables: Mapping[str, Any] = field(default_factory=dict, repr=False)
    table_cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    def select_roles(self, *roles: str) -> "GraphMetadata":
        """Returns a copy that has only these roles' side data."""
        files = {role: paths for role, paths in self.side_files.items() if role in roles}
        tables = {role: table for role, table in self.side_tables.items() if role in roles}
        return replace(self, side_files=files, side_tables=tables)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"table_cache": {}}
