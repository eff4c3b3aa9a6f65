"""`split`: training, validation and test splits without leakage."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.dataset import Dataset
from kgfast.data.graph import SPLITS, KnowledgeGraph
from kgfast.data.loading import load_dataset
from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.discovery import find_role_files
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.tables.schemas import TRIPLES
from kgfast.data.rows import Ids
from kgfast.data.splits.holdout import HELD_OUT_FRACTION, SplitRequest, split_by_pair, split_by_time
from kgfast.data.writers import is_plain_text, write_plain_tsv, write_tables
from kgfast.errors import KgfastError
from kgfast.runtime import validate_seed
from kgfast.storage.atomic import write_file

log = logging.getLogger("kgfast")

_SIDE_ROLES = ("names", "relation_names", "types", "descriptions")


def split(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    relation: str | Sequence[str] = (),
    times: Any = None,
    valid: float = HELD_OUT_FRACTION,
    test: float = HELD_OUT_FRACTION,
    weighted: bool | None = None,
    read: ReadOptions | None = None,
    seed: int = 0,
) -> KnowledgeGraph:
    """Merges the splits of `data`, and splits its triples by entity pair or by time.

    Args:
        data, weighted, read: as `load_graph` takes them.
        out: a directory for the splits, and for the names, types and descriptions beside `data`.
        relation: holds out only triples of these relations.
        times: a relation or a file of times, for a split that holds out the latest triples.
            `read.time_column` takes the times from a column instead.
        valid, test: the fractions of the eligible triples to hold out.
        seed: for a split without times.

    Returns:
        The graph, whose `train`, `valid` and `test` are [triples, 3] arrays of ids.
    """
    if not (min(valid, test) >= 0 and 0 < valid + test < 1):
        raise KgfastError("`valid` and `test` are fractions, which must add up to between 0 and 1.")
    directory = None if out is None else Path(out).expanduser()
    for role in (*SPLITS, *_SIDE_ROLES):
        for path in find_role_files(role, directory) if directory else ():
            raise KgfastError(f"{path} exists. Choose another directory.")
    dataset = load_dataset(data, read, weighted, times=times)
    dataset = replace(dataset, graph=dataset.graph.with_merged_splits())
    graph, times = dataset.graph, dataset.get_times()
    relation_names = [relation] if isinstance(relation, str) else relation
    relation_ids = list(map(graph.relations.resolve_suffix, relation_names))
    request = SplitRequest({"test": test, "valid": valid}, relation_ids)
    if times is None:
        splits = split_by_pair(graph, request, validate_seed(seed))
    else:
        splits = split_by_time(graph, request, times)
    if any(fraction and not len(splits[name]) for name, fraction in request.fractions.items()):
        raise KgfastError(
            "Too little can be held out: "
            + (
                "each triple is needed to keep one of its entities or its relation in training."
                if times is None
                else "each split needs a time of its own."
            )
        )
    graph = replace(graph, **splits)  # type: ignore[arg-type]
    if directory is not None:
        _write_dataset(replace(dataset, graph=graph), directory)
    return graph


def _write_dataset(dataset: Dataset[KnowledgeGraph], directory: Path) -> None:
    graph = dataset.graph
    tables = {role: _create_side_table(dataset, role) for role in _SIDE_ROLES}
    directory.mkdir(parents=True, exist_ok=True)
    for role, table in tables.items():
        if table is not None and len(table):
            _write_table(
                table, directory / role, _is_safe_as_text(table.columns, table.column_names)
            )
    is_text = _is_safe_as_text([graph.entities.ids, graph.relations.ids], TRIPLES.roles)
    for name in reversed(SPLITS):  # without its train file, a partial directory does not load
        if len(triples := graph.splits[name]):
            _write_table(_create_triple_table(graph, triples), directory / name, is_text)


def _is_safe_as_text(columns: Sequence[Any], titles: Sequence[str]) -> bool:
    """False if TSV would change a cell, a spreadsheet would run one as a formula, or a row could
    equal the header. An apostrophe would stop the formula, but would read back as part of a name.
    """
    values = pa.chunked_array([pc.unique(column) for column in columns]).combine_chunks()
    return is_plain_text(values) and not pc.all(pc.is_in(to_string_array(titles), values)).as_py()


def _write_table(table: pa.Table, stem: Path, is_text: bool) -> None:
    write = partial(write_plain_tsv, table) if is_text else partial(write_tables, [table])
    write_file(stem.with_suffix(".tsv" if is_text else ".parquet"), write, False)


def _create_triple_table(graph: KnowledgeGraph, triples: Ids) -> pa.Table:
    columns = zip(TRIPLES.roles, graph.get_column_names(), triples.T, strict=True)
    table = pa.table({role: names.ids.take(ids) for role, names, ids in columns})
    if graph.weights is None:
        return table
    return table.append_column("weight", [graph.weights.get_values(triples)])


def _create_side_table(dataset: Dataset[KnowledgeGraph], role: str) -> pa.Table | None:
    """Types and descriptions that are RDF triples are in the splits, and get no table."""
    entities = dataset.entities
    if role in ("names", "relation_names"):
        names = entities if role == "names" else dataset.graph.relations
        return _create_text_table(names, "name", names.display)
    try:
        if not dataset.has_source(role):
            return None
        if role == "descriptions":
            return _create_text_table(entities, "description", dataset.get_descriptions())
        types = dataset.get_types()
    except KgfastError as error:  # the file may be unrelated
        log.warning("Not copying the %s. %s", role, error)
        return None
    assert types is not None
    entity_ids, type_ids = types.pairs.T
    return pa.table(
        {"entity": entities.ids.take(entity_ids), "type": types.names.ids.take(type_ids)}
    )


def _create_text_table(names: Names, title: str, texts: pa.Array | None) -> pa.Table | None:
    if texts is None:
        return None
    return pa.table({names.kind: names.ids, title: texts}).filter(pc.not_equal(texts, ""))
