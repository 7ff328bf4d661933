"""File discovery: paths, globs, Parquet directories and URLs."""

import glob
import os
import re
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from steelyard._support.redaction import REDACTED, redact_url, redact_urls
from steelyard.exceptions import Option, OptionError
from steelyard.io.partitions import (
    PARQUET_SUFFIXES,
    Partition,
    check_no_transaction_log,
    list_parts,
    parse_partitions,
)

type Location = Path | str
"""A path, or a URL as a string."""
type Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A file, a glob, a directory of Parquet files or a URL, or several."""

STEM_PLACEHOLDER = "{stem}"
DATASET_PLACEHOLDER = "{dataset}"
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_SUFFIXES = (*PARQUET_SUFFIXES, ".root", *TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in TEXT_SUFFIXES))
_GRID_ATTEMPT = re.compile(r"(?i)(?<=\.root)\.\d+$")  # grid jobs append an attempt number: x.root.1
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_FIRST_BLOCK_BYTES = 1 << 22  # the size of the first request for a remote file, which a small file fits in


@dataclass(frozen=True)
class FileInfo:
    """The location of one input file, and the Hive partition that its path encodes."""

    path: Location
    """The path as the user wrote it, for messages and reports. A URL's credentials are redacted."""
    location: Location = field(repr=False)
    """The absolute path, or the URL with its credentials."""
    directory: Path | None = None
    """The absolute path of the Parquet directory that contains the file, if that was the input."""
    partition: Partition = field(default_factory=dict)
    """The Hive partition, such as era=2018, within `directory`."""
    parent_partition: Partition = field(default_factory=dict)
    """The Hive partition directly above the input. Its keys are columns only where they are named."""

    @property
    def suffix(self) -> str:
        return ".parquet" if self.directory else get_format_suffix(self.path)

    @property
    def stem(self) -> str:
        """The file name without its suffix. It starts with any partition, since a table's parts often share a name."""
        name = _get_name(self.path)
        stem = name[: len(name) - len(_match_suffix(name))]
        directories = (_get_parent_partition_path(self) / _get_subdirectory(self)).parts if self.directory else ()
        return "_".join([*(directory for directory in directories if "=" in directory), stem])

    @property
    def canonical_location(self) -> Location:
        """The location with symbolic links resolved, which is equal for all paths of one file."""
        return self.location if isinstance(self.location, str) else self.location.resolve()

    def read_fingerprint(self) -> str:
        """Return a string that changes when the file is modified."""
        if isinstance(self.location, str):
            with _open_file_system(self.location) as (system, path):
                metadata = system.info(path)
            return str([metadata.get(key) for key in ("size", "ETag", "Last-Modified", "LastModified", "mtime")])
        return read_fingerprint(self.location)

    @contextmanager
    def open_stream(self) -> Iterator[Any]:
        """Open the file as a seekable binary stream."""
        if isinstance(self.location, str):
            with (
                _open_file_system(self.location) as (system, path),
                system.open(path, "rb", cache_type="first", block_size=_FIRST_BLOCK_BYTES) as stream,
            ):
                yield stream
        else:
            with self.location.open("rb") as stream:
                yield stream


class FileInfos(tuple[FileInfo, ...]):
    """The result of `find_files`. `Dataset` takes it without searching again."""

    def __str__(self) -> str:
        return repr(str(self[0].path)) + (f" and {len(self) - 1} more" if len(self) > 1 else "")

    @property
    def inputs(self) -> list[str]:
        """Absolute paths and URLs from which `find_files` finds the same files. Only globs are expanded."""
        return list(dict.fromkeys(str(info.directory or info.location) for info in self))


def read_fingerprint(path: Path) -> str:
    """Return the size and the modification time of a local file."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def get_format_suffix(path: Location) -> str:
    """Return the lowercase suffix that selects a file's format."""
    if suffix := _match_suffix(_get_name(path)):
        return suffix
    raise ValueError(f"{path}: unknown format; the name must end in .parquet, .root, .csv, .tsv, .csv.gz or .tsv.gz")


def fill_placeholders(template: str, dataset_name: str, stem: str) -> str:
    """Return the path that `template` gives for one input file."""
    safe_name = re.sub(r"^\.|[^\w.+-]+", "_", dataset_name)  # prevents path traversal
    return template.replace(DATASET_PLACEHOLDER, safe_name).replace(STEM_PLACEHOLDER, stem)


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def find_files(files: Files) -> FileInfos:
    """Return the files in the order of `files`. Those of one glob or directory are sorted."""
    infos: dict[Location, FileInfo] = {}
    for pattern in [files] if isinstance(files, str | os.PathLike) else files:
        if not isinstance(pattern, str | os.PathLike):
            raise TypeError(f"files must be paths or URLs, got {type(pattern).__name__}")
        text = os.fspath(pattern).removeprefix("file://")  # only a path is protected from being overwritten
        matches = _find_remote_files(text) if is_url(text) else _find_local_files(Path(text).expanduser())
        if not matches:
            hint = ("; give the tree name separately, as ", Option("tree")) if ".root:" in text else ()
            raise OptionError(f"no file matches {redact_urls(text)}", *hint)
        for info in matches:
            if (location := info.canonical_location) in infos:
                raise ValueError(f"{info.path} is given twice, so its rows would count twice")
            infos[location] = info
    if not infos:
        raise ValueError("files is empty, so there is no file to read")
    return FileInfos(_add_partitions(list(infos.values())))


def _find_local_files(pattern: Path) -> list[FileInfo]:
    if pattern.exists() and not pattern.is_dir():
        return [FileInfo(pattern, pattern.absolute())]
    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    infos = []
    for path in matches:
        if path.is_dir():
            infos += [FileInfo(part, part.absolute(), path.absolute()) for part in list_parts(path)]
        else:
            infos.append(FileInfo(path, path.absolute()))
    check_no_transaction_log(path for path in matches if path.suffix.lower() in PARQUET_SUFFIXES)
    return infos


def _find_remote_files(url: str) -> list[FileInfo]:
    """Return the files that match `url`. Only * is a wildcard, since ? starts a query."""
    if "*" not in url.partition("?")[0]:
        return [FileInfo(redact_url(url), url)]
    with _open_file_system(url) as (system, pattern):
        paths = sorted(system.glob(pattern))
    prefix = url.removesuffix(pattern.lstrip("/"))  # what fsspec strips from the names: a protocol, and perhaps a host
    urls = [prefix + path.lstrip("/") for path in paths]
    return [FileInfo(redact_url(match), match) for match in urls]


@contextmanager
def _open_file_system(url: str) -> Iterator[tuple[Any, str]]:
    """Yield fsspec's file system for `url` and the path within it. No exception leaves the block with credentials."""
    try:
        import fsspec

        yield fsspec.url_to_fs(url)
    except Exception as error:
        message = _describe_remote_error(error)
        if message is None:
            raise
        if REDACTED in url:
            message += f"; a saved card has {REDACTED} for a URL's credentials, so give the complete URL again"
        try:
            raise ValueError(redact_urls(message))
        except ValueError as redacted_error:
            redacted_error.__context__ = None  # `from None` would only hide the original from the traceback
            raise


def _describe_remote_error(error: Exception) -> str | None:
    """Return the message to raise instead of `error`, or None if it may propagate unchanged."""
    if isinstance(error, ImportError):
        return f"a URL needs pip install 'steelyard[remote]', and its protocol's package: {error}"
    if isinstance(error, FileNotFoundError):  # fsspec reports a denied request or an unreachable server as this too
        return f"the URL cannot be opened: {error.__cause__ or 'there is no such file, or access is denied'}"
    if "range requests" in str(error):
        return "the server does not support range requests; to download the file, write simplecache:: before the URL"
    trace = "".join(traceback.format_exception(error))
    # A client library's exception may hold the request's headers, which no traceback shows.
    is_safe = isinstance(error, ValueError | MemoryError) and redact_urls(trace) == trace
    return None if is_safe else f"{type(error).__name__}: {error}"


def _get_name(path: Location) -> str:
    name = path.name if isinstance(path, Path) else unquote(path.partition("?")[0].rpartition("/")[2])
    return _GRID_ATTEMPT.sub("", name)


def _match_suffix(name: str) -> str:
    return next((suffix for suffix in _SUFFIXES if name.lower().endswith(suffix)), "")


def _get_subdirectory(info: FileInfo) -> Path:
    """Return the path from the input directory to the directory of the file."""
    return Path(info.location).parent.relative_to(info.directory) if info.directory else Path()


def _get_parent_partition_path(info: FileInfo) -> Path:
    """Return the consecutive directories such as era=2018 that end at the input directory, or above an input file."""
    file_path = info.location if isinstance(info.location, Path) else Path(str(info.path).partition("?")[0])
    if not info.directory and file_path.suffix.lower() not in PARQUET_SUFFIXES:
        return Path()
    directory = info.directory or file_path.parent
    names = list(takewhile(lambda name: "=" in name[1:], reversed(directory.parts)))
    return Path(*reversed(names))


def _add_partitions(infos: Sequence[FileInfo]) -> Iterator[FileInfo]:
    partitions = parse_partitions(list(map(_get_subdirectory, infos)))
    parent_partitions = parse_partitions(list(map(_get_parent_partition_path, infos)))
    # A file that lacks one of its directory's keys has a null there.
    null_partitions = defaultdict[Path | None, dict[str, None]](dict)
    for info, partition in zip(infos, partitions, strict=True):
        null_partitions[info.directory] |= dict.fromkeys(partition)
    for info, partition, parent_partition in zip(infos, partitions, parent_partitions, strict=True):
        yield replace(
            info, partition={**null_partitions[info.directory], **partition}, parent_partition=parent_partition
        )
