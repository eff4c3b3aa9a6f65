"""One epoch of the paper's architecture (d 200, k 512) with both modules and the optimiser."""

import itertools

import pytest
import torch

from bench.peers.cuda_graph import capture_step
from bench.peers.scores import has_fast_bfloat16, use_mixed_precision
from bench.peers.ssme import PlainSSME
from kgfast.data.statistics import compute_statistics
from kgfast.models import SSME, GraphContext
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.step_runners import create_step_runner

GROUPED = {"tails_per_row": 16, "batch_size": 1024, "optimizer": "adamw", "lr": 3e-3, "clip": 0}


def create_settings(graph, changes):
    shape = compute_statistics(graph)
    return shape, SSME.get_recipes(shape)["paper"].apply_overrides(changes)


def time_kgfast(measure, graph, device, changes):
    shape, settings = create_settings(graph, changes)
    network = SSME(*shape[:2], settings).to(device)
    sampler = create_batch_sampler(graph, settings, 0, device)
    runner = create_step_runner(network, sampler, GraphContext(graph))
    if device.type == "cuda":
        measure(runner.run_epoch, rounds=5)
    else:
        measure(runner.run_epoch, rounds=1, warm_up=0)


def time_peer(measure, graph, device, changes, compiled, class_multiple=1):
    """A peer's epoch is its median step times its steps. Batches are made beforehand."""
    shape, settings = create_settings(graph, changes)
    batches = create_batch_sampler(graph, settings, 0, device)
    batches.shuffle()
    ready = [batches.get_batch(step)[:4] for step in torch.arange(30, device=device)[:, None]]
    network = PlainSSME(*shape[:2], class_multiple=class_multiple, encoder=settings.encoder)
    network = network.to(device)
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.optimizer]
    is_captured = compiled and device.type == "cuda"
    options = {"fused": True} | ({"capturable": True} if is_captured else {})
    optimizer = kind(network.parameters(), lr=min(settings.lr, 0.1), **options)
    torch.compiler.reset()
    compute_loss = torch.compile(network, dynamic=False) if compiled else network

    def step(*batch):
        optimizer.zero_grad()
        with use_mixed_precision(device, compiled and has_fast_bfloat16(device)):
            loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()

    run_step = capture_step(step, ready[0]) if is_captured else step
    feed = itertools.cycle(ready)
    steps = 100 if device.type == "cuda" else 1  # so that the GPU's queue stays full

    def run():
        for batch in itertools.islice(feed, steps):
            run_step(*batch)

    measure(run, rounds=15, times=batches.batch_count / steps, warm_up=3)


@pytest.mark.parametrize(
    "implementation",
    [
        "kgfast",
        "eager, paper batching",
        "eager",
        "compiled",
        "compiled, padded",
        "kgfast, no sampling or 16 bits",
    ],
)
def test_epoch(measure, graph, device, implementation):
    if implementation.startswith("kgfast"):
        exact = {} if implementation == "kgfast" else {"samples": 0, "fast_products": False}
        time_kgfast(measure, graph, device, GROUPED | exact)
    elif implementation == "compiled, padded":
        time_peer(measure, graph, device, GROUPED, compiled=True, class_multiple=64)
    else:
        time_peer(
            measure,
            graph,
            device,
            {} if "paper" in implementation else GROUPED,
            implementation == "compiled",
        )


@pytest.mark.parametrize("implementation", ["kgfast", "compiled"])
@pytest.mark.parametrize("encoder", ["gru", "lstm"])
def test_gated_epoch(measure, graph, device, encoder, implementation):
    changes = GROUPED | {"encoder": encoder}
    if implementation == "kgfast":
        time_kgfast(measure, graph, device, changes)
    else:
        time_peer(measure, graph, device, changes, compiled=True, class_multiple=64)
