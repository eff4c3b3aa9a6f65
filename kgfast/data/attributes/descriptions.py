"""Entity descriptions, from a table or from RDF literals."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.names import Names
from kgfast.data.rdf import extract_literal_texts
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import DESCRIPTIONS
from kgfast.data.rows import Ids, RaggedArray, unique_rows
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")


def read_descriptions(source: Any, entities: Names, options: ReadOptions) -> pa.Array:
    """Reads a file, table or mapping of entity and text.

    Returns:
        One text for each of `entities`, which may be empty. An entity's rows are concatenated.
    """
    if hasattr(source, "items") and not hasattr(source, "columns"):
        source = [(to_name(entity), text) for entity, text in source.items()]
    table = read_table(source, DESCRIPTIONS, ReadOptions(encoding=options.encoding))
    names, texts = table.columns
    entity_ids = entities.encode(names)
    if not (is_known := entity_ids >= 0).any():
        message = "No description is of an entity in the graph."
        if len(table):
            message += f" {table.locate(0)}: {entities.describe_missing_name(names[0].as_py())}"
        raise KgfastError(message)
    if not is_known.all():
        log.warning(
            "%d description(s) are of no entity in the graph, such as %a.",
            *((~is_known).sum(), names[int(is_known.argmin())].as_py()),
        )
    texts = texts.dictionary_decode().filter(is_known)
    texts = _join_by_entity(texts, entity_ids[is_known], len(entities))
    described_count = pc.sum(pc.not_equal(texts, "")).as_py()
    log.info("Found descriptions of %d of %d entities.", described_count, len(entities))
    return texts


def extract_literal_descriptions(entities: Names, triples: Ids) -> pa.Array | None:
    """Describes a string literal by its value, and any other entity by its string literals.

    Returns:
        One text for each of `entities`, or None if no tail of `triples` is a string literal.
    """
    values = extract_literal_texts(entities.ids)
    # A literal that is in none of `triples`, such as a removed label, gets no description.
    pairs = unique_rows(triples[np.array(values.is_valid())[triples[:, 2]], ::2])
    if len(pairs) == 0:
        return None
    literals = np.unique(pairs[:, 1])
    entity_ids, literal_ids = (np.append(column, literals) for column in pairs.T)
    return _join_by_entity(values.take(literal_ids), entity_ids, len(entities))


def _join_by_entity(texts: pa.Array, entity_ids: Ids, entity_count: int) -> pa.Array:
    order, offsets = RaggedArray.from_row_ids(entity_ids, np.arange(len(texts)), entity_count)
    lists = pa.LargeListArray.from_arrays(offsets, texts.take(order))
    return pc.binary_join(lists, pa.scalar(". ", pa.large_string()))
