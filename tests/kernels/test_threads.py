import multiprocessing
import sys
import threading

import numpy as np
import pytest

from steelyard import clip, compose, histograms, summarize

CALLS = {
    "compose": lambda x, n_jobs: compose([x], n_jobs=n_jobs),
    "clip": lambda x, n_jobs: clip(x, max_value=1, n_jobs=n_jobs).weights,
    "summarize": lambda x, n_jobs: summarize(x, n_jobs=n_jobs).ess,
    "histograms": lambda x, n_jobs: histograms(x, x, bins=[0, 1, 2], n_jobs=n_jobs).sums,
}


def run_kernels(n_jobs):
    x = np.random.default_rng(0).normal(size=100_000)
    return [np.asarray(call(x, n_jobs)).tobytes() for call in CALLS.values()]


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_forked_child_terminates_with_identical_results():
    expected = run_kernels(2)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(run_kernels, [1, 2, 7]).get(timeout=600) == [expected] * 3
    assert run_kernels(2) == expected


def test_excessive_thread_count_is_capped():
    assert run_kernels(2**40) == run_kernels(1)


@pytest.mark.parametrize("name", CALLS)
def test_kernel_releases_gil(name):
    x = np.ones(500_000)
    CALLS[name](x, 1)
    ready, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (ready.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e3)  # disables the interpreter's periodic release of the GIL
    try:
        other.start()
        ready.set()
        assert any(CALLS[name](x, 1) is not None and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
