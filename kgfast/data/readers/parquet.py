"""Reads a Parquet file, or a directory of Parquet parts as Spark and DuckDB write them."""

from pathlib import Path

import pyarrow as pa

from kgfast.data.readers.adapters.frames import read_frame
from kgfast.data.readers.tables.table import RawTable

SUFFIXES = (".parquet", ".pq")


def find_parts(directory: Path) -> list[Path]:
    """Returns the parts in `directory` and in its Hive partitions, such as relation=knows/."""
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith(("_", ".")))
    parts = [path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file()]
    partitions = [path for path in paths if "=" in path.name and path.is_dir()]
    return parts + [part for partition in partitions for part in find_parts(partition)]


def read_parquet(path: Path, parts: list[Path] | None = None) -> RawTable:
    """`parts` are the files to read if `path` is a directory: by default, all."""
    import pyarrow.parquet as pq

    if not path.is_dir():
        return read_frame(pq.ParquetFile(path).read(), str(path))
    import pyarrow.dataset as ds

    parts = parts or find_parts(path)
    levels = [level for part in parts[:1] for level in part.relative_to(path).parent.parts]
    # Declared as strings, so that a partition's value such as 007 stays as written.
    keys = pa.schema([(level.partition("=")[0], pa.string()) for level in levels])
    files = [str(part) for part in parts]
    schema = pa.unify_schemas([*map(pq.read_schema, files), keys], promote_options="permissive")
    partitioning = ds.partitioning(keys, flavor="hive")
    dataset = ds.dataset(files, schema, partitioning=partitioning, partition_base_dir=str(path))
    return read_frame(dataset.to_table(), str(path))
