"""The arguments of every command. This module has no slow imports, so that --help is immediate.

A flag's destination is a keyword of the library call behind its command. An absent flag is omitted from the result.
"""

import re
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
    _ActionsContainer,
    _ArgumentGroup,
)
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from steelyard._support.redaction import redact_urls
from steelyard.cards.classifiers import CLASSIFIERS
from steelyard.cards.names import split_names
from steelyard.cli import commands

_EXAMPLES = {
    "steelyard": """
  steelyard demo
  steelyard fit --source mc/*.root --target data/*.root --x pt,eta -o results
  steelyard apply results/model.steelyard more/*.root -o weights.parquet

`steelyard COMMAND --help` lists a command's flags. The exit status is 0 for success,
2 for bad input, 3 for a failed verdict under --strict, and 1 for anything else.""",
    "demo": """
  steelyard demo -o demo
  steelyard demo sugiyama""",
    "fit": """
  steelyard fit card.yml -o results
  steelyard fit --source mc/*.root --target data/*.root --z pt,eta --x r9,iso \\
      --source-weight weight --cut '(pt > 25) & (abs(eta) < 2.5)' --kind joint -o results
  steelyard fit icenet.yml --source mc.parquet --target data.parquet --x r9,iso -o results
  steelyard fit results/card.yml --set seed=1 -o again""",
    "apply": """
  steelyard apply results/model.steelyard signal/*.root --kind conditional --keep run,event -o weights.parquet
  steelyard apply results/model.steelyard signal/*.root --kind conditional -o 'friends/{stem}.root'
  steelyard apply results/model.steelyard signal.yml --replicas -o 'friends/{dataset}/{stem}.root'

A run that was interrupted resumes where it stopped when it is repeated.""",
    "report": """
  steelyard report results/model.steelyard --source mc2.root --target data2.root --strict -o check
  steelyard report results/model.steelyard results/card.yml --cut 'mt > 70' -o sideband""",
    "closure": """
  steelyard closure --source mc.root --target data.root --ratio sf --x pt,eta -o check
  steelyard closure --source mc.root --target data.root --ratio-files theirs.root --ratio sf -o check""",
    "export": """
  steelyard export results/model.steelyard --kind conditional -o correction.hpp
  steelyard export results/model.steelyard --kind conditional -o correction.json --name dy --reader-version 2.6.4
  steelyard export results/model.steelyard --kind conditional -o correction.onnx""",
}


class _Parser(ArgumentParser):
    def __init__(self, prog: str, description: str, **options: Any) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=f"examples:{_EXAMPLES[prog.split()[-1]]}",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=SUPPRESS,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        hint = f"See {self.prog} --help. A value that starts with a minus sign needs the form --flag=-value"
        self.exit(2, f"steelyard: error: {redact_urls(message)}\n  {hint}\n")


class _VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"steelyard {version('steelyard')}")
        parser.exit()


class _KeyValueAction(Action):
    """Collects NAME=VALUE in a dict. NAME may be an expression, so the = of a comparison is not a separator."""

    def __call__(self, parser: ArgumentParser, flags: Namespace, text: Any, flag: str | None = None) -> None:
        pair = re.split(r"(?<![<>=!])=(?!=)", text, maxsplit=1)
        if len(pair) < 2:
            parser.error(f"{flag} takes {self.metavar}, got {text!r}")
        vars(flags).setdefault(self.dest, {})[pair[0].strip()] = pair[1].strip()


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the flags by destination, the command's function as "execute_command", and text options under "csv"."""
    flags = vars(_build_parser().parse_args(argv))
    for name in list(flags):
        if name.startswith("csv."):
            flags.setdefault("csv", {})[name.removeprefix("csv.")] = flags.pop(name)
    return flags


@cache
def _build_parser() -> ArgumentParser:
    parser = _Parser("steelyard", "Weights that make a source sample look like a target sample, and a verdict.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, add_arguments, execute_command, summary in (
        (
            "demo",
            _add_demo_arguments,
            commands.execute_demo,
            "generate samples, fit, reuse the ratio, and write a card",
        ),
        (
            "fit",
            _add_fit_arguments,
            commands.execute_fit,
            "learn the ratio; write the model, out-of-fold weights and a report",
        ),
        ("apply", _add_apply_arguments, commands.execute_apply, "write a model's weights for every row of some files"),
        (
            "report",
            _add_report_arguments,
            commands.execute_report,
            "evaluate a model's weights on a source and a target",
        ),
        (
            "closure",
            _add_closure_arguments,
            commands.execute_closure,
            "evaluate any tool's weights on a source and a target",
        ),
        (
            "export",
            _add_export_arguments,
            commands.execute_export,
            "write one kind of ratio as a C++ header, for correctionlib, or as ONNX",
        ),
    ):
        command = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(execute_command=execute_command)
        add_arguments(command)
        command.add_argument("--overwrite", action="store_true", help="replace earlier output, though never an input")
    for command in (parser, *subparsers.choices.values()):
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "demo_name",
        nargs="?",
        choices=("detector", "sugiyama"),
        default="detector",
        help="simulation against data (the default), or the covariate shift of Sugiyama et al. (2007)",
    )
    _add_output(parser, "DIR", "the directory to write to (steelyard-demo)", default=Path("steelyard-demo"))


def _add_fit_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [CARD] [--source FILE... --target FILE...] [options] -o DIR"
    _add_card(parser, "steelyard's or icenet's")
    _add_output(parser, "DIR", "the directory for the model, weights, report and resolved card")
    samples = _add_samples(parser)
    _add_exact_targets(samples)
    _add_event_options(samples)
    _add_name_list(samples, "--keep", "source columns to copy into weights.parquet")
    _add_option(
        samples, "--friends", "FORMAT", "also write each source file's weights separately: root, parquet or csv"
    )
    method = parser.add_argument_group("method")
    _add_name_list(method, "--z", "the conditioning columns; without them there is one stage")
    _add_name_list(method, "--x", "the columns to correct (by default, all that have no other role)")
    _add_option(method, "--kind", "KIND", "joint, marginal or conditional: the ratio to write; required with --z")
    _add_option(method, "--strategy", "NAME", "amortized (Type I, the default), non-amortized (II) or single")
    _add_option(method, "--classifier", "NAME", f"for every stage: {', '.join(CLASSIFIERS)}")
    _add_option(method, "--stage1", "FILE", "reuse the stage1.steelyard of an earlier run")
    _add_option(method, "--max-ratio", "CAP", "the cap on the ratio: a number, auto (the default) or none")
    _add_option(method, "--normalize", "YIELD", "the yield of the weights: source (the default), target or none")
    _add_name_list(method, "--balance", "auto (the default), none, or what must match exactly: means, or some columns")
    _add_object_combination(method)
    _add_option(
        method, "--replicas", "N", "how many replicas show the ratio's uncertainty: auto (the default) or a count"
    )
    _add_switch(method, "--write-replicas", "write_replicas", True, "add a column of weights for each replica")
    _add_option(method, "--seed", "N", "seeds the folds and the classifiers (0)")
    _add_switch(method, "--no-preserve-z", "preserve_z", False, "let the conditional ratio move the z spectrum")
    _add_switch(method, "--in-sample", "out_of_fold", False, "write the deployed model's weights, not out-of-fold ones")
    _add_report_options(parser)
    _add_option(parser, "--scheduler", "ADDRESS", "train, and pass over large samples, on this Dask cluster")


def _add_apply_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE... [options] -o OUT"
    _add_model(parser)
    text = "Parquet, ROOT, CSV or TSV files, or globs; or a .yml card, for its source and its variations' priors"
    parser.add_argument("files", nargs="+", metavar="FILE", help=text)
    text = "a .parquet, .root, .csv or .tsv file; with {dataset} in it, one per dataset; with {stem}, one per input"
    _add_output(parser, "OUT", text)
    _add_friend_files(parser, "--friend-files")
    _add_option(parser, "--prior", "WEIGHT", "a column, an expression or 1 (the fit's source weight)")
    parser.add_argument("--normalize", choices=("source", "target", "none"), help="the yield to keep (as in the fit)")
    _add_option(parser, "--cut", "CONDITION", "rows that fail it get no ratio and weight 0; it replaces a card's")
    text = "give a factor to objects outside the fit's cut on objects too"
    parser.add_argument("--all-objects", action="store_true", help=text)
    _add_object_combination(parser)
    _add_name_list(parser, "--keep", "columns to copy into the output")
    parser.add_argument("--replicas", action="store_true", help="add a column of weights for each replica")
    text = "a row with a value that has no learned ratio is an error (the default), or gets ratio one and is counted"
    parser.add_argument("--unknown", choices=("error", "one"), help=text)
    _add_read_options(parser)
    _add_job_count(parser)
    _add_option(parser, "--scheduler", "ADDRESS", "distribute the files over this Dask cluster")


def _add_report_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [CARD] [--source FILE... --target FILE...] [options] -o DIR"
    _add_model(parser)
    _add_card(parser, "for its samples")
    _add_output(parser, "DIR", "the directory for report.html and report.json")
    samples = _add_samples(parser)
    samples.description = "Without a card, weights and cuts default to those of the fit."
    _add_exact_targets(samples)
    _add_report_options(parser)


def _add_closure_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [CARD] [--source FILE... --target FILE...] [options] -o DIR"
    _add_card(parser, "for its samples and columns")
    _add_output(parser, "DIR", "the directory for report.html and report.json")
    _add_event_options(_add_samples(parser))
    group = parser.add_argument_group("what to evaluate")
    _add_option(
        group, "--ratio", "COLUMN", "the correction, which multiplies the source's weight; a column or an expression"
    )
    _add_option(group, "--conditional", "COLUMN", "a correction of x given z, which should preserve the z spectrum")
    text = "the files that hold those columns, if the source's do not, with a row for each of its rows"
    _add_option(group, "--ratio-files", "FILE", text, nargs="+", action="extend")
    _add_name_list(group, "--x", "the columns to compare (by default, all that have no other role)")
    _add_name_list(group, "--z", "columns in whose slices the others are compared as well")
    _add_report_options(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_output(parser, "OUT", "its extension selects the format: .hpp, .json or .json.gz, or .onnx")
    _add_switch(parser, "--replicas", "replicas", True, "C++: with the replicas")
    parser.add_argument("--name", help="correctionlib: the correction's name (ratio)")
    parser.add_argument(
        "--reader-version", metavar="VERSION", help="correctionlib: the oldest version that must load the file"
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="FRACTION",
        help="correctionlib: the largest acceptable error (0.05)",
    )
    _add_switch(parser, "--float32", "dtype", "float32", "ONNX: use float32 inputs and outputs, not float64")
    _add_switch(parser, "--text-codes", "text", "codes", "ONNX: take text features as numbers")


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model_path", type=Path, metavar="MODEL", help="the model.steelyard of a fit")
    parser.add_argument(
        "--kind", help="with two stages: joint, marginal or conditional, unless the fit's card fixed it"
    )


def _add_card(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "card", nargs="?", type=Path, default=None, metavar="CARD", help=f"a YAML card, {purpose}; flags override it"
    )


def _add_output(parser: ArgumentParser, metavar: str, text: str, default: Path | None = None) -> None:
    parser.add_argument("-o", "--output", type=Path, default=default, required=not default, metavar=metavar, help=text)


def _add_samples(parser: ArgumentParser) -> _ArgumentGroup:
    group = parser.add_argument_group("samples")
    for role, meaning in (("source", "to reweight"), ("target", "to match")):
        text = f"the sample {meaning}: Parquet, ROOT, CSV or TSV files, or globs"
        _add_option(group, f"--{role}", "FILE", text, nargs="+", action="extend")
        _add_option(group, f"--{role}-weight", "WEIGHT", "a column, or an expression such as 'w * q1 * q2'")
        _add_friend_files(group, f"--{role}-friend-files")
    _add_option(group, "--cut", "CONDITION", "keep only the rows of both samples where, say, '(pt > 25) & (n >= 1)'")
    _add_name_list(group, "--spectators", "columns to test in the report but not to train on")
    return group


def _add_friend_files(group: _ActionsContainer, flag: str) -> None:
    text = "more columns of the same rows: one file for each input, or a pattern such as 'sweights/{stem}.root'"
    _add_option(group, flag, "FILE", text, nargs="+", action="extend")


def _add_exact_targets(group: _ActionsContainer) -> None:
    _add_option(group, "--target-histogram", "NAME", "the target is this histogram in its ROOT file")
    _add_option(group, "--target-count", "COLUMN", "the target is a table with one row a cell, and its count here")
    text = "the numbers in that table represent bins, as their centers or their lower edges"
    group.add_argument("--bin-position", choices=["center", "lower"], help=text)
    _add_option(group, "--target-margins", "FILE", "the target is a CSV of fractions and means: feature,category,value")


def _add_event_options(group: _ActionsContainer) -> None:
    _add_name_list(group, "--event-id", "rows that are equal in all of these columns are one event")
    _add_option(group, "--missing", "NUMBER", "a number that marks a missing value, such as -999", action="append")


def _add_read_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    _add_option(group, "--tree", "NAME", "the TTree or RNTuple, where a ROOT file has several")
    _add_option(group, "--friend-tree", "NAME", "the same for friend files")
    _add_option(group, "--objects", "NAME", "a row is one of an event's objects, such as Muon for Muon_pt")
    _add_key_values(group, "--define", "define", "NAME=EXPRESSION", "a column that the files lack")
    _add_option(
        group, "--header-line", "N", "the line of a text file that names the columns, from 1", dest="csv.header_line"
    )
    _add_switch(group, "--units-row", "csv.units_row", True, "skip the row under the header")
    _add_option(
        group, "--delimiter", "CHAR", "by default, the header's most frequent of tab ; , |", dest="csv.delimiter"
    )
    _add_option(group, "--decimal", "MARK", "the decimal mark: . (the default) or ,", dest="csv.decimal")
    _add_option(group, "--thousands", "MARK", "the thousands separator: . or , or ' or a space", dest="csv.thousands")
    _add_option(group, "--encoding", "NAME", "such as cp1252 or utf-16 (utf-8)", dest="csv.encoding")
    _add_option(group, "--na", "VALUE", "an additional marker of a missing value", action="append", dest="csv.na")
    _add_name_list(group, "--text", "columns that are text, though they look like numbers", dest="csv.text")


def _add_report_options(parser: ArgumentParser) -> None:
    """Add the options that are common to the commands that take a card and write a report."""
    group = parser.add_argument_group("the report")
    _add_option(group, "--bins", "N", "the number of bins of each variable")
    _add_key_values(group, "--label", "labels", "COLUMN=TEXT", "a variable's name on the axes")
    _add_key_values(group, "--unit", "units", "COLUMN=TEXT", "a variable's unit")
    _add_option(group, "--ratio-panel", "WHICH", "source/target (the default) or target/source")
    _add_option(group, "--variance", "WHOSE", "the errors in the chi-square: both (the default), source or target")
    _add_option(group, "--max-ks", "SIZE", "the KS distance above which a significant mismatch fails")
    _add_option(group, "--max-auc", "SIZE", "the same for a fresh classifier's AUC")
    group.add_argument("--strict", action="store_true", help="exit with status 3 if a verdict is fail")
    _add_read_options(parser)
    text = "any key of a card, such as stage2.max_factor=50 or source.DY.scale=2"
    _add_option(parser, "--set", "KEY=VALUE", text, action="append")
    _add_job_count(parser)


def _add_job_count(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-j", "--jobs", dest="n_jobs", type=_parse_job_count, metavar="N", help="cores to use (all available)"
    )


def _parse_job_count(text: str) -> int:
    if not re.fullmatch(r"-?[1-9]\d*", text):
        raise ArgumentTypeError(f"must be a number of cores, or -1 for all, got {text!r}")
    return int(text)


def _add_object_combination(group: _ActionsContainer) -> None:
    _add_option(
        group, "--object-combination", "RULE", "an event's weight from its objects': product, fake_factor or none"
    )


def _add_option(group: _ActionsContainer, flag: str, metavar: str, text: str, **options: Any) -> None:
    group.add_argument(flag, metavar=metavar, help=text, **options)


def _add_switch(group: _ActionsContainer, flag: str, destination: str, value: object, text: str) -> None:
    group.add_argument(flag, dest=destination, action="store_const", const=value, help=text)


def _add_name_list(group: _ActionsContainer, flag: str, text: str, **options: Any) -> None:
    _add_option(group, flag, "A,B", text, type=split_names, action="extend", **options)


def _add_key_values(group: _ActionsContainer, flag: str, destination: str, metavar: str, text: str) -> None:
    _add_option(group, flag, metavar, f"{text}; repeatable", dest=destination, action=_KeyValueAction)
