"""Plots that summarize a whole report: the mismatch of all variables, and the distribution and cost of the ratios."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from steelyard.diagnostics.formatting import format_name
from steelyard.diagnostics.measurements import Measurements
from steelyard.diagnostics.plots.style import (
    COLORS,
    LEGEND_STYLE,
    get_or_create_axes,
    set_log_x_scale,
    set_log_y_scale,
    truncate_text,
)
from steelyard.diagnostics.tables import compute_category_differences
from steelyard.kernels.arrays import Float64Array

_MAX_BALANCE_ROWS = 30  # the plot then fits a screen
_MAX_BALANCE_CATEGORIES = 6  # per variable, so that one does not displace the others
_SQRT_SCALE_TICKS = (0, 0.02, 0.1, 0.5, 1, 2, 5, 20, 100)
_MARKERS = {"before": "x", "stage1": "+", "after": "o"}
_LIMIT_LINE_STYLE: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 0.8, "label": "limit"}


def balance(report: Measurements, ax: Axes | None = None, *, measure: str = "ks") -> Axes:
    """Plot each variable's mismatch before and after reweighting, the worst on top.

    Parameters
    ----------
    report : ClosureReport
        The report to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    measure : {"ks", "mean_difference"}, default "ks"
        The KS distance, which for a categorical variable is the total variation; or the standardized difference of
        the means, with a row per category.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if measure not in ("ks", "mean_difference"):
        raise ValueError(f"measure must be 'ks' or 'mean_difference', got {measure!r}")
    ax = get_or_create_axes(ax)
    labels, sizes = compute_balance_rows(report, measure)
    y = np.arange(len(labels))
    ax.hlines(y, sizes[:, 0], sizes[:, -1], color="0.8", zorder=1)
    for (stage, label), x in zip(report.stage_labels.items(), sizes.T, strict=True):
        ax.plot(x, y, _MARKERS[stage], color=COLORS[stage], markersize=5, label=label, clip_on=False)
    if measure == "ks":
        ax.axvline(report.max_ks, **_LIMIT_LINE_STYLE)
        has_categories = any(feature.categories for feature in report.features.values())
        ax.set_xlabel("KS distance (total variation for text)" if has_categories else "KS distance")
    else:
        ax.set_xlabel("|standardised difference|")
    ax.set_yticks(y, labels, parse_math=False)
    ax.set(xlim=(0, None), ylim=(-0.7, len(y) - 0.3))
    ax.xaxis.set_major_locator(MaxNLocator(5))

    row_maxima = np.nan_to_num(sizes).max(axis=1)
    if row_maxima.max() > max(0.5, 8 * np.median(row_maxima)):  # on a linear scale, one row would compress the others
        ax.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
        ticks = [tick for tick in _SQRT_SCALE_TICKS if not tick or 0.015 < tick / row_maxima.max() < 1.01]
        ax.set_xticks(ticks, map(str, ticks))
    ax.legend(
        loc="lower center", bbox_to_anchor=(0.4, 1), ncols=4, columnspacing=0.8, handletextpad=0.3, **LEGEND_STYLE
    )
    return ax


def compute_balance_rows(report: Measurements, measure: str) -> tuple[list[str], Float64Array]:
    """Return the row labels of `balance` from the bottom up, and the mismatches, of shape (rows, stages)."""
    attribute = "size" if measure == "ks" else measure
    rows = []
    for feature in report.features.values():
        if not feature.is_tested:
            continue
        if measure == "mean_difference" and feature.categories:
            for category, differences in compute_category_differences(report, feature)[:_MAX_BALANCE_CATEGORIES]:
                rows.append((f"{format_name(feature.name)} = {category}", np.abs(differences)))
        else:
            values = [getattr(getattr(feature, stage), attribute) for stage in report.stage_labels]
            rows.append((feature.label, np.abs(values)))
    # Balanced terms all end at zero, so ties are ordered by the mismatch before reweighting.
    rows.sort(key=lambda row: tuple(np.nan_to_num([round(row[1][-1], 4), row[1][0]])))
    labels, sizes = zip(*rows[-_MAX_BALANCE_ROWS:], strict=True)
    return [truncate_text(label, 24) for label in labels], np.array(sizes)


def weight_distribution(report: Measurements, ax: Axes | None = None) -> Axes:
    """Plot the distribution of the ratio over the source's rows, and the cap if it clipped any.

    Parameters
    ----------
    report : ClosureReport
        A report that was made with a ratio.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    histogram, cap = report.weights.histogram, report.weights.cap
    if histogram is None:
        raise ValueError("this report was made without a ratio, so it has no distribution of ratios")
    ax = get_or_create_axes(ax)
    underflow = histogram.sums[0]
    fractions = histogram.values().copy()
    fractions[0] += underflow
    ax.stairs(fractions, histogram.edges, fill=True, color=COLORS["after"], alpha=0.7)
    ax.set(
        xlabel="ratio (the first bin includes the underflow)" if underflow else "ratio",
        ylabel="fraction of source rows",
    )
    set_log_y_scale(ax)
    set_log_x_scale(ax, histogram.edges[0], histogram.edges[-1])
    if cap and cap.max_ratio and cap.n_clipped:
        ax.axvline(cap.max_ratio, color=COLORS["before"], linestyle="--", label="cap")
        ax.legend(**LEGEND_STYLE)
    return ax


def tradeoff(report: Measurements, ax: Axes | None = None) -> Axes:
    """Plot closure against effective size, over a scan of the ratio's temperature and of its cap.

    Parameters
    ----------
    report : ClosureReport
        A report that was made with a ratio.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    scan = report.weights.scan
    if not scan:
        raise ValueError("this report was made without a ratio, so it has no scan")
    ax = get_or_create_axes(ax)
    tempered = [point for point in scan if point.max_ratio is None]
    nominal = [point for point in tempered if point.temperature == 1]
    capped = [point for point in scan if point.max_ratio is not None]
    for points, marker, color, size, label in (
        (tempered, "o-", COLORS["after"], 4, "temperature"),
        (nominal + capped, "o-", COLORS["before"], 4, "cap"),
        (nominal, "*", "black", 10, "these weights"),
    ):
        x, y = [point.ess for point in points], [point.ks for point in points]
        ax.plot(x, y, marker, color=color, markersize=size, label=label)
    for point in tempered + capped[-1:]:
        offset, color = ((5, -9), COLORS["before"]) if point.max_ratio else ((-12, 5), COLORS["after"])
        text = f"{point.max_ratio or point.temperature:.3g}"
        ax.annotate(text, (point.ess, point.ks), offset, textcoords="offset points", size="small", color=color)
    ax.axhline(report.max_ks, **_LIMIT_LINE_STYLE)
    ax.margins(0.12)
    ax.set(xlabel="effective size", ylabel="largest binned KS distance", ylim=(0, None))
    ax.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter="{x:,.0f}")
    ax.legend(**LEGEND_STYLE)
    return ax
