import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.training import pipeline
from kgfast.training.gradient.step_runners import StepRunner
from kgfast.training.validation import Validator

SMALL = {"dim": 8, "hidden": 8, "epochs": 2, "progress": False}


def has_same_weights(state, other_state):
    return all(torch.equal(state[name], other_state[name]) for name in state)


@pytest.fixture
def set_validation_results(monkeypatch):
    """Makes validation return these results in order, and records the weights at each."""

    run_epoch, networks = StepRunner.run_epoch, []

    def record_network(runner, *arguments):
        networks.append(runner.network)
        return run_epoch(runner, *arguments)

    monkeypatch.setattr(StepRunner, "run_epoch", record_network)

    def set_results(*results):
        snapshots = []

        def compute_mrr(validator, scorer, max_triple_count):
            state = networks[-1].state_dict()
            snapshots.append({name: tensor.clone() for name, tensor in state.items()})
            if isinstance(result := results[len(snapshots) - 1], BaseException):
                raise result
            return result

        monkeypatch.setattr(Validator, "compute_mrr", compute_mrr)
        return snapshots

    return set_results


def test_training_learns_the_demo_graph(demo_run):
    assert demo_run.test["mrr"] > 0.3
    assert demo_run.test["relation_prediction"]["hits@1"] > 0.8
    (best,) = kgfast.predict(demo_run.model, head="chef 51", relation="works_at", top=1)
    assert best["tail"] == "Lyon Restaurant"


def test_early_stopping_keeps_the_best_weights(set_validation_results, tmp_path):
    snapshots = set_validation_results(0.2, 0.5, 0.4, 0.3, 0.9)
    options = SMALL | {"epochs": 5, "refit": False}
    run = kgfast.train("demo", out=tmp_path, **options, patience=2, validate_every=1)
    assert len(snapshots) == 4 and not has_same_weights(snapshots[1], snapshots[3])
    for model in (run.model, kgfast.load(tmp_path)):
        assert has_same_weights(model.network.state_dict(), snapshots[1])


def test_ctrl_c_keeps_the_best_and_does_not_replace_a_finished_model(
    set_validation_results, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    finished = kgfast.train("demo", out="model", **SMALL)
    snapshots = set_validation_results(0.5, 0.4, KeyboardInterrupt())
    run = kgfast.train(
        "demo", out="model", overwrite=True, **SMALL | {"epochs": 5}, validate_every=1
    )
    assert run.interrupted and run.test is None
    assert has_same_weights(kgfast.load(run.out).network.state_dict(), snapshots[0])
    assert kgfast.load("model").training == finished.model.training


def test_ctrl_c_without_validation_keeps_a_whole_epoch(monkeypatch):
    star = [("hub", "r", f"leaf{i}") for i in range(200)]
    options = SMALL | {"schedule": "constant"}
    expected = kgfast.train(star, **options | {"epochs": 1}).model.network.state_dict()
    epoch, finished = StepRunner.run_epoch, []

    def interrupt_second_epoch(runner, report_batches):
        if finished:
            runner.run_steps()
            raise KeyboardInterrupt
        finished.append(epoch(runner, report_batches))
        return finished[0]

    monkeypatch.setattr(StepRunner, "run_epoch", interrupt_second_epoch)
    assert has_same_weights(kgfast.train(star, **options).model.network.state_dict(), expected)


def test_the_model_is_saved_if_the_test_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "compute_triple_ranks", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kgfast.train("demo", out=tmp_path, **SMALL)
    assert len(kgfast.load(tmp_path).training["history"]) == 2


def test_a_seed_repeats_a_run_and_restores_global_state():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    runs = [kgfast.train("demo", seed=seed, threads=3, **SMALL) for seed in (1, 1, 2)]
    weights = [run.model.network.state_dict() for run in runs]
    assert has_same_weights(weights[0], weights[1]) and not has_same_weights(weights[0], weights[2])
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


def test_divergence_is_an_error():
    with pytest.raises(KgfastError, match="diverged"):
        kgfast.train("demo", recipe="paper", lr=1e12, clip=0, **SMALL)


def test_settings_come_from_recipe_then_file_then_flags(write):
    recipe = write("mine.toml", b'recipe = "paper"\nlr = 0.5\nepochs = 9\n')
    settings = kgfast.train("demo", recipe=recipe, **SMALL).model.network.settings
    assert (settings.optimizer, settings.lr, settings.epochs) == ("sgd", 0.5, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": 1.5}, "whole number"),
        ({"lr": "nan"}, "lr must be"),
        ({"dim": 7}, "even"),
        ({"optimizer": "lion"}, "sgd, adagrad, adam, adamw"),
        ({"recipe": "best"}, "default, paper"),
        ({"model": "x"}, "ssme"),
        ({"device": "tpu"}, "cpu, cuda"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(KgfastError, match=message):
        kgfast.train("demo", **options)
