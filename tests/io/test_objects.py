"""Datasets whose rows are objects."""

import awkward as ak
import numpy as np
import pytest
import uproot
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.data.table import Table
from steelyard.demos import nanoaod
from steelyard.io.dataset import Dataset
from tests.io.helpers import read_batches

EVENTS = {
    "Muon_pt": [[30.0, 10.0], [], [50.0], [5.0, 25.0, 45.0]],
    "Jet_pt": [[1.0], [2.0], [], [3.0, 4.0]],
    "met": [10.0, 20.0, 25.0, 5.0],
}


@pytest.fixture(params=["a.root", "a.parquet"])
def events(request, write):
    return write(request.param, EVENTS)


def test_selected_objects_are_rows_with_event_columns(events, write):
    files = [events, write("b.parquet", EVENTS)]
    table = Table(Dataset(files, objects="Muon", cut="Muon_pt > 20 && met < 25", batch_size=6), "rows")
    assert table.get_numbers("Muon_pt").tolist() == [30, 25, 45] * 2
    assert table.get_numbers("met + sum(Jet_pt)").tolist() == [11, 12, 12] * 2
    assert table.get_numbers("Muon_pt - max(Muon_pt)").tolist() == [0, -20, 0] * 2
    assert np.unique(table.event_ids, return_inverse=True)[1].tolist() == [0, 1, 1, 2, 3, 3]


def test_batch_tracks_every_event_and_object(events):
    dataset = Dataset(events, objects="Muon", cut="met != 25", weight="met", batch_size=3 * len(EVENTS))
    first, last = read_batches(dataset, keep=["Jet_pt"])
    assert (first.object_offsets.tolist(), first.entry_mask.tolist()) == ([0, 2, 2, 3], [True, True, False])
    assert (first.row_indices.tolist(), first.entry_columns["met"].to_pylist()) == ([0, 1], [10, 20, 25])
    assert (first.row_numbers.tolist(), last.row_numbers.tolist()) == ([0, 0], [3, 3, 3])
    assert first.keep_columns["Jet_pt"].to_pylist() == EVENTS["Jet_pt"][:3]


@pytest.mark.parametrize("objects", ["Good", "Good_pt", "Muon_pt[Muon_pt > 20]"])
def test_objects_accepts_collection_column_or_expression(events, objects):
    dataset = Dataset(events, objects=objects, define={"Good_pt": "Muon_pt[Muon_pt > 20]"}, batch_size=3)
    assert dataset.read_columns(["Good_pt"])["Good_pt"].to_pylist() == [30, 50, 25, 45]


@pytest.mark.parametrize(
    ("options", "column", "message"),
    [
        ({}, "Muon_pt", r"'Muon_pt' must hold one value per row.*x\[0\].*objects"),
        ({"cut": "Muon_pt > 20"}, "met", r"use any\(...\) or all\(...\), or make each object a row"),
        ({"objects": "Muon"}, "Jet_pt", "'Jet_pt' holds lists of other objects than Muon"),
        ({"objects": "Muon", "cut": "Jet_pt > 1"}, "met", "'Jet_pt > 1' holds lists of other objects"),
        ({"objects": "Muons"}, "met", "objects='Muons' names no jagged columns .* collections are: Muon, Jet"),
        ({"objects": "met"}, "met", "objects='met' must name columns with a list"),
    ],
)
def test_mismatched_lists_are_rejected(events, options, column, message):
    with pytest.raises(ValueError, match=message):
        Dataset(events, **options).read_columns([column])


def test_muon_fit_recovers_true_ratio_from_files_and_jagged_arrays(tmp_path):
    options = {"weight": "genWeight", "sum_of_weights": "Runs/genEventSumw", "objects": "Muon"}
    scales = nanoaod.write(tmp_path, 10_000)
    simulation = [Dataset(tmp_path / f"{name}_*.root", scale=scale, **options) for name, scale in scales.items()]
    pull = "(log(Muon_pfRelIso04_all * Muon_pt / 2) - 0.02 * (PV_npvs - 30))"
    features = [pull, f"{pull} * abs(Muon_eta)", f"{pull} * log(Muon_pt)", "Muon_eta**2", "(Muon_sip3d * Muon_eta)**2"]
    reweighter = sy.Reweighter(features, classifier=LogisticRegression())
    reweighter.fit(simulation, Dataset(tmp_path / "data_*.root", objects="Muon"))

    def read_events(pattern):
        return uproot.concatenate(dict.fromkeys(sorted(tmp_path.glob(pattern)), "Events"))

    data, signal = read_events("data_*.root"), read_events("ttbar_*.root")
    n_events = sum(np.count_nonzero(read_events(f"{name}_*.root").nMuon) for name in [*scales, "data"])
    assert reweighter.fit_summary_.n_events == n_events
    assert reweighter.source_weights().sum() == pytest.approx(ak.sum(data.nMuon), rel=0.03)
    ratio, exact = reweighter.ratio(signal), np.log(nanoaod.exact_ratio(signal))
    assert ak.num(ratio).tolist() == signal.nMuon.tolist()
    assert ak.std(np.log(ratio) - exact) < 0.3 * ak.std(exact)
    assert ak.flatten(ratio).tolist() == reweighter.ratio(simulation[1]).tolist()

    drell_yan = read_events("dy_*.root")
    in_memory = reweighter.fit(drell_yan, data, source_weight="genWeight").ratio(signal)
    from_files = reweighter.fit(simulation[0], Dataset(tmp_path / "data_*.root", objects="Muon")).ratio(signal)
    np.testing.assert_allclose(ak.flatten(in_memory), ak.flatten(from_files), rtol=1e-6)
