import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from steelyard.data.table import Table
from steelyard.exceptions import OptionError
from steelyard.io.dataset import Dataset
from tests.io.helpers import read_batches


@pytest.mark.parametrize("name", ["a.parquet", "a.root", "a.csv"])
def test_cut_mask_covers_every_row(write, name):
    write(name, {"pt": [1.5, 2.5, 3.5], "zone": ["EB", "EE", "EB"], "event": [7, 8, 9], "flag": [0, 1, 1]})
    (batch,) = read_batches(Dataset(name, weight="pt * 2", cut="zone == 'EB'"), ["pt"], ["event"])
    assert batch.rows.to_pydict() == {"pt": [1.5, 3.5], "pt * 2": [3, 7]}
    assert (batch.entry_mask.tolist(), batch.keep_columns["event"].to_pylist()) == ([True, False, True], [7, 8, 9])
    assert (Dataset(name).read_columns([]).num_rows, Dataset(name, cut="flag").read_columns([]).num_rows) == (3, 2)
    assert Dataset(name, weight="2").read_columns([]).to_pydict() == {"2": [2, 2, 2]}
    for cut, message in (("pt * 2", "must be true or false"), ("pt < 0", "none of the 3 rows of .* passes the cut")):
        with pytest.raises(ValueError, match=message):
            Dataset(name, cut=cut).read_columns(["pt"])


def test_cut_is_independent_of_float_width(write):
    for width in ("f4", "f8"):
        write(f"{width}.parquet", {"wp": np.array([0.1, 0.5, -999.9], width)})
    assert Dataset("f?.parquet", cut="wp > 0.1").read_columns(["wp"]).to_pydict() == {"wp": [0.5, 0.5]}
    assert Dataset("f?.parquet", cut="wp != -999.9").read_columns([]).num_rows == 4


def test_null_fails_the_cut(write):
    write("a.parquet", {"trig": [True, None, True], "event": [2**53 + 1, 2**53 + 3, None]})
    assert read_batches(Dataset("a.parquet", cut="trig & (event % 2 == 1)"))[0].entry_mask.tolist() == [
        True,
        False,
        False,
    ]


def test_globs_are_sorted_and_duplicates_rejected(write):
    for name in ("b.csv", "a.csv", "[a].csv"):
        write(name, "")
    assert [path.name for path in Dataset(["?.csv", "[a].csv"]).paths] == ["a.csv", "b.csv", "[a].csv"]
    for files, message in (
        (["*.csv", "a.csv"], "twice"),
        ("*.root", "no file matches"),
        (".", "is not a Parquet file"),
        ([], "no file"),
    ):
        with pytest.raises(ValueError, match=message):
            Dataset(files)


def test_pickled_dataset_is_independent_of_working_directory(write, monkeypatch):
    dataset = Dataset(write("a.csv", "x,unused\n1,2\n3,oops\n"))
    monkeypatch.chdir("..")
    assert pickle.loads(pickle.dumps(dataset)).read_columns(["x"]).to_pydict() == {"x": [1, 3]}


@pytest.mark.parametrize("marker", ["none", "NA", "nan"])
@pytest.mark.parametrize("order", [1, -1])
def test_marker_only_file_takes_type_from_other_files(write, marker, order):
    files = [write("a.csv", f"tag,x\n{marker},{marker}\n"), write("b.csv", "tag,x\nloose,1\n")][::order]
    rows = Dataset(files).read_columns(["tag", "x", f"tag == '{marker}'"]).to_pydict()
    assert [values[::order] for values in rows.values()] == [[marker, "loose"], [None, 1], [True, False]]


def test_marker_only_block_takes_type_from_other_blocks(write):
    write("a.csv", "tag,x\n" + "none,none\n" * 50 + "loose,1\n" + "none,none\n" * 50)
    rows = Dataset("a.csv", batch_size=64).read_columns(["tag", "x"])
    assert (rows["tag"].to_pylist().count("none"), rows["x"].null_count) == (100, 100)


def test_marker_only_column_is_text_unless_used_as_numbers(write):
    dataset = Dataset(write("a.csv", "tag,era\nNA,7\n"))
    assert dataset.read_columns(["tag", "tag == 'NA'"]).to_pydict() == {"tag": ["NA"], "tag == 'NA'": [True]}
    assert dataset.read_columns(["tag > 0"]).to_pydict() == {"tag > 0": [None]}
    assert dataset.read_columns(["tag", "era"], is_text={"tag": False, "era": True}).to_pydict() == {
        "tag": [None],
        "era": ["7"],
    }


@pytest.mark.parametrize("other", ["b.csv", "b.parquet"])
def test_all_null_column_takes_type_from_other_files(write, other):
    write("a.parquet", {"tag": pa.array([None], pa.float64()), "flags": pa.nulls(1)})
    write(other, {"tag": ["loose"], "flags": [6]})
    rows = Dataset(["a.parquet", other]).read_columns(["tag", "tag == 'loose'", "flags & 4"])
    assert list(rows.to_pydict().values()) == [[None, "loose"], [None, True], [None, 4]]


def test_declared_text_type_applies_to_all_files(write):
    files = [write("a.csv", "era\n007\n"), write("b.parquet", {"era": ["2012B"]})]
    assert Dataset(files).read_columns(["era"]).to_pydict() == {"era": ["007", "2012B"]}


@pytest.mark.parametrize(
    "cells",
    [
        ["123456789012345678901", "123456789012345678902"],
        ["0x1F", "0x20"],
        ["12e3", "1234"],
        ["1234", "00ff"],
        ["7", "007"],
        ["1", "+4917"],
        ["NA", "n/a"],
        ["2024-01-31", "2024-02-01T10:00+01:00"],
    ],
)
def test_keep_column_is_text_if_any_file_has_text(write, cells):
    files = [write(f"{index}.csv", f"id,x\n{cell},1\n") for index, cell in enumerate(cells)]
    assert [batch.keep_columns["id"][0].as_py() for batch in read_batches(Dataset(files), ["x"], ["id"])] == cells


def test_event_ids_beyond_64_bits_stay_distinct(write):
    events = [str(2**70 + step) for step in range(3)]
    write("a.csv", "\n".join(["event", *events]))
    write("a.parquet", {"event": list(map(Decimal, events))})
    for name in ("a.csv", "a.parquet"):
        assert Table(Dataset(name), "source").get_identifiers("event").tolist() == events


def test_keep_column_preserves_numbers_and_markers(write):
    write("a.csv", f"event,x\n{2**63 + 1},-999\n5,0.5\nNA,?\n")
    (batch,) = read_batches(Dataset("a.csv", csv={"na": ["-999", "?"]}), ["x"], ["event", "x"])
    assert batch.keep_columns.to_pydict() == {"event": [2**63 + 1, 5, None], "x": [-999, 0.5, None]}
    assert batch.rows["x"].to_pylist() == [None, 0.5, None]


@pytest.mark.parametrize(
    ("name", "content", "csv"),
    [
        ("a.csv", "x\n-999.0\n1\n", {"na": "-999"}),
        ("a.csv", "x\n-9.99e2\n1\n", {"na": -999}),
        ("a.csv", "x\n-999,90\n1\n", {"na": "-999,9", "decimal": ","}),
        ("a.parquet", {"x": [-999, 1]}, {"na": "-999.0"}),
        ("a.root", {"x": np.array([-999.9, 1], np.float32)}, {"na": ["?", "-999.9"]}),
    ],
)
def test_numeric_marker_matches_by_value_in_every_format(write, name, content, csv):
    rows = Dataset(write(name, content), csv=csv).read_columns(["x", "x < 5"])
    assert rows.to_pydict() == {"x": [None, 1], "x < 5": [None, True]}


def test_times_of_different_units_are_concatenated(write):
    noon = datetime(2013, 1, 1, 12)
    columns = pa.array([noon], pa.timestamp("ms")), pa.array([noon], pa.timestamp("ns")), [date(2013, 1, 1)]
    for index, column in enumerate(columns):
        pq.write_table(pa.table({"t": column}), f"t{index}.parquet")
    write("t3.csv", "t\n2013-01-01 12:00:00\n")
    assert Dataset("t*").read_columns(["t"])["t"].to_pylist() == [noon, noon, datetime(2013, 1, 1), noon]
    assert Dataset("t*", cut="t > '2013-01-01T06'").read_columns([]).num_rows == 3


def test_zoned_times_concatenate_only_with_zoned_times(write):
    noon = datetime(2013, 1, 1, 12, tzinfo=UTC)
    write("t0.parquet", {"t": pa.array([noon], pa.timestamp("ns", "America/New_York"))})
    write("t1.csv", "t\n2013-01-01 13:00+01:00\n")
    assert Dataset("t*").read_columns(["t"])["t"].to_pylist() == [noon, noon]
    write("t2.csv", "t\n2013-01-01 12:00\n")
    with pytest.raises(ValueError, match=r"t2\.csv: column 't'.*give all its times a time zone, or none"):
        Dataset("t*").read_columns(["t"])


@pytest.mark.parametrize(
    ("csv", "message"),
    [
        ({"sep": ";"}, r"csv\['sep'\]: there is no such key; try header_line"),
        ({"encoding": "klingon"}, r"csv\['encoding'\]: there is no text encoding"),
        ({"header_line": 0}, "greater than 0"),
    ],
)
def test_invalid_csv_option_is_rejected(write, csv, message):
    with pytest.raises(ValueError, match=message):
        Dataset(write("a.csv", ""), csv=csv)


def test_pickled_option_error_formats_options_as_flags(write):
    with pytest.raises(OptionError) as raised:
        Dataset(write("a.csv", "x\n1\n?\n")).read_columns(["x"])
    error = pickle.loads(pickle.dumps(raised.value))
    assert "give csv={'na': '?'}" in str(error)
    assert "give <csv.na ?>" in error.format_message(lambda option: f"<{option.name} {option.value}>")


@pytest.mark.parametrize(
    ("name", "batch_size", "expected"), [("a.parquet", 8, [4, 4, 2]), ("a.root", 1, [1] * 10), ("a.csv", 16, [4, 4, 2])]
)
def test_batch_size_counts_values_or_bytes_of_text(write, name, batch_size, expected):
    write(name, {"x": range(10), "y": range(10)})
    batches = read_batches(Dataset(name, batch_size=batch_size), ["x", "y"])
    assert [batch.entry_count for batch in batches] == expected
