"""Candidates and weights, which must hold alike wherever a model is used."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kgfast
from kgfast import KgfastError
from kgfast.data.candidates.incremental import extend_candidates
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.dataset import Dataset
from kgfast.data.rdf import RDF_TYPE
from kgfast.data.statistics import compute_statistics
from kgfast.models import ComplEx, TransE
from kgfast.training.checkpoint import compute_fingerprint
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.sparse_mask import SparseMask
from kgfast.training.graph_preparation import attach_candidates
from kgfast.training.validation import Validator
from tests.fixed_model import create_fixed_model
from tests.ops.references import assert_near, compute_gradients

CPU = torch.device("cpu")
ACE = [("r", "Tail", name) for name in "ace"]
SPLITS = {"train": "a r b, c q d, d q e", "valid": "a r c", "test": "a r e"}


def test_a_restriction_holds_everywhere():
    model = create_fixed_model([1, 5, 4, 3, 2], ACE, **SPLITS)
    sides = kgfast.evaluate(model).test["sides"]
    assert (sides["tail"]["mean_rank"], sides["head"]["mean_rank"]) == (1, 5)
    scorer = model.create_scorer()
    assert Validator(model.graph).compute_mrr(scorer, 9) == pytest.approx((1 + 1 / 5) / 2)
    assert [row["tail"] for row in kgfast.predict(model, head="a", relation="r")] == ["a"]


def test_an_answer_that_is_no_candidate_ranks_after_them():
    test = kgfast.evaluate(create_fixed_model([1, 5, 4, 3, 9], ACE[:2], **SPLITS)).test
    assert test["outside"] == 1 and test["sides"]["tail"]["mean_rank"] == 2.5  # a, and then d or e


def test_candidates_by_type_and_as_seen():
    graph = kgfast.load_graph([("a", "r", "b"), ("c", "q", "d"), ("e", "q", "a")])
    types = {"a": "x", "b": "y", "d": "y", "e": "x"}
    for rule, tails, heads in (
        ("types", "bd", "ae"),
        ("seen", "b", "a"),
        ([("r", "tail", "x")], "ae", "abcde"),
    ):
        sets = attach_candidates(Dataset(graph, {"types": types}), rule).candidates
        assert ["".join(np.array(list("abcde"))[sets.create_relation_mask(r)]) for r in (1, 3)] == [
            tails,
            heads,
        ]
    with pytest.raises(KgfastError, match=r"row 1: Unknown entity 'z'.* no candidate"):
        attach_candidates(Dataset(graph, {"types": types}), [("r", "tail", "z")])


@pytest.mark.parametrize("fast", [False, True])
def test_the_softmax_masks_entities_outside_the_candidate_set(backend, fast):
    query, weight = (torch.randn(n, 6, device=backend).requires_grad_() for n in (37, 300))
    target, sets = (
        torch.randint(300, (37, 1), device=backend),
        torch.randint(3, (37,), device=backend),
    )
    members = torch.rand(300, 3, device=backend) < torch.tensor([0.0, 0.3, 1.0], device=backend)
    is_allowed = members.T[sets].scatter(1, target, True)
    expected = F.cross_entropy(
        (query @ weight.T).masked_fill(~is_allowed, -torch.inf), target[:, 0]
    )
    d_weight, arguments = torch.zeros_like(weight), (sets[:1], 0.0, 1.0, 0.0, fast, sets, members)
    loss, d_query = torch.ops.kgfast.softmax_backward_(
        query, weight, None, target, d_weight, None, *arguments
    )
    assert_near(
        [loss, d_query, d_weight],
        [expected, *compute_gradients(expected, [query, weight])],
        0.03 if fast else 1e-4,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"model": "ssme"},
        {"model": "conve"},
        {"model": "transe", "recipe": "paper"},
        {"shared_negatives": 16},
    ],
)
def test_training_ignores_what_cannot_answer(options, tmp_path):
    """One language and one tool are the only candidates, so there is nothing to learn."""
    triples = [
        (f"p{i}", relation, tail)
        for i in range(40)
        for relation, tail in (("speaks", "x"), ("uses", "y"))
    ]
    candidate_table = [("speaks", "tail", "x"), ("uses", "tail", "y")]
    data, keywords = (
        dict.fromkeys(("train", "valid"), triples),
        {"epochs": 1, "dim": 8, "lr": 1e-9, "row_lr": 1e-9, **options},
    )
    unrestricted = kgfast.train(data, **keywords).model
    kgfast.train(data, candidates=candidate_table, out=tmp_path, **keywords)
    restricted = kgfast.load(tmp_path)
    if "recipe" in options:
        sampler = create_batch_sampler(restricted.graph, restricted.network.settings, 0, CPU)
        sampler.shuffle()
        ids, _, backward = restricted.network.sample_corruptions(
            sampler.get_batch(torch.tensor([0]))
        )
        assert (ids[~backward, 2] == ids[~backward, 1]).all() and len(ids[backward, 2].unique()) > 5
    else:
        assert (
            restricted.training["history"][0]["loss"]
            < unrestricted.training["history"][0]["loss"] - 0.2
        )
    assert [
        row["tail"]
        for row in kgfast.predict(restricted, head="p1", relation="uses", include_known=True)
    ] == ["y"]


WEIGHTED = "Head Relation Tail Weight\na r b 6\na r c 1\na r d 0\nb r c 0.5\nb r c 0.5\n"


@pytest.mark.parametrize("overrides", [{}, {"shared_negatives": 4}, {"loss": "margin"}])
def test_triples_train_in_proportion_to_their_weights(write, overrides):
    graph = kgfast.load_graph(write("w.tsv", WEIGHTED), weighted=None)
    settings = TransE.get_recipes(compute_statistics(graph))["default"].apply_overrides(overrides)
    sampler, seen = create_batch_sampler(graph, settings, 0, CPU), Counter()
    for _ in range(400):
        sampler.shuffle()
        entity, relation, answers, *_ = sampler.get_batch(torch.tensor([0]))
        seen.update(
            (e, a)
            for e, r, row in zip(entity.tolist(), relation, answers.tolist(), strict=True)
            for a in row
            if r == 0 and a >= 0
        )
    fractions = {pair: count / seen.total() for pair, count in seen.items()}
    assert fractions == pytest.approx({(0, 1): 0.75, (0, 2): 0.125, (1, 2): 0.125}, abs=0.03)


def test_weights_are_saved_and_paths_refuse_them(write, tmp_path):
    file = write("w.tsv", WEIGHTED)
    graph = kgfast.load(kgfast.train(file, epochs=1, out=tmp_path / "m").out).graph
    assert sorted(graph.weights.get_values(graph.get_all_triples())) == [0, 1, 1, 6]
    with pytest.raises(KgfastError, match="`weighted=False`"):
        kgfast.train(file, "pra")
    assert kgfast.train(file, "pra", weighted=False).model.graph.weights is None
    with pytest.raises(KgfastError, match="line 3: a weight must be"):
        kgfast.train(write("bad.tsv", WEIGHTED.replace("c 1", "c -1")))


def test_a_column_titled_weight_counts_for_every_reader(write):
    path = write("w.tsv", "head relation tail weight\na r b 9\na r c 1\n")
    for graph in (path, kgfast.load_graph(path)):
        b, c = kgfast.rwr(graph, "a", exclude_seeds=True)
        assert b["score"] == pytest.approx(9 * c["score"], rel=1e-3)
        assert kgfast.load_graph(graph, weighted=False).weights is None


def test_held_out_files_may_have_weights_or_not(write):
    write("d/train.tsv", "a r b 2\nb r c 3\n"), write("d/valid.tsv", "a r c 5\n")
    graph = kgfast.load_graph(write("d/test.tsv", "c r a\n").parent, weighted=True)
    assert graph.weights.get_values(graph.get_all_triples()).tolist() == [2, 3, 5, 1]


def test_types_alone_choose_candidates():
    types = {"Lyon": "city", "Paris": "city"}
    model = kgfast.train("demo", types=types, dim=8, epochs=1).model
    assert {"Lyon", "Paris"} <= get_candidate_names(model, "city_in", "head")
    assert "chef 51" not in get_candidate_names(model, "city_in", "head")


def create_catalogue():
    """60 products, of which the first 40 have a brand. Each has a color and an rdf:type."""
    triples = [(f"product{i}", "brand", f"brand{i % 4}") for i in range(40)]
    triples += [(f"product{i}", "color", f"color{i % 5}") for i in range(60)]
    return triples + [(f"product{i}", RDF_TYPE, "Product") for i in range(60)]


def get_candidate_names(model, relation, side):
    graph = model.graph
    slot = graph.relations.resolve(relation) + (side == "head") * len(graph.relations)
    return set(graph.entities.ids.filter(graph.candidates.create_relation_mask(slot)).to_pylist())


@pytest.mark.parametrize(
    ("candidates", "product_count"),
    [("types", 60), ("seen", 40), ([("brand", "head", "Product")], 60)],
)
def test_the_refit_updates_candidates(candidates, product_count, tmp_path):
    options = {"candidates": candidates, "epochs": 1, "dim": 8}
    before = kgfast.train(create_catalogue(), refit=False, **options).model
    kgfast.train(create_catalogue(), out=tmp_path, **options)
    expected = {f"product{i}" for i in range(product_count)}
    assert get_candidate_names(before, "brand", "head") - {"Product"} < expected
    assert get_candidate_names(kgfast.load(tmp_path), "brand", "head") - {"Product"} == expected


def test_held_out_triples_do_not_extend_a_table_of_candidates():
    table = [("brand", "tail", "brand0")]
    model = kgfast.train(create_catalogue(), candidates=table, epochs=1, dim=8).model
    assert get_candidate_names(model, "brand", "tail") == {"brand0"}


@pytest.mark.parametrize("candidates", ["types", [("brand", "head", "product")]])
def test_an_update_infers_the_types_of_new_entities(candidates):
    triples = [triple for triple in create_catalogue() if triple[1] != RDF_TYPE]
    types = {name: name.rstrip("0123456789") for triple in triples for name in triple[::2]}
    old = kgfast.train(triples, candidates=candidates, types=types, epochs=1, dim=8).model
    new = kgfast.update(old, [("gadget", "color", "teal")]).model
    expected = get_candidate_names(old, "brand", "head") | {"gadget"}
    assert get_candidate_names(new, "brand", "head") == expected
    assert "gadget" in [
        r["head"] for r in kgfast.predict(new, relation="brand", tail="brand0", top=99)
    ]


def test_candidate_lists_agree_with_a_dense_mask():
    rng = np.random.default_rng(0)
    masks = rng.random((6, 2500)) < np.array([[0], [0.001], [0.5], [1], [0.9], [0]])
    sets, allowed = rng.integers(6, size=40), rng.random(2500) < 0.5
    candidates = CandidateSets.from_arrays(sets, map(np.flatnonzero, masks), 2500)
    relations, answers = np.indices((40, 2500)).reshape(2, -1)
    assert np.array_equal(candidates.contains(relations, answers), masks[sets].ravel())
    counts = candidates.count_members(np.arange(40), allowed)
    assert np.array_equal(counts, (masks[sets] & allowed).sum(1))
    sparse_mask = SparseMask(candidates.members, 2500, CPU)
    for transpose, expected in ((False, masks[sets]), (True, masks[sets].T)):
        expanded = sparse_mask.expand_rows(torch.from_numpy(sets), transpose)
        assert expanded.is_contiguous() and np.array_equal(expanded, expected)


@pytest.mark.parametrize("options", [{}, {"shared_negatives": 8, "batches_per_step": 2}])
def test_per_batch_masks_train_the_same_weights(options, device, monkeypatch):
    triples = [(f"e{i % 30}", f"r{i % 11}", f"e{i * i % 29}") for i in range(150)]
    options = {"candidates": "seen", "epochs": 2, "dim": 8, "batch_size": 8, **options}
    dense = kgfast.train(triples, "complex", device=device, **options).model
    monkeypatch.setattr("kgfast.training.gradient.samplers.MAX_DENSE_MASK_SIZE", 0)
    sparse = kgfast.train(triples, "complex", device=device, **options).model
    assert len(sparse.graph.candidates.arrays) > 8
    tolerance = 0 if device == "cpu" else 0.05
    assert (dense.network.entities - sparse.network.entities).abs().mean() <= tolerance


def test_memory_follows_the_members_and_not_relations_times_entities():
    triples = [(f"e{i}", f"r{i % 2000}", f"e{(7 * i + 1) % 30_000}") for i in range(30_000)]
    graph = kgfast.load_graph(triples)
    settings = ComplEx.get_recipes(compute_statistics(graph))["default"]
    tracemalloc.start()
    graph = attach_candidates(Dataset(graph), "seen")
    graph = extend_candidates(graph, graph, "seen", graph.train)
    for shared_negatives in (0, 8):
        create_batch_sampler(
            graph, settings.apply_overrides({"shared_negatives": shared_negatives}), 0, CPU
        )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6  # a dense mask has 120 MB


def test_the_fingerprint_of_a_format_1_checkpoint_still_matches():
    graph = kgfast.load_graph([("a", "r", "b"), ("c", "q", "d"), ("e", "q", "a")])
    graph = attach_candidates(
        Dataset(graph, {"types": {"a": "x", "b": "y", "d": "y", "e": "x"}}), "types"
    )
    assert compute_fingerprint(graph) == "53d152900479862dc226e9f1de53160a"


@pytest.mark.parametrize("options", [{"model": "conve"}, {"model": "transe", "norm": 2}])
def test_scoring_only_a_sets_members_changes_no_result(options, monkeypatch):
    model = kgfast.train("demo", candidates="seen", refit=False, epochs=1, dim=8, **options).model
    queries = [("chef 51", "speaks", "?"), ("?", "city_in", "Kenya"), ("Lyon", "city_in", "?")]
    results = []
    for factor in (1, 10**6):
        monkeypatch.setattr("kgfast.evaluation.scorers._NARROWING_FACTOR", factor)
        mean_ranks = [kgfast.evaluate(model, raw=raw).test["mean_rank"] for raw in (False, True)]
        results.append((mean_ranks, kgfast.predict(model, queries=queries, top=20)))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-3)
    assert results[0][1] == [pytest.approx(row, abs=1e-4) for row in results[1][1]]
