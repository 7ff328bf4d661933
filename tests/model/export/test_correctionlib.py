import json
from dataclasses import replace

import hypothesis.strategies
import numpy as np
import pytest

pytest.importorskip("correctionlib")

import correctionlib
from correctionlib import schemav2

import steelyard as sy
from steelyard.data.schema import Feature
from steelyard.model.export.correctionlib import circuit, export_correctionlib, forms, nodes, table
from steelyard.model.metadata import CardNotes
from steelyard.model.nodes import ComputedInput, Curve, External, Grid, Mapped
from tests.model.export.cases import CASE_NAMES, get_case, make_one_stage_model
from tests.model.reference import random_forest, random_network

FORMS = {
    "table": [
        "marginal",
        "encoding_table",
        "oblivious_table",
        "released_binned",
        "fitted_bins",
        "stored_totals",
        "stored_columns",
    ],
    "formula": ["thresholds", "encoding_formula", "oblivious_formula", "fitted_line", "stored_margins"],
}


@pytest.fixture
def export_and_load(tmp_path):
    def export_model(model, kind="joint", name="ratio.json"):
        result = export_correctionlib(model, kind, tmp_path / name)
        return result, correctionlib.CorrectionSet.from_file(str(result.path))

    return export_model


def evaluate_or_nan(correction, row):
    try:
        return correction.evaluate(*row)
    except RuntimeError, IndexError:
        return np.nan


@pytest.mark.parametrize("name", CASE_NAMES)
def test_correction_matches_model_ratios_and_errors(export_and_load, name):
    case, form = get_case(name), next((form for form, names in FORMS.items() if name in names), "network")
    result, corrections = export_and_load(case.model, case.kind)
    ratio = corrections["ratio"]
    assert [(variable.name, variable.type) for variable in ratio.inputs] == [
        (str(feature.name), "string" if feature.is_text else "real") for feature in case.features
    ]
    actual = [evaluate_or_nan(ratio, row) for row in case.iterate_arguments()]
    tolerance = (
        1e-14 if name == "encoding_table" else 1e-2 if name in ("smooth_network", "stored_default") else 2e-5
    )  # each smooth unit has an error of up to 0.002
    np.testing.assert_allclose(actual, case.expected, rtol=tolerance)
    assert form in ratio.description
    assert (result.error > 0) == (form == "network")
    schemav2.CorrectionSet.model_validate_json(result.path.read_text())


@hypothesis.settings(max_examples=100, derandomize=True, database=None, deadline=None)
@hypothesis.given(hypothesis.strategies.floats())
@hypothesis.example(1e16)
@hypothesis.example(-5e-324)
def test_numbers_round_trip_through_formula(value):
    formula = nodes.make_formula(f"x*{nodes.format_number(value)}", "x")
    echo = nodes.make_correction("echo", [Feature("x")], nodes.wrap_content(formula))
    np.testing.assert_equal(nodes.load_evaluators([echo])["echo"].evaluate(1.0), value)


def test_network_error_is_printed_and_recorded(export_and_load):
    case = get_case("smooth_network")
    result, corrections = export_and_load(case.model, name="ratio.json.gz")
    error = np.log([evaluate_or_nan(corrections["ratio"], row) for row in case.iterate_arguments()] / case.expected)
    assert result.error == pytest.approx(np.sqrt(np.nanmean(error**2)) / np.nanstd(np.log(case.expected)), rel=0.7)
    assert f"{result.error:.3%}" in str(result)
    assert f"{result.error:.3%}" in corrections["ratio"].description


def test_only_inexact_export_logs_warning(tmp_path, caplog):
    sy.Reweighter.from_model(get_case("fitted_bins").model).to_correctionlib(tmp_path / "exact.json")
    assert not caplog.text
    result = sy.Reweighter.from_model(get_case("smooth_network").model).to_correctionlib(tmp_path / "close.json")
    assert f"{result.error:.3%}" in caplog.text


def test_error_above_limit_raises(export_and_load, tmp_path, monkeypatch):
    monkeypatch.setattr(circuit, "_fit_smooth_activation", lambda: np.array([0, 0, 1.0, 0]) / 2)
    with pytest.raises(ValueError, match=r"the limit is 5%, so nothing was written; raise max_error"):
        export_and_load(get_case("smooth_network").model)
    assert not list(tmp_path.iterdir())


def test_incorrect_table_is_not_written(export_and_load, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "encode_input", lambda feature, content: content)
    with pytest.raises(RuntimeError, match="nothing was written"):
        export_and_load(get_case("encoding_table").model)
    assert not list(tmp_path.iterdir())


def test_histogram_exports_as_single_multibinning(export_and_load, rng):
    source, target = ({"pt": rng.uniform(0, 3, 500), "eta": rng.uniform(0, 2, 500)} for _ in range(2))
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(bins=[[0, 1, 2, 3], [0, 1.1, 2]])).fit(source, target)
    data = json.loads(export_and_load(fitted.model_)[0].path.read_text())["corrections"][0]["data"]
    assert (data["nodetype"], data["edges"]) == ("multibinning", [[-1e308, 1, 2, 1e308], [-1e308, 1.1, 1e308]])


def test_table_accepts_more_than_32_features(export_and_load):
    features = tuple(Feature(f"x{index}", has_missing=False) for index in range(40))
    grid = Grid((0,), (np.array([0.5]),), np.array([0.0, 1.0, 2.0]))
    _, corrections = export_and_load(make_one_stage_model(grid, features))
    assert "table" in corrections["ratio"].description
    assert corrections["ratio"].evaluate(*[1.0] * 40) == pytest.approx(np.e)


@pytest.mark.parametrize("form", ["table", "formula", "network"])
def test_up_and_down_match_rms_of_replica_weights(export_and_load, rng, monkeypatch, form):
    source, target = ({name: rng.normal(shift, 1, 2_000) for name in "xyzt"} for shift in (0, 0.2))
    fitted = sy.Reweighter(classifier=sy.HistogramClassifier(bins=[[-9, -1, 0, 1, 9]] * 4, combine="product"))
    if form == "network":  # the drift of z is smooth
        bins = sy.HistogramClassifier(bins=2)
        fitted = sy.ConditionalReweighter(z=["x"], x=["y", "z", "t"], stage1=bins, stage2=bins)
    fitted = fitted.set_params(n_replicas=8).fit(source, target).with_card(CardNotes("joint", normalize="target"))
    monkeypatch.setattr(forms, "_SMALL_TABLE_CELLS", 10_000 if form == "table" else 0)
    rows = {name: x[:20] for name, x in target.items()}
    _, corrections = export_and_load(fitted.model_)
    assert form in corrections["ratio"].description
    shifts = np.log(fitted.replica_weights(rows) / fitted.weights(rows)[:, None])
    factor = np.exp(np.sqrt((shifts**2).sum(axis=1) / 7))
    for name, power in (("ratio_up", 1), ("ratio_down", -1)):
        np.testing.assert_allclose(
            corrections[name].evaluate(*rows.values()),
            fitted.ratio(rows) * factor**power,
            5e-3 if form == "network" else 1e-6,
        )
        np.testing.assert_array_equal(
            corrections["ratio_systematics"].evaluate(name.removeprefix("ratio_"), *rows.values()),
            corrections[name].evaluate(*rows.values()),
        )


def test_incorrect_variation_is_not_written(export_and_load, tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "prod", lambda shape: np.inf)
    monkeypatch.setattr(forms, "format_sum", lambda terms: "(0)")
    with pytest.raises(RuntimeError, match="nothing was written"):
        export_and_load(get_case("fitted_bins").model)
    assert not list(tmp_path.iterdir())


def test_outdated_correctionlib_raises(export_and_load, monkeypatch):
    monkeypatch.setattr(correctionlib, "__version__", "2.7.0")
    assert "2.2 or later" in str(export_and_load(get_case("fitted_bins").model)[0])
    with pytest.raises(ImportError, match=r"pip install 'correctionlib>=2\.9'"):
        export_and_load(get_case("relu_network").model)


def test_unsupported_model_raises(export_and_load, rng):
    with pytest.raises(TypeError, match=r"SVC.*exported to correctionlib"):
        export_and_load(make_one_stage_model(External(np.sum, 3, "SVC")))
    texts = tuple(Feature(name, tuple(f"{code:03}" for code in range(200)), dtype="text") for name in "abc")
    line = Curve(0, np.array([0.0, 200]), np.array([0.0, 1]), 0.0)
    network = Mapped(tuple(replace(line, column=column) for column in range(3)), random_network(rng, [3, 2]))
    with pytest.raises(ValueError, match="too many combinations of categories"):
        export_and_load(make_one_stage_model(network, texts))
    with pytest.raises(ValueError, match="2,250,000 cells"):
        export_and_load(make_one_stage_model(Grid((0, 1), (np.arange(1498.0),) * 2, np.zeros((1500, 1500)))))
    with pytest.raises(TypeError, match="reads the output of trees"):
        export_and_load(
            make_one_stage_model(Mapped((ComputedInput(random_forest(rng, [4])), line), random_network(rng, [2, 2])))
        )
