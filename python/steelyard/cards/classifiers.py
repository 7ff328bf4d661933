"""The classifiers that a card can name. A card selects from a fixed list, so it cannot run arbitrary code.

The command line's parser imports this module, so slow imports are deferred until a classifier is created.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from steelyard.cards.names import format_name_hint

CLASSIFIERS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("steelyard:RatioClassifier", {}),
    "fast": ("steelyard:RatioClassifier", {"effort": "fast"}),
    "histogram": ("steelyard:HistogramClassifier", {}),
    "logistic": ("sklearn.linear_model:LogisticRegression", {}),
    "boosting": ("sklearn.ensemble:HistGradientBoostingClassifier", {"early_stopping": True}),
    "network": ("sklearn.neural_network:MLPClassifier", {}),
    "xgboost": ("xgboost:XGBClassifier", {}),
    "lightgbm": ("lightgbm:LGBMClassifier", {"verbose": -1}),
}
"""Maps each name to its class, and to default parameters that a card's `parameters` override."""


def make_classifier(name: str, parameters: Mapping[str, Any], stage_key: str) -> Any:
    """Create the classifier `name`, or return None for the default one without parameters.

    An unknown parameter raises `ValueError`, which names it under `stage_key`.
    """
    from pkgutil import resolve_name

    if name == "default" and not parameters:
        return None
    class_path, defaults = CLASSIFIERS[name]
    classifier = resolve_name(class_path)(**defaults)
    known_names, native_names = list(classifier.get_params()), []
    if name in ("xgboost", "lightgbm"):
        try:
            with warnings.catch_warnings(action="ignore"):
                native_names = _configure_booster(name, parameters)
        except Exception as error:  # LightGBM's errors have no more specific base class
            raise ValueError(f"invalid {stage_key}.parameters for {name}: {str(error).splitlines()[0]}") from error
    for parameter in parameters:
        if parameter not in known_names + native_names:
            hint = format_name_hint(parameter, known_names)
            raise ValueError(f"unknown key {stage_key}.parameters.{parameter} for {name}{hint}")
    classifier.set_params(**parameters)
    if name in ("logistic", "network"):
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        return make_pipeline(StandardScaler(), classifier)
    return classifier


def _configure_booster(name: str, parameters: Mapping[str, Any]) -> list[str]:
    """Have a booster's native library parse `parameters`, and return the names of all that it accepts.

    These libraries accept more parameters than `get_params` lists, and ignore unknown ones. Dicts and lists, including
    comma-separated strings, are not passed, since their valid values depend on the features.
    """
    import json

    import numpy as np

    scalars = {
        key: value
        for key, value in parameters.items()
        if isinstance(value, int | float | str) and "," not in str(value)
    }
    if name == "lightgbm":
        import lightgbm

        lightgbm.Dataset(np.zeros((1, 1)), params=scalars | {"verbosity": -1}).construct()
        # No public interface lists the aliases. A model's text omits them, and an unknown name is only logged.
        aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
        return [alias for group in aliases.values() for alias in group]
    import xgboost

    names: list[str] = []
    booster = xgboost.Booster(scalars, [xgboost.DMatrix(np.zeros((1, 1)))])
    json.loads(booster.save_config(), object_hook=names.extend)  # collects the keys at every depth
    return names
