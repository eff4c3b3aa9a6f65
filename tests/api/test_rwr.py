import weakref

import pandas as pd
import pytest

import kgfast
from kgfast import KgfastError

TRIPLES = [("a", "r", "b"), ("a", "q", "c"), ("b", "r", "d"), ("New York", "r", "a")]


def get_scores(rows):
    return {row["entity"]: row["score"] for row in rows}


def test_sinks_restart_at_the_seed(device):
    edges = [("a", "b"), ("b", "c"), ("d", "a")]
    rows = kgfast.rwr(edges, "a", restart=0.5, directed=True, device=device)
    assert [row["entity"] for row in rows] == ["a", "b", "c"]
    assert get_scores(rows) == pytest.approx({"a": 4 / 7, "b": 2 / 7, "c": 1 / 7}, abs=1e-6)


def test_no_seed_gives_pagerank():
    rows = kgfast.rwr([("hub", leaf) for leaf in "abc"])
    assert get_scores(rows)["hub"] == pytest.approx((0.15 / 4 + 0.85) / 1.85, abs=1e-6)


def test_a_relations_weight_scales_its_edges():
    weighted = [(h, t, {"r": 1, "q": 3}[r]) for h, r, t in TRIPLES]
    expected = get_scores(kgfast.rwr(weighted, ["a", "d"], weighted=True))
    assert get_scores(kgfast.rwr(TRIPLES, ["a", "d"], relation_weights={"q": 3})) == pytest.approx(
        expected
    )
    assert "c" not in get_scores(kgfast.rwr(TRIPLES, "a", relation_weights={"q": 0}))
    with pytest.raises(KgfastError, match="q: a weight"):
        kgfast.rwr(TRIPLES, "a", relation_weights={"q": -1})


def test_sets_in_every_form_equal_single_calls(write):
    sets = {"one": ["d", "New York"], "two": ["b"]}
    expected = [{"set": k, **row} for k, v in sets.items() for row in kgfast.rwr(TRIPLES, v, top=3)]
    rows = [(name, seed) for name, seeds in sets.items() for seed in seeds]
    for source in (
        sets,
        pd.DataFrame(rows, columns=["set", "seed"]),
        write("sets.csv", b"Set,Seed\none,d\ntwo,b\none,New York\n"),
        write("sets.tsv", b"one\td\none\tNew York\ntwo\tb\n"),
    ):
        assert kgfast.rwr(TRIPLES, sets=source, top=3) == expected
    single_seeds = kgfast.rwr(TRIPLES, sets=write("seeds.txt", b"New York\nb\n"), top=1)
    assert [row["set"] for row in single_seeds] == ["New York", "b"]


def test_types_and_excluded_seeds_change_the_list_but_no_score(write):
    graph = write("triples.csv", "\n".join(map(",".join, TRIPLES)).encode())
    write("types.tsv", "a x\nc x\nd x\nb y\nd y\n")
    everything = get_scores(kgfast.rwr(graph, "a"))
    assert get_scores(kgfast.rwr(graph, "a", type="x")) == {
        name: everything[name] for name in "acd"
    }
    assert list(get_scores(kgfast.rwr(graph, "a", type="x", exclude_seeds=True, top=1))) == ["c"]
    with pytest.raises(KgfastError, match=r"Unknown type 'X'\. Nearest: 'x'"):
        kgfast.rwr(graph, "a", type="X")


def test_types_may_come_from_rdf(write):
    graph = write("g.ttl", b"@prefix : <http://e/> . :ann a :Person ; :in :rome . :bob a :Person .")
    assert list(get_scores(kgfast.rwr(graph, "http://e/rome", type="Person"))) == [
        "http://e/ann",
        "http://e/bob",
    ]


def test_missing_seeds_are_reported(caplog):
    assert kgfast.rwr(TRIPLES, ["a", "New Yrok"]) == kgfast.rwr(TRIPLES, "a")
    assert "Left out 1 of 2 seeds. Unknown entity 'New Yrok'. Nearest: 'New York'" in caplog.text
    assert {row["set"] for row in kgfast.rwr(TRIPLES, sets={"x": "zz", "y": "a"})} == {"y"}
    assert "no seed left, and so no rows: 'x'" in caplog.text
    for seeds in ("zz", []):
        with pytest.raises(KgfastError, match=r"No seed|no seeds"):
            kgfast.rwr(TRIPLES, seeds)


def test_the_local_method_approximates_the_exact_one():
    near, exact = (get_scores(kgfast.rwr(TRIPLES, "a", local=local)) for local in (True, False))
    assert near == pytest.approx(exact, abs=1e-5)


def test_cached_structures_give_the_same_results_as_a_fresh_graph():
    network = kgfast.load_network("demo")
    for options in ({}, {"directed": True}, {"local": True}, {"relation_weights": {"uses": 0}}, {}):
        assert kgfast.rwr(network, "chef 51", **options) == kgfast.rwr("demo", "chef 51", **options)


def test_the_plan_is_built_once_and_freed_with_the_network(monkeypatch):
    offsets_references, create_plan = [], kgfast.ops.rwr_plan

    def record_plan(graph):
        offsets_references.append(weakref.ref(graph.offsets))
        return create_plan(graph)

    monkeypatch.setattr(kgfast.ops, "rwr_plan", record_plan)
    network = kgfast.load_network(TRIPLES)
    assert kgfast.rwr(network, "a") != kgfast.rwr(network, "b")
    (reference,) = offsets_references
    assert reference() is not None
    del network
    assert reference() is None
