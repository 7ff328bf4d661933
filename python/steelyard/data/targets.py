"""Targets that have no rows: counts by cell, or fractions and means by column."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from inspect import signature
from typing import Any, Literal

import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series

from steelyard.data.columns import CategoricalColumn, is_null, to_column
from steelyard.data.counts import (
    SUM_TOLERANCE,
    compute_rounding_error,
    get_decimal_mark,
    load_labels,
    parse_number,
    unify_labels,
)
from steelyard.data.names import Name
from steelyard.data.sample import (
    Names,
    Weight,
    list_weight_columns,
    read_sample,
    read_weight,
    require_positive_sum,
    to_names,
)
from steelyard.data.table import Rows, Table
from steelyard.kernels.arrays import Float64Array

type BinPosition = Literal["center", "lower"]

_EQUAL_TOTAL_TOLERANCE = 0.005  # relative; two margins whose sums agree so closely are counts
OTHER_BIN = "(other)"
"""The label of the flow bin of a histogram's axis of strings."""


class Totals:
    """A target that is known exactly, with one row for each cell: a census table, or a pile-up profile.

    A cell that is not listed has a count of 0, and the counts of equal rows are added.

    Parameters
    ----------
    rows
        Any table; a level of a pandas index is a column if the source has one of that name. A column holds text,
        values that the source has, or bands such as "18-34", "35+" and the intervals of `pandas.cut`. Two columns
        NAME_low and NAME_high give the bins low <= NAME < high.
    count
        An array, a column or an expression, never negative. Fractions will do, or a column of percentages ("40.0%").
    columns
        The columns that identify a cell; by default, all but the count.
    bin_position
        Whether the numbers in `columns` are the centers or the lower edges of bins. By default they are values.

    Attributes
    ----------
    names
        The features that the cells are defined in.
    count
        Each row's count.

    See Also
    --------
    Margins : A target that is known one column at a time.

    Examples
    --------
    >>> import steelyard as sy
    >>> survey = {"age": [22, 31, 33, 60]}
    >>> census = sy.Totals({"age": ["18-34", "35+"], "people": [300, 700]}, "people")
    >>> sy.Reweighter().fit(survey, census).source_weights(normalize="target").round()
    array([100., 100., 100., 700.])
    """

    def __init__(
        self, rows: Rows, count: Weight, columns: Names | None = None, *, bin_position: BinPosition | None = None
    ) -> None:
        if count is None:
            raise TypeError("count must be an array, a column or an expression, got None")
        if bin_position not in (None, "center", "lower"):
            raise ValueError(f"bin_position must be 'center', 'lower' or None, got {bin_position!r}")
        rows, self._index_names = _prepare_rows(rows)
        self.table = read_sample(rows, 1.0, "target").table
        if self.table.dataset is not None and self.table is not rows:
            load_labels(self.table, count)
        self.decimal_mark = get_decimal_mark(self.table)
        self.count = _read_count(self.table, count)
        require_positive_sum(self.count, "count")
        if self.count.min() < 0:
            raise ValueError(f"count must not be negative, got {self.count.min():g} in row {self.count.argmin()}")
        count_columns = list_weight_columns(self.table, count if isinstance(count, str) else self.count)
        key_columns = [name for name in self.table.names if name not in count_columns]
        columns = to_names(key_columns if columns is None else columns, "columns")
        stems = {name.removesuffix("_low") for name in columns if isinstance(name, str) and name.endswith("_low")}
        self._edges = {stem: (f"{stem}_low", f"{stem}_high") for stem in stems if f"{stem}_high" in columns}
        stem_by_column: dict[Name, Name] = {edge: stem for stem, pair in self._edges.items() for edge in pair}
        self.names = tuple(dict.fromkeys(stem_by_column.get(name, name) for name in columns))
        self.keys = {column: stem_by_column.get(column, column) for column in key_columns}
        """Each column that could mark a sum row, with its name in the source."""
        self.bin_positions = dict.fromkeys(self.names, bin_position) if bin_position else {}

    def select_keys(self, source_names: Sequence[Name]) -> Totals:
        """Return a copy without the index levels that are not in `source_names`, unless there is no other key."""
        selected = copy(self)
        names = tuple(name for name in self.names if name in source_names or name not in self._index_names)
        selected.names = names or self.names
        return selected

    def get_edges(self, name: Name) -> tuple[Float64Array, Float64Array] | None:
        """Return each cell's low and high edge, if `name` is given as two columns."""
        if str(name) not in self._edges:
            return None
        low, high = (np.asarray(self.table.get_numbers(edge), np.float64) for edge in self._edges[str(name)])
        return low, high

    @property
    def total(self) -> float:
        """The sum of the counts."""
        return float(self.count.sum())

    def __repr__(self) -> str:
        return f"Totals({len(self.count):,} cells of {list(self.names)}, total {self.total:.6g})"


class GroupedSample(Totals):
    """A weighted sample with one row for each cell. Unlike other `Totals`, its counts have a sampling error."""

    @property
    def has_integer_counts(self) -> bool:
        return np.array_equal(self.count, self.count.round())

    @property
    def observation_counts(self) -> Float64Array:
        """For each row, its weight if all weights are integers, and otherwise 1, as in any weighted sample."""
        return self.count if self.has_integer_counts else np.sign(self.count)

    @property
    def variances(self) -> Float64Array:
        """The variance of each row's count."""
        return np.asarray(self.count**2 / self.observation_counts.clip(1))

    def __repr__(self) -> str:
        return f"{self.observation_counts.sum():,.0f} observations in {len(self.count):,} cells of {list(self.names)}"


@dataclass(frozen=True, eq=False)
class CategoricalMargin:
    """The fractions of a column's values. The remainder to 1, beyond rounding, belongs to the unlisted values."""

    table: Table
    """One column, with the listed values."""
    fractions: Float64Array
    rounding_error: float
    """A bound on the effect of rounding on the sum of `fractions`."""
    total: float | None
    """The sum of the numbers, if they were counts or percentages with no percent sign."""
    is_ambiguous: bool = False
    """Whether the numbers could be faulty or incomplete percentages as well as counts."""


class Margins:
    """A target that is known one column at a time.

    The source is raked: its weights change as little as possible, in relative entropy, until every margin holds (Deming
    and Stephan 1940). A row with a missing value is left out of that margin, unless the margin lists None.

    Parameters
    ----------
    margins
        A margin for each column or expression, such as `{"sex": {"f": 0.51, "m": 0.49}, "age >= 65": 0.19}`. A mapping
        has the fractions, percentages or counts of the column's values or bands. If fractions sum to less than 1, the
        remainder belongs to the unlisted values. A number is the column's mean.

    Attributes
    ----------
    names
        The columns and expressions.
    total
        The size of the population if a margin has counts, and otherwise None.

    See Also
    --------
    Totals : A target that is known in each cell of several columns.

    Examples
    --------
    >>> import steelyard as sy
    >>> survey = {"sex": ["f", "f", "m", "m"], "age": [30, 60, 30, 60]}
    >>> margins = sy.Margins({"sex": {"f": 600, "m": 400}, "age": 52.5})
    >>> sy.Reweighter().fit(survey, margins).source_weights(normalize="target").round()
    array([150., 450., 100., 300.])
    """

    def __init__(self, margins: Mapping[Any, Any]) -> None:
        if not isinstance(margins, Mapping) or not margins:
            raise TypeError(f"margins must be a dict of fractions or means by column, got {margins!r}")
        self.margins: dict[Name, CategoricalMargin | float] = {
            name: _read_margin(name, entry) if hasattr(entry, "items") else parse_number(entry, f"the mean of {name!r}")
            for name, entry in margins.items()
        }
        self.names = tuple(self.margins)
        self.total = _find_population(self.margins)
        self.decimal_mark: str | None = None
        """The decimal mark of the bands, if they come from a file whose options state it."""

    def __repr__(self) -> str:
        return f"Margins of {list(self.names)}"


type ExactTarget = Totals | Margins


def is_exact_target(target: Any) -> bool:
    """Return whether `target` is `Totals`, `Margins` or a histogram, and not rows."""
    return isinstance(target, Totals | Margins) or _is_histogram(target)


def to_exact_target(target: Any, features: Sequence[Name] | None, columns: Sequence[Name]) -> ExactTarget:
    """Convert a histogram to `Totals`, with its axes matched to the `features`, or else to the source's `columns`."""
    if isinstance(target, Totals):
        return target.select_keys([*columns, *(features or ())])
    if isinstance(target, Margins):
        return target
    if target.kind != "COUNT":
        raise ValueError(f"target must be a histogram of counts, got one of kind {target.kind}")
    names = _match_axes(target.axes, features, columns)
    # Flow bins are not part of the protocol, but the libraries that have them agree on the keyword.
    counts = np.asarray(target.values(**({"flow": True} if "flow" in signature(target.values).parameters else {})))
    bin_indices = np.indices(counts.shape).reshape(counts.ndim, -1)
    cells: dict[Name, Any] = {}
    for name, axis, size, indices in zip(names, target.axes, counts.shape, bin_indices, strict=True):
        cells |= {column: values[indices] for column, values in _tabulate_axis(axis, name, size).items()}
    totals = Totals(cells, 1.0, list(cells))
    totals.count = _read_count(totals.table, counts.ravel())  # signed weights or a subtraction can make it negative
    require_positive_sum(totals.count, "count")
    totals.keys = {}
    # An integer axis truncates the values that fill it.
    pairs = zip(names, target.axes, strict=True)
    totals.bin_positions = {name: "lower" for name, axis in pairs if getattr(axis.traits, "ordered", False)}
    return totals


def _prepare_rows(rows: Rows) -> tuple[Rows, list[Name]]:
    """Return the rows with labels of one type, and the names of the pandas index levels that were made columns."""
    if isinstance(rows, dict):
        return {name: unify_labels(values) for name, values in rows.items()}, []
    if not (is_pandas_dataframe(rows) or is_pandas_series(rows)):
        return rows, []
    frame = rows.to_frame() if is_pandas_series(rows) else rows.copy(deep=False)
    index_names = []
    for level, name in reversed(list(enumerate(frame.index.names))):
        keys = frame.index.get_level_values(level)
        if name not in frame.columns and (name is not None or keys.dtype.kind not in "iu"):
            index_names.append(f"level_{level}" if name is None else name)
            frame.insert(0, index_names[-1], keys)
    return frame.apply(unify_labels), index_names


def _read_count(table: Table, count: Weight) -> Float64Array:
    """Return the counts, with percentages as fractions."""
    column = table.get_column(count) if isinstance(count, str) else None
    if isinstance(count, list | tuple):
        column = to_column(count, "count")
    if not isinstance(column, CategoricalColumn):
        return np.asarray(read_weight(table, count, "count"), np.float64)
    # Digits are parsed last, so that an error names a cell such as "<5".
    numbers = {text: parse_number(text, "count") for text in sorted(column.values, key=str.isdecimal)}
    percentages = map(numbers.get, column.values)
    fractions = np.asarray(read_weight(table, np.array([*percentages, np.nan])[column.codes], "count"), np.float64)
    if abs(fractions.sum() - 1) > max(SUM_TOLERANCE, compute_rounding_error(fractions, 1)):
        raise ValueError(
            f"the percentages in count must sum to 100%, got {100 * fractions.sum():.4g}%; "
            "list every cell, and no row that is a total"
        )
    return fractions


def _read_margin(name: Name, entries: Any) -> CategoricalMargin:
    values = [None if is_null(value) or value == "" else value for value, _ in entries.items()]
    numbers = np.array([parse_number(number, f"the fraction of {name}={value}") for value, number in entries.items()])
    table = Table({name: np.fromiter(unify_labels(values), object)}, "target")
    error = ValueError(
        f"the margin of {name!r} must be counts, or fractions that sum to 1, got {dict(entries.items())}"
    )
    total = float(numbers.sum())
    if not total > 0 or numbers.min() < 0:
        raise error
    rounding_error = compute_rounding_error(numbers, 1)
    if total - 1 <= max(SUM_TOLERANCE, rounding_error):
        return CategoricalMargin(table, numbers, rounding_error, None)
    if numbers.max() < 1 or any(isinstance(number, str) for _, number in entries.items()):
        raise error
    rounding_error = compute_rounding_error(numbers, 100) / 100
    if abs(total / 100 - 1) <= max(SUM_TOLERANCE, rounding_error):
        return CategoricalMargin(table, numbers / 100, rounding_error, total)
    is_integer = np.array_equal(numbers, numbers.round())
    return CategoricalMargin(table, numbers / total, 0.0, total, is_ambiguous=total < (100 if is_integer else 200))


def _find_population(margins: Mapping[Name, CategoricalMargin | float]) -> float | None:
    """Return the total on which the margins of counts agree. Beside larger counts, a sum of 100 is percentages."""
    listed = {name: margin for name, margin in margins.items() if isinstance(margin, CategoricalMargin)}
    totals = {name: margin.total for name, margin in listed.items() if margin.total}
    counts = {name: total for name, total in totals.items() if not listed[name].rounding_error}
    if max(counts.values(), default=0) > 100:
        totals = counts
    if totals and min(totals.values()) < max(totals.values()) * (1 - 2 * SUM_TOLERANCE):
        listing = ", ".join(f"{total:,.10g} for {name!r}" for name, total in totals.items())
        raise ValueError(
            f"margins of counts must have the same total, got {listing}; "
            "look for an omitted value or a row that is a total, or give all but one margin as fractions"
        )
    for name, total in counts.items():
        if listed[name].is_ambiguous and np.isclose([*counts.values()], total, _EQUAL_TOTAL_TOLERANCE).sum() < 2:
            raise ValueError(
                f"the margin of {name!r} sums to {total:g}, so it could be percentages that do not sum to 100, or the "
                "counts of a whole population. Write percentages as '40%' or 0.4, which leaves the remainder to the "
                f"values that are not listed; for counts, divide them by {total:g} or give them as Totals"
            )
    return next(iter(totals.values()), None)


def _is_histogram(target: Any) -> bool:
    """Test for the plotting protocol of UHI, which boost-histogram, hist and uproot follow."""
    return callable(getattr(type(target), "variances", None)) and hasattr(target, "axes")


def _match_axes(axes: Sequence[Any], features: Sequence[Name] | None, columns: Sequence[Name]) -> list[Name]:
    """Return a column name for each axis: by its name or label, and for the remaining axes by position."""
    aliases = [_get_axis_names(axis) for axis in axes]
    unmatched = list(features or columns)
    matches: dict[int, Name] = {}
    for axis_names in zip(*aliases, strict=True):  # all names, and then all labels
        for index, axis_name in enumerate(axis_names):
            equal = [name for name in unmatched if str(name).casefold() == axis_name.casefold()]
            if equal and index not in matches:
                matches[index] = axis_name if axis_name in equal else equal[0]
                unmatched.remove(matches[index])
    remaining = [index for index in range(len(axes)) if index not in matches]
    if features and not unmatched:  # the other axes are summed over
        unmatched = [f"axis {index}" for index in remaining]
    if len(unmatched) != len(remaining) and (features or remaining):
        raise ValueError(
            f"the histogram's axes are named {[names[0] for names in aliases]}, so features must list a column for "
            f"each of them, in order; got {list(features or columns)}"
        )
    matches |= zip(remaining, unmatched, strict=False)
    return [matches[index] for index in range(len(axes))]


def _get_axis_names(axis: Any) -> tuple[str, str]:
    """Return the name and the label. uproot writes the name of a `hist` axis as its title."""
    if hasattr(axis, "member"):
        return str(axis.member("fName")), str(axis.member("fTitle"))
    return str(getattr(axis, "name", "")), str(getattr(axis, "label", ""))


def _tabulate_axis(axis: Any, name: Name, size: int) -> dict[Name, Any]:
    """Return an axis as columns of `Totals`, with a row for each of `size` bins, flow included."""
    n_under = int(size - len(axis) == 2 or (size > len(axis) and getattr(axis.traits, "underflow", False)))
    n_over = size - len(axis) - n_under
    bins = list(axis)
    if not axis.traits.discrete:
        edges = [low for low, _ in bins] + [bins[-1][1]]
    elif getattr(axis.traits, "ordered", False) and size > len(axis):  # integers, with those beyond them in flow
        edges = [*bins, bins[-1] + 1]
    else:
        other = OTHER_BIN if isinstance(bins[0], str) else np.inf
        return {name: np.array([other] * n_under + bins + [other] * n_over)}
    bounds = np.array([-np.inf] * n_under + edges + [np.inf] * n_over, np.float64)
    return {f"{name}_low": bounds[:-1], f"{name}_high": bounds[1:]}
