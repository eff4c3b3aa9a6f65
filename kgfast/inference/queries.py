"""Converts queries from names to ids, and triples from ids to names."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgfast.data.names import to_string_array
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import QUERIES
from kgfast.data.rows import Ids, Mask
from kgfast.errors import KgfastError, create_choice_error
from kgfast.inference.cache import InferenceCache
from kgfast.inference.name_resolution import NO_POSITION, NameResolver

log = logging.getLogger("kgfast")

# The id of the part that a query asks for.
OPEN = -1
SIDES = {"tail": TAIL, "head": HEAD}
# Finding a row's line reads the file again, and finding the nearest names searches them all.
_MAX_DETAILED_ERRORS = 10

# The [n, 3] ids of the answerable queries, and a record of each other query.
ResolvedQueries = tuple[Ids, list[dict[str, Any]]]


def parse_side(side: str) -> int:
    """Returns the column of triples, `HEAD` or `TAIL`, that `side` names."""
    if side not in SIDES:
        raise create_choice_error("side", side, SIDES)
    return SIDES[side]


def _get_position(graph: KnowledgeGraph, part: int, relations: Any) -> Any:
    """The position, as `Domains` numbers them, of the head or tail of one or many relations."""
    return relations + (part == HEAD) * len(graph.relations)


def create_triple_table(graph: KnowledgeGraph, triples: Ids, **extra_columns: Any) -> pa.Table:
    """Returns the ids and any display names of `triples`, [n, 3], and then `extra_columns`."""
    columns: dict[str, Any] = {}
    for key, names, ids in zip(QUERIES.roles, graph.get_column_names(), triples.T, strict=True):
        columns |= names.get_arrow_columns(key, ids)
    return pa.table(columns | extra_columns)


def resolve_relation(cache: InferenceCache, relation: str) -> int:
    """Returns the index of a trained relation, from its id or display name."""
    resolver = NameResolver(cache.relation_index, to_string_array([str(relation).strip()]))
    (relation_id,) = resolver.resolve_ids(np.array([0]), np.array([NO_POSITION])).tolist()
    if relation_id < 0:
        raise KgfastError(resolver.describe_failure(0, None, suggest=True))
    if not cache.graph.get_trained_relation_mask()[relation_id]:
        raise KgfastError(
            f"The relation {relation!r} is in no training triple, so has no embedding."
        )
    return int(relation_id)


def create_relation_queries(
    cache: InferenceCache, relation: str, side: str, missing: bool = False
) -> Ids:
    """Returns [n, 3] queries for `side`, from each trained entity that fits the other side.

    With `missing`, only from the entities that no triple has there.
    """
    relation_id, query_part = resolve_relation(cache, relation), HEAD + TAIL - parse_side(side)
    graph, domains = cache.graph, cache.domains
    position = _get_position(graph, query_part, relation_id)
    members = domains.find_members(position)
    if missing:
        members &= ~domains.find_observed_entities(position)
    if untrained_count := int((members & ~graph.get_trained_entity_mask()).sum()):
        log.warning("Left out %d entities that are in no training triple.", untrained_count)
    entities = np.flatnonzero(members & graph.get_trained_entity_mask())
    queries = np.full((len(entities), 3), OPEN)
    queries[:, RELATION], queries[:, query_part] = relation_id, entities
    return queries


def resolve_query(cache: InferenceCache, *parts: str | None) -> Ids:
    """Returns the [1, 3] ids of a head, relation and tail. Raises if they cannot be answered."""
    columns = [to_string_array(["" if part is None else str(part).strip()]) for part in parts]
    ids, skipped = _QueryResolver(cache, columns).resolve_rows(locate=None)
    if skipped:
        raise KgfastError(skipped[0]["error"])
    return ids


def read_queries(cache: InferenceCache, source: Any, read: ReadOptions | None) -> ResolvedQueries:
    """Resolves a file or table of queries, and logs each distinct reason to skip one."""
    table = read_table(source, QUERIES, read or ReadOptions())
    has_exact_ids = "score" in table.titles  # as in every table that `predict` writes
    is_escaped = has_exact_ids and str(source).lower().endswith((".csv", ".tsv"))
    columns = [column.dictionary_decode() for column in table.columns]
    return _QueryResolver(cache, columns, has_exact_ids, is_escaped).resolve_rows(table.locate)


class _QueryResolver:
    """Resolves columns of heads, relations and tails. Relations go first, to give positions."""

    def __init__(
        self,
        cache: InferenceCache,
        columns: list[pa.Array],
        has_exact_ids: bool = False,
        is_escaped: bool = False,
    ) -> None:
        self._model, self._columns = cache.model, columns
        heads, relations, tails = columns
        row_count = len(heads)
        entities = pa.concat_arrays([heads, tails]).dictionary_encode()
        relations = relations.dictionary_encode()
        entity_resolver = NameResolver(
            cache.entity_index, entities.dictionary, cache.domains, has_exact_ids, is_escaped
        )
        relation_resolver = NameResolver(
            cache.relation_index, relations.dictionary, None, has_exact_ids, is_escaped
        )
        self._resolvers = (entity_resolver, relation_resolver, entity_resolver)
        encoded = (entities[:row_count], relations, entities[row_count:])
        self._text_ids = [np.asarray(column.indices, np.int64) for column in encoded]
        self._ids = np.full((row_count, 3), OPEN)
        self._is_open = np.empty((row_count, 3), bool)
        for part in (RELATION, HEAD, TAIL):
            self._resolve_part(part)

    def _resolve_part(self, part: int) -> None:
        resolver, texts, text_ids = self._resolvers[part], self._columns[part], self._text_ids[part]
        relation_ids = self._ids[:, RELATION]  # OPEN until they are resolved
        positions = _get_position(self._model.graph, part, relation_ids)
        positions[relation_ids == OPEN] = NO_POSITION
        is_placeholder = np.asarray(pc.equal(texts, "?"), bool) & ~resolver.has_matches(text_ids)
        self._is_open[:, part] = is_open = np.asarray(pc.equal(texts, ""), bool) | is_placeholder
        if not is_open.all():
            rows = ~is_open
            self._ids[rows, part] = resolver.resolve_ids(text_ids[rows], positions[rows])

    def resolve_rows(self, locate: Callable[[int], str] | None) -> ResolvedQueries:
        """Logs the errors if there is a `locate`, which names the source of a row."""
        graph, ids, is_open = self._model.graph, self._ids, self._is_open
        is_trained = np.column_stack(
            [
                graph.get_trained_entity_mask()[ids[:, HEAD]],
                graph.get_trained_relation_mask()[ids[:, RELATION]],
                graph.get_trained_entity_mask()[ids[:, TAIL]],
            ]
        )
        is_invalid = ~is_open & ((ids < 0) | ~is_trained)
        is_skipped = is_invalid.any(1) | (is_open.sum(1) > 1)
        if is_open[:, RELATION].any() and not self._model.network.predicts_relations:
            is_skipped |= is_open[:, RELATION]
        if not is_skipped.any():
            return ids, []
        skipped = self._describe_rows(np.flatnonzero(is_skipped), is_invalid, locate)
        return ids[~is_skipped], skipped

    def _describe_rows(
        self, rows: Ids, is_invalid: Mask, locate: Callable[[int], str] | None
    ) -> list[dict[str, Any]]:
        columns = [column.take(rows).to_pylist() for column in self._columns]
        messages: dict[tuple[Any, ...], str] = {}
        records = []
        for row, *texts in zip(rows.tolist(), *columns, strict=True):
            errors = []
            invalid_parts: list[Any] = np.flatnonzero(is_invalid[row]).tolist()
            for part in invalid_parts or [None]:
                key = self._identify_error(row, part)
                if key not in messages:
                    is_detailed = len(messages) < _MAX_DETAILED_ERRORS
                    messages[key] = self._describe_error(row, part, is_detailed)
                    if locate is not None:
                        location = locate(row) if is_detailed else f"query {row + 1}"
                        log.warning("%s: %s", location, messages[key])
                errors.append(messages[key])
            record = dict(zip(QUERIES.roles, texts, strict=True))
            records.append({"query": row, **record, "error": " ".join(dict.fromkeys(errors))})
        return records

    def _identify_error(self, row: int, part: int | None) -> tuple[Any, ...]:
        """Equal for errors with the same message. `part` is None if no name is at fault."""
        if part is None:
            return (int(self._is_open[row].sum()) > 1,)
        text_id = self._text_ids[part][row]
        if self._resolvers[part].has_matches(text_id) and self._ids[row, part] < 0:
            return part, text_id, self._ids[row, RELATION]
        return part == RELATION, text_id, self._ids[row, part], None

    def _describe_error(self, row: int, part: int | None, suggest: bool) -> str:
        graph, ids = self._model.graph, self._ids[row]
        if part is None and self._is_open[row].sum() > 1:
            return "A query needs at least two of head, relation and tail."
        if part is None:
            return "This model cannot predict relations: it had no relation loss."
        if ids[part] < 0:
            position_name = None
            if ids[RELATION] >= 0:
                position_name = (
                    f"{QUERIES.roles[part]} of {graph.relations.format_name(ids[RELATION])}"
                )
            text_id = int(self._text_ids[part][row])
            return self._resolvers[part].describe_failure(text_id, position_name, suggest)
        names = graph.get_column_names()[part]
        hint = ""
        if part != RELATION and self._model.words is not None:
            hint = " Pass its description as `head_text` or `tail_text`."
        label = names.format_name(ids[part])
        return f"The {names.kind} {label} is in no training triple, so has no embedding.{hint}"
