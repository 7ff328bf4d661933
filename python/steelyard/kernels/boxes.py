"""The search for the ranges and boxes where two weighted samples differ most. See `cpp/core/boxes.hpp`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard._core import closure
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float64Array

type BinCodeArray = NDArray[np.uint16]
"""Bin indices, of shape (variables, rows): the source's rows and then the target's."""

_GROUP_ROW_NS, _GROUP_SEARCH_NS = 3, 50_000  # per group of variables


class WeightStatistics(NamedTuple):
    """The sum of squared weights and the maximum |weight| of each sample, after normalization to a sum of 1."""

    source_squares: float
    target_squares: float
    source_max_weight: float
    target_max_weight: float


class BinRange(NamedTuple):
    """The half-open range of bins [`first`, `stop`) of one variable."""

    column: int
    first: int
    stop: int

    def contains_rows(self, codes: BinCodeArray) -> NDArray[np.bool_]:
        is_inside: NDArray[np.bool_] = (codes[self.column] >= self.first) & (codes[self.column] < self.stop)
        return is_inside


def score_box(
    source: Float64Array, target: Float64Array, totals: WeightStatistics, penalty: float = 0.0
) -> tuple[float, float]:
    """Return the z-score of the target's fraction minus the source's, and the box's score, from its events' weights."""
    sums = [source.sum(), np.sum(source * source), target.sum(), np.sum(target * target)]
    return closure.score_box(sums, totals, penalty)


def find_best_boxes(
    codes: BinCodeArray,
    sizes: NDArray[np.intp],
    groups: Sequence[Sequence[int]],
    rows: NDArray[np.intp],
    n_source: int,
    weight: Float64Array,
    totals: WeightStatistics,
    *,
    penalty: float,
    resolution: int,
    n_jobs: int | None,
) -> list[tuple[float, list[BinRange]]]:
    """Return the score and spans of the best box among `rows`, for each group of one or two variables that has one.

    The result is sorted by descending score. `sizes` holds each variable's bin count and its number of ordered bins.
    `penalty` is subtracted from a box's squared z-score. A box's bounds move in steps of 1 / `resolution` of its width.
    """
    n_threads = get_thread_count(n_jobs, len(groups) * (len(rows) * _GROUP_ROW_NS + _GROUP_SEARCH_NS))
    boxes = closure.find_best_boxes(
        codes, sizes, groups, rows, n_source, weight, totals, penalty, resolution, n_threads
    )
    results = []
    for group, (score, *bounds) in zip(groups, boxes.tolist(), strict=True):
        if score > 0:
            spans = [BinRange(column, int(bounds[2 * i]), int(bounds[2 * i + 1])) for i, column in enumerate(group)]
            results.append((score, spans))
    return sorted(results, key=lambda box: -box[0])
