"""A source and an exact target, read and encoded together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from steelyard.data.categories import MAX_CATEGORIES
from steelyard.data.counts import compute_value_codes
from steelyard.data.names import Name, describe_missing_column
from steelyard.data.sample import Sample, Weight, read_sample, require_no_outlier_weights
from steelyard.data.schema import Feature, MissingValues, Schema, learn_schema
from steelyard.data.table import Rows, open_table
from steelyard.data.targets import (
    CategoricalMargin,
    ExactTarget,
    GroupedSample,
    Totals,
    is_exact_target,
    to_exact_target,
)
from steelyard.exceptions import OptionError
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.learners.coarsening import is_grouped
from steelyard.learners.exact.axes import BinPositionError, read_labels
from steelyard.learners.exact.poststratification import GroupedPostStratification, PostStratification
from steelyard.learners.exact.raking import Raking
from steelyard.learners.exact.solution import ExactSolution
from steelyard.learners.exact.sum_rows import require_no_sum_rows
from steelyard.learners.histogram import MAX_CELLS
from steelyard.model.graph import evaluate_logits

_MAX_GROUPED_ROWS = 50_000  # a longer table is treated as a sample, unless it is passed as `Totals`


@dataclass(frozen=True, eq=False)
class ExactProblem:
    """An encoded source, an exact target, and the solver that matches the one to the other."""

    source: Sample
    target: ExactTarget
    solver: PostStratification | Raking

    @classmethod
    def from_sample(cls, source: Sample, target: ExactTarget, n_jobs: int | None = None) -> ExactProblem:
        """Validate `target` against the encoded `source`, and choose the solver."""
        _require_columns(target, source.schema.names)
        _check_sum_rows(source, target)
        if not isinstance(target, Totals):
            return cls(source, target, Raking(*_get_solver_inputs(source), target, n_jobs))
        solver_type = GroupedPostStratification if isinstance(target, GroupedSample) else PostStratification
        return cls(source, target, solver_type(*_get_solver_inputs(source), target))

    def retain_categories(
        self, targets: Sequence[ExactTarget], missing: MissingValues, n_jobs: int | None
    ) -> ExactProblem:
        """Return this problem, with a source in which the categories that `targets` list are not pooled either."""
        source = _encode_source(self.source, [self.target, *targets], self.source.schema.names, missing)
        return ExactProblem.from_sample(source, self.target, n_jobs)

    def compute_target_terms(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        """Return the independent terms that the target adds to the error of the weighted mean of `y`."""
        return (
            self.solver.compute_target_terms(y, weight)
            if isinstance(self.solver, GroupedPostStratification)
            else np.empty(0)
        )

    def build_surrogate_sample(self, *, resample: bool = False) -> tuple[Sample, ExactSolution]:
        """Return a surrogate sample of the target: the source's rows, with the weights that match it exactly.

        With `resample`, only as many rows have weight as a grouped sample has observations.
        """
        solution = self.solver.solve_ratio()
        _, columns, nonzero_prior = _get_solver_inputs(self.source)
        nonzero_weight = np.asarray(nonzero_prior * np.exp(evaluate_logits(solution.part, columns)), np.float64)
        if resample and isinstance(self.solver, GroupedPostStratification):
            nonzero_weight = self.solver.resample_weights(nonzero_weight)
        prior = self.source.get_weights()
        weight = np.array(prior)
        weight[self.source.nonzero_rows] = nonzero_weight
        weight *= (self.solver.total or prior.sum()) / weight.sum()
        return replace(self.source, weight=weight, weight_column=None), solution


def build_report_problem(source: Sample, target: Any, target_weight: Weight) -> ExactProblem | None:
    """Build the problem for a `source` that a model has encoded. Return None if `target` is an ordinary `Sample`."""
    names = source.schema.names
    if not is_exact_target(target):
        return detect_grouped_problem(
            source, target, names, {feature.name: feature.sentinels for feature in source.schema.features}
        )
    return ExactProblem.from_sample(source, read_exact_target(target, target_weight, names))


def read_exact_target(target: Any, target_weight: Weight, names: Sequence[Name]) -> ExactTarget:
    """Validate `target`, which is `Totals`, `Margins` or a histogram, for a source with the features `names`."""
    _require_no_weight(target_weight)
    exact = to_exact_target(target, names, names)
    _require_columns(exact, names)
    return exact


def read_problem(
    source: Rows,
    target: Any,
    weights: Sequence[Weight],
    *,
    leading_names: Sequence[Name] = (),
    features: Sequence[Name] | None = None,
    missing: MissingValues = None,
    n_jobs: int | None = None,
) -> ExactProblem:
    """Read and encode `source` for a `target` that is `Totals`, `Margins` or a histogram.

    `weights` are the source's and the target's. The columns are `leading_names`, then `features`, which default
    to all other columns of the target.
    """
    source_weight, target_weight = weights
    _require_no_weight(target_weight)
    table = source.table if isinstance(source, Sample) else open_table(source, "source")
    excluded = [*leading_names, source_weight] if isinstance(source_weight, str) else leading_names
    others = [name for name in table.names if name not in excluded]
    exact = to_exact_target(target, features and [*leading_names, *features], [*leading_names, *others])
    names = [*leading_names, *(features or (name for name in exact.names if name not in leading_names))]
    _require_columns(exact, names)
    sample = read_sample(source, source_weight, "source", names)
    require_no_outlier_weights(sample)
    return ExactProblem.from_sample(_encode_source(sample, [exact], names, missing), exact, n_jobs)


def detect_grouped_problem(
    source: Sample, target: Sample, names: Sequence[Name], missing: MissingValues = None
) -> ExactProblem | None:
    """Return a problem if the rows and weights of `target` are a table of counts with one row per cell, else None."""
    if target.weight is None or target.table.n_rows > _MAX_GROUPED_ROWS or target.weight.min() < 0:
        return None
    if prod(int(compute_value_codes(target.table, name).max()) + 1 for name in names) > MAX_CELLS:
        return None
    others = [name for name in target.table.names if name not in (*names, *target.list_weight_columns())]
    totals = GroupedSample(target.table, target.weight, [*names, *others])
    try:
        encoded = _encode_source(source, [totals], names, missing)
        solver = GroupedPostStratification(*_get_solver_inputs(encoded), totals)
        if not solver.is_count_table():
            return None
    except BinPositionError as error:
        if is_grouped(np.column_stack([feature.read_column(target.table) for feature in encoded.schema.features])):
            raise OptionError(
                "the target has one row a cell, and ",
                *error.args,
                " to Totals\nTo learn from its rows as from any sample, choose a classifier such as LogisticRegression",
            ) from None
        return None
    except TypeError, ValueError:  # too many cells, or invalid input that the fit to a sample will report
        return None
    _check_sum_rows(encoded, totals)
    return ExactProblem(encoded, totals, solver)


def _get_solver_inputs(source: Sample) -> tuple[Sequence[Feature], list[FloatArray], FloatArray]:
    """Return the features, and the columns and weights of the rows whose weight is not zero."""
    columns = [column[source.nonzero_rows] for column in source.columns]
    return source.schema.features, columns, source.get_weights()[source.nonzero_rows]


def _check_sum_rows(source: Sample, target: ExactTarget) -> None:
    if isinstance(target, Totals):
        edge_columns = [column for column, name in target.keys.items() if column != name]
        require_no_sum_rows(target.table, target.count, target.keys, source, [*edge_columns, *target.bin_positions])
        return
    for name in source.schema.names:
        margin = target.margins[name]
        if isinstance(margin, CategoricalMargin) and margin.total and not margin.rounding_error:
            require_no_sum_rows(margin.table, margin.fractions * margin.total, {name: name}, source)


def _require_no_weight(target_weight: Weight) -> None:
    if target_weight is not None:
        raise ValueError("target_weight must be None for Totals, Margins or a histogram, which hold their own counts")


def _require_columns(target: ExactTarget, names: Sequence[Name]) -> None:
    for name in names:
        if name in target.names:
            continue
        if isinstance(target, Totals) and name not in target.table.names:
            target.table.require_column(name)  # it may be an expression of the columns
        else:
            raise ValueError(describe_missing_column("target", name, target.names))


def _encode_source(
    source: Sample, targets: Sequence[ExactTarget], names: Sequence[Name], missing: MissingValues
) -> Sample:
    """Encode `source` so that no category that one of `targets` lists is pooled, however rare it is."""
    listed = []
    for name in names:
        source.table.require_column(name)
        feature = Feature(name, dtype=source.table.get_dtype(name))
        if feature.dtype not in ("text", "category", "coded"):
            continue
        tables = []
        for target in targets:
            if not isinstance(target, Totals):
                margin = target.margins[name]
                tables.append(margin.table if isinstance(margin, CategoricalMargin) else source.table)
            elif target.get_edges(name) is None:
                tables.append(target.table)
        if tables:
            source_labels = read_labels(feature, source.table).values
            feature = replace(feature, categories=source_labels)
            labels = tuple(dict.fromkeys(label for table in tables for label in read_labels(feature, table).values))
            common_count = len({*labels} & {*source_labels})
            if common_count > MAX_CATEGORIES:
                raise ValueError(
                    f"the target may list at most {MAX_CATEGORIES:,} of the source's categories of {name!r}, "
                    f"got {common_count:,}; merge some, or give them as numbers"
                )
            listed.append(Feature(name, labels))
    return learn_schema([source], names, missing, reused=Schema(tuple(listed))).encode_sample(source)
