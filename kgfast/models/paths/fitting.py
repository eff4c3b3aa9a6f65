"""Fits a `PathRanker` to example queries."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.rows import Ids, Mask, RaggedArray
from kgfast.errors import KgfastError
from kgfast.models.context import GraphContext
from kgfast.models.paths.features import (
    ANY_QUERY,
    PathQueryBatch,
    apply_roots,
    compute_hidden_corrections,
    compute_pair_features,
    get_independent_features,
)
from kgfast.models.paths.objective import (
    RowLoss,
    compute_path_weights,
    create_linear_objective,
    create_relation_objective,
    minimize_regularized,
)
from kgfast.models.paths.ranker import PathRanker, PathSettings
from kgfast.ops.backends.kernels import Ragged
from kgfast.ops.graph import compute_offsets
from kgfast.ops.path_learning import PathExamples, get_max_search_length
from kgfast.ops.paths import PATH_END

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SEARCH_BUDGET = 4096
# Experts' features are scaled by these, query-independent and popular, to share the paths' penalty.
_EXPERT_SCALES = {"softmax": (1.0, 0.5), "logistic": (1e-4, 0.01)}
_UNREACHED_NEGATIVE_COUNT = 16
_FREQUENT_ANSWER_COUNT = 256
# How many ids may be copied to give each query its own list of known answers.
_MAX_COPIED_KNOWN_IDS = 2**22


class Examples(NamedTuple):
    """Training queries, each with at least one answer.

    Attributes:
        known: lists of further correct answers, which are never used as negatives.
        allowed: [entities]; which may be used as negatives.
        known_indices: [queries]; each query's list in `known`. By default, query i has list i.
    """

    queries: PathQueryBatch
    answers: RaggedArray
    known: RaggedArray | None = None
    allowed: Mask | None = None
    known_indices: Ids | None = None


def _partition_examples(examples: Examples, entity_count: int) -> Iterator[tuple[Ids, Examples]]:
    """Yields query indices with their examples, in the form that `ops.path_examples` takes.

    That op needs a list of known answers per query. Where copying a shared list would take too much
    memory, its queries form a partition of their own, whose `allowed` mask excludes that list.
    """
    queries, answers, known, allowed, known_indices = examples
    if known is None or known_indices is None:
        yield np.arange(queries.size), examples
        return
    list_sizes = np.diff(known.offsets)
    copied_ids = list_sizes * (np.bincount(known_indices, minlength=len(list_sizes)) - 1)
    order = np.argsort(copied_ids, kind="stable")
    masked_lists = order[copied_ids[order].cumsum() > _MAX_COPIED_KNOWN_IDS]

    def select_examples(indices: Ids, lists: RaggedArray | None, mask: Mask | None) -> Examples:
        return Examples(queries.take(indices), answers.take(indices), lists, mask)

    indices = np.flatnonzero(~np.isin(known_indices, masked_lists))
    yield indices, select_examples(indices, known.take(known_indices[indices]), allowed)
    for index in masked_lists:
        mask = np.ones(entity_count, bool) if allowed is None else allowed.copy()
        mask[known.ids[known.offsets[index] : known.offsets[index + 1]]] = False
        indices = np.flatnonzero(known_indices == index)
        yield indices, select_examples(indices, None, mask)


def _concatenate_examples(parts: list[PathExamples]) -> PathExamples:
    if len(parts) == 1:
        return parts[0]
    return PathExamples._make(
        compute_offsets(torch.cat([tensor.diff() for tensor in tensors]))
        if name.endswith("offsets")
        else torch.cat(tensors)
        for name, tensors in zip(PathExamples._fields, zip(*parts, strict=True), strict=True)
    )


def _to_tensors(lists: RaggedArray | None) -> Ragged:
    return Ragged() if lists is None else Ragged(*map(torch.from_numpy, lists[::-1]))


def choose_paths(context: GraphContext, examples: Examples, settings: PathSettings) -> Tensor:
    """Returns [paths, length]: of the paths with enough support, those likeliest to be right."""
    if settings.length > (max_length := get_max_search_length(context.relation_count)):
        raise KgfastError(
            f"With {context.relation_count} relations, length must be at most {max_length}."
        )
    count = examples.queries.size
    min_support = max(1 + (count > 20), round(settings.support * count))
    queries, answers = examples.queries.to_tensors(), _to_tensors(examples.answers)
    result = ops.find_paths(
        context.get_path_graph(), queries, answers, settings.length, min_support, _SEARCH_BUDGET
    )
    return result.paths[result.merits.argsort(descending=True, stable=True)[: settings.paths]]


class DesignMatrix:
    """The training rows for `examples`, and their features in blocks. `seed` samples negatives.

    Attributes:
        rows: [rows, 2], a query index and an entity, which is an answer or a negative.
        loss: the loss of the rows' scores.
        path_features: [rows, paths], the probabilities of the walks along `paths`.
    """

    def __init__(
        self,
        context: GraphContext,
        examples: Examples,
        paths: Tensor,
        settings: PathSettings,
        seed: int,
    ) -> None:
        from scipy.sparse import csr_array

        self.context, self.examples, self.paths, self.settings = context, examples, paths, settings
        is_softmax = settings.objective == "softmax"
        prior = self._compute_answer_prior() if is_softmax else None
        query_indices: list[Ids] = []
        parts: list[PathExamples] = []
        for indices, partition in _partition_examples(examples, context.entity_count):
            part = ops.path_examples(
                context.get_path_graph(),
                partition.queries.to_tensors(),
                paths,
                torch.ones(len(paths)),
                _to_tensors(partition.answers),
                known=_to_tensors(partition.known),
                prior=prior,
                allowed=None if partition.allowed is None else torch.from_numpy(partition.allowed),
                budget=settings.budget,
                roots=settings.roots,
                unreached=_UNREACHED_NEGATIVE_COUNT * is_softmax,
                seed=seed ^ len(parts),
            )
            query_indices.append(indices)
            parts.append(part)
        result = _concatenate_examples(parts)
        offsets, entities, counts, starts, columns, values = (part.numpy() for part in result)
        row_queries = np.concatenate(query_indices).repeat(np.diff(offsets))
        self.rows = np.column_stack([row_queries, entities])
        self.loss = RowLoss(settings.objective, offsets, counts)
        if not is_softmax:  # all negatives are reached, so answers that are not get no weight
            self.loss.row_weights[np.diff(starts) == 0] = 0
        starts = starts.astype(np.int32) if len(values) < 2**31 else starts
        self.path_features = csr_array((values, columns, starts), (len(entities), len(paths)))

    def _compute_answer_prior(self) -> Tensor:
        """Frequent answers are hard negatives wherever the paths lead."""
        counts = np.bincount(self.examples.answers.ids, minlength=self.context.entity_count)
        rank = max(0, len(counts) - _FREQUENT_ANSWER_COUNT)
        counts[counts <= np.partition(counts, rank)[rank]] = 0
        return torch.from_numpy(
            apply_roots(counts / max(1, self.examples.queries.size), self.settings.roots)
        )

    @cached_property
    def independent(self) -> tuple[Ids, "csr_array"]:
        """The query-independent paths that reach any row, and their features."""
        from scipy.sparse import vstack

        queries, roots = self.examples.queries, self.settings.roots
        periods = get_independent_features(self.context).group_by_period(queries, roots)
        period_indices = np.empty(queries.size, np.int64)
        for index, (indices, _) in enumerate(periods):
            period_indices[indices] = index
        matrices = vstack([matrix for _, matrix in periods]) if len(periods) > 1 else periods[0][1]
        features = matrices[
            period_indices[self.rows[:, 0]] * self.context.entity_count + self.rows[:, 1]
        ]
        if corrections := compute_hidden_corrections(self.context, queries, roots):
            features += corrections.to_matrix(self.rows, features.shape[1])
        used_columns = np.flatnonzero(np.bincount(features.indices))
        return used_columns, features[:, used_columns]

    @cached_property
    def popular(self) -> tuple[Ids, "csr_array"]:
        """The candidate (context, entity) biases, and their features.

        Each row's entity is one, and so is each pair that is an answer at least twice.
        """
        from scipy.sparse import csr_array, hstack

        queries, answer_rows = self.examples.queries, self.rows[self.loss.is_answer]
        contexts = queries.contexts.take(answer_rows[:, 0])
        keys, counts = np.unique(
            contexts.ids << 32 | answer_rows[contexts.get_row_ids(), 1], return_counts=True
        )
        keys, count = keys[counts > 1], len(self.rows)
        pairs = np.column_stack([keys >> 32, keys & (2**32 - 1)])
        pair_features = compute_pair_features(queries, pairs).to_matrix(self.rows, len(pairs))
        # Row by row, since listing every entity's own bias for every query would be quadratic.
        entities, columns = np.unique(self.rows[:, 1], return_inverse=True)
        ones = np.ones(count, np.float32)
        entity_features = csr_array((ones, columns, np.arange(count + 1)), (count, len(entities)))
        entity_pairs = np.column_stack([np.full_like(entities, ANY_QUERY), entities])
        return np.concatenate([entity_pairs, pairs]), hstack(
            [entity_features, pair_features], format="csr"
        )

    def estimate_curvatures(self, block: "csr_array") -> np.ndarray:
        """Returns [columns]: the loss's Hessian diagonal for `block` [rows, columns], at zero."""
        squares = type(block)((np.square(block.data), block.indices, block.indptr), block.shape)
        return 0.25 * (self.loss.row_weights.astype(np.float32) @ squares)


def fit_ranker(design: DesignMatrix, settings: PathSettings) -> PathRanker:
    """Fits a ranker to `design`, whose settings may differ in the penalty and the experts."""
    l2, paths, empty = settings.l2, design.paths, torch.zeros(0)
    ranker = PathRanker(
        paths, torch.ones(len(paths)), empty.long(), empty, empty.long().view(0, 2), empty
    )
    if settings.weighting == "uniform":
        return ranker
    if settings.weighting == "relations":
        return ranker._replace(weights=torch.from_numpy(_fit_relation_weights(design, l2)).float())
    blocks, scales = [design.path_features], _EXPERT_SCALES[settings.objective]
    if settings.independent:
        used_columns, features = design.independent
        blocks.append(features * scales[0])
        ranker = ranker._replace(independent=torch.from_numpy(used_columns))
    # Without an intercept, experts would act as one. It changes no ranking, so is not kept.
    intercept_count = int(
        settings.objective == "logistic" and bool(settings.independent or settings.popular)
    )
    blocks.append(
        type(design.path_features)(np.ones((len(design.rows), intercept_count), np.float32))
    )
    curvatures = np.concatenate([design.estimate_curvatures(block) for block in blocks])
    weights = minimize_regularized(
        create_linear_objective(design.loss, blocks),
        0.0 * curvatures,
        l2,
        curvatures,
        settings.iterations,
    )
    if settings.popular:
        pairs, weights = _fit_popular_biases(design, blocks, weights, curvatures, settings)
        ranker = ranker._replace(pairs=torch.from_numpy(pairs))
    widths = [len(paths), len(ranker.independent), intercept_count, len(ranker.pairs)]
    parts = torch.from_numpy(weights).float().split(widths)
    return ranker._replace(
        weights=parts[0],
        independent_weights=parts[1] * scales[0],
        pair_weights=parts[-1] * scales[1],
    )


def _fit_relation_weights(design: DesignMatrix, l2: float) -> np.ndarray:
    paths = design.paths.numpy()
    relations = np.unique(paths[paths != PATH_END])
    relation_counts = (paths[:, :, None] == relations).sum(1)
    objective = create_relation_objective(
        create_linear_objective(design.loss, [design.path_features]), relation_counts
    )
    start = np.zeros(len(relations))
    log_weights = minimize_regularized(objective, start, l2, start + 1, design.settings.iterations)
    return compute_path_weights(log_weights, relation_counts)


def _fit_popular_biases(
    design: DesignMatrix,
    blocks: list["csr_array"],
    weights: np.ndarray,
    curvatures: np.ndarray,
    settings: PathSettings,
) -> tuple[Ids, np.ndarray]:
    """Each round adds the biases with the largest gradient, and fits all the weights again."""
    l2, (pairs, features) = settings.l2, design.popular
    features = features * _EXPERT_SCALES[settings.objective][1]
    feature_count = len(weights)
    objective = create_linear_objective(design.loss, [*blocks, features])
    biases, is_selected = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
    for _ in range(min(settings.rounds, -(-len(pairs) // settings.popular))):
        gradient = np.abs(objective(np.append(weights, biases))[1][feature_count:])
        order = np.argsort(np.where(is_selected, 1, -gradient), kind="stable")
        is_selected[order[: settings.popular]] = True
        block = features[:, is_selected]
        result = minimize_regularized(
            create_linear_objective(design.loss, [*blocks, block]),
            np.append(weights, biases[is_selected]),
            l2,
            np.append(curvatures, design.estimate_curvatures(block)),
            settings.iterations,
        )
        weights, biases[is_selected] = result[:feature_count], result[feature_count:]
    return pairs[is_selected], np.append(weights, biases[is_selected])
