"""A Dask cluster that has no worker."""

import logging
from contextlib import contextmanager
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_client
from joblib import parallel_config
from numpy.testing import assert_allclose

import steelyard as sy
from steelyard._support import cluster as cluster_module
from steelyard._support.jobs import run_jobs


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(cluster_module, "_POLL_SECONDS", 0.05)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as local, Client(local):
        yield local


@contextmanager
def add_worker_on_warning(cluster):
    """Add a worker when the warning is logged. Without the warning the block would hang."""
    messages = []

    class ScaleUp(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            cluster.scale(1)

    logger, handler = logging.getLogger("steelyard"), ScaleUp(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    assert f"{cluster.scheduler_address} has no worker" in messages[0]


def remove_workers(cluster):
    cluster.scale(0)
    cluster.sync(cluster._correct_state)


def test_a_pass_over_a_frame_warns_and_continues_with_a_new_worker(cluster):
    rows = pd.DataFrame({"x": np.arange(100.0)})
    remove_workers(cluster)
    with add_worker_on_warning(cluster):
        filled = sy.histograms(dd.from_pandas(rows, npartitions=2), bins=4)
    assert filled.values[0].tolist() == [25] * 4


def test_folds_warn_and_continue_with_a_new_worker(cluster):
    remove_workers(cluster)
    with add_worker_on_warning(cluster), parallel_config(backend="dask"):
        powers = run_jobs([partial(pow, 2, n) for n in range(4)], n_jobs=2, label="folds", elements_per_job=10**6)
    assert powers == [1, 2, 4, 8]


@pytest.mark.parametrize("is_lost_after_connecting", [False, True])
def test_apply_warns_and_continues_with_a_new_worker(cluster, is_lost_after_connecting, rng, tmp_path, monkeypatch):
    rows = pd.DataFrame({"x": rng.normal(size=300)})
    rows.to_parquet(tmp_path / "rows.parquet")
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(4), n_replicas=0).fit(rows, rows + 0.2)
    if is_lost_after_connecting:
        compute = Client.compute

        def compute_without_workers(*arguments, **options):
            remove_workers(cluster)
            return compute(*arguments, **options)

        monkeypatch.setattr(Client, "compute", compute_without_workers)
    else:
        remove_workers(cluster)
    with add_worker_on_warning(cluster):
        fitted.apply(tmp_path / "rows.parquet", tmp_path / "out.parquet", scheduler=get_client())
    assert_allclose(pd.read_parquet(tmp_path / "out.parquet")["ratio"], fitted.ratio(rows))
