"""The fit pipeline, for a target of rows and for an exact target.

`start_fit` reads the samples, an estimator learns its stages, and `Fit.build_result` builds the model.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from steelyard._support import progress
from steelyard.data.names import Name
from steelyard.data.sample import Sample, Weight, require_no_outlier_weights
from steelyard.data.schema import Schema
from steelyard.data.table import Rows
from steelyard.data.targets import GroupedSample, Totals, is_exact_target
from steelyard.exceptions import CoarseningWarning, EffectiveSizeWarning, SteelyardWarning
from steelyard.kernels.arrays import Float64Array, HashArray, hash_rows
from steelyard.kernels.weights import summarize
from steelyard.learners.exact.poststratification import PostStratification
from steelyard.learners.exact.problem import ExactProblem
from steelyard.learners.exact.solution import ExactSolution
from steelyard.learners.groups import read_event_ids
from steelyard.learners.histogram import HistogramClassifier
from steelyard.learners.preprocessing import TrainingSet, generate_seed
from steelyard.learners.protocol import CrossFit, Learner
from steelyard.learners.ratio import DriftClassifier, RatioClassifier
from steelyard.model.graph import combine_logits
from steelyard.model.metadata import CardNotes, FitMetadata
from steelyard.model.nodes import Factor, RatioSpec
from steelyard.model.predict import RatioModel, compute_deployed_logits
from steelyard.reweighting.balance import STAGE_KINDS, tilt_stages
from steelyard.reweighting.config import FitConfig
from steelyard.reweighting.constraints import build_constraints, describe_outliers, list_balance_columns
from steelyard.reweighting.histogram_stage import refill_histogram_stage
from steelyard.reweighting.inputs import (
    detect_count_table,
    encode_samples,
    prepare_training_set,
    read_exact_problem,
    read_samples,
    select_features,
)
from steelyard.reweighting.kinds import add_kinds, compute_relative_yields, make_capped_spec, select_event_rows
from steelyard.reweighting.summary import FitSummary, StageSummary
from steelyard.reweighting.training_record import (
    BatchScorer,
    TrainingRecord,
    compute_checksum,
    hash_sample_rows,
    record_provenance,
)
from steelyard.reweighting.variations import add_variations, solve_exact_variations, solve_variations
from steelyard.reweighting.varied_samples import (
    Variation,
    VariedSamples,
    check_variations,
    list_varied_weights,
    read_exact_targets,
    read_varied_samples,
)
from steelyard.uncertainty.estimate import estimate_uncertainty
from steelyard.uncertainty.exact import estimate_exact_uncertainty

type Stages = Mapping[str, CrossFit]
type Kinds = Mapping[str, Sequence[Factor]]


_MIN_EFFECTIVE_ROWS = 100  # a smaller effective size gives a warning if it is also below a tenth of the row count


def start_fit(
    config: FitConfig,
    rows: Sequence[Rows],
    weights: Sequence[Weight],
    variations: Mapping[str, Variation] | None = None,
    reused: Schema | None = None,
) -> Fit:
    """Read the source and the target in `rows` and those of each variation, and return the fit that suits the target.

    `reused` is the schema of a Stage 1 that was fitted earlier.
    """
    variations = check_variations(variations)
    problem: ExactProblem | None
    if is_exact_target(rows[1]):
        if reused is not None:
            raise ValueError("marginal cannot be given with an exact target, whose own counts fix Stage 1")
        problem = read_exact_problem(config, rows, weights)
    else:
        source, target = read_samples(config, rows, weights)
        excluded = list_varied_weights(variations, (source, target)) if config.x is None else ()
        names = select_features(config, source, target, excluded)
        problem = detect_count_table(config, source, target, names) if reused is None else None
    exact_targets = read_exact_targets(config, variations, problem, rows[1], weights[1]) if problem else {}
    if problem and exact_targets:
        problem = problem.retain_categories(list(exact_targets.values()), config.missing, config.n_jobs)
    fit = ExactFit(config, problem) if problem else ClassifierFit(config, source, target, names, reused)
    fit.varied_samples = read_varied_samples(config, variations, rows, weights, fit.samples, exact_targets)
    return fit


@dataclass(frozen=True, eq=False)
class FitResult:
    """The model, the out-of-fold ratios of the training source, and the summary."""

    model: RatioModel
    record: TrainingRecord
    summary: FitSummary


class Fit(ABC):
    """One fit in progress. It does not modify the estimator, so a failed or interrupted fit has no effect."""

    samples: Sequence[Sample]
    """The encoded source, and the encoded target if it has rows."""
    varied_samples: Mapping[str, VariedSamples]

    def __init__(self, config: FitConfig) -> None:
        self.config, self.n_z = config, len(config.z)
        self._start_time = time.perf_counter()

    @abstractmethod
    def learn_ratio(
        self,
        label: str,
        learner: Learner,
        n_columns: int | None = None,
        *,
        stage1: CrossFit | None = None,
        max_rows: int | None = None,
    ) -> CrossFit:
        """Learn the log ratio of the target to the source.

        Parameters
        ----------
        label
            The stage's name in progress messages.
        n_columns
            The number of leading features to use; by default all.
        stage1
            Its out-of-fold ratio multiplies the source's weights.
        max_rows
            Train on a random subset of this many rows of both samples together.
        """

    def learn_drift(self, stages: Stages, learners: Mapping[str, Learner], factors: Sequence[Factor]) -> Stages:
        """Return the stage "drift", the mean given z of the ratio that `factors` define, unless that mean is 1."""
        return {}

    @abstractmethod
    def build_result(self, stages: Stages, kinds: Kinds) -> FitResult:
        """Combine `stages` into `kinds`, each with its cap, its balance, its constants and its uncertainty."""

    @cached_property
    def _row_hashes(self) -> list[HashArray]:
        return [hash_sample_rows(sample) for sample in self.samples]

    def _assemble_model(
        self,
        stages: Stages,
        metadata: FitMetadata,
        held_out: Mapping[str, Float64Array],
        deployed: Mapping[str, Float64Array],
        fold: NDArray[np.uint8],
        target_yield: float | None = None,
    ) -> tuple[RatioModel, TrainingRecord]:
        """Return a model that has no kinds yet, and its record. The default `target_yield` is the last sample's."""
        config, source = self.config, self.samples[0]
        row_hashes = self._row_hashes[0]
        hashes_by_count = {len(source.columns): row_hashes}
        if self.n_z:
            hashes_by_count[self.n_z] = hash_rows(source.columns[: self.n_z], config.n_jobs)
        scorer = self._make_scorer(stages)
        record = TrainingRecord(
            logits=held_out,
            deployed=deployed,
            prior=None if source.weight is None else source.weight.copy(),
            relative_yields=compute_relative_yields(self.samples, config.yields, target_yield),
            row_hashes=hashes_by_count,
            fold=fold,
            new_row_factors={name: stage.new_row_factor for name, stage in stages.items() if stage.new_row_factor},
            event_rows=select_event_rows(source),
            has_stable_order=source.table.has_stable_order,
            population=source.population,
            scorer=scorer,
        )
        metadata = replace(
            metadata,
            parameters=config.serialize_parameters(source.schema),
            classifiers={name: repr(value) for name, value in config.classifiers.items() if value is not None},
            card=_record_reading_options(self.samples),
            provenance=record_provenance(self.samples, self._row_hashes, stages),
        )
        model = RatioModel(
            source.schema,
            scorer.stages,
            {},
            self.n_z,
            needs_prior=source.is_weighted,
            prior_column=source.weight_column,
            metadata=metadata,
        )
        return model, record

    def _compute_deployed_logits(self, stages: Stages) -> dict[str, Float64Array]:
        return {
            name: compute_deployed_logits(stage.part, self.samples[0], self.config.n_jobs)
            for name, stage in stages.items()
        }

    def _make_scorer(self, stages: Stages) -> BatchScorer:
        parts = {name: stage.part for name, stage in stages.items()}
        fold_parts = {name: stage.out_of_fold_part for name, stage in stages.items() if stage.out_of_fold_part}
        return BatchScorer(self.samples[0].schema, parts, fold_parts, self.config.event_id, self.config.n_folds)

    def _summarize_fit(self, metadata: FitMetadata, stages: Stages, **fields: Any) -> FitSummary:
        return FitSummary(
            n_replicas=self.config.n_replicas,
            stages={
                name: StageSummary(stage.learner, stage.gain, dict(stage.member_weights), stage.converged)
                for name, stage in stages.items()
            },
            capped=metadata.capped,
            balance=metadata.balance,
            variations=metadata.variations,
            findings=metadata.warnings + metadata.info_messages,
            seconds=time.perf_counter() - self._start_time,
            **fields,
        )


def _record_reading_options(samples: Sequence[Sample]) -> CardNotes:
    """Return the options with which the samples were read, so that other files can be read in the same way."""
    datasets: dict[str, Any] = {
        sample.table.role: sample.table.dataset for sample in samples if sample.table.dataset is not None
    }
    source, target = datasets.get("source"), datasets.get("target")
    return CardNotes(
        weights={sample.table.role: sample.weight_column for sample in samples},
        cuts={role: dataset.cut for role, dataset in datasets.items()},
        na={role: tuple(dataset.csv.na) for role, dataset in datasets.items()},
        objects=source and source.objects,
        define=source.define if source else {},
        target_define=target.define if target else {},
        object_cut=source and source.find_object_cut(),
    )


class ClassifierFit(Fit):
    """A fit to a target of rows, whose stages are cross-fitted classifiers."""

    def __init__(
        self, config: FitConfig, source: Sample, target: Sample, names: Sequence[Name], reused: Schema | None
    ) -> None:
        super().__init__(config)
        require_no_outlier_weights(source)
        require_no_outlier_weights(target)
        self.samples = encode_samples(source, target, names, config.missing, reused)
        self._has_reused_schema = reused is not None
        self._weights = [sample.get_weights()[sample.nonzero_rows] for sample in self.samples]
        self._effective_sizes = self._check_effective_size(0), self._check_effective_size(1)
        self._training_set = self._build_training_set()
        for message in self._describe_coarse_columns(may_bias_weights=True):
            warnings.warn(message, CoarseningWarning, stacklevel=4)
        # Any other classifier was chosen for its form or its speed. Piecewise-linear terms or a tilt would change both.
        self._has_default_classifier = self._is_default_classifier("stage2" if self.n_z else "classifier")
        self._build_constraints = partial(
            build_constraints,
            samples=self.samples,
            n_z=self.n_z,
            missing=config.missing,
            design_effects=self._measure_design_effects(),
        )
        self._constraints = None
        if config.balance is not None:
            self._constraints = self._build_constraints(config.balance, ramps=self._has_default_classifier)

    def learn_ratio(
        self,
        label: str,
        learner: Learner,
        n_columns: int | None = None,
        *,
        stage1: CrossFit | None = None,
        max_rows: int | None = None,
    ) -> CrossFit:
        training_set = self._training_set
        n_columns = n_columns or len(training_set.data.features)
        if max_rows is not None and max_rows < len(training_set.data):
            subset = training_set.subsample_events(max_rows)
            stage = subset.fit_ratio(label, learner, n_columns)
            held_out = training_set.compute_source_logits(stage.part)  # out of fold for the rows outside the subset
            held_out[subset.source_rows] = stage.held_out
            return replace(stage, held_out=held_out)

        source_spec = source_ratio = None
        if stage1 is not None:
            source_spec, source_ratio = self._compute_capped_ratio([Factor("stage1")], {"stage1": stage1.held_out})
        stage = training_set.fit_ratio(label, learner, n_columns, source_ratio)
        if not (isinstance(learner, HistogramClassifier) and stage.training_data):
            return stage
        # Bins are filled from the unsampled rows too, unless the sampled rows were dithered.
        probabilities = self._compute_inclusion_probabilities()
        if probabilities is None or any(column.is_dithered for column in training_set.coarse_columns):
            return stage
        binning = learner.build_binning(stage.training_data, self.config.n_jobs)
        stage = replace(stage, training_data=replace(stage.training_data, inclusion_probability=probabilities))
        scorer = self._make_scorer({} if stage1 is None else {"stage1": stage1})
        with progress.prefix_label(label):
            return refill_histogram_stage(stage, binning, training_set, self.samples, scorer, source_spec, source_ratio)

    def learn_drift(self, stages: Stages, learners: Mapping[str, Learner], factors: Sequence[Factor]) -> Stages:
        logits = {name: self._estimate_new_row_logits(learners[name], stage) for name, stage in stages.items()}
        _, conditional_ratio = self._compute_capped_ratio(factors, logits)
        drift_learner = DriftClassifier(learners["stage2"].learner_tags.effort)
        return {"drift": self._training_set.fit_mean("z drift", drift_learner, self.n_z, conditional_ratio)}

    def build_result(self, stages: Stages, kinds: Kinds) -> FitResult:
        config, training_set, source = self.config, self._training_set, self.samples[0]
        deployed = self._compute_deployed_logits(stages)
        # No model was trained on a row of weight zero, so its deployed logit is out of fold.
        held_out = {name: _scatter_rows(stage.held_out, source, deployed[name]) for name, stage in stages.items()}
        tilted_stages, deployed = self._balance_deployed_stages(stages, kinds, held_out, deployed)
        stage_warnings = dict.fromkeys(message for stage in stages.values() for message in stage.warnings)
        metadata = FitMetadata(
            target_weighted=self.samples[1].is_weighted,
            source_events=self._count_events(training_set.n_source),
            warnings=(*self._describe_coarse_columns(may_bias_weights=True), *stage_warnings),
            info_messages=(
                *self._describe_coarse_columns(may_bias_weights=False),
                *describe_outliers(self.samples),
                *(_describe_subsample(sample) for sample in self.samples if sample.population),
            ),
        )
        fold = training_set.data.fold[: training_set.n_source]
        model, record = self._assemble_model(tilted_stages, metadata, held_out, deployed, fold)
        is_reusable = not (self._has_reused_schema or training_set.coarse_columns)
        checksums = tuple(map(compute_checksum, self.samples, self._row_hashes, strict=True)) if is_reusable else ()
        record = replace(record, events=training_set.data.events, checksums=checksums)
        model, record = add_kinds(
            model,
            record,
            kinds,
            config.max_ratio,
            constraints=self._constraints,
            samples=self.samples,
            n_jobs=config.n_jobs,
        )
        if config.n_replicas:
            uncertainty = estimate_uncertainty(
                training_set,
                tilted_stages,  # the basis reads the logit that is deployed
                model.ratio_specs,
                self.n_z,
                config.n_replicas,
                counts_rows=config.yields == "rows",
                inclusion_probability=self._compute_inclusion_probabilities(),
            )
            model = replace(model, uncertainty=uncertainty)
        if self.varied_samples:
            effort: Literal["default", "fast"] = "default" if self._has_default_classifier else "fast"
            solution = solve_variations(model, record, config, training_set, self.samples, self.varied_samples, effort)
            model, record = add_variations(model, record, config, self.samples, self.varied_samples, *solution)
        row_counts, effective_sizes = zip(*map(self._get_population_sizes, range(2)), strict=True)
        summary = self._summarize_fit(
            model.metadata,
            stages,
            n_rows=row_counts,
            effective_rows=effective_sizes,
            n_events=self._count_events(len(training_set.data)),
            n_folds=config.n_folds,
            deployed_differences={kind: record.compare_with_deployed(model, kind) for kind in kinds},
        )
        return FitResult(model, record, summary)

    def _compute_deployed_logits(self, stages: Stages) -> dict[str, Float64Array]:
        training_set, source = self._training_set, self.samples[0]
        is_dithered = any(column.is_dithered for column in training_set.coarse_columns)
        if is_dithered or source.unknown_mask is not None or training_set.n_source < source.table.n_rows:
            return super()._compute_deployed_logits(stages)
        return {name: training_set.compute_source_logits(stage.part) for name, stage in stages.items()}

    def _check_effective_size(self, index: int) -> float:
        """Return the effective size of sample `index`, after checking that it is large enough to cross-fit."""
        role, weight, n_folds = self.samples[index].table.role, self._weights[index], self.config.n_folds
        if len(weight) < n_folds:
            raise ValueError(
                f"{role} must have at least {n_folds} rows of non-zero weight to cross-fit, got {len(weight)}"
            )
        size = summarize(weight, n_jobs=1).ess
        if size < min(_MIN_EFFECTIVE_ROWS, len(weight) / 10):
            warnings.warn(
                f"the effective size of {role} is about {size:.2g} of its {len(weight):,} rows, so little can be "
                f"learned; check its weights, of which the largest is {weight.max():.3g}",
                EffectiveSizeWarning,
                stacklevel=5,
            )
        return size

    def _build_training_set(self) -> TrainingSet:
        training_set = prepare_training_set(self.config, self.samples, self._weights)
        folds = np.split(training_set.data.fold, [training_set.n_source])
        for role, fold in zip(("source", "target"), folds, strict=True):
            if np.ptp(fold) == 0:
                raise ValueError(f"{role} must have several distinct events to cross-fit, but its rows are all of one")
        return training_set

    def _describe_coarse_columns(self, *, may_bias_weights: bool) -> list[str]:
        columns = [
            column for column in self._training_set.coarse_columns if column.may_bias_weights == may_bias_weights
        ]
        return [column.format_message(self.samples[0].table.names) for column in columns]

    def _is_default_classifier(self, parameter: str) -> bool:
        classifier = self.config.classifiers[parameter]
        return classifier is None or (isinstance(classifier, RatioClassifier) and classifier.effort == "default")

    def _measure_design_effects(self) -> list[float]:
        """Return, for each sample, the factor by which events raise the variance of a mean if their rows are equal."""
        if (events := self._training_set.data.events) is None:
            return [1.0, 1.0]
        events_by_sample = np.split(events, [self._training_set.n_source])
        return [
            max(1.0, row_size / summarize(np.bincount(sample_events, weight), n_jobs=1).ess)
            for row_size, weight, sample_events in zip(
                self._effective_sizes, self._weights, events_by_sample, strict=True
            )
        ]

    def _compute_capped_ratio(
        self, factors: Sequence[Factor], logits: Mapping[str, Float64Array]
    ) -> tuple[RatioSpec, Float64Array]:
        spec = make_capped_spec(factors, self.config.max_ratio, logits, self._weights[0])
        return spec, combine_logits(spec, logits)

    def _compute_inclusion_probabilities(self) -> Float64Array | None:
        """Return that of each training row, or None if neither sample was subsampled."""
        if not any(sample.population for sample in self.samples):
            return None
        input_weights = [sample.get_input_weights()[sample.nonzero_rows] for sample in self.samples]
        return np.concatenate(input_weights) / np.concatenate(self._weights)

    def _estimate_new_row_logits(self, learner: Learner, stage: CrossFit) -> Float64Array:
        """Return the logits of the source that best predict the deployed model's drift on new rows.

        If the learner averages its fold models, neither set of logits has that drift: the out-of-fold logits add each
        fold's noise, and the deployed logits are in sample. Their midpoint has the lowest error:

            f = (out of fold + deployed) / 2 + c

        In-sample ratios of the source are biased low, so the constant c restores the out-of-fold mean of exp(f).
        """
        if not learner.learner_tags.averages_folds:
            return stage.held_out
        midpoint: Float64Array = (stage.held_out + self._training_set.compute_source_logits(stage.part)) / 2
        weight = np.abs(self._weights[0])
        midpoint += logsumexp(stage.held_out, b=weight) - logsumexp(midpoint, b=weight)
        return midpoint

    def _balance_deployed_stages(
        self, stages: Stages, kinds: Kinds, held_out: Mapping[str, Float64Array], deployed: dict[str, Float64Array]
    ) -> tuple[Stages, dict[str, Float64Array]]:
        """Return `stages` and their `deployed` logits, with a tilt on each stage of the default classifier."""
        names = [name for name in stages if name != "stage1" and self._has_default_classifier]
        if "stage1" in stages and stages["stage1"].training_data and self._is_default_classifier("stage1"):
            names.append("stage1")  # a reused Stage 1 has no training data, and stays as it is
        if self._constraints is None or not names:
            return stages, deployed
        # An explicit cap is meant to bias the means, so the tilt sees only the automatic cap.
        max_ratio, prior = self.config.max_ratio and "auto", self.samples[0].get_weights()
        specs = {name: make_capped_spec(kinds[STAGE_KINDS[name]], max_ratio, held_out, prior) for name in names}
        is_exact = self._constraints.errors is None
        constraints = self._build_constraints("auto") if is_exact else self._constraints.drop_ramps()
        parts = {name: stage.part for name, stage in stages.items()}
        parts, deployed = tilt_stages(parts, deployed, specs, constraints, self.samples, self.config.n_jobs)
        return {name: replace(stage, part=parts[name]) for name, stage in stages.items()}, deployed

    def _count_events(self, row_count: int) -> int:
        """Count the events among the first `row_count` training rows."""
        events = self._training_set.data.events
        return row_count if events is None else int(np.count_nonzero(np.bincount(events[:row_count])))

    def _get_population_sizes(self, index: int) -> tuple[int, float]:
        """Return the number of rows of nonzero weight of sample `index`, and its effective size, before subsampling."""
        if (population := self.samples[index].population) is None:
            return len(self._weights[index]), self._effective_sizes[index]
        statistics = population.statistics
        return statistics.nonzero_weight_count, (statistics.weight_sum / statistics.weight_norm) ** 2


def _scatter_rows(values: Float64Array, sample: Sample, defaults: Float64Array) -> Float64Array:
    """Return `values` at the rows of nonzero weight, and `defaults` at the others."""
    if len(values) == len(defaults):
        return values
    result = defaults.copy()
    result[sample.nonzero_rows] = values
    return result


def _describe_subsample(sample: Sample) -> str:
    return (
        f"The fit trained on a subsample of {sample.table.n_rows:,} of the {sample.table.role}'s "
        f"{sample.population_size:,} rows. Yields and balance use every row."
    )


class ExactFit(Fit):
    """A fit to totals or margins. Its ratio is solved for, so it has no folds, automatic cap, drift or balance."""

    def __init__(self, config: FitConfig, problem: ExactProblem) -> None:
        super().__init__(config)
        self._problem, self.samples = problem, [problem.source]
        self._stage_solvers: dict[CrossFit, Callable[[ExactProblem], ExactSolution]] = {}
        names = problem.source.schema.names
        if others := [name for name in list_balance_columns(config.balance) if name not in names]:
            raise ValueError(f"balance cannot match {others} to a target of counts or margins; make them features")
        if self.n_z and not (isinstance(problem.solver, PostStratification) and self.n_z < len(names)):
            raise ValueError(
                f"a conditional ratio needs the target's counts by z and x together, got {problem.target!r}"
            )

    def learn_ratio(
        self,
        label: str,
        learner: Learner,
        n_columns: int | None = None,
        *,
        stage1: CrossFit | None = None,
        max_rows: int | None = None,
    ) -> CrossFit:
        solve = partial(_solve_exact_stage, n_columns, 0 if stage1 is None else self.n_z)
        self._solution = solve(self._problem)
        stage = CrossFit(self._solution.part, np.empty(0), learner=self._solution.method)
        self._stage_solvers[stage] = solve
        return stage

    def build_result(self, stages: Stages, kinds: Kinds) -> FitResult:
        config, source, target = self.config, self._problem.source, self._problem.target
        solution = self._solution  # of the last stage, which reads every feature
        for message in solution.warnings:
            warnings.warn(message, SteelyardWarning, stacklevel=3)
        metadata = FitMetadata(
            target_weighted=isinstance(target, GroupedSample),
            warnings=solution.warnings,
            info_messages=solution.info_messages,
        )
        logits = self._compute_deployed_logits(stages)
        no_folds = np.empty(0, np.uint8)
        model, record = self._assemble_model(stages, metadata, logits, logits, no_folds, self._problem.solver.total)
        kinds = {kind: [factor for factor in factors if factor.stage in stages] for kind, factors in kinds.items()}
        max_ratio = None if isinstance(config.max_ratio, str) else config.max_ratio
        model, record = add_kinds(model, record, kinds, max_ratio, n_jobs=config.n_jobs)
        events = read_event_ids(self.samples, config.event_id)
        if config.n_replicas:
            seed = generate_seed(config.random_state)
            model = replace(
                model, uncertainty=estimate_exact_uncertainty(model, self._problem, events, config.n_replicas, seed)
            )
        if self.varied_samples:
            solvers = {name: self._stage_solvers[stage] for name, stage in stages.items()}
            model, alternatives = solve_exact_variations(model, solvers, self.varied_samples)
            model, record = add_variations(model, record, config, self.samples, self.varied_samples, alternatives)
        weight = source.get_weights()
        row_count = len(weight[source.nonzero_rows])
        target_size = target.total**2 / target.variances.sum() if isinstance(target, GroupedSample) else np.inf
        summary = self._summarize_fit(
            model.metadata,
            stages,
            n_rows=(row_count, len(target.count) if isinstance(target, Totals) else 0),
            effective_rows=(summarize(weight).ess, float(target_size)),
            n_events=row_count if events is None else len(np.unique(events)),
            n_folds=0,
        )
        return FitResult(model, record, summary)


def _solve_exact_stage(n_columns: int | None, n_conditioning_columns: int, problem: ExactProblem) -> ExactSolution:
    if isinstance(problem.solver, PostStratification):
        return problem.solver.solve_ratio(n_columns, n_conditioning_columns=n_conditioning_columns)
    if n_columns or n_conditioning_columns:
        raise ValueError(f"a conditional ratio needs the target's counts by z and x together, got {problem.target!r}")
    return problem.solver.solve_ratio()
