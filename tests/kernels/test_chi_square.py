import numpy as np
import pytest
from scipy import stats

from steelyard import histograms
from steelyard.kernels.histograms import compute_chi_square


def compare_counts(source, target, source_weight=1.0, **options):
    a, b = np.array(source, float), np.array(target, float)
    return compute_chi_square(a * source_weight, a * source_weight**2, b, b, **options)


def test_unit_weights_give_pearsons_test():
    source, target = [120, 300, 210, 90], [50, 170, 85, 60]
    expected = stats.chi2_contingency([source, target])
    actual = compare_counts(source, target, source_weight=1e-7)
    assert (actual.statistic, actual.ndf, actual.p_value) == pytest.approx(
        (expected.statistic, expected.dof, expected.pvalue)
    )


def test_variance_option_selects_one_sample():
    source, target = np.array([120, 300, 210, 90]), np.array([1, 3, 2, 1]) * 1e9
    expected = stats.chisquare(source, target / target.sum() * source.sum()).statistic
    assert compare_counts(source, target, variance="source").statistic == pytest.approx(expected)
    assert compare_counts(target, source, variance="target").statistic == pytest.approx(expected)
    both = compare_counts(source, source[::-1]).statistic
    assert compare_counts(source, source[::-1], variance="source").statistic == pytest.approx(2 * both)


@pytest.mark.parametrize("ordered", [True, False])
def test_bin_with_low_expected_count_is_merged(ordered):
    actual = compare_counts([50, 40, 0, 0], [5000, 4400, 30, 0], source_weight=100.0, ordered=ordered)
    assert actual.statistic == pytest.approx(
        stats.chi2_contingency([[50, 40], [5000, 4430]], correction=False).statistic
    )
    assert actual.ndf == 1


def test_empty_bin_uses_row_weight_of_neighbors():
    rows, weight = np.array([20_000] * 5 + [40] * 4 + [0, 0]), np.array([1.0] * 5 + [100] * 6)
    target = rows * weight + np.r_[np.zeros(9), 30, 0]
    assert compute_chi_square(rows * weight, rows * weight**2, target, target).statistic < 0.1


def test_disjoint_samples_differ():
    assert compare_counts([500, 0, 0], [0, 500, 0]).statistic == pytest.approx(1000)


def test_region_with_canceling_weights_is_detected():
    rows = np.array([2000.0] * 10 + [0])
    assert compute_chi_square(np.r_[rows[:9], 0, 0], rows, rows, rows).p_value < 1e-10


@pytest.mark.parametrize("special_value", [np.nan, -9, 9])
def test_statistic_includes_flow_and_missing_bins(rng, special_value):
    x = rng.random(2000)
    source = histograms(x, range=(0, 1))
    assert source.chi_square(histograms(np.r_[x, [special_value] * 200], bins=source))[0].p_value < 1e-10
    assert source.chi_square(histograms(np.r_[x, x], bins=source))[0].statistic == pytest.approx(0)


def test_too_few_rows_give_zero_degrees_of_freedom():
    actual = compare_counts([3, 1, 0], [0, 4, 0])
    assert (actual.ndf, actual.p_value) == (0, 1)


@pytest.mark.parametrize("kind", ["log-normal", "signed", "exact ratio"])
def test_p_values_are_uniform_under_the_null(rng, kind):
    p_values = []
    for _ in range(300):
        x, y = rng.normal(size=(2, 2000))
        w = {"log-normal": rng.lognormal(size=2000), "signed": np.sign(rng.random(2000) - 0.2)}.get(kind)
        if w is None:
            w, y = np.exp(0.7 * x), y + 0.7
        source = histograms(x, w, bins=30, range=(-4, 4))
        p_values.append(source[0].chi_square(histograms(y, range=(-4, 4), bins=30)[0]).p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 0.002


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="target histogram must have a positive sum"):
        compare_counts([1, 1], [0, 0])
    with pytest.raises(ValueError, match="got 'data'"):
        compare_counts([1, 1], [1, 1], variance="data")
    with pytest.raises(ValueError, match="same bins"):
        histograms([0, 1]).chi_square(histograms([0, 2]))
