"""The base class of the readers of every file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import pyarrow as pa

from steelyard.data.arrow_types import normalize_column, simplify_type
from steelyard.data.csv_options import CsvOptions
from steelyard.data.names import describe_missing_column, require_distinct_names
from steelyard.exceptions import Option, OptionError
from steelyard.io.locations import FileInfo, Location

type ColumnContent = Literal["numbers", "times", "text", "markers", "declared text"]
"""What a column holds in all files of a sample.

- "markers": only cells such as NA or none, which may be text or missing numbers.
- "text": one or two other words, which may still turn out to be missing-value markers among numbers.
- "declared text": any cell is valid.
"""

type WriteTable = Callable[[pa.Table], None]

# A batch is long enough to amortize the cost of each call, and a few batches fit in a few hundred megabytes.
DEFAULT_BATCH_SIZE = 1 << 22
_MAX_ROWS_PER_BATCH = 1 << 18


@dataclass(frozen=True)
class ReadOptions:
    """The options of a dataset that apply to one file. They go to a worker without the dataset's other files."""

    dataset_name: str = ""
    conditions: tuple[str, ...] = ()
    """The cut. With `objects` it is split, since each condition selects either events or objects."""
    define: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, bool | float | str] = field(default_factory=dict)
    objects: str | None = None
    weight_factor: float = 1.0
    """`scale / sum_of_weights`, negated if the dataset is subtracted."""
    batch_size: int = DEFAULT_BATCH_SIZE


class Leaf(NamedTuple):
    """The position of a column in a nested format."""

    key: str
    """The branch or field that stores the column."""
    members: tuple[str, ...]
    """The path to the column through the records of that branch or field."""
    is_jagged: bool


class TableFile(ABC):
    """A file whose column names are known. It keeps no handle open between reads, and can be pickled.

    Reading has two steps. `read_batches` decodes the file sequentially. `convert_column` and `copy_column` then convert
    one column of one batch, on any thread.
    """

    names: tuple[str, ...]
    leaves: Mapping[str, Leaf] = {}
    n_rows: int | None = None
    """None if the format does not store it."""
    declares_types = True
    options = ReadOptions()
    first_event_id = 0
    """The offset that makes the file's event ids distinct from those of the sample's other files."""
    trees: tuple[str, ...] = ()
    histograms: tuple[str, ...] = ()
    tree: str | None = None
    """The element of a ROOT file's `trees` that is read."""
    friend_hint: str | None = None
    """How to attach a friend tree to this file, if ROOT would reject one."""

    def __init__(self, info: FileInfo, csv: CsvOptions) -> None:
        self.info = info
        self.path = info.path
        self.csv = csv

    @abstractmethod
    def read_batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, pa.Array | None]]:
        """Yield `columns` in one or more batches, each with the mask of its empty rows, or None if it has none."""

    def is_jagged(self, column: str) -> bool:
        return column in self.leaves and self.leaves[column].is_jagged

    def get_owner(self, column: str) -> TableFile:
        """Return the file that stores `column`, which may be a friend of this file."""
        return self

    def describe_state(self) -> object:
        """Return a value whose `repr` changes if the file is modified or is read differently."""
        return self.info, str(self.info.location), self.info.read_fingerprint(), self.tree, self.csv

    def infer_contents(self, columns: Collection[str]) -> dict[str, ColumnContent]:
        """Return the content of each column that has a non-null value."""
        batch, _ = next(self.read_batches(list(columns)))
        types = {name: simplify_type(batch[name].type) for name in columns if batch[name].null_count < batch.num_rows}
        return {
            name: "declared text" if dtype == pa.string() else "times" if pa.types.is_temporal(dtype) else "numbers"
            for name, dtype in types.items()
        }

    def convert_column(
        self, name: str, stored: pa.ChunkedArray, content: ColumnContent, first_row: int
    ) -> pa.ChunkedArray:
        """Convert a column for computation. Times get one unit, so that those of all files can be concatenated."""
        return normalize_column(stored, as_text=content == "declared text")

    def copy_column(self, stored: pa.ChunkedArray, content: ColumnContent) -> pa.ChunkedArray:
        """Convert a column for an output, to a type that preserves every value."""
        return stored.cast(simplify_type(stored.type))

    def match_columns(self, name: str) -> list[str]:
        """Return the file's columns that `name` could refer to."""
        return [column for column in self._match_ignoring_case(name) if column == name]

    def find_column(self, name: str) -> str:
        """Return the file's name for a column, and raise `ValueError` unless exactly one column matches."""
        matches = self.match_columns(name)
        if not matches:
            raise OptionError(describe_missing_column(str(self.path), name, self.names), *self._get_header_hint())
        if len(matches) > 1:
            require_distinct_names([name] * len(matches), str(self.path))
        return matches[0]

    def _get_batch_row_count(self, columns: Sequence[str]) -> int:
        row_count = self.options.batch_size // (len(columns) or 1)
        return min(row_count or 1, _MAX_ROWS_PER_BATCH)

    def _get_header_hint(self) -> tuple[str | Option, ...]:
        return ()

    def _match_ignoring_case(self, name: str) -> list[str]:
        return self._names_by_casefold.get(name.casefold(), [])

    @cached_property
    def _names_by_casefold(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.names:
            groups.setdefault(name.casefold(), []).append(name)
        return groups


def make_columnless_table(row_count: int) -> pa.Table:
    return pa.table({"": pa.nulls(row_count)}).select([])


@contextmanager
def add_path_to_errors(path: Location) -> Iterator[None]:
    """Reraise any exception as a `ValueError` that names `path`. A corrupt file can fail anywhere in a decoder."""
    try:
        yield
    except MemoryError:
        raise
    except OptionError as error:
        raise OptionError(f"{path}: ", *error.args) from error
    except Exception as error:
        message = " ".join(str(error).split())[:600]
        raise ValueError(f"{path}: {message or type(error).__name__}") from error
