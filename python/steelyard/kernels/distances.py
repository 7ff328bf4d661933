"""Exact distances between two weighted samples, column by column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from steelyard._core import closure
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float64Array, FloatArray

_COLUMNS_PER_CALL = 128  # bounds the memory of profiles
_REPLICATE_GROUPS = 64  # of 64 bootstrap replicates each, so a p-value of 0.05 has a standard error of 0.003


@dataclass(frozen=True)
class Distances:
    """The distances between the source, under one weight vector, and the target.

    KS orders NaN above all other values. The other fields use the finite values, and are NaN if those have no weight.
    """

    ks: float
    ks_p_value: float
    wasserstein: float
    source_mean: float
    source_variance: float
    target_mean: float
    target_variance: float


@dataclass(frozen=True, eq=False)
class Profile:
    """Sums of w, |w| and w^2 in a few thousand ordered buckets of a column. NaN, if present, is the last bucket."""

    low: Float64Array
    high: Float64Array
    source: Float64Array
    source_magnitude: Float64Array
    source_variance: Float64Array
    target: Float64Array
    target_variance: Float64Array


def compare_columns(
    source: Sequence[FloatArray],
    source_weights: Sequence[FloatArray],
    target: Sequence[FloatArray],
    target_weight: FloatArray,
    *,
    design_effects: Float64Array | None = None,
    detailed: bool = True,
    n_jobs: int | None = None,
) -> Iterator[tuple[list[Distances], Profile]]:
    """Yield each column's distances under one to three source weight vectors, and its profile under the first.

    Weights may be negative, but each set must have a positive sum. Without `detailed`, the Wasserstein distance
    is NaN and the profile is empty. `design_effects`, by column and weight vector, scale the null variance.
    """
    effects = np.ones((len(source), len(source_weights))) if design_effects is None else design_effects
    work_ns = len(source) * (5 * (len(source_weights[0]) + len(target_weight)) + 50_000)
    threads = get_thread_count(n_jobs, work_ns if len(source) > 1 else 0)
    multipliers = _get_multipliers()
    for start in range(0, len(source), _COLUMNS_PER_CALL):
        chunk = slice(start, start + _COLUMNS_PER_CALL)
        results = closure.compare_columns(
            source[chunk], source_weights, target[chunk], target_weight, multipliers, effects[chunk], detailed, threads
        )
        for distances, profile in results:
            yield [Distances(*row) for row in distances.tolist()], Profile(*profile.T)


@cache
def _get_multipliers() -> NDArray[np.float32]:
    # A fixed seed makes each p-value a deterministic function of the data.
    return np.random.default_rng(0).standard_normal((_REPLICATE_GROUPS, *closure.multiplier_shape), np.float32)
