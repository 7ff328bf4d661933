"""A complete fit on files: read, train, evaluate, and write one output directory."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from joblib import parallel_config

from steelyard.apply.outputs import get_friend_hint
from steelyard.apply.writing import connect_scheduler
from steelyard.cards.card import options_to_overrides, resolve_settings, write_card
from steelyard.cards.estimator import (
    apply_stage_options,
    extract_reusable_stage1,
    list_tempered_kinds,
    load_stage1,
    make_classifiers,
    make_reweighter,
)
from steelyard.cards.inputs import RunInputs, log_duration
from steelyard.cards.output_directory import MODEL_FILE, lock_directory, stage_outputs
from steelyard.cards.report_commands import REPORT_FILES, build_report_options, compute_report, write_report
from steelyard.cards.settings import FitSettings
from steelyard.cards.source_weights import FRIEND_INDEX, list_previous_friends, plan_friends, write_source_weights
from steelyard.cards.variations import VariationInputs, list_variation_weights
from steelyard.data.features import MAX_FEATURES, list_default_features
from steelyard.data.sample import Sample
from steelyard.data.table import Table
from steelyard.data.targets import to_exact_target
from steelyard.diagnostics.model_report import prepare_report
from steelyard.diagnostics.report import ClosureReport
from steelyard.estimators.base import BaseReweighter
from steelyard.estimators.reweighters import ConditionalReweighter, Reweighter
from steelyard.exceptions import Option, OptionError
from steelyard.io.dataset import ConcatDataset
from steelyard.kernels.weights import summarize
from steelyard.model.event_weights import check_object_combination, choose_event_rule
from steelyard.reweighting.constraints import list_balance_columns
from steelyard.reweighting.inputs import encode_samples
from steelyard.stats.ks import ks

STAGE1, WEIGHTS, CARD = "stage1.steelyard", "weights.parquet", "card.yml"
RUN_FILES = (MODEL_FILE, STAGE1, WEIGHTS, CARD, *REPORT_FILES)
_MAX_LISTED_NAMES = 40

_log = logging.getLogger("steelyard")


@dataclass(frozen=True)
class TemperatureResult:
    """The effect of one temperature of Stage 2 on the source."""

    temperature: float
    ess: float
    largest_ratio: float
    largest_ks: float
    """The maximum KS distance to the target over the numeric features."""


@dataclass(frozen=True, eq=False, repr=False)
class CardRun:
    """The result of `run_card`. Its `repr` is the summary that `steelyard fit` prints.

    Attributes
    ----------
    reweighter : Reweighter or ConditionalReweighter
        The fitted estimator, with the card's stage options.
    report : ClosureReport
        The report on the training samples.
    settings : FitSettings
        The resolved card, as card.yml stores it.
    folder : Path
        The output directory.
    files : tuple of str
        The names of the files that were written in it.
    temperatures : tuple of TemperatureResult
        Empty unless the card has `stage2.temperatures`.
    validation : mapping of str to ClosureReport
        By name, the report of each validation region.
    n_replicas : int
        The number of replicas whose weights are in the files.
    friend_hint : str or None
        How to attach the friend files, if ROOT would reject them.
    """

    reweighter: Reweighter | ConditionalReweighter
    report: ClosureReport
    settings: FitSettings
    folder: Path
    files: tuple[str, ...]
    temperatures: tuple[TemperatureResult, ...]
    validation: Mapping[str, ClosureReport]
    n_replicas: int
    friend_hint: str | None

    @property
    def transfer_factor(self) -> tuple[float, float]:
        """The target's yield divided by the source's, and its counting error, which is 0 without replicas."""
        model, kind = self.reweighter.model_, self.settings.effective_kind
        factor = model.get_scale(kind, "target") / model.get_scale(kind, "source")
        return factor, factor * model.get_yield_error(kind, "target")

    def __repr__(self) -> str:
        model, record, kind = self.reweighter.model_, self.reweighter.training_, self.settings.effective_kind
        lines = [str(self.report)]
        if self.temperatures:
            lines.append("\nStage 2 temperature  effective rows  largest ratio  largest KS")
        for row in self.temperatures:
            lines.append(f"{row.temperature:19g}  {row.ess:14,.0f}  {row.largest_ratio:13.3g}  {row.largest_ks:10.4f}")
        if self.settings.normalize == "target":
            factor, error = self.transfer_factor
            error_text = f" ± {error:.2g}" if error else ""
            lines.append(f"\nTransfer factor, the target's yield over the source's: {factor:.4g}{error_text}")
        for name, report in self.validation.items():
            lines.append(f"\n===== Validation region {name} =====\n\n{report}")
        friends = [name for name in self.files if Path(name).is_relative_to(FRIEND_INDEX.parent)]
        lines.append(f"\nWrote to {self.folder}: {', '.join(name for name in self.files if name not in friends)}")
        basis = "out of fold" if self.settings.out_of_fold else "in sample"
        replicas = f", and {self.n_replicas:,} replicas" if self.n_replicas else ""
        lines.append(f"  {WEIGHTS} holds kind {kind}, {basis}{replicas}")
        if model.variations:
            lines.append(f"  it has a column weight_NAME for each variation: {', '.join(model.variations)}")
        if self.settings.out_of_fold and record is not None:
            difference = record.compare_with_deployed(model, kind)
            lines.append(
                f"  apply gives these rows the deployed model's weights, which differ by {difference:.1%} on average"
            )
        if friends:
            lines.append(f"  {FRIEND_INDEX} lists a friend file with the same columns for each input of the source")
        if self.friend_hint:
            lines.append(self.friend_hint)
        return "\n".join(lines)


def run_card(
    path: str | PathLike[str] | None,
    out: str | PathLike[str],
    *,
    set: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    n_jobs: int | None = None,
    scheduler: Any = None,
    **options: Any,
) -> CardRun:
    """Fit, evaluate and write the model that a card describes, as `steelyard fit` does.

    Parameters
    ----------
    path : path or None
        The YAML card, in steelyard's or icenet's format, or None if `options` specify everything.
    out : path
        The output directory.
    set : mapping, optional
        Values for dotted keys of the card, such as `{"stage2.max_factor": 50}`. They override `options`.
    overwrite : bool, default=False
        Replace an earlier run in `out`. That run stays intact until the new one is complete.
    n_jobs : int, optional
        The number of cores to use; by default, all that are available.
    scheduler : str or Client, optional
        The Dask scheduler to train on.
    **options
        They override the card. Each is a key of a card, or a flag that takes a value, with `_` for `-`:
        `source="mc/*.root"`, `source_weight="w"`, `x=["r9", "iso"]`, `stage2={"shrink": 0.1}`.

    Returns
    -------
    CardRun
    """
    card = None if path is None else Path(path)
    directory = Path(out)
    settings, kind_is_fixed = resolve_settings(card, options_to_overrides(options, set), directory / STAGE1)
    classifiers = make_classifiers(settings)  # before any file is opened, since it validates their parameters
    inputs, regions = _open_inputs(settings)
    estimator = make_reweighter(settings, classifiers, n_jobs)
    features = [*settings.z, *settings.x]
    columns = [*features, *map(str, list_balance_columns(estimator.balance))]
    input_paths = [Path(name) for name in (card, settings.stage1.load) if name]
    for region_inputs in (inputs, *regions.values()):
        region_inputs.require_columns([*columns, *settings.event_id], settings.spectators)
        input_paths += region_inputs.local_paths
    inputs.source.require_columns(settings.keep)
    _check_event_rule(settings, inputs.source)
    variation_inputs = VariationInputs(settings, inputs, [*columns, *settings.event_id])
    weight_changes = variation_inputs.weight_changes
    input_paths += variation_inputs.local_paths
    report_arguments = build_report_options(settings, features, {"Card": str(card)} if card else {})
    report_arguments["kind"] = settings.effective_kind
    friends = plan_friends(inputs.source, settings)
    output_names = _list_output_files(settings, friends)

    with lock_directory(directory):
        marginal = load_stage1(settings)
        replaced_names = list(dict.fromkeys([*output_names, *_list_previous_files(directory, settings.stage1.load)]))
        with (
            stage_outputs(directory, replaced_names, input_paths, overwrite=overwrite) as staging,
            _use_cluster(scheduler),
        ):
            samples = inputs.read_samples(
                [*columns, *settings.spectators], settings.event_id, weight_changes, estimator.subsample_size, n_jobs
            )
            if inputs.exact_target is None:  # the fit, the report and the temperatures all use one encoding
                samples = encode_samples(*samples, features, settings.missing, marginal and marginal.model_.schema)
                prepare_report(
                    *samples,
                    len(settings.z),
                    kind=settings.effective_kind,
                    spectators=settings.spectators,
                    missing=estimator.missing,
                    bins=report_arguments.get("bins"),
                )
            with log_duration("Training"):
                variations = variation_inputs.build_variations(samples)
                estimator.fit(*samples, variations=variations, **({"marginal": marginal} if marginal else {}))
            reweighter = apply_stage_options(estimator, settings, kind_is_fixed=kind_is_fixed)
            with log_duration("Evaluating"):
                report = reweighter.report(*samples, **report_arguments)
                write_report(report, staging)
            temperatures = _compare_temperatures(reweighter, settings, *samples)
            del samples, variations
            with log_duration("Writing the weights"):
                n_replicas = write_source_weights(
                    reweighter, settings, inputs.source, weight_changes["source"], staging / WEIGHTS
                )
            reweighter.save(staging / MODEL_FILE)
            if STAGE1 in output_names and isinstance(estimator, ConditionalReweighter):
                extract_reusable_stage1(estimator, settings).save(staging / STAGE1)
            write_card(settings, staging / CARD)
            validation, errors = _validate_regions(reweighter, regions, report_arguments, staging)
    if errors:
        raise ValueError(f"{errors[0]}\nThe rest of the run is in {directory}")
    hint = get_friend_hint(friends)
    return CardRun(reweighter, report, settings, directory, output_names, temperatures, validation, n_replicas, hint)


def _list_output_files(settings: FitSettings, friends: Iterable[Path]) -> tuple[str, ...]:
    writes_stage1 = settings.z and not settings.stage1.load
    names = [name for name in RUN_FILES if name != STAGE1 or writes_stage1]
    names += [name for region in settings.validation for name in _list_region_files(region)]
    return (*names, *map(str, [FRIEND_INDEX, *friends] if friends else []))


def _open_inputs(settings: FitSettings) -> tuple[RunInputs, dict[str, RunInputs]]:
    """Open the samples and the validation regions, and give `settings` absolute paths and an explicit x."""
    inputs, regions = RunInputs(settings), {}
    inputs.resolve_paths(settings)
    for name, region in settings.validation.items():
        overrides = {key: getattr(region, key) for key in region.model_fields_set}
        regions[name] = RunInputs(settings.model_copy(update=overrides))
        regions[name].resolve_paths(region)
    settings.stage1.load = settings.stage1.load and str(Path(settings.stage1.load).absolute())
    settings.x = settings.x or _choose_default_x(settings, inputs)
    return inputs, regions


def _check_event_rule(settings: FitSettings, source: ConcatDataset) -> None:
    """Raise `OptionError`, before the training, if the objects' factors cannot be combined into an event weight."""
    check_object_combination(settings.object_combination, has_objects=bool(source.objects))
    if source.objects:
        kind = settings.effective_kind
        choose_event_rule(
            settings.z,
            settings.x,
            source.find_event_columns([*settings.z, *settings.x]),
            kind=kind,
            base_kind=kind,
            normalize=settings.normalize,
            yields=settings.yields,
            combination=settings.object_combination,
        )


def _choose_default_x(settings: FitSettings, inputs: RunInputs) -> list[str]:
    if inputs.exact_target is not None:
        return [str(name) for name in to_exact_target(inputs.exact_target, None, inputs.source.names).names]
    source, target = inputs.datasets_by_role.values()
    spectators = filter(source.has_inputs, settings.spectators)
    excluded = [*settings.z, *settings.keep, *source.list_input_columns([*spectators, *settings.event_id])]
    tables = Table(source, "source"), Table(target, "target")
    excluded += filter(tables[0].has_column, list_variation_weights(settings))
    x = list(map(str, list_default_features(*tables, [source.weight, target.weight], excluded, "x")))
    if len(x) > MAX_FEATURES:
        raise OptionError(f"x may be at most {MAX_FEATURES:,} columns, got all {len(x):,}; choose with ", Option("x"))
    suffix = f" and {len(x) - _MAX_LISTED_NAMES:,} more" if len(x) > _MAX_LISTED_NAMES else ""
    _log.warning(f"note: x is every other column: {', '.join(x[:_MAX_LISTED_NAMES])}{suffix}")
    return x


def _list_previous_files(directory: Path, loaded_stage1: str | None) -> list[str]:
    """Return the files of an earlier run that this run may not write, except a Stage 1 that this run reads."""
    reuses_stage1 = loaded_stage1 and (directory / STAGE1).exists() and (directory / STAGE1).samefile(loaded_stage1)
    regions = [path.name for name in _list_region_files("*") for path in directory.glob(name)]
    return [*([] if reuses_stage1 else [STAGE1]), *regions, *map(str, list_previous_friends(directory))]


def _list_region_files(region: str) -> list[str]:
    return [f"validation.{region}.{name}" for name in REPORT_FILES]


def _validate_regions(
    reweighter: BaseReweighter, regions: Mapping[str, RunInputs], options: dict[str, Any], directory: Path
) -> tuple[dict[str, ClosureReport], list[str]]:
    """Return the regions' reports and error messages. A failure, such as an empty region, must not discard the fit."""
    reports, errors = {}, []
    for name, inputs in regions.items():
        _log.info(f"Validation region {name}")
        try:
            reports[name] = compute_report(
                reweighter, inputs, options | {"record": {**options["record"], "Region": name}}
            )
        except ValueError as error:
            errors.append(f"validation.{name}: {' '.join(str(error).split())}")
        else:
            write_report(reports[name], directory, _list_region_files(name))
    return reports, errors


@contextmanager
def _use_cluster(scheduler: Any) -> Iterator[None]:
    if scheduler is None:
        yield
    else:
        with connect_scheduler(scheduler), parallel_config(backend="dask"):
            yield


def _compare_temperatures(
    reweighter: Reweighter | ConditionalReweighter,
    settings: FitSettings,
    source: Sample,
    target: Sample,
) -> tuple[TemperatureResult, ...]:
    if not settings.stage2.temperatures:
        return ()
    prior, model, record = source.get_weights(), reweighter.model_, reweighter.training_
    assert record is not None
    # A conditional ratio matches the target only together with the marginal.
    base_weight = prior * record.select_ratios(model, "marginal") if settings.kind == "conditional" else prior
    numeric_indices = [index for index, feature in enumerate(source.schema.features) if not feature.n_codes]
    results = []
    for kind, temperature in {settings.effective_kind: 1.0, **list_tempered_kinds(settings)}.items():
        ratio = record.select_ratios(model, kind)
        weights = {"source_weight": base_weight * ratio, "target_weight": target.weight}
        distances = [ks(source.columns[i], target.columns[i], **weights).statistic for i in numeric_indices]
        results.append(
            TemperatureResult(temperature, summarize(prior * ratio).ess, ratio.max(), max(distances, default=np.nan))
        )
    return tuple(sorted(results, key=lambda result: result.temperature))
