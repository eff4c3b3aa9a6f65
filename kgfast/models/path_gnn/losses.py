"""A path GNN's losses, over scores that are sparse where a query has reached few nodes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kgfast.nn.query_graph import FrontierIndex

_EXCLUDED = -1e30
_ADVERSARIAL_TEMPERATURE = 0.5


class PathScores(NamedTuple):
    """A node's score is its prior, plus its entry of `values` if the query has reached it.

    Attributes:
        reached: the reached (query, node) pairs.
        values: [rows]
        priors: [queries, nodes], or None for zeros.
        shape: the numbers of queries and of nodes.
    """

    reached: FrontierIndex
    values: Tensor
    priors: Tensor | None
    shape: tuple[int, int]

    def to_dense(self) -> Tensor:
        """Returns [queries, nodes]. It overwrites `priors`."""
        scores = self.values.new_zeros(self.shape) if self.priors is None else self.priors
        return scores.view(-1).index_add_(0, self.reached.keys, self.values).view(self.shape)


def sample_gradient(gradient: Tensor, samples: float) -> Tensor:
    """Keeps each entry g with probability min(1, `samples` * |g|), and divides it by that.

    The estimate is unbiased, and the CPU's backward kernels skip the rows that become zero.
    """
    probabilities = gradient.abs().mul_(samples).clamp_(max=1)
    is_dropped = torch.rand_like(gradient) >= probabilities
    return (gradient / probabilities).masked_fill_(is_dropped, 0)


def compute_softmax_losses(
    scores: PathScores, answers: Tensor, known: tuple[Tensor, Tensor]
) -> Tensor:
    """Returns each query's cross-entropy for `answers` [queries].

    `known` lists the queries and nodes of other true answers, which take no part. Without priors,
    the unreached nodes are only counted, so the cost does not depend on the graph's size.
    """
    if scores.priors is not None:
        logits = scores.to_dense()
        logits[known] = _EXCLUDED
        return F.cross_entropy(logits, answers, reduction="none")
    index, (query_count, node_count) = scores.reached, scores.shape
    found, known_rows = index.find_rows(known[1], known[0])
    values = scores.values.index_fill(0, known_rows, _EXCLUDED)
    reached, all_known, reached_known = (
        queries.bincount(minlength=query_count)
        for queries in (index.queries, known[0], known[0][found])
    )
    log_unreached = (node_count - reached - (all_known - reached_known)).float().log()
    maxima = log_unreached.scatter_reduce(0, index.queries, values.detach(), "amax")
    exponentials = (values - maxima.index_select(0, index.queries)).exp()
    totals = (log_unreached - maxima).exp().index_add(0, index.queries, exponentials)
    queries, answer_rows = index.find_rows(answers)
    return (maxima + totals.log()).index_add(0, queries, values[answer_rows], alpha=-1)


def compute_adversarial_losses(
    scores: PathScores, answers: Tensor, known: tuple[Tensor, Tensor], negative_count: int
) -> Tensor:
    """Returns each query's logistic loss with self-adversarial negatives (Sun et al. 2019).

    The other arguments are those of `compute_softmax_losses`.
    """
    logits = scores.to_dense()
    # A query for which every node is true must still draw something.
    probabilities = torch.ones_like(logits).scatter_(1, answers[:, None], 1e-20)
    probabilities[known] = 1e-20
    negatives = logits.gather(1, probabilities.multinomial(negative_count, replacement=True))
    weights = (negatives.detach() / _ADVERSARIAL_TEMPERATURE).softmax(1)
    positive_losses = F.softplus(-logits.gather(1, answers[:, None])[:, 0])
    return (positive_losses + (weights * F.softplus(negatives)).sum(1)) / 2
