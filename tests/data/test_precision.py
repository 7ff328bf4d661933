"""A value is encoded the same in float32 and in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

import steelyard as sy
from steelyard.data.precision import Rounding, apply_common_rounding, learn_rounding
from steelyard.data.sample import read_sample
from steelyard.data.schema import Feature, Schema, learn_schema
from steelyard.model.nodes import Factor, Network, RatioSpec
from steelyard.model.predict import RatioModel, count_outside_rows, evaluate_ratios

STEPS = np.arange(1, 11)
RELATIVE_COUNTS = np.array([1, 3, 1, 2, 1, 4, 1, 2, 3, 2])
LEARNERS = {
    "histogram": sy.HistogramClassifier(bins=10),
    "trees": HistGradientBoostingClassifier(max_iter=30, learning_rate=0.3, max_depth=3, min_samples_leaf=200),
    "callback": DecisionTreeClassifier(),
    "default": sy.RatioClassifier(effort="fast"),
}


def encode_column(column, missing=None):
    sample = read_sample({"x": column}, None, "source")
    return learn_schema([sample], ["x"], missing).encode_sample(sample).columns[0]


def compute_onnx_ratio(reweighter, values, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    reweighter.to_onnx(path / "ratio.onnx", dtype=values.dtype)
    return onnxruntime.InferenceSession(path / "ratio.onnx").run(None, {"features": values[:, None]})[0]


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("dtypes", [("f8", "f8"), ("f4", "f8"), ("f4", "f4")], ids="-".join)
def test_discrete_values_have_one_ratio_at_either_precision(learner, dtypes, tmp_path):
    values = STEPS / 10
    source, target = (
        np.repeat(values, 400).astype(dtypes[0]),
        np.repeat(values, 200 * RELATIVE_COUNTS).astype(dtypes[1]),
    )
    reweighter = sy.Reweighter(classifier=LEARNERS[learner]).fit(source, target)
    ratio = reweighter.ratio(values)
    np.testing.assert_allclose(ratio, RELATIVE_COUNTS / 2, rtol=0.2)
    for equivalent in (
        values.astype("f4"),
        STEPS * 0.1,
        STEPS.astype("f4") * np.float32(0.1),
        values.astype("f4").astype("f8"),
    ):
        np.testing.assert_array_equal(reweighter.ratio(equivalent), ratio)
    if learner != "callback":
        np.testing.assert_allclose(compute_onnx_ratio(reweighter, values.astype("f4"), tmp_path), ratio, rtol=1e-5)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("sentinel", [-999.9, 1e30])
def test_point_mass_has_one_ratio_at_either_precision(rng, sentinel, declared, tmp_path):
    source = np.r_[rng.normal(size=1800), np.full(200, sentinel)]
    target = np.r_[rng.normal(size=1400), np.full(600, sentinel)].astype("f4")
    options = {"classifier": LEARNERS["trees"], "missing": sentinel if declared else None}
    reweighter, single_precision = sy.Reweighter(**options).fit(source, target), np.array([sentinel], "f4")
    ratios = [reweighter.ratio(rows)[0] for rows in ([sentinel], single_precision, single_precision.astype("f8"))]
    assert ratios == [ratios[0]] * 3
    assert ratios[0] == pytest.approx(3, rel=0.15)
    for rows in (single_precision, single_precision.astype("f8")):
        np.testing.assert_allclose(compute_onnx_ratio(reweighter, rows, tmp_path), ratios[0], rtol=1e-5)


@pytest.mark.parametrize("step", [0.01, 0.001, 1 / 3, np.pi * 1e-20])
def test_rounded_column_of_many_values_is_the_same_at_either_precision(rng, step):
    column = rng.integers(20_000, size=50_000) * step
    rounding = learn_rounding([column])
    np.testing.assert_array_equal(rounding(column), rounding(column.astype("f4")))
    assert len(np.unique(rounding(column))) == len(np.unique(column))


def test_short_decimals_are_restored_exactly(rng):
    column = np.r_[np.round(rng.uniform(0, 50, 5000), 2), np.full(50, -999.9)]
    np.testing.assert_array_equal(encode_column(column), column)
    np.testing.assert_array_equal(encode_column(column.astype("f4")), column)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_continuous_column_is_not_copied(rng, dtype):
    column = np.r_[rng.normal(size=200_000), np.zeros(50_000)].astype(dtype)
    assert np.shares_memory(encode_column(column), column)


@pytest.mark.parametrize(
    "values",
    [2**24 + np.arange(4), 2**40 + np.arange(3000), 1.7e9 + np.arange(3000) / 4, 1000 + np.arange(50) * 1e-6],
    ids=["counts", "identifiers", "timestamps", "narrow"],
)
def test_values_that_float32_would_merge_stay_distinct(values):
    column = np.r_[np.repeat(values, 5), np.full(20, -9.9)]
    np.testing.assert_array_equal(encode_column(column), column)
    rounding = learn_rounding([column])
    assert rounding(np.array([-9.9], "f4")) == -9.9


@pytest.mark.parametrize("values", [np.linspace(-1, 1, 300) * 1e-200, [0, 1e-60, 0.1], np.linspace(1, 2, 30) * 1e200])
def test_values_outside_float32_range_are_unchanged(values):
    np.testing.assert_array_equal(encode_column(np.repeat(values, 5)), np.repeat(values, 5))


def test_integers_that_differ_only_between_samples_stay_distinct():
    first, second = apply_common_rounding([np.full(50, 2.0**30), np.full(50, 2.0**30 + 1)])
    assert (second - first == 1).all()


def test_integer_sentinel_does_not_match_adjacent_integers():
    column = np.array([999_999_998, 999_999_999, 1_000_000_000])
    assert np.isnan(encode_column(column, missing=999_999_999)).tolist() == [False, True, False]


@pytest.mark.parametrize("rounding", [Rounding(1), Rounding(3, 64.0), Rounding(12)])
def test_core_rounds_as_numpy_does(rng, isa, rounding):
    values = np.r_[100 * rng.normal(size=300), np.arange(-400, 401, dtype="f4") * np.float32(0.1), 1e-60, 1e300]
    identity = Network((np.ones((1, 1)),), (np.zeros(1),))
    model = RatioModel(Schema((Feature(0, rounding=rounding),)), {"": identity}, {"joint": RatioSpec((Factor(""),))})
    np.testing.assert_array_equal(evaluate_ratios(model, "joint", values, log=True), rounding(values))


def test_range_includes_its_endpoints_at_either_precision():
    values = np.repeat([-0.7, 0.1, 0.3], 50)
    model = sy.Reweighter(classifier=LEARNERS["histogram"]).fit(values, values[20:]).model_
    assert count_outside_rows(model, [np.array([-0.7, 0.3, 0.31], "f4")]) == 1


def test_array_equals_its_float32_copy_after_rounding(rng):
    for column in (rng.normal(size=500), np.repeat(STEPS / 10, 9)):
        np.testing.assert_array_equal(*apply_common_rounding([column, column.astype("f4")]))


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.integers(0, 12))
def test_rounding_is_monotonic_and_independent_of_precision(values, decimals):
    rounding, values = Rounding(decimals), np.sort(values)
    rounded = rounding(values)
    assert (np.diff(rounded) >= 0).all()
    np.testing.assert_array_equal(rounded, rounding(values.astype("f4")))
    np.testing.assert_allclose(rounded, values, rtol=4e-7, atol=1e-44)
