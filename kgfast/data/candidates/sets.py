"""Candidate sets as sorted lists of entities, with memory proportional to their total size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from kgfast.data.rows import Ids, Mask, RaggedArray


@dataclass(frozen=True)
class CandidateSets:
    """The entities that may answer each relation. Its heads are the answers of its inverse.

    Attributes:
        sets: [2 * relations], the index of each relation's list in `members`.
        members: the distinct sets, as ascending int32 entity ids.
    """

    sets: Ids
    members: RaggedArray
    entity_count: int

    @classmethod
    def from_arrays(cls, sets: Ids, arrays: Iterable[np.ndarray], entity_count: int) -> Self:
        """Builds the sets from `arrays`, the ascending entity ids of each distinct set."""
        arrays = [array.astype(np.int32, copy=False) for array in arrays]
        return cls(sets, RaggedArray.from_arrays(arrays), entity_count)

    @cached_property
    def arrays(self) -> list[Ids]:
        """The entity ids of each distinct set."""
        return self.members.to_arrays()

    def get_members(self, relation: int) -> Ids:
        """Returns the candidates of `relation` in ascending order."""
        return self.arrays[self.sets[relation]]

    def create_relation_mask(self, relation: int) -> Mask:
        """Returns [entities], true for the candidates of `relation`."""
        return self._create_mask(self.get_members(relation))

    def iterate_masks(self) -> Iterator[Mask]:
        """Yields an [entities] mask for each distinct set."""
        return map(self._create_mask, self.arrays)

    def _create_mask(self, entities: Ids) -> Mask:
        mask = np.zeros(self.entity_count, bool)
        mask[entities] = True
        return mask

    def contains(self, relations: Ids, answers: Ids) -> Mask:
        """Returns [n], whether each of `answers` is a candidate of its entry in `relations`."""
        ids, offsets = self.members
        if len(ids) == 0:
            return np.zeros(len(answers), bool)
        set_ids = self.sets[relations]
        # A binary search in each answer's own list, for the last member that is not above it.
        index, end = offsets[set_ids], offsets[set_ids + 1]
        for bit in reversed(range(int((end - index).max(initial=0)).bit_length())):
            probe = index + (1 << bit)
            index = np.where(
                (probe < end) & (ids.take(probe, mode="clip") <= answers), probe, index
            )
        return (index < end) & (ids.take(index, mode="clip") == answers)

    def count_members(self, relations: Ids, allowed: Mask | None = None) -> Ids:
        """The number of candidates of each of `relations`, among `allowed` if that is given."""
        members = (
            self.members if allowed is None else self.members.filter(allowed[self.members.ids])
        )
        return np.diff(members.offsets)[self.sets[relations]]

    def select_range(self, entities: range, entity_count: int) -> "CandidateSets":
        """The sets within `entities`, renumbered from 0, for a table of `entity_count` rows."""
        ids = self.members.ids
        ids, offsets = self.members.filter((entities.start <= ids) & (ids < entities.stop))
        return CandidateSets(self.sets, RaggedArray(ids - entities.start, offsets), entity_count)
