import networkx as nx
import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.data.builtin.demo import generate_demo_triples
from tests.data.helpers import list_triples

# Twelve papers in each of ten years.
PAPERS = [
    (f"p{i}", relation, tail)
    for i in range(120)
    for relation, tail in (("at", f"venue{i % 6}"), ("in", f"year:{2000 + i // 12}"))
]


def get_triple_set(graph, split="train"):
    return set(list_triples(graph, split))


def test_a_held_out_relation_takes_its_inverses(tmp_path):
    graph = kgfast.split("demo", tmp_path, relation="mentors", test=0.2)
    read, report = kgfast.load_graph(tmp_path), kgfast.inspect(tmp_path)
    assert all(
        get_triple_set(read, split) == get_triple_set(graph, split) for split in graph.splits
    )
    assert {relation for _, relation, _ in get_triple_set(graph, "test")} == {
        "mentors",
        "learns_from",
    }
    assert (len(graph.test), len(graph.valid), report["triples"]) == (
        180,
        90,
        len(generate_demo_triples()),
    )
    assert not any(count for split in report["leaks"].values() for count in split.values())
    with pytest.raises(KgfastError, match="exists"):
        kgfast.split("demo", tmp_path)


def test_by_time(write):
    graph = kgfast.split(PAPERS, times="in", relation="at")
    papers = {
        split: {int(head[1:]) // 12 for head, _, _ in get_triple_set(graph, split)}
        for split in graph.splits
    }
    assert papers == {"train": set(range(8)), "valid": {8}, "test": {9}}
    rows = "".join(f"a{i % 3} r b{i} 2020-01-{i + 1:02}\n" for i in range(10))
    file = write("dated.tsv", "subject predicate object Date\n" + rows)
    assert get_triple_set(kgfast.split(file, times=file), "test") == {("a0", "r", "b9")}


def test_names_that_text_would_change_go_to_parquet(tmp_path):
    triples = [(f"=a\t{i % 5}", "r", f'"b{i % 7}') for i in range(35)]
    kgfast.split(triples, tmp_path)
    assert get_triple_set(kgfast.load_graph(tmp_path).with_merged_splits()) == set(triples)


def test_a_split_that_cannot_be_made_says_why():
    with pytest.raises(KgfastError, match="each triple is needed"):
        kgfast.split([("hub", "r", f"leaf{i}") for i in range(10)])


def test_inspect_finds_mirrors_inverses_and_duplicates():
    report = kgfast.inspect(
        generate_demo_triples()
        + [(h, "trains", t) for h, r, t in generate_demo_triples() if r == "mentors"]
    )
    rows = report["per_relation"]
    assert (rows["friend_of"]["mirrored"], rows["mentors"]["mirrored"]) == (1, 0)
    assert (rows["mentors"]["inverse"], rows["mentors"]["duplicate_of"]) == (
        "learns_from",
        "trains",
    )
    assert rows["uses"]["tails"] == 5 and rows["uses"]["inverse"] is None
    assert report["degrees"]["mean"] == pytest.approx(2 * report["triples"] / report["entities"])


def test_other_libraries_graphs():
    import polars as pl
    from torch_geometric.data import Data, HeteroData

    triples = {("0", "5", "1"), ("1", "6", "2")}
    index, hetero = torch.tensor([[0, 1], [1, 2]]), HeteroData()
    for source in (
        nx.MultiDiGraph([(h, t, r, {}) for h, r, t in triples]),
        nx.DiGraph([(int(h), int(t), {"relation": r}) for h, r, t in triples]),
        pl.DataFrame(sorted(triples), ["head", "relation", "tail"], orient="row"),
        Data(edge_index=index, edge_type=torch.tensor([5, 6]), num_nodes=3),
    ):
        assert get_triple_set(kgfast.load_graph(source)) == triples
    assert len(kgfast.load_graph(nx.Graph([(0, 1, {"type": "r"})])).train) == 2
    hetero["drug", "treats", "disease"].edge_index = index
    assert ("drug:1", "drug:treats:disease", "disease:2") in get_triple_set(
        kgfast.load_graph(hetero)
    )
    assert kgfast.rwr(nx.path_graph(5), "0", top=1, exclude_seeds=True)[0]["entity"] == "1"


def test_pykeen_data():
    nations = pytest.importorskip("pykeen.datasets").Nations()
    assert get_triple_set(kgfast.load_graph(nations), "test") == set(
        map(tuple, nations.testing.triples)
    )
    assert get_triple_set(kgfast.load_graph(nations.training)) == set(
        map(tuple, nations.training.triples)
    )
