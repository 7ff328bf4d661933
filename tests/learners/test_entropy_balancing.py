import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.kernels.losses import TiltedRows, TiltTerm
from steelyard.learners.entropy_balancing import solve_tilt

TERMS = [TiltTerm(0), TiltTerm(1), TiltTerm(2)]


@given(seed=st.integers(0, 10_000), negative=st.sampled_from([0, 0.2]), unit=st.sampled_from([1e-30, 1, 1e30]))
def test_coefficients_are_recovered_from_their_means(seed, negative, unit):
    rng = np.random.default_rng(seed)
    X, slopes = rng.uniform(-2, 2, (3, 1000)), rng.uniform(-0.5, 0.5, 3)
    prior = unit * np.where(rng.random(1000) < negative, -1, 1) * rng.uniform(0.5, 2, 1000)
    rows = TiltedRows(list(X), TERMS, prior)
    tilt = solve_tilt(rows, np.average(X, 1, prior * np.exp(slopes @ X)))
    assert tilt.is_exact
    np.testing.assert_allclose(tilt.coefficients[1:], slopes, atol=1e-5)
    assert prior @ rows.compute_ratios(tilt.coefficients) == pytest.approx(prior.sum())


def test_infeasible_mean_preserves_other_means_and_the_minimum_size(rng):
    rows = TiltedRows(list(rng.normal(size=(3, 2000))), TERMS, np.ones(2000))
    tilt = solve_tilt(rows, np.array([6, 0.2, 0]), min_effective_size=200)
    assert not tilt.is_exact
    assert 200 <= tilt.sums.effective_size < 230
    assert tilt.sums.means[0] > 1.4  # a normal sample that is moved by d keeps exp(-d^2) of its size
    np.testing.assert_allclose(tilt.sums.means[1:], [0.2, 0], atol=1e-6)


def test_means_are_met_below_a_cap(rng):
    X = rng.normal(size=(3, 2000))
    rows = TiltedRows(list(X), TERMS, np.ones(2000), max_ratio=3.0)
    ratio = rows.compute_ratios(solve_tilt(rows, np.array([0.9, 0.2, 0])).coefficients)
    assert ratio.max() == 3
    np.testing.assert_allclose(X @ ratio / 2000, [0.9, 0.2, 0], atol=1e-6)
