"""Estimate the fraction of the target that lies outside the source's support.

The report and `estimate_mean` both use this estimate. It is the target's weight in the uncovered regions of single
variables, or the fraction that the weights leave unfilled in a region that only a classifier finds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.diagnostics.checks.joint import compute_row_limit, run_classifier_test
from steelyard.diagnostics.checks.overlap import UncoveredRegion, find_regions, match_regions
from steelyard.diagnostics.checks.pair import SamplePair
from steelyard.diagnostics.checks.variables import FeatureClosure, choose_edges, compare_variables
from steelyard.kernels.distances import Profile
from steelyard.kernels.weights import summarize


@dataclass(frozen=True)
class Support:
    uncovered_fraction: float
    joint_region: UncoveredRegion | None = None
    """The classifier's region, if a combination of variables shows more than single variables do."""


def estimate_support(
    pair: SamplePair, regions: Sequence[UncoveredRegion], classifier_region: UncoveredRegion | None
) -> Support:
    """Combine the `regions` of the pair's single variables with the classifier's region."""
    fraction = float(np.clip(pair.target_weight[match_regions(regions, pair, pair.target)].sum(), 0, 1))
    # The classifier also finds the regions of single variables, less precisely, so only a clear excess counts.
    if classifier_region is None or classifier_region.share <= 1.2 * fraction + 0.005:
        return Support(fraction)
    return Support(classifier_region.share, classifier_region)


def collect_regions(
    pair: SamplePair, profiles: Iterable[tuple[FeatureClosure, Profile]], n_jobs: int | None
) -> tuple[list[FeatureClosure], list[UncoveredRegion]]:
    """Return the closures that `compare_variables` yields, and the uncovered regions of all but the spectators."""
    source_ess = summarize(pair.before, n_jobs=n_jobs).ess
    closures, regions = [], []
    for closure, profile in profiles:
        closures.append(closure)
        if closure.role != "spectator":
            regions += find_regions(closure, profile, pair, source_ess)
    return closures, regions


def measure_support(pair: SamplePair, n_jobs: int | None) -> Support:
    """Find the regions and call `estimate_support`, for a caller that needs no other part of a report."""
    roles = dict.fromkeys(pair.names, "x")
    profiles = compare_variables(pair, roles, choose_edges(pair, None), len(pair.target_weight), "both", n_jobs)
    _, regions = collect_regions(pair, profiles, n_jobs)
    _, _, classifier_region = run_classifier_test(pair.limit_rows(compute_row_limit(pair)), n_jobs)
    return estimate_support(pair, regions, classifier_region)
