import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from scipy.special import expit, logit

import kgfast
from kgfast import KgfastError
from kgfast.data.builtin.demo import generate_demo_triples
from kgfast.data.names import to_string_array
from kgfast.inference import prediction
from tests.fixed_model import create_fixed_model

FAST_OPTIONS = {"dim": 8, "epochs": 1, "progress": False}


def predict_tails(model, **query):
    return [row["tail"] for row in kgfast.predict(model, **query)]


def test_known_and_untrained_entities_are_not_offered():
    model = create_fixed_model([1, 5, 4, 3, 9], train="a r b, c r d", valid="a r c", test="d r z")
    assert predict_tails(model, head="a", relation="r") == ["d", "a"]
    assert predict_tails(model, head="a", relation="r", include_known=True, top=10**9) == list(
        "bcda"
    )
    assert [row["head"] for row in kgfast.predict(model, relation="r", tail="b")] == list("bcd")
    with pytest.raises(KgfastError, match="'z' is in no training triple"):
        predict_tails(model, head="z", relation="r")


def test_names_that_look_like_values_survive(write, tmp_path):
    data = write("triples.tsv", "NA r null\nnan r None\n007 r 7\n1e3 r 1000\n")
    names = data.read_text().replace("\tr\t", " ").split()
    kgfast.train(data, out=tmp_path / "model", **FAST_OPTIONS)
    for name in names:
        actual = predict_tails(tmp_path / "model", head=name, relation="r", include_known=True)
        assert sorted(actual) == sorted(names)


def test_a_file_of_mixed_queries_keeps_its_order(demo_run, write):
    rows = [
        "?\tcity_in\tJapan",
        "Lyon\tcity_in\tSpain",
        "Lyon\t\tJapan",
        "Lyon\tcity_in",
        "Kyoto\tcity_in\t?",
    ]
    actual = kgfast.predict(demo_run.out, queries=write("q.tsv", "\n".join(rows).encode()), top=2)
    expected = []
    for row in rows:
        parts = zip(("head", "relation", "tail"), row.split("\t"), strict=False)
        query = {role: name for role, name in parts if name not in ("", "?")}
        expected += kgfast.predict(demo_run.model, **query, top=2)
    # The order of a float32 sum depends on the batch and on the thread count.
    assert len(actual) == 9 and actual == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.parametrize("include_known", [False, True])
@pytest.mark.parametrize("side", ["head", "tail"])
def test_a_whole_triple_has_the_values_of_each_sides_ranking(demo_run, side, include_known):
    query = {"head": "chef 51", "relation": "works_at", "tail": "Lyon Restaurant", side: None}
    ranked = kgfast.predict(demo_run.model, **query, top=20, include_known=include_known)
    triples = [(row["head"], row["relation"], row["tail"]) for row in ranked]
    whole = kgfast.predict(demo_run.model, queries=triples)
    for key in ("score", "probability"):
        expected = [row[key] for row in ranked]
        assert [row[f"{side}_{key}"] for row in whole] == pytest.approx(expected, 1e-3, 1e-5)
    assert all(row["score"] == row["tail_score"] for row in whole)


def test_explain_covers_both_sides_unless_given_one(demo_run):
    triple = ("chef 51", "works_at", "Lyon Restaurant")
    (row,) = kgfast.predict(demo_run.model, queries=[triple])
    both = kgfast.explain(demo_run.model, *triple)
    assert both["side"] == "both" and list(both["sides"]) == ["tail", "head"]
    assert {key: both[key] for key in row} == pytest.approx(row, abs=1e-4)
    assert both["paths"] == both["sides"]["tail"]["paths"] != both["sides"]["head"]["paths"]
    one = kgfast.explain(demo_run.model, *triple, side="head")
    assert list(one["sides"]) == ["head"] and one["score"] == one["head_score"]
    assert one["paths"] == both["sides"]["head"]["paths"]
    assert one["probability"] == both["probability"]


def test_a_format_1_model_averages_the_logits_of_both_sides():
    directory = Path(__file__).parents[1] / "storage" / "format-1" / "pra"
    expected = json.loads((directory / "predictions.json").read_text())[0]
    triple = {part: expected[part] for part in ("head", "relation", "tail")}
    (row,) = kgfast.predict(directory, **triple)
    assert row["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert row["tail_probability"] == pytest.approx(expected["probability"], abs=1e-4)
    logits = logit([row["tail_probability"], row["head_probability"]])
    assert row["probability"] == pytest.approx(expit(logits.mean()))


def test_a_model_without_probabilities_scores_both_sides():
    model = create_fixed_model([2, 3], train="a r b")
    (row,) = kgfast.predict(model, head="a", relation="r", tail="b")
    assert list(row.items())[3:] == [("score", 6), ("tail_score", 6), ("head_score", 6)]


def test_unanswerable_queries_are_listed_and_the_rest_answered(demo_run, write, tmp_path, caplog):
    text = "Lyon city_in ?\n\nmarseile city_in Atlantis\nLyon ? ?\nLyon zzz ?\nKyoto city_in ?\n"
    queries = write("q.tsv", text)
    rows = kgfast.predict(demo_run.model, queries=queries, top=1)
    assert [row["head"] for row in rows] == ["Lyon", "Kyoto"]
    assert [record["query"] for record in rows.skipped] == [1, 2, 3]
    assert "'Atlantis'" in rows.skipped[0]["error"] and rows.skipped[2]["relation"] == "zzz"
    assert "q.tsv, line 3: Unknown entity 'marseile'. Nearest: 'Marseille'" in caplog.text
    written = kgfast.predict(demo_run.model, queries=queries, out=tmp_path / "p.csv")
    assert written == [] and written.skipped == rows.skipped
    with pytest.raises(KgfastError, match="Unknown entity 'marseile'"):
        kgfast.predict(demo_run.model, head="marseile", relation="city_in")


def test_every_unknown_name_is_logged_once(demo_run, caplog):
    queries = [(f"unknown {index % 50}", "speaks", "?") for index in range(100)]
    rows = kgfast.predict(demo_run.model, queries=queries)
    assert rows == [] and len(rows.skipped) == 100
    assert all(caplog.text.count(f"'unknown {index}'") == 1 for index in range(50))


def test_untrained_names_and_unsupported_queries_are_skipped():
    model = create_fixed_model([1, 2, 3], train="a r b", test="a r z")
    rows = kgfast.predict(model, queries=[("z", "r", "?"), ("a", "?", "b"), ("a", "r", "b")])
    untrained, unsupported = (record["error"] for record in rows.skipped)
    assert (
        len(rows) == 1 and "no training triple" in untrained and "predict relations" in unsupported
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_written_predictions_read_back_as_queries(suffix, tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "-5", "'d", "'=e", "=e", 'f "g", h', "<i>", "J", "j"]
    triples = [(head, "=r", tail) for head, tail in itertools.pairwise(names)]
    display = [("=1+1", "=SUM(A1)"), ("J", "j")]
    model = kgfast.train({"train": triples}, names=display, **FAST_OPTIONS).model
    options = {"relation": "=r", "side": "tail", "top": 99, "reasons": True}
    kgfast.predict(model, **options, out=tmp_path / f"p.{suffix}")
    rows = kgfast.predict(model, queries=tmp_path / f"p.{suffix}")
    expected = kgfast.predict(model, **options)
    assert not rows.skipped and {row["tail"] for row in rows} == set(names)
    for key in ("head", "relation", "tail", "score"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in expected], abs=1e-4)


def test_relations_have_display_names():
    model = create_fixed_model([1, 2, 3], train="a p b, b q c, a r c, c p a")
    relations = replace(model.graph.relations, display=to_string_array(["parent", None, "related"]))
    model = replace(model, graph=replace(model.graph, relations=relations))
    for query in ({"head": "a", "tail": "c"}, {"head": "b"}, {"side": "tail"}):
        row = kgfast.predict(model, relation="related", **query)[0]
        assert (row["relation"], row["relation_name"]) == ("r", "related")


def test_display_names():
    triples = [("q1", "in", "q3"), ("q2", "in", "q4")]
    names = [("q1", "Paris"), ("q2", "Paris"), ("q3", "France"), ("q4", "q1")]
    model = kgfast.train(triples, names=names, **FAST_OPTIONS).model
    (row,) = kgfast.predict(model, head="q1", relation="in", tail="France")
    assert (row["head"], row["head_name"], row["tail"]) == ("q1", "Paris", "q3")
    with pytest.raises(KgfastError, match="one of their ids: 'q1', 'q2'"):
        kgfast.predict(model, head="Paris", relation="in")


def test_reasons_and_explanations_show_relations_display_names(demo_run):
    graph = demo_run.model.graph
    display = to_string_array([name.upper() + "!" for name in graph.relations.ids.to_pylist()])
    graph = replace(graph, relations=replace(graph.relations, display=display))
    model = replace(demo_run.model, graph=graph)
    (row,) = kgfast.predict(model, head="chef 51", relation="WORKS_AT!", top=1, reasons=True)
    report = kgfast.explain(model, "chef 51", "WORKS_AT!", row["tail"], side="tail")
    path = report["paths"][0]
    assert [name.replace("!", "").lower() for name in path["path_names"]] == path["path"]
    assert f"--{path['facts'][0]['relation_name']}-->" in row["reason"]


def test_a_whole_relation_streams_in_batches(demo_run, tmp_path, monkeypatch):
    options = {"relation": "works_at", "side": "tail", "top": 3}
    rows = kgfast.predict(demo_run.model, **options)
    monkeypatch.setattr(prediction, "_BATCH_ROW_COUNT", 500)
    assert kgfast.predict(demo_run.model, **options, out=tmp_path / "p.parquet") == []
    written = pq.ParquetFile(tmp_path / "p.parquet")
    assert written.num_row_groups > 9 and written.read().to_pylist() == [
        pytest.approx(row, abs=1e-4) for row in rows
    ]
    people = {
        head
        for head, relation, _ in generate_demo_triples()
        if relation in ("friend_of", "works_at")
    }
    assert len(rows) == 3 * len(people) and {row["head"] for row in rows} == people
    with pytest.raises(KgfastError, match="overwrite"):
        kgfast.predict(demo_run.model, **options, out=tmp_path / "p.parquet")


def test_formulas_are_escaped_in_a_csv_file(special_names_model, tmp_path):
    relation = special_names_model.graph.relations.ids[0].as_py()
    kgfast.predict(
        special_names_model, relation=relation, side="head", reasons=True, out=tmp_path / "p.csv"
    )
    rows = list(csv.DictReader((tmp_path / "p.csv").open(encoding="utf-8")))
    assert "'=1+1" in {row["head"] for row in rows}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_a_reason_is_the_explanations_first_path(demo_run):
    (row,) = kgfast.predict(
        demo_run.model, head="chef 51", relation="works_at", top=1, reasons=True
    )
    triples = kgfast.explain(demo_run.model, "chef 51", "works_at", row["tail"])["paths"][0][
        "facts"
    ]
    assert row["reason"] == "; ".join("{head} --{relation}--> {tail}".format(**f) for f in triples)
    assert row["reason_made_score"] is False


def test_a_table_of_predictions_reads_back(demo_run, tmp_path):
    path = tmp_path / "links.tsv"
    kgfast.predict(
        demo_run.model, head="chef 51", relation="works_at", reasons=True, top=99, out=path
    )
    assert kgfast.load_graph(path).relations.ids.to_pylist() == ["works_at"]
