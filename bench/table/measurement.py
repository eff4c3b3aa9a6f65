"""Runs one piece of work in a process of its own, whose imports are already done."""

import gc
import logging
import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# Libraries that kgfast or a peer imports on first use. One that is missing is passed over.
_IMPORTS = """kgfast.cli bench.table.rows scipy.optimize scipy.sparse.csgraph
scipy.special threadpoolctl pandas jinja2 optuna torch._dynamo gensim.models torch_geometric.nn
pykeen.triples sklearn.feature_extraction.text"""

_MAX_ROUND_COUNT, _TIMEOUT_SECONDS = 3, 12  # seconds, after which no further round begins

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(_IMPORTS.split())


class Cost(NamedTuple):
    seconds: float
    peak: int  # bytes beyond those in use at the start
    result: Any = None


def measure_cost(work: Callable[[], Any]) -> Cost:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _read_memory_status("VmRSS"), time.perf_counter()
    result = work()
    return Cost(time.perf_counter() - start, _read_memory_status("VmHWM") - before, result)


def _read_memory_status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_median_seconds(work: Callable[[], Any], min_seconds: float = 0.3) -> float:
    """Of at least three calls and `min_seconds` seconds, or of one call if that takes long."""
    times: list[float] = []
    while sum(times) < min_seconds or (len(times) < 3 and sum(times) < 4 * min_seconds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_best_costs(competitors: dict[str, Callable[[], Cost]]) -> dict[str, Cost]:
    """The sides take turns, since a shared machine's speed drifts, and each keeps its best."""
    start, rounds = time.perf_counter(), []
    while len(rounds) < _MAX_ROUND_COUNT and time.perf_counter() - start < _TIMEOUT_SECONDS:
        rounds.append(
            {implementation: measure() for implementation, measure in competitors.items()}
        )
    return {
        implementation: min(
            (round_costs[implementation] for round_costs in rounds), key=lambda c: c.seconds
        )
        for implementation in competitors
    }


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, _processes, _prepare_worker) as process:
        return process.submit(function, *arguments).result()


def _prepare_worker() -> None:
    gc.freeze()  # or each side would pay for collecting the other's imports
    logging.getLogger("kgfast").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
