"""Time zones, and times written in ISO 8601.

NumPy has no time zones. A zoned column is stored in UTC, with the name of its zone in the metadata of its dtype.
Indexing keeps that metadata and arithmetic drops it, so `operations` restores it.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,9})?)?)?(Z|[+-]\d\d(:?\d\d)?)?)?$"
"""Valid in `re` and in Arrow."""
_UTC_OFFSET = r"[T ][\d:.]+(?P<offset>Z|[+-]\d\d(?::?\d\d)?)$"
_UNKNOWN_ZONE = "Etc/Universal"
"""The zone of times that were written with several UTC offsets. Arrow needs a valid name: an alias of UTC."""


def get_time_zone(column: Any) -> str | None:
    """Return the zone of a NumPy column of times, or None if it has none or holds anything else."""
    metadata = column.dtype.metadata if isinstance(column, np.ndarray) else None
    return metadata.get("time_zone") if metadata else None


def with_time_zone(column: NDArray[Any], zone: str | None) -> NDArray[Any]:
    """Return a view of a column of UTC times with `zone` in its metadata. Any other column is returned unchanged."""
    if zone is None or column.dtype.kind != "M":
        return column
    return column.view(np.dtype(column.dtype.str, metadata={"time_zone": zone}))


def convert_arrow_to_numpy(column: Any) -> NDArray[Any]:
    """Convert an Arrow column to NumPy, with its time zone if it has one."""
    return with_time_zone(column.to_numpy(zero_copy_only=False), getattr(column.type, "tz", None))


def convert_time_objects(objects: NDArray[Any]) -> NDArray[Any]:
    """Convert Python's dates, times or durations. Raise `ValueError` if only some times have a zone."""
    import pyarrow as pa

    times = convert_arrow_to_numpy(pa.array(objects, from_pandas=True))
    zones = {getattr(value, "tzinfo", None) for value in objects[~np.isnat(times)]}
    if len(zones) <= 1:
        return times
    if None in zones:
        raise ValueError("only some have a time zone")
    return with_time_zone(times, _UNKNOWN_ZONE)


def find_common_time_zone(*columns: NDArray[Any]) -> str | None:
    """Return the first zone of these columns. Raise `TypeError` if only some of those that hold times have a zone."""
    zones = [get_time_zone(column) for column in columns if column.dtype.kind == "M"]
    if None in zones and any(zones):
        raise TypeError("it combines times that have a time zone with times that have none")
    return next(iter(zones), None)


def parse_times(strings: Any) -> Any:
    """Convert an Arrow column of strings that match `ISO_TIME` to timestamps in microseconds.

    If the strings have UTC offsets, the result has a time zone. Raise `ValueError` if only some have one.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    strings = pc.replace_substring_regex(strings, r"(\.\d{6})\d+", r"\1")
    has_offset = pc.match_substring_regex(strings, _UTC_OFFSET)
    if not pc.any(has_offset).as_py():
        return strings.cast(pa.timestamp("us"))
    if not pc.all(has_offset).as_py():
        zoned, naive = (strings[pc.index(has_offset, value).as_py()].as_py() for value in (True, False))
        raise ValueError(f"{zoned!r} has a UTC offset and {naive!r} has none; write all times with one, or all without")
    offsets = pc.unique(pc.struct_field(pc.extract_regex(strings, _UTC_OFFSET), "offset")).drop_null()
    zones = set(map(_convert_offset_to_zone, offsets.to_pylist()))
    return strings.cast(pa.timestamp("us", zones.pop() if len(zones) == 1 else _UNKNOWN_ZONE))


def parse_literal(text: Any, zone: str | None) -> NDArray[Any]:
    """Convert an ISO string, or an array of them, for a comparison with a column of times in `zone`.

    A string without a UTC offset is a local time in that zone.
    """
    strings = np.atleast_1d(np.asarray(text, object))
    has_offset = any(re.search(_UTC_OFFSET, string) for string in strings[strings != ""][:1])
    if zone is None and not has_offset:
        return np.asarray(strings, "datetime64")

    import pyarrow as pa
    import pyarrow.compute as pc

    if has_offset:
        return convert_arrow_to_numpy(parse_times(pa.array(strings, mask=strings == "")))
    if zone == _UNKNOWN_ZONE:
        raise ValueError("the column's times have several UTC offsets; give the literal one, as in '2024-07-01T00:00Z'")
    return convert_arrow_to_numpy(pc.assume_timezone(pa.array(np.asarray(strings, "datetime64[us]")), zone))


def _convert_offset_to_zone(offset: str) -> str:
    """Return Arrow's name for a UTC offset such as "Z", "+01" or "+0530"."""
    digits = offset[1:].replace(":", "").ljust(4, "0")
    return f"{offset[0]}{digits[:2]}:{digits[2:]}" if int(digits) else "UTC"
