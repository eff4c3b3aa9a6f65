"""Default settings as functions of a graph's statistics. docs/ssme.md gives the reasons."""

import math
from typing import Any

from kgfast.data.statistics import GraphStatistics

DEFAULT_SHARED_NEGATIVES = 512
# Entities times triples, above which an epoch of the full softmax takes over about ten minutes.
_MAX_FULL_SOFTMAX_SIZE = 2e11
_MIN_REDUNDANT_FRACTION = 0.75


def _clamp(value: float, minimum: float, maximum: float) -> float:
    return min(maximum, max(minimum, value))


def choose_common_settings(statistics: GraphStatistics, can_sample: bool = True) -> dict[str, Any]:
    """Returns the overrides that the default recipes share.

    Args:
        statistics: of the training graph.
        can_sample: whether a graph too large for the full softmax gets the sampled softmax.
    """
    entity_count, triple_count = statistics.entity_count, statistics.triple_count
    settings = {
        "epochs": round(_clamp(20 * (250_000 / triple_count) ** 0.15, 10, 40)),
        "batch_size": 2 ** round(_clamp(math.log2(triple_count / 200), 6, 10)),
        "tails_per_row": 16,
        "optimizer": "adagrad",
        "schedule": "linear",
        "samples": 16.0,
        "relation_weight": 0.0,
    }
    if not can_sample or entity_count * triple_count <= _MAX_FULL_SOFTMAX_SIZE:
        return settings
    return settings | {
        "shared_negatives": DEFAULT_SHARED_NEGATIVES,
        "dim": 128,
        "batch_size": 1024,
        # The largest count that leaves an epoch 2,000 steps.
        "batches_per_step": 2 ** int(_clamp(math.log2(triple_count / 1e6), 0, 3)),
        "epochs": round(_clamp(20 * (1e6 / triple_count) ** 0.5, 3, 20)),
        "valid_triples": round(_clamp(2e9 / entity_count, 500, 5000)),
    }


def rewards_memorization(statistics: GraphStatistics) -> bool:
    """Returns whether most validation triples restate a training triple under another relation."""
    return statistics.linked_fraction >= _MIN_REDUNDANT_FRACTION


def choose_n3_weight(statistics: GraphStatistics) -> float:
    """Returns `n3`. Sparse graphs overfit sooner, unless memorizing their triples is the task."""
    sparsity = statistics.entity_count / statistics.triple_count
    by_sparsity = 0.009 * (statistics.entity_count * sparsity) ** 0.25
    shortfall = max(0.0, _MIN_REDUNDANT_FRACTION - statistics.linked_fraction)
    by_redundancy = 0.003 + 0.075 * sparsity + 0.3 * shortfall
    return round(_clamp(min(by_sparsity, by_redundancy), 0.005, 0.1), 3)


def choose_relation_weight(statistics: GraphStatistics) -> float:
    """Returns `relation_weight`. The relation loss helps less where there are few relations.

    It also pushes apart relations that restate each other, which hurts where that is the evidence.
    """
    maximum = 0.25 if rewards_memorization(statistics) else 2.0
    return _clamp(statistics.relation_count / 100, 0.1, maximum)


def choose_memorization_settings(statistics: GraphStatistics) -> dict[str, Any]:
    """Returns the overrides that let a model store a dense, redundant graph, or else none."""
    is_dense = statistics.triple_count >= 16 * statistics.entity_count
    size = statistics.entity_count * statistics.triple_count
    if not (is_dense and rewards_memorization(statistics)) or size > _MAX_FULL_SOFTMAX_SIZE:
        return {}
    epochs = round(1.5 * choose_common_settings(statistics)["epochs"])
    return {"dim": 400, "epochs": epochs, "relation_share": 0.25}
