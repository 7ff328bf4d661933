"""Columns within records and arrays, and ROOT files."""

from pathlib import Path
from unittest.mock import Mock

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

from steelyard.io.dataset import Dataset

RECORDS = ak.Array(
    [
        {"met": {"pt": 1.0, "cov": {"xx": 7}}, "muons": [{"pt": 2.0, "q": 1}, {"pt": 3.0, "q": -1}], "pt": 9.0},
        {"met": {"pt": 4.0, "cov": {"xx": 8}}, "muons": [], "pt": 10.0},
    ]
)


def read_columns(files, *columns, **options):
    return [column.to_pylist() for column in Dataset(files, **options).read_columns(columns).columns[: len(columns)]]


@pytest.mark.parametrize("writer", ["RNTuple", "Arrow", "Awkward"])
def test_record_members_are_columns(tmp_path, writer):
    path = tmp_path / ("a.root" if writer == "RNTuple" else "a.parquet")
    if writer == "RNTuple":
        with uproot.recreate(path) as file:
            file.mkrntuple("Events", RECORDS)
    elif writer == "Arrow":
        pq.write_table(pa.Table.from_pylist(RECORDS.tolist()), path)
    else:
        ak.to_parquet(RECORDS, path)
    assert sorted(Dataset(path).names) == ["met.cov.xx", "met.pt", "muons.pt", "muons.q", "pt"]
    assert read_columns(path, "pt", "met.pt", "met.cov.xx", "muons.q[1]") == [[9, 10], [1, 4], [7, 8], [-1, None]]
    assert read_columns(path, "muons.q * met.pt", objects="muons") == [[1, -1]]


def test_rntuple_may_have_optional_fields_and_variants(tmp_path):
    with uproot.recreate(tmp_path / "a.root") as file:
        file.mkrntuple("Events", ak.Array({"n": [1, None], "tags": [["a", "b"], []], "either": [1.5, "b"]}))
    assert read_columns(tmp_path / "a.root", "n", "tags[1] == 'b'") == [[1, None], [True, None]]
    with pytest.raises(ValueError, match="'either' must hold numbers, times or text"):
        read_columns(tmp_path / "a.root", "either")


def test_null_record_has_null_members(tmp_path):
    pq.write_table(pa.table({"met": [{"pt": 1.0}, None], "jets": [None, [{"pt": 2.0}, None]]}), tmp_path / "a.parquet")
    assert read_columns(tmp_path / "a.parquet", "met.pt", "len(jets.pt)") == [[1, None], [0, 2]]
    assert read_columns(tmp_path / "a.parquet", "jets.pt", objects="jets") == [[2, None]]


@pytest.mark.parametrize("name", ["a.root", "a.parquet"])
@pytest.mark.parametrize("n_rows", [2, 0])
def test_fixed_size_and_jagged_arrays_round_trip(write, name, n_rows):
    fixed = pa.array([[1.0, 2.0], [3.0, 4.0]], pa.list_(pa.float32(), 2))
    write(name, pa.table({"p": fixed, "ok": [[], [True, False]]})[:n_rows])
    assert read_columns(name, "p[1]", "sum(p)", "sum(ok)") == [values[:n_rows] for values in ([2, 4], [3, 7], [0, 1])]


def test_matrix_branch_is_indexed_twice(tmp_path):
    with uproot.recreate(tmp_path / "a.root") as file:
        file.mktree("t", {"cov": ("f8", (2, 3))}).extend({"cov": np.arange(12.0).reshape(2, 2, 3)})
    assert read_columns(tmp_path / "a.root", "cov[1][2]") == [[5, 11]]


@pytest.mark.parametrize(
    ("name", "tree", "column", "key", "members"),
    [
        ("uproot-leaflist.root", "tree", "leaflist.y", "leaflist", ["y"]),
        ("uproot-issue-513.root", "TrkAnaNeg/trkana", "evtinfo.eventid", "evtinfo.", ["eventid"]),
        ("uproot-issue-513.root", "TrkAnaNeg/trkana", "demcmid._time", "demcmid/_time", []),
        ("uproot-issue-513.root", "TrkAnaNeg/trkana", "demcxit/_time", "demcxit/_time", []),
        ("uproot-issue-513.root", "TrkAnaNeg/trkana", "_otime", "demc/_otime", []),
        (
            "uproot-issue-513.root",
            "TrkAnaNeg/trkana",
            "demc._opos.fCoordinates.fY",
            "demc/_opos",
            ["fCoordinates", "fY"],
        ),
        ("uproot-issue-513.root", "TrkAnaNeg/trkana", "crvinfo._x", "crvinfo/crvinfo._x", []),
        ("records-rntuple.root", "ntuple", "four_v_LVs.pt", "four_v_LVs", ["pt"]),
        ("muons-rntuple.root", "Events", "Muon_eta", "Muon_eta", []),
        ("nano_tt_v12.root", "Events", "Muon_tightId", "Muon_tightId", []),
    ],
)
def test_real_branches_match_uproot(shared, name, tree, column, key, members):
    path = shared / "data" / "root-files" / name
    expected = uproot.open(path)[tree][key].array()
    expected = expected[tuple(members)] if members else expected
    assert read_columns(path, column, tree=tree, objects=column if expected.ndim > 1 else None) == [
        ak.ravel(expected).tolist()
    ]


def test_reshuffled_tree_has_friend_hint(shared, write):
    assert "ResetBit" in Dataset(shared / "data" / "cms-mutau" / "TTbarSkim.root").files[0].friend_hint
    assert Dataset(write("a.root", {"x": [1]})).files[0].friend_hint is None


def test_grid_attempt_suffix_is_ignored(write):
    Path(write("x.pool.root", {"x": [1]})).rename("x.pool.root.1")
    assert (read_columns("x.pool.root.1", "x"), Dataset("*.root*").file_infos[0].stem) == ([[1]], "x.pool")


def test_root_file_is_cached_until_modified(write, monkeypatch):
    name = write("a.root", {"x": [1.0, 2.0]})
    monkeypatch.setattr(uproot, "open", open_spy := Mock(wraps=uproot.open))
    assert read_columns(name, "x") == read_columns(name, "x") == [[1, 2]]
    assert open_spy.call_count == 1
    assert read_columns(write("a.root", {"x": [3.0, 4.0, 5.0]}), "x") == [[3, 4, 5]]


def test_missing_column_error_lists_only_similar_names_of_wide_file(shared):
    with pytest.raises(ValueError, match=r"did you mean 'Muon_pt'\?\); it has 1,\d{3}, such as: Muon_pt, .{,80}$"):
        read_columns(shared / "data" / "root-files" / "nano_dy.root", "Muon_Pt2[0]")
