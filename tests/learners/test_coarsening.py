"""A column that one sample records more coarsely than the other."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.data.sample import read_sample
from steelyard.data.schema import Feature
from steelyard.learners.coarsening import dither_column, find_coarse_columns
from steelyard.learners.preprocessing import detect_coarsening_and_events

TABLES = Path(__file__).parents[3] / "shared/data/tables"
AGE = [Feature("age")]
CLASSIFIERS = {
    "fast": sy.RatioClassifier("fast"),
    "boosting": HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3, max_leaf_nodes=8),
    "bins": sy.HistogramClassifier(100),
}


def round_to_step(values, step):
    return np.round(values / step) * step if step else values


@pytest.mark.filterwarnings("ignore::steelyard.CoarseningWarning")
@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize(("seed", "steps"), list(enumerate([(0, 1), (1, 0), (0, 0.1), (0.1, 0), (0.1, 1), (5, 1)])))
def test_the_shift_is_learned_and_not_the_last_digits(classifier, steps, seed):
    rng = np.random.default_rng(seed)
    source, target, test_rows = (
        {"age": round_to_step(rng.normal(mean, 8, 10_000), step)}
        for mean, step in zip((30, 33, 30), steps * 2, strict=False)
    )
    fitted = sy.Reweighter(classifier=CLASSIFIERS[classifier]).fit(source, target)
    assert np.average(source["age"], weights=fitted.source_weights()) == pytest.approx(target["age"].mean(), abs=0.3)
    assert np.average(test_rows["age"], weights=fitted.weights(test_rows)) == pytest.approx(33, abs=0.45)
    role = ("source", "target")[np.argmax(steps)]
    assert fitted.fit_summary_.findings[0].startswith(f"'age' is rounded to steps of about {max(steps)} in the {role}")


@pytest.mark.parametrize(("new_mean", "verdict"), [(33, "pass"), (35, "fail")])
def test_report_names_the_rounding_and_tests_the_remaining_shift(new_mean, verdict, rng):
    def generate_samples(mean):
        return {"age": rng.normal(30, 8, 10_000)}, {"age": rng.normal(mean, 8, 10_000).round()}

    training = generate_samples(33)
    fitted = sy.Reweighter(classifier=LogisticRegression()).fit(*training)
    for samples, expected in ((training, "pass"), (generate_samples(new_mean), verdict)):
        report = fitted.report(*samples)
        assert report.verdict == expected
        assert sum("'age' is rounded to steps of about 1 in the target" in finding for finding in report.findings) == 1


ROUNDINGS = {
    "whole": (lambda x: x, np.round),
    "tenths against whole": (lambda x: x.round(1), np.round),
    "then a logarithm": (lambda x: np.log(x + 20), lambda x: np.log(x.round() + 20)),
    "float16": (lambda x: x + 1000, lambda x: (x + 1000).astype(np.float16).astype(float)),
    "with a marker": (lambda x: np.where(x > 20, -999, x), lambda x: np.where(x > 20, -999, x.round())),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("seed", range(3))
def test_dithered_samples_of_one_distribution_agree(rounding, seed):
    rng = np.random.default_rng(seed)
    source, target = (transform(rng.exponential(8, (20_000, 1))) for transform in ROUNDINGS[rounding])
    (coarse,), X = find_coarse_columns(source[:2000], target[:2000], AGE), np.vstack([source, target])
    dither_column(X[:, 0], 20_000, coarse.grid, rng)
    assert sy.ks(X[:20_000, 0], X[20_000:, 0]).statistic < 0.02 < sy.ks(source[:, 0], target[:, 0]).statistic


UNCOARSENED = {
    "continuous": lambda rng, label: rng.normal(label, 1, 2000),
    "both rounded": lambda rng, label: rng.normal(3 * label, 8, 2000).round(1),
    "both rounded, one small": lambda rng, label: rng.normal(0, 8, 30 if label else 2000).round(1),
    "counts": lambda rng, label: rng.poisson(3 + 20 * label, 2000),
    "codes that one side lacks": lambda rng, label: rng.choice(rng.choice(300, 60 if label else 300), 2000),
    "a flag against a score": lambda rng, label: rng.random(2000).round(0 if label else 9),
    "oversampled": lambda rng, label: rng.choice(rng.normal(size=100 if label else 10**5), 2000),
    "zeros in both": lambda rng, label: np.maximum(rng.normal(1 - label, 1, 2000), 0),
    "zeros in both, refunds in one": lambda rng, label: (
        rng.uniform(-label, 9, 2000) * (rng.random(2000) < 0.3 + label / 5)
    ),
    "one cap in both": lambda rng, label: np.minimum(rng.normal(60 + 10 * label, 15, 2000), 80).round(),
    "a narrower range": lambda rng, label: rng.uniform(18, 65 if label else 90, 2000),
    "a narrower range of integers": lambda rng, label: rng.integers(18, 66 if label else 91, 2000),
    "a steep rise to a cut": lambda rng, label: 8 - rng.geometric(0.6, 2000) if label else rng.integers(0, 13, 2000),
    "counts from one": lambda rng, label: rng.geometric(0.5, 2000) - label,
    "a marker in one": lambda rng, label: np.where(rng.random(2000) < label / 10, -999, rng.normal(label, 1, 2000)),
    "events in a narrower range": lambda rng, label: rng.uniform(0, 2 - label, 100).repeat(rng.poisson(20, 100)),
    "a few sites": lambda rng, label: rng.choice(rng.normal(size=6 if label else 10**5), 2000),
    "a few hours": lambda rng, label: rng.choice([8, 12, 16] if label else 24, 2000),
}


@pytest.mark.parametrize("kind", UNCOARSENED)
@pytest.mark.parametrize("seed", range(5))
def test_uncoarsened_columns_are_not_detected(kind, seed):
    rng = np.random.default_rng(seed)
    source, target = (UNCOARSENED[kind](rng, label)[:, None].astype(float) for label in (0, 1))
    assert find_coarse_columns(source, target, AGE) == find_coarse_columns(target, source, AGE) == []


@pytest.mark.parametrize(
    "transform", [np.log, lambda age: np.where(np.arange(2000)[:, None] < 200, -9, age)], ids=["logarithm", "marker"]
)
def test_the_last_cell_of_a_grid_is_not_detected_as_a_top_code(rng, transform):
    exact, other = rng.uniform(20, 95, (2, 2000, 1))
    (coarse,) = find_coarse_columns(transform(exact), transform(5 * np.floor(other / 5)), AGE)
    assert (coarse.is_dithered, coarse.is_censored) == (True, False)


def test_counts_in_pairs_are_reported_and_not_dithered(rng):
    source, target = (step * rng.integers(0, 30, (2000, 1)).astype(float) for step in (1, 2))
    (coarse,) = find_coarse_columns(source, target, AGE)
    assert (coarse.grid.step, coarse.is_dithered, coarse.is_censored) == (2, False, False)


def make_banding(edges):
    return lambda age: np.array(edges)[np.searchsorted(edges, age, "right") - 1]


COARSENINGS = {
    "top-coded": lambda age: np.minimum(age, 80),
    "bottom-coded": lambda age: np.maximum(age, 30),
    "both limits": lambda age: age.clip(30, 80),
    "a mean for the top": lambda age: np.where(age >= 80, 87, age),
    "floored": lambda age: 5 * np.floor(age / 5),
    "floored to two": lambda age: 2 * np.floor(age / 2),
    "floored from 18": lambda age: 18 + 10 * np.floor((age - 18) / 10),
    "floored to seven": lambda age: 18 + 7 * np.floor((age - 18) / 7),
    "rounded": lambda age: 5 * np.round(age / 5),
    "centers": lambda age: 10 * np.floor(age / 10) + 5,
    "floored and top-coded": lambda age: np.minimum(5 * np.floor(age / 5), 75),
    "uneven bands": make_banding([18, 25, 35, 50, 65]),
    "almost even bands": make_banding([18, 25, 35, 45, 55, 65]),
    "three bands": make_banding([18, 35, 55]),
}


def get_expressions(message):
    return re.findall(r"(?:use the feature|rounded down, or) (.*?) (?:instead|if to)", message)


def evaluate_expression(expression, values, name="age"):
    return read_sample({name: values}, None, "source").table.get_numbers(expression)


@pytest.mark.parametrize("kind", COARSENINGS)
@pytest.mark.parametrize("seed", range(8))
def test_a_suggested_expression_makes_exact_and_coarsened_values_equal(kind, seed):
    rng = np.random.default_rng(seed)
    exact, other = (18 + 77 * rng.beta(shape, 1.3, rng.integers(500, 2000)) for shape in rng.uniform(1, 1.5, 2))
    if seed % 2:
        exact, other = np.floor(exact), np.floor(other)
    exact[:20] = other[:20] = np.nan
    coarsened = np.where(np.isnan(other), np.nan, COARSENINGS[kind](np.nan_to_num(other)))
    samples = [exact[:, None], coarsened[:, None]][:: rng.choice([-1, 1])]
    (coarse,) = find_coarse_columns(*samples, AGE)
    assert any(
        np.array_equal(
            evaluate_expression(expression, other), evaluate_expression(expression, coarsened), equal_nan=True
        )
        for expression in get_expressions(coarse.format_message(["age"]))
    )


@pytest.mark.parametrize("name", ["price", "unit-price", "price in $"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_expression_keeps_decimals_markers_and_unusual_names(rng, name, dtype):
    exact, other = rng.uniform(0, 5, (2, 2000, 1))
    floored = (np.floor(10 * other) / 10).astype(dtype)
    (coarse,) = find_coarse_columns(exact, floored, [Feature(name, sentinels=(-9.99,))])
    values = np.append(floored, dtype(-9.99))
    assert evaluate_expression(get_expressions(coarse.format_message([name]))[0], values, name) == pytest.approx(values)


@pytest.mark.parametrize("kind", ["top-coded", "floored", "uneven bands"])
def test_the_fit_warns_and_every_report_repeats_it(rng, kind):
    source, target = {"age": rng.uniform(18, 95, 1500)}, {"age": COARSENINGS[kind](rng.uniform(18, 95, 1500))}
    with pytest.warns(sy.CoarseningWarning, match="'age' .* in the target") as caught:
        fitted = sy.Reweighter(classifier=LogisticRegression(), n_replicas=0).fit(source, target)
    message = str(caught[0].message)
    assert caught[0].filename == __file__
    assert message in fitted.fit_summary_.findings
    for report in (fitted.report(source, target), sy.closure(source, target)):
        assert [finding.level for finding in report.graded_findings if message in finding.text] == ["warn"]
    corrected = sy.Reweighter(get_expressions(message)[0], classifier=LogisticRegression(), n_replicas=0)
    assert corrected.fit(source, target).report(source, target).verdict == "pass"


@pytest.mark.skipif(not TABLES.exists(), reason="needs the public tables")
@pytest.mark.parametrize("table", ["adult", "california", "magic"])
def test_real_shifts_are_not_detected_as_censoring(table):
    rows = pd.read_parquet(TABLES / f"{table}.parquet").select_dtypes("number").sample(4000, random_state=0)
    features, X = list(map(Feature, rows)), rows.to_numpy(float)
    for column in X.T:
        is_target = column > np.nanmedian(column)
        assert not any(coarse.is_censored for coarse in find_coarse_columns(X[~is_target], X[is_target], features))


def generate_survey(rng, row_count, price_level):
    """Incomes, mostly reported in round numbers, over a poverty line that depends on the household's size."""
    income = rng.lognormal(10.5, 0.7, row_count)
    income = np.where(rng.random(row_count) < 0.8, 5000 * np.ceil(income / 5000), income)
    poverty_line = price_level * (7000 + 4000 * rng.integers(1, 6, row_count))
    return {"ratio": np.minimum(income / poverty_line, 5).round(2), "age": rng.uniform(18, 80, row_count)}


@pytest.mark.parametrize(("seed", "target_size", "price_level"), [(0, 7000, 1.03), (1, 1000, 1.05), (2, 7000, 1.11)])
def test_different_heaps_are_named_and_the_expression_restores_the_effective_size(seed, target_size, price_level):
    rng = np.random.default_rng(seed)
    source, target = generate_survey(rng, 7000, 1.0), generate_survey(rng, target_size, price_level)
    with pytest.warns(sy.CoarseningWarning, match="'ratio' has different common values") as caught:
        fitted = sy.Reweighter(classifier=CLASSIFIERS["fast"], n_replicas=0).fit(source, target)
    message = str(caught[0].message)
    assert any(message in finding for finding in fitted.report(source, target).findings)
    corrected = sy.Reweighter([*get_expressions(message), "age"], classifier=CLASSIFIERS["fast"], n_replicas=0)
    weights = corrected.fit(source, target).source_weights()
    assert weights.sum() ** 2 / (weights @ weights) > 0.75 * 7000
    assert not corrected.fit_summary_.findings


@pytest.mark.parametrize("seed", range(3))
def test_equal_heaps_strong_shifts_and_events_are_not_different_heaps(seed):
    rng = np.random.default_rng(seed)

    def generate_sample(shift):
        by_event = rng.normal(size=(150, 2)).round(2).repeat(20, axis=0)
        return np.c_[generate_survey(rng, 3000, 1.0)["ratio"], rng.normal(shift, 1, 3000).round(1), by_event]

    X = np.vstack([generate_sample(0), generate_sample(3)])
    assert detect_coarsening_and_events(X, 3000, list(map(Feature, range(4))), None, 0, 1)[0] == []


def test_a_mean_reports_different_heaps(rng):
    source, target = (pd.DataFrame(generate_survey(rng, 1500, price_level)) for price_level in (1.0, 1.03))
    reweighter = sy.Reweighter(["ratio", "age"], classifier=LogisticRegression(), n_replicas=0)
    estimate = sy.estimate_mean(source.assign(y=source.age / 10), target, "y", reweighter=reweighter)
    assert any("'ratio' has different common values" in finding for finding in estimate.findings)
