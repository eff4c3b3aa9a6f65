"""Filtered ranks of the test set on both sides, and bulk top 10, at 512 floats a vector."""

import pytest
import torch

from bench.peers.scores import compute_plain_ranks
from kgfast.data.rows import AnswerIndex
from kgfast.evaluation.ranking_metrics import RankingEvaluator
from kgfast.evaluation.scorers import create_scorer
from kgfast.models import Decoder, FactorizedScoreFunction
from kgfast.ops import top_k

WIDTH = 512


@pytest.fixture(scope="module")
def distmult(graph, device):
    """Random weights, which put targets mid-field: the worst case for 16-bit screening."""
    torch.manual_seed(0)
    entities = torch.randn(len(graph.entities), WIDTH, device=device) / WIDTH**0.5
    relations = torch.randn(2 * len(graph.relations), WIDTH, device=device)
    decoder = Decoder(entities, torch.zeros(len(entities), device=device))
    return FactorizedScoreFunction(
        lambda entity, relation: entities[entity] * relations[relation], decoder
    )


def create_plain_ranking(graph, score_function, device):
    rows = graph.with_inverses(graph.test)
    known, filters = AnswerIndex(graph.with_inverses(graph.get_all_triples())), []
    for first in range(0, len(rows), 1024):
        ids, offsets = (
            torch.tensor(x, device=device) for x in known.get_answers(rows[first : first + 1024])
        )
        filters.append((torch.repeat_interleave(offsets.diff()), ids))
    entity, relation, target = torch.tensor(rows, device=device).T
    return lambda: compute_plain_ranks(
        score_function.encode(entity, relation), *score_function.decoder[:2], target, filters
    )


def pykeen(graph, device, triples, batch):
    pytest.importorskip("pykeen")
    from pykeen.evaluation import RankBasedEvaluator
    from pykeen.models import DistMult
    from pykeen.triples import CoreTriplesFactory

    known = torch.tensor(graph.get_all_triples())
    factory = CoreTriplesFactory.create(known, len(graph.entities), len(graph.relations))
    model = DistMult(triples_factory=factory, embedding_dim=WIDTH, random_seed=0).to(device)
    test = torch.tensor(graph.test)
    test = test[torch.randperm(len(test))[:triples]]
    options = {"additional_filter_triples": [known], "batch_size": batch, "use_tqdm": False}
    return lambda: RankBasedEvaluator().evaluate(model, test, **options)


@pytest.mark.parametrize("implementation", ["kgfast", "plain PyTorch", "PyKEEN-1", "PyKEEN-8"])
def test_filtered_ranking(measure, graph, distmult, device, implementation):
    if implementation.startswith(
        "PyKEEN"
    ):  # timed on 512 triples; larger batches are slower on a CPU
        work = pykeen(graph, device, 512, batch=int(implementation.split("-")[1]))
        measure(work, rounds=1, times=len(graph.test) / 512, warm_up=0)
    elif implementation == "kgfast":  # like the plain peer, with its filter made beforehand
        scorer = create_scorer(distmult)
        evaluator = RankingEvaluator(graph, graph.test, graph.get_all_triples())
        measure(lambda: evaluator.compute_ranks(scorer), rounds=5)
    else:
        measure(
            create_plain_ranking(graph, distmult, device), rounds=3, warm_up=device.type == "cuda"
        )


@pytest.mark.parametrize("implementation", ["kgfast", "plain PyTorch"])
@pytest.mark.parametrize("count", [1, 8192])
def test_top_10(measure, distmult, device, count, implementation):
    queries, (candidates, bias) = torch.randn(count, WIDTH, device=device), distmult.decoder[:2]

    def plain():
        return [torch.addmm(bias, part, candidates.T).topk(10) for part in queries.split(512)]

    work = (lambda: top_k(queries, candidates, 10, bias)) if implementation == "kgfast" else plain
    measure(work, rounds=3 if count > 1 else 50)
