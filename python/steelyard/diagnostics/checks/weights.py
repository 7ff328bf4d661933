"""Describe the distribution of the weights, and the trade-off between their effective size and closure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
from scipy.special import softmax

from steelyard.diagnostics.checks.pair import SamplePair, count_effective_events
from steelyard.diagnostics.checks.variables import FeatureClosure, compute_binned_distance, fill_histograms
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.weights import summarize
from steelyard.model.metadata import ClippingStats
from steelyard.stats.binned import Histogram, fill_column_histograms
from steelyard.stats.events import sum_by_event
from steelyard.stats.weights import clip, compose

_SCAN_TEMPERATURES = (0.8, 1.0, 1.25, 1.5, 2.0, 4.0)  # from slightly sharper to nearly uniform weights
_SCAN_CAP_QUANTILES = (0.9999, 0.999, 0.99, 0.95, 0.8)  # from a few rows to the bulk
_MIN_TAIL_VALUES = 20  # distinct ones; with fewer, the error of Pareto k exceeds 0.3
_MIN_DOF, _MIN_DOF_PER_EFFECTIVE_ROW = 10.0, 1 / 8  # lower bounds in `_estimate_error_dof`


@dataclass(frozen=True)
class ScanPoint:
    """The result of raising the ratio to the power 1 / `temperature`, or of capping it at `max_ratio`.

    Attributes
    ----------
    temperature, max_ratio
        The transformation.
    ess
        The effective number of events.
    ks
        The largest binned KS distance of any variable other than the spectators.
    """

    temperature: float
    max_ratio: float | None
    ess: float
    ks: float


@dataclass(frozen=True, eq=False)
class WeightSummary:
    """Statistics of the weights. Rows of weight zero before reweighting do not count.

    Attributes
    ----------
    n_source, n_target
        The row counts.
    ess_before, ess, ess_target
        Kish's effective number of events: of the source before and after reweighting, and of the target.
    ess_rows, ess_target_rows
        As `ess` and `ess_target`, if all rows were independent.
    error_dof
        The degrees of freedom of errors from sums of squared weights. It is infinite for equal, independent rows.
    mean_ratio
        The mean ratio under the source's weights. For a density ratio, it is the covered fraction of the target.
    negative_share
        The fraction of the rows with a negative weight after reweighting.
    largest_share, top_percent_share
        The fraction of the absolute weight after reweighting in the largest weight, and in the largest 1%.
    tail_index, tail_index_error
        Pareto k and its standard error. The variance is infinite above 0.5, and averages converge slowly above 0.7.
        Without a tail, k is NaN.
    cap
        What a model's cap removed from these rows, or None without a model.
    histogram
        The fraction of the source's rows by ratio, or None without a ratio.
    scan
        The effective size and the closure under other temperatures and caps.
    """

    n_source: int
    n_target: int
    ess_before: float
    ess: float
    ess_target: float
    ess_rows: float
    ess_target_rows: float
    error_dof: float
    mean_ratio: float
    negative_share: float
    largest_share: float
    top_percent_share: float
    tail_index: float
    tail_index_error: float
    cap: ClippingStats | None
    histogram: Histogram | None
    scan: tuple[ScanPoint, ...]


def describe_weights(
    pair: SamplePair,
    ratio: FloatArray | None,
    closures: Sequence[FeatureClosure],
    cap: ClippingStats | None,
    n_jobs: int | None,
) -> WeightSummary:
    """Summarize the weights of `pair`, for which `closures` has an entry for each variable."""
    after = summarize(pair.after, n_jobs=n_jobs)
    top_percent_count = math.ceil(after.n / 100)
    tail_count = int(min(after.n / 5, 3 * math.sqrt(after.n)))
    first_index = after.n - max(top_percent_count, tail_count + 1)
    largest = np.sort(np.partition(np.abs(pair.after), first_index)[first_index:])
    absolute_sum = after.sum - 2 * after.negative_sum
    tail_index = estimate_tail_index(largest[-tail_count - 1 :])
    return WeightSummary(
        n_source=after.n,
        n_target=len(pair.target_weight),
        ess_before=count_effective_events(pair.before, pair.source_events),
        ess=count_effective_events(pair.after, pair.source_events),
        ess_target=count_effective_events(pair.target_weight, pair.target_events),
        ess_rows=after.ess,
        ess_target_rows=summarize(pair.target_weight, n_jobs=n_jobs).ess,
        error_dof=min(
            _estimate_error_dof(pair.after, pair.source_events),
            _estimate_error_dof(pair.target_weight, pair.target_events),
        ),
        mean_ratio=1.0 if ratio is None else float(np.sum(pair.before * ratio)),
        negative_share=after.negative_share,
        largest_share=float(largest[-1] / absolute_sum),
        top_percent_share=float(largest[-top_percent_count:].sum() / absolute_sum),
        tail_index=tail_index,
        tail_index_error=(1 + max(tail_index, 0)) / math.sqrt(max(tail_count, 1)),
        cap=cap,
        histogram=None if ratio is None else _fill_ratio_histogram(ratio, n_jobs),
        scan=() if ratio is None else tuple(_scan_transformations(pair, ratio, closures, n_jobs)),
    )


def _estimate_error_dof(weight: Float64Array, events: IntegerArray | None) -> float:
    """Return Satterthwaite's degrees of freedom of V = sum w^2: V^2 / var(V), with var(V) = rows * var(w^2).

    One very large weight would reduce that to 1, although it makes errors too large and not too small. Hence the lower
    bounds. With events, w is an event's weight, and the variance is also estimated from the scatter of the events.
    """
    weight = sum_by_event(weight, events)
    max_dof = math.inf if events is None else max(len(weight) - 1.0, 1.0)
    squares = weight**2
    total = float(squares.sum())
    total_variance = float(squares.var()) * len(squares)
    if total_variance < 1e-20 * total * total:
        return max_dof
    min_dof = max(_MIN_DOF_PER_EFFECTIVE_ROW * float(weight.sum()) ** 2 / total, _MIN_DOF)
    return min(max_dof, max(total * total / total_variance, min_dof))


def estimate_tail_index(sorted_tail: Float64Array) -> float:
    """Fit a generalized Pareto distribution to the excess of `sorted_tail` over its first value, and return the shape.

    This is the estimator of Zhang and Stephens (2009): a posterior mean over a grid of theta = -shape / scale.
    """
    excess = sorted_tail[1:] - sorted_tail[0]
    excess = excess[excess > 1e-9 * sorted_tail[0]]
    if len(np.unique(excess)) < _MIN_TAIL_VALUES:
        return math.nan
    excess = excess / excess[-1]
    grid_size = 30 + math.isqrt(len(excess))
    theta = 1 + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * excess[len(excess) // 4])
    theta = theta[theta != 0]
    shape = np.log1p(-np.outer(theta, excess)).mean(axis=1)
    posterior = softmax(len(excess) * (np.log(-theta / shape) - shape - 1))
    return float(np.log1p(-np.sum(posterior * theta) * excess).mean())


def _fill_ratio_histogram(ratio: FloatArray, n_jobs: int | None) -> Histogram:
    """Fill logarithmic bins over at most eight decades. Smaller and negative ratios go to the underflow."""
    summary = summarize(ratio, n_jobs=n_jobs)
    high = max(summary.max, 1e-200)
    edges = np.geomspace(max(summary.min, high * 1e-8) / 1.05, high * 1.05, 51)
    row_fraction = np.broadcast_to(1 / len(ratio), len(ratio))
    return fill_column_histograms([ratio], [edges], [row_fraction], names=["ratio"], n_jobs=n_jobs)[0][0]


def _scan_transformations(
    pair: SamplePair, ratio: FloatArray, closures: Sequence[FeatureClosure], n_jobs: int | None
) -> Iterator[ScanPoint]:
    targets = [closure.histograms["target"] for closure in closures]
    edges = [target.edges for target in targets]
    # One pass bins the rows for a whole batch of weights, which takes about as much memory as the source.
    for batch in batched(_transform_weights(pair.before, ratio, n_jobs), len(closures), strict=False):
        filled = fill_histograms(pair.features, pair.source, edges, [weight for _, _, weight in batch], n_jobs)
        for (temperature, max_ratio, weight), sources in zip(batch, filled, strict=True):
            summary = summarize(sum_by_event(weight.astype(float, copy=False), pair.source_events), n_jobs=n_jobs)
            if summary.sum > 0:
                distance = max(map(compute_binned_distance, sources, targets, strict=True))
                yield ScanPoint(temperature, max_ratio, summary.ess, distance)
        del batch  # before the next one is computed


def _transform_weights(
    prior: Float64Array, ratio: FloatArray, n_jobs: int | None
) -> Iterator[tuple[float, float | None, FloatArray]]:
    """Yield each temperature and cap of the scan with its weights, scaled so that they cannot overflow."""
    scale = float(np.abs(ratio).max())
    log_ratio = np.log(np.maximum(np.abs(ratio, dtype=float) / scale, 1e-300))
    signed_prior = prior * np.sign(ratio)
    for temperature in _SCAN_TEMPERATURES:
        yield temperature, None, compose([log_ratio], prior=signed_prior, temperature=temperature, n_jobs=n_jobs)
    del log_ratio, signed_prior  # they would add to the report's peak memory
    nonzero_count = np.count_nonzero(ratio)
    for quantile in _SCAN_CAP_QUANTILES:
        if not 1 <= (1 - quantile) * len(ratio) <= nonzero_count - 2:  # the cap would affect no row, or be zero
            continue
        clipped = clip(ratio, quantile=quantile, n_jobs=n_jobs)
        if clipped.n_clipped:
            yield 1.0, clipped.cap, prior * clipped.weights / scale
