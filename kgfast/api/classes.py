"""`classes`: a trained classifier's predictions, on its training graph or on a newer one."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch

from kgfast.data.loading import load_network_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.data.writers import write_tables
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.classifier import Classifier, load_classifier
from kgfast.inference.inductive_classification import apply_classifier
from kgfast.runtime import resolve_device, use_threads
from kgfast.storage.artifacts import StrPath
from kgfast.storage.atomic import check_output_table, write_file


def classes(
    model: Classifier | StrPath,
    entities: str | Sequence[str] | None = None,
    *,
    graph: Any = None,
    descriptions: Any = None,
    text_model: str | None = None,
    text_vectors: Any = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    read: ReadOptions | None = None,
    threads: int | None = None,
    device: str | torch.device = "cpu",
) -> pa.Table:
    """Lists entities' predicted classes and probabilities.

    Args:
        model: what `classify` returned, or its directory.
        entities: ids or display names. By default, the unlabelled entities.
        graph: a newer graph for any model but rdf2vec. Its new entities are listed too.
        descriptions, text_model, text_vectors: the text of `graph`, given as it was in training.
        out: a .csv, .tsv or .parquet file for the table. `overwrite` replaces an existing one.
        read: how `graph` is parsed.
        threads, device: where predictions on `graph` are computed.

    Returns:
        One row per entity, with the columns of `Classifier.table`.
    """
    path = None if out is None else check_output_table(out, overwrite)
    model = model if isinstance(model, Classifier) else load_classifier(model)
    if graph is not None:
        with use_threads(threads):
            device = resolve_device(device)
            dataset = load_network_dataset(graph, read, False, descriptions=descriptions)
            model = apply_classifier(model, dataset, text_model, text_vectors, device)
    elif any(text is not None for text in (descriptions, text_model, text_vectors)):
        raise KgfastError("New text needs the graph as well: pass `graph`.")
    names = model.entities
    table = model.table(None if entities is None else names.resolve_all(names.to_list(entities)))
    if path is not None:
        write_file(path, lambda temporary_path: write_tables([table], temporary_path), overwrite)
    return table
