"""Test all variables jointly, with a classifier two-sample test and with their correlations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr
from sklearn.ensemble import HistGradientBoostingClassifier

from steelyard._support.jobs import run_jobs
from steelyard.data.names import Name
from steelyard.data.sampling import RowMask, subsample_rows
from steelyard.diagnostics.checks.overlap import UncoveredRegion, find_joint_region
from steelyard.diagnostics.checks.pair import SamplePair, normalize_weights, sum_event_squares
from steelyard.kernels.arrays import Float64Array, FloatArray, IntegerArray
from steelyard.kernels.histograms import assign_bins, compute_quantile_cuts
from steelyard.kernels.least_squares import compute_gram
from steelyard.model.converters import convert_classifier
from steelyard.model.graph import evaluate_logits

# An AUC from 70,000 held-out rows of each sample has an error of 0.002, far below any useful limit.
_MAX_ROWS = 100_000
_MAX_CELLS = 3_000_000  # rows of one sample times variables, which bounds the time on wide tables
_TRAINING_FRACTION = 0.3  # of the row limit: training costs more than testing, and gains less from more rows
_MIN_ROWS = 40  # of each sample, so that the training half can fill two leaves
_QUANTILE_BINS = 48  # of each variable: about as many as these small trees can use


@dataclass(frozen=True)
class Auc:
    """The area under the ROC curve of a new classifier of the samples, on held-out rows.

    All attributes are NaN if there are too few rows.

    Attributes
    ----------
    value
        The area, which is 0.5 if the classifier cannot distinguish the samples.
    error
        Its standard error.
    p_value
        The one-sided p-value against an area of 0.5.
    """

    value: float = math.nan
    error: float = math.nan
    p_value: float = math.nan


@dataclass(frozen=True)
class Correlation:
    """The pair of variables whose correlation differs most between the samples.

    Attributes
    ----------
    names
        The two variables.
    source, target
        Their correlation in each sample.
    error
        The standard error of the difference.
    n_pairs
        The number of pairs that were compared.
    """

    names: tuple[Name, Name]
    source: float
    target: float
    error: float
    n_pairs: int

    @property
    def change(self) -> float:
        """The absolute difference between the two correlations."""
        return abs(self.source - self.target)


def compute_row_limit(pair: SamplePair) -> int:
    """Return the maximum number of rows of each sample in the joint tests."""
    return int(np.clip(_MAX_CELLS // len(pair.features), 5_000, _MAX_ROWS))


def compute_weighted_auc(
    source_score: FloatArray,
    source_weight: FloatArray,
    target_score: FloatArray,
    target_weight: FloatArray,
    events: IntegerArray | None = None,
) -> Auc:
    """Estimate the probability that a target row has a higher score than a source row, with DeLong's error.

    A row's influence is its weight times (the fraction of the other sample that it ranks correctly against, minus the
    AUC). The variance is the sum of squares of the influences, after they are summed by event. `events` has the event
    indices of the source's rows followed by the target's.
    """
    distinct, ranks = np.unique(np.concatenate([source_score, target_score]), return_inverse=True)
    if len(distinct) == 1:
        return Auc(0.5, 0.0, 1.0)
    source_ranks, target_ranks = np.split(ranks, [len(source_score)])
    source_weight, target_weight = normalize_weights(source_weight), normalize_weights(target_weight)
    source_mass = np.bincount(source_ranks, source_weight, len(distinct))
    target_mass = np.bincount(target_ranks, target_weight, len(distinct))
    source_below = np.cumsum(source_mass) - source_mass / 2
    target_above = 1 - np.cumsum(target_mass) + target_mass / 2
    auc = float(np.sum(target_mass * source_below))
    influences = np.concatenate(
        [source_weight * (target_above[source_ranks] - auc), target_weight * (source_below[target_ranks] - auc)]
    )
    error = math.sqrt(sum_event_squares(influences, events))
    return Auc(auc, error, float(ndtr((0.5 - auc) / max(error, 1e-12))))


def run_classifier_test(pair: SamplePair, n_jobs: int | None) -> tuple[Auc, Auc, UncoveredRegion | None]:
    """Return the AUC before and after reweighting, and the part of the target whose scores the source lacks."""
    train, test = _split_train_test(pair)
    if min(pair.row_counts) < _MIN_ROWS or not (train.has_positive_sums() and test.has_positive_sums()):
        return Auc(), Auc(), None

    # The variables are binned here because scikit-learn's binning is slow with sample weights.
    X_train, X_test = (part.stack_rows().astype(float, copy=False) for part in (train, test))
    for columns in zip(X_train.T, X_test.T, strict=True):
        cuts = compute_quantile_cuts(columns[0], _QUANTILE_BINS, isolate=1 / _QUANTILE_BINS)
        for column in columns:
            column[:] = assign_bins(column, cuts, n_jobs=1)

    stages = pair.tested_stages
    jobs = [
        partial(_score_test_rows, X_train, train.weightings[stage], train.target_weight, X_test) for stage in stages
    ]
    pooled_scores = run_jobs(jobs, label="closure", elements_per_job=X_train.size, n_jobs=n_jobs)
    scores = [np.split(pooled, [len(test.before)]) for pooled in pooled_scores]
    # A proxy target has the same sampling noise as the source, which would cancel in sums by event.
    events = None if pair.has_proxy_target else test.events
    aucs = [
        compute_weighted_auc(source_score, test.weightings[stage], target_score, test.target_weight, events)
        for stage, (source_score, target_score) in zip(stages, scores, strict=True)
    ]
    return aucs[0], aucs[-1], find_joint_region(test, *scores[0])


def _split_train_test(pair: SamplePair) -> tuple[SamplePair, SamplePair]:
    """Split the rows by event, since the classifier would otherwise recognize the test rows of a training event."""
    rng = np.random.default_rng(0)
    max_train_count = int(_TRAINING_FRACTION * compute_row_limit(pair))
    train_counts = [min(row_count // 2, max_train_count) for row_count in pair.row_counts]
    if (events := pair.events) is None:
        source_parts, target_parts = (
            np.split(rng.permutation(row_count), [train_count])
            for row_count, train_count in zip(pair.row_counts, train_counts, strict=True)
        )
    else:
        is_training_event: RowMask = rng.random(int(events.max()) + 1) < sum(train_counts) / len(events)
        masks = np.split(is_training_event[events], [len(pair.before)])
        source_parts, target_parts = ([np.flatnonzero(mask), np.flatnonzero(~mask)] for mask in masks)
    train, test = map(pair.select_rows, source_parts, target_parts, strict=True)
    return train, test


def _score_test_rows(
    X_train: Float64Array, source_weight: Float64Array, target_weight: Float64Array, X_test: Float64Array
) -> Float64Array:
    """Train boosted trees to classify the samples, and return their logits on `X_test`.

    A row of negative weight joins the other class. The logit then still has the sign of target minus source density.
    """
    signed_weight = np.concatenate([-normalize_weights(source_weight), normalize_weights(target_weight)])
    weight = np.abs(signed_weight)
    row_count = len(X_train)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.25,
        max_iter=int(np.clip(row_count // 200, 12, 30)),
        max_leaf_nodes=int(np.clip(row_count // 500, 6, 20)),
        min_samples_leaf=max(10, row_count // 400),
        l2_regularization=10.0,
        early_stopping=False,
        random_state=0,
    )
    trees.fit(X_train, signed_weight > 0, sample_weight=weight / weight.mean())
    return evaluate_logits(convert_classifier(trees, X_train[subsample_rows(row_count, 200)]), X_test, n_jobs=1)


def compare_correlations(pair: SamplePair, edges: Sequence[Float64Array], n_jobs: int | None) -> dict[str, Correlation]:
    """Return the largest difference in correlation before and after reweighting, by stage.

    Values are clipped to the range of their `edges`, and missing values are replaced with its center.
    """
    numeric = [
        index for index, feature in enumerate(pair.features) if not feature.labels and feature.low < feature.high
    ]
    if len(numeric) < 2 or not pair.has_positive_sums():
        return {}
    source_columns, target_columns = (
        [_rescale_column(columns[index], edges[index]) for index in numeric] for columns in (pair.source, pair.target)
    )
    target = _CorrelationMatrix(target_columns, pair.target_weight, n_jobs)
    correlations = {}
    for stage in pair.tested_stages:
        source = _CorrelationMatrix(source_columns, pair.weightings[stage], n_jobs)
        changes = np.nan_to_num(np.abs(source.values - target.values), nan=-1)
        changes[np.tril_indices(len(numeric))] = -1
        first, second = divmod(int(np.argmax(changes)), len(numeric))
        if changes[first, second] >= 0:
            correlations[stage] = Correlation(
                names=(pair.names[numeric[first]], pair.names[numeric[second]]),
                source=float(source.values[first, second]),
                target=float(target.values[first, second]),
                error=math.hypot(
                    source.estimate_error(first, second, pair.source_events),
                    target.estimate_error(first, second, pair.target_events),
                ),
                n_pairs=int((changes >= 0).sum()),
            )
    return correlations


def _rescale_column(column: FloatArray, edges: Float64Array) -> Float64Array:
    """Map the range of `edges` to [-0.5, 0.5], with clipping, and NaN to 0."""
    low, high = edges[0], edges[-1]
    scaled: Float64Array = (np.clip(column.astype(float), low, high) - low) / (high - low) - 0.5
    scaled[np.isnan(scaled)] = 0
    return scaled


class _CorrelationMatrix:
    """The weighted correlations of one sample's columns. Those of a constant column are NaN."""

    def __init__(self, columns: list[Float64Array], weight: Float64Array, n_jobs: int | None) -> None:
        self._columns, self._weight = columns, normalize_weights(weight)
        moments = compute_gram([*columns, np.ones(len(weight))], self._weight, n_jobs=n_jobs)
        self._means = moments[-1, :-1]
        covariance = moments[:-1, :-1] - np.outer(self._means, self._means)
        variances = covariance.diagonal()
        self._stds = np.sqrt(np.where(variances > 1e-12, variances, np.nan))
        self.values = covariance / np.outer(self._stds, self._stds)

    def estimate_error(self, first: int, second: int, events: IntegerArray | None) -> float:
        """Return the standard error of one correlation from each row's influence, which assumes no distribution."""
        x, y = ((self._columns[index] - self._means[index]) / self._stds[index] for index in (first, second))
        influences = self._weight * (x * y - self.values[first, second] * (x * x + y * y) / 2)
        return math.sqrt(sum_event_squares(influences, events))
