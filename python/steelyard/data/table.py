"""One interface to any kind of table: columns by name or by expression, converted on first use."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, cast, override

import numpy as np
from narwhals.dependencies import get_pyarrow, is_into_dataframe, is_pandas_dataframe, is_pandas_series
from numpy.typing import NDArray

from steelyard.data.columns import (
    CategoricalColumn,
    ColumnType,
    RawColumn,
    convert_column,
    decode_column,
    get_column_type,
    is_awkward,
    is_series,
    require_numbers,
    to_column,
    to_column_values,
    to_ndarray,
    to_numeric_column,
    to_raw_column,
)
from steelyard.data.dataset_protocol import (
    DATASET_COLUMN,
    EVENT_COLUMN,
    HIDDEN_COLUMNS,
    SCALE_COLUMN,
    DatasetProtocol,
    to_dataset,
)
from steelyard.data.expressions import ColumnValues
from steelyard.data.jagged import LIST_COLUMN_HINT, Jagged, expand_to_objects, iter_leaf_columns, to_arrow
from steelyard.data.names import (
    Definitions,
    Name,
    ResolvedExpression,
    ResolvedName,
    evaluate_name,
    list_source_columns,
    require_distinct_names,
    resolve_table_names,
)
from steelyard.data.precision import FLOAT64_MAX_INTEGER
from steelyard.kernels.arrays import Columns, FloatArray, to_float_array

type Rows = Any
"""An array (1-D, 2-D, structured or sparse), a dict of arrays, a pandas, Polars, Arrow or Awkward table, a Dataset,
or a list of datasets."""
type RowNumbers = range | NDArray[np.integer]

MAX_SPARSE_CELLS = 2**28
"""The limit on rows times columns that are read from a sparse matrix. Their dense copy takes up to 2 GB."""


class Table:
    """The columns of a user's rows. For a dataset, the constructor returns a `DatasetTable`.

    Parameters
    ----------
    rows
        The input, of any kind in `Rows`.
    role
        The name of the table in error messages, such as "source".
    row_numbers
        The number of each row in error messages. The default is its index.
    definitions
        A fit's definitions, which are added to an input in memory. Each is computed on first use.
    """

    dataset: DatasetProtocol | None = None
    has_stable_order = True
    """False for a Dask frame whose row order may change when it is computed again."""

    def __new__(cls, rows: Rows = None, *args: object, **kwargs: object) -> Table:
        return object.__new__(cls if to_dataset(rows) is None else DatasetTable)

    def __init__(
        self, rows: Rows, role: str, row_numbers: RowNumbers | None = None, definitions: Definitions | None = None
    ) -> None:
        self.role = role
        self._row_numbers = row_numbers
        self._definitions = definitions or {}
        self._input = source = _open_input(rows, role)
        self._hidden = {}
        names = dict.fromkeys([*source.names, *self._definitions])
        for name in HIDDEN_COLUMNS:
            if name in source.names:
                self._hidden[name] = source.get_column(name)
                del names[name]
        self.names = tuple(names)
        self.is_positional = source.is_positional
        """Whether the columns have indices instead of names."""
        self.index = source.index
        """The pandas index of the rows, or None."""
        self._raw_columns: dict[Name, RawColumn] = {}
        self._converted_columns: dict[Name, FloatArray | CategoricalColumn] = {}

    @cached_property
    def n_rows(self) -> int:
        return self._input.row_count

    @property
    def event_ids(self) -> NDArray[np.int64] | None:
        """The event number of each row, if the rows are objects. Another sample may use the same numbers."""
        events = self._get_hidden_column(EVENT_COLUMN)
        return None if events is None else np.asarray(events)

    @property
    def dataset_names(self) -> CategoricalColumn | None:
        """The name of each row's dataset, if the rows come from several."""
        names = self._get_hidden_column(DATASET_COLUMN)
        if names is None:
            return None
        return cast("CategoricalColumn", to_column(names, DATASET_COLUMN))

    def describe_column(self, name: Name) -> str:
        """Return the name of a column in error messages."""
        return f"{self.role} column {name!r}"

    def get_row_number(self, row: int | np.integer) -> int:
        """Return the number of a row in error messages."""
        return int(row if self._row_numbers is None else self._row_numbers[row])

    def list_input_columns(self, name: Name) -> Sequence[Name]:
        """Return the columns that a name or an expression reads. Raise `ValueError` if the table lacks one."""
        return list_source_columns(resolve_table_names([name], self.names, {}, self.role, self._input.aliases).values())

    def require_column(self, name: Name) -> None:
        """Raise `ValueError` unless the table has a column, or all the columns of an expression."""
        self.list_input_columns(name)

    def has_column(self, name: Name) -> bool:
        """Return whether the table has a column, or all the columns of an expression."""
        with suppress(ValueError):
            self.require_column(name)
            return True
        return False

    def load_columns(self, names: Collection[Name], is_text: Mapping[str, bool] | None = None) -> None:
        """Declare the columns that will be used, so that a dataset reads them all in one pass over its files."""
        if self._input.is_sparse and self.n_rows * len(names) > MAX_SPARSE_CELLS:
            raise ValueError(
                f"{self.role} is sparse, and may have {MAX_SPARSE_CELLS:,} cells in the columns that are used, "
                f"got {self.n_rows:,} rows of {len(names):,}; use fewer columns, or fewer rows at a time"
            )

    def reload_as_text(self, name: Name) -> None:
        """Read an integer column of a dataset again as strings. A table in memory is unchanged."""

    def cache_columns(self, columns: Any) -> None:
        """Cache an Arrow table of columns, so that a dataset does not read them again."""
        self._hidden = {name: columns[name] for name in HIDDEN_COLUMNS if name in columns.column_names}
        for name in set(columns.column_names).difference(HIDDEN_COLUMNS):
            self._raw_columns[name] = to_raw_column(columns[name], self.describe_column(name))

    def get_input_column(self, name: Name) -> Any:
        """Return a column of a table in memory as its library holds it, or a computed one as an Arrow array."""
        column = self._resolve_name(name)
        if isinstance(column, ResolvedExpression):
            return to_arrow(self._evaluate_name(name))
        return self._input.get_column(column)

    def get_raw_values(self, name: Name) -> NDArray[Any]:
        """Return a column as a NumPy array of its input type."""
        return decode_column(self._get_raw_column(name))

    def get_identifiers(self, name: Name) -> NDArray[Any]:
        """Return a column such as event numbers, with every digit."""
        return self.get_raw_values(name)

    def get_column(self, name: Name) -> FloatArray | CategoricalColumn:
        """Return a column as floats or as categories."""
        if name not in self._converted_columns:
            self._converted_columns[name] = convert_column(self._get_raw_column(name), self.describe_column(name))
        return self._converted_columns[name]

    def get_numbers(self, name: Name) -> FloatArray:
        """Return a column as floats. Raise `TypeError` if it holds strings."""
        return require_numbers(self.get_column(name), self.describe_column(name))

    def get_dtype(self, name: Name) -> ColumnType:
        return get_column_type(self._get_raw_column(name), self.get_column(name))

    def get_matrix(self, names: Sequence[Name]) -> FloatArray | None:
        """Return the input itself if it is a float array with exactly the columns `names`, and otherwise None."""
        return self._input.matrix if tuple(names) == self.names else None

    def get_numeric_columns(self, names: Sequence[Name]) -> Columns:
        """Return the named columns in a form that the core reads."""
        self.load_columns(names)
        matrix = self.get_matrix(names)
        return list(map(self.get_numbers, names)) if matrix is None else matrix

    def get_weights(self, weight: Any, label: str) -> FloatArray:
        """Return weights given as a name, an expression, a number or an array. All but an array take the scale."""
        if not isinstance(weight, str | Real):
            return to_numeric_column(weight, label)
        values = self.get_numbers(weight) if isinstance(weight, str) else np.full(self.n_rows, float(weight))
        scale = self._get_hidden_column(SCALE_COLUMN)
        return values if scale is None else values * np.asarray(scale)

    def find_matching_columns(self, weights: FloatArray) -> list[Name]:
        """Return the columns that equal `weights`, which may have been passed as `table["weight"]` or `array[:, 2]`.

        A table's only column is a feature, and weights that are all 1 may mean no weights, so neither matches.
        """
        if len(self.names) < 2 or (weights == 1).all():
            return []
        self.load_columns(self.names)
        matches = []
        for name in self.names:
            with suppress(TypeError, ValueError):  # a column need not be readable unless it is used
                values = self._get_raw_column(name)
                is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
                if (
                    is_numeric
                    and self.get_raw_values(name)[0] == weights[0]
                    and np.array_equal(self.get_numbers(name), weights)
                ):
                    matches.append(name)
        return matches

    def find_event_columns(self, names: Sequence[Name]) -> list[Name]:
        """If the rows are objects, return the names and expressions that have one value for each event."""
        return [name for name in names if not isinstance(self._evaluate_name(name), Jagged)]

    def unflatten_rows[Result](self, values: Result) -> Result:
        """Return one result per row in the structure of the input, which differs only for an `ObjectTable`."""
        return values

    def _get_hidden_column(self, name: str) -> Any:
        return self._hidden.get(name) if self.n_rows else None  # counting a dataset's rows reads its hidden columns

    def _get_raw_column(self, name: Name) -> RawColumn:
        if name not in self._raw_columns:
            self._raw_columns[name] = self._read_column(name)
        return self._raw_columns[name]

    def _read_column(self, name: Name) -> RawColumn:
        resolved = self._resolve_name(name)
        if not isinstance(resolved, ResolvedExpression):
            return to_raw_column(self._input.get_column(resolved), self.describe_column(name))
        values = self._evaluate_name(name)
        if isinstance(values, Jagged):
            raise TypeError(f"{self.describe_column(name)} must hold one value per row; {LIST_COLUMN_HINT}")
        # Arrow encodes a defined column of strings faster than `convert_column` does.
        return to_raw_column(to_arrow(values), self.describe_column(name)) if name in self._definitions else values

    def _resolve_name(self, name: Name) -> ResolvedName:
        if not self._definitions and name in self._input.names:
            return cast("str", name)
        return resolve_table_names([name], self._input.names, self._definitions, self.role, self._input.aliases)[name]

    def _evaluate_name(self, name: Name) -> ColumnValues:
        """Return a column or an expression, with one value or one list for each row of the input."""

        def read_column(column: Name) -> ColumnValues:
            return to_column_values(self._input.get_column(column), self.describe_column(column))

        return evaluate_name(self._resolve_name(name), read_column, self._input.row_count, {})

    def _find_jagged_column(self, names: Collection[Name]) -> Jagged | None:
        """Return the first of `names` that is jagged. Only those that read a jagged Awkward array are evaluated."""
        for name in filter(self.has_column, names):
            inputs = map(self._input.get_column, list_source_columns([self._resolve_name(name)]))
            if any(map(_is_jagged, inputs)) and isinstance(values := self._evaluate_name(name), Jagged):
                return values
        return None


class DatasetTable(Table):
    """The rows of a dataset. Columns are read from its files on first use, and cached."""

    dataset: DatasetProtocol

    def __init__(self, rows: Rows, role: str, row_numbers: RowNumbers | None = None, **_: object) -> None:
        super().__init__({}, role, row_numbers)
        self.dataset = cast("DatasetProtocol", to_dataset(rows))
        self.names = tuple(self.dataset.names)

    @cached_property
    def n_rows(self) -> int:
        """The number of rows that pass the cut. Any read sets it."""
        self._read_files([], {})
        return self.n_rows

    @override
    def list_input_columns(self, name: Name) -> Sequence[Name]:
        return (
            list(self.dataset.list_input_columns([name])) if isinstance(name, str) else super().list_input_columns(name)
        )

    @override
    def has_column(self, name: Name) -> bool:
        return isinstance(name, str) and self.dataset.has_inputs(name)

    @override
    def load_columns(self, names: Collection[Name], is_text: Mapping[str, bool] | None = None) -> None:
        if unread := [name for name in names if name not in self._raw_columns]:
            self._read_files(unread, is_text or {})

    @override
    def reload_as_text(self, name: Name) -> None:
        """Read an integer column again as strings, so that the code 06 of a text file keeps its zero.

        A subsample cannot be read again, and a format that declares its types gives the same integers.
        """
        if self._row_numbers is None and self.get_dtype(name) == "integer":
            self._read_files([name], {str(name): True})
            del self._converted_columns[name]

    @override
    def cache_columns(self, columns: Any) -> None:
        if vars(self).setdefault("n_rows", len(columns)) != len(columns):
            raise ValueError(f"the files of {self.role} changed from {self.n_rows} to {len(columns)} rows while in use")
        super().cache_columns(columns)

    @override
    def get_identifiers(self, name: Name) -> NDArray[Any]:
        """Return a column with every digit. Numbers that no integer type holds are read as strings."""
        values = self.get_raw_values(name)
        if values.dtype.kind == "f" and (np.abs(values) >= FLOAT64_MAX_INTEGER).any():
            strings = self.dataset.read_columns([str(name)], is_text={str(name): True})[name]
            strings = strings if self._row_numbers is None else strings.take(self._row_numbers)
            return decode_column(to_raw_column(strings, self.describe_column(name)))
        return values

    @override
    def find_event_columns(self, names: Sequence[Name]) -> list[Name]:
        return list(self.dataset.find_event_columns(list(map(str, names))))

    @override
    def _read_column(self, name: Name) -> RawColumn:
        self.load_columns([name])
        return self._raw_columns[name]

    def _read_files(self, names: Sequence[Name], is_text: Mapping[str, bool]) -> None:
        for name in names:
            self.require_column(name)
        self.cache_columns(self.dataset.read_columns(list(map(str, names)), is_text=is_text))


class ObjectTable(Table):
    """A row for each object of `lists`, a jagged column of `event_table`. An event's values are repeated."""

    def __init__(self, event_table: Table, lists: Jagged) -> None:
        super().__init__(event_table._input, event_table.role, lists.row_indices, event_table._definitions)
        self._counts = lists.counts
        self._hidden = {EVENT_COLUMN: self._row_numbers}
        self.n_rows = len(lists.values)

    @override
    def get_weights(self, weight: Any, label: str) -> FloatArray:
        """Return the weight of each object. An array may have one entry for each event or for each object."""
        if not isinstance(weight, str | Real) and len(weight) == len(self._counts):
            if len(weight) == self.n_rows and not is_awkward(weight) and (self._counts != 1).any():
                raise ValueError(f"{label} could be per event or per object; pass an Awkward array, flat or jagged")
            weight = expand_to_objects(to_column_values(weight, label), self._counts, label)
        return super().get_weights(weight, label)

    @override
    def unflatten_rows[Result](self, values: Result) -> Result:
        lists: Result = sys.modules["awkward"].unflatten(values, self._counts)
        return lists

    @override
    def _read_column(self, name: Name) -> RawColumn:
        label = self.describe_column(name)
        return to_raw_column(expand_to_objects(self._evaluate_name(name), self._counts, label), label)


def open_table(rows: Rows, role: str, columns: Collection[Name] = (), definitions: Definitions | None = None) -> Table:
    """Open `rows` as a `Table` with a fit's `definitions`, unless it is one already.

    `columns` are those that will be used. If one is jagged in an Awkward array, the table's rows are its objects.
    """
    if isinstance(rows, Table):
        return rows
    arrays = rows.values() if isinstance(rows, dict) else [rows]
    if not any(map(is_awkward, arrays)):
        return Table(rows, role, definitions=definitions)
    if _is_one_jagged_column(rows, columns):
        rows = _open_mapping({0: rows}, role, is_positional=True)
    table = Table(rows, role, definitions=definitions)
    lists = table._find_jagged_column(columns or (table.names if all(map(_is_jagged, arrays)) else ()))
    return table if lists is None else ObjectTable(table, lists)


def get_column_names(rows: Rows) -> list[Name] | None:
    """Return the column names of a pandas, Polars or Arrow table in memory, or None for any other object."""
    if (pa := get_pyarrow()) and isinstance(rows, pa.Table | pa.RecordBatch):
        return list(rows.column_names)
    return list(rows.columns) if is_into_dataframe(rows) else None


def require_same_index(rows: Rows, values: Any, argument: str) -> None:
    """Raise `ValueError` if `rows` and `values` have different pandas indexes, since they are matched by position."""
    expected, actual = _get_pandas_index(rows), _get_pandas_index(values)
    if expected is None or actual is None or len(expected) != len(actual) or expected.equals(actual):
        return
    for row, (expected_key, actual_key) in enumerate(zip(expected, actual, strict=True)):
        if str(expected_key) != str(actual_key):
            raise ValueError(
                f"{argument} has another index than the table: {actual_key} in row {row}, where the table has "
                f"{expected_key}; align it with .loc[rows.index], or pass .to_numpy() to match by position"
            )


@dataclass
class _InputColumns:
    """The unconverted columns of an input in memory."""

    names: Sequence[Name]
    row_count: int
    get_column: Callable[[Any], Any]
    is_positional: bool = False
    is_sparse: bool = False
    index: Any = None
    matrix: FloatArray | None = None
    """The input itself, if it is an array of floats."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each name that is accepted besides `names`, the argument of `get_column`."""


def _open_input(rows: Rows, role: str) -> _InputColumns:
    """Dispatch on the library of an input in memory."""
    if isinstance(rows, _InputColumns):
        return rows
    if isinstance(rows, np.ndarray):
        return _open_array(rows, role)
    if hasattr(type(rows), "tocsc"):  # one of SciPy's sparse types is also a dict
        matrix = (rows.reshape(-1, 1) if rows.ndim == 1 else rows).tocsc()
        row_count, column_count = matrix.shape
        get_column = lambda index: matrix[:, index : index + 1].toarray().ravel()  # noqa: E731
        return _InputColumns(tuple(range(column_count)), row_count, get_column, is_positional=True, is_sparse=True)
    if isinstance(rows, Mapping):
        return _open_mapping(rows, role)
    if (names := get_column_names(rows)) is not None:
        require_distinct_names(names, role)
        return _InputColumns(names, len(rows), rows.__getitem__, index=_get_pandas_index(rows))
    if is_awkward(rows) and rows.fields:
        return _open_records(rows)
    if is_series(rows) and not _is_jagged(rows):
        name = getattr(rows, "name", None)
        return _open_mapping({name or 0: rows}, role, is_positional=not name)
    type_name = type(rows).__name__
    if hasattr(type(rows), "collect"):
        raise TypeError(f"{role} must be in memory, got {type_name}; collect() it first")
    if hasattr(type(rows), "__dask_graph__"):
        raise TypeError(f"{role} must be in memory, got a Dask {type_name}; compute() it first")
    if isinstance(rows, list | tuple | range) or hasattr(type(rows), "__array__"):
        return _open_array(to_ndarray(rows, role), role)
    raise TypeError(
        f"{role} must be a NumPy array, a dict of arrays, a pandas, Polars or Arrow table, or a Dataset; "
        f"got {type_name}"
    )


def _open_records(rows: Rows) -> _InputColumns:
    """Open Awkward records, such as coffea's NanoEvents. A virtual array loads only the columns that are used.

    A field `Jet.pt` also has the name of its NanoAOD branch, `Jet_pt`, and `nJet` is the length of each list.
    """
    leaves = list(iter_leaf_columns(rows.layout.form))
    paths = {".".join(path): path for path, _ in leaves}
    if collection := rows.layout.purelist_parameter("collection_name"):  # coffea sets it on `events.Jet`
        pairs = [(f"{collection}{separator}{name}", name) for name in paths for separator in "._"]
    else:
        pairs = [("_".join(path), name) for name, path in paths.items() if len(path) > 1]
        pairs += {(f"n{path[0]}", path[0]) for path, is_jagged in leaves if is_jagged}
    alias_counts = Counter(alias for alias, _ in pairs)

    def get_column(name: str) -> Any:
        return rows[paths[name]] if name in paths else sys.modules["awkward"].num(rows[name])

    aliases = {alias: name for alias, name in pairs if alias_counts[alias] == 1}
    return _InputColumns(tuple(paths), len(rows), get_column, aliases=aliases)


def _open_array(array: NDArray[Any], role: str) -> _InputColumns:
    if array.dtype.names and array.ndim == 1:
        return _InputColumns(array.dtype.names, len(array), array.__getitem__)
    if array.ndim not in (1, 2):
        raise ValueError(f"{role} must have 1 or 2 dimensions, got shape {array.shape}")
    array = array[:, None] if array.ndim == 1 else array
    matrix = None
    if array.dtype.kind in "fc":
        array = matrix = to_float_array(array, role)
    indices = tuple(range(array.shape[1]))
    return _InputColumns(indices, len(array), array.T.__getitem__, is_positional=True, matrix=matrix)


def _open_mapping(columns: Mapping[Name, Any], role: str, *, is_positional: bool = False) -> _InputColumns:
    row_count = next((len(values) for values in columns.values() if hasattr(values, "__len__")), 0)
    last_series = None
    for name, values in columns.items():
        length = len(values) if hasattr(values, "__len__") else "a single value"
        if length != row_count:
            raise ValueError(f"{role} column {name!r} must have {row_count} rows like the other columns, got {length}")
        if type(values) is not np.ndarray and is_pandas_series(values):
            require_same_index(last_series, values, f"{role} column {name!r}")
            last_series = values
    index = None if last_series is None else last_series.index
    return _InputColumns(tuple(columns), row_count, columns.__getitem__, is_positional, index=index)


def _is_jagged(values: Any) -> bool:
    return is_awkward(values) and values.ndim > 1


def _is_one_jagged_column(rows: Rows, columns: Collection[Name]) -> bool:
    """Return whether `rows` is an Awkward array of lists that is not a matrix, whose lists have equal lengths."""
    if not is_awkward(rows) or rows.fields or rows.ndim != 2 or rows.layout.purelist_isregular:
        return False
    return list(columns) == [0] or len(np.unique(np.asarray(sys.modules["awkward"].num(rows)))) > 1


def _get_pandas_index(rows: Rows) -> Any:
    return rows.index if isinstance(rows, Table) or is_pandas_dataframe(rows) or is_pandas_series(rows) else None
