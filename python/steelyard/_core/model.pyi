from collections.abc import Sequence
from typing import Never, type_check_only

from numpy.typing import ArrayLike

from steelyard.kernels.arrays import Columns, Doubles, Floats

@type_check_only
class _Pybind11Type(type): ...

class Step(metaclass=_Pybind11Type):
    def __init__(self, /, *args: Never, **kwargs: Never) -> None: ...

def scaled(shift: float, scale: float, /) -> Step: ...
def rounding(scale: float, tolerance: float, limit: float, /) -> Step: ...
def indicator(value: float, /) -> Step: ...
def curve(knots: ArrayLike, values: ArrayLike, missing: float, /) -> Step: ...
def sum(weights: ArrayLike, offset: float, low: float, high: float, /) -> Step: ...
def grid(cuts: Sequence[ArrayLike], values: ArrayLike, /) -> Step: ...
def quadratic(matrix: ArrayLike, linear: ArrayLike, /) -> Step: ...
def polynomial(
    factors: ArrayLike,
    coefficients: ArrayLike,
    column: ArrayLike,
    n_knots: ArrayLike,
    knots: ArrayLike,
    values: ArrayLike,
    missing: ArrayLike,
    n_inputs: int,
    /,
) -> Step: ...
def network(
    weights: Sequence[ArrayLike], biases: Sequence[ArrayLike], activation: str, in_float32: bool, /
) -> Step: ...
def forests(members: Sequence[tuple[ArrayLike, ...]], n_inputs: int, in_float32: bool, /) -> Step:
    """A member is the fields of a `Forest` in order, its weight, and the input that each of its columns reads."""

class Program(metaclass=_Pybind11Type):
    def __init__(
        self,
        nodes: list[int | tuple[Step, Sequence[int]]],
        logits: Sequence[int],
        factors: Sequence[tuple[str, float, float | None, float, float]],
        max_ratio: float | None,
        /,
    ) -> None: ...
    def nanoseconds_per_row(self) -> float: ...
    def run(
        self, rows: Columns, prior: Floats | None, scale: float, as_log: bool, n_threads: int, /
    ) -> tuple[Doubles, int]: ...

def count_outside(rows: Columns, lows: ArrayLike, highs: ArrayLike, n_threads: int, /) -> int: ...
