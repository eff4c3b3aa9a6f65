"""Resolves paths, globs and data set names to the files of each split, and to side files."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kgfast.data.builtin import public
from kgfast.data.builtin.demo import generate_demo_triples
from kgfast.data.graph import SPLITS
from kgfast.data.readers import parquet
from kgfast.data.readers.delimited import DelimitedFile
from kgfast.data.readers.format_registry import Format, detect_format
from kgfast.data.readers.options import ReadOptions
from kgfast.data.readers.rdf import is_rdf
from kgfast.data.readers.tables.reading import translate_read_errors
from kgfast.data.readers.tables.schemas import LABELS, TRIPLES
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")

_VALID = "valid|validation|val|dev"
_GRAPH_STEMS = {
    "train": "train|training|train2id",
    "valid": f"{_VALID}|valid2id",
    "test": "test|testing|test2id",
    "triples": "triples|facts",
    "edges": "edges|edgelist",
    "graph": "graph",
}
_SIDE_STEMS = {
    "valid_negatives": f"({_VALID})[_-]negatives",
    "test_negatives": "test[_-]negatives",
    "names": "names",
    "relation_names": "relation[_-]names",
    "relation_descriptions": "relation[_-]descriptions",
    "labels": "labels",
    "types": "types",
    "descriptions": "descriptions",
}
_SHARD = r"-\d+-of-\d+(-\w+)?"  # as the Hugging Face Hub names the parts of a split
_TABLE_SUFFIXES = "txt|tsv|csv|tab|parquet|pq|jsonl|ndjson|nt|nq|ttl|trig|rdf|owl|jsonld"
_GRAPH_SUFFIXES = "mat|mtx|graphml|gexf|gml|net|adjlist|edgelist"
_COMPRESSION_SUFFIX = r"(\.(gz|bz2|zst|lz4))?"
_FILE_NAMES = {
    role: f"(?i)({stems})({_SHARD})?(\\.({_TABLE_SUFFIXES}))?{_COMPRESSION_SUFFIX}"
    for role, stems in (_GRAPH_STEMS | _SIDE_STEMS).items()
}


class InputFiles(NamedTuple):
    """The sources of each split, with "train" first, and the side files of each role.

    A source is a path, or a table that needs no file. A role with two files is an error only
    once it is needed.
    """

    splits: dict[str, list[Any]]
    side_files: dict[str, list[Path]]


def is_path_input(data: Any) -> bool:
    """Returns whether `data` is a path, a glob or a data set's name, or a list of them."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def find_input_files(data: Any, options: ReadOptions) -> InputFiles:
    """Resolves `data`, for which `is_path_input` holds. Downloads a public data set if needed."""
    items = data if isinstance(data, list | tuple) else [data]
    if len(items) == 1 and not Path(items[0]).expanduser().exists():
        if str(items[0]).lower() == "demo":
            return InputFiles({"train": [generate_demo_triples()]}, {})
        if name := public.find_data_set_name(str(items[0])):
            files = {role: [path] for role, path in public.fetch_data_set(name).items()}
            return InputFiles(
                {split: files.pop(split) for split in SPLITS if split in files}, files
            )
    paths = list(dict.fromkeys(path for item in items for path in _expand_glob(item)))
    if len(paths) == 1 and paths[0].is_dir():
        return _list_directory(paths[0], options)
    side_files = _find_side_files(paths[0].parent)
    if len(paths) > 1:
        paths = _exclude_side_files(paths, side_files, options)
    absolute_paths = {path.absolute() for path in paths}
    side_files = {
        role: other_files
        for role, files in side_files.items()
        if (other_files := [file for file in files if file not in absolute_paths])
    }
    return InputFiles(_group_by_split(paths), side_files)


def _expand_glob(item: str | os.PathLike[str]) -> list[Path]:
    path = Path(item).expanduser()
    if path.exists():
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return list(map(Path, matches))
    choices = ", ".join(["demo", *public.DATA_SETS])
    raise KgfastError(f"{path} is not a file, a directory or a data set's name ({choices}).")


def _exclude_side_files(
    paths: list[Path], side_files: dict[str, list[Path]], options: ReadOptions
) -> list[Path]:
    """A glob may match side files too. One such as types.nt that holds triples is data."""
    side_files |= _find_label_files(paths[0].parent, options)
    roles = {file: role for role, files in side_files.items() for file in files}
    graph_paths = []
    for path in paths:
        role = roles.get(path.absolute())
        if role and (role.endswith("negatives") or _is_side_table(path, options)):
            log.info("%s is read as %s, not as edges.", path, role.replace("_", " "))
        else:
            graph_paths.append(path)
    return graph_paths or paths


def _group_by_split(paths: list[Path]) -> dict[str, list[Any]]:
    """Beside a file named train, those named valid and test are these splits."""
    if not any(_has_role(path, "train") for path in paths):
        return {"train": paths}
    held_out = {split: [path for path in paths if _has_role(path, split)] for split in SPLITS[1:]}
    train = [path for path in paths if not any(path in files for files in held_out.values())]
    return {"train": train} | {split: files for split, files in held_out.items() if files}


def _list_directory(directory: Path, options: ReadOptions) -> InputFiles:
    side_files = _find_side_files(directory)
    if label_files := _find_label_files(directory, options):
        graph_files = [path for path in find_role_files("graph", directory) if is_rdf(path)]
        return InputFiles({"train": graph_files[:1]}, side_files | label_files)
    splits = {split: files for split in SPLITS if (files := _find_split_files(split, directory))}
    if "train" in splits:
        for split in (split for split in SPLITS if split not in splits):
            _warn_about_unused_file(split, directory)
        return InputFiles(splits, side_files)
    if not splits and (sources := _find_unsplit_graph(directory, side_files)):
        return InputFiles({"train": sources}, side_files)
    raise KgfastError(f"{directory} has no train file (such as train.tsv), triples or edges file.")


def _find_unsplit_graph(directory: Path, side_files: dict[str, list[Path]]) -> list[Any]:
    for role in ("triples", "edges", "graph"):
        if files := _find_split_files(role, directory):
            return files
    graph_name = re.compile(rf"(?i).*\.({_GRAPH_SUFFIXES}){_COMPRESSION_SUFFIX}")
    if len(files := [path for path in directory.iterdir() if graph_name.fullmatch(path.name)]) == 1:
        return files
    excluded = {file for files in side_files.values() for file in files}
    parts = [part for part in parquet.find_parts(directory) if part.absolute() not in excluded]
    # Merging files such as kg_train.parquet and kg_test.parquet would discard their splits.
    if not parts or any(re.search("train|test", part.name.lower()) for part in parts):
        return []
    with translate_read_errors(directory):
        return [parquet.read_parquet(directory, parts)]


def _find_side_files(directory: Path) -> dict[str, list[Path]]:
    """The paths are absolute, since they are read later, perhaps from another working directory."""
    stems = "|".join(_SIDE_STEMS.values())
    paths = sorted(p for p in directory.absolute().glob("*") if re.match(stems, p.name.lower()))
    return {
        role: files
        for role in _SIDE_STEMS
        if (files := [path for path in paths if _has_role(path, role)])
    }


def _find_label_files(directory: Path, options: ReadOptions) -> dict[str, list[Path]]:
    """Beside an RDF graph file, the train and test files may hold labels, as AIFB's do."""
    if not any(map(is_rdf, find_role_files("graph", directory))):
        return {}
    train, test = (find_role_files(split, directory.absolute()) for split in ("train", "test"))
    if not train or not _is_side_table(train[0], options):
        return {}
    return {"labels": train} | ({"test_labels": test} if test else {})


def _is_side_table(path: Path, options: ReadOptions) -> bool:
    """Whether the file is a table of entities and one attribute, as opposed to triples."""
    options = ReadOptions(encoding=options.encoding)
    with translate_read_errors(path):
        if (file_format := detect_format(path, options)) is Format.DELIMITED:
            return DelimitedFile(path, (TRIPLES, LABELS), options).schema is LABELS
    return file_format is not Format.RDF


def _warn_about_unused_file(split: str, directory: Path) -> None:
    similar_files = [
        path
        for path in directory.glob("*")
        if re.search(_GRAPH_STEMS[split], path.name.lower()) and "negatives" not in path.name
    ]
    if similar_files:
        log.warning(
            "%s is not used. For it to be the %s set, name it %s.tsv.",
            *(min(similar_files), split, split),
        )


def _has_role(path: Path, role: str) -> bool:
    if not re.fullmatch(_FILE_NAMES[role], path.name):
        return False
    return path.is_file() or path.suffix.lower() in parquet.SUFFIXES


def find_role_files(role: str, directory: Path) -> list[Path]:
    """Returns the files in `directory` whose names fit `role`, such as "train" or "types"."""
    return sorted(path for path in directory.glob("*") if _has_role(path, role))


def _find_split_files(role: str, directory: Path) -> list[Path]:
    files = find_role_files(role, directory)
    if not all(re.search(_SHARD, path.name) for path in files):
        check_single_file(role, files)
    return files


def check_single_file(role: str, files: Sequence[Path]) -> None:
    """Raises `KgfastError` if several `files` have the same `role`."""
    if len(files) > 1:
        raise KgfastError(
            f"{files[0].parent} has two {role} files: {files[0].name} and {files[1].name}."
        )
