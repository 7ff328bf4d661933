"""Progress reports, which go to the listener of the current context."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

type ProgressListener = Callable[[str, int, int], None]
"""A callback that takes a task's label, its number of completed steps and its total number of steps."""

_THROTTLE_SECONDS = 10  # shows that a batch job is alive without flooding its log

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)
_label_prefix: ContextVar[str] = ContextVar("label_prefix", default="")


def use_listener(listener: ProgressListener | None) -> AbstractContextManager[object]:
    """Send the progress reports inside a `with` block to `listener`."""
    return _listener.set(listener)


def print_progress(verbose: bool | None) -> AbstractContextManager[object]:
    """Print the progress reports inside a `with` block to stderr, unless a listener is already set.

    `verbose=True` prints every report, `False` none, and `None` at most one in ten seconds.
    """
    start_time = time.monotonic()

    def print_report(label: str, completed: int, total: int) -> None:
        if verbose or verbose is None:
            elapsed = time.monotonic() - start_time
            print(f"steelyard: {label} {completed}/{total} ({elapsed:.0f} s)", file=sys.stderr, flush=True)

    return use_listener(_listener.get() or (print_report if verbose else throttle_listener(print_report)))


def throttle_listener(listener: ProgressListener) -> ProgressListener:
    """Return a listener that forwards at most one report in ten seconds, and none in the first ten."""
    last_time = time.monotonic()

    def forward_report(label: str, completed: int, total: int) -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= _THROTTLE_SECONDS:
            last_time = time.monotonic()
            listener(label, completed, total)

    return forward_report


def prefix_label(label: str) -> AbstractContextManager[object]:
    """Prefix `label` to the progress reports inside a `with` block."""
    return _label_prefix.set(f"{_label_prefix.get()}{label}: ")


def report_progress(label: str, completed: int, total: int) -> None:
    """Report that `completed` of the `total` steps of the task `label` have finished."""
    if listener := _listener.get():
        listener(_label_prefix.get() + label, completed, total)
