"""Refuses RDF that would exhaust the parser's stack or memory."""

import json
import re
from pathlib import Path
from typing import Any

from kgfast.data.readers.streams import open_bytes, read_bytes
from kgfast.errors import KgfastError

MAX_NESTING_DEPTH = 256
MAX_ENTITY_BYTES = 2**16

_STRING = rb'"(?:[^"\\]|\\.)*+"'
# For each family of syntaxes: bytes that every nesting level has, and a tokenizer whose groups
# open and close a level. Its other alternatives skip strings, IRIs and comments.
_TURTLE_NESTING = (
    b"<<(",
    rb"(?P<open><<\()|(?P<close>\)>>)|<<|<[^>]*+>|#[^\r\n]*+|\\."
    rb'''|"""(?:[^\\]|\\.)*?"""|\'\'\'(?:[^\\]|\\.)*?\'\'\'|'(?:[^'\\]|\\.)*+'|''' + _STRING,
)
_NESTING = {
    "JSON_LD": (b"{", rb"(?P<open>\{)|(?P<close>\})|" + _STRING),
    "RDF_XML": (
        b"Triple",
        rb"<!--.*?-->|<!\[CDATA\[.*?\]\]>|(?P<close></|/>)|(?P<open><[^!?])",
    ),
}


# The key "@context", any of whose characters may be a Unicode escape.
_CONTEXT_KEY = re.compile(
    '"' + "".join(rf"(?:{c}|\\u00(?i:{ord(c):x}))" for c in "@context") + r'"\s*:\s*'
)
_TERM_REFERENCE_KEYS = ("@id", "@type", "@reverse", "@index")


def check_nesting_depth(path: Path, syntax: str) -> None:
    """The parser recurses on nested terms, and a stack overflow would end the process."""
    marker, tokenizer = _NESTING.get(syntax, _TURTLE_NESTING)
    with open_bytes(path) as stream:
        marker_count = sum(block.count(marker) for block in iter(lambda: stream.read(2**22), b""))
    if marker_count <= MAX_NESTING_DEPTH:
        return
    content = read_bytes(path)
    depth = 0
    for token in re.finditer(tokenizer, content, re.DOTALL):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if depth > MAX_NESTING_DEPTH:
            line = 1 + content.count(b"\n", 0, token.start())
            raise KgfastError(
                f"{path}, line {line}: terms are nested deeper than the limit of "
                f"{MAX_NESTING_DEPTH} levels."
            )


def check_context_depth(path: Path) -> None:
    """The JSON-LD parser also recurses on a term that is defined by another term."""
    text = read_bytes(path).decode(errors="replace")
    decoder, end = json.JSONDecoder(parse_int=str), 0
    while key := _CONTEXT_KEY.search(text, end):
        try:
            context, end = decoder.raw_decode(text, key.end())
            depth = _compute_context_depth(context)
        except json.JSONDecodeError:
            return  # the parser reports this, before it processes the context
        except RecursionError:
            depth = MAX_NESTING_DEPTH + 1
        if depth > MAX_NESTING_DEPTH:
            raise KgfastError(
                f"{path}: the term definitions of a @context are cyclic, or nested deeper than the "
                f"limit of {MAX_NESTING_DEPTH} levels."
            )


def _compute_context_depth(context: Any) -> int:
    """Returns the longest chain of term definitions, plus the depth of any scoped contexts."""
    if not isinstance(context, dict):
        return max(
            map(_compute_context_depth, context if isinstance(context, list) else ()), default=0
        )
    dependencies, scoped_contexts = {}, []
    for term, value in context.items():
        definition = value if isinstance(value, dict) else {"@id": value}
        iris = [term, *(str(definition.get(key, term)) for key in _TERM_REFERENCE_KEYS)]
        dependencies[term] = {x for iri in iris for x in (iri, iri.partition(":")[0])} - {term}
        scoped_contexts.append(definition.get("@context"))
    depth, terms = 0, set(context)
    while terms and depth <= MAX_NESTING_DEPTH:
        depth, terms = depth + 1, {x for term in terms for x in dependencies[term] if x in context}
    return depth + _compute_context_depth(scoped_contexts)


def check_entity_expansion(prolog: bytes, path: Path) -> None:
    """OWL files shorten IRIs with XML entities. Nested ones could expand to fill all memory."""
    sizes: dict[bytes, int] = {}
    declarations = re.findall(rb"""<!ENTITY\s+%?\s*(\S+)\s+(["'])(.*?)\2""", prolog, re.DOTALL)
    for name, _, value in declarations:
        references = re.findall(rb"&([^;]+);", value)
        sizes[name] = len(value) + sum(sizes.get(reference, 0) for reference in references)
        if sizes[name] > MAX_ENTITY_BYTES:
            raise KgfastError(f"{path}: an XML entity expands to over {MAX_ENTITY_BYTES:,} bytes.")
