"""The splits, candidate sets and text that `train` uses, before and after the refit."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kgfast.data.candidates.construction import find_candidates, get_rule_name
from kgfast.data.candidates.incremental import extend_candidates
from kgfast.data.dataset import Dataset
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import Ids, isin_rows, unique_rows
from kgfast.data.splits.holdout import drop_trained_triples, hold_out_triples
from kgfast.data.splits.incremental import hold_out_new_triples, inherit_splits, translate_triples
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import GraphContext, ModelSpec
from kgfast.training.trainer import RunOptions

log = logging.getLogger("kgfast")


class PreparedData(NamedTuple):
    """A dataset whose graph has its final splits and candidate sets.

    Attributes:
        generated_splits, inherited: become the `Model` attributes of those names.
        candidate_rule: what built the candidate sets: "types", "seen", "table" or None.
        refit_splits: the names of the held-out splits that the refit trains on.
    """

    dataset: Dataset[KnowledgeGraph]
    generated_splits: list[str]
    inherited: Ids
    candidate_rule: str | None
    refit_splits: list[str]


def prepare_data(
    dataset: Dataset[KnowledgeGraph], candidates: Any, refit: bool | None, options: RunOptions
) -> PreparedData:
    """Holds out triples that neither training nor `options.start` sees, and finds the candidates.

    Args:
        candidates, refit: as `train` takes them.
    """
    # Frozen weights cannot learn the held-out triples of old entities.
    will_refit, start = not options.freeze if refit is None else refit, options.start
    is_legacy = bool(options.checkpoint and options.checkpoint.has_legacy_splits)
    graph = dataset.graph if is_legacy else drop_trained_triples(dataset.graph)
    if start is None:
        supplied_names, inherited = _get_held_out_names(graph), graph.train[:0].copy()
        graph = hold_out_triples(graph, options.seed)
    else:
        graph, supplied_names, inherited = _split_for_warm_start(
            graph, start, options.seed, will_refit, is_legacy
        )
    if is_legacy:  # training reads no test triple, so these can follow the present rule
        graph = replace(graph, test=graph.test[~graph.is_trained_on(graph.test)])
    held_out_names, dataset = _get_held_out_names(graph), replace(dataset, graph=graph)
    generated_names = [name for name in held_out_names if name not in supplied_names]
    if start is None or candidates is not None:
        graph = attach_candidates(dataset, candidates)
        rule = None if graph.candidates is None else get_rule_name(candidates)
    else:
        graph = _inherit_candidates(start, dataset, infers_types=not is_legacy)
        rule = start.training.get("candidate_rule")
    refit_names = (held_out_names if refit else generated_names) if will_refit else []
    return PreparedData(
        replace(dataset, graph=graph), generated_names, inherited, rule, refit_names
    )


def create_context(
    spec: ModelSpec, config: Any, dataset: Dataset[KnowledgeGraph], options: RunOptions
) -> GraphContext:
    """Returns the graph, with its descriptions if the model reads them. It refuses unused text."""
    uses_text = spec.model_class.uses_descriptions(config)
    has_unused_words = options.word_vectors and "descriptions" not in spec.capabilities
    if has_unused_words or (dataset.has_override("descriptions") and not uses_text):
        raise KgfastError("This model reads no text of this kind. Use the model text-transe.")
    # Held-out triples about literals must not reach training as text.
    descriptions = dataset.get_descriptions(dataset.graph.train) if uses_text else None
    return GraphContext(dataset.graph, descriptions)


def _get_held_out_names(graph: KnowledgeGraph) -> list[str]:
    return [name for name in ("valid", "test") if len(graph.splits[name])]


def _split_for_warm_start(
    graph: KnowledgeGraph, start: Model, seed: int, will_refit: bool, is_legacy: bool
) -> tuple[KnowledgeGraph, list[str], Ids]:
    """Returns the graph, the names of the splits that the user supplied, and `Model.inherited`.

    New triples are held out only if the run `will_refit`, since the model must learn them all.
    With `is_legacy` none are, and held-out triples that `start` learned train again.
    """
    old, unsplit = start.graph, graph
    learned = translate_triples(np.concatenate([old.train, start.inherited]), old, graph)
    takes_old_splits = graph.is_own_split or not _get_held_out_names(graph)
    graph = inherit_splits(old, graph, learned)
    old_generated_names = start.generated_splits if takes_old_splits else []
    supplied_names = [
        name for name in _get_held_out_names(graph) if name not in old_generated_names
    ]
    old_valid = translate_triples(old.valid, old, graph)
    seen = np.concatenate([learned, old_valid[~isin_rows(old_valid, graph.valid)]])
    if is_legacy:
        triples = unique_rows(unsplit.get_all_triples())
        is_held_out = isin_rows(triples, np.concatenate([graph.valid, graph.test]))
        graph = replace(graph, train=triples[~is_held_out])
    elif will_refit:
        old_triples = np.concatenate([seen, translate_triples(old.test, old, graph)])
        graph = hold_out_new_triples(graph, old_triples, seed)
    if len(graph.test) == 0:
        log.info("There are no test metrics, since no test triple is new to the starting model.")
    if len(graph.valid) == 0:
        log.info(
            "No validation triple is new to the starting model, so there is no early stopping, "
            "and its calibration and any blend weights carry over."
        )
    return graph, supplied_names, unique_rows(seen[~isin_rows(seen, graph.train)])


def attach_candidates(dataset: Dataset[KnowledgeGraph], candidates: Any) -> KnowledgeGraph:
    """Returns the graph with its types, and with candidate sets if there is a rule for them."""
    graph = dataset.graph
    if candidates is None and not dataset.has_override("types"):
        return _attach_types_file(dataset)
    candidates = "types" if candidates is None else candidates
    # A held-out rdf:type triple must not affect the candidate sets.
    graph = replace(graph, types=dataset.get_types(graph.train) or graph.types)
    return replace(graph, candidates=find_candidates(candidates, graph, dataset.options))


def _attach_types_file(dataset: Dataset[KnowledgeGraph]) -> KnowledgeGraph:
    """`predict` uses a types file beside the data even without candidates. Training does not need
    it, and it may belong to another graph, so an unusable one is no error."""
    try:
        if dataset.has_source("types"):
            return replace(dataset.graph, types=dataset.get_types())
    except KgfastError as error:
        log.warning("The model will have no types. %s", error)
    return dataset.graph


def _inherit_candidates(
    start: Model, dataset: Dataset[KnowledgeGraph], infers_types: bool
) -> KnowledgeGraph:
    """Extends the candidate sets of `start` by the new training triples and types."""
    graph = dataset.graph
    uses_types = start.graph.candidates is not None or start.graph.types is not None
    has_types = (uses_types or dataset.has_override("types")) and dataset.has_source("types")
    new_types = dataset.get_types() if has_types else None
    old, rule = start.graph, start.training.get("candidate_rule")
    old_triples = translate_triples(old.get_all_triples(), old, graph)
    new_triples = graph.train[~isin_rows(graph.train, old_triples)]
    return extend_candidates(old, graph, rule, new_triples, new_types, infers_types=infers_types)


def merge_held_out(model: Model, split_names: list[str], start: Model | None) -> KnowledgeGraph:
    """Returns `model.graph` with the named splits in `train`, and candidate sets to match."""
    graph, rule = model.graph, model.training["candidate_rule"]
    new_triples = np.concatenate([graph.splits[name] for name in split_names])
    if rule == "table":  # only triples that a warm start adds may extend the user's own sets
        old = graph if start is None else start.graph
        new_triples = new_triples[
            ~isin_rows(new_triples, translate_triples(old.get_all_triples(), old, graph))
        ]
    return extend_candidates(graph, graph.with_merged_splits(split_names), rule, new_triples)
