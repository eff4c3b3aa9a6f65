"""Converts a PyKEEN triples factory or data set, with its labels, ids and splits."""

from typing import Any

import numpy as np
import pyarrow as pa

from kgfast.data.names import to_string_array
from kgfast.data.readers.adapters.frames import to_name
from kgfast.data.readers.edge_list import EdgeList, Splits, create_column
from kgfast.data.readers.matrices import create_numbered_names, to_numpy


def is_pykeen(data: Any) -> bool:
    """Returns whether `data` is a PyKEEN triples factory or data set."""
    return hasattr(getattr(data, "training", data), "mapped_triples")


def convert_pykeen(data: Any) -> Splits:
    """Returns the splits of a data set, or a triples factory as "train"."""
    if hasattr(data, "mapped_triples"):
        return {"train": [_convert_factory(data)]}
    factories = {"train": data.training, "valid": data.validation, "test": data.testing}
    return {
        split: [_convert_factory(factory)]
        for split, factory in factories.items()
        if factory is not None
    }


def _convert_factory(factory: Any) -> EdgeList:
    triples = to_numpy(factory.mapped_triples)
    if hasattr(factory, "entity_id_to_label"):
        entities, endpoints = _find_labels(factory.entity_id_to_label, triples[:, ::2])
        relations, relation_ids = _find_labels(factory.relation_id_to_label, triples[:, 1])
    else:
        endpoints, relation_ids = triples[:, ::2], triples[:, 1]
        entities = create_numbered_names(factory.num_entities, "The triples factory")
        relations = create_numbered_names(relation_ids.max(initial=-1) + 1, "The triples factory")
    relation_column = create_column(relation_ids, relations)
    return EdgeList.from_indices("The graph", entities, *endpoints.T, relations=relation_column)


def _find_labels(labels: dict[int, str], ids: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Returns the labels in the order of their ids, and `ids` as indices into them."""
    sorted_ids = sorted(labels)
    return to_string_array([to_name(labels[key]) for key in sorted_ids]), np.searchsorted(
        sorted_ids, ids
    )
