"""Alternatives to a model's nominal ratio: its replicas and its systematic variations.

Both are an `Alternative`, which adds one output of each `Shift` to the logits of the stages. A model stores the shifts
of its systematic variations. Those of its replicas are sampled from its `Uncertainty`: a statistical variation
multiplies a stage's ratio by 1 + d(row), where d is linear in independent random variables t of mean 0 and variance 1,
the *modes*. A replica is one sample of all modes. Only a seed is stored, so the size of a model does not depend on the
number of replicas. The order of the dataclasses' fields must match `codec.LAYOUTS`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Float64Array
from steelyard.model.nodes import Curve, Curves, Grid, Mapped, ModelNode, Network, RatioSpec

MAX_REPLICAS = 10_000
AUTO_REPLICAS = 36  # the standard deviation of n replicas has a relative error of 1 / sqrt(2 n - 2), here 12%
MAX_DRAWS = 750_000_000  # 6 GB, which admits the default number of replicas for the largest histogram

_VALID_NAME = re.compile(r"(?!(nominal|up|down|replica_\w*)$)[A-Za-z]\w*", re.ASCII)
_KNOTS = 0.9 * np.linspace(-1, 1, 31) * np.abs(np.linspace(-1, 1, 31))
LOG_ONE_PLUS = Curve(0, _KNOTS, np.log1p(_KNOTS), np.nan)
"""log(1 + d), with d clipped to [-0.9, 0.9]: a ratio stays positive, and its mean over replicas stays nominal."""


@dataclass(frozen=True, eq=False)
class Lookup:
    """The operation that returns row i of `values`, where i is its input. It has one output per column."""

    values: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Shift:
    """A term of the stages' logits that has one output for each alternative. All outputs are computed together."""

    stages: Mapping[str, float]
    """The term's coefficient in each stage."""
    inputs: Curves | Grid
    """The inputs of a `Network`, or the grid whose value is the row index of a `Lookup`."""
    layers: Network | Lookup
    logit: Curve | None = None
    """For replicas, the last input, which reads the first stage's logit. `LOG_ONE_PLUS` then maps each output."""

    def __post_init__(self) -> None:
        match self.inputs, self.layers:
            case Grid(values=rows), Lookup(values) if values.ndim == 2:
                if not np.all((rows >= 0) & (rows < len(values))):
                    raise ValueError(f"a shift's grid must hold row indices of its lookup table of {len(values)} rows")
            case Curves(), Network((_, _), (_, _), "tanh"):
                pass
            case _:
                raise ValueError("a shift must be a two-layer tanh network of curves, or a lookup matrix of a grid")

    @property
    def output_count(self) -> int:
        return len(self.layers.biases[-1]) if isinstance(self.layers, Network) else self.layers.values.shape[-1]

    def mix_outputs(self, matrix: Float64Array) -> Shift:
        """Return the shift whose outputs are these outputs @ `matrix`."""

        def mix(values: NDArray[np.floating]) -> NDArray[np.float32]:
            return np.asarray(np.einsum("...i,io->...o", values, matrix), np.float32)

        if isinstance(self.layers, Lookup):
            return replace(self, layers=Lookup(mix(self.layers.values)))
        (hidden_weights, weights), (hidden_biases, biases) = self.layers.weights, self.layers.biases
        return replace(self, layers=Network((hidden_weights, mix(weights)), (hidden_biases, mix(biases)), "tanh"))

    def select_output(self, index: int) -> ModelNode:
        """Return one output as a model node. The shift must have no `logit`."""
        inputs, layers = self.inputs, self.mix_outputs(np.eye(self.output_count)[:, [index]]).layers
        if isinstance(inputs, Curves):
            return Mapped(tuple(inputs.to_curves()), cast("Network", layers))
        values = cast("Lookup", layers).values[inputs.values.astype(np.intp), 0]
        return replace(inputs, values=values.astype(np.float64))


@dataclass(frozen=True, eq=False)
class Alternative:
    """The change of the stages' logits that gives one replica or systematic variation. The default changes nothing."""

    shift_output: int | None = None
    """The output of each `Shift` that is added."""
    terms: Mapping[str, ModelNode] = field(default_factory=dict)
    """By stage, a further node that is added."""
    refits: Mapping[str, ModelNode] = field(default_factory=dict)
    """By stage, a node that replaces the nominal one."""


@dataclass(frozen=True, eq=False)
class SystematicVariation:
    """The result of one `Variation` of a fit."""

    alternative: Alternative
    ratio_specs: Mapping[str, RatioSpec]
    """By kind. They differ from the nominal ones in their constants alone."""
    source_weight: str | None = None
    """The expression that replaces the fit's weight of the source, if there is one."""


def check_variation_name(name: object) -> None:
    """Raise `ValueError` unless `name` can be part of a column name and of a C++ identifier."""
    if not (isinstance(name, str) and _VALID_NAME.fullmatch(name)):
        raise ValueError(
            "the name of a variation must be a letter followed by letters, digits or _, other than 'nominal', "
            f"'up', 'down' and 'replica_...'; got {name!r}"
        )


@dataclass(frozen=True, eq=False)
class BasisVariation:
    """A variation in the span of a basis: d = (1, tanh((1, inputs) @ units)) @ root @ t.

    The covariance of the basis coefficients is root @ root.T. `units` and `root` make up most of a model file, and
    are float16 because three digits suffice for an error.
    """

    stages: tuple[str, ...]
    """The stages whose ratio it multiplies."""
    inputs: Curves
    logit: Curve
    """The last input, which reads the logit of the first of `stages`."""
    units: NDArray[np.float16]
    root: NDArray[np.float16]
    to_yield: NDArray[np.float32]
    """The relative change of the yield per mode. It has been subtracted from d."""

    def __post_init__(self) -> None:
        shapes = self.units.shape, self.root.shape, self.to_yield.shape
        unit_count, mode_count = self.units.shape[-1], self.to_yield.size
        if shapes != ((len(self.inputs.column) + 2, unit_count), (unit_count + 1, mode_count), (mode_count,)):
            raise ValueError(f"a basis variation cannot have arrays of shapes {shapes}")

    def build_replicas(self, modes: Float64Array) -> Shift:
        """Build the network that maps the inputs to d of each replica. `modes` has shape (modes, replicas)."""
        # einsum avoids BLAS, whose rounding depends on its thread count.
        coefficients = np.einsum("um,mr->ur", self.root.astype(np.float64), modes)
        network = build_basis_network(self.units, coefficients)
        return Shift(dict.fromkeys(self.stages, 1.0), self.inputs, network, self.logit)


def build_basis_network(units: NDArray[np.float16], coefficients: Float64Array) -> Network:
    """Build the network that computes (1, tanh((1, inputs) @ units)) @ coefficients."""
    hidden_layer, output_layer = units.astype(np.float32), coefficients.astype(np.float32)
    return Network((hidden_layer[1:], output_layer[1:]), (hidden_layer[0], output_layer[0]), "tanh")


@dataclass(frozen=True, eq=False)
class BinnedVariation:
    """A variation with one independent mode per cell: d = error * t, minus its mean over the cell's group."""

    stages: tuple[str, ...]
    columns: tuple[int, ...]
    cuts: tuple[Float64Array, ...]
    cell: NDArray[np.int32]
    """The cell index of each bin of a `Grid` with these columns and cuts. The arrays below have one entry per cell."""
    error: NDArray[np.float32]
    fraction: NDArray[np.float32]
    """The cell's fraction of the reweighted source."""
    group: NDArray[np.int32]
    """The total fraction of each group of cells does not vary."""

    def __post_init__(self) -> None:
        cell_count = self.error.size
        has_equal_shapes = {self.error.shape, self.fraction.shape, self.group.shape} == {(cell_count,)}
        has_valid_indices = all(
            indices.size and indices.min() >= 0 and indices.max() < cell_count for indices in (self.cell, self.group)
        )
        if not (has_equal_shapes and has_valid_indices):
            raise ValueError("a binned variation must have an error, a fraction and a group for each of its cells")

    @cached_property
    def grid(self) -> Grid:
        """The node that maps a row to its cell index."""
        return Grid(self.columns, self.cuts, self.cell.astype(np.float64))

    @property
    def to_yield(self) -> NDArray[np.float32]:
        return self.fraction * self.error

    @cached_property
    def fraction_within_group(self) -> Float64Array:
        totals = np.bincount(self.group, self.fraction)[self.group]
        return np.divide(self.fraction, totals, out=np.zeros(len(totals)), where=totals > 0)

    def build_replicas(self, modes: Float64Array) -> Shift:
        """Build the table of log(1 + d) by cell and replica.

        The factor 1 + d is log-normal, since a cell with few rows has an error near 1.
        """
        sigma = np.sqrt(np.log1p(np.square(self.error, dtype=np.float64)))
        values = np.empty(modes.shape, np.float32)
        for replica, normals in enumerate(modes.T):
            log_factors = sigma * (normals - sigma / 2)
            group_excess = np.bincount(self.group, self.fraction_within_group * np.expm1(log_factors))
            values[:, replica] = log_factors - np.log1p(group_excess)[self.group]
        return Shift(dict.fromkeys(self.stages, 1.0), self.grid, Lookup(values))


type StatisticalVariation = BasisVariation | BinnedVariation


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The independent variations of a model, and the seed of their replicas."""

    n_replicas: int
    seed: int
    variations: tuple[StatisticalVariation, ...]
    yield_errors: Mapping[str, float]
    """By kind, the relative error of the constant that gives the target's yield."""

    def __post_init__(self) -> None:
        if not (0 < self.n_replicas <= MAX_REPLICAS and 0 <= self.seed < 2**32 and self.variations):
            raise ValueError(f"an uncertainty must have variations, a 32-bit seed and 1 to {MAX_REPLICAS:,} replicas")
        max_replicas = MAX_DRAWS // max(1, *self.mode_counts)
        if self.n_replicas > max_replicas:
            raise ValueError(
                f"n_replicas must be at most {max_replicas:,} for a ratio of so many bins, got {self.n_replicas:,}"
            )
        if not all(variation.stages for variation in self.variations) or "joint" not in self.yield_errors:
            raise ValueError("an uncertainty must name the stages that it varies, and the error of the joint yield")

    @cached_property
    def mode_counts(self) -> list[int]:
        return [len(variation.to_yield) for variation in self.variations]

    def sample_modes(self, index: int) -> Float64Array:
        """Sample the modes of variation `index`, with shape (modes, replicas)."""
        rng = np.random.RandomState([self.seed, index])  # NumPy guarantees that its stream never changes
        return _standardize_replicas(rng.standard_normal((self.mode_counts[index], self.n_replicas)))

    def build_replicas(self, stages: Collection[str]) -> list[Shift]:
        """Build the shifts that apply to any of `stages`, with one output for each replica."""
        return [
            variation.build_replicas(self.sample_modes(index))
            for index, variation in enumerate(self.variations)
            if not set(stages).isdisjoint(variation.stages)
        ]

    @cached_property
    def yield_direction(self) -> Float64Array:
        """The unit vector in the first variation's modes along which the yield varies, correlated with the shape."""
        to_yield = self.variations[0].to_yield + np.float64(1e-100)  # gives a zero vector an arbitrary direction
        return np.asarray(to_yield / np.linalg.norm(to_yield), np.float64)

    @cached_property
    def _yield_normals(self) -> Float64Array:
        return _standardize_replicas(np.einsum("m,mr->r", self.yield_direction, self.sample_modes(0)))

    def compute_yield_factors(self, error: float) -> Float64Array | float:
        """Return each replica's constant divided by the nominal one, for a yield with this relative error."""
        if not error:
            return 1.0
        sigma = np.sqrt(np.log1p(error**2))
        return np.asarray(np.exp(sigma * (self._yield_normals - sigma / 2)))

    def select_stage(self, stage: str, kind: str) -> Uncertainty | None:
        """Return the uncertainty of a one-stage model made from `stage` and `kind`, both renamed to "joint"."""
        variations = tuple(replace(v, stages=("joint",)) for v in self.variations if v.stages[0] == stage)
        if not variations:
            return None
        return replace(self, variations=variations, yield_errors={"joint": self.yield_errors[kind]})


def _standardize_replicas(normals: Float64Array) -> Float64Array:
    """Give `normals` a mean of exactly 0 and a variance of exactly 1 along the last axis, in place."""
    if normals.shape[-1] > 1:
        normals -= normals.mean(axis=-1, keepdims=True)
        normals /= normals.std(axis=-1, ddof=1, keepdims=True)
    return normals
