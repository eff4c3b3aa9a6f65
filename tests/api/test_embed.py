from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import torch
from sklearn.linear_model import LogisticRegression

import kgfast
from kgfast import KgfastError
from kgfast.models.node_classification.logistic_regression import fit_logistic_regression

GROUPS = np.arange(120) % 4
LABELS = {f"n{node}": f"g{group}" for node, group in enumerate(GROUPS)}
NAMES = ["New York", "New_York", "10", "2", "Zoë"]


def create_community_triples():
    draws = np.random.default_rng(0).random((120, 120))
    pairs = np.argwhere(draws < np.where(GROUPS[:, None] == GROUPS, 0.2, 0.004))
    return [(f"n{a}", f"r{(a + b) % 3}", f"n{b}") for a, b in pairs]


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("model", ["deepwalk", "node2vec", "rdf2vec", "ssme"])
def test_embeddings_separate_communities(device, model, recipe):
    small = {"hidden": 32, "epochs": 30} if (model, recipe) == ("ssme", "paper") else {}
    run = kgfast.embed(
        create_community_triples(),
        model,
        recipe=recipe,
        labels=LABELS,
        repeats=2,
        dim=16,
        device=device,
        **small,
    )
    assert min(run.test["micro_f1"], run.test["macro_f1"]) > 0.8
    assert run.model.vectors.shape == (120, 16)


def test_the_perceptron_protocol_covers_every_tenth():
    run = kgfast.embed(
        create_community_triples(), labels=LABELS, protocol="perceptron", repeats=1, dim=16
    )
    assert list(run.test["labelled"]) == [f"{tenth}0%" for tenth in range(1, 10)]
    assert run.test["micro_f1"] > 0.6


def test_logistic_regression_matches_scikit_learn():
    features = torch.randn(400, 12) * torch.logspace(-1, 1, 12) + 2
    labels = (features - 2) @ torch.randn(12, 5) + 3 * torch.randn(400, 5) > 4
    weights, bias = fit_logistic_regression(features, labels)
    scores = features @ weights + bias
    for column in range(5):
        reference = LogisticRegression(solver="newton-cholesky", tol=1e-8).fit(
            features, labels[:, column]
        )
        assert np.allclose(
            scores[:, column].sigmoid(), reference.predict_proba(features)[:, 1], atol=5e-3
        )


def test_sinks_are_trained_and_isolated_nodes_are_zero(caplog):
    matrix = scipy.sparse.coo_array(([1, 1], ([1, 2], [2, 3])), (5, 5))
    model = kgfast.embed(matrix, directed=True).model
    assert model.vectors.any(1).tolist() == [False, True, True, True, False]
    assert "2 node(s) have no edge" in caplog.text
    assert {row["entity"] for row in kgfast.nearest(model, 1)} == {"2", "3"}
    with pytest.raises(KgfastError, match="no edge"):
        kgfast.nearest(model, 0)


def test_a_metapath_keeps_walks_to_its_relations():
    triples = [("ann", "wrote", "p1"), ("bob", "wrote", "p1"), ("p1", "in", "acl")]
    model = kgfast.embed(triples, metapath="wrote, wrote^-1").model
    assert [name for name in model.names if model[name].any()] == ["ann", "bob", "p1"]
    with pytest.raises(KgfastError, match="Unknown relation 'wrot'"):
        kgfast.embed(triples, metapath="wrot")


def test_a_seed_is_reproducible_for_any_row_order():
    triples = create_community_triples()
    first, again, other = (
        kgfast.embed(rows, dim=8, threads=1, seed=seed).model.vectors
        for rows, seed in ((triples, 1), (triples[::-1], 1), (triples, 2))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_saving_and_export_keep_every_name(tmp_path):
    model = kgfast.embed(list(pairwise(NAMES)), out=tmp_path / "m", dim=4).model
    for suffix in ("parquet", "npz"):
        kgfast.export(tmp_path / "m", tmp_path / f"v.{suffix}")
    table, arrays = pq.read_table(tmp_path / "v.parquet").to_pydict(), np.load(tmp_path / "v.npz")
    loaded = kgfast.load_vectors(tmp_path / "m")
    for names, rows in (table.values(), arrays.values(), (loaded.names, loaded.vectors)):
        assert sorted(names) == sorted(NAMES)
        assert all(model[name].tolist() == list(row) for name, row in zip(names, rows, strict=True))
    with pytest.raises(KgfastError, match="space in 'New York'"):
        kgfast.export(model, tmp_path / "v.txt")
    with pytest.raises(KgfastError, match="`overwrite=True`"):
        kgfast.export(model, tmp_path / "v.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "v.npz", "v.parquet"]


def test_word2vec_text_round_trips(tmp_path):
    model = kgfast.embed([("a", "b")], dim=3).model
    kgfast.export(model, tmp_path / "v.txt")
    header, *lines = (tmp_path / "v.txt").read_text().splitlines()
    assert header == "2 3"
    assert torch.equal(
        torch.tensor([list(map(float, x.split()[1:])) for x in lines]), model.vectors
    )


def test_one_kind_of_model_overwrites_another_completely(demo_run, tmp_path):
    demo_run.model.save(tmp_path)
    with pytest.raises(KgfastError, match="made by `train`"):
        kgfast.load_vectors(tmp_path)
    kgfast.embed([("a", "b")], out=tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 3
    with pytest.raises(KgfastError, match="made by `embed`"):
        kgfast.load(tmp_path)


def test_nearest_is_by_cosine():
    model = kgfast.embed(create_community_triples(), dim=8).model
    cosines = torch.cosine_similarity(model["n5"], model.vectors)
    rows = kgfast.nearest(model, "n5", top=3)
    assert [row["score"] for row in rows] == pytest.approx(
        cosines.topk(4).values[1:].tolist(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "rdf2vec"}, "needs relations"),
        ({"q": 2}, "node2vec"),
        ({"model": "ssme"}, "`weighted=False`"),
        ({"labels": {"a": "x"}}, "4 labelled nodes"),
        ({"lr": 1e12}, "diverged"),
    ],
)
def test_invalid_arguments_raise_an_error(options, message):
    with pytest.raises(KgfastError, match=message):
        kgfast.embed([("a", "b", 1), ("b", "c", 2)], weighted=True, **options)
