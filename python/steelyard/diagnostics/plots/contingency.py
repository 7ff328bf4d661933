"""Plots of the ratio of the samples in the cells of two variables."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from steelyard.data.names import Name
from steelyard.diagnostics.checks.contingency import ContingencyTable
from steelyard.diagnostics.formatting import format_name
from steelyard.diagnostics.measurements import Measurements
from steelyard.diagnostics.plots.style import (
    LEGEND_STYLE,
    UNITY_LINE_STYLE,
    divide_or_nan,
    draw_points,
    get_or_create_axes,
    get_ratio_terms,
    label_axis,
    truncate_text,
)
from steelyard.kernels.arrays import Float64Array

_SLICE_COLORS = ("#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#D55E00")  # the Okabe-Ito palette
_MAX_LOG_ERROR = 0.4  # a cell whose log ratio has a larger error is left blank
_MIN_BOLD_SIGMAS = 3.0
_MIN_COLOR_LIMIT, _MAX_COLOR_LIMIT = 1.3, 10.0  # the color scale runs from 1 / limit to limit
_MAX_TICK_LENGTH = 17


def pair_map(report: Measurements, ax: Axes | None = None, *, stage: str = "before") -> Axes:
    """Plot the target over the source in the cells of the two strongest drivers.

    Bold values are three standard errors from 1, and cells with too few rows are grey.

    Parameters
    ----------
    report : ClosureReport
        A report on at least two variables.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    stage : {"before", "after"}, default "before"
        The source before or after reweighting. Both use the same color scale.

    Returns
    -------
    matplotlib.axes.Axes
    """
    cells = report.leading_pair
    if cells is None:
        raise ValueError("pair_map needs a report on at least two variables")
    if stage not in ("before", "after"):
        raise ValueError(f"stage must be 'before' or 'after', got {stage!r}")
    ax = get_or_create_axes(ax)
    ratio_before, _ = _compute_ratios(cells, "target", "before")
    ratio, log_error = _compute_ratios(cells, "target", stage if report.reweighted else "before")
    max_factor = np.nanmax(np.maximum(ratio_before, 1 / ratio_before), initial=_MIN_COLOR_LIMIT)
    color_limit = min(max_factor, _MAX_COLOR_LIMIT)
    ax.pcolormesh(ratio.T, cmap="RdBu_r", norm=LogNorm(1 / color_limit, color_limit))
    for (x, y), value in np.ndenumerate(ratio):
        if np.isfinite(value):
            deviation = abs(np.log(value))
            color = "white" if deviation > 0.6 * np.log(color_limit) else "black"
            weight = "bold" if deviation > _MIN_BOLD_SIGMAS * log_error[x, y] else "normal"
            text = format(value, ".2f" if value < 10 else ".0f")
            ax.text(x + 0.5, y + 0.5, text, ha="center", va="center", size="x-small", color=color, weight=weight)
    ax.set_facecolor("0.85")
    _label_x_axis(report, ax, cells.names[0], cells.ticks[0], offset=0.5)
    y_labels = _truncate_ticks(cells.ticks[1])
    ax.set_yticks(np.arange(len(y_labels)) + 0.5, y_labels, fontsize="small", parse_math=False)
    label_axis(ax.yaxis, report, cells.names[1])
    ax.set_title(f"target / source, {stage}" if report.reweighted else "target / source", fontsize="medium")
    return ax


def slices(report: Measurements, z: Name | None = None, ax: Axes | None = None) -> Axes:
    """Plot the closure within the slices of a z variable, for the x variable that closes worst in them.

    Parameters
    ----------
    report : ClosureReport
        A report with z variables.
    z : str or int, optional
        The z variable. By default, the one whose slices close worst.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    cells_by_z = {cells.names[0]: cells for cells in report.sliced}
    cells = next((cells for name, cells in cells_by_z.items() if z in (None, name)), None)
    if cells is None:
        raise ValueError(f"z must be a variable that the report has slices of, {list(cells_by_z)}, got {z!r}")
    ax = get_or_create_axes(ax)
    totals = {stage: fractions.sum(axis=1) for stage, fractions in cells.fractions.items()}
    largest_slices = np.sort(np.argsort(-totals["target"], kind="stable")[: len(_SLICE_COLORS)])
    numerator, denominator = get_ratio_terms(report, "after" if report.reweighted else "before")
    ratio, log_error = _compute_ratios(cells, numerator, denominator)
    ratio *= divide_or_nan(totals[denominator], totals[numerator])[:, None]  # compare shapes only

    for rank, index in enumerate(largest_slices):
        x = np.arange(ratio.shape[1], dtype=np.float64) + 0.6 * ((rank + 0.5) / len(largest_slices) - 0.5)
        label = _format_legend_text(cells.ticks[0][index], 24)
        draw_points(ax, x, ratio[index], ratio[index] * log_error[index], _SLICE_COLORS[rank], f" {label}")
    ax.axhline(1, **UNITY_LINE_STYLE)
    half_width = 1.1 * np.nanmax((np.abs(ratio - 1) + log_error)[largest_slices], initial=0.05)
    ax.set_ylim(max(0, 1 - half_width), 1 + half_width)
    ax.set_ylabel(f"{report.ratio_panel.replace('/', ' / ')} in each slice")
    _label_x_axis(report, ax, cells.names[1], cells.ticks[1], offset=0)
    label_length = sum(len(cells.ticks[0][index]) for index in largest_slices)
    ax.legend(
        title=_format_legend_text(format_name(cells.names[0]), 40),
        title_fontsize="small",
        ncols=3 if len(largest_slices) > 4 else 4 if label_length < 36 else 2,
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        columnspacing=0.6,
        handletextpad=0,
        **LEGEND_STYLE,
    )
    return ax


def _compute_ratios(cells: ContingencyTable, numerator: str, denominator: str) -> tuple[Float64Array, Float64Array]:
    """Return each cell's ratio, which is NaN where it is too uncertain, and the standard error of its logarithm."""
    log_error = np.sqrt(
        sum(divide_or_nan(cells.variances[stage], cells.fractions[stage] ** 2) for stage in (numerator, denominator))
    )
    ratio = divide_or_nan(cells.fractions[numerator], cells.fractions[denominator])
    return np.where((log_error < _MAX_LOG_ERROR) & (ratio > 0), ratio, np.nan), np.asarray(log_error)


def _label_x_axis(report: Measurements, ax: Axes, name: Name, ticks: tuple[str, ...], offset: float) -> None:
    positions, labels = np.arange(len(ticks)) + offset, _truncate_ticks(ticks)
    ax.set_xticks(positions, labels, rotation=40, ha="right", rotation_mode="anchor", size="small", parse_math=False)
    label_axis(ax.xaxis, report, name)


def _format_legend_text(text: str, max_length: int) -> str:
    return truncate_text(text, max_length).replace("$", r"\$")


def _truncate_ticks(ticks: tuple[str, ...]) -> list[str]:
    """Shorten tick labels. A range that is too long, such as one of dates, is labeled with its start."""
    labels = []
    for tick in ticks:
        if len(tick) > _MAX_TICK_LENGTH and " to " in tick:
            tick = f"from {tick.split(' to ')[0]}"
        labels.append(truncate_text(tick, _MAX_TICK_LENGTH))
    return labels
