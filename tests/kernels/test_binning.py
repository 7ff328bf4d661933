import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from steelyard.kernels.histograms import assign_bins, compute_normal_scores, compute_quantile_cuts


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_rows", "n_cuts"), [(0, 3), (1, 0), (63, 1), (513, 31), (40_001, 3000)])
def test_bin_indices_match_searchsorted(isa, rng, dtype, n_rows, n_cuts):
    cuts = np.unique(rng.normal(size=n_cuts).astype(dtype)).astype(float)
    values = rng.choice(np.r_[cuts, rng.normal(size=100), np.nan, np.inf, -np.inf], n_rows).astype(dtype)
    expected = np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values, "right"))
    for n_jobs in (1, 2, 7):
        assert np.array_equal(assign_bins(values, cuts, n_jobs=n_jobs), expected)


def test_cuts_equalize_row_count_or_weight():
    values = np.r_[np.arange(12.0), np.nan, np.inf]
    assert compute_quantile_cuts(values, 3).tolist() == [3.5, 7.5]
    assert compute_quantile_cuts(values, 2, np.r_[-5.0, 6, np.ones(12)]).tolist() == [1.5]


def test_isolate_gives_frequent_value_a_separate_bin():
    assert compute_quantile_cuts(np.r_[np.arange(100.0), np.full(30, 80.0)], 2, isolate=0.1).tolist() == [
        64.5,
        79.5,
        80.5,
    ]


def test_normal_scores_are_quantiles_of_clipped_mid_ranks():
    levels, scores = compute_normal_scores(np.array([1.0, 5.0, 4.0]), 10, 0.1)
    assert levels == pytest.approx([0.1, 0.35, 0.8])
    assert norm.cdf(scores) == pytest.approx(levels)


@given(st.lists(st.floats() | st.integers(0, 3).map(float), max_size=40), st.integers(1, 8))
def test_bins_are_nonempty_and_separate_few_distinct_values(values, n_bins):
    values = np.array(values, float)
    cuts, distinct = compute_quantile_cuts(values, n_bins), np.unique(values[np.isfinite(values)])
    filled = np.unique(np.searchsorted(cuts, distinct, "right"))
    assert len(cuts) < n_bins
    assert len(filled) == (len(cuts) + 1 if len(distinct) else 0)
    assert len(distinct) > n_bins or len(filled) == len(distinct)
