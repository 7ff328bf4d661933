import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.regression.linear_model import WLS

from steelyard import RankWarning, wls


@pytest.mark.parametrize(("stderr", "kind"), [(True, "HC3"), ("classical", "nonrobust")])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("n_rows", "noise"), [(12, 1), (300, 1e-4), (30_000, 1)])
def test_standard_errors_match_statsmodels(rng, stderr, kind, intercept, n_rows, noise):
    X, w = rng.normal(1, 1, (n_rows, 3)), rng.lognormal(size=n_rows)
    X[:, 2] = X[:, 0] + noise * X[:, 2]
    y = X[:, 0] + X[:, 1] * rng.normal(size=n_rows)
    fit = wls(X, y, w, intercept=intercept, stderr=stderr)
    peer = WLS(y, np.c_[np.ones(n_rows), X] if intercept else X, w).fit(cov_type=kind)
    assert_allclose(np.r_[fit.intercept_stderr, fit.stderr], peer.bse if intercept else np.r_[0, peer.bse], rtol=1e-7)


def test_standard_errors_are_computed_only_on_request():
    fit = wls([1, 2, 4], [1, 3, 2])
    assert fit.stderr is None
    with pytest.raises(ValueError, match="stderr=True"):
        fit.intervals()


def test_classical_intervals_equal_statsmodels(rng):
    X, y, w = rng.normal(size=(9, 2)), rng.normal(size=9), rng.random(9)
    limits = wls(X, y, w, stderr="classical").intervals(0.9)
    assert_allclose([limits.intercept, *limits.coef], WLS(y, np.c_[np.ones(9), X], w).fit().conf_int(0.1))


def test_sandwich_intervals_use_satterthwaite_degrees_of_freedom(rng):
    y, w = rng.normal(size=150_000), rng.lognormal(0, 3, 150_000)
    mean = np.average(y, weights=w)
    terms = (w * (y - mean) / (w.sum() - w)) ** 2
    expected = stats.t.interval(0.95, 2 * terms.sum() ** 2 / (terms @ terms), mean, terms.sum() ** 0.5)
    assert_allclose(wls(np.empty((len(y), 0)), y, w, stderr=True).intervals().intercept, expected)


def test_the_sandwich_is_the_jackknife_under_ridge_and_signed_weights(rng):
    X, y, w = rng.normal(size=(25, 2)), rng.normal(size=25), np.r_[-0.2, rng.random(24)]
    fit = wls(X, y, w, ridge=2, stderr=True)
    without_each = wls(X, y, list(w * (1 - np.eye(25))), ridge=2)
    assert_allclose(fit.stderr, np.linalg.norm(without_each.coef - fit.coef, axis=0))
    assert_allclose(fit.intercept_stderr, np.linalg.norm(without_each.intercept - fit.intercept))


def test_importance_weights_are_not_inverse_variances(rng):
    w, Y = np.repeat([1, 20], [90, 10]), rng.normal(size=(100, 2000))
    sandwich, classical = (wls(np.empty((100, 0)), Y, w, stderr=kind) for kind in (True, "classical"))
    assert sandwich.intercept.std() == pytest.approx(0.22, abs=0.01)
    assert sandwich.intercept_stderr.mean() == pytest.approx(0.22, abs=0.01)
    assert classical.intercept_stderr.mean() == pytest.approx(0.10, abs=0.01)


def test_duplicate_columns_each_get_half_the_error(rng):
    x, y = rng.normal(size=(2, 50))
    with pytest.warns(RankWarning):
        duplicated = wls(np.c_[x, x], y, stderr=True)
    single = wls(x, y, stderr=True)
    assert_allclose(duplicated.stderr, np.repeat(single.stderr / 2, 2))
    assert_allclose(duplicated.intercept_stderr, single.intercept_stderr)


def test_coefficient_determined_by_one_row_has_nan_error(rng):
    x, y = rng.normal(size=(2, 50))
    fit = wls(np.c_[x, np.arange(50) == 0], y, stderr=True)
    assert_allclose(fit.stderr, [wls(x[1:], y[1:], stderr=True).stderr[0], np.nan])
    assert np.isnan(wls([0, 1], [1, 3], stderr="classical").stderr).all()


@pytest.mark.parametrize("n_features", [1, 4, 5, 11])
def test_the_sandwich_equals_numpy_around_every_tile_on_any_threads(isa, rng, n_features):
    for n_rows in (31, 32, 33, 255, 257, 2055):
        X, Y, w = rng.normal(size=(n_rows, n_features)).astype("f4"), rng.normal(size=(n_rows, 2)), rng.random(n_rows)
        design = np.c_[np.ones(n_rows), X]
        influences = np.linalg.solve(design.T * w @ design, design.T * w)
        jackknife_residuals = (Y - design @ influences @ Y) / (1 - np.einsum("ij,ji->i", design, influences))[:, None]
        one, *others = (wls(X, Y, w, stderr=True, n_jobs=n_jobs).stderr for n_jobs in (1, 2, 7))
        assert_allclose(one, np.sqrt(influences**2 @ jackknife_residuals**2)[1:], rtol=1e-10)
        np.testing.assert_array_equal(others, [one, one])
