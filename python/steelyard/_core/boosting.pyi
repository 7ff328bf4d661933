import numpy as np
from numpy.typing import NDArray

from steelyard._core.model import _Pybind11Type
from steelyard.kernels.arrays import Float32Array, FloatArray

class Booster(metaclass=_Pybind11Type):
    def __init__(self, codes: NDArray[np.uint8], y: FloatArray, weight: FloatArray, logit: Float32Array) -> None: ...
    def add_trees(
        self,
        columns: NDArray[np.integer],
        first_rows: NDArray[np.integer],
        *,
        n_split_rows: int,
        ridge: float,
        max_step: float,
        rate: float,
        n_threads: int,
    ) -> tuple[NDArray[np.int32], NDArray[np.int32], Float32Array]: ...
