"""The validated options of a fit."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self

from steelyard._support.runtime import get_thread_count
from steelyard.data.event_ids import to_event_names
from steelyard.data.names import Name
from steelyard.data.sample import to_names
from steelyard.data.schema import MissingValues, Schema
from steelyard.learners.external import ExternalLearner
from steelyard.learners.protocol import Learner
from steelyard.learners.ratio import RatioClassifier
from steelyard.model.variations import AUTO_REPLICAS, MAX_REPLICAS
from steelyard.reweighting.constraints import BalanceOption

type MaxRatio = float | Literal["auto"] | None

MAX_FOLDS = 100
DEFAULT_SUBSAMPLE_SIZE = 1_500_000
"""For each sample. The default classifier trains on 2 million rows of both, and prefers those of the smaller sample."""
_CLASSIFIER_PARAMETERS = ("classifier", "stage1", "stage2")


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """The parameters of a `Reweighter` or a `ConditionalReweighter`, which describe them."""

    z: tuple[Name, ...]
    """Empty for a one-stage fit."""
    x: tuple[Name, ...] | None
    """`x` or `features`. None selects the default features."""
    classifiers: Mapping[str, Any]
    """By parameter name."""
    balance: BalanceOption
    max_ratio: MaxRatio
    yields: Literal["weights", "rows"]
    missing: MissingValues
    n_replicas: int
    event_id: tuple[Name, ...]
    n_folds: int
    subsample_size: int
    random_state: Any
    n_jobs: int | None
    stored_parameters: Mapping[str, Any]
    """The parameters that go into the model file, as the user wrote them. The fit does not read them."""

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """Validate the result of an estimator's `get_params(deep=False)`."""
        x_argument = "x" if "z" in parameters else "features"
        x, max_ratio, yields, n_replicas = (
            parameters[key] for key in (x_argument, "max_ratio", "yields", "n_replicas")
        )
        is_valid = (
            float(max_ratio) > 0 if isinstance(max_ratio, Real) else max_ratio is None or str(max_ratio) == "auto"
        )
        if not is_valid:
            raise ValueError(f"max_ratio must be 'auto', None or a positive number, got {max_ratio!r}")
        if yields not in ("weights", "rows"):
            raise ValueError(f"yields must be 'weights' or 'rows', got {yields!r}")
        if isinstance(n_replicas, str) and n_replicas == "auto":
            n_replicas = AUTO_REPLICAS
        get_thread_count(parameters["n_jobs"])
        return cls(
            z=to_names(parameters["z"], "z") if "z" in parameters else (),
            x=None if x is None else to_names(x, x_argument),
            classifiers={name: parameters[name] for name in _CLASSIFIER_PARAMETERS if name in parameters},
            balance=parameters["balance"],
            max_ratio=max_ratio,
            yields=yields,
            missing=parameters["missing"],
            n_replicas=check_integer(n_replicas, "n_replicas", 0, MAX_REPLICAS),
            event_id=to_event_names(parameters["event_id"]),
            n_folds=check_integer(parameters["n_folds"], "n_folds", 2, MAX_FOLDS),
            subsample_size=check_integer(parameters["subsample_size"], "subsample_size", 100),
            random_state=parameters["random_state"],
            n_jobs=parameters["n_jobs"],
            stored_parameters={
                name: value for name, value in parameters.items() if name not in (*_CLASSIFIER_PARAMETERS, "n_jobs")
            },
        )

    def serialize_parameters(self, schema: Schema) -> dict[str, Any]:
        """Return `stored_parameters` as JSON values, with the features and the sentinels of the fitted `schema`."""
        names, n_z = list(schema.names), len(self.z)
        parameters = dict(self.stored_parameters)
        parameters |= {"z": names[:n_z], "x": names[n_z:]} if n_z else {"features": names}
        sentinels = {feature.name: list(feature.sentinels) for feature in schema.features if feature.sentinels}
        # JSON keys are strings, so only the schema stores sentinels that are keyed by column index.
        parameters["missing"] = sentinels if sentinels and all(isinstance(name, str) for name in sentinels) else None
        if not isinstance(self.balance, str | None):
            parameters["balance"] = list(to_names(self.balance, "balance"))
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        return dict(json.loads(json.dumps(parameters, default=lambda scalar: scalar.item())))


def to_learner(classifier: Any, *, calibrate: bool) -> Learner:
    """Return `classifier`, wrapped unless it is a `Learner`. None selects the default."""
    if classifier is None:
        return RatioClassifier()
    learner: Learner = classifier if hasattr(classifier, "cross_fit") else ExternalLearner(classifier, calibrate)
    return learner


def check_integer(value: Any, name: str, minimum: int, maximum: int = sys.maxsize) -> int:
    """Return `value` as an `int`, or raise `ValueError` unless it is an integer from `minimum` to `maximum`."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == sys.maxsize else f"from {minimum} to {maximum:,}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}")
    return int(value)
