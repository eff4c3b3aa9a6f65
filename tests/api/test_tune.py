from dataclasses import asdict

import pytest

import kgfast
from kgfast import KgfastError
from kgfast.training.gradient.step_runners import StepRunner


def test_tuning_improves_a_bad_learning_rate_and_its_recipe_reproduces_the_mrr(tmp_path):
    (tmp_path / "slow.toml").write_text('model = "distmult"\nlr = 0.02')
    options = {"recipe": tmp_path / "slow.toml", "epochs": 1, "dim": 16}
    result = kgfast.tune("demo", trials=4, out=tmp_path / "tuned.toml", **options)
    first, *others = result["trials"]
    best = max(others, key=lambda trial: trial["valid_mrr"])
    assert first["settings"]["lr"] == 0.02 and len(others) == 3
    assert result["valid_mrr"] == best["valid_mrr"] > 1.2 * first["valid_mrr"]
    model = kgfast.train("demo", recipe=tmp_path / "tuned.toml", refit=False).model
    expected = best["settings"] | {"epochs": 1, "dim": 16}
    assert model.kind == "distmult" and asdict(model.network.settings).items() >= expected.items()
    assert model.training["history"][0]["valid_mrr"] == pytest.approx(best["valid_mrr"], abs=1e-3)


def test_a_tuned_path_recipe_has_the_best_trials_settings(tmp_path):
    fixed = {"queries": 20, "length": 2}
    result = kgfast.tune("demo", "pra", trials=3, out=tmp_path / "tuned.toml", **fixed)
    assert len({str(trial["settings"]) for trial in result["trials"]}) == 3
    best = max(result["trials"], key=lambda trial: trial["valid_mrr"])
    model = kgfast.train("demo", recipe=tmp_path / "tuned.toml", refit=False).model
    assert asdict(model.network.settings).items() >= (best["settings"] | fixed).items()


def test_tuning_stops_at_its_timeout():
    with pytest.raises(KgfastError, match="No trial finished in time"):
        kgfast.tune("demo", minutes=1e-4, epochs=10**6)


def test_ctrl_c_ends_tuning(monkeypatch):
    epochs, epoch = [], StepRunner.run_epoch

    def interrupt_fourth_epoch(*arguments):
        epochs.append(1)
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return epoch(*arguments)

    monkeypatch.setattr(StepRunner, "run_epoch", interrupt_fourth_epoch)
    assert len(kgfast.tune("demo", trials=3, epochs=2, dim=8)["trials"]) == 1


def test_validation_triples_that_repeat_training_triples_do_not_count():
    triples = [(f"e{i}", "r", f"e{(7 * i + 1) % 60}") for i in range(60)]
    clean = {"train": triples[:50] + [(h, "s", t) for h, _, t in triples], "valid": triples[50:]}
    overlapping = clean | {"valid": triples[20:]}
    results = [kgfast.tune(data, "distmult", trials=1, epochs=5) for data in (clean, overlapping)]
    assert results[0]["valid_mrr"] == pytest.approx(results[1]["valid_mrr"], abs=1e-6)
