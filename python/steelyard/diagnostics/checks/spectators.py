"""Spectators that only one sample has, such as the run number of data or a generator's variable.

Such a variable is NaN in every row of the other sample. It is histogrammed and describes regions, but is not tested.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from steelyard.data.names import Name
from steelyard.data.table import Table
from steelyard.diagnostics.checks.variables import Comparison, FeatureClosure
from steelyard.diagnostics.formatting import format_list, quote_name
from steelyard.diagnostics.measurements import Finding

# difflib's ratio, above which two names may be spellings of one column. A warning changes the verdict.
_MIN_HINT_SIMILARITY, _MIN_WARNING_SIMILARITY = 0.6, 0.8
_NAN_STATISTICS: dict[str, Any] = {field.name: math.nan for field in fields(Comparison)}
_NAN_STATISTICS.update(ndf=0, design_effect=1.0)
_NO_COMPARISON = Comparison(**_NAN_STATISTICS)


def find_spectator_samples(names: Sequence[Name], source: Table, target: Table) -> dict[Name, str]:
    """Return "source" or "target" for each spectator that only this sample has. Raise `ValueError` if none has it."""
    roles = {}
    for name in names:
        if not target.has_column(name):
            try:
                source.require_column(name)
            except ValueError as error:
                similar = _find_similar_name(name, target, source, _MIN_HINT_SIMILARITY)
                hint = "" if similar is None else f"; the target has {similar!r}"
                raise ValueError(f"neither sample has the spectator {name!r}{hint}\n{error}") from None
            roles[name] = "source"
        elif not source.has_column(name):
            roles[name] = "target"
    return roles


def describe_spectator_samples(roles: Mapping[Name, str], source: Table, target: Table) -> Iterator[Finding]:
    """Yield a note on these spectators, and a warning for each that the other sample may have under another name."""
    for role, table, other in (("source", source, target), ("target", target, source)):
        if names := [name for name in roles if roles[name] == role]:
            yield Finding(
                "note",
                f"Only the {role} has {format_list(list(map(quote_name, names)))}. Such a spectator is not tested, "
                f"but is plotted and describes the regions where the {role} has more weight.",
            )
        for name in names:
            if (similar := _find_similar_name(name, other, table, _MIN_WARNING_SIMILARITY)) is not None:
                yield Finding(
                    "warn",
                    f"The {role} has the spectator {quote_name(name)}, and the other sample has {quote_name(similar)} "
                    "instead. If they are the same variable, give them one name, so that it is tested.",
                )


def remove_comparisons(closure: FeatureClosure, only_in: str) -> FeatureClosure:
    """Return `closure` without its tests, and with empty histograms for the sample other than `only_in`."""
    histograms = {
        stage: histogram
        if (stage == "target") == (only_in == "target")
        else replace(histogram, sums=np.zeros_like(histogram.sums), squares=np.zeros_like(histogram.squares))
        for stage, histogram in closure.histograms.items()
    }
    return replace(
        closure,
        before=_NO_COMPARISON,
        stage1=closure.stage1 and _NO_COMPARISON,
        after=_NO_COMPARISON,
        deployed=None,
        histograms=histograms,
        only_in=only_in,
    )


def _find_similar_name(name: Name, table: Table, other: Table, min_similarity: float) -> Name | None:
    """Return the column of `table` that is most similar to `name`, among those that `other` lacks."""
    by_key = {str(column).lower(): column for column in sorted(set(table.names).difference(other.names), key=str)}
    matches = get_close_matches(str(name).lower(), by_key, n=1, cutoff=min_similarity)
    return by_key[matches[0]] if matches else None
