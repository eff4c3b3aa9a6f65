"""`classify`: node classification from a graph and a few labels."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from kgfast.data.loading import load_network_dataset
from kgfast.data.readers.options import ReadOptions
from kgfast.errors import KgfastError, check_count
from kgfast.inference.artifacts.classifier import Classifier, ClassPredictions
from kgfast.inference.vector_formats import read_vectors
from kgfast.models.network_context import NetworkContext
from kgfast.models.registry import get_model_spec
from kgfast.runtime import resolve_device, use_threads, validate_seed
from kgfast.storage.artifacts import StrPath
from kgfast.text.features import TextSource
from kgfast.training import node_data
from kgfast.training.node_classification import fit_and_test, fit_classifier
from kgfast.training.output import OutputDirectory, Result
from kgfast.training.trainer import RunOptions

log = logging.getLogger("kgfast")


def classify(
    graph: Any,
    model: str = "drgcn",
    *,
    labels: Any = None,
    test: Any = None,
    label_column: str | int | None = None,
    label_relation: str | None = None,
    drop: str | Sequence[str] = (),
    descriptions: Any = None,
    text_model: str | None = None,
    text_vectors: Any = None,
    runs: int = 1,
    weighted: bool | None = None,
    recipe: StrPath = "default",
    settings: Mapping[str, Any] | None = None,
    out: StrPath | bool | None = None,
    overwrite: bool = False,
    names: Any = None,
    read: ReadOptions | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    **changes: Any,
) -> Result[Classifier]:
    """Trains a node classifier, tests it, and predicts the class of every entity.

    Args:
        graph, weighted, names, read: as `load_network` takes them.
        model: auto, drgcn, rgcn, rgat, wl, rwr or rdf2vec.
        labels, test: each a file, table or mapping of entities to labels; for numbered nodes,
            also an array. Without `test`, a fifth of the labels is held out for the metrics, and
            the returned model is then refitted on all labels.
        label_column: the title or number of the column that holds the labels.
        label_relation: takes labels from this relation, and removes it and its inverses.
        drop: other relations to remove.
        descriptions: a file, table or mapping of entities to text; False for none. By default, a
            descriptions file beside the graph, or else its RDF literals.
        text_model: a sentence-transformers model, in place of TF-IDF.
        text_vectors: your own features: a mapping, (names, matrix), or what `export` writes.
        runs: how many seeds to test. The first seed's model is kept.
        recipe, settings, out, overwrite, seed, threads, device, progress: as `train` takes them.
        **changes: settings as keywords, such as `epochs=100`.

    Returns:
        A `Result` with the `Classifier`, and in `test` its accuracy and per-class metrics.
    """
    spec = get_model_spec(model, "node_classification")
    check_count("runs", runs)
    has_text = any(
        x is not None and x is not False for x in (descriptions, text_model, text_vectors)
    )
    if has_text and not spec.model_class.reads_text:
        raise KgfastError(f"{model} reads no text. For descriptions, use the model drgcn.")
    options = RunOptions(validate_seed(seed), resolve_device(device), progress)
    output_directory = OutputDirectory(out, overwrite)
    dataset = load_network_dataset(
        graph,
        read,
        weighted,
        names=names,
        labels=labels,
        test_labels=test,
        descriptions=descriptions,
    )
    dataset = replace(
        dataset, graph=node_data.drop_unsupported_weights(dataset.graph, weighted, spec)
    )
    labelled = node_data.create_labelled_graph(
        dataset, label_column, label_relation, [drop] if isinstance(drop, str) else drop
    )
    dataset, text = replace(dataset, graph=labelled.network), TextSource()
    if spec.model_class.reads_text:
        text = TextSource.from_dataset(dataset, text_model, read_vectors(text_vectors))
        if text.descriptions is None and text.vectors is None and descriptions is None:
            log.info("There are no descriptions, so the model reads only the graph.")
    train_labels, test_labels = labelled.train, labelled.test
    if test_labels is None:
        train_labels, test_labels = node_data.hold_out_labels(train_labels, options.seed)
    with use_threads(threads):
        start_time = time.perf_counter()
        features, vocabulary = text.compute_features(options.device, progress)
        text_seconds = time.perf_counter() - start_time
        context = NetworkContext(dataset.graph, options.device, False, features, train_labels)
        config = node_data.resolve_node_settings(
            spec, context, recipe, {**(settings or {}), **changes}
        )
        classifier, metrics, fit_seconds = fit_and_test(
            spec, config, context, options, test_labels, runs
        )
        if train_labels is not labelled.train:
            fit_classifier(classifier, replace(context, labels=labelled.train), options)
        start_time = time.perf_counter()
        node_ids = torch.arange(len(dataset.entities), device=options.device)
        probabilities, has_evidence = classifier.predict_probabilities(context, node_ids)
        seconds = {"train": text_seconds + fit_seconds, "predict": time.perf_counter() - start_time}
    is_listed = torch.from_numpy(node_data.find_unlabelled_entities(dataset, labelled))
    trained = Classifier(
        kind=model,
        entities=dataset.entities,
        classes=labelled.train.names,
        predictions=ClassPredictions(probabilities.cpu(), has_evidence.cpu(), is_listed),
        settings=asdict(classifier.settings),
        training={
            "recipe": Path(recipe).name,
            "seed": options.seed,
            "removed": labelled.removed_relations,
            "giveaways": labelled.leaking_relations,
            "text_model": text_model,
        },
        network=classifier if classifier.is_inductive else None,
        relations=dataset.graph.relations,
        vocabulary=vocabulary,
    )
    return Result(trained, metrics, seconds, output_directory.save(trained, "the classifier"))
