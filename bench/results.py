"""Stored measurements: a JSON file per benchmark file, with an entry per test; and the tables made from them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SMALL = 1_000
"""The row count of the small input of every timing."""


class Recorder:
    """A pytest plugin that stores each test's measurements as it ends, and keeps those of tests that were not run."""

    def __init__(self, directory: Path, machine: dict[str, str]) -> None:
        self.directory, self.machine = directory, machine
        self.collected: dict[str, list[str]] = defaultdict(list)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        for node in report.result:
            if isinstance(node, pytest.Item):
                self.collected[node.path.stem].append(node.name)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped or (report.when != "call" and report.passed):
            return
        file, _, name = report.nodeid.partition("::")
        path = self.directory / f"{Path(file).stem}.json"
        stored = json.loads(path.read_text()) if path.exists() else {"machine": self.machine, "tests": {}}
        # Times from different machines must not be compared.
        tests = stored["tests"] if stored["machine"]["hardware"] == self.machine["hardware"] else {}
        tests[name] = {"failed": True} if report.failed else {}
        for kind, entry in report.user_properties:
            if kind == "figure" or (kind == "race" and report.passed):  # an incorrect result gets no timing
                tests[name].setdefault(kind, []).append(entry)
        lines = [f"{json.dumps(n)}: {json.dumps(tests[n])}" for n in self.collected[path.stem] if n in tests]
        self.directory.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"machine": {json.dumps(self.machine)}, "tests": {{\n' + ",\n".join(lines) + "\n}}\n")


@dataclass(frozen=True)
class Timing:
    """The stored entries of steelyard and of the fastest peer for one workload."""

    steelyard: dict
    peer: dict

    @property
    def speedup(self) -> float:
        return self.peer["seconds"] / self.steelyard["seconds"]

    @property
    def is_met(self) -> bool | None:
        return self.speedup >= self.steelyard["goal"] if self.steelyard["goal"] else None


@dataclass(frozen=True)
class Metric:
    test: str
    description: str
    value: float
    min_value: float | None
    max_value: float | None
    detail: bool

    @property
    def is_met(self) -> bool | None:
        if self.min_value is None and self.max_value is None:
            return None
        return (self.min_value is None or self.value >= self.min_value) and (
            self.max_value is None or self.value <= self.max_value
        )


@dataclass
class Topic:
    """The results of one benchmark file."""

    name: str
    machine: dict[str, str]
    timings: dict[tuple[str, int | None], Timing] = field(default_factory=dict)
    """Keyed by workload and row count."""
    metrics: list[Metric] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def find_lost_goals(baseline: Topic, current: Topic) -> list[str]:
    """Describe each goal that is met in `baseline` and missed in `current`."""
    met_before = {key for key, result in _index_results(baseline).items() if result.is_met}
    lost = [result for key, result in _index_results(current).items() if key in met_before and result.is_met is False]
    rows = [
        _format_metric_row(result) if isinstance(result, Metric) else _format_timing_row(result, current)
        for result in lost
    ]
    return [f"{current.name}: {' | '.join(filter(None, row))}" for row in rows]


def _index_results(topic: Topic) -> dict[tuple, Timing | Metric]:
    """Key the results so that they can be matched between runs.

    A metric's description may quote measured values, or name the worst case in parentheses. Its key omits those, and
    counts the earlier metrics of its test with the same text.
    """
    results: dict[tuple, Timing | Metric] = dict(topic.timings)
    occurrences: Counter[tuple[str, str]] = Counter()
    for metric in topic.metrics:
        key = metric.test, re.sub(r"\(.*?\)|[-+]?\d[\d.,e+-]*", "", metric.description)
        occurrences[key] += 1
        results[*key, occurrences[key]] = metric
    return results


def read_topic(path: Path) -> Topic:
    return parse_topic(path.stem, path.read_text())


def parse_topic(topic_name: str, text: str) -> Topic:
    stored = json.loads(text)
    topic, entries = Topic(topic_name, stored["machine"]), defaultdict(dict)
    for name, test in stored["tests"].items():
        for entry in test.get("figure", ()):
            bounds = entry["at_least"], entry["at_most"]
            topic.metrics.append(Metric(name, entry["what"], entry["value"], *bounds, entry["detail"]))
        for entry in test.get("race", ()):
            entries[entry["work"], entry["n_rows"]][entry["who"]] = entry
        if test.get("failed"):
            topic.failed.append(name)
    for key, by_contender in entries.items():
        if (steelyard_entry := by_contender.pop("steelyard", None)) and by_contender:
            topic.timings[key] = Timing(steelyard_entry, min(by_contender.values(), key=lambda entry: entry["seconds"]))
    return topic


def format_markdown(topics: list[Topic], *, details: bool) -> str:
    timings = [timing for topic in topics for timing in topic.timings.values() if timing.is_met is not None]
    parity_results = [timing.is_met for timing in timings if timing.steelyard["goal"] == 1]
    goals = [timing.is_met for timing in timings if timing.steelyard["goal"] != 1]
    goals += [metric.is_met for topic in topics for metric in topic.metrics if metric.is_met is not None]
    parts = [
        f"{sum(goals)} of {len(goals)} goals are met, "
        f"and steelyard is fastest in {sum(parity_results)} of the {len(parity_results)} other timings."
    ]
    for topic in topics:
        timing_rows = [
            _format_timing_row(timing, topic) for (_, n_rows), timing in topic.timings.items() if n_rows != SMALL
        ]
        metric_rows = [_format_metric_row(metric) for metric in topic.metrics if details or not metric.detail]
        parts += [
            f"### {_make_title(topic)}",
            _format_table(
                ["Work", "Rows", "steelyard", "Fastest peer", "Speed-up", "Goal", f"{SMALL:,} rows"], timing_rows
            ),
            _format_table(["Figure", "Value", "Goal"], metric_rows),
            "**Failed:** " + ", ".join(f"`{test}`" for test in topic.failed) if topic.failed else "",
        ]
    titles_by_machine = defaultdict(list)
    for topic in topics:
        titles_by_machine[f"{topic.machine['hardware']}. {topic.machine['software']}."].append(_make_title(topic))
    machines = [f"{', '.join(titles)}: {machine}" for machine, titles in titles_by_machine.items()]
    return "\n\n".join(filter(None, [*parts, "### Hardware and software", *machines]))


def _make_title(topic: Topic) -> str:
    return topic.name.removeprefix("test_").replace("_", " ").capitalize()


def _format_timing_row(timing: Timing, topic: Topic) -> list[str]:
    work, n_rows, goal = (timing.steelyard[key] for key in ("work", "n_rows", "goal"))
    small = topic.timings.get((work, SMALL))
    return [
        work,
        f"{n_rows:,}" if n_rows else "",
        _format_time(timing.steelyard),
        f"{timing.peer['who']}: {_format_time(timing.peer)}",
        f"{_format_number(timing.speedup)}x",
        _format_goal(f"{goal:g}x" if goal not in (None, 1) else "", timing.is_met),
        f"{_format_time(small.steelyard)} / {_format_time(small.peer)}" if small else "",
    ]


def _format_metric_row(metric: Metric) -> list[str]:
    bounds = [(sign, bound) for sign, bound in (("≥", metric.min_value), ("≤", metric.max_value)) if bound is not None]
    goal = ", ".join(f"{sign} {_format_number(bound)}" for sign, bound in bounds)
    return [metric.description, _format_number(metric.value), _format_goal(goal, metric.is_met)]


def _format_goal(text: str, is_met: bool | None) -> str:
    return f"{text} **missed**".strip() if is_met is False else text


def _format_time(entry: dict) -> str:
    seconds = entry["seconds"]
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_format_number(seconds / size)} {unit}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _format_table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    body = list(rows)
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
