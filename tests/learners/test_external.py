"""Users' classifiers as a stage."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn import config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier
from xgboost.callback import EarlyStopping

import steelyard as sy
from steelyard.learners.external import fit_classifier


def test_a_calibrated_classifier_does_not_drop_weights(rng):
    reweighter = sy.Reweighter(classifier=CalibratedClassifierCV(KNeighborsClassifier()))
    with pytest.raises(TypeError, match="takes no sample_weight"):
        reweighter.fit(*rng.normal(size=(2, 100)), source_weight=rng.uniform(1, 2, 100))


def test_a_column_transformer_finds_its_columns_by_position_beside_text(rng):
    source, target = ([["abc"[i % 3], x] for i, x in enumerate(rng.normal(mean, 1, 900))] for mean in (0, 0.5))
    columns = make_column_transformer((OneHotEncoder(), [0]), ("passthrough", [1]))
    fitted = sy.Reweighter(classifier=make_pipeline(columns, LogisticRegression())).fit(source, target)
    assert np.diff(fitted.log_ratio([["a", 0], ["a", 1]])) == pytest.approx(0.5, abs=0.15)


def test_missing_values_in_zero_weight_rows_are_ignored(rng):
    source, target = rng.normal(0, 1, 300), rng.normal(0.5, 1, 300)
    reweighter = sy.Reweighter(classifier=LogisticRegression())
    expected = reweighter.fit(source, target).source_ratio()
    reweighter.fit(np.r_[np.nan, source], target, source_weight=np.r_[0, np.ones(300)])
    np.testing.assert_array_equal(reweighter.source_ratio()[1:], expected)
    assert reweighter.source_weights()[0] == 0


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
@pytest.mark.parametrize("values", ["abc", [1, 2, 3]])
def test_strict_encoder_accepts_a_category_of_one_row(encoder, values):
    source, target = {"c": [*values[:2]] * 50 + [values[2]]}, {"c": [*values[:2], values[1]] * 30}
    classifier = make_pipeline(make_column_transformer((encoder, ["c"])), LogisticRegression())
    ratio = sy.Reweighter(classifier=classifier).fit(source, target).source_ratio()
    assert ratio[0:100:2].mean() < 1 < ratio[1:100:2].mean()


def test_an_encoder_that_lists_its_categories_takes_rare_ones():
    source, target = {"c": [*"ab" * 300, "y", "z"]}, {"c": [*"abb" * 200]}
    encoder = make_column_transformer((OneHotEncoder(categories=[list("abyz")]), ["c"]))
    fitted = sy.Reweighter(classifier=make_pipeline(encoder, LogisticRegression())).fit(source, target)
    assert fitted.ratio({"c": list("aby")})[:2] == pytest.approx([2 / 3, 4 / 3], rel=0.03)


def test_mutating_transformer_does_not_affect_other_folds(rng):
    source, target = rng.normal(5, 3, (2, 200, 2))
    expected, actual = (
        sy.Reweighter(classifier=make_pipeline(StandardScaler(copy=copy), LogisticRegression())).fit(source, target + 1)
        for copy in (True, False)
    )
    np.testing.assert_allclose(actual.source_ratio(), expected.source_ratio())


def make_dtype_pipeline(*dtypes):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(), make_column_selector(dtype_include=list(dtypes)))),
        LogisticRegression(),
    )


@pytest.mark.parametrize(
    ("classifier", "values"),
    [
        (make_dtype_pipeline("category"), pd.Categorical(["b", "a"])),
        (make_dtype_pipeline("category"), pd.Categorical([7, 3])),
        (make_dtype_pipeline("integer"), np.array([7, 3])),
        (make_dtype_pipeline("bool"), np.array([True, False])),
        (make_dtype_pipeline("datetime"), pd.to_datetime(["2020-01-01", "2021-01-01"])),
        (
            HistGradientBoostingClassifier(max_iter=8, learning_rate=0.5, categorical_features=["c"]),
            np.array(["b", "a"]),
        ),
    ],
)
def test_column_selector_receives_the_original_dtypes(classifier, values):
    source, target = (pd.DataFrame({"c": values.repeat(n), "x": 0.5}) for n in ([200, 800], [600, 400]))
    fitted = sy.Reweighter(classifier=classifier).fit(source, target)
    assert fitted.weights(source[:200]).sum() / 1000 == pytest.approx(0.6, abs=0.02)


def compute_logistic_derivatives(y, margin, sample_weight=None):
    p, weight = expit(margin), 1 if sample_weight is None else sample_weight
    return weight * (p - y), weight * p * (1 - p)


def make_xgboost(**options):
    return XGBClassifier(**{"n_estimators": 15, "max_depth": 2} | options)


def make_lightgbm(**options):
    return LGBMClassifier(**{"n_estimators": 15, "num_leaves": 4, "learning_rate": 0.3, "verbose": -1} | options)


BOOSTERS = {
    "xgboost stopping": make_xgboost(n_estimators=5000, early_stopping_rounds=3),
    "xgboost stopping by callback": make_xgboost(n_estimators=5000, callbacks=[EarlyStopping(rounds=3)]),
    "xgboost stopping in a pipeline": make_pipeline(
        StandardScaler(), make_xgboost(n_estimators=5000, early_stopping_rounds=3)
    ),
    "xgboost raw": make_xgboost(objective="binary:logitraw"),
    "xgboost custom": make_xgboost(objective=compute_logistic_derivatives),
    "xgboost dart": make_xgboost(booster="dart", rate_drop=0.1),
    "lightgbm stopping": make_lightgbm(n_estimators=5000, early_stopping_round=3),
    "lightgbm custom": make_lightgbm(objective=compute_logistic_derivatives),
    "lightgbm custom stopping": make_lightgbm(
        objective=compute_logistic_derivatives, early_stopping_round=3, metric="auc"
    ),
    "lightgbm dart": make_lightgbm(boosting_type="dart"),
}


def assert_learns_a_shift(classifier, rng, *, weighted=True, n_rows=3000, **options):
    source, target = ({"x": rng.normal(mean, 3, n_rows)} for mean in (100, 102))
    fitted = sy.Reweighter(classifier=classifier, n_folds=2, **options)
    fitted.fit(source, target, source_weight=rng.uniform(1, 2, n_rows) if weighted else None)
    for ratio in (fitted.source_ratio(), fitted.ratio(source)):
        assert np.average(source["x"], weights=ratio) == pytest.approx(102, abs=0.4)
    return fitted, source


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("booster", BOOSTERS)
def test_boosters_stop_early_take_other_objectives_and_are_saved(booster, weighted, rng, tmp_path, capfd):
    fitted, rows = assert_learns_a_shift(BOOSTERS[booster], rng, weighted=weighted)
    fitted.save(tmp_path / "model.steelyard")
    np.testing.assert_array_equal(sy.load(tmp_path / "model.steelyard").ratio(rows), fitted.ratio(rows))
    assert not capfd.readouterr().out


def test_early_stopping_splits_by_event(rng):
    events = np.repeat(np.arange(400), 5)
    booster = make_xgboost(n_estimators=300, max_depth=6, early_stopping_rounds=5)
    fit_classifier(booster, rng.normal(size=(400, 3))[events], events % 2, events=events)
    assert booster.best_iteration < 5


@pytest.mark.parametrize(
    "classifier",
    [
        StackingClassifier([("trees", make_xgboost()), ("line", LogisticRegression())], cv=2),
        GridSearchCV(make_xgboost(early_stopping_rounds=3), {"max_depth": [1, 2]}, cv=2, scoring="neg_log_loss"),
    ],
    ids=["stack", "search"],
)
def test_meta_estimators_are_stages(classifier, rng):
    assert_learns_a_shift(classifier, rng)


def test_a_stack_whose_last_step_takes_no_weights_is_rejected(rng):
    with pytest.raises(TypeError, match="takes no sample_weight"):
        assert_learns_a_shift(StackingClassifier([("line", LogisticRegression())], KNeighborsClassifier()), rng)


def test_an_estimator_with_no_scores_is_rejected(rng):
    with pytest.raises(TypeError, match="must have predict_proba or decision_function, got StandardScaler"):
        assert_learns_a_shift(StandardScaler(), rng)


@pytest.mark.filterwarnings("error")
def test_a_pipeline_runs_under_the_configuration_of_its_fit_in_every_thread(rng):
    needs_frame = FunctionTransformer(lambda frame: frame.clip(lower=-5))
    with config_context(transform_output="pandas"):
        classifier = make_pipeline(StandardScaler(), needs_frame, LogisticRegression())
        fitted, rows = assert_learns_a_shift(classifier, rng, n_rows=60_000, n_jobs=2)
        inside = fitted.ratio(rows)
    np.testing.assert_array_equal(fitted.ratio(rows), inside)


SCALED_LINE = make_pipeline(StandardScaler(), LogisticRegression())


@pytest.mark.filterwarnings("error:Since Pipeline")
@pytest.mark.parametrize(
    "classifier",
    [
        CalibratedClassifierCV(SCALED_LINE, cv=2),
        make_pipeline(StandardScaler(), CalibratedClassifierCV(SCALED_LINE, cv=2, ensemble=False)),
        HalvingGridSearchCV(LogisticRegression(), {"tol": [1e-3, 1e-4]}, cv=2),
        HalvingGridSearchCV(SCALED_LINE, {"logisticregression__tol": [1e-3, 1e-4]}, cv=2),
    ],
    ids=["calibrated pipeline", "nested", "halving", "halving pipeline"],
)
def test_weights_reach_the_innermost_estimator(classifier, rng):
    """The samples differ in the first column, and in the second only through the weights, which tilt it by 0.5."""
    source, target = rng.normal(0, 1, (4000, 2)), rng.normal([0.5, 0], 1, (4000, 2))
    reweighter = sy.Reweighter(classifier=classifier, n_folds=2, n_replicas=0)
    reweighter.fit(source, target, target_weight=np.exp(0.5 * target[:, 1]))
    assert reweighter.log_ratio(np.eye(2)) - reweighter.log_ratio(np.zeros((1, 2))) == pytest.approx(
        [0.5, 0.5], abs=0.1
    )


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (CalibratedClassifierCV(make_pipeline(StandardScaler(), KNeighborsClassifier())), "^KNeighbors.* takes no"),
        (CalibratedClassifierCV(GridSearchCV(LogisticRegression(), {})), "^CalibratedClassifierCV cannot pass .* Grid"),
        (StackingClassifier([("line", SCALED_LINE)]), "^StackingClassifier cannot pass sample_weight to Pipeline"),
        (TunedThresholdClassifierCV(LogisticRegression()), "^TunedThresholdClassifierCV cannot pass"),
    ],
)
def test_error_names_the_estimator_that_blocks_the_weights(classifier, message, rng):
    with pytest.raises(TypeError, match=message):
        assert_learns_a_shift(classifier, rng)


def fit_beside_text(classifier, rng):
    """Fit to columns (text, x, y) whose log ratio is 0.8 (x + y - x y / 2)."""
    rows = pd.DataFrame({"text": rng.choice(list("abc"), 2000), "x": rng.normal(size=2000), "y": rng.normal(size=2000)})
    is_target = rng.random(2000) < expit(0.8 * (rows.x + rows.y - rows.x * rows.y / 2))
    fitted = sy.Reweighter(classifier=classifier, n_folds=2, n_replicas=0).fit(rows[~is_target], rows[is_target])
    return fitted.log_ratio({"text": ["a"] * 4, "x": [-1.0, 1, -1, 1], "y": [-1.0, -1, 1, 1]}).reshape(2, 2)


@pytest.mark.parametrize(
    "classifier",
    [
        make_xgboost(monotone_constraints=(0, -1, 0)),
        make_xgboost(monotone_constraints="(0,-1)"),
        make_xgboost(monotone_constraints=(0, 0, 0, -1, 0)),
        make_lightgbm(monotone_constraints=[0, -1, 0]),
        make_lightgbm(monotone_constraints="0,-1,0"),
        make_pipeline(StandardScaler(), HistGradientBoostingClassifier(max_iter=10, monotonic_cst=[0, -1, 0])),
        HistGradientBoostingClassifier(max_iter=10, monotonic_cst=[0, -1, 0], categorical_features=[0]),
        GridSearchCV(make_xgboost(), {"monotone_constraints": [(0, -1, 0)]}, cv=2),
    ],
)
def test_positional_monotone_constraint_refers_to_the_users_columns(classifier, rng):
    log_ratios = fit_beside_text(classifier, rng)
    assert np.diff(log_ratios, axis=1).max() <= 1e-6
    assert np.diff(log_ratios, axis=0).mean() > 0.5


@pytest.mark.parametrize(
    "classifier",
    [
        make_xgboost(interaction_constraints="[[0, 1], [2]]"),
        make_lightgbm(interaction_constraints=[[0, 1], [2]]),
        HistGradientBoostingClassifier(max_iter=10, interaction_cst=[{0, 1}, {2}]),
    ],
)
def test_positional_interaction_constraint_refers_to_the_users_columns(classifier, rng):
    slopes = np.diff(fit_beside_text(classifier, rng), axis=1)
    assert slopes[0] == pytest.approx(slopes[1], abs=1e-4)
    assert slopes[0] > 0.2


def test_monotone_constraint_on_text_is_rejected(rng):
    with pytest.raises(ValueError, match="monotone_constraints must be 0 for the categorical column 'text', got 1"):
        fit_beside_text(make_xgboost(monotone_constraints=(1, 0, 0)), rng)
