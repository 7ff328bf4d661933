"""Computation of a `sum_of_weights` that names a column, a branch of another tree or a histogram."""

import math
import re
from typing import TYPE_CHECKING

import numpy as np

from steelyard.data.columns import to_numeric_column
from steelyard.data.expressions import Expression
from steelyard.data.jagged import Jagged
from steelyard.data.names import inline_definitions, list_factors
from steelyard.data.sample import read_weight
from steelyard.data.table import Table
from steelyard.io.base import add_path_to_errors
from steelyard.io.locations import FileInfo
from steelyard.io.selection import map_ordered

if TYPE_CHECKING:
    from steelyard.io.dataset import Dataset

_MIN_RUN_LENGTH = 20  # mean length of a run of equal values above which a column may hold each job's total


def compute_sum_of_weights(dataset: Dataset, text: str) -> float:
    """Return the sum over all files, before any cut, of "Tree/branch", a histogram, or a column or an expression."""
    first = dataset.readers[0]
    tree, _, branch = text.rpartition("/")
    uncut = dataset.replace_options(weight=text, cut=None, objects=None, scale=1, sum_of_weights=None, subtract=False)
    try:
        if histogram := _match_histogram(dataset, text):
            return math.fsum(_sum_histogram(info, *histogram) for info in dataset.file_infos)
        if tree in first.trees or (first.trees and tree.isidentifier() and tree not in dataset.names):
            for file in dataset.readers:
                if tree not in file.trees:
                    raise ValueError(f"{file.path} has no tree {tree!r}; it has: {', '.join(file.trees) or 'none'}")
            return _sum_weights(
                uncut.replace_options(tree=tree, weight=branch, define=None, friend_files=None), may_hold_totals=False
            )
        factors = list_factors(inline_definitions(dataset.weight or "1", dataset.define), with_divisors=False)
        is_in_weight = inline_definitions(text, dataset.define) in factors or text == dataset.weight
        return _sum_weights(uncut, may_hold_totals=text in dataset.names and not is_in_weight)
    except (TypeError, ValueError) as error:
        may_mean_tree = len(first.trees) > 1 and not tree and "\n" not in str(error)
        hint = "\nWrite a branch of another tree as Runs/genEventSumw" if may_mean_tree else ""
        raise ValueError(f"sum_of_weights is {text!r}, but {error}{hint}") from error


def _sum_weights(dataset: Dataset, *, may_hold_totals: bool) -> float:
    """Return the sum of the dataset's weight. With `may_hold_totals`, reject one that is constant over long runs."""
    sums, run_values = [], []
    row_count = 0
    previous = np.nan
    for batch in map_ordered(dataset.select_columns([]).decode_batches(dataset.files), 1):
        with add_path_to_errors(batch.path):
            table = Table(batch.rows, "input", batch.row_numbers)
            values = read_weight(table, dataset.weight, "the summand")
        sums.append(values.sum(dtype=np.float64))
        if may_hold_totals and len(values):
            row_count += len(values)
            is_run_start = np.diff(values, prepend=previous if batch.first_entry else np.nan) != 0
            run_values.append(values[is_run_start])
            previous = values[-1]
    runs = np.concatenate([[], *run_values])
    # Either each file has one run, or the runs are long.
    is_repeated = row_count > len(runs) == len(dataset.file_infos) or row_count > _MIN_RUN_LENGTH * len(runs) > 0
    if is_repeated and runs.min() > 0 and (runs != 1).any():
        raise ValueError(
            f"that column repeats one value, such as {runs[0]:.10g}, from row to row, so it may hold a total already\n"
            f"If it does, give sum_of_weights={runs.sum():.10g}; if it is each row's weight, give "
            f"sum_of_weights='1 * {dataset.weight}'"
        )
    return math.fsum(sums)


def _match_histogram(dataset: Dataset, text: str) -> tuple[str, str] | None:
    """Return the histogram that `text` reads, and `text` with that name replaced by `bins`."""
    match = re.fullmatch(r"(?:sum\()?(.+?)(?:\)|\[-?\d+\])?", text)
    if match is None or match[1] not in dataset.readers[0].histograms or match[1] in dataset.names:
        return None
    return match[1], f"{text[: match.start(1)]}bins{text[match.end(1) :]}"


def _sum_histogram(info: FileInfo, name: str, formula: str) -> float:
    """Return the integral, or the `formula` of the bins. Several filled bins of width 1 may be separate counters."""
    from steelyard.io.root import read_histogram  # it needs steelyard[root]

    histogram = read_histogram(info, name)
    contents = histogram.values().ravel()
    if formula != "bins":
        bins = Jagged(np.array([len(contents)]), contents)
        return float(to_numeric_column(Expression(formula).compute_values(lambda _: bins, 1), formula)[0])
    axis = histogram.axes[0]
    if np.count_nonzero(contents) > 1 and (axis.labels() or (axis.widths() == 1).all()):
        raise ValueError(
            f"{info.path} has several filled bins there, which may be a distribution or separate counters\n"
            f"Give 'sum({name})' to add them, or '{name}[0]' for the first"
        )
    return float(histogram.values(flow=True).sum(dtype=np.float64))
