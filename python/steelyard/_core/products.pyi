from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard._core.model import _Pybind11Type
from steelyard.kernels.arrays import Float32Array, FloatArray

n_codes: int

class Terms(metaclass=_Pybind11Type):
    def __init__(self, columns: NDArray[np.int32], tables: Float32Array, factors: NDArray[np.int32], /) -> None: ...
    def compute_values(self, codes: NDArray[np.uint8], scale: FloatArray, out: Float32Array) -> None: ...
    def combine(self, codes: NDArray[np.uint8], coefficients: FloatArray, n_threads: int, /) -> Float32Array: ...
    def score_columns(
        self,
        codes: NDArray[np.uint8],
        columns: Sequence[
            tuple[int, Float32Array, Float32Array, NDArray[np.int32], int, int, Sequence[tuple[int, int]]]
        ],
        gradient: FloatArray,
        curvature: FloatArray,
        relative_ridge: float,
        absolute_ridge: float,
        n_threads: int,
        /,
    ) -> tuple[NDArray[np.int32], Float32Array]: ...
