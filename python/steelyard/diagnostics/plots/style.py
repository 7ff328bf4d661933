"""Colors, axis settings and drawing primitives that the plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from steelyard.data.names import Name
from steelyard.diagnostics.measurements import Measurements
from steelyard.kernels.arrays import Float64Array

# From the Okabe-Ito palette, which stays distinct under color blindness.
COLORS = {"before": "#D55E00", "stage1": "#009E73", "after": "#0072B2", "replicas": "#E69F00"}
LEGEND_STYLE: dict[str, Any] = {"frameon": False, "fontsize": "small"}
UNITY_LINE_STYLE: dict[str, Any] = {"color": "0.4", "linewidth": 0.6}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MAX_AXIS_LABEL_LENGTH = 50  # the characters that fit along an axis


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # importing it selects a backend, which a caller who passes `ax` may not want

    return plt.subplots()[1]


# On logarithmic axes, minor ticks and typeset powers of ten would take longer to draw than the rest of the plot.
def set_log_x_scale(ax: Axes, low: float, high: float) -> None:
    ax.set_xscale("log")
    if high < 2.5 * low:
        ax.xaxis.set_major_locator(MaxNLocator(5))
    else:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=8))
    ax.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())


def set_log_y_scale(ax: Axes) -> None:
    ax.set_yscale("log")
    ax.yaxis.set(major_formatter=_format_power_of_ten, minor_locator=NullLocator())


def _format_power_of_ten(value: float, _tick_index: int) -> str:
    mantissa, exponent = f"{value:.0e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if mantissa == "1" else f"{mantissa}·{power}"


def draw_points(
    ax: Axes, x: Float64Array, y: Float64Array, error: Float64Array, color: str, label: str | None = None
) -> None:
    """Draw points with error bars. The bars are one line with NaN breaks: several times faster than `errorbar`."""
    bar_ends = np.column_stack([y - error, y + error, np.full(len(y), np.nan)])
    ax.plot(np.repeat(x, 3), bar_ends.ravel(), color=color, linewidth=0.9)
    ax.plot(x, y, "o", color=color, markersize=2.8, label=label)


def truncate_text(text: str, max_length: int) -> str:
    """Replace the middle of `text` with an ellipsis if it is longer than `max_length`."""
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def label_axis(axis: Axis, report: Measurements, name: Name, suffix: str = "") -> None:
    """Label `axis` with a variable. A user's label or unit is typeset if it is valid mathtext; a name never is."""
    text = report.format_axis_label(name)
    is_mathtext = "$" in report.labels.get(name, "") + report.units.get(name, "")
    if is_mathtext:
        try:
            MathTextParser("path").parse(text)
        except ValueError:
            is_mathtext = False
    if not is_mathtext:
        text = truncate_text(text, _MAX_AXIS_LABEL_LENGTH)
    axis.set_label_text(text + suffix, parse_math=is_mathtext)


def divide_or_nan(numerator: Float64Array, denominator: Float64Array) -> Float64Array:
    """Divide elementwise. Where `denominator` is not positive the result is NaN, which matplotlib does not draw."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def get_ratio_terms(report: Measurements, stage: str) -> tuple[str, str]:
    """Return `stage` and "target" as the numerator and the denominator that `report.ratio_panel` selects."""
    return (stage, "target") if report.ratio_panel == "source/target" else ("target", stage)
