"""Ratios that a standard classifier estimates as 1, or misestimates silently."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import steelyard as sy
from tests.learners.ensemble.tasks import compute_rms

SEEDS = range(3)
N = 10_000


def convert_to_text(codes):
    return np.char.add("v", codes.astype(str))


def fit_codes(n_codes, seed, stored=np.asarray):
    """The source's codes, their true fractions in the target, and the ratios: deployed, out-of-fold and by counting."""
    rng = np.random.default_rng(seed)
    fractions = rng.lognormal(0, 0.7, n_codes)
    fractions /= fractions.sum()
    source, target = rng.integers(0, n_codes, N), rng.choice(n_codes, N, p=fractions)
    fitted = sy.Reweighter(n_jobs=1).fit({"code": stored(source)}, {"code": stored(target)})
    binned_ratio = (np.bincount(target, minlength=n_codes) / np.bincount(source))[source]
    ratios = fitted.ratio({"code": stored(source)}), fitted.source_ratio(), binned_ratio
    return source, fractions, ratios


def compute_total_variation(codes, weight, fractions):
    return np.abs(np.bincount(codes, weight) / weight.sum() - fractions).sum() / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_the_deployed_ratio_of_codes_is_as_good_as_the_out_of_fold_one(seed):
    source, fractions, (deployed, held_out, _) = fit_codes(60, seed)
    deployed_error, held_out_error = (
        compute_rms(np.log(ratio / (60 * fractions[source]))) for ratio in (deployed, held_out)
    )
    assert deployed_error < held_out_error < 0.2


@pytest.mark.parametrize(("seed", "stored"), [(0, np.asarray), (1, convert_to_text), (2, pd.Categorical)])
def test_closure_of_many_codes_is_near_that_of_a_count_ratio(seed, stored):
    source, fractions, (deployed, _, binned_ratio) = fit_codes(300, seed, stored)
    assert compute_total_variation(source, deployed, fractions) < 1.15 * compute_total_variation(
        source, binned_ratio, fractions
    )


def test_date_effect_is_learned_from_month_and_day(rng):
    fractions = rng.lognormal(0, 0.5, 12 * 30)
    fractions /= fractions.sum()
    dates = rng.integers(0, 360, N), rng.choice(360, N, p=fractions), np.arange(360)
    source, target, calendar = ({"month": d // 30, "day": d % 30, "x": rng.normal(size=len(d))} for d in dates)
    by_counting = np.sqrt(np.mean(1 / (N * fractions)) + 360 / N)
    assert (
        compute_rms(sy.Reweighter(n_jobs=1).fit(source, target).log_ratio(calendar) - np.log(360 * fractions))
        < 1.1 * by_counting
    )


def test_a_wide_table_of_categories_takes_little_memory(rng):
    source, target = rng.integers(0, 30, (2, 250, 120))
    tracemalloc.start()
    try:
        fitted = sy.Reweighter(n_folds=2, n_jobs=1).fit(source, target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * (120 * 30) ** 2  # one matrix over all pairs of values
    assert fitted.log_ratio(rng.integers(0, 30, (500, 120))).std() < 0.3


@pytest.mark.parametrize("seed", SEEDS)
def test_ratio_is_learned_in_the_low_weight_tail_of_a_spectrum(seed):
    source, target = 20 * 50 ** np.random.default_rng(seed).random((2, N))
    fitted = sy.Reweighter(n_jobs=1).fit(source, target, source_weight=source**-4, target_weight=target**-3.5)
    pt = np.array([21, 30, 50, 100, 300, 900])
    assert fitted.ratio(pt) == pytest.approx(3.5 / 4 * np.sqrt(pt / 20), rel=0.1)


@pytest.mark.parametrize("effort", ["default", "fast"])
@pytest.mark.parametrize("seed", SEEDS)
def test_low_weight_rows_may_have_large_ratios(seed, effort):
    source, target = np.random.default_rng(seed).uniform(0, 12, (2, N))
    fitted = sy.Reweighter(classifier=sy.RatioClassifier(effort)).fit(source, target, source_weight=np.exp(-source))
    assert np.average(source > 6, weights=fitted.weights(source, np.exp(-source))) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_rows_under_other_weights_give_the_weights_ratio(seed):
    rows = np.random.default_rng(seed).normal(size=(8_000, 2))
    weight, central = np.exp(0.03 * rows[:, 0]), np.abs(rows).max(axis=1) < 3
    fitted = sy.Reweighter(n_jobs=1).fit(rows, rows, target_weight=weight)
    for ratio in (fitted.source_ratio(), fitted.ratio(rows)):
        np.testing.assert_allclose(ratio[central], (weight / weight.mean())[central], atol=0.005)


@pytest.mark.parametrize("n_runs", [2, 5])
def test_shift_is_detected_when_large_events_unbalance_the_folds(n_runs):
    recovered_fractions = []
    for rng in map(np.random.default_rng, SEEDS):
        source = {"z": rng.normal(0, 1, 2_000), "run": np.arange(2_000) % n_runs}
        target = {"z": rng.normal(0.5, 1, 2_000), "run": n_runs + np.arange(2_000)}
        fitted = sy.Reweighter(event_id="run", n_jobs=1).fit(source, target)
        recovered_fractions.append(np.average(source["z"], weights=fitted.source_ratio()) / 0.5)
    assert np.mean(recovered_fractions) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("effort", ["default", "fast"])
def test_weights_may_span_more_decades_than_float32(rng, effort):
    source, target = rng.uniform(0, 100, (2, 1_500))
    reweighter = sy.Reweighter(classifier=sy.RatioClassifier(effort), n_jobs=1)
    with pytest.warns(UserWarning, match="effective size"):
        reweighter.fit(source, target, source_weight=np.exp(-source), target_weight=np.exp(-0.98 * target))
    assert np.diff(reweighter.log_ratio([5, 55])) == pytest.approx(1, abs=0.5)


def test_a_column_may_span_all_of_float64(rng):
    source, target = (np.c_[rng.normal(mean, 1, 1_500), 1.7e308 * rng.uniform(-1, 1, 1_500)] for mean in (0, 1))
    assert sy.Reweighter(n_jobs=1).fit(source, target).log_ratio([[0, 0], [1, 1e308]]) == pytest.approx(
        [-0.5, 0.5], abs=0.2
    )


@pytest.mark.parametrize("shift", [0, 0.2])
def test_rows_of_one_event_are_not_memorized(shift):
    def generate_events(rng, mean):
        return np.c_[np.repeat(rng.normal(mean, 1, (1_000, 2)), 3, axis=0), rng.normal(mean, 1, 3_000)]

    errors = []
    for rng in map(np.random.default_rng, SEEDS):
        fitted, fresh = (
            sy.Reweighter(n_jobs=1).fit(generate_events(rng, 0), generate_events(rng, shift)),
            generate_events(rng, 0),
        )
        errors.append(np.std(fitted.log_ratio(fresh) - shift * fresh.sum(axis=1)))
    assert compute_rms(errors) < (0.17 if shift else 0.07)  # no weights at all miss this shift by 0.35


def test_weak_shift_is_shrunk_but_not_to_zero():
    slopes, recovered_fractions, errors = np.array([0.12, 0.08, -0.08, 0, 0, 0]), [], []
    for rng in map(np.random.default_rng, range(6)):
        source, target, fresh = rng.normal(size=(3, 2_000, 6))
        result, truth = sy.Reweighter(n_jobs=1).fit(source, target + slopes).log_ratio(fresh), fresh @ slopes
        recovered_fractions.append(np.cov(result, truth)[0, 1] / truth.var())
        errors.append(np.var(result - truth) / truth.var())
    assert min(recovered_fractions) > 0.1
    assert np.mean(errors) < 0.5
