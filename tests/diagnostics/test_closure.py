"""Compare the measurements of `closure` with independent reference values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import steelyard as sy
from steelyard.diagnostics import tables
from steelyard.diagnostics.checks.joint import compute_weighted_auc
from steelyard.diagnostics.checks.weights import estimate_tail_index


@pytest.fixture(scope="module")
def shifted():
    rng = np.random.default_rng(0)
    source = {"z": rng.normal(size=6000), "x": rng.normal(size=6000), "w": rng.uniform(0.5, 2, 6000)}
    target = {"z": rng.normal(size=5000), "x": rng.normal(0.6, size=5000)}
    source["r"] = np.exp(0.6 * source["x"] - 0.18)
    return source, target, sy.closure(source, target, ratio="r", source_weight="w", z="z", conditional="r")


def test_weight_and_ratio_columns_are_not_features(shifted):
    assert {name: feature.role for name, feature in shifted[2].features.items()} == {"z": "z", "x": "x"}


def test_statistics_match_scipy(shifted):
    source, target, report = shifted
    x, y, feature = source["x"], target["x"], report.features["x"]
    pooled_std = np.sqrt((np.cov(x, aweights=source["w"], ddof=0) + y.var()) / 2)
    for actual, weight in ((feature.before, source["w"]), (feature.after, source["w"] * source["r"])):
        assert actual.wasserstein == pytest.approx(stats.wasserstein_distance(x, y, weight))
        assert actual.mean_difference == pytest.approx((np.average(x, weights=weight) - y.mean()) / pooled_std)
        assert actual.variance_ratio == pytest.approx(np.cov(x, aweights=weight, ddof=0) / y.var())
        assert actual.p_value == pytest.approx(stats.chi2.sf(actual.chi2, actual.ndf))
    assert feature.before.ks == pytest.approx(2 * stats.norm.cdf(0.3) - 1, abs=0.025)
    assert feature.before.p_value < 1e-50 < 0.01 < feature.p_value


def test_auc_is_near_optimal_before_and_near_half_after_reweighting(shifted):
    report = shifted[2]
    assert report.auc_before.value == pytest.approx(stats.norm.cdf(0.6 / np.sqrt(2)), abs=0.025)
    assert abs(report.auc.value - 0.5) < 3 * report.auc.error < 0.04


def test_weight_summary_matches_numpy(shifted):
    source, _, report = shifted
    weight = np.sort(source["w"] * source["r"])
    assert report.ess == pytest.approx(weight.sum() ** 2 / (weight @ weight))
    assert report.weights.largest_share == pytest.approx(weight[-1] / weight.sum())
    assert report.weights.top_percent_share == pytest.approx(weight[-60:].sum() / weight.sum())
    assert report.weights.histogram.values().sum() == pytest.approx(1)


def test_higher_temperature_increases_ess_and_ks_distance(shifted):
    source, _, report = shifted
    scan = report.weights.scan
    for point in scan:
        weight = source["w"] * np.minimum(source["r"] ** (1 / point.temperature), point.max_ratio or np.inf)
        assert point.ess == pytest.approx(weight.sum() ** 2 / (weight @ weight))
    by_temperature = {point.temperature: point.ks for point in scan if point.max_ratio is None}
    assert by_temperature[1] < 0.03 < by_temperature[2] < by_temperature[4]
    assert sum(point.max_ratio is not None for point in scan) >= 3


def test_spectrum_error_is_that_of_paired_weight_differences(shifted):
    source, _, report = shifted
    [spectrum] = report.spectra
    before, after = (weight / weight.sum() for weight in (source["w"], source["w"] * source["r"]))
    first = source["z"] < np.sort(source["z"])[600]
    assert spectrum.change[0] == pytest.approx(after[first].sum() / before[first].sum() - 1)
    assert spectrum.error[0] == pytest.approx(np.linalg.norm((after - before)[first]) / before[first].sum())
    assert spectrum.ndf == 9
    assert spectrum.p_value > 0.01


def test_auc_matches_scikit_learn_and_its_error_matches_mann_whitney(rng):
    source, target, weight = np.round(rng.normal(size=900), 1), np.round(rng.normal(0.3, size=700), 1), rng.random(1600)
    expected = roc_auc_score(np.arange(1600) >= 900, np.concatenate([source, target]), sample_weight=weight)
    assert compute_weighted_auc(source, weight[:900], target, weight[900:]).value == pytest.approx(expected)
    null = compute_weighted_auc(rng.normal(size=900), np.ones(900), rng.normal(size=700), np.ones(700))
    assert null.error == pytest.approx(np.sqrt(1601 / (12 * 900 * 700)), rel=0.03)


@pytest.mark.parametrize("k", [-0.3, 0.2, 0.9])
def test_tail_index_recovers_pareto_shape(rng, k):
    tail = np.sort(1 + stats.genpareto.rvs(k, size=4000, random_state=rng))
    assert estimate_tail_index(tail) == pytest.approx(k, abs=0.08)


def test_bin_without_source_rows_is_merged_with_adjacent_bins(rng):
    source = np.concatenate([rng.uniform(0, 1, 300), rng.uniform(1.01, 2, 300)])
    target = np.concatenate([rng.uniform(0, 1, 30_000), np.full(30, 1.005), rng.uniform(1.01, 2, 30_000)])
    report = sy.closure(source, target, source_weight=100, bins={0: [0, 0.5, 1, 1.01, 1.5, 2]})
    feature = report.features[0]
    assert (feature.histograms["after"].values()[2], feature.histograms["target"].values()[2]) == pytest.approx((0, 30))
    assert feature.after.ndf == 3
    assert feature.after.chi2 < 10
    assert report.verdict == "pass"


def test_one_sided_variances_change_the_chi_square_but_not_the_verdict(rng):
    source, target = rng.normal(size=(2, 3000))
    both, target_only = (sy.closure(source, target, variance=variance) for variance in ("both", "target"))
    assert target_only.features[0].after.chi2 == pytest.approx(2 * both.features[0].after.chi2, rel=0.02)
    assert target_only.findings == both.findings


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_categories_and_missing_values_enter_the_distances(rng, table):
    def make_sample(probabilities, missing):
        x = np.where(rng.random(3000) < missing, -999, rng.normal(size=3000))
        return table({"kind": rng.choice(np.array(["a", "b", "c", None]), 3000, p=probabilities).tolist(), "x": x})

    report = sy.closure(make_sample([0.3, 0.2, 0.3, 0.2], 0.2), make_sample([0.2, 0.3, 0.2, 0.3], 0.4), missing=-999)
    assert report.features["kind"].after.ks == pytest.approx(0.2, abs=0.03)
    assert report.features["x"].after.ks == pytest.approx(0.2, abs=0.03)
    assert abs(report.features["x"].after.mean_difference) < 0.1
    assert max(feature.p_value for feature in report.features.values()) < 1e-20


def test_default_bins_exclude_sentinel_values(rng):
    def make_sample():
        is_missing = rng.random(2000) < 0.7
        pt, jets = (
            np.where(is_missing, -999, rng.uniform(30, 90, 2000)),
            np.where(is_missing, -999, rng.integers(3, size=2000)),
        )
        return {"pt": pt, "jets": jets, "iso": rng.lognormal(0, 2, 2000)}

    edges = {
        name: f.histograms["target"].edges for name, f in sy.closure(make_sample(), make_sample()).features.items()
    }
    assert edges["pt"][[0, -1]] == pytest.approx([30, 90], abs=1)
    assert edges["jets"].tolist() == [-0.5, 0.5, 1.5, 2.5]
    assert np.diff(np.log(edges["iso"]), 2) == pytest.approx(0)


def test_report_is_invariant_to_threads_zero_weights_and_weight_scale(rng):
    source, target, weight = rng.normal(size=(900, 2)), rng.normal(size=(800, 2)), rng.random(900)
    expected = sy.closure(source, target, source_weight=weight, ratio=weight, z=0, n_jobs=1)
    padded = np.vstack([source, [[1e9, 1e9]]]), target
    padded_report = sy.closure(
        *padded, source_weight=np.append(weight, 0) * 2.0**-600, ratio=[*weight, 7], z=0, n_jobs=7
    )
    yields = [str(tables.tabulate_yields(report)) for report in (padded_report, expected)]
    assert str(padded_report).replace(*yields) == str(expected)
    assert sy.closure(source, target, source_weight=weight, ratio=weight, z=0, n_jobs=7).to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ratio": [1, 2]}, "ratio must have 3 entries"),
        ({"ratio": [1, np.inf, 1]}, "ratio must be finite, got inf in row 1"),
        ({"ratio": 0}, "ratio times source_weight must have a positive sum"),
        ({"z": "X"}, "did you mean 'x'"),
        ({"spectators": "absent", "features": "x"}, "source has no column 'absent'"),
        ({"spectators": "x", "features": "x"}, "a feature or a spectator"),
        ({"conditional": 1}, "conditional needs z"),
        ({"bins": 0}, "bins must be 1 to"),
        ({"bins": {"y": 3}}, "has no column 'y'"),
        ({"bins": {"x": [3, 1]}}, "increasing"),
        ({"variance": "mine"}, "variance must be"),
        ({"max_auc": 0.05}, "max_auc must be above 0.5"),
    ],
)
def test_invalid_argument_raises_descriptive_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sy.closure({"x": [1, 2, 3]}, {"x": [1, 2]}, **arguments)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_target_yield_keeps_histogram_variances_finite(rng, scale):
    source, target = rng.normal(size=(2, 200))
    actual, expected = (sy.closure(source, target, target_weight=np.full(200, w)).features[0] for w in (scale, 1))
    np.testing.assert_allclose(actual.histograms["target"].variances(), expected.histograms["target"].variances())


def test_column_equal_to_ratio_array_is_not_a_feature(rng):
    source, target = {"x": rng.normal(size=50), "r": rng.random(50)}, {"x": rng.normal(size=50)}
    assert list(sy.closure(source, target, ratio=source["r"]).features) == ["x"]


def test_duplicate_rows_of_an_event_do_not_reduce_auc_error(rng):
    source, target, ones = *rng.normal(size=(2, 200)), np.ones(200)
    once = compute_weighted_auc(source, ones, target, ones)
    copies = (np.repeat(values, 3) for values in (source, ones, target, ones))
    assert compute_weighted_auc(*copies, np.repeat(np.arange(400), 3)).error == pytest.approx(once.error)
