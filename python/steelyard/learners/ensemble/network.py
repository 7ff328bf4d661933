"""The network learner: posterior samples of a small network, and their distillation into one network.

A chain takes Adam steps with Langevin noise, in phases. After each phase, the prior of each input's weights is
fitted to their mean square, so that irrelevant inputs decay (automatic relevance determination). The prediction
averages the networks at several phases' mean weights. cpp/simd/train/network.hpp defines the network and the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit

from steelyard._support.jobs import raise_if_cancelled, run_in_threads
from steelyard._support.runtime import get_thread_count
from steelyard.kernels.arrays import Float32Array, Float64Array, FloatArray
from steelyard.kernels.training import N_UNITS
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble import logistic
from steelyard.learners.ensemble.design import BLOCK_ROWS, NetworkDesign
from steelyard.learners.ensemble.encoding import EncodedRows, RowIndices
from steelyard.learners.ensemble.rows import Fold
from steelyard.model.nodes import ComputedInput, Curve, Mapped, ModelNode, Network, Sum

_LAYER = N_UNITS + 1  # rows of parameters: the weights, then the biases
_BLOCK = 32  # rows per kernel block
_DIVERGED = 1e20  # a parameter or gradient this large, or NaN, ends the chain
_STUDENT_PHASES = 8  # the student's learning rate decays to 0 in this many steps
_STEP_FLOOR = 0.75  # divided by the row count; bounds the step and noise of a parameter with zero gradient
_LINK_KNOTS = np.sinh(np.linspace(-4.5, 4.5, 31)) / 2.5  # in units of 1 / k; interpolation error 0.3%
_NEGLIGIBLE = 1e-5  # components whose total is below this fraction of the first layer's variance are dropped


@dataclass(frozen=True, eq=False)
class PosteriorSamples:
    """Parameters from one chain, the latest first. Their average prediction is a log ratio."""

    design: NetworkDesign
    parameters: list[Float32Array]
    converged: bool = True

    def compute_logits(self, encoded: EncodedRows, rows: RowIndices) -> FloatArray:
        def evaluate_block(block: RowIndices) -> FloatArray:
            inputs, listed = self.design.build_inputs(block), np.arange(len(block), dtype=np.int32)
            return np.asarray(
                np.mean([inputs.compute_logits(parameters, listed) for parameters in self.parameters], axis=0)
            )

        blocks = np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS))
        return np.concatenate(run_in_threads([partial(evaluate_block, block) for block in blocks], n_jobs=None))


def fit_fold(design: NetworkDesign, chain: hyperparameters.SamplerConfig, fold: Fold) -> PosteriorSamples:
    encoded, rows = design.encoded, fold.rows
    n_rows, rng = len(rows), np.random.default_rng([fold.seed, chain.depth])
    batch = _BLOCK * int(
        np.clip(hyperparameters.BATCH_ROWS * (n_rows / 10_000) ** hyperparameters.BATCH_POWER / _BLOCK + 0.5, 1, 64)
    )
    row_budget = min(
        hyperparameters.ROW_BUDGET * (n_rows / 10_000) ** hyperparameters.ROW_BUDGET_POWER,
        hyperparameters.MAX_EPOCHS * n_rows,
    )
    row_budget = max(row_budget, chain.min_epochs * n_rows) * _compute_budget_fraction(design)
    n_steps = int(row_budget / hyperparameters.PHASES / batch) + 1
    state, precision = _initialize_state(design, chain, rng)
    parameters, mean, means = state[0], state[3], list[Float32Array]()
    advance = partial(
        design.build_inputs().advance_sampler,
        state,
        precision,
        rows,
        encoded.y,
        encoded.weight,
        encoded.offset + fold.imbalance,
    )
    for phase in range(hyperparameters.PHASES):
        raise_if_cancelled()
        progress = (phase + 0.5) / hyperparameters.PHASES
        warmup = min(1, progress / chain.warmup_fraction)
        advance(
            first_step=phase * n_steps,
            n_steps=n_steps,
            batch_rows=batch,
            rate=chain.rate * (1 - progress * (1 - hyperparameters.LAST_RATE_FRACTION)),
            noise=np.sqrt(2 * chain.temperature * warmup / n_rows),
            prior_scale=warmup / n_rows,
            floor=_STEP_FLOOR / n_rows,
            seed=int(rng.integers(2**32)),
            n_threads=get_thread_count(),
        )
        if not np.abs(state[:2]).max() < _DIVERGED:
            return PosteriorSamples(design, means or [np.zeros_like(mean)], False)
        if progress > chain.burn_in:
            means.insert(0, mean.copy())
        _learn_relevance(design, chain, parameters, mean, precision)
    sample_count = min(chain.samples, len(means))
    return PosteriorSamples(
        design, [means[int(position)] for position in (np.arange(sample_count) + 0.5) * len(means) / sample_count]
    )


def _compute_budget_fraction(design: NetworkDesign) -> float:
    return min(1.0, len(design.encoded.encoding.columns) / hyperparameters.FULL_BUDGET_COLUMNS)


def _initialize_state(
    design: NetworkDesign, chain: hyperparameters.SamplerConfig, rng: np.random.Generator
) -> tuple[Float32Array, Float32Array]:
    """Return the initial state (parameters, Adam's two moments, phase mean) and each parameter's prior precision."""
    hidden = design.cell_starts[-1]
    state = np.zeros((4, hidden + (chain.depth - 1) * _LAYER + 2, N_UNITS), np.float32)
    sizes = np.ones(design.n_dense - 1)
    sizes[design.cosine_indices - 1] = hyperparameters.COSINE_INITIAL_SCALE
    initial_std = np.zeros(state.shape[1])  # per row of parameters
    initial_std[1 : design.n_dense] = sizes / np.linalg.norm(sizes)  # which gives each unit variance 1
    initial_std[design.cell_starts[0] : hidden] = hyperparameters.CELL_INITIAL_STD
    initial_std[hidden:-2] = np.sqrt(2 / N_UNITS)  # He initialization
    initial_std[hidden + N_UNITS : -2 : _LAYER] = 0  # biases
    initial_std[-2] = hyperparameters.OUTPUT_INITIAL_STD
    state[0] = rng.standard_normal(state.shape[1:], np.float32) * initial_std[:, None]
    state[0, :hidden, 0] = 0  # the skip connection
    state[0, -1, 1] = chain.link_curvature
    # An input's initial prior variance is about that of its weights. Biases and the link have precision 1.
    precision = np.where(initial_std > 0, chain.hidden_precision, 1.0)
    precision[:hidden] = np.where(initial_std[:hidden] > 0, 0.7 / (initial_std[:hidden] ** 2 + 1e-9), 1.0)
    return state, np.repeat(precision[:, None], N_UNITS, axis=1).astype(np.float32)


def _learn_relevance(
    design: NetworkDesign,
    chain: hyperparameters.SamplerConfig,
    parameters: Float32Array,
    mean: Float32Array,
    precision: Float32Array,
) -> None:
    """Fit the prior precision of each dense input's and each cell table's weights to their mean square."""

    def fit_precision(mean_square: FloatArray, relevance: float = hyperparameters.TABLE_RELEVANCE) -> FloatArray:
        return np.clip(relevance * chain.temperature / (mean_square + 1e-12), hyperparameters.MIN_PRECISION, 1e5)

    dense, starts = np.s_[1 : design.n_dense], design.cell_starts
    if design.n_dense > 1:  # in a large sample the prior alone would take too many steps
        input_power = np.mean(mean[dense] ** 2, axis=1, keepdims=True) + 1e-12
        parameters[dense] *= input_power / (input_power + hyperparameters.SHRINKAGE_THRESHOLD * input_power.max())
    squares = parameters[: starts[-1]] ** 2
    hidden, direct = squares[:, 1:].mean(axis=1), squares[:, 0]  # unit 0 is the skip connection
    precision[dense] = fit_precision(hidden[dense], chain.relevance)[:, None]
    if len(sizes := np.diff(starts)):
        by_table = (np.add.reduceat(values, starts[:-1]) / sizes for values in (hidden, direct))
        precision[starts[0] : starts[-1], 1:] = np.repeat(fit_precision(next(by_table)), sizes)[:, None]
        precision[starts[0] : starts[-1], 0] = np.repeat(fit_precision(next(by_table)), sizes)


def distill_networks(teachers: Sequence[PosteriorSamples], logits: FloatArray, n_jobs: int | None) -> PosteriorSamples:
    """Fit one network to `logits` of the first encoded rows, starting from the first teacher's compatible layers."""
    design, teacher_parameters = _prune_first_teacher(teachers)
    if base_models := [teacher.design.base_model for teacher in teachers if teacher.design.base_model]:
        design = replace(design, base_model=logistic.average_models(base_models))
    student = replace(hyperparameters.DEEP, depth=hyperparameters.STUDENT_DEPTH)
    state, precision = _initialize_state(design, student, np.random.default_rng(0))
    is_warm = state[0].shape == teacher_parameters.shape
    shared = len(teacher_parameters) if is_warm else min(len(teacher_parameters) - 2, design.cell_starts[-1] + _LAYER)
    state[0, :shared] = teacher_parameters[:shared]
    state[0, -1] = teacher_parameters[-1]
    precision[:] = hyperparameters.STUDENT_PRECISION

    rows = np.arange(len(logits), dtype=np.int32)
    labels = np.zeros_like(design.encoded.y)
    labels[rows] = expit(logits)
    batch, first_rate = min(len(rows), hyperparameters.BATCH_ROWS), hyperparameters.STUDENT_RATE[is_warm]
    row_budget = min(
        hyperparameters.STUDENT_ROW_BUDGET * np.sqrt(len(labels) / 10_000), 2 * hyperparameters.MAX_EPOCHS * len(rows)
    )
    n_steps = int(row_budget * _compute_budget_fraction(design) / _STUDENT_PHASES / batch) + 1
    inputs = design.build_inputs(n_jobs=n_jobs)
    advance = partial(inputs.advance_sampler, state, precision, rows, labels, None, None, noise=0, seed=0)
    for phase in range(_STUDENT_PHASES):
        raise_if_cancelled()
        advance(
            first_step=phase * n_steps,
            n_steps=n_steps,
            batch_rows=batch,
            rate=first_rate * (1 - (phase + 0.5) / _STUDENT_PHASES),
            prior_scale=1 / len(rows),
            floor=1e-3 / len(rows),
            n_threads=get_thread_count(n_jobs),
        )
    return PosteriorSamples(design, [state[3]])


def _prune_first_teacher(teachers: Sequence[PosteriorSamples]) -> tuple[NetworkDesign, Float32Array]:
    """Return the first teacher's design and latest parameters, without the cosine features that all teachers ignore."""
    design, parameters = teachers[0].design, teachers[0].parameters[0]
    samples = np.array([sample[: design.n_dense] for teacher in teachers for sample in teacher.parameters])
    power = np.mean(samples**2, axis=(0, 2))
    cosines = design.cosine_indices[np.argsort(power[design.cosine_indices], kind="stable")]
    unused = cosines[np.cumsum(power[cosines]) < hyperparameters.PRUNED_POWER * power[1:].sum()]
    pruned = replace(design, chosen=np.delete(design.chosen, unused))
    first_layer = np.zeros((pruned.cell_starts[0], N_UNITS), np.float32)
    first_layer[: pruned.n_dense] = np.delete(parameters[: design.n_dense], unused, axis=0)
    return pruned, np.vstack([first_layer, parameters[design.cell_starts[0] :]])


def deploy_network(model: PosteriorSamples) -> ModelNode:
    """Build the latest network of `model` on the raw columns. A cell table keeps its leading principal components."""
    design, parameters = model.design, model.parameters[0]
    encoding, starts = design.encoded.encoding, design.cell_starts
    inputs, first = design.deploy_inputs(parameters)
    bias, weights = first[0], [first[1:]]
    cells = design.encoded.cells[: hyperparameters.ENCODING_ROWS]
    fractions = np.bincount(cells.ravel(), minlength=starts[-1] - starts[0]) / len(cells)
    min_variance = _NEGLIGIBLE * np.sum(parameters[1 : design.n_dense] ** 2)
    for table, start, end in zip(encoding.cells, starts, starts[1:], strict=False):
        table_fractions = fractions[start - starts[0] : end - starts[0]]
        center = table_fractions @ parameters[start:end]
        centered = parameters[start:end] - center
        _, sizes, directions = np.linalg.svd(centered * np.sqrt(table_fractions)[:, None], full_matrices=False)
        directions = directions[np.cumsum(sizes[::-1] ** 2)[::-1] > min_variance]
        inputs += [ComputedInput(table.build_node(values)) for values in directions @ centered.T]
        bias, weights = bias + center, [*weights, directions]
    first = np.vstack(weights)
    hidden = parameters[starts[-1] : -2].reshape(-1, _LAYER, N_UNITS)
    constant, link_curvature, level = parameters[-1, :3].tolist()
    layers = (first.astype(np.float32), *hidden[:, :-1], parameters[-2, :, None])
    network = Network(layers, (bias.astype(np.float32), *hidden[:, -1], np.array([constant], np.float32)), "smooth")
    f = Mapped(tuple(inputs), Sum((network, _build_linear(np.r_[bias[0], first[:, 0]])), (1.0, 1.0)))
    knots = _LINK_KNOTS / max(abs(link_curvature), 1e-3)
    link = Curve(0, knots, knots / np.hypot(1, link_curvature * knots), 0.0)
    return (
        Mapped((ComputedInput(f),), Mapped((link,), _build_linear(np.array([level, 1.0])))) if inputs else Sum((), ())
    )


def _build_linear(coefficients: Float64Array) -> Network:
    """Build the linear model with intercept coefficients[0] and slopes coefficients[1:]."""
    return Network((np.array(coefficients[1:, None], float),), (np.array(coefficients[:1], float),))
