"""Saves and opens every kind of artifact: `model.json`, safetensors files and Parquet files."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from kgfast.config import BaseSettings
from kgfast.data.names import Names
from kgfast.errors import KgfastError, create_choice_error
from kgfast.storage.atomic import FileWriter, compute_checksum, read_manifest, write_directory
from kgfast.storage.manifests import (
    CLASSIFIER,
    CONSISTENCY_CHECKS,
    LINK_PREDICTOR,
    Manifest,
    ManifestError,
    PathResolver,
    validate_schema,
)

StrPath = str | os.PathLike[str]

# The `Names.kind` of each Parquet file.
_NAME_KINDS = {
    "entities": "entity",
    "relations": "relation",
    "types": "type",
    "classes": "label",
    "words": "word",
}
_CORRUPTION_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    AttributeError,
    TypeError,
    RuntimeError,
    safetensors.SafetensorError,
)


SettingsT = TypeVar("SettingsT", bound=BaseSettings)


@dataclass(frozen=True)
class ArtifactReader:
    """Reads the files of an artifact that `open_artifact` has validated.

    Attributes:
        manifest: The content of `model.json`.
        get_path: Maps a file name, such as "weights.safetensors", to its path.
    """

    manifest: Manifest
    get_path: PathResolver

    def has_file(self, name: str) -> bool:
        """Returns whether the artifact has the file `name`, such as "words.parquet"."""
        return self.get_path(name).exists()

    def read_names(self, stem: str) -> Names:
        """Returns the ids and display names in `<stem>.parquet`."""
        table = pq.ParquetFile(self.get_path(f"{stem}.parquet")).read()
        return Names(_NAME_KINDS[stem], *(column.combine_chunks() for column in table.columns))

    def read_tensors(self, stem: str) -> dict[str, Tensor]:
        """Returns the content of `<stem>.safetensors` as CPU tensors."""
        return safetensors.torch.load_file(self.get_path(f"{stem}.safetensors"))

    def read_arrays(self, stem: str) -> dict[str, np.ndarray]:
        """Returns the content of `<stem>.safetensors` as NumPy arrays."""
        return safetensors.numpy.load_file(self.get_path(f"{stem}.safetensors"))

    def read_settings(self, settings_classes: Mapping[str, type[SettingsT]]) -> SettingsT:
        """Validates the manifest's "model" and "settings".

        Args:
            settings_classes: The settings class of each valid value of "model".

        Returns:
            An instance of that class.
        """
        model_name = self.manifest["model"]
        if model_name not in settings_classes:
            raise ManifestError(
                "model", str(create_choice_error("model", model_name[:40], settings_classes))
            )
        try:
            return settings_classes[model_name].from_dict(self.manifest["settings"])
        except KgfastError as error:
            raise ManifestError("settings", str(error)) from None


def save_artifact(
    directory: StrPath,
    kind: str,
    manifest: Manifest,
    names: Mapping[str, Names | None],
    tensors: Mapping[str, Mapping[str, Tensor | np.ndarray | None]],
    overwrite: bool,
) -> None:
    """Saves an artifact atomically.

    Args:
        directory: The output directory.
        kind: `LINK_PREDICTOR`, `CLASSIFIER`, `EMBEDDINGS` or `RETRIEVER`.
        manifest: "model", "settings", "training" and any fields that are specific to `kind`.
        names: The content of each Parquet file, by stem. None is skipped.
        tensors: The content of each safetensors file, by stem. None and empty files are skipped.
        overwrite: Whether an artifact in `directory` may be replaced.
    """
    writers: dict[str, FileWriter] = {
        f"{stem}.parquet": partial(pq.write_table, pa.table(content.get_storage_columns()))
        for stem, content in names.items()
        if content is not None
    }
    for stem, arrays in tensors.items():
        if present := {key: torch.as_tensor(x) for key, x in arrays.items() if x is not None}:
            writers[f"{stem}.safetensors"] = create_tensor_writer(present)
    # In format 1, only a link predictor omits "made_by", and only a classifier lists its files.
    header: Manifest = {} if kind == LINK_PREDICTOR else {"made_by": kind}
    if kind == CLASSIFIER:
        header["files"] = list(writers)
    save_files(directory, header | manifest, writers, overwrite)


def save_files(
    directory: StrPath, manifest: Manifest, writers: Mapping[str, FileWriter], overwrite: bool
) -> None:
    """Calls `write_directory`, and reports an I/O failure as a `KgfastError`."""
    try:
        write_directory(Path(directory).expanduser(), manifest, writers, overwrite)
    except (OSError, safetensors.SafetensorError) as error:
        raise KgfastError(f"Cannot save to {directory}: {error}") from error


def create_tensor_writer(tensors: Mapping[str, Tensor]) -> FileWriter:
    """Returns a function that writes `tensors`, from any device, to a safetensors file."""
    cpu_tensors, addresses = {}, set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()  # safetensors refuses shared storage
        cpu_tensors[name] = tensor.to("cpu", copy=address in addresses).contiguous()
        addresses.add(address)
    return partial(safetensors.torch.save_file, cpu_tensors)


def read_artifact_kind(directory: StrPath) -> str:
    """Returns the kind of the artifact in `directory`, such as `LINK_PREDICTOR`."""
    return str(read_manifest(Path(directory).expanduser())[0].get("made_by", LINK_PREDICTOR))


@contextmanager
def open_artifact(directory: StrPath, kind: str) -> Iterator[ArtifactReader]:
    """Validates an artifact's manifest, and verifies its checksums while the block reads it.

    Args:
        directory: The artifact's directory.
        kind: The expected kind.

    Raises:
        KgfastError: The artifact is of another kind or is corrupt. An error within the block is
            reported as corruption too.
    """
    if (actual_kind := read_artifact_kind(directory)) != kind:
        raise KgfastError(
            f'{directory} was made by `{actual_kind}` ("made_by" in its model.json), and this '
            f"needs a model from `{kind}`."
        )
    artifact = ArtifactReader(*read_manifest(Path(directory).expanduser()))
    try:
        validate_schema(artifact.manifest, kind)
        with ThreadPoolExecutor(1) as executor:
            verification = executor.submit(_verify_checksums, artifact)
            try:
                CONSISTENCY_CHECKS[kind](artifact.manifest, artifact.get_path)
                yield artifact
            finally:  # a checksum mismatch explains any other error
                verification.result()
    except _CORRUPTION_ERRORS as error:
        raise KgfastError(f"The model in {directory} is damaged: {error}") from error


def _verify_checksums(artifact: ArtifactReader) -> None:
    for name, expected in artifact.manifest.get("checksums", {}).items():
        path = artifact.get_path(name)
        if Path(name).name != name or not path.is_file():
            raise ValueError(
                f'"checksums" and "mark" in model.json name {path.name}, which is missing.'
            )
        if compute_checksum(path) != expected:
            raise ValueError(
                f'{path.name} has changed since it was saved: it does not match "checksums" in '
                "model.json."
            )
