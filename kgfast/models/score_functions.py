"""The two forms in which a model gives scores: factorized and dense. Higher is better."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Decoder(NamedTuple):
    """The candidates that query embeddings are scored against.

    Attributes:
        vectors: [candidates, width]
        bias: [candidates], only for the metric "dot".
        metric: "dot" scores `query @ vectors.T + bias`. "l1" and "l2" score minus that distance,
            and "l2+l2" minus the sum of the L2 distances of the two halves of the columns.
    """

    vectors: Tensor
    bias: Tensor | None = None
    metric: str = "dot"

    def compute_scores(self, query: Tensor) -> Tensor:
        """Returns the scores [rows, candidates] of `query` [rows, width]."""
        if self.metric == "dot":
            return nn.functional.linear(query, self.vectors, self.bias)
        norms = [int(part[1]) for part in self.metric.split("+")]
        chunks = zip(
            query.chunk(len(norms), 1), self.vectors.chunk(len(norms), 1), norms, strict=True
        )
        return reduce(Tensor.add_, (torch.cdist(*chunk) for chunk in chunks)).neg_()

    def compute_dot_bias(self) -> Tensor | None:
        """Returns the bias [candidates] with which dot products rank as "dot" or "l2" does."""
        if self.metric == "dot":
            return self.bias
        return self.vectors.detach().norm(dim=1).square_().mul_(-0.5)


class FactorizedScoreFunction(NamedTuple):
    """Scores that the ranking kernels compute from query embeddings and a `Decoder`.

    Attributes:
        encode: maps two id tensors [rows] to query embeddings [rows, width]. They are entities and
            relations, or for relation prediction heads and tails.
        decoder: the candidates, or a function of the relation id if they depend on it.
    """

    encode: Callable[[Tensor, Tensor], Tensor]
    decoder: Decoder | Callable[[int], Decoder]


class DenseScoreFunction(NamedTuple):
    """Scores that the model computes itself, for all entities.

    Attributes:
        score: maps entity ids [rows] and one relation id to float32 scores [rows, entity_count].
        device: the device of both tensors.
    """

    score: Callable[[Tensor, int], Tensor]
    entity_count: int
    device: torch.device


ScoreFunction = FactorizedScoreFunction | DenseScoreFunction
