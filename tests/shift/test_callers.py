import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from steelyard import CovariateShiftRegressor, Reweighter

MODEL = CovariateShiftRegressor(reweighter=Reweighter(classifier=LogisticRegression(), n_folds=2), flattening=1)


def make_samples(n_target=90):
    """The target is sorted, so that any slice of it is another distribution."""
    rng = np.random.default_rng(0)
    X = rng.normal(10, 3, (90, 1))
    return X, np.sin(X[:, 0] / 3), np.sort(rng.normal(12, 2, (n_target, 1)), axis=0)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("n_target", [90, 60], ids=["as long as X", "as long as a training fold"])
def test_cross_validation_receives_unsliced_target(routing, n_target):
    X, y, T = make_samples(n_target)
    params = {"X_target": T, "target_weight": np.linspace(1, 2, n_target)}
    expected = np.concatenate([clone(MODEL).fit(X[a], y[a], **params).predict(X[b]) for a, b in KFold(3).split(X)])
    with config_context(enable_metadata_routing=routing):
        assert_allclose(cross_val_predict(MODEL, X, y, cv=3, params=params), expected)
        search = GridSearchCV(MODEL, {"flattening": [1]}, cv=3, scoring="neg_mean_squared_error").fit(X, y, **params)
    assert search.best_score_ == pytest.approx(-np.mean((expected - y) ** 2))


def test_worker_processes_receive_unsliced_target():
    X, y, T = make_samples()
    X, T = pd.DataFrame(X, columns=["x"]), pd.DataFrame(T, columns=["x"])
    result = cross_validate(MODEL, X, y, cv=2, params={"X_target": T}, n_jobs=2, return_estimator=True)
    assert_allclose(result["estimator"][0].importance_, clone(MODEL).fit(X[45:], y[45:], X_target=T).importance_)


def test_pipeline_that_does_not_transform_target_raises():
    X, y, T = make_samples()
    for last in (clone(MODEL), GridSearchCV(MODEL, {"flattening": [1]}, error_score="raise")):
        with pytest.raises(ValueError, match="transforms X and not X_target"):
            Pipeline([("scale", StandardScaler()), ("model", last)]).fit(X, y, model__X_target=T)
    bare = Pipeline([("scale", "passthrough"), ("model", clone(MODEL))]).fit(X, y, model__X_target=T)
    assert_allclose(bare.predict(X), clone(MODEL).fit(X, y, X_target=T).predict(X))


def test_pipeline_transforms_unsliced_target():
    X, y, T = make_samples()
    with config_context(enable_metadata_routing=True):
        pipeline = Pipeline([("scale", StandardScaler()), ("model", MODEL)], transform_input=["X_target"])
        fitted = cross_validate(pipeline, X, y, cv=2, params={"X_target": T}, return_estimator=True)["estimator"][0]
    scale = StandardScaler().fit(X[45:]).transform
    assert_allclose(fitted[-1].importance_, clone(MODEL).fit(scale(X[45:]), y[45:], X_target=scale(T)).importance_)


class TargetSlicer(BaseEstimator):
    def fit(self, X, y, X_target):
        self.model_ = clone(MODEL).fit(X, y, X_target=X_target[:20])
        return self


def test_slice_by_user_code_is_preserved():
    X, y, T = make_samples()
    fitted = Pipeline([("slicer", TargetSlicer())]).fit(X, y, slicer__X_target=T)[-1]
    assert_allclose(fitted.model_.importance_, clone(MODEL).fit(X, y, X_target=T[:20]).importance_)
