"""The tree learner: boosted oblivious trees on the binned columns.

All nodes at one level of an oblivious tree share a split. That regularizes the tree, and lets the core find a row's
leaf without branches. This module makes the random draws and decides when to stop; cpp/core/train/boosting.hpp grows
the trees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard._support.jobs import raise_if_cancelled
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.losses import compute_cross_entropy
from steelyard.kernels.training import Booster
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.encoding import EncodedRows, Encoding, RowIndices
from steelyard.learners.ensemble.rows import Fold
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ComputedInput, Grid, Mapped, ModelNode, NodeInput, ObliviousForest, Sum

type Codes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Trees:
    """One fold's trees. Bit `level` of a row's leaf index is set if its code exceeds that level's threshold."""

    code_tables: list[Codes]
    """For each binned column, the code of each bin."""
    column: NDArray[np.int32]
    threshold: NDArray[np.int32]
    """With `column`, of shape (trees, depth)."""
    values: Float32Array
    """Of shape (trees, leaves)."""
    losses: Float64Array
    """The held-out loss after 0, 1, 2, ... rounds."""
    converged: bool = True

    def compute_logits(self, encoded: EncodedRows, rows: RowIndices) -> FloatArray:
        forest = _build_forest(self.column, self.threshold + 0.5, self.values)
        return evaluate_logits(forest, _compute_codes(self.code_tables, encoded, rows).astype(np.float32))

    def keep_rounds(self, round_count: int) -> Trees:
        kept = slice(round_count * hyperparameters.TREES_PER_ROUND)
        return replace(self, column=self.column[kept], threshold=self.threshold[kept], values=self.values[kept])


def fit_fold(config: hyperparameters.BoosterConfig, encoded: EncodedRows, fold: Fold) -> Trees:
    """Add rounds of trees until the held-out loss stops falling. `truncate_forests` removes the surplus."""
    training, held = fold.take_rows(hyperparameters.MAX_FOLD_ROWS), fold.held[: hyperparameters.STOPPING_ROWS]
    rows = np.concatenate([training, held])
    code_tables = _build_code_tables(encoded, training)
    logit = encoded.offset[rows]
    logit[: len(training)] += fold.imbalance
    booster = Booster(_compute_codes(code_tables, encoded, rows), encoded.y[training], encoded.weight[training], logit)
    held_arrays = logit[len(training) :], encoded.y[held], encoded.weight[held]

    rng = np.random.default_rng(fold.seed)
    n_trees, n_split_rows = hyperparameters.TREES_PER_ROUND, min(len(training), config.split_rows)
    split_counts = np.full(len(code_tables), hyperparameters.SPLIT_PRIOR_COUNT)
    n_candidates = math.ceil(config.column_factor * len(code_tables) ** 0.5)
    rounds, losses = [], [compute_cross_entropy(*held_arrays)[0]]
    for first_tree in range(0, config.max_trees, n_trees):
        raise_if_cancelled()
        # Sampling without replacement, in proportion to each column's number of earlier splits.
        keys = rng.exponential(size=(n_trees, hyperparameters.TREE_DEPTH, len(code_tables)))
        columns = np.argsort(keys / split_counts)[..., :n_candidates]
        new_trees = booster.add_trees(
            columns,
            first_rows=rng.integers(len(training) - n_split_rows + 1, size=n_trees),
            n_split_rows=n_split_rows,
            ridge=hyperparameters.TREE_RIDGE,
            max_step=hyperparameters.MAX_LEAF_STEP,
            rate=config.rate * (1 + first_tree / hyperparameters.RATE_GROWTH_TREES),
            n_threads=get_thread_count(),
        )
        rounds.append(new_trees)
        split_counts += np.bincount(new_trees[0].ravel(), minlength=len(code_tables))
        losses.append(compute_cross_entropy(*held_arrays)[0])
        if len(rounds) - np.argmin(losses) >= config.stopping_rounds:
            break
    column, threshold, values = map(np.concatenate, zip(*rounds, strict=True))
    return Trees(code_tables, column, threshold, values, np.array(losses))


def truncate_forests(models: Sequence[Trees]) -> list[Trees]:
    """Truncate each forest at the other folds' best round. Its own optimum would bias its blend weight upwards."""
    longest = max(len(model.losses) for model in models)
    losses = np.array([np.pad(model.losses, (0, longest - len(model.losses)), "edge") for model in models])
    round_counts = np.argmin(losses.sum(axis=0) - losses, axis=1)
    return [model.keep_rounds(count) for model, count in zip(models, round_counts.tolist(), strict=True)]


def deploy_models(models: Sequence[Trees], encoding: Encoding) -> ModelNode:
    """Build the average of `models` on the raw columns. Each fold adds an input for each categorical column."""
    inputs: list[NodeInput] = [node for _, node in encoding.binned]
    columns, thresholds = [], []
    for model in models:
        column, threshold = model.column.copy(), model.threshold + 0.5
        for index, ((profile, _), table) in enumerate(zip(encoding.binned, model.code_tables, strict=True)):
            is_split = model.column == index
            if profile.is_text:
                column[is_split] = len(inputs)
                inputs.append(ComputedInput(Grid((profile.index,), (profile.cuts,), table.astype(float))))
            else:
                threshold[is_split] = np.r_[np.nextafter(profile.cuts, -np.inf), np.inf][model.threshold[is_split]]
        columns.append(column)
        thresholds.append(threshold)
    values = np.concatenate([model.values for model in models]) / len(models)
    return Mapped(tuple(inputs), _build_forest(np.concatenate(columns), np.concatenate(thresholds), values))


def _build_forest(column: NDArray[np.int32], threshold: Float64Array, values: FloatArray) -> ModelNode:
    """Build a node whose leaves are `values` rounded to 8 bits."""
    if not values.any():
        return Sum((), ())
    unit = float(np.abs(values).max()) / np.iinfo(np.int8).max
    return Sum((ObliviousForest(column, threshold, np.rint(values / unit).astype(np.int8)),), (unit,))


def _build_code_tables(encoded: EncodedRows, rows: RowIndices) -> list[Codes]:
    """Return the code of each bin of each column: its index, or for a category the rank of its effect on `rows`."""
    p, weight = expit(encoded.offset[rows]), encoded.weight[rows]
    error, information = weight * (encoded.y[rows] - p), weight * p * (1 - p)
    tables = []
    for (profile, _), bins in zip(encoded.encoding.binned, encoded.bins.T, strict=True):
        table = np.arange(len(profile.fractions), dtype=np.uint8)
        if profile.is_text:
            sums = [np.bincount(bins[rows], values, len(table)) for values in (error, information)]
            effects = sums[0] / (sums[1] + hyperparameters.CATEGORY_RIDGE)
            table[np.argsort(effects, kind="stable")] = table.copy()
        tables.append(table)
    return tables


def _compute_codes(code_tables: Sequence[Codes], encoded: EncodedRows, rows: RowIndices) -> Codes:
    """Return the column-major codes of `rows`."""
    return np.array([table.take(bins.take(rows)) for table, bins in zip(code_tables, encoded.bins.T, strict=True)]).T
