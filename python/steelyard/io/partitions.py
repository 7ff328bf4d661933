"""The files and the Hive partitions of Parquet directories, as `pyarrow.dataset` discovers them.

Each function imports `pyarrow.dataset` itself, since that imports pandas and a single file needs neither.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

type Partition = Mapping[str, int | float | str | None]

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_TRANSACTION_LOGS = {"Delta Lake": "_delta_log", "Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}
# Arrow's inference leaves int64 and floating-point values as strings. Longer numbers would lose digits.
_NUMBER_PATTERNS = {int: r"-?\d{1,18}", float: r"-?\d{1,15}(\.\d+)?"}


def list_parts(directory: Path) -> list[Path]:
    """Return the files of a Parquet directory in sorted order, and raise `ValueError` if one has another format."""
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    root = directory.resolve()
    dataset = ds.dataset(root, schema=pa.schema([]), filesystem=LocalFileSystem())  # with a schema, no file is opened
    parts = sorted(directory / Path(name).relative_to(root) for name in dataset.files)
    check_no_transaction_log(parts)
    if not parts:
        raise ValueError(f"{directory} is a directory with no Parquet file")
    for part in parts:
        if part.suffix.lower() not in PARQUET_SUFFIXES and not _has_parquet_signature(part):
            raise ValueError(
                f"{directory} is read as one Parquet table, but {part} is not a Parquet file; "
                f"select the files with a glob, such as '{directory / '*.root'}' or '{directory / '**/*.parquet'}'"
            )
    return parts


def check_no_transaction_log(paths: Iterable[Path]) -> None:
    """Raise `ValueError` if a path is within a table whose log decides which files hold its current rows."""
    parents = {path.parent for path in paths}
    directories = {ancestor for parent in map(Path.resolve, parents) for ancestor in (parent, *parent.parents)}
    for directory in directories:
        for table_format, log_pattern in _TRANSACTION_LOGS.items():
            if any(directory.glob(log_pattern)):
                raise ValueError(
                    f"{directory} is a table in {table_format} format (it has {log_pattern}), so its Parquet files "
                    "may hold deleted or overwritten rows; read it with that format's library, and pass or export "
                    "the result"
                )


def parse_partitions(directories: Sequence[Path]) -> list[Partition]:
    """Return the keys and values in each relative path. A key holds numbers if it does in every path, or else text."""
    names = (name for directory in directories for name in directory.parts if "=" in name)
    keys = dict.fromkeys(unquote(name.partition("=")[0]) for name in names)
    if not keys:
        return [{} for _ in directories]
    import pyarrow.dataset as ds

    partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    partitions = [ds.get_partition_keys(partitioning.parse(f"{path.as_posix()}/part")) for path in directories]
    for key in keys:
        _convert_numbers(key, [partition for partition in partitions if partition.get(key) is not None])
    return [{key: partition[key] for key in keys if key in partition} for partition in partitions]  # outermost first


def _convert_numbers(key: str, partitions: Sequence[dict[str, Any]]) -> None:
    for number_type, pattern in _NUMBER_PATTERNS.items():
        if all(re.fullmatch(pattern, partition[key]) for partition in partitions):
            for partition in partitions:
                partition[key] = number_type(partition[key])
            return


def _has_parquet_signature(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1"
