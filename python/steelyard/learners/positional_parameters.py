"""Translate a classifier's parameters that refer to columns by index, for one-hot encoded input."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import Pipeline

from steelyard.data.schema import Feature

_CONSTRAINTS = ("monotone_constraints", "monotone_constraint", "monotonic_cst", "mc")  # one entry per column
_FACTORS = ("feature_weights", "feature_contri", "cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled")
_INDEX_GROUPS = ("interaction_constraints", "interaction_cst")
_SEARCH_SPACES = ("param_grid", "param_distributions")


def expand_positional_parameters(estimator: Any, features: Sequence[Feature]) -> None:
    """Set the parameters of `estimator` that index `features` to index their one-hot encoded columns instead.

    Behind a transformer that creates columns, indices refer to its output, and are left unchanged.
    """
    parameters = estimator.get_params()
    pipelines = [value for value in (estimator, *parameters.values()) if isinstance(value, Pipeline)]
    keeps_columns = all(
        isinstance(step, OneToOneFeatureMixin | SimpleImputer | KNNImputer | str | None)
        for pipeline in pipelines
        for _, step in pipeline.steps[:-1]
    )
    if keeps_columns and any(feature.n_codes > 1 for feature in features):
        for name, value in parameters.items():
            if (expanded := _expand_parameter(name, value, features)) is not value:
                estimator.set_params(**{name: expanded})


def _expand_parameter(name: str, value: Any, features: Sequence[Feature]) -> Any:
    """Return the parameter's value for the one-hot encoded columns, or `value` itself if it is not positional."""
    parameter = name.rpartition("__")[2]
    if parameter in _SEARCH_SPACES:
        return [_expand_search_space(space, features) for space in ([value] if isinstance(value, Mapping) else value)]
    if parameter not in (*_CONSTRAINTS, *_FACTORS, *_INDEX_GROUPS) or isinstance(value, Mapping | None):
        return value
    if isinstance(value, str) and value in ("pairwise", "no_interactions"):
        return value
    entries = _parse_list(value, is_nested=parameter in _INDEX_GROUPS) if isinstance(value, str) else list(value)
    feature_indices = [index for index, feature in enumerate(features) for _ in range(feature.n_codes or 1)]
    if parameter in _INDEX_GROUPS:
        if not all(
            isinstance(index, int | np.integer) and index < len(features) for group in entries for index in group
        ):
            return value
        expanded: Any = [
            [column for column, index in enumerate(feature_indices) if index in group] for group in entries
        ]
    elif len(entries) > len(features):  # it is given for the encoded columns
        return value
    else:
        entries += [0] * (len(features) - len(entries))  # as XGBoost pads its constraints
        for feature, entry in zip(features, entries, strict=True):
            if feature.n_codes and entry and parameter in _CONSTRAINTS:
                raise ValueError(f"{name} must be 0 for the categorical column {feature.name!r}, got {entry}")
        expanded = tuple(entries[index] for index in feature_indices)
    if not isinstance(value, str):
        return expanded
    text = str(expanded).replace(" ", "")
    return text if value.lstrip().startswith(("(", "[[")) else text[1:-1]


def _expand_search_space(space: Mapping[str, Any], features: Sequence[Feature]) -> dict[str, Any]:
    return {
        name: [_expand_parameter(name, value, features) for value in values]
        if isinstance(values, list | tuple)
        else values
        for name, values in space.items()
    }


def _parse_list(text: str, *, is_nested: bool) -> list[Any]:
    """Parse XGBoost's "(1,0)" or "[[0,1],[2]]", or LightGBM's "1,0" or "[0,1],[2]"."""
    items = text.strip("()[], ")
    return list(json.loads(f"[[{items}]]" if is_nested else f"[{items}]"))
