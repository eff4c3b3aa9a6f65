"""Builds candidate sets: the entities that may answer each relation, on each side.

A slot is a relation and a side: r for the tails of relation r, r + len(relations) for its heads.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from kgfast.data.attributes.labels import Labels
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import to_string_array
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import CANDIDATES
from kgfast.data.rows import Ids, RaggedArray, unique_keys, unique_rows
from kgfast.errors import KgfastError, create_choice_error

log = logging.getLogger("kgfast")

MAX_MEMBER_COUNT = 2**31
_SIDES = ("tail", "head")


def get_rule_name(candidates: Any) -> str:
    """The rule that a `candidates` argument selects: "types", "seen" or "table"."""
    rule = "types" if candidates is None else candidates
    return rule if isinstance(rule, str) and rule in ("types", "seen") else "table"


def find_candidates(candidates: Any, graph: KnowledgeGraph, options: ReadOptions) -> CandidateSets:
    """Builds the candidate sets that the argument `candidates` selects.

    Args:
        candidates: "seen" for the entities that training has in each slot. "types" or None adds all
            that share a type with those. Anything else is a table of relation, side, and an entity
            or a type.
    """
    rule = get_rule_name(candidates)
    if rule == "table":
        if isinstance(candidates, str) and not Path(candidates).expanduser().exists():
            raise KgfastError(
                f"`candidates` is types, seen or a file, and there is no file {candidates}."
            )
        return _read_candidates(candidates, graph, options)
    slot_entities = get_slot_entities(graph, graph.train)
    if rule == "seen":
        return build_candidates(graph, slot_entities, slot_entities[:0], group_by_type(None))
    if graph.types is None:
        raise KgfastError('`candidates="types"` needs rdf:type, a types.tsv or `types`.')
    slot_types = get_slot_types(slot_entities, graph.types, len(graph.entities))
    return build_candidates(graph, slot_entities, slot_types, group_by_type(graph.types))


def get_slot_entities(graph: KnowledgeGraph, triples: Ids) -> Ids:
    """The distinct rows of (slot, entity) in `triples`."""
    return unique_rows(graph.with_inverses(triples)[:, 1:])


def get_slot_types(slot_entities: Ids, types: Labels, entity_count: int) -> Ids:
    """The distinct rows of (slot, type) for rows of (slot, entity)."""
    entity_types = RaggedArray.from_row_ids(types.pairs[:, 0], types.pairs[:, 1], entity_count)
    row_types = entity_types.take(slot_entities[:, 1])
    return unique_rows(np.column_stack([slot_entities[row_types.get_row_ids(), 0], row_types.ids]))


def group_by_type(types: Labels | None) -> list[Ids]:
    """The entities of each type."""
    return [] if types is None else _group_rows(types.pairs[:, ::-1], len(types.names))


def _group_rows(rows: Ids, key_count: int) -> list[Ids]:
    """The values of each key, from rows of (key, value)."""
    return RaggedArray.from_row_ids(rows[:, 0], rows[:, 1], key_count).to_arrays()


def build_candidates(
    graph: KnowledgeGraph, slot_entities: Ids, slot_groups: Ids, groups: list[Ids]
) -> CandidateSets:
    """Gives each slot the union of its entities and groups, or all entities if it has none.

    Args:
        slot_entities: rows of (slot, entity).
        slot_groups: rows of (slot, index into `groups`).
        groups: arrays of entities that slots share, such as the members of a type.
    """
    slot_count, entity_count = 2 * len(graph.relations), len(graph.entities)
    # Equal sets are stored once, and numbered in the order of their first slots.
    set_indices: dict[bytes, int] = {}
    indices_by_inputs: dict[tuple[bytes, bytes], int] = {}
    sets, member_count = np.empty(slot_count, np.int64), 0
    inputs = (_group_rows(rows, slot_count) for rows in (slot_entities, slot_groups))
    for slot, (entities, group_ids) in enumerate(zip(*inputs, strict=True)):
        key = entities.tobytes(), group_ids.tobytes()
        if key not in indices_by_inputs:
            members = np.concatenate([entities, *(groups[index] for index in group_ids)])
            members = unique_keys(members) if len(members) else np.arange(entity_count)
            member_bytes = members.astype(np.int32).tobytes()
            member_count += 0 if member_bytes in set_indices else len(members)
            if member_count > MAX_MEMBER_COUNT:
                raise KgfastError(
                    f"The distinct `candidates` sets may have {MAX_MEMBER_COUNT:,} members in all."
                )
            indices_by_inputs[key] = set_indices.setdefault(member_bytes, len(set_indices))
        sets[slot] = indices_by_inputs[key]
    arrays = (np.frombuffer(member_bytes, np.int32) for member_bytes in set_indices)
    return CandidateSets.from_arrays(sets, arrays, entity_count)


def _read_candidates(source: Any, graph: KnowledgeGraph, options: ReadOptions) -> CandidateSets:
    table = read_table(source, CANDIDATES, ReadOptions(encoding=options.encoding))
    if len(table) == 0:
        raise KgfastError("The table of candidates has no rows.")
    relation_names, side_names, values = table.columns
    relations, entities = graph.relations.encode(relation_names), graph.entities.encode(values)
    side_indices = pc.index_in(
        pc.utf8_lower(side_names.dictionary), to_string_array(_SIDES)
    ).fill_null(-1)
    sides = np.asarray(side_indices, np.int64)[np.asarray(side_names.indices)]
    # Under rdf:type a type is an entity too, and a row that names it selects its members as well.
    types = np.full(len(table), -1) if graph.types is None else graph.types.names.encode(values)
    for row in np.flatnonzero(relations < 0)[:1].tolist():
        reason = graph.relations.describe_missing_name(relation_names[row].as_py())
        raise KgfastError(f"{table.locate(row)}: {reason}")
    for row in np.flatnonzero(sides < 0)[:1].tolist():
        error = create_choice_error("side", side_names[row].as_py(), _SIDES)
        raise KgfastError(f"{table.locate(row)}: {error}")
    slots = relations + sides * len(graph.relations)

    is_unknown = (entities < 0) & (types < 0)
    is_in_empty_slot = ~np.isin(slots, slots[~is_unknown])
    if is_unknown.any():
        row = int(np.argmax(is_in_empty_slot if is_in_empty_slot.any() else is_unknown))
        names = graph.entities if graph.types is None else graph.entities.union(graph.types.names)
        reason = f"{table.locate(row)}: {names.describe_missing_name(values[row].as_py())}"
        if is_in_empty_slot[row]:
            raise KgfastError(f"{reason} That leaves this side with no candidate.")
        log.warning("Left out %d candidate(s). %s", is_unknown.sum(), reason)

    candidates = build_candidates(
        graph,
        np.column_stack([slots, entities])[entities >= 0],
        np.column_stack([slots, types])[types >= 0],
        group_by_type(graph.types),
    )
    train_slots, answers = get_slot_entities(graph, graph.train).T
    matched_slots = train_slots[candidates.contains(train_slots, answers)]
    for row in np.flatnonzero(~np.isin(slots, matched_slots))[:1].tolist():
        log.warning("%s: no training triple has any of this side's candidates.", table.locate(row))
    return candidates
