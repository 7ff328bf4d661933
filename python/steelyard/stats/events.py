"""Statistical errors for rows that are clustered in events, such as the jets of one collision or the copies of a row.

The error of a statistic is a sum of its rows' influences. Only events are independent, so the influences within an
event are summed before they are squared. The *design effect* is the variance by event divided by the variance by row.
It is about 1 if the rows of an event are unrelated, and their number if they are copies. It is clipped below at 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtrc

from steelyard.data.sampling import subsample_rows
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.histograms import assign_bins, compute_quantile_cuts

_GROUP_COUNT = 64  # bin b is in group b % 64, and the bins of a group have one design effect
_KS_BIN_COUNT = 16  # enough quantile bins that the variance of the CDF is near its maximum at one of their edges
_SUBSAMPLE_ROWS = 2_000  # per sample, to estimate those quantiles
_MIN_EVENTS = 10  # in a bin, to estimate its correlation with other bins
_MIN_VARIANCE = 1e-24  # a smaller variance is rounding error, as in a constant column


class ClusteredColumn(NamedTuple):
    """One variable of one sample, with the weight and the event index of each row."""

    values: FloatArray
    weight: Float64Array
    events: IntegerArray


class _GroupStatistics(NamedTuple):
    """The fractions of a sample's weight in the groups of bins, and their covariance by event and by row."""

    event_covariance: Float64Array
    row_covariance: Float64Array
    fractions: Float64Array
    squared_weights: Float64Array
    event_counts: IntegerArray


def sum_by_event(values: Float64Array, events: IntegerArray | None) -> Float64Array:
    """Sum `values` within each event. If `events` is None, each row is an event."""
    return values if events is None else np.bincount(events, values)[np.bincount(events) > 0].astype(float)


def compute_ks_design_effects(source: ClusteredColumn, target: ClusteredColumn) -> tuple[float, float]:
    """Return the design effect of the difference of the two CDFs, and the larger design effect of the two CDFs.

    Each is evaluated at the maximum of the variance.
    """
    samples = source, target
    subsamples = [sample.values[subsample_rows(len(sample.values), _SUBSAMPLE_ROWS)] for sample in samples]
    cuts = compute_quantile_cuts(np.concatenate(subsamples), _KS_BIN_COUNT)
    covariances = np.array([_compute_group_statistics(sample, cuts)[:2] for sample in samples])
    # The axes are (sample, by event or by row, edge).
    cdf_variances = covariances.cumsum(axis=2).cumsum(axis=3).diagonal(axis1=2, axis2=3)
    difference_effect = _compute_design_effect(*cdf_variances.sum(axis=0).max(axis=1))
    sample_effects = _compute_design_effect(*cdf_variances.max(axis=2).T)
    return float(difference_effect), float(sample_effects.max())


def compute_binned_design_effects(
    samples: Sequence[ClusteredColumn], edges: Float64Array, baseline: Float64Array | None = None
) -> tuple[list[Float64Array], Float64Array]:
    """Return each sample's design effect in each histogram bin, and the eigenvalues for `compute_correlated_p_value`.

    If the weights are differences from other weights, `baseline` is the histogram of those.
    """
    groups = np.arange(len(edges) + 2) % _GROUP_COUNT
    cuts = np.append(edges[:-1], np.nextafter(edges[-1], np.inf))  # the last bin includes its upper edge
    fractions = None if baseline is None else _sum_by_group(groups, baseline)
    statistics = [_compute_group_statistics(sample, cuts, fractions) for sample in samples]
    event_covariances, row_covariances, sample_fractions, squared_weights, event_counts = map(
        np.array, zip(*statistics, strict=True)
    )
    effects = _compute_design_effect(event_covariances.diagonal(0, 1, 2), row_covariances.diagonal(0, 1, 2))
    variance = (effects * squared_weights).sum(axis=0)
    is_populated = (event_counts.sum(axis=0) >= _MIN_EVENTS) & (variance > 0)

    # The chi-square is the squared norm of the standardized differences, after the normalization is projected out.
    error = np.sqrt(variance[is_populated])
    normalization = sample_fractions[0, is_populated, None] / error[:, None]
    whitening = (np.eye(len(error)) - normalization @ np.linalg.pinv(normalization)) / error
    covariance = event_covariances.sum(axis=0)[np.ix_(is_populated, is_populated)]
    return [effect[groups] for effect in effects], np.linalg.eigvalsh(whitening @ covariance @ whitening.T)[1:]


def compute_correlated_p_value(chi2: float, ndf: int, eigenvalues: Float64Array | None) -> float:
    """Return the p-value of a chi-square whose bins have correct variances, but are correlated through their events.

    The statistic is then distributed as sum l_i z_i^2, for eigenvalues l of mean 1 (Rao and Scott). With c_k = sum l^k,
    the chi-square distribution with the same first three moments has nu = c_2^3 / c_3^2 degrees of freedom:

        p = P(chi2_nu > nu + (chi2 - ndf) c_2 / c_3)
    """
    if not ndf:
        return 1.0
    if eigenvalues is None or not eigenvalues.sum() > 0:
        return float(chdtrc(ndf, chi2))
    c2, c3 = (ndf + np.sum((eigenvalues / eigenvalues.mean()) ** k - 1) for k in (2, 3))
    nu = c2**3 / c3**2
    return float(chdtrc(nu, max(0, nu + (chi2 - ndf) * c2 / c3)))


def _compute_group_statistics(
    sample: ClusteredColumn, cuts: Float64Array, fractions: Float64Array | None = None
) -> _GroupStatistics:
    """Propagate the influence w (1[a = b] - p_a) of a row of weight w in group b on the fraction p_a of group a."""
    groups = assign_bins(sample.values, cuts, n_jobs=1) % _GROUP_COUNT
    weight = sample.weight
    if fractions is None:
        weight = weight / weight.sum()
        fractions = _sum_by_group(groups, weight)
    event_sums = csr_array((weight, (sample.events, groups)), shape=(sample.events.max() + 1, _GROUP_COUNT))
    squared_weights = _sum_by_group(groups, weight * weight)
    centering = np.eye(_GROUP_COUNT) - fractions[:, None]
    return _GroupStatistics(
        centering @ (event_sums.T @ event_sums).toarray() @ centering.T,
        centering @ np.diag(squared_weights) @ centering.T,
        fractions,
        squared_weights,
        np.bincount(event_sums.indices, minlength=_GROUP_COUNT),
    )


def _sum_by_group(groups: IntegerArray, values: Float64Array) -> Float64Array:
    return np.bincount(groups, values, _GROUP_COUNT).astype(float)


def _compute_design_effect(event_variance: Float64Array, row_variance: Float64Array) -> Float64Array:
    ratio = event_variance / np.maximum(row_variance, _MIN_VARIANCE)
    return np.where(row_variance > _MIN_VARIANCE, np.maximum(ratio, 1), 1.0)
