"""Times kgfast beside its peers in one run, and ends with the ratios.

Every benchmark has an `implementation` parameter. Those that differ only in it are peers.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
import scipy.io
import torch

import kgfast
from bench.graphs import generate_fb15k_237_sized_graph, generate_social_network

_results = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu")
    parser.addoption(
        "--data", default=os.environ.get("KGFAST_DATA"), help="the data sets' directory"
    )
    parser.addoption("--pecanpy", help="the python of an environment that has PecanPy")


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture(scope="session")
def graph(request):
    """FB15k-237, or without --data a generated graph of its size."""
    directory = request.config.getoption("data")
    return kgfast.load_graph(
        Path(directory, "fb15k-237") if directory else generate_fb15k_237_sized_graph()
    )


@pytest.fixture(scope="session")
def data(request):
    if not (directory := request.config.getoption("data")):
        pytest.skip("needs --data")
    return Path(directory)


@pytest.fixture(scope="session", params=["blogcatalog", "million"])
def network(request):
    """A symmetric CSR matrix. Without --data, BlogCatalog is a generated graph of its size."""
    if request.param == "million":
        return generate_social_network(1_000_000, 10_000_000)
    if directory := request.config.getoption("data"):
        return scipy.io.loadmat(Path(directory, "blogcatalog/blogcatalog.mat"))["network"].tocsr()
    return generate_social_network(10_312, 333_983)


@pytest.fixture
def report(request):
    """report(value, unit) enters this benchmark's result in the closing table."""

    def report(value, unit):
        parameters = dict(request.node.callspec.params)
        implementation = parameters.pop("implementation")
        work = request.node.originalname.removeprefix("test_")
        _results[work, " ".join(map(str, parameters.values())), unit][implementation] = value

    return report


@pytest.fixture
def measure(benchmark, device, report):
    """measure(work, rounds, times) reports `times` the median, for peers timed on a fraction."""

    def measure(work, rounds, times=1.0, warm_up=1):
        def finished():
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()

        benchmark.pedantic(finished, rounds=rounds, warmup_rounds=warm_up)
        report(benchmark.stats["median"] * times, "s")

    return measure


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    terminalreporter.section("each peer's figure, and its ratio to kgfast's")
    write(f"{kgfast.info()}, data: {'real' if config.getoption('data') else 'generated'}")
    closest = defaultdict(list)
    for (work, case, unit), values in _results.items():
        if not (ours := values.pop("kgfast", None)):
            continue
        peers = "".join(
            f"; {implementation} {v:.4g} ({v / ours:.2f}x)" for implementation, v in values.items()
        )
        write(f"{work} {case}: kgfast {ours:.4g} {unit}{peers}")
        if values and min(values.values()) > 0:
            closest[work].append(min(values.values()) / ours)
    for work, ratios in closest.items():
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            write(f"{work}, best peer: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")
