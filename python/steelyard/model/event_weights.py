"""Combine the factors of an event's objects into the weight of the event.

A ratio that is learned on objects includes the ratio of every event-level feature, so a product over k objects
would apply that ratio k times. With m the event-level factor and f_i that of object i, the event gets

    m * product over i of (f_i / m).

A model has m only if one of its kinds reads the event-level features and no others.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from steelyard._support.records import get_type_arguments
from steelyard.data.names import Name
from steelyard.exceptions import Option, OptionError
from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.model.predict import RatioModel

type ObjectCombination = Literal["product", "fake_factor", "none"]


@dataclass(frozen=True)
class EventRule:
    """The rule by which object factors become an event factor."""

    combination: ObjectCombination
    event_kind: str | None = None
    """The kind whose ratio is the event-level factor, if there is such a factor."""
    event_normalize: str | None = None
    """The `normalize` of that factor. If the objects have a separate factor, that one carries any change of yield."""

    def get_event_scale(self, model: RatioModel, variation: str | None = None) -> float:
        """Return the constant that normalizes the event-level factor over events, and not over objects."""
        if not (self.event_kind and self.event_normalize):
            return 1.0
        return model.get_ratio_spec(self.event_kind, variation).event_scale

    def combine_factors(
        self,
        factors: Float64Array,
        event_indices: IntegerArray,
        event_count: int,
        event_level_factors: Float64Array | None = None,
        empty_event_factors: Float64Array | float = 1.0,
    ) -> Float64Array:
        """Return the factor of each event.

        Parameters
        ----------
        factors, event_indices
            The factor of each object, and the index of its event.
        event_level_factors
            With an `event_kind`, its factor for each object.
        empty_event_factors
            With an `event_kind`, its factor for each event. It is read where an event has no object.
        """
        products = np.ones(event_count)
        if event_level_factors is not None:
            products *= empty_event_factors
            products[event_indices] = event_level_factors
            is_nonzero = event_level_factors != 0
            factors = np.divide(factors, event_level_factors, out=np.zeros(len(factors)), where=is_nonzero)
        np.multiply.at(products, event_indices, factors)
        if self.combination == "fake_factor":
            object_counts = np.bincount(event_indices, minlength=event_count)
            products *= np.where(object_counts % 2 == 1, 1.0, -1.0)
            products[object_counts == 0] = 0
        return products


def check_object_combination(combination: str | None, *, has_objects: bool) -> None:
    choices = get_type_arguments(ObjectCombination)
    if combination not in (None, *choices):
        raise OptionError(Option("object_combination"), f" must be one of {choices}, got {combination!r}")
    if combination and not has_objects:
        raise OptionError(Option("object_combination"), " needs rows that are objects: give ", Option("objects"))


def choose_model_event_rule(
    model: RatioModel,
    kind: str,
    normalize: str | None,
    combination: ObjectCombination | None,
    event_columns: Collection[Name],
) -> EventRule:
    """Call `choose_event_rule` for a fitted model. `combination` defaults to that of the model's card."""
    return choose_event_rule(
        model.schema.names[: model.n_z],
        model.schema.names[model.n_z :],
        event_columns,
        kind=kind,
        base_kind=model.metadata.get_base_kind(kind),
        normalize=model.choose_normalize(normalize),
        yields=model.metadata.parameters.get("yields", "weights"),
        combination=combination or model.metadata.card.object_combination,  # type: ignore[arg-type]
    )


def choose_event_rule(
    z: Sequence[Name],
    x: Sequence[Name],
    event_columns: Collection[Name],
    *,
    kind: str,
    base_kind: str,
    normalize: str | None,
    yields: str,
    combination: ObjectCombination | None,
) -> EventRule:
    """Return the rule for an event's weight, or raise an `OptionError` if the model cannot give one.

    `event_columns` are the features that have one value for each event. A one-stage model has no `z`.
    """
    if combination in ("none", "fake_factor"):  # a fake factor belongs to each object, whatever it depends on
        return EventRule(combination)
    if combination is None and (normalize == "target" or (normalize and yields == "rows")):
        raise OptionError(
            "the weights change the yield of the objects, so an event's weight needs a rule: ",
            Option("object_combination", "product"),
            " multiplies its objects' factors, and ",
            Option("object_combination", "fake_factor"),
            " gives (-1)^(k+1) times their product over k objects, and 0 for none. ",
            Option("object_combination", "none"),
            " writes the objects' weights alone",
        )
    features = list(z) if base_kind == "marginal" else [*z, *x]
    reweighted = x if base_kind == "conditional" else features
    event_level = [name for name in features if name in event_columns]
    if not any(name in event_columns for name in reweighted):
        return EventRule("product")
    if event_level == features:
        return EventRule("product", kind, normalize)
    if base_kind == "joint" and event_level == list(z):
        return EventRule("product", "marginal", normalize and "source")
    object_level = [name for name in features if name not in event_columns]
    raise OptionError(
        f"no event weight can be written: the {kind} ratio cannot be split into a factor of the event-level features "
        f"{event_level} and factors of the objects, so an event would get the first once for each object.\n"
        f"Fit with z={event_level} and x={object_level} and take the joint ratio; or keep event-level features in z "
        "and take the conditional ratio, which leaves z alone. ",
        Option("object_combination", "none"),
        " writes the objects' weights alone",
    )
