"""Estimate the importance of each source row: the density ratio of target to source."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from steelyard.data.columns import CategoricalColumn
from steelyard.data.features import choose_features
from steelyard.data.sample import Sample, Weight, read_sample
from steelyard.data.table import Rows, Table
from steelyard.data.targets import is_exact_target
from steelyard.estimates.overlap import compute_ratios
from steelyard.estimators.base import BaseReweighter
from steelyard.estimators.reweighters import Reweighter
from steelyard.kernels.arrays import Float64Array
from steelyard.kernels.weights import summarize
from steelyard.learners.exact.problem import detect_grouped_problem
from steelyard.model.graph import combine_logits
from steelyard.reweighting.constraints import build_constraints
from steelyard.reweighting.kinds import add_kinds
from steelyard.shift.smooth import SmoothClassifier

_MAX_SMALL_ROWS = 5_000  # from about here, the default classifier is as accurate as the smooth one
_MAX_SMALL_COLUMNS = 200  # the smooth classifier's time is cubic in their number
_MAX_MEAN_FACTOR = 2.0  # by which the mean ratio may differ from 1; below a half, most of the target is uncovered
_MEAN_SIGMAS = 2.0  # the standard errors of the mean ratio that are tolerated in addition
_MISSING_ROWS = 3  # of the maximum contribution to the mean ratio, which a small sample may lack at random
_MIN_BALANCED_ROWS = 25  # effective rows; with fewer, balanced weights add more variance to a model than they save


def estimate_importance(
    reweighter: Any,
    X: Rows,
    X_target: Rows,
    prior: Float64Array | None,
    target_weight: Weight,
    *,
    seed: int,
    n_jobs: int | None,
) -> tuple[Any, Float64Array]:
    """Return the fitted reweighter, and its ratio at each row of `X`."""
    if reweighter is not None and not hasattr(reweighter, "source_ratio"):
        raise TypeError(
            f"reweighter must be a Reweighter or a ConditionalReweighter, got {reweighter!r}; "
            "give a classifier as Reweighter(classifier=...), and precomputed weights as importance="
        )
    source = Table(X, "X")
    if X_target is None:
        if not hasattr(reweighter, "model_"):
            raise ValueError(
                "fit needs X_target (unlabeled target rows) or importance (a density ratio per row of X), "
                "unless reweighter is fitted; wrap a fitted one in sklearn.frozen.FrozenEstimator to survive cloning"
            )
    elif isinstance(reweighter, FrozenEstimator):
        raise ValueError("X_target would be ignored, since reweighter is frozen; pass one or the other")
    elif is_exact_target(X_target):
        reweighter = clone(reweighter or Reweighter(n_replicas=0, n_jobs=n_jobs))
        reweighter.fit(source, X_target, source_weight=prior, target_weight=target_weight)
    else:
        target = read_sample(Table(X_target, "X_target"), target_weight, "target")
        samples = read_sample(source, prior, "source"), target
        if reweighter is None:
            if _is_small_problem(*samples):
                return _estimate_small_sample_importance(samples, seed)
            reweighter = Reweighter(n_replicas=0, random_state=seed, n_jobs=n_jobs)
        reweighter = clone(reweighter).fit(*samples)
    return reweighter, compute_importance(reweighter, source, prior)


def _estimate_small_sample_importance(samples: tuple[Sample, Sample], seed: int) -> tuple[Reweighter, Float64Array]:
    """Use the smooth classifier's in-sample ratio, which is less noisy than out of fold. Only a report uses folds."""
    source, prior = samples[0], samples[0].get_weights()
    # Half the usual cap: a fit has many more unknowns than the one mean for which that was derived.
    max_ratio = max(1.0, summarize(prior).ess ** 0.5 / 2)
    reweighter = Reweighter(
        classifier=SmoothClassifier(),
        calibrate=False,
        n_replicas=0,
        max_ratio=max_ratio,
        n_folds=2,
        random_state=seed,
        n_jobs=1,
    )
    model, record = reweighter.fit(*samples).model_, reweighter.training_
    compute_importance(reweighter, source.table, source.weight)
    assert record is not None
    encoded = [model.schema.encode_sample(sample) for sample in samples]
    kinds = {"joint": model.ratio_specs["joint"].factors}
    constraints = build_constraints("auto", encoded)
    in_sample = replace(record, logits=record.deployed)
    balanced, in_sample = add_kinds(model, in_sample, kinds, "auto", constraints=constraints, samples=encoded, n_jobs=1)
    if balanced.metadata.balance and balanced.metadata.balance["joint"].size_after >= _MIN_BALANCED_ROWS:
        return reweighter, in_sample.ratios["joint"]
    return reweighter, combine_logits(model.ratio_specs["joint"], record.deployed)


def compute_importance(reweighter: BaseReweighter, X: Rows, prior: Float64Array | None) -> Float64Array:
    """Return the joint ratio of each row of `X`, or raise `ValueError` if its mean is far from 1.

    Over the source, the mean of a density ratio is the fraction of the target within the source's support.
    """
    source = read_sample(X, prior, "X")
    ratio, uncapped = compute_ratios(reweighter, source)
    weight = source.get_weights()
    fractions = weight / weight.sum()
    # Without this limit, one extreme ratio could hide an uncovered region.
    max_term = summarize(weight).ess ** -0.5
    terms = np.clip(fractions * uncapped.clip(max=1e300), -max_term, max_term)
    mean = terms.sum()
    margin = _MEAN_SIGMAS * np.sum((terms - fractions * mean) ** 2) ** 0.5
    if mean + margin + _MISSING_ROWS * max_term < 1 / _MAX_MEAN_FACTOR or mean - margin > _MAX_MEAN_FACTOR:
        raise ValueError(
            f"the importance has a mean of {mean:.2g} over X, where a density ratio has 1. Either most of the "
            "target lies where X has no rows, or X has other units or preprocessing than the reweighter's source"
        )
    return ratio


def _is_small_problem(source: Sample, target: Sample) -> bool:
    """Return whether the samples are small enough for the smooth classifier, and `target` is not a table of counts."""
    if source.table.n_rows + target.table.n_rows > _MAX_SMALL_ROWS:
        return False
    columns = [sample.table.get_column(name) for sample in (source, target) for name in source.table.names]
    one_hot_width = sum(len(column.values) if isinstance(column, CategoricalColumn) else 1 for column in columns)
    if one_hot_width > 2 * _MAX_SMALL_COLUMNS:
        return False
    return detect_grouped_problem(source, target, choose_features(None, source, target)) is None
