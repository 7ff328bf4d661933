"""Fixtures that record timings and other metrics, each with its goal."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from bench import machine
from bench.results import SMALL, Recorder

ROOT = Path(__file__).parents[1]
RELEASE_COMMITS = {"0.1.0": "ac05337", "0.2.0": "2ff85ca"}
MIN_SCALED_ROWS = 5_000  # enough rows for a benchmark to check its result


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="the directory whose stored results this run updates")
    parser.addoption("--scale", type=float, default=1.0, help="shrink every input by this factor")
    parser.addoption("--long", action="store_true", help="also run the benchmarks that are marked long")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")
    if directory := config.getoption("results"):
        config.pluginmanager.register(Recorder(directory, machine.describe_machine()))


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("runs only with --long")


@pytest.fixture(scope="session")
def scale_rows(pytestconfig):
    """A function that scales a row count by `--scale`."""
    return lambda n: min(n, max(MIN_SCALED_ROWS, round(n * pytestconfig.getoption("scale"))))


@pytest.fixture
def scale_trials(pytestconfig):
    """A function that scales a trial count by `--scale`."""
    return lambda count: min(count, max(2, round(count * pytestconfig.getoption("scale"))))


@pytest.fixture
def time_call(record_property):
    """A function that times one contender on a workload, and returns its result for the test to check.

    `contender` is "steelyard" or a peer. `min_speedup` is steelyard's goal relative to the fastest peer. Every
    contender gets the same `rounds`: see `machine.measure_best_time`.
    """

    def time_contender(work, contender, call, *, min_speedup=None, rounds=3, n_rows=None):
        result, seconds = machine.measure_best_time(call, rounds)
        record_property(
            "race", {"work": work, "n_rows": n_rows, "who": contender, "goal": min_speedup, "seconds": seconds}
        )
        return result

    return time_contender


@pytest.fixture
def compare_timings(time_call):
    """A function that times `calls`, a dict by contender, and returns their results. A small input has no goal."""

    def time_contenders(work, n_rows, calls, *, min_speedup=1, rounds=3, small_rounds=100):
        options = {"rounds": small_rounds} if n_rows == SMALL else {"min_speedup": min_speedup, "rounds": rounds}
        return [time_call(work, contender, call, n_rows=n_rows, **options) for contender, call in calls.items()]

    return time_contenders


@pytest.fixture
def record_metric(record_property):
    """A function that records a metric and the bounds of its goal. A `detail` is omitted from docs/benchmarks.md."""

    def record_value(description, value, *, min_value=None, max_value=None, detail=False):
        low, high = (None if bound is None else float(bound) for bound in (min_value, max_value))
        entry = {"what": description, "value": float(value), "at_least": low, "at_most": high, "detail": detail}
        record_property("figure", entry)

    return record_value


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of public data beside the checkout."""
    directory = ROOT.parent / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the public data in ../shared")
    return directory


@pytest.fixture(scope="session")
def make_release_env():
    """A function that returns the environment of a new process in which `steelyard` is the given release."""
    return lambda version: os.environ | {"PYTHONPATH": str(_build_release(RELEASE_COMMITS[version]))}


def _build_release(commit):
    source, site = ROOT / "build" / commit / "source", ROOT / "build" / commit / "site"
    if not site.exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps"]
        # Each gets the NumPy that it was released with: 0.1.0 cannot save or load a model with NumPy 2.5.
        subprocess.run([*install, "--target", site, source, "numpy==2.4.6"], check=True)
    return site
