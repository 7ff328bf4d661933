"""A row has one weight, whatever its order, batch or interface, and every mixture of rows keeps its yield."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier

import steelyard as sy

ROW_COUNT = 3_000


def make_rows(seed, shift, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "z": rng.normal(shift, 1, row_count),
            "x": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(shift, 1, row_count)).astype(np.float32),
            "price": rng.poisson(20 + 3 * shift, row_count) / 10,
            "era": rng.choice(["A", "B", "C"], row_count),
            "w": rng.choice([0, -0.5, 1, 2], row_count, p=[0.05, 0.05, 0.6, 0.3]),
        }
    )


def make_trees():
    return HistGradientBoostingClassifier(max_iter=40, min_samples_leaf=5)


SOURCE, TARGET, NEW_ROWS = make_rows(0, 0), make_rows(1, 0.3), make_rows(2, 0, 30_000)
REWEIGHTERS = {
    "default": lambda: sy.Reweighter(n_replicas=3),
    "trees": lambda: sy.Reweighter(classifier=make_trees(), n_replicas=3),
    "bins": lambda: sy.Reweighter(classifier=sy.HistogramClassifier(5), n_replicas=3),
    "two stages": lambda: sy.ConditionalReweighter("z", stage1=make_trees(), stage2=make_trees(), n_replicas=3),
}


@pytest.fixture(scope="module", params=REWEIGHTERS)
def fitted(request):
    return REWEIGHTERS[request.param]().fit(SOURCE, TARGET, source_weight="w", target_weight="abs(w)")


@pytest.mark.filterwarnings("ignore::steelyard.ExtrapolationWarning")
@given(seed=st.integers(0, 2**32 - 1), size=st.sampled_from([1, 17, 700, ROW_COUNT, 2 * ROW_COUNT]))
@settings(max_examples=6)
def test_weight_is_bitwise_equal_in_all_interfaces(fitted, tmp_path_factory, seed, size):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("rows")
    options = {
        "kind": str(rng.choice(list(fitted.model_.ratio_specs))),
        "normalize": rng.choice(["source", "target", None]),
    }
    samples = SOURCE, NEW_ROWS[:ROW_COUNT]
    indices = rng.permutation(2 * ROW_COUNT)[:size]
    rows = pd.concat(samples, ignore_index=True).iloc[indices].reset_index(drop=True)
    expected = np.concatenate([fitted.weights(sample, "w", **options) for sample in samples])[indices]
    replicas = np.concatenate([fitted.replica_weights(sample, "w", **options) for sample in samples])[indices]

    fitted.save(directory / "model.steelyard")
    rows.to_parquet(directory / "rows.parquet")
    for model in (fitted, sy.load(directory / "model.steelyard")):
        for table in (rows, pl.from_pandas(rows), sy.Dataset(directory / "rows.parquet")):
            assert_array_equal(model.weights(table, "w", **options), expected)
        assert_array_equal(model.weights(dd.from_pandas(rows, npartitions=3), "w", **options).compute(), expected)
        assert_array_equal(model.replica_weights(rows, "w", **options), replicas)
        model.apply(directory / "rows.parquet", directory / "out.parquet", replicas=True, overwrite=True, **options)
        written = pd.read_parquet(directory / "out.parquet")
        assert_array_equal(written.weight, expected)
        assert_array_equal(written.filter(like="replica"), replicas)
        nominal = model.templates(rows, "z", [-9, 0, 9], prior="w", **options).nominal
        assert_array_equal(nominal, np.bincount(rows.z >= 0, expected, 2))


def test_mixtures_of_training_and_new_rows_preserve_yield(fitted):
    for kind in fitted.model_.ratio_specs:
        assert fitted.weights(SOURCE, "w", kind=kind).sum() == pytest.approx(SOURCE.w.sum(), rel=1e-6)
        for rows in (SOURCE[::2], NEW_ROWS, pd.concat([SOURCE[1_000:], NEW_ROWS[:2_000]])):
            weights = fitted.weights(rows, "w", kind=kind)
            # The constant has the statistical error of the training source, and the sum has that of these rows.
            error = np.std(weights - rows.w) * (1 / len(rows) + 1 / ROW_COUNT) ** 0.5
            assert abs(weights.mean() - rows.w.mean()) < 0.01 * rows.w.mean() + 2.5 * error


def test_new_rows_equal_to_training_rows_preserve_yield(rng):
    source, new_rows, target = (
        rng.poisson(mean, (count, 4)) for mean, count in [(4, 6_000), (4, 100_000), (4.4, 6_000)]
    )
    fitted = sy.Reweighter(classifier=HistGradientBoostingClassifier(min_samples_leaf=3))
    fitted.fit(source, target)
    assert fitted.model_.ratio_specs["joint"].seen_scale > 1.02
    assert 0.5 < pd.MultiIndex.from_arrays(new_rows.T).isin(list(map(tuple, source))).mean() < 0.9
    assert fitted.weights(source).mean() == pytest.approx(1)
    assert fitted.weights(new_rows).mean() == pytest.approx(1, abs=0.015)


def test_nearly_discrete_features_preserve_rare_rows_and_export_constant(rng):
    source, target, new_rows = (
        rng.poisson([20 + 2 * k, 3 + k / 2], (n, 2)) for n, k in [(5_000, 0), (5_000, 1), (99_999, 0)]
    )
    fitted = sy.Reweighter(classifier=HistGradientBoostingClassifier(), n_replicas=0).fit(source, target)
    exported = fitted.ratio(new_rows) * fitted.model_.get_scale("joint")
    assert exported.mean() == pytest.approx(1, abs=0.03)
    assert_allclose(fitted.weights(new_rows), exported, rtol=0.1)
    assert fitted.weights(source).mean() == pytest.approx(1)


@pytest.mark.parametrize("bins", [10, 20, 30, 50])
def test_new_rows_preserve_yield_for_any_bin_size(bins):
    yields = []
    for rng in map(np.random.default_rng, range(12)):
        source, target, new_rows = (
            rng.normal(shift, 1, (n, 2)) for shift, n in [(0, 4_000), (0.3, 4_000), (0, 40_000)]
        )
        fitted = sy.Reweighter(classifier=sy.HistogramClassifier(bins), n_replicas=0).fit(source, target)
        yields.append(fitted.weights(new_rows).mean())
    assert np.mean(yields) == pytest.approx(1, abs=0.02)


def test_model_stores_hashes_only_if_overfitted():
    source, target = SOURCE[["z"]], TARGET[["z"]]
    assert not sy.Reweighter(classifier=sy.HistogramClassifier(3)).fit(source, target).model_.training_hashes
    overfitted = sy.Reweighter(classifier=make_trees(), calibrate=False).fit(source, target)
    assert len(overfitted.model_.training_hashes["1"]) == ROW_COUNT
    assert_array_equal(overfitted.weights(source, normalize=None), overfitted.ratio(source))


def test_marginal_model_and_variant_preserve_training_yield():
    fitted = REWEIGHTERS["two stages"]().fit(SOURCE, TARGET, source_weight="w")
    assert_array_equal(fitted.marginal_model().weights(SOURCE, "w"), fitted.weights(SOURCE, "w", kind="marginal"))
    variant = fitted.with_stages("conditional", name="mild", stage2=sy.StageOptions(temperature=2))
    assert variant.weights(SOURCE, "w", kind="mild").sum() == pytest.approx(SOURCE.w.sum())


def test_rewritten_source_file_gets_weights_of_new_rows(tmp_path):
    SOURCE.to_parquet(path := tmp_path / "source.parquet")
    fitted = REWEIGHTERS["trees"]().fit(sy.Dataset(path, weight="w"), TARGET)
    NEW_ROWS[:ROW_COUNT].to_parquet(path)
    assert_array_equal(fitted.weights(sy.Dataset(path, weight="w")), fitted.weights(NEW_ROWS, "w")[:ROW_COUNT])


def test_summary_reports_difference_of_cross_fitted_and_deployed_weights(tmp_path):
    SOURCE.to_parquet(tmp_path / "source.parquet"), TARGET.to_parquet(tmp_path / "target.parquet")
    paths = {role: str(tmp_path / f"{role}.parquet") for role in ("source", "target")}
    run = sy.run_card(None, tmp_path / "run", **paths, source_weight="w", x=["z", "x"], classifier="histogram")
    cross_fitted, deployed = run.reweighter.source_weights(), run.reweighter.weights(SOURCE, "w")
    expected = np.abs(cross_fitted - deployed).sum() / np.abs(cross_fitted).sum()
    assert_allclose(run.reweighter.fit_summary_.deployed_differences["joint"], expected)
    for text in (str(run), str(run.reweighter.fit_summary_)):
        assert f"differ by {expected:.1%}" in text


def test_real_rows_with_identifier_preserve_yield_in_each_half(shared):
    flights = pd.read_parquet(shared / "data" / "tables" / "flights.parquet").dropna().sample(24_000, random_state=0)
    rows = flights[["tailnum", "month", "distance", "sched_dep_time"]]
    source, target = rows[flights.arr_delay <= 0], rows[flights.arr_delay > 0]
    fitted = sy.Reweighter(classifier=sy.RatioClassifier("fast"), n_replicas=0).fit(source, target)
    for half in (source[::2], source[1::2]):
        assert fitted.weights(half).mean() == pytest.approx(1, abs=0.015)
