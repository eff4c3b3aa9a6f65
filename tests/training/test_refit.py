"""The refit learns the held-out triples, and no metric comes from triples the weights have seen."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.data.rows import isin_rows
from kgfast.data.splits.holdout import hold_out_triples
from kgfast.evaluation.ranking_metrics import RankingEvaluator
from kgfast.models import Decoder, QueryModel
from kgfast.training.gradient.refit import plan_refit
from kgfast.training.gradient.trainer import GradientTrainer
from tests.training.launching import LOOPBACK, create_torchrun_command

ENTITY_COUNT = 200
# Enough capacity to memorize a random graph. Random ranking has an MRR of .03.
MEMORIZING = {"model": "complex", "dim": 64, "epochs": 16, "progress": False}
MAX_RANDOM_MRR = 0.07
SMALL = {"dim": 8, "epochs": 2, "progress": False}
FEW_PATHS = {"queries": 30, "paths": 10, "length": 2}


def create_random_triples(count, seed):
    rows = np.random.default_rng(seed).integers([ENTITY_COUNT, 2, ENTITY_COUNT], size=(count, 3))
    return sorted({(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in rows})


TRIPLES = create_random_triples(1500, 0)


def name_triples(graph, rows):
    entities, relations = graph.entities.ids.to_pylist(), graph.relations.ids.to_pylist()
    return [(entities[head], relations[relation], entities[tail]) for head, relation, tail in rows]


def compute_mrr(model, rows):
    """The filtered MRR by the model's present weights, whether or not they have seen `rows`."""
    evaluator = RankingEvaluator(
        model.graph, rows, np.concatenate([model.graph.get_all_triples(), rows])
    )
    return np.mean(1 / evaluator.compute_ranks(model.create_scorer()))


def has_same_weights(model, other):
    weights, other_weights = model.network.state_dict(), other.network.state_dict()
    return all(torch.equal(weights[name], other_weights[name]) for name in weights)


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    return kgfast.train(TRIPLES, out=tmp_path_factory.mktemp("refit") / "model", **MEMORIZING)


@pytest.fixture(scope="module")
def unrefitted():
    return kgfast.train(TRIPLES, refit=False, **MEMORIZING)


def test_the_saved_model_memorizes_the_held_out_triples(refitted, unrefitted):
    model, test = kgfast.load(refitted.out), unrefitted.model.graph.test
    assert len(model.graph.train) == len(TRIPLES) and model.generated_splits == []
    assert compute_mrr(model, test) > 0.5 and compute_mrr(unrefitted.model, test) < MAX_RANDOM_MRR
    assert refitted.test == unrefitted.test
    assert model.calibration == unrefitted.model.calibration
    assert model.network.settings == unrefitted.model.network.settings


@pytest.mark.parametrize(
    "options",
    [
        {"model": "complex", "dim": 32, "epochs": 12},
        {"model": "complex", "dim": 32, "epochs": 4, "shared_negatives": 64},
        {"model": "pra", "queries": 100, "paths": 30},
    ],
)
def test_the_refit_is_better_on_an_outer_split(options):
    outer = hold_out_triples(kgfast.load_graph("demo"), 5)
    inner = replace(outer, valid=outer.valid[:0], test=outer.test[:0])
    before, after = (
        compute_mrr(kgfast.train(inner, refit=refit, progress=False, **options).model, outer.test)
        for refit in (False, None)
    )
    assert after > before


@pytest.mark.parametrize("trained_epochs", [2, 5, 12, 40])
def test_the_refit_visits_under_a_fifth_as_many_triples(unrefitted, trained_epochs):
    graph = unrefitted.model.graph
    training = unrefitted.model.training | {"history": [{}] * trained_epochs}
    planned, overrides = plan_refit(graph, graph.with_merged_splits(), training, 0)
    epochs = overrides["epochs"]
    assert 0 < epochs * len(planned.train) < 0.2 * trained_epochs * len(graph.train)
    assert isin_rows(np.concatenate([graph.valid, graph.test]), planned.train).all()


@pytest.mark.parametrize("raw", [False, True])
def test_evaluate_reports_the_stored_results(refitted, unrefitted, raw, caplog):
    caplog.set_level("INFO", "kgfast")
    graph = unrefitted.model.graph
    splits = {name: name_triples(graph, rows) for name, rows in graph.splits.items()}
    for data in (None, TRIPLES, splits, splits["test"][:40]):
        result = kgfast.evaluate(refitted.out, data, raw=raw)
        assert result.test == kgfast.evaluate(unrefitted.model, data, raw=raw).test
        assert result.stored == result.test["triples"]
    assert "stored before" in caplog.text
    reports = [
        kgfast.evaluate(model, raw=raw, calibration=True).test["calibration"]
        for model in (refitted.out, unrefitted.model)
    ]
    assert reports[0] == reports[1]
    with pytest.raises(KgfastError, match="none to test"):
        kgfast.evaluate(refitted.out, splits["valid"], raw=raw)


def test_evaluate_adds_new_triples_to_the_stored_ones(refitted):
    new_triples = set(create_random_triples(100, 1)) - set(TRIPLES)
    result = kgfast.evaluate(refitted.out, [*TRIPLES, *new_triples])
    assert result.test["triples"] == result.stored + len(new_triples)
    assert result.stored == refitted.test["triples"] and result.test["mrr"] < MAX_RANDOM_MRR


@pytest.mark.parametrize("seed", range(3))
def test_triple_classification_stays_at_the_random_baseline(write, tmp_path, seed):
    valid, test, other = (create_random_triples(150, index) for index in (2, 3, 4))
    for name, rows in (("triples", TRIPLES), ("valid_negatives", valid), ("test_negatives", test)):
        write(f"data/{name}.tsv", "\n".join(map(" ".join, rows)))
    run = kgfast.train(tmp_path / "data", out=tmp_path / "model", seed=seed, **MEMORIZING)
    stored = kgfast.evaluate(run.out, tmp_path / "data").test["calibration"]
    for key in ("accuracy", "f1", "error", "base_rate"):
        assert stored[key] == pytest.approx(run.test["calibration"][key])
    for report in (stored, kgfast.evaluate(run.out, negatives=other).test["calibration"]):
        assert report["accuracy"] == pytest.approx(0.5, abs=0.1)


def test_the_report_shows_the_stored_results(refitted, tmp_path):
    page = kgfast.report(refitted.out, tmp_path / "report.html").read_text()
    assert f">{refitted.test['mrr']:.3f}<" in page and "stored before" in page


def test_predict_hides_no_triple_that_kgfast_holds_out(refitted, unrefitted):
    graph = unrefitted.model.graph
    ((head, relation, tail),) = name_triples(graph, graph.test[:1])
    supplied = replace(unrefitted.model, training={})
    for model, is_offered in ((unrefitted.model, True), (refitted.model, False), (supplied, False)):
        rows = kgfast.predict(model, head=head, relation=relation, top=ENTITY_COUNT)
        assert (tail in [row["tail"] for row in rows]) == is_offered


def test_supplied_splits_are_trained_on_only_on_request(tmp_path):
    graph = kgfast.split(TRIPLES, tmp_path / "data")
    train, test = (name_triples(graph, rows) for rows in (graph.train, graph.test))
    model = kgfast.train(tmp_path / "data", **SMALL).model
    for later in (
        model,
        kgfast.update(model, train[:1], progress=False).model,
        kgfast.train(TRIPLES, start=model, progress=False).model,
    ):
        assert len(later.graph.train) == len(train)
    assert len(kgfast.train(tmp_path / "data", refit=True, **SMALL).model.graph.train) == len(
        TRIPLES
    )
    # Here kgfast makes the validation split alone, and tests the refitted weights.
    run = kgfast.train({"train": train, "test": test}, **SMALL)
    assert [len(rows) for rows in run.model.graph.splits.values()] == [len(train), 0, len(test)]
    assert kgfast.evaluate(run.model).test == run.test


class OwnModel(QueryModel):
    def __init__(self, entities, relations, settings):
        super().__init__(entities, relations, settings)
        self.entities, self.relations = self.vectors(entities), self.vectors(2 * relations)

    def entity_query(self, entity, relation):
        return self.rows(self.entities, entity) * self.rows(self.relations, relation)

    def entity_decoder(self):
        return Decoder(self.entities)


@pytest.mark.parametrize("model", ["ssme", "conve", "transe", "text-transe", OwnModel])
def test_every_embedding_model_learns_the_held_out_triples(model):
    options = {"dim": 32, "epochs": 8, "batch_size": 256, "progress": False}
    if model == "conve":  # its defaults memorize little in so few steps
        options |= {"lr": 0.03, "input_dropout": 0, "channel_dropout": 0, "hidden_dropout": 0}
    if model == "text-transe":
        options["descriptions"] = {f"e{i}": f"word{i}" for i in range(ENTITY_COUNT)}
    before, after = (
        kgfast.train(TRIPLES, model, refit=refit, **options).model for refit in (False, None)
    )
    held_out = np.concatenate([before.graph.valid, before.graph.test])
    assert compute_mrr(after, held_out) > 1.2 * compute_mrr(before, held_out)


def test_an_update_refits_the_splits_that_kgfast_made(unrefitted):
    new_triples, test = [("e1", "r0", "new")], unrefitted.model.graph.test
    run = kgfast.update(unrefitted.model, new_triples, progress=False)
    assert len(run.model.graph.train) == len(TRIPLES) + 1
    assert run.test["mrr"] < MAX_RANDOM_MRR and compute_mrr(run.model, test) > 0.3
    for options in ({"refit": False}, {"freeze": True}):
        model = kgfast.update(unrefitted.model, new_triples, progress=False, **options).model
        assert len(model.graph.test) == len(test) and model.generated_splits == ["valid", "test"]


def test_a_frozen_refit_keeps_the_old_weights(unrefitted):
    options = {"freeze": True, "refit": True, "progress": False}
    model = kgfast.update(unrefitted.model, [("e1", "r0", "new")], **options).model
    assert torch.equal(model.network.entities[:-1], unrefitted.model.network.entities)


@pytest.mark.parametrize("new_count", [10, 600, 1500])
def test_an_update_of_a_refitted_model_is_tested_on_new_triples(refitted, new_count, caplog):
    caplog.set_level("INFO", "kgfast")
    new_triples = create_random_triples(new_count, 5)
    run = kgfast.update(refitted.out, new_triples, progress=False)
    assert len(run.model.graph.train) == len({*TRIPLES, *new_triples})
    valid_mrrs = [row["valid_mrr"] for row in run.model.training["history"] if "valid_mrr" in row]
    if new_count == 1500:
        assert max(valid_mrrs) < MAX_RANDOM_MRR
    else:
        assert not valid_mrrs and run.model.calibration == refitted.model.calibration
    if new_count == 10:
        assert run.test is None and "no test metrics" in caplog.text
        with pytest.raises(KgfastError, match="no test triples"):
            kgfast.evaluate(run.model)
    else:
        assert run.test["mrr"] < MAX_RANDOM_MRR and kgfast.evaluate(run.model).test == run.test


def test_a_chain_of_warm_starts_is_not_tested_on_what_any_model_learned(refitted, tmp_path):
    options = {"epochs": 1, "progress": False}
    assert kgfast.train(TRIPLES, start=refitted.out, seed=1, **options).test is None
    other_triples = sorted(set(create_random_triples(1000, 6)) - set(TRIPLES))
    kgfast.train(other_triples, start=refitted.out, out=tmp_path, **options)
    with pytest.raises(KgfastError, match="none to test"):
        kgfast.evaluate(tmp_path, TRIPLES)
    unseen = sorted(set(create_random_triples(100, 7)) - {*TRIPLES, *other_triples})
    data = {"train": other_triples, "valid": TRIPLES[:200], "test": TRIPLES[200:] + unseen}
    run = kgfast.train(data, start=tmp_path, **options)
    assert run.test["triples"] == len(unseen) and run.test["mrr"] < MAX_RANDOM_MRR
    assert len(run.model.graph.train) == len(other_triples)


def test_a_blend_never_weighs_vectors_that_learned_its_splits(refitted, unrefitted):
    before = unrefitted.model.network.entities.clone()
    runs = [
        kgfast.train(TRIPLES, "blend", vectors=run.model, progress=False, **FEW_PATHS)
        for run in (refitted, unrefitted)
    ]
    assert runs[0].test == runs[1].test and runs[0].test["mrr"] < MAX_RANDOM_MRR
    assert has_same_weights(runs[0].model, runs[1].model)
    assert len(runs[0].model.context.triples) == len(TRIPLES)
    assert torch.equal(runs[0].model.network.vectors.entities, refitted.model.network.entities)
    assert torch.equal(before, unrefitted.model.network.entities)


@pytest.mark.parametrize("model", ["pra", "blend"])
def test_paths_are_learned_for_a_relation_that_was_only_held_out(model):
    test = [(tail, "converse", head) for head, relation, tail in TRIPLES if relation == "r0"]
    data = {"train": TRIPLES[50:], "valid": TRIPLES[:50], "test": test}
    options = FEW_PATHS | (SMALL if model == "blend" else {})
    network = kgfast.train(data, model, refit=True, **options).model.network
    assert len(network.get_path_model().get_ranker(0).paths) > 0


def test_training_triples_in_supplied_splits_are_not_measured(caplog):
    data = {"train": TRIPLES[100:], "valid": TRIPLES[50:200], "test": TRIPLES[:50] + TRIPLES[-99:]}
    graph = kgfast.train(data, **SMALL).model.graph
    assert len(graph.valid) == len(graph.test) == 50 and "Left out 199" in caplog.text


@pytest.mark.parametrize("error", [KeyboardInterrupt, FloatingPointError])
def test_a_failed_refit_saves_the_model_from_before_it(error, monkeypatch, tmp_path):
    refit_model = GradientTrainer.refit_model

    def fail_after_training(*arguments):
        refit_model(*arguments)
        raise error

    monkeypatch.setattr(GradientTrainer, "refit_model", fail_after_training)
    run = kgfast.train(TRIPLES, out=tmp_path, **SMALL)
    model = kgfast.load(tmp_path)
    assert run.interrupted == (error is KeyboardInterrupt) and len(model.graph.test) > 0
    assert has_same_weights(model, kgfast.train(TRIPLES, refit=False, **SMALL).model)


def test_a_model_with_only_a_stored_report_is_not_measured_again(refitted, tmp_path):
    """As `refit=True` saved models before they had stored ranks."""
    record = {"seed": 0, "history": [], "refit": True, "test": refitted.test}
    replace(refitted.model, stored_results=None, training=record).save(tmp_path)
    for data in (None, TRIPLES):
        assert kgfast.evaluate(tmp_path, data).test == refitted.test
        with pytest.raises(KgfastError, match="only their filtered metrics"):
            kgfast.evaluate(tmp_path, data, raw=True)


def test_changed_results_are_refused(refitted, tmp_path):
    (path,) = shutil.copytree(refitted.out, tmp_path / "model").glob("results*")
    path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    with pytest.raises(KgfastError, match="damaged"):
        kgfast.load(tmp_path / "model")


def test_shards_store_the_same_raw_ranks_and_refit_alike(tmp_path):
    options = {"epochs": 6, "dim": 8, "shared_negatives": 16, "samples": 0, "fast_products": False}
    keywords = {"candidates": "seen", "progress": False, **options}
    # The shards resume from a finished checkpoint, so they only test and refit.
    kgfast.train("demo", "complex", checkpoint=tmp_path / "state", **keywords)
    flags = [f"--set={name}={value}" for name, value in options.items()]
    flags += ["--candidates=seen", "--resume", f"--checkpoint={tmp_path / 'state'}"]
    command = ["-m", "kgfast", "train", "demo", "--model=complex", f"--out={tmp_path / 'model'}"]
    subprocess.run(
        [*create_torchrun_command(), *command, *flags],
        check=True,
        capture_output=True,
        env=LOOPBACK,
    )
    sharded, single = kgfast.load(tmp_path / "model"), kgfast.train("demo", "complex", **keywords)
    for protocol in ("raw", "filtered"):
        ranks = [getattr(m.stored_results, protocol).entities for m in (sharded, single.model)]
        assert np.mean(ranks[0] == ranks[1]) > 0.99
    difference = sharded.network.entities - single.model.network.entities
    assert len(sharded.graph.test) == 0 and difference.abs().mean() < 1e-3
