"""Weighted means and `estimate_mean` on real tables, and the time that raking takes."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from bench.reference import selections
from steelyard import Margins, Reweighter, estimate_mean

STEELYARD_METHODS = ("`source_weights`", "`estimate_mean`")
DEPLOYED = "`weights`"
PEERS = {
    "logistic weights": selections.estimate_with_logistic,
    "entropy balancing": selections.estimate_with_entropy_balancing,
    "cross-fitted AIPW": selections.estimate_with_aipw,
    "`balance`": selections.estimate_with_balance,
}
TRIALS = {2_000: 16, 20_000: 3}  # in each setting; --scale multiplies them
SLOW_PEER, SLOW_ONE_IN = "`balance`", 4  # it takes longer than all the others together, so it gets fewer trials


def run_trial(table, selection, n_rows, seed):
    """Return each method's error, in standard errors of an unweighted mean. steelyard's methods share one fit."""
    problem = selections.sample_problem(table, selection, n_rows, seed)
    # The draws are independent, so a row that is drawn twice is two events.
    source, target = (
        problem.source.assign(draw=np.arange(n_rows)),
        problem.target.assign(draw=n_rows + np.arange(n_rows)),
    )
    fitted = Reweighter(event_id="draw", n_replicas=0, n_jobs=1, verbose=False).fit(source, target)
    weights, estimate = fitted.source_weights(), estimate_mean(source, target, problem.y, reweighter=fitted)
    estimates = dict(zip(STEELYARD_METHODS, (problem.compute_mean(weights), estimate.value), strict=True))
    estimates[DEPLOYED] = problem.compute_mean(fitted.weights(source))
    estimates |= {who: peer(problem) for who, peer in PEERS.items() if who != SLOW_PEER or seed % SLOW_ONE_IN == 0}
    low, high = estimate.interval(0.95)
    numbers, expected = problem.source.select_dtypes("number"), problem.target.select_dtypes("number")
    means = numbers.mul(weights, axis=0).sum() / numbers.notna().mul(weights, axis=0).sum()
    return {
        **{"table": table, "selection": selection, "rows": n_rows},
        **{who: (value - problem.truth) / problem.y.std() * n_rows**0.5 for who, value in estimates.items()},
        "stderr": estimate.stderr / problem.y.std() * n_rows**0.5,
        "covered": low < problem.truth < high,
        "imbalance": ((means - expected.mean()) / expected.std()).abs().max(),
    }


def compute_error_ratio(trials, who, peer):
    """Return the ratio of the rms errors, on the trials that both ran."""
    squares = (trials[[who, peer]].dropna() ** 2).mean()
    return (squares[who] / squares[peer]) ** 0.5


@pytest.mark.long
def test_errors_and_coverage(record_metric, shared_directory, pytestconfig):
    pytest.importorskip("balance")
    counts = {n_rows: max(1, round(count * pytestconfig.getoption("scale"))) for n_rows, count in TRIALS.items()}
    cases = product(selections.TABLES, selections.SELECTIONS, TRIALS)
    trials = pd.DataFrame(run_trial(*case, seed) for case in cases for seed in range(counts[case[-1]]))
    single, pooled = trials.groupby(["table", "selection", "rows"]), trials.groupby(["selection", "rows"])
    for (selection, n_rows), group in pooled:
        for who in (*STEELYARD_METHODS, DEPLOYED, *PEERS):
            description = f"{selection} selection, {n_rows:,} rows, {group[who].count()} trials: rms error of {who}"
            record_metric(
                f"{description}, in standard errors of a plain mean", (group[who] ** 2).mean() ** 0.5, detail=True
            )
    # A single table has so few trials that its worst setting is mostly noise, so the tables are also pooled.
    settings = {
        f"worst of {len(groups)} settings of {groups.size().min()} to {groups.size().max()} trials": groups
        for groups in (pooled, single)
    }
    for who in STEELYARD_METHODS:
        overall = {peer: compute_error_ratio(trials, who, peer) for peer in PEERS}
        for peer, error_ratio in overall.items():
            record_metric(
                f"Rms error of {who} over that of {peer}, {trials[peer].count()} trials", error_ratio, detail=True
            )
        record_metric(
            f"Rms error of {who} over the best peer's, {len(trials)} trials", max(overall.values()), max_value=1
        )
        for label, groups in settings.items():
            worst = max(
                compute_error_ratio(group, who, peer) for _, group in groups for peer in PEERS if peer != SLOW_PEER
            )
            record_metric(f"The same for {who}, {SLOW_PEER} aside: {label}", worst, max_value=1.1)
    error_ratio = max(compute_error_ratio(trials, DEPLOYED, peer) for peer in PEERS)
    record_metric(f"Rms error of {DEPLOYED} over the best peer's, {len(trials)} trials", error_ratio, max_value=1.25)
    description = f"Coverage of 95% intervals of `estimate_mean`, {len(trials)} trials"
    record_metric(description, trials.covered.mean(), min_value=0.92, max_value=0.98)
    for label, groups in settings.items():
        record_metric(f"Their coverage: {label}", groups.covered.mean().min(), min_value=0.88)
    scores = trials[STEELYARD_METHODS[1]] / trials.stderr
    record_metric("Rms error of `estimate_mean`, in its own standard errors", (scores**2).mean() ** 0.5, detail=True)
    description = f"Largest standardised difference of a feature's mean under the default balance, {len(trials)} trials"
    record_metric(description, trials.imbalance.max(), max_value=0.1)


def make_survey(n_rows, n_columns=10, n_values=5):
    """Return correlated categorical answers, and their population margins."""
    rng = np.random.default_rng(0)
    common, cuts = rng.normal(size=n_rows), np.linspace(-1.2, 1.2, n_values - 1)
    rows = pd.DataFrame({f"q{c}": np.digitize(common / 2 + rng.normal(size=n_rows), cuts) for c in range(n_columns)})
    return rows, {name: dict(enumerate(rng.dirichlet(np.full(n_values, 30)))) for name in rows}


def rake_with_empirical_calibration(rows, margins):
    import empirical_calibration

    terms = [(name, value) for name in rows for value in list(margins[name])[1:]]
    design = np.column_stack([rows[name] == value for name, value in terms]).astype(float)
    expected = np.array([[margins[name][value] for name, value in terms]])
    return empirical_calibration.calibrate(design, expected, objective=empirical_calibration.Objective.ENTROPY)[0]


def rake_with_ipfn(rows, margins):
    """Rake the contingency table, which is ipfn's fast path."""
    from ipfn.ipfn import ipfn

    shape = [len(fractions) for fractions in margins.values()]
    cell = np.ravel_multi_index(tuple(rows.to_numpy().T), shape)
    counts = np.bincount(cell, minlength=np.prod(shape)).reshape(shape) / len(rows)
    expected = [np.array(list(fractions.values())) for fractions in margins.values()]
    raked = ipfn(counts.copy(), expected, [[axis] for axis in range(len(shape))], convergence_rate=1e-4).iteration()
    return raked.ravel()[cell] / counts.ravel()[cell]


# `balance` rakes the same table of 10 million cells as `ipfn`, as Python objects, and runs out of 4 GB on 5,000 rows.
RAKERS = {
    "steelyard": lambda rows, margins: Reweighter(n_replicas=0).fit(rows, Margins(margins)).source_weights(),
    "empirical_calibration": rake_with_empirical_calibration,
    "ipfn": rake_with_ipfn,
}


@pytest.mark.parametrize("who", RAKERS)
def test_raking(time_call, scale_rows, who):
    if who != "steelyard":
        pytest.importorskip(who)
    table, margins = make_survey(scale_rows(1_000_000))
    weights = time_call(
        "Raking to 50 margins of 10 columns",
        who,
        lambda: RAKERS[who](table, margins),
        min_speedup=10,
        rounds=1,
        n_rows=len(table),
    )
    for name, expected in margins.items():
        assert np.bincount(table[name], weights) / weights.sum() == pytest.approx(list(expected.values()), abs=2e-3)
