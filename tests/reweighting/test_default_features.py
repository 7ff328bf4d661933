"""Which columns are features when none are listed, in Python and in cards."""

import numpy as np
import pandas as pd
import pytest

import steelyard as sy


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)

    def make_rows(scale):
        weights = {name: rng.uniform(0.9, 1.1, 3000) for name in ("gen", "pileup")}
        return pd.DataFrame({"pt": rng.gamma(2, scale, 3000), "eta": rng.normal(0, 1, 3000), **weights})

    return make_rows(20), make_rows(28)


@pytest.mark.parametrize(
    ("source_weight", "target_weight", "target_columns", "expected"),
    [
        ("gen * pileup * where(pt > 100, 1.05, 1.0)", None, ["pt", "eta"], ["pt", "eta"]),
        ("gen * pileup * pt / 40", "eta > -1", ["pt", "eta"], ["pt", "eta"]),
        ("gen * pileup * (pt > 5)", "pileup * gen * (pt > 5)", ["pt", "eta", "gen", "pileup"], ["pt", "eta"]),
        ("abs(gen)", "abs(gen)", ["pt", "eta", "gen", "pileup"], ["pt", "eta", "pileup"]),
        ("2 * gen", "gen", ["pt", "eta", "gen", "pileup"], ["pt", "eta", "pileup"]),
    ],
)
def test_weight_input_column_in_both_samples_is_feature(
    frames, tmp_path, source_weight, target_weight, target_columns, expected
):
    source, target = frames[0], frames[1][target_columns]
    weights = {"source_weight": source_weight, "target_weight": target_weight}
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(3), n_replicas=0).fit(source, target, **weights)
    assert list(fitted.model_.schema.names) == expected
    source.to_parquet(tmp_path / "mc.parquet")
    target.to_parquet(tmp_path / "data.parquet")
    files = {"source": tmp_path / "mc.parquet", "target": tmp_path / "data.parquet"}
    assert (
        sy.run_card(None, tmp_path / "out", classifier="logistic", replicas=0, **files, **weights).settings.x
        == expected
    )


def test_mean_of_weight_input_column_is_corrected(frames):
    source, target = (rows[["pt", "eta"]] for rows in frames)
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast"), n_replicas=0)
    fitted.fit(source, target, source_weight="where(pt > 100, 1.05, 1.0)")
    assert np.average(source.pt, weights=fitted.source_weights()) == pytest.approx(target.pt.mean(), rel=0.03)


def test_closure_checks_column_used_by_ratio(frames):
    source, target = frames[0][["pt", "gen"]], frames[1][["pt"]]
    report = sy.closure(source, target, ratio="gen * where(pt > 100, 1.05, 1.0)")
    assert (list(report.features), report.verdict) == (["pt"], "fail")


def test_event_id_columns_are_not_features(frames):
    source, target = (rows[["pt"]].assign(number=np.arange(3000)) for rows in frames)
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(3), event_id="number // 2").fit(source, target)
    assert fitted.model_.schema.names == ("pt",)
