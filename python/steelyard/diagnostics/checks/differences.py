"""Find the few regions, in one or two variables, where the samples differ most.

A search of one part of the events gives a few candidates, ranked by score. The held-out events test them. The p-value
of rank r is multiplied by r (r + 1), so that all the tests together have the false-alarm rate of one. Of the confirmed
candidates, the one with the highest score on all rows is reported. Its rows are then excluded, and the search repeats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from steelyard.data.sampling import RowMask
from steelyard.diagnostics.checks.condition import Condition
from steelyard.diagnostics.checks.pair import normalize_weights, select_events, sum_event_squares
from steelyard.diagnostics.checks.pair_binning import PairBinning, match_box
from steelyard.diagnostics.formatting import format_percent
from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.kernels.boxes import BinRange, WeightStatistics, find_best_boxes, score_box
from steelyard.stats.events import sum_by_event

_MAX_DIFFERENCES = 5  # of one search
_SEARCH_FRACTION = 0.65  # of the events: finding a region among millions takes more rows than confirming it
# By the number of conditions, what is subtracted from sigmas^2: slightly less than the best region's under the null.
_PENALTIES = {1: 10.0, 2: 16.0}
_CONCENTRATION_PENALTY = 30.0  # far above the null's, since no held-out rows confirm a spectator's value
_MIN_COMPLEXITY_GAIN = 1.15  # the factor by which two conditions must outscore one, and a range a single value
_MAX_PAIRED_VARIABLES = 24  # whose 276 pairs are scanned; any other variable is still paired with the best single one
_MAX_REFINED_PAIRS = 6
# Steps per width of a range: to position the range, to choose its variable, and to scan pairs of variables.
_FINE_STEPS, _MEDIUM_STEPS, _COARSE_STEPS = 32, 6, 3
_POINT_MASS_FRACTION = 0.7  # of a range's rows in one bin, above which that bin is also scored alone
_MAX_P_VALUE = 0.01  # of a reported region
_MIN_FACTOR = 1.05  # between the samples' weights in a reported region, however significant it is
_MIN_CONCENTRATED_FRACTION = 0.5  # of a region's rows at a spectator's value
_MIN_CONCENTRATION_FACTOR = 2.5  # between that fraction and the one outside the region


@dataclass(frozen=True)
class Concentration:
    """The values of a spectator that most of a region's rows have, in the sample with more weight there.

    Attributes
    ----------
    condition
        The spectator and its values.
    fraction, fraction_elsewhere
        The fraction of the absolute weight that satisfies `condition`, inside and outside the region.
    """

    condition: Condition
    fraction: float
    fraction_elsewhere: float

    def __str__(self) -> str:
        inside, outside = format_percent(self.fraction), format_percent(self.fraction_elsewhere)
        return f"In {inside} of those rows {self.condition}, against {outside} of the others"


@dataclass(frozen=True)
class Difference:
    """A region that holds unequal fractions of the two samples.

    Attributes
    ----------
    conditions
        One or two conditions, whose intersection is the region.
    target, source
        The fraction of each sample's weight in the region.
    p_value
        The one-sided p-value on the held-out events, corrected for the other candidates.
    reweighted
        The source's fraction after reweighting.
    squared_weights
        The region's fraction of the sum of squared weights after reweighting, and so of the variance of an estimate.
    concentration
        The values of a spectator that most of the region's rows have, or None.
    """

    conditions: tuple[Condition, ...]
    target: float
    source: float
    p_value: float
    reweighted: float
    squared_weights: float
    concentration: Concentration | None

    @property
    def factor(self) -> float:
        """The larger of `source` and `target`, divided by the smaller."""
        low, high = sorted((self.source, self.target))
        return high / low if low > 0 else math.inf

    @property
    def where(self) -> str:
        """The conditions as text."""
        return " and ".join(map(str, self.conditions))

    def append_concentration(self, text: str) -> str:
        """Return `text`, followed by a sentence on `concentration` if there is one. The final period is omitted."""
        return f"{text}. {self.concentration}" if self.concentration else text

    def __str__(self) -> str:
        return f"{self.where}: {format_percent(self.target)} of the target, {format_percent(self.source)} of the source"


class _Candidate(NamedTuple):
    spans: tuple[BinRange, ...]
    rows: IntegerArray
    """Sorted indices into the source's rows followed by the target's."""

    def is_superset(self, other: _Candidate) -> bool:
        """Return whether this region has the variables of `other` and contains most of its rows."""
        has_same_variables = {span.column for span in self.spans} == {span.column for span in other.spans}
        return has_same_variables and bool(np.isin(other.rows, self.rows, kind="table").mean() > 0.5)


def find_differences(
    binning: PairBinning, stage: str, columns: Sequence[int], spectators: Sequence[int], n_jobs: int | None
) -> dict[tuple[BinRange, ...], Difference]:
    """Return the confirmed regions under the weighting `stage`, keyed by their bins, in the order of their discovery.

    `columns` are the variables to search, with the most significant mismatch first. `spectators` are the variables
    that are searched for each region's `Concentration`.
    """
    if not columns:
        return {}
    weight, events = binning.pool_weights(stage), binning.pair.events
    uniforms = np.random.default_rng(0).random(len(weight) if events is None else events.max() + 1)
    is_searched = (uniforms if events is None else uniforms[events]) < _SEARCH_FRACTION
    is_remaining = np.ones(len(weight), bool)
    boxes = None
    reported: list[_Candidate] = []
    differences = {}
    for _ in range(_MAX_DIFFERENCES):
        scorers = [
            _RegionScorer(binning, weight, events, is_remaining & mask, n_jobs)
            for mask in (is_searched, ~is_searched, True)
        ]
        if not all(scorer.has_positive_sums for scorer in scorers):
            break
        search, held_out, combined = scorers
        if boxes is None:  # the scan of all pairs is the expensive step, so its candidates serve every iteration
            boxes = search.scan_pairs(columns[:_MAX_PAIRED_VARIABLES])
        candidates = {candidate.spans: candidate for candidate in (*search.scan_ranges(columns), *boxes)}
        confirmed = []
        for rank, candidate in enumerate(sorted(candidates.values(), key=search.compute_score, reverse=True), 1):
            sign = math.copysign(1, search.compute_sigmas(candidate))
            p_value = rank * (rank + 1) * float(ndtr(-sign * held_out.compute_sigmas(candidate)))
            source, target = (float(weight[rows].sum()) for rows in _split_rows(binning, candidate.rows))
            if p_value < _MAX_P_VALUE and sign * (target - source) > (_MIN_FACTOR - 1) * abs(min(source, target)):
                confirmed.append((candidate, target, source, p_value))
        if not confirmed:
            break
        best, target, source, p_value = max(confirmed, key=lambda entry: combined.compute_score(entry[0]))
        is_remaining[best.rows] = False
        if not any(map(best.is_superset, reported)):
            reported.append(best)
            is_inside = match_box(best.spans, binning.codes)
            differences[best.spans] = Difference(
                tuple(map(binning.to_condition, best.spans)),
                target,
                source,
                p_value,
                *_measure_reweighted_fractions(binning, is_inside),
                _find_concentration(binning, weight, is_inside, target > source, spectators),
            )
    return differences


def _split_rows(binning: PairBinning, rows: IntegerArray) -> list[IntegerArray]:
    """Split sorted indices into those of the source's rows and those of the target's."""
    return np.split(rows, [np.searchsorted(rows, binning.source_count)])


def _measure_reweighted_fractions(binning: PairBinning, is_inside: RowMask) -> tuple[float, float]:
    """Return a region's fraction of the source's weights after reweighting, and of their squares."""
    weight, events = normalize_weights(binning.pair.after), binning.pair.source_events
    inside = weight * is_inside[: binning.source_count]
    squares_fraction = sum_event_squares(inside, events) / sum_event_squares(weight, events)
    return float(sum_by_event(inside, events).sum()), min(1.0, squares_fraction)


def _compute_totals(source: Float64Array, target: Float64Array) -> WeightStatistics:
    squares = (np.einsum("i,i", weight, weight) for weight in (source, target))
    largest = (max(weight.max(), -weight.min()) for weight in (source, target))
    return WeightStatistics(*squares, *largest)


class _RegionScorer:
    """Searches and scores regions on the rows in `mask`, with their weights normalized in each sample."""

    def __init__(
        self, binning: PairBinning, weight: Float64Array, events: IntegerArray | None, mask: RowMask, n_jobs: int | None
    ) -> None:
        self._binning, self._events, self._mask, self._n_jobs = binning, events, mask, n_jobs
        self._weight = weight * mask
        source, target = np.split(self._weight, [binning.source_count])
        self.has_positive_sums = source.sum() > 0 and target.sum() > 0
        if self.has_positive_sums:
            source /= source.sum()
            target /= target.sum()
            pair = binning.pair
            self._totals = _compute_totals(
                sum_by_event(source, pair.source_events), sum_by_event(target, pair.target_events)
            )

    def compute_sigmas(self, candidate: _Candidate) -> float:
        return self._evaluate_candidate(candidate)[0]

    def compute_score(self, candidate: _Candidate) -> float:
        return self._evaluate_candidate(candidate)[1] / _MIN_COMPLEXITY_GAIN ** (len(candidate.spans) - 1)

    def scan_ranges(self, columns: Sequence[int]) -> list[_Candidate]:
        """Return the best range of any one variable, and the best box that adds a second condition to it."""
        span = self._find_best_span(columns, self._mask)
        if span is None:
            return []
        candidate = self._make_candidate([span])
        fractions = self._binning.get_row_fractions(span)
        if fractions.max() > _POINT_MASS_FRACTION * fractions.sum():  # noise may have added the adjacent bins
            mode = span.first + int(fractions.argmax())
            point_mass = self._make_candidate([BinRange(span.column, mode, mode + 1)])
            if self.compute_score(point_mass) * _MIN_COMPLEXITY_GAIN > self.compute_score(candidate):
                candidate = point_mass
        return [candidate, *self._refine_box(span.column, span.contains_rows(self._binning.codes), columns)]

    def scan_pairs(self, columns: Sequence[int]) -> list[_Candidate]:
        """Scan every pair of variables in coarse bins, and refine the best boxes."""
        if len(columns) < 2:
            return []
        coarse = self._binning.coarse
        boxes = self._search_boxes(coarse, list(combinations(columns, 2)), self._mask, _COARSE_STEPS)
        candidates = []
        for spans in boxes[:_MAX_REFINED_PAIRS]:
            narrow, wide = sorted(spans, key=lambda span: coarse.get_row_fractions(span).sum())
            candidates += self._refine_box(wide.column, wide.contains_rows(coarse.codes), [narrow.column])
        return candidates

    def _refine_box(self, column: int, mask: RowMask, columns: Sequence[int]) -> list[_Candidate]:
        """Find the best second condition among the rows in `mask`, then optimize each span with the other fixed."""
        fixed = self._find_best_span([other for other in columns if other != column], mask)
        for _ in range(2):
            optimized = fixed and self._find_best_span([column], fixed.contains_rows(self._binning.codes))
            if fixed is None or optimized is None:
                return []
            spans = sorted([fixed, optimized])
            column, fixed = fixed.column, optimized
        return [self._make_candidate(spans)]

    def _find_best_span(self, columns: Sequence[int], mask: RowMask) -> BinRange | None:
        groups = [[column] for column in columns]
        if len(groups) > 1:
            groups = [[span.column] for [span] in self._search_boxes(self._binning, groups, mask, _MEDIUM_STEPS)[:1]]
        return next((span for [span] in self._search_boxes(self._binning, groups, mask, _FINE_STEPS)), None)

    def _search_boxes(
        self, binning: PairBinning, groups: Sequence[Sequence[int]], mask: RowMask, step_count: int
    ) -> list[list[BinRange]]:
        """Return the best box of each group of variables among the rows in `mask`, the highest score first."""
        if not groups:
            return []
        boxes = find_best_boxes(
            binning.codes,
            binning.bin_counts,
            groups,
            np.flatnonzero(mask & self._mask),
            binning.source_count,
            self._weight,
            self._totals,
            penalty=_PENALTIES[len(groups[0])],
            resolution=step_count,
            n_jobs=self._n_jobs,
        )
        return [spans for _, spans in boxes]

    def _make_candidate(self, spans: list[BinRange]) -> _Candidate:
        return _Candidate(tuple(spans), np.flatnonzero(match_box(spans, self._binning.codes)))

    def _evaluate_candidate(self, candidate: _Candidate) -> tuple[float, float]:
        source, target = (
            sum_by_event(self._weight[rows], select_events(self._events, rows))
            for rows in _split_rows(self._binning, candidate.rows)
        )
        return score_box(source, target, self._totals, _PENALTIES[len(candidate.spans)])


def _find_concentration(
    binning: PairBinning, weight: Float64Array, is_inside: RowMask, in_target: bool, spectators: Sequence[int]
) -> Concentration | None:
    """Run the range search within one sample, with its rows inside a region against its rows outside."""
    in_sample = (np.arange(len(weight)) >= binning.source_count) == in_target
    row_sets = [np.flatnonzero(in_sample & ~is_inside), np.flatnonzero(in_sample & is_inside)]
    if not spectators or not all(weight[rows].any() for rows in row_sets):
        return None
    outside, inside = (normalize_weights(np.abs(weight[rows])) for rows in row_sets)
    pooled = np.concatenate([outside, inside])
    codes = binning.codes[spectators][:, np.concatenate(row_sets)]
    boxes = find_best_boxes(
        codes,
        binning.bin_counts[spectators],
        [[index] for index in range(len(spectators))],
        np.arange(len(pooled)),
        len(outside),
        pooled,
        _compute_totals(outside, inside),
        penalty=_CONCENTRATION_PENALTY,
        resolution=_FINE_STEPS,
        n_jobs=1,
    )
    for _, [span] in boxes:
        matching = np.split(pooled * span.contains_rows(codes), [len(outside)])
        outside_fraction, inside_fraction = (float(part.sum()) for part in matching)
        if inside_fraction > max(_MIN_CONCENTRATED_FRACTION, _MIN_CONCENTRATION_FACTOR * outside_fraction):
            condition = binning.to_condition(span._replace(column=spectators[span.column]))
            return Concentration(condition, inside_fraction, outside_fraction)
    return None
