"""Sampled softmax steps, which touch only the rows of a batch's entities, on any shard.

Those rows are copied into a replica of the network whose entity tables have just enough rows, and
which shares all other parameters. So every model trains this way through its usual loss.

A step's batches are assigned to the processes in rounds. If there are fewer batches than
processes, several processes split each batch.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from kgfast.distributed import ProcessGroup, RowExchange, view_as_matrix
from kgfast.errors import KgfastError
from kgfast.models import Batch, GradientModel, GraphContext, NegativeSamples
from kgfast.models.base import RowGradient, get_or_create_gradient
from kgfast.training.gradient.samplers import SharedNegativeSampler


class SampledSoftmaxStep:
    """Computes the gradients of one step of `network`, which may be a shard.

    The replica's rows are a batch's answers, then its sampled negatives, and then the query
    entities of this process's part of the batch.

    Attributes:
        table_names: the parameters that have a row for each entity.
    """

    def __init__(
        self, network: GradientModel, sampler: SharedNegativeSampler, group: ProcessGroup
    ) -> None:
        self._network, self._group, self._entity_count = network, group, sampler.entity_count
        self.table_names, settings = network.get_parameter_names("entity"), network.settings
        self._batch_size = size = sampler.batch_size
        self._candidate_count = size + settings.shared_negatives
        self._batches_per_round = math.gcd(settings.batches_per_step, group.size)
        part_count = group.size // self._batches_per_round
        if size < 2 * part_count:
            raise KgfastError(f"A batch of {size} cannot be split among {part_count} processes.")
        bounds = [size // 2 * part // part_count * 2 for part in range(part_count + 1)]
        # By rank: the index of its batch within a round, and its rows of that batch.
        self._assignments = [
            (batch_index, slice(*pair))
            for batch_index in range(self._batches_per_round)
            for pair in pairwise(bounds)
        ]
        rows = self._assignments[group.rank][1]
        row_count = self._candidate_count + rows.stop - rows.start
        self._replica = _create_replica(network, self.table_names, row_count)
        self._tables = [self._replica.get_parameter(name) for name in self.table_names]
        round_count = settings.batches_per_step // self._batches_per_round
        self._gradients = [table.new_empty(round_count, *table.shape) for table in self._tables]
        self._answer_rows = torch.arange(rows.start, rows.stop, device=self._tables[0].device)
        self._query_rows = torch.arange(
            self._candidate_count, row_count, device=self._tables[0].device
        )
        self._batch_fraction = len(self._answer_rows) / size
        self._message_dtype = torch.bfloat16 if settings.fast_products else torch.float32
        # The other parameters' gradients and the loss share a buffer, so one all-reduce sums them.
        shared_parameters = [
            parameter
            for name, parameter in network.named_parameters()
            if parameter.requires_grad and name not in self.table_names
        ]
        sizes = [parameter.numel() for parameter in shared_parameters]
        self._buffer = self._tables[0].new_zeros(sum(sizes) + 1)
        for parameter, part in zip(shared_parameters, self._buffer[:-1].split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    def accumulate_gradients(self, batches: Batch, context: GraphContext) -> Tensor:
        """Returns the mean loss of a step's concatenated batches, and accumulates its gradients.

        Those of the entity tables go to the network's `row_gradients`.
        """
        assert batches.negative_samples.ids is not None
        if self._replica.training != self._network.training:
            self._replica.train(self._network.training)
        candidates = batches.negative_samples.ids.view(-1, self._candidate_count)
        queries = batches.entity.view(-1, self._batch_size)
        sources = [view_as_matrix(self._network.get_parameter(name)) for name in self.table_names]
        targets = list(map(view_as_matrix, self._tables))
        requested_ids = [  # by round and rank
            [
                torch.cat([candidates[first + index], queries[first + index, rows]])
                for index, rows in self._assignments
            ]
            for first in range(0, len(candidates), self._batches_per_round)
        ]
        exchanges = [
            RowExchange(self._group, self._entity_count, ids, self._message_dtype)
            for ids in requested_ids
        ]
        # No weight changes within a step, so a round's transfer overlaps the previous round.
        wait_for_rows, pending_gradients = exchanges[0].fetch_rows(sources, targets), []
        self._buffer[-1].zero_()
        for round_index, exchange in enumerate(exchanges):
            wait_for_rows()
            if round_index + 1 < len(exchanges):
                wait_for_rows = exchanges[round_index + 1].fetch_rows(sources, targets)
            self._replica.global_entity_ids = requested_ids[round_index][self._group.rank]
            pending_gradients.append(
                exchange.return_gradients(self._run_round(batches, context, round_index))
            )
        # Row gradients stay a sum over the batches, since AdaGrad is invariant to their scale.
        if (scale := self._batch_fraction / len(candidates)) != 1:
            self._buffer.mul_(scale)
        self._group.all_reduce_(self._buffer)
        ids = torch.cat([exchange.served_rows for exchange in exchanges])
        received = zip(*(wait() for wait in pending_gradients), strict=True)
        for name, gradients, parts in zip(self.table_names, self._gradients, received, strict=True):
            rows = gradients.view(-1, parts[0].shape[1])
            if self._group.size > 1:
                rows = rows.new_empty(len(ids), rows.shape[1])
                for target, part in zip(rows.split(list(map(len, parts))), parts, strict=True):
                    target.copy_(part)
            self._network.row_gradients[name] = RowGradient(ids, rows)
        return self._buffer[-1]

    def _run_round(self, batches: Batch, context: GraphContext, round_index: int) -> list[Tensor]:
        """Returns the gradients of the replica's entity tables, as matrices."""
        for table, gradients in zip(self._tables, self._gradients, strict=True):
            table.grad = gradients[round_index].zero_()
        batch = self._get_local_batch(batches, round_index)
        self._buffer[-1].add_(self._replica.accumulate_gradients(batch, context))
        for name, row_gradient in self._replica.row_gradients.items():
            row_gradient.add_to(get_or_create_gradient(self._replica.get_parameter(name)))
        matrices = [view_as_matrix(gradients[round_index]) for gradients in self._gradients]
        fraction = self._batch_fraction
        return matrices if fraction == 1 else [matrix.mul_(fraction) for matrix in matrices]

    def _get_local_batch(self, batches: Batch, round_index: int) -> Batch:
        """Returns this process's part of a round, with replica rows in place of entity ids."""
        index, part = self._assignments[self._group.rank]
        index += round_index * self._batches_per_round
        rows = slice(index * self._batch_size + part.start, index * self._batch_size + part.stop)
        relation, answers, queries = batches.relation[rows], self._answer_rows, self._query_rows
        heads = torch.where(relation >= self._network.relation_count, answers, queries)
        triples = torch.stack([heads, batches.triples[1, rows], answers + queries - heads])
        if self._network.settings.scores_all_entities:  # a triple has two rows, one relation loss
            triples = triples[:, ::2].contiguous()
        sets, members, _, ids, correction = batches.negative_samples
        candidates = slice(index * self._candidate_count, (index + 1) * self._candidate_count)
        members, ids, correction = (
            x if x is None else x[candidates] for x in (members, ids, correction)
        )
        seed = batches.seed[index : index + 1] + part.start * 2**40
        negative_samples = NegativeSamples(sets, members, None, ids, correction)
        return Batch(queries, relation, answers[:, None], triples, seed, negative_samples)


def _create_replica(
    network: GradientModel, table_names: list[str], row_count: int
) -> GradientModel:
    """Returns a network with new entity tables of `row_count` rows, which shares all else."""
    state = network.state_dict(keep_vars=True)
    for name in table_names:
        state[name] = torch.nn.Parameter(state[name].new_zeros(row_count, *state[name].shape[1:]))
    with torch.random.fork_rng(devices=[]):
        replica = network.create_empty(row_count, network.relation_count, network.settings, state)
    replica.to(state[table_names[0]].device).load_state_dict(state, assign=True)
    for name, buffer in network.named_buffers():  # a user's may be random and not persistent
        if name not in state and buffer.shape == replica.get_buffer(name).shape:
            replica.get_buffer(name).copy_(buffer)
    return replica
