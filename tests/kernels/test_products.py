from dataclasses import replace

import numpy as np
import pytest

from steelyard.kernels.products import N_CODES, FunctionTables, ProductTermKernel
from tests.kernels.threads import compute_on_any_thread_count

SHAPES = pytest.mark.parametrize(("n_rows", "n_terms"), [(1, 1), (17, 15), (257, 16), (4097, 17), (16_200, 35)])
RIDGES = {"relative_ridge": 0.02, "absolute_ridge": 5.0}


def make_functions(rng, bin_count, dense_count, step_count):
    codes, edges = np.arange(N_CODES), np.arange(1, step_count + 1)[:, None]
    dense = rng.normal(size=(dense_count, N_CODES))
    tables = np.vstack([dense, (codes >= edges) & (codes <= step_count), codes < edges], dtype=np.float32)
    ranges = np.int32([[0, dense_count], [dense_count, len(tables)], [1, 2]])
    return FunctionTables(tables, rng.random(len(tables), np.float32), ranges, step_count, bin_count)


def make_product_terms(rng, n_rows, n_terms):
    """Return the functions of three columns, their codes, a kernel, and its (terms, rows) values."""
    functions = [make_functions(rng, *shape) for shape in ((N_CODES, 9, 254), (7, 8, 0), (30, 3, 28))]
    codes = np.array([rng.integers(0, column.bin_count, n_rows + 3, np.uint8) for column in functions]).T[3:]
    terms = [tuple(map(tuple, rng.integers(0, (3, 8), (index % 4, 2)).tolist())) for index in range(n_terms)]
    values = np.ones((n_terms, n_rows))
    for term_values, term in zip(values, terms, strict=True):
        for column, index in term:
            term_values *= functions[column].tables[index, codes[:, column]]
    return functions, codes, ProductTermKernel(functions, terms), values


@SHAPES
def test_combination_matches_numpy(isa, rng, n_rows, n_terms):
    _, codes, kernel, values = make_product_terms(rng, n_rows, n_terms)
    coefficients = rng.normal(size=n_terms)
    actual = compute_on_any_thread_count(lambda: kernel.combine_terms(codes, coefficients))
    np.testing.assert_allclose(actual, coefficients @ values, atol=1e-4)


@SHAPES
def test_derivatives_match_numpy(isa, rng, n_rows, n_terms):
    _, codes, kernel, values = make_product_terms(rng, n_rows, n_terms)
    gradient, curvature = rng.normal(size=n_rows), rng.uniform(0.1, 1, n_rows)
    actual = compute_on_any_thread_count(
        lambda: kernel.compute_derivatives(codes, gradient, curvature, with_variance=True)
    )
    expected = values @ gradient, values * curvature @ values.T, values**2 @ gradient**2
    for actual_sums, expected_sums in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_sums, expected_sums, rtol=1e-4, atol=1e-5 * n_rows)


def compute_reference_chi_squares(candidates, projected, gradient, curvature):
    """Score the rows of `candidates`, of which the last is the term itself, after a ridge regression on some."""
    leading = candidates[:, : len(curvature)]
    scores, norms = candidates @ gradient, leading**2 @ curvature
    overlaps = leading[projected] * curvature @ leading.T
    ridge = np.where(np.equal(projected, len(candidates) - 1), 1e-9, 1 + 1e-4 * norms[projected])
    slopes = np.linalg.solve(overlaps[:, projected] + np.diag(ridge), overlaps)
    residual_norms = norms - np.sum(slopes * overlaps, axis=0)
    variances = residual_norms + RIDGES["relative_ridge"] * norms + RIDGES["absolute_ridge"]
    return ((scores - scores[projected] @ slopes) ** 2 / variances)[:-1]


@pytest.mark.parametrize(("n_rows", "n_terms"), [(1, 1), (257, 16), (4097, 3), (600, 35)])
def test_scan_finds_the_best_score_statistic_of_each_range(isa, rng, n_rows, n_terms):
    functions, codes, kernel, values = make_product_terms(rng, n_rows, n_terms)
    gradient, curvature = rng.normal(size=n_rows), rng.uniform(0.1, 1, n_rows - n_rows // 4)
    projected = {}
    for column in (2, 0, 1):
        itself = len(functions[column].tables)
        choices = [[itself], [], [itself, 2, itself - 1], [0, 0]]
        projected[column] = [(term, function) for term in range(n_terms) for function in choices[term // 2 % 4]]
    best, chi_squares = compute_on_any_thread_count(
        lambda: kernel.score_extensions(codes, projected, gradient, curvature, **RIDGES)
    )
    for position, (column, pairs) in enumerate(projected.items()):
        basis = functions[column]
        factors = np.vstack([basis.tables[:, codes[:, column]], np.ones(n_rows)])
        for term in range(n_terms):
            term_projected = [function for index, function in pairs if index == term]
            expected = compute_reference_chi_squares(factors * values[term], term_projected, gradient, curvature)
            gains = expected - basis.penalties
            for (first, end), function, chi_square in zip(
                basis.ranges, best[position, :, term], chi_squares[position, :, term], strict=True
            ):
                if first == end:
                    assert function == chi_square == -1
                else:
                    assert first <= function < end
                    assert chi_square == pytest.approx(expected[function], abs=2e-3)
                    assert gains[function] == pytest.approx(gains[first:end].max(), abs=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": "C"}, "column-major"),
        ({"term_column": 2}, "a term's column index"),
        ({"projected": {2: []}}, "scanned column's index"),
        ({"projected": {0: [(1, 0)]}}, "projected term or function"),
        ({"projected": {0: [(0, 8)]}}, "projected term or function"),
        ({"gradient_rows": 3}, "one weight"),
        ({"curvature_rows": 5}, "more rows than codes"),
        ({"fields": {"step_count": 4}}, "step count"),
        ({"fields": {"bin_count": N_CODES + 1}}, "bin count"),
        ({"fields": {"ranges": np.int32([[0, 8]])}}, "within their functions"),
        ({"fields": {"penalties": np.ones(8, np.float32)}}, "a penalty and a table"),
    ],
)
def test_out_of_bounds_input_raises(rng, change, message):
    functions = [replace(make_functions(rng, 5, 3, 2), **change.get("fields", {}))] * 3
    kernel = ProductTermKernel(functions, [((change.get("term_column", 0), 0),)])
    codes = np.zeros((4, 2), np.uint8, change.get("order", "F"))
    gradient, curvature = np.ones(change.get("gradient_rows", 4)), np.ones(change.get("curvature_rows", 4))
    with pytest.raises(ValueError, match=message):
        kernel.score_extensions(codes, change.get("projected", {0: []}), gradient, curvature, **RIDGES)
