"""Conventions of published tables of counts: percent signs, labels among numbers, and rounding."""

import re
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.bands import parse_band
from steelyard.data.columns import CategoricalColumn, is_null, to_column
from steelyard.data.names import Name
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array

SUM_TOLERANCE = 0.025
"""The relative difference up to which two published totals agree, however many digits their terms have."""

SUM_LABEL = re.compile(r"\s*((grand |sub-?)?totals?|all( ages| persons)?|both sexes|overall|sum)\s*", re.IGNORECASE)
_PERCENTAGE = re.compile(r"\s*([-+]?\d*[.,]?\d+)\s*%\s*")


def parse_number(value: Any, label: str) -> float:
    """Return a finite number, or the fraction that a string such as "40.0%" denotes. Errors call it `label`."""
    if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
        return float(f"{match[1].replace(',', '.')}e-2")
    if not isinstance(value, Real):
        raise TypeError(f"{label} must be a number or a percentage such as '40.0%', got {value!r}")
    if not np.isfinite(float(value)):
        raise ValueError(f"{label} must be finite, got {value}")
    return float(value)


def get_decimal_mark(table: Table) -> str | None:
    """Return the decimal mark that the `csv` options of a table's files state or imply."""
    options = table.dataset and table.dataset.csv
    return options.decimal_mark if options and (options.decimal or options.thousands) else None


def load_labels(table: Table, count: Any) -> None:
    """Cache as strings a dataset's columns that hold percentages, and its keys that hold bands or "Total"."""
    assert table.dataset is not None
    names = list(map(str, table.names))
    with suppress(TypeError, ValueError):  # a column need not be readable unless it is used
        strings = table.dataset.read_columns(names, is_text=dict.fromkeys(names, True))
        other_names = []
        for name in names:
            column = to_column(strings[name], name)
            texts = column.values if isinstance(column, CategoricalColumn) else ()
            has_key_label = name != count and any(_is_key_label(text, get_decimal_mark(table)) for text in texts)
            if not (has_key_label or any(map(_PERCENTAGE.fullmatch, texts))):
                other_names.append(name)
        table.cache_columns(strings.drop_columns(other_names))


def _is_key_label(text: str, decimal_mark: str | None) -> bool:
    band = parse_band(text, decimal_mark)
    return bool(SUM_LABEL.fullmatch(text) or (band and band.low < band.high))


def unify_labels(values: Any) -> Any:
    """Convert Python objects that mix numbers and strings, such as 0, 1, "2+", to strings. Others are unchanged."""
    holds_objects = isinstance(values, list | tuple) or str(getattr(values, "dtype", None)) == "object"
    if not holds_objects or not any(isinstance(value, str) for value in values):
        return values
    return [str(value) if isinstance(value, Real) and not is_null(value) else value for value in values]


def compute_rounding_error(terms: Float64Array, total: float) -> float:
    """Return a strict bound on how far rounding plausibly moves the sum of `terms`, which is about `total`.

    The rounding unit is the largest power of ten that divides every term, up to a hundredth of `total`. Each of n
    terms is off by less than half a unit, and sqrt(n) units are 3.5 standard deviations of their sum.
    """
    units = 10.0 ** (np.floor(np.log10(total * (1 + SUM_TOLERANCE))) - np.arange(2, 8))
    unit = next((unit for unit in units if np.allclose(terms / unit, np.rint(terms / unit), 0, 1e-4)), units[-1])
    return float(unit * (min(len(terms) / 2, len(terms) ** 0.5) - 1e-3))


def compute_value_codes(table: Table, name: Name) -> NDArray[np.intp]:
    """Return each row's index among the distinct values of a column."""
    column = table.get_column(name)
    return np.unique(column.codes if isinstance(column, CategoricalColumn) else column, return_inverse=True)[1]


def describe_value(name: Name, value: Any) -> str:
    """Format a column's name and one of its values for an error message."""
    if value is np.ma.masked or is_null(value):
        return f"{name} missing"
    return f"{name}={value:g}" if isinstance(value, float | np.floating) else f"{name}={value}"
