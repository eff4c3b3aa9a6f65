"""Operations on names that are RDF terms: literals, blank nodes and labels."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.names import Names, to_string_array
from kgfast.data.rows import Ids, Mask

RDF_TYPE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#type"
RDFS_LABEL = "http://www.w3.org/2000/01/rdf-schema#label"

_LITERAL = r'^"(.*)"(@[\w-]+|\^\^<[^<>]*>)?$'
_STRING = r'^".*"(@[\w-]+|\^\^<[^<>]*([Ss]tring|HTML|Literal)>)?$'


def are_literals(names: pa.Array) -> Mask:
    """Returns [n], true for the `names` that are RDF literals."""
    return np.asarray(pc.match_substring_regex(names, _LITERAL), dtype=bool)


def extract_literal_texts(names: pa.Array) -> pa.Array:
    """Each string literal's value on one line. Null for other names, numbers and dates too."""
    texts = pc.replace_substring_regex(names, _LITERAL, r"\1")
    # An escaped backslash is set aside first, so that it escapes nothing after it.
    for pattern, replacement in (
        (r"\\\\", "\0"),
        (r"\\([nrtbf]|u[0-9A-F]{4})", " "),
        (r'\\"', '"'),
        ("\0", r"\\"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.if_else(pc.match_substring_regex(names, _STRING), texts, None)


def find_relation_labels(entities: Names, relations: Names, triples: Ids) -> pa.Array | None:
    """Returns each relation's rdfs:label or null, preferring English or no language tag.

    `triples` is [n, 3] and holds the rdfs:label triples.
    """
    labelled = relations.get_indices(entities.ids.take(triples[:, 0]))
    literals = entities.ids.take(triples[labelled >= 0, 2])
    if len(literals) == 0:
        return None
    is_preferred = np.asarray(pc.match_substring_regex(literals, r'(?i)"(@en(-\w+)?)?$'))
    order = np.lexsort((triples[labelled >= 0, 2], ~is_preferred))
    rows = pc.index_in(np.arange(len(relations)), pa.array(labelled[labelled >= 0][order]))
    return extract_literal_texts(literals.take(order)).take(rows)


def rename_blank_nodes(names: pa.Array, used_names: pa.Array) -> pa.Array:
    """Appends ~2, or the next free number, to each blank node that `used_names` also has.

    A blank node's label identifies it only within its own file.
    """
    used_names = used_names.filter(pc.starts_with(used_names, "_:"))
    if not pc.any(is_used := pc.is_in(names, used_names)).as_py():
        return names
    reserved = pa.concat_arrays([used_names, names])
    for number in itertools.count(2):
        suffix, separator = to_string_array([f"~{number}", ""])
        renamed = pc.binary_join_element_wise(names, suffix, separator)
        if not pc.any(pc.is_in(renamed.filter(is_used), reserved)).as_py():
            break
    return pc.if_else(is_used, renamed, names)
