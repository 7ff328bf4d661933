import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from steelyard import histograms
from steelyard.data.precision import TOLERANCE
from steelyard.kernels.histograms import compute_finite_ranges
from steelyard.stats.binned import fill_column_histograms

SPECIAL_VALUES = [np.nan, -np.nan, np.inf, -np.inf, 1e308, -1e308, 0.0, -0.0, 5e-324, -999]


def compute_expected_sums(x, edges, w):
    """Return the sums of weights in the underflow, the bins, the overflow and the missing values."""
    x = x.astype(float)
    bin_indices = np.searchsorted(edges[:-1], x, side="right") + (x > edges[-1])
    return np.bincount(np.where(np.isnan(x), len(edges) + 1, bin_indices), w, len(edges) + 2)


def assert_matches(result, rows, w):
    for column, x in zip(result, rows.T, strict=True):
        assert_allclose(column.sums, compute_expected_sums(x, column.edges, w), atol=1e-10)
        assert_allclose(column.squares, compute_expected_sums(x, column.edges, w * w), atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("bins", [7, [-2, -0.5, 0, 0.1, 3]])
def test_matches_numpy_at_every_shape(isa, rng, dtype, order, bins):
    lengths = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 127, 128, 129, 2049, 513, 131]
    for n_rows, n_columns in zip(lengths * 2, [*range(1, 19), 35, *range(17, 0, -1)], strict=True):
        rows, w = np.asarray(rng.normal(size=(n_rows, n_columns)), dtype, order), rng.normal(size=n_rows)
        rows[rng.random(rows.shape) < 0.05] = np.nan
        assert_matches(histograms(rows, w, bins=bins, range=(-2, 2)), rows, w)


def test_views_of_any_stride(isa, rng):
    rows, w = rng.normal(size=(300, 20)), rng.normal(size=600).astype(np.float32)[::2]
    for view in (rows[::-1], rows[:, ::-1], rows[:, ::3], rows[:, 3:9], np.broadcast_to(rows[0], rows.shape)):
        assert_matches(histograms(view, w), view, w.astype(float))


@pytest.mark.parametrize(
    "limits",
    [(0, 1), (-0.3, 0.7), (1e5, 1e5 + 0.7), (1e9, 1e9 + 1), (1, 1 + 1e-14), (-1e300, 1e300), (0, 1e-310), (9, 2e3)],
)
@pytest.mark.parametrize("n_bins", [1, 10, 49, 1000])
def test_boundary_values_match_numpy(isa, rng, limits, n_bins):
    edges = np.linspace(*limits, n_bins + 1)
    boundary_values = np.r_[edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), SPECIAL_VALUES]
    # Each block of rows has one boundary value among bin centers, so that no other value triggers the exact path.
    x = np.full((60, 512), (edges[0] + edges[1]) / 2)
    x[:, 5] = np.r_[rng.choice(boundary_values, 50), SPECIAL_VALUES]
    x = np.r_[x.ravel(), boundary_values]
    result = histograms(x, bins=n_bins, range=limits)
    assert_array_equal(result.edges[0], edges)
    assert_array_equal(result[0].sums, compute_expected_sums(x, edges, None))


@pytest.mark.parametrize("n_bins", [1, 2, 3, 4, 15, 16, 17, 31, 32, 33, 64, 200, 511, 512, 3000])
def test_explicit_edges_of_any_length(isa, rng, n_bins):
    edges = np.sort(rng.normal(size=n_bins + 1))
    for ends in (edges[[0, -1]], [-np.inf, np.inf]):
        edges[[0, -1]] = ends
        x = np.r_[rng.normal(size=500), edges, np.nextafter(edges, -np.inf), SPECIAL_VALUES]
        assert_array_equal(histograms(x, bins=edges)[0].sums, compute_expected_sums(x, edges, None))


@given(st.lists(st.floats(), max_size=40), st.floats(-1e6, 1e6), st.floats(1e-6, 1e6), st.integers(1, 300))
@example([-9e-54], -5e-121, 1.0, 1)  # below a lower edge near 0 by far more than rounding
def test_arbitrary_values_match_numpy(values, low, width, n_bins):
    x, edges = np.array(values), np.linspace(low, low + width, n_bins + 1)
    # A value that differs from an edge only by rounding counts as on the edge. Around 0, that ends at 0 itself.
    tolerance = TOLERANCE * (np.abs(edges) + width)
    is_zero = np.abs(edges) < tolerance / 4
    lower = np.where(is_zero, np.minimum(edges, 0), edges - tolerance)
    upper = np.where(is_zero, np.maximum(edges, 0), edges + tolerance)
    is_rounded_edge = ((lower <= x[:, None]) & (x[:, None] <= upper) & (x[:, None] != edges)).any(axis=1)
    x = x[~is_rounded_edge]
    result = histograms(x, bins=n_bins, range=(low, low + width))[0]
    assert_array_equal(result.sums, compute_expected_sums(x, edges, None))


@pytest.mark.parametrize("edge", [-5e-17, 0.0, 5e-17])
def test_edge_near_zero_is_adjusted_to_exactly_zero(edge):
    x = np.repeat([-1e-9, 0.0, 1e-9], 10)
    assert histograms(x, bins=[edge, 1])[0].sums.tolist() == [10, 20, 0, 0]
    assert histograms(x, bins=[-1, edge])[0].sums.tolist() == [0, 20, 10, 0]


def test_signed_fills_top_edge_nan_and_out_of_range(isa):
    x, w = np.array([0.1, 0.1, 1, np.nan, 7, -7]), np.array([1, -1, 2, 3, 4, 5])
    h = histograms(x, w, bins=2, range=(0, 1))
    assert (h.values.tolist(), h.variances.tolist()) == ([[0, 2]], [[2, 4]])
    assert (h.underflow[0], h.overflow[0], h.missing[0]) == (5, 4, 3)


def test_result_is_independent_of_thread_count(isa, rng):
    rows, w = rng.normal(size=(50_003, 5)), rng.normal(size=50_003)
    first, *others = (histograms(rows, w, n_jobs=n_jobs) for n_jobs in (1, 2, 7))
    assert_matches(first, rows, w)
    for other in others:
        assert_array_equal([other.sums, other.squares], [first.sums, first.squares])


def test_the_default_range_spans_the_finite_values(isa, rng):
    for n in (1, 3, 8, 9, 5000):
        rows = np.c_[rng.normal(5, 1, n + 3), np.full(n + 3, 2), np.full(n + 3, np.nan)]
        rows[:3, 0] = np.nan, np.inf, -np.inf
        assert compute_finite_ranges(rows).tolist() == [
            [rows[3:, 0].min(), rows[3:, 0].max()],
            [2, 2],
            [np.inf, -np.inf],
        ]
    assert [edges[[0, -1]].tolist() for edges in histograms(rows).edges[1:]] == [[1.5, 2.5], [0, 1]]


def test_large_constant_is_within_default_range():
    assert histograms(np.full(3, 1e18)).values.sum() == 3


def test_fills_several_weights_with_unequal_bin_counts(isa, rng):
    rows, w = rng.normal(size=(5000, 2)), rng.normal(size=5000)
    unweighted, weighted = fill_column_histograms(
        rows, [np.linspace(-1, 1, 4), np.array([-1, 0, 0.2, 0.3, 1, 2])], [None, w]
    )
    assert_matches(unweighted, rows, np.ones(5000))
    assert_matches(weighted, rows, w)
    assert unweighted.values.shape == (2, 5)
    assert not unweighted.values[0, 3:].any()


def test_sum_of_chunks_matches_single_pass(rng):
    rows, w = rng.normal(size=(900, 3)), rng.normal(size=900)
    single_pass = histograms(rows, w)
    total = sum(histograms(rows[i : i + 200], w[i : i + 200], bins=single_pass) for i in range(0, 900, 200))
    assert_matches(pickle.loads(pickle.dumps(total)), rows, w)
    with pytest.raises(ValueError, match="same bins"):
        single_pass + histograms(rows[:10])


def test_columns_add_by_name():
    first, second = (histograms(rows, bins=[0, 1, 2]) for rows in ({"a": [0], "b": [1]}, {"b": [1], "a": [0]}))
    assert (first + second).values.tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("make_table", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_with_text_nulls_and_a_weight_column(make_table):
    rows = make_table(
        {"pt": [1.0, 2.5, None, 9.0], "n": [1, 2, 2, 3], "kind": ["mu", "e", None, "mu"], "w": [1, 2, 3, 4]}
    )
    h = histograms(rows, "w", bins={"pt": [0, 2, 4], "n": 3}, range={"n": (0.5, 3.5)})
    assert h.names == ("pt", "n", "kind")
    assert [column.sums.tolist() for column in h] == [[0, 1, 2, 4, 3], [0, 1, 5, 4, 0, 0], [0, 2, 5, 0, 3]]
    assert h["kind"].categories == ("e", "mu")
    later = histograms(make_table({"kind": ["tau", "mu"], "n": [1, 1], "pt": [1, 1]}), bins=h)
    assert (h + later)["kind"].sums.tolist() == [0, 2, 6, 1, 3]


def test_bins_and_ranges_per_column(rng):
    h = histograms(rng.random((10, 2)), bins=[2, [0, 0.1, 1]], range=[(0, 4), None])
    assert [edges.tolist() for edges in h.edges] == [[0, 2, 4], [0, 0.1, 1]]


@pytest.mark.parametrize("name", ["x", "kind"])
def test_hist_and_mplhep_accept_histogram(name):
    import hist
    import mplhep
    from matplotlib.figure import Figure
    from uhi.typing.plottable import PlottableHistogram

    column = histograms({"x": [0.5, 1.5, 1.5], "kind": ["a", "b", "b"]}, [1, 2, 3], bins={"x": [0, 1, 2]})[name]
    assert isinstance(column, PlottableHistogram)
    assert_allclose(column.counts(), [1, 25 / 13])
    converted = hist.Hist(column)
    assert (converted.values().tolist(), converted.variances().tolist()) == ([1, 5], [1, 13])
    assert converted.axes[0].name == name
    assert list(converted.axes[0]) == list(column.axes[0])
    artists = mplhep.histplot(column, ax=Figure().subplots())[0]
    assert artists.stairs.get_data().values.tolist() == [1, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": 0}, "positive integer"),
        ({"bins": 2.5}, "positive integer"),
        ({"bins": 10**12}, "at most 4,000,000"),
        ({"bins": [0, 2, 1]}, "increasing edges"),
        ({"bins": {"X": 3}}, "did you mean 'x'"),
        ({"range": (1, 0)}, "low <= high"),
        ({"range": (0, np.inf)}, "must be finite"),
        ({"range": [(0, 1), (0, 1)]}, "each of the 1 columns, got 2"),
        ({"weights": np.array([1, np.nan])}, "nan in row 1"),
        ({"weights": np.ones(3)}, "must have 2 entries"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        histograms({"x": np.zeros(2)}, **options)
