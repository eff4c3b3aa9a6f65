"""Each file format's reader, and the roles of delimited text's columns."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import networkx as nx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kgfast
from kgfast import KgfastError, ReadOptions, load_graph, load_network
from kgfast.data.attributes.labels import read_labels
from kgfast.data.readers.rdf_limits import MAX_NESTING_DEPTH
from tests.data.helpers import EXAMPLE_TRIPLES, assert_pagerank, list_edges, list_triples


def count_graph(source, **options):
    report = kgfast.inspect(source, read=ReadOptions(**options))
    return report["entities"], report["relations"], report["triples"]


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize(
    ("suffix", "write_graph"),
    [
        ("graphml", nx.write_graphml),
        ("xml", nx.write_graphml),
        ("gexf.gz", nx.write_gexf),
        ("gml", nx.write_gml),
        ("net", nx.write_pajek),
    ],
)
def test_graph_files_keep_direction_weights_and_nodes(tmp_path, graph_class, suffix, write_graph):
    graph = graph_class([("c", "a", {"weight": 9.0}), ("a", "b b"), ("b b", "c"), ("a", "d")])
    graph.add_node("alone")
    write_graph(graph, path := tmp_path / f"g.{suffix}")
    assert_pagerank(path, graph)
    assert load_network(path).nodes.ids.to_pylist() == list(graph)
    assert count_graph(path) == (5, 1, 4)


def test_pajek_sections_and_adjacency_lists(write):
    pajek = b"% note\n*Vertices 3\n*Arcs\n*Edges\n1 2 5\n\n2 3\n"
    assert list_edges(write("g.paj", pajek), directed=False) == ["125", "215", "231", "321"]
    with pytest.raises(KgfastError, match=r"one \*Edges"):
        load_network(write("g.net", b"*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n"))
    adjacency = write("g.adjlist", b"# note\na b c#1\n\nb c#1\nd\n")
    assert_pagerank(adjacency, nx.Graph({"a": ["b", "c#1"], "b": ["c#1"], "d": []}))


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
def test_networkx_edge_lists(tmp_path, delimiter):
    graph = nx.Graph([(1, 2, {"weight": 1, "note": "a, b"}), (2, 3, {"weight": 4.5}), (3, 4)])
    nx.write_edgelist(graph, path := tmp_path / "g.txt", delimiter=delimiter)
    assert_pagerank(path, graph)
    path.write_text(path.read_text() + f"4{delimiter}5\n")
    with pytest.raises(KgfastError, match="line 4"):
        load_network(path)


def test_matrix_market(write):
    content = b"%%MatrixMarket matrix coordinate real general\n%\n4 4 2\n1 2 1.0\n2 3 3.0\n"
    graph = nx.DiGraph([(1, 2), (2, 3, {"weight": 3})])
    graph.add_node(4)
    assert_pagerank(write("g.mtx.gz", gzip.compress(content)), graph, directed=True)
    assert_pagerank(write("g.txt", content), graph.to_undirected())
    rectangular = write("r.mtx", content.replace(b"4 4 2", b"2 3 2"))
    assert list_edges(rectangular) == ["row:1column:21", "row:2column:33"]
    with pytest.raises(KgfastError, match="Matrix Market"):
        load_network(write("cut.mtx", content.replace(b"4 4 2", b"4 4 99999999999")))


def test_konect_and_snap_banners(write):
    bipartite = write("out.b", b"% bip posweighted\n% 2 1 2\n1 1 2 1000\n1 2 5 1001\n")
    assert list_edges(bipartite) == ["left:1right:12", "left:1right:25"]
    assert len(kgfast.rwr(bipartite, type="right")) == 2
    snap_banner = b"# Directed graph: x\n# FromNodeId\tToNodeId\n"
    for banner in (b"% asym unweighted\n", snap_banner, snap_banner.replace(b"# ", b"#")):
        path = write("out.d", banner + b"1\t2\n2\t3\n")
        assert_pagerank(path, nx.DiGraph([(1, 2), (2, 3)]))
        assert_pagerank(path, nx.Graph([(1, 2), (2, 3)]), directed=False)
        assert count_graph(path) == (3, 1, 2)


def test_json_lines(write):
    objects = [
        {"tags": [1], "object": t, "subject": h, "predicate": r} for h, r, t in EXAMPLE_TRIPLES
    ]
    for name, records in (("a.ndjson", EXAMPLE_TRIPLES), ("o.jsonl", objects), ("o.txt", objects)):
        path = write(name, "\r\n\r\n".join(map(json.dumps, records)).encode())
        assert list_triples(load_graph(path)) == EXAMPLE_TRIPLES
    exact = write("n.jsonl", b'["2020-01-01", "r", 1.50]\n["a", "r", "b"]\n')
    assert list_triples(load_graph(exact)) == [("2020-01-01", "r", "1.50"), ("a", "r", "b")]
    with pytest.raises(KgfastError, match="line 2: not a JSON"):
        load_graph(write("cut.jsonl", b'["a", "r", "b"]\n["a", "r"'))


def test_parquet_parts(tmp_path):
    table = pa.table(
        list(zip(*EXAMPLE_TRIPLES, ("a", "007", "b"), strict=True)), ["head", "relation", "tail"]
    )
    pq.write_to_dataset(table, tmp_path / "hive", partition_cols=["relation"])
    (tmp_path / "hive" / "_SUCCESS").touch()
    assert set(list_triples(load_graph(tmp_path / "hive"))) == {*EXAMPLE_TRIPLES, ("a", "007", "b")}
    for row, stem in enumerate(["train-00000-of-00002", "train-00001-of-00002", "test-0-of-1"]):
        pq.write_table(table[row : row + 1], tmp_path / f"{stem}.parquet")
    graph = load_graph(tmp_path)
    assert (list_triples(graph), list_triples(graph, "test")) == (
        EXAMPLE_TRIPLES[:2],
        EXAMPLE_TRIPLES[2:],
    )


def test_openke_directory(write, tmp_path):
    write("entity2id.txt", b"3\nz z\t0\nb\t2\na\t1\n")
    write("relation2id.txt", b"2\nr\t0\nq\t1\n")
    write("train2id.txt", b"2\n0 1 0\n1 2 1\n")
    write("test2id.txt", b"1\n2 0 0\n")
    graph = load_graph(tmp_path)
    assert list_triples(graph) == [("z z", "r", "a"), ("a", "q", "b")]
    assert list_triples(graph, "test") == [("b", "r", "z z")]
    for content, message in ((b"1\n2 3 0\n", "out of range"), (b"2\n2 0 0\n", "row count 1")):
        write("test2id.txt", content)
        with pytest.raises(KgfastError, match=message):
            load_graph(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("o.owl", b'<?xml version="1.0"?>\n<Ontology ontologyIRI="x"></Ontology>', "is OWL/XML"),
        ("o.owl", b"Prefix(:=<x>)\nOntology()", "OWL syntax"),
        ("t.xlsx", b"PK", "Excel workbook.*CSV"),
        ("t.txt", b"| head | relation | tail |\n|---|---|---|\n| a | r | b |\n", "Markdown"),
        ("g.graphml", b"<graphml><graph", "as GraphML"),
    ],
)
def test_unsupported_formats_are_refused_by_name(write, name, content, message):
    with pytest.raises(KgfastError, match=message):
        load_graph(write(name, content))


def test_rdf_accepts_imperfect_iris_and_language_tags(write):
    content = b'<x:a#b#c> <x:p> <x:1^2%> .\n<x:a b> <x:p> "t"@zh-classical .\n'
    assert list_triples(load_graph(write("g.nt", content))) == [
        ("x:a b", "x:p", '"t"@zh-classical'),
        ("x:a#b#c", "x:p", "x:1^2%"),
    ]
    with pytest.raises(KgfastError, match=r"line \d"):
        load_graph(write("g.nt", b"<x:a> <x:p> <x:b .\n" + content))


def test_rdf_nesting_limit(write):
    def nest_turtle(depth):
        return b"<a> <p> " + b"<<( <a> <p> # )>>\n" * depth + b"<b>" + b" )>>" * depth + b" .\n"

    def nest_json(depth):
        return b'{"x:p": ' * depth + b"1" + b"}" * depth

    assert count_graph(write("g.ttl", nest_turtle(MAX_NESTING_DEPTH) * 2))[2] == 1
    assert count_graph(write("g.ttl", b'<a> <p> "' + b"<<(" * 999 + b'" .'))[2] == 1
    assert count_graph(write("g.jsonld", nest_json(MAX_NESTING_DEPTH)))[2] == MAX_NESTING_DEPTH
    for name, nest in (("g.ttl", nest_turtle), ("g.jsonld", nest_json)):
        with pytest.raises(KgfastError, match=f"limit of {MAX_NESTING_DEPTH}"):
            load_graph(write(name, nest(20_000)))


def test_json_ld_term_chain_limit(write):
    def create_chain(length, **last_definition):
        links = {f"t{i}": f"t{i + 1}:a/" if i % 2 else f"t{i + 1}" for i in range(length - 1)}
        links = {term: {"@id": iri, "@prefix": True} for term, iri in links.items()}
        return links | {f"t{length - 1}": {"@id": "x:p/", "@prefix": True, **last_definition}}

    def write_document(context, key="@context"):
        return write("g.jsonld", f'{{"{key}": {json.dumps(context)}, "t0": 1}}'.encode())

    assert count_graph(write_document(create_chain(MAX_NESTING_DEPTH)))[2] == 1
    for context, key in (
        (create_chain(MAX_NESTING_DEPTH + 1), "@context"),
        ([None, create_chain(MAX_NESTING_DEPTH + 1)], r"\u0040c\u006Fntext"),
        (create_chain(200, **{"@context": create_chain(200)}), "@context"),
        (create_chain(3, **{"@type": "t0"}), "@context"),
    ):
        with pytest.raises(KgfastError, match=f"limit of {MAX_NESTING_DEPTH}"):
            load_graph(write_document(context, key))


def test_json_ld_never_fetches_a_context(write):
    document = {"@context": {"r": {"@id": "x:r", "@type": "@id"}}, "@id": "x:a", "r": "x:b"}
    path = write("g.jsonld", json.dumps(document).encode())
    assert list_triples(load_graph(path)) == [("x:a", "x:r", "x:b")]
    requests = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        document["@context"] = f"http://127.0.0.1:{server.server_port}/context"
        with pytest.raises(KgfastError, match="never fetched"):
            load_graph(write("g.jsonld", json.dumps(document).encode()))
        server.shutdown()
    assert not requests


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"source,target,weight\na,b,1\na,c,9\n", ["ab1", "ac9"]),
        (b",source,target\n0,a,b\n1,a,c\n", ["ab1", "ac1"]),
        (b"target,source,\nb,a,0\nc,a,1\n", ["ab1", "ac1"]),
        (b"source,target,Remarks\na,b,checked\na,c,checked\n", ["ab1", "ac1"]),
        (b"My report,\n,\nid_1,id_2\n0,1\n1,2\n2,0\n", ["011", "121", "201"]),
        (b"user,item,timestamp\na,x,1\nb,x,2\nb,y,3\n", ["ax1", "bx1", "by1"]),
        (b"edge_id,source,target\ne0,a,b\ne1,a,c\n", ["ab1", "ac1"]),
        (b"source,target,when\na,b,2020-01-01\na,c,2021-01-01\n", ["ab1", "ac1"]),
        (b"source,target,year\na,b,2020\na,c,2021\n", ["ab1", "ac1"]),
        (b"id_1,id_2\n0,1\n1,2\n2,0\n", ["011", "121", "201"]),
        (b"Source,Target,Type,Label,Weight\na,b,Directed,,2\na,c,Directed,,3\n", ["ab2", "ac3"]),
    ],
)
def test_numeric_time_and_index_columns_are_not_relations(write, content, expected):
    path = write("edges.csv", content)
    assert list_edges(path) == expected
    assert load_network(path).relations is None


@pytest.mark.parametrize("header", ["", "source\ttarget\tdistance\n"])
@pytest.mark.parametrize(
    "values", ["0.5 NA 2.5 3.5", "0.5 #N/A null 1.5", "1.5% 2% 3.5% 40%", "$1.50 $2 $1,000 $4"]
)
def test_missing_values_and_units_leave_a_column_numeric(write, header, values):
    rows = zip("abca", "bcdd", values.split(), strict=True)
    path = write("edges.tsv", (header + "".join("\t".join(row) + "\n" for row in rows)).encode())
    with pytest.raises(KgfastError, match="`weighted=True`"):
        load_network(path)


def test_ambiguous_numeric_columns_are_refused(write):
    path = write("edges.csv", b"source,target,distance\na,b,0.5\nb,c,2\n")
    with pytest.raises(KgfastError, match="'distance' is numeric"):
        load_network(path)
    assert list_edges(path, weighted=True) == ["ab0.5", "bc2"]
    path = write("ratings.csv", b"user,item,rating\nu,x,5\nv,x,3\nv,y,4\nw,z,4\n")
    with pytest.raises(KgfastError, match="`weighted=True`"):
        load_network(path)
    with pytest.raises(KgfastError, match="attribute dictionaries"):
        load_network(write("titled.tsv", b"A title\na\tb\t{}\nb\tc\t{'weight': 2}\nc\ta\t{}\n"))
    path = write("pairs.tsv", "id a b score\n1 x y 0.5\n2 y z 2\n")
    with pytest.raises(KgfastError, match="`weighted=True`"):
        load_network(path, read=ReadOptions("a,b,score"))
    assert list_edges(path, read=ReadOptions("a,b,score"), weighted=True) == ["xy0.5", "yz2"]


def test_weight_and_time_are_any_column(write):
    path = write("t.csv", b"head,p,relation,tail,q\na,0.25,r,b,1\na,2,r,c,1\n")
    assert load_graph(path, ReadOptions(weight_column="p")).weights.values.tolist() == [0.25, 2]
    rows = [(f"c{i % 6}", "r", f"c{(i + 1 + i // 6) % 6}") for i in range(30)]
    path = write("q.txt", "".join(f"{' '.join(r)} {i // 6 * 24} 0\n" for i, r in enumerate(rows)))
    graph = kgfast.split(path, valid=0.2, test=0.2, read=ReadOptions(time_column=4))
    assert (list_triples(graph), list_triples(graph, "test")) == (
        sorted(rows[:18]),
        sorted(rows[24:]),
    )


def test_ambiguous_column_order_is_refused(write):
    rows = [
        (f"p{i}", r, f"{t}{i % 5}") for i in range(20) for r, t in (("in", "c"), ("knows", "p"))
    ]
    for order, template in (("1,3,2", "{0} {2} {1}\n"), ("2,1,3", "{1} {0} {2}\n")):
        path = write("t.txt", "".join(template.format(*row) for row in rows))
        with pytest.raises(KgfastError, match=f'`columns="{order}"`'):
            load_graph(path)
        assert count_graph(path, columns=order) == (25, 2, 40)


def test_ambiguous_header_is_refused(write):
    assert count_graph(write("t.tsv", "e1 r e2\ne2 r e3\ne3 r e1\n")) == (3, 1, 3)
    for content in ("实体 属性 值\n甲 作者 乙\n丙 作者 乙\n", "drug disease\na x\nb x\nb y\n"):
        path = write("t.tsv", content)
        with pytest.raises(KgfastError, match="`header=True` or `header=False`"):
            kgfast.inspect(path)
        assert count_graph(path, header=False)[2] - count_graph(path, header=True)[2] == 1


def test_negated_rows_are_not_triples(write):
    kgx = "id relation subject predicate object negated\n1 RO:1 a r b False\n2 RO:2 a r c True\n"
    sssom = "#  key: value\n".replace(" ", "_") * 30 + (
        "subject_id predicate_label predicate_id predicate_modifier object_id\n"
        "a x r  b\na x r Not c\n"
    )
    for content in (kgx, sssom):
        graph = load_graph(write("t.tsv", content))
        assert list_triples(graph) == [("a", "r", "b")] and len(graph.entities) == 2


def test_neo4j_id_spaces(write):
    header = b":START_ID(Person),:END_ID(Book),:TYPE\n"
    assert list_triples(load_graph(write("t.csv", header + b"p,b,READ\n"))) == [("p", "READ", "b")]
    graph = load_graph(write("t.csv", header + b"1,1,READ\n"))
    assert list_triples(graph) == [("Person:1", "READ", "Book:1")]


@pytest.mark.parametrize(
    "content",
    [
        b"entity,label,group\na,x,train\nb,y,test\n",
        b"group,label,label_source,entity\ntrain,x,s,a\ntest,y,s,b\n",
        b"id\trock\tlabel_origin\r\n1.0\ta\tx\r\n2.0\tb\ty\r\n",
    ],
)
def test_exact_label_titles_beat_lookalikes(write, content):
    labels = read_labels(write("l.txt", content), load_network([("a", "b")]).nodes)
    assert (labels.names.ids.to_pylist(), labels.pairs.tolist()) == (["x", "y"], [[0, 0], [1, 1]])


def test_bgs_loads_as_published(real_data):
    from kgfast.data.loading import load_dataset

    dataset = load_dataset(real_data / "bgs")
    assert (len(dataset.graph.relations), len(dataset.graph.train)) == (103, 916_199)
    assert [len(labels.pairs) for labels in dataset.get_labels()] == [117, 29]
