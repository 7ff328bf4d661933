from dataclasses import replace
from inspect import signature
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.tree import DecisionTreeClassifier

import steelyard as sy
from steelyard.diagnostics import builder, plots
from steelyard.exceptions import ExtrapolationWarning

FAST_OPTIONS = {"n_folds": 2, "n_jobs": 1}


def make_one_stage(classifier=None, **options):
    return sy.Reweighter(classifier=classifier or sy.HistogramClassifier(bins=8), **FAST_OPTIONS, **options)


def make_two_stage(classifier, **options):
    return sy.ConditionalReweighter("z", "x", stage1=classifier, stage2=classifier, **FAST_OPTIONS, **options)


def make_sample(rng, n, z_mean, x_offset):
    z = rng.normal(z_mean, size=n)
    x = rng.normal(0.5 * z + x_offset)
    return {"z": z, "x": x, "s": x + rng.normal(size=n), "w": rng.uniform(0.5, 1.5, n)}


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    source, target = make_sample(rng, 5000, 0, 0), make_sample(rng, 5000, 0.4, 0.4)
    reweighter = make_two_stage(LogisticRegression(), n_replicas=3).fit(source, target, source_weight="w")
    return reweighter, source, target, reweighter.report(source, target, source_weight="w", spectators="s")


def test_training_rows_get_out_of_fold_ratios_in_any_table_type(fitted):
    reweighter, source, target, report = fitted
    assert (report.verdict, report.basis) == ("pass", "out-of-fold")
    assert any("out of fold" in finding for finding in report.findings)
    assert report.ess == pytest.approx(sy.summarize(source["w"] * reweighter.source_ratio(kind="joint")).ess)
    assert reweighter.report(pd.DataFrame(source), target, source_weight=source["w"]).ess == report.ess


def test_new_rows_get_deployed_ratios(fitted, rng):
    reweighter, _, target, _ = fitted
    independent = make_sample(rng, 2000, 0, 0)
    report = reweighter.report(independent, target, source_weight="w")
    assert report.basis == "new rows"
    assert report.ess == pytest.approx(sy.summarize(reweighter.weights(independent, "w", kind="joint")).ess)


def test_loaded_model_reports_in_sample_basis(fitted, tmp_path):
    reweighter, source, target, _ = fitted
    reweighter.save(tmp_path / "model.steelyard")
    report = sy.load(tmp_path / "model.steelyard").report(source, target, source_weight="w")
    assert report.basis == "in-sample"
    assert any("in-sample" in finding for finding in report.findings)


def test_stage1_closes_z_and_stage2_closes_x(fitted):
    report = fitted[3]
    z, x, spectator = (report.features[name] for name in "zxs")
    assert z.before.ks > 0.1 > 0.03 > max(z.stage1.ks, z.after.ks)
    assert x.before.ks > x.stage1.ks > 0.1 > 0.03 > x.after.ks
    assert spectator.before.ks > 0.1 > 0.035 > spectator.after.ks
    assert len(report.slices) == 4
    assert report.spectra[0].drift == pytest.approx(1, abs=0.1)


def test_replica_band_matches_numpy_and_is_plotted(fitted):
    reweighter, source, _, report = fitted
    feature, weights = report.features["x"], reweighter.replica_ratios(source, kind="joint").T * source["w"]
    edges = feature.histograms["after"].edges
    shapes = [np.histogram(source["x"], edges, weights=weight)[0] * 5000 / weight.sum() for weight in weights]
    np.testing.assert_allclose(feature.band[1:-2], np.std(shapes, axis=0, ddof=1), rtol=1e-6)
    assert "replicas" in plots.overlay(report, "x", Figure().subplots())[0].get_legend_handles_labels()[1]


def test_each_kind_is_tested_on_its_variables(fitted):
    reweighter, source, target, _ = fitted
    reweighter = reweighter.with_stages("conditional", name="flat", stage2=sy.StageOptions(temperature=4))
    marginal, conditional, custom = (
        reweighter.report(source, target, source_weight="w", **options)
        for options in ({"kind": "marginal"}, {"kind": "conditional"}, {"kind": "flat"})
    )
    assert (list(marginal.features), marginal.verdict) == (["z"], "pass")
    product = source["w"] * reweighter.source_ratio(kind="conditional") * reweighter.source_ratio(kind="marginal")
    assert conditional.ess == pytest.approx(sy.summarize(product).ess, rel=0.03)  # z is matched by a new fit
    assert custom.features["z"].after.ks < 0.03 < 0.08 < custom.features["x"].after.ks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "source_weight is required"),
        ({"source_weight": 1, "kind": "custom"}, "kind must be one of"),
        ({"source_weight": 1, "judge_as": "both"}, "judge_as must be one of"),
        ({"source_weight": 1, "spectator": "s"}, "unexpected keyword argument 'spectator'"),
    ],
)
def test_invalid_option_raises_descriptive_error(fitted, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted[0].report(*fitted[1:3], **options)


def test_weight_removed_by_cap_is_reported(rng):
    source, target = rng.normal(size=3000), rng.normal(1, size=3000)
    reweighter = make_one_stage(LogisticRegression(), max_ratio=2).fit(source, target)
    report = reweighter.report(source, target)
    assert vars(report.weights.cap) == pytest.approx(vars(reweighter.capped_["joint"]), rel=1e-12)
    assert any(f.level == "warn" and "The cap of 2 " in f.text for f in report.graded_findings)


def test_region_of_zero_net_weight_is_reported(rng):
    source, target = rng.random((2, 10_000))
    sign = np.where((source > 0.9) & (rng.random(10_000) < 0.5), -1, 1)
    reweighter = make_one_stage().fit({"x": source}, {"x": target}, source_weight=sign)
    report = reweighter.report({"x": source}, {"x": target}, source_weight=sign)
    assert np.isfinite(reweighter.source_ratio()).all()
    assert any("net weight is zero or less where 'x' is from 0." in finding for finding in report.findings)
    assert report.regions[0].low == pytest.approx(0.9, abs=0.02)


def test_unequal_sizes_of_one_distribution_show_no_shift(rng):
    source, target = rng.normal(size=(50_000, 2)), rng.normal(size=(1000, 2))
    report = make_one_stage(LogisticRegression()).fit(source, target).report(source, target)
    assert report.verdict == "pass"
    assert any("no significant shift" in finding for finding in report.findings)


@pytest.mark.parametrize("shift", [0, 1])
def test_probabilities_of_zero_and_one_give_finite_ratios_and_a_finding(rng, shift):
    source, target = rng.normal(size=1500), rng.normal(shift, size=1500)
    reweighter = make_one_stage(DecisionTreeClassifier()).fit(source, target)
    report = reweighter.report(source, target)
    assert np.isfinite(reweighter.ratio(source)).all()
    assert report.verdict != "pass"
    assert any("probabilit" in finding for finding in report.findings)


@pytest.mark.parametrize("wide", ["z", "x"])
@pytest.mark.parametrize(
    "make", [make_one_stage, lambda: make_two_stage(sy.HistogramClassifier(bins=4))], ids=["one", "two"]
)
def test_disjoint_half_of_target_is_uncovered(rng, make, wide):
    source, target = ({"z": rng.random(4000), "x": rng.random(4000)} for _ in range(2))
    target[wide] *= 2
    report = make().fit(source, target).report(source, target)
    assert report.verdict == "fail"
    assert report.uncovered == pytest.approx(0.5, abs=0.03)
    assert (report.regions[0].low, report.regions[0].high) == pytest.approx((1, 2), abs=0.02)
    assert f"'{wide}' is from" in report.findings[0]
    if report.spectra:
        assert any("drift c(z)" in finding for finding in report.findings) == (wide == "x")


def test_column_that_separates_the_samples_is_reported(rng):
    source = {"x": rng.normal(size=2000), "run": np.ones(2000)}
    target = {"x": rng.normal(size=2000), "run": rng.integers(190_000, 200_000, 2000)}
    report = make_one_stage().fit(source, target).report(source, target)
    assert report.verdict == "fail"
    assert report.findings[0].startswith("'run' separates the samples")


def test_a_category_that_only_the_target_has_is_uncovered(rng):
    source, target = {"c": rng.choice(list("ABC"), 3000)}, {"c": rng.choice(list("BCD"), 3000)}
    report = make_one_stage().fit(source, target).report(source, target)
    assert report.uncovered == pytest.approx(np.mean(target["c"] == "D"))
    assert "'c' is 'D'" in report.findings[0]


def test_replicas_include_sampling_error_of_small_target():
    source, target = {"c": np.repeat(["a", "b"], 50_000)}, {"c": np.repeat(["a", "b"], [320, 80])}
    ratios = make_one_stage(n_replicas=30).fit(source, target).replica_ratios({"c": ["a", "b"]})
    fractions = ratios[0] / ratios.sum(axis=0)
    assert fractions.mean() == pytest.approx(0.8, abs=0.015)
    assert fractions.std(ddof=1) == pytest.approx(np.sqrt(0.8 * 0.2 / 400), rel=0.35)


def has_finding(report, level, *substrings):
    return any(
        f.level == level and all(substring in f.text for substring in substrings) for f in report.graded_findings
    )


@pytest.mark.parametrize(("x_offset", "verdict"), [(0.4, "pass"), (0.1, "fail")])
def test_conditional_ratio_is_tested_in_x_given_z_in_another_region(fitted, rng, x_offset, verdict):
    region = make_sample(rng, 4000, 0.5, 0), make_sample(rng, 4000, 0, x_offset)
    assert fitted[0].report(*region, source_weight="w", kind="conditional").verdict == verdict
    assert has_finding(fitted[0].report(*region, source_weight="w"), "fail", "kind='conditional'")


@pytest.mark.parametrize("change", [lambda z: z + 5, lambda z: 1000 * z], ids=["far", "other units"])
def test_fraction_outside_training_range_is_reported_by_variable(fitted, rng, change):
    reweighter, trained = fitted[0], np.concatenate([fitted[1]["z"], fitted[2]["z"]])
    source, target = (
        rows | {"z": change(rows["z"])} for rows in (make_sample(rng, 1000, 0, 0), make_sample(rng, 1000, 0, 0.4))
    )
    report = reweighter.report(source, target, source_weight="w", kind="conditional")
    fraction = np.mean((source["z"] < trained.min()) | (source["z"] > trained.max()))
    assert report.fit.outside["z"] == pytest.approx(fraction, abs=0.03)
    assert has_finding(report, "warn", "outside the training range", "'z'")
    assert "Outside the training range: " in str(report)
    with pytest.warns(ExtrapolationWarning, match="'z'"):
        reweighter.weights(source, "w", kind="conditional")


def test_noisy_ratio_has_same_verdict_on_training_rows_in_any_order(rng, tmp_path):
    source, target, *independent = (rng.normal(mean, size=(10_000, 2)) for mean in (0, 0.3, 0, 0.3))
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier(bins=30), n_replicas=0).fit(source, target)
    independent_report = reweighter.report(*independent)
    assert (independent_report.basis, independent_report.auc.p_value < 1e-4) == ("new rows", True)
    reweighter.save(tmp_path / "model.steelyard")
    for rows in (source, rng.permutation(source), source[:6000], np.vstack([source[:3000], independent[0][:3000]])):
        report = reweighter.report(rows, target)
        assert (report.basis, report.verdict) == ("out-of-fold", independent_report.verdict)
        assert "The ratio is noisy" in report.findings[0]
    assert sy.load(tmp_path / "model.steelyard").report(source[:6000], target).basis == "in-sample"


def test_balancing_is_reported_and_does_not_mask_poor_deployed_model(rng):
    source, target = rng.normal(size=5000), rng.normal(0.3, size=5000)
    reweighter = make_one_stage(SGDClassifier("log_loss", alpha=10), calibrate=False, balance="means").fit(
        source, target
    )
    report = reweighter.report(source, target)
    feature = report.features[0]
    assert abs(feature.after.mean_difference) < 1e-3
    assert feature.deployed.ks == pytest.approx(sy.ks(source, target, source_weight=reweighter.ratio(source)).statistic)
    assert has_finding(report, "note", "by construction")
    assert has_finding(report, "fail", "deployed model")


def test_unbalanced_terms_are_reported(rng):
    source, target = ({"c": rng.choice(list(values), 2000)} for values in ("AB", "ABC"))
    assert has_finding(
        make_one_stage().fit(source, target).report(source, target), "warn", "could not be balanced", "c = C"
    )


@pytest.mark.parametrize(
    "target",
    [
        sy.Margins({"sex": {"f": 0.6, "m": 0.4}, "band": {"old": 0.3, "young": 0.7}}),
        sy.Totals({"sex": list("ffmm"), "band": ["old", "young"] * 2, "n": [10, 50, 20, 20]}, "n"),
    ],
    ids=["margins", "totals"],
)
def test_report_supports_exact_target(rng, target):
    source, independent = (
        {"sex": rng.choice(list("fm"), 3000), "band": rng.choice(["old", "young"], 3000)} for _ in "ab"
    )
    reweighter = sy.Reweighter().fit(source, target)
    report = reweighter.report(source, target)
    assert (report.verdict, report.features["sex"].after.ks) == ("pass", pytest.approx(0, abs=1e-6))
    assert report.features["sex"].before.ks == pytest.approx(0.6 - np.mean(source["sex"] == "f"))
    assert has_finding(report, "note", "by construction")
    assert not has_finding(report, "note", "out of fold")
    assert reweighter.report(independent, target).verdict != "fail"
    assert sy.closure(source, target).verdict == "fail"


def test_only_specified_margins_are_tested(rng):
    age = rng.normal(40, 10, 5000)
    narrowing = np.exp(-(((age - 45) / 8) ** 2))
    margins = sy.Margins({"age": np.average(age, weights=narrowing)})
    assert sy.closure({"age": age}, margins, ratio=narrowing).verdict == "pass"
    assert sy.closure({"age": age}, sy.Margins({"age": 48}), ratio=narrowing).verdict == "fail"


def test_report_records_datasets_and_their_yields(rng, tmp_path):
    frames = {name: pd.DataFrame(make_sample(rng, 600, mean, 0)) for name, mean in (("a", 0), ("b", 1), ("data", 0.8))}
    for name, frame in frames.items():
        frame.to_parquet(tmp_path / f"{name}.parquet")
    source = [sy.Dataset(tmp_path / f"{name}.parquet", name=name, weight="w", cut="z > -1") for name in "ab"]
    target = sy.Dataset(tmp_path / "data.parquet", cut="z > -1")
    reweighter = make_one_stage(features="z").fit(source, target)
    report, weights = reweighter.report(source, target), reweighter.source_weights()
    selected_weights = [frames[name].query("z > -1").w for name in "ab"]
    actual = [(entry.before, entry.after) for entry in report.yields.source.datasets]
    np.testing.assert_allclose(
        actual,
        np.transpose(
            [list(map(sum, entry)) for entry in (selected_weights, np.split(weights, [len(selected_weights[0])]))]
        ),
    )
    assert report.record["Source: b"] == f"{tmp_path / 'b.parquet'}; cut: z > -1; weight: w"
    assert {"Target files", "Kind", "Fit", "Version"} < set(report.record)


def test_report_options_match_closure_options():
    report_parameters, closure_parameters = (
        signature(call).parameters for call in (sy.Reweighter().report, sy.closure)
    )
    assert set(report_parameters) - set(closure_parameters) == {"kind", "variation", "judge_as"}
    assert all(
        report_parameters[name].default == closure_parameters[name].default
        for name in report_parameters
        if name in closure_parameters
    )


def test_coarse_stage1_does_not_fail_correct_conditional_ratio(rng):
    source, target = (
        {"z": rng.normal(shift, 1, 20_000), "x": rng.random(20_000) < 0.4 + shift / 4} for shift in (0, 0.6)
    )
    bins = sy.HistogramClassifier(2)
    fitted = sy.ConditionalReweighter(["z"], ["x"], stage1=bins, stage2=bins, balance=None).fit(source, target)
    assert fitted.report(source, target, kind="joint").verdict == "fail"
    assert fitted.report(source, target, kind="conditional").verdict == "pass"
    with pytest.warns(sy.SteelyardWarning, match="judges the joint ratio"):
        assert has_finding(fitted.report(source, target), "note", "tests the joint ratio")


@pytest.mark.parametrize("copy_count", [1, 3])
def test_a_report_on_the_training_samples_reuses_their_preprocessing(rng, monkeypatch, copy_count):
    source, target = np.tile(rng.normal(size=(500, 2)), (copy_count, 1)), rng.normal(0.2, size=(1000, 2))
    reweighter = make_one_stage(LogisticRegression(), n_replicas=0).fit(source, target)
    preprocess_columns = Mock(wraps=builder.preprocess_columns)
    monkeypatch.setattr(builder, "preprocess_columns", preprocess_columns)
    reused = reweighter.report(source, target)
    assert preprocess_columns.call_count == 0
    assert reused.design_effect == pytest.approx(copy_count)

    reweighter.report(source, target[::-1])
    reweighter.report(source, target, target_weight=rng.random(1000))
    assert preprocess_columns.call_count == 2
    reweighter.training_ = replace(reweighter.training_, checksums=())
    assert reweighter.report(source, target).to_dict() == reused.to_dict()
