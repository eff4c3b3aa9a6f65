import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kgfast.data.names import Names, to_string_array
from kgfast.data.rows import AnswerIndex, RaggedArray, find_row_indices, isin_rows, unique_rows

ID = st.sampled_from([0, 1, 2, 2**31 - 1])
ROWS = st.lists(st.tuples(ID, ID, ID), max_size=20)


def to_array(rows):
    return np.array(rows, np.int64).reshape(-1, 3)


@given(rows=ROWS, others=ROWS)
def test_matches_python_sets(rows, others):
    assert list(map(tuple, unique_rows(to_array(rows)))) == sorted(set(rows))
    assert isin_rows(to_array(rows), to_array(others)).tolist() == [row in others for row in rows]
    indices = find_row_indices(to_array(rows), to_array(others))
    assert [others[i] if i >= 0 else None for i in indices] == [
        row if row in others else None for row in rows
    ]
    ids, offsets = AnswerIndex(to_array(others)).get_answers(to_array(rows))
    for i, row in enumerate(rows):
        expected = sorted({other[2] for other in others if other[:2] == row[:2]})
        assert ids[offsets[i] : offsets[i + 1]].tolist() == expected


@given(rows=st.lists(st.lists(ID, max_size=3), min_size=1, max_size=5))
def test_ragged_array_matches_lists(rows):
    def to_lists(ragged):
        return [row.tolist() for row in ragged.to_arrays()]

    ragged = RaggedArray.from_arrays([np.array(row, np.int64) for row in rows])
    assert to_lists(ragged) == rows
    assert to_lists(RaggedArray.from_row_ids(ragged.get_row_ids(), ragged.ids, len(rows))) == rows
    assert to_lists(ragged.take(np.arange(1, len(rows)))) == rows[1:]
    assert to_lists(ragged.take(np.arange(len(rows))[::-1])) == rows[::-1]
    assert to_lists(ragged.filter(ragged.ids > 0)) == [[x for x in row if x] for row in rows]


def test_keys_that_collide_in_32_bits_stay_apart():
    rows = to_array([(0, 0, 0), (61356, 0, 47296), (69999, 0, 69999)])
    assert len(unique_rows(rows)) == 3
    assert AnswerIndex(rows).get_answers(rows[:2])[0].tolist() == [0, 47296]


def test_many_keys_are_found_in_any_order():
    rng = np.random.default_rng(0)
    rows, others = rng.integers(50, size=(2, 40_000, 3))
    members = set(map(tuple, others))
    assert isin_rows(rows, others).tolist() == [tuple(row) in members for row in rows]
    assert list(map(tuple, unique_rows(others))) == sorted(members)


@given(queries=st.lists(st.sampled_from(["a", "b", "z", None]), max_size=4))
def test_few_names_among_many_get_their_first_index(queries):
    names = ["x", None, "b", "a", "b"] * 10
    expected = [names.index(name) if name in ("a", "b") else -1 for name in queries]
    assert (
        Names("entity", to_string_array(names)).get_indices(to_string_array(queries)).tolist()
        == expected
    )
