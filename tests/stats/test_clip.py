import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from steelyard import clip


def compute_kish_ess(w):
    w = w.astype(float)
    return w.sum() ** 2 / (w @ w)


def test_reports_clipped_count_and_removed_weight(isa):
    result = clip(np.r_[np.ones(99), 1000], max_value=10)
    assert (result.n_clipped, result.removed, result.weights.sum()) == (1, 990, 109)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_by_value_matches_numpy_at_every_length(isa, rng, dtype):
    for n in [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 17, 1023, 1025, 40_001]:
        w = rng.normal(1, 2, n).astype(dtype)
        original = w.copy()
        result = clip(w, max_value=2.5)
        assert_array_equal(result.weights, np.clip(w, -2.5, 2.5), strict=True)
        assert result.n_clipped == (np.abs(w) > 2.5).sum()
        assert result.removed == pytest.approx((w.astype(float) - result.weights).sum())
        assert_array_equal(w, original)


def test_float32_weights_do_not_round_above_the_cap():
    assert float(clip(np.ones(1, np.float32), max_value=0.1).weights[0]) <= 0.1


@pytest.mark.parametrize("n", [1, 2, 9, 1000, 50_001])
def test_by_quantile_matches_numpy(isa, rng, n):
    smooth = rng.lognormal(size=n) * rng.choice([-1, 1, 1], n)
    periodic = np.where(np.arange(n) % 12 == 0, 100 + smooth, smooth)  # aliases with the stride of the pilot sample
    for w in (smooth, np.ceil(np.abs(smooth)), np.sort(smooth), periodic):
        for q in (0.01, 0.5, 0.9, 0.999, 1):
            assert clip(w, quantile=q).cap == pytest.approx(np.quantile(np.abs(w), q), 1e-13)


def test_quantile_with_zero_weights():
    assert clip([0, 0, 4], quantile=0.75).cap == 2
    with pytest.raises(ValueError, match="2 of 3 are zero"):
        clip([0, 0, 4], quantile=0.5)


@pytest.mark.parametrize("n", [100, 50_001])
@pytest.mark.parametrize("negative_fraction", [0, 0.05])
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.7])
def test_min_ess_selects_highest_feasible_cap(isa, rng, n, negative_fraction, fraction):
    w = rng.lognormal(0, 2.5, n) * np.where(rng.random(n) < negative_fraction, -1, 1)
    result = clip(w, min_ess=fraction * n)
    assert fraction * n <= compute_kish_ess(result.weights) < fraction * n * (1 + 1e-9)
    for cap in np.geomspace(result.cap * 1.0001, np.abs(w).max(), 20):
        assert compute_kish_ess(np.clip(w, -cap, cap)) < fraction * n
    assert clip(w, min_ess=fraction).cap == result.cap


@given(st.lists(st.floats(-30, 30), min_size=2, max_size=40), st.floats(0, 1))
def test_min_ess_is_feasible_for_positive_weights(logs, fraction):
    w = 10.0 ** np.array(logs)
    min_ess = 1 + fraction * (len(w) - 1)
    assert compute_kish_ess(clip(w, min_ess=min_ess).weights) >= min_ess * (1 - 1e-11)


def test_satisfied_min_ess_clips_no_weight():
    assert clip([1, 2, 3], min_ess=2).n_clipped == 0


@pytest.mark.parametrize("option", [{"max_value": 2}, {"quantile": 0.9}, {"min_ess": 0.6}])
def test_result_is_independent_of_thread_count(isa, rng, option):
    w = rng.lognormal(size=100_003)
    first, *others = (clip(w, n_jobs=n_jobs, **option) for n_jobs in (1, 2, 7))
    for other in others:
        assert (other.cap, other.removed, other.n_clipped) == (first.cap, first.removed, first.n_clipped)
        assert_array_equal(other.weights, first.weights)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([1], {}, "exactly one"),
        ([1], {"max_value": 1, "quantile": 0.5}, "exactly one"),
        ([1], {"max_value": 0}, "max_value must be positive"),
        ([1], {"quantile": 99}, "at most 1, got 99"),
        ([1, 2, 0], {"min_ess": 3}, "at most 2,"),
        ([0, 0], {"min_ess": 1}, "at most 0,"),
        ([1, np.nan], {"max_value": 1}, "nan in row 1"),
        ([1, np.inf], {"max_value": np.inf}, "inf in row 1"),
        ([1, np.inf], {"quantile": 0.5}, "inf in row 1"),
    ],
)
def test_invalid_input_raises(isa, weights, options, message):
    with pytest.raises(ValueError, match=message):
        clip(weights, **options)
