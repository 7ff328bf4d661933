"""steelyard's default in the peers' calling convention, and scores over several seeds.

`python -m bench.scoring TASK` prints the default's scores as JSON, with whichever steelyard is on the path. TASK is
`tables`, a row count for the simulations, or `apply` for the time that a fitted model takes.
"""

import json
import sys
from functools import partial

import numpy as np

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference import peers, tables
from bench.reference.more_problems import MORE_PROBLEMS
from bench.reference.problems import PROBLEMS

SEEDS = 0, 1, 2
SHIFTED = {name: problem for name, problem in PROBLEMS.items() if name != "identical"}
NON_GAUSSIAN = {name: PROBLEMS[name] for name in ("detector", "resonance", "cells")} | MORE_PROBLEMS


def fit_default(source, target):
    return sy.Reweighter(verbose=False).fit(source, target).log_ratio


def fit_fast(source, target):
    return sy.Reweighter(classifier=sy.RatioClassifier("fast"), verbose=False).fit(source, target).log_ratio


def score_simulation(fit_method, problem, seed, *, row_count):
    return peers.score_method(fit_method, problem, row_count, seed)


def measure_apply_seconds(fit_method, score_method, seed):
    """Return the seconds that the model which `score_method` fits takes on 200,000 rows drawn from its source."""
    calls = []

    def fit_and_store_call(source, target):
        log_ratio = fit_method(source, target)
        rows = source.take(np.random.default_rng(seed).integers(len(source), size=200_000), axis=0)
        calls.append(partial(log_ratio, rows))
        return log_ratio

    score_method(fit_and_store_call, seed=seed)
    return measure_best_time(calls[0], 3)[1]


def score_over_seeds(score_method, fit_method, problems):
    """Return, by problem, the geometric means over `SEEDS` of the values that `score_method` returns."""
    return {
        name: np.exp(np.mean(np.log([score_method(fit_method, problem, seed) for seed in SEEDS]), axis=0)).tolist()
        for name, problem in problems.items()
    }


def score_default(task):
    if task == "tables":
        return score_over_seeds(tables.score_method, fit_default, tables.TABLES)
    if task == "apply":
        score_methods = {name: partial(tables.score_method, table=table) for name, table in tables.TABLES.items()}
        score_methods["detector"] = partial(score_simulation, problem=PROBLEMS["detector"], row_count=100_000)
        return score_over_seeds(measure_apply_seconds, fit_default, score_methods)
    return score_over_seeds(partial(score_simulation, row_count=int(task)), fit_default, SHIFTED)


if __name__ == "__main__":
    print(json.dumps(score_default(sys.argv[1])))
