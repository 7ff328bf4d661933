"""Basis functions of one binned column, which are the factors of product terms, and the search for new terms."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.products import N_CODES, FunctionTables, ProductTerm, ProductTermKernel
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.columns import ColumnProfile
from steelyard.model.nodes import Curve

_SIGMOID_CENTERS = np.array([-2, -1.2, -0.6, 0, 0.6, 1.2, 2])  # normal scores
_GAUSSIAN_CENTERS = np.arange(1, 12) / 12  # quantile levels
_SMOOTH_FUNCTIONS = 5 + 2 * len(_SIGMOID_CENTERS) + len(_GAUSSIAN_CENTERS)
_FAMILIES = 3
_MIN_SMOOTH_BINS = 4
_PAIRED_FUNCTIONS = 2  # per column, used as parents to find interactions without main effects
_SINGLE_FUNCTIONS = 6  # per column, tested as single-factor terms in one round
_CHI_SQUARE_OFFSET = 3.0  # added to every approximate chi-square, so that low-penalty terms get the exact test first
_MIN_NEW_FRACTION = 0.02  # ridge relative to a candidate's squared norm; demotes near duplicates of model terms
_MIN_FRACTION = 0.25  # minimum ratio of a candidate's approximate chi-square to its penalty


@dataclass(frozen=True, eq=False)
class ColumnBasis(FunctionTables):
    """One column's functions: the smooth ones, then indicators, then steps up and steps down.

    Its `ranges` are the three families of global, local and discontinuous functions, then each smooth function alone.
    """

    column: ColumnProfile
    at_knots: Float64Array
    """(smooth functions, knots of the column's score)."""

    def build_curve(self, input_index: int, index: int) -> Curve:
        """Interpolate function `index` between bin centers, so that a step is linear across its uncertain edge."""
        centers, values = self.column.centers, self.tables[index].astype(float)
        if index < len(self.at_knots):
            return Curve(input_index, self.column.score.knots, self.at_knots[index], 0.0)
        edges = np.flatnonzero(np.diff(values[: len(centers)]))
        knots = np.union1d(edges, edges + 1) if len(edges) else np.zeros(1, np.intp)
        return Curve(input_index, centers[knots], values[knots], float(values[len(centers)]))


def compute_penalty(functions: Sequence[ColumnBasis], term: ProductTerm) -> float:
    """Compute the chi-square gain that `term` needs to enter the model."""
    return hyperparameters.TERM_PENALTY + sum(float(functions[column].penalties[index]) for column, index in term)


def build_functions(column: ColumnProfile) -> ColumnBasis:
    n_bins, knots = len(column.centers), column.score.knots
    is_smooth = n_bins >= _MIN_SMOOTH_BINS and not column.is_text
    global_functions, local_functions = _build_smooth_functions(column) if is_smooth else ([], [])
    smooth = global_functions + local_functions
    at_centers = [(np.interp(column.centers, knots, values), choice) for values, choice in smooth]
    smooth_tables, smooth_penalties = _stack_functions(at_centers)
    has_nan = bool(column.fractions[-1])
    step_tables, step_penalties = _build_step_functions(n_bins, column.is_discrete, column.is_text, has_nan)
    family_ends = [len(global_functions), len(smooth), len(smooth) + len(step_tables)]
    single_ranges = [(index, index + 1) if is_smooth else (0, 0) for index in range(_SMOOTH_FUNCTIONS)]
    return ColumnBasis(
        tables=np.vstack([smooth_tables, step_tables]),
        penalties=np.concatenate([smooth_penalties, step_penalties]),
        ranges=np.array([*pairwise([0, *family_ends]), *single_ranges], np.int32),
        step_count=0 if column.is_text else max(0, n_bins - 1),
        bin_count=n_bins + 1,
        column=column,
        at_knots=np.reshape([values for values, _ in smooth], (-1, len(knots))),
    )


def _stack_functions(functions: Sequence[tuple[NDArray[Any], float]]) -> tuple[Float32Array, Float32Array]:
    """Return the tables and penalties of `functions`, each a pair of values and 2 log(similar candidates)."""
    tables = np.zeros((len(functions), N_CODES), np.float32)
    for table, (values, _) in zip(tables, functions, strict=True):
        table[: len(values)] = values
    choice_penalties = np.array([choice for _, choice in functions], np.float32)
    return tables, hyperparameters.TERM_PENALTY * (hyperparameters.FACTOR_PENALTY + choice_penalties)


@lru_cache(maxsize=32)
def _build_step_functions(
    n_bins: int, is_discrete: bool, is_text: bool, has_nan: bool
) -> tuple[Float32Array, Float32Array]:
    bins = np.arange(n_bins + 1)
    sharp = [(bins == bin_index, 3.0) for bin_index in bins[:-1]] if is_discrete else []
    if has_nan:
        sharp += [(bins == n_bins, 1.0), (bins < n_bins, 1.0)]
    if not is_text:
        choice = min(2 * np.log(n_bins), 6.0)  # adjacent steps are highly correlated
        sharp += [((bins >= first) & (bins < n_bins), choice) for first in bins[1:-1]]
        sharp += [(bins < first, choice) for first in bins[1:-1]]
    return _stack_functions(sharp)


def _build_smooth_functions(
    column: ColumnProfile,
) -> tuple[list[tuple[Float64Array, float]], list[tuple[Float64Array, float]]]:
    """Build standardized global functions, and local sigmoids and Gaussians, at the knots of the column's score."""
    fractions, score = column.fractions[:-1] / column.fractions[:-1].sum(), column.score.values
    below = ndtr(score)

    def standardize_values(values: Float64Array) -> Float64Array:
        by_bin = np.interp(column.centers, column.score.knots, values)
        return np.asarray(
            (values - fractions @ by_bin) / np.sqrt(fractions @ (by_bin - fractions @ by_bin) ** 2 + 1e-6)
        )

    shapes = (score, 0), (score**2, 1), (below, 0.5), ((below - 0.5) ** 2, 1.5), (np.abs(score), 1.5)
    sigmoids = [(expit(slope * (score - center)), 3.0) for center in _SIGMOID_CENTERS for slope in (4, -4)]
    gaussians = [(np.exp(-100 * (below - center) ** 2), 4.0) for center in _GAUSSIAN_CENTERS]
    return [(standardize_values(values), choice) for values, choice in shapes], sigmoids + gaussians


def rank_candidates(
    functions: Sequence[ColumnBasis],
    model: Collection[ProductTerm],
    columns: list[int],
    bins: NDArray[np.uint8],
    gradient: FloatArray,
    curvature: FloatArray,
    *,
    pairs: bool,
) -> Iterator[ProductTerm]:
    """Yield new terms that extend a parent by one factor, by descending ratio of approximate chi-square to penalty.

    One histogram of the rows' `gradient`, weighted by a parent term, scores that parent times every function of a
    column. `curvature` may cover only the leading rows.
    """
    # A term with one factor removed is also a parent, so that a better factor can replace it.
    removals = [(term[:i] + term[i + 1 :], factor) for term in model for i, factor in enumerate(term)]
    paired_columns = columns if pairs else []
    single_factors = [
        ((column, index),)
        for column in paired_columns
        for index in range(min(_PAIRED_FUNCTIONS, len(functions[column].tables)))
    ]
    extendable = [term for term in model if len(term) < hyperparameters.MAX_FACTORS]
    by_priority = dict.fromkeys([(), *single_factors, *extendable, *(parent for parent, _ in removals)])
    parents = sorted(islice(by_priority, hyperparameters.MAX_PARENTS))

    # The model's terms for a parent and a column are projected out: the parent itself, and its extensions there.
    parent_indices = {parent: index for index, parent in enumerate(parents)}
    model_parents = [index for parent, index in parent_indices.items() if parent in model]
    projected = {column: list(zip(model_parents, repeat(len(functions[column].tables)))) for column in columns}
    for parent, (column, function) in removals:
        if parent in parent_indices and column in projected:
            projected[column].append((parent_indices[parent], function))
    best, chi_squares = ProductTermKernel(functions, parents).score_extensions(
        bins,
        projected,
        gradient,
        curvature,
        relative_ridge=_MIN_NEW_FRACTION,
        absolute_ridge=hyperparameters.TERM_RIDGE,
    )

    visited = set(model)
    for position, parent, function in _sort_candidates(functions, columns, parents, best, chi_squares):
        term = tuple(sorted((*parents[parent], (columns[position], int(function)))))
        if term not in visited:
            visited.add(term)
            yield term


def _sort_candidates(
    functions: Sequence[ColumnBasis],
    columns: list[int],
    parents: list[ProductTerm],
    best: NDArray[np.int32],
    chi_squares: Float32Array,
) -> NDArray[np.intp]:
    """Return the (position in `columns`, parent index, function index) of a scan's candidates, the best first.

    They are each parent's best function of each family, if strong enough, and each column's best smooth main effects.
    """
    # An empty range has the function index -1, which selects the appended penalty.
    function_penalties = np.array(
        [np.append(functions[column].penalties, np.float32(np.inf))[best[i]] for i, column in enumerate(columns)]
    )
    penalties = function_penalties + np.array([compute_penalty(functions, parent) for parent in parents], np.float32)
    is_candidate = chi_squares > _MIN_FRACTION * penalties
    main_effects = np.s_[:, _FAMILIES:, 0]  # the first parent is the constant
    net_gains = chi_squares[main_effects] - function_penalties[main_effects]
    ranks = np.argsort(-net_gains, kind="stable").argsort()
    is_candidate[:, _FAMILIES:] = False
    is_candidate[main_effects] = (ranks < _SINGLE_FUNCTIONS) & np.isfinite(net_gains)

    scores = (chi_squares[is_candidate] + _CHI_SQUARE_OFFSET) / penalties[is_candidate]
    positions, _, parent_indices = np.nonzero(is_candidate)
    candidates = np.column_stack([positions, parent_indices, best[is_candidate]])
    return np.asarray(candidates[np.argsort(-scores, kind="stable")])
