"""Findings on the weights and on the fit, which apply whether or not the samples close."""

from collections.abc import Iterator

from steelyard.diagnostics.formatting import format_list, format_name, format_percent, format_with_error, quote_name
from steelyard.diagnostics.hints import (
    MAX_CLIPPED_FRACTION,
    MAX_NOISE_STD,
    NOISE_HINT,
    compute_noise_std,
    find_high_variance_region,
)
from steelyard.diagnostics.measurements import Finding, Measurements

MIN_ESS_FRACTION = 0.05  # of the effective size before reweighting; below it, errors are over four times as large
_MIN_ESS = 50  # below it, asymptotic p-values are inaccurate
_MAX_TAIL_INDEX = 0.7  # the Pareto k above which weighted means converge too slowly
_MAX_ROW_VARIANCE_FRACTION = 0.1  # of the sum of w^2 in one row; below it, a heavy tail has had no effect yet
_MIN_ESS_GAIN = 1.5  # the factor by which a cap must raise the effective size to be suggested
_FAIL_NOISE_STD = 0.45  # of the log ratio; a test classifier then reaches an AUC of about 0.55
_MAX_STANDARDIZED_DIFFERENCE = 0.1  # the conventional threshold of imbalance
_MIN_REPORTED_ESS_LOSS = 0.02  # the fraction of the effective size that balancing removes
_MAX_YIELD_SIGMAS = 3.0


def check_weights(report: Measurements) -> Iterator[Finding]:
    """Yield the findings on extrapolation, noise, yield, variance, clipping and balance."""
    if report.fit and report.fit.far_outside:
        descriptions = [
            f"{format_percent(report.fit.outside[name])} in {quote_name(name)} (trained {training_range})"
            for name, training_range in report.fit.far_outside.items()
        ]
        yield Finding(
            "warn",
            f"Source rows lie outside the training range, so the ratio is extrapolated: {format_list(descriptions)}.",
        )

    # Tests on the training samples cannot detect this noise, since the ratio was fitted to it.
    if (noise_std := compute_noise_std(report)) > MAX_NOISE_STD:
        yield Finding(
            "fail" if noise_std > _FAIL_NOISE_STD else "warn",
            f"The ratio is noisy: about {format_percent(noise_std)} of each row's ratio is sampling noise of the "
            f"training rows, so independent samples close less well. {NOISE_HINT}",
        )

    if report.fit and report.fit.normalize == "target" and report.basis == "new rows":
        yield _check_predicted_yield(report)

    if report.reweighted and (region := find_high_variance_region(report)):
        text = region.append_concentration(
            f"{format_percent(region.squared_weights)} of the squared weights, and so of the variance, comes from rows "
            f"where {region} before reweighting"
        )
        yield Finding(
            "note",
            f"{text}. If those target rows are faulty, or another population, cut them from both samples; if not, add "
            "source rows there.",
        )

    yield from _check_effective_sizes(report)

    if (cap := report.weights.cap) and cap.n_clipped:
        text = (
            f"The cap of {cap.max_ratio:.3g} on the ratio clipped {cap.n_clipped:,} of the rows and removed "
            f"{format_percent(cap.removed_share)} of the weight."
        )
        if abs(cap.removed_share) > MAX_CLIPPED_FRACTION:
            yield Finding("warn", f"{text} The source has too little weight there: add rows, or raise max_ratio.")
        else:
            yield Finding("note", text)

    yield from _check_balance(report)


def _check_predicted_yield(report: Measurements) -> Finding:
    """Compare the target's yield with the prediction of weights that were normalized to another region's target."""
    yields = report.yields
    text = (
        f"The weights predict a yield of {format_with_error(yields.source.after, yields.predicted_error)}, and the "
        f"target has {format_with_error(yields.target.before, yields.target.before_error)}."
    )
    if abs(yields.sigmas) > _MAX_YIELD_SIGMAS and abs(yields.source.after / yields.target.before - 1) > report.max_ks:
        return Finding("warn", f"{text} Take the difference as a systematic error, or find how this region differs.")
    return Finding("note", text)


def _check_effective_sizes(report: Measurements) -> Iterator[Finding]:
    weights = report.weights
    if weights.ess < max(MIN_ESS_FRACTION * weights.ess_before, min(_MIN_ESS, weights.n_source / 10)):
        yield Finding(
            "warn",
            f"The weights leave an effective size of {weights.ess:,.0f} from {weights.n_source:,} rows, so errors are "
            f"large and these tests have little power. {_select_variance_hint(report)}",
        )
    elif (
        weights.tail_index - weights.tail_index_error > _MAX_TAIL_INDEX
        and weights.largest_share**2 * weights.ess_rows > _MAX_ROW_VARIANCE_FRACTION
    ):
        yield Finding(
            "warn",
            f"The weights have a heavy tail (Pareto k = {weights.tail_index:.2f}), and one row holds "
            f"{format_percent(weights.largest_share)} of their sum, so errors may be understated. "
            f"{_select_variance_hint(report)}",
        )
    if weights.ess_target < min(_MIN_ESS, weights.n_target / 10) and not report.exact_target:
        yield Finding(
            "warn",
            f"The target has an effective size of {weights.ess_target:,.0f} from {weights.n_target:,} rows. "
            "Check its weights and its events.",
        )


def _select_variance_hint(report: Measurements) -> str:
    """Return a hint on how to raise the effective size."""
    min_ess = _MIN_ESS_GAIN * report.ess
    if min_ess < min(report.weights.ess_rows, _MIN_ESS):
        return "The rows belong to few events, and only more events would help."
    scan = report.weights.scan
    current_ks = [point.ks for point in scan if point.temperature == 1 and point.max_ratio is None]
    max_ks = max([report.max_ks, *current_ks])
    candidates = [point for point in scan if point.max_ratio and point.ks <= max_ks and point.ess > min_ess]
    if not candidates:
        return "Add source rows where the weights are largest, or use fewer variables."
    best = max(candidates, key=lambda point: point.ess)
    return f"A cap of {best.max_ratio:.3g} would give an effective size of {best.ess:,.0f}, with KS at {best.ks:.3f}."


def _check_balance(report: Measurements) -> Iterator[Finding]:
    if not (report.fit and (balance := report.fit.balance)):
        return
    if balance.terms:
        columns = format_list([quote_name(column) for column in balance.columns])
        reference = "the source's own" if report.fit.tested_kind == "conditional" else "the target's"
        tolerance = "by construction" if balance.is_exact else "to within their statistical errors"
        text = (
            f"The weights are balanced: the means and category fractions of {columns} match {reference} {tolerance}, "
            "which is no evidence of closure. So each is also tested under the deployed model."
        )
        ess_loss = 1 - balance.size_after / balance.size_before
        if ess_loss > _MIN_REPORTED_ESS_LOSS:
            text += f" Balancing cost {format_percent(ess_loss)} of the effective size."
        yield Finding("note", text)
    if balance.left:
        terms = format_list([f"{format_name(term)} ({difference:+.2f})" for term, difference in balance.left.items()])
        yield Finding(
            "warn" if max(map(abs, balance.left.values())) > _MAX_STANDARDIZED_DIFFERENCE else "note",
            f"These terms could not be balanced, and keep a standardised difference: {terms}. The source has too few "
            "rows like the target's there, so weighted means that depend on them stay biased.",
        )
