"""The encoded training rows, computed once and shared by all folds and learners.

dense   1, whitened normal scores, linear and cosine features, residuals   for the logistic model and the networks
cells   the row's cell index in each cell table                            for the same
bins    the bin index of each column and of each residual                  for products and trees
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from steelyard._support.jobs import run_in_threads
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.training import allocate_dense_inputs, tabulate_curves
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.categorical_encoding import CellTable, choose_cells
from steelyard.learners.ensemble.columns import ColumnProfile, learn_column, sum_curves
from steelyard.learners.ensemble.residuals import Residuals, learn_residuals
from steelyard.model.nodes import ComputedInput, Curve, ModelNode, NodeInput, Scaled, Sum

RowIndices = NDArray[np.int32]
"""Indices into the encoded rows."""

_JOB_ELEMENTS = 1 << 20  # elements per job, which bounds its temporary arrays


@dataclass(frozen=True, eq=False)
class Encoding:
    columns: list[ColumnProfile]
    curves: list[Curve]
    n_main: int
    """The number of leading curves that are normal scores and indicators."""
    n_low_order: int
    """`n_main` plus the number of linear and quantile features. The cosine features follow."""
    whitening: Float64Array
    """(1, main curves, linear features) @ whitening are the first dense inputs."""
    residuals: Residuals
    residual_columns: list[ColumnProfile]
    cells: list[CellTable]

    @property
    def n_dense(self) -> int:
        return 1 + len(self.curves) + len(self.residuals)

    @cached_property
    def cell_starts(self) -> NDArray[np.intp]:
        """Offsets into the joint numbering of cells: table t has the indices from entry t up to entry t + 1."""
        return np.cumsum([0, *map(len, self.cells)])

    @cached_property
    def residual_nodes(self) -> list[ModelNode]:
        return self.residuals.build_nodes(self.curves)

    @cached_property
    def inputs(self) -> tuple[NodeInput, ...]:
        """The unwhitened dense inputs after the constant, as nodes on the raw columns.

        They are polynomials so that the curves of one column share one knot search.
        """
        curves = [sum_curves([curve], np.array([0.0, 1.0])) for curve in self.curves]
        return tuple(map(ComputedInput, [*curves, *self.residual_nodes]))

    @cached_property
    def binned(self) -> list[tuple[ColumnProfile, NodeInput]]:
        """Each binned column or residual, and its node. A column whose categories overflow uint8 has only cells."""
        raw_columns = [
            (c, Scaled(c.index)) for c in self.columns if not c.is_text or len(c.cuts) + 1 == len(c.distinct)
        ]
        return [*raw_columns, *zip(self.residual_columns, self.inputs[len(self.curves) :], strict=True)]

    def build_linear_node(self, coefficients: Float64Array) -> ModelNode:
        """Build a constant plus a weighted sum of `inputs`, with one curve per column."""
        curve_coefficients, residual_coefficients = np.split(coefficients, [1 + len(self.curves)])
        return Sum(
            (sum_curves(self.curves, curve_coefficients), *self.residual_nodes), (1.0, *residual_coefficients.tolist())
        )

    def unwhiten_weights(self, weights: FloatArray) -> Float64Array:
        """Convert weights of the dense inputs to weights of the constant and of `inputs`."""
        return np.concatenate([self.whitening @ weights[: len(self.whitening)], weights[len(self.whitening) :]])


@dataclass(frozen=True, eq=False)
class EncodedRows:
    encoding: Encoding
    dense: Float32Array
    cells: NDArray[np.int32]
    bins: NDArray[np.uint8]
    """Column-major."""
    y: Float32Array
    weight: Float32Array
    """Scaled so that the weighted cross-entropy is a negative log likelihood: twice a gain in it is a chi-square."""
    offset: Float32Array
    """The known part of each row's logit. The learners fit only the remainder, the log density ratio."""

    @cached_property
    def z_scales(self) -> Float64Array:
        """The factor by which `weight` understates each dense input's z-score, if the input varies within events."""
        return np.ones(self.encoding.n_dense)

    def get_bins(self, rows: RowIndices) -> NDArray[np.uint8]:
        return self.bins.T.take(rows, axis=1).T


def learn_encoding(
    X: Sequence[FloatArray],
    features: Sequence[Feature],
    error: FloatArray,
    events: NDArray[np.intp] | None,
    *,
    n_jobs: int | None,
) -> Encoding:
    """Fit the encoding to the columns `X` of a random subsample. Only cell selection uses labels, through `error`."""
    jobs = [partial(learn_column, index, X[index], feature.n_codes) for index, feature in enumerate(features)]
    columns = run_in_threads(jobs, n_jobs=n_jobs, elements_per_job=len(error))
    main = [curve for column in columns for curve in column.build_main_curves()]
    smooth = [column for column in columns if column.is_smooth]
    n_extra = min(
        1 + hyperparameters.MAX_COSINE_ORDER, max(0, hyperparameters.MAX_INPUTS - len(main)) // max(1, len(smooth))
    )
    linear = [column.build_linear_feature() for column in smooth if n_extra]
    cosines = [column.build_cosine_feature(k) for k in range(1, n_extra) for column in smooth]
    curves = [*main, *linear, *cosines]

    inputs = _tabulate_with_constant([column[: hyperparameters.RESIDUAL_ROWS] for column in X], curves)
    whitening = _fit_whitening(inputs[:, : 1 + len(main) + len(linear)], len(main))
    scores = [1 + main.index(c.score) for c in smooth if n_extra and not c.is_discrete]
    residuals = Residuals(*np.zeros((2, inputs.shape[1], 0)))
    if scores and len(columns) > 1:
        residuals = learn_residuals(inputs, np.array([-1, *(curve.column for curve in curves)]), scores, n_jobs)
    residual_columns = [learn_column(0, values) for values in residuals.compute_values(inputs).T]
    n_low_order = len(main) + len(linear) + len(cosines[: len(smooth)])
    cells = choose_cells(columns, X, error, events)
    return Encoding(columns, curves, len(main), n_low_order, whitening, residuals, residual_columns, cells)


def encode_rows(
    encoding: Encoding, X: FloatArray, rows: NDArray[np.intp], n_jobs: int | None
) -> tuple[Float32Array, NDArray[np.int32], NDArray[np.uint8]]:
    """Return the dense inputs, cell indices and bin indices of `rows` of `X`."""
    dense = allocate_dense_inputs(len(rows), encoding.n_dense - 1)
    cells = np.empty((len(rows), len(encoding.cells)), np.int32)
    bins = np.empty((len(rows), len(encoding.binned)), np.uint8, order="F")
    whitening, n_inputs = encoding.whitening.astype(np.float32), 1 + len(encoding.curves)

    def encode_block(block: slice) -> None:
        columns = [column.take(rows[block]) for column in X.T]
        inputs = _tabulate_with_constant(columns, encoding.curves)
        residuals = encoding.residuals.compute_values(inputs)
        inputs[:, : len(whitening)] = inputs[:, : len(whitening)] @ whitening
        dense[block, :n_inputs], dense[block, n_inputs : encoding.n_dense] = inputs, residuals
        for table, (cell_table, start) in enumerate(zip(encoding.cells, encoding.cell_starts, strict=False)):
            cells[block, table] = start + cell_table.compute_codes(columns)
        values = [*(columns[node.column] for _, node in encoding.binned if isinstance(node, Scaled)), *residuals.T]
        for index, (column, _) in enumerate(encoding.binned):
            bins[block, index] = column.find_bins(values[index])

    size = max(1_000, _JOB_ELEMENTS // encoding.n_dense)
    run_in_threads(
        [partial(encode_block, np.s_[first : first + size]) for first in range(0, len(rows), size)], n_jobs=n_jobs
    )
    return dense, cells, bins


def _tabulate_with_constant(X: Sequence[FloatArray], curves: Sequence[Curve]) -> Float32Array:
    return tabulate_curves(
        X, [(0, np.zeros(1), np.ones(1), 1.0), *((c.column, c.knots, c.values, c.missing) for c in curves)]
    )


def _fit_whitening(inputs: Float32Array, n_main: int) -> Float64Array:
    """Fit a Cholesky whitening: each input becomes its residual on the preceding inputs, with variance 1.

    The `n_main` main inputs come first, pivoted by explained variance. Shifts tend to affect a few driving
    variables and a few responses to them, so they are sparse in this basis.
    """
    values = inputs[:, 1:].astype(float)
    n, mean, std = values.shape[1], values.mean(axis=0), np.maximum(values.std(axis=0), 0.05)
    values = (values - mean) / std
    covariance = values.T @ values / len(values) + (hyperparameters.WHITENING_FLOOR + n / len(values)) * np.eye(n)
    remaining = covariance[:n_main, :n_main].copy()
    order: list[int] = []
    for _ in range(min(n_main, hyperparameters.PIVOTS)):
        explained_variance = np.einsum("ij,ij->i", remaining, remaining) / np.maximum(remaining.diagonal(), 1e-9)
        explained_variance[order] = -1
        order.append(
            pivot := int(np.argmax(explained_variance >= 0.999 * explained_variance.max()))
        )  # rounding must not break a tie
        remaining -= np.outer(remaining[pivot], remaining[pivot] / remaining[pivot, pivot])
    order += sorted(set(range(n)) - set(order))
    whitening = np.eye(n + 1)
    whitening[1:, 1:][order] = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(order, order)])).T
    whitening[1:] /= std[:, None]
    whitening[0, 1:] = -mean @ whitening[1:, 1:]
    return whitening
