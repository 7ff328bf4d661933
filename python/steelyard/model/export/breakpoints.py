"""The knots and thresholds of each feature in a graph. They follow the training data, even in long tails."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from steelyard.data.precision import Rounding
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.lowering import merge_forests
from steelyard.model.graph import ForestSum, Graph, InputColumn, Linear
from steelyard.model.nodes import Curve, Grid, Indicator, Network, ObliviousForest, Polynomial, Quadratic, Scaled


@dataclass
class Breakpoints:
    """How the operations of a graph depend on one feature."""

    knots: Float64Array = field(default_factory=lambda: np.empty(0))
    """The knots of the curves that read the feature."""
    cuts: Float64Array = field(default_factory=lambda: np.empty(0))
    """The thresholds of its grids and trees, each as the smallest value of the upper bin."""
    is_read_by_value: bool = False
    """Whether it is scaled or used in arithmetic. The breakpoints of a scaled copy are not listed."""
    must_be_finite: bool = False
    """Whether it is used in a sum or a product, scaled or not, so that only a finite value has a ratio."""

    @property
    def is_binned(self) -> bool:
        """Whether the ratio depends only on the feature's bin between the `cuts`."""
        return not (len(self.knots) or self.is_read_by_value)

    def add_knots(self, knots: Float64Array) -> None:
        self.knots = np.union1d(self.knots, knots)

    def add_cuts(self, cuts: Float64Array) -> None:
        self.cuts = np.union1d(self.cuts, cuts[np.isfinite(cuts)])


def find_breakpoints(graphs: Sequence[Graph], feature_count: int) -> list[Breakpoints]:
    """Return the union of the breakpoints of `graphs`, for each feature."""
    breakpoints = [Breakpoints() for _ in range(feature_count)]
    for graph in graphs:
        _add_breakpoints(graph, breakpoints)
    return breakpoints


def _add_breakpoints(graph: Graph, breakpoints: Sequence[Breakpoints]) -> None:
    ignored = Breakpoints()  # receives the breakpoints of values that are not features

    def get_breakpoints(node: int, *, through_scaling: bool = False) -> Breakpoints:
        column = find_column(graph, node, through_scaling=through_scaling)
        return ignored if column is None else breakpoints[column]

    def mark_arithmetic(nodes: Iterable[int]) -> None:
        for node in nodes:
            operand = get_breakpoints(node, through_scaling=True)
            operand.is_read_by_value = operand.must_be_finite = True

    for node in graph.nodes:
        inputs = list(map(get_breakpoints, node.inputs))
        match operation := node.operation:
            case ForestSum():
                forest = merge_forests(operation)
                columns = np.r_[forest.column, forest.column[forest.flip_node]]
                thresholds = np.r_[forest.threshold, forest.flip_at]
                for column, operand in enumerate(inputs):
                    operand.add_cuts(convert_thresholds(thresholds[columns == column]))
            case ObliviousForest():
                for column, operand in enumerate(inputs):
                    operand.add_cuts(convert_thresholds(operation.threshold[operation.column == column]))
            case Grid():
                for operand, cuts in zip(inputs, operation.cuts, strict=True):
                    operand.add_cuts(cuts)
            case Indicator():
                inputs[0].add_cuts(np.array([operation.value, math.nextafter(operation.value, np.inf)]))
            case Curve():
                inputs[0].add_knots(operation.knots)
            case Polynomial():
                curves = operation.curves.to_curves()
                for curve in curves:
                    inputs[curve.column].add_knots(curve.knots)
                mark_arithmetic(node.inputs[i] for i in np.unique(operation.factors) - len(curves) if i >= 0)
            case Scaled():
                inputs[0].is_read_by_value = True
            case Linear() | Network() | Quadratic():
                mark_arithmetic(node.inputs)
    for logits in graph.outputs:
        mark_arithmetic(logits)


def find_column(graph: Graph, node: int, *, through_scaling: bool = False) -> int | None:
    """Return the index of the feature whose encoded value `node` is, or None."""
    operation = graph.nodes[node].operation
    if isinstance(operation, Rounding) or (through_scaling and isinstance(operation, Scaled)):
        return find_column(graph, graph.nodes[node].inputs[0], through_scaling=through_scaling)
    return operation.index if isinstance(operation, InputColumn) else None


def convert_thresholds(thresholds: Float64Array) -> Float64Array:
    """Return the smallest number above each threshold, omitting thresholds of +infinity."""
    with np.errstate(over="ignore"):
        return np.nextafter(thresholds[thresholds < np.inf], np.inf)
