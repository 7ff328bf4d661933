"""Rendering of a report as an HTML page or as PNG files.

The templates escape every value, and each plot is a separate image. Margins and axis labels have fixed positions,
because matplotlib would lay out each figure twice to compute them.
"""

import io
import math
import re
import warnings
from base64 import b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, groupby
from pathlib import Path
from typing import Any, cast

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steelyard._support.atomic import atomic_path
from steelyard.data.names import Name
from steelyard.diagnostics import plots, tables, verdict
from steelyard.diagnostics.checks.variations import group_by_parameter, rank_affected_variables
from steelyard.diagnostics.formatting import format_name, format_number, format_p_value, format_percent
from steelyard.diagnostics.measurements import PROBLEM_LEVELS, Measurements, get_severity_rank
from steelyard.diagnostics.plots.style import COLORS
from steelyard.diagnostics.plots.summaries import compute_balance_rows

MAX_OVERLAYS = 60  # each adds a figure to draw and to embed
_MAX_NOTEBOOK_OVERLAYS = 2
_MAX_DRIVER_PLOTS = 3
_VARIATION_COLUMNS, _MAX_VARIATION_PANELS = 3, 12
_VARIATION_PANEL_SIZE = 3.1, 2.3  # inches
_MIN_DRIVER_FRACTION = 0.05  # of the shift, for the ratio to be plotted against a driver
_FIGURE_WIDTH, _OVERLAY_HEIGHT, _LABEL_OFFSET = 4.6, 3.9, 0.2  # inches
_STYLE: list[Any] = [
    "default",  # overrides the caller's matplotlib settings
    {"axes.titley": 1.0, "font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "steelyard", "savefig.dpi": 160},
]

_TEMPLATES = Environment(
    loader=PackageLoader("steelyard.diagnostics"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(name=format_name, number=format_number, p_value=format_p_value, percent=format_percent)
_TEMPLATES.globals.update(tables=tables, verdict=verdict, colors=COLORS)


@matplotlib.style.context(_STYLE)
def render_page(report: Measurements) -> str:
    """Render the complete report as a self-contained HTML page."""
    features = verdict.sort_variables(report)[:MAX_OVERLAYS]
    worst_slice_tests = [
        min(tests, key=lambda test: (get_severity_rank(verdict.grade_slice(report, test)), -test.ks))
        for _, tests in groupby(report.slices, lambda test: (test.z, test.slice))
    ]
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        images={name: _to_data_url(ax) for name, ax in _draw_summaries(report)},
        overlays=[(feature, _to_data_url(_draw_overlay(report, feature.name, legend=False))) for feature in features],
        worst_slice_tests=worst_slice_tests,
        date=datetime.now(UTC).date(),
    )


@matplotlib.style.context(_STYLE)
def render_summary(report: Measurements) -> str:
    """Render the verdict, the findings, the main table and the main plots as HTML for a notebook."""
    axes = {"balance": _draw_balance(report, "ks")}
    for name in _select_drivers(report)[:1]:
        axes["driver-1"] = _draw_ratio(report, name)
    for feature in verdict.sort_variables(report)[:_MAX_NOTEBOOK_OVERLAYS]:
        axes[f"distributions of {feature.label}"] = _draw_overlay(report, feature.name)
    images = {name: _to_data_url(ax) for name, ax in axes.items()}
    return _TEMPLATES.get_template("summary.html").render(report=report, images=images)


@matplotlib.style.context(_STYLE)
def save_figures(report: Measurements, directory: Path) -> list[Path]:
    """Write the page's plots to `directory` as PNG files, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for stem, ax in chain(_draw_summaries(report), _draw_named_overlays(report)):
        paths.append(directory / f"{stem}.png")
        with atomic_path(paths[-1]) as temporary_path:
            _finish_figure(ax).savefig(temporary_path, format="png")
    return paths


def _to_data_url(ax: Axes) -> str:
    """Encode the figure of `ax` as an SVG data URL."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser sets the text, with more fonts
        _finish_figure(ax).savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode()


def _draw_summaries(report: Measurements) -> Iterator[tuple[str, Axes]]:
    """Yield the name and the axes of each plot other than the overlays."""
    yield "balance", _draw_balance(report, "ks")
    yield "differences", _draw_balance(report, "mean_difference")
    drivers = _select_drivers(report)
    for rank, name in enumerate(drivers, 1):
        yield f"driver-{rank}", _draw_ratio(report, name)
    if report.leading_pair and drivers:
        left = 0.45 + 0.06 * min(17, max(map(len, report.leading_pair.ticks[1])))
        for stage in ("before", "after") if report.reweighted else ("before",):
            yield f"map-{stage}", plots.pair_map(report, _create_axes(3.9, left, bottom=1.0, top=0.3), stage=stage)
    mismatched_z = {test.z for test in report.slices if verdict.grade_slice(report, test) in PROBLEM_LEVELS}
    for rank, cells in enumerate(report.sliced, 1):
        if rank == 1 or cells.names[0] in mismatched_z:
            yield f"slices-{rank}", plots.slices(report, cells.names[0], _create_axes(3.7, 0.8, bottom=1.0, top=0.65))
    if report.reweighted:
        yield "ratios", plots.weight_distribution(report, _create_axes(3.2, 0.7))
        yield "tradeoff", plots.tradeoff(report, _create_axes(3.2, 0.75))
    if report.variations:
        yield "variations", _draw_variations(report)


def _draw_variations(report: Measurements) -> Axes:
    """Draw a panel for each of the largest nuisance parameters, or a row of panels if there are few parameters."""
    groups = group_by_parameter(report.variations)
    variable_count = min(_VARIATION_COLUMNS, len(report.features)) if len(groups) < _VARIATION_COLUMNS else 1
    parameters = sorted(groups, key=lambda parameter: -max(variation.rms_change for variation in groups[parameter]))
    panels = [
        (parameter, variable)
        for parameter in parameters[:_MAX_VARIATION_PANELS]
        for variable in rank_affected_variables(groups[parameter])[:variable_count]
    ]
    column_count = variable_count if variable_count > 1 else min(_VARIATION_COLUMNS, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    width, height = _VARIATION_PANEL_SIZE
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    first_axes: dict[str, Axes] = {}
    for index, (parameter, variable) in enumerate(panels):
        ax = figure.add_subplot(row_count, column_count, index + 1, sharey=first_axes.get(parameter))
        first_axes.setdefault(parameter, ax)
        plots.plot_variation(report, parameter, variable, ax)
        ax.yaxis.label.set_visible(index % column_count == 0)
    return ax


def _select_drivers(report: Measurements) -> list[Name]:
    return [driver.name for driver in report.drivers[:_MAX_DRIVER_PLOTS] if driver.share >= _MIN_DRIVER_FRACTION]


def _draw_balance(report: Measurements, measure: str) -> Axes:
    labels, _ = compute_balance_rows(report, measure)
    ax = _create_axes(1.2 + 0.19 * len(labels), 0.3 + 0.075 * max(map(len, labels)), top=0.35)
    return plots.balance(report, ax, measure=measure)


def _draw_ratio(report: Measurements, name: Name) -> Axes:
    return plots.ratio_against(report, name, _create_axes(3.0, 0.65, bottom=_compute_bottom_margin(report, name)))


def _draw_named_overlays(report: Measurements) -> Iterator[tuple[str, Axes]]:
    """Yield a file stem and the axes of each overlay."""
    for feature in verdict.sort_variables(report)[:MAX_OVERLAYS]:
        # The number distinguishes names that differ only in case, or in characters that a file name cannot have.
        number = list(report.features).index(feature.name) + 1
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", str(feature.name)).strip("_")[:60]
        yield f"{number:02}-{stem}", _draw_overlay(report, feature.name)


def _draw_overlay(report: Measurements, name: Name, *, legend: bool = True) -> Axes:
    figure = Figure((_FIGURE_WIDTH, _OVERLAY_HEIGHT))
    bottom = _compute_bottom_margin(report, name) / _OVERLAY_HEIGHT
    figure.subplots_adjust(0.15, bottom, 0.97, 0.95, hspace=0.07)
    upper, lower = figure.subplots(2, height_ratios=(5, 2))
    plots.overlay(report, name, upper, lower, legend=legend)
    upper.set_xticks([])
    return cast(Axes, upper)


def _create_axes(height: float, left: float, *, bottom: float = 0.5, top: float = 0.15) -> Axes:
    """Create a figure with one axes. `height` and the three margins are in inches."""
    figure = Figure((_FIGURE_WIDTH, height))
    figure.subplots_adjust(left / _FIGURE_WIDTH, bottom / height, 0.96, 1 - top / height)
    return figure.subplots()


def _finish_figure(ax: Axes) -> Figure:
    """Return the figure of `ax`, with all axis labels moved to its edges, where those of two panels align."""
    figure = cast(Figure, ax.figure)
    if figure.get_layout_engine():  # which positions the labels itself
        return figure
    for panel in figure.axes:
        x, y = panel.get_position().get_points().mean(axis=0)
        panel.xaxis.set_label_coords(x, _LABEL_OFFSET / figure.get_figheight(), figure.transFigure)
        panel.yaxis.set_label_coords(_LABEL_OFFSET / _FIGURE_WIDTH, y, figure.transFigure)
    return figure


def _compute_bottom_margin(report: Measurements, name: Name) -> float:
    """Return the inches that the tick labels of a variable need. Category labels may be vertical."""
    categories = report.features[name].categories or [""]
    return 0.5 + 0.065 * min(12, max(map(len, categories)))
