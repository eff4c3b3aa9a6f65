"""TransE beside PyKEEN, and text-transe and ComplEx beside plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kgfast
from kgfast.data.attributes.descriptions import read_descriptions
from kgfast.data.statistics import compute_statistics
from kgfast.evaluation.ranking_metrics import RankingEvaluator
from kgfast.evaluation.scorers import create_entity_scorer
from kgfast.models import ComplEx, GraphContext, TextTransE, TransE
from kgfast.ops.relational_plan import expand_ragged_rows
from kgfast.text.bag_of_words import create_word_bags, extract_content_words
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.step_runners import create_step_runner


def create_model(model, graph, device, *text):
    settings = model.get_recipes(compute_statistics(graph))["paper"]
    return model(len(graph.entities), len(graph.relations), settings, *text).to(device)


def create_epoch(network, graph, device):
    return create_step_runner(
        network, create_batch_sampler(graph, network.settings, 0, device), GraphContext(graph)
    ).run_epoch


def create_pykeen_transe(graph, device):
    pytest.importorskip("pykeen")
    from pykeen.models import TransE
    from pykeen.triples import CoreTriplesFactory

    triples = CoreTriplesFactory.create(
        torch.tensor(graph.train), len(graph.entities), len(graph.relations)
    )
    return triples, TransE(triples_factory=triples, embedding_dim=100, random_seed=0).to(device)


@pytest.mark.parametrize("implementation", ["kgfast", "PyKEEN"])
def test_transe_epoch(measure, graph, device, implementation):
    if implementation == "kgfast":
        measure(create_epoch(create_model(TransE, graph, device), graph, device), rounds=9)
        return
    triples, model = create_pykeen_transe(graph, device)
    from pykeen.training import SLCWATrainingLoop

    def three_epochs():  # a loop that has run them does not run them again
        options = {"optimizer_kwargs": {"lr": 0.01}, "automatic_memory_optimization": False}
        loop = SLCWATrainingLoop(
            model=model, triples_factory=triples, optimizer="adagrad", **options
        )
        assert len(loop.train(triples, num_epochs=3, batch_size=1024, use_tqdm=False)) == 3

    measure(three_epochs, rounds=1, times=1 / 3)


def test_ranks_agree_with_pykeen(graph, device):
    _, pykeen_model = create_pykeen_transe(graph, device)
    from pykeen.evaluation import RankBasedEvaluator

    ours, test = create_model(TransE, graph, device), graph.test[graph.is_seen(graph.test)][::200]
    ours.entities.data, ours.relations.data = (
        tables[0](indices=None).detach()
        for tables in (pykeen_model.entity_representations, pykeen_model.relation_representations)
    )
    known = {"additional_filter_triples": [torch.tensor(graph.get_all_triples())]}
    metrics = RankBasedEvaluator().evaluate(
        pykeen_model, torch.tensor(test), batch_size=4, use_tqdm=False, **known
    )
    ranks = RankingEvaluator(graph, test, graph.get_all_triples()).compute_ranks(
        create_entity_scorer(ours, GraphContext(graph))
    )
    assert np.mean(ranks) == pytest.approx(
        metrics.get_metric("both.realistic.arithmetic_mean_rank"), abs=0.05
    )


@pytest.mark.parametrize("implementation", ["kgfast", "dense", "sparse"])
def test_text_transe_epoch(measure, data, device, implementation):
    """The peers use `embedding_bag` with dense or sparse gradients, and are timed by the step."""
    graph = kgfast.load_graph(data / "wn18")
    words = extract_content_words(
        read_descriptions(data / "wn18/descriptions.tsv", graph.entities, kgfast.ReadOptions())
    )
    network = create_model(
        TextTransE,
        graph,
        device,
        create_word_bags(words, len(graph.entities)),
        torch.randn(len(words.names), 100) / 10,
    )
    if implementation == "kgfast":
        measure(create_epoch(network, graph, device), rounds=5)
        return
    sparse, batches = (
        implementation == "sparse",
        create_batch_sampler(graph, network.settings, 0, device),
    )
    optimizer = torch.optim.Adagrad(
        network.parameters(), 0.01, fused=not sparse and device.type == "cpu"
    )
    batches.shuffle()
    batch = batches.get_batch(torch.zeros(1, dtype=torch.int64, device=device))

    def step():
        ids, relations, backward = network.sample_corruptions(batch)
        bags, entries = expand_ragged_rows(network.offsets, ids.view(-1))
        used, starts = (
            network.word_ids[entries].long(),
            torch.searchsorted(bags, torch.arange(ids.numel(), device=device)),
        )
        scores = (
            F.embedding(used, network.words, sparse=sparse)
            * F.embedding(relations[bags // 3], network.importance)
        ).sum(1)
        weights = network.counts[entries] * scores.exp()
        text = F.embedding_bag(
            used, network.words, starts, mode="sum", sparse=sparse, per_sample_weights=weights
        )
        text = text / text.new_zeros(len(text)).index_add(0, bags, weights)[:, None]
        own = F.normalize(F.embedding(ids, network.entities, sparse=sparse), dim=2)
        shifts = (F.embedding(relations, network.relations) * (1 - 2 * backward[:, None]))[:, None]
        f = sum(
            factor * (rows[:, :1] + shifts - rows[:, 1:]).abs().sum(2)
            for factor, rows in ((0.85, own), (0.15, text.view_as(own)))
        )
        optimizer.zero_grad()
        (1 + f[:, 0] - f[:, 1]).relu().mean().backward()
        optimizer.step()

    measure(step, rounds=30, times=batches.batch_count)


@pytest.mark.parametrize("implementation", ["kgfast", "one epoch of the published recipe"])
def test_complex_to_an_mrr_of_035(measure, report, data, graph, device, implementation):
    """The peer is granted .35 after a single epoch, so its time is a lower bound."""
    if implementation == "kgfast":
        run = kgfast.train(graph, "complex", device=device, progress=False)
        print(run.test["mrr"], run.test["mean_rank"], run.test["hits@10"])
        assert run.test["mrr"] >= 0.35
        report(run.seconds["train"], "s")
        return
    network, triples = (
        create_model(ComplEx, graph, device),
        torch.tensor(graph.with_inverses(graph.train)),
    )
    s = network.settings
    optimizer = torch.optim.Adagrad(network.parameters(), s.lr, fused=device.type == "cpu")

    def step():
        heads, relations, tails = triples[torch.randint(len(triples), (s.batch_size,))].T.to(device)
        loss = F.cross_entropy(network.entity_query(heads, relations) @ network.entities.T, tails)
        used = torch.cat(
            [network.entities[torch.cat([heads, tails])], network.relations[relations]]
        )
        moduli = used.unflatten(1, (2, -1)).square().sum(1)
        optimizer.zero_grad()
        (loss + s.n3 * moduli.pow(1.5).sum() / s.batch_size).backward()
        optimizer.step()

    measure(step, rounds=5, times=len(triples) / s.batch_size)
