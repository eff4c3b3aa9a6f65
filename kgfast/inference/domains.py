"""The entities that can be a relation's head (its domain) or its tail (its range).

A position is one side of a relation, numbered as `CandidateSets` numbers them: r for the tail of
relation r, and r + len(relations) for its head. Its observed entities are those that some known
triple has there.
"""

from functools import cached_property, lru_cache

import numpy as np

from kgfast.data.graph import HEAD, RELATION, TAIL
from kgfast.data.names import to_string_array
from kgfast.data.rdf import RDF_TYPE
from kgfast.data.rows import Ids, Mask, isin_rows, unique_rows
from kgfast.inference.indices import TripleIndex

# A feature is characteristic of a position if it is the best feature of at least this fraction of
# the observed entities that have it.
_MIN_VOTE_FRACTION = 0.1
# The size at which each cache of [entities] masks starts to evict.
_MAX_CACHE_BYTES = 2**25


class Domains:
    """Decides which entities fit a position: by the model's candidates, else by types, else by the
    other positions that an entity shares with the observed entities."""

    def __init__(self, triple_index: TripleIndex) -> None:
        self._graph, self._triple_index = triple_index.graph, triple_index
        memoize = lru_cache(max(1, _MAX_CACHE_BYTES // len(self._graph.entities)))
        self._get_classification = memoize(self._classify_entities)
        self._get_similar = memoize(self._find_similar)

    def find_observed_entities(self, position: int) -> Mask:
        """Returns an [entities] mask of those that any triple has in `position`."""
        return self._create_observed_mask(position, *self._graph.splits.values())

    def find_members(self, position: int) -> Mask:
        """Returns an [entities] mask of those that fit `position`."""
        return self._select_members(position, np.ones(len(self._graph.entities), bool))

    def contains(self, positions: Ids, entities: Ids) -> Mask:
        """Returns whether each of `entities`, [n], fits its one of `positions`, [n].

        Only these entities are examined, so the common cases need no index of the whole graph.
        """
        graph, fits = self._graph, np.zeros(len(entities), bool)
        if len(entities) == 0:
            return fits
        if graph.candidates is None:
            occupied = graph.with_inverses(self._triple_index.find_triples(entities))[:, 1:]
            fits = isin_rows(np.column_stack([positions, entities]), occupied)
        for position in np.unique(positions[~fits]).tolist():
            rows = np.flatnonzero((positions == position) & ~fits)
            members = self._select_members(position, self._create_mask(entities[rows]))
            fits[rows] = members[entities[rows]]
        return fits

    def is_valid_query(self, queries: Ids) -> Mask:
        """Returns whether each query's entity is a candidate for its position, or else fits it.

        Args:
            queries: [n, 2 or 3], starting with an entity and a relation or inverse.
        """
        if (candidates := self._graph.candidates) is None:
            return np.ones(len(queries), bool)
        relation_count, entities = len(self._graph.relations), queries[:, 0]
        positions = (queries[:, 1] + relation_count) % (2 * relation_count)
        fits = candidates.contains(positions, entities)
        fits[~fits] = self.contains(positions[~fits], entities[~fits])
        return fits

    def is_declared(self, entities: Ids) -> Mask:
        """Returns whether types or candidate sets determine the positions of each entity."""
        return self._is_typed[entities] | (self._graph.candidates is not None)

    def _select_members(self, position: int, entities: Mask) -> Mask:
        """Returns the members among `entities`."""
        members, undecided = (mask & entities for mask in self._get_classification(position))
        return members | undecided & self._get_similar(position) if undecided.any() else members

    def _classify_entities(self, position: int) -> tuple[Mask, Mask]:
        """Returns the members by candidates or types, and the entities that these do not decide."""
        observed = self.find_observed_entities(position)
        if (candidates := self._get_explicit_candidates(position, observed)) is not None:
            return candidates, np.zeros_like(candidates)
        types = self._type_pairs
        is_shared, is_characteristic = _rate_features(types, observed)
        members = observed | self._create_mask(types[is_characteristic, 0])
        if not is_shared.any():
            return members, ~members
        # A typed entity needs a type in common with an observed entity.
        return members, ~members & (~self._is_typed | self._create_mask(types[is_shared, 0]))

    def _get_explicit_candidates(self, position: int, observed: Mask) -> Mask | None:
        """None where the candidates say nothing of other entities: they are all entities, or just
        the observed entities, as with `candidates="seen"`."""
        if self._graph.candidates is None:
            return None
        candidates = self._graph.candidates.create_relation_mask(position)
        excluded_observed = self._create_observed_mask(position, self._graph.train) & ~candidates
        is_seen_set = not (excluded_observed.any() or (candidates & ~observed).any())
        return None if is_seen_set or candidates.all() else candidates

    def _find_similar(self, position: int) -> Mask:
        """The entities with a characteristic position, or only positions of observed entities."""
        pairs = self._position_pairs.compress(self._position_pairs[:, 1] != position, axis=0)
        is_shared, is_characteristic = _rate_features(pairs, self.find_observed_entities(position))
        only_shared = self._create_mask(pairs[:, 0]) & ~self._create_mask(pairs[~is_shared, 0])
        return only_shared | self._create_mask(pairs[is_characteristic, 0])

    def _create_mask(self, entities: Ids) -> Mask:
        mask = np.zeros(len(self._graph.entities), bool)
        mask[entities] = True
        return mask

    def _create_observed_mask(self, position: int, *splits: Ids) -> Mask:
        is_head, relation = divmod(position, len(self._graph.relations))
        column = HEAD if is_head else TAIL
        return self._create_mask(
            np.concatenate([s[s[:, RELATION] == relation, column] for s in splits])
        )

    @cached_property
    def _type_relation(self) -> int:
        """The id of rdf:type, or -1."""
        return int(self._graph.relations.get_indices(to_string_array([RDF_TYPE]))[0])

    @cached_property
    def _type_pairs(self) -> Ids:
        """Sorted rows of entity and type, from the graph's types and its rdf:type triples."""
        graph, labels = self._graph, self._graph.types
        if self._type_relation < 0:
            return np.empty((0, 2), np.int64) if labels is None else labels.pairs
        pairs = [s[s[:, RELATION] == self._type_relation, ::2] for s in graph.splits.values()]
        if labels is not None:  # a type that is also an entity takes that entity's id
            ids = graph.entities.get_indices(labels.names.ids)
            ids = np.where(ids >= 0, ids, len(graph.entities) + np.arange(len(ids)))
            pairs.append(np.column_stack([labels.pairs[:, 0], ids[labels.pairs[:, 1]]]))
        return unique_rows(np.concatenate(pairs))

    @cached_property
    def _is_typed(self) -> Mask:
        return self._create_mask(self._type_pairs[:, 0])

    @cached_property
    def _position_pairs(self) -> Ids:
        """Sorted rows of entity and position. Having a type says nothing, so it is left out."""
        heads, relations, tails = self._graph.get_all_triples().T
        is_kept = relations != self._type_relation
        entities = np.concatenate([heads[is_kept], tails])
        positions = np.concatenate([relations[is_kept] + len(self._graph.relations), relations])
        return unique_rows(np.stack([entities, positions]).T)


def _rate_features(pairs: Ids, observed: Mask) -> tuple[Mask, Mask]:
    """For rows of entity and feature (a type or a position), returns whether an observed entity has
    each row's feature, and whether that feature is characteristic of the observed entities.

    Each of them votes for its features with the highest product of precision and recall. So a
    feature that most entities have, such as owl:Thing or a label, loses to a more specific one.
    """
    entities, features = pairs.T
    sizes = np.bincount(features)
    voters, voter_features = pairs[observed[entities]].T
    overlaps = np.bincount(voter_features, minlength=len(sizes))
    quality = overlaps[voter_features] ** 2 / sizes[voter_features]
    best_quality = np.zeros(len(observed))
    np.maximum.at(best_quality, voters, quality)
    votes = np.bincount(voter_features[quality == best_quality[voters]], minlength=len(sizes))
    is_characteristic = (votes > 0) & (votes >= _MIN_VOTE_FRACTION * overlaps)
    return overlaps[features] > 0, is_characteristic[features]
