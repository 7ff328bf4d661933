"""Raking: the ratio exp(a number for each category + a slope for each mean) that gives the source its margins.

`CalibrationSolver` solves the raking equations in time linear in the rows and in the categories.

A category with the target fraction p has the term t = [the row is in it] - p, and a mean m has t = (x - m) / scale.
Both are 0 in a row where the column is missing. With T the matrix of terms, the weights w = prior * exp(T c) meet the
margins where T' w = 0. That is the minimum of sum(w), whose Hessian is T' diag(w) T.

T = X C, where X holds indicators and standardized columns, and C centers each margin's coefficients. MINRES finds the
Newton steps from products with the Hessian alone, so with many categories X is sparse and X' diag(w) X is not formed.
That is why this does not use the driver in `newton`, which factorizes a dense Hessian.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, minres

from steelyard.data.counts import SUM_TOLERANCE, describe_value
from steelyard.data.schema import Feature
from steelyard.data.targets import CategoricalMargin, Margins
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.losses import TiltedRows, TiltTerm
from steelyard.kernels.weights import summarize
from steelyard.learners.exact.axes import ZERO_RATIO_LOG, build_axis
from steelyard.learners.exact.solution import ExactSolution, format_list, format_percent
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import Curve, Grid, Mapped, ModelNode, Network, Sum

_MIN_FRACTION = 1e-9  # a smaller one is floating-point error
_MAX_REMAINDER_RATIO = 5  # between a small remainder and the source's unlisted fraction, if it belongs to them
_MAX_RESIDUAL = 1e-5  # of a fraction, or of a mean in standard deviations
_MIN_FREE_FRACTION = 0.1  # of the effective rows, that count as degrees of freedom however many terms there are
_MIN_LISTED_RESIDUAL = 0.1  # relative to the largest; an error does not name the margins that are missed by less


type MatrixProduct = Callable[[Float64Array], Float64Array]
"""Multiplies a vector by a matrix."""

_SPARSE_COLUMN_COST = 1_000  # a column of the sparse matrix takes as long as this many entries of a dense Hessian
_MAX_STEPS = 100
_MAX_HALVINGS = 20
_MAX_LINEAR_ITERATIONS = 200
_MAX_STEP_LENGTH = 3.0  # of a coefficient, in a direction with no curvature
_MAX_COEFFICIENT = 40.0  # a factor of 2e17 for a category, or per standard deviation: the margins are infeasible
_MAX_CHORD_STEP = 0.003  # of a coefficient; a shorter step barely changes the Hessian, which is then reused
_RIDGE = 1e-12  # for terms that depend on each other, such as all the categories of a column
_TOLERANCE = 1e-8  # of the scaled gradient


class _FractionConstraint:
    """The margin of a column's values. Its groups are each listed value, the unlisted ones, and the missing ones."""

    def __init__(
        self,
        index: int,
        feature: Feature,
        column: FloatArray,
        weight: FloatArray,
        margin: CategoricalMargin,
        decimal_mark: str | None,
    ) -> None:
        name = feature.name
        axis = build_axis(feature, column, margin.table, decimal_mark)
        values, is_known = margin.table.get_raw_values(name), axis.bins >= 0
        if len(np.unique(axis.bins[is_known])) < np.count_nonzero(is_known):
            raise ValueError(f"the margin of {name!r} lists a value twice: {values.tolist()}")
        unlisted_group, missing_group = len(values), len(values) + 1
        group_by_bin = np.r_[np.full(axis.size - 1, unlisted_group), missing_group]
        group_by_bin[axis.bins[is_known]] = np.flatnonzero(is_known)
        bins = axis.find_bins(column).astype(np.intp)  # bincount and take would each convert them
        source_fractions = np.bincount(group_by_bin, np.bincount(bins, weight, axis.size), missing_group + 1)
        source_fractions /= weight.sum()
        unlisted_fraction, self.missing_fraction = np.abs(source_fractions[unlisted_group:])

        remainder = 1 - float(margin.fractions.sum())
        is_rounding = remainder <= max(margin.rounding_error, _MIN_FRACTION if unlisted_fraction else SUM_TOLERANCE)
        is_unlisted = unlisted_fraction / _MAX_REMAINDER_RATIO < remainder < unlisted_fraction * _MAX_REMAINDER_RATIO
        if is_rounding and not is_unlisted:
            remainder = 0
        fractions = np.r_[margin.fractions, remainder] / (margin.fractions.sum() + remainder)
        groups = np.flatnonzero(fractions > _MIN_FRACTION)
        labels = [*(describe_value(name, value) for value in values), f"the values of {name} that are not listed"]
        if len(absent := groups[source_fractions[groups] <= 0]):
            known = f"; it has: {format_list(feature.labels, feature.n_codes)}" if feature.n_codes else ""
            items = (f"{labels[group]} ({format_percent(fractions[group])} of the target)" for group in absent)
            raise ValueError(
                f"the source has no weight at {format_list(items, len(absent))}{known}. "
                "Check the spelling, or merge values"
            )
        self.findings = {}
        if unlisted_fraction and not remainder:
            pairs = zip(feature.labels, group_by_bin, strict=False)
            unlisted = [label for label, group in pairs if group == unlisted_group]
            suffix = f": {format_list(unlisted, len(unlisted))}" if unlisted else ""
            message = f"{format_percent(unlisted_fraction)} of the source has no listed value of {name}"
            self.findings[f"{message}, and gets weight 0{suffix}."] = unlisted_fraction

        self.terms = [TiltTerm(index, float(level)) for level in range(len(groups))]
        self.fractions, self.labels = fractions[groups], [labels[group] for group in groups]
        self._has_term = np.isin(group_by_bin, groups)
        self._level_by_bin = np.searchsorted(groups, group_by_bin)
        self.column: FloatArray = np.where(self._has_term, self._level_by_bin, np.nan).astype(np.float32).take(bins)
        log_factors = np.where(self._has_term | (group_by_bin == missing_group), 0, ZERO_RATIO_LOG)
        self._grid = Grid((index,), (axis.cuts,), log_factors)
        self.is_excluded = (log_factors < 0).take(bins) if np.isnan(self.column).any() else np.False_
        """For each row, whether the margin gives it weight 0."""

    def build_part(self, coefficients: Float64Array) -> ModelNode:
        values = np.where(self._has_term, coefficients.take(self._level_by_bin, mode="clip"), self._grid.values)
        return replace(self._grid, values=values)


class _MeanConstraint:
    """The mean of a column. Its one term is the column, centered on that mean and in standard deviations."""

    is_excluded = np.False_
    fractions = np.zeros(1)

    def __init__(self, index: int, feature: Feature, column: FloatArray, weight: FloatArray, mean: float) -> None:
        if feature.is_text:
            raise TypeError(
                f"the margin of {feature.name!r} must be fractions by value, since it holds text; got {mean}"
            )
        # A categorical column of numbers is encoded by position, so its curve maps positions to the numbers.
        values = np.array(feature.categories or (feature.low, feature.high), float)
        knots = np.arange(len(values), dtype=float) if feature.categories else np.unique(values)
        if not (values[0] < mean < values[-1] or values[0] == mean == values[-1]):
            raise ValueError(
                f"no weights can give {feature.name!r} a mean of {mean:g}, since the source's values range from "
                f"{values[0]:g} to {values[-1]:g}"
            )
        values = values[: len(knots)]
        self.column: FloatArray = (
            np.interp(column, knots, values) if feature.categories or feature.has_infinite else column
        )
        scale = float((np.nanstd if feature.has_missing else np.std)(self.column, dtype=float)) or 1.0
        self.missing_fraction = abs(float(weight[np.isnan(column)].sum() / weight.sum())) if feature.has_missing else 0
        self.terms, self.labels = [TiltTerm(index, None, mean, scale)], [f"the mean of {feature.name}"]
        self.findings: dict[str, float] = {}
        self._curve = Curve(index, knots, (values - mean) / scale, 0.0)

    def build_part(self, coefficients: Float64Array) -> ModelNode:
        return Mapped((self._curve,), Network((coefficients[:, None],), (np.zeros(1),)))


class Raking:
    """The source's rows and the target's margins as a calibration problem."""

    def __init__(
        self,
        features: Sequence[Feature],
        columns: Sequence[FloatArray],
        weight: FloatArray,
        target: Margins,
        n_jobs: int | None,
    ) -> None:
        self.total = target.total
        self._columns, self._source_total = columns, float(weight.sum())
        self._constraints: list[_FractionConstraint | _MeanConstraint] = []
        self._findings: dict[str, float] = {}
        prior = weight
        for index, (feature, column) in enumerate(zip(features, columns, strict=True)):
            margin = target.margins[feature.name]
            constraint = (
                _FractionConstraint(index, feature, column, weight, margin, target.decimal_mark)
                if isinstance(margin, CategoricalMargin)
                else _MeanConstraint(index, feature, column, weight, margin)
            )
            self._constraints.append(constraint)
            self._findings |= constraint.findings
            if constraint.missing_fraction:
                message = f"{format_percent(constraint.missing_fraction)} of the source has {feature.name} missing"
                self._findings[f"{message}, and is left out of that margin, which holds among the other rows."] = 0
            if constraint.is_excluded.any():
                prior = np.where(constraint.is_excluded, 0, prior)
        terms = [term for constraint in self._constraints for term in constraint.terms]
        self._rows = TiltedRows([constraint.column for constraint in self._constraints], terms, prior, n_jobs=n_jobs)
        self._calibration = CalibrationSolver(self._rows, [constraint.fractions for constraint in self._constraints])

    def solve_ratio(self) -> ExactSolution:
        """Return the ratio that matches every margin, or raise `ValueError` if they are infeasible."""
        if not self._rows.prior.sum() > 0:
            raise ValueError("the source has no row whose values are all listed in the margins")
        coefficients, total, residuals = self._calibration.solve_coefficients()
        pairs = zip(self._constraints, coefficients, strict=True)
        parts = tuple(constraint.build_part(values) for constraint, values in pairs)
        log_ratio = Sum(parts, (1.0,) * len(parts), float(np.log(self._source_total / total)), ZERO_RATIO_LOG)
        if any(constraint.missing_fraction for constraint in self._constraints):
            # Infeasible margins can drive all the weight into rows with missing values, where no term is missed.
            weight = np.abs(self._rows.prior) * np.exp(
                evaluate_logits(log_ratio, self._columns, n_jobs=self._rows.n_jobs)
            )
            observed = np.array([np.average(~np.isnan(column), weights=weight) for column in self._rows.columns])
            residuals /= observed.clip(1e-300)[[term.column for term in self._rows.terms]]
        if not residuals.max() < _MAX_RESIDUAL:
            labels = [label for constraint in self._constraints for label in constraint.labels]
            missed_count = int(np.count_nonzero(residuals >= _MIN_LISTED_RESIDUAL * residuals.max()))
            missed = (labels[term] for term in np.argsort(-residuals)[:missed_count])
            cause = "lacks, or whose weights cancel" if self._rows.is_signed else "lacks"
            raise ValueError(
                f"no weights meet all the margins at once. These are missed: {format_list(missed, missed_count)}. "
                f"They contradict each other, or need combinations of values that the source {cause}"
            )
        return ExactSolution(log_ratio, "raking", self._findings)

    def compute_residuals(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        """Return the residuals of a regression of `y` on the margins' terms, scaled up for its degrees of freedom."""
        residuals = self._calibration.compute_residuals(y, weight)
        parameter_count = 1 + sum(len(margin.terms) - margin.fractions.any() for margin in self._constraints)
        free_fraction = 1 - parameter_count / summarize(weight).ess
        return np.asarray(residuals / np.sqrt(max(free_fraction, _MIN_FREE_FRACTION)))


@dataclass(frozen=True, eq=False)
class _Iterate:
    coefficients: Float64Array
    total: float
    """The sum of the weights, by which `gradient` and `gram` are divided."""
    gradient: Float64Array
    gram: MatrixProduct
    """X' diag(w) X."""


class CalibrationSolver:
    """Solves for the coefficients of all margins at once.

    Each column of `rows` is one margin, with the terms for the levels 0, 1, ..., or with one term for its mean.
    `fractions` has the targets of each column's terms, and 0 for a mean.
    """

    def __init__(self, rows: TiltedRows, fractions: Sequence[Float64Array]) -> None:
        self._rows = rows
        self._is_sparse = len(rows.terms) ** 2 > _SPARSE_COLUMN_COST * len(rows.columns)
        self._starts = np.cumsum([0, *map(len, fractions[:-1])], dtype=np.int32)
        self._column_indices = np.array([term.column for term in rows.terms])
        self._fractions = np.concatenate(fractions)
        self._curvature = np.where(self._fractions > 0, self._fractions, 1)
        """Approximately the diagonal of the Hessian at the solution."""

    def solve_coefficients(self) -> tuple[list[Float64Array], float, Float64Array]:
        """Return each column's centered coefficients, the sum of the weights, and each term's residual."""
        current = self._evaluate_iterate(np.zeros(len(self._curvature)))
        for _ in range(_MAX_STEPS):
            norm = self._compute_norm(current.gradient)
            if norm < _TOLERANCE or np.abs(current.coefficients).max() > _MAX_COEFFICIENT:
                break
            # The damping vanishes with the gradient, so the last steps are undamped Newton steps.
            damping = np.abs(current.gradient) / _MAX_STEP_LENGTH
            rtol = np.clip(norm, 1e-4, 0.03) if self._is_sparse else _TOLERANCE
            step = self._solve_linear(current.gram, -current.gradient, damping, rtol)
            gram = current.gram if np.abs(step).max() < _MAX_CHORD_STEP else None
            for halving in range(_MAX_HALVINGS):
                trial = self._evaluate_iterate(current.coefficients + step / 2**halving, gram)
                # With negative weights the solution can be a saddle point, but it still minimizes the gradient's norm.
                is_lower = trial.total < current.total and not self._rows.is_signed
                if trial.total > 0 and (is_lower or self._compute_norm(trial.gradient) < norm):
                    current = trial
                    break
            else:
                break
        centered = self._center_coefficients(current.coefficients)
        return np.split(centered, self._starts[1:]), current.total, np.abs(current.gradient)

    def compute_residuals(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        """Return the residuals of a weighted regression of `y` on the terms, whose weighted means are 0."""
        weight = weight / weight.sum()
        centered = y - np.average(y, weights=weight)
        covariances = self._center_sums((weight * centered) @ self._design)
        slopes = self._solve_linear(self._build_gram(weight), covariances, 0.0, _TOLERANCE)
        residuals = centered - self._design @ self._center_coefficients(slopes)
        return np.asarray(residuals - np.average(residuals, weights=weight))

    @cached_property
    def _design(self) -> csr_array:
        """X, with one entry for each row and margin."""
        shape = len(self._rows.prior), len(self._rows.columns)
        indices, values = np.empty(shape, np.int32), np.empty(shape)
        for index, (column, start) in enumerate(zip(self._rows.columns, self._starts.tolist(), strict=True)):
            term = self._rows.terms[start]
            is_mean = term.level is None
            indices[:, index] = start if is_mean else start + np.fmax(column, 0)
            values[:, index] = np.nan_to_num((column - term.center) / term.scale) if is_mean else ~np.isnan(column)
        row_starts = np.arange(0, values.size + 1, shape[1], dtype=np.min_scalar_type(-values.size - 1))
        return csr_array((values.ravel(), indices.ravel(), row_starts), (shape[0], len(self._curvature)))

    def _build_gram(self, weight: Float64Array) -> MatrixProduct:
        return lambda x: (weight * (self._design @ x)) @ self._design

    @np.errstate(all="ignore")  # an overflow gives NaN, which the line search rejects
    def _evaluate_iterate(self, coefficients: Float64Array, gram: MatrixProduct | None = None) -> _Iterate:
        """Given a `gram`, the dense pass skips the Hessian, which is most of its cost."""
        centered = self._center_coefficients(coefficients)
        if self._is_sparse:
            weight = self._rows.prior * np.exp(self._design @ centered)
            total = weight.sum()
            term_sums, gram = weight @ self._design, self._build_gram(weight / total)
        else:
            sums = self._rows.compute_sums(np.r_[0, centered], diagonal=gram is not None)
            total = sums.gradient[0]
            term_sums, gram = sums.gradient[1:], gram or (sums.hessian[1:, 1:] / total).dot
        return _Iterate(coefficients, float(total), self._center_sums(term_sums) / total, gram)

    def _solve_linear(
        self, gram: MatrixProduct, rhs: Float64Array, damping: Float64Array | float, rtol: float
    ) -> Float64Array:
        """Solve (C' gram C + diag(damping)) x = rhs."""
        diagonal = damping + _RIDGE * self._curvature

        def multiply_hessian(x: Float64Array) -> Float64Array:
            return self._center_sums(gram(self._center_coefficients(x))) + diagonal * x

        hessian = LinearOperator((len(rhs), len(rhs)), multiply_hessian, dtype=np.float64)
        preconditioner = diags_array(1 / self._curvature)
        solution, _ = minres(hessian, rhs, rtol=rtol, maxiter=_MAX_LINEAR_ITERATIONS, M=preconditioner)
        return np.asarray(solution)

    def _center_coefficients(self, coefficients: Float64Array) -> Float64Array:
        """Return C coefficients."""
        means: Float64Array = np.add.reduceat(self._fractions * coefficients, self._starts)[self._column_indices]
        return coefficients - means

    def _center_sums(self, sums: Float64Array) -> Float64Array:
        """Return C' sums."""
        totals: Float64Array = np.add.reduceat(sums, self._starts)[self._column_indices]
        return sums - self._fractions * totals

    def _compute_norm(self, gradient: Float64Array) -> float:
        return float(np.sqrt(np.sum(gradient**2 / self._curvature)))
