"""Text formats for the names and numbers in findings, tables and plots."""

import math
from collections.abc import Sequence

import numpy as np

from steelyard.data.names import Name

_MAX_LIST_ITEMS = 5  # keeps a finding to one sentence


def format_name(name: Name) -> str:
    """Format a column name, a column index or a category, with control characters escaped."""
    if not isinstance(name, str):
        return f"column {name}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in name)


def quote_name(name: Name) -> str:
    """Apply `format_name`, and quote the result unless `name` is a column index."""
    return f"'{format_name(name)}'" if isinstance(name, str) else format_name(name)


def format_list(items: Sequence[str], conjunction: str = "and") -> str:
    """Join `items` as "a, b and c". A long list is truncated, and ends with the count of omitted items."""
    if len(items) > _MAX_LIST_ITEMS + 1:
        items = [*items[:_MAX_LIST_ITEMS], f"{len(items) - _MAX_LIST_ITEMS} more"]
    *leading, last = items
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if abs(fraction) >= 0.0995 else f"{100 * fraction:.2g}%"


def format_number(value: float, format_spec: str) -> str:
    """Format `value` with `format_spec`, or return a dash for NaN."""
    return "-" if math.isnan(value) else format(value, format_spec)


def format_p_value(p_value: float) -> str:
    if p_value < 1e-9:
        return "<1e-9"
    return format_number(p_value, ".0e" if p_value < 0.001 else ".3f" if p_value < 0.1 else ".2f")


def format_date(seconds: float) -> str:
    """Format a Unix time in ISO 8601 without trailing zero fields: midnight gives "2013-04-09"."""
    return str(np.datetime_as_string(np.datetime64(round(seconds * 1e3), "ms"), "auto"))


def format_bounds(low: float, high: float, is_date: bool = False) -> tuple[str, str]:
    """Format both bounds of a range, with enough significant digits to distinguish them."""
    if is_date:
        return format_date(low), format_date(high)
    span = high - low
    magnitude = max(abs(low), abs(high))
    digits = 3 + int(math.log10(magnitude / span) + 0.5) if 0 < span < magnitude < math.inf else 3

    def format_bound(bound: float) -> str:
        is_integer = abs(bound) < 1e15 and (bound == round(bound) or abs(bound) >= 10**digits)
        return f"{bound:.0f}" if is_integer else f"{bound:.{digits}g}"

    return format_bound(low), format_bound(high)


def format_with_error(value: float, error: float) -> str:
    """Format "value ± error", rounded to two significant digits of `error`."""
    if math.isnan(value):
        return "-"
    if not error and 1_000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    if not (0 < error < math.inf and 1e-4 < max(abs(value), error) < 1e12):
        return f"{value:.6g} ± {error:.2g}" if error > 0 else f"{value:.6g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:,.{decimals}f} ± {error:,.{decimals}f}"
