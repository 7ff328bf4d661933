"""Output files: their paths, their formats, and the checks before they are written."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from steelyard.exceptions import Option, OptionError
from steelyard.io.base import TableFile, WriteTable
from steelyard.io.locations import (
    DATASET_PLACEHOLDER,
    STEM_PLACEHOLDER,
    TEXT_SUFFIXES,
    fill_placeholders,
    get_format_suffix,
)
from steelyard.io.parquet import open_parquet_writer
from steelyard.io.text import open_text_writer

if TYPE_CHECKING:
    from steelyard.apply.batch_weights import BatchResult

ARROW_SUFFIX = ".arrow"

type OutputPlan = Mapping[Path, Sequence[TableFile]]
"""The input files of each output path, in order."""


def plan_outputs(template: Path, files: Sequence[TableFile]) -> OutputPlan:
    """Assign the files to one output, or to one for each dataset or file if `template` has that placeholder."""
    if get_format_suffix(template).startswith(TEXT_SUFFIXES) and files[0].options.objects:
        raise ValueError(f"{template} cannot hold a list of ratios for each event; write .parquet or .root")
    if STEM_PLACEHOLDER in str(template.parent):
        raise ValueError(f"{STEM_PLACEHOLDER} is allowed in the output's file name only, got {template}")
    is_per_dataset = DATASET_PLACEHOLDER in str(template)
    plan: dict[Path, list[TableFile]] = {}
    for file in files:
        output = Path(fill_placeholders(str(template), file.options.dataset_name, file.info.stem))
        inputs = plan.setdefault(output, [])
        if inputs:
            datasets_differ = inputs[0].options.dataset_name != file.options.dataset_name
            if STEM_PLACEHOLDER in template.name or (is_per_dataset and datasets_differ):
                hint = f"; put {DATASET_PLACEHOLDER} in its name" if datasets_differ and not is_per_dataset else ""
                raise ValueError(f"{inputs[0].path} and {file.path} would both be written to {output}{hint}")
        inputs.append(file)
    return plan


def get_friend_hint(plan: OutputPlan) -> str | None:
    """Return how to attach the outputs to their inputs as friend trees, if ROOT would reject them."""
    files = (file for output, inputs in plan.items() if get_format_suffix(output) == ".root" for file in inputs)
    return next((file.friend_hint for file in files if file.friend_hint), None)


def open_writer(
    path: Path, suffix: str, schema: pa.Schema, metadata: Mapping[str, str]
) -> AbstractContextManager[WriteTable]:
    """Open `path` in the format of `suffix`. The context's value appends one table to the file."""
    if suffix == ".root":
        from steelyard.io.root import open_root_writer  # it needs steelyard[root]

        return open_root_writer(path, schema, metadata)
    if suffix.startswith(TEXT_SUFFIXES):
        return open_text_writer(path, schema, metadata, suffix)
    if suffix == ARROW_SUFFIX:
        return _open_arrow_writer(path, schema)
    return open_parquet_writer(path, schema, metadata)


def tee_results(
    path: Path, suffix: str, results: Iterator[BatchResult], metadata: Mapping[str, str]
) -> Generator[BatchResult]:
    """Write the table of each result to `path` and yield the result, so that one pass can write several files."""
    first = next(results)
    with open_writer(path, suffix, first.table.schema, metadata) as write_table:
        for result in chain([first], results):
            write_table(result.table)
            yield result


@contextmanager
def _open_arrow_writer(path: Path, schema: pa.Schema) -> Iterator[WriteTable]:
    """Open an Arrow stream. It stores tables in their memory layout, so writing costs little more than a copy."""
    with pa.OSFile(str(path), "wb") as stream, pa.ipc.new_stream(stream, schema) as writer:

        def write_table(table: pa.Table) -> None:
            for batch in table.to_batches() or [pa.RecordBatch.from_pylist([], schema)]:
                writer.write_batch(batch)

        yield write_table


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Raise `ValueError` if an output is not writable, is an input under any name, or exists without `overwrite`."""
    for parent in {path.resolve().parent for path in outputs}:
        directory = next(ancestor for ancestor in (parent, *parent.parents) if ancestor.exists())
        if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
            raise ValueError(f"{directory} is not a writable directory; choose another output")
    existing = {_get_file_id(path): path for path in outputs if path.exists()}
    for file_id in map(_get_file_id, inputs):
        if file_id in existing:
            raise ValueError(f"{existing[file_id]} is an input, and is never overwritten; choose another output")
    for path in existing.values():
        if not path.is_file():
            raise ValueError(f"{path} exists and is not a regular file; choose another output")
        if not overwrite:
            raise OptionError(f"{path} exists; choose another output, or give ", Option("overwrite", True))


@contextmanager
def create_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. After the block, remove those that were created and are still empty."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):  # it is not empty
            for path in created:
                path.rmdir()


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and the inode, which are equal for all links to one file."""
    status = path.stat()
    return status.st_dev, status.st_ino
