"""Warm starts: a new model takes a trained model's settings, and its weights matched by name."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.distributed import ProcessGroup
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import GradientModel

log = logging.getLogger("kgfast")


def get_warm_start_config(start: Model) -> Any:
    """Returns the settings of `start`, with fewer epochs and lower learning rates.

    AdaGrad's first step moves each weight by the whole learning rate, which would undo what was
    learned. The settings of an earlier warm start are already reduced.
    """
    member = start.network.get_gradient_model()
    if member is None or start.training.get("warm"):
        return start.network.settings
    config = member.settings
    return start.network.settings.apply_overrides(
        {"epochs": max(1, config.epochs // 3), "lr": config.lr / 10, "row_lr": config.row_lr / 10}
    )


def get_initial_rates(network: GradientModel, start: Model | None) -> dict[str, float]:
    """Returns the "lr" and "row_lr" of training from scratch, before any warm start cut them."""
    config = ((start and start.network.get_gradient_model()) or network).settings
    recorded_rates = start and start.training.get("initial_rates")
    return recorded_rates or {"lr": config.lr, "row_lr": config.row_lr}


def _match_names(names: Names, source_names: Names, is_trained: Any = True) -> np.ndarray:
    """Returns [2, shared names]: each one's index in `names` and in `source_names`."""
    indices = names.get_indices(source_names.ids)
    source_indices = np.flatnonzero((indices >= 0) & is_trained)
    return np.stack([indices[source_indices], source_indices])


@torch.no_grad()
def copy_start_weights(
    network: GradientModel,
    graph: KnowledgeGraph,
    words: Names | None,
    start: Model,
    group: ProcessGroup,
) -> dict[str, Tensor | None]:
    """Copies into `network` the shared weights of `start`, and the rows of names that both have.

    Args:
        network: a model of `graph` with the vocabulary `words`, or this process's shard of one.

    Returns:
        By state dict name, the indices of the copied rows, or None for the whole tensor.
    """
    source, old = (start.network.get_gradient_model() or start.network).state_dict(), start.graph
    entities = _match_names(graph.entities, old.entities, old.get_trained_entity_mask())
    relations = _match_names(graph.relations, old.relations, old.get_trained_relation_mask())
    shard = group.get_shard_range(len(graph.entities))
    local = entities[:, (shard.start <= entities[0]) & (entities[0] < shard.stop)]
    rows = dict.fromkeys(network.get_parameter_names("entity"), local - [[shard.start], [0]])
    with_inverses = np.hstack(
        [relations, relations + np.array([[len(graph.relations)], [len(old.relations)]])]
    )
    for name in network.get_parameter_names("relation"):
        rows[name] = with_inverses if len(source.get(name, ())) > len(old.relations) else relations
    if words is not None and start.words is not None:
        word_rows = _match_names(words, start.words)
        rows |= dict.fromkeys(network.get_parameter_names("word"), word_rows)
        network.align_word_columns(source, word_rows)
    input_names, state = network.get_parameter_names("data"), network.state_dict()
    copied_rows: dict[str, Tensor | None] = {n: None for n in state if n not in input_names}
    for name in copied_rows:
        tensor, first_axis = state[name], int(name in rows)
        if name not in source or source[name].shape[first_axis:] != tensor.shape[first_axis:]:
            raise KgfastError("A warm start keeps the model's shape, so settings such as dim stay.")
        if name in rows:
            indices, source_indices = torch.from_numpy(rows[name])
            tensor[indices] = source[name][source_indices].to(tensor.device)
            copied_rows[name] = indices.to(tensor.device)
        else:
            tensor.copy_(source[name])
    count = entities.shape[1]
    log.info("Starting from %d trained entities, with %d new.", count, len(graph.entities) - count)
    return copied_rows
