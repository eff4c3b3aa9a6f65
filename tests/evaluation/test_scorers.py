"""Factorized and dense scorers, against a full score matrix. tests/training covers sharded ones."""

import numpy as np
import pytest
import torch

from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.rows import RaggedArray
from kgfast.evaluation import scorers
from kgfast.models import Decoder, DenseScoreFunction, FactorizedScoreFunction

ENTITY_COUNT, QUERY_COUNT = 100, 12
# The first set is small enough to be gathered into its own matrix.
MEMBERS = [np.arange(0, 100, 20), np.arange(10, 90)]


def compute_reference_scores(queries, vectors, metric):
    differences = queries[:, None] - vectors
    return {
        "dot": queries @ vectors.T,
        "l1": -differences.abs().sum(2),
        "l2": -differences.norm(dim=2),
        "l2+l2": -differences[..., :4].norm(dim=2) - differences[..., 4:].norm(dim=2),
    }[metric]


@pytest.mark.parametrize("has_candidates", [False, True])
@pytest.mark.parametrize("kind", ["dense", "dot", "l1", "l2", "l2+l2"])
def test_a_scorer_matches_the_score_matrix(kind, has_candidates, device, monkeypatch):
    monkeypatch.setattr(scorers, "_CPU_BATCH_SIZE", 4)
    monkeypatch.setattr(scorers, "_MAX_DENSE_SCORE_COUNT", 4 * ENTITY_COUNT)
    entities, relations = torch.randn(ENTITY_COUNT, 8).to(device), torch.randn(2, 8).to(device)

    def encode(entity, relation):
        return entities[entity] + relations[relation]

    function = FactorizedScoreFunction(encode, Decoder(entities, metric=kind))
    if kind == "dense":
        function = DenseScoreFunction(
            lambda *pair: encode(*pair) @ entities.T, ENTITY_COUNT, entities.device
        )
    candidates = CandidateSets.from_arrays(np.arange(2), MEMBERS, ENTITY_COUNT)
    scorer = scorers.create_scorer(function, candidates if has_candidates else None)

    rng, rows = np.random.default_rng(0), np.arange(QUERY_COUNT)
    pairs = np.column_stack([rng.integers(ENTITY_COUNT, size=QUERY_COUNT), rows % 2])
    targets, known = rng.permuted(np.tile([20, 40, 60], (QUERY_COUNT, 1)), axis=1).T[:2]
    metric = "dot" if kind == "dense" else kind
    scores = compute_reference_scores(encode(*pairs.T.copy()), entities, metric).cpu().numpy()
    triples, filtered = np.column_stack([pairs, targets]), RaggedArray.from_scalars(known)
    assert scorer.score_triples(triples) == pytest.approx(scores[rows, targets], abs=1e-4)

    scores[rows, known] = -np.inf
    if has_candidates:
        scores[~np.stack(list(candidates.iterate_masks()))[rows % 2]] = -np.inf
    ranks = scorer.compute_ranks(pairs, RaggedArray.from_scalars(targets), filtered)
    assert ranks.tolist() == (1 + (scores > scores[rows, targets, None]).sum(1)).tolist()

    scores[:, 80] = -np.inf
    top_scores, ids = scorer.select_top_k(pairs, 5, filtered, np.arange(ENTITY_COUNT) != 80)
    expected_scores, expected_ids = torch.from_numpy(scores).topk(5)
    assert top_scores == pytest.approx(expected_scores.numpy(), abs=1e-4)
    assert ids.tolist() == expected_ids.where(expected_scores.isfinite(), -1).tolist()
