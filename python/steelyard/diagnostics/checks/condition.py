"""A predicate on one variable: a closed range, a set of categories, or missing values."""

import math
from dataclasses import dataclass

import numpy as np

from steelyard.data.names import Name
from steelyard.data.sampling import RowMask
from steelyard.data.schema import Feature
from steelyard.diagnostics.formatting import format_bounds, format_date, format_list, quote_name
from steelyard.kernels.arrays import FloatArray


@dataclass(frozen=True)
class Condition:
    """A set of values of one variable. With neither a range nor categories, it selects the missing values.

    Attributes
    ----------
    name
        The variable's name.
    low, high
        The bounds of a closed range, or NaN.
    categories
        The selected categories of a categorical variable.
    is_date
        Whether `low` and `high` are seconds since 1970.
    """

    name: Name
    low: float = math.nan
    high: float = math.nan
    categories: tuple[str, ...] = ()
    is_date: bool = False

    def __str__(self) -> str:
        name = quote_name(self.name)
        if self.categories:
            return f"{name} is {format_list([quote_name(value) for value in self.categories], 'or')}"
        if math.isnan(self.low):
            return f"{name} is missing"
        if self.low == self.high:
            return f"{name} is {format_date(self.low) if self.is_date else format(self.low, '.10g')}"
        return "{} is from {} to {}".format(name, *format_bounds(self.low, self.high, self.is_date))

    def match_rows(self, feature: Feature, column: FloatArray) -> RowMask:
        """Return a mask of the values in `column`, encoded by `feature`, that satisfy the condition."""
        if self.categories:
            return np.isin(column, np.flatnonzero(np.isin(feature.labels, self.categories)))
        mask: RowMask = np.isnan(column) if math.isnan(self.low) else (column >= self.low) & (column <= self.high)
        return mask
