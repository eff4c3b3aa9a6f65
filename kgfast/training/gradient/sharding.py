"""Builds a model's shards, which divide its entity tables among the processes, and joins them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kgfast.distributed import ProcessGroup
from kgfast.models import GradientModel, Predictor
from kgfast.runtime import use_seed
from kgfast.training.resources.snapshots import concatenate_to_memmap
from kgfast.training.trainer import RunOptions

_ROWS_PER_MESSAGE = 2**16


def build_shard(build: Callable[[], GradientModel], options: RunOptions) -> GradientModel:
    """Returns `build()` on `options.device`. Each rank draws its entity tables by its own seed."""
    network = build()
    if options.group.rank > 0:
        tables = {n: network.get_parameter(n) for n in network.get_parameter_names("entity")}
        for table in tables.values():
            table.data = table.new_empty(0)  # frees memory for the second build
        with use_seed(options.seed + options.group.rank):
            state = build().state_dict()
        for name, table in tables.items():
            table.data = state[name]
    return network.to(options.device, torch.float32)


def gather_model(shard: Any, group: ProcessGroup, entity_count: int) -> Predictor:
    """Joins the shards on the first process. The others, and a single process, get `shard` back.

    Returns:
        On the first process, a model on the CPU whose entity tables are memory-mapped.
    """
    if group.size == 1:
        return shard
    names, state = shard.get_parameter_names("entity"), shard.state_dict()

    def get_chunks(name: str, rank: int) -> tuple[Tensor, ...]:
        row_count = len(group.get_shard_range(entity_count, rank))
        return state[name][:row_count].split(_ROWS_PER_MESSAGE)

    def receive_chunks(name: str) -> Iterator[Tensor]:
        yield from get_chunks(name, 0)
        for rank in range(1, group.size):
            for chunk in map(torch.empty_like, get_chunks(name, rank)):
                dist.recv(chunk, rank)
                yield chunk

    if group.rank > 0:
        for chunk in (chunk for name in names for chunk in get_chunks(name, group.rank)):
            dist.send(chunk, 0)
        return shard
    weights = {
        name: concatenate_to_memmap(receive_chunks(name), (entity_count, *tensor.shape[1:]))
        if name in names
        else tensor.cpu()
        for name, tensor in state.items()
    }
    network = shard.create_empty(1, shard.relation_count, shard.settings, weights)
    for name in names:
        network.get_parameter(name).data = weights[name]
    network.entity_count = entity_count
    network.load_state_dict(weights, assign=True)
    return network.eval()
