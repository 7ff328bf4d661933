"""Rows that are the objects of events, four to an event, with an outcome that they share."""

import awkward as ak
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import steelyard as sy

N_EVENTS = 400


def make_events(seed, shift=0.0):
    rng = np.random.default_rng(seed)
    pt = ak.unflatten(rng.normal(shift, size=4 * N_EVENTS), np.full(N_EVENTS, 4))
    return ak.Array({"Muon_pt": pt, "y": rng.normal(size=N_EVENTS)})


def make_logistic_reweighter():
    return sy.Reweighter(["Muon_pt"], classifier=LogisticRegression(), n_jobs=1)


SOURCE, MARGINS = make_events(0), sy.Margins({"Muon_pt": 0.1})
targets = pytest.mark.parametrize("target", [make_events(1, 0.1), MARGINS], ids=["rows", "exact"])


@targets
def test_stderr_is_clustered_by_event(target, tmp_path):
    ak.to_parquet(SOURCE, tmp_path / "source.parquet")
    for source in (SOURCE, sy.Dataset(tmp_path / "source.parquet", objects="Muon")):
        estimate = sy.estimate_mean(source, target, "y", reweighter=make_logistic_reweighter())
        assert estimate.stderr == pytest.approx(N_EVENTS**-0.5, rel=0.15)


@targets
def test_outcome_accepts_event_or_object_values(target):
    outcomes = "y", SOURCE.y, SOURCE.y + 0 * SOURCE.Muon_pt
    named, *from_arrays = (sy.estimate_mean(SOURCE, target, y, reweighter=make_logistic_reweighter()) for y in outcomes)
    assert [estimate.value for estimate in from_arrays] == pytest.approx([named.value] * 2)


def test_jagged_source_matches_exact_target():
    reweighter = sy.Reweighter().fit(SOURCE, MARGINS)
    weights = reweighter.weights(SOURCE)
    assert ak.sum(weights * SOURCE.Muon_pt) / ak.sum(weights) == pytest.approx(0.1)
    assert reweighter.fit_summary_.n_events == N_EVENTS
    assert reweighter.report(SOURCE, MARGINS).verdict == "pass"
