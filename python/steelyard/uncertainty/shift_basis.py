"""The basis of a fit's systematic variations. Unlike that of its replicas, it is finest where the density changes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.data.sampling import subsample_rows
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.uncertainty.basis import (
    ZERO_CURVE,
    Basis,
    build_step_units,
    evaluate_curves,
    learn_linear_basis,
    list_basis_inputs,
)
from steelyard.uncertainty.density_change import DensityChange

_QUANTILE_ROWS = 8_000  # their quantiles position the units
_STEP_UNITS = 72  # over all inputs; with more units, applying the variations takes longer than the nominal model
_MIN_STEPS = 2  # per input
_MAX_STEPS = 32

# A pair of inputs gets ridges in one or more directions, with one unit at each center.
_MAX_DIRECTIONS = 24  # over all pairs
_RIDGE_ANGLES = np.radians([45, -45, 22, -68, 68, -22])
_RIDGE_CENTERS = np.array([-1.5, -0.5, 0.5, 1.5])
_RIDGE_SLOPE = 1.2
_RIDGE_PRECISION = 30.0
_DIRECTION_DECAY = 3  # the variance that a pair's nth direction explains is taken to fall as n to this power
_MIN_DIRECTION_FRACTION = 1e-5  # of a change's variance

_MIN_PAIR_SIGMAS = 4.5  # of a product's correlation with the change; one of 100,000 products exceeds it by chance
_UNDETECTED_PAIR_FRACTION = 0.3  # times the product of the fractions that its two inputs explain separately
_NOISE_FACTOR = 10  # an input's variance is halved if it is this many times that of one coefficient of noise
_SCREENING_RIDGE = 1e-3

# Units are dropped until that changes an output by its noise, which makes it both faster and more accurate.
_DROPPED_FRACTION_RANGE = 0.001, 0.01  # of an output's variance; more would drop weak effects in sparse regions
_SELECTION_RIDGE = 1e-6
_NEGLIGIBLE_VARIANCE = 1e-16


def learn_shift_basis(
    samples: Sequence[DensityChange], features: Sequence[Feature], rng: np.random.Generator, *, is_linear: bool
) -> Basis:
    """Learn one basis for all changes. It does not read a logit."""
    relative_changes = [np.sign(sample.varied - sample.nominal).sum(axis=0) for sample in samples]
    rows = subsample_rows(sum(map(len, relative_changes)), _QUANTILE_ROWS, rng)
    columns = [np.concatenate(parts)[rows] for parts in zip(*(sample.columns for sample in samples), strict=True)]
    response = np.concatenate(relative_changes)[rows]
    if is_linear or not (inputs := list_basis_inputs(columns, features, response, 0)):  # or every column is constant
        return learn_linear_basis(columns, features, response, 0, rng)
    curves = [entry.curve for entry in inputs]
    fractions = np.sum([_screen_inputs(evaluate_curves(curves, sample.columns), sample) for sample in samples], axis=0)

    relevance = np.sqrt(fractions.diagonal()) + 1e-9
    step_counts = np.clip(_STEP_UNITS * relevance / relevance.sum(), _MIN_STEPS, _MAX_STEPS).astype(int)
    steps, precision = build_step_units(inputs, step_counts.tolist())
    ridges = _build_ridges(np.triu(fractions, 1))
    units = np.pad(np.hstack([steps, ridges]), ((0, 1), (0, 0))).astype(np.float16)
    return Basis(curves, ZERO_CURVE, units, np.r_[precision, np.full(ridges.shape[1], _RIDGE_PRECISION)])


def _build_ridges(fractions: Float64Array) -> Float64Array:
    """Return the biases and the weights of units that read two inputs, divided among the pairs by `fractions`."""
    priorities = fractions[..., None] / (1 + np.arange(len(_RIDGE_ANGLES))) ** _DIRECTION_DECAY
    direction_count = min(_MAX_DIRECTIONS, int(np.count_nonzero(priorities > _MIN_DIRECTION_FRACTION)))
    order = np.argsort(-priorities, axis=None, kind="stable")[:direction_count]
    first, second, direction = np.repeat(np.unravel_index(order, priorities.shape), len(_RIDGE_CENTERS), axis=1)
    units, indices = np.zeros((1 + len(fractions), len(first))), np.arange(len(first))
    units[0] = np.resize(_RIDGE_CENTERS, len(first))
    units[1 + first, indices] = np.cos(_RIDGE_ANGLES[direction])
    units[1 + second, indices] = np.sin(_RIDGE_ANGLES[direction])
    return np.asarray(_RIDGE_SLOPE * units)


def _screen_inputs(inputs: FloatArray, sample: DensityChange) -> Float64Array:
    """Return the fraction of each change's variance that the inputs explain, summed over the changes.

    The diagonal is from a regression on cubics of single inputs. Entry (u, v) is from its residuals' correlation with
    u v, u^2 v and u v^2.
    """
    magnitude = np.abs(sample.nominal) + np.abs(sample.varied).mean(axis=0)
    total = magnitude.sum() or 1.0
    weight, differences = (np.float32(values / total) for values in (magnitude, sample.varied - sample.nominal))
    inputs = inputs - weight @ inputs
    squares = inputs**2
    powers = np.hstack([inputs, squares, (squares - 3) * inputs])
    powers -= weight @ powers
    scaled = powers * np.sqrt(weight)[:, None]
    gram = np.asarray(scaled.T @ scaled, np.float64)
    penalty = np.diag(_SCREENING_RIDGE * gram.diagonal() + 1e-9)
    coefficients = np.linalg.solve(gram + penalty, (differences @ powers).T).T
    main_variances = np.sum((coefficients**2 * gram.diagonal()).reshape(len(differences), 3, -1), axis=1)
    residuals = differences - weight * (differences.sum(axis=1, keepdims=True) + np.float32(coefficients) @ powers.T)

    input_count = inputs.shape[1]
    factors = powers[:, : 2 * input_count]
    squared_factors = factors**2
    product_variances = (squares.T * weight) @ squared_factors + 1e-9
    fractions = np.zeros((input_count, input_count))
    for residual, main in zip(residuals, main_variances, strict=True):
        scores, errors = np.square((inputs.T * residual) @ factors), (squares.T * residual**2) @ squared_factors
        even, odd = np.hsplit(np.where(scores > _MIN_PAIR_SIGMAS**2 * errors, scores / product_variances, 0), 2)
        variances = np.asarray(even + odd + odd.T, np.float64)
        np.fill_diagonal(variances, main**2 / (main + _NOISE_FACTOR * float(residual @ residual) + 1e-100))
        variances /= np.triu(variances).sum() or 1
        undetected = _UNDETECTED_PAIR_FRACTION * np.outer(variances.diagonal(), variances.diagonal())
        fractions += variances + np.triu(undetected, 1)
    return fractions


def select_units(
    gram: Float64Array, coefficients: Float64Array, noise_fractions: Float64Array
) -> tuple[NDArray[np.intp], Float64Array]:
    """Return the indices of the constant and of a few units that reproduce every output, and their coefficients.

    This is forward selection by a pivoted Cholesky decomposition of the basis's Gram matrix.
    """
    products = gram @ coefficients
    variances = np.sum(coefficients * products, axis=0)
    gram = gram + np.diag(_SELECTION_RIDGE * gram.diagonal() + 1e-100)
    tolerances = variances * noise_fractions.clip(*_DROPPED_FRACTION_RANGE) + _NEGLIGIBLE_VARIANCE
    residual_gram, residual_products = gram.copy(), products / np.sqrt(tolerances)
    unexplained = variances / tolerances
    kept = [0]
    while len(kept) < len(gram):
        pivot = residual_gram[kept[-1]] / np.sqrt(residual_gram[kept[-1], kept[-1]])
        explained = residual_products[kept[-1]] / pivot[kept[-1]]
        residual_gram -= np.outer(pivot, pivot)
        residual_products -= np.outer(pivot, explained)
        unexplained -= explained**2
        if len(kept) > 1 and unexplained.max() < 1:  # a layer cannot be empty
            break
        gains = np.sum(residual_products**2, axis=1) / residual_gram.diagonal().clip(1e-100)
        gains[kept] = -1
        kept.append(int(gains.argmax()))
    return np.array(kept), np.linalg.solve(gram[np.ix_(kept, kept)], products[kept])
