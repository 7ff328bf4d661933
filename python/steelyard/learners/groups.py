"""Detect rows that are not independent from their values: duplicates, and the rows of one event.

If a related row lies in another fold, a row's out-of-fold prediction comes from a model that was in effect trained on
it. Such a model is credited for what it has memorized, and does worse on new rows than no reweighting. So related rows
get one event index, and with it one fold.

Throughout, `X` holds the source's rows and then the target's. A tie is a coincidence if it would occur without events.
"""

from collections.abc import Sequence
from itertools import combinations, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from steelyard.data.event_ids import EventId, factorize_events, to_event_names
from steelyard.data.sample import Sample
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import FloatArray, hash_rows

type GroupIds = NDArray[np.intp]
"""A group index for each row, counted from 0."""

type Tally = tuple[NDArray[Any], NDArray[np.intp]]
"""A column's sorted distinct values, and the row count of each."""

_MIN_SUBSAMPLE_ROWS = 2_000  # enough to detect ties in any sample of a few thousand rows
_SUBSAMPLE_ROWS_PER_ROOT = 20  # 20 sqrt(n) random rows hold 200 pairs from one event, if each event has two rows
_MAX_IGNORED_DUPLICATES = 0.001  # of the rows; so few duplicates bias no learner
_MAX_REPEATS = 16  # a row that repeats more often is more likely a discrete value than a duplicate
_MIN_DISTINCT_ROWS = 50  # with fewer, a distinct row cannot be held out entirely and still be learned
_MIN_GROUPS = 20  # fewer groups of ties could be coincidences, and one with over 1/20 of the rows is a point mass
_MAX_OVERSAMPLED_OVERLAP = 0.1  # samples with a larger fraction of rows in common are discrete, not oversampled
_MIN_DUPLICATE_EXCESS = 2  # the factor by which equal rows of integers must exceed their coincidence rate
_MIN_TIE_EXCESS = 3  # the same for equal values; it is higher, since many columns are tested
_SPACING_TOLERANCE = 1e-4  # relative; far above rounding errors, and seldom met by random spacings
_HEAPED_VALUES = 20  # the number of a column's most frequent values that are tested for a grid
_MIN_HEAPED_FRACTION = 0.3  # of their spacings that equal the next; the values of events are seldom equally spaced
_PAIRED_COLUMNS = 6  # the number of columns, those with the most values, that are also tested in pairs
_MIN_EXCLUSIVE_FRACTION = 0.1  # of a sample; fewer rows that the other lacks cannot show which ties are coincidences
_MIN_DESIGN_EFFECT = 1.1  # the mean size of a row's event; below it, events change a standard error by under 5%
_MIN_OVERLAP = 0.1  # of the smaller sample; merging fewer duplicates would cancel almost no noise


def read_event_ids(samples: Sequence[Sample], event_id: EventId) -> GroupIds | None:
    """Return the event index of each row of non-zero weight, from the columns in `event_id`.

    Without `event_id`, rows that are objects get the index of their event. The result is None if there are none.
    """
    if names := to_event_names(event_id):
        return factorize_events(samples, names)
    if all(sample.table.event_ids is None for sample in samples):
        return None
    ids = []
    for index, sample in enumerate(samples):
        events = np.arange(sample.table.n_rows) if sample.table.event_ids is None else sample.table.event_ids
        ids.append(len(samples) * events[sample.nonzero_rows] + index)
    return factorize_ids(np.concatenate(ids))


def find_events(
    X: FloatArray, n_source: int, features: Sequence[Feature], n_jobs: int | None = None
) -> GroupIds | None:
    """Return each row's event index, or None if all rows are independent."""
    events = _group_duplicates(X, n_source, n_jobs)
    samples = slice(n_source), slice(n_source, len(X))
    # A value in both samples counts as a coincidence, so rows that are in both would hide their events.
    is_exclusive = np.ones(len(X), bool) if events is None else count_by_sample(events, n_source).min(0)[events] == 0
    if min(is_exclusive[rows].mean() for rows in samples) < _MIN_EXCLUSIVE_FRACTION:
        is_exclusive[:] = True
    if is_exclusive.all():
        subsamples = [subsample_for_ties(X[rows]) for rows in samples]
    else:
        subsamples = [X[rows][subsample_for_ties(np.flatnonzero(is_exclusive[rows]))] for rows in samples]

    numeric_columns = [column for column, feature in enumerate(features) if not feature.n_codes]
    event_columns = _find_event_columns(subsamples, numeric_columns)
    for rows, other_rows, columns in zip(samples, samples[::-1], event_columns, strict=True):
        if not columns or _are_ties_coincidental(
            *(X[each, columns][is_exclusive[each]] for each in (rows, other_rows))
        ):
            continue
        _, value_ids, counts = np.unique(hash_rows(X[rows, columns], n_jobs), return_inverse=True, return_counts=True)
        groups = np.arange(len(X))
        groups[rows] = np.where(_is_group(counts)[value_ids], len(X) + value_ids, groups[rows])
        events = factorize_ids(groups) if events is None else merge_groups(events, groups)
    return events


def find_duplicate_ids(
    X: FloatArray, n_source: int, events: GroupIds | None, n_jobs: int | None = None
) -> GroupIds | None:
    """Return an id that is equal for the equal rows of an event, or None unless many rows are in both samples."""

    def has_overlap(ids: GroupIds) -> bool:
        overlap = count_by_sample(ids, n_source).min(axis=0).sum()
        return bool(overlap >= _MIN_OVERLAP * min(n_source, len(X) - n_source))

    if events is None or not has_overlap(events):
        return None
    duplicate_ids = factorize_ids(hash_rows(X, n_jobs) + events.astype(np.uint64))
    return duplicate_ids if has_overlap(duplicate_ids) else None


def factorize_ids(ids: NDArray[Any]) -> GroupIds:
    """Replace each id by its index among the sorted distinct ids."""
    return np.unique(ids, return_inverse=True)[1]


def find_recurring_values(codes: NDArray[np.intp], events: GroupIds) -> NDArray[np.bool_]:
    """Return, for each integer up to the maximum of `codes`, whether it is the code of rows of several events."""
    last_event = np.zeros(codes.max() + 1, events.dtype)
    last_event[codes] = events
    return np.bincount(codes, events != last_event[codes]) > 0


def has_material_events(events: GroupIds) -> bool:
    """Return whether `events` could change a variance noticeably. A few duplicate rows, as most tables have, cannot."""
    sizes = np.bincount(events)
    return bool(sizes @ sizes > _MIN_DESIGN_EFFECT * len(events))


def subsample_for_ties(X: NDArray[Any]) -> NDArray[Any]:
    """Return enough random rows to detect repeated values, whatever the order of the rows."""
    row_count = max(_MIN_SUBSAMPLE_ROWS, int(_SUBSAMPLE_ROWS_PER_ROOT * len(X) ** 0.5))
    return X[subsample_rows(len(X), row_count, np.random.default_rng(0))]


def count_values(values: NDArray[Any]) -> Tally:
    return np.unique(values, return_counts=True)


def count_by_sample(ids: GroupIds, n_source: int) -> NDArray[np.intp]:
    """Return the number of rows with each id in the source and in the target, of shape (2, ids)."""
    return np.array([np.bincount(sample_ids, minlength=ids.max() + 1) for sample_ids in np.split(ids, [n_source])])


def merge_groups(first: GroupIds, second: GroupIds) -> GroupIds:
    """Return the finest grouping that keeps together all rows that either grouping does."""
    second = second + len(first)
    edges = coo_array((np.ones(len(first), bool), (first, second)), shape=(second.max() + 1,) * 2)
    _, components = connected_components(edges, directed=False)
    return factorize_ids(components[first])


def _group_duplicates(X: FloatArray, n_source: int, n_jobs: int | None) -> GroupIds | None:
    """Group the duplicates of each row, as they result from oversampling or from reusing a sample.

    Equal rows are coincidences, and stay apart, if the values are few or frequent, or if they are discrete and repeat
    between the samples about as often as within them.
    """
    keys = hash_rows(X, n_jobs)
    keys.sort()  # in place, since most inputs need no more than the next test
    distinct_count = 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))
    if len(X) - distinct_count <= _MAX_IGNORED_DUPLICATES * len(X):
        return None
    keys = hash_rows(X, n_jobs)
    source, target = np.split(keys, [n_source])
    if len(source) == len(target) and source.sum() == target.sum():  # the same rows in any order, paired by rank
        return np.concatenate([np.argsort(np.argsort(sample, kind="stable")) for sample in (source, target)])
    if distinct_count < _MIN_DISTINCT_ROWS:
        return None

    events = factorize_ids(keys)
    counts = count_by_sample(events, n_source)
    if _are_duplicates_coincidental(counts) and _are_values_discrete(X, distinct_count, n_jobs):
        return None
    is_frequent = counts.sum(axis=0) > _MAX_REPEATS
    is_discrete = (is_frequent & ~_find_oversampled_rows(counts, is_frequent))[events]
    if is_discrete.mean() > 0.5:
        return None
    events[is_discrete] = distinct_count + np.arange(np.count_nonzero(is_discrete))
    return factorize_ids(events) if is_discrete.any() else events


def _are_values_discrete(X: FloatArray, distinct_count: int, n_jobs: int | None) -> bool:
    """Return whether most of the `distinct_count` distinct rows repeat another's values in all non-integer columns.

    That holds for rounded amounts and for the coordinates of addresses, but not for copies of continuous rows.
    """
    subsample = subsample_for_ties(X)
    has_fractions = np.any(subsample != np.round(subsample), axis=0, where=np.isfinite(subsample))
    return not has_fractions.any() or 2 * len(np.unique(hash_rows(X[:, has_fractions], n_jobs))) < distinct_count


def _are_duplicates_coincidental(counts: NDArray[np.intp]) -> bool:
    """Return whether two rows of one sample are about as likely to be equal as one row of each sample.

    A shift makes the former more likely, so it suffices that most rows of each sample have a value that both have.
    `counts` is from `count_by_sample`.
    """
    row_counts = counts.sum(axis=1)
    rate_between = counts[0] @ counts[1] / row_counts.prod()
    rate_within = max((sample @ (sample - 1)) / sample.sum() ** 2 for sample in counts)
    is_mostly_common = np.all(counts[:, counts.all(axis=0)].sum(axis=1) > row_counts / 2)
    return bool(
        rate_between <= _MIN_DUPLICATE_EXCESS * rate_within
        and (is_mostly_common or rate_within <= _MIN_DUPLICATE_EXCESS * rate_between)
    )


def _find_oversampled_rows(counts: NDArray[np.intp], is_frequent: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which distinct rows were duplicated many times in one sample. A discrete value would occur in both."""
    fractions = counts / counts.sum(axis=1, keepdims=True)
    is_in_both = counts.all(axis=0)
    is_oversampled: NDArray[np.bool_] = is_frequent & ~is_in_both & (fractions.max(axis=0) * _MIN_GROUPS <= 1)
    overlap = fractions[:, is_in_both].sum(axis=1).max()
    if np.count_nonzero(is_oversampled) < _MIN_GROUPS or overlap > _MAX_OVERSAMPLED_OVERLAP:
        is_oversampled[:] = False
    return is_oversampled


def _find_event_columns(samples: Sequence[FloatArray], numeric_columns: Sequence[int]) -> list[list[int]]:
    """Return, for each sample, the one or two columns that best identify its events, or none if it has no events.

    The score is the fraction of tied rows, minus a multiple of the fraction that coincidences would tie. A pair
    identifies events whose columns are so coarsely rounded that each alone has many coincidences.
    """
    best: list[tuple[float, list[int]]] = [(0.0, []), (0.0, [])]

    def score_columns(columns: list[int], values: Sequence[NDArray[Any]]) -> int:
        """Update `best`. Return the number of distinct values if either sample has groups of ties, and otherwise 0."""
        value_counts = list(map(count_values, values))
        has_groups = [np.count_nonzero(_is_group(counts)) >= _MIN_GROUPS for _, counts in value_counts]
        for index in compress(range(2), has_groups):
            tied_fraction = _compute_tied_fraction(value_counts[index])
            null_fraction = _compute_common_fraction(value_counts[index], value_counts[1 - index])
            if tied_fraction > _MIN_TIE_EXCESS * null_fraction:
                null_fraction = max(null_fraction, _estimate_coincidences(samples[index][:, columns]))
                best[index] = max(best[index], (tied_fraction - _MIN_TIE_EXCESS * null_fraction, columns))
        return sum(len(counts) for _, counts in value_counts) if any(has_groups) else 0

    distinct_counts = {
        column: score_columns([column], [rows[np.isfinite(rows[:, column]), column] for rows in samples])
        for column in numeric_columns
    }
    ranked = sorted(filter(distinct_counts.get, numeric_columns), key=lambda column: -distinct_counts[column])
    for pair in map(list, combinations(ranked[:_PAIRED_COLUMNS], 2)):
        score_columns(pair, [hash_rows(rows[:, pair]) for rows in samples])
    return [columns if score > 0 else [] for score, columns in best]


def _is_rare(counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return which values are not point masses."""
    return counts * _MIN_GROUPS <= int(counts.sum())


def _is_group(counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    return (counts > 1) & _is_rare(counts)


def _compute_tied_fraction(sample: Tally) -> float:
    _, counts = sample
    return float(counts[_is_group(counts)].sum() / counts.sum())


def _compute_common_fraction(sample: Tally, other: Tally) -> float:
    """Return the larger of the two samples' fractions of rows whose value the other has too, without point masses.

    Values that repeat because there are few possible ones occur in both samples. An event's values do not.
    """
    values, counts = sample
    other_counts = _look_up_counts(values, other) * _is_rare(counts)
    fraction = counts @ (other_counts > 0) / counts.sum()
    other_fraction = other_counts.sum() / max(1, int(other[1].sum()))
    return max(float(fraction), float(other_fraction))


def _look_up_counts(queries: NDArray[Any], sample: Tally) -> NDArray[np.intp]:
    """Return the number of rows of `sample` that have each of the values in `queries`."""
    values, counts = sample
    indices = np.searchsorted(values[:-1], queries)
    return counts[indices] * (values[indices] == queries) if len(values) else indices


def _are_ties_coincidental(rows: FloatArray, other_rows: FloatArray) -> bool:
    """Return whether a row's ties, in one or two columns, lie in the other sample about as often as coincidences do.

    For two columns, the expected rate comes from the rows that agree in one of them. A shift then cancels, even if one
    column leaves the other few possible values, as a count n does a fraction k / n.
    """

    def compute_tie_ratio(columns: list[int]) -> float:
        """Return the ties between the samples over the ties within `rows`."""
        values, counts = count_values(hash_rows(rows[:, columns]))
        other_counts = _look_up_counts(values, count_values(hash_rows(other_rows[:, columns])))
        weight = counts * _is_rare(counts) / np.maximum(1, counts - 1 + other_counts)  # each row counts once
        return float(np.sum(weight * other_counts) / max(1, np.sum(weight * (counts - 1))))

    if rows.shape[1] == 1:
        return _MIN_TIE_EXCESS * compute_tie_ratio([0]) > len(other_rows) / len(rows)
    return _MIN_TIE_EXCESS * compute_tie_ratio([0, 1]) > min(compute_tie_ratio([0]), compute_tie_ratio([1]))


def _estimate_coincidences(rows: FloatArray) -> float:
    """Estimate the fraction of rows that would be tied without events, from one or two columns of one sample."""
    if rows.shape[1] == 2:  # pair each value with that of a distant row
        permuted = np.column_stack([rows[:, 0], np.roll(rows[:, 1], len(rows) // 2)])
        return _compute_tied_fraction(count_values(hash_rows(permuted)))
    values, counts = count_values(rows[np.isfinite(rows)])
    # Survey answers heap on round numbers, so their most frequent values lie on a grid even if the others do not.
    frequent_values = np.sort(values[np.argsort(-counts, kind="stable")[:_HEAPED_VALUES]])
    if _compute_equal_spacing_fraction(frequent_values) >= _MIN_HEAPED_FRACTION:
        return 1.0
    # On a grid where a fraction q of the rows is tied, about q / 2 of the spacings equal the next one.
    return 2 * _compute_equal_spacing_fraction(values)


def _compute_equal_spacing_fraction(sorted_values: FloatArray) -> float:
    """Return the fraction of the spacings between adjacent values that equal the next spacing."""
    spacings = np.diff(sorted_values / 2)
    return float(np.mean(np.abs(np.diff(spacings)) < _SPACING_TOLERANCE * spacings[1:]))
