"""Run the benchmarks, print steelyard beside its fastest peer, and update docs/benchmarks.md.

Results are kept in bench/results, so running some files or tests leaves the others' results in place.
The exit status is non-zero if a benchmark fails, or misses a goal that the last commit's results meet.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rich.console import Console
from rich.markdown import Markdown

from bench.results import find_lost_goals, format_markdown, parse_topic, read_topic

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "benchmarks.md"
START, END = "<!-- results: start -->", "<!-- results: end -->"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="benchmark files (default: all)")
    parser.add_argument("-k", metavar="EXPRESSION", default="", help="run only the tests that match, as in pytest")
    parser.add_argument("--long", action="store_true", help="also run those that take minutes")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink every input by this factor, and store nothing")
    parser.add_argument("--no-run", action="store_true", help="only print and write the stored results")
    options = parser.parse_args()
    all_files = sorted((ROOT / "bench").glob("test_*.py"))
    files = [file.resolve() for file in options.files] or all_files

    with tempfile.TemporaryDirectory() as scratch:
        directory = RESULTS if options.scale == 1 else Path(scratch)
        status = 0 if options.no_run else run_benchmarks(files, directory, options)
        Console(width=None if sys.stdout.isatty() else 170).print(
            Markdown(format_tables(files, directory, details=True))
        )
    if options.scale == 1:
        before, rest = PAGE.read_text(encoding="utf-8").split(START)
        results = format_tables(all_files, RESULTS, details=False)
        PAGE.write_text(f"{before}{START}\n{results}\n{END}{rest.split(END)[1]}", encoding="utf-8")
        for description in list_regressions(files):
            print(f"Goal lost since the last commit: {description}", file=sys.stderr)
            status = 1
    return status


def list_regressions(files: list[Path]) -> list[str]:
    """Compare with the committed results, so that a lost goal fails every run until it is met or committed."""
    regressions = []
    for file in files:
        path = RESULTS / f"{file.stem}.json"
        command = ["git", "show", f"HEAD:{path.relative_to(ROOT).as_posix()}"]
        committed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if committed.returncode == 0 and path.exists():  # a new benchmark has no committed results
            regressions += find_lost_goals(parse_topic(path.stem, committed.stdout), read_topic(path))
    return regressions


def run_benchmarks(files: list[Path], directory: Path, options: argparse.Namespace) -> int:
    """Run each file in a separate process, so that its thread pools and memory do not slow the next."""
    flags = ["-q", "-k", options.k, f"--results={directory}", f"--scale={options.scale}", *["--long"] * options.long]
    codes = {subprocess.run([sys.executable, "-m", "pytest", file, *flags], cwd=ROOT).returncode for file in files}
    return int(codes - {pytest.ExitCode.NO_TESTS_COLLECTED} != {pytest.ExitCode.OK})


def format_tables(files: list[Path], directory: Path, *, details: bool) -> str:
    stored = [directory / f"{file.stem}.json" for file in files]
    return format_markdown([read_topic(path) for path in stored if path.exists()], details=details)


if __name__ == "__main__":
    sys.exit(main())
