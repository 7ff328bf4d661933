"""Spectators that only one sample has."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import steelyard as sy
from steelyard.diagnostics import plots

SPECTATORS = ["run", "era", "gen_x"]


@pytest.fixture
def samples(rng):
    """Return samples that differ by a shift of x, and by an excess at y = 3 in run 7 of the target."""
    source = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["x", "y"])
    source["gen_x"] = source["x"] + rng.normal(0, 0.1, 3000)
    target = pd.DataFrame({"x": rng.normal(0.3, 1, 3000), "y": rng.normal(size=3000), "run": np.arange(3000) % 10})
    target.loc[target["run"] == 7, "y"] = rng.normal(3, 0.05, 300)
    target["era"] = np.where(target["run"] < 4, "A", "B")
    return source, target


def test_spectators_are_shown_but_not_tested(samples):
    source, target = samples
    report = sy.closure(source, target, ratio="exp(0.3 * x)", spectators=SPECTATORS)
    expected = sy.closure(source, target, ratio="exp(0.3 * x)", features=["x", "y"])
    assert [text for text in report.findings if "spectator" not in text and "run" not in text] == [
        text for text in expected.findings if "too little weight" not in text
    ]
    condition = report.differences[0].concentration.condition
    assert (condition.name, condition.low, condition.high) == ("run", 7, 7)

    assert report.features["era"].histograms["target"].values() == pytest.approx([1200, 1800])
    assert not report.features["era"].histograms["after"].sums.any()
    histogram, weight = report.features["gen_x"].histograms["after"], np.exp(0.3 * source["x"])
    sums, _ = np.histogram(source["gen_x"], histogram.edges, weights=3000 * weight / weight.sum())
    assert histogram.values() == pytest.approx(sums, abs=3)  # NumPy's last bin includes its upper edge

    for name, role in (("run", "target"), ("era", "target"), ("gen_x", "source")):
        assert report.to_dict()["features"][name]["only_in"] == role
        assert report.to_frame(categories=True).loc[name, ["verdict", "ks"]].fillna(-1).tolist() == ["pass", -1]
        assert f"{name} ({role} only)" in str(report)
        ax, _ = plots.overlay(report, name, Figure().subplots())
        assert {label.partition(",")[0] for label in ax.get_legend_handles_labels()[1]} == {role}


def test_misspelled_names_are_reported(samples):
    source, target = samples
    with pytest.raises(ValueError, match="neither sample has the spectator 'rnu'; the target has 'run'"):
        sy.closure(source, target, features="x", spectators="rnu")
    report = sy.closure(source.assign(Run=1), target, features="x", spectators="run")
    assert [finding.level for finding in report.graded_findings if "'Run'" in finding.text] == ["warn"]


def test_subsampled_report_counts_every_row(samples):
    frames = [dd.from_pandas(rows, npartitions=1) for rows in samples]
    fitted = sy.Reweighter("x", classifier=sy.HistogramClassifier(3), subsample_size=500, n_replicas=0).fit(*samples)
    report = fitted.report(*frames, spectators=SPECTATORS)
    assert report.features["run"].histograms["target"].values() == pytest.approx(np.full(10, 300))


def test_card_needs_a_spectator_in_every_file_of_one_sample(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in zip(("mc", "data"), samples, strict=True):
        rows.to_parquet(f"{name}.parquet")
    monkeypatch.setattr(sy.ClosureReport, "to_html", lambda report, path: path.touch())  # the plots take seconds
    options = {"target": "data.parquet", "spectators": SPECTATORS, "classifier": "histogram", "subsample_size": 500}
    run = sy.run_card(None, "out", source="mc.parquet", **options)
    assert run.settings.x == ["x", "y"]
    assert run.report.features["run"].histograms["target"].values() == pytest.approx(np.full(10, 300))
    assert sy.run_report("out/model.steelyard", "check", card="out/card.yml").features["gen_x"].only_in == "source"
    with pytest.raises(ValueError, match=r"mc\.parquet has no column 'run', which data\.parquet has"):
        sy.run_closure("out/card.yml", "partial", source=["mc.parquet", "data.parquet"])
