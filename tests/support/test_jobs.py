"""Concurrent jobs: ordering, progress and cancellation."""

import _thread
import signal
import threading
import time
from functools import partial

import pytest
from joblib import parallel_config
from threadpoolctl import threadpool_info

from steelyard._support import progress
from steelyard._support.jobs import raise_if_cancelled, run_in_threads, run_jobs
from steelyard._support.runtime import get_thread_count


def run_with_joblib(jobs):
    with parallel_config("threading", n_jobs=2):
        return run_jobs(jobs, label="jobs", elements_per_job=10**6, n_jobs=None)


RUNNERS = pytest.mark.parametrize("run", [run_with_joblib, partial(run_in_threads, n_jobs=2, label="jobs")])


@RUNNERS
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_no_job_outlives_ctrl_c_or_an_error(run, error):
    started, ended = threading.Event(), []

    def run_long_job():
        try:
            started.set()
            for _ in range(3_000):
                time.sleep(0.01)
                run_in_threads([raise_if_cancelled] * 2, n_jobs=2)  # nested jobs inherit the cancellation event
        except KeyboardInterrupt:
            ended.append("stopped")

    def trigger_error():
        started.wait()
        if error is not KeyboardInterrupt:
            raise error
        _thread.interrupt_main()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            run([trigger_error, run_long_job])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ended == ["stopped"]
    raise_if_cancelled()


@RUNNERS
def test_results_keep_their_order_and_progress_counts_them(run):
    def get_thread_limits(number):
        time.sleep(0.02 * (number == 0))
        return number, {pool["num_threads"] for pool in threadpool_info()}

    reports = []
    with progress.use_listener(lambda *step: reports.append(step)):
        assert run([partial(get_thread_limits, number) for number in range(4)]) == [
            (number, {1}) for number in range(4)
        ]
    assert reports == [("jobs", done, 4) for done in range(5)]


def test_jobs_run_in_other_processes():
    with parallel_config("loky", n_jobs=2):
        assert run_jobs([int, list], label="jobs", elements_per_job=1, n_jobs=None) == [0, []]


@pytest.mark.parametrize(("job_count", "expected"), [(1, [7]), (3, [3, 2, 2]), (7, [1] * 7)])
def test_unfinished_jobs_divide_the_threads(job_count, expected):
    barrier = threading.Barrier(job_count, timeout=60)

    def get_concurrent_share():
        share = get_thread_count()
        assert get_thread_count(100) == share
        barrier.wait()
        return share

    assert run_in_threads([get_concurrent_share] * job_count, n_jobs=7) == expected


def test_last_job_gets_all_threads_and_nested_jobs_divide_them():
    barrier = threading.Barrier(2, timeout=60)

    def get_nested_share():
        share = get_thread_count()
        barrier.wait()
        return share

    def run_last_job():
        deadline = time.monotonic() + 60
        while get_thread_count() < 6 and time.monotonic() < deadline:
            time.sleep(0.001)
        return run_in_threads([get_nested_share] * 2, n_jobs=None)

    assert run_in_threads([run_last_job, int, int], n_jobs=6) == [[3, 3], 0, 0]
