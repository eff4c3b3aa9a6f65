"""The threads, seed, progress bar and device of a job."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.console import Console
from rich.progress import Progress

from kgfast.errors import KgfastError
from kgfast.ops.backends.cuda import get_cuda_backend, get_cuda_unavailable_reason

MAX_THREAD_COUNT = 1024


@contextmanager
def use_threads(threads: int | None) -> Iterator[None]:
    """Sets torch's thread count within the block. None keeps the current count."""
    previous_count = torch.get_num_threads()
    if threads is not None:
        if not 1 <= threads <= MAX_THREAD_COUNT:
            raise KgfastError(f"threads must be from 1 to {MAX_THREAD_COUNT}, not {threads}.")
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def validate_seed(seed: int) -> int:
    """Returns `seed` as an int, or raises a KgfastError if it is out of range."""
    seed = operator.index(seed)
    if not 0 <= seed < 2**63:
        raise KgfastError(f"seed must be from 0 to 2^63 - 1, not {seed}.")
    return seed


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's default generators of the CPU and `device`, and restores them afterwards."""
    gpu_indices = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpu_indices):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpu_indices),
        ):
            generator.manual_seed(seed)
        yield


def create_progress_bar(is_requested: bool) -> Progress:
    """Returns a progress bar on standard error, which is disabled unless that is a terminal."""
    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, disable=not (is_requested and console.is_terminal)
    )


def is_auto_device(name: str | torch.device) -> bool:
    """Returns whether `name` leaves the choice of device to the trainer."""
    return str(name).lower() == "auto"


def resolve_device(name: str | torch.device) -> torch.device:
    """Returns the usable device that `name` denotes: for "auto", the CPU, until training starts."""
    device_type, _, number = str(name).lower().partition(":")
    if device_type not in ("auto", "cpu", "cuda") or (number and not number.isdecimal()):
        raise KgfastError(f"device must be auto, cpu, cuda or cuda:N, not {str(name)!r}.")
    if device_type != "cuda":
        return torch.device("cpu")
    if reason := get_cuda_unavailable_reason():
        raise KgfastError(f"Cannot use {name}: {reason}. Use the device cpu.")
    index = int(number) if number else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise KgfastError(
            f"Cannot use {name}: this machine has {torch.cuda.device_count()} GPU(s)."
        )
    get_cuda_backend(index)  # refuses a GPU that this build has no code for
    return torch.device("cuda", index)
