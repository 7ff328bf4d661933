"""The standard deviation of replicas, compared with counting errors and closed forms."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import steelyard as sy
from steelyard.data.schema import Feature
from steelyard.model.graph import evaluate_logits
from steelyard.model.nodes import Grid, Sum
from steelyard.uncertainty.basis import learn_basis
from steelyard.uncertainty.smooth import Influence, _accumulate_moments

EDGES = np.array([-9.0, -0.7, 0.0, 0.7, 9.0])
NEW_ROWS = np.random.default_rng(1).normal(size=(20_000, 2))


def fit_reweighter(classifier, source, target, source_weight=None, target_weight=None, **options):
    """`GaussianNB` is the fastest classifier that uses the rich basis."""
    reweighter = sy.Reweighter(classifier=classifier, balance=None, **options)
    return reweighter.fit(source, target, source_weight=source_weight, target_weight=target_weight)


def compute_counting_errors(*samples, edges=EDGES):
    """Return the relative counting errors in the bins of the first column. Each sample is (rows, weights)."""
    sums = [[np.histogram(rows[:, 0], edges, weights=weight**power)[0] for power in (1, 2)] for rows, weight in samples]
    return np.sqrt(sum(squares / total**2 for total, squares in sums))


def compute_bin_errors(reweighter, rows=NEW_ROWS, prior=1.0, edges=EDGES, **options):
    """Return the relative standard deviation of each bin over the replicas."""
    weights = reweighter.replica_weights(rows, prior, "target", **options)
    histograms = np.array([np.histogram(rows[:, 0], edges, weights=replica)[0] for replica in weights.T])
    return histograms.std(axis=0, ddof=1) / histograms.mean(axis=0)


def test_a_transfer_factor_has_the_counting_error_of_both_samples(rng):
    failing, passing = rng.random((15_000, 1)), rng.random((1_500, 1))
    weights = fit_reweighter(sy.HistogramClassifier(1), failing, passing).replica_weights(
        NEW_ROWS[:100, :1], normalize="target"
    )
    assert weights.shape == (100, 36)
    assert weights.mean() == pytest.approx(0.1, rel=1e-3)
    assert weights[0].std(ddof=1) == pytest.approx(0.1 * np.sqrt(1 / 15_000 + 1 / 1_500), rel=0.02)


def test_yields_by_rows_ignore_the_targets_weights(rng):
    source, target, weight = rng.random((9_000, 1)), rng.random((1_000, 1)), rng.lognormal(size=1_000)
    reweighter = fit_reweighter(sy.HistogramClassifier(1), source, target, None, weight, yields="rows")
    assert reweighter.model_.get_yield_error("joint", "target") == pytest.approx(np.sqrt(1 / 9_000 + 1 / 1_000))


@pytest.mark.parametrize("signs", [[1.0], [1.0, 1.0, 1.0, -1.0]], ids=["positive", "signed"])
@pytest.mark.parametrize(("binned", "low", "high"), [(True, 0.95, 1.05), (False, 0.75, 1.15)], ids=["binned", "smooth"])
def test_bins_vary_by_their_counting_errors(rng, binned, low, high, signs):
    source, target = rng.normal(size=(4_000, 2)), rng.normal(0.2, size=(2_000, 2))
    weights = rng.uniform(0.3, 2, 4_000) * rng.choice(signs, 4_000), rng.uniform(0.5, 1, 2_000)
    classifier = sy.HistogramClassifier([EDGES, 1]) if binned else GaussianNB()
    actual = compute_bin_errors(fit_reweighter(classifier, source, target, *weights, n_replicas=400))
    relative_errors = actual / compute_counting_errors((source, weights[0]), (target, weights[1]))
    assert low < relative_errors.min() <= relative_errors.max() < high


@pytest.mark.parametrize("classifier", [sy.HistogramClassifier([EDGES, 1]), GaussianNB(), LogisticRegression()])
@pytest.mark.parametrize("n_copies", [3, 12], ids=["all rows", "subsample"])
def test_copies_of_an_event_add_no_precision(rng, classifier, n_copies):
    samples = rng.normal(size=(1_500, 2)), rng.normal(0.2, size=(1_500, 2))
    once, copied = (
        fit_reweighter(classifier, *(np.repeat(rows, n, axis=0) for rows in samples)) for n in (1, n_copies)
    )
    errors = [
        np.diag(item.templates(NEW_ROWS, 0, EDGES, normalize="target").covariance) ** 0.5 for item in (once, copied)
    ]
    np.testing.assert_allclose(*errors, rtol=0.15)


def test_identical_source_and_target_have_no_error():
    reweighter = fit_reweighter(GaussianNB(), NEW_ROWS[:500], NEW_ROWS[:500])
    assert compute_bin_errors(reweighter).max() < 0.1 * compute_counting_errors((NEW_ROWS[:500], np.ones(500))).min()


def test_a_logistic_regression_has_the_errors_of_its_coefficients(rng):
    source, target = rng.normal(size=(3_000, 2)), rng.normal([0.5, 0], size=(3_000, 2))
    reweighter = fit_reweighter(LogisticRegression(), source, target, n_replicas=2_000)
    logs = np.log(reweighter.replica_ratios(np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])))
    design = np.column_stack([np.ones(6_000), np.vstack([source, target])])
    p = 1 / (1 + np.exp(0.125 - 0.5 * design[:, 1]))
    fisher = np.diag(np.linalg.inv(design.T * (p * (1 - p)) @ design))[1:] ** 0.5
    np.testing.assert_allclose((logs[1:] - logs[0]).std(axis=1), fisher, rtol=0.06)


def test_tail_of_small_weights_has_its_counting_error(rng):
    """Both samples are flat in x, and weighted to a spectrum that falls by five orders of magnitude."""
    (source, target, rows), edges = rng.uniform(0, 12, (3, 6_000, 1)), np.arange(0, 13, 4)
    weights = [np.exp(-item[:, 0]) for item in (source, target, rows)]
    actual = compute_bin_errors(
        fit_reweighter(GaussianNB(), source, target, *weights[:2], n_replicas=200), rows, weights[2], edges
    )
    np.testing.assert_allclose(
        actual, compute_counting_errors((source, weights[0]), (target, weights[1]), edges=edges), rtol=0.35
    )


def test_extreme_tails_have_counting_errors(rng):
    (source, target, rows), edges = rng.normal(size=(3, 50_000, 8)), np.array([-9, -2.9, 2.9, 9])
    templates = fit_reweighter(GaussianNB(), source, target, n_folds=2).templates(rows, 0, edges, normalize="target")
    counting = compute_counting_errors((source, np.ones(50_000)), (target, np.ones(50_000)), edges=edges)
    np.testing.assert_allclose(np.diag(templates.covariance) ** 0.5 / templates.nominal, counting, rtol=0.35)


def test_subsample_includes_all_rows_of_a_small_target(rng):
    source, target = rng.normal(size=(60_000, 2)), rng.normal(0.2, size=(600, 2))
    actual = compute_bin_errors(fit_reweighter(GaussianNB(), source, target, n_replicas=200))
    np.testing.assert_allclose(
        actual, compute_counting_errors((source, np.ones(60_000)), (target, np.ones(600))), rtol=0.25
    )


def test_each_of_many_categories_varies_by_its_counting_error(rng):
    source, target = ({"town": rng.integers(0, 40, 8_000).astype(str)} for _ in range(2))
    reweighter, categories = (
        fit_reweighter(LogisticRegression(), source, target, n_replicas=400),
        np.unique(source["town"]),
    )
    ratios = reweighter.replica_ratios({"town": categories})
    counting = np.sqrt(sum(1 / np.unique(item["town"], return_counts=True)[1] for item in (source, target)))
    np.testing.assert_allclose(ratios.std(axis=1, ddof=1) / ratios.mean(axis=1), counting, rtol=0.12)


def test_missing_value_among_many_categories_varies_by_its_counting_error(rng):
    towns = np.array([None, *map(str, range(200))])
    source, target = (
        {"town": np.r_[rng.choice(towns[1:], 3_900), towns[:1].repeat(100)], "age": rng.normal(size=4_000)}
        for _ in range(2)
    )
    reweighter = fit_reweighter(sy.RatioClassifier("fast"), source, target, n_replicas=400)
    ratios = reweighter.replica_ratios({"town": towns[:2], "age": np.zeros(2)})[0]
    assert ratios.std(ddof=1) / ratios.mean() == pytest.approx(np.sqrt(1 / 100 + 1 / 100), rel=0.25)


def test_rare_categories_that_the_default_pools_vary_less_than_their_counts(rng):
    source, target = ({"town": rng.integers(0, 300, 1_500).astype(str)} for _ in range(2))
    ratios = fit_reweighter(sy.RatioClassifier("fast"), source, target).replica_ratios(source)
    assert 0.1 < ratios.std(axis=1).mean() < 0.5 * np.sqrt(1 / 5 + 1 / 5)


def test_empty_bins_do_not_vary_together(rng):
    """Most new rows fall into bins that held no training row, each with an error of 100%."""
    reweighter = fit_reweighter(sy.HistogramClassifier(50), *rng.normal(size=(2, 500, 2)))
    yields = reweighter.replica_weights(NEW_ROWS).sum(axis=0)
    assert yields.std() < 0.1 * yields.mean()


def test_bins_of_an_absolute_value_vary_symmetrically(rng):
    classifier = sy.HistogramClassifier([0, 1, 2, 9], absolute=[0])
    reweighter = fit_reweighter(classifier, rng.normal(size=(900, 1)), rng.normal(size=(900, 1)))
    ratios = reweighter.replica_ratios(np.array([[-1.5], [1.5], [0.5]]))
    assert np.array_equal(ratios[0], ratios[1])
    assert not np.allclose(ratios[1] / ratios[1].mean(), ratios[2] / ratios[2].mean(), atol=0.01)


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
@pytest.mark.parametrize("stage", [sy.HistogramClassifier(4), GaussianNB(), LogisticRegression()])
def test_a_conditional_replica_keeps_the_z_spectrum(rng, stage, strategy):
    source, target, rows = (
        rng.normal(shift, size=(n, 2)) @ [[1, 0.8], [0, 1]] for n, shift in [(3_000, 0), (3_000, 0.2), (20_000, 0)]
    )
    options = {"strategy": strategy, "stage1": stage, "stage2": stage, "preserve_z": False, "balance": None}
    reweighter = sy.ConditionalReweighter(0, **options).fit(source, target)
    edges = np.quantile(np.r_[source[:, 0], target[:, 0]], np.linspace(0, 1, 5))
    errors = {
        (kind, column): np.trace(reweighter.templates(rows, column, edges, kind=kind).covariance) ** 0.5
        for kind, column in [("marginal", 0), ("conditional", 0), ("conditional", 1)]
    }
    assert errors["conditional", 0] < 0.15 * min(errors["marginal", 0], errors["conditional", 1])

    ratios = {kind: reweighter.replica_ratios(rows[:50] / 2, kind=kind) for kind in reweighter.model_.ratio_specs}
    np.testing.assert_allclose(ratios["joint"], ratios["marginal"] * ratios["conditional"], rtol=1e-9)
    assert np.array_equal(reweighter.marginal_model().replica_ratios(rows[:50, :1] / 2), ratios["marginal"])


def test_replicas_of_the_training_source_keep_its_yield_and_vary_its_weights(rng):
    source, target, prior = rng.normal(size=(2_000, 2)), rng.normal(0.3, size=(2_000, 2)), rng.uniform(1, 3, 2_000)
    reweighter = sy.Reweighter(classifier=GaussianNB()).fit(source, target, source_weight=prior)
    weights = reweighter.replica_weights(source, prior)
    np.testing.assert_allclose(weights.sum(axis=0), prior.sum(), rtol=0.01)
    assert np.median(np.abs(weights.mean(axis=1) / reweighter.weights(source, prior) - 1)) < 0.002


@pytest.mark.parametrize(
    "target", [sy.Totals({"c": [*"abc"], "n": [5, 3, 2]}, "n"), sy.Margins({"c": {"a": 0.5, "b": 0.3, "c": 0.2}})]
)
def test_an_exact_target_leaves_the_error_of_the_source(rng, target):
    source = {"c": rng.choice([*"abc"], 3_000, p=[0.6, 0.3, 0.1])}
    weights = sy.Reweighter(n_replicas=500).fit(source, target).replica_weights({"c": [*"abc"]}, normalize="target")
    counts = np.unique(source["c"], return_counts=True)[1]
    np.testing.assert_allclose(weights.std(axis=1) / weights.mean(axis=1), counts**-0.5, rtol=0.08)


def test_a_mean_that_is_a_margin_has_the_error_of_the_sources_mean(rng):
    reweighter = sy.Reweighter(n_replicas=500).fit({"x": rng.normal(50, 10, 2_500)}, sy.Margins({"x": 50}))
    x = 50 + 10 * NEW_ROWS[:, 0]
    weights = reweighter.replica_weights({"x": x})
    assert (x @ weights / weights.sum(axis=0)).std() == pytest.approx(10 / 2_500**0.5, rel=0.08)


def test_two_corrections_with_one_seed_vary_independently(rng):
    fits = [fit_reweighter(sy.HistogramClassifier(1), *rng.random((2, 200, 1)), n_replicas=400) for _ in range(2)]
    yields = [item.replica_weights(NEW_ROWS[:1, :1], normalize="target")[0] for item in fits]
    assert abs(np.corrcoef(yields)[0, 1]) < 0.2


def test_the_file_does_not_grow_with_the_replicas_and_keeps_them(rng, tmp_path):
    samples, sizes = rng.normal(size=(2, 300, 2)), []
    for n_replicas in (100, 900):
        reweighter = fit_reweighter(LogisticRegression(), *samples, n_replicas=n_replicas)
        reweighter.save(tmp_path / "model")
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[0] == sizes[1]
    actual, expected = (
        item.replica_weights(NEW_ROWS[:9], 1.0, "target") for item in (sy.load(tmp_path / "model"), reweighter)
    )
    assert np.array_equal(actual, expected)


def test_error_without_replicas_names_the_option(rng):
    reweighter = fit_reweighter(sy.HistogramClassifier(), *rng.normal(size=(2, 300, 2)), n_replicas=0)
    for call in (reweighter.replica_weights, lambda rows: reweighter.templates(rows, 0, 3)):
        with pytest.raises(ValueError, match="n_replicas='auto'"):
            call(NEW_ROWS)


@settings(max_examples=12)
@given(
    st.integers(12, 200), st.sampled_from([1e-30, 1.0, 1e30]), st.sampled_from([0, np.nan, np.inf]), st.integers(0, 99)
)
def test_replicas_of_degenerate_samples_are_finite_and_positive(n_rows, scale, odd_value, seed):
    rng = np.random.default_rng(seed)
    samples = scale * rng.normal(size=(2, n_rows, 3))
    samples[:, ::3, 0], samples[..., 1] = odd_value, 7
    reweighter = fit_reweighter(sy.RatioClassifier("fast"), *samples, rng.lognormal(size=n_rows) / scale)
    weights = reweighter.replica_weights(samples[1], 1.0, "target")
    assert (np.isfinite(weights) & (weights > 0)).all()


def test_bin_fractions_of_a_real_table_have_counting_errors(shared):
    table = pq.read_table(shared / "data" / "tables" / "adult.parquet")
    source, target, rows = table[:2_000], table[2_000:4_000], table[4_000:24_000]
    reweighter = fit_reweighter(sy.RatioClassifier("fast"), source, target)
    for column in ("age", "sex", "occupation"):
        templates = reweighter.templates(rows, column, 5, unknown="one")
        fraction = templates.nominal / len(rows)
        relative_errors = (
            np.diag(templates.covariance) ** 0.5 / len(rows) / np.sqrt(2 * fraction * (1 - fraction) / 2_000)
        )
        np.testing.assert_allclose(relative_errors[fraction > 0.03], 1, atol=0.25)


def make_town_sample(rng, n, n_towns=60):
    """Generate rows whose height determines their town."""
    town = rng.integers(0, n_towns, n)
    return {"town": town.astype(str), "height": town + rng.random(n), "age": rng.normal(size=n)}


def compute_relative_error(templates, n_rows):
    """Return the rms error of the bin fractions, divided by the counting error of two samples of `n_rows`."""
    total = templates.nominal.sum()
    fraction = templates.nominal / total
    return np.mean(np.diag(templates.covariance) / total**2 / (2 * fraction * (1 - fraction) / n_rows)) ** 0.5


def test_column_determined_by_categories_is_not_varied_twice(rng):
    reweighter = fit_reweighter(GaussianNB(), make_town_sample(rng, 6_000), make_town_sample(rng, 6_000))
    for column in ("height", "age"):
        assert (
            0.8 < compute_relative_error(reweighter.templates(make_town_sample(rng, 20_000), column, 4), 6_000) < 1.15
        )


@pytest.mark.parametrize(
    ("z", "x", "n_towns"), [("town", "height", 60), ("town", "height", 200), ("height", "town", 60)]
)
def test_many_categories_do_not_move_the_z_spectrum(rng, z, x, n_towns):
    stages = {"stage1": GaussianNB(), "stage2": GaussianNB(), "preserve_z": False, "balance": None}
    reweighter = sy.ConditionalReweighter(z, [x, "age"], **stages).fit(
        *(make_town_sample(rng, 6_000, n_towns) for _ in range(2))
    )
    rows = make_town_sample(rng, 30_000, n_towns)
    assert compute_relative_error(reweighter.templates(rows, "height", 4, kind="conditional"), 6_000) < 0.25
    assert compute_relative_error(reweighter.templates(rows, "age", [-9, 0, 9], kind="conditional"), 6_000) > 0.85


def test_constant_columns_leave_the_error_of_the_yield():
    weights = fit_reweighter(LogisticRegression(), np.ones((300, 2)), np.ones((200, 2))).replica_weights(
        np.ones((1, 2)), normalize="target"
    )
    assert weights.std(ddof=1) / weights.mean() == pytest.approx(np.sqrt(1 / 300 + 1 / 200), rel=0.02)


def test_many_margins_keep_the_file_small(rng, tmp_path):
    source = {f"c{column}": rng.integers(0, 60, 6_000).astype(str) for column in range(10)}
    margins = sy.Margins({name: {str(code): 1 / 60 for code in range(60)} for name in source})
    sy.Reweighter().fit(source, margins).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 400_000


def test_a_z_of_few_and_uneven_values_keeps_its_spectrum(shared):
    """The basis units of z are nearly collinear, and their coefficients are stored to three digits."""
    table = pq.read_table(shared / "data" / "tables" / "flights.parquet", columns=["distance", "dest", "arr_delay"])
    stages = {"stage1": sy.RatioClassifier("fast"), "stage2": sy.RatioClassifier("fast"), "preserve_z": False}
    rows = table.take(np.random.default_rng(0).permutation(len(table))[:30_000])
    reweighter = sy.ConditionalReweighter("distance", **stages).fit(rows[:4_000], rows[4_000:8_000])
    templates = reweighter.templates(
        rows[8_000:], "distance", [0, 500, 1e3, 2e3, 5e3], kind="conditional", unknown="one"
    )
    assert compute_relative_error(templates, 4_000) < 0.25


@pytest.mark.parametrize("event_count", [1, 3, 40, 4000])
def test_score_covariance_sums_events_that_span_blocks(event_count, rng):
    x, score, events = rng.normal(size=4097), rng.normal(size=4097), 7 * rng.integers(0, event_count, 4097)
    basis = learn_basis([x], [Feature(0)], x, 0, rng)
    influence = Influence(np.ones(4097), score, np.ones(4097), events)
    values = basis.evaluate_rows([x], x, slice(None)).astype(float)
    event_scores = np.zeros((events.max() + 1, values.shape[1]))
    np.add.at(event_scores, events, score[:, None] * values)
    expected = event_scores.T @ event_scores
    _, actual, _ = _accumulate_moments(basis, [x], x, influence, np.zeros(1, np.intp), 2)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())


def generate_probes(rng, forward_factor, central_factor):
    pt, eta = 20 + rng.exponential(25, 20_000), rng.uniform(-2.5, 2.5, 20_000)
    efficiency = (0.93 - 0.08 * np.exp((20 - pt) / 15)) * np.where(abs(eta) > 2.1, forward_factor, central_factor)
    return pd.DataFrame({"pt": pt, "eta": eta, "passed": rng.random(20_000) < efficiency})


def test_error_of_a_scale_factor_covers_a_step_that_the_learner_shrinks():
    fast, pulls = sy.RatioClassifier("fast"), []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        source, target = generate_probes(rng, 1, 1), generate_probes(rng, 0.935, 0.985)
        fitted = sy.ConditionalReweighter(["pt", "eta"], stage1=fast, stage2=fast).fit(source, target)
        is_forward = abs(source.eta) > 2.1
        for rows, expected in (source[source.passed & is_forward], 0.935), (source[source.passed & ~is_forward], 0.985):
            error = fitted.replica_ratios(rows, kind="conditional").mean(axis=0).std()
            assert error < 0.08
            pulls.append((fitted.ratio(rows, kind="conditional").mean() - expected) / error)
        # The replicas preserve z, so the probes that fail compensate.
        forward_means = fitted.replica_ratios(source[is_forward], kind="conditional").mean(axis=0)
        assert forward_means.std() < 0.01
    assert np.count_nonzero(np.abs(pulls) > 2) <= 1


def test_basis_is_learned_on_the_deployed_logit(monkeypatch, rng):
    """The balancing tilt is part of that logit. Without it, the basis would be evaluated where it was not fitted."""
    source, target = rng.normal(size=(1500, 2)), rng.normal(size=(1500, 2))
    tilt = Grid((0,), (np.zeros(1),), np.full(3, 5.0))
    monkeypatch.setattr(
        "steelyard.reweighting.pipeline.tilt_stages",
        lambda parts, deployed, *_: (
            {"joint": Sum((parts["joint"], tilt), (1.0, 1.0))},
            {"joint": deployed["joint"] + 5},
        ),
    )
    model = sy.Reweighter(max_ratio=None).fit(source, target + 0.3).model_
    knots = model.uncertainty.variations[0].logit.knots
    assert knots[0] < np.median(evaluate_logits(model.stages["joint"], source)) < knots[-1]


def test_a_column_that_is_almost_always_zero_gets_replicas(rng):
    source, target = rng.normal(size=(2, 3000, 2))
    source[30:, 0] = target[30:, 0] = 0
    source[:, 0], target[:, 0] = abs(source[:, 0]), abs(target[:, 0])
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast")).fit(source, target + np.array([0, 0.3]))
    assert 0 < np.log(fitted.replica_ratios(source)).std(axis=1).mean() < 0.3
