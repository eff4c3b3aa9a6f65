"""`embed`: node embeddings from a graph, evaluated by labels if there are any."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from kgfast.data.attributes.labels import read_labels
from kgfast.data.loading import load_network
from kgfast.data.readers.options import ReadOptions
from kgfast.errors import check_count, create_choice_error
from kgfast.evaluation.embedding_protocols import PROTOCOLS, check_labels, evaluate_embeddings
from kgfast.inference.artifacts.vectors import Vectors
from kgfast.models.network_context import NetworkContext
from kgfast.models.registry import get_model_spec
from kgfast.runtime import resolve_device, use_threads, validate_seed
from kgfast.signals import handle_interrupts
from kgfast.storage.artifacts import StrPath
from kgfast.training.node_data import drop_unsupported_weights, resolve_node_settings
from kgfast.training.output import OutputDirectory, Result
from kgfast.training.trainer import RunOptions, get_trainer


@handle_interrupts()
def embed(
    graph: Any,
    model: str = "deepwalk",
    *,
    labels: Any = None,
    protocol: str = "logistic",
    repeats: int = 10,
    directed: bool | None = None,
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
) -> Result[Vectors]:
    """Learns an embedding for each node.

    Args:
        graph, weighted, names, read: as `load_network` takes them.
        model: deepwalk, node2vec, rdf2vec or ssme.
        labels: a file, table or mapping of nodes to labels; for numbered nodes, also an array. By
            default, those in a .mat file; False for none. They are used only for evaluation.
        protocol: the classifier that predicts labels from embeddings: logistic or perceptron.
        repeats: the number of random splits of the labels.
        directed: by default, what the input states, or else False.
        recipe, settings, out, overwrite, seed, threads, device, progress: as `train` takes them.
        **changes: settings as keywords, such as `q=0.5`.

    Returns:
        A `Result` with the `Vectors`, [node_count, dim], and in `test` Micro-F1 and Macro-F1.
    """
    spec = get_model_spec(model, "node_embedding")
    if protocol not in PROTOCOLS:
        raise create_choice_error("protocol", protocol, PROTOCOLS)
    check_count("repeats", repeats)
    options = RunOptions(validate_seed(seed), resolve_device(device), progress)
    output_directory = OutputDirectory(out, overwrite)
    network = load_network(graph, weighted=weighted, read=read, names=names)
    nodes, node_labels = network.nodes, network.labels if labels is None else None
    if labels is not None and labels is not False:
        node_labels = read_labels(labels, nodes, read or network.metadata.options)
    if node_labels is not None:
        check_labels(node_labels)
    with use_threads(threads):
        start_time = time.perf_counter()
        network = drop_unsupported_weights(network, weighted, spec)
        context = NetworkContext(network, options.device, network.is_directed(directed))
        del network  # so that the trainer can free the edge list
        config = resolve_node_settings(spec, context, recipe, {**(settings or {}), **changes})
        fit = get_trainer(spec.trainer).fit_model(spec, config, context, None, options)
        seconds, metrics = {"train": time.perf_counter() - start_time}, None
        training = {
            "recipe": Path(recipe).name,
            "seed": options.seed,
            "directed": context.directed,
            "interrupted": fit.record.interrupted,
        }
        result = Vectors(model, nodes, fit.network.embeddings, asdict(config), training)
        path = output_directory.save(result, f"{len(nodes):,} vectors", not fit.record.interrupted)
        if fit.record.interrupted:
            raise KeyboardInterrupt
        if node_labels is not None:
            start_time = time.perf_counter()
            metrics = evaluate_embeddings(
                result.vectors, node_labels, protocol, repeats, options.seed
            )
            seconds["evaluate"] = time.perf_counter() - start_time
    return Result(result, metrics, seconds, path)
