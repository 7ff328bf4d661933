import numpy as np
import pytest

from steelyard.kernels.least_squares import compute_gram

LAYOUTS = {
    "rows": lambda X: X,
    "columns": np.asfortranarray,
    "float32": lambda X: X.astype("f4"),
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "mixed list": lambda X: [column.astype("f4") if c % 11 == 9 else column for c, column in enumerate(X.T)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gram_equals_numpy_around_every_tile_and_vector_size(isa, rng, layout):
    for n_rows in (0, 1, 7, 8, 9, 255, 257, 1031):
        for n_columns in (*range(1, 13), 17, 33):
            X = rng.integers(-99, 99, (n_rows, n_columns)).astype(float)  # so every sum is exact
            w = rng.integers(-3, 9, n_rows).astype("f4")
            np.testing.assert_array_equal(compute_gram(LAYOUTS[layout](X), w), X.T * w @ X)


def test_zero_columns_give_empty_matrix():
    assert compute_gram(np.empty((5, 0))).shape == (0, 0)


def test_weights_default_to_one(rng):
    X = rng.normal(size=(300, 9))
    np.testing.assert_allclose(compute_gram(X), X.T @ X, atol=1e-11)


@pytest.mark.parametrize("shape", [(70_000, 3), (3_000, 300)])
def test_gram_is_independent_of_thread_count(isa, rng, shape):
    X, w = rng.normal(size=shape), rng.random(shape[0])
    for n_jobs in (2, 7):
        np.testing.assert_array_equal(compute_gram(X, w, n_jobs=n_jobs), compute_gram(X, w, n_jobs=1))


def test_weights_of_wrong_length_raise():
    with pytest.raises(ValueError, match=r"weights must have shape \(3,\)"):
        compute_gram(np.ones((3, 2)), np.ones(4))
