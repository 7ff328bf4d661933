"""A sample that is larger than memory: its batches, its statistics, and the Poisson design of its subsample.

For a population of N rows and a subsample size K, a row of weight w has the inclusion probability

    p = min(1, max(K / N,  h K |w| / sum |w|,  k / the number of rows that share one of its categories)),

and the Horvitz-Thompson weight w / p. The second term retains heavy rows, and the third retains rare categories.
A row with one of a column's most extreme values has p = 1, since a single such row can move a mean. No probability
increases as more rows are counted. A row that the partial statistics reject can therefore be discarded at once, and
one pass is sufficient.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import hypot
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import norm

from steelyard.data.columns import CategoricalColumn
from steelyard.data.event_ids import to_integer_keys
from steelyard.data.names import Name
from steelyard.data.sample import Sample, add_elementwise
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array, FloatArray, HashArray

_HEAVY_ROW_FRACTION = 0.25  # h: the maximum growth of the subsample from heavy rows
_RARE_CATEGORY_FRACTION = 0.25  # the maximum growth from rare categories
_EXTREME_VALUE_FRACTION = 0.025  # the maximum growth from extreme values
_MAX_ROWS_PER_CATEGORY = 1_000  # k, for a column with few categories: it measures a category's ratio to about 5%
_MAX_EXTREME_ROWS = 30  # in each tail; many more would bias the quantiles that the default classifier reads
_MAX_CATEGORICAL_INTEGER = 1_000  # integers up to this magnitude are categories, including sentinels such as -999
_MAX_EVENT_ROWS = 4_096  # a longer event is sampled in segments, which bounds the variance of the subsample's size
_PARTITION_BITS = 40  # of a row id, for the row's index within its partition


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleBatch(Sample):
    """Consecutive rows of one partition, which is a file or a partition of a Dask frame."""

    partition_index: int
    first_row: int
    """The number of the partition's selected rows that precede this batch."""
    n_jobs: int | None = None
    path: Any = None
    """The partition's name in error messages."""
    arrow_table: Any = None

    def compute_uniform_hash(self, event_id: Sequence[Name]) -> Float64Array:
        """Return a uniform variate for each row that is the same in every pass. An event's rows share one."""
        keys = self._compute_row_ids()
        if (event_keys := self._compute_event_keys(event_id)) is not None:
            keys = _mix_bits(event_keys) + keys // np.uint64(_MAX_EVENT_ROWS)
        return _mix_bits(keys) / 2.0**64

    def assign_folds(self, event_id: Sequence[Name], n_folds: int) -> Float64Array:
        """Return a fold index for each row that is independent of its uniform variate. An event's rows share one."""
        event_keys = self._compute_event_keys(event_id)
        keys = self._compute_row_ids() if event_keys is None else event_keys
        return (_mix_bits(~keys) % np.uint64(n_folds)).astype(float)

    def _compute_row_ids(self) -> HashArray:
        first_id = (self.partition_index << _PARTITION_BITS) + self.first_row
        return np.arange(first_id, first_id + self.table.n_rows, dtype=np.uint64)

    def _compute_event_keys(self, event_id: Sequence[Name]) -> HashArray | None:
        """Return a hash of each row's event. Events whose hashes collide are only sampled together."""
        if not event_id:
            return None if self.table.event_ids is None else self.table.event_ids.astype(np.uint64)
        return reduce(lambda left, right: _mix_bits(left) + right, map(self._compute_column_keys, event_id))

    def _compute_column_keys(self, name: Name) -> HashArray:
        column = self.table.get_column(name)
        if isinstance(column, CategoricalColumn):
            checksums = [crc32(label.encode()) for label in column.values]
            return np.array([*checksums, 0], np.uint64)[column.codes]
        is_integer = self.table.get_dtype(name) == "integer"  # `column` has rounded those above 2**53
        return to_integer_keys(np.asarray(self.table.get_raw_values(name)) if is_integer else column)


type BatchSums = Callable[[SampleBatch], Sequence[Any]]
"""Returns values that can be added, element by element, to those of another batch. It must be picklable."""


class BatchSource(ABC):
    """Yields the batches of a sample, any number of times."""

    role: str

    @abstractmethod
    def reduce[Total](
        self, function: Callable[[SampleBatch], Total], combine: Callable[[Total, Total], Total]
    ) -> Total:
        """Combine the results of `function` for all batches, in order, in one pass.

        Neither function may modify its arguments, since a cluster can run a task twice.
        """


@dataclass(frozen=True, eq=False)
class PopulationStatistics:
    """Additive statistics of a population, which determine the inclusion probabilities."""

    subsample_size: int
    """K. A population of up to 2 K rows is not subsampled."""
    row_count: int
    nonzero_weight_count: int
    weight_sum: float
    absolute_weight_sum: float
    weight_norm: float
    """The Euclidean norm of the weights."""
    category_counts: Mapping[Name, Counter[Hashable] | None]
    """By column, the row count of each category, or None if there are too many to retain a row of each."""
    extreme_values: Mapping[Name, Float64Array]
    """By column, the few lowest and the few highest values, in ascending order."""

    @classmethod
    def from_batch(cls, batch: Sample, columns: Sequence[Name], subsample_size: int) -> PopulationStatistics:
        """Compute the statistics of `columns` in one batch."""
        table, weight = batch.table, batch.get_weights()
        tail_size = _compute_tail_size(subsample_size, len(columns))
        category_counts, extreme_values = {}, {}
        for name in columns:
            column = table.get_column(name)
            numbers = np.empty(0) if isinstance(column, CategoricalColumn) else column[weight != 0]
            extreme_values[name] = _select_tails(numbers, tail_size)
            _, codes, labels = _find_categories(table, name)
            counts = np.bincount(codes, minlength=len(labels)).tolist()
            category_counts[name] = +Counter(dict(zip(labels, counts, strict=True)))  # unary + drops zero counts
        return cls(
            subsample_size,
            table.n_rows,
            int(np.count_nonzero(weight)),
            float(weight.sum()),
            float(np.abs(weight).sum()),
            float(norm(weight)),
            category_counts,
            extreme_values,
        )

    def __add__(self, other: PopulationStatistics) -> PopulationStatistics:
        tail_size = _compute_tail_size(self.subsample_size, len(self.category_counts))
        category_counts: dict[Name, Counter[Hashable] | None] = dict.fromkeys(self.category_counts)
        extreme_values = {}
        for name, left in self.category_counts.items():
            right = other.category_counts[name]
            if left is not None and right is not None and self._compute_rows_per_category(merged := left + right):
                category_counts[name] = merged
            candidates = np.r_[self.extreme_values[name], other.extreme_values[name]]
            extreme_values[name] = _select_tails(candidates, tail_size)
        return PopulationStatistics(
            self.subsample_size,
            self.row_count + other.row_count,
            self.nonzero_weight_count + other.nonzero_weight_count,
            self.weight_sum + other.weight_sum,
            self.absolute_weight_sum + other.absolute_weight_sum,
            hypot(self.weight_norm, other.weight_norm),
            category_counts,
            extreme_values,
        )

    @property
    def needs_subsampling(self) -> bool:
        return self.row_count > 2 * self.subsample_size

    def compute_inclusion_probabilities(self, table: Table, weight: Float64Array) -> Float64Array:
        """Return p for each row of `table`. The population must need subsampling."""
        probability = np.abs(weight) * (_HEAVY_ROW_FRACTION * self.subsample_size / (self.absolute_weight_sum or 1))
        np.maximum(probability, self.subsample_size / self.row_count, out=probability)
        for name, counts in self.category_counts.items():
            if counts and (rows_per_category := self._compute_rows_per_category(counts)):
                rows, codes, labels = _find_categories(table, name)
                by_category = rows_per_category / np.array([counts[label] or 1 for label in labels])
                probability[rows] = np.maximum(probability[rows], by_category[codes])
        tail_size = _compute_tail_size(self.subsample_size, len(self.category_counts))
        for name, tails in self.extreme_values.items():
            column = table.get_column(name)
            if isinstance(column, CategoricalColumn) or not len(tails):
                continue
            is_extreme = np.isfinite(column) & (weight != 0)
            if len(tails) == 2 * tail_size:
                is_extreme &= (column < tails[tail_size - 1]) | (column > tails[tail_size])
            probability[is_extreme] = 1
        return np.minimum(probability, 1, out=probability)

    def _compute_rows_per_category(self, counts: Counter[Hashable]) -> int:
        rows_per_column = _RARE_CATEGORY_FRACTION * self.subsample_size / len(self.category_counts)
        return min(_MAX_ROWS_PER_CATEGORY, int(rows_per_column / max(1, len(counts))))


@dataclass(frozen=True, eq=False)
class Population:
    """All the rows from which a `Sample` was subsampled."""

    source: BatchSource
    statistics: PopulationStatistics
    event_id: Sequence[Name]
    partition_offsets: NDArray[np.int64]
    """The number of rows before each partition."""
    sampled_indices: NDArray[np.int64]
    sampled_weights: Float64Array
    """The weights of the sampled rows, not divided by their inclusion probabilities."""
    is_weighted: bool
    _deferred: dict[Hashable, BatchSums] = field(default_factory=dict, init=False)
    _deferred_sums: dict[Hashable, list[Any]] = field(default_factory=dict, init=False)

    def defer_sums(self, key: Hashable, function: BatchSums) -> None:
        """Evaluate `function` in the next pass, so that `sum_unsampled_rows` with this `key` needs no pass."""
        self._deferred[key] = function

    def sum_unsampled_rows(self, function: BatchSums, key: Hashable = None) -> list[Any]:
        """Return the sums of `function` over all batches, in which the sampled rows have weight 0."""
        if key in self._deferred_sums:
            return self._deferred_sums.pop(key)
        functions = self._deferred | {key: function}
        self._deferred.clear()
        evaluate = partial(_evaluate_unsampled_rows, list(functions.values()), self.statistics, self.event_id)
        row_count, *sums = self.source.reduce(evaluate, add_elementwise)
        self.check_row_count(row_count)
        self._deferred_sums.update(zip(functions, sums, strict=True))
        return self._deferred_sums.pop(key)

    def check_row_count(self, row_count: int) -> None:
        """Raise `ValueError` unless a later pass read as many rows as the first."""
        if row_count != (expected := self.statistics.row_count):
            raise ValueError(f"{self.source.role} changed from {expected:,} to {row_count:,} rows while in use")


def _evaluate_unsampled_rows(
    functions: Sequence[BatchSums], statistics: PopulationStatistics, event_id: Sequence[Name], batch: SampleBatch
) -> list[Any]:
    weight = batch.get_weights()
    is_sampled = batch.compute_uniform_hash(event_id) < statistics.compute_inclusion_probabilities(batch.table, weight)
    unsampled = replace(batch, weight=np.where(is_sampled, 0.0, weight))
    return [len(weight), *(list(function(unsampled)) for function in functions)]


def _compute_tail_size(subsample_size: int, column_count: int) -> int:
    return 1 + int(min(_MAX_EXTREME_ROWS, _EXTREME_VALUE_FRACTION * subsample_size / 2 / max(1, column_count)))


def _select_tails(values: FloatArray, tail_size: int) -> Float64Array:
    """Return the `tail_size` lowest and highest finite values, in ascending order. `values` may be reordered."""
    if not (is_finite := np.isfinite(values)).all():
        values = values[is_finite]
    if len(values) > 2 * tail_size:
        values.partition(tail_size)
        values[tail_size:].partition(-tail_size)
        values = np.r_[values[:tail_size], values[-tail_size:]]
    return np.sort(values).astype(np.float64)


def _find_categories(table: Table, name: Name) -> tuple[NDArray[np.intp] | slice, NDArray[Any], Sequence[Hashable]]:
    """Return the rows whose value is a category, the code of each such row, and the label of each code.

    In a numeric column, the categories are the small integers, the infinities and NaN.
    """
    column = table.get_column(name)
    if isinstance(column, CategoricalColumn):
        return slice(None), column.codes + 1, (None, *column.values)
    rows = np.flatnonzero((np.rint(column) == column) | np.isnan(column))
    values = column[rows]
    is_category = ~(np.isfinite(values) & (np.abs(values) > _MAX_CATEGORICAL_INTEGER))
    infinity = _MAX_CATEGORICAL_INTEGER + 1  # the label of +inf; NaN has the next one
    integers = np.nan_to_num(values[is_category], nan=infinity + 1, posinf=infinity, neginf=-infinity)
    codes = integers.astype(np.intp) + infinity
    is_used = np.bincount(codes) > 0
    labels = (np.flatnonzero(is_used) - infinity).tolist()
    return rows[is_category], (np.cumsum(is_used) - 1)[codes], labels


def _mix_bits(keys: HashArray) -> HashArray:
    """Apply the finalizer of SplitMix64 (Steele, Lea and Flood 2014), which decorrelates consecutive keys."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys
