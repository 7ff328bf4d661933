"""The closure report of a fitted model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.dataset_protocol import DATASET_WEIGHT_COLUMN, to_dataset
from steelyard.data.event_ids import find_event_names, to_event_names
from steelyard.data.names import Name
from steelyard.data.sample import Names, Sample, Weight, read_sample, to_names
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import MissingValues, Schema
from steelyard.data.table import Rows
from steelyard.data.targets import is_exact_target
from steelyard.diagnostics.builder import build_report
from steelyard.diagnostics.checks.pair import make_pair
from steelyard.diagnostics.checks.variables import Bins, choose_edges
from steelyard.diagnostics.formatting import format_bounds, format_percent
from steelyard.diagnostics.measurements import Finding, FitDiagnostics
from steelyard.diagnostics.model_evaluation import ModelEvaluation
from steelyard.diagnostics.population_histograms import defer_target_histograms, fill_population_histograms
from steelyard.diagnostics.record import format_settings
from steelyard.diagnostics.report import ClosureReport
from steelyard.diagnostics.report_input import ReportInput, ReportOptions, substitute_exact_target
from steelyard.exceptions import OptionError, SteelyardWarning
from steelyard.learners.exact.problem import build_report_problem
from steelyard.learners.groups import read_event_ids
from steelyard.model.graph import combine_logits
from steelyard.model.predict import RatioModel, compute_outside_fractions, find_extrapolated_features
from steelyard.reweighting.config import DEFAULT_SUBSAMPLE_SIZE
from steelyard.reweighting.constraints import list_balance_columns
from steelyard.reweighting.inputs import list_available_columns, open_sample
from steelyard.reweighting.kinds import measure_cap
from steelyard.reweighting.training_record import TrainingRecord

_MAX_REPLICA_ROWS = 20_000  # on which each replica is evaluated; a standard deviation needs far fewer rows than a mean
_SCOPE_BY_KIND = {"joint": "as a joint ratio", "conditional": "in x given z", "marginal": "on z alone"}
_NOTE_BY_BASIS = {
    "out-of-fold": (
        "{} training rows, and each has its ratio out of fold: from a model that was not trained on it. The fit still "
        "depends on their noise, so independent samples may show a small mismatch that these do not."
    ),
    "in-sample": (
        "The source holds training rows, and a loaded model has no out-of-fold ratios, so this report is in-sample and "
        "may be too optimistic. Evaluate the weights on other rows, or read the report that was made at the fit."
    ),
    "new rows": "The source's rows were not trained on, and their ratios come from the deployed model.",
}
_UNKNOWN_BASIS_NOTE = (
    "The ratios come from the deployed model, whose file does not record its training rows. If the source holds those "
    "rows, this report is in-sample and may be too optimistic."
)
_EXACT_FIT_NOTE = "These rows were fitted to an exact target, so where they match it they do so by construction."
_SUBSAMPLE_NOTE = (
    "The samples are large, so they were subsampled. Each variable's histogram and chi-square use every row, unless z "
    "was matched by a new fit or a column is rounded. Everything else, including the yields, uses the subsamples."
)


def build_model_report(
    model: RatioModel,
    record: TrainingRecord | None,
    source: Rows,
    target: Rows,
    *,
    source_weight: Weight,
    target_weight: Weight,
    kind: str | None,
    variation: str | None,
    judge_as: str | None,
    spectators: Names | None,
    missing: MissingValues,
    options: ReportOptions,
) -> ClosureReport:
    """Implement `Reweighter.report`, which documents the parameters. `record` is None for a loaded model."""
    kind, judge_as = _choose_kinds(model, kind, judge_as)
    summaries = model.metadata.variations
    if variation is not None:
        model.get_variation(variation)  # raises an error for an unknown name
        summaries = {variation: summaries[variation]}
        model, default_weight = _vary_target_weight(model, target, summaries[variation].target_weight)
        target_weight = default_weight if target_weight is None else target_weight
    spectators = () if spectators is None else to_names(spectators, "spectators")
    # After a fit to an exact target, a target of weighted rows may again be a table of counts.
    may_be_exact = is_exact_target(target) or _has_exact_fit(model)
    read = partial(_read_sample, model, variation, spectators=spectators, load_all=may_be_exact, n_jobs=options.n_jobs)
    source = read(source, source_weight, "source")
    encoded_source = model.schema.encode_sample(source)
    encoded_source.require_known_values()
    if not is_exact_target(target):
        target = read(target, target_weight, "target")
    problem = build_report_problem(encoded_source, target, target_weight) if may_be_exact else None
    encoded_target = None if problem else model.schema.encode_sample(target)
    evaluation = ModelEvaluation(model, record, encoded_source, encoded_target, variation, options.n_jobs)

    samples = [source] if problem else [source, target]
    event_id = to_event_names(model.metadata.parameters.get("event_id"))
    events = read_event_ids(samples, find_event_names(samples, event_id))
    z, x, sentinels = _select_variables(model.schema, model.n_z, judge_as, spectators, missing)
    matching_fit = None
    if record and encoded_target and evaluation.has_training_checksums and judge_as != "marginal":
        samples = [encoded_source, encoded_target]  # whose schema the report then reuses
        if events is not None or (not event_id and record.event_rows is None):  # else they must be detected
            matching_fit = record

    findings = []
    if not problem:  # for an exact target, the fit's findings are derived again from these rows
        findings += [Finding("warn", text) for text in model.metadata.warnings]
        findings += [Finding("note", text) for text in model.metadata.info_messages]
    notes = _describe_ratios(evaluation, kind, judge_as)
    has_stages = model.n_z > 0 and judge_as != "marginal"
    is_conditional = has_stages and judge_as == "conditional"
    # A conditional ratio is tested after a new fit of z, so that Stage 1 does not count against it.
    marginal = evaluation.compute_ratio("marginal") if has_stages and not is_conditional else None

    population = None
    if encoded_target and (encoded_source.population or encoded_target.population):
        notes.append(_SUBSAMPLE_NOTE)
        if not is_conditional:  # the new fit of z has ratios for the subsample only
            kind_by_stage = {"after": kind} if marginal is None else {"after": kind, "stage1": "marginal"}
            population = partial(fill_population_histograms, evaluation, encoded_target, kind_by_stage)

    event_factors = None
    try:
        shared = [name for name in spectators if all(sample.table.has_column(name) for sample in samples)]
        event_factors = evaluation.compute_event_factors(kind, [*z, *x, *shared])
    except OptionError as error:
        notes.append(f"Only the objects' weights are tested, since {' '.join(str(error).split())}.")

    prior = encoded_source.get_weights()
    replica_rows = subsample_rows(int(np.count_nonzero(prior)), _MAX_REPLICA_ROWS, np.random.default_rng(0))
    inputs = ReportInput(
        source=samples[0],
        target=samples[-1],
        z=z,
        x=x,
        spectators=spectators,
        missing=sentinels,
        events=events,
        ratio=evaluation.compute_ratio(kind),
        factor=evaluation.compute_factors(kind),
        is_conditional=is_conditional,
        conditional=evaluation.compute_unbalanced_ratio(kind if is_conditional else "conditional")
        if has_stages
        else None,
        record=_describe_model(evaluation, kind, judge_as),
        findings=findings + [Finding("note", text) for text in notes],
        basis=evaluation.basis,
        fit=_diagnose_fit(evaluation, kind, judge_as),
        matching_fit=matching_fit,
        marginal=marginal,
        deployed=combine_logits(model.ratio_specs[kind], evaluation.deployed_logits) if evaluation.record else None,
        drift=np.exp(evaluation.logits["drift"]) if "drift" in model.stages else None,
        cap=measure_cap(model.ratio_specs[kind], evaluation.logits, prior),
        training_variance=evaluation.training_variance,
        replica_factors=evaluation.compute_replica_factors(kind, replica_rows) if model.n_replicas > 1 else None,
        replica_rows=replica_rows,
        variations=summaries,
        variation_ratios=evaluation.compute_variation_ratios(kind, replica_rows, summaries) if summaries else None,
        population=population,
        event_factors=event_factors,
    )
    return build_report(substitute_exact_target(inputs, problem, options) if problem else inputs, options)


def prepare_report(
    source: Sample,
    target: Sample,
    z_count: int,
    *,
    kind: str,
    spectators: Sequence[Name],
    missing: MissingValues,
    bins: Bins,
) -> None:
    """Do the part of a report on these encoded samples that precedes their fit.

    An invalid spectator then raises its error before the training. If the target is a subsample, the histograms of all
    its rows are filled during the fit's pass over it, which saves the report a pass.
    """
    z, x, sentinels = _select_variables(source.schema, z_count, kind, spectators, missing)
    pair = make_pair(source, target, [*z, *x, *spectators], sentinels, {})
    if target.population and kind != "conditional":
        defer_target_histograms(target, pair.features, choose_edges(pair, bins))


def _select_variables(
    schema: Schema, z_count: int, judge_as: str, spectators: Sequence[Name], missing: MissingValues
) -> tuple[Sequence[Name], Sequence[Name], MissingValues]:
    """Return the report's z and x variables, and the sentinels of those and of the spectators."""
    features = schema.features[:z_count] if judge_as == "marginal" else schema.features
    # Sentinels that were declared for all columns apply to the spectators too.
    sentinels: dict[Name, Any] = {
        name: missing.get(name) if isinstance(missing, Mapping) else missing for name in spectators
    }
    sentinels |= {feature.name: feature.sentinels for feature in features}
    return schema.names[:z_count], schema.names[z_count : len(features)], sentinels


def _choose_kinds(model: RatioModel, kind: str | None, judge_as: str | None) -> tuple[str, str]:
    """Validate `kind` and `judge_as`, and fill in their defaults."""
    if kind is None and model.metadata.card.kind is None and model.n_z:
        message = 'report judges the joint ratio unless it is given the kind that you apply, such as kind="conditional"'
        warnings.warn(message, SteelyardWarning, stacklevel=4)
    kind = kind or model.metadata.card.kind or "joint"
    model.get_ratio_spec(kind)  # raises an error for an unknown kind
    choices = [choice for choice in _SCOPE_BY_KIND if choice in model.ratio_specs]
    if judge_as not in (None, *choices):
        raise ValueError(f"judge_as must be one of {', '.join(map(repr, choices))}, got {judge_as!r}")
    base_kind = model.metadata.get_base_kind(kind)
    return kind, judge_as or (base_kind if base_kind in _SCOPE_BY_KIND else "joint")


def _vary_target_weight(model: RatioModel, target: Rows, expression: str | None) -> tuple[RatioModel, str | None]:
    """Return `model` with `expression`, a `VariationSummary.target_weight`, as the default weight of a target.

    Also return `expression` if it replaces the weight that `target` declares, since that is the nominal one.
    """
    card, dataset = model.metadata.card, to_dataset(target)
    declares_nominal = dataset is not None and dataset.declares_weight and dataset.weight == card.weights.get("target")
    card = replace(card, weights={**card.weights, "target": expression})
    model = replace(model, metadata=replace(model.metadata, card=card, target_weighted=expression != "1"))
    return model, expression if declares_nominal and expression != DATASET_WEIGHT_COLUMN else None


def _has_exact_fit(model: RatioModel) -> bool:
    return model.metadata.provenance is not None and model.metadata.provenance.target is None


def _is_matched_by_construction(evaluation: ModelEvaluation) -> bool:
    return _has_exact_fit(evaluation.model) and evaluation.basis != "new rows"


def _read_sample(
    model: RatioModel,
    variation: str | None,
    rows: Rows,
    weight: Weight,
    role: str,
    *,
    spectators: Sequence[Name],
    load_all: bool,
    n_jobs: int | None,
) -> Sample:
    """Read a sample with the fit's definitions. Unless `load_all` is set, a large one is subsampled as in the fit."""
    names, parameters = model.schema.names, model.metadata.parameters
    rows = model.bind_rows(rows, [*names, *spectators], role)
    weight = model.choose_weight(rows, weight, role, variation=variation)
    if load_all:
        return read_sample(rows, weight, role, names, spectators)
    columns = [*names, *list_available_columns(rows, list_balance_columns(parameters.get("balance")))]
    definitions = model.metadata.card.get_definitions(role)
    event_id = to_event_names(parameters.get("event_id"))
    if len(list_available_columns(rows, event_id, definitions)) < len(event_id):
        event_id = ()
    return open_sample(
        rows,
        weight,
        role,
        columns,
        spectators=spectators,
        event_id=event_id,
        definitions=definitions,
        n_jobs=n_jobs,
        subsample_size=parameters.get("subsample_size", DEFAULT_SUBSAMPLE_SIZE),
    )


def _describe_ratios(evaluation: ModelEvaluation, kind: str, judge_as: str) -> list[str]:
    """Return the notes on where the ratios come from, and on which kind is tested."""
    model = evaluation.model
    if _is_matched_by_construction(evaluation):
        notes = [_EXACT_FIT_NOTE]
    elif evaluation.basis == "new rows" and model.metadata.provenance is None:
        notes = [_UNKNOWN_BASIS_NOTE]
    else:
        new_fraction = evaluation.is_new_row.mean()
        subject = f"{format_percent(1 - new_fraction)} of the source are" if new_fraction else "These are"
        notes = [_NOTE_BY_BASIS[evaluation.basis].format(subject)]
    if evaluation.variation is not None:
        note = f"This report tests the weights of variation {evaluation.variation!r}."
        if evaluation.record and not _has_exact_fit(model):
            note += " Its change of the nominal ratio is not cross-fitted."
        notes.append(note)
    if kind != "joint":
        notes.append(f"This report tests the {kind} ratio, {_SCOPE_BY_KIND[judge_as]}.")
    elif model.n_z:
        notes.append("This report tests the joint ratio, and no other kind.")
    return notes


def _describe_model(evaluation: ModelEvaluation, kind: str, judge_as: str) -> dict[str, str]:
    """Return the model's lines of the report's record, by heading."""
    metadata = evaluation.model.metadata
    parameters = {name: value for name, value in metadata.parameters.items() if name not in ("features", "z", "x")}
    classifiers = "; ".join(f"{stage}: {classifier}" for stage, classifier in metadata.classifiers.items())
    return {
        "Kind": kind if kind == judge_as else f"{kind}, judged as {judge_as}",
        **({} if evaluation.variation is None else {"Variation": evaluation.variation}),
        "Ratios": "fitted to these rows" if _is_matched_by_construction(evaluation) else evaluation.basis,
        "Fit": format_settings(parameters),
        "Classifier": classifiers or "the default",
        "Yield of the weights": f"normalize={evaluation.model.choose_normalize('auto')!r}",
    }


def _diagnose_fit(evaluation: ModelEvaluation, kind: str, judge_as: str) -> FitDiagnostics:
    model, source, record = evaluation.model, evaluation.source, evaluation.record
    columns = [column[source.nonzero_rows] for column in source.columns[: len(model.get_features(kind))]]
    outside_fractions = compute_outside_fractions(model, columns)
    training_ranges = {
        feature.name: "from {} to {}".format(*format_bounds(feature.low, feature.high, feature.dtype == "datetime"))
        for feature in find_extrapolated_features(model, outside_fractions, len(columns[0]))
    }
    noise_by_stage = model.metadata.provenance.noise if model.metadata.provenance else {}
    noises = [
        noise_by_stage[factor.stage]
        for factor in model.ratio_specs[kind].factors
        if factor.stage in noise_by_stage and factor.temperature == factor.power == 1
    ]
    is_balanced = record and kind in record.ratios and evaluation.is_training_source and evaluation.is_training_target
    return FitDiagnostics(
        kind=kind,
        tested_kind=judge_as,
        normalize=model.choose_normalize("auto"),
        outside=outside_fractions,
        far_outside=training_ranges,
        noise=max(noises, key=lambda noise: noise.variance, default=None),
        balance=model.metadata.balance.get(kind) if is_balanced and evaluation.variation is None else None,
    )
