"""`apply` on each muon of files shaped like NanoAOD, against a script of uproot, Awkward and XGBoost."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot

import steelyard as sy
from bench.machine import THREADS
from bench.reference.peers import fit_xgboost
from steelyard.data.schema import Feature, Schema
from steelyard.demos import nanoaod
from steelyard.model.converters import convert_classifier
from steelyard.model.nodes import Factor, RatioSpec
from steelyard.model.predict import RatioModel

FEATURES = ["Muon_pt", "abs(Muon_eta)", "PV_npvs", "Muon_pfRelIso04_all", "Muon_sip3d"]
BRANCHES = ["Muon_pt", "Muon_eta", "PV_npvs", "Muon_pfRelIso04_all", "Muon_sip3d", "Muon_looseId", "genWeight"]
CUT = "Muon_looseId && Muon_pt > 20"
EVENTS_PER_BASKET = 50_000


def select_muons(events):
    """Return the features of the muons that pass the cut, and the mask of those muons."""
    passed = ak.to_numpy(ak.flatten(events.Muon_looseId & (events.Muon_pt > 20)))
    pileup = np.repeat(ak.to_numpy(events.PV_npvs), ak.to_numpy(ak.num(events.Muon_pt)))
    pt, eta, isolation, sip3d = (
        ak.to_numpy(ak.flatten(events[f"Muon_{name}"])) for name in ("pt", "eta", "pfRelIso04_all", "sip3d")
    )
    return np.stack([x[passed] for x in (pt, np.abs(eta), pileup, isolation, sip3d)], 1, dtype=np.float32), passed


def write_events(path, n_events, *, real):
    """Write one basket of Drell-Yan events repeatedly, up to `n_events`."""
    events = nanoaod.generate_events(
        "dy", min(n_events, EVENTS_PER_BASKET), np.random.default_rng(int(real)), real=real
    )
    nanoaod.write_file(path, (events[: n_events - first] for first in range(0, n_events, len(events))))
    return path


@pytest.fixture
def models(tmp_path):
    """A reweighter that holds the XGBoost baseline's trees, and that baseline's booster."""
    paths = [write_events(tmp_path / f"train_{real}.root", EVENTS_PER_BASKET, real=real) for real in (False, True)]
    source, target = (select_muons(uproot.concatenate({path: "Events"}))[0] for path in paths)
    (classifier,) = (cell.cell_contents for cell in fit_xgboost(source, target).__closure__)
    stages, specs = {"joint": convert_classifier(classifier, source)}, {"conditional": RatioSpec((Factor("joint"),))}
    booster = classifier.get_booster()[: classifier.best_iteration + 1]
    booster.set_param("nthread", THREADS)
    return sy.Reweighter.from_model(RatioModel(Schema(tuple(map(Feature, FEATURES))), stages, specs, n_z=3)), booster


def apply_with_uproot(booster, path, output):
    """Run the baseline: in batches, on every core, and with the writer's slow options off."""
    schema = pa.schema({"ratio": pa.float64(), "weight": pa.float64(), "Muon_ratio": pa.list_(pa.float64())})
    with (
        pq.ParquetWriter(output, schema, compression="none", use_dictionary=False, write_statistics=False) as writer,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        for events in uproot.iterate({path: "Events"}, BRANCHES, step_size=1 << 18, decompression_executor=pool):
            rows, passed = select_muons(events)
            ratio = np.ones(len(passed))
            ratio[passed] = np.exp(booster.inplace_predict(rows, predict_type="margin"), dtype=float)
            ratios = ak.unflatten(ratio, ak.num(events.Muon_pt))
            product = ak.to_numpy(ak.prod(ratios, axis=1))
            lists = ak.to_arrow(ratios, list_to32=True, extensionarray=False)
            writer.write_table(pa.table([product, product * ak.to_numpy(events.genWeight), lists], schema=schema))


def test_apply_per_object(compare_timings, scale_rows, models, tmp_path):
    (reweighter, booster), n = models, scale_rows(10_000_000)
    path, outputs = (
        write_events(tmp_path / "dy.root", n, real=False),
        [tmp_path / "steelyard.parquet", tmp_path / "baseline.parquet"],
    )
    dataset = partial(sy.Dataset, path, objects="Muon", weight="genWeight", cut=CUT)
    calls = {
        "steelyard": lambda: reweighter.apply(dataset(), outputs[0], kind="conditional", overwrite=True),
        "uproot, Awkward and XGBoost": partial(apply_with_uproot, booster, path, outputs[1]),
    }
    compare_timings(
        f"`apply` per muon: XGBoost, {booster.num_boosted_rounds()} trees of depth 6", n, calls, min_speedup=2, rounds=2
    )
    actual, expected = (pq.read_table(output, columns=["weight"])["weight"] for output in outputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    for written in (path, *outputs):  # pytest retains its last few temporary directories
        written.unlink()
