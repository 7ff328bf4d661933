"""Systematic variations, against the effects that were put in and against refits that have no noise."""

import pickle
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy

FAST = sy.RatioClassifier("fast")
SLOPE = "exp(0.02 * x)"


def make_rows(rng, shift, row_count=4_000, x_shift=0.0):
    z = rng.normal(0.3 * shift, 1, row_count)
    return {"z": z, "x": rng.normal(0.5 * z + 0.3 * shift + x_shift, 1), "w": rng.uniform(0.5, 1.5, row_count)}


@pytest.fixture
def samples(rng):
    return make_rows(rng, 0), make_rows(rng, 1)


def fit(samples, variations, classifier=FAST, features=("z", "x"), **weights):
    return sy.Reweighter(features, classifier=classifier, n_replicas=0).fit(*samples, variations=variations, **weights)


def compute_effect(reweighter, rows, name, kind=None):
    return reweighter.log_ratio(rows, kind=kind, variation=name) - reweighter.log_ratio(rows, kind=kind)


def measure_error(actual, expected):
    return np.std(actual - expected) / np.std(expected)


@pytest.mark.parametrize(
    "classifier", [None, LogisticRegression(), RandomForestClassifier(5, min_samples_leaf=50)], ids=str
)
def test_a_small_change_of_weights_is_recovered_with_any_classifier(samples, rng, classifier):
    variations = {"target": sy.Variation(target_weight=SLOPE), "source": sy.Variation(source_weight=SLOPE)}
    reweighter, rows = fit(samples, variations, classifier), make_rows(rng, 0.5)
    assert reweighter.variation_names_ == ("target", "source")
    assert measure_error(compute_effect(reweighter, rows, "target"), 0.02 * rows["x"]) < 0.05
    assert measure_error(compute_effect(reweighter, rows, "source"), -0.02 * rows["x"]) < 0.05


def test_variations_leave_the_nominal_model_as_it_is(samples):
    variations = {"slope": sy.Variation(target_weight=SLOPE), "other": sy.Variation(source=samples[1])}
    plain, varied = (sy.Reweighter(["z", "x"], classifier=FAST).fit(*samples, variations=v) for v in (None, variations))
    for method in (sy.Reweighter.weights, sy.Reweighter.replica_weights):
        assert np.array_equal(method(plain, samples[0]), method(varied, samples[0]))


@pytest.mark.parametrize("size", [0.3, 1.0])
def test_a_large_change_takes_several_steps(samples, rng, size):
    reweighter = fit(samples, {"large": sy.Variation(target_weight=f"exp({size} * x)")})
    rows = make_rows(rng, 1)
    assert measure_error(compute_effect(reweighter, rows, "large"), size * rows["x"]) < 0.1


def test_a_product_of_two_among_many_columns_is_found(rng):
    source, target, rows = rng.normal(size=(3, 4_000, 20))
    variation = sy.Variation(target_weight=1 + 0.03 * np.tanh(target[:, 4]) * np.tanh(target[:, 17]))
    reweighter = fit((source, target), {"pair": variation}, features=None)
    expected = 0.03 * np.tanh(rows[:, 4]) * np.tanh(rows[:, 17])
    assert measure_error(compute_effect(reweighter, rows, "pair"), expected) < 0.2


def test_an_outlier_among_the_varied_weights_does_not_hide_the_effect(samples, rng):
    weight = np.exp(0.02 * samples[1]["x"])
    weight[7] = 1_000
    reweighter, rows = fit(samples, {"v": sy.Variation(target_weight=weight)}), make_rows(rng, 1)
    assert measure_error(compute_effect(reweighter, rows, "v"), 0.02 * rows["x"]) < 0.05


def test_discrete_rows_that_both_targets_begin_with_cancel(rng):
    source, common, extra = rng.integers(3, size=(3_000, 2)), rng.integers(3, size=(3_000, 2)), np.zeros((30, 2))
    variation = sy.Variation(target=np.r_[common, extra])
    reweighter = fit((source, common), {"v": variation}, sy.HistogramClassifier(), features=None)
    expected = np.log1p([30 / np.sum(common.max(axis=1) == 0), 0]) - np.log1p(0.01)
    np.testing.assert_allclose(compute_effect(reweighter, np.array([[0, 0], [2, 1]]), "v"), expected, rtol=0.15)


def test_a_subtracted_background_is_varied(rng):
    signal, background, subtracted = rng.normal(0, 1, 8_000), rng.normal(1, 1, 2_000), rng.normal(1, 1, 4_000)
    target = {"x": np.r_[signal, background, subtracted], "w": np.r_[np.ones(10_000), np.full(4_000, -0.5)]}
    variation = sy.Variation(target_weight="where(w < 0, 1.1 * w, w)")
    source = {"x": rng.normal(0, 1.2, 8_000)}
    reweighter = fit((source, target), {"up1": variation}, features="x", target_weight="w")
    rows = {"x": np.linspace(-2, 1.5, 50)}
    factors = reweighter.weights(rows, normalize="target", variation="up1") / reweighter.weights(
        rows, normalize="target"
    )
    np.testing.assert_allclose(factors, 1 - 0.025 * np.exp(rows["x"] - 0.5), atol=0.012)


def test_a_region_with_a_negative_net_density_does_not_distort_the_others(rng):
    def sample_rows(row_count, mean):
        return np.column_stack([rng.normal(mean, 1, row_count), rng.normal(size=row_count)])

    # The background is subtracted 1.6 times, so the target is negative above x = 1.9.
    target = np.r_[sample_rows(4_000, 0), sample_rows(300, 3), sample_rows(4_800, 3)]
    weight = np.r_[np.ones(4_300), np.full(4_800, -0.1)]
    scales = {"small": 1.02, "large": 1.2, "lower": 0.8}
    variations = {name: sy.Variation(target_weight=np.where(weight < 0, s * weight, 1)) for name, s in scales.items()}
    reweighter = fit((sample_rows(4_000, 0), target), variations, features=None, target_weight=weight)
    rows = sample_rows(2_000, 0)
    rows = rows[rows[:, 0] < 1]
    odds = np.exp(3 * rows[:, 0] - 4.5)
    for name, scale in scales.items():
        expected = np.log((4_000 + (300 - 480 * scale) * odds) / (4_000 - 180 * odds))
        assert np.std(compute_effect(reweighter, rows, name) - expected) < 0.02 * abs(scale - 1), name


def test_categories_and_missing_values_are_varied(rng):
    def make_table():
        run, side, x = rng.integers(60, size=6_000), rng.choice(["left", "right"], 6_000), rng.normal(size=6_000)
        is_missing = rng.random(6_000) < 0.1
        effect = 0.03 * np.sin(run) + 0.02 * (side == "left") + 0.05 * is_missing
        return {"run": run.astype(str), "side": side, "x": np.where(is_missing, np.nan, x), "f": np.exp(effect)}

    reweighter = fit((make_table(), make_table()), {"v": sy.Variation(target_weight="f")}, features=None)
    rows = make_table()
    assert reweighter.model_.schema.names == ("run", "side", "x")  # a variation's weight is no default feature
    assert measure_error(compute_effect(reweighter, rows, "v"), np.log(rows["f"])) < 0.15


@pytest.mark.parametrize("combine", ["joint", "product"])
def test_a_histogram_variation_equals_a_refit(samples, combine):
    classifier = sy.HistogramClassifier([[-9, -1, 0, 1, 9]] * 2, combine=combine)
    arguments = {"source_weight": "w * exp(0.2 * z)", "target_weight": "w * exp(0.1 * x)"}
    reweighter = fit(samples, {"v": sy.Variation(**arguments)}, classifier, source_weight="w")
    refit = fit(samples, None, classifier, **arguments)
    np.testing.assert_allclose(reweighter.ratio(samples[0], variation="v"), refit.ratio(samples[0]), rtol=1e-5)


@pytest.mark.parametrize("classifier", [FAST, sy.HistogramClassifier(5)], ids=str)
def test_other_rows_give_their_difference_and_not_their_noise(samples, rng, classifier):
    variations = {
        "same": sy.Variation(target=make_rows(rng, 1)),
        "far": sy.Variation(target=make_rows(rng, 1, x_shift=0.4)),
    }
    reweighter, rows = fit(samples, variations, classifier), make_rows(rng, 1)
    refit = fit((samples[0], variations["same"].target), None, classifier)
    assert (
        np.std(compute_effect(reweighter, rows, "same"))
        < np.std(refit.log_ratio(rows) - reweighter.log_ratio(rows)) / 2
    )
    expected = 0.4 * (rows["x"] - 0.5 * rows["z"])
    assert measure_error(compute_effect(reweighter, rows, "far"), expected) < (0.25 if classifier is FAST else 0.6)


@pytest.mark.parametrize("has_fixed_column", [True, False])
def test_the_noise_of_shifted_rows_cancels(samples, rng, has_fixed_column):
    source = samples[0]
    shifted = {**source, "x": source["x"] + 0.02, "z": source["z"] * (1 if has_fixed_column else 1 + 1e-6)}
    if has_fixed_column:
        order = rng.permutation(4_000)
        shifted = {name: values[order] for name, values in shifted.items()}
    reweighter, rows = fit(samples, {"scale": sy.Variation(source=shifted)}), make_rows(rng, 0)
    assert measure_error(compute_effect(reweighter, rows, "scale"), -0.02 * (rows["x"] - 0.5 * rows["z"])) < 0.3


@pytest.mark.parametrize("strategy", ["amortized", "non-amortized"])
def test_each_kind_takes_its_part_of_a_variation(samples, rng, strategy):
    variations = {"x": sy.Variation(target_weight=SLOPE), "z": sy.Variation(source_weight="exp(0.02 * z)")}
    reweighter = sy.ConditionalReweighter("z", "x", strategy=strategy, stage1=FAST, stage2=FAST, n_replicas=0)
    reweighter.fit(*samples, variations=variations)
    rows = make_rows(rng, 0.5)
    z, x = rows["z"], rows["x"]
    for kind, expected in {"joint": x, "marginal": 0.5 * z, "conditional": x - 0.5 * z}.items():
        assert measure_error(compute_effect(reweighter, rows, "x", kind), 0.02 * expected) < 0.15, kind
    assert np.std(compute_effect(reweighter, rows, "z", "conditional")) < 0.001
    marginal = reweighter.marginal_model().weights(rows, variation="x")
    np.testing.assert_allclose(marginal, reweighter.weights(rows, kind="marginal", variation="x"))


def test_a_linear_stage_2_learns_what_stage_1_leaves(samples, rng):
    reweighter = sy.ConditionalReweighter(
        "z", "x", stage1=FAST, stage2=LogisticRegression(), preserve_z=False, n_replicas=0
    )
    reweighter.fit(*samples, variations={"v": sy.Variation(target_weight="exp(0.03 * x + 0.02 * z * z)")})
    rows = make_rows(rng, 0.5)
    expected = 0.03 * (rows["x"] - 0.5 * rows["z"])
    assert measure_error(compute_effect(reweighter, rows, "v", "conditional"), expected) < 0.2


def test_a_conditional_variation_with_other_rows_keeps_z(samples, rng):
    other = make_rows(rng, 3)
    reweighter = sy.ConditionalReweighter("z", "x", stage1=FAST, stage2=FAST, n_replicas=0)
    reweighter.fit(*samples, variations={"other": sy.Variation(target=other)})
    rows = make_rows(rng, 0, 100_000)
    nominal, varied = (reweighter.weights(rows, kind="conditional", variation=name) for name in (None, "other"))
    assert np.average(rows["x"], weights=varied) - np.average(rows["x"], weights=nominal) == pytest.approx(0.6, abs=0.1)
    assert np.average(rows["z"], weights=varied) == pytest.approx(np.average(rows["z"], weights=nominal), abs=0.02)


def test_each_variation_has_its_own_yields_also_in_a_variant(samples, rng):
    source, target = samples
    other = make_rows(rng, 0.5, 3_000)
    variations = {
        "target": sy.Variation(target_weight="1.1 * w * exp(0.1 * x)"),
        "source": sy.Variation(source_weight="w * exp(0.1 * x)"),
        "other": sy.Variation(source=other),
    }
    reweighter = fit(samples, variations, source_weight="w", target_weight="w")
    reweighter = reweighter.with_stages("joint", name="flat", stage2=sy.StageOptions(temperature=2))
    cases = {
        "target": (source, source["w"], np.sum(1.1 * target["w"] * np.exp(0.1 * target["x"]))),
        "source": (source, source["w"] * np.exp(0.1 * source["x"]), target["w"].sum()),
        "other": (other, other["w"], target["w"].sum()),
    }
    for kind in ("joint", "flat"):
        for name, (rows, prior, target_yield) in cases.items():
            for normalize, expected in {"source": prior.sum(), "target": target_yield}.items():
                weights = reweighter.weights(rows, prior, normalize, kind=kind, variation=name)
                assert weights.sum() == pytest.approx(expected, rel=1e-6), (kind, name, normalize)


def test_exact_targets_are_matched_by_every_variation(rng):
    source = {"group": rng.choice(["a", "b"], 500), "age": rng.normal(40, 10, 500)}
    variations = {
        "older": sy.Variation(target=sy.Margins({"group": {"a": 0.5, "b": 0.5}, "age": 43.0})),
        "tilted": sy.Variation(source_weight="age"),
    }
    reweighter = sy.Reweighter().fit(
        source, sy.Margins({"group": {"a": 0.7, "b": 0.3}, "age": 41.0}), variations=variations
    )
    for name, expected in {"older": (0.5, 43), "tilted": (0.7, 41)}.items():
        weights = reweighter.weights(source, variation=name)
        means = np.average([source["group"] == "a", source["age"]], axis=1, weights=weights)
        np.testing.assert_allclose(means, expected, rtol=1e-5)


@pytest.mark.parametrize("is_table", [True, False])
def test_counts_are_varied_in_two_stages(rng, is_table):
    source = {"z": rng.integers(2, size=400), "x": rng.integers(2, size=400)}
    cells = {"z": [0, 0, 1, 1], "x": [0, 1, 0, 1], "n": [10, 20, 30, 40], "m": [40, 10, 20, 60]}
    reweighter = sy.ConditionalReweighter("z", "x")
    if is_table:
        reweighter.fit(source, cells, target_weight="n", variations={"v": sy.Variation(target_weight="m")})
    else:
        reweighter.fit(source, sy.Totals(cells, "n"), variations={"v": sy.Variation(target=sy.Totals(cells, "m"))})
    joint = reweighter.weights(source, normalize="target", kind="joint", variation="v")
    np.testing.assert_allclose(np.bincount(2 * source["z"] + source["x"], joint), cells["m"])
    conditional = reweighter.weights(source, kind="conditional", variation="v")
    np.testing.assert_allclose(np.bincount(source["z"], conditional), np.bincount(source["z"]))


@pytest.mark.parametrize("subsample_size", [1_500, 10_000])
def test_datasets_are_varied_by_weight_and_by_scale(samples, rng, tmp_path, subsample_size):
    for name, rows in zip(("source", "target", "extra"), (*samples, make_rows(rng, 1, x_shift=0.5)), strict=True):
        pq.write_table(pa.table(rows), tmp_path / f"{name}.parquet")
    source, target = sy.Dataset(tmp_path / "source.parquet", weight="w"), sy.Dataset(tmp_path / "target.parquet")
    extra, larger_extra = (sy.Dataset(tmp_path / "extra.parquet", scale=scale) for scale in (1.0, 1.1))
    variations = {
        "scale": sy.Variation(target=[target, larger_extra]),
        "slope": sy.Variation(source_weight=f"w * {SLOPE}"),
    }
    reweighter = sy.Reweighter(["z", "x"], classifier=FAST, n_replicas=0, subsample_size=subsample_size)
    reweighter.fit(source, [target, extra], variations=variations)
    rows = make_rows(rng, 1)
    odds = np.exp(0.5 * (rows["x"] - 0.5 * rows["z"] - 0.55))
    assert measure_error(compute_effect(reweighter, rows, "scale"), np.log((1 + 1.1 * odds) / (1 + odds))) < 0.35
    assert reweighter.weights(source, normalize="target", variation="scale").sum() == pytest.approx(8_400, rel=2e-3)

    # The varied prior and the varied ratio cancel, but a prior that is passed stays as it is.
    nominal = reweighter.weights(source, normalize="target")
    np.testing.assert_allclose(reweighter.weights(source, None, "target", variation="slope"), nominal, rtol=0.03)
    effect = np.log(reweighter.weights(source, "w", "target", variation="slope") / nominal)
    assert measure_error(effect, -0.02 * samples[0]["x"]) < 0.1


@pytest.mark.parametrize("form", ["expression", "array", "dataset", "dask"])
def test_a_subsample_that_favors_heavy_rows_is_varied_on_its_own_rows(rng, tmp_path, form):
    x, weight = rng.integers(4, size=(4, 9_000)), rng.lognormal(0, 1.5, (4, 9_000))
    paths = [tmp_path / f"{index}.parquet" for index in range(4)]
    for index, path in enumerate(paths):
        pq.write_table(pa.table({"x": x[index], "w": weight[index]}), path)
    source, target = sy.Dataset(paths[:2], weight="w"), sy.Dataset(paths[2:], weight="w")
    varied_weight = np.ravel(weight[2:] * np.exp(0.05 * x[2:]))
    variation, weights = sy.Variation(target_weight="w * exp(0.05 * x)"), {}
    if form == "array":
        variation = sy.Variation(target_weight=varied_weight)
    elif form == "dataset":
        variation = sy.Variation(target=sy.Dataset(paths[2:], weight="w * exp(0.05 * x)"))
    elif form == "dask":
        target = pytest.importorskip("dask.dataframe").read_parquet(paths[2:])
        weights = {"target_weight": "w"}
    reweighter = sy.Reweighter("x", classifier=sy.HistogramClassifier(), n_replicas=0, subsample_size=2_000)
    reweighter.fit(source, target, variations={"v": variation}, **weights)
    np.testing.assert_allclose(np.diff(compute_effect(reweighter, {"x": np.arange(4)}, "v")), 0.05, rtol=0.05)
    weight_sum = reweighter.weights(source, normalize="target", variation="v").sum()
    assert weight_sum == pytest.approx(varied_weight.sum(), rel=5e-3)


@pytest.mark.parametrize(("classifier", "value"), [(FAST, 30.0), (LogisticRegression(), np.nan)], ids=str)
def test_rows_of_weight_zero_do_not_change_a_variation(samples, rng, classifier, value):
    source, target = samples
    padding = {"z": rng.normal(value, 5, 20_000), "x": rng.normal(value, 5, 20_000), "w": np.zeros(20_000)}
    padded = {name: np.r_[target[name], padding[name]] for name in target}
    variations = {"v": sy.Variation(target_weight="where(w > 0, w * exp(0.02 * sin(2 * x) + 0.01 * x), 0)")}
    expected, actual = (
        compute_effect(fit((source, rows), variations, classifier, target_weight="w"), source, "v")
        for rows in (target, padded)
    )
    assert measure_error(actual, expected) < 0.05


@pytest.mark.parametrize("form", ["margins", "totals", "table"])
def test_a_rare_category_that_only_a_variation_lists_is_matched(form):
    source = {"group": np.repeat(["a", "b", "rare", "unlisted"], [300, 300, 1, 1])}
    targets = [{"group": ["a", "b"], "n": [500, 400]}, {"group": ["a", "b", "rare"], "n": [500, 400, 10]}]
    if form == "margins":
        targets = [sy.Margins({"group": {"a": 0.5}}), sy.Margins({"group": {"a": 0.5, "rare": 0.01}})]
    elif form == "totals":
        targets = [sy.Totals(cells, "n") for cells in targets]
    with warnings.catch_warnings(action="ignore", category=sy.SteelyardWarning):  # "unlisted" is in no cell
        reweighter = sy.Reweighter().fit(
            source,
            targets[0],
            target_weight="n" if form == "table" else None,
            variations={"v": sy.Variation(target=targets[1])},
        )
    weights = reweighter.weights(source, variation="v")
    assert weights[600] / weights[:300].sum() == pytest.approx(10 / 500)


def test_a_margin_that_only_a_variation_has_is_refused(samples):
    variation = sy.Variation(target=sy.Margins({"x": 0.1, "z": 0.1}))
    with pytest.raises(ValueError, match=r"variation 'v': .* adds \['z'\]"):
        sy.Reweighter().fit(samples[0], sy.Margins({"x": 0.1}), variations={"v": variation})


def test_an_array_of_weights_applies_to_shifted_rows_but_not_to_other_ones(samples, rng):
    target = samples[1]
    variations = {"v": sy.Variation(target={**target, "x": target["x"] + 0.05})}
    by_array, by_name = (fit(samples, variations, target_weight=weight) for weight in (target["w"], "w"))
    assert np.array_equal(by_array.ratio(target, variation="v"), by_name.ratio(target, variation="v"))
    with pytest.raises(ValueError, match="variation 'v': target_weight must be given with target"):
        fit(samples, {"v": sy.Variation(target=make_rows(rng, 1))}, target_weight=samples[1]["w"])


def test_a_constant_source_weight_replaces_the_prior(samples, tmp_path):
    pq.write_table(pa.table(samples[0]), tmp_path / "source.parquet")
    source = sy.Dataset(tmp_path / "source.parquet", weight="w")
    reweighter = fit((source, samples[1]), {"v": sy.Variation(source_weight=1)}, LogisticRegression())
    np.testing.assert_allclose(reweighter.weights(source, variation="v"), reweighter.weights(source, 1, variation="v"))


def test_variations_survive_files_and_any_thread_count(samples, rng, tmp_path):
    variations = {"slope": sy.Variation(source_weight=SLOPE), "other": sy.Variation(target=make_rows(rng, 2))}
    fits = [
        sy.Reweighter(["z", "x"], classifier=FAST, n_replicas=0, n_jobs=n_jobs).fit(*samples, variations=variations)
        for n_jobs in (1, 3)
    ]
    fits[0].save(tmp_path / "model.steelyard")
    for reweighter in (fits[1], sy.load(tmp_path / "model.steelyard"), pickle.loads(pickle.dumps(fits[0]))):
        for name in variations:
            assert np.array_equal(*(each.weights(samples[0], variation=name) for each in (reweighter, fits[0])))


@pytest.mark.parametrize(
    ("variations", "message"),
    [
        ([sy.Variation(target_weight="w")], "must be a dict"),
        ({"top up": sy.Variation(target_weight="w")}, "must be a letter.*'top up'"),
        ({"up": sy.Variation(target_weight="w")}, "other than 'nominal'"),
        ({"v": {"target_weight": "w"}}, "must be a Variation"),
        ({"v": sy.Variation()}, "must replace"),
        ({"v": sy.Variation(target_weight="v")}, "variation 'v': .*'v'"),
        ({"v": sy.Variation(target_weight="-w")}, "variation 'v': target_weight must have a positive sum"),
        ({"v": sy.Variation(source_weight=np.ones(3))}, "variation 'v': source_weight must have 4000 entries"),
        ({"v": sy.Variation(source={"z": [1.0] * 9, "x": [np.nan] * 9})}, "variation 'v': .*missing value"),
        ({"v": sy.Variation(target=sy.Margins({"x": 1.0}))}, "variation 'v': target must be a sample of rows"),
    ],
)
def test_invalid_variations_are_refused(samples, variations, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(samples, variations)


def test_an_unknown_variation_and_a_missing_prior_are_refused(samples):
    reweighter = fit(samples, {"v": sy.Variation(source_weight="w")}, LogisticRegression())
    with pytest.raises(ValueError, match="variation must be one of 'v', got 'w'"):
        reweighter.ratio(samples[0], variation="w")
    with pytest.raises(ValueError, match="variation must be None with replicas"):
        reweighter.model_.predict(samples[0], replicas=True, variation="v")
    with pytest.raises(ValueError, match="source weight of the variation 'v'"):
        reweighter.weights({"z": [0.0], "x": [0.0]}, variation="v")
