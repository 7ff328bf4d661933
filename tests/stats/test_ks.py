import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import steelyard as sy


def test_disjoint_samples_have_statistic_one():
    result = sy.ks(np.zeros(100), np.ones(70))
    assert result.statistic == 1
    assert result.p_value < 1e-20


def test_identical_samples_have_statistic_zero(rng):
    for values in (rng.normal(size=50), np.zeros(50), np.full(50, np.nan)):
        result = sy.ks(values, values)
        assert (result.statistic, result.p_value) == (0, 1)


@pytest.mark.parametrize("shift", [0, 0.05, 0.1, 0.15, 0.2])
def test_unit_weights_agree_with_scipy(isa, rng, shift):
    source, target = rng.normal(size=3000), rng.normal(shift, size=2000)
    actual, expected = sy.ks(source, target), stats.ks_2samp(source, target)
    assert actual.statistic == pytest.approx(expected.statistic)
    assert np.log(actual.p_value) == pytest.approx(np.log(expected.pvalue), abs=0.2, rel=0.03)


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(1, 4)), min_size=1), st.lists(st.integers(-5, 5), min_size=1))
def test_integer_weights_match_repeated_rows(source, target):
    values, counts = np.array(source).T
    weighted = sy.ks(values, target, source_weight=counts).statistic
    assert weighted == pytest.approx(sy.ks(target, np.repeat(values, counts)).statistic, abs=1e-12)


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**-30, 2.0**600])
def test_result_is_independent_of_weight_scale(rng, scale):
    source, target, weight = rng.normal(size=500), rng.normal(size=500), rng.random(500)
    scaled, unscaled = (sy.ks(source, target, source_weight=weight * factor) for factor in (scale, 1))
    assert (scaled.statistic, scaled.p_value) == pytest.approx((unscaled.statistic, unscaled.p_value), rel=1e-3)


def test_statistic_includes_missing_values():
    assert sy.ks(pd.Series([1, 2, None, None], name="x"), [1, 2]).statistic == 0.5


@pytest.mark.parametrize("discretize", [lambda x: x, np.round, np.sign], ids=["continuous", "integers", "binary"])
def test_p_values_are_uniform_under_exact_ratios(rng, discretize):
    p_values = []
    for _ in range(1500):
        source, target = rng.normal(size=1000), rng.normal(0.7, size=1000)
        p_values.append(sy.ks(discretize(source), discretize(target), source_weight=np.exp(0.7 * source)).p_value)
    assert 0.03 < np.mean(np.less(p_values, 0.05)) < 0.07
    assert 0.45 < np.mean(np.less(p_values, 0.5)) < 0.55


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": []}, "source has no rows"),
        ({"target": np.ones((3, 2))}, "target must be one column"),
        ({"source": ["a", "b"]}, "must hold numbers"),
        ({"source_weight": [1, -1]}, "source_weight must have a positive sum"),
        ({"target_weight": [1, np.nan]}, "target_weight must be finite, got nan in row 1"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sy.ks(**({"source": [1, 2], "target": [1, 3]} | arguments))


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f8"])
def test_arrays_and_lists_give_equal_results(rng, dtype):
    x, y, w = rng.random((3, 300)).astype(dtype)
    assert sy.ks(x, y, source_weight=w) == sy.ks(x.tolist(), y.tolist(), source_weight=w.tolist())
    w[7] = np.nan
    with pytest.raises(ValueError, match="source_weight must be finite, got nan in row 7"):
        sy.ks(x, y, source_weight=w)


def test_copies_with_one_event_id_count_as_one_row(rng):
    source, target = rng.normal(size=400), rng.normal(0.1, size=400)
    copies, event_id = np.repeat(source, 10), np.repeat(np.arange(400), 10)
    expected = sy.ks(source, target).p_value
    assert sy.ks(copies, target, source_event_id=event_id).p_value == pytest.approx(expected, rel=0.3)
    assert sy.ks(copies, target).p_value < expected / 2
    with pytest.raises(ValueError, match="source_event_id must have 4000 entries"):
        sy.ks(copies, target, source_event_id=event_id[:5])
