import logging

import pytest
import torch
from torch.utils._pytree import tree_map

from kgfast import KgfastError, runtime
from kgfast.ops.backends import cuda
from kgfast.ops.backends.self_test import run_self_test
from kgfast.training.resources import device_selection
from tests.simulator import SimulatedCuda

CPU = torch.device("cpu")


def create_faulty_backend(kernel_name, output_index=-1):
    """Returns a back end in which this kernel runs, and then overwrites an output with ones."""
    backend = SimulatedCuda()
    kernel = getattr(backend.kernels, kernel_name)

    def faulty_kernel(*arguments):
        kernel(*arguments)
        tree_map(lambda output: output.fill_(1), arguments[output_index])

    setattr(backend.kernels, kernel_name, faulty_kernel)
    return backend


def test_correct_kernels_pass_and_preserve_the_rng_state():
    state = torch.get_rng_state()
    with torch.inference_mode():
        run_self_test(SimulatedCuda(), CPU, cuda.MIN_QUERIES_FOR_SPLIT_PRODUCT)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("kernel", "output_index", "result"),
    [
        ("softmax_bfloat16", -2, "losses"),
        ("column_sums_bfloat16", -1, "bias gradients"),
        ("rank_scores", -1, "ranks"),
        ("top_k_by_dots", -1, "top-k ids of 3 queries"),
        ("best_scores", -1, "top-k scores of 5 queries"),
    ],
)
def test_a_wrong_kernel_fails(kernel, output_index, result):
    with pytest.raises(KgfastError, match=f"self-test on cpu: the {result} differ"):
        run_self_test(create_faulty_backend(kernel, output_index), CPU, 16)


@pytest.fixture
def simulate_gpu(monkeypatch):
    """simulate_gpu(backend) makes that back end the machine's one GPU."""

    def simulate_gpu(backend):
        for name, value in (("is_available", True), ("current_device", 0), ("device_count", 1)):
            monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
        monkeypatch.setattr(runtime, "get_cuda_unavailable_reason", lambda: None)
        monkeypatch.setattr(runtime, "get_cuda_backend", lambda _: run_self_test(backend, CPU, 16))
        monkeypatch.setattr(device_selection, "get_free_bytes", lambda _: 10**11)
        device_selection._log_once.cache_clear()

    return simulate_gpu


def test_a_gpu_that_passes_is_used(simulate_gpu):
    simulate_gpu(SimulatedCuda())
    assert device_selection.select_device(10**6, lambda: 0) == torch.device("cuda:0")
    assert runtime.resolve_device("cuda") == torch.device("cuda:0")


def test_after_a_mismatch_auto_stays_on_the_cpu_and_cuda_is_an_error(simulate_gpu, caplog):
    simulate_gpu(create_faulty_backend("rank_scores"))
    with caplog.at_level(logging.INFO, "kgfast"):
        assert device_selection.select_device(10**6, lambda: 0) == CPU
    assert "Training on the CPU" in caplog.text and "the ranks differ" in caplog.text
    with pytest.raises(KgfastError, match="failed their self-test"):
        runtime.resolve_device("cuda")


def test_auto_logs_why_the_kernels_are_missing(simulate_gpu, monkeypatch, caplog):
    simulate_gpu(None)
    monkeypatch.setattr(
        runtime, "get_cuda_unavailable_reason", lambda: "nvcc could not compile the kernels"
    )
    with caplog.at_level(logging.INFO, "kgfast"):
        assert device_selection.select_device(10**6, lambda: 0) == CPU
    assert "nvcc could not compile" in caplog.text
