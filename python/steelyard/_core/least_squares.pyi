from steelyard.kernels.arrays import Columns, Float64Array, FloatArray, IntegerArray

def compute_gram(columns: Columns, weights: FloatArray | None, n_threads: int) -> Float64Array: ...
def solve_least_squares(
    features: Columns,
    responses: Columns,
    weights: Columns | None,
    folds: list[IntegerArray],
    intercept: bool,
    ridge: float,
    with_inverse: bool,
    n_threads: int,
) -> tuple[Float64Array, dict[tuple[int, int], tuple[IntegerArray, Float64Array, Float64Array]]]: ...
def compute_standard_errors(
    features: Columns,
    responses: Columns,
    weights: FloatArray | None,
    intercept: bool,
    shift: Float64Array,
    from_unknowns: Float64Array,
    to_outputs: Float64Array,
    classical: bool,
    n_threads: int,
) -> tuple[Float64Array, Float64Array]: ...
