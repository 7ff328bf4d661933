"""Learn the shifts of one stage: f, the log ratio of each varied sample to its nominal sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.nodes import Curves, Grid
from steelyard.model.variations import Alternative, Lookup, Shift, build_basis_network
from steelyard.uncertainty.basis import find_high_cardinality_columns
from steelyard.uncertainty.counting import build_category_grid, find_bin_indices
from steelyard.uncertainty.density_change import DensityChange
from steelyard.uncertainty.paired_newton import solve_change
from steelyard.uncertainty.shift_basis import learn_shift_basis, select_units

_MAX_ROWS = 150_000  # of one solve, whose basis then takes up to 200 MB
_SCREENING_ROWS = 20_000  # of each change; they position the basis
_PSEUDOCOUNTS = np.logspace(-2, 8, 21)  # in mean rows, added to both samples in each cell


def fit_shifts(
    changes: Sequence[DensityChange],
    features: Sequence[Feature],
    grids: Sequence[tuple[Grid, float]],
    is_linear: bool,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> list[Shift]:
    """Learn shifts whose sum is the f of each output, in the leading columns that `features` describes.

    They have the form of the stage: that of its `grids`, each with its exponent, or linear, or else smooth.
    """
    changes = [replace(change, columns=change.columns[: len(features)]).drop_unweighted_rows() for change in changes]
    if grids:
        return [_fit_cell_shift(changes, grid, exponent, rng, n_jobs, is_histogram=True) for grid, exponent in grids]
    changes = [change.clip_outliers() for change in changes]
    binned_columns = find_high_cardinality_columns(features, 0)
    shifts = []
    if len(binned_columns) < len(features):
        with limit_blas_threads():
            shifts.append(_fit_basis_shift(changes, features, is_linear, rng, n_jobs))
    for column in binned_columns:
        if shifts:
            outputs = list(map(Alternative, range(shifts[-1].output_count)))
            last_shift = [replace(shifts[-1], stages={"": 1.0})]
            changes = [change.remove_factors("", outputs, last_shift, n_jobs) for change in changes]
        grid = build_category_grid(column, features[column].n_codes)
        shifts.append(_fit_cell_shift(changes, grid, 1.0, rng, n_jobs, is_histogram=False))
    return shifts


def _fit_basis_shift(
    changes: Sequence[DensityChange],
    features: Sequence[Feature],
    is_linear: bool,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> Shift:
    changes = [change.subsample_events(_MAX_ROWS, rng) for change in changes]
    samples = [change.select_rows(subsample_rows(len(change.nominal), _SCREENING_ROWS, rng)) for change in changes]
    basis = learn_shift_basis(samples, features, rng, is_linear=is_linear)
    coefficients = np.zeros((1 + basis.units.shape[1], sum(len(change.outputs) for change in changes)))
    gram, noise_fractions = np.zeros((len(coefficients),) * 2), np.zeros(coefficients.shape[1])
    for change in changes:
        solution = solve_change(basis, change, rng, n_jobs)
        coefficients[:, change.outputs] = solution.coefficients
        noise_fractions[change.outputs] = solution.noise_fractions
        gram += solution.hessian
    kept, coefficients = select_units(gram, coefficients, noise_fractions)
    network = build_basis_network(basis.units[:-1, kept[1:] - 1], coefficients)
    return Shift({}, Curves.from_curves(basis.inputs), network)


def _fit_cell_shift(
    changes: Sequence[DensityChange],
    grid: Grid,
    exponent: float,
    rng: np.random.Generator,
    n_jobs: int | None,
    *,
    is_histogram: bool,
) -> Shift:
    """Learn f in each bin of `grid`. For other weights on the rows of a histogram, it equals that of a refit."""
    results = [find_bin_indices(grid, change.columns, n_jobs) for change in changes]
    bins = results[0][0]
    is_occupied = sum(np.bincount(bin_indices, minlength=bins.size) for _, bin_indices in results) > 0
    cells = np.cumsum(is_occupied) * is_occupied  # cell 0 is for all empty bins
    values = np.zeros((cells.max() + 1, sum(len(change.outputs) for change in changes)), np.float32)
    for change, (_, bin_indices) in zip(changes, results, strict=True):
        keys = 2 * cells[bin_indices] + change.assign_halves(rng)
        nominal, *all_varied = (
            np.bincount(keys, weight, 2 * len(values)).reshape(-1, 2) for weight in (change.nominal, *change.varied)
        )
        mean_weight = np.abs(change.nominal).sum() / np.count_nonzero(change.nominal)
        for output, varied in zip(change.outputs, all_varied, strict=True):
            totals = np.array([nominal.sum(axis=1), varied.sum(axis=1)])
            if is_histogram and change.has_same_rows:
                totals[totals <= 1e-9 * mean_weight] = mean_weight / 2
            else:
                pseudocounts = mean_weight * _PSEUDOCOUNTS
                totals = totals.clip(0) + min(pseudocounts, key=partial(_compute_cell_loss, nominal, varied))
            values[:, output] = exponent * np.log(totals[1] / totals[0])
    return Shift({}, Grid(grid.columns, grid.cuts, cells[bins].astype(np.float64)), Lookup(values))


def _compute_cell_loss(nominal: Float64Array, varied: Float64Array, pseudocount: float) -> float:
    """Return the logistic loss of each half's sums, which have shape (cells, 2), under the other half's ratio."""
    logits = np.log((varied.clip(0) + pseudocount) / (nominal.clip(0) + pseudocount))[:, ::-1]
    return float(np.sum((nominal + varied) * np.logaddexp(0, logits) - varied * logits))
