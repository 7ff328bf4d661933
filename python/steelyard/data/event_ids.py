"""The argument `event_id`: rows are one event if they are equal in all of its columns."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.columns import is_null
from steelyard.data.names import Name
from steelyard.data.sample import Sample, to_names

type EventId = Name | Sequence[Name] | None
"""One column or expression, or several."""


def to_event_names(event_id: object) -> tuple[Name, ...]:
    """Validate `event_id`, and return its names. None gives no names."""
    if not isinstance(event_id, str | Integral | list | tuple | None):
        raise TypeError(f"event_id must be a column's name or index, or a list of them, got {type(event_id).__name__}")
    names: Any = event_id
    return () if names in (None, (), []) else to_names(names, "event_id")


def find_event_names(samples: Sequence[Sample], event_id: object) -> tuple[Name, ...]:
    """Return the names in a fit's `event_id` if `samples` have them all. A subset would merge distinct events."""
    names = to_event_names(event_id)
    return names if all(sample.table.has_column(name) for sample in samples for name in names) else ()


def factorize_events(samples: Sequence[Sample], names: Sequence[Name]) -> NDArray[np.intp]:
    """Return an event index, counted from 0, for the rows of nonzero weight of all `samples`, in order."""
    for sample in samples:
        sample.table.load_columns(names)
    events, *other_columns = (_factorize_column(samples, name) for name in names)
    for codes in other_columns:  # both factors are below the row count, so the product does not overflow
        events = np.unique(events * len(codes) + codes, return_inverse=True)[1]
    return events


def to_integer_keys(numbers: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a distinct key for each number, which is the same in an integer type and in a floating-point type."""
    if numbers.dtype.kind != "f":
        return numbers.astype(np.uint64)
    floats = numbers.astype(np.float64)
    is_integer = (np.abs(floats) < 2.0**63) & (floats == np.rint(floats))
    integers = np.where(is_integer, floats, 0).astype(np.int64)
    return np.where(is_integer, integers, floats.view(np.int64)).view(np.uint64)


def _factorize_column(samples: Sequence[Sample], name: Name) -> NDArray[np.intp]:
    columns = [_read_identifiers(sample, name) for sample in samples]
    if all(column.dtype.kind in "iuf" for column in columns):  # NumPy would round a mix of these types to float64
        columns = list(map(to_integer_keys, columns))
    ids = np.concatenate(columns)
    return np.asarray(np.unique(ids.astype(str) if ids.dtype.kind == "O" else ids, return_inverse=True)[1])


def _read_identifiers(sample: Sample, name: Name) -> NDArray[Any]:
    column = sample.table.get_identifiers(name)[sample.nonzero_rows]
    values = np.asarray(column)
    is_missing = np.fromiter(map(is_null, values), bool) if values.dtype.kind == "O" else values != values
    is_missing |= np.ma.getmaskarray(column)
    if is_missing.any():
        row = np.arange(sample.table.n_rows)[sample.nonzero_rows][np.argmax(is_missing)]
        raise ValueError(
            f"{sample.table.describe_column(name)} must name every row's event, "
            f"got a missing value in row {sample.table.get_row_number(row)}"
        )
    return values
