"""The losses that Newton's method minimizes, each with its gradient and Hessian from one pass over the rows.

They are the cross-entropy of a logistic model, and the total weight under an exponential tilt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from steelyard._core import training
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Columns, Float32Array, Float64Array, FloatArray
from steelyard.kernels.least_squares import estimate_gram_ns

_LOGISTIC_ROW_NS = 4  # one exponential and one logarithm
_TILT_ROW_NS = 3  # one exponential


@dataclass(frozen=True, eq=False)
class Derivatives:
    """A loss, with its gradient and Hessian with respect to the coefficients."""

    loss: float
    gradient: Float64Array
    hessian: Float64Array


def compute_logistic_derivatives(
    design: Columns,
    coefficients: Float64Array,
    y: FloatArray,
    weight: FloatArray | None = None,
    offset: FloatArray | float = 0.0,
    *,
    n_jobs: int | None = None,
) -> Derivatives:
    """Differentiate the sum of weight * cross-entropy, where logit = offset + design @ coefficients.

    `y` holds soft labels in [0, 1]. `weight` must be non-negative.
    """
    n_threads = get_thread_count(n_jobs, len(y) * _LOGISTIC_ROW_NS + estimate_gram_ns(len(y), len(coefficients)))
    row_inputs = _broadcast_row_inputs(offset, y, weight)
    return Derivatives(*training.evaluate_logistic(design, coefficients, *row_inputs, False, n_threads)[:3])


def compute_cross_entropy(
    logit: FloatArray | float, y: FloatArray, weight: FloatArray | None = None, *, n_jobs: int | None = None
) -> tuple[float, Float32Array]:
    """Return the sum of weight * cross-entropy, and its derivative in each row's logit, weight * (p - y)."""
    n_threads = get_thread_count(n_jobs, len(y) * _LOGISTIC_ROW_NS)
    row_inputs = _broadcast_row_inputs(logit, y, weight)
    loss, _, _, row_gradients = training.evaluate_logistic(None, np.empty(0), *row_inputs, True, n_threads)
    return loss, row_gradients


def compute_row_hessians(row_gradients: Float32Array, y: FloatArray, weight: FloatArray) -> Float32Array:
    """Return weight * p * (1 - p), floored above 0, from the row gradients of `compute_cross_entropy`."""
    probability = row_gradients / (weight + np.float32(1e-30)) + y
    variance = np.maximum(probability * (1 - probability), np.float32(1e-6))
    return np.asarray(weight * variance + np.float32(1e-20), np.float32)


def _broadcast_row_inputs(
    offset: FloatArray | float, y: FloatArray, weight: FloatArray | None
) -> tuple[FloatArray, FloatArray, FloatArray]:
    return np.broadcast_to(offset, len(y)), y, np.broadcast_to(1.0 if weight is None else weight, len(y))


@dataclass(frozen=True, eq=False)
class QuadraticForm:
    """x . vector + sum over i <= j of matrix[i, j] x_i x_j, on the leading columns x of a table.

    `matrix` is upper triangular. The table is row-major, and padded as by `allocate_dense_inputs`.
    """

    vector: Float64Array
    matrix: Float64Array

    def compute_values(self, table: Float32Array, rows: NDArray[np.int32]) -> Float64Array:
        n_threads = get_thread_count(None, len(rows) * table.shape[1] / 4)
        return training.evaluate_quadratic(table, rows, *self._pack_coefficients(table), n_threads)

    def compute_cross_entropy(
        self, table: Float32Array, rows: NDArray[np.int32], y: FloatArray, weight: FloatArray, offset: FloatArray
    ) -> tuple[float, QuadraticForm, Float32Array]:
        """Return the loss of the logit `offset` + form, and its gradients in the coefficients and in each row's logit.

        `y`, `weight` and `offset` have an element for each of `rows`.
        """
        coefficients, padded_size = self._pack_coefficients(table)
        n_threads = get_thread_count(None, len(rows) * (_LOGISTIC_ROW_NS + table.shape[1] / 4))
        loss, gradient, row_gradients = training.differentiate_quadratic(
            table, rows, coefficients, padded_size, offset, y, weight, n_threads
        )
        size = len(self.matrix)
        matrix = gradient[table.shape[1] :].reshape(padded_size, padded_size)[:size, :size]
        return loss, QuadraticForm(gradient[: len(self.vector)], np.triu(matrix)), row_gradients

    def _pack_coefficients(self, table: Float32Array) -> tuple[Float32Array, int]:
        size, column_count = len(self.matrix), table.shape[1]
        padded_size = size + -size % training.quadratic_multiple
        coefficients = np.zeros(column_count + padded_size**2, np.float32)
        coefficients[:column_count][: len(self.vector)] = self.vector
        coefficients[column_count:].reshape(padded_size, padded_size)[:size, :size] = self.matrix
        return coefficients, padded_size


@dataclass(frozen=True)
class TiltTerm:
    """A function of one column x: (x - center) / scale, clipped to [low, high], and 0 where x is not finite.

    With a `level` it is the indicator of x == level instead. The level NaN matches any x that is not finite.
    """

    column: int
    level: float | None = None
    center: float = 0.0
    scale: float = 1.0
    low: float = -np.inf
    high: float = np.inf
    is_ramp: bool = False
    """Whether the term is a piecewise-linear basis function over part of the column's range."""


@dataclass(frozen=True, eq=False)
class TiltSums(Derivatives):
    """The derivatives of a tilt. For tilted weights w and terms t with a leading 1, they are sum w t and sum w t t'.

    Capped rows are excluded from the Hessian. Without a cap the loss is sum w.
    """

    squares: float
    """The sum of w^2."""

    def __add__(self, other: TiltSums) -> TiltSums:
        return TiltSums(
            self.loss + other.loss,
            self.gradient + other.gradient,
            self.hessian + other.hessian,
            self.squares + other.squares,
        )

    def scale_weights(self, factor: float) -> TiltSums:
        """Return the sums with every weight multiplied by `factor`."""
        return TiltSums(self.loss * factor, self.gradient * factor, self.hessian * factor, self.squares * factor**2)

    def select_terms(self, mask: NDArray[np.bool_]) -> TiltSums:
        """Return the sums for a subset of the terms. The first element of `mask` selects the constant."""
        return replace(self, gradient=self.gradient[mask], hessian=self.hessian[np.ix_(mask, mask)])

    @property
    def means(self) -> Float64Array:
        """The weighted mean of each term."""
        means: Float64Array = self.gradient[1:] / self.gradient[0]
        return means

    @property
    def variances(self) -> Float64Array:
        """The weighted variance of each term. It is valid only if no row is capped."""
        variances: Float64Array = self.hessian.diagonal()[1:] / self.gradient[0] - self.means**2
        return variances

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size."""
        return float(self.gradient[0] ** 2 / self.squares)


@dataclass(frozen=True, eq=False)
class TiltedRows:
    """Rows with weights prior * min(ratio * exp(c[0] + c[1:] . terms), max_ratio). No column is copied."""

    columns: Sequence[FloatArray]
    terms: Sequence[TiltTerm]
    prior: FloatArray
    ratio: FloatArray | float = 1.0
    max_ratio: float = np.inf
    n_jobs: int | None = None
    prior_scale: float = 1.0
    """A factor on `prior` in the sums, which prevents overflow and underflow of the squares."""

    @cached_property
    def is_signed(self) -> bool:
        return bool(self.prior.min(initial=0) < 0)

    def select_terms(self, mask: NDArray[np.bool_]) -> TiltedRows:
        """Return the same rows with only the terms that `mask` selects."""
        return replace(self, terms=list(compress(self.terms, mask)))

    def compute_sums(self, coefficients: Float64Array | None = None, *, diagonal: bool = False) -> TiltSums:
        """Compute the sums at `coefficients` (default 0). `diagonal` skips the off-diagonal Hessian, for speed."""
        return TiltSums(*self._run_kernel(coefficients, with_ratios=False, diagonal=diagonal)[:4])

    def compute_ratios(self, coefficients: Float64Array) -> Float64Array:
        """Compute each row's tilted and capped ratio."""
        return self._run_kernel(coefficients, with_ratios=True)[4]

    def _run_kernel(
        self, coefficients: Float64Array | None, *, with_ratios: bool, diagonal: bool = False
    ) -> tuple[float, Float64Array, Float64Array, float, Float64Array]:
        n_rows = len(self.prior)
        columns: list[FloatArray] = [np.broadcast_to(1.0, n_rows)]
        term_fields = [(False, 0.0, 1.0, -np.inf, np.inf)]
        for term in self.terms:
            columns.append(self.columns[term.column])
            center = term.center if term.level is None else term.level
            term_fields.append((term.level is not None, center, term.scale, term.low, term.high))
        return training.evaluate_tilt(
            columns,
            term_fields,
            np.zeros(len(columns)) if coefficients is None else coefficients,
            np.broadcast_to(self.ratio, n_rows),
            self.prior,
            self.prior_scale,
            self.max_ratio,
            with_ratios,
            diagonal,
            get_thread_count(self.n_jobs, n_rows * _TILT_ROW_NS + estimate_gram_ns(n_rows, len(columns))),
        )
