"""Parquet directories and Hive partitions, against what `pyarrow.dataset` reads."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from steelyard.io.dataset import Dataset
from steelyard.io.locations import find_files


def read_columns(files, *columns, **options):
    dataset = Dataset(files, **options)
    return dataset.read_columns(columns or dataset.names).to_pydict()


def write_part(path, *values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": values}), Path(path).absolute())


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pa.table({"x": [1.0, 2.0, 3.0], "year": [2016, 2017, None], "era": ["7", "B C", "7"]})
    pq.write_to_dataset(rows, "table", ["year", "era"], basename_template="part-{i}.parquet")
    return rows


def test_partition_keys_are_columns(table, write):
    write("table/_SUCCESS", "")
    write("table/_temporary/part-9.parquet", "")
    assert list(read_columns("table").items()) == list(table.to_pydict().items())
    assert Dataset("table").file_infos[0].stem == "year=2016_era=7_part-0"
    assert read_columns("table", "year", cut="era == '7'") == {"year": [2016, None]}


def test_parent_partition_keys_are_columns_only_by_name():
    """Otherwise the default features of one year against another would include the year."""
    assert Dataset("table/*/*/*.parquet").names == ("x",)
    assert read_columns("table/*/*/*.parquet", "x", cut="year > 2016") == {"x": [2]}
    assert read_columns("table/year=2017") == {"x": [2], "era": ["B C"]}
    assert read_columns(["table/year=2016", "table/year=2017"], "year") == {"year": [2016, 2017]}
    assert read_columns("table/year=__HIVE_DEFAULT_PARTITION__", "x", "year") == {"x": [3], "year": [None]}


def test_partition_keys_hold_floats_and_64_bit_integers():
    write_part("scan/mass=1.5/run=12345678901/a.parquet", 1.0)
    write_part("scan/mass=2/run=7/a.parquet", 2.0)
    assert read_columns("scan") == {"x": [1, 2], "mass": [1.5, 2], "run": [12345678901, 7]}


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("seed", range(10))
def test_random_directory_matches_pyarrow(seed):
    rng = np.random.default_rng(seed)
    write_part("t[1]/year=1/era=a/first.parquet", -1.0)
    for index in range(8):
        year = rng.choice(["year=1", "year=20", "year=__HIVE_DEFAULT_PARTITION__", "unkeyed"])
        era = rng.choice(["era=a", "era=b%2Fc", "era=a/nested", "_hidden", ".hidden"])
        name = rng.choice(["part", "part.parquet", "part.c000", "part.parquet.gzip", "_part", ".part.crc"])
        directory = Path("t[1]", year, era, str(index))
        if rng.random() < 0.3:
            directory.parent.mkdir(parents=True, exist_ok=True)
            write_part(f"linked/{index}/{name}", float(index))
            directory.symlink_to(Path(f"linked/{index}").absolute())
        else:
            write_part(directory / name, float(index))
    expected = ds.dataset("t[1]", partitioning="hive").to_table().sort_by("x")
    assert pa.table(read_columns("t[1]")).sort_by("x").to_pydict() == expected.to_pydict()


def test_parts_without_suffix_have_distinct_stems():
    write_part("trino/day=1/20240101_0001", 1.0)
    write_part("trino/day=1/20240101_0002", 2.0)
    assert [info.stem for info in find_files("trino")] == ["day=1_20240101_0001", "day=1_20240101_0002"]


def test_non_parquet_file_in_directory_is_rejected(write):
    write("table/year=2018/more.csv", "x\n4\n")
    with pytest.raises(ValueError, match=r"more\.csv is not a Parquet file; select the files with a glob"):
        Dataset("table")


@pytest.mark.parametrize("files", ["lake", "lake/t", "lake/t/data/year=1", "lake/t/**/*.parquet"])
@pytest.mark.parametrize(
    ("log", "table_format"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_table_with_transaction_log_is_rejected(write, files, log, table_format):
    write_part("lake/t/data/year=1/current.parquet", 1.0)
    write_part("lake/t/data/year=1/overwritten.parquet", 2.0)
    write(f"lake/t/{log}", "{}")
    with pytest.raises(ValueError, match=f"{table_format}.*overwritten rows"):
        Dataset(files)
    assert read_columns(["lake/t/data/year=1/current.parquet"]) == {"x": [1]}


@pytest.mark.parametrize("files", ["..", ".", "era=7", "../year=201*", "../*/*/*.parquet", ["../year=2017", "era=7"]])
def test_inputs_are_independent_of_working_directory(monkeypatch, tmp_path, files):
    def describe_files(infos):
        return [(info.location, info.partition, info.parent_partition, info.stem) for info in infos]

    monkeypatch.chdir("table/year=2016")
    infos = find_files(files)
    expected = describe_files(infos)
    monkeypatch.chdir(tmp_path)
    assert describe_files(find_files(infos.inputs)) == expected
