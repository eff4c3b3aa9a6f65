"""What every registered link predictor must do, with each of its recipes.

Cases are selected by the spec and the settings, never by a model's name or class.
"""

from collections import Counter
from dataclasses import asdict

import pytest
import torch

import kgfast
from kgfast.data.names import to_string_array
from kgfast.data.statistics import GraphStatistics, compute_statistics
from kgfast.models import GraphContext, get_model_specs
from kgfast.models.base import get_or_create_gradient
from kgfast.text.bag_of_words import create_word_bags, extract_content_words
from kgfast.training.gradient import cuda_graph
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.step_runners import create_step_runner
from tests.models.contexts import attach_seen_candidates
from tests.ops.references import assert_near, compute_gradients

# Each relation is the composition of the other two, which paths and every geometry can express.
TRIANGLES = [
    (f"{head}{i}", head + tail, f"{tail}{i}") for i in range(4) for head, tail in ("ab", "ac", "bc")
]
TRIPLES = [
    (f"n{i}", f"plus{step}", f"n{(i + step) % 50}") for i in range(50) for step in (1, 2, 3, 5, 8)
]
CASES = [
    pytest.param(spec, recipe, id=f"{name}-{recipe}")
    for name, spec in get_model_specs().items()
    for recipe in spec.model_class.get_recipes(GraphStatistics(9, 2, 99, 0))
    if recipe != "large"  # which differs only in size
]
for_all_models = pytest.mark.parametrize(("spec", "recipe"), CASES)
for_gradient_models = pytest.mark.parametrize(
    ("spec", "recipe"), [case for case in CASES if case.values[0].trainer == "gradient"]
)


def select_overrides(spec, recipe, **overrides):
    """Those of `overrides` that the model or one of its members uses under `recipe`."""
    settings = spec.model_class.get_recipes(GraphStatistics(9, 2, 99, 0))[recipe]
    values = asdict(settings)
    names = set(values).union(*(value for value in values.values() if isinstance(value, dict)))
    return {name: overrides[name] for name in names - set(settings.unused_names) & set(overrides)}


def train(spec, recipe, data=TRIPLES, overrides=None, **options):
    overrides = overrides or {"epochs": 1, "dim": 8, "queries": 30, "layers": 2}
    options |= select_overrides(spec, recipe, **overrides)
    if "descriptions" in spec.capabilities:
        names = kgfast.load_graph(data).entities.ids.to_pylist()
        options["descriptions"] = {name: name for name in names[1:]}
    return kgfast.train(data, spec.name, recipe=recipe, progress=False, **options)


def create_network(spec, settings, entity_count, relation_count):
    text = ()
    if "descriptions" in spec.capabilities:
        texts = ["", *(f"word{i % 7} word{i % 11}" for i in range(entity_count - 1))]
        words = extract_content_words(to_string_array(texts))
        text = create_word_bags(words, entity_count), torch.randn(len(words.names), settings.dim)
    return spec.model_class(entity_count, relation_count, settings, *text)


def prepare_training(spec, recipe, graph, device, **overrides):
    statistics = compute_statistics(graph)
    settings = spec.model_class.get_recipes(statistics)[recipe]
    settings = settings.apply_overrides(
        select_overrides(spec, recipe, dim=8, hidden=8, **overrides)
    )
    sampler = create_batch_sampler(graph, settings, 0, torch.device(device))
    sampler.shuffle()
    return create_network(spec, settings, *statistics[:2]).to(device), sampler


@pytest.fixture(scope="module")
def graph():
    return kgfast.load_graph(TRIPLES)


@for_gradient_models
def test_an_epoch_has_every_triple(spec, recipe, graph, device):
    network, sampler = prepare_training(spec, recipe, graph, device, queries=0)
    counts, shapes = Counter(), set()
    for index in torch.arange(sampler.batch_count, device=device):
        entity, relation, answers, triples, *_ = sampler.get_batch(index[None])
        rows, columns = (answers >= 0).nonzero().T
        visited = torch.stack([entity[rows], relation[rows], answers[rows, columns]], 1)
        counts.update(map(tuple, visited.tolist()))
        shapes.add((answers.shape, triples.shape))
    if network.settings.scores_all_entities:
        assert counts == Counter(map(tuple, graph.with_inverses(graph.train).tolist()))
    else:  # the last batch is padded with repeats
        assert counts.keys() == set(map(tuple, graph.train.tolist()))
        assert counts.total() < len(graph.train) + sampler.batch_count
    assert len(shapes) == 1


def check_fused_gradients(spec, recipe, graph, device, **overrides):
    """`compute_loss` is plain PyTorch from the queries on, independent of the loss kernels."""
    exact = {"samples": 0, "fast_products": False, "input_dropout": 0, "hidden_dropout": 0}
    overrides |= exact | {"batch_size": 24, "init": 0.5, "negatives": 2}
    network, sampler = prepare_training(spec, recipe, graph, device, **overrides)
    batch = sampler.get_batch(torch.tensor([1], device=device))
    context = GraphContext(graph, descriptions=graph.entities.ids)
    network.eval()  # in training mode, batch norm makes some gradients pure rounding error
    torch.manual_seed(1)
    loss = network.compute_loss(batch, context)
    expected = compute_gradients(loss, network.parameters())
    torch.manual_seed(1)
    assert_near([network.accumulate_gradients(batch, context)], [loss])
    for name, row_gradient in network.row_gradients.items():
        row_gradient.add_to(get_or_create_gradient(network.get_parameter(name)))
    assert_near([parameter.grad for parameter in network.parameters()], expected, 1e-4)


@for_gradient_models
def test_fused_gradients_equal_autograd(spec, recipe, graph, backend):
    check_fused_gradients(spec, recipe, graph, backend)


@pytest.mark.parametrize("encoder", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_fused_gradients_of_stacked_encoders_equal_autograd(encoder, recipe, graph, backend):
    spec = get_model_specs()["ssme"]
    check_fused_gradients(spec, recipe, graph, backend, encoder=encoder, layers=2)


@for_gradient_models
def test_fused_gradients_equal_autograd_with_candidate_sets(spec, recipe, graph):
    check_fused_gradients(spec, recipe, attach_seen_candidates(graph), "cpu", label_smoothing=0)


@for_gradient_models
def test_parameter_roles_match_the_sizes_that_tensors_follow(spec, recipe):
    settings = spec.model_class.get_recipes(GraphStatistics(9, 2, 99, 0))[recipe]
    settings = settings.apply_overrides(select_overrides(spec, recipe, dim=8, hidden=8, channels=8))
    network = create_network(spec, settings, 8, 4)  # all sizes coincide
    for role, sizes in (("entity", (9, 4)), ("relation", (8, 5))):
        larger = spec.model_class.create_empty(*sizes, settings, network.state_dict()).state_dict()
        expected = [
            name for name, x in network.state_dict().items() if x.shape != larger[name].shape
        ]
        assert network.get_parameter_names(role) == expected


@for_all_models
def test_learns_in_both_directions(spec, recipe, device):
    data = {"train": TRIANGLES[:-1], "valid": TRIANGLES[-1:]}
    overrides = {"dim": 32, "hidden": 64, "epochs": 300, "patience": 0, "validate_every": 300}
    overrides |= {"schedule": "linear", "l2": 0.001, "margin": 2}
    model = train(spec, recipe, data, overrides, device=device).model
    triples, parts = TRIANGLES[:9], ("head", "relation", "tail")
    scored_rows = kgfast.predict(model, queries=triples)
    for column in (0, 2, 1)[: 2 + model.network.predicts_relations]:
        queries = [(*triple[:column], "?", *triple[column + 1 :]) for triple in triples]
        rows = kgfast.predict(model, queries=queries, top=1, include_known=True)
        assert [tuple(row[part] for part in parts) for row in rows] == triples
        if column == 2:
            expected = [row["tail_score"] for row in scored_rows]
            assert [row["score"] for row in rows] == pytest.approx(expected, abs=5e-3)


@for_all_models
def test_loads_completely_on_either_device(spec, recipe, device, tmp_path):
    run = train(spec, recipe, device=device, out=tmp_path)
    for other_device in {"cpu", device}:
        loaded = kgfast.load(tmp_path, other_device)
        assert loaded.network.settings == run.model.network.settings
        assert loaded.training == run.model.training
        states = (model.network.state_dict() for model in (loaded, run.model))
        torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
        assert kgfast.evaluate(loaded).test["mrr"] == pytest.approx(run.test["mrr"], abs=1e-4)
    assert ("embeddings" in spec.capabilities) == (loaded.network.get_embedding_model() is not None)


@for_all_models
def test_a_seed_reproduces_the_weights(spec, recipe):
    first, second = (train(spec, recipe).model.network.state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("spec", "recipe"),
    [case for case in CASES if getattr(case.values[0].model_class, "supports_cuda_graph", False)],
)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("sampling", [{}, {"shared_negatives": 9, "batches_per_step": 2}])
def test_cuda_graph_steps_equal_eager_steps(spec, recipe, graph, device, sampling, monkeypatch):
    results = []
    for warm_up_step_count in (3, 100):
        monkeypatch.setattr(cuda_graph, "WARM_UP_STEP_COUNT", warm_up_step_count)
        torch.manual_seed(0)
        # AdaGrad's first steps would amplify the rounding error of atomic sums to whole steps.
        overrides = {"fast_products": False, "optimizer": "sgd", "schedule": "linear", **sampling}
        network, sampler = prepare_training(spec, recipe, graph, device, **overrides)
        runner = create_step_runner(network, sampler, GraphContext(graph))
        for step_count in (3, 1, 2, 1, 2, 1):
            runner.run_steps(step_count)
        results.append(list(network.parameters()))
    assert_near(*results, 1e-3)
