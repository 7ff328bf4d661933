"""Build an ONNX graph from Python expressions on symbolic tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper


def _make_operator(op_type: str) -> Callable[[Tensor, Tensor | ArrayLike], Tensor]:
    return lambda left, right: left.apply_op(op_type, right)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in an ONNX graph. Each operator and method adds nodes to the graph, and returns their result."""

    builder: OnnxBuilder
    name: str
    matrix: Tensor | None = None
    """The tensor of which this is the column with index `column`, if any."""
    column: int = 0

    def apply_op(self, op_type: str, *operands: Tensor | ArrayLike, **attributes: Any) -> Tensor:
        """Add a node whose first input is this tensor."""
        return self.builder.add_node(op_type, self, *operands, **attributes)

    __add__ = _make_operator("Add")
    __sub__ = _make_operator("Sub")
    __mul__ = _make_operator("Mul")
    __truediv__ = _make_operator("Div")

    def is_nan(self) -> Tensor:
        return self.apply_op("IsNaN")

    def select_where(self, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
        return self.apply_op("Where", if_true, if_false)

    def sum_columns(self) -> Tensor:
        return self.apply_op("ReduceSum", [1])

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self.apply_op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, low: float, high: float) -> Tensor:
        """Limit the values to [low, high]. Unlike Clip and Min, this propagates NaN in every runtime."""
        result = self
        for comparison, limit in (("Less", float(low)), ("Greater", float(high))):
            if np.isfinite(limit):
                result = result.apply_op(comparison, limit).select_where(limit, result)
        return result

    def index_into(self, table: ArrayLike, **attributes: Any) -> Tensor:
        """Return the entries of a constant `table` at these indices."""
        return self.builder.add_node("Gather", table, self, **attributes)

    def split_columns(self, count: int) -> list[Tensor]:
        columns = [Tensor(self.builder, f"{self.name}_{index}", self, index) for index in range(count)]
        self.builder.nodes.append(helper.make_node("Split", [self.name], [column.name for column in columns], axis=1))
        return columns


class OnnxBuilder:
    """The nodes and constants of an ONNX graph, whose first input is called `input_name`."""

    def __init__(self, input_name: str) -> None:
        self.nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        row_count = Tensor(self, input_name).apply_op("Shape", end=1)
        self.zeros = self.add_node("Expand", 0.0, row_count.apply_op("Concat", [1], axis=0))
        """A column of zeros, which broadcasts a constant to all rows."""

    def add_node(self, op_type: str, *inputs: Tensor | ArrayLike, **attributes: Any) -> Tensor:
        """Add a node and return its output. Inputs that are not a `Tensor` become constants."""
        names = [value.name if isinstance(value, Tensor) else self._add_constant(value) for value in inputs]
        output = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return Tensor(self, output)

    def stack_columns(self, columns: Sequence[Tensor]) -> Tensor:
        """Concatenate columns into a matrix. Without any, return a column of zeros."""
        return self.add_node("Concat", *columns, axis=1) if columns else self.zeros

    def find_dependencies(self, outputs: Iterable[str]) -> tuple[list[NodeProto], list[TensorProto]]:
        """Return the nodes and constants that `outputs` depend on."""
        required = set(outputs)
        nodes = []
        for node in reversed(self.nodes):
            if not required.isdisjoint(node.output):
                required.update(node.input)
                nodes.append(node)
        return nodes[::-1], [constant for constant in self._constants if constant.name in required]

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"const_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
