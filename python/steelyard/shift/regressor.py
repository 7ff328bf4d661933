"""`wls` as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from steelyard.data.table import get_column_names
from steelyard.kernels.arrays import Float64Array
from steelyard.shift.inputs import fill_masked_values
from steelyard.stats.least_squares import require_aligned_indexes, wls


class WeightedLeastSquares(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`wls` for pipelines and searches, and the default estimator of `CovariateShiftRegressor`.

    Parameters
    ----------
    intercept, ridge, stderr, n_jobs
        As in `wls`.

    Attributes
    ----------
    result_
        The result of `wls`.
    coef_, intercept_
        The fitted coefficients, shaped as in scikit-learn.

    Examples
    --------
    >>> import steelyard as sy
    >>> model = sy.WeightedLeastSquares().fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0], [1, 1, 1, 0])
    >>> model.predict([[4.0]]).round(6)
    array([9.])
    """

    def __init__(
        self, *, intercept: bool = True, ridge: float = 0.0, stderr: Any = False, n_jobs: int | None = None
    ) -> None:
        self.intercept = intercept
        self.ridge = ridge
        self.stderr = stderr
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X, y
            The features, and one or more responses for each row.
        sample_weight
            One weight for each row, which may be negative.

        Returns
        -------
        self
        """
        if np.asarray(sample_weight).ndim > 1:
            raise ValueError(f"sample_weight must hold one number per row, got shape {np.shape(sample_weight)}")
        require_aligned_indexes(X=X, y=y, sample_weight=sample_weight)
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        self.result_ = wls(self.validate_rows(X, reset=True), y, sample_weight, **self.get_params(deep=False))
        self.coef_, self.intercept_ = self.result_.coef.T, self.result_.intercept
        return self

    def predict(self, X: Any) -> Float64Array:
        """Return the predicted responses of the rows of `X`, which must be finite."""
        check_is_fitted(self, "result_")
        prediction = self.result_.predict(self.validate_rows(X, reset=False))
        if not (is_finite := np.isfinite(prediction)).all():
            raise ValueError(f"X must be finite, got NaN or infinity in row {np.argwhere(~is_finite)[0, 0]}")
        return prediction

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R^2 of the predictions of `X` against `y`, weighted by `sample_weight`."""
        require_aligned_indexes(X=X, y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    def validate_rows(self, X: Any, *, reset: bool) -> Any:
        """Validate the shape and the column names of `X`, and record them if `reset` is true.

        The values are not checked here: `wls` checks them without a copy.
        """
        is_table = get_column_names(X) is not None or issparse(X)
        X = fill_masked_values(X, "X")
        return validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False, skip_check_array=is_table)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
