"""The hint that follows a mismatch in a finding, selected by the cause that the measurements indicate."""

import math

from steelyard.diagnostics.checks.differences import Difference
from steelyard.diagnostics.formatting import format_list, quote_name
from steelyard.diagnostics.measurements import Measurements

MAX_CLIPPED_FRACTION = 0.01  # of the weight; clipping this much can cause half of the default `max_ks`
MAX_NOISE_STD = 0.25  # of the log ratio; a test classifier then reaches an AUC of about 0.525 on equally many rows
MAX_SIZE_INCREASE = 1.5  # of a variable's distance after reweighting over that before
NOISE_HINT = "Refit with fewer bins, a smoother classifier or more rows."
_MIN_DRIVER_FRACTION = 0.1  # of the shift, for a driver to be named
_MIN_REGION_FACTOR = 1.5  # between the samples' fractions in a region, for it to be named as the cause
_MIN_NOISE_SIGMAS = 3.0
# A high-variance region exceeds all three limits.
_MIN_VARIANCE_FRACTION = 0.2  # of the squared weights: removing the region would visibly raise the effective size
_MIN_VARIANCE_OVER_TARGET = 2.0  # its fraction of the squared weights over its fraction of the target
_MIN_TARGET_OVER_SOURCE = 4.0  # its fraction of the target over that of the source, as for a separate population


def select_hint(report: Measurements) -> str:
    """Return the hint for the most likely cause of a mismatch. Causes that no classifier can fix take precedence."""
    if report.fit and report.fit.far_outside:
        return "These rows are outside the training range: check their units and cuts, or train on similar rows."
    if report.uncovered > report.max_ks:
        return f"Fix the overlap first, then {'refit' if report.reweighted else 'reweight'}."
    if not report.reweighted:
        names = [quote_name(driver.name) for driver in report.drivers if driver.share > _MIN_DRIVER_FRACTION]
        return f"Reweight the source, primarily on {format_list(names)}." if names else "Reweight the source."
    if _has_z_shift(report):
        return "The distribution of z differs from that in training. In another region, use kind='conditional'."
    if region := find_high_variance_region(report):
        return f"First inspect the rows where {region.where}, which a few large weights represent."
    if report.weights.cap and report.weights.cap.removed_share > MAX_CLIPPED_FRACTION:
        return "The cap keeps the source's weight below the target's: add source rows there, or raise max_ratio."
    if compute_noise_std(report) > MAX_NOISE_STD:
        return NOISE_HINT
    if report.basis == "new rows":
        return (
            "If the report on the training samples passed, the fit had too few rows or does not generalize to these "
            "rows: train on more similar rows, or add the variable that distinguishes them to the features."
        )
    features = [feature for feature in report.features.values() if feature.role != "spectator"]
    worst = max(features, key=lambda feature: feature.after.size)
    if worst.after.size > max(report.max_ks, MAX_SIZE_INCREASE * worst.before.size):
        return f"The weights make {quote_name(worst.name)} worse than it was: " + (
            "the fit has traded it for other variables. Add its ranges to balance=, or refit with more rows."
            if report.fit
            else "check that the ratio is target over source, that it is applied once, and that its rows are in the "
            "source's order."
        )
    if report.differences and report.differences[0].factor > _MIN_REGION_FACTOR:
        return (
            f"The ratio does not model the region where {report.differences[0].where}: add a feature that identifies "
            "that region, or correct it at its origin."
        )
    return (
        f"The ratio underfits {quote_name(worst.name)}: refit with it among the features, and with finer bins, a less "
        "constrained classifier or more rows."
    )


def find_high_variance_region(report: Measurements) -> Difference | None:
    """Find a small region with so few source rows that their weights determine the effective size."""
    regions = [
        region
        for region in report.differences_before
        if region.target > _MIN_TARGET_OVER_SOURCE * region.source
        and region.squared_weights > max(_MIN_VARIANCE_FRACTION, _MIN_VARIANCE_OVER_TARGET * region.target)
    ]
    return max(regions, key=lambda region: region.squared_weights / region.target, default=None)


def compute_noise_std(report: Measurements) -> float:
    """Return the standard deviation of the log ratio that is due to training noise, or 0 if it is not significant."""
    noise = report.fit and report.fit.noise
    return math.sqrt(noise.variance) if noise and noise.variance > _MIN_NOISE_SIGMAS * noise.error else 0.0


def _has_z_shift(report: Measurements) -> bool:
    """Return whether, on new rows, the marginal factor of a joint ratio leaves a large mismatch in z."""
    if not (report.fit and report.fit.tested_kind == "joint" and report.basis == "new rows"):
        return False
    return any(
        feature.stage1.size > report.max_ks and feature.stage1.min_p_value < 1e-4
        for feature in report.features.values()
        if feature.role == "z" and feature.stage1
    )
