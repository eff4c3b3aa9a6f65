import numpy as np
import pytest
from sklearn.metrics import log_loss

import kgfast
from kgfast.data.builtin.demo import generate_demo_triples
from kgfast.evaluation.calibration import summarize_calibration
from kgfast.evaluation.calibration_model import Calibration, fit_triple_weights, sigmoid


def test_ranked_probabilities_are_calibrated(demo_run):
    rows = kgfast.predict(demo_run.model, head="chef 51", relation="works_at", top=20)
    probabilities = [row["probability"] for row in rows]
    assert probabilities == sorted(probabilities, reverse=True)
    assert probabilities[0] > 0.5 > probabilities[1]
    metrics = kgfast.evaluate(demo_run.model, calibration=True).test["calibration"]
    assert metrics["error"] < 0.03 and len(metrics["bins"]) > 5


def test_whole_triples_probabilities_are_calibrated_and_beat_either_side():
    triples = generate_demo_triples()
    order = np.random.default_rng(0).permutation(len(triples))
    test, valid, train = ([tuple(triples[i]) for i in x] for x in np.split(order, [400, 800]))
    model = kgfast.train({"train": train, "valid": valid}, "complex", epochs=15, dim=32).model
    queries = {(h, r, "?") for h, r, _ in test} | {("?", r, t) for _, r, t in test}
    ranked = kgfast.predict(model, queries=sorted(queries))
    answers = [(row["head"], row["relation"], row["tail"]) for row in ranked]
    labels = np.array(list(map(set(test).__contains__, answers)))
    rows = kgfast.predict(model, queries=answers)
    both, tail, head = (
        np.array([row[f"{prefix}probability"] for row in rows]) for prefix in ("", "tail_", "head_")
    )
    assert summarize_calibration(both, labels, 0.5, on_negatives=False)["error"] < 0.025
    assert log_loss(labels, both) < 0.9 * min(log_loss(labels, tail), log_loss(labels, head))


def test_triple_weights_recover_a_known_model_and_follow_the_base_rate():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(2, 20000))
    labels = rng.random(20000) < sigmoid(0.9 * logits[0] + 0.4 * logits[1] - 1)
    weights = fit_triple_weights(logits, labels, np.ones(20000))
    assert weights == pytest.approx([0.9, 0.4, -1], abs=0.06)
    doubled_negatives = fit_triple_weights(logits, labels, 2.0 - labels)
    assert doubled_negatives[2] == pytest.approx(-1 - np.log(2), abs=0.06)
    assert fit_triple_weights(logits * [[1], [-1]], labels, np.ones(20000))[1] == 0
    calibration = Calibration([1, 0, 0], [0, 0], [0, 1], 0.5, True, weights)
    before = calibration.combine_sides(logits)
    after = calibration.with_base_rate(0.2).combine_sides(logits - np.log(4))
    assert after / (1 - after) == pytest.approx(before / (1 - before) / 4)


def test_calibration_finds_true_probabilities_and_follows_the_base_rate():
    rng = np.random.default_rng(0)
    scores, contexts, relations = (
        rng.normal(size=20000),
        rng.normal(size=20000),
        rng.integers(2, size=20000),
    )
    true = 1 / (1 + np.exp(1 - 2 * scores + contexts - relations))
    fitted = Calibration(
        *Calibration.fit(relations, 1, scores, contexts, rng.random(20000) < true), 0.5, True
    )
    estimated, rescaled = (
        c.compute_probabilities(relations, scores, contexts)
        for c in (fitted, fitted.with_base_rate(0.2))
    )
    assert np.abs(estimated - true)[np.abs(contexts) < 2].max() < 0.05
    assert rescaled / (1 - rescaled) == pytest.approx(estimated / (1 - estimated) / 4)


def test_negatives_beside_the_data_calibrate_and_classify(tmp_path):
    graph = kgfast.split("demo", tmp_path)
    known, names, relations = (
        set(map(tuple, graph.get_all_triples().tolist())),
        graph.entities.ids.to_pylist(),
        graph.relations.ids.to_pylist(),
    )
    for split in ("valid", "test"):
        triples = graph.splits[split]
        false = [
            (h, r, t)
            for (h, r, _), t in zip(triples.tolist(), triples[::-1, 2].tolist(), strict=True)
            if (h, r, t) not in known
        ]
        (tmp_path / f"{split}_negatives.txt").write_text(
            "".join(f"{names[h]}\t{relations[r]}\t{names[t]}\n" for h, r, t in false)
        )
    run = kgfast.train(tmp_path, epochs=5, dim=32, progress=False)
    assert run.model.calibration.base_rate == pytest.approx(0.5, abs=0.05)
    assert run.test["calibration"]["accuracy"] > 0.9
    evaluated = kgfast.evaluate(run.model, tmp_path).test["calibration"]
    for key in ("base_rate", "error", "accuracy", "f1"):
        assert evaluated[key] == pytest.approx(run.test["calibration"][key], abs=5e-3)
    # `predict` gives whole triples the probabilities that were measured.
    true_rows, false_rows = (
        kgfast.predict(
            run.model, queries=next(tmp_path.glob(name)), base_rate=evaluated["base_rate"]
        )
        for name in ("test.*", "test_negatives.*")
    )
    is_correct = [row["probability"] >= 0.5 for row in true_rows]
    is_correct += [row["probability"] < 0.5 for row in false_rows]
    assert np.mean(is_correct) == pytest.approx(evaluated["accuracy"], abs=0.01)


def test_calibration_metrics_of_known_predictions():
    probabilities, labels = np.array([0.95, 0.95, 0.55, 0.15, 0.15]), np.array([1, 1, 0, 1, 0]) > 0
    metrics = summarize_calibration(probabilities, labels, 0.6, on_negatives=True)
    assert (metrics["accuracy"], metrics["f1"]) == pytest.approx((3 / 5, 2 / 3))
    assert metrics["error"] == pytest.approx((0.1 + 0.55 + 0.7) / 5)
    assert [row["observed"] for row in metrics["bins"]] == [0.5, 0, 1]
