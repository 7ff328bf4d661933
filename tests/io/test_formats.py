import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

from steelyard.apply.outputs import check_outputs
from steelyard.io.dataset import Dataset
from tests.io.helpers import write_tables

ROWS = {
    "pt": [1.5, 2.5, 3.5],
    "event": [2**53 + 1, 2**63 + 1, 5],
    "ok": [True, False, True],
    "zone": ["EB", "EE", "EB"],
}
TABLE = pa.table(ROWS | {"event": pa.array(ROWS["event"], pa.uint64())})


def read_columns(*paths, columns=tuple(ROWS), **options):
    return Dataset(paths, **options).read_columns(columns).to_pydict()


def write_root(path, kind, name="Events", rows=3):
    arrays = {key: ak.from_arrow(TABLE[key].combine_chunks()) for key in ROWS} | {
        "jets": ak.Array([[1.0], [], [2.0, 3.0]])
    }
    arrays = {key: ak.drop_none(values)[:rows] for key, values in arrays.items()}
    with uproot.update(path) if path.exists() else uproot.recreate(path) as file:
        if kind == "RNTuple":
            file.mkrntuple(name, arrays)
        else:
            file.mktree(name, {key: values.type.content for key, values in arrays.items()}).extend(arrays)
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".root", ".csv", ".tsv.gz"])
@pytest.mark.parametrize("batches", [[TABLE[:2], TABLE[:0], TABLE[2:]], [TABLE[:0]]], ids=["rows", "empty"])
def test_every_format_round_trips(tmp_path, suffix, batches):
    write_tables(tmp_path / f"out{suffix}", *batches)
    expected = ROWS if len(batches[0]) else {name: [] for name in ROWS}
    assert read_columns(tmp_path / f"out{suffix}", batch_size=2 * len(ROWS)) == expected


@pytest.mark.parametrize("kind", ["TTree", "RNTuple"])
def test_root_tree_is_read_and_jagged_branch_rejected(tmp_path, kind):
    path = write_root(tmp_path / "a:b.root", kind)
    assert read_columns(path) == ROWS
    with pytest.raises(ValueError, match=r"a:b\.root: column 'jets' must hold one value per row"):
        read_columns(path, columns=["pt", "jets"])


def test_default_tree_is_events(tmp_path):
    path = write_root(write_root(tmp_path / "two.root", "TTree"), "TTree", "directory/Few", rows=1)
    assert read_columns(path, tree="directory/Few")["pt"] == [1.5]
    assert read_columns(path) == ROWS
    with pytest.raises(ValueError, match="no tree 'events'; choose with tree from: Events, directory/Few"):
        read_columns(path, tree="events")
    with pytest.raises(ValueError, match="several trees; choose with tree from: a, b"):
        read_columns(write_root(write_root(tmp_path / "other.root", "TTree", "a"), "TTree", "b"))


def test_files_may_differ_in_format_column_order_and_type(tmp_path):
    first = {"zone": pa.array(["EB"]).dictionary_encode(), "pt": pa.array([1.5], pa.float32()), "ok": [True]}
    pq.write_table(pa.table(first), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("OK;PT;Zone\n0;2;EE\n")
    rows = read_columns(tmp_path / "a.parquet", tmp_path / "b.csv", columns=["pt", "zone", "ok", "pt * 2"])
    assert rows == {"pt": [1.5, 2], "zone": ["EB", "EE"], "ok": [1, 0], "pt * 2": [3, 4]}
    (tmp_path / "c.csv").write_text("pt\nhigh\n")
    with pytest.raises(ValueError, match=r"c\.csv: column 'pt' looks numeric, but has 'high'"):
        read_columns(tmp_path / "c.csv", tmp_path / "a.parquet", columns=["pt"])
    pq.write_table(pa.table({"pt": ["high"]}), tmp_path / "d.parquet")
    with pytest.raises(ValueError, match=r"d\.parquet: column 'pt' holds string, and float in earlier"):
        read_columns(tmp_path / "a.parquet", tmp_path / "d.parquet", columns=["pt"])


@pytest.mark.parametrize(("unsigned", "signed"), [(2**63 + 1, 7), (7, -1)])
def test_signed_and_unsigned_integers_concatenate_exactly(tmp_path, unsigned, signed):
    pq.write_table(pa.table({"event": pa.array([unsigned], pa.uint64())}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text(f"event\n{signed}\n")
    assert read_columns(tmp_path / "b.csv", tmp_path / "a.parquet", columns=["event"]) == {"event": [signed, unsigned]}


@pytest.mark.parametrize(
    ("other", "column", "message"),
    [
        (-1, "event", r"b\.csv: column 'event' must become uint64.* -1 "),
        (0.5, "event", r"a\.parquet: column 'event' must become double"),
        (1, "event % 10", r"a\.parquet: .* integers of 2\^63 or more"),
    ],
)
def test_lossy_integer_cast_is_rejected(tmp_path, other, column, message):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text(f"event\n{other}\n")
    with pytest.raises(ValueError, match=message):
        read_columns(tmp_path / "a.parquet", tmp_path / "b.csv", columns=[column])


@pytest.mark.parametrize("suffix", [".parquet", ".root", ".csv.gz"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.6])
def test_truncated_file_error_names_the_path(tmp_path, suffix, fraction):
    path, table = tmp_path / f"short{suffix}", pa.table({"pt": np.sqrt(np.arange(9000.0))})
    write_tables(path, table)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"short{suffix}"):
        read_columns(path, columns=["pt"])


def test_parquet_checksum_mismatch_is_rejected(tmp_path):
    path, values = tmp_path / "damaged.parquet", np.arange(1000.0)
    pq.write_table(pa.table({"pt": values}), path, compression="none", use_dictionary=False, write_page_checksum=True)
    assert read_columns(path, columns=["pt"]) == {"pt": values.tolist()}
    path.write_bytes(path.read_bytes().replace(values[500].tobytes(), values[501].tobytes()))
    with pytest.raises(ValueError, match=r"damaged\.parquet: .*checksum"):
        read_columns(path, columns=["pt"])


def test_input_is_protected_through_links(tmp_path):
    (tmp_path / "in.csv").touch()
    (tmp_path / "soft.csv").symlink_to("in.csv")
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "in.csv")
    for name in ("in.csv", "soft.csv", "hard.csv"):
        with pytest.raises(ValueError, match="is an input"):
            check_outputs([tmp_path / name], [tmp_path / "in.csv"], overwrite=True)
