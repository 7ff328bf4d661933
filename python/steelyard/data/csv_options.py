"""The options for reading text files."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from steelyard.data.categories import NOT_AVAILABLE, NUMBER
from steelyard.exceptions import Option, OptionError

FLOAT_PATTERN = rf"(?i){NUMBER}|^[+-]?(inf|infinity|nan)$"


class CsvOptions(BaseModel):
    """The properties of a text file that cannot be inferred from its content."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    header_line: PositiveInt | None = None
    """Counted from 1. By default, the first line that is neither blank nor a comment."""
    units_row: bool = False
    delimiter: Annotated[str, Field(pattern=r"^[\t !#-~]$")] | None = None
    decimal: Literal[".", ","] | None = None
    """By default a point, or a comma if `thousands` is a point."""
    thousands: Literal[".", ",", " ", "'"] | None = None
    """The separator between groups of digits. A space also matches no-break spaces."""
    encoding: str = "utf-8"
    na: tuple[str, ...] = ()
    """Additional missing-value markers, for files of any format. A number matches by value."""
    text: tuple[str, ...] = ()
    """The columns to read as text, even if they look numeric."""

    @field_validator("na", "text", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return () if value is None else [value] if isinstance(value, str | int | float) else value

    @field_validator("delimiter", mode="before")
    @classmethod
    def _resolve_tab_name(cls, value: Any) -> Any:
        return "\t" if value in ("tab", r"\t") else value

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"there is no text encoding {name!r}") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def is_mark_ambiguous(self) -> bool:
        """Whether files with this `delimiter` commonly use the decimal mark as their thousands separator instead."""
        return self.thousands is None and (self.delimiter, self.decimal) in ((";", None), (",", ","))

    @property
    def na_markers(self) -> tuple[str, ...]:
        """The cells that denote a missing value in a column of any type."""
        return (*NOT_AVAILABLE, *self.na)

    @property
    def numeric_markers(self) -> dict[str, float]:
        """The value of each marker in `na` that is a number."""
        normalized = {marker: marker.replace(self.decimal_mark, ".").strip() for marker in self.na}
        return {marker: float(number) for marker, number in normalized.items() if re.match(FLOAT_PATTERN, number)}


type CsvArgument = CsvOptions | Mapping[str, Any] | None


def validate_csv_options(csv: CsvArgument) -> CsvOptions:
    try:
        return CsvOptions.model_validate({} if csv is None else csv)
    except ValidationError as error:
        first = error.errors()[0]
        option = Option(".".join(["csv", *map(str, first["loc"][:1])]))
        keys = ", ".join(CsvOptions.model_fields)
        problem = f"there is no such key; try {keys}" if first["type"] == "extra_forbidden" else first["msg"]
        raise OptionError(option, f": {problem.removeprefix('Value error, ')}") from None
