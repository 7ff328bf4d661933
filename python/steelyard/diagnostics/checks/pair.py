"""The source and the target of a report, as numeric columns with normalized weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self, cast

import numpy as np

from steelyard._support.jobs import run_in_threads
from steelyard.data.names import Name, describe_missing_column
from steelyard.data.sample import Sample, compute_weight_fractions
from steelyard.data.sampling import RowMask, subsample_rows
from steelyard.data.schema import Feature, MissingValues, learn_schema
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray, iter_row_blocks, take_rows
from steelyard.kernels.weights import summarize
from steelyard.learners.coarsening import CoarseColumn
from steelyard.learners.preprocessing import detect_coarsening_and_events
from steelyard.stats.events import ClusteredColumn, compute_ks_design_effects, sum_by_event

type RowIndex = IntegerArray | RowMask | slice


@dataclass(frozen=True, eq=False)
class SamplePair:
    """Two samples with one column for each feature and no rows of weight zero.

    Each weight array of a complete pair sums to 1. A subset of the rows keeps its weights unchanged.
    """

    features: tuple[Feature, ...]
    source: list[FloatArray]
    target: list[FloatArray]
    weightings: Mapping[str, Float64Array]
    """The source's weights by stage, in order: "before", then "stage1" and "after" if they exist."""
    target_weight: Float64Array
    source_events: IntegerArray | None = None
    target_events: IntegerArray | None = None
    """With `source_events`, the event index of each row. Both are None if all rows are independent."""
    has_proxy_target: bool = False
    """Whether the target consists of the source's rows, weighted to represent an exact target."""
    variance_inflation: float = 1.0
    """The factor by which the fit's sampling error increases the variance of a mismatch after reweighting."""

    @property
    def before(self) -> Float64Array:
        return self.weightings["before"]

    @property
    def after(self) -> Float64Array:
        return self.weightings.get("after", self.before)

    @property
    def tested_stages(self) -> list[str]:
        """The stages of the joint tests and of the search for regions: "before", and "after" if it exists."""
        return [stage for stage in self.weightings if stage != "stage1"]

    @property
    def names(self) -> list[Name]:
        return [feature.name for feature in self.features]

    @property
    def row_counts(self) -> tuple[int, int]:
        return len(self.before), len(self.target_weight)

    @property
    def events(self) -> IntegerArray | None:
        """The event indices of the source's rows, followed by those of the target's."""
        if self.source_events is None or self.target_events is None:
            return None
        return np.concatenate([self.source_events, self.target_events])

    def select_variables(self, names: Sequence[Name]) -> Self:
        """Select the variables in `names`, in that order."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices = [index_by_name[name] for name in names]
        return replace(
            self,
            features=tuple(self.features[index] for index in indices),
            source=[self.source[index] for index in indices],
            target=[self.target[index] for index in indices],
        )

    def select_rows(self, source_rows: RowIndex, target_rows: RowIndex) -> Self:
        return replace(
            self,
            source=[column[source_rows] for column in self.source],
            target=[column[target_rows] for column in self.target],
            weightings={stage: weight[source_rows] for stage, weight in self.weightings.items()},
            target_weight=self.target_weight[target_rows],
            source_events=select_events(self.source_events, source_rows),
            target_events=select_events(self.target_events, target_rows),
        )

    def limit_rows(self, max_rows: int) -> Self:
        """Select a seeded random subsample of at most `max_rows` rows of each sample, in their order."""
        rng = np.random.default_rng(0)
        return self.select_rows(*(subsample_rows(row_count, max_rows, rng) for row_count in self.row_counts))

    def with_ratios(self, ratios: Mapping[str, FloatArray | None]) -> Self:
        """Replace the weightings other than "before" with one for each of `ratios` that is not None."""
        weightings = {"before": self.before}
        for stage, ratio in ratios.items():
            if ratio is None:
                continue
            weight = self.before * ratio
            total = weight.sum()
            if not 0 < total < np.inf:
                raise ValueError(
                    f"ratio times source_weight must have a positive sum, got {total:.6g} times that of source_weight"
                )
            weightings[stage] = weight / total
        return replace(self, weightings=weightings)

    def with_events(self, events: IntegerArray | None) -> Self:
        """Set the event indices, given for the source's rows followed by the target's."""
        if events is None:
            return self
        source_events, target_events = np.split(events, [len(self.before)])
        return replace(self, source_events=source_events, target_events=target_events)

    def with_columns(self, columns: Mapping[Name, FloatArray]) -> Self:
        """Replace the values of some variables, given for the source's rows followed by the target's."""
        source, target = list(self.source), list(self.target)
        for index, name in enumerate(self.names):
            if name in columns:
                source[index], target[index] = np.split(columns[name], [len(self.before)])
        return replace(self, source=source, target=target)

    def pool_column(self, column: int) -> FloatArray:
        """Return the source's values of one variable, followed by the target's."""
        return np.concatenate([self.source[column], self.target[column]])

    def stack_rows(self, n_jobs: int | None = 1) -> FloatArray:
        """Copy the source's rows, followed by the target's, into a column-major matrix."""
        dtype = np.result_type(*{column.dtype for column in (*self.source, *self.target)})
        X = np.empty((sum(self.row_counts), len(self.features)), dtype, order="F")
        source, target = np.split(X, [len(self.before)])
        jobs = [partial(_copy_columns, self.source, source), partial(_copy_columns, self.target, target)]
        run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=source.size)
        return X

    def get_event_columns(self, column: int, stage: str) -> tuple[ClusteredColumn, ClusteredColumn] | None:
        """Return one variable of each sample with its weights and events, or None if all rows are independent."""
        if self.source_events is None or self.target_events is None:
            return None
        return (
            ClusteredColumn(self.source[column], self.weightings[stage], self.source_events),
            ClusteredColumn(self.target[column], self.target_weight, self.target_events),
        )

    def compute_design_effects(self) -> Float64Array:
        """Return both results of `compute_ks_design_effects`, in an array of shape (2, variables, weightings).

        The design effect of the KS distance under the last weighting includes `variance_inflation`.
        """
        effects = np.ones((2, len(self.features), len(self.weightings)))
        for column, (index, stage) in product(range(len(self.features)), enumerate(self.weightings)):
            if event_columns := self.get_event_columns(column, stage):
                effects[:, column, index] = compute_ks_design_effects(*event_columns)
        effects[0, :, -1] *= self.variance_inflation
        return effects

    def has_positive_sums(self) -> bool:
        """Return whether each weighting forms a distribution. A subset of rows with signed weights may not."""
        return all(weight.sum() > 0 for weight in (*self.weightings.values(), self.target_weight))


def _copy_columns(columns: list[FloatArray], destination: FloatArray) -> None:
    for rows in iter_row_blocks(*destination.shape):  # so that a row-major input is read from memory only once
        destination[rows] = take_rows(columns, rows)


def encode_variable(feature: Feature, sample: Sample) -> FloatArray:
    """Return the encoded column of `feature`, or NaN for a spectator that `sample` lacks."""
    table = sample.table
    return feature.encode_column(table) if table.has_column(feature.name) else np.full(table.n_rows, np.nan)


def make_pair(
    source: Sample, target: Sample, names: Sequence[Name], missing: MissingValues, ratios: Mapping[str, FloatArray]
) -> SamplePair:
    """Encode the columns in `names`, drop the rows of weight zero, and add a weighting for each of `ratios`.

    Columns that both samples have already encoded with one schema are reused.
    """
    encoded = {}
    if source.schema == target.schema:
        variables = zip(source.schema.features, source.columns, target.columns, strict=True)
        encoded = dict(zip(source.schema.names, variables, strict=True))
    names_by_samples: dict[tuple[Sample, ...], list[Name]] = {}
    for name in names:
        if name not in encoded:
            samples = tuple(sample for sample in (source, target) if sample.table.has_column(name))
            names_by_samples.setdefault(samples or (source, target), []).append(name)
    for name in missing if isinstance(missing, Mapping) else ():
        if name not in names and name not in encoded:
            raise ValueError(f"missing: {describe_missing_column('the feature list', name, names)}")
    for samples, new_names in names_by_samples.items():
        sentinels = {name: missing.get(name, ()) for name in new_names} if isinstance(missing, Mapping) else missing
        for feature in learn_schema(samples, new_names, sentinels).features:
            encoded[feature.name] = feature, encode_variable(feature, source), encode_variable(feature, target)
    features, source_columns, target_columns = zip(*(encoded[name] for name in names), strict=True)
    pair = SamplePair(
        features,
        list(source_columns),
        list(target_columns),
        {"before": compute_weight_fractions(source)},
        compute_weight_fractions(target),
    )
    pair = pair.select_rows(source.nonzero_rows, target.nonzero_rows)
    return pair.with_ratios({stage: ratio[source.nonzero_rows] for stage, ratio in ratios.items()})


def preprocess_columns(
    pair: SamplePair, names: Sequence[Name], events: IntegerArray | None, n_jobs: int | None
) -> tuple[SamplePair, dict[Name, FloatArray], list[CoarseColumn], IntegerArray | None]:
    """Detect coarsening and events in the columns `names`, and dither the rounded ones, as a fit does.

    Returns
    -------
    pair
        The pair with the dithered values.
    contiguous_columns
        A contiguous copy of each column, for `with_columns`. The pair does not keep these in memory.
    coarse_columns
        The columns that only one sample coarsens.
    events
        `events` if it is not None, or else the events that these columns show.
    """
    selected = pair.select_variables(names)
    X = selected.stack_rows(n_jobs)
    indices = None if events is None else events.astype(np.intp, copy=False)
    coarse_columns, events = detect_coarsening_and_events(X, len(pair.before), selected.features, indices, 0, n_jobs)
    dithered = {coarse.feature.name: X[:, coarse.column].copy() for coarse in coarse_columns}
    return pair.with_columns(dithered), dict(zip(names, X.T, strict=True)), coarse_columns, events


def normalize_weights(weight: FloatArray) -> Float64Array:
    return cast("Float64Array", weight / weight.sum())


def select_events(events: IntegerArray | None, rows: RowIndex) -> IntegerArray | None:
    return None if events is None else events[rows]


def sum_event_squares(values: Float64Array, events: IntegerArray | None) -> float:
    """Sum `values` by event and return the sum of squares: the variance of a statistic with these influences."""
    return float(np.sum(sum_by_event(values, events) ** 2))


def count_effective_events(weight: Float64Array, events: IntegerArray | None) -> float:
    """Return Kish's effective size of the events' weights."""
    return summarize(sum_by_event(weight, events)).ess
