"""Means under selection, on real tables: a real column is the outcome, and three others decide who is in the source.

A table is the population. A row with log odds s is drawn into the target in proportion to expit(s), and into the source
to expit(-s). Draws are independent, so the target's true mean is a sum over the table.
"""

import logging
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from bench.reference.tables import DATA

# The outcome, the columns that select, and those that are not used.
TABLES = {
    "magic": ("class", ["fAlpha", "fLength", "fDist"], []),
    "protein": ("RMSD", ["F3", "F6", "F4"], []),
    "california": ("median_house_value", ["median_income", "housing_median_age", "latitude"], []),
    "adult": ("income", ["education_num", "age", "hours_per_week"], ["fnlwgt", "education"]),
    "flights": ("arr_delay", ["sched_dep_time", "month", "distance"], ["departure", "tailnum"]),
}
SELECTIONS = {
    "weak": lambda a, b, c: 0.12 * a + 0.08 * b - 0.08 * c,
    "strong": lambda a, b, c: 0.8 * a + 0.5 * b - 0.4 * c,
    "nonlinear": lambda a, b, c: 0.9 * np.sin(2 * a) + 0.5 * a * b + 0.8 * (np.abs(c) > 1) - 0.3,
}
_BOOSTER = {"n_estimators": 100, "learning_rate": 0.07, "num_leaves": 15, "n_jobs": 1, "verbose": -1}


@dataclass(frozen=True)
class SelectionProblem:
    source: pd.DataFrame
    target: pd.DataFrame
    y: np.ndarray
    truth: float

    def make_design_matrices(self):
        """Return standardized numeric columns with imputed values, and indicators of missing values and categories."""
        both = pd.get_dummies(pd.concat([self.source, self.target]), dtype=float)
        both = pd.concat([both.fillna(both.mean()), both.isna().astype(float)], axis=1).to_numpy()
        both = both[:, both.std(axis=0) > 0]
        both = (both - both.mean(axis=0)) / np.where(np.ptp(both, axis=0) == 1, 1, both.std(axis=0))
        return both[: len(self.source)], both[len(self.source) :]

    def compute_mean(self, weights):
        return float(np.average(self.y, weights=weights))


@cache
def _read_population(table):
    outcome, selecting, unused = TABLES[table]
    rows = pd.read_parquet(DATA / f"{table}.parquet").drop(columns=unused)
    y = rows.pop(outcome)
    y = y if y.dtype.kind == "f" else y.str.contains("g|>")
    scores = (rows[selecting] - rows[selecting].mean()) / rows[selecting].std()
    return rows, y.to_numpy(float), scores.clip(-3, 3).to_numpy().T


def sample_problem(table, selection, n_rows, seed):
    rows, y, scores = _read_population(table)
    probability = expit(SELECTIONS[selection](*scores))
    rng = np.random.default_rng([seed, n_rows, list(TABLES).index(table), list(SELECTIONS).index(selection)])
    source, target = (rng.choice(len(y), n_rows, p=p / p.sum()) for p in (1 - probability, probability))
    samples = (rows.iloc[indices].reset_index(drop=True) for indices in (source, target))
    return SelectionProblem(*samples, y[source], float(np.average(y, weights=probability)))


def estimate_with_logistic(problem):
    source, target = problem.make_design_matrices()
    model = LogisticRegression(max_iter=1000).fit(np.r_[source, target], np.repeat([0, 1], [len(source), len(target)]))
    return problem.compute_mean(np.exp(model.decision_function(source)))


def estimate_with_entropy_balancing(problem):
    """Categories that one sample nearly lacks are left out, as they have no solution."""
    import empirical_calibration

    source, target = problem.make_design_matrices()
    is_supported = np.all(
        [np.sum(sample != np.median(sample, axis=0), axis=0) >= 5 for sample in (source, target)], axis=0
    )
    objective = empirical_calibration.Objective.ENTROPY
    with warnings.catch_warnings(action="ignore"):
        weights, _ = empirical_calibration.maybe_exact_calibrate(
            source[:, is_supported], target[:, is_supported], objective=objective
        )
    return problem.compute_mean(weights)


def estimate_with_balance(problem):
    """Use the defaults of `balance`, except a grid of 12 penalties. The usual 250 take 20 to 60 seconds a fit."""
    with warnings.catch_warnings(action="ignore"):
        from balance import Sample

        logging.getLogger("balance").setLevel(logging.ERROR)
        source, target = (
            Sample.from_frame(sample.assign(id=np.arange(len(sample)))) for sample in (problem.source, problem.target)
        )
        return problem.compute_mean(source.set_target(target).adjust(num_lambdas=12).df["weight"])


def estimate_with_aipw(problem):
    """Fit boosted trees for the odds and for the outcome, on four folds, with clipped and normalised weights."""
    rows, n = pd.concat([problem.source, problem.target], ignore_index=True), len(problem.source)
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    in_target, fold = np.arange(len(rows)) >= n, np.arange(len(rows)) % 4
    probability, predicted = np.empty((2, len(rows)))
    for is_held_out in (fold == index for index in range(4)):
        probability[is_held_out] = (
            LGBMClassifier(**_BOOSTER)
            .fit(rows[~is_held_out], in_target[~is_held_out])
            .predict_proba(rows[is_held_out])[:, 1]
        )
        predicted[is_held_out] = (
            LGBMRegressor(**_BOOSTER)
            .fit(rows[~is_held_out & ~in_target], problem.y[~is_held_out[:n]])
            .predict(rows[is_held_out])
        )
    probability = probability[:n].clip(0.01, 0.99)
    return float(predicted[n:].mean() + np.average(problem.y - predicted[:n], weights=probability / (1 - probability)))
