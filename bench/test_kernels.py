"""`compose`, `summarize`, `clip`, `histograms`, `ks` and `wls`, against the fastest libraries for each."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import boost_histogram as bh
import fast_histogram
import numba
import numexpr
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hep_ml.metrics_utils import ks_2samp_weighted
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import steelyard as sy
from bench.machine import THREADS, measure_best_time
from bench.results import SMALL

STAGE_MAX, MAX_RATIO = 20.0, 50.0
LOG_MAX = math.log(STAGE_MAX)
BINS, SPAN = 50, (-4.0, 4.0)
MIN_THREADED_ROWS = 1_000_000  # on fewer rows, the peers' threads cost more than they save


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@numba.njit(parallel=True, fastmath=True)
def compose_with_numba(a, b, prior, out):
    for i in numba.prange(len(a)):
        out[i] = prior[i] * min(math.exp(min(a[i], LOG_MAX) + min(b[i], LOG_MAX)), MAX_RATIO)
    return out


def compose_with_numpy(a, b, prior):
    out = np.minimum(a, LOG_MAX)
    out += np.minimum(b, LOG_MAX)
    np.minimum(np.exp(out, out=out), MAX_RATIO, out=out)
    out *= prior
    return out


def compose_with_numexpr(a, b, prior):
    caps = {"stage": a.dtype.type(LOG_MAX), "total": a.dtype.type(math.log(MAX_RATIO))}
    formula = "prior * exp(minimum(minimum(a, stage) + minimum(b, stage), total))"
    return numexpr.evaluate(formula, {"a": a, "b": b, "prior": prior, **caps})


@pytest.mark.parametrize("n", [SMALL, 10_000_000])
def test_compose(compare_timings, scale_rows, n):
    a, b, prior = sample_normal(3, n := scale_rows(n))
    calls = {
        "steelyard": lambda: sy.compose([a, b], prior=prior, stage_max=STAGE_MAX, max_ratio=MAX_RATIO),
        "Numba": lambda: compose_with_numba(a, b, prior, np.empty_like(a)),
        "NumPy": lambda: compose_with_numpy(a, b, prior),
        "numexpr": lambda: compose_with_numexpr(a, b, prior),
    }
    actual, *others = compare_timings("`compose`: 2 stages, prior, caps", n, calls, min_speedup=2.5, rounds=10)
    for expected in others:
        assert_allclose(actual[::97], expected[::97], rtol=1e-5)


@pytest.mark.parametrize("n", [SMALL, 10_000_000])
def test_summarize(compare_timings, scale_rows, n):
    w = sample_normal(n := scale_rows(n)) + 1

    def summarize_with_numpy():
        return (
            w.sum() ** 2 / (w @ w),
            w.min(),
            w.max(),
            np.count_nonzero(w < 0),
            np.count_nonzero(w == 0),
            np.minimum(w, 0).sum(),
        )

    s, expected = compare_timings(
        "`summarize`", n, {"steelyard": lambda: sy.summarize(w), "NumPy": summarize_with_numpy}
    )
    assert_allclose([s.ess, s.min, s.max, s.n_negative, s.n_zero, s.negative_sum], expected)


@pytest.mark.parametrize("n", [SMALL, 10_000_000])
def test_clip(compare_timings, scale_rows, n):
    w = np.exp(sample_normal(n := scale_rows(n)))

    def clip_with_numpy():
        cap = np.quantile(w, 0.99)
        return np.count_nonzero(w > cap), w.sum() - np.minimum(w, cap).sum()

    actual, expected = compare_timings(
        "`clip` at a quantile", n, {"steelyard": lambda: sy.clip(w, quantile=0.99), "NumPy": clip_with_numpy}
    )
    assert_allclose([actual.n_clipped, actual.removed], expected, rtol=1e-6)


def fill_with_boost(x, w):
    histogram = bh.Histogram(bh.axis.Regular(BINS, *SPAN), storage=bh.storage.Weight())
    histogram.fill(x, weight=w, threads=THREADS if len(x) >= MIN_THREADED_ROWS else None)
    return histogram.values(), histogram.variances()


def fill_with_fast_histogram(columns, w):
    both = w, w * w

    def fill_column(x):
        return [fast_histogram.histogram1d(x, BINS, SPAN, weights=weights) for weights in both]

    if len(w) < MIN_THREADED_ROWS:
        return list(map(fill_column, columns))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(fill_column, columns))


@pytest.mark.parametrize(("n", "order"), [(SMALL, "C"), (4_000_000, "C"), (4_000_000, "F")])
def test_histograms(compare_timings, scale_rows, n, order):
    table, w = np.asarray(sample_normal(12, n := scale_rows(n)).T, order=order), np.random.default_rng(1).random(n)
    calls = {
        "steelyard": lambda: sy.histograms(table, w, bins=BINS, range=SPAN),
        "boost-histogram": lambda: [fill_with_boost(x, w) for x in table.T],
        "fast-histogram": lambda: fill_with_fast_histogram(table.T, w),
    }
    actual, *others = compare_timings(f"`histograms`: 12 columns, {order} order", n, calls, min_speedup=3.5, rounds=5)
    for expected in others:
        assert_allclose([actual.values[-1], actual.variances[-1]], expected[-1], atol=1e-6)


@pytest.mark.parametrize("n", [SMALL, 1_000_000])
def test_ks(compare_timings, scale_rows, n):
    """The samples agree, which leaves steelyard the most rows to sort."""
    (x, y), rng = sample_normal(2, n := scale_rows(n)), np.random.default_rng(1)
    w, v = rng.lognormal(0, 0.5, n), rng.uniform(0.5, 1.5, n)
    calls = {
        "steelyard": lambda: sy.ks(x, y, source_weight=w, target_weight=v).statistic,
        "hep_ml": lambda: ks_2samp_weighted(x, y, w, v),
    }
    actual, expected = compare_timings("`ks`", n, calls, min_speedup=8, rounds=2)
    assert actual == pytest.approx(expected, abs=10 / n)  # hep_ml takes the middle of each step


def make_regression(n_rows, n_columns, log_condition=0):
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, n_columns)) - 0.5
    if log_condition:
        X = X * np.logspace(0, -log_condition, n_columns) @ np.linalg.qr(rng.normal(size=(n_columns,) * 2))[0]
    return X, X.sum(axis=1) + 1e-3 ** (1 + log_condition) * rng.normal(size=n_rows), rng.random(n_rows)


def solve_normal_equations(X, y, w):
    weighted = X * w[:, None]
    return np.linalg.solve(weighted.T @ X, weighted.T @ y)


def solve_with_lstsq(X, y, w):
    root = np.sqrt(w)
    return np.linalg.lstsq(X * root[:, None], y * root)[0]


# Only steelyard and scikit-learn fit an intercept; the others omit that column.
STABLE = {"lstsq": solve_with_lstsq, "scikit-learn": lambda X, y, w: LinearRegression().fit(X, y, w).coef_}
NORMAL = {"NumPy": solve_normal_equations}


@pytest.mark.parametrize(
    ("work", "n", "n_columns", "log_condition", "peers", "min_speedup"),
    [
        ("20 columns, against stable solvers", SMALL, 20, 0, STABLE, None),
        ("20 columns, against stable solvers", 2_000_000, 20, 0, STABLE, 15),
        ("20 columns, against the normal equations", 2_000_000, 20, 0, NORMAL, 3),
        ("600 columns, condition number 1e8", 20_000, 600, 8, {"lstsq": solve_with_lstsq}, 2),
    ],
)
def test_wls(compare_timings, scale_rows, work, n, n_columns, log_condition, peers, min_speedup):
    data = make_regression(n := scale_rows(n), n_columns, log_condition)
    calls = {"steelyard": lambda: sy.wls(*data).coef} | {who: partial(solve, *data) for who, solve in peers.items()}
    assert_allclose(compare_timings(f"`wls`: {work}", n, calls, min_speedup=min_speedup, rounds=2), 1, atol=1e-3)


def test_input_types(record_metric, scale_rows):
    """`wls` is fast enough that a copy of its input would be measurable."""
    X, y, w = make_regression(n := scale_rows(2_000_000), 6)
    columns = {f"c{index}": column.copy() for index, column in enumerate(X.T)}
    layouts = {
        "C order": X,
        "Fortran order": np.asfortranarray(X),
        "float32": X.astype(np.float32),
        "dict": columns,
        "pandas": pd.DataFrame(columns),
        "Polars": pl.DataFrame(columns),
        "Arrow": pa.table(columns),
    }
    speedups = {}
    for name, table in layouts.items():
        fit, seconds = measure_best_time(partial(sy.wls, table, y, w), 3)
        as_array = (lambda t: np.column_stack(list(t.values()))) if table is columns else np.asarray
        coef, baseline_seconds = measure_best_time(
            lambda table=table, as_array=as_array: solve_normal_equations(as_array(table), y, w), 3
        )
        assert_allclose([fit.coef, coef], 1, atol=1e-2)
        speedups[name] = baseline_seconds / seconds
    breakdown = ", ".join(f"{name} {speedup:.1f}" for name, speedup in speedups.items())
    record_metric(
        f"`wls` on {n:,} x 6, times as fast as the normal equations: least of {breakdown}",
        min(speedups.values()),
        min_value=1,
    )
