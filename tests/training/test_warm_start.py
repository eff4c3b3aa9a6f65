"""Warm starts and updates."""

import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.data.builtin.demo import generate_demo_triples

SMALL = {"dim": 8, "progress": False}
NEW_TRIPLES = [
    ("a newcomer", "works_at", "Lyon Restaurant"),
    ("a newcomer", "uses", "oven"),
    ("chef 51", "admires", "chef 52"),
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "conve"},
        {"model": "transe", "recipe": "paper"},
        {"shared_negatives": 8, "batch_size": 512},
    ],
)
def test_a_frozen_update_keeps_old_scores_and_learns_new_names(options):
    old = kgfast.train("demo", epochs=1, **SMALL, **options).model
    new = kgfast.update(old, NEW_TRIPLES, freeze=True, progress=False).model
    queries = [("chef 51", "speaks", "French"), ("Paris", "city_in", "Kenya")]
    before, after = (
        [row["score"] for row in kgfast.predict(m, queries=queries)] for m in (old, new)
    )
    assert after == pytest.approx(before, abs=1e-6)
    assert len(new.graph.train) == len(old.graph.train) + 3 and len(new.graph.test) == len(
        old.graph.test
    )
    rates = {"lr": 1e-12, "row_lr": 1e-12}
    untrained = kgfast.update(old, NEW_TRIPLES, freeze=True, progress=False, **rates).model
    index = new.graph.entities.ids.to_pylist().index("a newcomer")
    assert not torch.allclose(new.network.entities[index], untrained.network.entities[index])


def test_an_update_keeps_accuracy_and_candidates():
    types = {
        head: "person" for head, relation, _ in generate_demo_triples() if relation == "mentors"
    }
    candidate_table = [
        ("mentors", "head", "person"),
        ("uses", "tail", "oven"),
        ("uses", "tail", "gavel"),
    ]
    options = {"epochs": 6, "dim": 32, "progress": False}
    old = kgfast.train("demo", candidates=candidate_table, types=types, refit=False, **options)
    new = kgfast.update(old.model, NEW_TRIPLES, types={"a newcomer": "person"}, progress=False)
    assert new.test["mrr"] > old.test["mrr"] - 0.03
    heads = {
        row["head"]
        for row in kgfast.predict(new.model, relation="mentors", tail="chef 52", top=999)
    }
    assert "a newcomer" in heads and heads <= {*types, "a newcomer"}
    assert [
        row["tail"] for row in kgfast.predict(new.model, head="a newcomer", relation="uses")
    ] == ["gavel"]


def test_new_triples_use_display_names_and_make_candidates():
    old = kgfast.train(
        "demo", candidates="seen", names=[("Lyon", "Lugdunum")], epochs=1, **SMALL
    ).model
    new = kgfast.update(old, [("chef 51", "works_at", "Lugdunum")], progress=False).model
    assert len(new.graph.entities) == len(old.graph.entities)
    assert "Lyon" in [
        r["tail"] for r in kgfast.predict(new, head="chef 52", relation="works_at", top=999)
    ]
    assert kgfast.train("demo", start=old, progress=False).model.graph.candidates is not None
    assert kgfast.predict(new, head="Paris", relation="works_at")[0]["probability"] is None


def test_a_warm_start_is_not_tested_on_what_it_learned(demo_run):
    options = {"seed": 1, "epochs": 1, "refit": False, "progress": False}
    graph = kgfast.train("demo", start=demo_run.out, **options).model.graph
    learned = set(map(tuple, demo_run.model.graph.train.tolist()))
    assert len(graph.test) and not learned & set(
        map(tuple, [*graph.test.tolist(), *graph.valid.tolist()])
    )
    with pytest.raises(KgfastError, match="dim stay"):
        kgfast.train("demo", start=demo_run.out, dim=4)


@pytest.mark.parametrize("weighting", ["table", "factored"])
def test_words_are_matched_by_name(weighting):
    names = sorted({name for triple in generate_demo_triples() for name in triple[::2]})
    old = kgfast.train(
        "demo",
        "text-transe",
        descriptions=dict(zip(names, names, strict=True)),
        weighting=weighting,
        epochs=1,
        **SMALL,
    ).model
    texts = {name: name for name in [*names, "a newcomer"]}
    new = kgfast.update(old, NEW_TRIPLES, descriptions=texts, freeze=True, progress=False).model
    assert torch.equal(*(m.network.words[m.words.resolve("oven")] for m in (old, new)))


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2, "dim": 8},
        {"model": "blend", "epochs": 2, "dim": 8, "queries": 30, "paths": 20},
    ],
)
def test_a_refit_learns_every_triple_and_can_be_updated(options, tmp_path):
    run = kgfast.train("demo", out=tmp_path, progress=False, **options)
    assert run.test == kgfast.train("demo", refit=False, progress=False, **options).test
    for model, count in (
        (kgfast.load(tmp_path), 0),
        (kgfast.update(tmp_path, NEW_TRIPLES, progress=False).model, 3),
    ):
        assert len(model.graph.train) == len(generate_demo_triples()) + count
        assert len(model.graph.valid) == len(model.graph.test) == 0
        assert model.calibration.weights == pytest.approx(run.model.calibration.weights)


def test_types_do_not_give_an_updated_model_candidates(demo_run):
    options = {"types": {"a newcomer": "person"}, "epochs": 1, "progress": False}
    graph = kgfast.update(demo_run.model, NEW_TRIPLES, **options).model.graph
    assert graph.candidates is None and graph.types.names.ids.to_pylist() == ["person"]
