"""Synthetic rows on which an export is compared with its model, which stores no training rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from steelyard.data.precision import is_sentinel
from steelyard.data.schema import Feature, Schema
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import Breakpoints, find_breakpoints
from steelyard.model.export.plan import ExportPlan
from steelyard.model.predict import evaluate_ratios

_ROW_COUNT = 2_000
_MISSING_FRACTION = 0.1  # of each feature that accepts missing values


class ExportValidator:
    """Inputs that cover a model's ranges, thresholds, knots and missing values, with the model's results for them.

    Attributes
    ----------
    inputs
        A column per feature, by name. Times are in seconds, and a missing string is None.
    columns
        The same columns, encoded by the model's schema.
    log_ratio
        The model's log ratio for each row.
    """

    def __init__(self, plan: ExportPlan, dtype: DTypeLike = np.float64) -> None:
        rng = np.random.default_rng(0)
        breakpoints = find_breakpoints([plan.graph], len(plan.features))
        features = plan.model.schema.features
        schema = Schema(tuple(replace(feature, dtype="float") if feature.is_time else feature for feature in features))

        def generate_rows(missing_fraction: float) -> None:
            self.inputs = {
                feature.name: _generate_column(feature, points, missing_fraction, np.dtype(dtype), rng)
                for feature, points in zip(plan.features, breakpoints, strict=True)
            }
            self.columns = schema.read_columns(Table(self.inputs, "validation rows"), len(plan.features))
            self.log_ratio = evaluate_ratios(plan.model, plan.kind, self.columns, log=True)

        try:
            generate_rows(_MISSING_FRACTION)
        except ValueError:  # a user's network or linear model does not accept NaN
            generate_rows(0.0)

    def require_match(
        self, evaluator: str, is_close: NDArray[np.bool_], actual: Float64Array, expected: Float64Array
    ) -> None:
        """Raise `RuntimeError` for the first row where `is_close` is false. `actual` and `expected` are log ratios."""
        for row in np.flatnonzero(~is_close):
            raise RuntimeError(
                f"{evaluator} gives a log ratio of {actual[row]} where the model gives {expected[row]}, so nothing was "
                f"written; the row is {[values.item(row) for values in self.inputs.values()]}"
            )


def _generate_column(
    feature: Feature, breakpoints: Breakpoints, missing_fraction: float, dtype: np.dtype[Any], rng: np.random.Generator
) -> NDArray[Any]:
    is_missing = rng.random(_ROW_COUNT) < missing_fraction * feature.has_missing
    if feature.dtype == "coded":
        numbers = np.array(feature.categories, np.float64)
        is_representable = (numbers != np.rint(numbers)) | (numbers.astype(dtype) == numbers)
        return np.where(is_missing, np.nan, rng.choice(numbers[is_representable], _ROW_COUNT)).astype(dtype)
    if feature.categories is not None:
        labels = rng.choice(np.array(feature.labels, object), _ROW_COUNT)
        labels[is_missing & ("" not in feature.categories)] = None
        return labels

    low, high = (feature.low, feature.high) if np.isfinite(feature.high - feature.low) else (-1, 1)
    boundaries = np.r_[breakpoints.knots, breakpoints.cuts, np.nextafter(breakpoints.cuts, -np.inf)]
    candidates = np.r_[boundaries, rng.uniform(low, high, len(boundaries) // 4 + 100)]
    candidates = candidates[np.abs(candidates) < np.finfo(dtype).max].astype(dtype)
    for sentinel in feature.sentinels:
        candidates = candidates[~is_sentinel(candidates, sentinel)]
    column = rng.choice(candidates if len(candidates) else np.zeros(1, dtype), _ROW_COUNT)
    column[is_missing] = np.resize([np.nan, *feature.sentinels], is_missing.sum())
    return column
