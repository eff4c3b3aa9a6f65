from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast import KgfastError, ReadOptions, load_graph, load_network
from kgfast.data.attributes.labels import read_labels
from tests.data.helpers import list_edges, list_triples


@pytest.mark.parametrize(
    "content",
    [
        b"a\tb\nb\tc\na\tb\n",
        b"a b\nb c\n",
        b"a  b\n b c \n",
        b"\xef\xbb\xbfSource,Target\r\na,b\r\n,\r\nb,c\r\n",
        b"My graph\nTO;From\nb;a\nc;b\n",
        b"# Directed graph, from a paper\n# FromNodeId\tToNodeId\na\tb\nb\tc\n",
        b"%%header\n% 2 3 3\na b\nb c\n",
        b"id,source,target,note\n1,a,b,x\n2,b,c,y\n",
        b"a\tr\tb\nb\tq\tc\n",
        b"a b {}\nb c {}\n",
    ],
)
def test_edge_list_variants(write, content):
    assert list_edges(write("graph.txt", content)) == ["ab1", "bc1"]


def test_a_name_may_start_with_a_hash(write):
    assert list_edges(write("tags.tsv", "#a b\nb #a\n")) == ["#ab1", "b#a1"]
    assert list_edges(write("triples.tsv", "# r b\nb r c\n")) == ["#b1", "bc1"]


def test_undirected_edges_count_once_and_repeats_add_up(write):
    assert list_edges(write("a.tsv", "a b\nb a\nb b\n"), directed=False) == ["ab1", "ba1", "bb1"]
    path = write("b.tsv", "a b 2\nb a 2\nb c 1\nb c 4\nc d 0\n")
    assert list_edges(path, directed=False, weighted=True) == ["ab2", "ba2", "bc5", "cb5"]


@pytest.mark.parametrize(
    "text",
    [
        "a b 0.5\nb c 2\nc a 1.5\n",
        "0 1 1\n1 2 5\n2 3 1\n3 0 1\n",
        "ann tea 5\nbob jam 5\nbob nut 3\n",
        "protein1 protein2 combined_score\nP1 P2 150\nP2 P3 900\nP3 P1 400\n",
    ],
)
def test_a_weighted_list_needs_its_flag(write, text):
    path = write("graph.tsv", text)
    for load in (load_network, load_graph):
        with pytest.raises(KgfastError, match=r"`weighted=True`|the relation"):
            load(path)
    assert load_network(path, weighted=True).weights[-1] == float(text.split()[-1])
    assert load_network(path, weighted=False).relations is None
    triples = list_triples(load_graph(path, ReadOptions(columns=[1, 2, 3])))
    assert tuple(text.splitlines()[-1].split()) in triples


@pytest.mark.parametrize(
    "text", ["00260881 _hypernym 00260622\n", "0 0 1\n1 0 2\n2 1 3\n3 1 0\n", "a age 3\nb age 4\n"]
)
def test_tails_may_be_numbers(write, text):
    assert load_network(write("graph.tsv", text)).relations is not None


@pytest.mark.parametrize("weight", ["-1", "NaN", "inf", "1e99", "heavy", "0,5"])
def test_a_bad_weight_is_refused_with_its_line(write, weight):
    with pytest.raises(KgfastError, match=r"graph.tsv, line 3: .*weight"):
        load_network(write("graph.tsv", f"a b 1\n\nb c {weight}\n"), weighted=True)


def test_weighted_triples(write):
    for text in ("a r b 2\nb r c 3\n", "Weight head relation tail\n2 a r b\n3 b r c\n"):
        assert list_edges(write("graph.tsv", text), weighted=True) == ["ab2", "bc3"]


def test_graphs_in_memory_and_mat_files_agree(tmp_path):
    index, weights = torch.tensor([[0, 1], [1, 2]]), torch.tensor([2.0, 3.0])
    matrix = scipy.sparse.coo_array((weights, tuple(index)), (3, 3))
    scipy.io.savemat(tmp_path / "g.mat", {"network": matrix, "group": np.eye(3, 2)})
    frame = pd.DataFrame({"source": index[0], "target": index[1], "weight": weights})
    for graph in ((index, weights), matrix, matrix.tocsc(), tmp_path / "g.mat", tmp_path, frame):
        assert list_edges(graph, weighted=True) == ["012", "123"]
        assert list_edges(graph, weighted=False) == ["011", "121"]
    assert list_edges(index.numpy()) == list_edges([(0, 1), (1, 2)]) == ["011", "121"]
    assert load_network(tmp_path).labels.pairs.tolist() == [[0, 0], [1, 1]]


def test_bad_matrices_are_refused(write, tmp_path):
    scipy.io.savemat(tmp_path / "other.mat", {"A": np.eye(2)})
    for graph, message in (
        (tmp_path / "other.mat", "no variable named network"),
        (write("text.mat", "a b\n" * 50), "Cannot read"),
        (scipy.sparse.csr_array([[0, -1], [1, 0]]), "row 0, column 1"),
        (scipy.sparse.csr_array([[0, 1, 1]]), "square"),
        (torch.tensor([[0], [-1]]), "negative"),
        (torch.tensor([[0], [2**40]]), "limit"),
    ):
        with pytest.raises(KgfastError, match=message):
            load_network(graph)


@pytest.mark.parametrize(
    "content",
    [
        b"a\tx\nb\ty\nb\tx\n",
        b"Node,Label\r\na,x\r\nc,\r\nb,y\r\nb,x\r\n",
        b"person\tid\tlabel_group\na\t1\tx\nb\t2\ty\nb\t3\tx\n",
        b",node,label\n0,a,x\n1,b,y\n2,b,x\n",
        b"y,Node\nx,a\ny,b\nx,b\n",
        b"who;what\na;x\nb;y\nb;x\n",
    ],
)
def test_label_files(write, caplog, content):
    labels = read_labels(
        write("l.txt", content), load_network([("a", "b"), ("b", "c")]).nodes, None
    )
    assert labels.names.ids.to_pylist() == ["x", "y"]
    assert labels.pairs.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert "Left out" not in caplog.text


def test_labels_of_unknown_nodes_are_reported(write, caplog):
    nodes = load_network([("ann", "bob")]).nodes
    assert len(read_labels(write("l.tsv", "ann x\nbobb x\n"), nodes, None).pairs) == 1
    assert "line 2: Unknown entity 'bobb'. Nearest: 'bob'" in caplog.text
    with pytest.raises(KgfastError, match="No entity with a label"):
        read_labels({"zed": ["x", "y"]}, nodes, None)
    with pytest.raises(KgfastError, match="by name"):
        read_labels(np.array([0, 1]), nodes, None)


def test_ambiguous_input_is_refused(write):
    ring = "".join(f"n{i} n{(i + 1) % 30} 0.{i}\n" for i in range(30))
    with pytest.raises(KgfastError, match="`weighted=True`"):
        load_network(write("gap.tsv", ring + "n1 n5 NA\n"))
    with pytest.raises(KgfastError, match="tails or weights"):
        load_network(write("timed.tsv", ring.replace("\n", " 1200000000\n")), weighted=True)
    with pytest.raises(KgfastError, match="square array"):
        load_network(np.eye(3))
    with pytest.raises(KgfastError, match="row numbers"):
        read_labels(
            write("l.csv", b",who,what\n0,1,x\n1,0,y\n"), load_network([(0, 1)]).nodes, None
        )


@given(
    st.lists(st.tuples(*map(st.sampled_from, ["abcde", "rst", "abcde"])), min_size=1, unique=True),
    st.booleans(),
    st.booleans(),
)
def test_edges_without_weights_are_those_of_equal_weights(triples, directed, inverses):
    plain = load_network(triples + triples[:1])
    weighted = replace(load_network(triples), weights=np.ones(len(triples), np.float32))
    np.testing.assert_equal(
        *(tuple(x.build_adjacency(directed, inverses)) for x in (plain, weighted))
    )


@pytest.mark.parametrize("nodes", [2**15, 2**15 + 1])
def test_the_last_nodes_edges_fit_either_width_of_key(nodes):
    network = load_network(np.array([[0, nodes - 1], [nodes - 1, nodes - 2]]))
    offsets, neighbours, _, _ = network.build_adjacency(directed=False)
    assert offsets[-3:].tolist() == [1, 2, 4]
    assert neighbours.tolist() == [nodes - 1, nodes - 1, 0, nodes - 2]
