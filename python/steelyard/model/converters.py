"""Convert a fitted classifier, or a stage that was fitted with another schema, to a model node.

A classifier becomes arrays where those reproduce it, and otherwise an `External` node that calls it. Boosted trees
become `Forest`s that route every float64 as their library does. A converter raises `NotImplementedError` for a model
that it cannot represent.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.special import expit
from sklearn import config_context, get_config
from sklearn.pipeline import Pipeline

from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature, Schema
from steelyard.kernels.arrays import Float64Array, FloatArray, to_float_array
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import (
    Curve,
    External,
    Forest,
    Mapped,
    ModelNode,
    Network,
    NodeInput,
    Scaled,
    build_leaf,
    build_tree,
    concatenate_forests,
)

SATURATED_LOGIT = 36.0
"""The magnitude of the logit that represents a probability of 0 or 1: about where 1 - p rounds to 0 in float64."""

_MAX_VALIDATION_ROWS = 2_000  # covers nearly every leaf that matters, in milliseconds
_LOGIT_TOLERANCE = 1e-4  # admits a library that sums in float32
_LIGHTGBM_ZERO = float(np.float32(1e-35))
"""LightGBM reads any value up to this magnitude as 0."""

# What a converter may raise if a library's private layout has changed.
_CONVERSION_ERRORS = (NotImplementedError, AttributeError, LookupError, TypeError, ValueError)

type _LogitFunction = Callable[[Float64Array], Float64Array]
type _RangeSplits = dict[int, tuple[Float64Array, Sequence[bool]]]
"""(bounds, goes_right) by tree node, where `goes_right[i]` applies to bounds[i - 1] < x <= bounds[i]."""


def convert_classifier(classifier: Any, training_rows: FloatArray) -> ModelNode:
    """Convert a fitted binary classifier or pipeline to a node that computes its logit.

    Each way to compute the logit is tried on a subsample of the 2-D array `training_rows`, fastest first, and the
    first that reproduces `predict_proba` is returned. So a decision function that is not a logit is never mistaken for
    one. A classifier without probabilities gives its decision function, which the caller must calibrate.
    """
    if hasattr(classifier, "part_"):
        return _convert_estimator(classifier)
    name = get_classifier_name(classifier)

    def make_external(function: _LogitFunction) -> ModelNode:
        return External(partial(_call_with_config, get_config(), function), training_rows.shape[1], name)

    if not hasattr(classifier, "predict_proba"):
        if not hasattr(classifier, "decision_function"):
            raise TypeError(f"a classifier must have predict_proba or decision_function, got {name}")
        return make_external(classifier.decision_function)

    rows = np.array(training_rows[subsample_rows(len(training_rows), _MAX_VALIDATION_ROWS)], np.float64)
    probabilities = _predict_probabilities(classifier, rows.copy())
    compute_margin = _get_margin_function(classifier)
    candidates: list[Callable[[], ModelNode]] = [
        lambda: _convert_estimator(classifier),
        lambda: _widen_to_float64(_convert_estimator(classifier)),
        lambda: make_external(_convert_final_step(classifier)),
        lambda: make_external(classifier.decision_function),
        *([partial(make_external, compute_margin)] if compute_margin else []),
        lambda: make_external(partial(_compute_log_odds, classifier.predict_log_proba)),
    ]
    for build_node in candidates:
        with suppress(*_CONVERSION_ERRORS):
            node = build_node()
            if _matches_probabilities(evaluate_logits(node, rows, n_jobs=1), probabilities):
                return node
    return make_external(partial(_compute_log_odds, partial(_predict_log_probabilities, classifier)))


def get_classifier_name(classifier: Any) -> str:
    """Return the class name of `classifier`, with those of its steps if it is a pipeline."""
    if isinstance(classifier, Pipeline):
        return f"Pipeline({', '.join(get_classifier_name(step) for _, step in classifier.steps)})"
    return type(classifier).__name__


def _get_final_step(classifier: Any) -> Any:
    return _get_final_step(classifier[-1]) if isinstance(classifier, Pipeline) else classifier


def _get_margin_function(classifier: Any) -> _LogitFunction | None:
    """Return the function that sums the trees, if `classifier` ends in an XGBoost or LightGBM model."""
    final_step = _get_final_step(classifier)
    if hasattr(final_step, "get_booster"):
        return partial(classifier.predict, output_margin=True)
    return partial(classifier.predict, raw_score=True) if hasattr(final_step, "booster_") else None


def _predict_probabilities(classifier: Any, rows: Float64Array) -> FloatArray:
    """Return the probability of the second class.

    With a raw or custom objective, a booster returns no probabilities, and its margin is the logit.
    """
    objective = getattr(_get_final_step(classifier), "objective", None)
    compute_margin = _get_margin_function(classifier)
    if compute_margin and (callable(objective) or objective == "binary:logitraw"):
        return np.asarray(expit(compute_margin(rows)))
    name = get_classifier_name(classifier)
    probabilities = to_float_array(classifier.predict_proba(rows), f"the probabilities of {name}")
    if probabilities.shape != (len(rows), 2):
        raise ValueError(f"{name} must give the probabilities of two classes, got shape {probabilities.shape}")
    return probabilities[:, 1]


def _matches_probabilities(logits: Float64Array, expected: FloatArray) -> bool:
    actual = expit(logits)
    tolerance = _LOGIT_TOLERANCE * (1 + np.abs(logits)) * actual * (1 - actual) + 4 * np.finfo(expected.dtype).eps
    return bool(np.all(np.abs(actual - expected) <= tolerance))


def _call_with_config(config: dict[str, Any], function: _LogitFunction, rows: Float64Array) -> Float64Array:
    """Call `function` with the fit's scikit-learn configuration, such as `transform_output="pandas"`."""
    with config_context(**config):
        return function(rows)


def _widen_to_float64(node: ModelNode) -> ModelNode:
    """Convert a float32 network to float64, for columns so large that float32 rounding exceeds the tolerance."""
    if isinstance(node, Mapped):
        return replace(node, child=_widen_to_float64(node.child))
    if isinstance(node, Network):
        return replace(node, weights=tuple(layer.astype(np.float64) for layer in node.weights))
    raise NotImplementedError("only networks run in float32")


def _convert_final_step(classifier: Any) -> _LogitFunction:
    """Convert only the last step of a pipeline, whose transformers are still called."""
    if not isinstance(classifier, Pipeline):
        raise NotImplementedError("it is not a pipeline")
    return partial(_evaluate_transformed, classifier[:-1], _convert_estimator(classifier[-1]))


def _evaluate_transformed(transformer: Any, node: ModelNode, rows: Float64Array) -> Float64Array:
    return evaluate_logits(node, to_float_array(transformer.transform(rows), "the transformed rows"))


def _predict_log_probabilities(classifier: Any, rows: Float64Array) -> Float64Array:
    return np.log(np.asarray(classifier.predict_proba(rows), np.float64))


def _compute_log_odds(
    predict_log_probabilities: Callable[[Float64Array], ArrayLike], rows: Float64Array
) -> Float64Array:
    with np.errstate(divide="ignore"):
        log_probabilities = np.asarray(predict_log_probabilities(rows), np.float64)
    logits = log_probabilities[:, 1] - log_probabilities[:, 0]
    return np.nan_to_num(logits, nan=np.nan, posinf=SATURATED_LOGIT, neginf=-SATURATED_LOGIT)


def _convert_estimator(estimator: Any) -> ModelNode:
    return estimator.part_ if hasattr(estimator, "part_") else _CLASSIFIERS[_find_library_class(estimator)](estimator)


def _find_library_class(estimator: Any) -> str:
    """Return the supported class that `estimator` derives from, unless a subclass overrides a prediction method."""
    for cls in type(estimator).__mro__:
        name = f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        if name in _CLASSIFIERS or name in _SCALERS:
            return name
        if vars(cls).keys() & {"predict_proba", "decision_function", "predict", "transform"}:
            break
    raise NotImplementedError(f"no converter for {type(estimator).__name__}")


def _convert_pipeline(pipeline: Any) -> ModelNode:
    node = _convert_estimator(pipeline[-1])
    for _, step in reversed(pipeline.steps[:-1]):
        if step not in (None, "passthrough"):
            node = Mapped(_convert_scaler(step), node)
    return node


def _convert_scaler(scaler: Any) -> tuple[NodeInput, ...]:
    shifts, scales = _SCALERS[_find_library_class(scaler)](scaler)
    columns = range(scaler.n_features_in_)
    shifts = np.zeros(len(columns)) if shifts is None else shifts
    scales = np.ones(len(columns)) if scales is None else scales
    if getattr(scaler, "clip", False):
        limits = np.array(getattr(scaler, "feature_range", (-1, 1)), np.float64)
        return tuple(Curve(column, shifts[column] + scales[column] * limits, limits, np.nan) for column in columns)
    return tuple(map(Scaled, columns, shifts.tolist(), scales.tolist(), strict=True))


def _convert_mlp(classifier: Any) -> Network:
    weights = tuple(map(np.array, classifier.coefs_))
    biases = tuple(map(np.array, classifier.intercepts_))
    return Network(weights, biases, classifier.activation)


def _convert_linear(classifier: Any) -> Network:
    return Network((np.array(classifier.coef_.T, np.float64),), (np.array(classifier.intercept_, np.float64),))


def _convert_sklearn_booster(booster: Any) -> Forest:
    """Convert a `HistGradientBoostingClassifier`. No other function reads scikit-learn's private attributes."""
    columns = np.arange(booster.n_features_in_)
    categories = []
    if booster.is_categorical_ is not None:
        columns = np.argsort(~booster.is_categorical_, kind="stable")  # it moves categorical columns to the front
        encoder = booster._preprocessor.named_transformers_["encoder"]
        categories = [values[values == values].astype(np.float64) for values in encoder.categories_]  # without NaN
    trees = [build_leaf(booster._baseline_prediction.item())]
    for (predictor,) in booster._predictors:
        nodes = predictor.nodes
        splits: _RangeSplits = {}
        for index in np.flatnonzero(nodes["is_categorical"]).tolist():
            node = nodes[index]
            values = categories[node["feature_idx"]]
            goes_right = np.full(2 * len(values) + 1, not node["missing_go_to_left"])  # unknown values go as NaN does
            goes_right[1::2] = ~_unpack_bitset(predictor.raw_left_cat_bitsets[node["bitset_idx"]])[: len(values)]
            splits[index] = np.column_stack([_compute_predecessor(values), values]).ravel(), goes_right.tolist()
        column = np.where(nodes["is_leaf"], -1, columns[nodes["feature_idx"]])
        fields = (nodes[name] for name in ("num_threshold", "missing_go_to_left", "left", "right", "value"))
        trees.append(_apply_range_splits(build_tree(column, *fields), splits))
    return concatenate_forests(trees)


def _convert_xgboost(classifier: Any) -> Forest:
    """Convert the margin of an `XGBClassifier`, up to its best iteration."""
    learner = json.loads(classifier.get_booster().save_raw("json"))["learner"]
    booster = learner["gradient_booster"]
    objective = learner["objective"]["name"]
    if objective not in ("binary:logistic", "reg:logistic", "binary:logitraw") or booster["name"] == "gblinear":
        raise NotImplementedError("it is not a tree model with a logistic objective")
    if classifier.missing is not None and not np.isnan(classifier.missing):
        raise NotImplementedError("its missing-value marker is not NaN")
    model = booster.get("gbtree", booster)["model"]
    tree_count = model["iteration_indptr"][int(learner["attributes"].get("best_iteration", -2)) + 1]
    base_score = float(np.float32(learner["learner_model_param"]["base_score"].strip("[]")))
    base_margin = base_score if objective == "binary:logitraw" else np.log(base_score / (1 - base_score))
    trees = [build_leaf(base_margin), *map(_convert_xgboost_tree, model["trees"][:tree_count])]
    weights = model.get("weight_drop") or [1.0] * tree_count  # dropout gives each tree a weight
    return concatenate_forests(trees, [1.0, *weights[:tree_count]], np.float32)


def _convert_xgboost_tree(tree: dict[str, Any]) -> Forest:
    splits: _RangeSplits = {}
    for node, start, size in zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    ):
        right_categories = np.sort(tree["categories"][start : start + size])
        bounds = np.column_stack([right_categories, right_categories + 1]).ravel()
        splits[node] = _compute_predecessor_in_float32(bounds), [False, True] * size + [False]
    left = np.array(tree["left_children"])
    column = np.where(left < 0, -1, tree["split_indices"])
    values = np.array(tree["split_conditions"], np.float32)  # the threshold of a split, or the value of a leaf
    forest = build_tree(
        column, _compute_predecessor_in_float32(values), tree["default_left"], left, tree["right_children"], values
    )
    return _apply_range_splits(forest, splits)


def _convert_lightgbm(classifier: Any) -> Forest:
    """Convert the logit of an `LGBMClassifier`, up to its best iteration."""
    sections = classifier.booster_.model_to_string().partition("end of trees")[0].split("\nTree=")
    header, *trees = (dict(line.partition("=")[::2] for line in section.splitlines()) for section in sections)
    objective, _, slope = header.get("objective", "custom").partition(" sigmoid:")
    if objective not in ("binary", "cross_entropy", "custom") or any(tree["is_linear"] != "0" for tree in trees):
        raise NotImplementedError("it does not have constant leaves and a logistic objective")
    weight = float(slope or 1) / (len(trees) if "average_output" in header else 1)
    return concatenate_forests(list(map(_convert_lightgbm_tree, trees)), [weight] * len(trees))


def _convert_lightgbm_tree(tree: dict[str, str]) -> Forest:
    def read_array(name: str, dtype: DTypeLike = np.int64) -> NDArray[Any]:
        return np.array(tree.get(name, "").split(), dtype)

    leaves = read_array("leaf_value", np.float64)
    threshold = read_array("threshold", np.float64)
    flags = read_array("decision_type")
    is_categorical = flags & 1 > 0
    default_left = flags & 2 > 0
    missing_type = flags >> 2 & 3  # 0: none, 1: zero, 2: NaN
    missing_left = ~is_categorical & np.where(missing_type == 0, threshold >= 0, default_left)
    zero_bounds = np.array([_compute_predecessor(-_LIGHTGBM_ZERO), _LIGHTGBM_ZERO])
    cut = np.where(np.abs(threshold) <= _LIGHTGBM_ZERO, zero_bounds[(threshold >= 0).astype(int)], threshold)

    splits: _RangeSplits = {}
    for node in np.flatnonzero(~is_categorical & (missing_type == 1)).tolist():
        bounds = np.unique([*zero_bounds, cut[node]])
        goes_right = [not default_left[node] if upper == _LIGHTGBM_ZERO else upper > cut[node] for upper in bounds]
        splits[node] = bounds, [*goes_right, True]
    bitsets = np.split(read_array("cat_threshold"), read_array("cat_boundaries")[1:])
    for node in np.flatnonzero(is_categorical).tolist():
        goes_left = _unpack_bitset(bitsets[int(threshold[node])])
        # LightGBM truncates a value toward zero to find its category.
        splits[node] = np.r_[-1, _compute_predecessor(np.arange(1.0, len(goes_left) + 1))], [True, *~goes_left, True]

    def append_leaves(split_values: NDArray[Any], leaf_values: ArrayLike = 0) -> NDArray[Any]:
        return np.concatenate([split_values, np.broadcast_to(leaf_values, leaves.shape)])

    children = map(read_array, ("left_child", "right_child"))
    left, right = (np.where(child < 0, len(flags) + ~child, child) for child in children)
    column = append_leaves(read_array("split_feature"), -1)
    value = append_leaves(np.zeros(len(flags)), leaves)
    cut, missing_left, left, right = map(append_leaves, (cut, missing_left, left, right))
    return _apply_range_splits(build_tree(column, cut, missing_left, left, right, value), splits)


def _apply_range_splits(tree: Forest, splits: _RangeSplits) -> Forest:
    """Replace the thresholds of some tree nodes by ranges of values. This overwrites the arrays of `tree`."""
    flip_node: list[int] = []
    flip_at: list[float] = []
    for node, (bounds, goes_right) in sorted(splits.items()):
        changes, counts = np.unique(bounds[np.diff(goes_right)], return_counts=True)
        tree.threshold[node], *flips = changes[counts % 2 == 1].tolist() or [np.inf]  # an empty range cancels
        flip_node += [node] * len(flips)
        flip_at += flips
        if goes_right[0]:
            tree.left[node], tree.right[node] = tree.right[node], tree.left[node]
            tree.missing_left[node] ^= True
    return replace(tree, flip_node=np.array(flip_node, np.int32), flip_at=np.array(flip_at))


def _unpack_bitset(words: NDArray[Any]) -> NDArray[np.bool_]:
    return np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little").astype(bool)


def _compute_predecessor(values: ArrayLike) -> Float64Array:
    """Return the largest float64 below each value."""
    return np.asarray(np.nextafter(np.asarray(values), -np.inf))


def _compute_predecessor_in_float32(values: NDArray[Any]) -> Float64Array:
    """Return the largest float64 that is still below each value after rounding to float32."""
    limits = values.astype(np.float32)
    midpoints = (np.nextafter(limits, np.float32(-np.inf)).astype(np.float64) + limits) / 2
    return np.where(midpoints.astype(np.float32) < limits, midpoints, _compute_predecessor(midpoints))


# The shift and the scale of each column. None means that the scaler applies none.
_SCALERS: dict[str, Callable[[Any], tuple[FloatArray | None, FloatArray | None]]] = {
    "sklearn.StandardScaler": lambda scaler: (scaler.mean_ if scaler.with_mean else None, scaler.scale_),
    "sklearn.RobustScaler": lambda scaler: (scaler.center_, scaler.scale_),
    "sklearn.MaxAbsScaler": lambda scaler: (None, scaler.scale_),
    "sklearn.MinMaxScaler": lambda scaler: (
        -scaler.min_ / scaler.scale_.astype(float),
        1 / scaler.scale_.astype(float),
    ),
}

_CLASSIFIERS: dict[str, Callable[[Any], ModelNode]] = {
    "sklearn.Pipeline": _convert_pipeline,
    "sklearn.HistGradientBoostingClassifier": _convert_sklearn_booster,
    "sklearn.MLPClassifier": _convert_mlp,
    "sklearn.LogisticRegression": _convert_linear,
    "sklearn.LogisticRegressionCV": _convert_linear,
    "xgboost.XGBClassifier": _convert_xgboost,
    "lightgbm.LGBMClassifier": _convert_lightgbm,
}


def recode_categories(node: ModelNode, fitted_schema: Schema, current_schema: Schema, label: str) -> ModelNode:
    """Adapt `node` to rows that `current_schema` encodes, whose categories must be a subset of the fitted ones.

    Errors call the node `label`.
    """
    pairs = zip(fitted_schema.features, current_schema.features, strict=True)
    inputs = tuple(_recode_column(column, *pair, label) for column, pair in enumerate(pairs))
    return Mapped(inputs, node) if any(isinstance(transform, Curve) for transform in inputs) else node


def _recode_column(column: int, fitted: Feature, current: Feature, label: str) -> NodeInput:
    def make_error(difference: str, consequence: str) -> ValueError:
        return ValueError(f"{label} was fitted with {difference} in column {current.name!r}, {consequence}")

    hint = "so it has no ratio there; exclude those rows, or fit it again"
    with np.errstate(over="ignore"):  # a sentinel matches in float32 as in float64
        has_same_sentinels = set(np.array(fitted.sentinels, np.float32)) == set(np.array(current.sentinels, np.float32))
    if not has_same_sentinels:
        raise make_error(f"missing={list(fitted.sentinels)}", f"and this fit has missing={list(current.sentinels)}")
    if (current.has_missing and not fitted.has_missing) or (current.has_infinite and not fitted.has_infinite):
        raise make_error("no missing or infinite value", hint)
    if fitted.labels == current.labels:
        return Scaled(column)
    if fitted.categories is None or current.categories is None:
        raise make_error("text" if fitted.categories else "no text", "unlike these samples")
    codes = list(map(fitted.get_code, current.categories))
    unknown = [repr(category) for category, code in zip(current.categories, codes, strict=True) if np.isinf(code)]
    if current.pooled:
        codes.append(len(fitted.categories))
        if not fitted.pooled:
            unknown.append("rare values")
    if unknown:
        raise make_error(f"no {', '.join(unknown[:5])}", hint)
    return Curve(column, np.arange(len(codes), dtype=np.float64), np.array(codes, np.float64), np.nan)
