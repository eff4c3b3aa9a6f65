"""`info`: versions, and which kernels this machine runs."""

import importlib.metadata
import platform
from typing import Any

import torch

from kgfast.ops.backends.cpu import get_available_isa_levels, select_isa_level
from kgfast.ops.backends.cuda import get_cuda_unavailable_reason


def info() -> dict[str, Any]:
    """Describes the installation.

    Returns:
        The versions of "kgfast", "torch" and "python"; the number of "threads"; the selected "isa"
        and the "available_isas"; and under "cuda" the GPUs' names, or why CUDA is off.
    """
    reason = get_cuda_unavailable_reason()
    gpus = [] if reason else map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return {
        "kgfast": importlib.metadata.version("kgfast"),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "threads": torch.get_num_threads(),
        "isa": select_isa_level(),
        "available_isas": list(get_available_isa_levels()),
        "cuda": f"off: {reason}" if reason else ", ".join(gpus),
    }
