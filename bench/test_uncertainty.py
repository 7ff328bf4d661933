"""Replicas: how well they cover the exact ratio's answer, and what they cost. Refits on resampled rows are the peer."""

import time
from functools import cache

import numpy as np
import pytest
from scipy import stats

import steelyard as sy
from bench.scoring import NON_GAUSSIAN

N_FRESH = 40_000
N_REFITS = 8


@cache
def make_test_sample(name):
    """Return source rows, a prior that changes their spectrum, and decile indices of columns and derived values."""
    rng = np.random.default_rng(16)
    rows = NON_GAUSSIAN[name].sample(0, N_FRESH, rng)
    scores = stats.norm.ppf((stats.rankdata(rows, axis=0) - 0.5) / N_FRESH)
    observables = list(rows.T)
    for _ in range(3):
        a, b, c = scores[:, rng.permutation(rows.shape[1])[:3]].T
        observables += [a * b, np.hypot(b, c), np.maximum(a, c) - np.abs(b)]
    bin_indices = [np.searchsorted(np.quantile(x, np.arange(1, 10) / 10), x) for x in observables]
    return rows, np.exp(0.5 * scores[:, 0].clip(-2.5, 2.5)), [np.unique(x, return_inverse=True)[1] for x in bin_indices]


def compute_bin_fractions(name, ratio):
    _, prior, bin_indices = make_test_sample(name)
    weight = prior * ratio / (prior @ ratio)
    return np.concatenate([np.bincount(indices, weight) for indices in bin_indices])


def compute_errors_and_widths(name, ratio, replicas):
    """Return the relative error and the relative replica width of each bin's weight fraction."""
    truth = compute_bin_fractions(name, np.exp(NON_GAUSSIAN[name].log_ratio(make_test_sample(name)[0])))
    widths = np.std([compute_bin_fractions(name, replica) for replica in replicas], axis=0, ddof=1)
    return np.array([compute_bin_fractions(name, ratio) / truth - 1, widths / truth])


def make_samples(name, n_rows, seed):
    rng = np.random.default_rng([n_rows, seed])
    return [NON_GAUSSIAN[name].sample(label, n_rows, rng) for label in (0, 1)]


def fit_bootstrap_models(source, target, n_refits):
    """Yield a new fit to each Poisson resample."""
    rng = np.random.default_rng(0)
    for seed in range(n_refits):
        counts = rng.poisson(1, len(source)), rng.poisson(1, len(target))
        yield sy.Reweighter(n_replicas=0, random_state=seed).fit(
            source, target, source_weight=counts[0], target_weight=counts[1]
        )


def compute_coverage(measurements, sigma_count):
    errors, widths = np.hstack(measurements)
    return np.mean(np.abs(errors) < sigma_count * widths)


def record_coverage(record_metric, label, measurements, *, has_bounds, detail=False):
    errors, widths = np.hstack(measurements)
    for description, value, bounds in [
        ("coverage at one sigma", compute_coverage(measurements, 1), {"min_value": 0.65, "max_value": 0.85}),
        ("coverage at two sigma", compute_coverage(measurements, 2), {"min_value": 0.93}),
        ("width over the true rms error", np.linalg.norm(widths) / np.linalg.norm(errors), {"max_value": 1.4}),
    ]:
        record_metric(f"{label}: {description}", value, detail=detail, **(bounds if has_bounds else {}))


@pytest.mark.long
@pytest.mark.parametrize(("n_rows", "n_seeds"), [(5_000, 4), (100_000, 2)])
def test_replicas_cover_the_truth(record_metric, scale_rows, n_rows, n_seeds):
    measurements = {name: [] for name in NON_GAUSSIAN}
    for name, results in measurements.items():
        fresh = make_test_sample(name)[0]
        for seed in range(n_seeds):
            reweighter = sy.Reweighter(random_state=seed).fit(*make_samples(name, scale_rows(n_rows), seed))
            results.append(compute_errors_and_widths(name, reweighter.ratio(fresh), reweighter.replica_ratios(fresh).T))
        record_coverage(
            record_metric, f"Replicas, {name}, {n_rows:,} rows a side", results, has_bounds=False, detail=True
        )
    all_results = [result for results in measurements.values() for result in results]
    record_coverage(record_metric, f"Replicas, eight problems, {n_rows:,} rows a side", all_results, has_bounds=True)
    coverages = {name: compute_coverage(results, 2) for name, results in measurements.items()}
    worst = min(coverages, key=coverages.get)
    record_metric(f"The same: coverage at two sigma, at worst ({worst})", coverages[worst], min_value=0.9)


@pytest.mark.long
def test_refits_cover_the_truth(record_metric):
    measurements = []
    for name in NON_GAUSSIAN:
        fresh, (source, target) = make_test_sample(name)[0], make_samples(name, 5_000, 0)
        nominal = sy.Reweighter(n_replicas=0).fit(source, target).ratio(fresh)
        measurements.append(
            compute_errors_and_widths(
                name, nominal, [each.ratio(fresh) for each in fit_bootstrap_models(source, target, N_REFITS)]
            )
        )
    record_coverage(record_metric, "Eight refits, eight problems, 5,000 rows a side", measurements, has_bounds=False)


def measure_cpu_seconds(call, rounds):
    """Return the minimum CPU time over `rounds`. On one thread it equals the wall time, and is insensitive to load."""
    durations = []
    for _ in range(rounds):
        start = time.process_time()
        call()
        durations.append(time.process_time() - start)
    return min(durations)


@pytest.mark.parametrize(("n_rows", "rounds"), [(5_000, 3), (100_000, 1)])
def test_cost_of_a_fit(record_metric, scale_rows, n_rows, rounds):
    source, target = make_samples("detector", scale_rows(n_rows), 0)
    sy.Reweighter(n_jobs=1).fit(source[:500], target[:500])  # the first fit of a process imports modules
    without_replicas, varied = (
        measure_cpu_seconds(lambda n=n: sy.Reweighter(n_replicas=n, n_jobs=1).fit(source, target), rounds)
        for n in (0, "auto")
    )
    record_metric(
        f"Time of a default fit with replicas over one without, {n_rows:,} rows a side",
        varied / without_replicas,
        max_value=1.25,
    )


def test_cost_of_a_small_binned_fit(record_metric):
    source, target = (rows[:, :2] for rows in make_samples("detector", 1_000, 0))
    without_replicas, varied = (
        measure_cpu_seconds(
            lambda n=n: sy.Reweighter(classifier=sy.HistogramClassifier(), n_replicas=n).fit(source, target), 9
        )
        for n in (0, "auto")
    )
    record_metric(
        "Milliseconds that replicas add to a binned fit of 1,000 rows", 1e3 * (varied - without_replicas), detail=True
    )


def test_cost_of_applying(record_metric, scale_rows):
    times = []
    for name in NON_GAUSSIAN:
        reweighter = sy.Reweighter(n_jobs=1).fit(*make_samples(name, 5_000, 0))
        fresh = NON_GAUSSIAN[name].sample(0, scale_rows(200_000), np.random.default_rng(0))
        calls = reweighter.replica_weights, reweighter.weights
        times.append([measure_cpu_seconds(lambda call=call, fresh=fresh: call(fresh), 3) for call in calls])
        record_metric(
            f"Time of all replicas' weights over the nominal one, {name}", times[-1][0] / times[-1][1], detail=True
        )
    varied, nominal = np.sum(times, axis=0)
    record_metric(
        "Time of all 36 replicas' weights over the nominal one, eight problems", varied / nominal, max_value=4
    )


@pytest.mark.parametrize("binned", [True, False], ids=["one bin", "default"])
def test_yield_of_a_transfer_factor(record_metric, binned):
    rng = np.random.default_rng(68)
    failing, passing, application = (
        rng.exponential(scale, (n, 1)) for scale, n in [(30, 15_000), (25, 1_500), (30, 20_000)]
    )
    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier(1) if binned else None).fit(failing, passing)
    yields = reweighter.replica_weights(application, normalize="target").sum(axis=0)
    counting = np.sqrt(1 / len(failing) + 1 / len(passing))
    description = (
        f"Error of a transfer factor's yield over its counting error, {'one bin' if binned else 'default classifier'}"
    )
    record_metric(description, yields.std(ddof=1) / yields.mean() / counting, min_value=0.85, max_value=1.15)
