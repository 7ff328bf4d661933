"""The keys of report.json and of `ClosureReport.to_dict`.

They are written out here so that renaming an attribute cannot change a file. After renaming one, keep its key and
map it: `map_keys_to_attributes("name share", share="fraction")`.
"""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from steelyard._support.records import map_keys_to_attributes
from steelyard.diagnostics.checks.condition import Condition
from steelyard.diagnostics.checks.conditional import SliceClosure, Spectrum
from steelyard.diagnostics.checks.contingency import ContingencyTable
from steelyard.diagnostics.checks.differences import Concentration, Difference
from steelyard.diagnostics.checks.drivers import Driver
from steelyard.diagnostics.checks.event_weights import EventWeightSummary
from steelyard.diagnostics.checks.joint import Auc, Correlation
from steelyard.diagnostics.checks.overlap import UncoveredRegion
from steelyard.diagnostics.checks.variables import Comparison, FeatureClosure
from steelyard.diagnostics.checks.variations import ChangeClosure, VariationEffect
from steelyard.diagnostics.checks.weights import ScanPoint, WeightSummary
from steelyard.diagnostics.checks.yields import Yield, Yields
from steelyard.diagnostics.measurements import Finding, FitDiagnostics
from steelyard.model.metadata import Balance, ClippingStats, NoiseEstimate
from steelyard.stats.binned import Histogram

REPORT_KEYS = map_keys_to_attributes(
    "verdict findings ess features drivers differences_before differences leading_pair auc_before auc "
    "correlation_before correlation slices sliced spectra weights yields uncovered regions joint_region "
    "reweighted basis exact_target fit n_replicas max_ks max_auc labels units ratio_panel record "
    "graded_findings event_weights variations"
)
RECORD_KEYS: Mapping[type, Mapping[str, str]] = {
    FeatureClosure: map_keys_to_attributes(
        "name role before stage1 after histograms is_date band deployed p_value only_in"
    ),
    Comparison: map_keys_to_attributes(
        "chi2 ndf p_value ks ks_p_value least_p_value size design_effect wasserstein mean_difference variance_ratio",
        least_p_value="min_p_value",
    ),
    Histogram: map_keys_to_attributes("name edges categories sums squares"),
    Driver: map_keys_to_attributes("name share"),
    Difference: map_keys_to_attributes("conditions target source p_value reweighted squared_weights concentration"),
    Condition: map_keys_to_attributes("name low high categories is_date"),
    Concentration: map_keys_to_attributes(
        "condition share share_elsewhere", share="fraction", share_elsewhere="fraction_elsewhere"
    ),
    ContingencyTable: map_keys_to_attributes("names ticks shares variances", shares="fractions"),
    Auc: map_keys_to_attributes("value error p_value"),
    Correlation: map_keys_to_attributes("names source target error n_pairs"),
    SliceClosure: map_keys_to_attributes("z slice x ks_before ks p_value"),
    Spectrum: map_keys_to_attributes("z slices change error rms ks chi2 ndf p_value drift"),
    WeightSummary: map_keys_to_attributes(
        "n_source n_target ess_before ess ess_target ess_rows ess_target_rows error_dof mean_ratio "
        "negative_share largest_share top_percent_share tail_index tail_index_error cap histogram scan"
    ),
    ScanPoint: map_keys_to_attributes("temperature max_ratio ess ks"),
    EventWeightSummary: map_keys_to_attributes(
        "combination event_count keeps_yield yield_ratio yield_ratio_error ess_before ess reference features"
    ),
    VariationEffect: map_keys_to_attributes(
        "name rms_change source_yield_change target_yield_change rms_change_by_variable profiles required_change "
        "closure"
    ),
    ChangeClosure: map_keys_to_attributes("residual noise p_value"),
    Yields: map_keys_to_attributes("source target fit_error"),
    Yield: map_keys_to_attributes("name n_rows before before_error after after_error datasets"),
    UncoveredRegion: map_keys_to_attributes("name low high categories is_date share cancelled significant"),
    FitDiagnostics: map_keys_to_attributes(
        "kind judged_as normalize outside far_outside noise balance", judged_as="tested_kind"
    ),
    NoiseEstimate: map_keys_to_attributes("variance error"),
    Balance: map_keys_to_attributes("terms columns left size_before size_after is_exact"),
    Finding: map_keys_to_attributes("level text"),
    ClippingStats: map_keys_to_attributes("max_ratio n_clipped removed removed_share"),
}


def convert_record(record: Any, attribute_by_key: Mapping[str, str]) -> dict[str, Any]:
    """Convert a record's attributes to JSON values under their keys. NaN and infinity become None."""
    return {key: _convert_value(getattr(record, attribute)) for key, attribute in attribute_by_key.items()}


def _convert_value(value: Any) -> Any:
    if is_dataclass(value):
        return convert_record(value, RECORD_KEYS[type(value)])
    if isinstance(value, Mapping):
        return {str(key): _convert_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _convert_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_convert_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
