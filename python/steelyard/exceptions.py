"""Warning categories for use in `warnings.filterwarnings`, and errors whose messages refer to options."""

from collections.abc import Callable
from dataclasses import dataclass


class SteelyardWarning(UserWarning):
    """The base class of all steelyard warnings."""


class ExtrapolationWarning(SteelyardWarning):
    """Many rows lie outside the range that a model was trained on."""


class EffectiveSizeWarning(SteelyardWarning):
    """A few rows carry nearly all of a sample's weight."""


class CoarseningWarning(SteelyardWarning):
    """One sample rounds, bins or censors a feature, and the other does not."""


class RankWarning(SteelyardWarning):
    """Columns of a least-squares problem are linearly dependent."""


@dataclass(frozen=True)
class Option:
    """A parameter name, or a dotted key such as "csv.na", with an optional value. The CLI formats it as a flag."""

    name: str
    value: object = None

    def __str__(self) -> str:
        argument, _, key = self.name.partition(".")
        if self.value is None:
            return f"{argument}[{key!r}]" if key else argument
        return f"{argument}={ ({key: self.value} if key else self.value)!r}"


class OptionError(ValueError):
    """An input error whose message is the concatenation of its arguments, which are strings and `Option`s."""

    def __str__(self) -> str:
        return self.format_message(str)

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        """Return the message, with each option formatted by `format_option`."""
        return "".join(format_option(part) if isinstance(part, Option) else part for part in self.args)
