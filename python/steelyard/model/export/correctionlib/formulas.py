"""The formula form: the sums, grids and trees of a graph as one expression.

A formula has no branches, so a selection is a sum of products with comparisons, which are 0 or 1, and 0 for NaN. It has
no local variables either, so a value that is read twice is written twice.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import batched, pairwise
from math import prod

import numpy as np

from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.model.export.breakpoints import convert_thresholds, find_column
from steelyard.model.export.correctionlib.nodes import (
    SYNTAX,
    Content,
    ContentBuilder,
    encode_input,
    format_number,
    make_formula,
    nest_categories,
    replace_nonfinite,
)
from steelyard.model.export.lowering import get_categorical_splits, merge_forests
from steelyard.model.graph import ForestSum, Graph, Linear, Operation, OutputSelector
from steelyard.model.nodes import (
    Curve,
    Forest,
    Grid,
    Indicator,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    RatioSpec,
    Scaled,
)
from steelyard.model.variations import Lookup

VARIABLE_NAMES = "xyzt"  # more variables require the x[i] syntax of correctionlib 2.8
_MAX_COMBINATIONS = 20_000  # of categories; each is an entry in the file
_MAX_GRID_CELLS = 50_000  # a formula evaluates every cell for every row
_PACKED_LEVELS = 2  # of an oblivious tree, whose four leaves are the digits of one number
_LEAF_BASE = 512  # twice the range of a leaf, so that the lower digits add up to much less than 1/2


class FormulaWriter:
    """Translate a graph into formulas of a correction's inputs. The codes of string inputs are formula parameters."""

    def __init__(self, graph: Graph, features: Sequence[Feature]) -> None:
        self._graph = graph
        self._features = features
        self._text_features = [feature for feature in features if feature.is_text]
        self._numeric_features = [feature for feature in features if not feature.is_text]
        self._get_expression = cache(self._format_node)

    def format_log_ratios(self, spec: RatioSpec) -> list[str]:
        """Return the log of the capped ratio, for each output of the graph."""
        log_ratios = []
        for output in self._graph.outputs:
            logits = [f"({self._get_expression(node)})" for node in output]
            total = format_sum(map(SYNTAX.format_log_factor, spec.factors, logits, strict=True))
            log_ratios.append(SYNTAX.format_clip(total, -np.inf, np.log(spec.max_ratio or np.inf)))
        return log_ratios

    def build_content(self, expression: str) -> ContentBuilder:
        """Return the builder of the node that evaluates an expression of the results of `format_log_ratios`."""

        def build_reference(formulas: list[Content]) -> Content:
            reference = {"nodetype": "formularef", "index": len(formulas)}
            formulas.append(make_formula(expression, *(str(feature.name) for feature in self._numeric_features)))
            content = nest_categories(self._text_features, lambda codes: reference | {"parameters": codes})
            for feature in self._numeric_features:
                identity = make_formula("x", str(feature.name))
                content = replace_nonfinite(feature, identity, [-np.inf, np.nan, np.inf], content)
                content = encode_input(feature, content)
            return content

        return build_reference

    def _lower_node(self, node: int) -> tuple[Operation, Sequence[int]]:
        """Return the operation and the inputs of a node, with indicators and replicas' bins converted to grids."""
        nodes = self._graph.nodes
        inputs: Sequence[int] = nodes[node].inputs
        match op := nodes[node].operation:
            case Indicator() if np.isnan(op.value):
                op = Grid((0,), (np.empty(0),), np.array([0.0, 1.0]))
            case Indicator():
                op = Grid((0,), (np.array([op.value, np.nextafter(op.value, np.inf)]),), np.array([0.0, 1, 0, 0]))
            case OutputSelector(replica):
                lookup = nodes[inputs[0]]
                grid, inputs = self._lower_node(lookup.inputs[0])
                if not (isinstance(lookup.operation, Lookup) and isinstance(grid, Grid)):
                    raise TypeError("correctionlib can represent only the replicas of histograms")
                op = replace(grid, values=lookup.operation.values[grid.values.astype(int), replica].astype(np.float64))
        return op, inputs

    def _format_node(self, node: int) -> str:
        if (column := find_column(self._graph, node)) is not None:
            return self._format_variable(self._features[column])
        op, inputs = self._lower_node(node)
        match op:
            case Linear():
                values = map(self._get_expression, inputs)
                terms = map("{}*{}".format, map(format_number, op.weights), values, strict=True)
                return SYNTAX.format_clip(format_sum([format_number(op.offset), *terms]), op.low, op.high)
            case Scaled():
                return f"(({self._get_expression(inputs[0])}-{format_number(op.shift)})/{format_number(op.scale)})"
            case Curve():
                return _format_curve(op, self._get_expression(inputs[0]))
            case Grid():
                return self._format_grid(op, inputs)
            case ForestSum():
                return self._format_forest(merge_forests(op), inputs)
            case ObliviousForest():
                return self._format_oblivious_forest(op, inputs)
        raise TypeError(f"correctionlib has no form for a {type(op).__name__} that reads the output of trees")

    def _format_variable(self, feature: Feature) -> str:
        if feature.is_text:
            code = f"[{self._text_features.index(feature)}]"
            return f"({code}+0/({code}>=0))" if feature.has_missing else code  # the code -1 becomes NaN
        index = self._numeric_features.index(feature)
        return VARIABLE_NAMES[index] if len(self._numeric_features) <= len(VARIABLE_NAMES) else f"x[{index}]"

    def _prepare_comparison(self, node: int, cuts: Float64Array) -> tuple[str, Float64Array]:
        """Return an expression, which may be NaN, and bounds such that expression >= bound where `node` >= cut."""
        return self._get_expression(node), cuts

    def _format_grid(self, grid: Grid, inputs: Sequence[int]) -> str:
        bin_indicators = []
        for x, bounds in map(self._prepare_comparison, inputs, grid.cuts, strict=True):
            steps = [f"({x}=={x})", *(f"({x}>={format_number(bound)})" for bound in bounds), "0"]
            bin_indicators.append([*(f"({lower}-{upper})" for lower, upper in pairwise(steps)), f"({x}!={x})"])

        def format_selection(values: Float64Array) -> str:
            if not values.ndim:
                return format_number(float(values))
            bins = zip(bin_indicators[-values.ndim], values, strict=True)
            return format_sum(f"{indicator}*{format_selection(cells)}" for indicator, cells in bins if cells.any())

        return format_selection(grid.values)

    def _format_forest(self, forest: Forest, inputs: Sequence[int]) -> str:
        categorical_splits = get_categorical_splits(forest)
        subtrees = list(map(format_number, forest.value))
        for node in np.flatnonzero(forest.column >= 0)[::-1].tolist():  # children follow their parents
            thresholds = categorical_splits.get(node, forest.threshold[node : node + 1])
            x, bounds = self._prepare_comparison(inputs[forest.column[node]], convert_thresholds(thresholds))
            # A row goes right if it is at or above an odd number of bounds.
            steps = (f"{'+-'[index % 2]}({x}>={format_number(bound)})" for index, bound in enumerate(bounds))
            parity = "".join(steps).removeprefix("+") or "0"
            if forest.missing_left[node]:
                goes_right = parity if len(bounds) == 1 else f"({parity})"
            else:
                goes_right = f"({x}<{format_number(bounds[0])}==0)" if len(bounds) == 1 else f"({parity}+({x}!={x}))"
            left, right = subtrees[forest.left[node]], subtrees[forest.right[node]]
            subtrees[node] = f"({goes_right}*{right}+(1-{goes_right})*{left})"
        return format_sum(subtrees[root] for root in forest.roots)

    def _format_oblivious_forest(self, forest: ObliviousForest, inputs: Sequence[int]) -> str:
        @cache
        def format_condition(column: int, threshold: float) -> str:
            x, bounds = self._prepare_comparison(inputs[column], convert_thresholds(np.array([threshold])))
            return f"({x}<{format_number(bounds[0])})" if len(bounds) else f"({x}=={x})"

        trees = zip(forest.column.tolist(), forest.threshold.tolist(), forest.leaves, strict=True)
        # A condition is true where its bit of the leaf index is clear, which reverses the order of the leaves.
        return format_sum(
            _format_oblivious_tree(list(map(format_condition, columns, thresholds, strict=True)), leaves[::-1])
            for columns, thresholds, leaves in trees
        )


def can_write_formula(graph: Graph, features: Sequence[Feature]) -> bool:
    """Return whether `FormulaWriter` supports every operation of `graph`, within the size limits."""
    operations = [node.operation for node in graph.nodes]
    return (
        not any(isinstance(op, Network | Quadratic | Polynomial) for op in operations)
        and sum(op.values.size for op in operations if isinstance(op, Grid | Lookup)) <= _MAX_GRID_CELLS
        and prod(feature.n_codes + feature.has_missing for feature in features if feature.is_text) <= _MAX_COMBINATIONS
    )


def format_sum(terms: Iterable[str]) -> str:
    """Return a balanced sum. correctionlib recurses once per term of a flat sum, and copies all preceding terms."""
    level = list(terms) or ["0"]
    while len(level) > 2:
        level = [f"({'+'.join(pair)})" for pair in batched(level, 2, strict=False)]
    return f"({'+'.join(level)})"


def _format_oblivious_tree(conditions: Sequence[str], leaves: IntegerArray) -> str:
    """Return the leaf whose index has the bits `conditions`, from the lowest.

    A formula evaluates all its branches, so it selects only among numbers that hold four leaves as signed digits. The
    other two conditions divide that number, to give y with the leaf as its units digit. With the base b,
    atan(tan(pi y / b)) b / pi is y modulo b, and adding 6e15 rounds off the lower digits.
    """
    order = sorted(range(len(conditions)), key=lambda level: -len(conditions[level]))  # later ones are repeated more
    table = leaves.reshape((2,) * len(conditions), order="F").transpose(order).astype(np.int64)
    conditions = [conditions[level] for level in order]
    divisions = ""
    for level, condition in enumerate(conditions[:_PACKED_LEVELS]):
        digit_value = _LEAF_BASE**2**level
        table = table[0] + digit_value * table[1]
        divisions += f"/(1+{digit_value - 1}*{condition})"

    def format_selection(values: IntegerArray) -> str:
        if not values.ndim:
            return str(values)
        if not (difference := values[1] - values[0]).any():
            return format_selection(values[0])
        return f"({format_selection(values[0])}+{conditions[-values.ndim]}*{format_selection(difference)})"

    radians = format_number(np.pi / _LEAF_BASE)
    return f"(atan(tan({format_selection(table)}{divisions}*{radians}))/{radians}+6e15-6e15)"


def _format_curve(curve: Curve, x: str) -> str:
    widths = np.diff(curve.knots)
    # min and max return their first argument if either is NaN, so every ramp is 0 for a missing x.
    ramps = [
        f"{format_number(slope)}*min({format_number(width)},max(0,{x}-{format_number(knot)}))"
        for slope, width, knot in zip(np.diff(curve.values) / widths, widths, curve.knots, strict=False)
    ]
    return format_sum(
        [f"({x}=={x})*{format_number(curve.values[0])}", f"({x}!={x})*{format_number(curve.missing)}", *ramps]
    )
