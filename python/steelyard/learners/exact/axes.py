"""Assign the values of one column to the bins that an exact target lists."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steelyard.data.bands import (
    Band,
    extend_ranges,
    find_ambiguous_label,
    find_shared_limits,
    parse_band,
    snap_edges,
)
from steelyard.data.columns import CategoricalColumn
from steelyard.data.schema import Feature
from steelyard.data.table import Table
from steelyard.data.targets import OTHER_BIN, Totals
from steelyard.exceptions import Option, OptionError
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import assign_bins, compute_midpoints, count_distinct_values
from steelyard.learners.groups import subsample_for_ties

ZERO_RATIO_LOG = -750.0
"""The log ratio where the target has nothing. It is finite, and its exponential is exactly 0."""

_MAX_UNLISTED_FRACTION = 0.4  # of the source's rows; below the half that bins two integers wide would leave
_NUMBER_BY_LABEL = {"true": "1", "false": "0", OTHER_BIN: "inf"}


class BinPositionError(OptionError):
    """The target's numbers are not the source's values, and `bin_position` does not specify which bins they denote."""


@dataclass(frozen=True, eq=False)
class TargetAxis:
    """A column's bins, as in a `Grid`: a value's bin is the number of cuts <= it, and NaN has the last."""

    feature: Feature
    cuts: Float64Array
    bins: NDArray[np.integer]
    """The bin of each of the target's rows, or -1 for a category that the source lacks."""
    has_edges: bool = False
    """Whether the target's rows are ranges, and not single values."""

    @property
    def size(self) -> int:
        return len(self.cuts) + 2

    def find_bins(self, column: FloatArray) -> NDArray[np.int32]:
        return assign_bins(column, self.cuts)


def build_totals_axis(feature: Feature, source: FloatArray, target: Totals) -> TargetAxis:
    """Build an axis as `build_axis` does, where numbers may also denote bins: as two edges, or by `bin_position`."""
    if edges := target.get_edges(feature.name):
        return _build_interval_axis(feature, *edges)
    axis = build_axis(feature, source, target.table, target.decimal_mark)
    if feature.categories is not None or axis.has_edges:
        return axis
    values = feature.round_values(_read_numbers(feature, target.table))
    distinct, _ = count_distinct_values(values)
    position = target.bin_positions.get(feature.name)
    if len(distinct) < 2 or not (position or _has_values_between(subsample_for_ties(source), distinct)):
        return axis
    if position is None:
        raise BinPositionError(
            f"the source has values of {feature.name!r} between the target's ({distinct[0]:g}, {distinct[1]:g}, ...), "
            "which could be the centers or the lower edges of bins; give intervals, or pass ",
            Option("bin_position", "center"),
            " or ",
            Option("bin_position", "lower"),
        )
    if position == "center":
        inner = compute_midpoints(distinct)
        cuts = np.r_[2 * distinct[0] - inner[0], inner, 2 * distinct[-1] - inner[-1]]
    else:  # only equal widths imply one for the last bin
        widths = np.diff(distinct)
        cuts = np.r_[distinct, distinct[-1] + widths[-1]] if np.allclose(widths, widths[0], 1e-4, 0) else distinct
    cuts = feature.round_values(cuts)
    return TargetAxis(feature, cuts, assign_bins(values, cuts), has_edges=True)


def build_axis(feature: Feature, source: FloatArray, target: Table, decimal_mark: str | None) -> TargetAxis:
    """Return a bin for each category, number or band in the target's column."""
    if feature.categories is not None:
        labels = read_labels(feature, target)
        codes = {text: code for code, text in enumerate(feature.categories)}
        cuts: Float64Array = np.arange(feature.n_codes - 1, dtype=np.float64) + 0.5
        bin_by_code = np.array([*(codes.get(label, -1) for label in labels.values), len(cuts) + 1])
        return TargetAxis(feature, cuts, bin_by_code[labels.codes])
    try:
        values = feature.round_values(_read_numbers(feature, target))
    except ValueError:
        if not isinstance(column := target.get_column(feature.name), CategoricalColumn):
            raise
        return _build_band_axis(feature, source, column, decimal_mark)
    # The source's other values have no cell, so each listed one is separated from its neighbors among them.
    distinct, _ = count_distinct_values(values)
    both = np.union1d(distinct, count_distinct_values(source)[0])
    is_listed = np.isin(both, distinct)
    cuts = compute_midpoints(both)[is_listed[:-1] | is_listed[1:]]
    return TargetAxis(feature, cuts, np.where(np.isinf(values), -1, assign_bins(values, cuts)))


def read_labels(feature: Feature, target: Table) -> CategoricalColumn:
    """Return the target's column as categories. Files give codes as numbers, even where the source has them as text."""
    if feature.dtype != "coded":
        target.reload_as_text(feature.name)
    column = replace(feature, dtype="coded").get_column(target)
    assert isinstance(column, CategoricalColumn)
    if isinstance(target.get_column(feature.name), CategoricalColumn):
        return column
    # The number 6 is the category "06", unless there is also a category "6".
    spellings = {label.lstrip("0") or "0": label for label in sorted(feature.categories or (), key=len, reverse=True)}
    return replace(column, values=tuple(spellings.get(label, label) for label in column.values))


def _has_values_between(source: FloatArray, listed: Float64Array) -> bool:
    """Return whether the source is too finely resolved for the sorted numbers in `listed` to be its values."""
    inside = source[(source >= listed[0]) & (source <= listed[-1])]
    unlisted = inside[~np.isin(inside, listed)]
    fractional = np.unique(unlisted[unlisted != unlisted.round()])
    return len(unlisted) > _MAX_UNLISTED_FRACTION * len(inside) or len(fractional) > len(listed)


def _build_band_axis(
    feature: Feature, source: FloatArray, column: CategoricalColumn, decimal_mark: str | None
) -> TargetAxis:
    if decimal_mark is None and (label := find_ambiguous_label(column.values)):
        raise OptionError(
            f"the point in the target's band {label!r} of {feature.name!r} could be a thousands separator or a "
            "decimal point; write 10000 with no separator or 10.0000 with a fourth decimal, or for a file pass ",
            Option("csv.thousands", "."),
            " or ",
            Option("csv.decimal", "."),
        )
    bands = []
    for label in column.values:
        if feature.is_time or (band := parse_band(label, decimal_mark)) is None:
            raise TypeError(
                f"target column {feature.name!r} must hold numbers as the source does, or bands such as '18-34', "
                f"'35+' or '(17, 34]'; got {label!r}"
            )
        bands.append(band)
    shared = feature.round_values(find_shared_limits(bands))
    if len(ambiguous := shared[np.isin(shared, source)]):
        limit = f"{ambiguous[0]:g}"
        raise ValueError(
            f"two of the target's bands of {feature.name!r} overlap at {limit}, and the source's rows with that value "
            f"could belong to either; write intervals that end in '{limit})' or in '{limit}]'"
        )
    intervals = np.array([astuple(band) for band in (*extend_ranges(bands), Band(np.nan, np.nan))])
    low, high, includes_low, includes_high, _ = intervals[column.codes].T
    labels = np.array([*column.values, ""])[column.codes].tolist()
    return _build_interval_axis(feature, low, high, includes_low > 0, includes_high > 0, labels)


def _build_interval_axis(
    feature: Feature,
    low: Float64Array,
    high: Float64Array,
    includes_low: NDArray[np.bool_] | bool = True,
    includes_high: NDArray[np.bool_] | bool = False,
    labels: Sequence[str] = (),
) -> TargetAxis:
    if feature.categories is not None:
        raise TypeError(f"the target has bins of {feature.name!r}, so that must hold numbers, but it has categories")
    low, high = map(feature.round_values, snap_edges(low, high))
    start = np.where(includes_low | np.isinf(low), low, np.nextafter(low, np.inf))
    stop = np.where(includes_high & np.isfinite(high), np.nextafter(high, np.inf), high)
    cuts, _ = count_distinct_values(np.r_[start, stop])
    bins = assign_bins(start, cuts)
    is_bin = (np.r_[cuts, np.inf, np.nan][bins] == stop) | (np.isnan(low) & np.isnan(high))
    if not is_bin.all():
        row = int(np.argmin(is_bin))
        interval = repr(labels[row]) if labels else f"{low[row]:g} to {high[row]:g}"
        raise ValueError(
            f"the target's bins of {feature.name!r} must have low < high and not overlap, got {interval} in row {row}"
        )
    return TargetAxis(feature, cuts, bins, has_edges=True)


def _read_numbers(feature: Feature, target: Table) -> FloatArray:
    """Read numbers, which files and labeled axes may store as text. Raise `ValueError` for any other text."""
    column = target.get_column(feature.name)
    if not isinstance(column, CategoricalColumn):
        return feature.read_column(target)
    numbers = np.array([*(_NUMBER_BY_LABEL.get(text.lower(), text) for text in column.values), "nan"], float)
    return np.asarray(numbers[column.codes])
