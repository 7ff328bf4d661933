"""Bins that an exact target gives as text, as numbers or as the axes of a histogram."""

import hist
import numpy as np
import pandas as pd
import polars as pl
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steelyard as sy
from steelyard.io.margins import read_margins

COUNTS = [200, 300, 500]
AGES = np.arange(90.0)
BANDS = [
    ["[0, 18)", "[18, 35)", "[35, 90)"],
    ["0-17", "18-34", "35-89"],
    ["<18", "18 to 34", "35+"],
    ["Under 18 years", "18 to 34 years", "35 years and over"],
    ["17 or younger", "18\N{EN DASH}34", "\N{GREATER-THAN OR EQUAL TO} 35"],
    ["less than 18", "18 to under 35", "35 or more"],
]
INTEGER_BANDS = [
    ["(-Inf,17]", "(17,34]", "(34,Inf]"],
    ["[0,17]", "(17,34]", "(34,1e+02]"],
    ["<=17", "18 - 34", "over 34"],
    list(pd.IntervalIndex.from_tuples([(0, 17), (18, 34), (35, 89)], closed="both")),
]


def fit_weights(source, target, features=None):
    return sy.Reweighter(features, n_replicas=0).fit(source, target).weights(source, 1, "target")


def make_targets(bands, counts=COUNTS):
    return sy.Totals({"age": bands}, counts), sy.Margins({"age": dict(zip(bands, counts, strict=True))})


@pytest.mark.parametrize(
    ("bands", "ages"), [(b, AGES) for b in BANDS + INTEGER_BANDS] + [(b, np.arange(900) / 10) for b in BANDS]
)
def test_bands_are_bins_of_a_numeric_source(bands, ages):
    for target in make_targets(bands):
        assert_allclose(np.bincount(np.digitize(ages, [18, 35]), fit_weights({"age": ages}, target)), COUNTS)


@pytest.mark.parametrize(
    ("bands", "values", "expected_bins"),
    [
        ([0, 1, "2+"], [0, 1, 2, 7], [0, 1, 2, 2]),
        (["<18.5", "18.5-24.9", "25.0-29.9"], [18.4, 18.5, 24.95, 25, 29.95], [0, 1, 1, 2, 2]),
        (["Under $10,000", "$10,000 to $14,999", "$15,000 or more"], [9999.5, 1e4, 14999.5, 15e3], [0, 1, 1, 2]),
        (["-10 to -6", "-5--1", "0-4"], [-6, -5, -1, 0], [0, 1, 1, 2]),
        (["0-1", "1-2", "2-3"], [0, 0.9, 1.1, 2.5, 3], [0, 0, 1, 2, 2]),
        (["0", "(0,10]", "(10,20]"], [0, 0.1, 10, 10.5], [0, 1, 1, 2]),
    ],
)
def test_values_at_the_limits_of_bands(bands, values, expected_bins):
    for target in (*make_targets(bands), sy.Totals(pd.DataFrame({"age": bands, "n": COUNTS}), "n")):
        assert_allclose(np.bincount(expected_bins, fit_weights({"age": values}, target)), COUNTS)


@pytest.mark.parametrize(
    ("bands", "options", "values"),
    [
        (["0-9.999", "10.000-24.999", "25.000+"], {"thousands": "."}, [9999, 10_000, 25_000]),
        (["0-9.999", "10.000-24.999", "25.000+"], {"decimal": "."}, [9.999, 10, 25]),
        (["0-2,4", "2,5-4,9", "5+"], {"decimal": ","}, [2.45, 2.5, 5]),
    ],
)
def test_bands_in_a_file_take_its_number_format(bands, options, values, tmp_path):
    path = tmp_path / "target.csv"
    pd.DataFrame({"feature": "category", "category": bands, "value": COUNTS}).to_csv(path, sep=";", index=False)
    dataset = sy.Dataset(path, csv=options)
    for target in sy.Totals(dataset, "value", "category"), read_margins(dataset):
        assert_allclose(fit_weights({"category": values}, target), COUNTS)


def test_bands_are_labels_of_a_text_source():
    labels = ["18-35", "35-50", "40+"]
    for target in make_targets(labels):
        assert_allclose(fit_weights({"age": labels * 10}, target)[:3], np.divide(COUNTS, 10))


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        (["0-18", "18-35", "36+"], r"overlap at 18.*'18\)' or in '18\]'"),
        (["0-17", "18-35", "35+"], "overlap at 35"),
        (["0-17", "18-40", "35+"], "not overlap, got '18-40' in row 1"),
        (["[0,18]", "[18,35)", "35+"], r"not overlap, got '\[0,18\]' in row 0"),
        (["0-9.999", "10.000-24.999", "25.000+"], "'0-9.999' .* a thousands separator or a decimal point"),
        (["17-0", "18-34", "35+"], "must have low < high"),
        (["young", "18-34", "35+"], "or bands such as .*got 'young'"),
    ],
)
def test_overlapping_and_unknown_bands_are_rejected(bands, message):
    for target in make_targets(bands, [200, 300, 400]):
        with pytest.raises((ValueError, TypeError), match=message):
            fit_weights({"age": AGES}, target)


@pytest.mark.parametrize(("bands", "gap"), [(["0-17", "20-34", "35+"], [18, 19]), (["0-34", "35-64", "over 65"], [65])])
def test_rows_in_a_gap_between_bands_get_no_weight(bands, gap):
    for target in make_targets(bands):
        with pytest.warns(sy.SteelyardWarning, match="gets weight 0"):
            assert_array_equal(AGES[fit_weights({"age": AGES}, target) == 0], gap)


@pytest.mark.parametrize(
    "x", [np.arange(400) / 10, np.arange(40), np.r_[np.zeros(900), np.arange(400) / 10]], ids=["real", "int", "spike"]
)
def test_numbers_between_the_sources_values_need_a_bin_position(x):
    table = pl.DataFrame({"x": [0, 10, 20, 30], "n": [1, 2, 3, 4]})
    with pytest.raises(ValueError, match="intervals, or pass bin_position='center' or bin_position='lower'"):
        fit_weights({"x": x}, sy.Totals(table, "n"))
    weights = fit_weights({"x": x}, sy.Totals(table, "n", bin_position="lower"))
    assert_allclose(np.histogram(x, [0, 10, 20, 30, 40], weights=weights)[0], [1, 2, 3, 4])
    with pytest.warns(sy.SteelyardWarning, match="in no cell"):
        weights = fit_weights({"x": x}, sy.Totals(table, "n", bin_position="center"))
    assert_allclose(np.histogram(x, [-5, 5, 15, 25, 35, 45], weights=weights)[0], [1, 2, 3, 4, 0])


def test_last_of_uneven_lower_edges_is_unbounded():
    weights = fit_weights({"age": AGES}, sy.Totals({"age": [0, 18, 35]}, COUNTS, bin_position="lower"))
    assert_allclose(np.bincount(np.digitize(AGES, [18, 35]), weights), COUNTS)


def test_unknown_bin_position_is_rejected():
    with pytest.raises(ValueError, match="bin_position must be 'center', 'lower' or None, got 'upper'"):
        sy.Totals({"age": [0, 18, 35]}, COUNTS, bin_position="upper")


def write_and_read(histogram, directory):
    with uproot.recreate(directory / "target.root") as file:
        file["histogram"] = histogram
    return uproot.open(directory / "target.root")["histogram"]


@pytest.mark.parametrize("axis_names", [("nbjet", "nj"), ("nb", "njet"), ("NB", "NJ")])
@pytest.mark.parametrize("through_file", [False, True])
def test_axes_are_matched_by_name_before_position(axis_names, through_file, tmp_path):
    rng = np.random.default_rng(0)
    source = {"nj": rng.integers(6, size=2000), "nb": rng.integers(6, size=2000)}
    nj, nb = rng.binomial(5, [[0.6], [0.3]], (2, 5000))
    histogram = hist.Hist(*(hist.axis.Regular(6, 0, 6, name=name) for name in axis_names)).fill(nb, nj)
    target = write_and_read(histogram, tmp_path) if through_file else histogram
    for features in (["nj", "nb"], None):
        weights = fit_weights(source, target, features)
        assert_allclose(np.average([source["nj"], source["nb"]], 1, weights), [nj.mean(), nb.mean()])


def test_unnamed_axes_are_matched_by_position():
    histogram = hist.Hist(hist.axis.Integer(0, 2, flow=False), hist.axis.Integer(0, 2, flow=False))
    histogram[...] = [[1, 2], [3, 4]]
    source = {"a": [0.9, 1.9, 0.2, 1.2], "b": [0, 0, 1, 1]}
    assert_allclose(fit_weights(source, histogram, ["b", "a"]), [1, 2, 3, 4])


def test_an_integer_axis_truncates_beside_an_axis_of_categories():
    axes = hist.axis.Integer(0, 2, flow=False, name="x"), hist.axis.StrCategory(["f", "m"], name="sex")
    histogram = hist.Hist(*axes).fill([0, 0, 1, 1], [*"fmfm"], weight=[1, 2, 3, 4])
    assert_allclose(fit_weights({"x": [0.2, 0.9, 1.1, 1.8], "sex": [*"fmfm"]}, histogram), [1, 2, 3, 4])


def test_an_axis_of_integer_categories_is_read_from_a_file(tmp_path):
    histogram = hist.Hist(hist.axis.IntCategory([1, 3, 4], name="n")).fill([1, 3, 4], weight=COUNTS)
    assert_allclose(fit_weights({"n": [1, 3, 4]}, write_and_read(histogram, tmp_path)), COUNTS)


def test_histogram_gives_the_same_ratios_after_to_hist(tmp_path):
    source, counts = {"n": np.arange(100)}, np.random.default_rng(0).uniform(1, 9, 100)
    stored = write_and_read((counts, np.arange(101.0)), tmp_path)
    for histogram in (stored, stored.to_hist(), stored.to_boost()):
        assert_allclose(fit_weights(source, histogram), counts)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(-500, 500), st.integers(2, 300), st.sampled_from([1, 10, 100]), st.sampled_from(["f4", "f8"]))
def test_a_value_on_a_computed_edge_is_in_the_bin_above(start, bin_count, divisor, dtype):
    low = np.arange(start, start + bin_count) / divisor
    source, counts = {"x": np.tile(low, 4).astype(dtype)}, np.sqrt(np.arange(bin_count) + 1.0)
    histogram = hist.Hist(hist.axis.Regular(bin_count, low[0], (start + bin_count) / divisor), data=counts)
    for target in (histogram, sy.Totals({"x_low": low, "x_high": low + 1 / divisor}, counts)):
        assert_allclose(fit_weights(source, target)[:bin_count], counts / 4)


def test_negative_bin_gets_ratio_zero_and_a_finding():
    source = {"x": np.arange(40) / 10}
    histogram = hist.Hist(hist.axis.Regular(4, 0, 4), data=np.array([50, -2, 30, 20.0]))
    with pytest.warns(sy.SteelyardWarning, match=r"negative count.*x=\[1, 2\)"):
        fitted = sy.Reweighter().fit(source, histogram)
    assert_allclose(fitted.weights(source, 1, "target")[::10], [5, 0, 3, 2])
    assert "negative count" in str(fitted.report(source, histogram))


def test_negative_bins_are_netted_over_axes_that_are_not_features():
    axes = (hist.axis.Regular(2, 0, 2, name=name) for name in "xy")
    histogram = hist.Hist(*axes, data=np.array([[5, -1], [2, 4.0]]))
    assert_allclose(fit_weights({"x": [0.5, 1.5]}, histogram, ["x"]), [4, 6])
