"""A cross-fitted regression of the outcome on the features.

Ridge regressions are fitted to the default classifier's smooth inputs, and boosted trees to the residuals of their
blend. The final blend minimizes the variance of the estimate.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from sklearn.ensemble import HistGradientBoostingRegressor

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.least_squares import compute_gram
from steelyard.learners.ensemble.encoding import encode_rows, learn_encoding
from steelyard.learners.protocol import ClassificationData

_MAX_TRAINING_ROWS = 200_000  # more would barely change the error of the estimate
_ENCODING_ROWS = 20_000  # they determine a quantile to 0.4%
_BLOCK_ROWS = 20_000  # predicted at a time, which bounds the size of the design matrix
_MAX_CATEGORIES = 300  # the most frequent get a coefficient each; time is quadratic in their number
_MAX_LINEAR_TERMS = 300  # columns that are also used without encoding; time is cubic in their number
_MAX_PAIRED_INPUTS = 10  # the leading inputs, whose pairwise products are terms
_MAIN_EFFECT_PENALTY = 0.03  # relative to the penalty on cosine features and products, which matter less
_PENALTIES = (1.0, 10.0, 100.0, 1e3, 1e4, 1e6)  # in rows, from almost none to an almost constant model
_MIN_BOOSTING_ROWS = 100  # in the training set of a fold
_BOOSTING_PARAMETERS = {"learning_rate": 0.18, "max_iter": 80, "n_iter_no_change": 6, "max_features": 0.6}


class _OutcomeEncoder:
    """Computes the design matrix of the ridge regression, and the bin codes that the trees read."""

    def __init__(self, data: ClassificationData, rows: NDArray[np.intp], y: Float64Array) -> None:
        columns = [column[rows] for column in data.X.T]
        outcome = y[rows].astype(np.float32)
        events = None if data.events is None else data.events[rows]
        self._encoding = encoding = learn_encoding(columns, data.features, outcome, events, n_jobs=1)
        # The smooth inputs are constant outside the training range, so the standardized columns are terms too.
        self._linear_terms = [
            (index, values.mean(), values.std())
            for index, values in enumerate(column[np.isfinite(column)] for column in columns)
            if not data.features[index].n_codes and len(values) and 0 < values.std() < np.inf
        ]
        if len(self._linear_terms) > _MAX_LINEAR_TERMS:
            covariances = [
                _standardize_column(columns[index], mean, std) @ outcome for index, mean, std in self._linear_terms
            ]
            strongest = np.argsort(np.abs(covariances))[-_MAX_LINEAR_TERMS:]
            self._linear_terms = [self._linear_terms[index] for index in strongest]
        categories = [
            (-fraction, column.index, code)
            for column in encoding.columns
            if column.is_discrete and len(column.distinct) > 1
            for code in column.distinct
            if (fraction := np.mean(columns[column.index] == code))
        ]
        self._categories = [(index, code) for _, index, code in sorted(categories)[:_MAX_CATEGORIES]]
        self._pairs = np.triu_indices(min(_MAX_PAIRED_INPUTS, encoding.n_main))
        main_count = len(self._linear_terms) + len(self._categories) + encoding.n_main
        other_count = encoding.n_dense - 1 - encoding.n_main + len(self._pairs[0])
        self.relative_penalties = np.repeat([_MAIN_EFFECT_PENALTY, 1.0], [main_count, other_count])

    def encode_rows(self, X: FloatArray, rows: NDArray[np.intp]) -> tuple[FloatArray, NDArray[np.uint8]]:
        """Return the design matrix of `rows`, whose first column is constant, and their bin codes."""
        dense, _, bins = encode_rows(self._encoding, X, rows, 1)
        X = X[rows]
        first, second = self._pairs
        terms = [
            dense[:, 0],
            *(_standardize_column(X[:, index], mean, std) for index, mean, std in self._linear_terms),
            *(X[:, index] == code for index, code in self._categories),
            *dense.T[1 : self._encoding.n_dense],
            *(dense[:, 1 + first] * dense[:, 1 + second]).T,
        ]
        return np.array(terms, np.float32).T, bins


def fit_outcome(
    data: ClassificationData, y: Float64Array, weight: Float64Array, seed: int, n_jobs: int | None
) -> tuple[Float64Array, Callable[[ClassificationData], Float64Array]]:
    """Return the out-of-fold prediction of each row of `data`, and a function that predicts other rows likewise.

    `y` and `weight` belong to the source, whose rows come first in `data`.
    """
    weight = np.abs(weight) / np.abs(weight).mean()
    mean = np.average(y, weights=weight)
    std = np.average((y - mean) ** 2, weights=weight) ** 0.5
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(weight))[:_MAX_TRAINING_ROWS]
    folds = data.fold[rows]
    if not std or not np.ptp(folds):
        return np.full(len(data), mean), lambda other: np.full(len(other), mean)
    y = (y - mean) / std
    encoder = _OutcomeEncoder(data, rows[:_ENCODING_ROWS], y)
    design, bins = encoder.encode_rows(data.X, rows)
    y, weight = y[rows], weight[rows]
    # Full weights would leave few effective rows, and equal weights would fit regions that the target lacks.
    fit_weight = np.sqrt(weight) / np.sqrt(weight).mean()

    grams = [compute_gram([*design.T, y], fit_weight * (folds == fold), n_jobs=n_jobs) for fold in range(data.n_folds)]
    paths = np.array([_solve_ridge_path(sum(grams) - fold_gram, encoder.relative_penalties) for fold_gram in grams])
    ridge_coefficients = _solve_blend(_predict_by_fold(design, folds, paths), y, weight) @ paths

    def fit_booster(fold: int) -> HistGradientBoostingRegressor | None:
        is_held_out, is_training = folds == fold, folds != fold
        if np.count_nonzero(is_training) < _MIN_BOOSTING_ROWS or not is_held_out.any():
            return None
        ridge_prediction = design @ ridge_coefficients[fold]
        inputs, residuals = _make_tree_inputs(bins, ridge_prediction), y - ridge_prediction
        leaf_count = int(np.clip(len(y) ** 0.5 / 4, 4, 63))
        booster = HistGradientBoostingRegressor(
            max_leaf_nodes=leaf_count, early_stopping=True, random_state=seed, **_BOOSTING_PARAMETERS
        )
        return booster.fit(
            inputs[is_training],
            residuals[is_training],
            fit_weight[is_training],
            X_val=inputs[is_held_out],
            y_val=residuals[is_held_out],
            sample_weight_val=fit_weight[is_held_out],
        )

    jobs = [partial(fit_booster, fold) for fold in range(data.n_folds)]
    boosters = run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=bins.size)

    def predict_members(other: ClassificationData, block: NDArray[np.intp]) -> Float64Array:
        """Return two columns: the ridge prediction without and with the trees."""
        design, bins = encoder.encode_rows(other.X, block)
        folds = other.fold[block]
        members = np.repeat(_predict_by_fold(design, folds, ridge_coefficients[:, None]), 2, axis=1)
        for fold, booster in enumerate(boosters):
            if booster is not None and (in_fold := folds == fold).any():
                members[in_fold, 1] += booster.predict(_make_tree_inputs(bins[in_fold], members[in_fold, 0]))
        return members

    blocks = np.array_split(np.arange(len(data)), len(data) // _BLOCK_ROWS + 1)
    members = np.concatenate(run_in_threads([partial(predict_members, data, block) for block in blocks], n_jobs=n_jobs))
    coefficients = std * _solve_blend(members[rows], y, weight)

    def predict_rows(other: ClassificationData) -> Float64Array:
        return np.asarray(mean + predict_members(other, np.arange(len(other))) @ coefficients)

    return mean + members @ coefficients, predict_rows


def _standardize_column(column: FloatArray, mean: float, std: float) -> FloatArray:
    return np.nan_to_num((column - mean) / std, posinf=0, neginf=0)


def _make_tree_inputs(bins: NDArray[np.uint8], ridge_prediction: Float64Array) -> Float64Array:
    """Append the prediction, quantized to under 255 values so that scikit-learn skips its slow weighted quantiles."""
    return np.column_stack([bins, np.rint(120 * np.tanh(ridge_prediction / 2))])


def _solve_ridge_path(gram_matrix: Float64Array, relative_penalties: Float64Array) -> list[Float64Array]:
    """Return the coefficients at each of `_PENALTIES`, from the Gram matrix of the design matrix and y."""
    return [
        np.linalg.solve(
            gram_matrix[:-1, :-1] + np.diag(np.r_[1e-9, penalty * relative_penalties]), gram_matrix[:-1, -1]
        )
        for penalty in _PENALTIES
    ]


def _predict_by_fold(design: FloatArray, folds: NDArray[np.uint8], coefficients: Float64Array) -> Float64Array:
    """Predict each row by its fold's models. `coefficients` has shape (folds, models, terms)."""
    predictions = np.empty((len(design), coefficients.shape[1]))
    for fold, models in enumerate(coefficients):
        predictions[folds == fold] = design[folds == fold] @ models.T
    return predictions


def _solve_blend(predictions: Float64Array, y: Float64Array, weight: Float64Array) -> Float64Array:
    """Return the convex combination of the columns of `predictions` that minimizes the weighted squared error.

    With coefficients s that sum to 1, the error is |E s|^2 for the members' errors E. The non-negative minimizer of
    |E s|^2 + (1 - sum s)^2 is proportional to the solution.
    """
    errors = (predictions - y[:, None]) * np.sqrt(weight / weight.sum())[:, None]
    matrix = np.vstack([np.linalg.qr(errors, mode="r"), np.ones(errors.shape[1])])
    coefficients, _ = nnls(matrix, np.r_[np.zeros(len(matrix) - 1), 1])
    return np.asarray(coefficients / coefficients.sum())
