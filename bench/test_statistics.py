"""The calibration of p-values, verdicts, intervals and estimates. Nothing here is timed."""

from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from densratio import densratio
from lightgbm import LGBMRegressor
from scipy.special import ndtri
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import steelyard as sy
from bench.reference import nist, shifts
from bench.reference.problems import PROBLEMS
from bench.test_fit import estimate_skada_ratio
from steelyard import CovariateShiftRegressor, wls
from steelyard.data.sample import read_sample
from steelyard.demos import sugiyama
from steelyard.diagnostics.checks.conditional import compare_slices, compare_spectra
from steelyard.diagnostics.checks.joint import compute_weighted_auc
from steelyard.diagnostics.checks.pair import make_pair
from steelyard.diagnostics.checks.variables import choose_edges, compare_variables

SHIFTED = [name for name in PROBLEMS if name != "identical"]
EVEN_ROWS = ndtri((np.arange(5000) + 0.5) / 5000)  # a source sample with no sampling noise


def sample_null(kind, n, rng):
    """Return columns z and x of two samples that agree once weighted, and their weights."""
    source, target = rng.normal(size=(2, n, 2))
    if kind == "unit":
        return source, np.ones(n), target, np.ones(n)
    if kind == "log-normal":
        return source, rng.lognormal(size=n), target, rng.lognormal(size=n)
    if kind == "20% negative":
        signs = np.where(rng.random((2, n)) < 0.2, -1.0, 1.0)
        return source, signs[0], target, signs[1]
    target += [0.3, 0.7]
    return source, np.exp(source @ [0.3, 0.7]), target, np.ones(n)


def compute_null_p_values(kind, rng):
    source, source_weight, target, target_weight = sample_null(kind, 4000, rng)
    samples = read_sample(source, source_weight, "source"), read_sample(target, target_weight, "target")
    pair = make_pair(*samples, [0, 1], None, {})
    x = pair.select_variables([1])
    [(feature, _)] = compare_variables(x, {1: "x"}, choose_edges(x, None), 1.0, "both", 1)
    # The mean of this conditional ratio is 1 at every z, and its variance grows with z.
    scale = 0.3 + 0.1 * np.tanh(source[:, 0])
    [spectrum] = compare_spectra(
        pair.select_variables([0]), np.exp(scale * rng.normal(size=4000) - scale**2 / 2), None, 1
    )
    filled, small_histogram = (
        sy.histograms(r[:n, 1], w[:n], range=(-4, 4))[0]
        for r, w, n in ((source, source_weight, None), (target, target_weight, 400))
    )
    return {
        "chi-square": feature.p_value,
        "chi-square against 400 rows": filled.chi_square(small_histogram).p_value,
        "KS": feature.after.ks_p_value,
        "KS in a slice of z": next(compare_slices(pair, [0], [1], 1)).p_value,
        "z spectrum": spectrum.p_value,
        "AUC of a fixed score": compute_weighted_auc(source[:, 1], source_weight, target[:, 1], target_weight).p_value,
    }


@pytest.mark.long
def test_p_values_under_the_null(record_metric, scale_trials):
    n_trials, rejected = scale_trials(2000), Counter()
    for kind in ("unit", "log-normal", "20% negative", "exact ratio"):
        rng = np.random.default_rng(1)
        for _ in range(n_trials):
            rejected.update(
                {f"{test}, {kind} weights": int(p < 0.05) for test, p in compute_null_p_values(kind, rng).items()}
            )
    for test, count in rejected.items():
        record_metric(f"{test}: share of null p-values below 0.05", count / n_trials, detail=True)
    furthest = max(np.divide(list(rejected.values()), n_trials), key=lambda fraction: abs(fraction - 0.05))
    description = f"Share of {n_trials:,} null p-values below 0.05: the worst of {len(rejected)} tests and weightings"
    record_metric(description, furthest, min_value=0.03, max_value=0.07)


def run_closure(problem, n, rng, kind):
    source, target = problem.sample(0, n, rng), problem.sample(1, n, rng)
    ratio = None if kind is None else np.exp(problem.log_ratio(source, kind))
    conditional = np.exp(problem.log_ratio(source, "conditional")) if kind == "joint" else None
    return sy.closure(source, target, ratio=ratio, z=range(problem.n_z), conditional=conditional)


@pytest.mark.long
def test_verdicts(record_metric, scale_rows, scale_trials):
    failed, passed = {}, {}
    for sizes, repeats in (([2_000], 20), ([20_000], 4), ([200_000, 2_000_000], 1)):
        rng, cases = np.random.default_rng(sizes), product(sizes, PROBLEMS.values(), range(scale_trials(repeats)))
        verdicts = np.array([run_closure(problem, scale_rows(n), rng, "joint").verdict for n, problem, _ in cases])
        case = f"{' and '.join(f'{n:,}' for n in sizes)} rows"
        failed[case], passed[case] = np.mean(verdicts == "fail"), np.mean(verdicts == "pass")
    for n, shift in ((200, 1.0), (200, 1.5), (500, 1.5)):
        rng = np.random.default_rng(n)
        draws = ((rng.normal(size=n), rng.normal(shift, size=n)) for _ in range(scale_trials(300)))
        verdicts = np.array([sy.closure(x, y, ratio=np.exp(shift * x)).verdict for x, y in draws])
        failed[f"{n} rows, {shift:g} sigma apart"] = np.mean(verdicts == "fail")
    for case, fraction in failed.items():
        record_metric(f"Exact ratios at {case}: share that fail", fraction, detail=True)
    record_metric(
        f"Exact ratios: share that fail, at worst ({max(failed, key=failed.get)})", max(failed.values()), max_value=0.02
    )
    record_metric(
        f"Exact ratios: share that pass, at worst ({min(passed, key=passed.get)})", min(passed.values()), min_value=0.85
    )
    rng = np.random.default_rng(2)
    wrong = [
        run_closure(PROBLEMS[name], scale_rows(100_000), rng, kind).verdict
        for kind in (None, "marginal")
        for name in SHIFTED
    ]
    record_metric("No ratio, or the marginal alone: share that fail", wrong.count("fail") / len(wrong), min_value=1)


@pytest.mark.long
def test_replica_intervals_cover(record_metric, scale_trials):
    """The reweighted mean of fresh source rows, against the target's true mean. The classifier is well specified."""
    rng, n_trials, errors, replica_stds = np.random.default_rng(3), scale_trials(500), [], []
    for trial in range(n_trials):
        source, target = rng.normal(size=2000), rng.normal(0.5, size=2000)
        reweighter = sy.Reweighter(
            classifier=LogisticRegression(), n_replicas=12, n_folds=2, random_state=trial, n_jobs=1
        ).fit(source, target)
        ratios = np.column_stack([reweighter.ratio(EVEN_ROWS), reweighter.replica_ratios(EVEN_ROWS)])
        mean, *replicas = EVEN_ROWS @ ratios / ratios.sum(axis=0)
        errors.append(abs(mean - 0.5))
        replica_stds.append(np.std(replicas, ddof=1))
    description = f"Coverage of a reweighted mean at one sigma, 12 replicas, {n_trials} trials"
    record_metric(description, np.mean(np.less(errors, replica_stds)), min_value=0.60, max_value=0.76)
    record_metric(
        "Spread over replicas, over the true error (rms)",
        np.linalg.norm(replica_stds) / np.linalg.norm(errors),
        detail=True,
    )


def test_certified_digits(record_metric, shared_directory):
    cases = [nist.read_dataset(shared_directory / "data" / "nist-strd", name) for name in nist.NAMES]
    digits = []
    for case in cases + [case.add_row_weights() for case in cases]:
        fit = wls(case.X, case.y, case.weights, intercept=case.intercept)
        digits.append(case.count_correct_digits(np.r_[fit.intercept, fit.coef][-len(case.coef) :]))
    record_metric("`wls` on NIST's regressions, plain and weighted: fewest correct digits", min(digits), min_value=7)


def sample_curved_shift(n_rows, mean, width, rng):
    """x moves from N(0, 1) to N(mean, width^2). The truth is the target's best line through x^2 plus noise."""
    x = rng.normal(size=n_rows)
    w = np.exp(x**2 / 2 - ((x - mean) / width) ** 2 / 2)
    return x, rng.normal(x**2, 0.5 + np.abs(x) / 2), w, [width**2 - mean**2, 2 * mean]


def sample_linear_shift(rng):
    x = rng.normal(size=150)
    return x, rng.normal(x), np.exp(x), [0, 1]


def sample_sugiyama_shift(rng):
    d, line = sugiyama.generate_samples(rng.integers(2**32)), sugiyama.fit_optimal_line()
    return d.x, d.y, sugiyama.compute_exact_ratio(d.x), [line.intercept, *line.coef]


def measure_coverage(draw, n_trials):
    """Return the lower of the two coefficients' coverages by the sandwich intervals."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(n_trials):
        x, y, w, truth = draw(rng)
        limits = wls(x, y, w, stderr=True).intervals()
        low, high = np.array([limits.intercept, *limits.coef]).T
        covered.append((low < truth) & (truth < high))
    return np.mean(covered, axis=0).min()


@pytest.mark.long
def test_wls_intervals_cover(record_metric, scale_trials):
    draws = [
        *(partial(sample_curved_shift, n, 0.7, 0.8) for n in (150, 2_000)),
        sample_linear_shift,
        sample_sugiyama_shift,
    ]
    worst = min(measure_coverage(draw, scale_trials(4_000)) for draw in draws)
    record_metric("Coverage of `wls` intervals at 95%: the worst of four shifts", worst, min_value=0.92)
    # The estimand depends on a tail that most samples do not contain, which no interval from the sample can show.
    unbounded = measure_coverage(partial(sample_curved_shift, 150, 1, 1), scale_trials(4_000))
    record_metric("The same with unbounded weights, a wrong model and 150 rows", unbounded)


@pytest.mark.long
def test_sugiyama(record_metric, scale_trials):
    draws = map(sugiyama.generate_samples, range(scale_trials(1_000)))
    errors = [
        sugiyama.compute_target_error(CovariateShiftRegressor().fit(d.x, d.y, X_target=d.x_target)) for d in draws
    ]
    best = sugiyama.compute_target_error(sugiyama.fit_optimal_line())
    description = f"Sugiyama's problem, {len(errors):,} runs: target error (the best line has {best:.4f})"
    record_metric(description, np.mean(errors), max_value=0.076)


@pytest.mark.long
def test_small_samples_need_a_dedicated_classifier(record_metric, scale_trials):
    draws = list(map(sugiyama.generate_samples, range(scale_trials(50))))
    for who, reweighter in (("the small samples' own", None), ("the default", sy.Reweighter(n_replicas=0))):
        fits = (CovariateShiftRegressor(reweighter=reweighter).fit(d.x, d.y, X_target=d.x_target) for d in draws)
        error = np.mean(list(map(sugiyama.compute_target_error, fits)))
        record_metric(f"Sugiyama's problem, {len(draws)} runs: target error with {who} classifier", error, detail=True)


@pytest.mark.long
def test_a_flexible_model_under_seasonal_drift(record_metric, shared_directory, scale_trials):
    """Trained on January's flights for July's, whose delays also differ in ways that no feature shows."""
    flights = pd.read_parquet(shared_directory / "data/tables/flights.parquet")
    features, error_ratios = ["sched_dep_time", "sched_arr_time", "distance", "air_time"], []
    for seed in range(scale_trials(6)):
        source, target = (flights[flights.month == month].sample(3_000, random_state=seed) for month in (1, 7))
        X, y, X_target = source[features], source.arr_delay, target[features]
        booster = LGBMRegressor(n_estimators=40, num_leaves=15, n_jobs=1, verbose=-1)
        fits = CovariateShiftRegressor(booster, cv=5).fit(X, y, X_target=X_target), clone(booster).fit(X, y)
        weighted_error, unweighted_error = (np.mean((fit.predict(X_target) - target.arr_delay) ** 2) for fit in fits)
        error_ratios.append(weighted_error / unweighted_error)
    description = (
        f"LightGBM from January's flights to July's: error over that of no weights, {len(error_ratios)} splits"
    )
    record_metric(description, np.mean(error_ratios), max_value=1.005)


def estimate_ulsif_ratio(X, X_target):
    np.random.seed(0)  # noqa: NPY002, since densratio draws its centres from the global state
    return densratio(X_target, X, verbose=False).compute_density_ratio(X)


def fit_with_peer_weights(peer, d):
    """Peers get standardised columns, which their kernels and penalties need."""
    scale = StandardScaler().fit(d.X).transform
    return wls(d.X, d.y, peer(scale(d.X), scale(d.X_target)))


CONTENDERS = {
    "steelyard": lambda d: CovariateShiftRegressor().fit(d.X, d.y, X_target=d.X_target),
    "unweighted": lambda d: wls(d.X, d.y),
    "skada, inverted": partial(fit_with_peer_weights, estimate_skada_ratio),
    "densratio": partial(fit_with_peer_weights, estimate_ulsif_ratio),
}


@pytest.mark.long
def test_shifts_in_public_data(record_metric, shared_directory, scale_trials):
    excesses = []
    for name, n_rows, runs in (("airfoil", 150, 30), ("airfoil", 750, 15), ("abalone", 150, 30), ("abalone", 2_000, 5)):
        seeds = range(scale_trials(runs))
        draws = [
            getattr(shifts, f"sample_{name}")(shared_directory / "data", np.random.default_rng(seed), n_rows)
            for seed in seeds
        ]
        errors = {who: np.array([d.compute_test_error(fit(d)) for d in draws]) for who, fit in CONTENDERS.items()}
        for who, values in errors.items():
            record_metric(f"{name}, {n_rows:,} source rows: target squared error, {who}", values.mean(), detail=True)
        excess = errors.pop("steelyard") - min(errors.values(), key=np.mean)
        excesses.append(excess.mean() / excess.std(ddof=1) * len(draws) ** 0.5)
    description = (
        "`CovariateShiftRegressor` on airfoil and abalone: worst excess over the best peer, in standard errors"
    )
    record_metric(description, max(excesses), max_value=2)


@pytest.mark.long
def test_simulated_shifts(record_metric, scale_trials):
    for name, draw in shifts.SIMULATED.items():
        draws = [draw(np.random.default_rng(seed), 150) for seed in range(scale_trials(30))]
        weighted_error, unweighted_error = (
            np.mean([d.compute_test_error(CONTENDERS[who](d)) for d in draws]) for who in ("steelyard", "unweighted")
        )
        record_metric(
            f"Simulated shift '{name}', 150 rows: error over that of no weights",
            weighted_error / unweighted_error,
            detail=True,
        )
