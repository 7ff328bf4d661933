"""Decimals, time zones, and the strings of HDF5 files."""

from datetime import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steelyard as sy
from steelyard.data.table import Table

HOURS = pd.date_range("2024-06-30", periods=48, freq="h")
ZONED_HOURS = HOURS.tz_localize("America/Los_Angeles")


@pytest.fixture(params=["pandas", "objects", "polars", "arrow", "parquet", "csv"])
def make_table(request, tmp_path_factory):
    """A function from a pandas frame to a table of each kind."""

    def convert_frame(frame):
        if request.param in ("parquet", "csv"):
            path = tmp_path_factory.mktemp("table") / f"rows.{request.param}"
            getattr(frame, f"to_{request.param}")(path, index=False)
            return sy.Dataset(path)
        converters = {
            "pandas": pd.DataFrame,
            "objects": lambda frame: frame.astype(object),
            "polars": pl.from_pandas,
            "arrow": pa.table,
        }
        return converters[request.param](frame)

    return convert_frame


def evaluate_expression(rows, text):
    return Table(rows, "rows").get_numbers(text)


def fit_reweighter(source, target):
    return sy.Reweighter(["t"], classifier=sy.HistogramClassifier(bins=2), n_replicas=0).fit(source, target)


def test_decimal_equals_its_literal(make_table):
    rows = make_table(pd.DataFrame({"p": [Decimal("0.34"), Decimal("0.35"), Decimal("0.36"), None], "n": 1}))
    np.testing.assert_array_equal(evaluate_expression(rows, "p <= 0.35"), [1, 1, 0, np.nan])
    np.testing.assert_array_equal(evaluate_expression(rows, "p"), [0.34, 0.35, 0.36, np.nan])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 27), st.integers(0, 30), st.randoms(use_true_random=False))
def test_decimal_becomes_the_nearest_float(digit_count, scale, random):
    decimals = [Decimal(random.randrange(-(10**digit_count), 10**digit_count)).scaleb(-scale) for _ in range(20)]
    rows = pa.table({"p": pa.array(decimals, pa.decimal128(38, scale))})
    assert evaluate_expression(rows, "p").tolist() == list(map(float, decimals))


@pytest.mark.parametrize(
    ("text", "expected_count"),
    [
        ("t < '2024-07-01'", 24),
        ("'2024-07-01 06:00' <= t < '2024-07-01 12:00'", 6),
        ("t < '2024-07-01T00:00Z'", 17),
        ("t < '2024-07-01T00:00-06:00'", 23),
        ("max(t, t + (t - t)) < '2024-07-01'", 24),
        ("where(n > 0, t, t) < '2024-07-01'", 24),
    ],
)
def test_literal_is_read_in_the_zone_of_its_column(make_table, text, expected_count):
    assert evaluate_expression(make_table(pd.DataFrame({"t": ZONED_HOURS, "n": 1})), text).sum() == expected_count


def test_lists_and_definitions_keep_their_zone(tmp_path):
    lists = pa.ListArray.from_arrays(range(49), pa.array(ZONED_HOURS))
    pq.write_table(pa.table({"t": lists}), tmp_path / "rows.parquet")
    rows = sy.Dataset(tmp_path / "rows.parquet", define={"first": "t[0]", "last": "max(t)"})
    for text in ("first < '2024-07-01'", "last < '2024-07-01'", "any(t < '2024-07-01')"):
        assert evaluate_expression(rows, text).sum() == 24


@pytest.mark.parametrize("text", ["zoned < naive", "zoned - naive", "naive < '2024-07-01T00:00Z'"])
def test_expression_cannot_mix_zoned_and_naive_times(make_table, text):
    with pytest.raises(ValueError, match="times that have a time zone with times that have none"):
        evaluate_expression(make_table(pd.DataFrame({"zoned": ZONED_HOURS, "naive": HOURS})), text)


def test_mixed_utc_offsets_require_a_literal_with_an_offset():
    rows = {"t": [datetime.fromisoformat(text) for text in ("2024-01-01T00:00+01:00", "2024-07-01T00:00+02:00")]}
    assert evaluate_expression(rows, "t < '2024-07-01T00:00+02:00'").tolist() == [1, 0]
    with pytest.raises(ValueError, match="several UTC offsets"):
        evaluate_expression(rows, "t < '2024-07-01'")


def test_column_cannot_mix_zoned_and_naive_times():
    with pytest.raises(TypeError, match="only some have a time zone"):
        evaluate_expression({"t": [HOURS[0], ZONED_HOURS[0]]}, "t")


def test_zone_in_one_sample_only_is_rejected(make_table):
    zoned, naive = (make_table(pd.DataFrame({"t": times})) for times in (ZONED_HOURS, HOURS))
    with pytest.raises(TypeError, match="target column 't' has no time zone"):
        fit_reweighter(zoned, naive)
    with pytest.raises(TypeError, match="source column 't' has no time zone"):
        fit_reweighter(naive, zoned)


def test_zone_in_one_dask_frame_only_is_rejected():
    zoned, naive = (dd.from_pandas(pd.DataFrame({"t": times}), npartitions=2) for times in (ZONED_HOURS, HOURS))
    with pytest.raises(TypeError, match="target column 't' has no time zone"):
        fit_reweighter(zoned, naive)


def test_zone_in_one_file_only_is_rejected(tmp_path):
    for name, times in {"a": ZONED_HOURS, "b": HOURS, "c": ZONED_HOURS.tz_convert("Asia/Tokyo")}.items():
        pd.DataFrame({"t": times}).to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet: column 't'"):
        evaluate_expression(sy.Dataset(tmp_path / "[ab].parquet"), "t")
    expected = [time.timestamp() for time in ZONED_HOURS] * 2
    assert evaluate_expression(sy.Dataset([tmp_path / "a.parquet", tmp_path / "c.parquet"]), "t").tolist() == expected


def test_new_rows_need_a_zone_exactly_if_training_had_one(tmp_path):
    zoned, naive = {"t": ZONED_HOURS}, {"t": HOURS}
    fit_reweighter(zoned, {"t": ZONED_HOURS[10:]}).save(tmp_path / "model")
    reweighter = sy.load(tmp_path / "model")
    assert reweighter.ratio({"t": ZONED_HOURS.tz_convert("Asia/Tokyo")}).tolist() == reweighter.ratio(zoned).tolist()
    with pytest.raises(TypeError, match="rows column 't' has no time zone"):
        reweighter.ratio(naive)
    with pytest.raises(TypeError, match="rows column 't' has a time zone"):
        fit_reweighter(naive, naive).ratio(zoned)


class Hdf5Dataset:
    """Like h5py's: HDF5 converts the values, and cannot convert fixed-length strings to objects."""

    def __init__(self, values):
        self._values, self.ndim = values, values.ndim

    def __len__(self):
        return len(self._values)

    def __array__(self, dtype=None, copy=None):
        if dtype not in (None, self._values.dtype):
            raise OSError("Can't synchronously read data (no appropriate function for conversion path)")
        return self._values


@pytest.mark.parametrize("dtype", [np.dtype("S8", metadata={"h5py_encoding": "utf-8"}), object])
@pytest.mark.parametrize("wrap", [np.asarray, Hdf5Dataset])
def test_byte_strings_are_text(dtype, wrap):
    table = Table({"city": wrap(np.array([b"Bern", "Zürich".encode(), b""], dtype))}, "rows")
    column = table.get_column("city")
    assert (column.values, column.codes.tolist()) == (("Bern", "Zürich"), [0, 1, -1])
    np.testing.assert_array_equal(table.get_numbers("city == 'Zürich'"), [0, 1, np.nan])
