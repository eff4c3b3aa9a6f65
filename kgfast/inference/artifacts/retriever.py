"""A trained retrieval model: its queries by entity name, and its saved form."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.attributes.labels import Labels
from kgfast.data.attributes.times import parse_time
from kgfast.data.example_queries import UNTYPED
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.records import create_records
from kgfast.data.rows import Ids, Mask, RaggedArray
from kgfast.errors import KgfastError, check_count, create_choice_error
from kgfast.models import get_model_specs
from kgfast.models.context import GraphContext
from kgfast.models.paths.features import PathQueryBatch
from kgfast.models.paths.ranker import (
    NO_EVIDENCE,
    PathRanker,
    PathSettings,
    stack_rankers,
    unstack_ranker,
)
from kgfast.ops.paths import PATH_END
from kgfast.storage.artifacts import StrPath, open_artifact, save_artifact
from kgfast.storage.manifests import RETRIEVER

_MAX_CHUNK_SCORES = 2**23


@dataclass
class Retriever:
    """A model from `retrieve`.

    Attributes:
        kind: the model's name.
        context: the triples that queries walk, with their times.
        rankers: by the id of each type of answer that it was trained for, or by `UNTYPED`.
        training: the recipe, the seed, and the settings that validation chose.
    """

    kind: str
    graph: KnowledgeGraph = field(repr=False)
    context: GraphContext = field(repr=False)
    types: Labels | None = field(repr=False)
    settings: PathSettings
    rankers: dict[int, PathRanker] = field(default_factory=dict, repr=False)
    training: dict[str, Any] = field(default_factory=dict, repr=False)

    def create_type_mask(self, type_id: int) -> Mask:
        """Returns [entities]: which have the type `type_id`. All have the type `UNTYPED`."""
        if self.types is None or type_id == UNTYPED:
            return np.ones(self.context.entity_count, bool)
        type_name = self.types.names.ids[type_id].as_py()
        return self.types.create_mask(type_name, self.context.entity_count)

    def iterate_scores(
        self, ranker: PathRanker, queries: PathQueryBatch
    ) -> Iterator[tuple[Ids, Tensor]]:
        """Yields chunks of query indices [n], with their scores [n, entities]."""
        chunk_size = max(1, _MAX_CHUNK_SCORES // self.context.entity_count)
        order = np.arange(queries.size) if queries.before is None else queries.before.argsort()
        for rows in np.split(order, range(chunk_size, len(order), chunk_size)):
            scores = ranker.compute_scores(self.context, queries.take(rows), self.settings)
            yield rows, scores.masked_fill_(scores == 0, NO_EVIDENCE)

    def answer(
        self,
        entities: str | Sequence[str],
        *,
        type: str | None = None,
        before: Any = None,
        top: int = 10,
    ) -> list[dict[str, Any]]:
        """Ranks the answers to one query.

        Args:
            entities: the names of the given entities, which are never answers.
            type: the type of answer. It is needed only if the model was trained for several.
            before: a number or a date. Only older triples are walked.
            top: the maximum number of rows.

        Returns:
            Rows of "entity" and "score", best first.
        """
        check_count("top", top)
        names = self.graph.entities
        seeds = np.unique(names.resolve_all([entities] if isinstance(entities, str) else entities))
        if len(seeds) == 0:
            raise KgfastError("A query needs at least one entity.")
        if before is not None and self.context.times is None:
            raise KgfastError("This model was trained without times, so it cannot use `before`.")
        time = None if before is None else np.array([parse_time(before, "`before`")])
        given, type_id = RaggedArray(seeds, np.array([0, len(seeds)])), self._resolve_type(type)
        ((_, scores),) = self.iterate_scores(
            self.rankers[type_id], PathQueryBatch(given, given, None, time)
        )
        allowed = torch.from_numpy(self.create_type_mask(type_id)) & (scores[0] > NO_EVIDENCE)
        allowed[seeds] = False
        best, ids = ops.top_k(scores, None, min(top, len(names)), allowed=allowed)
        return create_records(
            names.get_list_columns("entity", ids[ids >= 0].numpy())
            | {"score": best[ids >= 0].tolist()}
        )

    def paths(self, type: str | None = None, top: int = 10) -> list[dict[str, Any]]:
        """Returns the `top` rows of "path" and "weight" for a `type` of answer, largest first."""
        ranker = self.rankers[self._resolve_type(type)]
        best = ranker.weights.argsort(descending=True, stable=True)[:top]
        steps = [
            [self.graph.relations.get_directed_name(s) for s in path if s != PATH_END]
            for path in ranker.paths[best].tolist()
        ]
        return create_records({"path": steps, "weight": ranker.weights[best].tolist()})

    def _resolve_type(self, name: str | None) -> int:
        if name is None and (len(self.rankers) == 1 or UNTYPED in self.rankers):
            return min(self.rankers)
        type_ids = [type_id for type_id in self.rankers if type_id != UNTYPED]
        if self.types is None or not type_ids:
            raise KgfastError("This model was trained without a type of answer.")
        choices = self.types.names.ids.take(type_ids).to_pylist()
        if name is None:
            raise KgfastError(f"Say which `type` of answer: {', '.join(choices)}.")
        if (type_id := self.types.names.resolve_suffix(name)) not in type_ids:
            raise create_choice_error("type of answer", name, choices)
        return type_id

    def save(self, folder: StrPath, overwrite: bool = False) -> None:
        """Saves the model in the directory `folder`, replacing one there only with `overwrite`."""
        graph, types = self.graph, self.types
        type_pairs, type_names = (None, None) if types is None else (types.pairs, types.names)
        arrays = {"facts": graph.train.astype("int32"), "times": self.context.times}
        tensors: dict[str, Any] = {
            "weights": stack_rankers(list(self.rankers.values())),
            "graph": arrays | {"types": type_pairs},
        }
        names = {"entities": graph.entities, "relations": graph.relations, "types": type_names}
        manifest = {
            "model": self.kind,
            "settings": asdict(self.settings),
            "training": self.training,
            "types": list(self.rankers),
        }
        save_artifact(folder, RETRIEVER, manifest, names, tensors, overwrite)


def load_retriever(folder: StrPath) -> Retriever:
    """Returns the model that `retrieve` saved in the directory `folder`. It runs no saved code."""
    with open_artifact(folder, RETRIEVER) as artifact:
        settings = artifact.read_settings(dict.fromkeys(get_model_specs("retrieval"), PathSettings))
        manifest, arrays = artifact.manifest, artifact.read_arrays("graph")
        names = artifact.read_names("entities"), artifact.read_names("relations")
        graph = KnowledgeGraph(*names, arrays["facts"].astype("int64"))
        types = Labels(artifact.read_names("types"), arrays["types"]) if "types" in arrays else None
        context = GraphContext(graph, times=arrays.get("times"))
        context.get_path_graph()  # validates the ids, so that bad ones are reported as damage
        weights = artifact.read_tensors("weights")
        rankers = {
            type_id: unstack_ranker(weights, i) for i, type_id in enumerate(manifest["types"])
        }
        return Retriever(
            manifest["model"], graph, context, types, settings, rankers, manifest["training"]
        )
