"""Models that are derived from a fitted one without training: variants of a kind, and Stage 1 alone or reused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from steelyard._support.records import get_type_arguments
from steelyard.data.sample import Sample
from steelyard.data.schema import Schema
from steelyard.kernels.arrays import Float64Array, hash_rows
from steelyard.learners.protocol import CrossFit
from steelyard.model.converters import recode_categories
from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.metadata import FitMetadata
from steelyard.model.nodes import Factor, RatioSpec
from steelyard.model.predict import RatioModel, require_same_definitions
from steelyard.model.variations import SystematicVariation
from steelyard.reweighting.config import MaxRatio
from steelyard.reweighting.kinds import add_kinds, make_training_hashes, normalize_variations
from steelyard.reweighting.training_record import TrainingRecord, rename_keys

type Mode = Literal["LR", "inverse-LR", "DeepEfficiency", "direct", "identity"]

_TWO_STAGE_PARAMETERS = ("z", "x", "strategy", "stage1_rows", "preserve_z")


@dataclass(frozen=True)
class StageOptions:
    """The transformation of one stage's logit f into its factor of the ratio, for `with_stages`.

    Parameters
    ----------
    mode : str, default="LR"
        As in `compose`. "LR" is exp(f); any other mode gives no density ratio.
    temperature : float, default=1.0
        Divides f, before `mode` applies. A value above 1 flattens the factor.
    max_factor : float, optional
        A cap on this stage's factor.
    shrink : float, default=0.0
        s from 0 to 1, applied last: the log factor becomes (1 - s) times itself, plus s times its mean over the
        training source.
    """

    mode: Mode = "LR"
    temperature: float = 1.0
    max_factor: float | None = None
    shrink: float = 0.0

    def __post_init__(self) -> None:
        if self.mode not in (modes := get_type_arguments(Mode)):
            raise ValueError(f"mode must be one of {', '.join(map(repr, modes))}, got {self.mode!r}")
        if not 0 < self.temperature < np.inf:
            raise ValueError(f"temperature must be positive and finite, got {self.temperature!r}")
        if self.max_factor is not None and not self.max_factor > 0:
            raise ValueError(f"max_factor must be positive or None, got {self.max_factor!r}")
        if not 0 <= self.shrink <= 1:
            raise ValueError(f"shrink must be from 0 to 1, got {self.shrink!r}")


def add_variant(
    model: RatioModel,
    record: TrainingRecord,
    kind: str,
    name: str,
    stage1: StageOptions,
    stage2: StageOptions,
    max_ratio: MaxRatio,
    n_jobs: int | None,
) -> tuple[RatioModel, TrainingRecord]:
    """Return `model` and `record` with a variant of `kind` called `name`, as `Reweighter.with_stages` describes."""
    kind = model.metadata.get_base_kind(kind)
    if name != kind and name in ("joint", "marginal", "conditional", "custom"):
        raise ValueError(f"a variant of the {kind} ratio cannot be called {name!r}")
    if stage1 != StageOptions() and not model.n_z:
        raise ValueError("this model has one stage, whose options go in stage2")
    if max_ratio == "auto" and not len(record.fold):  # a fit to an exact target has no automatic cap
        max_ratio = None
    modes: dict[str, str]
    if kind == "custom":
        modes = {"stage1": stage1.mode, "stage2": stage2.mode} if model.n_z else {"joint": stage2.mode}
    elif stage1.mode == stage2.mode == "LR":
        modes = {factor.stage: factor.mode for factor in model.get_ratio_spec(kind).factors}
    else:
        raise ValueError("a mode other than 'LR' gives no density ratio, so it needs the kind 'custom'")
    factors = tuple(
        _make_factor(stage1 if stage == "stage1" else stage2, stage, mode, record.logits)
        for stage, mode in modes.items()
    )
    if kind in model.ratio_specs and factors == model.ratio_specs[kind].factors:
        model, record = _copy_kind(model, record, kind, name)
    else:
        model, record = add_kinds(model, record, {name: factors}, max_ratio, n_jobs=n_jobs)
    model = normalize_variations(model, record)
    if name == kind:
        return model, record
    return replace(model, metadata=replace(model.metadata, variants={**model.metadata.variants, name: kind})), record


def _make_factor(options: StageOptions, stage: str, mode: str, stage_logits: Mapping[str, Float64Array]) -> Factor:
    """The drift corrects Stage 2, so it takes that stage's temperature and shrinkage, but not its cap."""
    factor = Factor(stage, mode, options.temperature, None if stage == "drift" else options.max_factor)
    if not options.shrink:
        return factor
    mean_log_factor = float(combine_logits(RatioSpec((factor,)), stage_logits, log=True).mean())
    return replace(factor, power=1 - options.shrink, offset=options.shrink * mean_log_factor)


def _copy_kind(model: RatioModel, record: TrainingRecord, kind: str, name: str) -> tuple[RatioModel, TrainingRecord]:
    """Return `model` and `record` with a copy of `kind`, including its balance, called `name`."""
    old_names = {existing: existing for existing in model.ratio_specs} | {name: kind}
    metadata = replace(
        model.metadata,
        capped=rename_keys(model.metadata.capped, old_names),
        balance=rename_keys(model.metadata.balance, old_names),
    )
    model = replace(model, ratio_specs=rename_keys(model.ratio_specs, old_names), metadata=metadata)
    record = record.rename_entries({stage: stage for stage in model.stages}, old_names)
    return replace(model, training_hashes=make_training_hashes(model.ratio_specs, record)), record


def extract_stage1(model: RatioModel, record: TrainingRecord | None) -> tuple[RatioModel, TrainingRecord | None]:
    """Return Stage 1 of a two-stage `model` as a one-stage model, with its part of `record`."""
    metadata, n_z = model.metadata, model.n_z
    z, x = model.schema.names[:n_z], model.schema.names[n_z:]
    parameters = {name: value for name, value in metadata.parameters.items() if name not in _TWO_STAGE_PARAMETERS}
    missing = {name: values for name, values in (parameters["missing"] or {}).items() if name in z}
    if isinstance(parameters.get("balance"), list):
        parameters["balance"] = [name for name in parameters["balance"] if name not in x] or None
    stage1_model = replace(
        model,
        schema=Schema(model.schema.features[:n_z]),
        stages={"joint": model.stages["stage1"]},
        ratio_specs=_select_marginal_spec(model.ratio_specs),
        n_z=0,
        replicas=tuple({"joint": replica["stage1"]} for replica in model.replicas),
        uncertainty=model.uncertainty and model.uncertainty.select_stage("stage1", "marginal"),
        training_hashes=rename_keys(model.training_hashes, {str(n_z): str(n_z)}),
        variations={name: _select_marginal_variation(variation) for name, variation in model.variations.items()},
        shifts=tuple(replace(shift, stages={"joint": 1.0}) for shift in model.shifts if "stage1" in shift.stages),
        metadata=FitMetadata(
            parameters=parameters | {"features": list(z), "missing": missing or None},
            classifiers=rename_keys(metadata.classifiers, {"classifier": "stage1"}),
            target_weighted=metadata.target_weighted,
            source_events=metadata.source_events,
            capped={"joint": metadata.capped["marginal"]},
            balance=rename_keys(metadata.balance, {"joint": "marginal"}),
            card=replace(metadata.card, kind=None),
            variations=metadata.variations,
        ),
    )
    if record is None:
        return stage1_model, None
    record = record.rename_entries({"joint": "stage1"}, {"joint": "marginal"})
    return stage1_model, replace(record, row_hashes={n_z: record.row_hashes[n_z]}, checksums=())


def _select_marginal_spec(specs: Mapping[str, RatioSpec]) -> dict[str, RatioSpec]:
    spec = specs["marginal"]
    return {"joint": replace(spec, factors=(replace(spec.factors[0], stage="joint"),))}


def _select_marginal_variation(variation: SystematicVariation) -> SystematicVariation:
    old = variation.alternative
    terms, refits = (rename_keys(nodes, {"joint": "stage1"}) for nodes in (old.terms, old.refits))
    specs = _select_marginal_spec(variation.ratio_specs)
    return replace(variation, alternative=replace(old, terms=terms, refits=refits), ratio_specs=specs)


def reuse_as_stage1(model: RatioModel, record: TrainingRecord | None, source: Sample) -> CrossFit:
    """Return a one-stage `model` as Stage 1 of a fit on `source`, whose leading features are those of the model."""
    n_z = len(model.schema.features)
    z_schema, z_columns = Schema(source.schema.features[:n_z]), source.columns[:n_z]
    require_same_definitions(model, source.table)
    # A file's marker of missing values applies to every fit on that file, whether or not `model` lists it.
    markers = set(source.table.dataset.csv.numeric_markers.values()) if source.table.dataset else set()
    fitted_features = tuple(
        replace(fitted, sentinels=(*fitted.sentinels, *markers.intersection(current.sentinels)))
        for fitted, current in zip(model.schema.features, z_schema.features, strict=True)
    )
    part = recode_categories(model.stages["joint"], Schema(fitted_features), z_schema, "the given Stage 1")
    if record and np.array_equal(record.get_row_hashes(), hash_rows(z_columns)):
        held_out = record.logits["joint"][source.nonzero_rows]
    else:
        held_out = evaluate_logits(part, [column[source.nonzero_rows] for column in z_columns])
    return CrossFit(part, held_out, model.metadata.warnings)
