"""Detect a column that one sample records more coarsely than the other: rounded, banded, heaped, top- or bottom-coded.

Where one sample is rounded, the two have next to no value in common, so a classifier tells them apart by the last
digits, and learns nothing of the real shift. All that the rounded sample says is how many rows lie in each cell around
its values. So for training, the rows of both samples are moved to random positions within their cells (dithering). The
two samples then differ by the cells' fractions alone, and the learned ratio holds for rounded and exact values alike.

Dithering assumes rounding to the nearest value. The data cannot tell that from rounding down and a shift, nor a top
code from a real point mass, so `CoarseColumn.format_message` gives the expression that treats both samples alike.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import bdtrc

from steelyard.data.names import Name
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.learners.groups import Tally, count_values

_GRID_TOLERANCE = 1e-3  # in steps: how far floating-point error may move a value off its grid
_MAX_ROUNDING_OFFSET = 0.08  # standard deviations; 0.1 is the customary limit of an imbalance
_HINT = "To treat both samples alike, use the feature"
_ROLES = ("source", "target")
_MIN_VALUES = 5  # fewer are flags or classes, and their spacing says nothing
_MIN_TIED = 0.5  # of the rows; with sparser ties, no learner can resolve the rounding
_SPACING_TOLERANCE = 0.25  # admits the logarithm of a rounded number; one in nine random spacings is so near the next
_MIN_OFF_GRID = 1 / 3  # of the finer sample; a grid of half the step has 1/2
_MIN_INTEGER_STEP = 5  # that is dithered; among integers, a smaller step is more likely real, as with counts in pairs
_SPACINGS_PER_MEDIAN = 9  # a cell's width is the median of this many spacings, which skips values that no row has
_MIN_ON_LATTICE = 0.85  # of a grid's values; a marker such as -999, or a first band from 18, may lie off it

MIN_OCCUPANCY = 0.5
"""Of all combinations of a table's values. A sample that full would repeat its rows, so the table is grouped."""
_MAX_GROUPED_ROWS = 2_000  # in a longer table, the rows themselves show the ties
_MAX_OBSERVATIONS = 10_000
_MAX_DECIMALS = 3  # of the values of a discrete column

_BAND_COUNTS = range(3, 21)
_MIN_ROWS_PER_BAND = 10  # on average
_MIN_VALUES_PER_BAND = 3  # of the finer sample
_MAX_WIDTH_RATIO = 4  # of adjacent bands; the spacings of arbitrary codes vary more
_MAX_BELOW_BANDS = 0.02  # of the finer sample's rows, since bands cover a column's range
_MAX_ABOVE_BANDS = 0.4  # the same, for a last band with no upper edge

_MIN_POINT_MASS = 8  # rows
_POINT_MASS_SIGNIFICANCE = 1e-3
_TAIL_SIGNIFICANCE = 0.01  # it only supports the test of the point mass
_MIN_JUMP = 1.5  # of the density ratio at a limit
_MIN_PEAK = 3  # a limit's row count over the 90th percentile of the other values', unless they lie on a grid
_REFERENCE_BLOCKS = 4  # below a limit, which show how the density ratio varies
_BLOCK_FRACTION = 0.1  # of the rows
_MIN_BLOCK_ROWS = 20

_MIN_HEAPED_VALUES = 40  # fewer distinct values may well be levels, each with a real ratio of its own
_NEIGHBOR_COUNT = 5  # adjacent distinct values whose ratios are compared
_MIN_HEAP_VARIANCE = 0.4  # of the log ratio among adjacent values; it costs a third of the effective size
_MIN_HEAP_SIGMAS = 6
_MAX_REMAINING_VARIANCE = 0.05  # the fraction of that variance that a suggested step may leave


@dataclass(frozen=True)
class RoundingGrid:
    """The values to which the sample `role` is rounded."""

    role: str
    step: float
    fine_step: float
    """The step in the other sample, or 0 if that is not rounded."""
    is_dithered: bool
    origin: float | None = None
    """The values are `origin` plus multiples of `step`. None if the step varies."""
    bands: tuple[float, ...] = ()
    """All values, if they are too few or too unevenly spaced to count as rounded."""

    @property
    def offset(self) -> float:
        """How much lower values lie on average if they were rounded down, and not to the nearest."""
        if self.fine_step > self.step * (1 - _GRID_TOLERANCE):  # lower edges in one sample, and centers in the other
            return self.step / 2
        return (self.step - self.fine_step) / 2


@dataclass(frozen=True)
class CensoringLimit:
    """A top code or a bottom code, which `fraction` of the rows of the sample `role` hold."""

    role: str
    value: float
    is_upper: bool
    fraction: float


@dataclass(frozen=True)
class CoarseColumn:
    """A column that one sample records more coarsely than the other."""

    column: int
    feature: Feature
    grid: RoundingGrid | None
    limits: tuple[CensoringLimit, ...]
    std: float
    heap_step: float = 0.0
    """If the samples heap on different values, a rounding step that removes that difference."""

    @property
    def is_dithered(self) -> bool:
        return self.grid is not None and self.grid.is_dithered

    @property
    def is_censored(self) -> bool:
        """Whether some values stand for ranges of unknown width, as limits and bands do."""
        return bool(self.limits or (self.grid and self.grid.bands))

    @property
    def may_bias_weights(self) -> bool:
        has_offset = self.grid is not None and self.grid.offset > _MAX_ROUNDING_OFFSET * self.std
        return self.is_censored or has_offset or self.heap_step > 0

    def format_message(self, column_names: Collection[Name]) -> str:
        """Describe the coarsening and how to correct it. A feature that is not in `column_names` is an expression."""
        name, grid = self.feature.name, self.grid
        label = repr(name) if isinstance(name, str) else f"Column {name}"
        if self.heap_step:
            operand = _format_operand(name, column_names)
            expression = self._wrap_expression(_format_rounding(operand, 0, self.heap_step, 0.5), operand)
            return (
                f"{label} has different common values in each sample, as a ratio of rounded numbers does in different "
                "years. A classifier learns those values, which lowers the effective size. Unless they are codes, "
                f"use the feature {expression} instead."
            )
        sentences = [
            f"{label} looks {'top' if limit.is_upper else 'bottom'}-coded at {limit.value:.10g} in the {limit.role}: "
            f"{limit.fraction:.1%} of its rows have its {'largest' if limit.is_upper else 'smallest'} value, and only "
            "the other sample has values beyond it."
            for limit in self.limits
        ]
        if grid and grid.bands:
            values = ", ".join(f"{value:.10g}" for value in grid.bands)
            sentences.append(f"{label} looks banded in the {grid.role}, which has only the values {values}.")
        elif grid:
            sentences.append(
                f"{label} is rounded to steps of about {grid.step:.3g} in the {grid.role}, and is finer in the other "
                "sample."
            )
        if self.is_dithered:
            sentences.append("The samples are compared at that step, assuming rounding to the nearest value.")
        sentences.append(self._describe_correction(_format_operand(name, column_names)))
        if self.is_censored or not self.is_dithered:
            sentences.append("If the values are exact, cut both samples to the values that both have.")
        return " ".join(sentences)

    def _describe_correction(self, operand: str) -> str:
        grid = self.grid
        if self.feature.is_time or (grid and grid.origin is None and not grid.bands):
            return "Unless the values are exact or rounded to the nearest, coarsen the other sample in the same way."
        if grid is None:
            return f"{_HINT} {self._wrap_expression(operand, operand)} instead."
        if grid.origin is None:
            band_index = " + ".join(f"({operand} >= {edge:.10g})" for edge in grid.bands[1:])
            return (
                f"{_HINT} {self._wrap_expression(band_index, operand)} instead, with "
                "the bands' lower edges if those differ from these values."
            )
        down, nearest = (
            self._wrap_expression(_format_rounding(operand, grid.origin, grid.step, fraction), operand)
            for fraction in (0, 0.5)
        )
        return f"{_HINT} {down} instead if it was rounded down, or {nearest} if to the nearest."

    def _wrap_expression(self, expression: str, operand: str) -> str:
        """Apply the limits to `expression`, and pass the markers of missing values through it."""
        for limit in self.limits:
            expression = f"{'minimum' if limit.is_upper else 'maximum'}({expression}, {limit.value:.10g})"
        for marker in self.feature.sentinels:
            expression = f"where({operand} == {marker:.10g}, {marker:.10g}, {expression})"
        return expression


def find_coarse_columns(source: FloatArray, target: FloatArray, features: Sequence[Feature]) -> list[CoarseColumn]:
    """Return the numeric columns that one sample rounds, bands or censors, and the other does not."""
    coarse_columns = []
    for column, feature in enumerate(features):
        if feature.n_codes:
            continue
        samples = [_drop_nonfinite(rows[:, column]) for rows in (source, target)]
        value_counts = list(map(count_values, samples))
        if min(len(values) for values, _ in value_counts) < min(_BAND_COUNTS):
            continue
        grid = _find_grid(value_counts[1], value_counts[0], "target") or _find_grid(
            value_counts[0], value_counts[1], "source"
        )
        if grid and grid.origin is not None:
            cells = [np.floor((values - grid.origin) / grid.step + _GRID_TOLERANCE) for values in samples]
            value_counts = [count_values(grid.origin + grid.step * cell) for cell in cells]
        limits = () if grid and grid.origin is None else _find_limits(value_counts)  # they need values that both share
        if grid or limits:
            coarse_columns.append(CoarseColumn(column, feature, grid, limits, _measure_std(samples)))
    return coarse_columns


def find_heaped_columns(source: FloatArray, target: FloatArray, features: Sequence[Feature]) -> list[CoarseColumn]:
    """Return the rounded columns whose common values differ between two samples of independent rows.

    Columns of integers are skipped, since those may be codes, whose ratios are really unrelated to their order.
    """
    heaped_columns = []
    is_target = np.arange(len(source) + len(target)) >= len(source)
    for column, feature in enumerate(features):
        values = np.concatenate([source[:, column], target[:, column]])
        is_finite = np.abs(values) < np.float64(1e150)
        values, labels = values[is_finite].astype(np.float64), is_target[is_finite]
        if feature.n_codes or feature.is_time or np.all(values == np.rint(values)):
            continue
        tally = count_values(values)
        if len(tally[0]) < _MIN_HEAPED_VALUES or not (fine_step := _measure_step(tally)):
            continue
        variance, error = _measure_local_variance(values, labels)
        if variance <= max(_MIN_HEAP_VARIANCE, _MIN_HEAP_SIGMAS * error):
            continue
        # A real shift gains variance between adjacent values as the step grows, and heaps lose it.
        std = _measure_std([values])
        steps = np.outer(10.0 ** (np.floor(np.log10(fine_step)) + np.arange(4)), [1, 2, 5]).ravel()
        steps = steps[(steps > 1.5 * fine_step) & (steps < std / 2)]
        remaining = np.array([_measure_local_variance(np.rint(values / step), labels)[0] for step in steps]) / variance
        if remaining.min(initial=1) < 0.5:
            step = steps[np.argmax(remaining <= max(_MAX_REMAINING_VARIANCE, remaining.min()))]
            heaped_columns.append(CoarseColumn(column, feature, None, (), std, float(step)))
    return heaped_columns


def _measure_local_variance(values: Float64Array, is_target: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the variance of the log ratio among adjacent distinct values, and its standard error if it is 0.

    The chi-square of the labels within blocks of adjacent values exceeds its degrees of freedom by about n p (1 - p)
    times that variance, for n rows of which a fraction p is in the target.
    """
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    target_counts, blocks = np.bincount(codes, is_target), np.arange(len(counts)) // _NEIGHBOR_COUNT
    fractions = (np.bincount(blocks, target_counts) / np.bincount(blocks, counts))[blocks]
    variances = counts * fractions * (1 - fractions)
    is_mixed = variances > 0
    if not is_mixed.any():
        return 0.0, np.inf
    chi_square = np.sum((target_counts - counts * fractions)[is_mixed] ** 2 / variances[is_mixed])
    degrees_of_freedom = np.count_nonzero(is_mixed) - len(np.unique(blocks[is_mixed]))
    information = len(values) * is_target.var()
    return float((chi_square - degrees_of_freedom) / information), float(np.sqrt(2 * degrees_of_freedom) / information)


def is_grouped(rows: FloatArray) -> bool:
    """Return whether `rows` are the distinct cells of a small, mostly full grid of discrete values."""
    if len(rows) > _MAX_GROUPED_ROWS or not is_discrete(rows):
        return False
    cell_count = prod(len(np.unique(column)) for column in rows.T)
    return len(rows) / cell_count >= MIN_OCCUPANCY and len(np.unique(rows, axis=0)) == len(rows)


def ungroup_rows(rows: FloatArray, weight: FloatArray) -> FloatArray:
    """Return the observations of a table with one row a cell, and the rows of any other sample unchanged."""
    has_counts = is_grouped(rows) and weight.min() >= 0 and (weight != 1).any()
    return repeat_by_count(rows, weight) if has_counts else rows


def repeat_by_count(rows: FloatArray, count: FloatArray) -> FloatArray:
    """Repeat rows in proportion to `count`, by systematic sampling. Small integer counts are met exactly."""
    total = float(count.sum())
    size = _MAX_OBSERVATIONS if np.any(count % 1) else min(int(total), _MAX_OBSERVATIONS)
    return rows[np.searchsorted(np.cumsum(count, dtype=np.float64), (np.arange(size) + 0.5) * total / size)]


def is_discrete(values: FloatArray) -> bool:
    """Return whether the values are short decimals, as codes and bin labels are and draws from a density are not."""
    finite = _drop_nonfinite(values)
    return np.allclose(finite, finite.round(_MAX_DECIMALS), 1e-7, 0)


def dither_column(column: FloatArray, n_source: int, grid: RoundingGrid, rng: np.random.Generator) -> None:
    """Move both samples' values, in place, to random positions within the cells of the rounded sample."""
    source, target = np.split(column, [n_source])
    rounded, fine = (source, target) if grid.role == "source" else (target, source)
    low, high = _compute_cell_edges(np.unique(_drop_nonfinite(rounded)))
    # A value of a finer grid may stand for a range that straddles two cells.
    fine += grid.fine_step * rng.uniform(-0.5, 0.5, len(fine))
    for values in (source, target):
        cell, inside = _locate_cells(values, low, high)
        values[inside] = rng.uniform(low[cell[inside]], high[cell[inside]])


def _drop_nonfinite(values: FloatArray) -> Float64Array:
    """Drop NaN, infinities, and numbers whose spacings could overflow."""
    return values[np.abs(values) < np.float64(1e150)].astype(np.float64, copy=False)


def _measure_std(samples: Sequence[Float64Array]) -> float:
    """Return the pooled standard deviation without the outer percentiles, where markers such as -999 may lie."""
    values = np.concatenate(samples)
    return float(values.clip(*np.quantile(values, [0.01, 0.99])).std())


def _find_grid(coarse: Tally, fine: Tally, role: str) -> RoundingGrid | None:
    """Return the grid of the `coarse` sample, if most values of the `fine` sample are not on it."""
    values, fine_values = coarse[0], fine[0]
    if not _is_mostly_tied(coarse):
        return None
    step, fine_step = _measure_step(coarse), _measure_step(fine)
    is_rounded = (
        step >= fine_step and step > 0 and len(fine_values) >= _MIN_VALUES and _is_off_grid(fine_values, values)
    )
    is_integer = not np.any(values % 1) and not np.any(fine_values % 1)
    is_dithered = is_rounded and (not is_integer or step >= _MIN_INTEGER_STEP)
    if is_rounded and not is_dithered:
        is_rounded = step > 1 and not np.any(np.diff(values) % step)  # random values would not all lie on a lattice
    if is_rounded and (lattice := _fit_lattice(values, step)):
        return RoundingGrid(role, lattice[1], fine_step, is_dithered, origin=lattice[0])
    if (fine_step or not _is_mostly_tied(fine)) and _is_banded(coarse, fine):
        return RoundingGrid(
            role, float(np.median(np.diff(values))), fine_step, is_dithered, bands=tuple(values.tolist())
        )
    return RoundingGrid(role, step, fine_step, is_dithered) if is_dithered else None


def _is_mostly_tied(sample: Tally) -> bool:
    _, counts = sample
    return bool(counts @ (counts > 1) > _MIN_TIED * counts.sum())


def _measure_step(sample: Tally) -> float:
    """Return the median spacing if most rows are tied at values that are evenly spaced, at least locally, or else 0."""
    values, _ = sample
    if len(values) < _MIN_VALUES or not _is_mostly_tied(sample):
        return 0.0
    spacings = np.diff(values)
    is_even = np.abs(np.diff(spacings)) < _SPACING_TOLERANCE * np.minimum(spacings[1:], spacings[:-1])
    return float(np.sort(spacings)[len(spacings) // 2]) if is_even.mean() > 0.5 else 0.0


def _fit_lattice(values: Float64Array, step: float) -> tuple[float, float] | None:
    """Return (origin, step) as short decimals, if nearly all values are `origin` plus a multiple of `step`."""
    step = float(f"{step:.4g}")
    decimals = 2 - int(np.floor(np.log10(step)))
    origin = round(values[len(values) // 2] % step, decimals) % step
    positions = (values - origin) / step
    is_on_lattice = np.abs(positions - np.rint(positions)) < _GRID_TOLERANCE
    return (float(origin), step) if is_on_lattice.mean() >= _MIN_ON_LATTICE else None


def _is_off_grid(values: Float64Array, grid: Float64Array) -> bool:
    """Return whether many of the distinct `values` within the cells of `grid` are not on it."""
    low, high = _compute_cell_edges(grid)
    cell, inside = _locate_cells(values, low, high)
    is_off = np.abs(values - grid[cell]) > _GRID_TOLERANCE * (high - low)[cell]
    return bool(np.count_nonzero(is_off & inside) > max(_MIN_VALUES, _MIN_OFF_GRID * np.count_nonzero(inside)))


def _is_banded(coarse: Tally, fine: Tally) -> bool:
    """Return whether `coarse` has a few round values, at comparable spacings, that span the range of `fine`."""
    (values, counts), (fine_values, fine_counts) = coarse, fine
    if len(values) not in _BAND_COUNTS or counts.mean() < _MIN_ROWS_PER_BAND:
        return False
    widths, fine_fractions = np.diff(values), fine_counts / fine_counts.sum()
    is_inside = (values[0] <= fine_values) & (fine_values <= values[-1])
    return bool(
        all(value % 0.5 == 0 or np.isclose(value, float(f"{value:.3g}"), 1e-6, 0) for value in values)
        and np.abs(np.diff(np.log(widths))).max() <= np.log(_MAX_WIDTH_RATIO)
        and np.count_nonzero(is_inside) >= _MIN_VALUES_PER_BAND * len(values)
        and fine_fractions @ np.isin(fine_values, values) < 1 / 2
        and fine_fractions @ (fine_values < values[0] - widths[0]) < _MAX_BELOW_BANDS
        and fine_fractions @ (fine_values > values[-1] + widths[-1]) < _MAX_ABOVE_BANDS
    )


def _find_limits(value_counts: Sequence[Tally]) -> tuple[CensoringLimit, ...]:
    """Return each sample's bottom code and top code. A bottom code is a top code of the negated values."""
    limits = []
    for sign in (-1, 1):
        signed = [(sign * values[::sign], counts[::sign]) for values, counts in value_counts]
        for role, (coded, exact) in zip(_ROLES, (signed, signed[::-1]), strict=True):
            if (value := _find_top_code(coded, exact)) is not None:
                limits.append(CensoringLimit(role, sign * value + 0.0, sign > 0, float(coded[1][-1] / coded[1].sum())))
    return tuple(limits)


def _find_top_code(coded: Tally, exact: Tally) -> float | None:
    """Return the value from which `coded` is censored: its maximum holds the rows that `exact` has beyond it.

    A range that is merely narrower has no excess at its maximum, and a point mass that is real is in both samples.
    """
    (values, counts), (exact_values, exact_counts) = coded, exact
    maximum, point_mass = values[-1], counts[-1]
    if len(values) < _MIN_VALUES or point_mass < _MIN_POINT_MASS or exact_values[-1] <= maximum:
        return None
    if not _measure_step(coded) and point_mass < _MIN_PEAK * np.quantile(counts[:-1], 0.9):
        return None  # ties of this size are usual, as among the rows of events
    tail, exact_mass = exact_counts @ (exact_values > maximum), exact_counts @ (exact_values == maximum)
    censored_jump = np.log1p(tail / (exact_mass + 0.5))  # of the log density ratio, if the tail was moved
    size_ratio = exact_counts.sum() / counts.sum()
    if censored_jump < np.log(_MIN_JUMP) or _test_excess(tail, 0, size_ratio) > _TAIL_SIGNIFICANCE:
        return None

    edges = np.append(_choose_block_edges(coded), maximum)
    blocks = np.histogram(values[:-1], edges, weights=counts[:-1])[0]
    exact_blocks = np.histogram(exact_values, edges, weights=exact_counts * (exact_values < maximum))[0]
    ratios = (np.append(blocks, point_mass) + 0.5) / (np.append(exact_blocks, exact_mass) + 0.5)
    *reference_jumps, jump = np.diff(np.log(ratios))
    if jump - np.abs(reference_jumps).max(initial=0) < max(np.log(_MIN_JUMP), censored_jump / 2):
        return None
    trend = np.exp(np.max(reference_jumps[-1:], initial=0))
    if _test_excess(point_mass, exact_mass, trend * ratios[-2]) > _POINT_MASS_SIGNIFICANCE:
        return None
    # A survey may store the censored rows' mean, such as 85 for all ages from 80.
    skipped = exact_counts @ ((values[-2] < exact_values) & (exact_values < maximum))
    return float(values[-2] if skipped > tail / 4 else maximum)


def _choose_block_edges(sample: Tally) -> list[float]:
    """Return the lower edges of the blocks of rows below the maximum, in increasing order."""
    values, counts = sample
    block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_FRACTION * counts.sum())
    rows_below = np.cumsum(counts) - counts
    index = len(values) - 1
    edges: list[float] = []
    while index > 0 and len(edges) < _REFERENCE_BLOCKS:
        index = max(0, int(np.searchsorted(rows_below, rows_below[index] - block_rows, "right")) - 1)
        edges.append(float(values[index]))
    return edges[::-1]


def _test_excess(count: int, other_count: int, expected_ratio: float) -> float:
    """Return the binomial p-value of the excess of `count` over `expected_ratio` times `other_count`."""
    return float(bdtrc(count - 1, count + other_count, expected_ratio / (1 + expected_ratio)))


def _compute_cell_edges(grid: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the lower and the upper edge of the range that rounds to each value."""
    spacings = np.diff(grid)
    half_width = np.minimum(spacings, median_filter(spacings, _SPACINGS_PER_MEDIAN, mode="mirror")) / 2
    return grid - np.append(half_width[0], half_width), grid + np.append(half_width, half_width[-1])


def _locate_cells(
    values: FloatArray, low: Float64Array, high: Float64Array
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the cell at or below each value, and whether the value is in it."""
    cell = np.maximum(np.searchsorted(low, values, "right") - 1, 0)
    return cell, (low[cell] <= values) & (values <= high[cell])


def _format_operand(name: Name, column_names: Collection[Name]) -> str:
    if not isinstance(name, str):
        return f"X[:, {name}]"
    if name not in column_names:
        return f"({name})"
    return name if name.isidentifier() else f"`{name}`"


def _format_rounding(operand: str, origin: float, step: float, fraction: float) -> str:
    """Return an expression that maps each cell to its grid value, which lies `fraction` of a step into the cell."""
    if step % 1 or origin % 0.5:
        fraction += _GRID_TOLERANCE  # 0.3 / 0.1 is just below 3
    shift = fraction * step - origin
    shifted = f"({operand} {'+' if shift > 0 else '-'} {abs(shift):.10g})" if shift else operand
    rounded = f"floor({shifted})" if step == 1 else f"{step:.10g} * floor({shifted} / {step:.10g})"
    return f"{rounded} + {origin:.10g}" if origin else rounded
