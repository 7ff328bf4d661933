import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_validate
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from steelyard import CovariateShiftRegressor, ImportanceScorer, Reweighter
from steelyard.demos.sugiyama import compute_exact_ratio, generate_samples

SAMPLES = generate_samples(0)
X, y, T = SAMPLES.x[:, None], SAMPLES.y, SAMPLES.x_target[:, None]
SPLIT = [(np.arange(100), np.arange(100, 150))]


def test_search_with_routed_importance_matches_flattening_curve():
    importance, grid = compute_exact_ratio(SAMPLES.x), [0, 0.5, 1]
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(CovariateShiftRegressor(), {"flattening": grid}, scoring=ImportanceScorer(), cv=SPLIT)
        search.fit(X, y, importance=importance)
    model = CovariateShiftRegressor(flattening=grid, cv=SPLIT).fit(X, y, importance=importance)
    assert_allclose(-search.cv_results_["mean_test_score"], model.curve_.risk)


def test_any_estimator_is_scored_with_fitted_reweighter():
    reweighter = Reweighter(classifier=LogisticRegression()).fit(X, T)
    scoring = {"target": ImportanceScorer(reweighter, loss="absolute_error")}
    scores = cross_validate(LinearRegression(), X, y, scoring=scoring)["test_target"]
    errors = np.abs(cross_val_predict(LinearRegression(), X, y) - y)
    assert_allclose(-scores, np.average(errors.reshape(5, -1), axis=1, weights=reweighter.ratio(X).reshape(5, -1)))


def test_scoring_with_estimator_reweighter_prefers_weighted_fit():
    def select_flattening(scoring):
        search = GridSearchCV(CovariateShiftRegressor(), {"flattening": [0, 1]}, scoring=scoring, cv=3)
        return search.fit(X, y, X_target=T).best_params_["flattening"]

    assert (select_flattening(ImportanceScorer()), select_flattening(None)) == (1, 0)


def test_reweighter_in_pipeline_receives_transformed_rows():
    with config_context(enable_metadata_routing=True):
        steps = [("scale", StandardScaler()), ("model", CovariateShiftRegressor())]
        pipeline = Pipeline(steps, transform_input=["X_target"]).fit(X, y, X_target=T)
    expected = -np.average((pipeline.predict(X) - y) ** 2, weights=pipeline[-1].reweighter_.source_ratio())
    assert ImportanceScorer()(pipeline, X, y) == pytest.approx(expected)


def test_missing_importance_raises():
    with pytest.raises(ValueError, match="has no importance"):
        ImportanceScorer()(LinearRegression().fit(X, y), X, y)


def test_y_accepts_column_name():
    rows = {"x": SAMPLES.x, "y": y}
    model = CovariateShiftRegressor(flattening=1).fit(rows, "y", X_target={"x": SAMPLES.x_target})
    assert ImportanceScorer()(model, rows, "y") == ImportanceScorer()(model, rows, y)
