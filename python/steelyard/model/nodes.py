"""A fitted ratio as data: nodes that map a row of numeric columns to a logit, and the specs that combine logits.

These dataclasses are stored in model files, so the order of their fields must match `codec.LAYOUTS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from steelyard.kernels.arrays import Float64Array, FloatArray


@dataclass(frozen=True)
class Scaled:
    """(x - shift) / scale of one column, in float64. NaN propagates."""

    column: int
    shift: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Curve:
    """A piecewise-linear function of one column, constant beyond its first and last knot."""

    column: int
    knots: Float64Array
    """At least one knot, all finite and strictly increasing."""
    values: Float64Array
    missing: float
    """The value at NaN."""


@dataclass(frozen=True)
class Indicator:
    """1 where a column equals `value`, and 0 elsewhere. A NaN `value` matches NaN."""

    column: int
    value: float


@dataclass(frozen=True, eq=False)
class ComputedInput:
    """An input whose value is a child node, evaluated on the columns that the other inputs read."""

    child: ModelNode


type NodeInput = Scaled | Curve | Indicator | ComputedInput


@dataclass(frozen=True, eq=False)
class Mapped:
    """A child node that reads the values of `inputs` as its columns."""

    inputs: tuple[NodeInput, ...]
    child: ModelNode


@dataclass(frozen=True, eq=False)
class Forest:
    """The sum of one leaf value per tree.

    The arrays from `column` to `value` have one entry per tree node. Children have higher indices than their parents.
    """

    roots: NDArray[np.int32]
    column: NDArray[np.int32]
    """The split column, or -1 at a leaf."""
    threshold: Float64Array
    """A row goes left where x <= threshold."""
    missing_left: NDArray[np.bool_]
    left: NDArray[np.int32]
    right: NDArray[np.int32]
    value: FloatArray
    """float32 values are summed faster, with about float32 precision."""
    flip_node: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    flip_at: Float64Array = field(default_factory=lambda: np.empty(0))
    """Additional thresholds of categorical splits, sorted by node and value. The direction reverses above each."""


@dataclass(frozen=True, eq=False)
class ObliviousForest:
    """The exact integer sum of one leaf per tree, for one or more trees that have a single split per level."""

    column: NDArray[np.int32]
    """Of shape (trees, depth), with a depth from 1 to 6."""
    threshold: Float64Array
    """Bit `level` of a tree's leaf index is set unless x <= threshold, so NaN sets it.

    A column has at most 255 distinct thresholds.
    """
    leaves: NDArray[np.int8]
    """Of shape (trees, 2**depth)."""


@dataclass(frozen=True, eq=False)
class Network:
    """Dense layers, h @ weights[i] + biases[i], with `activation` between them.

    It runs in float32 if the weights are float32. A single layer is a linear model, which always runs in float64.
    """

    weights: tuple[FloatArray, ...]
    biases: tuple[FloatArray, ...]
    activation: Literal["relu", "tanh", "logistic", "identity", "smooth"] = "relu"
    """The activation "smooth" is z (1 + z / sqrt(1 + z^2)) / 2."""


@dataclass(frozen=True, eq=False)
class Quadratic:
    """x @ matrix @ x + linear @ x, with a symmetric matrix."""

    matrix: Float64Array
    linear: Float64Array


@dataclass(frozen=True, eq=False)
class Curves:
    """Many `Curve`s packed into five arrays, which load as fast as one. Curve i has `n_knots[i]` knots and values."""

    column: NDArray[np.int32]
    n_knots: NDArray[np.int32]
    knots: Float64Array
    values: Float64Array
    missing: Float64Array

    @classmethod
    def from_curves(cls, curves: Sequence[Curve] = ()) -> Curves:
        return cls(
            np.array([curve.column for curve in curves], np.int32),
            np.array([len(curve.knots) for curve in curves], np.int32),
            np.concatenate([np.empty(0), *(curve.knots for curve in curves)]),
            np.concatenate([np.empty(0), *(curve.values for curve in curves)]),
            np.array([curve.missing for curve in curves], np.float64),
        )

    def to_curves(self) -> list[Curve]:
        knots, values = (np.split(array, np.cumsum(self.n_knots))[:-1] for array in (self.knots, self.values))
        return list(map(Curve, self.column.tolist(), knots, values, self.missing.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Polynomial:
    """The sum over terms t of coefficients[t] times the product of the factors in row t."""

    factors: NDArray[np.int32]
    """Of shape (terms, degree). Each entry indexes the curves followed by the columns, and -1 is padding."""
    coefficients: Float64Array
    curves: Curves = field(default_factory=Curves.from_curves)


@dataclass(frozen=True, eq=False)
class Grid:
    """A lookup table over the bins of several columns.

    Axis i of `values` has len(cuts[i]) + 2 entries. The bin of x is the number of cuts <= x; NaN has the last bin.
    """

    columns: tuple[int, ...]
    cuts: tuple[Float64Array, ...]
    values: Float64Array


@dataclass(frozen=True, eq=False)
class Sum:
    """`offset` plus the weighted sum of child nodes, clipped to [low, high]. Without children it is a constant."""

    children: tuple[ModelNode, ...]
    weights: tuple[float, ...]
    offset: float = 0.0
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True, eq=False)
class External:
    """A classifier that cannot be converted to arrays. `logit` takes (rows, n_columns) batches, and can be pickled."""

    logit: Callable[[Float64Array], Float64Array]
    n_columns: int
    name: str


type ModelNode = Mapped | Forest | ObliviousForest | Network | Quadratic | Polynomial | Grid | Sum | External


@dataclass(frozen=True)
class Factor:
    """One stage's term in a log ratio: offset + power * log min(mode(logit / temperature), stage_max)."""

    stage: str
    mode: str = "LR"
    temperature: float = 1.0
    stage_max: float | None = None
    power: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class RatioSpec:
    """The factors that make one kind of ratio from the stages, and the constants that normalize its weights."""

    factors: tuple[Factor, ...]
    max_ratio: float | None = None
    source_scale: float = 1.0
    target_scale: float = 1.0
    seen_scale: float = 1.0
    """An additional constant for training rows, to which a model gives lower ratios than to new rows."""
    event_scale: float = 1.0
    """An additional constant for an event, if this ratio was learned on objects and is the event-level factor."""
    unseen_scale: float = 1.0
    """An additional constant for rows that equal no training row. It offsets the `seen_scale` of new rows that do."""


def build_tree(
    column: ArrayLike,
    threshold: ArrayLike,
    missing_left: ArrayLike,
    left: ArrayLike,
    right: ArrayLike,
    value: ArrayLike,
) -> Forest:
    """Build a forest of one tree with root 0. The split fields of leaves and the values of splits are zeroed."""
    is_leaf = np.asarray(column) < 0
    return Forest(
        np.zeros(1, np.int32),
        np.where(is_leaf, -1, column).astype(np.int32),
        np.where(is_leaf, 0.0, threshold).astype(np.float64),
        ~is_leaf & np.asarray(missing_left, bool),
        np.where(is_leaf, 0, left).astype(np.int32),
        np.where(is_leaf, 0, right).astype(np.int32),
        np.where(is_leaf, value, 0.0).astype(np.float64),
    )


def build_leaf(value: float) -> Forest:
    """Build a forest whose value is constant."""
    return build_tree([-1], [0], [False], [0], [0], [value])


def concatenate_forests(
    forests: Sequence[Forest], weights: Sequence[float] | None = None, dtype: DTypeLike = np.float64
) -> Forest:
    """Concatenate `forests` into one forest that computes their weighted sum, with leaf values of `dtype`."""
    sizes = [len(forest.column) for forest in forests]
    starts = np.cumsum([0, *sizes[:-1]])

    def concatenate_field(name: str) -> Float64Array:
        return np.concatenate([getattr(forest, name) for forest in forests])

    def concatenate_indices(name: str) -> NDArray[np.int32]:
        lengths = [len(getattr(forest, name)) for forest in forests]
        return np.asarray(concatenate_field(name) + np.repeat(starts, lengths), np.int32)

    value = concatenate_field("value")
    if weights is not None:
        value = value * np.repeat(weights, sizes)
    return Forest(
        concatenate_indices("roots"),
        concatenate_field("column").astype(np.int32),
        concatenate_field("threshold"),
        concatenate_field("missing_left").astype(bool),
        concatenate_indices("left"),
        concatenate_indices("right"),
        value.astype(dtype),
        concatenate_indices("flip_node"),
        concatenate_field("flip_at"),
    )
