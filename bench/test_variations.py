"""Systematic variations: their error beside that of a refit, and their cost."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.stats import gmean

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference.effects import draw_effects
from bench.reference.more_problems import MORE_PROBLEMS
from bench.scoring import SHIFTED
from steelyard.model.predict import Prediction

SIMULATIONS = SHIFTED | MORE_PROBLEMS
SMALL_SIZES = (0.01, 0.02, 0.03, 0.04, 0.05) * 2
WEIGHT_NOISE = 0.05  # of each row's factor, independent of its features, as in a generator's scale weights


def make_arguments(effect, problem, samples, rng, *, has_other_rows=False):
    """Return the arguments of `fit` that an effect replaces."""
    role, rows = ("source", "target")[effect.label], samples[effect.label]
    if has_other_rows:
        return {role: effect.sample_rows(problem, len(rows), rng)}
    return {f"{role}_weight": effect.compute_factors(rows) * rng.normal(1, WEIGHT_NOISE, len(rows))}


def measure_errors(problem, row_count, sizes, seed, *, has_other_rows=False):
    """Return the rms error of each effect over its size, on new rows of the target: as a variation, and as a refit."""
    rng = np.random.default_rng(seed)
    samples = [problem.sample(label, row_count, rng) for label in (0, 1)]
    effects, rows = draw_effects(problem, sizes, rng), problem.sample(1, 20_000, rng)
    all_arguments = [make_arguments(effect, problem, samples, rng, has_other_rows=has_other_rows) for effect in effects]
    variations = {f"v{index}": sy.Variation(**arguments) for index, arguments in enumerate(all_arguments)}
    reweighter = sy.Reweighter(n_replicas=0, verbose=False).fit(*samples, variations=variations)
    errors = []
    for name, effect, arguments in zip(reweighter.variation_names_, effects, all_arguments, strict=True):
        refit = sy.Reweighter(n_replicas=0, verbose=False).fit(
            **{"source": samples[0], "target": samples[1]} | arguments
        )
        expected = reweighter.log_ratio(rows) + effect.compute_log_change(rows)
        estimates = reweighter.log_ratio(rows, variation=name), refit.log_ratio(rows)
        errors.append([np.sqrt(np.mean((estimate - expected) ** 2)) / effect.size for estimate in estimates])
    return np.array(errors)


@pytest.mark.long
def test_small_variations(record_metric, scale_rows):
    row_count = scale_rows(20_000)
    errors = {
        name: measure_errors(problem, row_count, SMALL_SIZES, seed)
        for seed, (name, problem) in enumerate(SIMULATIONS.items(), 100)
    }
    for name, values in errors.items():
        record_metric(f"{name}: error over size (refit {gmean(values[:, 1]):.2g})", gmean(values[:, 0]), detail=True)
    variations, refits = np.concatenate(list(errors.values())).T
    description = f"{len(variations)} variations of 1-5% in the weights, {row_count:,} a side: error over size"
    record_metric(description, gmean(variations), max_value=0.2)
    record_metric("The same, at worst", variations.max())
    record_metric("The same: error over a refit's", gmean(variations / refits), max_value=0.2)


@pytest.mark.long
@pytest.mark.parametrize(("size", "has_other_rows"), [(0.3, False), (0.3, True), (0.05, True)])
def test_large_variations_and_other_rows(record_metric, scale_rows, size, has_other_rows):
    measure = partial(measure_errors, row_count=scale_rows(20_000), sizes=[size] * 2, has_other_rows=has_other_rows)
    errors = [measure(problem, seed=seed) for seed, problem in enumerate(SIMULATIONS.values(), 200)]
    variations, refits = np.concatenate(errors).T
    description = (
        f"{len(variations)} variations of {size:.0%} {'with other rows' if has_other_rows else 'in the weights'}"
    )
    details = f"at worst {max(variations / refits):.2f}; over size {gmean(variations):.2f}"
    record_metric(f"{description}: error over a refit's ({details})", gmean(variations / refits), max_value=1)


def compute_all_weights(model, rows, names):
    """Compute the weights in one pass, as `apply` and `templates` do."""
    prediction = Prediction(model, rows, kind="joint")
    ratios = prediction.compute_ratios(variations=names).T
    return [prediction.compute_weights(ratio, variation=name) for name, ratio in zip(names, ratios, strict=True)]


def measure_costs(problem, row_count, stage_count, input_row_count, directory):
    """Return the time with ten variations over that without: of a fit, of weights in memory, and of a Parquet file."""
    rng = np.random.default_rng(0)
    samples = [problem.sample(label, row_count, rng) for label in (0, 1)]
    effects = draw_effects(problem, SMALL_SIZES, rng)
    variations = {
        f"v{index}": sy.Variation(**make_arguments(effect, problem, samples, rng))
        for index, effect in enumerate(effects)
    }
    source, target, rows = map(name_columns, (*samples, problem.sample(0, input_row_count, rng)))
    pq.write_table(pa.table(rows), directory / "rows.parquet")
    estimator = sy.Reweighter() if stage_count == 1 else sy.ConditionalReweighter(list(rows)[: problem.n_z])
    estimator.set_params(verbose=False)
    seconds = []
    for selected in ({}, variations):
        reweighter, fit_seconds = measure_best_time(partial(estimator.fit, source, target, variations=selected), 2)
        names = [None, *selected]
        weights, memory_seconds = measure_best_time(partial(compute_all_weights, reweighter.model_, rows, names), 3)
        assert np.array_equal(weights[-1], reweighter.weights(rows, kind="joint", variation=names[-1]))
        paths = directory / "rows.parquet", directory / "weights.parquet"
        _, file_seconds = measure_best_time(partial(reweighter.apply, *paths, kind="joint", overwrite=True), 3)
        seconds.append([fit_seconds, memory_seconds, file_seconds])
    return np.divide(*seconds[::-1])


def name_columns(rows):
    return {f"x{index}": np.ascontiguousarray(column) for index, column in enumerate(rows.T)}


@pytest.mark.parametrize(
    ("n", "stage_count"), [(20_000, 1), (20_000, 2), pytest.param(100_000, 1, marks=pytest.mark.long)]
)
def test_cost(record_metric, scale_rows, tmp_path, n, stage_count):
    names = "gaussian", "detector", "resonance", "trips"
    costs = [
        measure_costs(SIMULATIONS[name], scale_rows(n), stage_count, scale_rows(500_000), tmp_path) for name in names
    ]
    setting = f"Ten variations, {scale_rows(n):,} a side, {('one stage', 'two stages')[stage_count - 1]}"
    goals = {"the fit": 1.3, "weights in memory": 2, "`apply` to Parquet": 2}
    for (task, max_cost), values in zip(goals.items(), np.transpose(costs), strict=True):
        breakdown = ", ".join(f"{name} {cost:.2f}" for name, cost in zip(names, values, strict=True))
        record_metric(f"{setting}: time of {task} over that without ({breakdown})", gmean(values), max_value=max_cost)
