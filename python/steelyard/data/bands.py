"""Parse the labels of numeric bins as census tables, R and pandas write them: "18-34", "35+", "(17,34]"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from steelyard.kernels.arrays import Float64Array

_NUMBER = r"[-+]?(?:inf|\d*\.?\d+(?:e[-+]?\d+)?)"
_LOW, _HIGH = f"(?P<low>{_NUMBER})", f"(?P<high>{_NUMBER})"
_INTERVAL = re.compile(rf"(?P<left>[(\[]){_LOW}[,;]{_HIGH}(?P<right>[)\]])")
_RANGE = re.compile(rf"{_LOW}(?:[-\N{{EN DASH}}\N{{EM DASH}}]|to){_HIGH}|(?P<value>{_NUMBER})")
_OPEN_BANDS = {
    rf"(?:>=|≥)({_NUMBER})|({_NUMBER})(?:\+|plus|(?:and|or)(?:over|more|older|above|up))": r"[\1\2,inf)",
    rf"(?:>|over|above|morethan)({_NUMBER})": r"(\1,inf)",
    rf"(?:<|under|below|lessthan)({_NUMBER})": r"(-inf,\1)",
    rf"(?:<=|≤)({_NUMBER})|({_NUMBER})(?:and|or)(?:under|less|fewer|younger|below)": r"-inf-\1\2",
    rf"({_NUMBER})to(?:under|lessthan|<)({_NUMBER})": r"[\1,\2)",
}
"""Other spellings, each with its equivalent interval or range."""
_IGNORED = re.compile(r"\s|[$€£]|years?(?: old)?|yrs|aged?")
_DIGIT_GROUP = r"(?=\d{3}(?!\d))"
_AMBIGUOUS_POINT = re.compile(rf"(?<![\d.,])[1-9]\d?\d?\.{_DIGIT_GROUP}")


@dataclass(frozen=True)
class Band:
    """A numeric interval that a bin label denotes."""

    low: float
    high: float
    includes_low: bool = True
    includes_high: bool = True
    resolution: float = np.inf
    """The unit of the last digit of a range such as "18-34". It is infinite for an interval in brackets."""


def parse_band(label: str, decimal_mark: str | None = None) -> Band | None:
    """Return the band that `label` denotes, or None. A single number is a range with equal limits."""
    text = _IGNORED.sub("", label.lower()).replace("\N{MINUS SIGN}", "-")
    if ";" in text or not text.startswith(("(", "[")):  # otherwise a comma separates the limits
        separator = "." if decimal_mark == "," else ","
        text = re.sub(rf"(?<=\d)['{separator}]{_DIGIT_GROUP}", "", text).replace(decimal_mark or ".", ".")
    for pattern, template in _OPEN_BANDS.items():
        if match := re.fullmatch(pattern, text):
            text = match.expand(template)
    if match := _INTERVAL.fullmatch(text):
        return Band(float(match["low"]), float(match["high"]), match["left"] == "[", match["right"] == "]")
    if match := _RANGE.fullmatch(text):
        low, high = (Decimal(match["value"] or match[group]) for group in ("low", "high"))
        exponent = high.as_tuple().exponent if high.is_finite() else 0
        return Band(float(low), float(high), resolution=10.0 ** min(int(exponent), 0))
    return None


def find_ambiguous_label(labels: Sequence[str]) -> str | None:
    """Return a label such as "10.000-24.999" if every point in the labels could be a thousands separator."""
    ranges = [label for label in labels if "." in label and not label.startswith(("(", "["))]
    proves_decimal_point = any("." in _AMBIGUOUS_POINT.sub("", label) for label in ranges)
    return ranges[0] if ranges and not proves_decimal_point else None


def find_shared_limits(bands: Sequence[Band]) -> list[float]:
    """Return the upper limits of ranges that another band includes too, as 10 in "0-10" and "10-20"."""
    lows = {band.low for band in bands if band.includes_low and band.low < band.high}
    return sorted(lows & {band.high for band in bands if band.resolution < np.inf})


def extend_ranges(bands: Sequence[Band]) -> list[Band]:
    """Return intervals in which each range holds the values that truncate to it: "18-34" becomes [18, 35).

    Ranges with common limits, such as "0-10" and "10-20", are closed on the left. No range extends into the next band.
    """
    step = 0.0 if find_shared_limits(bands) else min(band.resolution for band in bands)
    ordered = sorted(set(bands), key=lambda band: (band.low, band.high))
    extended = {}
    for band, following in zip(ordered, [*ordered[1:], Band(np.inf, np.inf)], strict=True):
        if band.resolution == np.inf or not band.low <= band.high <= following.low:
            continue
        high = min(band.high + step, following.low)
        includes_high = high == band.high and not (high == following.low and following.includes_low)
        extended[band] = Band(band.low, high, True, includes_high)
    return [extended.get(band, band) for band in bands]


def snap_edges(low: Float64Array, high: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Remove floating-point error from computed edges, such as the 28.000000000000004 of a regular axis."""
    edges = np.array([low, high])
    with np.errstate(invalid="ignore", over="ignore"):
        widths = high - low
        min_width = widths[np.isfinite(widths) & (widths > 0)].min(initial=1.0)
        rounded = edges.round(3 - int(np.floor(np.log10(min_width))))
        snapped = np.where(np.abs(rounded - edges) < 1e-9 * min_width, rounded, edges)
    return snapped[0], snapped[1]
