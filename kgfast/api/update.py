"""`update`: a warm start on a model's triples and some new ones."""

import time
from dataclasses import replace
from typing import Any

from kgfast.api.train import train
from kgfast.data.dataset import Dataset
from kgfast.data.loading import load_graph
from kgfast.data.readers.options import ReadOptions
from kgfast.data.updates import add_triples
from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.inference.inductive_prediction import add_without_training
from kgfast.training.output import OutputDirectory
from kgfast.training.pipeline import TrainResult


def update(
    model: ModelSource,
    facts: Any,
    *,
    types: Any = None,
    names: Any = None,
    descriptions: Any = None,
    weighted: bool | None = None,
    refit: bool | None = None,
    read: ReadOptions | None = None,
    **options: Any,
) -> TrainResult:
    """Adds triples to a trained link predictor, by a warm start on its triples and the new ones.

    Metrics come from the triples that `model` still holds out or, if there are none, from a sample
    of the new ones that the refit then learns. Other options are those of `train`.

    With `epochs=0`, an nbfnet or pra model only reads the new triples, and there are no metrics.

    Args:
        model: a `Model`, or its directory.
        facts: the new triples, in any form that `load_graph` takes.
        types, names: of the new entities. The model has those of the old ones.
        descriptions: of all entities, for a model that reads text.
        weighted, read: as `load_graph` takes them, for the new triples.
        refit: as in `train`. Every new triple is learned in any case.

    Returns:
        As `train` does. `model` itself is unchanged.
    """
    model = load_model(model, None)
    graph = add_triples(model.graph, load_graph(facts, read, False, weighted), names, read)
    if str({**(options.get("settings") or {}), **options}.get("epochs")).strip() == "0":
        output = OutputDirectory(options.get("out"), options.get("overwrite", False))
        start_time, dataset = time.perf_counter(), Dataset(graph, {"types": types}, read)
        uses_types = types is not None or model.graph.types is not None
        new_types = dataset.get_types() if uses_types and dataset.has_source("types") else None
        model = add_without_training(model, graph, new_types)
        seconds = {"train": time.perf_counter() - start_time}
        return TrainResult(model, None, seconds, output.save(model, "the model"), False)
    return train(
        replace(graph, is_own_split=bool(model.generated_splits)),
        start=model,
        types=types,
        descriptions=descriptions,
        refit=refit,
        read=read,
        **options,
    )
