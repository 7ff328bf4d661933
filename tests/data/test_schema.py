"""The encoding of strings, times, expressions and weights in a fit."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import steelyard as sy
from steelyard.data.features import choose_features
from steelyard.data.sample import read_sample
from steelyard.data.schema import learn_schema
from steelyard.data.table import Table

ZONED_TIME = datetime(2024, 3, 1, 12, 30, 15, 123_000, UTC)
NAIVE_TIME = ZONED_TIME.replace(tzinfo=None)


def learn_feature(*columns, weight=None):
    samples = [read_sample({"c": column}, weight, "source") for column in columns]
    return learn_schema(samples, ["c"]).features[0]


def test_rare_categories_are_pooled():
    feature = learn_feature(["a"] * 500 + ["b"] * 200 + ["c"] * 4 + ["d"])
    assert (feature.labels, feature.n_codes) == (("a", "b", "(other)"), 3)
    assert feature.encode_column(Table({"c": ["b", "c", "d", "e"]}, "rows")).tolist() == [1, 2, 2, 2]


def test_categories_that_are_numbers_are_pooled_like_text():
    feature = learn_feature(pd.Categorical([10] * 500 + [2] * 200 + [5, 7, None]))
    assert feature.labels == ("2", "10", "(other)")
    for column in ([10, 2, 3, None], pd.Categorical([10, 2, 3, None]), np.array([10, 2, 3, np.nan], np.float32)):
        np.testing.assert_array_equal(feature.encode_column(Table({"c": column}, "rows")), [1, 0, 2, np.nan])


def test_unseen_numeric_category_is_rejected(tmp_path):
    source, target = ({"c": pd.Categorical(np.repeat([0.1, 3], n))} for n in ([300, 100], [200, 200]))
    sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target).save(tmp_path / "model")
    reweighter = sy.load(tmp_path / "model")
    (tmp_path / "rows.csv").write_text("c\n0.10\n3.0\n")
    for rows in ({"c": np.array([0.1, 3], np.float32)}, sy.Dataset(tmp_path / "rows.csv")):
        np.testing.assert_allclose(reweighter.ratio(rows), [2 / 3, 2], rtol=0.02)
    with pytest.raises(ValueError, match="'4' in row 0, which is not a training category"):
        reweighter.ratio(pd.DataFrame({"c": [4]}))


def test_edges_of_numeric_categories_apply_to_values_not_codes():
    source, target = ({"c": pd.Categorical(np.repeat([5, 20, 100], n))} for n in ([200, 100, 100], [100, 100, 200]))
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([0, 50, 200])).fit(source, target)
    np.testing.assert_allclose(reweighter.ratio({"c": [5, 20, 100]}), [2 / 3, 2 / 3, 2], rtol=0.02)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas])
def test_one_row_of_a_frame_is_read_by_name(rng, kind):
    source, target = (pd.DataFrame(rng.normal(shift, 1, (500, 2)), columns=["a", "b"]) for shift in ([0, 0], [1, 0]))
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier(bins=3)).fit(source, target)
    for frame in (source, source[["b", "a"]], source.assign(n=1)[["n", "b", "a"]], source.assign(tag="x")):
        rows = [reweighter.ratio(kind(frame[row : row + 1]))[0] for row in range(10)]
        assert rows == reweighter.ratio(source)[:10].tolist()
    with pytest.raises(TypeError, match="must hold numbers, got dates"):
        reweighter.ratio(kind(source[:1].assign(a=NAIVE_TIME)))


def test_rare_category_with_large_weight_is_not_pooled():
    assert learn_feature(["a"] * 500 + ["b", "b", "c"], weight=[1] * 500 + [25, 25, 50]).categories == ("a", "b")


def test_uniformly_small_categories_are_encoded_but_identifiers_are_pooled():
    assert learn_feature([f"id{i}" for i in range(1000)] * 4).n_codes == 1000
    assert learn_feature([f"id{i}" for i in range(9000)]).n_codes == 2


@pytest.mark.parametrize(("first", "second"), [("barrel", "BARREL"), ("barrel", "barrel "), ("\xe9", "e\u0301")])
@pytest.mark.parametrize("second_count", [1, 500])
def test_two_spellings_of_a_category_are_rejected(first, second, second_count):
    with pytest.raises(ValueError, match="differ only in case") as error:
        learn_feature([first] * 500, [first] * 500 + [second] * second_count)
    assert ascii(first) in str(error.value)
    assert ascii(second) in str(error.value)


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        ([0.5], "float"),
        (pd.array([1, None], "Int8"), "integer"),
        (pl.Series([True, None]), "bool"),
        (["a"], "text"),
        (pd.Categorical([3]), "coded"),
        (pd.Categorical(["a"], ordered=True), "category"),
        (pa.array(["a"]).dictionary_encode(), "category"),
        ([NAIVE_TIME], "datetime"),
    ],
)
def test_feature_records_input_type(column, dtype):
    assert learn_feature(column).dtype == dtype


@pytest.mark.parametrize(
    "column",
    [
        *(np.array([NAIVE_TIME, None], f"M8[{unit}]") for unit in ("ms", "us", "ns")),
        [ZONED_TIME, None],
        pd.Series([ZONED_TIME, pd.NaT]).dt.tz_convert("Asia/Tokyo"),
        pd.Series([ZONED_TIME, pd.NaT], dtype=object),
        pd.Series([ZONED_TIME, None], dtype=pd.ArrowDtype(pa.timestamp("ms", "America/New_York"))),
        pl.Series([ZONED_TIME, None]).dt.convert_time_zone("Europe/Zurich"),
        pa.array([ZONED_TIME, None], pa.timestamp("ns", "+05:30")),
    ],
)
def test_timestamp_encoding_is_independent_of_unit_and_zone(column):
    np.testing.assert_array_equal(Table({"t": column}, "rows").get_numbers("t"), [ZONED_TIME.timestamp(), np.nan])


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, pa.array])
def test_dates_and_durations_are_seconds(wrap):
    table = Table({"day": wrap([date(1970, 1, 3)]), "wait": wrap([timedelta(minutes=-1.5)])}, "rows")
    assert (table.get_numbers("day"), table.get_numbers("wait")) == (2 * 86_400, -90)


def test_time_feature_accepts_any_unit_and_rejects_numbers():
    days = np.array(["2024-01-01", "2024-01-02"], "M8[D]")
    source, target = {"t": np.repeat(days, [300, 100])}, {"t": np.repeat(days, 200).astype("M8[ns]")}
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target)
    np.testing.assert_allclose(reweighter.ratio({"t": days.astype("M8[ms]")}), [2 / 3, 2], rtol=0.02)
    with pytest.raises(TypeError, match="must hold dates or times, got numbers"):
        reweighter.ratio({"t": days.astype("M8[ns]").astype(int)})
    with pytest.raises(TypeError, match="must hold dates or times, got durations"):
        reweighter.ratio({"t": days - days[0]})


@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.coo_array, sparse.dok_array])
def test_sparse_matrix_is_read_as_its_dense_copy(rng, sparse_type):
    source, target = (rng.random((300, 3)) * (rng.random((300, 3)) < density) for density in (0.3, 0.5))
    dense, actual = (
        sy.Reweighter(classifier=sy.HistogramClassifier(bins=2))
        .fit(convert(source), convert(target))
        .ratio(convert(source))
        for convert in (np.asarray, sparse_type)
    )
    np.testing.assert_array_equal(actual, dense)


def test_sparse_matrix_too_large_to_make_dense_is_rejected():
    with pytest.raises(ValueError, match="source is sparse, and may have 268,435,456 cells"):
        sy.Reweighter().fit(*[sparse.csc_array((10**6, 1000))] * 2)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_column_name_takes_precedence_over_expression(kind):
    columns = {"eta": [-2.0, 1.0], "n": [1, None], "era": ["A", "B"], "eta - 1": [7.0, 8.0], "w": [2.0, 3.0]}
    sample = read_sample(kind(columns), "w * 2", "source")
    assert sample.weight.tolist() == [4, 6]
    assert choose_features(None, sample, sample) == ("eta", "n", "era", "eta - 1")
    assert sample.table.get_numbers("abs(eta) + (era == 'B')").tolist() == [2, 2]
    np.testing.assert_array_equal(sample.table.get_numbers("n + 1"), [2, np.nan])
    assert sample.table.get_numbers("eta - 1").tolist() == [7, 8]
    with pytest.raises(ValueError, match=r"source has no column 'Eta' \(did you mean 'eta'"):
        sample.table.get_numbers("abs(Eta)")


def test_dataset_supplies_weight_and_sentinels(tmp_path):
    (tmp_path / "rows.csv").write_text("x,w,unused\n1,2,a\n-999,3,b\n5,4,c\n")
    sample = read_sample(
        sy.Dataset(tmp_path / "rows.csv", weight="2 * w", cut="w < 4", csv={"na": "-999"}), None, "source"
    )
    assert sample.weight.tolist() == [4, 6]
    feature = learn_schema([sample], ["x"]).features[0]
    np.testing.assert_array_equal(feature.encode_column(Table({"x": [1, -999]}, "rows")), [1, np.nan])


def test_misaligned_pandas_index_is_rejected():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "w": [4.0, 5.0, 6.0]})
    shuffled = frame.iloc[[0, 2, 1]]
    for rows in (shuffled, shuffled.x, {"x": shuffled.x}):
        with pytest.raises(ValueError, match=r"source_weight has another index .* 1 in row 1, where the table has 2"):
            read_sample(rows, frame.w, "source")
        assert read_sample(rows, shuffled.w, "source").weight.tolist() == [4, 6, 5]
    with pytest.raises(ValueError, match="column 'w' has another index"):
        Table({"x": shuffled.x, "w": frame.w}, "rows")


@pytest.mark.parametrize("outliers", [[1e12, 1e13, 1e20], [1e12, -1e14, 1e12], [1e10, 1e10, 1e300]])
def test_error_lists_outlier_weights_and_their_rows(rng, outliers):
    weight = rng.choice([2374.0, -2374.0], 5000, p=[0.8, 0.2])
    weight[[17, 400, 4000]] = outliers
    with pytest.raises(ValueError, match=r"source_weight has 1e\+1. in row 17, .* row 4000, .* exceeds 2374 in size"):
        sy.Reweighter().fit(np.arange(5000), np.arange(5000), source_weight=weight)


@pytest.mark.parametrize("n_rows", [20, 1000, 100_000])
@pytest.mark.filterwarnings("ignore::steelyard.EffectiveSizeWarning")
def test_steep_spectrum_has_no_outlier_weights(rng, n_rows):
    for pt in (rng.uniform(20, 7000, n_rows), np.exp(rng.uniform(0, 9, n_rows))):
        reweighter = sy.Reweighter(classifier=sy.HistogramClassifier([0, 10_000]), n_replicas=0)
        reweighter.fit(pt, pt, source_weight=pt**-5, target_weight=pt**-5)
        assert np.isfinite(reweighter.ratio(pt)).all()


def test_encoding_is_cached_and_independent_of_table_type():
    columns = {"x": [0.5, np.nan], "c": ["a", "a"]}
    sample = read_sample(columns, None, "source")
    schema = learn_schema([sample], ["x", "c"])
    encoded = schema.encode_sample(sample)
    assert schema.encode_sample(read_sample(encoded, None, "source")) is encoded
    from_polars = schema.encode_sample(read_sample(pl.DataFrame(columns), None, "source"))
    np.testing.assert_array_equal(from_polars.columns, encoded.columns)
    other = schema.encode_sample(read_sample(columns | {"c": ["a", "z"]}, None, "source"))
    assert other.unknown_mask.tolist() == [False, True]
    with pytest.raises(ValueError, match="'z' in row 1"):
        other.require_known_values()
