"""Synthetic rows that resemble a model's training source. Tables are fitted to the model, and measured, on these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import Breakpoints
from steelyard.model.metadata import QUANTILE_SCORES, RowDistribution
from steelyard.model.predict import RatioModel
from steelyard.model.variations import BasisVariation

_MAX_SCORE = 4.0  # the normal score of the ends of the training range
_MASS_MARGIN = 0.01  # of the distance to the next value
_DEFAULT_MISSING_FRACTION = 0.1
# In training rows, which must also cover what the distribution misses:
_MAX_WIDENING = 0.5  # of a row's normal scores, by independent noise of up to this standard deviation
_UNIFORM_FRACTION = 0.1  # of the values of a categorical feature, which are uniform over its categories
_MIN_MISSING_FRACTION = 0.02


class RowSampler:
    """Sample encoded rows of `features`, from the model's `RowDistribution`.

    A model of format 1 or 2 has none. Its features are then independent, with quantiles that its curves imply.
    """

    def __init__(self, model: RatioModel, features: Sequence[Feature], breakpoints: Sequence[Breakpoints]) -> None:
        self._features = features
        self._width = len(model.schema.features)
        self._rng = np.random.default_rng(0)
        provenance = model.metadata.provenance
        self._distribution = (provenance and provenance.distribution) or RowDistribution(
            np.array([_estimate_quantiles(model, column, points) for column, points in enumerate(breakpoints)]),
            np.full(len(features), _DEFAULT_MISSING_FRACTION),
            np.zeros((len(features), 0), np.float32),
        )

    def sample_rows(self, row_count: int) -> list[Float64Array]:
        """Return a column for each feature of the schema. Those that the ratio does not read are 0."""
        return self._sample_columns(row_count, is_widened=False)

    def sample_training_rows(self, row_count: int) -> list[Float64Array]:
        """Return rows as `sample_rows` does, but with more of them in the tails and in rare categories."""
        return self._sample_columns(row_count, is_widened=True)

    def list_quantiles(self, column: int, count: int) -> Float64Array:
        """Return up to `count` distinct values of a feature that span its range, at evenly spaced normal scores.

        A point mass gets a close neighbor on each side, since the ratio may jump there.
        """
        scores = np.linspace(-_MAX_SCORE, _MAX_SCORE, count)
        values, counts = np.unique(self._convert_scores(column, scores), return_counts=True)
        if _is_integer(self._features[column]):
            return values
        margins, is_mass = _MASS_MARGIN * np.diff(values), counts > 2
        return np.unique(np.r_[values, (values[:-1] + margins)[is_mass[:-1]], (values[1:] - margins)[is_mass[1:]]])

    def _sample_columns(self, row_count: int, *, is_widened: bool) -> list[Float64Array]:
        rng, distribution = self._rng, self._distribution
        factors = rng.standard_normal((distribution.loadings.shape[1], row_count), np.float32)
        added_variance = (is_widened * _MAX_WIDENING * rng.random(row_count)) ** 2
        columns = [np.zeros(row_count)] * self._width
        for column, feature in enumerate(self._features):
            loadings = distribution.loadings[column]
            noise_std = np.sqrt(max(0.0, 1 - float(loadings @ loadings)) + added_variance)
            scores = np.einsum("f,fr->r", loadings, factors) + noise_std * rng.standard_normal(row_count)
            values = feature.apply_rounding(self._convert_scores(column, scores))
            if is_widened and feature.n_codes:
                is_uniform = rng.random(row_count) < _UNIFORM_FRACTION
                values = np.where(is_uniform, rng.integers(feature.n_codes, size=row_count), values)
            if feature.has_missing:
                missing_fraction = max(distribution.missing_fractions[column], is_widened * _MIN_MISSING_FRACTION)
                values[rng.random(row_count) < missing_fraction] = np.nan
            columns[column] = values
        return columns

    def _convert_scores(self, column: int, scores: Float64Array) -> Float64Array:
        feature, quantiles = self._features[column], self._distribution.quantiles[column]
        ends = np.array([feature.low, feature.high])
        low, high = quantiles[[0, -1]] if feature.n_codes or not np.isfinite(ends).all() else ends
        values = np.interp(scores, np.r_[-_MAX_SCORE, QUANTILE_SCORES, _MAX_SCORE], np.r_[low, quantiles, high])
        return np.rint(values) if _is_integer(feature) else values


def _is_integer(feature: Feature) -> bool:
    return bool(feature.n_codes) or feature.dtype in ("integer", "bool")


def decode_column(feature: Feature, values: Float64Array) -> NDArray[Any]:
    """Return the arguments of a correction that are encoded as `values`."""
    if not feature.n_codes:
        return values
    codes = np.where(np.isnan(values), -1, values).astype(np.intp)
    if feature.is_text:
        return np.asarray(np.array([*feature.labels, ""], object)[codes])
    numbers = np.array(feature.categories, np.float64)
    pooled_number = 2 * np.abs(numbers).max(initial=0) + 1
    return np.asarray(np.r_[numbers, pooled_number, np.nan][codes])


def _estimate_quantiles(model: RatioModel, column: int, breakpoints: Breakpoints) -> Float64Array:
    """Invert the feature's normal score, if the uncertainty has it, or else the spacing of its breakpoints.

    The default classifier spaces its knots evenly in the mean of the quantile level and the scaled normal score.
    """
    feature, levels = model.schema.features[column], ndtr(QUANTILE_SCORES)
    if feature.n_codes:
        return np.asarray(np.clip(levels * feature.n_codes - 0.5, 0, feature.n_codes - 1))
    for variation in model.uncertainty.variations if model.uncertainty else ():
        for curve in variation.inputs.to_curves() if isinstance(variation, BasisVariation) else ():
            if curve.column == column and len(curve.knots) > 2 and (np.diff(curve.values) > 0).all():
                return np.asarray(np.interp(QUANTILE_SCORES, curve.values, curve.knots))
    points = breakpoints.knots if len(breakpoints.knots) else breakpoints.cuts
    ends = (feature.low, feature.high) if np.isfinite(feature.high - feature.low) else (-1.0, 1.0)
    points = np.union1d(ends, points.clip(feature.low, feature.high))
    positions = (levels + np.linspace(0, 1, len(levels))) / 2
    return np.asarray(np.interp(positions, np.linspace(0, 1, len(points)), points))
