"""Plots of one variable's histograms."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator
from mpl_toolkits.axes_grid1 import make_axes_locatable  # type: ignore[import-untyped]

from steelyard.data.names import Name, describe_missing_column
from steelyard.diagnostics.checks.variables import FeatureClosure
from steelyard.diagnostics.checks.variations import group_by_parameter, rank_affected_variables
from steelyard.diagnostics.formatting import format_date, format_name
from steelyard.diagnostics.measurements import Measurements
from steelyard.diagnostics.plots.style import (
    COLORS,
    LEGEND_STYLE,
    UNITY_LINE_STYLE,
    divide_or_nan,
    draw_points,
    get_or_create_axes,
    get_ratio_terms,
    label_axis,
    set_log_x_scale,
    set_log_y_scale,
    truncate_text,
)
from steelyard.kernels.arrays import Float64Array

_MIN_FLOW_FRACTION = 0.01  # of the weight, for underflow or overflow to get a bin; the edges exclude 0.1% by design
_MAX_CATEGORIES = 30  # the number of vertical labels that fit along an axis
_WORST_CATEGORY_COUNT = 6  # how many of those are selected by their mismatch rather than by their weight
_MIN_VARIATION_RANGE = 0.001  # around 1, so that rounding errors are not magnified
_LINE_STYLES = {"before": "--", "stage1": ":", "after": "-"}
_REPLICA_BAND_STYLE: dict[str, Any] = {"color": COLORS["replicas"], "alpha": 0.5, "label": "replicas"}


class _PlotBins:
    """The bins of a variable that are plotted, with their contents.

    They include a bin for missing values, and for underflow and overflow above `_MIN_FLOW_FRACTION`.
    """

    def __init__(self, report: Measurements, name: Name) -> None:
        if name not in report.features:
            raise ValueError(describe_missing_column("the report", name, list(report.features)))
        self.feature = feature = report.features[name]
        histograms = feature.histograms
        target = histograms["target"]
        self.regular_bins = _select_categories(feature) if target.categories else range(len(target.edges) - 1)
        indices = [index + 1 for index in self.regular_bins]  # into `sums`, which starts with the underflow
        edges = target.edges[: len(indices) + 1].tolist()
        self.is_log = (
            len(edges) > 2 and edges[-1] > 10 * edges[0] > 0 and bool(np.allclose(np.diff(np.log(edges), 2), 0))
        )

        sums = np.array([histogram.sums for histogram in histograms.values()])
        fractions = np.abs(sums).max(axis=0) / sums.sum(axis=1).max()
        self.flow_labels = {}
        if fractions[0] > _MIN_FLOW_FRACTION:
            indices.insert(0, 0)
            edges.insert(0, self._extrapolate_edge(edges[1], edges[0]))
            self.flow_labels[0] = "below"
        for index, label, min_fraction in ((-2, "above", _MIN_FLOW_FRACTION), (-1, "missing", 0)):
            if fractions[index] > min_fraction:
                self.flow_labels[len(indices)] = label
                indices.append(index)
                edges.append(self._extrapolate_edge(edges[-2], edges[-1]))

        self.indices, self.edges = indices, np.array(edges)
        low, high = self.edges[:-1], self.edges[1:]
        self.centers = np.sqrt(low * high) if self.is_log else (low + high) / 2
        self.values = {stage: histogram.sums[indices] for stage, histogram in histograms.items()}
        self.errors = {stage: np.sqrt(histogram.squares[indices]) for stage, histogram in histograms.items()}
        self.replica_std = None if feature.band is None or feature.only_in == "target" else feature.band[indices]

    def _extrapolate_edge(self, inner: float, outer: float) -> float:
        return outer * outer / inner if self.is_log else 2 * outer - inner

    def draw_steps(self, ax: Axes, values: Float64Array, stage: str, label: str | None = None) -> None:
        x, y = np.repeat(self.edges, 2)[1:-1], np.repeat(values, 2)
        ax.plot(x, y, color=COLORS[stage], linestyle=_LINE_STYLES[stage], linewidth=1.3, label=label)

    def draw_band(self, ax: Axes, center: Float64Array | float, half_width: Float64Array, **style: Any) -> None:
        low, high = np.repeat([center - half_width, center + half_width], 2, axis=1)
        ax.fill_between(np.repeat(self.edges, 2)[1:-1], low, high, linewidth=0, **style)

    def format_x_axes(self, report: Measurements, *panels: Axes) -> None:
        """Set the x axes of `panels`. The first panel shows the flow bins' labels, and the last the axis labels."""
        top, edges = panels[0], self.edges
        for index, label in self.flow_labels.items():
            top.axvspan(edges[index], edges[index + 1], color="0.93", linewidth=0, zorder=0)
            x, transform = self.centers[index], top.get_xaxis_transform()
            top.text(x, 0.98, label, transform=transform, rotation=90, ha="center", va="top", size="small", color="0.3")

        ticks: Any = None
        labels, rotation, suffix = [], 0, ""
        if categories := self.feature.categories:
            labels = [truncate_text(format_name(categories[code]), 12) for code in self.regular_bins]
            ticks = np.arange(len(labels)) + 0.5
            if max(map(len, labels)) * len(labels) > 45:
                rotation = 90
            if len(labels) < len(categories):
                suffix = f": the heaviest and the worst of {len(categories):,}"
        elif self.feature.is_date:
            ticks = np.linspace(edges[0], edges[-1], 7)[1::2]
            resolution = next((seconds for seconds in (86_400, 60, 1) if ticks[1] - ticks[0] > seconds), 1e-3)
            ticks = np.round(ticks / resolution) * resolution
            labels = list(map(format_date, ticks))

        for panel in panels:
            if labels:
                panel.set_xticks(ticks, labels, rotation=rotation, fontsize="small", parse_math=False)
            elif self.is_log:
                set_log_x_scale(panel, edges[0], edges[-1])
            else:
                panel.xaxis.set_major_locator(MaxNLocator(6, integer=all(edges % 1 == 0.5)))
            panel.set_xlim(edges[0], edges[-1])
        label_axis(panels[-1].xaxis, report, self.feature.name, suffix)


def _select_categories(feature: FeatureClosure) -> list[int]:
    """Return all category codes; or, if there are too many, the heaviest and the worst by decreasing weight."""
    target, after = feature.histograms["target"], feature.histograms["after"]
    if len(target.values()) <= _MAX_CATEGORIES:
        return list(range(len(target.values())))
    by_weight = np.argsort(-np.abs(target.values()) - np.abs(after.values()), kind="stable")
    sigmas = np.abs(divide_or_nan(after.values() - target.values(), np.sqrt(after.variances() + target.variances())))
    sigmas[by_weight[: _MAX_CATEGORIES - _WORST_CATEGORY_COUNT]] = np.inf
    selected = np.argsort(-np.nan_to_num(sigmas), kind="stable")[:_MAX_CATEGORIES]
    return [code for code in by_weight.tolist() if code in selected]


def overlay(
    report: Measurements, name: Name, ax: Axes | None = None, ratio_ax: Axes | None = None, *, legend: bool = True
) -> tuple[Axes, Axes]:
    """Plot one variable: the target as points, the source as steps, and their ratio in a lower panel.

    Missing values, and underflow or overflow above 1%, get shaded bins. Of more than 30 categories, the heaviest and
    the worst are plotted.

    Parameters
    ----------
    report : ClosureReport
        The report to plot. Its `ratio_panel` selects the direction of the ratio.
    name : str or int
        The variable.
    ax : matplotlib.axes.Axes, optional
        The axes of the upper panel. By default, those of a new figure.
    ratio_ax : matplotlib.axes.Axes, optional
        The axes of the lower panel. By default, they are split off from `ax`.
    legend : bool, default True
        Whether to draw a legend.

    Returns
    -------
    ax, ratio_ax : matplotlib.axes.Axes
    """
    bins = _PlotBins(report, name)
    values, errors = bins.values, bins.errors
    ax = get_or_create_axes(ax)
    ratio_ax = ratio_ax or _split_axes(ax)
    bins.draw_band(ax, values["after"], errors["after"], color=COLORS["after"], alpha=0.2)
    if bins.replica_std is not None:
        bins.draw_band(ax, values["after"], bins.replica_std, **_REPLICA_BAND_STYLE)
    only_in = bins.feature.only_in
    for stage, label in report.stage_labels.items() if only_in != "target" else ():
        bins.draw_steps(ax, values[stage], stage, f"source, {label}")
    if only_in != "source":
        draw_points(ax, bins.centers, values["target"], errors["target"], "black", "target")
    _set_y_scale(ax, np.concatenate(list(values.values())), headroom=0.45 if legend else 0.12)
    ax.set_ylabel("weight per bin")
    if legend:
        ax.legend(loc="upper center", ncols=2, **LEGEND_STYLE)
    ax.tick_params(labelbottom=False)
    if only_in:
        _draw_single_sample_panel(bins, ratio_ax)
    else:
        _draw_ratio_panel(report, bins, ratio_ax)
    bins.format_x_axes(report, ax, ratio_ax)
    return ax, ratio_ax


def _split_axes(ax: Axes) -> Axes:
    """Shrink `ax`, and return new axes below it that share its x axis."""
    if cell := ax.get_subplotspec():  # layout engines support a nested grid
        grid = cell.subgridspec(2, 1, height_ratios=(5, 2), hspace=0.05)
        ax.set_subplotspec(grid[0])
        return ax.figure.add_subplot(grid[1], sharex=ax)
    return make_axes_locatable(ax).append_axes("bottom", size="35%", pad=0.08, sharex=ax)  # type: ignore[no-any-return]


def _set_y_scale(ax: Axes, heights: Float64Array, headroom: float) -> None:
    """Leave the fraction `headroom` of the range free, and use a log scale if a few bins would hide the others."""
    positive = heights[heights > 0]
    high = positive.max() if len(positive) else 1 / (1 + headroom)
    if len(positive) and high > 20 * np.median(positive) and heights.min() > -np.median(positive):
        low = max(positive.min(), high * 1e-5) / 2
        set_log_y_scale(ax)
        ax.set_ylim(low, high * (high / low) ** headroom)
    else:
        ax.set_ylim(min(0, 1.1 * heights.min()), (1 + headroom) * high)
        ax.yaxis.set_major_locator(MaxNLocator(4))
        ax.ticklabel_format(axis="y", scilimits=(-2, 4))


def _draw_ratio_panel(report: Measurements, bins: _PlotBins, ax: Axes) -> None:
    """Draw the ratio with the numerator's error as error bars, and the denominator's as a grey band."""
    values, errors = bins.values, bins.errors
    ratios = {stage: divide_or_nan(*(values[term] for term in get_ratio_terms(report, stage))) for stage in values}
    numerator, denominator = get_ratio_terms(report, "after")
    ratio, scale = ratios["after"], values[denominator]
    error = divide_or_nan(errors[numerator], scale)
    bins.draw_band(ax, 1, divide_or_nan(errors[denominator], scale), color="0.85")
    if bins.replica_std is not None:
        center = ratio if numerator == "after" else 1
        bins.draw_band(ax, center, divide_or_nan(bins.replica_std, scale), **_REPLICA_BAND_STYLE)
    for stage in report.stage_labels:
        if stage != "after":
            bins.draw_steps(ax, ratios[stage], stage)
    ax.axhline(1, **UNITY_LINE_STYLE)

    is_precise = scale > 5 * errors[denominator]
    deviations = (np.abs(np.array([ratios["before"], ratio]) - 1) + error)[:, is_precise]
    half_width = np.clip(1.3 * np.nanquantile(deviations, 0.9), 0.05, 1) if is_precise.any() else 1.0
    for marker, sign in (("^", 1), ("v", -1)):  # arrows mark the points beyond the y limits
        x = bins.centers[sign * (ratio - 1) > half_width]
        ax.plot(x, np.full(len(x), 1 + 0.9 * sign * half_width), marker, color=COLORS["after"], markersize=3)
    draw_points(ax, bins.centers, ratio, error, COLORS["after"])
    tick_step = max(step for step in (0.02, 0.05, 0.1, 0.2, 0.5) if step < 0.85 * half_width)
    ax.set(ylim=(1 - half_width, 1 + half_width), yticks=[1 - tick_step, 1, 1 + tick_step])
    ax.set_ylabel(report.ratio_panel.replace("/", " / "), fontsize="small")


def _draw_single_sample_panel(bins: _PlotBins, ax: Axes) -> None:
    """Draw the lower panel of a spectator that one sample lacks: the mean ratio, if the source has it."""
    if bins.feature.only_in == "source":
        ax.axhline(1, **UNITY_LINE_STYLE)
        bins.draw_steps(ax, divide_or_nan(bins.values["after"], bins.values["before"]), "after")
        ax.yaxis.set_major_locator(MaxNLocator(3))
        ax.set_ylabel("after / before", fontsize="small")
    else:
        ax.set_yticks([])
        ax.text(0.5, 0.5, "not in the source", transform=ax.transAxes, ha="center", va="center", color="0.3")


def ratio_against(report: Measurements, name: Name, ax: Axes | None = None) -> Axes:
    """Plot against one variable the target over the source as points, and the mean ratio of the weights as steps.

    Parameters
    ----------
    report : ClosureReport
        The report to plot.
    name : str or int
        The variable.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    bins = _PlotBins(report, name)
    values, errors = bins.values, bins.errors
    ax = get_or_create_axes(ax)
    source = np.where(values["before"] > 2 * errors["before"], values["before"], np.nan)
    observed, fitted = values["target"] / source, values["after"] / source
    error = np.hypot(errors["target"], observed * errors["before"]) / source
    if report.reweighted:
        if bins.replica_std is not None:
            bins.draw_band(ax, fitted, bins.replica_std / source, **_REPLICA_BAND_STYLE)
        bins.draw_steps(ax, fitted, "after", "mean ratio")
    draw_points(ax, bins.centers, observed, error, "black", "target / source")
    ax.axhline(1, **UNITY_LINE_STYLE)

    visible = np.concatenate([[1.0], observed[observed > 2 * error], fitted[fitted > 0]])
    high = visible.max()
    low = max(visible.min(), high * 1e-3)
    if high > 8 * low:
        set_log_y_scale(ax)
        ax.set_ylim(low / 1.5, high * (high / low) ** 0.25)
        ax.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)), major_formatter="{x:g}")
    else:
        ax.set_ylim(max(0, low - 0.15 * (high - low) - 0.05), high + 0.35 * (high - low) + 0.05)
    ax.set_ylabel("ratio of shapes")
    ax.legend(loc="upper center", ncols=3, columnspacing=1, handlelength=1.4, **LEGEND_STYLE)
    bins.format_x_axes(report, ax)
    return ax


def plot_variation(report: Measurements, name: str, variable: Name | None = None, ax: Axes | None = None) -> Axes:
    """Plot against one variable the mean of a variation's weights over the nominal ones, at equal priors and yield.

    Parameters
    ----------
    report : ClosureReport
        The report of a model with variations.
    name : str
        A variation, or the common part of the names of an up and a down variation, which plots both.
    variable : str or int, optional
        By default, the variable that is most affected.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    groups = {key: [variation] for key, variation in report.variations.items()} | group_by_parameter(report.variations)
    if name not in groups:
        raise ValueError(f"name must be one of the report's variations, {sorted(groups)}, got {name!r}")
    variable = rank_affected_variables(groups[name])[0] if variable is None else variable
    bins = _PlotBins(report, variable)
    ax = get_or_create_axes(ax)
    ax.axhline(1, **UNITY_LINE_STYLE)
    ax.update_datalim([(0, 1 - _MIN_VARIATION_RANGE), (0, 1 + _MIN_VARIATION_RANGE)], updatex=False)
    for variation in groups[name]:
        style = "before" if variation.name.endswith("_down") else "after"
        bins.draw_steps(ax, variation.profiles[variable][bins.indices], style, truncate_text(variation.name, 20))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set_ylabel("variation / nominal")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderpad=0, columnspacing=1, **LEGEND_STYLE)
    bins.format_x_axes(report, ax)
    return ax
