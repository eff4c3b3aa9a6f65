"""Forward and backward of a linear layer with its loss."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from bench.peers.scores import chunked, has_fast_bfloat16, plain, use_mixed_precision
from kgfast.ops import linear_cross_entropy

# Batch, width, classes.
SHAPES = [
    (256, 100, 3000),
    (256, 512, 3000),
    (2048, 512, 3000),
    (512, 200, 14541),
    (2048, 100, 14541),
    (1024, 512, 14541),
    (256, 512, 40943),
    (1024, 200, 40943),
    (256, 100, 100000),
    (512, 512, 100000),
]


def create_step(implementation, shape, device):
    batch, width, classes = shape
    with torch.device(device):
        x, w, b = torch.randn(batch, width), torch.randn(classes, width), torch.zeros(classes)
        target = torch.randint(classes, (batch,))
    leaves = [leaf.requires_grad_() for leaf in (x, w.div_(width**0.5), b)]
    if implementation.startswith("chunked"):
        loss = chunked(int(implementation.split("-")[1]))
    elif implementation == "compiled":
        torch.compiler.reset()
        loss = torch.compile(plain, dynamic=False)
    else:
        loss = linear_cross_entropy if implementation == "kgfast" else plain

    def run():
        with use_mixed_precision(device, has_fast_bfloat16(device)):
            value = loss(x, w, target, b)
        return torch.autograd.grad(value, leaves)

    return run


@pytest.mark.parametrize(
    "implementation", ["kgfast", "eager", "compiled", "chunked-128", "chunked-512"]
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_cross_entropy(measure, device, shape, implementation):
    if implementation.startswith("chunked") and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no F.linear_cross_entropy")
    rounds = min(40, max(3, int(2e10 / (shape[0] * shape[1] * shape[2]))))
    is_gpu = device.type == "cuda"
    measure(
        create_step(implementation, shape, device),
        100 if is_gpu else rounds,
        warm_up=10 if is_gpu else 1,
    )


def _measure_extra_mebibytes(implementation, device):
    def get_peak_bytes():
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    create_step(implementation, (256, 512, 512), device)()  # loads code and starts threads
    run = create_step(implementation, (1024, 512, 40943), device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = get_peak_bytes()
    gradients = run()
    return (get_peak_bytes() - before - sum(gradient.nbytes for gradient in gradients)) / 2**20


@pytest.mark.parametrize("implementation", ["kgfast", "eager"])
def test_memory_beyond_inputs_and_gradients(report, device, implementation):
    # A fork server's children start with a peak of their own, not this process's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
        report(fresh.submit(_measure_extra_mebibytes, implementation, device).result(), "MiB")
