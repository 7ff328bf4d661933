"""Cell tables: separate parameters for each value of a column, or each value pair of two columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import assign_bins, compute_midpoints
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.columns import ColumnProfile
from steelyard.learners.groups import GroupIds, find_recurring_values
from steelyard.model.nodes import Grid

_GROUP_SIZE = 8  # consecutive values per group, to distinguish unordered codes from a smooth trend
_SWEEPS = 3  # backfitting iterations, which remove the main effects of the two columns


@dataclass(frozen=True, eq=False)
class CellTable:
    columns: tuple[int, ...]
    cuts: tuple[Float64Array, ...]

    @classmethod
    def from_columns(cls, *columns: ColumnProfile) -> CellTable:
        return cls(tuple(c.index for c in columns), tuple(compute_midpoints(c.distinct) for c in columns))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(cuts) + 2 for cuts in self.cuts)

    def __len__(self) -> int:
        return prod(self.shape)

    def compute_codes(self, X: Sequence[FloatArray]) -> NDArray[np.intp]:
        bins = [assign_bins(X[column], cuts, n_jobs=1) for column, cuts in zip(self.columns, self.cuts, strict=True)]
        return np.asarray(np.ravel_multi_index(bins, self.shape))

    def build_node(self, values: FloatArray) -> Grid:
        return Grid(self.columns, self.cuts, np.array(values, float).reshape(self.shape))


def choose_cells(
    columns: Sequence[ColumnProfile], X: Sequence[FloatArray], error: FloatArray, events: GroupIds | None = None
) -> list[CellTable]:
    """Return a table for each discrete column, and for other columns and pairs with a significant cell effect.

    Examples are unordered codes, such as run numbers, and pairs such as month and day. `error` is each row's score,
    weight * (p - y), under a constant p, and `events` is each row's event index.
    """
    max_codes = min(hyperparameters.MAX_CODES, len(error) / 4)
    candidates = [column for column in columns if column.is_discrete or len(column.distinct) <= max_codes]
    bins = {column: CellTable.from_columns(column).compute_codes(X) for column in candidates}
    if events is not None:
        # A new number would get the effect of the nearest cell. Held-out rows cannot reveal that error, since their
        # own cells are empty in training.
        candidates = [column for column in candidates if column.is_text or _has_recurring_values(bins[column], events)]

    discrete_columns = [
        column for column in candidates if column.is_discrete and len(column.distinct) > 2 - column.is_text
    ]
    chosen = [CellTable.from_columns(column) for column in discrete_columns]
    for column in candidates:
        if not column.is_discrete:
            gain = _compute_cell_gain(bins[column], [bins[column] // _GROUP_SIZE], error, events)
            if gain > hyperparameters.CELL_GAIN:
                chosen.append(CellTable.from_columns(column))

    crossed = sorted(discrete_columns, key=lambda column: -len(column.distinct))[: hyperparameters.CROSSED_COLUMNS]
    gains = {}
    for first, second in combinations(crossed, 2):
        if hyperparameters.CROSSED_CELLS <= len(first.distinct) * len(second.distinct) <= hyperparameters.MAX_CODES:
            codes = bins[first] * (len(second.distinct) + 1) + bins[second]
            gains[first, second] = _compute_cell_gain(codes, [bins[first], bins[second]], error, events)
    best = sorted(gains, key=gains.__getitem__, reverse=True)[: hyperparameters.MAX_CROSSES]
    return chosen + [CellTable.from_columns(*pair) for pair in best if gains[pair] > hyperparameters.CELL_GAIN]


def compute_cell_design_effect(codes: NDArray[np.integer], error: FloatArray, events: GroupIds) -> float:
    """Compute the factor by which `events` inflate the variance of the cells' sums of `error`."""
    _, event_error = _sum_by_event_and_cell(codes, error, events)
    return float(event_error @ event_error / (np.square(error, dtype=float).sum() + 1e-300))


def _has_recurring_values(codes: NDArray[np.intp], events: GroupIds) -> bool:
    """Return whether most rows have a code that another event has too, so that most new rows will have a known one."""
    return bool(find_recurring_values(codes, events)[codes].mean() > 0.5)


def _sum_by_event_and_cell(
    codes: NDArray[np.integer], error: FloatArray, events: GroupIds
) -> tuple[NDArray[np.intp], Float64Array]:
    """Return a row index and the sum of `error` for each combination of an event and a code."""
    _, rows, groups = np.unique(events * (int(codes.max()) + 1) + codes, return_index=True, return_inverse=True)
    return rows, np.bincount(groups, error)


def _compute_cell_gain(
    codes: NDArray[np.intp], coarser: list[NDArray[np.intp]], error: FloatArray, events: GroupIds | None
) -> float:
    """Compute the log-likelihood gain of a random effect per cell over additive effects of the `coarser` groupings.

    If the cells' chi-square is x times its d degrees of freedom, the gain is d (x - 1 - log x) / 2. The rows of one
    event in one cell are a single observation.
    """
    if events is not None:
        rows, error = _sum_by_event_and_cell(codes, error, events)
        codes, coarser = codes[rows], [groups[rows] for groups in coarser]
    variance = np.square(error, dtype=float)
    sizes = [np.bincount(groups, variance) for groups in coarser]
    for _ in range(_SWEEPS):
        for groups, size in zip(coarser, sizes, strict=True):
            error = error - variance * (np.bincount(groups, error) / (size + 1e-300))[groups]
    size = np.bincount(codes, variance)
    degrees_of_freedom = int(np.count_nonzero(size) - sum(np.count_nonzero(size) - 1 for size in sizes) - 1)
    excess = max(1.0, np.sum(np.bincount(codes, error) ** 2 / (size + 1e-300)) / max(degrees_of_freedom, 1))
    return float(max(degrees_of_freedom, 0) * (excess - 1 - np.log(excess)) / 2)
