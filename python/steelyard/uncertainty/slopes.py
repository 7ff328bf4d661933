"""The derivatives of a histogram's bins with respect to the modes of a model. Its covariance is slopes @ slopes.T."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.schema import to_column_list
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.nodes import RatioSpec
from steelyard.model.predict import Prediction, evaluate_ratios
from steelyard.model.variations import BasisVariation, BinnedVariation
from steelyard.uncertainty.basis import Basis
from steelyard.uncertainty.smooth import build_bin_matrix

MAX_SLOPES = 100_000_000  # 800 MB
_LOGIT_STEP = 1e-4  # of the finite difference: small relative to any variation, and large relative to rounding


def compute_slopes(
    prediction: Prediction, weights: Float64Array, bin_indices: NDArray[np.intp], nominal: Float64Array
) -> Float64Array:
    """Return the slopes of a histogram, with shape (bins, modes).

    Parameters
    ----------
    weights, bin_indices
        The nominal weight of each row of `prediction`, and its bin, or -1 if it is in none.
    nominal
        The histogram. Its rows that have no learned ratio vary only with the yield.
    """
    model, kind, n_jobs = prediction.model, prediction.kind, prediction.n_jobs
    is_varied = bin_indices >= 0
    if prediction.is_unknown is not None:
        is_varied &= ~prediction.is_unknown
    rows = np.flatnonzero(is_varied)
    pairs = zip(model.schema.features, to_column_list(prediction.columns), strict=True)
    columns = [feature.round_values(column[rows]) for feature, column in pairs]
    weights, bin_indices, bin_count = weights[rows], bin_indices[rows], len(nominal)

    if model.uncertainty is None:  # each refit of a format-1 model is one mode
        # The difference of logs is defined even where the nominal ratio is 0.
        factors = evaluate_ratios(model, kind, columns, log=True, replicas=True, n_jobs=n_jobs)
        factors -= evaluate_ratios(model, kind, columns, log=True, n_jobs=n_jobs)[:, None]
        replicas = build_bin_matrix(weights, bin_indices, bin_count) @ np.exp(factors, out=factors)
        return np.asarray((replicas - replicas.mean(axis=1, keepdims=True)) / max(1, model.n_replicas - 1) ** 0.5)

    mode_count = sum(model.uncertainty.mode_counts)
    if bin_count * mode_count > MAX_SLOPES:
        raise ValueError(f"bins must be at most {MAX_SLOPES // mode_count:,} for this model, got {bin_count:,}")
    spec = model.get_ratio_spec(kind)
    evaluate_stage = cache(lambda stage: evaluate_logits(model.stages[stage], columns, n_jobs=n_jobs))
    logits = {factor.stage: evaluate_stage(factor.stage) for factor in spec.factors}
    slopes = np.zeros((bin_count, mode_count))
    blocks = np.split(slopes, np.cumsum(model.uncertainty.mode_counts)[:-1], axis=1)
    for variation, block in zip(model.uncertainty.variations, blocks, strict=True):
        derivatives = _differentiate_log_ratio(spec, logits, variation.stages)
        if not derivatives.any():
            continue
        bin_matrix = build_bin_matrix(weights * derivatives, bin_indices, bin_count)
        if isinstance(variation, BinnedVariation):
            cells = evaluate_logits(variation.grid, columns, n_jobs=n_jobs).astype(np.intp)
            block += _compute_binned_slopes(variation, bin_matrix, cells)
        else:
            block += _compute_basis_slopes(variation, bin_matrix, columns, evaluate_stage(variation.stages[0]))
    blocks[0] += model.get_yield_error(kind, prediction.normalize) * np.outer(
        nominal, model.uncertainty.yield_direction
    )
    return slopes


def _differentiate_log_ratio(
    spec: RatioSpec, logits: Mapping[str, Float64Array], stages: Sequence[str]
) -> Float64Array:
    """Differentiate each row's log ratio by a common shift of the logits of `stages`: 1, unless capped or tempered."""
    above, below = (
        combine_logits(spec, {name: logit + step * (name in stages) for name, logit in logits.items()}, log=True)
        for step in (_LOGIT_STEP, -_LOGIT_STEP)
    )
    return np.round((above - below) / (2 * _LOGIT_STEP), 6)


def _compute_basis_slopes(
    variation: BasisVariation, bin_matrix: csc_array, columns: Sequence[FloatArray], logits: Float64Array
) -> Float64Array:
    basis = Basis(variation.inputs.to_curves(), variation.logit, variation.units)
    sums = np.zeros((bin_matrix.shape[0], len(variation.root)))
    with limit_blas_threads():
        for block, values in basis.evaluate_blocks(columns, logits):
            sums += bin_matrix[:, block] @ values
        slopes: Float64Array = sums @ variation.root.astype(np.float64)
    return slopes


def _compute_binned_slopes(variation: BinnedVariation, bin_matrix: csc_array, cells: NDArray[np.intp]) -> Float64Array:
    """A mode raises its cell, and lowers every cell of that group by the cell's fraction of the group."""
    cell_count = len(variation.error)
    by_cell = bin_matrix @ build_bin_matrix(np.ones(len(cells)), cells, cell_count).T
    by_group = by_cell @ build_bin_matrix(np.ones(cell_count), variation.group, cell_count).T
    group_totals = by_group.toarray()[:, variation.group]
    return np.asarray((by_cell.toarray() - group_totals * variation.fraction_within_group) * variation.error)
