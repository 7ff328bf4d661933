"""Inference and unification of the type of each column across the files of a sample."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steelyard.data.csv_options import CsvOptions
from steelyard.data.names import ResolvedExpression, ResolvedName, ResolvedNames, list_dependencies, list_source_columns
from steelyard.io.base import ColumnContent, TableFile, add_path_to_errors, make_columnless_table
from steelyard.io.csv_types import nullify_strings
from steelyard.io.locations import Location


def unify_schemas(tables: Iterable[tuple[Location, pa.Table]], *, allow_text: bool = False) -> pa.Schema:
    """Return the narrowest types that hold the values of all tables. With `allow_text`, strings hold any value."""
    common: dict[str, pa.DataType] = {}
    beyond_int64 = set()
    for path, table in tables:
        for name, actual in zip(table.column_names, table.schema.types, strict=True):
            if pa.types.is_uint64(actual) and np.any(table[name].drop_null().to_numpy() >> 63):
                beyond_int64.add(name)
            previous = common.setdefault(name, actual)
            try:
                is_text = allow_text and pa.string() in (previous, actual)
                common[name] = pa.string() if is_text else _promote_types(previous, actual)
            except pa.ArrowTypeError:
                problem = f"{path}: column {name!r} holds {actual}, and {previous} in earlier rows or files"
                are_timestamps = hasattr(actual, "tz") and hasattr(previous, "tz")
                raise ValueError(problem + "; give all its times a time zone, or none" * are_timestamps) from None
    common |= {name: pa.uint64() for name in beyond_int64 if pa.types.is_integer(common[name])}
    return pa.schema({name: pa.float64() if dtype == pa.null() else dtype for name, dtype in common.items()})


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to `schema`, and raise `ValueError` if a value would change."""
    if table.schema == schema:
        return table
    for index, field in enumerate(schema):
        try:
            table = table.set_column(index, field, table[index].cast(field.type))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"column {field.name!r} must become {field.type} to join the other rows, and would change: {error}"
            ) from None
    return table


def concat_batches(batches: Sequence[tuple[Location, pa.Table]]) -> pa.Table:
    """Concatenate the tables of (path, table) pairs into one contiguous array a column, which NumPy can view."""
    if not batches[0][1].num_columns:
        return make_columnless_table(sum(len(rows) for _, rows in batches))
    batches = [(path, _erase_null_column_types(rows)) for path, rows in batches]
    schema = unify_schemas(batches)
    tables = []
    for path, rows in batches:
        with add_path_to_errors(path):
            tables.append(cast_table(rows, schema))
    return pa.concat_tables(tables).combine_chunks()


def _erase_null_column_types(rows: pa.Table) -> pa.Table:
    """Give all-null columns the null type, since pandas stores them as floats even if other files hold text."""
    columns = [pa.nulls(len(column)) if column.null_count == len(column) else column for column in rows.columns]
    return pa.table(columns, names=rows.column_names)


def _promote_types(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    if getattr(left, "tz", None) and getattr(right, "tz", None):  # both hold instants
        right = pa.timestamp(right.unit, left.tz)
    schemas = [pa.schema({"": pa.int8() if dtype == pa.bool_() else dtype}) for dtype in (left, right)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def infer_contents(
    files: Sequence[TableFile], terms: Sequence[ResolvedNames], is_text: Mapping[str, bool]
) -> dict[str, ColumnContent]:
    """Return each column's content as `is_text`, `csv.text` or a file declares it, or else from its first cells."""
    # The type of a defined name applies to the column that it aliases.
    pairs = ((file_terms.get(name), value) for file_terms in terms for name, value in is_text.items())
    is_text = {term: value for term, value in pairs if isinstance(term, str)}
    contents: dict[str, ColumnContent] = {name: "declared text" for name, value in is_text.items() if value}
    if all(file.declares_types for file in files):
        return contents
    for file, file_terms in sorted(zip(files, terms, strict=True), key=lambda pair: not pair[0].declares_types):
        text_columns = {column for name in file.csv.text for column in file.match_columns(name)}
        columns = {name: file.find_column(name) for name in list_source_columns(file_terms.values())}
        contents |= {name: "declared text" for name, column in columns.items() if column in text_columns}
        undecided = {name: column for name, column in columns.items() if contents.get(name, "markers") == "markers"}
        if undecided:
            with add_path_to_errors(file.path):
                inferred = file.infer_contents(set(undecided.values()))
            contents |= {name: inferred[column] for name, column in undecided.items() if column in inferred}
    # A column with only markers such as NA is text, unless the model or an expression uses it as numbers.
    numeric: set[ResolvedName] = {name for name, value in is_text.items() if not value}
    for term in list_dependencies(terms[0].values()):
        if isinstance(term, ResolvedExpression):
            numeric |= {operand for name, operand in term.inputs.items() if name not in term.expression.text_columns}
    return {
        name: "numbers" if content == "markers" and name in numeric else content for name, content in contents.items()
    }


def nullify_markers(column: pa.ChunkedArray, csv: CsvOptions) -> pa.ChunkedArray:
    """Replace the markers in `csv.na` with nulls. A numeric marker is compared in the column's precision."""
    if csv.na and column.type == pa.string():
        return nullify_strings(column, csv.na)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        for marker in csv.numeric_markers.values():
            with np.errstate(over="ignore"):
                column = pc.if_else(column.to_numpy() == marker, None, column)
    return column
