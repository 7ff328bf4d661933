"""Build the balance constraints: the functions of the columns whose weighted means are to be matched.

Each column contributes its mean or its category fractions, and its fraction of missing values. Outliers, and target
values outside the source's support, are kept from influencing those means.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress, pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from steelyard.data.columns import CategoricalColumn
from steelyard.data.names import Name
from steelyard.data.sample import Names, Sample, to_names
from steelyard.data.sampling import RowSelection, subsample_rows, subsample_stratified
from steelyard.data.schema import Feature, MissingValues, Schema, learn_schema
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import compute_finite_ranges
from steelyard.kernels.losses import TiltedRows, TiltTerm

type BalanceOption = Literal["auto", "means"] | Names | None
"""The `balance` parameter. "auto" removes the significant imbalance of every feature. Any other value is matched
exactly: "means" selects every feature, alone or in a list of columns and expressions."""

_RAMP_QUANTILES = (0.02, 0.2, 0.5, 0.8, 0.98)  # on real tables, more knots did not improve a weighted mean
_MAX_RAMP_COLUMNS = 30  # with more, the passes over the rows would take a tenth of a fit
_HIGH_CARDINALITY = 128  # a column with more categories resembles an identifier, whose fractions are mostly noise
_MIN_CATEGORY_ROWS = 20  # in each sample, for a category of such a column to be balanced
_CATEGORY_COUNT_BOUNDS = (64, 400)  # on the maximum number of categories in all columns together
_MAX_PASS_COST = 2e10  # rows x categories^2 within those bounds, which limits a pass to a third of a second
_COLUMN_SUBSAMPLE_ROWS = 20_000  # for the quantiles, center and scale of a column
_ERROR_SUBSAMPLE_ROWS = 30_000  # for standard errors
_FALSE_DISCOVERY_RATE = 0.1  # among the terms that are classified as shifted
_BULK_QUANTILES = (0.02, 0.98)
_MIN_OUTLIER_SPACING = 5.0  # the distance from an outlier to the previous value, over the range of all previous values
_MAX_LISTED_OUTLIERS = 3
_EDGE_ROWS = 10  # a smooth target tail has less weight beyond the source's range than among this many extreme rows


@dataclass(frozen=True, eq=False)
class TermErrors:
    """For each term, the sampling variances of its means before reweighting, and a test of their difference."""

    source_variances: Float64Array
    target_variances: Float64Array
    p_values: Float64Array
    is_shifted: NDArray[np.bool_]
    """Whether the difference is significant, after a correction for the number of terms."""
    source_design_effect: float

    def select_terms(self, mask: NDArray[np.bool_]) -> TermErrors:
        variances = self.source_variances[mask], self.target_variances[mask]
        return TermErrors(*variances, self.p_values[mask], self.is_shifted[mask], self.source_design_effect)


@dataclass(frozen=True, eq=False)
class BalanceConstraints:
    """The terms to balance. Every sequence has one entry for each term."""

    extra_schema: Schema
    """The columns that are not features, or are encoded with more categories. Their indices follow the features'."""
    terms: tuple[TiltTerm, ...]
    labels: tuple[str, ...]
    column_names: tuple[Name, ...]
    is_requested: NDArray[np.bool_]
    """False for a term that only the conditional kind uses, which preserves z whatever `balance` lists."""
    is_z: NDArray[np.bool_]
    outlier_shifts: Mapping[str, Float64Array]
    """For the joint and the marginal kind, the part of each target mean due to values outside the source's support."""
    errors: TermErrors | None
    """None if the balance is exact."""

    def encode_columns(self, sample: Sample) -> list[FloatArray]:
        """Return the columns that the terms index, for every row of an encoded `sample`."""
        return _encode_columns(sample, self.extra_schema)

    def make_tilted_rows(
        self,
        columns: Sequence[FloatArray],
        prior: FloatArray,
        prior_scale: float,
        n_jobs: int | None,
        ratio: Float64Array | float = 1.0,
    ) -> TiltedRows:
        """Return the rows of nonzero `prior`, with all the terms."""
        rows = find_nonzero_rows(prior)
        ratios = np.broadcast_to(ratio, len(prior))[rows]
        columns = [column[rows] for column in columns]
        return TiltedRows(columns, self.terms, prior[rows], ratios, n_jobs=n_jobs, prior_scale=prior_scale)

    def drop_ramps(self) -> Self:
        """Return the constraints of `balance="auto"` as if they had been built with `ramps=False`."""
        assert self.errors is not None
        mask = ~find_ramps(self.terms)
        errors = self.errors.select_terms(mask)
        return replace(
            self,
            terms=tuple(compress(self.terms, mask)),
            labels=tuple(compress(self.labels, mask)),
            column_names=tuple(compress(self.column_names, mask)),
            is_requested=self.is_requested[mask],
            is_z=self.is_z[mask],
            outlier_shifts={kind: shifts[mask] for kind, shifts in self.outlier_shifts.items()},
            errors=replace(errors, is_shifted=_select_discoveries(errors.p_values)),
        )


def list_balance_columns(balance: BalanceOption) -> tuple[Name, ...]:
    """Validate `balance`, and return the columns and expressions that it lists."""
    if isinstance(balance, bool):
        raise TypeError(f"balance must be 'auto', 'means', a list of columns or expressions, or None, got {balance!r}")
    if balance is None or _is_auto(balance):
        return ()
    names = to_names(balance, "balance")
    if "auto" in names:
        raise ValueError(f"balance lists what must match exactly, so 'auto' cannot be among them, got {list(names)}")
    return tuple(name for name in names if name != "means")


def build_constraints(
    balance: Names,
    samples: Sequence[Sample],
    n_z: int = 0,
    missing: MissingValues = None,
    *,
    ramps: bool = False,
    design_effects: Sequence[float] = (1.0, 1.0),
) -> BalanceConstraints:
    """Return the constraints that `balance` specifies.

    Parameters
    ----------
    samples
        The encoded source and target.
    n_z
        The number of leading features that are conditioned on.
    ramps
        Add a piecewise-linear basis of each numeric feature, if `balance` selects every feature.
    design_effects
        For each sample, a factor on the variances of its means.
    """
    schema, listed_names, is_auto = samples[0].schema, list_balance_columns(balance), _is_auto(balance)
    has_all_features = is_auto or "means" in to_names(balance, "balance")
    requested_names = {*listed_names, *(schema.names if has_all_features else ())}
    z_names = set(schema.names[:n_z])
    balanced_names = requested_names | z_names
    extra_names = [name for name in listed_names if name not in schema.names]
    extra_schema = _learn_extra_schema(samples, extra_names, missing)
    if not is_auto:
        candidates = [feature for feature in schema.features + extra_schema.features if feature.name in balanced_names]
        unpooled = filter(None, (_unpool_categories(feature, samples) for feature in candidates))
        extra_schema = Schema((*extra_schema.features, *unpooled))
    # An unpooled feature comes later, and so replaces the feature of the same name.
    all_features = schema.features + extra_schema.features
    indices = {feature.name: index for index, feature in enumerate(all_features) if feature.name in balanced_names}
    features = {index: all_features[index] for index in indices.values()}

    columns = [[column[sample.nonzero_rows] for column in _encode_columns(sample, extra_schema)] for sample in samples]
    column_pairs = list(zip(*columns, strict=True))
    weights = [sample.get_weights()[sample.nonzero_rows] for sample in samples]

    terms = []
    make_mean_term = _make_winsorized_term if is_auto else _make_standardized_term
    for index, feature in features.items():
        if feature.low < feature.high and not feature.n_codes:
            terms.append(make_mean_term(index, feature, column_pairs[index], weights))
        if feature.has_missing or feature.has_infinite:
            terms.append(TiltTerm(index, np.nan))
    terms += _make_category_terms(features, column_pairs, weights)
    numeric_indices = [term.column for term in terms if term.level is None and term.column < len(schema.names)]
    if ramps and has_all_features and len(numeric_indices) <= _MAX_RAMP_COLUMNS:
        for index in numeric_indices:
            terms += _make_ramp_terms(index, column_pairs[index])
    terms.sort(key=lambda term: term.column)

    errors = None
    if is_auto:
        rows = [
            TiltedRows(sample_columns, terms, weight, prior_scale=1 / float(np.abs(weight).max()))
            for sample_columns, weight in zip(columns, weights, strict=True)
        ]
        errors = _measure_term_errors(rows, design_effects)
        factors = [_compute_support_factors(features[index], column_pairs[index], weights[1]) for index in features]
        joint_shifts = _measure_support_shifts(rows[1], factors)
        marginal_shifts = _measure_support_shifts(rows[1], factors[:n_z])
    else:
        joint_shifts = marginal_shifts = np.array(
            [
                _measure_outlier_shift(term, features[term.column], column_pairs[term.column], weights[1])
                for term in terms
            ]
        )
    z_names |= {name for name in extra_names if set(samples[0].table.list_input_columns(name)) <= z_names}
    names = tuple(features[term.column].name for term in terms)
    return BalanceConstraints(
        extra_schema,
        tuple(terms),
        labels=tuple(_format_label(term, features[term.column]) for term in terms),
        column_names=names,
        is_requested=np.array([name in requested_names for name in names], bool),
        is_z=np.array([name in z_names for name in names], bool),
        outlier_shifts={"joint": joint_shifts, "marginal": marginal_shifts},
        errors=errors,
    )


def find_ramps(terms: Sequence[TiltTerm]) -> NDArray[np.bool_]:
    return np.array([term.is_ramp for term in terms], bool)


def find_nonzero_rows(prior: FloatArray) -> RowSelection:
    """Return the rows to sum over. Those of weight zero are excluded, so that they do not affect even the rounding."""
    return slice(None) if prior.all() else np.flatnonzero(prior)


def compute_prior_scale(prior: FloatArray) -> float:
    """Return the factor that gives `prior` a sum of 1."""
    return 1 / float(prior[find_nonzero_rows(prior)].sum())


def measure_subsample(rows: TiltedRows) -> tuple[Float64Array, Float64Array, float]:
    """Return the terms' means on a subsample, their sampling variances, and the subsample's fraction of the rows.

    The variance is sum w^2 (t - mean)^2 / (sum w)^2, which is large for signed weights.
    """
    row_count = len(rows.prior)
    is_large = row_count >= 2 * _ERROR_SUBSAMPLE_ROWS
    indices = subsample_stratified(row_count, _ERROR_SUBSAMPLE_ROWS) if is_large else slice(None)
    weight = rows.prior[indices] * rows.prior_scale * np.broadcast_to(rows.ratio, row_count)[indices]
    subsample = TiltedRows([column[indices] for column in rows.columns], rows.terms, weight, n_jobs=rows.n_jobs)
    sums = subsample.compute_sums(diagonal=True)
    squares = replace(subsample, prior=weight**2).compute_sums(diagonal=True)
    second_moments = np.maximum(squares.variances, 0) + (squares.means - sums.means) ** 2
    return sums.means, second_moments / sums.effective_size, len(weight) / row_count


def describe_outliers(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield a finding for each numeric feature of a sample that has isolated values far from all the others."""
    for index, feature in enumerate(samples[0].schema.features):
        if feature.n_codes or feature.is_time:
            continue
        columns = [sample.columns[index][sample.nonzero_rows] for sample in samples]
        low, high = _compute_fences(columns)
        for sign, fence, extreme in ((1, high, feature.high), (-1, -low, -feature.low)):
            if not extreme - fence > _MIN_OUTLIER_SPACING * (high - low):
                continue
            tails = [sign * column[(sign * column > fence) & np.isfinite(column)].astype(float) for column in columns]
            ordered = np.sort(np.concatenate([[fence], *tails]))
            is_jump = np.diff(ordered) > _MIN_OUTLIER_SPACING * (ordered[:-1] - fence + (high - low))
            threshold = ordered[:-1][is_jump].min(initial=np.inf)
            for sample, tail in zip(samples, tails, strict=True):
                if len(outliers := sign * tail[tail > threshold]):
                    distinct = np.unique(outliers)
                    listed = ", ".join(f"{value:g}" for value in distinct[:_MAX_LISTED_OUTLIERS])
                    yield (
                        f"In the {sample.table.role}, {feature.name!r} is far from all its other values in "
                        f"{len(outliers):,} of the rows: {listed}{', ...' * (len(distinct) > _MAX_LISTED_OUTLIERS)}. "
                        "If such a value stands for a missing one, list it in `missing`."
                    )


def _is_auto(balance: BalanceOption) -> bool:
    return isinstance(balance, str) and balance == "auto"  # `balance` may be an array


def _encode_columns(sample: Sample, extra_schema: Schema) -> list[FloatArray]:
    return sample.columns + (extra_schema.encode_sample(sample).columns if extra_schema.features else [])


def _learn_extra_schema(samples: Sequence[Sample], names: Sequence[Name], missing: MissingValues) -> Schema:
    try:
        for sample in samples:
            for name in names:
                sample.table.require_column(name)
    except ValueError as error:
        raise ValueError(f"balance: {error}") from None
    return learn_schema(samples, names, None if isinstance(missing, Mapping) else missing) if names else Schema(())


def _unpool_categories(feature: Feature, samples: Sequence[Sample]) -> Feature | None:
    """Return `feature` with a code for each pooled value that both samples have, or None if there are none or many.

    Such a value has too few rows to learn a ratio from, but its fraction can be matched.
    """
    if not feature.pooled:
        return None
    value_sets = []
    for sample in samples:
        if not isinstance(column := feature.get_column(sample.table), CategoricalColumn):
            return None
        counts = np.bincount(column.codes[sample.nonzero_rows] + 1, minlength=len(column.values) + 1)[1:]
        value_sets.append(set(compress(column.values, counts)))
    source_values, target_values = value_sets
    value_count, categories = len(source_values | target_values), feature.categories or ()
    common_values = sorted((source_values & target_values) - set(categories))
    if not common_values or value_count > _HIGH_CARDINALITY:
        return None
    categories = (*categories, *common_values)
    return replace(feature, categories=categories, pooled=value_count > len(categories))


def _format_label(term: TiltTerm, feature: Feature) -> str:
    if term.level is None:
        return str(feature.name)
    if np.isnan(term.level):
        return f"{feature.name} is missing"
    return f"{feature.name} = {feature.labels[int(term.level)]}"


def _pool_finite_values(columns: Sequence[FloatArray]) -> Float64Array:
    subsamples = [column[subsample_rows(len(column), _COLUMN_SUBSAMPLE_ROWS)] for column in columns]
    values = np.concatenate(subsamples, dtype=np.float64)
    return values[np.isfinite(values)]


def _make_standardized_term(
    index: int, feature: Feature, columns: Sequence[FloatArray], weights: Sequence[Float64Array], *, clip: bool = False
) -> TiltTerm:
    """Return the column, standardized over both samples, after an optional `clip` to the range of `feature`."""
    midpoint, half_width = feature.low / 2 + feature.high / 2, feature.high / 2 - feature.low / 2
    scaled_columns, normalized_weights = [], []
    for column, weight in zip(columns, weights, strict=True):
        rows = subsample_rows(len(column), _COLUMN_SUBSAMPLE_ROWS)
        is_finite = np.isfinite(column[rows])
        values = column[rows][is_finite].astype(np.float64)
        if clip:
            values = values.clip(feature.low, feature.high)
        scaled_columns.append((values - midpoint) / half_width)  # in [-1, 1], so no square overflows
        magnitudes = np.abs(weight[rows][is_finite])
        normalized_weights.append(magnitudes / magnitudes.sum())
    values, weight = np.concatenate(scaled_columns), np.concatenate(normalized_weights)
    if not len(values) or not np.ptp(values):
        return TiltTerm(index, None, midpoint + half_width * values[0] if len(values) else midpoint, half_width)
    mean = np.average(values, weights=weight)
    std = np.average((values - mean) ** 2, weights=weight) ** 0.5
    return TiltTerm(index, None, midpoint + half_width * mean, half_width * std)


def _make_winsorized_term(
    index: int, feature: Feature, columns: Sequence[FloatArray], weights: Sequence[Float64Array]
) -> TiltTerm:
    """Return the standardized column, clipped to its fences and to the source's range so that no outlier moves it."""
    low, high = _compute_fences(columns)
    source_low, source_high = compute_finite_ranges(columns[:1])[0, :2].tolist()
    if max(low, source_low) < min(high, source_high):
        low, high = max(low, source_low), min(high, source_high)
    low, high = max(low, feature.low), min(high, feature.high)
    term = _make_standardized_term(index, replace(feature, low=low, high=high), columns, weights, clip=True)
    return replace(term, low=(low - term.center) / term.scale, high=(high - term.center) / term.scale)


def _make_ramp_terms(index: int, columns: Sequence[FloatArray]) -> list[TiltTerm]:
    """Return a piecewise-linear basis. Each term rises from -1 to 1 between adjacent knots, and is constant outside."""
    if not len(values := _pool_finite_values(columns)):
        return []
    half_knots = np.unique(np.quantile(values, _RAMP_QUANTILES, method="nearest") / 2).tolist()
    return [
        TiltTerm(index, None, low + high, high - low, -1.0, 1.0, is_ramp=True) for low, high in pairwise(half_knots)
    ]


def _make_category_terms(
    features: Mapping[int, Feature], column_pairs: Sequence[Sequence[FloatArray]], weights: Sequence[Float64Array]
) -> list[TiltTerm]:
    """Return an indicator for each category, or for the most frequent ones if there are too many."""
    row_counts = [len(weight) for weight in weights]
    candidates = []
    for index, feature in features.items():
        if not feature.n_codes:
            continue
        fractions = np.zeros(feature.n_codes)
        for column, weight in zip(column_pairs[index], weights, strict=True):
            codes = np.where(np.isfinite(column), column, feature.n_codes).astype(np.intp)
            fractions += np.bincount(codes, weight, feature.n_codes + 1)[:-1] / weight.sum() / len(weights)
        min_fraction = _MIN_CATEGORY_ROWS / min(row_counts) if feature.n_codes > _HIGH_CARDINALITY else -np.inf
        candidates += [(-fractions[code], index, code) for code in np.flatnonzero(fractions >= min_fraction).tolist()]
    max_count = int(np.clip((_MAX_PASS_COST / row_counts[0]) ** 0.5, *_CATEGORY_COUNT_BOUNDS))
    selected = sorted((index, code) for _, index, code in sorted(candidates)[:max_count])
    return [TiltTerm(index, code) for index, code in selected]


def _measure_term_errors(rows: Sequence[TiltedRows], design_effects: Sequence[float]) -> TermErrors:
    """Compare the means of the source and the target in `rows`."""
    means, subsample_variances, variances = [], [], []
    for sample_rows, design_effect in zip(rows, design_effects, strict=True):
        mean, variance, fraction = measure_subsample(sample_rows)
        means.append(mean)
        subsample_variances.append(design_effect * variance)
        variances.append(design_effect * variance * fraction)
    standard_errors = np.sqrt(subsample_variances[0] + subsample_variances[1]) + 1e-9
    p_values = 2 * ndtr(-np.abs(means[0] - means[1]) / standard_errors)
    return TermErrors(variances[0], variances[1], p_values, _select_discoveries(p_values), design_effects[0])


def _select_discoveries(p_values: Float64Array) -> NDArray[np.bool_]:
    """Return the tests that the procedure of Benjamini and Hochberg (1995) rejects."""
    ordered = np.sort(p_values)
    thresholds = _FALSE_DISCOVERY_RATE * np.arange(1, len(ordered) + 1) / max(len(ordered), 1)
    return p_values <= ordered[ordered <= thresholds].max(initial=-1)


def _compute_fences(columns: Sequence[FloatArray]) -> tuple[float, float]:
    """Return the bounds that lie one width beyond the central 96% of the values in `columns`.

    For a normal column they are six standard deviations from the mean. If one value fills the central range, the range
    extends to the median of the other values, so that a sparse column keeps them.
    """
    values = np.sort(_pool_finite_values(columns))
    if not len(values) or values[0] == values[-1]:
        return -np.inf, np.inf
    low, high = (float(values[int(quantile * len(values))]) for quantile in _BULK_QUANTILES)
    if low == high:
        other_values = values[values != low]
        low, high = sorted([low, float(other_values[len(other_values) // 2])])
    return low - (high - low), high + (high - low)


def _compute_support_factors(
    feature: Feature, columns: Sequence[FloatArray], target_weight: Float64Array
) -> Float64Array | None:
    """Return factors on `target_weight` that remove the values of one column outside the source's support.

    No weighting of the source can represent those rows. Beyond the source's range, the weight that a smooth tail
    explains is retained. The result is None if no weight is removed.
    """
    source, target = columns
    is_finite = np.isfinite(source)
    finite_source = source if is_finite.all() else source[is_finite]
    is_absent = ~np.isfinite(target) & is_finite.all()
    if feature.n_codes:
        source_counts = np.bincount(finite_source.astype(np.intp), minlength=feature.n_codes)
        is_absent |= np.isin(target, np.flatnonzero(source_counts == 0))
    factors = np.where(is_absent, 0.0, 1.0) if is_absent.any() else None
    if feature.n_codes or len(finite_source) <= _EDGE_ROWS:
        return factors
    for sign in (1, -1):
        signed_source, signed_target = sign * finite_source, sign * target
        extreme = signed_source.max()
        is_outside = (signed_target > extreme) & np.isfinite(target)
        if not is_outside.any():
            continue
        edge = np.partition(signed_source, -_EDGE_ROWS)[-_EDGE_ROWS]
        edge_weight = np.abs(target_weight[(signed_target >= edge) & (signed_target <= extreme)]).sum()
        edge_weight *= _EDGE_ROWS / np.count_nonzero(signed_source >= edge)  # tied values add rows
        outside_weight = np.abs(target_weight[is_outside]).sum()
        # A few rows are always allowed, or the random tails of many columns would add up to most of the target.
        allowed_weight = edge_weight + _EDGE_ROWS * np.abs(target_weight).mean()
        if outside_weight > allowed_weight:
            factors = np.ones(len(target)) if factors is None else factors
            factors[is_outside] = allowed_weight / outside_weight
    return factors


def _measure_support_shifts(target: TiltedRows, factors: Sequence[Float64Array | None]) -> Float64Array:
    """Return the means of `target` minus its means under the columns' support `factors`."""
    if active_factors := [column_factors for column_factors in factors if column_factors is not None]:
        supported = replace(target, ratio=reduce(np.minimum, active_factors)).compute_sums(diagonal=True)
        if supported.gradient[0] > 0:
            return target.compute_sums(diagonal=True).means - supported.means
    return np.zeros(len(target.terms))


def _measure_outlier_shift(
    term: TiltTerm, feature: Feature, columns: Sequence[FloatArray], target_weight: Float64Array
) -> float:
    """Return the part of the target's mean of `term` due to values over one width outside the source's range."""
    if term.level is not None or term.is_ramp:
        return 0.0
    source, target = columns
    low, high = compute_finite_ranges([source])[0, :2].tolist()
    low, high = low - (high - low), high + (high - low)
    if not low < high or (low <= feature.low and feature.high <= high):
        return 0.0
    rows = np.flatnonzero(np.isfinite(target) & ((target < low) | (target > high)))
    outliers = target[rows].astype(np.float64)
    excess = outliers / term.scale - outliers.clip(low, high) / term.scale
    return float(np.sum(excess * (target_weight[rows] / target_weight.sum())))
