import numpy as np
import pytest

import kgfast
from kgfast.data.rows import unique_rows
from kgfast.data.splits.holdout import hold_out_triples


def create_ring(forward, backward, size=60):
    steps = [(f"n{i}", f"n{(i + 1) % size}") for i in range(size)]
    return [(a, forward, b) for a, b in steps] + [(b, backward, a) for a, b in steps]


@pytest.mark.parametrize("relations", [("binds", "binds"), ("parent", "child")])
@pytest.mark.parametrize("seed", range(5))
def test_no_mirror_is_left_in_train(relations, seed):
    whole = kgfast.load_graph(create_ring(*relations) * 2)
    graph = hold_out_triples(whole, seed)
    assert len(graph.valid) == len(graph.test) == 12
    assert len(graph.get_all_triples()) == 120 and np.array_equal(
        unique_rows(graph.get_all_triples()), whole.train
    )
    pairs = [{frozenset((h, t)) for h, _, t in rows} for rows in graph.splits.values()]
    assert sum(map(len, pairs)) == 60
    assert graph.is_seen(graph.get_all_triples()).all()


def test_follows_the_seed_and_not_the_order_of_rows():
    triples = create_ring("a", "b")
    tests = [
        hold_out_triples(kgfast.load_graph(f), seed).test
        for f, seed in ((triples, 1), (triples[::-1], 1), (triples, 2))
    ]
    assert np.array_equal(tests[0], tests[1]) and not np.array_equal(tests[0], tests[2])


def test_a_given_test_set_is_kept():
    graph = hold_out_triples(
        kgfast.load_graph({"train": create_ring("a", "b"), "test": [("n1", "a", "n5")]}), 0
    )
    assert (len(graph.valid), len(graph.test)) == (12, 1)


def test_says_why_nothing_can_be_held_out(caplog):
    graph = hold_out_triples(kgfast.load_graph([("hub", "r", f"leaf{i}") for i in range(10)]), 0)
    assert len(graph.train) == 10
    assert "Nothing can be held out: each triple is needed" in caplog.text


def test_a_users_leaks_are_reported():
    train = [("a", "binds", "b"), ("c", "parent", "d"), ("d", "child", "a")]
    test = [("a", "binds", "b"), ("b", "binds", "a"), ("d", "child", "c"), ("a", "binds", "z")]
    report = kgfast.inspect({"train": train * 2, "valid": test[3:], "test": test})
    assert (report["entities"], report["relations"], report["triples"]) == (5, 3, 6)
    assert report["repeated_rows"] == 3
    assert set(report["leaks"]["test"].values()) == {1}
