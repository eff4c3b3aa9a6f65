"""Assigns the roles head, relation, tail, weight and time to the columns of a graph's table."""

import logging
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.readers.options import ReadOptions, to_column_key
from kgfast.data.readers.tables import schemas
from kgfast.data.readers.tables.layout_checks import is_numeric, looks_weighted
from kgfast.data.readers.tables.table import RawTable
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

# A column index for each role.
Roles = dict[str, int]

_INDEX_TITLE = re.compile(r"|unnamed\d+|indexlevel\d+")
# Row ids and free text.
_NON_RELATION_TITLE = re.compile(
    r"(edge|link|interaction|row)?(id|key|idx|index|number)"
    r"|(note|remark|comment|description|evidence|reference|url)s?"
)
_DATE_PATTERN = r"^(\d{4}-\d\d(-\d\d)?|\d{1,4}[./]\d\d?[./]\d{2,4})([T ].*)?$|^$"
_NEGATION_TITLES = ("negated", "isnegated", "negation", "predicatemodifier")
_ROLES_BY_COUNT = {
    2: ("head", "tail"),
    3: ("head", "relation", "tail"),
    4: ("head", "relation", "tail", "weight"),
}


@dataclass(frozen=True)
class EdgeRequest:
    """What the caller knows of a graph before a file is read.

    Attributes:
        weighted: True requires weights, False ignores them, and None uses those that are stated.
        expects_triples: an array with three or four columns is rows of triples, whatever its shape.
        has_relations: whether the graph's first file has relations; None while that is read.
        is_held_out: the file has validation, test or negative triples, which need no weights.
    """

    options: ReadOptions
    weighted: bool | None = None
    expects_triples: bool = False
    has_relations: bool | None = None
    is_held_out: bool = False


def assign_roles(raw: RawTable, request: EdgeRequest) -> Roles:
    """Raises an error that names the deciding option where the roles are ambiguous."""
    titles = [schemas.normalize_title(title) for title in raw.titles]
    attributes = _find_requested_attributes(raw, request)
    if request.options.column_keys:
        roles = _assign_requested_roles(raw, request, attributes)
    elif indices := schemas.TRIPLES.match_header(titles) or schemas.EDGES.match_header(titles):
        roles = {"head": indices[0], "tail": indices[-1]} | attributes
        roles |= _find_titled_relation(raw, titles, roles, request)
        roles |= _find_titled_weight(raw, titles, roles, request)
    else:
        roles = _assign_positional_roles(raw, titles, request, attributes)
    for index in schemas.find_titles(titles, _NEGATION_TITLES)[:1]:
        if index not in roles.values():
            roles["negation"] = index
    if request.weighted is False:
        roles.pop("weight", None)
    order = ("head", "relation", "tail", "weight", "time", "negation")
    return {role: roles[role] for role in order if role in roles}


def _find_requested_attributes(raw: RawTable, request: EdgeRequest) -> Roles:
    roles, keys = {}, list(map(to_column_key, raw.titles))
    keys += [str(number + 1) for number in range(len(raw.columns))]
    for role in ("weight", "time"):
        column = getattr(request.options, f"{role}_column")
        if column is not None and (not request.is_held_out or to_column_key(column) in keys):
            roles[role] = raw.find_column(column, f"{role}_column")
    return roles


def _assign_requested_roles(raw: RawTable, request: EdgeRequest, attributes: Roles) -> Roles:
    keys = request.options.column_keys
    if len(set(keys)) < len(keys) or len(keys) not in _ROLES_BY_COUNT:
        raise KgfastError(
            "`columns` needs different names or numbers: 2 (source, target), 3 (head, relation, "
            "tail) or 4 (head, relation, tail, weight)."
        )
    indices = [raw.find_column(key, "columns") for key in keys]
    role_names: tuple[str, ...] = _ROLES_BY_COUNT[len(keys)]
    if len(keys) == 3 and "weight" not in attributes and not request.has_relations:
        # Numbers declare triples. Titles may as well name a source, a target and a score.
        is_edge_list = request.weighted or request.has_relations is False
        if is_edge_list or (
            request.options.requested_titles and _is_weighted_edge_list(raw, indices, request)
        ):
            role_names = ("head", "tail", "weight")
    roles = dict(zip(role_names, indices, strict=True)) | attributes
    if request.weighted and "weight" not in roles and not request.is_held_out:
        raise KgfastError("`columns` has no column of weights. Name one with `weight_column`.")
    return roles


def _is_weighted_edge_list(raw: RawTable, indices: list[int], request: EdgeRequest) -> bool:
    """Whether three columns are source, target and weight. Only an option or a title decides."""
    first, middle, last = (raw.get_strings(index) for index in indices)
    title = schemas.normalize_title(raw.titles[indices[2]]) if raw.titles else ""
    # As in user, item, rating, where the values alone could be a relation and numbered tails.
    has_score_title = schemas.is_weight_title(title) and not request.options.columns
    if not (looks_weighted(first, middle, last) or (has_score_title and is_numeric(last))):
        return False
    if request.weighted is None and title not in schemas.WEIGHT_TITLES:
        head, second, third = (index + 1 for index in indices)
        raise KgfastError(
            f"{raw.location}: this looks like a weighted edge list. Pass `weighted=True` to use "
            "the weights or `weighted=False` to ignore them. If these are triples, pass "
            f'`columns="{head},{second},{third}"`, or `columns="{head},{third},{second}"` if the '
            "relation is last."
        )
    return True


def _find_titled_relation(
    raw: RawTable, titles: list[str], roles: Roles, request: EdgeRequest
) -> Roles:
    candidates = [
        index
        for index in schemas.find_relation_candidates(titles)
        if index not in roles.values() and not _is_blank_or_direction(raw, titles, index)
    ]
    if len(candidates) > 1:
        raise KgfastError(
            f"{raw.location}: no one column of {', '.join(raw.titles)} is the relation. Choose "
            "with `columns`, by name or number."
        )
    if candidates:
        return {"relation": candidates[0]}
    # One remaining column is the relation by elimination, unless it is an index, a time or numeric.
    others = _find_other_columns(titles, roles)
    if len(others) != 1 or request.has_relations is False:
        return {}
    (index,), title = others, titles[others[0]]
    is_attribute = title in (*_NEGATION_TITLES, *schemas.WEIGHT_TITLES) or schemas.is_time_title(
        title
    )
    if (
        is_attribute
        or _NON_RELATION_TITLE.fullmatch(title)
        or _is_blank_or_direction(raw, titles, index)
    ):
        return {}
    values = raw.get_strings(index)
    if pc.all(pc.match_substring_regex(values.dictionary, _DATE_PATTERN)).as_py():
        return {}
    if not is_numeric(values):
        return {"relation": index}
    if request.weighted is None and "weight" not in roles:
        raise _create_numeric_column_error(raw, index, roles)
    return {}


def _find_other_columns(titles: list[str], roles: Roles) -> list[int]:
    """Returns the columns without a role, less the index that pandas saves."""
    return [
        index
        for index, title in enumerate(titles)
        if index not in roles.values() and not _INDEX_TITLE.fullmatch(title)
    ]


def _is_blank_or_direction(raw: RawTable, titles: list[str], index: int) -> bool:
    """Gephi exports a Label that may be blank, and a Type that is Directed or Undirected."""
    if titles[index] not in ("type", "label"):
        return False
    values = raw.get_strings(index).dictionary
    return bool(pc.all(pc.match_substring_regex(values, "(?i)^((un)?directed)?$")).as_py())


def _create_numeric_column_error(raw: RawTable, index: int, roles: Roles) -> KgfastError:
    columns = f"{roles['head'] + 1},{index + 1},{roles['tail'] + 1}"
    return KgfastError(
        f"{raw.location}: the column {raw.titles[index]!r} is numeric. Pass `weighted=True` to "
        "use it as weights, `weighted=False` to ignore it, or "
        f'`columns="{columns}"` if it is the relation.'
    )


def _find_titled_weight(
    raw: RawTable, titles: list[str], roles: Roles, request: EdgeRequest
) -> Roles:
    """A column titled "weight" is used by default. One such as "score" may mean something else."""
    if "weight" in roles or request.weighted is False:
        return {}
    others = _find_other_columns(titles, roles)
    for index in schemas.find_titles(titles, schemas.WEIGHT_TITLES)[:1]:
        return {"weight": index}
    lookalikes = [index for index in others if schemas.is_weight_title(titles[index])]
    if request.weighted:
        if len(candidates := lookalikes or others) == 1:
            return {"weight": candidates[0]}
        if not request.is_held_out:
            raise KgfastError(
                f"{raw.location}: no one column of {', '.join(raw.titles)} is the weight. Choose "
                "with `weight_column`."
            )
    elif lookalikes and not request.is_held_out:
        if "relation" not in roles:
            raise _create_numeric_column_error(raw, lookalikes[0], roles)
        title = raw.titles[lookalikes[0]]
        log.warning("%s: the column %r is ignored without `weighted=True`.", raw.name, title)
    return {}


def _assign_positional_roles(
    raw: RawTable, titles: list[str], request: EdgeRequest, attributes: Roles
) -> Roles:
    """Without standard titles, columns are head, relation and tail, or source and target."""
    indices = [index for index in range(len(raw.columns)) if index not in attributes.values()]
    if titles:
        indices = _find_other_columns(titles, attributes) or indices
        indices[2:] = [index for index in indices[2:] if not schemas.is_time_title(titles[index])]
        for index in schemas.find_titles(titles, schemas.WEIGHT_TITLES)[:1]:
            if index in indices[2:] and "weight" not in attributes:
                attributes = attributes | {"weight": index}
                indices.remove(index)
    if len(indices) > 3 and attributes and min(attributes.values()) > indices[2]:
        indices = indices[:3]
    has_free_weight = "weight" not in attributes
    if len(indices) == 3 and not request.has_relations:
        is_edge_list = request.has_relations is False or (request.weighted and has_free_weight)
        if is_edge_list or (has_free_weight and _is_weighted_edge_list(raw, indices, request)):
            return dict(zip(("head", "tail", "weight"), indices, strict=True)) | attributes
    if len(indices) == 4 and request.weighted is not None and has_free_weight:
        if not request.has_relations and looks_weighted(*map(raw.get_strings, indices[:3])):
            raise KgfastError(
                f"{raw.location}: the third column could be tails or weights. Pass "
                '`columns="1,2,3,4"` for weighted triples, or `columns="1,2,3"` for source, '
                "target and weight."
            )
        if request.weighted or is_numeric(raw.get_strings(indices[3])):
            return dict(zip(_ROLES_BY_COUNT[4], indices, strict=True)) | attributes
    if len(indices) not in (2, 3):
        advice = (
            ' Select three with `columns="1,2,3"`, or name what the fourth holds with '
            "`time_column=4` or `weight_column=4`."
        )
        raise KgfastError(
            f"{raw.location}: found {len(raw.columns)} column(s), expected 3 (head, relation, "
            f"tail) or 2 (source, target).{advice if len(indices) > 3 else ''}"
        )
    if request.weighted and has_free_weight and not request.is_held_out:
        raise KgfastError(f"{raw.location}: `weighted=True` needs a column of weights.")
    return dict(zip(_ROLES_BY_COUNT[len(indices)], indices, strict=True)) | attributes


def find_stated_direction(raw: RawTable) -> bool | None:
    """Returns what SNAP's first comment or Gephi's Type column states, or None."""
    statements = [line.lstrip("# ").partition(" graph")[0] for line in raw.comments[:1]]
    if "Type" in raw.titles and pa.types.is_dictionary(raw.columns[raw.titles.index("Type")].type):
        statements = raw.get_strings(raw.titles.index("Type")).dictionary[:3].to_pylist()
    directions = {statement.lower() for statement in statements} - {""}
    if directions == {"directed", "undirected"}:
        raise KgfastError(f"{raw.name} mixes directed and undirected edges, which is unsupported.")
    return {"directed": True, "undirected": False}.get("".join(directions))
