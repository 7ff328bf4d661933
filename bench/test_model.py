"""Applying a fitted model, against the library that fitted it."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnxruntime
import pytest
from lightgbm import LGBMClassifier
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from scipy.special import expit
from scipy.stats import gmean
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

import steelyard as sy
from bench.machine import measure_best_time
from bench.reference.peers import fit_xgboost
from bench.reference.problems import PROBLEMS
from bench.results import SMALL
from steelyard._support.runtime import use_instruction_set
from steelyard.data.schema import Feature, Schema
from steelyard.model.converters import convert_classifier
from steelyard.model.nodes import Factor, RatioSpec
from steelyard.model.predict import RatioModel

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:X does not have valid feature names"),
]

N_ROWS = 512_000
CLASSIFIERS = {
    "XGBoost, 300 trees of depth 6": lambda: XGBClassifier(n_estimators=300, max_depth=6, learning_rate=0.1),
    "XGBoost, 20 trees of depth 3": lambda: XGBClassifier(n_estimators=20, max_depth=3),
    "scikit-learn, 300 trees of depth 6": lambda: HistGradientBoostingClassifier(
        max_iter=300, max_depth=6, max_leaf_nodes=None, min_samples_leaf=5, early_stopping=False
    ),
    "LightGBM, 300 trees of depth 6": lambda: LGBMClassifier(
        n_estimators=300, max_depth=6, num_leaves=64, min_child_samples=5, verbose=-1
    ),
    "MLPClassifier((64, 64))": lambda: MLPClassifier((64, 64), batch_size=1024, max_iter=3, random_state=0),
}
XGBOOST, SHALLOW, BOOSTED, LIGHTGBM, NETWORK = CLASSIFIERS


@cache
def sample_test_rows(n):
    return PROBLEMS["detector"].sample(0, n, np.random.default_rng(1))


@cache
def fit_classifier(name, n_columns=12, seed=0):
    """Return a fitted classifier, and a reweighter that holds the same model."""
    rng = np.random.default_rng(seed)
    rows = np.vstack([PROBLEMS["detector"].sample(label, 20_000, rng) for label in (0, 1)])[:, :n_columns]
    classifier = CLASSIFIERS[name]().fit(rows, np.repeat([0, 1], 20_000))
    stages, specs = {"joint": convert_classifier(classifier, rows)}, {"joint": RatioSpec((Factor("joint"),))}
    return classifier, sy.Reweighter.from_model(
        RatioModel(Schema(tuple(map(Feature, range(n_columns)))), stages, specs)
    )


def predict_native_logit(classifier, rows):
    """Predict the logit with each library's fastest call."""
    if isinstance(classifier, XGBClassifier):
        return classifier.get_booster().inplace_predict(rows, predict_type="margin", validate_features=False)
    if isinstance(classifier, LGBMClassifier):
        return classifier.booster_.predict(rows, raw_score=True)
    if isinstance(classifier, MLPClassifier):
        probability = classifier.predict_proba(rows)
        return np.log(probability[:, 1] / probability[:, 0])
    return classifier.decision_function(rows)


def time_log_ratio(compare_timings, name, peer, n, *, work="`log_ratio`", **options):
    (classifier, reweighter), rows = fit_classifier(name), sample_test_rows(n)
    calls = {"steelyard": partial(reweighter.log_ratio, rows), peer: partial(predict_native_logit, classifier, rows)}
    np.testing.assert_allclose(*compare_timings(f"{work}: {name}", n, calls, **options), atol=2e-5)


@pytest.mark.parametrize(
    ("name", "peer", "n", "min_speedup", "rounds"),
    [
        (XGBOOST, "XGBoost", SMALL, None, None),
        (XGBOOST, "XGBoost", N_ROWS, 8, 2),
        (BOOSTED, "scikit-learn", N_ROWS, 20, 1),
        (LIGHTGBM, "LightGBM", N_ROWS, 10, 1),
        (NETWORK, "scikit-learn", N_ROWS, 3, 3),
    ],
)
def test_a_users_classifier(compare_timings, scale_rows, name, peer, n, min_speedup, rounds):
    time_log_ratio(compare_timings, name, peer, scale_rows(n), min_speedup=min_speedup, rounds=rounds)


@pytest.mark.skipif("avx2" not in sy.build_info().instruction_sets, reason="needs AVX2")
def test_trees_with_avx2(compare_timings, scale_rows):
    """Only steelyard is restricted to AVX2."""
    with use_instruction_set("avx2"):
        time_log_ratio(
            compare_timings,
            XGBOOST,
            "XGBoost",
            scale_rows(N_ROWS),
            work="`log_ratio` with AVX2",
            min_speedup=4,
            rounds=2,
        )


@pytest.mark.parametrize("n", [SMALL, 10_000_000])
def test_weights(compare_timings, scale_rows, n):
    (classifier, reweighter), n = fit_classifier(SHALLOW, 5), scale_rows(n)
    table, prior = np.resize(sample_test_rows(min(n, N_ROWS))[:, :5], (n, 5)), np.linspace(0.5, 1.5, n)
    calls = {
        "steelyard": lambda: reweighter.weights(table, prior),
        "XGBoost": lambda: np.exp(predict_native_logit(classifier, table)) * prior,
    }
    np.testing.assert_allclose(*compare_timings(f"`weights`: {SHALLOW}", n, calls, rounds=1), rtol=2e-5)


@pytest.mark.parametrize("n", [SMALL, N_ROWS])
def test_replica_ratios(compare_timings, scale_rows, n):
    table, refits = sample_test_rows(n := scale_rows(n))[:, :5], [fit_classifier(SHALLOW, 5, seed) for seed in range(5)]
    reweighter = sy.Reweighter.from_model(
        replace(refits[0][1].model_, replicas=tuple(r.model_.stages for _, r in refits))
    )
    calls = {
        "steelyard": lambda: reweighter.replica_ratios(table),
        "XGBoost": lambda: np.exp(
            np.column_stack([predict_native_logit(classifier, table) for classifier, _ in refits])
        ),
    }
    np.testing.assert_allclose(*compare_timings("`replica_ratios`: five of those", n, calls, rounds=2), rtol=2e-5)


def test_a_call_on_one_row(record_metric):
    (_, reweighter), row = fit_classifier(XGBOOST), sample_test_rows(SMALL)[:1]
    calls = [partial(reweighter.log_ratio, row), partial(reweighter.ratio, row), partial(reweighter.weights, row, 2.0)]
    seconds = max(measure_best_time(call, 1_000)[1] for call in calls)
    record_metric(
        "A call on one row: microseconds for the slowest of `log_ratio`, `ratio` and `weights`",
        1e6 * seconds,
        max_value=50,
    )


def test_export(compare_timings, tmp_path):
    """Only steelyard's time includes running the graph to check it."""
    (classifier, reweighter), paths = fit_classifier(XGBOOST), (tmp_path / "steelyard.onnx", tmp_path / "baseline.onnx")
    inputs, rows = [("features", FloatTensorType([None, 12]))], sample_test_rows(SMALL).astype(np.float32)

    def run_baseline():
        paths[1].write_bytes(convert_xgboost(classifier.get_booster(), initial_types=inputs).SerializeToString())

    calls = {"steelyard": partial(reweighter.to_onnx, paths[0], dtype=np.float32), "onnxmltools": run_baseline}
    compare_timings(f"`to_onnx`: {XGBOOST}", None, calls, rounds=2)
    logit, probability = (onnxruntime.InferenceSession(path).run(None, {"features": rows})[1] for path in paths)
    np.testing.assert_allclose(expit(logit), probability[:, 1], atol=1e-5)


def test_save_load_and_apply(compare_timings, tmp_path):
    (classifier, reweighter), rows = fit_classifier(XGBOOST), sample_test_rows(SMALL)

    def run_steelyard():
        reweighter.save(tmp_path / "model.steelyard")
        return sy.load(tmp_path / "model.steelyard").log_ratio(rows)

    def run_baseline():
        classifier.save_model(tmp_path / "model.ubj")
        loaded = XGBClassifier()
        loaded.load_model(tmp_path / "model.ubj")
        return predict_native_logit(loaded, rows)

    calls = {"steelyard": run_steelyard, "XGBoost": run_baseline}
    np.testing.assert_allclose(
        *compare_timings("`save`, `load` and a first call: the same trees", None, calls), atol=2e-5
    )


@pytest.mark.long
def test_the_default_model(record_metric, scale_rows):
    """The two models differ, so each is checked against the true ratio."""
    speedups = []
    for name, problem in PROBLEMS.items():
        rng = np.random.default_rng(0)
        source, target = (problem.sample(label, scale_rows(100_000), rng) for label in (0, 1))
        fresh = problem.sample(0, scale_rows(N_ROWS), rng)
        truth, seconds = problem.log_ratio(fresh), []
        for log_ratio in (sy.Reweighter().fit(source, target).log_ratio, fit_xgboost(source, target)):
            estimate, best = measure_best_time(partial(log_ratio, fresh), 3)
            assert np.std(estimate - truth) < 0.05 + 0.7 * np.std(truth)
            seconds.append(best)
        record_metric(f"The default model of {name}: million rows a second", len(fresh) / seconds[0] / 1e6, detail=True)
        speedups.append(seconds[1] / seconds[0])
    record_metric(
        "The default model: times as fast as an early-stopped XGBoost's, geometric mean", gmean(speedups), min_value=2
    )
