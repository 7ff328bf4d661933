"""Convert one column of a user's table, from any library, to floats or to categories."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow, is_into_series, is_polars_series
from numpy.typing import NDArray

from steelyard.data.expressions import ColumnValues
from steelyard.data.jagged import LIST_COLUMN_HINT, Jagged, apply_elementwise, from_arrow, is_list_type
from steelyard.data.times import convert_arrow_to_numpy, convert_time_objects
from steelyard.kernels.arrays import FloatArray, to_float_array

type ColumnType = Literal["float", "integer", "bool", "text", "category", "coded", "datetime", "timedelta"]
"""The type of an input column. A categorical type is "category" if it holds strings and "coded" if it holds numbers."""

_TYPE_BY_DTYPE_CODE: dict[str, ColumnType] = {
    "i": "integer",
    "u": "integer",
    "b": "bool",
    "M": "datetime",
    "m": "timedelta",
}


@dataclass(frozen=True)
class CategoricalColumn:
    """A column of strings: row i holds `values[codes[i]]`. Code -1 is a null or an empty string."""

    codes: NDArray[np.intp]
    values: tuple[str, ...]


class _DictionaryColumn:
    """A dictionary-encoded input column: row i holds `values[codes[i]]`. None is appended to `values`, for code -1."""

    def __init__(self, codes: NDArray[np.integer], values: Iterable[Any], *, is_categorical: bool = False) -> None:
        self.codes = codes.astype(np.intp, copy=False)
        self.values = np.fromiter([*values, None], object)
        self.is_categorical = is_categorical


type RawColumn = NDArray[Any] | _DictionaryColumn
"""A column in its input type. An array is masked, NaN, NaT or None where it is null."""


def to_raw_column(values: Any, label: str) -> RawColumn:
    """Convert an array, a list or a series to a `RawColumn`. Errors call it `label`."""
    if not isinstance(values, np.ndarray):
        values = _convert_series(values, label) if is_series(values) else to_ndarray(values, label)
        if isinstance(values, _DictionaryColumn):
            return values
    array: NDArray[Any] = values
    if array.ndim != 1:
        raise ValueError(f"{label} must hold one value per row, got shape {array.shape}")
    return _normalize_objects(array, label) if array.dtype == object else array


def to_ndarray(values: Any, label: str) -> NDArray[Any]:
    """Convert lists or another array-like. Numbers beside strings stay numbers, which NumPy would make strings."""
    try:
        array = np.asanyarray(values)
    except ValueError:
        raise ValueError(f"{label} must hold one value per row and column, got rows of unequal length") from None
    is_inferred_string = array.dtype.kind in "SU" and not hasattr(values, "__array__")
    return np.array(values, object) if is_inferred_string else array


def is_series(values: Any) -> bool:
    """Return whether `values` is one column of pandas, Polars, Arrow, Awkward, or another library of Narwhals."""
    return _is_arrow(values) or _is_pandas(values) or is_awkward(values) or is_into_series(values)


def is_awkward(values: Any) -> bool:
    return isinstance(values, getattr(sys.modules.get("awkward"), "Array", ()))


def to_column_values(values: Any, label: str) -> ColumnValues:
    """Convert a column for use in expressions: to a NumPy array, or to `Jagged` if it holds a list in each row."""
    if is_awkward(values) or _is_arrow(values) or (is_polars_series(values) and values.dtype.is_nested()):
        values = from_arrow(_to_arrow(values))
    elif getattr(values, "ndim", None) == 2:
        values = Jagged(np.full(len(values), values.shape[1]), np.asanyarray(values).ravel())
    elif _has_python_lists(values):
        import pyarrow as pa

        values = from_arrow(pa.array(values, from_pandas=True))
    column: ColumnValues = apply_elementwise(lambda flat: decode_column(to_raw_column(flat, label)), values)
    return column


def convert_column(values: RawColumn, label: str) -> FloatArray | CategoricalColumn:
    """Convert a column to floats or categories. Nulls become NaN, and times seconds. Native floats are not copied."""
    if isinstance(values, _DictionaryColumn):  # only the distinct values are converted
        entries = [value if isinstance(value, Real | bytes | None) else _to_label(value) for value in values.values]
        dictionary = _convert_objects(entries, label)
        if isinstance(dictionary, CategoricalColumn):
            return CategoricalColumn(dictionary.codes[values.codes], dictionary.values)
        return dictionary[values.codes]
    kind = values.dtype.kind
    if kind in "biufc":
        return to_float_array(values, label)
    if kind in "Mm":
        return _to_seconds(values)
    if kind == "O" or hasattr(values.dtype, "na_object"):
        return _convert_objects(values.tolist(), label)
    if kind in "SUT":
        distinct, codes = np.unique(np.asarray(values), return_inverse=True)
        codes[np.ma.getmaskarray(values)] = -1
        return convert_column(_DictionaryColumn(codes, distinct.tolist()), label)
    raise TypeError(f"{label} must hold one number or one string per row, got {values.dtype}")


def to_column(values: Any, label: str) -> FloatArray | CategoricalColumn:
    """Convert an array, a list or a series to floats or categories. Errors call it `label`."""
    return convert_column(to_raw_column(values, label), label)


def to_numeric_column(values: Any, label: str) -> FloatArray:
    """Convert an array, a list or a series of numbers to floats. Errors call it `label`."""
    return require_numbers(to_column(values, label), label)


def require_numbers(column: FloatArray | CategoricalColumn, label: str) -> FloatArray:
    if isinstance(column, CategoricalColumn):
        raise TypeError(f"{label} must hold numbers, got text such as {column.values[:3]}")
    return column


def decode_column(values: RawColumn) -> NDArray[Any]:
    """Return a column as a NumPy array of its input type. Dictionary-encoded values become objects."""
    return values.values[values.codes] if isinstance(values, _DictionaryColumn) else values


def get_column_type(raw: RawColumn, converted: FloatArray | CategoricalColumn) -> ColumnType:
    """Return the type of an input column, given the column before and after `convert_column`."""
    is_categorical = isinstance(raw, _DictionaryColumn) and raw.is_categorical
    if isinstance(converted, CategoricalColumn):
        return "category" if is_categorical else "text"
    if isinstance(raw, np.ndarray):
        return _TYPE_BY_DTYPE_CODE.get(raw.dtype.kind, "float")
    return "coded" if is_categorical else "float"


def is_null(value: Any) -> bool:
    """Return whether an object is None, NaN, NaT or pandas' NA."""
    return (
        value is None
        or value is getattr(get_pandas(), "NA", None)
        or (isinstance(value, Real | Decimal | date) and value != value)
    )


def _is_arrow(values: Any) -> bool:
    return bool((pa := get_pyarrow()) and isinstance(values, (pa.ChunkedArray, pa.Array)))


def _is_pandas(values: Any) -> bool:
    return bool((pd := get_pandas()) and isinstance(values, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)))


def _is_interval(value: Any) -> bool:
    return isinstance(value, getattr(get_pandas(), "Interval", ()))


def _find_first_value(values: Iterable[Any]) -> Any:
    return next((value for value in values if not is_null(value)), None)


def _has_python_lists(values: Any) -> bool:
    is_object_array = (isinstance(values, np.ndarray) or _is_pandas(values)) and values.dtype.kind == "O"
    return (is_object_array or isinstance(values, list)) and isinstance(_find_first_value(values), list | np.ndarray)


def _convert_series(series: Any, label: str) -> RawColumn:
    """Convert a series through Arrow, unless it is backed by NumPy, is a pandas categorical or holds Python objects."""
    if _is_pandas(series):
        pd = get_pandas()
        if isinstance(series.dtype, (np.dtype, pd.IntervalDtype, pd.PeriodDtype, pd.SparseDtype)):
            return series.to_numpy()  # type: ignore[no-any-return]
        if isinstance(series.dtype, pd.CategoricalDtype):
            return _DictionaryColumn(pd.Categorical(series).codes, series.dtype.categories, is_categorical=True)
        series = pd.Series(series, copy=False)
    elif is_polars_series(series) and series.dtype.is_object():
        return series.to_numpy()
    return _convert_arrow(_to_arrow(series), label)


def _to_arrow(series: Any) -> Any:
    if _is_arrow(series):
        return series
    if is_awkward(series):
        return sys.modules["awkward"].to_arrow(series, extensionarray=False)
    if is_polars_series(series):
        return (series.cast(float) if series.dtype == get_polars().Int128 else series).to_arrow()
    return nw.from_native(series, series_only=True).to_arrow()


def _convert_arrow(column: Any, label: str) -> RawColumn:
    """Convert an Arrow column. Times are in UTC, and keep their zone as metadata."""
    import pyarrow as pa

    dtype = column.type
    is_categorical = pa.types.is_dictionary(dtype)
    if is_categorical or dtype in (pa.string(), pa.large_string(), pa.string_view()):
        encoded = column if is_categorical else column.cast(pa.large_string()).dictionary_encode()
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        codes = encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return _DictionaryColumn(codes, encoded.dictionary.to_pylist(), is_categorical=is_categorical)
    if pa.types.is_nested(dtype):
        hint = f"; {LIST_COLUMN_HINT}" if is_list_type(dtype) else ""
        raise TypeError(f"{label} must hold one number or one string per row, got {dtype}{hint}")
    if column.null_count and (pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)):
        filled = column.fill_null(pa.scalar(0).cast(dtype))
        return np.ma.masked_array(convert_arrow_to_numpy(filled), convert_arrow_to_numpy(column.is_null()))
    if pa.types.is_decimal(dtype):
        from steelyard.data.arrow_types import convert_decimals

        column = convert_decimals(column)
    return convert_arrow_to_numpy(column)


def _normalize_objects(objects: NDArray[Any], label: str) -> NDArray[Any]:
    """Convert an array of Python dates, durations, decimals or bytes. Any other objects are unchanged."""
    match _find_first_value(objects):
        case bytes():
            return np.fromiter(map(_normalize_value, objects), object)
        case Decimal():
            return to_float_array(np.fromiter(map(_normalize_value, objects), object), label)
        case date() | timedelta():
            try:
                return convert_time_objects(objects)
            except (TypeError, ValueError) as error:
                raise TypeError(f"{label} mixes times with other values: {error}") from None
    return objects


def _to_seconds(times: NDArray[Any]) -> FloatArray:
    """Convert durations, or times since 1970. The integer part is split off, so that every unit gives one float."""
    times = np.ma.filled(times, np.array("NaT", times.dtype).flat[0])
    integer_part = times.astype(f"{times.dtype.kind}8[s]")
    seconds: FloatArray = integer_part.astype(np.int64) + (times - integer_part) / np.timedelta64(1, "s")
    return seconds


def _to_label(value: Any) -> str:
    """Format a category that is not a number, such as an interval of `pandas.cut`."""
    if _is_interval(value) and isinstance(value.left, Real):  # pandas converts integer limits to floats beside a NaN
        value = type(value)(float(value.left), float(value.right), value.closed)
    return str(value)


def _normalize_value(value: Any) -> Any:
    """Return None for a null or an empty string, a string for bytes or an interval, and otherwise `value`."""
    if isinstance(value, bytes | str):
        return (value.decode() if isinstance(value, bytes) else value) or None
    if _is_interval(value):
        return _to_label(value)
    return None if is_null(value) else value


def _convert_objects(values: list[Any], label: str) -> FloatArray | CategoricalColumn:
    # The type tests save a function call for each common value.
    values = [
        value if type(value) in (float, int) or (type(value) is str and value) else _normalize_value(value)
        for value in values
    ]
    string_row = next((row for row, value in enumerate(values) if isinstance(value, str)), None)
    if string_row is None:
        return to_float_array(np.fromiter(values, object, len(values)), label)
    code_by_string: dict[str, int] = {}
    codes = np.full(len(values), -1, np.intp)
    for row, value in enumerate(values):
        if isinstance(value, str):
            codes[row] = code_by_string.setdefault(value, len(code_by_string))
        elif value is not None and value == value:
            raise TypeError(
                f"{label} mixes text ({values[string_row]!r} in row {string_row}) "
                f"with other values ({value!r} in row {row})"
            )
    return CategoricalColumn(codes, tuple(code_by_string))
