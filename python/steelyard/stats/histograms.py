"""Weighted histograms of the columns of a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.categories import MAX_CATEGORIES
from steelyard.data.columns import CategoricalColumn, to_numeric_column
from steelyard.data.lazy import has_numeric_dtypes, is_lazy, reduce_rows
from steelyard.data.names import Name, describe_missing_column
from steelyard.data.precision import TOLERANCE
from steelyard.data.sample import Names, Weight, read_weight, to_names
from steelyard.data.sampling import subsample_stratified
from steelyard.data.table import Rows, Table, open_table
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray, to_float_array
from steelyard.kernels.histograms import check_bin_limits, compute_finite_ranges
from steelyard.stats.binned import Categories, Histograms, fill_column_histograms

_DEFAULT_BIN_COUNT = 50
_SUBSAMPLE_ROWS = 1_024  # detects a value with a frequency of 1%, at a small cost relative to the fill
_MIN_COMMON_COUNT = 4  # occurrences in the subsample; fewer can be a coincidence
_MIN_DISCRETE_VALUES = 8  # repeated non-integers that mark a column as discrete, whose rare values the subsample misses
_MAX_ADJUSTED_EDGE = 2.0**22  # above this, the rounding tolerance would include the next integer
_NUMBER_TYPES = (int, float, np.number)

type _Extremes = dict[Name, set[Any]]
"""The values that determine each column's bins: its categories, or the limits of its finite range."""


def histograms(
    rows: Rows,
    weights: Weight = None,
    *,
    bins: Any = _DEFAULT_BIN_COUNT,
    range: Any = None,
    features: Names | None = None,
    n_jobs: int | None = None,
) -> Histograms:
    """Sum the weights and the squared weights in the bins of every column, in one pass over the rows.

    A bin includes its lower edge, and the last bin also its upper edge, as in NumPy. A common value such as 0.3 is on
    an edge at 0.3 in both float32 and float64. Values outside the bins count as underflow, overflow or missing.

    Parameters
    ----------
    rows
        An array, a dict of arrays, a pandas, Polars or Arrow table, or a `Dataset`. A Dask array or frame is filled
        partition by partition. That requires a first pass for ranges and categories, unless `bins` is an earlier
        result, or all columns are numeric and have one `range` or one array of edges.
    weights
        One weight per row, or a column name or expression. The default is a dataset's weight, or unit weights.
    bins
        A number of equal bins, an increasing array of edges, or the labels of a categorical column, which by default
        has one bin per category. A list or a dict by name gives one of these per column, but a flat list of numbers is
        always read as edges. An earlier result gives its columns and bins.
    range
        The (low, high) limits of equal bins, for all columns or per column like `bins`. The default is the range of
        each column's finite values.
    features
        The columns to histogram. The default is every column that `weights` does not read.
    n_jobs
        The number of threads, which does not affect the result.

    Returns
    -------
    Histograms
        One histogram per column.

    Examples
    --------
    >>> import steelyard as sy
    >>> rows = {"pt": [5.0, 15.0, 15.0, 90.0], "w": [1.0, 2.0, 0.5, 4.0]}
    >>> result = sy.histograms(rows, "w", bins=[0, 10, 20])
    >>> result["pt"].values().tolist(), result.overflow.tolist()
    ([1.0, 2.5], [4.0])
    """
    if features is not None:
        features = to_names(features, "features")
    if is_lazy(rows):
        return _fill_partitions(rows, weights, bins, range, features)

    table = open_table(rows, "rows")
    if table.dataset is not None and weights is None:
        weights = table.dataset.weight
    if isinstance(bins, Histograms):
        features = features or bins.names
        bins = {name: bins[name].categories or bins[name].edges for name in features}
    names = features or _list_features(table, weights)
    table.load_columns([*names, weights] if isinstance(weights, str) else names)
    if isinstance(weights, np.ndarray) and weights.shape == (table.n_rows,):
        weights = to_float_array(weights, "weights")  # `fill_column_histograms` detects NaN without an extra pass
    elif weights is not None:
        weights = read_weight(table, weights, "weights")

    bin_specs = _broadcast_to_columns(bins, names, "bins", _DEFAULT_BIN_COUNT)
    limits = _broadcast_to_columns(range, names, "range", None)
    columns, categories = zip(*map(partial(_encode_column, table), names, bin_specs, strict=True), strict=True)
    edges = _compute_edges(columns, names, categories, bin_specs, limits, n_jobs)
    [result] = fill_column_histograms(
        columns, adjust_edges_for_rounding(edges, columns), [weights], names=names, categories=categories, n_jobs=n_jobs
    )
    return replace(result, edges=tuple(edges))


def _list_features(table: Table, weights: Weight) -> tuple[Name, ...]:
    weight_columns = table.list_input_columns(weights) if isinstance(weights, str) else ()
    names = tuple(name for name in table.names if name not in weight_columns)
    if not names:
        raise ValueError("rows has no column to make a histogram of")
    return names


def _fill_partitions(
    rows: Rows, weights: Weight, bins: Any, limits: Any, features: tuple[Name, ...] | None
) -> Histograms:
    """Fill and add the histograms of each Dask partition, after a pass for the bins if they depend on the data."""
    has_fixed_edges = _is_number_sequence(bins) or _is_number_sequence(limits)
    if not (isinstance(bins, Histograms) or (has_fixed_edges and has_numeric_dtypes(rows))):
        find_extremes = partial(_find_extremes, features)
        extremes = reduce_rows(find_extremes, rows, weights, combine=_merge_extremes, columns=features)
        row_count = max(1, *map(len, extremes.values()))
        extreme_rows = {name: np.resize(sorted(values) or [np.nan], row_count) for name, values in extremes.items()}
        bins, limits = histograms(extreme_rows, bins=bins, range=limits), None
    fill_partition = partial(histograms, bins=bins, range=limits, features=features, n_jobs=1)
    return reduce_rows(fill_partition, rows, weights, columns=features)


def _find_extremes(features: tuple[Name, ...] | None, rows: Rows, weights: Weight) -> _Extremes:
    table = open_table(rows, "rows")
    extremes = {}
    for name in features or _list_features(table, weights):
        column = table.get_column(name)
        values = (
            column.values
            if isinstance(column, CategoricalColumn)
            else compute_finite_ranges([column], n_jobs=1)[0].tolist()
        )
        extremes[name] = set(values) - {np.inf, -np.inf}
    return extremes


def _merge_extremes(left: _Extremes, right: _Extremes) -> _Extremes:
    return {name: values | right[name] for name, values in left.items()}


def _is_number_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray)) and all(isinstance(item, _NUMBER_TYPES) for item in value)


def _broadcast_to_columns(value: Any, names: tuple[Name, ...], argument: str, default: Any) -> list[Any]:
    """Return one entry of the `bins` or `range` argument for each column."""
    if value is None:
        return [default] * len(names)
    if isinstance(value, Mapping):
        for name in value.keys() - set(names):
            raise ValueError(f"{argument}: {describe_missing_column('rows', name, names)}")
        return [value.get(name, default) for name in names]
    if isinstance(value, _NUMBER_TYPES) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return [value] * len(names)
    if isinstance(value, str) or not hasattr(value, "__len__"):
        raise TypeError(f"{argument} must be numbers, or a list or dict with an entry per column; got {value!r}")
    if all(isinstance(item, (*_NUMBER_TYPES, str)) for item in value):
        return [value] * len(names)
    if len(value) != len(names):
        raise ValueError(f"{argument} must have one entry for each of the {len(names)} columns, got {len(value)}")
    return list(value)


def _encode_column(table: Table, name: Name, bin_spec: Any) -> tuple[FloatArray, Categories]:
    """Return a column as numbers, and its bin labels. A category is encoded as the index of its label."""
    column = table.get_column(name)
    has_labels = isinstance(bin_spec, (list, tuple, np.ndarray)) and len(bin_spec) and isinstance(bin_spec[0], str)
    labels = tuple(map(str, bin_spec)) if has_labels else None
    if not isinstance(column, CategoricalColumn):
        if labels and not np.isnan(column).all():
            raise TypeError(
                f"{table.describe_column(name)} must hold text such as {labels[0]!r} to match its bins, got numbers"
            )
        return column, labels
    if not labels and len(column.values) > MAX_CATEGORIES:
        raise ValueError(
            f"{table.describe_column(name)} must have at most {MAX_CATEGORIES} categories, got {len(column.values)}; "
            "exclude it from features, or list the categories to count in bins"
        )
    labels = labels or tuple(sorted(column.values))
    indices = {label: index for index, label in enumerate(labels)}
    bin_indices = np.array([*(indices.get(value, np.inf) for value in column.values), np.nan], np.float32)
    return bin_indices[column.codes], labels or None


def _compute_edges(
    columns: Sequence[FloatArray],
    names: tuple[Name, ...],
    categories: Sequence[Categories],
    bin_specs: list[Any],
    column_limits: list[Any],
    n_jobs: int | None,
) -> list[Float64Array]:
    data_ranges = None  # computed on first use, in one pass for all columns
    edges = []
    for index, name in enumerate(names):
        bin_spec, limits = bin_specs[index], column_limits[index]
        if labels := categories[index]:
            edges.append(np.arange(len(labels) + 1.0))
        elif isinstance(bin_spec, _NUMBER_TYPES):
            if not isinstance(bin_spec, int | np.integer) or bin_spec < 1:
                raise ValueError(f"bins must be a positive integer or an array of edges, got {bin_spec!r}")
            check_bin_limits(len(names), int(bin_spec))
            if limits is None:
                data_ranges = data_ranges or compute_finite_ranges(columns, n_jobs=n_jobs).tolist()
                low, high = data_ranges[index]
                limits = (low, high) if low <= high else (0, 1)
            edges.append(_make_uniform_edges(int(bin_spec), limits, name))
        else:
            edges.append(read_edges(bin_spec, name))
    return edges


def _make_uniform_edges(bin_count: int, limits: Any, name: Name) -> Float64Array:
    try:
        low, high = to_numeric_column(limits, "range").tolist()
    except TypeError, ValueError:
        raise ValueError(f"range of column {name!r} must be a pair (low, high), got {limits!r}") from None
    if not 0 <= high - low < math.inf:
        raise ValueError(f"range of column {name!r} must be finite with low <= high, got {limits!r}")
    if low == high:
        low, high = low - 0.5, high + 0.5
    return np.linspace(low, high, bin_count + 1)


def read_edges(values: Any, name: Name) -> Float64Array:
    """Validate a user's bin edges for column `name`, which may be numbers or times, and return them as float64."""
    edges = np.array(to_numeric_column(values, f"bins of column {name!r}"), np.float64)
    if len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        raise ValueError(f"bins of column {name!r} must be two or more increasing edges, got {edges}")
    return edges


def adjust_edges_for_rounding(edges: Sequence[Float64Array], columns: Sequence[FloatArray]) -> list[Float64Array]:
    """Adjust each column's edges, so that a common value is in the same bin in float32 and float64."""
    indices = subsample_stratified(len(columns[0]), _SUBSAMPLE_ROWS)
    return list(map(_adjust_column_edges, edges, (column[indices] for column in columns), strict=True))


def _adjust_column_edges(edges: Float64Array, subsample: FloatArray) -> Float64Array:
    """Move the edges outward by a tolerance where rounding error alone would put a common value outside its bin.

    0.3, 3 * 0.1 and float32(0.3) are three different numbers, and an edge at a nominal 0.3 may lie between them. The
    edges of a continuous column are unchanged: the adjustment would affect almost no rows, and equal bins fill faster.
    """
    values = np.sort(subsample)
    repeated = _find_repeated_values(values, 1)
    is_discrete = len(np.unique(repeated[repeated != np.rint(repeated)])) >= _MIN_DISCRETE_VALUES
    lag = min(_MIN_COMMON_COUNT - 1, len(values) // 100)  # below 100 rows, every value is common
    common = _find_repeated_values(values, lag).astype(float)
    if not (is_discrete or len(common)):
        return edges
    if (edges[0], edges[-1]) == (float(values[0]) - 0.5, float(values[-1]) + 0.5):
        return edges  # the default bins of a constant column are centered on its value, and have no nominal edges

    # An edge inherits the rounding error of the range that it was computed from, which is about bin count x width.
    min_width = np.diff(edges).min()
    tolerance = TOLERANCE / 2 * (np.abs(edges) + len(edges) * min_width)
    tolerance[~(tolerance < min_width / 100) | (np.abs(edges) >= _MAX_ADJUSTED_EDGE)] = 0
    adjusted: Float64Array = np.r_[edges[:-1] - tolerance[:-1], edges[-1] + tolerance[-1]]
    # An edge within its tolerance of 0 is a nominal 0, which is exact in both types. It moves outward to 0 at most.
    adjusted_to_zero = np.r_[np.minimum(edges[:-1], 0), np.maximum(edges[-1], 0)]
    adjusted = np.where(np.abs(edges) <= tolerance, adjusted_to_zero, adjusted)

    def count_values_below(cuts: Float64Array) -> IntegerArray:
        return np.append(common.searchsorted(cuts[:-1]), common.searchsorted(cuts[-1], "right"))

    return np.where(is_discrete | (count_values_below(edges) != count_values_below(adjusted)), adjusted, edges)


def _find_repeated_values(sorted_values: FloatArray, lag: int) -> FloatArray:
    """Return the values that occur more than `lag` times."""
    later = sorted_values[lag:]
    return np.extract(later == sorted_values[: len(later)], later)
