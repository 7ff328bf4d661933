"""Importance-weighted cross-validation (Sugiyama, Krauledat and Mueller 2007), of the flattening and in searches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.parallel import Parallel, delayed

from steelyard.kernels.arrays import Float64Array, IntegerArray, get_shape, iter_row_blocks, take_rows
from steelyard.kernels.least_squares import solve_least_squares
from steelyard.kernels.weights import summarize
from steelyard.learners.external import fit_with_weights
from steelyard.shift.importance import compute_importance
from steelyard.shift.inputs import read_importance, read_prior, read_row_values, to_estimator_input
from steelyard.shift.regressor import WeightedLeastSquares
from steelyard.stats.least_squares import (
    check_wls_options,
    make_nonfinite_error,
    read_regression_inputs,
    require_aligned_indexes,
)

_MAX_HELD_OUT_ROWS = 100_000  # effective rows, which determine a risk to about half a percent
_MIN_RELIABLE_ROWS = 100  # effective rows, from which cross-validation covers the target well enough to be trusted
_SIGNIFICANCE_FACTOR = 3  # on the tolerance; noise rarely puts a flat curve's minimum 1.5 errors below its start
_MIN_FINE_GRID_SIZE = 8  # exponents, from which a smooth curve's second differences are small relative to its depth
_MAX_FOLD_SUMS = 1 << 26  # folds x columns^2, about half a gigabyte of normal matrices an exponent

type Loss = (
    Literal["squared_error", "absolute_error", "zero_one", "brier", "log_loss"] | Callable[[Any, Any], Any] | None
)
"""A name, or a function from (y, the output of `predict`) to one loss per row."""

_RESIDUAL_LOSSES: dict[Loss, np.ufunc] = {"squared_error": np.square, "absolute_error": np.abs}

type Split = tuple[IntegerArray | None, IntegerArray]
"""The indices of the training and the held-out rows. None stands for every row that is not held out."""
type HeldOutLosses = tuple[IntegerArray, Float64Array]
"""Row indices, and their losses of shape (exponents, rows)."""


@dataclass(frozen=True, eq=False)
class FlatteningCurve:
    """The cross-validated estimate of the target's loss at each flattening exponent.

    Attributes
    ----------
    exponents, risk
        The exponents in increasing order, and the estimated loss at each.
    stderr
        The standard error of each risk's difference from the minimum. Both use the same rows, so most noise cancels.
    effective_rows
        The effective size of the source at exponent 1.
    """

    exponents: Float64Array
    risk: Float64Array
    stderr: Float64Array
    effective_rows: float

    def choose_exponent(self, tolerance: float) -> float:
        """Choose the exponent of minimum risk, or a safer one whose risk is not significantly higher.

        Few effective rows miss the target's tail, and so understate the risk of small exponents. In that case the
        largest exponent within `tolerance` of the minimum is chosen. With many rows, the minimum of a noisy curve
        overstates the benefit of weighting, so the smallest exponent is chosen unless it is worse by three times
        `tolerance`. The threshold also includes the curve's roughness, which biases the minimum of tree models.

        Parameters
        ----------
        tolerance
            A number of standard errors. 0 chooses the minimum.

        Returns
        -------
        float
            One of `exponents`.
        """
        excess = self.risk - self.risk.min()
        if self.effective_rows < _MIN_RELIABLE_ROWS:
            return float(self.exponents[excess <= tolerance * self.stderr].max())
        roughness = np.median(np.abs(np.diff(self.risk, 2))) if len(self.risk) >= _MIN_FINE_GRID_SIZE else 0.0
        is_noise = excess[0] < tolerance * (_SIGNIFICANCE_FACTOR * self.stderr[0] + 2 * roughness)
        return float(self.exponents[0 if is_noise else excess.argmin()])


@dataclass(frozen=True, eq=False)
class LabeledSource:
    """The arguments of an estimator's `fit`: labeled rows, with their prior weights and their importance."""

    X: Any
    y: Any
    prior: Float64Array
    importance: Float64Array

    def take_rows(self, rows: IntegerArray) -> LabeledSource:
        return LabeledSource(_safe_indexing(self.X, rows), self.y[rows], self.prior[rows], self.importance[rows])

    def flatten_weights(self, exponent: float) -> Float64Array:
        """Return prior * importance^exponent, scaled to the prior's sum so that penalties are comparable."""
        weight: Float64Array = self.importance**exponent
        weight *= self.prior
        total = weight.sum()
        if not total > 0:
            raise ValueError(
                f"sample_weight * importance^{exponent:g} must have a positive sum over the training rows of every "
                f"fold, got {total:.3g}; too few rows carry weight"
            )
        weight *= self.prior.sum() / total
        return weight

    def fit_estimator(self, estimator: Any, weight: Float64Array) -> Any:
        model = clone(estimator)
        with config_context(enable_metadata_routing=False):
            fit_with_weights(model, self.X, self.y, weight)
        return model


def compute_flattening_curve(
    estimator: Any,
    source: LabeledSource,
    exponents: Float64Array,
    *,
    loss: Loss,
    cv: Any,
    groups: Any,
    seed: int,
    n_jobs: Any,
) -> FlatteningCurve:
    """Train with flattened weights, and weight every held-out loss by the unflattened importance."""
    weight = source.flatten_weights(1)
    weight /= weight.sum()  # so that its squares are in range
    splits = _make_splits(cv, source, groups, is_classifier(estimator), seed)
    if not weight.all() and not all(weight[_get_training_rows(split, len(weight))].any() for split in splits):
        raise ValueError(
            f"sample_weight * importance is non-zero in {np.count_nonzero(weight):,} of {len(weight):,} rows, which "
            "leaves a fold of cv none to train on; check the importance, or fix the exponent, as in flattening=1"
        )
    if is_classifier(estimator):
        splits = _drop_single_class_splits(source.y, splits)
    if _can_reuse_fold_sums(estimator, source, splits, loss):
        held_out: Iterable[HeldOutLosses] = _compute_losses_from_sums(estimator, source, exponents, splits, loss)
    else:
        if isinstance(cv, Integral):  # more folds would cost refits and barely reduce the error
            splits = splits[: int(np.ceil(len(splits) * _MAX_HELD_OUT_ROWS / summarize(weight).ess))]
        jobs = (delayed(_compute_losses_by_refitting)(estimator, source, exponents, split, loss) for split in splits)
        held_out = Parallel(n_jobs, return_as="generator")(jobs)
    return _summarize_losses(exponents, held_out, weight)


def _make_splits(cv: Any, source: LabeledSource, groups: Any, stratify: bool, seed: int) -> list[Split]:
    n_rows = len(source.y)
    if groups is not None and groups.shape[:1] != (n_rows,):
        raise ValueError(f"groups must have {n_rows} entries, one per row of X, got shape {groups.shape}")
    if isinstance(cv, Integral):
        if int(cv) < 2 or n_rows < 2:
            raise ValueError(f"cv must be 2 or more folds of 2 or more rows, got cv={cv} and n_samples={n_rows}")
        if groups is None:
            n_folds = min(int(cv), n_rows)
            order = np.random.default_rng(seed).permutation(n_rows)
            if stratify:
                order = order[np.argsort(np.unique(source.y, return_inverse=True)[1][order], kind="stable")]
            has_weight = (source.prior != 0) & (source.importance != 0)
            if not has_weight.all():  # distribute the rows of nonzero weight evenly over the folds
                order = order[np.argsort(has_weight[order], kind="stable")]
            return [(None, np.sort(order[fold::n_folds])) for fold in range(n_folds)]
        if (n_groups := len(np.unique(groups))) < 2:
            raise ValueError("groups must have two or more values to make folds, got one")
        cv = GroupKFold(min(int(cv), n_groups), shuffle=True, random_state=seed)
    splits: list[Split] = []
    rows = np.arange(n_rows)  # converts masks and negative indices
    for train, test in check_cv(cv, source.y, classifier=stratify).split(source.X, source.y, groups):
        splits.append((None if _is_partition([train, test], n_rows) else rows[train], rows[test]))
    if not splits:
        raise ValueError("cv gave no splits; a generator is exhausted by its first fit, so pass a list")
    return splits


def _get_training_rows(split: Split, n_rows: int) -> IntegerArray:
    train, test = split
    return np.delete(np.arange(n_rows), test) if train is None else train


def _drop_single_class_splits(y: Any, splits: list[Split]) -> list[Split]:
    """Drop the splits whose training rows have one class, since their predictions do not depend on the exponent."""
    classes, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    valid_splits = [split for split in splits if np.ptp(codes[_get_training_rows(split, len(y))])]
    if not valid_splits:
        raise ValueError(
            "y must have more than one class among the training rows of some fold of cv; "
            f"its rows by class are {dict(zip(classes[:5].tolist(), counts[:5].tolist(), strict=True))}"
        )
    return valid_splits


def _is_partition(parts: list[IntegerArray], n_rows: int) -> bool:
    is_covered = np.zeros(n_rows, bool)
    for part in parts:
        is_covered[part] = True
    return sum(map(len, parts)) == n_rows and bool(is_covered.all())


def _can_reuse_fold_sums(estimator: Any, source: LabeledSource, splits: list[Split], loss: Loss) -> bool:
    return (
        type(estimator) is WeightedLeastSquares
        and estimator.ridge == 0
        and loss in _RESIDUAL_LOSSES
        and len(splits) * np.shape(source.X)[-1] ** 2 < _MAX_FOLD_SUMS
        and all(train is None for train, _ in splits)
        and _is_partition([test for _, test in splits], len(source.y))
    )


def _compute_losses_from_sums(
    estimator: WeightedLeastSquares, source: LabeledSource, exponents: Float64Array, splits: list[Split], loss: Loss
) -> Iterator[HeldOutLosses]:
    """Yield the losses of least squares, for which one pass that sums each fold gives every fit."""
    check_wls_options(estimator.intercept, estimator.ridge)
    inputs = read_regression_inputs(clone(estimator).validate_rows(source.X, reset=True), source.y, source.prior)
    X, y, folds = inputs.features, inputs.responses, [test for _, test in splits]
    weights = [source.flatten_weights(exponent) for exponent in exponents]
    try:
        fits, _ = solve_least_squares(
            X, y, weights, folds=folds, intercept=estimator.intercept, n_jobs=estimator.n_jobs
        )
    except OverflowError:
        raise make_nonfinite_error(inputs) from None
    for fold, solutions in zip(folds, fits, strict=True):
        stacked = np.hstack(list(solutions)).T
        for block in iter_row_blocks(len(fold), get_shape(X)[1]):
            rows = fold[block]
            residuals = (stacked[:, 1:] @ take_rows(X, rows).T).reshape(len(exponents), -1, len(rows))
            residuals += stacked[:, 0].reshape(len(exponents), -1, 1)
            residuals -= take_rows(y, rows).T
            yield rows, _RESIDUAL_LOSSES[loss](residuals, out=residuals).mean(axis=1)


def _compute_losses_by_refitting(
    estimator: Any, source: LabeledSource, exponents: Float64Array, split: Split, loss: Loss
) -> HeldOutLosses:
    training = source.take_rows(_get_training_rows(split, len(source.y)))
    held_out = source.take_rows(split[1])
    if type(estimator) is Pipeline and len(estimator) > 1:  # only its last step sees the weights
        steps, estimator = clone(estimator[:-1]), estimator[-1]
        with config_context(enable_metadata_routing=False):
            training = replace(training, X=steps.fit_transform(training.X, training.y))
            held_out = replace(held_out, X=steps.transform(held_out.X))
    model: Any = None
    losses = []
    for exponent in exponents:
        weight = training.flatten_weights(exponent)
        if type(model) is LogisticRegression:  # the loss is convex, so a warm start affects only the speed
            model.set_params(warm_start=True).fit(training.X, training.y, weight)
        else:
            model = training.fit_estimator(estimator, weight)
        losses.append(_compute_row_losses(loss, model, held_out.X, held_out.y))
    return split[1], np.array(losses)


def _summarize_losses(
    exponents: Float64Array, held_out: Iterable[HeldOutLosses], weight: Float64Array
) -> FlatteningCurve:
    """Pool the losses of all folds, so that each fold counts in proportion to its weight.

    With terms a_ei = weight_i * loss_ei, the variance of the risk at e minus that at the best b is sum (a_ei - a_bi)^2.
    b is known only at the end, so all pairwise products are summed. Subtracting the last exponent aids precision.
    """
    total, sums, products = 0.0, np.zeros(len(exponents)), np.zeros((len(exponents),) * 2)
    for rows, losses in held_out:
        held_out_weight = weight[rows]
        losses *= held_out_weight
        total += held_out_weight.sum()
        sums += losses.sum(axis=1)
        losses -= losses[-1].copy()
        products += losses @ losses.T
    if not (total > 0 and np.isfinite(products).all()):
        raise ValueError(f"held-out rows must have a positive weight and finite losses, got {total:g} and {sums}")
    best = sums.argmin()
    squares = products.diagonal() - 2 * products[best] + products[best, best]
    return FlatteningCurve(exponents, sums / total, np.sqrt(squares.clip(0)) / total, summarize(weight).ess)


def choose_loss(loss: Loss, estimator: Any) -> Loss:
    """Validate `loss` for `estimator`. The default is the squared error of its predictions or probabilities."""
    names: tuple[Loss, ...] = tuple(_RESIDUAL_LOSSES)
    if is_classifier(estimator):
        names = ("brier", "log_loss", "zero_one") if hasattr(estimator, "predict_proba") else ("zero_one",)
    if not (loss is None or callable(loss) or loss in names):
        raise ValueError(f"loss must be a function or one of {names} for {estimator!r}, got {loss!r}")
    return loss or names[0]


def _compute_row_losses(loss: Loss, estimator: Any, X: Any, y: Any) -> Float64Array:
    """Return each row's loss, averaged over the outputs if there are several."""
    if loss in ("brier", "log_loss"):
        probability = estimator.predict_proba(X)
        is_class = y.reshape(-1, 1) == estimator.classes_
        true_probability = np.sum(probability, axis=1, where=is_class)  # zero for a class that training lacked
        if loss == "brier":
            losses = np.sum(probability**2, axis=1) - 2 * true_probability + 1
        else:
            losses = -np.log(true_probability.clip(1e-15))
    else:
        prediction = np.asarray(estimator.predict(X)).reshape(y.shape)
        if callable(loss):
            losses = loss(y, prediction)
        else:
            losses = prediction != y if loss == "zero_one" else _RESIDUAL_LOSSES[loss](prediction - y.astype(float))
    if np.shape(losses)[:1] != y.shape[:1]:
        raise ValueError(f"loss must give one value for each of {len(y)} rows, got shape {np.shape(losses)}")
    mean: Float64Array = np.asarray(losses, float).reshape(len(y), -1).mean(axis=1)
    return mean


@dataclass(frozen=True)
class ImportanceScorer:
    """A `scoring` for `GridSearchCV` or `cross_validate`: minus the held-out loss, averaged with importance weights.

    It estimates minus the target's loss. The weights are scaled to a sum of 1, or less overlap would score better.
    A reweighter whose mean ratio over the rows is far from 1 raises `ValueError`.

    Parameters
    ----------
    reweighter
        A fitted reweighter that gives the importance. Without one it is the metadata `importance`, if routed, or else
        comes from the `reweighter_` of the covariate-shift estimator that is scored.
    loss
        As in `CovariateShiftRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> from sklearn.dummy import DummyRegressor
    >>> X, y = np.zeros((2, 1)), np.array([1.0, 3.0])
    >>> model = DummyRegressor(strategy="constant", constant=0).fit(X, y)
    >>> sy.ImportanceScorer()(model, X, y, importance=[3, 1])
    -3.0
    """

    reweighter: Any = None
    loss: Loss = None

    def __call__(self, estimator: Any, X: Any, y: Any, importance: Any = None, sample_weight: Any = None) -> float:
        """Return minus the mean loss of `estimator` on `X` and `y`, weighted by `importance` * `sample_weight`."""
        require_aligned_indexes(X=X, y=y, importance=importance, sample_weight=sample_weight)
        losses = _compute_row_losses(choose_loss(self.loss, estimator), estimator, X, read_row_values(X, y, "y"))
        prior = read_prior(X, sample_weight, len(losses))
        if self.reweighter is not None:
            importance = compute_importance(self.reweighter, X, prior)
        elif importance is None:
            importance = compute_importance(*_get_fitted_reweighter(estimator, X), prior)
        weight = read_importance(to_estimator_input(X), importance, len(losses)) * (1 if prior is None else prior)
        if not weight.sum() > 0:
            raise ValueError(f"the held-out rows must have a positive total importance, got {weight.sum():.3g}")
        return -float(np.average(losses, weights=weight))

    def get_metadata_routing(self) -> Any:
        """Request `sample_weight`, and `importance` unless there is a reweighter."""
        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="importance", alias=self.reweighter is None)
        request.score.add_request(param="sample_weight", alias=True)
        return request


def _get_fitted_reweighter(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the reweighter of a covariate-shift estimator, and `X` after any pipeline steps before it."""
    while isinstance(estimator, Pipeline):
        estimator, X = estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X
    if getattr(estimator, "reweighter_", None) is None:
        raise ValueError(
            "ImportanceScorer has no importance for the held-out rows: give it a fitted reweighter, fit a "
            "covariate-shift estimator with X_target, or pass importance= with enable_metadata_routing=True"
        )
    return estimator.reweighter_, X
