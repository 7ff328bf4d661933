"""The interface of a `Dataset` for the layers below `io`, and the columns that a dataset adds to its rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from steelyard.data.names import Definitions

if TYPE_CHECKING:  # PyArrow and pydantic are slow to import
    import pyarrow as pa

    from steelyard.data.csv_options import CsvOptions

SCALE_COLUMN = "dataset scale"
DATASET_COLUMN = "dataset name"
EVENT_COLUMN = "dataset event"
HIDDEN_COLUMNS = (SCALE_COLUMN, DATASET_COLUMN, EVENT_COLUMN)
"""Columns that a dataset adds as needed. A table exposes them as `get_weights`, `dataset_names` and `event_ids`."""

DATASET_WEIGHT_COLUMN = "dataset weight"
"""The defined column that holds each dataset's weight, if the datasets of a sample have different weights."""


class DatasetProtocol(ABC):
    """A sample whose rows are in files."""

    datasets: Sequence[DatasetProtocol]
    weight: str | None
    """A column or an expression. It is "1" if a dataset has a scale and no weight."""
    declares_weight: bool
    """Whether any of the `datasets` has a `weight` argument."""
    objects: str | None
    define: Definitions
    csv: CsvOptions

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The columns of the first file, and those that its dataset's `defaults` and `define` add."""

    @staticmethod
    @abstractmethod
    def concat_datasets(datasets: Sequence[Any]) -> DatasetProtocol:
        """Concatenate the datasets into one sample, and raise `TypeError` if an element is no dataset."""

    @abstractmethod
    def inherit_options(
        self, define: Definitions, na: Sequence[str], objects: str | None, cut: str | None
    ) -> DatasetProtocol:
        """Return the same files with a fit's options as defaults. `cut` applies in addition to each dataset's cut."""

    @abstractmethod
    def require_columns(self, columns: Iterable[str]) -> None:
        """Raise `ValueError` unless every file has the inputs of `columns`, the weight and the cut. No row is read."""

    @abstractmethod
    def has_inputs(self, text: str) -> bool:
        """Return whether any of the `datasets` has the columns that a name or an expression reads, in any file."""

    @abstractmethod
    def list_input_columns(self, texts: Sequence[str]) -> Collection[str]:
        """Return the elements of `names` that these names and expressions read."""

    @abstractmethod
    def find_event_columns(self, names: Sequence[str]) -> list[str]:
        """With `objects`, return the names and expressions that have one value for each event."""

    @abstractmethod
    def declares_categories(self, name: str) -> bool:
        """Return whether `csv["text"]` or a file's dictionary type declares that a column is categorical."""

    @abstractmethod
    def read_columns(self, columns: Sequence[str], *, is_text: Mapping[str, bool]) -> pa.Table:
        """Read these names and expressions, and the weight, in one pass, for the rows that pass the cut.

        `is_text` maps the columns whose type a fitted model knows to whether they hold text.
        """


def to_dataset(rows: object) -> DatasetProtocol | None:
    """Return a dataset, or the concatenation of a list of datasets. Return None for any other rows."""
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], DatasetProtocol):
        return rows[0].concat_datasets(rows)
    return rows if isinstance(rows, DatasetProtocol) else None
