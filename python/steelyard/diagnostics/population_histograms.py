"""A report's histograms of subsampled samples, filled from every row."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from steelyard.data.population import SampleBatch
from steelyard.data.sample import Sample
from steelyard.data.schema import Feature
from steelyard.diagnostics.checks.pair import encode_variable
from steelyard.diagnostics.checks.variables import fill_histograms
from steelyard.diagnostics.checks.yields import sum_weights
from steelyard.diagnostics.model_evaluation import ModelEvaluation
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.model.nodes import RatioSpec
from steelyard.reweighting.training_record import BatchScorer
from steelyard.stats.binned import Histograms

type PopulationHistogramFiller = Callable[[Sequence[Feature], Sequence[Float64Array]], dict[str, Histograms]]
"""`fill_population_histograms` with all arguments bound but the features and their edges."""


def fill_population_histograms(
    evaluation: ModelEvaluation,
    target: Sample,
    kind_by_stage: Mapping[str, str],
    features: Sequence[Feature],
    edges: Sequence[Float64Array],
) -> dict[str, Histograms]:
    """Fill the histograms of the "target", and of the source "before" and at each stage, in at most one pass over each.

    `kind_by_stage` names the ratio that multiplies the source's weights. Each histogram has a total weight of 1.
    """
    model, source, n_jobs = evaluation.model, evaluation.source, evaluation.n_jobs
    scorer = evaluation.record.scorer if evaluation.record and evaluation.is_training_source else None
    scorer = scorer or BatchScorer(model.schema, model.stages)
    if evaluation.variation is not None:
        scorer = replace(scorer, stages=model.stages, fold_stages={})
    kinds = list(kind_by_stage.values())
    specs = {kind: model.ratio_specs[kind] for kind in kinds}

    filler = _Filler(features, edges, sum_weights(source), kinds)
    sampled = filler.fill_sample(source, {kind: evaluation.compute_ratio(kind) for kind in kinds}, n_jobs)
    histograms = source.add_unsampled_sums(sampled, partial(filler.fill_source_batch, scorer, specs))
    filler = _Filler(features, edges, sum_weights(target))
    sampled = filler.fill_sample(target, {}, n_jobs)
    histograms += target.add_unsampled_sums(sampled, filler.fill_target_batch, filler.make_key())
    return dict(zip(["before", *kind_by_stage, "target"], map(_normalize_histograms, histograms), strict=True))


def defer_target_histograms(target: Sample, features: Sequence[Feature], edges: Sequence[Float64Array]) -> None:
    """Fill a subsampled target's histograms during its next pass, so that a later report with these bins needs none."""
    if target.population:
        filler = _Filler(features, edges, sum_weights(target))
        target.population.defer_sums(filler.make_key(), filler.fill_target_batch)


@dataclass(frozen=True, eq=False)
class _Filler:
    """Fills histograms with the priors divided by `total_weight`, and with those times the ratio of each of `kinds`."""

    features: Sequence[Feature]
    edges: Sequence[Float64Array]
    total_weight: float
    kinds: Sequence[str] = ()

    def make_key(self) -> Hashable:
        return repr(self.features), *(edges.tobytes() for edges in self.edges)

    def fill_sample(self, sample: Sample, ratios: Mapping[str, FloatArray], n_jobs: int | None) -> list[Histograms]:
        prior = sample.get_input_weights() * (1 / self.total_weight)
        weights = [prior, *(prior * ratios[kind] for kind in self.kinds)]
        columns = [encode_variable(feature, sample) for feature in self.features]
        return fill_histograms(self.features, columns, self.edges, weights, n_jobs)

    def fill_source_batch(
        self, scorer: BatchScorer, specs: Mapping[str, RatioSpec], batch: SampleBatch
    ) -> list[Histograms]:
        return self.fill_sample(batch, scorer.compute_ratios(specs, batch), batch.n_jobs)

    def fill_target_batch(self, batch: SampleBatch) -> list[Histograms]:
        return self.fill_sample(batch, {}, batch.n_jobs)


def _normalize_histograms(histograms: Histograms) -> Histograms:
    total = histograms.sums[0].sum()
    return replace(histograms, sums=histograms.sums / total, squares=histograms.squares / total**2)
