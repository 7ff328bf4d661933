"""The effect and the paired closure test of each variation, on the samples of its fit.

Let S and T be the normalized histograms of one feature in the reweighted source and in the target, with index 0 for
the nominal samples and 1 for the varied ones. A correct variation has

    residual = (S1 - S0) - (T1 - T0) = 0,

in which the sampling noise of common rows cancels, as does most of the nominal ratio's own error. The *required change*
is minus the residual that the nominal ratio would leave. The size of either is the rms of its relative bin contents:

    size^2 = sum over bins of difference^2 / T0

Their covariance is estimated by the method of random groups: each event is assigned to one of K groups, the same in all
four samples, and the variance is that of the groups' influences. That is valid for any overlap and for signed weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from steelyard.data.sample import Sample
from steelyard.data.sampling import subsample_rows
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.histograms import assign_bins, compute_quantile_cuts
from steelyard.learners.pairing import pair_rows
from steelyard.model.graph import combine_logits
from steelyard.model.metadata import PairedClosure, VariationSummary
from steelyard.model.predict import RatioModel, evaluate_ratios
from steelyard.reweighting.config import FitConfig
from steelyard.reweighting.inputs import prepare_training_set
from steelyard.reweighting.training_record import TrainingRecord, select_stage_rows
from steelyard.reweighting.varied_samples import VariedSamples
from steelyard.stats.binned import fill_column_histograms

_BIN_COUNT = 8  # per feature, besides the bin of missing values; more bins resolve narrower errors, but add noise
_GROUP_COUNT = 64  # K; a variance then has 63 degrees of freedom
_GROUP_SEED = 0x5EED_CAFE  # unlike 0, it is unlikely to be the seed that generated or shuffled the rows
_MAX_ROWS = 100_000  # per sample; a larger one is subsampled by event
_QUANTILE_ROWS = 4_000  # of the target, from which the bins are chosen
_MIN_BIN_FRACTION = 0.02  # the lower bound of T0, so that a sparse bin or cancelling weights cannot dominate a size
_MIN_VARIANCE = 1e-24  # a smaller variance is rounding error
_EFFECT_ROWS = 5_000  # of the source; they measure an rms change to a few percent of itself

type Indices = NDArray[np.intp]


def summarize_variations(
    model: RatioModel,
    record: TrainingRecord,
    config: FitConfig,
    samples: Sequence[Sample],
    varied_samples: Mapping[str, VariedSamples],
) -> RatioModel:
    """Return `model` with a `VariationSummary` of each variation. `samples` lacks a target that is exact."""
    source = samples[0]
    indices = np.flatnonzero(source.get_weights())
    indices = indices[subsample_rows(len(indices), _EFFECT_ROWS, np.random.default_rng(0))]
    columns = [column[indices] for column in source.columns]
    ratios = evaluate_ratios(model, "joint", columns, variations=(None, *varied_samples), n_jobs=config.n_jobs)
    weight, factors = compute_relative_factors(source.get_weights()[indices], ratios)
    test = _PairedTest(model, record, config, samples) if len(samples) == 2 else None

    summaries = {}
    for (name, varied), rms_change in zip(varied_samples.items(), compute_rms_changes(weight, factors), strict=True):
        prior_change = varied.samples[0].compute_population_weight() / source.compute_population_weight()
        yield_ratios = prior_change * np.divide(record.varied_sources[name].relative_yields, record.relative_yields)
        source_change, target_change = (yield_ratios - 1).tolist()
        target_weight = model.metadata.card.weights.get("target")
        if test:
            target_weight = varied.samples[1].weight_column if varied.samples[1].is_weighted else "1"
        closure = test.measure_closure(name, *varied.samples) if test else None
        summaries[name] = VariationSummary(rms_change, source_change, target_change, target_weight, closure)
    return replace(model, metadata=replace(model.metadata, variations=summaries))


def compute_relative_factors(prior: Float64Array, ratios: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return each row's fraction of the nominal |weight|, and its varied over nominal weight at equal yield.

    `ratios` has the shape (rows, 1 + variations), with the nominal ratio first. The factors are (variations, rows).
    """
    nominal, *varied = normalized = ratios.T / np.einsum("i,iv->v", prior, ratios)[:, None]
    factors = np.divide(varied, nominal, out=np.ones_like(normalized[1:]), where=nominal != 0)
    weight = np.abs(prior * nominal)
    return weight / weight.sum(), factors


def compute_rms_changes(weight: Float64Array, factors: Float64Array) -> list[float]:
    """Return the rms relative change of each variation, from the result of `compute_relative_factors`."""
    return [float(np.sqrt(np.sum(weight * (factor - 1) ** 2))) for factor in factors]


@dataclass(frozen=True, eq=False)
class _GroupedRows:
    """A subsample of a sample's rows, with the bin and the group of each."""

    indices: Indices
    codes: list[FloatArray]
    """For each feature, bin * K + group."""

    def fill_fractions(self, sample: Sample, ratio: Float64Array | float, n_jobs: int | None) -> Float64Array:
        """Fill normalized histograms with `ratio` times the weights of `sample`, which has these rows.

        The result has the shape (features, bins, 1 + K): each bin's fraction, then each group's influence on it.
        """
        weight = sample.get_weights()[self.indices] * ratio
        edges = [np.arange((_BIN_COUNT + 1) * _GROUP_COUNT + 1.0)] * len(self.codes)
        [histograms] = fill_column_histograms(self.codes, edges, [weight / weight.sum()], n_jobs=n_jobs)
        sums = histograms.values.reshape(len(edges), -1, _GROUP_COUNT)
        fractions = sums.sum(axis=2, keepdims=True)
        influences = sums - fractions * sums.sum(axis=1, keepdims=True)
        return np.concatenate([fractions, influences], axis=2)


class _PairedTest:
    """The bins, the groups and the histograms of a fit's nominal samples, against which variations are tested."""

    def __init__(self, model: RatioModel, record: TrainingRecord, config: FitConfig, samples: Sequence[Sample]) -> None:
        self._model, self._record = model, record
        self._config, self._samples = config, samples
        source, target = samples
        self._rng = np.random.default_rng(_GROUP_SEED)
        keys = self._generate_keys(source.table.n_rows + target.table.n_rows)
        if record.events is not None:  # those omit the rows of weight zero
            is_nonzero = np.concatenate([sample.get_weights() != 0 for sample in samples])
            keys[is_nonzero] = self._generate_keys(int(record.events.max()) + 1)[record.events]
        self._keys = np.split(keys, [source.table.n_rows])
        self._bins = [_choose_bins(target, column) for column in range(len(target.columns))]
        self._rows = source_rows, target_rows = list(map(self._group_rows, samples, self._keys, strict=True))
        self._held_out_ratio = self._compute_ratio(record.logits, source_rows)
        self._deployed_ratio = self._compute_ratio(record.deployed, source_rows)
        self._held_out_source = source_rows.fill_fractions(source, self._held_out_ratio, config.n_jobs)
        self._target = target_rows.fill_fractions(target, 1.0, config.n_jobs)

    def measure_closure(self, name: str, source: Sample, target: Sample) -> PairedClosure:
        """Test the joint ratio of variation `name` on its encoded samples."""
        n_jobs, nominal_source = self._config.n_jobs, self._held_out_source
        rows, is_paired = self._pair_rows(0, source)
        varied_ratio = self._compute_ratio(self._record.varied_sources[name].deployed, rows)
        # A model fits its training rows too well. So S0 and S1 must both be out of fold, or both be in sample.
        if rows is self._rows[0]:
            nominal_ratio = self._held_out_ratio
            varied_ratio *= nominal_ratio / self._deployed_ratio
        else:
            columns = [column[rows.indices] for column in source.columns]
            nominal_ratio = evaluate_ratios(self._model, "joint", columns, n_jobs=n_jobs)
            if is_paired:
                nominal_source = self._rows[0].fill_fractions(self._samples[0], self._deployed_ratio, n_jobs)

        target_rows, _ = self._pair_rows(1, target)
        expected = nominal_source + (target_rows.fill_fractions(target, 1.0, n_jobs) - self._target)
        bin_scales = np.maximum(self._target[..., :1], _MIN_BIN_FRACTION) ** -0.5
        uncorrected, residual = (
            _measure_difference(bin_scales * (rows.fill_fractions(source, ratio, n_jobs) - expected))
            for ratio in (nominal_ratio, varied_ratio)
        )
        return PairedClosure(uncorrected[0], *residual)

    def _compute_ratio(self, logits: Mapping[str, Float64Array], rows: _GroupedRows) -> Float64Array:
        return combine_logits(self._model.get_ratio_spec("joint"), select_stage_rows(logits, rows.indices))

    def _pair_rows(self, role: int, varied: Sample) -> tuple[_GroupedRows, bool]:
        """Group the rows of the varied source, for `role` 0, or target. Also return whether most events are nominal."""
        nominal = self._samples[role]
        if varied.columns is nominal.columns:
            return self._rows[role], True
        weights = [sample.get_weights()[sample.nonzero_rows] for sample in (nominal, varied)]
        pair = prepare_training_set(self._config, (nominal, varied), weights)
        pooled_events, is_paired = pair_rows(pair.data.X, pair.n_source, pair.data.events)
        nominal_events, varied_events = np.split(pooled_events, [pair.n_source])
        key_by_event = self._generate_keys(int(pooled_events.max()) + 1)
        key_by_event[nominal_events] = self._keys[role][nominal.nonzero_rows]
        keys = np.zeros(varied.table.n_rows, np.intp)
        keys[varied.nonzero_rows] = key_by_event[varied_events]
        return self._group_rows(varied, keys), is_paired

    def _generate_keys(self, event_count: int) -> Indices:
        """Return a random key for each event, which determines whether it is subsampled, and its group."""
        return self._rng.integers(2**31, size=event_count, dtype=np.intp)

    def _group_rows(self, sample: Sample, keys: Indices) -> _GroupedRows:
        # The sampling interval is a power of two, so that samples of similar size select the same events.
        interval = 1 << ((len(keys) - 1) // _MAX_ROWS).bit_length()
        groups = keys % (interval * _GROUP_COUNT)
        is_selected = groups < _GROUP_COUNT
        if sample.unknown_mask is not None:
            is_selected &= ~sample.unknown_mask
        indices = np.flatnonzero(is_selected)
        groups = groups[indices]
        codes: list[FloatArray] = []
        for column, (cuts, merged_bins) in zip(sample.columns, self._bins, strict=True):
            bins = merged_bins[assign_bins(column[indices], cuts, n_jobs=self._config.n_jobs)]
            codes.append((bins * _GROUP_COUNT + groups).astype(np.float32))
        return _GroupedRows(indices, codes)


def _choose_bins(target: Sample, column: int) -> tuple[Float64Array, Indices]:
    """Return the cuts of a feature, and the bin of each result of `assign_bins`. Rare categories share the last bin."""
    rows = subsample_rows(target.table.n_rows, _QUANTILE_ROWS)
    values, weight = target.columns[column][rows], np.abs(target.get_weights()[rows])
    if code_count := target.schema.features[column].n_codes:
        cuts = np.arange(code_count - 1) + 0.5
        totals = np.bincount(assign_bins(values, cuts), weight, code_count + 1)
        ranks = np.argsort(np.argsort(-totals, kind="stable"))
        return cuts, np.minimum(ranks, _BIN_COUNT)
    cuts = compute_quantile_cuts(values, _BIN_COUNT, weight)
    return cuts, np.arange(len(cuts) + 2)


def _measure_difference(difference: Float64Array) -> list[tuple[float, ...]]:
    """Return each feature's size without its noise, that noise, and the p-value of a size of zero.

    `difference` has the shape (features, bins, 1 + K). With C the covariance of the bins, noise alone gives size^2 the
    mean tr C, and size^2 / tr C about an F distribution with nu = (tr C)^2 / tr C^2 and nu (K - 1) degrees of freedom.
    """
    squared_size = np.sum(difference[..., 0] ** 2, axis=1)
    influences = difference[..., 1:]
    covariance = np.einsum("fak,fbk->fab", influences, influences) * _GROUP_COUNT / (_GROUP_COUNT - 1)
    covariance += _MIN_VARIANCE * np.eye(_BIN_COUNT + 1)
    variance = np.einsum("faa->f", covariance)
    dof = variance**2 / np.sum(covariance**2, axis=(1, 2))
    p_value = fdtrc(dof, dof * (_GROUP_COUNT - 1), squared_size / variance)
    size = np.sqrt(np.maximum(squared_size - variance, 0))
    return [tuple(values.tolist()) for values in (size, np.sqrt(variance), p_value)]
