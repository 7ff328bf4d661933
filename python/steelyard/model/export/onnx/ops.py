"""Translate a graph into ONNX nodes. Unless stated otherwise, a tensor is float64 and has shape (rows, 1)."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from onnx import AttributeProto, numpy_helper

from steelyard.data.precision import TOLERANCE, Rounding, compute_sentinel_range
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.input_encoding import get_default_code, tabulate_numeric_codes, tabulate_text_codes
from steelyard.model.export.lowering import (
    expand_oblivious_trees,
    get_categorical_splits,
    merge_forests,
    pad_factors,
    tabulate_segments,
)
from steelyard.model.export.onnx.builder import OnnxBuilder, Tensor
from steelyard.model.export.plan import ExportPlan
from steelyard.model.graph import ForestSum, InputColumn, Linear, Operation, OutputSelector
from steelyard.model.nodes import (
    Curve,
    Factor,
    Forest,
    Grid,
    Indicator,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    Scaled,
    build_tree,
)
from steelyard.model.variations import Lookup

_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "logistic": "Sigmoid", "identity": "Identity"}


class OnnxTranslator(OnnxBuilder):
    """A builder that translates the features and operations of a model."""

    def __init__(self, input_name: str) -> None:
        super().__init__(input_name)
        self._segments: dict[tuple[Tensor, bytes], tuple[Tensor, Tensor]] = {}

    def emit_numeric_input(self, x: Tensor, feature: Feature, dtype: np.dtype[Any]) -> Tensor:
        """Emit `Feature.read_column` of a column that was passed as `dtype`, with strings as indices of categories."""
        if feature.dtype == "coded":
            return self._emit_grid(tabulate_numeric_codes(feature), [x])
        if feature.categories is not None:
            is_valid = x.apply_op("Equal", x.clip(0, len(feature.categories) - 1).apply_op("Round"))
            return is_valid.apply_op("Or", x.is_nan()).select_where(x, get_default_code(feature))
        for sentinel in feature.sentinels:
            low, high = compute_sentinel_range(sentinel, dtype)
            is_sentinel = x.apply_op("GreaterOrEqual", low).apply_op("And", x.apply_op("LessOrEqual", high))
            x = is_sentinel.select_where(np.nan, x)
        return x

    def emit_log_ratios(self, plan: ExportPlan, columns: Sequence[Tensor]) -> list[Tensor]:
        """Emit the nominal log ratio and that of each variation, before the cap, from each feature's encoded column."""
        graph = plan.model.build_graph(plan.kind, variations=(None, *plan.model.variations))
        assertions = self._emit_input_checks(columns, plan.features)
        values: list[Tensor] = []
        for node in graph.nodes:
            if isinstance(node.operation, InputColumn):
                values.append(columns[node.operation.index])
            else:
                values.append(self._emit_operation(node.operation, [values[index] for index in node.inputs]))
        outputs = [[values[index] for index in output] for output in graph.outputs]
        is_nonfinite = _emit_sum([logit - logit for logits in outputs for logit in logits]).is_nan()
        check = _emit_sum([*assertions, _emit_assertion(is_nonfinite, "the classifier has no finite output for a row")])
        return [
            _emit_sum([check, *map(_emit_log_factor, plan.spec.factors, logits, strict=True)]) for logits in outputs
        ]

    def _emit_input_checks(self, columns: Sequence[Tensor], features: Sequence[Feature]) -> list[Tensor]:
        """Emit assertions that `Feature.is_unknown` is false. Numeric columns are tested together, which is faster."""
        assertions, without_nan, without_inf = [], [], []
        for x, feature in zip(columns, features, strict=True):
            if not feature.has_missing:
                without_nan.append(x)
            if feature.n_codes:
                message = f"column {feature.name!r} has a category not in training"
                assertions.append(_emit_assertion(x.apply_op("IsInf"), message))
            elif not feature.has_infinite:
                without_inf.append(x)
        for test, group, problem in (("IsNaN", without_nan, "a missing value"), ("IsInf", without_inf, "an infinity")):
            if group:
                count = self.stack_columns(group).apply_op(test).astype(np.float32).sum_columns()
                message = f"a column has {problem}, and had none in training"
                assertions.append(_emit_assertion(count.astype(np.bool_), message))
        return assertions

    def _emit_operation(self, op: Operation, inputs: Sequence[Tensor]) -> Tensor:
        match op:
            case Linear():
                total = self.stack_columns(inputs).apply_op("MatMul", np.array(op.weights or [0.0])[:, None])
                return (total + op.offset).clip(op.low, op.high)
            case Rounding():
                return _emit_rounding(op, inputs[0])
            case Scaled():
                return (inputs[0] - float(op.shift)) / float(op.scale)
            case Indicator():
                is_equal = inputs[0].is_nan() if np.isnan(op.value) else inputs[0].apply_op("Equal", float(op.value))
                return is_equal.astype(np.float64)
            case Curve():
                return self._emit_curve(op, inputs[0])
            case Grid():
                return self._emit_grid(op, inputs)
            case Quadratic():
                x = self.stack_columns(inputs)
                return (x * x.apply_op("Gemm", op.matrix.astype(float), op.linear.astype(float))).sum_columns()
            case Polynomial():
                return self._emit_polynomial(op, inputs)
            case Network():
                return _emit_network(op, self.stack_columns(inputs))
            case Lookup(values):
                return inputs[0].astype(np.int64).apply_op("Squeeze", [1]).index_into(values).astype(np.float64)
            case OutputSelector(index):
                return inputs[0].apply_op("Gather", [index], axis=1)
            case ForestSum():
                return self._emit_forest(merge_forests(op), inputs)
            case ObliviousForest():
                return self._emit_forest(expand_oblivious_trees(op), inputs)
        raise TypeError(f"{type(op).__name__} cannot be exported to ONNX")

    def _emit_bin_index(self, x: Tensor, cuts: Float64Array, comparison: str = "BRANCH_LT") -> Tensor:
        """Emit the int64 number of cuts <= x, or with "BRANCH_LEQ" of cuts < x. NaN gives len(cuts) + 1."""
        # Node i of a balanced tree covers the bins [low[i], high[i]).
        low, high, left_children = [0], [len(cuts) + 1], []
        for start, stop in zip(low, high, strict=False):  # both lists grow during the iteration
            is_split = stop - start > 1
            left_children.append(len(low) if is_split else 0)
            if is_split:
                middle = (start + stop) // 2
                low += [start, middle]
                high += [middle, stop]
        left = np.array(left_children)
        thresholds = np.r_[0.0, cuts][np.add(low, high) // 2]
        search_tree = build_tree(np.where(left, 0, -1), thresholds, True, left, left + 1, low)
        bin_index = self._emit_tree_ensemble(search_tree, [x], comparison).astype(np.int64)
        return x.is_nan().select_where(len(cuts) + 1, bin_index)

    def _emit_curve(self, curve: Curve, x: Tensor) -> Tensor:
        knots = curve.knots.astype(float)
        key = x, knots.tobytes()
        if key not in self._segments:
            # Curves with equal knots use the same segment index and offset. For NaN these are len(knots) and 0.
            segment = self._emit_bin_index(x, knots[1:])
            offset = x.clip(knots[0], knots[-1]) - segment.index_into(np.append(knots, 0.0))
            self._segments[key] = segment, x.is_nan().select_where(0.0, offset)
        segment, offset = self._segments[key]
        value, slope = map(segment.index_into, tabulate_segments(curve))
        return value + slope * offset

    def _emit_polynomial(self, polynomial: Polynomial, inputs: Sequence[Tensor]) -> Tensor:
        curves = [self._emit_curve(curve, inputs[curve.column]) for curve in polynomial.curves.to_curves()]
        matrix = self.stack_columns([*curves, *inputs, self.zeros + 1.0])  # factor -1 selects the ones
        factors = (matrix.apply_op("Gather", indices, axis=1) for indices in pad_factors(polynomial).T.astype(np.int64))
        products: Tensor = reduce(operator.mul, factors)
        return products.apply_op("MatMul", polynomial.coefficients.astype(float)[:, None])

    def _emit_grid(self, grid: Grid, inputs: Sequence[Tensor]) -> Tensor:
        cell = self.zeros.astype(np.int64)
        for x, cuts in zip(inputs, grid.cuts, strict=True):
            cell = cell * (len(cuts) + 2) + self._emit_bin_index(x, cuts)
        return cell.index_into(grid.values.astype(float).ravel())

    def _emit_forest(self, forest: Forest, inputs: Sequence[Tensor]) -> Tensor:
        """Emit a forest. Each distinct categorical split becomes an extra input: 0 for left and 1 for right."""
        if not len(forest.roots):
            return self.zeros
        inputs = list(inputs)
        column, threshold = forest.column.copy(), forest.threshold.copy()
        split_columns: dict[tuple[int, bytes], int] = {}
        for node, cuts in get_categorical_splits(forest).items():
            key = column[node], cuts.tobytes()
            if key not in split_columns:
                split_columns[key] = len(inputs)
                directions = np.r_[np.arange(len(cuts) + 1) % 2, np.nan]
                inputs.append(self._emit_bin_index(inputs[column[node]], cuts, "BRANCH_LEQ").index_into(directions))
            column[node], threshold[node] = split_columns[key], 0.5
        forest = replace(forest, column=column, threshold=threshold)
        return self._emit_tree_ensemble(forest, inputs, "BRANCH_LEQ").astype(np.float64)

    def _emit_tree_ensemble(self, forest: Forest, inputs: Sequence[Tensor], comparison: str) -> Tensor:
        """Emit the sum of leaves, as float32. The thresholds and the accumulation are float64."""
        tree = np.full(len(forest.column), -1)
        level = forest.roots
        tree[level] = np.arange(len(level))
        while len(level := level[forest.column[level] >= 0]):
            tree[forest.left[level]] = tree[forest.right[level]] = tree[level]
            level = np.concatenate([forest.left[level], forest.right[level]])
        # ONNX requires the reachable nodes to be ordered by tree, and numbered from each root.
        order = np.argsort(tree, kind="stable")[np.count_nonzero(tree < 0) :]
        node_ids = np.zeros(len(tree), int)
        node_ids[order] = np.arange(len(order)) - np.searchsorted(tree[order], tree[order])
        is_split = forest.column[order] >= 0
        leaves = order[~is_split]

        # If all inputs are columns of one matrix, reading that matrix avoids a copy.
        matrix, *other_matrices = {x.matrix for x in inputs} or [None]
        if matrix and not other_matrices:
            input_columns = [x.column for x in inputs]
        else:
            matrix, input_columns = self.stack_columns(inputs), list(range(len(inputs)))
        output = matrix.apply_op(
            "TreeEnsembleRegressor",
            domain="ai.onnx.ml",
            n_targets=1,
            nodes_values_as_tensor=numpy_helper.from_array(forest.threshold[order].astype(float)),
            target_weights_as_tensor=numpy_helper.from_array(forest.value[leaves].astype(float)),
        )
        # The lists are added directly, because `make_node` would inspect every entry to infer their types.
        add_attribute = self.nodes[-1].attribute.add
        modes = np.where(is_split, comparison.encode(), b"LEAF")
        add_attribute(name="nodes_modes", type=AttributeProto.STRINGS, strings=modes.tolist())
        for name, values in {
            "nodes_treeids": tree[order],
            "nodes_nodeids": node_ids[order],
            "nodes_featureids": np.array([*input_columns, 0])[forest.column[order]],
            "nodes_truenodeids": node_ids[is_split * forest.left[order]],
            "nodes_falsenodeids": node_ids[is_split * forest.right[order]],
            "nodes_missing_value_tracks_true": forest.missing_left[order].astype(int),
            "target_treeids": tree[leaves],
            "target_nodeids": node_ids[leaves],
            "target_ids": np.zeros_like(leaves),
        }.items():
            add_attribute(name=name, type=AttributeProto.INTS, ints=values.tolist())
        return output


def emit_string_input(x: Tensor, feature: Feature) -> Tensor:
    """Emit `Feature.read_column` of a column that was passed as strings."""
    codes = tabulate_text_codes(feature)
    return x.apply_op(
        "LabelEncoder",
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_floats=list(codes.values()),
        default_float=get_default_code(feature),
    ).astype(np.float64)


def _emit_sum(terms: Sequence[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def _emit_assertion(is_invalid: Tensor, message: str) -> Tensor:
    """Emit a term that is 0, but fails the run if `is_invalid` is true for any row.

    ONNX has no assertion, but an index out of range is an error, and a runtime reports the node's name, `message`. A
    runtime that clamps the index gives NaN instead.
    """
    index = is_invalid.astype(np.int64) * 2
    return index.index_into([0.0], name=message) + is_invalid.select_where(np.nan, 0.0)


def _emit_rounding(rounding: Rounding, x: Tensor) -> Tensor:
    scale = 10.0**rounding.decimals
    rounded = x.astype(np.float32).astype(np.float64)
    decimal = (rounded * scale).apply_op("Round") / scale
    magnitude = rounded.apply_op("Abs")
    is_decimal = (decimal - rounded).apply_op("Abs").apply_op("LessOrEqual", magnitude * TOLERANCE)
    return magnitude.apply_op("Less", rounding.limit).select_where(is_decimal.select_where(decimal, rounded), x)


def _emit_network(network: Network, x: Tensor) -> Tensor:
    dtype = np.float32 if network.weights[0].dtype == np.float32 else np.float64
    hidden = x.astype(dtype)
    for layer, (weights, biases) in enumerate(zip(network.weights, network.biases, strict=True)):
        if layer and network.activation == "smooth":
            gate = hidden / (hidden * hidden + dtype(1)).apply_op("Sqrt")
            hidden = hidden * dtype(0.5) * (gate + dtype(1))
        elif layer:
            hidden = hidden.apply_op(_ACTIVATIONS[network.activation])
        # Before 1.18, onnxruntime fuses a Gemm and a following activation into a kernel that lacks float64.
        hidden = hidden.apply_op("Gemm", weights.astype(dtype)) + biases.astype(dtype)
    # A runtime's activation may not propagate NaN.
    return x.apply_op("Abs").sum_columns().is_nan().select_where(np.nan, hidden.astype(np.float64))


def _emit_log_factor(factor: Factor, logit: Tensor) -> Tensor:
    term = logit if factor.temperature == 1 else logit / float(factor.temperature)
    if factor.mode in ("direct", "DeepEfficiency"):  # log sigmoid f = min(f, 0) - log(1 + e^-|f|)
        softplus = (term.apply_op("Abs").apply_op("Neg").apply_op("Exp") + 1.0).apply_op("Log")
        term = term.clip(-np.inf, 0) - softplus
    if factor.mode in ("inverse-LR", "DeepEfficiency"):
        term = term.apply_op("Neg")
    term = term.clip(-np.inf, np.log(factor.stage_max or np.inf))
    return term if (factor.power, factor.offset) == (1, 0) else term * float(factor.power) + float(factor.offset)
