"""Approximate a function of binned rows by a sum of tables.

An oblivious tree is a table with an axis for each feature that it splits on. The core's booster grows such trees. Trees
that share features are merged, since a reader's time grows with the number of tables and hardly with their cells.
A merged table has more cells than its trees have leaves, so refitting the cells removes 20-30% of the error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.training import Booster

CODE_COUNT = 256  # the booster reads 8-bit codes
HELD_OUT_ROWS = 8_192
MIN_SCALE = 2e-4  # errors are relative to at least this, so that rounding errors of a constant do not count
_DEPTH = 6
_MIN_TREES = 32
_SPLIT_ROWS = 32_768  # choose each tree's splits; all rows fit its leaves
_MAX_CANDIDATES = 7  # features that each level tries
_RATE = 0.4
_RIDGE_ROWS = 8.0  # damps the update of a leaf or a cell that has few rows
_ROWS_PER_ADDED_CELL = 320  # limits the cells that merging one tree may add to a table
_MAX_ERROR_FRACTION = 0.8  # of the tolerance; the margin covers real rows, whose error is typically a tenth larger
_ROUNDING_FRACTION = 0.1  # of the fit's error, which rounding the cells then increases by 0.5%


@dataclass(frozen=True, eq=False)
class CodeTable:
    """A table whose index on axis i is the number of `thresholds[i]` that are below the code of `columns[i]`."""

    columns: list[int]
    thresholds: list[NDArray[np.intp]]
    values: Float64Array

    def find_cells(self, codes: NDArray[np.uint8]) -> NDArray[np.intp]:
        """Return the flat index into `values` of each row of `codes`."""
        cells = np.zeros(len(codes), np.min_scalar_type(self.values.size))
        for column, thresholds in zip(self.columns, self.thresholds, strict=True):
            cells *= len(thresholds) + 1
            for threshold in thresholds.tolist():
                cells += codes[:, column] > threshold
        return cells.astype(np.intp)


@dataclass(frozen=True, eq=False)
class TableSum:
    """`offset` plus `unit` times the sum of `tables`, whose values are integers."""

    offset: float
    unit: float
    tables: list[CodeTable]


def compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def fit_tables(codes: NDArray[np.uint8], values: Float64Array, max_error: float, max_trees: int) -> TableSum:
    """Fit `values` by least squares. `codes` is column-major, and its last `HELD_OUT_ROWS` rows decide when to stop.

    The number of trees doubles until the rms error is safely below `max_error` standard deviations of `values`. Below a
    quarter of `max_trees` it must be smaller in proportion, so that a simple function gets the accuracy that is cheap.
    """
    training_count = len(values) - HELD_OUT_ROWS
    offset = float(values.mean())
    centered = values - offset
    if not centered.any():
        return TableSum(offset, 1.0, [])
    tolerance = max_error * max(centered[training_count:].std(), MIN_SCALE)
    for columns, thresholds, leaves, residuals in _grow_trees(codes, centered, max_trees):
        groups = _group_trees(columns, thresholds, codes.shape[1], training_count // _ROWS_PER_ADDED_CELL)
        tables = [_merge_trees(columns[trees], thresholds[trees], leaves[trees]) for trees in groups]
        for table in tables:
            _refit_cells(table, codes, residuals)
        error = compute_rms(residuals[training_count:])
        if error <= _MAX_ERROR_FRACTION * tolerance * min(1.0, 4 * len(columns) / max_trees):
            break
    # Rounding adds a variance of unit^2 / 12 per table. Adding 0.0 turns -0.0 into the shorter 0.0.
    unit = float(_ROUNDING_FRACTION * max(error, 1e-6 * centered.std()) * np.sqrt(12 / len(tables)))
    return TableSum(offset, unit, [replace(table, values=np.rint(table.values / unit) + 0.0) for table in tables])


def _grow_trees(
    codes: NDArray[np.uint8], values: Float64Array, max_trees: int
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32], Float32Array, Float64Array]]:
    """Yield the columns, thresholds and leaves of all trees so far, and the residuals, each time the trees double."""
    training_count = len(values) - HELD_OUT_ROWS
    # The cross-entropy with labels expit(v) is least at the logit v, and is nearly quadratic while v is small.
    scale = float(max(4 * values.std(), np.abs(values).max() / 3))
    labels = expit(values[:training_count] / scale).astype(np.float32)
    logits = np.zeros(len(values), np.float32)
    booster = Booster(codes, labels, np.ones_like(labels), logits)
    rng = np.random.default_rng(0)
    rounds, tree_count = [], 0
    while tree_count < max_trees:
        added_count = max(tree_count, _MIN_TREES)
        candidates = np.argsort(rng.random((added_count, _DEPTH, codes.shape[1])))[..., :_MAX_CANDIDATES]
        trees = booster.add_trees(
            candidates,
            first_rows=rng.integers(training_count - _SPLIT_ROWS + 1, size=added_count),
            n_split_rows=_SPLIT_ROWS,
            ridge=_RIDGE_ROWS / 4,  # a row's Hessian is about 1/4
            max_step=1.0,
            rate=_RATE,
            n_threads=get_thread_count(),
        )
        rounds.append(trees)
        tree_count += added_count
        columns, thresholds, leaves = map(np.concatenate, zip(*rounds, strict=True))
        yield columns, thresholds, scale * leaves, values - scale * logits


def _refit_cells(table: CodeTable, codes: NDArray[np.uint8], residuals: Float64Array) -> None:
    """Move the mean residual of each cell's training rows from `residuals` into `table`. Both change in place."""
    cells = table.find_cells(codes)
    training = slice(-HELD_OUT_ROWS)
    sums = np.bincount(cells[training], residuals[training], table.values.size)
    steps = sums / (np.bincount(cells[training], minlength=table.values.size) + _RIDGE_ROWS)
    table.values[...] += steps.reshape(table.values.shape)
    residuals -= steps[cells]


def _group_trees(
    columns: NDArray[np.int32], thresholds: NDArray[np.int32], width: int, max_added_cells: int
) -> Iterator[NDArray[np.intp]]:
    """Yield the trees of each table. Each tree joins the table to which it adds the fewest cells, or starts one."""
    has_split = np.zeros((width, CODE_COUNT, len(columns)), np.bool_)  # by feature, threshold and table
    bin_counts = np.ones((width, len(columns)))
    cell_counts = np.ones(len(columns))
    table_indices = np.empty(len(columns), np.intp)
    table_count = 0
    for tree, splits in enumerate(np.stack([columns, thresholds], axis=-1).tolist()):
        new_bin_counts = bin_counts[:, : table_count + 1].copy()  # the last table is still empty
        for column, threshold in set(map(tuple, splits)):
            new_bin_counts[column] += ~has_split[column, threshold, : table_count + 1]
        added_cells = new_bin_counts.prod(axis=0) - cell_counts[: table_count + 1]
        added_cells[-1] = max_added_cells
        table_indices[tree] = table = np.argmin(added_cells)
        has_split[columns[tree], thresholds[tree], table] = True
        bin_counts[:, table] = new_bin_counts[:, table]
        cell_counts[table] = bin_counts[:, table].prod()
        table_count = max(table_count, int(table) + 1)
    return (np.flatnonzero(table_indices == table) for table in range(table_count))


def _merge_trees(columns: NDArray[np.int32], thresholds: NDArray[np.int32], leaves: Float32Array) -> CodeTable:
    """Return the sum of oblivious trees as one table."""
    axes = {column: np.unique(thresholds[columns == column]).astype(np.intp) for column in np.unique(columns).tolist()}
    largest_codes = dict(zip(axes, np.ix_(*(np.append(axis, CODE_COUNT) for axis in axes.values())), strict=True))
    values = np.zeros([len(axis) + 1 for axis in axes.values()])
    for tree, tree_leaves in enumerate(leaves):
        splits = enumerate(zip(columns[tree].tolist(), thresholds[tree].tolist(), strict=True))
        values += tree_leaves[
            sum((largest_codes[column] > threshold) << level for level, (column, threshold) in splits)
        ]
    return CodeTable(list(axes), list(axes.values()), values)
