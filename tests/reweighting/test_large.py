"""Fits that subsample their training rows from files or a Dask frame, and sum over all the others."""

import os
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import steelyard as sy
from steelyard.data.table import Table
from steelyard.reweighting.inputs import open_sample

N_ROWS, SUBSAMPLE_SIZE, FEATURES = 40_000, 2_000, ["z", "x", "kind"]


make_reweighter = partial(sy.Reweighter, subsample_size=SUBSAMPLE_SIZE)
make_two_stage_reweighter = partial(sy.ConditionalReweighter, subsample_size=SUBSAMPLE_SIZE)
open_subsample = partial(open_sample, subsample_size=SUBSAMPLE_SIZE)


def make_table(seed, shift):
    rng = np.random.default_rng(seed)
    z = rng.normal(shift, 1, N_ROWS)
    kind = rng.choice(["a", "b", "rare"], N_ROWS, p=[0.5 + shift / 2, 0.499 - shift / 2, 0.001])
    weight = rng.lognormal(0, 0.5, N_ROWS) * rng.choice([1, -1, 0], N_ROWS, p=[0.9, 0.05, 0.05])
    return pd.DataFrame({"z": z, "x": rng.normal(z / 2 + shift), "kind": kind, "w": weight})


def write_dataset(frame, directory, n_files=4, **keys):
    directory.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), n_files)):
        frame.iloc[rows].to_parquet(directory / f"{number}.parquet", row_group_size=4_000)
    return sy.Dataset(directory / "*.parquet", **keys)


@pytest.fixture(scope="module")
def frames():
    return make_table(0, 0), make_table(1, 0.3)


@pytest.fixture(scope="module")
def datasets(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    return [write_dataset(frame, directory / role, weight="w") for role, frame in zip("st", frames, strict=True)]


def make_binned_reweighter(**options):
    return make_reweighter(FEATURES, classifier=sy.HistogramClassifier([[-9, 0, 1, 9], [-9, 0, 9], 3]), **options)


def compute_means(frame, weight):
    return np.average([frame.z, frame.x, frame.kind == "a", frame.kind == "rare"], 1, weight)


def test_subsample_includes_large_weights_and_rare_values(frames, tmp_path):
    frame = frames[0].assign(w=1.0, count=0)
    frame.loc[::2_000, "w"], frame.loc[[5, 39_999], "x"], frame.loc[1::4_000, "count"] = 500.0, np.nan, 7
    dataset = write_dataset(frame, tmp_path / "rows", weight="w")
    sample = open_subsample(dataset, None, "source", [*FEATURES, "count"])
    special = np.flatnonzero((frame.w > 1) | frame.x.isna() | (frame["count"] == 7))
    assert set(special) <= set(sample.population.sampled_indices)
    assert np.count_nonzero(sample.table.get_raw_values("kind") == "rare") >= 30
    assert SUBSAMPLE_SIZE * 0.9 < sample.table.n_rows < SUBSAMPLE_SIZE * 1.5
    assert_array_equal(sample.table.get_numbers("z"), frame.z[sample.population.sampled_indices])
    assert sample.weight.sum() == pytest.approx(frame.w.sum())
    assert sample.weight[sample.population.sampled_weights > 1].tolist() == [500.0] * 20


def test_histogram_stage_has_errors_of_population(frames, datasets):
    subsampled, in_memory = (
        make_binned_reweighter().fit(*datasets),
        make_binned_reweighter().fit(*frames, source_weight="w", target_weight="w"),
    )
    actual, expected = (
        reweighter.templates(frames[1], "z", [-9, 0, 1, 9], prior=1.0, normalize="target")
        for reweighter in (subsampled, in_memory)
    )
    assert_allclose(np.diag(actual.covariance) ** 0.5, np.diag(expected.covariance) ** 0.5, rtol=0.15)


def test_subsample_includes_complete_events(frames, tmp_path):
    dataset = write_dataset(frames[0].assign(event=np.arange(N_ROWS) // 4), tmp_path / "rows")
    sample = open_subsample(dataset, None, "source", ["z"], event_id=["event"])
    assert set(np.unique(sample.table.get_numbers("event")[sample.weight > 1], return_counts=True)[1]) <= {3, 4}
    assert (
        np.mean(np.unique(sample.table.get_numbers("event"), return_counts=True)[1] == 4) > 0.85
    )  # except for extreme rows


@pytest.mark.parametrize(("sample_index", "outlier"), [(0, 3e3), (0, -3e4), (1, 3e4)])
def test_subsample_includes_outliers_and_balance_is_robust(frames, sample_index, outlier, tmp_path):
    frames = [frame[["z", "x"]].copy() for frame in frames]
    target_means, frames[sample_index].loc[12_345, "z"] = frames[1].mean(), outlier + 0.5
    fitted = make_reweighter(classifier=sy.HistogramClassifier(4), balance="means")
    weights = fitted.fit(*map(write_dataset, frames, [tmp_path / "s", tmp_path / "t"], strict=True)).source_weights()
    assert_allclose(np.average(frames[0], 0, weights), target_means, atol=0.06)
    assert sy.summarize(weights).ess > 0.6 * N_ROWS


def test_classifier_without_sample_weight_trains_on_all_rows(frames, datasets):
    fitted = make_reweighter(["z", "x"], classifier=LinearDiscriminantAnalysis())
    expected = clone(fitted).fit(*frames).source_weights()
    assert_array_equal(
        fitted.fit(*(dataset.replace_options(weight=None) for dataset in datasets)).source_weights(), expected
    )


def test_small_selection_matches_in_memory_fit(frames, datasets):
    fitted = make_binned_reweighter().fit(*(dataset.replace_options(cut="z > 1.7") for dataset in datasets))
    in_memory = make_binned_reweighter().fit(
        *(frame[frame.z > 1.7] for frame in frames), source_weight="w", target_weight="w"
    )
    assert_array_equal(fitted.source_weights(), in_memory.source_weights())


def test_yields_and_balance_use_all_rows(frames, datasets, tmp_path):
    source, target = frames
    fitted = make_reweighter(["z", "x"], classifier=LogisticRegression(), balance=["means", "kind"])
    fitted.fit(*(dataset.replace_options(weight="abs(w)") for dataset in datasets))
    weights = fitted.source_weights(normalize="target")
    assert weights.sum() == pytest.approx(target.w.abs().sum(), rel=1e-12)
    assert_allclose(compute_means(source, weights), compute_means(target, target.w.abs()), atol=0.01)
    assert_array_equal(fitted.weights(datasets[0], "abs(w)"), fitted.weights(source, "abs(w)"))
    assert fitted.fit_summary_.n_rows == tuple(np.count_nonzero(frame.w) for frame in frames)
    fitted.save(tmp_path / "model.steelyard")
    loaded = sy.load(tmp_path / "model.steelyard")
    assert loaded.weights(datasets[0], "abs(w)").sum() == pytest.approx(source.w.abs().sum(), rel=1e-12)


def test_bins_are_filled_from_all_rows(frames, datasets):
    fitted, in_memory = (make_binned_reweighter(max_ratio=None, balance="means") for _ in range(2))
    fitted.fit(*datasets), in_memory.fit(*frames, source_weight="w", target_weight="w")
    common = frames[0][frames[0].kind != "rare"]
    assert_allclose(fitted.ratio(common), in_memory.ratio(common), rtol=1e-9)
    assert_allclose(compute_means(frames[0], fitted.source_weights()), compute_means(frames[1], frames[1].w), atol=0.01)


def test_templates_of_large_source_match_histogram_of_weights(frames, datasets):
    fitted, edges = make_binned_reweighter().fit(*datasets), np.linspace(-3, 3, 7)
    expected = np.histogram(frames[0].z, edges, weights=fitted.weights(datasets[0]))[0]
    assert_allclose(fitted.templates(datasets[0], "z", edges).nominal, expected, rtol=1e-9)


def test_auto_balance_of_large_source_removes_significant_imbalance(frames, datasets):
    weights = make_binned_reweighter().fit(*datasets).source_weights()
    assert_allclose(compute_means(frames[0], weights), compute_means(frames[1], frames[1].w), atol=0.06)


def test_overfitted_model_preserves_yield_of_large_source_and_new_rows(frames, tmp_path, rng):
    source, target = (frame[["z", "x"]] for frame in frames)
    trees = HistGradientBoostingClassifier(max_iter=60, learning_rate=0.3, max_leaf_nodes=63, early_stopping=False)
    fitted = make_reweighter(classifier=trees, n_replicas=0, subsample_size=15_000)
    fitted.fit(write_dataset(source, tmp_path / "s"), write_dataset(target, tmp_path / "t"))
    assert fitted.model_.ratio_specs["joint"].seen_scale > 1.02
    assert fitted.weights(source).mean() == pytest.approx(1, abs=1e-3)
    assert fitted.weights(source + rng.normal(0, 0.1, source.shape)).mean() == pytest.approx(1, abs=0.03)


def test_fine_bins_give_out_of_fold_ratio_for_all_rows(frames, datasets):
    fitted = make_reweighter(["z", "x"], classifier=sy.HistogramClassifier(80), balance=None)
    expected = clone(fitted).fit(*frames).source_ratio().mean()
    fitted.fit(*(dataset.replace_options(weight=None) for dataset in datasets))
    assert not fitted.model_.needs_prior
    assert fitted.source_ratio().mean() == pytest.approx(expected, rel=0.02)
    assert expected > 1.2 * fitted.ratio(frames[0]).mean()


def test_two_stages_and_variants_preserve_invariants(frames, datasets):
    source, bins = frames[0], sy.HistogramClassifier(8)
    fitted = make_two_stage_reweighter("z", "x", stage1=bins, stage2=bins, preserve_z=False).fit(*datasets)
    weights = fitted.source_weights(kind="conditional")
    assert np.average(source.z, weights=weights) == pytest.approx(np.average(source.z, weights=source.w), abs=3e-3)
    assert np.average(source.x - source.z / 2, weights=weights) == pytest.approx(0.3, abs=0.03)
    assert_array_equal(fitted.marginal_model().source_weights(), fitted.source_weights(kind="marginal"))
    cooled = fitted.with_stages("joint", name="cooled", stage2=sy.StageOptions(temperature=2))
    assert cooled.source_weights(kind="cooled").sum() == pytest.approx(source.w.sum(), rel=1e-12)
    batch = cooled.training_.compute_batch_ratios(
        cooled.model_, "cooled", Table(source[12_000:15_000], "source"), 12_000
    )
    assert_array_equal(batch, cooled.source_ratio(kind="cooled")[12_000:15_000])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_report_subsamples_but_fills_histograms_from_all_rows(frames, datasets, is_loaded, tmp_path):
    bins, edges = sy.HistogramClassifier(6), np.linspace(-3, 3, 7)
    fitted = make_two_stage_reweighter("z", "x", stage1=bins, stage2=bins, preserve_z=False, balance=["means", "x**2"])
    weights = fitted.fit(*datasets).source_weights(kind="joint")
    if is_loaded:
        fitted.save(tmp_path / "model.steelyard")
        fitted = sy.load(tmp_path / "model.steelyard")
        weights = fitted.weights(frames[0], "w", kind="joint")
    report = fitted.report(*datasets, spectators="kind", bins={"x": edges})
    assert report.basis == ("in-sample" if is_loaded else "out-of-fold")
    assert report.yields.source.n_rows < 1.5 * SUBSAMPLE_SIZE
    for stage, frame, weight in [("after", frames[0], weights), ("target", frames[1], frames[1].w)]:
        x, kind = (report.features[name].histograms[stage] for name in ("x", "kind"))
        assert_allclose(x.values() / x.sums.sum(), np.histogram(frame.x, edges, weights=weight)[0] / weight.sum())
        assert_allclose(kind.values()[0] / kind.sums.sum(), np.average(frame.kind == "a", weights=weight))


def test_count_table_is_matched_using_all_rows(frames, datasets):
    counts = pd.DataFrame({"kind": ["a", "b", "rare"], "n": [600.0, 300.0, 100.0]})
    fitted = make_reweighter("kind").fit(datasets[0], counts, target_weight="n")
    sums = pd.Series(fitted.source_weights(normalize="target")).groupby(frames[0].kind).sum()
    assert_allclose(sums, counts.n)


def test_error_names_invalid_unsampled_row(frames, datasets, tmp_path):
    frame = frames[0].copy()
    frame.loc[20_003, "w"] = np.inf
    with pytest.raises(ValueError, match=r"2\.parquet: source_weight .* must be finite, got inf in row 3"):
        make_binned_reweighter().fit(write_dataset(frame, tmp_path / "rows", weight="w"), datasets[1])


def test_dask_frame_matches_its_files(frames, datasets):
    dd = pytest.importorskip("dask.dataframe")
    source, target = (dd.from_pandas(frame, npartitions=4) for frame in frames)
    fitted = make_binned_reweighter().fit(source, target, source_weight=source.w * 1, target_weight="w")
    assert_allclose(fitted.source_weights(), make_binned_reweighter().fit(*datasets).source_weights(), rtol=1e-9)
    assert fitted.weights(source, "w").sum().compute() == pytest.approx(frames[0].w.sum())


def test_dask_frame_is_read_on_cluster(frames, datasets):
    distributed, dd = pytest.importorskip("distributed"), pytest.importorskip("dask.dataframe")
    lazy = [dd.from_pandas(frame, npartitions=4) for frame in frames]
    options = {"n_workers": 2, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(processes=False, **options) as client:
        weights = make_binned_reweighter().fit(*lazy, source_weight="w", target_weight="w").source_weights()
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 16
    assert_allclose(weights, make_binned_reweighter().fit(*datasets).source_weights(), rtol=1e-9)


def test_fit_is_unchanged_by_worker_loss(datasets, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    class KillsOneWorker(distributed.WorkerPlugin):
        """The first worker exits after computing a partition, which loses that result. The other continues."""

        def transition(self, key, start, finish, **_):
            if finish == "memory" and str(key).startswith("_reduce_partition"):
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        client.register_plugin(KillsOneWorker())
        with parallel_config(backend="dask"):
            fitted = make_binned_reweighter().fit(*datasets)
    assert marker.exists()
    assert_allclose(fitted.source_weights(), make_binned_reweighter().fit(*datasets).source_weights(), rtol=1e-9)
