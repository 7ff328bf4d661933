"""Compare the marginal distribution of each variable, in bins that cover its bulk."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import ks_2samp

from steelyard.data.names import Name, describe_missing_column
from steelyard.data.schema import Feature
from steelyard.diagnostics.checks.pair import SamplePair, normalize_weights
from steelyard.diagnostics.formatting import format_name
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.distances import Distances, Profile, compare_columns
from steelyard.kernels.histograms import Variance
from steelyard.stats.binned import Categories, Histogram, Histograms, fill_column_histograms
from steelyard.stats.events import compute_binned_design_effects, compute_correlated_p_value
from steelyard.stats.histograms import read_edges

type Bins = int | Mapping[Name, int | ArrayLike] | None
"""A bin count for all numeric variables, or a count or edges by name. None chooses a count from the sample sizes."""

MAX_BINS = 10_000  # more than a plot can show
_MIN_CATEGORY_VARIANCE = 1e-6  # keeps a difference finite if a category is all of one sample and none of the other
_QUANTILE_ROWS = 10_000  # of each sample, from which the edges are chosen: enough to locate the 0.1% tails
_MAX_EXACT_TEST_ROWS = 300  # of each sample in an exact KS test, whose time grows with the product of both counts
_OUTLIER_FENCE = 6  # interquartile ranges beyond the quartiles
_MIN_LOG_SKEW = 10  # the length of the upper tail over that of the lower, above which bins are logarithmic


@dataclass(frozen=True)
class Comparison:
    """The statistics of one variable of the source, under one weighting, against the target.

    A statistic that does not apply to the variable is NaN.

    Attributes
    ----------
    chi2, ndf, p_value
        The binned chi-square test.
    ks
        The largest difference between the cumulative distributions. For categories it is the total variation
        distance, which is that difference in the order of categories that maximizes it.
    ks_p_value
        The p-value of `ks`.
    min_p_value
        The p-value that the verdict uses: the minimum of `ks_p_value` and that of the chi-square with both variances.
    size
        The distance that the verdict compares with its limit: `ks`, but for categories without its sampling noise.
    design_effect
        The number of rows that count as one because they belong to one event, in the sample where it is larger.
    wasserstein
        The Wasserstein distance, in the variable's unit.
    mean_difference
        The source's mean minus the target's, divided by the root mean of their variances before reweighting. For
        categories it is that of the worst category.
    variance_ratio
        The source's variance divided by the target's.
    """

    chi2: float
    ndf: int
    p_value: float
    ks: float
    ks_p_value: float
    min_p_value: float
    size: float
    design_effect: float
    wasserstein: float
    mean_difference: float
    variance_ratio: float


@dataclass(frozen=True, eq=False)
class FeatureClosure:
    """The closure of one variable.

    Attributes
    ----------
    name
        The variable's name.
    role
        "x", "z" or "spectator".
    before, stage1, after
        The comparison before reweighting, after Stage 1 if there is one, and after reweighting.
    histograms
        The histograms of the "target" and of each weighting of the source, all scaled to the target's yield.
    is_date
        Whether the values are seconds since 1970.
    band
        The standard deviation over replicas of each entry of `histograms["after"].sums`, or None without replicas.
    deployed
        As `after`, but under the deployed model. It is None unless the evaluated ratios are out of fold.
    only_in
        "source" or "target" for a spectator that the other sample lacks, whose statistics are NaN. Otherwise None.
    """

    name: Name
    role: str
    before: Comparison
    stage1: Comparison | None
    after: Comparison
    histograms: Mapping[str, Histogram]
    is_date: bool
    band: Float64Array | None = None
    deployed: Comparison | None = None
    only_in: str | None = None

    @property
    def p_value(self) -> float:
        """The p-value of the chi-square after reweighting."""
        return self.after.p_value

    @property
    def categories(self) -> Categories:
        """The category of each bin, or None for a numeric variable."""
        return self.histograms["target"].categories

    @property
    def measure(self) -> str:
        """The name of the distance in `Comparison.size`."""
        return "total variation" if self.categories else "KS"

    @property
    def label(self) -> str:
        """The name as tables and plots show it."""
        role = f"{self.only_in} only" if self.only_in else self.role
        return format_name(self.name) + ("" if role == "x" else f" ({role})")

    @property
    def is_disjoint(self) -> bool:
        """Whether the samples have no category in common, or ranges that do not overlap."""
        return math.isclose(self.before.ks, 1)

    @property
    def is_placeholder(self) -> bool:
        """Whether this is a spectator with a constant placeholder in the source, such as a simulation's run number."""
        is_constant = np.count_nonzero(self.histograms["before"].sums) == 1 and not self.before.variance_ratio > 1e-9
        return self.role == "spectator" and self.is_disjoint and is_constant

    @property
    def is_tested(self) -> bool:
        """Whether the verdict depends on this variable."""
        return not (self.only_in or self.is_placeholder)

    def compute_exact_p_value(self, distance: float, source_ess: float, target_ess: float) -> float:
        """Return the exact p-value of a KS distance between unweighted samples of these sizes.

        For categories it is corrected for all their orders. Errors from sums of squared weights cannot show that a few
        rows are far from the other sample, since n rows are never more than sqrt(n) of their errors from any value.
        """
        source_count, target_count = (
            int(np.clip(ess + 1e-6, 1, _MAX_EXACT_TEST_ROWS)) for ess in (source_ess, target_ess)
        )
        order_count = 2.0 ** np.clip(len(self.categories or ()) - 2, 0, 1000)
        source, target = (np.arange(count) / count for count in (source_count, target_count))
        return float(order_count * ks_2samp(source, target + distance, method="exact").pvalue)

    def compute_category_differences(self, stage: str) -> dict[str, float]:
        """Return the standardized difference of each category's fraction at `stage`. It is empty for numbers."""
        return _standardize_categories(self.histograms["before"], self.histograms[stage], self.histograms["target"])

    def __repr__(self) -> str:
        return f"FeatureClosure({self.name!r}, role={self.role!r}, before={self.before}, after={self.after})"


def fill_histograms(
    features: Sequence[Feature],
    columns: list[FloatArray],
    edges: Sequence[Float64Array],
    weights: Sequence[FloatArray],
    n_jobs: int | None,
) -> list[Histograms]:
    """Fill `columns`, which are encoded by `features`, once for each of `weights`."""
    names = [feature.name for feature in features]
    categories = [feature.labels or None for feature in features]
    return fill_column_histograms(columns, edges, weights, names=names, categories=categories, n_jobs=n_jobs)


def compare_variables(
    pair: SamplePair,
    roles: Mapping[Name, str],
    edges: Sequence[Float64Array],
    target_yield: float,
    variance: Variance,
    n_jobs: int | None,
    population_histograms: Mapping[str, Histograms] | None = None,
) -> Iterator[tuple[FeatureClosure, Profile]]:
    """Yield the closure of each variable, with its fine profile before reweighting.

    If `pair` is a subsample, `population_histograms` may hold the histograms of all rows, by "target" or stage.
    """
    weights = list(pair.weightings.values())
    if population_histograms:
        sources, targets = [population_histograms[stage] for stage in pair.weightings], population_histograms["target"]
    else:
        sources = fill_histograms(pair.features, pair.source, edges, weights, n_jobs)
        [targets] = fill_histograms(pair.features, pair.target, edges, [pair.target_weight], n_jobs)
    ks_effects, sample_effects = pair.compute_design_effects()
    results = compare_columns(
        pair.source, weights, pair.target, pair.target_weight, design_effects=ks_effects, n_jobs=n_jobs
    )
    for column, (distances, profile) in enumerate(results):
        comparisons, histograms = {}, {}
        for index, stage in enumerate(pair.weightings):
            source, target, eigenvalues = sources[index].get_histogram(column), targets.get_histogram(column), None
            if event_columns := pair.get_event_columns(column, stage):
                (source_effects, target_effects), eigenvalues = compute_binned_design_effects(
                    event_columns, edges[column]
                )
                source = replace(source, squares=source.squares * source_effects)
                target = replace(target, squares=target.squares * target_effects)

            inflation = pair.variance_inflation if stage == "after" else 1.0
            requested, two_sample = (source.chi_square(target, variance=option) for option in (variance, "both"))
            p_value, two_sample_p_value = (
                compute_correlated_p_value(test.statistic / inflation, test.ndf, eigenvalues)
                for test in (requested, two_sample)
            )
            if target.categories:
                statistics = _compare_categories(sources[0].get_histogram(column), source, target, two_sample.distance)
            else:
                statistics = _compare_numbers(distances[0], distances[index])
            comparisons[stage] = Comparison(
                chi2=requested.statistic,
                ndf=requested.ndf,
                p_value=p_value,
                min_p_value=min(two_sample_p_value, statistics["ks_p_value"]),  # min ignores a NaN second argument
                design_effect=float(sample_effects[column, index]),
                **statistics,
            )
            histograms[stage], histograms["target"] = (
                replace(
                    histogram,
                    sums=histogram.sums * target_yield,
                    squares=histogram.squares * target_yield * target_yield,
                )
                for histogram in (source, target)
            )
        histograms.setdefault("after", histograms["before"])
        feature = pair.features[column]
        closure = FeatureClosure(
            name=feature.name,
            role=roles[feature.name],
            before=comparisons["before"],
            stage1=comparisons.get("stage1"),
            after=comparisons.get("after", comparisons["before"]),
            histograms=histograms,
            is_date=feature.dtype == "datetime",
        )
        yield closure, profile


def _compare_numbers(before: Distances, distances: Distances) -> dict[str, float]:
    """Return the unbinned statistics of a numeric variable, by their names in `Comparison`."""
    pooled_variance = (before.source_variance + before.target_variance) / 2
    difference = distances.source_mean - distances.target_mean
    target_variance = distances.target_variance
    return {
        "ks": distances.ks,
        "ks_p_value": distances.ks_p_value,
        "size": distances.ks,
        "wasserstein": distances.wasserstein,
        "mean_difference": difference / math.sqrt(pooled_variance) if pooled_variance > 0 else math.nan,
        "variance_ratio": distances.source_variance / target_variance if target_variance > 0 else math.nan,
    }


def _compare_categories(before: Histogram, source: Histogram, target: Histogram, size: float) -> dict[str, float]:
    """Return the counterparts of `_compare_numbers` for a categorical variable."""
    return {
        "ks": float(np.abs(_subtract_fractions(source, target)).sum() / 2),
        "size": size,
        "mean_difference": max(_standardize_categories(before, source, target).values(), key=abs),
        **dict.fromkeys(["ks_p_value", "wasserstein", "variance_ratio"], math.nan),
    }


def _standardize_categories(before: Histogram, source: Histogram, target: Histogram) -> dict[str, float]:
    """Return (s - t) / sqrt((b (1 - b) + t (1 - t)) / 2) for each category's fractions b, s and t in the arguments."""
    if not (target.categories and target.sums.any() and before.sums.any()):
        return {}
    b, s, t = (
        np.append(histogram.values(), histogram.sums[-1]) / histogram.sums.sum()
        for histogram in (before, source, target)
    )
    variances = (np.abs(b * (1 - b)) + np.abs(t * (1 - t))) / 2
    differences = (s - t) / np.sqrt(np.maximum(variances, _MIN_CATEGORY_VARIANCE))
    labels = [*target.categories, "(missing)"] if b[-1] or t[-1] else target.categories
    return dict(zip(labels, differences.tolist(), strict=False))


def compute_binned_distance(source: Histogram, target: Histogram) -> float:
    """Return `Comparison.size` from histograms alone, which evaluates a KS distance at the bin edges."""
    if target.categories:
        return source.chi_square(target).distance
    return float(np.abs(np.cumsum(_subtract_fractions(source, target))).max())


def _subtract_fractions(source: Histogram, target: Histogram) -> Float64Array:
    return normalize_weights(source.sums) - normalize_weights(target.sums)


def add_replica_bands(
    closures: Sequence[FeatureClosure], pair: SamplePair, replica_ratios: Float64Array, n_jobs: int | None
) -> list[FeatureClosure]:
    """Set each `band` from `replica_ratios`, which has the shape (replicas, source rows of `pair`).

    `pair` may be a subsample, so the standard deviation is transferred as a fraction of each bin's content.
    """
    edges = [closure.histograms["target"].edges for closure in closures]
    weights = [pair.after, *(pair.before * ratio for ratio in replica_ratios)]
    filled = fill_histograms(pair.features, pair.source, edges, weights, n_jobs)
    nominal, *replicas = (histograms.sums / histograms.sums.sum(axis=1, keepdims=True) for histograms in filled)
    relative_stds = np.divide(np.std(replicas, axis=0, ddof=1), nominal, out=np.zeros_like(nominal), where=nominal != 0)
    return [
        replace(closure, band=np.abs(relative_std.sums * closure.histograms["after"].sums))
        for closure, relative_std in zip(closures, replace(filled[0], sums=relative_stds), strict=True)
    ]


def choose_edges(pair: SamplePair, bins: Bins) -> list[Float64Array]:
    """Return the bin edges of each variable. A categorical variable has one bin for each category."""
    default_count = int(np.clip(math.sqrt(min(pair.row_counts)) / 2, 8, 40))
    bins_by_name: Mapping[Name, Any] = bins if isinstance(bins, Mapping) else dict.fromkeys(pair.names, bins)
    for name in bins_by_name.keys() - set(pair.names):
        raise ValueError(f"bins: {describe_missing_column('the report', name, pair.names)}")
    subsample = pair.limit_rows(_QUANTILE_ROWS)
    edges = []
    for column, feature in enumerate(pair.features):
        requested: Any = bins_by_name.get(feature.name)
        if feature.labels:
            edges.append(np.arange(len(feature.labels) + 1.0))
        elif np.ndim(requested) and isinstance(bins, Mapping):
            edges.append(feature.round_values(read_edges(requested, feature.name)))
            if not np.isfinite(edges[-1]).all():
                raise ValueError(f"bins of {feature.name!r} must be finite; values outside the edges go to flow bins")
        elif requested is None or (isinstance(requested, int | np.integer) and 1 <= requested <= MAX_BINS):
            values = subsample.pool_column(column).astype(float)
            edges.append(_choose_bulk_edges(values, int(requested or default_count)))
        else:
            raise ValueError(
                f"bins must be 1 to {MAX_BINS:,}, or a dict of such numbers or of edges; got {requested!r}"
            )
    return edges


def _choose_bulk_edges(values: Float64Array, bin_count: int) -> Float64Array:
    """Return linear, logarithmic or integer-aligned edges that cover all but the outliers of `values`.

    Quantiles are those of the distinct values, so a sentinel such as -999 is an outlier however many rows have it.
    """
    distinct = np.unique(values[np.abs(values) < 1e300])
    if len(distinct) < 2:
        center = distinct[0] if len(distinct) else 0.0
        half_width = max(0.5, abs(center) * 1e-6)
        return np.array([center - half_width, center + half_width])

    is_integer = (distinct == np.round(distinct)).all()
    positive = distinct[distinct > 0]
    if not is_integer and len(positive) > max(100, 0.99 * len(distinct)):
        low, median, high = np.quantile(positive, [0.005, 0.5, 0.999], method="nearest").tolist()
        if high - median > _MIN_LOG_SKEW * (median - low) and high > 10 * low:
            return np.geomspace(low, high, bin_count + 1)
    quartile_index = 1 if len(distinct) == 3 else len(distinct) // 4  # of three values, either end may be a sentinel
    lower, upper = distinct[quartile_index], distinct[-1 - quartile_index]
    margin = _OUTLIER_FENCE * max(upper - lower, np.diff(distinct).min())
    inliers = distinct[(distinct >= lower - margin) & (distinct <= upper + margin)]
    low, high = np.quantile(inliers, [0.001, 0.999], method="nearest").tolist()
    if is_integer and max(-low, high) < 2**50:
        value_count = high - low + 1
        step = math.ceil(value_count / bin_count)
        return np.asarray(low - 0.5 + step * np.arange(math.ceil(value_count / step) + 1.0))
    return np.unique(np.linspace(low, high, bin_count + 1))
