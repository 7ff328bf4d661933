"""Export one kind of ratio as one ONNX graph, from the raw columns to the cap. See docs/deployment.md."""

import json
import os
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from steelyard.data.schema import Feature
from steelyard.data.table import Table
from steelyard.exceptions import Option, OptionError
from steelyard.model.export.plan import Exported, ExportPlan
from steelyard.model.export.validation import ExportValidator
from steelyard.model.predict import RatioModel, evaluate_ratios

try:
    import onnxruntime
    from onnx import ModelProto, TensorProto, checker, helper

    from steelyard.model.export.onnx.builder import Tensor
    from steelyard.model.export.onnx.ops import OnnxTranslator, emit_string_input
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ONNX export needs {error.name}: pip install 'steelyard[onnx]'", name=error.name
    ) from None

_OPSETS = (helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3))
_USAGE_HEADINGS = {"features": "columns", "text": "columns of the input 'text'"}

type _InputLayout = dict[str, list[Feature]]
"""The columns of each input of the graph: "features", "text", or both."""


def export_onnx(
    model: RatioModel,
    kind: str,
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike = np.float64,
    text: Literal["strings", "codes"] = "strings",
) -> Exported:
    """Write the capped ratio as a graph whose numeric input and outputs have type `dtype`, float64 or float32.

    Categorical features are a second input of strings, or with `text="codes"`, columns of the numeric input. The file
    is written only if onnxruntime reproduces the model on rows that cover its ranges and thresholds.
    """
    dtype = np.dtype(dtype)
    if dtype not in (np.float64, np.float32):
        raise ValueError(f"dtype must be float64 or float32, got {dtype}")
    if text not in ("strings", "codes"):
        raise OptionError(Option("text"), f" must be 'strings' or 'codes', got {text!r}")
    plan = ExportPlan(model, kind, "ONNX")
    layout: _InputLayout = {}
    for feature in plan.features:
        layout.setdefault("text" if feature.n_codes and text == "strings" else "features", []).append(feature)
    layout = dict(sorted(layout.items()))

    content = _build_model(plan, layout, dtype).SerializeToString()
    checker.check_model(content)
    _validate_model(content, plan, layout, dtype)
    usage = [f"{_USAGE_HEADINGS[name]}: {', '.join(str(f.name) for f in group)}" for name, group in layout.items()]
    if any(feature.is_text for feature in layout.get("features", ())):
        usage.append("pass each string as its index in the metadata 'categories'")
    if model.variations:
        usage += ["the output 'variation_ratios' has a column for each variation", *plan.describe_variations()]
    return plan.write_file(path, content, usage, "onnxruntime")


def _build_model(plan: ExportPlan, layout: _InputLayout, dtype: np.dtype[Any]) -> ModelProto:
    translator = OnnxTranslator(next(iter(layout)))
    numeric_type = helper.np_dtype_to_tensor_dtype(dtype)
    inputs, columns = [], {}
    for name, group in layout.items():
        is_text = name == "text"
        element_type = TensorProto.STRING if is_text else numeric_type
        inputs.append(helper.make_tensor_value_info(name, element_type, ["rows", len(group)]))
        matrix = Tensor(translator, name)
        matrix = matrix if is_text else matrix.astype(np.float64)
        for x, feature in zip(matrix.split_columns(len(group)), group, strict=True):
            columns[feature.name] = (
                emit_string_input(x, feature) if is_text else translator.emit_numeric_input(x, feature, dtype)
            )

    nominal, *variations = translator.emit_log_ratios(plan, [columns[feature.name] for feature in plan.features])
    log_ratio = nominal.apply_op("Squeeze", [1])
    max_ratio = plan.spec.max_ratio or np.inf
    results = {
        "ratio": log_ratio.apply_op("Exp").clip(-np.inf, max_ratio),
        "log_ratio": log_ratio.clip(-np.inf, np.log(max_ratio)),
    }
    if variations:
        results["variation_ratios"] = translator.stack_columns(variations).apply_op("Exp").clip(-np.inf, max_ratio)
    outputs = []
    for name, result in results.items():
        translator.nodes.append(helper.make_node("Cast", [result.name], [name], to=numeric_type))
        shape: list[str | int] = ["rows", len(variations)] if name == "variation_ratios" else ["rows"]
        outputs.append(helper.make_tensor_value_info(name, numeric_type, shape))
    nodes, constants = translator.find_dependencies(results)
    graph = helper.make_graph(nodes, f"{plan.kind} ratio", inputs, outputs, constants)
    onnx_model = helper.make_model_gen_version(graph, opset_imports=_OPSETS, producer_name="steelyard")

    input_names = {name: [feature.name for feature in group] for name, group in layout.items()}
    categories = {feature.name: feature.categories for feature in plan.features if feature.is_text}
    metadata: dict[str, Any] = {**input_names, **plan.constants, "categories": categories}
    if variations:
        metadata["variations"] = [
            {"name": name, **plan.get_scales(name), "prior": variation.source_weight}
            for name, variation in plan.model.variations.items()
        ]
    helper.set_model_props(
        onnx_model, {"kind": plan.kind} | {key: json.dumps(value) for key, value in metadata.items()}
    )
    return onnx_model


def _validate_model(content: bytes, plan: ExportPlan, layout: _InputLayout, dtype: np.dtype[Any]) -> None:
    """Raise `RuntimeError` unless onnxruntime reproduces the model."""
    validator = ExportValidator(plan, dtype)
    table = Table(validator.inputs, "validation rows")

    def make_input_column(feature: Feature, input_name: str) -> NDArray[Any]:
        if input_name == "features":
            return feature.read_column(table).astype(dtype) if feature.is_text else validator.inputs[feature.name]
        codes = np.nan_to_num(feature.read_column(table), nan=-1).astype(int)
        return np.asarray(np.array([*feature.labels, ""], object)[codes])

    feed = {name: np.column_stack([make_input_column(f, name) for f in group]) for name, group in layout.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    ratio, log_ratio, *variation_ratios = session.run(None, feed)
    names = (None, *plan.model.variations)
    expected = evaluate_ratios(plan.model, plan.kind, validator.columns, log=True, variations=names)
    # The rounding error of a float32 network is proportional to its largest values.
    tolerance = 1e-5 * (10 + np.abs(expected).max())
    evaluator = f"onnxruntime {onnxruntime.__version__}"
    validator.require_match(evaluator, np.abs(log_ratio - expected[:, 0]) <= tolerance, log_ratio, expected[:, 0])
    with np.errstate(over="ignore", divide="ignore"):
        for ratios, expected_logs in zip(np.column_stack([ratio, *variation_ratios]).T, expected.T, strict=True):
            is_close = np.isclose(ratios, np.exp(expected_logs).astype(dtype), rtol=tolerance, atol=1e-30)
            validator.require_match(evaluator, is_close, np.log(ratios), expected_logs)
