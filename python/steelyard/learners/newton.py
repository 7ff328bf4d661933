"""The Newton driver for penalized logistic regression, and for any other convex loss with a dense Hessian."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import nnls
from scipy.special import expit

from steelyard.kernels.arrays import Columns, Float64Array, FloatArray
from steelyard.kernels.losses import Derivatives, compute_logistic_derivatives

_MAX_HALVINGS = 20  # if a millionth of a Newton step still increases the objective, it is no descent direction


@dataclass(frozen=True, eq=False)
class Minimum:
    """An iterate of `minimize_objective`."""

    coefficients: Float64Array
    derivatives: Derivatives
    """The loss and its derivatives at `coefficients`, without the penalty."""
    precision: Float64Array
    converged: bool = False
    """Whether the predicted decrease from one more step was below the tolerance."""

    @property
    def objective(self) -> float:
        return self.derivatives.loss + float(self.precision @ self.coefficients**2) / 2


def minimize_objective(
    compute_derivatives: Callable[[Float64Array], Derivatives],
    start: Float64Array,
    precision: Float64Array,
    *,
    start_derivatives: Derivatives | None = None,
    nonnegative: NDArray[np.bool_] | None = None,
    adapt_precision: Callable[[Minimum, int], Float64Array | None] | None = None,
    max_steps: int = 30,
    tolerance: float = 1e-3,
) -> Minimum:
    """Minimize loss(c) + sum(precision * c^2) / 2 by Newton steps with a backtracking line search.

    Parameters
    ----------
    compute_derivatives
        Returns the loss, gradient and Hessian at the coefficients c.
    start
        The initial coefficients.
    precision
        The ridge penalty of each coefficient.
    start_derivatives
        The derivatives at `start`, if the caller has them. This saves a pass over the rows.
    nonnegative
        A mask of the coefficients that must not be negative.
    adapt_precision
        Is called with the iterate and the step index before each step, and may return a new `precision`.
    max_steps
        The maximum number of Newton steps.
    tolerance
        The predicted decrease at which to stop. For a log likelihood, 1e-3 is 5% of a standard error.
    """
    current = Minimum(start, start_derivatives or compute_derivatives(start), precision)
    for step_index in range(max_steps):
        if adapt_precision and (new_precision := adapt_precision(current, step_index)) is not None:
            current = replace(current, precision=new_precision)
        hessian = current.derivatives.hessian + np.diag(current.precision)
        gradient = current.derivatives.gradient + current.precision * current.coefficients
        step = (
            minimize_quadratic(hessian, hessian @ current.coefficients - gradient, nonnegative) - current.coefficients
        )
        if -step @ (gradient + hessian @ step / 2) < tolerance:
            return replace(current, converged=True)
        for step_length in 0.5 ** np.arange(_MAX_HALVINGS):
            coefficients = current.coefficients + step_length * step
            trial = Minimum(coefficients, compute_derivatives(coefficients), current.precision)
            if trial.objective < current.objective:
                current = trial
                break
        else:
            break
    return current


def fit_logistic(
    design: Columns,
    y: FloatArray,
    weight: FloatArray | None,
    precision: Float64Array,
    *,
    offset: FloatArray | float = 0.0,
    nonnegative: NDArray[np.bool_] | None = None,
    adapt_precision: Callable[[Minimum, int], Float64Array | None] | None = None,
) -> Minimum:
    """Fit a logistic regression with a ridge penalty for each column. For an intercept, include a column of ones."""
    compute_derivatives = partial(compute_logistic_derivatives, design, y=y, weight=weight, offset=offset, n_jobs=1)
    start = np.zeros(len(precision))
    return minimize_objective(
        compute_derivatives, start, precision, nonnegative=nonnegative, adapt_precision=adapt_precision
    )


def minimize_quadratic(
    hessian: Float64Array, linear: Float64Array, nonnegative: NDArray[np.bool_] | None = None
) -> Float64Array:
    """Return the c that minimizes c'Hc / 2 - linear'c, subject to c[nonnegative] >= 0."""
    hessian = hessian + np.diag(1e-12 * hessian.diagonal() + 1e-300)  # dependent columns make it singular
    if nonnegative is None or not nonnegative.any():
        return np.asarray(cho_solve(cho_factor(hessian, check_finite=False), linear, check_finite=False))
    # With H = R'R this is least squares of R c against R^-T linear. R is triangular, so with the free entries first,
    # the last rows involve only the bounded entries, and the first rows can then be solved exactly.
    order = np.argsort(nonnegative, kind="stable")
    n_free = np.count_nonzero(~nonnegative)
    factor = np.linalg.cholesky(hessian[np.ix_(order, order)]).T
    rhs = solve_triangular(factor, linear[order], trans="T", check_finite=False)
    bounded, _ = nnls(factor[n_free:, n_free:], rhs[n_free:], maxiter=30 * len(order))
    free = np.linalg.solve(factor[:n_free, :n_free], rhs[:n_free] - factor[:n_free, n_free:] @ bounded)
    solution = np.empty(len(order))
    solution[order] = np.r_[free, bounded]
    return solution


def compute_dispersion(logit: FloatArray | float, y: FloatArray, weight: FloatArray) -> float:
    """Return the variance of the score over the Fisher information. It is 1 for unweighted rows with hard labels.

    Under the null hypothesis, twice a gain in cross-entropy divided by this has a chi-square distribution. A soft label
    has far less noise than a Bernoulli variable, so its variance is estimated from its residual.
    """
    p = expit(logit)
    variance = p * (1 - p)
    squares = np.where((y == 0) | (y == 1), variance, (y - p) ** 2)
    return max(1e-6, float((np.sum(weight * weight * squares) + 1e-9) / (np.sum(weight * variance) + 1e-9)))
