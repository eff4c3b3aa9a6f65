import gzip
import os
import subprocess
import sys

import pytest

from kgfast import KgfastError, ReadOptions, load_graph, load_network
from kgfast.data.attributes.descriptions import (
    extract_literal_descriptions,
    read_descriptions,
)
from kgfast.data.readers.tables.reading import read_table
from kgfast.data.readers.tables.schemas import TRIPLES

TRIPLE = (
    b'<http://e/a> <http://e/r> <http://e/b> .\n<http://e/a> <http://e/n> "Zo\xc3\xab B"@en .\n'
)
FORMS = {
    "g.nt": TRIPLE,
    "bom.NT": b"\xef\xbb\xbf# a comment\r\n" + TRIPLE.replace(b"\n", b"\r\n"),
    "g.nt.gz": gzip.compress(TRIPLE),
    "g.nq": TRIPLE.replace(b" .", b" <http://e/graph> ."),
    "g.ttl": b'@prefix : <http://e/> . :a :r :b ; :n "Zo\\u00EB B"@en .',
    "g.rdf": b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns="http://e/">'
    b'<rdf:Description rdf:about="http://e/a"><r rdf:resource="http://e/b"/>'
    b'<n xml:lang="en">Zo\xc3\xab B</n></rdf:Description></rdf:RDF>',
}


@pytest.mark.parametrize("name", FORMS)
def test_every_syntax_gives_one_graph(write, name):
    graph = load_graph(write(name, FORMS[name]))
    assert graph.entities.ids.to_pylist() == ['"Zoë B"@en', "http://e/a", "http://e/b"]
    assert graph.train.tolist() == [[1, 0, 0], [1, 1, 2]]
    assert graph.entities.resolve("<http://e/b>") == 2
    assert load_network(write(name, FORMS[name])).nodes == graph.entities


def test_spellings_of_a_literal_are_one_term_and_a_broken_line_is_named(write):
    lines = b'<x:a> <x:r> "it\\\'s" .\n<x:b> <x:r> "it\'s" .\n'
    assert len(load_graph(write("good.nt", lines)).entities) == 3
    with pytest.raises(KgfastError, match=r"bad.nt, line 3"):
        load_graph(write("bad.nt", lines + b"<x:a> <x:r> oops .\n"))
    with pytest.raises(KgfastError, match="no triples"):
        load_graph(write("empty.ttl", b"# nothing\n"))
    with pytest.raises(KgfastError, match=r"cut.nt.gz"):
        load_graph(write("cut.nt.gz", gzip.compress(lines * 99)[:-20]))


def test_xml_entities_work_within_a_limit(write):
    def declare_entities(levels):
        nested = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(levels))
        return f'<!DOCTYPE r [<!ENTITY e0 "x">{nested}]>'.encode() + FORMS["g.rdf"].replace(
            b" B", b"&e1;"
        )

    assert (
        load_graph(write("g.owl", declare_entities(2))).entities.ids[0].as_py()
        == '"Zoëxxxxxxxxxx"@en'
    )
    with pytest.raises(KgfastError, match="expands"):
        load_graph(write("g.owl", declare_entities(6)))


def test_the_w3c_suite(real_data):
    for path in (real_data / "w3c-ntriples/positive").glob("*.nt"):
        assert read_table(path, TRIPLES, ReadOptions()).schema is TRIPLES
    negatives = list((real_data / "w3c-ntriples/negative").glob("*.nt"))
    assert len(negatives) == 29
    imperfect_iris = {f"nt-syntax-bad-uri-0{number}.nt" for number in (1, 6, 7, 8, 9)}
    for path in negatives:
        if path.name in imperfect_iris:
            assert len(read_table(path, TRIPLES, ReadOptions())) == 1
            continue
        with pytest.raises(KgfastError, match=r"line \d"):
            read_table(path, TRIPLES, ReadOptions())


def test_blank_nodes_do_not_depend_on_the_hash_seed(write, monkeypatch, capsys):
    items = "".join(
        f"<#e{i}> <#has> [ <#of> <#k{i % 2}> ] ; <#is> <#c{i % 2}> .\n" for i in range(20)
    )
    path = write("g.ttl", items.encode())
    script = (
        "import sys, kgfast; run = kgfast.classify(sys.argv[1], label_relation='is', epochs=5);"
        "print(run.model.table([*range(len(run.model.entities))]).to_pylist(), run.test)"
    )
    # This process has a random hash seed.
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    expected = subprocess.check_output(
        [sys.executable, "-c", script, path], env=environment, text=True
    )
    monkeypatch.setattr(sys, "argv", ["-c", str(path)])
    exec(script, {})
    assert capsys.readouterr().out == expected
    assert "'_:g[19]'" in expected and "'#e7'" in expected


def test_literals_describe_themselves_and_their_subjects(write):
    graph = load_graph(write("g.ttl", b'<a> <n> "x\\ny \\"z\\" \\\\n", 5 ; <r> <b> .'))
    texts = extract_literal_descriptions(graph.entities, graph.train).to_pylist()
    assert texts == ["", 'x y "z" \\n', 'x y "z" \\n', ""]


def test_description_files(write):
    nodes = load_network([("a", "b"), ("b", "c")]).nodes
    for content in (
        b"a\tone, two\nb\t\na\tthree\nz\tfour\n",
        b'ID,Year,Text\na,1,"one, two"\na,2,three\n',
    ):
        texts = read_descriptions(write("d.txt", content), nodes, ReadOptions())
        assert texts.to_pylist() == ["one, two. three", "", ""]


def test_a_quoted_description_may_span_lines(write):
    nodes = load_network([("a", "b")]).nodes
    texts = read_descriptions(
        write("d.csv", b'id,text\na,"one\r\n\r\ntwo"\nb,x\n'), nodes, ReadOptions()
    )
    assert texts.to_pylist() == ["one\n\ntwo", "x"]
    with pytest.raises(KgfastError, match=r"line 2.*quotes"):
        read_descriptions(write("d.csv", b'id,text\na,"one\nb,x\n'), nodes, ReadOptions())
