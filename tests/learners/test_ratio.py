import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import steelyard as sy
from bench.reference.problems import PROBLEMS, compute_excess_loss
from steelyard._support import progress


def get_expected_failures(estimator):
    if isinstance(estimator, sy.HistogramClassifier):
        return {"check_sample_weight_equivalence_on_dense_data": "an empty bin gets half a mean row weight"}
    return {}


@parametrize_with_checks(
    [sy.RatioClassifier(), sy.HistogramClassifier(combine="product")], expected_failed_checks=get_expected_failures
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def measure_excess_millinats(name, n, rng):
    problem = PROBLEMS[name]
    X, test_rows = (np.vstack([problem.sample(label, size, rng) for label in (0, 1)]) for size in (n, 5000))
    fitted = sy.RatioClassifier(n_jobs=1).fit(X, np.repeat([0, 1], n))
    return 1e3 * compute_excess_loss(problem.log_ratio(test_rows), fitted.decision_function(test_rows))


@pytest.mark.parametrize(("name", "best_peer"), [("gaussian", 6.4), ("resonance", 6.4), ("cells", 13.9)])
def test_loss_is_below_the_best_baseline_on_small_samples(name, best_peer, rng):
    assert measure_excess_millinats(name, 5000, rng) < best_peer


def test_a_ratio_along_no_single_column_is_learned_and_deployed(rng, tmp_path):
    def compute_true_logit(X):
        return np.sin(1.5 * X[:, :3].sum(axis=1)) + 0.5 * (X[:, 4] - X[:, 3] ** 2 > 0.3)

    X = rng.normal(size=(14_000, 5))
    X[:, 4] = X[:, 3] ** 2 + 0.5 * X[:, 4]
    X, test_rows = X[:12_000], X[12_000:]
    is_target = rng.random(len(X)) < expit(compute_true_logit(X))
    fitted = sy.Reweighter().fit(X[~is_target], X[is_target])
    assert np.std(fitted.log_ratio(test_rows) - compute_true_logit(test_rows)) < 0.3

    fitted.save(tmp_path / "model.steelyard")
    np.testing.assert_array_equal(sy.load(tmp_path / "model.steelyard").ratio(test_rows), fitted.ratio(test_rows))
    onnxruntime = pytest.importorskip("onnxruntime")
    fitted.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: test_rows})[0]
    np.testing.assert_allclose(exported.ravel(), fitted.ratio(test_rows), rtol=1e-4)


def test_no_shift_gives_nearly_a_constant(rng):
    """Unshrunk, the slopes of the eight columns would cost 0.4 millinats, and the quadratic terms 1.8 more."""
    assert np.mean([measure_excess_millinats("identical", 5000, rng) for _ in range(3)]) < 0.2


def test_probabilities_keep_the_class_odds(rng):
    y = rng.random(6000) < 0.2
    X = rng.normal(y[:, None], 1)
    fitted = sy.RatioClassifier().fit(X, np.where(y, "yes", "no"), np.where(y, 2.0, 1.0))
    assert fitted.predict_proba([[0.5]])[0] == pytest.approx([2 / 3, 1 / 3], abs=0.03)


@pytest.mark.parametrize("classifier", [None, LogisticRegression(), sy.HistogramClassifier()])
@pytest.mark.parametrize("swap", [False, True])
def test_negative_weights_are_subtracted(classifier, swap):
    flat, signed = np.repeat([0, 1], 5000), np.repeat([0, 1, 1], [5000, 20_000, 5000])
    weight = np.repeat([1, -1], [25_000, 5000])
    if swap:
        ratio = 1 / sy.Reweighter(classifier=classifier).fit(signed, flat, source_weight=weight).ratio([0, 1])
    else:
        ratio = sy.Reweighter(classifier=classifier).fit(flat, signed, target_weight=weight).ratio([0, 1])
    assert ratio == pytest.approx([0.5, 1.5], rel=0.03)


def test_negative_weights_above_the_size_where_boosting_refuses_them(rng):
    source, target = rng.normal(size=140_000), np.r_[rng.normal(size=120_000), rng.normal(1, 0.5, 20_000)]
    source = np.r_[source, rng.normal(1, 0.5, 20_000), rng.normal(1, 0.5, 20_000)]
    weight = np.repeat([1, -1], [160_000, 20_000])
    booster = HistGradientBoostingClassifier(max_iter=25, learning_rate=0.3, max_leaf_nodes=6, max_bins=31)
    fitted = sy.Reweighter(classifier=booster, n_folds=2, n_jobs=1).fit(source, target, source_weight=weight)
    expected = 6 / 7 + 2 / 7 * np.exp(0.5)
    assert fitted.ratio([-1, 1]) == pytest.approx([6 / 7, expected], rel=0.05)


def test_the_classifier_alone_takes_negative_weights():
    X = np.repeat([0, 0, 1, 1, 1], 2000)[:, None]
    y, weight = np.repeat([1, 0, 1, 0, 1], 2000), np.repeat([1, 1, 4, 1, -1], 2000)
    assert np.exp(sy.RatioClassifier().fit(X, y, weight).decision_function([[0], [1]])) == pytest.approx(
        [1, 3], rel=0.04
    )


def test_a_region_of_zero_net_weight_gives_finite_ratios(rng):
    source = rng.uniform(0, 1, 10_000)
    weight = np.where((source > 0.9) & (rng.random(10_000) < 0.5), -1, 1)
    fitted = sy.Reweighter(max_ratio=None).fit(source, rng.uniform(0, 1, 10_000), source_weight=weight)
    assert np.isfinite(fitted.ratio(source)).all()
    assert sy.summarize(fitted.weights(source, weight)).ess > 0.6 * sy.summarize(weight).ess
    assert np.median(fitted.ratio(source)) == pytest.approx(0.9, rel=0.05)


@pytest.mark.parametrize(("absent", "missing"), [(np.nan, None), (None, None), (-999, None), (-999, -999)])
def test_missing_values_get_a_separate_ratio(absent, missing, rng):
    source, target = ({"x": [absent] * n + list(rng.normal(size=5000 - n))} for n in (1000, 2000))
    ratio = sy.Reweighter(missing=missing).fit(source, target).ratio({"x": [absent, -1.0, 0.0, 1.0]})
    assert ratio == pytest.approx([2, 0.75, 0.75, 0.75], rel=0.07)


def test_a_point_mass_inside_heavy_tails(rng):
    source, target = (np.r_[np.zeros(n), rng.standard_cauchy(8000 - n) * 1e6] for n in (800, 2400))
    ratio = sy.Reweighter().fit(source, target).ratio([0, -5e5, 5e5, 1e12])
    assert ratio == pytest.approx([3, 7 / 9, 7 / 9, 7 / 9], rel=0.1)


@pytest.mark.parametrize("label", [int, str])
def test_many_unordered_categories(label, rng):
    true = rng.lognormal(0, 0.5, 40)
    true /= true.mean()
    source, target = ({"k": [label(k) for k in rng.choice(40, 20_000, p=p)]} for p in (None, true / 40))
    ratio = sy.Reweighter(n_jobs=1).fit(source, target).ratio({"k": [label(k) for k in range(40)]})
    assert np.std(np.log(ratio / true)) < 0.1


def test_progress_is_reported(rng, capsys):
    samples, reported_steps = (rng.normal(size=(300, 2)), rng.normal(size=(300, 2))), []
    with progress.use_listener(lambda *step: reported_steps.append(step)):
        sy.ConditionalReweighter([0]).fit(*samples)
    assert ("stage 2: learners", 8, 8) in reported_steps
    sy.Reweighter(verbose=False).fit(*samples)
    assert not capsys.readouterr().err
    sy.Reweighter(verbose=True).fit(*samples)
    assert "ratio: learners 8/8" in capsys.readouterr().err


@pytest.mark.parametrize("classifier", [None, MLPClassifier()])
def test_ctrl_c_stops_a_fit_inside_the_network(classifier, rng, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLPClassifier, "_backprop", raise_interrupt)
    monkeypatch.setattr("steelyard.learners.ensemble.network.raise_if_cancelled", raise_interrupt)
    reweighter = sy.Reweighter(classifier=classifier, n_jobs=1)
    with pytest.raises(KeyboardInterrupt):
        reweighter.fit(rng.normal(size=2000), rng.normal(1, 1, 2000))
    assert not hasattr(reweighter, "model_")


@pytest.mark.parametrize("present", [0, 1])
def test_almost_empty_column_is_ignored(present, rng):
    source, target = (np.c_[rng.normal(mean, 1, 2000), np.full(2000, np.nan)] for mean in (0, 1))
    source[:present, 1] = 3
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target)
    assert fitted.log_ratio([[0, np.nan], [1, 5]]) == pytest.approx([-0.5, 0.5], abs=0.15)


@pytest.mark.parametrize(("offset", "unit"), [(1.7e12, 1), (0, 1e-200)])
def test_units_and_offsets_do_not_matter(offset, unit, rng):
    source, target, rows = (offset + unit * x for x in (*rng.normal([[0], [1]], 1, (2, 3000)), np.array([0, 1])))
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target)
    assert fitted.log_ratio(rows) == pytest.approx([-0.5, 0.5], abs=0.15)
