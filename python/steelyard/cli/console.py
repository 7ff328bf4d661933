"""Console output: results on stdout, and messages and progress on stderr."""

import logging
import re
import sys
import warnings
from contextlib import ExitStack
from typing import TextIO

from steelyard._support.progress import ProgressListener, throttle_listener, use_listener
from steelyard._support.redaction import redact_urls

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_result(text: str) -> None:
    _print_escaped(text, sys.stdout)


def print_message(text: str) -> None:
    _print_escaped(redact_urls(text), sys.stderr)


def _print_escaped(text: str, stream: TextIO) -> None:
    """Print `text` with control characters, and those that `stream` cannot encode, as escape sequences.

    Names come from users' files. They must not control the terminal, or abort a run whose log is in ASCII.
    """
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def configure_logging(stack: ExitStack) -> None:
    """Print the library's log messages, warnings and progress until `stack` closes.

    Progress is a bar on a terminal, and otherwise an occasional line.
    """
    logger, handler = logging.getLogger("steelyard"), _MessageHandler()
    stack.callback(logger.setLevel, logger.level)
    stack.callback(logger.removeHandler, handler)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)

    stack.enter_context(warnings.catch_warnings())
    warnings.showwarning = lambda message, *_, **__: print_message(f"warning: {message}")

    if sys.stderr.isatty():
        listener = _start_progress_bar(stack)
    else:
        listener = throttle_listener(lambda *progress: print_message(_format_progress(*progress)))
    stack.enter_context(use_listener(listener))


def _start_progress_bar(stack: ExitStack) -> ProgressListener:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # prints results above the bar, unless they go to a file
    )
    task = stack.enter_context(display).add_task("Starting", total=None)

    def update_bar(label: str, completed: int, total: int) -> None:
        description = _format_progress(label, completed, total)
        # A task that reaches its total stops its clock, although another step follows.
        display.update(task, description=description, completed=completed if total else 0, total=total + 1e-6)

    return update_bar


def _format_progress(label: str, completed: int, total: int) -> str:
    if total:
        return f"{label} {completed:,} of {total:,}"
    return f"{label} {completed:,}" if completed else label
