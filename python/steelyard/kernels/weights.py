"""Kernels that compose weights from logits, and summarize a weight vector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from steelyard._core import weights as core
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import FloatArray, require_finite, to_float_vector

type FactorFields = tuple[str, float, float | None, float, float]
"""The mode, temperature, stage_max, power and offset of one stage."""


@dataclass(frozen=True)
class Summary:
    """Summary statistics of a weight vector, as returned by `summarize`.

    Attributes
    ----------
    n : int
        The number of rows.
    ess : float
        Kish's effective sample size, sum(w)^2 / sum(w^2), or 0 if all weights are 0.
    sum, sum_squares : float
        The sums of w and of w^2.
    min, max : float
        The extreme weights.
    n_zero, n_negative : int
        The numbers of zero and of negative weights.
    negative_sum : float
        The sum of the negative weights.
    """

    n: int
    ess: float
    sum: float
    sum_squares: float
    min: float
    max: float
    n_zero: int
    n_negative: int
    negative_sum: float

    @property
    def mean(self) -> float:
        """The mean weight."""
        return self.sum / self.n

    @property
    def negative_share(self) -> float:
        """The fraction of rows whose weight is negative."""
        return self.n_negative / self.n


def summarize(weights: ArrayLike, *, n_jobs: int | None = None) -> Summary:
    """Compute the effective sample size, sums and extremes of a weight vector, in one pass in float64.

    Parameters
    ----------
    weights : array-like of shape (n_rows,)
        Finite weights of any sign. There must be at least one.
    n_jobs : int, optional
        The thread count. By default it depends on the number of rows and the available cores.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import steelyard as sy
    >>> summary = sy.summarize([1.0, 1.0, 2.0, 0.0])
    >>> summary.sum, round(summary.ess, 2), summary.n_zero
    (4.0, 2.67, 1)
    """
    values = to_float_vector(weights, "weights")
    if not len(values):
        raise ValueError("weights has no rows")
    n_threads = get_thread_count(n_jobs, len(values) / 4)
    total, squares, negative_sum, minimum, maximum, n_negative, n_zero = core.summarize_weights(values, 1.0, n_threads)
    if not math.isfinite(total):
        require_finite(values, "weights")
        max_magnitude = max(maximum, -minimum)
        raise ValueError(f"weights must have a sum that float64 can hold, got weights up to {max_magnitude:.3g}")
    scale, scaled_squares = 1.0, squares
    if not 1e-280 < squares < 1e280 and n_zero < len(values):  # the squares overflow or underflow
        scale = 1 / max(maximum, -minimum, 1e-300)
        scaled_squares = core.summarize_weights(values, scale, n_threads)[1]
    ess = (total * scale) ** 2 / scaled_squares if scaled_squares else 0.0
    return Summary(len(values), ess, total, squares, minimum, maximum, n_zero, n_negative, negative_sum)


def compose_factors(
    logits: Iterable[ArrayLike],
    factors: Sequence[FactorFields],
    *,
    prior: ArrayLike | None = None,
    max_ratio: float | None = None,
    log: bool = False,
    out: FloatArray | None = None,
    n_jobs: int | None = None,
) -> FloatArray:
    """Return prior * min(ratio, max_ratio), or with `log` the logarithm of the capped ratio alone.

    The log ratio is the sum over factors of offset + power * log min(mode(logit / temperature), stage_max).
    """
    stages = [to_float_vector(stage, "each stage of logits") for stage in logits]
    if isinstance(prior, float | int | np.number):
        prior = np.broadcast_to(np.array(prior, np.result_type(*stages)), len(stages[0]))
    priors = None if prior is None else to_float_vector(prior, "prior")
    buffer = None if out is None else _get_output_buffer(out, stages if priors is None else [*stages, priors])
    n_threads = get_thread_count(n_jobs, len(stages[0]) * len(stages))
    output = core.compose_weights(stages, factors, priors, max_ratio, 1.0, log, buffer, n_threads)
    assert output is not None  # the core rejects only arrays that `to_float_vector` would have converted
    result, bad_row = output
    if bad_row >= 0:
        _raise_row_error(bad_row, stages, priors)
    if out is None or out is result:
        return result
    out[:] = result
    return out


def _get_output_buffer(out: FloatArray, inputs: list[FloatArray]) -> FloatArray:
    """Return `out`, or a temporary if it is strided or aliases an input, which an invalid row must leave intact."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    if out.flags.c_contiguous and not any(np.may_share_memory(out, values) for values in inputs):
        return out
    return np.empty(out.shape, out.dtype)


def _raise_row_error(row: int, stages: list[FloatArray], priors: FloatArray | None) -> NoReturn:
    logits = [float(stage[row]) for stage in stages]
    if np.isnan(logits).any():
        raise ValueError(f"logits must not be NaN, got one in row {row} of stage {np.argmax(np.isnan(logits))}")
    if priors is not None:
        require_finite(priors[: row + 1], "prior")
    raise ValueError(f"the logits of row {row} are {logits}, whose factors multiply infinity by zero; set stage_max")
