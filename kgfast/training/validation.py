"""Validation MRR, for early stopping and hyperparameter search."""

import numpy as np

from kgfast.data.graph import KnowledgeGraph
from kgfast.evaluation.ranking_metrics import RankingEvaluator, compute_rank_metrics
from kgfast.evaluation.scorers import Scorer


class Validator:
    """Ranks a sample of a graph's validation triples. The sample is the same for every seed."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self._graph = graph
        self._evaluators: dict[int, RankingEvaluator] = {}

    def compute_mrr(self, scorer: Scorer, max_triple_count: int) -> float:
        """Returns the filtered MRR of `scorer` on at most `max_triple_count` triples."""
        graph = self._graph
        if max_triple_count not in self._evaluators:
            order = np.random.default_rng(0).permutation(len(graph.valid))
            triples = graph.valid[order[:max_triple_count]]
            # The filter excludes the test triples, so that they cannot affect early stopping.
            known = graph.get_incident_triples(triples[:, ::2], graph.train, graph.valid)
            self._evaluators[max_triple_count] = RankingEvaluator(graph, triples, known)
        return compute_rank_metrics(self._evaluators[max_triple_count].compute_ranks(scorer))["mrr"]


def create_validator(graph: KnowledgeGraph) -> Validator | None:
    """Returns a validator for `graph`, or None if it has no validation triples."""
    return Validator(graph) if len(graph.valid) else None
