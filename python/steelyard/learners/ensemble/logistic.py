"""The logistic learner: linear terms, quadratic terms and cell effects, with empirical Bayes shrinkage.

One pass over the rows gives the gradient of all candidate terms. Only terms with a significant gradient enter the
Newton system, so wide tables stay cheap. Cell effects are updated between rounds, one table at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import raise_if_cancelled
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.least_squares import compute_gram
from steelyard.kernels.losses import Derivatives, QuadraticForm, compute_row_hessians
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.encoding import EncodedRows, Encoding, RowIndices
from steelyard.learners.ensemble.rows import Fold
from steelyard.learners.newton import Minimum, minimize_objective
from steelyard.model.nodes import Mapped, ModelNode, Quadratic, Sum

_CONSTANT, _MAIN, _LOW_ORDER, _COSINE, _RESIDUAL, _SQUARE, _PRODUCT = range(7)  # groups of terms that share a prior
_PRIOR_VARIANCES = np.r_[0.0, 3.0 ** np.arange(11)]  # in units of a typical estimate's sampling variance
_PSEUDO_COUNTS = np.where(_PRIOR_VARIANCES == 0, hyperparameters.NULL_COUNT, 1e-12)
_EM_STEPS = 10
_MIN_PRECISION = 0.05  # keeps coefficients finite where the classes separate
_MAX_CELL_STEP = 2.0  # a Newton step from a saturated logit would overshoot


@dataclass(frozen=True, eq=False)
class Logistic:
    """logit = u . coefficients + sum over pairs of c_ij (u_i u_j - [i = j]) + the effects of the row's cells."""

    coefficients: Float64Array
    """Coefficients of the dense inputs u, then of the pairs i <= j of main inputs. Most are zero."""
    effects: Float64Array
    converged: bool = True

    def compute_logits(self, encoded: EncodedRows, rows: RowIndices) -> FloatArray:
        return self.evaluate_inputs(encoded.encoding, encoded.dense, encoded.cells, rows)

    def evaluate_inputs(
        self, encoding: Encoding, dense: Float32Array, cells: NDArray[np.int32], rows: RowIndices | None = None
    ) -> Float64Array:
        """Compute the logits of `rows` of the inputs, by default all."""
        rows = np.arange(len(dense), dtype=np.int32) if rows is None else rows
        smooth = _CandidateTerms(encoding).build_form(self.coefficients).compute_values(dense, rows)
        by_cell = self.effects.take(cells.take(rows, axis=0)) @ np.ones(cells.shape[1])
        return np.asarray(smooth + by_cell)


def average_models(models: Sequence[Logistic]) -> Logistic:
    coefficients = np.mean([model.coefficients for model in models], axis=0)
    return Logistic(coefficients, np.mean([model.effects for model in models], axis=0))


def deploy_models(models: Sequence[Logistic], encoding: Encoding) -> ModelNode:
    """Build the average of `models` on the raw columns, with the whitening folded into the coefficients."""
    mean = average_models(models)
    form = _CandidateTerms(encoding).build_form(mean.coefficients)
    whitening = encoding.whitening[: 1 + encoding.n_main, : len(form.matrix)]
    matrix = whitening @ (form.matrix + form.matrix.T) @ whitening.T / 2  # of (1, main curves)
    vector = encoding.unwhiten_weights(form.vector)
    vector[0] += matrix[0, 0]
    vector[1 : len(matrix)] += 2 * matrix[0, 1:]
    square = Quadratic((matrix + matrix.T)[1:, 1:] / 2, np.zeros(encoding.n_main))
    effects = np.split(mean.effects, encoding.cell_starts[1:])
    parts: tuple[ModelNode, ...] = (
        encoding.build_linear_node(vector),
        Mapped(encoding.inputs[: encoding.n_main], square),
        *(cells.build_node(values) for cells, values in zip(encoding.cells, effects, strict=False)),
    )
    return Sum(parts, (1.0,) * len(parts))


class _CandidateTerms:
    """Every candidate term, in the order of `Logistic.coefficients`. Each is a product of two dense inputs."""

    def __init__(self, encoding: Encoding) -> None:
        self.n_dense, self.n_paired = encoding.n_dense, min(encoding.n_main, hyperparameters.PAIRED_INPUTS)
        first, second = np.triu_indices(self.n_paired)
        self.pairs = first + 1, second + 1
        group_ends = [0, encoding.n_main, encoding.n_low_order, len(encoding.curves), encoding.n_dense - 1]
        linear_groups = np.repeat(np.arange(_SQUARE), np.diff([-1, *group_ends]))
        self.group = np.concatenate([linear_groups, np.where(first == second, _SQUARE, _PRODUCT)])

    def build_form(self, coefficients: Float64Array) -> QuadraticForm:
        vector, matrix = coefficients[: self.n_dense].copy(), np.zeros((1 + self.n_paired,) * 2)
        matrix[self.pairs] = coefficients[self.n_dense :]
        vector[0] -= np.trace(matrix)  # squares are centered
        return QuadraticForm(vector, matrix)

    def flatten_gradient(self, gradient: QuadraticForm) -> Float64Array:
        """Convert a gradient in the entries of `build_form`'s result to one in the coefficients."""
        flat = np.concatenate([gradient.vector, gradient.matrix[self.pairs]])
        flat[self.group == _SQUARE] -= gradient.vector[0]
        return flat

    def compute_design(self, chosen: NDArray[np.intp], by_input: Float32Array) -> Float32Array:
        """Compute the (terms, rows) design from (inputs, rows). A linear term is its input times the constant input."""
        first = np.concatenate([np.arange(self.n_dense), self.pairs[0]])[chosen]
        second = np.concatenate([np.zeros(self.n_dense, int), self.pairs[1]])[chosen]
        values: Float32Array = by_input[first] * by_input[second]
        values[self.group[chosen] == _SQUARE] -= 1
        return values


class _FoldState:
    """A fold's model, with its loss and derivatives on the training rows."""

    def __init__(self, terms: _CandidateTerms, encoded: EncodedRows, fold: Fold) -> None:
        self.terms, self.dense, self.rows = terms, encoded.dense, fold.rows
        self.y, self.weight = encoded.y.take(fold.rows), encoded.weight.take(fold.rows)
        self.offset = encoded.offset.take(fold.rows) + np.float32(fold.imbalance)  # cell effects are added to it
        self.cell_starts = encoded.encoding.cell_starts
        cells = encoded.cells.take(fold.rows, axis=0).T
        self.cells = np.subtract(cells, self.cell_starts[:-1, None], order="C")
        self.coefficients, self.effects = np.zeros(len(terms.group)), np.zeros(self.cell_starts[-1])
        self.update_derivatives()

    def update_derivatives(self) -> None:
        form = self.terms.build_form(self.coefficients)
        self.loss, gradient, self.row_gradients = form.compute_cross_entropy(
            self.dense, self.rows, self.y, self.weight, self.offset
        )
        self.gradient = self.terms.flatten_gradient(gradient)

    def move_to(self, active: NDArray[np.intp], hessian: Float64Array, values: Float64Array) -> Derivatives:
        """Set the `active` coefficients to `values`, and return the derivatives in them, with a fixed `hessian`."""
        if not np.array_equal(self.coefficients[active], values):
            self.coefficients[active] = values
            self.update_derivatives()
        return Derivatives(self.loss, self.gradient[active], hessian)

    def compute_curvature(self) -> Float32Array:
        return compute_row_hessians(self.row_gradients, self.y, self.weight)

    def step_cells(self) -> None:
        """Update each table's effects by one Newton step. The derivatives are then stale."""
        if not len(self.cells):
            return
        curvature, errors = self.compute_curvature().astype(float), -self.row_gradients.astype(float)
        for effects, codes in zip(np.split(self.effects, self.cell_starts[1:-1]), self.cells, strict=True):
            information = np.bincount(codes, curvature, len(effects)) + 1e-9
            estimate = effects + np.bincount(codes, errors, len(effects)) / information
            change = np.clip(_shrink_effects(estimate, information) - effects, -_MAX_CELL_STEP, _MAX_CELL_STEP)
            effects += change
            row_changes = change.take(codes)
            self.offset += row_changes
            row_changes *= curvature
            errors -= row_changes


def fit_fold(encoded: EncodedRows, fold: Fold) -> Logistic:
    terms = _CandidateTerms(encoded.encoding)
    state = _FoldState(terms, encoded, fold)
    z_scales = np.concatenate([encoded.z_scales, np.ones(len(terms.pairs[0]))])
    hessian_rows, inverse_probability = _select_hessian_rows(state)
    hessian_inputs = np.ascontiguousarray(encoded.dense.take(fold.rows[hessian_rows], axis=0).T)
    active, precision, design = np.zeros(1, np.intp), np.full(1, 1e-6), hessian_inputs[:1]
    for n_new, n_steps in hyperparameters.LOGISTIC_ROUNDS:
        raise_if_cancelled()
        if len(state.cells):
            state.step_cells()
            state.update_derivatives()
        curvature = state.compute_curvature()
        variance = (curvature.sum(dtype=float) + 1e-9) * np.where(terms.group == _SQUARE, 2, 1)
        z = state.gradient / np.sqrt(variance)
        strength = np.abs(z) + hyperparameters.ENTRY_Z * (terms.group == _MAIN)  # a main effect needs no score to enter
        strength[active] = 0
        new = np.argsort(-strength, kind="stable")[:n_new]
        new = new[strength[new] > hyperparameters.ENTRY_Z]
        active = np.concatenate([active, new])
        precision = np.concatenate([precision, 1 + 0.002 * variance[new]])
        design = np.vstack([design, terms.compute_design(new, hessian_inputs)])

        hessian = compute_gram(design.T, curvature[hessian_rows] * inverse_probability)
        if len(hessian_rows) < len(fold.rows):  # a sparse term may be zero throughout the Hessian's subsample
            hessian += np.eye(len(active)) * hessian[0, 0] * 5 / len(hessian_rows)
        inactive = np.delete(np.arange(len(z)), active)
        groups = terms.group[np.concatenate([active, inactive])]
        minimum = minimize_objective(
            partial(state.move_to, active, hessian),
            state.coefficients[active],
            precision,
            adapt_precision=partial(_estimate_precisions, z_scales[active], z[inactive], groups),
            max_steps=n_steps,
            tolerance=1.0,
        )
        state.move_to(active, hessian, minimum.coefficients)  # a failed line search leaves the state elsewhere
        precision = minimum.precision
        if minimum.converged and n_steps > 1:
            break
    state.step_cells()
    return Logistic(state.coefficients, state.effects, minimum.converged)


def _select_hessian_rows(state: _FoldState) -> tuple[NDArray[np.intp], Float64Array]:
    """Sample the training rows by leverage and weight. Return their indices and inverse inclusion probabilities."""
    weight = state.weight
    if len(rows := np.flatnonzero(weight)) <= hyperparameters.HESSIAN_ROWS:
        return rows, np.ones(len(rows))
    is_paired = np.arange(1 + state.terms.n_paired) > 0
    squared_norm = QuadraticForm(np.zeros(0), np.diag(is_paired.astype(float))).compute_values(state.dense, state.rows)
    leverage = weight * squared_norm**2
    importance = (leverage / (leverage.sum() + 1e-9) + weight / weight.sum()) / 2
    probability = np.minimum(1, importance * hyperparameters.HESSIAN_ROWS)
    sampled_rows = np.flatnonzero(np.random.default_rng(0).random(len(weight)) < probability)
    return sampled_rows, 1 / probability[sampled_rows]


def _shrink_effects(estimate: Float64Array, information: Float64Array) -> Float64Array:
    """Shrink a table's estimated effects towards their mean, so that an empty cell gets the mean effect."""
    inverse_error = np.sqrt(information)
    mean_effect = estimate @ inverse_error / inverse_error.sum()
    z = (estimate - mean_effect) * inverse_error
    shrinkage = compute_shrinkage(z, np.zeros(len(z), np.intp), information / information.mean())
    return np.asarray(mean_effect + shrinkage * (estimate - mean_effect))


def compute_shrinkage(
    z: Float64Array, group: NDArray[np.intp], information: Float64Array | float = 1.0
) -> Float64Array:
    """Compute each coefficient's posterior mean as a fraction of its unshrunk estimate, from its z-score.

    Each group's prior is a mixture of zero-mean normals, fitted to that group's z-scores, as in Stephens's adaptive
    shrinkage (Biostatistics 18, 2017). So pure noise shrinks to nearly zero, while a few strong terms among many
    null ones are preserved. `information` is each estimate's precision, relative to a typical one.
    """
    signal = _PRIOR_VARIANCES[:, None] * information  # (components, coefficients)
    log_likelihood = -0.5 * (z**2 / (1 + signal) + np.log1p(signal))
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=0))
    membership = np.equal.outer(np.arange(group.max() + 1), group).astype(float)
    counts = np.ones((len(membership), len(_PRIOR_VARIANCES)))  # each group's unnormalized mixture weights
    for _ in range(_EM_STEPS):
        inverse_marginal = membership / (counts @ likelihood)
        counts = counts * (inverse_marginal @ likelihood.T) + _PSEUDO_COUNTS
    posterior = likelihood * counts.T.take(group, axis=1)
    return np.asarray(np.sum(posterior * signal / (1 + signal), axis=0) / posterior.sum(axis=0))


def _estimate_precisions(
    z_scales: Float64Array, inactive_z: Float64Array, group: NDArray[np.intp], minimum: Minimum, step: int
) -> Float64Array | None:
    """Compute the ridge penalty that gives each term its empirical Bayes shrinkage factor.

    A term's z-score is adjusted for the other terms. `inactive_z` holds the z-scores of the terms outside the model,
    which inform each group's fraction of nonzero effects.
    """
    if step:
        return None
    precision, hessian = minimum.precision, minimum.derivatives.hessian
    linear_term = hessian @ minimum.coefficients - minimum.derivatives.gradient
    for _ in range(2):
        covariance = np.linalg.inv(hessian + np.diag(precision))
        information = np.maximum(1 / covariance.diagonal() - precision, 1e-9)
        z = z_scales * (covariance @ linear_term) / covariance.diagonal() / np.sqrt(information)
        shrinkage = compute_shrinkage(np.concatenate([z, inactive_z]), group)[: len(z)].clip(1e-4, 1 - 1e-4)
        new_precision = np.maximum(information * (1 / shrinkage - 1), _MIN_PRECISION)
        precision = precision**0.3 * new_precision**0.7  # damped, or correlated terms would all shrink at once
        precision[0] = minimum.precision[0]
    return precision
