"""The closure report of weights from any tool."""

from collections.abc import Mapping
from typing import Any

from steelyard.data.dataset_protocol import to_dataset
from steelyard.data.event_ids import EventId, to_event_names
from steelyard.data.features import choose_features
from steelyard.data.names import Name
from steelyard.data.sample import Names, Weight, list_weight_columns, read_sample, read_weight, to_names
from steelyard.data.schema import MissingValues
from steelyard.data.table import Rows, Table
from steelyard.data.targets import is_exact_target
from steelyard.diagnostics.builder import build_report
from steelyard.diagnostics.checks.variables import Bins
from steelyard.diagnostics.measurements import RatioPanel
from steelyard.diagnostics.report import ClosureReport
from steelyard.diagnostics.report_input import ReportInput, ReportOptions, substitute_exact_target
from steelyard.kernels.arrays import FloatArray
from steelyard.kernels.histograms import Variance
from steelyard.learners.exact.problem import read_problem
from steelyard.learners.groups import read_event_ids


def closure(
    source: Rows,
    target: Rows,
    *,
    ratio: Weight = None,
    source_weight: Weight = None,
    target_weight: Weight = None,
    features: Names | None = None,
    z: Names | None = None,
    conditional: Weight = None,
    spectators: Names | None = None,
    event_id: EventId = None,
    missing: MissingValues = None,
    bins: Bins = None,
    variance: Variance = "both",
    max_ks: float = 0.02,
    max_auc: float = 0.55,
    labels: Mapping[Name, str] | None = None,
    units: Mapping[Name, str] | None = None,
    ratio_panel: RatioPanel = "source/target",
    record: Mapping[str, str] | None = None,
    n_jobs: int | None = None,
) -> ClosureReport:
    """Test whether the reweighted source has the distribution of the target. The tests compare shapes, not yields.

    Parameters
    ----------
    source
        The rows that are reweighted.
    target
        Rows, or an exact target: `Totals`, `Margins` or a histogram.
    ratio
        The factor that multiplies `source_weight`, which may be negative. It is an array, a column, an expression, or
        a `Dataset` whose `weight` holds it, with a row for each source row before or after the cut. It should come
        from a model that was not trained on these rows. Without it, the report describes how the samples differ.
    source_weight, target_weight
        The weights of each sample: an array, a column or an expression.
    features
        The variables to compare. The default is every source column that no other argument names.
    z
        Variables in whose slices the other features are also compared.
    conditional
        A conditional ratio given `z`, which should not change the distribution of `z`. Without `ratio`, it is also
        the ratio that is evaluated, after a new fit has matched `z` to the target.
    spectators
        More variables to compare. They do not enter the joint tests, the drivers or the overlap. One that only
        the source or only the target has is plotted and describes regions, but is not tested.
    event_id
        The column or columns that identify each row's event, by which errors are summed. Without it, duplicate rows
        and rows with equal continuous values are treated as one event, as in a fit.
    missing
        Sentinel values that mark missing data: for every column, or in a dict by column.
    bins
        A number of bins, or a dict by column of numbers or edges.
    variance
        The statistical errors that the chi-square uses: "both", "source" or "target". The verdict always uses both.
    max_ks, max_auc
        The distance and the AUC above which a significant mismatch fails.
    labels, units
        The axis labels and units of the plots, by column.
    ratio_panel
        The quantity in the lower panel of an overlay: "source/target" or "target/source".
    record
        Additional lines for the record on the HTML page, by heading.
    n_jobs
        The maximum number of threads. It changes no result.

    Returns
    -------
    ClosureReport
        The verdict, the findings and all measurements.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> rng = np.random.default_rng(0)
    >>> source, target = {"x": rng.normal(0, 1, 2000)}, {"x": rng.normal(0.5, 1, 2000)}
    >>> sy.closure(source, target).verdict
    'fail'
    >>> sy.closure(source, target, ratio="exp(0.5 * x)", features="x").verdict
    'pass'
    """
    options = ReportOptions(bins, variance, max_ks, max_auc, labels, units, ratio_panel, record, n_jobs)
    event_id = to_event_names(event_id)
    features, z, spectators = (
        () if names is None else to_names(names, argument)
        for argument, names in (("features", features), ("z", z), ("spectators", spectators))
    )
    if conditional is not None and not z:
        raise ValueError("conditional needs z, the columns that it is conditional on")

    problem = None
    if is_exact_target(target):
        x = [name for name in features if name not in z]
        weights = source_weight, target_weight
        problem = read_problem(
            source, target, weights, leading_names=z, features=x or None, missing=missing, n_jobs=n_jobs
        )
        samples, features = (problem.source, problem.source), problem.source.schema.names
    else:
        columns = [*features, *z, *event_id]
        ratio_columns = [name for name in (ratio, conditional) if isinstance(name, str)]
        samples = (
            read_sample(source, source_weight, "source", columns + ratio_columns, spectators),  # in one pass
            read_sample(target, target_weight, "target", columns, spectators),
        )
    table = samples[0].table
    z = z and choose_features(z, *samples, argument="z")
    joint_ratio = _read_ratio(table, ratio, "ratio")
    conditional_ratio = _read_ratio(table, conditional, "conditional")
    excluded = list(filter(table.has_column, spectators))
    for argument in (ratio, conditional):
        if not features and to_dataset(argument) is None:
            excluded += [argument] if isinstance(argument, str) else list_weight_columns(table, argument)
    features = choose_features(features or None, *samples, excluded_names=excluded, event_id=event_id)

    evaluated_ratio = conditional_ratio if joint_ratio is None else joint_ratio
    id_text = ", ".join(map(str, event_id)) or None
    inputs = ReportInput(
        source=samples[0],
        target=samples[1],
        z=z,
        x=[name for name in features if name not in z],
        spectators=spectators,
        missing=missing,
        events=read_event_ids(samples, event_id),
        ratio=evaluated_ratio,
        factor=evaluated_ratio,
        is_conditional=evaluated_ratio is not joint_ratio,
        conditional=conditional_ratio,
        record={
            heading: str(argument) if isinstance(argument, str) or to_dataset(argument) else "an array"
            for heading, argument in (("Ratio", ratio), ("Conditional ratio", conditional), ("Events", id_text))
            if argument is not None
        },
    )
    return build_report(substitute_exact_target(inputs, problem, options) if problem else inputs, options)


def _read_ratio(table: Table, ratio: Weight, argument: str) -> FloatArray | None:
    """Return a ratio for each row of `table`. A friend dataset may also hold the rows that fail the table's cut."""
    if (friend := to_dataset(ratio)) is None:
        return None if ratio is None else read_weight(table, ratio, argument)
    if friend.weight is None:
        raise ValueError(f"{argument} is a Dataset, so its weight must name the column, as in weight='ratio'")
    values = Table(friend, argument).get_numbers(friend.weight)
    dataset: Any = table.dataset
    if len(values) != table.n_rows and dataset is not None and dataset.has_cut:
        passes_cut = dataset.compute_cut_mask()
        if len(values) == len(passes_cut):
            values = values[passes_cut]
    return read_weight(table, values, argument)
