from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Columns, Float64Array, FloatArray

multiplier_shape: tuple[int, int]

def compare_columns(
    source: Columns,
    source_weights: Columns,
    target: Columns,
    target_weight: FloatArray,
    multipliers: NDArray[np.float32],
    design_effects: Float64Array,
    detailed: bool,
    n_threads: int,
) -> list[tuple[Float64Array, Float64Array]]: ...
def score_box(box: Sequence[float], samples: Sequence[float], penalty: float) -> tuple[float, float]: ...
def find_best_boxes(
    codes: NDArray[np.uint16],
    sizes: NDArray[np.intp],
    groups: Sequence[Sequence[int]],
    rows: NDArray[np.intp],
    n_source: int,
    weight: Float64Array,
    samples: Sequence[float],
    penalty: float,
    resolution: int,
    n_threads: int,
) -> Float64Array: ...
