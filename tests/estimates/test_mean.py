import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy


def make_logistic_reweighter(**options):
    return sy.Reweighter(classifier=LogisticRegression(), n_jobs=1, **options)


def make_shifted_samples(rng, n_source=1000, n_target=1000, shift=0.5):
    source, target = (pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"]) for n in (n_source, n_target))
    return source.assign(y=source.a + rng.normal(size=n_source)), target.assign(a=target.a + shift)


def test_default_estimates_nonlinear_mean_with_categories_and_missing_values(rng):
    source, target = make_shifted_samples(rng, 600, 600)
    for rows, fraction in ((source, 0.3), (target, 0.6)):
        rows["kind"], rows["b"] = np.where(rng.random(600) < fraction, "u", "v"), rows.b.mask(rng.random(600) < 0.1)
    source["y"] = source.a**2 + 2 * (source.kind == "u") + rng.normal(0, 0.3, 600)
    estimate = sy.estimate_mean(source, target, "y")
    low, high = estimate.interval(0.99)
    assert low < 1.25 + 1.2 < high < low + 0.7


@pytest.mark.parametrize("n_target", [100, 10_000])
def test_stderr_matches_efficiency_bound(rng, n_target):
    """The noise has variance 1 and the squared ratio a mean of exp(1/4). The target's own mean of `a` adds 1 / n."""
    estimate = sy.estimate_mean(*make_shifted_samples(rng, 2000, n_target), "y", reweighter=make_logistic_reweighter())
    assert estimate.stderr == pytest.approx((np.exp(0.25) / 2000 + 1 / n_target) ** 0.5, rel=0.15)
    assert abs(estimate.value - 0.5) < 3 * estimate.stderr


def test_regression_compensates_for_uninformative_weights(rng):
    source, target = make_shifted_samples(rng)
    useless = sy.Reweighter(classifier=DummyClassifier(), balance=None)
    estimate = sy.estimate_mean(source, target, np.cos(source.a), features=["a", "b"], reweighter=useless)
    assert estimate.value == pytest.approx(np.cos(target.a).mean(), abs=0.01)


@pytest.mark.filterwarnings("ignore::steelyard.EffectiveSizeWarning")
def test_intervals_have_nominal_coverage_on_small_samples():
    rng, scores = np.random.default_rng(0), []
    for _ in range(40):
        estimate = sy.estimate_mean(
            *make_shifted_samples(rng, 120, 120), "y", reweighter=make_logistic_reweighter(n_folds=2)
        )
        scores.append((estimate.value - 0.5) / estimate.stderr)
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.25


def test_signed_priors_of_both_samples_are_used(rng):
    source, target = make_shifted_samples(rng, 2000, 2000, shift=0)
    signs = np.where(rng.random(2000) < 0.1, -1.0, 1.0)
    weights = {"source_weight": signs * np.exp(-source.a / 2), "target_weight": np.exp(target.a / 2)}
    estimate = sy.estimate_mean(source, target, "y", **weights, reweighter=make_logistic_reweighter())
    assert abs(estimate.value - 0.5) < 3 * estimate.stderr < 0.2


def test_duplicate_rows_do_not_narrow_interval(rng):
    source, target = make_shifted_samples(rng, 400, 400)
    once, copied = (
        sy.estimate_mean(pd.concat([source] * n, ignore_index=True), target, "y", reweighter=make_logistic_reweighter())
        for n in (1, 5)
    )
    assert copied.stderr == pytest.approx(once.stderr, rel=0.15)


def test_y_accepts_name_expression_or_array_with_any_reweighter(rng, tmp_path):
    source, target = make_shifted_samples(rng, 200, 200)
    fitted = make_logistic_reweighter(features=["a", "b"]).fit(source, target)
    expected = sy.estimate_mean(source, target, "y", reweighter=fitted)
    for y in ("y", "y + 0 * a", source.y.to_numpy()):
        assert sy.estimate_mean(source, target, y, reweighter=make_logistic_reweighter()) == expected
    moved = sy.estimate_mean(source, target, "1e9 + 1000 * y", reweighter=fitted)
    assert_allclose([moved.value - 1e9, moved.stderr], [1000 * expected.value, 1000 * expected.stderr], rtol=1e-3)
    fitted.save(tmp_path / "model")
    stages = {"stage1": LogisticRegression(), "stage2": LogisticRegression(), "preserve_z": False}
    for other in (sy.load(tmp_path / "model"), sy.ConditionalReweighter(["a"], **stages)):
        assert abs(sy.estimate_mean(source, target, "y", reweighter=other).value - expected.value) < expected.stderr / 2


def test_definitions_of_fitted_reweighter_are_applied(rng, tmp_path):
    source, target = make_shifted_samples(rng, 300, 300)
    for name, rows in (("source", source), ("target", target)):
        rows.to_parquet(tmp_path / f"{name}.parquet")
    datasets = [sy.Dataset(tmp_path / f"{name}.parquet", define={"c": "a + b"}) for name in ("source", "target")]
    fitted = make_logistic_reweighter(features=["c"]).fit(*datasets)
    expected = sy.estimate_mean(source, target, "y", features=["a + b"], reweighter=make_logistic_reweighter())
    assert sy.estimate_mean(source, target, "y", reweighter=fitted).value == pytest.approx(expected.value)


def test_repr_rounds_to_digits_of_stderr():
    estimate = sy.MeanEstimate(0.529502, 0.01412, 1e6, 1209.4, 0.0)
    assert repr(estimate) == "MeanEstimate(0.530 +- 0.014, 95% from 0.502 to 0.557, 1,209 effective rows)"


def test_constant_outcome_has_zero_stderr(rng):
    estimate = sy.estimate_mean(
        *make_shifted_samples(rng, 100, 100), np.full(100, 3.0), features="a", reweighter=make_logistic_reweighter()
    )
    assert estimate.interval() == pytest.approx((3, 3))


def test_partly_uncovered_target_widens_interval(rng):
    x, x_target = rng.uniform(0, 1, 3000), rng.uniform(0, 1.2, 3000)
    with pytest.warns(sy.EffectiveSizeWarning, match="1.% of the target lies where the source has no rows"):
        estimate = sy.estimate_mean(x, x_target, np.sin(3 * x), reweighter=make_logistic_reweighter())
    low, high = estimate.interval()
    assert low < (1 - np.cos(3.6)) / 3.6 < high


def test_interval_grows_with_distance_from_support(rng):
    x, x_target = rng.uniform(0, 1, (2, 1000))
    x_target[:100] += 20
    with pytest.warns(sy.EffectiveSizeWarning, match=r"beyond its values of the features \['x'\]"):
        estimate = sy.estimate_mean(
            {"x": x}, {"x": x_target}, np.minimum(x, 15), reweighter=make_logistic_reweighter(balance=None)
        )
    assert estimate.interval()[1] > 0.9 * 0.5 + 0.1 * 15


def test_rare_categories_of_one_population_are_covered(rng):
    source, target = ({"id": pd.Categorical(rng.zipf(1.3, 400).astype(str))} for _ in range(2))
    assert (
        sy.estimate_mean(source, target, rng.normal(size=400), reweighter=make_logistic_reweighter()).unreached < 0.01
    )


def test_mostly_uncovered_target_raises(rng):
    """Each column's range is the same in both, and only their combination is new."""
    a, signs = rng.uniform(0.2, 1, (2, 2, 600)), rng.choice([-1, 1], (2, 600))
    source, target = (a[0] * signs[0]).T, (a[1] * signs[1]).T * [1, -1]
    binned = sy.Reweighter(classifier=sy.HistogramClassifier([[-1, 0, 1]] * 2))
    with pytest.raises(ValueError, match="of the target lies where the source has no rows"):
        sy.estimate_mean(source, target, rng.normal(size=600), reweighter=binned)


def make_ages(rng, coarsen, role):
    """The source, the target, y, and the target's mean of y. The sample `role` has coarsened ages."""
    ages = {name: np.floor(18 + 77 * rng.beta(shape, 2, 3000)) for name, shape in (("source", 2), ("target", 2.5))}
    y, expected = rng.normal(ages["source"] / 15, 1), ages["target"].mean() / 15
    ages[role] = coarsen(ages[role])
    return {"age": ages["source"]}, {"age": ages["target"]}, y, expected


@pytest.mark.parametrize("role", ["source", "target"])
@pytest.mark.parametrize(
    ("coarsen", "expression"),
    [
        (lambda age: np.minimum(age, 80), "minimum(age, 80)"),
        (lambda age: np.maximum(age, 30), "maximum(age, 30)"),
        (lambda age: np.select([age >= 65, age >= 35], [65, 35], 18), "(age >= 35) + (age >= 65)"),
    ],
)
def test_censored_feature_raises_with_corrective_expression(rng, role, coarsen, expression):
    source, target, y, expected = make_ages(rng, coarsen, role)
    with pytest.raises(ValueError, match=f"'age' looks .* in the {role}.* {re.escape(expression)} instead"):
        sy.estimate_mean(source, target, y, reweighter=make_logistic_reweighter())
    estimate = sy.estimate_mean(source, target, y, features=[expression], reweighter=make_logistic_reweighter())
    assert abs(estimate.value - expected) < 3.5 * estimate.stderr < 0.12


@pytest.mark.parametrize("role", ["source", "target"])
def test_floored_feature_widens_interval_and_reports_expression(rng, role):
    source, target, y, expected = make_ages(rng, lambda age: 5 * np.floor(age / 5), role)
    with pytest.warns(sy.CoarseningWarning, match=re.escape("5 * floor(age / 5)")) as caught:
        estimate = sy.estimate_mean(source, target, y, reweighter=make_logistic_reweighter())
    assert [str(warning.message) for warning in caught] == list(estimate.findings)
    assert estimate.stderr == pytest.approx(2 / 15, rel=0.2)  # flooring takes two years off the mean
    assert abs(estimate.value - expected) < 2 * estimate.stderr
    corrected = sy.estimate_mean(
        source, target, y, features=["5 * floor(age / 5)"], reweighter=make_logistic_reweighter()
    )
    assert abs(corrected.value - expected) < 3 * corrected.stderr < 0.1
    assert corrected.findings == ()


@pytest.mark.filterwarnings("error::steelyard.CoarseningWarning")
def test_rounding_without_effect_gives_finding_only(rng):
    source, target = make_shifted_samples(rng)
    estimate = sy.estimate_mean(source, target.round({"a": 2, "b": 0}), "y", reweighter=make_logistic_reweighter())
    assert estimate.stderr == pytest.approx(
        sy.estimate_mean(source, target, "y", reweighter=make_logistic_reweighter()).stderr, rel=0.2
    )
    assert "'b' is rounded to steps of about 1 in the target" in repr(estimate)


@pytest.mark.parametrize("y", ["income", "income > 50", "not (income > 50)"])
@pytest.mark.parametrize("is_exact", [False, True])
def test_missing_outcome_raises(rng, y, is_exact):
    source, target = make_shifted_samples(rng, 50, 50)
    source["income"] = np.where(np.arange(50) == 7, np.nan, rng.uniform(0, 100, 50))
    with pytest.raises(ValueError, match="y must be finite, got nan in row 7"):
        sy.estimate_mean(source, sy.Margins({"a": 0.2}) if is_exact else target, y, features=["a"])


def test_totals_give_poststratified_mean_and_stderr(rng):
    source = pd.DataFrame({"cell": rng.integers(4, size=500)})
    source["y"], fractions = rng.normal(3 * source.cell, 1 + source.cell), np.array([0.1, 0.2, 0.3, 0.4])
    cells = source.groupby("cell").y
    estimate = sy.estimate_mean(source, sy.Totals({"cell": np.arange(4)}, fractions), "y")
    assert estimate.value == pytest.approx(fractions @ cells.mean())
    assert estimate.stderr == pytest.approx(np.sqrt(fractions**2 @ (cells.var() / cells.size())), rel=0.02)


def test_margins_remove_explained_variance():
    rng, scores, target = np.random.default_rng(0), [], sy.Margins({"sex": {"f": 0.5, "m": 0.5}, "age": 50.0})
    for _ in range(100):
        source = {"sex": rng.choice(["f", "m"], 300, p=[0.3, 0.7]), "age": rng.normal(45, 15, 300)}
        estimate = sy.estimate_mean(source, target, rng.normal(source["age"] + 10 * (source["sex"] == "f")))
        scores.append((estimate.value - 55) / estimate.stderr)
    assert np.sqrt(np.mean(np.square(scores))) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.r_[1.0, np.nan, np.ones(48)], {}, "y must be finite, got nan in row 1"),
        (np.ones(3), {}, "y must have 50 entries"),
        ("yy", {}, "no column 'yy'"),
        ("y", {"features": ["a", "y"]}, "target has no column 'y'"),
        (pd.Series(np.ones(50), np.arange(50)[::-1]), {}, "another index"),
    ],
)
def test_invalid_input_raises(rng, y, options, message):
    with pytest.raises(ValueError, match=message):
        sy.estimate_mean(*make_shifted_samples(rng, 50, 50), y, **options)


@pytest.mark.parametrize("argument", ["source_weight", "target_weight"])
def test_reweighter_fitted_with_weights_requires_weights(rng, argument):
    source, target = make_shifted_samples(rng)
    fitted = make_logistic_reweighter(features=["a"]).fit(source, target, **{argument: "exp(b)"})
    with pytest.raises(ValueError, match=f"{argument} is required"):
        sy.estimate_mean(source, target, "y", reweighter=fitted)
    assert sy.estimate_mean(source, target, "y", reweighter=fitted, **{argument: "exp(b)"}).stderr < 0.2


@pytest.mark.filterwarnings("ignore::steelyard.EffectiveSizeWarning")
@pytest.mark.parametrize("has_hole", [False, True])
def test_report_and_estimate_agree_on_uncovered_fraction(rng, has_hole):
    source, target = rng.normal(0, 1, (8_000, 3)), rng.normal([1.5, -1, 0.7], 0.8, (600 if has_hole else 185, 3))
    if has_hole:
        target[:90, 2] += 10
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast"), n_replicas=0).fit(source, target)
    estimate = sy.estimate_mean(source, target, source[:, 0] + rng.normal(size=8_000), reweighter=fitted)
    assert estimate.unreached == fitted.report(source, target).uncovered
    assert estimate.unreached == pytest.approx(0.15 * has_hole, abs=0.04)
