"""Training steps as CUDA graphs, which replace a hundred small kernel launches with one."""

import gc
import threading
from collections.abc import Callable
from functools import cache

import torch

# cuBLAS and the kernels initialize on first use, which a capture does not allow.
WARM_UP_STEP_COUNT = 3


@cache
def _get_capture_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    """Cached, since cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


class CudaGraphCache:
    """Captures and replays one CUDA graph for each number of steps."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _get_capture_stream(device, threading.get_ident())
        self._warm_up_step_count = 0
        # No step reads another's temporaries, so the graphs can share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run_steps(self, step_count: int, launch: Callable[[], None]) -> None:
        """Has the effect of `launch`, which runs `step_count` steps and never synchronizes."""
        with torch.cuda.device(self._stream.device):
            if self._warm_up_step_count < WARM_UP_STEP_COUNT:
                self._warm_up(launch)
                self._warm_up_step_count += step_count
                return
            if step_count not in self._graphs:
                self._graphs[step_count] = self._capture_graph(launch)
            self._graphs[step_count].replay()

    def _warm_up(self, launch: Callable[[], None]) -> None:
        """Runs real steps on the stream that the capture will use."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                launch()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture_graph(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an old graph in the middle of a capture would break it
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                launch()  # recorded, not run
        finally:
            if was_gc_enabled:
                gc.enable()
        return graph
