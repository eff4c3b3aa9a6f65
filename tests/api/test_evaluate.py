from dataclasses import replace

import pytest

import kgfast
from kgfast.data.builtin.demo import generate_demo_triples
from kgfast.data.names import to_string_array
from tests.fixed_model import create_fixed_model, parse_triples

SPLITS = {"train": "a r b, c other d, e other d", "valid": "a r c", "test": "a r e"}


def get_mean_ranks(report):
    return report["sides"]["tail"]["mean_rank"], report["sides"]["head"]["mean_rank"]


def test_filtered_and_raw_ranks():
    model = create_fixed_model([1, 5, 4, 3, 2], **SPLITS)
    filtered = kgfast.evaluate(model).test
    assert get_mean_ranks(filtered) == (2, 5)
    assert (filtered["mrr"], filtered["hits@3"], filtered["triples"]) == (0.35, 0.5, 1)
    assert list(filtered["relation_classes"]) == ["1:n"]
    assert get_mean_ranks(kgfast.evaluate(model, raw=True).test) == (4, 5)


def test_equal_scores_do_not_look_perfect():
    assert get_mean_ranks(
        kgfast.evaluate(create_fixed_model([0] * 5, **SPLITS), raw=True).test
    ) == (
        3,
        3,
    )


def test_nan_is_an_error():
    with pytest.raises(FloatingPointError):
        kgfast.evaluate(create_fixed_model([1, 2, float("nan"), 4, 5], **SPLITS))


def test_unseen_names_stay_in_the_average():
    model = create_fixed_model([1, 2, 3, 9], train="a r b, b r c", test="a r c, a r z, a q b")
    report = kgfast.evaluate(model).test
    assert (report["triples"], report["unseen"]) == (3, 2)
    assert get_mean_ranks(report["relations"]["q"]) == (2.5, 2.5)
    # (a, r, z) ties with one other candidate, a, as a tail, and with three as a head.
    assert get_mean_ranks(report["relations"]["r"]) == ((1 + 1.5) / 2, (3 + 2.5) / 2)


def test_names_that_the_model_lacks_filter_nothing_else():
    model = create_fixed_model([1, 2, 3], train="a r b, c r c")
    report = kgfast.evaluate(model, parse_triples("c r a, a new b, a newer c, a r y")).test
    assert (report["triples"], report["unseen"]) == (4, 3)
    assert get_mean_ranks(report["relations"]["new"]) == (2, 2)
    assert get_mean_ranks(report["relations"]["r"]) == ((2 + 2) / 2, (1 + 2) / 2)


def test_the_training_file_gives_the_runs_own_metrics(demo_run, write):
    shuffled = write("all.tsv", "\n".join(map("\t".join, generate_demo_triples()[::-1])).encode())
    for data in (None, "demo", shuffled):
        assert kgfast.evaluate(demo_run.out, data).test == demo_run.test


def test_another_graph_gets_no_metrics():
    with pytest.raises(kgfast.KgfastError, match="Every one"):
        kgfast.evaluate(create_fixed_model([1, 2], train="a r b"), parse_triples("x r y"))


def test_trained_triples_are_never_tested(caplog):
    model = create_fixed_model([1, 2], train="a r b")
    with pytest.raises(kgfast.KgfastError, match="seen all 1 of these triples"):
        kgfast.evaluate(model, parse_triples("a r b"))
    data = {"train": parse_triples("a r b"), "test": parse_triples("a r b, b r a")}
    assert kgfast.evaluate(model, data).test["triples"] == 1
    assert "Leaving out the 1 triples" in caplog.text


def test_per_relation_metrics_have_display_names():
    model = create_fixed_model([1, 2, 3], train="a p b, b r c")
    test = parse_triples("b p a, c r a, a new c")
    assert "relation_name" not in kgfast.evaluate(model, test).test["relations"]["r"]
    relations = replace(model.graph.relations, display=to_string_array([None, "related"]))
    model = replace(model, graph=replace(model.graph, relations=relations))
    rows = kgfast.evaluate(model, test).test["relations"]
    assert {name: row["relation_name"] for name, row in rows.items()} == {
        "p": None,
        "r": "related",
        "new": None,
    }
