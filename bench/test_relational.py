"""R-GCN and R-GAT beside PyTorch Geometric, and memory on graphs of BGS's and AM's size."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import kgfast
from bench.graphs import generate_power_law_triples
from bench.peers.relational import create_pruned_epoch, create_typed_edges
from bench.processes import KGFAST, run
from kgfast.data.attributes.labels import read_labels


def get_pyg_class(name):
    return getattr(pytest.importorskip("torch_geometric.nn"), name)


@pytest.mark.parametrize("implementation", ["kgfast", "FastRGCNConv", "RGCNConv"])
@pytest.mark.parametrize("name", ["aifb", "mutag"])
def test_fifty_epochs(measure, report, data, device, name, implementation):
    """kgfast's time includes its plans. The peer's pruning is left out of its time."""
    network = kgfast.load_network(data / name)
    train, test = (data / name / f"{split}.tsv" for split in ("train", "test"))
    if implementation == "kgfast":
        options = {"labels": train, "test": test, "recipe": name, "device": device}
        runs = [kgfast.classify(network, "rgcn", **options) for _ in range(6)]
        report(float(np.median([run.seconds["train"] for run in runs[1:]])), "s")
        return
    nodes, classes = torch.tensor(read_labels(train, network.nodes, None).pairs, device=device).T
    index, types = create_typed_edges(network.get_all_triples(), len(network.relations), device)
    bases, l2 = (30, 5e-4) if name == "mutag" else (None, 0)
    relations = 2 * len(network.relations)
    epoch = create_pruned_epoch(
        get_pyg_class(implementation), index, types, relations, nodes, classes, bases, l2
    )
    measure(epoch, rounds=15 if implementation == "FastRGCNConv" else 2, times=50)


@pytest.mark.parametrize("implementation", ["kgfast", "RGCNConv", "FastRGCNConv"])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_dense_layer(measure, graph, device, width, implementation):
    """Forward and backward. FastRGCNConv has a matrix per edge, and is timed on 1 GiB."""
    index, types = create_typed_edges(graph.train, len(graph.relations), device)
    count = len(types) if implementation != "FastRGCNConv" else 2**28 // width**2
    subset = torch.randperm(len(types), device=device)[:count]
    layer_class = (
        kgfast.nn.RGCNConv if implementation == "kgfast" else get_pyg_class(implementation)
    )
    layer = layer_class(width, width, 2 * len(graph.relations)).to(device)
    x = torch.randn(len(graph.entities), width, device=device, requires_grad=True)
    edges = index[:, subset], types[subset]

    def step():
        torch.autograd.grad(layer(x, *edges).square().sum(), [x, *layer.parameters()])

    is_ours = implementation == "kgfast"
    measure(step, rounds=5 if is_ours else 1, times=len(types) / count, warm_up=int(is_ours))


@pytest.mark.parametrize("implementation", ["kgfast", "RGCNConv", "FastRGCNConv"])
@pytest.mark.parametrize("shape", [(500, 2000, 8, 16), (5000, 20_000, 40, 32)], ids=str)
def test_new_graph_per_batch(measure, device, shape, implementation):
    """Two layers, forward and backward, on 20 graphs of (nodes, edges, relations, width)."""
    node_count, edge_count, relation_count, width = shape
    layer_class = (
        kgfast.nn.RGCNConv if implementation == "kgfast" else get_pyg_class(implementation)
    )
    layers = torch.nn.ModuleList(layer_class(width, width, relation_count) for _ in range(2))
    layers, x = layers.to(device), torch.randn(node_count, width, device=device)
    indices = torch.randint(node_count, (20, 2, edge_count), device=device)
    types = torch.randint(relation_count, (20, edge_count), device=device)

    def run_batches():
        for edges in zip(indices, types, strict=True):
            layers[1](layers[0](x, *edges).relu(), *edges).square().sum().backward()

    measure(run_batches, rounds=5)


@pytest.mark.parametrize("implementation", ["kgfast", "RGATConv"])
@pytest.mark.parametrize("width", [16, 32])
def test_attention_layer(measure, data, device, width, implementation):
    """Forward and backward over AIFB with inverses, with two heads."""
    network = kgfast.load_network(data / "aifb")
    edges = create_typed_edges(network.get_all_triples(), len(network.relations), device)
    layer_class = kgfast.nn.RGATConv if implementation == "kgfast" else get_pyg_class("RGATConv")
    layer = layer_class(width, width, 2 * len(network.relations), heads=2).to(device)
    x = torch.randn(len(network.nodes), width, device=device, requires_grad=True)
    measure(lambda: layer(x, *edges).square().sum().backward(), rounds=7)


@pytest.mark.parametrize("implementation", ["kgfast"])
def test_subtree_classifier(report, data, implementation):
    """On BGS: the features of every shape that tuning tries, and the fit."""
    report(kgfast.classify(data / "bgs", "wl").seconds["train"], "s")


@pytest.mark.parametrize("implementation", ["kgfast"])
@pytest.mark.parametrize(
    "shape", [(333_000, 103, 916_000), (1_700_000, 133, 6_000_000)], ids=["bgs", "am"]
)
def test_classify_memory(report, tmp_path, shape, implementation):
    """The whole command's peak, imports included, with 1,000 labels of 11 classes."""
    triples, rng = generate_power_law_triples(*shape), np.random.default_rng(0)
    heads = triples["head"].to_numpy().copy()
    heads[: shape[0]] = np.arange(shape[0])  # so that every node is in the graph
    pq.write_table(triples.set_column(0, "head", [heads]), tmp_path / "graph.parquet")
    labelled = rng.choice(shape[0], 1000, replace=False)
    (tmp_path / "labels.tsv").write_text("".join(f"{n}\tc{n % 11}\n" for n in labelled))
    done = run(KGFAST, "classify", tmp_path / "graph.parquet", "--out", tmp_path / "model")
    print(f"\n{shape}: {done.lines[-1]}")
    report(done.peak / 1e9, "GB")
