"""Compile arithmetic into the layers of correctionlib's network node, the only node that can reuse a value.

That node has dense layers with one activation each. All operations are built from swish(z) = z / (1 + e^-z) and tanh:

    max(z, 0) = swish(M z) / M                       [z >= c] = (1 + tanh(M (z - c))) / 2          for a large M
    z = 2 M swish(z / M) = M tanh(z / M)             which passes a value through a layer
    z^2 = 2 (swish(e z) + swish(-e z)) / e^2         for a small e, and a b = ((a + b)^2 - (a - b)^2) / 4

A unit is activation(gain * argument + offset), and an argument is a weighted sum of earlier units.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from steelyard.kernels.arrays import Float64Array

type AffineForm = Float64Array
"""A constant, followed by a coefficient for each unit. Trailing zeros may be omitted."""
type _LayerActivation = Literal["swish", "tanh"]

MAX_WEIGHTS = 20_000_000  # at this size, correctionlib takes 30 s to load a file, and 10 ms per call
_ACTIVATIONS: tuple[_LayerActivation, _LayerActivation] = ("swish", "tanh")  # of the even and the odd layers
_LARGE_GAIN = 1e20
_SMALL_GAIN = 1e-5  # a square then has a truncation error of 1e-11 z^4, and a rounding error of 1e-11 z
_SMOOTH_GAINS = np.array([0.049, 0.275, 0.997, 2.55])  # the optimal four; a fifth reduces the error by only a third


class _Unit(NamedTuple):
    layer: int
    argument: int
    gain: float
    offset: float


class Circuit:
    """A network under construction. Each `emit_` method adds units, and returns its result as an `AffineForm`."""

    def __init__(self, input_count: int) -> None:
        self.inputs = list(np.eye(1 + input_count)[1:])
        self._units = [_Unit(-1, -1, 0.0, index) for index in range(1 + input_count)]  # the constant 1, and the inputs
        self._unit_indices: dict[_Unit, int] = {}
        self._argument_indices: dict[bytes, int] = {}

    def emit_hinges(self, x: AffineForm, knots: ArrayLike, weights: ArrayLike = 1.0) -> AffineForm:
        """Emit the weighted sum of max(x - knot, 0)."""
        offsets = np.asarray(knots) * -_LARGE_GAIN
        return self._emit_units("swish", x, _LARGE_GAIN, offsets, np.divide(weights, _LARGE_GAIN))

    def emit_curve(self, x: AffineForm, knots: Float64Array, values: Float64Array) -> AffineForm:
        """Emit a piecewise-linear function, which is constant beyond the first and the last knot."""
        slope_changes = np.diff(np.diff(values) / np.diff(knots), prepend=0, append=0)
        return combine_forms([self.emit_hinges(x, knots, slope_changes)], [1], values[0])

    def emit_steps(self, x: AffineForm, bounds: Float64Array, weights: Float64Array) -> AffineForm:
        """Emit the weighted sum of [x > bound]. A step is 1/2 at its bound."""
        signs = self._emit_units("tanh", x, _LARGE_GAIN, -_LARGE_GAIN * bounds, weights)
        return combine_forms([signs], [0.5], weights.sum() / 2)

    def emit_square(self, x: AffineForm) -> AffineForm:
        return self._emit_units("swish", x, [_SMALL_GAIN, -_SMALL_GAIN], 0.0, 2 / _SMALL_GAIN**2)

    def emit_product(self, left: AffineForm, right: AffineForm) -> AffineForm:
        if not right[1:].any():
            return left * float(right[0])
        squares = [self.emit_square(combine_forms([left, right], [1, sign])) for sign in (1, -1)]
        return combine_forms(squares, [0.25, -0.25])

    def emit_activation(self, activation: str, z: AffineForm) -> AffineForm:
        """Emit one of the activations of `Network`."""
        match activation:
            case "relu":
                return self.emit_hinges(z, 0.0)
            case "tanh":
                return self._emit_units("tanh", z, 1.0, 0.0, 1.0)
            case "logistic":
                return combine_forms([self._emit_units("tanh", z, 0.5, 0.0, 0.5)], [1], 0.5)
            case "smooth":
                return self._emit_units("swish", z, _SMOOTH_GAINS, 0.0, _fit_smooth_activation())
        return z

    def build_layers(self, outputs: Sequence[AffineForm]) -> list[dict[str, Any]]:
        """Return the layers that compute `outputs`, in the format of the lwtnn library.

        Before each layer of units, a linear map adds the previous layer's units to the partial sums of the live
        arguments. The partial sums that a later layer needs are passed through the layer.
        """
        layer, argument, gain, offset = map(np.array, zip(*self._units, strict=True))
        forms = [*map(np.frombuffer, self._argument_indices), *outputs]
        weights = np.array([np.pad(form, (0, len(layer) - len(form))) for form in forms])
        is_output = np.arange(len(forms)) >= len(self._argument_indices)
        # A form is live from the first layer that contributes to it until the last layer that reads it.
        output_layer = layer.max() + 1
        first_layer = np.array([layer[1:][row[1:] != 0].min(initial=output_layer) for row in weights])
        last_layer = np.where(is_output, output_layer, -1)
        is_hidden = layer >= 0
        np.maximum.at(last_layer, argument[is_hidden], layer[is_hidden])

        dense_layers: list[tuple[Float64Array, Float64Array, str]] = []
        # The outputs of the previous layer, and the derivative of its activation at 0.
        units, passed_forms, slope = np.flatnonzero(~is_hidden)[1:], np.empty(0, int), 1.0

        def build_accumulation(live: NDArray[np.intp]) -> Float64Array:
            return np.hstack([weights[live][:, units], np.equal.outer(live, passed_forms) * (_LARGE_GAIN / slope)])

        for depth in np.unique(layer[is_hidden]).tolist():
            live = np.flatnonzero((first_layer < depth) & (last_layer >= depth))
            accumulation = build_accumulation(live)
            units, passed_forms = np.flatnonzero(layer == depth), live[last_layer[live] > depth]
            gains = np.r_[gain[units], np.full(len(passed_forms), 1 / _LARGE_GAIN)]
            selection = np.equal.outer(np.r_[argument[units], passed_forms], live) * gains[:, None]
            # The two matrices stay separate if they have fewer weights than their product.
            if accumulation.size + selection.size < len(selection) * accumulation.shape[1]:
                dense_layers.append((accumulation, np.zeros(len(accumulation)), "linear"))
            else:
                selection = selection @ accumulation
            dense_layers.append((selection, np.r_[offset[units], np.zeros(len(passed_forms))], _ACTIVATIONS[depth % 2]))
            slope = 1.0 if depth % 2 else 0.5
            if sum(matrix.size for matrix, _, _ in dense_layers) > MAX_WEIGHTS:
                raise ValueError(f"as a correctionlib network, this model has over {MAX_WEIGHTS:,} weights; use to_cpp")
        dense_layers.append((build_accumulation(np.flatnonzero(is_output)), weights[is_output, 0], "linear"))
        return [
            {
                "architecture": "dense",
                "activation": {"function": "swish", "alpha": 1.0} if activation == "swish" else activation,
                "weights": [weight or 0 for weight in matrix.ravel().tolist()],  # most are 0, which is shorter than 0.0
                "bias": biases.tolist(),
            }
            for matrix, biases, activation in dense_layers
        ]

    def _emit_units(
        self, activation: _LayerActivation, x: AffineForm, gains: ArrayLike, offsets: ArrayLike, weights: ArrayLike
    ) -> AffineForm:
        """Emit the weighted sum of activation(gain * x + offset). Existing units are reused."""
        linear_part = np.trim_zeros(np.r_[0.0, x[1:]], "b")
        argument = self._argument_indices.setdefault(linear_part.tobytes(), len(self._argument_indices))
        layer = 1 + max((self._units[index].layer for index in np.flatnonzero(linear_part)), default=-1)
        if _ACTIVATIONS[layer % 2] != activation:
            layer += 1
        indices, coefficients = [0], [0.0]
        for gain, offset, weight in np.broadcast(gains, offsets, weights):
            if weight:
                unit = _Unit(layer, argument, gain, offset + gain * x[0])
                if unit not in self._unit_indices:
                    self._unit_indices[unit] = len(self._units)
                    self._units.append(unit)
                indices.append(self._unit_indices[unit])
                coefficients.append(weight)
        return np.bincount(indices, coefficients).astype(np.float64)


def combine_forms(forms: Sequence[AffineForm], weights: Iterable[float], constant: float = 0.0) -> AffineForm:
    """Return `constant` plus the weighted sum of `forms`."""
    total = np.zeros(max(map(len, forms), default=1))
    total[0] = constant
    for form, weight in zip(forms, weights, strict=True):
        total[: len(form)] += weight * form
    return total


@cache
def _fit_smooth_activation() -> Float64Array:
    """Fit a sum of swishes to z (1 + z / sqrt(1 + z^2)) / 2. The error is below 0.002 for |z| < 1000."""
    z = np.sinh(np.linspace(-7.6, 7.6, 1001))
    arguments = np.outer(z, _SMOOTH_GAINS)
    return np.asarray(np.linalg.lstsq(arguments * expit(arguments), z * (1 + z / np.hypot(1, z)) / 2)[0])
