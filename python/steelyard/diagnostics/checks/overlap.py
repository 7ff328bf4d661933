"""Find the parts of the target outside the source's support, which no weights on the source can reproduce.

A region is uncovered if the target's fraction of weight there exceeds max_ratio times the source's. The limit
max_ratio = sqrt(effective size) is the largest ratio that leaves no row dominant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

import numpy as np

from steelyard.data.names import Name
from steelyard.data.sampling import RowMask
from steelyard.data.schema import Feature
from steelyard.diagnostics.checks.condition import Condition
from steelyard.diagnostics.checks.pair import SamplePair, normalize_weights
from steelyard.diagnostics.checks.variables import FeatureClosure
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.distances import Profile, compare_columns
from steelyard.kernels.weights import summarize
from steelyard.stats.binned import fill_column_histograms
from steelyard.stats.events import sum_by_event

_MAX_RANGES = 4  # of each cause in one variable: both tails and two interior ranges
_MIN_SIGMAS = 4.5  # by which the target must exceed the source; high, because a range is the best of many
_MIN_EXPECTED_SOURCE_ROWS = 25  # in a region, for their absence to be evidence
# k expected rows are all absent with probability exp(-k). A range is uncovered if the source lacks so many rows that
# this is below 0.5%, or below 5% if the range holds most of the target and therefore is not a tail.
_MIN_ROW_DEFICIT, _MIN_BULK_ROW_DEFICIT = 5.3, 3.0
_MAX_RATIO_FLOOR = 30.0  # the ratio in an ordinary tail of a small sample
_CANCELLATION_RATIO = 3  # of the target to the net source, above which a range is tested for canceling signs
_MIN_FILLING_ROWS = 15  # effective ones, for a ratio to fill a region: their sum then has an error of 25%
_MIN_FILLED_FRACTION = 0.9  # of the target's weight in a region; below 1 because a cap may remove the remainder
_RARE_CATEGORY_FACTOR = 1.5  # times the null expectation, above which rare categories absent in the source are reported
_DISJOINT_P_VALUE = 1e-3  # below which disjoint samples are reported; 7 rows of each sample suffice
_EXCLUDED_GAIN = -4.0  # no maximal run crosses this gain, since the fractions sum to 1


@dataclass(frozen=True, kw_only=True)
class UncoveredRegion(Condition):
    """Values of one variable where the target has weight and the source has almost none.

    Attributes
    ----------
    share
        The fraction of the target's weight in the region.
    cancelled
        Whether the source has rows in the region, with weights that sum to zero or less.
    significant
        False for categories so rare that sampling could explain their absence.
    """

    share: float
    cancelled: bool = False
    significant: bool = True


def find_regions(
    closure: FeatureClosure, profile: Profile, pair: SamplePair, source_ess: float
) -> list[UncoveredRegion]:
    """Return the uncovered regions of one variable, given its `profile` and `source_ess` before reweighting.

    If the ratio fills a region, however large it has to be, only what remains uncovered after reweighting is returned.
    """
    pair = pair.select_variables([closure.name])
    regions = _find_stage_regions(closure, "before", profile, pair, source_ess)
    if closure.is_disjoint and not any(region.significant for region in regions):
        sizes = (ess / closure.before.design_effect for ess in (source_ess, summarize(pair.target_weight).ess))
        if closure.compute_exact_p_value(1.0, *sizes) < _DISJOINT_P_VALUE:
            return [_make_enclosing_region(pair.features[0], pair.target[0], fraction=1.0, trimmed_fraction=0.0)]
    if not any(_is_filled(region, pair) for region in regions):
        return regions
    [(_, profile)] = compare_columns(pair.source, [pair.after], pair.target, pair.target_weight)
    return _find_stage_regions(closure, "after", profile, pair, summarize(pair.after).ess)


def match_regions(regions: Sequence[UncoveredRegion], pair: SamplePair, columns: Sequence[FloatArray]) -> RowMask:
    """Return a mask of the rows in any of `regions`. `columns` is `pair.source` or `pair.target`."""
    mask = np.zeros(len(columns[0]), bool)
    for region in regions:
        index = pair.names.index(region.name)
        mask |= region.match_rows(pair.features[index], columns[index])
    return mask


def _select_event_fractions(weight: Float64Array, mask: RowMask, events: IntegerArray | None) -> Float64Array:
    """Return each event's fraction of the total weight, counting only the rows in `mask`."""
    fractions: Float64Array = sum_by_event(weight * mask, events) / weight.sum()
    return fractions


def _is_filled(region: UncoveredRegion, pair: SamplePair) -> bool:
    """Return whether enough reweighted source rows reproduce the target's fraction in `region`.

    Where signs cancel, a sum is imprecise however many rows it has. There its error need only be below the target's
    fraction, and a deficit must be as significant as that of an uncovered region.
    """
    source = _select_event_fractions(pair.after, match_regions([region], pair, pair.source), pair.source_events)
    target = _select_event_fractions(pair.target_weight, match_regions([region], pair, pair.target), pair.target_events)
    source_error = math.sqrt(np.sum(source**2))
    if region.cancelled:
        is_precise, max_sigmas = target.sum() > 2 * source_error, _MIN_SIGMAS
    else:
        is_precise, max_sigmas = source.sum() > math.sqrt(_MIN_FILLING_ROWS) * source_error, 3
    deficit = _MIN_FILLED_FRACTION * target.sum() - source.sum()
    return bool(is_precise and deficit < max_sigmas * math.sqrt(source_error**2 + np.sum(target**2)))


def _find_stage_regions(
    closure: FeatureClosure, stage: str, profile: Profile, pair: SamplePair, source_ess: float
) -> list[UncoveredRegion]:
    """Return the uncovered ranges or categories of the only variable of `pair`, under the weighting `stage`."""
    design_effect = getattr(closure, stage).design_effect
    if not (categories := closure.categories):
        ranges = _find_ranges(closure.name, profile, source_ess, design_effect)
        return [replace(region, is_date=closure.is_date) for region in ranges]

    source_ess /= design_effect
    histograms = closure.histograms[stage], closure.histograms["target"]
    total = histograms[1].sums.sum()
    source, target = (histogram.sums / total for histogram in histograms)
    source_variance, target_variance = (histogram.squares / total / total for histogram in histograms)
    [absolute] = fill_column_histograms(pair.source, [histograms[1].edges], [np.abs(pair.weightings[stage])], n_jobs=1)
    [magnitude] = absolute.sums
    is_significant = _is_significant(source, target, source_variance + target_variance, source_ess)
    is_empty = is_significant & (_compute_capacity(magnitude, source_variance) * _get_max_ratio(source_ess) < target)
    is_cancelled = is_significant & ~is_empty & _is_cancelled(source, source_variance, normalize_weights(magnitude))
    is_rare = ~is_significant & (magnitude == 0) & (target > 0)
    expected_fraction = _estimate_null_absent_fraction(magnitude, target, source_ess, 1 / target_variance.sum())
    # If the source lacks most of the target, that is reported whatever the cause.
    is_rare &= target[is_rare].sum() >= min(_RARE_CATEGORY_FACTOR * expected_fraction, 0.5)

    regions = []
    for mask, template in (
        (is_empty, UncoveredRegion(closure.name, share=0)),
        (is_cancelled, UncoveredRegion(closure.name, share=0, cancelled=True)),
        (is_rare, UncoveredRegion(closure.name, share=0, significant=False)),
    ):
        category_mask = mask[1:-2]  # without the underflow, the overflow and the missing values
        if category_mask.any():
            fraction = float(target[1:-2][category_mask].sum())
            regions.append(replace(template, share=fraction, categories=tuple(compress(categories, category_mask))))
        if mask[-1]:
            regions.append(replace(template, share=float(target[-1])))
    return regions


def _estimate_null_absent_fraction(
    source: Float64Array, target: Float64Array, source_ess: float, target_ess: float
) -> float:
    """Return the expected fraction of the target in categories that the source lacks, if both have one distribution.

    All k rows of a category are in the target with probability (the target's fraction of all rows)^k.
    """
    row_counts = source * source_ess + np.abs(target) * target_ess
    return float(np.sum(row_counts / target_ess * (target_ess / (source_ess + target_ess)) ** row_counts))


def _find_ranges(name: Name, profile: Profile, source_ess: float, design_effect: float) -> list[UncoveredRegion]:
    """Return the ranges with too few source rows, and those where signed weights cancel.

    Each range is the run of the profile's buckets with the largest sum of target - max_ratio * source. It is then
    excluded, and the search repeats.
    """
    source_ess /= design_effect
    magnitude = profile.source_magnitude
    capacity = _compute_capacity(magnitude, profile.source_variance)
    searches = [(False, profile.target - _get_max_ratio(source_ess) * capacity)]
    if (profile.source < magnitude).any():
        searches.append((True, profile.target - _CANCELLATION_RATIO * profile.source))
    is_available = np.ones(len(magnitude), bool)
    ordered_count = len(magnitude) - int(np.isnan(profile.low[-1]))  # a last bucket of missing values is separate
    regions = []
    for (cancelled, gains), (start, stop) in product(searches, [(0, ordered_count), (ordered_count, None)]):
        remaining_gains = np.where(is_available, gains, _EXCLUDED_GAIN)[start:stop]
        for _ in range(_MAX_RANGES):
            run = _find_maximum_subarray(remaining_gains)
            buckets = slice(start + run.start, start + run.stop)
            source, target = profile.source[buckets].sum(), profile.target[buckets].sum()
            source_variance = design_effect * profile.source_variance[buckets].sum()
            target_variance = design_effect * profile.target_variance[buckets].sum()
            if not _is_significant(source, target, source_variance + target_variance, source_ess):
                break
            remaining_gains[run] = _EXCLUDED_GAIN
            if cancelled:
                is_uncovered = _is_cancelled(source, source_variance, magnitude[buckets].sum() / magnitude.sum())
            else:
                is_missing = buckets.stop > ordered_count
                is_uncovered = is_missing or not _is_sparse_range(capacity, profile.target, buckets, source_ess)
            if is_uncovered:
                is_available[buckets] = False
                low, high = float(profile.low[buckets.start]), float(profile.high[buckets.stop - 1])
                regions.append(UncoveredRegion(name, low, high, share=float(target), cancelled=cancelled))
    return regions


def _compute_capacity(magnitude: Float64Array, variance: Float64Array) -> Float64Array:
    """Return the source's fraction in each bin: of the absolute weight, or of the effective rows if that is larger.

    Many rows of small weight can take a large ratio, since only a large prior * ratio in one row harms an estimate.
    """
    effective_rows = np.divide(magnitude**2, variance, out=np.zeros_like(magnitude), where=variance > 0)
    capacity: Float64Array = np.maximum(magnitude, normalize_weights(effective_rows))
    return capacity


def _is_sparse_range(capacity: Float64Array, target: Float64Array, buckets: slice, source_ess: float) -> bool:
    """Return whether low density, as in a tail, explains the source's lack of rows without an extreme ratio."""
    source_cdf, target_cdf = (np.append(0, np.cumsum(np.abs(fractions))) for fractions in (capacity, target))
    start, stop = buckets.start, buckets.stop
    target_fraction = target_cdf[stop] - target_cdf[start]
    deficit = target_fraction / _get_max_ratio(source_ess) - (source_cdf[stop] - source_cdf[start])
    if deficit * source_ess > (_MIN_BULK_ROW_DEFICIT if target_fraction > 0.5 else _MIN_ROW_DEFICIT):
        return False
    # Extrapolate the source's density from the denser neighborhood of the range, measured over two widths.
    widths = np.array([0.25, 1])
    below = source_cdf[start] - np.interp(target_cdf[start] - widths * target_fraction, target_cdf, source_cdf)
    above = np.interp(target_cdf[stop] + widths * target_fraction, target_cdf, source_cdf) - source_cdf[stop]
    return bool(np.min(np.maximum(below, above) / widths) * source_ess < _MIN_EXPECTED_SOURCE_ROWS)


def _is_significant(source: Any, target: Any, variance: Any, source_ess: float) -> Any:
    """Test whether the target's fraction exceeds the source's, for scalars or elementwise."""
    return (target - source > _MIN_SIGMAS * np.sqrt(variance)) & (target * source_ess > _MIN_EXPECTED_SOURCE_ROWS)


def _is_cancelled(net_fraction: Any, variance: Any, absolute_fraction: Any) -> Any:
    """Test whether a net weight is compatible with zero, and far below what the average mix of signs would leave."""
    error = np.sqrt(variance)
    return (net_fraction < 3 * error) & (absolute_fraction - net_fraction > _MIN_SIGMAS * error)


def _get_max_ratio(source_ess: float) -> float:
    return max(_MAX_RATIO_FLOOR, math.sqrt(source_ess))


def _find_maximum_subarray(gains: Float64Array) -> slice:
    """Return the contiguous run with the largest sum, which is empty if no sum is positive."""
    cumulative = np.append(0, np.cumsum(gains))
    stop = int(np.argmax(cumulative - np.minimum.accumulate(cumulative)))
    return slice(int(np.argmin(cumulative[: stop + 1])), stop)


def find_joint_region(
    pair: SamplePair, source_score: Float64Array, target_score: Float64Array
) -> UncoveredRegion | None:
    """Find the target rows whose classifier scores lie outside the source's support.

    The region's `share` is the fraction of the target that the reweighted source leaves unfilled there by more than
    two standard errors. Its range holds 90% of those rows, in the variable that separates them best from the source.
    """
    target_weight = normalize_weights(pair.target_weight)
    scores = replace(pair.select_variables(pair.names[:1]), source=[source_score], target=[target_score])
    design_effect = scores.compute_design_effects()[1].max()
    for source_weight in map(normalize_weights, (pair.before, pair.after)):
        [(_, profile)] = compare_columns(scores.source, [source_weight], scores.target, target_weight)
        regions = _find_ranges(scores.names[0], profile, summarize(source_weight).ess, design_effect)
        if not any(_is_filled(region, scores) for region in regions):
            break
    if not regions:
        return None
    source_mask, target_mask = (match_regions(regions, scores, columns) for columns in (scores.source, scores.target))
    filling = _select_event_fractions(pair.after, source_mask, pair.source_events)
    max_filled = max(0.0, float(filling.sum() + 2 * np.linalg.norm(filling)))
    fraction = min(1.0, float(target_weight[target_mask].sum())) - max_filled
    if fraction <= 0:
        return None
    columns = [column[target_mask] for column in pair.target]
    results = compare_columns(pair.source, [source_weight], columns, np.ones(target_mask.sum()), detailed=False)
    index = int(np.argmax([distances.ks for [distances], _ in results]))
    return _make_enclosing_region(pair.features[index], columns[index], fraction=fraction, trimmed_fraction=0.05)


def _make_enclosing_region(
    feature: Feature, column: FloatArray, *, fraction: float, trimmed_fraction: float
) -> UncoveredRegion:
    """Return the region that holds the values of `column`, except for `trimmed_fraction` of them at each end."""
    values = np.sort(column[~np.isnan(column)])
    if 2 * len(values) < len(column):
        return UncoveredRegion(feature.name, share=fraction)
    if feature.labels:
        categories = tuple(feature.labels[int(code)] for code in np.unique(values))
        return UncoveredRegion(feature.name, share=fraction, categories=categories)
    trimmed_count = int(trimmed_fraction * len(values))
    low, high = float(values[trimmed_count]), float(values[-1 - trimmed_count])
    return UncoveredRegion(feature.name, low, high, share=fraction, is_date=feature.dtype == "datetime")
