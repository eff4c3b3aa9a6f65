import json

import numpy as np
import pytest
from typer.testing import CliRunner

import kgfast
from kgfast import KgfastError
from kgfast.cli import app

SETTINGS = {"nbfnet": {"dim": 16, "layers": 2, "epochs": 2, "queries": 1000}, "pra": {}}


def create_graph(prefix, person_count):
    """Returns where people work and where companies are, and the cities that follow from those."""
    companies = np.random.default_rng(person_count).integers(20, size=person_count)
    premises = [(f"{prefix} company {i}", "based_in", f"{prefix} city {i % 7}") for i in range(20)]
    people = [(f"{prefix} person {i}", company) for i, company in enumerate(companies)]
    premises += [(person, "works_at", f"{prefix} company {i}") for person, i in people]
    return premises, [(person, "lives_in", f"{prefix} city {i % 7}") for person, i in people]


PREMISES, CONCLUSIONS = create_graph("new", 60)
NEW_GRAPH, NEW_TEST = PREMISES + CONCLUSIONS[10:], CONCLUSIONS[:10]


def write_triples(path, triples):
    path.write_text("".join("\t".join(triple) + "\n" for triple in triples))
    return str(path)


@pytest.fixture(scope="module", params=SETTINGS)
def model_directory(request, tmp_path_factory):
    premises, conclusions = create_graph("old", 100)
    options = SETTINGS[request.param] | {"out": tmp_path_factory.mktemp("model"), "progress": False}
    return str(kgfast.train(premises + conclusions, request.param, **options).out)


def test_a_model_ranks_the_entities_of_another_graph(model_directory, tmp_path):
    graph, test = (write_triples(tmp_path / k, x) for k, x in (("g", NEW_GRAPH), ("t", NEW_TEST)))
    result = CliRunner().invoke(
        app, ["evaluate", model_directory, test, "--graph", graph, "--json"]
    )
    metrics = json.loads(result.stdout)["test"]
    assert metrics["triples"] == len(NEW_TEST) and metrics["mrr"] > 0.9
    assert kgfast.evaluate(model_directory, NEW_TEST, graph=NEW_GRAPH).test == metrics


def test_every_triple_of_the_other_graph_is_read_and_known(model_directory):
    session = kgfast.InferenceSession(model_directory, graph=NEW_GRAPH)
    assert len(session.model.graph.train) == len(NEW_GRAPH)
    for head, relation, tail in NEW_TEST[:3]:
        assert session.predict(head=head, relation=relation)[0]["tail"] == tail
    head, relation, tail = CONCLUSIONS[-1]
    assert tail not in [row["tail"] for row in session.predict(head=head, relation=relation)]


@pytest.mark.parametrize(
    ("side", "path"), [("tail", ["works_at", "based_in"]), ("head", ["based_in^-1", "works_at^-1"])]
)
def test_explain_gives_the_walk_that_made_the_score(model_directory, side, path):
    report = kgfast.explain(model_directory, *NEW_TEST[0], graph=NEW_GRAPH, side=side)
    best = next(entry for entry in report["paths"] if entry["path"] == path)
    assert report["paths_made_score"] and best["contribution"] > 0.05 * report["parts"]["paths"]
    assert {tuple(fact.values()) for fact in best["facts"]} <= set(NEW_GRAPH)
    assert sum(report["parts"].values()) == pytest.approx(report["score"], abs=1e-4)


def test_an_update_without_epochs_answers_for_new_entities(model_directory, tmp_path):
    triples = [("Ada", "works_at", "Acme"), ("Acme", "based_in", "old city 3")]
    earlier_count = len(kgfast.load(model_directory).graph.train)
    arguments = [write_triples(tmp_path / "new.tsv", triples), "--out", str(tmp_path / "model")]
    result = CliRunner().invoke(app, ["update", model_directory, *arguments, "--epochs", "0"])
    assert result.exit_code == 0
    model = kgfast.load(tmp_path / "model")
    assert len(model.graph.train) == earlier_count + 2
    assert kgfast.predict(model, head="Ada", relation="lives_in")[0]["tail"] == "old city 3"


def test_unknown_relations_are_reported(model_directory, caplog):
    unknown = [("new person 1", "knows", "new person 2")]
    kgfast.InferenceSession(model_directory, graph=NEW_GRAPH + unknown)
    assert "'knows'" in caplog.text
    with pytest.raises(KgfastError, match=r"'knows'.*no triple"):
        kgfast.InferenceSession(model_directory, graph=unknown)
    with pytest.raises(KgfastError, match=r"'knows'.*epochs=0"):
        kgfast.update(model_directory, unknown, epochs=0)


def test_an_embedding_model_names_the_models_that_can(demo_run):
    with pytest.raises(KgfastError, match="pra or nbfnet"):
        kgfast.evaluate(demo_run.model, NEW_TEST, graph=NEW_GRAPH)
    with pytest.raises(KgfastError, match="pra or nbfnet"):
        kgfast.update(demo_run.model, NEW_TEST, epochs=0)
