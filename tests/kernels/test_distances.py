from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from steelyard._core import closure
from steelyard.kernels.distances import _get_multipliers, compare_columns

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy": lambda rng, n: rng.standard_cauchy(n),
    "integers": lambda rng, n: rng.poisson(3, n).astype(float),
    "sentinel": lambda rng, n: np.where(rng.random(n) < 0.6, -999.0, rng.exponential(30, n)),
    "timestamps": lambda rng, n: 1.7e9 + rng.random(n),
    "far cluster": lambda rng, n: rng.normal(size=n) + 1e9 * (rng.random(n) < 0.3),
    "tiny": lambda rng, n: 1e-100 * rng.normal(size=n),
    "decades": lambda rng, n: 10 ** rng.uniform(-60, 60, n),
    "zeros": lambda rng, n: np.round(rng.normal(size=n)) * 0.0,
    "non-finite": lambda rng, n: (
        rng.normal(size=n) + rng.choice([0, np.nan, np.inf, -np.inf], n, p=[0.7, 0.1, 0.1, 0.1])
    ),
    "sorted": lambda rng, n: np.sort(rng.normal(size=n)),
    "float32": lambda rng, n: rng.normal(size=n).astype("f4"),
    "strided": lambda rng, n: rng.normal(size=(n, 3))[::-1, 1],
}


def compute_cdf_differences(x, w, y, v):
    values, position = np.unique(np.concatenate([x, y]).astype(float), return_inverse=True)
    return values, np.cumsum(np.bincount(position, np.concatenate([w / w.sum(), -v / v.sum()])))


def assert_distances_match(actual, x, w, y, v):
    assert actual.ks == pytest.approx(np.abs(compute_cdf_differences(x, w, y, v)[1]).max(), abs=1e-11)
    assert 0 <= actual.ks_p_value <= 1
    x, w, y, v = x[np.isfinite(x)].astype(float), w[np.isfinite(x)], y[np.isfinite(y)], v[np.isfinite(y)]
    if w.sum() <= 0 or v.sum() <= 0:
        assert np.isnan(actual.wasserstein)
        return
    values, difference = compute_cdf_differences(x, w, y, v)
    span = np.ptp(values)
    assert actual.wasserstein == pytest.approx(np.abs(difference[:-1]) @ np.diff(values), rel=1e-8, abs=1e-11 * span)
    centered = x - x[0]
    mean = np.average(centered, weights=w)
    assert actual.source_mean == pytest.approx(x[0] + mean, rel=1e-12, abs=1e-11 * span)
    assert actual.source_variance == pytest.approx(np.average((centered - mean) ** 2, weights=w), abs=1e-10 * span**2)
    assert actual.target_mean == pytest.approx(np.average(y, weights=v), rel=1e-12, abs=1e-11 * span)


def make_samples(rng, n):
    source, target = ([generate(rng, size) for generate in SHAPES.values()] for size in (n, n + 3))
    signed = np.where(np.arange(n) % 5 == 4, -0.5, 1.0)
    return source, [rng.lognormal(size=n), np.ones(n), signed], target, rng.uniform(0.5, 2, n + 3)


@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 17, 511, 512, 513, 6000])
def test_distances_match_a_full_sort(isa, rng, n):
    source, weights, target, target_weight = make_samples(rng, n)
    for x, y, (actual, profile) in zip(
        source, target, compare_columns(source, weights, target, target_weight), strict=True
    ):
        for distances, weight in zip(actual, weights, strict=True):
            assert_distances_match(distances, x, weight, y, target_weight)
        assert profile.source.sum() == pytest.approx(weights[0].sum())
        assert profile.target_variance.sum() == pytest.approx(target_weight @ target_weight)
        assert not np.any(profile.low[1:] <= profile.high[:-1])


def test_large_samples_match_a_full_sort(rng):
    source, weights, target, target_weight = make_samples(rng, 80_000)
    for x, y, ([actual], _) in zip(
        source, target, compare_columns(source, weights[:1], target, target_weight), strict=True
    ):
        assert_distances_match(actual, x, weights[0], y, target_weight)


def test_distances_are_independent_of_thread_count(isa, rng):
    arguments = make_samples(rng, 5000)
    one, two, seven = (
        [[astuple(d) for d in actual] for actual, _ in compare_columns(*arguments, n_jobs=n_jobs)]
        for n_jobs in (1, 2, 7)
    )
    np.testing.assert_array_equal(one, two)
    np.testing.assert_array_equal(one, seven)


rows = st.lists(
    st.tuples(st.floats(-1e6, 1e6, width=32) | st.sampled_from([np.nan, np.inf, 1.0]), st.integers(-2, 6)), min_size=1
)


@given(rows, rows)
def test_any_rows_match_a_full_sort(source, target):
    (x, w), (y, v) = np.array(source, float).T, np.array(target, float).T
    assume(w.sum() > 0 and v.sum() > 0)
    [([actual], _)] = compare_columns([x], [w], [y], v)
    assert_distances_match(actual, x, w, y, v)


def test_the_extremes_of_float64_keep_their_order():
    x = np.array([-1.7e308, -5e-324, 5e-324, 1.7e308] * 20)
    y = np.array([-1.7e308, 5e-324, 1e308, 1.7e308] * 20)
    [([actual], _)] = compare_columns([x], [np.ones(80)], [y], np.ones(80))
    assert actual.ks == pytest.approx(0.25)


def test_core_rejects_mismatched_shapes():
    x = np.ones(4)
    for source, weights in (([x], [x[:3]]), ([x], [x] * 4), ([x, x], [x])):
        with pytest.raises(ValueError, match="must"):
            closure.compare_columns(source, weights, [x], x, _get_multipliers(), np.ones(1), True, 1)
