"""What a competent user runs instead of this library: the baselines for accuracy and fit time.

Each method takes a source and a target array of equal length and returns a function
from rows to log ratios. `python -m bench.reference.peers 100000` scores them all on `problems.py`.
Needs hep_ml, lightgbm, xgboost-cpu and scikit-learn.
"""

import sys
import time
from collections.abc import Callable

import lightgbm
import numpy as np
import xgboost
from hep_ml.reweight import GBReweighter
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.reference.problems import PROBLEMS, Array, Problem, compute_excess_loss

LogRatio = Callable[[Array], Array]
FitMethod = Callable[[Array, Array], LogRatio]


def _stack_samples(source: Array, target: Array) -> tuple[Array, Array]:
    return np.vstack([source, target]), np.r_[np.zeros(len(source)), np.ones(len(target))]


def fit_hep_ml(source: Array, target: Array) -> LogRatio:
    model = GBReweighter().fit(source, target)
    scale = model.predict_weights(source).mean()  # hep_ml leaves its weights unnormalised
    return lambda rows: np.log(model.predict_weights(rows) / scale)


def fit_sklearn_boosting(source: Array, target: Array) -> LogRatio:
    model = HistGradientBoostingClassifier(max_iter=1000, early_stopping=True, random_state=0)
    return model.fit(*_stack_samples(source, target)).decision_function


def fit_xgboost(source: Array, target: Array) -> LogRatio:
    rows, validation_rows, labels, validation_labels = train_test_split(
        *_stack_samples(source, target), test_size=0.1, random_state=0
    )
    model = xgboost.XGBClassifier(
        n_estimators=2000, learning_rate=0.1, max_depth=6, subsample=0.8, min_child_weight=20, early_stopping_rounds=20
    ).fit(rows, labels, eval_set=[(validation_rows, validation_labels)], verbose=False)
    return lambda new: model.predict(new, output_margin=True).astype(float)


def fit_lightgbm(source: Array, target: Array) -> LogRatio:
    rows, validation_rows, labels, validation_labels = train_test_split(
        *_stack_samples(source, target), test_size=0.1, random_state=0
    )
    settings = {"objective": "binary", "learning_rate": 0.1, "min_data_in_leaf": 100, "verbose": -1}
    model = lightgbm.train(
        settings,
        lightgbm.Dataset(rows, labels),
        2000,
        valid_sets=[lightgbm.Dataset(validation_rows, validation_labels)],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    )
    return lambda new: model.predict(new, raw_score=True)


def fit_sklearn_network(source: Array, target: Array) -> LogRatio:
    rows, labels = _stack_samples(source, target)
    network = MLPClassifier((64, 64), batch_size=1024, early_stopping=True, random_state=0)
    model = make_pipeline(StandardScaler(), network).fit(rows.astype("f4"), labels)

    def log_ratio(new: Array) -> Array:
        probability = model.predict_proba(new.astype("f4")).astype(float).clip(1e-7)
        return np.log(probability[:, 1] / probability[:, 0])

    return log_ratio


PEERS: list[FitMethod] = [fit_hep_ml, fit_sklearn_boosting, fit_xgboost, fit_lightgbm, fit_sklearn_network]


def score_method(
    fit_method: FitMethod, problem: Problem, n: int, seed: int = 0, test_row_count: int = 100_000
) -> tuple[float, float]:
    """Return the excess loss in millinats, and the seconds to fit. `n` and `test_row_count` are per sample."""
    rng = np.random.default_rng(seed)
    source, target = problem.sample(0, n, rng), problem.sample(1, n, rng)
    fresh = np.vstack([problem.sample(label, test_row_count, rng) for label in (0, 1)])
    start = time.perf_counter()
    log_ratio = fit_method(source, target)
    seconds = time.perf_counter() - start
    return 1e3 * compute_excess_loss(problem.log_ratio(fresh), log_ratio(fresh)), seconds


if __name__ == "__main__":
    for name, problem in PROBLEMS.items():
        for fit_method in PEERS:
            loss, seconds = score_method(fit_method, problem, int(sys.argv[1]))
            print(f"{name:10} {fit_method.__name__:17} {loss:8.3f} millinats {seconds:7.1f} s", flush=True)
