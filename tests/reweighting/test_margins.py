"""Targets that are known one column at a time."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steelyard as sy
from steelyard.io.margins import read_margins

SEX, SIZE = {"f": 0.51, "m": 0.49}, {1: 0.2, 2: 0.5, 4: 0.3}


def make_survey(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.uniform(18, 90, n)
    sex = np.where(rng.random(n) < age / 150, "f", "m")
    return pd.DataFrame({"sex": sex, "size": rng.choice([1, 2, 4], n), "age": age})


def compute_fractions(column, weights):
    return (pd.Series(weights).groupby(column.to_numpy()).sum() / weights.sum()).to_dict()


def test_raking_agrees_with_iterative_proportional_fitting():
    source = make_survey()
    prior = np.random.default_rng(1).lognormal(size=len(source))
    expected = prior.copy()
    for name, target_fractions in [("sex", SEX), ("size", SIZE)] * 30:
        expected *= (
            source[name].map(target_fractions) / source[name].map(compute_fractions(source[name], expected))
        ).to_numpy()
    fitted = sy.Reweighter().fit(source, sy.Margins({"sex": SEX, "size": SIZE}), source_weight=prior)
    assert_allclose(fitted.source_weights(), expected, rtol=1e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0, 0.1]), st.floats(48, 62), st.sampled_from([1e-6, 1, 1e9]))
def test_the_deployed_model_meets_every_margin(seed, negative, mean, unit):
    rng, source = np.random.default_rng([1, seed]), make_survey(seed=seed)
    source["age"] = (source.age * unit).mask(rng.random(len(source)) < 0.1)
    prior = np.where(rng.random(len(source)) < negative, -1.0, 1.0)
    target = sy.Margins({"sex": SEX, "size": SIZE, "age": mean * unit})
    weights = sy.Reweighter().fit(source, target, source_weight=prior).ratio(source) * prior
    assert weights.sum() == pytest.approx(prior.sum())
    assert compute_fractions(source.sex, weights) == pytest.approx(SEX)
    assert compute_fractions(source["size"], weights) == pytest.approx(SIZE)
    has_age = source.age.notna()
    assert np.average(source.age[has_age], weights=weights[has_age]) == pytest.approx(mean * unit)


def test_counts_expressions_and_partial_fractions():
    source = make_survey().astype({"size": "category"})
    target = sy.Margins({"sex": {"f": 5100, "m": 4900}, "age >= 65": {True: 0.19}, "size": 2.5})
    weights = sy.Reweighter().fit(source, target).weights(source, normalize="target")
    actual = [weights @ values for values in (source.sex == "f", source.age >= 65, source["size"].astype(int))]
    assert_allclose(actual, [5100, 1900, 25_000], rtol=1e-6)


def test_a_value_that_is_not_listed_gets_no_weight():
    source = make_survey()
    with pytest.warns(sy.SteelyardWarning, match="no listed value of size"):
        fitted = sy.Reweighter().fit(source, sy.Margins({"size": {1: 0.4, 4: 0.6}, "sex": SEX}))
    assert_array_equal(fitted.source_weights() == 0, source["size"] == 2)
    assert compute_fractions(source.sex, fitted.source_weights()) == pytest.approx(SEX)
    assert fitted.ratio(source).mean() == pytest.approx(1)


@pytest.mark.parametrize(
    ("margins", "message"),
    [
        ({"sex": {"f": 0.5, "m": 0.4, "x": 0.1}}, r"no weight at sex=x \(10% of the target\); it has: f; m"),
        ({"size": {1: 0.5, 3: 0.5}}, "no weight at size=3"),
        ({"sex": {"f": 0.5, "m": 0.3}}, "values of sex that are not listed"),
        ({"sex": {"f": 0.5, "m": 0.6}}, "fractions that sum to 1"),
        ({"age": 95}, "'age' a mean of 95"),
        ({"age": float("nan")}, "mean of 'age' must be finite"),
        ({"sex": SEX, "age": 30, "age > 60": 0.9}, "missed: the mean of age[^=]*$"),
        ({"agee": 30}, "did you mean 'age'"),
    ],
)
def test_infeasible_margins_are_named(margins, message):
    with pytest.raises(ValueError, match=message):
        sy.Reweighter().fit(make_survey(), sy.Margins(margins))


def test_margins_from_a_file(tmp_path):
    path, source = tmp_path / "margins.csv", make_survey()
    path.write_text("feature,category,value\nsex,f,0.51\nsex,m,0.49\nage,,47.3\nsize,1,0.2\nsize,2,0.5\nsize,4,0.3\n")
    actual, expected = read_margins(path), sy.Margins({"sex": SEX, "age": 47.3, "size": SIZE})
    assert_array_equal(*(sy.Reweighter().fit(source, target).ratio(source) for target in (actual, expected)))
    path.write_text("feature,category,value\nsex,f,0.51\nsex,f,0.49\n")
    with pytest.raises(ValueError, match="the same category twice, in row 1"):
        read_margins(path)


def test_small_remainder_goes_to_unlisted_values_or_is_rounding():
    source = make_survey()
    weights = sy.Reweighter().fit(source, sy.Margins({"size": {1: 0.88, 2: 0.1}, "sex": {"f": 0.5, "m": 0.49}}))
    assert compute_fractions(source["size"], weights.source_weights()) == pytest.approx(
        {1: 0.88, 2: 0.1, 4: 0.02}, abs=1e-5
    )
    assert compute_fractions(source.sex, weights.source_weights())["f"] == pytest.approx(50 / 99)


def add_missing(source, name, count):
    return source.assign(**{name: source[name].mask(source.index < count)})


@pytest.mark.parametrize(("third", "missing_count"), [(0.33, 1), (0.333, 580), ("33%", 1), (33.3, 580)])
def test_missing_values_are_left_out_of_a_margin_and_reported(third, missing_count):
    source = add_missing(make_survey(2000).astype({"size": str}), "size", missing_count)
    target = sy.Margins({"size": dict.fromkeys("124", third)})
    fitted = sy.Reweighter().fit(source, target)
    weights = fitted.source_weights()
    assert_allclose(weights[:missing_count], 1, rtol=0.01)
    assert_allclose(list(compute_fractions(source["size"][missing_count:], weights[missing_count:]).values()), 1 / 3)
    assert any("size missing, and is left out" in finding for finding in fitted.fit_summary_.findings)
    for result in fitted.report(source, target), sy.estimate_mean(source, target, "age"):
        assert "size missing, and is left out" in " ".join(str(result).split())


def test_every_form_of_a_margin_treats_missing_values_alike():
    source = add_missing(make_survey(), "age", 400)
    forms = (
        {"age >= 65": 0.2},
        {"age >= 65": "20%"},
        {"age >= 65": {True: 0.2}},
        {"age": {"<65": 0.8, "65+": 0.2}},
    )
    first, *others = (sy.Reweighter().fit(source, sy.Margins({"sex": SEX} | form)).source_weights() for form in forms)
    assert np.average(source.age[400:] >= 65, weights=first[400:]) == pytest.approx(0.2)
    assert_allclose(others, [first] * 3, rtol=1e-6)


def test_listed_missing_value_is_matched_as_a_category():
    source = add_missing(make_survey(), "sex", 400)
    weights = sy.Reweighter().fit(source, sy.Margins({"sex": {"f": 0.5, "m": 0.4, None: 0.1}})).source_weights()
    assert weights[:400].sum() / weights.sum() == pytest.approx(0.1)


def test_missing_values_do_not_hide_contradictory_margins():
    with pytest.raises(ValueError, match="no weights meet all the margins"):
        sy.Reweighter().fit(add_missing(make_survey(), "age", 400), sy.Margins({"age": 30, "age > 60": 0.9}))


def test_rounding_remainder_is_not_assigned_to_an_unlisted_row():
    source = {"size": [*[1, 2, 4] * 700, 9]}
    weights = sy.Reweighter().fit(source, sy.Margins({"size": dict.fromkeys([1, 2, 4], 0.33)})).source_weights()
    assert weights[-1] == 0


def test_remainder_near_the_unlisted_fraction_is_assigned_to_unlisted_values():
    source = {"region": [*"abcde" * 98, *"f" * 10]}
    target = sy.Margins({"region": dict.fromkeys("abcd", 0.2) | {"e": 0.18}})
    assert sy.Reweighter().fit(source, target).source_weights()[-10:].sum() / 500 == pytest.approx(0.02)


def test_small_margins_with_equal_totals_are_counts():
    source, target = make_survey(), sy.Margins({"size": {1: 40, 2: 20, 4: 13}, "sex": {"f": 30, "m": 43}})
    weights = sy.Reweighter().fit(source, target).source_weights(normalize="target")
    assert weights[source.sex == "f"].sum() == pytest.approx(30)


def test_a_file_may_list_the_missing_category_first(tmp_path):
    (tmp_path / "margins.csv").write_text("feature,category,value\nsex,,0.1\nsex,f,0.5\nsex,m,0.4\n")
    fitted = sy.Reweighter().fit(add_missing(make_survey(), "sex", 400), read_margins(tmp_path / "margins.csv"))
    assert fitted.source_weights()[:400].sum() == pytest.approx(150)


@pytest.mark.parametrize("step", [1, -1])
def test_counts_give_the_yield_before_or_after_percentages(step):
    margins = [("sex", {"f": 51, "m": 49}), ("size", {1: 200_000, 2: 500_000, 4: 300_000})][::step]
    source = make_survey()
    weights = sy.Reweighter().fit(source, sy.Margins(dict(margins))).source_weights(normalize="target")
    assert weights[source.sex == "f"].sum() == pytest.approx(510_000)


def test_percent_signs_leave_the_remainder_to_unlisted_values():
    source = make_survey()
    weights = sy.Reweighter().fit(source, sy.Margins({"size": {1: "40.0%", 2: "33%"}})).source_weights()
    assert compute_fractions(source["size"], weights) == pytest.approx({1: 0.4, 2: 0.33, 4: 0.27})


@pytest.mark.parametrize(
    ("margins", "message"),
    [
        ({"size": {1: 40, 2: 33}}, "sums to 73, so it could be percentages .* or the counts"),
        ({"size": {1: 40, 2: 20, 4: 13}}, "sums to 73, so it could be percentages .* or the counts"),
        ({"size": {1: 40.5, 2: 53.2, 4: 33.3}}, "sums to 127"),
        ({"size": {1: 20.5, 2: 19.5, 4: 33}}, "sums to 73"),
        ({"sex": {"f": 51, "m": 49}, "size": {1: 20, 2: 20, 4: 33}}, "100 for 'sex', 73 for 'size'"),
        ({"sex": {"f": 5100, "m": 4900}, "size": {1: 2e4, 2: 2e4, 4: 3.3e4}}, "10,000 for 'sex', 73,000 for 'size'"),
        ({"sex": {"f": "60%", "m": "60%"}}, "fractions that sum to 1"),
        ({"sex": {"f": 5100, "m": 4900, None: 10_000}}, r"row 2 \(sex missing\) seems to be a total"),
        ({"age": {"<65": 80, "65+": 20, "Total": 100}}, r"row 2 \(age=Total\) seems to be a total"),
    ],
)
def test_inconsistent_totals_are_rejected(margins, message):
    with pytest.raises(ValueError, match=message):
        sy.Reweighter().fit(add_missing(make_survey(), "sex", 10), sy.Margins(margins))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([3, 40, 1500]), st.sampled_from([0, 0.02]))
def test_nested_margins_of_many_categories_recover_a_log_linear_ratio(seed, county_count, negative):
    rng, source = np.random.default_rng(seed), make_survey(30_000, seed)
    county = np.arange(len(source)) % county_count
    source = source.assign(county=county.astype(str), state=county // 20)
    prior = rng.uniform(0.5, 2, len(source)) * np.where(rng.random(len(source)) < negative, -0.5, 1)
    ratio = np.exp(rng.normal(size=county_count)[county] + source.age / 50 + (source.sex == "f")).to_numpy()
    margins = {name: compute_fractions(source[name], prior * ratio) for name in ("county", "state", "sex")}
    target = sy.Margins(margins | {"age": np.average(source.age, weights=prior * ratio)})
    fitted = sy.Reweighter(n_replicas=0).fit(source, target, source_weight=prior)
    assert_allclose(fitted.ratio(source), ratio / np.average(ratio, weights=prior), rtol=1e-4)


def test_replicas_do_not_treat_missing_values_as_a_category():
    source = add_missing(make_survey(), "sex", 4)
    fitted = sy.Reweighter(n_replicas=200).fit(source, sy.Margins({"sex": SEX}))
    assert fitted.replica_weights(source[:1]).std() < 0.05


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('feature,category,value\nage,"[18,35)",40.0%\nage,35+,60%\nsize,,2.5\n', {}),
        ("feature;category;value\nage;18-34;40,0 %\nage;35+;60,0 %\nsize;;2,5\n", {"decimal": ","}),
    ],
)
def test_bands_and_percentages_from_a_file(text, options, tmp_path):
    path, source = tmp_path / "margins.csv", make_survey()
    path.write_text(text)
    weights = sy.Reweighter().fit(source, read_margins(sy.Dataset(path, csv=options))).source_weights()
    assert np.average([source.age < 35, source["size"]], 1, weights) == pytest.approx([0.4, 2.5])
