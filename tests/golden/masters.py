"""Flatten nested results into named arrays, store them as Parquet, and compare them with the stored arrays."""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

IS_UPDATE = bool(os.environ.get("STEELYARD_UPDATE_GOLDEN"))
EXACT_DIRECTORY = os.environ.get("STEELYARD_EXACT_GOLDEN")
DIRECTORY = Path(EXACT_DIRECTORY or Path(__file__).with_name("stored")).resolve()
SCHEMA = pa.schema({"key": pa.string(), "numbers": pa.list_(pa.float64()), "strings": pa.list_(pa.string())})


def iterate_leaves(value, key):
    """Yield the dotted key and the value of each scalar, and the length of each list. Keys omit list indices."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        for name, item in value.items():
            yield from iterate_leaves(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        yield f"{key}.length", len(value)
        for item in value:
            yield from iterate_leaves(item, key)
    else:
        yield key, value


def flatten_results(results):
    """Return one record of `SCHEMA` for each dotted key. `numbers` has NaN for None and for each string."""
    records = defaultdict(lambda: {"numbers": [], "strings": []})
    for key, value in iterate_leaves(results, ""):
        is_string = isinstance(value, str)
        records[key]["numbers"].append(np.nan if is_string or value is None else float(value))
        if is_string:
            records[key]["strings"].append(value)
    return dict(records)


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist([{"key": key, **record} for key, record in records.items()], SCHEMA)
    pq.write_table(table, path, compression="zstd", compression_level=19, use_dictionary=False, write_statistics=False)


def read_records(path):
    return {row["key"]: row for row in pq.read_table(path).to_pylist()}


def find_tolerance(key, tolerances):
    """Return the value of the first regular expression in `tolerances` that occurs in `key`."""
    return next(tolerance for pattern, tolerance in tolerances.items() if re.search(pattern, key))


def describe_mismatch(actual, expected, tolerance):
    """Return how two records differ, or None if they match. A `tolerance` of 0 compares bits."""
    if actual["strings"] != expected["strings"]:
        return f"{actual['strings']}, expected {expected['strings']}"
    numbers, expected_numbers = np.array(actual["numbers"]), np.array(expected["numbers"])
    if len(numbers) != len(expected_numbers):
        return f"{len(numbers)} values, expected {len(expected_numbers)}"
    is_match = np.isclose(numbers, expected_numbers, rtol=tolerance, atol=tolerance, equal_nan=True)
    if tolerance == 0:
        is_match &= (np.signbit(numbers) == np.signbit(expected_numbers)) | np.isnan(numbers)
    if is_match.all():
        return None
    indices = np.flatnonzero(~is_match)
    first = indices[0]
    return (
        f"{len(indices)} of {len(numbers)} values differ at tolerance {tolerance}; "
        f"index {first} is {numbers[first]}, expected {expected_numbers[first]}"
    )


def assert_matches_master(name, results, tolerances):
    """Compare `results` with the golden master `name`, after storing them if `IS_UPDATE` is set.

    `tolerances` maps regular expressions for dotted keys to a tolerance that is both relative and absolute, or to
    None for a key that only exact mode compares. Exact mode ignores `tolerances`.
    """
    if EXACT_DIRECTORY:
        tolerances = {"": 0}
    records = flatten_results(results)
    actual = {key: record for key, record in records.items() if find_tolerance(key, tolerances) is not None}
    path = DIRECTORY / f"{name}.parquet"
    if IS_UPDATE:
        write_records(path, actual)
    expected = read_records(path)

    mismatches = [f"{key}: missing" for key in expected if key not in actual]
    for key, record in actual.items():
        if key not in expected:
            mismatches.append(f"{key}: not stored")
        elif mismatch := describe_mismatch(record, expected[key], find_tolerance(key, tolerances)):
            mismatches.append(f"{key}: {mismatch}")
    assert not mismatches, "\n".join([f"The results differ from {path}", *mismatches])
