"""Fits with bins or a user's classifier, and the covariate-shift estimators, against scripts that do the same."""

import numpy as np
import pytest
from hep_ml.reweight import BinsReweighter
from numpy.testing import assert_allclose
from skada import DiscriminatorReweightAdapter
from sklearn import set_config
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference.problems import Gaussian
from bench.results import SMALL

set_config(enable_metadata_routing=False)  # importing skada turns it on

Z = [0, 1]
EXPONENTS = np.arange(11) / 10
FOLDS = KFold(10, shuffle=True, random_state=0)


def make_samples(n, n_columns):
    problem, rng = Gaussian(1, n_columns - 1, n_columns - 1, strength=1.5, seed=11), np.random.default_rng(0)
    return problem.sample(0, n, rng), problem.sample(1, n, rng)


def assert_means_match(weights, source, target):
    """Assert that the weights remove most of the difference between the samples' means."""
    before, after = (np.linalg.norm(np.average(source, 0, w) - target.mean(axis=0)) for w in (None, weights))
    assert after < 0.5 * before


def assert_weights_agree(actual, expected):
    """The tolerance allows for different folds, and for rows that fall on the other side of a bin edge."""
    assert np.abs(actual / actual.mean() - expected).mean() < max(3 / len(actual) ** 0.5, 0.01)


def reweight_with_histogramdd(source, target, bins):
    """Reweight in quantile bins of the pooled samples, like `HistogramClassifier`."""
    source, target = list(source.T), list(target.T)
    levels = np.arange(1, bins) / bins
    cuts = [np.quantile(np.concatenate(both), levels) for both in zip(source, target, strict=True)]
    edges = [np.r_[-np.inf, inner, np.inf] for inner in cuts]
    in_source, in_target = (np.histogramdd(columns, edges)[0] for columns in (source, target))
    cell = tuple(np.searchsorted(inner, column, "right") for inner, column in zip(cuts, source, strict=True))
    weights = in_target.clip(0.5)[cell] / in_source[cell]
    return weights / weights.mean()


@pytest.mark.parametrize("n", [SMALL, 5_000_000])
def test_binned(compare_timings, scale_rows, n):
    """The peers fill one pair of histograms. steelyard's weights are also out of fold and balanced, with errors."""
    (source, target), bins = make_samples(n := scale_rows(n), 2), 23 if n >= 100_000 else 7
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier(bins))
    calls = {
        "steelyard": lambda: reweighter.fit(source, target).weights(source),
        "NumPy": lambda: reweight_with_histogramdd(source, target, bins),
        "hep_ml": lambda: BinsReweighter(bins, n_neighs=0).fit(source, target).predict_weights(source),
    }
    answers = compare_timings("`Reweighter`: bins in 2 columns", n, calls, rounds=1, small_rounds=20)
    assert_weights_agree(reweighter.ratio(source), answers[1])
    for weights in answers:
        assert_means_match(weights, source, target)


def test_overhead_of_a_fit(record_metric):
    source, target = make_samples(SMALL, 2)
    seconds = measure_best_time(lambda: sy.Reweighter(classifier=sy.HistogramClassifier(7)).fit(source, target), 50)[1]
    record_metric(f"Overhead of a fit: milliseconds for bins on {SMALL:,} rows a side", 1e3 * seconds, max_value=10)


def cross_fit(classifier, source, target, prior=None):
    """Return the source's out-of-fold ratios, and those of the model that is refitted on all rows."""
    rows, labels = np.vstack([source, target]), np.repeat([0, 1], [len(source), len(target)])
    params = {} if prior is None else {"sample_weight": np.r_[prior / prior.mean(), np.ones(len(target))]}
    folds = StratifiedKFold(4, shuffle=True, random_state=0)
    held_out = cross_val_predict(classifier, rows, labels, cv=folds, method="decision_function", params=params)
    model = clone(classifier).fit(rows, labels, **params)
    return np.exp(held_out[: len(source)]), np.exp(model.decision_function(rows[: len(source)]))


def reweight_with_sklearn(classifier, source, target, n_stages):
    prior, weights = cross_fit(classifier, source[:, Z], target[:, Z]) if n_stages == 2 else (None, 1)
    weights = weights * cross_fit(classifier, source, target, prior)[1]
    return weights / weights.mean()


@pytest.mark.parametrize("n_stages", [1, 2])
@pytest.mark.parametrize("n", [SMALL, 100_000])
def test_custom_classifier(compare_timings, scale_rows, n, n_stages):
    """Both fit four folds and then all rows. Calibration and `preserve_z`, which the script lacks, are off."""
    (source, target), classifier = make_samples(n := scale_rows(n), 5), LogisticRegression()
    reweighter = sy.Reweighter(classifier=classifier)
    if n_stages == 2:
        reweighter = sy.ConditionalReweighter(Z, stage1=classifier, stage2=classifier, preserve_z=False)
    reweighter.set_params(calibrate=False, verbose=False)
    calls = {
        "steelyard": lambda: reweighter.fit(source, target).weights(source, kind="joint"),
        "scikit-learn": lambda: reweight_with_sklearn(classifier, source, target, n_stages),
    }
    work = f"`{type(reweighter).__name__}`: logistic regression, 5 columns"
    actual, expected = compare_timings(work, n, calls, rounds=1, small_rounds=5)
    assert_means_match(actual, source, target)
    assert_weights_agree(reweighter.ratio(source, kind="joint"), expected)


def make_shifted_regression(n_rows, n_columns):
    """Return source rows, their labels and importance, and target rows."""
    rng = np.random.default_rng(1)
    X, X_target = rng.normal(size=(2, n_rows, n_columns))
    X_target[:, 0] += 0.7
    return X, rng.normal(X[:, 1] + X[:, 0] ** 2), np.exp(0.7 * X[:, 0] - 0.245), X_target


def run_sklearn_iwcv(X, y, importance, cv):
    risk = np.zeros(len(EXPONENTS))
    for train, test in cv.split(X):
        X_train, X_test = X[train], X[test]
        for index, exponent in enumerate(EXPONENTS):
            model = LinearRegression().fit(X_train, y[train], importance[train] ** exponent)
            risk[index] += importance[test] @ (model.predict(X_test) - y[test]) ** 2
    return risk / importance.sum(), LinearRegression().fit(X, y, importance ** EXPONENTS[risk.argmin()])


@pytest.mark.parametrize("n", [SMALL, 100_000])
def test_iwcv(compare_timings, scale_rows, n):
    X, y, importance, _ = make_shifted_regression(n := scale_rows(n), 20)
    calls = {
        "steelyard": lambda: sy.CovariateShiftRegressor(cv=FOLDS).fit(X, y, importance=importance).curve_.risk,
        "scikit-learn loop": lambda: run_sklearn_iwcv(X, y, importance, FOLDS)[0],
    }
    work = "`CovariateShiftRegressor`: 11 exponents, 10 folds, 20 columns"
    assert_allclose(*compare_timings(work, n, calls, min_speedup=50, rounds=2, small_rounds=2))


def estimate_skada_ratio(X, X_target):
    """skada 0.6.0 returns P(source) / P(target), the inverse of the ratio, so it is inverted here."""
    rows, domain = np.vstack([X, X_target]), np.repeat([1, -1], [len(X), len(X_target)])
    inverse = DiscriminatorReweightAdapter().fit(rows, sample_domain=domain).compute_weights(rows, sample_domain=domain)
    return 1 / inverse[: len(X)]


def run_classifier_iwcv(X, y, importance, cv):
    risk = np.zeros(len(EXPONENTS))
    for train, test in cv.split(X):
        for index, exponent in enumerate(EXPONENTS):
            model = fit_weighted_classifier(X[train], y[train], importance[train] ** exponent)
            risk[index] += importance[test] @ (model.predict_proba(X[test])[:, 1] - y[test]) ** 2
    return fit_weighted_classifier(X, y, importance ** EXPONENTS[risk.argmin()])


def fit_weighted_classifier(X, y, weight):
    model = make_pipeline(StandardScaler(), LogisticRegression())
    return model.fit(X, y, logisticregression__sample_weight=weight / weight.mean())


@pytest.mark.parametrize("n", [SMALL, 50_000])
def test_shift_classifier(compare_timings, scale_rows, n):
    """Both take the importance from a logistic regression."""
    X, y, exact, X_target = make_shifted_regression(n := scale_rows(n), 6)
    y, model = y > 1, sy.CovariateShiftClassifier(reweighter=sy.Reweighter(classifier=LogisticRegression()), cv=FOLDS)
    calls = {
        "steelyard": lambda: model.fit(X, y, X_target=X_target).predict(X_target),
        "skada + scikit-learn": lambda: run_classifier_iwcv(X, y, estimate_skada_ratio(X, X_target), FOLDS).predict(
            X_target
        ),
    }
    best, unweighted = (fit_weighted_classifier(X, y, w).predict(X_target) for w in (exact, np.ones(n)))
    for predictions in compare_timings(
        "`CovariateShiftClassifier`: from a target, 6 columns", n, calls, rounds=1, small_rounds=1
    ):
        assert np.mean(predictions != best) < 0.5 * np.mean(unweighted != best)
