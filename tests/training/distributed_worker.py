"""Run by torchrun for test_distributed.py. Writes each rank's observations as JSON."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import kgfast
from kgfast.training.gradient.step_runners import StepRunner

TRIPLES = [(f"n{i}", f"plus{step}", f"n{(i + step) % 20}") for i in range(20) for step in (1, 2, 3)]


def train_and_get_error(triples=TRIPLES, **options):
    try:
        kgfast.train({"train": triples}, "transe", epochs=2, dim=4, progress=False, **options)
    except kgfast.KgfastError as error:
        return str(error)


def main(directory, rank):
    observed = {
        "data": train_and_get_error(TRIPLES[rank:]),
        "settings": train_and_get_error(lr=1 + rank),
        "checkpoint": train_and_get_error(checkpoint=directory / f"private{rank}"),
        "draws": [],
    }
    run_epoch = StepRunner.run_epoch

    def record_epoch(*arguments):
        observed["draws"].append(torch.rand(1).item())
        observed["threads"] = torch.get_num_threads()
        return run_epoch(*arguments)

    with (
        mock.patch.object(StepRunner, "run_epoch", record_epoch),
        mock.patch("psutil.cpu_count", return_value=8),
        mock.patch("os.sched_getaffinity", return_value=range(5), create=True),
    ):
        observed["agreement"] = train_and_get_error(checkpoint=directory / "shared", refit=False)
    (directory / f"{rank}.json").write_text(json.dumps(observed))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
