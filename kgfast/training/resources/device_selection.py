"""Chooses the training device for `device="auto"`."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from kgfast.errors import KgfastError
from kgfast.runtime import resolve_device
from kgfast.training.resources.memory import get_free_bytes

log = logging.getLogger("kgfast")

# With fewer triples, the CPU finishes in about the time that a GPU takes to initialize.
MIN_TRIPLE_COUNT_FOR_GPU = 50_000
_GPU_WORKSPACE_BYTES = 2**31  # blocks of scores, ranking's copy of the candidates, and cuBLAS


def select_device(triple_count: int, estimate_bytes: Callable[[], int]) -> torch.device:
    """Returns a GPU if the job is large enough to gain and fits its memory, and else the CPU."""
    if triple_count < MIN_TRIPLE_COUNT_FOR_GPU or not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        gpu = resolve_device("cuda")
        # A safety factor of 2, since another program may share the GPU.
        if 2 * estimate_bytes() + _GPU_WORKSPACE_BYTES <= get_free_bytes(gpu):
            _log_once(f'Training on {gpu}. To stay on the CPU, pass `device="cpu"`.')
            return gpu
        reason = "The GPU has too little free memory."
    except (KgfastError, RuntimeError) as error:
        # The kernels are missing or fail their self-test, or the GPU is full or reserved.
        reason = str(error).splitlines()[0]
    _log_once(f"Training on the CPU. {reason}")
    return torch.device("cpu")


@cache
def _log_once(message: str) -> None:
    """Cached, since each trial of a hyperparameter search selects a device."""
    log.info("%s", message)
