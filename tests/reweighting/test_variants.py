"""A fit's summary, and the variants that are derived from a fit."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.model.nodes import Factor, Sum
from steelyard.reweighting.kinds import make_capped_spec


def make_sample(rng, n, shift):
    z = rng.normal(shift, 1, n)
    return {"z": z, "x": rng.normal(0.5 * z + shift, 1), "w": rng.uniform(1, 3, n)}


def make_linear_reweighter(**options):
    return sy.ConditionalReweighter(
        "z", "x", stage1=LogisticRegression(), stage2=LogisticRegression(), preserve_z=False, **options
    )


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    return make_sample(rng, 3000, 0), make_sample(rng, 2000, 0.4)


@pytest.fixture(scope="module")
def fitted(samples):
    return make_linear_reweighter(max_ratio=None, balance=None).fit(*samples, source_weight="w", target_weight="w")


def test_stage_options_follow_their_formulas(fitted, samples):
    first, second = (np.log(fitted.source_ratio(kind=kind)) for kind in ("marginal", "conditional"))
    options = {
        "stage1": sy.StageOptions(max_factor=1.5),
        "stage2": sy.StageOptions(temperature=2, max_factor=1.2, shrink=0.25),
    }
    varied = fitted.with_stages("joint", name="mild", **options).with_stages("mild", name="mild", **options)
    capped = np.minimum(second / 2, np.log(1.2))
    expected = np.minimum(np.exp(first), 1.5) * np.exp(0.75 * capped + 0.25 * capped.mean())
    np.testing.assert_allclose(varied.source_ratio(kind="mild"), expected)
    assert varied.source_weights(kind="mild").sum() == pytest.approx(samples[0]["w"].sum())
    assert varied.source_weights(kind="mild", normalize="target").sum() == pytest.approx(samples[1]["w"].sum())
    custom = fitted.with_stages("custom", stage1=sy.StageOptions("inverse-LR"), stage2=sy.StageOptions("direct"))
    np.testing.assert_allclose(custom.source_ratio(kind="custom"), np.exp(-first) * expit(second))
    assert list(fitted.capped_) == ["joint", "conditional", "marginal"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rw: rw.with_stages("joint", stage2=sy.StageOptions("direct")), "needs the kind 'custom'"),
        (lambda rw: rw.with_stages("joint", name="marginal"), "cannot be called 'marginal'"),
        (lambda rw: rw.with_stages("both"), "kind must be one of"),
        (lambda rw: rw.marginal_model().with_stages("joint", stage1=sy.StageOptions(shrink=1)), "has one stage"),
        (lambda rw: rw.with_card(sy.CardNotes(kind="both")), "kind must be one of"),
        (lambda rw: sy.StageOptions(temperature=0), "temperature must be"),
        (lambda rw: sy.StageOptions(shrink=2), "shrink must be"),
        (lambda rw: sy.StageOptions("lr"), "mode must be"),
        (lambda rw: sy.CardNotes(normalize="data"), "normalize must be"),
    ],
)
def test_invalid_variants_raise(fitted, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted)


def test_yields_can_count_rows(samples):
    counting = make_linear_reweighter(yields="rows").fit(*samples, source_weight="w", target_weight="w")
    for normalize, n_rows in (("source", 3000), ("target", 2000)):
        assert counting.weights(samples[0], "w", normalize, kind="joint").sum() == pytest.approx(n_rows)


def test_saved_card_gives_equal_weights_in_python_and_files(fitted, samples, tmp_path):
    fitted.with_card(sy.CardNotes(kind="conditional", normalize="target")).save(tmp_path / "model.steelyard")
    loaded = sy.load(tmp_path / "model.steelyard")
    expected = fitted.weights(samples[1], "w", "target", kind="conditional")
    pq.write_table(pa.table(samples[1]), tmp_path / "rows.parquet")
    assert loaded.apply(tmp_path / "rows.parquet", tmp_path / "out.parquet").rows == 2000
    np.testing.assert_array_equal(pq.read_table(tmp_path / "out.parquet")["weight"], expected)
    np.testing.assert_array_equal(loaded.weights(samples[1], "w"), expected)
    assert loaded.weights(samples[0], "w", "source").sum() == pytest.approx(samples[0]["w"].sum())


def test_datasets_and_expressions_match_precomputed_columns(samples, tmp_path):
    datasets, tables = [], []
    for role, rows in zip(("source", "target"), samples, strict=True):
        pq.write_table(pa.table(rows), tmp_path / f"{role}.parquet")
        datasets.append(sy.Dataset(tmp_path / f"{role}.parquet", weight="2 * w", cut="z > -1"))
        tables.append({"a": np.abs(rows["z"]), "x": rows["x"], "v": 2 * rows["w"]})
        tables[-1] = {name: values[rows["z"] > -1] for name, values in tables[-1].items()}
    weights = {"source_weight": "v", "target_weight": "v"}
    lazy = sy.Reweighter(["abs(z)", "x"], classifier=LogisticRegression()).fit(*datasets)
    in_memory = sy.Reweighter(["a", "x"], classifier=LogisticRegression()).fit(*tables, **weights)
    np.testing.assert_array_equal(lazy.weights(datasets[0]), in_memory.weights(tables[0], "v"))
    report = lazy.report(*datasets, spectators="z")
    assert (report.basis, report.ess) == ("out-of-fold", in_memory.report(*tables, **weights).ess)
    assert lazy.model_.metadata.card.cuts == {"source": "z > -1", "target": "z > -1"}


def test_unknown_values_can_get_ratio_of_one(samples):
    rows, one = {"z": [0.0, np.nan], "x": [1.0, 1.0]}, {"kind": "joint", "unknown": "one"}
    fitted = make_linear_reweighter(n_replicas=2).fit(*samples)
    with pytest.raises(ValueError, match=r"column 'z' has a missing value .* in row 1"):
        fitted.ratio(rows, kind="joint")
    assert (fitted.ratio(rows, **one)[1], fitted.log_ratio(rows, **one)[1]) == (1, 0)
    assert fitted.weights(rows, 3, None, **one)[1] == 3
    assert fitted.replica_ratios(rows, **one)[1].tolist() == [1, 1]


def test_stage1_can_train_on_subsample(samples):
    class Counting(LogisticRegression):
        def fit(self, X, y, sample_weight=None):
            sizes.append(len(y))
            return super().fit(X, y, sample_weight)

    sizes = []
    fitted = make_linear_reweighter(stage1_rows=1500, n_replicas=1).set_params(stage1=Counting()).fit(*samples)
    assert max(sizes) == 1500
    np.testing.assert_allclose(np.log(fitted.source_ratio(kind="marginal")), 0.4 * samples[0]["z"] - 0.08, atol=0.4)
    with pytest.raises(ValueError, match="2 rows are too few"):
        make_linear_reweighter(stage1_rows=2).fit(*samples)


def test_summary_describes_fit(rng):
    source, target = rng.normal(0, 1, 20_000), rng.normal(1, 1, 20_000)
    summary = sy.Reweighter(classifier=LogisticRegression(), max_ratio=5).fit(source, target).fit_summary_
    gain = np.log(2) - np.mean(np.logaddexp(0, np.r_[source - 0.5, 0.5 - target]))
    assert (summary.n_rows, summary.n_events, summary.converged) == ((20_000, 20_000), 40_000, True)
    assert summary.stages["joint"].gain == pytest.approx(gain, abs=2e-4)
    assert f"LogisticRegression, held-out gain {1e3 * summary.stages['joint'].gain:.1f} millinats" in repr(summary)
    assert f"5, which clips {summary.capped['joint'].n_clipped} rows" in repr(summary)


@pytest.mark.parametrize("logit_scale", [0, 0.5, 1, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_deployed_model_inconsistent_with_folds_fails_report(logit_scale, seed):
    class Faulty(sy.HistogramClassifier):
        def cross_fit(self, task, seed, n_jobs):
            fit = super().cross_fit(task, seed, n_jobs)
            return replace(fit, part=Sum((fit.part,), (logit_scale,)))

    rng = np.random.default_rng(seed)
    frequencies = rng.lognormal(0, 0.7, 60)
    source, target = rng.choice(60, 10_000), rng.choice(60, 10_000, p=frequencies / frequencies.sum())
    report = sy.Reweighter(classifier=Faulty(60)).fit(source, target).report(source, target)
    assert any("disagrees with its out-of-fold" in finding for finding in report.findings) == (logit_scale != 1)
    assert (report.verdict == "pass") == (logit_scale == 1)


@pytest.mark.parametrize("prior_sigma", [0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_auto_cap_allows_large_ratios_on_small_priors(prior_sigma, seed):
    rng = np.random.default_rng(seed)
    source, target = rng.uniform(0, 12, (2, 10_000))
    prior = np.exp(-source) * rng.lognormal(0, prior_sigma, 10_000)
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(48)).fit(source, target, source_weight=prior)
    for weights in (fitted.source_weights(), fitted.weights(source, prior)):
        assert np.average(source > 6, weights=weights) == pytest.approx(0.5, abs=0.02)
    assert not any("no rows" in finding for finding in fitted.report(source, target, source_weight=prior).findings)


def test_auto_cap_bounds_dominant_row_with_small_prior():
    source, target = np.repeat([0, 1], [10_000, 10]), np.repeat([0, 1], 5000)
    prior = np.where(source, 0.01, 1)
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier()).fit(source, target, source_weight=prior)
    assert fitted.weights([1], 0.01, None) == pytest.approx(10_000**0.5, rel=1e-3)


@settings(max_examples=50)
@given(st.integers(0, 10**6), st.floats(0, 5), st.floats(0, 5), st.floats(-1, 1))
def test_auto_cap_is_maximum_that_bounds_every_weight(seed, prior_sigma, ratio_sigma, slope):
    rng = np.random.default_rng(seed)
    prior = rng.lognormal(0, prior_sigma, 300)
    logit = slope * np.log(prior) + rng.normal(0, ratio_sigma, 300)
    cap = make_capped_spec([Factor("joint")], "auto", {"joint": logit}, prior).max_ratio
    root = prior.sum() / np.linalg.norm(prior)

    def has_excessive_weight(cap):
        ratio = np.minimum(np.exp(logit), cap)
        return np.any((ratio > root * (1 + 1e-6)) & (prior * ratio > prior.sum() / root * (1 + 1e-6)))

    assert cap >= root * (1 - 1e-9)
    assert not has_excessive_weight(cap)
    assert cap >= np.exp(logit).max() or has_excessive_weight(1.01 * cap)


@pytest.mark.parametrize(("max_ratio", "expected"), [("auto", 100**0.9), (20, 20)])
def test_variant_of_exact_fit_has_only_an_explicit_cap(max_ratio, expected):
    source, totals = {"k": [0] * 995 + [1] * 5}, sy.Totals({"k": [0, 1], "count": [500, 500]}, "count")
    fitted = sy.Reweighter("k", max_ratio=max_ratio).fit(source, totals)
    variant = fitted.with_stages("joint", stage2=sy.StageOptions(temperature=1 / 0.9))
    assert variant.source_ratio()[-1] == pytest.approx(expected)
