"""Conversions of graph operations to simpler forms, which several export formats use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.model.graph import ForestSum
from steelyard.model.nodes import Curve, Factor, Forest, ObliviousForest, Polynomial, concatenate_forests


def merge_forests(forests: ForestSum) -> Forest:
    """Return the weighted sum as a single forest, whose columns are the inputs of the operation."""
    # Leaves have column -1, which selects the appended entry.
    renumbered = [
        replace(forest, column=np.append(inputs, np.int32(-1))[forest.column]) for forest, _, inputs in forests.members
    ]
    return concatenate_forests(renumbered, [member.weight for member in forests.members])


def expand_oblivious_trees(forest: ObliviousForest) -> Forest:
    """Return `forest` as complete binary trees. Node i of a tree has the children 2 i + 1 and 2 i + 2."""
    tree_count, depth = forest.column.shape
    leaf_count = 2**depth
    levels = np.repeat(np.arange(depth)[::-1], 2 ** np.arange(depth))  # the root tests the highest bit
    nodes = np.arange(2 * leaf_count - 1, dtype=np.int32)
    roots = len(nodes) * np.arange(tree_count, dtype=np.int32)
    left = np.where(nodes < len(levels), roots[:, None] + 2 * nodes + 1, 0).ravel()
    leaf_padding = (0, 0), (0, leaf_count)
    return Forest(
        roots,
        np.pad(forest.column[:, levels], leaf_padding, constant_values=-1).ravel(),
        np.pad(forest.threshold[:, levels], leaf_padding).ravel(),
        np.zeros(len(left), np.bool_),
        left,
        left + 1,
        np.pad(forest.leaves.astype(np.float64), ((0, 0), (len(levels), 0))).ravel(),
    )


def get_categorical_splits(forest: Forest) -> dict[int, Float64Array]:
    """Return the thresholds of each categorical split, by node. A row above an odd number of them goes right."""
    nodes, starts = np.unique(forest.flip_node, return_index=True)
    splits = zip(nodes.tolist(), np.split(forest.flip_at, starts)[1:], strict=True)
    return {node: np.r_[forest.threshold[node], flips] for node, flips in splits if forest.column[node] >= 0}


def tabulate_segments(curve: Curve) -> tuple[Float64Array, Float64Array]:
    """Return the value at each knot and the slope above it. The last entry of both arrays is for NaN."""
    values = curve.values.astype(float)
    slopes = np.diff(values) / np.diff(curve.knots)
    return np.append(values, curve.missing), np.append(slopes, [0.0, 0.0])


def pad_factors(polynomial: Polynomial) -> IntegerArray:
    """Return the factors of each term. A polynomial of degree 0 gets one factor of -1, which denotes the constant 1."""
    return polynomial.factors if polynomial.factors.size else np.full((len(polynomial.factors), 1), -1)


@dataclass(frozen=True)
class InfixSyntax:
    """An expression language with arithmetic operators, and `min` and `max` that propagate a NaN first argument."""

    nonfinite: Mapping[str, str]
    """The expressions for "inf", "-inf" and "nan"."""
    log_sigmoid: str
    """A format string for log sigmoid(x)."""

    def format_number(self, value: float) -> str:
        text = repr(float(value)).replace("e+", "e")  # correctionlib's parser rejects + in an exponent
        return self.nonfinite.get(text, text)

    def format_clip(self, x: str, low: float, high: float) -> str:
        x = f"max({x},{self.format_number(low)})" if low > -np.inf else x
        return f"min({x},{self.format_number(high)})" if high < np.inf else x

    def format_log_factor(self, factor: Factor, logit: str) -> str:
        """Return the term of the log ratio for one factor. `logit` must be parenthesized or a function call."""
        term = logit if factor.temperature == 1 else f"({logit}/{self.format_number(factor.temperature)})"
        if factor.mode in ("direct", "DeepEfficiency"):
            term = self.log_sigmoid.format(term)
        if factor.mode in ("inverse-LR", "DeepEfficiency"):
            term = f"(-{term})"
        term = self.format_clip(term, -np.inf, np.log(factor.stage_max or np.inf))
        if (factor.power, factor.offset) == (1, 0):
            return term
        return f"{self.format_number(factor.offset)}+{self.format_number(factor.power)}*{term}"
