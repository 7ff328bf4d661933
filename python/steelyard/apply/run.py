"""Application of a model to files, in batches, with one output row for each input row."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, cast

from steelyard.apply.batch_weights import WeightJob
from steelyard.apply.outputs import get_friend_hint, plan_outputs
from steelyard.apply.variation_priors import WeightChanges, define_model_priors
from steelyard.apply.writing import OutputWriter
from steelyard.data.csv_options import CsvArgument
from steelyard.data.cuts import join_cuts
from steelyard.data.dataset_protocol import to_dataset
from steelyard.data.schema import Feature
from steelyard.io.dataset import ConcatDataset, Dataset
from steelyard.io.friends import FriendFiles
from steelyard.io.locations import Files
from steelyard.model.event_weights import ObjectCombination, check_object_combination
from steelyard.model.predict import RatioModel, UnknownPolicy, compile_ratio
from steelyard.model.serialization import require_native_model

_COMBINATION_DESCRIPTIONS: Mapping[str | None, str] = {
    "product": "each row has their product, with any event-level factor once",
    "fake_factor": "each row has their signed product, or 0 for none",
    "none": "no event weight is written",
}


@dataclass(frozen=True)
class ApplyResult:
    """The outputs and the row counts of `apply`. Its `str` is a summary."""

    outputs: tuple[Path, ...]
    kind: str
    prior: str | None
    cut: str | None
    max_ratio: float | None
    n_replicas: int = 0
    variations: tuple[str, ...] = ()
    """The variations, each of which has a column `weight_NAME`."""
    with_own_prior: tuple[str, ...] = ()
    """The variations whose prior is not the nominal one."""
    with_replaced_prior: tuple[str, ...] = ()
    """The variations that were fitted with a source weight of their own, and that got the nominal prior."""
    friend_hint: str | None = None
    """How to attach the outputs as friend trees, if ROOT would reject them."""
    object_combination: str | None = None
    """The rule that combined the objects' factors into each event's weight, if the rows are objects."""
    rows: int = 0
    selected: int = 0
    """The rows that are not empty and pass the cut."""
    objects: int = 0
    """The objects that pass the cut, if the rows are objects. The next three fields then count these objects."""
    outside: int = 0
    """Rows with a feature beyond its training range."""
    capped: int = 0
    """Rows whose ratio is at `max_ratio`."""
    unknown: int = 0
    """Rows with a value that has no learned ratio, which got ratio 1."""
    resumed: int = 0
    """Input files that an interrupted run had finished."""

    def __str__(self) -> str:
        prior = f"prior {self.prior}" if self.prior else "no prior"
        unit = "objects" if self.objects else "rows"
        destination = os.path.commonpath(self.outputs) or "."
        if len(self.outputs) > 1:
            destination = f"{len(self.outputs)} files in {destination}"
        replicas = f", {self.n_replicas:,} replicas" if self.n_replicas else ""
        lines = [f"Wrote {self.rows:,} rows to {destination}: kind {self.kind}, {prior}{replicas}"]
        for description, names in (
            ("each variation has a column weight_NAME", self.variations),
            ("these have a prior of their own", self.with_own_prior),
            ("these take the given prior, and not the source weight of their fit", self.with_replaced_prior),
        ):
            if names:
                lines.append(f"  {description}: {', '.join(names)}")
        if self.resumed:
            lines.append(f"  {self.resumed:,} of the inputs had been finished by an interrupted run")
        if self.selected < self.rows or (self.cut and not self.objects):
            reason = "fail the cut" if self.cut else "are empty"
            lines.append(f"  {self.rows - self.selected:,} rows {reason}, and have weight 0")
        if self.objects:
            lines.append(
                f"  {self.objects:,} objects have a ratio, and {_COMBINATION_DESCRIPTIONS[self.object_combination]}"
            )
        if self.unknown:
            lines.append(f"  {self.unknown:,} {unit} have a value with no learned ratio, and got ratio 1")
        lines.append(f"  {self.outside:,} {unit} are outside the training range of a feature")
        if self.max_ratio is not None:
            lines.append(f"  {self.capped:,} {unit} are at the cap of {self.max_ratio:.4g}")
        if self.friend_hint:
            lines.append(self.friend_hint)
        return "\n".join(lines)


def apply_model(
    model: RatioModel,
    files: Files | ConcatDataset | Sequence[Dataset],
    out: str | os.PathLike[str],
    *,
    kind: str | None = None,
    prior: str | float | None = None,
    normalize: str | None = "auto",
    replicas: bool = False,
    keep: str | Iterable[str] = (),
    cut: str | None = None,
    objects: str | None = None,
    all_objects: bool = False,
    object_combination: ObjectCombination | None = None,
    define: Mapping[str, str | float] | None = None,
    unknown: UnknownPolicy = "error",
    overwrite: bool = False,
    n_jobs: int | None = None,
    scheduler: Any = None,
    tree: str | None = None,
    friend_files: FriendFiles | None = None,
    friend_tree: str | None = None,
    csv: CsvArgument = None,
    protect: Iterable[Path] = (),
    source_changes: Mapping[str, WeightChanges] | None = None,
) -> ApplyResult:
    """Write the ratio and the weight of every row of `files` to `out`. docs/deployment.md describes the options.

    Neither an input nor a path in `protect`, such as that of the model file, is ever overwritten. `source_changes`
    holds the priors that a card gives to variations, which apply unless `prior` is set.
    """
    kind = model.choose_kind(kind)
    model.get_scale(kind, normalize)  # validates `normalize` before any file is opened
    compile_ratio(model, kind, replicas=replicas)
    is_text = get_text_flags(model.get_features(kind))
    if not isinstance(prior, str | Real | None):
        raise TypeError(f"prior must be a column, an expression or a number, got {type(prior).__name__}")

    # The arguments replace each dataset's options, except that cuts and definitions are combined.
    overrides: dict[str, Any] = {
        "tree": tree,
        "weight": None if prior is None else str(prior),
        "objects": objects,
        "csv": csv,
    }
    overrides |= {"friend_files": friend_files, "friend_tree": friend_tree}
    overrides = {key: value for key, value in overrides.items() if value}
    datasets = [
        dataset.replace_options(
            **overrides, cut=join_cuts([dataset.cut, cut]), define={**dataset.define, **(define or {})}
        )
        for dataset in _to_datasets(files)
    ]
    sample = bind_dataset(model, ConcatDataset.concat_datasets(datasets), None, is_text, select_objects=not all_objects)
    prior_description = _describe_option(sample, "weight")
    variations: Mapping[str, str | None] = dict.fromkeys(model.variations)
    if prior is None:
        sample, variations = define_model_priors(model, sample, source_changes or {})
    plan = plan_outputs(Path(out).expanduser(), sample.files)
    columns = [*is_text, *filter(None, variations.values())]
    selection = sample.select_columns(columns, [keep] if isinstance(keep, str) else keep, is_text)
    check_object_combination(object_combination, has_objects=bool(sample.objects))
    job = WeightJob(
        selection,
        model,
        kind,
        sample.weight,
        has_selected=sample.has_cut,
        has_dataset=sample.has_names,
        replicas=replicas,
        variations=variations,
        normalize=normalize,
        unknown=unknown,
        object_combination=object_combination,
    )
    can_resume = len(sample.files) > 1 and _is_serializable(model)
    writer = OutputWriter(plan, sample.n_rows or 0, n_jobs, can_resume=can_resume)
    counts = writer.write_outputs(job, [*protect, *sample.local_paths], scheduler, overwrite=overwrite)
    return ApplyResult(
        outputs=tuple(plan),
        kind=kind,
        prior=prior_description,
        cut=_describe_option(sample, "cut"),
        max_ratio=model.get_ratio_spec(kind).max_ratio,
        n_replicas=model.n_replicas * replicas,
        variations=tuple(variations),
        with_own_prior=tuple(name for name, column in variations.items() if column),
        with_replaced_prior=tuple(
            name for name, column in variations.items() if model.variations[name].source_weight and not column
        ),
        friend_hint=get_friend_hint(plan),
        object_combination=sample.objects
        and (object_combination or model.metadata.card.object_combination or "product"),
        **counts,
    )


def get_text_flags(features: Sequence[Feature]) -> dict[str, bool]:
    """Return whether each feature holds text, by its name. Raise `ValueError` if a feature has no name."""
    if not all(isinstance(feature.name, str) for feature in features):
        raise ValueError(
            "the model was fitted on arrays without column names, so its features cannot be found in a file"
        )
    return {str(feature.name): feature.is_text for feature in features}


def bind_dataset(
    model: RatioModel,
    sample: ConcatDataset,
    role: str | None,
    columns: Collection[str],
    *,
    select_objects: bool = False,
) -> ConcatDataset:
    """Return `sample` with the model's default options and weight, and raise `ValueError` if it lacks `columns`.

    `role` is as in `RatioModel.bind_rows`.
    """
    sample = cast("ConcatDataset", model.bind_rows(sample, columns, role, select_objects=select_objects))
    sample.require_columns(columns)  # before the weight, so that a wrong header is not reported as a missing weight
    weight = model.choose_weight(sample, None, role)
    return sample if weight == sample.weight else sample.replace_options(weight=weight)


def _to_datasets(files: Any) -> Sequence[Dataset]:
    if isinstance(stored := to_dataset(files), ConcatDataset):
        return stored.datasets
    if hasattr(files, "columns"):
        raise TypeError(f"files must be paths or a Dataset, got {type(files).__name__}; for a table, call weights")
    return [Dataset(files)]


def _is_serializable(model: RatioModel) -> bool:
    """Return whether the model is pure data. A wrapped classifier cannot be compared with an earlier run's."""
    try:
        require_native_model(model, "recognized")
    except TypeError:
        return False
    return True


def _describe_option(sample: ConcatDataset, key: str) -> str | None:
    values: set[str | None] = {getattr(dataset, key) for dataset in sample.datasets}
    return values.pop() if len(values) == 1 else "each dataset's own"
