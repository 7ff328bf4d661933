import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from steelyard import compose
from steelyard.kernels.weights import compose_factors

FACTORS = {
    "LR": np.exp,
    "inverse-LR": lambda f: np.exp(-f),
    "DeepEfficiency": lambda f: 1 / expit(f),
    "direct": expit,
    "identity": np.ones_like,
}
MODES = list(FACTORS)
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 255, 256, 257, 4097]


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_numpy_at_every_length(isa, rng, mode):
    for n in LENGTHS:
        a, b, prior = rng.normal(0, 4, (3, n))
        actual = compose(
            [a, b], modes=[mode, "LR"], prior=prior, temperature=[1.5, 1], stage_max=[7, None], max_ratio=30
        )
        assert_allclose(actual, prior * np.minimum(np.minimum(FACTORS[mode](a / 1.5), 7) * np.exp(b), 30), rtol=2e-14)


def test_exp_is_within_two_ulp_over_full_range(isa):
    f = np.r_[np.linspace(-746, 709.78, 100_001), -np.inf, -1e300, 0]
    assert (np.abs(compose([f]) - np.exp(f)) <= 2 * np.spacing(np.exp(f))).all()
    assert_array_equal(compose([[0, 709.79, 1e300, np.inf]]), [1, np.inf, np.inf, np.inf])


def test_sigmoid_keeps_its_precision_in_both_tails(isa):
    f = np.linspace(-700, 700, 20_001)
    actual = compose_factors([f], [("direct", 1, None, 1, 0)], log=True)
    assert_allclose(actual, -np.logaddexp(0, -f), rtol=1e-15)


@given(st.lists(st.tuples(st.sampled_from(MODES), st.floats(0.5, 4), st.none() | st.floats(0.5, 50)), min_size=1))
def test_stage_factors_multiply(stages):
    logits = np.random.default_rng(0).normal(size=(len(stages), 70))
    modes, temperature, caps = zip(*stages, strict=True)
    factors = [np.minimum(FACTORS[m](f / t), cap or np.inf) for f, (m, t, cap) in zip(logits, stages, strict=True)]
    assert_allclose(compose(logits, modes=modes, temperature=temperature, stage_max=caps), np.prod(factors, axis=0))


def test_power_offset_and_log(isa, rng):
    a, b, prior = rng.normal(size=(3, 100))
    factors = [("LR", 2, 1.5, -1, 0.3), ("direct", 1, None, 0.5, 0)]
    log_ratio = np.minimum(0.3 - np.minimum(a / 2, np.log(1.5)) + 0.5 * np.log(expit(b)), np.log(1.2))
    assert_allclose(compose_factors([a, b], factors, max_ratio=1.2, log=True), log_ratio, atol=1e-14)
    assert_allclose(compose_factors([a, b], factors, max_ratio=1.2, prior=prior), prior * np.exp(log_ratio))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_logits_cancel(isa, dtype):
    a, b = np.array([[800, -800, 800], [-800, 801, 800]], dtype)
    actual = compose([a, b], max_ratio=10)
    assert actual.dtype == dtype
    assert_allclose(actual, [1, np.e, 10], rtol=1e-7)
    assert_allclose(compose([-a, -a], modes=["DeepEfficiency", "direct"]), 1)


def test_zero_prior_gives_zero_for_any_ratio(isa):
    assert_array_equal(compose([[np.inf, 800, 0]], prior=[0, 0, -2]), [0, 0, -2])


def test_result_is_independent_of_row_position_and_thread_count(isa, rng):
    a, b, prior = rng.normal(0, 3, (3, 40_003))
    options = {"modes": ["direct", "LR"], "temperature": 1.3, "max_ratio": 9}
    expected = compose([a, b], prior=prior, **options)
    for n_jobs in (1, 2, 7):
        assert_array_equal(compose([a[::-1], b[::-1]], prior=prior[::-1], n_jobs=n_jobs, **options), expected[::-1])
    assert_array_equal([compose([a[[i]], b[[i]]], prior=prior[[i]], **options)[0] for i in range(70)], expected[:70])


def test_accepts_any_numeric_input(rng):
    f = np.arange(-4, 5)
    for logits in (f, f.tolist(), f.astype(">f8"), pd.Series(f), np.repeat(f, 2).astype(float)[::2]):
        assert_allclose(compose([logits], prior=2), 2 * np.exp(f))
    single = f.astype(np.float32)
    assert compose([single], prior=2.0).dtype == np.float32
    assert compose([single], prior=f * 1.0).dtype == np.float64


def test_out_is_filled_without_temporaries(rng):
    a, b = rng.normal(size=(2, 100_000)).astype(np.float32)
    out = np.empty(len(a))
    tracemalloc.start()
    assert compose([a, b], out=out, n_jobs=2) is out  # the default n_jobs would import joblib
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000
    assert_allclose(out, np.exp(a.astype(float) + b))


def test_out_may_alias_input_and_is_unchanged_on_error(rng):
    values = rng.normal(size=1001)
    expected = np.exp(values[:-1])
    compose([values[:-1]], out=values[1:])
    assert_allclose(values[1:], expected)
    prior = np.full(1000, 2.0)
    with pytest.raises(ValueError, match="row 999"):
        compose([np.r_[np.ones(999), np.nan]], prior=prior, out=prior)
    assert (prior == 2).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("n_jobs", [1, 2, 7])
def test_nan_logit_error_names_first_row(isa, mode, n_jobs):
    for row in (0, 77, 12_345, 20_001):
        logits = np.zeros((2, 20_003))
        logits[1, [row, -1]] = np.nan
        with pytest.raises(ValueError, match=f"row {row} of stage 1"):
            compose(logits, modes=mode, stage_max=5, max_ratio=5, n_jobs=n_jobs)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([], {}, "at least one stage"),
        (np.zeros(3), {}, r"write \[logits\]"),
        ([[0, 0], [0]], {}, r"logits must have shape \(2,\), got \(1,\)"),
        ([[0, np.inf], [0, -np.inf]], {}, "row 1"),
        ([[0, 0]], {"prior": [1, np.inf]}, "prior must be finite, got inf in row 1"),
        ([[0, 0]], {"prior": [1]}, "prior must have shape"),
        ([[0]], {"modes": "lr"}, "one of LR, .*got 'lr'"),
        ([[0]], {"modes": ["LR", "LR"]}, "modes must be one value"),
        ([[0]], {"temperature": 0}, "temperature must be positive"),
        ([[0]], {"stage_max": np.nan}, "stage_max must be positive"),
        ([[0]], {"max_ratio": -1}, "max_ratio must be positive, got -1"),
        ([[0]], {"out": np.zeros(2)}, "out must have shape"),
    ],
)
def test_invalid_input_raises(logits, options, message):
    with pytest.raises(ValueError, match=message):
        compose(logits, **options)


def test_float32_is_within_one_ulp_and_independent_of_layout(isa, rng):
    f = np.r_[np.linspace(-104, 88.7, 100_001), -np.inf, 0].astype(np.float32)
    exact = np.exp(f.astype(float))
    assert (np.abs(compose([f]) - exact) <= np.spacing(exact.astype(np.float32))).all()
    for n in LENGTHS:
        a, b, prior = rng.normal(0, 4, (3, n)).astype(np.float32)
        actual = compose([a, b], prior=prior)
        assert_allclose(actual, prior * np.exp(a.astype(float) + b), rtol=1e-7)
        assert_array_equal(compose([a[::-1], b[::-1]], prior=prior[::-1]), actual[::-1])


def test_converts_unaligned_and_nonnative_arrays():
    f = np.arange(9.0)
    unaligned = np.frombuffer(b"\0" + f.tobytes(), offset=1)
    for values in (unaligned, f.astype(">f8"), f.astype(np.float16), f.view(np.recarray), np.ma.array(f)):
        assert_allclose(compose([f, values], prior=values), f * np.exp(2 * f))
    with pytest.raises(ValueError, match="prior must be finite, got nan in row 3"):
        compose([f], prior=np.ma.masked_equal(f, 3))
