"""The reader and the writer of CSV and TSV files. `pyarrow.csv` splits rows into strings for `csv_types`."""

import gzip
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from csv import reader
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from steelyard.data.categories import NUMBER
from steelyard.data.csv_options import CsvOptions
from steelyard.exceptions import Option, OptionError
from steelyard.io import csv_types
from steelyard.io.base import ColumnContent, TableFile, WriteTable
from steelyard.io.locations import FileInfo

_DELIMITERS = "\t;,|"
MAX_ROW_BYTES = 1 << 22
_FIRST_BLOCK_BYTES = 1 << 18  # smaller than the others, since it is read once more to infer the types
_BLANK_OR_COMMENT = re.compile(rf"\s*#.*\n?|[\s{_DELIMITERS}]*")
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?\1*[\r\n]+', re.IGNORECASE)
_THREE_DECIMALS = re.compile(rb'0\.(?<![^;\s"+-]0\.)\d{3}[;\s"]')  # 0.125 proves that the writer's 12.400 is 12.4


class TextFile(TableFile):
    """A delimited text file. Its `csv` includes the delimiter, and any decimal mark, that were detected."""

    declares_types = False

    def __init__(self, info: FileInfo, csv: CsvOptions) -> None:
        super().__init__(info, csv)
        if csv.thousands == csv.decimal_mark:
            raise OptionError(Option("csv.thousands"), f" must differ from the decimal mark {csv.thousands!r}")
        self._decimal_columns: set[str] = set()
        """The columns in which a cell has proved that the decimal mark is not a thousands separator."""
        header, self._delimiter = self._read_header()
        detected = {"delimiter": self._delimiter}
        is_mark_unknown = self._delimiter == ";" and csv.decimal is csv.thousands is None
        if is_mark_unknown and _THREE_DECIMALS.search(next(self._read_blocks())):
            detected["decimal"] = "."
        self.csv = csv.model_copy(update=detected)
        cells = next(reader([header], delimiter=self._delimiter, skipinitialspace=True))
        self._header = [cell.strip() for cell in cells]
        self.names = tuple(filter(None, self._header))

    def match_columns(self, name: str) -> list[str]:
        return super().match_columns(name) or self._match_ignoring_case(name.strip())

    def read_batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.Table, pa.Array | None]]:
        # The fields are named by index, since the header may have duplicate or empty names.
        fields = list(map(str, range(len(self._header))))
        field_by_name = dict(zip(self._header, fields, strict=True))
        requested = [field_by_name[name] for name in columns]
        skip_count = int(self.csv.units_row)
        for block in self._read_blocks():
            rows = self._parse_block(block, fields, [*requested, fields[-1]])
            empty_mask = _find_empty_rows(rows)
            if empty_mask is not None or skip_count or b"#" in block:  # the other columns show which lines are rows
                rows = self._remove_comments(self._parse_block(block, fields, fields), block)
                rows, skip_count = rows.slice(skip_count), max(0, skip_count - len(rows))
                empty_mask = _find_empty_rows(rows)
            yield rows.select(requested).rename_columns(list(columns)), empty_mask

    def infer_contents(self, columns: Collection[str]) -> dict[str, ColumnContent]:
        contents: dict[str, ColumnContent] = {}
        undecided = list(columns)
        for rows, _ in self.read_batches(undecided):
            for name in undecided:
                if content := csv_types.infer_content(rows[name], self.csv):
                    contents[name] = content
            undecided = [name for name in undecided if contents.get(name, "markers") == "markers"]
            if not undecided:
                break
        return contents

    def convert_column(
        self, name: str, stored: pa.ChunkedArray, content: ColumnContent, first_row: int
    ) -> pa.ChunkedArray:
        values = csv_types.convert_cells(name, stored, content, self.csv, first_row)
        if self.csv.is_mark_ambiguous and values.type == pa.float64() and name not in self._decimal_columns:
            has_mark = pc.and_(pc.match_substring(stored, self.csv.decimal_mark), values.is_valid())
            if pc.any(has_mark).as_py():
                all_batches = (rows[0] for rows, _ in self.read_batches([self.find_column(name)]))
                candidates = chain([stored[: csv_types.TRIAL_CELL_COUNT], stored], all_batches)
                if not any(csv_types.proves_decimal_mark(cells, self.csv) for cells in candidates):
                    csv_types.reject_cells(name, stored, has_mark, content, self.csv, first_row)
                self._decimal_columns.add(name)
        return values

    def copy_column(self, stored: pa.ChunkedArray, content: ColumnContent) -> pa.ChunkedArray:
        return csv_types.copy_cells(stored, content, self.csv)

    def _get_header_hint(self) -> tuple[str | Option, ...]:
        return (
            f"\nThe header was read from line {self._header_line}. Under a title, give its number as ",
            *(Option("csv.header_line"), "; for another separator, give ", Option("csv.delimiter")),
        )

    @contextmanager
    def _open_utf8(self) -> Iterator[BinaryIO]:
        """Open the file, decompressed and transcoded to UTF-8."""
        compression = "gzip" if self.info.suffix.endswith(".gz") else None
        encoding = self.csv.encoding
        try:
            with self.info.open_stream() as stream:
                if compression or encoding != "utf-8":
                    stream = pa.transcoding_input_stream(pa.input_stream(stream, compression), encoding, "utf-8")
                yield stream
        except UnicodeError as error:
            examples = Option("csv.encoding", "cp1252"), " or ", Option("csv.encoding", "utf-16")
            raise OptionError(f"the file is not {encoding} text; name its encoding, such as ", *examples) from error

    def _read_header(self) -> tuple[str, str]:
        """Return the header and the delimiter, and store the header's line number and the offset of the rows."""
        options, delimiter = self.csv, self.csv.delimiter
        self._header_line = self._rows_offset = 0
        with self._open_utf8() as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
            while line := text.readline(MAX_ROW_BYTES):
                self._header_line += 1
                self._rows_offset += len(line.encode())
                line = line.removeprefix("\ufeff")
                if self._header_line == options.header_line:
                    break
                if separator := _EXCEL_SEPARATOR.fullmatch(line):
                    delimiter = delimiter or separator[1]
                elif not (options.header_line or _BLANK_OR_COMMENT.fullmatch(line)):
                    break
            else:
                raise ValueError("the file ends before its header line")
        if len(line) == MAX_ROW_BYTES:
            raise ValueError(f"the header must be shorter than {MAX_ROW_BYTES:,} characters")
        unquoted = re.sub('"[^"]*"', "", line)
        # The delimiter of a file with one column must not split its numbers.
        default = "\t" if "," in (options.decimal_mark, options.thousands) else ","
        best_delimiter = max(_DELIMITERS, key=unquoted.count)
        return line.removeprefix("#"), delimiter or (best_delimiter if best_delimiter in unquoted else default)

    def _read_blocks(self) -> Iterator[bytearray]:
        """Yield the text after the header as one or more blocks of complete rows.

        `pyarrow.csv.open_csv` would call back into Python from its threads, which can abort the process at exit.
        """
        with self._open_utf8() as stream:
            stream.read(self._rows_offset)
            size = min(_FIRST_BLOCK_BYTES, self.options.batch_size)
            remainder = bytearray()
            while len(chunk := stream.read(size)) == size:
                block = remainder + chunk
                end = self._find_last_row_end(block)
                size = self.options.batch_size
                remainder = block[end:]
                if len(remainder) > MAX_ROW_BYTES:
                    raise ValueError(f"a row is longer than {MAX_ROW_BYTES:,} bytes, or a quote in it is not closed")
                del block[end:]
                yield _require_utf8(block)
            yield _require_utf8(remainder + chunk)

    def _find_last_row_end(self, block: bytearray) -> int:
        """Return the offset after the last line ending that is outside quotes, or 0."""
        in_cell = rf"[^\r\n{re.escape(self._delimiter)}]"
        end = len(block)
        while True:
            end = _match_prefix(r".*(\n|\r(?=.))", block, 0, end)
            last_quote = block.rfind(b'"', 0, end) + 1
            # A quote opens a cell only at its start, so none is open after a single quote inside a cell.
            start = _match_prefix(rf'.*{in_cell}(?<!")"(?!")', block, 0, last_quote)
            closed = _match_prefix(f'(?:[^"]++|(?<={in_cell})"|"(?:[^"]++|"")*+")*+', block, start, last_quote)
            if closed == last_quote:
                return end
            end = closed + 1  # just after the open quote

    def _parse_block(self, block: bytearray, fields: list[str], included: list[str]) -> pa.Table:
        """Split a block into the strings of the `included` fields. Blank lines and comments may have any cell count."""
        schema = pa.schema(dict.fromkeys(included, pa.string()))
        if not block:
            return schema.empty_table()
        invalid_rows = []

        def skip_row(row: Any) -> str:
            invalid_rows.append(row)
            return "skip"

        rows = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=fields),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=b'"' in block,  # it costs a pass over the block
                ignore_empty_lines=len(fields) > 1,  # with one column, an empty line has all its separators
                invalid_row_handler=skip_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names, check_utf8=False),
        )
        for row in invalid_rows:
            if not _BLANK_OR_COMMENT.fullmatch(row.text):
                problem = f"the row {row.text[:80]!r} has {row.actual_columns} cells, and the header has {len(fields)}"
                raise OptionError(problem, *self._get_header_hint())
        # An unclosed quote makes the following rows part of its cell. In the last column, the cell count stays valid.
        last_column = rows[fields[-1]].chunk(0)
        characters = bytes(last_column.buffers()[-1] or b"")
        if b"\n" in characters or b"\r" in characters:
            row_pattern = rf"[\r\n]([^\r\n]*{re.escape(self._delimiter)}){{{min(len(fields) - 1, 100)}}}"
            if cells := last_column.filter(pc.match_substring_regex(last_column, row_pattern)):
                raise ValueError(f"the quote before {cells[0].as_py()[:40]!r} is not closed on its row")
        return rows

    def _remove_comments(self, rows: pa.Table, block: bytearray) -> pa.Table:
        """Remove the comments that have as many cells as a row.

        Such a line starts with "# ", and has a word in a column of numbers or times. Any other line that starts with
        an unquoted # could be data or a row that was commented out.
        """
        if not pc.any(pc.match_substring(rows[0], "#")).as_py():
            return rows
        # Arrow does not report which cells had quotes.
        unquoted = re.findall(rf"(?<![^\r\n]) *#[^\r\n{re.escape(self._delimiter)}]*", block.decode())
        candidates = [cell for cell in unquoted if cell.strip() not in self.csv.na_markers]
        is_candidate = pc.is_in(rows[0], pa.array(candidates, pa.string()))
        has_word = False
        for column in rows.columns:
            if csv_types.infer_content(column.filter(pc.invert(is_candidate)), self.csv) in ("numbers", "times"):
                has_word = pc.or_(has_word, csv_types.find_words(column, self.csv))
        is_comment = pc.and_(is_candidate, pc.and_(has_word, pc.match_substring_regex(rows[0], r"^ *#([\s#]|$)")))
        is_declared_text = any(self._header[0] in self.match_columns(name) for name in self.csv.text)
        if (ambiguous := rows[0].filter(pc.and_not(is_candidate, is_comment))) and not is_declared_text:
            cell = ambiguous[0].as_py().strip()[:40]
            raise OptionError(
                f"the row that starts with {cell!r} could be data or a comment\nRemove a comment; for data, give ",
                *(Option("csv.text", self._header[0]), " or ", Option("csv.na", cell)),
            )
        return rows.filter(pc.invert(is_comment))


def _match_prefix(pattern: str, block: bytearray, start: int, end: int) -> int:
    """Return the end of the match of `pattern` at `block[start:end]`, or `start` if there is none."""
    match = re.compile(pattern.encode(), re.DOTALL).match(block, start, end)
    return match.end() if match else start


def _require_utf8(block: bytearray) -> bytearray:
    if not block.isascii():
        block.decode()
    return block


def _find_empty_rows(rows: pa.Table) -> pa.ChunkedArray | None:
    """Return the mask of the rows that have only blank cells, or None if there are none."""
    is_empty = True
    for column in rows.columns:
        is_empty = pc.and_(is_empty, pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not pc.any(is_empty).as_py():
            return None
    return is_empty


@contextmanager
def open_text_writer(path: Path, schema: pa.Schema, metadata: Mapping[str, str], suffix: str) -> Iterator[WriteTable]:
    """Open a CSV or TSV file. The format stores no annotations, so the "kind" in `metadata` becomes a column."""
    if "kind" in metadata:
        schema = schema.append(pa.field("kind", pa.string()))
    names = _escape_formulas(pa.array(schema.names)).to_pylist()
    types = [pa.string() if _is_binary(dtype) else dtype for dtype in schema.types]
    header = pa.schema(zip(names, types, strict=True))
    options = pyarrow.csv.WriteOptions(delimiter="\t" if suffix.startswith(".tsv") else ",")

    def write_batch(batch: pa.Table) -> None:
        if "kind" in metadata:
            batch = batch.append_column("kind", pa.repeat(metadata["kind"], batch.num_rows))
        columns = [
            _escape_formulas(column.cast(dtype)) if dtype == pa.string() else column
            for column, dtype in zip(batch.columns, types, strict=True)
        ]
        writer.write_table(pa.table(columns, schema=header))

    with (
        gzip.open(path, "wb", compresslevel=1) if suffix.endswith(".gz") else path.open("wb") as stream,
        pyarrow.csv.CSVWriter(stream, header, write_options=options) as writer,
    ):
        yield write_batch


def _is_binary(dtype: pa.DataType) -> bool:
    return dtype in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(dtype)


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would run as a formula."""
    escaped = pc.replace_substring_regex(text, r"^(\s*[=+\-@]|[\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, NUMBER), text, escaped)
