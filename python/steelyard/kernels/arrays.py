"""The array types that the C++ core reads in place, with conversion, validation, row selection and row hashing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steelyard._core import row_hashes
from steelyard._support.runtime import get_thread_count

type FloatArray = NDArray[np.floating[Any]]
"""Aligned float32 or float64 in native byte order, with any strides."""
type Float64Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type IntegerArray = NDArray[np.integer[Any]]
type HashArray = NDArray[np.uint64]
type Columns = FloatArray | Sequence[FloatArray]
"""A (rows, columns) array in any memory order, or a list of 1-D arrays of equal length."""

_NATIVE_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_BLOCK_ELEMENTS = 1 << 16  # 512 KiB of float64, which fits in the L2 cache
_HASH_SEARCH_NS = 20  # per binary search


def to_float_array(values: ArrayLike, name: str) -> FloatArray:
    """Convert `values` to an array that the core can read, copying only if necessary. Masked elements become NaN."""
    if type(values) is np.ndarray and values.dtype in _NATIVE_DTYPES and values.flags.aligned:
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    dtype = np.float32 if array.dtype.kind == "f" and array.dtype.itemsize <= 4 else np.float64
    try:
        floats: FloatArray = np.require(array, dtype, "A")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from None
    if isinstance(values, np.ma.MaskedArray):
        return np.where(values.mask, dtype("nan"), floats)
    return floats


def to_float_vector(values: ArrayLike, name: str) -> FloatArray:
    """Convert `values` with `to_float_array`, and raise `ValueError` unless the result is 1-D."""
    vector = to_float_array(values, name)
    if vector.ndim != 1:
        raise ValueError(f"{name} must hold one number per row, got shape {vector.shape}")
    return vector


def require_finite(values: FloatArray, name: str) -> None:
    """Raise `ValueError` for the first NaN or infinity. Kernels call this only after a sum was not finite."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row = np.argmin(is_finite)
        raise ValueError(f"{name} must be finite, got {values[row]} in row {row}")


def get_shape(columns: Columns) -> tuple[int, int]:
    """Return the row count and the column count. A 1-D array is one column."""
    if isinstance(columns, np.ndarray):
        return len(columns), columns.shape[1] if columns.ndim > 1 else 1
    return len(columns[0]) if columns else 0, len(columns)


def iter_row_blocks(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Yield cache-sized row ranges, so that NumPy can process a table without a full copy."""
    block_size = max(256, _BLOCK_ELEMENTS // max(1, n_columns))
    for start in range(0, n_rows, block_size):
        yield slice(start, min(start + block_size, n_rows))


def take_rows(columns: Columns, rows: slice | IntegerArray) -> FloatArray:
    """Return the selected rows as a 2-D array. If `columns` is a list, it must not be empty."""
    if not isinstance(columns, np.ndarray):
        return np.array([column[rows] for column in columns]).T
    return columns[rows] if columns.ndim == 2 else columns[rows, None]


def find_run_starts(sorted_values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the mask of the first element of each run of equal values."""
    is_start = np.ones(len(sorted_values), bool)
    is_start[1:] = sorted_values[1:] != sorted_values[:-1]
    return is_start


def hash_rows(columns: Columns, n_jobs: int | None = 1) -> HashArray:
    """Hash each row. The hashes depend only on the values, not on their dtype or on the memory layout."""
    row_count, column_count = get_shape(columns)
    return row_hashes.hash_rows(columns, get_thread_count(n_jobs, row_count * column_count))


def make_hash_set(hashes: HashArray) -> NDArray[np.int32]:
    """Return the distinct upper 32 bits of `hashes`, in ascending order."""
    upper_bits = np.sort((hashes.view(np.int64) >> 32).astype(np.int32))
    return upper_bits[find_run_starts(upper_bits)]


def find_in_hash_set(hashes: HashArray, hash_set: NDArray[np.int32], n_jobs: int | None = 1) -> NDArray[np.bool_]:
    """Return whether each hash is in a result of `make_hash_set`. The false-positive rate is its size / 2^32."""
    return row_hashes.find_hashes(hashes, hash_set, get_thread_count(n_jobs, len(hashes) * _HASH_SEARCH_NS))
