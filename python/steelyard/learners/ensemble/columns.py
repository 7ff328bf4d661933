"""Unsupervised encoding of one column: bins, curves and point masses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import (
    assign_bins,
    compute_cuts_from_counts,
    compute_midpoints,
    compute_normal_scores,
    count_distinct_values,
)
from steelyard.learners import hyperparameters
from steelyard.model.nodes import Curve, Curves, Polynomial

_TINY = 1e-280  # smaller values count as 0, and those above its inverse as infinite, or a slope could overflow
_LEVELS = np.r_[
    hyperparameters.TAIL_LEVELS,
    np.arange(1, hyperparameters.BINS - 4) / (hyperparameters.BINS - 4),
    1 - np.r_[hyperparameters.TAIL_LEVELS],
]


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """One column's training distribution. A value's bin is the count of `cuts` <= it, and NaN has the last bin."""

    index: int
    is_text: bool
    distinct: Float64Array
    cuts: Float64Array
    centers: Float64Array
    """The median value of each bin."""
    fractions: Float64Array
    """The fraction of rows in each bin. The last entry is that of NaN."""
    score: Curve
    """The normal-score transform. It is constant outside the training range, which bounds every smooth learner."""
    has_missing_indicator: bool
    """Whether at least `MIN_ROWS` rows are NaN, and as many are not."""
    masses: NDArray[np.intp]
    """Indices into `distinct` of point masses: values such as -999 or 0, far more frequent than their neighbors."""

    @property
    def is_discrete(self) -> bool:
        return self.is_text or len(self.distinct) <= hyperparameters.MAX_DISCRETE_VALUES

    @property
    def is_smooth(self) -> bool:
        return not self.is_text and len(self.distinct) >= hyperparameters.MIN_SMOOTH_VALUES

    def find_bins(self, values: FloatArray) -> NDArray[np.int32]:
        return assign_bins(values, self.cuts, n_jobs=1)

    def build_main_curves(self) -> list[Curve]:
        """Build the normal score, and indicators of NaN and of each point mass."""
        curves = [self.score] if len(self.distinct) > 1 and not self.is_text else []
        if self.has_missing_indicator:
            curves.append(Curve(self.index, np.zeros(1), np.zeros(1), 1.0))
        for mass in self.masses.tolist():
            near = self.distinct[max(mass - 1, 0) : mass + 2]
            knots = np.union1d(
                near, compute_midpoints(near)
            )  # constant up to the midpoints with its neighbors, so that it tolerates rounding
            curves.append(Curve(self.index, knots, 1.0 - (np.isin(knots, near) & (knots != self.distinct[mass])), 0.0))
        return curves

    def build_linear_feature(self) -> Curve:
        """Build the rescaled column, clipped at about 4 sigma. Unlike scores, it keeps column sums linear."""
        knots, is_bulk = self.score.knots, ~np.isin(self.score.knots, self.distinct[self.masses])
        low, high = np.interp([-2, 2], self.score.values[is_bulk], knots[is_bulk]).tolist()
        half = high / 2 - low / 2 or 1.0
        values = np.where(is_bulk, np.clip(knots / half - (low / half + 1), -2, 2), 0)
        return Curve(self.index, knots, values, 0.0)

    def build_cosine_feature(self, k: int) -> Curve:
        """Build the quantile u for k = 1, or cos(k pi u) for k > 1, scaled to variance 1."""
        u = ndtr(self.score.values)
        values = np.sqrt(12) * (u - 0.5) if k == 1 else np.sqrt(2) * np.cos(k * np.pi * u)
        return Curve(self.index, self.score.knots, values, 0.0)


def learn_column(index: int, values: FloatArray, n_codes: int = 0) -> ColumnProfile:
    """Profile a column from the sample `values`. `n_codes` is its category count, or 0 if it is numeric."""
    n_missing = int(np.count_nonzero(np.isnan(values)))
    distinct, counts = count_distinct_values(
        np.where((size := np.abs(values, dtype=float)) < _TINY, 0, np.where(size > 1 / _TINY, np.inf, values))
    )
    if n_codes:
        counts = np.bincount(distinct.astype(int), counts, n_codes).astype(np.float64) + 1e-9
        distinct = np.arange(n_codes, dtype=np.float64)
    elif not len(distinct):
        distinct, counts = np.zeros(1), np.full(1, 1e-9)
    masses = (
        _find_point_masses(counts)
        if not n_codes and len(distinct) > hyperparameters.MAX_DISCRETE_VALUES
        else np.empty(0, np.intp)
    )
    # A value that spans two quantile levels leaves a cut unused, so it gets its own bin without adding to their number.
    frequent = np.flatnonzero(counts >= 2 * counts.sum() / (hyperparameters.BINS - 4))
    cuts = compute_cuts_from_counts(distinct, counts, _LEVELS, np.union1d(masses, frequent))
    firsts = np.r_[0, np.searchsorted(distinct, cuts)]
    sizes, below = np.add.reduceat(counts, firsts), np.cumsum(counts)
    middles = np.searchsorted(below, np.cumsum(sizes) - sizes / 2).clip(firsts, np.r_[firsts[1:], len(distinct)] - 1)
    fractions = np.r_[sizes, n_missing] / (below[-1] + n_missing)
    has_missing_indicator = min(n_missing, len(values) - n_missing) >= hyperparameters.MIN_ROWS
    score = _fit_normal_scores(index, distinct, counts, masses)
    return ColumnProfile(
        index, n_codes > 0, distinct, cuts, distinct[middles], fractions, score, has_missing_indicator, masses
    )


def _find_point_masses(counts: Float64Array) -> NDArray[np.intp]:
    around = np.r_[0, counts, 0]
    is_point_mass = (counts > 4 * np.maximum(around[:-2], around[2:]) + 4) & (
        counts > hyperparameters.MASS_FRACTION * counts.sum()
    )
    candidates = np.flatnonzero(is_point_mass)
    return candidates[np.argsort(-counts[candidates], kind="stable")[: hyperparameters.MAX_MASSES]]


def _fit_normal_scores(index: int, distinct: Float64Array, counts: Float64Array, masses: NDArray[np.intp]) -> Curve:
    values, sizes = np.delete(distinct, masses), np.delete(counts, masses)
    n_rows = max(sizes.sum(), 1.0)
    levels, scores = compute_normal_scores(sizes, sizes.sum(), 0.5 / n_rows)
    chosen = np.arange(len(values))
    if len(values) > hyperparameters.KNOTS:
        # Knots are evenly spaced halfway between the normal score, which resolves the tails, and the quantile.
        # A knot's position has the sampling error of its quantile, so small samples get fewer knots.
        max_score = -ndtri(max(0.5 / n_rows, min(3 / n_rows, 0.02)))
        position = levels + scores / (2 * max_score)
        knot_positions = np.linspace(
            ndtr(-max_score) - 0.5, ndtr(max_score) + 0.5, int(np.clip(n_rows**0.34, 5, hyperparameters.KNOTS - 2))
        )
        chosen = np.unique(np.searchsorted(position, knot_positions).clip(max=len(values) - 1))
    knots, scores = values[chosen], scores[chosen]
    # A point mass outside the range of the other values gets score 0, like NaN. Its indicator identifies it.
    outside = distinct[masses][(distinct[masses] < values[0]) | (distinct[masses] > values[-1])]
    if len(outside):
        knots, first = np.unique(np.r_[knots, values[[0, -1]], outside], return_index=True)
        scores = np.r_[scores, scores[[0, -1]], np.zeros(len(outside))][first]
    return Curve(index, knots, scores, 0.0)


def sum_curves(curves: Sequence[Curve], coefficients: Float64Array) -> Polynomial:
    """Build coefficients[0] + coefficients[1:] @ `curves`, merging the curves that have the same knots."""
    merged: dict[tuple[int, int], Curve] = {}
    for curve, factor in zip(curves, coefficients[1:].tolist(), strict=True):
        if factor:
            before = merged.get(key := (curve.column, id(curve.knots)), replace(curve, values=np.zeros(1), missing=0.0))
            values, missing = before.values + factor * curve.values, before.missing + factor * curve.missing
            merged[key] = replace(curve, values=values, missing=missing)
    terms = np.arange(-1, len(merged), dtype=np.int32)[:, None]
    return Polynomial(terms, np.r_[coefficients[0], np.ones(len(merged))], Curves.from_curves(list(merged.values())))
