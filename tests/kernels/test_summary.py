import numpy as np
import pytest

from steelyard import summarize


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matches_numpy_at_every_length(isa, rng, dtype):
    for n in [1, 2, 3, 4, 5, 7, 8, 9, 15, 17, 1023, 1025, 40_001]:
        for shift in (-20, 1, 20):
            weights = (rng.normal(shift, 2, 2 * n).round(1)).astype(dtype)[::2]
            summary, w = summarize(weights), weights.astype(float)
            assert (summary.n, summary.min, summary.max, summary.n_zero) == (n, w.min(), w.max(), (w == 0).sum())
            assert summary.negative_share == (w < 0).mean()
            assert (summary.sum, summary.sum_squares, summary.negative_sum) == pytest.approx(
                (w.sum(), w @ w, w[w < 0].sum()), 1e-12
            )
            assert summary.ess == pytest.approx(w.sum() ** 2 / (w @ w or 1), 1e-12)


def test_summary_is_independent_of_thread_count(isa, rng):
    w = rng.normal(size=200_003)
    assert summarize(w, n_jobs=1) == summarize(w, n_jobs=2) == summarize(w, n_jobs=7)


@pytest.mark.parametrize("unit", [1e-310, 1e-200, 1e-160, 1e153, 1e200])
def test_effective_size_does_not_depend_on_the_unit(unit):
    assert summarize(np.array([1, 1, 2] * 1000) * unit).ess == pytest.approx(16_000 / 6)


def test_zero_weights_have_no_effective_rows():
    assert summarize([0, 0]).ess == 0


@pytest.mark.parametrize(
    ("weights", "message"),
    [([], "no rows"), ([1, np.nan], "nan in row 1"), ([1, 2, -np.inf], "-inf in row 2"), ([[1]], r"shape \(1, 1\)")],
)
def test_invalid_input_raises(isa, weights, message):
    with pytest.raises(ValueError, match=message):
        summarize(weights)
