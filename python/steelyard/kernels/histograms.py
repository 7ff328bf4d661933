"""Weighted quantile binning, one-pass histograms of many columns, and the two-sample chi-square test."""

from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from steelyard._core import histograms as core
from steelyard._core import model, training
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, find_run_starts, get_shape

type Variance = Literal["both", "source", "target"]
"""The samples whose sampling variance a test includes."""

MAX_BINS = core.max_bins
MAX_TOTAL_BINS = 100_000_000  # 1.6 GB of sums and squares
_BIN_SEARCH_NS = 4  # per row


def compute_quantile_cuts(
    values: FloatArray, bin_count: int, weight: FloatArray | None = None, *, isolate: float | None = None
) -> Float64Array:
    """Return increasing cut points, each halfway between two distinct finite values, so that ties share a bin.

    The bins have about equal sums of |weight|. A column with at most `bin_count` distinct values gets one bin per
    value. A value with more than the fraction `isolate` of the weight gets a separate bin.
    """
    distinct_values, totals = count_distinct_values(values, weight)
    levels = np.arange(1, bin_count) / bin_count
    isolation_threshold = np.inf if isolate is None else isolate * totals.sum()
    isolated_indices = np.flatnonzero(totals > isolation_threshold)
    return compute_cuts_from_counts(distinct_values, totals, levels, isolated_indices)


def compute_cuts_from_counts(
    distinct_values: Float64Array, totals: Float64Array, levels: Float64Array, isolated_indices: NDArray[np.intp]
) -> Float64Array:
    """Return quantile cuts from a result of `count_distinct_values`. Values at `isolated_indices` get separate bins."""
    if len(distinct_values) <= len(levels) + 1:
        return compute_midpoints(distinct_values)
    cumulative = np.cumsum(totals)
    quantile_indices = np.searchsorted(cumulative, cumulative[-1] * levels * (1 - 1e-12))
    last_in_bin = np.r_[quantile_indices, isolated_indices - 1, isolated_indices].clip(0, len(distinct_values) - 2)
    return compute_midpoints(distinct_values, np.unique(last_in_bin))


def count_distinct_values(values: FloatArray, weight: FloatArray | None = None) -> tuple[Float64Array, Float64Array]:
    """Return the sorted distinct finite values, and the row count or the sum of |weight| of each."""
    order = None if weight is None else np.argsort(values)
    sorted_values = np.sort(values) if order is None else values[order]
    finite_range = slice(sorted_values.searchsorted(-np.inf, "right"), sorted_values.searchsorted(np.inf))
    sorted_values = sorted_values[finite_range]
    starts = np.flatnonzero(find_run_starts(sorted_values))
    if order is None or weight is None:
        totals = np.diff(starts, append=len(sorted_values)).astype(float)
    else:
        totals = np.add.reduceat(np.abs(weight[order[finite_range]]), starts, dtype=float)
    return sorted_values[starts].astype(float), totals


def compute_midpoints(distinct_values: Float64Array, indices: NDArray[np.intp] | slice = slice(None)) -> Float64Array:
    """Return a cut after each of `distinct_values[indices]`: greater than that value, and at most the next."""
    lower = distinct_values[:-1][indices]
    upper = distinct_values[1:][indices]
    return np.maximum(lower / 2 + upper / 2, np.nextafter(lower, np.inf))


def compute_normal_scores(weights: Float64Array, total: float, min_level: float) -> tuple[Float64Array, Float64Array]:
    """Return the mid-ranks of sorted values that have these `weights`, and their standard normal quantiles.

    The mid-ranks are fractions of `total`, clipped to [min_level, 1 - min_level].
    """
    from scipy.special import ndtri  # slow to import

    levels = np.clip((np.cumsum(weights) - weights / 2) / total, min_level, 1 - min_level)
    return levels, ndtri(levels)


def assign_bins(values: FloatArray, cuts: Float64Array, *, n_jobs: int | None = None) -> NDArray[np.int32]:
    """Return each value's bin index: the number of cuts <= the value, or len(cuts) + 1 for NaN."""
    codes = np.empty((len(values), 1), np.int32)
    step = model.make_grid_step([cuts], np.arange(len(cuts) + 2.0))
    training.tabulate_codes([values], [step], [0], codes, get_thread_count(n_jobs, len(values) * _BIN_SEARCH_NS))
    return codes[:, 0]


def compute_finite_ranges(columns: Columns, *, n_jobs: int | None = None) -> Float64Array:
    """Return each column's finite minimum and maximum, or (inf, -inf) if it has none, with shape (columns, 2)."""
    return core.compute_finite_ranges(columns, get_thread_count(n_jobs, prod(get_shape(columns)) / 2))


def check_bin_limits(n_histograms: int, n_bins: int) -> None:
    """Raise `ValueError` if the histograms would exceed `MAX_BINS` or `MAX_TOTAL_BINS`."""
    if n_bins > MAX_BINS or n_histograms * n_bins > MAX_TOTAL_BINS:
        raise ValueError(
            f"bins must be at most {MAX_BINS:,} per column and {MAX_TOTAL_BINS:,} in all, "
            f"got {n_bins:,} for each of {n_histograms:,} histograms"
        )


@dataclass(frozen=True)
class ChiSquare:
    """The result of a chi-square test between two weighted histograms.

    Attributes
    ----------
    statistic : float
        The chi-square statistic.
    ndf : int
        The number of bins after merging, minus 1. It is 0 if there are too few rows to test.
    p_value : float
        The upper tail probability of `statistic`, or 1 if `ndf` is 0.
    distance : float
        The total variation distance over the merged bins, minus the bias from sampling noise.
    """

    statistic: float
    ndf: int
    p_value: float
    distance: float


def compute_chi_square(
    source_sums: Float64Array,
    source_squares: Float64Array,
    target_sums: Float64Array,
    target_squares: Float64Array,
    *,
    variance: Variance = "both",
    ordered: bool = True,
) -> ChiSquare:
    """Compare two independent samples from their per-bin sums of weights and of squared weights.

    The last bin holds the missing values. Both samples are normalized to a sum of 1. Bins are merged until each sample
    has an expected effective size of 10 in each: with adjacent bins if `ordered`, otherwise with other sparse bins.
    As in Pearson's test, the variances are those under the null hypothesis.
    """
    from scipy.special import chdtrc  # slow to import, and not needed to fill histograms

    if variance not in ("both", "source", "target"):
        raise ValueError(f"variance must be 'both', 'source' or 'target', got {variance!r}")
    statistic, ndf, distance = core.compute_chi_square(
        source_sums, source_squares, target_sums, target_squares, variance != "target", variance != "source", ordered
    )
    return ChiSquare(statistic, ndf, float(chdtrc(ndf, statistic)) if ndf else 1.0, distance)
