import numpy as np
import pytest
from joblib import parallel_config
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from bench.reference.problems import PROBLEMS, compute_excess_loss

STRATEGIES = ["amortized", "non-amortized"]
KINDS = ["joint", "marginal", "conditional"]


def make_linear_reweighter(z, **options):
    return sy.ConditionalReweighter(z, stage1=LogisticRegression(), stage2=LogisticRegression(), **options)


def make_sample(rng, n, z_mean, x_shift):
    z = rng.normal(z_mean, 1, n)
    return {"z": z, "x": rng.normal(0.5 * z + x_shift, 1)}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["gaussian", "wide", "detector", "resonance", "cells"])
def test_all_three_exact_ratios_are_recovered(name, strategy, rng):
    problem, fast = PROBLEMS[name], sy.RatioClassifier("fast")
    fitted = sy.ConditionalReweighter(range(problem.n_z), strategy=strategy, stage1=fast, stage2=fast, n_jobs=1)
    fitted.fit(problem.sample(0, 20_000, rng), problem.sample(1, 20_000, rng))
    fresh = np.vstack([problem.sample(label, 5000, rng) for label in (0, 1)])
    for kind in KINDS:
        true = problem.log_ratio(fresh, kind)
        assert compute_excess_loss(true, fitted.log_ratio(fresh, kind=kind)) < 0.3 * compute_excess_loss(
            true, 0 * true
        ), kind
    ratio = {kind: fitted.ratio(fresh, kind=kind) for kind in KINDS}
    below = np.max(list(ratio.values()), axis=0) < 0.99 * fitted.capped_["joint"].max_ratio
    np.testing.assert_allclose(ratio["joint"][below], (ratio["marginal"] * ratio["conditional"])[below], rtol=1e-12)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_conditional_ratio_transfers_to_another_z_spectrum(strategy, rng):
    fitted = sy.ConditionalReweighter("z", strategy=strategy).fit(
        make_sample(rng, 12_000, 0, 0), make_sample(rng, 12_000, 0.4, 0.5)
    )
    other = make_sample(rng, 100_000, -0.7, 0)
    weights = fitted.weights(other, kind="conditional")
    assert np.average(other["z"], weights=weights) == pytest.approx(-0.7, abs=0.03)
    assert np.average(other["x"] - 0.5 * other["z"], weights=weights) == pytest.approx(0.5, abs=0.05)
    assert np.average(other["z"], weights=fitted.weights(other, kind="joint")) == pytest.approx(-0.3, abs=0.06)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shift_in_z_only_gives_conditional_ratio_of_one(strategy, rng):
    source, target = ({"z": np.repeat([0, 1], n), "x": rng.normal(size=8000)} for n in ([4000, 4000], [1600, 6400]))
    fitted = sy.ConditionalReweighter(["z"], strategy=strategy).fit(source, target, source_weight=np.full(8000, 2))
    rows = {"z": [0, 1], "x": [0.0, 0.0]}
    assert fitted.ratio(rows, kind="conditional") == pytest.approx([1, 1], rel=0.04)
    assert fitted.ratio(rows, kind="joint") == pytest.approx([0.4, 1.6], rel=0.04)
    assert fitted.weights(rows, 2, kind="joint") == pytest.approx([0.8, 3.2], rel=0.04)
    assert fitted.ratio({"z": [0, 1]}, kind="marginal") == pytest.approx([0.4, 1.6], rel=0.04)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_preserve_z_corrects_spectrum_of_misspecified_stage(strategy, rng):
    def make_rows(n, shift):
        z = rng.uniform(-1, 1, n)
        return {"z": z, "x": rng.normal(3 * z**2 + shift, 1)}

    source, target, fresh = make_rows(20_000, 0), make_rows(20_000, 0.7), make_rows(200_000, 0)
    decile = ((fresh["z"] + 1) * 5).astype(int)
    drift = {}
    for preserve in (False, True):
        weights = (
            make_linear_reweighter("z", strategy=strategy, preserve_z=preserve)
            .fit(source, target)
            .weights(fresh, kind="conditional")
        )
        drift[preserve] = np.std(np.bincount(decile, weights) / np.bincount(decile))
    assert drift[False] > 0.2
    assert drift[True] < 0.015


def test_stages_compose_by_formula_without_preserve_z(rng):
    samples = make_sample(rng, 2000, 0, 0), make_sample(rng, 2000, 0.4, 0.5)
    one, two = (
        make_linear_reweighter("z", strategy=s, preserve_z=False, max_ratio=None, balance=None).fit(*samples)
        for s in STRATEGIES
    )
    first, second = (np.exp(one.training_.logits[stage]) for stage in ("stage1", "stage2"))
    np.testing.assert_allclose(one.source_ratio(kind="joint"), first * second)
    np.testing.assert_allclose(one.source_ratio(kind="conditional"), second)
    first, second = (np.exp(two.training_.logits[stage]) for stage in ("stage1", "stage2"))
    np.testing.assert_allclose(two.source_ratio(kind="joint"), second)
    np.testing.assert_allclose(two.source_ratio(kind="conditional"), second / first)
    cooled = two.with_stages("joint", name="cooled", stage2=sy.StageOptions(temperature=2))
    np.testing.assert_allclose(cooled.source_ratio(kind="cooled"), second**0.5)


def test_saved_stage1_is_reused(rng, tmp_path):
    samples = make_sample(rng, 2000, 0, 0), make_sample(rng, 2000, 0.4, 0.5)
    full_fit = make_linear_reweighter("z").fit(*samples)
    again = sy.ConditionalReweighter("z", stage2=LogisticRegression()).fit(*samples, marginal=full_fit.marginal_model())
    np.testing.assert_array_equal(again.source_ratio(kind="joint"), full_fit.source_ratio(kind="joint"))
    full_fit.marginal_model().save(tmp_path / "stage1.steelyard")
    loaded = sy.load(tmp_path / "stage1.steelyard")
    np.testing.assert_array_equal(loaded.ratio(samples[0]), full_fit.ratio(samples[0], kind="marginal"))
    with pytest.raises(ValueError, match=r"marginal must be fitted on z = \['x'\]"):
        make_linear_reweighter("x").fit(*samples, marginal=loaded)


def test_replicas_vary_both_stages(rng):
    samples = make_sample(rng, 1000, 0, 0), make_sample(rng, 1000, 0.4, 0.5)
    fitted = make_linear_reweighter("z", n_replicas=8).fit(*samples)
    for kind in KINDS:
        logs = np.log(fitted.replica_ratios(samples[0], kind=kind))
        assert logs.shape == (1000, 8)
        assert 0.02 < logs.std(axis=1).mean() < 0.15
        assert np.abs(logs.mean(axis=1) - fitted.log_ratio(samples[0], kind=kind)).mean() < 0.06


def test_replicas_are_identical_across_processes(rng):
    samples = make_sample(rng, 300, 0, 0), make_sample(rng, 300, 0.4, 0.5)
    expected = (
        make_linear_reweighter("z", n_replicas=2, preserve_z=False)
        .fit(*samples)
        .replica_ratios(samples[0], kind="joint")
    )
    with parallel_config("loky", n_jobs=2):
        fitted = make_linear_reweighter("z", n_replicas=2, preserve_z=False).fit(*samples)
    np.testing.assert_array_equal(fitted.replica_ratios(samples[0], kind="joint"), expected)


def test_invalid_two_stage_options_raise(rng):
    samples = make_sample(rng, 200, 0, 0), make_sample(rng, 200, 0, 0)
    with pytest.raises(TypeError, match="kind is required"):
        make_linear_reweighter("z").fit(*samples).ratio(samples[0])
    with pytest.raises(ValueError, match=r"kind must be one of .* got 'both'"):
        make_linear_reweighter("z").fit(*samples).ratio(samples[0], kind="both")
    with pytest.raises(ValueError, match=r"\['z'\] in both"):
        make_linear_reweighter("z", x=["z", "x"]).fit(*samples)
    with pytest.raises(ValueError, match="no column left for x"):
        make_linear_reweighter(["z", "x"]).fit(*samples)
    with pytest.raises(ValueError, match="strategy must be"):
        make_linear_reweighter("z", strategy="I").fit(*samples)
