"""From rows to weights: a value with no learned ratio never gets an arbitrary one."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import steelyard as sy
from steelyard.data.table import Table


def fit_model(source, target, classifier=None, **options):
    classifier = sy.HistogramClassifier(bins=3) if classifier is None else classifier
    return sy.Reweighter(classifier=classifier, **options).fit(source, target).model_


def predict_ratio(model, rows, **options):
    return model.predict(rows, output="ratio", **options)


def get_onnx_error_type():
    return pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state").InvalidArgument


def open_onnx_session(model, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    sy.Reweighter.from_model(model).to_onnx(path / "ratio.onnx")
    return onnxruntime.InferenceSession(path / "ratio.onnx")


@pytest.fixture
def samples(rng):
    return [{"x": rng.normal(mean, 1, 400), "era": rng.choice(["A", "B"], 400).astype(object)} for mean in (0, 0.5)]


@pytest.mark.parametrize("classifier", [None, LogisticRegression(), GaussianNB()], ids=["bins", "linear", "called"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.nan, r"a missing value \(nan\)"),
        ("x", -999, r"a missing value \(-999\)"),
        ("x", -np.inf, r"an infinite value \(-inf\)"),
        ("era", None, "a missing value"),
        ("era", "C", "'C'"),
    ],
)
def test_unknown_value_is_rejected_or_gets_ratio_one(samples, classifier, name, value, message):
    model, rows = fit_model(*samples, classifier, missing={"x": -999}), samples[0]
    expected, prior = predict_ratio(model, rows), np.arange(400.0)
    rows[name][[7, 9]], expected[[7, 9]] = value, 1
    with pytest.raises(ValueError, match=f"column '{name}' has {message} in row 7.* 2 rows.*unknown='one'"):
        predict_ratio(model, rows)
    np.testing.assert_array_equal(predict_ratio(model, rows, unknown="one"), expected)
    np.testing.assert_allclose(model.predict(rows, output="log_ratio", unknown="one"), np.log(expected), atol=1e-14)

    spec = model.ratio_specs["joint"]
    scales = spec.source_scale * np.where(expected == 1, 1, spec.seen_scale)  # the others are training rows
    np.testing.assert_allclose(model.predict(rows, prior, unknown="one"), prior * expected * scales)


def test_missing_values_in_training_do_not_allow_infinities(samples, tmp_path):
    samples[0]["x"][:40], samples[1]["x"][:120] = np.nan, np.nan
    model = fit_model(*({"x": sample["x"]} for sample in samples))
    assert predict_ratio(model, {"x": [np.nan]}) == pytest.approx(3, rel=0.1)
    with pytest.raises(ValueError, match="an infinite value"):
        predict_ratio(model, {"x": [0, np.inf]})
    with pytest.raises(
        get_onnx_error_type(),
        match="a column has an infinity",
    ):
        open_onnx_session(model, tmp_path).run(None, {"features": np.array([[np.inf]])})


def test_infinities_in_training_do_not_allow_missing_values(samples, tmp_path):
    samples[0]["x"][0] = np.inf
    model = fit_model(*(sample["x"] for sample in samples))
    assert predict_ratio(model, [np.inf]) == predict_ratio(model, [9.0])
    with pytest.raises(ValueError, match=r"column 0 has a missing value \(nan\) in row 1"):
        predict_ratio(model, np.array([0, np.nan]))
    with pytest.raises(
        get_onnx_error_type(),
        match="a column has a missing value",
    ):
        open_onnx_session(model, tmp_path).run(None, {"features": np.array([[np.nan]])})


def test_row_of_zero_weight_needs_no_ratio(samples):
    assert fit_model(*samples).predict({"x": [np.nan], "era": ["A"]}, 0.0) == 0


def test_an_error_names_the_row_by_its_number_before_a_cut(samples):
    with pytest.raises(ValueError, match="in row 31"):
        fit_model(*samples).predict(Table({"x": [0, np.nan], "era": ["A", "A"]}, "input", np.array([5, 31])))


def test_new_category_gets_ratio_of_pooled_categories(tmp_path):
    source = {"c": ["barrel"] * 900 + [f"s{i}" for i in range(100)]}
    target = {"c": ["barrel"] * 700 + [f"t{i}" for i in range(300)]}
    model, categories = fit_model(source, target), np.array(["barrel", "s1", "t1", "new"], object)
    np.testing.assert_allclose(predict_ratio(model, {"c": categories}), [7 / 9, 3, 3, 3], rtol=0.03)
    session = open_onnx_session(model, tmp_path)
    np.testing.assert_allclose(
        session.run(None, {"text": categories[:, None]})[0], predict_ratio(model, {"c": categories}), rtol=1e-6
    )

    with pytest.raises(ValueError, match=r"'Barrel ' in row 0, which is not a training category, though 'barrel' is"):
        predict_ratio(model, {"c": ["Barrel "]})
    with pytest.raises(
        get_onnx_error_type(),
        match="a category not in training",
    ):
        session.run(None, {"text": np.array([["BARREL"]], object)})


def test_thousands_of_categories_are_supported(rng, tmp_path):
    categories = np.array([f"N{i}" for i in range(4500)], object)
    model = fit_model({"c": np.repeat(categories, 4)}, {"c": np.repeat(categories, rng.integers(2, 7, 4500))})
    assert model.schema.features[0].n_codes == 4001
    actual = open_onnx_session(model, tmp_path).run(None, {"text": categories[:, None]})[0]
    np.testing.assert_allclose(actual, predict_ratio(model, {"c": categories}), rtol=1e-6)


def test_unknown_country_does_not_fail_a_batch(shared):
    adults = pq.read_table(shared / "data" / "tables" / "adult.parquet").to_pandas()
    (country,) = (name for name in adults if "country" in name)
    is_new = adults[country].str.contains("Holand", na=False)
    known = adults.loc[~is_new, [country]]
    model = fit_model(known[::2], known[1::2])
    assert is_new.sum() == 1
    assert 0.5 < predict_ratio(model, adults)[is_new] < 2


@pytest.mark.parametrize("prior", [lambda e: e.w, lambda e: 2 * e.w / 2, lambda e: "w", lambda e: "abs(w)"])
def test_dask_frame_from_parquet_accepts_its_column_as_prior(rng, prior, tmp_path):
    frame = pd.DataFrame(rng.random((600, 8)), columns=list("abcdefgw"))
    model = fit_model(frame, frame**2, features=["a", "b", "c + d"])
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    events, expected = dd.read_parquet(tmp_path), model.predict(frame, "w")
    weights = model.predict(events, prior(events))
    np.testing.assert_array_equal(weights.compute(), expected)
    np.testing.assert_array_equal(events.assign(new=weights).compute().new, expected)
