import numpy as np
import pytest
from scipy.special import ndtri

import steelyard as sy
from bench.reference.problems import PROBLEMS
from steelyard.diagnostics.verdict import FAIL_RATE


def has_finding(report, level, *words):
    return any(f.level == level and all(word in f.text for word in words) for f in report.graded_findings)


@pytest.mark.parametrize(("name", "n"), [("detector", 200), ("cells", 2000), ("resonance", 10_000)])
def test_exact_ratios_pass(rng, name, n):
    problem = PROBLEMS[name]
    source, target = problem.sample(0, n, rng), problem.sample(1, n, rng)
    joint, conditional = (np.exp(problem.log_ratio(source, kind)) for kind in ("joint", "conditional"))
    report = sy.closure(source, target, ratio=joint, z=range(problem.n_z), conditional=conditional)
    assert (report.verdict, report.uncovered) == ("pass", 0)


def test_marginal_ratio_alone_fails(rng):
    problem = PROBLEMS["gaussian"]
    source, target = problem.sample(0, 8000, rng), problem.sample(1, 8000, rng)
    assert sy.closure(source, target, ratio=np.exp(problem.log_ratio(source, "marginal"))).verdict == "fail"


def test_mismatch_must_be_large_and_significant(rng):
    source, target = rng.normal(size=600_000), rng.normal(0.018, size=600_000)
    report = sy.closure(source, target)
    assert report.features[0].after.ks_p_value < 1e-6
    assert report.verdict == "pass"
    assert has_finding(report, "note", "too little to matter")
    assert [sy.closure(source, target, max_ks=limit).verdict for limit in (0.012, 0.004)] == ["warn", "fail"]


def test_opposite_correlations_fail_although_marginals_agree(rng):
    source, target = (rng.multivariate_normal([0, 0], [[1, r], [r, 1]], 3000) for r in (0.5, -0.5))
    report = sy.closure(source, target)
    assert report.verdict == "fail"
    assert has_finding(report, "fail", "fresh classifier")
    assert has_finding(report, "warn", "correlation of column 0 with column 1")
    assert report.correlation.change == pytest.approx(1, abs=0.06)
    assert report.correlation.error == pytest.approx(0.75 * np.sqrt(2 / 3000), rel=0.1)


def test_classifier_detects_difference_in_negative_weights(rng):
    source, target = rng.uniform(-1, 1, (2, 6000, 2))
    sign = np.where((source.prod(axis=1) > 0) & (rng.random(6000) < 0.35), -1, 1)
    assert has_finding(sy.closure(source, target, source_weight=sign), "fail", "fresh classifier")


def test_mismatch_that_cancels_over_z_fails_in_slices(rng):
    def generate_sample(slope):
        barrel = rng.random(4000) < 0.5
        return {"part": np.where(barrel, "barrel", "endcap"), "x": rng.normal(slope * (2 * barrel - 1))}

    report = sy.closure(generate_sample(0.2), generate_sample(-0.2), z="part")
    assert report.features["x"].p_value > 0.01
    assert [part.slice for part in report.slices] == ["part = barrel", "part = endcap"]
    assert has_finding(report, "fail", "within slices of z", "'x'")


def test_conditional_ratio_that_changes_z_fails(rng):
    source, target = rng.normal(size=(2, 3000, 2))
    report = sy.closure(source, target, z=0, conditional=np.exp(0.2 * source[:, 0]))
    assert has_finding(report, "fail", "moves the spectrum of column 0")


def test_worsened_variable_is_named(rng):
    source, target = ({"x": rng.normal(shift, 1, 50_000), "u": rng.uniform(-1, 1, 50_000)} for shift in (0, 0.3))
    exact = np.exp(0.3 * source["x"])
    assert has_finding(sy.closure(source, target, ratio=exact * np.exp(0.07 * source["u"])), "warn", "worse in 'u'")
    assert not any("worse" in finding for finding in sy.closure(source, target, ratio=exact).findings)


def test_spectator_is_excluded_from_joint_tests(rng):
    source, target = ({"x": rng.normal(size=2000), "s": rng.normal(mean, size=2000)} for mean in (0, 9))
    report = sy.closure(source, target, spectators="s")
    assert has_finding(report, "fail", "spectator 's'")
    assert report.uncovered == 0
    assert report.auc.value < 0.55


def test_dominant_weight_warns(rng):
    source, target = rng.normal(size=(2, 1000))
    assert has_finding(sy.closure(source, target, ratio=[1e6] + [1] * 999), "warn", "effective size of 1 ")
    assert has_finding(
        sy.closure(source, target, target_weight=[1e6] + [1] * 999), "warn", "target has an effective size"
    )


def test_heavy_tail_warns(rng):
    source, target = rng.normal(size=(2, 20_000))
    ratio = 1 + 0.01 * ((np.arange(20_000) + 0.5) / 20_000) ** -1.0
    report = sy.closure(source, target, ratio=ratio)
    assert has_finding(report, "warn", "heavy tail", "A cap of")
    assert report.weights.tail_index == pytest.approx(1, abs=0.1)


def test_range_with_zero_net_weight_is_named(rng):
    source, target = rng.random((2, 20_000))
    sign = np.where((source > 0.9) & (rng.random(20_000) < 0.5), -1, 1)
    report = sy.closure({"x": source}, {"x": target}, source_weight=sign)
    [region] = report.regions
    assert (region.low, region.high, report.uncovered) == pytest.approx((0.9, 1, 0.1), abs=0.01)
    assert has_finding(report, "fail", "net weight is zero", "'x' is from 0.")


def test_signed_weights_alone_leave_target_covered(rng):
    source, target = rng.normal(size=(2, 5000, 3))
    signs = np.where(rng.random((2, 5000)) < 0.3, -1, 1)
    report = sy.closure(source, target, source_weight=signs[0], target_weight=signs[1])
    assert (report.verdict, report.uncovered) == ("pass", 0)


def test_uncovered_regions_in_several_variables_count_once(rng):
    source, target = rng.random((20_000, 3)), rng.random((8000, 3))
    source = source[(source[:, 0] < 0.8) & (np.abs(source[:, 1] - 0.5) > 0.05)]
    target[:800, 2] = np.nan
    report = sy.closure(source, target)
    bounds = {region.name: (region.low, region.high) for region in report.regions}
    np.testing.assert_allclose([bounds[c] for c in range(3)], [(0.8, 1), (0.45, 0.55), (np.nan, np.nan)], atol=0.01)
    assert report.uncovered == pytest.approx(1 - 0.8 * 0.9 * 0.9, abs=0.02)


def test_multivariate_uncovered_region_is_detected(rng):
    source, target = rng.random((12_000, 2)), rng.random((9000, 2))
    report = sy.closure(source[source.min(axis=1) < 0.5], target)
    assert not report.regions
    assert report.uncovered == pytest.approx(0.25, abs=0.03)
    assert report.joint_region.low == pytest.approx(0.525, abs=0.03)
    assert has_finding(report, "fail", "combinations of values")


def test_sparse_source_range_is_covered(rng):
    source = np.where(rng.random(10_000) < 0.01, rng.uniform(1, 2, 10_000), rng.random(10_000))
    target = np.where(rng.random(40_000) < 0.2, rng.uniform(1, 2, 40_000), rng.random(40_000))
    report = sy.closure(source, target, ratio=np.where(source > 1, 20, 0.8 / 0.99))
    assert report.uncovered < 0.01
    assert report.verdict == "pass"


def test_rare_category_is_uncovered_without_failing():
    report = sy.closure({"c": ["A", "B"] * 50}, {"c": ["A", "B"] * 48 + ["R and D"] * 4})
    assert report.uncovered == pytest.approx(0.04)
    assert report.verdict == "pass"
    assert has_finding(report, "note", "'c' is 'R and D'")


@pytest.mark.parametrize("negative", [0, 0.2])
def test_smooth_tail_is_covered(rng, negative):
    for _ in range(15):
        source, target = rng.normal(size=2000), rng.normal(1, size=2000)
        sign = np.where(rng.random(2000) < negative, -1, 1)
        assert sy.closure(source, target, source_weight=sign, ratio=np.exp(source)).uncovered == 0


def test_small_source_only_cut_is_uncovered(rng):
    source, target = rng.normal(size=(2, 3000))
    report = sy.closure(source[source < 1.8], target)
    assert report.uncovered == pytest.approx(np.mean(target > 1.8), abs=0.004)


def test_category_with_zero_net_weight_is_named():
    rows = {"c": ["A", "B"] * 500}
    report = sy.closure(rows, rows, source_weight=[1, 1, 1, -1] * 250)
    assert has_finding(report, "fail", "net weight is zero", "'c' is 'B'")


@pytest.mark.parametrize("shape", ["range", "category", "corner"])
def test_region_of_many_low_weight_rows_is_covered(rng, shape):
    source, target = rng.random((2, 4000, 2))
    is_light = source.min(axis=1) > 0.5 if shape == "corner" else source[:, 0] > 0.5
    prior = np.where(is_light, 1e-3, 1)
    if shape == "category":
        source, target = ({"c": np.where(rows[:, 0] > 0.5, "A", "B")} for rows in (source, target))
    report = sy.closure(source, target, source_weight=prior, ratio=1 / prior)
    assert (report.verdict, report.uncovered) == ("pass", 0)
    capped = sy.closure(source, target, source_weight=prior, ratio=np.minimum(1 / prior, 50))
    assert (capped.verdict, capped.uncovered) == ("fail", 0)


def test_uncovered_range_beside_low_weight_rows_is_located(rng):
    source, target = rng.uniform(0, 12, 10_000), rng.uniform(0, 15, 10_000)
    [region] = sy.closure(source, target, source_weight=np.exp(-source)).regions
    assert (region.low, region.high, region.share) == pytest.approx((12, 15, 0.2), abs=0.05)


def test_sparse_region_is_uncovered_unless_ratios_compensate(rng):
    source, target = np.r_[rng.random(40_000), np.linspace(1, 2, 40)], rng.uniform(0, 2, 40_000)
    assert sy.closure(source, target, ratio=np.where(source >= 1, 1000, 1)).uncovered == 0
    assert sy.closure(source, target, ratio=np.where(source >= 1, 50, 1)).uncovered == pytest.approx(0.5, abs=0.05)


def test_uncovered_range_beside_reweighted_region_is_detected(rng):
    source, target = rng.uniform(0, 0.9, 4000), rng.random(4000)
    prior = np.where(source > 0.2, 1e-3, 1)
    report = sy.closure(source, target, source_weight=prior, ratio=1 / prior)
    assert report.uncovered == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("nonzero_count", [1, 2, 30, 100, 101])
def test_ratio_with_many_zeros_does_not_pass(rng, nonzero_count):
    source, target = np.sort(rng.normal(size=(2, 500)))
    report = sy.closure(source, target, ratio=np.where(np.arange(500) < nonzero_count, 1 + rng.random(500), 0))
    assert report.verdict != "pass"
    assert all(point.max_ratio != 0 for point in report.weights.scan)


def test_hint_prioritizes_overlap_over_reweighting():
    source, target = ({"run": [f"{kind}{row % 50}" for row in range(500)]} for kind in ("mc", "data"))
    assert has_finding(sy.closure(source, target), "fail", "'run'", "Fix the overlap first")


def test_small_sample_without_largest_weights_does_not_fail():
    source, target = ndtri((np.arange(100) + 0.5) / 105), 1.15 + ndtri((np.arange(100) + 0.5) / 100)
    report = sy.closure(source, target, ratio=np.exp(source))
    assert 4 * report.features[0].after.min_p_value < FAIL_RATE
    assert report.verdict == "warn"
    assert sy.closure(source, target, ratio=np.exp(-source)).verdict == "fail"


def test_slightly_truncated_tail_is_covered():
    source, target = ndtri((np.arange(500) + 0.5) / 503), 1.5 + ndtri((np.arange(500) + 0.5) / 500)
    report = sy.closure(source, target, ratio=np.exp(1.5 * source))
    assert report.uncovered == 0
    assert report.verdict != "fail"
    assert sy.closure(source, target + 2).uncovered > 0.5


@pytest.mark.parametrize("dominant_weight", [500, 2500, 10_000])
def test_dominant_weight_does_not_mask_mismatch(rng, dominant_weight):
    source, target = rng.normal(size=(5000, 2)), rng.normal(1, size=(5000, 2))
    assert sy.closure(source, target, ratio=np.r_[dominant_weight, np.ones(4999)]).verdict == "fail"


@pytest.mark.parametrize(("n_source", "n_target"), [(1000, 7), (7, 1000), (7, 7), (1000, 2), (15, 40)])
@pytest.mark.parametrize("n_columns", [1, 5])
def test_small_disjoint_samples_fail(rng, n_source, n_target, n_columns):
    source, target = rng.normal(size=(n_source, n_columns)), rng.normal(size=(n_target, n_columns))
    target[:, 0] += 100
    report = sy.closure(source, target)
    assert (report.verdict, report.uncovered) == ("fail", pytest.approx(1))
    assert has_finding(report, "fail", "column 0 separates the samples")


def test_small_sample_of_outliers_or_new_category_fails(rng):
    source = rng.normal(size=1000)
    assert sy.closure(source, [-1, 100, 101, 102, 103, 104, 105]).verdict == "fail"
    assert sy.closure({"c": ["a", "b"] * 500}, {"c": ["z"] * 7}).verdict == "fail"
    target = rng.normal(100, size=7)
    assert sy.Reweighter().fit(source, target).report(source, target).verdict == "fail"


def test_small_samples_of_same_distribution_do_not_fail(rng):
    verdicts = [sy.closure(rng.normal(size=(n, 2)), rng.normal(size=(3, 2))).verdict for n in (3, 7, 200) * 10]
    assert "fail" not in verdicts


def test_spectator_placeholder_is_not_a_mismatch(rng):
    source, target = ({"x": rng.normal(size=500), "run": run} for run in (np.ones(500), rng.integers(100, 120, 500)))
    report = sy.closure(source, target, spectators="run")
    assert report.verdict == "pass"
    assert has_finding(report, "note", "placeholder for 'run'")


def test_category_only_in_new_target_is_named(rng):
    source, target = ({"c": rng.choice(["a", "b"], 500)} for _ in range(2))
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target)
    [region] = reweighter.report(source, {"c": np.where(np.arange(500) < 100, "new", target["c"])}).regions
    assert (region.categories, region.share) == (("new",), pytest.approx(0.2))
