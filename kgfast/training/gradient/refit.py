"""The budget of the refit, which continues training once the held-out triples join `train`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kgfast.data.graph import KnowledgeGraph, TripleWeights
from kgfast.data.rows import isin_rows, unique_rows

# The refit visits this fraction of the triples that training visited. With storing the test
# results, it then adds about a quarter to the training time.
_BUDGET_FRACTION = 0.18
# Of the learning rates that training from scratch starts at. Then they decay linearly to zero.
_RATE_FRACTION = 0.5
_MIN_RATE = 1e-12  # the lowest that `GradientSettings` accepts
# A refit of fewer epochs oversamples the held-out triples to visit each this often.
_MIN_VISIT_COUNT = 5
# Weighted sampling takes about 100 bytes a triple, so larger refits sample uniformly.
_MAX_WEIGHTED_TRIPLE_COUNT = 2**24


def plan_refit(
    graph: KnowledgeGraph, merged: KnowledgeGraph, training: Mapping[str, Any], seed: int
) -> tuple[KnowledgeGraph, dict[str, Any]]:
    """Chooses the training triples and the settings that fit the refit's budget.

    Args:
        graph: the graph that the network was trained on.
        merged: `graph` with held-out triples moved into `train`.
        training: that run's `Model.training`, with "history" and "initial_rates".

    Returns:
        The graph to sample from, and overrides of "epochs", "schedule" and the learning rates.
    """
    budget = int(_BUDGET_FRACTION * len(training["history"]) * len(graph.train))
    triples, epochs = merged.train, budget // len(merged.train)
    held_out = triples[~isin_rows(triples, graph.train)]
    if epochs == 0:  # one epoch over the held-out triples and a sample of the others
        sample_size = max(0, budget - len(held_out))
        sample = np.random.default_rng(seed).choice(len(graph.train), sample_size, replace=False)
        triples, epochs = unique_rows(np.concatenate([held_out, graph.train[sample]])), 1
    # Held-out triples take at most a third of the samples, or the others would be forgotten.
    factor = min(_MIN_VISIT_COUNT / epochs, (len(triples) / max(1, len(held_out)) - 1) / 2)
    weights = merged.weights
    if factor > 1 and len(triples) <= _MAX_WEIGHTED_TRIPLE_COUNT:
        values = np.where(isin_rows(triples, held_out), factor, 1.0)
        weights = TripleWeights.from_occurrences(
            triples, values * (weights.get_values(triples) if weights else 1)
        )
    rates = {k: max(_MIN_RATE, _RATE_FRACTION * v) for k, v in training["initial_rates"].items()}
    overrides = {"epochs": epochs, "schedule": "linear", **rates}
    return replace(merged, train=triples, weights=weights), overrides
