"""Side files, and graphs of several files."""

import pickle

import pytest

import kgfast
from kgfast import KgfastError, load_graph, load_network
from kgfast.data.loading import load_dataset
from kgfast.data.rdf import RDFS_LABEL
from tests.data.helpers import list_triples


@pytest.fixture
def directory(write):
    write("kg/triples.tsv", "".join(f"c{i} CtD d{i % 2}\nc{i} CtD e{i % 2}\n" for i in range(12)))
    write("kg/types.tsv", "".join(f"c{i} Compound\n" for i in range(12)))
    write("kg/labels.tsv", "".join(f"c{i} k{i % 2}\n" for i in range(12)))
    write("kg/descriptions.tsv", b'c0\tsaid "so"\n')
    write("kg/relation_descriptions.tsv", b"CtD\ttreats, " + b"as a description says " * 4)
    return write("kg/names.tsv", "d0 asthma\nd1 =1+1\n").parent


@pytest.mark.parametrize("load", [load_graph, load_network])
def test_a_loaded_graph_keeps_its_side_files(directory, load, monkeypatch):
    monkeypatch.chdir(directory.parent)
    graph = load("kg")
    monkeypatch.chdir(directory)
    expected = kgfast.rwr(directory, ["asthma"], type="Compound")
    assert len(expected) == 6 and kgfast.rwr(graph, ["asthma"], type="Compound") == expected
    assert kgfast.rwr(pickle.loads(pickle.dumps(graph)), "asthma", type="Compound") == expected
    first, second = (kgfast.classify(x, epochs=2, progress=False) for x in (graph, directory))
    assert first.test == second.test and first.model.vocabulary is not None
    (directory / "types.tsv").unlink()  # it has been read
    assert kgfast.rwr(graph, ["asthma"], type="Compound") == expected


def test_relations_have_display_names(directory, write):
    assert load_graph(directory).relations.display.to_pylist() == ["treats"]
    assert kgfast.inspect(directory)["per_relation"]["CtD"]["relation_name"] == "treats"
    assert "relation_name" not in kgfast.inspect([("a", "r", "b")])["per_relation"]["r"]
    turtle = f'<a> <r> <b> . <r> <{RDFS_LABEL}> "kennt"@de, "knows"@en .'
    relations = load_graph(write("g.ttl", turtle.encode())).relations
    assert relations.ids[relations.resolve("knows")].as_py() == "r"


def test_split_reads_back_and_writes_no_formula(directory, tmp_path):
    kgfast.split(directory, output_directory := tmp_path / "out")
    assert not any("=1+1" in path.read_text() for path in output_directory.glob("*.tsv"))
    before, after = load_dataset(directory), load_dataset(output_directory)
    assert (after.entities, after.graph.relations) == (before.entities, before.graph.relations)
    assert after.get_descriptions() == before.get_descriptions()
    assert after.get_types().pairs.tolist() == before.get_types().pairs.tolist()


def test_several_files_make_one_graph(write, tmp_path):
    paths = [write("a.tsv", "a r b\n"), write("b.csv", b"tail,relation,head\nc,r,b\n")]
    write("names.tsv", "a Ann\n")
    for source in (paths, str(tmp_path / "*.?sv")):
        graph = load_graph(source)
        assert list_triples(graph) == [("a", "r", "b"), ("b", "r", "c")]
        assert graph.entities.resolve("Ann") == 0
    graph = load_graph([write("s/test.tsv", "b r a\n"), write("s/train.tsv", "a r b\n")])
    assert list_triples(graph, "test") == [("b", "r", "a")]
    with pytest.raises(KgfastError, match=r"edges.tsv: expected head, relation, tail"):
        load_graph([*paths, write("edges.tsv", "a b\n")])


def test_blank_nodes_of_different_files_stay_apart(write):
    paths = [write(f"{i}/g.ttl", f"<e{i}> <r> _:b, [] .".encode()) for i in range(3)]
    assert len(load_graph(paths).entities) == len(load_network(paths).nodes) == 9


def test_training_on_a_loaded_graph_equals_training_on_its_path(directory, tmp_path):
    options = {"candidates": "types", "dim": 4, "epochs": 1, "progress": False}
    expected = kgfast.train(directory, **options)
    assert kgfast.train(load_graph(directory), out=tmp_path / "m", **options).test == expected.test
    model = kgfast.load(tmp_path / "m")
    (row,) = kgfast.predict(model, head="c0", relation="treats", tail="d0")
    assert (row["relation"], row["relation_name"]) == ("CtD", "treats")
    updated = kgfast.update(model, [("c1", "treats", "asthma")], epochs=1, progress=False).model
    assert updated.graph.relations == model.graph.relations
    assert ("c1", "CtD", "d0") in list_triples(updated.graph.with_merged_splits())


def test_update_keeps_blank_nodes_apart(write):
    options = {"epochs": 1, "progress": False}
    model = kgfast.train(write("old.nt", b"<x:a> <x:r> _:b0 .\n"), dim=4, **options).model
    model = kgfast.update(model, write("new.nt", b"<x:c> <x:r> _:b0 .\n"), **options).model
    # Outside RDF, a name refers to the model's entity.
    model = kgfast.update(model, [("x:d", "x:r", "_:b0")], **options).model
    tails = {head: tail for head, _, tail in list_triples(model.graph.with_merged_splits())}
    assert tails == {"x:a": "_:b0", "x:c": "_:b0~2", "x:d": "_:b0"}
