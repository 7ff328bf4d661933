from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard._core.model import Step, _Pybind11Type
from steelyard.kernels.arrays import Columns, Float64Array, FloatArray

n_units: int
dense_multiple: int
quadratic_multiple: int

def tabulate_floats(
    rows: Columns, steps: Sequence[Step], columns: Sequence[int], out: NDArray[np.float32], n_threads: int
) -> None: ...
def tabulate_codes(
    rows: Columns, steps: Sequence[Step], columns: Sequence[int], out: NDArray[np.int32], n_threads: int
) -> None: ...
def evaluate_logistic(
    design: Columns | None,
    coefficients: Float64Array,
    offset: FloatArray,
    y: FloatArray,
    weight: FloatArray,
    with_slopes: bool,
    n_threads: int,
    /,
) -> tuple[float, Float64Array, Float64Array, NDArray[np.float32]]: ...
def evaluate_quadratic(
    table: NDArray[np.float32],
    row_indices: NDArray[np.int32],
    coefficients: FloatArray,
    n_paired: int,
    n_threads: int,
    /,
) -> Float64Array: ...
def differentiate_quadratic(
    table: NDArray[np.float32],
    row_indices: NDArray[np.int32],
    coefficients: FloatArray,
    n_paired: int,
    offset: FloatArray,
    y: FloatArray,
    weight: FloatArray,
    n_threads: int,
    /,
) -> tuple[float, Float64Array, NDArray[np.float32]]: ...
def evaluate_tilt(
    columns: Columns,
    terms: Sequence[tuple[bool, float, float, float, float]],
    coefficients: Float64Array,
    ratio: FloatArray,
    weight: FloatArray,
    unit: float,
    cap: float,
    with_ratios: bool,
    diagonal: bool,
    n_threads: int,
    /,
) -> tuple[float, Float64Array, Float64Array, float, Float64Array]: ...

class Inputs(metaclass=_Pybind11Type):
    def __init__(self, dense: NDArray[np.float32], codes: NDArray[np.int32], n_codes: int, /) -> None: ...
    def compute_logits(
        self, parameters: NDArray[np.float32], row_indices: NDArray[np.int32], /
    ) -> NDArray[np.float32]: ...
    def add_gradient(
        self,
        parameters: NDArray[np.float32],
        row_indices: NDArray[np.int32],
        y: NDArray[np.float32],
        weight: NDArray[np.float32] | None,
        offset: NDArray[np.float32] | None,
        out: NDArray[np.float32],
    ) -> float: ...
    def advance_sampler(
        self,
        state: NDArray[np.float32],
        precision: NDArray[np.float32],
        row_indices: NDArray[np.int32],
        y: NDArray[np.float32],
        weight: NDArray[np.float32] | None,
        offset: NDArray[np.float32] | None,
        *,
        first_step: int,
        n_steps: int,
        batch_rows: int,
        rate: float,
        noise: float,
        prior_scale: float,
        floor: float,
        seed: int,
        n_threads: int = 1,
    ) -> float: ...
