"""Computes the content of the HTML report, and renders `report.html.jinja`."""

from dataclasses import asdict
from importlib import resources
from typing import Any

import numpy as np
import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import Ids
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.inference.artifacts.vectors import get_entity_vectors
from kgfast.inference.cache import InferenceCache
from kgfast.inference.explanation import Explainer
from kgfast.inference.model_evaluation import evaluate_model
from kgfast.inference.prediction import BatchPredictor, convert_to_records
from kgfast.inference.queries import create_relation_queries
from kgfast.inference.relation_analysis import compute_inverse_cosines

_MAX_POINT_COUNT, _COLOR_COUNT = 2500, 11
_MAX_HEAT_MAP_SIZE = 40
_SAMPLE_RELATION_COUNT, _SAMPLE_QUERY_COUNT, _SAMPLE_ANSWER_COUNT = 4, 12, 3


def render_report(model: Model, relation: str | None, side: str) -> str:
    """Returns the page's HTML. `relation` and `side` are as `kgfast.report` takes them."""
    import jinja2

    graph, stored = model.graph, model.stored_results
    samples, test = _predict_samples(model, relation, side), model.training.get("test")
    is_testable = graph.is_seen(graph.test) & ~graph.is_trained_on(graph.test)
    if is_testable.any() or (stored is not None and stored.filtered.is_seen.any()):
        can_calibrate = model.calibration is not None and not model.calibration.on_negatives
        test = evaluate_model(model, calibration=can_calibrate).test
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        model=model,
        settings=asdict(model.network.settings),
        test=test,
        samples=samples,
        heat_map=_compare_relations(model),
        projection=_project_embeddings(model),
    )


def _predict_samples(model: Model, relation: str | None, side: str) -> list[dict[str, Any]]:
    graph, relations = model.graph, [relation]
    if relation is None:
        test = graph.test if model.stored_results is None else model.stored_results.triples
        triples = test if len(test) else graph.train
        is_trained = graph.get_trained_relation_mask()[triples[:, 1]]
        frequent = _find_most_frequent(triples[is_trained, 1], _SAMPLE_RELATION_COUNT)
        relations = graph.relations.ids.take(frequent).to_pylist()
    cache, rng = InferenceCache(model, is_indexed=False), np.random.default_rng(0)
    query_count = _SAMPLE_QUERY_COUNT // max(1, len(relations))
    queries = [
        rng.permutation(create_relation_queries(cache, str(name), side))[:query_count]
        for name in relations
    ]
    ids = np.concatenate([graph.train[:0], *queries])
    predictor = BatchPredictor(cache, ids, _SAMPLE_ANSWER_COUNT)
    return convert_to_records(predictor.iterate_tables(Explainer(model, cache.triple_index)))


def _find_most_frequent(values: Ids, max_count: int) -> Ids:
    """Returns at most `max_count` distinct values, the most frequent first."""
    counts = np.bincount(values)
    return np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts))]


def _compare_relations(model: Model) -> dict[str, Any] | None:
    """Returns the relations' names, and the cosine of each with each one's inverse."""
    network = model.network.get_embedding_model()
    if network is None or not network.learns_directions:
        return None
    try:
        relations, cosines = compute_inverse_cosines(model, _MAX_HEAT_MAP_SIZE)
    except KgfastError:  # a user's model need not have relation embeddings
        return None
    names = list(map(model.graph.relations.get_display_name, relations.tolist()))
    return {"names": names, "cosines": cosines.tolist()}


def _project_embeddings(model: Model) -> dict[str, Any] | None:
    """Projects the entities of highest degree on their first two principal components."""
    graph = model.graph
    if model.network.get_embedding_model() is None or graph.get_trained_entity_mask().sum() < 3:
        return None
    entities = _find_most_frequent(graph.train[:, ::2].ravel(), _MAX_POINT_COUNT)
    embeddings = torch.nn.functional.normalize(get_entity_vectors(model).vectors[entities].cpu())
    left, singular_values, _ = torch.linalg.svd(embeddings - embeddings.mean(0), False)
    points = torch.nn.functional.pad(left * singular_values, (0, 1))[:, :2].numpy()
    points = (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)
    groups, titles = _group_entities(graph, entities)
    colored = _find_most_frequent(groups[groups >= 0], _COLOR_COUNT).tolist()
    colors = [colored.index(x) if x in colored else _COLOR_COUNT for x in groups.tolist()]
    labels = map(graph.entities.get_display_name, entities.tolist())
    return {
        "points": list(zip(points.tolist(), colors, labels, strict=True))[::-1],
        "legend": [titles[group] for group in colored],
    }


def _group_entities(graph: KnowledgeGraph, entities: Ids) -> tuple[Ids, list[str]]:
    """Returns each entity's group or -1, and the groups' titles.

    A group is a type or, without types, the side of a relation where the entity is most frequent.
    """
    if graph.types is not None:
        pairs, titles = graph.types.pairs, graph.types.names.ids.to_pylist()
    else:
        pairs = graph.with_inverses(graph.get_incident_triples(entities, graph.train))[:, :2]
        names = list(map(graph.relations.get_display_name, range(len(graph.relations))))
        titles = [f"{side} of {name}" for side in ("head", "tail") for name in names]
    pairs, counts = np.unique(pairs[np.isin(pairs[:, 0], entities)], axis=0, return_counts=True)
    groups = np.full(len(graph.entities), -1)
    np.put(groups, *pairs[np.argsort(counts, kind="stable")].T)  # the last write is kept
    return groups[entities], titles
