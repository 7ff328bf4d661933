"""A warning for a Dask cluster that has no worker, on which any computation waits without a timeout."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_POLL_SECONDS = 1.0


@contextmanager
def warn_without_workers(client: Any) -> Iterator[None]:
    """Log a warning each time that the cluster of `client` runs out of workers while the block waits for it.

    This is not an error, since a batch system may start new workers later. With `client=None` it does nothing.
    """
    finished = threading.Event()
    if client is not None:
        threading.Thread(target=_poll_workers, args=(client, finished), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _poll_workers(client: Any, finished: threading.Event) -> None:
    had_workers = True
    with suppress(Exception):  # the waiting thread raises its own error if the connection is lost
        while not finished.wait(_POLL_SECONDS):
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                message = "The Dask cluster at %s has no worker. Waiting for a worker to join; Ctrl-C stops."
                logging.getLogger("steelyard").warning(message, client.scheduler.address)
            had_workers = has_workers
