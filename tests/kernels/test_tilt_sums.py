import numpy as np
import pytest

from steelyard.kernels.losses import TiltedRows, TiltTerm


@pytest.mark.parametrize("cap", [np.inf, 1.5])
@pytest.mark.parametrize("n_rows", [1, 7, 257, 5000])
def test_sums_and_ratios_match_numpy_for_any_thread_count(isa, rng, n_rows, cap):
    x = np.where(rng.random(n_rows) < 0.8, rng.normal(5, 2, n_rows), rng.choice([np.nan, np.inf], n_rows))
    codes = rng.choice([0, 1, 2, np.nan], n_rows).astype(np.float32)
    prior, ratio, coefficients = rng.choice([-1, 0, 2.0], n_rows), rng.exponential(size=n_rows), rng.normal(size=6)
    terms = [
        TiltTerm(0, center=5, scale=2),
        TiltTerm(0, np.nan),
        TiltTerm(1, 0),
        TiltTerm(1, 2),
        TiltTerm(0, None, 4, 3, low=-0.5, high=1),
    ]
    finite = np.isfinite(x)
    line, ramp = np.where(finite, [(x - 5) / 2, np.clip((x - 4) / 3, -0.5, 1)], 0)
    design = np.column_stack([np.ones(n_rows), line, ~finite, codes == 0, codes == 2, ramp])
    uncapped = ratio * np.exp(design @ coefficients)
    tilted = np.minimum(uncapped, cap)
    weight = 0.5 * prior * tilted

    rows = [TiltedRows([x, codes], terms, prior, ratio, cap, n_jobs, prior_scale=0.5) for n_jobs in (1, 2, 7)]
    first, *others = (tilted_rows.compute_sums(coefficients) for tilted_rows in rows)
    np.testing.assert_allclose(rows[0].compute_ratios(coefficients), tilted, rtol=1e-13)
    assert first.loss == pytest.approx(weight @ (1 + np.log(uncapped / tilted)))
    assert first.squares == pytest.approx(weight @ weight)
    np.testing.assert_allclose(first.gradient, weight @ design, atol=1e-9)
    np.testing.assert_allclose(first.hessian, design.T * (weight * (uncapped <= cap)) @ design, atol=1e-9)
    diagonal = rows[0].compute_sums(coefficients, diagonal=True)
    np.testing.assert_allclose(diagonal.gradient, first.gradient, atol=1e-9)
    np.testing.assert_allclose(diagonal.hessian, np.diag(first.hessian.diagonal()), atol=1e-9)
    assert np.array_equal(rows[2].compute_sums(coefficients, diagonal=True).hessian, diagonal.hessian)
    for other in others:
        assert other.loss == first.loss
        assert np.array_equal(other.hessian, first.hessian)
