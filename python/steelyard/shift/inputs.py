"""Convert the inputs of the covariate-shift estimators to forms that any scikit-learn estimator accepts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.pipeline import Pipeline

from steelyard.data.columns import is_awkward
from steelyard.data.names import Name, describe_missing_column
from steelyard.data.sample import Weight, read_weight, require_positive_sum
from steelyard.data.table import Rows, Table, get_column_names
from steelyard.kernels.arrays import Float64Array, FloatArray, take_rows, to_float_array


def fill_masked_values(values: Any, role: str) -> Any:
    """Replace masked entries with NaN, since scikit-learn ignores the mask."""
    return to_float_array(values, role) if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values) else values


def to_estimator_input(X: Rows) -> Any:
    """Convert dicts and records to frames, and a vector to a column. Frames, matrices and text lists are unchanged."""
    if issparse(X):
        return X
    if isinstance(X, Mapping) or (isinstance(X, np.ndarray) and X.dtype.names) or (is_awkward(X) and X.fields):
        return _to_frame(X)
    if (pa := get_pyarrow()) and isinstance(X, pa.RecordBatch):
        return pa.table(X)
    X = fill_masked_values(X, "X")
    is_array_or_frame = isinstance(X, np.ndarray) or get_column_names(X)
    series = None if is_array_or_frame else nw.from_native(X, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        if not (series.dtype.is_numeric() or series.dtype.is_temporal()):
            return X
        return series.to_frame().to_native() if series.name else series.to_numpy()[:, None]
    if not hasattr(X, "shape"):
        if isinstance(X, list | tuple) and any(isinstance(row, str | Mapping) for row in X[:1]):
            return X
        X = np.asarray(X)
    if len(X.shape) == 0:
        raise TypeError(f"X must be an array or a table, got {X!r}")
    return X[:, None] if len(X.shape) == 1 and X.dtype.kind in "biufMm" else X


def _to_frame(X: Rows) -> Any:
    """Return a pandas frame if any column is from pandas, which preserves its dtype, or else an Arrow table."""
    import pyarrow

    table, pd = Table(X, "X"), get_pandas()
    pandas_columns = {name: X[name] for name in table.names if pd and isinstance(X[name], pd.Series | pd.Categorical)}
    columns = {
        str(name): pandas_columns[name] if name in pandas_columns else table.get_raw_values(name)
        for name in table.names
    }
    return pd.DataFrame(columns, index=table.index) if pandas_columns else pyarrow.table(columns)


def to_matrix(X: Rows) -> FloatArray:
    """Return `X` as a dense numeric matrix, with times in seconds."""
    table = Table(X, "X")
    return take_rows(table.get_numeric_columns(table.names), slice(None))


def read_row_values(X: Rows, values: Any, role: str) -> NDArray[Any]:
    """Return labels or groups as an array. `values` may be the name of a column of `X`."""
    return np.asarray(
        fill_masked_values(Table(X, "X").get_raw_values(values) if isinstance(values, str) else values, role)
    )


def select_columns(X: Any, names: Sequence[Name]) -> Any:
    """Return the columns `names` of a frame, in that order. An array is returned unchanged."""
    available_names = get_column_names(X)
    if available_names is None or available_names == list(names):
        return X
    for name in names:
        if name not in available_names:
            raise ValueError(describe_missing_column("X", name, available_names))
    return nw.from_native(X, eager_only=True)[:, [available_names.index(name) for name in names]].to_native()


def _read_row_weights(X: Any, weight: Weight, n_rows: int, argument: str) -> Float64Array:
    table = Table(X if isinstance(weight, str) else np.empty((n_rows, 0)), "X")
    return np.asarray(read_weight(table, weight, argument), np.float64)


def read_prior(X: Any, sample_weight: Weight, n_rows: int) -> Float64Array | None:
    if sample_weight is None:
        return None
    values = _read_row_weights(X, sample_weight, n_rows, "sample_weight")
    if not values.any():
        raise ValueError("sample_weight must not be zero for every row")
    require_positive_sum(values, "sample_weight")
    return values


def read_importance(X: Any, importance: Weight, n_rows: int) -> Float64Array:
    values = _read_row_weights(X, importance, n_rows, "importance")
    if values.min() < 0:
        raise ValueError(
            f"importance is a density ratio and must not be negative, got {values.min()} in row {values.argmin()}; "
            "pass the rows' own signed weights as sample_weight"
        )
    return values


def recover_target(estimator: object, X_target: Rows, target_weight: Any) -> tuple[Rows, Any]:
    """Return `X_target` and `target_weight` as the user passed them, transformed by any pipeline around `estimator`.

    Cross-validation slices every fit parameter that has the length of X, and by default a `Pipeline` transforms none.
    Neither informs the estimator, and the arguments do not reveal it, so this function inspects the call stack.
    A wrapper around the target would avoid the slicing, but a user who omitted it would silently get a wrong fit.

    The stack of another process is not visible, so anything outside a search with worker processes is missed.
    """
    callers: list[dict[str, Any]] = []  # the local variables of scikit-learn's frames, outermost first
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if package == "sklearn" or isinstance(owner, Pipeline):
            callers.insert(0, frame.f_locals)
        elif package not in ("steelyard", "joblib") and owner is not estimator:
            break  # the user's code
        frame = frame.f_back

    owners = (variables.get("self") for variables in callers)
    pipelines = {id(owner): owner for owner in owners if _is_transforming_pipeline(owner)}.values()
    for pipeline in pipelines:
        if "X_target" not in (pipeline.transform_input or ()):
            raise ValueError(
                "the Pipeline around this estimator transforms X and not X_target. Put the steps inside, as "
                f"{type(estimator).__name__}(make_pipeline(...)), or enable metadata routing and give the Pipeline "
                "transform_input=['X_target']"
            )
    original = _find_outermost_argument(callers, "X_target", X_target)
    if original is not X_target and _count_rows(original) != _count_rows(X_target):
        X_target = original
        for pipeline in pipelines:
            X_target = pipeline[:-1].transform(X_target)
    return X_target, _find_outermost_argument(callers, "target_weight", target_weight)


def _is_transforming_pipeline(owner: object) -> TypeGuard[Pipeline]:
    return isinstance(owner, Pipeline) and any(step not in (None, "passthrough") for _, step in owner.steps[:-1])


def _find_outermost_argument(callers: list[dict[str, Any]], parameter: str, default: Any) -> Any:
    """Return `parameter` from the outermost dict of fit parameters, which may be nested in a dict or a tuple."""
    for variables in callers if default is not None else ():
        for value in variables.values():
            elements = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
            for candidate in (value, *elements):
                for key in candidate if isinstance(candidate, dict) else ():
                    if isinstance(key, str) and key.rpartition("__")[2] == parameter:
                        return candidate[key]
    return default


def _count_rows(rows: Rows) -> int:
    return int(rows.shape[0]) if hasattr(rows, "shape") else len(rows)
