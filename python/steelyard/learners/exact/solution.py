"""The result of matching an exact target, and the formatting of its findings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from steelyard.model.nodes import ModelNode

_MIN_WARNED_FRACTION = 1e-3  # of a sample's weight; a smaller loss, as in the far tail of a profile, is no warning
_MAX_LISTED = 8


@dataclass(frozen=True, eq=False)
class ExactSolution:
    """The log ratio from a source to an exact target."""

    part: ModelNode
    method: str
    findings: Mapping[str, float]
    """Messages, each with the fraction of a sample's weight that is lost."""
    uncovered_fraction: float = 0.0
    """The fraction of the target in cells where the source has no weight."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(message for message, fraction in self.findings.items() if fraction >= _MIN_WARNED_FRACTION)

    @property
    def info_messages(self) -> tuple[str, ...]:
        return tuple(message for message in self.findings if message not in self.warnings)


def format_list(items: Iterable[str], count: int) -> str:
    suffix = f"; and {count - _MAX_LISTED:,} more" if count > _MAX_LISTED else ""
    return "; ".join(islice(items, _MAX_LISTED)) + suffix


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
