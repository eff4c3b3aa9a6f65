"""Resolves the seeds of personalized PageRank, in any accepted form, to node ids."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from kgfast.data.names import Names
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.adapters.networkx import is_networkx
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import SEED_SETS, SEEDS
from kgfast.data.readers.tables.table import Table
from kgfast.data.rows import RaggedArray, unique_rows
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_MAX_SUGGESTION_COUNT = 5


def resolve_seed_sets(
    nodes: Names, seeds: Any, sets: Any, options: ReadOptions, source: Any
) -> tuple[pa.Array | None, RaggedArray]:
    """Looks up `seeds` or `sets`, as `rwr` takes them. With neither, every node is a seed.

    Unknown seeds are dropped with a warning, and so are sets that become empty.

    Args:
        source: what `nodes` were read from. A NetworkX graph's nodes match by equality, not text.

    Returns:
        The sets' names (None without `sets`), and each set's node ids.
    """
    if seeds is None and sets is None:
        return None, RaggedArray(np.arange(len(nodes)), np.array([0, len(nodes)]))
    if isinstance(sets, str | os.PathLike) or hasattr(sets, "columns"):
        rows = sets
    else:
        groups = {"seeds": seeds} if sets is None else sets
        items = groups.items() if isinstance(groups, Mapping) else enumerate(groups)
        objects = {node: node for node in source} if is_networkx(source) else {}
        rows = [(name, seed) for name, x in items for seed in _list_seeds(x, nodes, objects)]
        if not rows:
            raise KgfastError("There are no seeds. For PageRank, give none at all.")
    table = _read_seeds(rows, nodes, options)
    set_names, seed_names = (table.columns[index].dictionary_decode() for index in (0, -1))
    ids, set_names = nodes.find_indices(seed_names), set_names.dictionary_encode()
    set_ids, missing = np.asarray(set_names.indices, np.int64), np.flatnonzero(ids < 0)
    problems = [
        (f"{table.locate(row)}: " if isinstance(rows, str | os.PathLike) else "")
        + nodes.describe_missing_name(seed_names[row].as_py())
        for row in missing[:_MAX_SUGGESTION_COUNT].tolist()
    ]
    if len(missing) == len(ids):
        raise KgfastError(" ".join(["No seed is in the graph.", *problems]))
    if len(missing):
        others = seed_names.take(missing[_MAX_SUGGESTION_COUNT:]).unique().to_pylist()
        problems += [f"Also: {', '.join(map(repr, others))}."] if others else []
        log.warning("Left out %d of %d seeds. %s", len(missing), len(ids), " ".join(problems))
    pairs = unique_rows(np.column_stack([set_ids, ids])[ids >= 0])
    kept_sets, starts = np.unique(pairs[:, 0], return_index=True)
    if empty := set_names.dictionary.take(np.setdiff1d(set_ids, kept_sets)).to_pylist():
        log.warning(
            "These sets have no seed left, and so no rows: %s.", ", ".join(map(repr, empty))
        )
    members = RaggedArray(pairs[:, 1].copy(), np.append(starts, len(pairs)))
    return None if sets is None else set_names.dictionary.take(kept_sets), members


def _read_seeds(rows: Any, nodes: Names, options: ReadOptions) -> Table:
    """A line such as "New York" is one seed if the graph has it, and else a set and its seed."""
    options = ReadOptions(encoding=options.encoding)
    table = read_table(rows, (SEED_SETS, SEEDS), replace(options, separator="tab"))
    if table.schema is SEED_SETS or (nodes.find_indices(table.columns[0].dictionary) >= 0).any():
        return table
    return read_table(rows, (SEED_SETS, SEEDS), options)


def _list_seeds(seeds: Any, nodes: Names, objects: Mapping[Any, Any]) -> list[str]:
    if isinstance(seeds, Mapping):
        raise KgfastError("Seeds have equal weights here. For other weights, use kgfast.ops.rwr.")
    is_node = isinstance(seeds, frozenset) and seeds in objects
    members = [seeds] if is_node else nodes.to_list(seeds)
    return [to_name(objects.get(seed, seed) if objects else seed) for seed in members]
