"""Blend weights and clip limits, fitted to the learners' held-out log ratios."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.losses import Derivatives, compute_cross_entropy, compute_logistic_derivatives
from steelyard.learners import hyperparameters
from steelyard.learners.newton import compute_dispersion, minimize_objective, minimize_quadratic

BASE_LEARNER = "logistic"
"""The learner whose prior weight is 1. It dominates when the held-out rows are uninformative."""
_CANDIDATE_LIMITS = 24


@dataclass(frozen=True)
class Blend:
    weights: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """The standard error of each weight."""
    constant: float = 0.0
    converged: bool = True
    sigmas: float = 0.0
    """Mahalanobis distance of the weights from 0. It can be large when collinear learners each have a large error."""

    def combine_logits(self, values: Mapping[str, FloatArray]) -> FloatArray:
        return np.asarray(sum(weight * values[name] for name, weight in self.weights.items()) + self.constant)


def fit_blend(values: Mapping[str, FloatArray], y: FloatArray, weight: FloatArray, offset: FloatArray) -> Blend:
    """Fit a logistic regression to held-out log ratios, with nonnegative weights and a free intercept.

    Cross-validation is biased against a weak shift, since a fold's fluctuation is anticorrelated with that of the
    other folds. So the prior mean is 1 for `BASE_LEARNER` and 0 for the others. That learner applies its own empirical
    Bayes shrinkage, and the prior has little effect once the shift is significant.

    If another learner's weight is significant, that of `BASE_LEARNER` may be negative. Each learner recovers the smooth
    component of the ratio and shrinks the fine structure, so scaling them up and subtracting the excess smooth
    component reduces the bias.
    """
    blend = _fit_blend(values, y, weight, offset, bounded=values.keys())
    others = [blend.weights[name] / blend.errors[name] for name in values if name != BASE_LEARNER]
    if blend.weights.get(BASE_LEARNER) == 0 and max(others, default=0) >= hyperparameters.NEGATIVE_WEIGHT_SIGMAS:
        return _fit_blend(values, y, weight, offset, bounded=values.keys() - {BASE_LEARNER})
    return blend


def _fit_blend(
    values: Mapping[str, FloatArray], y: FloatArray, weight: FloatArray, offset: FloatArray, bounded: Set[str]
) -> Blend:
    n, design = len(values), [*values.values(), np.broadcast_to(np.float32(1), len(y))]
    precision, prior = (
        np.r_[np.full(n, hyperparameters.BLEND_PRECISION), 1e-6],
        np.array([name == BASE_LEARNER for name in (*values, "")], float),
    )

    def compute_derivatives(weights: Float64Array) -> Derivatives:
        """Compute the loss derivatives, plus the linear term that centers the penalty on `prior`."""
        derivatives = compute_logistic_derivatives(design, weights, y, weight, offset, n_jobs=1)
        return Derivatives(
            derivatives.loss - precision * prior @ weights,
            derivatives.gradient - precision * prior,
            derivatives.hessian,
        )

    nonnegative = np.array([name in bounded for name in (*values, "")])
    minimum = minimize_objective(compute_derivatives, prior, precision, nonnegative=nonnegative, tolerance=0.02)
    weights, covariance = (
        minimum.coefficients[:n],
        np.linalg.inv(minimum.derivatives.hessian + np.diag(precision))[:n, :n],
    )
    sigmas = float(np.sqrt(abs(weights @ np.linalg.solve(covariance, weights))))
    by_name = (
        dict(zip(values, values_by_learner.tolist(), strict=True))
        for values_by_learner in (weights, np.sqrt(covariance.diagonal()))
    )
    return Blend(next(by_name), next(by_name), float(minimum.coefficients[n]), minimum.converged, sigmas)


def refit_weights_for_average(
    by_fold: FloatArray, deployed: FloatArray, weights: Float64Array, offset: FloatArray
) -> tuple[Float64Array, float]:
    """Return blend weights for the (learners, rows) values `deployed`, and the change of the intercept.

    The held-out `weights` w shrink each learner for the variance of one fold's model. Let S be the covariance of
    one fold's learners, from their (folds, learners, rows) values `by_fold`. Then S w is their covariance with the
    true log ratio. Averaging the folds reduces the variance and preserves that covariance, so the new weights v
    solve

        A v = S w - e,

    where A is the covariance of the deployed learners. These may only approximate the fold average, and e is the
    resulting loss of covariance with the true log ratio. A ridge towards w stabilizes collinear learners.
    """
    average = by_fold.mean(axis=0)
    p = expit(weights @ average + offset)
    curvature = p * (1 - p) + 1e-9

    def compute_covariance(values: FloatArray) -> Float64Array:
        return np.atleast_2d(np.cov(values, aweights=curvature, ddof=0))

    single, averaged = np.mean([compute_covariance(values) for values in by_fold], axis=0), compute_covariance(deployed)
    covariance_loss = compute_covariance(np.vstack([average - deployed, weights @ average]))[-1, :-1]
    noise = np.abs(single.diagonal() - averaged.diagonal())
    ridge = np.diag(hyperparameters.AVERAGE_RIDGE * noise + 1e-4 * averaged.diagonal() + 1e-12)
    new = minimize_quadratic(averaged + ridge, (single + ridge) @ weights - covariance_loss, weights >= 0)
    return new, float(np.average(weights @ average - new @ deployed, weights=curvature))


def find_tail_limits(values: FloatArray, y: FloatArray, weight: FloatArray, offset: FloatArray) -> tuple[float, float]:
    """Return clip limits for the held-out log ratios `values`, which bound the ratio where one class is sparse.

    Beyond the last `TAIL_ROWS` rows of a class, a limit is widened only as far as that lowers the loss
    significantly.
    """
    subsample = np.s_[: hyperparameters.ENCODING_ROWS]
    tolerance = hyperparameters.TAIL_GAIN * compute_dispersion(
        values[subsample] + offset[subsample], y[subsample], weight[subsample]
    )

    def find_upper_limit(sign: int, in_other: NDArray[np.bool_]) -> float:
        signed = sign * values
        others = signed[in_other]
        tail_start = np.partition(
            others, rank := max(0, len(others) - min(hyperparameters.TAIL_ROWS, 1 + len(others) // 50))
        )[rank]
        tail = np.flatnonzero(signed >= tail_start)
        limits = np.linspace(tail_start, signed[tail].max(), _CANDIDATE_LIMITS)
        logits = sign * np.minimum.outer(limits, signed[tail]) + offset[tail]
        losses = np.array([compute_cross_entropy(logit, y[tail], weight[tail])[0] for logit in logits])
        return sign * float(limits[np.argmax(losses <= losses.min() + tolerance)])

    low, high = sorted((find_upper_limit(-1, y > 0), find_upper_limit(1, y < 1)))
    return low, high
