import random

import numpy as np
import pytest
import torch

import kgfast
from kgfast.inference import relation_analysis


@pytest.fixture(scope="module")
def family():
    rng, triples = random.Random(0), []
    for _ in range(400):
        a, b, c, d, e, f = (f"p{i}" for i in rng.sample(range(150), 6))
        triples += [(a, "friend", b), (b, "friend", a), (c, "teaches", d), (d, "learns_from", c)]
        triples.append((e, "owes", f))
    return {"train": triples, "valid": triples[:50]}


def test_finds_symmetry_and_converses(family):
    one, other = (
        kgfast.train(family, seed=seed, epochs=20, progress=False).model for seed in (0, 1)
    )
    report = kgfast.relations(one, other, pairs=[3, 500])
    assert report["symmetric"] == ["friend"]
    assert report["converse"] == [["learns_from", "teaches"]]
    assert list(report["overlap"]) == ["1", "3"]


def test_overlap_counts_shared_pairs(family):
    models = [kgfast.train(family, epochs=1, dim=2, progress=False).model for _ in range(2)]
    # Relations at these angles are most alike as (0, 1), (2, 3), and as (0, 1), (1, 2).
    for model, angles in zip(models, ([0, 0.1, 1, 1.2], [0, 0.1, 0.3, 2]), strict=True):
        vectors = model.network.get_relation_embeddings().data
        angles = vectors.new_tensor(angles)
        vectors[:4, 0], vectors[:4, 1] = angles.cos(), angles.sin()
    assert kgfast.relations(*models, pairs=[1, 2])["overlap"] == {"1": 1, "2": 0.5}


@pytest.mark.parametrize("pair_count", [1, 40, 700])
def test_blockwise_pair_selection_matches_a_stable_sort(monkeypatch, pair_count):
    monkeypatch.setattr(relation_analysis, "_MAX_BLOCK_SCORES", 150)
    vectors = torch.randint(-2, 3, (40, 3)).float()  # integers give exact ties
    rows, columns = np.triu_indices(40, 1)
    order = np.argsort(-(vectors @ vectors.T).numpy()[rows, columns], kind="stable")
    expected = (rows * 40 + columns)[order[:pair_count]]
    assert (
        relation_analysis._find_most_similar_pairs(vectors, pair_count).tolist()
        == expected.tolist()
    )
