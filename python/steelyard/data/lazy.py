"""Dask arrays and frames, one partition at a time. Dask is imported only for a Dask input."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import batched
from numbers import Real
from typing import Any

import numpy as np

from steelyard._support.cluster import warn_without_workers
from steelyard.data.columns import to_raw_column
from steelyard.data.names import Definitions, Name, list_source_columns, resolve_table_names
from steelyard.data.table import Rows

_FAN_IN = 8  # results joined by one task
_UNORDERED_STEPS = ("DiskShuffle", "P2PShuffle", "HashJoinP2P")
_WEIGHT_COLUMN = "steelyard weight"


def is_lazy(rows: Rows) -> bool:
    """Return whether `rows` is a Dask array, frame or series, or a dict of Dask arrays."""
    arrays = rows.values() if isinstance(rows, dict) else [rows]
    return any(hasattr(type(array), "__dask_graph__") for array in arrays)


def has_numeric_dtypes(rows: Rows) -> bool:
    """Return whether the declared type of every column is Boolean, integer or floating-point."""
    columns = rows.values() if isinstance(rows, Mapping) else [rows]
    dtypes = [
        dtype for column in columns for dtype in np.ravel(getattr(column, "dtypes", getattr(column, "dtype", "")))
    ]
    return all(getattr(dtype, "kind", "O") in "biuf" for dtype in dtypes)


def map_rows(
    function: Callable[[Rows, Any], Any],
    rows: Rows,
    prior: Any = None,
    *,
    columns: Sequence[Name] | None = None,
    definitions: Definitions | None = None,
) -> Any:
    """Return the lazy result of `function(partition, its prior)`, which gives one number for each row.

    A frame gives a series with the same index, and an array gives an array. If `columns` names all that `function`
    reads besides the prior, through these `definitions`, a frame's other columns are never loaded.
    """
    import dask
    import dask.array as da

    arrays = rows.values() if isinstance(rows, Mapping) else [rows]
    if any(type(array).__module__.startswith("dask_awkward") for array in arrays):
        raise TypeError("rows must not be a dask-awkward array; compute() it, or open NanoEvents with mode='virtual'")
    rows, prior = select_frame_columns(rows, prior, columns, definitions)
    delayed_function = dask.delayed(function, traverse=False)  # the graph holds one copy for all partitions
    if _is_frame(rows):
        return rows.map_partitions(_call_on_frame, prior, delayed_function, meta=(None, "f8"), enforce_metadata=False)
    lengths, pairs = _split_arrays(rows, prior)
    call = dask.delayed(operator.call)
    blocks = [
        da.from_delayed(call(delayed_function, *pair), (n,), np.float64) for n, pair in zip(lengths, pairs, strict=True)
    ]
    return da.concatenate(blocks, allow_unknown_chunksizes=True)


def reduce_rows[Total](
    function: Callable[[Rows, Any], Total],
    rows: Rows,
    weight: Any = None,
    *,
    combine: Callable[[Total, Total], Total] = operator.add,
    columns: Sequence[Name] | None = None,
) -> Total:
    """Compute `function(partition, its weight)` for every partition, and combine the results, in a fixed order."""
    import dask

    rows, weight = select_frame_columns(rows, weight, columns)
    pairs = [(part, weight) for part in rows.to_delayed()] if _is_frame(rows) else _split_arrays(rows, weight)[1]
    return combine_results([dask.delayed(operator.call)(function, *pair) for pair in pairs], combine)


def combine_results[Total](
    results: Sequence[Any], combine: Callable[[Total, Total], Total], *, fan_in: int = _FAN_IN, scheduler: Any = None
) -> Total:
    """Compute delayed results and combine them in a tree, in a fixed order."""
    import dask

    while len(results) > 1:
        results = [dask.delayed(reduce)(combine, group) for group in batched(results, fan_in, strict=False)]
    client = getattr(dask.base.get_scheduler(scheduler=scheduler), "__self__", None)  # None for a local scheduler
    with warn_without_workers(client):
        total: Total = results[0].compute(scheduler=scheduler)
    return total


def is_lazy_frame(rows: Rows) -> bool:
    return _is_frame(rows) and rows.ndim == 2


def has_unordered_shuffle(frame: Rows) -> bool:
    """Return whether the frame's plan moves rows between partitions in whatever order they arrive, as `merge` does."""
    return any(type(step).__name__ in _UNORDERED_STEPS for step in frame.optimize(fuse=False).expr.walk())


def _is_frame(rows: Rows) -> bool:
    return hasattr(type(rows), "map_partitions")


def select_frame_columns(
    rows: Rows, prior: Any, columns: Sequence[Name] | None, definitions: Definitions | None = None
) -> tuple[Rows, Any]:
    """Return `rows` with only the columns that `columns` and `prior` read, and `prior` as the result holds it."""
    rows, prior = _attach_weight(rows, prior)
    if columns is None or not (isinstance(rows, Mapping) or is_lazy_frame(rows)):
        return rows, prior
    available = list(rows if isinstance(rows, Mapping) else rows.columns)
    expressions = [*columns, *([prior] if isinstance(prior, str) else [])]
    names = (
        list_source_columns(resolve_table_names(expressions, available, definitions or {}, "rows").values())
        or available[:1]
    )
    return {name: rows[name] for name in names} if isinstance(rows, Mapping) else rows[names], prior


def _is_per_row(weight: Any) -> bool:
    return not (weight is None or isinstance(weight, str | Real))


def _attach_weight(rows: Rows, weight: Any) -> tuple[Rows, Any]:
    """Add a series of weights to a frame as a column. Otherwise Dask's optimizer may partition the two differently."""
    if not (_is_frame(rows) and _is_per_row(weight)):
        return rows, weight
    if not (_is_frame(weight) and weight.npartitions == rows.npartitions):
        raise TypeError(
            "the weights of a Dask frame must be a column name, a number or a Dask series with the same partitions, "
            f"got {type(weight).__name__}"
        )
    frame = rows if rows.ndim == 2 else rows.to_frame()
    return frame.assign(**{_WEIGHT_COLUMN: weight}), _WEIGHT_COLUMN


def _split_arrays(rows: Rows, weight: Any) -> tuple[tuple[float, ...], list[tuple[Any, Any]]]:
    """Return the row count of each block of complete rows, and its delayed (rows, weight)."""
    import dask.array as da

    first = next(filter(is_lazy, rows.values())) if isinstance(rows, Mapping) else rows
    lengths = da.asarray(first).chunks[0]

    def split_blocks(values: Any, label: str) -> list[Any]:
        array = da.asarray(values if is_lazy(values) else np.asarray(to_raw_column(values, label)))
        if np.isnan(sum(lengths)) or np.isnan(array.shape[0]):
            if array.numblocks[0] != len(lengths):
                raise ValueError(f"{label} must have {len(lengths)} chunks like the rows, got {array.numblocks[0]}")
        elif array.shape[0] != sum(lengths):
            raise ValueError(f"{label} must have {sum(lengths)} entries, one per row, got {array.shape[0]}")
        else:
            array = array.rechunk({0: lengths})
        return list(array.rechunk(dict.fromkeys(range(1, array.ndim), -1)).to_delayed().ravel())

    if isinstance(rows, Mapping):
        by_column = [split_blocks(values, f"column {name!r}") for name, values in rows.items()]
        blocks = [dict(zip(rows, block, strict=True)) for block in zip(*by_column, strict=True)]
    else:
        blocks = split_blocks(rows, "rows")
    weights = split_blocks(weight, "weights") if _is_per_row(weight) else [weight] * len(blocks)
    return lengths, list(zip(blocks, weights, strict=True))


def _call_on_frame(rows: Rows, weight: Any, function: Callable[[Rows, Any], Any]) -> Any:
    import pandas as pd

    return pd.Series(function(rows, weight), index=rows.index, dtype="f8")
