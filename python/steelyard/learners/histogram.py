"""Binned reweighting as a classifier."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import csr_array

from steelyard._support.jobs import run_in_threads
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import assign_bins, compute_midpoints, compute_quantile_cuts, count_distinct_values
from steelyard.kernels.weights import summarize
from steelyard.learners.protocol import ClassificationData, CrossFit, LearnerTags
from steelyard.learners.ratio import BinaryClassifier
from steelyard.model.nodes import Grid, ModelNode, Sum

MAX_CELLS = 20_000_000  # 160 MB in a model
_MAX_AXES = 24  # more columns of two bins each would exceed MAX_CELLS
_EDGE_ROWS = 250_000  # the effective rows that determine quantile edges, each to 0.1% of the weight
_MIN_EDGE_ROWS_PER_BIN = 10_000  # keeps each bin's weight within 1% of its nominal value
_LEAVE_ONE_OUT_ROWS = 100_000  # measure a mean ratio to a few tenths of a percent


class HistogramClassifier(BinaryClassifier):
    """A classifier whose logit is the log ratio of the two classes' weights in a row's bin.

    Weights may be negative. Values beyond the outer edges count in the outer bins, and NaN has a separate bin. A class
    with no positive weight in a bin gets half its mean absolute row weight there, so logits stay finite. A bin that is
    empty in both classes gets a density ratio of 1.

    Parameters
    ----------
    bins
        A number of bins for every column, or a list with a number or the edges for each column. For a single column,
        it may be the edges alone. A column with no more distinct values than bins gets a bin per value.
    binning
        How a number of bins becomes edges: "quantile" edges of both classes together, or "uniform" ones.
    combine
        "joint" is one grid over all columns, of at most 20 million cells. "product" multiplies the columns' 1-D
        ratios, which is correct only if they are independent. "geometric_mean" takes the d-th root of that product.
    smoothing
        The standard deviation, in bins, of a Gaussian kernel that smooths both histograms.
    categorical
        Indices of columns that get a bin per value and no smoothing, as categorical features always do.
    absolute
        Indices of columns that are binned by their absolute value, such as eta in a symmetric detector.

    Attributes
    ----------
    classes_
        The two labels, sorted.

    Examples
    --------
    >>> import steelyard as sy
    >>> source = {"pt": [25, 30, 35, 70] * 10}
    >>> target = {"pt": [25, 30, 60, 70] * 10}
    >>> reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([20, 50, 100])).fit(source, target)
    >>> reweighter.ratio({"pt": [30, 60]}).round(2)
    array([0.67, 2.  ])
    """

    def __init__(
        self,
        bins: int | Sequence[Any] | NDArray[Any] = 10,
        *,
        binning: Literal["quantile", "uniform"] = "quantile",
        combine: Literal["joint", "product", "geometric_mean"] = "joint",
        smoothing: float = 0.0,
        categorical: Sequence[int] | None = None,
        absolute: Sequence[int] | None = None,
    ) -> None:
        self.bins = bins
        self.binning = binning
        self.combine = combine
        self.smoothing = smoothing
        self.categorical = categorical
        self.absolute = absolute

    @property
    def learner_tags(self) -> LearnerTags:
        return LearnerTags(signed_weights=True)

    def _fit_log_ratio(self, X: FloatArray, y: NDArray[np.float32], weight: FloatArray) -> ModelNode:
        features = tuple(map(Feature, range(X.shape[1])))
        data = ClassificationData(
            X, y, None if np.ptp(weight) == 0 else weight, np.zeros(len(X), np.uint8), 0, features
        )
        return self.cross_fit(data).part

    def cross_fit(self, data: ClassificationData, seed: int = 0, n_jobs: int | None = None) -> CrossFit:
        """Learn the log ratio on a reweighter's folds. All folds have the same edges, which no label affects."""
        return self.build_binning(data, n_jobs).cross_fit(data, n_jobs)

    def build_binning(self, data: ClassificationData, n_jobs: int | None) -> HistogramBinning:
        """Validate the parameters, and choose each column's edges from `data`."""
        if self.binning not in ("quantile", "uniform"):
            raise ValueError(f"binning must be 'quantile' or 'uniform', got {self.binning!r}")
        if self.combine not in ("joint", "product", "geometric_mean"):
            raise ValueError(f"combine must be 'joint', 'product' or 'geometric_mean', got {self.combine!r}")
        if not 0 <= self.smoothing <= 1_000:
            raise ValueError(f"smoothing must be between 0 and 1000 bins, got {self.smoothing!r}")
        columns = range(len(data.features))
        categorical = _validate_indices(self.categorical, "categorical", columns)
        categorical += [column for column in columns if data.features[column].categories]
        absolute = _validate_indices(self.absolute, "absolute", columns)
        jobs = [
            partial(self._compute_cuts, data, column, bins, column in categorical, column in absolute)
            for column, bins in enumerate(self._broadcast_bins(len(columns)))
        ]
        return HistogramBinning(
            cuts=run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=len(data)),
            bandwidths=[0 if column in categorical else self.smoothing for column in columns],
            absolute=absolute,
            grid_columns=[tuple(columns)] if self.combine == "joint" else [(column,) for column in columns],
            exponent=1 / len(columns) if self.combine == "geometric_mean" else 1.0,
        )

    def _broadcast_bins(self, n_columns: int) -> list[Any]:
        """Return a count or edges for each column."""
        if isinstance(self.bins, str | Mapping):
            raise TypeError(f"bins must be a count, or a list with a count or edges per column; got {self.bins!r}")
        if not isinstance(self.bins, Sequence | np.ndarray):
            return [self.bins] * n_columns
        if n_columns == 1 and len(self.bins) > 1 and np.ndim(self.bins[0]) == 0:
            return [self.bins]
        if len(self.bins) != n_columns:
            raise ValueError(f"bins must have an entry for each of the {n_columns} columns, got {len(self.bins)}")
        return list(self.bins)

    def _compute_cuts(
        self, data: ClassificationData, column: int, bins: Any, is_categorical: bool, is_absolute: bool
    ) -> Float64Array:
        """Return the inner edges of one column."""
        if not isinstance(bins, Integral):
            edges = np.asarray(bins, float)
            if edges.ndim != 1 or len(edges) < 2 or not np.all(np.diff(edges) > 0):
                raise ValueError(f"bins of column {column} must be a count or increasing edges, got {bins!r}")
            return _encode_cuts(edges[1:-1], data.features[column])
        bin_count = int(bins)
        if not 1 <= bin_count <= MAX_CELLS:
            raise ValueError(f"bins must be between 1 and {MAX_CELLS:,}, got {bin_count:,}")
        values = np.abs(data.X[:, column]) if is_absolute else data.X[:, column]
        if not is_categorical and self.binning == "quantile":
            return _estimate_quantile_cuts(values, bin_count, data.weight)
        distinct, _ = count_distinct_values(values)
        if is_categorical or len(distinct) <= bin_count:
            return compute_midpoints(distinct)
        return np.unique(np.linspace(distinct[0], distinct[-1], bin_count + 1)[1:-1])


def _validate_indices(argument: Any, parameter: str, columns: range) -> list[int]:
    indices = [] if argument is None else np.ravel(argument).tolist()
    if not all(type(index) is int and index in columns for index in indices):
        raise ValueError(f"{parameter} must list positions of columns, from 0 to {columns[-1]}; got {argument!r}")
    return indices


def _encode_cuts(cuts: Float64Array, feature: Feature) -> Float64Array:
    """Convert cuts between the user's numbers to cuts between the feature's encoded values."""
    if feature.dtype != "coded":
        return np.unique(feature.round_values(cuts))
    numbers = np.array(feature.categories, float)
    first_codes = [*np.searchsorted(numbers, cuts), *[len(numbers)] * feature.pooled]
    return np.unique(np.array(first_codes, np.float64) - 0.5)


def _estimate_quantile_cuts(values: FloatArray, bin_count: int, weight: FloatArray | None) -> Float64Array:
    """Use a subsample if it is large enough, since sorting all rows would take most of a fit's time."""
    required_size = max(_EDGE_ROWS, _MIN_EDGE_ROWS_PER_BIN * bin_count)
    size: float = len(values)
    if size > 2 * required_size and weight is not None:
        size = summarize(np.abs(weight), n_jobs=1).ess
    if size > 2 * required_size:
        stride = int(size / required_size)
        rows = np.arange(0, len(values) - stride, stride)
        rows += np.random.default_rng(0).integers(stride, size=len(rows))  # avoids aliasing with periodic input
        cuts = compute_quantile_cuts(values[rows], bin_count, None if weight is None else weight[rows])
        if len(cuts) == bin_count - 1:  # with fewer, a value outside the subsample may need a separate bin
            return cuts
    return compute_quantile_cuts(values, bin_count, weight)


@dataclass(frozen=True, eq=False)
class HistogramBinning:
    """The unfilled grids of a `HistogramClassifier`. A grid is identified by its tuple of columns."""

    cuts: Sequence[Float64Array]
    """Each column's inner edges."""
    bandwidths: Sequence[float]
    """Each column's smoothing, in bins."""
    absolute: Sequence[int]
    grid_columns: Sequence[tuple[int, ...]]
    exponent: float
    """The power of each grid's ratio in their product."""
    max_cells_per_pass: int = 4_000_000
    """The cells of all the folds that one pass over the rows counts. The default takes 64 MB."""
    block_rows: int = 1 << 15
    """The rows that are counted at a time, so that their indices stay in the cache."""

    def cross_fit(self, data: ClassificationData, n_jobs: int | None) -> CrossFit:
        """Fill the grids from rows in memory."""
        class_sums = self._sum_classes(data)
        grids, held_out = [], np.zeros(len(data))
        stride = len(data) // _LEAVE_ONE_OUT_ROWS + 1
        source_rows = stride * np.flatnonzero(data.y[::stride] == 0)
        source_weight = data.get_weights()[source_rows]
        leave_one_out = np.zeros(len(source_rows))
        for columns in self.grid_columns:
            cell, shape = self._find_cells(data, columns, n_jobs), self._get_shape(columns)
            bandwidths = [self.bandwidths[column] for column in columns]
            folds_per_pass = max(1, self.max_cells_per_pass // prod(shape))
            for first_fold in range(0, max(1, data.n_folds), folds_per_pass):
                folds = range(first_fold, min(first_fold + folds_per_pass, data.n_folds))
                counts = self._count_folds(data, cell, shape, folds, data.weight)
                total = counts.sum(axis=0)
                counts[-1] = 0  # the last grid leaves no rows out, and is the deployed one
                np.subtract(total, counts, out=counts)
                log_ratios = _compute_log_ratios(counts, class_sums[:, [*folds, -1]], bandwidths)
                fold_terms = self.exponent * log_ratios
                fold_terms[-1] = 0
                for rows, indices in self._iterate_indices(data, cell, prod(shape), folds):
                    held_out[rows] += fold_terms.take(indices)
            grids.append(self._build_grid(columns, log_ratios[-1].copy()))
            other_counts = total.reshape(-1, 2)[cell[source_rows]]
            other_counts[:, 0] -= source_weight
            leave_one_out += self.exponent * _compute_log_ratios(other_counts[None], class_sums[:, [-1]], [0])[0]

        fit = CrossFit(self._combine_grids(grids), held_out)
        if any(self.bandwidths) or data.events is not None:  # subtracting a row's weight would not remove its effect
            return fit
        # With its weight left out, a training row gets the ratio of a new row. The limit emulates the automatic cap.
        limit = np.log(max(class_sums[0, -1, 0], 1)) / 2
        new_sum, held_out_sum = (
            float(np.sum(source_weight * np.exp(np.minimum(log_ratio, limit))))
            for log_ratio in (leave_one_out, held_out[source_rows])
        )
        return replace(fit, new_row_factor=new_sum / held_out_sum) if min(new_sum, held_out_sum) > 0 else fit

    def count_batch(self, data: ClassificationData) -> list[Any]:
        """Return the class sums of a batch, and sparse counts by fold for each grid. They add up over batches."""
        counts: list[Any] = [self._sum_classes(data)]
        for columns in self.grid_columns:
            indices = data.fold, 2 * self._find_cells(data, columns, 1) + (data.y != 0)
            shape = data.n_folds, 2 * prod(self._get_shape(columns))
            counts.append(csr_array((data.get_weights(), indices), shape, float))
        return counts

    def build_parts(self, counts: Sequence[Any], fold_column: int) -> tuple[ModelNode, ModelNode]:
        """Build the deployed and the out-of-fold model from the sum of `count_batch` over batches.

        The out-of-fold model reads each row's fold from `fold_column`.
        """
        class_sums, *grid_counts = counts
        deployed_grids, fold_grids = [], []
        for columns, fold_counts in zip(self.grid_columns, grid_counts, strict=True):
            n_folds, shape = fold_counts.shape[0], self._get_shape(columns)
            bandwidths = [self.bandwidths[column] for column in columns]
            log_ratios = np.empty((*shape, n_folds + 1))  # the last bin of the fold axis, for NaN, leaves no rows out
            for fold in range(n_folds + 1):
                is_training_fold = np.arange(n_folds) != fold
                training_counts = (is_training_fold.astype(float) @ fold_counts).reshape(1, *shape, 2)
                log_ratios[..., fold] = _compute_log_ratios(training_counts, class_sums[:, [fold]], bandwidths)[0]
            deployed_grids.append(self._build_grid(columns, log_ratios[..., -1].copy()))
            grid = self._build_grid(columns, log_ratios)
            fold_grids.append(Grid((*columns, fold_column), (*grid.cuts, np.arange(n_folds - 1) + 0.5), grid.values))
        return self._combine_grids(deployed_grids), self._combine_grids(fold_grids)

    def _get_shape(self, columns: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(self.cuts[column]) + 2 for column in columns)

    def _find_cells(self, data: ClassificationData, columns: Sequence[int], n_jobs: int | None) -> NDArray[np.int32]:
        """Return each row's index in the flattened grid."""
        shape = self._get_shape(columns)
        if prod(shape) > MAX_CELLS or len(shape) > _MAX_AXES:
            raise ValueError(
                f"a joint grid over {len(shape)} columns would have about 10^{np.log10(shape).sum():.0f} cells, "
                f"and the limit is {MAX_CELLS:,}; use fewer bins or columns, or combine='product'"
            )

        def find_bins(column: int) -> NDArray[np.int32]:
            values = np.abs(data.X[:, column]) if column in self.absolute else data.X[:, column]
            return assign_bins(values, self.cuts[column], n_jobs=n_jobs)

        cell = find_bins(columns[0])
        for column, size in zip(columns[1:], shape[1:], strict=True):
            cell *= size
            cell += find_bins(column)
        return cell

    def _iterate_indices(
        self, data: ClassificationData, cell: NDArray[np.int32], cell_count: int, folds: range
    ) -> Iterator[tuple[slice, NDArray[np.intp]]]:
        """Yield blocks of rows, and their flat indices in a stack of grids: one per fold, and one for other rows."""
        offsets = np.full(max(1, data.n_folds), len(folds) * cell_count)
        offsets[folds.start : folds.stop] = np.arange(len(folds)) * cell_count
        block_rows = max(self.block_rows, len(folds) * cell_count)
        for start in range(0, len(data), block_rows):
            rows = slice(start, start + block_rows)
            indices = offsets.take(data.fold[rows])
            indices += cell[rows]
            yield rows, indices

    def _count_folds(
        self,
        data: ClassificationData,
        cell: NDArray[np.int32],
        shape: tuple[int, ...],
        folds: range,
        weight: FloatArray | None,
    ) -> Float64Array:
        """Return sums of `weight`, of shape (folds + 1, *shape, classes). The last grid has the rows of other folds."""
        counts = np.zeros(2 * (len(folds) + 1) * prod(shape))
        for rows, indices in self._iterate_indices(data, cell, prod(shape), folds):
            indices *= 2
            indices += data.y[rows] != 0
            counts += np.bincount(indices, None if weight is None else weight[rows], len(counts))
        return counts.reshape(-1, *shape, 2)

    def _sum_classes(self, data: ClassificationData) -> Float64Array:
        """Return the row count, sum of w and sum of |w| by class: without each fold, and last over all rows."""
        sum_folds = partial(self._count_folds, data, np.broadcast_to(np.int32(0), len(data)), (), range(data.n_folds))
        fold_sums = [sum_folds(None)] * 3
        if data.weight is not None:
            fold_sums[1:] = sum_folds(data.weight), sum_folds(np.abs(data.weight))
        # Subtracting a dominant fold from the total would leave only rounding error, so the others are added.
        is_included = 1 - np.diag([*[1.0] * data.n_folds, 0.0])
        sums: Float64Array = is_included @ fold_sums
        return sums

    def _build_grid(self, columns: tuple[int, ...], values: Float64Array) -> Grid:
        """Build a grid of `values`, with each axis over |x| mirrored into an axis over x."""
        cuts = [self.cuts[column] for column in columns]
        for axis, column in enumerate(columns):
            if column in self.absolute:
                positive = cuts[axis][cuts[axis] > 0]
                bins = np.arange(len(cuts[axis]) - len(positive), len(cuts[axis]) + 1)
                values = values.take(np.concatenate([bins[:0:-1], bins, [-1]]), axis)
                cuts[axis] = np.r_[np.nextafter(-positive[::-1], np.inf), positive]
        return Grid(columns, tuple(cuts), values)

    def _combine_grids(self, grids: Sequence[Grid]) -> ModelNode:
        return Sum(tuple(grids), (self.exponent,) * len(grids), 0.0)


def _compute_log_ratios(counts: Float64Array, class_sums: Float64Array, bandwidths: Sequence[float]) -> Float64Array:
    """Convert `counts`, of shape (grids, *shape, classes), to log density ratios of shape (grids, *shape)."""
    row_count, total, absolute_total = class_sums.reshape(3, -1, *[1] * len(bandwidths), 2)
    if not total.min() > 0:
        raise ValueError("each sample's weights must have a positive sum without any one fold; too few rows carry them")
    fractions = counts / total
    row_fraction = absolute_total / total / row_count
    for axis, bandwidth in enumerate(bandwidths, 1):
        if bandwidth:
            without_nan_bin = (slice(None),) * axis + (slice(-1),)
            fractions[without_nan_bin] = gaussian_filter1d(fractions[without_nan_bin], bandwidth, axis)
    is_empty = fractions <= 1e-9 * row_fraction
    np.copyto(fractions, row_fraction / 2, where=is_empty)
    log_ratios = np.log(fractions[..., 1] / fractions[..., 0])
    return np.asarray(np.where(is_empty[..., 0] & is_empty[..., 1], 0.0, log_ratios))
