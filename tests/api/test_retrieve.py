import numpy as np
import pyarrow as pa
import pytest

import kgfast
from kgfast import KgfastError
from kgfast.data.attributes.times import parse_times
from kgfast.data.rows import RaggedArray
from kgfast.evaluation.retrieval_metrics import compute_average_precisions

# A paper's topic decides its venue. Its author is noise.
PAPERS = range(120)
TRIPLES = [
    triple
    for i in PAPERS
    for triple in (
        (f"p{i}", "about", f"topic{i % 6}"),
        (f"p{i}", "by", f"author{i * 7 // 13 % 11}"),
        (f"p{i}", "at", f"venue{i % 6}"),
        (f"p{i}", "in", f"year:{2000 + i // 12}"),
    )
]
TYPES = {tail: tail.rstrip("0123456789:") for _, _, tail in TRIPLES}
VENUES = {"answers": "at", "given": ["about", "by"], "types": TYPES, "length": 3}


def test_average_precision():
    answers = RaggedArray(np.zeros(5, np.int64), np.array([0, 3, 5]))
    precisions, reciprocals = compute_average_precisions(np.array([6, 1, 3, 2.5, 2.5]), answers)
    assert precisions == pytest.approx([(1 + 2 / 3 + 3 / 6) / 3, 0.6])
    assert reciprocals == pytest.approx([1, 0.4])


@pytest.mark.parametrize("times", [None, "in"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "paper"},
        {"recipe": "paper", "independent": True, "popular": 20, "rounds": 2},
        {"model": "trained-rwr"},
    ],
)
def test_learns_saves_and_answers(options, times, tmp_path):
    run = kgfast.retrieve(TRIPLES, times=times, out=tmp_path, **VENUES, **options)
    assert run.test == {"map": 1, "mrr": 1, "queries": 24}
    rows = kgfast.load_retriever(tmp_path).answer(["topic2", "author3"], top=20)
    assert rows == run.model.answer(["author3", "topic2"], top=20)
    assert rows[0]["entity"] == "venue2" and all(row["entity"][:5] == "venue" for row in rows)


@pytest.mark.parametrize("times", [None, "in"])
@pytest.mark.parametrize("given", [[], ["code"]])
def test_a_query_cannot_walk_to_its_own_answers(times, given):
    rng = np.random.default_rng(0)
    triples = [(f"p{i}", "at", f"venue{rng.integers(30)}") for i in PAPERS]
    triples += [(f"p{i}", "code", f"c{i}") for i in PAPERS] + TRIPLES[3::4]
    run = kgfast.retrieve(triples, answers="at", given=given, times=times)
    assert run.test["map"] < 0.3


def test_only_older_triples_are_walked():
    model = kgfast.retrieve(TRIPLES, "rwr", times="in", **VENUES).model
    assert model.answer("topic1", before=2000) == []
    assert model.answer("topic1", before="2000-06-30")[0]["entity"] == "venue1"


def create_example_rows():
    for i in PAPERS:
        given, kind, answer = ("topic", "venue", "venue") if i % 2 else ("venue", "topic", "topic")
        yield from ((f"q{i}", "Given", f"{given}{i // 2 % 6}"), (f"q{i}", "type", kind))
        yield f"q{i}", "answer", f"{answer}{i // 2 % 6}"


def test_a_file_of_examples_with_two_types(write):
    text = "\ufeffMy queries\r\nRole;Query;Value\r\n" + "".join(
        f"{r};{q};{v}\r\n" for q, r, v in create_example_rows()
    )
    run = kgfast.retrieve(TRIPLES, examples=write("q.csv", text.encode()), types=TYPES, length=2)
    assert run.test["map"] == 1
    assert run.model.answer("venue4", type="topic")[0]["entity"] == "topic4"
    assert run.model.paths("venue", 1)[0]["path"] == ["about^-1", "at"]
    with pytest.raises(KgfastError, match="which `type`"):
        run.model.answer("venue4")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("q1 anwser venue1", "line 3: Unknown role 'anwser'. Did you mean 'answer'"),
        ("q1 time soon", "line 3: 'soon' is not a number"),
        ("q1 time 2003", "Give both `times`"),
        ("q1 type vnue", "line 3: Unknown type"),
    ],
)
def test_bad_examples_are_named(write, row, message):
    examples = write("q.tsv", f"q1 given topic1\nq1 answer venue1\n{row}\n")
    with pytest.raises(KgfastError, match=message):
        kgfast.retrieve(TRIPLES, examples=examples, types=TYPES)


def test_common_time_formats_are_parsed():
    texts = ["2002", "year:2002", '"2002"^^<http://www.w3.org/2001/XMLSchema#gYear>', "2002-01-01"]
    assert parse_times(pa.array(texts)).tolist() == [2002] * 4
    ascending = ["-5", "2002-03", "2002-03-02", "2002-03-02T10:00:00Z", "2002-12-31 23:59", "2003"]
    assert (np.diff(parse_times(pa.array(ascending))) > 0).all()
    assert np.isnan(parse_times(pa.array(["3/4/2002", "May 2002", "", "1,5"]))).all()


def test_a_hidden_answer_is_not_found_by_the_gap_that_it_leaves():
    owned = np.random.default_rng(0).permutation(300)
    triples = [(f"a{i}", "owns", f"b{j}") for i, j in enumerate(owned)]
    triples += [(f"{side}{i}", "in", f"{side}-group{i % 7}") for side in "ab" for i in range(300)]
    assert kgfast.retrieve(triples, answers="owns", length=2).test["map"] < 0.3


def test_own_paths():
    run = kgfast.retrieve(TRIPLES, path=["about^-1, at", ["by^-1", "at"]], **VENUES)
    assert [row["path"] for row in run.model.paths()] == [["about^-1", "at"], ["by^-1", "at"]]


def test_times_that_would_sort_wrongly_or_leave_nothing_are_refused():
    for texts in (["20090601", "2019-06-01"], ["12.2003", "1.2019"]):
        with pytest.raises(KgfastError, match="Write it as"):
            parse_times(pa.array(texts))
    with pytest.raises(KgfastError, match="Check the times"):
        kgfast.retrieve(TRIPLES, times=[(f"p{i}", "2000") for i in PAPERS], **VENUES)
