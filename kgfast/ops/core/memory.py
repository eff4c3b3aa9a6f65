"""Allocation of large CPU tensors on huge pages."""

import math

import numpy as np
import torch
from torch import Tensor


def allocate_huge_pages(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, for tables with random access.

    NumPy requests transparent huge pages and torch does not, so a CPU tensor of 4 MiB or more takes
    its memory from NumPy.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or byte_count < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(byte_count + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:byte_count]
    return torch.from_numpy(aligned).view(dtype).view(shape)


def allocate_zero_gradient(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Returns float32 zeros on the device of `like`. Huge pages clear in a third of the time."""
    if type(like) is not Tensor:  # a fake or functional tensor, during tracing
        return like.new_zeros(shape, dtype=torch.float32)
    return allocate_huge_pages(shape, torch.float32, like.device).zero_()
