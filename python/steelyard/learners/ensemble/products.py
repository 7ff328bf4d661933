"""The product learner: a sparse logistic model whose terms are products of univariate functions.

Terms grow by one factor per round, as in Friedman's multivariate adaptive regression splines (1991). The best
candidates of a scan join the Newton system, where stepwise selection retains those whose gain exceeds their
penalty.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import dger

from steelyard._support.jobs import raise_if_cancelled
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.losses import Derivatives, compute_cross_entropy, compute_row_hessians
from steelyard.kernels.products import ProductTerm, ProductTermKernel
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.encoding import EncodedRows, Encoding, RowIndices
from steelyard.learners.ensemble.factors import ColumnBasis, compute_penalty, rank_candidates
from steelyard.learners.ensemble.rows import Fold
from steelyard.learners.newton import minimize_objective
from steelyard.model.nodes import Curves, Mapped, ModelNode, Polynomial

_MAX_MOVES = 300  # per stepwise selection, which typically ends after a few dozen


@dataclass(frozen=True, eq=False)
class ProductModel:
    functions: Sequence[ColumnBasis]
    terms: dict[ProductTerm, float]
    """Each term's coefficient in the logit."""
    converged: bool = True

    def compute_logits(self, encoded: EncodedRows, rows: RowIndices) -> FloatArray:
        return _compute_logits(self.functions, self.terms, encoded.get_bins(rows))


def deploy_models(models: Sequence[ProductModel], encoding: Encoding) -> ModelNode:
    """Build the average of `models` on the raw columns."""
    total: dict[ProductTerm, float] = defaultdict(float)
    for model in models:
        for term, coefficient in model.terms.items():
            total[term] += coefficient / len(models)
    used = sorted({factor for term in total for factor in term})
    columns = sorted({column for column, _ in used})
    curves = [models[0].functions[column].build_curve(columns.index(column), index) for column, index in used]
    factor_indices = np.full((len(total), max(1, *map(len, total))), -1, np.int32)
    for row, term in zip(factor_indices, total, strict=True):
        row[: len(term)] = [used.index(factor) for factor in term]
    polynomial = Polynomial(factor_indices, np.array(list(total.values())), Curves.from_curves(curves))
    return Mapped(tuple(encoding.binned[column][1] for column in columns), polynomial) if columns else polynomial


def fit_fold(functions: Sequence[ColumnBasis], encoded: EncodedRows, fold: Fold) -> ProductModel:
    rows = fold.take_rows(hyperparameters.MAX_FOLD_ROWS)
    bins = encoded.get_bins(rows)
    per_row = np.array([values.take(rows) for values in (encoded.y, encoded.weight, encoded.offset)])
    per_row[2] += fold.imbalance
    model: dict[ProductTerm, float] = {(): 0.0}
    columns, logit = list(range(len(functions))), np.empty(0, np.float32)
    for step, row_count in enumerate(_list_round_sizes(len(rows))):
        raise_if_cancelled()
        if len(logit) != row_count:
            logit = _compute_logits(functions, model, bins[:row_count])
        current = _Round(functions, bins[:row_count], per_row[:, :row_count], logit)
        curvature = _subsample_curvature(current.curvature)
        ranked = rank_candidates(
            functions, model, columns, current.bins, current.row_gradients, curvature, pairs=step > 0
        )
        best = list(islice(ranked, hyperparameters.NEW_PRODUCTS))
        model, gain = current.refit_terms(model, [*model, *sorted(best)])
        if step == 0 and len(columns) > hyperparameters.MAX_PRODUCT_COLUMNS:
            # Wide tables have too many pairs, so retain the columns with the largest main effects.
            by_effect = [column for term in (*model, *best, *ranked) for column, _ in term]
            columns = list(dict.fromkeys(by_effect + columns))[: hyperparameters.MAX_PRODUCT_COLUMNS]
        if step > 0 and row_count == len(rows) and gain < hyperparameters.ROUND_GAIN:
            break
    return ProductModel(functions, model)


def _list_round_sizes(row_count: int) -> list[int]:
    sizes = [int(fraction * row_count) for fraction in hyperparameters.EARLY_FRACTIONS]
    early = [size for size in sizes if size >= hyperparameters.EARLY_ROWS]
    return early + [row_count] * max(hyperparameters.FULL_ROUNDS, hyperparameters.ROUNDS - len(early))


def _compute_logits(
    functions: Sequence[ColumnBasis], model: dict[ProductTerm, float], bins: NDArray[np.uint8]
) -> Float32Array:
    return ProductTermKernel(functions, model).combine_terms(bins, np.array(list(model.values())))


def _subsample_curvature(curvature: Float32Array) -> Float32Array:
    """Return the curvature of as many leading rows as a scan needs, scaled to the total of all rows.

    The Hessian cannot use this subsample: selection would favor the terms whose norm it underestimates.
    """
    total = curvature.sum(dtype=float)
    effective_fraction = total**2 / np.square(curvature, dtype=float).sum() / len(curvature)
    row_count = max(
        hyperparameters.CURVATURE_ROWS / effective_fraction, hyperparameters.CURVATURE_FRACTION * len(curvature)
    )
    subsample = curvature[: int(row_count)]
    return np.asarray(subsample * np.float32(total / subsample.sum(dtype=float)))


class _Round:
    """The rows of one round, with the loss and its derivatives at the round's initial model."""

    def __init__(
        self, functions: Sequence[ColumnBasis], bins: NDArray[np.uint8], per_row: Float32Array, logit: Float32Array
    ) -> None:
        self.functions, self.bins, self.logit = functions, bins, logit
        self.y, self.weight, self.offset = per_row
        self.loss, self.row_gradients = compute_cross_entropy(logit + self.offset, self.y, self.weight)
        self.curvature = compute_row_hessians(self.row_gradients, self.y, self.weight)

    def refit_terms(
        self, model: dict[ProductTerm, float], terms: list[ProductTerm]
    ) -> tuple[dict[ProductTerm, float], float]:
        """Select and refit a subset of `terms`, and return the new model and its chi-square gain.

        `terms` must start with those of `model`. `self.logit` is updated in place.
        """
        information, gradient, variance_inflation = self._compute_quadratic(terms)
        old = np.zeros(len(terms))
        old[: len(model)] = list(model.values())
        penalty = variance_inflation * [compute_penalty(self.functions, term) for term in terms]
        ridge = hyperparameters.TERM_RIDGE + 1e-5 * information.diagonal()  # the relative accuracy of float32 sums
        penalty[0], ridge[0] = -np.inf, 1e-6
        linear = information @ old - gradient
        chosen, gain = select_terms(information + np.diag(ridge), linear, penalty, len(model))

        # Start from the old model's projection onto the selected terms, under the quadratic approximation.
        hessian, terms = information[np.ix_(chosen, chosen)], [terms[index] for index in chosen]
        right_sides = np.column_stack([information @ old, linear])[chosen]
        start, unshrunk = np.linalg.solve(hessian + np.diag(ridge[chosen]), right_sides).T
        move = np.bincount(chosen, start, len(old)) - old
        predicted_loss = self.loss + move @ (gradient + information @ move / 2)
        error_margin = len(terms)
        at_start = Derivatives(predicted_loss + error_margin, (gradient + information @ move)[chosen], hessian)
        shrinkage = hyperparameters.TERM_SHRINKAGE * np.maximum(penalty[chosen], 0) / (unshrunk**2 + 1e-12)
        evaluate = partial(self._evaluate_trial, ProductTermKernel(self.functions, terms), at_start)
        minimum = minimize_objective(
            evaluate, start, ridge[chosen] + shrinkage, start_derivatives=at_start, max_steps=1, tolerance=0
        )
        return dict(zip(terms, minimum.coefficients.tolist(), strict=True)), gain

    def _compute_quadratic(self, terms: list[ProductTerm]) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Compute the Hessian, the gradient, and each term's variance inflation due to unequal row weights."""
        gradient, hessian, variance = ProductTermKernel(self.functions, terms).compute_derivatives(
            self.bins, self.row_gradients, self.curvature, with_variance=bool(np.ptp(self.weight) > 0)
        )
        return hessian, gradient, np.maximum(1, variance / (hessian.diagonal() + 1e-9))

    def _evaluate_trial(
        self, kernel: ProductTermKernel, at_start: Derivatives, coefficients: Float64Array
    ) -> Derivatives:
        """Compute the loss at `coefficients`. A round takes one Newton step, which needs no later derivatives."""
        self.logit[:] = kernel.combine_terms(self.bins, coefficients)
        loss, _ = compute_cross_entropy(self.logit + self.offset, self.y, self.weight)
        return replace(at_start, loss=loss)


def select_terms(
    information: Float64Array, linear: Float64Array, penalty: Float64Array, n_in: int
) -> tuple[NDArray[np.intp], float]:
    """Run stepwise selection from the first `n_in` terms, and return the selected indices and the total gain.

    The log likelihood is linear'c - c'(information)c / 2, and a term's net gain is its chi-square minus its
    `penalty`. Each iteration adds or drops the term that gains most, by one step of the sweep operator.
    """
    table = np.zeros((len(linear) + 1,) * 2)
    table[:-1, :-1] = information
    table[-1, :-1] = table[:-1, -1] = linear
    chosen = np.zeros(len(linear), bool)

    def sweep_term(term: int) -> None:
        row, pivot = table[term].copy(), table[term, term]
        dger(-1 / pivot, row, row, a=table.T, overwrite_a=True)
        table[term] = table[:, term] = row / abs(pivot)
        table[term, term] = -1 / pivot
        chosen[term] ^= True

    for term in range(n_in):
        sweep_term(term)
    total = 0.0
    for _ in range(_MAX_MOVES):
        net_gain = table[-1, :-1] ** 2 / np.abs(np.diag(table)[:-1]) - penalty
        gains = np.where(chosen, -net_gain, net_gain)
        if gains.max() <= 0:
            break
        total += gains.max()
        sweep_term(int(gains.argmax()))
    return np.flatnonzero(chosen), total
