from dataclasses import replace

import numpy as np
import pytest

import steelyard as sy
from steelyard.data.schema import Feature
from steelyard.learners.protocol import ClassificationData


@pytest.fixture
def rows(rng):
    return np.vstack([rng.uniform(0, 1, (4000, 2)), rng.beta(2, 1.5, (4000, 2))]), np.repeat([0, 1], 4000)


def test_the_joint_grid_closes_exactly_with_signed_weights(rows, rng):
    (X, y), edges = rows, [[0, 0.3, 0.5, 1], [0, 0.4, 1]]
    weight = rng.normal(1, 1, len(y))
    odds = np.exp(sy.HistogramClassifier(edges).fit(X, y, weight).decision_function(X))
    reweighted = np.histogramdd(X[y == 0], edges, weights=(weight * odds)[y == 0])[0]
    np.testing.assert_allclose(reweighted, np.histogramdd(X[y == 1], edges, weights=weight[y == 1])[0])


def test_reweighter_closes_exactly_in_explicit_bins(rng):
    source, target, edges = rng.uniform(0, 1, 3000), rng.beta(2, 1, 1000), np.linspace(0, 1, 6)
    prior = rng.normal(1, 1, 3000)
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(edges)).fit(source, target, source_weight=prior)
    reweighted = np.histogram(source, edges, weights=prior * fitted.ratio(source))[0]
    np.testing.assert_allclose(reweighted / prior.sum(), np.histogram(target, edges)[0] / len(target))


def test_product_multiplies_the_marginal_ratios(rows):
    X, y = rows
    sum_of_logits = sum(sy.HistogramClassifier(5).fit(X[:, [c]], y).decision_function(X[:, [c]]) for c in (0, 1))
    for combine, exponent in [("product", 1), ("geometric_mean", 0.5)]:
        logit = sy.HistogramClassifier(5, combine=combine).fit(X, y).decision_function(X)
        np.testing.assert_allclose(logit, exponent * sum_of_logits, atol=1e-12)


def test_quantile_bins_have_equal_counts(rows):
    X, y = rows
    logit = sy.HistogramClassifier(8).fit(X[:, :1], y).decision_function(X[:, :1])
    np.testing.assert_allclose(np.unique(logit, return_counts=True)[1], 1000, atol=1)


def test_smoothing_lowers_the_noise_of_fine_bins(rng):
    X, y = rng.uniform(0, 1, (4000, 1)), np.repeat([0, 1], 2000)
    rough, smooth = (sy.HistogramClassifier(100, smoothing=s).fit(X, y).decision_function(X).std() for s in (0, 4))
    assert smooth < 0.4 * rough


def test_nan_and_empty_bins_stay_finite():
    X, y = np.array([[0.5], [np.nan], [np.nan], [np.nan], [0.5], [1.5], [1.5], [np.nan]]), np.repeat([0, 1], 4)
    fitted = sy.HistogramClassifier([0, 1, 2, 3]).fit(X, y)
    np.testing.assert_allclose(np.exp(fitted.decision_function([[-9], [1.5], [2.5], [np.nan]])), [1, 4, 1, 1 / 3])


def test_oversized_grid_is_rejected(rng):
    with pytest.raises(ValueError, match=r"about 10\^\d+ cells.*combine='product'"):
        sy.HistogramClassifier(50).fit(rng.normal(size=(100, 12)), np.arange(100) % 2)


def test_absolute_columns_are_binned_by_magnitude(rows, rng):
    X, y = rows
    X[:3, 0] = 0.5, np.nan, 0
    signed, edges = X * np.c_[rng.choice([-1, 1], len(X)), np.ones(len(X))], [[0, 0.2, 0.5, 1], 3]
    mirrored = sy.HistogramClassifier(edges, absolute=[0]).fit(signed, y)
    expected = sy.HistogramClassifier(edges).fit(X, y).decision_function(X)
    np.testing.assert_array_equal(mirrored.decision_function(signed * [-1, 1]), expected)
    np.testing.assert_array_equal(mirrored.decision_function(signed), expected)


@pytest.mark.parametrize("option", ["absolute", "categorical"])
@pytest.mark.parametrize("columns", [["eta"], [2], [-1], [True, False]])
def test_invalid_column_indices_are_rejected(option, columns, rng):
    with pytest.raises(ValueError, match=f"{option} must list positions of columns, from 0 to 1"):
        sy.Reweighter(classifier=sy.HistogramClassifier(**{option: columns})).fit(*rng.normal(size=(2, 50, 2)))


@pytest.mark.parametrize("columns", [0, np.array([0])])
def test_the_first_column_can_be_absolute(columns, rng):
    classifier = sy.HistogramClassifier(4, absolute=columns)
    fitted = sy.Reweighter(classifier=classifier).fit(rng.normal(0, 1, 300), rng.normal(1, 1, 300))
    assert np.ptp(fitted.ratio([-1, 1])) == 0


def test_text_keeps_a_bin_per_value_beside_listed_categories():
    classifier = sy.HistogramClassifier(1, categorical=[])
    fitted = sy.Reweighter(classifier=classifier).fit(list("ab") * 20, list("abbb") * 10)
    np.testing.assert_allclose(fitted.ratio(["a", "b"]), [0.5, 1.5])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"smoothing": 1, "absolute": [1]}, {"combine": "geometric_mean"}])
@pytest.mark.parametrize("max_cells", [1, 12, 80, 10_000])
def test_held_out_values_are_those_of_a_fit_without_the_fold(rng, options, is_weighted, max_cells):
    X, y = rng.normal(size=(300, 2)), (np.arange(300) < 120).astype("f4")
    X[:9, 0] = [np.nan, np.inf, -np.inf] * 3
    weight, fold = rng.normal(1, 1, 300) if is_weighted else np.ones(300), rng.integers(0, 3, 300, np.uint8)
    classifier = sy.HistogramClassifier([[-3, -1, 0, 2, 3], [0, 0.5, 1, 2.5, 3]], **options)
    data = ClassificationData(X, y, weight if is_weighted else None, fold, 3, (Feature(0), Feature(1)))
    binning = replace(classifier.build_binning(data, 1), max_cells_per_pass=max_cells, block_rows=max_cells + 6)
    actual = binning.cross_fit(data, 1)
    for is_held_out in fold == np.arange(3)[:, None]:
        totals = np.bincount(y[~is_held_out].astype(int), weight[~is_held_out])
        logit = classifier.fit(X[~is_held_out], y[~is_held_out], weight[~is_held_out]).decision_function(X[is_held_out])
        np.testing.assert_allclose(actual.held_out[is_held_out], logit - np.log(totals[1] / totals[0]), atol=1e-10)


@pytest.mark.parametrize("bins", [1, 3, 7, 40])
def test_weights_of_one_give_the_edges_of_no_weights(rng, bins):
    X, y = np.r_[rng.poisson(9, 200).clip(0, 10), np.nan, np.inf, -np.inf][:, None], np.arange(203) % 2
    unweighted, weighted = (
        sy.HistogramClassifier(bins).fit(X, y, w).decision_function(X) for w in (None, np.ones(203))
    )
    np.testing.assert_allclose(unweighted, weighted)


@pytest.mark.parametrize("classifier_type", [sy.HistogramClassifier, sy.RatioClassifier])
def test_an_interrupted_refit_changes_nothing(rng, classifier_type, monkeypatch):
    X, y = rng.normal(size=(40, 2)), np.arange(40) % 2
    classifier = classifier_type().fit(X, y)
    expected = classifier.predict(X)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(classifier_type, "cross_fit", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        classifier.fit(X[:, :1], np.where(y, "a", "b"))
    np.testing.assert_array_equal(classifier.predict(X), expected)
