"""A check for kernels that take their thread count from the enclosing job."""

import pickle
from unittest.mock import patch

from steelyard._support import runtime
from steelyard._support.jobs import run_in_threads


def compute_on_any_thread_count(compute):
    """Return compute(), after asserting identical bits in jobs of 1, 2 and 7 threads, however small the input is."""
    with patch.multiple(runtime, _MIN_PARALLEL_NS=0, _MIN_PARALLEL_JOB_NS=0):
        results = [run_in_threads([compute], n_jobs=n_jobs)[0] for n_jobs in (1, 2, 7)]
    assert len(set(map(pickle.dumps, results))) == 1
    return results[0]
