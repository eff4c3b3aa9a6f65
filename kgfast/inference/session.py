"""`InferenceSession`: answers many `predict` and `explain` calls with one model."""

import logging
from functools import cached_property, partial
from typing import Any

import torch

from kgfast.data.readers.options import ReadOptions
from kgfast.data.writers import write_tables
from kgfast.errors import KgfastError, check_count
from kgfast.inference import queries as query_resolution
from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.inference.cache import InferenceCache
from kgfast.inference.explanation import Explainer, explain_triple
from kgfast.inference.inductive_prediction import apply_to_graph
from kgfast.inference.prediction import (
    BatchPredictor,
    Predictions,
    convert_to_records,
    predict_from_text,
)
from kgfast.runtime import use_threads
from kgfast.storage.artifacts import StrPath
from kgfast.storage.atomic import check_output_table, write_file

log = logging.getLogger("kgfast")


class InferenceSession:
    """Answers many queries with one link predictor.

    The scorer, the name index, the known-triple index, the relations' domains and the explainer
    are each built on first use, and then reused. Create a new session if the weights change.

    Args:
        model: A saved model's directory, or a `Model`.
        device: Where to score. By default, a loaded model's own device, or else the CPU.
        graph: Another graph for an nbfnet or pra model to read in place of its own, as
            `load_graph` takes it. Its entities may be new.
        read: How to parse `graph`.
        build_indices: False scans the names and triples on each call, which is faster for one call.

    Attributes:
        model: The loaded `Model`.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | torch.device | None = None,
        *,
        graph: Any = None,
        read: ReadOptions | None = None,
        build_indices: bool = True,
    ) -> None:
        self.model, self._builds_indices = load_model(model, device), build_indices
        if graph is not None:
            self.model = apply_to_graph(self.model, graph, read)
        self._cache = InferenceCache(self.model, build_indices)

    def predict(
        self,
        *,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        queries: Any = None,
        side: str | None = None,
        missing: bool = False,
        head_text: str | None = None,
        tail_text: str | None = None,
        top: int = 10,
        include_known: bool = False,
        reasons: bool = False,
        base_rate: float | None = None,
        out: StrPath | None = None,
        overwrite: bool = False,
        read: ReadOptions | None = None,
        threads: int | None = None,
        device: str | torch.device | None = None,
    ) -> Predictions:
        """Ranks the missing part of triples, or scores whole triples.

        The arguments and the result are those of `kgfast.predict`, without `graph`.
        """
        check_count("top", top)
        path = None if out is None else check_output_table(out, overwrite)
        parts, text = (head, relation, tail), tail_text if head_text is None else head_text
        if missing and side is None:
            raise KgfastError("`missing` needs a `relation` and the `side` to rank.")
        if text is None:
            _check_query_arguments(parts, queries, side)
        else:
            others = (head, tail, queries, side, head_text, tail_text, base_rate, reasons or None)
            if relation is None or sum(x is not None for x in others) > 1:
                raise KgfastError("A new entity's text goes with a relation, and nothing else.")
        cache = self._get_cache(device)
        skipped: list[dict[str, Any]] = []
        with use_threads(threads):
            if text is not None and relation is not None:
                tables = iter([predict_from_text(cache, text, relation, tail_text is None, top)])
            else:
                if queries is not None:
                    ids, skipped = query_resolution.read_queries(cache, queries, read)
                elif side and relation is not None:
                    ids = query_resolution.create_relation_queries(cache, relation, side, missing)
                else:
                    ids = query_resolution.resolve_query(cache, *parts)
                predictor = BatchPredictor(cache, ids, top, include_known)
                tables = predictor.iterate_tables(self._explainer if reasons else None, base_rate)
            result = Predictions(convert_to_records(tables) if path is None else (), skipped)
            if path is not None:
                write_file(path, partial(write_tables, tables), overwrite)
                log.info("Wrote %s", path)
        if skipped:
            log.warning("Skipped %d of %d queries.", len(skipped), len(skipped) + len(ids))
        return result

    def explain(
        self,
        head: str,
        relation: str,
        tail: str,
        *,
        side: str | None = None,
        top: int = 5,
        threads: int | None = None,
        device: str | torch.device | None = None,
    ) -> dict[str, Any]:
        """Scores a triple, and finds the paths that support it.

        The arguments and the result are those of `kgfast.explain`, without `graph` and `read`.
        """
        check_count("top", top)
        cache = self._get_cache(device)
        triple = query_resolution.resolve_query(cache, head, relation, tail)
        with use_threads(threads):
            return explain_triple(cache, self._explainer, triple, side, top)

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.model, self._cache.triple_index)

    def _get_cache(self, device: str | torch.device | None) -> InferenceCache:
        """Moves the model to `device`, if given. Any move invalidates the scorers."""
        if load_model(self.model, device).device != self._cache.device:
            self._cache = InferenceCache(self.model, self._builds_indices)
        return self._cache


def _check_query_arguments(parts: tuple[str | None, ...], queries: Any, side: str | None) -> None:
    is_given = [part is not None for part in parts]
    if queries is not None:
        if any(is_given) or side:
            raise KgfastError("Give either `queries`, or `head`, `relation` and `tail`; not both.")
    elif is_given != [False, True, False] if side else sum(is_given) < 2:
        raise KgfastError(
            "Give at least two of `head`, `relation` and `tail`; `queries`; or a `relation` alone "
            "with the `side` to rank."
        )
