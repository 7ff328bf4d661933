"""Select the rows of a subsample."""

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import FloatArray

type RowMask = NDArray[np.bool_]
type RowSelection = NDArray[np.intp] | slice
"""An index into rows that keeps their order."""


def subsample_rows(row_count: int, max_rows: int, rng: np.random.Generator | None = None) -> RowSelection:
    """Select at most `max_rows` of `row_count` rows with equal probability.

    Parameters
    ----------
    row_count
        The number of rows to select from.
    max_rows
        The maximum size of the subsample.
    rng
        Selects a simple random sample without replacement. Without it the rows are evenly spaced, so that indexing
        makes no copy; use that unless periodic input or adjacent rows matter.

    Returns
    -------
    RowSelection
        A slice, or indices in ascending order.
    """
    if rng is None:
        return slice(None, None, row_count // max_rows + 1)
    if row_count <= max_rows:
        return slice(None)
    return np.sort(rng.choice(row_count, max_rows, replace=False, shuffle=False))


def subsample_stratified(row_count: int, sample_size: int) -> NDArray[np.intp]:
    """Select one random row from each of about `sample_size` equal strata, to avoid aliasing with periodic input."""
    stride = max(1, row_count // sample_size)
    starts = np.arange(0, row_count - stride + 1, stride)
    return starts + np.random.default_rng(0).integers(stride, size=len(starts))


def sample_poisson(
    probabilities: FloatArray, rng: np.random.Generator, groups: NDArray[np.intp] | None = None, min_groups: int = 0
) -> tuple[NDArray[np.intp], FloatArray]:
    """Select each row independently with its probability, and return the indices and their inclusion probabilities.

    With `groups`, complete groups are selected, each with the mean probability of its rows. The probabilities are then
    scaled up, if necessary, until they sum to `min_groups`.
    """
    if groups is None:
        is_selected = rng.random(len(probabilities)) < probabilities
    else:
        by_group = np.bincount(groups, probabilities) / np.bincount(groups).clip(min=1)
        by_group *= max(1, min_groups / by_group.sum())
        is_selected = (rng.random(len(by_group)) < by_group)[groups]
        probabilities = by_group[groups]
    indices = np.flatnonzero(is_selected)
    return indices, np.minimum(probabilities[indices], 1)
