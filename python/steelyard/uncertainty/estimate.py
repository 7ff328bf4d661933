"""Estimate the `Uncertainty` of a fit to a target sample from the fit's stages."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard._support.jobs import limit_blas_threads
from steelyard.data.sampling import subsample_rows
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.least_squares import compute_gram
from steelyard.kernels.weights import summarize
from steelyard.learners.groups import has_material_events
from steelyard.learners.preprocessing import TrainingSet
from steelyard.learners.protocol import ClassificationData, CrossFit
from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.nodes import Grid, Indicator, Mapped, ModelNode, Network, RatioSpec, Scaled, Sum
from steelyard.model.variations import StatisticalVariation, Uncertainty
from steelyard.uncertainty.basis import (
    LINEAR_BASIS_ROWS,
    SMOOTH_BASIS_ROWS,
    find_high_cardinality_columns,
    learn_basis,
    learn_linear_basis,
)
from steelyard.uncertainty.bias import add_box_units, find_biased_boxes
from steelyard.uncertainty.counting import CountingInputs, build_category_grid, estimate_binned_variation
from steelyard.uncertainty.smooth import Influence, estimate_basis_variation

_MAX_LOGIT = 15.0  # beyond it, p (1 - p) is pure rounding error in float32
_BASIS_ROWS = 8_000  # their quantiles position the basis, and extend beyond three standard deviations
_SEED_ROWS = 1_000  # enough to distinguish any two samples
_PERMUTATION_ROWS = 2_000  # determines a standard deviation to 2%
_UNDETECTED_STD = 0.25  # of the categories' log ratios, which a learner may miss if each category has few rows
_MIN_EFFECTIVE_FRACTION = 0.5  # weights with a larger ratio of effective to actual size are not rescaled
_WEIGHT_REGRESSION_ROWS = 8_000  # per sample; a typical weight need only be right to a factor of 2
_WEIGHT_REGRESSION_RIDGE = 10.0  # in rows; stops the regression on a small sample from fitting single weights


def estimate_uncertainty(
    training: TrainingSet,
    stages: Mapping[str, CrossFit],
    specs: Mapping[str, RatioSpec],
    n_z: int,
    n_replicas: int,
    *,
    counts_rows: bool = False,
    inclusion_probability: FloatArray | None = None,
) -> Uncertainty:
    """Estimate the variations of each stage, and the yield error of each kind of ratio in `specs`.

    The likelihood of two stages is a product, so the marginal and the conditional ratio vary independently.

    Parameters
    ----------
    counts_rows
        Whether the target's yield is its number of rows, and not its sum of weights.
    inclusion_probability
        The inclusion probability of each row, if the training rows are a subsample.
    """
    seed = derive_seed(list(training.data.X.T), training.seed)
    rng = np.random.default_rng(seed)
    variations: list[StatisticalVariation] = []
    with limit_blas_threads():
        for name, stage in stages.items():
            if stage.training_data is not None:
                varied_stages, conditioning_count = get_variation_scope(name, specs, n_z)
                variations += _estimate_stage_variations(
                    varied_stages, stage, stage.training_data, conditioning_count, rng, training.n_jobs
                )
    held_out_logits = {name: stage.held_out for name, stage in stages.items()}
    target_weight = training.target_weight
    if counts_rows:
        target_weight = (
            np.ones(len(target_weight))
            if inclusion_probability is None
            else 1 / inclusion_probability[training.n_source :]
        )
    yield_errors = {}
    for kind, spec in specs.items():
        reweighted = training.source_weight * combine_logits(spec, held_out_logits)
        yield_errors[kind] = compute_yield_error(reweighted, target_weight, training.data.events, inclusion_probability)
    return Uncertainty(n_replicas, seed, tuple(variations), yield_errors)


def derive_seed(columns: Sequence[FloatArray], seed: int) -> int:
    """Hash the rows into `seed`. Otherwise two corrections with the default seed would have correlated replicas."""
    for column in columns:
        subsample = column[subsample_rows(len(column), _SEED_ROWS)]
        seed = zlib.crc32(np.nan_to_num(subsample).astype("<f8").data, seed)
    return seed


def get_variation_scope(stage: str, specs: Mapping[str, RatioSpec], n_z: int) -> tuple[tuple[str, ...], int]:
    """Return the stages that vary with `stage`, and the number of leading columns whose distribution is preserved."""
    if stage == "stage1" and any(factor.stage == stage for factor in specs["conditional"].factors):
        return (stage, "stage2"), 0  # Stage 2 learned the joint ratio, which includes the marginal one
    return (stage,), n_z if stage == "stage2" else 0


def compute_yield_error(
    reweighted: FloatArray,
    target_weight: FloatArray,
    events: NDArray[np.intp] | None,
    inclusion_probability: FloatArray | None,
) -> float:
    """Return the relative error of sum(target_weight) / sum(reweighted), the constant that gives the target's yield."""
    if events is None and inclusion_probability is None:
        return math.sqrt(sum(1 / summarize(weight).ess for weight in (reweighted, target_weight) if len(weight)))
    influences = np.concatenate(
        [reweighted / -reweighted.sum(dtype=float), target_weight / target_weight.sum(dtype=float)]
    )
    if inclusion_probability is not None:
        influences *= np.sqrt(inclusion_probability)
    if events is not None:
        influences = np.bincount(events, influences)
    return math.sqrt(np.einsum("i,i", influences, influences))


def _estimate_stage_variations(
    stages: tuple[str, ...],
    fit: CrossFit,
    data: ClassificationData,
    conditioning_count: int,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> list[StatisticalVariation]:
    node, features = fit.part, data.features
    if grids := list_histogram_grids(node, len(features)):
        inputs = _make_counting_inputs(node, data, n_jobs)
        return [estimate_binned_variation(stages, *term, inputs, conditioning_count, n_jobs) for term in grids]

    variations: list[StatisticalVariation] = []
    covered_fractions = {}
    if binned_columns := find_high_cardinality_columns(features, conditioning_count):
        inputs = _make_counting_inputs(node, data, n_jobs)
    for column in binned_columns:
        grid = build_category_grid(column, features[column].n_codes)
        variation = estimate_binned_variation(stages, grid, 1.0, inputs, conditioning_count, n_jobs)
        std = np.inf if column < conditioning_count else _estimate_prior_std(node, data.X, column, rng, n_jobs)
        shrinkage = 1 / (1 + np.square(variation.error / std, dtype=np.float32))
        variations.append(replace(variation, error=variation.error * np.sqrt(shrinkage)))
        covered_fractions[column] = shrinkage[variation.cell]
    if len(binned_columns) == len(features):
        return variations

    is_linear = is_linear_model(node)
    max_rows = LINEAR_BASIS_ROWS if is_linear else SMOOTH_BASIS_ROWS
    full_influence = _compute_influence(data, is_linear, rng)
    indices, influence = full_influence.subsample_events(max_rows, rng)
    columns = [column[indices] for column in data.X.T]
    logits = data.compute_logits(node, indices, n_jobs)
    subsample = subsample_rows(len(indices), _BASIS_ROWS)
    learn = learn_linear_basis if is_linear else partial(learn_basis, training_row_count=len(data))
    basis = learn([column[subsample] for column in columns], features, logits[subsample], conditioning_count, rng)
    # A user's classifier may have been chosen for its form, so only the blend's residuals count as its error.
    boxes = find_biased_boxes(data, full_influence, conditioning_count) if fit.member_weights else []
    basis, bias_modes = add_box_units(basis, boxes, conditioning_count)
    basis_variation = estimate_basis_variation(
        stages, basis, columns, logits, influence, conditioning_count, covered_fractions, n_jobs, bias_modes
    )
    return [basis_variation, *variations]


def list_histogram_grids(node: ModelNode, column_count: int) -> list[tuple[Grid, float]]:
    """Return the terms of `node` with their weights if they are grids that bin each column once, and otherwise none."""
    grids = _list_grids(node) or []
    return grids if sorted(column for grid, _ in grids for column in grid.columns) == list(range(column_count)) else []


def _list_grids(node: ModelNode, weight: float = 1.0) -> list[tuple[Grid, float]] | None:
    """Return the terms of `node` with their weights if it is a weighted sum of grids, and otherwise None."""
    if isinstance(node, Grid):
        return [(node, weight)]
    if not isinstance(node, Sum):
        return None
    grids = []
    for child, child_weight in zip(node.children, node.weights, strict=True):
        if (child_grids := _list_grids(child, weight * child_weight)) is None:
            return None
        grids += child_grids
    return grids


def is_linear_model(node: ModelNode) -> bool:
    """Return whether `node` is a logistic regression on raw, scaled or one-hot columns."""
    match node:
        case Sum((child,)):
            return is_linear_model(child)
        case Mapped(inputs, child):
            return all(isinstance(transform, Scaled | Indicator) for transform in inputs) and is_linear_model(child)
    return isinstance(node, Network) and len(node.weights) == 1


def _make_counting_inputs(node: ModelNode, data: ClassificationData, n_jobs: int | None) -> CountingInputs:
    weight = data.weight if data.signed_weight is None else data.signed_weight
    source = np.s_[: np.count_nonzero(data.y == 0)]
    reweighted = data.compute_logits(node, source, n_jobs)
    np.exp(reweighted.clip(-_MAX_LOGIT, _MAX_LOGIT, out=reweighted), out=reweighted)
    if weight is not None:
        reweighted *= weight[source]
    return CountingInputs(list(data.X.T), weight, reweighted, data.events, data.inclusion_probability)


def _estimate_prior_std(
    node: ModelNode, X: FloatArray, column: int, rng: np.random.Generator, n_jobs: int | None
) -> float:
    """Estimate the prior standard deviation s of the log ratios of a column's categories.

    A learner that finds little difference between categories pools the rare ones, so its error is below their counting
    error e, which becomes (1 / e^2 + 1 / s^2)^(-1/2). s is three times the standard deviation that the column gives the
    logit, measured by permuting it. For a learner that does not pool, that is at least e, so 95% of e remains.
    """
    columns = list(X[subsample_rows(len(X), _PERMUTATION_ROWS)].T)
    original = evaluate_logits(node, columns, n_jobs=n_jobs)
    columns[column] = rng.permutation(columns[column])
    permuted = evaluate_logits(node, columns, n_jobs=n_jobs)
    return math.hypot(3 * np.std(permuted - original) / math.sqrt(2), _UNDETECTED_STD)


def _compute_influence(data: ClassificationData, is_linear: bool, rng: np.random.Generator) -> Influence:
    p = expit(np.clip(data.held_out + data.base_logit, -_MAX_LOGIT, _MAX_LOGIT))
    magnitude = np.abs(data.get_weights())
    signed_weight = data.get_weights() if data.signed_weight is None else data.signed_weight
    typical_weight = 1.0 if is_linear or data.weight is None else _estimate_typical_weight(data, magnitude, p, rng)
    curvature = magnitude * p * (1 - p) / typical_weight
    score = signed_weight * (data.y - p) / typical_weight
    events = data.events if data.events is not None and has_material_events(data.events) else None
    is_iid = data.weight is None and data.signed_weight is None and events is None
    return Influence(curvature, score, magnitude * p, events, is_iid)


def _estimate_typical_weight(
    data: ClassificationData, magnitude: FloatArray, p: Float64Array, rng: np.random.Generator
) -> Float64Array | float:
    """Estimate the function of the row by which to divide weights, so that regions of small weight count fully.

    Dividing all weights by one function of the row changes no ratio. With typical magnitudes h0 and h1 of the two
    samples' weights, the noise per unit of curvature is p h0 + (1 - p) h1. Each log h is a regression of log |weight|
    on a basis.
    """
    masks = data.y == 0, data.y == 1
    if all(summarize(magnitude[mask]).ess > _MIN_EFFECTIVE_FRACTION * mask.sum() for mask in masks):
        return 1.0
    candidates = [np.flatnonzero(mask & (magnitude > 0)) for mask in masks]
    subsamples = [rng.permutation(rows)[:_WEIGHT_REGRESSION_ROWS] for rows in candidates]
    pooled = np.concatenate(subsamples)
    basis = learn_basis([column[pooled] for column in data.X.T], data.features, p[pooled], 0, rng)
    log_weights = [np.log(magnitude[rows], dtype=float) for rows in subsamples]
    coefficients = []
    for rows, logs in zip(subsamples, log_weights, strict=True):
        design = np.vstack([values for _, values in basis.evaluate_blocks(list(data.X[rows].T), p[rows])])
        penalized_gram = compute_gram(design, n_jobs=1) + _WEIGHT_REGRESSION_RIDGE * np.eye(design.shape[1])
        coefficients.append(np.linalg.solve(penalized_gram, (logs - logs.mean()) @ design))
    blocks = basis.evaluate_blocks(list(data.X.T), p)
    predictions = np.vstack([values @ np.transpose(coefficients) for _, values in blocks])
    h0, h1 = (
        np.exp((prediction + logs.mean()).clip(logs.min(), logs.max()))
        for prediction, logs in zip(predictions.T, log_weights, strict=True)
    )
    return np.asarray(p * h0 + (1 - p) * h1)
