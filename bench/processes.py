"""Whole processes: their time, and their peak memory."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

KGFAST = Path(sys.executable).with_name("kgfast")
# A child's own count starts at its parent's size, so a small process in between does the asking.
_PEAK_REPORTER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class Run(NamedTuple):
    seconds: float
    peak: int  # bytes
    lines: list[str]


def run(*command, **options):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK_REPORTER, *map(str, command)],
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr
    *lines, peak = done.stdout.splitlines()
    return Run(time.perf_counter() - start, 1024 * int(peak), lines)


def time_statements(setup, work):
    """Python statements in a new process. Time and memory are those beyond the set-up's."""
    code = f"""{setup}
import resource, time
before, start = resource.getrusage(0).ru_maxrss, time.perf_counter()
{work}
print(time.perf_counter() - start, before)"""
    done = run(sys.executable, "-c", code)
    seconds, before = map(float, done.lines[-1].split())
    return Run(seconds, done.peak - int(1024 * before), done.lines[:-1])
