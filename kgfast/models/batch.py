"""What a gradient-trained model receives for one training step."""

from typing import NamedTuple

import torch
from torch import Tensor


class NegativeSamples(NamedTuple):
    """The entities that a batch's answers are contrasted with. By default, all entities.

    Attributes:
        sets: [2 * relations], each relation's candidate set: a column of `members`.
        members: [entities or len(ids), candidate sets], bool.
        pool: the candidate sets as offsets and entity ids, for a loss that samples from them.
        ids: in a sampled softmax, the entities that the first rows of the model's tables hold.
            Only those rows are scored.
        correction: [len(ids)], the log-probability correction that is added to their scores.
    """

    sets: Tensor | None = None
    members: Tensor | None = None
    pool: tuple[Tensor, Tensor] | None = None
    ids: Tensor | None = None
    correction: Tensor | None = None

    def get_candidate_sets(self, relation: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns the column of `members` for each of `relation` [rows], and `members`."""
        return None if self.sets is None else self.sets[relation], self.members

    def select_rows(self, table: Tensor) -> Tensor:
        """Returns the rows of `table` [entities, ...] that are scored, as a view."""
        return table if self.ids is None else table[: len(self.ids)]

    def correct_bias(self, bias: Tensor | None) -> Tensor | None:
        """Returns the scored rows of `bias` [entities] plus `correction`. None stands for zero."""
        if self.correction is None:
            return bias
        return self.correction if bias is None else self.select_rows(bias) + self.correction


class Batch(NamedTuple):
    """Queries with their answers, and single triples for the relation loss or a margin loss.

    Attributes:
        entity: [rows]
        relation: [rows]. The inverse of relation r has the id r + the relation count.
        answers: [rows, max answers], padded with `ops.NO_TARGET`.
        triples: [3, triples]: heads, relations, tails.
        seed: [1], int64, for the kernels' random numbers.
    """

    entity: Tensor
    relation: Tensor
    answers: Tensor
    triples: Tensor
    seed: Tensor
    negative_samples: NegativeSamples = NegativeSamples()

    def compute_cross_entropy(self, scores: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Computes the softmax loss over `negative_samples`, under plain autograd.

        Args:
            scores: [rows, entities]
            label_smoothing: as in `torch.nn.functional.cross_entropy`.

        Returns:
            The mean over all of `answers`, a scalar.
        """
        negatives = self.negative_samples
        if negatives.correction is not None:
            scores = negatives.select_rows(scores.T).T + negatives.correction
        sets, members = negatives.get_candidate_sets(self.relation)
        if members is not None:
            scores = scores.masked_fill(~members.T[sets], -1e30)
        log_probabilities = torch.log_softmax(scores, 1)
        losses = -log_probabilities.gather(1, self.answers.clamp(min=0))
        if label_smoothing:
            losses = losses.lerp(-log_probabilities.mean(1, keepdim=True), label_smoothing)
        return self._average_over_answers(losses)

    def compute_n3_penalty(
        self, entities: Tensor, relations: Tensor | None, is_complex: bool
    ) -> Tensor:
        """Computes the N3 penalty (Lacroix et al. 2018), under plain autograd.

        Args:
            entities: [entities, width]
            relations: [2 * relations, width], or None to penalize only entities.
            is_complex: whether rows hold real parts followed by imaginary parts.

        Returns:
            The mean over all of `answers` of the cubed moduli in a triple's embeddings, a scalar.
        """

        def sum_cubes(embeddings: Tensor) -> Tensor:
            return embeddings.unflatten(-1, (1 + is_complex, -1)).norm(dim=-2).pow(3).sum(-1)

        penalties = sum_cubes(entities[self.answers.clamp(min=0)])
        penalties = penalties + sum_cubes(entities[self.entity, None])
        if relations is not None:
            penalties = penalties + sum_cubes(relations[self.relation, None])
        return self._average_over_answers(penalties)

    def _average_over_answers(self, values: Tensor) -> Tensor:
        is_answer = self.answers >= 0
        return values.where(is_answer, 0).sum() / is_answer.sum().clamp(min=1)
