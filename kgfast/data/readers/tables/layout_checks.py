"""Checks a table's values for signs that its header or its column order is not as assumed."""

import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.attributes.weights import NUMBER_PATTERN
from kgfast.data.readers.tables.schemas import Schema
from kgfast.data.readers.tables.table import RawTable, find_equal, find_matching
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

# Identifiers have several digits, or punctuation, far more often than titles do.
_IDENTIFIER = re.compile(r"""\d\d|^[\d\W]+$|[:/,;|"'#@]""")
# Numbers with a decimal comma or thousands separators, percentages and amounts of money.
_FORMATTED_NUMBER_PATTERN = r"^[+-]?([\d.,]*\d,[\d.]+|[\d.,]*\d ?[%\p{Sc}]|\p{Sc} ?[\d.,]*\d)$"
# How R, pandas, spreadsheets and database dumps write a missing value.
_MISSING_PATTERN = r"(?i)^(|[-?.]|#?n/?a|<na>|null|none|\\N)$"


def is_numeric(column: pa.DictionaryArray) -> bool:
    """Missing values do not count, and a few other cells may be a title or a remark."""
    pattern = f"{NUMBER_PATTERN}|{_FORMATTED_NUMBER_PATTERN}"
    sample = column.dictionary[:100]
    if len(pc.indices_nonzero(pc.match_substring_regex(sample, pattern))) < len(sample) - 5:
        return False
    is_number = find_matching(column, pattern)[~find_matching(column, _MISSING_PATTERN)]
    is_number = is_number[1:] if len(is_number) > 2 else is_number
    return len(is_number) > 0 and bool(is_number.mean() >= 0.9)


def _compute_jaccard_index(first: pa.Array, second: pa.Array) -> float:
    first, second = (names.filter(pc.not_equal(names, "")) for names in (first, second))
    shared_count = pc.sum(pc.is_in(first, second)).as_py() or 0
    return shared_count / max(1, len(first) + len(second) - shared_count)


def looks_weighted(
    first: pa.DictionaryArray, middle: pa.DictionaryArray, last: pa.DictionaryArray
) -> bool:
    """Tails may be numbers too, as WordNet's are. So this asks which column the heads resemble."""
    if not is_numeric(last):
        return False
    middle_similarity = _compute_jaccard_index(middle.dictionary, first.dictionary)
    last_similarity = _compute_jaccard_index(last.dictionary, first.dictionary)
    if last_similarity > middle_similarity:
        return False
    has_fractions = pc.any(pc.match_substring_regex(last.dictionary, "[.,]")).as_py()
    resembles_weights = has_fractions or len(middle.dictionary) > len(last.dictionary)
    if last_similarity == middle_similarity:
        return last_similarity == 0 and resembles_weights
    return resembles_weights or middle_similarity > 0.25


def detect_unknown_header(raw: RawTable, refuses_ambiguity: bool) -> bool:
    """Whether the first row of delimited text is a header with titles that are not standard.

    It is one if no other row has its cells, and a column is numeric below it. Without such a
    column the row is ambiguous, provided that the other rows do share names.
    """
    titles = raw.with_first_row_as_header().titles
    if len(titles) < 2 or any(map(_IDENTIFIER.search, titles)):
        return False
    columns = [raw.get_strings(index) for index in range(len(titles))]
    for title in filter(None, titles):
        if sum(find_equal(column, title).sum() for column in columns) > titles.count(title):
            return False
    table = raw.select_columns(range(len(titles)), Schema(tuple(titles), allows_blanks=True))
    if len(table) < 2:
        return False
    has_enough_rows = len(table) >= 3
    if has_enough_rows and any(find_matching(c, NUMBER_PATTERN)[1:].all() for c in table.columns):
        return True
    endpoints = pa.concat_arrays([table.columns[end].dictionary for end in (0, -1)])
    if not refuses_ambiguity or len(endpoints.unique()) == 2 * len(table):
        return False
    has_repeated_relations = len(titles) == 2 or len(table.columns[1].dictionary) < len(table)
    if has_enough_rows and has_repeated_relations:
        raise KgfastError(
            f"{table.locate(0)} could be a header or data: no other row has its names "
            f"({', '.join(map(repr, titles))}). Pass `header=True` or `header=False`."
        )
    # In so few rows, or with each relation on one row, an isolated first row is no evidence.
    log.warning("%s is read as data. If it is a header, pass `header=True`.", table.locate(0))
    return False


def check_column_order(
    name: str, heads: pa.DictionaryArray, relations: pa.DictionaryArray, tails: pa.DictionaryArray
) -> None:
    """Refuses triples without standard titles whose relation seems to be the first or last column.

    A relation column has few distinct values, and shares none with the entity columns.
    """
    for column in (heads, tails):
        if pc.any(pc.match_substring_regex(column.dictionary[:3], r"^\{('.*': .*)?\}$")).as_py():
            raise KgfastError(
                f"{name}: a column holds NetworkX's attribute dictionaries. Save it as "
                'write_edgelist does, or pass `columns="1,2,3"` if these are triples.'
            )
    middle = relations.dictionary
    for suspect, other, position, order in (
        (tails.dictionary, heads.dictionary, "last", "1,3,2"),
        (heads.dictionary, tails.dictionary, "first", "2,1,3"),
    ):
        if 2 * len(suspect) > min(len(middle), len(other)):
            continue
        is_shared = np.asarray(pc.is_in(middle, other))
        is_bipartite = position == "last" and len(middle) >= max(10, 4 * len(suspect))
        if (is_shared.mean() >= 0.2 or is_bipartite) and not _compute_jaccard_index(suspect, other):
            raise KgfastError(
                f"{name}: the {position} column looks like the relation, with {len(suspect):,} "
                f"distinct values to the middle column's {len(middle):,}. If it is, pass "
                f'`columns="{order}"`, and otherwise `columns="1,2,3"`.'
            )
