"""python -m bench: every feature through every interface, beside its fastest peer."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kgfast
from bench.table import kernels
from bench.table.inputs import TRIPLE_COUNTS, Inputs
from bench.table.jobs import JOBS
from bench.table.measurement import run_in_subprocess
from bench.table.rows import format_markdown, measure_job, measure_kernel


def main(
    features: Annotated[list[str] | None, Argument(help="Prefixes of their names.")] = None,
    sizes: Annotated[str, Option(help="Comma-separated.")] = ",".join(TRIPLE_COUNTS),
    interfaces: Annotated[str, Option(help="Comma-separated.")] = "command,Python,op",
    seed: Annotated[int, Option(help="Decides the graphs.")] = 0,
    keep: Annotated[Path | None, Option(help="A directory that keeps inputs between runs.")] = None,
    out: Annotated[Path | None, Option(help="A JSON file, for bench.chart.")] = None,
) -> None:
    prefixes, selected = tuple(features or [""]), interfaces.split(",")
    job_interfaces, limits, rows = (
        [interface for interface in selected if interface != "op"],
        run_in_subprocess(kernels.measure_hardware_limits),
        [],
    )
    with tempfile.TemporaryDirectory() as scratch:
        for size in sizes.split(","):
            inputs = Inputs((keep or Path(scratch)).resolve() / f"{size}-{seed}", size)
            if not inputs.directory.exists():
                run_in_subprocess(inputs.make, seed)
            for name in (name for name in (*JOBS, *kernels.KERNELS) if name.startswith(prefixes)):
                if name in JOBS and job_interfaces:
                    rows += measure_job(name, inputs, job_interfaces)
                elif name not in JOBS and "op" in selected:
                    rows.append(measure_kernel(name, inputs, limits))
                else:
                    continue
                print(rows[-1], file=sys.stderr)
    machine = kgfast.info() | {"GFLOP/s": round(limits[0] / 1e9), "GB/s": round(limits[1] / 1e9)}
    print(format_markdown(rows), json.dumps(machine), sep="\n\n")
    if out is not None:
        out.write_text(json.dumps({"machine": machine, "rows": [row._asdict() for row in rows]}))


if __name__ == "__main__":
    typer.run(main)
