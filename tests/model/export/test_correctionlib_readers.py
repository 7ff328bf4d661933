"""Files for old versions of correctionlib. `make test-correctionlib` also loads them in those versions."""

import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

pytest.importorskip("correctionlib")

import correctionlib

from steelyard.data.schema import Feature
from steelyard.exceptions import OptionError
from steelyard.model.export.correctionlib import export_correctionlib
from steelyard.model.nodes import Network
from tests.model.export.cases import CASE_NAMES, get_case, make_one_stage_model

READER_PYTHONS = os.environ.get("CORRECTIONLIB_PYTHONS", "").split()
QUICK_CASES = ["encoding_table", "encoding_formula", "encoding_network", "fitted_bins", "fitted_line"]
NODE_TYPES_OF_2_2 = {"binning", "multibinning", "category", "formula", "formularef", "transform"}
MAX_NESTING = 200  # pydantic's limit, which `correction merge` and `correction validate` inherit

EVALUATION_SCRIPT = """
import correctionlib, json, sys

def evaluate(correction, row):
    try:
        return correction.evaluate(*row)
    except (RuntimeError, IndexError):
        return float("nan")

corrections = correctionlib.CorrectionSet.from_file(sys.argv[1])
print(json.dumps([[evaluate(corrections[name], row) for row in rows] for name, rows in json.load(sys.stdin)]))
"""


@pytest.fixture(scope="module")
def export_case(tmp_path_factory):
    """A function that returns the path of a case's file for correctionlib 2.2.2, in a correction of the case's name."""
    directory = tmp_path_factory.mktemp("readers")

    @cache
    def export_file(name):
        case, path = get_case(name), directory / f"{name}.json"
        return export_correctionlib(case.model, case.kind, path, name=name, reader_version="2.2.2", max_error=0.5).path

    return export_file


def evaluate_or_nan(correction, row):
    try:
        return correction.evaluate(*row)
    except RuntimeError, IndexError:
        return np.nan


def iterate_nodes(value, depth=0):
    """Yield each node of a JSON value, with its depth."""
    if isinstance(value, dict) and "nodetype" in value:
        yield value, depth
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iterate_nodes(child, depth + 1)


@pytest.mark.parametrize("name", QUICK_CASES)
def test_file_uses_only_the_schema_of_its_reader(export_case, name):
    for node, depth in iterate_nodes(json.loads(export_case(name).read_text())):
        assert node["nodetype"] in NODE_TYPES_OF_2_2
        assert depth < MAX_NESTING
        if node["nodetype"] == "formula":
            assert len(node["variables"]) <= 4
            assert "x[" not in node["expression"]
        elif node["nodetype"] in ("binning", "multibinning"):
            edges = node["edges"] if node["nodetype"] == "binning" else sum(node["edges"], [])  # noqa: RUF017
            assert set(map(type, edges)) == {float}  # neither an integer, nor "inf", nor a uniform binning
            assert set(map(type, node["content"])) <= {float, dict}


@pytest.mark.parametrize(
    ("reader_version", "form"), [("2.2.2", "table"), ("2.7.0", "table"), ("2.8", "formula"), ("2.10", "formula")]
)
def test_formula_of_five_features_needs_version_2_8(tmp_path, reader_version, form):
    features = tuple(Feature(name, low=-1.0, high=1.0) for name in "abcde")
    model = make_one_stage_model(Network((np.eye(5, 1),), (np.zeros(1),)), features)
    result = export_correctionlib(model, "joint", tmp_path / "a.json", reader_version=reader_version, max_error=0.5)
    assert form in str(result)
    assert ("x[" in result.path.read_text()) == (form == "formula")


def test_sum_of_tables_encodes_and_rejects_inputs_as_the_model_does(export_case):
    case = get_case("encoding_network")
    correction = correctionlib.CorrectionSet.from_file(str(export_case("encoding_network")))["encoding_network"]
    actual = np.log([evaluate_or_nan(correction, row) for row in case.iterate_arguments()])
    expected = np.log(case.expected)
    assert "sum of" in correction.description
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert np.nanstd(actual - expected) < 0.2 * np.nanstd(expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"reader_version": version} for version in ("2.1", "2", "latest", "CMSSW_14_1")),
        *({"name": name} for name in ("", " ", "a\0b", None)),
        *({"max_error": error} for error in (-0.1, 5, np.nan, "0.1")),
    ],
)
def test_invalid_option_raises(tmp_path, options):
    with pytest.raises(OptionError, match=f"^{next(iter(options))} must be"):
        export_correctionlib(get_case("fitted_bins").model, "joint", tmp_path / "a.json", **options)
    assert not list(tmp_path.iterdir())


def assert_reader_agrees(python, path, export_case, names):
    """Compare each systematic of the cases `names`, in `path` and `python`, with its own file in this process."""
    calls, expected = [], []
    for name in names:
        case, corrections = get_case(name), correctionlib.CorrectionSet.from_file(str(export_case(name)))
        rows = list(case.iterate_arguments())
        keys = ("nominal", "up", "down", "undefined", *case.model.variations)
        for correction_name in corrections:
            has_systematic = correction_name.endswith("_systematics")
            arguments = [(key, *row) for key in keys for row in rows] if has_systematic else rows
            calls.append((correction_name, arguments))
            expected.append([evaluate_or_nan(corrections[correction_name], row) for row in arguments])
    output = subprocess.check_output([python, "-I", "-c", EVALUATION_SCRIPT, path], input=json.dumps(calls), text=True)
    for (correction_name, _), actual, ratios in zip(calls, json.loads(output), expected, strict=True):
        np.testing.assert_allclose(actual, ratios, rtol=1e-9, err_msg=correction_name)


@pytest.mark.parametrize("python", READER_PYTHONS)
@pytest.mark.parametrize("name", CASE_NAMES)
def test_old_reader_gives_the_same_ratios_and_errors(export_case, python, name):
    assert_reader_agrees(python, export_case(name), export_case, [name])


@pytest.mark.parametrize("python", [sys.executable, *READER_PYTHONS])
def test_files_of_different_names_can_be_merged(export_case, tmp_path, python):
    command = [python, "-I", "-m", "correctionlib.cli", "merge", *map(export_case, QUICK_CASES)]
    (path := tmp_path / "merged.json").write_bytes(subprocess.check_output(command))
    assert_reader_agrees(python, path, export_case, QUICK_CASES)
