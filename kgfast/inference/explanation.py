"""Explains triples by weighted relation paths, each with a walk that instantiates it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from kgfast import ops
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import to_string_array
from kgfast.data.rows import Ids, Mask, RaggedArray, compute_pair_keys, isin_rows
from kgfast.data.statistics import compute_statistics
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.inference.cache import InferenceCache
from kgfast.inference.formatting import format_triple
from kgfast.inference.indices import TripleIndex
from kgfast.inference.queries import OPEN, SIDES, create_triple_table, parse_side
from kgfast.models import GraphContext
from kgfast.models.paths.features import PathQueryBatch, apply_roots
from kgfast.models.paths.pra import PRA, PRASettings, create_queries, fit_relation
from kgfast.models.paths.ranker import PathRanker
from kgfast.ops.paths import PATH_END

# The number of partial walks that the search for a loop-free walk may try, for each path.
_MAX_WALK_ATTEMPTS = 200
# The number of paths among which a reason is chosen.
_REASON_PATH_COUNT = 20
# For each path prefix, the entities that a walk along it reaches, and their probabilities.
_Distributions = dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]


class Explainer:
    """Finds the paths that support answers.

    A path GNN finds its own walks. For a model without paths, a PRA ranker is fitted for each
    relation on first use.

    Attributes:
        uses_model_paths: Whether the paths are the model's own, and so part of its scores.
    """

    def __init__(self, model: Model, triple_index: TripleIndex) -> None:
        self._graph, self._context, self._triple_index = model.graph, model.context, triple_index
        path_model = model.network.get_path_model()
        self._network, self._has_walks = model.network, "walks" in model.network.capabilities
        self.uses_model_paths = path_model is not None or self._has_walks
        self._get_ranker: Callable[[int], PathRanker]
        if path_model is None:
            self._settings = _choose_settings(model.graph)
            self._get_ranker = cache(partial(_fit_ranker, model.context, self._settings))
        else:
            self._settings, self._get_ranker = path_model.settings, path_model.get_ranker

    def is_trained_on(self, triples: Ids) -> Mask:
        """Returns whether each of `triples`, [n, 3], is a training triple."""
        return isin_rows(triples, self._triple_index.find_triples(triples[:, 0], ["train"]))

    def find_reasons(self, rows: Ids) -> dict[str, pa.Array]:
        """Formats each answer's strongest path, preferring those without a loop.

        Args:
            rows: [n, 3], each an entity, a relation or inverse, and an answer.

        Returns:
            The [n] columns `reason` and `reason_made_score`, with null where there is no path.
        """
        is_trained = self.is_trained_on(self._context.to_forward_triples(rows))
        # A training triple is hidden from its own walks, so it is a group of its own.
        keys = compute_pair_keys(rows) - is_trained * 2**62
        starts = np.flatnonzero((np.diff(keys, prepend=-1) != 0) | is_trained)
        reasons: list[str | None] = []
        for start, group in zip(starts, np.split(rows, starts)[1:], strict=True):
            paths = self.find_paths(group, _REASON_PATH_COUNT, bool(is_trained[start]))
            reasons += map(partial(_format_reason, self._graph), paths)
        is_null = np.array([reason is None for reason in reasons], bool)
        made_score = pa.array(self.uses_model_paths & ~is_trained, mask=is_null)
        return {"reason": to_string_array(reasons), "reason_made_score": made_score}

    def find_paths(self, rows: Ids, top: int, is_hidden: bool) -> list[Iterator[dict[str, Any]]]:
        """Finds the paths with a positive contribution to each answer of one query.

        Args:
            rows: [n, 3], each the same entity and relation or inverse, and then an answer.
            top: The maximum number of paths for each answer.
            is_hidden: Whether walks must avoid the triples `rows`.

        Returns:
            For each answer, a lazy iterator over its paths, best first. Their "facts" are ids.
        """
        if self._has_walks:
            return [self._describe_walks(row, top, is_hidden) for row in rows]
        ranker, answers = self._get_ranker(int(rows[0, 1])), rows[:, 2]
        hidden = RaggedArray(rows.copy(), np.array([0, len(rows)])) if is_hidden else None
        query = create_queries(self._context, np.array([rows[0, 0]]), self._settings, hidden)
        walks = self._run_walks(query, ranker.paths)
        indices = np.flatnonzero(np.isin(walks.entities.numpy(), answers))
        paths = walks.paths.numpy()[np.searchsorted(walks.offsets.numpy(), indices, "right") - 1]
        probabilities, weights = walks.probabilities.numpy()[indices], ranker.weights.numpy()[paths]
        contributions = weights * apply_roots(probabilities, self._settings.roots)
        order = np.argsort(-contributions, kind="stable")[: (contributions > 0).sum()]
        endpoints = walks.entities.numpy()[indices][order]

        selections = [order[endpoints == answer][:top] for answer in answers.tolist()]
        steps = {
            index: [step for step in ranker.paths[paths[index]].tolist() if step != PATH_END]
            for index in chain(*selections)
        }
        distributions = self._compute_distributions(query, steps.values())

        def describe_path(answer: int, index: int) -> dict[str, Any]:
            walk = self._find_walk(query, distributions, steps[index], answer)
            triples = np.column_stack([walk[:-1], steps[index], walk[1:]])
            return {
                **_name_steps(self._graph, steps[index]),
                "weight": float(weights[index]),
                "probability": float(probabilities[index]),
                "contribution": float(contributions[index]),
                "loops": len(set(walk[1:])) < len(walk) - 1 or walk[0] in walk[1:-1],
                "facts": self._context.to_forward_triples(triples),
            }

        return [
            map(partial(describe_path, answer), selection)
            for answer, selection in zip(answers.tolist(), selections, strict=True)
        ]

    def _describe_walks(self, row: Ids, top: int, is_hidden: bool) -> Iterator[dict[str, Any]]:
        for steps, importance in self._network.find_walks(self._context, row, top, is_hidden):
            yield {
                **_name_steps(self._graph, steps[:, 1].tolist()),
                "contribution": importance,
                "loops": False,
                "facts": self._context.to_forward_triples(steps),
            }

    def _compute_distributions(
        self, query: PathQueryBatch, paths: Iterable[list[int]]
    ) -> _Distributions:
        prefixes = list({tuple(path[:n]) for path in paths for n in range(len(path))})
        length = self._settings.length
        rows = [[*prefix, *[PATH_END] * (length - len(prefix))] for prefix in prefixes]
        walks = self._run_walks(query, torch.tensor(rows, dtype=torch.int64).view(-1, length))
        columns = (np.split(x.numpy(), walks.offsets[1:-1].numpy()) for x in walks[3:])
        keys = (prefixes[index] for index in walks.paths.tolist())
        return dict(zip(keys, zip(*columns, strict=True), strict=False))

    def _run_walks(self, query: PathQueryBatch, paths: torch.Tensor) -> ops.PathWalks:
        path_graph = self._context.get_path_graph()
        return ops.path_walk(path_graph, query.to_tensors(), paths, self._settings.budget)

    def _find_walk(
        self, query: PathQueryBatch, distributions: _Distributions, steps: list[int], answer: int
    ) -> list[int]:
        """Returns the entities of a likely walk along `steps`, preferring one without loops."""
        context, length = self._context, len(steps)
        hidden = context.with_inverses(query.hidden.ids).tolist() if query.hidden else []

        def find_predecessors(entity: int, step: int) -> list[int]:
            entities, probabilities = distributions[tuple(steps[:step])]
            inverse = (steps[step] + context.relation_count) % (2 * context.relation_count)
            neighbors = context.tail_index.get_pair_answers(entity, inverse)
            is_neighbor = neighbors.take(neighbors.searchsorted(entities), mode="clip") == entities
            order = np.argsort(-probabilities[is_neighbor], kind="stable")
            sources = entities[is_neighbor][order].tolist()
            return [source for source in sources if [source, steps[step], entity] not in hidden]

        start, stack = int(query.seeds.ids[0]), [[answer]]
        for _ in range(_MAX_WALK_ATTEMPTS):
            if not stack or len(walk := stack.pop()) > length:
                break
            visited = [*walk, start] if len(walk) < length else []
            sources = find_predecessors(walk[0], length - len(walk))[::-1]
            stack += [[source, *walk] for source in sources if source not in visited]
        if len(walk) <= length:
            walk = [answer]
            for step in reversed(range(length)):
                walk.insert(0, find_predecessors(walk[0], step)[0])
        return walk


def explain_triple(
    cache: InferenceCache, explainer: Explainer, triple: Ids, side: str | None, top: int
) -> dict[str, Any]:
    """Implements `kgfast.explain`, for the [1, 3] ids `triple`."""
    if (triple == OPEN).any():
        raise KgfastError("Give all three of head, relation and tail.")
    model, graph = cache.model, cache.graph
    values = cache.score_triples(triple, model.calibration)
    columns = {key: pa.array(column, from_pandas=True) for key, column in values.items()}
    (row,) = create_triple_table(graph, triple, **columns).to_pylist()
    is_trained = bool(explainer.is_trained_on(triple)[0])
    made_score, sides = explainer.uses_model_paths and not is_trained, {}
    for name in SIDES if side is None else [side]:
        query, score = graph.create_queries(parse_side(name), triple), row[f"{name}_score"]
        paths = [_name_path(graph, x) for x in explainer.find_paths(query, top, is_trained)[0]]
        entity, relation, answer = query[0].tolist()
        terms = (
            model.network.decompose_score(model.context, entity, relation, answer, score)
            if made_score
            else {}
        )
        sides[name] = {"score": score, "parts": terms, "paths": paths}
    summary = {"side": side or "both", "trained_on": is_trained, "paths_made_score": made_score}
    return dict(row | summary | sides[side or "tail"] | {"sides": sides})


def _fit_ranker(context: GraphContext, settings: PRASettings, relation: int) -> PathRanker:
    triples = context.triples[context.triples[:, 1] == relation % context.relation_count]
    triples = context.with_inverses(triples)
    return fit_relation(context, settings, 0, triples[triples[:, 1] == relation])


def _name_steps(graph: KnowledgeGraph, steps: list[int]) -> dict[str, list[str]]:
    """Returns a path's relation ids and, if the relations have any, its display names."""
    relations = graph.relations
    columns = {"path": list(map(relations.get_directed_name, steps))}
    if relations.display is not None:
        directed = (divmod(step, len(relations)) for step in steps)
        columns["path_names"] = [
            relations.get_display_name(r) + "^-1" * inverse for inverse, r in directed
        ]
    return columns


def _name_path(graph: KnowledgeGraph, path: dict[str, Any]) -> dict[str, Any]:
    return path | {"facts": create_triple_table(graph, path["facts"]).to_pylist()}


def _format_reason(graph: KnowledgeGraph, paths: Iterator[dict[str, Any]]) -> str | None:
    """Prefers a loop-free walk, since one with a loop repeats a shorter walk."""
    if (best := next(paths, None)) is None:
        return None
    loop_free = next((path for path in chain([best], paths) if not path["loops"]), best)
    return "; ".join(dict.fromkeys(map(format_triple, _name_path(graph, loop_free)["facts"])))


def _choose_settings(graph: KnowledgeGraph) -> PRASettings:
    """Returns PRA's defaults, reduced to short paths and a fit of about a second."""
    default = PRA.get_recipes(compute_statistics(graph))["default"]
    return default.apply_overrides(
        {"length": min(default.length, 4), "paths": 300, "queries": 500, "popular": 0}
    )
