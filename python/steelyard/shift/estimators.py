"""Estimators that are trained on labeled source rows to minimize the loss on an unlabeled target."""

import warnings
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, RegressorMixin, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, indexable

from steelyard._support.jobs import run_single_threaded
from steelyard.data.names import Name
from steelyard.data.sample import Weight
from steelyard.data.table import Rows, get_column_names
from steelyard.exceptions import EffectiveSizeWarning
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.weights import summarize
from steelyard.learners.external import describe_missing_weight_support
from steelyard.learners.preprocessing import generate_seed
from steelyard.shift.importance import estimate_importance
from steelyard.shift.inputs import (
    read_importance,
    read_prior,
    read_row_values,
    recover_target,
    select_columns,
    to_estimator_input,
    to_matrix,
)
from steelyard.shift.iwcv import FlatteningCurve, LabeledSource, Loss, choose_loss, compute_flattening_curve
from steelyard.shift.regressor import WeightedLeastSquares
from steelyard.stats.least_squares import require_aligned_indexes


class _CovariateShift(MetaEstimatorMixin, BaseEstimator):
    __metadata_request__fit: ClassVar = {"X_target": True, "target_weight": True, "importance": True, "groups": True}

    estimator_: Any
    importance_: Float64Array
    flattening_: float
    curve_: FlatteningCurve | None
    _names: list[Name] | None

    def __init__(
        self,
        estimator: Any = None,
        *,
        reweighter: Any = None,
        flattening: Any = "auto",
        cv: Any = 10,
        loss: Loss = None,
        tolerance: float = 0.5,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.reweighter = reweighter
        self.flattening = flattening
        self.cv = cv
        self.loss = loss
        self.tolerance = tolerance
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(
        self,
        X: Rows,
        y: Any,
        *,
        X_target: Rows = None,
        importance: Weight = None,
        sample_weight: Weight = None,
        target_weight: Weight = None,
        groups: Any = None,
    ) -> Self:
        """Estimate the importance, choose the flattening exponent, and fit the estimator.

        `y`, `groups` and each weight may be an array or the name of a column, which is then not a feature.

        Parameters
        ----------
        X, y
            The source rows and their labels.
        X_target
            Unlabeled target rows, from which the importance is estimated.
        importance
            The density ratio of each source row, as an alternative to `X_target`.
        sample_weight, target_weight
            The prior weights of the two samples, which are never flattened.
        groups
            The group of each source row, for `cv`.

        Returns
        -------
        self
        """
        estimator = self._validate_estimator()
        exponents = self._parse_exponents()
        seed = generate_seed(self.random_state)
        loss = choose_loss(self.loss, estimator)
        if not isinstance(self.tolerance, Real) or not 0 <= float(self.tolerance) < np.inf:
            raise ValueError(f"tolerance must be a number of standard errors, zero or more, got {self.tolerance!r}")
        if X_target is not None and importance is not None:
            raise ValueError("fit takes X_target or importance, not both")
        if X_target is None and target_weight is not None:
            raise ValueError("target_weight needs X_target")
        require_aligned_indexes(X=X, y=y, importance=importance, sample_weight=sample_weight, groups=groups)
        excluded_names = [
            name for name in (y, sample_weight, importance, target_weight, groups) if isinstance(name, str)
        ]
        groups = None if groups is None else read_row_values(X, groups, "groups")
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        X, y = indexable(to_estimator_input(X), read_row_values(X, y, "y"))
        if len(y) == 0:
            raise ValueError("X has no rows")
        prior = read_prior(X, sample_weight, len(y))
        ratio = None if importance is None else read_importance(X, importance, len(y))
        if (names := get_column_names(X)) is not None:
            names = [name for name in names if name not in excluded_names]
            X = select_columns(X, names)
        if prior is not None and self.estimator is None:  # the default's penalty is for weights of mean 1
            prior = prior / prior[prior != 0].mean()

        reweighter = None
        if ratio is None:
            if X_target is not None:
                X_target, target_weight = recover_target(self, X_target, target_weight)
            reweighter, ratio = estimate_importance(
                self.reweighter, X, X_target, prior, target_weight, seed=seed, n_jobs=self.n_jobs
            )
        if not ratio.any():
            raise ValueError("importance must not be zero for every row")
        source = LabeledSource(X, y, np.ones(len(y)) if prior is None else prior, ratio / ratio.max())

        curve, exponent = None, float(exponents[0])
        if len(exponents) > 1:
            curve = compute_flattening_curve(
                estimator, source, exponents, loss=loss, cv=self.cv, groups=groups, seed=seed, n_jobs=self.n_jobs
            )
            exponent = curve.choose_exponent(self.tolerance)
        weights = source.flatten_weights(exponent)
        if self.estimator is None and is_classifier(estimator):
            # NumPy and SciPy each have a BLAS thread pool, and the solver would oversubscribe the cores.
            model = run_single_threaded(lambda: source.fit_estimator(estimator, weights))
        else:
            model = source.fit_estimator(estimator, weights)
        ess = summarize(weights).ess
        _check_effective_size(ess if curve is None else summarize(source.flatten_weights(1)).ess, len(weights))

        self.estimator_, self.reweighter_, self.importance_ = model, reweighter, ratio
        self.flattening_, self.curve_, self.weights_, self.ess_ = exponent, curve, weights, ess
        self._names = names
        return self

    def predict(self, X: Rows) -> Any:
        """Return the predictions of `estimator_` for the rows of `X`."""
        return self._call_estimator("predict", X)

    def score(self, X: Rows, y: Any, sample_weight: Weight = None) -> float:
        """Score the predictions, without importance weights.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
            R^2, or the accuracy of a classifier.
        """
        require_aligned_indexes(X=X, y=y, sample_weight=sample_weight)
        labels = read_row_values(X, y, "y")
        weight = read_prior(X, sample_weight, len(labels))
        metric = accuracy_score if isinstance(self, ClassifierMixin) else r2_score
        return float(metric(labels, self.predict(X), sample_weight=weight))

    @property
    def n_features_in_(self) -> int:
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        return self.estimator_.feature_names_in_

    def _call_estimator(self, method: str, X: Rows) -> Any:
        check_is_fitted(self, "estimator_")
        X = to_estimator_input(X)
        return getattr(self.estimator_, method)(X if self._names is None else select_columns(X, self._names))

    def _get_estimator(self) -> Any:
        if self.estimator is not None:
            return self.estimator
        if isinstance(self, ClassifierMixin):
            converter = FunctionTransformer(to_matrix, feature_names_out="one-to-one")
            return make_pipeline(converter, StandardScaler(), LogisticRegression(max_iter=1000))
        return WeightedLeastSquares(n_jobs=self.n_jobs)

    def _validate_estimator(self) -> Any:
        estimator = self._get_estimator()
        if (is_regressor if isinstance(self, ClassifierMixin) else is_classifier)(estimator):
            raise TypeError(
                f"{type(self).__name__} cannot wrap {estimator!r}: one is a classifier and the other a regressor"
            )
        if reason := describe_missing_weight_support(estimator):
            raise TypeError(f"{reason}, so it cannot be given the importance")
        return estimator

    def _parse_exponents(self) -> Float64Array:
        if isinstance(self.flattening, str) and self.flattening == "auto":
            return np.arange(11) / 10
        exponents = np.unique(self.flattening)
        if exponents.dtype.kind not in "iuf" or not exponents.size or not 0 <= exponents[0] <= exponents[-1] <= 1:
            raise ValueError(
                f"flattening must be 'auto', a number from 0 to 1 or a list of them, got {self.flattening!r}"
            )
        return exponents.astype(np.float64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        estimator_tags = get_tags(self._get_estimator())
        tags.input_tags.allow_nan = estimator_tags.input_tags.allow_nan
        tags.input_tags.sparse = estimator_tags.input_tags.sparse
        tags.target_tags.multi_output = estimator_tags.target_tags.multi_output
        return tags


class CovariateShiftRegressor(RegressorMixin, _CovariateShift):
    """A regressor for a target that has the p(y | x) of the source, but a different p(x).

    It minimizes the sum of importance^flattening * loss over the source.
    The importance is the density ratio of target to source. The exponent trades bias (0) for variance (1), and is
    chosen by importance-weighted cross-validation (Sugiyama, Krauledat and Mueller, JMLR 8, 2007).

    Parameters
    ----------
    estimator
        Any estimator or pipeline that takes `sample_weight`, cloned before use; by default `WeightedLeastSquares`.
    reweighter
        Estimates the importance from `X_target`, out of fold and balanced. The default suits the samples' size.
        A fitted one is used as it is when `fit` gets no target.
    flattening
        An exponent from 0 to 1, or a list to choose from; "auto" is 0, 0.1, ..., 1.
    cv
        A number of shuffled folds, or any scikit-learn splitter.
    loss
        "squared_error" (the default), "absolute_error", or a function from (y, prediction) to a loss per row.
    tolerance
        The standard errors by which the chosen exponent's risk may exceed the minimum; 0 chooses the minimum.
        `FlatteningCurve.choose_exponent` has the rule.
    random_state
        Seeds the folds and the default reweighter.
    n_jobs
        Folds fitted at once, as in scikit-learn; also passed to the default estimator and reweighter.

    Attributes
    ----------
    estimator_, reweighter_
        Both fitted. The reweighter is None where the importance was given.
    flattening_, curve_
        The exponent, and the `FlatteningCurve` that chose it, if there was a choice.
    importance_, weights_, ess_
        Each source row's importance and final weight, and the effective size under those weights.

    Examples
    --------
    A line is fitted to a parabola, for a target at large x:

    >>> import numpy as np
    >>> import steelyard as sy
    >>> X = np.linspace(-1, 1, 200)[:, None]
    >>> model = sy.CovariateShiftRegressor(flattening=1).fit(X, X[:, 0] ** 2, importance=X[:, 0] > 0)
    >>> model.estimator_.coef_.round(1)
    array([1.])
    """

    score = _CovariateShift.score  # overrides that of the mixin, which must be the first base class


def _require_estimator_method(method: str) -> Any:
    return available_if(lambda self: hasattr(getattr(self, "estimator_", self._get_estimator()), method))


class CovariateShiftClassifier(ClassifierMixin, _CovariateShift):
    """A classifier for covariate shift, with the parameters and attributes of `CovariateShiftRegressor`.

    The default estimator is a logistic regression on standardized columns, and folds are stratified. `loss` is "brier"
    (the default where there are probabilities), "log_loss", "zero_one" or a function.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> X = np.linspace(-1, 1, 200)[:, None]
    >>> model = sy.CovariateShiftClassifier(flattening=0.5).fit(X, X[:, 0] > 0, importance=np.exp(X[:, 0]))
    >>> model.predict([[-0.5], [0.5]]).tolist()
    [False, True]
    """

    score = _CovariateShift.score

    @property
    def classes_(self) -> Any:
        return self.estimator_.classes_

    @_require_estimator_method("predict_proba")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Rows) -> Any:
        """Return the class probabilities of `estimator_` for the rows of `X`."""
        return self._call_estimator("predict_proba", X)

    @_require_estimator_method("predict_log_proba")  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Rows) -> Any:
        """Return the log class probabilities of `estimator_` for the rows of `X`."""
        return self._call_estimator("predict_log_proba", X)

    @_require_estimator_method("decision_function")  # type: ignore[untyped-decorator]
    def decision_function(self, X: Rows) -> Any:
        """Return the decision function of `estimator_` for the rows of `X`."""
        return self._call_estimator("decision_function", X)


def _check_effective_size(effective_rows: float, n_rows: int) -> None:
    if effective_rows < min(2, n_rows / 10):
        warnings.warn(
            f"the importance leaves about {effective_rows:.2g} effective rows of {n_rows:,}, so the fit is "
            "unreliable; cap the importance with steelyard.clip",
            EffectiveSizeWarning,
            stacklevel=3,
        )
