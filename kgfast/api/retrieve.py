"""`retrieve`: learns from example queries which paths lead to their answers."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgfast.data import example_queries
from kgfast.data.example_queries import ExampleQueries
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.loading import load_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.retriever import Retriever
from kgfast.models import GraphContext, get_model_spec
from kgfast.models.paths.ranker import create_retrieval_recipes
from kgfast.ops.paths import MAX_PATH_LENGTH, PATH_END
from kgfast.runtime import use_threads, validate_seed
from kgfast.training import retrieval
from kgfast.training.output import OutputDirectory, Result
from kgfast.training.recipes import resolve_settings

log = logging.getLogger("kgfast")


def retrieve(
    graph: Any,
    model: str = "pra",
    *,
    examples: Any = None,
    test: Any = None,
    answers: str | None = None,
    given: str | Sequence[str] = (),
    path: Sequence[str | Sequence[str]] = (),
    type: str | None = None,
    types: Any = None,
    times: Any = None,
    recipe: str | os.PathLike[str] = "default",
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | bool | None = None,
    overwrite: bool = False,
    names: Any = None,
    read: ReadOptions | None = None,
    seed: int = 0,
    threads: int | None = None,
    **changes: Any,
) -> Result[Retriever]:
    """Trains a retrieval model, saves it, and measures its MAP on held-out queries.

    Args:
        graph, names, read: as `load_graph` takes them. All of its splits are merged.
        model: "pra", or a baseline on the same paths: "trained-rwr" or "rwr".
        examples, test: files or tables of query, role and value.
        answers, given: in place of `examples`, relations. Each head of `answers` is a query for its
            tails, and is given itself or else its tails by the `given` relations.
        path: your own paths to weigh, such as "wrote^-1,cites". By default they are found.
        type: of the answers. By default, the one that the examples' answers have.
        types: the entities' types, as `train` takes them.
        times: a relation or a file, as `read_times` takes it. A query sees only older triples.
        recipe, settings, out, overwrite, seed, threads: as in `train`.

    Returns:
        The model, and as `test` its "map", "mrr" and number of "queries", on `test` or else on a
        fifth of the examples.
    """
    spec = get_model_spec(model, "retrieval")
    if (examples is None) == (answers is None) or (given and answers is None):
        raise KgfastError(
            "To train, give a file of `examples`, or a relation whose `answers` to find."
            " To ask, name a saved model."
        )
    seed, output_directory = validate_seed(seed), OutputDirectory(out, overwrite)
    dataset = load_dataset(graph, read, False, names=names, types=types, times=times)
    dataset = replace(dataset, graph=dataset.graph.with_merged_splits())
    graph, labels, timestamps = dataset.graph, dataset.get_types(), dataset.get_times()
    splits = [
        example_queries.read_examples(split, graph.entities, labels, dataset.options)
        for split in (examples, test)
        if split is not None
    ]
    if answers is not None:
        given_relations = [given] if isinstance(given, str) else given
        splits.insert(
            0, example_queries.create_relation_examples(graph, answers, given_relations, timestamps)
        )
    splits = [example_queries.assign_types(split, labels, type) for split in splits]
    if any(split.size == 0 for split in splits):
        raise KgfastError("No example query has both given entities and answers.")
    if any((split.times is None) != (timestamps is None) for split in splits):
        raise KgfastError("Give both `times` and a time row for each query, or neither.")
    recipes = create_retrieval_recipes(len(graph.train), spec.overrides)
    config = resolve_settings(recipes, recipe, {**(settings or {}), **changes})
    train, held_out = splits if test is not None else retrieval.split_queries(splits[0], seed)
    if test is not None and (duplicates := _create_keys(train) & _create_keys(held_out)):
        log.warning("%d of the test queries are also training examples.", len(duplicates))
    with use_threads(threads):
        start = time.perf_counter()
        context, record = (
            GraphContext(graph, times=timestamps),
            {"recipe": Path(recipe).name, "seed": seed},
        )
        retriever = Retriever(spec.name, graph, context, labels, config, training=record)
        # This copy shares `rankers` and `training` with the original.
        masked = retrieval.hide_answers(retriever, held_out)
        paths = _parse_paths(graph, path)
        for type_id in np.unique(train.types).tolist():
            queries = train.take(np.flatnonzero(train.types == type_id))
            masked.rankers[type_id] = retrieval.fit_type_ranker(masked, queries, paths, seed)
        seconds = {"train": time.perf_counter() - start}
        directory = output_directory.save(retriever, "the model")
        metrics = retrieval.evaluate_retriever(masked, held_out) if held_out.size else None
        seconds["evaluate"] = time.perf_counter() - start - seconds["train"]
    return Result(retriever, metrics, seconds, directory)


def _create_keys(queries: ExampleQueries) -> set[tuple[bytes, ...]]:
    lists = (np.split(split.ids, split.offsets[1:-1]) for split in (queries.given, queries.answers))
    return {(given.tobytes(), answers.tobytes()) for given, answers in zip(*lists, strict=True)}


def _parse_paths(graph: KnowledgeGraph, paths: Sequence[str | Sequence[str]]) -> Tensor | None:
    paths = [paths] if isinstance(paths, str) else paths
    steps = [path.split(",") if isinstance(path, str) else path for path in paths]
    if not steps:
        return None
    if not all(0 < len(path) <= MAX_PATH_LENGTH for path in steps):
        raise KgfastError(f"A path has from 1 to {MAX_PATH_LENGTH} steps.")
    ids = [list(map(graph.relations.resolve_directed, path)) for path in steps]
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), True, PATH_END)
