"""Each op in a few lines of plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

BAD_IDS = [-1, 7, 2**32 + 1]  # for tables of 7 rows


def compute_gradients(loss, inputs):
    return torch.autograd.grad(loss, [tensor for tensor in inputs if tensor is not None])


def assert_near(actual, expected, tolerance=2e-5):
    """`tolerance` is relative to the largest expected magnitude, as rounding in a sum is."""
    for a, e in zip(actual, expected, strict=True):
        scale = max(1e-3, e.abs().max().item()) if e.numel() else 1
        torch.testing.assert_close(a.double(), e.double(), rtol=0, atol=tolerance * scale)


def _to_complex(x):
    return torch.complex(*x.chunk(2, dim=-1))


def ssme_query(w, first, second, masks=(1, 1, 1)):
    x1, x2 = w.first[first] * masks[0], w.second[second] * masks[1]
    sequence = torch.stack([x1, x2])
    for input_weight, recurrent, bias in w.get_layers():
        gate_rows, k = recurrent.shape
        layer_class = {1: partial(nn.RNN, nonlinearity="relu"), 3: nn.GRU, 4: nn.LSTM}
        parameters = {"weight_ih_l0": input_weight, "weight_hh_l0": recurrent}
        parameters |= {"bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
        layer = layer_class[gate_rows // k](input_weight.shape[1], k)
        with torch.backends.cudnn.flags(enabled=False):  # whose products are TF32
            sequence = torch.func.functional_call(layer, parameters, sequence)[0]
    query = sequence[1] * masks[2]
    if w.projection is not None:
        query = F.linear(query, w.projection)
    if w.gate is not None:
        gated = _to_complex(x1) * _to_complex(w.gate[second]).conj()
        query = query + torch.cat([gated.real, gated.imag], dim=1)
    return query


def ssme_loss(w, first, second, target, label_smoothing=0.0, n3=0.0, masks=(1, 1, 1)):
    """One softmax row per target, with no grouping."""
    rows, slots = (target >= 0).nonzero().T
    answers = target[rows, slots]
    scores = F.linear(ssme_query(w, first, second, masks)[rows], w.decoder, w.decoder_bias)
    loss = F.cross_entropy(scores, answers, label_smoothing=label_smoothing)
    if n3:
        for factor in (w.first[first[rows]], w.gate[second[rows]], w.decoder[answers]):
            loss = loss + n3 * _to_complex(factor).abs().pow(3).sum() / len(rows)
    return loss


def compute_filtered_scores(query, candidates, bias, known, allowed):
    scores = F.linear(query.double(), candidates.double(), bias.double())
    return scores, scores.masked_fill(known | ~allowed, -torch.inf)


def filtered_rank(query, candidates, bias, known, allowed, rows, target):
    scores, competitors = compute_filtered_scores(query, candidates, bias, known, allowed)
    competitors = competitors[rows].scatter(1, target[:, None], -torch.inf)
    target_scores = scores[rows, target][:, None]
    return (
        1
        + (competitors > target_scores).sum(1)
        + (competitors == target_scores).sum(1).double() / 2
    )


def top_k(query, candidates, bias, known, allowed, k):
    competitors = F.pad(
        compute_filtered_scores(query, candidates, bias, known, allowed)[1],
        (0, k),
        value=-torch.inf,
    )
    scores, ids = (part[:, :k] for part in competitors.sort(descending=True, stable=True))
    return scores.float(), ids.masked_fill(scores == -torch.inf, -1)
