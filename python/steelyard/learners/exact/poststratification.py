"""Post-stratification: in each cell, the ratio is the target's fraction over the source's."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from steelyard.data.columns import CategoricalColumn
from steelyard.data.counts import compute_value_codes, describe_value
from steelyard.data.schema import Feature
from steelyard.data.targets import GroupedSample, Totals
from steelyard.kernels.arrays import Float64Array, FloatArray
from steelyard.learners.coarsening import MIN_OCCUPANCY, find_coarse_columns, is_discrete, repeat_by_count
from steelyard.learners.exact.axes import ZERO_RATIO_LOG, build_totals_axis
from steelyard.learners.exact.solution import ExactSolution, format_list, format_percent
from steelyard.learners.groups import subsample_for_ties
from steelyard.learners.histogram import MAX_CELLS
from steelyard.model.nodes import Grid, Sum

_CANCELLATION_TOLERANCE = 1e-9  # of a cell's sum of |weight|: a net weight this small is rounding


_MAX_TERMS_PER_ROW = 100  # observations of a grouped row that count as degrees of freedom; more change no quantile

# These distinguish a table of counts from a small weighted sample.
_MIN_ROWS_PER_CELL = 3  # of the source; with fewer, a smooth ratio is more accurate than counting
_MAX_EXTRA_COLUMNS = 8  # besides the features; a table with more is not worth reading to find out


class PostStratification:
    """The source's rows and the target's counts on one grid."""

    def __init__(
        self, features: Sequence[Feature], columns: Sequence[FloatArray], weight: FloatArray, target: Totals
    ) -> None:
        self._columns, self._weight, self._target = columns, weight, target
        self.axes = [build_totals_axis(feature, x, target) for feature, x in zip(features, columns, strict=True)]
        self._shape = tuple(axis.size for axis in self.axes)
        cell_count = prod(self._shape)
        if cell_count > MAX_CELLS:
            raise ValueError(
                f"the target's columns make a grid of about 10^{np.log10(self._shape).sum():.0f} cells, and the limit "
                f"is {MAX_CELLS:,}; use fewer features, or Margins"
            )
        source_bins = [axis.find_bins(x) for axis, x in zip(self.axes, columns, strict=True)]
        self.cell = np.ravel_multi_index(source_bins, self._shape)
        """Each source row's index in the flattened grid."""
        self._source_sums = np.bincount(self.cell, weight, cell_count)
        self._absolute_sums = np.bincount(self.cell, np.abs(weight), cell_count)
        self._is_covered = self._source_sums > _CANCELLATION_TOLERANCE * self._absolute_sums

        bins = np.array([axis.bins for axis in self.axes])
        self._has_cell = bins.min(axis=0) >= 0
        self._target_cell = np.ravel_multi_index(tuple(bins.clip(0)), self._shape)
        self._is_matched = self._has_cell & self._is_covered[self._target_cell]
        """For each target row, whether the source has weight in its cell."""
        # A negative bin counts as 0, after the axes that are not features have been summed over.
        net_counts = self._sum_by_cell(target.count)
        self._is_negative = np.where(self._has_cell, net_counts[self._target_cell], target.count) < 0
        self.total = float(target.count[~self._is_negative].sum())
        self._row_fractions = target.count / self.total
        self._target_fractions = net_counts.clip(0) / self.total

    def solve_ratio(self, n_columns: int | None = None, *, n_conditioning_columns: int = 0) -> ExactSolution:
        """Return the ratio of the first `n_columns`, conditional on the first `n_conditioning_columns`."""
        is_uncovered = ~self._is_matched & ~self._is_negative & (self._row_fractions != 0)
        values = self._compute_log_ratio(n_columns)
        self._require_no_top_code()
        if n_conditioning_columns:
            marginal = self._compute_log_ratio(n_conditioning_columns)
            values = values - marginal.reshape(marginal.shape + (1,) * (values.ndim - n_conditioning_columns))
        grid = Grid(tuple(range(values.ndim)), tuple(axis.cuts for axis in self.axes[: values.ndim]), values)
        uncovered_fraction = float(self._row_fractions[is_uncovered].sum())
        return ExactSolution(
            Sum((grid,), (1.0,)), "cell counts", self._collect_findings(is_uncovered), uncovered_fraction
        )

    def compute_residuals(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        """Return each row's y minus its cell's mean, scaled up for the row's leverage.

        The only row of a cell has no residual there, so its deviation from the mean of all rows is used.
        """
        leverage = weight / np.bincount(self.cell, weight)[self.cell].clip(1e-300)
        scale = np.sqrt((1 - leverage).clip(_CANCELLATION_TOLERANCE))
        residuals = (y - self._average_by_cell(y, weight)[self.cell]) / scale
        return np.where(1 - leverage > _CANCELLATION_TOLERANCE, residuals, y - np.average(y, weights=weight))

    def _sum_by_cell(self, target_values: Float64Array) -> Float64Array:
        return np.bincount(self._target_cell, target_values * self._has_cell, prod(self._shape))

    def _average_by_cell(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        sums, totals = (np.bincount(self.cell, values, prod(self._shape)) for values in (weight * y, weight))
        return np.asarray(sums / totals.clip(1e-300))

    def _require_no_top_code(self) -> None:
        """Raise `ValueError` for a top or bottom code, which would give weight 0 to the source's rows beyond it."""
        table = self._target.table
        for axis, column in zip(self.axes, self._columns, strict=True):
            feature = axis.feature
            if axis.has_edges or feature.n_codes or isinstance(table.get_column(feature.name), CategoricalColumn):
                continue
            target_values = repeat_by_count(feature.encode_column(table), self._target.count.clip(0))
            for coarse in find_coarse_columns(subsample_for_ties(column)[:, None], target_values[:, None], [feature]):
                if any(limit.role == "target" for limit in coarse.limits):
                    raise ValueError(
                        f"{coarse.format_message(table.names)} The target may also list an open band, such as '80+'."
                    )

    def _compute_log_ratio(self, n_columns: int | None) -> Float64Array:
        """Return the log ratio over the first `n_columns`.

        Only covered cells are summed over the other columns, so a conditional ratio preserves the marginal.
        """
        covered_fractions = self._target_fractions * self._is_covered
        target, covered, source, absolute = (
            sums.reshape(*self._shape[:n_columns], -1).sum(axis=-1)
            for sums in (self._target_fractions, covered_fractions, self._source_sums, self._absolute_sums)
        )
        if not covered.any():
            raise ValueError(
                "the source has no weight in any of the target's cells, such as "
                f"{self._describe_target_row(self._row_fractions.argmax())}; it has {self._describe_source_row(0)}. "
                "Check their spelling and units"
            )
        ratio = np.divide(covered * self._source_sums.sum(), source, out=np.zeros_like(source), where=covered > 0)
        # A new row in an empty cell gets the ratio that it would have as the only row there, but at most 1.
        ratio[absolute == 0] = np.minimum(1, target[absolute == 0] * len(self.cell))
        return np.asarray(np.log(ratio, out=np.full_like(ratio, ZERO_RATIO_LOG), where=ratio > 0))

    def _collect_findings(self, is_uncovered: NDArray[np.bool_]) -> dict[str, float]:
        findings: dict[str, float] = {}
        templates = {
            "The source has no weight in cells that hold {} of the target: {}. "
            "The other cells are matched in proportion.": is_uncovered,
            "Bins with a negative count, {} of the target in all, get ratio 0: {}.": self._is_negative,
        }
        for template, is_affected in templates.items():
            if len(rows := np.flatnonzero(is_affected)):
                fractions = self._row_fractions[rows]
                cells = map(self._describe_target_row, rows[np.argsort(-np.abs(fractions), kind="stable")])
                fraction = abs(fractions.sum())
                findings[template.format(format_percent(fraction), format_list(cells, len(rows)))] = fraction
        is_listed = np.zeros(prod(self._shape), bool)
        is_listed[self._target_cell[self._has_cell]] = True
        if len(rows := np.flatnonzero(~is_listed[self.cell])):
            fraction = np.abs(self._weight[rows]).sum() / self._absolute_sums.sum()
            message = f"{format_percent(fraction)} of the source is in no cell of the target, and gets weight 0"
            findings[f"{message}, such as a row with {self._describe_source_row(rows[0])}."] = fraction
        return findings

    def _describe_target_row(self, row: int | np.integer) -> str:
        """Return a row's keys as the user wrote them."""
        keys = []
        for name in (axis.feature.name for axis in self.axes):
            edges = self._target.get_edges(name)
            value = (
                self._target.table.get_raw_values(name)[row]
                if edges is None
                else f"[{edges[0][row]:g}, {edges[1][row]:g})"
            )
            keys.append(describe_value(name, value))
        return ", ".join(keys)

    def _describe_source_row(self, row: int | np.integer) -> str:
        keys = []
        for axis, column in zip(self.axes, self._columns, strict=True):
            feature, value = axis.feature, column[row]
            is_category = feature.n_codes and not np.isnan(value)
            keys.append(describe_value(feature.name, feature.labels[int(value)] if is_category else value))
        return ", ".join(keys)


class GroupedPostStratification(PostStratification):
    """Adds the sampling error of a `GroupedSample`, and the test that detects one."""

    _target: GroupedSample

    def compute_target_terms(self, y: Float64Array, weight: Float64Array) -> Float64Array:
        """Return the independent terms that a grouped sample adds to the error of the weighted mean of `y`."""
        rows = self._is_matched
        deviations = self._average_by_cell(y, weight)[self._target_cell[rows]] - np.average(y, weights=weight)
        errors = deviations * np.sqrt(self._target.variances[rows]) / self._target.count[rows].sum()
        term_counts = self._target.observation_counts[rows].clip(1, _MAX_TERMS_PER_ROW)
        return np.repeat(errors / np.sqrt(term_counts), term_counts.astype(int))

    def resample_weights(self, weight: Float64Array) -> Float64Array:
        """Return weights with the same sum in each cell, on only as many rows as a grouped sample has there.

        This is systematic resampling: the expected multiplicities of a cell's rows add up to an integer.
        """
        variances = self._sum_by_cell(self._target.variances).clip(1e-300)
        effective_counts = np.rint(self._sum_by_cell(self._target.count) ** 2 / variances).clip(1)
        unit = (np.bincount(self.cell, weight, len(variances)) / effective_counts)[self.cell]
        expected = np.divide(weight, unit, out=np.zeros(len(weight)), where=unit > 0)
        order = np.lexsort((*self._columns, self.cell))
        multiplicity = np.empty(len(weight))
        multiplicity[order] = np.diff(np.rint(np.cumsum(expected[order])), prepend=0)
        return np.asarray(multiplicity * unit)

    def get_target_rows(self) -> tuple[list[Float64Array], Float64Array, Float64Array]:
        """Return a point in the cell of each matched target row, with its weight and its observation count."""
        rows = self._is_matched & (self._target.count > 0)
        columns = [np.r_[-np.inf, axis.cuts, np.nan][axis.bins[rows]] for axis in self.axes]
        return columns, self._target.count[rows], self._target.observation_counts[rows]

    def is_count_table(self) -> bool:
        """Return whether a target that came as rows with weights has one row a cell, and cells that the source fills.

        Its cells may be split further, by columns that are not features.
        """
        cells, row_counts = np.unique(self._target_cell[self._has_cell], return_counts=True)
        if not 1 < len(cells) <= len(self.cell) / _MIN_ROWS_PER_CELL or (row_counts.max() > 1 and not self._is_split()):
            return False
        value_counts = [len(np.unique(axis.bins)) for axis in self.axes]
        source_fraction = self._absolute_sums[cells].sum() / self._absolute_sums.sum()
        if max(source_fraction, len(cells) / prod(value_counts)) < MIN_OCCUPANCY or not self._is_matched.any():
            return False
        return all(
            axis.has_edges or 2 * count <= len(cells) or is_discrete(subsample_for_ties(column))
            for axis, column, count in zip(self.axes, self._columns, value_counts, strict=True)
        )

    def _is_split(self) -> bool:
        """Return whether all the target's columns together identify each row, in a grid that is mostly full."""
        table = self._target.table
        others = [name for name in self._target.names if all(name != axis.feature.name for axis in self.axes)]
        if not 0 < len(others) <= _MAX_EXTRA_COLUMNS:
            return False
        codes = [compute_value_codes(table, name) for name in others]
        if any(2 * (column.max() + 1) > table.n_rows for column in codes):  # an identifier, or a measurement
            return False
        codes += [compute_value_codes(table, axis.feature.name) for axis in self.axes]
        is_full = table.n_rows >= MIN_OCCUPANCY * prod(int(column.max()) + 1 for column in codes)
        return is_full and np.unique(codes, axis=1).shape[1] == table.n_rows

    def _collect_findings(self, is_uncovered: NDArray[np.bool_]) -> dict[str, float]:
        findings = super()._collect_findings(is_uncovered)
        assumption = (
            "its weights count observations" if self._target.has_integer_counts else "each row is one observation"
        )
        message = f"The target has one row a cell, so the cells are matched. For its sampling error, {assumption}"
        return findings | {f"{message}; give it as Totals if it has no such error.": 0}
