"""Adapt a user's scikit-learn classifier to `Learner`: cross-fit it, calibrate it, and deploy a refit on all rows.

This includes how any scikit-learn estimator is seeded, receives its columns and weights, and is fitted.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.feature_selection import RFE
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.utils.validation import has_fit_parameter

from steelyard._support.jobs import run_jobs
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.losses import compute_cross_entropy
from steelyard.learners.groups import GroupIds, factorize_ids
from steelyard.learners.newton import compute_dispersion, fit_logistic
from steelyard.learners.positional_parameters import expand_positional_parameters
from steelyard.learners.protocol import ClassificationData, CrossFit, LearnerTags
from steelyard.model.converters import convert_classifier, get_classifier_name
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import Indicator, Mapped, ModelNode, Scaled, Sum

_SATURATED_LOGIT = 12  # odds of 160,000 to one
_MIN_SATURATED_FRACTION = 0.01  # of the rows; fewer may be a tail that one sample really lacks
_CALIBRATION_ROWS = 1_000_000  # determine the two parameters to about 0.2%
_CALIBRATION_CHI2 = 9.2  # the critical value at 1% for two parameters
_CALIBRATION_RIDGE = np.array([0.02, 1e-9])  # of the slope and the offset; keeps them finite if the classes separate

_EVENTS_PER_VALIDATION_EVENT = 8  # enough to detect a booster's overfitting, at little cost to its training
_EARLY_STOPPING_PARAMETERS = ("early_stopping_rounds", "early_stopping_round", "early_stopping", "n_iter_no_change")


@dataclass(frozen=True)
class ExternalLearner:
    classifier: Any
    calibrate: bool
    learner_tags = LearnerTags()

    def __post_init__(self) -> None:
        if not hasattr(self.classifier, "fit"):
            raise TypeError(f"a classifier must have predict_proba or decision_function, got {self.classifier!r}")

    @property
    def name(self) -> str:
        return get_classifier_name(self.classifier)

    def cross_fit(self, data: ClassificationData, seed: int, n_jobs: int | None) -> CrossFit:
        if data.weight is not None and (reason := describe_missing_weight_support(self.classifier)):
            raise TypeError(
                f"{reason}, and this fit needs weights "
                "(for weighted samples, replicas, or Stage 2 of the amortized strategy)"
            )
        estimator, fold_estimator, inputs = _prepare_estimators(self.classifier, data.features, seed)
        X = np.column_stack(
            [
                data.X[:, node.column] == node.value if isinstance(node, Indicator) else data.X[:, node.column]
                for node in inputs
            ]
        ).astype(data.X.dtype, copy=False)
        # scikit-learn's configuration is thread-local, so each job receives the caller's.
        fit_fold = partial(_fit_fold, replace(data, X=X), get_config() | {"enable_metadata_routing": False})
        jobs = [partial(fit_fold, estimator, None)]
        jobs += [partial(fit_fold, fold_estimator, fold) for fold in range(data.n_folds)]
        try:
            full_fit, *fold_fits = run_jobs(jobs, n_jobs=n_jobs, label="folds", elements_per_job=data.X.size)
        except ValueError as error:
            pairs = zip(data.features, data.X.T, strict=True)
            nonfinite_names = [feature.name for feature, column in pairs if not np.isfinite(column).all()]
            if not nonfinite_names or not ("NaN" in str(error) or "inf" in str(error)):
                raise
            raise ValueError(
                f"{self.classifier!r} cannot take the missing or infinite values in columns {nonfinite_names}; "
                "put an imputer in front of it, or use the default classifier"
            ) from error

        held_out = np.empty(len(data))
        for fold, fold_fit in enumerate(fold_fits):
            held_out[data.fold == fold] = fold_fit.held_out
        # A decision function with no probabilities is not a logit until it is calibrated.
        needs_calibration = self.calibrate or not full_fit.has_probabilities
        slope, offset, converged = _fit_calibration(held_out, data) if needs_calibration else (1.0, 0.0, True)
        offset -= data.base_logit
        part = Sum((Mapped(inputs, full_fit.part),), (slope,), offset)
        return CrossFit(part, slope * held_out + offset, self._check_saturation(held_out, data), converged=converged)

    def _check_saturation(self, held_out: Float64Array, data: ClassificationData) -> tuple[str, ...]:
        """Return a warning if many held-out logits are saturated, and some of those have the wrong sign."""
        is_saturated = np.abs(held_out) > _SATURATED_LOGIT
        fraction = is_saturated.mean()
        if fraction < _MIN_SATURATED_FRACTION or np.all((held_out[is_saturated] > 0) == (data.y[is_saturated] == 1)):
            return ()
        return (
            f"{self.name} gives a probability of 0 or 1 to {fraction:.0%} of held-out rows, which indicates "
            "overfitting. The ratios are finite but coarse: regularize it, or use the default classifier.",
        )


class _FoldFit(NamedTuple):
    part: ModelNode
    held_out: Float64Array
    has_probabilities: bool
    """For an estimator such as `StackingClassifier`, this is known only after the fit."""


def _fit_fold(data: ClassificationData, config: dict[str, Any], unfitted: Any, fold: int | None) -> _FoldFit:
    """Fit without one fold, or on all rows. The rows are copied, since a pipeline step may modify them."""
    is_held_out = np.zeros(len(data), bool) if fold is None else data.fold == fold
    train = data.take(np.flatnonzero(~is_held_out))
    estimator = deepcopy(unfitted)  # it is a clone already, and `deepcopy` is several times faster than `clone`
    with config_context(**config):
        fit_classifier(estimator, train.X, train.y.astype(int), train.weight, train.events)
        part = convert_classifier(estimator, train.X)
    # Replace the class odds of the training folds by those of all rows.
    held_out = evaluate_logits(part, data.X[is_held_out], n_jobs=1) + data.base_logit - train.base_logit
    return _FoldFit(part, held_out, hasattr(estimator, "predict_proba"))


def _fit_calibration(held_out: Float64Array, data: ClassificationData) -> tuple[float, float, bool]:
    """Return the slope and offset of Platt scaling, or (1, 0) if its gain is insignificant, and if it converged."""
    rows = subsample_rows(len(data), _CALIBRATION_ROWS)
    logit, y, weight = held_out[rows], data.y[rows], data.get_weights()[rows]
    fit = fit_logistic([logit, np.ones(len(y))], y, weight, _CALIBRATION_RIDGE, nonnegative=np.array([True, False]))
    slope, offset = fit.coefficients.tolist()
    gain = compute_cross_entropy(logit, y, weight)[0] - fit.objective
    if 2 * gain < _CALIBRATION_CHI2 * compute_dispersion(slope * logit + offset, y, weight):
        return 1.0, 0.0, fit.converged
    return slope, offset, fit.converged


def _prepare_estimators(
    classifier: Any, features: tuple[Feature, ...], seed: int
) -> tuple[Any, Any, tuple[Scaled | Indicator, ...]]:
    """Return unfitted estimators for all rows and for the folds, and the nodes that compute their input columns."""
    estimator = clone(classifier)
    parameters = estimator.get_params()
    _set_default_parameters(estimator, parameters, seed)
    needs_frame = _needs_data_frame(estimator, parameters, features)
    if not needs_frame:
        expand_positional_parameters(estimator, features)
    fold_estimator = _allow_unknown_categories(estimator, parameters)  # one fold may have every row of a category
    if any(feature.pooled for feature in features):  # an explicit list of categories lacks the pooled one
        encoders = {name: step for name, step in parameters.items() if isinstance(getattr(step, "categories", 0), list)}
        estimator = _allow_unknown_categories(estimator, encoders)

    inputs: list[Scaled | Indicator] = []
    for column, feature in enumerate(features):
        if feature.n_codes and not needs_frame:
            inputs.extend(Indicator(column, float(code)) for code in range(feature.n_codes))
        else:
            inputs.append(Scaled(column))
    if needs_frame:
        decoder = FunctionTransformer(partial(_decode_rows, features))
        estimator, fold_estimator = make_pipeline(decoder, estimator), make_pipeline(decoder, fold_estimator)
    return estimator, fold_estimator, tuple(inputs)


def fit_classifier(
    estimator: Any, X: Any, y: NDArray[Any], weight: FloatArray | None = None, events: GroupIds | None = None
) -> None:
    """Fit `estimator` in place. A booster with early stopping gets a fraction of the events as its validation set."""
    with _propagate_interrupts():
        if not _uses_early_stopping(estimator):
            fit_with_weights(estimator, X, y, weight)
            return
        events = np.arange(len(y)) if events is None else factorize_ids(events)
        event_ranks = np.random.default_rng(0).permutation(events.max() + 1)
        _fit_with_early_stopping(estimator, X, y, weight, event_ranks[events] % _EVENTS_PER_VALIDATION_EVENT == 0)


def _fit_with_early_stopping(
    estimator: Any, X: Any, y: NDArray[Any], weight: FloatArray | None, is_validation: NDArray[np.bool_]
) -> None:
    train_X, validation_X = X[~is_validation], X[is_validation]
    train_y, validation_y = y[~is_validation], y[is_validation]
    while isinstance(estimator, Pipeline):
        if len(estimator) > 1:  # `Pipeline.fit` would pass the validation set on untransformed
            transformers = estimator[:-1]
            train_X = transformers.fit_transform(train_X, train_y)
            validation_X = transformers.transform(validation_X)
            estimator.steps[:-1] = transformers.steps
        estimator = estimator[-1]

    booster = getattr(estimator, "estimator", estimator)  # a search forwards its keywords
    keywords: dict[str, Any] = {"eval_set": [(validation_X, validation_y)]}
    if has_fit_parameter(booster, "eval_X"):  # from LightGBM 4.7
        keywords = {"eval_X": (validation_X,), "eval_y": (validation_y,)}
    is_xgboost = has_fit_parameter(booster, "sample_weight_eval_set")
    if is_xgboost:
        keywords["verbose"] = False
    if weight is not None:
        keywords["sample_weight"] = weight[~is_validation]
        keywords["sample_weight_eval_set" if is_xgboost else "eval_sample_weight"] = [weight[is_validation]]
    estimator.fit(train_X, train_y, **keywords)


def list_weight_keywords(estimator: Any) -> list[str]:
    """Return the keywords of `fit` that pass weights to the final estimator without metadata routing.

    Raise a `TypeError` that names the cause if there are none.
    """
    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        return [f"{name}__{keyword}" for keyword in list_weight_keywords(last_step)]
    if _is_search(estimator) or isinstance(estimator, RFE):
        return list_weight_keywords(estimator.estimator)
    if isinstance(estimator, TransformedTargetRegressor):
        return ["sample_weight"] if estimator.regressor is None else list_weight_keywords(estimator.regressor)
    name, inner = type(estimator).__name__, getattr(estimator, "estimator", None)
    if members := getattr(estimator, "estimators", None):  # voting and stacking pass the weights to each member
        for member in [*(member for _, member in members), getattr(estimator, "final_estimator", None)]:
            if member not in ("drop", None) and list_weight_keywords(member) != ["sample_weight"]:
                raise TypeError(f"{name} cannot pass sample_weight to {member!r}")
    elif isinstance(estimator, CalibratedClassifierCV) and inner is not None:
        # It forwards other keywords always, and "sample_weight" only if that is in the signature of the inner `fit`.
        keywords = list_weight_keywords(inner)
        if "sample_weight" not in keywords:
            return ["sample_weight", *keywords]
        if not has_fit_parameter(inner, "sample_weight"):
            raise TypeError(f"{name} cannot pass sample_weight to {inner!r}")
        return keywords
    elif not has_fit_parameter(estimator, "sample_weight"):
        if inner is not None:
            raise TypeError(f"{name} cannot pass sample_weight to {inner!r}")
        raise TypeError(f"{estimator!r} takes no sample_weight")
    return ["sample_weight"]


def describe_missing_weight_support(estimator: Any) -> str | None:
    """Return the reason why `estimator` cannot be fitted with weights, or None if it can."""
    try:
        list_weight_keywords(estimator)
    except TypeError as error:
        return str(error)
    return None


def fit_with_weights(estimator: Any, X: Any, y: Any, weight: FloatArray | None) -> None:
    with warnings.catch_warnings():
        # `CalibratedClassifierCV` cannot tell that a pipeline receives the weights under its step's keyword.
        warnings.filterwarnings("ignore", "Since .* does not appear to accept sample_weight")
        estimator.fit(X, y, **({} if weight is None else dict.fromkeys(list_weight_keywords(estimator), weight)))


def _is_search(estimator: Any) -> bool:
    """Return whether `estimator` is a hyperparameter search. Their base class is private."""
    return any(cls.__name__ == "BaseSearchCV" for cls in type(estimator).__mro__)


def _is_booster(estimator: Any) -> bool:
    return any(cls.__module__.startswith(("xgboost.", "lightgbm.")) for cls in type(estimator).__mro__)


def _uses_early_stopping(estimator: Any) -> bool:
    """Return whether `estimator` ends in an XGBoost or LightGBM model that needs a validation set."""
    if isinstance(estimator, Pipeline):
        return _uses_early_stopping(estimator[-1])
    if _is_search(estimator):
        return not isinstance(estimator.estimator, Pipeline) and _uses_early_stopping(estimator.estimator)
    if not _is_booster(estimator):
        return False
    parameters = estimator.get_params()
    callbacks = [type(callback).__name__ for callback in parameters.get("callbacks") or ()]
    return "EarlyStopping" in callbacks or any((parameters.get(name) or 0) > 0 for name in _EARLY_STOPPING_PARAMETERS)


@contextmanager
def _propagate_interrupts() -> Iterator[None]:
    """Re-raise the `KeyboardInterrupt` that `MLPClassifier.fit` turns into a warning and a half-trained network."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training interrupted by user")
        try:
            yield
        except UserWarning as warning:
            if isinstance(warning.__context__, KeyboardInterrupt):
                raise warning.__context__ from None
            raise


def _allow_unknown_categories(estimator: Any, parameters: Mapping[str, Any]) -> Any:
    """Return a version of `estimator` in which the encoders among `parameters` accept new categories."""
    changes: dict[str, Any] = {}
    for name, step in parameters.items():
        if isinstance(step, OneHotEncoder) and step.handle_unknown == "error":
            changes[f"{name}__handle_unknown"] = "ignore"
        elif isinstance(step, OrdinalEncoder) and step.handle_unknown == "error":
            changes |= {f"{name}__handle_unknown": "use_encoded_value", f"{name}__unknown_value": -1}
    return clone(estimator).set_params(**changes) if changes else estimator


def _set_default_parameters(estimator: Any, parameters: Mapping[str, Any], seed: int) -> None:
    """Set each `random_state`, and each booster's `n_jobs`, that is None."""
    for name, value in parameters.items():
        prefix, _, parameter = name.rpartition("__")
        if value is None and parameter == "random_state":
            estimator.set_params(**{name: seed})
        # To XGBoost and LightGBM, n_jobs=None means every core, and the folds already run in parallel.
        elif value is None and parameter == "n_jobs" and _is_booster(parameters.get(prefix, estimator)):
            estimator.set_params(**{name: 1})


def _needs_data_frame(estimator: Any, parameters: Mapping[str, Any], features: tuple[Feature, ...]) -> bool:
    """Return whether the estimator selects or encodes columns itself, or has a parameter that names one."""
    names = {feature.name for feature in features if isinstance(feature.name, str)}
    if not names and not any(feature.n_codes for feature in features):
        return False
    if isinstance(estimator, Pipeline) and isinstance(estimator[0], OneHotEncoder | OrdinalEncoder | TargetEncoder):
        return True
    for name, value in parameters.items():
        if isinstance(value, ColumnTransformer):
            return True
        if isinstance(value, list | tuple | dict | np.ndarray):
            if name.endswith(("categorical_features", "feature_types")) and any(
                feature.n_codes for feature in features
            ):
                return True
            if name.endswith(("categorical_features", "monotonic_cst", "monotone_constraints")) and names & set(value):
                return True
    return False


def _decode_rows(features: tuple[Feature, ...], X: FloatArray) -> Any:
    """Convert encoded rows to a data frame with the names and types of the user's columns."""
    import pandas as pd

    def decode_column(feature: Feature, values: FloatArray) -> Any:
        if feature.n_codes:
            labels = pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), feature.labels)
            if feature.dtype == "coded":  # the pooled category gets an unused number
                numbers = np.array(feature.categories, float)
                numbers = np.append(numbers, [numbers[np.isfinite(numbers)].max(initial=-1) + 1] * feature.pooled)
                return labels.rename_categories(numbers.astype(np.int64) if _is_integral(numbers) else numbers)
            return labels if feature.dtype == "category" else np.array([*feature.labels, None])[labels.codes]
        match feature.dtype:
            case "datetime":
                return pd.to_datetime(values, unit="s")
            case "timedelta":
                return pd.to_timedelta(values, unit="s")
            case "integer" | "bool" if _is_integral(values) and not feature.has_missing:
                return values.astype(np.int64 if feature.dtype == "integer" else bool)
        return values

    pairs = zip(features, X.T, strict=True)
    return pd.DataFrame({feature.name: decode_column(feature, values) for feature, values in pairs})


def _is_integral(values: FloatArray) -> bool:
    return bool(np.all((values == np.round(values)) & (np.abs(values) < 2.0**63)))
