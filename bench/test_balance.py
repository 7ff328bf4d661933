"""How well weights are balanced, and what that costs in accuracy, effective size and time."""

import time
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import uproot

import steelyard as sy
from bench.reference import balancing, selections, tables
from steelyard.reweighting import pipeline

SEEDS = range(5)
Z, X = ["npv", "njets", "eta_1"], ["pt_1", "pt_2", "m_vis", "pt_met", "mt_1", "iso_1"]
HARMED_BY_EXACT_BALANCE = {
    **{f"sWeights, {f:.0%} signal": partial(balancing.make_sweighted, signal_fraction=f) for f in (0.5, 0.2, 0.05)},
    "outliers": balancing.make_outliers,
    "384 columns": partial(balancing.make_wide, shift=0.3),
}


def fit_default(source, target, target_weight=None, **options):
    return sy.Reweighter(n_replicas=0, verbose=False, **options).fit(source, target, target_weight=target_weight)


def sample_overlapping(table, selection, n_rows):
    """Sample a problem, and drop target rows whose category the source lacks, since no weights can match them."""
    problem = selections.sample_problem(table, selection, n_rows, seed=0)
    target = problem.target
    for name, texts in problem.source.select_dtypes(exclude="number").items():
        target = target[target[name].isin(texts)]
    return problem.source, target


def compute_max_smd(source, target, weights):
    """Return the maximum standardized mean difference over numeric columns, categories and missing-value indicators."""
    both = pd.concat([source, target], ignore_index=True)
    terms = pd.concat([pd.get_dummies(both), both.isna().add_suffix(" is missing")], axis=1).astype(float)
    source_terms, target_terms = terms[: len(source)], terms[len(source) :]
    means = source_terms.mul(weights, axis=0).sum() / source_terms.notna().mul(weights, axis=0).sum()
    return ((means - target_terms.mean()) / np.sqrt((source_terms.var() + target_terms.var()) / 2)).abs().max()


def test_standardised_differences(record_metric, shared_directory):
    settings = [*product(selections.TABLES, selections.SELECTIONS, [2_000])]
    settings += product(selections.TABLES, ["strong"], [20_000])
    differences = {}
    for setting in settings:
        source, target = sample_overlapping(*setting)
        fitted = fit_default(source, target, balance="means")
        differences[setting] = [
            compute_max_smd(source, target, w) for w in (fitted.source_weights(), fitted.ratio(source))
        ]
    print(pd.DataFrame(differences).T)
    balanced, deployed = np.max(list(differences.values()), axis=0)
    description = (
        'Largest standardised difference of a mean or a share with `balance="means"`, '
        f"in {len(differences)} real samples"
    )
    record_metric(description, balanced, max_value=0.01)
    record_metric("The same under the deployed model", deployed, detail=True)


def test_default_balance_does_no_harm(record_metric):
    """The error is the total variation distance from the true weights."""
    error_ratios = {}
    for name, make_problem in HARMED_BY_EXACT_BALANCE.items():
        errors = []
        for problem in map(make_problem, SEEDS):
            fits = [
                fit_default(problem.source, problem.target, problem.target_weight, balance=b) for b in ("auto", None)
            ]
            weights = [w for fit in fits for w in (fit.source_weights(), fit.weights(problem.source))]
            errors.append(list(map(problem.compute_error, weights)))
        cross_fitted, deployed, unbalanced_cross_fitted, unbalanced_deployed = np.array(errors).T
        error_ratios["`source_weights`", name] = cross_fitted.sum() / unbalanced_cross_fitted.sum()
        error_ratios["`weights`", name] = deployed.sum() / unbalanced_deployed.sum()
        worst_seed = max((cross_fitted / unbalanced_cross_fitted).max(), (deployed / unbalanced_deployed).max())
        record_metric(f"{name}: error over that with `balance=None`, worst seed and call", worst_seed, detail=True)
        error_ratios["cross-fitted over deployed", name] = cross_fitted.sum() / unbalanced_deployed.sum()
    for (call_name, name), error_ratio in error_ratios.items():
        record_metric(f"{name}, {call_name}: error over that with `balance=None`", error_ratio, detail=True)
    for call_name, limit in {"`source_weights`": 1.1, "`weights`": 1.1, "cross-fitted over deployed": None}.items():
        worst = max(HARMED_BY_EXACT_BALANCE, key=lambda name: error_ratios[call_name, name])
        description = (
            f"Error of {call_name} over that with `balance=None`"
            if limit
            else "Error of `source_weights` over the unbalanced deployed `ratio`'s"
        )
        record_metric(
            f"{description}, worst of sWeights, outliers and 384 columns ({worst})",
            error_ratios[call_name, worst],
            max_value=limit,
        )
    problems = (balancing.make_wide(seed, shift=0) for seed in SEEDS)
    sizes = [sy.summarize(fit_default(problem.source, problem.target).source_weights()).ess for problem in problems]
    record_metric("Smallest effective size of 1,000 rows of 384 columns with no shift", min(sizes), min_value=900)


def test_poor_overlap(record_metric):
    problems = [balancing.make_poor_overlap(seed) for seed in range(10)]
    for balance, limit in {"auto": 0.1, "means": 1e-4}.items():
        fits = (fit_default(problem.source, problem.target, balance=balance) for problem in problems)
        differences = [
            compute_max_smd(p.source, p.target, fit.source_weights()) for p, fit in zip(problems, fits, strict=True)
        ]
        description = (
            f'Largest standardised difference, 185 target rows with poor overlap, 10 seeds, `balance="{balance}"`'
        )
        record_metric(description, max(differences), max_value=limit)


def test_error_of_the_deployed_tilt(record_metric, shared_directory):
    def fit_log_ratio(source, target, balance):
        return fit_default(source, target, balance=balance).log_ratio

    added = {}
    for name, table in tables.TABLES.items():
        errors = [
            sum(tables.score_method(partial(fit_log_ratio, balance=b), table, seed)[0] for seed in range(3))
            for b in ("auto", None)
        ]
        added[name] = 100 * (errors[0] / errors[1] - 1)
        record_metric(f"{name}: % that the deployed tilt adds to the error", added[name], detail=True)
    worst = max(added, key=added.get)
    record_metric(
        f"% that the deployed tilt adds to the error on the real tables, at worst ({worst})", added[worst], max_value=3
    )


def test_conditional_weights_keep_z(record_metric, shared_directory, tmp_path):
    paths = [sorted((shared_directory / "data" / "cms-mutau").glob(pattern)) for pattern in ("[!R]*.root", "Run*.root")]
    files = {role: list(map(str, role_paths)) for role, role_paths in zip(("source", "target"), paths, strict=True)}
    source, target = (
        pd.DataFrame(uproot.concatenate(dict.fromkeys(role_paths, "Events"), library="np")) for role_paths in paths
    )
    before = np.average(source.njets, weights=source.weight)

    def measure_drift(weights):
        return 100 * abs((np.average(source.njets, weights=weights) - before) / (target.njets.mean() - before))

    written, deployed, costs = [], [], []
    for seed in range(3):
        output = tmp_path / str(seed)
        run = sy.run_card(
            shared_directory / "cards" / "type2.yml", output, **files, source_weight="weight", x=X, seed=seed
        )
        written.append(measure_drift(pd.read_parquet(output / "weights.parquet").weight))
        deployed.append(measure_drift(source.weight * run.reweighter.ratio(source)))
        fitted = sy.ConditionalReweighter(Z, X, n_replicas=0, random_state=seed, verbose=False)
        balance = fitted.fit(source, target, source_weight="weight").fit_summary_.balance["joint"]
        costs.append(100 * (1 - balance.size_after / balance.size_before))
    description = "cms-mutau with type2.yml: % of the gap in mean `njets` that the conditional weights move"
    record_metric(description, max(written), max_value=2)
    record_metric("The same for the deployed model", max(deployed), max_value=3)
    record_metric("cms-mutau: % of the joint weights' effective size that balancing costs", max(costs), max_value=10)


def test_time_of_balancing(record_metric, shared_directory, monkeypatch):
    """Balancing is timed inside the fit, whose total time is too noisy. Capping and normalization are included."""
    durations = []

    def wrap_with_timer(function):
        def call_timed(*arguments, **options):
            start = time.perf_counter()
            result = function(*arguments, **options)
            durations.append(time.perf_counter() - start)
            return result

        return call_timed

    monkeypatch.setattr(pipeline, "build_constraints", wrap_with_timer(pipeline.build_constraints))
    monkeypatch.setattr(pipeline, "add_kinds", wrap_with_timer(pipeline.add_kinds))
    monkeypatch.setattr(pipeline, "tilt_stages", wrap_with_timer(pipeline.tilt_stages))
    fractions = {}
    for table, n_rows in product(selections.TABLES, (2_000, 20_000)):
        problem = selections.sample_problem(table, "strong", n_rows, seed=0)
        durations.clear()
        seconds = sy.Reweighter(verbose=False).fit(problem.source, problem.target).fit_summary_.seconds
        assert len(durations) == 3
        fractions[f"{table}, {n_rows:,} rows"] = 100 * sum(durations) / (seconds - sum(durations))
    for setting, fraction in fractions.items():
        record_metric(f"{setting}: % that balancing adds", fraction, detail=True)
    worst = max(fractions, key=fractions.get)
    record_metric(f"% that balancing adds to a default fit, at worst ({worst})", fractions[worst], max_value=10)
