"""Weighted least squares."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from math import inf
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from steelyard.data.columns import is_series, to_numeric_column
from steelyard.data.names import Name
from steelyard.data.table import Rows, Table, get_column_names, require_same_index
from steelyard.exceptions import RankWarning
from steelyard.kernels.arrays import Columns, Float64Array, get_shape, iter_row_blocks, take_rows, to_float_array
from steelyard.kernels.least_squares import Factorization, compute_standard_errors, solve_least_squares

_MAX_LISTED_NAMES = 20  # limits a warning to one or two lines


class RegressionInputs(NamedTuple):
    """The arguments of `wls` as numeric columns."""

    features: Columns
    names: tuple[Name, ...]
    has_column_names: bool
    """False if X is an array, in which case `names` are column indices."""
    responses: Columns
    has_response_axis: bool
    weights: Columns | None
    has_weight_axis: bool


@dataclass(frozen=True, eq=False)
class CoefficientIntervals:
    """The result of `LeastSquaresFit.intervals`.

    Attributes
    ----------
    coef, intercept
        The shapes are those of the fit, with an extra last axis for the lower and the upper limit.
    """

    coef: Float64Array
    intercept: Float64Array


@dataclass(frozen=True, eq=False)
class LeastSquaresFit:
    """The result of `wls`.

    A 2-D `y` adds a last axis to each array, and a batch of weights adds a first axis.

    Attributes
    ----------
    coef
        The coefficients, of shape (features,).
    intercept
        The intercept, or 0 if none was fitted.
    stderr, intercept_stderr
        Their standard errors, or None if the fit had `stderr=False`.
    feature_names
        The names of the features, or None if X was an array.
    """

    coef: Float64Array
    intercept: Any
    stderr: Float64Array | None
    intercept_stderr: Any
    feature_names: tuple[Name, ...] | None
    _feature_axis: int = field(repr=False)
    _degrees_of_freedom: tuple[Any, Any] = field(repr=False)

    def intervals(self, level: float = 0.95) -> CoefficientIntervals:
        """Compute confidence intervals from Student's t distribution.

        They are wider where a few rows of large weight dominate a standard error. The fit must have standard errors.

        Parameters
        ----------
        level
            The confidence level, between 0 and 1.

        Returns
        -------
        CoefficientIntervals
            The lower and upper limits of `coef` and of `intercept`.
        """
        from scipy.special import stdtrit

        if self.stderr is None:
            raise ValueError("intervals need standard errors; fit with stderr=True")
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, got {level!r}")

        def compute_limits(
            estimate: Float64Array, error: Float64Array, degrees_of_freedom: Float64Array
        ) -> Float64Array:
            half_width = error * stdtrit(degrees_of_freedom, (1 + level) / 2)
            return np.stack([estimate - half_width, estimate + half_width], axis=-1)

        coef_dof, intercept_dof = self._degrees_of_freedom
        return CoefficientIntervals(
            compute_limits(self.coef, self.stderr, coef_dof),
            compute_limits(self.intercept, self.intercept_stderr, intercept_dof),
        )

    def predict(self, X: Rows) -> Float64Array:
        """Compute the fitted values.

        Parameters
        ----------
        X
            The features. Columns are matched by name if both X and the fit have names, and otherwise by position.

        Returns
        -------
        numpy.ndarray
            The shape of `coef`, with rows in place of features.
        """
        table = Table(X, "X")
        coef = np.moveaxis(self.coef, self._feature_axis, 0)
        names = table.names if self.feature_names is None or table.is_positional else self.feature_names
        if len(names) != len(coef):
            raise ValueError(f"X must have {len(coef)} columns as in the fit, got {len(names)}")
        features = _read_features(table, names)
        intercepts = np.ravel(self.intercept)
        slopes = np.ascontiguousarray(coef).reshape(len(coef), len(intercepts))
        predictions = np.empty((table.n_rows, len(intercepts)))
        for rows in iter_row_blocks(table.n_rows, len(names)):
            np.matmul(take_rows(features, rows), slopes, out=predictions[rows])
            predictions[rows] += intercepts
        return np.moveaxis(predictions.reshape(table.n_rows, *coef.shape[1:]), 0, self._feature_axis)


def wls(
    X: Rows,
    y: Any,
    weights: Any = None,
    *,
    intercept: bool = True,
    ridge: float = 0.0,
    stderr: bool | Literal["sandwich", "classical"] = False,
    n_jobs: int | None = None,
) -> LeastSquaresFit:
    """Minimize sum w (y - intercept - X coef)^2 + ridge |coef|^2, without copying float32 or float64 input.

    Ill-conditioned input is detected and solved in double-double arithmetic. Linearly dependent columns give the
    solution of minimum |coef| and a `RankWarning`.

    Parameters
    ----------
    X
        An array, a dict of arrays, or a pandas, Polars or Arrow table.
    y
        An array of shape (rows,) or (rows, responses), or names of columns of X.
    weights
        An array of shape (rows,), or a column name. A batch of shape (rows, vectors) or (vectors, rows), or a list of
        names, gives one fit per vector. Weights may be negative if X'WX is positive definite. Rows of weight zero are
        ignored.
    intercept
        Whether to fit an intercept. It is never penalized.
    ridge
        The penalty, in units of weight, like `alpha` of scikit-learn's `Ridge`.
    stderr
        True or "sandwich" gives HC3 standard errors, which are valid for importance weights. "classical" is valid only
        if the weights are inverse variances.
    n_jobs
        The number of threads, which does not affect the solution.

    Returns
    -------
    LeastSquaresFit
        The `coef` and `intercept`, and their standard errors if requested.

    Examples
    --------
    >>> import steelyard as sy
    >>> fit = sy.wls({"x": [0, 1, 2, 3], "y": [1, 3, 5, 100]}, "y", weights=[1, 2, 1, 0])
    >>> fit.coef.round(6).tolist(), fit.predict({"x": [10]}).round(6).tolist()
    ([2.0], [21.0])
    """
    check_wls_options(intercept, ridge)
    if stderr not in (False, True, "sandwich", "classical"):
        raise ValueError(f"stderr must be False, True, 'sandwich' or 'classical', got {stderr!r}")
    inputs = read_regression_inputs(X, y, weights)
    try:
        solutions, factorizations = solve_least_squares(
            inputs.features,
            inputs.responses,
            inputs.weights,
            intercept=intercept,
            ridge=ridge,
            with_inverse=bool(stderr),
            n_jobs=n_jobs,
        )
    except OverflowError:
        raise make_nonfinite_error(inputs) from None
    _warn_if_rank_deficient(inputs, factorizations, intercept)

    vectors = slice(None) if inputs.has_weight_axis else 0
    responses = slice(None) if inputs.has_response_axis else 0

    def split_intercept(values: Float64Array) -> tuple[Any, Any]:
        """Split an array of shape (weight vectors, 1 + features, responses), and drop the axes that inputs lack."""
        return values[vectors, 1:, responses], values[vectors, 0, responses]

    errors = degrees_of_freedom = (None, None)
    if stderr:
        by_vector = [
            _compute_standard_errors(inputs, vector, factorization, stderr == "classical", n_jobs)
            for (_, vector), factorization in factorizations.items()
        ]
        errors, degrees_of_freedom = map(split_intercept, np.stack(by_vector, axis=1))
    names = inputs.names if inputs.has_column_names else None
    feature_axis = int(inputs.has_weight_axis)
    return LeastSquaresFit(*split_intercept(solutions[0]), *errors, names, feature_axis, degrees_of_freedom)


def check_wls_options(intercept: bool, ridge: float) -> None:
    """Validate the `intercept` and `ridge` arguments of `wls`."""
    if intercept not in (True, False):
        raise TypeError(f"intercept must be True or False, got {intercept!r}")
    if not isinstance(ridge, Real) or not 0 <= float(ridge) < inf:
        raise ValueError(f"ridge must be a finite number, zero or more, got {ridge!r}")


def _compute_standard_errors(
    inputs: RegressionInputs, vector: int, factorization: Factorization, classical: bool, n_jobs: int | None
) -> tuple[Float64Array, Float64Array]:
    """Return the standard errors and their degrees of freedom for the weight vector of index `vector`."""
    batch = np.atleast_2d(inputs.weights.T) if isinstance(inputs.weights, np.ndarray) else inputs.weights
    weights = None if batch is None else batch[vector]
    if classical and weights is not None and weights.min() < 0:
        raise ValueError(
            f"stderr='classical' reads weights as inverse variances, got {weights.min()} in row {weights.argmin()}; "
            "use stderr=True"
        )
    return compute_standard_errors(
        inputs.features, inputs.responses, weights, factorization, classical=classical, n_jobs=n_jobs
    )


def _warn_if_rank_deficient(
    inputs: RegressionInputs, factorizations: Mapping[tuple[int, int], Factorization], intercept: bool
) -> None:
    deficient = [(vector, fit) for (_, vector), fit in factorizations.items() if len(fit.collinear_features)]
    if not deficient:
        return
    vector, fit = deficient[0]
    names = [repr(inputs.names[feature]) for feature in fit.collinear_features]
    listing = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listing += f" and {len(names) - _MAX_LISTED_NAMES} more"
    problem = f"columns {listing} are linearly dependent"
    if len(names) == 1:
        problem = f"column {listing} is {'constant' if intercept else 'zero'}"
    if inputs.has_weight_axis:
        problem += f" under weight vector {vector} ({len(deficient)} in all are rank deficient)"
    warnings.warn(
        f"X {problem}: the rank is {fit.rank} of {len(fit.solution)}"
        f"{', including the intercept' if intercept else ''}. The minimum-norm solution is returned",
        RankWarning,
        skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",),  # estimators call `wls` too
    )


def read_regression_inputs(X: Rows, y: Any, weights: Any) -> RegressionInputs:
    """Read and validate the arguments of `wls`. Columns of X that `y` or `weights` name are not features."""
    is_series_list = isinstance(weights, list | tuple) and any(map(is_series, weights[:1]))
    for vector in weights if is_series_list else [weights]:
        require_aligned_indexes(X=X, y=y, weights=vector)
    table = Table(X, "X")
    if table.dataset is not None and weights is None:
        weights = table.dataset.weight
    expressions = _list_expressions(y) + _list_expressions(weights)
    excluded = {column for expression in expressions for column in table.list_input_columns(expression)}
    names = tuple(name for name in table.names if name not in excluded)
    table.load_columns([*names, *expressions])
    features = _read_features(table, names)
    row_count = table.n_rows
    if row_count == 0:
        raise ValueError("X has no rows")

    responses, has_response_axis = _read_columns(y, table, "y")
    _require_row_count(responses, row_count, "y")
    vectors, has_weight_axis = None, False
    if isinstance(weights, Real):
        weights = np.broadcast_to(float(weights), row_count)
    if weights is not None:
        vectors, has_weight_axis = _read_columns(weights, table, "weights")
        if has_weight_axis and isinstance(vectors, np.ndarray) and vectors.shape[1] == row_count > 1:
            if len(vectors) != row_count or isinstance(weights, list | tuple):
                vectors = vectors.T
            elif isinstance(weights, np.ndarray):  # in a square table, the vectors are the columns
                raise ValueError(f"weights of shape {vectors.shape} are ambiguous; pass a list of weight vectors")
        _require_row_count(vectors, row_count, "weights")
    return RegressionInputs(
        features, names, not table.is_positional, responses, has_response_axis, vectors, has_weight_axis
    )


def require_aligned_indexes(**arguments: Any) -> None:
    """Raise `ValueError` unless the arguments that have a pandas index all have the same one."""
    for (_, rows), (name, values) in combinations(arguments.items(), 2):
        require_same_index(rows, values, name)


def _read_features(table: Table, names: Sequence[Name]) -> Columns:
    return table.get_numeric_columns(names) if names else np.empty((table.n_rows, 0))


def _list_expressions(argument: Any) -> list[str]:
    """Return the column names or expressions in `argument`, or an empty list if it holds data."""
    items = argument if isinstance(argument, list | tuple) else [argument]
    return list(items) if all(isinstance(item, str) for item in items) else []


def _read_columns(values: Any, table: Table, role: str) -> tuple[Columns, bool]:
    """Return the columns of `y` or `weights`, and whether the argument was two-dimensional."""
    if values is None:
        raise TypeError(f"{role} must hold one number per row, got None")
    if type(values) is not np.ndarray or values.dtype.names:
        if expressions := _list_expressions(values):
            # Weights include a dataset's scale.
            read = partial(table.get_weights, label=role) if role == "weights" else table.get_numbers
            return list(map(read, expressions)), not isinstance(values, str)
        if is_series(values):
            return to_numeric_column(values, role), False
        if isinstance(values, Mapping) or get_column_names(values) or np.asarray(values).dtype.names:
            columns = Table(values, role)
            return columns.get_numeric_columns(columns.names), True
    array = to_float_array(values, role)
    if not 0 < array.ndim < 3:
        raise ValueError(f"{role} must have 1 or 2 dimensions, got shape {array.shape}")
    return array, array.ndim == 2


def _require_row_count(columns: Columns, expected: int, role: str) -> None:
    row_count, column_count = get_shape(columns)
    if column_count == 0:
        raise ValueError(f"{role} has no columns")
    if row_count != expected:
        raise ValueError(f"{role} must have {expected} rows like X, got {row_count}")


def make_nonfinite_error(inputs: RegressionInputs) -> ValueError:
    """Build the error for a fit whose sums are not finite, which names the first non-finite value of nonzero weight."""
    for rows in iter_row_blocks(get_shape(inputs.responses)[0], len(inputs.names)):
        weights = np.ones((1, 1)) if inputs.weights is None else take_rows(inputs.weights, rows)
        for role, values, has_axis in (
            ("weights", weights, inputs.has_weight_axis),
            ("X", take_rows(inputs.features, rows), True),
            ("y", take_rows(inputs.responses, rows), inputs.has_response_axis),
        ):
            for row, column in np.argwhere(~np.isfinite(values) & weights.any(axis=1, keepdims=True)):
                name = inputs.names[column] if role == "X" else int(column)
                label = f"{role} column {name!r}" if has_axis else role
                return ValueError(
                    f"{label} must be finite, got {values[row, column]} in row {rows.start + row}; "
                    "drop or fill the rows that hold NaN or infinity"
                )
    return ValueError("the sums of X or y overflow float64; rescale them")
