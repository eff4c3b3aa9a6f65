"""Losses and ranks from a whole matrix of scores."""

import torch
import torch.nn.functional as F


def use_mixed_precision(device, enabled=True):
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def has_fast_bfloat16(device):
    """Without hardware for it, autocast is tens of times slower than float32."""
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def plain(x, w, target, b):
    return F.cross_entropy(F.linear(x, w, b), target)


def chunked(rows):
    def loss(x, w, target, b):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
        return F.linear_cross_entropy(x, w, target, linear_bias=b, options=options)

    return loss


def compute_plain_ranks(queries, candidates, bias, targets, filters, batch=1024):
    """`filters` holds each batch's (rows, columns) of known answers, made beforehand."""
    ranks = []
    for query, target, known in zip(
        queries.split(batch), targets.split(batch), filters, strict=True
    ):
        scores = torch.addmm(bias, query, candidates.T)
        own = scores.gather(1, target[:, None])
        scores[known] = -torch.inf
        above = (scores > own).sum(1, dtype=torch.int32)
        ranks.append(1 + (above + (scores >= own).sum(1, dtype=torch.int32)) / 2)
    return torch.cat(ranks)
