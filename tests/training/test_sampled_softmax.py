"""The sampled softmax: its batches, its gradients and its optimizer."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

import kgfast
from kgfast import ops
from kgfast.data.statistics import GraphStatistics
from kgfast.distributed import ProcessGroup
from kgfast.models import get_model_specs
from kgfast.training.gradient.sampled_softmax import SampledSoftmaxStep
from kgfast.training.gradient.step_runners import create_step_runner
from tests.ops.references import assert_near, compute_gradients
from tests.training.networks import create_network

# An exact entity loss without other terms, on batches of 12 rows.
PLAIN_LOSS = {
    "shared_negatives": 9,
    "batch_size": 12,
    "init": 0.5,
    "fast_products": False,
    **dict.fromkeys(("samples", "n3", "label_smoothing", "relation_weight"), 0),
}


def compute_reference_loss(network, batch):
    query, decoder = network.entity_query(batch.entity, batch.relation), network.entity_decoder()
    if decoder.metric == "dot":
        scores = F.linear(query, decoder.vectors, decoder.bias)
    else:
        scores = -(query[:, None] - decoder.vectors).square().sum(2) / 2
    logits = scores[:, batch.negative_samples.ids] + batch.negative_samples.correction
    return F.cross_entropy(logits, torch.arange(12, device=logits.device))


@pytest.mark.parametrize("model", ["distmult", "transe", "conve", "text-transe"])
def test_a_sampled_step_agrees_with_autograd(model, backend):
    network, sampler, context = create_network(model, device=backend, **PLAIN_LOSS)
    batch = sampler.get_batch(torch.tensor([1], device=backend))
    step = SampledSoftmaxStep(network, sampler, ProcessGroup())
    loss = compute_reference_loss(network.eval(), batch)
    expected = compute_gradients(loss, network.parameters())
    with torch.no_grad():
        assert_near([step.accumulate_gradients(batch, context)], [loss])
    for name, row_gradient in network.row_gradients.items():
        table = network.get_parameter(name)
        table.grad = row_gradient.add_to(torch.zeros_like(table))
    assert_near([parameter.grad for parameter in network.parameters()], expected, 1e-4)


def test_a_step_of_several_batches_sums_their_gradients():
    network, sampler, context = create_network("distmult", batches_per_step=3, **PLAIN_LOSS)
    batches = map(sampler.get_batch, torch.arange(3)[:, None])
    loss_sum = sum(compute_reference_loss(network, batch) for batch in batches)
    entities, relations = compute_gradients(loss_sum, network.parameters())
    with torch.no_grad():
        step = SampledSoftmaxStep(network, sampler, ProcessGroup())
        loss = step.accumulate_gradients(sampler.get_batch(torch.arange(3)), context)
    rows = network.row_gradients["entities"].add_to(torch.zeros_like(entities))
    assert_near([3 * loss, rows, 3 * network.relations.grad], [loss_sum, entities, relations])


def test_the_gradient_of_a_whole_step_is_clipped():
    overrides = {"shared_negatives": 9, "batches_per_step": 4, "clip": 1e-3, "lr": 1, "epochs": 1}
    network, sampler, context = create_network("ssme", "paper", **overrides)
    clipped = [
        parameter
        for name, parameter in network.named_parameters()
        if "_module." in name and name not in network.get_parameter_names("entity")
    ]
    before = parameters_to_vector(clipped).detach()
    create_step_runner(network, sampler, context).run_steps()
    update_norm = (parameters_to_vector(clipped) - before).norm().item()
    assert update_norm == pytest.approx(1e-3, rel=0.01)


def test_the_logq_correction_gives_each_entity_an_expected_weight_of_one():
    _, sampler, context = create_network("distmult", shared_negatives=64, batch_size=64)
    weights, batch_count = torch.zeros(context.entity_count), 8 * sampler.batch_count
    for index in torch.arange(batch_count)[:, None]:
        negatives = sampler.get_batch(index).negative_samples
        weights.index_add_(0, negatives.ids, negatives.correction.exp() / batch_count)
    assert weights.mean() == pytest.approx(1, abs=0.01) and weights.std() < 0.1


def test_negatives_do_not_depend_on_the_default_generator():
    sampler, index = create_network("transe", shared_negatives=64)[1], torch.tensor([1])
    expected = sampler.get_batch(index).negative_samples.ids
    torch.rand(5)
    assert torch.equal(sampler.get_batch(index).negative_samples.ids, expected)


def test_row_wise_adagrad(backend):
    weight, square, rows = (
        torch.randn(5, 21).to(backend),
        torch.rand(5, 1).to(backend),
        torch.randn(3, 21).to(backend),
    )
    ids = torch.tensor([3, 0, 3], device=backend)
    gradient = torch.zeros_like(weight).index_add(0, ids, rows)
    total = square + gradient.square().mean(1, keepdim=True)
    expected = weight - gradient / total.sqrt()
    ops.optimizer_step_("adagrad", weight, rows, [square], weight.new_ones(1), ids[:1], rows=ids)
    assert_near([weight, square], [expected, total])


def test_defaults_sample_on_a_large_graph_and_still_learn():
    specs = [s for s in get_model_specs().values() if "sampled_softmax" in s.capabilities]
    assert len(specs) >= 6
    for spec in specs:
        small, large = (
            spec.model_class.get_recipes(GraphStatistics(n, 9, 4 * n, 0))["default"]
            for n in (10**5, 10**6)
        )
        assert not small.shared_negatives and large.shared_negatives
    result = kgfast.train("demo", shared_negatives=64, epochs=10, batch_size=256, dim=64)
    assert result.test["mrr"] > 0.65
