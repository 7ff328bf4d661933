"""Translate a graph into C++ statements, which call the functions of runtime.hpp on constant tables.

Each value has a slot in the array `v`, and slot 0 holds 1. Only numbers and escaped strings are inserted into the code.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
from numpy.typing import ArrayLike

from steelyard.data.precision import TOLERANCE, Rounding
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.model.export.breakpoints import convert_thresholds
from steelyard.model.export.input_encoding import (
    get_default_code,
    list_sentinel_ranges,
    tabulate_numeric_codes,
    tabulate_text_codes,
)
from steelyard.model.export.lowering import (
    InfixSyntax,
    get_categorical_splits,
    merge_forests,
    pad_factors,
    tabulate_segments,
)
from steelyard.model.export.plan import ExportPlan
from steelyard.model.graph import ForestSum, Graph, InputColumn, Linear, Operation, OutputSelector
from steelyard.model.nodes import (
    Curve,
    Forest,
    Grid,
    Indicator,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    Scaled,
    build_leaf,
    concatenate_forests,
)
from steelyard.model.variations import Lookup

_UNESCAPED_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')  # ?? starts a trigraph
_TREE_BATCH_SIZE = 8  # must match `eval_forest` in runtime.hpp
_MAX_BINS = 256  # must match `eval_oblivious_forest` in runtime.hpp
_ENTRIES_PER_LINE = 8

_SYNTAX = InfixSyntax({"inf": "infinity", "-inf": "-infinity", "nan": "missing"}, "log_sigmoid({})")
format_number = _SYNTAX.format_number


def format_string(text: str) -> str:
    """Return a string literal of the UTF-8 bytes of `text`, which is also safe at the end of a comment."""
    escaped = "".join(chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in _encode_utf8(text))
    escaped = escaped.replace("/*", "/\\052").replace("*/", "\\052/")  # these delimit a comment
    return f'"{escaped}"'


def _format_string_view(text: str) -> str:
    return f"{{{format_string(text)}, {len(_encode_utf8(text))}}}"


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class ConstantPool:
    """The constant arrays of a header. Each `add_` method returns an array's name, and equal arrays have one name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, tuple[str, ...]], str] = {}

    def add_array(self, element_type: str, entries: Iterable[str]) -> str:
        return self._names.setdefault((element_type, tuple(entries)), f"table{len(self._names)}")

    def add_doubles(self, values: ArrayLike) -> str:
        return self.add_array("double", map(format_number, np.ravel(values).tolist()))

    def add_floats(self, values: ArrayLike) -> str:
        return self.add_array("float", (f"{value!s}f" for value in np.ravel(values).astype(np.float32)))

    def add_slots(self, slots: ArrayLike) -> str:
        return self.add_array("std::uint32_t", map(str, np.ravel(slots).tolist()))

    def format_definitions(self) -> list[str]:
        definitions = []
        for (element_type, entries), name in self._names.items():
            lines = map(", ".join, batched(entries, _ENTRIES_PER_LINE, strict=False))
            values = "{\n  " + ",\n  ".join(lines) + "}" if entries else ""
            definitions.append(f"inline constexpr std::array<{element_type}, {len(entries)}> {name}{{{values}}};")
        return definitions


class CppFunction:
    """The body of a function that evaluates a graph. Its `_emit_` methods add statements and return a slot.

    Attributes
    ----------
    statements
        The statements that run once.
    loop_statements
        With `replicas`, the statements that then run for each replica `r`. Sampled replicas differ only in the output
        that they read, so the first is translated as the body of a loop.
    results
        An expression for each log ratio before the cap. With a loop there is only one.
    slot_count
        The length of the array `v`.
    """

    def __init__(self, plan: ExportPlan, graph: Graph, pool: ConstantPool, *, replicas: bool = False) -> None:
        self.statements: list[str] = []
        self.loop_statements: list[str] = []
        self.slot_count = 1
        self._pool = pool
        self._has_loop = replicas and any(isinstance(node.operation, OutputSelector) for node in graph.nodes)
        self._is_in_loop = False
        self._loop_slots: set[int] = set()
        self._slots: dict[str, int] = {}  # by expression
        self._searches: dict[str, str] = {}  # the variable that holds the result of each call

        columns = [self._emit_input(f"x{index}", feature) for index, feature in enumerate(plan.features)]
        outputs = graph.outputs[:1] if self._has_loop else graph.outputs
        slots: list[int] = []
        for node in graph.nodes[: 1 + max(map(max, outputs))]:
            if isinstance(node.operation, InputColumn):
                slots.append(columns[node.operation.index])
            else:
                slots.append(self._emit_operation(node.operation, [slots[index] for index in node.inputs]))
        self.results = []
        for output in outputs:
            logits = [f"check_logit(v[{slots[node]}])" for node in output]
            self.results.append(" + ".join(map(_SYNTAX.format_log_factor, plan.spec.factors, logits, strict=True)))

    def _emit_input(self, argument: str, feature: Feature) -> int:
        """Emit `Feature.read_column` of an argument, which throws if `Feature.is_unknown` is true for it."""
        value = argument
        if feature.is_text:
            codes = tabulate_text_codes(feature)
            texts = sorted(codes, key=_encode_utf8)
            keys = self._pool.add_array("std::string_view", map(_format_string_view, texts))
            values = self._pool.add_doubles([codes[text] for text in texts])
            value = f"find_code({value}, {keys}, {values}, {format_number(get_default_code(feature))})"
        elif feature.n_codes:
            value = self._format_grid(tabulate_numeric_codes(feature), [value])
        else:
            for low, high in list_sentinel_ranges(feature):
                value = f"mask_range({value}, {format_number(low)}, {format_number(high)})"
        allow_nan, allow_inf = np.where(feature.is_unknown(np.array([np.nan, np.inf])), "false", "true")
        name = _format_string_view(str(feature.name))
        return self._emit_value(f"check_input({value}, {allow_nan}, {allow_inf}, {name})")

    def _emit_operation(self, op: Operation, inputs: Sequence[int]) -> int:
        """Return the slot of the result. An operation with several results fills consecutive slots."""
        if isinstance(op, OutputSelector) and not self._has_loop:
            return inputs[0] + op.index
        self._is_in_loop = isinstance(op, OutputSelector) or not self._loop_slots.isdisjoint(inputs)
        x = [f"v[{slot}]" for slot in inputs]
        match op:
            case Curve():
                return self._emit_curve(op, inputs[0])
            case Network():
                return self._emit_array(self._format_network(op, inputs), len(op.biases[-1]))
            case Lookup(values):
                width = values.shape[1]
                row = f"{self._pool.add_floats(values)}.data() + static_cast<std::size_t>({x[0]}) * {width}"
                return self._emit_array(row, width)
            case Linear():
                total = self._format_polynomial(np.c_[[0, *inputs]], np.r_[op.offset, op.weights])
                expression = _SYNTAX.format_clip(total, op.low, op.high)
            case Rounding():
                parameters = ", ".join(map(format_number, (10**op.decimals, TOLERANCE, op.limit)))
                expression = f"round_input({x[0]}, {parameters})"
            case Scaled():
                expression = f"({x[0]} - {format_number(op.shift)}) / {format_number(op.scale)}"
            case Indicator():
                expression = f"is_equal({x[0]}, {format_number(op.value)})"
            case Grid():
                expression = self._format_grid(op, x)
            case Quadratic():
                matrix, linear = map(self._pool.add_doubles, (op.matrix, op.linear))
                expression = f"eval_quadratic({self._format_gather(inputs)}, {matrix}.data(), {linear})"
            case Polynomial():
                curves = [self._emit_curve(curve, inputs[curve.column]) for curve in op.curves.to_curves()]
                # Factor -1 selects slot 0, which holds 1.
                expression = self._format_polynomial(np.take([*curves, *inputs, 0], pad_factors(op)), op.coefficients)
            case OutputSelector():
                expression = f"v[{inputs[0]} + r]"
            case ForestSum():
                nodes, tree_count = _format_tree_nodes(merge_forests(op))
                table = self._pool.add_array("TreeNode", nodes)
                expression = f"eval_forest({self._format_gather(inputs)}, {table}.data(), {tree_count})"
            case ObliviousForest():
                expression = self._format_oblivious_forest(op, x)
            case _:
                raise TypeError(f"{type(op).__name__} cannot be exported to C++")
        return self._emit_value(expression)

    def _add_statement(self, statement: str) -> None:
        (self.loop_statements if self._is_in_loop else self.statements).append(statement)

    def _emit_value(self, expression: str) -> int:
        if expression not in self._slots:
            self._slots[expression] = self.slot_count
            self._add_statement(f"v[{self.slot_count}] = {expression};")
            if self._is_in_loop:
                self._loop_slots.add(self.slot_count)
            self.slot_count += 1
        return self._slots[expression]

    def _emit_array(self, pointer: str, length: int) -> int:
        self._add_statement(f"store({pointer}, {length}, v.data() + {self.slot_count});")
        self.slot_count += length
        return self.slot_count - length

    def _emit_curve(self, curve: Curve, slot: int) -> int:
        segments = self._pool.add_doubles(np.column_stack(tabulate_segments(curve)))
        position = self._format_search("find_knot", f"v[{slot}]", curve.knots)
        return self._emit_value(f"eval_curve({position}, {segments}.data())")

    def _format_search(self, function: str, x: str, keys: Float64Array) -> str:
        """Return the variable that holds the result of a binary search. Equal searches run once."""
        call = f"{function}({x}, {self._pool.add_doubles(keys)}.data(), {len(keys)})"
        if call not in self._searches:
            self._searches[call] = f"i{len(self._searches)}"
            self._add_statement(f"const auto {self._searches[call]} = {call};")
        return self._searches[call]

    def _format_gather(self, slots: Sequence[int], element_type: str = "double") -> str:
        return f"gather<{element_type}>(v.data(), {self._pool.add_slots(slots)})"

    def _format_polynomial(self, slots: IntegerArray, coefficients: Float64Array) -> str:
        term_count, degree = slots.shape
        tables = f"{self._pool.add_slots(slots)}.data(), {self._pool.add_doubles(coefficients)}.data()"
        return f"sum_terms<{degree}>(v.data(), {tables}, {term_count})"

    def _format_grid(self, grid: Grid, inputs: Sequence[str]) -> str:
        cell = ""
        for x, cuts in zip(inputs, grid.cuts, strict=True):
            bin_index = self._format_search("find_bin", x, cuts)
            cell = f"({cell}) * {len(cuts) + 2} + {bin_index}" if cell else bin_index
        return f"{self._pool.add_doubles(grid.values)}[{cell or 0}]"

    def _format_oblivious_forest(self, forest: ObliviousForest, inputs: Sequence[str]) -> str:
        bins, splits = [], _MAX_BINS * forest.column
        for column, x in enumerate(inputs):
            is_selected = forest.column == column
            thresholds, ranks = np.unique(forest.threshold[is_selected], return_inverse=True)
            splits[is_selected] += ranks
            bins.append(self._format_search("find_bin", x, convert_thresholds(thresholds)))
        leaves = self._pool.add_array("std::int8_t", map(str, forest.leaves.ravel().tolist()))
        tree_count, depth = splits.shape
        tables = f"{self._pool.add_slots(splits)}.data(), {leaves}.data(), {tree_count}"
        return f"eval_oblivious_forest({{{', '.join(bins)}}}, {tables}, std::make_index_sequence<{depth}>())"

    def _format_network(self, network: Network, inputs: Sequence[int]) -> str:
        """Return a pointer to the outputs."""
        is_float32 = network.weights[0].dtype == np.float32
        add_table = self._pool.add_floats if is_float32 else self._pool.add_doubles
        hidden = self._format_gather(inputs, "float" if is_float32 else "double")
        for layer, (weights, biases) in enumerate(zip(network.weights, network.biases, strict=True)):
            if layer:
                hidden = f"activate<Activation::{network.activation}>({hidden})"
            hidden = f"eval_dense({hidden}, {add_table(weights)}.data(), {add_table(biases)})"
        return f"{hidden}.data()"


def _format_tree_nodes(forest: Forest) -> tuple[list[str], int]:
    """Return the `TreeNode` initializers and the number of trees. The roots come first, then each pair of children."""
    padding = [build_leaf(0.0)] * (-len(forest.roots) % _TREE_BATCH_SIZE)
    forest = _expand_categorical_splits(concatenate_forests([forest, *padding]))
    is_split = forest.column >= 0
    order = np.r_[forest.roots, np.column_stack([forest.left, forest.right])[is_split].ravel()]
    first_child = len(forest.roots) + 2 * (np.cumsum(is_split) - 1)
    values = np.where(is_split, forest.threshold, forest.value)[order].tolist()
    inputs = np.where(is_split, 2 * forest.column + 1 + forest.missing_left, 0)[order].tolist()
    left_children = np.where(is_split[order], first_child[order], np.arange(len(order))).tolist()
    nodes = map("{{{}, {}, {}}}".format, map(format_number, values), inputs, left_children, strict=True)
    return list(nodes), len(forest.roots)


def _expand_categorical_splits(forest: Forest) -> Forest:
    """Replace each categorical split by a binary search of its thresholds, whose branches end at its two children."""
    fields = ("column", "threshold", "missing_left", "left", "right", "value")
    nodes = list(zip(*(getattr(forest, name).tolist() for name in fields), strict=True))

    def add_search(split: int, cuts: Float64Array, low: int, high: int) -> int:
        """Return the node for values in the bins from `low` to `high` inclusive."""
        if low == high:
            return int((forest.left, forest.right)[low % 2][split])
        middle = (low + high) // 2
        children = add_search(split, cuts, low, middle), add_search(split, cuts, middle + 1, high)
        missing_left = forest.missing_left[split] or middle > 0  # NaN goes to bin 0 (left) or to bin 1 (right)
        nodes.append((forest.column[split], cuts[middle], missing_left, *children, 0.0))
        return len(nodes) - 1

    for split, cuts in get_categorical_splits(forest).items():
        add_search(split, cuts, 0, len(cuts))
        nodes[split] = nodes.pop()
    return replace(forest, **{name: np.array(values) for name, *values in zip(fields, *nodes, strict=True)})
