"""The classifier that learns the importance on small samples, where the default has too few rows to validate on."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin

from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.kernels.histograms import compute_normal_scores
from steelyard.learners.newton import Minimum, fit_logistic

_MAX_CROSSED_COLUMNS = 10  # columns; beyond their 45 products, a small sample cannot identify the coefficients
_CENTER_COUNT = 40  # of radial basis functions; more add time, and the ridge penalty suppresses what they add
_KERNEL_WIDTH = 0.8  # as a fraction of the rows' root-mean-square distance from their mean
_ADAPTING_STEPS = range(1, 14)  # Newton steps before which the penalties are updated; the first has no fit yet
_PRECISION_BOUNDS = 0.05, 1e4  # limits of a penalty: coefficients of about 4, and of about 0.01


class SmoothClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression of labels 0 and 1 on linear, square, cross and radial-basis terms of normal scores.

    Each group of terms has its own ridge penalty, chosen by the evidence (MacKay 1992). No row is spent on validation,
    groups that the rows do not support vanish, and the logit is smooth enough to use on its own training rows.
    It is meant for `Reweighter`, which validates the input.
    """

    def __init__(self, random_state: int | None = None) -> None:
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        rows, labels = np.asarray(X, float), np.asarray(y, float)
        weight = np.ones(len(rows)) if sample_weight is None else np.asarray(sample_weight, float)
        self.classes_ = np.array([0, 1])
        self.scores_ = [_fit_normal_scores(column, weight) for column in rows.T]
        self.has_missing_ = ~np.isfinite(rows).all(axis=0)
        scores = self._compute_scores(rows)
        self.centers_ = np.random.default_rng(self.random_state).permutation(scores)[:_CENTER_COUNT]
        # Nystroem's basis, in which a ridge penalty is the norm of a Gaussian process with this kernel.
        values, vectors = np.linalg.eigh(self._compute_kernel(self.centers_))
        is_retained = values > 1e-3 * values[-1]
        self.basis_ = vectors[:, is_retained] / np.sqrt(values[is_retained])
        terms = self._compute_terms(scores)
        groups = np.repeat(np.arange(len(terms)), [block.shape[1] for block in terms])
        # The evidence counts rows, so the weights are made to add up to their effective number.
        self.coef_ = _fit_by_evidence(np.hstack(terms), groups, labels, weight * weight.sum() / (weight @ weight))
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        logit: Float64Array = np.hstack(self._compute_terms(self._compute_scores(np.asarray(X, float)))) @ self.coef_
        return logit

    def predict_proba(self, X: ArrayLike) -> Float64Array:
        logit = self.decision_function(X)
        return np.column_stack([expit(-logit), expit(logit)])

    def _compute_scores(self, rows: Float64Array) -> Float64Array:
        """Return the normal scores. A missing value has the score 0, and is flagged in an indicator column."""
        scores = np.column_stack(
            [np.interp(column, *curve) for column, curve in zip(rows.T, self.scores_, strict=True)]
        )
        return np.hstack([np.where(np.isnan(rows), 0, scores), 2.0 * ~np.isfinite(rows[:, self.has_missing_])])

    def _compute_kernel(self, scores: Float64Array) -> Float64Array:
        kernel: Float64Array = np.exp(
            cdist(scores, self.centers_, "sqeuclidean") / (-2 * _KERNEL_WIDTH**2 * scores.shape[1])
        )
        return kernel

    def _compute_terms(self, scores: Float64Array) -> list[Float64Array]:
        first, second = np.triu_indices(scores.shape[1] if scores.shape[1] <= _MAX_CROSSED_COLUMNS else 0, 1)
        nonbinary = [column for column, (values, _) in enumerate(self.scores_) if len(values) > 2]
        squares, crosses = (scores[:, nonbinary] ** 2 - 1) / np.sqrt(2), scores[:, first] * scores[:, second]
        return [np.ones((len(scores), 1)), scores, squares, crosses, self._compute_kernel(scores) @ self.basis_]


def _fit_normal_scores(column: Float64Array, weight: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the distinct values and the normal quantiles of their mid-ranks, which are robust to skew and outliers."""
    is_finite = np.isfinite(column)
    values, inverse = np.unique(column[is_finite], return_inverse=True)
    if len(values) < 2:
        return np.zeros(1), np.zeros(1)
    fractions = np.bincount(inverse, weight[is_finite]) / weight[is_finite].sum()
    _, scores = compute_normal_scores(fractions, 1.0, 0.5 / len(inverse))
    return values, scores - fractions @ scores


def _fit_by_evidence(terms: Float64Array, groups: IntegerArray, y: Float64Array, weight: Float64Array) -> Float64Array:
    """MacKay's update: each group of terms gets the precision gamma / sum(coefficient^2).

    gamma = sum(1 - precision * posterior variance) counts those of its terms that the rows determine.
    """

    def update_precisions(current: Minimum, step: int) -> Float64Array | None:
        if step not in _ADAPTING_STEPS:
            return None
        variance = np.linalg.inv(current.derivatives.hessian + np.diag(current.precision)).diagonal()
        determined = np.bincount(groups, 1 - current.precision * variance)
        group_precisions = np.clip(
            (determined + 1e-3) / (np.bincount(groups, current.coefficients**2) + 1e-6), *_PRECISION_BOUNDS
        )
        return np.where(groups == 0, current.precision, group_precisions[groups])

    return fit_logistic(
        terms, y, weight, np.where(groups == 0, 1e-6, 1.0), adapt_precision=update_precisions
    ).coefficients
