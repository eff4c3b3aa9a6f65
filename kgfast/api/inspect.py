"""`inspect`: a data set's statistics, and the leakage between its splits."""

from typing import Any

import numpy as np

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.loading import load_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.data.records import create_records
from kgfast.data.rows import Ids, isin_rows
from kgfast.data.statistics import (
    RELATION_CLASSES,
    classify_side_counts,
    compute_relation_overlaps,
    count_leaks,
    count_relation_sides,
)

# A relation with this fraction of another's entity pairs is its inverse or its duplicate.
_MIN_OVERLAP_FRACTION = 0.8


def inspect(
    data: Any, *, weighted: bool | None = None, read: ReadOptions | None = None
) -> dict[str, Any]:
    """Computes the statistics of a graph. Duplicate triples count once.

    Args:
        data, weighted, read: as `load_graph` takes them. `data` may also be an edge list.

    Returns:
        The counts `entities`, `relations`, `triples` and `repeated_rows`; the size of each of the
        `splits`; the `leaks` of each held-out split, which docs/data.md describes; a summary of the
        `degrees`; and a record for each relation in `per_relation`.
    """
    dataset = load_dataset(data, read, weighted, allows_edge_list=True, names=False)
    graph = dataset.with_relation_display_names().graph
    triples = graph.with_merged_splits().train
    if graph.metadata.directed is False and not graph.metadata.has_relations:
        triples = triples[triples[:, 0] <= triples[:, 2]]  # an undirected edge counts once
    held_out = {
        split: rows for split, rows in graph.splits.items() if split != "train" and len(rows)
    }
    leaks = {split: count_leaks(graph, rows) for split, rows in held_out.items()}
    if len(held_out) == 2:
        leaks["test"]["duplicate_in_valid"] = int(isin_rows(graph.test, graph.valid).sum())
    return {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "triples": len(triples),
        "repeated_rows": graph.repeated_rows,
        "splits": {split: len(rows) for split, rows in graph.splits.items()} if held_out else {},
        "leaks": leaks,
        "degrees": _summarize_degrees(graph, triples),
        "per_relation": _summarize_relations(graph, triples),
    }


def _summarize_degrees(graph: KnowledgeGraph, triples: Ids) -> dict[str, Any]:
    degrees = np.bincount(triples[:, ::2].ravel(), minlength=len(graph.entities))
    return {
        "median": float(np.median(degrees)),
        "mean": float(degrees.mean()),
        "most": int(degrees.max()),
        "busiest": graph.entities.ids[degrees.argmax()].as_py(),
        "with_one_fact": int((degrees == 1).sum()),
        "self_loops": int((triples[:, 0] == triples[:, 2]).sum()),
    }


def _summarize_relations(graph: KnowledgeGraph, triples: Ids) -> dict[str, dict[str, Any]]:
    names = graph.relations.ids.to_pylist()
    mirrored, others, fractions = compute_relation_overlaps(triples, len(names))
    others = np.where(fractions >= _MIN_OVERLAP_FRACTION, others, -1)
    inverses, duplicates = np.array([*names, None], object)[others].tolist()
    (triple_counts, head_counts), (_, tail_counts) = sides = [
        count_relation_sides(triples, end, len(names)) for end in (0, 2)
    ]
    columns = {
        "triples": triple_counts.tolist(),
        "heads": head_counts.tolist(),
        "tails": tail_counts.tolist(),
        "class": [RELATION_CLASSES[index] for index in classify_side_counts(*sides)],
        "mirrored": mirrored.tolist(),
        "inverse": inverses,
        "duplicate_of": duplicates,
    }
    if graph.relations.display is not None:
        columns["relation_name"] = graph.relations.display.to_pylist()
    return dict(zip(names, create_records(columns), strict=True))
