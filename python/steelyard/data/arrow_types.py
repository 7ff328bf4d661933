"""The Arrow types that columns are converted to before any computation."""

import pyarrow as pa
import pyarrow.compute as pc

_MAX_EXACT_POWER = 22  # float64 represents every power of ten up to this
_MAX_RECOVERABLE = 1e14  # Arrow's cast errs by far less than 0.5 in an unscaled decimal below this


def normalize_column(column: pa.ChunkedArray, *, as_text: bool) -> pa.ChunkedArray:
    """Convert times to microseconds in their zone, and decimals to floats, or to strings if `as_text`."""
    dtype = simplify_type(column.type)
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return column.cast(pa.timestamp("us", getattr(dtype, "tz", None)), safe=False)
    if pa.types.is_decimal(dtype):
        return column.cast(pa.string()) if as_text else convert_decimals(column.cast(dtype))
    return column.cast(dtype)


def convert_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the float64 nearest to each decimal, so that 0.35 equals the literal 0.35.

    Arrow's cast can be off by an ulp. Division of exact floats is correctly rounded, and so is parsing, which is slow.
    """
    factor = 10.0**column.type.scale
    unscaled = pc.round(pc.multiply(column.cast(pa.float64()), factor))
    max_magnitude = pc.max(pc.abs(unscaled)).as_py() or 0
    if 0 <= column.type.scale <= _MAX_EXACT_POWER and max_magnitude < _MAX_RECOVERABLE:
        return pc.divide(unscaled, factor)
    return column.cast(pa.string()).cast(pa.float64())


def simplify_type(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` without dictionary encoding, and with any of Arrow's string layouts as `string`."""
    if pa.types.is_dictionary(dtype):
        return simplify_type(dtype.value_type)
    return pa.string() if pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype) else dtype
