"""The reader of a table of margins."""

from typing import Any

import pyarrow as pa

from steelyard.data.columns import is_null
from steelyard.data.counts import get_decimal_mark
from steelyard.data.table import Table
from steelyard.data.targets import Margins
from steelyard.io.dataset import Dataset
from steelyard.io.locations import Files


def read_margins(files: Files | Dataset) -> Margins:
    """Read `Margins` from a table with the columns `feature`, `category` and `value`.

    Parameters
    ----------
    files : path, str, list of them, or Dataset
        The table. A `value` is the fraction, percentage or count of its category, or a mean if `category` is empty.

    Returns
    -------
    Margins
        The target, with one entry for each feature.
    """
    dataset = files if isinstance(files, Dataset) else Dataset(files)
    table = Table(dataset, "margins")
    columns = ("feature", "category", "value")
    table.load_columns(columns, dict.fromkeys(columns, True))
    if not table.n_rows:
        raise ValueError("the table of margins has no rows")
    margins: dict[str, dict[str | None, Any]] = {}
    values = _parse_values(dataset, table.get_raw_values("value").tolist())
    rows = zip(table.get_raw_values("feature"), table.get_raw_values("category"), values, strict=True)
    for row, (feature, category, value) in enumerate(rows):
        if is_null(feature):
            raise ValueError(f"margins name no feature in row {row}")
        entries = margins.setdefault(feature, {})
        key = None if is_null(category) else category
        if key in entries:
            raise ValueError(f"margins give {feature!r} a second mean, or the same category twice, in row {row}")
        entries[key] = value
    target = Margins({name: entries[None] if [*entries] == [None] else entries for name, entries in margins.items()})
    target.decimal_mark = get_decimal_mark(table)
    return target


def _parse_values(dataset: Dataset, cells: list[Any]) -> list[Any]:
    """Return percentages as strings, and the other cells as the numbers that the file's `csv` options parse."""
    percentages = [cell if "%" in str(cell) else None for cell in cells]
    others = pa.chunked_array([[None if text else cell for cell, text in zip(cells, percentages, strict=True)]])
    if others.type == pa.string():
        others = dataset.files[0].convert_column("value", others, "numbers", 0)
    return [text or number for text, number in zip(percentages, others.to_pylist(), strict=True)]
