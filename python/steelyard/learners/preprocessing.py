"""Turn two samples into training rows, and cross-fit stages on them.

Preprocessing dithers rounded columns, detects events, assigns folds, balances the classes, and removes negative weights
for learners that accept none.

A signed sample has the density |w| * g, where g(row) = E[sign | row] under |w|. So g is learned with the sign as the
label, and training uses the net weight |w| * g. Dropping the negative rows, or using |w|, would give another density.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from steelyard._support import progress
from steelyard.data.sampling import RowSelection, subsample_rows
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.kernels.weights import summarize
from steelyard.learners.coarsening import (
    CoarseColumn,
    dither_column,
    find_coarse_columns,
    find_heaped_columns,
    ungroup_rows,
)
from steelyard.learners.ensemble.ensemble import cross_fit_ensemble
from steelyard.learners.groups import (
    GroupIds,
    factorize_ids,
    find_duplicate_ids,
    find_events,
    find_recurring_values,
    has_material_events,
    subsample_for_ties,
)
from steelyard.learners.hyperparameters import FAST_EFFORT
from steelyard.learners.protocol import ClassificationData, CrossFit, Learner
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ModelNode

DEFAULT_FOLDS = 4  # each model trains on three quarters of the rows; more folds cost time and gain little
_MAX_SHUFFLED_ROWS = 65_537  # per fold; further rows repeat the pattern, since a shuffle beyond the cache size is slow
_LABEL_MARGIN = 1e-6  # keeps a float32 soft label from rounding to 0 or 1
_MIN_MEAN_SIGN = 0.002  # relative to the sample's; keeps the ratio finite where the net weight is zero or negative

_EVALUATION_ROWS = 50_000  # measure a gain to about a millinat, in a few milliseconds
_CHECK_ROWS = 16_000  # reveal noise of 0.2 in a deployed log ratio
# A deployed model's excess loss over its out-of-fold loss is reported if it exceeds all of these.
_MIN_EXCESS_SIGMAS = 3.0  # one false alarm in a thousand fits
_MIN_EXCESS_FRACTION = 0.1  # of the gain
_MIN_EXCESS_NATS = 1e-4  # an error of 3% in the ratio; it applies where the gain is 0


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Cross-fits the stages of one fit, all on the same rows and folds."""

    data: ClassificationData
    """The source's rows and then the target's, labeled 0 and 1 and not yet weighted. None has weight zero."""
    source_weight: FloatArray
    target_weight: FloatArray
    duplicate_ids: GroupIds | None
    """If the samples have rows in common, an id that is equal for a row and its copy in the other sample."""
    source_rows: RowSelection
    """The source rows that `subsample_events` selected."""
    seed: int
    n_jobs: int | None
    coarse_columns: Sequence[CoarseColumn] = ()
    _net_weights: dict[tuple[str, int], FloatArray] = field(default_factory=dict, init=False)

    @property
    def n_source(self) -> int:
        return len(self.source_weight)

    def compute_source_logits(self, part: ModelNode) -> Float64Array:
        """Evaluate `part` at the source's training rows."""
        return self.data.compute_logits(part, slice(self.n_source), self.n_jobs)

    def fit_ratio(
        self, label: str, learner: Learner, n_columns: int, source_ratio: Float64Array | None = None
    ) -> CrossFit:
        """Learn the log ratio in the first `n_columns`, from the source times `source_ratio` to the target.

        `label` names the stage in progress messages. The result's `held_out` has the source's rows only.
        """
        source, target, offset = self.source_weight, self.target_weight, 0.0
        if not learner.learner_tags.signed_weights:
            target = self._get_net_weights("target", n_columns)
            if source.min() < 0:
                net_weight = self._get_net_weights("source", n_columns)
                source = _regularize_net_weights(net_weight, source)
                # The weight that was added where signs cancel must not dilute the source's density elsewhere.
                factor = 1.0 if source_ratio is None else source_ratio
                offset = float(np.log(np.sum(net_weight * factor) / np.sum(source * factor)))
        weight = _balance_classes(source if source_ratio is None else source * source_ratio, target)
        data = replace(self._select_columns(n_columns), weight=weight)

        if self.duplicate_ids is None or not learner.learner_tags.soft_labels:
            fit = self._fit_stage(label, learner, data)
        else:
            merged = _merge_duplicates(data, self.duplicate_ids)
            fit = self._fit_stage(label, learner, merged).select_rows(self.duplicate_ids)
            fit = replace(fit, training_data=replace(data, held_out=fit.held_out))
        if source is not self.source_weight or target is not self.target_weight:
            signs = np.concatenate([self.source_weight / source, self.target_weight / target])
            signed_data = replace(data, held_out=fit.held_out, signed_weight=signs * data.get_weights())
            fit = replace(fit, training_data=signed_data)
        return fit.select_rows(slice(self.n_source), offset)

    def fit_mean(self, label: str, learner: Learner, n_columns: int, ratio: Float64Array) -> CrossFit:
        """Learn log E[ratio | the first `n_columns`] over the source, with a learner that accepts soft labels.

        That is the logit between the source and the same rows times `ratio`, with the classes left unbalanced.
        A row's two copies are one row of weight w (1 + ratio) and label ratio / (1 + ratio), so their noise cancels.
        """
        weight = self._get_net_weights("source", len(self.data.features)) * (1 + ratio)
        y = (ratio / (1 + ratio)).clip(_LABEL_MARGIN, 1 - _LABEL_MARGIN).astype(np.float32)
        source = self._select_columns(n_columns).take(slice(self.n_source))
        data = replace(source, y=y, weight=weight / weight.mean())
        fit = self._fit_stage(label, learner, data).select_rows(slice(None), data.base_logit)
        return replace(fit, training_data=None)

    def subsample_events(self, n_rows: int) -> TrainingSet:
        """Select `n_rows` of both samples together at random, event by event."""
        events = np.arange(len(self.data)) if self.data.events is None else self.data.events
        event_ranks = np.random.default_rng(self.seed).permutation(int(events.max()) + 1)
        selected = np.sort(np.argsort(event_ranks[events], kind="stable")[:n_rows])
        data = self.data.take(selected)
        n_source = int(np.searchsorted(selected, self.n_source))
        source, target = np.split(np.concatenate([self.source_weight, self.target_weight])[selected], [n_source])
        if not (source.sum() > 0 and target.sum() > 0 and all(map(np.ptp, np.split(data.fold, [n_source])))):
            raise ValueError(f"{n_rows:,} rows are too few to cross-fit both samples")
        duplicate_ids = None if self.duplicate_ids is None else factorize_ids(self.duplicate_ids[selected])
        return TrainingSet(data, source, target, duplicate_ids, selected[:n_source], self.seed, self.n_jobs)

    def _select_columns(self, n_columns: int) -> ClassificationData:
        return replace(self.data, X=self.data.X[:, :n_columns], features=self.data.features[:n_columns])

    def _fit_stage(self, label: str, learner: Learner, data: ClassificationData) -> CrossFit:
        """Run `learner`, measure its gain, and check the deployed model against the out-of-fold log ratios."""
        with progress.prefix_label(label):
            fit = learner.cross_fit(data, self.seed, self.n_jobs)
        data = replace(data, held_out=fit.held_out)
        gain, excess_loss = _evaluate_fit(fit.part, data, self.n_jobs)
        messages = fit.warnings
        if excess_loss:
            messages += (
                f"The deployed {learner.name} disagrees with its out-of-fold ratios: its log loss is "
                f"{1e3 * excess_loss:.2g} millinats worse. Closure will be worse on new rows than on the training "
                "rows. Refit with another random_state or classifier.",
            )
        return replace(fit, warnings=messages, learner=learner.name, gain=gain, training_data=data)

    def _get_net_weights(self, role: str, n_columns: int) -> FloatArray:
        """Return non-negative weights with a sample's sum, and with its signed density in the first `n_columns`."""
        weight = self.source_weight if role == "source" else self.target_weight
        if weight.min() >= 0:
            return weight
        if (role, n_columns) not in self._net_weights:
            rows = slice(self.n_source) if role == "source" else slice(self.n_source, None)
            with progress.prefix_label(role), progress.prefix_label("signs"):
                data = self._select_columns(n_columns).take(rows)
                self._net_weights[role, n_columns] = _fit_net_weights(data, weight, self.seed, self.n_jobs)
        return self._net_weights[role, n_columns]


def build_training_set(
    X: FloatArray,
    weights: Sequence[FloatArray],
    features: tuple[Feature, ...],
    *,
    events: GroupIds | None = None,
    n_folds: int = DEFAULT_FOLDS,
    random_state: Any,
    n_jobs: int | None,
) -> TrainingSet:
    """Dither rounded columns, detect events unless `events` is passed, and assign the folds.

    `X` holds the source's rows and then the target's, and is modified in place. `weights` has an array for each sample.
    """
    source_weight, target_weight = weights
    seed, n_source = generate_seed(random_state), len(source_weight)
    coarse_columns, events = detect_coarsening_and_events(
        X, n_source, features, events, seed, n_jobs, target_weight=target_weight
    )
    y = np.zeros(len(X), np.float32)
    y[n_source:] = 1
    fold = _assign_folds(y, events, n_folds, np.random.default_rng(seed))
    data = ClassificationData(X, y, None, fold, n_folds, features, events)
    duplicate_ids = find_duplicate_ids(X, n_source, events, n_jobs)
    return TrainingSet(data, source_weight, target_weight, duplicate_ids, slice(None), seed, n_jobs, coarse_columns)


def detect_coarsening_and_events(
    X: FloatArray,
    n_source: int,
    features: Sequence[Feature],
    events: GroupIds | None,
    seed: int,
    n_jobs: int | None,
    *,
    target_weight: FloatArray | None = None,
) -> tuple[list[CoarseColumn], GroupIds | None]:
    """Return the columns that one sample coarsens, and `events` or else the detected events. Dither `X` in place."""
    target = X[n_source:] if target_weight is None else ungroup_rows(X[n_source:], target_weight)
    coarse_columns = find_coarse_columns(subsample_for_ties(X[:n_source]), subsample_for_ties(target), features)
    grids = {coarse.column: coarse.grid for coarse in coarse_columns if coarse.grid and coarse.is_dithered}
    unrounded = [column for column in range(len(features)) if column not in grids]  # rounding, too, makes ties
    if events is None and unrounded:
        unrounded_features = [features[column] for column in unrounded]
        events = find_events(X[:, unrounded] if grids else X, n_source, unrounded_features, n_jobs)
    for column, grid in grids.items():
        dither_column(X[:, column], n_source, grid, np.random.default_rng([seed, column]))
    subsamples = [subsample_for_ties(rows) for rows in np.split(np.arange(len(X)), [n_source])]
    if events is not None:  # the rows of an event would look like a heap
        subsamples = [rows[np.unique(events[rows], return_index=True)[1]] for rows in subsamples]
    heaped_columns = find_heaped_columns(X[subsamples[0]], X[subsamples[1]], features)
    known_columns = {coarse.column for coarse in coarse_columns}
    return coarse_columns + [heaped for heaped in heaped_columns if heaped.column not in known_columns], events


def generate_seed(random_state: Any) -> int:
    """Return an integer seed from an integer, a `Generator`, a `RandomState` or None."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def _assign_folds(
    y: NDArray[np.float32], events: GroupIds | None, n_folds: int, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Assign rows, or entire events, to folds at random, stratified by class."""
    if events is not None:
        event_class = np.zeros(events.max() + 1, np.float32)
        event_class[events] = y
        return _assign_folds(event_class, None, n_folds, rng)[events]
    fold = np.empty(len(y), np.uint8)
    for is_in_class in (y == 0, y != 0):
        row_count = int(np.count_nonzero(is_in_class))
        repeat_count = min(row_count // n_folds + 1, _MAX_SHUFFLED_ROWS)
        pattern = np.tile(np.arange(n_folds, dtype=np.uint8), repeat_count)[:row_count]
        rng.shuffle(pattern)
        fold[is_in_class] = np.resize(pattern, row_count)
    return fold


def _balance_classes(source: FloatArray, target: FloatArray) -> FloatArray | None:
    """Concatenate both samples' weights and rescale them to mean 1. Return None if each sample's are constant.

    Each class gets a total in proportion to its effective size, which wastes no rows if one sample is far larger.
    `ClassificationData.base_logit` removes the remaining imbalance from the logit.
    """
    if np.ptp(source) == 0 and np.ptp(target) == 0:
        return None
    sizes = np.array([summarize(source).ess, summarize(target).ess])
    source_total, target_total = sizes / sizes.sum() * (len(source) + len(target))
    return np.concatenate([source / source.sum() * source_total, target / target.sum() * target_total])


def _merge_duplicates(data: ClassificationData, duplicate_ids: GroupIds) -> ClassificationData:
    """Return one row with a soft label for each id, in the order of the ids.

    The loss is unchanged, but a learner can now detect that the labels have almost no noise, and fit a weak shift.
    """
    _, first_rows = np.unique(duplicate_ids, return_index=True)
    weight = np.bincount(duplicate_ids, data.get_weights())
    y = np.bincount(duplicate_ids, data.get_weights() * data.y) / weight
    return replace(data.take(first_rows), y=y.astype(np.float32), weight=weight / weight.mean())


def _fit_net_weights(data: ClassificationData, weight: FloatArray, seed: int, n_jobs: int | None) -> FloatArray:
    """Return |weight| * g for the rows of `data`, scaled to the sum of `weight`."""
    magnitude = np.abs(weight)
    is_positive = (weight > 0).astype(np.float32)
    signs = replace(data, y=is_positive, weight=None if np.ptp(magnitude) == 0 else magnitude / magnitude.mean())
    logit = cross_fit_ensemble(signs, effort=FAST_EFFORT, seed=seed, n_jobs=n_jobs).held_out + signs.base_logit
    # With p = P(positive | row), g = 2 p - 1 = tanh(logit / 2).
    net_weight: FloatArray = magnitude * np.maximum(np.tanh(logit / 2), _MIN_MEAN_SIGN * weight.sum() / magnitude.sum())
    net_weight *= weight.sum() / net_weight.sum()
    return net_weight


def _regularize_net_weights(net_weight: FloatArray, weight: FloatArray) -> FloatArray:
    """Increase a source's net weights toward |weight| where g is near 0, which limits the ratio there.

    A large ratio on a net weight near zero only multiplies the noise of the signs. Where the mean sign is g, one
    effective row takes 1 / g^2 rows and has the weight of 1 / g of them, and the ratio that restores the density grows
    as 1 / g. So an effective row has weight 1 / g^2. The automatic cap allows sqrt(effective size), so the smallest
    useful g is

        g_min = (the sample's mean sign) * (effective size)^(-1/4).

    Below it, training uses g_min^2 / g instead of g, so the ratio falls again as g goes to 0.
    """
    magnitude = np.abs(weight)
    min_mean_sign = weight.sum() / magnitude.sum() * summarize(weight).ess ** -0.25
    regularized: FloatArray = np.maximum(
        net_weight, magnitude * np.minimum(1, min_mean_sign**2 * magnitude / net_weight)
    )
    return regularized


def _evaluate_fit(part: ModelNode, data: ClassificationData, n_jobs: int | None) -> tuple[float, float]:
    """Return the gain of `data.held_out`, and the excess log loss of `part` over it, or 0 if that is insignificant.

    Both are per row. `part` was trained on these rows and the fold models were not, so its loss should be no higher.
    It is evaluated with the values of events replaced, so that it gains nothing from having memorized those.
    """

    def compute_excess_losses(rows: RowSelection, log_ratio: Float64Array | float) -> tuple[Float64Array, Float64Array]:
        """Return the weights of `rows`, and their weighted loss under `log_ratio` minus that out of fold."""
        y, weight = data.y[rows], data.get_weights()[rows]
        weight = weight * (len(data) / len(y) / np.sum(data.get_weights(), dtype=float))
        losses = []
        for values in (log_ratio, np.asarray(data.held_out)[rows]):
            logit = np.add(values, data.base_logit)
            losses.append(np.maximum(logit, 0) + np.log1p(np.exp(-np.abs(logit))) - y * logit)
        return weight, weight * (losses[0] - losses[1])

    gain = float(compute_excess_losses(subsample_rows(len(data), _EVALUATION_ROWS), 0.0)[1].sum())
    if data.events is not None and not has_material_events(data.events):
        data = replace(data, events=None)
    rows = subsample_rows(len(data), _CHECK_ROWS if data.events is None else _EVALUATION_ROWS)
    weight, excess_terms = compute_excess_losses(rows, _compute_new_event_logits(part, data, rows, n_jobs))
    excess = float(excess_terms.sum())
    deviations = excess_terms - weight * excess
    if data.events is not None:
        deviations = np.bincount(data.events[rows], deviations)
    stderr = float(np.sum(deviations**2)) ** 0.5
    threshold = max(_MIN_EXCESS_SIGMAS * stderr, _MIN_EXCESS_FRACTION * gain, _MIN_EXCESS_NATS)
    return gain, excess if excess > threshold else 0.0


def _compute_new_event_logits(
    part: ModelNode, data: ClassificationData, rows: RowSelection, n_jobs: int | None
) -> Float64Array:
    """Evaluate `part` at `rows`, with each number that only the rows of one event share replaced by the next larger.

    That emulates new events, which lie arbitrarily near these but never repeat their values, without holding any out.
    """
    if data.events is None:
        return data.compute_logits(part, rows, n_jobs)
    columns = [column[rows] for column in data.X.T]
    for index, feature in enumerate(data.features):
        if not feature.n_codes:
            values, codes, counts = np.unique(columns[index], return_inverse=True, return_counts=True)
            has_successor = np.append(np.isfinite(values[1:]), False)
            is_replaced = (counts > 1) & has_successor & ~find_recurring_values(codes, data.events[rows])
            columns[index] = values[codes + is_replaced[codes]]
    return evaluate_logits(part, columns, n_jobs=n_jobs)
