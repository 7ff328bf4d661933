import json
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from steelyard.data.schema import Feature
from steelyard.data.table import Table
from steelyard.model.export.onnx import export_onnx
from steelyard.model.export.onnx.ops import OnnxTranslator
from steelyard.model.nodes import External, Sum
from steelyard.model.predict import evaluate_ratios
from tests.model.export.cases import (
    CASE_NAMES,
    OLD_PYTHON,
    compute_variation_weights,
    get_case,
    get_varied_case,
    make_one_stage_model,
    needs_old_runtimes,
)
from tests.model.reference import (
    random_forest,
    random_grid,
    random_network,
    random_polynomial,
    random_rows,
    two_stage_model,
)


@pytest.fixture
def export_and_load(tmp_path):
    def export_model(model, kind="joint", **options):
        export_onnx(model, kind, tmp_path / "ratio.onnx", **options)
        return onnxruntime.InferenceSession(tmp_path / "ratio.onnx")

    return export_model


@pytest.mark.parametrize("kind", ["joint", "marginal", "custom"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_graph_matches_model(rng, export_and_load, kind, dtype):
    model, rows = two_stage_model(rng), (2 * random_rows(rng, 500)).astype(dtype)
    rows[::7, 0] = -999
    expected = evaluate_ratios(model, kind, np.where(rows == -999, np.nan, rows))
    names = ["pt"] if kind == "marginal" else ["pt", "eta", "n"]
    session = export_and_load(model, kind, dtype=dtype)
    ratio, log_ratio = session.run(None, {"features": rows[:, : len(names)]})
    assert ratio.dtype == dtype
    np.testing.assert_allclose(ratio, expected, rtol=2e-6, strict=dtype is np.float64)
    np.testing.assert_allclose(log_ratio, np.log(expected), atol=2e-6)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["kind"], json.loads(metadata["features"])) == (kind, names)
    assert float(metadata["scale"]) == model.ratio_specs[kind].source_scale
    assert float(metadata["target_scale"]) == model.ratio_specs[kind].target_scale


@pytest.mark.parametrize(("name", "dtype"), [("bins", np.float64), ("line", np.float32)])
def test_variations_are_a_third_output(export_and_load, name, dtype):
    case = get_varied_case(name)
    session = export_and_load(case.model, dtype=dtype)
    ratio, _, ratios = session.run(None, {"features": np.column_stack([*case.rows.values()]).astype(dtype)})
    variations = json.loads(session.get_modelmeta().custom_metadata_map["variations"])
    assert [variation["name"] for variation in variations] == ["top_up", "generator", "top_down", "scale"]
    assert [variation["prior"] for variation in variations] == [None, None, None, "1 + 0.2 * (y > 0)"]
    np.testing.assert_allclose(ratio, case.expected, rtol=1e-5)
    weights = ratios * [variation["target_scale"] for variation in variations]
    np.testing.assert_allclose(weights, compute_variation_weights(case, "target"), rtol=1e-5)


def test_trees_and_grids_agree_at_every_threshold(rng, export_and_load):
    forest, grid = random_forest(rng, [30, 1, 9], 1, n_flipped=5), random_grid(rng, (0, 1), (9, 0))
    model = make_one_stage_model(Sum((forest, grid), (1.0, 1.0)))
    thresholds = np.r_[forest.threshold, forest.flip_at, grid.cuts[0], np.nan, np.inf, -np.inf]
    rows = np.repeat(
        np.r_[thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)][:, None], 3, axis=1
    )
    np.testing.assert_allclose(
        export_and_load(model).run(None, {"features": rows})[0], evaluate_ratios(model, "joint", rows), 1e-6
    )


@pytest.mark.parametrize(("degree", "knots"), [(0, ()), (3, ()), (4, (1, 2, 9))])
def test_polynomial_matches_model(rng, export_and_load, degree, knots):
    model, rows = (
        make_one_stage_model(random_polynomial(rng, 9, degree, knots)),
        random_rows(rng, 50, missing_fraction=0),
    )
    np.testing.assert_allclose(
        export_and_load(model).run(None, {"features": rows})[0], evaluate_ratios(model, "joint", rows), 1e-12
    )


@pytest.mark.parametrize("with_numbers", [True, False])
def test_string_input_rejects_unknown_category(rng, export_and_load, with_numbers):
    features = (Feature("region", ("barrel", "endcap")), Feature("pt"))[: 1 + with_numbers]
    model = make_one_stage_model(replace(random_grid(rng, (0,), (1,)), cuts=(np.array([0.5]),)), features)
    session, numbers = export_and_load(model), {"features": np.zeros((3, 1))} if with_numbers else {}
    ratio = session.run(None, {"text": np.array([["endcap"], ["barrel"], [""]], object)} | numbers)[0]
    columns = model.schema.read_columns(Table({"region": ["endcap", "barrel", None], "pt": [0, 0, 0]}, "rows"))
    np.testing.assert_allclose(ratio, evaluate_ratios(model, "joint", columns))
    with pytest.raises(InvalidArgument, match="column 'region' has a category not in training"):
        session.run(None, {"text": np.array([["endcap"], ["forward"], [""]], object)} | numbers)


@pytest.mark.parametrize(
    ("sizes", "activation", "invalid_value"),
    [*(([3, 8], name, np.nan) for name in ("relu", "tanh", "logistic", "smooth")), ([3], "relu", np.inf)],
)
def test_nonfinite_logit_raises(rng, export_and_load, sizes, activation, invalid_value):
    model, rows = (
        make_one_stage_model(random_network(rng, sizes, activation, np.float32)),
        np.array([[0, 1, 2], [0, invalid_value, 2]]),
    )
    with pytest.raises(ValueError, match="no finite output"):
        evaluate_ratios(model, "joint", rows)
    with pytest.raises(InvalidArgument, match="no finite output"):
        export_and_load(model).run(None, {"features": rows})


@pytest.mark.parametrize("n_rows", [0, 1, 5])
def test_constant_model_gives_one_ratio_per_row(export_and_load, n_rows):
    ratio = export_and_load(make_one_stage_model(Sum((), (), 0.5))).run(
        None, {"features": np.full((n_rows, 3), np.nan)}
    )[0]
    np.testing.assert_allclose(ratio, np.full(n_rows, np.exp(0.5)), strict=True)


def test_incorrect_graph_is_not_written(rng, export_and_load, tmp_path, monkeypatch):
    emit = OnnxTranslator._emit_tree_ensemble
    monkeypatch.setattr(OnnxTranslator, "_emit_tree_ensemble", lambda *arguments: emit(*arguments[:-1], "BRANCH_LT"))
    with pytest.raises(RuntimeError, match="nothing was written"):
        export_and_load(make_one_stage_model(random_forest(rng, [9] * 3)))
    assert not list(tmp_path.iterdir())


def test_external_classifier_raises(export_and_load):
    with pytest.raises(TypeError, match=r"SVC.*exported to ONNX"):
        export_and_load(make_one_stage_model(External(np.sum, 3, "SVC")))


def make_numeric_input(case, categories):
    """Encode each string as its index in `categories`, and an unlisted string as the next index."""

    def encode_column(feature):
        labels = categories.get(str(feature.name))
        values = case.rows[feature.name]
        return values if labels is None else [np.nan if x is None else [*labels, x].index(x) for x in values]

    return np.column_stack([*map(encode_column, case.features)]).astype(float)


def test_categories_can_be_passed_as_codes(export_and_load):
    case = get_case("encoding_table")
    session = export_and_load(case.model, text="codes")
    assert [graph_input.name for graph_input in session.get_inputs()] == ["features"]
    rows = make_numeric_input(case, json.loads(session.get_modelmeta().custom_metadata_map["categories"]))
    is_known = ~np.isnan(case.expected)
    np.testing.assert_allclose(session.run(None, {"features": rows[is_known]})[0], case.expected[is_known], 1e-12)
    for column, unknown in [(3, 2), (3, -1), (3, 0.5), (3, np.nan), (2, 8)]:
        row = rows[is_known][:1]
        row[0, column] = unknown
        with pytest.raises(InvalidArgument, match="training"):
            session.run(None, {"features": row})


def test_no_activation_directly_follows_gemm(tmp_path):
    """Old runtimes fuse the two into a kernel that supports only float32."""
    export_onnx(get_case("relu_network").model, "joint", tmp_path / "ratio.onnx")
    nodes = onnx.load(tmp_path / "ratio.onnx").graph.node
    products = {node.output[0] for node in nodes if node.op_type in ("Gemm", "MatMul")}
    assert {node.op_type for node in nodes if products & set(node.input)} == {"Add"}


EVALUATION_SCRIPT = """
import sys, numpy, onnxruntime
for stem in sys.argv[1:]:
    session = onnxruntime.InferenceSession(stem + ".onnx", providers=["CPUExecutionProvider"])
    numpy.save(stem + "-ratio.npy", session.run(None, dict(numpy.load(stem + ".npz")))[0])
"""


@needs_old_runtimes
@pytest.mark.parametrize("text", ["strings", "codes"])
def test_oldest_runtime_matches_model(export_and_load, tmp_path, text):
    for name in CASE_NAMES:
        case = get_case(name)
        metadata = export_and_load(case.model, case.kind, text=text).get_modelmeta().custom_metadata_map
        (tmp_path / "ratio.onnx").rename(tmp_path / f"{name}.onnx")
        feed = {"features": make_numeric_input(case, json.loads(metadata["categories"]))}
        if "text" in metadata:
            columns = {f.name: f.read_column(Table(case.rows, "rows")) for f in case.features if f.n_codes}
            codes = np.nan_to_num([*columns.values()], nan=-1, posinf=0).astype(int)
            labels = [np.array([*f.labels, ""]) for f in case.features if f.n_codes]
            feed["text"] = np.column_stack([names[code] for names, code in zip(labels, codes, strict=True)])
            feed["features"] = feed["features"][:, [not f.n_codes for f in case.features]]
        np.savez(tmp_path / name, **{key: rows[~np.isnan(case.expected)] for key, rows in feed.items() if rows.size})
    subprocess.run([OLD_PYTHON, "-I", "-c", EVALUATION_SCRIPT, *CASE_NAMES], cwd=tmp_path, check=True)
    for name in CASE_NAMES:
        expected = get_case(name).expected
        np.testing.assert_allclose(
            np.load(tmp_path / f"{name}-ratio.npy"), expected[~np.isnan(expected)], 2e-5, 1e-300, err_msg=name
        )
