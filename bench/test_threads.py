"""Threads that share the passes of one fold, on idle cores and next to another process."""

import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from joblib import cpu_count

import steelyard as sy
from bench.reference.problems import PROBLEMS
from steelyard.learners.ensemble.members import Members

pytestmark = pytest.mark.skipif(cpu_count() < 2, reason="needs two cores")


class FitIntercepted(Exception):
    """Ends a fit before its first learner. Its arguments are the `Members`, and each learner's fitter and folds."""


@pytest.fixture(scope="module")
def time_fold(scale_rows):
    """A function that fits a fold's learners in turn on some threads, and returns the seconds and held-out logits."""

    def intercept_fit(members, work):
        raise FitIntercepted(members, work)

    rng = np.random.default_rng(0)
    samples = [PROBLEMS["detector"].sample(label, scale_rows(500_000), rng) for label in (0, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Members, Members.fit_learners.__name__, intercept_fit)
        with pytest.raises(FitIntercepted) as caught:
            sy.Reweighter(verbose=False).fit(*samples)
    intercepted, work = caught.value.args

    def fit_learners(n_jobs):
        folds = [replace(intercepted.folds[0])]  # a copy, since a fold's logistic model is cached
        members = Members(intercepted.encoded, folds, n_jobs)
        start = time.perf_counter()
        for name, (fit_fold, _) in work.items():
            members.fit_learners({name: (fit_fold, folds)})
        return time.perf_counter() - start, members.held_out

    return fit_learners


def measure_speedup(time_fold):
    """Return the best time on one thread over the best on two, after checking that the logits are identical."""
    seconds, logits = zip(*(time_fold(n_jobs) for n_jobs in (1, 2, 1, 2)), strict=True)
    for other in logits[1:]:
        np.testing.assert_equal(other, logits[0])
    return min(seconds[::2]) / min(seconds[1::2])


def test_one_fold_on_two_threads(record_metric, time_fold):
    record_metric(
        "One fold of 1,000,000 rows: speed on two threads over one", measure_speedup(time_fold), min_value=1.6
    )


def test_one_fold_with_one_idle_core(record_metric, time_fold):
    with ExitStack() as stack:
        for _ in range(cpu_count() - 1):
            busy_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy_process.kill)
        speedup = measure_speedup(time_fold)
    description = "One fold of 1,000,000 rows, other processes on all cores but one: speed on two threads over one"
    record_metric(description, speedup, min_value=0.8)
