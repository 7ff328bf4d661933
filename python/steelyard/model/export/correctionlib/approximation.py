"""Approximate the ratios that have no translation for a reader, by fitting tables to the model."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array, IntegerArray
from steelyard.kernels.histograms import assign_bins, compute_midpoints
from steelyard.model.export.breakpoints import find_breakpoints
from steelyard.model.export.correctionlib.distillation import CODE_COUNT, HELD_OUT_ROWS, fit_tables
from steelyard.model.export.correctionlib.forms import MAX_CELLS, Form, Translator
from steelyard.model.export.correctionlib.nodes import (
    Content,
    are_edges_distinct,
    wrap_content,
)
from steelyard.model.export.correctionlib.residuals import CodedResidual, find_residuals
from steelyard.model.export.correctionlib.sampling import RowSampler
from steelyard.model.export.correctionlib.systematics import NOMINAL, STATISTICAL_SIGNS, compute_log_ratios
from steelyard.model.export.correctionlib.table import list_bin_values
from steelyard.model.export.correctionlib.table_sum import TableSumWriter
from steelyard.model.export.plan import ExportPlan
from steelyard.model.nodes import Grid

# More rows and trees lower the error, and raise the time of an export. Trees also cost bytes, and time per event.
_NOMINAL_ROWS, _NOMINAL_TREES = 1 << 18, 4096
_SHIFT_ROWS, _SHIFT_TREES = 1 << 16, 512
_PILOT_ROWS = 1 << 15
_MAX_MODEL_CUTS = 190  # of a feature's codes; the others follow its quantiles
_FINE_TABLE_CELLS = 100_000
_FINE_BIN_RANGE = 32, 2048
_CUT_DIGITS = 12  # correctionlib parses such numbers exactly


class Approximator:
    """Fit tables to the systematics of `plan`, on rows from `sampler`, aiming at the relative error `max_error`."""

    def __init__(self, plan: ExportPlan, translator: Translator, sampler: RowSampler, max_error: float) -> None:
        self._plan = plan
        self._translator = translator
        self._features = translator.features
        self._sampler = sampler
        self._max_error = max_error
        model = plan.model
        graphs = [model.build_graph(plan.kind, variations=(None, *model.variations))]
        graphs += [translator.replica_graph] if translator.replica_graph else []
        self._breakpoints = find_breakpoints(graphs, len(self._features))

    def build_fine_tables(self, systematics: Sequence[str]) -> dict[str, Form]:
        """Return one table of each systematic, for a model with a single numeric feature, unless it is too large."""
        cuts: list[Float64Array] = [np.empty(0) for _ in self._features]
        axes = list(map(list_bin_values, self._features, cuts, strict=True))
        bin_count = int(np.clip(_FINE_TABLE_CELLS // prod(map(len, axes)), *_FINE_BIN_RANGE))
        for column, feature in enumerate(self._features):
            if not feature.is_text:
                cuts[column] = self._choose_cuts(column, bin_count, self._breakpoints[column].cuts)
                axes[column] = np.append(_compute_bin_centers(cuts[column]), [np.nan] * feature.has_missing)
        if prod(map(len, axes)) > MAX_CELLS:
            return {}
        tables = self._translator.build_tables(systematics, cuts, axes)
        return {name: Form("finely binned table", table, is_exact=False) for name, table in tables.items()}

    def distill_nominal(self) -> Form:
        codes, log_ratios = self._sample_rows(_NOMINAL_ROWS, [])
        table_sum = fit_tables(codes, log_ratios[NOMINAL], self._max_error, _NOMINAL_TREES)
        content = self.writer.build_product(1.0, self.writer.build_addition(table_sum), self._plan.spec.max_ratio)
        table_count = len(table_sum.tables)
        form_name = f"sum of {table_count:,} tables" if table_count > 1 else "distilled table"
        return Form(form_name, wrap_content(content), is_exact=False)

    def distill_shifts(self, systematics: Sequence[str]) -> dict[str, Content]:
        """Return the addition of each systematic's shift: its log ratio minus the nominal one.

        Each is fitted to a fraction of its own size, so the error of the nominal ratio cancels in their quotient.
        """
        codes, log_ratios = self._sample_rows(_SHIFT_ROWS, systematics)
        additions: dict[str, Content] = {}
        for name in systematics:
            if name == "down":  # it is the negative of up
                continue
            table_sum = fit_tables(codes, log_ratios[name] - log_ratios[NOMINAL], self._max_error, _SHIFT_TREES)
            signs = STATISTICAL_SIGNS if name == "up" else {name: 1}
            additions |= {key: self.writer.build_addition(table_sum, sign) for key, sign in signs.items()}
        return additions

    @cached_property
    def writer(self) -> TableSumWriter:
        return TableSumWriter(self._features, self._code_grids, self._residuals)

    @cached_property
    def _pilot_sample(self) -> tuple[list[Float64Array], Float64Array]:
        """The rows on which the codes are chosen, and their nominal log ratios."""
        columns = self._sampler.sample_training_rows(_PILOT_ROWS)
        return columns, compute_log_ratios(self._plan.model, self._plan.kind, columns, [])[NOMINAL]

    @cached_property
    def _code_grids(self) -> list[Grid]:
        """The code of each feature's values: a bin index, or for a category the rank of its mean log ratio."""
        columns, nominal = self._pilot_sample
        grids = []
        for column, feature in enumerate(self._features):
            model_cuts = self._breakpoints[column].cuts
            model_cuts = model_cuts[:: 1 + len(model_cuts) // (_MAX_MODEL_CUTS + 1)]
            cuts = self._choose_cuts(column, CODE_COUNT - 1 - len(model_cuts), model_cuts)
            codes = np.arange(len(cuts) + 2.0)
            if feature.n_codes:
                means = _compute_bin_means(assign_bins(columns[column], cuts), nominal, len(codes))
                codes = np.floor(np.argsort(np.argsort(means)) * min(1.0, CODE_COUNT / len(codes)))
            grids.append(Grid((column,), (cuts,), codes))
        return grids

    @cached_property
    def _residuals(self) -> list[CodedResidual]:
        """As many of the model's residuals as the writer can hold: those that explain most of the log ratio."""
        columns, nominal = self._pilot_sample
        codes = self._compute_codes(columns)
        residuals = find_residuals(self._plan.graph, list(map(_compute_code_medians, codes, columns, strict=False)))

        def compute_explained_variance(residual: CodedResidual) -> float:
            bins = residual.compute_codes(codes)
            return float(_compute_bin_means(bins, nominal, CODE_COUNT)[bins].var())

        return sorted(residuals, key=compute_explained_variance, reverse=True)[: self._translator.numeric_count - 1]

    def _compute_codes(self, columns: Sequence[Float64Array]) -> list[NDArray[np.uint8]]:
        pairs = zip(self._code_grids, columns, strict=False)
        return [grid.values.astype(np.uint8)[assign_bins(values, grid.cuts[0])] for grid, values in pairs]

    def _choose_cuts(self, column: int, bin_count: int, model_cuts: Float64Array) -> Float64Array:
        """Return `model_cuts` and the cuts of up to `bin_count` bins, or else those between a feature's categories."""
        if code_count := self._features[column].n_codes:
            return np.arange(0.5, code_count - 1, dtype=np.float64)
        midpoints = compute_midpoints(self._sampler.list_quantiles(column, bin_count))
        cuts = np.union1d([float(f"{cut:.{_CUT_DIGITS}g}") for cut in midpoints], model_cuts)
        return cuts[are_edges_distinct(cuts)]

    def _sample_rows(
        self, row_count: int, systematics: Sequence[str]
    ) -> tuple[NDArray[np.uint8], dict[str, Float64Array]]:
        """Return the codes and the log ratios of `row_count` training rows, followed by the held-out rows."""
        samples = self._sampler.sample_training_rows(row_count), self._sampler.sample_rows(HELD_OUT_ROWS)
        columns = list(map(np.concatenate, zip(*samples, strict=True)))
        codes = self._compute_codes(columns)
        codes += [residual.compute_codes(codes) for residual in self._residuals]
        return np.array(codes).T, compute_log_ratios(self._plan.model, self._plan.kind, columns, systematics)


def _compute_bin_means(bins: IntegerArray, values: Float64Array, bin_count: int) -> Float64Array:
    return np.bincount(bins, values, bin_count) / np.bincount(bins, minlength=bin_count).clip(1)


def _compute_code_medians(codes: NDArray[np.uint8], values: Float64Array) -> Float64Array:
    """Return the median of the `values` with each code. A code that has none gets a value of an adjacent code."""
    counts = np.bincount(codes, minlength=CODE_COUNT)
    ranks = (np.cumsum(counts) - (counts + 1) // 2).clip(max=len(values) - 1)
    return values[np.lexsort((values, codes))[ranks]]


def _compute_bin_centers(cuts: Float64Array) -> Float64Array:
    """Return the center of each bin. An outer bin counts as being as wide as its neighbor, or else 1."""
    if not len(cuts):
        return np.zeros(1)
    widths = np.diff(cuts) if len(cuts) > 1 else np.ones(1)
    return np.r_[cuts[0] - widths[0] / 2, cuts[:-1] / 2 + cuts[1:] / 2, cuts[-1] + widths[-1] / 2]
