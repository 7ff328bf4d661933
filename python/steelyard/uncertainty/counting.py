"""The counting error of a ratio that has a separate value in each cell: a histogram bin, or one of many categories.

In a cell where the source and the target have total weights S and T, a target row changes the log ratio by w / T, and
a source row by -w / S. The variance is the sum over events of their squared changes. For independent rows of equal
weight it is 1 / (source rows) + 1 / (target rows).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array, FloatArray, iter_row_blocks
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import Grid
from steelyard.model.variations import BinnedVariation

_MAX_EMPTY_CELLS = 251  # enough for their errors to average out, and prime, so that no axis aliases with it


@dataclass(frozen=True, eq=False)
class CountingInputs:
    """The source's rows followed by the target's. An exact target has no rows."""

    columns: Sequence[FloatArray]
    weight: FloatArray | None
    """Signed weights, or None if all are equal."""
    reweighted: FloatArray
    """The weight times the fitted ratio, for the source's rows."""
    events: NDArray[np.intp] | None
    inclusion_probability: FloatArray | None = None
    """Set if the rows are a subsample, whose weights have been divided by it."""


def estimate_binned_variation(
    stages: tuple[str, ...],
    grid: Grid,
    power: float,
    inputs: CountingInputs,
    conditioning_count: int,
    n_jobs: int | None,
) -> BinnedVariation:
    """Estimate the variation of a log ratio that is `power` times `grid`.

    It preserves the fraction of the source in each bin of the first `conditioning_count` columns.
    """
    bins, bin_indices = find_bin_indices(grid, inputs.columns, n_jobs)
    source_size = len(inputs.reweighted)
    samples = [slice(source_size)]
    if len(bin_indices) > source_size:
        samples.append(slice(source_size, None))
    counts = [np.bincount(bin_indices[sample], minlength=bins.size) for sample in samples]

    # Each occupied bin is a cell. Nothing is known about the empty bins, which are assigned cyclically to a few cells.
    is_empty = np.sum(counts, axis=0) == 0
    occupied = np.flatnonzero(~is_empty)
    empty_count = min(int(is_empty.sum()), _MAX_EMPTY_CELLS)
    empty_cells = len(occupied) + (np.cumsum(is_empty) - 1) % _MAX_EMPTY_CELLS
    cells = np.where(is_empty, empty_cells, np.cumsum(~is_empty) - 1)
    variances = _compute_bin_variances(bin_indices, samples, counts, inputs)[occupied]
    yields = np.bincount(bin_indices[:source_size], inputs.reweighted, bins.size)[occupied].clip(min=0)
    coordinates = zip(np.unravel_index(occupied, bins.shape), grid.columns, strict=True)
    z_coordinates = [coordinate * (column < conditioning_count) for coordinate, column in coordinates]
    groups = np.unique(np.ravel_multi_index(z_coordinates, bins.shape), return_inverse=True)[1]
    return BinnedVariation(
        stages,
        grid.columns,
        grid.cuts,
        cells[bins].astype(np.int32),
        np.float32(power) * np.sqrt(np.r_[variances, np.ones(empty_count)], dtype=np.float32),
        np.r_[yields / yields.sum(), np.zeros(empty_count)].astype(np.float32),
        np.r_[groups, np.full(empty_count, len(occupied))].astype(np.int32),
    )


def build_category_grid(column: int, code_count: int) -> Grid:
    """Build a grid with a bin for each code of a categorical column."""
    return Grid((column,), (np.arange(0.5, code_count - 1, dtype=float),), np.zeros(code_count + 1))


def find_bin_indices(
    grid: Grid, columns: Sequence[FloatArray], n_jobs: int | None
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return an index for each bin of `grid`, and that of each row's bin."""
    bins = _number_bins(grid)
    bin_lookup = Grid(tuple(range(bins.ndim)), grid.cuts, bins.astype(np.float64))
    bin_numbers = evaluate_logits(bin_lookup, [columns[column] for column in grid.columns], n_jobs=n_jobs)
    bin_indices = bin_numbers.view(np.intp)
    for block in iter_row_blocks(len(bin_indices), 1):  # in place, since an allocation costs more than the lookup did
        bin_indices[block] = bin_numbers[block].astype(np.intp)
    return bins, bin_indices


def sum_squares_by_bin(
    values: FloatArray, bin_indices: NDArray[np.intp], bin_count: int, events: NDArray[np.intp] | None = None
) -> Float64Array:
    """Return the sum of squared `values` in each bin. The rows of one event in one bin are added before squaring."""
    if events is not None:
        keys, key_indices = np.unique(events * bin_count + bin_indices, return_inverse=True)
        values = np.bincount(key_indices, values).astype(float, copy=False)
        bin_indices = keys % bin_count
    return np.bincount(bin_indices, values**2, bin_count).astype(float, copy=False)


def _compute_bin_variances(
    bin_indices: NDArray[np.intp], samples: list[slice], counts: list[NDArray[np.intp]], inputs: CountingInputs
) -> Float64Array:
    """Return the variance of each bin's log ratio.

    A sample with no weight in a bin contributes 1, as a single row does. The total is capped at 1 per sample.
    """
    bin_count, weight = len(counts[0]), inputs.weight
    totals = counts if weight is None else [np.bincount(bin_indices[s], weight[s], bin_count) for s in samples]
    inverses = [np.divide(1, total, out=np.zeros(bin_count), where=total > 0) for total in totals]
    if inputs.inclusion_probability is not None:  # makes the sum of squares estimate that of the whole population
        weight = np.sqrt(inputs.inclusion_probability) * (1.0 if weight is None else weight)
    if inputs.events is None:
        squares = (
            counts if weight is None else [sum_squares_by_bin(weight[s], bin_indices[s], bin_count) for s in samples]
        )
        variances = sum(square * inverse**2 for square, inverse in zip(squares, inverses, strict=True))
    else:
        terms = zip((-1, 1), inverses, samples, strict=False)
        influences = np.concatenate([sign * inverse[bin_indices[sample]] for sign, inverse, sample in terms])
        if weight is not None:
            influences *= weight
        variances = sum_squares_by_bin(influences, bin_indices, bin_count, inputs.events)
    return np.minimum(variances + sum(total <= 0 for total in totals), len(samples))


def _number_bins(grid: Grid) -> NDArray[np.intp]:
    """Return an index for each bin. Along a column that is binned by absolute value, x and -x have the same index."""
    bins: NDArray[np.intp] = np.arange(grid.values.size).reshape(grid.values.shape)
    for axis, cuts in enumerate(grid.cuts):
        half = len(cuts) // 2
        if half and np.array_equal(cuts[:half], np.nextafter(-cuts[half:][::-1], np.inf)):
            indices = np.arange(len(cuts) + 1)
            bins = bins.take(np.append(np.maximum(indices, indices[::-1]), -1), axis)
    return bins
