"""Copies of a state dict, such as that of the best epoch so far."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

MAX_IN_MEMORY_BYTES = 2**28
_ROWS_PER_WRITE = 2**16


def create_snapshot(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a copy of `state`. Above `MAX_IN_MEMORY_BYTES`, large tensors are memory-mapped."""
    if sum(tensor.nbytes for tensor in state.values()) > MAX_IN_MEMORY_BYTES:
        with suppress(OSError):  # a full disk must not end the training
            return {
                name: concatenate_to_memmap(tensor.split(_ROWS_PER_WRITE), tuple(tensor.shape))
                if tensor.nbytes > 2**20
                else tensor.clone()
                for name, tensor in state.items()
            }
    return {name: tensor.clone() for name, tensor in state.items()}


def concatenate_to_memmap(chunks: Iterable[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Writes `chunks` to an unlinked temporary file, which takes no memory until it is read.

    Returns:
        A copy-on-write CPU tensor of `shape` that maps the file.
    """
    # /tmp is often in memory, and /var/tmp on disk.
    uses_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    with tempfile.TemporaryFile(dir="/var/tmp" if uses_var_tmp else None) as file:
        for chunk in chunks:
            file.write((array := chunk.contiguous().numpy(force=True)).data)
        file.flush()
        return torch.from_numpy(np.memmap(file, array.dtype, "c", shape=shape))
