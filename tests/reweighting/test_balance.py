"""The training source's cross-fitted weights under exact balance."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy

FAST = sy.RatioClassifier("fast")
FEATURES = ["z", "x", "gappy", "kind"]
WEIGHTS = {"source_weight": "w", "target_weight": "w"}


def make_binned_reweighter(*names, bins=3, balance="means", **options):
    """Use bins so coarse that most of the correction comes from the balance."""
    return sy.Reweighter(
        *names, classifier=sy.HistogramClassifier(bins, combine="product"), n_replicas=0, balance=balance, **options
    )


def make_table(seed, shift, n=3000, negative=0.0):
    rng = np.random.default_rng(seed)
    z = rng.normal(shift, 1, n)
    return pd.DataFrame(
        {
            "z": z,
            "x": rng.lognormal(z / 4 + shift / 2, 0.5).astype(np.float32),
            "gappy": np.where(rng.random(n) < 0.2 + shift / 4, np.nan, rng.poisson(3 + shift, n)),
            "kind": rng.choice(["a", "b", "c", None], n, p=[0.5 - shift / 2, 0.3 + shift / 2, 0.15, 0.05]),
            "other": rng.normal(shift / 2, 1, n),
            "w": rng.lognormal(0, 0.4, n) * rng.choice([1, -1, 0], n, p=[0.95 - negative, negative, 0.05]),
        }
    )


def compute_means(rows, weight, names=FEATURES):
    """Return the mean of each numeric column's finite values, and the fractions of missing values and categories."""
    actual = {}
    for name in names:
        column = rows[name]
        is_present = column.notna().to_numpy()
        actual[f"{name} is missing"] = np.average(~is_present, weights=weight)
        if column.dtype.kind in "fi":
            actual[name] = np.average(column[is_present], weights=np.asarray(weight)[is_present])
        else:
            actual |= {f"{name} = {v}": np.average(column == v, weights=weight) for v in column.dropna().unique()}
    return pd.Series(actual)


def assert_same_means(actual, expected, atol=1e-5):
    assert actual.sub(expected, fill_value=0).abs().max() < atol


@given(seed=st.integers(0, 10_000), negative=st.sampled_from([0, 0.15]), unit=st.sampled_from([1e-20, 1, 1e20]))
@settings(max_examples=12)
def test_means_category_fractions_and_missing_fractions_match_target(seed, negative, unit):
    source, target = make_table(seed, 0, negative=negative), make_table(seed + 1, 0.4, negative=negative)
    source["w"] *= unit
    fitted = make_binned_reweighter(FEATURES).fit(source, target, **WEIGHTS)
    weights = fitted.source_weights()
    assert_same_means(compute_means(source, weights), compute_means(target, target.w))
    assert_array_equal(np.sign(weights), np.sign(source.w))
    assert weights.sum() == pytest.approx(source.w.sum(), rel=1e-12)
    assert fitted.source_weights(normalize="target").sum() == pytest.approx(target.w.sum(), rel=1e-12)
    assert not fitted.fit_summary_.balance["joint"].left


def test_tilt_minimizes_relative_entropy():
    """The minimizer is a factor whose logarithm is linear in the terms."""
    source, target = make_table(0, 0), make_table(1, 0.4)
    unbalanced, balanced = (make_binned_reweighter(["z", "x"], balance=b).fit(source, target) for b in (None, "means"))
    change, design = (
        np.log(balanced.source_ratio() / unbalanced.source_ratio()),
        np.c_[np.ones(3000), source.z, source.x],
    )
    assert change.std() > 0.02
    assert_allclose(design @ np.linalg.lstsq(design, change, rcond=None)[0], change, atol=1e-6)
    assert_array_equal(balanced.ratio(source), unbalanced.ratio(source))
    assert not unbalanced.fit_summary_.balance


@pytest.mark.parametrize("classifier", [FAST, LogisticRegression()], ids=["fast", "calibrated"])
def test_weak_shift_leaves_weighted_mean_unbiased(classifier):
    shift, left = np.array([0.12, 0.08, -0.08, 0, 0, 0]), []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        source, target = rng.normal(0, 1, (2000, 6)), rng.normal(shift, 1, (2000, 6))
        weights = (
            sy.Reweighter(classifier=classifier, n_replicas=0, balance="means").fit(source, target).source_weights()
        )
        left.append(np.average(rng.normal(source[:, 0], 0.3), weights=weights) - target[:, 0].mean())
    assert abs(np.mean(left)) < 0.1 * shift[0]


@pytest.mark.parametrize("negative", [0, 0.1])
def test_default_classifier_approximately_balances_nonlinear_functions(negative):
    source, target = make_table(0, 0, 1000, negative), make_table(1, 0.05, 1000, negative)

    def compute_differences(balance):
        weight = (
            sy.Reweighter(["z", "x"], balance=balance, n_replicas=0).fit(source, target, **WEIGHTS).source_weights()
        )
        of = [
            np.c_[rows.z, rows.x, np.tanh(rows.z), np.abs(rows.z), np.minimum(rows.x, 1.5)] for rows in (source, target)
        ]
        return (np.average(of[0], 0, weight) - np.average(of[1], 0, target.w)) / of[1].std(axis=0)

    ramped, linear = compute_differences("means"), compute_differences(["z", "x"])
    assert_allclose(ramped[:2], 0, atol=1e-4)
    assert np.linalg.norm(ramped) < 0.6 * np.linalg.norm(linear)


def test_balance_selects_or_adds_terms():
    source, target = make_table(0, 0), make_table(1, 0.4)

    def compute_differences(balance):
        weights = make_binned_reweighter(["z", "x"], balance=balance).fit(source, target).source_weights()
        source_terms, target_terms = (
            rows.assign(square=rows.z**2)[["z", "x", "other", "square"]] for rows in (source, target)
        )
        return (np.abs(np.average(source_terms, 0, weights) - target_terms.astype(float).mean()) < 1e-5).tolist()

    assert compute_differences("z") == [True, False, False, False]
    assert compute_differences(["other", "z**2"]) == [False, False, True, True]
    assert compute_differences(["means", "other"]) == [True, True, True, False]


def test_unnamed_array_is_balanced_by_column_index(rng):
    source, target = rng.normal(0, 1, (1000, 3)), rng.normal(0.3, 1, (1000, 3))
    weights = make_binned_reweighter([0], balance=[2]).fit(source, target).source_weights()
    assert np.average(source[:, 2], weights=weights) == pytest.approx(target[:, 2].mean())


@pytest.mark.parametrize(
    ("balance", "error", "message"),
    [
        ("Other", ValueError, "balance: .*'Other'.*'other'"),
        (True, TypeError, "balance must be"),
        ([], ValueError, "no"),
        (["auto", "z"], ValueError, "'auto' cannot be among them"),
    ],
)
def test_invalid_balance_raises(balance, error, message):
    with pytest.raises(error, match=message):
        make_binned_reweighter(["z"], balance=balance).fit(make_table(0, 0), make_table(1, 0))


def test_fractions_of_pooled_categories_are_matched():
    source, target = make_table(0, 0), make_table(1, 0.4)
    source.loc[:7, "kind"], target.loc[:7, "kind"] = list("pppppqqr"), list("pqqqqrrr")
    fitted = make_binned_reweighter(["z", "kind"]).fit(source, target)
    assert fitted.model_.schema.features[1].pooled
    assert_same_means(
        compute_means(source, fitted.source_weights(), ["kind"]), compute_means(target, np.ones(3000), ["kind"])
    )


def test_rows_grouped_by_event_remain_balanced():
    source, target = (make_table(seed, shift, 1000).loc[np.arange(3000) // 3] for seed, shift in [(0, 0), (1, 0.4)])
    source, target = (rows.assign(event=rows.index + k).reset_index() for rows, k in [(source, 0), (target, 1000)])
    weights = make_binned_reweighter(FEATURES, event_id="event").fit(source, target, **WEIGHTS).source_weights()
    assert_same_means(compute_means(source, weights), compute_means(target, target.w))
    assert_allclose(weights[::3], weights[1::3])


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
@pytest.mark.parametrize("negative", [0, 0.15])
def test_each_kind_matches_its_reference_means(strategy, negative):
    source, target = make_table(0, 0, negative=negative), make_table(1, 0.4, negative=negative)
    z, bins = ["z", "kind"], sy.HistogramClassifier(3)
    fitted = sy.ConditionalReweighter(
        z, "x", strategy=strategy, stage1=bins, stage2=bins, preserve_z=False, balance="means"
    )
    fitted.fit(source, target, **WEIGHTS)
    joint, marginal, conditional = (fitted.source_weights(kind=kind) for kind in ("joint", "marginal", "conditional"))
    assert_same_means(compute_means(source, joint, [*z, "x"]), compute_means(target, target.w, [*z, "x"]))
    assert_same_means(compute_means(source, marginal, z), compute_means(target, target.w, z))
    assert_same_means(compute_means(source, conditional, z), compute_means(source, source.w, z))
    assert np.average(np.log(source.x) - source.z / 4, weights=conditional) == pytest.approx(0.2, abs=0.05)
    assert np.average(np.log(source.x) - source.z / 4, weights=marginal) == pytest.approx(0, abs=0.05)


def test_poor_overlap_is_partly_balanced_and_cost_is_reported(rng):
    source, target = rng.normal(0, 1, (2500, 5)), rng.normal([1.5, -1, 0.7, 0, 0], 0.8, (185, 5))
    fitted = sy.Reweighter(classifier=FAST, n_replicas=0, balance="means").fit(source, target)
    weights, note = fitted.source_weights(), fitted.fit_summary_.balance["joint"]
    assert_allclose(np.average(source, 0, weights), target.mean(axis=0), atol=1e-5)
    assert note.size_after == pytest.approx(sy.summarize(weights).ess)
    assert note.size_after < min(note.size_before, 250)


def test_balance_relaxes_continuously_and_reports_unmatched_terms(rng):
    source = pd.DataFrame(rng.normal(size=(2000, 2)), columns=["far", "near"])
    noise, reached, sizes = rng.normal(size=(500, 2)), [], []
    for shift in np.arange(1, 9, 0.25):
        target = pd.DataFrame(noise * [0.3, 1] + [shift, 0.3], columns=source.columns)
        fitted = make_binned_reweighter(bins=1).fit(source, target)
        weights, note = fitted.source_weights(), fitted.fit_summary_.balance["joint"]
        far, near = np.average(source, 0, weights)
        assert near == pytest.approx(target.near.mean(), abs=1e-4)
        assert list(note.left) == ([] if far > target.far.mean() - 0.007 else ["far"])
        reached.append(far)
        sizes.append(note.size_after)
    assert max(reached) > 1.4
    assert np.abs(np.diff(reached)).max() < 0.26
    assert min(sizes) >= 200
    assert sizes[-1] > 1000  # an infeasible mean must not cost effective size
    assert "not matched: far" in repr(fitted.fit_summary_)


@pytest.mark.parametrize("outlier", [-999, 1e4, 1e30])
def test_target_outlier_has_bounded_effect(outlier, rng):
    source, target = rng.normal(0, 1, (3000, 2)), rng.normal(0.3, 1, (3000, 2))
    expected, target[5, 0] = target.mean(axis=0), outlier
    fitted = make_binned_reweighter(bins=10).fit(source, target)
    assert_allclose(np.average(source, 0, fitted.source_weights()), expected, atol=0.04)
    assert list(fitted.fit_summary_.balance["joint"].left) == ["0"]


def test_category_absent_from_one_sample():
    source, target = make_table(0, 0), make_table(1, 0.4)
    source.loc[:99, "kind"], target.loc[:149, "kind"] = "source only", "target only"
    fitted = make_binned_reweighter(["z", "kind"]).fit(source, target)
    actual, note = compute_means(source, fitted.source_weights()), fitted.fit_summary_.balance["joint"]
    assert next(iter(note.left)) == "kind = target only"
    assert actual["kind = source only"] < 1e-3
    assert actual["z"] == pytest.approx(target.z.mean(), abs=1e-5)


def test_explicit_cap_is_not_exceeded():
    source, target = make_table(0, 0), make_table(1, 0.6)
    fitted = make_binned_reweighter(["z"], max_ratio=2.0).fit(source, target)
    assert fitted.source_ratio().max() == 2
    assert np.average(source.z, weights=fitted.source_weights()) == pytest.approx(target.z.mean(), abs=1e-5)


@pytest.mark.parametrize(
    "classifier",
    [sy.HistogramClassifier(30), HistGradientBoostingClassifier(max_iter=25, learning_rate=0.5, min_samples_leaf=3)],
    ids=["bins", "trees"],
)
def test_overfitted_model_preserves_yield_of_training_and_new_rows(classifier, rng, tmp_path):
    source, fresh, target = (rng.normal(shift, 1, (n, 2)) for shift, n in [(0, 4000), (0, 40_000), (0.3, 4000)])
    fitted = sy.Reweighter(classifier=classifier, calibrate=False, n_jobs=1).fit(source, target)
    assert fitted.ratio(source).mean() < 0.93 * fitted.ratio(fresh).mean()
    assert_array_equal(fitted.source_weights(normalize=None), fitted.source_ratio())
    fitted.save(tmp_path / "model.steelyard")
    for model in (fitted, sy.load(tmp_path / "model.steelyard")):
        for rows in (source, source[np.argsort(source[:, 0])]):
            assert model.weights(rows).sum() == pytest.approx(4000)
        assert model.weights(fresh).mean() == pytest.approx(1, abs=0.1)
        assert_allclose(model.weights(fresh[:4000]), model.weights(fresh)[:4000])


def test_card_model_and_apply_give_equal_yields(tmp_path):
    source, target = make_table(0, 0), make_table(1, 0.4, 2000)
    paths = {role: str(tmp_path / f"{role}.parquet") for role in ("source", "target")}
    source.to_parquet(paths["source"]), target.to_parquet(paths["target"])
    fine = {"classifier": "histogram", "parameters": {"bins": 30}}
    run = sy.run_card(None, tmp_path / "run", **paths, x=["z", "x"], stage2=fine, normalize="target", balance="means")
    loaded = sy.load(tmp_path / "run" / "model.steelyard")
    loaded.apply(paths["source"], tmp_path / "applied.parquet")
    written, applied = (pd.read_parquet(tmp_path / name).weight for name in ("run/weights.parquet", "applied.parquet"))
    assert_array_equal(written, run.reweighter.source_weights())
    assert_same_means(compute_means(source, written, ["z", "x"]), compute_means(target, np.ones(2000), ["z", "x"]))
    assert_allclose([written.sum(), applied.sum(), loaded.weights(source).sum()], 2000)


def test_returned_arrays_are_copies():
    fitted = make_binned_reweighter(["z"]).fit(make_table(0, 0), make_table(1, 0.4))
    expected = fitted.source_weights()
    fitted.source_ratio()[:] = fitted.source_weights(normalize=None)[:] = 0
    assert_array_equal(fitted.source_weights(), expected)


def test_survey_with_weights_and_rare_categories(shared):
    rows = pd.read_parquet(shared / "data" / "tables" / "adult.parquet")[:16_000]
    is_target = np.random.default_rng(0).random(len(rows)) < rows.age / 100 + 0.1 * (rows.sex == "Male")
    source, target, names = rows[~is_target], rows[is_target], ["age", "workclass", "occupation", "native_country"]
    weights = (
        make_binned_reweighter(names)
        .fit(source, target, source_weight="fnlwgt", target_weight="fnlwgt")
        .source_weights()
    )
    assert_same_means(compute_means(source, weights, names), compute_means(target, target.fnlwgt, names), atol=5e-4)


def test_generator_with_negative_weights(shared):
    source, target = (pd.read_parquet(shared / "data" / "madgraph-z" / f"{name}.parquet") for name in ("nlo", "lo"))
    names = ["z_rapidity", "z_pt", "z_mass", "lep_pt", "lep_eta"]
    fitted = sy.Reweighter(names, classifier=FAST, n_replicas=0, balance="means")
    weights = fitted.fit(source, target, source_weight="weight", target_weight="weight").source_weights()
    assert_same_means(compute_means(source, weights, names), compute_means(target, target.weight, names), atol=1e-3)
    assert_array_equal(np.sign(weights), np.sign(source.weight))
