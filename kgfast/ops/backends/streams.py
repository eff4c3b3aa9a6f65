"""Concurrent CUDA streams, since one small kernel leaves most of a GPU idle."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle
from typing import TypeVar

import torch

Result = TypeVar("Result")


@cache
def _get_side_streams(parent: torch.cuda.Stream, thread_id: int) -> list[torch.cuda.Stream]:
    """Cached, since cuBLAS allocates a workspace for each stream that it uses."""
    return [torch.cuda.Stream(parent.device) for _ in range(4)]


def run_concurrently(device: torch.device, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs independent jobs on separate CUDA streams, or sequentially on the CPU.

    Args:
        device: the device that the jobs compute on.
        jobs: functions with no ordering constraint among them.

    Returns:
        Their results in the order of `jobs`, ready for use on the current stream.
    """
    if device.type != "cuda" or len(jobs) <= 1:
        return [job() for job in jobs]
    # No job stays on the caller's stream, where it could reuse memory that another still reads.
    current_stream, results = torch.cuda.current_stream(device), []
    streams = _get_side_streams(current_stream, threading.get_ident())[: len(jobs)]
    for stream in streams:
        stream.wait_stream(current_stream)
    try:
        for job, stream in zip(jobs, cycle(streams)):
            with torch.cuda.stream(stream):
                results.append(job())
    finally:
        for stream in streams:
            current_stream.wait_stream(stream)
    return results
