"""Gram matrices and weighted least squares on columns that the core reads in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard._core import least_squares
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, IntegerArray, get_shape

MAX_COLUMNS = 5_000
"""The limit on features plus responses. Memory is quadratic in their number."""


@dataclass(frozen=True)
class Factorization:
    """One fit in terms of its shifted columns. The unknowns are the intercept, if any, and then the features."""

    shift: Float64Array
    """The offsets subtracted from each unknown's column, followed by those of the responses."""
    solution: Float64Array
    """The coefficients, of shape (unknowns, responses)."""
    root: Float64Array
    """T of shape (unknowns, rank), such that T T' inverts the normal matrix. Empty without `with_inverse`."""
    rank: int
    collinear_features: IntegerArray
    """The indices of the features that are involved in a linear dependence."""


def compute_gram(columns: Columns, weights: FloatArray | None = None, *, n_jobs: int | None = None) -> Float64Array:
    """Compute X'WX, accumulated in float64 with no copy of X. Weights may be negative."""
    n_rows, n_columns = get_shape(columns)
    return least_squares.compute_gram(columns, weights, get_thread_count(n_jobs, estimate_gram_ns(n_rows, n_columns)))


def estimate_gram_ns(n_rows: int, n_columns: int) -> float:
    return n_rows * n_columns * (0.3 + 0.015 * n_columns)


def solve_least_squares(
    features: Columns,
    responses: Columns,
    weights: Columns | None,
    *,
    folds: Sequence[IntegerArray] = (),
    intercept: bool = True,
    ridge: float = 0.0,
    with_inverse: bool = False,
    n_jobs: int | None = None,
) -> tuple[Float64Array, dict[tuple[int, int], Factorization]]:
    """Compute minimum-norm solutions for each response and weight vector, in one pass if X is well conditioned.

    The solutions have shape (fits, weight vectors, 1 + features, responses), with the intercept first. The second
    result maps (fit, weight vector) to a factorization: for all fits if `with_inverse`, else for rank-deficient ones.

    `folds` are disjoint sets of row indices, and fit f uses every fold except f. Raises `OverflowError` if a row with
    non-zero weight is not finite.
    """
    n_rows, n_responses = get_shape(responses)
    n_columns = get_shape(features)[1] + n_responses
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"X and y must have at most {MAX_COLUMNS} columns together, got {n_columns}")
    n_vectors = 1 if weights is None else get_shape(weights)[1]
    n_threads = get_thread_count(n_jobs, n_vectors * estimate_gram_ns(n_rows, n_columns + 2))
    solutions, factorizations = least_squares.solve_least_squares(
        features, responses, weights, list(folds), intercept, ridge, with_inverse, n_threads
    )
    return solutions, {
        key: _to_minimum_norm(solutions[key], *fields, intercept) for key, fields in factorizations.items()
    }


def _to_minimum_norm(
    out: Float64Array, order: IntegerArray, shift: Float64Array, solved: Float64Array, intercept: bool
) -> Factorization:
    """Move the core's solution `out` along the null space to minimize the coefficients' norm, without the intercept."""
    rank, n_unknowns, n_intercepts = len(solved), len(order), int(intercept)
    independent, dependent = order[n_intercepts:rank], order[rank:]
    combinations = solved[:, : len(dependent)]  # dependent columns = independent columns @ combinations
    values = np.zeros((n_unknowns, solved.shape[1] - len(dependent)))
    values[order[:rank]] = solved[:, len(dependent) :]
    n_responses = out.shape[1]
    is_involved = combinations[n_intercepts:].any(axis=1)
    if is_involved.any():
        # Coefficients t on the dependent columns subtract combinations @ t from the others: a ridge problem in t.
        u, s, vt = np.linalg.svd(combinations[n_intercepts:][is_involved], full_matrices=False)
        transfer = vt.T * (s / (1 + s * s)) @ (u.T @ values[independent[is_involved]])
        change = np.zeros_like(values)
        change[dependent], change[order[:rank]] = transfer, -combinations @ transfer
        values += change
        out[1:] = values[n_intercepts:, :n_responses]
        if intercept:
            out[0] += change[0, :n_responses] - shift[:n_unknowns] @ change[:, :n_responses]
    entangled = np.sort(np.concatenate([independent[is_involved], dependent])) - n_intercepts
    return Factorization(shift, values[:, :n_responses], values[:, n_responses:], rank, entangled)


def compute_standard_errors(
    features: Columns,
    responses: Columns,
    weights: FloatArray | None,
    fit: Factorization,
    *,
    classical: bool,
    n_jobs: int | None = None,
) -> tuple[Float64Array, Float64Array]:
    """Return standard errors and degrees of freedom, each of shape (1 + features, responses), the intercept first.

    With G the normal matrix, row i moves the solution by z_i = G^-1 x_i per unit of w_i y_i, and has leverage
    h_i = w_i x_i . z_i. The sandwich is HC3 of MacKinnon and White (1985): sum (z_i w_i e_i / (1 - h_i))^2, for
    residuals e. The classical variance is sum w_i z_i^2 times sum w_i e_i^2 / (rows - sum h_i). Rows of weight zero
    are excluded. The error of a coefficient that depends on a row of leverage 1 is NaN.

    A sandwich that few rows dominate is itself uncertain. With c_i its terms, Satterthwaite's approximation gives it
    2 (sum c)^2 / sum c^2 degrees of freedom, as sum c^2 bounds its variance whatever the noise's distribution.
    """
    n_rows, n_responses = get_shape(responses)
    n_features, n_unknowns = get_shape(features)[1], len(fit.solution)
    n_intercepts = n_unknowns - n_features
    # The products go through u = T'x, whose elements have similar magnitudes however ill-conditioned x is.
    to_solution = np.zeros((1 + n_features, fit.rank))
    to_solution[1 - n_intercepts :] = fit.root
    if n_intercepts:
        to_solution[0] -= fit.shift[:n_unknowns] @ fit.root
    row_scale = np.abs(to_solution).max(axis=1, initial=0, keepdims=True)  # prevents overflow of the squares
    to_solution /= np.where(row_scale > 0, row_scale, 1)
    from_unknowns = np.concatenate([fit.root.T, fit.solution.T])
    n_threads = get_thread_count(n_jobs, 4 * estimate_gram_ns(n_rows, n_unknowns + n_responses))
    errors, dof = least_squares.compute_standard_errors(
        features, responses, weights, bool(n_intercepts), fit.shift, from_unknowns, to_solution, classical, n_threads
    )
    return errors * row_scale, dof
