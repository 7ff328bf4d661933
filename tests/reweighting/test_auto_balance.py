"""The default balance removes a significant imbalance, ignores noise, and is included in the deployed model."""

import numpy as np
import pandas as pd
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steelyard as sy
from bench.reference import balancing
from tests.reweighting.test_balance import FEATURES, WEIGHTS, compute_means, make_binned_reweighter, make_table

Z, X = ["npv", "njets", "eta_1"], ["pt_1", "pt_2", "m_vis", "pt_met", "mt_1", "iso_1"]


def fit_default(problem, **options):
    reweighter = sy.Reweighter(n_replicas=0, **options)
    return reweighter.fit(problem.source, problem.target, target_weight=problem.target_weight)


def compute_largest_difference(source, target, weights):
    return np.max(np.abs(np.average(source, 0, weights) - target.mean()) / np.sqrt((source.var() + target.var()) / 2))


@given(seed=st.integers(0, 10_000), negative=st.sampled_from([0, 0.15]), unit=st.sampled_from([1e-20, 1, 1e20]))
@settings(max_examples=12)
def test_significant_imbalance_is_removed(seed, negative, unit):
    source, target = make_table(seed, 0, negative=negative), make_table(seed + 1, 0.4, negative=negative)
    source["w"] *= unit
    weights = make_binned_reweighter(FEATURES, bins=1, balance="auto").fit(source, target, **WEIGHTS).source_weights()
    before, after = (
        (compute_means(source, w) - compute_means(target, target.w))[["z", "x"]].abs() for w in (source.w, weights)
    )
    assert (after < 0.25 * before).all()
    assert_array_equal(np.sign(weights), np.sign(source.w))
    assert weights.sum() == pytest.approx(source.w.sum(), rel=1e-12)


def test_insignificant_imbalance_is_retained():
    source, target = make_table(0, 0), make_table(1, 0)
    auto, unbalanced = (
        make_binned_reweighter(FEATURES, balance=balance).fit(source, target) for balance in ("auto", None)
    )
    assert_allclose(auto.source_weights(), unbalanced.source_weights())
    assert not auto.fit_summary_.balance["joint"].left


def test_significance_accounts_for_event_clustering():
    source, target = (make_table(seed, 0, 300).loc[np.arange(9_000) // 30] for seed in (0, 1))
    source, target = (rows.assign(event=rows.index + first) for rows, first in [(source, 0), (target, 300)])
    auto, unbalanced = (
        make_binned_reweighter(FEATURES, balance=b, event_id="event").fit(source, target) for b in ("auto", None)
    )
    assert_allclose(auto.source_weights(), unbalanced.source_weights())


@pytest.mark.parametrize(("sample", "value"), [(1, 999), (1, -1e30), (0, 999)])
def test_outlier_has_no_effect_and_is_reported(rng, sample, value):
    samples = [{"x": rng.uniform(-1, 1, 100_000)} for _ in range(2)]
    samples[sample]["x"][7] = value
    fitted = sy.Reweighter(n_replicas=0).fit(*samples)
    for weights in (fitted.source_weights(), fitted.weights(samples[0])):
        assert abs(np.mean((weights - 1) * np.sign(samples[0]["x"]))) < 0.004
    [finding] = [text for text in fitted.fit_summary_.findings if f"{value:g}" in text]
    assert ("source", "target")[sample] in finding
    assert finding in fitted.report(*samples).findings


def test_heavy_tail_is_not_reported_as_outlier(rng):
    source, target = rng.lognormal(0, 1.5, (2, 50_000))
    assert not make_binned_reweighter(balance="auto").fit(source, target).fit_summary_.findings


def test_target_rows_outside_source_range_cause_no_tilt(rng):
    source, target = rng.uniform(0, 1, 5_000), rng.uniform(0, 2, 5_000)
    fitted = sy.Reweighter(n_replicas=0).fit(source, target)
    for weights in (fitted.source_weights(), fitted.weights(source)):
        assert np.average(source, weights=weights) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("absent_value", ["d", np.nan])
def test_target_category_absent_from_source_causes_no_tilt(rng, absent_value):
    values = ["a", "b", "c"] if absent_value == "d" else [1.0, 2.0, 3.0]
    source, target = (pd.DataFrame({"x": rng.normal(size=4_000), "c": rng.choice(values, 4_000)}) for _ in range(2))
    target.loc[:399, "x"] += 3
    target.loc[:399, "c"] = absent_value
    fitted = sy.Reweighter(n_replicas=0).fit(source, target)
    for weights in (fitted.source_weights(), fitted.weights(source)):
        assert np.abs(weights - 1).mean() / 2 < 0.03


@pytest.mark.parametrize("max_ratio", [1.2, 2])
def test_bias_of_explicit_cap_is_retained(rng, max_ratio):
    source, target = rng.normal(0, 1, 5_000), rng.normal(0.75, 1, 5_000)
    fitted = sy.Reweighter(max_ratio=max_ratio, n_replicas=0).fit(source, target)
    expected = np.minimum(np.exp(0.75 * source - 0.75**2 / 2), max_ratio)
    for ratio in (fitted.source_ratio(), fitted.ratio(source)):
        assert np.abs(ratio - expected).mean() < 0.05
        assert ratio.max() <= max_ratio


@pytest.mark.parametrize("signal_fraction", [0.5, 0.2, 0.05])
def test_sweight_noise_is_not_matched(signal_fraction):
    problem = balancing.make_sweighted(0, signal_fraction)
    auto, unbalanced = fit_default(problem), fit_default(problem, balance=None)
    assert problem.compute_error(auto.source_weights()) < 1.1 * problem.compute_error(unbalanced.source_weights())
    assert problem.compute_error(auto.weights(problem.source)) < 1.1 * problem.compute_error(
        unbalanced.ratio(problem.source)
    )


def test_many_unshifted_columns_preserve_effective_size():
    problem = balancing.make_wide(0, 0)
    fitted = fit_default(problem)
    assert min(sy.summarize(w).ess for w in (fitted.source_weights(), fitted.weights(problem.source))) >= 900


@pytest.mark.parametrize("seed", range(3))
def test_small_target_with_poor_overlap_has_smd_below_tenth(seed):
    problem = balancing.make_poor_overlap(seed)
    weights = fit_default(problem).source_weights()
    assert compute_largest_difference(problem.source, problem.target, weights) <= 0.1


def test_target_rows_beyond_the_overlap_do_not_distort_the_deployed_ratio(rng):
    """A fifth of the target lies within each column's range, but far from the source's diagonal."""

    def generate_diagonal(row_count):
        return rng.normal(size=(row_count, 1)) + rng.normal(0, 0.2, (row_count, 2))

    source, target = generate_diagonal(5_000), np.r_[generate_diagonal(4_000), rng.normal([2, -1], 0.2, (1_000, 2))]
    log_ratio = sy.Reweighter(n_replicas=0).fit(source, target).log_ratio(generate_diagonal(2_000))
    assert np.median(np.abs(log_ratio - np.log(0.8))) < 0.05


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
@pytest.mark.parametrize("shift", [0.6, 0.9])
def test_deployed_model_is_nearly_balanced_and_factorizes(strategy, shift, tmp_path):
    source, target = make_table(0, 0, 1_500), make_table(1, shift, 300)
    options = {"z": ["z", "kind"], "x": ["x", "gappy"], "strategy": strategy, "max_ratio": None, "n_replicas": 0}
    tilted, untilted = (sy.ConditionalReweighter(**options, balance=b).fit(source, target) for b in ("auto", None))
    ratios = {kind: tilted.ratio(source, kind=kind) for kind in ("joint", "marginal", "conditional")}
    assert_allclose(ratios["joint"], ratios["marginal"] * ratios["conditional"], rtol=1e-9)
    drifts = [
        abs(np.average(source.z, weights=f.ratio(source, kind="conditional")) - source.z.mean())
        for f in (tilted, untilted)
    ]
    differences = [
        compute_largest_difference(source[["z", "x"]], target[["z", "x"]], f.ratio(source, kind="joint"))
        for f in (tilted, untilted)
    ]
    assert drifts[0] < 0.01
    if shift == 0.6:
        assert differences[0] < 0.12
    else:  # this shift is too strong for the classifier alone
        assert drifts[0] < 0.7 * drifts[1]
        assert differences[0] < 0.8 * differences[1]
    tilted.save(tmp_path / "model.steelyard")
    assert_array_equal(sy.load(tmp_path / "model.steelyard").ratio(source, kind="joint"), ratios["joint"])


@pytest.fixture(scope="module")
def mutau(shared):
    paths = [sorted((shared / "data" / "cms-mutau").glob(pattern)) for pattern in ("[!R]*.root", "Run*.root")]
    return [pd.DataFrame(uproot.concatenate(dict.fromkeys(files, "Events"), library="np")) for files in paths]


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
def test_real_data_preserve_effective_size_and_z_distribution(mutau, strategy):
    source, target = mutau
    fitted = sy.ConditionalReweighter(Z, X, strategy=strategy, n_replicas=0).fit(source, target, source_weight="weight")
    balance = fitted.fit_summary_.balance["joint"]
    assert balance.size_after == pytest.approx(sy.summarize(fitted.source_weights(kind="joint")).ess)
    assert balance.size_after >= 0.9 * balance.size_before
    before = np.average(source.njets, weights=source.weight)
    after = np.average(source.njets, weights=source.weight * fitted.ratio(source, kind="conditional"))
    assert abs(after - before) < 0.03 * abs(target.njets.mean() - before)
