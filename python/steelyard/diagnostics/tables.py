"""A report's numbers as tables of text, which the terminal, the notebook and the page share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from steelyard.diagnostics.checks.differences import Difference
from steelyard.diagnostics.checks.joint import Auc, Correlation
from steelyard.diagnostics.checks.variables import FeatureClosure
from steelyard.diagnostics.formatting import (
    format_list,
    format_name,
    format_number,
    format_p_value,
    format_percent,
    format_with_error,
)
from steelyard.diagnostics.measurements import PROBLEM_LEVELS, Level, Measurements
from steelyard.diagnostics.verdict import grade_difference, grade_variable, grade_variation, sort_variables

_MAX_AUC_ERROR = 0.05  # the margin that the default `max_auc` allows
_MIN_CORRELATION_SIGMAS = 3.0  # sampling noise gives this much as the largest change among many correlations
_MIN_DRIVER_FRACTION = 0.01  # of the shift, for a driver to be listed


class TextTable(NamedTuple):
    """A table of formatted cells. `str` aligns it for a terminal."""

    headings: dict[str, list[str]]
    """Maps the heading of each group of columns to the columns' headings. A group with no heading has a blank key."""
    rows: list[list[str]]
    levels: Sequence[Level | None] = ()
    """The level of each row, if the rows are graded."""

    def __str__(self) -> str:
        header = [heading for group in self.headings.values() for heading in group]
        widths = [max(map(len, column)) for column in zip(header, *self.rows, strict=True)]
        remaining_widths = iter(widths)
        group_cells = []
        for heading, group in self.headings.items():
            width = sum(next(remaining_widths) + 2 for _ in group) - 2
            group_cells.append(f" {heading} ".center(width, "-") if heading.strip() else " " * width)

        lines = [group_cells]
        for label, *cells in (header, *self.rows):
            lines.append([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for line, level in zip(lines[2:], self.levels, strict=False):
            if level in PROBLEM_LEVELS:
                line.append(level)
        return "\n".join("  ".join(line).rstrip() for line in lines).lstrip("\n")


def tabulate_variables(report: Measurements, max_rows: int | None = None) -> TextTable:
    """Tabulate the distances and tests of each variable, the worst first."""
    features = sort_variables(report)[:max_rows]
    rows = []
    for feature in features:
        comparisons = (feature.before, feature.after) if report.reweighted else (feature.after,)
        rows.append(
            [
                feature.label,
                "TV" if feature.categories else "KS",
                *(format_number(getattr(feature, stage).size, ".4f") for stage in report.stage_labels),
                *(format_number(comparison.mean_difference, "+z.3f") for comparison in comparisons),
                *(format_number(comparison.chi2 / (comparison.ndf or math.nan), ",.2f") for comparison in comparisons),
                format_p_value(feature.after.p_value),
                format_p_value(feature.after.ks_p_value),
            ]
        )
    headings = {"": ["variable"], "distance": ["", *report.stage_labels.values()]}
    if report.reweighted:
        headings |= {"std. diff.": ["before", "after"], "chi2/ndf": ["before", "after"]}
    else:
        headings[" "] = ["std. diff.", "chi2/ndf"]
    headings["p-value"] = ["chi2", "KS"]
    return TextTable(headings, rows, [grade_variable(report, feature) for feature in features])


def tabulate_moments(report: Measurements) -> TextTable:
    """Tabulate the Wasserstein distance and the variance ratio of each numeric variable."""
    stages = report.stage_labels
    rows = [
        [
            feature.label,
            *(format_number(getattr(feature, stage).wasserstein, ".3g") for stage in stages),
            *(format_number(getattr(feature, stage).variance_ratio, ".3f") for stage in stages),
        ]
        for feature in sort_variables(report)
        if not feature.categories
    ]
    labels = list(stages.values())
    return TextTable({"": ["variable"], "Wasserstein distance": labels, "variance ratio": labels}, rows)


def tabulate_deployed(report: Measurements) -> TextTable:
    """Tabulate each variable's closure under the deployed model."""
    rows = [
        [
            feature.label,
            f"{comparison.size:.4f}",
            format_number(comparison.mean_difference, "+z.3f"),
            format_p_value(comparison.min_p_value),
        ]
        for feature in sort_variables(report)
        if (comparison := feature.deployed)
    ]
    return TextTable({"": ["variable", "distance", "std. diff.", "min. p-value"]}, rows)


def compute_category_differences(report: Measurements, feature: FeatureClosure) -> list[tuple[str, list[float]]]:
    """Return each category with its standardized difference at each stage, by decreasing largest magnitude."""
    by_stage = [feature.compute_category_differences(stage) for stage in report.stage_labels]
    rows = [(format_name(category), [stage[category] for stage in by_stage]) for category in by_stage[0]]
    return sorted(rows, key=lambda row: -max(map(abs, row[1])))


def tabulate_categories(report: Measurements, feature: FeatureClosure, max_rows: int) -> TextTable:
    """Tabulate the categories of `feature` that have the largest standardized differences."""
    rows = [
        [category, *(f"{difference:+z.3f}" for difference in differences)]
        for category, differences in compute_category_differences(report, feature)[:max_rows]
    ]
    return TextTable({"": [format_name(feature.name)], "std. diff.": list(report.stage_labels.values())}, rows)


def tabulate_differences_before(regions: Sequence[Difference]) -> TextTable:
    """Tabulate regions that were found before reweighting, with the effect of the weights on them."""
    rows = [
        [*_format_region(region), format_percent(region.reweighted), format_percent(region.squared_weights)]
        for region in regions
    ]
    return TextTable({"": ["where"], "fraction of": ["target", "source", "reweighted", "squared weights"]}, rows)


def tabulate_differences(report: Measurements, regions: Sequence[Difference]) -> TextTable:
    """Tabulate regions in which the samples still differ, with their p-values and levels."""
    rows = [[*_format_region(region), format_p_value(region.p_value)] for region in regions]
    levels = [grade_difference(report, region) for region in regions]
    return TextTable({"": ["where"], "fraction of": ["target", "source"], " ": ["p-value"]}, rows, levels)


def _format_region(region: Difference) -> list[str]:
    return [region.append_concentration(region.where), format_percent(region.target), format_percent(region.source)]


def tabulate_yields(report: Measurements) -> TextTable:
    """Tabulate the yield of each sample, followed by those of its datasets."""
    yields = report.yields
    column_count = 4 if report.reweighted else 3
    rows = []
    for sample in (yields.source, yields.target):
        for entry in (sample, *sample.datasets):
            cells = [
                format_name(entry.name) if entry is sample else f"· {format_name(entry.name)}",
                "-" if entry is yields.target and report.exact_target else f"{entry.n_rows:,}",
                format_with_error(entry.before, entry.before_error),
                format_with_error(entry.after, yields.predicted_error if entry is yields.source else entry.after_error),
            ]
            rows.append(cells[:column_count])
    return TextTable({"": ["sample", "rows", "yield", "reweighted"][:column_count]}, rows)


def tabulate_variations(report: Measurements) -> TextTable:
    """Tabulate the effect of each variation, and its closure in the feature where that is worst."""
    rows, levels = [], []
    for name, variation in report.variations.items():
        yield_changes = variation.source_yield_change, variation.target_yield_change
        level, closure_cells = None, ["exact", "-", "-", "-", "-"]
        if variation.closure:
            level, feature = grade_variation(report, variation)
            test = variation.closure[feature]
            sizes = (f"{size:.2%}" for size in (variation.required_change, test.residual, test.noise))
            closure_cells = [*sizes, format_p_value(test.p_value), format_name(feature)]
        rows.append(
            [name, f"{variation.rms_change:.2%}", *(f"{change:+z.2%}" for change in yield_changes), *closure_cells]
        )
        levels.append(level)
    headings = {
        "": ["variation", "rms change"],
        "yield": ["source", "target"],
        "closure": ["required", "residual", "noise", "p-value", "feature"],
    }
    return TextTable(headings, rows, levels)


def list_drivers(report: Measurements) -> list[tuple[str, float]]:
    """Return the name and the fraction of the shift of each driver that is not negligible."""
    return [
        (format_name(driver.name), driver.share) for driver in report.drivers if driver.share >= _MIN_DRIVER_FRACTION
    ]


def list_headlines(report: Measurements) -> list[tuple[str, str, str]]:
    """Return the label, the value and the value before reweighting, or "", of each summary statistic.

    A statistic whose error dominates its value is omitted.
    """
    weights, fit = report.weights, report.fit
    unit = "" if math.isclose(weights.ess, weights.ess_rows) else " events"
    lines = [("Effective size", f"{weights.ess:,.0f}{unit} of {weights.n_source:,} rows", f"{weights.ess_before:,.0f}")]
    if events := report.event_weights:
        event_ess = f"{events.ess:,.0f} of {events.event_count:,}"
        lines += [
            ("Effective size of event weights", event_ess, f"{events.ess_before:,.0f}"),
            ("Yield of event weights over priors", format_with_error(events.yield_ratio, events.yield_ratio_error), ""),
        ]
    lines.append(("Target outside the source's support", format_percent(report.uncovered), ""))
    if fit and fit.far_outside:
        descriptions = [f"{format_percent(fit.outside[name])} in {format_name(name)}" for name in fit.far_outside]
        lines.append(("Outside the training range", format_list(descriptions), ""))
    lines += [
        ("Fresh classifier's AUC", _format_auc(report.auc), _format_auc(report.auc_before)),
        (
            "Largest change in correlation",
            _format_change(report.correlation),
            _format_change(report.correlation_before),
        ),
    ]
    return [
        (label, value, f"(before: {before})" if before and report.reweighted else "")
        for label, value, before in lines
        if value
    ]


def _format_auc(auc: Auc) -> str:
    return f"{auc.value:.3f} ± {auc.error:.3f}" if 0 < auc.error < _MAX_AUC_ERROR else ""


def _format_change(correlation: Correlation | None) -> str:
    if correlation and correlation.change > _MIN_CORRELATION_SIGMAS * correlation.error:
        return f"{correlation.change:.3f} ± {correlation.error:.3f}"
    return ""
