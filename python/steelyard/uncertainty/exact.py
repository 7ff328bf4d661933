"""Estimate the `Uncertainty` of a ratio to a target of totals or margins.

For totals it is the counting error in each cell: that of the source, and that of a grouped sample. For margins the fit
solves sum w r b = totals, where b are the margins' terms. So in the notation of `smooth`, H = sum w r b b', and a
row's score is w r b.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.targets import Margins
from steelyard.kernels.arrays import FloatArray
from steelyard.learners.exact.poststratification import GroupedPostStratification
from steelyard.learners.exact.problem import ExactProblem
from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.nodes import Curve, Grid, Mapped, ModelNode, Sum
from steelyard.model.predict import RatioModel
from steelyard.model.variations import BasisVariation, StatisticalVariation, Uncertainty
from steelyard.uncertainty.basis import LINEAR_BASIS_ROWS, build_linear_basis
from steelyard.uncertainty.counting import CountingInputs, estimate_binned_variation
from steelyard.uncertainty.estimate import compute_yield_error, derive_seed, get_variation_scope
from steelyard.uncertainty.smooth import Influence, estimate_basis_variation

_MAX_BASIS_BINS = 320  # over all margins in the basis, whose file size grows with the square of this


def estimate_exact_uncertainty(
    model: RatioModel, problem: ExactProblem, events: NDArray[np.intp] | None, n_replicas: int, seed: int
) -> Uncertainty:
    """Estimate the uncertainty of `model`, whose stages are sums of grids and of linear terms in single columns."""
    source = problem.source
    columns = [column[source.nonzero_rows] for column in source.columns]
    weight = source.get_weights()[source.nonzero_rows]
    seed = derive_seed(columns, seed)
    logits = {name: evaluate_logits(node, columns) for name, node in model.stages.items()}
    reweighted = {kind: weight * combine_logits(spec, logits) for kind, spec in model.ratio_specs.items()}
    inputs = CountingInputs(columns, weight, weight, events)
    target_weight: FloatArray = np.empty(0)
    if isinstance(problem.solver, GroupedPostStratification):
        # A target row of n observations counts as one row that was sampled with probability 1 / n.
        target_columns, target_weight, observation_counts = problem.solver.get_target_rows()
        inputs = CountingInputs(
            [np.r_[pair] for pair in zip(columns, target_columns, strict=True)],
            np.r_[weight, target_weight],
            weight,
            append_events(events, len(target_weight)),
            np.r_[np.ones(len(weight)), 1 / observation_counts],
        )

    variations: list[StatisticalVariation] = []
    for name, node in model.stages.items():
        stages, conditioning_count = get_variation_scope(name, model.ratio_specs, model.n_z)
        inputs = replace(inputs, reweighted=reweighted["marginal" if name == "stage1" else "joint"])
        terms = node.children if isinstance(node, Sum) else (node,)
        grids = sorted((term for term in terms if isinstance(term, Grid)), key=lambda grid: grid.values.size)
        # A single margin is a table of cells, unless it excludes rows with a missing value.
        if len(terms) > 1 or (isinstance(problem.target, Margins) and np.isnan(columns[0]).any()):
            # The largest margins, which exceed the size limit of the basis, get independent counting errors.
            grids = grids[np.count_nonzero(np.cumsum([grid.values.size for grid in grids]) <= _MAX_BASIS_BINS) :]
        if basis_terms := [term for term in terms if term not in grids]:
            variations.append(_estimate_margin_variation(stages, basis_terms, columns, inputs.reweighted, events, seed))
        variations += [estimate_binned_variation(stages, grid, 1.0, inputs, conditioning_count, None) for grid in grids]
    yield_errors = {
        kind: compute_yield_error(source_weight, target_weight, inputs.events, inputs.inclusion_probability)
        for kind, source_weight in reweighted.items()
    }
    return Uncertainty(n_replicas, seed, tuple(variations), yield_errors)


def append_events(events: NDArray[np.intp] | None, row_count: int) -> NDArray[np.intp] | None:
    """Return `events` followed by a new event number for each of `row_count` independent rows."""
    return None if events is None else np.r_[events, events.max() + 1 + np.arange(row_count)]


def _estimate_margin_variation(
    stages: tuple[str, ...],
    terms: Sequence[ModelNode],
    columns: Sequence[FloatArray],
    reweighted: FloatArray,
    events: NDArray[np.intp] | None,
    seed: int,
) -> BasisVariation:
    magnitude = np.abs(reweighted)
    curvature = magnitude * (reweighted.sum() / magnitude.sum())
    indices, influence = Influence(curvature, reweighted, magnitude, events).subsample_events(
        LINEAR_BASIS_ROWS, np.random.default_rng(seed)
    )
    columns = [column[indices] for column in columns]
    curves: list[Curve] = []
    for term in terms:
        if isinstance(term, Grid):
            curves += _build_steps(term, columns[term.columns[0]], influence.target_weight)
        elif isinstance(term, Mapped):
            curves += [transform for transform in term.inputs if isinstance(transform, Curve)]
    with limit_blas_threads():
        basis = build_linear_basis(curves, columns)
        return estimate_basis_variation(stages, basis, columns, np.zeros(len(indices)), influence, 0, {}, n_jobs=1)


def _build_steps(grid: Grid, values: FloatArray, weight: FloatArray) -> list[Curve]:
    """Return curves that span the terms of a margin: a step at each cut.

    If the margin excludes missing values, their log ratio is 0 and each step takes its mean there. Otherwise they are
    a category with an indicator.
    """
    (column,), (cuts,) = grid.columns, grid.cuts
    is_missing = np.isnan(values)
    below = cuts - 1e-12 * np.maximum(np.abs(cuts), 1e-100)
    steps = [Curve(column, knots, np.array([0.0, 1.0]), 0.0) for knots in np.column_stack([below, cuts])]
    if not is_missing.any():
        return steps
    if grid.values[-1]:
        return [*steps, Curve(column, np.zeros(1), np.zeros(1), 1.0)]
    means = (np.average(values >= cut, weights=weight * ~is_missing) for cut in cuts)
    return [replace(step, missing=float(mean)) for step, mean in zip(steps, means, strict=True)]
