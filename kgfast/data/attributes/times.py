"""Timestamps of triples, from a table or from a relation such as a paper's year."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import ENTITY_TIMES, TIMED_TRIPLES
from kgfast.data.rows import find_row_indices
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_DATE = r"\d{4}-\d\d(?:-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?)?"
# A number may follow a prefix such as "year:", or be quoted as an RDF literal is.
_TIME = rf'^(?:\D*[:_/"])?(?:(?P<date>{_DATE})(?:[.Z+"].*)?|(?P<number>-?\d+(?:\.\d+)?)(?:".*)?)$'


def parse_times(texts: pa.Array) -> np.ndarray:
    """Returns [n] floats, with NaN for a text that is not a time.

    A date becomes its year plus a fraction, so that it compares with a plain year.
    """
    matches = pc.extract_regex(texts, _TIME)
    dates, numbers = (pc.struct_field(matches, name).fill_null("") for name in ("date", "number"))
    times = np.array(pc.if_else(pc.equal(numbers, ""), "nan", numbers).cast(pa.float64()))
    try:
        datetimes = np.array(dates.to_pylist(), "datetime64[s]")
    except ValueError as error:
        raise KgfastError(f"A date is impossible: {error}") from error
    if not np.isnat(datetimes).all() and (times > 9999).any():
        text = texts[int((times > 9999).argmax())].as_py()
        raise KgfastError(f"{text!r} is a number among dates. Write it as one, such as 2024-03-31.")
    if (
        len(texts)
        and pc.all(pc.match_substring_regex(texts, r"^(0?[1-9]|1[0-2])\.(19|20)\d\d$")).as_py()
    ):
        raise KgfastError(f"{texts[0].as_py()!r} looks like month.year. Write it as 2024-03.")
    years = datetimes.astype("datetime64[Y]")
    fractions = (datetimes - years) / np.timedelta64(366, "D")
    return np.where(np.isnat(datetimes), times, 1970 + years.astype(np.int64) + fractions)


def parse_time(text: Any, location: str) -> float:
    """Parses one time. `location` names its source in the error."""
    time = float(parse_times(pa.array([str(text).strip()]))[0])
    if np.isnan(time):
        raise create_time_error(str(text), location)
    return time


def create_time_error(text: str, location: str) -> KgfastError:
    """Returns the error for a `text` at `location` that is not a time."""
    return KgfastError(f"{location}: {text!r} is not a number, or a date such as 2024-03-31.")


def read_times(source: Any, graph: KnowledgeGraph, options: ReadOptions) -> np.ndarray:
    """Returns the time of each triple in `graph.train`, or minus infinity if it has none.

    Given the times of entities, a triple takes the later time of its head and tail. Of several
    times for one entity or triple, the earliest is used.

    Args:
        source: a relation, or a table of (entity, time) or of (head, relation, tail, time).
    """
    triples = graph.train
    entity_times = np.full(len(graph.entities), np.inf)
    triple_times = np.full(len(triples), np.inf)
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
        if Path(source).suffix.lower() in (".tsv", ".csv", ".txt", ".parquet"):
            raise KgfastError(f"{source} is not a file.")
        try:
            relation = graph.relations.resolve_suffix(str(source))
        except KgfastError as error:
            raise KgfastError(f"{error} For a column of the data, pass `time_column`.") from None
        time_triples = triples[triples[:, 1] == relation]
        names = graph.entities.ids.take(time_triples[:, 2])
        times = parse_times(names)
        for row in np.flatnonzero(np.isnan(times))[:1].tolist():
            raise create_time_error(names[row].as_py(), f"The relation {source}")
        np.minimum.at(entity_times, time_triples[:, 0], times)
    else:
        table = read_table(
            source, (TIMED_TRIPLES, ENTITY_TIMES), ReadOptions(encoding=options.encoding)
        )
        *columns, time_column = table.columns
        times = parse_times(time_column.dictionary)[np.asarray(time_column.indices)]
        ids = graph.encode(columns)
        is_known = (ids >= 0).all(1)
        for row in np.flatnonzero(np.isnan(times) & is_known)[:1].tolist():
            raise create_time_error(time_column[row].as_py(), table.locate(row))
        for row in np.flatnonzero(~is_known)[:1].tolist():
            part = int(ids[row].argmin())
            reason = graph.get_column_names()[part].describe_missing_name(
                columns[part][row].as_py()
            )
            log.warning(
                "Left out %d time(s) of names not in the graph. %s: %s",
                *((~is_known).sum(), table.locate(row), reason),
            )
        ids, times = ids[is_known], times[is_known]
        if len(columns) == 1:
            np.minimum.at(entity_times, ids[:, 0], times)
        else:
            rows = find_row_indices(ids, triples)
            np.minimum.at(triple_times, rows[rows >= 0], times[rows >= 0])
    entity_times[entity_times == np.inf] = -np.inf
    triple_times = np.where(
        triple_times < np.inf, triple_times, entity_times[triples[:, ::2]].max(1)
    )
    if not np.isfinite(triple_times).any():
        raise KgfastError("The times given are of no entity or triple in the graph.")
    if undated_count := int(np.isinf(triple_times).sum()):
        log.warning(
            "%d of %d triples have no time, and count as the oldest.", undated_count, len(triples)
        )
    return triple_times
