"""The structures that queries need, each built from a model on first use."""

from functools import cached_property

import numpy as np

from kgfast.data.rows import Ids
from kgfast.evaluation.calibration import score_answers
from kgfast.evaluation.calibration_model import Calibration, sigmoid
from kgfast.evaluation.scorers import Scorer, create_relation_scorer
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.inference.domains import Domains
from kgfast.inference.indices import NameIndex, TripleIndex

# The columns that only a whole triple has.
SIDE_COLUMNS = ("tail_score", "head_score", "tail_probability", "head_probability")


class InferenceCache:
    """Valid while the model's weights, device and graph stay the same.

    Args:
        model: The model to answer queries with.
        is_indexed: Whether look-ups build indices, or scan the names and triples each time.
    """

    def __init__(self, model: Model, is_indexed: bool) -> None:
        self.model, self.graph, self.device = model, model.graph, model.device
        self.entity_index = NameIndex(model.graph.entities, is_indexed)
        self.relation_index = NameIndex(model.graph.relations, is_indexed)
        self.triple_index = TripleIndex(model.graph, is_indexed)
        self.domains = Domains(self.triple_index)

    @cached_property
    def scorer(self) -> Scorer:
        """Scores (entity, relation) pairs."""
        return self.model.create_scorer()

    @cached_property
    def relation_scorer(self) -> Scorer | None:
        """Scores (head, tail) pairs, if the model predicts relations."""
        return create_relation_scorer(self.model.network)

    def find_known_triples(self, entities: Ids) -> Ids:
        """Returns the [n, 3] triples of `entities` that are not new answers.

        That is all of them, except those that kgfast itself has held out.
        """
        names = [name for name in self.graph.splits if name not in self.model.generated_splits]
        return self.triple_index.find_triples(entities, names)

    def score_triples(self, triples: Ids, calibration: Calibration | None) -> dict[str, np.ndarray]:
        """Scores `triples`, [n, 3].

        Returns:
            [n] columns of scores and, with a `calibration`, of probabilities. `score` is the tail
            side's, and `probability` combines both sides. A probability is NaN where the model's
            candidate sets exclude the triple.
        """
        graph, rows = self.graph, self.graph.with_inverses(triples)
        if calibration is None:
            tail_scores, head_scores = self.scorer.score_triples(rows).reshape(2, -1)
            return {"score": tail_scores, "tail_score": tail_scores, "head_score": head_scores}
        answers = score_answers(graph, self.scorer, rows, self.find_known_triples(rows[:, 0]))
        logits = answers.compute_logits(calibration)
        if graph.candidates is not None:
            is_candidate = graph.candidates.contains(rows[:, 1], rows[:, 2])
            logits[~(is_candidate & self.domains.is_valid_query(rows))] = np.nan
        scores, logits = answers.scores.reshape(2, -1), logits.reshape(2, -1)
        columns = {"score": scores[0], "probability": calibration.combine_sides(logits)}
        return columns | dict(zip(SIDE_COLUMNS, (*scores, *sigmoid(logits)), strict=True))
