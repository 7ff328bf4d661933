import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from bench.reference import nist
from steelyard import RankWarning, wls

pytestmark = pytest.mark.filterwarnings("error")


def make_regression(rng, n_rows=200, n_columns=4):
    X = rng.normal(2, 1, (n_rows, n_columns))
    return X, 3 + X @ rng.normal(size=n_columns) + rng.normal(size=n_rows), rng.exponential(size=n_rows)


def get_parameters(fit):
    return np.r_[fit.intercept, fit.coef]


def solve_by_svd(X, y, w):
    return np.linalg.lstsq(np.c_[np.ones(len(X)), X] * np.sqrt(w)[:, None], y * np.sqrt(w))[0]


def solve_exactly(X, y, w):
    """Solve the normal equations in rational arithmetic."""
    rational = np.vectorize(Fraction, otypes=[object])
    A = rational(np.c_[np.ones(len(X)), X, y])
    G = (A.T * rational(w) @ A)[:-1]
    for k in range(len(G)):
        G[k] /= G[k, k]
        others = np.arange(len(G)) != k
        G[others] -= np.outer(G[others, k], G[k])
    return G[:, -1].astype(float)


@pytest.mark.parametrize("noise", [1, 1e-5], ids=["well-conditioned", "ill-conditioned"])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.float32])
def test_matches_lstsq_around_tile_and_vector_sizes(isa, rng, layout, noise):
    for n_rows, n_columns in [(3, 2), (7, 1), (8, 3), (9, 4), (63, 7), (255, 8), (257, 9), (513, 17), (1500, 70)]:
        X, y, w = make_regression(rng, n_rows, n_columns)
        X[:, -1] = X[:, 0] + (noise if layout is not np.float32 else max(noise, 1e-3)) * X[:, -1]
        X = layout(X)
        expected = solve_by_svd(X, y, w)
        assert_allclose(get_parameters(wls(X, y, w)), expected, atol=1e-10 / noise**0.5 * np.abs(expected).max())


@pytest.mark.parametrize("noise", [1, 1e-7], ids=["well-conditioned", "ill-conditioned"])
def test_result_is_independent_of_thread_count(isa, rng, noise):
    X, y, w = make_regression(rng, 20_000, 9)
    X[:, 1] = X[:, 0] + noise * X[:, 1]
    for n_jobs in (2, 7):
        assert_array_equal(wls(X, y, [w, w**2], n_jobs=n_jobs).coef, wls(X, y, [w, w**2], n_jobs=1).coef)


@given(st.integers(0, 2**32), st.integers(0, 9), st.integers(1, 5), st.booleans())
def test_relative_error_is_small_at_any_condition_offset_and_scale(seed, log_condition, n_columns, signed):
    rng = np.random.default_rng(seed)
    X, y, w = make_regression(rng, 30, n_columns)
    X = X * np.logspace(0, -log_condition, n_columns) @ np.linalg.qr(rng.normal(size=(n_columns,) * 2))[0]
    X = (X + rng.choice([0, 1e3], n_columns)) * 10.0 ** rng.integers(-30, 30, n_columns)
    w[0] = -0.01 if signed else w[0]
    error = (wls(X, y, w).coef - (expected := solve_exactly(X, y, w)[1:])) * X.std(axis=0)
    assert np.abs(error).max() < 1e-10 * np.abs(expected * X.std(axis=0)).max()


def test_detects_ill_conditioning_without_small_pivots(rng):
    n = 22  # each column is minus the sum of the earlier ones, plus a unit of its own
    X = np.linalg.qr(rng.normal(size=(40, n)))[0] @ (2 * np.eye(n) - np.triu(np.ones((n, n))))
    coef = rng.normal(size=n)
    assert_allclose(wls(X, X @ coef, intercept=False).coef, coef, atol=1e-7)


@pytest.mark.parametrize("name", nist.NAMES)
def test_matches_nist_certified_values(isa, shared, name):
    unweighted = nist.read_dataset(shared / "data/nist-strd", name)
    for case in (unweighted, unweighted.add_row_weights()):
        fit = wls(case.X, case.y, case.weights, intercept=case.intercept, stderr="classical")
        first = int(not case.intercept)
        assert case.count_correct_digits(get_parameters(fit)[first:]) >= 7
        assert_allclose(np.r_[fit.intercept_stderr, fit.stderr][first:], case.stderr, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("offset", [1.7e9, 1.7e15])
def test_large_offsets_preserve_precision(rng, offset):
    X, y, w = make_regression(rng)
    X[:, 0] = rng.integers(0, 1000, len(X))
    unshifted, shifted = (wls(X + np.array([shift, 0, 0, 0]), y, w, stderr=True) for shift in (0, offset))
    assert_allclose(shifted.coef, unshifted.coef, rtol=1e-12)
    assert_allclose(shifted.stderr, unshifted.stderr, rtol=1e-12)
    assert_allclose(shifted.intercept, unshifted.intercept - offset * unshifted.coef[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "w_unit"), [(1e200, 1e200, 1), (1e-200, 1, 1), (1, 1, 1e-300), (1, 1e-170, 1e305)]
)
def test_result_is_scale_equivariant(isa, rng, x_unit, y_unit, w_unit):
    X, y, w = make_regression(rng)
    fit, unscaled = wls(X * x_unit, y * y_unit, w * w_unit, stderr=True), wls(X, y, w, stderr=True)
    assert_allclose(fit.coef * x_unit / y_unit, unscaled.coef, rtol=1e-11)
    assert_allclose(fit.stderr * x_unit / y_unit, unscaled.stderr, rtol=1e-11)


@pytest.mark.parametrize("invalid_value", [1e9, 1e300, np.nan])
def test_ignores_zero_weight_rows(rng, invalid_value):
    X, y, w = make_regression(rng)
    X[:150], y[:150], w[:150] = invalid_value, invalid_value, 0
    for stderr in (True, "classical"):
        fit, expected = wls(X, y, w, stderr=stderr), wls(X[150:], y[150:], w[150:], stderr=stderr)
        assert_allclose(get_parameters(fit), get_parameters(expected), rtol=1e-11)
        assert_allclose(fit.stderr, expected.stderr, rtol=1e-11)


def test_low_weight_outliers_preserve_precision(rng):
    X, y, w = make_regression(rng, 320, 2)
    has_small_weight = np.arange(320) % 10 != 0
    y[has_small_weight], w[has_small_weight] = 1e12, 1e-30
    assert_allclose(get_parameters(wls(X, y, w)), solve_exactly(X, y, w), rtol=1e-11)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [1e-4, 30])
def test_ridge_equals_scikit_learn(rng, intercept, ridge):
    X, y, w = make_regression(rng)
    X = np.c_[X, X[:, 0], np.zeros(len(X))]
    fit, expected = wls(X, y, w, intercept=intercept, ridge=ridge), Ridge(ridge, fit_intercept=intercept).fit(X, y, w)
    assert_allclose(get_parameters(fit), np.r_[expected.intercept_, expected.coef_], rtol=1e-7)


def test_scalar_weight_rescales_ridge_penalty(rng):
    X, y, _ = make_regression(rng)
    assert_allclose(wls(X, y, 4, ridge=8).coef, wls(X, y, ridge=2).coef)


def test_batch_matches_separate_fits(rng):
    X, y, w = make_regression(rng)
    Y, W = np.c_[y, y**2], np.c_[w, w**0.5, X[:, 0] > 2]
    for batch in (W, W.T, list(W.T), pd.DataFrame(W)):
        fit = wls(X, Y, batch, stderr=True)
        assert fit.coef.shape == fit.stderr.shape == (3, 4, 2)
        for b, k in np.ndindex(3, 2):
            single_fit = wls(X, Y[:, k], W[:, b], stderr=True)
            assert_allclose(np.r_[fit.intercept[b, k], fit.coef[b, :, k]], get_parameters(single_fit), rtol=1e-10)
            assert_allclose(fit.stderr[b, :, k], single_fit.stderr, rtol=1e-10)
            assert_allclose(fit.predict(X)[b, :, k], X @ single_fit.coef + single_fit.intercept, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dependent_columns_give_minimum_norm_solution_and_warning(isa, rng, dtype):
    X, y, w = make_regression(rng)
    X = np.c_[X, 0.1 * X[:, 0] + 3 * X[:, 2] + 5]
    with pytest.warns(RankWarning, match="columns 'a', 'c', 'e' are linearly dependent: the rank is 5 of 6"):
        fit = wls(dict(zip("abcde", X.T.astype(dtype), strict=True)), y, w)
    mean, root = np.average(X, axis=0, weights=w), np.sqrt(w)
    coef = np.linalg.lstsq((X - mean) * root[:, None], y * root, rcond=1e-10)[0]
    assert_allclose(
        get_parameters(fit), np.r_[np.average(y, weights=w) - mean @ coef, coef], rtol=1e4 * np.finfo(dtype).eps
    )


def test_more_columns_than_rows(rng):
    X, y, _ = make_regression(rng, 6, 30)
    with pytest.warns(RankWarning, match="and 10 more"):
        assert_allclose(wls(X, y, intercept=False).coef, np.linalg.pinv(X) @ y, atol=1e-13)


def test_constant_column_has_zero_coefficient(rng):
    X, y, w = make_regression(rng)
    with pytest.warns(RankWarning, match="column 4 is constant"):
        fit = wls(np.c_[X, np.full(len(X), 0.1)], y, w)
    assert_allclose(get_parameters(fit), np.r_[solve_by_svd(X, y, w), 0], rtol=1e-11)


def test_detects_dependence_of_timestamp_in_two_units(rng):
    seconds = 1.7e9 + rng.random(100)
    with pytest.warns(RankWarning, match="columns 0, 1"):
        fit = wls(np.c_[seconds, seconds / 60], seconds - 1.7e9)
    assert_allclose(fit.coef, np.array([3600, 60]) / 3601, rtol=1e-5)


def test_negative_weight_requires_positive_definite_gram_matrix(isa, rng):
    X, y, w = make_regression(rng, 20, 2)
    w[3] = -0.2
    assert_allclose(get_parameters(wls(X, y, w)), solve_exactly(X, y, w), rtol=1e-11)
    with pytest.warns(RankWarning):
        assert_allclose(wls(np.c_[X, X], y, w).coef[2:], solve_exactly(X, y, w)[1:] / 2, rtol=1e-11)
    X[3] = 100
    with pytest.raises(ValueError, match="not positive definite"):
        wls(X, y, w)


@pytest.mark.parametrize("canceling_weights", [[1, 1, -2], [0.1, 0.2, -0.3]])
def test_canceling_weights_are_not_reported_as_dependence(canceling_weights):
    with pytest.raises(ValueError, match="not positive definite"):
        wls([0, 0, 1, 1, 1], [1, 2, 3, 4, 5], [1, 1, *canceling_weights])


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_are_read_and_predicted_by_name(rng, table):
    X, y, w = make_regression(rng, 50, 2)
    X[:, 1] = np.arange(50)
    columns = {"w": w, "a": X[:, 0], "y": y, "b": np.arange(50)}
    fit = wls(table(columns), "y", "w")
    assert fit.feature_names == ("a", "b")
    assert_allclose(get_parameters(fit), solve_by_svd(X, y, w), rtol=1e-10)
    assert_allclose(fit.predict(table(dict(reversed(columns.items())))), X @ fit.coef + fit.intercept)
    rows = table(columns)
    assert_array_equal(wls(X, rows["y"], rows["w"]).coef, fit.coef)


@pytest.mark.parametrize("order", "CF")
def test_float32_rows_are_not_copied(rng, order):
    X, y = np.asarray(rng.random((100_000, 20), "f4"), order=order), rng.random(100_000)
    tracemalloc.start()
    wls(X, y, y, stderr=True).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": [[1, 2], [3, np.nan], [0, 1]]}, "X column 1 must be finite, got nan in row 1"),
        ({"X": {"pt": [1, 2, np.inf]}}, "X column 'pt' must be finite, got inf in row 2"),
        ({"X": {"pt": ["a", "b", "c"]}}, "X column 'pt' must hold numbers"),
        ({"X": np.empty((0, 2))}, "X has no rows"),
        ({"X": np.ones((3, 5001))}, "at most 5000 columns"),
        ({"y": [1, None, 3]}, "y must be finite, got nan in row 1"),
        ({"y": [1, 2]}, "y must have 3 rows like X, got 2"),
        ({"y": "pt"}, "no column 'pt'"),
        ({"y": None}, "y must hold one number per row"),
        ({"weights": [1, np.nan, 1]}, "weights must be finite, got nan in row 1"),
        ({"weights": [0, 0, 0]}, "weights must not all be zero"),
        ({"weights": [[1, 1, 1], [0, 0, 0]]}, "weight vector 1 must not all be zero"),
        ({"weights": [-1, -1, -1]}, "not positive definite"),
        ({"weights": np.ones((3, 3))}, "are ambiguous"),
        ({"weights": [1, -0.01, 1], "stderr": "classical"}, "got -0.01 in row 1"),
        ({"ridge": -1}, "ridge must be"),
        ({"stderr": "hc9"}, "stderr must be"),
        ({"intercept": "no"}, "intercept must be"),
    ],
)
def test_invalid_input_raises(isa, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wls(**{"X": [1, 2, 4], "y": [1, 3, 2]} | change)
