"""Detect that a sample and its variation hold the same events, so that their noise cancels in the difference."""

import numpy as np

from steelyard.kernels.arrays import FloatArray, hash_rows
from steelyard.learners.groups import GroupIds, count_by_sample, factorize_ids, merge_groups

_MIN_PAIRED_FRACTION = 0.4  # of the smaller sample; coincidences match under 1 / e of the rows one to one
_MIN_AGREEMENT = 0.9  # of the signs of a column's differences between adjacent rows; it is 0.5 for independent rows
_MIN_STEPS = 50  # fewer differences could agree by chance


def pair_rows(X: FloatArray, nominal_count: int, events: GroupIds | None) -> tuple[GroupIds, bool]:
    """Return each row's event index, and whether many events have rows in both samples.

    `X` holds the nominal rows and then the varied ones, and `events` has the events that are known already. Two rows
    are one event if they are in a run of equal rows with which both samples begin or end, if only they have some value
    of a column, or if the samples rise and fall together from row to row, as they do after a change of scale.
    """
    events = np.arange(len(X)) if events is None else events
    common_count = min(nominal_count, len(X) - nominal_count)
    hashes, ids = hash_rows(X), np.arange(len(X))
    for order in (slice(None), slice(None, None, -1)):
        nominal, varied = (rows[order][:common_count] for rows in np.split(np.arange(len(X)), [nominal_count]))
        is_in_run = np.logical_and.accumulate(hashes[nominal] == hashes[varied]) & (ids[varied] == varied)
        ids[varied[is_in_run]] = nominal[is_in_run]
    events = merge_groups(events, ids)
    min_count = _MIN_PAIRED_FRACTION * common_count
    if count_by_sample(events, nominal_count).min(axis=0).sum() >= min_count:
        return events, True
    for column in X.T:
        ids = factorize_ids(column)
        is_matched = np.all(count_by_sample(ids, nominal_count) == 1, axis=0)
        if np.count_nonzero(is_matched) >= min_count:
            return merge_groups(events, np.where(is_matched[ids], ids, len(X) + np.arange(len(X)))), True
        if 2 * nominal_count == len(X) and has_same_order(*column.reshape(2, -1)):
            return merge_groups(events, np.tile(np.arange(nominal_count), 2)), True
    return events, False


def has_same_order(nominal: FloatArray, varied: FloatArray) -> bool:
    """Return whether two versions of a column rise and fall together from row to row."""
    values = np.array([nominal, varied])
    rises, falls = values[:, 1:] > values[:, :-1], values[:, 1:] < values[:, :-1]
    agreement = min(np.all(steps, axis=0).sum() / max(_MIN_STEPS, steps[0].sum()) for steps in (rises, falls))
    return bool(agreement >= _MIN_AGREEMENT)
