"""Solve a fit's systematic variations from its nominal model.

A ratio is q / p, the target's density over the source's, so a variation multiplies it by (q' / q) / (p' / p). Each of
these *changes* compares a sample with its own variation. The nominal fit's noise therefore does not enter, and the
noise of the rows that both have cancels. With two stages, a change is learned in z, then in all features, and last its
drift.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from steelyard._support import progress
from steelyard.data.sample import Sample, compute_weight_fractions
from steelyard.exceptions import SteelyardWarning
from steelyard.kernels.arrays import Float64Array, find_in_hash_set, make_hash_set
from steelyard.learners.exact.problem import ExactProblem
from steelyard.learners.exact.solution import ExactSolution
from steelyard.learners.pairing import pair_rows
from steelyard.learners.preprocessing import TrainingSet
from steelyard.learners.ratio import RatioClassifier
from steelyard.model.graph import evaluate_changes
from steelyard.model.nodes import ModelNode, Sum
from steelyard.model.predict import RatioModel, compute_deployed_logits
from steelyard.model.variations import Alternative, Shift, SystematicVariation
from steelyard.reweighting.config import FitConfig
from steelyard.reweighting.inputs import prepare_training_set
from steelyard.reweighting.kinds import compute_relative_yields, normalize_variations, select_event_rows
from steelyard.reweighting.training_record import TrainingRecord, VariedSource, hash_sample_rows
from steelyard.reweighting.variation_closure import summarize_variations
from steelyard.reweighting.varied_samples import VariedSamples, name_variation_in_errors
from steelyard.uncertainty.density_change import DensityChange
from steelyard.uncertainty.estimate import is_linear_model, list_histogram_grids
from steelyard.uncertainty.shifts import fit_shifts


@dataclass(frozen=True, eq=False)
class _Changes:
    """The changes of all variations. Each is one output of the shifts, until they are summed by variation."""

    groups: list[DensityChange]
    names: list[str]
    """The variation of each output."""
    roles: NDArray[np.intp]
    """For each output, 0 if it changes the source and 1 if the target."""
    unpaired: dict[DensityChange, TrainingSet]
    """The groups whose two samples have independent rows, as a classifier takes them."""


def solve_variations(
    model: RatioModel,
    record: TrainingRecord,
    config: FitConfig,
    training_set: TrainingSet,
    samples: Sequence[Sample],
    varied_samples: Mapping[str, VariedSamples],
    effort: Literal["default", "fast"],
) -> tuple[list[Alternative], list[Shift]]:
    """Return the alternative of each variation of a fit to a target of rows, and the shifts that they share."""
    rng, features, n_z = np.random.default_rng(training_set.seed), model.schema.features, model.n_z
    events = _list_events(training_set, samples)
    changes = _collect_changes(config, samples, events, varied_samples)
    shifts: list[Shift] = []
    terms: list[defaultdict[str, dict[ModelNode, float]]] = [defaultdict(dict) for _ in changes.names]
    is_amortized = n_z > 0 and all(factor.stage != "stage1" for factor in model.ratio_specs["conditional"].factors)
    # An amortized Stage 2 is the change in all features minus that in z. Bins and linear terms cannot represent an
    # arbitrary change in z, so they learn the remainder instead, as their nominal fit does.
    learns_remainder = is_amortized and (
        bool(list_histogram_grids(model.stages["stage2"], len(features))) or is_linear_model(model.stages["stage2"])
    )
    is_difference = is_amortized and not learns_remainder

    for stage, node in model.stages.items():
        column_count = len(features) if stage in ("joint", "stage2") else n_z
        coefficients = {stage: 1.0} | ({"stage2": -1.0} if stage == "stage1" and is_difference else {})
        grids, is_linear = list_histogram_grids(node, column_count), is_linear_model(node)
        groups = list(changes.groups)
        outputs = [Alternative(index, _sum_terms([(term, 1.0)])) for index, term in enumerate(terms)]
        if stage == "stage2" and learns_remainder:
            groups = [group.remove_factors("stage1", outputs, shifts, config.n_jobs) for group in groups]
        elif stage == "drift":
            log_factors = evaluate_changes("stage2", outputs, shifts, samples[0].columns, config.n_jobs)
            if not is_amortized:
                log_factors -= evaluate_changes("stage1", outputs, shifts, samples[0].columns, config.n_jobs)
            ratio = record.select_ratios(model, "conditional")
            groups = _list_drift_changes(samples[0], events[0], ratio, np.exp(log_factors), changes.roles)
        elif not (grids or is_linear):
            # A learner resolves more than the basis does, but cannot cancel the noise of paired rows.
            for group, pair in changes.unpaired.items():
                [output] = group.outputs
                fit = pair.fit_ratio(f"variation {changes.names[output]}", RatioClassifier(effort), column_count)
                for name, coefficient in coefficients.items():
                    terms[output][name][fit.part] = coefficient
                ratio = np.exp(np.pad(fit.held_out, (0, len(pair.target_weight))))
                groups[groups.index(group)] = replace(group, nominal=group.nominal * ratio)
        with progress.prefix_label("variations"):
            stage_shifts = fit_shifts(groups, features[:column_count], grids, is_linear, rng, config.n_jobs)
        shifts += [replace(shift, stages=coefficients) for shift in stage_shifts]

    signs = np.equal.outer(changes.names, list(varied_samples)) * (2.0 * changes.roles[:, None] - 1)
    alternatives = [
        Alternative(index, _sum_terms(list(zip(terms, column.tolist(), strict=True))))
        for index, column in enumerate(signs.T)
    ]
    return alternatives, [shift.mix_outputs(signs) for shift in shifts]


def _list_events(training_set: TrainingSet, samples: Sequence[Sample]) -> list[NDArray[np.intp]]:
    """Return an event index for every row of each sample, including the rows of weight zero."""
    events = [np.arange(sample.table.n_rows) for sample in samples]
    if training_set.data.events is not None:
        trained = np.split(training_set.data.events, [training_set.n_source])
        for sample, all_events, trained_events in zip(samples, events, trained, strict=True):
            all_events[sample.nonzero_rows] = len(all_events) + trained_events
    return events


def _collect_changes(
    config: FitConfig,
    samples: Sequence[Sample],
    events: Sequence[NDArray[np.intp]],
    varied_samples: Mapping[str, VariedSamples],
) -> _Changes:
    """Group the changes by their rows. All changes of one sample's weights form one group."""
    groups, unpaired, roles = [], {}, []
    names: list[str] = []
    for role, nominal in enumerate(samples):
        changed = {name: varied.samples[role] for name, varied in varied_samples.items()}
        changed = {name: sample for name, sample in changed.items() if sample is not nominal}
        outputs = {name: len(names) + index for index, name in enumerate(changed)}
        names += changed
        roles += [role] * len(changed)
        fractions = compute_weight_fractions(nominal)
        if reweighted := [name for name, sample in changed.items() if sample.columns is nominal.columns]:
            varied = np.array([compute_weight_fractions(changed.pop(name)) for name in reweighted])
            indices = [outputs[name] for name in reweighted]
            groups.append(DensityChange(nominal.columns, fractions, varied, events[role], indices, has_same_rows=True))
        for name, sample in changed.items():
            weights = fractions[nominal.nonzero_rows], compute_weight_fractions(sample)[sample.nonzero_rows]
            with name_variation_in_errors(name):
                pair = prepare_training_set(config, (nominal, sample), weights)
            pooled_events, is_paired = pair_rows(pair.data.X, pair.n_source, pair.data.events)
            before, after = np.concatenate(weights) * [1 - pair.data.y, pair.data.y]
            groups.append(DensityChange(list(pair.data.X.T), before, after[None], pooled_events, [outputs[name]]))
            if not is_paired:
                unpaired[groups[-1]] = pair
    return _Changes(groups, names, np.array(roles), unpaired)


def _list_drift_changes(
    source: Sample, events: NDArray[np.intp], ratio: Float64Array, factors: Float64Array, roles: NDArray[np.intp]
) -> list[DensityChange]:
    """Return the changes that give the drift: the mean at each z of a conditional factor, under its own density."""
    fractions = compute_weight_fractions(source)
    return [
        DensityChange(source.columns, weight, weight * factors[outputs], events, outputs, has_same_rows=True)
        for role, weight in enumerate([fractions, fractions * ratio])
        if (outputs := np.flatnonzero(roles == role).tolist())
    ]


def _sum_terms(summands: Sequence[tuple[Mapping[str, Mapping[ModelNode, float]], float]]) -> dict[str, ModelNode]:
    """Return one node for each stage from pairs of terms, with their coefficients by stage, and a common factor."""
    totals: defaultdict[str, dict[ModelNode, float]] = defaultdict(dict)
    for terms, factor in summands:
        for stage, coefficients in terms.items() if factor else ():
            totals[stage] |= {node: factor * coefficient for node, coefficient in coefficients.items()}
    return {stage: Sum(tuple(nodes), tuple(nodes.values())) for stage, nodes in totals.items()}


def solve_exact_variations(
    model: RatioModel,
    solvers: Mapping[str, Callable[[ExactProblem], ExactSolution]],
    varied_samples: Mapping[str, VariedSamples],
) -> tuple[RatioModel, list[Alternative]]:
    """Solve each stage again, since an exact solution has no noise. Return `model` with any new warnings."""
    alternatives, messages = [], []
    for name, varied in varied_samples.items():
        assert varied.problem is not None
        with name_variation_in_errors(name):
            solutions = {stage: solve(varied.problem) for stage, solve in solvers.items()}
        alternatives.append(Alternative(refits={stage: solution.part for stage, solution in solutions.items()}))
        *_, last = solutions.values()
        messages += [f"Variation {name!r}: {text}" for text in last.warnings if text not in model.metadata.warnings]
    for message in messages:
        warnings.warn(message, SteelyardWarning, stacklevel=4)
    metadata = replace(model.metadata, warnings=(*model.metadata.warnings, *messages))
    return replace(model, metadata=metadata), alternatives


def add_variations(
    model: RatioModel,
    record: TrainingRecord,
    config: FitConfig,
    samples: Sequence[Sample],
    varied_samples: Mapping[str, VariedSamples],
    alternatives: Sequence[Alternative],
    shifts: Sequence[Shift] = (),
) -> tuple[RatioModel, TrainingRecord]:
    """Return `model` and `record` with these alternatives as the variations, each with its constants."""
    source, n_jobs = samples[0], config.n_jobs
    if shifts:
        changes = {
            stage: evaluate_changes(stage, alternatives, shifts, source.columns, n_jobs) for stage in model.stages
        }
    variations, varied_sources = {}, {}
    for index, (name, varied) in enumerate(varied_samples.items()):
        variations[name] = SystematicVariation(alternatives[index], model.ratio_specs, varied.source_weight)
        sample = varied.samples[0]
        has_same_rows = sample.columns is source.columns
        if shifts and has_same_rows:
            deployed = {stage: record.deployed[stage] + changes[stage][index] for stage in model.stages}
        else:
            stages = replace(model, variations=variations, shifts=tuple(shifts)).select_variation(name).stages
            deployed = {stage: compute_deployed_logits(node, sample, n_jobs) for stage, node in stages.items()}
        is_training_row = has_same_rows or find_in_hash_set(
            hash_sample_rows(sample), make_hash_set(record.get_row_hashes())
        )
        target_yield = varied.problem.solver.total if varied.problem else None
        varied_sources[name] = VariedSource(
            deployed,
            record.get_prior() if sample is source else np.array(sample.get_weights()),
            compute_relative_yields(varied.samples, config.yields, target_yield),
            record.event_rows if sample is source else select_event_rows(sample),
            is_training_row,
        )
    record = replace(record, varied_sources=varied_sources)
    model = normalize_variations(replace(model, variations=variations, shifts=tuple(shifts)), record)
    return summarize_variations(model, record, config, samples, varied_samples), record
