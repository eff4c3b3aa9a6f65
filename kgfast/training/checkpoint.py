"""Checkpoints: the state from which training resumes exactly as if it had not stopped."""

import hashlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from torch import Tensor

from kgfast.data.graph import KnowledgeGraph
from kgfast.distributed import ProcessGroup
from kgfast.errors import KgfastError
from kgfast.models import GradientModel
from kgfast.storage.artifacts import (
    FileWriter,
    StrPath,
    create_tensor_writer,
    open_artifact,
    save_files,
)
from kgfast.storage.atomic import (
    MANIFEST_NAME,
    PARTIAL_PREFIX,
    check_output_directory,
    remove_unfinished_saves,
)
from kgfast.storage.manifests import CHECKPOINT

log = logging.getLogger("kgfast")

# The minimum interval between saves, as a multiple of the last save's duration.
_SAVE_INTERVAL_FACTOR = 20
_SHARD_FILE_NAME = "shard{}.safetensors"


def compute_fingerprint(graph: KnowledgeGraph, *tensors: Tensor) -> str:
    """Returns a hash of `tensors` and all that training reads of `graph`, so not its test split."""
    digest = hashlib.blake2b(digest_size=16)
    for names in (graph.entities, graph.relations):
        for first in range(0, len(names), 2**16):
            digest.update(repr(names.ids[first : first + 2**16].to_pylist()).encode())
    arrays: list[Any] = [graph.train, graph.valid, *(x.numpy(force=True) for x in tensors)]
    arrays += [] if graph.weights is None else [graph.weights.get_values(graph.train)]
    arrays += [] if graph.candidates is None else [graph.candidates.sets]
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if (candidates := graph.candidates) is not None:  # as one dense array, a row at a time
        digest.update(str((len(candidates.arrays), candidates.entity_count)).encode())
        for mask in candidates.iterate_masks():
            digest.update(mask.view(np.uint8).data)
    return digest.hexdigest()


class Checkpoint:
    """A checkpoint directory, which may already hold a checkpoint only with `resume`.

    Attributes:
        run_id: identifies the run through all its resumptions. The saved model records it too.
        device_type: the device type that made the existing checkpoint, and that must continue it.
        has_legacy_splits: whether the run began under the split rules of a release that wrote no
            "run_id". Its fingerprint and validation history are valid only under those rules.
    """

    def __init__(self, directory: StrPath, resume: bool) -> None:
        self._directory, self._next_save_time = Path(directory).expanduser(), 0.0
        # Where each process writes its shard, before rank 0 commits them all.
        self._staging = self._directory / f"{PARTIAL_PREFIX}shards"
        exists = (self._directory / MANIFEST_NAME).exists()
        if exists and not resume:
            raise KgfastError(
                f"{directory} is in use. Pass `resume=True` to continue from its checkpoint."
            )
        check_output_directory(self._directory, resume)
        self.run_id, self.has_legacy_splits = secrets.token_hex(8), False
        self.device_type: str | None = None
        if exists:
            with open_artifact(self._directory, CHECKPOINT) as artifact:
                self._manifest = manifest = artifact.manifest
                names = map(_SHARD_FILE_NAME.format, range(manifest["shards"]))
                self._paths = list(map(artifact.get_path, names))
                with safetensors.safe_open(self._paths[0], "pt") as file:
                    self.device_type = "cuda" if "chance0-cuda" in file.keys() else "cpu"  # noqa: SIM118
                self.run_id = manifest.get("run_id") or manifest["mark"]
            self.has_legacy_splits = "run_id" not in manifest or "legacy_splits" in manifest["run"]

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last save."""
        return time.monotonic() >= self._next_save_time

    def begin_run(
        self, network: GradientModel, run: dict[str, Any], group: ProcessGroup, entity_count: int
    ) -> dict[str, Any] | None:
        """Prepares the directory, and returns the `progress` of its checkpoint, if it has one.

        Args:
            run: values that a resumed run must share, besides the model's class and settings.
            entity_count: the number of entities in all shards.
        """
        self._run = run | {"model": type(network).__name__, **asdict(network.settings)}
        if network.settings.schedule == "constant":  # then no step depends on when training ends
            del self._run["epochs"]
        self._group, self._entity_count = group, entity_count
        self._table_names = network.get_parameter_names("entity")
        if group.size > 1:
            self._check_shared_directory()
        shutil.rmtree(self._staging, ignore_errors=True)  # left by a save that was killed
        if group.rank == 0:
            remove_unfinished_saves(self._directory)
        if self.device_type is None:
            log.info("%s has no checkpoint yet, so training starts at epoch 1.", self._directory)
            return None
        # As in a saved model, a setting that is not listed has its class's default.
        saved = asdict(type(network.settings)()) | self._manifest["run"]
        for key in (key for key, value in self._run.items() if saved.get(key) != value):
            difference = (
                "other data, candidates or weights"
                if key == "data"
                else f"{key} {saved.get(key)}, not {self._run[key]}"
            )
            raise KgfastError(f"The checkpoint in {self._directory} was made with {difference}.")
        return self._manifest["progress"]

    def read_tensor(self, key: str, target: Tensor) -> Tensor:
        """Fills and returns `target`. The saved shards may be divided unlike this job's."""
        shard = self._group.get_shard_range(self._entity_count)
        for rank, path in enumerate(self._paths):
            with safetensors.safe_open(path, "pt") as file:
                if key not in file.keys():  # noqa: SIM118
                    raise KgfastError(
                        f"The checkpoint in {self._directory} is from another device."
                    )
                if not self._is_sharded(key):
                    return target.copy_(file.get_tensor(key))
                saved = ProcessGroup(rank, len(self._paths)).get_shard_range(self._entity_count)
                first, last = max(shard.start, saved.start), min(shard.stop, saved.stop)
                if first < last:
                    rows = file.get_slice(key)[first - saved.start : last - saved.start]
                    target[first - shard.start : last - shard.start] = rows
        return target

    def save_state(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Each process stages its shard, and rank 0 commits them. A failure is only logged."""
        start_time, group = time.monotonic(), self._group
        row_count = len(group.get_shard_range(self._entity_count))
        write = create_tensor_writer(
            {
                key: tensor[:row_count] if self._is_sharded(key) else tensor
                for key, tensor in tensors.items()
                if group.rank == 0 or self._is_sharded(key)
            }
        )
        names = list(map(_SHARD_FILE_NAME.format, range(group.size)))
        manifest = {
            "made_by": CHECKPOINT,
            "run_id": self.run_id,
            "run": self._run | ({"legacy_splits": True} if self.has_legacy_splits else {}),
            "progress": progress,
            "shards": group.size,
        }
        errors = group.all_gather(_capture_error(self._stage_file, names[group.rank], write))
        if group.rank == 0:
            if not any(errors):
                writers = {name: (self._staging / name).replace for name in names}
                errors = [_capture_error(save_files, self._directory, manifest, writers, True)]
            shutil.rmtree(self._staging, ignore_errors=True)
        # This also keeps the other ranks from staging their next shard before the removal.
        if error := group.all_gather(next(filter(None, errors), None))[0]:
            log.warning("Training continues without a new checkpoint. %s", error)
        self._next_save_time = start_time + _SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time)

    def _check_shared_directory(self) -> None:
        """Raises on every process unless each can write a file here that all the others see."""
        group = self._group
        names = group.all_gather(f"probe-{secrets.token_hex(8)}")
        errors = group.all_gather(_capture_error(self._stage_file, names[group.rank], Path.touch))
        is_visible = group.all_gather(all((self._staging / name).exists() for name in names))
        shutil.rmtree(self._staging, ignore_errors=True)
        for error in filter(None, errors):
            raise KgfastError(f"Cannot write to the `checkpoint` directory: {error}")
        if not all(is_visible):
            raise KgfastError(
                f"The processes do not share the `checkpoint` directory {self._directory}. "
                "Choose one on a file system that every machine mounts."
            )

    def _stage_file(self, name: str, write: FileWriter) -> None:
        self._staging.mkdir(parents=True, exist_ok=True)
        write(self._staging / name)

    def _is_sharded(self, key: str) -> bool:
        return key.partition("/")[2] in self._table_names


def _capture_error(function: Callable[..., None], *arguments: Any) -> str | None:
    try:
        function(*arguments)
    except (OSError, KgfastError, safetensors.SafetensorError) as error:
        return str(error)
    return None
