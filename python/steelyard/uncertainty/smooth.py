"""The covariance of a fitted logit, from one Newton step of a hypothetical logistic regression on a rich basis.

Let b be the basis, w the rows' weights, y their labels and p their out-of-fold probabilities. Resampling the events
would change the score sum w (y - p) b, and one Newton step would then change the logit by b @ a, where

    cov(a) = (H + k L)^-1 (M + k^2 L) (H + k L)^-1
    H = sum over rows of w p (1 - p) b b'
    M = sum over events of s s', with s the sum of w (y - p) b over the event's rows.

L is the precision of a prior on a. Added to H it models a learner's shrinkage, and added to M the resulting bias. The
dispersion k = trace M / trace H is 1 for independent rows of equal weight, larger for uneven weights or duplicates,
and smaller if the samples have rows in common. If M = k H, the covariance is the posterior's, (H / k + L)^-1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, eigh
from scipy.sparse import csc_array

from steelyard._support.jobs import run_in_threads
from steelyard.data.sampling import sample_poisson
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.least_squares import compute_gram
from steelyard.model.nodes import Curves
from steelyard.model.variations import BasisVariation
from steelyard.uncertainty.basis import Basis, list_blocks

_MIN_EVENTS = 1_000  # however many rows each has, since the rank of M is at most the number of events
_BLOCKS_PER_BATCH = 32  # are summed in parallel, which bounds the memory of their results
_RETAINED_VARIANCE = 0.995  # the remaining modes would only enlarge the file
_MIN_DISPERSION = 1e-6  # retains a prior if both samples are the same rows
_PROJECTION_RIDGE = 1e-5  # the units of z are nearly collinear, and large coefficients would not cancel in float16
_JITTER = 1e-9  # relative to a Gram matrix's diagonal: far above its rounding, far below a unit's contribution


@dataclass(frozen=True, eq=False)
class Influence:
    """The contribution of each row to a fit."""

    curvature: FloatArray
    """w p (1 - p)."""
    score: FloatArray
    """w (y - p), with signed weights."""
    target_weight: FloatArray
    """Nonnegative weights that give the rows the target's density."""
    events: NDArray[np.intp] | None
    is_iid: bool = False
    """Whether the rows are independent and of equal weight, so that M = k H."""

    def subsample_events(self, max_rows: int, rng: np.random.Generator) -> tuple[NDArray[np.intp], Influence]:
        """Return the row indices of a Poisson sample of events, and their influence, scaled to represent all rows.

        Inclusion probabilities follow `score` and `target_weight`, so all rows of a small sample, and all rows of
        large weight, are included.
        """
        if len(self.score) <= max_rows:
            return np.arange(len(self.score)), self
        magnitude = np.abs(self.score)
        importance = magnitude / magnitude.sum(dtype=float) + self.target_weight / self.target_weight.sum(dtype=float)
        indices, probabilities = sample_poisson(max_rows / 2 * importance, rng, self.events, _MIN_EVENTS)
        inverse_probability = 1 / probabilities
        return indices, replace(
            self,
            curvature=self.curvature[indices] * inverse_probability,
            score=self.score[indices] * inverse_probability**0.5,
            target_weight=self.target_weight[indices] * inverse_probability,
            events=None if self.events is None else self.events[indices],
        )


def estimate_basis_variation(
    stages: tuple[str, ...],
    basis: Basis,
    columns: Sequence[FloatArray],
    logits: FloatArray,
    influence: Influence,
    conditioning_count: int,
    covered_fractions: Mapping[int, FloatArray],
    n_jobs: int | None,
    bias_modes: Float64Array | None = None,
) -> BasisVariation:
    """Estimate the variation of `stages` in the span of `basis`.

    Parameters
    ----------
    columns, logits, influence
        The rows, their fitted logits and their contributions to the fit.
    conditioning_count
        The variation preserves the distribution of this many leading columns.
    covered_fractions
        For each column that has a binned variation, by category code, the fraction of the counting variance that it
        covers. That variance is excluded here.
    bias_modes
        Further modes, of shape (1 + units, modes), which do not change the yield.
    """
    preserved = np.flatnonzero(np.r_[True, basis.find_leading_units(conditioning_count) & (conditioning_count > 0)])
    hessian, score_covariance, moments = _accumulate_moments(basis, columns, logits, influence, preserved, n_jobs)
    precision = np.r_[0.0, basis.precision]
    is_free = np.isfinite(precision)
    free = np.ix_(is_free, is_free)
    dispersion = max(np.trace(score_covariance[free]) / np.trace(hessian[free]), _MIN_DISPERSION)
    prior = np.diag(dispersion * precision[is_free])
    penalized_hessian = hessian[free] + prior
    score_root = np.linalg.cholesky(_add_jitter(score_covariance[free] + dispersion * prior))
    root = np.zeros((len(precision), len(prior)))
    root[is_free] = _solve_cholesky(penalized_hessian, score_root)
    for column, fractions in covered_fractions.items():
        between = _compute_between_category_hessian(basis, columns, logits, influence, column, fractions)
        root[is_free] -= _solve_cholesky(penalized_hessian, between[free] @ root[is_free])

    # Subtract the least-squares projection of d, over the target, on the functions of z alone.
    to_yield = moments[0] @ root
    if bias_modes is not None:
        root, to_yield = np.hstack([root, bias_modes]), np.pad(to_yield, (0, bias_modes.shape[1]))
    ridge = np.diag(_PROJECTION_RIDGE * (preserved > 0))
    root[preserved] -= _solve_cholesky(moments[:, preserved] + ridge, moments @ root)

    # Any rotation of the modes has the same covariance. This one sorts them by the variance that they give the rows.
    variances, rotation = eigh(root.T @ hessian @ root + hessian[0, 0] * np.outer(to_yield, to_yield), driver="evd")
    is_retained = np.cumsum(variances) >= (1 - _RETAINED_VARIANCE) * variances.sum()
    is_retained[-1] = True
    rotation = rotation[:, is_retained]
    rotation *= find_canonical_signs(rotation)
    return BasisVariation(
        stages,
        Curves.from_curves(basis.inputs),
        basis.logit,
        basis.units,
        np.asarray(root @ rotation, np.float16),
        np.asarray(to_yield @ rotation, np.float32),
    )


def find_canonical_signs(vectors: FloatArray) -> FloatArray:
    """Return the sign of the largest entry in each column, which fixes LAPACK's arbitrary signs of eigenvectors."""
    return np.sign(vectors[np.abs(vectors).argmax(axis=0), range(vectors.shape[1])])


def build_bin_matrix(weights: FloatArray, bin_indices: NDArray[np.integer], bin_count: int) -> csc_array:
    """Build the sparse (bins, rows) matrix whose product with per-row values is their weighted sum in each bin."""
    return csc_array((weights, bin_indices, np.arange(len(weights) + 1)), (bin_count, len(weights)))


def _accumulate_moments(
    basis: Basis,
    columns: Sequence[FloatArray],
    logits: FloatArray,
    influence: Influence,
    preserved: NDArray[np.intp],
    n_jobs: int | None,
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return H, M, and the mean over the target of each `preserved` basis function times each basis function."""
    size, blocks = 1 + basis.units.shape[1], list_blocks(len(logits))
    events, order = influence.events, None if influence.events is None else np.argsort(influence.events, kind="stable")
    if events is not None:  # each block then holds complete events, except for its first and its last
        events = np.cumsum(np.diff(events[order], prepend=events.min()) > 0)
    edge_scores = np.zeros((len(blocks), 2, size))
    is_well_conditioned = influence.is_iid and basis.precision.min() >= 1  # k L then far exceeds float32 rounding in H

    def sum_block(index: int) -> Float64Array:
        """Return the block's terms of H, M and the moments, stacked. M excludes the events in `edge_scores`."""
        rows = blocks[index] if order is None else order[blocks[index]]
        values = basis.evaluate_rows(columns, logits, rows)
        sums = np.zeros((2 * size + len(preserved), size))
        if is_well_conditioned:
            scaled = values * np.sqrt(influence.curvature[rows], dtype=np.float32)[:, None]
            sums[:size] = scaled.T @ scaled
        else:
            sums[:size] = compute_gram(values, influence.curvature[rows], n_jobs=1)
        weighted = values[:, preserved].T * influence.target_weight[rows]
        sums[2 * size :] = np.einsum("pi,iu->pu", weighted, values) if len(preserved) == 1 else weighted @ values
        if events is not None:
            groups = events[blocks[index]] - events[blocks[index].start]
            scores = build_bin_matrix(influence.score[rows].astype(np.float32), groups, max(2, groups[-1] + 1)) @ values
            edge_scores[index] = scores[[0, -1]]
            sums[size : 2 * size] = compute_gram(scores[1:-1], n_jobs=1)
        elif not influence.is_iid:
            sums[size : 2 * size] = compute_gram(values, np.square(influence.score[rows]), n_jobs=1)
        return sums

    total = np.zeros((2 * size + len(preserved), size))
    for first in range(0, len(blocks), _BLOCKS_PER_BATCH):
        jobs = [partial(sum_block, index) for index in range(len(blocks))[first : first + _BLOCKS_PER_BATCH]]
        for sums in run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=size * len(logits) // len(blocks)):
            total += sums
    hessian, score_covariance, moments = np.split(total, [size, 2 * size])
    if events is not None:
        edge_events = np.ravel([events[block][[0, -1]] for block in blocks])
        distinct, groups = np.unique(edge_events, return_inverse=True)
        scores = build_bin_matrix(np.ones(len(groups)), groups, len(distinct)) @ edge_scores.reshape(-1, size)
        score_covariance += compute_gram(scores, n_jobs=1)
    elif influence.is_iid:
        score_covariance = hessian * (np.sum(np.square(influence.score)) / np.sum(influence.curvature))
    return hessian, score_covariance, moments / moments[0, 0]


def _compute_between_category_hessian(
    basis: Basis,
    columns: Sequence[FloatArray],
    logits: FloatArray,
    influence: Influence,
    column: int,
    fractions: FloatArray,
) -> Float64Array:
    """Return the part of H between the categories of `column`, each weighted by its entry in `fractions`.

    It is the sum of h m m', for the categories' curvatures h and centered means m of b. H^-1 times it projects the mean
    of d in each category on the basis. The two m come from disjoint halves of the events, since otherwise the sampling
    noise in the means of rare categories would count as structure.
    """
    codes, categories = np.unique(columns[column], return_inverse=True)
    halves = (np.arange(len(categories)) if influence.events is None else influence.events) % 2
    groups = 2 * categories + halves
    sums = np.zeros((2 * len(codes), 1 + basis.units.shape[1]))
    for block, values in basis.evaluate_blocks(columns, logits):
        distinct, indices = np.unique(groups[block], return_inverse=True)
        sums[distinct] += (
            build_bin_matrix(influence.curvature[block].astype(np.float32), indices, len(distinct)) @ values
        )
    curvature = np.bincount(categories, influence.curvature)
    fractions = fractions[np.nan_to_num(codes, nan=-1).astype(np.intp)]  # the last entry is that of NaN
    scale = np.divide(fractions, curvature, out=np.zeros(len(codes)), where=curvature > 0)
    sums -= np.outer(sums[:, 0], sums.sum(axis=0) / curvature.sum())
    cross = (sums[::2].T * scale) @ sums[1::2]
    return np.asarray(2 * (cross + cross.T))


def _add_jitter(matrix: Float64Array) -> Float64Array:
    return matrix + np.diag(_JITTER * matrix.diagonal() + 1e-100)


def _solve_cholesky(matrix: Float64Array, rhs: FloatArray) -> Float64Array:
    return np.asarray(cho_solve(cho_factor(_add_jitter(matrix)), rhs))
