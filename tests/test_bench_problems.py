"""The exact ratios of the held-out simulations agree with their samples. No method is fitted."""

import numpy as np
import pytest
from scipy import special, stats

from bench.reference.held_out_problems import HELD_OUT_PROBLEMS

ROW_COUNT = 40_000


@pytest.mark.parametrize("name", HELD_OUT_PROBLEMS)
def test_exact_ratio_matches_the_samples(name):
    (problem, _), rng = HELD_OUT_PROBLEMS[name], np.random.default_rng(100)
    rows = np.vstack([problem.sample(label, ROW_COUNT, rng) for label in (0, 1)])
    log_ratio = problem.log_ratio(rows)
    assert abs(stats.ttest_1samp(np.exp(log_ratio[:ROW_COUNT]), 1).statistic) < 4

    # With p = expit(log ratio), E[(label - p) f] = 0 for every function f of a row, with variance E[p (1 - p) f^2].
    probability = special.expit(log_ratio)
    ranks = stats.rankdata(np.nan_to_num(rows, nan=-np.inf), axis=0) / len(rows) - 0.5
    terms = np.column_stack([log_ratio, ranks, ranks**2, ranks * np.roll(ranks, 1, axis=1)])
    residuals = np.repeat([0, 1], ROW_COUNT) - probability
    z_scores = residuals @ terms / np.sqrt(probability * (1 - probability) @ terms**2)
    assert np.abs(z_scores).max() < 4
