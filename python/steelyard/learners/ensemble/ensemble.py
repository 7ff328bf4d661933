"""The default learner: several learners on shared folds, blended by their held-out log ratios."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from steelyard._support.jobs import limit_blas_threads
from steelyard.kernels.arrays import FloatArray
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble import logistic, network, products, trees
from steelyard.learners.ensemble.blend import Blend, find_tail_limits, refit_weights_for_average
from steelyard.learners.ensemble.design import NetworkDesign
from steelyard.learners.ensemble.encoding import EncodedRows, Encoding
from steelyard.learners.ensemble.factors import build_functions
from steelyard.learners.ensemble.members import FoldFitter, Members
from steelyard.learners.ensemble.rows import Fold, can_cross_fit, select_training_rows
from steelyard.learners.hyperparameters import Effort
from steelyard.learners.protocol import ClassificationData, CrossFit
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import ModelNode, Sum

_DEPLOYERS: dict[str, Callable[[Sequence[Any], Encoding], ModelNode]] = {
    "logistic": logistic.deploy_models,
    "products": products.deploy_models,
    "trees": trees.deploy_models,
}


def cross_fit_ensemble(task: ClassificationData, *, effort: Effort, seed: int, n_jobs: int | None) -> CrossFit:
    if not can_cross_fit(task):
        return CrossFit(Sum((), ()), np.zeros(len(task)))
    with limit_blas_threads():  # BLAS threads would change the rounding of sums, which the samplers amplify
        return _cross_fit(task, effort, seed, n_jobs)


def _cross_fit(task: ClassificationData, effort: Effort, seed: int, n_jobs: int | None) -> CrossFit:
    sampled_rows, encoded, folds = select_training_rows(task, seed, n_jobs=n_jobs)
    members = Members(encoded, folds, n_jobs)
    _fit_learners(members, effort)
    blend = members.fit_pruned_blend()

    held_out = blend.combine_logits(members.held_out)
    low, high = find_tail_limits(held_out, encoded.y, encoded.weight, encoded.offset)
    deployed = _deploy_blend(members, blend, task.X[sampled_rows[: hyperparameters.COVARIANCE_ROWS]])
    part = Sum((deployed,), (1.0,), 0.0, low, high)
    values = np.empty(len(task)) if len(sampled_rows) == len(task) else evaluate_logits(part, task.X, n_jobs=n_jobs)
    values[sampled_rows] = held_out.clip(low, high)  # no fold was trained on the unsampled rows
    converged = blend.converged and all(
        model.converged for fold_models in members.models.values() for model in fold_models
    )
    return CrossFit(part, values, member_weights=blend.weights, converged=converged)


def _fit_learners(members: Members, effort: Effort) -> None:
    """Fit the logistic learner on every fold. The others start on the first fold, and go on if they help there."""
    encoded, folds = members.encoded, members.folds
    fit_logistic = cache(partial(logistic.fit_fold, encoded))
    candidates = _list_candidates(encoded, fit_logistic, effort)
    members.fit_learners(
        {"logistic": (fit_logistic, folds)} | {name: (fit, folds[:1]) for name, fit in candidates.items()}
    )

    trial = members.fit_blend_on_rows(folds[0].held)
    if "deep network" in candidates:  # only the architecture with the larger weight goes on
        worse, better = sorted(("network", "deep network"), key=trial.weights.__getitem__)
        members.drop_learner(worse)
        members.rename_learner(better, "network")
        candidates["network"] = candidates.pop(better)
        candidates.pop("deep network", None)
        trial = members.fit_blend_on_rows(folds[0].held)
    for name in candidates:
        if trial.weights[name] < min(trial.errors[name], hyperparameters.TRIAL_WEIGHT - trial.errors[name]):
            members.drop_learner(name)

    members.fit_learners({name: (fit, folds[1:]) for name, fit in candidates.items() if name in members.models})
    if "trees" in members.models:
        members.replace_models("trees", trees.truncate_forests(members.models["trees"]))


def _list_candidates(
    encoded: EncodedRows, fit_logistic: Callable[[Fold], logistic.Logistic], effort: Effort
) -> dict[str, FoldFitter]:
    """Return the fitting function of each learner but the logistic one, from the quickest to the slowest."""

    def fit_deep_network(fold: Fold) -> network.PosteriorSamples:
        return network.fit_fold(NetworkDesign.from_main_inputs(encoded, fit_logistic(fold)), hyperparameters.DEEP, fold)

    encoding = encoded.encoding
    candidates: dict[str, FoldFitter] = {}
    if encoding.binned:
        candidates["trees"] = partial(trees.fit_fold, effort.trees, encoded)
    if encoding.binned and effort.has_products:
        functions = [build_functions(column) for column, _ in encoding.binned]
        candidates["products"] = partial(products.fit_fold, functions, encoded)
    if effort.has_network:
        design = NetworkDesign.from_all_inputs(encoded)
        candidates["network"] = partial(network.fit_fold, design, hyperparameters.ALL_INPUTS)
    if effort.has_network and encoding.n_main:
        candidates["deep network"] = fit_deep_network
    return candidates


def _deploy_blend(members: Members, blend: Blend, X_subsample: FloatArray) -> ModelNode:
    """Build the blend of the fold-averaged learners on the raw columns. `X_subsample` holds the first rows."""
    encoded, n_rows = members.encoded, len(X_subsample)
    parts, by_fold = [], []
    for name in blend.weights:
        models = members.models[name]
        logits = members.compute_fold_logits(name, hyperparameters.STUDENT_ROWS if name == "network" else n_rows)
        if name == "network":
            parts.append(network.deploy_network(network.distill_networks(models, logits.mean(axis=0), members.n_jobs)))
        else:
            parts.append(_DEPLOYERS[name](models, encoded.encoding))
        by_fold.append(logits[:, :n_rows])

    deployed = np.array([evaluate_logits(part, X_subsample, n_jobs=1) for part in parts])
    offset = encoded.offset[:n_rows] + blend.constant
    held_out_weights = np.array(list(blend.weights.values()))
    weights, change = refit_weights_for_average(np.stack(by_fold, axis=1), deployed, held_out_weights, offset)
    return Sum(tuple(parts), tuple(weights.tolist()), blend.constant + change)
