"""Event weights from object factors: an event-level factor is applied once, and the report checks the result."""

import awkward as ak
import numpy as np
import pytest
from numpy.testing import assert_allclose

import steelyard as sy

EVENT_COUNT = 8_000


def write_events(path, seed, *, pileup=28, multiplicity=None, pt_scale=10.0, common_pt_fraction=0.0):
    """Events of two muons, or of a Poisson number with the mean `multiplicity`."""
    rng = np.random.default_rng(seed)
    counts = np.full(EVENT_COUNT, 2) if multiplicity is None else rng.poisson(multiplicity, EVENT_COUNT)
    pt = rng.gamma(4, pt_scale, counts.sum())
    pt += common_pt_fraction * (np.repeat(rng.gamma(4, pt_scale, EVENT_COUNT), counts) - pt)
    columns = {"Muon_pt": ak.unflatten(pt, counts), "Muon_iso": ak.unflatten(rng.random(counts.sum()), counts)}
    events = ak.Array(columns | {"PV_npvs": rng.poisson(pileup, EVENT_COUNT), "w": rng.uniform(1, 2, EVENT_COUNT)})
    ak.to_parquet(events, path)
    return events


def run_fit(**options):
    defaults = {"source_weight": "w", "objects": "Muon", "classifier": "fast", "replicas": 2, "write_replicas": True}
    return sy.run_card(None, "out", source="mc.parquet", target="data.parquet", **defaults | options)


def apply_model(run, **options):
    run.reweighter.apply("mc.parquet", "applied.parquet", kind=run.settings.effective_kind, overwrite=True, **options)
    return ak.from_parquet("applied.parquet")


def find_texts(report, level, text):
    return [finding.text for finding in report.graded_findings if finding.level == level and text in finding.text]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("multiplicity", [None, 1.5])
@pytest.mark.parametrize(
    "options",
    [
        {"z": ["PV_npvs"], "x": ["Muon_pt"], "kind": "joint", "stage2": {"temperatures": [2]}},
        {"z": ["PV_npvs"], "x": ["Muon_pt"], "kind": "marginal"},
        {"x": ["PV_npvs"]},
    ],
    ids=["joint", "marginal", "one stage"],
)
def test_event_level_factor_is_applied_once(options, multiplicity):
    events = write_events("mc.parquet", 0, multiplicity=multiplicity)
    write_events("data.parquet", 1, pileup=32, multiplicity=multiplicity)
    run = run_fit(**options)
    written = ak.from_parquet("out/weights.parquet")
    for output in (written, apply_model(run, replicas=True)):
        for name in (name for name in output.fields if name.startswith("weight")):
            assert ak.sum(output[name]) == pytest.approx(ak.sum(events.w), rel=0.03), name
            assert np.average(events.PV_npvs, weights=output[name]) == pytest.approx(32, abs=0.4), name

    has_muon, summary = ak.num(events.Muon_pt) > 0, run.report.event_weights
    assert summary.yield_ratio == pytest.approx(ak.sum(written.weight[has_muon]) / ak.sum(events.w[has_muon]))
    assert summary.ess == pytest.approx(sy.summarize(written.weight[has_muon].to_numpy()).ess)
    assert summary.features["PV_npvs"].after.ks < 0.03 < 0.2 < summary.features["PV_npvs"].before.ks
    assert run.report.verdict == "pass"
    assert "event weights" in str(run.report)


def test_multiplicity_is_an_event_level_factor():
    events = write_events("mc.parquet", 0, multiplicity=4)
    data = write_events("data.parquet", 1, multiplicity=4.8, pt_scale=10.5)
    run = run_fit(z=["len(Muon_pt)"], x=["Muon_pt"], kind="joint")
    assert find_texts(run.report, "note", "Events with no object")
    counts, data_counts = ak.num(events.Muon_pt), ak.num(data.Muon_pt)
    for weights in (ak.from_parquet("out/weights.parquet").weight, apply_model(run).weight):
        assert ak.sum(weights) == pytest.approx(ak.sum(events.w), rel=0.03)
        assert_allclose(weights[counts == 0], events.w[counts == 0])
        mean_count = np.average(counts[counts > 0], weights=weights[counts > 0])
        assert mean_count == pytest.approx(ak.mean(data_counts[data_counts > 0]), abs=0.15)


@pytest.mark.parametrize(
    ("options", "event_level"),
    [
        ({"z": ["Muon_pt", "PV_npvs"], "x": ["Muon_iso"], "kind": "joint"}, "PV_npvs"),
        ({"z": ["Muon_pt"], "x": ["Muon_iso", "PV_npvs"], "kind": "conditional"}, "PV_npvs"),
        ({"x": ["Muon_pt", "len(Muon_pt)"]}, r"len\(Muon_pt\)"),
    ],
)
def test_inseparable_factor_gives_no_event_weight(options, event_level):
    write_events("mc.parquet", 0, multiplicity=2), write_events("data.parquet", 1, pileup=32, multiplicity=2)
    message = rf"(?s)no event weight can be written.*z=\['{event_level}'\] and x=\['Muon_pt'"
    with pytest.raises(ValueError, match=message):
        run_fit(**options)
    run = run_fit(**options, object_combination="none", replicas=0)
    assert ak.from_parquet("out/weights.parquet").fields == apply_model(run).fields == ["Muon_ratio", "Muon_weight"]
    with pytest.raises(ValueError, match=message):
        apply_model(run, object_combination="product")


def test_awkward_report_notes_inseparable_factor():
    source, target = write_events("mc.parquet", 0), write_events("data.parquet", 1, pileup=32)
    fitted = sy.Reweighter(["Muon_pt", "PV_npvs"], classifier=sy.RatioClassifier("fast")).fit(source, target)
    report = fitted.report(source, target)
    assert report.event_weights is None
    assert find_texts(report, "note", "z=['PV_npvs'] and x=['Muon_pt']")


def test_conditional_ratio_preserves_event_level_z():
    events = write_events("mc.parquet", 0)
    write_events("data.parquet", 1, pileup=32, pt_scale=11)
    run = run_fit(z=["Muon_iso", "PV_npvs"], x=["Muon_pt"], kind="conditional")
    applied = apply_model(run)
    assert_allclose(applied.ratio, ak.prod(applied.Muon_ratio, axis=1))
    assert np.average(events.PV_npvs, weights=applied.weight) == pytest.approx(28, abs=0.3)
    assert (run.report.event_weights.reference, run.report.verdict) == ("source", "pass")


def test_correlated_objects_fail_event_yield_check():
    (
        write_events("mc.parquet", 0, common_pt_fraction=0.95),
        write_events("data.parquet", 1, pt_scale=12, common_pt_fraction=0.95),
    )
    report = run_fit(x=["Muon_pt"]).report
    assert report.features["Muon_pt"].after.ks < 0.02
    assert report.event_weights.yield_ratio > 1.1
    assert find_texts(report, "fail", "times the yield of their priors")
    assert report.to_dict()["event_weights"]["yield_ratio"] == report.event_weights.yield_ratio


def test_event_level_model_changes_yield_once():
    write_events("mc.parquet", 0), write_events("data.parquet", 1, pileup=32)
    run = run_fit(x=["PV_npvs"], normalize="target", object_combination="product")
    for output in (ak.from_parquet("out/weights.parquet"), apply_model(run)):
        assert ak.sum(output.weight) == pytest.approx(EVENT_COUNT)


def test_fake_factor_with_event_level_feature_gets_a_note():
    write_events("mc.parquet", 0, multiplicity=1), write_events("data.parquet", 1, multiplicity=0.2)
    run = run_fit(x=["Muon_pt", "PV_npvs"], normalize="target", object_combination="fake_factor")
    assert find_texts(run.report, "note", "event-level 'PV_npvs'")


def test_transfer_factor_requires_object_combination():
    events = write_events("mc.parquet", 0, multiplicity=1)
    write_events("data.parquet", 1, multiplicity=0.19)
    options = {"x": ["Muon_iso"], "normalize": "target", "source_weight": None, "classifier": "histogram"}
    options |= {"stage2": {"parameters": {"bins": 1}}}
    with pytest.raises(ValueError, match=r"needs a rule.*object_combination='fake_factor'"):
        run_fit(**options)
    run = run_fit(**options, object_combination="fake_factor")
    factor, counts = run.transfer_factor[0], ak.num(events.Muon_pt).to_numpy()
    assert factor == pytest.approx(0.19, abs=0.02)
    expected = np.where(counts == 0, 0, -((-factor) ** counts))
    assert_allclose(ak.from_parquet("out/weights.parquet").weight, expected, rtol=0.01)
    assert_allclose(apply_model(run).weight, expected)
    assert_allclose(apply_model(run, object_combination="product").weight, factor**counts)
    with pytest.raises(ValueError, match="must be one of"):
        apply_model(run, object_combination="sum")


@pytest.mark.parametrize("has_objects", [True, False])
def test_template_variances_are_summed_by_event(rng, has_objects):
    source, target = (np.repeat(rng.normal(shift, 1, 500), 4) + rng.normal(0, 1e-6, 2_000) for shift in (0, 0.2))
    if has_objects:
        rows, target_rows = ({"x": ak.unflatten(values, 4)} for values in (source, target))
    else:
        rows, target_rows = (
            {"x": x, "event": np.arange(2_000) // 4 + first} for x, first in [(source, 0), (target, 500)]
        )
    fitted = sy.Reweighter(["x"], classifier=sy.HistogramClassifier(3), event_id=None if has_objects else "event")
    weights = np.asarray(np.ravel(fitted.fit(rows, target_rows).weights(rows)))
    expected = np.bincount(source[::4] >= 0, weights.reshape(-1, 4).sum(axis=1) ** 2)
    assert_allclose(fitted.templates(rows, "x", [-9, 0, 9]).squares, expected)
