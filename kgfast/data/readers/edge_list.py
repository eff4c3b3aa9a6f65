"""What every graph reader returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.attributes.weights import Weights
from kgfast.data.names import to_string_array
from kgfast.data.readers.tables.table import filter_column, with_dictionary
from kgfast.data.rows import Mask


@dataclass(frozen=True)
class EdgeList:
    """The edges of one file or object, by name, with what the input states about itself.

    Attributes:
        name: the file's path or a description of the object, for messages.
        heads, tails: one name per edge. A dictionary value that no edge has is an isolated node.
        relations: None if the edges have no types.
        has_node_order: both dictionaries are the input's node list, whose order is to be kept.
        directed: None if the input does not state it.
        is_table: the input has columns, so a missing relation may be a mistake.
        is_rdf: blank nodes are local to this input.
        id_spaces: Neo4j's namespaces of the heads and of the tails.
        side_tables: what the input holds in place of side files, by role.
    """

    name: str
    heads: pa.DictionaryArray
    tails: pa.DictionaryArray
    relations: pa.DictionaryArray | None = None
    weights: Weights | None = None
    has_node_order: bool = False
    directed: bool | None = None
    is_table: bool = False
    is_rdf: bool = False
    id_spaces: tuple[str, str] = ("", "")
    side_tables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_indices(
        cls, name: str, nodes: pa.Array, heads: np.ndarray, tails: np.ndarray, **attributes: Any
    ) -> "EdgeList":
        """`heads` and `tails` are valid indices into `nodes`."""
        head_column, tail_column = (create_column(indices, nodes) for indices in (heads, tails))
        return cls(name, head_column, tail_column, has_node_order=True, **attributes)

    def __len__(self) -> int:
        return len(self.heads)

    def filter_edges(self, mask: Mask) -> "EdgeList":
        """Keeps the edges where `mask` is true, and every node."""
        return replace(
            self,
            heads=self.heads.filter(mask),
            tails=self.tails.filter(mask),
            relations=None if self.relations is None else filter_column(self.relations, mask),
            weights=None if self.weights is None else self.weights[mask],
        )

    def with_prefixes(self, head_prefix: str, tail_prefix: str) -> "EdgeList":
        """Makes heads and tails different nodes, named as prefix:name."""
        return replace(
            self,
            heads=with_dictionary(self.heads, add_prefix(head_prefix, self.heads.dictionary)),
            tails=with_dictionary(self.tails, add_prefix(tail_prefix, self.tails.dictionary)),
        )


# The edge lists of each split that an input has, with "train" first.
Splits = dict[str, list[EdgeList]]


def create_column(indices: np.ndarray, names: pa.Array) -> pa.DictionaryArray:
    """Returns `names[indices]` as a dictionary array, without checking `indices`."""
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32, copy=False), names, safe=False)


def add_prefix(prefix: str, names: pa.Array) -> pa.Array:
    """Returns `names` as prefix:name, or unchanged for an empty `prefix`."""
    if not prefix:
        return names
    prefix_scalar, separator = to_string_array([prefix, ":"])
    return pc.binary_join_element_wise(prefix_scalar, names, separator)


def create_type_table(names_by_type: Mapping[str, pa.Array]) -> pa.Table:
    """Returns the rows of entity and type that a types file would have."""
    counts = [len(names) for names in names_by_type.values()]
    types = to_string_array(list(names_by_type)).take(np.repeat(np.arange(len(counts)), counts))
    return pa.table({"entity": pa.concat_arrays(list(names_by_type.values())), "type": types})
