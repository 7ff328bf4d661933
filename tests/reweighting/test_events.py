"""Rows that belong together: events, copies, and rows that both samples hold."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import steelyard as sy
from steelyard.data.schema import Feature
from steelyard.learners.groups import find_events
from steelyard.learners.protocol import CrossFit, LearnerTags
from steelyard.model.nodes import Grid, Sum

FAST = sy.RatioClassifier("fast")


def detect_events(X, n_source):
    return find_events(X, n_source, [Feature(column) for column in range(X.shape[1])])


@pytest.mark.parametrize("n_target_events", [3, 600])
def test_fewer_events_than_folds(n_target_events, rng):
    source, target = (
        {"z": rng.normal(mean, 1, 600), "x": rng.normal(0, 1, 600), "run": first + np.arange(600) % n}
        for mean, first, n in ((0, 0, 2), (0.5, 10, n_target_events))
    )
    fitted = sy.ConditionalReweighter("z", stage1=FAST, stage2=FAST, event_id="run").fit(source, target)
    assert np.average(source["z"], weights=fitted.source_ratio(kind="joint")) == pytest.approx(0.5, abs=0.2)


def test_every_replica_of_a_tiny_sample_can_be_cross_fitted(rng):
    source, target = rng.normal(size=30), rng.normal(size=4)
    fitted = sy.Reweighter(classifier=LogisticRegression(), n_replicas=12).fit(source, target)
    assert np.isfinite(fitted.replica_ratios(source)).all()


@pytest.mark.parametrize("copies", [5, 30])
def test_duplicates_are_one_event_at_any_multiplicity(copies, rng):
    X = np.vstack([rng.normal(size=(1000, 2)), np.tile(rng.normal(size=(100, 2)), (copies, 1))])
    events = detect_events(X, 1000)
    assert not np.ptp(events[1000:].reshape(copies, 100), axis=0).any()
    assert len(set(events)) == 1100


@pytest.mark.parametrize("n_target", [50, 10_000])
def test_discrete_values_are_not_duplicates(n_target, rng):
    X = rng.integers(0, 20, (20_000, 2)) / 10
    assert detect_events(X, n_target) is None


def test_bad_event_ids_are_named():
    rows = pd.DataFrame({"x": np.arange(5.0), "run": pd.array([None, *"abcd"], "string")})
    with pytest.raises(TypeError, match="event_id must be a column's name or index, or a list of them, got Series"):
        sy.Reweighter(event_id=rows["run"]).fit(rows, rows)
    with pytest.raises(ValueError, match="source column 'run' must name every row's event"):
        sy.Reweighter(event_id="run").fit(rows, rows)


@pytest.mark.parametrize("n_values", [4, 30])
def test_duplicated_integer_rows_are_one_event(n_values, rng):
    X = np.vstack([rng.integers(0, n_values, (1000, 5)), np.tile(rng.integers(0, n_values, (200, 5)), (5, 1))]) * 1.0
    events = detect_events(X, 1000)
    assert not np.ptp(events[1000:].reshape(5, 200), axis=0).any()


@pytest.mark.parametrize("n_values", [5, 30, 300])
def test_coincidentally_equal_integers_are_not_duplicates(n_values, rng):
    y = (np.arange(20_000) < 5_000).astype(np.float32)
    assert detect_events(np.floor(rng.normal(0.5 * y[:, None], 1, (20_000, 2)) * n_values / 4), 5_000) is None


def generate_events(rng, sizes, shift=0.0):
    """Shuffled rows whose first two columns belong to their event, and each row's event."""
    event = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return np.c_[rng.normal(shift, 1, (len(sizes), 2))[event], rng.normal(size=len(event))], event


TRANSFORMS = {
    "float64": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "one column": lambda X: X[:, 1:],
    "two decimals": lambda X: X.round(2),
    "beside a point mass": lambda X: np.c_[np.maximum(X[:, 0], 0), X[:, 1:]],
    "two decimals and some zeros": lambda X: X.round(2) * np.where(X[:, :1] > 2.2, [0, 0, 1], 1) + 0.0,
    "integers": lambda X: np.round(X * 1e6),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("n_events", "max_rows"), [(1000, 3), (100, 30), (30_000, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_rows_with_equal_continuous_values_are_one_event(transform, n_events, max_rows, seed):
    rng = np.random.default_rng(seed)
    (source, event), (target, _) = (generate_events(rng, rng.integers(1, max_rows + 1, n_events), s) for s in (0, 0.3))
    detected = detect_events(TRANSFORMS[transform](np.vstack([source, target])), len(source))[: len(source)]
    assert len(set(zip(event, detected, strict=True))) < 1.02 * n_events, "events were split"
    assert len(set(detected)) > 0.6 * n_events, "events were merged"


@pytest.mark.parametrize("n_shared", [200, 500, 800])
def test_an_event_that_both_samples_hold_is_one(n_shared, rng):
    rows, event = generate_events(rng, np.full(2000 - n_shared, 3))
    selected = np.r_[np.flatnonzero(event < 1000), np.flatnonzero(event >= 1000 - n_shared)]
    detected = detect_events(rows[selected], 3000)
    assert len(set(zip(event[selected], detected, strict=True))) == len(set(detected)) == 2000 - n_shared


@pytest.mark.parametrize("seed", range(3))
def test_many_categories_are_not_duplicates_under_any_shift(seed):
    rng = np.random.default_rng(seed)
    for fractions in (np.r_[200, np.ones(1999)], rng.lognormal(0, 1, 2000)):
        codes = np.r_[rng.choice(2000, 8000), rng.choice(2000, 8000, p=fractions / fractions.sum())]
        assert detect_events(codes[:, None] * 1.0, 8000) is None


def test_events_in_one_sample_do_not_affect_the_other(rng):
    source, _ = generate_events(rng, np.full(500, 3))
    detected = detect_events(np.vstack([source, rng.normal(size=(2000, 3))]), 1500)
    assert (len(set(detected[:1500])), len(set(detected[1500:]))) == (500, 2000)


@pytest.mark.parametrize("n_target", [40, 3000, 40_000])
@pytest.mark.parametrize("seed", range(3))
def test_coincidental_ties_are_not_events(n_target, seed):
    rng = np.random.default_rng(seed)
    coordinates, fractions = rng.normal(size=(300, 2)), rng.lognormal(0, 1.5, 300)

    def generate_sample(n, is_target):
        code = rng.choice(300, n, p=fractions / fractions.sum() if is_target else None)
        x = rng.normal(0.5 * is_target, 1, (n, 4))
        return np.c_[
            code, coordinates[code], x[:, 0].round(3), x[:, 1].astype(np.float16), np.maximum(x[:, 2], 0), x[:, 3]
        ]

    assert detect_events(np.vstack([generate_sample(5000, False), generate_sample(n_target, True)]), 5000) is None


@pytest.mark.parametrize("seed", range(3))
def test_events_do_not_leak_between_folds(seed):
    rng = np.random.default_rng(seed)
    source, target, *test_samples = (generate_events(rng, np.full(1000, 3))[0] for _ in range(4))
    fitted = sy.Reweighter(classifier=DecisionTreeClassifier(min_samples_leaf=3)).fit(source, target)
    assert fitted.fit_summary_.n_events == 2000
    assert fitted.log_ratio(test_samples[0]).std() < 0.2
    for samples in ((source, target), test_samples):
        assert fitted.report(*samples).auc.value == pytest.approx(0.5, abs=0.05)


def test_new_target_of_the_same_size_does_not_reuse_the_training_events(rng):
    source, other = rng.normal(size=(2, 3000, 3))
    fitted = sy.Reweighter(classifier=LogisticRegression()).fit(source, generate_events(rng, np.full(100, 30))[0])
    full, shorter = (fitted.report(source, rows).auc.error for rows in (other, other[1:]))
    assert full == pytest.approx(shorter, rel=0.1)


@pytest.mark.parametrize("classifier", [LogisticRegression(tol=1e-8), FAST], ids=["logistic", "fast"])
@pytest.mark.parametrize("seed", range(3))
def test_the_same_rows_under_other_weights_give_the_weights_ratio(classifier, seed):
    rng = np.random.default_rng(seed)
    rows, order = rng.normal(size=(8000, 2)), rng.permutation(8000)
    weight = np.exp(0.03 * rows[:, 0])
    fitted = sy.Reweighter(classifier=classifier).fit(rows, rows[order], target_weight=weight[order])
    central = np.abs(rows).max(axis=1) < 2.5
    for ratio in (fitted.source_ratio(), fitted.ratio(rows)):
        np.testing.assert_allclose(ratio[central], (weight / weight.mean())[central], atol=0.005)


class RecordingLearner:
    name, learner_tags = "spy", LearnerTags(soft_labels=True)

    def cross_fit(self, task, seed, n_jobs):
        self.task = task
        return CrossFit(Sum((), ()), np.log(task.y.clip(1e-6) / (1 - task.y).clip(1e-6)) - task.base_logit)


@pytest.mark.parametrize("event_id", [None, "id"])
@pytest.mark.parametrize(("values", "n_shared"), [("normal", 600), ("normal", 200), ("few", 600), ("integer", 200)])
def test_a_row_of_both_samples_is_one_row_with_a_soft_label(values, n_shared, event_id, rng):
    x = {"normal": rng.normal(size=600), "few": rng.integers(0, 3, 600), "integer": rng.integers(0, 10**9, 600)}[values]
    source, weight, learner = (
        pd.DataFrame({"x": x, "id": np.arange(600)}),
        rng.uniform(1, 2, n_shared),
        RecordingLearner(),
    )
    fitted = sy.Reweighter("x", classifier=learner, event_id=event_id, max_ratio=None)
    fitted.fit(source, source[:n_shared], target_weight=weight)
    assert (len(learner.task), np.count_nonzero(learner.task.y % 1)) == (600, n_shared)
    np.testing.assert_allclose(fitted.source_ratio()[:n_shared], 600 * weight / weight.sum(), rtol=1e-5)


@pytest.mark.parametrize("tilt", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_count_and_derived_fraction_are_not_events_under_any_shift(tilt, seed):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=20_000)
    count = np.ceil(np.exp(6 + size))
    X = np.c_[np.log(count), rng.binomial(count.astype(int), rng.beta(4, 4, len(count))) / count, size]
    in_target = tilt * size + rng.logistic(size=len(X)) > 0
    assert detect_events(np.vstack([X[~in_target], X[in_target]]), np.count_nonzero(~in_target)) is None


def test_values_that_heap_on_round_numbers_are_not_events(rng):
    reported = rng.lognormal(9.2, 0.6, 2_500)
    step = rng.choice([1_000, 500, 100, 1], 2_500, p=[0.55, 0.15, 0.15, 0.15])
    source = {"income": np.round(reported / step) * step * 1.95927, "age": rng.uniform(18, 56, 2_500)}
    target = {"income": rng.lognormal(8.9, 0.6, 185), "age": rng.uniform(18, 40, 185)}
    summary = sy.Reweighter(classifier=sy.RatioClassifier("fast"), n_replicas=0).fit(source, target).fit_summary_
    assert summary.n_events == 2_685
    assert summary.stages["joint"].gain > 0.04


def compute_errors(fit, generate_sample, classifiers):
    """Each classifier's rms error over three seeds, for a sample whose first and last column are shifted by 0.25."""
    variances = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        source, target, new_rows = (generate_sample(rng, shift) for shift in (0.0, 0.25, 0.0))
        expected = 0.25 * (new_rows[:, 0] + new_rows[:, 3])
        variances.append([np.var(fit(each, source, target).log_ratio(new_rows) - expected) for each in classifiers])
    return np.sqrt(np.mean(variances, axis=0))


@pytest.mark.parametrize(
    ("shared", "event_count", "row_count"),
    [("numbers", 1500, 4), ("numbers", 25, 100), ("rows", 1500, 4), ("run", 1000, 6), ("pair", 1000, 6)],
)
def test_values_of_events_are_not_memorized(shared, event_count, row_count):
    def generate_sample(rng, shift):
        events = np.repeat(np.arange(event_count), row_count)
        X = rng.normal([shift, 0, 0, shift], 1, (len(events), 4))
        if shared in ("run", "pair"):
            codes = rng.integers(0, 20, (event_count, 2))[events]
            X[:, 1:3] = codes if shared == "pair" else np.c_[codes @ [20, 1], X[:, 2]]
        else:
            columns = np.s_[: 4 if shared == "rows" else 3]
            X[:, columns] = X[events, columns]
        return np.c_[X, events + event_count * (shift > 0)]

    def fit(classifier, source, target):
        event_id = 4 if shared in ("run", "pair") else None
        fitted = sy.Reweighter([0, 1, 2, 3], classifier=classifier, event_id=event_id, n_replicas=0).fit(source, target)
        assert not any("disagrees" in finding for finding in fitted.fit_summary_.findings)
        return fitted

    error, reference = compute_errors(fit, generate_sample, [FAST, LogisticRegression()])
    assert error < 1.5 * reference


def test_default_is_no_worse_than_logistic_regression_on_events_with_shared_columns():
    def generate_sample(rng, shift):
        X = np.c_[rng.normal(size=(1500, 3)).repeat(4, axis=0), rng.normal(size=6000)]
        return X + np.array([shift, 0, 0, shift])

    def fit(classifier, source, target):
        return sy.Reweighter(classifier=classifier, n_replicas=0).fit(source, target)

    default_error, logistic_error = compute_errors(fit, generate_sample, [None, LogisticRegression()])
    assert default_error < logistic_error


def test_deployed_model_that_memorizes_values_of_events_is_reported(rng):
    class MemorizingLearner:
        """Its parameter for each value is 0 out of fold, where the value has no training row."""

        name, learner_tags = "table", LearnerTags()

        def cross_fit(self, data, seed, n_jobs):
            values, first_rows = np.unique(data.X[:, 0], return_index=True)
            effects = np.pad(0.6 * (data.y[first_rows].astype(float) - 0.5), (0, 1))
            return CrossFit(Grid((0,), ((values[1:] + values[:-1]) / 2,), effects), np.zeros(len(data)))

    source, target = (generate_events(rng, np.full(1500, 4))[0] for _ in range(2))
    report = sy.Reweighter(classifier=MemorizingLearner(), n_replicas=0).fit(source, target).report(source, target)
    assert any("disagrees with its out-of-fold" in finding for finding in report.findings)
    assert report.verdict != "pass"


def test_equal_rows_of_rounded_amounts_are_not_duplicates(rng):
    X = np.c_[rng.lognormal(size=8000).round(1), rng.integers(30, size=8000), rng.integers(4, size=8000)]
    assert len(np.unique(X, axis=0)) < 0.6 * len(X)
    assert detect_events(X, 4000) is None
