"""Passes over a `Dataset` or a Dask frame, batch by batch, in this process or on a Dask cluster.

The first pass, `read_subsample`, selects a weighted subsample of the rows.
"""

import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, attrgetter
from typing import Any, cast
from zlib import crc32

import numpy as np
import pyarrow as pa
from joblib.parallel import get_active_backend
from numpy.typing import NDArray

from steelyard._support import progress
from steelyard.data.lazy import combine_results, select_frame_columns
from steelyard.data.names import Definitions, Name
from steelyard.data.population import BatchSource, Population, PopulationStatistics, SampleBatch
from steelyard.data.sample import Sample, Weight, read_sample, read_weight, require_positive_sum
from steelyard.data.sampling import subsample_rows
from steelyard.data.table import Rows, Table, open_table
from steelyard.io.base import add_path_to_errors
from steelyard.io.column_types import concat_batches
from steelyard.io.dataset import ConcatDataset
from steelyard.io.selection import map_ordered
from steelyard.kernels.arrays import Float64Array

_FAN_IN = 2  # results that one cluster task combines; each may hold a complete subsample
_CHECKSUM_ROWS = 100  # of a partition, evenly spaced


_MAX_RESCALING = 0.1  # more is needed only where signed weights nearly cancel, and would distort the subsample
_MIN_COMMON_FRACTION = 0.5  # two subsamples of the same rows share about 2 / 3 of them or more, whatever the weights
_REFILTER_GROWTH = 1.25  # of the row count, after which the candidates are filtered again; it bounds their excess


class RowOrderError(ValueError):
    """Two passes over a Dask frame gave different rows at the same indices."""


class PartitionedSource(BatchSource):
    """A batch source whose partitions can be read independently."""

    def __init__(self, role: str, weight: Weight, partitions: Sequence[Any], n_jobs: int | None) -> None:
        self.role, self.weight, self.partitions, self.n_jobs = role, weight, partitions, n_jobs
        self.weight_column = weight if isinstance(weight, str) else None
        self._checksums: list[int] | None = None

    @abstractmethod
    def make_table(self, rows: pa.Table, row_numbers: Any) -> Table:
        """Return a table of `rows`, which were read from this source and have these `row_numbers` in it."""

    @abstractmethod
    def _read_partition(self, index: int, partition: Any) -> Iterator[tuple[Any, pa.Table, Any]]:
        """Yield the name in error messages, the rows and the row numbers of each batch."""

    def _compute_checksum(self, partition: Any) -> int:
        return 0

    def _map_partition[Total](
        self, function: Callable[[SampleBatch], Total], index: int, partition: Any
    ) -> Iterator[Total]:
        first_row = 0
        for path, rows, row_numbers in self._read_partition(index, partition):
            table = Table(rows, self.role, row_numbers)
            with add_path_to_errors(path):
                weight = read_weight(table, 1.0 if self.weight is None else self.weight, f"{self.role}_weight")
                batch = SampleBatch(
                    table,
                    np.asarray(weight, np.float64),
                    partition_index=index,
                    first_row=first_row,
                    n_jobs=self.n_jobs,
                    path=path,
                    arrow_table=rows,
                )
                result = function(batch)
            yield result
            first_row += len(rows)

    def _reduce_with_dask[Total](
        self,
        function: Callable[[SampleBatch], Total],
        combine: Callable[[Total, Total], Total],
        partitions: Sequence[Any],
    ) -> Total:
        from dask import delayed

        reader = copy(self)
        reader.partitions, reader.n_jobs = (), 1
        # The job is a node of the graph and is not scattered, so it survives the loss of any worker.
        job = delayed((reader, function, combine), traverse=False)
        results = [delayed(_reduce_partition)(job, index, partition) for index, partition in enumerate(partitions)]
        combine_pair = partial(_combine_with_checksums, combine)
        checksums, total = combine_results(results, combine_pair, fan_in=_FAN_IN, scheduler=_get_dask_client())
        if self._checksums not in (None, checksums):
            raise RowOrderError(
                f"{self.role} is a Dask frame whose rows changed, or changed order, between two computations; "
                "pass frame.persist()"
            )
        self._checksums = checksums
        return cast("Total", total)


class DatasetSource(PartitionedSource):
    """The `columns` of a dataset. Its files are read on a cluster if joblib's Dask backend is active."""

    def __init__(
        self, dataset: ConcatDataset, weight: Weight, role: str, columns: Sequence[Name], n_jobs: int | None
    ) -> None:
        super().__init__(role, weight, dataset.files, n_jobs)
        self._dataset = dataset
        self._selection = dataset.select_columns(map(str, [*columns, *filter(None, [self.weight_column])]))

    def reduce[Total](
        self, function: Callable[[SampleBatch], Total], combine: Callable[[Total, Total], Total]
    ) -> Total:
        if _get_dask_client() is None:
            return reduce(combine, self._map_locally(function))
        from dask import delayed

        return self._reduce_with_dask(function, combine, [delayed(file, traverse=False) for file in self.partitions])

    def make_table(self, rows: pa.Table, row_numbers: Any) -> Table:
        table = Table(self._dataset, self.role, row_numbers)
        table.cache_columns(rows)
        return table

    def _read_partition(self, index: int, partition: Any) -> Iterator[tuple[Any, pa.Table, Any]]:
        for batch in map_ordered(self._selection.decode_batches([partition]), self.n_jobs or pa.cpu_count()):
            yield batch.path, batch.rows, batch.row_numbers

    def _map_locally[Total](self, function: Callable[[SampleBatch], Total]) -> Iterator[Total]:
        for index, file in enumerate(self.partitions):
            for result in self._map_partition(function, index, file):
                progress.report_progress(f"{self.role} files", index, len(self.partitions))
                yield result


class FrameSource(PartitionedSource):
    """The `columns` of a Dask frame, with a fit's `definitions`. It is computed by Dask's configured scheduler."""

    def __init__(
        self, frame: Rows, weight: Weight, role: str, columns: Sequence[Name], definitions: Definitions
    ) -> None:
        frame, weight_in_frame = select_frame_columns(frame, weight, columns, definitions)
        super().__init__(role, weight, list(frame.to_delayed()), 1)
        self.weight = weight_in_frame
        self._columns = [*columns, weight_in_frame] if isinstance(weight_in_frame, str) else columns
        self._definitions = definitions

    def reduce[Total](
        self, function: Callable[[SampleBatch], Total], combine: Callable[[Total, Total], Total]
    ) -> Total:
        return self._reduce_with_dask(function, combine, self.partitions)

    def make_table(self, rows: pa.Table, row_numbers: Any) -> Table:
        return Table(rows, self.role, row_numbers)

    def has_stable_order(self) -> bool:
        """Return whether one more pass yields the rows in the order of the previous pass."""
        try:
            self.reduce(attrgetter("first_row"), max)
        except RowOrderError:
            return False
        return True

    def _read_partition(self, index: int, partition: Any) -> Iterator[tuple[Any, pa.Table, Any]]:
        rows = pa.Table.from_pandas(partition, preserve_index=False)
        if self._definitions:
            table = open_table(rows, self.role, definitions=self._definitions)
            names = [name for expression in self._columns for name in table.list_input_columns(expression)]
            rows = pa.table({name: table.get_input_column(name) for name in names})
        yield f"partition {index}", rows, None

    def _compute_checksum(self, partition: Any) -> int:
        subsample = partition.iloc[subsample_rows(len(partition), _CHECKSUM_ROWS)]
        return crc32(subsample.to_csv(index=False).encode())


def _get_dask_client() -> Any:
    return getattr(get_active_backend()[0], "client", None)


def _reduce_partition[Total](
    job: tuple[PartitionedSource, Callable[[SampleBatch], Total], Callable[[Total, Total], Total]],
    index: int,
    partition: Any,
) -> tuple[list[int], Total]:
    """Return the checksum of a partition, and the combined results of its batches."""
    source, function, combine = job
    return [source._compute_checksum(partition)], reduce(combine, source._map_partition(function, index, partition))


def _combine_with_checksums[Total](
    combine: Callable[[Total, Total], Total], left: tuple[list[int], Total], right: tuple[list[int], Total]
) -> tuple[list[int], Total]:
    return left[0] + right[0], combine(left[1], right[1])


@dataclass(frozen=True, eq=False)
class _Candidates:
    """The rows of one batch that the statistics have not yet rejected."""

    path: Any
    partition_index: int
    rows: pa.Table
    weight: Float64Array
    uniform_hash: Float64Array
    row_indices: NDArray[np.int64]
    """Within the partition."""
    filtered_at: int = 0
    """The row count of the statistics by which they were last filtered."""

    def filter_rows(self, statistics: PopulationStatistics) -> _Candidates:
        if not statistics.needs_subsampling:
            return self
        mask = self.uniform_hash < statistics.compute_inclusion_probabilities(Table(self.rows, ""), self.weight)
        return replace(
            self,
            rows=self.rows.filter(mask),
            weight=self.weight[mask],
            uniform_hash=self.uniform_hash[mask],
            row_indices=self.row_indices[mask],
            filtered_at=statistics.row_count,
        )


@dataclass(frozen=True, eq=False)
class _SamplerState:
    statistics: PopulationStatistics
    candidates: list[_Candidates]
    partition_sizes: Counter[int]

    def __add__(self, other: _SamplerState) -> _SamplerState:
        statistics = self.statistics + other.statistics
        candidates = [
            batch.filter_rows(statistics) if batch.filtered_at < statistics.row_count / _REFILTER_GROWTH else batch
            for batch in self.candidates + other.candidates
        ]
        return _SamplerState(statistics, candidates, self.partition_sizes + other.partition_sizes)


def read_subsample(
    source: PartitionedSource, columns: Sequence[Name], event_id: Sequence[Name], subsample_size: int = sys.maxsize
) -> Sample:
    """Read about `subsample_size` rows, among which the rare values of `columns` are retained.

    A source of up to twice as many rows is read completely, and the sample then has no population.
    """
    state = source.reduce(partial(_start_sampler, columns, event_id, subsample_size), add)
    statistics = state.statistics
    partition_offsets = np.cumsum([0, *(state.partition_sizes[index] for index in range(len(source.partitions)))])
    batches = [batch.filter_rows(statistics) for batch in state.candidates]
    del state
    sampled_indices = np.concatenate(
        [partition_offsets[batch.partition_index] + batch.row_indices for batch in batches]
    )
    rows = concat_batches([(batch.path, batch.rows) for batch in batches])
    del batches
    table = source.make_table(rows, sampled_indices)
    pa.default_memory_pool().release_unused()
    sample = replace(read_sample(table, source.weight, source.role), weight_column=source.weight_column)
    if source.weight_column is None and isinstance(source.weight, str):  # a Dask series, added as a column
        table.names = tuple(name for name in table.names if name != source.weight)
    if not statistics.needs_subsampling:
        return sample

    require_positive_sum(np.array([statistics.weight_sum]), f"{source.role}_weight")
    weight = sample.get_weights()
    probabilities = statistics.compute_inclusion_probabilities(Table(rows, source.role), weight)
    is_weighted = sample.weight is not None
    population = Population(source, statistics, event_id, partition_offsets, sampled_indices, weight, is_weighted)
    expanded_weight = _compute_horvitz_thompson_weights(weight, probabilities, statistics.weight_sum)
    return replace(sample, weight=expanded_weight, population=population)


def reweight_subsample(nominal: Sample, varied: Sample) -> Sample | None:
    """Return the subsample `nominal` with the weights of `varied`, or None unless both are from the same rows.

    Inclusion probabilities depend on the weights, so `varied` holds other rows, whose noise would hide a small change.
    Both samples must be encoded. If `varied` lacks a row of `nominal`, reading its weight takes one pass.
    """
    population = nominal.population
    if population is None or varied.population_size != nominal.population_size:
        return None
    indices = population.sampled_indices
    varied_indices = varied.population.sampled_indices if varied.population else np.arange(varied.table.n_rows)
    _, rows, varied_rows = np.intersect1d(indices, varied_indices, assume_unique=True, return_indices=True)
    pairs = zip(nominal.columns, varied.columns, strict=True)
    is_equal = all(np.array_equal(left[rows], right[varied_rows], equal_nan=True) for left, right in pairs)
    if not is_equal or len(rows) < _MIN_COMMON_FRACTION * len(indices):
        return None
    if varied.population and len(rows) < len(indices):
        select_weights = partial(_select_weights, indices, varied.population.partition_offsets)
        weight = np.concatenate(varied.population.source.reduce(select_weights, add))
    else:
        weight = varied.get_input_weights()[varied_rows]
    probabilities = population.statistics.compute_inclusion_probabilities(nominal.table, population.sampled_weights)
    statistics = replace(population.statistics, weight_sum=varied.compute_population_weight())
    return replace(
        nominal,
        weight=_compute_horvitz_thompson_weights(weight, probabilities, statistics.weight_sum),
        weight_column=varied.weight_column,
        population=replace(population, statistics=statistics, sampled_weights=weight, is_weighted=varied.is_weighted),
    )


def _select_weights(
    indices: NDArray[np.int64], partition_offsets: NDArray[np.int64], batch: SampleBatch
) -> list[Float64Array]:
    """Return the weights of the batch's rows among the sorted `indices`, as a list, so that adding concatenates."""
    start = partition_offsets[batch.partition_index] + batch.first_row
    first, last = np.searchsorted(indices, [start, start + batch.table.n_rows])
    return [batch.get_weights()[indices[first:last] - start]]


def _start_sampler(
    columns: Sequence[Name], event_id: Sequence[Name], subsample_size: int, batch: SampleBatch
) -> _SamplerState:
    row_count = batch.table.n_rows
    candidates = _Candidates(
        batch.path,
        batch.partition_index,
        batch.arrow_table,
        batch.get_weights(),
        batch.compute_uniform_hash(event_id),
        batch.first_row + np.arange(row_count),
    )
    statistics = PopulationStatistics.from_batch(batch, columns, subsample_size)
    return _SamplerState(statistics, [candidates], Counter({batch.partition_index: row_count}))


def _compute_horvitz_thompson_weights(
    weight: Float64Array, probabilities: Float64Array, weight_sum: float
) -> Float64Array:
    """Return `weight / probabilities`, with the rows of probability below 1 rescaled to give `weight_sum` in total."""
    expanded, is_random = weight / probabilities, probabilities < 1
    random_sum = expanded[is_random].sum()
    deficit = weight_sum - expanded.sum()
    if abs(deficit) < _MAX_RESCALING * random_sum:
        expanded[is_random] *= 1 + deficit / random_sum
    return expanded
