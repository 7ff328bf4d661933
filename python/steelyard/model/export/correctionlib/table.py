"""The table form: category nodes for the string inputs, which contain a binning of the numeric inputs."""

from collections.abc import Sequence

import numpy as np

from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.correctionlib.nodes import (
    MAX_CUT,
    MAX_EDGE,
    Content,
    compute_parse_tolerance,
    encode_input,
    format_number,
    load_evaluators,
    make_binning,
    make_correction,
    make_formula,
    make_multibinning,
    make_transform,
    nest_categories,
    replace_nonfinite,
    wrap_content,
)


def list_bin_values(feature: Feature, cuts: Float64Array) -> Float64Array:
    """Return one encoded value in each bin of a feature, followed by NaN if missing values have a ratio."""
    if feature.is_text:
        values = np.arange(feature.n_codes, dtype=np.float64)
    else:
        values = np.r_[np.nextafter(cuts[0], -np.inf) if len(cuts) else 0.0, cuts]
    return np.append(values, [np.nan] * feature.has_missing)


def build_table(features: Sequence[Feature], feature_cuts: Sequence[Float64Array], values: Float64Array) -> Content:
    """Return the node that looks up `values`, which has an axis per feature with the bins of `list_bin_values`.

    A numeric NaN is transformed to an extra bin above all cuts.
    """
    numeric = [(feature, cuts) for feature, cuts in zip(features, feature_cuts, strict=True) if not feature.is_text]
    names = [str(feature.name) for feature, _ in numeric]
    edges = [[-MAX_EDGE, *cuts.tolist(), *[2 * MAX_CUT] * feature.has_missing, MAX_EDGE] for feature, cuts in numeric]
    axes = np.argsort([not feature.is_text for feature in features], kind="stable")
    values = values.transpose(axes.tolist())

    text_features = [feature for feature in features if feature.is_text]
    content = nest_categories(text_features, lambda codes: make_multibinning(names, edges, values[codes]))
    for name, (feature, cuts) in zip(names, numeric, strict=True):
        content = _offset_edge_inputs(name, cuts, content)
        if feature.has_missing or feature.has_infinite:  # otherwise the table's flow raises the error
            content = replace_nonfinite(feature, make_formula("x", name), [-MAX_CUT, 3 * MAX_CUT, MAX_CUT], content)
        content = encode_input(feature, content)
    return content


def _offset_edge_inputs(name: str, cuts: Float64Array, content: Content) -> Content:
    """Move an input near an edge that correctionlib parses inexactly away from that edge, so that it keeps its bin."""
    binning = make_binning("i", np.arange(len(cuts) + 2), [*cuts.tolist(), 0.0])
    echo = make_correction("echo", [Feature("i")], wrap_content(binning))
    parsed = load_evaluators([echo])["echo"].evaluate(np.arange(len(cuts) + 1.0))[:-1]
    inexact = cuts[parsed != cuts]
    offsets = [
        f"+(abs(x-{cut})<={format_number(tolerance)})*((x>={cut})-0.5)*{format_number(4 * tolerance)}"
        for cut, tolerance in zip(map(format_number, inexact), compute_parse_tolerance(inexact), strict=True)
    ]
    return make_transform(name, "x" + "".join(offsets), content) if offsets else content
