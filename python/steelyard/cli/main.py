"""The entry point, which runs one command and converts any error to a short message and an exit status."""

import errno
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from steelyard.cli.console import configure_logging, print_message
from steelyard.cli.parser import parse_arguments
from steelyard.exceptions import Option, OptionError

EXIT_SUCCESS = 0
EXIT_FAILURE = 1  # for a reason other than the input, such as a full disk
EXIT_BAD_INPUT = 2
EXIT_FAILED_VERDICT = 3
EXIT_INTERRUPTED = 130

_REQUIREMENT_BY_MODULE = {
    "aiohttp": "steelyard[remote]",
    "awkward": "steelyard[root]",
    "correctionlib": "steelyard[correctionlib]",
    "dask": "steelyard[dask]",
    "distributed": "steelyard[dask]",
    "fsspec": "steelyard[remote]",
    "lightgbm": "lightgbm",
    "onnx": "steelyard[onnx]",
    "onnxruntime": "steelyard[onnx]",
    "uproot": "steelyard[root]",
    "xgboost": "xgboost",
}
_BAD_PATH_ERRNOS = (
    errno.EACCES,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EROFS,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `steelyard` with the arguments `argv`, and return its exit status."""
    try:
        flags = parse_arguments(argv)
    except SystemExit as request:
        return int(request.code or EXIT_SUCCESS)
    execute_command = flags.pop("execute_command")
    is_debug = flags.pop("debug", False)
    is_strict = flags.pop("strict", False)
    try:
        with ExitStack() as stack:
            _handle_termination_signals(stack)
            if "n_jobs" in flags:
                _limit_arrow_threads(stack, flags["n_jobs"])
            configure_logging(stack)
            if "set" in flags:
                from steelyard.cards.card_text import parse_assignment  # YAML is slow to import

                flags["set"] = dict(map(parse_assignment, flags["set"]))
            reports = execute_command(**flags)
    except (Exception, KeyboardInterrupt) as error:
        if is_debug:
            raise
        status, message = _describe_error(error)
        print_message(f"steelyard: error: {_limit_to_two_lines(message)}")
        return status
    return EXIT_FAILED_VERDICT if is_strict and any(report.verdict == "fail" for report in reports) else EXIT_SUCCESS


def _describe_error(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for `error`."""
    match error:
        case KeyboardInterrupt():
            return EXIT_INTERRUPTED, "interrupted"
        case ModuleNotFoundError(name=name) if name in _REQUIREMENT_BY_MODULE:
            return EXIT_BAD_INPUT, f"this needs {name}: pip install '{_REQUIREMENT_BY_MODULE[name]}'"
        case OptionError():
            return EXIT_BAD_INPUT, error.format_message(_format_flag)
        case ValueError() | TypeError():
            return EXIT_BAD_INPUT, str(error)
        case OSError():
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            return EXIT_BAD_INPUT if error.errno in _BAD_PATH_ERRNOS else EXIT_FAILURE, message
    message = " ".join(str(error).split())
    return EXIT_FAILURE, f"{type(error).__name__}: {message}\nRun again with --debug for the traceback"


def _format_flag(option: Option) -> str:
    flag = "--" + option.name.removeprefix("csv.").replace("_", "-")
    match option.name, option.value:
        case "dtype", "float32":
            return "--float32"
        case "text", "codes":
            return "--text-codes"
        case _, None | True:
            return flag
    return f"{flag} {shlex.quote(str(option.value))}"


def _limit_to_two_lines(message: str) -> str:
    """Keep a cause and a remedy on two lines. Join a longer message into one, since its cause may be on any line."""
    lines = [line.strip() for line in message.strip().splitlines()]
    return "\n  ".join(lines) if len(lines) <= 2 and "\n " not in message else " ".join(lines)[:1000]


def _limit_arrow_threads(stack: ExitStack, n_jobs: int) -> None:
    """Limit the thread pool on which Arrow decodes files to `n_jobs`, until `stack` closes."""
    import pyarrow as pa

    from steelyard._support.runtime import get_thread_count

    stack.callback(pa.set_cpu_count, pa.cpu_count())
    pa.set_cpu_count(get_thread_count(n_jobs))


def _handle_termination_signals(stack: ExitStack) -> None:
    """Raise `SystemExit` on SIGTERM and SIGHUP until `stack` closes, so that partial files are removed.

    Batch systems send SIGTERM, and a closed terminal SIGHUP. A signal that is ignored, as under nohup, stays ignored.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number and signal.getsignal(number) == signal.SIG_DFL:
            stack.callback(signal.signal, number, signal.SIG_DFL)
            signal.signal(number, lambda received, _: sys.exit(128 + received))
