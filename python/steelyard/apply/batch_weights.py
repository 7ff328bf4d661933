"""Computation of the output table of each batch, for `apply` and for the weight files of a card."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard._support.runtime import get_thread_count
from steelyard.data.columns import to_numeric_column
from steelyard.data.schema import to_column_list
from steelyard.data.table import Table
from steelyard.io.base import TableFile, add_path_to_errors
from steelyard.io.selection import MAX_CONCURRENT_BATCHES, Batch, ColumnSelection, map_ordered, prefetch_tasks
from steelyard.kernels.arrays import Float64Array
from steelyard.model.event_weights import ObjectCombination, choose_model_event_rule
from steelyard.model.predict import Prediction, RatioModel, UnknownPolicy, count_outside_rows, is_outside_range

REPLICA_PREFIX = "weight_replica_"
_VARIATION_PREFIX = "weight_"
_RESERVED_COLUMNS = ("ratio", "weight", "selected", "kind")

type WeightColumns = dict[str, Float64Array]
"""Output columns by name. Each name starts with "ratio" or "weight"."""
type RowCounts = Counter[str]
"""Numbers of rows, by their field of `ApplyResult`."""


class BatchResult(NamedTuple):
    file: TableFile
    table: pa.Table
    counts: RowCounts


class EmptyRowError(Exception):
    """A text file has an empty row, and the job has no column `selected` to mark it.

    The caller starts again with `has_selected`. That is rare, and cheaper than scanning every text file beforehand.
    """


@dataclass(frozen=True)
class WeightJob:
    """The model and the options with which a worker converts input files to output tables."""

    selection: ColumnSelection
    model: RatioModel
    kind: str
    prior: str | None
    has_selected: bool
    """Whether the output has the column `selected`."""
    has_dataset: bool
    """Whether the output has the column `dataset`."""
    replicas: bool
    variations: Mapping[str, str | None]
    """For each variation to write, the column that holds its scaled prior, or None if it has the nominal prior."""
    normalize: str | None = "auto"
    unknown: UnknownPolicy = "error"
    object_combination: ObjectCombination | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The description of the weights that an output file stores."""
        metadata = {}
        if self.model.n_z or self.kind != "joint":
            metadata["kind"] = self.kind
        if self.model.metadata.get_base_kind(self.kind) == "custom":
            metadata["note"] = "not a density ratio"
        return metadata

    def compute_results(self, files: Sequence[TableFile], n_jobs: int | None) -> Generator[BatchResult]:
        """Yield one or more results for each file, in order."""
        n_threads = get_thread_count(n_jobs)
        with closing(self.selection.decode_batches(files)) as batch_tasks:
            first_tasks = list(islice(batch_tasks, 2))
            # Concurrent batches also overlap with reading and writing, which threads within a batch would wait for.
            concurrency = min(n_threads, MAX_CONCURRENT_BATCHES) if len(first_tasks) > 1 else 1

            def run_task(make_batch: Callable[[], Batch]) -> BatchResult:
                return self.compute_result(make_batch(), n_threads // concurrency)

            with closing(prefetch_tasks(batch_tasks, concurrency)) as other_tasks:
                yield from map_ordered(
                    (partial(run_task, task) for task in chain(first_tasks, other_tasks)), concurrency
                )

    def compute_result(self, batch: Batch, n_jobs: int) -> BatchResult:
        """Return the output table of a batch, with one row for each entry."""
        if batch.entry_mask is not None and not self.has_selected:
            raise EmptyRowError
        is_selected = np.ones(batch.entry_count, bool) if batch.entry_mask is None else batch.entry_mask
        columns: dict[str, Any] = {}
        with add_path_to_errors(batch.path):
            table = Table(batch.rows, "input", batch.row_numbers)
            weights, counts = self.compute_output_columns(table, n_jobs)
            if batch.object_offsets is not None:
                columns |= self._combine_objects(weights, batch, table, is_selected, n_jobs)
                counts["objects"] = table.n_rows
            else:
                columns |= _fill_cut_rows(weights, batch)
        if self.has_selected:
            columns["selected"] = is_selected
        if self.has_dataset:
            columns["dataset"] = pa.repeat(batch.file.options.dataset_name, batch.entry_count)
        input_names = batch.keep_columns.column_names
        reserved_names = {*_RESERVED_COLUMNS, *weights}
        for input_name in input_names:
            name = input_name
            while name in reserved_names or name in columns or (name != input_name and name in input_names):
                name = f"input_{name}"
            columns[name] = batch.keep_columns[input_name]
        counts.update(rows=batch.entry_count, selected=int(np.count_nonzero(is_selected)))
        return BatchResult(batch.file, pa.table(columns), counts)

    def compute_output_columns(self, table: Table, n_jobs: int) -> tuple[WeightColumns, RowCounts]:
        """Return all weight columns of the output for the rows that pass the cut, and the counts of unusual rows."""
        columns, prediction = self._predict_columns(table, n_jobs)
        counts = Counter(outside=count_outside_rows(self.model, prediction.columns, n_jobs=n_jobs))
        if (max_ratio := self.model.get_ratio_spec(self.kind).max_ratio) is not None:
            counts["capped"] = int(np.count_nonzero(columns["ratio"] >= max_ratio))
        if prediction.is_unknown is not None:
            counts["unknown"] = int(np.count_nonzero(prediction.is_unknown))
        return columns, counts

    def compute_kind_columns(self, table: Table, n_jobs: int) -> WeightColumns:
        """Return `ratio`, `weight` and the weights of any variations and replicas, of `kind` alone."""
        columns, _ = self._predict_columns(table, n_jobs)
        return columns

    def _predict_columns(self, table: Table, n_jobs: int) -> tuple[WeightColumns, Prediction]:
        prediction = Prediction(
            self.model,
            table,
            self.prior,
            kind=self.kind,
            normalize=self.normalize,
            unknown=self.unknown,
            n_jobs=n_jobs,
            variation_priors={name: table.get_numbers(column) for name, column in self.variations.items() if column},
        )
        if self.variations:
            ratios, *varied_ratios = prediction.compute_ratios(variations=(None, *self.variations)).T
        else:
            ratios, varied_ratios = prediction.compute_ratios(), []
        columns = {"ratio": ratios, "weight": prediction.compute_weights(ratios)}
        for name, values in zip(self.variations, varied_ratios, strict=True):
            columns[_VARIATION_PREFIX + name] = prediction.compute_weights(values, variation=name, out=values)
        if self.replicas:
            replicas = prediction.compute_ratios(replicas=True)
            prediction.compute_weights(replicas, out=replicas)
            columns |= {f"{REPLICA_PREFIX}{index}": weights for index, weights in enumerate(replicas.T)}
        return columns, prediction

    def _predict_events(self, batch: Batch, n_jobs: int) -> WeightColumns:
        """Return the columns of every event, including those with no object, with a prior of 1.

        Nothing was learned outside the training range, such as at a multiplicity of 0, so the factor there is 1.
        """
        events = Table(pa.table(batch.entry_columns), "input")
        job = replace(self, prior=None, variations=dict.fromkeys(self.variations), unknown="one")
        columns, prediction = job._predict_columns(events, n_jobs)
        features = self.model.get_features(self.kind)
        is_unlearned = np.any(
            list(map(is_outside_range, features, to_column_list(prediction.columns), strict=False)), axis=0
        )
        if prediction.is_unknown is not None:
            is_unlearned |= prediction.is_unknown
        return {name: np.where(is_unlearned, 1.0, column) for name, column in columns.items()}

    def _combine_objects(
        self, weights: WeightColumns, batch: Batch, table: Table, is_selected: NDArray[np.bool_], n_jobs: int
    ) -> dict[str, Any]:
        """Return a column for each event from the objects' `weights`, and lists of those, such as Muon_ratio."""
        rule = choose_model_event_rule(
            self.model, self.kind, self.normalize, self.object_combination, batch.entry_columns
        )
        if rule.combination == "none":
            return _make_list_columns(weights, batch)
        event_indices = np.asarray(batch.row_numbers) - batch.first_entry
        if rule.event_kind:
            event_job = replace(self, kind=rule.event_kind, normalize=rule.event_normalize)
            event_level_by_object = event_job.compute_kind_columns(table, n_jobs)
            event_level_by_event = event_job._predict_events(batch, n_jobs)

        def combine_factors(name: str, object_prior: Float64Array | float) -> Float64Array:
            factors = weights[name] / object_prior
            if not rule.event_kind:
                return rule.combine_factors(factors, event_indices, batch.entry_count)
            nominal_name = name.partition("@")[0]  # a tempered column, such as weight@2, has the nominal event factor
            event_level_factors = event_level_by_object[nominal_name] / object_prior
            return rule.combine_factors(
                factors, event_indices, batch.entry_count, event_level_factors, event_level_by_event[nominal_name]
            )

        @cache
        def read_priors(variation: str | None) -> tuple[Float64Array, Float64Array] | None:
            """Return the multiplier of each event's factor and the divisor of each object's weight."""
            if (prior := self._read_event_prior(batch, is_selected, variation)) is None:
                return None
            object_prior = np.where(prior == 0, 1.0, prior)[event_indices]
            if rule.event_kind:
                object_counts = np.bincount(event_indices, minlength=batch.entry_count)
                prior = np.where(object_counts, prior * rule.get_event_scale(self.model, variation), prior)
            return prior, object_prior

        variation_by_column = {_VARIATION_PREFIX + name: name for name in self.variations}
        columns, object_columns = {}, {}
        for name in weights:
            priors = read_priors(variation_by_column.get(name))
            if name.startswith("ratio"):
                columns[name] = np.where(is_selected, combine_factors(name, 1.0), np.nan)
            elif priors is not None:
                event_prior, object_prior = priors
                columns[name] = event_prior * combine_factors(name, object_prior)
            if priors is None or name in ("ratio", "weight", *variation_by_column):
                object_columns[name] = weights[name]
        return columns | _make_list_columns(object_columns, batch)

    def _read_event_prior(
        self, batch: Batch, is_selected: NDArray[np.bool_], variation: str | None
    ) -> Float64Array | None:
        """Return each event's scaled prior, which is 0 unless it is selected, or None if the prior is per object."""
        column, factor = self.prior, batch.file.options.weight_factor
        if variation is not None and self.variations[variation]:
            column, factor = self.variations[variation], 1.0
        if column is None:
            return is_selected.astype(np.float64)
        if column not in batch.entry_columns:
            return None
        unscaled = to_numeric_column(batch.entry_columns[column], f"the weight {column!r}")
        prior = np.where(is_selected, np.multiply(factor, unscaled, dtype=np.float64), 0.0)
        if not np.isfinite(prior).all():  # an event with no object has not been checked yet
            index = np.argmin(np.isfinite(prior))
            raise ValueError(f"prior must be finite, got {prior[index]} in row {batch.first_entry + index}")
        return prior


def _make_list_columns(weights: WeightColumns, batch: Batch) -> dict[str, pa.ListArray]:
    prefix = re.sub(r"\W+", "_", str(batch.file.options.objects)).strip("_")
    offsets = pa.array(batch.object_offsets, pa.int32())
    return {
        f"{prefix}_{name}": pa.ListArray.from_arrays(offsets, column)
        for name, column in _fill_cut_rows(weights, batch).items()
    }


def _fill_cut_rows(weights: Mapping[str, Float64Array], batch: Batch) -> WeightColumns:
    """Insert the rows that fail the cut, with ratio NaN and weight 0."""
    return {
        name: batch.scatter_rows(column, 0.0 if name.startswith("weight") else np.nan)
        for name, column in weights.items()
    }
