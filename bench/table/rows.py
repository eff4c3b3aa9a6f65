"""Measures a feature at one size, and prints rows as one table."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from statistics import median
from typing import NamedTuple

from bench.table.inputs import Inputs
from bench.table.jobs import JOBS, find_missing_dependencies, run_job
from bench.table.kernels import run_kernel
from bench.table.measurement import Cost, measure_best_costs, run_in_subprocess

_SHORT_JOB_SECONDS = 0.5  # seconds, under which a job runs five times more


class Row(NamedTuple):
    feature: str
    interface: str
    size: str
    seconds: float
    peak: int
    peer: str | None = None
    ratio: float | None = None
    limit: float | None = None  # the fraction of the hardware's limit


def _measure_job_cost(name: str, inputs: Inputs, interface: str) -> Cost:
    """A brief job's first run mostly pages libraries in, which belongs with the imports."""
    first = run_job(name, inputs, interface)
    if first.result is not None or first.seconds > _SHORT_JOB_SECONDS:
        return first._replace(seconds=first.seconds + (first.result or 0))
    return first._replace(
        seconds=median(run_job(name, inputs, interface).seconds for _ in range(5))
    )


def measure_job(name: str, inputs: Inputs, interfaces: list[str]) -> Iterator[Row]:
    for producer in find_missing_dependencies(name, inputs):
        run_in_subprocess(run_job, producer, inputs, "Python")
    competitors = interfaces + ["peer"] * (JOBS[name].peer is not None)
    costs = measure_best_costs(
        {
            competitor: partial(run_in_subprocess, _measure_job_cost, name, inputs, competitor)
            for competitor in competitors
        }
    )
    peer_cost = costs.pop("peer", None)
    for interface, (seconds, peak, _) in costs.items():
        row = Row(name, interface, inputs.size, seconds, peak)
        if peer_cost is not None:
            peer = JOBS[name].library + " (est.)" * (peer_cost.result is not None)
            row = row._replace(peer=peer, ratio=peer_cost.seconds / seconds)
        yield row


def measure_kernel(name: str, inputs: Inputs, limits: tuple[float, float]) -> Row:
    seconds, peak, (peers, *work) = run_in_subprocess(run_kernel, name, inputs)
    best, min_seconds = (
        min(peers, key=peers.get),
        max(w / limit for w, limit in zip(work, limits, strict=True)),
    )
    return Row(
        name, "op", inputs.size, seconds, peak, best, peers[best] / seconds, min_seconds / seconds
    )


def format_markdown(rows: list[Row]) -> str:
    """A line for each feature and interface, with its sizes side by side."""
    sizes = list(dict.fromkeys(row.size for row in rows))
    titles = ["feature", "by", *(f"{size}: s, MiB, ratio" for size in sizes), "peer", "limit"]
    lines, order = [titles, ["---"] * len(titles)], list(dict.fromkeys(row[:2] for row in rows))
    for key, group in groupby(
        sorted(rows, key=lambda row: order.index(row[:2])), lambda row: row[:2]
    ):
        by_size = {row.size: row for row in group}
        cells = [_format_cell(by_size[size]) if size in by_size else "" for size in sizes]
        peers = dict.fromkeys(row.peer for row in by_size.values() if row.peer)
        fractions = [f"{row.limit:.0%}" for row in by_size.values() if row.limit]
        lines.append([*key, *cells, ", ".join(peers), ", ".join(fractions)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_cell(row: Row) -> str:
    ratio = "" if row.ratio is None else f", {row.ratio:.1f}x"
    return f"{row.seconds:.3g}, {row.peak / 2**20:,.0f}{ratio}"
