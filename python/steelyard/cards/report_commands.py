"""The commands that write a report on files: for a saved model, and for weights from any tool."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from steelyard.apply.run import bind_dataset, get_text_flags
from steelyard.cards.card import load_settings, options_to_overrides
from steelyard.cards.inputs import RunInputs, log_duration
from steelyard.cards.names import format_name_hint
from steelyard.cards.output_directory import MODEL_FILE, lock_directory, stage_outputs
from steelyard.cards.settings import ROLES, ClosureSettings, ComparisonSettings
from steelyard.diagnostics.closure import closure
from steelyard.diagnostics.report import ClosureReport
from steelyard.estimators.base import BaseReweighter
from steelyard.estimators.reweighters import load
from steelyard.exceptions import Option, OptionError
from steelyard.io.dataset import Dataset

REPORT_FILES = ("report.html", "report.json")


def run_report(
    model: str | PathLike[str],
    out: str | PathLike[str],
    *,
    card: str | PathLike[str] | None = None,
    kind: str | None = None,
    set: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    n_jobs: int | None = None,
    **options: Any,
) -> ClosureReport:
    """Evaluate a saved model on files, as `steelyard report` does.

    Weights, definitions and missing-value markers default to those of the fit. Without a card, so do the cuts.

    Parameters
    ----------
    model : str or path-like
        The model file.
    out : str or path-like
        The directory for report.html and report.json.
    card : str or path-like, optional
        A YAML card, whose samples are used.
    kind : str, optional
        The kind of ratio to evaluate. By default, that of the fit's card, or else "joint".
    set : mapping, optional
        Values for dotted keys of the card. They take precedence over `options`.
    overwrite : bool, default False
        Whether to replace an existing report in `out`.
    n_jobs : int, optional
        The number of cores to use. By default, all that are available.
    **options
        Overrides of the card, as in `run_card`.

    Returns
    -------
    ClosureReport
    """
    model, directory = Path(model), Path(out)
    reweighter = load(model)
    card_defaults = reweighter.model_.metadata.card
    features = list(get_text_flags(reweighter.model_.schema.features))
    resident_model = directory / MODEL_FILE
    if resident_model.exists() and (directory / REPORT_FILES[0]).exists() and not model.samefile(resident_model):
        raise ValueError(f"{directory} holds another model and its report; choose another output")
    kind = reweighter.model_.choose_kind(kind or card_defaults.kind or "joint")

    overrides = options_to_overrides(options, set)
    cuts = {} if "cut" in overrides else card_defaults.cuts
    settings = load_settings(ComparisonSettings, card, overrides, {role: {"cut": cuts.get(role)} for role in ROLES})
    inputs = RunInputs(settings)
    for role, dataset in inputs.datasets_by_role.items():
        inputs.datasets_by_role[role] = bind_dataset(reweighter.model_, dataset, role, features)
    inputs.require_columns([], settings.spectators)
    options = build_report_options(settings, features, {"Model": str(model)}) | {"kind": kind, "n_jobs": n_jobs}
    input_paths = [model, *inputs.local_paths, *([Path(card)] if card else [])]
    with lock_directory(directory), stage_outputs(directory, REPORT_FILES, input_paths, overwrite=overwrite) as staging:
        report = compute_report(reweighter, inputs, options)
        write_report(report, staging)
    return report


def run_closure(
    card: str | PathLike[str] | None,
    out: str | PathLike[str],
    *,
    set: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    n_jobs: int | None = None,
    **options: Any,
) -> ClosureReport:
    """Evaluate weights from any tool on files, as `steelyard closure` does.

    Parameters
    ----------
    card : str or path-like or None
        A YAML card, or None if `options` give all settings.
    out : str or path-like
        The directory for report.html and report.json.
    set : mapping, optional
        Values for dotted keys of the card. They take precedence over `options`.
    overwrite : bool, default False
        Whether to replace an existing report in `out`.
    n_jobs : int, optional
        The number of cores to use. By default, all that are available.
    **options
        Overrides of the card, as in `run_card`. `ratio` and `conditional` are the arguments of `closure`, each as a
        column or an expression of the source, or of the files in `ratio_files`.

    Returns
    -------
    ClosureReport
    """
    directory = Path(out)
    settings = load_settings(ClosureSettings, card, options_to_overrides(options, set), {})
    if (directory / MODEL_FILE).exists():
        raise ValueError(f"{directory} holds a model and its report; choose another output")
    inputs = RunInputs(settings)
    input_paths = [*inputs.local_paths, *([Path(card)] if card else [])]

    ratios = settings.model_dump(include={"ratio", "conditional"}, exclude_none=True)
    if settings.ratio_files:
        if not ratios:
            raise OptionError(Option("ratio_files"), " needs ", Option("ratio"), ", the column to read from them")
        for key, column in ratios.items():
            objects = inputs.source.objects and column
            ratios[key] = Dataset(settings.ratio_files, weight=column, objects=objects, csv=settings.csv)
            input_paths += ratios[key].local_paths
    features = [*settings.z, *settings.x]
    inputs.require_columns(features, settings.spectators)
    options = build_report_options(settings, features if settings.x else None, {}) | ratios
    options |= {"features": settings.x or None, "z": settings.z or None, "missing": settings.missing or None}
    with (
        lock_directory(directory),
        stage_outputs(directory, REPORT_FILES, input_paths, overwrite=overwrite) as staging,
        log_duration("Evaluating"),
    ):
        report = closure(*inputs.get_datasets(), event_id=settings.event_id, n_jobs=n_jobs, **options)
        write_report(report, staging)
    return report


def build_report_options(
    settings: ComparisonSettings, features: Sequence[str] | None, record: Mapping[str, str]
) -> dict[str, Any]:
    """Return the keyword arguments of a report. Column names are validated here, since a long fit may precede it."""
    options = settings.report.model_dump(exclude_none=True)
    variables = [*(features or ()), *settings.spectators]
    for key, value in options.items():
        for name in value if features and isinstance(value, dict) else ():
            if name not in variables:
                raise ValueError(
                    f"report.{key}.{name} is not a feature or a spectator{format_name_hint(name, variables)}"
                )
    return options | {"spectators": settings.spectators or None, "record": record}


def compute_report(reweighter: BaseReweighter, inputs: RunInputs, options: Mapping[str, Any]) -> ClosureReport:
    """Compute the report of `reweighter` on `inputs`, and log the time that it takes."""
    with log_duration("Evaluating"):
        return reweighter.report(*inputs.get_datasets(), **options)


def write_report(report: ClosureReport, directory: Path, file_names: Sequence[str] = REPORT_FILES) -> None:
    """Write `report` to `directory`. `file_names` are those of the HTML file and of the JSON file."""
    report.to_html(directory / file_names[0])
    report.to_json(directory / file_names[1])
