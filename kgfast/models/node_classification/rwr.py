"""Node classification by random walk with restart (personalized PageRank) from each class."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import BaseSettings, define_setting
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification import cross_validation
from kgfast.models.node_model import NodeClassifier
from kgfast.ops.graph import compute_offsets
from kgfast.ops.rwr import MIN_RESTART

_CLASS_SIZE_EXPONENTS = (0.0, 0.5, 0.75, 1.0)
_MIN_PROBABILITY = 1e-4


@dataclass(frozen=True)
class RWRSettings(BaseSettings):
    """`restart` is the probability that a step returns to the class's labelled nodes."""

    restart: float = define_setting(0.15, ge=MIN_RESTART, lt=1)


class RWRClassifier(NodeClassifier):
    """Scores a class by its walk's visit probability, times a power of the class's size.

    The best exponent differs by graph, so cross-validation selects it.

    Attributes:
        node_ids, targets: the labels, from which `predict_probabilities` walks.
        class_weights: [class_count], the power of each class's size.
        logit_scale: [1], the calibration's exponent of the normalized scores.
    """

    is_inductive = True

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, RWRSettings]:
        return dict.fromkeys(("default", "paper"), RWRSettings())

    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        self.node_ids, self.targets = nn.Buffer(node_ids.clone()), nn.Buffer(targets.clone())
        exponents = targets.new_tensor(_CLASS_SIZE_EXPONENTS)[:, None, None]
        class_weights, best, scale = targets.sum(0) ** exponents, 0, targets.new_ones(1)
        if folds := cross_validation.create_folds(targets, seed):
            parts = [
                self._compute_scores(context, node_ids, targets.index_fill(0, x, 0))[node_ids[x]]
                for x in folds
            ]
            logits, expected = (
                _compute_logits(torch.cat(parts) * class_weights),
                targets[torch.cat(folds)],
            )
            best = int(expected.gather(1, logits.argmax(2).T).sum(0).argmax())
            scale = cross_validation.fit_logit_weights(logits[best, None], expected)
            self.held_out_logits = scale * logits[best]
        self.class_weights, self.logit_scale = nn.Buffer(class_weights[best, 0]), nn.Buffer(scale)

    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = self._compute_scores(context, self.node_ids, self.targets)[node_ids]
        logits = self.logit_scale * _compute_logits(scores * self.class_weights)
        return logits.softmax(1), scores.any(1)

    def _compute_scores(self, context: NetworkContext, node_ids: Tensor, targets: Tensor) -> Tensor:
        """Returns visit probabilities, [node_count, class_count], from one walk per class."""
        class_ids, rows = targets.T.nonzero().T
        present_classes, counts = class_ids.unique_consecutive(return_counts=True)
        walks = ops.rwr(
            context.get_adjacency(), node_ids[rows], compute_offsets(counts),
            restart=self.settings.restart, plan=context.get_rwr_plan(),
        )  # fmt: skip
        scores = targets.new_zeros(walks.scores.shape[1], targets.shape[1])
        scores[:, present_classes] = walks.scores.T
        return scores


def _compute_logits(scores: Tensor) -> Tensor:
    return (F.normalize(scores, p=1, dim=-1, eps=1e-38) + _MIN_PROBABILITY).log()
