import inspect
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow.compute as pc
import pytest
import torch

import kgfast
from kgfast import InferenceSession, KgfastError
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import to_string_array
from kgfast.inference import domains, explanation

FIXTURES = Path(__file__).parents[1] / "storage" / "format-1"
MIXED_QUERIES = [("n0", "plus1", "?"), ("?", "plus2", "N3"), ("n1", "?", "n4"), ("x", "plus1", "?")]
CALLS = [
    {"head": "n0", "relation": "plus1"},
    {"relation": "PLUS2", "tail": "n1", "include_known": True, "top": 3, "reasons": True},
    {"head": "n0", "relation": "plus1", "tail": "n4"},
    {"relation": "plus3", "side": "head"},
    {"queries": MIXED_QUERIES},
]


@pytest.mark.parametrize("name", ["default", "candidates", "pra", "blend", "text-transe"])
def test_a_session_returns_what_the_functions_return(name):
    session, model = InferenceSession(FIXTURES / name), kgfast.load(FIXTURES / name)
    for options in CALLS:
        expected = kgfast.predict(model, **options)
        for actual in (session.predict(**options), session.predict(**options)):
            assert expected and actual == expected and actual.skipped == expected.skipped
    for tail in ("n1", "n4"):  # a training triple, and a new one
        assert session.explain("n0", "plus1", tail) == kgfast.explain(model, "n0", "plus1", tail)


@pytest.mark.parametrize("name", ["predict", "explain"])
def test_a_session_takes_the_functions_arguments(name):
    function, method = (
        list(inspect.signature(getattr(owner, name)).parameters.values())[1:]
        for owner in (kgfast, InferenceSession)
    )
    constructor_names = {"graph", "read"} if name == "explain" else {"graph"}
    assert method == [x for x in function if x.name not in constructor_names]


def test_repeated_calls_rebuild_nothing(demo_run, monkeypatch):
    graph = demo_run.model.graph
    # Two entities share a display name, so resolving it needs the relation's domain.
    is_named = pc.is_in(graph.entities.ids, to_string_array(["chef 51", "Lyon"])).to_pylist()
    display = to_string_array(["Remy" if flag else None for flag in is_named])
    graph = replace(graph, entities=replace(graph.entities, display=display))
    model, counts = replace(demo_run.model, graph=graph), Counter()

    def count_calls(owner, name, is_counted=lambda *_: True):
        original = getattr(owner, name)

        def record_call(*arguments, **options):
            counts[name] += is_counted(*arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, record_call)

    count_calls(model.network, "create_score_function")
    count_calls(model.network, "create_relation_score_function")
    count_calls(explanation, "fit_relation")
    count_calls(domains, "_rate_features")
    count_calls(pc, "utf8_lower", lambda texts: len(texts) >= len(graph.relations))
    count_calls(KnowledgeGraph, "get_incident_triples", lambda *x: any(y is graph.train for y in x))
    count_calls(kgfast.data.rows.RaggedArray, "from_row_ids", lambda ids, *_: len(ids) > 100)
    session = InferenceSession(model)
    assert not +counts

    def run_queries():
        assert session.predict(head="Remy", relation="works_at", top=1, reasons=True)[0]["reason"]
        session.predict(head="chef 51", tail="Lyon Restaurant")
        session.explain("Remy", "works_at", "Lyon Restaurant", side="tail")

    run_queries()
    assert counts.keys() - (+counts).keys() == {
        "get_incident_triples"
    }  # the graph is never scanned
    assert counts["create_score_function"] == counts["fit_relation"] == 1
    counts.clear()
    run_queries()
    assert not +counts


def test_a_session_follows_its_model_to_a_device(device):
    session, query = InferenceSession(FIXTURES / "blend"), {"head": "n0", "relation": "plus1"}
    expected = [pytest.approx(row, abs=1e-4) for row in session.predict(**query)]
    assert session.predict(**query, device=device) == expected
    assert session.model.device.type == torch.device(device).type


def test_a_session_is_usable_after_an_error():
    session = InferenceSession(FIXTURES / "complex")
    with pytest.raises(KgfastError, match="Unknown entity 'x'"):
        session.predict(head="x", relation="plus1")
    assert len(session.predict(head="n0", relation="plus1", top=2)) == 2
