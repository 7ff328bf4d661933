"""Translate ratios of a model into the simplest form that holds them: a table, a formula or a network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from steelyard.data.schema import Feature, Schema
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import find_breakpoints
from steelyard.model.export.correctionlib.formulas import VARIABLE_NAMES, FormulaWriter, can_write_formula, format_sum
from steelyard.model.export.correctionlib.network import NetworkWriter
from steelyard.model.export.correctionlib.nodes import (
    MIN_LOG_RATIO,
    SYSTEMATIC_INPUT,
    ContentBuilder,
    are_edges_distinct,
    format_number,
    wrap_content,
)
from steelyard.model.export.correctionlib.systematics import (
    NOMINAL,
    STATISTICAL_SIGNS,
    compute_log_ratios,
    compute_replica_log_scales,
    compute_variation_log_scale,
)
from steelyard.model.export.correctionlib.table import build_table, list_bin_values
from steelyard.model.export.plan import ExportPlan
from steelyard.model.graph import ForestSum, Graph, OutputSelector
from steelyard.model.nodes import Grid, ObliviousForest
from steelyard.model.variations import Lookup

type Version = tuple[int, int]

OLDEST_VERSION = (2, 2)
NETWORK_VERSION = (2, 9)
MAX_CELLS = 2_000_000  # of a table: 40 MB of JSON
_INDEXED_VARIABLES_VERSION = (2, 8)  # its formulas have x[i], and so any number of variables
_SMALL_TABLE_CELLS = 50_000  # up to this size a table is preferred, even if a formula would be much shorter


@dataclass(frozen=True)
class Form:
    """A ratio as correctionlib's nodes, with the oldest version that reads them."""

    name: str
    build_content: ContentBuilder
    is_exact: bool = True
    version: Version = OLDEST_VERSION


class Translator:
    """Translate the systematics of `plan` for correctionlib `reader_version`, without fitting anything."""

    def __init__(self, plan: ExportPlan, reader_version: Version) -> None:
        self._plan = plan
        self._reader_version = reader_version
        self.breakpoints = find_breakpoints([plan.graph], len(plan.features))
        self.features = [
            replace(feature, has_missing=False, has_infinite=False) if points.must_be_finite else feature
            for feature, points in zip(map(_avoid_reserved_name, plan.features), self.breakpoints, strict=True)
        ]
        self.numeric_count = sum(not feature.is_text for feature in self.features)
        self.replica_graph = plan.model.build_graph(plan.kind, replicas=True) if plan.model.n_replicas else None
        self.has_histogram_replicas = self.replica_graph is not None and self._are_histograms(self.replica_graph)

    def translate_systematics(self) -> dict[str, Form]:
        """Return the form of each systematic that has one. The others have one only if the nominal form is exact."""
        plan, model = self._plan, self._plan.model
        forms = self._translate_graphs([NOMINAL], [plan.graph], self._format_nominal)
        if not forms:
            return {NOMINAL: self._translate_to_network()} if self._reader_version >= NETWORK_VERSION else {}
        if self.replica_graph:
            format_ratios = self._format_statistical if self.has_histogram_replicas else None
            forms |= self._translate_graphs(list(STATISTICAL_SIGNS), [plan.graph, self.replica_graph], format_ratios)
        for name in model.variations:
            graph = model.select_variation(name).build_graph(plan.kind)
            forms |= self._translate_graphs([name], [graph], partial(self._format_variation, name))
        return forms

    def build_tables(
        self, systematics: Sequence[str], cuts: Sequence[Float64Array], axes: Sequence[Float64Array]
    ) -> dict[str, ContentBuilder]:
        """Return a table of each systematic, whose cells are its values on the Cartesian product of `axes`."""
        model = self._plan.model
        # The values are already encoded, so the model must not round them again.
        schema = Schema(tuple(replace(feature, rounding=None) for feature in model.schema.features))
        shape = tuple(map(len, axes))
        columns = [np.broadcast_to(axis, shape).flatten() for axis in np.ix_(*axes)]  # meshgrid is limited to 32 axes
        columns += [np.zeros_like(columns[0])] * (len(schema.features) - len(columns))
        log_ratios = compute_log_ratios(replace(model, schema=schema), self._plan.kind, columns, systematics)
        ratios = {name: np.exp(log_ratios[name]) * (log_ratios[name] > MIN_LOG_RATIO) for name in systematics}
        return {name: wrap_content(build_table(self.features, cuts, x.reshape(shape))) for name, x in ratios.items()}

    def _translate_graphs(
        self,
        systematics: Sequence[str],
        graphs: Sequence[Graph],
        format_log_ratios: Callable[[Sequence[FormulaWriter]], list[str]] | None,
    ) -> dict[str, Form]:
        """Return the exact forms of `systematics`, which are functions of `graphs`, or else an empty dict.

        `format_log_ratios` returns their expressions, given a writer for each graph. If None, only a table is tried.
        """
        features = self.features
        breakpoints = find_breakpoints(graphs, len(features))
        cuts = [points.cuts for points in breakpoints]
        axes = list(map(list_bin_values, features, cuts, strict=True))
        can_tabulate = self._are_binned(graphs) and all(are_edges_distinct(edges).all() for edges in cuts)
        cell_count = prod(map(len, axes)) if can_tabulate else np.inf
        grid_sizes = [node.operation.values.size for node in graphs[0].nodes if isinstance(node.operation, Grid)]
        max_grid_size = max(grid_sizes, default=0)

        version = _INDEXED_VARIABLES_VERSION if self.numeric_count > len(VARIABLE_NAMES) else OLDEST_VERSION
        is_large = cell_count > max(_SMALL_TABLE_CELLS, 4 * max_grid_size)
        is_readable = version <= self._reader_version
        if is_large and is_readable and format_log_ratios and can_write_formula(graphs[-1], features):
            writers = [FormulaWriter(graph, features) for graph in graphs]
            return {
                name: Form("formula", writers[0].build_content(f"exp({log_ratio})"), version=version)
                for name, log_ratio in zip(systematics, format_log_ratios(writers), strict=True)
            }
        if cell_count <= MAX_CELLS:
            return {name: Form("table", table) for name, table in self.build_tables(systematics, cuts, axes).items()}
        if max_grid_size > MAX_CELLS:
            raise ValueError(
                f"this model has {max_grid_size:,} cells, and a correctionlib table may have {MAX_CELLS:,}"
            )
        return {}

    def _translate_to_network(self) -> Form:
        writer = NetworkWriter(self._plan.graph, self.features)
        [log_ratio] = self._format_nominal([writer])
        return Form("network", writer.build_content(f"exp({log_ratio})"), is_exact=False, version=NETWORK_VERSION)

    def _format_nominal(self, writers: Sequence[FormulaWriter]) -> list[str]:
        return writers[0].format_log_ratios(self._plan.spec)

    def _format_variation(self, name: str, writers: Sequence[FormulaWriter]) -> list[str]:
        model, kind = self._plan.model, self._plan.kind
        [log_ratio] = writers[0].format_log_ratios(model.select_variation(name).get_ratio_spec(kind))
        return [f"{log_ratio}+{format_number(compute_variation_log_scale(model, kind, name))}"]

    def _format_statistical(self, writers: Sequence[FormulaWriter]) -> list[str]:
        """Return the expressions of up and down, as `compute_log_ratios` defines them."""
        [nominal], log_ratios = (writer.format_log_ratios(self._plan.spec) for writer in writers)
        replicas = zip(log_ratios, compute_replica_log_scales(self._plan.model, self._plan.kind), strict=True)
        squares = format_sum(f"pow({value}+{format_number(scale)}-{nominal},2)" for value, scale in replicas)
        rms = f"sqrt({squares}/{max(1, len(log_ratios) - 1)})"
        return [f"{nominal}+{rms}", f"{nominal}-{rms}"]

    def _are_binned(self, graphs: Sequence[Graph]) -> bool:
        pairs = zip(self.features, find_breakpoints(graphs, len(self.features)), strict=True)
        return all(feature.is_text or points.is_binned for feature, points in pairs)

    def _are_histograms(self, replicas: Graph) -> bool:
        """Return whether the replicas differ only in the values of histogram bins, so that a formula can hold them."""
        operations = [node.operation for node in replicas.nodes]
        if self._plan.model.uncertainty is None:  # the replicas are refits
            has_trees = any(isinstance(op, ForestSum | ObliviousForest) for op in operations)
            return self._are_binned([self._plan.graph, replicas]) and not has_trees
        selectors = [node for node in replicas.nodes if isinstance(node.operation, OutputSelector)]
        return {type(operations[node.inputs[0]]) for node in selectors} == {Lookup}


def _avoid_reserved_name(feature: Feature) -> Feature:
    return replace(feature, name=f"({feature.name})") if feature.name == SYSTEMATIC_INPUT else feature
