"""Locate the differences between the samples before and after reweighting, and attribute the shift to variables."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from steelyard._support.jobs import run_in_threads
from steelyard._support.runtime import get_thread_count
from steelyard.diagnostics.checks.differences import Difference, find_differences
from steelyard.diagnostics.checks.drivers import Driver, rank_drivers
from steelyard.diagnostics.checks.pair import SamplePair
from steelyard.diagnostics.checks.pair_binning import bin_pair
from steelyard.diagnostics.checks.variables import FeatureClosure

_MIN_ROWS = 5_000
_MAX_ROWS = 150_000  # of each sample: enough to detect a region of 0.1% that is wrong by a factor of two
_MAX_CELLS = 6_000_000  # rows of one sample times variables, which bounds the time on wide tables
_MAX_SPECTATOR_DISTANCE = 0.5  # above which a spectator differs everywhere, so that a region adds no information


def describe_shift(
    pair: SamplePair, closures: Sequence[FeatureClosure], n_jobs: int | None
) -> tuple[tuple[Driver, ...], tuple[Difference, ...], tuple[Difference, ...]]:
    """Return the drivers, the differences before reweighting, and the differences after it.

    `closures` has an entry for each variable of `pair`. Spectators are searched separately, and only after reweighting.
    """
    features = [column for column, closure in enumerate(closures) if closure.role != "spectator"]
    spectators = [column for column, closure in enumerate(closures) if closure.role == "spectator"]
    pair = pair.limit_rows(int(np.clip(_MAX_CELLS // len(closures), _MIN_ROWS, _MAX_ROWS)))
    if not pair.has_positive_sums():
        return tuple(Driver(closures[column].name, 0.0) for column in features), (), ()
    binning = bin_pair(pair, n_jobs)

    def sort_features(stage: str) -> list[int]:
        """Return the feature columns with the most significant mismatch at `stage` first."""
        comparisons = [getattr(closure, stage) for closure in closures]
        return sorted(features, key=lambda column: (comparisons[column].min_p_value, -comparisons[column].chi2))

    # Much of a search is serial NumPy code, so the two searches run concurrently and divide the threads.
    stages = pair.tested_stages
    threads_per_search = max(1, get_thread_count(n_jobs, binning.codes.size) // len(stages))
    searches = [
        partial(find_differences, binning, stage, sort_features(stage), spectators, threads_per_search)
        for stage in stages
    ]
    results = run_in_threads(searches, n_jobs=n_jobs, elements_per_job=binning.codes.size)
    before, after = results[0], results[-1]

    overlapping = [column for column in spectators if closures[column].after.size < _MAX_SPECTATOR_DISTANCE]
    in_spectators = find_differences(binning, stages[-1], overlapping, (), n_jobs)
    drivers = rank_drivers(binning, sort_features("before"), list(before), n_jobs)
    return drivers, tuple(before.values()), (*after.values(), *in_spectators.values())
