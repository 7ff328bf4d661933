"""What a fit retains of its training samples, which includes no feature values.

An estimator has the out-of-fold ratios of the source, and computes those of unsampled rows with a `BatchScorer`.
A model file has fingerprints of both samples, which identify their rows after shuffling, filtering or concatenation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import add
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard.data.names import Name
from steelyard.data.population import Population, SampleBatch
from steelyard.data.sample import Sample
from steelyard.data.sampling import RowSelection, subsample_rows
from steelyard.data.schema import Schema
from steelyard.data.table import Table
from steelyard.kernels.arrays import Float64Array, FloatArray, HashArray, hash_rows, iter_row_blocks
from steelyard.kernels.losses import TiltedRows
from steelyard.kernels.weights import summarize
from steelyard.learners.protocol import ClassificationData, CrossFit
from steelyard.model.graph import combine_logits
from steelyard.model.metadata import NoiseEstimate, Provenance, Sketch
from steelyard.model.nodes import ModelNode, RatioSpec
from steelyard.model.predict import RatioModel, compute_deployed_logits
from steelyard.reweighting.constraints import BalanceConstraints
from steelyard.reweighting.row_distribution import estimate_row_distribution

_MAX_SUMMABLE_RATIO = 1e260
_MAX_COMPARED_ROWS = 50_000  # measures a mean absolute difference to a few percent


_COUNTER_COUNT = 4_096  # of a count sketch, which then detects 1% of its sample
_SUBSAMPLE_ROWS = 50_000  # measures a fraction to 0.5%, and a noise variance to 0.01 of the log ratio's std
_MIN_SIGMAS = 4.5  # by which the matches must exceed their expectation under the null hypothesis
_MIN_MATCH_FRACTION = 0.02  # of the rows, above that expectation; fewer cannot bias a report


@dataclass(frozen=True, eq=False)
class VariedSource:
    """The source of a systematic variation, from which its constants follow. The fields are as in `TrainingRecord`."""

    deployed: Mapping[str, Float64Array]
    prior: Float64Array
    relative_yields: tuple[float, float]
    event_rows: NDArray[np.intp] | None
    is_training_row: NDArray[np.bool_] | bool


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Per-row results of a fit, in the source's input order. A model file stores none of them.

    If the source was subsampled, the arrays hold the sampled rows, and `prior` holds their Horvitz-Thompson weights.
    """

    logits: Mapping[str, Float64Array]
    """By stage, the out-of-fold logits."""
    deployed: Mapping[str, Float64Array]
    """By stage, the logits of the deployed model."""
    prior: Float64Array | None
    relative_yields: tuple[float, float]
    """The yields of the source and of the target, divided by the sum of the priors."""
    row_hashes: Mapping[int, HashArray]
    """By the number of leading features that are hashed: all features, and z alone."""
    fold: NDArray[np.uint8]
    """For the rows of nonzero weight. It is empty after a fit to an exact target."""
    new_row_factors: Mapping[str, float]
    """By stage, `CrossFit.new_row_factor` where the learner computes it."""
    event_rows: NDArray[np.intp] | None
    """If the rows are objects, the index of one object of each event."""
    has_stable_order: bool
    population: Population | None
    """None unless the source was subsampled."""
    scorer: BatchScorer
    """Computes the ratios of the unsampled rows."""
    events: NDArray[np.intp] | None = None
    """The event index of each training row of the source and then of the target, or None if each row is an event."""
    checksums: tuple[int, ...] = ()
    """`compute_checksum` of the source and of the target, by which a report can reuse `events` and the schema.

    It is empty after a fit with an exact target, a coarsened column or a reused Stage 1.
    """
    ratios: Mapping[str, Float64Array] = field(default_factory=dict)
    """By balanced kind, the out-of-fold ratios."""
    mean_ratios: Mapping[str, float] = field(default_factory=dict)
    """By kind, the mean out-of-fold ratio under the priors."""
    varied_sources: Mapping[str, VariedSource] = field(default_factory=dict)
    """By variation."""

    def get_prior(self) -> Float64Array:
        """Return `prior`, or ones for an unweighted source."""
        return np.broadcast_to(1.0, len(self.get_row_hashes())) if self.prior is None else self.prior

    def get_row_hashes(self) -> HashArray:
        """Return the hash of all features of each row."""
        return self.row_hashes[max(self.row_hashes)]

    def get_feature_count(self, spec: RatioSpec) -> int:
        """Return the number of leading features that `spec` reads. Stage 1 reads z alone."""
        reads_z_alone = all(factor.stage == "stage1" for factor in spec.factors)
        return min(self.row_hashes) if reads_z_alone else max(self.row_hashes)

    def select_ratios(self, model: RatioModel, kind: str, rows: RowSelection = slice(None)) -> Float64Array:
        """Return the out-of-fold ratios of `rows`, balanced if `kind` is. The result may be a view of the record."""
        if kind in self.ratios:
            return self.ratios[kind][rows]
        return combine_logits(model.get_ratio_spec(kind), select_stage_rows(self.logits, rows))

    def compute_scale(self, model: RatioModel, kind: str, normalize: str | None) -> float:
        """Return the constant with which prior * out-of-fold ratio has exactly the yield that `normalize` selects."""
        role = model.choose_normalize(normalize)
        return 1.0 if role is None else self.relative_yields[role == "target"] / self.mean_ratios[kind]

    def compare_with_deployed(self, model: RatioModel, kind: str) -> float:
        """Return sum |cross-fitted weight - deployed weight| / sum |weight|, on a subsample of the source."""
        rows = subsample_rows(len(self.get_row_hashes()), _MAX_COMPARED_ROWS)
        spec = model.get_ratio_spec(kind)
        prior = np.abs(self.get_prior()[rows])
        deployed = combine_logits(spec, select_stage_rows(self.deployed, rows))
        deployed *= spec.source_scale * spec.seen_scale
        cross_fitted = self.select_ratios(model, kind, rows) * self.compute_scale(model, kind, "source")
        return sum_products(prior, np.abs(cross_fitted - deployed)) / (sum_products(prior, cross_fitted) or 1.0)

    def compute_population_ratios(self, model: RatioModel, kind: str) -> tuple[Float64Array, Float64Array | None]:
        """Return a new array of the out-of-fold ratios of all source rows, sampled or not, and their priors."""
        if not self.has_stable_order:
            raise ValueError(
                "the source is a Dask frame whose row order can change between computations, as after merge, so values "
                "in input order would not match its rows; fit on frame.persist(), or call weights(frame)"
            )
        sampled_ratio = self.select_ratios(model, kind)
        if self.population is None:
            return sampled_ratio.copy() if kind in self.ratios else sampled_ratio, self.prior
        score = partial(_score_batch, self.scorer, kind, model.get_ratio_spec(kind))
        ratio, prior = map(np.concatenate, zip(*self.population.source.reduce(score, add), strict=True))
        self.population.check_row_count(len(ratio))
        ratio[self.population.sampled_indices] = sampled_ratio
        if kind in self.ratios:  # in the unsampled rows, the tilt preserves the yield only to first order
            ratio *= self.mean_ratios[kind] * prior.sum() / sum_products(prior, ratio)
        return ratio, prior

    @property
    def required_columns(self) -> list[Name]:
        """The columns that `compute_batch_ratios` reads."""
        return self.scorer.list_input_columns() if self.population else []

    def compute_batch_ratios(self, model: RatioModel, kind: str, table: Table, start: int) -> Float64Array:
        """Return the out-of-fold ratios of `table`, a batch of one file whose first row is source row `start`."""
        stop = start + table.n_rows
        if self.population is None:
            return self.select_ratios(model, kind, slice(start, stop))
        offsets, sampled_indices = self.population.partition_offsets, self.population.sampled_indices
        partition_index = int(np.searchsorted(offsets, start, "right")) - 1
        batch = SampleBatch(table, partition_index=partition_index, first_row=start - int(offsets[partition_index]))
        ratio = self.scorer.compute_ratios({kind: model.get_ratio_spec(kind)}, batch)[kind]
        sampled_rows = slice(*np.searchsorted(sampled_indices, [start, stop]))
        ratio[sampled_indices[sampled_rows] - start] = self.select_ratios(model, kind, sampled_rows)
        return ratio

    def rename_entries(self, stages: Mapping[str, str], kinds: Mapping[str, str]) -> TrainingRecord:
        """Return a record with only these stages and kinds. Both mappings go from new names to old names."""
        scorer = replace(
            self.scorer,
            stages=rename_keys(self.scorer.stages, stages),
            fold_stages=rename_keys(self.scorer.fold_stages, stages),
            tilts=rename_keys(self.scorer.tilts, kinds),
        )
        return replace(
            self,
            logits=rename_keys(self.logits, stages),
            deployed=rename_keys(self.deployed, stages),
            new_row_factors=rename_keys(self.new_row_factors, stages),
            ratios=rename_keys(self.ratios, kinds),
            mean_ratios=rename_keys(self.mean_ratios, kinds),
            scorer=scorer,
            varied_sources={
                name: replace(source, deployed=rename_keys(source.deployed, stages))
                for name, source in self.varied_sources.items()
            },
        )


def compute_uncapped_ratio(spec: RatioSpec, logits: Mapping[str, Float64Array]) -> Float64Array:
    """Return the ratio of `spec` without its cap, bounded only so that sums stay finite."""
    return combine_logits(replace(spec, max_ratio=_MAX_SUMMABLE_RATIO), logits)


def select_stage_rows(logits: Mapping[str, Float64Array], rows: RowSelection) -> dict[str, Float64Array]:
    """Return each stage's logits of `rows`."""
    return {stage: values[rows] for stage, values in logits.items()}


def sum_products(left: FloatArray, right: FloatArray) -> float:
    """Return the dot product without BLAS, whose idle threads would spin on the cores that `weights` needs next."""
    return float(np.einsum("i,i", left, right))


def rename_keys[Value](values: Mapping[str, Value], old_names: Mapping[str, str]) -> dict[str, Value]:
    """Return the entries of `values` that `old_names` lists, under their new names."""
    return {new: values[old] for new, old in old_names.items() if old in values}


def _score_batch(
    scorer: BatchScorer, kind: str, spec: RatioSpec, batch: SampleBatch
) -> list[tuple[Float64Array, Float64Array]]:
    """Return a batch's ratios and priors as a list of one pair, so that adding results concatenates them."""
    return [(scorer.compute_ratios({kind: spec}, batch)[kind], batch.get_weights())]


@dataclass(frozen=True, eq=False)
class BalanceTilt:
    """The exponential tilt that balances one kind of ratio."""

    constraints: BalanceConstraints
    coefficients: Float64Array
    max_ratio: float

    def tilt_ratios(self, columns: Sequence[FloatArray], ratio: Float64Array, n_jobs: int | None) -> Float64Array:
        """Return the balanced `ratio` of the rows whose term columns are `columns`."""
        rows = TiltedRows(columns, self.constraints.terms, ratio, ratio, self.max_ratio, n_jobs)
        return rows.compute_ratios(self.coefficients)


@dataclass(frozen=True, eq=False)
class BatchScorer:
    """Computes the ratios of unsampled source rows. It holds no rows, so it can be sent to workers."""

    schema: Schema
    stages: Mapping[str, ModelNode]
    fold_stages: Mapping[str, ModelNode] = field(default_factory=dict)
    """`CrossFit.out_of_fold_part` of the stages that counted every row. Other stages are out of fold already."""
    event_id: Sequence[Name] = ()
    n_folds: int = 0
    tilts: Mapping[str, BalanceTilt] = field(default_factory=dict)
    """By kind."""

    def list_input_columns(self) -> list[Name]:
        """Return the names and expressions that `compute_ratios` reads."""
        term_names = [name for tilt in self.tilts.values() for name in tilt.constraints.extra_schema.names]
        return list(dict.fromkeys([*self.schema.names, *term_names, *self.event_id]))

    def compute_logits(self, batch: SampleBatch) -> tuple[dict[str, Float64Array], dict[str, Float64Array]]:
        """Return each stage's out-of-fold logits and its deployed logits, for a batch that `schema` has encoded."""
        deployed = {name: compute_deployed_logits(stage, batch, batch.n_jobs) for name, stage in self.stages.items()}
        if not self.fold_stages:
            return deployed, deployed
        batch = replace(batch, columns=[*batch.columns, batch.assign_folds(self.event_id, self.n_folds)])
        held_out = {
            name: compute_deployed_logits(stage, batch, batch.n_jobs) for name, stage in self.fold_stages.items()
        }
        return deployed | held_out, deployed

    def compute_ratios(self, specs: Mapping[str, RatioSpec], batch: SampleBatch) -> dict[str, Float64Array]:
        """Return the out-of-fold ratio of each kind in `specs`, balanced if the kind has a tilt."""
        batch = self.schema.encode_sample(batch)
        held_out, _ = self.compute_logits(batch)
        ratios = {kind: combine_logits(spec, held_out) for kind, spec in specs.items()}
        for kind in ratios.keys() & self.tilts.keys():
            tilt = self.tilts[kind]
            ratios[kind] = tilt.tilt_ratios(tilt.constraints.encode_columns(batch), ratios[kind], batch.n_jobs)
        return ratios


def record_provenance(
    samples: Sequence[Sample], keys: Sequence[HashArray], stages: Mapping[str, CrossFit]
) -> Provenance:
    """Return the fingerprints of `samples`, whose rows have the hashes `keys`. An exact target is not among them."""
    source, *target = map(_compute_sketch, samples, keys, strict=True)
    noise = {name: _estimate_noise(stage.training_data) for name, stage in stages.items() if stage.training_data}
    return Provenance(source, target[0] if target else None, noise, estimate_row_distribution(samples[0]))


def compute_checksum(sample: Sample, keys: HashArray) -> int:
    """Hash the encoded rows of `sample`, whose hashes are `keys`, together with their weights and their order."""
    checksum = crc32(keys.data)
    return checksum if sample.weight is None else crc32(sample.weight.data, checksum)


def hash_sample_rows(sample: Sample) -> HashArray:
    """Return a hash of each row's features that is independent of the table's type."""
    return hash_rows(sample.columns, None)


def contains_sketched_rows(sketch: Sketch, keys: HashArray) -> bool:
    """Return whether significantly many of the rows with these `keys` are in the sketched sample.

    A row that is among n sketched ones agrees with the sign of its counter more often than not, by
    sqrt(2 counters / (pi n)). Any other row agrees half of the time.
    """
    if matches_sketch(sketch, keys):
        return True
    counters = _compute_counters(keys)
    signs = 2.0 * np.unpackbits(np.frombuffer(bytes.fromhex(sketch.signs), np.uint8), count=_COUNTER_COUNT) - 1
    full_match_score = len(keys) * min(1.0, math.sqrt(2 * _COUNTER_COUNT / (math.pi * max(sketch.n_rows, 1))))
    return _is_significant(
        float(signs @ counters) / full_match_score, math.sqrt(counters @ counters) / full_match_score, sketch
    )


def matches_sketch(sketch: Sketch, keys: HashArray) -> bool:
    """Return whether `keys` are those of the sketched rows, in any order."""
    return len(keys) == sketch.n_rows and _compute_signs(keys) == sketch.signs


def find_rows(sketch: Sketch, trained: HashArray, keys: HashArray) -> NDArray[np.intp] | None:
    """Return the index of each of `keys` in `trained`, or -1. Return None if the matches are not significant."""
    order, key_order = np.argsort(trained, kind="stable"), np.argsort(keys, kind="stable")
    trained, ordered = trained[order], keys[key_order]
    first, last = np.searchsorted(trained, ordered), np.searchsorted(trained, ordered, "right") - 1
    # The nth duplicate in `keys` matches the nth duplicate in `trained`.
    duplicate_index = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    indices = np.empty(len(keys), np.intp)
    indices[key_order] = np.where(first <= last, order[np.minimum(first + duplicate_index, last)], -1)
    error = math.sqrt(
        sketch.repeated * (1 - sketch.repeated) * (1 / len(keys) + 1 / min(len(trained), _SUBSAMPLE_ROWS))
    )
    return (
        indices
        if _is_significant(float(np.mean(indices >= 0)), error, sketch) or matches_sketch(sketch, keys)
        else None
    )


def _is_significant(match_fraction: float, error: float, sketch: Sketch) -> bool:
    return min(match_fraction - _MIN_SIGMAS * error, 1) > sketch.repeated + _MIN_MATCH_FRACTION


def _compute_sketch(sample: Sample, keys: HashArray) -> Sketch:
    # A threshold on the hash selects all duplicates of a row, or none.
    subsample = keys[keys <= np.iinfo(np.uint64).max // (len(keys) // _SUBSAMPLE_ROWS + 1)]
    counts = np.unique(subsample, return_counts=True)[1]
    repeated = 1 - int(np.count_nonzero(counts == 1)) / max(len(subsample), 1)
    size = len(keys) if sample.weight is None else summarize(sample.weight, n_jobs=1).ess
    return Sketch(len(keys), float(size), repeated, _compute_signs(keys))


def _compute_counters(keys: HashArray) -> Float64Array:
    counts = np.zeros(2 * _COUNTER_COUNT, np.int64)
    for rows in iter_row_blocks(len(keys), 1):
        counts += np.bincount((keys[rows] // np.uint64(2**63 // _COUNTER_COUNT)).view(np.int64), minlength=len(counts))
    return np.subtract(counts[:_COUNTER_COUNT], counts[_COUNTER_COUNT:], dtype=float)


def _compute_signs(keys: HashArray) -> str:
    return np.packbits(_compute_counters(keys) >= 0).tobytes().hex()


def _estimate_noise(data: ClassificationData) -> NoiseEstimate:
    """Estimate the noise variance of the held-out log ratio f.

    If f is exact, the source weighted by p = sigmoid(f + log odds of the classes) and the target weighted by 1 - p have
    one distribution. Noise of variance v in f moves the source's weight towards where it is high and the target's
    towards where it is low, so that the mean of f in the source exceeds that in the target by v. A model trained on all
    K folds has (K - 1) / K of the variance of one that left a fold out.
    """
    rows = data.take(subsample_rows(len(data), _SUBSAMPLE_ROWS))
    f = rows.held_out
    p, weight = expit(f + data.base_logit), rows.get_weights()
    source, target = weight * (1 - rows.y) * p, weight * rows.y * (1 - p)
    if not min(source.sum(), target.sum()) > 0:
        return NoiseEstimate(0.0, 0.0)
    source, target = source / source.sum(), target / target.sum()
    in_source, in_target = float(np.sum(source * f)), float(np.sum(target * f))
    influences = source * (f - in_source) - target * (f - in_target)
    by_event = influences if rows.events is None else np.bincount(rows.events, influences)
    shrinkage = 1 - 1 / rows.n_folds
    return NoiseEstimate(shrinkage * (in_source - in_target), shrinkage * math.sqrt(np.sum(by_event**2)))
