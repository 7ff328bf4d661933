"""`Dataset(friend_files=...)`. The reference is one file that has all the columns."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

import steelyard as sy
from steelyard.cli.main import main
from tests.io.helpers import read_batches


def read_column(dataset, name):
    return dataset.read_columns([name])[name].to_pylist()


def make_reweighter(features, **options):
    return sy.Reweighter(features, classifier=sy.HistogramClassifier(3), n_replicas=0, **options)


@pytest.mark.parametrize(
    ("suffix", "friend_suffix"), [("root", "root"), ("parquet", "csv"), ("csv", "root"), ("root", "parquet")]
)
def test_friend_columns_serve_as_weight_cut_feature_and_keep(suffix, friend_suffix, write, rng):
    columns = {"event": np.arange(300), "x": rng.normal(size=300)}
    friend_columns = {"event": np.arange(300), "y": rng.normal(size=300), "sw": rng.normal(1, 1, 300)}
    friend = write(f"sw.{friend_suffix}", friend_columns)
    options = {"weight": "sw", "cut": "x + y > 0", "sum_of_weights": "sw", "batch_size": 330}
    joined = sy.Dataset(write(f"a.{suffix}", columns), friend_files=friend, **options)
    merged = sy.Dataset(write("merged.parquet", columns | friend_columns), **options)
    for names in (["y"], ["x * y", "event"]):
        np.testing.assert_allclose(joined.read_columns(names), merged.read_columns(names), rtol=1e-12)
    batches = read_batches(joined, keep=["event", "y"])
    assert len(batches) > 2
    kept = pa.concat_tables(batch.keep_columns for batch in batches)
    np.testing.assert_array_equal(kept["y"], friend_columns["y"])


def test_own_outputs_are_friends_with_objects(write, rng):
    pt = [rng.gamma(2, 20, count).tolist() for count in rng.poisson(2, 200)]
    write("mc_1.root", {"Muon_pt": pt[:120], "weight": np.full(120, 2.0)})
    write("mc_2.root", {"Muon_pt": pt[120:], "weight": np.full(80, 3.0)})
    muons = sy.Dataset("mc_?.root", name="DY", objects="Muon", weight="weight", batch_size=100)
    fitted = make_reweighter("Muon_pt").fit(muons, {"Muon_pt": rng.gamma(2, 25, 400)})
    fitted.apply(muons, "friends/{dataset}/{stem}.root")
    joined = muons.replace_options(friend_files="friends/{dataset}/{stem}.root", weight="main.weight")
    np.testing.assert_allclose(read_column(joined, "Muon_weight"), fitted.weights(muons))
    with pytest.raises(ValueError, match=r"'weight' differs .* write main\.weight or friend\.weight"):
        read_column(joined, "weight")
    with pytest.raises(ValueError, match="is an input"):
        fitted.apply(joined, "friends/{dataset}/{stem}.root", overwrite=True)


@pytest.fixture
def numbered_files(write):
    for number in (1, 10, 2):
        write(f"mc_{number}.parquet", {"x": [number]})
        write(f"sw/mc_{number}_sw.parquet", {"y": [number]})
        write(f"other/{number}.parquet", {"y": [-number]})


@pytest.mark.usefixtures("numbered_files")
@pytest.mark.parametrize(
    "friend_files",
    ["sw/*.parquet", "sw", Path("sw/{stem}_sw.parquet"), [f"sw/mc_{number}_sw.parquet" for number in (1, 10, 2)]],
)
def test_files_are_paired_by_name(friend_files):
    assert read_column(sy.Dataset("mc_*.parquet", friend_files=friend_files), "y") == [1, 10, 2]


@pytest.mark.usefixtures("numbered_files")
def test_several_friends_have_numbered_prefixes():
    dataset = sy.Dataset("mc_*.parquet", friend_files=["sw/*.parquet", "other/*.parquet"])
    assert read_column(dataset, "friend.y - friend2.y") == [2, 20, 4]


@pytest.mark.usefixtures("numbered_files")
@pytest.mark.parametrize(
    ("friend_files", "message"),
    [
        ("sw/mc_1*.parquet", "of 'mc_1': expected 3, got 2"),
        ([f"other/{number}.parquet" for number in (1, 2, 10)], r"other/2\.parquet by position, but with other/10"),
        ("sw/{stem}.parquet", r"no file matches sw/mc_1\.parquet"),
        ("mc_*.parquet", "its own friend"),
    ],
)
def test_wrong_pairing_is_an_error(friend_files, message):
    with pytest.raises(ValueError, match=message):
        read_column(sy.Dataset("mc_*.parquet", friend_files=friend_files), "x")


@pytest.mark.parametrize("row_count", [0, 49, 51])
@pytest.mark.parametrize("suffixes", [("parquet", "root"), ("csv", "parquet"), ("parquet", "csv")])
def test_row_counts_must_match(suffixes, row_count, write):
    path = write(f"a.{suffixes[0]}", {"x": np.arange(50.0)})
    friend = write(f"b.{suffixes[1]}", {"y": np.arange(float(row_count))})
    with pytest.raises(ValueError, match=f"{path}: the file has 50 rows, and its friend {friend} has {row_count};"):
        read_column(sy.Dataset(path, friend_files=friend, batch_size=20), "y")


def test_other_row_order_is_detected_from_event_numbers(write):
    write("a.root", {"eventNumber": [1, 2, 3]})
    write("b.root", {"eventNumber": [1, 3, 2], "sw": [0.1, 0.3, 0.2]})
    with pytest.raises(ValueError, match="same rows in the same order"):
        read_column(sy.Dataset("a.root", friend_files="b.root"), "sw")


def test_friend_tree_in_the_same_file(tmp_path):
    path = tmp_path / "a.root"
    with uproot.recreate(path) as file:
        for tree, branch, values in (("Events", "x", [1, 2]), ("splot", "sw", [3, 5]), ("Runs", "sumw", [4])):
            file.mktree(tree, {branch: float}).extend({branch: np.array(values, float)})
    dataset = sy.Dataset(path, friend_files=path, friend_tree="splot", weight="sw", sum_of_weights="Runs/sumw")
    assert sy.histograms(dataset, features=["x"], bins=[0, 1.5, 3])["x"].values().tolist() == [0.75, 1.25]


def test_cards_and_flags(write, rng):
    x, sweights = rng.normal(size=(2, 500)), rng.uniform(0, 1, 500)
    write("run/mc.parquet", {"x": x[0]})
    write("run/data.parquet", {"x": x[1]})
    write("run/data_sw.root", {"sw": sweights})
    card = "source: mc.parquet\ntarget: {files: data.parquet, friend_files: '{stem}_sw.root', weight: sw}\n"
    write("run/card.yml", card + "classifier: histogram\nreplicas: 0")
    sy.run_card("run/card.yml", "out")
    target = sy.Dataset("run/data.parquet", friend_files="run/data_sw.root", weight="sw")
    flags = (
        "--source run/mc.parquet --target run/data.parquet --target-friend-files run/data_sw.root --target-weight sw"
    )
    assert main(["closure", *flags.split(), "-o", "flags"]) == 0
    assert "friend files: 'run/data_sw.root'" in Path("flags/report.json").read_text()
    for report in (
        sy.run_closure("out/card.yml", "a"),
        sy.run_closure(None, "b", source="run/mc.parquet", target=target),
    ):
        assert report.yields.target.before == pytest.approx(sweights.sum())
    flags = "out/model.steelyard run/data.parquet --friend-files run/data_sw.root --keep sw -o applied.parquet"
    assert main(["apply", *flags.split()]) == 0
    np.testing.assert_array_equal(pq.read_table("applied.parquet")["sw"], sweights)


def test_modified_friend_invalidates_checkpoint(write, rng):
    for number in (1, 2):
        write(f"a{number}.parquet", {"x": rng.normal(size=50)})
    write("a1_sw.parquet", {"sw": np.ones(50)})
    write("a2_sw.parquet", {"sw": np.full(50, np.nan)})
    dataset = sy.Dataset("a?.parquet", friend_files="{stem}_sw.parquet", weight="sw")
    fitted = make_reweighter("x").fit(sy.Dataset("a1.parquet"), sy.Dataset("a2.parquet"))
    with pytest.raises(ValueError, match="must be finite"):
        fitted.apply(dataset, "out/{stem}.parquet", n_jobs=1)
    before = pq.read_table("out/a1.parquet")["weight"].to_numpy()
    for number in (1, 2):
        write(f"a{number}_sw.parquet", {"sw": np.full(50, 2.0)})
    fitted.apply(dataset, "out/{stem}.parquet", overwrite=True)
    np.testing.assert_allclose(pq.read_table("out/a1.parquet")["weight"], 2 * before)
