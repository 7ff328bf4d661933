"""Entropy balancing: the smallest change of weights that gives some terms their target means.

Among weights w with sum w t = m, the nearest to base weights b in relative entropy are the exponential tilt
w = b exp(c . t), where c minimizes the convex dual

    sum b exp(c . t) - c . m.

Its gradient is the imbalance. The first term is a constant, which preserves the sum of the weights. Below, "moments"
are the means preceded by the constant's 1.

If the target means are infeasible, c diverges. So each coefficient is unpenalized only up to a limit, and beyond it has
the penalty (|c| - limit)^2 * stiffness / 2. A term whose coefficient is within the limit is balanced exactly, and only
the others stay unmatched. The limit is lowered until the weights keep a minimum effective size.

A penalty of tolerance * |c| instead requires only that each mean be within its tolerance. Terms that already are get no
coefficient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.losses import Derivatives, TiltedRows, TiltSums, TiltTerm
from steelyard.learners.newton import minimize_objective

_MAX_LIMIT = 20.0  # a factor of 5e8 for a category, or per standard deviation: no feasible mean needs more
_MIN_LIMIT = 1e-2  # a smaller tilt has a negligible effect
_BISECTION_STEPS = 8  # locate the limit to 3%
_STIFFNESS = 100.0  # an imbalance of one standard deviation takes a coefficient only 0.01 beyond the limit
_MAX_STEP_LENGTH = 3.0  # of a coefficient, in a direction with no curvature
_RIDGE = 1e-13  # for terms that depend on each other, such as all the categories of a column
_TOLERANCE = 1e-15  # of half the squared imbalance, in standard deviations; the loss has no more digits
_APPROXIMATE_TOLERANCE = 1e-9  # the same, where the means need not be exact
_GRADIENT_TOLERANCE = 1e-8  # stops a coefficient that would diverge to remove the remaining imbalance
_MAX_EXACT_IMBALANCE = 1e-5
_MIN_VARIANCE = 1e-11  # a combination of terms with less is constant up to rounding
_MAX_STEPS = 60
_MAX_ROUNDS = 8  # of activating the terms that exceed their tolerance; two or three are usual


@dataclass(frozen=True, eq=False)
class TiltSolution:
    coefficients: Float64Array
    """The constant, and then one for each term."""
    sums: TiltSums
    """The tilted sums, in units in which the untilted weights total 1."""
    is_exact: bool = False
    """Whether every term has its target mean."""


def find_indicators(terms: Sequence[TiltTerm]) -> NDArray[np.bool_]:
    return np.array([term.level is not None for term in terms], bool)


def solve_tilt(
    rows: TiltedRows, target_means: Float64Array, *, min_effective_size: float = 0.0, before: TiltSums | None = None
) -> TiltSolution:
    """Return the tilt that comes nearest to `target_means` while it keeps `min_effective_size` effective rows.

    Terms should be indicators or have a standard deviation near 1. Weights may be negative, and must have a positive
    sum. Passing `before`, the untilted sums, saves a pass over the rows.
    """
    before = before or rows.compute_sums()
    unit = 1 / before.gradient[0]
    best = TiltSolution(np.zeros(len(target_means) + 1), before.scale_weights(unit))
    moments = np.r_[1.0, target_means]
    consistent_moments = _project_moments(rows, best.sums, moments)
    trial = _minimize_dual(rows, consistent_moments, unit, _MAX_LIMIT, best)
    if trial.sums.effective_size >= min_effective_size:
        return replace(trial, is_exact=bool(np.abs(trial.sums.gradient - moments).max() < _MAX_EXACT_IMBALANCE))

    # The effective size falls as the limit rises, so bisection finds the highest limit that keeps enough of it.
    low, high = _MIN_LIMIT, np.abs(trial.coefficients[1:]).max(initial=_MIN_LIMIT)
    for _ in range(_BISECTION_STEPS):
        limit = (low * high) ** 0.5
        trial = _minimize_dual(rows, consistent_moments, unit, limit, best)
        if trial.sums.effective_size >= min_effective_size:
            low, best = limit, trial
        else:
            high = limit
    return best


def refine_tilt(
    rows: TiltedRows, start: Float64Array, target_means: Float64Array, ridge: Float64Array, before: TiltSums
) -> TiltSolution:
    """Solve from the coefficients `start`, with a penalty of ridge * c^2 / 2 on each term's coefficient c.

    The term then misses its target mean by ridge * c. The means of the terms with no ridge must be feasible, and the
    result has `is_exact` if they are matched. `before` are the untilted sums.
    """
    unit = 1 / before.gradient[0]
    moments, ridge = np.r_[1.0, target_means], np.r_[0, ridge]
    tilt = _minimize_dual(
        rows, moments, unit, np.inf, TiltSolution(start, rows.compute_sums(start).scale_weights(unit)), ridge
    )
    imbalance = np.abs(tilt.sums.gradient - moments)
    return replace(tilt, is_exact=bool(imbalance[ridge == 0].max() < _MAX_EXACT_IMBALANCE))


def solve_tilt_within_tolerance(
    rows: TiltedRows, target_means: Float64Array, tolerances: Float64Array, ridge: Float64Array, before: TiltSums
) -> tuple[Float64Array, TiltSums]:
    """Return the coefficients that bring each mean within its tolerance of `target_means`, and the resulting sums.

    The penalty on a coefficient c is tolerance * |c| + ridge * c^2 / 2, with a positive `ridge`. With the sign of each
    active coefficient fixed that is smooth, so each round activates the terms that exceed their tolerance and
    minimizes over the magnitudes. `before` are the untilted sums.
    """

    def measure_excess(sums: TiltSums) -> Float64Array:
        excess: Float64Array = np.maximum(np.abs(target_means - sums.means) - tolerances, 0)
        return excess

    coefficients, after = np.zeros(len(target_means) + 1), before
    if not (measure_excess(before) > 0).any():
        return coefficients, after
    unit = 1 / before.gradient[0]
    target_means = _project_moments(rows, before.scale_weights(unit), np.r_[1.0, target_means])[1:]
    for _ in range(_MAX_ROUNDS):
        is_added = (coefficients[1:] == 0) & (measure_excess(after) > _MAX_EXACT_IMBALANCE)
        if not is_added.any():
            break
        signs = np.sign(np.where(is_added, target_means - after.means, coefficients[1:]))
        is_active = signs != 0
        means = target_means[is_active] - signs[is_active] * tolerances[is_active]
        indices = np.r_[True, is_active]
        coefficients[indices] = _minimize_signed_dual(
            rows.select_terms(is_active), means, signs[is_active], ridge[is_active], coefficients[indices], unit
        )
        after = rows.compute_sums(coefficients, diagonal=True)
    # With negative weights the dual can be unbounded below, and then the descent improves nothing.
    if after.gradient[0] > 0 and np.linalg.norm(measure_excess(after)) < np.linalg.norm(measure_excess(before)):
        return coefficients, after
    return np.zeros(len(coefficients)), before


def _minimize_signed_dual(
    rows: TiltedRows, means: Float64Array, signs: Float64Array, ridge: Float64Array, start: Float64Array, unit: float
) -> Float64Array:
    """Minimize the dual for `means` with a `ridge` penalty, over coefficients that are 0 or have their term's sign."""
    moments, signs = np.r_[1.0, means], np.r_[1.0, signs]

    def compute_dual(magnitudes: Float64Array) -> Derivatives:
        sums = rows.compute_sums(signs * magnitudes).scale_weights(unit)
        hessian = sums.hessian * np.outer(signs, signs)
        if rows.is_signed:  # the Hessian can be indefinite
            eigenvalues, eigenvectors = np.linalg.eigh(hessian)
            hessian = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
        return _add_damping(sums.loss - signs * magnitudes @ moments, signs * (sums.gradient - moments), hessian)

    is_term = np.arange(len(moments)) > 0
    minimum = minimize_objective(
        compute_dual, signs * start, np.r_[0, ridge], nonnegative=is_term, tolerance=_APPROXIMATE_TOLERANCE
    )
    coefficients: Float64Array = signs * minimum.coefficients
    return coefficients


def _minimize_dual(
    rows: TiltedRows,
    moments: Float64Array,
    unit: float,
    limit: float,
    start: TiltSolution,
    ridge: Float64Array | float = 0.0,
) -> TiltSolution:
    """Minimize the dual with a penalty on coefficients beyond `limit`. `unit` scales the untilted weights to sum 1."""
    limits = np.r_[np.inf, np.full(len(moments) - 1, limit)]
    latest = start

    def evaluate_tilt(coefficients: Float64Array) -> TiltSolution:
        """Reuse the sums of the latest point, which saves a pass at the start and one at the minimum."""
        nonlocal latest
        if not np.array_equal(coefficients, latest.coefficients):
            latest = TiltSolution(coefficients, rows.compute_sums(coefficients).scale_weights(unit))
        return latest

    def compute_objective(coefficients: Float64Array) -> Derivatives:
        sums = evaluate_tilt(coefficients).sums
        excess = coefficients - coefficients.clip(-limits, limits)
        loss = sums.loss - coefficients @ (moments - ridge * coefficients / 2) + _STIFFNESS * excess @ excess / 2
        gradient = sums.gradient - moments + ridge * coefficients + _STIFFNESS * excess
        hessian = sums.hessian + np.diag(ridge + _STIFFNESS * (excess != 0))
        if np.abs(gradient).max() < _GRADIENT_TOLERANCE:
            gradient[:] = 0
        if rows.is_signed:  # the solution can be a saddle point of the dual, but it still minimizes |gradient|^2 / 2
            return _add_damping(gradient @ gradient / 2, hessian @ gradient, hessian @ hessian)
        return _add_damping(loss, gradient, hessian)

    minimum = minimize_objective(
        compute_objective, start.coefficients, np.zeros(len(moments)), max_steps=_MAX_STEPS, tolerance=_TOLERANCE
    )
    return evaluate_tilt(minimum.coefficients)


def _add_damping(loss: float | np.floating, gradient: Float64Array, hessian: Float64Array) -> Derivatives:
    """Limit the step length. The damping vanishes with the gradient, so the last steps are undamped Newton steps."""
    return Derivatives(float(loss), gradient, hessian + np.diag(np.abs(gradient) / _MAX_STEP_LENGTH + _RIDGE))


def _project_moments(rows: TiltedRows, sums: TiltSums, moments: Float64Array) -> Float64Array:
    """Return the nearest moments that obey the linear relations of every row, such as fractions that sum to 1.

    With those relations as the columns of N, no tilt changes N' moments. So the component N' r of the imbalance r
    remains. It is distributed in proportion to the terms' variances D, which minimizes the standardized differences:

        remainder = D N (N' D N)^-1 N' r
    """
    scale = np.sqrt(np.maximum(np.abs(sums.hessian.diagonal()), _MIN_VARIANCE))
    eigenvalues, eigenvectors = np.linalg.eigh(sums.hessian / np.outer(scale, scale))
    relations, _ = np.linalg.qr(eigenvectors[:, np.abs(eigenvalues) < _MIN_VARIANCE] / scale[:, None])
    is_indicator = find_indicators(rows.terms)
    # A small target fraction must not be pushed below 0.
    variances = np.minimum(sums.variances, np.where(is_indicator, moments[1:] * (1 - moments[1:]), np.inf))
    weighted = np.r_[0, np.maximum(variances, _MIN_VARIANCE)][:, None] * relations
    remainder: Float64Array = weighted @ np.linalg.solve(
        relations.T @ weighted, relations.T @ (moments - sums.gradient)
    )
    return moments - remainder
