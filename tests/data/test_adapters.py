"""Graph objects of NetworkX, PyG and PyKEEN."""

from types import SimpleNamespace

import networkx as nx
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import KarateClub
from torch_geometric.transforms import RandomLinkSplit

import kgfast
from kgfast import KgfastError, load_graph
from tests.data.helpers import assert_pagerank, list_triples

QUICK = {"epochs": 1, "progress": False}
RING = torch.stack([torch.arange(12), torch.arange(1, 13) % 12])


def list_pairs(graph, split):
    return {(int(head), int(tail)) for head, _, tail in list_triples(graph, split)}


def to_pairs(edge_index):
    return set(map(tuple, edge_index.T.tolist()))


@pytest.mark.parametrize(
    "graph",
    [
        nx.DiGraph(["ab", "bc", "ca", "ac"]),
        nx.Graph([("a", "b"), ("a", "c", {"weight": 9})]),
        nx.Graph({"a": ["b"], "b": ["c"], "d": []}),
        nx.MultiGraph([("a", "b", {"weight": 2}), ("a", "b", {"weight": 3}), ("b", "c")]),
        nx.karate_club_graph(),
    ],
)
def test_networkx_graphs_have_networkx_pagerank(graph):
    assert_pagerank(graph, graph)
    assert_pagerank(load_graph(graph), graph)
    assert kgfast.embed(graph, dim=4, **QUICK).model.names == list(map(str, graph))


def test_models_without_weights_take_a_weighted_networkx_graph():
    graph = nx.karate_club_graph()
    labels = nx.get_node_attributes(graph, "club")
    assert len(kgfast.classify(graph, labels=labels, **QUICK).model.classes) == 2
    with pytest.raises(KgfastError, match="cannot use this graph's weights"):
        kgfast.classify(graph, labels=labels, weighted=True, **QUICK)


@pytest.mark.parametrize("node", [(0, 1), frozenset({7}), 2.0, True])
def test_any_hashable_node_is_a_seed(node):
    graph = nx.Graph([(node, "a"), ("a", "b")])
    expected = nx.pagerank(graph, personalization={node: 1}, tol=1e-10, max_iter=999)[node]
    for seeds in (node, [node]):
        scores = {row["entity"]: row["score"] for row in kgfast.rwr(graph, seeds)}
        assert scores[str(node)] == pytest.approx(expected, abs=1e-5)


def test_pyg_weights_node_order_and_labels():
    weights = torch.arange(1.0, 13)
    data = Data(edge_index=RING, edge_weight=weights, num_nodes=12)
    assert kgfast.rwr(data, 3) == kgfast.rwr((RING, weights), 3)
    vectors = kgfast.embed(Data(edge_index=RING, num_nodes=14), dim=4, **QUICK).model
    assert vectors.names == list(map(str, range(14)))
    assert vectors.vectors.any(1).tolist() == [True] * 12 + [False] * 2
    karate = KarateClub()[0]
    assert len(kgfast.classify(karate, labels=karate.y, **QUICK).model.classes) == 4
    karate.test_mask = ~karate.train_mask
    assert kgfast.classify(karate, **QUICK).test["entities"] == 30


def test_pyg_masks_and_held_out_edges_are_splits():
    is_test, types = torch.arange(12) < 3, torch.zeros(12, dtype=torch.long)
    common = {"edge_index": RING, "edge_type": types, "num_nodes": 12}
    for data in (
        Data(train_mask=~is_test, test_mask=is_test, **common),
        Data(test_edge_index=RING[:, :3], test_edge_type=types[:3], **common),
    ):
        graph = load_graph(data)
        assert list_pairs(graph, "train") == to_pairs(RING[:, 3:])
        assert list_pairs(graph, "test") == to_pairs(RING[:, :3])
    hetero = HeteroData()
    hetero["a", "r", "b"].update({"edge_index": RING, "train_mask": ~is_test, "val_mask": is_test})
    hetero["b", "q", "b"].edge_index = RING
    assert [len(rows) for rows in load_graph(hetero).splits.values()] == [21, 3, 0]
    assert {row["entity"][:2] for row in kgfast.rwr(hetero, type="a")} == {"a:"}


@pytest.mark.parametrize("options", [{}, {"split_labels": True}, {"disjoint_train_ratio": 0.5}])
def test_random_link_split(options):
    from kgfast.data.loading import load_dataset

    parts = RandomLinkSplit(0.25, 0.25, **options)(Data(edge_index=RING, num_nodes=12))
    for source in (parts, dict(zip(("train", "valid", "test"), parts, strict=True))):
        dataset = load_dataset(source)
        train, valid, test = (list_pairs(dataset.graph, split) for split in dataset.graph.splits)
        assert (len(train), len(valid), len(test)) == (6, 3, 3)
        assert train | valid == to_pairs(parts[2].edge_index)
        assert train | valid | test == to_pairs(RING)
        assert len(dataset.get_negatives("test")) == 3


def test_graph_objects_train_without_a_keyword():
    # A tenth of the 78 edges, in both directions.
    assert kgfast.train(nx.karate_club_graph(), dim=4, **QUICK).test["triples"] == 16
    parts = RandomLinkSplit(0.25, 0.25)(KarateClub()[0])
    result = kgfast.train(parts, dim=4, **QUICK)
    assert result.test["triples"] == parts[2].edge_label.sum()
    assert result.model.calibration.on_negatives
    assert result.model.graph.entities.ids.to_pylist() == list(map(str, range(34)))


def test_random_link_split_of_hetero_data():
    data = HeteroData(a={"num_nodes": 12}, b={"num_nodes": 12})
    data["a", "r", "b"].edge_index, data["b", "back", "a"].edge_index = RING, RING.flip(0)
    edge_types = {"edge_types": ("a", "r", "b"), "rev_edge_types": ("b", "back", "a")}
    graph = load_graph(RandomLinkSplit(0.25, 0.25, **edge_types)(data))
    assert [len(rows) for rows in graph.splits.values()] == [12, 3, 3]


def test_pykeen_ids_and_splits_are_kept():
    def create_factory(triples):
        labels = {"entity_id_to_label": {1: "a", 0: "z", 2: "m"}, "relation_id_to_label": {0: "r"}}
        return SimpleNamespace(mapped_triples=torch.tensor(triples), **labels)

    training, testing = create_factory([[0, 0, 1]]), create_factory([[1, 0, 0]])
    graph = load_graph(SimpleNamespace(training=training, validation=None, testing=testing))
    assert graph.entities.ids.to_pylist() == ["z", "a", "m"]
    assert (graph.train.tolist(), graph.test.tolist()) == ([[0, 0, 1]], [[1, 0, 0]])


@pytest.mark.parametrize(("node", "seed"), [(frozenset([0, 8]), frozenset([8, 0])), (1.0, 1)])
def test_a_seed_matches_an_equal_node_that_prints_differently(node, seed):
    graph = nx.Graph([(node, 3), (3, 4)])
    assert kgfast.rwr(graph, seed) == kgfast.rwr(graph, [seed]) == kgfast.rwr(graph, [node])
