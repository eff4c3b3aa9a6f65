"""The vocabulary of a graph's entities or relations, and lookup by name."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from kgfast.data.rows import Ids
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_INVERSE_SUFFIX = "^-1"


def to_string_array(values: Sequence[str | None]) -> pa.Array:
    """Converts `values` to the Arrow type that all names have, `large_string`."""
    return pa.array(values, pa.large_string())


@dataclass(frozen=True)
class Names:
    """A vocabulary. The index of a name is its integer id in triples and embedding tables.

    Attributes:
        kind: what is named, such as "entity" or "relation", for messages.
        ids: the distinct strings of the user's data.
        display: a display name or null for each of `ids`; None if there are no display names.
    """

    kind: str
    ids: pa.Array
    display: pa.Array | None = None

    @classmethod
    def from_columns(
        cls, kind: str, columns: Sequence[pa.DictionaryArray], dtype: DTypeLike = np.int64
    ) -> tuple["Names", Iterator[Ids]]:
        """Returns the vocabulary of `columns`, and each column as indices into it.

        The vocabulary is sorted, so that the order of rows changes no result.
        """
        values = pa.concat_arrays([column.dictionary for column in columns]).dictionary_encode()
        order = np.asarray(pc.array_sort_indices(values.dictionary))
        ranks = np.empty(len(order), dtype)
        ranks[order] = np.arange(len(order))
        ends = np.cumsum([len(column.dictionary) for column in columns])
        mappings = np.split(ranks.take(values.indices), ends)
        encoded = (ids.take(column.indices) for ids, column in zip(mappings, columns, strict=False))
        return cls(kind, values.dictionary.take(order)), encoded

    @classmethod
    def from_range(cls, kind: str, count: int) -> "Names":
        """Returns the names "0" to `count` - 1."""
        return cls(kind, pa.array(np.arange(count)).cast(pa.large_string()))

    def __len__(self) -> int:
        return len(self.ids)

    def union(self, other: "Names") -> "Names":
        """Returns the sorted names of both, with the display names of `self`."""
        ids = pc.unique(pa.concat_arrays([self.ids, other.ids])).sort()
        indices = pc.index_in(ids, value_set=self.ids)
        return Names(self.kind, ids, None if self.display is None else self.display.take(indices))

    def get_arrow_columns(self, key: str, indices: Ids) -> dict[str, pa.Array]:
        """Returns result columns: the ids under `key`, and any display names under `key`_name."""
        columns = {key: self.ids, f"{key}_name": self.display}
        return {
            name: values.take(indices) for name, values in columns.items() if values is not None
        }

    def get_list_columns(self, key: str, indices: Ids) -> dict[str, list[str]]:
        """Returns `get_arrow_columns` as Python lists."""
        return pa.table(self.get_arrow_columns(key, indices)).to_pydict()

    def get_storage_columns(self) -> dict[str, pa.Array]:
        """Returns the columns of a saved vocabulary: "id", and "name" for any display names."""
        return {"id": self.ids} | ({} if self.display is None else {"name": self.display})

    def get_indices(self, ids: pa.Array) -> Ids:
        """Returns the index of each of `ids`, by exact match, or -1."""
        return _find_first_indices(ids, self.ids)

    def find_indices(self, texts: pa.Array) -> Ids:
        """Like `get_indices`, but also matches an <IRI> in brackets and a unique display name."""
        indices = self.get_indices(texts)
        if (indices < 0).any() and pc.any(pc.starts_with(texts, "<")).as_py():
            bare_indices = self.get_indices(pc.replace_substring_regex(texts, "^<(.*)>$", r"\1"))
            indices = np.where(indices < 0, bare_indices, indices)
        if self.display is None or (indices >= 0).all():
            return indices
        first, last = (_find_first_indices(texts, x) for x in (self.display, self.display[::-1]))
        return np.where((indices < 0) & (first + last == len(self) - 1), first, indices)

    def encode(self, column: pa.DictionaryArray) -> Ids:
        """Applies `find_indices` to a column, once for each distinct value."""
        return self.find_indices(column.dictionary)[np.asarray(column.indices)]

    def resolve_all(self, names: Sequence[str | int]) -> Ids:
        """Like `find_indices`, but raises `KgfastError` for an unknown or ambiguous name."""
        texts = [str(name).strip() for name in names]
        indices = self.find_indices(to_string_array(texts))
        if (indices < 0).any():
            raise KgfastError(self.describe_missing_name(texts[indices.argmin()]))
        return indices

    def resolve(self, name: str | int) -> int:
        """Returns the index of one name, as `resolve_all` does."""
        return int(self.resolve_all([name])[0])

    def resolve_suffix(self, name: str) -> int:
        """Like `resolve`, but also matches the last segment of an IRI, if that is unique."""
        if self.find_indices(to_string_array([name]))[0] < 0:
            is_match = pc.or_(*(pc.ends_with(self.ids, separator + name) for separator in "#/"))
            matches = self.ids.filter(is_match).to_pylist()
            if len(matches) > 1:
                raise KgfastError(f"{name!r} could be any of: {', '.join(matches)}.")
            name = matches[0] if matches else name
        return self.resolve(name)

    def resolve_directed(self, name: str) -> int:
        """Returns the index of the relation "r", or for "r^-1" that index plus `len(self)`."""
        name = name.strip()
        if name.endswith(_INVERSE_SUFFIX) and self.find_indices(to_string_array([name]))[0] < 0:
            return len(self) + self.resolve_suffix(name.removesuffix(_INVERSE_SUFFIX))
        return self.resolve_suffix(name)

    def get_directed_name(self, directed_index: int) -> str:
        """Returns "r" or "r^-1": the inverse of `resolve_directed`."""
        is_inverse, relation = divmod(directed_index, len(self))
        return self.ids[relation].as_py() + _INVERSE_SUFFIX * is_inverse

    def to_list(self, names: Any) -> list[Any]:
        """Wraps one name in a list. A tuple is one name if a node has it, as in a NetworkX grid."""
        names = names.tolist() if hasattr(names, "tolist") else names
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            return [names]
        may_be_node = isinstance(names, tuple | frozenset)
        if may_be_node and self.get_indices(to_string_array([str(names)])) >= 0:
            return [names]
        return list(names)

    def warn_about_similar_names(self) -> None:
        """Logs a warning if some names differ only in letter case or Unicode form."""
        normalized = pc.utf8_lower(pc.utf8_normalize(self.ids, "NFKD"))
        groups = np.asarray(normalized.dictionary_encode().indices)
        if len(similar := np.flatnonzero(np.bincount(groups)[groups] > 1)):
            examples = similar[groups[similar] == groups[similar].min()][:2]
            log.warning(
                "%d %s names differ only in letter case or Unicode form, such as %a and %a. "
                "They stay distinct.",
                *(len(similar), self.kind, *self.ids.take(examples).to_pylist()),
            )

    def get_display_name(self, index: int) -> str:
        """Returns the display name, or else the id."""
        name = None if self.display is None else self.display[index].as_py()
        return name or self.ids[index].as_py()

    def format_name(self, index: int) -> str:
        """Returns the quoted id and any display name, for a message."""
        name = None if self.display is None else self.display[index].as_py()
        return repr(self.ids[index].as_py()) + (f" ({name})" if name else "")

    def describe_missing_name(self, text: str) -> str:
        """Returns a message on why `text` did not resolve: it is ambiguous, or it is unknown."""
        if self.display is not None and (matches := self.ids.filter(pc.equal(self.display, text))):
            ids = ", ".join(map(repr, matches[:20].to_pylist()))
            plural = "entities" if self.kind == "entity" else f"{self.kind}s"
            return f"{len(matches)} {plural} are named {text!r}. Give one of their ids: {ids}."
        nearest = ", ".join(map(self.format_name, self._find_similar_names(text)))
        return f"Unknown {self.kind} {text!r}." + (f" Nearest: {nearest}." if nearest else "")

    def _find_similar_names(self, text: str) -> list[int]:
        text = text.lower()[:100]
        trigrams = list({text[i : i + 3] for i in range(max(1, len(text) - 2))})[:24]
        scores: dict[int, float] = {}
        for column in filter(None, (self.ids, self.display)):
            lowered = pc.utf8_lower(column.fill_null(""))
            # Shared trigrams select a shortlist, since difflib is too slow for all names.
            shared = sum(np.asarray(pc.match_substring(lowered, gram)) * 1 for gram in trigrams)
            similarity = shared - 1e-3 * np.abs(np.asarray(pc.utf8_length(lowered)) - len(text))
            for index in np.argsort(-similarity, kind="stable")[:200].tolist():
                name = lowered[index].as_py()[:200]
                score = difflib.SequenceMatcher(None, text, name).ratio() + 0.5 * (text in name)
                scores[index] = max(score, scores.get(index, 0))
        best = sorted(scores, key=lambda index: -scores[index])[:5]
        return [index for index in best if scores[index] >= 0.5]


def _find_first_indices(values: pa.Array, table: pa.Array) -> Ids:
    """Returns the first index in `table` of each of `values`, or -1."""
    if 8 * len(values) < len(table):  # hashing the few values is faster than hashing the table
        encoded = values.dictionary_encode(null_encoding="encode")
        matches = pc.index_in(table, value_set=encoded.dictionary, skip_nulls=True)
        rows = np.asarray(pc.indices_nonzero(matches.is_valid()))[::-1]
        first_rows = np.full(len(encoded.dictionary), -1)
        first_rows[np.asarray(matches.take(rows))] = rows  # the last write wins
        return first_rows[np.asarray(encoded.indices)]
    indices = pc.index_in(values, value_set=table, skip_nulls=True)
    return np.asarray(indices.fill_null(-1), dtype=np.int64)
