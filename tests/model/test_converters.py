import pickle

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from scipy.special import logit
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from steelyard.model import converters
from steelyard.model.converters import SATURATED_LOGIT, convert_classifier
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import External, Forest, Sum

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:X does not have valid feature names"),
]


def make_sample(rng, missing_fraction=0.0):
    """Column 1 holds categories, column 2 has many zeros, and only columns 0 and 1 have missing values."""
    rows = rng.normal(size=(1_500, 3))
    rows[:, 1] = rng.choice([0, 1, 2, 3, 5, 8, 40], len(rows))
    rows[::3, 2] = 0
    score = rows[:, 0] + 2 * (rows[:, 1] % 2) + np.sign(rows[:, 2]) - 1.5 * (rows[:, 2] == 0)
    rows[:, :2][rng.random((len(rows), 2)) < missing_fraction] = np.nan
    return rows, (score + rng.logistic(size=len(rows)) > 0).astype(int)


def make_boundary_rows(forest, rows, rng):
    """Return training rows, each with one value set to a threshold, an adjacent float, zero or NaN."""
    is_split = forest.column >= 0
    thresholds = np.r_[forest.threshold[is_split], forest.flip_at]
    thresholds = np.unique(thresholds[np.isfinite(thresholds)])
    float32_thresholds = thresholds.astype(np.float32)
    steps = [
        np.nextafter(x, x.dtype.type(direction))
        for x in (thresholds, float32_thresholds)
        for direction in (-np.inf, np.inf)
    ]
    special = [np.nan, 0, -0.0, 1e-36, -1e-36, -0.5, -1, 4, 2.5, 41, 64, 1e9] * 10
    values = np.concatenate([thresholds, float32_thresholds, *steps, special])
    modified = rows[rng.integers(len(rows), size=(3, len(values)))]
    for column in range(3):
        modified[column, :, column] = values
    return modified.reshape(-1, 3)


def make_xgboost(**options):
    return XGBClassifier(**{"n_estimators": 8, "max_depth": 4, "n_jobs": 1, **options})


def make_lightgbm(**options):
    return LGBMClassifier(**{"n_estimators": 8, "num_leaves": 12, "verbose": -1, "n_jobs": 1, **options})


def predict_margin(classifier, rows):
    if isinstance(classifier, XGBClassifier):
        return classifier.predict(rows, output_margin=True)
    return logit(classifier.predict_proba(rows)[:, 1])


BOOSTERS = {
    "sklearn": (HistGradientBoostingClassifier(max_iter=8), {}),
    "sklearn categories": (HistGradientBoostingClassifier(max_iter=8, categorical_features=[1]), {}),
    "xgboost": (make_xgboost(max_depth=9), {}),
    "xgboost pruned": (make_xgboost(tree_method="exact", gamma=3), {}),
    "xgboost leaf-wise forest": (make_xgboost(grow_policy="lossguide", num_parallel_tree=2, subsample=0.7), {}),
    "xgboost dart": (make_xgboost(booster="dart", rate_drop=0.3), {}),
    "xgboost categories": (make_xgboost(feature_types=["q", "c", "q"], enable_categorical=True), {}),
    "lightgbm": (make_lightgbm(sigmoid=0.7), {}),
    "lightgbm zero as missing": (make_lightgbm(zero_as_missing=True), {}),
    "lightgbm forest": (make_lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1), {}),
    "lightgbm without splits": (make_lightgbm(min_child_samples=2_000), {}),
    "lightgbm categories": (make_lightgbm(min_data_per_group=5), {"categorical_feature": [1]}),
}


@pytest.mark.parametrize("name", BOOSTERS)
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_boosters_agree_at_every_threshold(rng, name, missing_fraction):
    classifier, options = BOOSTERS[name]
    rows, labels = make_sample(rng, missing_fraction)
    node = convert_classifier(classifier.fit(rows, labels, **options), rows)
    assert isinstance(node, Forest)
    assert len(node.flip_at) > 0 or "categories" not in name
    boundary_rows = make_boundary_rows(node, rows, rng)
    atol = 2e-6 if "xgboost" in name else 1e-12
    np.testing.assert_allclose(
        evaluate_logits(node, boundary_rows), predict_margin(classifier, boundary_rows), rtol=0, atol=atol
    )


def test_xgboost_stops_at_its_best_iteration(rng):
    rows, labels = make_sample(rng)
    classifier = make_xgboost(n_estimators=99, early_stopping_rounds=3, learning_rate=1)
    classifier.fit(rows[:999], labels[:999], eval_set=[(rows[999:], labels[999:])], verbose=False)
    assert len(convert_classifier(classifier, rows).roots) == 1 + classifier.best_iteration + 1


@pytest.mark.parametrize(
    "classifier",
    [
        LogisticRegression(fit_intercept=False),
        *(MLPClassifier((9, 4), activation=name, max_iter=3) for name in ("relu", "tanh", "logistic", "identity")),
        make_pipeline(StandardScaler(), MLPClassifier((8,), max_iter=3)),
        make_pipeline(StandardScaler(with_mean=False), "passthrough", MaxAbsScaler(), LogisticRegression()),
        make_pipeline(RobustScaler(), make_pipeline(MinMaxScaler((-2, 3)), LogisticRegression())),
        make_pipeline(MinMaxScaler(clip=True), LogisticRegression()),
        make_pipeline(StandardScaler(), HistGradientBoostingClassifier(max_iter=3)),
    ],
    ids=lambda classifier: "".join(repr(classifier).split())[:70],
)
def test_networks_linear_models_and_scalers_are_converted(rng, classifier):
    rows, labels = make_sample(rng)
    node = convert_classifier(classifier.fit(rows, labels), rows)
    assert not isinstance(node, External)
    new_rows = 1.5 * rng.normal(size=(200, 3))
    np.testing.assert_allclose(evaluate_logits(node, new_rows), predict_margin(classifier, new_rows), atol=1e-9)


class Tempered(LogisticRegression):
    """It differs from its base only far from the training rows."""

    def decision_function(self, rows):
        return np.clip(super().decision_function(rows), -20, 20)


@pytest.mark.parametrize(
    ("classifier", "far_logit"),
    [
        (make_pipeline(PCA(), LogisticRegression()), lambda c, distant_rows: c.decision_function(distant_rows)),
        (
            make_pipeline(PCA(), MLPClassifier((), max_iter=3)),
            lambda c, distant_rows: (c[0].transform(distant_rows) @ c[1].coefs_[0] + c[1].intercepts_[0])[:, 0],
        ),
        (
            make_xgboost(booster="gblinear", max_depth=None),
            lambda c, distant_rows: c.predict(distant_rows, output_margin=True),
        ),
        (make_xgboost(missing=0.0), lambda c, distant_rows: c.predict(distant_rows, output_margin=True)),
        (make_lightgbm(linear_tree=True), lambda c, distant_rows: c.predict(distant_rows, raw_score=True)),
        (GaussianNB(), lambda c, distant_rows: np.diff(c.predict_joint_log_proba(distant_rows))[:, 0]),
        (Tempered(), lambda c, distant_rows: c.decision_function(distant_rows)),
    ],
    ids=["pca", "pca and network", "gblinear", "custom missing marker", "linear leaves", "naive bayes", "subclass"],
)
def test_unsupported_classifiers_become_external_nodes_with_exact_logits(rng, classifier, far_logit):
    rows, labels = make_sample(rng)
    node = pickle.loads(pickle.dumps(convert_classifier(classifier.fit(rows, labels), rows)))
    assert isinstance(node, External)
    distant_rows = 300 * rows[:50]
    np.testing.assert_allclose(evaluate_logits(node, distant_rows), far_logit(classifier, distant_rows), rtol=1e-6)


@pytest.mark.parametrize(
    "classifier",
    [
        SGDClassifier(loss="modified_huber", random_state=0),
        GradientBoostingClassifier(loss="exponential", n_estimators=5),
    ],
    ids=["huber", "exponential"],
)
def test_decision_function_that_is_not_a_logit_is_ignored(rng, classifier):
    rows, labels = make_sample(rng)
    node = convert_classifier(classifier.fit(rows, labels), rows)
    expected = np.clip(predict_margin(classifier, rows), -SATURATED_LOGIT, SATURATED_LOGIT)
    np.testing.assert_allclose(evaluate_logits(node, rows), expected, atol=1e-9)


def test_probabilities_of_zero_and_one_give_finite_logits(rng):
    rows, labels = make_sample(rng)
    node = convert_classifier(DecisionTreeClassifier().fit(rows, labels), rows)
    assert np.array_equal(evaluate_logits(node, rows), np.where(labels, SATURATED_LOGIT, -SATURATED_LOGIT))


def test_incorrect_conversion_falls_back_to_external_node(rng, monkeypatch):
    rows, labels = make_sample(rng)
    classifier = HistGradientBoostingClassifier(max_iter=8).fit(rows, labels)
    monkeypatch.setitem(converters._CLASSIFIERS, "sklearn.HistGradientBoostingClassifier", lambda _: Sum((), (), 0.5))
    node = convert_classifier(classifier, rows)
    assert isinstance(node, External)
    assert np.array_equal(evaluate_logits(node, rows), classifier.decision_function(rows))


def test_a_classifier_without_probabilities_gives_its_decision_function(rng):
    rows, labels = make_sample(rng)
    classifier = LinearSVC().fit(rows, labels)
    assert np.array_equal(
        evaluate_logits(convert_classifier(classifier, rows), rows), classifier.decision_function(rows)
    )


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1e6, np.float64)])
def test_float32_network_is_widened_only_if_rounding_exceeds_tolerance(rng, offset, dtype):
    rows, labels = make_sample(rng)
    classifier = MLPClassifier((8,), max_iter=3, random_state=0).fit(rows.astype(np.float32), labels)
    classifier.intercepts_[0] -= offset * classifier.coefs_[0][0]
    rows[:, 0] += offset
    assert convert_classifier(classifier, rows).weights[0].dtype == dtype
