"""Check the weights of events whose objects are the rows. The samples hold only events with at least one object."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steelyard.data.names import Name
from steelyard.diagnostics.checks.pair import SamplePair, normalize_weights
from steelyard.diagnostics.checks.variables import FeatureClosure, choose_edges, compare_variables
from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.kernels.weights import summarize


@dataclass(frozen=True, eq=False)
class EventFactors:
    """The factor that multiplies the prior of each source event. Row indices skip the rows of weight zero."""

    combination: str
    factors: Float64Array
    source_rows: IntegerArray
    """The index of one object of each event."""
    keeps_yield: bool
    """Whether the event weights should have the same sum as the events' priors."""
    columns: Sequence[Name]
    """The event-level variables to compare."""
    target_rows: IntegerArray | None
    """The index of one object of each target event, or None if `columns` must keep the source's distribution."""
    notes: Sequence[str]
    """The limitations of the check, for the report's findings."""


@dataclass(frozen=True, eq=False)
class EventWeightSummary:
    """The closure of the event weights, where the rows are objects.

    Attributes
    ----------
    combination
        How the objects' factors are combined: "product" or "fake_factor".
    event_count
        The number of source events.
    keeps_yield
        Whether `yield_ratio` should be 1.
    yield_ratio, yield_ratio_error
        The sum of the event weights divided by that of the events' priors, and its standard error.
    ess_before, ess
        The effective number of events before and after reweighting.
    reference
        The sample that `features` are compared with: "target", or "source" if the ratio must not change them.
    features
        The closure of the event-level variables, with one row for each event.
    """

    combination: str
    event_count: int
    keeps_yield: bool
    yield_ratio: float
    yield_ratio_error: float
    ess_before: float
    ess: float
    reference: str
    features: Mapping[Name, FeatureClosure]


def describe_event_weights(
    pair: SamplePair, events: EventFactors, roles: Mapping[Name, str], n_jobs: int | None
) -> EventWeightSummary | None:
    """Measure the event weights of the objects in `pair`. Return None if the events' priors have no positive sum."""
    pair = replace(pair.select_variables(events.columns), source_events=None, target_events=None)
    reference, reference_rows = "target", events.target_rows
    if reference_rows is None:
        reference, reference_rows = "source", events.source_rows
        pair = replace(pair, target=pair.source, target_weight=pair.before)
    pair = pair.select_rows(events.source_rows, reference_rows)
    if not (pair.before.sum() > 0 and pair.target_weight.sum() > 0):
        return None
    prior = normalize_weights(pair.before)
    weight = prior * events.factors
    yield_ratio = float(weight.sum())
    features = {}
    if events.columns and yield_ratio > 0:
        weightings = {"before": prior, "after": weight / yield_ratio}
        pair = replace(pair, weightings=weightings, target_weight=normalize_weights(pair.target_weight))
        closures = compare_variables(pair, roles, choose_edges(pair, None), len(pair.target_weight), "both", n_jobs)
        features = {closure.name: closure for closure, _ in closures}
    return EventWeightSummary(
        combination=events.combination,
        event_count=len(prior),
        keeps_yield=events.keeps_yield,
        yield_ratio=yield_ratio,
        yield_ratio_error=math.sqrt(np.sum((weight - yield_ratio * prior) ** 2)),
        ess_before=summarize(prior).ess,
        ess=summarize(weight).ess,
        reference=reference,
        features=features,
    )
