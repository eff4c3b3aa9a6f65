"""`KnowledgeGraph`: the splits of a graph as integer triples, with their vocabularies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgfast.data.attributes.labels import Labels
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.metadata import GraphMetadata
from kgfast.data.names import Names
from kgfast.data.rows import Ids, Mask, compute_row_keys, isin_rows, unique_rows

SPLITS = ("train", "valid", "test")
HEAD, RELATION, TAIL = range(3)


def _create_empty_split() -> Ids:
    return np.empty((0, 3), np.int64)


class TripleWeights(NamedTuple):
    """The weight of each triple.

    Attributes:
        triples: [n, 3], sorted and distinct.
        values: [n].
    """

    triples: Ids
    values: np.ndarray

    @classmethod
    def from_occurrences(cls, triples: Ids, values: np.ndarray) -> "TripleWeights":
        """Sums the `values` of duplicate `triples`."""
        keys = compute_row_keys(triples)
        _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return cls(triples[first_rows], np.bincount(inverse, values))

    def get_values(self, triples: Ids) -> np.ndarray:
        """Returns the weight of each of `triples`, all of which must have one."""
        keys = compute_row_keys(np.concatenate([self.triples, triples]))
        return self.values[np.searchsorted(keys[: len(self.triples)], keys[len(self.triples) :])]


@dataclass(frozen=True)
class KnowledgeGraph:
    """A knowledge graph and its splits.

    Attributes:
        entities, relations: the vocabularies, whose `ids` are Arrow strings.
        train, valid, test: [triples, 3], indices of head, relation and tail, sorted and distinct.
        repeated_rows: the number of duplicate rows that the input had.
        weights: None if all triples weigh the same.
        types: the types of the entities.
        candidates: the entities that may answer each relation; None for all.
        is_own_split: kgfast held out the validation triples, as opposed to the user.
        known_relations: [relations], those that a model learned on another graph. They count as
            trained even where `train` lacks them.
    """

    entities: Names
    relations: Names
    train: Ids
    valid: Ids = field(default_factory=_create_empty_split)
    test: Ids = field(default_factory=_create_empty_split)
    repeated_rows: int = 0
    weights: TripleWeights | None = None
    types: Labels | None = None
    candidates: CandidateSets | None = None
    is_own_split: bool = False
    known_relations: Mask | None = None
    metadata: GraphMetadata = field(default_factory=GraphMetadata, repr=False, compare=False)

    @property
    def splits(self) -> dict[str, Ids]:
        """The triples of "train", "valid" and "test"."""
        return {split: getattr(self, split) for split in SPLITS}

    def get_all_triples(self) -> Ids:
        """Returns the three splits concatenated."""
        return np.concatenate(list(self.splits.values()))

    def with_merged_splits(self, split_names: Sequence[str] = SPLITS[1:]) -> "KnowledgeGraph":
        """Returns the graph with the named held-out splits, by default both, moved into `train`."""
        held_out = [self.splits[name] for name in split_names if len(self.splits[name])]
        train = unique_rows(np.concatenate([self.train, *held_out])) if held_out else self.train
        empty_splits: Any = dict.fromkeys(split_names, _create_empty_split())
        return replace(self, train=train, **empty_splits)

    def get_column_names(self) -> tuple[Names, Names, Names]:
        """Returns the vocabularies of the head, relation and tail columns."""
        return self.entities, self.relations, self.entities

    def encode(self, columns: Sequence[pa.DictionaryArray]) -> Ids:
        """Converts a column of heads, and optionally of relations and tails, to [n, columns] ids.

        An unknown name is -1.
        """
        pairs = zip(self.get_column_names(), columns, strict=False)
        return np.column_stack([names.encode(column) for names, column in pairs])

    def get_incident_triples(self, entities: Ids, *triple_arrays: Ids) -> Ids:
        """Returns the triples whose head or tail is in `entities`.

        These suffice to filter the queries of `entities`. Ids past the last entity are allowed.

        Args:
            entities: ids, in any shape.
            triple_arrays: the triples to search, each [n, 3]; by default all splits.
        """
        is_selected = np.zeros(len(self.entities) + 1, bool)
        is_selected[entities.clip(max=len(self.entities))] = True
        return np.concatenate(
            [
                rows[
                    is_selected.take(rows[:, HEAD], mode="clip")
                    | is_selected.take(rows[:, TAIL], mode="clip")
                ]
                for rows in triple_arrays or self.splits.values()
            ]
        )

    def get_trained_entity_mask(self) -> Mask:
        """Returns [entities], true for those that occur in `train`."""
        return self._trained_masks[0]

    def get_trained_relation_mask(self) -> Mask:
        """Returns [relations], true for those that occur in `train`."""
        return self._trained_masks[1]

    def has_same_relations(self, other: "KnowledgeGraph") -> bool:
        """Returns whether `other`, which has this vocabulary, trains the same relations."""
        return np.array_equal(self.get_trained_relation_mask(), other.get_trained_relation_mask())

    @cached_property
    def _trained_masks(self) -> tuple[Mask, Mask]:
        entities, relations = (np.zeros(len(x), bool) for x in (self.entities, self.relations))
        for mask, column in zip((entities, relations, entities), self.train.T, strict=True):
            mask[column] = True
        return entities, relations if self.known_relations is None else self.known_relations

    def is_seen(self, triples: Ids) -> Mask:
        """Returns [n], true where a triple's entities and relation all occur in `train`.

        An id past the end of its vocabulary is unseen.
        """
        entities, relations = (np.append(mask, False) for mask in self._trained_masks)
        has_seen_entities = entities.take(triples[:, ::2], mode="clip").all(axis=1)
        return has_seen_entities & relations.take(triples[:, RELATION], mode="clip")

    def is_trained_on(self, triples: Ids) -> Mask:
        """Returns [n], true where a triple is in `train`."""
        return isin_rows(triples, self.get_incident_triples(triples[:, HEAD], self.train))

    def create_queries(self, part: int, triples: Ids) -> Ids:
        """Returns [n, 3]: the two ids of each query for `part`, and then its answer.

        `part` is HEAD, RELATION or TAIL. A head query is (tail, inverse relation), and the inverse
        of r is r + len(relations).
        """
        if part == HEAD:
            return triples[:, ::-1] + np.array([0, len(self.relations), 0], np.int64)
        return triples[:, [HEAD, TAIL, RELATION]] if part == RELATION else triples

    def with_inverses(self, triples: Ids) -> Ids:
        """Returns [2 * n, 3]: `triples`, and then (tail, inverse relation, head) for each."""
        return np.concatenate([triples, self.create_queries(HEAD, triples)])

    def align_graph(self, other: "KnowledgeGraph") -> tuple[pa.Array, dict[str, Ids]]:
        """Returns the relation names of both graphs, and the splits of `other` in this graph's ids.

        Names that this graph lacks get ids past the end of its vocabulary.
        """
        _, entity_ids = _extend_vocabulary(self.entities, other.entities)
        relations, relation_ids = _extend_vocabulary(self.relations, other.relations)
        splits = other.splits.items()
        return relations, {k: renumber_triples(v, entity_ids, relation_ids) for k, v in splits}


def renumber_triples(triples: Ids, entity_ids: Ids, relation_ids: Ids) -> Ids:
    """Maps [n, 3] `triples` through tables that hold the new id of each entity and relation."""
    heads, relations, tails = triples.T
    return np.column_stack([entity_ids[heads], relation_ids[relations], entity_ids[tails]])


def _extend_vocabulary(names: Names, other: Names) -> tuple[pa.Array, Ids]:
    """Returns `names` followed by the new names of `other`, and the index of each of `other`."""
    indices = names.get_indices(other.ids)
    is_new = indices < 0
    ids = pa.concat_arrays([names.ids, other.ids.filter(is_new)])
    return ids, np.where(is_new, len(names) + np.cumsum(is_new) - 1, indices)
