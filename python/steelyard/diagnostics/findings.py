"""The findings of a report: a sentence and a level for each mismatch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from steelyard.diagnostics.checks.differences import Difference
from steelyard.diagnostics.checks.variables import Comparison, FeatureClosure
from steelyard.diagnostics.formatting import format_list, format_percent, format_with_error, quote_name
from steelyard.diagnostics.hints import MAX_SIZE_INCREASE, select_hint
from steelyard.diagnostics.measurements import PROBLEM_LEVELS, Finding, Level, Measurements, get_severity_rank
from steelyard.diagnostics.verdict import (
    FAIL_FACTOR,
    WARN_RATE,
    compute_residual_limit,
    grade_comparison,
    grade_difference,
    grade_mismatch,
    grade_slice,
    grade_variable,
    grade_variation,
    sort_variables,
)
from steelyard.diagnostics.weight_findings import MIN_ESS_FRACTION, check_weights

_MAX_OVERLAP_FINDINGS = 5  # the page lists all uncovered regions
_MAX_DIFFERENCE_FINDINGS = 3
_SEPARATING_FRACTION = 0.9  # of the target in one uncovered region, above which its variable separates the samples
_MAX_CORRELATION_CHANGE = 0.1  # changes the variance of a sum of two uncorrelated variables by a tenth
_MIN_DRIFT = 0.8  # of c(z): a fifth of the target is uncovered, which is far beyond the noise in c(z)
_MAX_EVENT_YIELD_CHANGE = 0.05  # above it the event weights fail, and above half of it they warn
_EVENT_HINT = (
    "If the objects' weights close, the objects are not independent given z: add what they share to z, and use the "
    "conditional ratio."
)
_SPECTATOR_HINT = "If you rely on a spectator, add it to the features."
_VARIATION_HINT = (
    "Check that the nominal weights close, and that the classifier can represent the change; or fit the varied samples "
    "as a model of their own."
)


def collect_findings(report: Measurements, extra_findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings of all checks and `extra_findings`, by decreasing severity."""
    hint = select_hint(report)
    differences = _grade_differences(report)
    findings = [
        *_check_overlap(report),
        *_check_variables(report, differences, hint),
        *_check_worsened_variables(report),
        *_check_deployed_model(report, hint),
        *_check_event_weights(report),
        *_describe_differences(report, differences, hint),
        *_check_joint_tests(report, hint),
        *_check_slices(report, hint),
        *_check_spectra(report),
        *_check_variations(report),
        *check_weights(report),
        *_check_sensitivity(report),
        *extra_findings,
    ]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: get_severity_rank(finding.level))
    for suffix in (
        hint,
        _SPECTATOR_HINT,
        _EVENT_HINT,
        _VARIATION_HINT,
    ):  # a hint stays only on the first finding that has it
        indices = [index for index, finding in enumerate(findings) if finding.text.endswith(suffix)]
        for index in indices[1:]:
            findings[index] = Finding(findings[index].level, findings[index].text.removesuffix(f" {suffix}"))
    if not findings or findings[0].level == "note":
        findings.insert(0, Finding("note", "No mismatch is both significant and large enough to matter."))
    return findings


def _describe_variable(feature: FeatureClosure, comparison: Comparison) -> str:
    return f"{quote_name(feature.name)} ({feature.measure} {comparison.size:.3f})"


def _make_mismatch_finding(report: Measurements, level: Level, location: str, hint: str) -> Finding:
    limit = f"the limit is {report.max_ks:g}"
    text_by_level = {
        "fail": f"The samples differ {location}; {limit}. {hint}",
        "warn": f"There is a small or uncertain mismatch {location}; {limit}. {hint}",
        "note": f"The samples differ measurably {location}, but too little to matter: {limit}.",
    }
    return Finding(level, text_by_level[level])


def _compute_normal_p_value(deviation: float, error: float) -> float:
    """Return the two-sided p-value of a normally distributed `deviation` with the standard error `error`."""
    return math.erfc(deviation / max(error, 1e-12) / math.sqrt(2))


def _check_overlap(report: Measurements) -> Iterator[Finding]:
    def grade_fraction(fraction: float) -> Level:
        return "fail" if fraction > report.max_ks else "warn" if fraction > report.max_ks / 2 else "note"

    fractions = [region.share for region in report.regions if region.significant]
    uncovered = format_percent(report.uncovered)
    if report.joint_region:
        yield Finding(
            grade_fraction(report.uncovered),
            f"About {uncovered} of the target lies in combinations of values that the source lacks, mostly where "
            f"{report.joint_region}. Look for a cut or a process that only one sample has.",
        )
    elif len(fractions) > 1 and (level := grade_fraction(min(report.uncovered, sum(fractions)))) != "note":
        yield Finding(
            level, f"In all, {uncovered} of the target is outside the source's support, in {len(fractions)} regions."
        )

    large_regions = [region for region in report.regions if grade_fraction(region.share) != "note"]
    for region in (large_regions or report.regions)[:_MAX_OVERLAP_FINDINGS]:
        location = f"where {region}, which holds {format_percent(region.share)} of the target"
        if region.cancelled:
            text = (
                f"The source's net weight is zero or less {location}. "
                "No ratio can correct that: check the subtraction there, or cut it from both samples."
            )
        elif region.share > _SEPARATING_FRACTION:
            text = (
                f"{quote_name(region.name)} separates the samples: the source has almost no rows {location}. "
                "Check its units and cuts, or remove it from the features."
            )
        else:
            text = (
                f"The source has almost no rows {location}. "
                "No weights can correct that: add source rows there, or cut it from both samples."
            )
        yield Finding(grade_fraction(region.share) if region.significant else "note", text)


def _check_variables(
    report: Measurements, differences: Sequence[tuple[Level, Difference]], hint: str
) -> Iterator[Finding]:
    features = sorted(
        (each for each in report.features.values() if not each.only_in), key=lambda each: -each.after.size
    )
    if names := [quote_name(feature.name) for feature in features if feature.is_placeholder]:
        yield Finding(
            "note",
            f"The source has only a placeholder for {format_list(names)}, which is not tested but describes regions.",
        )

    # A mismatch in a variable of a wrong region is not negligible, so it gets no note that calls it so.
    names_in_regions = {condition.name for _, region in differences for condition in region.conditions}
    groups: dict[tuple[bool, Level], list[str]] = {}
    for feature in features:
        level = grade_comparison(report, feature, feature.after)
        if level and not (level == "note" and feature.name in names_in_regions):
            description = _describe_variable(feature, feature.after)
            groups.setdefault((feature.role == "spectator", level), []).append(description)
    for (is_spectator, level), descriptions in sorted(groups.items()):
        prefix, group_hint = ("in spectator", _SPECTATOR_HINT) if is_spectator else ("in", hint)
        yield _make_mismatch_finding(report, level, f"{prefix} {format_list(descriptions)}", group_hint)


def _check_worsened_variables(report: Measurements) -> Iterator[Finding]:
    """Name the variables whose mismatch is significant after reweighting, and clearly larger than before."""
    levels, descriptions = set(), []
    for feature in sort_variables(report):
        before, after = feature.before, feature.after
        is_larger = after.size > MAX_SIZE_INCREASE * before.size and after.min_p_value < before.min_p_value
        if is_larger and (level := grade_comparison(report, feature, after)):
            levels.add(level)
            descriptions.append(f"{quote_name(feature.name)} ({feature.measure} {before.size:.3f} to {after.size:.3f})")
    if descriptions:
        text = f"The weights make the agreement worse in {format_list(descriptions)}."
        yield Finding("note" if levels == {"note"} else "warn", text)


def _check_deployed_model(report: Measurements, hint: str) -> Iterator[Finding]:
    """Report the mismatches of the deployed model that the balanced out-of-fold weights do not have."""
    for level in PROBLEM_LEVELS:
        descriptions = [
            _describe_variable(feature, feature.deployed)
            for feature in sort_variables(report)
            if feature.deployed
            and grade_variable(report, feature) == level != grade_comparison(report, feature, feature.after)
        ]
        if descriptions:
            yield Finding(
                level,
                "The cross-fitted weights close better than the deployed model, which `weights` uses: it leaves a "
                f"mismatch in {format_list(descriptions)}; the limit is {report.max_ks:g}. {hint}",
            )


def _check_event_weights(report: Measurements) -> Iterator[Finding]:
    if (events := report.event_weights) is None:
        return
    if events.keeps_yield:
        change = abs(events.yield_ratio - 1)
        p_value = _compute_normal_p_value(change, events.yield_ratio_error)
        level = grade_mismatch(report, p_value, 1, change, _MAX_EVENT_YIELD_CHANGE)
        # A few huge weights inflate the error as much as the yield, so a large change fails by its size alone.
        if not 1 / FAIL_FACTOR < events.yield_ratio < FAIL_FACTOR:
            level = "fail"
        if level in PROBLEM_LEVELS:
            yield_ratio = format_with_error(events.yield_ratio, events.yield_ratio_error)
            yield Finding(level, f"The event weights have {yield_ratio} times the yield of their priors. {_EVENT_HINT}")
        if events.ess < MIN_ESS_FRACTION * events.ess_before:
            text = f"The event weights leave an effective size of {events.ess:,.0f} from {events.event_count:,} events."
            yield Finding("warn", text)

    reference = "the target's" if events.reference == "target" else "their unweighted distribution"
    for level in PROBLEM_LEVELS:
        descriptions = [
            _describe_variable(feature, feature.after)
            for feature in events.features.values()
            if grade_comparison(report, feature, feature.after) == level
        ]
        if descriptions:
            yield Finding(
                level,
                f"Under the event weights, the source's events differ from {reference} in {format_list(descriptions)}; "
                f"the limit is {report.max_ks:g}. {_EVENT_HINT}",
            )


def _grade_differences(report: Measurements) -> list[tuple[Level, Difference]]:
    """Return the regions that warn or fail, by decreasing severity.

    A variable with a large uncovered region is skipped, since `_check_overlap` reports it.
    """
    uncovered_names = {region.name for region in report.regions if region.significant and region.share > report.max_ks}
    return [
        (level, region)
        for level in PROBLEM_LEVELS
        for region in report.differences
        if region.conditions[0].name not in uncovered_names and grade_difference(report, region) == level
    ]


def _describe_differences(
    report: Measurements, differences: Sequence[tuple[Level, Difference]], hint: str
) -> Iterator[Finding]:
    source = "reweighted source" if report.reweighted else "source"
    for level, region in differences[:_MAX_DIFFERENCE_FINDINGS]:
        amount = "too little weight" if region.target > region.source else "too much weight"
        if region.factor < math.inf:
            amount += f" by a factor of {region.factor:.{1 if region.factor < 10 else 0}f}"
        text = region.append_concentration(f"The {source} has {amount} where {region}")
        region_hint = _SPECTATOR_HINT if report.features[region.conditions[0].name].role == "spectator" else hint
        yield Finding(level, f"{text}. {region_hint}")


def _check_joint_tests(report: Measurements, hint: str) -> Iterator[Finding]:
    """Report the two multivariate tests: the classifier's AUC and the largest change of a correlation."""
    auc = report.auc
    level = grade_mismatch(report, auc.p_value, 2, auc.value - 0.5, report.max_auc - 0.5)
    text = f"AUC {auc.value:.3f} ± {auc.error:.3f}, where identical samples give 0.5; the limit is {report.max_auc:g}"
    if level == "note":
        yield Finding(level, f"A fresh classifier finds a difference too small to matter: {text}.")
    elif level:
        yield Finding(level, f"A fresh classifier distinguishes the samples: {text}. {hint}")

    if correlation := report.correlation:
        p_value = _compute_normal_p_value(correlation.change, correlation.error)
        level = grade_mismatch(report, p_value, 2 * correlation.n_pairs, correlation.change, _MAX_CORRELATION_CHANGE)
        if level == "fail":
            first, second = map(quote_name, correlation.names)
            yield Finding(
                "warn",
                f"The correlation of {first} with {second} is {correlation.source:+.2f} in the source and "
                f"{correlation.target:+.2f} in the target. Do not rely on quantities that combine the two.",
            )


def _check_slices(report: Measurements, hint: str) -> Iterator[Finding]:
    for level in PROBLEM_LEVELS:
        if tests := [test for test in report.slices if grade_slice(report, test) == level]:
            worst = max(tests, key=lambda test: test.ks)
            location = (
                f"within slices of z, in {len(tests)} of {len(report.slices)} tests, most in {quote_name(worst.x)} "
                f"where {worst.slice} (KS {worst.ks:.3f})"
            )
            yield _make_mismatch_finding(report, level, location, hint)
            return


def _check_spectra(report: Measurements) -> Iterator[Finding]:
    min_drifts = []
    for spectrum in report.spectra:
        # Changes of alternating sign barely affect KS, so the rms change alone can cause a warning.
        size = max(spectrum.ks, min(spectrum.rms / 2, report.max_ks))
        level = grade_mismatch(report, spectrum.p_value, len(report.spectra), size, report.max_ks)
        if level in PROBLEM_LEVELS:
            remedy = "preserve_z=True" if spectrum.drift is None else "more rows"
            yield Finding(
                level,
                f"The conditional ratio moves the spectrum of {quote_name(spectrum.z)}: its slices change by "
                f"{format_percent(spectrum.rms)} rms. Before using it on another sample, refit with {remedy}.",
            )
        if spectrum.drift is not None:
            min_drifts.append((spectrum.drift.min(), spectrum.slices[np.argmin(spectrum.drift)]))

    # Target rows at a z that the source lacks lower c(z) everywhere else, and `_check_overlap` reports them.
    uncovered_in_z = sum(region.share for region in report.regions if report.features[region.name].role == "z")
    drift, z_slice = min(min_drifts, default=(math.inf, ""))
    if drift < _MIN_DRIFT * (1 - uncovered_in_z):
        yield Finding(
            "warn",
            f"The drift c(z) falls to {drift:.2f} where {z_slice}: there the source misses about "
            f"{format_percent(1 - drift)} of the target's x. Add source rows there, or cut it from both samples.",
        )


def _check_variations(report: Measurements) -> Iterator[Finding]:
    """Report the variations that do not close, and those whose closure cannot be tested."""
    exact_names, noisy_names = [], []
    descriptions: dict[Level, list[str]] = {}
    for name, variation in report.variations.items():
        if not variation.closure:
            exact_names.append(quote_name(name))
            continue
        level, feature = grade_variation(report, variation)
        if level:
            residual, required = map(format_percent, (variation.closure[feature].residual, variation.required_change))
            description = f"{quote_name(name)} (residual {residual} in {quote_name(feature)}, required {required})"
            descriptions.setdefault(level, []).append(description)
        elif max(result.noise for result in variation.closure.values()) > compute_residual_limit(variation):
            noisy_names.append(quote_name(name))
    for level, items in descriptions.items():
        extent = "does not change" if level == "fail" else "changes only roughly"
        text = f"The reweighted source {extent} as the target does under variation {format_list(items)}."
        yield Finding(level, f"{text} {_VARIATION_HINT}")
    if noisy_names:
        text = f"The samples are too small to test the closure of variation {format_list(noisy_names)}"
        yield Finding("note", f"{text}: their noise exceeds half of the required change.")
    if exact_names:
        yield Finding("note", "A variation to an exact target is solved exactly, so its closure is not tested.")


def _check_sensitivity(report: Measurements) -> Iterator[Finding]:
    """Note if there was no shift to correct, or if the samples are too small to resolve `max_ks`."""
    p_values = [2 * len(report.features) * feature.before.min_p_value for feature in report.features.values()]
    is_significant = any(2 * p_value < WARN_RATE for p_value in (*p_values, report.auc_before.p_value))
    if not (is_significant or report.differences_before or any(driver.share for driver in report.drivers)):
        yield Finding("note", "There is no significant shift between source and target before reweighting.")

    variance = report.design_effect * (1 / report.weights.ess_rows + 1 / report.weights.ess_target_rows)
    critical_ks = 1.36 * math.sqrt(variance)  # the 95% quantile of Kolmogorov's distribution
    if critical_ks > report.max_ks and not report.exact_target:
        yield Finding(
            "note",
            f"At these effective sizes, a KS distance below about {min(critical_ks, 1):.2g} may be sampling noise. "
            "More rows would give these tests more power.",
        )
