"""Detect the rows of a target that are sums of its other rows, and would count the population twice.

A sum row has a marker in each column that it sums over: a label such as "Total", a missing value, or any other value
that holds half of the counts or more. A value that the source has is a category, and no marker.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from steelyard.data.columns import CategoricalColumn
from steelyard.data.counts import SUM_LABEL, SUM_TOLERANCE, compute_value_codes, describe_value
from steelyard.data.names import Name
from steelyard.data.sample import Sample
from steelyard.data.sampling import RowMask
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array, FloatArray

_MAX_CELL_DEVIATION = 0.01  # relative, between the supposed sums and their terms, cell by cell


def require_no_sum_rows(
    target: Table, count: Float64Array, keys: Mapping[Name, Name], source: Sample, binned: Collection[Name] = ()
) -> None:
    """Raise `ValueError` if marked rows add up to a multiple of the others, or a feature has a label such as "Total".

    `keys` maps the target's key columns to the source's names. The numbers in `binned` columns denote bins.
    """
    if np.isclose(count.sum(), 1, SUM_TOLERANCE):
        return
    feature_columns = [column for column, name in keys.items() if name in source.schema.names]
    markers = {column: np.zeros(len(count), bool) for column in keys}
    has_any_marker = np.zeros(len(count), bool)
    for column, name in keys.items():
        with suppress(TypeError, ValueError):  # a column need not be readable unless it is a feature
            for value, rows in _find_candidates(target, column, count, is_binned=column in binned).items():
                if source.table.has_column(name):
                    is_marker = not _is_category(source.table, name, value, float(np.average(rows, weights=count)))
                else:
                    is_marker = _is_sum_label(value) or _is_sum_in_each_cell(target, feature_columns, count, rows)
                    has_any_marker |= rows & (value is None)  # these may complete the markers of other columns
                markers[column] |= rows & is_marker
        has_any_marker |= markers[column]
    if not np.any([*markers.values()]):
        return

    for marked_column, is_marked in [*markers.items(), (None, has_any_marker)]:
        if not is_marked.any() or np.count_nonzero(count * ~is_marked) < 2:
            continue
        ratio = count @ is_marked / (count @ ~is_marked)  # above 1 with several levels of sums, as in SQL's ROLLUP
        row = np.argmax(is_marked)
        has_label = marked_column in feature_columns and _is_sum_label(target.get_raw_values(marked_column)[row])
        if has_label or abs(ratio - max(1, round(ratio))) < SUM_TOLERANCE:
            values = (describe_value(key, target.get_raw_values(key)[row]) for key in keys)
            raise ValueError(
                f"the target's row {row} ({', '.join(values)}) seems to be a total of other rows: such rows count "
                f"{count @ is_marked:.6g} and the others {count @ ~is_marked:.6g}, and the source has few or none of "
                "them. Leave them out; if they are a category, give the counts as fractions that sum to 1"
            )


def _is_sum_label(value: object) -> bool:
    return isinstance(value, str) and bool(SUM_LABEL.fullmatch(value))


def _find_missing(column: FloatArray | CategoricalColumn) -> RowMask:
    return column.codes < 0 if isinstance(column, CategoricalColumn) else np.isnan(column)


def _find_candidates(
    target: Table, name: Name, count: Float64Array, *, is_binned: bool
) -> dict[str | float | None, RowMask]:
    """Return the rows of each value that could be a marker. None stands for a missing value."""
    column = target.get_column(name)
    is_missing = _find_missing(column)
    candidates: dict[str | float | None, RowMask] = {None: is_missing} if is_missing.any() else {}
    if isinstance(column, CategoricalColumn):
        candidates |= {text: column.codes == code for code, text in enumerate(column.values) if _is_sum_label(text)}
    codes = compute_value_codes(target, name)
    sums = np.bincount(codes, count * ~is_missing)
    if len(sums) > 2 and 2 * sums.max() > (1 - SUM_TOLERANCE) * count.sum() and not is_binned:
        rows = codes == sums.argmax()
        value = (
            column.values[column.codes[rows][0]] if isinstance(column, CategoricalColumn) else float(column[rows][0])
        )
        candidates[value] = rows
    return candidates


def _is_category(source: Table, name: Name, value: str | float | None, target_fraction: float) -> bool:
    """Return whether the source has `value`. Missing values are common, so their fraction must be comparable."""
    column = source.get_column(name)
    if value is None:
        return bool(_find_missing(column).mean() > target_fraction / 2)
    if isinstance(column, CategoricalColumn):
        text = value if isinstance(value, str) else f"{value:.15g}"
        return text.lstrip("0") in {label.lstrip("0") for label in column.values}
    if isinstance(value, str):  # a band, or text that fails to parse as one
        return not _is_sum_label(value)
    return bool(np.any(column <= value) and np.any(column >= value))  # within the range, it may denote a bin


def _is_sum_in_each_cell(target: Table, feature_columns: Collection[Name], count: Float64Array, rows: RowMask) -> bool:
    """Return whether `rows` have the same count as the other rows in each cell of the features."""
    codes = [np.zeros(len(count), int), *(compute_value_codes(target, column) for column in feature_columns)]
    _, cells = np.unique(codes, axis=1, return_inverse=True)
    deviations = np.bincount(cells, np.where(rows, count, -count))
    return bool(np.abs(deviations).sum() < _MAX_CELL_DEVIATION * (count @ rows))
