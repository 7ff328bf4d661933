"""Attribute the shift between the samples to variables.

Each variable contributes several basis functions of its quantile, and a few pairs contribute products. For a set of
functions, let d be the difference of their means between the samples and C their pooled covariance. The shift that they
explain is the squared Mahalanobis distance

    D = d' C^-1 d.

Functions are selected stepwise, so a variable that is merely correlated with a shifted one adds nothing and is omitted.
The selected variables are then eliminated one at a time, and each is credited with the decrease of D.

A distortion of one variable also changes its relation to correlated variables, which then increase D although their
marginal distributions match. So the variables with the largest marginal distance are eliminated first, and take that
credit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from steelyard.data.names import Name
from steelyard.data.sampling import subsample_rows
from steelyard.diagnostics.checks.pair import sum_event_squares
from steelyard.diagnostics.checks.pair_binning import PairBinning, match_box
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.boxes import BinCodeArray, BinRange
from steelyard.kernels.least_squares import compute_gram

_MAX_RANKED_VARIABLES = 32  # those with the largest marginal mismatch; the time is quadratic in their number
_MAX_CELLS = 600_000  # rows of one sample times variables, which bounds the time
_STEP_QUANTILES = (0.02, 0.1, 0.5, 0.9, 0.98)  # of step functions, for shapes that a quadratic cannot fit
_MAX_INDICATORS = 12  # of one variable: its most frequent categories or point masses
_POINT_MASS_FRACTION = 0.01  # of the rows, above which a numeric value may get an indicator
_MAX_SELECTED_FUNCTIONS = 60  # by then the leading variables are determined
_CHI2_MARGIN = 5.0  # above 2 log(functions), which the best function reaches under the null hypothesis
_MIN_RESIDUAL_VARIANCE = 1e-4  # relative; below it, a function is collinear with the selected ones
_REDUNDANT_FRACTION = 0.05  # of its marginal distance: a variable that adds less to D is redundant


@dataclass(frozen=True)
class Driver:
    """One variable's contribution to the shift before reweighting.

    Attributes
    ----------
    name
        The variable's name.
    share
        Its fraction of the shift. The fractions sum to 1, or are all 0 if no shift is significant.
    """

    name: Name
    share: float


def rank_drivers(
    binning: PairBinning, columns: Sequence[int], regions: Sequence[Sequence[BinRange]], n_jobs: int | None
) -> tuple[Driver, ...]:
    """Return a driver for each of `columns`, the strongest first.

    `columns` must have the largest marginal mismatch first, and that order breaks ties. `regions` are the boxes where
    the samples are known to differ.
    """
    ranked = columns[:_MAX_RANKED_VARIABLES]
    model = _ShiftModel(binning, ranked, regions, n_jobs)
    selected = model.select_functions(range(len(model.inputs)))
    marginal_distances = {}
    for column in ranked:
        if any(column in model.inputs[function] for function in selected):
            univariate = [function for function, inputs in enumerate(model.inputs) if inputs == {column}]
            marginal_distances[column] = model.compute_distance(model.select_functions(univariate))
    credits = dict.fromkeys(columns, 0.0)
    # Variables that differ only in combination tie, so both orders are used and they divide the credit.
    for remaining in (dict(marginal_distances), dict(reversed(marginal_distances.items()))):
        for column, decrease in _eliminate_variables(model, selected, remaining):
            credits[column] += decrease
    total = sum(credits.values()) or 1.0
    strongest_first = sorted(credits, key=lambda column: -credits[column])
    return tuple(Driver(binning.pair.features[column].name, credits[column] / total) for column in strongest_first)


def _eliminate_variables(
    model: _ShiftModel, selected: list[int], marginal_distances: dict[int, float]
) -> Iterator[tuple[int, float]]:
    """Remove each variable from `marginal_distances` in turn, and yield it with the decrease of D."""
    while marginal_distances:
        distance = model.compute_distance(selected)
        reduced = {
            column: [function for function in selected if column not in model.inputs[function]]
            for column in marginal_distances
        }
        decreases = {column: max(0.0, distance - model.compute_distance(reduced[column])) for column in reduced}
        redundant = [
            column for column in reduced if decreases[column] < _REDUNDANT_FRACTION * marginal_distances[column]
        ]
        if redundant:
            column = min(redundant, key=decreases.__getitem__)
        else:
            column = max(marginal_distances, key=marginal_distances.__getitem__)
        yield column, decreases[column]
        selected = reduced[column]
        del marginal_distances[column]


class _ShiftModel:
    """The standardized mean differences of the basis functions, and their correlation matrix."""

    inputs: list[set[int]]
    """The variables that each function reads."""

    def __init__(
        self, binning: PairBinning, columns: Sequence[int], regions: Sequence[Sequence[BinRange]], n_jobs: int | None
    ) -> None:
        rng = np.random.default_rng(0)
        source_rows, target_rows = (
            np.arange(row_count)[subsample_rows(row_count, _MAX_CELLS // len(columns), rng)]
            for row_count in binning.pair.row_counts
        )
        rows = np.concatenate([source_rows, binning.source_count + target_rows])
        weights = np.split(binning.pool_weights("before")[rows], [len(source_rows)])
        source_weight, target_weight = (weight / np.abs(weight.sum()) for weight in weights)
        signed_weight = np.concatenate([-source_weight, target_weight])
        pooled_weight = np.abs(signed_weight)

        self.inputs, basis = _build_basis(binning, binning.codes[:, rows], columns, regions, signed_weight, n_jobs)
        signs = (signed_weight / pooled_weight).astype(np.float32)
        moments = compute_gram([*basis, signs, np.ones_like(signs)], pooled_weight, n_jobs=n_jobs)
        means = moments[-1, :-2] / pooled_weight.sum()
        covariance = moments[:-2, :-2] / pooled_weight.sum() - np.outer(means, means)
        std = np.sqrt(np.where(covariance.diagonal() > 1e-9, covariance.diagonal(), np.inf))
        self._differences = moments[-2, :-2] / std
        self._correlation = covariance / np.outer(std, std)

        events = binning.pair.events
        if events is not None:  # an event with rows in both samples counts once in each
            events = events[rows] * 2 + (rows >= binning.source_count)
        null_variance = sum_event_squares(signed_weight, events)
        self._min_gain = null_variance * (2 * math.log(len(basis) + 1) + _CHI2_MARGIN)

    def compute_distance(self, functions: list[int]) -> float:
        """Return D, the squared Mahalanobis distance in `functions`."""
        differences = self._differences[functions]
        return float(differences @ np.linalg.solve(self._correlation[np.ix_(functions, functions)], differences))

    def select_functions(self, candidates: Sequence[int]) -> list[int]:
        """Select stepwise: drop a function whose contribution to D is insignificant, or else add the best one."""
        differences, correlation = self._differences[candidates], self._correlation[np.ix_(candidates, candidates)]
        selected: list[int] = []
        for _ in range(2 * _MAX_SELECTED_FUNCTIONS if candidates else 0):
            inverse = np.linalg.inv(correlation[np.ix_(selected, selected)])
            losses = (inverse @ differences[selected]) ** 2 / inverse.diagonal()
            if selected and losses.min() < 0.99 * self._min_gain:
                del selected[int(np.argmin(losses))]
                continue
            slopes = inverse @ correlation[selected]
            residuals = differences - differences[selected] @ slopes
            residual_variances = correlation.diagonal() - np.sum(slopes * correlation[selected], axis=0)
            gains = residuals**2 / np.where(residual_variances > _MIN_RESIDUAL_VARIANCE, residual_variances, np.inf)
            if gains.max() <= self._min_gain or len(selected) == _MAX_SELECTED_FUNCTIONS:
                break
            selected.append(int(np.argmax(gains)))
        return [candidates[index] for index in selected]


def _build_basis(
    binning: PairBinning,
    codes: BinCodeArray,
    columns: Sequence[int],
    regions: Sequence[Sequence[BinRange]],
    signed_weight: Float64Array,
    n_jobs: int | None,
) -> tuple[list[set[int]], list[FloatArray]]:
    """Return the variables that each basis function reads, and its values. `signed_weight` negates the source."""
    inputs, basis, scores = [], [], []
    for column in columns:
        tables = _tabulate_functions(binning.row_fractions[column], binning.bin_counts[column, 1])
        functions = tables.astype(np.float32).take(codes[column], axis=1)
        inputs += [{column}] * len(functions)
        basis += list(functions)
        scores.append(functions[0])
    for spans in regions:
        if (region_columns := {span.column for span in spans}) <= set(columns):
            inputs.append(region_columns)
            basis.append(match_box(spans, codes).astype(np.float32))
    # Products are added for the pairs whose mean product differs most between the samples.
    changes = np.abs(np.triu(compute_gram(scores, signed_weight, n_jobs=n_jobs), 1))
    for flat_index in np.argsort(-changes, axis=None)[: len(columns)]:
        first, second = divmod(int(flat_index), len(columns))
        if first < second:
            inputs.append({columns[first], columns[second]})
            basis.append(scores[first] * scores[second])
    return inputs, basis


def _tabulate_functions(fractions: Float64Array, ordered_count: int) -> Float64Array:
    """Return the value of each basis function of one variable in each bin, given the bins' fractions of the rows.

    The first function has mean 0, and is the one that enters products.
    """
    bins = np.arange(len(fractions))
    is_ordered = bins < ordered_count
    is_point_mass = fractions > np.where(is_ordered, max(_POINT_MASS_FRACTION, 3 * np.median(fractions)), 0)
    indicator_bins = np.argsort(-fractions * is_point_mass, kind="stable")[: min(is_point_mass.sum(), _MAX_INDICATORS)]
    indicators = bins == indicator_bins[:, None]
    if not ordered_count or not fractions[:-1].any():
        return np.array([(indicators[0] - fractions @ indicators[0]) * 2, *indicators[1:]])
    quantiles = (np.cumsum(fractions) - fractions / 2) / fractions[:-1].sum()
    normal_scores = ndtri(np.clip(quantiles, 1e-4, 1 - 1e-4)) * is_ordered
    normal_scores -= fractions @ normal_scores
    steps = [(quantiles > quantile) & is_ordered for quantile in _STEP_QUANTILES]
    return np.array([normal_scores, normal_scores**2, *steps, *indicators])
