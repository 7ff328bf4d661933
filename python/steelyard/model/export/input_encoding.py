"""`Feature.read_column` as lookup tables, which an exported file applies to its inputs."""

from collections.abc import Callable
from functools import partial
from unicodedata import normalize

import numpy as np

from steelyard.data.precision import compute_sentinel_range
from steelyard.data.schema import Feature
from steelyard.data.table import Table
from steelyard.model.nodes import Grid

_SPELLING_VARIANTS: tuple[Callable[[str], str], ...] = (
    str.lower,
    str.upper,
    str.title,
    str.capitalize,
    str.strip,
    " {}".format,
    "{} ".format,
    partial(normalize, "NFC"),
    partial(normalize, "NFD"),
)
_LABEL_DIGITS = 7  # significant digits that distinguish two numeric categories, unless both are integers
_HALF_WIDTH = 0.499  # of a numeric category, in units of its last digit; below 0.5, so that no two ranges overlap


def tabulate_text_codes(feature: Feature) -> dict[str, float]:
    """Return the code of each listed string. It is NaN for a missing value, and infinity for an invalid one.

    A spelling variant of a category must not be pooled. No format can case-fold Unicode, so common variants are listed.
    """
    labels = list(feature.categories or ())
    variants = [transform(label) for label in labels for transform in _SPELLING_VARIANTS if feature.pooled]
    codes = {text: float(feature.get_code(text)) for text in labels + variants}
    if "" not in labels:
        codes[""] = np.nan
    return codes


def get_default_code(feature: Feature) -> float:
    """Return the code of a category that is not in the training data: the pooled code, or else infinity."""
    return float(feature.n_codes - 1 if feature.pooled else np.inf)


def tabulate_numeric_codes(feature: Feature) -> Grid:
    """Return the grid that maps any number to its code, for a feature whose categories are numbers."""
    numbers = np.union1d(np.array(feature.categories, np.float64), feature.sentinels)
    numbers = numbers[np.isfinite(numbers)]
    magnitudes = np.maximum(np.abs(numbers), np.finfo(np.float32).tiny)
    half_widths = _HALF_WIDTH * np.minimum(10 ** (np.floor(np.log10(magnitudes)) + 1 - _LABEL_DIGITS), 1)
    cuts = np.union1d(numbers - half_widths, np.maximum(numbers + half_widths, np.nextafter(numbers, np.inf)))
    codes = np.append(np.full(len(cuts) + 1, get_default_code(feature)), np.nan)
    codes[np.searchsorted(cuts, numbers, "right")] = feature.read_column(Table({feature.name: numbers}, "categories"))
    return Grid((0,), (cuts,), codes)


def list_sentinel_ranges(feature: Feature) -> list[tuple[float, float]]:
    """Return the closed ranges of float64 inputs that denote a missing value.

    A caller's float32 value is converted to float64, so that 999999999 becomes 1e9. The converted sentinel is included,
    unless it is within the training range.
    """
    ranges = [compute_sentinel_range(sentinel, np.dtype(np.float64)) for sentinel in feature.sentinels]
    float32_ranges = [compute_sentinel_range(sentinel, np.dtype(np.float32)) for sentinel in feature.sentinels]
    ranges += [(low, high) for low, high in float32_ranges if not feature.low <= low <= feature.high]
    return list(dict.fromkeys(ranges))
