"""Carries a model's types and candidate sets over to a graph with more training triples."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kgfast.data.attributes.labels import Labels
from kgfast.data.candidates.construction import (
    build_candidates,
    get_slot_entities,
    get_slot_types,
    group_by_type,
)
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.leakage import extract_rdf_types
from kgfast.data.rows import Ids, Mask, RaggedArray, unique_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

log = logging.getLogger("kgfast")


def extend_candidates(
    old: KnowledgeGraph,
    graph: KnowledgeGraph,
    rule: str | None,
    new_triples: Ids,
    new_types: Labels | None = None,
    infers_types: bool = True,
) -> KnowledgeGraph:
    """Returns `graph` with the types and candidate sets of `old`, extended.

    An entity joins a set if one of `new_triples` puts it there, or if it gains a type whose earlier
    members are all in the set. A new entity without a type gets inferred ones for this purpose.

    Args:
        rule: what built the sets of `old`, if known. Under "types", an entity that joins a set
            brings all entities of its types.
        new_types: types of the entities of `graph`, to add to those of `old`.
        infers_types: False uses only `new_types` and those of `old`, and neither the rdf:type
            triples of `graph` nor inferred types.
    """
    entity_ids = graph.entities.get_indices(old.entities.ids)
    old_types = None if old.types is None else _renumber_entities(old.types, entity_ids)
    if old.candidates is None:
        return replace(graph, types=_merge_types(old_types, new_types))
    relation_ids = graph.relations.get_indices(old.relations.ids)
    groups = [ids[ids >= 0] for ids in (entity_ids[members] for members in old.candidates.arrays)]
    # New relations, and slots that allowed every entity, stay unrestricted.
    set_sizes = np.array(list(map(len, groups)))[old.candidates.sets]
    is_restricted = (set_sizes > 0) & (set_sizes < (entity_ids >= 0).sum())
    slots = np.append(relation_ids, relation_ids + len(graph.relations))
    slot_sets = np.column_stack([slots, old.candidates.sets])
    slot_sets = slot_sets[is_restricted & np.tile(relation_ids >= 0, 2)]
    slot_entities = get_slot_entities(graph, new_triples)
    slot_entities = slot_entities[np.isin(slot_entities[:, 0], slot_sets[:, 0])]

    rdf_types = _find_rdf_types(graph, old_types) if infers_types else None
    types = _merge_types(_merge_types(old_types, new_types), rdf_types)
    if types is None:
        return replace(graph, candidates=build_candidates(graph, slot_entities, slot_sets, groups))

    is_new = old.entities.get_indices(graph.entities.ids) < 0
    set_types = _find_contained_types(groups, types, old_types, is_new)
    contained = set_types[slot_sets[:, 1]].tocoo()
    slot_types = np.column_stack([slot_sets[contained.row, 0], contained.col])
    if rule == "types":
        observed = get_slot_types(slot_entities, types, len(graph.entities))
        slot_types = np.concatenate([slot_types, observed])
    slot_types[:, 1] += len(groups)
    inferred = _infer_types(graph, types, is_new & infers_types)
    groups += group_by_type(replace(types, pairs=np.concatenate([types.pairs, inferred])))
    slot_groups = unique_rows(np.concatenate([slot_sets, slot_types]))
    candidates = build_candidates(graph, slot_entities, slot_groups, groups)
    return replace(graph, types=types, candidates=candidates)


def _renumber_entities(types: Labels, entity_ids: Ids) -> Labels:
    pairs = np.column_stack([entity_ids[types.pairs[:, 0]], types.pairs[:, 1]])
    return Labels(types.names, pairs[pairs[:, 0] >= 0])


def _merge_types(first: Labels | None, second: Labels | None) -> Labels | None:
    if first is None or second is None:
        return second if first is None else first
    names = first.names.union(second.names)
    pairs = np.concatenate([first.renumber_labels(names), second.renumber_labels(names)])
    return Labels(names, unique_rows(pairs))


def _find_rdf_types(graph: KnowledgeGraph, old_types: Labels | None) -> Labels | None:
    """The types in the rdf:type training triples, unless `old_types` has another vocabulary."""
    rdf_types = extract_rdf_types(graph.train, graph.entities, graph.relations)
    if rdf_types is None or old_types is None:
        return rdf_types
    return rdf_types if (old_types.names.get_indices(rdf_types.names.ids) >= 0).any() else None


def _create_matrix(rows: Ids, shape: tuple[int, int]) -> "csr_array":
    """A sparse matrix with a one at each of the distinct (row, column) `rows`."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows), np.int32), tuple(rows.T)), shape)


def _find_contained_types(
    sets: list[Ids], types: Labels, old_types: Labels | None, is_new: Mask
) -> "csr_array":
    """[sets, types]: nonzero where a set has all earlier members of a type.

    These are its members in `old_types` or, for a type that is not there, its old entities.
    """
    pairs, type_count = types.pairs[~is_new[types.pairs[:, 0]]], len(types.names)
    if old_types is not None:
        old_pairs = old_types.renumber_labels(types.names)
        pairs = np.concatenate([old_pairs, pairs[~np.isin(pairs[:, 1], old_pairs[:, 1])]])
    members = RaggedArray.from_arrays(sets)
    set_members = np.column_stack([members.get_row_ids(), members.ids])
    counts = _create_matrix(set_members, (len(sets), len(is_new))) @ _create_matrix(
        pairs, (len(is_new), type_count)
    )
    counts.data = counts.data == np.bincount(pairs[:, 1], minlength=type_count)[counts.indices]
    counts.eliminate_zeros()
    return counts


def _infer_types(graph: KnowledgeGraph, types: Labels, is_new: Mask) -> Ids:
    """Rows of (entity, type) for the new entities without a type: the types that occur in the
    largest number of the entity's slots."""
    is_untyped = is_new.copy()
    is_untyped[types.pairs[:, 0]] = False
    if not is_untyped.any():
        return types.pairs[:0]
    entity_count, slot_count = len(graph.entities), 2 * len(graph.relations)
    slot_entities = get_slot_entities(graph, graph.train)
    slot_types = get_slot_types(slot_entities, types, entity_count)
    entity_slots = slot_entities[is_untyped[slot_entities[:, 1]], ::-1]
    votes = (
        _create_matrix(entity_slots, (entity_count, slot_count))
        @ _create_matrix(slot_types, (slot_count, len(types.names)))
    ).tocoo()
    max_votes = np.zeros(entity_count, np.int32)
    np.maximum.at(max_votes, votes.row, votes.data)
    if inferred_count := np.count_nonzero(max_votes):
        log.info(
            "%d new entities have no type, so they are candidates where entities with the same "
            "relations are. Pass `types` to state theirs.",
            inferred_count,
        )
    pairs = np.column_stack([votes.row, votes.col]).astype(np.int64)
    return pairs[votes.data == max_votes[votes.row]]
