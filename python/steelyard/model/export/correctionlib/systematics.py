"""The values of the input `systematic`, and the model's log ratio for each of them."""

from collections.abc import Sequence

import numpy as np

from steelyard.data.schema import to_column_list
from steelyard.kernels.arrays import Columns, Float64Array
from steelyard.model.export.correctionlib.nodes import MIN_LOG_RATIO
from steelyard.model.predict import RatioModel, evaluate_ratios, evaluate_replicas

NOMINAL = "nominal"
STATISTICAL_SIGNS = {"up": 1, "down": -1}
_MAX_BATCH_VALUES = 1 << 23  # rows times replicas, which bounds the memory


def list_systematics(model: RatioModel) -> list[str]:
    return [NOMINAL, *(STATISTICAL_SIGNS if model.n_replicas else ()), *model.variations]


def compute_log_ratios(
    model: RatioModel, kind: str, columns: Columns, systematics: Sequence[str]
) -> dict[str, Float64Array]:
    """Return the log ratio of each encoded row, for the nominal model and for each of `systematics`.

    Each includes the log of its constant over the nominal constant, since a file states only the latter.
    """
    nominal = evaluate_ratios(model, kind, columns, log=True)
    log_ratios = {NOMINAL: nominal}
    if names := [name for name in systematics if name in model.variations]:
        varied = evaluate_ratios(model, kind, columns, log=True, variations=names)
        for name, values in zip(names, varied.T, strict=True):
            log_ratios[name] = values + compute_variation_log_scale(model, kind, name)
    if STATISTICAL_SIGNS.keys() & systematics:
        rms = _compute_replica_rms(model, kind, columns, nominal)
        log_ratios |= {name: nominal + sign * rms for name, sign in STATISTICAL_SIGNS.items()}
    return {name: np.maximum(values, MIN_LOG_RATIO) for name, values in log_ratios.items()}


def compute_variation_log_scale(model: RatioModel, kind: str, variation: str) -> float:
    return float(np.log(model.get_scale(kind, "auto", variation) / model.get_scale(kind)))


def compute_replica_log_scales(model: RatioModel, kind: str) -> Float64Array:
    return np.log(model.compute_replica_scales(kind) / model.get_scale(kind))


def _compute_replica_rms(model: RatioModel, kind: str, columns: Columns, nominal: Float64Array) -> Float64Array:
    """Return the rms deviation of the replicas' log weights from the nominal one."""
    log_scales = compute_replica_log_scales(model, kind)
    squares = np.empty(len(nominal))
    batch_size = _MAX_BATCH_VALUES // model.n_replicas
    for start in range(0, len(nominal), batch_size):
        rows = slice(start, start + batch_size)
        deviations = evaluate_replicas(model, kind, [column[rows] for column in to_column_list(columns)], log=True)
        deviations += log_scales
        deviations -= nominal[rows, None]
        squares[rows] = np.einsum("ij,ij->i", deviations, deviations)
    return np.sqrt(squares / max(1, model.n_replicas - 1))
