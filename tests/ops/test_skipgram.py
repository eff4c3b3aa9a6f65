import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast import ops


def estimate_gradient(device, inputs, outputs, sentences, noise, lr, **options):
    """At a tiny rate the steps add up to the rate times the gradient at the start."""
    tables = [table.clone().to(device) for table in (inputs, outputs)]
    noise = ops.alias_table(noise.to(device))
    ops.skipgram(*tables, sentences.to(device), noise, lr=lr, **options)
    return [
        (table.cpu() - start) / lr for table, start in zip(tables, (inputs, outputs), strict=True)
    ]


def compute_expected_gradient(inputs, outputs, sentences, noise, window, negatives):
    """Of word2vec's log-likelihood, with its random window and negatives averaged out."""
    inputs, outputs = (table.double().requires_grad_() for table in (inputs, outputs))
    pairs = torch.zeros(len(inputs), len(inputs), dtype=torch.float64)
    for gap in range(1, min(window + 1, sentences.shape[1])):
        left, right = (
            part[sentences[:, gap:] >= 0] for part in (sentences[:, :-gap], sentences[:, gap:])
        )
        pairs.index_put_((left, right), pairs.new_tensor(1 - (gap - 1) / window), accumulate=True)
    pairs, scores = pairs + pairs.T, inputs @ outputs.T
    negative_weights = negatives * pairs.sum(1, keepdim=True) * noise / noise.sum()
    likelihood = pairs * scores.sigmoid().log() + negative_weights * (-scores).sigmoid().log()
    return torch.autograd.grad(likelihood.sum(), (inputs, outputs))


@given(st.integers(1, 70), st.integers(1, 11), st.integers(1, 40), st.integers(1, 5))
def test_gradient_where_nothing_is_random(backend, width, length, negatives, reuse):
    torch.manual_seed(0)
    inputs, outputs = torch.randn(2, 9, width) / width**0.5
    sentences = torch.randint(8, (2, length))
    sentences[1, length // 2 :] = -1
    problem = (inputs, outputs, sentences, torch.eye(9)[8])
    options = {"window": 1, "negatives": negatives}
    actual = estimate_gradient(backend, *problem, 2e-4 / negatives, reuse=reuse, **options)
    for estimate, exact in zip(actual, compute_expected_gradient(*problem, **options), strict=True):
        assert (estimate - exact).norm() <= 0.02 * exact.norm() + 0.01 * negatives  # rounding


@pytest.mark.parametrize("reuse", [1, 4])
def test_mean_gradient_is_word2vecs(backend, reuse):
    inputs, outputs = torch.randn(2, 12, 6) / 3
    problem = (inputs, outputs, torch.randint(12, (400, 23)), torch.arange(12.0))
    options = {"window": 9, "negatives": 3}
    actual = estimate_gradient(backend, *problem, 2e-6, reuse=reuse, **options)
    for estimate, exact in zip(actual, compute_expected_gradient(*problem, **options), strict=True):
        assert (estimate - exact).norm() <= 0.08 * exact.norm()


def train_embeddings(device, sentences, chunk_count=1, seed=0, **options):
    torch.manual_seed(1)
    inputs, outputs = (
        (torch.rand(2000, 16) - 0.5).to(device) / 8,
        torch.zeros(2000, 16, device=device),
    )
    noise = ops.alias_table(torch.ones(2000, device=device))
    for number, chunk in enumerate(sentences.to(device).chunk(chunk_count)):
        ops.skipgram(inputs, outputs, chunk, noise, seed=seed, first=number * len(chunk), **options)
    return inputs.cpu()


def test_co_occurring_words_get_similar_embeddings(device, threads):
    threads(2)
    topics = torch.arange(8000) % 20
    sentences = topics[:, None] * 100 + torch.randint(100, (8000, 20))
    units = torch.nn.functional.normalize(train_embeddings(device, sentences))
    nearest = (units @ units.T).fill_diagonal_(-1).argmax(1)
    assert torch.equal(nearest // 100, torch.arange(2000) // 100)


def test_one_thread_is_deterministic_for_any_chunking(threads):
    threads(1)
    sentences = torch.randint(2000, (600, 30))
    assert torch.equal(
        train_embeddings("cpu", sentences), train_embeddings("cpu", sentences, chunk_count=3)
    )
    assert not torch.equal(
        train_embeddings("cpu", sentences), train_embeddings("cpu", sentences, seed=1)
    )


@pytest.mark.parametrize("bad", [-1, -2, 2000, 2**32 + 1])
def test_bad_ids_are_named(backend, bad):  # -1 pads only the end
    with pytest.raises(IndexError, match=rf"{bad} is outside the range \[0, 2000\)"):
        train_embeddings(backend, torch.tensor([[0, bad, 1]]))


def test_bad_arguments_are_refused(backend):
    for options in ({"window": 0}, {"negatives": 0}, {"reuse": 0}, {"lr": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(options))):
            train_embeddings(backend, torch.tensor([[0, 1]]), **options)
