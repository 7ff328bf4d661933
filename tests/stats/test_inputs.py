"""Test that results do not depend on the float precision of the input, and that pandas indexes must be aligned."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import steelyard as sy

COUNTS = np.array([1, 3, 1, 2, 1, 4, 1, 2, 3, 2])
REPRESENTATIONS = {
    "float64": lambda k: k / 10,
    "product": lambda k: k * 0.1,
    "float32": lambda k: (k / 10).astype(np.float32),
    "widened float32": lambda k: (k / 10).astype(np.float32).astype(float),
}
all_representations = pytest.mark.parametrize("make_tenths", REPRESENTATIONS.values(), ids=REPRESENTATIONS)


@all_representations
def test_ks_is_zero_between_float_representations(make_tenths):
    k = np.repeat(np.arange(1, 11), 20 * COUNTS)
    assert sy.ks(k / 10, make_tenths(k)).statistic == pytest.approx(0, abs=1e-12)


def test_ks_of_a_continuous_column_and_its_float32_copy_is_zero(rng):
    x = np.where(rng.random(500) < 0.3, -999.9, rng.normal(size=500))
    assert sy.ks(x, x.astype(np.float32)).statistic == pytest.approx(0, abs=1e-12)


def test_large_integers_stay_distinct():
    x = np.full(50, 2.0**30)
    assert sy.ks(x, x + 1).statistic == pytest.approx(1)
    assert sy.histograms(x - 1, bins=[0, 2**30, 2**31]).values.tolist() == [[50, 0]]


@all_representations
@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("first", [1, -3])
def test_value_on_edge_is_in_upper_bin_in_any_representation(make_tenths, repeats, first):
    x, expected = make_tenths(np.repeat(first + np.arange(10), repeats * COUNTS)), repeats * COUNTS
    low, high = first / 10, (first + 10) / 10
    for bins in ({"bins": 10, "range": (low, high)}, {"bins": (first + np.arange(11)) / 10}):
        assert_array_equal(sy.histograms(x, **bins).values[0], expected)
    assert_array_equal(sy.histograms(x, bins=9).values[0], [*expected[:8], expected[8:].sum()])
    assert sy.histograms(x, bins=[low, (first + 2) / 10]).values.sum() == expected[:3].sum()


@all_representations
def test_rare_discrete_value_on_edge_is_in_upper_bin(rng, make_tenths):
    k = rng.integers(3000, size=100_000)
    assert_array_equal(sy.histograms(make_tenths(k), bins=1000, range=(0, 300)).values[0], np.bincount(k // 3))


@all_representations
def test_closure_passes_between_float_representations(make_tenths):
    k = np.repeat(np.arange(1, 11), 50 * COUNTS)
    report = sy.closure({"x": k / 10}, {"x": make_tenths(k)}, bins={"x": np.linspace(0.1, 1.1, 11)})
    assert (report.verdict, report.features["x"].after.ks) == ("pass", pytest.approx(0, abs=1e-12))
    assert_allclose(report.features["x"].histograms["target"].values(), 50 * COUNTS)


CALLS = {
    "wls y": lambda f, s: sy.wls(f[["x"]], s).coef,
    "wls weights": lambda f, s: sy.wls(f[["x"]], f.y, s).coef,
    "wls y and weights": lambda f, s: sy.wls(f.x.to_numpy(), f.y, s).coef,
    "wls several weights": lambda f, s: sy.wls(f[["x"]], f.y, [f.x, s]).coef,
    "regressor": lambda f, s: sy.WeightedLeastSquares().fit(f[["x"]], s).coef_,
    "regressor weights": lambda f, s: sy.WeightedLeastSquares().fit(f[["x"]], f.y, s).coef_,
    "regressor score": lambda f, s: sy.WeightedLeastSquares().fit(f[["x"]], f.y).score(f[["x"]], s),
    "shift y": lambda f, s: sy.CovariateShiftRegressor().fit(f[["x"]], s, importance=1).weights_,
    "shift importance": lambda f, s: sy.CovariateShiftRegressor().fit(f[["x"]], f.y, importance=s).weights_,
    "shift prior": lambda f, s: sy.CovariateShiftRegressor().fit(f, "y", importance=1, sample_weight=s).weights_,
    "shift groups": lambda f, s: sy.CovariateShiftRegressor().fit(f, "y", importance=1, groups=s).weights_,
    "shift target": lambda f, s: sy.CovariateShiftRegressor().fit(f, "y", X_target=f, target_weight=s).weights_,
    "shift labels": lambda f, s: sy.CovariateShiftClassifier(flattening=1).fit(f, s > 3, importance=1).predict(f),
    "shift score": lambda f, s: sy.CovariateShiftRegressor().fit(f, "y", importance=1).score(f, s),
    "scorer y": lambda f, s: sy.ImportanceScorer()(sy.WeightedLeastSquares().fit(f[["x"]], f.y), f[["x"]], s, 1),
    "scorer importance": lambda f, s: sy.ImportanceScorer()(
        sy.WeightedLeastSquares().fit(f[["x"]], f.y), f[["x"]], f.x, s
    ),
    "ks": lambda f, s: sy.ks(f.x, f.y, source_weight=s).statistic,
    "histograms": lambda f, s: sy.histograms(f, s).values,
    "closure ratio": lambda f, s: sy.closure(f, f, ratio=s).ess,
    "closure conditional": lambda f, s: sy.closure(f, f, z="x", conditional=s).ess,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_misaligned_series_raises(rng, call):
    frame = pd.DataFrame({"x": (x := rng.uniform(1, 2, 30)), "y": 2 * x})
    shuffled = frame.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="another index"):
        call(shuffled, frame.y)
    assert_allclose(call(shuffled, shuffled.y), call(shuffled, shuffled.y.to_numpy()), atol=1e-12)


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_time_unit_does_not_affect_binning(rng, unit):
    start, hours = np.datetime64("2024-01-01T00:00:00"), rng.integers(0, 72, 300)
    times = (start + hours.astype("m8[h]")).astype(f"M8[{unit}]")
    days = np.arange("2024-01-01", "2024-01-05", dtype="M8[D]")
    assert_array_equal(sy.histograms(times, bins=days).values[0], np.bincount(hours // 24))
    assert_array_equal(sy.histograms(times, bins=3, range=days[[0, -1]]).values[0], np.bincount(hours // 24))
    feature = sy.closure({"t": times}, {"t": times.astype("M8[h]")}, bins={"t": days}).features["t"]
    assert feature.after.ks == pytest.approx(0, abs=1e-12)
    assert_allclose(feature.histograms["target"].values(), np.bincount(hours // 24))


def test_closure_accepts_sparse_matrices_and_none(rng):
    source, target = rng.poisson(0.3, (2, 300, 2)).astype(float)
    dense = sy.closure(source, target)
    assert sy.closure(sparse.csr_matrix(source), sparse.csc_array(target)).to_dict() == dense.to_dict()
    optional = sy.closure({"x": [value or None for value in source[:, 0]]}, {"x": target[:, 0]})
    assert optional.features["x"].histograms["before"].sums[-1] == pytest.approx(np.sum(source[:, 0] == 0))


def test_closure_accepts_thousands_of_categories(rng):
    frequencies = 1 / np.arange(1, 6001)
    source, target = (
        rng.choice(6000, 30_000, p=p / p.sum()) for p in (frequencies, frequencies * np.r_[3, np.ones(5999)])
    )
    tables = ({"tail": np.char.add("N", codes.astype(str)), "x": rng.random(30_000)} for codes in (source, target))
    report = sy.closure(*tables, z="tail")
    histogram = report.features["tail"].histograms["target"]
    counts = dict(zip(histogram.categories, histogram.values(), strict=True))
    assert (counts["N0"], sum(counts.values())) == pytest.approx((np.sum(target == 0), 30_000))
    assert report.verdict == "fail"
    assert not any(region.significant for region in report.regions)


def test_dataset_weight_and_cut_are_applied(rng, tmp_path):
    frame = pd.DataFrame(rng.random((200, 3)), columns=["x", "y", "w"])
    frame.to_parquet(tmp_path / "rows.parquet")
    dataset, selected = sy.Dataset(tmp_path / "rows.parquet", weight="2 * w", cut="x > 0.2"), frame[frame.x > 0.2]
    assert_allclose(sy.wls(dataset, "y").coef, np.polyfit(selected.x, selected.y, 1, w=np.sqrt(selected.w))[:1])
    expected = [np.histogram(selected[name], 4, (0, 1), weights=2 * selected.w)[0] for name in ("x", "y")]
    assert_allclose(sy.histograms(dataset, bins=4, range=(0, 1)).values, expected)
    report = sy.closure(dataset, frame[["x", "y"]])
    assert (list(report.features), report.ess) == (
        ["x", "y"],
        pytest.approx(selected.w.sum() ** 2 / (selected.w @ selected.w)),
    )
