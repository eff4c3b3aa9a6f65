"""The roles of each kind of table's columns, and the titles that identify them in a header."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from kgfast.data.readers.options import ReadOptions, to_column_key

AMBIGUOUS = -1
HeaderMatcher = Callable[[list[str]], list[int] | None]


@dataclass(frozen=True)
class Schema:
    """The columns that a table must have.

    Attributes:
        match_header: takes a row's cells after `normalize_title`. If they are a header, it returns
            each role's column index or AMBIGUOUS, and otherwise None.
        uses_outer_columns: without a header, the two roles are the first and the last column.
    """

    roles: tuple[str, ...]
    match_header: HeaderMatcher = lambda titles: None
    allows_blanks: bool = False
    allows_comments: bool = False
    allows_line_breaks: bool = False
    uses_outer_columns: bool = False

    def __len__(self) -> int:
        return len(self.roles)

    def __str__(self) -> str:
        return ", ".join(self.roles)


# Titles are listed in order of precedence. Endpoints match in pairs, since a lone "source" is
# often a triple's provenance.
_ENDPOINTS = (
    "head/tail subject/object head/object subject/tail subj/obj sub/obj entity1/entity2"
    " entitya/entityb node1/node2 nodea/nodeb source/target source/destination source/dest src/dst"
    " src/tgt src/dest from/to"
)
# Entities have these names too, so they are titles only beside a relation's title.
_WEAK_ENDPOINTS = "start/end e1/e2 h/t s/o"
_RELATIONS = (
    "relation",
    "predicate",
    "relationship",
    "property",
    "rel",
    "pred",
    "verb",
    "metaedge",
)
_EDGE_NOUNS = ("edge", "link", "interaction")  # with the suffix "id", these number the rows
_WEAK_RELATIONS = ("type", "label", "r", "p")
_SUFFIXES = ("", "s", "id", "entity", "node", "uri", "iri", "key", "idx", "name", "label", "nodeid")
_ENTITIES = ("entity", "entityid", "node", "nodeid", "identifier", "key", "id")
_CLASSES = ("type", "category", "group", "community")
ENTITY_TITLES = ("entity", "entityid", "node", "nodeid", "uri", "iri")
WEIGHT_TITLES = ("weight", "edgeweight", "weights")
_SCORES = ("score", "value", "count", "confidence", "probability", "rating")
_TIMES = ("time", "timestamp", "date", "datetime", "year", "since", "created")


def normalize_title(cell: str) -> str:
    """Returns the cell in lower case, without punctuation or a Neo4j field's name and type."""
    if neo4j_field := re.fullmatch(
        r"(?i).*:((?:START|END)[_ ]ID)(\(.*\))?|(\w+):(?:float|int|double)", cell
    ):
        cell = neo4j_field[1] or neo4j_field[3]
    return re.sub(r"[\W_]", "", cell).lower()


def find_titles(titles: list[str], expected: Iterable[str]) -> list[int]:
    """Returns the index of each expected title that is present, in the order of `expected`."""
    return [titles.index(title) for title in expected if title in titles]


def _find_endpoints(titles: list[str], pairs: str) -> list[int] | None:
    for first, second in (pair.split("/") for pair in pairs.split()):
        if not any(title.startswith(first) for title in titles):
            continue
        for suffix in _SUFFIXES:
            if len(indices := find_titles(titles, (first + suffix, second + suffix))) == 2:
                return indices
    return None


def find_relation_candidates(titles: list[str]) -> list[int]:
    """Returns the one column with the most exact title for a relation, or else every column
    with a generic title such as "type"."""
    words: Sequence[str] = _RELATIONS
    if any(title.startswith("subj") for title in titles):  # KGX also has a secondary "relation"
        words = ("predicate", *words)
    expected = [word + suffix for suffix in (*_SUFFIXES, "type") for word in words]
    expected += [word + suffix for suffix in ("", "type", "label", "name") for word in _EDGE_NOUNS]
    return find_titles(titles, expected)[:1] or find_titles(titles, _WEAK_RELATIONS)


def _match_triples(titles: list[str]) -> list[int] | None:
    endpoints = _find_endpoints(titles, _ENDPOINTS)
    weak_endpoints = None if endpoints else _find_endpoints(titles, _WEAK_ENDPOINTS)
    if not (endpoints or weak_endpoints):
        return None
    relations = find_relation_candidates(titles)
    if (endpoints := endpoints or (weak_endpoints if relations else None)) is None:
        return None
    if not relations and len(titles) == 3:
        relations = [i for i in range(3) if i not in endpoints and not is_weight_title(titles[i])]
    return [endpoints[0], relations[0] if len(relations) == 1 else AMBIGUOUS, endpoints[1]]


def is_weight_title(title: str) -> bool:
    """Returns whether a normalized `title` may be that of a column of weights."""
    return title in (*WEIGHT_TITLES, *_SCORES) or title.endswith(("score", "weight"))


def is_time_title(title: str) -> bool:
    """Returns whether a normalized `title` is that of a column of times."""
    return title.endswith(_TIMES) or title in ("createdat", "updatedat")


def _match_edges(titles: list[str]) -> list[int] | None:
    # Cells such as protein1 and protein2 could be data, but not beside one such as combined_score.
    has_weights = any(map(is_weight_title, titles))
    stems = [title[:-1] for title in titles if has_weights and title.endswith("1")]
    numbered_pairs = (f"{stem}1/{stem}2" for stem in stems)
    if indices := _find_endpoints(titles, " ".join([_ENDPOINTS, *numbered_pairs])):
        return indices
    indices = _find_endpoints(titles, "start/end")  # a row such as "end after start" is data
    return indices if indices and indices == sorted(indices) else None


def _match_timed_triples(titles: list[str]) -> list[int] | None:
    if (indices := _match_triples(titles)) is None:
        return None
    others = [i for i in range(len(titles)) if i not in indices]
    times = find_titles(titles, _TIMES)[:1] or [i for i in others if is_time_title(titles[i])]
    times = times or others
    return [*indices, times[0] if len(times) == 1 else AMBIGUOUS]


def _find_entity_column(titles: list[str], label_index: int) -> int:
    """Prefers a standard title to the first titled column. pandas saves its index untitled."""
    titled = [i for i, title in enumerate(titles) if title]
    return next(
        (i for i in find_titles(titles, ENTITY_TITLES) + titled if i != label_index), AMBIGUOUS
    )


def _create_label_matcher(*exact_titles: str) -> HeaderMatcher:
    """An exact title takes precedence over a lookalike such as label_affiliation."""

    def match_header(titles: list[str]) -> list[int] | None:
        if "" not in titles[:1] and not find_titles(titles, (*_ENTITIES, "name", "uri", "iri")):
            return None
        exact = find_titles(titles, exact_titles)[:1]
        lookalikes = [i for i, title in enumerate(titles) if title.startswith(exact_titles[:2])]
        generic = find_titles(titles, (*_CLASSES, "y", "target"))
        generic_lookalikes = [i for i, title in enumerate(titles) if title.startswith(_CLASSES)]
        if not (labels := exact or lookalikes or generic or generic_lookalikes):
            return None
        return [
            _find_entity_column(titles, labels[0]),
            labels[0] if len(labels) == 1 else AMBIGUOUS,
        ]

    return match_header


def create_label_schema(label_title: str) -> Schema:
    """Returns LABELS with the label in the column that has this title."""

    def match_header(titles: list[str]) -> list[int] | None:
        if normalize_title(label_title) not in titles or len(titles) < 2:
            return None
        label_index = titles.index(normalize_title(label_title))
        return [_find_entity_column(titles, label_index), label_index]

    return replace(LABELS, match_header=match_header)


def _create_matcher(*titles_by_role: Sequence[str]) -> HeaderMatcher:
    """A header has one of the listed titles for every role."""

    def match_header(titles: list[str]) -> list[int] | None:
        indices = [i for expected in titles_by_role for i in find_titles(titles, expected)[:1]]
        return indices if len(indices) == len(titles_by_role) else None

    return match_header


_NAMES = ("name", "displayname", "entityname", "label", "text", "title")
_TEXTS = ("description", "descriptions", "text", "abstract", "summary", "title")

TRIPLES = Schema(("head", "relation", "tail"), _match_triples)
QUERIES = replace(TRIPLES, allows_blanks=True)
EDGES = Schema(("source", "target"), _match_edges, allows_comments=True)
TIMED_TRIPLES = Schema((*TRIPLES.roles, "time"), _match_timed_triples)
ENTITY_TIMES = Schema(("entity", "time"), _create_matcher((*_ENTITIES, "name"), _TIMES))
DISPLAY_NAMES = Schema(
    ("entity", "name"), _create_matcher(("id", *_ENTITIES), _NAMES), allows_blanks=True
)
RELATION_NAMES = Schema(
    ("relation", "name"),
    _create_matcher((*_RELATIONS, "relationid", "id"), (*_NAMES, *_TEXTS)),
    allows_blanks=True,
)
LABELS = Schema(
    ("entity", "label"),
    _create_label_matcher("label", "class", "labels"),
    allows_blanks=True,
    uses_outer_columns=True,
)
TYPES = replace(
    LABELS,
    roles=("entity", "type"),
    match_header=_create_label_matcher("type", "class", "types", "category", "kind", "label"),
)
DESCRIPTIONS = Schema(
    ("entity", "text"),
    _create_matcher((*_ENTITIES, "uri", "iri", "name"), _TEXTS),
    allows_blanks=True,
    allows_line_breaks=True,
)
EXAMPLE_QUERIES = Schema(
    ("query", "role", "value"),
    _create_matcher(
        ("query", "queryid", "example", "id"), ("role", "kind"), ("value", "entity", "name")
    ),
)
CANDIDATES = Schema(
    ("relation", "side", "candidate"),
    _create_matcher(
        (*_RELATIONS, *_EDGE_NOUNS),
        ("side", "end"),
        ("candidate", "candidates", "entity", "type", "value"),
    ),
)
SEED_SETS = Schema(
    ("set", "seed"),
    _create_matcher(
        ("set", "query", "group", "seedset", "setid", "queryid"), ("seed", *_ENTITIES, "name")
    ),
)
SEEDS = Schema(("seed",), _create_matcher(("seed", "seeds", *_ENTITIES, "name")))


def match_header(row: Sequence[str], schema: Schema) -> list[int] | None:
    """Returns the column index of each role of `schema` if `row` is a header, or else None."""
    return schema.match_header([normalize_title(cell) for cell in row])


def is_header(row: Sequence[str], schemas: Sequence[Schema], options: ReadOptions) -> bool:
    """Returns whether `row` has the titles that `options` requests, or those of a schema."""
    if requested := options.requested_titles:
        if set(requested) <= set(map(to_column_key, row)):
            return True
        if options.column_keys:
            return False
    titles = [normalize_title(cell) for cell in row]
    return any(schema.match_header(titles) is not None for schema in schemas)


def select_schema(titles: Sequence[str], column_count: int, schemas: Sequence[Schema]) -> Schema:
    """Returns the first schema that the titles name in full, or else the nearest in width."""
    for schema in schemas:
        if AMBIGUOUS not in (match_header(titles, schema) or [AMBIGUOUS]):
            return schema
    return min(schemas, key=lambda schema: abs(len(schema) - column_count))
