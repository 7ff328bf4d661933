"""A basis of a few hundred bounded functions of a row, whose span covers the likely errors of a fitted ratio.

Each function is a unit tanh(bias + weights @ inputs), so the basis is one hidden layer, which the core and the exports
can already evaluate. The inputs are the columns' normal scores, indicators, and the fitted logit. A unit is either a
step in one input, or a ridge function of two or three.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.special import ndtri

from steelyard.data.sampling import RowSelection
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.training import tabulate_curves
from steelyard.learners.ensemble.columns import ColumnProfile, learn_column
from steelyard.model.nodes import Curve

SMOOTH_BASIS_ROWS = 12_000  # 37 per unit of the largest basis, which determines its errors to a few percent
LINEAR_BASIS_ROWS = 24_000  # such a basis has no prior for the rare categories that a subsample misses

_MAX_CATEGORIES = 24  # per column; counting errors model more categories better, at a fraction of the size
_MAX_CONDITIONAL_CATEGORIES = 128  # over all columns of a conditional ratio, since only the basis can preserve z
_UNITS_PER_INPUT = 22  # with half as many, the errors of bin fractions undercover for 12 to 16 columns
_RESOLUTION_ROWS = 32_000  # with more training rows a learner resolves finer steps, so the units grow as their root
_MAX_RESOLUTION = 2.5  # the largest factor on `_UNITS_PER_INPUT`
_MIN_UNITS = 64  # resolves a single column
_MAX_UNITS = 320  # file size and fit time grow with its square
_MAX_INPUTS = 288  # each needs a step unit, and the ridges need the remaining units
_STEP_FRACTION = 0.5  # of the units
_MAX_STEPS = 24  # per input
_CONDITIONING_RIDGE_FRACTION = 0.2  # of a conditional ratio's ridges read only z, to preserve its distribution
_STEP_SCALE = 1.5  # steps lie at the quantiles of a normal this much wider than the rows, to resolve the tails
_TAIL_STEP_WIDTH = 0.7  # one more step in each tail lets the outermost 0.1% of the rows vary separately
_MIN_STEPS_FOR_TAILS = 5  # a table with fewer steps per column is too wide to afford tail steps
_STEP_SLOPE = 1.6  # divided by the spacing of the steps; sums of steeper steps are not smooth
_RIDGE_SLOPE = 1.4  # per standard deviation
_PRECISION = 45.0  # of a unit's coefficient; higher values reduce the errors of fine structure, as shrinkage does
_INDICATOR_PRECISION = 4.0  # lets a category's ratio differ from the others by a factor of 2
_LINEAR_SLOPE = 0.01  # makes tanh linear to 1% within 17 standard deviations
_LINEAR_PRECISION = 0.1  # of a standardized term's coefficient; it only regularizes collinear terms
_BLOCK_ROWS = 2048  # the values of a block stay in cache
ZERO_CURVE = Curve(0, np.zeros(1), np.zeros(1), 0.0)
_UNIT_CURVE = Curve(0, np.zeros(1), np.ones(1), 1.0)


@dataclass(frozen=True, eq=False)
class Basis:
    inputs: Sequence[Curve]
    logit: Curve
    units: NDArray[np.float16]
    """Of shape (1 + inputs + 1, units): the biases, the weights of the inputs, and the weight of the logit."""
    precision: Float64Array = field(default_factory=lambda: np.empty(0))
    """The precision of each unit's prior. It is infinite for a unit that the fit cannot change."""

    def evaluate_blocks(self, columns: Sequence[FloatArray], logits: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
        """Yield blocks of rows with their float32 values: a constant 1, and then the units."""
        for block in list_blocks(len(logits)):
            yield block, self.evaluate_rows(columns, logits, block)

    def evaluate_rows(self, columns: Sequence[FloatArray], logits: FloatArray, rows: RowSelection) -> FloatArray:
        curves = [_UNIT_CURVE, *self.inputs, replace(self.logit, column=len(columns))]
        inputs = evaluate_curves(curves, [column[rows] for column in (*columns, logits)])
        values = np.empty((1 + self.units.shape[1], len(inputs)), np.float32)
        values[0] = 1
        activations = np.matmul(self.units.T.astype(np.float32), inputs.T, out=values[1:])
        np.tanh(activations, out=activations)
        return values.T

    def find_leading_units(self, column_count: int) -> NDArray[np.bool_]:
        """Return the mask of units that depend only on the first `column_count` columns."""
        is_other_input = [False, *(curve.column >= column_count for curve in self.inputs), True]
        return ~self.units[is_other_input].any(axis=0)


class BasisInput(NamedTuple):
    curve: Curve
    levels: Float64Array | None = None
    """The distinct values of a normal score that has only a few."""
    is_indicator: bool = False


def list_blocks(row_count: int) -> list[slice]:
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS)]


def find_high_cardinality_columns(features: Sequence[Feature], conditioning_count: int) -> list[int]:
    """Return the categorical columns that the basis omits. Each of their categories varies by its counting error."""
    sizes = np.array([feature.n_codes for feature in features])
    is_omitted = sizes > _MAX_CATEGORIES
    if conditioning_count:
        is_omitted &= [sizes[sizes <= size].sum() > _MAX_CONDITIONAL_CATEGORIES for size in sizes]
    return np.flatnonzero(is_omitted).tolist()


def build_linear_basis(terms: Sequence[Curve], columns: Sequence[FloatArray]) -> Basis:
    """Build units that are almost proportional to `terms`, for a fit that is linear in those."""
    inputs = []
    for term in terms or [ZERO_CURVE]:  # a layer cannot be empty
        values = _evaluate_curve(term, columns)
        inputs.append(_standardize_curve(term, values.mean(), values.std() or 1.0))
    units = np.pad(_LINEAR_SLOPE * np.eye(len(inputs), dtype=np.float16), ((1, 1), (0, 0)))
    return Basis(inputs, ZERO_CURVE, units, np.full(len(inputs), _LINEAR_PRECISION * _LINEAR_SLOPE**2))


def learn_linear_basis(
    columns: Sequence[FloatArray],
    features: Sequence[Feature],
    logits: FloatArray,
    conditioning_count: int,
    rng: np.random.Generator,
) -> Basis:
    """Learn the basis of a logistic regression: its columns and categories, and fixed units that preserve z."""
    terms = []
    omitted = find_high_cardinality_columns(features, conditioning_count)
    for index, (values, feature) in enumerate(zip(columns, features, strict=True)):
        if feature.n_codes:
            terms += [] if index in omitted else _build_indicators(index, feature)
        elif (span := float(np.ptp(values))) > 0:
            knots = np.array([values.min() - span, values.max() + span], np.float64)
            terms.append(Curve(index, knots, np.array([-1.0, 1.0]), 0.0))
    terms = [terms[index] for index in _select_inputs(terms, columns, logits, conditioning_count)]
    linear = build_linear_basis(terms, columns)
    if not conditioning_count:
        return linear
    z_basis = learn_basis(columns[:conditioning_count], features[:conditioning_count], logits, conditioning_count, rng)
    z_units = z_basis.units[:-1, z_basis.find_leading_units(conditioning_count)]
    units = block_diag(z_units, linear.units[1:]).astype(np.float16)
    precision = np.r_[np.full(z_units.shape[1], np.inf), linear.precision]
    return Basis([*z_basis.inputs, *linear.inputs], ZERO_CURVE, units, precision)


def learn_basis(
    columns: Sequence[FloatArray],
    features: Sequence[Feature],
    logits: FloatArray,
    conditioning_count: int,
    rng: np.random.Generator,
    training_row_count: int = 0,
) -> Basis:
    """Learn a basis from rows and their fitted logits. The first `conditioning_count` columns are z."""
    inputs = list_basis_inputs(columns, features, logits, conditioning_count)
    inputs.append(_build_score_input(learn_column(0, logits)))
    *curves, logit_curve = (entry.curve for entry in inputs)

    resolution = np.clip(np.sqrt(training_row_count / _RESOLUTION_ROWS), 1, _MAX_RESOLUTION)
    unit_count = int(np.clip(resolution * _UNITS_PER_INPUT * len(inputs), _MIN_UNITS, _MAX_UNITS))
    indicator_count = sum(entry.is_indicator for entry in inputs)
    steps_per_score = (_STEP_FRACTION * unit_count - indicator_count) / (len(inputs) - indicator_count)
    step_count = int(np.clip(steps_per_score, 1, _MAX_STEPS))
    steps, precision = build_step_units(inputs, [step_count] * len(inputs))

    input_columns = [curve.column for curve in curves]
    z_input_count = sum(column < conditioning_count for column in input_columns)
    ridge_count = max(0, unit_count - len(precision))
    ridges = _sample_ridges(ridge_count, np.array([*input_columns, -1]), z_input_count, rng)
    units = np.hstack([steps, ridges]).astype(np.float16)
    return Basis(curves, logit_curve, units, np.r_[precision, np.full(ridge_count, _PRECISION)])


def list_basis_inputs(
    columns: Sequence[FloatArray], features: Sequence[Feature], response: FloatArray, conditioning_count: int
) -> list[BasisInput]:
    """Return the inputs of the columns. If there are too many, those that best explain `response` are retained."""
    omitted = find_high_cardinality_columns(features, conditioning_count)
    inputs = []
    for index, feature in enumerate(features):
        if index not in omitted:
            inputs += _build_inputs(index, columns[index], feature)
    selected = _select_inputs([entry.curve for entry in inputs], columns, response, conditioning_count)
    return [inputs[index] for index in selected]


def build_step_units(inputs: Sequence[BasisInput], step_counts: Sequence[int]) -> tuple[Float64Array, Float64Array]:
    """Return the biases and the weights of about this many steps in each input, and the precision of each step."""
    steps = [(index, *step) for index, entry in enumerate(inputs) for step in _choose_steps(entry, step_counts[index])]
    units = np.zeros((1 + len(inputs), len(steps)))
    for unit, (index, center, slope) in enumerate(steps):
        units[[0, 1 + index], unit] = -slope * center, slope
    return units, np.array([_INDICATOR_PRECISION if inputs[step[0]].is_indicator else _PRECISION for step in steps])


def _sample_ridges(
    ridge_count: int, input_columns: NDArray[np.intp], z_input_count: int, rng: np.random.Generator
) -> Float64Array:
    """Return the biases and the weights of random units that each read two or three inputs.

    A fraction of them reads only the first `z_input_count` inputs. Every column has the same probability of being
    read, however many inputs it has.
    """
    input_count = len(input_columns)
    shape = input_count, ridge_count
    reads_only_z = (rng.random(ridge_count) < _CONDITIONING_RIDGE_FRACTION) & (z_input_count > 1)
    is_eligible = np.arange(input_count)[:, None] < np.where(reads_only_z, z_input_count, input_count)
    # The smallest exponential keys are a weighted sample without replacement.
    keys = rng.exponential(np.sum(input_columns[:, None] == input_columns, axis=1, keepdims=True), shape)
    ranks = np.where(is_eligible, keys, np.inf).argsort(axis=0).argsort(axis=0)
    is_read = is_eligible & (ranks < rng.integers(2, 4, ridge_count))
    weights = is_read * rng.choice([-1, 1], shape) * rng.uniform(0.5, 1.4, shape) / np.sqrt(is_read.sum(axis=0))
    return _RIDGE_SLOPE * np.vstack([rng.normal(size=ridge_count), weights])


def _build_inputs(index: int, values: FloatArray, feature: Feature) -> list[BasisInput]:
    """Return a column's normal score and indicators. Indicators are -1 or 1, to have the scale of a score."""
    column = learn_column(index, values, feature.n_codes)
    scores = [] if column.is_text or len(column.distinct) < 2 else [_build_score_input(column)]
    indicators = _build_indicators(index, feature) + column.build_main_curves()[len(scores) :]
    return scores + [BasisInput(_standardize_curve(curve, 0.5, 0.5), is_indicator=True) for curve in indicators]


def _build_indicators(index: int, feature: Feature) -> list[Curve]:
    codes = range(feature.n_codes)
    return [Curve(index, code + np.array([-1.0, 0.0, 1.0]), np.array([0.0, 1.0, 0.0]), 0.0) for code in codes]


def _build_score_input(column: ColumnProfile) -> BasisInput:
    is_discrete = 1 < len(column.distinct) <= _MAX_STEPS
    return BasisInput(column.score, np.unique(column.score.values) if is_discrete else None)


def _standardize_curve(curve: Curve, mean: float, std: float) -> Curve:
    return replace(curve, values=(curve.values - mean) / std, missing=(curve.missing - mean) / std)


def _choose_steps(entry: BasisInput, step_count: int) -> list[tuple[float, float]]:
    """Return the center and the slope of each step in one input."""
    if entry.is_indicator:
        return [(0.0, 1.0)]
    levels = entry.levels
    if levels is None or len(levels) > step_count + 1:
        levels = _STEP_SCALE * ndtri((np.arange(step_count + 1) + 0.5) / (step_count + 1))
        if step_count >= _MIN_STEPS_FOR_TAILS:
            levels = np.r_[levels[0] - _TAIL_STEP_WIDTH, levels, levels[-1] + _TAIL_STEP_WIDTH]
    return list(zip((levels[:-1] + levels[1:]) / 2, _STEP_SLOPE / np.diff(levels), strict=True))


def _select_inputs(
    curves: Sequence[Curve], columns: Sequence[FloatArray], logits: FloatArray, conditioning_count: int
) -> Sequence[int]:
    """Return the indices of at most `_MAX_INPUTS` curves: those of z, and then those that best explain the logit."""

    def compute_explained_variance(curve: Curve) -> float:
        values = _evaluate_curve(curve, columns)
        terms = (term - term.mean() for term in (values, values**2))
        return sum(float(term @ logits) ** 2 / (float(term @ term) + 1e-9) for term in terms)

    if len(curves) <= _MAX_INPUTS:
        return range(len(curves))
    relevance = [np.inf if curve.column < conditioning_count else compute_explained_variance(curve) for curve in curves]
    return sorted(np.argsort(relevance, kind="stable")[-_MAX_INPUTS:])


def evaluate_curves(curves: Sequence[Curve], columns: Sequence[FloatArray]) -> FloatArray:
    return tabulate_curves(columns, [(curve.column, curve.knots, curve.values, curve.missing) for curve in curves])


def _evaluate_curve(curve: Curve, columns: Sequence[FloatArray]) -> Float64Array:
    return evaluate_curves([replace(curve, column=0)], [columns[curve.column]])[:, 0].astype(np.float64)
