"""The importance that the estimators and the scorer use, and when they reject it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import steelyard as sy
from steelyard.shift.iwcv import FlatteningCurve


def make_logistic_reweighter(**options):
    return sy.Reweighter(classifier=LogisticRegression(), n_replicas=0, **options)


@pytest.mark.parametrize(
    ("reweighter", "tolerance"),
    [(None, 0.06), (make_logistic_reweighter(), 0.06), (make_logistic_reweighter(balance="means"), 1e-5)],
)
def test_importance_reproduces_target_means(rng, reweighter, tolerance):
    X, X_target = rng.normal(size=(400, 3)), rng.normal(0.3, size=(400, 3))
    model = sy.CovariateShiftRegressor(reweighter=reweighter, flattening=1).fit(X, X[:, 0] ** 2, X_target=X_target)
    assert_allclose(np.average(X, axis=0, weights=model.weights_), X_target.mean(axis=0), atol=tolerance)


@pytest.mark.parametrize(
    "target",
    [{"X_target": sy.Margins({"x": 3.0})}, {"X_target": {"x": np.arange(5)}, "target_weight": [0.5, 1, 1, 2, 4.5]}],
)
def test_exact_target_is_accepted(target):
    X = pd.DataFrame({"x": np.arange(200) % 5})
    model = sy.CovariateShiftRegressor(flattening=1).fit(X, X.x**2, **target)
    assert np.average(X.x, weights=model.weights_) == pytest.approx(3)


@pytest.mark.parametrize(("n_rows", "covered_fraction"), [(60, 0.0), (1000, 0.2)])
def test_mostly_uncovered_target_raises(rng, n_rows, covered_fraction):
    x, x_target = rng.normal(size=(2, n_rows, 1))
    x_target[int(covered_fraction * n_rows) :] += 30
    with pytest.raises(ValueError, match="most of the target lies where X has no rows"):
        sy.CovariateShiftRegressor().fit(x, x[:, 0] ** 2, X_target=x_target)


def test_lower_overlap_does_not_improve_score(rng):
    x, y = rng.normal(size=(1000, 1)), rng.choice([-1.0, 1.0], 1000)
    model, x_target = DummyRegressor(strategy="constant", constant=0).fit(x, y), rng.normal(size=(1000, 1))
    assert sy.ImportanceScorer(make_logistic_reweighter().fit(x, x_target + 2))(model, x[1:], y[1:]) == pytest.approx(
        -1
    )
    with pytest.raises(ValueError, match="the importance has a mean of"):
        sy.ImportanceScorer(make_logistic_reweighter().fit(x, x_target + 8))(model, x[1:], y[1:])


@pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
@pytest.mark.parametrize("mean", [46, 54])
def test_scaler_before_frozen_reweighter_raises(rng, mean):
    x = rng.normal(50, 10, (1000, 1))
    frozen = FrozenEstimator(make_logistic_reweighter().fit(x, rng.normal(mean, 10, (1000, 1))))
    with pytest.raises(ValueError, match="other units or preprocessing"):
        make_pipeline(StandardScaler(), sy.CovariateShiftRegressor(reweighter=frozen)).fit(x, x[:, 0])


@pytest.mark.parametrize(
    ("effective_rows", "unweighted_risk", "tolerance", "expected"),
    [(20, 1.1, 0.5, 1), (500, 1.1, 0.5, 0), (500, 1.2, 0.5, 0.5), (500, 1.1, 0, 0.5), (20, 1.1, 0, 0.5)],
)
def test_large_effective_size_requires_significant_improvement(effective_rows, unweighted_risk, tolerance, expected):
    risk, stderr = np.array([unweighted_risk, 1, 1.04]), np.array([0.1, 0, 0.1])
    assert FlatteningCurve(np.array([0, 0.5, 1]), risk, stderr, effective_rows).choose_exponent(tolerance) == expected


@pytest.mark.parametrize(("roughness", "expected"), [(0, 0.5), (0.05, 0)])
def test_minimum_of_rough_curve_is_discounted(roughness, expected):
    exponents = np.arange(11) / 10
    risk = 1 + 0.8 * (exponents - 0.5) ** 2 + roughness * (-1) ** np.arange(11)
    assert FlatteningCurve(exponents, risk, np.full(11, 0.1), 500).choose_exponent(0.5) == expected
