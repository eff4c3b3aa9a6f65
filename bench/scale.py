"""Steps on five million entities, in one process or under torchrun: bench/test_scale.py runs
this."""

import json
import sys
import time

import psutil
import torch
import torch.nn.functional as F

import kgfast
from kgfast.data.statistics import compute_statistics
from kgfast.distributed import init_process_group
from kgfast.evaluation.sharded_scorer import count_shard_rows
from kgfast.models import DistMult, GraphContext
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.step_runners import create_step_runner

BATCHES, CPU = 240, torch.device("cpu")


def create_plain_step(network, batches):
    """The same batches, negatives and penalty, with sparse gradients and torch's AdaGrad."""
    optimizer, done = (
        torch.optim.Adagrad(network.parameters(), 0.3),
        network.entities.new_zeros(1, dtype=torch.int64),
    )

    def loss(entity, relation, answers, _, __, negatives):
        rows = F.embedding(torch.cat([entity, negatives.ids]), network.entities, sparse=True)
        heads, gates = rows[: len(entity)], F.embedding(relation, network.relations)
        scores = torch.addmm(negatives.correction, heads * gates, rows[len(entity) :].T)
        cubes = rows[: 2 * len(entity)].abs().pow(3).sum() + gates.abs().pow(3).sum()
        plain = F.cross_entropy(scores, torch.arange(len(answers), device=scores.device))
        return plain + network.settings.n3 * cubes / len(entity)

    def step():
        optimizer.zero_grad()
        for _ in range(network.settings.batches_per_step):
            loss(*batches.get_batch(done.add_(1))).backward()
        optimizer.step()

    return step


def main(path, implementation, *changes):
    graph = kgfast.load_graph(path)
    settings = DistMult.get_recipes(compute_statistics(graph))["default"].apply_overrides(
        {"relation_weight": 0} | dict(change.split("=") for change in changes)
    )
    steps = BATCHES // settings.batches_per_step
    with init_process_group(CPU) as (group, _):
        torch.manual_seed(0)
        batches, entities = create_batch_sampler(graph, settings, 0, CPU), len(graph.entities)
        batches.shuffle()
        network = DistMult(count_shard_rows(group, entities), len(graph.relations), settings)
        step = (
            create_step_runner(network, batches, GraphContext(graph), group).run_steps
            if implementation == "kgfast"
            else create_plain_step(network, batches)
        )
        for _ in range(steps // 3):
            step()
        sent, start = get_sent_bytes(), time.perf_counter()
        for _ in range(steps):
            step()
        seconds = (time.perf_counter() - start) / BATCHES
        if group.rank == 0:
            result = {
                "rows": batches.batch_size / seconds,
                "sent": (get_sent_bytes() - sent) / BATCHES / group.size,
            }
            print(json.dumps(result | {"table": network.entities.nbytes}))


def get_sent_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    main(*sys.argv[1:])
