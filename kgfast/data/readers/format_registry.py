"""Identifies a file's format by its suffix or banner. Only delimited text has neither."""

import re
from enum import Enum
from pathlib import Path

from kgfast.data.readers import json_lines, parquet, rdf
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.streams import get_format_suffix, read_bytes
from kgfast.errors import KgfastError


class Format(Enum):
    """The supported file formats. A value is the format's name in messages."""

    DELIMITED = "delimited text"
    PARQUET = "Parquet"
    JSON_LINES = "JSON Lines"
    RDF = "RDF"
    MATLAB = "a MATLAB matrix"
    MATRIX_MARKET = "Matrix Market"
    GRAPHML = "GraphML"
    GEXF = "GEXF"
    GML = "GML"
    PAJEK = "Pajek"
    ADJACENCY_LIST = "an adjacency list"
    NETWORKX_EDGES = "a NetworkX edge list"
    KONECT = "a KONECT network"
    OPENKE = "OpenKE triples"


_BY_SUFFIX = {
    **dict.fromkeys(parquet.SUFFIXES, Format.PARQUET),
    **dict.fromkeys(json_lines.SUFFIXES, Format.JSON_LINES),
    **dict.fromkeys(rdf.SYNTAXES, Format.RDF),
    ".mat": Format.MATLAB,
    ".mtx": Format.MATRIX_MARKET,
    ".graphml": Format.GRAPHML,
    ".gexf": Format.GEXF,
    ".gml": Format.GML,
    ".adjlist": Format.ADJACENCY_LIST,
}
_XML_PROLOG = r"(?s:<\?.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE[^\[>]*(\[.*?\])?\s*>\s*)*+"
_XML_BANNERS = {rf"{_XML_PROLOG}<graphml\b": Format.GRAPHML, rf"{_XML_PROLOG}<gexf\b": Format.GEXF}
_LINE_END = r"[ \t]*(\r|\n|$)"
_TEXT_BANNERS = {
    r"(?i)%%MatrixMarket": Format.MATRIX_MARKET,
    r"% *(sym|asym|bip)\s+(un|pos|multi)?(weighted|positive|signed|dynamic)": Format.KONECT,
    r"(?i)(%.*\n\s*)*\*(vertices\s+\d|network\b)": Format.PAJEK,
    r"(#.*\n\s*)*+.+[ \t,;]\"?\{('[^']*': .*)?\}\"?" + _LINE_END: Format.NETWORKX_EDGES,
    r'(\{\s*"[^"]*"\s*:.*\}|\[\s*"[^"]*"\s*,.*\]|\[[\d, ]+\])' + _LINE_END: Format.JSON_LINES,
}

_AS_TABLE = "Save it as CSV or TSV."
_AS_RDF = "Save it as Turtle or RDF/XML, as Protégé and `robot convert` can."
_AS_OBJECT = "Load it in Python, and pass the object."
_UNSUPPORTED_SUFFIXES = {
    ".xlsx .xlsm .xls": ("an Excel workbook", _AS_TABLE),
    ".ods": ("an OpenDocument spreadsheet", _AS_TABLE),
    ".md .markdown": ("Markdown", _AS_TABLE),
    ".html .htm": ("HTML", _AS_TABLE),
    ".db .sqlite": ("a database", _AS_TABLE),
    ".zip .xz .tar .tgz .7z .rar": ("an archive", "Extract it first."),
    ".json": ("JSON", "Name JSON-LD .jsonld. Save a table as JSON Lines (.jsonl), CSV or TSV."),
    ".owx": ("OWL/XML", _AS_RDF),
    ".ofn .omn .obo": ("an OWL or OBO syntax that is not RDF", _AS_RDF),
    ".hdt": ("HDT", "Convert it to N-Triples with hdt2rdf."),
    ".dot .gv": ("Graphviz DOT", "Save it as GraphML or as an edge list."),
    ".pkl .pickle .gpickle .pt .pth": ("a pickle, which can run code", _AS_OBJECT),
    ".npy .npz .h5 .hdf5 .feather .arrow": ("a binary array file", _AS_OBJECT),
}
_UNSUPPORTED_BANNERS = {
    rf"{_XML_PROLOG}<Ontology\b(?![^>]*rdf:about)": ("OWL/XML", _AS_RDF),
    r"(#.*\n\s*)*+(Prefix\(|Ontology\(|Prefix: )": ("an OWL syntax that is not RDF", _AS_RDF),
    r"(?i)(<!doctype html|<html[ >])": ("HTML", _AS_TABLE),
    r".*\|.*\n *\|? *:?-{3,}:? *\|": ("a Markdown table", _AS_TABLE),
    r"PK\x03\x04": ("an Excel workbook or a ZIP archive", _AS_TABLE),
}
_BANNER_BYTES = 2**14


def detect_format(path: Path, options: ReadOptions) -> Format:
    """Returns the format of `path`. Raises an error that names a known, unsupported format."""
    if path.is_dir():
        return Format.PARQUET
    suffix = get_format_suffix(path)
    for suffixes, (name, advice) in _UNSUPPORTED_SUFFIXES.items():
        if suffix in suffixes.split():
            raise KgfastError(f"{path} is {name}: kgfast does not read this format. {advice}")
    if re.fullmatch(r"(?i)(train|valid|test)2id\.txt", path.name):
        return Format.OPENKE
    if suffix in _BY_SUFFIX and rdf.SYNTAXES.get(suffix) != "RDF_XML":
        return _BY_SUFFIX[suffix]
    banner = read_bytes(path, _BANNER_BYTES).decode(options.encoding, "ignore")
    banner = banner.removeprefix("\ufeff").lstrip()
    for pattern, (name, advice) in _UNSUPPORTED_BANNERS.items():
        if re.match(pattern, banner):
            raise KgfastError(f"{path} is {name}: kgfast does not read this format. {advice}")
    # The options `columns` and `separator` declare the file to be delimited text.
    is_declared = options.columns or options.separator
    banners = _XML_BANNERS if is_declared or suffix in _BY_SUFFIX else _XML_BANNERS | _TEXT_BANNERS
    matches = (file_format for pattern, file_format in banners.items() if re.match(pattern, banner))
    return next(matches, _BY_SUFFIX.get(suffix, Format.DELIMITED))
