"""Flatten nested model nodes into a list of operations, and compile that list for the C++ core.

The core and every export follow the same `Graph`. It lists only the operations that a result needs. Nested sums and
linear layers collapse into one sum, and the forests of a sum into one operation.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steelyard._core import model as core
from steelyard._support.runtime import get_thread_count
from steelyard.data.precision import TOLERANCE, Rounding
from steelyard.data.schema import Feature, Schema, to_column_list
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, get_shape
from steelyard.kernels.weights import FactorFields, compose_factors
from steelyard.model.nodes import (
    ComputedInput,
    Curve,
    Curves,
    External,
    Factor,
    Forest,
    Grid,
    Indicator,
    Mapped,
    ModelNode,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    RatioSpec,
    Scaled,
    Sum,
)
from steelyard.model.variations import LOG_ONE_PLUS, Alternative, Lookup, Shift

_FINITE_LIMITS = np.array([np.finfo(np.float64).min, np.inf])
_VALUE_CLASSES = np.array([-np.inf, 0.0, np.inf, np.nan])
"""One value from each bin of a grid whose cuts are `_FINITE_LIMITS`."""
# The batches of an external classifier respect both limits, which bound its memory use.
_MAX_BATCH_ROWS = 65_536
_MAX_BATCH_VALUES = 1 << 23


@dataclass(frozen=True)
class InputColumn:
    """The operation that reads one column of the caller's rows."""

    index: int


@dataclass(frozen=True)
class Linear:
    """offset + weights @ inputs, clipped to [low, high]."""

    weights: tuple[float, ...] = ()
    offset: float = 0.0
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True)
class OutputSelector:
    """The operation that selects one output of its input, a `Network` or a `Lookup` with several outputs."""

    index: int


class WeightedForest(NamedTuple):
    forest: Forest
    weight: float
    inputs: NDArray[np.int32]
    """The input index of each of the forest's columns, or -1 for a column that no split uses."""


@dataclass(frozen=True, eq=False)
class ForestSum:
    """A weighted sum of forests, evaluated together so that each input is binned once."""

    members: tuple[WeightedForest, ...]


type Operation = (
    InputColumn
    | Rounding
    | Linear
    | Scaled
    | Curve
    | Indicator
    | ForestSum
    | ObliviousForest
    | Network
    | Quadratic
    | Polynomial
    | Grid
    | Lookup
    | OutputSelector
    | External
)


@dataclass(frozen=True)
class GraphNode:
    operation: Operation
    inputs: tuple[int, ...]
    """The indices of earlier graph nodes, which replace the operation's column numbers."""


class _Scope:
    """The columns that a model node reads. Each is added to the graph on first use."""

    def __init__(self, width: int, add_column: Callable[[int], int]) -> None:
        self.width = width
        self._add_column = cache(add_column)
        self.computed: dict[ComputedInput, int] = {}
        """The graph node of each input that was computed from these columns. The members of a blend reuse them."""

    def resolve_column(self, column: int) -> int:
        if not 0 <= column < self.width:
            raise ValueError(f"a model node reads column {column}, but there are {self.width} columns")
        return self._add_column(column)


@dataclass
class _SumAccumulator:
    """The terms of a flattened sum. `weights` is keyed by graph node."""

    offset: float = 0.0
    weights: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    forests: list[tuple[Forest, float, _Scope]] = field(default_factory=list)


class Graph:
    """The operations that compute the logits of a ratio, on rows with one column per feature.

    Attributes
    ----------
    nodes
        The operations, in topological order.
    outputs
        For each of the alternatives, by default the nominal ratio alone, the index in `nodes` of each factor's logit.
    """

    def __init__(
        self,
        stages: Mapping[str, ModelNode],
        spec: RatioSpec,
        features: Sequence[Feature],
        alternatives: Sequence[Alternative] = (),
        shifts: Sequence[Shift] = (),
    ) -> None:
        self.nodes: list[GraphNode] = []
        self._index_by_key: dict[Hashable, int] = {}
        self._scope = _Scope(len(features), partial(self._add_feature, features))
        self._stages = stages
        self._shifts = shifts
        self._added: dict[ModelNode | Shift, int] = {}
        self.outputs = [
            [self._add_factor(factor, alternative) for factor in spec.factors]
            for alternative in alternatives or [Alternative()]
        ]

    def _add_node(self, operation: Operation, *inputs: int) -> int:
        """Return the index of a graph node. Equivalent operations on the same inputs are added only once."""
        index = self._index_by_key.setdefault((_make_operation_key(operation), inputs), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(GraphNode(operation, inputs))
        return index

    def _add_feature(self, features: Sequence[Feature], index: int) -> int:
        column = self._add_node(InputColumn(index))
        rounding = features[index].rounding
        return column if rounding is None else self._add_node(rounding, column)

    def _add_factor(self, factor: Factor, alternative: Alternative) -> int:
        stage = factor.stage
        if factor.mode == "identity" or factor.power == 0:
            return self._add_node(Linear())
        inputs = [self._add_once(alternative.refits.get(stage) or self._get_stage(stage))]
        if stage in alternative.terms:
            inputs.append(self._add_once(alternative.terms[stage]))
        weights = [1.0] * len(inputs)
        for shift in self._shifts:
            if stage in shift.stages and alternative.shift_output is not None:
                if not 0 <= alternative.shift_output < shift.output_count:
                    raise ValueError(
                        f"a shift of {shift.output_count} outputs has no output {alternative.shift_output}"
                    )
                output = self._add_node(OutputSelector(alternative.shift_output), self._add_once(shift))
                inputs.append(output if shift.logit is None else self._add_node(LOG_ONE_PLUS, output))
                weights.append(shift.stages[stage])
        return self._add_sum(Linear(tuple(weights)), *inputs)

    def _get_stage(self, stage: str) -> ModelNode:
        if stage not in self._stages:
            raise ValueError(f"there is no stage {stage!r}; the stages are: {', '.join(self._stages)}")
        return self._stages[stage]

    def _add_once(self, node: ModelNode | Shift) -> int:
        """Return the graph node of something that reads the features, and that several alternatives may use."""
        if node not in self._added:
            self._added[node] = (
                self._add_shift(node) if isinstance(node, Shift) else self._add_model_node(node, self._scope)
            )
        return self._added[node]

    def _add_shift(self, shift: Shift) -> int:
        if isinstance(shift.inputs, Grid):
            return self._add_node(shift.layers, self._add_once(shift.inputs))
        inputs = [self._add_node(curve, self._scope.resolve_column(curve.column)) for curve in shift.inputs.to_curves()]
        if shift.logit is not None:
            inputs.append(self._add_node(shift.logit, self._add_once(self._get_stage(next(iter(shift.stages))))))
        return self._add_node(shift.layers, *inputs)

    def _add_sum(self, linear: Linear, *inputs: int) -> int:
        return inputs[0] if linear == Linear((1.0,)) else self._add_node(linear, *inputs)

    def _add_model_node(self, node: ModelNode, scope: _Scope) -> int:
        bounds: tuple[float, ...] = ()
        if isinstance(node, Sum):
            bounds = node.low, node.high
            node = replace(node, low=-np.inf, high=np.inf)
        terms = _SumAccumulator()
        self._collect_terms(node, 1.0, scope, terms)
        if terms.forests:
            terms.weights[self._add_forests(terms.forests)] = 1.0
        return self._add_sum(Linear(tuple(terms.weights.values()), terms.offset, *bounds), *terms.weights)

    def _collect_terms(self, node: ModelNode, weight: float, scope: _Scope, terms: _SumAccumulator) -> None:
        """Add `weight` times `node` to `terms`."""
        if weight == 0:
            return
        match node:
            case Sum() if (node.low, node.high) != (-np.inf, np.inf):
                terms.weights[self._add_model_node(node, scope)] += weight
            case Sum(children, child_weights, offset):
                if len(children) != len(child_weights):
                    raise ValueError("a sum must have one weight per child")
                terms.offset += weight * float(offset)
                for child, child_weight in zip(children, child_weights, strict=True):
                    self._collect_terms(child, weight * float(child_weight), scope, terms)
            case Mapped(inputs, child):
                child_scope = _Scope(len(inputs), partial(self._add_input, node, scope))
                self._collect_terms(child, weight, child_scope, terms)
            case Forest():
                terms.forests.append((node, weight, scope))
            case ObliviousForest():
                terms.weights[self._add_oblivious_forest(node, scope)] += weight
            case Network() if _count_layers(node) == 1:
                terms.offset += weight * float(node.biases[0][0])
                for column, (slope,) in enumerate(node.weights[0].tolist()):
                    if slope:
                        terms.weights[scope.resolve_column(column)] += weight * slope
            case _ if (columns := _list_columns(node)) is not None:
                index = self._add_node(node, *map(scope.resolve_column, columns))
                terms.weights[index] += weight

    def _add_input(self, mapped: Mapped, scope: _Scope, column: int) -> int:
        transform = mapped.inputs[column]
        if isinstance(transform, ComputedInput):
            if transform not in scope.computed:
                scope.computed[transform] = self._add_model_node(transform.child, scope)
            return scope.computed[transform]
        source = scope.resolve_column(transform.column)
        is_identity = transform == Scaled(transform.column)
        return source if is_identity else self._add_node(transform, source)

    def _add_oblivious_forest(self, forest: ObliviousForest, scope: _Scope) -> int:
        """Add `forest` with its columns renumbered, so that it has only the inputs that it splits on."""
        shape = forest.column.shape
        is_matrix = len(shape) == 2 and forest.column.size > 0 and forest.threshold.shape == shape
        if not is_matrix or forest.leaves.shape != (shape[0], 2 ** shape[1]):
            shapes = [array.shape for array in vars(forest).values()]
            raise ValueError(f"an oblivious forest's arrays cannot have shapes {shapes}")
        columns, input_index = np.unique(forest.column, return_inverse=True)
        renumbered = replace(forest, column=input_index.astype(np.int32))
        return self._add_node(renumbered, *map(scope.resolve_column, columns.tolist()))

    def _add_forests(self, forests: list[tuple[Forest, float, _Scope]]) -> int:
        input_indices: dict[int, int] = {}
        members = []
        for forest, weight, scope in forests:
            inputs = np.full(scope.width, -1, np.int32)
            for column in np.unique(forest.column[forest.column != -1]).tolist():
                inputs[column] = input_indices.setdefault(scope.resolve_column(column), len(input_indices))
            members.append(WeightedForest(forest, weight, inputs))
        return self._add_node(ForestSum(tuple(members)), *input_indices)


def _list_columns(node: Network | Quadratic | Polynomial | Grid | External) -> Sequence[int] | None:
    """Validate the array shapes of `node`, and return the columns that it reads, or None if it has no terms."""
    match node:
        case Network(weights):
            return range(len(weights[0]))
        case Quadratic(matrix, linear):
            if linear.ndim != 1 or matrix.shape != 2 * linear.shape:
                raise ValueError(f"a quadratic form cannot have shapes {matrix.shape} and {linear.shape}")
            return range(len(linear)) or None
        case Polynomial(factors, coefficients, curves):
            if factors.ndim != 2 or coefficients.shape != factors.shape[:1]:
                raise ValueError("a polynomial must have a row of factors per coefficient")
            last_column = max(int(curves.column.max(initial=-1)), int(factors.max(initial=-1)) - curves.column.size)
            return range(last_column + 1) if coefficients.size else None
        case Grid(columns, cuts, values):
            if values.shape != tuple(axis.size + 2 for axis in cuts):
                raise ValueError(f"a grid's values cannot have shape {values.shape}")
            return columns
    return range(node.n_columns)


def _count_layers(network: Network) -> int:
    """Validate the array shapes of `network`, and return its number of layers."""
    sizes = [*map(len, network.weights), 1]
    shapes = [layer.shape for layer in (*network.weights, *network.biases)]
    if not network.weights or shapes != [*pairwise(sizes), *((size,) for size in sizes[1:])]:
        raise ValueError(f"a network's layers must have matching shapes and end in one output, got shapes {shapes}")
    return len(network.weights)


def _make_operation_key(operation: Operation) -> Hashable:
    """Return a key that is equal for equivalent operations. It omits column numbers, which `inputs` replace."""
    match operation:
        case Scaled(_, shift, scale):
            return Scaled, shift, scale
        case Curve(_, knots, values, missing):
            return Curve, missing, _make_array_key(knots, values)
        case Grid(_, cuts, values):
            return Grid, _make_array_key(*cuts, values)
        case ObliviousForest(column, threshold, leaves):
            return ObliviousForest, _make_array_key(column, threshold, leaves)
        case Polynomial(factors, coefficients, curves):
            return Polynomial, _make_array_key(factors, coefficients, *vars(curves).values())
        case Quadratic(matrix, linear):
            return Quadratic, _make_array_key(matrix, linear)
        case Network(weights, biases, activation):
            return Network, activation, _make_array_key(*weights, *biases)
    return operation


def _make_array_key(*arrays: NDArray[np.generic]) -> Hashable:
    return tuple((array.dtype, array.shape, array.tobytes()) for array in arrays)


class CompiledGraph:
    """A graph compiled for the core. External classifiers are called first, and enter the core as extra columns.

    Parameters
    ----------
    graph, spec, schema
        The graph, and the spec and the features that it was built from.
    checked_count
        The number of leading features in which a value with no learned ratio is an error.
    """

    def __init__(self, graph: Graph, spec: RatioSpec, schema: Schema, checked_count: int = 0) -> None:
        self._names = schema.names
        self._checked_schema = Schema(schema.features[:checked_count])
        self._read_columns: list[int] = []
        self._external_calls: list[Callable[[Sequence[FloatArray]], Float64Array]] = []
        builder = _ProgramBuilder()
        values: list[int] = []  # the first value of each graph node in the core's program
        for node in graph.nodes:
            inputs = [values[index] for index in node.inputs]
            match node.operation:
                case InputColumn(index):
                    value = builder.add_column(index)
                    self._read_columns.append(index)
                case External() as external:
                    value = builder.add_column(len(self._names) + len(self._external_calls))
                    readers = [_make_input_reader(graph, index, external.name) for index in node.inputs]
                    self._external_calls.append(partial(_call_in_batches, external.logit, readers))
                case OutputSelector(index):
                    value = inputs[0] + index
                case operation:
                    value = builder.add_step(_compile_operation(operation, len(inputs)), *inputs)
            values.append(value)
        logits = [values[index] for output in graph.outputs for index in output]
        logits[0] = builder.add_unknown_check(logits[0], self._checked_schema.features)
        self._program = core.Program(builder.steps, logits, _list_factor_fields(spec), spec.max_ratio)
        self._row_nanoseconds = self._program.estimate_ns_per_row()

    def evaluate_rows(self, columns: Columns, log: bool, n_jobs: int | None) -> Float64Array:
        """Return the capped ratios, or their logs, with shape (outputs of the graph, rows)."""
        row_count, width = get_shape(columns)
        if width != len(self._names):
            raise ValueError(f"rows must have {len(self._names)} columns, got {width}")
        if self._external_calls:
            columns = to_column_list(columns)
            is_unknown = self._checked_schema.find_unknown_rows(columns)
            if is_unknown is not None:  # an external classifier must not receive such rows
                self._raise_row_error(int(np.argmax(is_unknown)), columns)
            columns += [call(columns) for call in self._external_calls]
        ratios, invalid_row = self._program.run(
            columns, log, get_thread_count(n_jobs, row_count * self._row_nanoseconds)
        )
        if invalid_row >= 0:
            self._raise_row_error(invalid_row, to_column_list(columns))
        return ratios

    def _raise_row_error(self, row: int, columns: list[FloatArray]) -> NoReturn:
        values = [(self._names[index], float(columns[index][row])) for index in sorted(self._read_columns)]
        extreme_values = [(name, value) for name, value in values if not abs(value) < 1e30]
        details = ", ".join(f"column {name!r} is {value}" for name, value in (extreme_values or values)[:5])
        raise ValueError(f"the classifier has no finite output for row {row}, where {details or 'it reads no column'}")


class _ProgramBuilder:
    """Collects the steps of a core program. Each `add_` method returns the index of the first value that it adds."""

    def __init__(self) -> None:
        self.steps: list[int | tuple[core.Step, Sequence[int]]] = []
        """Each is a column index, or a step with the earlier values that it reads."""
        self._value_count = 0
        self._column_values: dict[int, int] = {}

    def add_column(self, index: int) -> int:
        if index not in self._column_values:
            self.steps.append(index)
            self._column_values[index] = self._value_count
            self._value_count += 1
        return self._column_values[index]

    def add_step(self, step: core.Step, *inputs: int) -> int:
        self.steps.append((step, inputs))
        self._value_count += step.n_outputs
        return self._value_count - step.n_outputs

    def add_unknown_check(self, logit: int, features: Sequence[Feature]) -> int:
        """Add a value that equals `logit`, or NaN where one of the leading columns has no learned ratio.

        It is logit + 0 * x for each column x that must be finite, since 0 * x is NaN otherwise. A column that may hold
        only one of NaN and infinity first passes through a lookup table that maps the other to NaN.
        """
        checks = []
        for index, feature in enumerate(features):
            is_unknown = feature.is_unknown(_VALUE_CLASSES)
            if is_unknown.any():
                check = self.add_column(index)
                if not np.array_equal(is_unknown, ~np.isfinite(_VALUE_CLASSES)):
                    check = self.add_step(
                        core.make_grid_step([_FINITE_LIMITS], np.where(is_unknown, np.nan, 0.0)), check
                    )
                checks.append(check)
        if not checks:
            return logit
        return self.add_step(core.make_sum_step([1.0] + [0.0] * len(checks), 0.0, -np.inf, np.inf), logit, *checks)


def _compile_operation(operation: Operation, input_count: int) -> core.Step:
    match operation:
        case Linear(weights, offset, low, high):
            return core.make_sum_step(weights, offset, low, high)
        case Rounding(decimals, limit):
            return core.make_rounding_step(10.0**decimals, TOLERANCE, limit)
        case Scaled(_, shift, scale):
            return core.make_scale_step(shift, scale)
        case Indicator(_, value):
            return core.make_indicator_step(value)
        case Curve(_, knots, values, missing):
            return core.make_curve_step(knots, values, missing)
        case Grid(_, cuts, values):
            return core.make_grid_step(cuts, values)
        case Lookup(table):
            return core.make_lookup_step(table)
        case Quadratic(matrix, linear):
            return core.make_quadratic_step(matrix, linear)
        case Polynomial(factors, coefficients, Curves(columns, knot_counts, knots, values, missing_values)):
            return core.make_polynomial_step(
                factors, coefficients, columns, knot_counts, knots, values, missing_values, input_count
            )
        case Network(layers, biases, activation):
            return core.make_network_step(layers, biases, activation, layers[0].dtype == np.float32)
        case ObliviousForest(column, threshold, leaves):
            return core.make_oblivious_step(column, threshold, leaves, column.shape[1], input_count)
        case ForestSum(members):
            arrays = [(*vars(forest).values(), weight, inputs) for forest, weight, inputs in members]
            is_float32 = all(member.forest.value.dtype == np.float32 for member in members)
            return core.make_forest_step(arrays, input_count, is_float32)
    raise TypeError(f"{type(operation).__name__} has no step in the core")


def _list_factor_fields(spec: RatioSpec) -> list[FactorFields]:
    return [(f.mode, f.temperature, f.stage_max, f.power, f.offset) for f in spec.factors]


type _InputReader = Callable[[Sequence[FloatArray]], FloatArray]


def _make_input_reader(graph: Graph, index: int, classifier_name: str) -> _InputReader:
    """Return a function that computes one input of an external classifier: a raw, recoded or one-hot column."""
    node = graph.nodes[index]
    sources = [_make_input_reader(graph, source, classifier_name) for source in node.inputs]
    match node.operation:
        case InputColumn(column):
            return lambda columns: columns[column]
        case Rounding() as rounding:
            return lambda columns: rounding(sources[0](columns))
        case Indicator(_, value):  # of a category code, which is never NaN
            return lambda columns: np.asarray(sources[0](columns) == value, np.float64)
        case Curve(_, knots, values, missing):
            return lambda columns: np.where(np.isnan(x := sources[0](columns)), missing, np.interp(x, knots, values))
    raise TypeError(f"{classifier_name} must read raw, recoded or one-hot columns")


def _call_in_batches(
    compute_logits: Callable[[Float64Array], Float64Array],
    readers: Sequence[_InputReader],
    columns: Sequence[FloatArray],
) -> Float64Array:
    logits = np.empty(len(columns[0]))
    batch_size = min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // len(readers) + 1)
    for start in range(0, len(logits), batch_size):
        rows = slice(start, start + batch_size)
        batch = [column[rows] for column in columns]
        logits[rows] = compute_logits(np.stack([read(batch) for read in readers], axis=1, dtype=np.float64))
    return logits


# The cache is outside the nodes, so that they can be pickled and copied.
_compiled_nodes: WeakKeyDictionary[ModelNode, dict[int, CompiledGraph]] = WeakKeyDictionary()


def evaluate_logits(node: ModelNode, columns: Columns, *, n_jobs: int | None = None) -> Float64Array:
    """Return the value of `node` for each row. Raise `ValueError` if one is not finite."""
    by_width = _compiled_nodes.setdefault(node, {})
    width = get_shape(columns)[1]
    if width not in by_width:
        by_width[width] = _compile_stage("", node, width)
    return by_width[width].evaluate_rows(columns, True, n_jobs).ravel()


def evaluate_changes(
    stage: str, alternatives: Sequence[Alternative], shifts: Sequence[Shift], columns: Columns, n_jobs: int | None
) -> Float64Array:
    """Return the sum of the terms that each alternative adds to `stage`, with shape (alternatives, rows)."""
    compiled = _compile_stage(stage, Sum((), ()), get_shape(columns)[1], alternatives, shifts)
    return compiled.evaluate_rows(columns, True, n_jobs)


def _compile_stage(
    stage: str, node: ModelNode, width: int, alternatives: Sequence[Alternative] = (), shifts: Sequence[Shift] = ()
) -> CompiledGraph:
    spec = RatioSpec((Factor(stage),))
    schema = Schema(tuple(map(Feature, range(width))))
    return CompiledGraph(Graph({stage: node}, spec, schema.features, alternatives, shifts), spec, schema)


def combine_logits(spec: RatioSpec, stage_logits: Mapping[str, ArrayLike], *, log: bool = False) -> Float64Array:
    """Return the capped ratio, or its log, from the logits of each stage."""
    logits = [np.asarray(stage_logits[factor.stage], np.float64) for factor in spec.factors]
    return np.asarray(compose_factors(logits, _list_factor_fields(spec), max_ratio=spec.max_ratio, log=log))
