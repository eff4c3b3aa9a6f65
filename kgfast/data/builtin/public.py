"""Public data sets by name, downloaded once into a cache."""

import logging
import os
import re
import tarfile
from pathlib import Path
from typing import NamedTuple

from kgfast.data.graph import SPLITS
from kgfast.errors import KgfastError

log = logging.getLogger("kgfast")


class PublicSource(NamedTuple):
    """Where a data set is published.

    Attributes:
        url: a tar archive, or a template with {split} for one file per split.
        member: a template for a split's file in the archive; with `label_columns`, the graph file.
        sha256: the archive's checksum, if one is published.
        label_columns: for node classification, the titles of the entity and label columns.
    """

    url: str
    member: str | None = None
    sha256: str | None = None
    label_columns: tuple[str, str] | None = None


_CONVE = "https://github.com/TimDettmers/ConvE/raw/master"
_EVEREST = "https://everest.hds.utc.fr/lib/exe/fetch.php?media=en:"
_CODEX = "https://raw.githubusercontent.com/tsafavi/codex/master/data/triples"

DATA_SETS = {
    "fb15k-237": PublicSource(
        f"{_CONVE}/FB15k-237.tar.gz",
        "{split}.txt",
        "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8",
    ),
    "wn18rr": PublicSource(
        f"{_CONVE}/WN18RR.tar.gz",
        "{split}.txt",
        "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060",
    ),
    "wn18": PublicSource(f"{_EVEREST}wordnet-mlj12.tar.gz", "wordnet-mlj12-{split}.txt"),
    "fb15k": PublicSource(f"{_EVEREST}fb15k.tgz", "freebase_mtr100_mte100-{split}.txt"),
    "yago3-10": PublicSource(
        f"{_CONVE}/YAGO3-10.tar.gz",
        "{split}.txt",
        "9a3bdd5fd08c064bd4b9ffdbe972f37ba0b8799f4e9f868ff70f5d2f5331fb92",
    ),
    **{f"codex-{size}": PublicSource(f"{_CODEX}/codex-{size}/{{split}}.txt") for size in "sml"},
    **{
        name: PublicSource(
            f"https://data.dgl.ai/dataset/{name}.tgz", f"{name}_stripped.nt.gz", None, columns
        )
        for name, columns in (
            ("aifb", ("person", "label_affiliation")),
            ("mutag", ("bond", "label_mutagenic")),
            ("bgs", ("rock", "label_lithogenesis")),
            ("am", ("proxy", "label_cateogory")),  # as it is published
        )
    },
}


def find_data_set_name(name: str) -> str | None:
    """Returns the key in DATA_SETS that equals `name` but for letter case, - and _, or None."""
    normalized = re.sub("[-_]", "", name.lower())
    return next((key for key in DATA_SETS if key.replace("-", "") == normalized), None)


def fetch_data_set(name: str) -> dict[str, Path]:
    """Downloads `name`, a key of DATA_SETS, to KGFAST_CACHE or the user's cache if necessary.

    Returns:
        The file of each split, and of any "labels" and "test_labels".
    """
    import pooch

    url, member, sha256, label_columns = DATA_SETS[name]
    directory = Path(os.environ.get("KGFAST_CACHE") or pooch.os_cache("kgfast")) / name
    pooch.get_logger().setLevel(logging.WARNING)

    def download_file(file_url: str, file_name: str) -> Path:
        if not (directory / file_name).exists():
            log.info("Downloading %s to %s", file_url, directory)
        return Path(pooch.retrieve(file_url, sha256, file_name, directory))

    try:
        if member is None:
            return {
                split: download_file(url.format(split=split), f"{split}.txt") for split in SPLITS
            }
        role_files = {split: (member.format(split=split), f"{split}.txt") for split in SPLITS}
        if label_columns:
            role_files = {
                "train": (member, "graph.nt.gz"),
                "labels": ("trainingSet.tsv", "train.tsv"),
                "test_labels": ("testSet.tsv", "test.tsv"),
            }
        files = {role: directory / file_name for role, (_, file_name) in role_files.items()}
        if not all(path.exists() for path in files.values()):
            with tarfile.open(download_file(url, "archive.tar.gz")) as archive:
                # Only these three members are read, so an archive cannot choose where to write.
                members = {Path(entry.name).name: entry for entry in archive if entry.isfile()}
                for role, path in files.items():
                    content = archive.extractfile(members[role_files[role][0]])
                    assert content is not None
                    temporary_path = path.with_suffix(f".{os.getpid()}")
                    temporary_path.write_bytes(content.read())
                    if label_columns and role != "train":
                        _keep_columns(temporary_path, label_columns)
                    temporary_path.replace(path)
        return files
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError) as error:
        (directory / "archive.tar.gz").unlink(missing_ok=True)
        raise KgfastError(
            f"Cannot fetch {name} from {url}: {error}. If you have its files, give their directory."
        ) from error


def _keep_columns(path: Path, titles: tuple[str, str]) -> None:
    """Rewrites a label file as entity and label, whichever columns its publisher had them in."""
    header, *rows = (line.split("\t") for line in path.read_text("utf-8").splitlines() if line)
    entity, label = map(header.index, titles)
    lines = ["entity\tlabel", *(f"{row[entity]}\t{row[label]}" for row in rows)]
    path.write_text("\n".join(lines), "utf-8")
