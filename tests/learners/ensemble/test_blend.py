import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from steelyard.learners.ensemble.blend import BASE_LEARNER, find_tail_limits, fit_blend, refit_weights_for_average

N = 20_000
ONES, ZEROS = np.ones(N), np.zeros(N)


def sample_labels(logit, rng):
    return np.float32(rng.random(N) < expit(logit))


def test_significant_blend_matches_weighted_logistic_regression(rng):
    values, weight = rng.normal(size=(2, N)), rng.uniform(0.5, 1.5, N)
    y = sample_labels([0.5, 1.2] @ values + 0.3, rng)
    expected = LogisticRegression(tol=1e-8).fit(values.T, y, weight)  # its penalty is negligible at 20,000 rows
    blend = fit_blend({"a": values[0], "b": values[1]}, y, weight, ZEROS + 1)
    assert blend.converged
    assert list(blend.weights.values()) == pytest.approx(expected.coef_[0], abs=0.01)
    assert blend.constant + 1 == pytest.approx(expected.intercept_[0], abs=0.01)


def test_standard_errors_match_the_std_of_the_weights(rng):
    values = rng.normal(size=N)
    blends = [fit_blend({"a": values}, sample_labels(values, rng), ONES, ZEROS) for _ in range(60)]
    assert np.std([blend.weights["a"] for blend in blends]) == pytest.approx(blends[0].errors["a"], rel=0.3)


def test_anticorrelated_learner_gets_weight_zero(rng):
    right, wrong = rng.normal(size=(2, N))
    assert (
        fit_blend({"right": right, "wrong": wrong}, sample_labels(right - wrong, rng), ONES, ZEROS).weights["wrong"]
        == 0
    )


def test_first_learner_has_weight_one_without_evidence(rng):
    first, second = rng.normal(0, 1e-4, (2, N))
    blend = fit_blend({BASE_LEARNER: first, "second": second}, sample_labels(0, rng), ONES, ZEROS)
    assert blend.weights == pytest.approx({BASE_LEARNER: 1, "second": 0}, abs=0.05)


def test_an_average_of_folds_is_shrunk_less_than_one_fold(rng):
    """A truth of variance 1 under noise of variance v is best weighted by 1 / (1 + v). Four folds leave v / 4."""
    by_fold = 0.2 * (rng.normal(size=N) + rng.normal(size=(4, 1, N)))
    deployed = by_fold.mean(axis=0)
    new, constant = refit_weights_for_average(by_fold, deployed, np.array([0.5]), ZEROS)
    assert new[0] == pytest.approx(0.8, rel=0.04)
    assert constant == pytest.approx(0, abs=0.01)


def test_folds_that_agree_keep_their_weights_and_their_level(rng):
    values = rng.normal(size=(2, N))
    new, constant = refit_weights_for_average(np.array([values] * 4), values + 1, np.array([0.7, 0.2]), ZEROS)
    assert [*new, constant] == pytest.approx([0.7, 0.2, -0.9], abs=1e-3)


def test_weight_moves_to_the_learner_whose_noise_averages_out(rng):
    truth = rng.normal(0, 0.3, N)
    by_fold = truth + np.stack([rng.normal(0, 0.3, (4, N)), np.tile(rng.normal(0, 0.15, N), (4, 1))], axis=1)
    covariance = np.cov(by_fold[0])
    single = np.linalg.solve(covariance, np.full(2, truth.var()))
    deployed = by_fold.mean(axis=0)
    best = np.linalg.lstsq(deployed.T, truth, rcond=None)[0]
    assert refit_weights_for_average(by_fold, deployed, single, ZEROS)[0] == pytest.approx(best, abs=0.06)


def test_tails_supported_by_the_labels_are_barely_clipped(rng):
    values = rng.normal(size=N)
    low, high = find_tail_limits(values, sample_labels(values, rng), ONES, ZEROS)
    assert np.mean((values < low) | (values > high)) < 0.02


def test_outliers_are_clipped(rng):
    values = rng.uniform(-1, 1, N)
    y = sample_labels(values, rng)
    values[:4], y[:4] = [30, 30, -30, -30], [0, 1, 0, 1]
    assert find_tail_limits(values, y, ONES, ZEROS) == pytest.approx((-1, 1), abs=0.1)


def test_clip_limit_widens_in_a_single_class_region(rng):
    values = rng.uniform(-1, 1, N)
    y = sample_labels(values, rng)
    values[:1000], y[:1000] = 20, 1
    assert np.log(1000) - 3 < find_tail_limits(values, y, ONES, ZEROS)[1] < np.log(1000) + 2


def test_negative_weight_of_the_first_learner_cancels_the_excess_smooth_component(rng):
    smooth, fine = rng.normal(size=(2, N))
    blend = fit_blend(
        {BASE_LEARNER: smooth, "other": smooth + 0.7 * fine}, sample_labels(smooth + fine, rng), ONES, ZEROS
    )
    assert blend.weights == pytest.approx({BASE_LEARNER: 1 - 1 / 0.7, "other": 1 / 0.7}, abs=0.1)


def test_joint_significance_is_high_for_collinear_learners(rng):
    truth = rng.normal(0, 0.7, 20_000)
    y = (rng.random(len(truth)) < expit(truth)).astype(np.float32)
    values = {name: truth + rng.normal(0, 0.03, len(y)) for name in ("logistic", "network", "products")}
    blend = fit_blend(values, y, np.ones_like(y), np.zeros_like(y))
    assert max(blend.weights[name] / blend.errors[name] for name in values) < 4
    assert blend.sigmas == pytest.approx(np.sqrt(np.sum(truth**2 * expit(truth) * expit(-truth))), rel=0.1)
