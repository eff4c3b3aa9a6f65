"""Resolves the names in queries to ids, preferring the entities that fit their position."""

import logging
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.names import Names
from kgfast.data.rows import Ids, Mask, RaggedArray, find_run_starts
from kgfast.inference.domains import Domains
from kgfast.inference.indices import NameIndex

log = logging.getLogger("kgfast")

NO_POSITION = -1
_MAX_LISTED_MATCHES = 20
_MAX_NOTICES = 10
_ESCAPED_PATTERN = r"^'('*[=+\-@\t\r])"
_BRACKETED_PATTERN = "^<(.*)>$"


class Match(IntEnum):
    """How a text matches a name. The lowest value wins."""

    ID = 0
    DISPLAY_NAME = 1
    OTHER_CASE = 2


class NameResolver:
    """Resolves distinct `texts` against ids and display names, in any letter case.

    Args:
        index: The entities or the relations.
        domains: Decides which entities fit a position. None for relations.
        has_exact_ids: `predict` wrote the texts, so an id means that id, whatever it fits.
        is_escaped: The texts that start like a spreadsheet formula were given an apostrophe.
    """

    def __init__(
        self,
        index: NameIndex,
        texts: pa.Array,
        domains: Domains | None = None,
        has_exact_ids: bool = False,
        is_escaped: bool = False,
    ) -> None:
        self._names = names = index.names
        self._texts, self._domains = texts, domains
        texts, is_bracketed = _remove_brackets(names, _unescape_formulas(names, texts, is_escaped))
        self._is_exact = is_bracketed | has_exact_ids
        text_ids, name_ids, self._kinds = _find_matches(index, texts)
        self._matches = RaggedArray.from_row_ids(text_ids, name_ids, len(texts))

    def has_matches(self, text_ids: Ids) -> Mask:
        """Returns whether any name matches each text. `text_ids` are indices into `texts`."""
        offsets = self._matches.offsets
        return offsets[text_ids + 1] > offsets[text_ids]

    def resolve_ids(self, text_ids: Ids, positions: Ids) -> Ids:
        """Returns the id that each text stands for in its position, or -1. All arrays are [n].

        That is its best match among those that fit, or among all if none fits. It is -1 if there
        are several; if it would replace an entity whose id is the text; or if it is a display name
        that types or candidates rule out.
        """
        _, first_rows, inverse = np.unique(
            text_ids << 32 | (positions + 1), return_index=True, return_inverse=True
        )
        text_ids, positions = text_ids[first_rows], positions[first_rows]
        indices, offsets = self._matches.get_value_indices(text_ids)
        counts = np.diff(offsets)
        rows = np.repeat(np.arange(len(text_ids)), counts)
        ids, kinds = self._matches.ids[indices], self._kinds[indices]
        is_id = kinds == Match.ID

        fits, is_declared = np.ones(len(ids), bool), np.zeros(len(ids), bool)
        if self._domains is not None:
            if not is_id.all():
                is_declared = self._domains.is_declared(ids) & ~is_id
            is_checked = (positions[rows] != NO_POSITION) & ((counts[rows] > 1) | is_declared)
            is_checked &= ~(is_id & self._is_exact[text_ids[rows]])
            fits[is_checked] = self._domains.contains(positions[rows][is_checked], ids[is_checked])

        priorities = kinds + len(Match) * ~fits
        best_priorities = np.full(len(text_ids), 2 * len(Match))
        np.minimum.at(best_priorities, rows, priorities)
        is_best = priorities == best_priorities[rows]
        is_refused = np.bincount(rows[is_best], minlength=len(text_ids)) != 1
        is_refused[rows[is_id & ~is_best]] = True
        is_refused[rows[is_best & is_declared & ~fits]] = True
        is_chosen = is_best & ~is_refused[rows]
        resolved = np.full(len(text_ids), -1)
        resolved[rows[is_chosen]] = ids[is_chosen]
        for index in np.flatnonzero(is_chosen & (kinds == Match.OTHER_CASE))[:_MAX_NOTICES]:
            text = self._texts[text_ids[rows[index]]].as_py()
            log.info("Reading %r as %s.", text, self._names.format_name(ids[index]))
        return resolved[inverse]

    def describe_failure(self, text_id: int, position_name: str | None, suggest: bool) -> str:
        """Says why `resolve_ids` gave -1. `suggest` adds the nearest names, from a full scan."""
        names, text = self._names, self._texts[text_id].as_py()
        indices = self._matches.get_value_indices(np.array([text_id]))[0]
        if len(indices) == 0:
            return (
                names.describe_missing_name(text) if suggest else f"Unknown {names.kind} {text!r}."
            )
        ids = self._matches.ids[indices[:_MAX_LISTED_MATCHES]].tolist()
        if self._kinds[indices[0]] == Match.ID:
            return (
                f"The entity {text!r} does not fit as {position_name}, and the name also matches "
                f"{', '.join(map(names.format_name, ids[1:]))}. Give the intended id as <id>."
            )
        listed = ", ".join(repr(names.ids[index].as_py()) for index in ids)
        if len(indices) == 1:
            return (
                f"{text!r} names {listed}, which is not of a type that fits as {position_name}. "
                "Give that id to use it anyway."
            )
        plural = "entities" if names.kind == "entity" else f"{names.kind}s"
        return f"{len(indices)} {plural} are named {text!r}. Give one of their ids: {listed}."


def _unescape_formulas(names: Names, texts: pa.Array, is_escaped: bool) -> pa.Array:
    """Undoes the escaping of spreadsheet formulas. Where a text names something both with and
    without its apostrophe, `is_escaped` decides."""
    if not pc.any(pc.starts_with(texts, "'")).as_py():
        return texts
    bare = pc.replace_substring_regex(texts, _ESCAPED_PATTERN, r"\1")
    is_literal = names.find_indices(texts) >= 0
    if is_escaped:
        is_literal &= names.find_indices(bare) < 0
    return pc.if_else(is_literal, texts, bare)


def _remove_brackets(names: Names, texts: pa.Array) -> tuple[pa.Array, Mask]:
    """Reads <id> as that id. Also returns which texts had that form."""
    if not pc.any(pc.starts_with(texts, "<")).as_py():
        return texts, np.zeros(len(texts), bool)
    bare = pc.replace_substring_regex(texts, _BRACKETED_PATTERN, r"\1")
    is_bracketed = (names.get_indices(texts) < 0) & (names.get_indices(bare) >= 0)
    return pc.if_else(is_bracketed, bare, texts), is_bracketed


def _find_matches(index: NameIndex, texts: pa.Array) -> tuple[Ids, Ids, Ids]:
    """Returns each match's text, name and `Match`, sorted by text and then by `Match`."""
    matches = index.find_matches(texts)
    text_ids, (is_display, name_ids) = matches.get_row_ids(), divmod(matches.ids, len(index.names))
    is_exact = np.asarray(pc.equal(index.texts.take(matches.ids), texts.take(text_ids)), bool)
    kinds = np.where(is_exact, np.where(is_display, Match.DISPLAY_NAME, Match.ID), Match.OTHER_CASE)
    order = np.lexsort([kinds, name_ids, text_ids])
    order = order[find_run_starts((text_ids << 32 | name_ids)[order])]  # each name's best match
    order = order[np.lexsort([kinds[order], text_ids[order]])]
    return text_ids[order], name_ids[order], kinds[order]
