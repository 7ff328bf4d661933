import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steelyard.data.features import choose_features
from steelyard.data.sample import read_sample
from steelyard.data.schema import learn_schema
from steelyard.data.table import Table

TABLE_TYPES = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def encode_table(rows, missing=None):
    sample = read_sample(rows, None, "source")
    schema = learn_schema([sample, sample], sample.table.names, missing)  # a value of one row would be pooled
    return schema, np.column_stack([feature.encode_column(sample.table) for feature in schema.features])


@pytest.mark.parametrize("make_table", TABLE_TYPES)
def test_every_table_type_has_the_same_encoding(make_table):
    rows = {"f": [0.5, None, -999.0], "i": [1, None, 3], "b": [True, None, False], "t": ["b", None, "a"]}
    schema, numbers = encode_table(make_table(rows), missing=-999)
    np.testing.assert_array_equal(numbers, [[0.5, 1, 1, 1], [np.nan] * 4, [np.nan, 3, 0, 0]])
    assert schema.features[3].categories == ("a", "b")


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"t": pd.Categorical(["b", None, "a"], categories=["z", "b", "a"])}),
        pd.DataFrame({"t": pd.Series(["b", np.nan, "a"], dtype=object)}),
        pl.DataFrame({"t": pl.Series(["b", None, "a"], dtype=pl.Categorical)}),
        pa.table({"t": pa.array(["b", None, "a"]).dictionary_encode()}),
        pa.table({"t": pa.array(["b", None, "a"], pa.string_view())}),
        {"t": np.ma.masked_array(["b", "z", "a"], [0, 1, 0])},
    ],
)
def test_categories_are_stored_by_value(rows):
    schema, numbers = encode_table(rows)
    assert schema.features[0].categories == ("a", "b")
    np.testing.assert_array_equal(numbers[:, 0], [1, np.nan, 0])


def test_nullable_and_masked_numbers_become_nan():
    for rows in (
        pd.DataFrame({"x": pd.array([1, None], "Int64")}),
        pd.DataFrame({"x": pd.array([1, None], "Float32")}),
        np.ma.masked_array([1, 7], [0, 1]),
    ):
        np.testing.assert_array_equal(encode_table(rows)[1][:, 0], [1, np.nan])


def test_float_columns_are_not_copied(rng):
    matrix = rng.normal(size=(10, 3)).astype("f4")
    assert np.shares_memory(Table(matrix, "rows").get_column(1), matrix)
    frame = pd.DataFrame(matrix, columns=list("abc"), copy=False)
    assert np.shares_memory(Table(frame, "rows").get_column("b"), matrix)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"x": [1.0, "n/a"]}, "column 'x' mixes text"),
        ({"x": [1, 2], "y": [1]}, "column 'y' must have 2 rows"),
        ({"x": [[1], [1, 2]]}, "column 'x' must hold one value per row"),
        ({"x": [1j, 2j]}, "column 'x' must hold real numbers"),
        (pa.table({"x": [[1], [1, 2]]}), "column 'x' must hold one number"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "column 'x' 2 times"),
        (pa.table([[1], [2]], names=["x", "x"]), "column 'x' 2 times"),
        (pl.LazyFrame({"x": [1]}), "got LazyFrame"),
        (np.zeros((2, 2, 2)), r"got shape \(2, 2, 2\)"),
    ],
)
def test_invalid_tables_are_rejected(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encode_table(rows)


def test_missing_column_error_suggests_the_closest_name():
    source, target = read_sample({"pt": [1]}, None, "source"), read_sample({"Pt": [1], "eta": [1]}, None, "target")
    with pytest.raises(ValueError, match=r"target has no column 'pt' \(did you mean 'Pt'\?\); it has: Pt, eta"):
        choose_features(None, source, target)


@pytest.mark.parametrize("wrap", [lambda c: c, pd.Series, lambda c: pd.Series(c).astype(object), pd.IntervalIndex])
@pytest.mark.parametrize("make_table", [dict, pd.DataFrame])
def test_intervals_are_categories_with_or_without_nulls(make_table, wrap):
    for values, expected in (([1.5, 0.5], [1, 0]), ([1.5, 9, 0.5], [1, np.nan, 0])):
        schema, numbers = encode_table(make_table({"bin": wrap(pd.cut(values, [0, 1, 2, 3]))}))
        assert schema.features[0].categories == ("(0.0, 1.0]", "(1.0, 2.0]")
        np.testing.assert_array_equal(numbers[:, 0], expected)


def test_categories_of_any_type_are_text():
    years = pd.Categorical(pd.period_range("2016", periods=2, freq="Y"))
    assert encode_table({"era": years})[0].features[0].categories == ("2016", "2017")


@pytest.mark.parametrize(
    "column", [pa.array([2.0, 1.0]), pa.array([2, 1], pa.int8()), pd.Index([2, 1]), range(2, 0, -1)]
)
def test_any_single_column_is_a_table(column):
    np.testing.assert_array_equal(Table(column, "rows").get_numbers(0), [2, 1])


def test_awkward_records_are_a_table_unless_jagged():
    ak = pytest.importorskip("awkward")
    np.testing.assert_array_equal(Table(ak.Array({"n": [1, 2], "pt": [3.0, 4.0]}), "rows").get_numbers("pt"), [3, 4])
    events = ak.Array({"jets": [[1.0], [], [2.0, 3.0]], "era": ["a", None, "b"]})
    table = Table(ak.with_field(events, ak.firsts(events.jets), "lead"), "rows")
    np.testing.assert_array_equal(table.get_numbers("lead"), [1, np.nan, 2])
    np.testing.assert_array_equal(Table({"lead": ak.firsts(events.jets)}, "rows").get_numbers("lead"), [1, np.nan, 2])
    assert table.get_raw_values("era").tolist() == ["a", None, "b"]
    with pytest.raises(TypeError, match="column 'jets' must hold one number or one string per row"):
        table.get_column("jets")


@pytest.mark.parametrize(
    "make_table", [pa.Table.to_pandas, pl.DataFrame, pa.table, lambda t: t.to_batches()[0], lambda t: t[1:]]
)
@given(st.lists(st.sampled_from(["f4", "f8", "i4", "i8", "u1"]), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_columns_read_together_equal_columns_read_alone(make_table, dtypes, has_nulls, reverse):
    values, mask = np.array([1, 2**24 + 1, 2**31 - 1, 7]), np.array([False, False, False, has_nulls])
    columns = {f"c{i}": pa.array((values - i).astype(dtype), mask=mask) for i, dtype in enumerate(dtypes)}
    table = Table(make_table(pa.table(columns)), "rows")
    names = table.names[::-1] if reverse else table.names
    together = table.get_numeric_columns(names)
    expected = [np.array(columns[name].to_pylist(), float)[-table.n_rows :] for name in names]
    np.testing.assert_array_equal(together.T if isinstance(together, np.ndarray) else together, expected)
    np.testing.assert_array_equal([table.get_numbers(name) for name in names], expected)


def get_default_features(source, target, source_weight=None, target_weight=None):
    samples = read_sample(source, source_weight, "source"), read_sample(target, target_weight, "target")
    return choose_features(None, *samples)


def test_weight_column_of_an_array_is_not_a_feature(rng):
    source, target = rng.random((2, 9, 3))
    assert get_default_features(source, target, source[:, 1], target[:, 1]) == (0, 2)
    with pytest.raises(ValueError, match=r"column 1 equals the weights of one sample.* in features"):
        get_default_features(source, target, source[:, 1])
    assert get_default_features(source, target[:, :2], source[:, 2]) == (0, 1)
    assert get_default_features(source[:, :2], target, None, target[:, 2]) == (0, 1)
    assert get_default_features(source[:, 0], target[:, 0], source[:, 0]) == (0,)
    with pytest.raises(ValueError, match="target must have 3 columns"):
        get_default_features(source, target[:, 1:], source[:, 0])


def test_weight_that_may_be_a_column_index_is_rejected(rng):
    source = rng.random((9, 3))
    with pytest.raises(ValueError, match=r"source_weight=2 could be a column's index .* source\[:, 2\]"):
        read_sample(source, 2, "source")
    assert [read_sample(source, weight, "source").weight[0] for weight in (1, 2.0, 3)] == [1, 2, 3]


def test_overflowing_weight_sum_is_rejected():
    with pytest.raises(ValueError, match="target_weight must have a sum that float64 can hold"):
        read_sample([1, 2], [1e308, 1e308], "target")
