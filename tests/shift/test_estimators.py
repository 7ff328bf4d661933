import pickle
from functools import partial

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from bench.reference.shifts import SIMULATED
from steelyard import (
    ConditionalReweighter,
    CovariateShiftClassifier,
    CovariateShiftRegressor,
    EffectiveSizeWarning,
    RankWarning,
    Reweighter,
    WeightedLeastSquares,
    wls,
)
from steelyard.shift import importance as importance_module


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(60, 2))
    return X, X[:, 0] ** 2 + rng.normal(0, 0.3, 60), np.exp(X[:, 0] - 0.5)


@pytest.mark.parametrize("cv", [KFold(4), LeaveOneOut(), ShuffleSplit(3, random_state=0), TimeSeriesSplit(3)])
@pytest.mark.parametrize("ridge", [0, 5])
def test_curve_matches_reference_loop(rng, rows, cv, ridge):
    (X, y, importance), prior, exponents = rows, rng.uniform(0.5, 2, 60), [0, 0.5, 1]
    model = CovariateShiftRegressor(WeightedLeastSquares(ridge=ridge), flattening=exponents, cv=cv, tolerance=0)
    model.fit(X, y, importance=importance, sample_weight=prior)

    def fit_ridge(exponent, indices):
        w = prior[indices] * importance[indices] ** exponent
        return Ridge(ridge).fit(X[indices], y[indices], w * prior[indices].sum() / w.sum())

    held = np.concatenate([test for _, test in cv.split(X)])
    predictions = [
        np.concatenate([fit_ridge(e, train).predict(X[test]) for train, test in cv.split(X)]) for e in exponents
    ]
    terms = (predictions - y[held]) ** 2 * (prior * importance)[held] / (prior * importance)[held].sum()
    best = terms.sum(axis=1).argmin()
    assert_allclose(model.curve_.risk, terms.sum(axis=1))
    assert_allclose(model.curve_.stderr, np.linalg.norm(terms - terms[best], axis=1), atol=1e-9)
    assert model.flattening_ == exponents[best]
    assert_allclose(model.predict(X), fit_ridge(exponents[best], slice(None)).predict(X))


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from(["squared_error", "absolute_error"]), st.integers(-200, 200))
def test_fold_sums_match_refitting_at_any_importance_scale(seed, loss, log_scale):
    rng = np.random.default_rng(seed)
    X, Y, importance = rng.normal(size=(30, 2)), rng.normal(size=(30, 2)), rng.lognormal(size=30)
    options = {"flattening": [0, 0.7], "cv": 3, "loss": loss}
    fast = CovariateShiftRegressor(**options).fit(X, Y, importance=importance * 10.0**log_scale)
    slow = CovariateShiftRegressor(LinearRegression(), **options).fit(X, Y, importance=importance)
    assert_allclose(fast.curve_.risk, slow.curve_.risk)


def test_larger_tolerance_selects_larger_exponent(rng, rows):
    X, _, importance = rows
    y = X[:, 0] + rng.normal(size=60)
    strict, wide = (CovariateShiftRegressor(tolerance=t).fit(X, y, importance=importance) for t in (0, 50))
    assert strict.flattening_ == strict.curve_.exponents[strict.curve_.risk.argmin()] < wide.flattening_ == 1


def test_groups_stay_in_one_fold(rows):
    X, y, importance = (np.repeat(values, 5, axis=0) for values in rows)
    model = CovariateShiftRegressor(DecisionTreeRegressor(random_state=0), flattening=[0, 1], cv=5)
    leaking = model.fit(X, y, importance=importance).curve_.risk
    assert (model.fit(X, y, importance=importance, groups=np.arange(300) // 5).curve_.risk > 10 * leaking).all()


@pytest.mark.parametrize(
    ("name", "max_error_ratio"), [("no shift", 1.02), ("moved", 0.65), ("clumps", 0.95), ("skewed", 0.65)]
)
def test_default_error_on_150_rows(rng, name, max_error_ratio):
    draws = [SIMULATED[name](rng, 150) for _ in range(8)]
    weighted_error = sum(
        d.compute_test_error(CovariateShiftRegressor().fit(d.X, d.y, X_target=d.X_target)) for d in draws
    )
    assert weighted_error / sum(d.compute_test_error(wls(d.X, d.y)) for d in draws) < max_error_ratio


def test_large_samples_use_default_reweighter_out_of_fold(rng, monkeypatch):
    monkeypatch.setattr(importance_module, "_MAX_SMALL_ROWS", 1000)
    d = SIMULATED["moved"](rng, 1000)
    model = CovariateShiftRegressor(n_jobs=1).fit(d.X, d.y, X_target=d.X_target)
    assert model.reweighter_.classifier is None
    assert_array_equal(model.importance_, model.reweighter_.source_ratio())
    assert d.compute_test_error(model) < 0.75 * d.compute_test_error(wls(d.X, d.y))


def test_reweighter_is_cloned_unless_fitted(rng):
    d, logistic = SIMULATED["moved"](rng, 200), LogisticRegression()
    two_stages = ConditionalReweighter([0], stage1=logistic, stage2=logistic, preserve_z=False)
    model = CovariateShiftRegressor(reweighter=two_stages).fit(d.X, d.y, X_target=d.X_target)
    assert not hasattr(two_stages, "model_")
    assert_array_equal(model.importance_, model.reweighter_.source_ratio(kind="joint"))
    fitted = Reweighter(classifier=logistic).fit(d.X, d.X_target)
    for reweighter in (fitted, FrozenEstimator(fitted)):
        model = CovariateShiftRegressor(reweighter=reweighter)
        assert_array_equal(model.fit(d.X, d.y).importance_, fitted.source_ratio())
        assert_array_equal(model.fit(d.X[1:], d.y[1:]).importance_, fitted.ratio(d.X[1:]))


def test_priors_of_both_samples_are_used(rng):
    x, x_target = rng.normal(size=(2, 1500))
    model = CovariateShiftRegressor(flattening=1).fit(
        x, x**2, X_target=x_target, sample_weight=np.exp(-x / 2), target_weight=np.exp(x_target / 2)
    )
    assert np.average(x, weights=model.weights_) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_columns_are_matched_by_name_and_weights_are_not_features(rng, rows, table):
    (X, y, w), T = rows, rng.normal(0.5, 1, (50, 2))
    source = table({"a": X[:, 0], "w": w, "y": y, "b": X[:, 1]})
    target = table({"extra": T[:, 0], "b": T[:, 1], "a": T[:, 0]})
    named = CovariateShiftRegressor().fit(source, "y", X_target=target, sample_weight="w")
    baseline = CovariateShiftRegressor().fit(X, y, X_target=T, sample_weight=w)
    assert_allclose(pickle.loads(pickle.dumps(named)).predict(target), baseline.predict(T))
    assert list(named.feature_names_in_) == ["a", "b"]
    with pytest.raises(ValueError, match="X has no column 'b'"):
        named.predict(table({"a": y}))


def test_integer_column_names_are_matched(rows):
    X, y, importance = rows
    model = CovariateShiftRegressor().fit(pd.DataFrame(X), y, importance=importance)
    assert_allclose(model.predict(pd.DataFrame(X)[[1, 0]]), model.predict(X))


def test_least_squares_error_names_string_column():
    with pytest.raises(TypeError, match="X column 'kind' must hold numbers"):
        CovariateShiftRegressor().fit({"x": [1, 2, 3], "kind": ["a", "b", "a"]}, [1, 2, 4], importance=1)


def test_inner_pipeline_receives_weights(rows):
    X, y, importance = rows
    model = CovariateShiftRegressor(make_pipeline(StandardScaler(), LinearRegression()), flattening=0.5)
    assert_allclose(model.fit(X, y, importance=importance).predict(X), wls(X, y, importance**0.5).predict(X))


def test_pipeline_transformers_are_fitted_per_fold(rows):
    X, y, importance = rows
    pipeline, cv, expected = make_pipeline(StandardScaler(), Ridge(20)), KFold(3), 0
    for train, test in cv.split(X):
        pipeline.fit(X[train], y[train], ridge__sample_weight=importance[train] / importance[train].mean())
        expected += importance[test] @ (pipeline.predict(X[test]) - y[test]) ** 2 / importance.sum()
    model = CovariateShiftRegressor(pipeline, flattening=[0, 1], cv=cv).fit(X, y, importance=importance)
    assert model.curve_.risk[1] == pytest.approx(expected)


@pytest.mark.parametrize("loss", [None, "log_loss", "zero_one", lambda y, prediction: y != prediction])
def test_classifier_adapts_to_target(rng, loss):
    X, T = rng.normal(size=(400, 2)), rng.normal([1.2, 0], [0.4, 1], (400, 2))
    y, y_target = (np.where(rows[:, 1] > rows[:, 0] ** 2 - 1, "in", "out") for rows in (X, T))
    model = CovariateShiftClassifier(flattening=[0, 1], cv=4, loss=loss).fit(X, y, X_target=T)
    assert model.score(T, y_target) > LogisticRegression().fit(X, y).score(T, y_target) + 0.1
    assert_array_equal(model.classes_[model.predict_proba(T).argmax(axis=1)], model.predict(T))


def test_warm_started_curve_matches_separate_fits(rows):
    (X, y, importance), cv = rows, KFold(3)
    curves = [
        CovariateShiftClassifier(flattening=exponents, cv=cv).fit(X, y > 0.5, importance=importance).curve_
        for exponents in ([0, 0.5, 0.6], [0.5, 1])
    ]
    assert curves[0].risk[1] == pytest.approx(curves[1].risk[0], rel=1e-3)
    assert curves[0].risk[1] != pytest.approx(curves[0].risk[0], rel=0.01)


def test_class_absent_from_fold_counts_as_loss(rows):
    X, y, importance = rows
    model = CovariateShiftClassifier(flattening=[0, 1], cv=3).fit(X, np.r_[-1, y[1:] > 1], importance=importance)
    assert 0 < model.curve_.risk.min() < 2
    assert list(model.classes_) == [-1, 0, 1]


def test_binary_class_may_have_single_row(rows):
    X, _, importance = rows
    model = CovariateShiftClassifier(flattening=[0, 1], cv=3).fit(X, np.arange(60) == 7, importance=importance)
    assert not model.predict(X).any()
    with pytest.raises(ValueError, match=r"more than one class .* by class are \{'a': 60\}"):
        model.fit(X, ["a"] * 60, importance=importance)


@pytest.mark.filterwarnings("ignore::steelyard.EffectiveSizeWarning")
@pytest.mark.parametrize("seed", range(6))
def test_nonzero_weight_rows_are_distributed_over_folds(rows, seed):
    X, y, _ = rows
    model = CovariateShiftRegressor(Ridge(), flattening=[0.5, 1], cv=2, random_state=seed)
    model.fit(X, y, importance=np.arange(60) < 2)
    assert_allclose(model.curve_.risk, (y[0] - y[1]) ** 2)


@pytest.mark.parametrize("scale", [1e-200, 1e-4, 1e200])
@pytest.mark.parametrize("kind", [CovariateShiftRegressor, CovariateShiftClassifier])
def test_fit_is_invariant_to_prior_scale(rng, rows, kind, scale):
    (X, y, importance), prior = rows, rng.uniform(0.5, 2, 60)
    baseline, scaled = (
        kind(flattening=[0, 1], cv=2).fit(X, 1.0 * (y > 0.5), importance=importance, sample_weight=prior * factor)
        for factor in (1, scale)
    )
    assert_allclose([scaled.curve_.risk, scaled.curve_.stderr], [baseline.curve_.risk, baseline.curve_.stderr])
    assert_allclose(scaled.predict(X), baseline.predict(X))


@pytest.mark.parametrize("kind", [CovariateShiftRegressor, CovariateShiftClassifier])
def test_score_accepts_column_names(rows, kind):
    X, y, w = rows
    table = {"x": X[:, 0], "y": (y := 1.0 * (y > 0.5)), "w": w}
    model = kind(flattening=1).fit(table, "y", importance="w")
    errors = np.average((model.predict(table) - y) ** 2, weights=w)
    variance = 1 if kind is CovariateShiftClassifier else np.cov(y, aweights=w, bias=True)
    assert model.score(table, "y", "w") == pytest.approx(1 - errors / variance)


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_feature_passed_as_weight_array_remains_feature(rng, table):
    X, T = rng.uniform(1, 2, (2, 80, 3))
    model = CovariateShiftRegressor().fit(table(X), X @ [1, 0, 3], X_target=table(T), sample_weight=X[:, 2])
    assert_allclose(model.predict(table(T)), T @ [1, 0, 3])


def test_string_rows_and_classifier_without_probabilities():
    model = CovariateShiftClassifier(make_pipeline(CountVectorizer(), LinearSVC()), flattening=[0, 1], cv=2)
    model.fit(["good one", "bad one"] * 4, [1, 0] * 4, importance=np.arange(1, 9))
    assert list(model.predict(["bad", "good"])) == [0, 1]
    assert not hasattr(model, "predict_proba")


def test_dominant_row_warns(rows):
    X, y, importance = rows
    with pytest.warns(EffectiveSizeWarning, match="about 1 effective rows"):
        CovariateShiftRegressor().fit(X, y, importance=np.r_[1e6, importance[1:]])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"importance": None}, "needs X_target"),
        ({}, {"X_target": np.ones((9, 2))}, "not both"),
        ({}, {"importance": None, "X_target": np.ones((9, 3))}, "must have 2 columns"),
        ({}, {"importance": np.ones(3)}, "importance must have 60 entries"),
        ({}, {"importance": np.r_[-1, np.ones(59)]}, "got -1.0 in row 0"),
        ({}, {"importance": np.r_[np.nan, np.ones(59)]}, "importance must be finite"),
        ({}, {"importance": np.zeros(60)}, "zero for every row"),
        ({}, {"importance": np.r_[1, np.zeros(59)]}, "non-zero in 1 of 60 rows"),
        ({"estimator": Ridge()}, {"sample_weight": np.r_[1, np.zeros(59)]}, "non-zero in 1 of 60 rows"),
        ({}, {"sample_weight": -1}, "sample_weight must have a positive sum"),
        ({"flattening": 1.5}, {}, "flattening must be"),
        ({"flattening": "best"}, {}, "flattening must be"),
        ({"cv": 1}, {}, "cv must be"),
        ({"tolerance": -1}, {}, "tolerance must be"),
        ({"loss": "brier"}, {}, "loss must be"),
        ({"loss": lambda y, prediction: 0.0}, {}, "one value for each"),
        ({"estimator": KNeighborsRegressor()}, {}, "takes no sample_weight"),
        ({"estimator": LogisticRegression()}, {}, "one is a classifier and the other a regressor"),
        ({"reweighter": LogisticRegression()}, {"importance": None}, "must be a Reweighter"),
    ],
)
def test_invalid_input_raises(rows, options, arguments, message):
    X, y, importance = rows
    with pytest.raises((ValueError, TypeError), match=message):
        CovariateShiftRegressor(**options).fit(X, y, **{"importance": importance} | arguments)


class Unshifted:
    """scikit-learn's checks call `fit` with no target."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, importance=1, sample_weight=sample_weight)


class Regressor(Unshifted, CovariateShiftRegressor):
    pass


class Classifier(Unshifted, CovariateShiftClassifier):
    pass


def list_expected_failures(estimator):
    if isinstance(estimator, WeightedLeastSquares):
        return {}
    return dict.fromkeys(["check_fit1d", "check_fit2d_predict1d"], "a vector is one column throughout steelyard")


@pytest.mark.filterwarnings("ignore::steelyard.RankWarning")
@parametrize_with_checks(
    [
        WeightedLeastSquares(),
        Regressor(flattening=[0, 1], cv=2),
        Classifier(LogisticRegression(), flattening=1),
    ],
    expected_failed_checks=list_expected_failures,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_groups_accepts_column_name(rows):
    X, y, importance = rows
    groups = np.arange(60) % 4
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "run": groups})
    named = CovariateShiftRegressor().fit(frame, y, importance=importance, groups="run")
    baseline = CovariateShiftRegressor().fit(X, y, importance=importance, groups=groups)
    assert_allclose(named.curve_.risk, baseline.curve_.risk)
    for bad, message in ((groups[:5], "groups must have 60 entries"), (0 * groups, "groups must have two or more")):
        with pytest.raises(ValueError, match=message):
            CovariateShiftRegressor().fit(X, y, importance=importance, groups=bad)


@pytest.mark.parametrize("estimator", [WeightedLeastSquares(), CovariateShiftRegressor(Ridge(), flattening=1)])
def test_masked_values_are_not_read(rows, estimator):
    X, y, importance = rows
    options = {} if isinstance(estimator, WeightedLeastSquares) else {"importance": importance}
    masked_X, masked_y = np.ma.masked_greater(X, 1), np.ma.masked_greater(y, 1)
    for arguments in ((masked_X, y), (X, masked_y)):
        with pytest.raises(ValueError, match="NaN"):
            estimator.fit(*arguments, **options)
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(X, y, **options).predict(masked_X)


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_least_squares_rejects_missing_values_in_uncopied_rows(rows, table):
    X, y, w = rows
    model, incomplete = WeightedLeastSquares().fit(table(X), y, w), table(np.where(X > 1, np.nan, X))
    assert_allclose(model.predict(table(X)), LinearRegression().fit(X, y, w).predict(X))
    for call in (lambda: model.predict(incomplete), lambda: model.fit(incomplete, y)):
        with pytest.raises(ValueError, match="NaN"):
            call()


@pytest.mark.parametrize(
    "fit",
    [
        wls,
        WeightedLeastSquares().fit,
        partial(CovariateShiftRegressor(flattening=1).fit, importance=1),
    ],
)
def test_rank_warning_is_attributed_to_caller(rows, fit):
    X, y, _ = rows
    with pytest.warns(RankWarning) as caught:
        fit(X[:, [0, 0]], y)
    assert [warning.filename for warning in caught] == [__file__]


def test_square_weight_frame_has_one_vector_per_column(rows, rng):
    X, y, weights = rows[0][:6], rows[1][:6], rng.random((6, 6))
    assert_allclose(wls(X, y, pd.DataFrame(weights)).coef, wls(X, y, list(weights.T)).coef)


@pytest.mark.parametrize("kind", [CovariateShiftRegressor, CovariateShiftClassifier])
def test_sparse_rows_and_times_are_converted_to_numbers(rng, kind):
    X, T = rng.poisson(1.0, (80, 2)), rng.poisson(1.5, (60, 2))
    y = 1.0 * (X[:, 0] + rng.normal(size=80) > 1)

    def predict_target(source, target):
        model = kind(flattening=[0, 1], cv=2).fit(source, y, X_target=target)
        return getattr(model, "predict_proba", model.predict)(target)

    def make_times(rows, unit):
        spans = rows.astype("m8[s]").astype(f"m8[{unit}]")
        return pd.DataFrame({"when": np.datetime64(0, unit) + spans[:, 0], "for": spans[:, 1]})

    expected = predict_target(X, T)
    assert_allclose(predict_target(sparse.csr_matrix(X), sparse.csr_array(T)), expected, atol=1e-6)
    assert_allclose(predict_target(make_times(X, "ns"), make_times(T, "ms")), expected, atol=1e-6)
    assert_allclose(predict_target(X.astype("m8[s]"), T.astype("m8[s]").astype("m8[ms]")), expected, atol=1e-6)


@pytest.mark.parametrize("table", [dict, ak.Array])
def test_none_is_missing(rng, table):
    x, x_target = (np.where(rng.random(100) < fraction, np.nan, rng.normal(size=100)) for fraction in (0.2, 0.4))
    model, y = CovariateShiftRegressor(DecisionTreeRegressor(), flattening=1), np.nan_to_num(x, nan=9)
    expected = model.fit(x, y, X_target=x_target).importance_
    source, target = (table({"x": [None if np.isnan(v) else v for v in values]}) for values in (x, x_target))
    assert_allclose(model.fit(source, y, X_target=target).importance_, expected)
    assert_array_equal(np.isclose(model.predict(target), 9), np.isnan(x_target))


def test_high_cardinality_with_unseen_target_categories(rng):
    def make_sample(fraction):
        ids = np.where(rng.random(2000) < fraction, "common", [f"id{n}" for n in rng.integers(10**6, size=2000)])
        return pd.DataFrame({"id": ids})

    source, inner = make_sample(0.2), make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge())
    model = CovariateShiftRegressor(inner, flattening=1).fit(source, rng.random(2000), X_target=make_sample(0.4))
    assert_allclose(model.importance_, np.where(source.id == "common", 2, 0.75), rtol=0.15)


@pytest.mark.parametrize("table", [pd.DataFrame, dict])
def test_estimator_receives_input_dtypes(rng, table):
    codes, effects = rng.integers(3, size=90), np.array([5.0, -1, 2])
    source = table({"code": pd.Categorical(codes), "n": np.arange(90), "y": effects[codes]})
    target = table({"n": np.arange(3), "code": pd.Categorical([0, 1, 2])})
    encoder = make_column_transformer((OneHotEncoder(), make_column_selector(dtype_include="category")))
    model = CovariateShiftRegressor(make_pipeline(encoder, LinearRegression()), flattening=[0, 1], cv=2)
    assert_allclose(model.fit(source, "y", X_target=source).predict(target), effects)
