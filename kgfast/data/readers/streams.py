"""Opens files, compressed or not, as bytes or as lines of text."""

import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from kgfast.errors import KgfastError

MAX_LINE_LENGTH = 2**20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
UTF8_BOM = b"\xef\xbb\xbf"


def open_bytes(path: Path) -> pa.NativeFile:
    """Opens `path`, and decompresses it if its suffix is in COMPRESSIONS."""
    return pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower()))


def read_bytes(path: Path, max_size: int | None = None) -> bytes:
    """Returns the decompressed content of `path`, or its first `max_size` bytes."""
    with open_bytes(path) as stream:
        return stream.read(max_size)


def get_format_suffix(path: Path) -> str:
    """Returns the lower-case suffix that precedes any compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields each line. Undecodable bytes and overlong lines raise an error with the line."""
    with io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH), ""), 1):
            if len(line) == MAX_LINE_LENGTH:
                raise KgfastError(
                    f"{path}, line {number}: longer than {MAX_LINE_LENGTH} characters."
                )
            if "\0" in line or not (line.isascii() or _is_decoded(line)):
                raise KgfastError(
                    f"{path}, line {number}: not {encoding} text. Save the file as UTF-8, or "
                    'name its encoding, such as `encoding="cp1252"` or `encoding="utf-16"`.'
                )
            yield line.removeprefix("\ufeff")  # concatenated files have one on any line


def _is_decoded(line: str) -> bool:
    """Undecodable bytes arrive as lone surrogates, which do not survive encoding."""
    return line.encode(errors="ignore").decode() == line
