"""Passes over rows for terms that are products of tabulated functions of binned columns. Codes are column-major."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard._core import products
from steelyard._support.jobs import run_in_threads
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray

N_CODES = products.n_codes
_GRAM_BLOCK_ROWS = 2000  # its values of a few hundred terms fit in the cache; a power of two would cause set conflicts
_GRAM_JOB_ROWS = 8 * _GRAM_BLOCK_ROWS

type ProductTerm = tuple[tuple[int, int], ...]
"""Each factor's column and function, in order. The empty term is the constant."""


@dataclass(frozen=True, eq=False)
class FunctionTables:
    """The candidate factors of one binned column."""

    tables: Float32Array
    """(functions, `N_CODES`)."""
    penalties: Float32Array
    """Each function's contribution to a term's chi-square penalty."""
    ranges: NDArray[np.int32]
    """(ranges, 2): the first and the end index of each range in which a scan finds the best function."""
    step_count: int
    """The last functions are [k <= code <= step_count] and then [code < k], each for k = 1 ... step_count."""
    bin_count: int
    """All codes are below this."""


class ProductTermKernel:
    """The passes for a list of terms. `functions` has one element per column of the codes."""

    def __init__(self, functions: Sequence[FunctionTables], terms: Iterable[ProductTerm]) -> None:
        terms = list(terms)
        factor_indices: dict[tuple[int, int], int] = {}
        rows = [[factor_indices.setdefault(factor, len(factor_indices)) for factor in term] for term in terms]
        degree = max(map(len, terms))
        factors = np.array([row + [-1] * (degree - len(row)) for row in rows], np.int32)
        columns = np.array([column for column, _ in factor_indices], np.int32)
        tables = np.array([functions[column].tables[index] for column, index in factor_indices], np.float32)
        self._terms = products.Terms(columns, tables, factors)
        self._functions, self._term_count = functions, len(terms)

    def combine_terms(self, codes: NDArray[np.uint8], coefficients: FloatArray) -> Float32Array:
        """Compute each row's sum of coefficient * term."""
        return self._terms.combine(codes, coefficients, self._get_thread_count(len(codes)))

    def compute_derivatives(
        self, codes: NDArray[np.uint8], gradient: FloatArray, curvature: FloatArray, *, with_variance: bool
    ) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Compute the gradient and the Hessian in the terms' coefficients, from those in each row's logit.

        The third result is the gradient's empirical variance, or 0 without `with_variance`. `curvature` is positive.
        """

        def sum_blocks(first_row: int) -> Float64Array:
            # The values are scaled by sqrt(curvature). With one more row, their Gram matrix also holds the gradient.
            buffer = np.empty((self._term_count + 1, _GRAM_BLOCK_ROWS), np.float32)
            sums = np.zeros((len(buffer) + 1, len(buffer)))
            for start in range(first_row, min(first_row + _GRAM_JOB_ROWS, len(codes)), _GRAM_BLOCK_ROWS):
                block = slice(start, start + _GRAM_BLOCK_ROWS)
                scale = np.sqrt(curvature[block])
                self._terms.compute_values(codes[block], scale, buffer)
                values = buffer[:, : len(scale)]
                values[-1] = gradient[block] / scale
                sums[:-1] += values @ values.T
                if with_variance:
                    np.square(values, out=values)
                    sums[-1, :-1] += values[:-1] @ values[-1]
            return sums

        jobs = [partial(sum_blocks, first_row) for first_row in range(0, len(codes), _GRAM_JOB_ROWS)]
        total = np.sum(run_in_threads(jobs, n_jobs=None), axis=0)[:, :-1]
        return total[-2], total[:-2], total[-1]

    def score_extensions(
        self,
        codes: NDArray[np.uint8],
        projected: Mapping[int, Sequence[tuple[int, int]]],
        gradient: FloatArray,
        curvature: FloatArray,
        *,
        relative_ridge: float,
        absolute_ridge: float,
    ) -> tuple[NDArray[np.int32], Float32Array]:
        """Find, in each range of a column's functions, the factor that gives each term the best score statistic.

        Parameters
        ----------
        codes
            The rows.
        projected
            For each column to scan, the (term index, function index) products to project out of that term's
            candidates. The function index after the last one denotes the term itself.
        gradient, curvature
            The derivatives of the loss in each row's logit. `curvature` may cover only the leading rows.
        relative_ridge, absolute_ridge
            Are added to a candidate's squared norm after the projection. The first is a fraction of that before it.

        Returns
        -------
        The function with the largest chi-square minus penalty, and its chi-square, each with shape (columns, ranges,
        terms). Both are -1 for an empty range.
        """
        columns = []
        for column, pairs in projected.items():
            basis = self._functions[column]
            columns.append(
                (column, basis.tables, basis.penalties, basis.ranges, basis.step_count, basis.bin_count, pairs)
            )
        best, chi_squares = self._terms.score_columns(
            codes, columns, gradient, curvature, relative_ridge, absolute_ridge, self._get_thread_count(len(codes))
        )
        return best[..., : self._term_count], chi_squares[..., : self._term_count]

    def _get_thread_count(self, row_count: int) -> int:
        return get_thread_count(None, row_count * self._term_count / 2)
