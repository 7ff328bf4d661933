"""Filled histograms, which support addition, a chi-square test and the Unified Histogram Interface (UHI)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from steelyard._core import histograms as core
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, get_shape, require_finite
from steelyard.kernels.histograms import ChiSquare, Variance, check_bin_limits, compute_chi_square

type Categories = tuple[str, ...] | None


class HistogramAxis(tuple[Any, ...]):
    """A UHI `PlottableAxis`: a sequence of (low, high) edges, or of category labels."""

    name: str
    label: str
    traits: SimpleNamespace


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """The histogram of one column.

    It is a UHI `PlottableHistogram`, so `mplhep.histplot` and `hist.Hist` accept it.

    Attributes
    ----------
    name
        The name of the column.
    edges
        The bin edges. They are 0, 1, 2, ... for a categorical column.
    categories
        The bin labels of a categorical column, or None. Any other label counts as overflow.
    sums
        The sums of weights in the underflow, each bin, the overflow, and the missing values.
    squares
        The sums of squared weights, in the same order.
    """

    name: str | int
    edges: Float64Array
    categories: Categories
    sums: Float64Array
    squares: Float64Array

    kind: ClassVar[str] = "COUNT"

    @property
    def axes(self) -> tuple[HistogramAxis]:
        """The only axis, in a tuple as UHI requires."""
        is_discrete = self.categories is not None
        axis = HistogramAxis(self.categories or pairwise(self.edges.tolist()))
        axis.name = axis.label = str(self.name)
        axis.traits = SimpleNamespace(discrete=is_discrete, underflow=not is_discrete, overflow=True, circular=False)
        return (axis,)

    def values(self, flow: bool = False) -> Float64Array:
        """Return the sum of weights in each bin, including the flow bins if `flow` is true."""
        return self.sums[self._get_bin_slice(flow)]

    def variances(self, flow: bool = False) -> Float64Array:
        """Return the sum of squared weights in each bin, including the flow bins if `flow` is true."""
        return self.squares[self._get_bin_slice(flow)]

    def counts(self, flow: bool = False) -> Float64Array:
        """Return the effective number of rows in each bin, including the flow bins if `flow` is true."""
        values, variances = self.values(flow), self.variances(flow)
        return np.divide(values**2, variances, out=np.zeros_like(values), where=variances > 0)

    def chi_square(self, target: Histogram, *, variance: Variance = "both") -> ChiSquare:
        """Test whether an independent sample has the same shape, including flow bins and missing values.

        Sparse bins are merged.

        Parameters
        ----------
        target
            A histogram with the same bins.
        variance
            The sample whose statistical error counts. With "source" or "target", the p-value is valid only if the
            other sample is far larger.

        Returns
        -------
        ChiSquare
            The `statistic`, `ndf`, `p_value` and total variation `distance`.
        """
        _require_same_bins(self, target)
        ordered = self.categories is None
        return compute_chi_square(
            self.sums, self.squares, target.sums, target.squares, variance=variance, ordered=ordered
        )

    def _get_bin_slice(self, flow: bool) -> slice:
        # A categorical axis has no underflow bin, and UHI has no bin for missing values.
        return slice(int(self.categories is not None), -1) if flow else slice(1, -2)

    def _to_uhi_(self) -> dict[str, Any]:
        """Return the UHI serialization, from which `hist.Hist` and `boost_histogram.Histogram` convert."""
        axis: dict[str, Any]
        if self.categories is None:
            axis = {"type": "variable", "edges": self.edges, "underflow": True, "overflow": True, "circular": False}
        else:
            axis = {"type": "category_str", "categories": list(self.categories), "flow": True}
        return {
            "uhi_schema": 1,
            "axes": [axis | {"metadata": {"name": str(self.name)}}],
            "storage": {"type": "weighted", "values": self.values(flow=True), "variances": self.variances(flow=True)},
        }

    def __repr__(self) -> str:
        extent = "of text" if self.categories else f"from {self.edges[0]:.6g} to {self.edges[-1]:.6g}"
        return f"Histogram({self.name!r}, {len(self.edges) - 1} bins {extent}, total weight {self.sums.sum():.6g})"


@dataclass(frozen=True, eq=False, repr=False)
class Histograms:
    """The result of `histograms`: one histogram per column.

    `h[name]` is one `Histogram`. Results with the same bins add with `+` or `sum`.

    Attributes
    ----------
    names, edges, categories
        The name, bin edges and category labels of each column.
    sums
        The sums of weights, of shape (columns, bins + 3): the underflow, the bins, the overflow and the missing values.
    squares
        The sums of squared weights, in the same shape.
    """

    names: tuple[str | int, ...]
    edges: tuple[Float64Array, ...]
    categories: tuple[Categories, ...]
    sums: Float64Array
    squares: Float64Array

    @property
    def values(self) -> Float64Array:
        """The sums of weights, of shape (columns, bins). A column with fewer bins is padded with zeros."""
        return self.sums[:, 1:-2]

    @property
    def variances(self) -> Float64Array:
        """The sums of squared weights, in the shape of `values`."""
        return self.squares[:, 1:-2]

    @property
    def underflow(self) -> Float64Array:
        """The sum of weights below the first edge of each column."""
        return self.sums[:, 0]

    @property
    def overflow(self) -> Float64Array:
        """The sum of weights above the last edge of each column, or in unlisted categories."""
        return self.sums[:, -2]

    @property
    def missing(self) -> Float64Array:
        """The sum of weights of the missing values of each column."""
        return self.sums[:, -1]

    def chi_square(self, target: Histograms, *, variance: Variance = "both") -> dict[str | int, ChiSquare]:
        """Run `Histogram.chi_square` on each column.

        Parameters
        ----------
        target
            Histograms of an independent sample, with the same columns and bins.
        variance
            The sample whose statistical error counts: "both", "source" or "target".

        Returns
        -------
        dict
            The `ChiSquare` result of each column, by name.
        """
        return {histogram.name: histogram.chi_square(target[histogram.name], variance=variance) for histogram in self}

    def get_histogram(self, index: int) -> Histogram:
        """Return the histogram at a position, even if another column has that integer as its name."""
        edges = self.edges[index]
        padding = slice(len(edges), -2)
        sums = np.delete(self.sums[index], padding)
        squares = np.delete(self.squares[index], padding)
        return Histogram(self.names[index], edges, self.categories[index], sums, squares)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Histogram]:
        return map(self.get_histogram, range(len(self)))

    def __getitem__(self, name: str | int) -> Histogram:
        """Return the histogram of a column by name, or else by position."""
        if name in self.names:
            return self.get_histogram(self.names.index(name))
        if isinstance(name, int | np.integer) and -len(self) <= name < len(self):
            return self.get_histogram(name)
        raise KeyError(f"there is no histogram of column {name!r}; there are: {', '.join(map(str, self.names))}")

    def __add__(self, other: Histograms) -> Histograms:
        if not isinstance(other, Histograms):
            return NotImplemented
        if set(self.names) != set(other.names):
            raise ValueError(f"histograms must have the same columns to add, got {self.names} and {other.names}")
        indices = {name: index for index, name in enumerate(other.names)}
        order = [indices[name] for name in self.names]
        for histogram, index in zip(self, order, strict=True):
            _require_same_bins(histogram, other.get_histogram(index))
        return replace(self, sums=self.sums + other.sums[order], squares=self.squares + other.squares[order])

    def __radd__(self, other: int) -> Histograms:
        """Accept the start value 0 of `sum`."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return "Histograms(\n" + "".join(f"    {histogram},\n" for histogram in self) + ")"


def fill_column_histograms(
    columns: Columns,
    edges: Sequence[Float64Array],
    weights: Sequence[FloatArray | None],
    *,
    names: Sequence[str | int] | None = None,
    categories: Sequence[Categories] | None = None,
    n_jobs: int | None = None,
) -> list[Histograms]:
    """Fill the histograms of all columns for each entry of `weights`, binning each row once.

    A weight of None means unit weights. `edges` has increasing edges for each column. A column with `categories` holds
    category indices, and its edges are 0, 1, 2, ...
    """
    edges = tuple(np.ascontiguousarray(column_edges, np.float64) for column_edges in edges)
    names = tuple(names or range(len(edges)))
    categories = tuple(categories or [None] * len(edges))
    check_bin_limits(len(edges) * len(weights), max(map(len, edges), default=1) - 1)
    n_threads = get_thread_count(n_jobs, prod(get_shape(columns)) * len(weights))
    bin_sums, all_finite = core.fill_histograms(columns, edges, tuple(weights), n_threads)
    for weight in weights:
        if weight is not None and not all_finite:
            require_finite(weight, "weights")
    return [Histograms(names, edges, categories, sums, squares) for sums, squares in bin_sums]


def _require_same_bins(left: Histogram, right: Histogram) -> None:
    if left.categories != right.categories or not np.array_equal(left.edges, right.edges):
        raise ValueError(f"histograms must have the same bins, got {left} and {right}; pass the first result as bins")
