"""correctionlib's nodes as JSON values, and the transforms that encode the inputs of a correction.

A correction has no variables except its inputs. A `transform` node overwrites one input for the nodes that it contains.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from steelyard.data.precision import TOLERANCE, Rounding
from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.input_encoding import (
    get_default_code,
    list_sentinel_ranges,
    tabulate_numeric_codes,
    tabulate_text_codes,
)
from steelyard.model.export.lowering import InfixSyntax

try:
    import correctionlib
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"a correctionlib file is checked with {error.name}: pip install 'steelyard[correctionlib]'", name=error.name
    ) from None

type Content = float | dict[str, Any]
type Correction = dict[str, Any]
type ContentBuilder = Callable[[list[Content]], Content]
"""Returns a node, and appends the formulas that it refers to to a correction's list of generic formulas."""

EVALUATOR = f"correctionlib {correctionlib.__version__}"
SYSTEMATIC_INPUT = "systematic"
MIN_LOG_RATIO = -700.0  # exp underflows not far below this, so smaller ratios count as equal
MAX_EDGE = 1e308  # replaces infinity, which JSON lacks
MAX_CUT = 1e307  # above every cut, and small multiples of it are below `MAX_EDGE`
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding this rounds a float64 to an integer
_VELTKAMP_FACTOR = 2.0**29 + 1  # with c = x times this, c - (c - x) is x rounded to 24 bits

SYNTAX = InfixSyntax({"inf": "(1/0)", "-inf": "(-1/0)", "nan": "(0/0)"}, "(-log(1+exp(-{})))")
format_number = SYNTAX.format_number


def compute_parse_tolerance(edges: Float64Array) -> Float64Array:
    """Return a bound on the error with which correctionlib parses each edge.

    Its JSON parser reads about one 17-digit number in ten as an adjacent float. Numbers in formulas are parsed exactly.
    """
    return np.asarray(np.maximum(4 * np.spacing(np.abs(edges)), 1e-300))


def are_edges_distinct(edges: Float64Array) -> NDArray[np.bool_]:
    """Return whether each edge exceeds the previous one by much more than the parse tolerance."""
    return np.diff(edges, prepend=-np.inf) > 8 * compute_parse_tolerance(edges)


def make_formula(expression: str, *variables: str) -> dict[str, Any]:
    return {"nodetype": "formula", "expression": expression, "parser": "TFormula", "variables": variables}


def make_constant(value: float) -> Content:
    """Return a node with a constant value, which may be NaN or infinite."""
    return value if np.isfinite(value) else make_formula(format_number(value))


def make_transform(name: str, rule: Content | str, content: Content) -> Content:
    """Return `content` with the input `name` replaced by `rule`, which is a node or a formula in x."""
    rule = make_formula(rule, name) if isinstance(rule, str) else rule
    return {"nodetype": "transform", "input": name, "rule": rule, "content": content}


def make_binning(name: str, edges: ArrayLike, contents: Iterable[Content], flow: Content | str = "error") -> Content:
    """Return a binning of the input `name`. NaN and values outside the edges select `flow`."""
    edges = np.asarray(edges, float).tolist()
    return {"nodetype": "binning", "input": name, "edges": edges, "content": list(contents), "flow": flow}


def make_multibinning(names: Sequence[str], edges: Sequence[ArrayLike], values: Float64Array) -> Content:
    """Return a table with an axis for each of the inputs `names`. A value outside its edges is an error."""
    cells: list[float] = values.ravel().tolist()
    if len(names) < 2:
        return make_binning(names[0], edges[0], cells) if names else cells[0]
    axes = [np.asarray(axis, float).tolist() for axis in edges]
    return {"nodetype": "multibinning", "inputs": names, "edges": axes, "content": cells, "flow": "error"}


def make_string_lookup(name: str, contents: Mapping[str, Content]) -> dict[str, Any]:
    """Return a node that selects one of `contents` by the input `name`. Any other string is an error."""
    items = [{"key": text, "value": content} for text, content in contents.items()]
    return {"nodetype": "category", "input": name, "content": items}


def make_category(feature: Feature, make_content: Callable[[int], Content]) -> Content:
    """Return a node that selects the content for a string's code.

    The code of a missing value is -1. A string with no learned ratio is an error.
    """
    name = str(feature.name)
    contents, invalid_texts = {}, []
    for text, code in tabulate_text_codes(feature).items():
        if feature.is_unknown(np.array(code)):
            invalid_texts.append(text)
        else:
            contents[text] = make_content(-1 if np.isnan(code) else int(code))
    if not feature.pooled:
        return make_string_lookup(name, contents)
    # The default would match the invalid strings, so they select an inner node that lacks their keys and raises.
    error = make_string_lookup(name, dict.fromkeys(list(contents)[:1], 0.0))
    node = make_string_lookup(name, contents | dict.fromkeys(invalid_texts, error))
    return node | {"default": make_content(int(get_default_code(feature)))}


def nest_categories(
    features: Sequence[Feature], make_content: Callable[[tuple[int, ...]], Content], codes: tuple[int, ...] = ()
) -> Content:
    """Return nested category nodes that select the content for each combination of the features' codes."""
    if not features:
        return make_content(codes)
    return make_category(features[0], lambda code: nest_categories(features[1:], make_content, (*codes, code)))


def encode_input(feature: Feature, content: Content) -> Content:
    """Wrap `content` in the transforms that apply `Feature.encode_column` to a numeric input."""
    name = str(feature.name)
    if feature.n_codes:
        grid = tabulate_numeric_codes(feature)
        codes = map(make_constant, grid.values[:-1].tolist())
        rule = make_binning(name, np.r_[-MAX_EDGE, grid.cuts[0], MAX_EDGE], codes, make_formula("x", name))
        return make_transform(name, rule, content)
    if feature.rounding is not None:
        content = make_transform(name, _make_rounding(name, feature.rounding), content)
    for low, high in list_sentinel_ranges(feature):
        # 0/0 is NaN.
        content = make_transform(name, f"x+0/((x<{format_number(low)})+(x>{format_number(high)}))", content)
    return content


def replace_nonfinite(feature: Feature, rule: Content, replacements: Sequence[float], content: Content) -> Content:
    """Wrap `content` in a transform that replaces a finite input by `rule`.

    -infinity, NaN and +infinity are replaced by the three `replacements`, or are errors if they have no learned ratio.
    """
    name = str(feature.name)
    is_invalid = feature.is_unknown(np.array([-np.inf, np.nan, np.inf]))
    flow: Content | str = "error"
    if not is_invalid.all():
        error = make_binning(name, [2, 3], [0.0])  # every sign is outside these edges
        choices = zip(is_invalid, replacements, strict=True)
        by_sign = make_binning(name, [-1, 0, 1, 2], [error if invalid else make_constant(x) for invalid, x in choices])
        flow = make_transform(name, "(x>0)-(x<0)", by_sign)
    return make_transform(name, make_binning(name, [-MAX_EDGE, MAX_EDGE], [rule], flow), content)


def wrap_content(content: Content) -> ContentBuilder:
    """Return the builder of a node that refers to no generic formula."""
    return lambda _: content


def make_correction(
    name: str, features: Sequence[Feature], build_content: ContentBuilder, *, has_systematic: bool = False
) -> Correction:
    inputs = [{"name": SYSTEMATIC_INPUT, "type": "string"}] * has_systematic
    inputs += [{"name": str(feature.name), "type": "string" if feature.is_text else "real"} for feature in features]
    formulas: list[Content] = []
    data = build_content(formulas)
    correction = {"name": name, "version": 1, "inputs": inputs, "output": {"name": "ratio", "type": "real"}}
    return correction | ({"generic_formulas": formulas} if formulas else {}) | {"data": data}


def serialize_corrections(corrections: Sequence[Correction], **fields: Any) -> str:
    correction_set = {"schema_version": 2, **fields, "corrections": corrections}
    return json.dumps(correction_set, separators=(",", ":"), allow_nan=False)


def load_evaluators(corrections: Sequence[Correction]) -> Any:
    """Load corrections in correctionlib, and return its evaluators by name."""
    return correctionlib.CorrectionSet.from_string(serialize_corrections(corrections))


def require_version(version: str, reason: str) -> None:
    """Raise `ImportError` if the installed correctionlib is older than `version`."""
    installed, required = (list(map(int, text.split(".")[:2])) for text in (correctionlib.__version__, version))
    if installed < required:
        raise ImportError(f"{reason}, which {EVALUATOR} cannot check: pip install 'correctionlib>={version}'")


def _make_rounding(name: str, rounding: Rounding) -> Content:
    """Return a node that applies `rounding` with float64 arithmetic only."""
    scale, offset = format_number(10**rounding.decimals), format_number(_ROUNDING_OFFSET)
    decimal = f"((x*{scale}+{offset}-{offset})/{scale})"
    to_decimal = make_formula(f"x+({decimal}-x)*(abs({decimal}-x)<={format_number(TOLERANCE)}*abs(x))", name)
    product = f"x*{format_number(_VELTKAMP_FACTOR)}"
    normal = make_transform(name, f"{product}-({product}-x)", to_decimal)
    subnormal_offset = format_number(_ROUNDING_OFFSET * 2.0**-149)  # the spacing of subnormal float32 numbers
    subnormal = make_formula(f"x+{subnormal_offset}-{subnormal_offset}", name)
    limit = min(rounding.limit, 2.0**128) * (1 - 2.0**-25)  # larger values round to the limit in float32
    min_normal = min(2.0**-126, limit / 2)
    edges = [-limit, -min_normal, min_normal, limit]
    return make_binning(name, edges, [normal, subnormal, normal], make_formula("x", name))
