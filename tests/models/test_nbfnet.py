import numpy as np
import pyarrow as pa
import pytest
import torch

import kgfast
from kgfast import ops
from kgfast.data.statistics import GraphStatistics
from kgfast.models.path_gnn import losses
from kgfast.models.path_gnn.settings import create_recipes
from kgfast.nn.query_graph import FrontierIndex, QueryGraph
from tests.ops.references import assert_near, compute_gradients


def create_random_triples(node_count, triple_count):
    sizes = node_count, 3, node_count
    rows = np.random.default_rng(0).integers(sizes, size=(triple_count, 3))
    return [(f"n{head}", f"r{relation}", f"n{tail}") for head, relation, tail in rows]


@pytest.mark.parametrize("hide", ["fact", "pair"])
def test_no_query_sees_its_answer_on_a_random_graph(hide):
    """A leak through an edge, a degree or a profile would lower the loss, and not only the MRR."""
    options = {
        "dim": 16,
        "layers": 3,
        "epochs": 2,
        "validate_every": 2,
        "queries": 1000,
        "hide": hide,
        "refit": False,
    }
    run = kgfast.train(create_random_triples(200, 1500), "nbfnet", progress=False, **options)
    chance_mrr = np.mean(1 / np.arange(1, 201))
    assert run.test["mrr"] < 1.7 * chance_mrr
    assert run.model.training["history"][-1]["loss"] > 0.95 * np.log(200)


def test_the_sparse_softmax_equals_the_dense_one():
    torch.manual_seed(0)
    plan = ops.propagation_plan(torch.tensor([[0, 0, 1]]), 9, 1)
    frontier = ops.Frontier(torch.tensor([0, 3, 7]), torch.tensor([0, 2, 5, 1, 2, 3, 8]))
    index = FrontierIndex(QueryGraph(plan, 1, torch.tensor([0, 1])), frontier)
    values = torch.randn(7, requires_grad=True)
    answers, known = torch.tensor([2, 7]), (torch.tensor([0, 0, 1]), torch.tensor([5, 6, 3]))
    results = []
    for priors in (None, torch.zeros(2, 9)):
        scores = losses.PathScores(index, values, priors, (2, 9))
        query_losses = losses.compute_softmax_losses(scores, answers, known)
        results.append([query_losses, *compute_gradients(query_losses.sum(), [values])])
    assert_near(*results)


def test_edge_weights_scale_the_messages():
    triples = [(f"n{i}", "next", f"n{i + 1}") for i in range(30)]
    triples += [(f"n{i}", "skip", f"n{i + 2}") for i in range(29)]
    table = dict(zip(("head", "relation", "tail"), zip(*triples, strict=True), strict=True))
    options = {"dim": 8, "layers": 2, "epochs": 1, "queries": 100, "progress": False}
    model = kgfast.train(
        pa.table(table | {"weight": [1.0, 2.0] * 29 + [1.0]}), "nbfnet", **options
    ).model

    def compute_score(weight):
        graph = pa.table(table | {"weight": [weight] + [1.0] * 58})
        return kgfast.predict(model, head="n0", relation="skip", tail="n1", graph=graph)[0]["score"]

    assert compute_score(1.0) == compute_score(1.0) != compute_score(3.0)


def test_the_sampled_gradient_is_sparse_and_unbiased():
    torch.manual_seed(0)
    gradient = torch.tensor([-0.9, 0.3, 0.01, -0.002, 0.0])
    samples = losses.sample_gradient(gradient.repeat(200_000, 1), 10)
    torch.testing.assert_close(samples.mean(0), gradient, atol=2e-4, rtol=0)
    assert (samples != 0).float().mean(0).tolist() == pytest.approx([1, 1, 0.1, 0.02, 0], abs=3e-3)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (50, 2, 40), (15_000, 200, 300_000), (10**7, 9, 10**8)]
)
def test_recipes_exist_for_any_shape(shape):
    for name, settings in create_recipes(GraphStatistics(*shape, 0)).items():
        assert name == "paper" or 0 < settings.queries <= shape[2]


def test_a_profile_that_only_hiding_creates_does_not_replace_the_paths():
    """Each training triple has its mirror, so only hiding leaves a node an edge short."""
    forward = [(f"n{i}", "near", f"n{(i + 1) % 200}") for i in range(200)]
    backward = [triple[::-1] for triple in forward]
    options = {"dim": 16, "layers": 2, "epochs": 4, "validate_every": 4, "progress": False}
    data = {"train": forward + backward[1:], "valid": backward[:1]}
    model = kgfast.train(data, "nbfnet", **options).model
    chain = [(f"m{i}", "near", f"m{i + 1}") for i in range(200)]
    mirrors = [triple[::-1] for triple in chain]
    assert kgfast.evaluate(model, mirrors[1::2], graph=chain + mirrors[::2]).test["mrr"] > 0.9
