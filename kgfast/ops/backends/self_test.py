"""Checks a GPU's kernels against plain torch on the CPU, before their first use on that device."""

import torch
from torch import Tensor

from kgfast.errors import KgfastError
from kgfast.ops.backends.base import Backend
from kgfast.ops.backends.kernels import Gradients, Ragged, RowLosses, Sampling, Targets

# Not multiples of a warp or of a vector load, so that the kernels' tails run too.
_CLASS_COUNT, _WIDTH = 299, 12
# Top-k splits this many candidates into two chunks. 3 queries select the fused dot-product kernel,
# and 5 select cuBLAS's product.
_CANDIDATE_COUNT, _K, _TOP_K_QUERY_COUNTS = 2051, 7, (3, 5)
# Relative to a result's norm. bfloat16 products cause about a tenth of this.
_TOLERANCE = 0.03


def run_self_test(backend: Backend, device: torch.device, query_count: int) -> None:
    """Computes a fused loss with its gradients, a ranking and top-k.

    Args:
        backend: the back end under test.
        device: where its tensors are.
        query_count: the number of queries, which selects the back end's code path.

    Raises:
        KgfastError: if a kernel fails, or a result differs from torch's.
    """
    # Multiples of 2^-9 within [-1, 1]: every score is exact in float32, in any order of summation.
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        query, candidates, bias = (
            torch.randint(-512, 513, shape, generator=generator).float() / 512
            for shape in ((query_count, _WIDTH), (_CANDIDATE_COUNT, _WIDTH), (_CLASS_COUNT,))
        )
        target = torch.randint(_CLASS_COUNT, (query_count, 1), generator=generator)
    inputs = (query, candidates, bias, target)
    try:
        actual = _run_kernels(backend, *(tensor.to(device) for tensor in inputs))
    except (RuntimeError, IndexError, FloatingPointError) as error:
        raise KgfastError(
            f"kgfast's kernels failed their self-test on {device}: {error}"
        ) from error
    for name, expected in _compute_reference(*inputs).items():
        relative_error = float((actual[name].cpu() - expected).norm() / expected.norm())
        if not relative_error <= (0 if name.startswith(("ranks", "top-k")) else _TOLERANCE):
            raise KgfastError(
                f"kgfast's kernels failed their self-test on {device}: the {name} differ from "
                f"torch's, with a relative error of {relative_error:.2g}."
            )


def _run_kernels(
    backend: Backend, query: Tensor, candidates: Tensor, bias: Tensor, target: Tensor
) -> dict[str, Tensor]:
    query_count, weight = len(query), candidates[:_CLASS_COUNT]
    # Inputs are copied from the CPU, since each torch kernel takes milliseconds to load on a GPU.
    row_weights = torch.ones(query_count, dtype=torch.float32, device="cpu").to(query.device)
    offsets = torch.arange(query_count + 1, device="cpu").to(query.device)
    losses = RowLosses(query.new_empty(query_count), query.new_empty(query_count))
    d_query, d_weight, d_bias = map(torch.empty_like, (query, weight, bias))
    targets, gradients = Targets(target, -1, row_weights, 0.0), Gradients(d_query, d_weight, d_bias)
    backend.compute_softmax_loss(query, weight, bias, targets, losses, gradients, Sampling(), True)
    ranks = query.new_empty(query_count, dtype=torch.float64)
    backend.compute_ranks(
        query, weight, False, (bias, None, Ragged()), Ragged(offsets, target[:, 0]), ranks
    )
    top_k_results = {
        f"top-k {name} of {count} queries": result
        for count in _TOP_K_QUERY_COUNTS
        for name, result in zip(
            ("scores", "ids"),
            backend.select_top_k(query[:count], candidates, False, (None, None, Ragged()), _K),
            strict=True,
        )
    }
    backend.check_faults()
    return top_k_results | {
        "losses": losses.loss,
        "query gradients": d_query,
        "weight gradients": d_weight,
        "bias gradients": d_bias,
        "ranks": ranks,
    }


def _compute_reference(
    query: Tensor, candidates: Tensor, bias: Tensor, target: Tensor
) -> dict[str, Tensor]:
    """In float64, which autocast leaves alone, and without autograd, which may be off."""
    query, weight = query.double(), candidates[:_CLASS_COUNT].double()
    best = (query[: max(_TOP_K_QUERY_COUNTS)] @ candidates.double().T).sort(
        dim=1, descending=True, stable=True
    )
    scores = query @ weight.T + bias
    target_scores = scores.gather(1, target)
    d_scores = scores.softmax(1) - torch.zeros_like(scores).scatter_(1, target, 1.0)
    higher_count, tie_count = (scores > target_scores).sum(1), (scores == target_scores).sum(1)
    return {
        "losses": scores.logsumexp(1) - target_scores[:, 0],
        "query gradients": d_scores @ weight,
        "weight gradients": d_scores.T @ query,
        "bias gradients": d_scores.sum(0),
        "ranks": higher_count + (tie_count + 1) / 2,
    } | {
        f"top-k {name} of {count} queries": result[:count, :_K].double()
        for count in _TOP_K_QUERY_COUNTS
        for name, result in zip(("scores", "ids"), best, strict=True)
    }
