"""Step runners, the optimizer and the learning rate schedule."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from kgfast.training.gradient.step_runners import (
    CudaGraphStepRunner,
    EagerStepRunner,
    FusedStepRunner,
    create_step_runner,
)
from tests.ops.references import assert_near
from tests.training.networks import create_network


def test_fused_steps_equal_eager_ones():
    results, classes = [], []
    for runner_class in (None, EagerStepRunner):
        torch.manual_seed(0)
        parts = create_network("transe", "paper", schedule="linear", epochs=1)
        runner = create_step_runner(*parts, runner_class=runner_class)
        results.append([torch.tensor(runner.run_epoch()), *runner.network.parameters()])
        classes.append(type(runner))
    assert classes == [FusedStepRunner, EagerStepRunner] and runner.sampler.step_count > 2
    assert_near(*results)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_eager_steps_equal_autograd_with_torch_optim(optimizer):
    settings = {"optimizer": optimizer, "lr": 0.05, "weight_decay": 0.1, "schedule": "linear"}
    settings |= {"epochs": 1, "batch_size": 1024, "init": 0.5, "samples": 0, "fast_products": False}
    runner = create_step_runner(*create_network("distmult", **settings))
    network, sampler, context = create_network("distmult", **settings)
    network.load_state_dict(runner.network.state_dict())
    optimizer_class = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer]
    reference = optimizer_class(network.parameters(), lr=0.05, weight_decay=0.1)
    for step in range(3):
        reference.param_groups[0]["lr"] = 0.05 * (1 - step / sampler.step_count)
        reference.zero_grad()
        network.compute_loss(sampler.get_batch(torch.tensor([step])), context).backward()
        reference.step()
    runner.run_steps(3)
    assert_near(list(runner.network.parameters()), list(network.parameters()), 1e-3)


def test_a_cuda_graph_is_captured_once_for_each_step_count_after_the_warm_up():
    """With torch.cuda mocked, a capture runs its steps and a replay does not."""
    events = []

    @contextmanager
    def capture(graph, *_):
        first_index = int(runner.optimizer.step_index)
        yield
        step_count = int(runner.optimizer.step_index) - first_index
        events.append(f"capture {step_count}")
        graph.replay = lambda: events.append(f"replay {step_count}")

    runner = create_step_runner(*create_network("distmult"), runner_class=CudaGraphStepRunner)
    with (
        mock.patch("kgfast.training.gradient.cuda_graph._get_capture_stream"),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=mock.Mock,
            graph=capture,
            graph_pool_handle=mock.DEFAULT,
            current_stream=mock.DEFAULT,
            stream=nullcontext,
            device=nullcontext,
        ),
    ):
        for step_count in (1, 1, 1, 1, 1, 8, 8):
            runner.run_steps(step_count)
    assert ", ".join(events) == "capture 1, replay 1, replay 1, capture 8, replay 8, replay 8"
    assert int(runner.optimizer.step_index) == 3 + 1 + 8
