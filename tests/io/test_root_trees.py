"""Which tree each ROOT file of a dataset gives, and how an RNTuple's clusters become batches."""

from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot

import steelyard as sy
from steelyard.io.dataset import Dataset

EVENTS = {"x": np.array([0.5, -1.0, 2.0]), "w": np.array([1.0, 2.0, 3.0]), "Muon_pt": ak.Array([[1.0, 2.0], [], [3.0]])}


def write_trees(path, *, method="mktree", **trees):
    with uproot.recreate(path) as file:
        for name, columns in trees.items():
            getattr(file, method)(name, columns)
    return path


@pytest.fixture(params=["mktree", "mkrntuple"])
def skims(request, tmp_path, monkeypatch):
    """An empty skim, and a file with events. Their sums of weights total 40."""
    monkeypatch.chdir(tmp_path)
    metadata = {"Runs": {"genEventSumw": np.array([30.0])}, "LuminosityBlocks": {"run": np.array([1])}}
    return [
        write_trees("empty.root", method=request.param, **metadata),
        write_trees("full.root", method=request.param, Events=EVENTS, Runs={"genEventSumw": np.array([4.0, 6.0])}),
    ]


def fit_reweighter(rng, column):
    samples = ({column: rng.normal(mean, 2, 400)} for mean in (0, 1))
    return sy.Reweighter(classifier=sy.HistogramClassifier(4)).fit(*samples)


@pytest.mark.parametrize("tree", [None, "Events"])
def test_empty_skim_adds_sum_of_weights_and_no_rows(rng, skims, tree):
    dataset = Dataset(skims, tree=tree, weight="w", scale=80, sum_of_weights="Runs/genEventSumw", cut="x > 0")
    assert (dataset.n_rows, dataset.names) == (3, Dataset("full.root").names)
    reweighter = fit_reweighter(rng, "x")
    expected = reweighter.weights({"x": np.array([0.5, 2.0])}, np.array([1.0, 3.0]) * 80 / 40)
    np.testing.assert_allclose(reweighter.weights(dataset), expected)


@pytest.mark.parametrize(("column", "objects"), [("x", None), ("Muon_pt", "Muon")])
def test_empty_skim_gets_empty_friend_with_same_branches(rng, skims, column, objects):
    fit_reweighter(rng, column).apply(skims, "out/{stem}.root", keep="w", objects=objects)
    empty, full = (uproot.open(Path("out", name))["weights"] for name in skims)
    assert (empty.num_entries, full.num_entries, empty.typenames()) == (0, 3, full.typenames())


def test_dataset_of_empty_skims_needs_no_columns(rng, skims):
    empty = Dataset("empty.root", weight="2 * w", cut="any(Muon_pt > 1)", sum_of_weights="Runs/genEventSumw")
    assert sy.Dataset("empty.root", tree="Runs").read_columns(["genEventSumw"]).to_pydict() == {"genEventSumw": [30]}
    reweighter = fit_reweighter(rng, "x")
    np.testing.assert_array_equal(reweighter.ratio([empty, Dataset("full.root")]), reweighter.ratio({"x": EVENTS["x"]}))
    reweighter.apply(empty, "weights.parquet")
    assert pq.read_table("weights.parquet", columns=["weight"]).num_rows == 0


def test_different_tree_names_require_separate_datasets(rng, tmp_path):
    paths = [write_trees(tmp_path / f"{tree}.root", **{tree: EVENTS}) for tree in ("nominal", "JES_up")]
    reweighter = fit_reweighter(rng, "x")
    with pytest.raises(ValueError, match=r"nominal\.root has 'nominal' and .*JES_up\.root has 'JES_up'"):
        reweighter.ratio(Dataset(paths))
    assert len(reweighter.ratio([Dataset(path) for path in paths])) == 6


@pytest.mark.parametrize("cluster_sizes", [[100], [3] * 20, [16, 16], [1, 50, 2, 2, 33, 7]])
def test_each_rntuple_cluster_is_decoded_once(tmp_path, monkeypatch, rng, cluster_sizes):
    counts = rng.poisson(2, sum(cluster_sizes))
    events = ak.Array(
        {"n": counts, "pt": ak.unflatten(rng.normal(size=counts.sum()), counts), "tag": counts.astype(str)}
    )
    first, *others = ak.unflatten(events, cluster_sizes)
    with uproot.recreate(tmp_path / "a.root") as file:
        ntuple = file.mkrntuple("Events", first)
        for cluster in others:
            ntuple.extend(cluster)
    reader_class = uproot.models.RNTuple.Model_ROOT_3a3a_RNTuple
    read_cluster_range, decoded = reader_class.read_cluster_range, []

    def record_range(self, column, start, stop, **options):
        decoded.extend((column, cluster) for cluster in range(start, stop))
        return read_cluster_range(self, column, start, stop, **options)

    monkeypatch.setattr(reader_class, "read_cluster_range", record_range)
    dataset = Dataset(tmp_path / "a.root", batch_size=3 * 16)
    batches = [batch for batch, _ in dataset.files[0].read_batches(["n", "pt", "tag"])]
    assert len(decoded) == len(set(decoded)) > 0
    assert max(map(len, batches)) <= 16
    assert [row for batch in batches for row in batch.to_pylist()] == events.tolist()
    np.testing.assert_allclose(dataset.read_columns(["sum(pt)"])["sum(pt)"], ak.sum(events.pt, axis=1), atol=1e-12)
