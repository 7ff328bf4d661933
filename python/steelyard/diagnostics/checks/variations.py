"""The effect of each systematic variation on the weights of a report's source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steelyard.data.names import Name
from steelyard.diagnostics.checks.pair import SamplePair
from steelyard.diagnostics.checks.variables import fill_histograms
from steelyard.kernels.arrays import Float64Array
from steelyard.model.metadata import VariationSummary
from steelyard.reweighting.variation_closure import compute_relative_factors, compute_rms_changes

_MIN_BIN_ROWS = 10  # effective rows; the mean of a bin with fewer is NaN


@dataclass(frozen=True)
class ChangeClosure:
    """The paired test of one feature: whether the reweighted source changes as the target does.

    Attributes
    ----------
    residual
        The rms relative change of the feature's bins that the variation fails to reproduce, without sampling noise.
    noise
        The rms of that sampling noise.
    p_value
        The p-value of a `residual` of zero.
    """

    residual: float
    noise: float
    p_value: float


@dataclass(frozen=True, eq=False)
class VariationEffect:
    """The effect and the closure of one variation.

    Attributes
    ----------
    name
        The variation's name.
    rms_change
        The rms relative change of the reported kind's weights on this source, at equal priors and equal yield.
    source_yield_change, target_yield_change
        The relative change of the yield of each sample of the fit.
    rms_change_by_variable
        The part of `rms_change` that each variable's bins show.
    profiles
        By variable, the mean of varied over nominal weight in each entry of its histogram's `sums`.
    required_change
        The rms relative change that the fit's varied samples require, in the feature where it is largest. It is NaN for
        an exact target.
    closure
        By feature, the paired test on the samples of the fit. It is empty for an exact target.
    """

    name: str
    rms_change: float
    source_yield_change: float
    target_yield_change: float
    rms_change_by_variable: Mapping[Name, float]
    profiles: Mapping[Name, Float64Array]
    required_change: float
    closure: Mapping[Name, ChangeClosure]


def describe_variations(
    pair: SamplePair,
    edges: Sequence[Float64Array],
    ratios: Float64Array,
    summaries: Mapping[str, VariationSummary],
    tested_names: Sequence[Name],
    n_jobs: int | None,
) -> dict[str, VariationEffect]:
    """Return the effect of each variation in `summaries`.

    `ratios` has a column for the nominal ratio of the source of `pair`, and then one for each variation. The
    variables of `pair` start with features of the model, in its order; the closure of those in `tested_names` counts.
    """
    weight, factors = compute_relative_factors(pair.before, ratios)
    nominal, *varied = fill_histograms(pair.features, pair.source, edges, [weight, *(weight * factors)], n_jobs)
    is_populated = nominal.sums**2 > _MIN_BIN_ROWS * nominal.squares
    tested_indices = [pair.names.index(name) for name in tested_names]
    effects = {}
    for (name, summary), rms_change, histograms in zip(
        summaries.items(), compute_rms_changes(weight, factors), varied, strict=True
    ):
        means = np.divide(histograms.sums, nominal.sums, out=np.full_like(nominal.sums, np.nan), where=is_populated)
        rms_changes = np.sqrt(np.nansum(nominal.sums * (means - 1) ** 2, axis=1))
        required_change, closure = np.nan, {}
        if tests := summary.closure:
            required_change = max(tests.required_change[index] for index in tested_indices)
            # If z is not tested, Stage 1's residual in z explains at most as much of the residual of any x.
            z_residual = max(tests.residual[: tested_indices[0]], default=0.0)
            closure = {
                pair.features[index].name: ChangeClosure(
                    max(0.0, tests.residual[index] - z_residual), tests.noise[index], tests.p_value[index]
                )
                for index in tested_indices
            }
        effects[name] = VariationEffect(
            name=name,
            rms_change=rms_change,
            source_yield_change=summary.source_yield_change,
            target_yield_change=summary.target_yield_change,
            rms_change_by_variable=dict(zip(pair.names, rms_changes.tolist(), strict=True)),
            profiles={histogram.name: histogram.sums for histogram in replace(nominal, sums=means)},
            required_change=required_change,
            closure=closure,
        )
    return effects


def group_by_parameter(variations: Mapping[str, VariationEffect]) -> dict[str, list[VariationEffect]]:
    """Return the variations of each nuisance parameter: NAME_up and NAME_down under NAME, and any other alone."""
    groups: dict[str, list[VariationEffect]] = {}
    for name, variation in variations.items():
        groups.setdefault(re.sub("_(up|down)$", "", name), []).append(variation)
    return groups


def rank_affected_variables(variations: Sequence[VariationEffect]) -> list[Name]:
    """Return the variables by the decreasing change that `variations` cause in their histograms."""
    changes = [variation.rms_change_by_variable for variation in variations]
    return sorted(changes[0], key=lambda name: -max(change[name] for change in changes))
