"""Summarize the distribution of a sample's features, since a model holds no rows on which to measure an export."""

import numpy as np
from scipy.special import ndtr, ndtri

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.sample import Sample
from steelyard.data.sampling import subsample_stratified
from steelyard.model.metadata import QUANTILE_SCORES, RowDistribution

_ROW_COUNT = 2_000  # determines a correlation to 0.02, and has three rows beyond the outermost quantile
_MAX_FACTORS = 16  # keeps the size linear in the number of features
_MAX_CORRELATED_FEATURES = 200  # the time is cubic in this, and tables cannot approximate a wider model


def estimate_row_distribution(sample: Sample) -> RowDistribution:
    """Fit a Gaussian copula to a subsample of the encoded rows, regardless of their weights."""
    rows = subsample_stratified(sample.table.n_rows, _ROW_COUNT)
    width = len(sample.columns)
    quantiles, missing_fractions = np.zeros((width, len(QUANTILE_SCORES))), np.empty(width)
    scores = np.zeros((width, len(rows)))
    levels = ndtr(QUANTILE_SCORES)
    for index, column in enumerate(sample.columns):
        values = column[rows]
        missing_fractions[index] = np.isnan(values).mean()
        is_finite = np.isfinite(values)
        distinct, inverse, counts = np.unique(values[is_finite], return_inverse=True, return_counts=True)
        if len(distinct):
            cumulative = np.cumsum(counts) / counts.sum()
            quantiles[index] = distinct[np.searchsorted(cumulative, levels)]
            scores[index, is_finite] = ndtri(cumulative - counts / (2 * counts.sum()))[inverse]
    scores -= scores.mean(axis=1, keepdims=True)
    scores /= np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-9)
    loadings = np.zeros((width, 0))
    if width <= _MAX_CORRELATED_FEATURES:
        with limit_blas_threads():
            variances, axes = np.linalg.eigh(scores @ scores.T)
        loadings = (axes * np.sqrt(variances.clip(0)))[:, -_MAX_FACTORS:]
    return RowDistribution(quantiles, missing_fractions, loadings.astype(np.float32))
