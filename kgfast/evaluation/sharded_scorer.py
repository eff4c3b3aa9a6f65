"""A `Scorer` for a model whose entity tables are sharded across processes.

Each shard's tables have `STAGING_ROW_COUNT` rows after its own entities. The entities of a batch of
queries are copied there from the processes that own them.
"""

from collections.abc import Iterator

import numpy as np
import torch

from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.rows import Ids, Mask, RaggedArray
from kgfast.distributed import ProcessGroup, RowExchange, view_as_matrix
from kgfast.evaluation.scorers import Scorer, create_entity_scorer, create_scorer
from kgfast.models import GradientModel, GraphContext, Predictor

STAGING_ROW_COUNT = 4096


def count_shard_rows(group: ProcessGroup, entity_count: int) -> int:
    """Returns the number of rows in each process's entity tables."""
    if group.size == 1:
        return entity_count
    return len(group.get_shard_range(entity_count, 0)) + STAGING_ROW_COUNT


def create_sharded_scorer(network: Predictor, context: GraphContext, group: ProcessGroup) -> Scorer:
    """Returns a scorer of all entities. `network` is this process's shard of the model."""
    if group.size == 1 or (shard := network.get_gradient_model()) is None:
        return create_entity_scorer(network, context)
    return ShardedScorer(shard, context, group)


class ShardedScorer:
    """Implements `Scorer` with collective operations: every process must make the same calls.

    Args:
        network: This process's shard, with `count_shard_rows` entity rows.
        context: The whole graph.
        group: The processes.
    """

    def __init__(self, network: GradientModel, context: GraphContext, group: ProcessGroup) -> None:
        self._network, self._context, self._group = network, context, group
        self._shard_range = group.get_shard_range(context.entity_count)
        names, row_count = network.get_parameter_names("entity"), network.entity_count
        self._tables = [view_as_matrix(network.get_parameter(name)) for name in names]
        if (candidates := context.graph.candidates) is None:  # every row but the spare ones
            set_ids = np.zeros(2 * network.relation_count, np.int64)
            members = [np.arange(len(self._shard_range))]
            self._candidates = CandidateSets.from_arrays(set_ids, members, row_count)
        else:
            self._candidates = candidates.select_range(self._shard_range, row_count)

    def score_triples(self, triples: Ids) -> np.ndarray:
        """See `Scorer`."""
        scores = np.empty(len(triples), np.float32)
        for rows, batch, scorer in self._iterate_batches(triples):
            scores[rows] = scorer.score_triples(batch)
        return scores

    def compute_ranks(
        self, pairs: Ids, targets: RaggedArray, known: RaggedArray | None
    ) -> np.ndarray:
        """See `Scorer`. `known` must contain the targets, or be None."""
        known_rows = targets.get_row_ids()
        triples = np.column_stack([pairs[known_rows], targets.ids])
        if known is None:  # a target's own row must not compete with its copy in a spare row
            known, known_rows = RaggedArray.from_scalars(targets.ids), np.arange(len(triples))
        local_ranks = np.empty(len(triples))
        for rows, batch, scorer in self._iterate_batches(triples):
            batch_targets = RaggedArray.from_scalars(batch[:, 2])
            batch_known = self._select_local_ids(known.take(known_rows[rows]))
            local_ranks[rows] = scorer.compute_ranks(batch[:, :2], batch_targets, batch_known)
        better_counts = torch.from_numpy(local_ranks - 1).to(self._tables[0].device)
        return 1 + self._group.all_reduce_(better_counts).cpu().numpy()

    def select_top_k(
        self, pairs: Ids, k: int, known: RaggedArray | None, allowed: Mask
    ) -> tuple[np.ndarray, Ids]:
        """See `Scorer`. `k` is also clipped to `STAGING_ROW_COUNT`."""
        k, shard = min(k, len(allowed), STAGING_ROW_COUNT), self._shard_range
        padding = (0, self._network.entity_count - len(shard))
        allowed = np.pad(allowed[shard.start : shard.stop], padding)
        scores, ids = np.empty((len(pairs), k), np.float32), np.empty((len(pairs), k), np.int64)
        for rows, batch, scorer in self._iterate_batches(pairs):
            batch_known = None if known is None else self._select_local_ids(known.take(rows))
            scores[rows], ids[rows] = scorer.select_top_k(batch, k, batch_known, allowed)
        ids[ids >= 0] += shard.start
        scores, ids = (np.hstack(self._group.all_gather(array)) for array in (scores, ids))
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)

    def _select_local_ids(self, entities: RaggedArray) -> RaggedArray:
        """Keeps this shard's entities, as row indices of its tables."""
        shard = self._shard_range
        entities = entities.filter((shard.start <= entities.ids) & (entities.ids < shard.stop))
        return RaggedArray(entities.ids - shard.start, entities.offsets)

    def _iterate_batches(self, queries: Ids) -> Iterator[tuple[Ids, Ids, Scorer]]:
        """Copies the entities of each batch of pairs or triples into the spare rows.

        Yields:
            The batch's indices, the batch with spare rows as its entities, and this shard's scorer.
        """
        first_staging_row, batch_size = (
            self._network.entity_count - STAGING_ROW_COUNT,
            STAGING_ROW_COUNT // 2,
        )
        for start in range(0, len(queries), batch_size):
            batch = queries[start : start + batch_size].copy()
            ids = torch.from_numpy(batch[:, ::2].flatten()).to(self._tables[0].device)
            exchange = RowExchange(
                self._group, self._context.entity_count, [ids] * self._group.size
            )
            spare_rows = [table[first_staging_row:][: len(ids)] for table in self._tables]
            exchange.fetch_rows(self._tables, spare_rows)()
            batch[:, ::2] = first_staging_row + np.arange(len(ids)).reshape(len(batch), -1)
            with torch.no_grad():  # after the copy, since a decoder may be derived from the tables
                function = self._network.eval().create_score_function(self._context)
            yield start + np.arange(len(batch)), batch, create_scorer(function, self._candidates)
