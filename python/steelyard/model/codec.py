"""Convert a model's dataclasses to and from JSON values and array bytes, validating each against its annotation."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from operator import index
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from steelyard._support.records import resolve_alias
from steelyard.data.precision import Rounding
from steelyard.data.schema import Feature, Schema
from steelyard.model.metadata import (
    Balance,
    CardNotes,
    ClippingStats,
    FitMetadata,
    NoiseEstimate,
    PairedClosure,
    Provenance,
    RowDistribution,
    Sketch,
    VariationSummary,
)
from steelyard.model.nodes import (
    ComputedInput,
    Curve,
    Curves,
    Factor,
    Forest,
    Grid,
    Indicator,
    Mapped,
    Network,
    ObliviousForest,
    Polynomial,
    Quadratic,
    RatioSpec,
    Scaled,
    Sum,
)
from steelyard.model.predict import RatioModel
from steelyard.model.variations import (
    Alternative,
    BasisVariation,
    BinnedVariation,
    Lookup,
    Shift,
    SystematicVariation,
    Uncertainty,
)

LAYOUTS: Mapping[type, tuple[str, str]] = {
    RatioModel: (
        "RatioModel",
        "schema stages recipes n_z replicas needs_prior prior_column notes versions uncertainty training_hashes "
        "variations shifts",
    ),
    Schema: ("Schema", "features width"),
    Feature: (
        "Feature",
        "name categories sentinels low high pooled pool_label rounding has_missing has_infinite dtype "
        "has_time_zone pooled_rows pooled_fraction",
    ),
    Rounding: ("Rounding", "decimals limit"),
    Mapped: ("Mapped", "inputs part"),
    Scaled: ("Scaled", "column shift scale"),
    Curve: ("Curve", "column knots values missing"),
    Indicator: ("Indicator", "column value"),
    ComputedInput: ("Computed", "part"),
    Forest: ("Forest", "roots column threshold missing_left left right value flip_node flip_at"),
    ObliviousForest: ("ObliviousForest", "column threshold leaves"),
    Network: ("Network", "weights biases activation"),
    Quadratic: ("Quadratic", "matrix linear"),
    Polynomial: ("Polynomial", "factors coefficients curves"),
    Curves: ("Curves", "column n_knots knots values missing"),
    Grid: ("Grid", "columns cuts values"),
    Sum: ("Sum", "parts weights offset low high"),
    RatioSpec: ("Recipe", "factors max_ratio source_scale target_scale seen_scale event_scale unseen_scale"),
    Factor: ("Factor", "stage mode temperature stage_max power offset"),
    FitMetadata: (
        "Notes",
        "parameters classifiers target_weighted source_events capped balance variants warnings remarks card provenance "
        "variations",
    ),
    ClippingStats: ("Capped", "max_ratio n_clipped removed removed_share"),
    Balance: ("Balance", "terms columns left size_before size_after is_exact"),
    CardNotes: (
        "CardNotes",
        "kind normalize weights cuts na objects define stage1 object_combination target_define object_cut",
    ),
    Provenance: ("Provenance", "source target noise distribution"),
    RowDistribution: ("Distribution", "quantiles missing_fractions loadings"),
    Sketch: ("Sketch", "n_rows effective_rows repeated signs"),
    VariationSummary: ("VariationSummary", "rms_change source_yield_change target_yield_change target_weight closure"),
    PairedClosure: ("PairedClosure", "required_change residual noise p_value"),
    NoiseEstimate: ("Noise", "variance error"),
    Uncertainty: ("Uncertainty", "n_replicas seed variations yield_errors"),
    BasisVariation: ("Smooth", "stages inputs logit units root to_yield"),
    BinnedVariation: ("Counting", "stages columns cuts cell error share group"),
    SystematicVariation: ("Variation", "alternative recipes source_weight"),
    Alternative: ("Alternative", "shift_output terms refits"),
    Shift: ("Shift", "stages inputs layers logit"),
    Lookup: ("Lookup", "values"),
}
"""The stored tag of each dataclass, and the stored keys of its fields in their order of declaration.

Renaming a class or a field therefore cannot change a file. A new tag or key needs a new `serialization.FORMAT`.
`External` has no layout, so it is never read. docs/model-format.md describes the values.
"""

MAX_REPEATED = 1_000_000
"""The number of records that references may expand to in one file. Nested references grow exponentially."""

_STORED_DTYPES = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "int32": "<i4", "int8": "i1", "bool": "u1"}


class StoredType(NamedTuple):
    """One member of an annotation's union."""

    origin: Any
    arguments: tuple[Any, ...]
    """The `StoredType`s of a container's items, the dtype names of an array, or the values of a literal."""


@cache
def parse_annotation(annotation: Any) -> tuple[StoredType, ...]:
    """Return the types that `annotation` allows, with `type` aliases resolved and unions flattened."""
    annotation = resolve_alias(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return tuple(member for argument in arguments for member in parse_annotation(argument))
    if origin is NDArray:
        scalar = get_origin(arguments[0]) or arguments[0]
        arguments = tuple(name for name in _STORED_DTYPES if np.issubdtype(name, scalar))
    elif origin in (tuple, Mapping):
        arguments = parse_annotation(arguments[origin is Mapping])
    return (StoredType(origin or annotation, arguments),)


@cache
def get_stored_fields(cls: type) -> dict[str, tuple[str, tuple[StoredType, ...]]]:
    """Return the attribute name and the allowed types for each stored key of `cls`, in file order."""
    annotations = get_type_hints(cls)
    pairs = zip(LAYOUTS[cls][1].split(), fields(cls), strict=True)
    return {key: (field.name, parse_annotation(annotations[field.name])) for key, field in pairs}


def encode_json(value: Any, annotation: Any, arrays: bytearray) -> Any:
    """Convert `value` to JSON values, and append the bytes of its arrays to `arrays`.

    A `ComputedInput` that several nodes use is written once, with an "id". Later records have only "same", that id.
    """
    computed_records: dict[ComputedInput, tuple[int, dict[str, Any]]] = {}

    def encode_record(value: Any) -> dict[str, Any]:
        cls: type = type(value)
        record: dict[str, Any] = {"type": LAYOUTS[cls][0]}
        if cls is ComputedInput and value in computed_records:
            record_id, original = computed_records[value]
            original["id"] = record["same"] = record_id
            return record
        for key, (attribute, types) in get_stored_fields(cls).items():
            record[key] = encode_value(getattr(value, attribute), types)
        if cls is ComputedInput:
            computed_records[value] = len(computed_records), record
        return record

    def encode_value(value: Any, types: Sequence[StoredType]) -> Any:
        if is_dataclass(value):
            return encode_record(value)
        if value is None or isinstance(value, str) or types[0].origin is Any:
            return value
        # Apart from dataclasses, a union has at most one member besides None and str.
        origin, arguments = next((member for member in types if member.origin not in (str, NoneType)), types[0])
        if origin is tuple:
            return [encode_value(item, arguments) for item in value]
        if origin is Mapping:
            return {key: encode_value(item, arguments) for key, item in value.items()}
        if origin is NDArray:
            array = np.asarray(value)
            dtype = array.dtype.name if array.dtype.name in arguments else arguments[0]
            offset = len(arrays)
            arrays.extend(np.ascontiguousarray(array, _STORED_DTYPES[dtype]).data)
            return {"dtype": dtype, "shape": list(array.shape), "offset": offset}
        return str(float(value)) if origin is float and not math.isfinite(value) else origin(value)

    return encode_value(value, parse_annotation(annotation))


class Decoder:
    """The inverse of `encode_json`. An invalid value raises a `ValueError` that names its path in the header."""

    def __init__(self, arrays: memoryview) -> None:
        self._arrays = arrays
        self._remaining_bytes = len(arrays)  # bounds the memory that overlapping arrays could allocate
        self._computed: dict[str, tuple[ComputedInput, int]] = {}  # by id, with its expanded record count
        self._record_count = 0  # with references expanded
        self._repeated_count = 0

    def decode_json(self, value: Any, annotation: Any, path: str) -> Any:
        """Convert the JSON `value` to the type `annotation`. Errors call it `path`."""
        return self._decode_value(value, parse_annotation(annotation), path)

    def _decode_value(self, value: Any, types: Sequence[StoredType], path: str) -> Any:
        for origin, arguments in types:
            if not _matches_type(value, origin, arguments):
                continue
            if origin is NDArray:
                return self._decode_array(value, arguments, path)
            if origin in LAYOUTS:
                return self._decode_record(value, origin, path)
            if origin is tuple:
                return tuple(self._decode_value(item, arguments, f"{path}[{i}]") for i, item in enumerate(value))
            if origin is Mapping:
                return {key: self._decode_value(item, arguments, f"{path}[{key!r}]") for key, item in value.items()}
            return float(value) if origin is float else value
        raise _make_value_error(value, path)

    def _decode_record(self, value: dict[str, Any], cls: Any, path: str) -> Any:
        if cls is ComputedInput and "same" in value:
            return self._resolve_reference(value, path)
        stored_fields = get_stored_fields(cls)
        if unknown_keys := value.keys() - stored_fields.keys() - ({"type", "id"} if cls is ComputedInput else {"type"}):
            raise ValueError(f"{path} has unknown fields: {sorted(unknown_keys)}")
        initial_count = self._record_count
        attributes = {
            attribute: self._decode_value(value[key], types, f"{path}.{key}")
            for key, (attribute, types) in stored_fields.items()
            if key in value
        }
        try:
            record = cls(**attributes)
        except TypeError:
            raise ValueError(f"{path} lacks fields: {sorted(stored_fields.keys() - value.keys())}") from None
        self._record_count += 1
        if "id" in value:
            self._computed[str(value["id"])] = record, self._record_count - initial_count
        return record

    def _resolve_reference(self, value: dict[str, Any], path: str) -> ComputedInput:
        record_id = str(value["same"])
        if len(value) > 2 or record_id not in self._computed:
            raise _make_value_error(value, path)
        record, size = self._computed[record_id]
        self._record_count += size
        self._repeated_count += size
        if self._repeated_count > MAX_REPEATED:
            raise ValueError(f"{path} repeats more than {MAX_REPEATED:,} records")
        return record

    def _decode_array(self, value: dict[str, Any], dtypes: tuple[str, ...], path: str) -> NDArray[Any]:
        try:
            dtype, offset = value["dtype"], index(value["offset"])
            shape = [int(index(length)) for length in value["shape"]]
            # An empty array with a long axis would take no bytes here, and be treated as long later.
            is_empty_but_long = 0 in shape and max(shape) > 1
            if len(value) > 3 or dtype not in dtypes or offset < 0 or min(shape) < 0 or is_empty_but_long:
                raise ValueError
        except LookupError, TypeError, ValueError:
            raise _make_value_error(value, path) from None
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._remaining_bytes -= size
        if self._remaining_bytes < 0 or offset + size > len(self._arrays):
            raise ValueError(f"{path} is larger than the file")
        return np.ndarray(shape, _STORED_DTYPES[dtype], self._arrays, offset).astype(dtype)


def _matches_type(value: Any, origin: Any, arguments: tuple[Any, ...]) -> bool:
    """Return whether a JSON value matches the outermost level of a type."""
    if origin is Any:
        return True
    if origin is Literal:
        return value in arguments
    if type(value) is dict:
        return value.get("type") == LAYOUTS[origin][0] if origin in LAYOUTS else origin in (NDArray, Mapping)
    if type(value) is int:
        return origin in (int, float) and abs(value) <= sys.maxsize
    if type(value) is list:
        return origin is tuple
    return type(value) is origin or (origin is float and value in ("inf", "-inf", "nan"))


def _make_value_error(value: Any, path: str) -> ValueError:
    return ValueError(f"{path} cannot be {str(value)[:60]}")
