"""Distinguish categories from numbers and times, and choose the categories that are encoded separately.

The rules apply to the cells of text files and to the string columns of any table. Patterns are in Arrow's syntax, RE2;
`NUMBER` is also valid in `re`. The patterns of times are in `times`.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Literal

import numpy as np

from steelyard.data.columns import CategoricalColumn
from steelyard.data.times import ISO_TIME

if TYPE_CHECKING:
    from steelyard.data.sample import Sample

MAX_CATEGORIES = 4_000
"""The most frequent values of a column get separate codes, and the rest are pooled."""
MIN_LEARNED_ROWS = 30
"""This many rows determine a ratio to about a third."""

# A value is rare below this fraction of the column's average row count, and below `MIN_LEARNED_ROWS`.
_RARE_FRACTION_OF_AVERAGE = 0.1
_MIN_CATEGORY_ROWS = 3  # one or two rows do not constrain a ratio
_HEAVY_WEIGHT_FRACTION = 0.01  # a value with this fraction of a sample's weight is not rare, even with two rows

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_STARTS_WITH_DIGIT = r"^[^\pL\d]*\d"
NOT_AVAILABLE = ("", "n/a", "N/A", "#N/A")
"""Missing in any column of a text file."""
NOT_A_NUMBER = ("NaN", "nan")
MISSING_WORDS = ("NA", "na", "N/a", "NULL", "null", "None", "none", "<NA>", "NaT", *NOT_A_NUMBER)
"""Missing among numbers and times. Among categories, "NA" may be a continent."""

_MISSING_STRINGS = NOT_AVAILABLE + MISSING_WORDS
_PUNCTUATED_NUMBER = r"^[^\pL]*\d[^\pL]*$|" + NUMBER  # 1.234,5 or $5 or 31/01/2024
_NUMBER_WITH_UNIT = r"^[+-]?\d[\d.,]* \pL{1,4}$"
_BOUND = r" ?(?i:[+-]?([\d.]+(e[+-]?\d+)?|inf)) ?"
_RANGE = (
    r"^([<>≤≥]=? ?\d[\d.]*|\d[\d.]*[kKM]? ?[-\x{2013}] ?\d[\d.]*|\d+\+) ?[\pL/%]*$"  # <=50K, 1-9 km/h, 65+
    rf"|^[(\[]{_BOUND},{_BOUND}[)\]]$"  # (19,39]
)
_MIN_WORD_COUNT = 3  # fewer words may be markers of a missing value
# Integers give about the same ratios as categories and as numbers if they are few, or if almost no row is pooled.
_MAX_CODES = 20
_MAX_POOLED_FRACTION = 0.01


def infer_kind(strings: Sequence[str]) -> Literal["numbers", "times", "text"]:
    """Return the type of a column of a text file, given its distinct cells without the missing ones.

    Cells that start like a number make it numeric, so that "12 kg" is an error instead of a category. Beside
    several words and no bare number they are categories, as "11th" is among degrees. Ranges are categories too.
    """
    if _select_matches(strings[:1], ISO_TIME):
        return "times"
    if not (numeric := _select_numeric(strings)):
        return "text"
    word_count = len(strings) - len(_select_matches(strings, _STARTS_WITH_DIGIT))
    if word_count >= _MIN_WORD_COUNT and not _select_matches(numeric, _PUNCTUATED_NUMBER):
        return "text"
    return "numbers"


def describe_misread_strings(strings: Iterable[str], pooled_fraction: float) -> str | None:
    """Return the evidence that a string column with these distinct values holds numbers or times, or None.

    The column's type is evidence for text, which a text file lacks. So most of its values must be numbers or times.
    Integers are codes if they are padded with zeros to one width, or if they serve as categories and no marker such as
    "." is among them. `pooled_fraction` is the fraction of the rows whose values would be pooled as rare.
    """
    values = [value for value in map(str.strip, strings) if value not in _MISSING_STRINGS]
    if not any(re.match(r"\W*\d", value) for value in values):  # avoids the import of Arrow
        return None
    numeric = _select_matches(_select_numeric(values), f"{_PUNCTUATED_NUMBER}|{_NUMBER_WITH_UNIT}|{ISO_TIME}")
    if 2 * len(numeric) <= len(values):
        return None
    others = sorted(set(values).difference(numeric))
    are_few = len(numeric) <= _MAX_CODES
    if all(map(str.isdecimal, numeric)):
        are_padded = len(set(map(len, numeric))) == 1 and any(value[0] == "0" for value in numeric if value != "0")
        has_marker = any(map(is_missing_marker, others))
        if are_padded or ((are_few or pooled_fraction <= _MAX_POOLED_FRACTION) and not has_marker):
            return None
    elif are_few and not _select_matches(numeric, f"{NUMBER}|{ISO_TIME}"):  # labels such as "2 door" or "2018/19"
        return None
    kind = "times" if infer_kind(numeric) == "times" else "numbers"
    other_value = f", and also {others[0][:40]!r}" if others else ""
    return f"holds {kind} as strings, such as {numeric[0][:40]!r}{other_value}"


def is_missing_marker(text: str) -> bool:
    """Return whether `text` is a usual spelling of a missing value: a word such as "NA", or punctuation such as "?"."""
    return text in _MISSING_STRINGS or not re.search(r"\w", text)


def normalize_spelling(text: str) -> str:
    """Return a key that ignores case, outer spaces, Unicode form, and the zeros that pad a number, as in "06.0"."""
    key = unicodedata.normalize("NFKC", text).strip().casefold()
    integer_part, _, fraction = key.partition(".")
    if (integer_part + fraction).isdecimal():
        return f"{integer_part.lstrip('0') or '0'}.{fraction.rstrip('0')}"
    return key


def _select_numeric(strings: Sequence[str]) -> list[str]:
    """Return the strings that start like a number and are not ranges."""
    candidates = _select_matches(strings, _STARTS_WITH_DIGIT)
    ranges = set(_select_matches(candidates, _RANGE))
    return [string for string in candidates if string not in ranges]


def _select_matches(strings: Sequence[str], pattern: str) -> list[str]:
    if not strings:  # a pattern with Unicode classes is slow to compile
        return []
    import pyarrow as pa
    import pyarrow.compute as pc

    array = pa.array(strings, pa.large_string())
    matches: list[str] = array.filter(pc.match_substring_regex(array, pattern)).to_pylist()
    return matches


class ValueCounts:
    """The values of a categorical `column` of `sample`. Rows of weight zero are ignored."""

    def __init__(self, sample: Sample, column: CategoricalColumn) -> None:
        self.role = sample.table.role
        bin_indices, bin_count = column.codes[sample.nonzero_rows] + 1, len(column.values) + 1
        self.total_count = len(bin_indices)
        self.missing_count, *counts = np.bincount(bin_indices, minlength=bin_count).tolist()
        self.row_counts = +Counter(dict(zip(column.values, counts, strict=True)))  # unary plus drops zero counts
        weights = None if sample.weight is None else np.abs(sample.weight[sample.nonzero_rows])
        sums = np.bincount(bin_indices, weights, bin_count)
        self.heavy_values = list(compress(column.values, sums[1:] >= _HEAVY_WEIGHT_FRACTION * sums.sum()))


def choose_categories(label: str, samples: Sequence[ValueCounts], never_pooled: Collection[str]) -> list[str]:
    """Return the values that get a separate code. Errors call the column `label`.

    A value of a single row may identify a person, so it is among them only if `never_pooled` lists it.
    """
    row_counts = sum((sample.row_counts for sample in samples), Counter[str]())
    heavy_values = {value for sample in samples for value in sample.heavy_values if row_counts[value] > 1}
    essential = heavy_values.union(never_pooled)
    average_count = row_counts.total() / len(row_counts)
    min_count = min(max(_RARE_FRACTION_OF_AVERAGE * average_count, _MIN_CATEGORY_ROWS), MIN_LEARNED_ROWS)
    common = [value for value, count in row_counts.items() if count >= min_count or value in essential]
    ranked = sorted(common, key=lambda value: (value not in essential, -row_counts[value], value))
    categories = ranked[:MAX_CATEGORIES]
    _require_one_missing_spelling(label, samples, categories)
    return categories + _check_spellings(label, samples, categories)


def _require_one_missing_spelling(label: str, samples: Sequence[ValueCounts], categories: Sequence[str]) -> None:
    """Raise `ValueError` if a sample has nulls, and lacks a category such as "NA" or "?" that another sample has."""
    for marker in filter(is_missing_marker, categories):
        for sample in samples:
            if sample.missing_count and marker not in sample.row_counts:
                other = next(other for other in samples if marker in other.row_counts)
                raise ValueError(
                    f"{label} has {marker!r} in {other.role} and nulls in {sample.role}, which may be one value; "
                    f"replace {marker!r} with null if it is missing, or rename it if it is a category"
                )


def _check_spellings(label: str, samples: Sequence[ValueCounts], categories: Sequence[str]) -> list[str]:
    """Raise `ValueError` if a value is another spelling of a category.

    Codes such as "01" and "1" differ if one sample has both. Return those that are not yet among `categories`.
    """
    category_by_key = {normalize_spelling(category): category for category in categories}
    distinct_codes = set()
    for sample in samples if categories else ():
        for value in sample.row_counts:
            category = category_by_key.get(normalize_spelling(value), value)
            if category == value:
                continue
            are_numbers = re.match(NUMBER, value) and re.match(NUMBER, category)
            if not (are_numbers and any({value, category} <= other.row_counts.keys() for other in samples)):
                raise ValueError(
                    f"{label} has both {value!a} and {category!a}, which differ only in case, outer spaces, Unicode "
                    "form or zero padding; use one spelling, or rename one if they are meant to differ"
                )
            distinct_codes.add(value)
    return sorted(distinct_codes.difference(categories))
