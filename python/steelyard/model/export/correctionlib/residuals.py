"""The standardized residuals that the default classifier reads, as functions of the features' codes.

A table follows a function of a residual far better with that residual as an axis than with the features that it mixes.
`learners/ensemble/residuals.py` builds each as (sum of curves) * exp(-(sum of curves)).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import find_column
from steelyard.model.export.correctionlib.distillation import CODE_COUNT
from steelyard.model.graph import Graph, Operation
from steelyard.model.nodes import Polynomial

CODES_PER_UNIT = 32  # so the codes span four standard deviations on each side
_DECIMALS = 4


@dataclass(frozen=True, eq=False)
class CodedResidual:
    """The sum of `terms` times the product of `factors`. Each has, by column, a value for each code."""

    terms: dict[int, Float64Array]
    factors: dict[int, Float64Array]

    def compute_codes(self, codes: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
        """Return the residual's code for rows whose features have `codes`."""
        residual = np.sum([values[codes[column]] for column, values in self.terms.items()], axis=0)
        for column, values in self.factors.items():
            residual *= values[codes[column]]
        return np.asarray((residual * CODES_PER_UNIT + CODE_COUNT / 2).clip(0, CODE_COUNT - 1), np.uint8)


def find_residuals(graph: Graph, code_values: Sequence[Float64Array]) -> Iterator[CodedResidual]:
    """Yield the residuals in `graph`. `code_values` has a typical value of each feature for each of its codes."""

    def tabulate_sum(node: int) -> dict[int, Float64Array]:
        """Return the curves of a sum by column, with the constant added to the first. Any other node has none."""
        operation, inputs = graph.nodes[node].operation, graph.nodes[node].inputs
        tables: dict[int, Float64Array] = {}
        if not _is_sum_of_curves(operation):
            return tables
        for curve, coefficient in zip(operation.curves.to_curves(), operation.coefficients[1:], strict=True):
            if (column := find_column(graph, inputs[curve.column])) is None:
                return {}
            x = code_values[column]
            values = np.where(np.isnan(x), curve.missing, np.interp(x, curve.knots, curve.values))
            constant = 0.0 if tables else operation.coefficients[0]
            tables[column] = tables.get(column, constant) + coefficient * values
        return tables

    for node in graph.nodes:
        is_product = isinstance(node.operation, Polynomial) and node.operation.factors.tolist() == [[0, 1]]
        if is_product and len(node.inputs) == 2:
            difference, log_scale = map(tabulate_sum, node.inputs)
            if difference and log_scale:
                yield CodedResidual(
                    {column: values.round(_DECIMALS) for column, values in difference.items()},
                    {column: np.exp(-values).round(_DECIMALS) for column, values in log_scale.items()},
                )


def _is_sum_of_curves(operation: Operation) -> TypeGuard[Polynomial]:
    """Return whether the terms of `operation` are a constant, and then each of its curves."""
    return isinstance(operation, Polynomial) and np.array_equal(
        operation.factors, np.arange(-1, len(operation.curves.column))[:, None]
    )
