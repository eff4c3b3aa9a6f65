"""Example queries for retrieval: some given entities, and the answers that they should find."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from kgfast.data.attributes.labels import Labels
from kgfast.data.attributes.times import create_time_error, parse_times
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import EXAMPLE_QUERIES
from kgfast.data.rows import AnswerIndex, Ids, RaggedArray, unique_rows
from kgfast.errors import KgfastError, create_choice_error

log = logging.getLogger("kgfast")

UNTYPED = -1
_ROLES = ("given", "answer", "type", "time")


class ExampleQueries(NamedTuple):
    """Retrieval queries with their answers, a row of each array per query.

    Attributes:
        given: the entities that walks start from.
        subjects: the entities whose triples with the answers would leak those answers.
        types: the id of the type of answer, or `UNTYPED`.
    """

    given: RaggedArray
    answers: RaggedArray
    subjects: RaggedArray
    types: Ids
    times: np.ndarray | None

    @property
    def size(self) -> int:
        """The number of queries."""
        return len(self.types)

    def take(self, rows: Ids) -> "ExampleQueries":
        """Returns the queries at the indices `rows`."""
        given, answers, subjects = (x.take(rows) for x in (self.given, self.answers, self.subjects))
        times = None if self.times is None else self.times[rows]
        return ExampleQueries(given, answers, subjects, self.types[rows], times)

    def drop_incomplete(self) -> "ExampleQueries":
        """Returns the queries that have both given entities and answers."""
        sizes = np.diff(self.given.offsets) * np.diff(self.answers.offsets)
        return self.take(np.flatnonzero(sizes))


def create_relation_examples(
    graph: KnowledgeGraph, answers: str, given: Sequence[str], times: np.ndarray | None
) -> ExampleQueries:
    """Returns a query for each head of the relation `answers`, whose tails are its answers.

    Args:
        given: relations whose tails a query is given. With none, it is given the head itself.
        times: [training triples], or None.
    """
    triples, answer_relation = (
        graph.with_inverses(graph.train),
        graph.relations.resolve_directed(answers),
    )
    given_relations = [graph.relations.resolve_directed(name) for name in given]
    if answer_relation in given_relations:
        raise KgfastError(f"{answers} cannot be both given and asked for.")
    subjects = np.unique(triples[triples[:, 1] == answer_relation, 0])
    timestamps = None
    if times is not None:
        # A query is dated at its first answer, so that it sees none of its answers.
        first_times = np.full(len(graph.entities), np.inf)
        is_answer = triples[:, 1] == answer_relation
        np.minimum.at(first_times, triples[is_answer, 0], np.tile(times, 2)[is_answer])
        subjects = subjects[np.isfinite(first_times[subjects])]
        timestamps = first_times[subjects]

    def get_tails(relations: list[int]) -> RaggedArray:
        is_selected = np.isin(triples[:, 1], relations)
        if times is not None and answer_relation not in relations:  # only what the query sees
            is_selected &= np.tile(times, 2) <= first_times[triples[:, 0]]
        selected = triples[is_selected]
        selected[:, 1] = 0
        return AnswerIndex(selected).get_answers(np.column_stack([subjects, 0 * subjects]))

    subject_rows, types = RaggedArray.from_scalars(subjects), np.full(len(subjects), UNTYPED)
    seeds = get_tails(given_relations) if given_relations else subject_rows
    return ExampleQueries(
        seeds, get_tails([answer_relation]), subject_rows, types, timestamps
    ).drop_incomplete()


def read_examples(
    source: Any, entities: Names, types: Labels | None, options: ReadOptions
) -> ExampleQueries:
    """Reads `source`, a file or table of query, role and value, with `options.encoding`.

    Returns:
        The queries that have both given entities and answers among `entities`.
    """
    table = read_table(source, EXAMPLE_QUERIES, ReadOptions(encoding=options.encoding))
    queries, roles, values = table.columns
    names, (query,) = Names.from_columns("query", [queries])
    count = len(names)
    role_names = Names("role", to_string_array(_ROLES))
    role = role_names.get_indices(pc.utf8_lower(roles.dictionary))[np.asarray(roles.indices)]
    for row in np.flatnonzero(role < 0)[:1].tolist():
        problem = create_choice_error("role", roles[row].as_py(), _ROLES)
        raise KgfastError(f"{table.locate(row)}: {problem}")
    ids = entities.encode(values)
    if len(missing := np.flatnonzero((role < 2) & (ids < 0))):
        reason = entities.describe_missing_name(values[missing[0]].as_py())
        log.warning(
            "Left out %d row(s) whose entity is not in the graph. %s: %s",
            len(missing), table.locate(missing[0]), reason,
        )  # fmt: skip
    pairs = (unique_rows(np.column_stack([query, ids])[(role == r) & (ids >= 0)]) for r in (0, 1))
    given, answers = (RaggedArray.from_row_ids(rows[:, 0], rows[:, 1], count) for rows in pairs)
    type_ids, timestamps = np.full(count, UNTYPED), np.full(count, np.nan)
    if len(rows := np.flatnonzero(role == 2)):
        if types is None:
            raise KgfastError(f"{table.locate(rows[0])}: a type needs the entities' `types`.")
        type_ids[query[rows]] = parsed = types.names.encode(values)[rows]
        for row in rows[parsed < 0][:1].tolist():
            raise KgfastError(
                f"{table.locate(row)}: {types.names.describe_missing_name(values[row].as_py())}"
            )
    if len(rows := np.flatnonzero(role == 3)):
        timestamps[query[rows]] = parsed = parse_times(values.take(rows).dictionary_decode())
        for row in rows[np.isnan(parsed)][:1].tolist():
            raise create_time_error(values[row].as_py(), table.locate(row))
        for row in np.flatnonzero(np.isnan(timestamps[query]))[:1].tolist():
            raise KgfastError(f"{table.locate(row)}: this query has no time, and others have.")
    examples = ExampleQueries(
        given, answers, given, type_ids, timestamps if len(rows) else None
    ).drop_incomplete()
    if examples.size < count:
        log.warning(
            "Left out %d queries that lack given entities or answers.", count - examples.size
        )
    return examples


def assign_types(
    examples: ExampleQueries, types: Labels | None, default_type: str | None
) -> ExampleQueries:
    """Gives untyped queries a type of answer, and drops answers that lack their query's type.

    Args:
        types: the entities' types. With None, `examples` is returned unchanged.
        default_type: the type to assign. By default, the rarest one that 90% of the answers have.
    """
    if types is None:
        if default_type is not None:
            raise KgfastError("`type` needs the entities' types: give a file with `types`.")
        return examples
    type_ids, query_ids = examples.types.copy(), examples.answers.get_row_ids()
    type_index = AnswerIndex(np.insert(types.pairs, 1, 0, axis=1))
    answer_types = type_index.get_answers(np.column_stack([examples.answers.ids, 0 * query_ids]))
    if (is_untyped := type_ids == UNTYPED).any():
        type_counts = np.bincount(
            answer_types.ids[is_untyped[query_ids][answer_types.get_row_ids()]],
            minlength=len(types.names),
        )
        sizes = np.bincount(types.pairs[:, 1])
        if default_type is not None:
            type_ids[is_untyped] = types.names.resolve_suffix(default_type)
        elif type_counts.max() >= 0.9 * is_untyped[query_ids].sum():
            type_ids[is_untyped] = np.lexsort((sizes, -type_counts))[0]
    has_query_type = type_ids[query_ids] == UNTYPED
    has_query_type[
        answer_types.get_row_ids()[
            answer_types.ids == type_ids[query_ids][answer_types.get_row_ids()]
        ]
    ] = True
    if not has_query_type.all():
        log.warning(
            "Left out %d answer(s) that are not of their query's type.", (~has_query_type).sum()
        )
    return examples._replace(
        types=type_ids, answers=examples.answers.filter(has_query_type)
    ).drop_incomplete()
