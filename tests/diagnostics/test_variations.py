"""The variations in a report, and the report of one variation."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.figure import Figure

import steelyard as sy
from steelyard.diagnostics import plots
from tests.reweighting.wrong_shifts import scale_shifts

ROW_COUNT = 4_000
TILTS = {
    "tilt_up": sy.Variation(target_weight="exp(0.02 * x)"),
    "tilt_down": sy.Variation(target_weight="exp(-0.02 * x)"),
}


def generate_samples(seed=0):
    rng = np.random.default_rng(seed)
    return [{"z": rng.normal(size=ROW_COUNT), "x": rng.normal(mean, size=ROW_COUNT)} for mean in (0, 0.2)]


def fit_histogram(source, target, variations=TILTS):
    reweighter = sy.Reweighter(["z", "x"], classifier=sy.HistogramClassifier([1, 20]), n_replicas=0)
    return reweighter.fit(source, target, variations=variations)


def list_variation_problems(report):
    return [finding.level for finding in report.graded_findings if "as the target does" in finding.text]


@pytest.fixture(scope="module")
def samples():
    return generate_samples()


@pytest.fixture(scope="module")
def reweighter(samples):
    return fit_histogram(*samples)


@pytest.fixture(scope="module")
def report(reweighter, samples):
    return reweighter.report(*samples)


def test_effect_matches_the_weights(reweighter, samples, report):
    source = samples[0]
    nominal, varied = (reweighter.weights(source, variation=name) for name in (None, "tilt_up"))
    effect = report.variations["tilt_up"]
    assert report.verdict == "pass"
    assert effect.rms_change == pytest.approx(np.average((varied / nominal - 1) ** 2, weights=nominal) ** 0.5, rel=1e-3)
    edges = report.features["x"].histograms["after"].edges
    nominal_sums, varied_sums = (np.histogram(source["x"], edges, weights=weight)[0] for weight in (nominal, varied))
    assert effect.profiles["x"][1:-2][5:-5] == pytest.approx((varied_sums / nominal_sums)[5:-5], rel=1e-4)


@pytest.mark.parametrize(("scale", "level"), [(0.0, "fail"), (0.65, "warn"), (2.0, "fail"), (-1.0, "fail")])
def test_wrong_shift_changes_the_verdict(samples, monkeypatch, scale, level):
    scale_shifts(monkeypatch, scale)
    report = fit_histogram(*samples).report(*samples)
    assert report.verdict == level
    assert "'tilt_up' (residual" in report.findings[0]
    [row] = [line for line in str(report).splitlines() if line.startswith("tilt_down")]
    assert row.split()[-2:] == ["x", level]


def test_change_below_the_noise_or_of_yield_alone_is_no_problem(samples):
    variations = {"other": sy.Variation(target=generate_samples(1)[1]), "scaled": sy.Variation(target_weight=1.1)}
    report = fit_histogram(*samples, variations).report(*samples)
    assert report.verdict == "pass"
    assert any("too small to test the closure of variation 'other':" in text for text in report.findings)


def test_coarse_stage1_fails_only_the_kinds_that_use_it():
    # A single bin cannot represent a change in z. That leaves a residual in x too, which is correlated with z.
    samples = [{"z": rows["z"], "x": rows["x"] + rows["z"]} for rows in generate_samples()]
    stage1, stage2 = sy.HistogramClassifier(1), sy.HistogramClassifier([8, 8])
    reweighter = sy.ConditionalReweighter("z", "x", stage1=stage1, stage2=stage2, n_replicas=0)
    reweighter.fit(*samples, variations={"tilt": sy.Variation(target_weight="exp(0.02 * z)")})
    problems = {
        kind: list_variation_problems(reweighter.report(*samples, kind=kind)) for kind in ("marginal", "conditional")
    }
    assert problems == {"marginal": ["fail"], "conditional": []}
    assert list_variation_problems(reweighter.marginal_model().report(*samples)) == ["fail"]


def test_loaded_model_keeps_the_closure(reweighter, samples, report, tmp_path):
    reweighter.save(tmp_path / "model")
    loaded_report = sy.load(tmp_path / "model").report(*samples)
    assert loaded_report.to_dict()["variations"] == report.to_dict()["variations"]


def test_outputs_have_each_variation(report, tmp_path):
    report.to_json(tmp_path / "report.json")
    content = json.loads((tmp_path / "report.json").read_text())["variations"]
    assert content["tilt_up"]["closure"]["x"]["residual"] == report.variations["tilt_up"].closure["x"].residual
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "tilt_down" in page
    assert 'alt="Change of the weights under each variation"' in page
    ax = plots.plot_variation(report, "tilt", ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_legend_handles_labels()[1]) == ("x", ["tilt_up", "tilt_down"])
    with pytest.raises(ValueError, match=r"variations, .*'tilt_up'.*, got 'tlit'"):
        plots.plot_variation(report, "tlit")


def test_report_without_variations_does_not_mention_them(samples):
    report = fit_histogram(*samples, None).report(*samples)
    assert "variations" not in report.to_dict()
    assert "variation" not in str(report)


@pytest.mark.parametrize("nominal_weight", [None, "exp(0.01 * x)"])
def test_report_of_a_variation_multiplies_the_out_of_fold_ratio(samples, tmp_path, nominal_weight):
    source, target = samples
    weight = "exp(0.3 * x)"
    pq.write_table(pa.table(target), tmp_path / "target.parquet")
    dataset = sy.Dataset(tmp_path / "target.parquet", weight=nominal_weight)
    reweighter = fit_histogram(source, dataset, {"tilt": sy.Variation(target_weight=weight)})
    report = reweighter.report(source, dataset, variation="tilt")
    assert (report.basis, report.record["Variation"]) == ("out-of-fold", "tilt")
    assert report.features["x"].after.ks < 0.02
    assert report.yields.target.before == pytest.approx(np.exp(0.3 * target["x"]).sum())
    assert reweighter.report(source, target, target_weight=weight).verdict == "fail"

    expected = reweighter.source_weights() * reweighter.weights(source, variation="tilt") / reweighter.weights(source)
    assert report.ess == pytest.approx(expected.sum() ** 2 / np.sum(expected**2), rel=1e-5)
    assert report.yields.source.after == pytest.approx(expected.sum(), rel=1e-5)
    with pytest.raises(ValueError, match=r"'tilt'.*got 'tlit'"):
        reweighter.report(source, target, variation="tlit")


def test_exact_variation_is_not_tested():
    source = {"group": ["a"] * 60 + ["b"] * 40}
    nominal, varied = (sy.Margins({"group": {"a": count, "b": 50}}) for count in (50, 75))
    reweighter = sy.Reweighter().fit(source, nominal, variations={"census": sy.Variation(target=varied)})
    report = reweighter.report(source, varied, variation="census")
    effect = report.variations["census"]
    assert (effect.rms_change, effect.target_yield_change) == pytest.approx((0.2, 0.25))
    assert report.features["group"].after.ks == pytest.approx(0, abs=1e-6)
    assert not effect.closure
    assert any("solved exactly" in text for text in report.findings)
