"""The build information, instruction set and thread count of the C++ core."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral

from steelyard._core import runtime

_MIN_PARALLEL_NS = 200_000  # below this, waking the worker threads costs as much time as they save
_MIN_PARALLEL_JOB_NS = 2_000_000  # a job makes many calls, and each may wait a time slice for a descheduled thread
_MAX_THREADS = 1024  # OpenMP ends the process if it cannot start a thread

job_thread_limit: ContextVar[Callable[[], int] | None] = ContextVar("job_thread_limit", default=None)
"""Inside a job, a function that returns the number of threads that its kernels may use at present."""


@dataclass(frozen=True)
class BuildInfo:
    """The build configuration of steelyard, and its run-time settings on this processor.

    Attributes
    ----------
    version : str
        The package version.
    compiler : str
        The name and version of the C++ compiler.
    openmp : int or None
        The date of the OpenMP specification as yyyymm, or None for a serial build.
    instruction_set : str
        The active instruction set.
    instruction_sets : tuple of str
        The instruction sets that both the build and the processor support.
    threads : int
        The default thread count.
    """

    version: str
    compiler: str
    openmp: int | None
    instruction_set: str
    instruction_sets: tuple[str, ...]
    threads: int


def build_info() -> BuildInfo:
    """Return the version, compiler, OpenMP support and active instruction set.

    Returns
    -------
    BuildInfo

    Examples
    --------
    >>> import steelyard as sy
    >>> info = sy.build_info()
    >>> info.instruction_set in info.instruction_sets
    True
    """
    from importlib.metadata import version

    return BuildInfo(
        version("steelyard"),
        runtime.compiler,
        runtime.openmp_version or None,
        runtime.get_active_isa(),
        tuple(runtime.list_supported_isas()),
        get_thread_count(),
    )


def get_thread_count(n_jobs: int | None = None, work_ns: float = float("inf")) -> int:
    """Return the thread count for a call that takes about `work_ns` nanoseconds on one thread.

    A positive `n_jobs` is used unchanged, up to 1,024. A negative one counts back from the available threads, as in
    joblib. Those are the minimum of OpenMP's limit and the CPU quota, which respects threadpoolctl and batch slots.
    Inside a job they are the job's share of the threads, which also limits a positive `n_jobs`.
    """
    get_job_limit = job_thread_limit.get()
    if n_jobs is not None:
        if not isinstance(n_jobs, Integral) or n_jobs == 0:
            raise ValueError(f"n_jobs must be None or a non-zero integer, got {n_jobs!r}")
        if n_jobs > 0:
            return min(int(n_jobs), get_job_limit() if get_job_limit else _MAX_THREADS)
    if work_ns < (_MIN_PARALLEL_JOB_NS if get_job_limit else _MIN_PARALLEL_NS):
        return 1
    if get_job_limit:
        available = get_job_limit()
    else:
        available = min(runtime.get_max_threads(), _get_cpu_quota(int(time.monotonic())))
    return max(1, available + 1 + (n_jobs or -1))


@lru_cache(maxsize=1)
def _get_cpu_quota(second: int) -> int:
    # Reading the quota opens several files, which can take longer than the kernel, so it is cached for a second.
    from joblib import cpu_count

    return int(cpu_count())


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the core on one of `build_info().instruction_sets`, in the whole process, inside a `with` block."""
    previous_isa = runtime.get_active_isa()
    runtime.use_isa(name)
    try:
        yield
    finally:
        runtime.use_isa(previous_isa)


if _requested_isa := os.environ.get("STEELYARD_ISA"):
    runtime.use_isa(_requested_isa)
