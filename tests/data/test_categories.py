"""Strings that hold numbers, unseen categories, and spellings of one value, in every kind of table."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import steelyard as sy
from steelyard.data.categories import infer_kind
from steelyard.data.table import Table

AGES = [str(age) for age in range(18, 90)]
DIAGNOSES = ["250.01", "401.9", "428.0"]
ZIP_CODES = [str(code) for code in range(10001, 10041)]


@pytest.fixture(params=["dict", "pandas", "polars", "arrow", "dask", "parquet"])
def make_table(request, tmp_path_factory):
    """A function from one column to a table of each kind."""

    def write_parquet(frame):
        path = tmp_path_factory.mktemp("table") / "rows.parquet"
        frame.to_parquet(path)
        return sy.Dataset(path)

    converters = {
        "dict": lambda frame: {"c": frame["c"]},
        "pandas": pd.DataFrame,
        "polars": pl.from_pandas,
        "arrow": pa.table,
        "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
        "parquet": write_parquet,
    }
    return lambda column: converters[request.param](pd.DataFrame({"c": column}))


def fit_reweighter(source, target):
    return sy.Reweighter(["c"], classifier=sy.HistogramClassifier(), n_replicas=0).fit(source, target)


def make_column(counts):
    return [value for value, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["2024-01-31", "soon"], "times"),
        *(([cell], "numbers") for cell in ("12 kg", "$5", "2012B", "1.234,5", "31 Jan 2024")),
        (["1", "2", "oops"], "numbers"),
        (["11th", "Bachelors", "Masters", "Doctorate"], "text"),
        (["18-24", "65+", "<=50K", "1-9km/h", "(19,39]", "(34,Inf]", "[18, 35)", "(1e+03,2e+03]"], "text"),
    ],
)
def test_text_file_column_type_is_inferred(strings, expected):
    assert infer_kind(strings) == expected


def test_numeric_strings_are_rejected_in_any_table(make_table):
    rows = make_table(AGES * 4 + ["."])
    with pytest.raises(ValueError, match=r"'c' holds numbers as strings, such as '18', and also '\.'"):
        fit_reweighter(rows, rows)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["0.5", " 1.5", "1e3"], "numbers"),
        (["1", "2", "3", "?"], "numbers"),
        ([f"{number} kg" for number in range(30)] + ["1,200", "$950"], "numbers"),
        (["2024-01-31", "2024-02-01T10:00Z", "unknown"], "times"),
    ],
)
def test_strings_that_are_mostly_numbers_or_times_are_rejected(values, kind):
    rows = {"c": values * 10}
    with pytest.raises(ValueError, match=rf"(?s)holds {kind} as strings.*astype\('category'\)"):
        fit_reweighter(rows, rows)


@pytest.mark.parametrize(
    "values",
    [
        ZIP_CODES,
        ["02139", "10001", "?"],
        ["2016", "2017", "2018"],
        ["0", "1", "2", "3+"],
        ["2012B", "2012C"],
        ["2 door", "4 door"],
        ["2018/19", "2019/20"],
        ["18-24", "25-64", "65+"],
        ["9E", "AA", "B6", "1"],
    ],
)
def test_codes_need_no_declaration(values):
    rows = {"c": values * 10}
    assert fit_reweighter(rows, rows).model_.schema.features[0].categories == tuple(sorted(values))


@pytest.mark.parametrize("first", ["20000", "00"])
def test_integer_strings_that_would_be_pooled_are_rejected(rng, first):
    source, target = ({"c": [first, *rng.integers(20_000, 90_000, 500).astype(str)]} for _ in range(2))
    with pytest.raises(ValueError, match="holds numbers as strings"):
        fit_reweighter(source, target)


def test_categorical_type_declares_codes(make_table):
    rows = make_table(pd.Categorical(DIAGNOSES * 10))
    assert fit_reweighter(rows, rows).model_.schema.features[0].categories == tuple(DIAGNOSES)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_text_option_declares_codes(tmp_path, suffix):
    path = tmp_path / f"rows.{suffix}"
    getattr(pl.DataFrame({"c": DIAGNOSES * 10}), f"write_{suffix}")(path)
    rows = sy.Dataset(path, csv={"text": "c"})
    assert fit_reweighter(rows, rows).model_.schema.features[0].categories == tuple(DIAGNOSES)


@pytest.fixture(scope="module")
def detector_model(tmp_path_factory):
    """The path of a model whose training had one row of a third region."""
    source = {"c": make_column({"barrel": 600, "endcap": 400, "gap-of-one-row": 1})}
    target = {"c": make_column({"barrel": 500, "endcap": 500})}
    path = tmp_path_factory.mktemp("model") / "model.steelyard"
    fit_reweighter(source, target).save(path)
    return path


def test_renamed_categories_are_rejected(detector_model, make_table):
    with pytest.raises(ValueError, match=r"rare or absent in training .* such as 'EB' .* barrel, endcap"):
        np.asarray(sy.load(detector_model).ratio(make_table(["EB", "EE"] * 50)))


def test_report_rejects_renamed_categories(detector_model):
    rows = {"c": ["EB", "EE"] * 50}
    with pytest.raises(ValueError, match="rare or absent in training"):
        sy.load(detector_model).report(rows, rows)


def test_unseen_categories_of_prior_zero_are_accepted(detector_model):
    weights = sy.load(detector_model).weights({"c": ["barrel"] + ["EB"] * 99}, [1] + [0] * 99)
    assert np.flatnonzero(weights).tolist() == [0]


def test_unknown_one_gives_unit_ratio_at_any_batch_size(detector_model):
    reweighter = sy.load(detector_model)
    expected = [reweighter.ratio({"c": ["barrel"]})[0], 1]
    for repeats in (1, 100):
        assert reweighter.ratio({"c": ["barrel", "EB"] * repeats}, unknown="one").tolist() == expected * repeats


def test_pooled_ratio_is_independent_of_the_batch():
    source = {"c": ["a"] * 900 + [f"source{index}" for index in range(100)]}
    target = {"c": ["a"] * 800 + [f"target{index}" for index in range(200)]}
    reweighter = fit_reweighter(source, target)
    (alone,) = reweighter.ratio({"c": ["new"]})
    assert alone == pytest.approx(2, rel=0.05)
    assert reweighter.ratio({"c": ["new"] * 300 + ["a"] * 700})[0] == alone
    assert reweighter.ratio({"c": ["new"] * 1000}, unknown="one")[0] == alone
    with pytest.raises(ValueError, match="in 1,000 of 1,000 rows"):
        reweighter.ratio({"c": ["new"] * 1000})


def test_singleton_category_is_not_saved(detector_model):
    assert b"gap-of-one-row" not in detector_model.read_bytes()


@pytest.mark.parametrize("wrap", [lambda ids: [f"id{number}" for number in ids], pd.Categorical], ids=["text", "coded"])
@pytest.mark.parametrize("classifier", [None, sy.HistogramClassifier()])
def test_identifiers_are_not_saved(rng, tmp_path, wrap, classifier):
    source, target = ({"c": wrap(range(start, start + 60)), "x": rng.normal(size=60)} for start in (7770100, 7770200))
    reweighter = sy.Reweighter(classifier=classifier).fit(source, target)
    reweighter.save(tmp_path / "model")
    assert b'"7770' not in (tmp_path / "model").read_bytes().replace(b"id", b"")
    assert np.isfinite(reweighter.ratio(source)).all()


def test_empty_string_and_a_null_are_one_value(make_table):
    source, target = make_table(make_column({"a": 300, "": 100})), make_table(make_column({"a": 200, None: 200}))
    ratios = fit_reweighter(source, target).ratio({"c": ["a", "", None]})
    np.testing.assert_allclose(ratios, [2 / 3, 2, 2], rtol=0.02)


@pytest.mark.parametrize("dtype", ["U1", "S1", "T", object])
def test_empty_string_is_missing_in_any_array(dtype):
    column = Table({"c": np.array(["a", "", "a"]).astype(dtype)}, "rows").get_column("c")
    assert (column.values, column.codes.tolist()) == (("a",), [0, -1, 0])


def test_older_format_distinguishes_empty_string_from_null():
    rows = {"c": ["a", "b"] * 10}
    feature = replace(fit_reweighter(rows, rows).model_.schema.features[0], categories=("", "a"))
    np.testing.assert_array_equal(feature.read_column(Table({"c": ["a", "", None]}, "rows")), [1, 0, np.nan])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (["06", "12"], ["6", "12"], "both '0?6' and '0?6'"),
        (["06", "12"], [6, 12], r"such as \('06', '12'\), got numbers such as 6"),
        (pd.Categorical(["06", "12"]), pd.Categorical([6, 12]), r"such as \('06', '12'\), got numbers such as 6"),
        (["EU", "NA"], ["EU", None], "'NA' in source and nulls in target"),
        (["a", None], ["a", " "], "' ' in target and nulls in source"),
    ],
)
def test_error_names_both_spellings_across_samples(source, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_reweighter(*({"c": pd.Series(values).repeat(50)} for values in (source, target)))


def test_code_without_its_leading_zero_is_not_pooled():
    rows = {"c": make_column({"06": 200, "12": 200, "48": 1})}
    with pytest.raises(ValueError, match="'6' in row 0, which is not a training category, though '06' is"):
        fit_reweighter(rows, rows).ratio({"c": ["6"]})


def test_codes_that_one_sample_distinguishes_are_not_merged():
    rows = {"c": make_column({"01": 200, "1": 200, "001": 1})}
    assert fit_reweighter(rows, rows).model_.schema.features[0].labels == ("001", "01", "1")
