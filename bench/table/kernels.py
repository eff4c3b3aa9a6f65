"""Every public op beside its peers, with the least work that it must do."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import kgfast
from bench.graphs import convert_to_graph, generate_social_network
from bench.peers import graphs, scores
from bench.peers.relational import create_typed_edges
from bench.peers.ssme import Recurrent
from bench.table.inputs import TRIPLE_COUNTS, Inputs
from bench.table.measurement import Cost, measure_best_costs, measure_cost, measure_median_seconds
from kgfast import ops
from kgfast.models import GraphContext
from kgfast.ops.core.registry import get_backend

Work = Callable[[], Any]
WIDTH = 160


class Kernel(NamedTuple):
    """`peers` make their work when asked. `flops` are those of a float32 product that takes as
    long, and `bytes` must all be read or written at least once."""

    ours: Work
    peers: dict[str, Callable[[], Work]]
    flops: float = 0
    bytes: float = 0


def _create_gradient_work(loss: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> Work:
    def work() -> None:
        with scores.use_mixed_precision(
            leaves[0].device, scores.has_fast_bfloat16(leaves[0].device)
        ):
            value = loss()
        torch.autograd.grad(value, leaves)

    return work


def _get_16_bit_speedup() -> int:
    return {"baseline": 1, "amx": 16}.get(kgfast.info()["isa"], 2)


def _count_loss_flops(rows: int, w: torch.Tensor) -> float:
    """Three products, which under autocast have 16 bits."""
    return (
        6 * rows * w.numel() / (_get_16_bit_speedup() if scores.has_fast_bfloat16(w.device) else 1)
    )


def _generate_decoder_inputs(inputs: Inputs, rows: int) -> tuple[torch.Tensor, ...]:
    count = inputs.entities
    return (
        torch.randn(rows, WIDTH),
        torch.randn(count, WIDTH) / WIDTH**0.5,
        torch.randint(count, (rows,)),
        torch.zeros(count),
    )


def linear_cross_entropy(inputs: Inputs) -> Kernel:
    arguments = x, w, _, b = _generate_decoder_inputs(inputs, 384)

    def create_work(loss: Callable[..., torch.Tensor]) -> Work:
        return _create_gradient_work(
            lambda: loss(*arguments), [leaf.requires_grad_() for leaf in (x, w, b)]
        )

    peers = {
        "PyTorch": lambda: create_work(scores.plain),
        "torch.compile": lambda: create_work(torch.compile(scores.plain, dynamic=False)),
        "chunked": lambda: create_work(scores.chunked(128)),
    }
    return Kernel(create_work(ops.linear_cross_entropy), peers, _count_loss_flops(len(x), w))


def ssme_loss(inputs: Inputs) -> Kernel:
    count, module = inputs.entities, Recurrent(inputs.entities, 100, WIDTH)
    table, (first, second, target) = (
        torch.randn(count, 100).requires_grad_(),
        torch.randint(count, (3, 384)),
    )
    rnn = (module.input.weight, module.recurrent.weight, module.input.bias)
    gates, second = torch.randn(24, 100).requires_grad_(), second % 24
    weights = ops.SSMEWeights(table, gates, *rnn, module.decoder.weight, module.decoder.bias)

    def create_work(loss: Callable[[], torch.Tensor]) -> Work:
        return _create_gradient_work(loss, weights.as_list())

    def plain() -> torch.Tensor:
        return F.cross_entropy(module(table[first], gates[second]), target)

    return Kernel(
        create_work(lambda: ops.ssme_loss(weights, first, second, target, hidden_dropout=0.2)),
        {
            "PyTorch": lambda: create_work(plain),
            "torch.compile": lambda: create_work(torch.compile(plain)),
        },
        _count_loss_flops(len(first), module.decoder.weight),
    )


def _count_screening_flops(x: torch.Tensor, w: torch.Tensor) -> float:
    return 2 * len(x) * w.numel() / _get_16_bit_speedup()


def filtered_rank(inputs: Inputs) -> Kernel:
    x, w, target, b = _generate_decoder_inputs(inputs, 1024)
    step, known = (
        max(64, 2**23 // len(w)),
        {"known": target, "known_offsets": torch.arange(len(x) + 1)},
    )
    filters = [(torch.arange(len(part)), part) for part in target.split(step)]
    peers = {"PyTorch": lambda: lambda: scores.compute_plain_ranks(x, w, b, target, filters, step)}
    return Kernel(
        lambda: ops.filtered_rank(x, w, target, b, **known), peers, _count_screening_flops(x, w)
    )


def top_k(inputs: Inputs) -> Kernel:
    x, w, _, b = _generate_decoder_inputs(inputs, 1024)
    parts = x.split(max(64, 2**23 // len(w)))
    peers = {"PyTorch": lambda: lambda: [torch.addmm(b, part, w.T).topk(10) for part in parts]}
    return Kernel(lambda: ops.top_k(x, w, 10, b), peers, _count_screening_flops(x, w))


def relational_aggregate(inputs: Inputs) -> Kernel:
    graph, width = kgfast.load_graph(inputs / "triples.tsv"), 32
    index, types = create_typed_edges(graph.train, len(graph.relations), "cpu")
    x, relations = (
        torch.randn(len(graph.entities), width).requires_grad_(),
        2 * len(graph.relations),
    )

    def create_work(layer: torch.nn.Module) -> Work:
        return lambda: torch.autograd.grad(layer(x, index, types).sum(), [x, *layer.parameters()])

    def create_pyg_layer() -> Work:
        from torch_geometric.nn import RGCNConv

        return create_work(RGCNConv(width, width, relations))

    ours = create_work(kgfast.nn.RGCNConv(width, width, relations))
    return Kernel(ours, {"PyG": create_pyg_layer}, bytes=2 * len(types) * (8 + 4 * width))


def description_pool(inputs: Inputs) -> Kernel:
    count, words_per_entity = inputs.entities, 12
    words, entities = (
        torch.randint(count, (count, words_per_entity)),
        torch.randint(count, (count // 4,)),
    )
    vectors, importance = (torch.randn(n, WIDTH).mul_(0.1).requires_grad_() for n in (count, 24))
    bags, relations = (
        ops.Graph(torch.arange(count + 1) * words_per_entity, words.view(-1).int()),
        entities % 24,
    )

    def ours() -> torch.Tensor:
        return ops.description_pool(
            bags, vectors, entities, relations, importance, "factored"
        ).sum()

    def plain() -> torch.Tensor:
        used = words[entities]
        weights = (vectors @ importance.T)[used, relations[:, None]].softmax(1)
        return F.embedding_bag(used, vectors, mode="sum", per_sample_weights=weights).sum()

    def create_work(loss: Callable[[], torch.Tensor]) -> Work:
        return lambda: torch.autograd.grad(loss(), [vectors, importance])

    return Kernel(
        create_work(ours),
        {"PyTorch": lambda: create_work(plain)},
        bytes=4 * len(entities) * words_per_entity * 4 * WIDTH,
    )


def _generate_network(inputs: Inputs) -> Any:
    return generate_social_network(inputs.entities, TRIPLE_COUNTS[inputs.size], seed=1)


def _walks(inputs: Inputs, p: float, q: float) -> Kernel:
    network, starts = _generate_network(inputs), torch.arange(inputs.entities)
    graph = convert_to_graph(network)
    tables = ops.walk_tables(graph, biased=p != 1)
    return Kernel(
        lambda: ops.random_walk(graph, starts, 80, p=p, q=q, tables=tables),
        {"fastnode2vec": lambda: graphs.create_parallel_sampler(network, starts.numpy(), p, q)},
        bytes=len(starts) * 80 * (16 + 4 + 4),  # two offsets, a neighbour, and the result
    )


def skipgram(inputs: Inputs) -> Kernel:
    graph = convert_to_graph(_generate_network(inputs))
    walks, counts = (
        ops.random_walk(graph, torch.randint(graph.nodes, (3000,)), 80),
        graph.offsets.diff(),
    )
    tables, noise = (
        [torch.randn(graph.nodes, 128) / 100 for _ in "io"],
        ops.alias_table(counts**0.75),
    )
    directory = Path(tempfile.mkdtemp(dir=inputs.directory))
    peers = {"gensim": lambda: graphs.create_word2vec(walks, counts, 0, directory)[1]}
    return Kernel(
        lambda: ops.skipgram(*tables, walks, noise), peers, walks.numel() * 11 * 6 * 6 * 128
    )


def _rwr(inputs: Inputs, count: int) -> Kernel:
    """Both stop at a change of 1e-6 in a sweep."""
    network, seeds = _generate_network(inputs), torch.arange(count)
    graph, transitions = convert_to_graph(network), graphs.create_transition_matrix(network)
    plan, tolerance = ops.rwr_plan(graph), 1e-6 / graphs.RESTART

    def create_work(implementation: str) -> Work:
        solve = graphs.create_power_solver(implementation, transitions, seeds.numpy())
        return lambda: solve(1e-6)

    peers = {"torch CSR": lambda: create_work("torch CSR"), "SciPy": lambda: create_work("SciPy")}
    sweeps, start = [], np.eye(graph.nodes, 1, dtype=np.float32)
    graphs.run_power_iteration(lambda x, u: sweeps.append(1) or transitions @ x + u, start, 1e-6)
    traffic = len(sweeps) * (4 * network.nnz + 8 * graph.nodes * count)
    return Kernel(
        lambda: ops.rwr(graph, seeds, tolerance=tolerance, plan=plan), peers, bytes=traffic
    )


def path_walk(inputs: Inputs) -> Kernel:
    graph = kgfast.load_graph(inputs / "triples.tsv")
    context, seeds = (
        GraphContext(graph),
        torch.arange(300),
    )
    paths = torch.randint(2 * context.relation_count, (300, 3))

    def ours() -> ops.PathWalks:
        return ops.path_walk(context.get_path_graph(), ops.PathQueries(seeds), paths)

    def products() -> Work:
        steps = graphs.create_step_matrices(context)
        return lambda: graphs.walk_paths_with_scipy(steps, seeds.numpy(), paths)

    return Kernel(ours, {"SciPy": products}, bytes=12 * len(ours().entities))


KERNELS: dict[str, Callable[[Inputs], Kernel]] = {
    "linear_cross_entropy": linear_cross_entropy,
    "ssme_loss": ssme_loss,
    "filtered_rank": filtered_rank,
    "top_k": top_k,
    "relational_aggregate": relational_aggregate,
    "description_pool": description_pool,
    "random_walk": lambda inputs: _walks(inputs, 1.0, 1.0),
    "random_walk, biased": lambda inputs: _walks(inputs, 2.0, 0.5),
    "skipgram": skipgram,
    "rwr, one source": lambda inputs: _rwr(inputs, 1),
    "rwr, 48 sources": lambda inputs: _rwr(inputs, 48),
    "path_walk": path_walk,
}


def run_kernel(name: str, inputs: Inputs) -> Cost:
    """The result has each peer's seconds, and the op's flops and bytes."""
    torch.manual_seed(0)
    kernel = KERNELS[name](inputs)
    peak = measure_cost(kernel.ours).peak
    works = {"kgfast": kernel.ours} | {
        implementation: make() for implementation, make in kernel.peers.items()
    }
    for implementation in kernel.peers:
        works[implementation]()  # which may compile
    costs = measure_best_costs(
        {
            implementation: lambda work=work: Cost(measure_median_seconds(work, 0.2), 0)
            for implementation, work in works.items()
        }
    )
    peers = {implementation: cost.seconds for implementation, cost in costs.items()}
    return Cost(peers.pop("kgfast"), peak, (peers, kernel.flops, kernel.bytes))


def measure_hardware_limits() -> tuple[float, float]:
    """Flops a second of the best float32 product, and bytes a second of a large copy."""
    (square, out), (source, target) = torch.randn(2, 2048, 2048), torch.ones(2, 2**26)
    products = [lambda x=x: x @ x for x in (square, square.numpy())]
    products.append(lambda: get_backend(out).matmul(square, square, out, False, False))
    product = min(measure_median_seconds(work, 1) for work in products)
    return 2 * 2048**3 / product, 2 * source.nbytes / measure_median_seconds(
        lambda: target.copy_(source)
    )
