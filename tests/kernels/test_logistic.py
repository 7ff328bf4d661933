import numpy as np
import pytest
from scipy.special import expit

from steelyard.kernels.losses import QuadraticForm, compute_cross_entropy, compute_logistic_derivatives
from steelyard.kernels.training import allocate_dense_inputs
from tests.kernels.threads import compute_on_any_thread_count


@pytest.mark.parametrize(("n_rows", "n_columns"), [(1, 1), (7, 2), (257, 9), (5000, 33)])
def test_derivatives_match_numpy_for_any_thread_count(isa, rng, n_rows, n_columns):
    X, coefficients = rng.normal(size=(n_rows, n_columns)).astype(np.float32), rng.normal(size=n_columns)
    y, weight, offset = rng.random(n_rows), rng.choice([0, 0.5, 3], n_rows), rng.normal(size=n_rows)
    logit = offset + X @ coefficients
    p = expit(logit)
    first, *others = (compute_logistic_derivatives(X, coefficients, y, weight, offset, n_jobs=n) for n in (1, 2, 7))
    assert first.loss == pytest.approx(weight @ (np.logaddexp(0, logit) - y * logit))
    np.testing.assert_allclose(first.gradient, (weight * (p - y)) @ X, atol=1e-9)
    np.testing.assert_allclose(first.hessian, X.T * (weight * p * (1 - p)) @ X, atol=1e-9)
    for other in others:
        assert other.loss == first.loss
        assert np.array_equal(other.hessian, first.hessian)
    loss, row_gradients = compute_cross_entropy(logit, y, weight)
    assert loss == pytest.approx(first.loss)
    np.testing.assert_allclose(row_gradients, weight * (p - y), atol=1e-6)


def test_saturated_misclassified_row_has_exact_loss_and_gradient(isa):
    actual = compute_logistic_derivatives(np.array([[1.0], [-1.0]]), np.array([1000.0]), np.array([0.0, 0.0]))
    assert (actual.loss, actual.gradient[0]) == pytest.approx((1000, 1))


@pytest.mark.parametrize("n_rows", [0, 1, 5, 257, 5000])
@pytest.mark.parametrize(("n_columns", "n_paired"), [(1, 0), (8, 8), (21, 9), (40, 35)])
def test_quadratic_form_matches_numpy_for_any_thread_count(isa, rng, n_rows, n_columns, n_paired):
    table = allocate_dense_inputs(300, n_columns - 1)
    table[:, :n_columns] = rng.normal(size=(300, n_columns))
    rows = rng.integers(300, size=n_rows, dtype=np.int32)
    form = QuadraticForm(rng.normal(0, 0.2, n_columns), np.triu(rng.normal(0, 0.05, (n_paired, n_paired))))
    y, weight, offset = rng.random(n_rows), rng.choice([0, 0.5, 3], n_rows), rng.normal(size=n_rows)
    X, paired = table[rows, :n_columns], table[rows, :n_paired]
    values = X @ form.vector + np.sum(paired @ form.matrix * paired, axis=1)
    np.testing.assert_allclose(compute_on_any_thread_count(lambda: form.compute_values(table, rows)), values, atol=1e-5)

    loss, gradient, row_gradients = compute_on_any_thread_count(
        lambda: form.compute_cross_entropy(table, rows, y, weight, offset)
    )
    logit = offset + values
    slopes = weight * (expit(logit) - y)
    assert loss == pytest.approx(weight @ (np.logaddexp(0, logit) - y * logit), rel=1e-5)
    np.testing.assert_allclose(row_gradients, slopes, atol=1e-5)
    np.testing.assert_allclose(gradient.vector, slopes @ X, atol=1e-3)
    np.testing.assert_allclose(gradient.matrix, np.triu(paired.T * slopes @ paired), atol=1e-3)


@pytest.mark.parametrize(
    ("n_columns", "n_paired", "row", "message"),
    [(7, 0, 0, "padded"), (8, 9, 0, "at most the column count"), (8, 0, 3, "row index"), (8, 0, -1, "row index")],
)
def test_quadratic_form_rejects_out_of_bounds_input(n_columns, n_paired, row, message):
    form = QuadraticForm(np.ones(2), np.eye(n_paired))
    with pytest.raises(ValueError, match=message):
        form.compute_values(np.zeros((3, n_columns), np.float32), np.int32([row]))
