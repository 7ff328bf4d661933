"""The logistic learner, the networks and the trees, each alone."""

from dataclasses import replace

import numpy as np
import pytest

from steelyard._support.runtime import job_thread_limit
from steelyard.data.schema import Feature
from steelyard.learners import hyperparameters
from steelyard.learners.ensemble import logistic, network, trees
from steelyard.learners.ensemble.design import NetworkDesign
from steelyard.learners.ensemble.rows import select_training_rows
from steelyard.model.graph import evaluate_logits
from tests.kernels.threads import compute_on_any_thread_count
from tests.learners.ensemble.tasks import compute_rms, encode_samples, make_classification_data, make_mixed_table


@pytest.fixture(scope="module")
def mixed():
    rng = np.random.default_rng(0)
    X, encoded, folds = encode_samples(*make_mixed_table(rng, 8_000), rng)
    assert len(encoded.encoding.residuals)
    assert any(len(cells.columns) == 2 for cells in encoded.encoding.cells)
    return X, encoded, folds


def make_main_design(encoded, fold):
    return NetworkDesign.from_main_inputs(encoded, logistic.fit_fold(encoded, fold))


def fit_trees(encoded, fold):
    return trees.fit_fold(hyperparameters.DEFAULT_TREES, encoded, fold)


@pytest.mark.parametrize("weight_std", [0, 0.7])
def test_the_logistic_learner_recovers_slopes_squares_products_and_cells(rng, weight_std):
    X, effects = np.c_[rng.normal(size=(20_000, 6)), rng.integers(0, 10, 20_000)], rng.normal(0, 0.5, 10)

    def compute_true_logit(X):
        return 0.7 * X[:, 0] - 0.3 * X[:, 1] ** 2 + 0.4 * X[:, 2] * X[:, 3] + effects[X[:, 6].astype(int)]

    X, encoded, (fold, *_) = encode_samples(X, compute_true_logit(X), rng, rng.lognormal(0, weight_std, len(X)))
    model = logistic.fit_fold(encoded, fold)
    assert model.converged
    assert (
        compute_rms(
            model.compute_logits(encoded, fold.held) + encoded.offset[fold.held] - compute_true_logit(X[fold.held])
        )
        < 0.15
    )


def test_logistic_learner_is_bit_identical_for_any_thread_count(mixed):
    _, encoded, (fold, *_) = mixed
    model = compute_on_any_thread_count(lambda: logistic.fit_fold(encoded, fold))
    assert model.coefficients.any()
    assert model.effects.any()


def test_logistic_learner_shrinks_noise_below_its_unpenalized_size(rng):
    _, encoded, (fold, *_) = encode_samples(rng.normal(size=(8_000, 10)), 0, rng)
    unpenalized_std = np.sqrt(65 * 4 / len(fold.rows))
    assert logistic.fit_fold(encoded, fold).compute_logits(encoded, fold.held).std() < 0.3 * unpenalized_std


def test_the_logistic_learner_stays_finite_where_the_classes_separate(rng):
    X = rng.normal(size=(2_000, 2))
    X, encoded, (fold, *_) = encode_samples(X, 1e6 * X[:, 0], rng)
    result = logistic.fit_fold(encoded, fold).compute_logits(encoded, fold.held)
    assert np.isfinite(result).all()
    assert np.mean((result > 0) == (X[fold.held, 0] > 0)) > 0.98


@pytest.mark.parametrize("variance", [1, 4, 25])
def test_shrinkage_matches_the_oracle_normal_prior(rng, variance):
    true = rng.normal(0, np.sqrt(variance), 3_000)
    z = true + rng.normal(size=len(true))
    shrinkage = logistic.compute_shrinkage(z, np.zeros(len(z), np.intp))
    assert compute_rms(shrinkage * z - true) < 1.05 * compute_rms(variance / (1 + variance) * z - true)


def test_shrinkage_preserves_strong_terms_and_adapts_to_each_group(rng):
    z = np.r_[10, -10, rng.normal(size=498), rng.normal(0, 5, 500)]
    shrinkage = logistic.compute_shrinkage(z, np.repeat([0, 1], 500))
    assert shrinkage[:2].min() > 0.9
    assert shrinkage[2:500].mean() < 0.15
    assert shrinkage[500:].mean() > 0.85


def test_the_deployed_logistic_model_is_the_average_of_the_folds(mixed):
    X, encoded, folds = mixed
    models, rows = [logistic.fit_fold(encoded, fold) for fold in folds[:2]], folds[0].held
    trained = np.mean([model.compute_logits(encoded, rows) for model in models], axis=0)
    np.testing.assert_allclose(
        evaluate_logits(logistic.deploy_models(models, encoded.encoding), X[rows]), trained, atol=0.03
    )


@pytest.mark.parametrize("uses_all_inputs", [True, False])
def test_the_deployed_network_equals_the_trained_one(mixed, uses_all_inputs):
    X, encoded, (fold, *_) = mixed
    design = NetworkDesign.from_all_inputs(encoded) if uses_all_inputs else make_main_design(encoded, fold)
    model = network.fit_fold(design, hyperparameters.ALL_INPUTS if uses_all_inputs else hyperparameters.DEEP, fold)
    trained = replace(model, parameters=model.parameters[:1]).compute_logits(encoded, fold.held)
    assert compute_rms(evaluate_logits(network.deploy_network(model), X[fold.held]) - trained) < 0.015 * trained.std()


def test_a_network_learns_a_ridge_and_its_student_follows_it(rng):
    def compute_true_logit(X):
        return 1.5 * np.sin(X[:, :3].sum(axis=1))

    X = rng.normal(size=(12_000, 5))
    X, encoded, (fold, *_) = encode_samples(X, compute_true_logit(X), rng)
    teacher, rows = (
        network.fit_fold(make_main_design(encoded, fold), hyperparameters.DEEP, fold),
        np.arange(len(X), dtype=np.int32),
    )
    teacher_logits = teacher.compute_logits(encoded, rows)
    assert teacher.converged
    assert (
        compute_rms((teacher_logits + encoded.offset - compute_true_logit(X))[fold.held])
        < 0.3 * compute_true_logit(X).std()
    )
    student = network.distill_networks([teacher], teacher_logits, n_jobs=1)
    assert compute_rms(student.compute_logits(encoded, rows) - teacher_logits) < 0.08 * teacher_logits.std()


def test_diverged_chain_is_reported_and_gives_finite_logits(mixed):
    X, encoded, (fold, *_) = mixed
    model = network.fit_fold(
        NetworkDesign.from_all_inputs(encoded), replace(hyperparameters.ALL_INPUTS, rate=1e25), fold
    )
    assert not model.converged
    assert np.isfinite(model.compute_logits(encoded, fold.held)).all()
    assert np.isfinite(evaluate_logits(network.deploy_network(model), X)).all()


def test_trees_learn_a_step_beside_a_known_offset(rng):
    X = rng.normal(size=(20_000, 3))
    X, encoded, (fold, *_) = encode_samples(X, X[:, 0] + 1.5 * (X[:, 1] > 0.5), rng)
    model = fit_trees(replace(encoded, offset=np.float32(X[:, 0])), fold)
    logits = model.keep_rounds(np.argmin(model.losses)).compute_logits(encoded, fold.held)
    assert compute_rms(logits - 1.5 * (X[fold.held, 1] > 0.5)) < 0.2


def test_deployed_trees_are_the_average_of_the_folds(mixed):
    X, encoded, folds = mixed
    full_forest, rows = fit_trees(encoded, folds[0]), folds[0].held
    models = [full_forest, full_forest.keep_rounds(1), full_forest.keep_rounds(0)]
    trained = np.mean([model.compute_logits(encoded, rows) for model in models], axis=0)
    differences = np.abs(evaluate_logits(trees.deploy_models(models, encoded.encoding), X[rows]) - trained)
    assert trained.std() > 0.2
    assert np.mean(differences > 0.01) < 0.05  # a deployed residual is within 1%, so a few rows change their bin


@pytest.mark.parametrize("n_categories", [3, 200])
def test_deployed_trees_rank_categories_and_route_missing_values_as_in_training(rng, n_categories):
    X = np.c_[rng.integers(n_categories, size=8_000), rng.integers(5, size=8_000)].astype(float)
    X[rng.random(len(X)) < 0.2, 1] = np.nan
    effects = rng.normal(size=n_categories)

    def compute_true_logit(X):
        return effects[X[:, 0].astype(int)] * np.where(np.isnan(X[:, 1]), 0.3, 1) + np.isnan(X[:, 1])

    task = make_classification_data(X, compute_true_logit(X), rng)
    task = replace(task, features=(Feature(0, tuple(map(str, range(n_categories)))), Feature(1)))
    sampled_rows, encoded, folds = select_training_rows(task, 0, n_jobs=1)
    models = trees.truncate_forests([fit_trees(encoded, fold) for fold in folds])
    rows = np.arange(len(X), dtype=np.int32)
    trained = np.mean([model.compute_logits(encoded, rows) for model in models], axis=0)
    deployed = evaluate_logits(trees.deploy_models(models, encoded.encoding), X[sampled_rows])
    np.testing.assert_allclose(deployed, trained, atol=0.02)
    truth = compute_true_logit(X[sampled_rows])
    assert compute_rms(deployed + encoded.offset - truth) < 0.5 * truth.std()


def test_each_forest_is_truncated_at_the_other_folds_optimum(mixed):
    _, encoded, (fold, *_) = mixed
    full_forest = fit_trees(encoded, fold)
    gains = [0, 1, 2, 9], [0, 5, 1, 0], [0, -1]
    models = [replace(full_forest, losses=-np.array(fold_gains, float)) for fold_gains in gains]
    round_counts = [len(model.values) / hyperparameters.TREES_PER_ROUND for model in trees.truncate_forests(models)]
    assert round_counts == [1, 3, 3]
    assert not trees.truncate_forests(models[1:])[0].compute_logits(encoded, fold.held).any()


def test_distillation_starts_no_thread_if_n_jobs_is_one(mixed, monkeypatch):
    _, encoded, (fold, *_) = mixed
    teacher = network.fit_fold(make_main_design(encoded, fold), hyperparameters.DEEP, fold)
    monkeypatch.setattr("steelyard._support.jobs.ThreadPoolExecutor", lambda *_, **__: pytest.fail("started a pool"))
    with job_thread_limit.set(lambda: 4):  # the default thread count, on any machine
        network.distill_networks([teacher], np.zeros(500), n_jobs=1)
