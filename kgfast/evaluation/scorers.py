"""The `Scorer` protocol, and its implementations for a model in one process.

A *pair* is the known part of a query: (entity, relation or inverse) for entity prediction, and
(head, tail) for relation prediction. An *answer* is the id that completes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.rows import (
    AnswerIndex,
    Ids,
    Mask,
    RaggedArray,
    compute_row_keys,
    find_run_starts,
    find_sorted_indices,
)
from kgfast.models import (
    Decoder,
    DenseScoreFunction,
    FactorizedScoreFunction,
    GraphContext,
    Predictor,
)

# Each op call reads and packs all candidates, so batches are large.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8192, 81920
_MAX_DENSE_SCORE_COUNT = 2**24
# A candidate set is gathered into its own matrix if there are this many times more entities.
_NARROWING_FACTOR = 8


class Scorer(Protocol):
    """What evaluation, calibration and prediction need from a model. Higher scores are better."""

    def score_triples(self, triples: Ids) -> np.ndarray:
        """Returns the [n] float32 scores of `triples`, [n, 3]: a pair and then its answer."""

    def compute_ranks(
        self, pairs: Ids, targets: RaggedArray, known: RaggedArray | None
    ) -> np.ndarray:
        """Ranks each pair's targets among its candidates.

        Args:
            pairs: [n, 2].
            targets: n rows of answers to rank.
            known: n rows of answers to filter out, or None for raw ranks.

        Returns:
            The rank, from 1, of each of `targets.ids`. Ties take the mean rank.
        """

    def select_top_k(
        self, pairs: Ids, k: int, known: RaggedArray | None, allowed: Mask
    ) -> tuple[np.ndarray, Ids]:
        """Finds each pair's best answers.

        Args:
            pairs: [n, 2].
            k: The number of answers. It is clipped to `len(allowed)`.
            known: n rows of answers to filter out, or None.
            allowed: [answers], which ids may be returned.

        Returns:
            Scores and ids, both [n, k] and best first, padded with -inf and -1.
        """


class _Batch(NamedTuple):
    """Pairs that share a decoder and a candidate set.

    Attributes:
        rows: [n], their indices among all pairs.
        queries: [n, width] query vectors. Without a `decoder`, [n, answers] scores.
    """

    rows: Ids
    queries: Tensor
    decoder: Decoder | None


class _BatchedScorer(ABC):
    """Ranks with the ranking ops, on the batches that a subclass produces."""

    candidates: CandidateSets | None

    @abstractmethod
    def _iterate_batches(self, pairs: Ids) -> Iterator[_Batch]: ...

    @torch.no_grad()
    def compute_ranks(
        self, pairs: Ids, targets: RaggedArray, known: RaggedArray | None
    ) -> np.ndarray:
        """See `Scorer`."""
        ranks = np.empty(len(targets.ids))
        for rows, queries, decoder in self._iterate_batches(pairs):
            relation, batch_targets = pairs[rows[0], 1], targets.take(rows)
            subset, decoder = self._narrow_decoder(relation, decoder, batch_targets.ids)
            target_ids, target_offsets = _convert_ragged(batch_targets, subset, queries.device)
            known_ids, known_offsets = _convert_known(known, rows, subset, queries.device)
            queries, vectors, bias, metric = _get_operands(queries, decoder)
            batch_ranks = ops.filtered_rank(
                queries,
                vectors,
                target_ids,
                bias,
                target_offsets=target_offsets,
                known=known_ids,
                known_offsets=known_offsets,
                allowed=self._create_mask(relation, None, subset, queries.device),
                metric=metric,
            )
            ranks[targets.get_value_indices(rows)[0]] = batch_ranks.cpu().numpy()
        return ranks

    @torch.no_grad()
    def select_top_k(
        self, pairs: Ids, k: int, known: RaggedArray | None, allowed: Mask
    ) -> tuple[np.ndarray, Ids]:
        """See `Scorer`."""
        k = min(k, len(allowed))
        scores, ids = np.empty((len(pairs), k), np.float32), np.empty((len(pairs), k), np.int64)
        for rows, queries, decoder in self._iterate_batches(pairs):
            relation = pairs[rows[0], 1]
            subset, decoder = self._narrow_decoder(relation, decoder, np.arange(k))  # >= k rows
            known_ids, known_offsets = _convert_known(known, rows, subset, queries.device)
            queries, vectors, bias, metric = _get_operands(queries, decoder)
            top_scores, top_ids = ops.top_k(
                queries,
                vectors,
                k,
                bias,
                known=known_ids,
                known_offsets=known_offsets,
                allowed=self._create_mask(relation, allowed, subset, queries.device),
                metric=metric,
            )
            if decoder is not None and decoder.metric == "l2":
                top_scores, top_ids = _rescore_l2(queries, decoder.vectors, top_ids)
            scores[rows], ids[rows] = top_scores.cpu().numpy(), top_ids.cpu().numpy()
            if subset is not None:
                ids[rows] = np.append(subset, -1)[ids[rows]]
        return scores, ids

    def _narrow_decoder(
        self, relation: int, decoder: Decoder | None, extra_ids: Ids
    ) -> tuple[Ids | None, Decoder | None]:
        """For a small candidate set, returns the ascending ids of its members and of `extra_ids`,
        and a decoder of only these. Otherwise returns None and `decoder`."""
        if self.candidates is None or decoder is None:
            return None, decoder
        members = self.candidates.get_members(relation)
        if _NARROWING_FACTOR * (len(members) + len(extra_ids)) > len(decoder.vectors):
            return None, decoder
        subset = np.union1d(members, extra_ids)
        rows = torch.tensor(subset, device=decoder.vectors.device)
        bias = None if decoder.bias is None else decoder.bias[rows]
        return subset, Decoder(decoder.vectors[rows], bias, decoder.metric)

    def _create_mask(
        self, relation: int, allowed: Mask | None, subset: Ids | None, device: torch.device
    ) -> Tensor | None:
        """Intersects `allowed` with the relation's candidates, and indexes it by `subset`."""
        if self.candidates is not None:
            is_candidate = self.candidates.create_relation_mask(relation)
            allowed = is_candidate if allowed is None else is_candidate & allowed
        if allowed is None:
            return None
        return torch.tensor(allowed if subset is None else allowed[subset], device=device)


@dataclass
class FactorizedScorer(_BatchedScorer):
    """Scores query vectors against a candidate matrix, without storing all the scores.

    Attributes:
        function: Encodes pairs, and gives the candidate matrix.
        candidates: Restricts each relation's answers. None allows all.
    """

    function: FactorizedScoreFunction
    candidates: CandidateSets | None = None

    @torch.no_grad()
    def score_triples(self, triples: Ids) -> np.ndarray:
        """See `Scorer`. Sums are in float64, so a score does not depend on its batch."""
        scores = np.empty(len(triples), np.float32)
        for rows, queries, decoder in self._iterate_batches(triples[:, :2]):
            assert decoder is not None
            answers = torch.tensor(triples[rows, 2], device=queries.device)
            scores[rows] = (
                _score_row_pairs(queries.double(), decoder, answers).float().cpu().numpy()
            )
        return _check_finite(scores)

    def _iterate_batches(self, pairs: Ids) -> Iterator[_Batch]:
        keys, source = pairs[:, 1], self.function.decoder
        if isinstance(source, Decoder):
            keys = 0 * keys if self.candidates is None else self.candidates.sets[keys]
        for group in _group_indices(keys):
            decoder = source if isinstance(source, Decoder) else source(int(pairs[group[0], 1]))
            batch_size = _CPU_BATCH_SIZE if decoder.vectors.is_cpu else _GPU_BATCH_SIZE
            if decoder.metric == "l2+l2":
                batch_size = max(1, _MAX_DENSE_SCORE_COUNT // len(decoder.vectors))
            for rows in np.split(group, range(batch_size, len(group), batch_size)):
                columns = torch.tensor(pairs[rows].T.copy(), device=decoder.vectors.device)
                yield _Batch(rows, self.function.encode(*columns), decoder)


@dataclass
class DenseScorer(_BatchedScorer):
    """Ranks [queries, entities] score matrices, on the device that computes them.

    Attributes:
        function: Computes the scores of one relation's queries.
        candidates: Restricts each relation's answers. None allows all.
    """

    function: DenseScoreFunction
    candidates: CandidateSets | None = None

    @torch.no_grad()
    def score_triples(self, triples: Ids) -> np.ndarray:
        """See `Scorer`. A pair is scored once, however many triples have it."""
        index = AnswerIndex(triples)
        answers = index.get_answers(index.pairs)
        scores = np.empty(len(answers.ids), np.float32)
        for rows, matrix, _ in self._iterate_batches(index.pairs):
            batch = answers.take(rows)
            batch_scores = matrix[batch.get_row_ids(), batch.ids]
            scores[answers.get_value_indices(rows)[0]] = batch_scores.float().cpu().numpy()
        return _check_finite(scores)[np.unique(compute_row_keys(triples), return_inverse=True)[1]]

    def _iterate_batches(self, pairs: Ids) -> Iterator[_Batch]:
        batch_size = max(1, _MAX_DENSE_SCORE_COUNT // self.function.entity_count)
        for group in _group_indices(pairs[:, 1]):
            for rows in np.split(group, range(batch_size, len(group), batch_size)):
                entities = torch.tensor(pairs[rows, 0], device=self.function.device)
                yield _Batch(rows, self.function.score(entities, int(pairs[rows[0], 1])), None)


def create_scorer(
    function: FactorizedScoreFunction | DenseScoreFunction, candidates: CandidateSets | None = None
) -> Scorer:
    """Returns the scorer for a score function. `candidates` restricts each relation's answers."""
    if isinstance(function, DenseScoreFunction):
        return DenseScorer(function, candidates)
    return FactorizedScorer(function, candidates)


@torch.no_grad()
def create_entity_scorer(network: Predictor, context: GraphContext) -> Scorer:
    """Returns a scorer of (entity, relation) pairs for the current weights of `network`."""
    return create_scorer(network.eval().create_score_function(context), context.graph.candidates)


@torch.no_grad()
def create_relation_scorer(network: Predictor) -> Scorer | None:
    """Returns a scorer of (head, tail) pairs, or None if `network` does not predict relations."""
    function = network.eval().create_relation_score_function()
    return None if function is None else create_scorer(function)


def _check_finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise FloatingPointError("a score is NaN or infinite")
    return scores


def _group_indices(keys: Ids) -> list[Ids]:
    """Returns the indices of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, find_run_starts(keys[order]))[1:]


def _score_row_pairs(queries: Tensor, decoder: Decoder, answers: Tensor) -> Tensor:
    """Returns the [n] scores of `queries[i]` with `answers[i]`."""
    vectors, bias, metric = decoder
    if metric == "dot":
        return (queries * vectors[answers]).sum(1) + (0 if bias is None else bias[answers])
    differences = (queries - vectors[answers]).unflatten(1, (metric.count("l"), -1))
    return -differences.norm(int(metric[1]), dim=2).sum(1)


def _rescore_l2(queries: Tensor, vectors: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Recomputes and sorts the distances, since |q|^2 - 2 q.v + |v|^2 cancels for small ones."""
    column_count = max(1, _MAX_DENSE_SCORE_COUNT // queries.numel())
    distances = [(queries[:, None] - vectors[x]).norm(dim=2) for x in ids.split(column_count, 1)]
    scores = torch.cat(distances, 1).neg_().masked_fill_(ids < 0, -torch.inf)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return scores, ids.gather(1, order)


def _convert_ragged(
    ragged: RaggedArray, subset: Ids | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns ids and offsets as tensors. With `subset`, the ids become indices into it."""
    if subset is not None:
        indices = find_sorted_indices(subset, ragged.ids)
        ragged = RaggedArray(indices, ragged.offsets).filter(indices >= 0)
    return torch.tensor(ragged.ids, device=device), torch.tensor(ragged.offsets, device=device)


def _convert_known(
    known: RaggedArray | None, rows: Ids, subset: Ids | None, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if known is None else _convert_ragged(known.take(rows), subset, device)


def _get_operands(
    queries: Tensor, decoder: Decoder | None
) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    """Returns the ranking ops' `query`, `candidates`, `bias` and `metric`.

    An L2 distance ranks as a dot product with a bias. A sum of two needs dense scores.
    """
    if decoder is None or decoder.metric == "l2+l2":
        return queries if decoder is None else decoder.compute_scores(queries), None, None, "dot"
    if decoder.metric == "l1":
        return queries, decoder.vectors, None, "l1"
    return queries, decoder.vectors, decoder.compute_dot_bias(), "dot"
