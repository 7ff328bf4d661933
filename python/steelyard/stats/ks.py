"""The two-sample Kolmogorov-Smirnov test for weighted rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from steelyard.data.event_ids import factorize_events
from steelyard.data.precision import apply_common_rounding
from steelyard.data.sample import Sample, compute_weight_fractions, read_sample
from steelyard.data.sampling import subsample_stratified
from steelyard.data.table import Rows, Table
from steelyard.kernels.arrays import FloatArray
from steelyard.kernels.distances import compare_columns
from steelyard.stats.events import ClusteredColumn, compute_ks_design_effects

_SUBSAMPLE_ROWS = 4_096  # per sample; detects a value with a frequency of 0.1%


@dataclass(frozen=True)
class KsResult:
    """The result of `ks`.

    Attributes
    ----------
    statistic
        The maximum absolute difference between the two weighted cumulative distributions.
    p_value
        The probability of a statistic at least this large if the distributions are equal.
    """

    statistic: float
    p_value: float


def ks(
    source: ArrayLike,
    target: ArrayLike,
    *,
    source_weight: ArrayLike | None = None,
    target_weight: ArrayLike | None = None,
    source_event_id: Rows = None,
    target_event_id: Rows = None,
) -> KsResult:
    """Test whether two weighted samples of one variable have the same distribution.

    The statistic is exact, including with ties and negative weights. The p-value comes from 4,096 replicas of a
    multiplier bootstrap on binned sums of squared weights, so it is valid for weights that depend on the variable.
    Below about 0.02 it is extrapolated with the Gaussian tail. It is asymptotic, and requires several tens of effective
    events per sample.

    Parameters
    ----------
    source, target
        One numeric column each. NaN counts as one value above all others. A value is equal to its float32 rounding.
    source_weight, target_weight
        One weight per row, with a positive sum. The default is unit weights.
    source_event_id, target_event_id
        One identifier per row, equal for rows that are not independent, such as copies; or a table of several such
        columns. By default each row is an event.

    Returns
    -------
    KsResult
        The `statistic` and the `p_value`.

    Examples
    --------
    >>> import steelyard as sy
    >>> sy.ks([1, 2], [1, 2, 2, 2]).statistic
    0.25
    >>> sy.ks([1, 2], [1, 2, 2, 2], source_weight=[1, 3]).statistic
    0.0
    """
    source_column, source_weights = _read_column(source, source_weight, "source")
    target_column, target_weights = _read_column(target, target_weight, "target")
    source_column, target_column = _match_precision([source_column, target_column])
    effects = None
    if source_event_id is not None or target_event_id is not None:
        effect, _ = compute_ks_design_effects(
            _attach_events(source_column, source_weights, source_event_id, "source"),
            _attach_events(target_column, target_weights, target_event_id, "target"),
        )
        effects = np.array([[effect]])
    [([distances], _)] = compare_columns(
        [source_column], [source_weights], [target_column], target_weights, design_effects=effects, detailed=False
    )
    return KsResult(distances.ks, distances.ks_p_value)


def _read_column(values: ArrayLike, weight: ArrayLike | None, role: str) -> tuple[FloatArray, FloatArray]:
    sample = read_sample(values, weight, role)
    names = sample.table.names
    if len(names) != 1:
        raise ValueError(f"{role} must be one column, got {len(names)}")
    column = sample.table.get_numbers(names[0])
    if sample.weight is None:
        return column, np.broadcast_to(1.0, len(column))
    # A normalized copy is needed only if the squared weights could overflow or underflow.
    return column, sample.weight if 1e-100 < sample.weight.sum() < 1e100 else compute_weight_fractions(sample)


def _match_precision(columns: list[FloatArray]) -> list[FloatArray]:
    """Round both columns to a common precision if that merges values, since the test depends only on ranks.

    Rounding takes longer than the test, so a subsample decides.
    """
    subsamples = [column[subsample_stratified(len(column), _SUBSAMPLE_ROWS)] for column in columns]
    distinct_count, rounded_count = (len(np.union1d(*pair)) for pair in (subsamples, apply_common_rounding(subsamples)))
    return (
        columns
        if distinct_count == rounded_count and columns[0].dtype == columns[1].dtype
        else apply_common_rounding(columns)
    )


def _attach_events(column: FloatArray, weight: FloatArray, event_id: Rows, role: str) -> ClusteredColumn:
    ids = Table(np.arange(len(column)) if event_id is None else event_id, f"{role}_event_id")
    if ids.n_rows != len(column):
        raise ValueError(f"{ids.role} must have {len(column)} entries, one per row, got {ids.n_rows}")
    return ClusteredColumn(column, np.asarray(weight, np.float64), factorize_events([Sample(ids)], ids.names))
