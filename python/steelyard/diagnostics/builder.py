"""Run all the checks on a `ReportInput`, and assemble their results into a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from steelyard.data.names import Name, describe_missing_column
from steelyard.data.targets import GroupedSample
from steelyard.diagnostics.checks.conditional import (
    compare_slices,
    compare_spectra,
    fit_marginal_ratio,
    tabulate_worst_slices,
)
from steelyard.diagnostics.checks.contingency import tabulate_slices
from steelyard.diagnostics.checks.event_weights import describe_event_weights
from steelyard.diagnostics.checks.joint import compare_correlations, compute_row_limit, run_classifier_test
from steelyard.diagnostics.checks.overlap import UncoveredRegion
from steelyard.diagnostics.checks.pair import SamplePair, make_pair, preprocess_columns
from steelyard.diagnostics.checks.shift import describe_shift
from steelyard.diagnostics.checks.spectators import (
    describe_spectator_samples,
    find_spectator_samples,
    remove_comparisons,
)
from steelyard.diagnostics.checks.support import collect_regions, estimate_support
from steelyard.diagnostics.checks.variables import FeatureClosure, add_replica_bands, choose_edges, compare_variables
from steelyard.diagnostics.checks.variations import describe_variations
from steelyard.diagnostics.checks.weights import describe_weights
from steelyard.diagnostics.checks.yields import Yields, measure_yield, sum_weights
from steelyard.diagnostics.findings import collect_findings
from steelyard.diagnostics.measurements import Finding, Level, Measurements
from steelyard.diagnostics.record import format_settings, make_record
from steelyard.diagnostics.report import ClosureReport
from steelyard.diagnostics.report_input import ReportInput, ReportOptions
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.weights import summarize
from steelyard.learners.coarsening import CoarseColumn
from steelyard.stats.binned import Histograms

_MAX_HISTOGRAM_YIELD = 1e100  # to which histograms are scaled, since their variances hold its square
_MAX_EVENTS_PER_ROW = 0.9  # below which detected events increase the errors enough for a note
_LEADING_PAIR_SLICES = 8, 8
_REMATCHED_Z_NOTE = "z was matched to this target by a new fit, so only x given z is tested, whatever the spectra of z."


def build_report(inputs: ReportInput, options: ReportOptions) -> ClosureReport:
    """Measure how well the reweighted source of `inputs` matches its target, and derive the findings."""
    n_jobs = options.n_jobs
    roles = _assign_roles(inputs, options)
    only_in = find_spectator_samples(inputs.spectators, inputs.source.table, inputs.target.table)
    pair, contiguous_columns, findings, is_dithered = _prepare_pair(inputs, list(roles), only_in, n_jobs)
    findings += describe_spectator_samples(only_in, inputs.source.table, inputs.target.table)
    if inputs.is_conditional or inputs.population:  # a fit or a pass over files follows, which needs the memory
        contiguous_columns.clear()
    ratio, deployed, marginal, conditional, drift = (
        None if values is None else values[inputs.source.nonzero_rows]
        for values in (inputs.ratio, inputs.deployed, inputs.marginal, inputs.conditional, inputs.drift)
    )
    replica_ratios = inputs.replica_factors
    if inputs.is_conditional:  # a marginal ratio that is fitted to these samples makes each ratio a joint one
        marginal = fit_marginal_ratio(pair.select_variables(inputs.z), n_jobs)
        ratio, deployed = (None if values is None else values * marginal for values in (ratio, deployed))
        replica_ratios = None if replica_ratios is None else replica_ratios * marginal[inputs.replica_rows]
        findings.append(Finding("note", _REMATCHED_Z_NOTE))
    pair = pair.with_ratios({"stage1": marginal, "after": ratio})
    feature_pair = pair.select_variables([*inputs.z, *inputs.x])

    edges = choose_edges(pair, options.bins)
    histograms = inputs.population(pair.features, edges) if inputs.population and not is_dithered else None
    # These checks read every row of one column at a time, which is slow in a row-major matrix.
    closures, regions = _check_variables(
        inputs, options, pair.with_columns(contiguous_columns), roles, edges, deployed, histograms
    )
    del contiguous_columns
    closures = [remove_comparisons(each, only_in[each.name]) if each.name in only_in else each for each in closures]
    if replica_ratios is not None:
        closures = add_replica_bands(closures, pair.select_rows(inputs.replica_rows, slice(0)), replica_ratios, n_jobs)
    variations = {}
    if inputs.variation_ratios is not None:
        source_edges = {
            name: each for name, each in zip(pair.names, edges, strict=True) if only_in.get(name) != "target"
        }
        variation_pair = pair.select_variables(list(source_edges)).select_rows(inputs.replica_rows, slice(0))
        tested_names = inputs.x if inputs.is_conditional else feature_pair.names
        variations = describe_variations(
            variation_pair,
            list(source_edges.values()),
            inputs.variation_ratios,
            inputs.variations,
            tested_names,
            n_jobs,
        )

    subsample = feature_pair.limit_rows(compute_row_limit(feature_pair))
    auc_before, auc, classifier_region = run_classifier_test(subsample, n_jobs)
    correlations = compare_correlations(subsample, edges, n_jobs)
    del subsample  # it would add to the peak memory
    support = estimate_support(feature_pair, regions, classifier_region)
    drivers, differences_before, differences = describe_shift(pair, closures, n_jobs)
    leading_pair = None
    if len(drivers) >= 2:
        leading_pair = tabulate_slices(pair, (drivers[0].name, drivers[1].name), _LEADING_PAIR_SLICES)
    slices = tuple(compare_slices(pair, inputs.z, inputs.x, n_jobs))

    settings = format_settings({"max_ks": options.max_ks, "max_auc": options.max_auc, "variance": options.variance})
    record = {**inputs.record, "Report": settings, **(options.record or {})}
    measurements = Measurements(
        features={closure.name: closure for closure in closures},
        drivers=drivers,
        differences_before=differences_before,
        differences=differences,
        leading_pair=leading_pair,
        auc_before=auc_before,
        auc=auc,
        correlation_before=correlations.get("before"),
        correlation=correlations.get(pair.tested_stages[-1]),
        slices=slices,
        sliced=tabulate_worst_slices(pair, slices),
        spectra=()
        if conditional is None
        else tuple(compare_spectra(pair.select_variables(inputs.z), conditional, drift, n_jobs)),
        weights=describe_weights(feature_pair, ratio, closures[: len(feature_pair.features)], inputs.cap, n_jobs),
        yields=_measure_yields(inputs, pair),
        event_weights=describe_event_weights(pair, inputs.event_factors, roles, n_jobs)
        if inputs.event_factors
        else None,
        variations=variations,
        uncovered=max(support.uncovered_fraction, inputs.min_uncovered_fraction),
        joint_region=support.joint_region,
        regions=tuple(sorted(regions, key=lambda region: (not region.significant, -region.share))),
        reweighted=ratio is not None,
        basis=inputs.basis,
        exact_target=not isinstance(inputs.exact_target, GroupedSample | None),
        fit=inputs.fit,
        n_replicas=0 if replica_ratios is None else len(replica_ratios),
        max_ks=options.max_ks,
        max_auc=options.max_auc,
        labels=dict(options.labels or {}),
        units=dict(options.units or {}),
        ratio_panel=options.ratio_panel,
        record=make_record(
            inputs.source, repr(inputs.exact_target) if inputs.exact_target else inputs.target, roles, record
        ),
    )
    return ClosureReport(**vars(measurements), graded_findings=tuple(collect_findings(measurements, findings)))


def _assign_roles(inputs: ReportInput, options: ReportOptions) -> dict[Name, str]:
    """Return the role of each variable, with the spectators last. Validate them and the names in `options`."""
    roles = dict.fromkeys(inputs.z, "z") | dict.fromkeys(inputs.x, "x")
    for name in inputs.spectators:
        if name in roles:
            raise ValueError(f"a column must be a feature or a spectator, got {name!r} as both")
        roles[name] = "spectator"
    for option in ("labels", "units"):
        for name in getattr(options, option) or ():
            if name not in roles and name not in inputs.source.table.names:  # a dict may also name unused columns
                raise ValueError(f"{option}: {describe_missing_column('the report', name, list(roles))}")
    return roles


def _prepare_pair(
    inputs: ReportInput, names: Sequence[Name], only_in: Mapping[Name, str], n_jobs: int | None
) -> tuple[SamplePair, dict[Name, FloatArray], list[Finding], bool]:
    """Encode and preprocess the samples as a fit does.

    Return the pair, any contiguous copies of its columns, the findings, and whether a column was dithered.
    """
    pair = make_pair(inputs.source, inputs.target, names, inputs.missing, {})
    contiguous_columns: dict[Name, FloatArray] = {}
    coarse_columns: list[CoarseColumn] = []
    if inputs.matching_fit:
        events = inputs.matching_fit.events if inputs.events is None else inputs.events
    else:
        pair, contiguous_columns, coarse_columns, events = preprocess_columns(
            pair, [*inputs.z, *inputs.x], inputs.events, n_jobs
        )
    if spectators := [name for name in inputs.spectators if name not in only_in]:
        independent_rows = np.arange(sum(pair.row_counts))  # events are not detected in spectators
        pair, _, coarse_spectators, _ = preprocess_columns(pair, spectators, independent_rows, n_jobs)
        coarse_columns += [coarse for coarse in coarse_spectators if not coarse.heap_step]  # no fit learns those

    findings = list(inputs.findings)
    for coarse in coarse_columns:
        level: Level = "warn" if coarse.may_bias_weights else "note"
        findings.append(Finding(level, coarse.format_message(inputs.source.table.names)))
    if inputs.event_factors:
        findings += [Finding("note", text) for text in inputs.event_factors.notes]
    if inputs.events is None and events is not None:
        event_count = np.count_nonzero(np.bincount(events))
        if event_count < _MAX_EVENTS_PER_ROW * len(events):
            text = (
                f"Duplicate rows, and rows with equal values in continuous columns, are treated as one event: the "
                f"{len(events):,} rows make {event_count:,} events, and errors are summed by event. To group them "
                "differently, set event_id."
            )
            findings.append(Finding("note", text))

    pair = replace(
        pair.with_events(events),
        has_proxy_target=inputs.exact_target is not None,
        variance_inflation=_estimate_variance_inflation(inputs, pair),
    )
    return pair, contiguous_columns, findings, any(coarse.is_dithered for coarse in coarse_columns)


def _estimate_variance_inflation(inputs: ReportInput, pair: SamplePair) -> float:
    """Return the factor by which the sampling noise of the training rows increases the variance of a mismatch.

    That noise is no fault of the method. On new samples of the training size the factor is 2. It is limited to 2, so
    that larger samples can show that a fit had too few rows.
    """
    if isinstance(inputs.exact_target, GroupedSample) and inputs.basis == "new rows":
        return 2.0  # a model does not record the size of a grouped sample
    variance = sum(1 / summarize(weight).ess for weight in (pair.before, pair.target_weight))
    return 1 + min(1.0, inputs.training_variance / variance)


def _check_variables(
    inputs: ReportInput,
    options: ReportOptions,
    pair: SamplePair,
    roles: Mapping[Name, str],
    edges: Sequence[Float64Array],
    deployed: FloatArray | None,
    population_histograms: Mapping[str, Histograms] | None,
) -> tuple[list[FeatureClosure], list[UncoveredRegion]]:
    """Return the closure of each variable, and the uncovered regions of the features."""
    target_yield = sum_weights(inputs.target)
    if not 1 / _MAX_HISTOGRAM_YIELD < target_yield < _MAX_HISTOGRAM_YIELD:
        target_yield = len(pair.target_weight)
    arguments = roles, edges, target_yield, options.variance, options.n_jobs
    profiles = compare_variables(pair, *arguments, population_histograms)
    closures, regions = collect_regions(pair, profiles, options.n_jobs)
    if deployed is not None:
        for index, (closure, _) in enumerate(compare_variables(pair.with_ratios({"after": deployed}), *arguments)):
            closures[index] = replace(closures[index], deployed=closure.after)
    return closures, regions


def _measure_yields(inputs: ReportInput, pair: SamplePair) -> Yields:
    factor = None if inputs.factor is None else inputs.factor[inputs.source.nonzero_rows]
    source = measure_yield("source", inputs.source, pair.before, factor, pair.source_events)
    target = measure_yield("target", inputs.target, pair.target_weight, None, pair.target_events)
    if pair.has_proxy_target:  # the proxy has the source's datasets and sampling error
        variance = inputs.exact_target.variances.sum() if isinstance(inputs.exact_target, GroupedSample) else 0.0
        target = replace(target, before_error=math.sqrt(variance), datasets=())
    relative_fit_error = math.nan
    # On the training source, each replica preserves the yield by construction.
    if inputs.replica_factors is not None and inputs.basis == "new rows":
        replica_yields = np.einsum("ri,i", inputs.replica_factors, pair.before[inputs.replica_rows])
        relative_fit_error = float(replica_yields.std(ddof=1) / np.abs(replica_yields.mean()))
    return Yields(source, target, relative_fit_error * abs(source.after))
