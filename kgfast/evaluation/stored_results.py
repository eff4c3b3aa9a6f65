"""What a model measured on its test triples before a refit trained on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import Ids, isin_rows
from kgfast.evaluation.calibration import compute_calibration_metrics, compute_triple_probabilities
from kgfast.evaluation.calibration_model import Calibration
from kgfast.evaluation.ranking_metrics import TripleRanks
from kgfast.evaluation.scorers import Scorer

_MIN_REFERENCE_COUNT, _MAX_REFERENCE_COUNT = 100, 500
_ARRAY_NAMES = ("triples", "scored_triples", "probabilities")
_PROTOCOLS = ("filtered", "raw")


@dataclass(frozen=True)
class StoredResults:
    """All that `evaluate` needs from weights that the refit has replaced.

    Attributes:
        triples: [n, 3], the test split.
        filtered, raw: Their ranks under each protocol.
        scored_triples: [m, 3], the test triples without unseen names, and false triples: the test
            negatives, or else generated ones. No refit learns those, so they show how it moved the
            probabilities.
        probabilities: [m], at a base rate of 0.5. Without a calibration, m is 0.
        calibration: The calibration metrics on the test queries' top answers, if they apply.
    """

    triples: Ids
    filtered: TripleRanks
    raw: TripleRanks
    scored_triples: Ids
    probabilities: np.ndarray
    calibration: dict[str, Any] | None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns every attribute but `calibration`, for a safetensors file."""
        arrays = {name: getattr(self, name) for name in _ARRAY_NAMES}
        for protocol in _PROTOCOLS:
            ranks = getattr(self, protocol)._asdict()
            arrays |= {f"{protocol}_{name}": array for name, array in ranks.items()}
        return arrays

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], calibration: dict[str, Any] | None
    ) -> Self:
        """Inverts `to_arrays`."""
        filtered, raw = (
            TripleRanks._make(arrays[f"{protocol}_{name}"] for name in TripleRanks._fields)
            for protocol in _PROTOCOLS
        )
        triples, scored_triples, probabilities = (arrays[name] for name in _ARRAY_NAMES)
        return cls(triples, filtered, raw, scored_triples, probabilities, calibration)


def collect_stored_results(
    graph: KnowledgeGraph,
    scorer: Scorer,
    calibration: Calibration | None,
    filtered: TripleRanks,
    raw: TripleRanks,
    negatives: Ids | None,
) -> StoredResults:
    """Combines the ranks of `graph.test` with its probabilities and those of its `negatives`."""
    test = graph.test
    triples, probabilities, metrics = test[:0], np.empty(0), None
    if calibration is not None and filtered.is_seen.any():
        triples = test[filtered.is_seen]
        negatives = _generate_false_triples(graph) if negatives is None else negatives
        triples = np.concatenate([triples, negatives])
        balanced = calibration.with_base_rate(0.5)
        probabilities = compute_triple_probabilities(graph, scorer, balanced, triples)
        if not calibration.on_negatives:
            metrics = compute_calibration_metrics(graph, scorer, calibration, test, None)
    return StoredResults(test, filtered, raw, triples, probabilities, metrics)


def _generate_false_triples(graph: KnowledgeGraph) -> Ids:
    """Returns training triples with another one's tail, mostly of the same relation."""
    count = min(_MAX_REFERENCE_COUNT, max(_MIN_REFERENCE_COUNT, len(graph.test)))
    triples = graph.train[np.random.default_rng(0).integers(len(graph.train), size=count)]
    triples = triples[triples[:, 1].argsort(kind="stable")]
    triples[:, 2] = np.roll(triples[:, 2], 1)
    known = graph.get_incident_triples(triples[:, 0], *graph.splits.values())
    return triples[~isin_rows(triples, known)]
