from steelyard.kernels.arrays import Columns, Float64Array, FloatArray

max_bins: int

def fill_histograms(
    columns: Columns, edges: tuple[Float64Array, ...], weights: tuple[FloatArray | None, ...], n_threads: int
) -> tuple[Float64Array, bool]: ...
def compute_finite_ranges(columns: Columns, n_threads: int) -> Float64Array: ...
def compute_chi_square(
    source_sums: Float64Array,
    source_squares: Float64Array,
    target_sums: Float64Array,
    target_squares: Float64Array,
    include_source_variance: bool,
    include_target_variance: bool,
    ordered: bool,
) -> tuple[float, int, float]: ...
