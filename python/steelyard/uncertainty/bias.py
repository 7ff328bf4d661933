"""Modes for the steps in the ratio that a learner has shrunk away, found in its out-of-fold residuals.

A learner must ignore a step of three or four standard errors, since it tries so many. If the step is real, the fit is
biased there by several times its own noise. So boxes in one or two columns are scanned. For a box with summed score G
and summed curvature H, at the dispersion k,

    step = G / H        chi-square = G^2 / (k H).

If the largest chi-square is above about its median under the null hypothesis, the box gets a mode of size
|step| + sqrt(k / H). The error then includes the difference between the fitted ratio and a direct count of that box.

A step that was learned in part leaves too small a residual to be found. So the first box is that of the strongest
interaction in the fitted logit plus the residuals. Its mode, too, has the size of its residual.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import subsample_stratified
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import assign_bins
from steelyard.learners.protocol import ClassificationData
from steelyard.model.nodes import Curve
from steelyard.uncertainty.basis import Basis
from steelyard.uncertainty.smooth import Influence

_LOWER_LEVELS = np.array([0.02, 0.05, 0.08, 0.12, 0.16, 0.22, 0.3, 0.4])
_LEVELS = np.r_[_LOWER_LEVELS, 0.5, 1 - _LOWER_LEVELS[::-1]]  # the quantiles at which a box may end
_QUANTILE_ROWS = 4_000
_MAX_COLUMNS = 8  # those with the most significant residuals are scanned in pairs, at a cost quadratic in this
_MAX_BOXES = 4
_BOXES_PER_TRIAL = 20  # boxes overlap, so the threshold is 2 log(boxes / this)
_MIN_CHI_SQUARE = 4.0
_STEP_PRECISION = 10.0  # bounds the step of a box with few rows
_SWEEPS = 3
_SLOPE = 3.0  # tanh(3) is 0.995


@dataclass(frozen=True, eq=False)
class _Axis:
    column: int
    codes: NDArray[np.intp]
    """Each row's bin. The last bin is that of NaN."""
    centers: Float64Array
    sides: Float64Array
    """Indicators, of shape (sides, bins), of the sets of bins that a box may have in this column."""


@dataclass(frozen=True, eq=False)
class Box:
    sides: Sequence[Curve]
    """Curves that are 1 inside the box and -1 outside."""
    std: float
    """Of the box's log ratio."""


def find_biased_boxes(data: ClassificationData, influence: Influence, conditioning_count: int) -> list[Box]:
    """Return the boxes whose residuals suggest a bias. Each has a column beyond the first `conditioning_count`."""
    score, curvature = np.array(influence.score, float), np.asarray(influence.curvature, float)
    event_scores = score if influence.events is None else np.bincount(influence.events, score)
    dispersion = float(np.sum(event_scores**2) / curvature.sum())
    columns = [column for column, feature in enumerate(data.features) if feature.n_codes <= len(_LEVELS)]
    axes = [axis for column in columns if (axis := _build_axis(column, data.X[:, column]))]

    def compute_hessians(group: Sequence[_Axis]) -> Float64Array:
        return _sum_boxes(_tabulate_rows(curvature, group), group) + dispersion * _STEP_PRECISION

    def compute_gradients(group: Sequence[_Axis]) -> Float64Array:
        return _sum_boxes(_tabulate_rows(score, group), group)

    if len(axes) > _MAX_COLUMNS:
        axes = sorted(axes, key=lambda axis: -np.max(compute_gradients([axis]) ** 2 / compute_hessians([axis])))
    groups = [*((axis,) for axis in axes), *combinations(axes[:_MAX_COLUMNS], 2)]
    groups = [group for group in groups if max(axis.column for axis in group) >= conditioning_count]
    if not (groups and dispersion > 0):
        return []
    hessians = list(map(compute_hessians, groups))
    threshold = max(_MIN_CHI_SQUARE, 2 * np.log(sum(hessian.size for hessian in hessians) / _BOXES_PER_TRIAL))
    boxes: list[Box] = []

    def add_best_box(gradients: Sequence[Float64Array]) -> bool:
        """Add the box of the largest chi-square, if that is significant, and remove its step from `score`."""
        chi_squares = [
            gradient**2 / (dispersion * hessian) for gradient, hessian in zip(gradients, hessians, strict=True)
        ]
        best = int(np.argmax([values.max() for values in chi_squares]))
        if not chi_squares[best].max() > threshold:
            return False
        indices = np.unravel_index(chi_squares[best].argmax(), chi_squares[best].shape)
        sides = [(axis, axis.sides[index]) for axis, index in zip(groups[best], indices, strict=True)]
        is_inside = np.prod([side[axis.codes] for axis, side in sides], axis=0)
        step = float(np.sum(score * is_inside) / hessians[best][indices])
        score[:] -= step * curvature * is_inside
        curves = [Curve(axis.column, axis.centers, 2 * side[:-1] - 1, float(2 * side[-1] - 1)) for axis, side in sides]
        boxes.append(Box(curves, abs(step) + float(np.sqrt(dispersion / hessians[best][indices]))))
        return True

    fitted_scores = score + curvature * data.held_out
    add_best_box([_sum_interactions(fitted_scores, curvature, group) for group in groups])
    while len(boxes) < _MAX_BOXES and add_best_box(list(map(compute_gradients, groups))):
        pass
    return boxes


def _tabulate_rows(values: Float64Array, axes: Sequence[_Axis]) -> Float64Array:
    """Sum `values` in the bins of one or two `axes`."""
    shape = [axis.sides.shape[1] for axis in axes]
    cells = axes[0].codes if len(axes) == 1 else axes[0].codes * shape[1] + axes[1].codes
    return np.bincount(cells, values, prod(shape)).reshape(shape)


def _sum_boxes(table: Float64Array, axes: Sequence[_Axis]) -> Float64Array:
    sums: Float64Array = axes[0].sides @ table
    return sums if len(axes) == 1 else np.asarray(sums @ axes[1].sides.T)


def _sum_interactions(score: Float64Array, curvature: Float64Array, axes: Sequence[_Axis]) -> Float64Array:
    """Return each box's sum of `score` after the main effects of `axes` are removed by backfitting."""
    table, curvatures = _tabulate_rows(score, axes), _tabulate_rows(curvature, axes) + 1e-100
    for axis in (0, 1) * _SWEEPS if len(axes) == 2 else [()]:
        table -= curvatures * (table.sum(axis, keepdims=True) / curvatures.sum(axis, keepdims=True))
    return _sum_boxes(table, axes)


def add_box_units(basis: Basis, boxes: Sequence[Box], conditioning_count: int) -> tuple[Basis, Float64Array]:
    """Return `basis` with fixed units for `boxes`, and their modes, of shape (1 + units, boxes).

    A side in one of the first `conditioning_count` columns gets a unit too, so that the mode can preserve z.
    """
    sides = [side for box in boxes for side in box.sides]
    unit_sides = [*(box.sides for box in boxes), *([side] for side in sides if side.column < conditioning_count)]
    input_count, unit_count = len(basis.inputs), basis.units.shape[1]
    units = np.zeros((2 + input_count + len(sides), unit_count + len(unit_sides)), np.float16)
    units[np.r_[: 1 + input_count, -1], :unit_count] = basis.units
    for unit, curves in enumerate(unit_sides, unit_count):
        units[0, unit] = _SLOPE * (1 - len(curves))
        units[[1 + input_count + sides.index(curve) for curve in curves], unit] = _SLOPE
    modes = np.zeros((1 + units.shape[1], len(boxes)))
    modes[1 + unit_count :][: len(boxes)] = np.diag([box.std / 2 for box in boxes])
    precision = np.r_[basis.precision, np.full(len(unit_sides), np.inf)]
    return replace(basis, inputs=[*basis.inputs, *sides], units=units, precision=precision), modes


def _build_axis(column: int, values: FloatArray) -> _Axis | None:
    """Bin a column. Its sides are the ranges to either end, both tails, the middle, NaN, and each of few values."""
    subsample = values[subsample_stratified(len(values), _QUANTILE_ROWS)].astype(float)
    ordered = np.sort(subsample[(np.abs(subsample) < 1e150) & ((np.abs(subsample) > 1e-150) | (subsample == 0))])
    distinct = np.unique(ordered)
    if len(distinct) < 2:
        return None
    is_discrete = len(distinct) <= len(_LEVELS)
    quantiles = ordered[(_LEVELS * len(ordered)).astype(int)]
    cuts = distinct[1:] if is_discrete else np.unique(quantiles.clip(distinct[1]))  # no bin is empty
    bounds = np.r_[0, np.searchsorted(ordered, cuts), len(ordered)]
    bins, edges = np.arange(len(cuts) + 2), np.arange(1, len(cuts) + 1)[:, None]
    is_lower = bins < edges
    is_middle = ((edges <= bins) & (bins <= len(cuts) - edges))[: len(cuts) // 2]
    is_single = np.eye(len(bins), dtype=bool)[:-1] & is_discrete
    sides = np.vstack([is_lower, ~is_lower, is_middle, ~is_middle, is_single])
    sides[:, -1] = False
    sides = np.vstack([sides, (bins == bins[-1]) & np.isnan(subsample).any()])
    codes = assign_bins(values, cuts, n_jobs=1).astype(np.intp)
    centers = ordered[(bounds[:-1] + bounds[1:]) // 2]
    return _Axis(column, codes, centers, np.unique(sides[sides.any(axis=1)], axis=0).astype(float))
