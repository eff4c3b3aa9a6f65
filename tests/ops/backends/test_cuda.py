"""What only a GPU can show: streams, graph capture and the deferred index check."""

import pytest
import torch

from kgfast import ops
from tests.ops import test_cross_entropy, test_ssme
from tests.ops.references import assert_near

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def test_kernels_wait_for_the_current_stream(device):
    x, w, target, b = test_cross_entropy.create_inputs(device)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        torch.cuda._sleep(10**8)
        loss = ops.linear_cross_entropy(late.copy_(x), w, target, b)
    stream.synchronize()
    assert_near([loss], [test_cross_entropy.compute_reference(x, w, target, b)])


@torch.no_grad()
def test_a_replay_reads_new_inputs_and_survives_a_bad_index(device):
    weights, first, second, target = test_ssme.create_inputs(device)
    seed = first.new_zeros(1)

    def loss():
        return ops.ssme_loss(weights, first, second, target, input_dropout=0.5, seed=seed)

    before, graph = loss(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = loss()
    seed += 1
    graph.replay()
    assert captured != before
    assert_near([captured], [loss()])
    first[0] = 99
    graph.replay()
    with pytest.raises(IndexError, match="index 99"):
        ops.check_indices()
    first[0] = 0
    assert loss().isfinite()


def test_ranks_ignore_the_programs_tf32_setting(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    candidates = torch.zeros(256, 64, device=device)
    candidates[:, 0] = 1 + torch.arange(256, device=device) * 2**-20
    best = ops.top_k(torch.ones(128, 64, device=device), candidates, 2)[1]
    assert best[0].tolist() == [255, 254]
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_many_queries_are_ranked_with_float32_precision(device):
    query, candidates = torch.randn(700, 300, device=device), torch.randn(9001, 300, device=device)
    candidates[[4000, 9000]] = candidates[0].clone()
    exact = query.double() @ candidates.double().T
    scores, ids = ops.top_k(query, candidates, 50)
    error = (scores - exact.gather(1, ids)).abs().max()
    assert error <= 2 * (query @ candidates.T - exact).abs().max()
    copies = torch.tensor([0, 4000, 9000], device=device)
    ranks = [ops.filtered_rank(query, candidates, copy.expand(700)) for copy in copies]
    assert ranks[0].equal(ranks[1]) and ranks[0].equal(ranks[2])


def test_tensors_on_two_devices_are_refused(device):
    x, w, target, b = test_cross_entropy.create_inputs(device)
    with pytest.raises(ValueError, match="target is on cpu"):
        ops.linear_cross_entropy(x, w, target.cpu(), b)
