"""The description of the hardware and software, and the timing of calls and commands."""

import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import joblib
import psutil

from steelyard import build_info

THREADS = joblib.cpu_count()
"""The thread count of each peer."""
COMMAND = [sys.executable, "-c", "import sys; from steelyard.cli.main import main; sys.exit(main())"]

_LIBRARIES = {
    *("boost-histogram", "catboost", "densratio", "fast-histogram", "hep-ml", "lightgbm", "numba", "numexpr", "numpy"),
    *("onnxruntime", "scikit-learn", "scipy", "skada", "statsmodels", "xgboost", "xgboost-cpu"),
}


@cache
def describe_machine() -> dict[str, str]:
    info = build_info()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name.lower().replace("_", "-") in _LIBRARIES}
    return {
        "hardware": f"{model[1] if model else platform.machine()}, {info.instruction_set}, threads: {THREADS}",
        "software": ", ".join(
            [platform.system(), info.compiler, f"Python {platform.python_version()}", *sorted(versions, key=str.lower)]
        ),
    }


def measure_best_time(call: Callable[[], object], rounds: int) -> tuple[object, float]:
    """Return the call's result and seconds: of one cold call if `rounds` is 1, else the minimum after a warm-up."""
    times = []
    for _ in range(rounds + (rounds > 1)):
        result = None  # frees the previous result outside the timed part
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, min(times[-rounds:])


def run_command(*arguments: object, env: dict[str, str] | None = None) -> tuple[str, float, int]:
    """Run `steelyard` as a new process. Return its log, seconds and peak resident bytes, with workers."""
    start, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=log, env=env) as run,
    ):
        while run.poll() is None:
            with suppress(psutil.Error):  # a worker may end while it is being read
                peak = max(peak, sum(process.memory_info().rss for process in (run, *run.children(recursive=True))))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        log.seek(0)
        text = log.read()
    assert run.returncode == 0, text
    return text, seconds, peak
