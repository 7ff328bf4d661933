"""Compose weights from the logits of any number of stages, and clip them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from steelyard._core import weights as core
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float64Array, FloatArray, require_finite, to_float_vector
from steelyard.kernels.weights import compose_factors, summarize

_PILOT_ROWS = 4096  # in the subsample that estimates a tail's threshold: fast to sort, and accurate to about 0.1%


def compose(
    logits: Iterable[ArrayLike],
    *,
    modes: str | Sequence[str] | None = None,
    prior: ArrayLike | None = None,
    temperature: float | Sequence[float] | None = None,
    stage_max: float | Sequence[float | None] | None = None,
    max_ratio: float | None = None,
    out: FloatArray | None = None,
    n_jobs: int | None = None,
) -> FloatArray:
    """Compute weights from the logits of one or more classifiers.

        weight = prior * min(product over stages of min(mode(logit / temperature), stage_max), max_ratio)

    The stages are summed as logarithms in float64, so logits of +800 and -800 give 1. `modes`, `temperature` and
    `stage_max` take one value for all stages, or one per stage.

    Parameters
    ----------
    logits
        One array per stage, with one logit per row.
    modes
        The factor for a logit f: "LR" (the default) is e^f, "inverse-LR" is e^-f, "DeepEfficiency" is 1 / sigmoid(f),
        "direct" is sigmoid(f), and "identity" is 1.
    prior
        The initial weight of each row, or one number. It may be negative, and the caps do not apply to it.
    temperature
        The positive divisor of a stage's logit. The default is 1.
    stage_max
        The cap on a stage's factor, or None for no cap.
    max_ratio
        The cap on the product of the factors, or None for no cap.
    out
        A float32 or float64 array that receives the result.
    n_jobs
        The number of threads, which does not affect the result.

    Returns
    -------
    numpy.ndarray
        One weight per row. It is float32 if every input array is float32, and otherwise float64.

    Raises
    ------
    ValueError
        If a logit is NaN or a prior is not finite. The message names the row.

    Examples
    --------
    >>> import steelyard as sy
    >>> sy.compose([[0.0, 800.0, 5.0], [0.0, -800.0, 5.0]], prior=[1, -2, 1], max_ratio=50).round(6).tolist()
    [1.0, -2.0, 50.0]
    """
    stages = list(logits)
    if not stages:
        raise ValueError("logits must have at least one stage")
    if isinstance(stages[0], Real):
        raise ValueError("logits is a sequence of arrays with one number per row, so write [logits] for a single stage")
    factors = []
    for mode, divisor, cap in zip(
        _broadcast_to_stages(modes, len(stages), "modes"),
        _broadcast_to_stages(temperature, len(stages), "temperature"),
        _broadcast_to_stages(stage_max, len(stages), "stage_max"),
        strict=True,
    ):
        _require_numbers(temperature=divisor, stage_max=cap)
        factors.append(("LR" if mode is None else str(mode), 1.0 if divisor is None else divisor, cap, 1.0, 0.0))
    _require_numbers(max_ratio=max_ratio)
    return compose_factors(stages, factors, prior=prior, max_ratio=max_ratio, out=out, n_jobs=n_jobs)


def _broadcast_to_stages(value: Any, stage_count: int, argument: str) -> Any:
    if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return [value] * stage_count
    if len(value) != stage_count:
        raise ValueError(f"{argument} must be one value, or one for each of the {stage_count} stages; got {len(value)}")
    return value


def _require_numbers(**arguments: object) -> None:
    """Raise `TypeError` unless each argument is a real number or None."""
    for name, value in arguments.items():
        if not isinstance(value, Real | None):
            raise TypeError(f"{name} must be a number, got {value!r}")


@dataclass(frozen=True, eq=False)
class ClipResult:
    """The result of `clip`.

    Attributes
    ----------
    weights
        The clipped weights.
    cap
        The limit on their absolute value.
    n_clipped
        The number of weights that exceeded `cap`.
    removed
        The sum of the weights before clipping, minus their sum after.
    """

    weights: FloatArray = field(repr=False)
    cap: float
    n_clipped: int
    removed: float


def clip(
    weights: ArrayLike,
    *,
    max_value: float | None = None,
    quantile: float | None = None,
    min_ess: float | None = None,
    n_jobs: int | None = None,
) -> ClipResult:
    """Limit a copy of the weights to [-cap, cap], without rescaling them.

    Exactly one of `max_value`, `quantile` and `min_ess` sets the cap.

    Parameters
    ----------
    weights
        One finite number per row.
    max_value
        The cap itself.
    quantile
        The cap is this quantile of the absolute weights, as computed by `numpy.quantile`.
    min_ess
        The cap is the highest one that gives at least this Kish effective sample size. It is a number of rows, or if
        below 1, a fraction of the rows.
    n_jobs
        The number of threads, which does not affect the result.

    Returns
    -------
    ClipResult
        The clipped `weights`, the `cap`, `n_clipped`, and the `removed` sum of weights.

    Examples
    --------
    >>> import steelyard as sy
    >>> result = sy.clip([1.0, 2.0, 100.0], max_value=10)
    >>> result.weights.tolist(), result.n_clipped, result.removed
    ([1.0, 2.0, 10.0], 1, 90.0)
    """
    values = to_float_vector(weights, "weights")
    _require_numbers(max_value=max_value, quantile=quantile, min_ess=min_ess)
    threads = get_thread_count(n_jobs, len(values) / 2)
    if [max_value, quantile, min_ess].count(None) != 2:
        raise ValueError(f"give exactly one of max_value, quantile and min_ess; got {max_value}, {quantile}, {min_ess}")
    if quantile is not None:
        cap = _find_quantile_cap(values, float(quantile), threads)
    elif min_ess is not None:
        cap = _find_ess_cap(values, float(min_ess), threads)
    elif max_value and max_value > 0:
        cap = float(max_value)
    else:
        raise ValueError(f"max_value must be positive, got {max_value}")
    if values.itemsize == 4 and cap < 3e38:  # round down to float32, so that no result exceeds the cap
        rounded = np.float32(cap)
        cap = float(rounded if float(rounded) <= cap else np.nextafter(rounded, np.float32(0)))
    clipped, clipped_count, removed = core.clip_weights(values, cap, threads)
    if not math.isfinite(removed):
        require_finite(values, "weights")
    return ClipResult(clipped, cap, clipped_count, removed)


def _iterate_tails(values: FloatArray, fraction: float, threads: int) -> Iterator[tuple[float, Float64Array]]:
    """Yield decreasing thresholds, each with the weights whose absolute value exceeds it.

    The first tail has about `fraction` of the rows, and the last has every nonzero weight.
    """
    if len(values) > 4 * _PILOT_ROWS:
        pilot = np.sort(np.abs(values[:: len(values) // _PILOT_ROWS]))
        expected_count = fraction * len(pilot)
        # A margin of four standard deviations makes the first tail large enough in almost every case.
        count = int(expected_count + 4 * math.sqrt(expected_count)) + 4
        while count < len(pilot):
            threshold = math.nextafter(pilot[-count], 0)
            yield threshold, core.select_above(values, threshold, threads)
            count *= 6
    yield 0.0, core.select_above(values, 0.0, threads)


def _find_quantile_cap(values: FloatArray, quantile: float, threads: int) -> float:
    if not 0 < quantile <= 1:
        raise ValueError(f"quantile must be above 0 and at most 1, got {quantile}")
    summary = summarize(values, n_jobs=threads)
    rank, fraction = divmod(quantile * (summary.n - 1), 1)
    top_count = summary.n - int(rank)  # the quantile lies between the two smallest of the `top_count` largest values
    if top_count > summary.n - summary.n_zero + (fraction > 0):
        raise ValueError(
            f"quantile {quantile} of the weights is 0, which would remove them all: "
            f"{summary.n_zero} of {summary.n} are zero"
        )
    for _, tail in _iterate_tails(values, 1 - quantile, threads):
        if len(tail) >= top_count:
            break
    else:
        tail = np.append(tail, 0.0)
    magnitudes = np.abs(tail, out=tail)
    magnitudes.partition(-top_count)
    low = float(magnitudes[-top_count])
    return low + fraction * (float(magnitudes[1 - top_count :].min()) - low) if fraction else low


def _find_ess_cap(values: FloatArray, min_ess: float, threads: int) -> float:
    if not min_ess > 0:
        raise ValueError(f"min_ess must be positive, got {min_ess}")
    summary = summarize(values, n_jobs=threads)
    if min_ess < 1:
        min_ess *= summary.n
    max_ess = summary.ess
    if max_ess >= min_ess:
        return max(summary.max, -summary.min)
    for threshold, tail in _iterate_tails(values, 0.01, threads):
        tail = tail[np.argsort(np.abs(tail))] if summary.n_negative else np.sort(tail)
        # `cap` is 0 if no cap above `threshold` gives `min_ess`. `tail_ess` is the maximum over the caps tried.
        cap, tail_ess = core.find_highest_cap(values, threshold, tail, min_ess, threads)
        if cap:
            return cap
        max_ess = max(max_ess, tail_ess)
    raise ValueError(
        f"min_ess must be at most {max_ess:.6g}, the maximum for any cap on these weights; got {min_ess:.6g}"
    )
