"""Make a value the same number whether its column is float32 or float64.

0.1 and float32(0.1) differ in the eighth digit. In a continuous column that affects almost no row. But where many
rows have the same value, a learner may put a threshold between the two, and the prediction for all those rows then
depends on the precision of their column. So a column with such ties is read through a `Rounding`, which is a function
of float32(x) alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import subsample_rows
from steelyard.kernels.arrays import Float64Array, FloatArray, find_run_starts

TOLERANCE = 2.0**-22
"""A relative error of two to four float32 ulps, as in a product such as float32(0.1) * 9."""
FLOAT64_MAX_INTEGER = 2.0**53
"""float64 represents every integer up to this."""

_FLOAT32_MAX_INTEGER = 2.0**24
_FLOAT32_MIN_NORMAL = 2.0**-126
_FLOAT64_TOLERANCE = 2.0**-40  # values this close differ only by float64 rounding, as 3 * 0.1 and 0.3 do
_MAX_DECIMALS = 12
_MAX_SUBSAMPLE_ROWS = 32_768  # of each sample: enough to find a value that one row in 3,000 has
_MAX_DECIMALS_VALUES = 1_000  # the distinct values from which the number of decimals is inferred
_MIN_POINT_MASS_ROWS = 4  # fewer rows of a subsample may round to the same float32 by coincidence
_MAX_RANDOM_TIE_FRACTION = 0.02  # of the rows of a subsample
_MAX_RANDOM_MERGE_FRACTION = 0.01  # of the distinct values
_MAX_LARGE_SENTINELS = 16  # up to this many values above 2^24 are sentinels; more are counts or identifiers


@dataclass(frozen=True)
class Rounding:
    """Round to float32, and then to a number with `decimals` decimal digits if one lies within `TOLERANCE`.

    The second step restores the 0.1 that was written, so that a user's bin edges and classifiers still match it.
    """

    decimals: int = 0
    limit: float = np.inf
    """Values of this magnitude or more are unchanged, since float32 would merge them."""

    def __post_init__(self) -> None:
        if not 0 <= self.decimals <= _MAX_DECIMALS:
            raise ValueError(f"decimals must be from 0 to {_MAX_DECIMALS}, got {self.decimals}")

    def __call__(self, values: FloatArray) -> Float64Array:
        with np.errstate(over="ignore", invalid="ignore"):
            single = values.astype(np.float32).astype(np.float64)
            decimal, is_close = _round_decimals(single, 10.0**self.decimals)
            return np.where(np.abs(single) < self.limit, np.where(is_close, decimal, single), values)


def learn_rounding(columns: Sequence[FloatArray]) -> Rounding | None:
    """Return the rounding of one variable, given its column in each sample, or None if it needs none."""
    subsamples = list(map(_subsample_finite_values, columns))
    values = np.sort(np.concatenate(subsamples, dtype=np.float64))
    ties = _find_ties(values)
    are_exact = np.abs(ties).max(initial=0) <= _FLOAT32_MAX_INTEGER and np.array_equal(ties, np.rint(ties))
    dtypes = {subsample.dtype for subsample in subsamples}
    # Columns of different precision are always rounded, so that an array equals its float32 copy.
    if are_exact and len(dtypes) == 1:
        return None
    decimals = _infer_decimals(ties)
    groups = ([subsample for subsample in subsamples if subsample.dtype == dtype] for dtype in dtypes)
    limit = min(_compute_limit(np.concatenate(group), decimals) for group in groups)
    # Below its smallest normal number, float32 cannot tell whether a value exceeds the limit.
    return Rounding(decimals, limit) if limit > _FLOAT32_MIN_NORMAL and (np.abs(values) < limit).any() else None


def apply_common_rounding(columns: Sequence[FloatArray]) -> list[FloatArray]:
    """Round one variable's column in each sample, so that a value is the same number in all of them."""
    rounding = learn_rounding(columns)
    return list(columns if rounding is None else map(rounding, columns))


def compute_sentinel_range(sentinel: float, dtype: np.dtype[np.floating]) -> tuple[float, float]:
    """Return the range of `dtype` values that match a sentinel such as -999.9, stored at either precision."""
    if sentinel.is_integer() and abs(sentinel) <= FLOAT64_MAX_INTEGER:  # its neighbors are other integers
        return (float(dtype.type(sentinel)),) * 2
    tolerance = 0 if np.isinf(sentinel) else TOLERANCE * abs(sentinel)
    return sentinel - tolerance, sentinel + tolerance


def is_sentinel(values: FloatArray, sentinel: float) -> NDArray[np.bool_]:
    """Return where `values` match the sentinel `sentinel`."""
    low, high = np.array(compute_sentinel_range(sentinel, values.dtype))
    is_match: NDArray[np.bool_] = values == float(low) if low == high else (values >= low) & (values <= high)
    return is_match


def _round_decimals(values: Float64Array, scale: float | FloatArray) -> tuple[Float64Array, NDArray[np.bool_]]:
    """Return the nearest multiples of `1 / scale`, and where they are within `TOLERANCE` of `values`."""
    rounded = np.rint(values * scale) / scale
    return rounded, np.abs(rounded - values) <= TOLERANCE * np.abs(values)


def _subsample_finite_values(column: FloatArray) -> FloatArray:
    """Return the finite values of one random row from each block, since a fixed stride may alias with a pattern."""
    if (stride := -(-len(column) // _MAX_SUBSAMPLE_ROWS)) > 1:
        row_count = len(column) // stride
        column = column[np.arange(row_count) * stride + np.random.default_rng(0).integers(stride, size=row_count)]
    return column[np.abs(column) <= np.finfo(np.float32).max]


def _find_ties(sorted_values: Float64Array) -> Float64Array:
    """Return the distinct values that, in float32, occur in more rows than coincidence explains."""
    starts = np.flatnonzero(find_run_starts(sorted_values.astype(np.float32)))
    counts = np.diff(starts, append=len(sorted_values))
    small_tie_rows = sum(size * np.count_nonzero(counts == size) for size in range(2, _MIN_POINT_MASS_ROWS))
    min_count = 2 if small_tie_rows > _MAX_RANDOM_TIE_FRACTION * len(sorted_values) else _MIN_POINT_MASS_ROWS
    is_tie = counts >= min_count
    if not is_tie.any():  # the usual case of a continuous column
        return np.empty(0)
    return sorted_values.compress(np.repeat(is_tie, counts) & find_run_starts(sorted_values))


def _infer_decimals(ties: Float64Array) -> int:
    """Return the smallest number of decimal digits that represents the largest number of `ties`."""
    scales = 10.0 ** np.arange(_MAX_DECIMALS + 1)[:, None]
    _, is_close = _round_decimals(ties[subsample_rows(len(ties), _MAX_DECIMALS_VALUES)], scales)
    return int(np.argmax(is_close.sum(axis=1)))


def _compute_limit(values: FloatArray, decimals: int) -> float:
    """Return the power of two from which rounding would merge `values` that are meant to differ."""
    distinct = np.unique(values).astype(np.float64)
    magnitudes = np.abs(distinct)
    # Only neighbors this close can merge.
    close = np.flatnonzero(np.diff(distinct) <= 4 * TOLERANCE * magnitudes[1:] + _FLOAT32_MIN_NORMAL)
    lower, upper = pairs = distinct[np.array([close, close + 1])]
    rounded_lower, rounded_upper = Rounding(decimals)(pairs)
    is_merged = (rounded_lower == rounded_upper) & (upper - lower > _FLOAT64_TOLERANCE * np.abs(upper))
    is_integer = (pairs == np.rint(pairs)).all(axis=0) & (np.abs(upper) <= FLOAT64_MAX_INTEGER)
    # A column that was concatenated from several files may hold one value at both precisions.
    is_copy = (pairs.astype(np.float32) == pairs[::-1]).any(axis=0) & (rounded_upper != 0)
    is_lost = is_merged & (is_integer | ~is_copy)
    if np.count_nonzero(is_lost) <= _MAX_RANDOM_MERGE_FRACTION * len(distinct):
        is_lost &= is_integer
    limit = np.abs(pairs).max(axis=0)[is_lost].min(initial=np.inf)
    if values.dtype == np.float64 and np.count_nonzero(magnitudes > _FLOAT32_MAX_INTEGER) > _MAX_LARGE_SENTINELS:
        limit = min(limit, _FLOAT32_MAX_INTEGER)
    return float(2 ** np.floor(np.log2(limit)))
