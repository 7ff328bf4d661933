import numpy as np
import pytest
from scipy.stats import norm

from steelyard.demos.sugiyama import compute_exact_ratio, compute_target_error, fit_optimal_line, run_experiment


def test_ratio_matches_normal_densities():
    x = np.linspace(0, 3, 7)
    np.testing.assert_allclose(compute_exact_ratio(x), norm.pdf(x, 2, 0.25) / norm.pdf(x, 1, 0.5))


def test_target_error_matches_monte_carlo_estimate(rng):
    x, line = rng.normal(2, 0.25, 400_000), run_experiment(0).unweighted
    assert compute_target_error(line) == pytest.approx(
        np.mean((line.predict(x) - rng.normal(np.sinc(x), 0.25)) ** 2), rel=0.01
    )
    assert 0.0625 < compute_target_error(fit_optimal_line()) < 0.066


def test_weighted_error_approaches_that_of_target_fit():
    runs = [run_experiment(seed) for seed in range(20)]
    assert np.mean([compute_target_error(run.unweighted) for run in runs]) == pytest.approx(0.359, abs=0.04)
    assert np.mean([compute_target_error(run.default) for run in runs]) < 0.085
