"""Writes a model's directory, or a single file, atomically.

Data files carry a mark that is new on every save, and `model.json`, which names the mark, is
replaced last and in one step. Files that kgfast did not write are never touched.

A save writes in a staging directory whose name has the new mark and the previous one. It is removed
last, so after a kill it tells the next save which files are orphans.
"""

import json
import mmap
import os
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from kgfast.data.writers import check_table_suffix
from kgfast.errors import KgfastError

FileWriter = Callable[[Path], object]

MANIFEST_NAME = "model.json"
FORMAT_VERSION = 1
# Starts the name of every temporary file and directory.
PARTIAL_PREFIX = ".kgfast-partial-"
_CHECKSUM_BLOCK_SIZE = 2**20
_DATA_SUFFIXES = ("safetensors", "parquet")
_MARK_PATTERN = "[0-9a-f]{8}"
_STAGING_PATTERN = f"{PARTIAL_PREFIX}save-*"
# A save under runs/ that has written nothing for this long is taken to have been killed.
_STALE_SECONDS = 3600


def _get_marked_path(directory: Path, name: str, mark: str) -> Path:
    return directory / name.replace(".", f"-{mark}.")


def create_run_directory() -> Path:
    """Creates and returns `runs/<next number>`. Concurrent runs get different numbers."""
    parent = Path("runs")
    parent.mkdir(exist_ok=True)
    _remove_stale_saves(parent)
    numbers = [int(path.name) for path in parent.iterdir() if path.name.isdecimal()]
    for number in count(max(numbers, default=0) + 1):
        with suppress(FileExistsError):
            (parent / str(number)).mkdir()
            break
    return parent / str(number)


def _remove_stale_saves(runs_directory: Path) -> None:
    """No later save goes to a numbered directory, so each new run cleans up the others."""
    for staging in list(runs_directory.glob(f"*/{_STAGING_PATTERN}")):
        with suppress(OSError, KgfastError):
            last_write = max(path.stat().st_mtime for path in (staging, *staging.iterdir()))
            if time.time() - last_write > _STALE_SECONDS:
                _remove_staging(staging)


def _find_staged_files(staging: Path, except_mark: str | None = None) -> list[Path]:
    """The data files beside a staging directory that have one of the marks in its name."""
    marks = set(re.findall(_MARK_PATTERN, staging.name)) - {except_mark}
    patterns = [f"*-{mark}.{suffix}" for mark in marks for suffix in _DATA_SUFFIXES]
    return [path for pattern in patterns for path in staging.parent.glob(pattern)]


def _remove_staging(staging: Path) -> None:
    """Removes a staging directory, and its marks' data files unless the manifest names them."""
    # After the rename, a save that is still running can no longer commit its manifest.
    claimed = staging.with_suffix(".removing")
    with suppress(FileNotFoundError):  # another process is removing it
        staging.rename(claimed)
        for path in _find_staged_files(claimed, except_mark=_read_mark(staging.parent)):
            path.unlink(missing_ok=True)
        shutil.rmtree(claimed, ignore_errors=True)


def remove_unfinished_saves(directory: Path, own_staging: Path | None = None) -> None:
    """Removes what killed saves have left. A concurrent save to this directory fails."""
    for staging in list(directory.glob(_STAGING_PATTERN)):
        if staging != own_staging:
            _remove_staging(staging)


def _read_mark(directory: Path) -> str | None:
    return read_manifest(directory)[0]["mark"] if (directory / MANIFEST_NAME).exists() else None


def _is_empty(directory: Path) -> bool:
    """Whether the directory holds nothing except what unfinished writes have left."""
    entries = {path for path in directory.iterdir() if not path.name.startswith(PARTIAL_PREFIX)}
    return not entries.difference(*map(_find_staged_files, directory.glob(_STAGING_PATTERN)))


def check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raises unless an artifact can be saved to `directory`, so that a job fails early."""
    if directory.is_dir():
        has_manifest = (directory / MANIFEST_NAME).exists()
        if has_manifest and overwrite:
            read_manifest(directory)  # raises if another program wrote model.json
        elif not overwrite and not _is_empty(directory):
            problem = "already holds a model" if has_manifest else "is not empty"
            raise KgfastError(
                f"{directory} {problem}. Choose another directory, or pass `overwrite=True`."
            )
    try:
        tempfile.TemporaryFile(
            dir=next(p for p in (directory, *directory.parents) if p.exists())
        ).close()
    except OSError as error:
        raise KgfastError(f"Cannot save to {directory}: {error.strerror}.") from error


def write_directory(
    directory: Path,
    manifest: dict[str, Any],
    writers: Mapping[str, FileWriter],
    overwrite: bool,
) -> None:
    """Replaces the artifact in `directory` atomically.

    Args:
        manifest: The content of `model.json`, without "format", "mark" and "checksums".
        writers: For each file name, a function that writes that file to a given path.
        overwrite: Whether `directory` may be non-empty.
    """
    check_output_directory(directory, overwrite)
    directory.mkdir(parents=True, exist_ok=True)
    mark = secrets.token_hex(4)
    staging = directory / _STAGING_PATTERN.replace("*", f"{mark}-{_read_mark(directory)}")
    staging.mkdir()
    try:
        remove_unfinished_saves(directory, own_staging=staging)
        check_output_directory(directory, overwrite)  # a concurrent save may have committed
        checksums = {}
        for name, write in writers.items():
            path = staging / name
            path.touch()
            mode = path.stat().st_mode
            write(path)
            path.chmod(mode)  # safetensors makes files that only their owner can read
            _sync_path(path)
            checksums[name] = compute_checksum(path)
        content = {"format": FORMAT_VERSION, "mark": mark, **manifest, "checksums": checksums}
        (staging / MANIFEST_NAME).write_text(json.dumps(content, indent=2), encoding="utf-8")
        _sync_path(staging / MANIFEST_NAME)
        for name in writers:
            (staging / name).replace(_get_marked_path(directory, name, mark))
        _sync_path(directory)
        (staging / MANIFEST_NAME).replace(directory / MANIFEST_NAME)
        _sync_path(directory)
    finally:
        _remove_staging(staging)


def compute_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file's size and content. A large file is sampled in 256 blocks."""
    size = path.stat().st_size
    checksum = zlib.crc32(str(size).encode())
    if size == 0:
        return checksum
    stride = -(-(size - _CHECKSUM_BLOCK_SIZE) // 255)
    # Contiguous blocks take one call, which does not reacquire the GIL between them.
    stride, length = (
        (stride, _CHECKSUM_BLOCK_SIZE) if stride > _CHECKSUM_BLOCK_SIZE else (size, size)
    )
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for start in range(0, size, stride):
            with memoryview(mapped)[start : start + length] as block:
                checksum = zlib.crc32(block, checksum)
    return checksum


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raises if `path` has no parent directory, or exists and may not be overwritten."""
    if path.exists() and not (overwrite and path.is_file()):
        raise KgfastError(f"{path} exists. Choose another file, or pass `overwrite=True`.")
    if not path.parent.is_dir():
        raise KgfastError(f"Cannot write {path}: {path.parent} is not a directory.")


def write_file(path: Path, write: FileWriter, overwrite: bool) -> None:
    """Writes one file atomically, and removes what killed writes of the same file have left."""
    check_output_file(path, overwrite)
    prefix = f"{PARTIAL_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"
    for orphan in path.parent.glob(f"{prefix}*"):
        with suppress(OSError):  # in a shared directory it may be another user's
            orphan.unlink()
    temporary_path = path.with_name(f"{prefix}{secrets.token_hex(4)}{path.suffix}")
    try:
        write(temporary_path)
        _sync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_manifest(directory: Path) -> tuple[dict[str, Any], Callable[[str], Path]]:
    """Returns the parsed `model.json`, and a function from a data file's name to its path."""
    path = directory / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise KgfastError(
            f"{directory} is not a saved model: it has no {MANIFEST_NAME}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise KgfastError(f"{path} is damaged: it is not valid JSON ({error}).") from error
    header = manifest if isinstance(manifest, dict) else {}
    version, mark = header.get("format"), header.get("mark")
    problem = f"{path} is damaged, or kgfast did not write it"
    if type(version) is not int or version < 1:
        raise KgfastError(f'{problem}: "format" must be a positive integer.')
    if version > FORMAT_VERSION:
        raise KgfastError(
            f"{directory} has format {version}, from a newer kgfast. Upgrade to open it."
        )
    if not (isinstance(mark, str) and re.fullmatch(_MARK_PATTERN, mark)):
        raise KgfastError(f'{problem}: "mark" must be 8 hexadecimal digits.')
    return manifest, lambda name: _get_marked_path(directory, name, mark)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_output_table(file: str | os.PathLike[str], overwrite: bool) -> Path:
    """Checks the suffix and location of an output table, and returns its expanded path."""
    check_table_suffix(path := Path(file).expanduser())
    check_output_file(path, overwrite)
    return path
