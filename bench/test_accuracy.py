"""The default classifier beside bagged boosters and untuned ones: error, fit time and memory."""

import threading
import time
from dataclasses import dataclass
from functools import cache, partial
from statistics import geometric_mean

import numpy as np
import psutil
import pytest

import steelyard as sy
from bench.reference import sample_pairs, tables
from bench.reference.held_out_problems import HELD_OUT_PROBLEMS
from bench.reference.peers import PEERS, fit_hep_ml, fit_lightgbm, score_method
from bench.reference.problems import PROBLEMS, compute_excess_loss
from bench.reference.sample_pairs import HELD_OUT_PAIRS, SAMPLE_PAIRS, compute_sample_efficiency
from bench.reference.strong_peers import fit_bagged_catboost, fit_bagged_lightgbm, fit_single_lightgbm
from bench.scoring import NON_GAUSSIAN, SEEDS, SHIFTED, fit_default, fit_fast, score_over_seeds, score_simulation

BAGGED_PEERS = fit_bagged_catboost, fit_bagged_lightgbm


@pytest.fixture(scope="module", autouse=True)
def load_lazy_modules():
    """Fit once, so that no timing includes an import."""
    for fit_method in fit_default, fit_fast, fit_single_lightgbm:
        score_method(fit_method, PROBLEMS["cells"], 2_000, test_row_count=100)


@dataclass(frozen=True)
class PairResult:
    """The comparison on one pair over `SEEDS`. Gains are arithmetic means, and all else geometric means."""

    summary: str
    """The gains and the fit times."""
    efficiency: float
    """The default's sample efficiency against the better bagged peer. The other three are against bagged LightGBM."""
    speedup: float
    fast_efficiency: float
    fast_speedup: float


@cache
def compare_on_pair(name):
    def score_seeds(fit_method, training_fraction=1.0):
        scores = [sample_pairs.score_method(fit_method, SAMPLE_PAIRS[name], seed, training_fraction) for seed in SEEDS]
        gains, seconds = np.transpose(scores)
        return gains, geometric_mean(seconds)

    def measure_efficiency(fit_method, gains, peer_gains):
        half_sample_gains, _ = score_seeds(fit_method, 0.5)
        return geometric_mean(map(compute_sample_efficiency, gains, half_sample_gains, peer_gains, strict=True))

    gains, seconds = score_seeds(fit_default)
    fast_gains, fast_seconds = score_seeds(fit_fast)
    lightgbm_gains, lightgbm_seconds = score_seeds(fit_bagged_lightgbm)
    catboost_gains, _ = score_seeds(fit_bagged_catboost)
    return PairResult(
        summary=(
            f"gain {gains.mean():.1f} in {seconds:.2g} s; `fast` {fast_gains.mean():.1f} in {fast_seconds:.2g} s; "
            f"LightGBM {lightgbm_gains.mean():.1f} in {lightgbm_seconds:.2g} s; CatBoost {catboost_gains.mean():.1f}"
        ),
        efficiency=measure_efficiency(fit_default, gains, np.maximum(lightgbm_gains, catboost_gains)),
        speedup=lightgbm_seconds / seconds,
        fast_efficiency=measure_efficiency(fit_fast, fast_gains, lightgbm_gains),
        fast_speedup=lightgbm_seconds / fast_seconds,
    )


@pytest.mark.long
@pytest.mark.parametrize("is_held_out", [False, True], ids=["tuned", "held_out"])
def test_natural_pairs(record_metric, shared_directory, is_held_out):
    results = {name: compare_on_pair(name) for name in SAMPLE_PAIRS if (name in HELD_OUT_PAIRS) == is_held_out}
    for name, result in results.items():
        record_metric(f"{name}: sample efficiency ({result.summary})", result.efficiency)
    description = f"{len(results)} natural pairs, {'not ' if is_held_out else ''}tuned on"
    record_metric(
        f"{description}: sample efficiency against the better bagged peer",
        geometric_mean(result.efficiency for result in results.values()),
    )


@pytest.mark.long
def test_natural_pairs_together(record_metric, shared_directory):
    """In the same run as `test_natural_pairs`, this reuses its fits."""
    results = {name: compare_on_pair(name) for name in SAMPLE_PAIRS}

    def record_mean(description, field_name, min_value):
        value = geometric_mean(getattr(result, field_name) for result in results.values())
        record_metric(description, value, min_value=min_value)

    record_mean(
        f"All {len(results)} natural pairs: sample efficiency against the better bagged peer", "efficiency", 1.6
    )
    worst = min(results, key=lambda name: results[name].efficiency)
    record_metric(f"The same, at worst ({worst})", results[worst].efficiency, min_value=0.9)
    record_mean("Natural pairs: times as fast to fit as bagged LightGBM", "speedup", 2)
    record_mean("`fast` on natural pairs: sample efficiency against bagged LightGBM", "fast_efficiency", 1)
    record_mean("`fast` on natural pairs: times as fast to fit as bagged LightGBM", "fast_speedup", 5)


def compare_with_bagged_peers(record_metric, description, scores, *, min_gain, min_speedup, min_worst_gain=None):
    """`scores` are (error, seconds) by method and problem."""
    gains, speedups = {}, []
    for name, (error, seconds) in scores[fit_default].items():
        (light, light_seconds), (cat, _) = scores[fit_bagged_lightgbm][name], scores[fit_bagged_catboost][name]
        gains[name] = min(light, cat) / error
        speedups.append(light_seconds / seconds)
        summary, peer_summary = f"{error:.3g} in {seconds:.2g} s", f"LightGBM {light:.3g} in {light_seconds:.2g} s"
        record_metric(f"{name}: times lower error ({summary}; {peer_summary}; CatBoost {cat:.3g})", gains[name])
    record_metric(
        f"{description}: times lower error than the better bagged peer",
        geometric_mean(gains.values()),
        min_value=min_gain,
    )
    if min_worst_gain:
        worst = min(gains, key=gains.get)
        record_metric(f"The same, at worst ({worst})", gains[worst], min_value=min_worst_gain)
    record_metric(
        f"{description}: times as fast to fit as bagged LightGBM", geometric_mean(speedups), min_value=min_speedup
    )


def test_real_tables(record_metric, shared_directory):
    fit_methods = *BAGGED_PEERS, fit_default, fit_single_lightgbm, fit_fast
    scores = {
        fit_method: score_over_seeds(tables.score_method, fit_method, tables.TABLES) for fit_method in fit_methods
    }
    description = "Real tables with an artificial shift, tuned on"
    compare_with_bagged_peers(record_metric, description, scores, min_gain=1.68, min_speedup=2, min_worst_gain=1)
    gains, speedups = np.transpose(
        [np.divide(scores[fit_bagged_lightgbm][name], scores[fit_fast][name]) for name in tables.TABLES]
    )
    record_metric("`fast` on those tables: times lower error than bagged LightGBM", geometric_mean(gains), min_value=1)
    record_metric(
        "`fast` on those tables: times as fast to fit as bagged LightGBM", geometric_mean(speedups), min_value=5
    )
    ratios = {name: np.divide(scores[fit_fast][name], scores[fit_single_lightgbm][name]) for name in tables.TABLES}
    errors, seconds = np.transpose(list(ratios.values()))
    breakdown = ", ".join(f"{name} {error:.2f}" for name, error in zip(ratios, errors, strict=True))
    record_metric(f"`fast`: error over plain LightGBM's, worst of {breakdown}", errors.max(), max_value=1)
    record_metric("`fast`: fit time over plain LightGBM's", geometric_mean(seconds), max_value=2)


@pytest.mark.long
def test_simulated_problems(record_metric, scale_rows):
    n = scale_rows(100_000)
    scores = {
        fit_method: score_over_seeds(partial(score_simulation, row_count=n), fit_method, NON_GAUSSIAN)
        for fit_method in (*BAGGED_PEERS, fit_default)
    }
    description = f"Non-Gaussian simulations, {n:,} a side, tuned on"
    compare_with_bagged_peers(record_metric, description, scores, min_gain=2.2, min_speedup=3)


@pytest.mark.long
def test_held_out_simulations(record_metric, scale_rows):
    def score_at_own_size(fit_method, sized_problem, seed):
        problem, row_count = sized_problem
        return score_method(fit_method, problem, scale_rows(row_count), seed, test_row_count=scale_rows(25_000))

    scores = {
        fit_method: score_over_seeds(score_at_own_size, fit_method, HELD_OUT_PROBLEMS)
        for fit_method in (*BAGGED_PEERS, fit_default)
    }
    description = f"{len(HELD_OUT_PROBLEMS)} more simulations, not tuned on"
    compare_with_bagged_peers(record_metric, description, scores, min_gain=1, min_speedup=3, min_worst_gain=1)


@pytest.mark.parametrize(
    ("n", "min_gain"),
    [(5_000, 2), *(pytest.param(*case, marks=pytest.mark.long) for case in [(100_000, 4), (1_000_000, 2)])],
)
def test_untuned_peers(record_metric, scale_rows, n, min_gain):
    peers = [peer for peer in PEERS if n < 1_000_000 or peer is not fit_hep_ml]  # it would take half an hour
    gains = [
        min(score_method(r, p, scale_rows(n))[0] for r in peers) / score_method(fit_default, p, scale_rows(n))[0]
        for p in SHIFTED.values()
    ]
    description = (
        f"Five simulations, two of them Gaussian, {scale_rows(n):,} a side: "
        "times lower error than the best untuned peer"
    )
    record_metric(description, geometric_mean(gains), min_value=min_gain)


def test_fast_effort(record_metric, scale_rows):
    scores = [
        [score_method(fit_method, p, scale_rows(100_000)) for fit_method in (fit_fast, fit_lightgbm)]
        for p in SHIFTED.values()
    ]
    errors, seconds = np.transpose([np.divide(*pair) for pair in scores])
    record_metric(
        "`fast` on the same five, 100,000 a side: error over LightGBM's", geometric_mean(errors), max_value=0.5
    )
    record_metric("The same: fit time over LightGBM's", geometric_mean(seconds), max_value=2)


def test_no_shift(record_metric, scale_rows):
    errors = [score_method(fit_default, PROBLEMS["identical"], scale_rows(100_000), seed)[0] for seed in SEEDS]
    record_metric("No shift, 100,000 a side: error in millinats", np.mean(errors), max_value=0.02)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
def test_drift_of_z(record_metric, strategy):
    rng, drifts = np.random.default_rng(0), {}
    for name, problem in SHIFTED.items():
        fitted = sy.ConditionalReweighter(range(problem.n_z), strategy=strategy, verbose=False)
        fitted.fit(problem.sample(0, 100_000, rng), problem.sample(1, 100_000, rng))
        fresh = problem.sample(0, 1_000_000, rng)
        weights, changes = fitted.weights(fresh, kind="conditional"), []
        for z in fresh.T[: problem.n_z]:
            decile = np.searchsorted(np.unique(np.quantile(z, np.arange(1, 10) / 10)), z)
            changes.extend(np.bincount(decile, weights) / np.bincount(decile) / weights.mean() - 1)
        drifts[name] = 100 * np.sqrt(np.mean(np.square(changes)))
    breakdown = ", ".join(f"{name} {drift:.2f}" for name, drift in drifts.items())
    record_metric(
        f"Rms change of z deciles in %, {strategy}, worst of {breakdown}", max(drifts.values()), max_value=0.6
    )


@pytest.mark.long
def test_ten_million_rows_per_sample(record_metric):
    problem, rng, process = PROBLEMS["resonance"], np.random.default_rng(0), psutil.Process()

    def measure_memory():
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))

    def poll_memory():
        while not done.wait(0.05):
            peaks.append(measure_memory())

    done, peaks = threading.Event(), [measure_memory()]
    samples = np.empty((2, 10_000_000, 4))
    for label, first in np.ndindex(2, 40):
        samples[label, first * 250_000 :][:250_000] = problem.sample(label, 250_000, rng)
    threading.Thread(target=poll_memory, daemon=True).start()
    start = time.perf_counter()
    log_ratio = fit_default(*samples)
    seconds = time.perf_counter() - start
    done.set()
    fresh = np.vstack([problem.sample(label, 100_000, rng) for label in (0, 1)])
    error = 1e3 * compute_excess_loss(problem.log_ratio(fresh), log_ratio(fresh))
    record_metric(f"10M a side x 4 columns: seconds to fit (error {error:.2g} millinats)", seconds, max_value=300)
    record_metric(
        "The same: peak memory over the input's size, input included",
        (max(peaks) - peaks[0]) / samples.nbytes,
        max_value=4,
    )
