"""The result of a closure test, and its output formats."""

import json
import math
import textwrap
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from steelyard._support.atomic import atomic_path
from steelyard.diagnostics import tables
from steelyard.diagnostics.checks.variables import Comparison
from steelyard.diagnostics.formatting import format_list, format_percent
from steelyard.diagnostics.measurements import PROBLEM_LEVELS, Finding, Measurements
from steelyard.diagnostics.report_keys import RECORD_KEYS, REPORT_KEYS, convert_record
from steelyard.diagnostics.verdict import grade_variable, sort_variables

if TYPE_CHECKING:
    import pandas as pd

_TEXT_WIDTH = 100
_MAX_PRINTED_VARIABLES = 20
_COLUMN_SUFFIX_BY_STAGE = {"after": "", "before": "_before", "stage1": "_stage1", "deployed": "_deployed"}


@dataclass(frozen=True, eq=False, repr=False)
class ClosureReport(Measurements):
    """The verdict on a set of weights, with its findings and measurements. `print` it for a summary.

    `closure` and a reweighter's `report` create it. docs/report.md describes every attribute.

    Attributes
    ----------
    verdict : {"pass", "warn", "fail"}
        The level of the most severe finding.
    findings : list of str
        The reasons for the verdict, the most severe first.
    features : mapping
        The tests and histograms of each variable, by name.
    drivers : tuple
        The variables by their fraction of the shift before reweighting, the largest first.
    differences_before, differences : tuple
        The regions in which the samples differ most, before and after reweighting.
    variations : mapping
        The effect and the closure of each systematic variation, by name.
    ess : float
        Kish's effective size of the reweighted source.

    Examples
    --------
    >>> import numpy as np
    >>> import steelyard as sy
    >>> source, target = np.random.default_rng(0).normal(size=(2, 500))
    >>> report = sy.closure({"x": source}, {"x": target + 1})
    >>> report.verdict, report.drivers[0].name
    ('fail', 'x')
    """

    graded_findings: tuple[Finding, ...]
    """Each finding with its level, the most severe first."""

    @property
    def verdict(self) -> Literal["pass", "warn", "fail"]:
        """The level of the most severe finding, or "pass" if all findings are notes."""
        level = self.graded_findings[0].level
        return "pass" if level == "note" else level

    @property
    def findings(self) -> list[str]:
        """The reasons for the verdict and the suggested actions, as sentences, the most severe first."""
        return [finding.text for finding in self.graded_findings]

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to the content of report.json.

        Returns
        -------
        dict
            Every measurement as nested dicts and lists. NaN and infinity become None.
        """
        content = convert_record(self, REPORT_KEYS)
        if not self.variations:
            del content["variations"]
        return content

    def to_json(self, path: str | PathLike[str]) -> None:
        """Write the result of `to_dict` as JSON.

        Parameters
        ----------
        path : str or path-like
            The output file, which is replaced atomically.
        """
        _write_text(path, json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write the report as one HTML page that needs no other file and runs no script.

        Parameters
        ----------
        path : str or path-like
            The output file, which is replaced atomically.
        """
        from steelyard.diagnostics.html import render_page  # matplotlib is slow to import

        _write_text(path, render_page(self))

    def save_plots(self, folder: str | PathLike[str]) -> list[Path]:
        """Write the page's plots as PNG files.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.

        Returns
        -------
        list of Path
            The files that were written.
        """
        from steelyard.diagnostics.html import save_figures

        return save_figures(self, Path(folder))

    def to_frame(self, *, categories: bool = False) -> pd.DataFrame:
        """Tabulate the variables, the worst first. This requires pandas.

        Parameters
        ----------
        categories : bool, default False
            Whether each categorical variable is followed by a row per category, with its `mean_difference`.

        Returns
        -------
        pandas.DataFrame
            Indexed by variable. The columns of stages other than `after` have the stage's name as a suffix.
        """
        import pandas as pd  # not a dependency

        fraction_by_driver = {driver.name: driver.share for driver in self.drivers}
        rows: list[dict[str, Any]] = []
        for feature in sort_variables(self):
            level = grade_variable(self, feature)
            key = {"variable": feature.name, "role": feature.role}
            row = key | {
                "verdict": level if level in PROBLEM_LEVELS else "pass",
                "measure": feature.measure,
                "driver_share": fraction_by_driver.get(feature.name, math.nan),
            }
            for stage, suffix in _COLUMN_SUFFIX_BY_STAGE.items():
                if comparison := getattr(feature, stage):
                    row |= {
                        name + suffix: getattr(comparison, field) for name, field in RECORD_KEYS[Comparison].items()
                    }
            rows.append(row)
            if categories:
                before = feature.compute_category_differences("before")
                rows += [
                    key | {"category": category, "mean_difference": after, "mean_difference_before": before[category]}
                    for category, after in feature.compute_category_differences("after").items()
                ]
        return pd.DataFrame(rows).set_index("variable")

    def __repr__(self) -> str:
        findings = [_wrap_text(f"{finding.level}: {finding.text}", 6) for finding in self.graded_findings]
        variables = [str(tables.tabulate_variables(self, _MAX_PRINTED_VARIABLES))]
        if (omitted_count := len(self.features) - _MAX_PRINTED_VARIABLES) > 0:
            variables.append(f"and {omitted_count:,} more, which the page and to_frame() have")

        shift = []
        if drivers := [f"{name} {format_percent(fraction)}" for name, fraction in tables.list_drivers(self)]:
            shift.append(_wrap_text(f"Drivers of the shift: {format_list(drivers)}", 2))
        if self.differences_before:
            shift.append("Where the samples differ most:")
        shift += [_wrap_text(region.append_concentration(f"  {region}"), 4) for region in self.differences_before]

        headlines = [f"{label}: {value} {before}".rstrip() for label, value, before in tables.list_headlines(self)]
        yields = [str(tables.tabulate_yields(self))]
        variations = [str(tables.tabulate_variations(self))] if self.variations else []
        sections = [f"Verdict: {self.verdict}"], findings, variables, shift, yields, variations, headlines
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _repr_html_(self) -> str:
        from steelyard.diagnostics.html import render_summary

        return render_summary(self)


def _wrap_text(text: str, indent: int) -> str:
    return textwrap.fill(text, _TEXT_WIDTH, subsequent_indent=" " * indent)


def _write_text(path: str | PathLike[str], text: str) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
