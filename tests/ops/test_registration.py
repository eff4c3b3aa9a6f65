import multiprocessing
import subprocess
import sys

import pytest
import torch

from kgfast import KgfastError, ops
from tests.ops import graphs, test_cross_entropy, test_ranking, test_ssme
from tests.ops.references import assert_near, compute_gradients


def create_sample_arguments(device):
    """Arguments for every op."""
    x, w, target, b = test_cross_entropy.create_inputs(device)
    weights, *batch = test_ssme.create_inputs(device)
    frozen = [weight.detach() for weight in weights.as_list()]
    (query, candidates, bias, *_), filter = test_ranking.create_inputs(device, 9, 4, 7, 2)
    seed, rules = target[:1] + 1, [0.1, 0.1, 0.1, 0.1]
    state = [torch.rand_like(query) for _ in range(4)]
    graph = graphs.create_random_graph(device, 9, 30, weighted=True)
    tables, nodes = ops.walk_tables(graph, biased=True), target % 9
    noise = ops.alias_table(torch.ones(9, device=device))
    index, types = torch.stack([graph.get_sources(), graph.neighbours]), graph.relations
    dense, identity = (
        ops.relational_plan(index, types, 9, 3, kind) for kind in ("dense", "identity")
    )
    bases, coefficients, rows = (
        torch.rand(*shape, device=device) for shape in ((2, 4, 5), (3, 2), (9, 4))
    )
    product = (dense.bounds, dense.gather.multiply(rows), bases, coefficients)
    mixing = (
        identity.bounds,
        identity.keys % 3,
        torch.rand(9, 2, 5, device=device).transpose(0, 1),
        coefficients,
    )
    parameters = [tensor.clone().requires_grad_() for tensor in (rows, bases, coefficients)]
    pooling = (*graph[:3], rows, nodes, nodes % 3, torch.rand(3, 4, device=device), "factored")
    pooled = torch.ops.kgfast.pooled_words(*pooling)
    corruptions = (nodes.view(3, 3), nodes[:3], nodes[:3] > 3, 1.0, 1, True, 0.5)
    paths = torch.tensor([[0, 1], [4, -1]])
    triples = torch.stack([index[0], types, index[1]], 1).cpu()
    path_queries = (
        *ops.path_graph(triples, 9, 3),
        *ops.PathQueries(nodes.cpu(), hidden=triples[:9]),
    )
    scoring, answers = (*path_queries, paths, 0, torch.ones(2), 1), (None, nodes.cpu().flip(0))
    frontier = ops.Frontier.from_all_nodes(1, graph)
    layer = (*graph, *frontier, nodes[None, :3], rows, rows[:4], "max")
    maxima, *_, words, first_rows = torch.ops.kgfast.propagate_messages(*layer, *frontier)
    return {
        "select_senders": (*graph[:2], *frontier, rows[:, 0], 3, 20),
        "relational_propagate": (*layer[:7], parameters[0], *layer[8:], *frontier),
        "propagate_messages": (*layer, *frontier),
        "propagate_gradients": (*layer, words, first_rows, maxima, rows, True),
        "edge_dots": (*graph[:2], rows, rows),
        "path_walk": (*path_queries, paths, 0),
        "add_path_scores_": (*scoring, torch.zeros(9, 9)),
        "find_paths": (*path_queries, *answers, 3, 100, 1),
        "path_examples": (*scoring, *answers, None, None, None, None, 2, 0),
        "description_pool": (*graph[:3], parameters[0], *pooling[4:]),
        "pooled_words": pooling,
        "pooled_words_backward_": (*pooling, *pooled, pooled[0], rows * 0, pooling[6] * 0),
        "margin_gradients": (rows, rows, *corruptions, rows),
        "margin_steps_": (
            rows + 1,
            [rows + 2],
            rows + 3,
            [rows + 4],
            *corruptions,
            rows[0, :3] + 1,
        ),
        "softmax_backward_": (
            query,
            candidates,
            None,
            target[:, None],
            candidates * 0,
            None,
            seed,
            0.1,
            1.0,
            0.0,
            False,
        ),
        "n3_backward_": (
            *(rows, rows + 1, rows * 0, rows * 0),
            *(nodes, nodes, nodes[:, None], 0.1, False),
        ),
        "relational_aggregate": (dense.tensors(), 3, *parameters, [], None, None),
        "sum_neighbours": (*dense.gather[:3], rows),
        "relation_product": product,
        "relation_product_backward": (
            *product,
            torch.rand(len(product[1]), 5, device=device),
            True,
        ),
        "basis_rows": mixing,
        "basis_rows_backward": (*mixing, torch.rand(len(identity.keys), 5, device=device)),
        "walk_tables": (*graph, True, True),
        "random_walk": (*graph, nodes, 5, 0.5, 2.0, [], True, 1, 0, list(tables)),
        "skipgram": (
            *(torch.rand(9, 4, device=device) for _ in "io"),
            nodes[None],
            noise,
            2,
            2,
            2,
            0.1,
            0.1,
            0,
            0,
        ),
        "rwr_plan": (*graph, torch.rand(3, device=device)),
        "rwr": (*graph, None, nodes, None, None, 0.15, 1e-6, 3, None, False, []),
        "linear_cross_entropy": (x, w, target, b),
        "softmax_loss": (
            query,
            candidates,
            bias,
            target[:, None],
            query[:, 0],
            0.1,
            -100,
            False,
            [True] * 3,
        ),
        "reduced_softmax_loss": (
            query,
            candidates,
            bias,
            target,
            True,
            0.1,
            -100,
            False,
            [True] * 3,
        ),
        "ssme_loss": (weights.as_list(), *batch, seed, *rules),
        "ssme_gradients": (frozen, *batch, seed, rules, False, True),
        "ssme_backward_": (
            frozen,
            list(map(torch.zeros_like, frozen)),
            *batch,
            seed,
            rules,
            1.0,
            4.0,
            True,
        ),
        "ssme_query": (frozen, *batch[:2]),
        "filtered_rank": (query, candidates, target, bias, None, *filter.values()),
        "top_k": (query, candidates, 3, bias, *filter.values()),
        "optimizer_step_": ("adamw", *state[:2], state[2:], bias.new_ones(1), seed, 0.1),
    }


@pytest.mark.parametrize("name", create_sample_arguments("cpu"))
def test_opcheck(device, name):
    results = torch.library.opcheck(
        getattr(torch.ops.kgfast, name).default, create_sample_arguments(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_without_a_graph_break(device, compiler):
    x, w, target, b = test_cross_entropy.create_inputs(device)
    weights, *batch = test_ssme.create_inputs(device)
    graph = graphs.create_random_graph(device, 9, 30)
    plan = ops.relational_plan(
        torch.stack([graph.get_sources(), graph.neighbours]), graph.relations, 9, 3
    )

    def run_all_ops():
        rows = ops.linear_cross_entropy(x, w, target, reduction="none", label_smoothing=0.1)
        loss = 3 * ops.linear_cross_entropy(x, w, target, b) + rows.square().sum()
        loss = loss + 2 * ops.ssme_loss(weights, *batch, n3=0.1)
        loss = loss + ops.relational_aggregate(plan, x, x[:3, :, None] * w[0]).square().mean()
        walks = ops.random_walk(graph, target % 9, 4, q=2.0, seed=0)
        return (
            loss,
            walks,
            ops.rwr(graph, walks[:, 0]).scores,
            ops.filtered_rank(x, w, target, b),
            *ops.top_k(x, w, 3, b),
        )

    torch.compiler.reset()
    compiled, eager = torch.compile(run_all_ops, fullgraph=True, backend=compiler)(), run_all_ops()
    assert_near(compiled, eager)
    assert_near(*(compute_gradients(loss, (x, w, b, *weights)) for loss in (compiled[0], eager[0])))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_op_runs_after_a_fork(threads):
    threads(2)
    query, candidates = torch.randn(200, 64), torch.randn(3000, 64)
    expected = ops.top_k(query, candidates, 5)[1].tolist()

    def child():
        assert ops.top_k(query, candidates, 5)[1].tolist() == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("KGFAST_ISA", "avx9")
    with pytest.raises(KgfastError, match="baseline, avx2"):
        ops.top_k(torch.ones(1, 1), torch.ones(1, 1), 1)


def test_kernels_leave_denormals_as_they_were(backend):
    ops.top_k(torch.ones(1, 1, device=backend), torch.ones(1, 1, device=backend), 1)
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize("name", ["linear_cross_entropy", "ssme_loss", "description_pool"])
def test_an_op_without_a_second_derivative_raises(name):
    arguments = create_sample_arguments("cpu")[name]
    tensors = [*arguments[0]] if name == "ssme_loss" else arguments
    leaves = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
    total = getattr(torch.ops.kgfast, name)(*arguments).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total, leaves, create_graph=True)


def test_graphs_and_plans_load_under_the_default_torch_load(tmp_path):
    graph = graphs.create_random_graph("cpu", 9, 30, weighted=True)
    edge_index = torch.stack([graph.get_sources(), graph.neighbours])
    saved = [
        graph,
        ops.walk_tables(graph, biased=True),
        ops.relational_plan(edge_index, graph.relations, 9, 3),
        ops.path_graph(torch.tensor([[0, 0, 1]]), 2, 1),
    ]
    torch.save(saved, tmp_path / "graphs.pt")
    loaded = torch.load(tmp_path / "graphs.pt")
    assert list(map(type, loaded)) == list(map(type, saved))
    torch.testing.assert_close(loaded, saved)


def walk_randomly(graph, seed=None):
    return ops.random_walk(graph, torch.arange(9), 12, seed=seed)


def train_skipgram(graph, seed=None):
    inputs, outputs = torch.linspace(-1, 1, 36).view(9, 4), torch.ones(9, 4)
    noise = ops.alias_table(torch.ones(9))
    ops.skipgram(inputs, outputs, graph.neighbours[None], noise, seed=seed)
    return outputs


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("function", [walk_randomly, train_skipgram])
def test_the_default_seed_follows_torchs_generator(function, is_compiled):
    graph = graphs.create_random_graph("cpu", 9, 30)
    torch.compiler.reset()
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
    torch.manual_seed(5)
    first, second = run(graph), run(graph)
    torch.manual_seed(5)
    assert run(graph).equal(first) and not second.equal(first)


@pytest.mark.parametrize("function", [walk_randomly, train_skipgram])
def test_a_changing_seed_does_not_recompile(function):
    graph = graphs.create_random_graph("cpu", 9, 30)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    # torch makes an integer symbolic once it has seen two values.
    for seed in (2, 3, torch.tensor([4])):
        compiled(graph, seed)
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in (5, 2**40, torch.tensor([6])):
            assert compiled(graph, seed).equal(function(graph, int(seed)))


def test_the_process_has_one_openmp_runtime():
    """In a new process, since test libraries bring runtimes of their own."""
    program = (
        "import torch, threadpoolctl; from kgfast import ops;"
        "ops.top_k(torch.randn(200, 64), torch.randn(3000, 64), 5);"
        "print([pool['user_api'] for pool in threadpoolctl.threadpool_info()].count('openmp'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"
