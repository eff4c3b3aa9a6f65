"""RDF files as tables of triples.

An IRI is named without its angle brackets, a blank node as `_:label`, and a literal as canonical
N-Triples writes it, so two spellings of one literal are one entity.
"""

import io
import itertools
import re
from operator import attrgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.readers.rdf_limits import (
    check_context_depth,
    check_entity_expansion,
    check_nesting_depth,
)
from kgfast.data.readers.streams import UTF8_BOM, get_format_suffix, open_bytes
from kgfast.data.readers.tables.schemas import TRIPLES
from kgfast.data.readers.tables.table import RawTable, concatenate_chunks, with_dictionary
from kgfast.errors import KgfastError

SYNTAXES = {
    ".nt": "N_TRIPLES",
    ".nq": "N_QUADS",
    ".ttl": "TURTLE",
    ".n3": "TURTLE",
    ".trig": "TRIG",
    ".rdf": "RDF_XML",
    ".owl": "RDF_XML",
    ".xml": "RDF_XML",
    ".jsonld": "JSON_LD",
}

# Relative IRIs resolve against this and then lose it, so a file's path does not change its names.
_BASE = "kgfast-relative:/"
_BATCH_SIZE = 2**17


def is_rdf(path: Path) -> bool:
    """Returns whether the suffix of `path` is that of an RDF syntax."""
    return get_format_suffix(path) in SYNTAXES


def read_rdf(path: Path) -> RawTable:
    """Returns subjects, predicates and objects. The graph that a quad belongs to is dropped.

    The form of IRIs and language tags is not validated. pyoxigraph has no document loader, so a
    remote JSON-LD context is an error and is never fetched.
    """
    import pyoxigraph

    syntax = SYNTAXES[get_format_suffix(path)]
    check_nesting_depth(path, syntax)
    if syntax == "JSON_LD":
        check_context_depth(path)
    chunks: list[list[pa.Array]] = [[], [], []]
    with io.BufferedReader(open_bytes(path), 2**20) as stream:
        if stream.peek(3).startswith(UTF8_BOM):
            stream.read(3)
        if syntax == "RDF_XML":
            check_entity_expansion(stream.peek(), path)
        rdf_format = getattr(pyoxigraph.RdfFormat, syntax)
        quads = pyoxigraph.parse(stream, rdf_format, base_iri=_BASE, lenient=True)
        lines = map(str, map(attrgetter("triple"), quads))
        try:
            while batch := list(itertools.islice(lines, _BATCH_SIZE)):
                for column, terms in zip(chunks, _split_terms(batch), strict=True):
                    column.append(terms.dictionary_encode())
        except SyntaxError as error:
            location = f"{path}, line {error.lineno}" if error.lineno else path
            raise KgfastError(f"{location}: {error.msg}{_get_advice(error, syntax)}") from error
        except MemoryError as error:  # how the parser refuses a term of over 16 MiB
            raise KgfastError(f"{path}: a term is too long. {error}") from error
    columns = list(map(concatenate_chunks, chunks))
    names = [_strip_brackets(column.dictionary) for column in columns]
    if syntax not in ("N_TRIPLES", "N_QUADS"):
        names = _number_anonymous_nodes(names, path.name.partition(".")[0])
    columns = [with_dictionary(*pair) for pair in zip(columns, names, strict=True)]
    return RawTable(str(path), columns, TRIPLES.roles, str(path))


def _split_terms(triples: list[str]) -> list[pa.Array]:
    lines = pa.array(triples, pa.large_string())
    parts = pc.split_pattern(lines, " ", max_splits=2)
    subjects, predicates, objects = (pc.list_element(parts, index) for index in range(3))
    if pc.all(pc.and_(pc.starts_with(predicates, "<"), pc.ends_with(predicates, ">"))).as_py():
        return [subjects, predicates, objects]
    # An IRI contains a space.
    return list(pc.extract_regex(lines, r"(?s)^(?P<s><.*?>|\S+) (?P<p><.*?>) (?P<o>.*)$").flatten())


def _get_advice(error: SyntaxError, syntax: str) -> str:
    if syntax == "JSON_LD" and re.search("(?i)remote context|LoadDocument", error.msg):
        return ". A remote @context is never fetched: replace its address with its content."
    return " If this is Turtle, name it .ttl." if syntax == "RDF_XML" else ""


def _strip_brackets(terms: pa.Array) -> pa.Array:
    bare = pc.replace_substring(
        pc.utf8_slice_codeunits(terms, 1, -1), _BASE, "", max_replacements=1
    )
    is_iri = pc.and_(pc.ends_with(terms, ">"), pc.starts_with(terms, "<"))
    return pc.if_else(
        pc.and_(is_iri, pc.not_equal(bare, "")), bare, pc.replace_substring(terms, _BASE, "")
    )


def _number_anonymous_nodes(names: list[pa.Array], stem: str) -> list[pa.Array]:
    """The parser gives a node such as [] a random label. Numbers in file order replace those."""
    all_names = pa.concat_arrays(names)
    random = all_names.filter(pc.match_substring_regex(all_names, "^_:[0-9a-f]{20,32}$")).unique()
    numbered = pa.array([f"_:{stem}[{i}]" for i in range(len(random))], pa.large_string())
    return [pc.coalesce(numbered.take(pc.index_in(part, random)), part) for part in names]
