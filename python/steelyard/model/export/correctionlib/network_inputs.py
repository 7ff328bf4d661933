"""Encode features for a network node, which accepts neither NaN nor strings.

A number is replaced by its *position*: 0 if it is missing, and otherwise approximately its rank among the knots. Curves
are still piecewise linear in the position, and are well conditioned at any scale of the feature. A transform cannot
write a number to a string input, so a string's code is packed into a numeric position as a higher digit, which the
network unpacks.
"""

from collections.abc import Sequence

import numpy as np

from steelyard.data.schema import Feature
from steelyard.kernels.arrays import Float64Array
from steelyard.model.export.breakpoints import Breakpoints
from steelyard.model.export.correctionlib.circuit import AffineForm, Circuit, combine_forms
from steelyard.model.export.correctionlib.nodes import (
    MAX_CUT,
    MAX_EDGE,
    Content,
    are_edges_distinct,
    compute_parse_tolerance,
    encode_input,
    format_number,
    make_binning,
    make_category,
    make_formula,
    make_transform,
    replace_nonfinite,
)

_POSITION_JUMP = 2.0**-20  # at each breakpoint, so that rounding cannot move a value across a cut
_MAX_PACKED_VALUE = 2.0**27  # keeps the rounding error of a packed input far below `_POSITION_JUMP`
# A feature that is read by value has knots this many training ranges outside its range, and is clipped at the last.
_EXTRAPOLATION_KNOTS = np.array([1, 32, 1024])


class NumericInput:
    """A numeric feature in a circuit."""

    def __init__(self, feature: Feature, breakpoints: Breakpoints, circuit: Circuit, position: AffineForm) -> None:
        self.feature = feature
        self.circuit = circuit
        self.position = position
        low, high = (feature.low, feature.high) if 0 < feature.high - feature.low < np.inf else (-1.0, 1.0)
        margins = (high - low) * _EXTRAPOLATION_KNOTS
        extra_knots = np.r_[low - margins, low, high, high + margins] if breakpoints.is_read_by_value else [low]
        self.knots = np.union1d(breakpoints.knots, extra_knots)
        self._points = np.union1d(self.knots, breakpoints.cuts.clip(-MAX_CUT, MAX_CUT))
        ranks = np.interp(self._points, self.knots, np.arange(len(self.knots)))
        self._positions = 1 + ranks + _POSITION_JUMP * np.arange(1, len(self._points) + 1)
        self.packed_range = float(np.ceil(self._positions[-1]) + 1)
        """The input, including the digits packed so far, is at least 1 below this."""

    def add_encoding(self, content: Content) -> Content:
        """Wrap `content` in the transforms from the raw input to its position."""
        name, points, positions = str(self.feature.name), self._points, self._positions
        widths = np.r_[np.inf, np.diff(self.knots), np.inf][np.searchsorted(self.knots, points, "right")]
        # Each bin starts just below a group of nearly equal breakpoints, and its formula compares with those exactly.
        starts = np.flatnonzero(are_edges_distinct(points))
        formulas: list[Content] = [1.0]
        for group in np.split(np.arange(len(points)), starts[1:]):
            base, last = positions[group[0]] - _POSITION_JUMP, group[-1]
            jumps = zip(points[group], np.diff(positions[group], prepend=base), strict=True)
            steps = [f"(x>={format_number(point)})*{format_number(jump)}" for point, jump in jumps]
            ramp = f"max(x-{format_number(points[last])},0)/{format_number(widths[last])}"
            formulas.append(make_formula("+".join([format_number(base), *steps, ramp]), name))
        edges = (points - 2 * compute_parse_tolerance(points))[starts]
        rule = make_binning(name, np.r_[-MAX_EDGE, edges, MAX_EDGE], formulas)
        return encode_input(self.feature, replace_nonfinite(self.feature, rule, [1.0, 0.0, positions[-1]], content))

    def compute_bounds(self, cuts: Float64Array) -> Float64Array:
        """Return bounds such that position > bound where the feature is >= cut."""
        indices = np.searchsorted(self._points, cuts.clip(max=self._points[-1]))
        return np.asarray(self._positions[indices] - _POSITION_JUMP / 2)

    def emit_steps(self, bounds: Float64Array, weights: Float64Array) -> AffineForm:
        """Emit the weighted sum of [position > bound]."""
        return self.circuit.emit_steps(self.position, bounds, weights)

    def emit_curve(self, values: Float64Array) -> AffineForm:
        """Emit the curve that has `values` at `knots`. A missing input gives the first value."""
        return self.circuit.emit_curve(
            self.position, self._positions[np.searchsorted(self._points, self.knots)], values
        )


class StringInput:
    """A string feature in a circuit, with the methods of `NumericInput`.

    Its position is its code plus 1, which is packed into the input of `carrier` as the next higher digit.
    """

    def __init__(self, feature: Feature, carrier: NumericInput) -> None:
        self.feature = feature
        self.knots = np.arange(feature.n_codes, dtype=np.float64)
        self._carrier = carrier
        self._packed = carrier.position
        self._digit_value = carrier.packed_range
        carrier.packed_range *= feature.n_codes + 1

    def unpack_digit(self) -> None:
        """Subtract this digit from the carrier's position. Higher digits must have been unpacked."""
        self._packed = self._carrier.position
        self.position = self.emit_steps(self.knots + 0.5, np.ones_like(self.knots))
        self._carrier.position = combine_forms([self._packed, self.position], [1, -self._digit_value])

    def add_encoding(self, content: Content) -> Content:
        name = str(self._carrier.feature.name)

        def add_digit(code: int) -> Content:
            return make_formula(f"x+{format_number((code + 1) * self._digit_value)}", name)

        return make_transform(name, make_category(self.feature, add_digit), content)

    def compute_bounds(self, cuts: Float64Array) -> Float64Array:
        return np.ceil(cuts.clip(0, self.feature.n_codes)) + 0.5

    def emit_steps(self, bounds: Float64Array, weights: Float64Array) -> AffineForm:
        return self._carrier.circuit.emit_steps(self._packed, np.ceil(bounds) * self._digit_value - 0.5, weights)

    def emit_curve(self, values: Float64Array) -> AffineForm:
        return combine_forms([self.emit_steps(self.compute_bounds(self.knots[1:]), np.diff(values))], [1], values[0])


class NetworkNode:
    """A network node under construction: a circuit, the encoding of its inputs, and its outputs."""

    def __init__(self, features: Sequence[Feature], breakpoints: Sequence[Breakpoints]) -> None:
        numeric_columns = [column for column, feature in enumerate(features) if not feature.is_text]
        self.circuit = Circuit(len(numeric_columns))
        self._numeric_inputs = [
            NumericInput(features[column], breakpoints[column], self.circuit, position)
            for column, position in zip(numeric_columns, self.circuit.inputs, strict=True)
        ]
        self.inputs: dict[int, NumericInput | StringInput] = dict(
            zip(numeric_columns, self._numeric_inputs, strict=True)
        )
        """The input of each feature, by column."""
        self._string_inputs: list[StringInput] = []
        self._outputs: dict[bytes, str] = {}

        # Pack the features with the most categories first, each into the input with the smallest range.
        for column, feature in sorted(enumerate(features), key=lambda item: -item[1].n_codes):
            if not feature.is_text:
                continue
            carrier = min(self._numeric_inputs, key=lambda candidate: candidate.packed_range, default=None)
            if carrier is None or carrier.packed_range * (feature.n_codes + 1) > _MAX_PACKED_VALUE:
                raise ValueError(
                    "correctionlib cannot represent this model: it has too many combinations of categories for a "
                    "table, and too few numeric features to encode them for a network; use to_cpp or to_onnx"
                )
            self.inputs[column] = string_input = StringInput(feature, carrier)
            self._string_inputs.append(string_input)
        for string_input in reversed(self._string_inputs):
            string_input.unpack_digit()

    def add_output(self, value: AffineForm) -> str:
        """Make `value` an output of the network, and return its variable in the final formula."""
        return self._outputs.setdefault(value.tobytes(), f"x[{len(self._outputs)}]")

    def build_content(self, expression: str) -> Content:
        """Return the node, wrapped in the encoding of its inputs. `expression` is its final formula."""
        outputs = [f"y{index}" for index in range(len(self._outputs))]
        network = {
            "inputs": [{"name": str(x.feature.name), "offset": 0, "scale": 1} for x in self._numeric_inputs],
            "layers": self.circuit.build_layers([np.frombuffer(value) for value in self._outputs]),
            "outputs": outputs,
        }
        content: Content = {"nodetype": "lwtnn", "opaque": network, "finalizer": make_formula(expression, *outputs)}
        for network_input in self._string_inputs + self._numeric_inputs:
            content = network_input.add_encoding(content)
        return content
