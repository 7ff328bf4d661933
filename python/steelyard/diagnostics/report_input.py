"""The input and the options from which a closure report is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np

from steelyard._support.records import get_type_arguments
from steelyard._support.runtime import get_thread_count
from steelyard.data.names import Name
from steelyard.data.sample import Sample, require_positive_sum
from steelyard.data.sampling import RowSelection
from steelyard.data.schema import MissingValues
from steelyard.data.targets import ExactTarget, Margins
from steelyard.diagnostics.checks.event_weights import EventFactors
from steelyard.diagnostics.checks.variables import Bins
from steelyard.diagnostics.measurements import Finding, FitDiagnostics, RatioPanel
from steelyard.diagnostics.population_histograms import PopulationHistogramFiller
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.histograms import Variance
from steelyard.learners.exact.problem import ExactProblem
from steelyard.model.metadata import ClippingStats, VariationSummary
from steelyard.reweighting.training_record import TrainingRecord


@dataclass(frozen=True)
class ReportOptions:
    """The validated options that `closure` and `report` have in common. `closure` documents them."""

    bins: Bins
    variance: Variance
    max_ks: float
    max_auc: float
    labels: Mapping[Name, str] | None
    units: Mapping[Name, str] | None
    ratio_panel: RatioPanel
    record: Mapping[str, str] | None
    n_jobs: int | None

    def __post_init__(self) -> None:
        get_thread_count(self.n_jobs)
        for name, literal in (("variance", Variance), ("ratio_panel", RatioPanel)):
            value, choices = getattr(self, name), get_type_arguments(literal)
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        for name, lower_bound in (("max_ks", 0), ("max_auc", 0.5)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not lower_bound < float(value) <= 1:
                raise ValueError(f"{name} must be above {lower_bound} and at most 1, got {value!r}")
        for name in ("labels", "units", "record"):
            value = getattr(self, name)
            is_valid = isinstance(value, Mapping) and all(isinstance(item, str) for item in value.values())
            if value is not None and not is_valid:
                raise TypeError(f"{name} must be a dict of strings, got {value!r}")


@dataclass(frozen=True, eq=False, kw_only=True)
class ReportInput:
    """The samples and the ratios to evaluate. Each ratio has an entry for every source row."""

    source: Sample
    target: Sample
    z: Sequence[Name]
    x: Sequence[Name]
    spectators: Sequence[Name]
    missing: MissingValues
    events: IntegerArray | None
    """The event indices of the source's rows and then the target's, without rows of weight zero. None detects them."""
    ratio: FloatArray | None
    """The ratio that should map the source to the target: within each z if it `is_conditional`."""
    factor: FloatArray | None
    """`ratio` times the normalization constant, which multiplies a prior to give a weight."""
    is_conditional: bool
    conditional: FloatArray | None
    """A ratio that should not change the distribution of z."""
    record: Mapping[str, str]
    findings: Sequence[Finding] = ()

    # Set by `substitute_exact_target`.
    exact_target: ExactTarget | None = None
    min_uncovered_fraction: float = 0.0

    # Known only for a fitted model.
    basis: str = "given"
    fit: FitDiagnostics | None = None
    matching_fit: TrainingRecord | None = None
    """The record of a fit that preprocessed exactly these samples and features, and found no coarse column."""
    marginal: FloatArray | None = None
    """Stage 1's ratio, which is shown beside a joint ratio."""
    deployed: FloatArray | None = None
    """The deployed model's ratio, if `ratio` is out of fold."""
    drift: FloatArray | None = None
    cap: ClippingStats | None = None
    training_variance: float = 0.0
    """The sum over the training samples of 1 / effective rows, or 0 unless these rows are independent of them."""
    replica_factors: Float64Array | None = None
    """Each replica's `factor`, of shape (replicas, selected rows)."""
    replica_rows: RowSelection = slice(None)
    """The selection of those rows, among the source rows whose weight is not zero."""
    variations: Mapping[str, VariationSummary] = field(default_factory=dict)
    variation_ratios: Float64Array | None = None
    """The nominal deployed ratio and that of each of `variations`, of shape (`replica_rows`, 1 + variations)."""
    population: PopulationHistogramFiller | None = None
    """If the samples are subsamples, the source of histograms of all rows."""
    event_factors: EventFactors | None = None


def substitute_exact_target(inputs: ReportInput, problem: ExactProblem, options: ReportOptions) -> ReportInput:
    """Replace the samples with the source of `problem` and a proxy for its target.

    The proxy is the reweighted source, with the smallest tilt that matches the target. The two then differ only in what
    the target specifies, and any weights that match it close exactly. For a grouped sample the proxy has only as many
    rows as that has observations, so that the tests allow for its sampling error.
    """
    if inputs.spectators:
        raise ValueError(
            f"spectators need a target of rows, since totals and margins have no values of {inputs.spectators[0]!r}"
        )
    source = problem.source
    if inputs.ratio is not None:
        prior = source.get_weights()
        weight = prior * inputs.ratio
        require_positive_sum(weight, "ratio times source_weight")
        reweighted = replace(source, weight=weight * (prior.sum() / weight.sum()), weight_column=None)
        problem = ExactProblem.from_sample(reweighted, problem.target, options.n_jobs)
    proxy, solution = problem.build_surrogate_sample(resample=True)

    # A row and its copy in the proxy form one event, so that no split into training and test rows separates them.
    events = np.arange(source.table.n_rows)
    if inputs.events is not None:
        events[source.nonzero_rows] = inputs.events[: len(events[source.nonzero_rows])]

    findings = [Finding("warn", text) for text in solution.warnings]
    if findings and solution.uncovered_fraction > options.max_ks:
        findings[0] = replace(findings[0], level="fail")
    scope = (
        f"Only the target's {'margins' if isinstance(problem.target, Margins) else 'cells'} are known, so nothing else "
        "is tested. Tables and plots represent the target by the reweighted source, with the smallest tilt that "
        "matches them."
    )
    findings += [Finding("note", text) for text in (scope, *solution.info_messages)]
    return replace(
        inputs,
        source=source,
        target=proxy,
        events=np.concatenate([events[source.nonzero_rows], events[proxy.nonzero_rows]]),
        findings=[*inputs.findings, *findings],
        exact_target=problem.target,
        min_uncovered_fraction=solution.uncovered_fraction,
    )
