"""Row sampling, training weights and folds of the default classifier."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from steelyard._support.jobs import run_in_threads
from steelyard.kernels.arrays import FloatArray
from steelyard.kernels.weights import summarize
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble.categorical_encoding import compute_cell_design_effect
from steelyard.learners.ensemble.encoding import EncodedRows, RowIndices, encode_rows, learn_encoding
from steelyard.learners.newton import compute_dispersion, fit_logistic
from steelyard.learners.protocol import ClassificationData


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold's held-out row indices, and its training row indices `rows`."""

    number: int
    held: RowIndices
    rows: RowIndices
    imbalance: float
    """The class log odds of `rows` minus that of all rows. Large events make the folds unbalanced."""
    seed: int

    def take_rows(self, n_rows: int) -> RowIndices:
        """Return at most `n_rows` training rows, offset by fold so that the folds together cover more rows."""
        return self.rows if len(self.rows) <= n_rows else np.roll(self.rows, self.number * n_rows)[:n_rows]


def can_cross_fit(task: ClassificationData) -> bool:
    """Return whether each class has at least `MIN_ROWS` rows and occurs in more than one fold."""
    by_class = [np.bincount(task.fold[is_in]) for is_in in (task.y > 0, task.y < 1)]
    return all(counts.sum() >= hyperparameters.MIN_ROWS and np.count_nonzero(counts) > 1 for counts in by_class)


def select_training_rows(
    task: ClassificationData, seed: int, *, n_jobs: int | None
) -> tuple[NDArray[np.intp], EncodedRows, list[Fold]]:
    """Return the shuffled indices of the training rows, their encoding, and the folds."""
    n_inputs = min(
        (2 + hyperparameters.MAX_COSINE_ORDER) * len(task.features), max(hyperparameters.MAX_INPUTS, len(task.features))
    )
    sampled_rows = _sample_rows(
        task, min(hyperparameters.MAX_ROWS, hyperparameters.MAX_ELEMENTS // n_inputs), np.random.default_rng(seed)
    )
    y, fold, weight = (
        task.y[sampled_rows],
        task.fold[sampled_rows],
        task.get_weights()[sampled_rows].astype(np.float32),
    )
    offset, subsample = (
        np.full(len(y), _compute_log_odds(y, weight), np.float32),
        np.s_[: hyperparameters.ENCODING_ROWS],
    )
    columns = [column.take(sampled_rows[subsample]) for column in task.X.T]
    error = weight[subsample] * (expit(offset[subsample]) - y[subsample])
    events = None if task.events is None else task.events[sampled_rows[subsample]]
    encoding = learn_encoding(columns, task.features, error, events, n_jobs=n_jobs)
    encoded = EncodedRows(encoding, *encode_rows(encoding, task.X, sampled_rows, n_jobs), y, weight, offset)
    if task.weight is not None:
        _rescale_class_weights(encoded, task.weight[sampled_rows])
    weight /= _estimate_dispersion(encoded)
    if task.events is not None:
        _divide_by_design_effect(encoded, task.events[sampled_rows])

    odds = _compute_log_odds(y, weight)

    def build_fold(fold_index: int) -> Fold:
        held, rows = (np.flatnonzero(is_in).astype(np.int32) for is_in in (fold == fold_index, fold != fold_index))
        return Fold(
            fold_index, held, rows, _compute_log_odds(y[rows], weight[rows]) - odds, (seed + fold_index) % 2**31
        )

    filled = np.flatnonzero(np.bincount(fold)).tolist()  # a few large events, or a small resample, leave folds empty
    return (
        sampled_rows,
        encoded,
        run_in_threads(
            [partial(build_fold, fold_index) for fold_index in filled], n_jobs=n_jobs, elements_per_job=len(y)
        ),
    )


def _compute_log_odds(y: FloatArray, weight: FloatArray) -> float:
    second, first = (np.sum(weight * fraction, dtype=float) + 1e-30 for fraction in (y, 1 - y))
    return float(np.log(second / first))


def _sample_rows(task: ClassificationData, max_rows: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Sample up to about `max_rows` shuffled rows, in complete events, downsampling the majority class first."""
    in_second = task.y > 0.5
    sizes = np.maximum([len(task) - (n := np.count_nonzero(in_second)), n], 1)
    smaller = min(int(sizes.min()), max_rows // 2)
    has_hard_labels = not (task.y[:: len(task) // 1_000 + 1] % 1).any()
    larger = min(max_rows - smaller, hyperparameters.MAX_IMBALANCE * smaller + hyperparameters.EXTRA_MAJORITY_ROWS)
    probabilities = np.minimum(1, larger / sizes) if has_hard_labels else np.full(2, min(1, max_rows / len(task)))
    if probabilities.min() == 1:
        return rng.permutation(len(task))
    uniform = rng.random(len(task) if task.events is None else task.events.max() + 1, np.float32)
    is_sampled = (uniform if task.events is None else uniform[task.events]) < probabilities.astype(np.float32).take(
        in_second
    )
    return rng.permutation(np.flatnonzero(is_sampled))


def _rescale_class_weights(encoded: EncodedRows, original_weight: FloatArray) -> None:
    """Divide each class's weights by their local scale, in place, if that raises the ESS by `RESCALING_GAIN`.

    Low-weight rows, such as the tail of a falling spectrum, then have as much influence as the others. With local
    scales h0 and h1, a row's odds are multiplied by h0 / h1. That factor is known and goes into the offset, so the
    learners' target is unchanged. Each log h is a regression of log(weight) on the main, linear and quantile
    inputs.
    """
    inputs, subsample = encoded.dense[:, : 1 + encoded.encoding.n_low_order], np.s_[: hyperparameters.ENCODING_ROWS]
    by_class = original_weight * np.array([1 - encoded.y, encoded.y], float)  # float32 would underflow small weights
    log_scales, gain = np.zeros_like(by_class), 1.0
    for weight, log_scale in zip(by_class, log_scales, strict=True):
        rows = np.flatnonzero(weight[subsample])
        if len(rows) < hyperparameters.MIN_ROWS:
            return
        design, logs = inputs[rows].astype(float), np.log(weight[rows], dtype=float)
        slopes = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), (logs - logs.mean()) @ design)
        log_scale[:] = np.clip(inputs @ slopes.astype(np.float32) + logs.mean(), logs.min(), logs.max())
        gain = max(gain, summarize(np.exp(logs - log_scale[rows])).ess / summarize(weight[rows]).ess)
    if gain > hyperparameters.RESCALING_GAIN:
        by_class *= np.exp(-log_scales)
        encoded.weight[:] = by_class.sum(axis=0)
        np.divide(by_class[1], encoded.weight, out=encoded.y, where=encoded.weight > 0)
        encoded.offset[:] += log_scales[0] - log_scales[1]


def _estimate_dispersion(encoded: EncodedRows) -> float:
    """Estimate the labels' dispersion. For soft labels it is the residual variance, so a linear trend is removed."""
    y, weight, logit = (values[: hyperparameters.BLEND_ROWS] for values in (encoded.y, encoded.weight, encoded.offset))
    if (y % 1).any() and len(y) > 10 * (n_inputs := 1 + encoded.encoding.n_low_order):
        y, weight, logit = (values[: hyperparameters.ENCODING_ROWS] for values in (y, weight, logit))
        inputs = encoded.dense[: len(y), :n_inputs]
        slopes = fit_logistic(inputs, y, weight, np.ones(n_inputs), offset=logit).coefficients
        logit = logit + inputs @ slopes.astype(np.float32)
    return max(hyperparameters.MIN_DISPERSION, compute_dispersion(logit, y, weight))


def _divide_by_design_effect(encoded: EncodedRows, events: NDArray[np.intp]) -> None:
    """Divide the weights by the largest variance inflation of a score due to `events`, and set `encoded.z_scales`."""
    scores = encoded.weight * (encoded.y - expit(encoded.offset))
    in_second, effects = encoded.y > 0.5, []
    for values in encoded.dense.T[1 : 1 + min(encoded.encoding.n_main, hyperparameters.DESIGN_EFFECT_INPUTS)]:
        means = np.bincount(in_second, values, 2) / (np.bincount(in_second, minlength=2) + 1e-9)
        noise = scores * (values - means[in_second.astype(np.intp)])  # centered per class, to exclude the shift
        effects.append(max(1.0, float(np.sum(np.bincount(events, noise) ** 2) / (noise @ noise + 1e-30))))
    rows = np.s_[: hyperparameters.ENCODING_ROWS]
    cell_effects = [compute_cell_design_effect(codes, scores[rows], events[rows]) for codes in encoded.cells[rows].T]
    largest = max([1.0, *effects, *cell_effects])
    encoded.weight[:] /= largest
    encoded.z_scales[1 : 1 + len(effects)] = np.sqrt(largest / np.array(effects))
