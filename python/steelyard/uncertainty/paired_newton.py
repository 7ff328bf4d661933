"""Learn the log ratio f of a varied sample to its nominal sample, in the span of a basis.

With nominal weights n, varied weights v and a basis b, f = b @ a minimizes the logistic loss between the two samples:

    sum over rows of b (v (1 - p) - n p) = penalty * a,    p = sigmoid(f).

The first Newton step is a = (H + penalty)^-1 sum b (v - n) / 2, with H = sum (n + v) b b' / 4. A row that both samples
have enters only through v - n, so the noise is proportional to the change. One H serves all changes of the same rows.
The penalty is the one under which each half of the events best predicts the other, so f is shrunk where it is noise.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import Float32Array, Float64Array
from steelyard.uncertainty.basis import Basis
from steelyard.uncertainty.density_change import DensityChange

_PENALTIES = np.logspace(-9, 1, 21)  # multiples of the basis's prior precision, for weights that sum to 1
_MAX_PENALTY = 1e12
_MIN_SIGMAS = 1.5  # an effect of three standard errors in one coefficient usually passes, and noise seldom does
_INTERCEPT_PRECISION = 0.01
_MAX_STEPS = 40
_TOLERANCE = 0.02  # the rms of the last step, over that of f
_MAX_STEP = 2.0  # in any row's f; beyond it, the quadratic approximation of the loss fails
_MAX_LOGIT = 6.0  # a row's residual vanishes there, so that a negative varied density cannot lower f without bound
_SIGN_FRACTIONS = np.array([0.3, 0.6])  # of a sample's mean sign: g_min, and the g above which no weight changes


class PairedSolution(NamedTuple):
    coefficients: Float64Array
    """a, with shape (1 + units, outputs)."""
    hessian: Float64Array
    noise_fractions: Float64Array
    """The fraction of each output's variance that is sampling noise, from the difference between the halves."""


def solve_change(basis: Basis, change: DensityChange, rng: np.random.Generator, n_jobs: int | None) -> PairedSolution:
    """Fit each output of `change` in the span of `basis`."""
    half_indices = change.assign_halves(rng)
    if change.nominal.min() < 0:
        change = _regularize_signed_weights(basis, change, half_indices, n_jobs)
    return _solve_coefficients(basis, change, half_indices, n_jobs)


def _regularize_signed_weights(
    basis: Basis, change: DensityChange, half_indices: NDArray[np.intp], n_jobs: int | None
) -> DensityChange:
    """Give the nominal sample a positive density where its signs cancel, and keep every difference v - n.

    Where a subtraction leaves nothing, f has a pole and H is indefinite, which would distort f everywhere. With g the
    mean sign under |n|, learned with the sign as the label, the rows there get the weight |n| max(g, g_min).
    """
    positive, negative = change.nominal.clip(0), -change.nominal.clip(max=0)
    signs = replace(change, nominal=negative / negative.sum(), varied=positive[None] / positive.sum(), outputs=[0])
    coefficients = _solve_coefficients(basis, signs, half_indices, n_jobs).coefficients
    blocks = basis.evaluate_blocks(change.columns, np.zeros(len(positive)))
    logits = np.concatenate([values @ coefficients[:, 0] for _, values in blocks])
    mean_signs = np.tanh((logits + np.log(positive.sum() / negative.sum())) / 2)
    magnitude = positive + negative
    min_sign, reliable_sign = _SIGN_FRACTIONS * abs(change.nominal.sum()) / magnitude.sum()
    blend = np.interp(mean_signs, [min_sign, reliable_sign], [1, 0])
    correction = blend * (magnitude * np.maximum(mean_signs, min_sign) - change.nominal)
    return replace(change, nominal=change.nominal + correction, varied=change.varied + correction)


class _Half:
    """Half of a change's events, with their basis in units of its prior and the eigensystem of their H."""

    def __init__(self, basis: Basis, scale: Float64Array, change: DensityChange, rows: NDArray[np.intp]) -> None:
        self._values = basis.evaluate_rows(change.columns, np.zeros(len(change.nominal)), rows)
        self._scale = scale[:, None]
        self._nominal = change.nominal[rows].astype(np.float32)
        self._difference = (change.varied[:, rows] - change.nominal[rows]).astype(np.float32)
        self._logits = np.zeros_like(self._difference)
        curvature = self._nominal / 2 + self._difference.mean(axis=0) / 4
        gram = np.zeros((len(scale), len(scale)))
        for sign, selection in ((1, slice(None)), (-2, np.flatnonzero(curvature < 0))):
            scaled = self._values[selection] * np.sqrt(np.abs(curvature[selection]))[:, None]
            gram += sign * (scaled.T @ scaled)
        self._signed_hessian = gram * np.outer(scale, scale)
        eigenvalues, self.eigenvectors = eigh(self._signed_hessian, driver="evd")
        self.eigenvalues = np.abs(eigenvalues)  # signed weights can make H indefinite; this adds a penalty there
        self.hessian = (self.eigenvectors * self.eigenvalues) @ self.eigenvectors.T

    def compute_response(self, coefficients: Float64Array) -> Float64Array:
        """Return the right side of the linearized equation, the score plus H a, with shape (units, outputs)."""
        slope = np.tanh(self._logits / 2)  # 2 p - 1
        residuals = self._difference / 2 * (1 - slope) - self._nominal * slope
        residuals *= np.maximum(1 - np.square(self._logits / _MAX_LOGIT), 0)
        return np.asarray(self._scale * (residuals @ self._values).T + self._signed_hessian @ coefficients)

    def try_step(self, step: Float64Array) -> tuple[Float32Array, Float32Array]:
        """Return each output's curvature along `step`, and the largest change of its f."""
        self._step = (step * self._scale).T.astype(np.float32) @ self._values.T
        curvature = (self._nominal / 2 + self._difference / 4) * (1 - np.tanh(self._logits / 2) ** 2)
        return np.sum(curvature * self._step**2, axis=1), np.abs(self._step).max(axis=1, initial=0)

    def take_step(self, lengths: Float64Array) -> None:
        self._logits += lengths[:, None].astype(np.float32) * self._step


def _solve_coefficients(
    basis: Basis, change: DensityChange, half_indices: NDArray[np.intp], n_jobs: int | None
) -> PairedSolution:
    """Take Newton steps with the H of the first, each with the length that the present curvature gives."""
    scale = np.r_[_INTERCEPT_PRECISION, basis.precision] ** -0.5
    run = partial(run_in_threads, n_jobs=n_jobs, elements_per_job=len(scale) * len(half_indices) // 10)
    halves = run([partial(_Half, basis, scale, change, np.flatnonzero(half_indices == index)) for index in range(2)])
    hessian = halves[0].hessian + halves[1].hessian
    eigenvalues, eigenvectors = eigh(hessian, driver="evd")
    coefficients = np.zeros((len(scale), len(change.outputs)))
    dispersions = change.compute_dispersions()
    for _ in range(_MAX_STEPS):
        responses = run([partial(half.compute_response, coefficients) for half in halves])
        penalties = _choose_penalties(halves, responses, dispersions)
        shrinkage = 1 / np.add.outer(np.abs(eigenvalues), penalties)
        solution = eigenvectors @ (shrinkage * (eigenvectors.T @ sum(responses)))
        step = solution - coefficients
        step_norms, norms = (np.sum(vectors * (hessian @ vectors), axis=0) for vectors in (step, solution))
        if np.all(step_norms <= _TOLERANCE**2 * norms + 1e-14):
            coefficients = solution
            break
        curvatures, largest_changes = np.stack(run([partial(half.try_step, step) for half in halves]), axis=1)
        prior_norms = penalties * np.sum(step**2, axis=0) + 1e-300
        lengths = (step_norms + prior_norms) / (np.maximum(curvatures.sum(axis=0), step_norms / 4) + prior_norms)
        lengths /= np.maximum(1, lengths * largest_changes.max(axis=0) / _MAX_STEP)
        coefficients += lengths * step
        for half in halves:
            half.take_step(lengths)
    first, second = (response - half.hessian @ solution for half, response in zip(halves, responses, strict=True))
    noise_norms = np.abs(eigenvalues) @ (shrinkage * (eigenvectors.T @ (first - second))) ** 2
    noise_fractions = noise_norms / (norms + 1e-100)
    return PairedSolution(scale[:, None] * coefficients, hessian / np.outer(scale, scale), noise_fractions)


def _choose_penalties(
    halves: Sequence[_Half], responses: Sequence[Float64Array], dispersions: Float64Array
) -> Float64Array:
    """Return each output's penalty, for which the solution of each half has the lowest quadratic loss in the other.

    Only solutions that correlate significantly with the other half qualify. The largest penalty gives f = 0.
    """
    covariances, variances = np.zeros((2, len(_PENALTIES), len(dispersions)))
    for half, response, other, other_response in zip(halves, responses, halves[::-1], responses[::-1], strict=True):
        shrinkage = 1 / np.add.outer(half.eigenvalues, _PENALTIES)
        rotated = shrinkage[:, :, None] * (half.eigenvectors.T @ response)[:, None]
        solutions = np.tensordot(half.eigenvectors, rotated, 1)
        covariances += np.sum(solutions * other_response[:, None], axis=0)
        variances += np.sum(solutions * np.tensordot(other.hessian, solutions, 1), axis=0)
    is_significant = covariances > _MIN_SIGMAS * np.sqrt(2 * dispersions * np.abs(variances))
    losses = np.where(is_significant, variances / 2 - covariances, np.inf)
    return np.asarray(np.where(losses.min(axis=0) < 0, _PENALTIES[losses.argmin(axis=0)], _MAX_PENALTY))
