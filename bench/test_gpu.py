"""Work whose usual peers have no GPU code, beside plain PyTorch on the same GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kgfast
from bench.graphs import convert_to_graph, generate_power_law_triples
from bench.scale import create_plain_step
from kgfast import ops
from kgfast.data.statistics import compute_statistics
from kgfast.models import DistMult, GraphContext
from kgfast.models.node_embedding.skipgram import WalkSettings
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.step_runners import create_step_runner

PEERS = ["kgfast", "plain PyTorch"]
ENTITY_COUNT, TRIPLE_COUNT, STEP_COUNT = 1_000_000, 4_000_000, 32
WALK_LENGTH, WINDOW, NEGATIVE_COUNT, DIM = 80, 10, 5, 128


@pytest.fixture(autouse=True)
def _require_gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


@pytest.fixture(scope="module")
def million_entities():
    table = generate_power_law_triples(ENTITY_COUNT, 100, TRIPLE_COUNT)
    heads = table["head"].to_numpy().copy()
    heads[:ENTITY_COUNT] = np.arange(ENTITY_COUNT)  # so that every entity has a triple
    return kgfast.load_graph(table.set_column(0, "head", [heads]))


@pytest.mark.parametrize("implementation", PEERS)
def test_sampled_step(measure, million_entities, device, implementation):
    graph = million_entities
    settings = DistMult.get_recipes(compute_statistics(graph))["default"].apply_overrides(
        {"relation_weight": 0}
    )
    batches = create_batch_sampler(graph, settings, 0, device)
    batches.shuffle()
    network = DistMult(len(graph.entities), len(graph.relations), settings).to(device)
    step = (
        create_step_runner(network, batches, GraphContext(graph)).run_steps
        if implementation == "kgfast"
        else create_plain_step(network, batches)
    )
    measure(lambda: [step() for _ in range(STEP_COUNT)], rounds=5, times=1 / STEP_COUNT)


def sample_plain_walks(graph, starts):
    """All walks advance together. Every node must have an edge."""
    degrees, nodes, columns = graph.offsets.diff(), starts, [starts]
    for random in torch.rand(WALK_LENGTH - 1, len(starts), device=starts.device):
        nodes = graph.neighbours[graph.offsets[nodes] + (random * degrees[nodes]).long()]
        columns.append(nodes)
    return torch.stack(columns, 1)


@pytest.mark.parametrize("implementation", PEERS)
def test_uniform_walks(measure, network, device, implementation):
    """Ten million steps."""
    graph = convert_to_graph(network, device)
    starts = torch.randint(graph.nodes, (10**7 // (WALK_LENGTH - 1),), device=device)
    if implementation == "kgfast":
        measure(lambda: ops.random_walk(graph, starts, WALK_LENGTH), rounds=10)
    else:
        measure(lambda: sample_plain_walks(graph, starts.int()), rounds=10)


def train_plain_skipgram(inputs, outputs, walks):
    """Minibatch SGD with products per walk, whose words share their negatives."""
    positions = torch.arange(WALK_LENGTH, device=walks.device)
    distances = (positions[:, None] - positions).abs()
    # The probability that a window of random size holds each pair.
    pair_weights = ((WINDOW + 1 - distances) / WINDOW).clamp(min=0) * (distances > 0)
    negative_weights = pair_weights.sum(1, keepdim=True) * NEGATIVE_COUNT / WALK_LENGTH
    for batch in walks.long().split(1024):
        negatives = torch.randint_like(batch, len(inputs))
        centers, contexts, noise = inputs[batch], outputs[batch], outputs[negatives]
        d_positive = 0.025 * pair_weights * F.sigmoid(-centers @ contexts.mT)
        d_negative = -0.025 * negative_weights * F.sigmoid(centers @ noise.mT)
        d_centers = d_positive @ contexts + d_negative @ noise
        inputs.index_add_(0, batch.view(-1), d_centers.view(-1, DIM))
        outputs.index_add_(0, batch.view(-1), (d_positive.mT @ centers).view(-1, DIM))
        outputs.index_add_(0, negatives.view(-1), (d_negative.mT @ centers).view(-1, DIM))


@pytest.mark.parametrize("implementation", PEERS)
def test_skipgram(measure, network, device, implementation):
    """One pass over 10,000 walks. The peer's updates are staler, so this compares speed alone."""
    graph = convert_to_graph(network, device)
    walks = ops.random_walk(graph, torch.randint(graph.nodes, (10**4,), device=device), WALK_LENGTH)
    inputs = torch.rand(graph.nodes, DIM, device=device).sub_(0.5).div_(DIM)
    outputs, noise = torch.zeros_like(inputs), ops.alias_table(graph.offsets.diff() ** 0.75)
    options = {"window": WINDOW, "negatives": NEGATIVE_COUNT, "reuse": WalkSettings().reuse}
    if implementation == "kgfast":
        measure(lambda: ops.skipgram(inputs, outputs, walks, noise, **options), rounds=5)
    else:
        measure(lambda: train_plain_skipgram(inputs, outputs, walks), rounds=5)
