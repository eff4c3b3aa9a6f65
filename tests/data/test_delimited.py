import bz2
import csv
import gzip
import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgfast import KgfastError, ReadOptions, load_graph
from tests.data.helpers import EXAMPLE_TRIPLES, list_triples


def format_lines(template="{}\t{}\t{}", end="\n"):
    return "".join(template.format(*triple) + end for triple in EXAMPLE_TRIPLES)


CSV = format_lines("{},{},{}")


@pytest.mark.parametrize(
    "text",
    [
        format_lines(),
        format_lines().rstrip(),
        format_lines(end="\r\n"),
        format_lines(end="\r"),
        format_lines(end="\n\n"),
        format_lines(end="\t\n"),
        format_lines(end="\n\t\t\n  \n"),
        "\ufeff" + format_lines(),
        "\n\n" + format_lines(),
        format_lines().replace("\n", "\t\t\n", 1),
        format_lines(" {} \t {}\t{} "),
        format_lines('"{}"\t"{}"\t"{}"'),
        format_lines('"{}"  {}   {} '),
        format_lines("{};{};{}"),
        format_lines("{}|{}|{}"),
        format_lines('"{}", "{}", "{}"'),
        CSV + ",,\n" + CSV,
        "\ufeffHEAD,Relation,tail\n" + CSV,
        "Subject,Predicate,Object\n" + CSV + "Subject,Predicate,Object\n",
        "source,acts on,target\n" + CSV,
        "My triples\n\nhead_id,relation type,tail_id\n" + CSV,
        "My triples,,\n,,\nh,r,t\n" + CSV,
        "sep=;\nfrom;type;to\n" + format_lines("{};{};{}"),
        "tail\tnote\thead\trelation\n" + format_lines("{2}\t\t{0}\t{1}"),
        "\ufeffhead,relation,tail\n" + CSV + "\ufeffhead,relation,tail\n" + CSV,
        "from,to,type,source\n" + format_lines("{0},{2},{1},wiki"),
        "source_type,source_key,relation,target_type,target_key\n" + format_lines("x,{},{},y,{}"),
        "subject,verb,object,label\n" + format_lines("{},{},{},1"),
        "heads,tails,relations\n" + format_lines("{0},{2},{1}"),
        "h,rel,t\n" + CSV,
        ",head,relation,tail\n" + format_lines("0,{},{},{}"),
    ],
)
def test_delimited_text_variants(write, text):
    graph = load_graph(write("triples.txt", text.encode()))
    assert list_triples(graph) == EXAMPLE_TRIPLES
    assert len(graph.entities) == 4


@pytest.mark.parametrize(("suffix", "pack"), [("GZ", gzip.compress), ("bz2", bz2.compress)])
def test_compressed(write, suffix, pack):
    assert (
        list_triples(load_graph(write(f"triples.csv.{suffix}", pack(CSV.encode()))))
        == EXAMPLE_TRIPLES
    )
    with pytest.raises(KgfastError, match="Cannot read"):
        load_graph(write(f"cut.csv.{suffix}", pack(CSV.encode())[:-20]))


def test_tables_in_memory_and_parquet(tmp_path):
    frame = pd.DataFrame(EXAMPLE_TRIPLES, columns=["Subject", "Predicate", "Object"]).iloc[:, ::-1]
    pq.write_table(pa.table(frame), tmp_path / "triples.parquet")
    sources = (
        frame,
        frame.astype("category"),
        pa.table(frame),
        pd.DataFrame(EXAMPLE_TRIPLES),
        iter(EXAMPLE_TRIPLES),
    )
    for source in (*sources, tmp_path / "triples.parquet"):
        assert list_triples(load_graph(source)) == EXAMPLE_TRIPLES
    assert list_triples(load_graph([(1, "r", "a"), ("b", "r", 2)])) == [
        ("1", "r", "a"),
        ("b", "r", "2"),
    ]
    with pytest.raises(KgfastError, match="row 2: the tail is missing"):
        load_graph(pd.DataFrame([("a", "r", 1), ("b", "r", None)]))


NAME = st.text("ab ,;|\"'#é1", min_size=1, max_size=5).map(lambda text: f"x{text}".strip())


@given(triples=st.lists(st.tuples(NAME, NAME, NAME), min_size=1, max_size=8))
def test_arbitrary_names_round_trip(write, triples):
    quoted = io.StringIO()
    csv.writer(quoted).writerows([("head", "relation", "tail"), *triples])
    plain = "".join("\t".join(triple) + "\n" for triple in triples)
    # A few random rows may leave the header or the column order in doubt.
    declared = ReadOptions(columns=[1, 2, 3], header=False)
    for text, options in ((quoted.getvalue(), None), (plain, declared)):
        assert list_triples(load_graph(write("triples.txt", text.encode()), options)) == sorted(
            set(triples)
        )


def test_quotes_and_hashes_are_part_of_names(write):
    graph = load_graph(write("triples.tsv", '"big r b\nc r d\ne r 12"\n#f r b\n'))
    assert list_triples(graph) == [
        ('"big', "r", "b"),
        ("#f", "r", "b"),
        ("c", "r", "d"),
        ("e", "r", '12"'),
    ]


@pytest.mark.parametrize(
    "first", ["a r t", "s r b", "head r b", "source type engine", "end after start"]
)
def test_a_first_row_without_usual_names_is_data(write, first):
    assert len(load_graph(write("triples.tsv", f"{first}\nb r c\n")).train) == 2


def test_options_resolve_ambiguity(write):
    path = write("triples.csv", b"drug,n,disease,effect\na,1,b,r\n")
    for columns in (["Drug", "effect", "disease"], ["1", "4", "3"]):
        assert list_triples(load_graph(path, ReadOptions(columns, header=True))) == [
            ("a", "r", "b")
        ]
    assert len(load_graph(write("f.tsv", "h r t\na r b\n"), ReadOptions(header=False)).train) == 2
    assert list_triples(load_graph(write("f", b"a,1;r;b,2"), ReadOptions(separator=";"))) == [
        ("a,1", "r", "b,2")
    ]
    for encoding in ("cp1252", "utf-16"):
        path = write("f.tsv", format_lines().encode(encoding))
        assert list_triples(load_graph(path, ReadOptions(encoding=encoding))) == EXAMPLE_TRIPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("head relation tail\n", "holds no triples"),
        ("a r b\n\nc r\nd r e\n", "line 3: found 2"),
        ("a r b\nc r d\nc r d e\n", "line 3: found 4"),
        ("head relation tail\na r b\n\n  \nc  d\n", "line 5: the relation is missing"),
        ("a r b\n" * 5000 + "c r \n", "line 5001: the tail is missing"),
        ("a b\nc d\n", "no column that is the relation"),
        ("a r b 1\nc r d 2\n", "`time_column=4` or `weight_column=4`"),
        ("source target weight\na b 0.5\n", "is the relation"),
        ("Source Target Type Label\na b q r\n", "is the relation. Choose with `columns`"),
        (b"head,relation,tail,note\na,r,b,\nParis, Texas,in,USA,\n", "line 3: found 5"),
        ("a r b\nhead relation tail\n", "`header=False`"),
        (b"a,1;r;b,2\n", "`separator`"),
        (b'a,r,b\nc,r,"d\ne,r,f\ng,r,h"\n', "line 2: a quote is not closed"),
        (b'a,r,b\nc,r,"d\n', "line 2: a quote is not closed"),
        (b"a\tr\tb\n" * 5000 + b"\xe9\tr\tb\n", "line 5001: not utf-8"),
        ("a\tr\tb\n".encode("utf-16"), "line 1: .*`encoding="),
        (b"a" * 2**21, "line 1: longer than"),
    ],
    ids=range(18),
)
def test_errors_name_the_file_and_line(write, content, message):
    with pytest.raises(KgfastError, match=message) as error:
        load_graph(write("triples.txt", content))
    assert "triples.txt" in str(error.value)


def test_suspicious_input_is_logged(write, tmp_path, caplog):
    write("train.tsv", "drug effect disease\na knows b\nb Knows c\n")
    write("test_triples.tsv", "a knows c\n")
    write("names.txt", "unrelated\n")
    assert len(load_graph(tmp_path).train) == 3
    for notice in (
        "pass `header=True`",
        "'Knows' and 'knows'",
        "test_triples.tsv is not",
        "Not using",
    ):
        assert notice in caplog.text


def test_directory_of_splits(write, tmp_path):
    write("Train.TSV", "a r b\n")
    write("dev.csv", b"b,r,c\n")
    write("names.tsv", b"id\tname\na\tParis, France\nb\nz\tunused\n")
    graph = load_graph(tmp_path)
    assert list_triples(graph, "valid") == [("b", "r", "c")]
    assert graph.entities.resolve("Paris, France") == 0
    write("train.txt", "a r b\n")
    with pytest.raises(KgfastError, match="two train files"):
        load_graph(tmp_path)


@pytest.mark.parametrize(
    ("name", "counts"), [("fb15k-237", (14541, 237, 272115)), ("wn18rr", (40943, 11, 86835))]
)
def test_published_counts(real_data, name, counts):
    graph = load_graph(real_data / name)
    assert (len(graph.entities), len(graph.relations), len(graph.train)) == counts
