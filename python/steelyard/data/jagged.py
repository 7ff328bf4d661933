"""Columns that hold a list in each row, such as the momenta of an event's muons.

Awkward is an optional dependency and PyArrow is slow to import, so expressions use this small NumPy-only container.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.times import get_time_zone

LIST_COLUMN_HINT = "index or reduce the list, as in x[0], max(x) or sum(x)"


@dataclass(frozen=True, eq=False)
class Jagged:
    """A column of lists: row i holds the next `counts[i]` of `values`, a NumPy array, an Arrow array or a `Jagged`."""

    counts: NDArray[np.integer]
    values: Any
    is_length_unknown: NDArray[np.bool_] | bool = False
    """True for the rows that were filtered by a mask with a null, which may or may not have selected its element."""

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The index in `values` at which each row starts, followed by the length of `values`."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.counts, out=offsets[1:])
        return offsets

    @property
    def row_indices(self) -> NDArray[np.intp]:
        """The row of each element of `values`."""
        return np.repeat(np.arange(len(self)), self.counts)

    def __getitem__(self, rows: NDArray[np.integer]) -> Jagged:
        selected = Jagged(self.counts[rows], None)
        shifts = np.repeat(self.offsets[rows] - selected.offsets[:-1], selected.counts)
        return Jagged(selected.counts, self.values[shifts + np.arange(len(shifts))])

    def flatten_lists(self) -> Jagged:
        """Concatenate each row's nested lists into one list."""
        if not isinstance(self.values, Jagged):
            return self
        counts = np.diff(self.values.offsets[self.offsets])
        return Jagged(counts, self.values.values).flatten_lists()

    def reduce_rows(self, ufunc: np.ufunc, elements: NDArray[Any]) -> NDArray[Any]:
        """Reduce `elements`, which are aligned with `values`, in each row. An empty row gives the identity, or 0."""
        nonempty_rows = np.flatnonzero(self.counts)
        result = np.full(len(self), ufunc.identity or 0, elements.dtype)
        result[nonempty_rows] = ufunc.reduceat(elements, self.offsets[nonempty_rows])
        return result


def apply_elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply `function` to the elements of operands that may be jagged. A flat column is broadcast over each list."""
    for lists in operands:
        if isinstance(lists, Jagged):
            elements = [broadcast_to_elements(operand, lists.counts) for operand in operands]
            return Jagged(lists.counts, apply_elementwise(function, *elements), lists.is_length_unknown)
    return function(*operands)


def broadcast_to_elements(column: Any, counts: NDArray[np.integer]) -> Any:
    """Broadcast a flat or jagged column to the elements of lists of length `counts`. A scalar is unchanged."""
    if not isinstance(column, Jagged):
        return column.repeat(counts) if np.ndim(column) else column
    if column.counts is not counts and not np.array_equal(column.counts, counts):
        row = np.argmax(column.counts != counts)
        raise ValueError(f"it pairs lists of different lengths, such as {counts[row]} and {column.counts[row]}")
    return column.values


def expand_to_objects(column: Any, counts: NDArray[np.integer], label: str, collection: str = "the rows") -> Any:
    """Return one value for each object, given the object `counts` of the events. A flat NumPy column is repeated.

    Errors call the column `label`, and the objects `collection`.
    """
    try:
        values = broadcast_to_elements(column, counts)
    except ValueError:
        raise ValueError(f"{label} holds lists of other objects than {collection}; {LIST_COLUMN_HINT}") from None
    if isinstance(values, Jagged):
        raise ValueError(f"{label} holds a list for each object of {collection}; {LIST_COLUMN_HINT}")
    return values


def iter_leaf_columns(form: Any, is_jagged: bool = False) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield the field path of each leaf column of an Awkward form, and whether that column is inside a list."""
    is_jagged = is_jagged or form.purelist_depth != 1
    while form.is_list or form.is_option or form.is_indexed:
        form = form.content
    if not form.is_record:
        yield (), is_jagged
        return
    for field in form.fields:
        for path, is_leaf_jagged in iter_leaf_columns(form.content(field), is_jagged):
            yield (field, *path), is_leaf_jagged


def is_list_type(dtype: Any) -> bool:
    """Return whether `dtype` is one of Arrow's list types."""
    import pyarrow as pa

    return bool(pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype))


def from_arrow(column: Any) -> Any:
    """Convert an Arrow column of lists to `Jagged`, in which a null list is empty. Any other column is unchanged."""
    import pyarrow.compute as pc

    if not is_list_type(column.type):
        return column
    counts = pc.list_value_length(column)
    counts = counts.fill_null(0) if counts.null_count else counts
    return Jagged(counts.to_numpy(), from_arrow(pc.list_flatten(column)))


def to_arrow(column: Any) -> Any:
    """Convert a flat or jagged column to a chunked Arrow array."""
    import pyarrow as pa

    if isinstance(column, Jagged):
        column = pa.ListArray.from_arrays(column.offsets, to_arrow(column.values).combine_chunks())
    elif zone := get_time_zone(column):
        naive = pa.array(column)
        column = naive.cast(pa.timestamp(naive.type.unit, zone))
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
