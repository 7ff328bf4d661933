"""Divide a variable into slices, and tabulate both samples in the slices of two variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from steelyard.data.names import Name
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature
from steelyard.diagnostics.checks.pair import SamplePair
from steelyard.diagnostics.formatting import format_bounds, format_name
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.histograms import assign_bins, compute_quantile_cuts, count_distinct_values
from steelyard.stats.events import sum_by_event

_MAX_SLICES = 10  # of one variable in a table, the most populated; more would not be legible
_QUANTILE_ROWS = 20_000  # they determine the slices' edges to about 0.3% of the rows
_MIN_RELATIVE_SLICE_SIZE = 0.25  # of an equal division of the rows
_MAX_ROWS = 100_000  # of each sample, which gives a cell of an 8 x 8 table an error of 4%


@dataclass(frozen=True, eq=False)
class Slicing:
    """Slice i is [edges[i], edges[i + 1]), and one more slice holds the missing values."""

    edges: Float64Array
    labels: tuple[str, ...]
    """Descriptions such as "20 <= pt < 30"."""
    ticks: tuple[str, ...]
    """Descriptions without the variable's name, for a plot's axis."""

    def assign_slices(self, column: FloatArray) -> NDArray[np.int32]:
        return assign_bins(column, self.edges[1:-1], n_jobs=1)


@dataclass(frozen=True, eq=False)
class ContingencyTable:
    """A contingency table of two variables, for the target and for each weighting of the source.

    Attributes
    ----------
    names
        The two variables.
    ticks
        The descriptions of each variable's slices.
    fractions
        By "target" or stage, the fraction of the weight in each cell, with a row for each slice of the first variable.
    variances
        The variances of those fractions.
    """

    names: tuple[Name, Name]
    ticks: tuple[tuple[str, ...], tuple[str, ...]]
    fractions: Mapping[str, Float64Array]
    variances: Mapping[str, Float64Array]


def make_slicing(feature: Feature, column: FloatArray, slice_count: int) -> Slicing:
    """Divide `column` into at most `slice_count` slices of similar size, or into one for each category."""
    name = format_name(feature.name)
    if feature.labels:
        edges = np.arange(len(feature.labels) + 1.0)
        ticks = list(map(format_name, feature.labels))
        labels = [f"{name} = {tick}" for tick in ticks]
    else:
        values, cuts = _choose_cuts(column, slice_count)
        edges = np.array([-np.inf, *cuts, np.inf])
        labels, ticks = _label_ranges(name, values, cuts, is_date=feature.dtype == "datetime")
    return Slicing(edges, (*labels, f"{name} is missing"), (*ticks, "missing"))


def _choose_cuts(column: FloatArray, slice_count: int) -> tuple[Float64Array, Float64Array]:
    """Return the distinct values of a subsample, and those of them at which the slices after the first begin.

    A value of the column makes a better label than a midpoint: "npv >= 22" instead of 21.5.
    """
    column = column[subsample_rows(len(column), _QUANTILE_ROWS, np.random.default_rng(0))]
    values, counts = count_distinct_values(column)
    starts = np.searchsorted(values, compute_quantile_cuts(column, slice_count, isolate=1 / slice_count))
    # A point mass may leave a very small slice beside it. That joins the next slice, unless it is a single value.
    slice_sizes = np.diff(np.append(0, counts.cumsum())[starts], prepend=0)
    is_large = slice_sizes >= _MIN_RELATIVE_SLICE_SIZE * len(column) / slice_count
    return values, values[starts[is_large | (np.diff(starts, prepend=0) == 1)]]


def _label_ranges(name: str, values: Float64Array, cuts: Float64Array, *, is_date: bool) -> tuple[list[str], list[str]]:
    """Return the labels and the ticks of the ranges between `cuts`. A range with one of `values` is named by it."""
    if not len(cuts):
        return [f"{name} is present"], ["present"]
    format_range = partial(format_bounds, is_date=is_date)
    ranges = [format_range(low, high) for low, high in pairwise(cuts.tolist())]
    outer_ranges = ranges or [format_range(cuts[0], cuts[0])]
    first, last = outer_ranges[0][0], outer_ranges[-1][1]
    labels = [f"{name} < {first}", *(f"{low} <= {name} < {high}" for low, high in ranges), f"{name} >= {last}"]
    ticks = [f"< {first}", *(f"{low} to {high}" for low, high in ranges), f"≥ {last}"]
    starts = np.searchsorted(values, [-np.inf, *cuts, np.nan])
    for index in np.flatnonzero(np.diff(starts) == 1):
        value = values[starts[index]]
        ticks[index] = format_range(value, value)[0]
        labels[index] = f"{name} = {ticks[index]}"
    return labels, ticks


def find_largest_slices(codes: IntegerArray, max_count: int) -> IntegerArray:
    """Return the indices of the `max_count` slices with the most rows, in ascending order. None of them is empty."""
    counts = np.bincount(codes)
    return np.sort(np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts))])


def tabulate_slices(pair: SamplePair, names: tuple[Name, Name], slice_counts: tuple[int, int]) -> ContingencyTable:
    """Build the contingency table of two variables, which are sliced at quantiles of the target."""
    pair = pair.select_variables(names).limit_rows(_MAX_ROWS)
    width = _MAX_SLICES + 1  # the last index collects the slices that are not shown
    ticks, indices = [], []
    for column, slice_count in enumerate(slice_counts):
        slicing = make_slicing(pair.features[column], pair.target[column], slice_count)
        codes = slicing.assign_slices(pair.pool_column(column))
        shown = find_largest_slices(codes, _MAX_SLICES)
        index_by_code = np.full(len(slicing.ticks), _MAX_SLICES)
        index_by_code[shown] = np.arange(len(shown))
        indices.append(index_by_code[codes])
        ticks.append(tuple(slicing.ticks[code] for code in shown))
    source_cells, target_cells = np.split(indices[0] * width + indices[1], [len(pair.before)])
    samples = {stage: (source_cells, weight, pair.source_events) for stage, weight in pair.weightings.items()}
    samples["target"] = target_cells, pair.target_weight, pair.target_events
    fractions: dict[str, Float64Array] = {}
    variances: dict[str, Float64Array] = {}
    for stage, (cells, weight, events) in samples.items():
        if events is not None:  # the rows of one event in one cell count as one row
            keys, groups = np.unique(events * width**2 + cells, return_inverse=True)
            cells, weight = keys % width**2, sum_by_event(weight, groups)
        for tables, power in ((fractions, 1), (variances, 2)):
            table = np.bincount(cells, (weight / np.abs(weight.sum())) ** power, width**2).reshape(width, width)
            tables[stage] = table[: len(ticks[0]), : len(ticks[1])].astype(float)
    return ContingencyTable(names, (ticks[0], ticks[1]), fractions, variances)
