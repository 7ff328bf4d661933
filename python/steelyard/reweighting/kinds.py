"""Add kinds of ratio to a model: each kind's cap, its normalization constants and its balanced training ratios.

The constants give weights their yield, on training rows and on new rows alike.
A model gives its training rows lower ratios than new rows. With D its mean ratio on the training source, and
N its mean on new rows, new rows need the constant 1 / N, and training rows a further `seen_scale` = N / D.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import limit_blas_threads, run_in_threads
from steelyard.data.population import SampleBatch
from steelyard.data.sample import Sample, add_elementwise, find_event_rows
from steelyard.data.schema import Schema
from steelyard.kernels.arrays import Float64Array, FloatArray, HashArray, iter_row_blocks, make_hash_set
from steelyard.kernels.losses import TiltSums
from steelyard.kernels.weights import summarize
from steelyard.model.graph import combine_logits
from steelyard.model.metadata import ClippingStats
from steelyard.model.nodes import Factor, RatioSpec
from steelyard.model.predict import RatioModel
from steelyard.reweighting.balance import balance_kinds
from steelyard.reweighting.config import MaxRatio
from steelyard.reweighting.constraints import BalanceConstraints, compute_prior_scale, find_nonzero_rows
from steelyard.reweighting.training_record import (
    BalanceTilt,
    BatchScorer,
    TrainingRecord,
    compute_uncapped_ratio,
    select_stage_rows,
    sum_products,
)

_YIELD_TOLERANCE = 0.005  # a smaller difference between D and N does not justify a hash of every training row
_NOISE_DECAY = 0.75  # v falls as rows^-decay, as measured for boosted trees; it is nearer 0.2 for a random forest
_MAX_UNSEEN_CORRECTION = 0.2  # beyond it, a few unique rows would be distorted for the yield of all the others
_MIN_SIGMAS = 2.0  # of that difference, below which it is ignored too


def add_kinds(
    model: RatioModel,
    record: TrainingRecord,
    kinds: Mapping[str, Sequence[Factor]],
    max_ratio: MaxRatio,
    *,
    constraints: BalanceConstraints | None = None,
    samples: Sequence[Sample] = (),
    n_jobs: int | None = None,
) -> tuple[RatioModel, TrainingRecord]:
    """Return `model` and `record` with `kinds` added or replaced.

    With `constraints`, the ratios of the source in `samples` are balanced against the target. A subsampled source takes
    one pass, and a subsampled target takes one if there are constraints.
    """
    population, prior = record.population, record.get_prior()
    constraints = constraints if constraints and constraints.terms else None
    jobs = [partial(make_capped_spec, factors, max_ratio, record.logits, prior) for factors in kinds.values()]
    specs = dict(zip(kinds, run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=len(prior)), strict=True))
    summation = _Summation(specs, constraints, compute_prior_scale(prior))
    columns = constraints.encode_columns(samples[0]) if constraints else []
    unbalanced = summation.compute_ratios(record.logits)
    input_prior = population.sampled_weights if population else prior
    sums = summation.sum_rows(columns, unbalanced, record.logits, record.deployed, input_prior, n_jobs)
    if population:
        sums = add_elementwise(sums, population.sum_unsampled_rows(partial(summation.sum_batch, record.scorer)))
    yield_sums = dict(zip(kinds, sums[0], strict=True))
    normalized = {kind: fit_constants(specs[kind], yield_sums[kind], record) for kind in kinds}

    mean_ratios = {**record.mean_ratios, **{kind: total.held_out / total.prior for kind, total in yield_sums.items()}}
    ratios = _drop_keys(record.ratios, kinds)
    tilts = _drop_keys(record.scorer.tilts, kinds)
    balance = _drop_keys(model.metadata.balance, kinds)
    if constraints:
        # The automatic cap only bounds a classifier's noise, so balancing may exceed it. An explicit cap holds.
        hard_cap = np.inf if max_ratio is None or isinstance(max_ratio, str) else float(max_ratio)
        make_rows = partial(constraints.make_tilted_rows, columns, prior, summation.unit, n_jobs)
        rows = {kind: replace(make_rows(unbalanced[kind]), max_ratio=hard_cap) for kind in kinds}
        term_sums = dict(zip([*kinds, "source"], sums[1], strict=False))
        term_sums["target"] = _sum_target_terms(constraints, samples[1], n_jobs)
        cap_shifts = {}
        if constraints.errors is not None and hard_cap < np.inf:  # restoring these shifts would empty the opposite tail
            for kind, factors in kinds.items():
                uncapped = combine_logits(make_capped_spec(factors, "auto", record.logits, prior), record.logits)
                cap_shifts[kind] = make_rows(uncapped).compute_sums().means - rows[kind].compute_sums().means
        with limit_blas_threads():
            coefficients, summaries = balance_kinds(
                constraints, rows, term_sums, cap_shifts, is_subsample=population is not None
            )
        for kind, summary in summaries.items():
            tilts[kind] = BalanceTilt(constraints, coefficients[kind], hard_cap)
            balance[kind] = summary
            ratios[kind] = tilts[kind].tilt_ratios(columns, unbalanced[kind], n_jobs)
            if not population:
                mean_ratios[kind] = (
                    sum_products(rows[kind].prior, ratios[kind][samples[0].nonzero_rows]) * summation.unit
                )

    record = replace(record, ratios=ratios, mean_ratios=mean_ratios, scorer=replace(record.scorer, tilts=tilts))
    clipping = {kind: yield_sums[kind].describe_clipping(specs[kind], summation.unit) for kind in kinds}
    metadata = replace(model.metadata, capped={**model.metadata.capped, **clipping}, balance=balance)
    all_specs = {**model.ratio_specs, **normalized}
    training_hashes = make_training_hashes(all_specs, record)
    return replace(model, ratio_specs=all_specs, metadata=metadata, training_hashes=training_hashes), record


@dataclass(frozen=True, eq=False)
class _Summation:
    """The sums that one pass computes over a sample, for rows in memory and for batches alike."""

    specs: Mapping[str, RatioSpec]
    constraints: BalanceConstraints | None
    unit: float
    """Multiplies every prior, so that squares neither overflow nor underflow."""

    def compute_ratios(self, held_out: Mapping[str, Float64Array]) -> dict[str, Float64Array]:
        """Return the ratio of each kind that is to be balanced."""
        return {kind: combine_logits(spec, held_out) for kind, spec in self.specs.items() if self.constraints}

    def sum_rows(
        self,
        columns: Sequence[FloatArray],
        ratios: Mapping[str, Float64Array],
        held_out: Mapping[str, Float64Array],
        deployed: Mapping[str, Float64Array],
        prior: FloatArray,
        n_jobs: int | None,
    ) -> list[Any]:
        """Return each kind's `YieldSums`, and the `TiltSums` of `ratios` and, with two stages, of the priors."""
        rows = find_nonzero_rows(prior)
        held_out, deployed = select_stage_rows(held_out, rows), select_stage_rows(deployed, rows)
        jobs = [partial(sum_yields, spec, held_out, deployed, prior[rows], self.unit) for spec in self.specs.values()]
        factors: list[Float64Array | float] = [*ratios.values(), *([1.0] if "conditional" in ratios else [])]
        term_sums = [
            self.constraints.make_tilted_rows(columns, prior, self.unit, n_jobs, factor).compute_sums()
            for factor in factors
            if self.constraints
        ]
        return [run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=len(prior)), term_sums]

    def sum_batch(self, scorer: BatchScorer, batch: SampleBatch) -> list[Any]:
        batch = scorer.schema.encode_sample(batch)
        held_out, deployed = scorer.compute_logits(batch)
        columns = self.constraints.encode_columns(batch) if self.constraints else []
        ratios = self.compute_ratios(held_out)
        return self.sum_rows(columns, ratios, held_out, deployed, batch.get_weights(), batch.n_jobs)


def _sum_target_terms(constraints: BalanceConstraints, target: Sample, n_jobs: int | None) -> TiltSums:
    sum_rows = partial(_sum_target_rows, constraints, target.schema, compute_prior_scale(target.get_weights()))
    sums: TiltSums = target.add_unsampled_sums(sum_rows(target, n_jobs), sum_rows)[0]
    return sums


def _sum_target_rows(
    constraints: BalanceConstraints, schema: Schema, unit: float, sample: Sample, n_jobs: int | None = None
) -> list[TiltSums]:
    columns = constraints.encode_columns(schema.encode_sample(sample))
    n_jobs = sample.n_jobs if isinstance(sample, SampleBatch) else n_jobs
    rows = constraints.make_tilted_rows(columns, sample.get_input_weights(), unit, n_jobs)
    return [rows.compute_sums(diagonal=True)]


def _drop_keys[Value](values: Mapping[str, Value], keys: Mapping[str, Any]) -> dict[str, Value]:
    return {key: value for key, value in values.items() if key not in keys}


def make_capped_spec(
    factors: Sequence[Factor], max_ratio: float | str | None, logits: Mapping[str, Float64Array], prior: FloatArray
) -> RatioSpec:
    """Return `factors` with the cap that `max_ratio` selects for a source with these out-of-fold logits and priors."""
    spec = RatioSpec(tuple(factors))
    if isinstance(max_ratio, str):
        return replace(spec, max_ratio=_compute_automatic_cap(compute_uncapped_ratio(spec, logits), prior))
    return spec if max_ratio is None or max_ratio == np.inf else replace(spec, max_ratio=float(max_ratio))


def _compute_automatic_cap(ratio: Float64Array, prior: FloatArray) -> float:
    """Return a cap under which no row outweighs sqrt(effective size) typical rows.

    For equal priors this is a cap of sqrt(n) on the ratio, whose bias vanishes as n grows (Ionides 2008). A row's
    influence is prior * ratio, so with the typical prior sum(w^2) / sum(|w|) its ratio may be

        limit = sqrt(effective size) * typical prior / |its prior|.

    The cap is a single number, so that the ratio depends on the features alone. It is raised from
    sqrt(effective size) until it reaches a row that exceeds its limit, or until it clips no row.
    """
    min_cap = max(1.0, summarize(prior, n_jobs=1).ess ** 0.5)
    rows = np.flatnonzero((ratio > min_cap) & (prior != 0))
    if not len(rows):
        return min_cap
    magnitude = np.abs(prior) / np.abs(prior).max()
    limits = min_cap * (np.sum(magnitude * magnitude) / magnitude.sum()) / magnitude[rows]
    max_cap = ratio[rows].max() * (1 + 1e-9)  # clips no row, even after rounding
    return max(min_cap, float(np.min(limits, where=ratio[rows] > limits, initial=max_cap)))


@dataclass(frozen=True)
class YieldSums:
    """Sums over source rows, with p a row's prior, r its capped out-of-fold ratio, and d its capped deployed ratio."""

    prior: float
    held_out: float
    """The sum of p r."""
    deployed: float
    """The sum of p d."""
    squared_differences: float
    """The sum of (p r - p d)^2."""
    clipped: float
    """The sum of p times the excess of the uncapped ratio over the cap."""
    clipped_count: int

    def __add__(self, other: YieldSums) -> YieldSums:
        return YieldSums(*map(add, vars(self).values(), vars(other).values(), strict=True))

    def describe_clipping(self, spec: RatioSpec, unit: float = 1.0) -> ClippingStats:
        """Return what the cap of `spec` removes, where the priors were multiplied by `unit` before summing."""
        fraction = self.clipped and self.clipped / (self.held_out + self.clipped)
        return ClippingStats(spec.max_ratio, self.clipped_count, self.clipped / unit, fraction)


def sum_yields(
    spec: RatioSpec,
    held_out: Mapping[str, Float64Array],
    deployed: Mapping[str, Float64Array],
    prior: FloatArray,
    unit: float = 1.0,
) -> YieldSums:
    """Return the sums for rows with these out-of-fold and deployed logits, with `prior` multiplied by `unit`."""
    cap = spec.max_ratio or np.inf

    def sum_block(rows: slice) -> YieldSums:
        scaled_prior = prior[rows] * unit
        ratio = compute_uncapped_ratio(spec, select_stage_rows(held_out, rows))
        clipped_rows = np.flatnonzero(ratio > cap)
        clipped = sum_products(scaled_prior[clipped_rows], ratio[clipped_rows] - cap)
        ratio[clipped_rows] = cap
        weight = np.multiply(ratio, scaled_prior, out=ratio)
        deployed_ratio = compute_uncapped_ratio(spec, select_stage_rows(deployed, rows))
        deployed_weight = np.minimum(deployed_ratio, cap) * scaled_prior
        difference = weight - deployed_weight
        return YieldSums(
            float(scaled_prior.sum()),
            float(weight.sum()),
            float(deployed_weight.sum()),
            sum_products(difference, difference),
            clipped,
            int(np.count_nonzero(scaled_prior[clipped_rows])),
        )

    return reduce(add, map(sum_block, list(iter_row_blocks(len(prior), 1)) or [slice(0)]))


def measure_cap(spec: RatioSpec, logits: Mapping[str, Float64Array], prior: FloatArray) -> ClippingStats:
    """Return what the cap of `spec` removes from rows with these logits and priors."""
    return sum_yields(spec, logits, logits, prior).describe_clipping(spec)


def fit_constants(spec: RatioSpec, sums: YieldSums, record: TrainingRecord) -> RatioSpec:
    """Return `spec` with the constants that give the source's and the target's yield. `sums` cover every row."""
    out_of_fold, mean = sums.held_out / sums.prior, sums.deployed / sums.prior
    if not (0 < out_of_fold < np.inf and 0 < mean < np.inf):
        raise ValueError(
            f"the reweighted source has a yield of {min(out_of_fold, mean):.3g} times its input yield, so it cannot be "
            "normalized; its negative weights outweigh its positive ones where the target lies"
        )
    standard_error = sums.squared_differences**0.5 / sums.prior
    seen_scale = unseen_scale = 1.0
    if abs(out_of_fold - mean) > max(_YIELD_TOLERANCE * out_of_fold, _MIN_SIGMAS * standard_error):
        seen_scale, unseen_scale, mean = _solve_row_scales(spec, record, mean)
    source_yield, target_yield = record.relative_yields
    return replace(
        spec,
        source_scale=source_yield / mean,
        target_scale=target_yield / mean,
        seen_scale=seen_scale,
        unseen_scale=unseen_scale,
        event_scale=_compute_event_scale(spec, record.deployed, record.get_prior(), record.event_rows),
    )


def make_training_hashes(specs: Mapping[str, RatioSpec], record: TrainingRecord) -> dict[str, NDArray[np.int32]]:
    """Return `RatioModel.training_hashes`. Rows of weight zero were not trained on, and are left out."""
    counts = {record.get_feature_count(spec) for spec in specs.values() if spec.seen_scale != 1}
    is_trained = record.get_prior() != 0
    return {str(count): make_hash_set(record.row_hashes[count][is_trained]) for count in sorted(counts)}


def _solve_row_scales(spec: RatioSpec, record: TrainingRecord, deployed_mean: float) -> tuple[float, float, float]:
    """Return `seen_scale`, `unseen_scale`, and the source's mean ratio under them. `deployed_mean` is that without.

    Where features are discrete, a new row can equal a training row, and then takes `seen_scale` s too. Split N into
    N_copy for such rows and N_unique for the others. New rows keep their yield if the others take a factor u with

        s N_copy + u N_unique = N.

    Training rows that have a copy in another fold represent the new rows that match.
    """
    is_trained = record.get_prior() != 0
    prior = record.get_prior()[is_trained]
    fractions = prior / prior.sum()
    deployed, out_of_fold = (combine_logits(spec, logits)[is_trained] for logits in (record.deployed, record.logits))
    in_sample_mean, out_of_fold_mean = sum_products(fractions, deployed), sum_products(fractions, out_of_fold)
    if not (in_sample_mean > 0 and out_of_fold_mean > 0):  # a subsample of signed weights can cancel
        return 1.0, 1.0, deployed_mean
    new_mean = out_of_fold_mean * _estimate_new_row_factor(spec, record, out_of_fold_mean / max(1.0, deployed_mean))
    seen_scale = new_mean / in_sample_mean

    has_copy = _find_copies_across_folds(record.row_hashes[record.get_feature_count(spec)][is_trained], record.fold)
    copy_fraction = sum_products(fractions[has_copy], out_of_fold[has_copy]) / out_of_fold_mean
    excess_yield = (seen_scale - 1) * copy_fraction - _YIELD_TOLERANCE
    is_correctable = 0 < excess_yield < _MAX_UNSEEN_CORRECTION * (1 - copy_fraction)
    unseen_scale = 1 - excess_yield / (1 - copy_fraction) if is_correctable else 1.0

    # Of a source larger than memory, only the subsample is hashed. The other rows count as new.
    training_row_mean = deployed_mean
    if record.population is not None:
        subsample_mean = (
            sum_products(record.population.sampled_weights[is_trained], deployed)
            / record.population.statistics.weight_sum
        )
        training_row_mean = subsample_mean + (deployed_mean - subsample_mean) * copy_fraction
    return seen_scale, unseen_scale, seen_scale * training_row_mean + unseen_scale * (deployed_mean - training_row_mean)


def _estimate_new_row_factor(spec: RatioSpec, record: TrainingRecord, noise_factor: float) -> float:
    """Return N over the out-of-fold mean: as the learners computed it, or else by extrapolation to all folds.

    A density ratio has a mean of at most 1, and noise of variance v in its log multiplies that by `noise_factor`,
    exp(v / 2). The deployed model has more training rows than a fold's model, and so less noise.
    """
    computed = [
        record.new_row_factors[factor.stage] ** (factor.power / factor.temperature)
        for factor in spec.factors
        if factor.mode == "LR" and factor.stage in record.new_row_factors
    ]
    if computed:
        return math.prod(computed)
    fold_count = int(record.fold.max()) + 1
    return float(max(1.0, noise_factor) ** (-_NOISE_DECAY / fold_count))


def _find_copies_across_folds(row_hashes: HashArray, fold: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return whether each row's key also occurs in another fold."""
    _, first_indices, groups = np.unique(row_hashes, return_index=True, return_inverse=True)
    spans_folds = np.bincount(groups, fold != fold[first_indices][groups]) > 0
    return spans_folds[groups]


def _compute_event_scale(
    spec: RatioSpec, deployed: Mapping[str, Float64Array], prior: Float64Array, rows: NDArray[np.intp] | None
) -> float:
    """Return the mean ratio over objects, divided by its mean over the events' `rows`. Without objects it is 1."""
    if rows is None:
        return 1.0
    ratio: Float64Array = combine_logits(spec, deployed)
    event_sums = float(prior[rows].sum()), sum_products(prior[rows], ratio[rows])
    if not min(event_sums) > 0:
        return 1.0
    return sum_products(prior, ratio) / float(prior.sum()) * event_sums[0] / event_sums[1]


def select_event_rows(source: Sample) -> NDArray[np.intp] | None:
    """Return the index of one object of each event, or None unless the rows are objects."""
    events = find_event_rows(source)
    return np.arange(source.table.n_rows)[source.nonzero_rows][events[0]] if events else None


def compute_relative_yields(
    samples: Sequence[Sample], yields: str, target_yield: float | None = None
) -> tuple[float, float]:
    """Return the yields of the source and the target over the source's weight. `target_yield` replaces the last's."""
    weight_sums = [sample.compute_population_weight() for sample in samples]
    totals = [sample.population_size for sample in samples] if yields == "rows" else weight_sums
    return totals[0] / weight_sums[0], (target_yield or totals[-1]) / weight_sums[0]


def normalize_variations(model: RatioModel, record: TrainingRecord) -> RatioModel:
    """Return `model` with each variation's constants for every kind.

    They are the nominal ones times the change of the yield over that of the mean ratio. If both means are over the
    same subsample, its noise cancels.
    """
    nominal_prior = record.get_prior()
    nominal_means = {
        kind: spec.seen_scale * np.average(combine_logits(spec, record.deployed), weights=nominal_prior)
        for kind, spec in model.ratio_specs.items()
        if model.variations
    }
    variations = {}
    for name, variation in model.variations.items():
        varied, specs = record.varied_sources[name], {}
        for kind, spec in model.ratio_specs.items():
            row_scales = np.where(varied.is_training_row, spec.seen_scale, spec.unseen_scale)
            mean = np.average(combine_logits(spec, varied.deployed) * row_scales, weights=varied.prior)
            if not 0 < mean < np.inf:
                raise ValueError(
                    f"variation {name!r} gives the source {mean:.3g} times its yield, so it has no constant"
                )
            source_factor, target_factor = np.divide(varied.relative_yields, record.relative_yields).tolist()
            specs[kind] = replace(
                spec,
                source_scale=spec.source_scale * source_factor * float(nominal_means[kind] / mean),
                target_scale=spec.target_scale * target_factor * float(nominal_means[kind] / mean),
                event_scale=_compute_event_scale(spec, varied.deployed, varied.prior, varied.event_rows),
            )
        variations[name] = replace(variation, ratio_specs=specs)
    return replace(model, variations=variations)
