"""The schema of a card: every setting of a run."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from steelyard._support.records import get_type_arguments
from steelyard._support.redaction import redact_values
from steelyard.cards.card_text import DuplicateKey
from steelyard.cards.classifiers import CLASSIFIERS
from steelyard.cards.names import format_name_hint, split_names
from steelyard.data.csv_options import CsvOptions
from steelyard.data.cuts import join_cuts
from steelyard.data.expressions import Expression
from steelyard.data.features import MAX_FEATURES
from steelyard.data.names import require_distinct_names
from steelyard.diagnostics.checks.variables import MAX_BINS
from steelyard.exceptions import Option, OptionError
from steelyard.model.event_weights import ObjectCombination
from steelyard.model.variations import MAX_REPLICAS
from steelyard.reweighting.config import MAX_FOLDS
from steelyard.reweighting.variants import Mode

ROLES = ("source", "target")
MAX_TEMPERATURES = 50  # each adds a kind to the model, and two columns to the weights
MAX_REGIONS = 50  # each needs a pass over the files, and a report
_KEYS_BY_EXACT_TARGET = {  # the other keys that each form of exact target allows
    "histogram": ["files"],
    "count": ["files", "tree", "csv", "cut", "define", "bin_position"],
    "margins": ["csv"],
}


def _wrap_in_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | dict) else [value]


def expand_sample_shorthand(sample: Any) -> Any:
    """Convert a sample that is written as files, or as a list of datasets, to a mapping of keys."""
    if isinstance(sample, list) and any(isinstance(entry, dict) for entry in sample):
        return {"datasets": [entry if isinstance(entry, dict) else {"files": entry} for entry in sample]}
    return {"files": sample} if isinstance(sample, str | list) else sample


def _parse_none(value: Any) -> Any:
    return None if value in ("none", "None", "null", ["none"]) else value


def _validate_classifier(name: str) -> str:
    if name not in CLASSIFIERS:
        raise ValueError(f"there is no classifier {name!r}{format_name_hint(name, list(CLASSIFIERS))}")
    return name


def _validate_edges(edges: list[float]) -> list[float]:
    if edges != sorted(set(edges)):
        raise ValueError(f"edges must increase, got {edges}")
    return edges


def _validate_cut(text: str) -> str:
    Expression(text)
    return text


def _validate_variations(variations: dict[str, Any]) -> dict[str, Any]:
    data_keys = [*ROLES, *ReadSettings.model_fields]
    for name, overrides in variations.items():
        if isinstance(overrides, DuplicateKey):
            raise ValueError(f"{name} is given twice")
        if not (isinstance(overrides, dict) and overrides):
            example = "{target.top.scale: 1.1}"
            raise ValueError(
                f"{name} must hold overrides, such as {example}, got {repr(redact_values(overrides))[:80]}"
            )
        for key, value in overrides.items():
            if isinstance(value, DuplicateKey):
                raise ValueError(f"{name} sets {key} twice")
            if str(key).partition(".")[0] not in data_keys:
                raise ValueError(
                    f"{name} cannot set {key}, since a variation changes only the samples\n"
                    f"Its keys must start with one of: {', '.join(data_keys)}"
                )
    return variations


type StringList = Annotated[list[str], BeforeValidator(_wrap_in_list)]
type NameList = Annotated[
    list[str],
    Field(max_length=MAX_FEATURES),
    BeforeValidator(lambda value: split_names(value) if isinstance(value, str) else _wrap_in_list(value)),
]
type FloatList = Annotated[list[float], BeforeValidator(_wrap_in_list)]
type CategoryKey = Annotated[str | int | float | bool, BeforeValidator(lambda key: "" if key is None else key)]
"""A missing value is an empty string, since JSON has no null key."""
type PercentageString = Annotated[str, Field(pattern="%$")]
type BinCount = Annotated[int, Field(ge=1, le=MAX_BINS)]
type EdgeList = Annotated[list[float], Field(min_length=2), AfterValidator(_validate_edges)]
type CutExpression = Annotated[str, AfterValidator(_validate_cut)]
type RegionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_+-]{1,100}$")]
type VariationOverrides = Annotated[dict[str, Any], AfterValidator(_validate_variations)]
"""By variation, the values of dotted keys."""
type ClassifierName = Annotated[str, AfterValidator(_validate_classifier)]


class CardSection(BaseModel):
    """A section of a card, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(name, redact_values(value)) for name, value in super().__repr_args__()]


class ReadSettings(CardSection):
    """The keys that are valid at the top of a card, in a sample and in a dataset."""

    tree: str | None = None
    friend_tree: str | None = None
    csv: CsvOptions = CsvOptions()
    cut: CutExpression | None = None
    objects: str | None = None
    define: dict[str, int | float | str] = {}
    defaults: dict[str, bool | int | float | str] = {}

    def inherit_from(self, outer: ReadSettings) -> Self:
        """Return a copy that inherits its unset keys from `outer`. Both cuts apply, and mappings are merged."""
        inherited_keys = (type(self).model_fields.keys() & outer.model_fields_set) - self.model_fields_set
        inherited = {key: getattr(outer, key) for key in inherited_keys}
        merged = {
            "tree": self.tree or outer.tree,
            "csv": outer.csv.model_copy(update=self.csv.model_dump(exclude_unset=True)),
            "cut": join_cuts([outer.cut, self.cut]),
            "define": outer.define | self.define,
            "defaults": outer.defaults | self.defaults,
        }
        return self.model_copy(update=inherited | merged)


class DatasetSettings(ReadSettings):
    """The arguments of a `Dataset`."""

    name: str | None = None
    files: StringList = []
    friend_files: Annotated[list[str | list[str]], BeforeValidator(_wrap_in_list)] = []
    weight: str | None = None
    scale: float = 1.0
    sum_of_weights: float | str | None = None
    subtract: bool = False
    batch_size: PositiveInt | None = None


class SampleSettings(DatasetSettings):
    """One dataset, or `datasets` and the keys that they share."""

    datasets: list[DatasetSettings] = []

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return expand_sample_shorthand(value)

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.datasets and (self.files or self.name):
            raise ValueError("files and name cannot be combined with datasets; set them as source.NAME.files")
        for index, dataset in enumerate(self.datasets):
            if not dataset.files:
                raise ValueError(f"dataset {dataset.name or index} has no files")
        return self

    @property
    def dataset_entries(self) -> Sequence[DatasetSettings]:
        """The sample's datasets, or the sample itself if it lists none."""
        return self.datasets or [self]

    @property
    def is_specified(self) -> bool:
        return bool(self.files or self.datasets)

    def resolve_datasets(self) -> Sequence[DatasetSettings]:
        """Return `dataset_entries`, each with the sample's keys inherited."""
        return [dataset.inherit_from(self) for dataset in self.datasets] or [self]


class TargetSettings(SampleSettings):
    """A sample, or one of the three forms of exact target."""

    histogram: str | None = None
    """The name of a histogram in the ROOT file."""
    count: str | None = None
    """The column of counts in a table with one row per cell."""
    bin_position: Literal["center", "lower"] | None = None
    """The position of that table's numbers within their bins."""
    margins: dict[str, float | PercentageString | dict[CategoryKey, float | PercentageString]] | str | None = None
    """Category fractions and means by feature, or the path of a CSV file of them."""

    @property
    def is_exact(self) -> bool:
        return bool(self.histogram or self.count or self.margins)

    @property
    def is_specified(self) -> bool:
        return bool(self.margins) or super().is_specified

    @model_validator(mode="after")
    def _validate_exact_target(self) -> Self:
        if self.bin_position and not self.count:
            raise ValueError("bin_position needs count, the column of a table of counts")
        set_keys = self.model_dump(exclude_defaults=True).keys()
        for form, allowed_keys in _KEYS_BY_EXACT_TARGET.items():
            if form in set_keys and (extra_keys := set_keys - {form, *allowed_keys}):
                raise ValueError(f"{form} cannot be combined with {min(extra_keys)}")
        return self


class ReportSettings(CardSection):
    """The options of `closure`. None selects the default of `closure`."""

    bins: BinCount | dict[str, BinCount | EdgeList] | None = None
    variance: Literal["both", "source", "target"] | None = None
    max_ks: Annotated[float, Field(gt=0, le=1)] | None = None
    max_auc: Annotated[float, Field(gt=0.5, le=1)] | None = None
    labels: dict[str, str] | None = None
    units: dict[str, str] | None = None
    ratio_panel: Literal["source/target", "target/source"] | None = None


class SourceSettings(ReadSettings):
    """The part of a card that `steelyard apply` reads."""

    source: SampleSettings
    variations: VariationOverrides = {}


class ComparisonSettings(ReadSettings):
    """The part of a card that `steelyard report` reads: two samples, and how to compare them."""

    source: SampleSettings = SampleSettings()
    target: TargetSettings = TargetSettings()
    spectators: NameList = []
    report: ReportSettings = ReportSettings()

    def resolve_sample(self, role: str) -> SampleSettings:
        """Return the sample `role` with the card's keys inherited. An exact target inherits only `tree` and `csv`."""
        sample: SampleSettings = getattr(self, role)
        is_exact = role == "target" and self.target.is_exact
        return sample.inherit_from(ReadSettings(tree=self.tree, csv=self.csv) if is_exact else self)

    @model_validator(mode="after")
    def _require_samples(self) -> Self:
        for role in ROLES:
            if not getattr(self, role).is_specified:
                raise OptionError(f"the {role} has no files: give ", Option(role), f", or {role}.files in a card")
        return self


class FeatureSettings(ComparisonSettings):
    z: NameList = []
    x: NameList = []
    event_id: NameList = []
    missing: Annotated[list[float] | dict[str, FloatList], BeforeValidator(_wrap_in_list)] = []


class ClosureSettings(FeatureSettings):
    """The part of a card that `steelyard closure` reads."""

    ratio: str | None = None
    conditional: str | None = None
    ratio_files: StringList = []
    """The files that have the columns of `ratio` and `conditional`, if the source's files do not."""


class ValidationRegion(CardSection):
    """A validation region, in which the fitted model is evaluated. Each key that is set replaces the card's."""

    cut: CutExpression | None = None
    source: SampleSettings | None = None
    target: TargetSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"cut": value} if isinstance(value, str) else value


class StageSettings(CardSection):
    classifier: ClassifierName | None = None
    parameters: dict[str, JsonValue] = {}
    max_factor: PositiveFloat | None = None
    mode: Mode = "LR"


class Stage1Settings(StageSettings):
    load: str | None = None
    max_rows: Annotated[int, Field(ge=2)] | None = None


class Stage2Settings(StageSettings):
    shrink: Annotated[float, Field(ge=0, le=1)] = 0.0
    temperatures: Annotated[
        list[PositiveFloat], Field(max_length=MAX_TEMPERATURES), BeforeValidator(_wrap_in_list)
    ] = []


class FitSettings(FeatureSettings):
    """The settings of a fit, with an attribute for each key in docs/command-line.md."""

    keep: NameList = []
    friends: Literal["root", "parquet", "csv"] | None = None
    validation: Annotated[dict[RegionName, ValidationRegion], Field(max_length=MAX_REGIONS)] = {}
    variations: VariationOverrides = {}
    strategy: Literal["amortized", "non-amortized", "single"] = "amortized"
    kind: Literal["joint", "marginal", "conditional", "custom"] | None = None
    classifier: ClassifierName = "default"
    stage1: Stage1Settings = Stage1Settings()
    stage2: Stage2Settings = Stage2Settings()
    preserve_z: bool = True
    max_ratio: Annotated[PositiveFloat | Literal["auto"] | None, BeforeValidator(_parse_none)] = "auto"
    normalize: Annotated[Literal["source", "target"] | None, BeforeValidator(_parse_none)] = "source"
    yields: Literal["weights", "rows"] = "weights"
    balance: Annotated[NameList | None, BeforeValidator(_parse_none)] = ["auto"]
    object_combination: ObjectCombination | None = None
    out_of_fold: bool = True
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    subsample_size: Annotated[int, Field(ge=100)] | None = None
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] | Literal["auto"] = "auto"
    write_replicas: Annotated[bool, BeforeValidator(lambda value: value != "auto" and value)] = False
    """The card.yml of a run of version 0.2 has "auto"."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def effective_kind(self) -> str:
        """`kind`, which defaults to "joint" in a fit of one stage."""
        return self.kind or "joint"

    def get_classifier_name(self, stage: StageSettings) -> str:
        return stage.classifier or self.classifier

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.strategy == "single":
            self.x = self.x and list(dict.fromkeys(self.z + self.x))
            self.z = []
        require_distinct_names([*self.z, *self.x, *self.spectators], "the list of z, x and spectators")
        if self.z and self.kind is None:
            raise OptionError(
                "with z, ",
                Option("kind"),
                " is required, since the wrong ratio would be a silent error\nChoose joint to match the target in z "
                "and x, conditional to correct x and preserve z, or marginal to match z only",
            )
        has_stage1 = self.stage1 != Stage1Settings()
        if not self.z and (has_stage1 or self.kind in ("marginal", "conditional")):
            subject = "stage1" if has_stage1 else f"kind {self.kind}"
            raise OptionError(f"{subject} needs ", Option("z"), ", or z in a card")
        if self.target.is_exact and self.stage2.temperatures:
            raise ValueError("stage2.temperatures needs a target with rows, since any other is matched exactly")
        if self.kind != "custom" and (self.stage1.mode, self.stage2.mode) != ("LR", "LR"):
            raise ValueError("a stage's mode other than LR gives no density ratio, so it needs kind: custom")
        return self


def validate_card[SettingsType: BaseModel](schema: type[SettingsType], data: Any) -> SettingsType:
    """Validate `data` against `schema`. Raise `ValueError` with one line for the most informative Pydantic error."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelled key is also reported as missing, and a bad value as the wrong type for other union members.
        detail = min(
            error.errors(), key=lambda entry: (entry["type"] != "extra_forbidden", entry["type"].endswith("_type"))
        )
    path, section = _format_location(schema, detail["loc"])
    if detail["type"] == "extra_forbidden":
        raise ValueError(f"unknown key {path}{format_name_hint(str(detail['loc'][-1]), list(section.model_fields))}")
    if detail["type"] == "missing":
        raise ValueError(f"{path} is required")
    if isinstance(detail["input"], DuplicateKey):
        raise ValueError(f"{path} is given twice")
    if detail["type"] == "value_error":
        raise ValueError(f"{path}: {detail['ctx']['error']}") if path else detail["ctx"]["error"]
    expected = "should be a mapping" if detail["type"] == "model_type" else detail["msg"].removeprefix("Input ")
    raise ValueError(f"{path}: {expected}, got {repr(redact_values(detail['input']))[:80]}")


def _format_location(schema: type[BaseModel], location: Sequence[str | int]) -> tuple[str, type[BaseModel]]:
    """Return an error's `location` as a dotted key, and the schema of the innermost section on that path."""
    path, section, is_inside_value = "", schema, False
    for step in location:
        if isinstance(step, int):
            path += f"[{step}]"
        elif not is_inside_value:  # below a value, Pydantic names the members of a union
            path += f".{step}"
            field = section.model_fields.get(step)
            annotations = () if field is None else (field.annotation, *get_type_arguments(field.annotation))
            subsections = [
                annotation
                for annotation in annotations
                if isinstance(annotation, type) and issubclass(annotation, BaseModel)
            ]
            section, is_inside_value = (subsections[0], False) if subsections else (section, True)
    return path.removeprefix("."), section
