from collections.abc import Sequence
from typing import Any

from steelyard.kernels.arrays import Float64Array, FloatArray

def compose_weights(
    logits: list[Any],
    factors: Sequence[tuple[str, float, float | None, float, float]],
    prior: object,
    max_ratio: float | None,
    scale: float,
    as_log: bool,
    out: FloatArray | None,
    n_threads: int,
) -> tuple[FloatArray, int] | None: ...
def summarize_weights(
    weights: FloatArray, scale: float, n_threads: int
) -> tuple[float, float, float, float, float, int, int]: ...
def clip_weights(weights: FloatArray, cap: float, n_threads: int) -> tuple[FloatArray, int, float]: ...
def select_above(weights: FloatArray, threshold: float, n_threads: int) -> Float64Array: ...
def find_highest_cap(
    weights: FloatArray, threshold: float, tail: Float64Array, min_ess: float, n_threads: int
) -> tuple[float, float]: ...
