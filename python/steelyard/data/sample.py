"""A table with validated weights and encoded features."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.names import Name, require_distinct_names
from steelyard.data.schema import Schema
from steelyard.data.table import Rows, Table, open_table, require_same_index
from steelyard.kernels.arrays import Float64Array, FloatArray

if TYPE_CHECKING:
    from steelyard.data.population import BatchSums, Population

type Weight = Any
"""An array with one entry per row, a column's name, an expression, one number for every row, or None."""
type Names = Name | Iterable[Name]

_EMPTY_SCHEMA = Schema(())
_OUTLIER_WEIGHT_RATIO = 1e6  # a steeply falling spectrum spans more than this, but not between consecutive weights
_MAX_OUTLIER_FRACTION = 0.01  # of the rows; more rows above such a step are a subpopulation, not outliers
_MAX_OUTLIER_COUNT = 10  # the same limit in a small sample
_MAX_LISTED_OUTLIERS = 5


@dataclass(frozen=True, eq=False)
class Sample:
    """Weighted rows. `read_sample` ensures at least one row, and finite weights with a positive sum."""

    table: Table
    weight: Float64Array | None = None
    """None for an unweighted sample. In a subsample, each weight is divided by its row's inclusion probability."""
    weight_column: str | None = None
    population: Population | None = field(default=None, kw_only=True)
    """The rows from which these were subsampled, or None if these are all the rows."""
    schema: Schema = field(default=_EMPTY_SCHEMA, kw_only=True)
    """The features that `Schema.encode_sample` has encoded."""
    columns: list[FloatArray] = field(default_factory=list, kw_only=True)
    """One encoded column for each feature of `schema`, with every row in input order."""
    unknown_mask: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    """A mask of the rows that hold a value with no learned ratio, or None if there is no such row."""

    @cached_property
    def nonzero_rows(self) -> NDArray[np.bool_] | slice:
        """An index that selects the rows of nonzero weight."""
        return slice(None) if self.weight is None or self.weight.all() else self.weight != 0

    @property
    def population_size(self) -> int:
        """The row count before subsampling."""
        return self.population.statistics.row_count if self.population else self.table.n_rows

    @property
    def is_weighted(self) -> bool:
        """Whether the input has weights. Those that subsampling introduces do not count."""
        return self.population.is_weighted if self.population else self.weight is not None

    def list_weight_columns(self) -> Sequence[Name]:
        """Return the columns that the weights read or equal."""
        return list_weight_columns(self.table, self.weight_column or self.weight)

    def get_weights(self) -> Float64Array:
        """Return `weight`, or read-only ones for an unweighted sample."""
        return np.broadcast_to(1.0, self.table.n_rows) if self.weight is None else self.weight

    def get_input_weights(self) -> Float64Array:
        """Return the weights of the input, not divided by inclusion probabilities."""
        return self.population.sampled_weights if self.population else self.get_weights()

    def compute_population_weight(self) -> float:
        """Return the sum of the weights before subsampling."""
        if self.population:
            return self.population.statistics.weight_sum
        return float(self.get_weights()[self.nonzero_rows].sum())

    def add_unsampled_sums(self, sums: Sequence[Any], function: BatchSums, key: Hashable = None) -> list[Any]:
        """Add to `sums` those of `function` over the rows that subsampling excluded, which takes one pass if any."""
        if self.population is None:
            return list(sums)
        return add_elementwise(sums, self.population.sum_unsampled_rows(function, key))

    def require_known_values(self) -> None:
        """Raise `ValueError` for a value with no learned ratio, or too many unseen categories, at nonzero weight."""
        if self.population is None:  # a subsample overrepresents rare values
            self.schema.screen_pooled_rows(self.table, self.columns, self.weight, strict=True)
        if self.unknown_mask is not None and (is_refused := self.unknown_mask & (self.get_weights() != 0)).any():
            raise ValueError(self.schema.describe_unknown(self.table, int(np.argmax(is_refused))))


def add_elementwise(left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    """Add two sequences element by element, and likewise any lists within them."""
    pairs = zip(left, right, strict=True)
    return [add_elementwise(a, b) if isinstance(a, list) else a + b for a, b in pairs]


def find_event_rows(sample: Sample) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
    """Return one row of each event, and the event index of each row, or None unless the rows are objects.

    Both count only the rows whose weight is not zero. An event is represented by its row of the largest weight, which
    in a subsample is the one with the lowest inclusion probability.
    """
    if (events := sample.table.event_ids) is None:
        return None
    event_indices = np.unique(events[sample.nonzero_rows], return_inverse=True)[1]
    order = np.lexsort((-np.abs(sample.get_weights()[sample.nonzero_rows]), event_indices))
    return order[np.diff(event_indices[order], prepend=-1) > 0], event_indices


def read_sample(
    rows: Rows, weight: Weight, role: str, columns: Collection[Name] = (), optional_columns: Collection[Name] = ()
) -> Sample:
    """Validate a sample. Error messages name it `role`, and its weights `<role>_weight`.

    A dataset supplies its default weight, and reads `columns`, and the `optional_columns` that it has, in the same pass
    over its files.
    """
    if isinstance(rows, Sample) and weight is None:
        return rows
    table = rows.table if isinstance(rows, Sample) else open_table(rows, role, [*columns, *optional_columns])
    if table.dataset is not None:
        weight = table.dataset.weight if weight is None else weight
        columns = [*columns, *filter(table.has_column, optional_columns)]
        table.load_columns([*columns, *([weight] if isinstance(weight, str) else [])])
    if table.n_rows == 0:
        raise ValueError(f"{role} has no rows")
    if weight is None:
        return Sample(table)
    argument = f"{role}_weight"
    if isinstance(weight, Integral) and weight != 1 and weight in table.names:  # 1 means unweighted
        raise ValueError(
            f"{argument}={weight} could be a column's index or one weight for every row; "
            f"pass the column's values, as in {role}[:, {weight}], or a float"
        )
    values = np.ascontiguousarray(read_weight(table, weight, argument), np.float64)
    require_positive_sum(values, argument)
    return Sample(table, values, weight if isinstance(weight, str) else None)


def read_weight(table: Table, weight: Weight, argument: str) -> FloatArray:
    """Return one finite weight for each row of `table`. `argument` is the name in error messages."""
    values = table.get_weights(weight, argument)
    require_same_index(table, weight, argument)
    if isinstance(weight, str):
        argument = f"{argument} (column {weight!r})"
    if len(values) != table.n_rows:
        raise ValueError(f"{argument} must have {table.n_rows} entries, one per row of {table.role}, got {len(values)}")
    finite = np.isfinite(values)
    if not finite.all():
        row = np.argmin(finite)
        raise ValueError(f"{argument} must be finite, got {values[row]} in row {table.get_row_number(row)}")
    return values


def require_positive_sum(weight: Float64Array, argument: str) -> None:
    """Raise `ValueError` unless `weight` has a finite, positive sum. Its elements must be finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(weight.sum())
    largest = max(weight.max(), -weight.min())
    if not np.isfinite(total):
        raise ValueError(f"{argument} must have a sum that float64 can hold, got weights of up to {largest:.3g}")
    if not total > 1e-12 * largest:  # a smaller sum is rounding error
        _check_weight_outliers(weight, argument)
        raise ValueError(
            f"{argument} must have a positive sum, got {total:.6g}; "
            f"the first weight that is not positive is in row {np.argmax(weight <= 0)}"
        )


def require_no_outlier_weights(sample: Sample) -> None:
    """Raise `ValueError` if a few weights are so much larger than the others that they would dominate a fit."""
    if sample.weight is not None:
        column = f" (column {sample.weight_column!r})" if sample.weight_column else ""
        _check_weight_outliers(sample.weight, f"{sample.table.role}_weight{column}")


def _check_weight_outliers(weight: Float64Array, argument: str) -> None:
    magnitudes = np.abs(weight[weight != 0])
    max_count = min(max(_MAX_OUTLIER_COUNT, int(_MAX_OUTLIER_FRACTION * len(magnitudes))), len(magnitudes) // 4)
    if not max_count:
        return
    largest = np.sort(np.partition(magnitudes, -max_count - 1)[-max_count - 1 :])
    steps = np.flatnonzero(largest[1:] / _OUTLIER_WEIGHT_RATIO > largest[:-1])
    if len(steps):
        max_inlier = largest[steps[0]]
        rows = np.flatnonzero(np.abs(weight) > max_inlier)
        listing = ", ".join(f"{weight[row]:.3g} in row {row}" for row in rows[:_MAX_LISTED_OUTLIERS])
        suffix = ", ..." if len(rows) > _MAX_LISTED_OUTLIERS else ""
        raise ValueError(
            f"{argument} has {listing}{suffix}, where no other weight exceeds {max_inlier:.4g} in size; "
            "the other rows would have no effect, so correct these weights or drop their rows"
        )


def list_weight_columns(table: Table, weight: Weight) -> Sequence[Name]:
    """Return the columns of `table` that `weight` reads, or that equal its values."""
    if isinstance(weight, str):
        return table.list_input_columns(weight)
    if weight is None or isinstance(weight, Real):
        return []
    return table.find_matching_columns(read_weight(table, weight, "weights"))


def to_names(names: Names, argument: str) -> tuple[Name, ...]:
    """Convert one name or several to a tuple of distinct `str` and `int`."""
    name_list = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in name_list:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise TypeError(f"{argument} must be column names or indices, got {name!r}")
    if not name_list:
        raise ValueError(f"{argument} names no column")
    require_distinct_names(name_list, argument)
    return tuple(str(name) if isinstance(name, str) else int(name) for name in name_list)


def compute_weight_fractions(sample: Sample) -> Float64Array:
    """Return the weights scaled to a sum of 1, so that their squares neither overflow nor underflow."""
    if sample.weight is None:
        return np.full(sample.table.n_rows, 1 / sample.table.n_rows)
    return sample.weight / float(sample.weight.sum())
