"""The commands. Each takes its flags as keyword arguments, calls the library and prints the result.

Each imports its dependencies when it runs, so that `--help` loads none of them and `apply` does not load scikit-learn.
A command that writes reports returns them.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from steelyard.cli.console import print_message, print_result

if TYPE_CHECKING:
    from steelyard.diagnostics.report import ClosureReport
    from steelyard.model.predict import RatioModel


def execute_demo(demo_name: str, output: Path, overwrite: bool = False) -> None:
    from steelyard.demos import detector, sugiyama

    if demo_name == "sugiyama":
        sugiyama.run_demo(output, print_result)
    else:
        detector.run_demo(output, print_result, overwrite=overwrite)


def execute_fit(card: Path | None, output: Path, **options: Any) -> list[ClosureReport]:
    from steelyard.cards.run import run_card

    run = run_card(card, output, **options)
    print_result(f"\n{run}")
    return [run.report, *run.validation.values()]


def execute_apply(model_path: Path, files: Any, output: Path, **options: Any) -> None:
    from steelyard.apply.run import apply_model
    from steelyard.model.serialization import load_model

    model = load_model(model_path)
    if len(files) == 1 and files[0].endswith((".yml", ".yaml")):
        from steelyard.cards.inputs import read_source
        from steelyard.cards.variations import read_source_changes

        if model.variations:
            options["source_changes"] = read_source_changes(files[0], list(map(str, model.schema.names)))
        files = read_source(files[0], options.pop("cut", None))
    if options.get("normalize") == "none":
        options["normalize"] = None
    result = apply_model(model, files, output, protect=[model_path], **options)
    _warn_if_custom_kind(model, result.kind)
    if result.cut and result.cut == model.metadata.card.object_cut:
        print_message(f"note: every event is weighted, and as in the fit only objects where {result.cut} get a factor")
    elif (cut := model.metadata.card.cuts.get("source")) and not result.cut:
        unit = "object" if result.objects else "row"
        print_message(f"note: the model was fitted where {cut}; without --cut, it is applied to every {unit}")
    print_result(str(result))


def execute_report(model_path: Path, output: Path, **options: Any) -> list[ClosureReport]:
    from steelyard.cards.report_commands import run_report

    report = run_report(model_path, output, **options)
    return _print_report(report, output)


def execute_closure(card: Path | None, output: Path, **options: Any) -> list[ClosureReport]:
    from steelyard.cards.report_commands import run_closure

    report = run_closure(card, output, **options)
    return _print_report(report, output)


def execute_export(
    model_path: Path, output: Path, kind: str | None = None, overwrite: bool = False, **options: Any
) -> None:
    from steelyard.apply.outputs import check_outputs, create_output_directory
    from steelyard.model.export.formats import export_model
    from steelyard.model.serialization import load_model

    model = load_model(model_path)
    _warn_if_custom_kind(model, model.choose_kind(kind))
    check_outputs([output], [model_path], overwrite=overwrite)
    with create_output_directory(output.parent):
        print_result(str(export_model(model, output, kind=kind, **options)))


def _warn_if_custom_kind(model: RatioModel, kind: str) -> None:
    if model.metadata.get_base_kind(kind) == "custom":
        print_message(f"note: kind {kind} is no density ratio")


def _print_report(report: ClosureReport, directory: Path) -> list[ClosureReport]:
    """Print `report`, and return it as the result of a command."""
    print_result(f"\n{report}\n\nWrote report.html and report.json to {directory}")
    return [report]
