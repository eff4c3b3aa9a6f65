"""Reading a large file, predicting in bulk, and how long the command takes to answer."""

import statistics
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
import torch

import kgfast
from bench.graphs import generate_power_law_triples
from bench.processes import KGFAST, run, time_statements
from kgfast.data.rows import AnswerIndex
from kgfast.data.statistics import compute_statistics
from kgfast.inference.cache import InferenceCache
from kgfast.inference.prediction import BatchPredictor
from kgfast.models import DistMult

READERS = {
    "kgfast": ("import kgfast", "kgfast.load_graph({!r})"),
    "PyKEEN": ("from pykeen.triples import TriplesFactory", "TriplesFactory.from_path({!r})"),
}


@pytest.fixture(scope="module")
def ten_million(tmp_path_factory):
    table, path = (
        generate_power_law_triples(1_000_000, 200, 10_000_000),
        tmp_path_factory.mktemp("triples") / "f.tsv",
    )
    named = [
        pc.binary_join_element_wise(kind, column.cast(pa.string()), "/")
        for kind, column in zip(("entity", "relation", "entity"), table.columns, strict=True)
    ]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(named, table.column_names), path, options)
    return str(path)


@pytest.mark.parametrize("implementation", READERS)
def test_reading(report, ten_million, implementation):
    setup, work = READERS[implementation]
    done = time_statements(setup, work.format(ten_million))
    report(done.seconds, "s")
    report(done.peak / 2**20, "MiB")


@pytest.fixture(scope="module")
def model(graph):
    settings = DistMult.get_recipes(compute_statistics(graph))["default"]
    return kgfast.Model(
        "distmult", DistMult(len(graph.entities), len(graph.relations), settings), graph
    )


@pytest.mark.parametrize("implementation", ["kgfast", "plain PyTorch"])
def test_bulk_top_10(measure, model, implementation):
    """Every test query's ten best new tails. Only kgfast builds its filter and names its rows."""
    graph, network = model.graph, model.network
    queries = graph.test[graph.is_seen(graph.test)].copy()
    queries[:, 2] = -1
    known = AnswerIndex(graph.get_all_triples())
    pieces = [(torch.tensor(part), known.get_answers(part)) for part in np.array_split(queries, 40)]

    @torch.no_grad()
    def plain():
        for part, lists in pieces:
            scores = network.entity_query(part[:, 0], part[:, 1]) @ network.entities.T
            scores[lists.get_row_ids(), lists.ids] = -torch.inf
            scores.topk(10)

    def predict():
        return list(BatchPredictor(InferenceCache(model, False), queries, 10).iterate_tables())

    measure(predict if implementation == "kgfast" else plain, rounds=3)


@pytest.mark.parametrize("implementation", ["kgfast", "import torch"])
@pytest.mark.parametrize("subcommand", ["--help", "predict"])
def test_command(report, model, tmp_path, subcommand, implementation):
    head, relation = (
        names.ids[i].as_py()
        for names, i in zip(model.graph.get_column_names(), model.graph.train[0, :2], strict=False)
    )
    model.training["seed"] = 0
    model.save(tmp_path)
    command = [
        KGFAST,
        subcommand,
        *[tmp_path, "--head", head, "--relation", relation] * (subcommand == "predict"),
    ]
    command = command if implementation == "kgfast" else [sys.executable, "-c", implementation]
    report(statistics.median(run(*command).seconds for _ in range(5)), "s")
