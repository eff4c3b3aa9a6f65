"""Reads the words that are needed from a word2vec file, text or binary, or a GloVe file."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kgfast.data.readers.streams import MAX_LINE_LENGTH, UTF8_BOM, get_format_suffix, open_bytes
from kgfast.errors import KgfastError


def read_word_vectors(path: Path, words: list[str], dim: int) -> dict[int, np.ndarray]:
    """Reads the embeddings of `words`, which are in lower case.

    Of entries that differ only in case, such as "Paris" and "paris", the first is used.

    Returns:
        A [dim] vector for each index in `words` whose word the file has.
    """
    word_indices, embeddings = {word: i for i, word in enumerate(words) if word}, {}
    try:
        with io.BufferedReader(open_bytes(path), 2**20) as stream:
            first = stream.readline(MAX_LINE_LENGTH).removeprefix(UTF8_BOM)
            cells = first.split()
            has_header = len(cells) == 2 and all(map(bytes.isdigit, cells))
            if (size := int(cells[1]) if has_header else len(cells) - 1) != dim:
                hint = f" Pass `dim={size}`." if size > 1 else ""
                raise KgfastError(f"{path} has vectors of {max(size, 0)} numbers, not {dim}.{hint}")
            is_binary = get_format_suffix(path) == ".bin"
            lines = itertools.chain(
                [] if has_header else [first], iter(lambda: stream.readline(MAX_LINE_LENGTH), b"")
            )
            entries = _read_binary_entries(stream, dim) if is_binary else map(_split_line, lines)
            for number, (word, values) in enumerate(entries, 1 + has_header):
                index = word_indices.get(word.decode(errors="replace").lower())
                if index is not None and index not in embeddings:
                    embeddings[index] = _parse_vector(
                        values, is_binary, dim, f"{path}, line {number}"
                    )
    except OSError as error:
        raise KgfastError(f"Cannot read {path}: {error}") from error
    return embeddings


def _split_line(line: bytes) -> list[bytes]:
    return [*line.split(maxsplit=1), b"", b""][:2]


def _read_binary_entries(stream: io.BufferedReader, dim: int) -> Iterator[list[bytes]]:
    while word := b"".join(
        itertools.islice(itertools.takewhile(b" ".__ne__, iter(lambda: stream.read(1), b"")), 4096)
    ).strip():
        yield [word, stream.read(4 * dim)]


def _parse_vector(raw: bytes, is_binary: bool, dim: int, location: str) -> np.ndarray:
    try:
        vector = np.frombuffer(raw, "<f4") if is_binary else np.array(raw.split(), np.float32)
    except ValueError as error:
        raise KgfastError(f"{location}: {error}.") from error
    if len(vector) != dim or not np.isfinite(vector).all():
        raise KgfastError(f"{location}: expected {dim} finite numbers.")
    return vector
