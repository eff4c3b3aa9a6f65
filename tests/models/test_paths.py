"""PRA, the blend and `explain`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import check_grad

import kgfast
from kgfast import KgfastError
from kgfast.data.rows import RaggedArray
from kgfast.models import GraphContext
from kgfast.models.paths.features import (
    PathQueryBatch,
    apply_roots,
    compute_hidden_corrections,
    compute_pair_features,
    get_independent_features,
)
from kgfast.models.paths.fitting import DesignMatrix, choose_paths
from kgfast.models.paths.objective import (
    RowLoss,
    create_linear_objective,
    create_relation_objective,
)
from kgfast.models.paths.pra import PRASettings, create_examples
from tests.models.contexts import create_context
from tests.ops.test_paths import create_random_triples

MISSING_TRIPLE = ("chef 51", "works_at", "Lyon Restaurant")
FAST_OPTIONS = {"queries": 100, "paths": 50, "progress": False}


@pytest.fixture(scope="module")
def pra():
    return kgfast.train("demo", "pra", refit=False, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def blend(demo_run):
    return kgfast.train("demo", "blend", vectors=demo_run.out, refit=False, **FAST_OPTIONS)


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
def test_the_objectives_and_their_gradients(kind):
    rng, counts = np.random.default_rng(0), np.array([0, 1, 2, 0, 0, 3, 1, 0.0])
    loss, scores = RowLoss(kind, np.array([0, 3, 7, 8]), counts), rng.normal(size=8)
    expected = 0
    for query_scores, weights in zip(
        np.split(scores, [3, 7]), np.split(counts, [3, 7]), strict=True
    ):
        answer_scores, negative_scores = query_scores[weights == 0], query_scores[weights > 0]
        if kind == "logistic":
            expected += np.log1p(np.exp(-answer_scores)).mean() + np.log1p(
                np.exp(negative_scores)
            ).sum() / max(1, len(negative_scores))
        else:
            expected += np.log1p(weights @ np.exp(query_scores) / np.exp(answer_scores)).mean()
    assert loss(scores)[0] == pytest.approx(expected)
    chained = create_relation_objective(
        create_linear_objective(loss, [rng.random((8, 4))]), rng.integers(3, size=(4, 2))
    )
    assert (
        check_grad(lambda x: chained(x)[0], lambda x: chained(x)[1], [-0.2, 0.1], epsilon=1e-3)
        < 0.02
    )


def test_query_independent_features_do_not_leak_a_hidden_triple():
    triples = create_random_triples(12, 2, 30).numpy()
    context = create_context(triples, 12, 2)
    for i, (head, relation, tail) in enumerate(triples):
        entities = RaggedArray.from_scalars(triples[i : i + 1, 0])
        actual = compute_hidden_corrections(
            context,
            PathQueryBatch(entities, entities, RaggedArray.from_scalars(triples[i : i + 1])),
            2,
        )
        corrected = get_independent_features(context).get_matrix(None, 2).toarray()
        corrected[actual.entities, actual.columns] += actual.values
        expected = apply_roots(
            get_independent_features(create_context(np.delete(triples, i, 0), 12, 2))
            .get_matrix(None, 0)
            .toarray(),
            2,
        )
        for index in ((tail, relation), (head, relation + 2)):
            assert corrected[index] == pytest.approx(expected[index], abs=1e-5)


def test_an_answer_is_no_context_of_its_own_query(pra):
    network = pra.model.network
    triples = pra.model.graph.train[::50]
    contexts = create_examples(
        GraphContext(pra.model.graph), triples, network.settings
    ).queries.contexts
    assert len(contexts.ids) and (contexts.ids != triples[contexts.get_row_ids(), 2]).all()


def test_paths_find_the_demos_rules(pra, blend, demo_run):
    assert pra.test["sides"]["tail"]["mrr"] > 0.9
    assert blend.test["mrr"] > demo_run.test["mrr"]


def test_test_triples_do_not_affect_a_blend(blend, demo_run):
    graph = blend.model.graph
    retrained = kgfast.train(
        replace(graph, test=graph.test[:5]), "blend", vectors=demo_run.model, **FAST_OPTIONS
    )
    assert torch.equal(retrained.model.network.weights, blend.model.network.weights)
    assert len(blend.model.network.weights.unique(dim=0)) > 2


def test_text_helps_a_blend_and_is_saved(tmp_path):
    triples = [(f"a{i}", "pairs", f"b{i}") for i in range(60)]
    type_triples = [(f"{side}{i}", "is", side) for side in "ab" for i in range(60)]
    data = {"train": triples[:20] + type_triples, "valid": triples[20:40], "test": triples[40:]}
    texts = {f"{side}{i}": f"{side}{i}, about topic{i}" for side in "ab" for i in range(60)}
    options = {"descriptions": texts, "epochs": 2, "dim": 8, **FAST_OPTIONS}
    assert (
        kgfast.train(data, "blend", text=False, **options | {"descriptions": None}).test["mrr"]
        < 0.3
    )
    kgfast.train(data, "blend", out=tmp_path, **options)
    assert kgfast.evaluate(tmp_path).test["mrr"] > 0.95


def test_a_blend_refuses_embeddings_trained_on_its_held_out_triples(demo_run):
    with pytest.raises(KgfastError, match="trained on other triples"):
        kgfast.train("demo", "blend", vectors=demo_run.model, seed=1)
    with pytest.raises(KgfastError, match="dim cannot change"):
        kgfast.train("demo", "blend", vectors=demo_run.model, dim=4)


@pytest.mark.parametrize("side", ["head", "tail"])
@pytest.mark.parametrize("run", ["pra", "blend", "demo_run"])
def test_explanations_are_walks_of_training_triples(request, run, side):
    model = request.getfixturevalue(run).model
    report = kgfast.explain(model, *MISSING_TRIPLE, side=side, top=20)
    assert report["paths_made_score"] == (run != "demo_run") and len(report["paths"]) > 2
    if report["paths_made_score"]:
        assert sum(report["parts"].values()) == pytest.approx(report["score"], abs=1e-3)
    entities, relations = (
        names.ids.to_pylist() for names in (model.graph.entities, model.graph.relations)
    )
    train = {(entities[h], relations[r], entities[t]) for h, r, t in model.graph.train.tolist()}
    start, end = MISSING_TRIPLE[::2] if side == "tail" else MISSING_TRIPLE[::-2]
    for path in report["paths"]:
        entity = start
        for step, triple in zip(path["path"], path["facts"], strict=True):
            assert (
                tuple(triple.values()) in train and step.removesuffix("^-1") == triple["relation"]
            )
            source, target = ("tail", "head") if step.endswith("^-1") else ("head", "tail")
            assert triple[source] == entity
            entity = triple[target]
        assert entity == end


def test_a_training_triple_does_not_explain_itself(pra):
    graph = pra.model.graph
    head, _, tail = graph.train[graph.train[:, 1] == graph.relations.resolve("speaks")][0]
    triple = graph.entities.ids[head].as_py(), "speaks", graph.entities.ids[tail].as_py()
    report = kgfast.explain(pra.model, *triple, top=50)
    assert report["trained_on"] and not report["paths_made_score"] and report["paths"]
    assert triple not in [tuple(f.values()) for path in report["paths"] for f in path["facts"]]


def test_a_relation_with_no_training_triple_or_path():
    data = {"train": [("a", "r", "b")], "valid": [("a", "q", "b")], "test": [("b", "r", "a")]}
    run = kgfast.train(data, "pra", progress=False)
    assert run.test["triples"] == 1 and kgfast.explain(run.model, "b", "r", "a")["paths"] == []
    with pytest.raises(KgfastError, match="no vectors"):
        kgfast.relations(run.model)


def test_a_row_has_the_popular_biases_that_scoring_would_give_it():
    triples = create_random_triples(12, 2, 60).numpy()
    context, settings = create_context(triples, 12, 2), PRASettings(objective="softmax", popular=5)
    examples = create_examples(context, triples[triples[:, 1] == 0], settings)
    design = DesignMatrix(context, examples, choose_paths(context, examples, settings), settings, 0)
    pairs, features = design.popular
    expected = compute_pair_features(examples.queries, pairs).to_matrix(design.rows, len(pairs))
    assert (pairs[:, 0] >= 0).any() and (features != expected).nnz == 0


def test_a_missing_reverse_triple_is_found_though_no_held_out_triple_has_one():
    rng = np.random.default_rng(0)
    pairs = rng.permutation(600).reshape(-1, 2).tolist()
    triples = [(f"p{a}", "knows", f"p{b}") for a, b in rng.integers(600, size=(3000, 2))]
    triples += [(f"p{a}", "spouse", f"p{b}") for a, b in pairs + [p[::-1] for p in pairs[20:]]]
    model = kgfast.train(triples, "pra", **FAST_OPTIONS).model
    queries = [(f"p{b}", "spouse", "?") for _, b in pairs[:20]]
    actual = [row["tail"] for row in kgfast.predict(model, queries=queries, top=1)]
    assert sum(tail == f"p{a}" for tail, (a, _) in zip(actual, pairs, strict=False)) >= 14
