"""A peer's whole training step, optimizer included, as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UP_STEP_COUNT = 3


def capture_step(step: Callable[..., None], example: Sequence[Tensor]) -> Callable[..., None]:
    """Returns a function that replays `step` on a batch with the shapes of `example`."""
    static_batch, stream = [tensor.clone() for tensor in example], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_STEP_COUNT):
            step(*static_batch)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step(*static_batch)

    def replay_step(*batch: Tensor) -> None:
        torch._foreach_copy_(static_batch, batch)
        graph.replay()

    return replay_step
