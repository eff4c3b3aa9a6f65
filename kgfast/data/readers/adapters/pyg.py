"""Converts PyG's Data and HeteroData. Node i is named `i`, or `type:i`, and keeps its row."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.names import to_string_array
from kgfast.data.readers.edge_list import (
    EdgeList,
    Splits,
    add_prefix,
    create_column,
    create_type_table,
)
from kgfast.data.readers.matrices import convert_edge_weights, create_numbered_names, to_numpy
from kgfast.data.readers.tables.edge_columns import EdgeRequest
from kgfast.data.readers.tables.table import to_strings
from kgfast.data.rows import Mask, isin_rows
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_SPLIT_PREFIXES = {"train": ("train",), "valid": ("val", "valid"), "test": ("test",)}


def is_pyg(data: Any) -> bool:
    """Returns whether `data` is a PyG `Data` or `HeteroData`."""
    return hasattr(data, "edge_stores")


def convert_pyg(parts: Mapping[str, Any], request: EdgeRequest) -> Splits:
    """`parts` has one object under "train", or one for each split as RandomLinkSplit makes them."""
    converter = _Converter(list(parts.values()), request)
    splits: Splits = {"train": []}
    for part_split, data in parts.items():
        for store in data.edge_stores:
            if len(parts) == 1:
                store_splits = converter.split_store(store)
            else:
                store_splits = converter.convert_part(store, part_split)
            for split, edges in store_splits:
                splits.setdefault(split, []).append(edges)
    if not splits["train"]:
        raise KgfastError("The graph holds no edges.")
    side_tables = converter.extract_side_tables(parts["train"])
    for role in ("valid_negatives", "test_negatives"):
        if negatives := splits.pop(role, None):
            side_tables[role] = negatives
    splits["train"][0] = replace(splits["train"][0], side_tables=side_tables)
    return splits


class _Converter:
    """Numbers the nodes of all types in one sequence, and converts edge stores."""

    def __init__(self, parts: list[Any], request: EdgeRequest) -> None:
        self.request, self.is_heterogeneous = request, hasattr(parts[0], "edge_items")
        self.node_counts: dict[str, int] = {}
        for data in parts:
            for store in data.node_stores:
                # `num_nodes` warns where it has to infer the count from the edges.
                is_stated = "num_nodes" in store or any(key in store for key in ("x", "pos"))
                self._count_nodes(store._key or "", store.num_nodes if is_stated else 0)
                if "y" in store and self.is_heterogeneous:
                    self._count_nodes(store._key, len(store.y))
            for store in data.edge_stores:
                for key in store:
                    if key.endswith(("edge_index", "edge_label_index")):
                        self._count_endpoints(store, to_numpy(store[key]))
        self.names = {
            node_type: add_prefix(node_type, create_numbered_names(count, "The graph"))
            for node_type, count in self.node_counts.items()
        }
        self.nodes = pa.concat_arrays(list(self.names.values()))
        starts = np.cumsum([0, *self.node_counts.values()]).tolist()
        self.offsets = dict(zip(self.node_counts, starts, strict=False))

    def _count_nodes(self, node_type: str, count: int) -> None:
        self.node_counts[node_type] = max(self.node_counts.get(node_type, 0), count)

    def _count_endpoints(self, store: Any, edge_index: np.ndarray) -> None:
        if edge_index.min(initial=0) < 0:
            raise KgfastError(f"edge_index holds the negative id {edge_index.min()}.")
        for node_type, ids in zip(self._get_endpoint_types(store), edge_index, strict=True):
            self._count_nodes(node_type, int(ids.max(initial=-1)) + 1)

    def _get_endpoint_types(self, store: Any) -> tuple[str, str]:
        return store._key[::2] if self.is_heterogeneous else ("", "")

    def _convert_edges(self, store: Any, key: str, prefix: str) -> EdgeList:
        """Converts `store[key]`. Its attributes are named as `prefix` + "edge_type"."""
        endpoints = zip(self._get_endpoint_types(store), to_numpy(store[key]), strict=True)
        heads, tails = (ids + self.offsets[node_type] for node_type, ids in endpoints)
        relations = weights = None
        if self.is_heterogeneous:
            relations = create_column(np.zeros(len(heads)), to_string_array([":".join(store._key)]))
        elif f"{prefix}edge_type" in store:
            relations = to_strings(pa.array(to_numpy(store[f"{prefix}edge_type"])), "edge_type")
        if "edge_type" in store and (relations is None or len(relations) != len(heads)):
            raise KgfastError(
                f"The edges of {key} have no edge_type. RandomLinkSplit discards it: split "
                "HeteroData instead, or set train_mask, val_mask and test_mask on the edges."
            )
        requested_key = self.request.options.weight_column
        weight_keys = ("edge_weight", "weight") if requested_key is None else (requested_key,)
        present_keys = [f"{prefix}{name}" for name in weight_keys if f"{prefix}{name}" in store]
        if present_keys and self.request.weighted is not False:
            weights = convert_edge_weights(store[present_keys[0]], len(heads))
        elif requested_key is not None and not prefix and not self.is_heterogeneous:
            raise KgfastError(f"No edge has the attribute {requested_key!r} of `weight_column`.")
        return EdgeList.from_indices(
            "The graph", self.nodes, heads, tails, relations=relations, weights=weights
        )

    def _convert_supervision(self, store: Any) -> tuple[EdgeList | None, EdgeList | None]:
        """Returns the positive and the negative edges that RandomLinkSplit has labelled."""
        if "edge_label_index" not in store:
            positives, negatives = (
                self._convert_edges(store, key, key) if key in store else None
                for key in ("pos_edge_label_index", "neg_edge_label_index")
            )
            return positives, negatives
        edges = self._convert_edges(store, "edge_label_index", "edge_label_")
        is_positive = to_numpy(store.get("edge_label", np.ones(len(edges)))) != 0
        negatives = None if is_positive.all() else edges.filter_edges(~is_positive)
        return edges.filter_edges(is_positive), negatives

    def convert_part(self, store: Any, split: str) -> list[tuple[str, EdgeList]]:
        """In a held-out part of RandomLinkSplit, `edge_index` repeats the earlier splits."""
        positives, negatives = self._convert_supervision(store)
        if split == "train":
            edges = self._convert_edges(store, "edge_index", "")
            supervision = [] if positives is None else [_subtract_edges(positives, [edges])]
            return [(split, part) for part in (edges, *supervision)]
        stores = store._parent().edge_stores
        if not any(key.endswith("edge_label_index") for other in stores for key in other):
            return [(split, self._convert_edges(store, "edge_index", ""))]
        labelled = ((split, positives), (f"{split}_negatives", negatives))
        return [(role, edges) for role, edges in labelled if edges is not None]

    def split_store(self, store: Any) -> list[tuple[str, EdgeList]]:
        """Splits by keys such as `valid_edge_index`, by edge masks, or by `edge_label_index`."""
        splits = {
            split: self._convert_edges(store, f"{prefix}edge_index", prefix)
            for split, stems in _SPLIT_PREFIXES.items()
            for prefix in (f"{stem}_{infix}" for stem in stems for infix in ("", "pos_"))
            if f"{prefix}edge_index" in store
        }
        if "train" in splits or "edge_index" not in store:
            return list(splits.items())
        edges = self._convert_edges(store, "edge_index", "")
        if splits:
            return [("train", _subtract_edges(edges, list(splits.values()))), *splits.items()]
        if masks := self._find_edge_masks(store, len(edges)):
            is_unassigned = ~np.any(list(masks.values()), axis=0)
            if "train" in masks and is_unassigned.any():
                log.warning("Left out %d edge(s) that are in no mask.", is_unassigned.sum())
            masks = {"train": is_unassigned} | masks
            return [(split, edges.filter_edges(mask)) for split, mask in masks.items()]
        if any(key.endswith("edge_label_index") for key in store):
            positives = self._convert_supervision(store)[0]
            if positives is not None:
                return [("train", edges), ("test", _subtract_edges(positives, [edges]))]
        return [("train", edges)]

    def _find_edge_masks(self, store: Any, edge_count: int) -> dict[str, Mask]:
        """In Data, masks may be of nodes. With as many nodes as edges, `edge_type` decides."""
        is_ambiguous = not self.is_heterogeneous and edge_count == len(self.nodes)
        if is_ambiguous and ("y" in store or "edge_type" not in store):
            return {}
        return _find_masks(store, edge_count)

    def extract_side_tables(self, data: Any) -> dict[str, Any]:
        """Returns HeteroData's node types, or Data's classes and its masks of nodes."""
        if self.is_heterogeneous:
            return {"types": create_type_table(self.names)}
        tables: dict[str, Any] = {}
        if "y" in data and np.shape(data.y)[:1] == (len(self.nodes),):
            tables["labels"] = data.y
            masks = _find_masks(data, len(self.nodes))
            if "train" in masks and "test" in masks:
                tables["node_masks"] = masks
        return tables


def _find_masks(store: Any, length: int) -> dict[str, Mask]:
    return {
        split: to_numpy(store[f"{stem}_mask"]).astype(bool)
        for split, stems in _SPLIT_PREFIXES.items()
        for stem in stems
        if f"{stem}_mask" in store and np.shape(store[f"{stem}_mask"]) == (length,)
    }


def _subtract_edges(edges: EdgeList, others: list[EdgeList]) -> EdgeList:
    """Returns the edges that none of `others` has."""
    relation_names = to_string_array([]) if edges.relations is None else edges.relations.dictionary

    def to_rows(part: EdgeList) -> np.ndarray:
        columns = [part.heads.indices, part.tails.indices]
        if part.relations is not None:
            ids = pc.index_in(part.relations.dictionary, relation_names)
            columns.append(ids.fill_null(len(relation_names)).take(part.relations.indices))
        return np.column_stack(columns).astype(np.int64)

    return edges.filter_edges(
        ~isin_rows(to_rows(edges), np.concatenate(list(map(to_rows, others))))
    )
