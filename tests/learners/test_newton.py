from functools import partial

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from steelyard.kernels.losses import compute_logistic_derivatives
from steelyard.learners.newton import compute_dispersion, fit_logistic, minimize_objective, minimize_quadratic


@pytest.fixture
def problem(rng):
    X = rng.normal(size=(2000, 3))
    return X, (rng.random(2000) < expit(X @ [1, -0.5, 0])).astype(float), rng.uniform(0.5, 2, 2000)


def minimize_logistic_loss(problem, start, **options):
    X, y, weight = problem
    compute_derivatives = partial(compute_logistic_derivatives, X, y=y, weight=weight)
    return minimize_objective(compute_derivatives, np.full(3, start), np.ones(3), **options)


def test_fit_logistic_matches_scikit_learn(problem):
    X, y, weight = problem
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(X, y, weight / 10).coef_[0]
    fit = fit_logistic(X, y, weight, np.full(3, 10.0))
    assert fit.converged
    np.testing.assert_allclose(fit.coefficients, expected, atol=2e-3)


def test_nonconvergence_is_reported(problem):
    assert not minimize_logistic_loss(problem, 0.0, max_steps=1).converged


def test_line_search_converges_from_a_distant_start(problem):
    near, far = (minimize_logistic_loss(problem, start) for start in (0.0, 30.0))
    np.testing.assert_allclose(far.coefficients, near.coefficients, atol=4e-3)


@pytest.mark.parametrize("seed", range(5))
def test_bounded_entries_agree_with_a_general_solver(seed):
    rng = np.random.default_rng(seed)
    root, linear, bounded = rng.normal(size=(9, 5)), rng.normal(size=5), rng.random(5) < 0.2 * (seed + 1)
    hessian, bounds = root.T @ root, [(0 if is_bounded else None, None) for is_bounded in bounded]
    expected = minimize(lambda c: c @ hessian @ c / 2 - linear @ c, np.zeros(5), bounds=bounds, tol=1e-14).x
    np.testing.assert_allclose(minimize_quadratic(hessian, linear, bounded), expected, atol=1e-5)


def test_dispersion_is_the_mean_square_weight_over_the_mean_weight():
    assert compute_dispersion(0.0, np.array([0.0, 1.0]), np.array([1.0, 3.0])) == pytest.approx(10 / 4)
