"""Batched reading of the columns and expressions of a sample's files.

A column has one type in all files of a sample. Its content is therefore inferred first, from as few rows as possible,
and every batch is then converted to that content.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import islice, repeat, starmap, takewhile
from operator import call
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from steelyard.data.columns import to_column_values
from steelyard.data.dataset_protocol import DATASET_COLUMN, EVENT_COLUMN, SCALE_COLUMN
from steelyard.data.jagged import LIST_COLUMN_HINT, Jagged, apply_elementwise, expand_to_objects, from_arrow, to_arrow
from steelyard.data.names import ResolvedExpression, ResolvedName, ResolvedNames, evaluate_name, list_source_columns
from steelyard.exceptions import Option, OptionError
from steelyard.io.base import ColumnContent, TableFile, add_path_to_errors, make_columnless_table
from steelyard.io.column_types import cast_table, infer_contents, nullify_markers, unify_schemas
from steelyard.io.locations import Location
from steelyard.io.terms import resolve_in_file, resolve_row_terms

MAX_CONCURRENT_BATCHES = 4
"""Enough to match the throughput of the one thread that decodes batches. More would only use memory."""
_KEEP_PREFIX = "keep column "  # separates the term of a `keep` column from that of a definition with the same name


@dataclass(frozen=True)
class Batch:
    """Consecutive entries of one file. A row is an entry, or with `objects` one of an entry's objects."""

    file: TableFile
    first_entry: int
    entry_count: int
    entry_mask: NDArray[np.bool_] | None
    """The entries that are not empty and pass the cut's conditions on entries. None if there is nothing to test."""
    entry_columns: Mapping[str, pa.ChunkedArray]
    """The selected columns that have one value for each entry, before the cut."""
    keep_columns: pa.Table
    """The columns to copy to an output, for every entry."""
    object_offsets: NDArray[np.int64] | None
    """With `objects`, the index of each entry's first object before the cut, followed by the number of objects."""
    row_indices: NDArray[np.intp] | None
    """The index of each of `rows` before the cut. None if there is nothing to test."""
    rows: pa.Table
    """The selected columns, and those of `HIDDEN_COLUMNS` that the sample needs, for the rows that pass the cut."""

    @property
    def path(self) -> Location:
        return self.file.path

    @cached_property
    def row_numbers(self) -> range | NDArray[np.intp]:
        """The index in the file of the entry of each of `rows`."""
        if self.object_offsets is not None:
            return np.asarray(self.rows[EVENT_COLUMN]) - self.file.first_event_id
        if self.row_indices is None:
            return range(self.first_entry, self.first_entry + self.entry_count)
        return self.first_entry + self.row_indices

    def scatter_rows(self, values: NDArray[Any], fill_value: float) -> NDArray[Any]:
        """Expand `values`, which has an element for each of `rows`, with `fill_value` for the rows that were cut."""
        if self.row_indices is None:
            return values
        result = np.full(self.entry_count if self.object_offsets is None else self.object_offsets[-1], fill_value)
        result[self.row_indices] = values
        return result


@dataclass(frozen=True)
class _TermEvaluator:
    """Evaluates each term once on the decoded columns of one batch. A result is an Arrow column, or `Jagged` of one."""

    file: TableFile
    terms: ResolvedNames
    contents: Mapping[str, ColumnContent]
    first_entry: int
    stored: pa.Table
    empty_mask: pa.Array | None
    _converted: dict[str, Any] = field(default_factory=dict)
    _evaluated: dict[ResolvedName, Any] = field(default_factory=dict)

    def evaluate_term(self, term: ResolvedName) -> Any:
        if isinstance(term, ResolvedExpression):
            return apply_elementwise(
                to_arrow, evaluate_name(term, self._read_operand, self.stored.num_rows, self._evaluated)
            )
        if term not in self._converted:
            self._converted[term] = apply_elementwise(partial(self._convert_column, term), self.get_stored_column(term))
        return self._converted[term]

    def get_stored_column(self, name: str) -> Any:
        return from_arrow(self.stored[self.file.find_column(name)])

    def _convert_column(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_nested(column.type):
            raise ValueError(f"column {name!r} must hold numbers, times or text, got {column.type}")
        values = self.file.convert_column(name, column, self.contents.get(name, "numbers"), self.first_entry)
        return nullify_markers(values, self.file.csv)

    def _read_operand(self, name: str) -> Any:
        def to_numpy(column: pa.ChunkedArray) -> Any:
            # A column of the null type becomes masked integers, which every operator accepts.
            return to_column_values(column.cast(pa.int8()) if column.type == pa.null() else column, name)

        return apply_elementwise(to_numpy, self.evaluate_term(name))


class ColumnSelection:
    """The columns to read from the files of a sample. It references no file, so it is cheap to send to a worker.

    The constructor checks that every file has the columns, and infers their types.

    Parameters
    ----------
    columns, weight
        The names and expressions for `Batch.rows`.
    keep
        The names and expressions for `Batch.keep_columns`.
    is_text
        For each column whose type a fitted model knows, whether it holds text.
    """

    def __init__(
        self,
        files: Sequence[TableFile],
        columns: Iterable[str],
        weight: str | None = None,
        keep: Iterable[str] = (),
        is_text: Mapping[str, bool] | None = None,
    ) -> None:
        self._columns = [*columns, *filter(None, [weight])]
        self._keep = list(keep)
        self._is_scaled = any(file.options.weight_factor != 1 for file in files)
        self._dataset_names = list(dict.fromkeys(file.options.dataset_name for file in files))
        self._contents = infer_contents(files, [self._resolve_terms(file, files) for file in files], is_text or {})

        # An output's schema must be known before its first row, so the `keep` columns of a text file are read twice.
        self._keep_schema: pa.Schema | None = None
        tasks = (
            partial(self._copy_columns, evaluator)
            for file in files
            if self._keep
            for evaluator in islice(
                self._decode_file(file, self._resolve_keep(file)), 1 if file.declares_types else None
            )
        )
        self._keep_schema = unify_schemas(map_ordered(tasks, pa.cpu_count()), allow_text=True)

    def decode_batches(self, files: Iterable[TableFile]) -> Generator[Callable[[], Batch]]:
        """Decode the files sequentially, and yield for each batch a function that converts it, on any thread."""
        for file in files:
            for evaluator in self._decode_file(file, self._resolve_terms(file)):
                yield partial(self._make_batch, evaluator)

    def _resolve_terms(self, file: TableFile, other_files: Sequence[TableFile] = ()) -> ResolvedNames:
        return {**resolve_row_terms(file, self._columns, other_files), **self._resolve_keep(file, other_files)}

    def _resolve_keep(self, file: TableFile, other_files: Sequence[TableFile] = ()) -> ResolvedNames:
        """Return the terms of `keep`, in which a column of the file takes precedence over a definition."""
        terms = {}
        for text in self._keep:
            is_stored = len(file.match_columns(text)) == 1
            terms[_KEEP_PREFIX + text] = text if is_stored else resolve_in_file(file, [text], other_files)[text]
        return terms

    def _decode_file(self, file: TableFile, terms: ResolvedNames) -> Iterator[_TermEvaluator]:
        stored_names = list(dict.fromkeys(map(file.find_column, list_source_columns(terms.values()))))
        first_entry = 0
        with add_path_to_errors(file.path):
            for stored, empty_mask in file.read_batches(stored_names):
                yield _TermEvaluator(file, terms, self._contents, first_entry, stored, empty_mask)
                first_entry += stored.num_rows

    def _copy_columns(self, evaluator: _TermEvaluator) -> tuple[Location, pa.Table]:
        """Return the path of a batch's file, and its `keep` columns."""
        file, columns = evaluator.file, {}
        with add_path_to_errors(file.path):
            for text in self._keep:
                term = evaluator.terms[_KEEP_PREFIX + text]
                if isinstance(term, ResolvedExpression):
                    column = evaluator.evaluate_term(term)
                else:
                    is_text = self._keep_schema is not None and self._keep_schema.field(text).type == pa.string()
                    content = "text" if is_text else self._contents.get(term, "numbers")
                    column = apply_elementwise(
                        partial(file.get_owner(term).copy_column, content=content), evaluator.get_stored_column(term)
                    )
                columns[text] = to_arrow(column)
        return file.path, pa.table(columns)

    def _make_batch(self, evaluator: _TermEvaluator) -> Batch:
        file, terms, entry_count = evaluator.file, evaluator.terms, evaluator.stored.num_rows
        path, keep_columns = self._copy_columns(evaluator)
        with add_path_to_errors(path):
            keep_columns = cast_table(keep_columns, self._keep_schema)
            columns = {text: evaluator.evaluate_term(terms[text]) for text in self._columns}
            masks = {
                text: apply_elementwise(partial(_to_mask, text), evaluator.evaluate_term(terms[text]))
                for text in file.options.conditions
            }
            entry_masks = [mask for mask in masks.values() if not isinstance(mask, Jagged)]
            if evaluator.empty_mask is not None:
                entry_masks.append(~np.asarray(evaluator.empty_mask))
            entry_mask = reduce(np.logical_and, entry_masks) if entry_masks else None
            if EVENT_COLUMN in terms:
                object_offsets, row_indices, rows = _select_objects(evaluator, columns, masks)
            else:
                _reject_jagged(columns, LIST_COLUMN_HINT)
                _reject_jagged(masks, "use any(...) or all(...)")
                object_offsets = None
                row_indices, rows = _select_entries(columns, entry_mask, entry_count)

        if self._is_scaled:
            rows = rows.append_column(SCALE_COLUMN, pa.repeat(file.options.weight_factor, len(rows)))
        if len(self._dataset_names) > 1:
            codes = np.full(len(rows), self._dataset_names.index(file.options.dataset_name), np.int32)
            rows = rows.append_column(DATASET_COLUMN, pa.DictionaryArray.from_arrays(codes, self._dataset_names))
        entry_columns = {text: column for text, column in columns.items() if not isinstance(column, Jagged)}
        return Batch(
            file,
            evaluator.first_entry,
            entry_count,
            entry_mask,
            entry_columns,
            keep_columns,
            object_offsets,
            row_indices,
            rows,
        )


def _select_entries(
    columns: Mapping[str, pa.ChunkedArray], mask: NDArray[np.bool_] | None, entry_count: int
) -> tuple[NDArray[np.intp] | None, pa.Table]:
    """Return the indices and the rows of the entries where `mask` is true."""
    rows = pa.table(columns) if columns else make_columnless_table(entry_count)
    if mask is None:
        return None, rows
    indices = np.flatnonzero(mask)
    return indices, rows.filter(mask) if columns else make_columnless_table(len(indices))


def _select_objects(
    evaluator: _TermEvaluator, columns: Mapping[str, Any], masks: Mapping[str, Any]
) -> tuple[NDArray[np.int64], NDArray[np.intp] | None, pa.Table]:
    """Return the offsets of all objects, and the indices and the rows of those that pass all `masks`."""
    objects = evaluator.file.options.objects
    lists = evaluator.evaluate_term(evaluator.terms[EVENT_COLUMN])
    if not isinstance(lists, Jagged):
        raise OptionError(Option("objects", objects), " must name columns with a list in each event")

    def broadcast_to_objects(text: str, column: Any) -> Any:
        return expand_to_objects(column, lists.counts, repr(text), str(objects))

    entry_indices = lists.row_indices
    indices = None
    if masks:
        indices = np.flatnonzero(reduce(np.logical_and, starmap(broadcast_to_objects, masks.items())))
        entry_indices = entry_indices[indices]
    rows = {}
    for text, column in columns.items():
        if isinstance(column, Jagged):
            values = broadcast_to_objects(text, column)
            rows[text] = values if indices is None else values.take(indices)
        else:
            rows[text] = column.take(entry_indices)
    rows[EVENT_COLUMN] = entry_indices + (evaluator.file.first_event_id + evaluator.first_entry)
    return lists.offsets, indices, pa.table(rows)


def _reject_jagged(columns: Mapping[str, Any], hint: str) -> None:
    for text, column in columns.items():
        if isinstance(column, Jagged):
            raise OptionError(
                f"column {text!r} must hold one value per row, got a list; {hint}, or make each object a row with ",
                Option("objects"),
            )


def _to_mask(cut: str, column: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Convert the values of `cut` to a mask. They are booleans, or flags of 0 and 1. A missing value is false."""
    is_float = pa.types.is_floating(column.type)
    if is_float:
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.type not in (pa.bool_(), pa.null()):
        is_numeric = is_float or pa.types.is_integer(column.type)
        if not (is_numeric and np.isin(column.drop_null(), (0, 1)).all()):
            raise ValueError(f"the cut {cut!r} must be true or false on each row, got {column.type}; try ({cut}) != 0")
    return np.asarray(column.cast(pa.bool_()).fill_null(False))


def map_ordered[Result](tasks: Iterable[Callable[[], Result]], n_threads: int) -> Iterator[Result]:
    """Run `tasks` on threads and yield their results in order. One task more than there are threads is submitted."""
    if n_threads == 1:
        yield from map(call, tasks)
        return
    worker_count = min(n_threads, MAX_CONCURRENT_BATCHES)
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(call, tasks, buffersize=worker_count)


def prefetch_tasks(tasks: Iterator[Callable[[], Batch]], n_threads: int) -> Generator[Callable[[], Batch]]:
    """Yield the results of `ColumnSelection.decode_batches`. With several threads, one decodes ahead."""
    if n_threads == 1:
        yield from tasks
        return
    with ThreadPoolExecutor(1) as pool:
        results: Iterator[Any] = pool.map(next, repeat(tasks), repeat(None), buffersize=1)
        yield from takewhile(callable, results)
