import copy
import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from steelyard.model.graph import combine_logits, evaluate_logits
from steelyard.model.nodes import Curve, Curves, External, Grid, Indicator, Mapped, Network, Polynomial, Scaled, Sum
from steelyard.model.predict import count_outside_rows, evaluate_ratios, evaluate_replicas
from tests.model.reference import (
    ACTIVATIONS,
    evaluate_reference,
    random_curve,
    random_forest,
    random_grid,
    random_nested_node,
    random_network,
    random_oblivious_forest,
    random_polynomial,
    random_quadratic,
    random_rows,
    two_stage_model,
)

LENGTHS = [0, 1, 2, 7, 8, 9, 15, 16, 17, 63, 64, 65, 511, 512, 513, 1100]
EXTREME_THRESHOLDS = [0.0, np.inf, -np.inf, 1e300, -1e-300, 2.0**53, 2.0**53 + 2, np.finfo(float).max]
IDENTITY = Network((np.ones((1, 1)),), (np.zeros(1),))


def add_adjacent_floats(values):
    """Return each value, its two adjacent floats, and the non-finite values."""
    with np.errstate(over="ignore"):
        return np.r_[values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf), np.nan, np.inf, -np.inf]


def assert_matches(node, rows, atol=1e-12):
    np.testing.assert_allclose(evaluate_logits(node, rows), evaluate_reference(node, rows), rtol=0, atol=atol)


@pytest.mark.parametrize("leaves", [[1], [2], [32], [33], [700], list(range(1, 70)), [2, 3, 4] * 90], ids=len)
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_trees_of_any_size(isa, rng, leaves, missing_fraction):
    assert_matches(random_forest(rng, leaves, n_flipped=3), random_rows(rng, 600, missing_fraction=missing_fraction))


def test_a_tree_that_is_one_long_chain(isa, rng):
    forest = random_forest(rng, [300], 1, chain=True)
    forest = replace(forest, threshold=np.linspace(-3, 3, len(forest.threshold)))
    assert_matches(forest, random_rows(rng, 600, 1))


@pytest.mark.parametrize("n_thresholds", [1, 2, 15, 16, 40, 100, 255, 256, 600])
def test_trees_at_every_threshold_and_adjacent_floats(isa, rng, n_thresholds):
    thresholds = np.r_[EXTREME_THRESHOLDS, rng.normal(size=n_thresholds)][:n_thresholds]
    stumps = random_forest(rng, [2] * n_thresholds, 1)
    stumps = replace(stumps, threshold=np.repeat(thresholds, 3))
    assert_matches(stumps, add_adjacent_floats(thresholds)[:, None])


def test_large_leaf_does_not_reduce_precision_of_others(rng):
    forest = random_forest(rng, [8] * 20, dtype=np.float32)
    forest.value[-1] = 1e7
    assert_matches(forest, random_rows(rng, 600), atol=1e-6)


@given(st.lists(st.integers(1, 80), max_size=12), st.integers(1, 600), st.integers(0, 99), st.booleans())
def test_any_forest(leaves, n_rows, seed, is_float32):
    rng = np.random.default_rng(seed)
    forest = random_forest(rng, leaves, thresholds=np.arange(-2.0, 3), n_flipped=4, dtype="f4" if is_float32 else "f8")
    assert_matches(forest, random_rows(rng, n_rows).round(1), atol=1e-7 if is_float32 else 1e-13)


@pytest.mark.parametrize("depth", range(1, 7))
@pytest.mark.parametrize("tree_count", [1, 256, 600])
def test_oblivious_trees_of_any_depth(isa, rng, depth, tree_count):
    forest, rows = random_oblivious_forest(rng, tree_count, depth, 5), random_rows(rng, max(LENGTHS), 5)
    expected = evaluate_reference(forest, rows)
    for row_count in LENGTHS:
        np.testing.assert_array_equal(evaluate_logits(forest, rows[:row_count]), expected[:row_count])


@pytest.mark.parametrize("threshold_count", [1, 2, 15, 16, 40, 127, 128, 255])
def test_oblivious_trees_at_every_threshold_and_adjacent_floats(isa, rng, threshold_count):
    thresholds = np.r_[EXTREME_THRESHOLDS, rng.normal(size=threshold_count)][:threshold_count]
    stumps = replace(random_oblivious_forest(rng, threshold_count, 1, 1), threshold=thresholds[:, None])
    assert_matches(stumps, np.r_[add_adjacent_floats(thresholds), rng.normal(size=300)][:, None], atol=0)


@pytest.mark.parametrize("leaf", [-128, -127, 127])
def test_oblivious_sums_do_not_overflow(isa, rng, leaf):
    forest = random_oblivious_forest(rng, 1000, 6)
    forest.leaves[:] = leaf
    np.testing.assert_array_equal(evaluate_logits(forest, random_rows(rng, 70)), 1000.0 * leaf)


@pytest.mark.parametrize(
    ("depth", "changes", "message"),
    [
        (1, {"threshold": np.arange(256.0)[:, None]}, "at most 255 distinct thresholds per column, got 256"),
        (1, {"threshold": np.full((256, 1), np.nan)}, "threshold must not be NaN"),
        (1, {"column": np.full((256, 1), -1, np.int32)}, "reads column -1"),
        (1, {"column": np.zeros(256, np.int32)}, "cannot have shapes"),
        (2, {"leaves": np.zeros((512, 2), np.int8)}, "cannot have shapes"),
        (0, {}, "cannot have shapes"),
        (7, {}, "depth must be from 1 to 6"),
    ],
)
def test_invalid_oblivious_forest_is_rejected(rng, depth, changes, message):
    with pytest.raises(ValueError, match=message):
        evaluate_logits(replace(random_oblivious_forest(rng, 256, depth, 1), **changes), random_rows(rng, 1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [[3], [1, 1], [3, 6], [2, 7, 13, 5], [3, 64, 64]], ids=str)
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_networks(isa, rng, activation, sizes, dtype, atol):
    assert_matches(random_network(rng, sizes, activation, dtype), random_rows(rng, 131, missing_fraction=0), atol)


@pytest.mark.parametrize(("activation", "function"), [("tanh", np.tanh), ("logistic", expit)])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-15), (np.float32, 5e-7)])
def test_activations_over_their_full_range(isa, activation, function, dtype, atol):
    unit = Network((np.ones((1, 1), dtype),) * 2, (np.zeros(1, dtype),) * 2, activation)
    x = np.r_[np.linspace(-40, 40, 20_001), 1e30, -1e30, 800, -800, 1e-30].astype(dtype).astype(float)
    np.testing.assert_allclose(evaluate_logits(unit, x), function(x), rtol=0, atol=atol)
    with pytest.raises(ValueError, match="no finite output"):
        evaluate_logits(unit, np.array([np.nan]))


@pytest.mark.parametrize("n_knots", [1, 2, 3, 5, 6, 8, 9, 17, 32, 33, 64, 65, 129, 300])
def test_curves_at_every_knot_and_between(isa, rng, n_knots):
    curve = random_curve(rng, 0, n_knots)
    assert_matches(Mapped((curve,), IDENTITY), np.r_[add_adjacent_floats(curve.knots), rng.normal(size=300)][:, None])


@pytest.mark.parametrize(("n_terms", "degree"), [(0, 2), (3, 0), (1, 1), (250, 5)])
@pytest.mark.parametrize(("knots", "n_columns"), [((), 3), ((2, 4), 2), ((1, 2, 3, 4, 5, 6, 32) * 20, 0)])
def test_polynomials_of_curves_and_columns(isa, rng, n_terms, degree, knots, n_columns):
    node = random_polynomial(rng, n_terms, degree, knots, n_columns)
    assert_matches(node, random_rows(rng, 600, missing_fraction=0 if n_columns else 0.1))


@pytest.mark.parametrize("n_knots", [2, 6, 8, 31, 32, 33, 300])
def test_polynomials_reuse_knot_search_only_for_same_column_and_knots(isa, rng, n_knots):
    knots, other = (random_curve(rng, 0, n_knots).knots for _ in range(2))
    nodes = tuple(
        Polynomial(
            np.zeros((1, 1), np.int32),
            np.ones(1),
            Curves.from_curves([Curve(column, curve_knots, rng.random(n_knots), 3.0)]),
        )
        for column, curve_knots in [(0, knots), (1, knots), (0, other), (0, knots)]
    )
    values = np.r_[add_adjacent_floats(knots), rng.normal(size=300)]
    assert_matches(Sum(nodes, (1.0, 2.0, 3.0, 4.0)), np.column_stack([values, rng.permutation(values)]))


def test_a_curve_resolves_knots_that_float32_cannot(isa, rng):
    curve = Curve(0, 2.0**40 + np.arange(40.0), rng.normal(size=40), 0.0)
    assert_matches(Mapped((curve,), IDENTITY), 2.0**40 + rng.uniform(-1, 41, (300, 1)))


@pytest.mark.parametrize("transform", [Scaled(1, 0.3, -7.0), Indicator(1, 1.0), Indicator(1, np.nan)], ids=repr)
def test_scalings_and_indicators(isa, rng, transform):
    rows = random_rows(rng, 100, missing_fraction=0.1 * isinstance(transform, Indicator)).round()
    assert_matches(Mapped((transform,), IDENTITY), rows, atol=0)


@pytest.mark.parametrize("n", [1, 2, 3, 7, 20])
def test_quadratic_forms(isa, rng, n):
    assert_matches(random_quadratic(rng, n), random_rows(rng, 131, 20, missing_fraction=0))


@pytest.mark.parametrize("n_cuts", [(0, 0), (1, 2), (300, 16)])
def test_grids_at_every_cut(isa, rng, n_cuts):
    grid = random_grid(rng, (2, 0), n_cuts)
    rows = random_rows(rng, 3 * n_cuts[0] + 3)
    rows[:, 2] = add_adjacent_floats(grid.cuts[0])
    assert_matches(grid, rows, atol=0)


def test_a_grid_with_infinite_cuts(isa):
    grid = Grid((0,), (np.array([-np.inf, 0, np.inf]),), np.arange(5.0))
    assert evaluate_logits(grid, np.array([-np.inf, -1, 0, np.inf, np.nan])).tolist() == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("n_rows", LENGTHS)
def test_nested_nodes(isa, rng, n_rows):
    assert_matches(random_nested_node(rng), random_rows(rng, n_rows), atol=2e-6)


def test_a_row_has_the_same_bits_in_any_batch_order_layout_and_thread_count(isa, rng):
    network = Mapped(tuple(random_curve(rng, c, 64) for c in range(3)), random_network(rng, [3, 20, 9], "tanh", "f4"))
    node = Sum((random_nested_node(rng), random_forest(rng, [40] * 30, dtype=np.float32), network), (1.0, 1.0, 1.0))
    model = two_stage_model(rng)
    model = replace(model, stages={**model.stages, "stage2": node})
    rows = random_rows(rng, 5_000, missing_fraction=0.0005).astype(np.float32).astype(float)
    expected = evaluate_ratios(model, "joint", rows, n_jobs=1)
    order = rng.permutation(len(rows))
    assert np.array_equal(evaluate_ratios(model, "joint", rows[order]), expected[order])
    assert [evaluate_ratios(model, "joint", rows[i : i + 1])[0] for i in range(300)] == expected[:300].tolist()
    for n_rows in LENGTHS:
        assert np.array_equal(evaluate_ratios(model, "joint", rows[3 : 3 + n_rows]), expected[3 : 3 + n_rows])
    for n_jobs in (2, 7):
        assert np.array_equal(evaluate_ratios(model, "joint", rows, n_jobs=n_jobs), expected)
    for layout in (np.asfortranarray(rows), rows.astype(np.float32), list(rows.T)):
        assert np.array_equal(evaluate_ratios(model, "joint", layout), expected)


def test_ratios_match_the_spec(rng):
    model, rows = two_stage_model(rng), random_rows(rng, 700)
    stages = {name: evaluate_logits(node, rows) for name, node in model.stages.items()}
    f, g = stages.values()
    joint = np.minimum(np.exp(f + g), 1.5)
    custom = np.minimum(1 / expit(f / 2), 2.05) * np.exp(0.1) * expit(g) ** -0.5 * np.exp(-f) * 0.5
    assert (joint == 1.5).any()
    np.testing.assert_allclose(evaluate_ratios(model, "joint", rows), joint, rtol=1e-13)
    np.testing.assert_allclose(evaluate_ratios(model, "joint", rows, log=True), np.log(joint), atol=1e-13)
    np.testing.assert_allclose(evaluate_ratios(model, "custom", rows), custom, rtol=1e-13)
    assert np.array_equal(combine_logits(model.ratio_specs["custom"], stages), evaluate_ratios(model, "custom", rows))
    replica = evaluate_replicas(model, "marginal", rows, log=True)[:, 0]
    np.testing.assert_allclose(replica, evaluate_reference(model.replicas[0]["stage1"], rows), atol=1e-13)


def test_unused_columns_are_not_read(rng):
    unused = Sum((random_network(rng, [1]), random_network(rng, [3, 4])), (1.0, 0.0))
    assert np.isfinite(evaluate_logits(unused, np.array([[1, np.nan, np.nan]]))).all()


def test_count_of_rows_outside_training_range(isa, rng):
    model = two_stage_model(rng)
    for n_rows in LENGTHS:
        rows = 2 * random_rows(rng, n_rows).round(1)
        assert count_outside_rows(model, rows) == ((np.abs(rows[:, 0]) > 2) | (np.abs(rows[:, 1]) > 3)).sum()


def test_an_external_classifier_gets_its_columns_in_batches(rng):
    shapes = []

    def sum_columns(batch):
        shapes.append(batch.shape)
        return batch.sum(1)

    rows = rng.normal(size=(70_000, 3))
    assert np.array_equal(evaluate_logits(Sum((External(sum_columns, 2, "f"),), (2.0,)), rows), 2 * rows[:, :2].sum(1))
    assert shapes == [(65_536, 2), (4_464, 2)]
    one_hot = Mapped((Scaled(2), Indicator(0, rows[5, 0])), External(sum_columns, 2, "f"))
    assert np.array_equal(evaluate_logits(one_hot, rows[:9]), rows[:9, 2] + (np.arange(9) == 5))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_error_names_row_with_nonfinite_logit(isa, rng, invalid_value):
    model = two_stage_model(rng)
    model = replace(model, stages={**model.stages, "stage2": random_network(rng, [3, 8])})
    rows = random_rows(rng, 3_000, missing_fraction=0)
    rows[[1_234, 2_900], 1] = invalid_value
    with pytest.raises(ValueError, match=f"row 1234, where column 'eta' is {invalid_value}$"):
        evaluate_ratios(model, "joint", rows, n_jobs=2)


def test_invalid_kinds_and_widths_are_rejected(rng):
    model = two_stage_model(rng)
    with pytest.raises(ValueError, match="kind must be one of 'marginal', 'joint', 'custom', got 'both'"):
        evaluate_ratios(model, "both", np.zeros((1, 3)))
    with pytest.raises(ValueError, match="must have 3 columns, got 4"):
        evaluate_ratios(model, "joint", np.zeros((1, 4)))
    with pytest.raises(ValueError, match="reads column 2, but there are 2"):
        evaluate_logits(random_quadratic(rng, 3), np.zeros((1, 2)))


def test_a_used_model_still_copies_pickles_and_is_freed(rng):
    model, rows = two_stage_model(rng), random_rows(rng, 10)
    expected = evaluate_ratios(model, "joint", rows)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(evaluate_ratios(duplicate, "joint", rows), expected)
    weak_reference = weakref.ref(model)
    del model
    gc.collect()
    assert weak_reference() is None
