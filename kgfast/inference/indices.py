"""Look-ups by name and by entity. Each can scan its input, or build an index for many look-ups."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.graph import SPLITS, KnowledgeGraph
from kgfast.data.names import Names
from kgfast.data.rows import Ids, RaggedArray


@dataclass
class NameIndex:
    """Finds ids and display names in any letter case.

    Attributes:
        names: The entities or the relations.
        is_indexed: Whether the first look-up sorts the names. If not, each look-up scans them.
    """

    names: Names
    is_indexed: bool

    @cached_property
    def texts(self) -> pa.Array:
        """Every id, and then every display name."""
        display = self.names.display
        return self.names.ids if display is None else pa.concat_arrays([self.names.ids, display])

    @cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, Ids]:
        keys = pc.utf8_lower(self.texts)
        order = pc.array_sort_indices(keys)[: len(keys) - keys.null_count]
        return keys.take(order).to_numpy(zero_copy_only=False), np.asarray(order, np.int64)

    def find_matches(self, queries: pa.Array) -> RaggedArray:
        """Returns, for each of `queries`, the indices of the `texts` that equal it but for case."""
        queries = pc.utf8_lower(queries)
        if self.is_indexed:
            (keys, order), values = self._sorted_keys, queries.to_numpy(zero_copy_only=False)
            starts, ends = keys.searchsorted(values, "left"), keys.searchsorted(values, "right")
            ranges = RaggedArray.from_ranges(starts, ends - starts)
            return RaggedArray(order[ranges.ids], ranges.offsets)
        queries = queries.dictionary_encode()
        groups = pc.index_in(pc.utf8_lower(self.texts), value_set=queries.dictionary)
        hits = np.asarray(pc.indices_nonzero(groups.is_valid()), np.int64)
        matches = RaggedArray.from_row_ids(np.asarray(groups.drop_null()), hits, len(queries))
        return matches.take(np.asarray(queries.indices, np.int64))


@dataclass
class TripleIndex:
    """Finds the triples that contain given entities.

    Attributes:
        is_indexed: Whether a split's first look-up sorts it by entity. If not, each scans it.
    """

    graph: KnowledgeGraph
    is_indexed: bool
    _rows_by_split: dict[str, RaggedArray] = field(default_factory=dict, init=False)

    def find_triples(self, entities: Ids, split_names: Iterable[str] = SPLITS) -> Ids:
        """Returns [n, 3] triples whose head or tail is in `entities`, perhaps with repeats."""
        splits = {name: self.graph.splits[name] for name in split_names}
        if not self.is_indexed:
            return self.graph.get_incident_triples(entities, *splits.values())
        for name in splits.keys() - self._rows_by_split:
            endpoints = splits[name][:, ::2].ravel()
            rows, entity_count = np.arange(len(endpoints)) // 2, len(self.graph.entities)
            self._rows_by_split[name] = RaggedArray.from_row_ids(endpoints, rows, entity_count)
        entities = np.unique(entities)
        return np.concatenate(
            [splits[x][self._rows_by_split[x].take(entities).ids] for x in splits]
        )
