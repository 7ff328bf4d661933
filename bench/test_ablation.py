"""What the default classifier loses without each of its learners, on one seed of the problems that it was tuned on."""

from functools import partial
from statistics import geometric_mean

import pytest

from bench.reference import sample_pairs, tables
from bench.reference.sample_pairs import HELD_OUT_PAIRS, SAMPLE_PAIRS
from bench.scoring import NON_GAUSSIAN, fit_default, score_simulation
from steelyard.learners.ensemble.members import Members

LEARNERS = "logistic", "trees", "products", "network"


def score_without_each_learner(score_method):
    """Return the default's score, and then its score with each learner removed from the final blend."""
    models, scores = {}, []
    fit_learners, fit_pruned_blend = Members.fit_learners, Members.fit_pruned_blend

    def fit_once(key, fit, fold):
        if (key, fold.number) not in models:
            models[key, fold.number] = fit(fold)
        return models[key, fold.number]

    def fit_cached_learners(members, work):
        """Reuse the models of the first fit. The fold count distinguishes the steps of a fit."""
        cached = {name: (partial(fit_once, (name, len(folds)), fit), folds) for name, (fit, folds) in work.items()}
        fit_learners(members, cached)

    for removed in None, *LEARNERS:

        def fit_blend_without_learner(members, removed=removed):
            if removed in members.models and len(members.models) > 1:
                members.drop_learner(removed)
            return fit_pruned_blend(members)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Members, fit_learners.__name__, fit_cached_learners)
            patch.setattr(Members, fit_pruned_blend.__name__, fit_blend_without_learner)
            scores.append(score_method(fit_default, seed=0)[0])
    return scores


def record_losses(record_metric, description, score_methods, compute_loss):
    scores = [score_without_each_learner(score_method) for score_method in score_methods]
    for index, learner in enumerate(LEARNERS, 1):
        ratio = geometric_mean(row[index] / row[0] for row in scores)
        record_metric(f"{description} without `{learner}`", compute_loss(ratio))


@pytest.mark.long
def test_natural_pairs(record_metric, shared_directory):
    pairs = [pair for name, pair in SAMPLE_PAIRS.items() if name not in HELD_OUT_PAIRS]
    score_methods = [partial(sample_pairs.score_method, pair=pair) for pair in pairs]
    record_losses(record_metric, "Natural pairs: % of the gain lost", score_methods, lambda ratio: 100 * (1 - ratio))


@pytest.mark.long
def test_real_tables(record_metric, shared_directory):
    score_methods = [partial(tables.score_method, table=table) for table in tables.TABLES.values()]
    record_losses(record_metric, "Real tables: % more error", score_methods, lambda ratio: 100 * (ratio - 1))


@pytest.mark.long
def test_simulations(record_metric, scale_rows):
    row_count = scale_rows(30_000)
    score_methods = [partial(score_simulation, problem=each, row_count=row_count) for each in NON_GAUSSIAN.values()]
    description = f"Non-Gaussian simulations, {row_count:,} a side: % more error"
    record_losses(record_metric, description, score_methods, lambda ratio: 100 * (ratio - 1))
