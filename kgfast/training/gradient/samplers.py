"""Batch samplers, which divide the training triples into batches of one shape on the device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kgfast.config import GradientSettings
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import AnswerIndex, RaggedArray, concatenate_ranges
from kgfast.errors import KgfastError
from kgfast.models import Batch, NegativeSamples
from kgfast.ops import NO_TARGET
from kgfast.training.gradient.sparse_mask import SparseMask

# Up to this many sets times entities, the candidate sets are kept as one dense mask.
MAX_DENSE_MASK_SIZE = 2**24


def _fits_dense_mask(candidates: CandidateSets) -> bool:
    return len(candidates.arrays) * candidates.entity_count <= MAX_DENSE_MASK_SIZE


class _EpochOrder:
    """[batches, batch size] item indices. Each item occurs once, or in proportion to its weight."""

    def __init__(
        self, count: int, shape: tuple[int, int], weights: np.ndarray | None, device: torch.device
    ) -> None:
        self._count, self._cumulative_weights = count, None
        dtype = torch.int32 if count < 2**31 else torch.int64
        self._items = torch.zeros(shape, dtype=dtype, device=device)
        if weights is not None:
            if not weights.any():
                raise KgfastError("Every training triple has the weight 0.")
            self._cumulative_weights = torch.from_numpy(weights).to(device, torch.float64).cumsum(0)

    def shuffle(self, generator: torch.Generator) -> None:
        items, count, device = self._items.view(-1), self._count, self._items.device
        if len(items) >= count:  # in place, for large graphs
            shuffled = torch.randperm(count, generator=generator, out=items[:count])
            items[count:] = shuffled[torch.arange(len(items) - count, device=device) % count]
        else:
            items.copy_(torch.randperm(count, generator=generator, device=device)[: len(items)])
        if (cumulative := self._cumulative_weights) is not None:  # systematic resampling
            offset = torch.rand(1, generator=generator, device=device).double()
            points = (items + offset) * (cumulative[-1] / count)
            items.copy_(torch.searchsorted(cumulative, points, right=True).clamp_(max=count - 1))

    def get_items(self, batch_indices: Tensor) -> Tensor:
        return self._items.index_select(0, batch_indices % len(self._items)).view(-1)


class BatchSampler(ABC):
    """Creates the batches of an epoch from indices on the device, so a CUDA graph can advance them.

    Attributes:
        batch_count: the number of batches in an epoch, a multiple of `batches_per_step`.
        generator: the source of the shuffles, which a checkpoint saves.
    """

    batch_count: int

    def __init__(
        self, graph: KnowledgeGraph, seed: int, device: torch.device, batches_per_step: int = 1
    ) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        self._seed = torch.randint(2**61, (1,), generator=self.generator, device=device)
        self.batches_per_step, self._device = batches_per_step, device
        self._batch_offsets = torch.arange(batches_per_step, device=device)
        self._triples = torch.from_numpy(graph.train).to(device)
        self._weights = None if graph.weights is None else graph.weights.get_values(graph.train)
        self._orders: list[_EpochOrder] = []
        sets = None if graph.candidates is None else torch.from_numpy(graph.candidates.sets)
        self._negatives = NegativeSamples(None if sets is None else sets.to(device))
        # Where `_negatives.members` would be too large, each batch expands its own part of this.
        self._sparse_members: SparseMask | None = None

    @property
    def step_count(self) -> int:
        """The number of optimizer steps in an epoch."""
        return self.batch_count // self.batches_per_step

    def shuffle(self) -> None:
        """Draws the order of the next epoch."""
        for order in self._orders:
            order.shuffle(self.generator)

    @abstractmethod
    def get_batch(self, batch_indices: Tensor) -> Batch:
        """Returns the concatenated batches of `batch_indices`, [n], which count from epoch 1."""

    def iterate_batches(self, step_indices: Tensor) -> Iterator[Batch]:
        """Yields the concatenated batches of each optimizer step in `step_indices`, [steps]."""
        return self._create_batches(
            torch.add(self._batch_offsets, step_indices[:, None], alpha=self.batches_per_step)
        )

    def _create_batches(self, batch_indices: Tensor) -> Iterator[Batch]:
        """Creates small batches in one call, which is several times faster, if they share their
        negative samples."""
        if self._sparse_members is not None:
            return map(self.get_batch, batch_indices)
        *rows, triples, seeds, negatives = self.get_batch(batch_indices.view(-1))
        parts = [tensor.tensor_split(len(batch_indices)) for tensor in rows]
        parts += [triples.tensor_split(len(batch_indices), 1), seeds.split(1)]
        return (Batch._make((*batch, negatives)) for batch in zip(*parts, strict=True))

    def _use_dense_members(self, candidates: CandidateSets) -> None:
        members = torch.from_numpy(np.stack(list(candidates.iterate_masks()), 1))
        self._negatives = self._negatives._replace(members=members.to(self._device))

    def _add_order(self, count: int, batch_size: int, weights: np.ndarray | None) -> _EpochOrder:
        shape = (self.batch_count, batch_size)
        self._orders.append(_EpochOrder(count, shape, weights, self._device))
        return self._orders[-1]

    def _get_triples(self, indices: Tensor) -> Tensor:
        return self._triples.index_select(0, indices).T.contiguous()


class QuerySampler(BatchSampler):
    """For the full softmax. Up to `tails_per_row` triples with one query and weight share a row."""

    def __init__(
        self, graph: KnowledgeGraph, settings: GradientSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(graph, seed, device)
        triples, relation_count = graph.with_inverses(graph.train), 2 * len(graph.relations)
        if self._weights is not None:  # group by (weight, relation) in place of the relation
            distinct_weights, weight_ids = np.unique(self._weights, return_inverse=True)
            keys, triples[:, 1] = np.unique(
                np.tile(weight_ids, 2) * relation_count + triples[:, 1], return_inverse=True
            )
        index = AnswerIndex(triples)
        width = min(settings.tails_per_row, int(index.counts.max()))
        row_counts = -(-index.counts // width)
        query_ids = np.repeat(np.arange(len(row_counts)), row_counts)
        offsets = concatenate_ranges(np.zeros_like(row_counts), row_counts)[0] * width
        counts = np.minimum(index.counts[query_ids] - offsets, width)
        rows = np.column_stack([index.pairs[query_ids], index.starts[query_ids] + offsets, counts])

        self.batch_count = math.ceil(len(rows) / settings.batch_size)
        # Rows without answers pad the epoch, so that every batch has the same shape.
        padding, row_weights = (0, -len(rows) % self.batch_count), None
        if self._weights is not None:
            weight_ids, rows[:, 1] = np.divmod(keys[rows[:, 1]], relation_count)
            row_weights = np.pad(distinct_weights[weight_ids], padding)
        self._rows = torch.from_numpy(np.pad(rows, (padding, (0, 0)))).to(device)
        self._answers = torch.from_numpy(index.answers).to(device)
        self._columns = torch.arange(width, device=device)
        row_count = len(self._rows)
        self._row_order = self._add_order(row_count, row_count // self.batch_count, row_weights)
        triples_per_batch = math.ceil(settings.relation_share * len(graph.train) / self.batch_count)
        self._triple_order = self._add_order(len(graph.train), triples_per_batch, self._weights)
        if (candidates := graph.candidates) is not None:
            if _fits_dense_mask(candidates) or len(candidates.arrays) <= settings.batch_size:
                self._use_dense_members(candidates)
            else:
                self._sparse_members = SparseMask(candidates.members, len(graph.entities), device)

    def get_batch(self, batch_indices: Tensor) -> Batch:
        """Returns queries with [rows, at most `tails_per_row`] answers, padded with NO_TARGET."""
        triples = self._get_triples(self._triple_order.get_items(batch_indices))
        rows = self._rows.index_select(0, self._row_order.get_items(batch_indices))
        entity, relation, start, count = rows.T.contiguous()
        is_padding = self._columns >= count[:, None]
        answers = self._answers[(start[:, None] + self._columns).masked_fill_(is_padding, 0)]
        answers.masked_fill_(is_padding, NO_TARGET)
        negatives, sets = self._negatives, self._negatives.sets
        if self._sparse_members is not None and sets is not None:  # a column for each row
            members = self._sparse_members.expand_rows(sets[relation], transpose=True)
            columns = torch.arange(len(relation), device=self._device)
            negatives = NegativeSamples(
                torch.zeros_like(sets).scatter_(0, relation, columns), members
            )
        return Batch(entity, relation, answers, triples, self._seed + batch_indices, negatives)


class TripleSampler(BatchSampler):
    """For losses of single triples, such as the margin loss. A row is a triple."""

    def __init__(
        self, graph: KnowledgeGraph, settings: GradientSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(graph, seed, device)
        count = len(graph.train)
        epoch_size = min(count, settings.max_epoch_size or count)
        self.batch_count = math.ceil(epoch_size / settings.batch_size)
        batch_size = math.ceil(epoch_size / self.batch_count)
        self._order = self._add_order(count, batch_size, self._weights)
        if graph.candidates is not None:
            ids, offsets = (torch.tensor(x, device=device).long() for x in graph.candidates.members)
            self._negatives = self._negatives._replace(pool=(offsets, ids))

    def get_batch(self, batch_indices: Tensor) -> Batch:
        """Returns (head, relation) queries with [rows, 1] tails."""
        triples = self._get_triples(self._order.get_items(batch_indices))
        heads, relations, tails = triples[0], triples[1], triples[2, :, None]
        return Batch(heads, relations, tails, triples, batch_indices, self._negatives)


class SharedNegativeSampler(BatchSampler):
    """For the sampled softmax, with a row for each triple and direction.

    A batch's candidates are its answers and `shared_negatives` uniformly drawn entities. The logQ
    correction subtracts from each score the log of that entity's expected count among them.
    """

    def __init__(
        self, graph: KnowledgeGraph, settings: GradientSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(graph, seed, device, settings.batches_per_step)
        row_count, entity_count = 2 * len(graph.train), len(graph.entities)
        self.entity_count, self._relation_count = entity_count, len(graph.relations)
        step_count = math.ceil(row_count / settings.batch_size / self.batches_per_step)
        self.batch_count = self.batches_per_step * step_count
        self.batch_size = 2 * math.ceil(row_count / self.batch_count / 2)
        weights = None if self._weights is None else self._weights.repeat(2)
        self._order = self._add_order(row_count, self.batch_size, weights)
        degrees = (np.bincount(graph.train[:, i], self._weights, entity_count) for i in (0, 2))
        counts = torch.from_numpy(np.add(*degrees)).to(device, torch.float32)
        counts *= self.batch_size / counts.sum()
        self._corrections = counts.add_(settings.shared_negatives / entity_count).log_().neg_()
        self._negative_indices = torch.arange(settings.shared_negatives, device=device)
        if (candidates := graph.candidates) is not None:
            if _fits_dense_mask(candidates):
                self._use_dense_members(candidates)
            else:
                members = candidates.members
                sets = RaggedArray.from_row_ids(members.ids, members.get_row_ids(), entity_count)
                self._sparse_members = SparseMask(sets, len(candidates.arrays), device)

    def get_batch(self, batch_indices: Tensor) -> Batch:
        """Returns queries with [rows, 1] answers, and each batch's candidates and corrections."""
        rows = self._order.get_items(batch_indices)
        triples, is_inverse = self._get_triples(rows >> 1), (rows & 1).bool()
        entity = torch.where(is_inverse, triples[2], triples[0])
        answer = triples[0] + triples[2] - entity
        seeds = self._seed + batch_indices
        counters = self._negative_indices + seeds[:, None] * len(self._negative_indices)
        sampled_ids = _hash_counters(counters) % self.entity_count
        ids = torch.cat([answer.view(len(batch_indices), -1), sampled_ids], 1).view(-1)
        members = None if self._negatives.members is None else self._negatives.members[ids]
        if self._sparse_members is not None:
            members = self._sparse_members.expand_rows(ids)
        negatives = NegativeSamples(
            self._negatives.sets, members, ids=ids, correction=self._corrections[ids]
        )
        relation = triples[1] + self._relation_count * is_inverse
        return Batch(entity, relation, answer[:, None], triples, seeds, negatives)

    def _create_batches(self, batch_indices: Tensor) -> Iterator[Batch]:
        return map(self.get_batch, batch_indices)


def _hash_counters(counters: Tensor) -> Tensor:
    """Returns random bits that are equal on every process, whatever its dropout has drawn."""
    for factor in (-0x61C8864680B583EB, -0x40A7B892E31B1A47):
        counters = counters * factor
        counters ^= (counters >> 31) & (2**33 - 1)
    return counters


def create_batch_sampler(
    graph: KnowledgeGraph, settings: GradientSettings, seed: int, device: torch.device
) -> BatchSampler:
    """Returns a sampler of `graph.train` for the loss that `settings` choose."""
    if settings.shared_negatives:
        return SharedNegativeSampler(graph, settings, seed, device)
    sampler_class = QuerySampler if settings.scores_all_entities else TripleSampler
    return sampler_class(graph, settings, seed, device)
