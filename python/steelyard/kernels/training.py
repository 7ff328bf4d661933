"""Kernels of the default classifier's learners: tabulated columns, the network's passes and the booster."""

from collections.abc import Sequence

import numpy as np

from steelyard._core import boosting, model, training
from steelyard.kernels.arrays import Columns, Float32Array, Float64Array, get_shape

NetworkInputs = training.Inputs
Booster = boosting.Booster

N_UNITS = training.n_units
"""The width of each hidden layer. cpp/simd/train/network.hpp describes the network."""


def tabulate_curves(columns: Columns, curves: Sequence[tuple[int, Float64Array, Float64Array, float]]) -> Float32Array:
    """Evaluate piecewise-linear curves, each (column, knots, values, value at NaN), into a (rows, curves) array."""
    out = np.empty((get_shape(columns)[0], len(curves)), np.float32)
    steps = [model.make_curve_step(*curve[1:]) for curve in curves]
    training.tabulate_floats(columns, steps, [curve[0] for curve in curves], out, 1)
    return out


def allocate_dense_inputs(n_rows: int, n_inputs: int) -> Float32Array:
    """Allocate a network's dense inputs: one column for the constant, `n_inputs` columns, and the kernels' padding."""
    return np.zeros((n_rows, n_inputs + 1 + -(n_inputs + 1) % training.dense_multiple), np.float32)
