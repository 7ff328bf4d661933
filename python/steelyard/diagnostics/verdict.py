"""Severity levels of mismatches, from their p-values and sizes.

A mismatch fails if it is significant at `FAIL_RATE` and above its limit, and warns if it is significant at `WARN_RATE`
and above half its limit. Each rate is divided equally among the families of tests, and within a family among its tests
(Bonferroni).
"""

import math

from scipy.special import ndtri, stdtr

from steelyard.data.names import Name
from steelyard.diagnostics.checks.conditional import SliceClosure
from steelyard.diagnostics.checks.differences import Difference
from steelyard.diagnostics.checks.variables import Comparison, FeatureClosure
from steelyard.diagnostics.checks.variations import VariationEffect
from steelyard.diagnostics.measurements import Level, Measurements, get_severity_rank

FAIL_RATE = 0.005  # the probability that exact ratios fail
WARN_RATE = 0.05  # the probability that exact ratios warn
# A region warns or fails if it is wrong by the factor, and also by the fraction of `max_ks`.
_WARN_FACTOR, _WARN_FRACTION = 1.4, 0.05
FAIL_FACTOR, _FAIL_FRACTION = 3.0, 0.25
_MIN_EXACT_TEST_KS = 0.6  # above this distance an exact test applies too, which has power with very few rows
_SEARCH_COUNT = 2  # regions are searched among the features, and among the spectators
MAX_RESIDUAL_FRACTION = 0.5  # of a variation's required change
_MIN_REQUIRED_CHANGE = 0.001  # a smaller one is graded as this, since it affects no result


def grade_mismatch(report: Measurements, p_value: float, test_count: int, size: float, limit: float) -> Level | None:
    """Return the level of a mismatch: None if it is not significant, and "note" if it is significant but small.

    `test_count` is the number of tests in its family, and `size` is in the units of `limit`.
    """
    test_count *= _count_families(report)
    if not p_value * test_count < WARN_RATE:
        return None
    if size > limit and _compute_conservative_p_value(report, p_value, size) * test_count < FAIL_RATE:
        return "fail"
    return "warn" if size > limit / 2 else "note"


def _count_families(report: Measurements) -> int:
    """Count the families of tests: variables, regions, joint tests, and any slices, spectra and variations."""
    return 3 + bool(report.slices) + bool(report.spectra) + bool(_count_variation_tests(report))


def _count_variation_tests(report: Measurements) -> int:
    return sum(len(variation.closure) for variation in report.variations.values())


def _compute_conservative_p_value(report: Measurements, p_value: float, size: float) -> float:
    """Adjust `p_value` for rows of large weight that a small sample may lack.

    Their absence both biases the sample and shrinks its estimated errors. A mismatch of size d with p-value p is
    z = Phi^-1(p / 2) sigmas. One more row like the heaviest, with a fraction h of the weight, could remove h of it,
    which leaves z' = z (1 - h / d). The error is itself an estimate, with nu degrees of freedom, so z' is evaluated on
    Student's t distribution:

        p' = 2 T_nu(z')
    """
    weights, design_effect = report.weights, report.design_effect
    # A fraction above 1 / sqrt(rows) exceeds the automatic cap. That is a defect of the ratio, and gets no allowance.
    max_fraction = min(weights.largest_share * design_effect, math.sqrt(design_effect / weights.n_source))
    sigmas = ndtri(max(p_value, 1e-300) / 2) * (1 - max_fraction / max(size, max_fraction))
    return float(2 * stdtr(weights.error_dof, sigmas))


def grade_comparison(report: Measurements, feature: FeatureClosure, comparison: Comparison) -> Level | None:
    """Return the level of `comparison`, which is `feature` under one weighting."""
    if not feature.is_tested:
        return None
    p_value = comparison.min_p_value
    if comparison.size > _MIN_EXACT_TEST_KS:
        exact_p_value = feature.compute_exact_p_value(comparison.size, report.ess, report.weights.ess_target)
        if exact_p_value * len(report.features) * _count_families(report) < FAIL_RATE:
            return "fail"
        p_value = min(p_value, exact_p_value)
    # Each variable has two tests: KS and chi-square.
    return grade_mismatch(report, p_value, 2 * len(report.features), comparison.size, report.max_ks)


def grade_variable(report: Measurements, feature: FeatureClosure) -> Level | None:
    """Return the more severe of the levels of `feature` under the report's weights and under the deployed model."""
    comparisons = filter(None, (feature.after, feature.deployed))
    levels = [grade_comparison(report, feature, comparison) for comparison in comparisons]
    return min(filter(None, levels), key=get_severity_rank, default=None)


def grade_slice(report: Measurements, test: SliceClosure) -> Level | None:
    return grade_mismatch(report, test.p_value, len(report.slices), test.ks, report.max_ks)


def grade_difference(report: Measurements, region: Difference) -> Level | None:
    """Return the level of `region`. A small region can be wrong by a large factor while every KS distance is small."""
    size = abs(region.target - region.source) if region.factor >= _WARN_FACTOR else 0.0
    scaled_size = size / _FAIL_FRACTION if region.factor > FAIL_FACTOR else size
    level = grade_mismatch(report, region.p_value, _SEARCH_COUNT, scaled_size, report.max_ks)
    return "warn" if level == "note" and size > _WARN_FRACTION * report.max_ks else level


def compute_residual_limit(variation: VariationEffect) -> float:
    """Return the size above which a significant residual of `variation` fails."""
    return MAX_RESIDUAL_FRACTION * max(variation.required_change, _MIN_REQUIRED_CHANGE)


def grade_variation(report: Measurements, variation: VariationEffect) -> tuple[Level | None, Name]:
    """Return the level of a `variation` that has a paired test, and the feature in which it closes worst."""
    test_count = _count_variation_tests(report) * _count_families(report)
    limit = compute_residual_limit(variation)
    levels: dict[Name, Level] = {}
    for name, test in variation.closure.items():
        if test.p_value * test_count < FAIL_RATE and test.residual > limit:
            levels[name] = "fail"
        elif test.p_value * test_count < WARN_RATE and test.residual > limit / 2:
            levels[name] = "warn"
    worst = min(
        variation.closure,
        key=lambda name: (get_severity_rank(levels.get(name)), -variation.closure[name].residual),
    )
    return levels.get(worst), worst


def sort_variables(report: Measurements) -> list[FeatureClosure]:
    """Return the variables by decreasing severity, and within a level by decreasing distance."""
    return sorted(
        report.features.values(),
        key=lambda feature: (
            get_severity_rank(grade_variable(report, feature)),
            not feature.is_tested,
            -feature.after.size,
        ),
    )
