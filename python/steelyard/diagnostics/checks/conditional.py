"""Check a conditional ratio: the closure of x within slices of z, and the invariance of the distribution of z."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from steelyard.data.names import Name
from steelyard.data.sample import require_positive_sum
from steelyard.diagnostics.checks.contingency import (
    ContingencyTable,
    find_largest_slices,
    make_slicing,
    tabulate_slices,
)
from steelyard.diagnostics.checks.pair import SamplePair, count_effective_events, normalize_weights
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.distances import compare_columns
from steelyard.kernels.weights import summarize
from steelyard.learners.preprocessing import build_training_set
from steelyard.learners.ratio import RatioClassifier
from steelyard.stats.binned import fill_column_histograms
from steelyard.stats.events import ClusteredColumn, compute_binned_design_effects, compute_correlated_p_value

_MAX_SLICED_VARIABLES = 16  # of z; the time grows with their number times the number of x variables
_MAX_PLOTTED_VARIABLES = 3  # of z
_MAX_SLICES = 8  # of one variable: the most populated, which have the most power
_MAX_ROWS = 400_000  # of each sample: a quartile then resolves a KS distance of 0.006
_MAX_CELLS = 20_000_000  # rows times pairs of z and x, which bounds the time
_MIN_EFFECTIVE_ROWS = 30  # in a slice, for its asymptotic p-value to hold


@dataclass(frozen=True)
class SliceClosure:
    """The closure of one x variable within one slice of one z variable.

    Attributes
    ----------
    z, slice
        The z variable, and the description of its slice.
    x
        The variable that is compared.
    ks_before, ks
        The KS distance before and after reweighting.
    p_value
        The p-value of `ks`.
    """

    z: Name
    slice: str
    x: Name
    ks_before: float
    ks: float
    p_value: float


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The effect of the conditional ratio alone on the source's distribution of one z variable.

    Attributes
    ----------
    z, slices
        The variable, and the descriptions of its deciles or categories.
    change, error
        The relative change of each slice's fraction of the weight, and its standard error.
    rms
        The root mean square of `change`, weighted by those fractions.
    ks
        The KS distance at the slices' edges.
    chi2, ndf, p_value
        The chi-square test of no change.
    drift
        The mean of c(z) in each slice if the conditional ratio was divided by it, or else None.
    """

    z: Name
    slices: tuple[str, ...]
    change: Float64Array
    error: Float64Array
    rms: float
    ks: float
    chi2: float
    ndf: int
    p_value: float
    drift: Float64Array | None


def fit_marginal_ratio(pair: SamplePair, n_jobs: int | None) -> Float64Array:
    """Return the out-of-fold ratio of the pair's variables at each source row, capped at sqrt(effective size).

    With this ratio in z, a conditional ratio can be evaluated where z has other spectra than in training.
    """
    events = None if pair.events is None else pair.events.astype(np.intp)
    weights = pair.before, pair.target_weight
    training = build_training_set(
        pair.stack_rows(), weights, pair.features, events=events, random_state=0, n_jobs=n_jobs
    )
    log_ratio = training.fit_ratio("matching z", RatioClassifier("fast"), len(pair.features)).held_out
    max_log_ratio = math.log(max(summarize(pair.before).ess, 1)) / 2
    ratio: Float64Array = np.exp(np.minimum(log_ratio, max_log_ratio))
    return ratio


def compare_slices(
    pair: SamplePair, z: Sequence[Name], x: Sequence[Name], n_jobs: int | None
) -> Iterator[SliceClosure]:
    """Yield the KS test of each x variable in the quartiles, or the categories, of each z variable."""
    z = z[:_MAX_SLICED_VARIABLES]
    if not z or not x:
        return
    pair = pair.select_variables([*z, *x]).limit_rows(int(np.clip(_MAX_CELLS // (len(z) * len(x)), 10_000, _MAX_ROWS)))
    x_pair = replace(pair.select_variables(x), weightings={"before": pair.before, "after": pair.after})
    for column, z_name in enumerate(z):
        slicing = make_slicing(pair.features[column], pair.target[column], 4)
        source_codes = slicing.assign_slices(pair.source[column])
        target_codes = slicing.assign_slices(pair.target[column])
        for code in find_largest_slices(target_codes, _MAX_SLICES):
            subset = x_pair.select_rows(np.flatnonzero(source_codes == code), np.flatnonzero(target_codes == code))
            if not subset.has_positive_sums():
                continue
            source_ess = count_effective_events(subset.after, subset.source_events)
            target_ess = count_effective_events(subset.target_weight, subset.target_events)
            if min(source_ess, target_ess) < _MIN_EFFECTIVE_ROWS:
                continue
            results = compare_columns(
                subset.source,
                [subset.before, subset.after],
                subset.target,
                subset.target_weight,
                design_effects=subset.compute_design_effects()[0],
                detailed=False,
                n_jobs=n_jobs,
            )
            for x_name, ((before, after), _) in zip(x, results, strict=True):
                yield SliceClosure(z_name, slicing.labels[code], x_name, before.ks, after.ks, after.ks_p_value)


def tabulate_worst_slices(pair: SamplePair, slices: Sequence[SliceClosure]) -> tuple[ContingencyTable, ...]:
    """Tabulate the z variables whose slices close worst, each against its worst x variable."""
    worst_x_by_z: dict[Name, Name] = {}
    for closure in sorted(slices, key=lambda closure: (closure.p_value, -closure.ks)):
        worst_x_by_z.setdefault(closure.z, closure.x)
    return tuple(tabulate_slices(pair, names, (4, 8)) for names in list(worst_x_by_z.items())[:_MAX_PLOTTED_VARIABLES])


def compare_spectra(
    pair: SamplePair, conditional: FloatArray, drift: FloatArray | None, n_jobs: int | None
) -> Iterator[Spectrum]:
    """Compare the source's deciles of each variable of `pair`, with and without the ratio `conditional`.

    Both are sums over the same rows, so the variance of their difference is the sum of (w_a - w_b)^2.
    """
    reweighted = pair.before * conditional
    require_positive_sum(reweighted, "conditional times source_weight")
    weight_change = normalize_weights(reweighted) - pair.before
    weights = [pair.before, weight_change, *([] if drift is None else [pair.before * drift])]
    for feature, column in zip(pair.features, pair.source, strict=True):
        slicing = make_slicing(feature, column, 10)
        [before], [change], *drifted = fill_column_histograms([column], [slicing.edges], weights, n_jobs=n_jobs)
        bins = np.array([*range(1, len(slicing.labels)), -1])  # without the underflow and the overflow
        is_populated = (before.sums > math.sqrt(_MIN_EFFECTIVE_ROWS) * np.sqrt(before.squares))[bins]
        if is_populated.sum() < 2:
            continue
        bins = bins[is_populated]
        fractions, differences, variances = before.sums[bins], change.sums[bins], change.squares[bins]
        eigenvalues = None
        if pair.source_events is not None:
            event_column = ClusteredColumn(column, weight_change, pair.source_events)
            [design_effects], eigenvalues = compute_binned_design_effects([event_column], slicing.edges, before.sums)
            variances = variances * design_effects[bins]
        chi2, ndf = _compute_paired_chi_square(fractions, differences, variances)
        yield Spectrum(
            z=feature.name,
            slices=tuple(compress(slicing.labels, is_populated)),
            change=differences / fractions,
            error=np.sqrt(variances) / fractions,
            rms=math.sqrt(np.average((differences / fractions) ** 2, weights=fractions)),
            ks=float(np.abs(np.cumsum(change.sums)).max()),
            chi2=chi2,
            ndf=ndf,
            p_value=compute_correlated_p_value(chi2 / pair.variance_inflation, ndf, eigenvalues),
            drift=drifted[0][0].sums[bins] / fractions if drifted else None,
        )


def _compute_paired_chi_square(
    fractions: Float64Array, differences: Float64Array, variances: Float64Array
) -> tuple[float, int]:
    """Minimize sum (difference - a fraction)^2 / variance over a, a change of the normalization. Also return the ndf.

    Slices whose weights changed only by rounding errors are omitted.
    """
    is_changed = variances > (1e-13 * fractions) ** 2
    if is_changed.sum() < 2:
        return 0.0, 0
    errors = np.sqrt(variances[is_changed])
    pulls, slopes = differences[is_changed] / errors, fractions[is_changed] / errors
    normalization = np.sum(slopes * pulls) / np.sum(slopes**2)
    return float(np.sum((pulls - normalization * slopes) ** 2)), len(errors) - 1
