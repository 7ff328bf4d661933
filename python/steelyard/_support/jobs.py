"""Concurrent execution of independent jobs.

In a job, other libraries run on one thread: their threads can be a hundred times slower when another process shares
the cores, and they change the rounding of sums. The core's kernels have neither problem, so they divide the spare
threads among the unfinished jobs, through `get_thread_count`.

After Ctrl-C or an error no further job starts, and the call returns once the running jobs have ended. A long job must
therefore call `raise_if_cancelled` periodically.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import deepcopy
from functools import cache, partial

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

from steelyard._support import progress
from steelyard._support.cluster import warn_without_workers
from steelyard._support.runtime import get_thread_count, job_thread_limit

# Thresholds on rows x columns, summed over jobs. Small jobs seldom release the GIL, so their threads would contend for
# it. Processes are slightly faster than threads, but take two seconds to start.
_MIN_ELEMENTS_FOR_THREADS = 300_000
_MIN_ELEMENTS_FOR_PROCESSES = 200_000_000

_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())
"""The events that cancel the current job and the jobs that enclose it."""


def raise_if_cancelled() -> None:
    """Raise `KeyboardInterrupt` inside a job if Ctrl-C was pressed or another job has failed."""
    if any(cancellation.is_set() for cancellation in _cancellations.get()):
        raise KeyboardInterrupt


def run_in_threads[Result](
    jobs: Sequence[Callable[[], Result]],
    *,
    n_jobs: int | None,
    label: str | None = None,
    elements_per_job: int | None = None,
) -> list[Result]:
    """Run jobs that release the GIL in a thread pool. They start in order, and their results are returned in order.

    With a `label`, progress is reported. `elements_per_job` counts the array elements of one job. Small jobs run
    serially. Jobs nested in another job divide its share of the threads.
    """
    is_small = elements_per_job is not None and elements_per_job * len(jobs) < _MIN_ELEMENTS_FOR_THREADS
    thread_count = get_thread_count(n_jobs)
    worker_count = 1 if is_small else min(thread_count, len(jobs))
    unfinished = set(range(len(jobs)))
    cancellation = threading.Event()
    cancellations = (*_cancellations.get(), cancellation)

    def get_thread_share(index: int) -> int:
        if worker_count <= 1:
            return thread_count
        indices = unfinished.copy()
        if len(indices) >= thread_count:
            return 1
        later_count = sum(other > index for other in indices)  # the earliest jobs get the remainder of the division
        return (thread_count + later_count) // len(indices)

    def run_job(index: int) -> Result:
        result = run_single_threaded(jobs[index], cancellations, partial(get_thread_share, index))
        unfinished.remove(index)
        return result

    with limit_blas_threads():
        if worker_count <= 1:
            return _collect_results(map(run_job, range(len(jobs))), label, len(jobs))
        # The pool does not join a thread whose start Ctrl-C interrupted, so no job begins until all have started.
        threads_started = threading.Event()
        with ThreadPoolExecutor(worker_count, initializer=threads_started.wait) as pool:
            try:
                futures = [pool.submit(run_job, index) for index in range(len(jobs))]
                threads_started.set()
                _collect_results((future.result() for future in as_completed(futures)), label, len(jobs))
            finally:
                cancellation.set()
                threads_started.set()
    return [future.result() for future in futures]


def run_jobs[Result](
    jobs: Sequence[Callable[[], Result]], *, n_jobs: int | None, label: str, elements_per_job: int
) -> list[Result]:
    """Run picklable jobs on the configured joblib backend, such as Dask. The parameters are those of `run_in_threads`.

    If no backend is configured, the largest jobs run in processes and the others in threads.
    """
    backend, configured_n_jobs = get_active_backend()
    if job_thread_limit.get() or backend.nesting_level:
        return run_in_threads(jobs, n_jobs=1, label=label)
    total_elements = elements_per_job * len(jobs)
    if n_jobs is None and configured_n_jobs not in (None, 1):
        n_jobs = configured_n_jobs
    elif total_elements < _MIN_ELEMENTS_FOR_THREADS:
        n_jobs = 1
    backend, _ = get_active_backend(prefer="threads" if total_elements < _MIN_ELEMENTS_FOR_PROCESSES else "processes")
    # Warning filters are process-wide, so threads that set and restore them would leave an inconsistent state.
    with warnings.catch_warnings(), limit_blas_threads(), warn_without_workers(getattr(backend, "client", None)):
        if getattr(backend, "uses_threads", False):  # joblib does not join its threads after Ctrl-C or an error
            return run_in_threads(jobs, n_jobs=backend.effective_n_jobs(get_thread_count(n_jobs)), label=label)
        parallel = Parallel(get_thread_count(n_jobs), return_as="generator", batch_size=1, pre_dispatch="n_jobs")
        results = parallel(map(delayed(run_single_threaded), jobs))
        # Arrays from a Dask worker are views of its message at any offset. The core requires aligned arrays.
        return _collect_results(map(deepcopy, results), label, len(jobs))


def run_single_threaded[Result](
    job: Callable[[], Result],
    cancellations: tuple[threading.Event, ...] = (),
    get_thread_share: Callable[[], int] = lambda: 1,
) -> Result:
    """Run a job on the calling thread, with other libraries limited to one thread and no progress reports.

    The core's kernels may use `get_thread_share()` threads. Each of the `cancellations` cancels the job.
    """
    with _cancellations.set(cancellations or _cancellations.get()), job_thread_limit.set(get_thread_share):
        raise_if_cancelled()
        with _get_pool_controller().limit(limits=1), progress.use_listener(lambda *_: None):
            return job()


def _collect_results[Result](results: Iterable[Result], label: str | None, total: int) -> list[Result]:
    if not label:
        return list(results)
    collected: list[Result] = []
    progress.report_progress(label, 0, total)
    for result in results:
        collected.append(result)
        progress.report_progress(label, len(collected), total)
    return collected


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread inside a block. The limit is process-wide, so the block must enclose all jobs."""
    limiter: AbstractContextManager[object] = _get_pool_controller().limit(limits=1, user_api="blas")
    return limiter


@cache
def _get_pool_controller() -> ThreadpoolController:
    return ThreadpoolController()
