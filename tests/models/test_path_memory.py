"""Memory use on graphs with a hub or with many relations."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize  # noqa: F401 (imported before allocations are traced)

import kgfast
from kgfast.data import statistics
from kgfast.data.rows import isin_rows, unique_rows
from kgfast.inference import relation_analysis
from kgfast.models.paths import fitting as path_fitting
from kgfast.models.paths.pra import PRASettings, create_examples
from tests.models.contexts import create_context


def measure_peak_bytes(function):
    """Returns the function's result and the peak size of Python's and NumPy's allocations."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_pra_does_not_copy_a_hubs_answers_per_query():
    triples = [(f"e{i}", "in", "hub") for i in range(10_000)]
    _, peak_bytes = measure_peak_bytes(
        lambda: kgfast.train({"train": triples}, "pra", queries=1000, popular=0, progress=False)
    )
    assert peak_bytes < 40e6  # one copy per query is 80 MB


@pytest.mark.parametrize("max_copied_ids", [0, 100])
@pytest.mark.parametrize("has_candidates", [False, True])
def test_masking_known_answers_selects_the_same_rows(monkeypatch, max_copied_ids, has_candidates):
    rng = np.random.default_rng(0)
    triples = unique_rows(rng.integers([8, 2, 60], size=(300, 3)))
    context, settings = create_context(triples, 60, 2), PRASettings(length=3)
    examples = create_examples(context, rng.permutation(triples[triples[:, 1] == 0]), settings)
    if has_candidates:
        examples = examples._replace(allowed=rng.random(60) < 0.7)
    paths = path_fitting.choose_paths(context, examples, settings)
    expected = path_fitting.DesignMatrix(context, examples, paths, settings, 0)

    monkeypatch.setattr(path_fitting, "_MAX_COPIED_KNOWN_IDS", max_copied_ids)
    actual = path_fitting.DesignMatrix(context, examples, paths, settings, 0)
    order = np.argsort(actual.rows[:, 0], kind="stable")
    assert not np.array_equal(actual.rows, expected.rows)
    assert np.array_equal(actual.rows[order], expected.rows)
    assert np.array_equal(actual.path_features[order].toarray(), expected.path_features.toarray())
    queries, negatives = actual.rows[~actual.loss.is_answer].T
    heads = examples.queries.seeds.ids[queries]
    assert not isin_rows(np.column_stack([heads, 0 * heads, negatives]), triples).any()


def test_inspect_handles_many_relations_on_one_pair():
    triples = [("a", f"r{i:04}", "b") for i in range(3000)]
    report, peak_bytes = measure_peak_bytes(lambda: kgfast.inspect(triples))
    duplicates = [row["duplicate_of"] for row in report["per_relation"].values()]
    assert duplicates == ["r0001"] + ["r0000"] * 2999
    assert peak_bytes < 20e6  # the full product is over 100 MB


@pytest.mark.parametrize("entity_count", [2, 3, 12, 1000])
def test_relation_overlaps_match_set_intersections(monkeypatch, entity_count):
    monkeypatch.setattr(statistics, "_MAX_PRODUCT_ENTRIES", 100)
    limits = [entity_count, 40, entity_count]
    triples = unique_rows(np.random.default_rng(0).integers(limits, size=(120, 3)))
    pairs = [{(h, t) for h, r, t in triples.tolist() if r == relation} for relation in range(40)]
    reversed_pairs = [{pair[::-1] for pair in relation_pairs} for relation_pairs in pairs]
    _, others, fractions = statistics.compute_relation_overlaps(triples, 40)
    for direction, other_pairs in enumerate((reversed_pairs, pairs)):
        counts = np.array([[len(left & right) for right in other_pairs] for left in pairs])
        np.fill_diagonal(counts, 0)
        has_overlap = counts.any(1)
        assert np.array_equal(others[direction][has_overlap], counts.argmax(1)[has_overlap])
        assert fractions[direction] == pytest.approx(counts.max(1) / [len(p) or 1 for p in pairs])


def test_comparing_relations_does_not_store_all_pairs(monkeypatch):
    monkeypatch.setattr(relation_analysis, "_MAX_BLOCK_SCORES", 2**16)
    triples = [(f"e{i % 50}", f"r{i}", f"e{i % 47}") for i in range(3000)]
    model = kgfast.train({"train": triples}, "complex", dim=8, epochs=1, progress=False).model
    report, peak_bytes = measure_peak_bytes(lambda: kgfast.relations(model, model))
    assert set(report["overlap"].values()) == {1}
    assert peak_bytes < 20e6  # the indices of all pairs are 72 MB
