"""The features of a fit: the properties of each training column, and the encoding of any table as the same numbers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steelyard.data.categories import (
    MAX_CATEGORIES,
    MIN_LEARNED_ROWS,
    ValueCounts,
    choose_categories,
    describe_misread_strings,
    normalize_spelling,
)
from steelyard.data.columns import CategoricalColumn, ColumnType
from steelyard.data.names import Name, describe_missing_column
from steelyard.data.precision import Rounding, is_sentinel, learn_rounding
from steelyard.data.table import Table
from steelyard.data.times import get_time_zone
from steelyard.exceptions import Option, OptionError
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray
from steelyard.kernels.histograms import compute_finite_ranges

if TYPE_CHECKING:
    from steelyard.data.sample import Sample, Weight

type MissingValues = float | Iterable[float] | Mapping[Any, float | Iterable[float]] | None
"""The numbers that denote a missing value, for every column or by column."""

_POOL_LABEL = "(other)"
# New rows may be pooled at this multiple of the training odds, plus a margin of rows, before that is an error.
_MAX_POOLED_ODDS_RATIO = 10
_POOLED_ROW_MARGIN = 5
_MAX_LISTED_CATEGORIES = 20
_TIME_DESCRIPTIONS = {"datetime": "dates or times", "timedelta": "durations"}
_TYPES_BY_PRECEDENCE = ("category", "text", "datetime", "timedelta", "coded", "float", "integer", "bool")


@dataclass(frozen=True)
class Feature:
    """The encoding of one column, and the values that it had in training."""

    name: Name
    categories: tuple[str, ...] | None = None
    """The sorted values of a categorical column. A row is encoded as the index of its value."""
    sentinels: tuple[float, ...] = ()
    """Numbers that are encoded as NaN."""
    low: float = -np.inf
    high: float = np.inf
    """With `low`, the range of the training rows."""
    pooled: bool = False
    """Whether the values that are not among `categories` take one further code, that of training's rare values."""
    pool_label: str = _POOL_LABEL
    """The label of that code in reports and for a user's classifier. It is the value, if all pooled rows had one."""
    rounding: Rounding | None = None
    has_missing: bool = True
    has_infinite: bool = True
    """With `has_missing`, whether training had such values, and so learned a ratio for them."""
    dtype: ColumnType = "float"
    """The column's type in training. Times are encoded as seconds."""
    has_time_zone: bool | None = None
    """Whether training's times had a zone. None for other columns, and in models of formats 1 and 2."""
    pooled_rows: int | None = None
    """The number of training rows in the pool. None without a pool, and in models of formats 1 and 2."""
    pooled_fraction: float = 0.0
    """The fraction of the rows that were pooled, in the sample where it was largest."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The label of each code of a categorical column."""
        return (*(self.categories or ()), *[self.pool_label] * self.pooled)

    @property
    def n_codes(self) -> int:
        """The number of codes of a categorical column, including the pool's. It is 0 for a numeric column."""
        return len(self.categories or ()) + self.pooled

    @property
    def is_text(self) -> bool:
        return self.categories is not None and self.dtype != "coded"

    @property
    def is_time(self) -> bool:
        return self.dtype in _TIME_DESCRIPTIONS

    @property
    def has_small_pool(self) -> bool:
        """Whether the pool had too few rows for its ratio to apply to values that were absent in training."""
        return self.pooled_rows is not None and self.pooled_rows < MIN_LEARNED_ROWS

    def apply_rounding[Column: FloatArray](self, column: Column) -> Column | Float64Array:
        return column if self.rounding is None else self.rounding(column)

    def round_values(self, values: ArrayLike) -> Float64Array:
        """Round numbers such as bin edges in the same way as this feature's values."""
        return self.apply_rounding(np.asarray(values, np.float64))

    def encode_column(self, table: Table) -> FloatArray:
        """Return the column as a learner receives it."""
        return self.apply_rounding(self.read_column(table))

    def read_column(self, table: Table) -> FloatArray:
        """Return the column as unrounded numbers: NaN where it is missing, and infinity for a value with no code."""
        column = self.get_column(table)
        if not isinstance(column, CategoricalColumn):
            self._require_same_type(table, column)
            return _mask_sentinels(column, self.sentinels)
        if self.categories is None:
            raise self._make_type_error(table, f"text such as {column.values[:3]}")
        codes: FloatArray = np.array([*map(self.get_code, column.values), np.nan], np.float32)[column.codes]
        if "" in self._codes:  # a category in formats 1 and 2
            codes[table.get_raw_values(self.name) == ""] = self._codes[""]
        return codes

    def get_column(self, table: Table) -> FloatArray | CategoricalColumn:
        """Return this feature's column of `table`. Numbers that denote categories are converted to labels."""
        if self.dtype in ("text", "category"):
            table.reload_as_text(self.name)
        column = table.get_column(self.name)
        if self.dtype != "coded" or isinstance(column, CategoricalColumn):
            return column
        if description := _TIME_DESCRIPTIONS.get(table.get_dtype(self.name)):
            raise self._make_type_error(table, description)
        numbers = _mask_sentinels(column, self.sentinels)
        distinct, codes = np.unique(numbers, return_inverse=True)
        labels = tuple(map(_format_number, distinct[~np.isnan(distinct)].tolist()))
        return CategoricalColumn(np.where(np.isnan(numbers), -1, codes), labels)

    def get_code(self, text: str) -> float:
        """Return the code of `text`, or infinity. Another spelling of a category is a likely error, and not pooled."""
        if text in self._codes:
            return self._codes[text]
        return len(self._codes) if self.pooled and normalize_spelling(text) not in self._spellings else np.inf

    def is_unknown(self, encoded: FloatArray) -> NDArray[np.bool_]:
        """Return where an encoded value has no learned ratio."""
        accepts_infinite = self.has_infinite and self.categories is None
        return (np.isnan(encoded) & (not self.has_missing)) | (np.isinf(encoded) & (not accepts_infinite))

    def describe_unknown(self, table: Table, row: int) -> str:
        """Describe a value in `row` that has no learned ratio, for an error message."""
        column, location = self.get_column(table), f"in row {table.get_row_number(row)}"
        if not isinstance(column, CategoricalColumn):
            value = column[row]
            kind = "an infinite" if np.isinf(value) and value not in self.sentinels else "a missing"
            return f"{kind} value ({value:g}) {location}, and had none in training"
        if column.codes[row] < 0:
            return f"a missing value {location}, and had none in training"
        text = column.values[column.codes[row]]
        if (spelling := self._spellings.get(normalize_spelling(text))) is not None:
            return f"{text!a} {location}, which is not a training category, though {spelling!a} is"
        return f"{text!r} {location}, which is not a training category; the categories are: {self._format_categories()}"

    def require_plausible_pool(self, table: Table, encoded: FloatArray, prior: FloatArray | None) -> None:
        """Raise `OptionError` if far more rows are pooled than training's rare values explain.

        Any subset of the training rows passes, since a file or a batch may hold only rare values. Rows whose `prior`
        is zero are ignored.
        """
        if self.pooled_rows is None:
            return
        is_pooled = encoded == self.n_codes - 1
        if prior is not None:
            is_pooled &= prior != 0
        scaled_fraction = _MAX_POOLED_ODDS_RATIO * self.pooled_fraction
        max_fraction = scaled_fraction / (scaled_fraction + 1 - self.pooled_fraction)
        count = np.count_nonzero(is_pooled)
        excess = count - max_fraction * len(encoded) - _POOLED_ROW_MARGIN
        if excess <= min(self.pooled_rows, MIN_LEARNED_ROWS):
            return
        column, row = self.get_column(table), np.argmax(is_pooled)
        assert isinstance(column, CategoricalColumn)
        # A pooled value had few training rows, unless the column had more than `MAX_CATEGORIES` values.
        has_common_value = np.bincount(column.codes[is_pooled]).max() >= MIN_LEARNED_ROWS
        if excess > self.pooled_rows or (has_common_value and self.n_codes <= MAX_CATEGORIES):
            fallback = "a ratio of 1" if self.has_small_pool else "the ratio of the rare values"
            raise OptionError(
                f"{table.describe_column(self.name)} has values that were rare or absent in training in {count:,} of "
                f"{len(encoded):,} rows, such as {column.values[column.codes[row]]!r} "
                f"in row {table.get_row_number(row)}; "
                f"only {100 * self.pooled_fraction:.2g}% of training's rows had rare values, and its categories were: "
                f"{self._format_categories()}. Rename the values, or give them {fallback} with ",
                Option("unknown", "one"),
            )

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(self.categories or ())}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {normalize_spelling(text): text for text in self._codes}

    @cached_property
    def _expected_content(self) -> str:
        if self.categories:
            return f"text such as {self.categories[:3]}"
        return _TIME_DESCRIPTIONS.get(self.dtype, "numbers")

    def _format_categories(self) -> str:
        suffix = ", ..." if len(self._codes) > _MAX_LISTED_CATEGORIES else ""
        return ", ".join(list(self._codes)[:_MAX_LISTED_CATEGORIES]) + suffix

    def _require_same_type(self, table: Table, column: FloatArray) -> None:
        """Raise an error unless a column of numbers or times has the type that it had in training, or is all null."""
        content = _TIME_DESCRIPTIONS.get(table.get_dtype(self.name), "numbers")
        if content != self._expected_content and not np.isnan(column).all():
            example = f" such as {column[np.argmin(np.isnan(column))]:g}" if content == "numbers" else ""
            raise self._make_type_error(table, content + example)
        if self.has_time_zone is None:
            return
        has_zone = bool(get_time_zone(table.get_raw_values(self.name)))
        if has_zone != self.has_time_zone and not np.isnan(column).all():
            raise TypeError(
                f"{table.describe_column(self.name)} has {'a' if has_zone else 'no'} time zone, "
                "unlike a sample of the fit. "
                "Times without a zone could be local or UTC; give every sample a zone or none, as with tz_localize "
                "in pandas"
            )

    def _make_type_error(self, table: Table, actual: str) -> TypeError | OptionError:
        problem = f"{table.describe_column(self.name)} must hold {self._expected_content}, got {actual}"
        if self.is_text and table.dataset is not None:
            return OptionError(f"{problem}; for codes in a text file, give ", Option("csv.text", self.name))
        return TypeError(problem)


@dataclass(frozen=True)
class Schema:
    """The features of a model, in the order of its inputs."""

    features: tuple[Feature, ...]
    width: int | None = None
    """The number of columns that an array must have, if the fit used every column of one."""

    @cached_property
    def names(self) -> tuple[Name, ...]:
        return tuple(feature.name for feature in self.features)

    @cached_property
    def _accepts_matrix(self) -> bool:
        """Whether a matrix of floats needs no conversion."""
        return not any(feature.categories or feature.sentinels or feature.is_time for feature in self.features)

    def load_columns(self, table: Table, n_features: int | None = None, weight: Weight = None) -> None:
        """Let a dataset read the first `n_features` features and a named `weight` in one pass."""
        is_text = {str(feature.name): feature.is_text for feature in self.features[:n_features]}
        weight_names = [weight] if isinstance(weight, str) else []
        table.load_columns([*self.names[:n_features], *weight_names], is_text)

    def read_columns(self, table: Table, n_features: int | None = None) -> Columns:
        """Return the input columns of a model, without copying native floats. The model rounds them as it runs.

        Only the first `n_features` must be in `table`. The others are returned as NaN.
        """
        if table.is_positional and self.width not in (None, len(table.names)):
            raise ValueError(f"{table.role} must have {self.width} columns as in training, got {len(table.names)}")
        if self._accepts_matrix and (matrix := table.get_matrix(self.names)) is not None:
            return matrix
        self.load_columns(table, n_features)
        columns = [feature.read_column(table) for feature in self.features[:n_features]]
        return columns + [np.broadcast_to(np.nan, table.n_rows) for _ in self.features[len(columns) :]]

    def screen_pooled_rows(self, table: Table, columns: Columns, prior: FloatArray | None, *, strict: bool) -> Columns:
        """Check the rows of a result of `read_columns` that take a pool's ratio, and return the columns to evaluate.

        With `strict`, implausibly many are an error. Otherwise the rows of a small pool are marked as unknown, however
        many they are, so that no ratio depends on the other rows of its batch.
        """
        if isinstance(columns, np.ndarray):  # a matrix holds no categories
            return columns
        screened = []
        for feature, column in zip(self.features, columns, strict=True):
            if strict:
                feature.require_plausible_pool(table, column, prior)
            elif feature.has_small_pool:
                column = np.where(column == feature.n_codes - 1, np.inf, column)
            screened.append(column)
        return screened

    def encode_sample[S: Sample](self, sample: S) -> S:
        """Return `sample` with its encoded columns. Values with no learned ratio become NaN, and mark their rows."""
        if sample.schema == self:
            return sample
        inputs = self.read_columns(sample.table)
        unknown = self.find_unknown_rows(inputs)
        columns = []
        for feature, values in zip(self.features, to_column_list(inputs), strict=True):
            column = feature.apply_rounding(values)
            columns.append(column if unknown is None else np.where(feature.is_unknown(column), np.nan, column))
        return replace(sample, schema=self, columns=columns, unknown_mask=unknown)

    def find_unknown_rows(self, columns: Columns, n_features: int | None = None) -> NDArray[np.bool_] | None:
        """Return the mask of the rows where one of the first `n_features` has no learned ratio, or None if empty."""
        if _is_finite_matrix(columns):
            return None
        unknown: Any = np.False_
        for feature, column in zip(self.features[:n_features], to_column_list(columns), strict=False):
            if not np.isfinite(column).all():
                unknown |= feature.is_unknown(column)
        return unknown if unknown.any() else None

    def describe_unknown(self, table: Table, row: int) -> str:
        """Return the error message for a row that `find_unknown_rows` has marked."""
        feature = next(feature for feature in self.features if feature.is_unknown(feature.read_column(table))[row])
        return f"{table.describe_column(feature.name)} has {feature.describe_unknown(table, row)}"


def learn_schema(
    samples: Sequence[Sample], names: Sequence[Name], missing: MissingValues = None, *, reused: Schema | None = None
) -> Schema:
    """Find each feature's categories, or its range and rounding. Rows of weight zero are ignored.

    Parameters
    ----------
    samples
        The training samples, with the source first.
    names
        The names or expressions of the features.
    missing
        The numbers that denote a missing value.
    reused
        The schema of a stage that was fitted before. None of its categories is pooled.
    """
    if not isinstance(missing, Mapping):
        missing = dict.fromkeys(names, _to_sentinels(missing))
    for name in missing:
        if name not in names:
            raise ValueError("missing: " + describe_missing_column("the feature list", name, names))
    for sample in samples:
        sample.table.load_columns(names)
    reused_categories = {feature.name: feature.categories for feature in reused.features} if reused else {}
    features = tuple(
        _learn_encoding(samples, name, _to_sentinels(missing.get(name)), reused_categories.get(name) or ())
        for name in names
    )
    source = samples[0].table
    width = len(names) if source.is_positional and len(names) == len(source.names) else None
    return Schema(_learn_ranges(Schema(features), samples), width)


def to_column_list(columns: Columns) -> list[FloatArray]:
    """Return a matrix or a sequence of columns as a list of columns."""
    return list(np.atleast_2d(columns.T) if isinstance(columns, np.ndarray) else columns)


def _is_finite_matrix(columns: Columns) -> bool:
    """Test a matrix in one pass, which is faster than one pass for each of its interleaved columns."""
    return isinstance(columns, np.ndarray) and bool(np.isfinite(columns).all())


def _learn_encoding(
    samples: Sequence[Sample], name: Name, sentinels: tuple[float, ...], never_pooled: Collection[str]
) -> Feature:
    """Find the type, the sentinels and the categories of one column."""
    tables = [sample.table for sample in samples]
    # If the samples differ, this type holds them all. `Feature.read_column` rejects one that does not convert to it.
    dtype = min((table.get_dtype(name) for table in tables), key=_TYPES_BY_PRECEDENCE.index)
    feature = Feature(name, sentinels=sentinels if dtype == "coded" else (), dtype=dtype)
    counts = [
        ValueCounts(sample, column)
        for sample in samples
        if isinstance(column := feature.get_column(sample.table), CategoricalColumn)
    ]
    if not any(sample_counts.row_counts for sample_counts in counts):
        sentinels = tuple(dict.fromkeys([*sentinels, *_find_file_sentinels(tables, name)]))
        has_zone = any(get_time_zone(table.get_raw_values(name)) for table in tables) if dtype == "datetime" else None
        return Feature(name, sentinels=sentinels, dtype="float" if dtype == "coded" else dtype, has_time_zone=has_zone)
    # If every value is rare, as in a column of identifiers, a placeholder keeps the feature categorical.
    placeholder, sort_key = ("inf", float) if dtype == "coded" else ("(none)", str)
    categories = choose_categories(f"column {name!r}", counts, never_pooled) or [placeholder]
    feature = _add_pool(replace(feature, categories=tuple(sorted(categories, key=sort_key))), counts)
    if dtype == "text" and not never_pooled:
        _reject_misread_strings(tables, name, feature.pooled_fraction)
    return feature


def _reject_misread_strings(tables: Sequence[Table], name: Name, pooled_fraction: float) -> None:
    """Raise an error if a string column holds numbers or times, unless a sample declares them to be codes."""
    columns = {table: column for table in tables if isinstance(column := table.get_column(name), CategoricalColumn)}
    values = dict.fromkeys(value for column in columns.values() for value in column.values)
    datasets = [table.dataset for table in columns]
    evidence = describe_misread_strings(values, pooled_fraction)
    if evidence is None or any(dataset and dataset.declares_categories(str(name)) for dataset in datasets):
        return
    problem = f"column {name!r} {evidence}\nConvert the column, with nulls for missing values; if it holds codes, give "
    if all(datasets):
        raise OptionError(problem, Option("csv.text", name))
    raise ValueError(f"{problem}it a categorical type, as with astype('category') in pandas")


def _add_pool(feature: Feature, counts: Sequence[ValueCounts]) -> Feature:
    """Return the feature with a pool for the values that are not among its categories, if there are any."""
    rare = {value for sample in counts for value in sample.row_counts}.difference(feature.labels)
    if not rare:
        return feature
    pooled_counts = [sum(sample.row_counts[value] for value in rare) for sample in counts]
    fraction = max(count / sample.total_count for count, sample in zip(pooled_counts, counts, strict=True))
    row_count = sum(pooled_counts)
    label = rare.pop() if len(rare) == 1 < row_count else _POOL_LABEL
    while label in feature.labels:
        label = f"({label})"
    return replace(feature, pooled=True, pool_label=label, pooled_rows=row_count, pooled_fraction=fraction)


def _find_file_sentinels(tables: Sequence[Table], name: Name) -> list[float]:
    """Return the numbers that denote missing values in the source's files, so that later rows are read the same way.

    A number that another sample holds as a value is excluded.
    """
    dataset = tables[0].dataset
    if dataset is None or name not in dataset.names:
        return []
    columns = [table.get_numbers(name) for table in tables]
    markers = _to_sentinels(dataset.csv.numeric_markers.values())
    return [marker for marker in markers if not any(is_sentinel(column, marker).any() for column in columns)]


def _learn_ranges(schema: Schema, samples: Sequence[Sample]) -> tuple[Feature, ...]:
    """Return the features with the range, the non-finite values and the rounding of their training rows."""
    inputs = [_select_weighted_rows(schema.read_columns(sample.table), sample) for sample in samples]
    lows, highs = np.transpose(list(map(compute_finite_ranges, inputs)))  # each has shape (features, samples)
    unchecked = [to_column_list(columns) for columns in inputs if not _is_finite_matrix(columns)]
    features = []
    for index, (feature, *columns) in enumerate(zip(schema.features, *map(to_column_list, inputs), strict=True)):
        nonfinite = np.concatenate([[], *(sample[index][~np.isfinite(sample[index])] for sample in unchecked)])
        has_missing, has_infinite = bool(np.isnan(nonfinite).any()), bool(np.isinf(nonfinite).any())
        feature = replace(feature, has_missing=has_missing, has_infinite=has_infinite)
        low, high = lows[index].min(), highs[index].max()
        if feature.categories is None and low <= high:
            feature = replace(feature, rounding=None if feature.is_time else learn_rounding(columns))
            low, high = feature.round_values([low, high]).tolist()
            feature = replace(feature, low=low, high=high)
        features.append(feature)
    return tuple(features)


def _select_weighted_rows(columns: Columns, sample: Sample) -> Columns:
    rows = sample.nonzero_rows
    return columns if isinstance(rows, slice) else [column[rows] for column in to_column_list(columns)]


def _format_number(number: float) -> str:
    """Return the label of a numeric category, which is the same in float32 and float64."""
    return str(int(number)) if number.is_integer() else f"{float(np.float32(number)):.7g}"


def _mask_sentinels(column: FloatArray, sentinels: Iterable[float]) -> FloatArray:
    for sentinel in sentinels:
        if (is_missing := is_sentinel(column, sentinel)).any():
            column = np.where(is_missing, np.nan, column)
    return column


def _to_sentinels(values: Any) -> tuple[float, ...]:
    if values is None:
        return ()
    numbers = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(number, Real) for number in numbers):
        raise TypeError(f"missing must be a number, a list of numbers or a dict of them by column, got {values!r}")
    return tuple(float(number) for number in numbers if number == number)
