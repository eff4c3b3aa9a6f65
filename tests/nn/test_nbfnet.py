import pytest
import torch
import torch.nn.functional as F

from kgfast import ops
from kgfast.nn import NBFNetConv, QueryGraph
from tests.ops.references import assert_near, compute_gradients

NODE_COUNT, RELATION_COUNT, CHANNELS = 30, 3, 8


def create_triples(device):
    sizes = NODE_COUNT, RELATION_COUNT, NODE_COUNT
    return torch.stack([torch.randint(size, (60,)) for size in sizes], 1).unique(dim=0).to(device)


def run_layers(layers, triples, sources, queries, hidden=None):
    """Returns dense states, [queries, nodes, channels]."""
    plan = ops.propagation_plan(triples, NODE_COUNT, RELATION_COUNT)
    graph, states = QueryGraph(plan, RELATION_COUNT, sources, hidden), None
    for layer in layers:
        states = layer(graph, queries, states)
    index = states.frontier.get_queries(), states.frontier.nodes.long()
    return queries.new_zeros(len(sources), NODE_COUNT, CHANNELS).index_put(index, states.values)


def run_reference(layers, triples, visible_triples, source, query):
    """One query, with every message stored and each node's messages reduced separately."""
    heads, relations, tails = visible_triples.T
    senders, receivers = torch.cat([heads, tails]), torch.cat([tails, heads])
    relations = torch.cat([relations, relations + RELATION_COUNT])
    is_source = torch.arange(NODE_COUNT, device=query.device) == source
    h = boundary = is_source[:, None] * query
    is_reached = is_source | (layers[0].aggr == "pna")
    mean_log_degree = triples[:, ::2].flatten().bincount(minlength=NODE_COUNT).log1p().mean()
    for layer in layers:
        embeddings, maps = layer.relations[:, 0], layer.relations[:, 1:]
        messages = h[senders] * (embeddings + query[: layer.query_rank] @ maps)[relations]
        rows = []
        for node in range(NODE_COUNT):
            x = torch.cat([messages[receivers == node], boundary[node, None]])
            if layer.aggr == "sum":
                rows.append(x.sum(0) / len(x) ** 0.5)
                continue
            deviation = x.var(0, correction=0).clamp(min=1e-6).sqrt()
            row = torch.cat([x.mean(0), x.amax(0), x.amin(0), deviation])
            scale = x.new_tensor(len(x)).log() / mean_log_degree
            rows.append(torch.cat([row, row * scale, row / scale.clamp(min=0.01)]))
        is_reached = is_reached.index_fill(0, receivers[is_reached[senders]], True)
        sums = torch.cat([h, torch.stack(rows)], 1) @ layer.weight + layer.affine[0]
        h = (h + F.layer_norm(sums, (CHANNELS,), *layer.affine[1:]).relu()) * is_reached[:, None]
    return h


@pytest.mark.parametrize(("aggr", "query_rank"), [("sum", 0), ("sum", 3), ("pna", CHANNELS)])
def test_layers_match_the_papers_formulas(backend, aggr, query_rank):
    torch.manual_seed(0)
    triples = create_triples(backend)
    layers = [NBFNetConv(CHANNELS, RELATION_COUNT, query_rank, aggr).to(backend) for _ in range(2)]
    queries = torch.randn(3, CHANNELS, device=backend, requires_grad=True)
    hidden = triples[[0, 20, 40]]
    actual = run_layers(layers, triples, hidden[:, 0], queries, hidden)
    expected = torch.stack(
        [
            run_reference(layers, triples, triples[(triples != row).any(1)], row[0], query)
            for row, query in zip(hidden, queries, strict=True)
        ]
    )
    upstream, leaves = torch.randn_like(expected), [layers[1].weight, layers[0].weight, queries]
    actual, expected = (
        [out, *compute_gradients((out * upstream).sum(), leaves)] for out in (actual, expected)
    )
    assert_near(actual, expected, 2e-3)


@pytest.mark.parametrize("hides_pair", [False, True])
def test_hiding_a_triple_equals_removing_it_under_pruning(device, hides_pair):
    torch.manual_seed(0)
    triples = create_triples(device)
    triples = torch.cat([triples, triples[:10].flip(1)]).unique(dim=0)
    layers = [NBFNetConv(CHANNELS, RELATION_COUNT, 2, max_nodes=4).to(device) for _ in range(4)]
    query = torch.randn(1, CHANNELS, device=device)
    for triple in triples[:20]:
        hidden, is_hidden = triple[None].clone(), (triples == triple).all(1)
        if hides_pair:
            hidden[:, 1] = -1
            is_hidden = (triples[:, ::2].sort().values == triple[::2].sort().values).all(1)
        actual = run_layers(layers, triples, triple[:1], query, hidden)
        assert_near([actual], [run_layers(layers, triples[~is_hidden], triple[:1], query)])
