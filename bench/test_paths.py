"""Exact path features beside SciPy's sparse products, batched and with shared prefixes."""

import numpy as np
import pytest
import torch

import kgfast
from bench.peers.graphs import create_step_matrices, walk_paths_with_scipy
from kgfast import ops
from kgfast.data.statistics import compute_statistics
from kgfast.models import GraphContext
from kgfast.models.paths.fitting import choose_paths
from kgfast.models.paths.pra import PRA, create_examples

# The relation whose paths are walked, their length, how many, and the number of queries.
TASKS = {"wn18rr": ("_hypernym", 6, 1000, 2000), "aan": ("cites", 3, 50, 1000)}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("implementation", ["kgfast", "SciPy"])
def test_path_features(measure, data, name, implementation):
    graph, (relation, length, count, queries) = kgfast.load_graph(data / name), TASKS[name]
    context, triples = (
        GraphContext(graph),
        graph.train[graph.train[:, 1] == graph.relations.resolve(relation)],
    )
    triples = np.random.default_rng(0).permutation(triples)[:queries]
    settings = PRA.get_recipes(compute_statistics(graph))["default"].apply_overrides(
        {"length": length, "paths": count}
    )
    paths, seeds = (
        choose_paths(context, create_examples(context, triples, settings), settings),
        triples[:, 0],
    )

    def ours():
        return ops.path_walk(context.get_path_graph(), ops.PathQueries(torch.tensor(seeds)), paths)

    if implementation == "kgfast":
        measure(ours, rounds=5)
        return
    steps = create_step_matrices(context)
    assert sum(part.nnz for part in walk_paths_with_scipy(steps, seeds, paths)) == len(
        ours().entities
    )
    measure(lambda: walk_paths_with_scipy(steps, seeds, paths), rounds=3, warm_up=0)
