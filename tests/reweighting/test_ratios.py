"""The ratios and weights of a one-stage fit."""

import multiprocessing
import sys

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import steelyard as sy


@pytest.fixture(scope="module")
def shifted():
    rng = np.random.default_rng(1)
    source, target = rng.normal(0, 1, 6000), rng.normal(1, 1, 6000)
    return source, target, sy.Reweighter().fit(source, target)


def test_weighted_source_approaches_target(shifted):
    source, _, fitted = shifted
    assert np.average(source, weights=fitted.weights(source)) == pytest.approx(1, abs=0.08)
    np.testing.assert_allclose(fitted.log_ratio([-1, 0, 1, 2]), [-1.5, -0.5, 0.5, 1.5], atol=0.15)


def test_identical_distributions_of_unequal_size_give_ratio_of_one(rng):
    source = rng.normal(size=(50_000, 2))
    for classifier in (None, LogisticRegression()):
        ratio = sy.Reweighter(classifier=classifier).fit(source, rng.normal(size=(1000, 2))).ratio(source)
        assert np.abs(ratio - 1).mean() < 0.06


def test_ratio_is_bitwise_independent_of_batch(shifted, rng):
    source, _, fitted = shifted
    together, order = fitted.ratio(source), rng.permutation(len(source))
    np.testing.assert_array_equal(fitted.ratio(source[order]), together[order])
    np.testing.assert_array_equal([fitted.ratio([value])[0] for value in source[:40]], together[:40])


def test_extrapolated_ratios_are_bounded(shifted):
    source, target, _ = shifted
    fitted = sy.Reweighter(max_ratio=None).fit(source, target)
    ratio = fitted.ratio([-1e300, -50, 50, 1e300])
    assert ratio.min() > 1e-3
    assert ratio.max() < 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_ratio_is_bitwise_independent_of_fork_and_thread_count(shifted):
    rows = np.tile(shifted[0], 10)
    fits = [sy.Reweighter.from_model(shifted[2].model_).set_params(n_jobs=n) for n in (1, 2, 7)]
    expected = fits[1].ratio(rows)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for fitted in fits:
            np.testing.assert_array_equal(pool.apply_async(fitted.ratio, (rows,)).get(600), expected)


def test_parallel_folds_fit_identical_model(rng):
    source, target = rng.normal(0, 1, (4000, 10)), rng.normal(0.2, 1.1, (4000, 10)) ** 3
    one, two = (sy.Reweighter(n_jobs=n).fit(source, target).source_ratio() for n in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_target_of_double_width_gives_ratio_of_one_half(rng):
    source = rng.uniform(0, 1, 5000)
    assert np.median(sy.Reweighter().fit(source, rng.uniform(0, 2, 5000)).ratio(source)) == pytest.approx(0.5, abs=0.04)


def test_cap_reports_removed_weight(rng):
    source, target = np.repeat([0, 1], [9990, 10]), np.repeat([0, 1], [5000, 5000])
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(), max_ratio=10).fit(source, target)
    assert fitted.ratio([0, 1]) == pytest.approx([0.5, 10], rel=0.01)
    uncapped = sy.Reweighter(classifier=sy.HistogramClassifier(), max_ratio=None, balance=None).fit(source, target)
    assert uncapped.ratio([1]) == pytest.approx(500)
    assert fitted.capped_["joint"].n_clipped == 10
    assert fitted.capped_["joint"].removed == pytest.approx(uncapped.source_ratio()[-10:].sum() - 100)
    assert sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target).ratio([1]) == pytest.approx(100)


def test_normalization_is_fixed_at_fit(shifted, rng):
    source, target, _ = shifted
    prior = rng.uniform(1, 3, len(source))
    fitted = sy.Reweighter(classifier=LogisticRegression()).fit(source, target, source_weight=prior, target_weight=5)
    assert fitted.weights(source, prior).sum() == pytest.approx(prior.sum())
    assert fitted.weights(source, prior, "target").sum() == pytest.approx(5 * len(target))
    np.testing.assert_allclose(fitted.weights(target, 2, None), 2 * fitted.ratio(target))
    np.testing.assert_array_equal(fitted.weights(source[:9], prior[:9]), fitted.weights(source[:99], prior[:99])[:9])
    with pytest.raises(ValueError, match="prior is required"):
        fitted.weights(source)


def test_memorizing_classifier_gives_finite_ratios_and_preserves_new_yields(shifted, rng):
    source, target, _ = shifted
    fitted = sy.Reweighter(classifier=DecisionTreeClassifier(), max_ratio=None).fit(source, target)
    fresh = rng.normal(0, 1, 20_000)
    assert np.isfinite(fitted.log_ratio(np.r_[source, target])).all()
    assert fitted.weights(fresh).mean() == pytest.approx(1, abs=0.03)
    assert np.average(fresh, weights=fitted.weights(fresh)) > 0.1
    assert any("indicates overfitting" in finding for finding in fitted.report(source, target).findings)


def test_calibration_corrects_logit_offset(shifted):
    source, target, _ = shifted
    biased = LogisticRegression(class_weight={0: 1, 1: 3})
    for calibrate, expected in [(True, 0), (False, np.log(3))]:
        fitted = sy.Reweighter(classifier=biased, calibrate=calibrate).fit(source, target)
        assert fitted.log_ratio([0.5]) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    "classifier",
    [
        make_pipeline(StandardScaler(), make_pipeline(LogisticRegression())),
        XGBClassifier(n_estimators=20, max_depth=2),
        LGBMClassifier(n_estimators=40, num_leaves=4, verbose=-1),
        RandomForestClassifier(10, min_samples_leaf=100),
    ],
)
def test_external_classifier_receives_sample_weight(classifier, rng):
    source, target = rng.normal(0, 1, 4000), rng.normal(0, 1, 4000)
    weight = norm.pdf(target, 0.5) / norm.pdf(target)
    fitted = sy.Reweighter(classifier=classifier).fit(source, target, target_weight=weight)
    assert np.average(source, weights=fitted.source_ratio()) == pytest.approx(0.5, abs=0.1)
    assert not hasattr(classifier, "classes_")
    again = sy.Reweighter(classifier=classifier).fit(source, target, target_weight=weight)
    np.testing.assert_array_equal(again.ratio(source), fitted.ratio(source))


def test_classifier_without_sample_weight_never_drops_weights(shifted):
    source, target, _ = shifted
    reweighter = sy.Reweighter(classifier=LinearDiscriminantAnalysis())
    assert reweighter.fit(source, target[:2000]).log_ratio([0.5]) == pytest.approx(0, abs=0.06)
    with pytest.raises(TypeError, match=r"LinearDiscriminantAnalysis\(\) takes no sample_weight"):
        reweighter.fit(source, target, source_weight=np.linspace(1, 2, len(source)))


def test_nan_error_of_classifier_names_column():
    with pytest.raises(ValueError, match=r"missing or infinite values in columns \['b'\]"):
        sy.Reweighter(classifier=LogisticRegression(), missing=3).fit(*[{"a": np.ones(9), "b": np.arange(9)}] * 2)


@pytest.mark.parametrize(
    "classifier",
    [
        None,
        LogisticRegression(),
        sy.HistogramClassifier(2),
        make_pipeline(make_column_transformer((OneHotEncoder(), ["kind"])), LogisticRegression()),
    ],
)
def test_string_categories_are_order_independent(classifier):
    source, target = (pd.DataFrame({"kind": np.repeat(list("abc"), n)}) for n in ([1000] * 3, [600, 1800, 600]))
    ratio = sy.Reweighter(classifier=classifier).fit(source, target).ratio({"kind": ["c", "b", "a"]})
    np.testing.assert_allclose(ratio, [0.6, 1.8, 0.6], rtol=0.06)


def test_categories_are_matched_by_value():
    fitted = sy.Reweighter().fit({"k": list("ABC") * 1000}, {"k": list("BCCD") * 1000})
    assert fitted.ratio({"k": ["C"]}) == pytest.approx(1.5, rel=0.06)
    assert fitted.ratio({"k": ["A"]}) < 0.05
    with pytest.raises(ValueError, match="column 'k' has 'E' in row 1, which is not a training category"):
        fitted.ratio({"k": ["C", "E"]})


def test_source_ratio_is_out_of_fold_and_grouped_by_event(rng):
    def make_events(first):
        rows = np.repeat(rng.normal(size=(400, 2)), 5, axis=0) + rng.normal(0, 1e-6, (2000, 2))
        return {"a": rows[:, 0], "b": rows[:, 1], "event": np.repeat(2**60 + first + np.arange(400), 5)}

    source, target = make_events(0), make_events(400)
    options = {"classifier": DecisionTreeClassifier(), "calibrate": False}
    leaky = sy.Reweighter(["a", "b"], **options).fit(source, target)
    grouped = sy.Reweighter(event_id="event", **options).fit(source, target)
    assert np.mean(leaky.source_ratio() < 1) > 0.9
    assert np.mean(grouped.source_ratio() < 1) == pytest.approx(0.5, abs=0.08)
    assert np.all(grouped.ratio(source) < 1)


def test_oversampled_rows_are_not_treated_as_shift(rng):
    source, target = (np.repeat(rng.normal(size=(500, 3)), 6, axis=0) for _ in range(2))
    assert sy.Reweighter().fit(source, target).log_ratio(rng.normal(size=(999, 3))).std() < 0.15


def test_saved_model_gives_equal_weights(shifted, tmp_path):
    source, target, fitted = shifted
    fitted.save(tmp_path / "model.steelyard")
    loaded = sy.load(tmp_path / "model.steelyard")
    np.testing.assert_array_equal(loaded.weights(target), fitted.weights(target))
    assert loaded.weights(source).sum() == pytest.approx(fitted.weights(source).sum(), rel=1e-12)
    assert loaded.capped_ == fitted.capped_
    with pytest.raises(ValueError, match="no out-of-fold ratios"):
        loaded.source_ratio()
