from fractions import Fraction

import numpy as np
import pytest

from steelyard.kernels.least_squares import solve_least_squares


@pytest.mark.parametrize("noise", [1, 1e-6], ids=["well", "ill"])
@pytest.mark.parametrize("order", "CF")
def test_each_fit_leaves_out_one_fold(isa, rng, noise, order):
    X, y, w = np.asarray(rng.normal(size=(2001, 9)), order=order), rng.normal(size=2001), rng.random((2001, 2))
    X[:, 1] = X[:, 0] + noise * X[:, 1]
    folds = np.array_split(rng.permutation(2001), 3)
    w[folds[0], 1] *= 1e20  # would cause cancellation if folds were subtracted from a total
    solutions = solve_least_squares(X, y, w, folds=folds, n_jobs=2)[0]
    for fit, fold in enumerate(folds):
        training_rows = np.setdiff1d(np.arange(2001), fold)
        np.testing.assert_allclose(
            solutions[fit], solve_least_squares(X[training_rows], y[training_rows], w[training_rows])[0][0], rtol=1e-8
        )


@pytest.mark.parametrize("row", [-1, 3])
def test_out_of_range_fold_index_raises(row):
    with pytest.raises(ValueError, match="row numbers below 3"):
        solve_least_squares(np.ones(3), np.ones(3), None, folds=[np.array([0]), np.array([row])])


@pytest.mark.parametrize("offset", [0, 1e9], ids=["centred", "far"])
@pytest.mark.parametrize("alike_until", [500, None], ids=["at first", "throughout"])
def test_wide_table_with_nearly_collinear_columns_is_accurate(isa, rng, alike_until, offset):
    X = rng.integers(-(2**26), 2**26, (3300, 130)).astype(float)
    X[:alike_until, 90] = X[:alike_until, 3] + rng.integers(-1, 2, 3300)[:alike_until]
    X += offset
    coef, w = rng.integers(1, 9, 130), rng.uniform(-0.1, 1, 3300)
    one, *others = (solve_least_squares(X, X @ coef, w, n_jobs=n_jobs)[0] for n_jobs in (1, 2, 7))
    np.testing.assert_allclose(one.ravel()[1:], coef, rtol=1e-10)
    np.testing.assert_array_equal(others, [one, one])


def test_inexact_shift_preserves_accuracy(isa, rng):
    """The low-weight rows lie so far below the shift that subtracting it needs more than 53 bits."""
    x = np.r_[1e6 + rng.random(200), rng.random(200)]
    X, y = np.c_[x, x + 1e-7 * rng.normal(size=400)], rng.normal(size=400)
    w = np.repeat([1, 1e-3], 200)
    to_fractions = np.vectorize(Fraction)
    centered = to_fractions(X) - to_fractions(w) @ to_fractions(X) / to_fractions(w).sum()
    ((a, b), (_, d)), (p, q) = centered.T * to_fractions(w) @ centered, centered.T * to_fractions(w) @ to_fractions(y)
    expected = [float(numerator / (a * d - b * b)) for numerator in (d * p - b * q, a * q - b * p)]
    np.testing.assert_allclose(solve_least_squares(X, y, w)[0].ravel()[1:], expected, rtol=1e-6)
