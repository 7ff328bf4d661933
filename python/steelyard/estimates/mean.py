"""Estimate the target's mean of an outcome that is observed only in the source."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from math import floor, hypot, log10
from typing import Any

import numpy as np
from scipy.special import stdtrit
from sklearn.base import clone

from steelyard.data.names import Name
from steelyard.data.sample import Names, Sample, Weight, read_sample, to_names
from steelyard.data.table import Rows, require_same_index
from steelyard.data.targets import is_exact_target
from steelyard.diagnostics.checks.pair import make_pair
from steelyard.diagnostics.checks.support import measure_support
from steelyard.estimates.outcome import fit_outcome
from steelyard.estimates.overlap import ExtrapolationRegion, compute_ratios, find_uncovered_tails
from steelyard.estimators.base import BaseReweighter
from steelyard.estimators.reweighters import Reweighter
from steelyard.exceptions import CoarseningWarning, EffectiveSizeWarning
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.weights import summarize
from steelyard.learners.exact.problem import ExactProblem
from steelyard.learners.groups import GroupIds, read_event_ids, subsample_for_ties
from steelyard.learners.preprocessing import TrainingSet
from steelyard.learners.protocol import ClassificationData
from steelyard.reweighting.config import FitConfig
from steelyard.reweighting.inputs import detect_count_table, prepare_training_set, read_exact_problem, select_features
from steelyard.uncertainty.exact import append_events

_MAX_UNCOVERED_FRACTION = 0.25  # of the target; with more, the interval would span most of the outcome's range
_MAX_SILENT_UNCOVERED_FRACTION = 0.05  # a smaller fraction widens the interval without a warning
_EXTRAPOLATION_SIGMAS = 2.0  # the assumed error of the regression outside the support, in standard deviations of y
_MAX_SILENT_BIAS = 0.5  # standard errors; a rounding bias of this size widens the interval by 12%
_MIN_EFFECTIVE_ROWS = 3  # needed to estimate the outcome's variance


@dataclass(frozen=True, repr=False)
class MeanEstimate:
    """The result of `estimate_mean`.

    Attributes
    ----------
    value
        The estimated mean.
    stderr
        Its standard error from both samples, increased for `unreached` and for rounded features.
    dof
        The degrees of freedom of `stderr`, which are low if a few rows have most of the weight.
    effective_rows
        The effective size of the weighted source.
    unreached
        The fraction of the target that is significantly outside the source's support: a report's `uncovered`.
    findings
        Messages on features that only one sample rounds, or on the rows and cells that an exact target excludes.
    """

    value: float
    stderr: float
    dof: float
    effective_rows: float
    unreached: float
    findings: tuple[str, ...] = ()

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Compute a confidence interval from Student's t distribution.

        Parameters
        ----------
        level
            The confidence level, between 0 and 1.

        Returns
        -------
        low, high : float
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, got {level!r}")
        half_width = self.stderr * float(stdtrit(self.dof, (1 + level) / 2))
        return self.value - half_width, self.value + half_width

    def __repr__(self) -> str:
        # Round every number to the second significant digit of the error.
        decimals = max(0, 1 - floor(log10(self.stderr))) if 1e-12 < self.stderr < 1e12 else None
        value, error, low, high = (
            f"{number:.6g}" if decimals is None else f"{number:,.{decimals}f}"
            for number in (self.value, self.stderr, *self.interval())
        )
        estimate = f"{value} +- {error}, 95% from {low} to {high}"
        coverage = f", {self.unreached:.1%} of the target uncovered" if self.unreached >= 0.0005 else ""
        summary = f"MeanEstimate({estimate}, {self.effective_rows:,.0f} effective rows{coverage})"
        return "\n".join([summary, *self.findings])


def estimate_mean(
    source: Rows,
    target: Any,
    y: Any,
    *,
    features: Names | None = None,
    source_weight: Weight = None,
    target_weight: Weight = None,
    reweighter: BaseReweighter | None = None,
) -> MeanEstimate:
    """Estimate the target's mean of `y`, which is observed only in the source.

    The distribution of `y` given the features must be the same in both samples.

    With w the source's balanced weights and v the target's own, each summing to 1, and m a cross-fitted regression
    of y on the features (Robins, Rotnitzky and Zhao 1994; Chernozhukov and others 2018),

        value = sum over the target of v m  +  sum over the source of w (y - m).

    Its bias is the product of the errors of w and of m, so it is consistent if either is, and estimating them adds
    no variance to first order. That leaves

        stderr^2 = sum v^2 (m - mean m)^2  +  sum w^2 (y - m)^2,

    where the terms of an event are added before they are squared. If a fraction u of the target is outside the
    source's support, by d standard deviations of a feature, m is assumed to err there by 2 + d times the standard
    deviation s of y. That adds (u (2 + d) s)^2. A fraction over a quarter raises `ValueError`.

    A feature that only one sample rounds widens the error by what the direction of rounding could change. One that
    only one sample bands, top-codes or bottom-codes is an error. Both name the expression to use instead.

    Parameters
    ----------
    source, target
        Any tables. The target may also be `Totals`, `Margins` or a histogram, which have no error of their own.
    y
        A column or an expression of the source, or an array. For a model's error, give each row's loss.
    features
        The columns whose distribution differs. By default, every source column but `y` and the weights.
    source_weight, target_weight
        The prior weights of each sample.
    reweighter
        Gives the weights, and `event_id`, `missing`, `random_state` and `n_jobs`. A fitted one is used as it is, and
        any other is cloned and fitted.

    Returns
    -------
    MeanEstimate
        The mean, with its standard error and confidence interval.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> rng = np.random.default_rng(0)
    >>> source, target = {"x": rng.normal(0, 1, 300)}, {"x": rng.normal(0.5, 0.8, 300)}
    >>> y = 2 * source["x"] + rng.normal(0, 0.1, 300)
    >>> estimate = sy.estimate_mean(source, target, y)
    >>> bool(abs(estimate.value - 2 * target["x"].mean()) < 0.05)
    True
    """
    reweighter = _resolve_reweighter(reweighter, features)
    is_fitted = hasattr(reweighter, "model_")
    config = FitConfig.from_parameters(reweighter.get_params(deep=False))
    if is_exact_target(target):
        exact_problem = read_exact_problem(config, (source, target), (source_weight, target_weight))
        return _estimate_from_exact_target(exact_problem, y, config)

    def read_input(rows: Rows, weight: Weight, role: str, outcome_name: str | None = None) -> Sample:
        columns = [name for name in (*config.z, *(config.x or ()), *config.event_id, outcome_name) if name is not None]
        if is_fitted:  # apply the definitions and the weight of the fit
            rows = reweighter.model_.bind_rows(rows, columns, role)
            weight = reweighter.model_.choose_weight(rows, weight, role)
        return read_sample(rows, weight, role, columns)

    samples = (
        read_input(source, source_weight, "source", y if isinstance(y, str) else None),
        read_input(target, target_weight, "target"),
    )
    outcome, table = _read_outcome(samples[0], y), samples[0].table
    if is_fitted:
        names = reweighter.model_.schema.names
    else:
        outcome_names = [y] if isinstance(y, str | int) else table.find_matching_columns(table.get_weights(y, "y"))
        names = select_features(config, *samples, outcome_names)
    if problem := detect_count_table(config, *samples, names):
        return _estimate_from_exact_target(problem, y, config)
    if not is_fitted:
        reweighter.set_params(**{"x" if config.z else "features": list(names[len(config.z) :])})
        with warnings.catch_warnings(action="ignore", category=CoarseningWarning):  # reported with its effect on y
            reweighter.fit(*samples)
    encoded = [reweighter.model_.schema.encode_sample(sample) for sample in samples]
    return _estimate_from_samples(reweighter, encoded, outcome, config)


def _resolve_reweighter(reweighter: BaseReweighter | None, features: Names | None) -> BaseReweighter:
    """Return `reweighter` if it is fitted, or else an unfitted copy with `features`."""
    if reweighter is None:
        return Reweighter(features, n_replicas=0)
    if not hasattr(reweighter, "source_ratio"):
        raise TypeError(f"reweighter must be a Reweighter or a ConditionalReweighter, got {reweighter!r}")
    if hasattr(reweighter, "model_"):
        names = reweighter.model_.schema.names
        if features is not None and set(to_names(features, "features")) != set(names):
            raise ValueError(f"features must be those of the fitted reweighter, {list(names)}, got {features!r}")
        return reweighter
    unfitted: BaseReweighter = clone(reweighter).set_params(n_replicas=0)
    if features is not None:
        if not isinstance(unfitted, Reweighter):
            raise ValueError("features cannot be given with a ConditionalReweighter, whose z and x name them")
        unfitted.features = features
    return unfitted


def _read_outcome(source: Sample, y: Any) -> Float64Array:
    """Return `y` at the rows of nonzero weight."""
    table = source.table
    if isinstance(y, str | int):
        values = table.get_numbers(y)
    else:
        values = table.get_weights(y, "y")  # like a weight, an event's value is broadcast to its objects
        require_same_index(table, y, "y")
    if len(values) != table.n_rows:
        raise ValueError(f"y must have {table.n_rows} entries, one per row of source, got {len(values)}")
    if (is_invalid := ~np.isfinite(values) & (source.get_weights() != 0)).any():
        row = np.argmax(is_invalid)
        raise ValueError(f"y must be finite, got {values[row]} in row {table.get_row_number(row)}; remove such rows")
    return values[source.nonzero_rows].astype(np.float64)


def _estimate_from_samples(
    reweighter: BaseReweighter, samples: list[Sample], y: Float64Array, config: FitConfig
) -> MeanEstimate:
    source, target = samples
    prior, target_weight = (sample.get_weights()[sample.nonzero_rows] for sample in samples)
    n_jobs, column_names = config.n_jobs, source.table.names
    training_set = prepare_training_set(config, samples, (prior, target_weight))
    data = training_set.data
    if censored := [
        column.format_message(column_names) for column in training_set.coarse_columns if column.is_censored
    ]:
        heading = "the mean cannot be estimated, since the samples record a feature differently"
        raise ValueError("\n".join([heading, *censored]))

    ratio, _ = compute_ratios(reweighter, source)
    weight = prior * ratio[source.nonzero_rows]
    pair = make_pair(source, target, source.schema.names, None, {"after": ratio} if weight.sum() > 0 else {})
    source_columns, target_columns = np.split(data.X.T, [len(y)], axis=1)  # dithered
    pair = replace(pair, source=list(source_columns), target=list(target_columns)).with_events(data.events)
    regions = [
        ExtrapolationRegion(measure_support(pair, n_jobs).uncovered_fraction),
        *find_uncovered_tails(source, target, weight),
    ]
    weight = _normalize_weights(weight, regions)
    target_weight = target_weight / target_weight.sum()

    predictions, predict_rows = fit_outcome(data, y, weight, training_set.seed, n_jobs)
    source_predictions, target_predictions = np.split(predictions, [len(y)])
    predicted_mean = np.sum(target_weight * target_predictions)
    correction = np.sum(weight * (y - source_predictions))
    residuals = y - source_predictions - correction
    target_terms = target_weight * (target_predictions - predicted_mean)
    estimate = _build_estimate(predicted_mean + correction, y, weight, residuals, target_terms, data.events, regions)
    return _add_rounding_error(estimate, training_set, predict_rows, column_names)


def _add_rounding_error(
    estimate: MeanEstimate,
    training_set: TrainingSet,
    predict_rows: Callable[[ClassificationData], Float64Array],
    column_names: Collection[Name],
) -> MeanEstimate:
    """Widen the error by the change in the mean if each rounded column was rounded down, and not to the nearest."""
    indices = subsample_for_ties(np.arange(len(training_set.target_weight)))
    target = training_set.data.take(training_set.n_source + indices)
    weight = np.abs(training_set.target_weight[indices])
    total_bias, findings = 0.0, []
    for coarse_column in training_set.coarse_columns:
        description = coarse_column.format_message(column_names)
        if coarse_column.grid is None:  # different heaps add variance, which the error already includes
            findings.append(description)
            continue
        shift = coarse_column.grid.offset * (np.arange(target.X.shape[1]) == coarse_column.column)
        above, below = (predict_rows(replace(target, X=target.X + sign * shift)) for sign in (1, -1))
        bias = abs(float(np.average(above - below, weights=weight))) / 2
        total_bias += bias
        findings.append(f"{description} The error allows {bias:.2g} for the direction of rounding.")
        if bias > _MAX_SILENT_BIAS * estimate.stderr:
            warnings.warn(findings[-1], CoarseningWarning, stacklevel=4)
    return replace(estimate, stderr=hypot(estimate.stderr, total_bias), findings=tuple(findings))


def _estimate_from_exact_target(problem: ExactProblem, y: Any, config: FitConfig) -> MeanEstimate:
    """Return the weighted mean. The weights match the target exactly, so a regression would not change it."""
    source = problem.source
    weighted, solution = problem.build_surrogate_sample()
    outcome = _read_outcome(source, y)
    for message in solution.warnings:
        warnings.warn(message, EffectiveSizeWarning, stacklevel=3)
    regions = [ExtrapolationRegion(solution.uncovered_fraction)]
    weight = _normalize_weights(weighted.get_weights()[source.nonzero_rows], regions)
    residuals = problem.solver.compute_residuals(outcome, np.abs(weight))
    target_terms = problem.compute_target_terms(outcome, np.abs(weight))  # empty unless the target is a grouped sample
    events = append_events(read_event_ids([source], config.event_id), len(target_terms))
    estimate = _build_estimate(np.sum(weight * outcome), outcome, weight, residuals, target_terms, events, regions)
    return replace(estimate, findings=tuple(solution.findings))


def _normalize_weights(weight: Float64Array, regions: list[ExtrapolationRegion]) -> Float64Array:
    """Return `weight` with a sum of 1, after checking its coverage of the target and its effective size."""
    fraction = max(region.fraction for region in regions)
    message = f"about {fraction:.0%} of the target lies where the source has no rows"
    if columns := [region.column for region in regions if region.column is not None and region.fraction > fraction / 2]:
        message += f", beyond its values of the features {columns}"
    if fraction > _MAX_UNCOVERED_FRACTION or not weight.sum() > 0:
        raise ValueError(
            f"{message}, so its mean cannot be estimated; check that both have the same units, leave out features that "
            "separate them, or restrict the target"
        )
    if (effective_rows := summarize(weight).ess) < _MIN_EFFECTIVE_ROWS:
        raise ValueError(
            f"the weighted source has {effective_rows:.2g} effective rows, too few to estimate a mean and its error"
        )
    if fraction > _MAX_SILENT_UNCOVERED_FRACTION:
        warnings.warn(f"{message}, so the estimate extrapolates", EffectiveSizeWarning, stacklevel=4)
    return weight / float(weight.sum())


def _build_estimate(
    value: float,
    y: Float64Array,
    weight: Float64Array,
    residuals: Float64Array,
    target_terms: Float64Array,
    events: GroupIds | None,
    regions: list[ExtrapolationRegion],
) -> MeanEstimate:
    """Compute the standard error from each source row's weight times residual, and from `target_terms`.

    The first of `regions` is everything outside the source's support. The others are tails of single features.
    """
    fractions = np.abs(weight) / np.abs(weight).sum()
    effective_rows = summarize(weight).ess
    # A row's leverage on the mean shrinks its residual, which the divisor corrects.
    terms = np.r_[weight * residuals / np.sqrt(1 - fractions), target_terms]
    squares = (terms if events is None else np.bincount(events, terms)) ** 2
    # The few rows of large weight may have small residuals at random, so the mean squared residual sets a lower bound.
    variance_deficit = max(0.0, np.sum(fractions * residuals**2) / effective_rows - np.sum(terms[: len(y)] ** 2))
    extrapolation_bias = max(region.fraction * (_EXTRAPOLATION_SIGMAS + region.distance) for region in regions)
    extrapolation_variance = extrapolation_bias**2 * np.sum(fractions * (y - np.sum(fractions * y)) ** 2)
    variance = squares.sum() + variance_deficit + extrapolation_variance
    # Satterthwaite's approximation, as for `wls`.
    dof = min(2 / np.sum((squares / variance) ** 2), len(squares) - 1) if squares.any() else len(squares) - 1
    return MeanEstimate(float(value), float(variance**0.5), float(dof), effective_rows, regions[0].fraction)
