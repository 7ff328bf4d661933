"""The network form: a circuit computes every node that does not depend on trees, and a final formula adds the trees."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import find_breakpoints, find_column
from steelyard.model.export.correctionlib.circuit import AffineForm, combine_forms
from steelyard.model.export.correctionlib.formulas import FormulaWriter
from steelyard.model.export.correctionlib.network_inputs import NetworkNode, NumericInput, StringInput
from steelyard.model.export.correctionlib.nodes import ContentBuilder, wrap_content
from steelyard.model.graph import ForestSum, Graph, Linear
from steelyard.model.nodes import Curve, Grid, Network, ObliviousForest, Polynomial, Quadratic, Scaled


class NetworkWriter(FormulaWriter):
    """Translate a graph into formulas of the outputs of a network, and add the units that they need to its circuit."""

    def __init__(self, graph: Graph, features: Sequence[Feature]) -> None:
        super().__init__(graph, features)
        self._network = NetworkNode(features, find_breakpoints([graph], len(features)))
        self._circuit = self._network.circuit
        self._get_value = cache(self._emit_node)
        self._get_operand = cache(self._format_operand)
        self._formula_nodes: set[int] = set()
        for index, node in enumerate(graph.nodes):
            is_forest = isinstance(node.operation, ForestSum | ObliviousForest)
            if is_forest or not self._formula_nodes.isdisjoint(node.inputs):
                self._formula_nodes.add(index)

    def build_content(self, expression: str) -> ContentBuilder:
        return wrap_content(self._network.build_content(expression))

    def _format_node(self, node: int) -> str:
        if node in self._formula_nodes:
            return super()._format_node(node)
        return self._network.add_output(self._get_value(node))

    def _prepare_comparison(self, node: int, cuts: Float64Array) -> tuple[str, Float64Array]:
        if source := self._find_input(node):
            cuts = source.compute_bounds(cuts)
        elif isinstance(operation := self._graph.nodes[node].operation, Grid):
            # The network's outputs have rounding errors, so each cut moves to the midpoint between two of the values.
            values = np.unique(operation.values)
            midpoints = np.r_[-np.inf, (values[:-1] + values[1:]) / 2, np.inf]
            cuts = midpoints[np.searchsorted(values, cuts)]
        return self._get_operand(node), cuts

    def _format_operand(self, node: int) -> str:
        """Return the position of an input, or the value of another node, as an expression that is NaN if missing."""
        source, missing = self._find_input(node), self._emit_missing_indicator(node)
        x = self._network.add_output(source.position) if source else self._get_expression(node)
        return f"({x}+0/({self._network.add_output(missing)}<0.5))" if missing.any() else x

    def _find_input(self, node: int, *, through_scaling: bool = False) -> NumericInput | StringInput | None:
        column = find_column(self._graph, node, through_scaling=through_scaling)
        return None if column is None else self._network.inputs[column]

    def _emit_missing_indicator(self, node: int) -> AffineForm:
        source = self._find_input(node, through_scaling=True)
        if source and source.feature.has_missing:
            return combine_forms([source.emit_steps(np.array([0.5]), np.ones(1))], [-1], 1.0)
        return np.zeros(1)

    def _emit_node(self, node: int) -> AffineForm:
        if source := self._find_input(node):
            return source.emit_curve(source.knots)
        op, inputs = self._lower_node(node)
        match op:
            case Curve():
                return self._emit_curve(op, inputs[0])
            case Grid():
                return self._emit_grid(op, inputs)
            case Polynomial():
                return self._emit_polynomial(op, inputs)
        x = list(map(self._get_value, inputs))
        match op:
            case Linear():
                return self._emit_clip(combine_forms(x, op.weights, op.offset), op.low, op.high)
            case Scaled():
                return combine_forms(x, [1 / op.scale], -op.shift / op.scale)
            case Quadratic():
                eigenvalues, eigenvectors = np.linalg.eigh(op.matrix)
                squares = [self._circuit.emit_square(combine_forms(x, vector)) for vector in eigenvectors.T]
                return combine_forms(x + squares, [*op.linear, *eigenvalues])
            case Network():
                for layer, (weights, biases) in enumerate(zip(op.weights, op.biases, strict=True)):
                    if layer:
                        x = [self._circuit.emit_activation(op.activation, z) for z in x]
                    x = [combine_forms(x, *unit) for unit in zip(weights.T.tolist(), biases.tolist(), strict=True)]
                return x[0]
        raise TypeError(f"{type(op).__name__} cannot be exported to correctionlib")

    def _emit_clip(self, x: AffineForm, low: float, high: float) -> AffineForm:
        """Emit x + max(low - x, 0) - max(x - high, 0)."""
        for sign, limit in ((-1, low), (1, high)):
            if np.isfinite(limit):
                x = combine_forms([x, self._circuit.emit_hinges(sign * x, sign * limit)], [1, -sign])
        return x

    def _emit_curve(self, curve: Curve, node: int) -> AffineForm:
        if source := self._find_input(node):
            values = np.interp(source.knots, curve.knots, curve.values)
            value = source.emit_curve(values)
        else:
            values = curve.values
            value = self._circuit.emit_curve(self._get_value(node), curve.knots, values)
        missing = self._emit_missing_indicator(node)
        return combine_forms([value, missing], [1, curve.missing - values[0]]) if missing.any() else value

    def _emit_step_function(self, node: int, cuts: Float64Array, values: Float64Array) -> AffineForm:
        """Emit a grid with one axis."""
        jumps = np.diff(values[:-1])
        if source := self._find_input(node):
            steps = source.emit_steps(source.compute_bounds(cuts), jumps)
        else:
            steps = self._circuit.emit_steps(self._get_value(node), cuts, jumps)
        return combine_forms([steps, self._emit_missing_indicator(node)], [1, values[-1] - values[0]], values[0])

    def _emit_grid(self, grid: Grid, inputs: Sequence[int]) -> AffineForm:
        if len(inputs) == 1:
            return self._emit_step_function(inputs[0], grid.cuts[0], grid.values)
        cell = np.zeros(1)
        for node, cuts, bin_count in zip(inputs, grid.cuts, grid.values.shape, strict=True):
            bin_index = self._emit_step_function(node, cuts, np.arange(bin_count, dtype=np.float64))
            cell = combine_forms([cell, bin_index], [bin_count, 1])
        values = grid.values.ravel()
        bounds = np.arange(0.5, len(values) - 1, dtype=np.float64)
        return combine_forms([self._circuit.emit_steps(cell, bounds, np.diff(values))], [1], values[0])

    def _emit_polynomial(self, polynomial: Polynomial, inputs: Sequence[int]) -> AffineForm:
        """Emit a polynomial by Horner's rule, with one product for all terms that have the same first factor."""
        curves = polynomial.curves.to_curves()

        @cache
        def emit_factor(index: int) -> AffineForm:
            if index >= len(curves):
                return self._get_value(inputs[index - len(curves)])
            return self._emit_curve(curves[index], inputs[curves[index].column])

        def emit_terms(terms: list[tuple[list[int], float]]) -> AffineForm:
            cofactors = defaultdict(list)
            for factors, coefficient in terms:
                if factors:
                    cofactors[factors[0]].append((factors[1:], coefficient))
            products = [self._circuit.emit_product(emit_factor(i), emit_terms(rest)) for i, rest in cofactors.items()]
            constant = sum(coefficient for factors, coefficient in terms if not factors)
            return combine_forms(products, [1.0] * len(products), constant)

        factors = [[index for index in row if index >= 0] for row in polynomial.factors.tolist()]
        return emit_terms(list(zip(factors, polynomial.coefficients.tolist(), strict=True)))
