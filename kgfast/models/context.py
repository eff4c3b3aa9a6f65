"""The graph that a link predictor may read, with cached derived structures."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import AnswerIndex, Ids, RaggedArray

T = TypeVar("T")


class GraphContext:
    """A graph's training triples. Each derived structure is built on first use, and then cached.

    A model's weights hold no reference to a context, so they can score any graph whose ids they
    cover. The inverse of relation r has the id r + `relation_count`.

    Attributes:
        graph: names, splits and candidates. Its held-out splits are for trainers, not for models.
        descriptions: [entity_count] strings, if the model trains on text.
        times: [triples], the timestamp of each of `triples`, if the graph is temporal.
        triples: [triples, 3], the training triples: head, relation, tail.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        descriptions: pa.Array | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        self.graph, self.descriptions, self.times = graph, descriptions, times
        self.triples = graph.train
        self.entity_count, self.relation_count = len(graph.entities), len(graph.relations)
        self._cache: dict[Hashable, Any] = {}

    def get_cached(self, key: Hashable, create: Callable[[], T]) -> T:
        """Returns the structure cached under `key`. The first call builds it with `create()`."""
        if key not in self._cache:
            self._cache[key] = create()
        return self._cache[key]

    def get_adjacency(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the triples and their inverses on `device`, as `kgfast.nn.RGCNConv` takes them.

        Returns:
            `edge_index` [2, 2 * triples] and `edge_type` [2 * triples].
        """

        def create_adjacency() -> tuple[Tensor, Tensor]:
            columns = torch.from_numpy(self.with_inverses(self.triples).T[[0, 2, 1]]).to(device)
            return columns[:2], columns[2]

        return self.get_cached(("adjacency", device), create_adjacency)

    def get_propagation_plan(self, device: torch.device) -> ops.Graph:
        """Returns the plan for `ops.relational_propagate`, with weights whose mean is 1."""

        def create_plan() -> ops.Graph:
            triples, weights = torch.from_numpy(self.triples).to(device), None
            if self.graph.weights is not None:
                values = self.graph.weights.get_values(self.triples)
                weights = torch.from_numpy(values / (values.mean() or 1)).float().to(device)
            return ops.propagation_plan(triples, self.entity_count, self.relation_count, weights)

        return self.get_cached(("propagation_plan", device), create_plan)

    def get_path_graph(self) -> ops.PathGraph:
        """Returns the graph that `ops.path_walk` and the other path ops take."""
        sizes = self.entity_count, self.relation_count
        times = None if self.times is None else torch.from_numpy(self.times)
        return self.get_cached(
            "path_graph", lambda: ops.path_graph(torch.from_numpy(self.triples), *sizes, times)
        )

    @cached_property
    def tail_index(self) -> AnswerIndex:
        """The tails of each (entity, relation), inverse relations included."""
        return AnswerIndex(self.with_inverses(self.triples))

    @cached_property
    def relation_index(self) -> AnswerIndex:
        """The relations from one entity to another, inverse relations included."""
        return AnswerIndex(self.with_inverses(self.triples)[:, [0, 2, 1]])

    def with_inverses(self, triples: Ids) -> Ids:
        """Returns [2 * n, 3]: `triples` [n, 3], which may be inverses, and then their inverses."""
        inverses = triples[:, ::-1].copy()
        inverses[:, 1] = (inverses[:, 1] + self.relation_count) % (2 * self.relation_count)
        return np.concatenate([triples, inverses])

    def to_forward_triples(self, triples: Ids) -> Ids:
        """Returns `triples` [n, 3], with each (t, inverse of r, h) replaced by (h, r, t)."""
        inverses = self.with_inverses(triples)[len(triples) :]
        return np.where(triples[:, 1:2] < self.relation_count, triples, inverses)

    def find_triples_between(self, pairs: Ids) -> RaggedArray:
        """Returns, for each row of `pairs` [n, 2], the triples with that head and tail."""
        relations = self.relation_index.get_answers(pairs)
        heads, tails = pairs[relations.get_row_ids()].T
        return RaggedArray(np.column_stack([heads, relations.ids, tails]), relations.offsets)
