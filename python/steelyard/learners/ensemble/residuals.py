"""Standardized residuals of columns, conditional on the other columns.

A simulation usually mismodels a response or a resolution slightly. The ratio is then a simple function of (x -
conditional mean) / conditional std, but a complex one of the raw columns. No label is used, so all folds share the
residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.columns import sum_curves
from steelyard.model.nodes import ComputedInput, Curve, Curves, Mapped, ModelNode, Polynomial, Sum

_MEAN_ABS_NORMAL = np.sqrt(2 / np.pi)  # E|z| of a standard normal
_LOG_SCALES = np.linspace(-5, 2, 32)  # relative to the column's marginal std
_INVERSE_SCALE = Curve(1, _LOG_SCALES, np.exp(-_LOG_SCALES), 1.0)
_CLIP_LIMIT = 5.0  # in conditional standard deviations
_STEPS = 4  # Fisher scoring iterations for the log scale
_MIN_EFFECT = 0.002  # minimum fraction of a residual's variance that a parent column must explain


@dataclass(frozen=True, eq=False)
class Residuals:
    """Residual r of inputs x is (x @ difference[:, r]) / exp(x @ log_scale[:, r]). Input 0 is the constant 1."""

    difference: Float64Array
    log_scale: Float64Array

    def __len__(self) -> int:
        return len(self.difference.T)

    def compute_values(self, inputs: Float32Array) -> Float32Array:
        difference, log_scale = (inputs @ matrix.astype(np.float32) for matrix in (self.difference, self.log_scale))
        residuals: Float32Array = difference * np.exp(-log_scale.clip(*_LOG_SCALES[[0, -1]].tolist()))
        return residuals.clip(-_CLIP_LIMIT, _CLIP_LIMIT)

    def build_nodes(self, curves: Sequence[Curve]) -> list[ModelNode]:
        """Build each residual as a node on the raw columns. `curves` defines its inputs."""
        product = Polynomial(np.array([[0, 1]], np.int32), np.ones(1), Curves.from_curves([_INVERSE_SCALE]))
        clipped = Sum((product,), (1.0,), 0.0, -_CLIP_LIMIT, _CLIP_LIMIT)
        pairs = zip(self.difference.T, self.log_scale.T, strict=True)
        return [Mapped(tuple(ComputedInput(sum_curves(curves, c)) for c in pair), clipped) for pair in pairs]


def learn_residuals(
    inputs: Float32Array, input_columns: NDArray[np.intp], scores: Sequence[int], n_jobs: int | None
) -> Residuals:
    """Fit residuals for the `scores` inputs that other columns predict best.

    `input_columns` is the column index of each input, or -1 for the constant.
    """
    by_input = np.ascontiguousarray(inputs.T)

    def fit_residual(score: int, parents: list[int]) -> Float64Array | None:
        used = np.flatnonzero(np.isin(input_columns, [-1, *parents]))
        mean, log_scale = _fit_location_scale(design := by_input[used], by_input[score])
        coefficients = np.zeros((2, len(input_columns)))
        coefficients[:, used], coefficients[0, score] = (-mean, log_scale), 1
        return (
            coefficients
            if -design.mean(axis=1) @ log_scale > hyperparameters.RESIDUAL_GAIN + 2 * len(used) / len(inputs)
            else None
        )

    jobs = [partial(fit_residual, *arguments) for arguments in _select_parent_columns(inputs, input_columns, scores)]
    candidates = [
        coefficients
        for coefficients in run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=inputs.size)
        if coefficients is not None
    ]
    return Residuals(*np.reshape(candidates, (-1, 2, len(input_columns))).transpose(1, 2, 0))


def _invert_gram(gram: FloatArray) -> Float64Array:
    inverse: Float64Array = np.linalg.inv(gram + np.diag(1 + 1e-5 * gram.diagonal().astype(float)))
    return inverse


def _select_parent_columns(
    inputs: Float32Array, input_columns: NDArray[np.intp], scores: Sequence[int]
) -> list[tuple[int, list[int]]]:
    """Return the best-predicted scores and their parent columns, from an approximate location-scale fit."""
    gram = (inputs.T @ inputs).astype(float)
    inverse = _invert_gram(gram)

    def regress_scores(products: FloatArray) -> Float64Array:
        """Solve each score's normal equations for `products`, with its column's coefficients fixed at 0."""
        coefficients: Float64Array = inverse @ products
        for score, score_coefficients in zip(scores, coefficients.T, strict=True):
            same_column = np.flatnonzero(input_columns == input_columns[score])
            score_coefficients -= inverse[:, same_column] @ np.linalg.solve(
                inverse[np.ix_(same_column, same_column)], score_coefficients[same_column]
            )
        return coefficients

    means = regress_scores(gram[:, scores])
    sizes = np.abs(inputs[:, scores] - inputs @ means.astype(np.float32))
    scale = sizes.mean(axis=0) + 1e-6
    # A column's log-likelihood gain is half the variance that its inputs contribute to mean / scale, plus the
    # variance that they contribute to log(scale). Under the null hypothesis, each input adds about 2 / rows.
    within = (gram - np.outer(gram[0], gram[0]) / len(inputs)) * np.equal.outer(input_columns, input_columns)
    scaled = means * _MEAN_ABS_NORMAL / scale, regress_scores(inputs.T @ (sizes / scale)) * np.sqrt(2)
    by_input = np.asarray(sum(coefficients * (within @ coefficients) for coefficients in scaled) - 4) / len(inputs)
    candidates = []
    for score, effects in zip(
        scores, (np.equal.outer(np.arange(input_columns.max() + 1), input_columns) @ by_input).T, strict=True
    ):
        strongest = np.argsort(-effects, kind="stable")[: hyperparameters.MAX_PARENT_COLUMNS].tolist()
        parents = [column for column in strongest if effects[column] > _MIN_EFFECT]
        candidates.append((effects[parents].sum(), score, parents))
    best = sorted(candidates, reverse=True)[: hyperparameters.MAX_RESIDUALS]
    return [(score, parents) for effect, score, parents in best if effect > hyperparameters.RESIDUAL_GAIN]


def _fit_location_scale(design: Float32Array, values: Float32Array) -> tuple[Float64Array, Float64Array]:
    """Fit coefficients of the mean and the log scale. `design` is (inputs, rows), and starts with the constant."""
    inverse_gram = _invert_gram(design @ design.T)
    mean, log_scale = inverse_gram @ (design @ values), np.zeros(len(design))
    inverse_scale = np.ones(len(values), np.float32)
    for step in range(_STEPS):
        size = np.abs(values - mean.astype(np.float32) @ design) * inverse_scale / np.float32(_MEAN_ABS_NORMAL)
        level = size.mean() + 1e-3
        log_scale += inverse_gram @ (design @ np.minimum(size / level - 1, _CLIP_LIMIT))
        log_scale[0] += np.log(level)
        inverse_scale = np.exp(-(log_scale.astype(np.float32) @ design).clip(*_LOG_SCALES[[0, -1]].tolist()))
        if step == 1:  # the scale is now accurate enough for weighted least squares
            weighted = design * (inverse_scale**2 / np.mean(inverse_scale**2))
            mean = _invert_gram(weighted @ design.T) @ (weighted @ values)
    return mean, log_scale
