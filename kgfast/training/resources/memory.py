"""Estimates the memory of gradient training, before any table is allocated."""

from dataclasses import replace
from typing import Any

import psutil
import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.distributed import get_local_process_count
from kgfast.errors import KgfastError
from kgfast.models import ModelSpec
from kgfast.models.link_prediction.defaults import DEFAULT_SHARED_NEGATIVES
from kgfast.ops.optimizer import OPTIMIZER_STATE_COUNTS
from kgfast.training.resources import cgroups
from kgfast.training.resources.snapshots import MAX_IN_MEMORY_BYTES

_BYTES_PER_TRIPLE = {True: 32, False: 300}  # a sampler's peak, by shared_negatives > 0


def get_free_bytes(device: torch.device) -> int:
    """Returns this process's share of the free memory of the GPU, or machine and cgroup."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    if (cgroup_available := cgroups.get_available_bytes()) is not None:
        available = min(available, cgroup_available)
    return available // get_local_process_count()


def estimate_bytes(
    spec: ModelSpec,
    config: Any,
    graph: KnowledgeGraph,
    text_inputs: tuple[Any, ...] = (),
    process_count: int = 1,
) -> int:
    """Returns the memory that gradient training takes in each process, beyond `graph` itself.

    Args:
        text_inputs: the further arguments of a text model's constructor.
    """
    row_count = -(-len(graph.entities) // process_count)
    try:
        with torch.device("meta"):
            network = spec.model_class(row_count, len(graph.relations), config, *text_inputs)
    except (NotImplementedError, RuntimeError):  # a user's class may compute as it is built
        return 4 * row_count * config.dim
    sizes = {name: 4 * parameter.numel() for name, parameter in network.named_parameters()}
    is_sampled, total = config.shared_negatives > 0, sum(sizes.values())
    tables = [sizes[name] for name in network.get_parameter_names("entity")] if is_sampled else []
    # A sampled table has one AdaGrad value a row. Other parameters have gradients and full states.
    copy_count = 1 + config.scores_all_entities + OPTIMIZER_STATE_COUNTS[config.optimizer]
    weights = sum(tables) + 4 * row_count * len(tables) + copy_count * (total - sum(tables))
    snapshot = total * (total <= MAX_IN_MEMORY_BYTES)
    scores = 4 * 48 * row_count * (config.scores_all_entities and not is_sampled)
    return weights + snapshot + scores + _BYTES_PER_TRIPLE[is_sampled] * len(graph.train)


def check_memory(
    spec: ModelSpec,
    config: Any,
    graph: KnowledgeGraph,
    device: torch.device,
    text_inputs: tuple[Any, ...] = (),
    process_count: int = 1,
) -> None:
    """Raises a KgfastError that names settings that would fit, if `estimate_bytes` is not free."""
    free, needed = (
        get_free_bytes(device),
        estimate_bytes(spec, config, graph, text_inputs, process_count),
    )
    if needed <= free:
        return

    def fits_memory(other_config: Any, count: int = process_count) -> bool:
        return estimate_bytes(spec, other_config, graph, text_inputs, count) <= free

    remedies, prefix, can_sample = [], "", "sampled_softmax" in spec.capabilities
    if can_sample and not config.shared_negatives and config.scores_all_entities:
        config = replace(config, shared_negatives=DEFAULT_SHARED_NEGATIVES)
        sampling = f'`settings={{"shared_negatives": {DEFAULT_SHARED_NEGATIVES}}}`'
        remedies, prefix = [sampling] * fits_memory(config), f"{sampling} and "
    if not remedies and not text_inputs:  # whose word embeddings already have `dim` columns
        dims = [dim for dim in (2**n for n in range(15, 2, -1)) if dim < config.dim]
        remedies += [f"{prefix}`dim={d}`" for d in dims if fits_memory(replace(config, dim=d))][:1]
        can_shard = config.shared_negatives and "sharding" in spec.capabilities
        counts = [2**n for n in range(1, 11) if can_shard and fits_memory(config, 2**n)]
        remedies += [f"{prefix}torchrun on {count} machines like this one" for count in counts[:1]]
    raise KgfastError(
        f"This job needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. "
        + (f"It would fit with {', or '.join(remedies)}." if remedies else "Try a smaller `dim`.")
    )
