"""Dask frames whose row order changes between computations."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import steelyard as sy


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    source = pd.DataFrame({"key": np.arange(6000), "x": rng.normal(0, 1, 6000)})
    return dd.from_pandas(source, npartitions=4), pd.DataFrame({"x": rng.normal(0.5, 1, 6000)})


def fit_reweighter(source, target, **options):
    return sy.Reweighter("x", classifier=sy.HistogramClassifier(12), n_replicas=0, **options).fit(source, target)


def merge_labels(frame):
    labels = pd.DataFrame({"key": np.arange(6000)[::-1], "label": 1})
    return frame.merge(dd.from_pandas(labels, npartitions=4), on="key")


def shuffle_each_time(frame):
    return frame.map_partitions(lambda rows: rows.sample(frac=1), meta=frame.head(0))


@pytest.mark.parametrize("reorder", [merge_labels, shuffle_each_time])
def test_weights_in_input_order_require_persisted_frame(frames, reorder):
    source, target = reorder(frames[0]), frames[1]
    fitted = fit_reweighter(source, target)
    with pytest.raises(ValueError, match=r"frame\.persist\(\)"):
        fitted.source_weights()
    rows = source.compute()
    assert np.average(rows.x, weights=fitted.weights(rows)) == pytest.approx(0.5, abs=0.08)
    source = source.persist()
    assert np.average(source.compute().x, weights=fit_reweighter(source, target).source_weights()) == pytest.approx(
        0.5, abs=0.08
    )


def test_multipass_fit_rejects_unstable_row_order(frames):
    with pytest.raises(ValueError, match=r"changed order.*frame\.persist\(\)"):
        fit_reweighter(shuffle_each_time(frames[0]), frames[1], subsample_size=1000)


@pytest.mark.parametrize("subsample_size", [1000, 6000])
def test_fit_to_count_table_detects_unstable_row_order(frames, subsample_size):
    source = merge_labels(frames[0].assign(category=frames[0].key % 3))
    counts = pd.DataFrame({"category": [0, 1, 2], "count": [100, 200, 300]})
    reweighter = sy.Reweighter("category", subsample_size=subsample_size)
    # `fit` raises if its two passes disagree. If they agree by coincidence, `source_weights` must raise.
    with dask.config.set(scheduler="synchronous"), pytest.raises(ValueError, match=r"frame\.persist\(\)"):
        reweighter.fit(source, counts, target_weight="count").source_weights()
