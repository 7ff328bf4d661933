"""Type inference and conversion for the strings of one column of a text file."""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import isnan

import pyarrow as pa
import pyarrow.compute as pc

from steelyard.data.categories import MISSING_WORDS, NOT_A_NUMBER, infer_kind
from steelyard.data.csv_options import FLOAT_PATTERN, CsvOptions
from steelyard.data.times import ISO_TIME, parse_times
from steelyard.exceptions import Option, OptionError
from steelyard.io.base import ColumnContent

_NUMBER_TYPES = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_())
TRIAL_CELL_COUNT = 64  # a cast is slow to fail on a long array, so each type is first tried on this many
_MAX_MARKER_COUNT = 2  # up to this many distinct words may be missing-value markers that precede the numbers
_LOSSY_INTEGER_PATTERN = r"^-?0[\dxX]|^\+\d+$"  # 007, 0x1F, +4917
_LOSSY_FLOAT_PATTERN = (
    rf"{_LOSSY_INTEGER_PATTERN}|^\d+[eE]\d+$|^-?\d{{16,}}$"  # also 12e3, and more digits than float64 holds
)
_THOUSANDS_PATTERNS = {".": r"\.", ",": ",", " ": r"\p{Zs}", "'": r"['\x{2019}]"}
_NUMBER_FORMATS = (("decimal", "."), ("decimal", ","), *(("thousands", mark) for mark in _THOUSANDS_PATTERNS))


def infer_content(cells: pa.ChunkedArray, options: CsvOptions) -> ColumnContent | None:
    """Return the content of a column with these cells, or None if all are missing."""
    if not options.na and (numbers := _parse_clean_numbers(cells, options)) and numbers.type != pa.null():
        return "numbers"
    distinct = nullify_strings(_trim_cells(pc.unique(cells)), (*options.na_markers, *NOT_A_NUMBER)).drop_null()
    values = nullify_strings(distinct, MISSING_WORDS).drop_null()
    if not values:
        return "markers" if distinct else None
    if _parse_numbers(values, options):
        return "numbers"
    kind = infer_kind(values.to_pylist())
    return "declared text" if kind == "text" and len(values) > _MAX_MARKER_COUNT else kind


def convert_cells(
    name: str, cells: pa.ChunkedArray, content: ColumnContent, options: CsvOptions, first_row: int
) -> pa.ChunkedArray:
    """Convert the cells to `content`, with nulls where they are missing. Raise `OptionError` if one does not fit."""
    if content == "numbers" and (numbers := _parse_clean_numbers(cells, options)):
        return numbers
    missing_words = MISSING_WORDS if content in ("numbers", "times") else ()
    cells = nullify_strings(_trim_cells(cells), (*options.na_markers, *missing_words))
    if content == "numbers":
        if (numbers := _parse_numbers(cells, options)) is not None:
            return numbers
        is_invalid = pc.invert(pc.match_substring_regex(_normalize_marks(cells, options), FLOAT_PATTERN))
    elif content == "times":
        is_invalid = pc.invert(pc.match_substring_regex(cells, ISO_TIME))
    elif content == "text":
        is_invalid = pc.match_substring_regex(cells, rf"^[+-]?\d[\d.,]*$|{ISO_TIME}")
    else:
        return cells
    reject_cells(name, cells, is_invalid, content, options, first_row)
    try:
        return parse_times(cells) if content == "times" else cells
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from error


def copy_cells(cells: pa.ChunkedArray, content: ColumnContent, options: CsvOptions) -> pa.ChunkedArray:
    """Convert the cells to numbers if that is lossless and unambiguous, and otherwise keep their text."""
    if content == "numbers":
        present = cells
        if (numbers := _parse_clean_numbers(cells, options)) is None:
            markers = {*options.na_markers, *MISSING_WORDS}.difference(options.numeric_markers)
            present = nullify_strings(_trim_cells(cells), markers)
            numbers = _parse_numbers(present, options)
        if numbers is not None and _is_lossless(present, numbers.type, options):
            return numbers
    return nullify_strings(_trim_cells(cells), [""])


def proves_decimal_mark(cells: pa.ChunkedArray, options: CsvOptions) -> bool:
    """Return whether a cell has the decimal mark where no thousands separator can be, as in 1.5, 0.125 or 1234.567."""
    mark = re.escape(options.decimal_mark)
    return _has_match(cells, rf"(^\D*0?|\d{{4}}){mark}\d|\d{mark}(\d\d?\b|\d{{4}}|\d*[eE])")


def find_words(cells: pa.ChunkedArray, options: CsvOptions) -> pa.ChunkedArray:
    """Return the mask of the cells that are neither missing nor start like a number or a time."""
    present = nullify_strings(_trim_cells(cells), (*options.na_markers, *MISSING_WORDS))
    return pc.invert(pc.match_substring_regex(present, r"(?i)^([+-]?(\.?\d|inf)|true$|false$)")).fill_null(False)


def nullify_strings(cells: pa.ChunkedArray, markers: Iterable[str]) -> pa.ChunkedArray:
    is_marker = pc.is_in(cells, pa.array(markers, pa.string()))
    return pc.if_else(is_marker, None, cells) if pc.any(is_marker).as_py() else cells


def reject_cells(
    name: str,
    cells: pa.ChunkedArray,
    is_invalid: pa.ChunkedArray,
    content: ColumnContent,
    options: CsvOptions,
    first_row: int,
) -> None:
    """Raise an `OptionError` that names the first invalid cell, if there is one, and the options that read it."""
    if (index := pc.index(is_invalid, True).as_py()) < 0:
        return
    cell, row_number = cells[index].as_py().strip()[:40], first_row + index + 1
    hint: list[str | Option]
    if content == "text":
        hint = ["If its words mark missing values, give them as ", Option("csv.na"), "; "]
    elif content == "numbers" and (interpretations := _list_interpretations(cell, options)):
        hint = ["Name its number format: "]
        for number, option in interpretations.items():
            hint += [option, f" reads it as {number}; "]
    elif re.match(r"\d+([-/. ])(\d\d?|[^\W\d]+)\1\d+", cell):
        hint = ["If it is a time, write it as 2024-01-31 or 2024-01-31 13:45:00; "]
    elif re.search(r"(?i)\b(totals?|sum)\b", cell):  # as a marker, it would let the sums count as a row
        hint = ["If its row holds the sums of the others, remove it; "]
    elif re.search(r"\d", cell) and not cell.startswith("#"):  # as a marker, its value would be lost
        hint = ["If it is a number, write it as -1234.5, or give its marks as ", Option("csv.thousands")]
        hint += [" and ", Option("csv.decimal"), "; "]
    else:
        hint = ["If it marks a missing value, give ", Option("csv.na", cell), "; "]
        if row_number == 1:
            hint += ["for a row of units, ", Option("csv.units_row", True)]
            hint += ["; under a title, the header's number as ", Option("csv.header_line"), "; "]
    description = "looks numeric" if content == "numbers" else f"holds {content}"
    problem = f"column {name!r} {description}, but has {cell!r} in data row {row_number}\n"
    raise OptionError(problem, *hint, "if the column is text, ", Option("csv.text", name))


def _list_interpretations(cell: str, options: CsvOptions) -> dict[float, Option]:
    """Return each number that `cell` could be, with the option that reads it as that number."""
    cells = pa.chunked_array([[cell]])
    interpretations: dict[float, Option] = {}
    for key, mark in _NUMBER_FORMATS:
        candidate = CsvOptions.model_validate({"delimiter": options.delimiter, key: mark})
        if (numbers := _parse_numbers(cells, candidate)) and not _is_ambiguous(cells, candidate):
            interpretations.setdefault(numbers[0].as_py(), Option(f"csv.{key}", mark))
    return interpretations


def _is_ambiguous(cells: pa.ChunkedArray, options: CsvOptions) -> bool:
    """Return whether the marks in these numbers could be thousands separators as well as decimal marks."""
    return options.is_mark_ambiguous and not proves_decimal_mark(cells, options)


def _is_lossless(cells: pa.ChunkedArray, dtype: pa.DataType, options: CsvOptions) -> bool:
    """Return whether `dtype` preserves the information in the cells. Only possible identifiers are searched."""
    if dtype == pa.float64():
        integers = cells.filter(pc.less(pc.find_substring(cells, options.decimal_mark), 0))
        return not (_has_match(integers, _LOSSY_FLOAT_PATTERN) or _is_ambiguous(cells, options))
    first_bytes = pc.binary_slice(cells.cast(pa.binary()), 0, 1)
    return not _has_match(cells.filter(pc.less(first_bytes, b"1")), _LOSSY_INTEGER_PATTERN)  # +, - and 0 sort before 1


def _parse_clean_numbers(cells: pa.ChunkedArray, options: CsvOptions) -> pa.ChunkedArray | None:
    """Parse a column that has neither spaces nor markers, or return None. Searching for those triples the cost."""
    if options.thousands:  # a marker such as 9.999 is matched by its text
        return None
    numbers = _parse_numbers(cells, options)
    has_nan = numbers is not None and numbers.type == pa.float64() and isnan(pc.sum(numbers).as_py())
    return None if has_nan else numbers


def _parse_numbers(cells: pa.ChunkedArray, options: CsvOptions) -> pa.ChunkedArray | None:
    """Cast the cells to the first of `_NUMBER_TYPES` that accepts all of them, or return None."""
    if cells.null_count == len(cells):
        return pa.chunked_array([pa.nulls(len(cells))])
    cells = _normalize_marks(cells, options)
    for dtype in [pa.float64()] if "." in str(cells[0]) else _NUMBER_TYPES:
        with suppress(pa.ArrowInvalid):
            cells[:TRIAL_CELL_COUNT].cast(dtype)
            return cells.cast(dtype)
    return None


def _normalize_marks(cells: pa.ChunkedArray, options: CsvOptions) -> pa.ChunkedArray:
    """Rewrite numbers with a decimal point and no thousands separator. One with a misplaced mark stays invalid."""
    if options.thousands:
        separator = _THOUSANDS_PATTERNS[options.thousands]
        groups = rf"^[+-]?[1-9]\d?\d?({separator}\d\d\d?)*{separator}\d\d\d([{options.decimal_mark}]\d*)?$"
        without_separators = pc.replace_substring_regex(cells, separator, "")
        cells = pc.if_else(pc.match_substring_regex(cells, groups), without_separators, cells)
    if options.decimal_mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    return cells


def _trim_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the spaces around each cell, and the quotes that Arrow kept because a space came first."""
    trimmed = pc.utf8_trim_whitespace(cells)
    if not pc.any(pc.starts_with(trimmed, '"')).as_py():
        return trimmed
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, r'^\s+".*"\s*$'), pc.utf8_trim_whitespace(unquoted), trimmed)


def _has_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
